/* Starting requests, alone or in groups, and waiting for them. */
#include "coll/coll.h"
#include "comm/create.h"
#include "comm/device/attached.h"

#include <math.h>
#include <stdlib.h>

enum { REQUESTS_PER_IDLE_POLL = 64 };

THREAD_LOCAL int group_depth;
static THREAD_LOCAL tutti_request *open_group;

static tutti_request *first_member(const tutti_request *group)
{
    return list_is_empty(&group->members) ? NULL : container_of(group->members.next, tutti_request, in_group);
}

/* A group's operations are all on one engine. NULL is allowed. */
static inline struct engine *engine_of(const tutti_request *request)
{
    if (request && request->kind == REQUEST_GROUP)
        request = first_member(request);
    return request && request->comm ? request->comm->engine : &process_engine;
}

static void note_result(tutti_request *group, tutti_status status)
{
    if (status != TUTTI_OK && group->first_error.status == TUTTI_OK)
        outcome_set(&group->first_error, status);
}

static tutti_status outcome_get(const struct outcome *outcome)
{
    tutti_status status = load_acquire(&outcome->status); /* pairs with outcome_set() */
    return is_error(status) ? fail(status, "%s", outcome->cause ? outcome->cause : tutti_status_text(status)) : status;
}

tutti_status refuse(tutti_status status)
{
    if (group_depth)
        note_result(open_group, status);
    return status;
}

static void request_free(tutti_request *request, tutti_status status)
{
    request_end(request, status);
    pool_free(request, sizeof *request);
}

static void end_creation(tutti_request *request, tutti_status status)
{
    tutti_comm *comm = request->comm;
    if (status != TUTTI_OK && !comm->is_inherited) { /* a creation that never started has not failed yet */
        engine_lock(comm->engine);
        comm_fail(comm, status, tutti_last_error());
        creations_review(comm->engine);
        engine_unlock(comm->engine);
    }
    if (request->is_hidden && !comm->is_inherited) {
        comm_close(comm, false);
        comm_release(comm);
    }
    if (request->parent)
        comm_release(request->parent);
}

static void end_agreement(tutti_request *request)
{
    if (!request->agreement || request->comm->is_inherited)
        return;
    *request->flags = agree_flags(request->agreement);
    engine_lock(request->comm->engine);
    agree_end(request->agreement);
    engine_unlock(request->comm->engine);
}

static __attribute__((cold)) void end_watchdog(tutti_request *request)
{
    tutti_comm *comm = request->comm;
    watchdog_end(&request->watchdog, comm, request->kind == REQUEST_PROBE ? 0 : request->number);
    if (!is_message(request->kind) || !request->watchdog.timeout || comm->is_inherited)
        return;
    engine_lock(comm->engine);
    alarm_destroy(request->alarm);
    engine_unlock(comm->engine);
}

void request_end(tutti_request *request, tutti_status status)
{
    if (request->kind == REQUEST_GROUP) {
        for (tutti_request *member; (member = first_member(request));) {
            list_remove(&member->in_group);
            request_free(member, status);
        }
        free(request->first_error.cause);
        return;
    }
    if (request->kind == REQUEST_TASK) {
        free(request->task.outcome.cause);
        engine_leave(&process_engine, false);
        return;
    }
    if (request->kind == REQUEST_COLLECTIVE && unlikely(request->work))
        work_release(request->work);
    if (request->kind == REQUEST_COLLECTIVE)
        pool_free(request->extra, request->extra_bytes);
    else if (unlikely(load_relaxed(&request->watchdog.needs_end)))
        end_watchdog(request);
    if (request->kind == REQUEST_CREATION)
        end_creation(request, status);
    else if (unlikely(request->kind == REQUEST_AGREEMENT))
        end_agreement(request);
    comm_release(request->comm);
}

/* ---- Starting ---- */

