#include "comm/watchdog.h"

#include "coll/shm/shm.h"
#include "comm/request.h"

#include <math.h>

static const double check_seconds = 0.01;
static const double first_ping_seconds = 0.1, unlinked_ping_seconds = 0.3, ping_seconds = 0.4;
static const double grace_seconds = 0.3;    /* after a loss, for calls in which the lost rank had done its part */
static const double suspicion_seconds = 25; /* after which no eviction is awaited: stopped ranks may hold it up */
static const double unread_seconds = 5;
static const double alarm_seconds = 0.1; /* between an alarm's looks for progress */
static const double longest_gap = 1; /* between checks, that counts as waiting: this process may have been stopped */

/* A ping names the sender's current collective, and its reply gives the receiver's digest of the same one. A rank that
 * destroys its communicator tells nobody, so a ping is also how that is found: it is answered with CONTROL_CLOSED. */
struct ping {
    uint64_t number, digest;
};

void watchdog_fail_call(tutti_comm *comm, const struct call *call)
{
    const struct team *team = &comm->team;
    if (team->failure == TUTTI_ERR_MISMATCH && comm->diag.may_diverge)
        collectives_fail_everywhere(
            comm, TEXT("%s: %s", OPERATION_TEXT(&comm->diag, call->kind), LOSS_TEXT(&comm->diag, comm->first_lost)));
    else if (team->failure == TUTTI_ERR_MISMATCH && team->culprit != NOBODY)
        diag_explain_mismatch(&comm->diag, call, team->culprit);
    else
        comm_fail_everywhere(comm, team->failure,
                             TEXT("%s: %s: %s", OPERATION_TEXT(&comm->diag, call->kind), MEMBER_TEXT(team, team->rank),
                                  tutti_last_error()));
}

/* A rank that has left may only have learned of a loss sooner than this one, so any loss is the better cause. A loss
 * among other ranks may also be why it has left: it can fail that rank's split alone. */
static void fail_for_loss(tutti_comm *comm, unsigned kind, int rank)
{
    const char *loss = fault_find_loss(comm);
    const tutti_comm *other = loss || !comm->is_gone[rank] ? NULL : fault_find_damaged(comm, rank);
    char *cause = TEXT("%s: %s", OPERATION_TEXT(&comm->diag, kind), loss ? loss : LOSS_TEXT(&comm->diag, rank));
    if (other)
        text_append(cause, ERROR_BYTES, "; before that, in \"%s\", %s", other->name, other->loss_text);
    if (comm->tolerates_losses)
        collectives_fail_everywhere(comm, cause);
    else
        diag_explain(&comm->diag, TUTTI_ERR_LOST, cause, comm->first_lost != NOBODY);
}

/* The program gets some time to receive what the lost rank has sent. */
void watchdog_check_idle(tutti_comm *comm)
{
    engine_lock(comm->engine);
    if (comm->is_created && !comm_has_failed(comm) && !comm->tolerates_losses && list_is_empty(&comm->queue) &&
        !load_relaxed(&comm->is_driven) && clock_now() >= comm->lost_since + grace_seconds &&
        (clock_now() >= comm->lost_since + unread_seconds ||
         !mailbox_probe(&comm->team.mailbox, comm->first_lost, TUTTI_ANY_TAG, NULL, NULL)))
        diag_explain(&comm->diag, TUTTI_ERR_LOST,
                     TEXT("\"%s\": %s", comm->name,
                          comm->loss_text ? comm->loss_text : LOSS_TEXT(&comm->diag, comm->first_lost)),
                     true);
    engine_unlock(comm->engine);
}

static void fail_for_timeout(tutti_comm *comm, const char *operation, int rank, double timeout)
{
    const char *cause = TEXT("%s: %s has waited %g s for %s", operation, TEAM_RANK_TEXT(&comm->team, comm->team.rank),
                             timeout, rank == NOBODY ? "any rank" : MEMBER_TEXT(&comm->team, rank));
    diag_explain(&comm->diag, TUTTI_ERR_TIMEOUT, cause, false);
}

/* The timeout that has passed in this wait, or 0. The collectives in the queue wait for the current one, so their own
 * timeouts run too, unless the program has said how long the current one may take. */
static double find_passed_timeout(const struct watchdog *watchdog, tutti_comm *comm, bool is_collective, double now)
{
    double timeout = comm_timeout(comm, watchdog->timeout);
    if (timeout && watchdog->idle >= timeout)
        return timeout;
    if (!is_collective || watchdog->timeout)
        return 0;
    list_for_each(tutti_request, queued, &comm->queue, in_queue) {
        timeout = queued->watchdog.timeout;
        if (timeout && fmin(watchdog->idle, now - queued->timeout_set_at) >= timeout)
            return timeout;
    }
    return 0;
}

