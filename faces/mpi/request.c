/* Starts requests, and waits for one, all, any or some of them. */
#include "request.h"

#include <assert.h>
#include <math.h>

static void call_hook(const struct request *request, enum MPII_Request_event event)
{
    if (request->hook)
        request->hook(event, request->hook_state);
}

static void request_destroy(void *self)
{
    struct request *request = self;
    call_hook(request, MPII_REQUEST_DESTROYED);
    if (request->class->destroy)
        request->class->destroy(request);
    for (int i = 0; i < request->part_count; i++) {
        object_release(request->parts[i].data.type);
        free(request->parts[i].staging);
    }
    if (request->owns_tutti) {
        watcher_remove(request->tutti);
        tutti_comm_destroy(request->tutti);
    }
    object_release(request->comm);
    free(request->cause);
}

void *request_create(const struct request_class *class, size_t bytes, struct comm *comm, int part_count)
{
    struct request *request =
        object_create(KIND_REQUEST, bytes + (size_t)part_count * sizeof(struct part), request_destroy);
    request->class = class;
    request->owner = request->comm = object_hold(comm);
    request->tutti = comm ? comm->tutti : NULL;
    request->part_count = part_count;
    request->parts = (struct part *)((char *)request + bytes);
    return request;
}

void part_set(struct part *part, int kind, const struct data *data, int peer, int tag)
{
    part->kind = kind;
    part->peer = peer;
    part->tag = tag;
    part->data = *data;
    object_hold(data->type);
}

/* A request's outcome is its first error. */
static void record_error(struct request *request, int error)
{
    if (error && !request->error) {
        request->error = error;
        free(request->cause);
        request->cause = text_duplicate(error_cause());
    }
}

static tutti_status part_start(tutti_comm *tutti, struct part *part)
{
    const struct data *data = &part->data;
    if (part->kind == PART_RECV)
        return tutti_recv(tutti, data_buffer(data), data->bytes, TUTTI_UINT8 | data_flag(data, TUTTI_PACKED_RECV),
                          part->peer, part->tag, &part->envelope, &part->pending);
    return (part->kind == PART_SEND ? tutti_send : tutti_send_synchronous)(
        tutti, data_buffer(data), data->bytes, TUTTI_UINT8 | data_flag(data, TUTTI_PACKED_SEND), part->peer, part->tag,
        &part->pending);
}

static int load_parts(struct request *request)
{
    for (struct part *part = request->parts; part < request->parts + request->part_count; part++) {
        if (part->kind != PART_OTHER && !part->staging)
            TRY(data_stage(&part->data, part->data.bytes, &part->staging));
        if (part->kind != PART_RECV)
            TRY(staging_load(part->staging, 0, part->data.bytes));
    }
    return MPI_SUCCESS;
}

int request_start(struct request *request)
{
    call_hook(request, MPII_REQUEST_STARTS);
    if (request->class->start)
        TRY(request->class->start(request));
    if (process.may_have_devices)
        TRY(load_parts(request));
    static _Atomic uint64_t starts; /* racing threads may get the same number, but their starts have no order anyway */
    request->number = atomic_load_explicit(&starts, memory_order_relaxed);
    atomic_store_explicit(&starts, request->number + 1, memory_order_relaxed);
    request->state = REQUEST_ACTIVE;
    request->error = request->parts_done = 0;
    request->is_cancelled = false;
    for (struct part *part = request->parts; part < request->parts + request->part_count; part++)
        if (part->kind != PART_OTHER)
            record_error(request, engine_result(part_start(request->tutti, part)));
    return MPI_SUCCESS;
}

/* ULFM reports a fault when a request completes, and never when it starts. Returns any other error. */
static int defer_fault(struct request *request, int error)
{
    if (!is_fault(error))
        return error;
    request->state = REQUEST_ACTIVE;
    request->parts_done = request->part_count;
    request->error = MPI_SUCCESS;
    record_error(request, error);
    return MPI_SUCCESS;
}

static tutti_status manual_step(void *request)
{
    return ((struct request *)request)->is_marked_done ? TUTTI_OK : TUTTI_PENDING;
}

