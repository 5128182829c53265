/* A communicator's collectives run one at a time and in order, each step by whichever thread holds the claim. */
#include "base/pool.h"
#include "coll/coll.h"
#include "comm/create.h"
#include "comm/devices.h"

#include <math.h>

enum { POLLS_ALONE = 64 }; /* of a blocking call at its own flags, before it attends to everything else too */

static struct list queued; /* communicators */
static atomic_int queued_count;

static bool claim(tutti_comm *comm)
{
    return !atomic_exchange_explicit(&comm->is_claimed, true, memory_order_acquire);
}

/* The communicator may be destroyed from here on. */
static void unclaim(tutti_comm *comm)
{
    store_release(&comm->is_claimed, false); /* pairs with claim() */
}

/* Ends the claimant's call, whose step has failed or whose communicator has, unless the cause is still being sought. */
static __attribute__((cold)) bool give_up(tutti_comm *comm, const struct call *call)
{
    engine_lock(); /* also waits out a comm_fail() that is still taking the transfers off the links */
    if (!comm_has_failed(comm))
        comm_fail_call(comm, call);
    bool has_failed = comm_has_failed(comm);
    engine_unlock();
    if (has_failed)
        coll_stop(&comm->team);
    return has_failed;
}

static __attribute__((cold)) tutti_status await_cause(tutti_comm *comm, const struct call *call)
{
    struct waiter waiter = {0};
    while (!give_up(comm, call))
        engine_pause(&waiter, engine_progress(), INFINITY);
    waiter_reset(&waiter);
    return comm_error(comm);
}

/* On a busy core, the time to sleep can come after a few looks. The service thread leaves all work to a sleeper. */
static enum progress attend_to_others(const tutti_comm *comm, unsigned polls, const struct waiter *waiter)
{
    if (comm->team.host_count == 1) /* a rank that is late may be waiting for a task's answer */
        return polls < POLLS_ALONE && !waiter->ticket && !load_relaxed(&serving_count) ? PROGRESS_NONE
                                                                                       : engine_progress();
    engine_note_caller(); /* its own steps poll the links */
    return load_relaxed(&queued_count) || load_relaxed(&task_count) ? engine_progress() : PROGRESS_NONE;
}

static __attribute__((noinline)) enum step run_to_end(tutti_comm *comm, const struct call *call, enum step step)
{
    struct waiter waiter = {0};
    struct watchdog watchdog = {0};
    for (unsigned polls = 0; step < STEP_DONE; step = comm_has_failed(comm) ? STEP_FAILED : coll_step(&comm->team)) {
        polls = step == STEP_MOVED ? 0 : polls + 1;
        enum progress progress = attend_to_others(comm, polls, &waiter);
        if (step == STEP_MOVED)
            progress = PROGRESS_MADE;
        else if (watchdog_is_due(&watchdog) && watchdog_check(&watchdog, comm, call->kind, NULL))
            continue;
        engine_pause(&waiter, progress, INFINITY);
    }
    waiter_reset(&waiter);
    return step;
}

SHORT_PATH tutti_status queue_bypass(tutti_comm *comm, const struct call *call)
{
    if (unlikely(!claim(comm)))
        return TUTTI_PENDING;
    tutti_status status = TUTTI_PENDING;
    if (likely(!load_relaxed(&comm->has_queue) && load_relaxed(&comm->is_open))) {
        status = TUTTI_OK;
        recorder_begin(&comm->recorder, call, comm->team.size);
        enum step step = coll_start(&comm->team, call);
        if (step != STEP_DONE && unlikely(run_to_end(comm, call, step) == STEP_FAILED))
            status = await_cause(comm, call);
        else
            recorder_end(&comm->recorder);
    }
    unclaim(comm);
    return status;
}

void queue_append(tutti_comm *comm, tutti_request *request)
{
    request->is_started = false;
    store_relaxed(&request->status, TUTTI_PENDING);
    if (list_is_empty(&comm->queue)) {
        list_append(&queued, &comm->in_queued);
        store_relaxed(&queued_count, load_relaxed(&queued_count) + 1);
        store_relaxed(&comm->has_queue, true);
    }
    list_append(&comm->queue, &request->in_queue);
    wakeup_signal(own_wakeup); /* a sleeper has to learn which rank it waits for */
}