SHORT_PATH void message_start(tutti_request *request, bool is_batched)
{
    struct team *team = &request->comm->team;
    struct transfer *transfer = &request->transfer;
    request->number =
        recorder_message(&request->comm->diag.recorder, request->kind == REQUEST_SEND ? CALL_SEND : CALL_RECV,
                         transfer->rank, transfer->tag, transfer->bytes, request->caller);
    if (request->kind == REQUEST_SEND)
        (is_batched ? link_send_batched : link_send)(&team->mailbox, team_address(team, transfer->rank), transfer);
    else
        link_recv(&team->mailbox, transfer);
}

SHORT_PATH void messages_leave_running(struct engine *engine)
{
    link_finish_copies(engine);
    if (link_is_busy(engine) || engine->queued_count)
        engine_expect_work(engine);
}

/* A function that only waits, like MPI_Wait, names no function in tutti_current_caller, so that texts give the call
 * that has made the request. Returns the value to restore. */
static tutti_caller adopt_caller(const tutti_request *request)
{
    tutti_caller outer = tutti_current_caller;
    tutti_current_caller = caller_function(outer) ? outer : request->caller;
    return outer;
}

/* In a communicator that tolerates losses. */
static tutti_status explain_loss(const tutti_request *request, tutti_status status)
{
    tutti_comm *comm = request->comm;
    int rank = request->transfer.rank;
    engine_lock(comm->engine);
    for (int other = 0; request->transfer.rank == TUTTI_ANY_SOURCE && other < comm->team.size; other++)
        rank = comm->members[other].lost_as == comm->lost_count ? other : rank;
    tutti_caller outer = adopt_caller(request);
    fail(status, "%s: %s", OPERATION_TEXT(&comm->diag, request->kind == REQUEST_SEND ? CALL_SEND : CALL_RECV),
         LOSS_TEXT(&comm->diag, rank));
    tutti_current_caller = outer;
    engine_unlock(comm->engine);
    return status;
}

/* Whether a receive or a probe from any source must report a loss, since the lost rank may have been its sender. */
static __attribute__((cold)) bool is_interrupted(const tutti_request *request)
{
    tutti_comm *comm = request->comm;
    engine_lock(comm->engine);
    bool may_be = comm->tolerates_losses && request->transfer.rank == TUTTI_ANY_SOURCE;
    if (may_be)
        link_poll(comm->engine); /* a message that has arrived comes first */
    may_be &= request->transfer.rank == TUTTI_ANY_SOURCE && request->transfer.status == TUTTI_PENDING;
    engine_unlock(comm->engine);
    return may_be;
}

static ALWAYS_INLINE void write_envelope(const tutti_request *request)
{
    const struct transfer *transfer = &request->transfer;
    if (request->envelope)
        *request->envelope = (tutti_envelope){transfer->rank, transfer->tag, transfer->sent_bytes};
}

static __attribute__((cold, noinline)) tutti_status message_error(const tutti_request *request, tutti_status status)
{
    tutti_comm *comm = request->comm;
    const struct transfer *transfer = &request->transfer;
    if (status == TUTTI_ERR_CANCELLED)
        return fail(status, "the %s was cancelled", request->kind == REQUEST_SEND ? "send" : "receive");
    if (status == TUTTI_ERR_LOST && !comm_has_failed(comm))
        return explain_loss(request, status);
    engine_lock(comm->engine);
    if (status == TUTTI_ERR_TRUNCATED) {
        const char *sender = TEAM_RANK_TEXT(&comm->team, transfer->rank);
        engine_unlock(comm->engine);
        return fail(status, "%s sent %zu bytes with tag %d, but the receive has room for %zu", sender,
                    transfer->sent_bytes, transfer->tag, transfer->bytes);
    }
    if (status == TUTTI_ERR_MISMATCH && transfer->signature) /* only a piece of a message between devices has one */
        fail(status, "%s on \"%s\": %s differ in the size of a message, of which the second has %llu bytes",
             request->kind == REQUEST_SEND ? "send" : "recv", comm->name,
             RANK_PAIR_TEXT(&comm->team.global_ranks, transfer->rank, comm->team.rank),
             (unsigned long long)transfer->signature - 1);
    else
        fail(status, "a message on \"%s\": %s", comm->name, tutti_status_text(status));
    comm_fail_everywhere(comm, status, tutti_last_error());
    engine_unlock(comm->engine);
    return comm_error(comm);
}

