/* Starts a request, and waits for it. */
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
    for (int i = 0; i < request->part_count; i++)
        object_release(request->parts[i].data.type);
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
        request->is_simple = false;
        request->error = error;
        free(request->cause);
        request->cause = text_duplicate(error_cause());
    }
}

static ALWAYS_INLINE tutti_status part_start(tutti_comm *tutti, struct part *part)
{
    const struct data *data = &part->data;
    tutti_type type = TUTTI_UINT8 | (process.may_have_devices ? TUTTI_ANY_MEMORY | TUTTI_AFTER_DEFAULT_STREAM : 0);
    if (part->kind == PART_RECV)
        return tutti_recv(tutti, data_buffer(data), data->bytes, type | data_flag(data, TUTTI_PACKED_RECV), part->peer,
                          part->tag, &part->envelope, &part->pending);
    type |= data_flag(data, TUTTI_PACKED_SEND);
    if (part->kind == PART_SEND)
        return tutti_send_with_receipt(tutti, data_buffer(data), data->bytes, type, part->peer, part->tag,
                                       &part->pending, &part->receipt);
    return tutti_send_synchronous(tutti, data_buffer(data), data->bytes, type, part->peer, part->tag, &part->pending);
}

SHORT_PATH void request_set_started(struct request *request, tutti_status status)
{
    static _Atomic uint64_t starts; /* racing threads may get the same number, but their starts have no order anyway */
    request->number = atomic_load_explicit(&starts, memory_order_relaxed) + 1;
    atomic_store_explicit(&starts, request->number, memory_order_relaxed);
    request->state = REQUEST_ACTIVE;
    request->error = request->parts_done = 0;
    request->is_cancelled = false;
    if (unlikely(status != TUTTI_OK))
        record_error(request, fail_engine(status));
}

int request_start(struct request *request)
{
    call_hook(request, MPII_REQUEST_STARTS);
    if (request->class->start)
        TRY(request->class->start(request));
    request_set_started(request, TUTTI_OK);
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
    if (!process.serial && part->kind != PART_OTHER && request->object.handle)
        return advance_cancellable(part, wait);
    tutti_status status = wait ? tutti_wait(part->pending) : tutti_test(part->pending);
    if (status == TUTTI_ERR_UNACKNOWLEDGED && request->is_blocking)
        status = withdraw_receive(request, part->pending);
    if (!is_kept(status))
        part->pending = NULL;
    return status;
}

static void record_result(struct request *request, tutti_status status)
{
    if (status == TUTTI_ERR_CANCELLED) {
        request->is_cancelled = true;
        request->is_simple = false;
    } else if (status != TUTTI_OK) {
        record_error(request, fail_engine(status));
    }
}

static NOINLINE bool advance_in_steps(struct request *request, bool wait)
{
    tutti_request **pending = &request->parts->pending;
    do
        request->class->find_pending(request, wait);
    while (*pending && tutti_wait_any(pending, 1, wait ? INFINITY : 0) == TUTTI_OK);
    return !*pending;
}

