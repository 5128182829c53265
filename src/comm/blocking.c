/* The fast path of a blocking collective, which needs neither a request nor the queue. */
#include "coll/coll.h"
#include "comm/request.h"

#include <math.h>

enum { POLLS_ALONE = 64 }; /* of the call's own flags, before it drives everything else too */

/* Waits for diagnosis to fail the communicator. */
static __attribute__((cold)) tutti_status await_cause(tutti_comm *comm, const struct call *call)
{
    struct waiter waiter = {comm->engine};
    while (!queue_stop_call(comm, call))
        engine_pause(&waiter, engine_progress(comm->engine), INFINITY);
    waiter_reset(&waiter);
    return collective_error(comm);
}

/* Drives the other operations while a blocking collective waits. A thread that is about to sleep always does, however
 * few its polls: the service thread leaves all progress to a sleeping caller. */
static enum progress progress_others(const tutti_comm *comm, unsigned polls, const struct waiter *waiter)
{
    struct engine *engine = comm->engine;
    /* A serving task is stepped at once, since the late rank may be waiting for its answer. */
    if (!comm->team.runs_plan)
        return polls < POLLS_ALONE && !waiter->armed_state && !load_relaxed(&engine->serving_count)
                   ? PROGRESS_NONE
                   : engine_progress(engine);
    engine_note_caller(engine); /* the call's own steps poll the links */
    return load_relaxed(&engine->queued_count) || load_relaxed(&engine->task_count) ? engine_progress(engine)
                                                                                    : PROGRESS_NONE;
}

static __attribute__((noinline)) enum step run_to_end(tutti_comm *comm, const struct call *call, enum step step)
{
    struct waiter waiter = {comm->engine};
    struct watchdog watchdog = {0};
    for (unsigned polls = 0; step < STEP_DONE;
         step = collectives_have_failed(comm) ? STEP_FAILED : coll_step(&comm->team)) {
        polls = step == STEP_MOVED ? 0 : polls + 1;
        enum progress progress = progress_others(comm, polls, &waiter);
        if (step == STEP_MOVED)
            progress = PROGRESS_MADE;
        else if (watchdog_is_due(comm->engine, &watchdog) && watchdog_check(&watchdog, comm, call->kind, NULL))
            continue;
        engine_note_blocked(&waiter);
        engine_pause(&waiter, progress, INFINITY);
    }
    engine_note_unblocked(comm->engine);
    waiter_reset(&waiter);
    return step;
}

SHORT_PATH tutti_status collective_run_directly(tutti_comm *comm, const struct call *call, tutti_caller caller)
{
    /* Before any atomic operation, the compiler still knows most of `call`. */
    uint64_t signature = call_signature(call, comm->team.size), packed = record_pack_call(call);
    if (unlikely(!queue_try_acquire(comm)))
        return TUTTI_PENDING;
    tutti_status status = TUTTI_PENDING;
    if (likely(!load_relaxed(&comm->has_queue) && load_relaxed(&comm->is_open))) {
        status = TUTTI_OK;
        recorder_begin(&comm->diag.recorder, call, packed, comm->team.size, caller);
        enum step step = coll_start(&comm->team, call, signature);
        if (step != STEP_DONE && unlikely(run_to_end(comm, call, step) == STEP_FAILED))
            status = await_cause(comm, call);
        else
            recorder_end(&comm->diag.recorder);
    }
    queue_release(comm);
    return status;
}
