/* Turns the requests of attached communicators into works, and enqueues a call's or a group's works as one batch. */
#include "comm/device/attached.h"

#include "coll/coll.h"

#include <math.h>

static THREAD_LOCAL struct work *group_works; /* the newest first */

static struct proxy *proxy_of(const struct work *work)
{
    return container_of(work->context, struct proxy, context);
}

static tutti_comm *comm_of(const struct work *work)
{
    return proxy_of(work)->comm;
}

/* ---- Enqueuing ---- */

/* Starts the host's side. A forwarded work only wakes the proxy thread, which waits for the device to reach it. Any
 * other collective queues its barrier at once, which compares the ranks' calls and has the watchdog. */
static void post_host_ops(struct work *works)
{
    struct engine *engine = works->context->team->engine;
    engine_lock(engine);
    each_work(work, works) {
        struct proxy *proxy = proxy_of(work);
        if (work->forwards && work->capture)
            proxy->has_graphs = true;
        else if (work->forwards || !work_is_message(work))
            proxy_hold(proxy, work);
        if (work->forwards)
            proxy_expect(proxy);
        else if (work_is_message(work))
            recorder_message(&proxy->comm->diag.recorder, work->call.kind, work->call.root, 0,
                             call_largest_block(&work->call, 1), work->caller);
        else
            proxy_queue(proxy, work);
    }
    queues_drive(engine, true);
    if (engine->queued_count)
        engine_expect_work(engine);
    engine_unlock(engine);
}

static void fail_all(struct work *works, tutti_status status)
{
    if (status == TUTTI_OK)
        return;
    const char *cause = TEXT("%s", tutti_last_error());
    each_work(work, works)
        device_fail(comm_of(work), fail(status, "%s", cause), call_kind_name(work->call.kind));
}

static tutti_status first_failure(struct work *works)
{
    each_work(work, works)
        if (comm_has_failed(comm_of(work)))
            return comm_report(comm_of(work));
    return TUTTI_OK;
}

/* The first work that is still to be launched, after withdrawing those whose communicators have failed. */
static struct work *first_unlaunched(struct work *works)
{
    struct work *first = NULL;
    each_work(work, works) {
        if (load_acquire(&work->is_launched)) /* pairs with the launching thread's store */
            continue;
        if (comm_has_failed(comm_of(work)))
            sharing_withdraw(work);
        else if (!first)
            first = work;
    }
    return first;
}

/* Waits for the threads of other ranks that share a GPU with these works. */
static void await_launches(struct work *works)
{
    static const double poll_seconds = 0.01;
    struct work *work = first_unlaunched(works);
    if (!work)
        return;
    struct waiter waiter = {work->context->team->engine};
    struct watched_wait watched = {0};
    tutti_comm *watched_comm = comm_of(work);
    for (double next_poll = clock_now() + poll_seconds; (work = first_unlaunched(works));) {
        int rank;
        const struct work *waiting = NULL;
        if (clock_now() >= next_poll) {
            waiting = sharing_poll(work, &rank);
            next_poll = clock_now() + poll_seconds;
        }
        if (waiting && comm_of(waiting) != watched_comm) {
            watch_end(watched_comm, &watched);
            watched_comm = comm_of(waiting);
        }
        if (waiting)
            watch_wait(watched_comm, &watched, waiting->call.kind, rank, waiting->call.recv.bytes);
        engine_pause(&waiter, engine_progress(waiter.engine), next_poll);
    }
    watch_end(watched_comm, &watched);
    waiter_reset(&waiter);
}

/* cudaFree() and its like may wait for a peer GPU's kernel, and so keep a thread from the call that this kernel waits
 * for. So where all ranks are threads of one process, none launches a collective before all have called it. A group
 * with more than one communicator's collectives cannot wait, since the others may need those first. */
static bool waits_for_threads(struct work *works)
{
    const struct device_context *context = works->context;
    if (context->forwards || context->ipc->in_process != ranks_below(context->team->size) ||
        context->same_device == context->ipc->in_process)
        return false;
    each_work(work, works)
        if (work_is_message(work) || work->capture || work->context->comm_id != context->comm_id)
            return false;
    return true;
}