static void complete(tutti_comm *comm, tutti_request *request, tutti_status status)
{
    list_remove(&request->in_queue);
    if (list_is_empty(&comm->queue)) {
        list_remove(&comm->in_queued);
        store_relaxed(&queued_count, load_relaxed(&queued_count) - 1);
        store_relaxed(&comm->has_queue, comm->proxy != NULL);
    }
    if (request->is_exchange) {
        exchange_end(request, status);
        return;
    }
    if (request->is_proxied) {
        proxy_end_errand(request);
        return;
    }
    store_release(&request->status, status); /* pairs with the owner's load, after which the request may be gone */
    wakeup_signal(own_wakeup);
}

static enum step begin(tutti_comm *comm, tutti_request *request)
{
    request->is_started = true;
    if (request->is_exchange)
        recorder_begin_split(&comm->recorder, request->call.send.bytes);
    else
        recorder_begin(&comm->recorder, &request->call, comm->team.size);
    return request->work ? errand_start(request->work) : coll_start(&comm->team, &request->call);
}

static enum step advance(tutti_comm *comm, tutti_request *request)
{
    enum step step = STEP_FAILED;
    if (!comm_has_failed(comm) && comm->team.failure == TUTTI_OK)
        step = !request->is_started ? begin(comm, request)
               : request->work      ? errand_step(request->work)
                                    : coll_step(&comm->team);
    if (step == STEP_DONE)
        recorder_end(&comm->recorder);
    if (step == STEP_FAILED && request->is_started && !give_up(comm, &request->call))
        return STEP_IDLE;
    if (step == STEP_IDLE && watchdog_is_due(&request->watchdog) &&
        watchdog_check(&request->watchdog, comm, request->call.kind, NULL))
        return STEP_MOVED;
    return step;
}

enum progress queue_drive(tutti_comm *comm, bool in_service)
{
    if (!claim(comm))
        return PROGRESS_CONTENDED;
    enum progress progress = PROGRESS_NONE;
    for (enum step step = STEP_DONE; step >= STEP_DONE && !list_is_empty(&comm->queue);) {
        tutti_request *request = container_of(comm->queue.next, tutti_request, in_queue);
        if (in_service && request->call.reducer.op == OP_USER && !comm_has_failed(comm))
            break;
        engine_unlock();
        step = advance(comm, request);
        engine_lock();
        if (step != STEP_IDLE)
            progress = PROGRESS_MADE;
        if (step >= STEP_DONE)
            complete(comm, request, step == STEP_DONE ? TUTTI_OK : load_relaxed(&comm->status));
    }
    unclaim(comm);
    return progress;
}

enum progress queues_drive(bool in_service)
{
    /* The list changes while the lock is let go, so each turn takes its first and puts it last. Two threads that do so
     * at once may each miss some, and do not count on having seen all. */
    static int drivers;
    static unsigned visits;
    int turns = load_relaxed(&queued_count);
    if (!turns)
        return PROGRESS_NONE;
    unsigned visit = ++visits;
    enum progress progress = drivers++ ? PROGRESS_CONTENDED : PROGRESS_NONE;
    for (; turns > 0 && !list_is_empty(&queued); turns--) {
        tutti_comm *comm = container_of(queued.next, tutti_comm, in_queued);
        list_remove(&comm->in_queued);
        list_append(&queued, &comm->in_queued);
        enum progress driven = queue_drive(comm, in_service);
        progress = driven > progress ? driven : progress;
    }
    drivers--;
    return progress == PROGRESS_NONE && visit != visits ? PROGRESS_CONTENDED : progress;
}

void queue_drain(tutti_comm *comm)
{
    struct waiter waiter = {0};
    for (bool drained = false; !drained;) {
        engine_lock();
        drained = queue_drive(comm, false) != PROGRESS_CONTENDED;
        engine_unlock();
        if (!drained)
            engine_pause(&waiter, PROGRESS_CONTENDED, INFINITY);
    }
    waiter_reset(&waiter);
}

bool queues_are_empty(void)
{
    return list_is_empty(&queued);
}

void queues_open(void)
{
    list_init(&queued);
    queued_count = 0;
}