static tutti_status message_result(tutti_request *request, tutti_status status)
{
    if (status == TUTTI_OK || status == TUTTI_ERR_TRUNCATED)
        write_envelope(request);
    return likely(status == TUTTI_OK) ? status : message_error(request, status);
}

/* A rank that missed one agreement would take part in all later ones in the wrong place. */
static __attribute__((cold)) void start_agreement(tutti_request *request)
{
    tutti_comm *comm = request->comm;
    struct agree_call call = {AGREE_FLAGS,
                              caller_name(request->caller, "agreement"),
                              comm,
                              .count = comm->team.size,
                              .flags = *request->flags,
                              .caller = request->caller};
    if (!comm->is_closed && !(request->agreement = agree_start(&call)))
        fault_withdraw(comm, fail(TUTTI_ERR_MEMORY, "no memory for an agreement"));
}

/* Needs the engine's lock. */
static void start_one(tutti_request *request)
{
    if (request->kind == REQUEST_COLLECTIVE)
        comm_enqueue(request->comm, request);
    else if (is_message(request->kind))
        message_start(request, false);
    else if (request->kind == REQUEST_CREATION)
        creation_start(request->comm);
    else if (request->kind == REQUEST_AGREEMENT)
        start_agreement(request);
    else if (request->kind == REQUEST_FINALIZE)
        store_relaxed(&request->comm->is_open, false);
}

static void start(tutti_request *request, bool is_awaited)
{
    struct engine *engine = engine_of(request);
    engine_lock(engine);
    if (request->kind != REQUEST_GROUP)
        start_one(request);
    else
        list_for_each(tutti_request, member, &request->members, in_group)
            start_one(member);

    /* Takes the first steps now, so that peers get this rank's data before its next call. */
    if (!is_awaited) {
        if (request->kind == REQUEST_COLLECTIVE)
            queue_drive(request->comm, is_library_thread);
        else if (request->kind == REQUEST_GROUP)
            queues_drive(engine, is_library_thread);
        messages_leave_running(engine);
    }
    engine_unlock(engine);
}

/* Nobody could wait for the receive again, so it is cancelled, unless a message has matched it meanwhile. */
static __attribute__((cold)) tutti_status give_up_receive(tutti_request *receive)
{
    engine_lock(receive->comm->engine);
    link_cancel(&receive->transfer);
    engine_unlock(receive->comm->engine);
    tutti_status status = request_await(receive, INFINITY);
    return status == TUTTI_ERR_CANCELLED ? explain_loss(receive, TUTTI_ERR_LOST) : status;
}

static tutti_status run(tutti_request *request)
{
    start(request, true);
    tutti_status status = request_await(request, INFINITY);
    if (unlikely(status == TUTTI_ERR_UNACKNOWLEDGED))
        status = give_up_receive(request);
    request_end(request, status);
    return status;
}

/* A message with a handle ends among the engine's spares, which would pile up if it did not come from there too. */
static tutti_request *allocate_like(const tutti_request *request)
{
    if (group_depth || !is_message(request->kind))
        return pool_alloc(sizeof *request);
    struct engine *engine = request->comm->engine;
    engine_lock(engine);
    tutti_request *spare = request_take_spare(engine);
    engine_unlock(engine);
    return spare;
}

