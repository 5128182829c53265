/* Starts, tests and waits for all, any or some of an array of requests. */
#include "request.h"

#include <math.h>

/* Each call looks at all of its requests. So it polls in proportion to their number, unless a good share of them is
 * complete, or n completions would take n * n steps. */
enum { REQUESTS_PER_POLL = 64, ENOUGH_SHARE = 4 };

static int check_all(int count, const MPI_Request requests[])
{
    for (int i = 0; i < count; i++)
        if (requests[i] != MPI_REQUEST_NULL && !request_of(requests[i]))
            return fail(MPI_ERR_REQUEST, "requests[%d] is no request, or has been freed", i);
    return MPI_SUCCESS;
}

static MPI_Status *status_at(MPI_Status statuses[], int index)
{
    return statuses && statuses != MPI_STATUSES_IGNORE ? &statuses[index] : NULL;
}

static ALWAYS_INLINE int return_handle_result(struct request *request, MPI_Request *handle, MPI_Status *status,
                                              bool keep)
{
    bool is_done = request && !keep && request->state == REQUEST_COMPLETE && request_wait_simple(&request, status);
    int error = is_done ? MPI_SUCCESS : request_return_result(&request, status, keep);
    if (!request && !keep)
        *handle = MPI_REQUEST_NULL;
    return error;
}

/* request_return_result() for requests[indices[i]] into statuses[i], for i from `first` to count - 1.
 * If `indices` is NULL, for requests[i]. */
static int return_results(MPI_Request requests[], int first, int count, const int *indices, MPI_Status statuses[],
                          bool keep)
{
    char *first_cause = NULL;
    for (int i = first; i < count; i++) {
        int index = indices ? indices[i] : i;
        MPI_Status *status = status_at(statuses, i);
        int error = return_handle_result(request_of(requests[index]), &requests[index], status, keep);
        if (status)
            status->MPI_ERROR = error;
        if (error && error != MPI_ERR_PENDING && !first_cause) {
            if (is_fault(error) || error == MPIX_ERR_PROC_FAILED_PENDING)
                error_set_handler_code(error);
            fail(error, "requests[%d]: %s", index, error_cause());
            first_cause = text_duplicate(error_cause());
        }
    }
    int error = first_cause ? fail(MPI_ERR_IN_STATUS, "%s", first_cause) : MPI_SUCCESS;
    free(first_cause);
    return error;
}

int mpi_startall(int count, MPI_Request requests[])
{
    for (int i = 0; i < count; i++) {
        struct request *request = request_of(requests[i]);
        TRY(request ? mpi_start(&request) : fail(MPI_ERR_REQUEST, "requests[%d] is null, freed or no request", i));
    }
    return MPI_SUCCESS;
}

/* Whether request_advance() would make progress at once. If not, *pending is the engine's request that it waits for. */
static ALWAYS_INLINE bool is_ready(const struct request *request, tutti_request **pending)
{
    if (request->state == REQUEST_COMPLETE || request->is_marked_done || request->parts_done == request->part_count)
        return true;
    *pending = request->parts[request->parts_done].pending;
    return tutti_is_complete(*pending);
}

struct scan {
    int found, waiting;
    uint64_t youngest_found, oldest_waiting; /* their numbers */
};

/* Sorts the active requests into those that are complete or interrupted, and the engine's that the rest wait for. */
static struct scan scan_requests(int count, const MPI_Request requests[], int *indices, tutti_request **pending)
{
    struct scan scan = {.oldest_waiting = UINT64_MAX};
    for (int i = 0; i < count; i++) {
        if (requests[i] == MPI_REQUEST_NULL)
            continue;
        struct request *request = request_of(requests[i]);
        if (!request_is_active(request))
            continue;
        if (is_ready(request, &pending[scan.waiting]) && (request_advance(request, false) || request->is_interrupted)) {
            indices[scan.found++] = i;
            scan.youngest_found = MAX(scan.youngest_found, request == &complete_send ? 0 : request->number);
        } else {
            pending[scan.waiting++] = request->parts[request->parts_done].pending;
            scan.oldest_waiting = MIN(scan.oldest_waiting, request->number);
        }
    }
    return scan;
}

/* Writes the indices of the requests that are complete or interrupted, and returns their number; MPI_UNDEFINED if none
 * is active. A request that completed before one of those is among them: as another thread may complete requests
 * during a scan, that is repeated while it finds more. */
static int find_complete(int count, const MPI_Request requests[], bool wait, int *indices)
{
    tutti_request *few[64],
        **pending = count <= (int)COUNT_OF(few) ? few : reallocate(NULL, (size_t)count, sizeof *few);
    struct scan scan = {0};
    for (bool has_polled = false;; has_polled = true) {
        int earlier;
        do {
            earlier = scan.found;
            scan = scan_requests(count, requests, indices, pending);
        } while (scan.found > earlier && scan.oldest_waiting < scan.youngest_found);
        bool is_enough =
            scan.found && (has_polled || scan.waiting < REQUESTS_PER_POLL || scan.found >= scan.waiting / ENOUGH_SHARE);
        if (is_enough || !scan.waiting || (has_polled && !wait))
            break;
        if (tutti_wait_any(pending, (size_t)scan.waiting, wait && !scan.found ? INFINITY : 0) == TUTTI_PENDING)
            break;
    }
    if (pending != few)
        free(pending);
    return scan.found || scan.waiting ? scan.found : MPI_UNDEFINED;
}