int request_start_manual(struct request *request)
{
    return engine_result(tutti_task_start(manual_step, request, &request->parts->pending));
}

void request_mark_done(struct request *request)
{
    request->is_marked_done = true;
    tutti_task_wake();
}

/* Whether a wait or a test with this result has left the engine's request in place. */
static bool is_kept(tutti_status status)
{
    return status == TUTTI_PENDING || status == TUTTI_ERR_UNACKNOWLEDGED;
}

static void set_pending(struct part *part, tutti_request *pending)
{
    face_lock();
    part->pending = pending;
    face_unlock();
}

/* Another thread may be in MPI_Cancel, which reads part->pending under face_lock(). So that pointer is clear while
 * tutti_test() may free the engine's request. */
static tutti_status advance_cancellable(struct part *part, bool wait)
{
    tutti_request *pending = part->pending;
    tutti_status status;
    do {
        if (tutti_wait_any(&pending, 1, wait ? INFINITY : 0) == TUTTI_PENDING)
            return TUTTI_PENDING;
        set_pending(part, NULL);
        if (is_kept(status = tutti_test(pending)))
            set_pending(part, pending);
    } while (wait && status == TUTTI_PENDING); /* another thread has acknowledged the death that ended the wait */
    return status;
}

/* A blocking receive cannot stay pending after an interruption. It fails, unless a message has just matched it. */
static tutti_status withdraw_receive(struct request *request, tutti_request *pending)
{
    int error = fail_engine(TUTTI_ERR_LOST);
    tutti_cancel(pending);
    tutti_status status = tutti_wait(pending);
    if (status == TUTTI_ERR_CANCELLED)
        record_error(request, error);
    return status;
}

static tutti_status part_advance(struct request *request, struct part *part, bool wait)
{
    if (!part->pending)
        return TUTTI_OK;
    if (!process.serial && part->kind == PART_RECV && request->object.handle)
        return advance_cancellable(part, wait);
    tutti_status status = wait ? tutti_wait(part->pending) : tutti_test(part->pending);
    if (status == TUTTI_ERR_UNACKNOWLEDGED && request->is_blocking)
        status = withdraw_receive(request, part->pending);
    if (!is_kept(status))
        part->pending = NULL;
    return status;
}

bool request_advance(struct request *request, bool wait)
{
    if (request->state != REQUEST_ACTIVE)
        return true;
    /* The wait is short, and tutti_test() would report pending while another thread steps the tasks. */
    wait |= request->is_marked_done;
    for (; request->parts_done < request->part_count; request->parts_done++) {
        struct part *part = &request->parts[request->parts_done];
        tutti_status status = part_advance(request, part, wait);
        request->is_interrupted = status == TUTTI_ERR_UNACKNOWLEDGED;
        if (is_kept(status))
            return false;
        if (status == TUTTI_ERR_CANCELLED)
            request->is_cancelled = true;
        else if (status != TUTTI_OK)
            record_error(request, fail_engine(status));
        if (part->staging && part->kind == PART_RECV && (status == TUTTI_OK || status == TUTTI_ERR_TRUNCATED))
            record_error(request, staging_store(part->staging, 0, MIN(part->envelope.bytes, part->data.bytes)));
    }
    if (request->class->finish && !request->error)
        record_error(request, request->class->finish(request));
    request->state = REQUEST_COMPLETE;
    call_hook(request, MPII_REQUEST_COMPLETE);
    return true;
}

static bool is_active(const struct request *request)
{
    return request && request->state != REQUEST_INACTIVE;
}

/* The result of a request that a fault has made the program stop waiting for. */
static int fail_unfinished(const struct request *request)
{
    if (!request->is_interrupted)
        return MPI_ERR_PENDING;
    error_set_owner(request->owner);
    return fail(MPIX_ERR_PROC_FAILED_PENDING,
                "a rank has died, and until that is acknowledged no receive waits for MPI_ANY_SOURCE");
}

/* Sets the status and returns the error of a request, which may be NULL. Unless `keep` is set, a complete one becomes
 * inactive if it is persistent, and is otherwise released and *handle cleared. */