tutti_status request_submit(tutti_request *request, tutti_request **handle)
{
    if (!handle && !group_depth)
        return run(request);
    tutti_request *kept = handle && group_depth ? NULL : allocate_like(request);
    if (!kept) {
        tutti_status status = handle && group_depth ? fail(TUTTI_ERR_ARGUMENT, "request must be NULL inside a group")
                                                    : fail(TUTTI_ERR_MEMORY, "no memory for a request");
        request_end(request, status);
        return refuse(status);
    }
    *kept = *request;
    if (!handle) {
        list_append(&open_group->members, &kept->in_group);
        return TUTTI_OK;
    }
    start(kept, false);
    *handle = kept;
    return TUTTI_OK;
}

/* ---- Waiting ---- */

/* The program may not be waiting for the messages that hold up a finalize, and then they have no watchdog. So the
 * finalize's own transfer copies the peer of one of them, for its watchdog to check. */
static tutti_status poll_finalize(tutti_request *finalize)
{
    tutti_comm *comm = finalize->comm;
    struct mailbox *mailbox = &comm->team.mailbox;
    struct transfer *own = &finalize->transfer;
    if (!device_is_idle(comm, false))
        return TUTTI_PENDING;
    engine_lock(comm->engine);
    struct list *pending = list_is_empty(&mailbox->posted) ? &mailbox->moving : &mailbox->posted;
    bool is_idle = !comm_is_busy(comm) && !comm_has_failed(comm);
    *own = (struct transfer){.rank = is_idle ? comm_flush(comm) : NOBODY, .tag = TUTTI_ANY_TAG};
    bool is_done = is_idle && own->rank == NOBODY;
    if (!list_is_empty(pending))
        own->rank = container_of(pending->next, struct transfer, in_mailbox)->rank;
    own->status = is_idle || !list_is_empty(pending) ? TUTTI_PENDING : TUTTI_OK;
    engine_unlock(comm->engine);
    return is_done ? TUTTI_OK : comm_has_failed(comm) ? comm_error(comm) : TUTTI_PENDING;
}

/* A probe that does not wait has no watchdog to find this. */
static bool is_drained_and_lost(const tutti_comm *comm, int rank)
{
    return comm->tolerates_losses && rank != TUTTI_ANY_SOURCE && comm_is_lost(comm, rank) &&
           (comm->members[rank].left_as || comm_fate(comm, rank) >= FATE_EVICTED || !team_has_link(&comm->team, rank));
}

static tutti_status poll_probe(tutti_request *probe)
{
    bool is_hopeless = probe->watchdog.has_ended || (load_relaxed(&probe->comm->has_new_loss) && is_interrupted(probe));
    engine_lock(probe->comm->engine);
    is_hopeless |= unlikely(probe->comm->lost_count) && is_drained_and_lost(probe->comm, probe->transfer.rank);
    bool found = mailbox_probe(&probe->comm->team.mailbox, probe->transfer.rank, probe->transfer.tag, probe->envelope,
                               probe->ticket);
    engine_unlock(probe->comm->engine);
    if (found || comm_has_failed(probe->comm))
        return found ? TUTTI_OK : comm_error(probe->comm);
    return is_hopeless ? explain_loss(probe, TUTTI_ERR_LOST) : TUTTI_PENDING;
}

/* The status of a request that is not a group. An error comes with a last error. */
static ALWAYS_INLINE tutti_status poll_one(tutti_request *request)
{
    tutti_comm *comm = request->comm;
    tutti_status status;
    if (unlikely(request->kind == REQUEST_TASK))
        return outcome_get(&request->task.outcome);
    if (unlikely(comm->is_inherited))
        return comm_error(comm);
    switch (request->kind) {
    case REQUEST_SEND:
    case REQUEST_RECV:
        status = load_acquire(&request->transfer.status);
        if (status != TUTTI_PENDING)
            return message_result(request, status);
        return unlikely(load_relaxed(&comm->has_new_loss)) && is_interrupted(request)
                   ? explain_loss(request, TUTTI_ERR_UNACKNOWLEDGED)
                   : status;
    case REQUEST_AGREEMENT:
        return request->agreement ? agree_status(request->agreement)
               : comm->withdrawal ? fault_own_loss(comm)
                                  : comm_error(comm);
    case REQUEST_PROBE: return poll_probe(request);
    case REQUEST_FINALIZE: return poll_finalize(request);
    case REQUEST_CREATION:
        /* A communicator that was created and has failed since is a success here. succeed() sets is_created first. */
        status = load_acquire(&comm->status);
        status = status != TUTTI_PENDING && comm->is_created ? TUTTI_OK : status;
        break;
    default: status = load_acquire(&request->status);
    }
    return status > TUTTI_PENDING ? collective_error(comm) : status;
}