/* ---- Any ----
 *
 * The complete request that started first is chosen. With the lowest index, a program that reposts receives could see a
 * rank's last message before an earlier one, or starve the later entries. complete_send counts as the youngest.
 *
 * Programs call this in a loop over one array, or a few. So the other requests that a scan has found are cached in
 * order, and the next calls take them with no scan, for as long as each is still in its place. */

struct cache {
    const MPI_Request *array; /* only a hint: its entries are compared anyway */
    struct completion {
        uint64_t number;
        int index;
    } * completions;
    int *indices; /* room for a scan */
    int next, count, capacity;
};

static struct cache caches[8];
static atomic_bool are_caches_taken; /* by another thread, or by a call that has called the program */

static bool take_caches(void)
{
    if (!process.serial)
        return !atomic_exchange_explicit(&are_caches_taken, true, memory_order_acquire);
    bool were_taken = atomic_load_explicit(&are_caches_taken, memory_order_relaxed);
    atomic_store_explicit(&are_caches_taken, true, memory_order_relaxed);
    return !were_taken;
}

static void release_caches(void)
{
    atomic_store_explicit(&are_caches_taken, false, memory_order_release); /* pairs with take_caches() */
}

/* The array's own, or else the one with the least in it. */
static struct cache *cache_of(const MPI_Request *array)
{
    struct cache *emptiest = caches;
    for (struct cache *cache = caches; cache < caches + COUNT_OF(caches); cache++) {
        if (cache->array == array)
            return cache;
        emptiest = cache->count - cache->next < emptiest->count - emptiest->next ? cache : emptiest;
    }
    emptiest->array = array;
    emptiest->next = emptiest->count;
    return emptiest;
}

/* No two starts have the same, so a cached completion is never taken for a later request in its place. */
static uint64_t number_of(const struct request *request, MPI_Request handle)
{
    return unlikely(request == &complete_send) ? UINT64_MAX - RECEIPT_NUMBERS + receipt_of_handle(handle)
                                               : request->number;
}

/* NULL if the cache is empty, or its next request is no longer in its place. */
static ALWAYS_INLINE struct request *cache_peek(const struct cache *cache, int count, const MPI_Request requests[])
{
    const struct completion *next = cache->next < cache->count ? &cache->completions[cache->next] : NULL;
    struct request *request = next && next->index < count ? request_of(requests[next->index]) : NULL;
    bool is_valid =
        request && request->state == REQUEST_COMPLETE &&
        (likely(request->number == next->number) || number_of(request, requests[next->index]) == next->number);
    return is_valid ? request : NULL;
}

static int by_number(const void *left, const void *right)
{
    const struct completion *a = left, *b = right;
    return a->number != b->number ? (a->number > b->number) - (a->number < b->number) : a->index - b->index;
}

static int by_index(const void *left, const void *right)
{
    return ((const struct completion *)left)->index - ((const struct completion *)right)->index;
}

/* complete_send cannot be compared by age with a send that has a request. So where it is among the completions, all
 * sends go last, by their index. */
static NOINLINE void put_sends_last(struct cache *cache, const MPI_Request requests[])
{
    struct completion *end = cache->completions + cache->count, *sends = cache->completions;
    for (struct completion *completion = sends; completion < end; completion++) {
        const struct request *request = request_of(requests[completion->index]);
        if (request == &complete_send || (request->part_count == 1 && (request->parts->kind == PART_SEND ||
                                                                       request->parts->kind == PART_SYNCHRONOUS_SEND)))
            continue;
        struct completion other = *completion;
        *completion = *sends;
        *sends++ = other;
    }
    qsort(sends, (size_t)(end - sends), sizeof *sends, by_index);
}

/* Returns what find_complete() does. */
static int cache_fill(struct cache *cache, int count, const MPI_Request requests[], bool wait)
{
    if (!cache->indices || count > cache->capacity) {
        cache->completions = reallocate(cache->completions, (size_t)count, sizeof *cache->completions);
        cache->indices = reallocate(cache->indices, (size_t)count, sizeof *cache->indices);
        cache->capacity = count;
    }
    int found = find_complete(count, requests, wait, cache->indices);
    bool is_sorted = true;
    cache->next = 0;
    cache->count = found == MPI_UNDEFINED ? 0 : found;
    for (int i = 0; i < cache->count; i++) {
        int index = cache->indices[i];
        cache->completions[i] = (struct completion){number_of(request_of(requests[index]), requests[index]), index};
        is_sorted &= !i || cache->completions[i - 1].number <= cache->completions[i].number;
    }
    if (!is_sorted)
        qsort(cache->completions, (size_t)found, sizeof *cache->completions, by_number);
    if (cache->count > 1 && request_of(requests[cache->completions[cache->count - 1].index]) == &complete_send)
        put_sends_last(cache, requests);
    return found;
}