static bool barrier_has_ended(void *work)
{
    return !((struct work *)work)->awaits_host_op || comm_has_failed(comm_of(work));
}

/* Kernels go first, since a stream's copies may fill its queue, and then wait for the peers. */
static void enqueue_all(struct work *works)
{
    struct engine *engine = works->context->team->engine;
    bool are_stale = false;
    each_work(work, works)
        are_stale |= imports_are_stale(work->context);
    if (are_stale)
        contexts_reclaim(engine);
    each_work(work, works)
        if (work->forwards && work->capture)
            work_share_with_graph(work);
    fail_all(works, device_leave());
    works->awaits_host_op = waits_for_threads(works);
    post_host_ops(works);
    if (works->awaits_host_op)
        engine_wait(engine, POLL_ALL, barrier_has_ended, works, INFINITY);
    if (first_failure(works) != TUTTI_OK)
        return;
    contexts_count_batch(engine, 1);
    sharing_submit(works);
    streams_enqueue(works);
    fail_all(works, device_leave());
    await_launches(works);
    sharing_finish(works);
    contexts_count_batch(engine, -1);
}

static void release_all(struct work *works)
{
    for (struct work *work = works, *next; work; work = next) {
        tutti_comm *comm = comm_of(work);
        next = work->next;
        work_release(work);
        comm_release(comm);
    }
}

static tutti_status enqueue(struct work *works)
{
    each_work(work, works)
        proxy_enter(proxy_of(work)); /* if it is detached, first_failure() finds an error */
    tutti_status status = first_failure(works);
    if (status == TUTTI_OK) {
        enqueue_all(works);
        status = first_failure(works);
    }
    each_work(work, works)
        proxy_leave(proxy_of(work));
    release_all(works);
    return status;
}

static tutti_status devices_end_group(tutti_status status)
{
    struct work *works = NULL;
    for (struct work *work; (work = group_works); works = work) {
        group_works = work->next;
        work->next = works;
    }
    if (status == TUTTI_OK)
        return enqueue(works);
    release_all(works);
    return status;
}

/* There is no cost model for devices, so this uses the host's. */
static double devices_predict_group(void)
{
    double longest = 0;
    each_work(first, group_works) {
        double collectives = 0, messages[2] = {0};
        each_work(work, first) {
            const struct call *call = &work->call;
            struct team *team = work->context->team;
            if (work->context == first->context && work_is_message(work))
                messages[call->kind == CALL_RECV] +=
                    coll_predict_message(team, call->root, call_largest_block(call, 1));
            else if (work->context == first->context)
                collectives += coll_predict(team, call);
        }
        longest = fmax(longest, collectives + fmax(messages[0], messages[1]));
    }
    return longest;
}

tutti_status tutti_group_end(tutti_request **request)
{
    return group_end(request, group_works ? devices_end_group : NULL);
}

tutti_status tutti_group_discard(double *seconds)
{
    double longest = 0;
    if (group_depth == 1) {
        longest = seconds ? devices_predict_group() : 0;
        devices_end_group(TUTTI_ERR_CANCELLED);
        longest = fmax(longest, group_discard(seconds));
    }
    if (seconds)
        *seconds = longest;
    return tutti_group_end(NULL);
}

/* ---- Checking and submitting ---- */

/* A rank that is attached to the host must cut a message into the same pieces as a device, but needs no slots. */
static tutti_status submit_pieces(const tutti_request *message, tutti_request **handle)
{
    struct span whole = {message->transfer.buffer, message->transfer.bytes};
    size_t most = forward_message_piece(&message->comm->proxy->context);
    tutti_status status = tutti_group_start();
    if (status != TUTTI_OK)
        return status;
    for (size_t piece = 0; piece < count_pieces(whole.bytes, most); piece++)
        piece_submit(message->comm, message->kind, message->transfer.rank, span_piece(whole, piece, most), whole.bytes,
                     message->caller, NULL);
    return tutti_group_end(handle);
}