static __attribute__((noinline)) bool run_watchdog(tutti_request *request)
{
    unsigned kind = request->kind == REQUEST_SEND       ? CALL_SEND
                    : request->kind == REQUEST_FINALIZE ? RECORD_FINALIZE
                                                        : CALL_RECV;
    tutti_caller outer = adopt_caller(request);
    bool must_poll = watchdog_check(&request->watchdog, request->comm, kind, &request->transfer);
    tutti_current_caller = outer;
    return must_poll;
}

/* Tells whether to poll again before sleeping. A collective is checked by the thread that steps it, and a creation by
 * its timer. */
static ALWAYS_INLINE bool check_watchdog(tutti_request *request, bool is_last_poll, double deadline)
{
    if (request->kind < REQUEST_SEND || request->kind > REQUEST_FINALIZE)
        return false;
    struct engine *engine = request->comm->engine;
    bool is_test = deadline == 0 && is_message(request->kind) && !load_relaxed(&request->comm->left_count);
    bool is_due = is_test ? watchdog_is_due_in_test(engine, &request->watchdog)
                          : watchdog_is_due(engine, &request->watchdog) || is_last_poll;
    return is_due && run_watchdog(request);
}

/* A thread steps its own communicator first, so that ranks with a thread each reduce in parallel. A finalize waits for
 * acknowledgements, which wake nobody, so its idle polls count as contended. */
static enum progress advance(tutti_request *request)
{
    struct engine *engine = engine_of(request);
    if (request->kind == REQUEST_COLLECTIVE && engine_try_lock(engine)) {
        engine_note_caller(engine);
        enum progress progress = queue_drive(request->comm, false);
        engine_unlock(engine);
        if (progress == PROGRESS_MADE)
            return progress;
    }
    enum progress progress = engine_progress(engine);
    return request->kind == REQUEST_FINALIZE && progress == PROGRESS_NONE ? PROGRESS_CONTENDED : progress;
}

static tutti_status await_one(tutti_request *request, double deadline)
{
    struct engine *engine = engine_of(request);
    struct waiter waiter = {engine};
    tutti_status status;
    for (bool is_late = false; (status = poll_one(request)) == TUTTI_PENDING && !is_late;) {
        enum progress progress = advance(request);
        is_late = deadline != INFINITY && (deadline == 0 || clock_now() >= deadline);
        if (deadline == INFINITY)
            engine_note_blocked(&waiter);
        if ((progress == PROGRESS_MADE || !check_watchdog(request, is_late, deadline)) && !is_late)
            engine_pause(&waiter, progress, deadline);
        else if (deadline == 0 && progress != PROGRESS_MADE)
            waiter_yield_if_oversubscribed(engine);
    }
    if (deadline == INFINITY)
        engine_note_unblocked(engine);
    waiter_reset(&waiter);
    return status;
}

tutti_status request_await(tutti_request *request, double deadline)
{
    if (request->kind != REQUEST_GROUP)
        return await_one(request, deadline);
    for (tutti_request *member; (member = first_member(request));) {
        tutti_status status = await_one(member, deadline);
        if (status == TUTTI_PENDING)
            return status;
        if (unlikely(status == TUTTI_ERR_UNACKNOWLEDGED))
            status = give_up_receive(member);
        note_result(request, status);
        list_remove(&member->in_group);
        request_free(member, status);
    }
    return outcome_get(&request->first_error);
}

