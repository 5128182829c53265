/* A communicator's collectives run one at a time and in order, each step by whichever thread has acquired the queue. */
#include "coll/coll.h"
#include "comm/request.h"
#include "device/device.h"

bool queue_stop_call(tutti_comm *comm, const struct call *call)
{
    engine_lock(comm->engine); /* a comm_fail() on another thread may still be ending the call's transfers */
    if (!collectives_have_failed(comm))
        watchdog_fail_call(comm, call);
    bool has_failed = collectives_have_failed(comm);
    if (has_failed)
        mailbox_fail_collectives(&comm->team.mailbox, TUTTI_ERR_LOST);
    bool may_stop = has_failed && !comm->team.mailbox.draining;
    engine_unlock(comm->engine);
    if (may_stop)
        coll_stop(&comm->team);
    return may_stop;
}

static void complete(tutti_comm *comm, tutti_request *request, tutti_status status)
{
    list_remove(&request->in_queue);
    if (list_is_empty(&comm->queue)) {
        list_remove(&comm->in_queued);
        store_relaxed(&comm->engine->queued_count, load_relaxed(&comm->engine->queued_count) - 1);
        store_relaxed(&comm->has_queue, comm->proxy || load_relaxed(&comm->collectives_have_failed));
    }
    if (request->on_complete) {
        request->on_complete(request, status);
        return;
    }
    store_release(&request->status, status); /* pairs with the owner's load, after which the request may be gone */
    engine_wake_locked(comm->engine);
}

static enum step begin(tutti_comm *comm, tutti_request *request)
{
    request->is_started = true;
    if (request->on_complete && !request->work) /* the allgather of a creation */
        recorder_begin_split(&comm->diag.recorder, request->call.send.bytes, request->caller);
    else
        recorder_begin(&comm->diag.recorder, &request->call, record_pack_call(&request->call), comm->team.size,
                       request->caller);
    if (request->work)
        return host_op_start(request->work);
    return coll_start(&comm->team, &request->call, call_signature(&request->call, comm->team.size));
}

static enum step advance(tutti_comm *comm, tutti_request *request)
{
    if (load_acquire(&comm->status) == TUTTI_PENDING) /* see can_queue_early() */
        return STEP_IDLE;
    enum step step = STEP_FAILED;
    if (!collectives_have_failed(comm) && comm->team.failure == TUTTI_OK)
        step = !request->is_started ? begin(comm, request)
               : request->work      ? host_op_step(request->work)
                                    : coll_step(&comm->team);
    if (step == STEP_DONE)
        recorder_end(&comm->diag.recorder);
    if (step == STEP_FAILED && request->is_started && !queue_stop_call(comm, &request->call))
        return STEP_IDLE;
    if (step == STEP_IDLE && watchdog_is_due(comm->engine, &request->watchdog) &&
        watchdog_check(&request->watchdog, comm, request->call.kind, NULL))
        return STEP_MOVED;
    return step;
}

enum progress queue_drive(tutti_comm *comm, bool in_library_thread)
{
    if (!queue_try_acquire(comm))
        return PROGRESS_CONTENDED;
    enum progress progress = PROGRESS_NONE;
    for (enum step step = STEP_DONE; step >= STEP_DONE && !list_is_empty(&comm->queue);) {
        tutti_request *request = container_of(comm->queue.next, tutti_request, in_queue);
        if (in_library_thread && request->call.reducer.op == OP_USER && !collectives_have_failed(comm))
            break;
        engine_unlock(comm->engine);
        step = advance(comm, request);
        engine_lock(comm->engine);
        if (step != STEP_IDLE)
            progress = PROGRESS_MADE;
        if (step >= STEP_DONE)
            complete(comm, request,
                     step == STEP_DONE       ? TUTTI_OK
                     : comm_has_failed(comm) ? comm->status
                                             : TUTTI_ERR_LOST);
    }
    queue_release(comm);
    return progress;
}

enum progress queues_drive(struct engine *engine, bool in_library_thread)
{
    /* The list changes while the lock is let go, so each turn moves its first entry to the end and drives that. Two
     * threads that do so at once may each miss some, so neither reports PROGRESS_NONE. */
    int turns = load_relaxed(&engine->queued_count);
    if (!turns)
        return PROGRESS_NONE;
    unsigned round = ++engine->queue_rounds;
    enum progress progress = engine->queue_drivers++ ? PROGRESS_CONTENDED : PROGRESS_NONE;
    for (; turns > 0 && !list_is_empty(&engine->queued); turns--) {
        tutti_comm *comm = container_of(engine->queued.next, tutti_comm, in_queued);
        list_move(&engine->queued, &comm->in_queued);
        enum progress driven = queue_drive(comm, in_library_thread);
        progress = driven > progress ? driven : progress;
    }
    engine->queue_drivers--;
    return progress == PROGRESS_NONE && round != engine->queue_rounds ? PROGRESS_CONTENDED : progress;
}