static int return_result(struct request **handle, MPI_Status *status, bool keep)
{
    struct request *request = *handle;
    if (!is_active(request)) {
        status_set_empty(status);
        return MPI_SUCCESS;
    }
    status_set(status, MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
    if (request->state == REQUEST_ACTIVE)
        return fail_unfinished(request);
    int error = request->class->report ? request->class->report(request, status) : MPI_SUCCESS;
    if (request->error)
        error = fail(request->error, "%s", request->cause);
    if (!keep && request->class->retire) {
        int last_error = request->class->retire(request);
        error = error ? error : last_error;
    }
    if (error)
        error_set_owner(request->owner);
    if (!keep && request->is_persistent) {
        request->state = REQUEST_INACTIVE;
    } else if (!keep) {
        object_release(request);
        *handle = NULL;
    }
    return error;
}

int request_launch(struct request *request, int error, enum form form, MPI_Status *status, struct request **handle)
{
    request->is_blocking = form == BLOCKING;
    request->is_persistent = form == PERSISTENT;
    if (!error && form != PERSISTENT)
        error = request_start(request);
    if (error && form == NONBLOCKING)
        error = defer_fault(request, error);
    if (error) {
        object_release(request);
        return error;
    }
    if (form != BLOCKING) {
        *handle = request;
        return MPI_SUCCESS;
    }
    request_advance(request, true);
    return return_result(&request, status, false);
}

/* ---- One request ---- */

int mpi_start(struct request **handle)
{
    struct request *request = *handle;
    int error = !request->is_persistent ? fail(MPI_ERR_REQUEST, "request is not a persistent one")
                : is_active(request)    ? fail(MPI_ERR_REQUEST, "request is active already")
                                        : defer_fault(request, request_start(request));
    if (error)
        error_set_owner(request->owner);
    return error;
}

static int complete(struct request **request, int *flag, MPI_Status *status, bool keep)
{
    bool is_complete = !*request || request_advance(*request, !flag);
    if (flag)
        *flag = is_complete;
    return is_complete || (*request)->is_interrupted ? return_result(request, status, keep) : MPI_SUCCESS;
}

int mpi_complete_one(struct request **request, int *flag, MPI_Status *status)
{
    return complete(request, flag, status, false);
}

int mpi_request_get_status(struct request *request, int *flag, MPI_Status *status)
{
    return complete(&request, flag, status, true);
}

int mpi_cancel(struct request **handle)
{
    struct request *request = *handle;
    int error = request->class->cancel ? request->class->cancel(request)
                                       : fail(MPI_ERR_REQUEST, "request is of a kind that cannot be cancelled");
    if (error)
        error_set_owner(request->owner);
    return error;
}

/* A binding sets the hook on a new request. That cannot be complete yet, since only request_advance() completes one. */
int mpi_request_set_hook(struct request *request, MPII_Request_hook_function *hook, void *state, int delivers)
{
    assert(request->state != REQUEST_COMPLETE && !request->hook);
    request->hook = hook;
    request->hook_state = state;
    request->hook_copies_back = delivers;
    return MPI_SUCCESS;
}

/* ---- Arrays of requests ---- */

static struct request *request_of(MPI_Request handle)
{
    return object_find(KIND_REQUEST, (uintptr_t)handle);
}

static int check_all(int count, const MPI_Request requests[])
{
    for (int i = 0; i < count; i++)
        if (requests[i] != MPI_REQUEST_NULL && !request_of(requests[i]))
            return fail(MPI_ERR_REQUEST, "requests[%d] is no request, or has been freed", i);
    return MPI_SUCCESS;
}

static int return_handle_result(MPI_Request *handle, MPI_Status *status, bool keep)
{
    struct request *request = request_of(*handle);
    int error = return_result(&request, status, keep);
    if (!request && !keep)
        *handle = MPI_REQUEST_NULL;
    return error;
}

/* return_result() for requests[indices[i]] into statuses[i]. If `indices` is NULL, for requests[i]. */
static int return_results(MPI_Request requests[], int count, const int *indices, MPI_Status statuses[], bool keep)
{
    char *first_cause = NULL;
    for (int i = 0; i < count; i++) {
        int index = indices ? indices[i] : i;
        MPI_Status *status = statuses && statuses != MPI_STATUSES_IGNORE ? &statuses[i] : NULL;
        int error = return_handle_result(&requests[index], status, keep);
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
static bool is_ready(const struct request *request, tutti_request **pending)
{
    if (request->state == REQUEST_COMPLETE || request->is_marked_done || request->parts_done == request->part_count)
        return true;
    *pending = request->parts[request->parts_done].pending;
    return tutti_is_complete(*pending);
}

/* Writes the indices of up to `most` requests that are complete or interrupted, and returns their number; MPI_UNDEFINED
 * if none is active. */
static int find_complete(int count, const MPI_Request requests[], bool wait, int most, int *indices)
{
    tutti_request *few[64], **pending = count <= (int)COUNT_OF(few) ? few : allocate((size_t)count, sizeof *pending);
    int found = 0, waiting = 0;
    for (bool is_last = false;; is_last = !wait, waiting = 0) {
        for (int i = 0; i < count && found < most; i++) {
            struct request *request = request_of(requests[i]);
            if (!is_active(request))
                continue;
            if (!is_ready(request, &pending[waiting]))
                waiting++;
            else if (request_advance(request, false) || request->is_interrupted)
                indices[found++] = i;
            else
                pending[waiting++] = request->parts[request->parts_done].pending;
        }
        if (found || !waiting || is_last ||
            tutti_wait_any(pending, (size_t)waiting, wait ? INFINITY : 0) == TUTTI_PENDING)
            break;
    }
    if (pending != few)
        free(pending);
    return found || waiting ? found : MPI_UNDEFINED;
}

/* Returns the index of the complete request that started first. If MPI_Waitany always chose the lowest index, a
 * program that reposts receives could see a rank's last message before an earlier one, or starve the later entries. */
static int oldest_complete(int count, const MPI_Request requests[], int chosen)
{
    uint64_t least = request_of(requests[chosen])->number;
    for (int i = 0; i < count; i++) {
        struct request *request = request_of(requests[i]);
        tutti_request *pending;
        if (is_active(request) && request->number < least && is_ready(request, &pending) &&
            request_advance(request, false)) {
            least = request->number;
            chosen = i;
        }
    }
    return chosen;
}

int mpi_complete_any(int count, MPI_Request requests[], int *indx, int *flag, MPI_Status *status, int keep)
{
    TRY(check_all(count, requests));
    *indx = MPI_UNDEFINED;
    int found = find_complete(count, requests, !flag, 1, indx);
    if (found == 1)
        *indx = oldest_complete(count, requests, *indx);
    if (flag)
        *flag = found == 1 ? !request_of(requests[*indx])->is_interrupted : found != 0;
    if (found == MPI_UNDEFINED)
        status_set_empty(status);
    return found == 1 ? return_handle_result(&requests[*indx], status, keep) : MPI_SUCCESS;
}

int mpi_complete_some(int count, MPI_Request requests[], int *outcount, int indices[], MPI_Status statuses[], int wait,
                      int keep)
{
    TRY(check_all(count, requests));
    *outcount = find_complete(count, requests, wait, count, indices);
    return return_results(requests, *outcount, indices, statuses, keep);
}

static bool has_faulted(const struct request *request)
{
    return is_active(request) &&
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
        if (!is_active(request) || (request_advance(request, false) && !has_faulted(request))) {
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

int mpi_complete_all(int count, MPI_Request requests[], int *flag, MPI_Status statuses[], int keep)
{
    TRY(check_all(count, requests));
    bool has_fault = process.tolerates_faults && advance_until_fault(count, requests, !flag), are_complete = true;
    for (int i = 0; i < count && are_complete; i++)
        are_complete =
            requests[i] == MPI_REQUEST_NULL || /* a further step could undo the fault that is to be reported */
            (has_fault ? request_of(requests[i])->state != REQUEST_ACTIVE
                       : request_advance(request_of(requests[i]), !flag));
    if (flag)
        *flag = are_complete;
    return are_complete || has_fault ? return_results(requests, count, NULL, statuses, keep) : MPI_SUCCESS;
}