static void cache_free(struct cache *cache)
{
    free(cache->completions);
    free(cache->indices);
    *cache = (struct cache){0};
}

void request_arrays_close(void)
{
    if (!take_caches())
        return;
    for (size_t i = 0; i < COUNT_OF(caches); i++)
        cache_free(&caches[i]);
    release_caches();
}

static int choose_any(struct cache *cache, int count, MPI_Request requests[], bool wait, int *found, int *index,
                      struct request **chosen)
{
    *found = 1;
    if (!(*chosen = cache_peek(cache, count, requests))) {
        TRY(check_all(count, requests));
        *found = cache_fill(cache, count, requests, wait);
    }
    *index = cache->next < cache->count ? cache->completions[cache->next++].index : MPI_UNDEFINED;
    if (!*chosen && *index != MPI_UNDEFINED)
        *chosen = request_of(requests[*index]);
    return MPI_SUCCESS;
}

int mpi_complete_any(int count, MPI_Request requests[], int *indx, int *flag, MPI_Status *status, int keep)
{
    struct cache own = {0};
    struct request *chosen;
    bool shares = !keep && take_caches();
    int found, error = choose_any(shares ? cache_of(requests) : &own, count, requests, !flag, &found, indx, &chosen);
    if (shares)
        release_caches();
    else
        cache_free(&own);
    TRY(error);
    if (flag)
        *flag = chosen ? !chosen->is_interrupted : found != 0;
    if (found == MPI_UNDEFINED)
        status_set_empty(status);
    return chosen ? return_handle_result(chosen, &requests[*indx], status, keep) : MPI_SUCCESS;
}

/* ---- Some, and all ---- */

int mpi_complete_some(int count, MPI_Request requests[], int *outcount, int indices[], MPI_Status statuses[], int wait,
                      int keep)
{
    TRY(check_all(count, requests));
    *outcount = find_complete(count, requests, wait, indices);
    return return_results(requests, 0, *outcount, indices, statuses, keep);
}

static bool has_faulted(const struct request *request)
{
    return request_is_active(request) &&
           (request->state == REQUEST_ACTIVE ? request->is_interrupted : is_fault(request->error));
}

/* Waits for the requests in turn, and returns whether a fault has ended one. It then waits no longer, since the others
 * may depend on ranks that wait for this one to revoke the communicator. All are looked at only when a wait is long. */
static bool advance_until_fault(int count, const MPI_Request requests[], bool wait)
{
    static const double patience_seconds = 0.01;
    for (int next = 0; next < count;) {
        struct request *request = request_of(requests[next]);
        tutti_request *pending = NULL;
        if (!request_is_active(request) || (request_advance(request, false) && !has_faulted(request))) {
            next++;
            continue;
        }
        if (wait && !has_faulted(request) &&
            (is_ready(request, &pending) || tutti_wait_any(&pending, 1, patience_seconds) == TUTTI_OK))
            continue;
        bool has_fault = false;
        for (int i = next; i < count; i++) {
            if ((request = request_of(requests[i])))
                request_advance(request, false);
            has_fault |= has_faulted(request);
        }
        if (has_fault || !wait)
            return has_fault;
    }
    return false;
}

/* Waits for the leading requests that are null or simple, in one pass, and returns their number. */
static int wait_for_simple(int count, MPI_Request requests[], MPI_Status statuses[])
{
    for (int i = 0; i < count; i++) {
        struct request *request = request_of(requests[i]);
        MPI_Status *status = status_at(statuses, i);
        if (!request)
            status_set_empty(status);
        else if (!request_wait_simple(&request, status))
            return i;
        if (!request)
            requests[i] = MPI_REQUEST_NULL;
        if (status)
            status->MPI_ERROR = MPI_SUCCESS;
    }
    return count;
}

static bool advance_among(struct request *request, int count, bool wait)
{
    for (int polls = wait ? 0 : count / REQUESTS_PER_POLL; polls; polls--)
        if (request_advance(request, false))
            return true;
    return request_advance(request, wait);
}

int mpi_complete_all(int count, MPI_Request requests[], int *flag, MPI_Status statuses[], int keep)
{
    TRY(check_all(count, requests));
    int first = flag || process.tolerates_faults ? 0 : wait_for_simple(count, requests, statuses);
    bool has_fault = process.tolerates_faults && advance_until_fault(count, requests, !flag), are_complete = true;
    for (int i = first; i < count && are_complete; i++)
        are_complete = !request_of(requests[i]) || /* a further step could undo the fault that is to be reported */
                       (has_fault ? request_of(requests[i])->state != REQUEST_ACTIVE
                                  : advance_among(request_of(requests[i]), count, !flag));
    if (flag)
        *flag = are_complete;
    return are_complete || has_fault ? return_results(requests, first, count, NULL, statuses, keep) : MPI_SUCCESS;
}