/* A rank that has a link goes first, so that a slow rank does not gain a new one in each wait. */
static bool is_pinger(const struct watchdog *watchdog, const tutti_comm *comm, unsigned kind, int rank)
{
    bool is_linked = team_has_link(&comm->team, rank) || comm->members[rank].is_pinged;
    if (kind >= CALL_SEND || comm->team.is_host_meshed ||
        comm->team.members[rank].host != comm->team.members[comm->team.rank].host)
        return true;
    return (is_linked || watchdog->idle >= unlinked_ping_seconds) && shm_claim_ping(&comm->team, rank, is_linked);
}

static void send_ping(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, int rank)
{
    if (rank == NOBODY || rank == comm->team.rank || watchdog->idle < fmax(first_ping_seconds, watchdog->next_ping) ||
        !is_pinger(watchdog, comm, kind, rank) || comm->members[rank].is_pinged)
        return;
    struct ping ping = {kind < CALL_SEND ? comm->diag.recorder.collectives.started : 0};
    watchdog->next_ping = (float)(watchdog->idle + ping_seconds);
    comm->members[rank].is_pinged = true;
    peer_connect(comm_peer(comm, rank), false); /* which finds out if the rank has exited */
    link_send_notice(&comm->team.mailbox, team_address(&comm->team, rank), CONTROL_PING, &ping, sizeof ping);
}

void watchdog_receive(tutti_comm *comm, const struct control_message *message, int sender)
{
    const struct ping *ping = (const void *)message->data;
    struct mailbox_address back = {message->peer, message->sender};
    if (message->bytes != sizeof *ping)
        return;
    if (message->kind == CONTROL_PING && sender != NOBODY)
        fault_update(comm, sender);
    if (message->kind == CONTROL_PING && comm_has_failed(comm)) {
        if (!comm->withdrawal)
            fault_tell(comm, back);
    } else if (message->kind == CONTROL_PING) {
        struct ping reply = {ping->number, recorder_hash(&comm->diag.recorder, ping->number)};
        link_send_notice(&comm->team.mailbox, back, CONTROL_PING_REPLY, &reply, sizeof reply);
    } else if (sender != NOBODY) {
        comm->members[sender].is_pinged = false;
        if (!comm->diag.may_diverge)
            diag_compare(&comm->diag, sender, ping->number, ping->digest);
    }
}

/* A rank that has left may have sent its part first. So it counts only if it had left before the last poll, which would
 * have found that part. A rank that is reported lost gets a grace for the same reason. */
static bool is_out_of_hope(const struct watchdog *watchdog, const tutti_comm *comm, int rank, bool is_past_grace)
{
    uint32_t left_as = comm->members[rank].left_as;
    if (left_as)
        return left_as <= watchdog->left_count;
    if (comm_is_lost(comm, rank))
        return is_past_grace || comm_fate(comm, rank) >= FATE_EVICTED;
    if (comm_has_left_out_of_reach(comm, rank))
        return true;
    return !comm->tolerates_losses && watchdog->idle >= suspicion_seconds &&
           peer_suspected_seconds(comm_peer(comm, rank)) >= suspicion_seconds / 2;
}

/* A plan waits for several ranks at once, and the one that it blames may be waiting for this rank in turn. So in a long
 * wait, each of them has its turn. */
static int rank_to_check(const struct watchdog *watchdog, const tutti_comm *comm, const struct transfer *transfer)
{
    if (transfer)
        return transfer->rank;
    const struct team *team = &comm->team;
    int turn = team->runs_plan ? (int)(watchdog->idle / ping_seconds / 2) : 0;
    int rank = turn % 3 == 1   ? team->host_culprit
               : turn % 3 == 2 ? mailbox_collective_partner(&team->mailbox, turn / 3)
                               : NOBODY;
    return rank == NOBODY ? team->culprit : rank;
}