static tutti_status check_request(const tutti_request *request, tutti_request **handle)
{
    const struct transfer *transfer = &request->transfer;
    bool is_pt2pt = is_message(request->kind);
    const char *unsupported = NULL;
    if (handle && group_depth)
        return fail(TUTTI_ERR_ARGUMENT, "request must be NULL inside a group");
    if (is_pt2pt ? transfer->packer != NULL : request->call.is_packed)
        unsupported = "packers";
    else if (!is_pt2pt && request->call.reducer.op == OP_USER)
        unsupported = "the user's own operators";
    else if (!is_pt2pt && request->call.needs_plan)
        unsupported = "sparse or inter collectives";
    else if (is_pt2pt && (transfer->rank < 0 || transfer->tag != 0))
        unsupported = "wildcards, or tags other than 0";
    else if (is_pt2pt && transfer->is_synchronous)
        unsupported = "synchronous sends";
    else if (is_pt2pt && transfer->bytes >= (uint64_t)1 << 40)
        unsupported = "messages of a terabyte";
    return unsupported ? fail(TUTTI_ERR_ARGUMENT, "a communicator with devices cannot use %s", unsupported) : TUTTI_OK;
}

static tutti_status check_host_buffer(const void *buffer, const char *name)
{
    tutti_device device = tutti_device_of(buffer);
    if (device.vendor == TUTTI_HOST)
        return TUTTI_OK;
    return fail(TUTTI_ERR_ARGUMENT, "%s (%p) is on %s:%d, but this rank is attached to the host", name, buffer,
                tutti_vendor_name(device.vendor), device.index);
}

static tutti_status check_work(struct work *work)
{
    if (work->context->device.vendor == TUTTI_HOST) {
        forward_plan(work);
        return check_host_buffer(work->call.send.base, "send") || check_host_buffer(work->call.recv.base, "recv")
                   ? TUTTI_ERR_ARGUMENT
                   : TUTTI_OK;
    }
    tutti_status status = proxy_enter(proxy_of(work)) ? work_check(work) : comm_error(comm_of(work));
    if (status == TUTTI_OK)
        forward_plan(work);
    proxy_leave(proxy_of(work));
    const struct work *other = group_works;
    while (other && other->context != work->context)
        other = other->next;
    if (status == TUTTI_OK && other && other->capture != work->capture)
        return fail(TUTTI_ERR_USAGE, "in a group, all of a rank's streams must be in the same capture, or in none");
    return status;
}

static struct call call_of(const tutti_request *request)
{
    if (request->kind == REQUEST_COLLECTIVE)
        return request->call;
    struct call call = {request->kind == REQUEST_SEND ? CALL_SEND : CALL_RECV, .type = TUTTI_UINT8,
                        .root = request->transfer.rank, .reducer = NO_REDUCER};
    *(request->kind == REQUEST_SEND ? &call.send : &call.recv) =
        (struct blocks){request->transfer.buffer, request->transfer.bytes};
    return call;
}

static tutti_status submit_to_device(struct work *work)
{
    comm_hold(comm_of(work));
    if (!group_depth)
        return enqueue(work);
    work->next = group_works;
    group_works = work;
    return TUTTI_OK;
}

tutti_status devices_submit(tutti_request *request, tutti_request **handle)
{
    struct device_context *context = &request->comm->proxy->context;
    struct call call = call_of(request);
    struct work *work = work_create(context, &call);
    if (!work) {
        request_end(request, TUTTI_ERR_MEMORY);
        return refuse(fail(TUTTI_ERR_MEMORY, "no memory for a request"));
    }
    work->caller = request->caller;
    tutti_status status = check_request(request, handle);
    if (status == TUTTI_OK)
        status = check_work(work);
    if (status == TUTTI_OK && request->kind == REQUEST_RECV && request->envelope)
        *request->envelope = (tutti_envelope){call.root, 0, call.recv.bytes};

    if (status != TUTTI_OK) {
        work_release(work);
        refuse(status);
    } else if (context->device.vendor != TUTTI_HOST) {
        status = submit_to_device(work);
    } else if (request->kind == REQUEST_COLLECTIVE) {
        request->work = work;
        return request_submit(request, handle);
    } else {
        work_release(work);
        status = submit_pieces(request, handle);
    }
    request_end(request, status);
    return status;
}