bool request_advance(struct request *request, bool wait)
{
    if (request->state != REQUEST_ACTIVE)
        return true;
    if (unlikely(request->class->find_pending) && !advance_in_steps(request, wait))
        return false;
    /* The wait is short, and tutti_test() would report pending while another thread steps the tasks. */
    wait |= request->is_marked_done;
    for (; request->parts_done < request->part_count; request->parts_done++) {
        struct part *part = &request->parts[request->parts_done];
        tutti_status status = part_advance(request, part, wait);
        request->is_interrupted = status == TUTTI_ERR_UNACKNOWLEDGED;
        if (is_kept(status))
            return false;
        record_result(request, status);
    }
    if (request->class->finish && !request->error)
        record_error(request, request->class->finish(request));
    request->state = REQUEST_COMPLETE;
    call_hook(request, MPII_REQUEST_COMPLETE);
    return true;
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

int request_return_result(struct request **handle, MPI_Status *status, bool keep)
{
    struct request *request = *handle;
    if (!request_is_active(request)) {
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
    request->caller = tutti_current_caller;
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
    return request_return_result(&request, status, false);
}

/* ---- Simple requests ----
 *
 * A program that keeps many short messages in flight spends its time on their requests. If it has one thread in MPI,
 * they are reused with their handles, and hold their communicator with no atomic operation: no thread of the face's
 * own holds one. */

enum { MOST_SPARES = 1 << 16 };

static struct {
    struct request *first;
    size_t count;
} spares;

static ALWAYS_INLINE int references_of(const struct comm *comm)
{
    return atomic_load_explicit(&comm->object.references, memory_order_relaxed);
}

SHORT_PATH struct request *request_reuse(struct comm *comm)
{
    struct request *request = process.serial ? spares.first : NULL;
    if (unlikely(!request))
        return NULL;
    spares.first = request->next;
    spares.count--;
    request->object.kind = KIND_REQUEST;
    request->owner = request->comm = comm;
    if (!comm->object.predefined)
        atomic_store_explicit(&comm->object.references, references_of(comm) + 1, memory_order_relaxed);
    return request;
}

static ALWAYS_INLINE void recycle(struct request *request)
{
    struct comm *comm = request->comm;
    if (unlikely(request->parts->data.type || spares.count == MOST_SPARES ||
                 (!comm->object.predefined && references_of(comm) == 1))) {
        object_release(request);
        return;
    }
    if (!comm->object.predefined)
        atomic_store_explicit(&comm->object.references, references_of(comm) - 1, memory_order_relaxed);
    object_recycle(&request->object);
    request->next = spares.first;
    spares.first = request;
    spares.count++;
}

void requests_free_spares(void)
{
    for (struct request *request; (request = spares.first); spares.count--) {
        spares.first = request->next;
        request->comm = NULL;
        object_release(request);
    }
}

SHORT_PATH bool request_wait_simple(struct request **handle, MPI_Status *status)
{
    struct request *request = *handle;
    if (request == &complete_send) {
        status_set(status, MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
        *handle = NULL;
        return true;
    }
    if (!request->is_simple || !process.serial || request->state == REQUEST_INACTIVE)
        return false;
    struct part *part = request->parts;
    tutti_status result = part->pending ? tutti_wait(part->pending) : TUTTI_OK;
    part->pending = NULL;
    if (unlikely(result != TUTTI_OK)) {
        record_result(request, result);
        return false;
    }
    if (status && part->kind == PART_RECV)
        status_set(status, part->envelope.source - request->comm->first_peer, part->envelope.tag, part->envelope.bytes);
    else
        status_set(status, MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
    if (request->is_persistent) {
        request->state = REQUEST_INACTIVE;
    } else {
        recycle(request);
        *handle = NULL;
    }
    return true;
}

/* ---- One request ---- */

static NOINLINE int start_in_general(struct request *request)
{
    int error = !request->is_persistent      ? fail(MPI_ERR_REQUEST, "request is not a persistent one")
                : request_is_active(request) ? fail(MPI_ERR_REQUEST, "request is active already")
                                             : defer_fault(request, request_start(request));
    if (error)
        error_set_owner(request->owner);
    return error;
}

SHORT_PATH int mpi_start(struct request **handle)
{
    struct request *request = *handle;
    int error = MPI_SUCCESS;
    tutti_caller outer = caller_enter(request->caller);
    if (!request->is_simple || !request->is_persistent || request_is_active(request))
        error = start_in_general(request);
    else
        request_set_started(request, part_start(request->tutti, request->parts));
    caller_leave(outer);
    return error;
}

static ALWAYS_INLINE int complete(struct request **request, int *flag, MPI_Status *status, bool keep)
{
    if (*request && flag && !request_advance(*request, false)) {
        *flag = false;
        return (*request)->is_interrupted ? request_return_result(request, status, keep) : MPI_SUCCESS;
    }
    if (flag)
        *flag = true;
    if (*request && !keep && request_wait_simple(request, status))
        return MPI_SUCCESS;
    if (*request)
        request_advance(*request, true);
    return request_return_result(request, status, keep);
}

int mpi_complete_one(struct request **request, int *flag, MPI_Status *status)
{
    return complete(request, flag, status, false);
}

int mpi_request_get_status(struct request *request, int *flag, MPI_Status *status)
{
    return complete(&request, flag, status, true);
}

/* A binding sets the hook on a new request. Only complete_send can be complete by then, since request_advance()
 * completes all others. */
int mpi_request_set_hook(struct request *request, MPII_Request_hook_function *hook, void *state, int delivers)
{
    if (request == &complete_send) {
        hook(MPII_REQUEST_COMPLETE, state);
        hook(MPII_REQUEST_DESTROYED, state);
        return MPI_SUCCESS;
    }
    assert(request->state != REQUEST_COMPLETE && !request->hook);
    request->is_simple = false;
    request->hook = hook;
    request->hook_state = state;
    request->hook_copies_back = delivers;
    return MPI_SUCCESS;
}