/* Data that is still being copied out may yet complete the wait. */
static void check_awaited(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, const struct transfer *transfer,
                          double now)
{
    int awaited = rank_to_check(watchdog, comm, transfer);
    bool is_past_grace = comm->first_lost != NOBODY && now - comm->lost_since >= grace_seconds;
    bool is_alone = transfer && comm->tolerates_losses; /* only the loss of its own peer ends it, and nothing else */
    double timeout = find_passed_timeout(watchdog, comm, !transfer, now);
    if (mailbox_is_copying(&comm->team.mailbox))
        return;
    if (awaited != NOBODY &&
        is_out_of_hope(watchdog, comm, awaited, is_past_grace && (is_alone || watchdog->idle >= grace_seconds))) {
        if (!is_alone) {
            fail_for_loss(comm, kind, awaited);
            return;
        }
        mailbox_fail_rank(&comm->team.mailbox, awaited, TUTTI_ERR_LOST);
        watchdog->has_ended = true;
    } else if (is_past_grace && watchdog->idle >= grace_seconds && !is_alone) {
        fail_for_loss(comm, kind, comm->first_lost);
    } else if (timeout) {
        fail_for_timeout(comm, OPERATION_TEXT(&comm->diag, kind), transfer ? transfer->rank : comm->team.culprit,
                         timeout);
    } else if (awaited == NOBODY || !comm->members[awaited].left_as) {
        send_ping(watchdog, comm, kind, awaited);
        fault_check_descriptors(comm, watchdog->idle);
    }
}

static void note_wait(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, const struct transfer *transfer)
{
    struct wait wait = {watchdog->idle, .awaited = transfer ? transfer->rank : comm->team.culprit};
    if (transfer)
        wait.record = (struct call_record){
            kind, TUTTI_UINT8, OP_NONE, .rank = transfer->rank, transfer->bytes, (uint64_t)(int64_t)transfer->tag};
    /* Any thread may step a collective, so its caller is the one that was recorded. */
    record_set_caller(&wait.record, transfer ? tutti_current_caller : recorder_last_caller(&comm->diag.recorder));
    diag_note_wait(&comm->diag, transfer ? WAIT_MESSAGE : WAIT_COLLECTIVE, watchdog, &wait);
}

static _Atomic double *account_of(tutti_comm *comm, int rank)
{
    return rank == NOBODY ? NULL : &comm->diag.members[rank].awaited_seconds;
}

static bool has_failed(const tutti_comm *comm, const struct transfer *transfer)
{
    return transfer ? comm_has_failed(comm) : collectives_have_failed(comm);
}

static void count_idle(struct watchdog *watchdog, uint64_t moves, double now)
{
    watchdog->idle = moves == watchdog->moves ? watchdog->idle + fmin(now - watchdog->checked, longest_gap) : 0;
    watchdog->next_ping = (float)fmin(watchdog->next_ping, watchdog->idle + ping_seconds);
    watchdog->moves = moves;
    watchdog->checked = now;
}

bool watchdog_check(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, const struct transfer *transfer)
{
    double now = clock_now();
    watchdog->has_ended = false;
    if (!transfer) {
        history_set_time(&comm->diag.recorder.collectives, load_relaxed(&comm->diag.recorder.collectives.started), now,
                         0);
        wait_timer_switch(&comm->diag.recorder.wait_timer, account_of(comm, comm->team.culprit), now);
    } else if (!watchdog->checked) {
        store_relaxed(&watchdog->needs_end, true);
        engine_lock(comm->engine); /* a match on another thread may be setting transfer->rank */
        wait_timer_switch(&watchdog->wait_timer, account_of(comm, transfer->rank), now);
        engine_unlock(comm->engine);
    }
    if (!watchdog->checked)
        watchdog->checked = now;
    if (now < watchdog->checked + check_seconds && !watchdog->must_recheck &&
        load_relaxed(&comm->left_count) == watchdog->left_count)
        return false;

    engine_lock(comm->engine);
    const struct team *team = &comm->team;
    count_idle(watchdog, (transfer || team->runs_plan ? team->mailbox.moves : 0) + (transfer ? 0 : team->shm_moves),
               now);
    if (transfer)
        wait_timer_switch(&watchdog->wait_timer, watchdog->wait_timer.account, now);
    /* Another thread may have completed it since the caller's poll. */
    const struct transfer *awaited = transfer || !team->runs_plan ? transfer : team->awaited;
    if (!has_failed(comm, transfer) && (!awaited || load_relaxed(&awaited->status) == TUTTI_PENDING)) {
        note_wait(watchdog, comm, kind, transfer);
        check_awaited(watchdog, comm, kind, transfer, now);
    }
    watchdog->must_recheck = load_relaxed(&comm->left_count) != watchdog->left_count;
    watchdog->left_count = load_relaxed(&comm->left_count);
    engine_unlock(comm->engine);
    return watchdog->must_recheck || watchdog->has_ended || has_failed(comm, transfer);
}