static __attribute__((noinline)) tutti_status await_and_free(tutti_request *request, double deadline)
{
    tutti_status status = request_await(request, deadline);
    if (status != TUTTI_PENDING && likely(status != TUTTI_ERR_UNACKNOWLEDGED))
        request_free(request, status);
    return status;
}

/* Of many messages in flight, all but the first are usually complete by the time that the program asks. */
static ALWAYS_INLINE tutti_status wait_until(tutti_request *request, double deadline)
{
    if (!request)
        return TUTTI_OK;
    if (!is_message(request->kind) || load_acquire(&request->transfer.status) != TUTTI_OK ||
        load_relaxed(&request->watchdog.needs_end) || request->comm->is_inherited)
        return await_and_free(request, deadline);
    tutti_comm *comm = request->comm;
    write_envelope(request);
    engine_lock(comm->engine);
    request_keep_spare(comm->engine, request);
    comm_release_and_unlock(comm);
    return TUTTI_OK;
}

tutti_status tutti_wait(tutti_request *request)
{
    return wait_until(request, INFINITY);
}

tutti_status tutti_wait_for(tutti_request *request, double seconds)
{
    if (isnan(seconds))
        return fail(TUTTI_ERR_ARGUMENT, "seconds is not a number");
    return wait_until(request, seconds > 0 ? clock_now() + seconds : 0);
}

tutti_status tutti_test(tutti_request *request)
{
    return wait_until(request, 0);
}

static tutti_request *first_pending_member(tutti_request *group);

static __attribute__((noinline)) bool is_pending(tutti_request *request)
{
    return poll_one(request) == TUTTI_PENDING;
}

/* The request itself or, of a group, its first member that is not complete; NULL if all is complete. */
static ALWAYS_INLINE tutti_request *first_pending(tutti_request *request)
{
    if (!request)
        return NULL;
    if (is_message(request->kind) && !request->comm->is_inherited)
        return load_acquire(&request->transfer.status) == TUTTI_PENDING &&
                       !(unlikely(load_relaxed(&request->comm->has_new_loss)) && is_interrupted(request))
                   ? request
                   : NULL;
    return request->kind == REQUEST_GROUP ? first_pending_member(request) : is_pending(request) ? request : NULL;
}

static tutti_request *first_pending_member(tutti_request *group)
{
    list_for_each(tutti_request, member, &group->members, in_group)
        if (first_pending(member))
            return member;
    return NULL;
}

int tutti_is_complete(tutti_request *request)
{
    return !first_pending(request);
}

static bool has_any(tutti_request *const *requests, size_t count, bool is_complete)
{
    for (size_t i = 0; i < count; i++)
        if (!first_pending(requests[i]) == is_complete)
            return true;
    return false;
}

static bool any_is_complete(tutti_request *const *requests, size_t count)
{
    return has_any(requests, count, true);
}

static bool any_is_pending(tutti_request *const *requests, size_t count)
{
    return has_any(requests, count, false);
}

/* A caller looks at each of `count` requests after every completion. So while more are arriving, about as much time is
 * spent on them first, or n completions would take n * n steps. */
static void progress_in_proportion(struct engine *engine, size_t count)
{
    for (size_t polls = 0, idle = 0; polls < count && idle < count / REQUESTS_PER_IDLE_POLL; polls++) {
        engine_note_caller(engine);
        engine_lock(engine); /* rather than leave all to the service thread, which completes a few at a time */
        idle = engine_poll_and_unlock(engine) == PROGRESS_MADE ? 0 : idle + 1;
    }
}

tutti_status tutti_wait_any(tutti_request *const *requests, size_t count, double seconds)
{
    if (!requests || !count)
        return fail(TUTTI_ERR_ARGUMENT, "requests is empty");
    if (isnan(seconds))
        return fail(TUTTI_ERR_ARGUMENT, "seconds is not a number");
    struct engine *engine = engine_of(*requests);
    double deadline = seconds == INFINITY ? seconds : seconds > 0 ? clock_now() + seconds : 0;
    struct waiter waiter = {engine};
    bool found, blocks = count == 1 && deadline == INFINITY;
    if (count >= REQUESTS_PER_IDLE_POLL && any_is_pending(requests, count)) /* so the engine is running */
        progress_in_proportion(engine, count);
    for (bool is_late = false; !(found = any_is_complete(requests, count)) && !is_late;) {
        enum progress progress = engine_progress(engine);
        if (progress == PROGRESS_MADE)
            progress_in_proportion(engine, count);
        is_late = deadline != INFINITY && (deadline == 0 || clock_now() >= deadline);
        bool must_poll = false;
        for (size_t i = 0; i < count && progress != PROGRESS_MADE; i++) {
            tutti_request *pending = first_pending(requests[i]);
            must_poll |= !pending || check_watchdog(pending, is_late, deadline);
        }
        if (blocks)
            engine_note_blocked(&waiter);
        if (!must_poll && !is_late)
            engine_pause(&waiter, progress, deadline);
        else if (!must_poll && deadline == 0 && progress != PROGRESS_MADE)
            waiter_yield_if_oversubscribed(engine);
    }
    if (blocks)
        engine_note_unblocked(engine);
    waiter_reset(&waiter);
    return found ? TUTTI_OK : TUTTI_PENDING;
}

/* ---- A timeout of its own, which is as in comm_timeout() ---- */

static void set_collective_timeout(tutti_request *collective, double timeout)
{
    collective->watchdog.timeout = timeout;
    collective->timeout_set_at = clock_now();
}

static tutti_status set_message_timeout(tutti_request *message, double timeout)
{
    if (!message->watchdog.timeout)
        message->alarm = NULL;
    if (!alarm_set(&message->alarm, message->comm, message->kind == REQUEST_SEND ? CALL_SEND : CALL_RECV,
                   &message->transfer, timeout))
        return fail(TUTTI_ERR_MEMORY, "no memory for a timeout");
    message->watchdog.timeout = timeout;
    store_relaxed(&message->watchdog.needs_end, true);
    return TUTTI_OK;
}

/* A creation's allgather and agreement watch themselves. Either has begun with the creation, if it has one. */
static void set_creation_timeout(struct creation *creation, double timeout)
{
    creation->timeout = timeout;
    if (creation->allgather)
        set_collective_timeout(creation->allgather, timeout);
    if (creation->agreement)
        agree_set_timeout(creation->agreement, timeout);
}

static tutti_status set_operation_timeout(tutti_request *request, double timeout)
{
    tutti_comm *comm = request->comm;
    tutti_status status = TUTTI_OK;
    engine_lock(comm->engine);
    if (request->kind == REQUEST_COLLECTIVE)
        set_collective_timeout(request, timeout);
    else if (is_message(request->kind))
        status = set_message_timeout(request, timeout);
    else if (request->kind == REQUEST_FINALIZE)
        request->watchdog.timeout = timeout;
    else if (request->kind == REQUEST_AGREEMENT)
        agree_set_timeout(request->agreement, timeout);
    else if (comm->creation) /* which may have ended since the caller looked */
        set_creation_timeout(comm->creation, timeout);
    engine_unlock(comm->engine);
    return status;
}

static tutti_status set_task_timeout(struct task *task, double timeout)
{
    if (!task->inner)
        return fail(TUTTI_ERR_ARGUMENT, "request is a task, which has no timeout");
    pthread_mutex_lock(&process_engine.task_lock); /* its last step frees the inner request */
    bool needs_it = task->outcome.status == TUTTI_PENDING && !tutti_is_complete(task->inner);
    tutti_status status = needs_it ? set_operation_timeout(task->inner, timeout) : TUTTI_OK;
    pthread_mutex_unlock(&process_engine.task_lock);
    return status;
}