static tutti_status connect_to(tutti_comm *comm, int rank)
{
    struct peer *peer = comm_peer(comm, rank);
    if (peer_arena(peer))
        return TUTTI_OK;
    if (comm_has_failed(comm))
        return comm_error(comm);
    if (peer_state(peer) == PEER_DROPPED)
        return peer_own_error(peer);
    if (peer_state(peer) != PEER_ALIVE || peer_is_suspected(peer) || peer_has_link(peer))
        return fail(TUTTI_ERR_LOST, "%s", LOSS_TEXT(&comm->diag, rank));
    peer_connect(peer, false);
    return TUTTI_PENDING;
}

tutti_status watchdog_connect(struct watchdog *watchdog, tutti_comm *comm, int rank, const char *verb)
{
    tutti_status status = connect_to(comm, rank);
    if (status != TUTTI_PENDING) {
        diag_forget_wait(&comm->diag, WAIT_CREATION, watchdog);
        return status;
    }
    double now = clock_now(), timeout = comm_timeout(comm, 0);
    if (!watchdog->checked)
        watchdog->checked = now;
    if (now < watchdog->checked + check_seconds)
        return status;
    count_idle(watchdog, 0, now);
    struct wait wait = {watchdog->idle, .awaited = rank};
    wait_set_name(&wait, tutti_current_caller, verb);
    diag_note_wait(&comm->diag, WAIT_CREATION, watchdog, &wait);
    if (timeout && watchdog->idle >= timeout)
        fail_for_timeout(comm, TEXT("%s on \"%s\"", record_name(&wait.record), comm->name), rank, timeout);
    else
        fault_check_descriptors(comm, watchdog->idle);
    return status;
}

void watchdog_end(struct watchdog *watchdog, tutti_comm *comm, uint64_t number)
{
    if (comm->is_inherited || !watchdog->checked)
        return;
    double now = clock_now(), start = watchdog->wait_timer.since - watchdog->idle;
    wait_timer_switch(&watchdog->wait_timer, NULL, now);
    if (now < start + check_seconds)
        return;
    engine_lock(comm->engine);
    diag_forget_wait(&comm->diag, WAIT_MESSAGE, watchdog);
    if (number)
        history_set_time(&comm->diag.recorder.messages, number, start, now);
    engine_unlock(comm->engine);
}

/* ---- Alarms ---- */

/* It has a watchdog of its own, since a thread that waits uses the message's without the lock. */
struct alarm {
    struct timer timer;
    struct watchdog watchdog;
    tutti_comm *comm;
    const struct transfer *transfer;
    unsigned kind;
};

/* The program may not need the message yet, so it counts as a wait only once its timeout has passed. */
static void alarm_tick(struct timer *timer)
{
    struct alarm *alarm = container_of(timer, struct alarm, timer);
    struct watchdog *watchdog = &alarm->watchdog;
    tutti_comm *comm = alarm->comm;
    if (comm_has_failed(comm) || load_relaxed(&alarm->transfer->status) != TUTTI_PENDING ||
        watchdog->timeout == INFINITY)
        return;
    double now = clock_now();
    count_idle(watchdog, transfer_progress(alarm->transfer), now); /* other traffic is no reason to wait on */
    double left = watchdog->timeout - watchdog->idle;
    timer_set(comm->engine, timer, left > 0 ? fmin(left, alarm_seconds) : alarm_seconds, alarm_tick);
    if (left <= 0) {
        note_wait(watchdog, comm, alarm->kind, alarm->transfer);
        check_awaited(watchdog, comm, alarm->kind, alarm->transfer, now);
    }
    watchdog->left_count = load_relaxed(&comm->left_count);
}

bool alarm_set(struct alarm **alarm, tutti_comm *comm, unsigned kind, const struct transfer *transfer, double timeout)
{
    assert(timeout > 0);
    if (!*alarm) {
        if (!(*alarm = pool_alloc(sizeof **alarm)))
            return false;
        **alarm = (struct alarm){.watchdog = {.moves = transfer_progress(transfer), .checked = clock_now()},
                                 .comm = comm,
                                 .transfer = transfer,
                                 .kind = kind};
    }
    (*alarm)->watchdog.timeout = timeout;
    timer_set(comm->engine, &(*alarm)->timer, fmin(timeout, alarm_seconds), alarm_tick);
    return true;
}

void alarm_destroy(struct alarm *alarm)
{
    timer_cancel(&alarm->timer);
    diag_forget_wait(&alarm->comm->diag, WAIT_MESSAGE, &alarm->watchdog);
    pool_free(alarm, sizeof *alarm);
}