/* A receive that a loss has interrupted counts as complete, but goes on once the loss is acknowledged. */
static bool has_ended(tutti_request *request)
{
    if (is_message(request->kind) && !request->comm->is_inherited)
        return load_acquire(&request->transfer.status) != TUTTI_PENDING;
    return tutti_is_complete(request);
}

tutti_status tutti_request_set_timeout(tutti_request *request, double seconds)
{
    if (!(seconds >= 0))
        return fail(TUTTI_ERR_ARGUMENT, "seconds is %g, but must be 0 or more", seconds);
    if (!request || has_ended(request))
        return TUTTI_OK;
    double timeout = seconds > 0 ? seconds : INFINITY;
    if (request->kind == REQUEST_TASK)
        return set_task_timeout(&request->task, timeout);
    if (request->kind != REQUEST_GROUP)
        return set_operation_timeout(request, timeout);
    tutti_status status = TUTTI_OK;
    list_for_each(tutti_request, member, &request->members, in_group)
        if (status == TUTTI_OK && !has_ended(member))
            status = set_operation_timeout(member, timeout);
    return status;
}

/* ---- Groups ---- */

tutti_status tutti_group_start(void)
{
    if (!group_depth) {
        if (!(open_group = pool_alloc(sizeof *open_group)))
            return fail(TUTTI_ERR_MEMORY, "no memory for a group");
        open_group->kind = REQUEST_GROUP;
        open_group->comm = NULL;
        open_group->first_error = (struct outcome){TUTTI_OK};
        list_init(&open_group->members);
    }
    group_depth++;
    return TUTTI_OK;
}

/* A rank on the host may be what the devices wait for, so its operations start first. */
tutti_status group_end(tutti_request **request, tutti_status (*end_on_devices)(tutti_status status))
{
    if (request)
        *request = NULL;
    if (!group_depth)
        return fail(TUTTI_ERR_USAGE, "this thread has started no group");
    if (--group_depth)
        return TUTTI_OK;
    tutti_request *group = open_group;
    open_group = NULL;
    tutti_status status = outcome_get(&group->first_error);
    if (status != TUTTI_OK || !first_member(group)) {
        request_free(group, status);
        return end_on_devices ? end_on_devices(status) : status;
    }
    start(group, !request && !end_on_devices);
    if (unlikely(end_on_devices))
        note_result(group, end_on_devices(TUTTI_OK));
    if (!request)
        return tutti_wait(group);
    *request = group;
    return TUTTI_OK;
}

/* Takes a communicator's operations out of a group, and returns their time: the collectives run in turn, and then the
 * sends in turn, beside the receives. */
static double discard_all_of(tutti_request *group, const tutti_comm *comm, bool predicts)
{
    double seconds[REQUEST_RECV + 1] = {0};
    list_for_each(tutti_request, member, &group->members, in_group) {
        if (member->comm != comm)
            continue;
        struct team *team = &member->comm->team;
        if (predicts && member->kind == REQUEST_COLLECTIVE)
            seconds[member->kind] += coll_predict(team, &member->call);
        else if (predicts && member->kind <= REQUEST_RECV)
            seconds[member->kind] += coll_predict_message(team, member->transfer.rank, member->transfer.bytes);
        list_remove(&member->in_group);
        request_free(member, TUTTI_ERR_CANCELLED);
    }
    return seconds[REQUEST_COLLECTIVE] + fmax(seconds[REQUEST_SEND], seconds[REQUEST_RECV]);
}

double group_discard(bool predicts)
{
    double longest = 0;
    while (first_member(open_group))
        longest = fmax(longest, discard_all_of(open_group, first_member(open_group)->comm, predicts));
    return longest;
}
