/* The watch over a wait. A rank that merely leaves says nothing: whoever waits for it asks, and the question comes
 * back. */
#include "comm/fault.h"

#include <math.h>

static const double check_seconds = 0.01;
static const double first_question = 0.1, question_seconds = 0.4;
static const double grace_seconds = 0.3; /* after a loss, for calls that the lost rank had done its part in */
static const double longest_gap = 1;     /* between checks that counts as waiting: this process may have been stopped */
static const double stranded_seconds = 0.8;

/* One of a rank's collectives. The answer tells of the same one of the other rank's. */
struct question {
    uint64_t number, digest;
};

/* The recorder knows a collective better than `kind` does. */
static void name_call(char text[ERROR_BYTES], tutti_comm *comm, unsigned kind)
{
    struct call_record record = {kind};
    uint64_t number = UINT64_MAX;
    if (kind < CALL_SEND)
        ring_read(&comm->recorder.collectives, &number, 1, &record);
    *text = '\0';
    text_append_record(text, ERROR_BYTES, &record, number);
    text_append(text, ERROR_BYTES, " on \"%s\": ", comm->name);
}

static void suspect(tutti_comm *comm, int rank, const char *difference)
{
    char cause[ERROR_BYTES];
    name_call(cause, comm, CALL_BARRIER);
    text_append_member(cause, sizeof cause, comm, rank);
    text_append(cause, sizeof cause, " and ");
    text_append_member(cause, sizeof cause, comm, comm->team.rank);
    text_append(cause, sizeof cause, " differ in %s", difference);
    diagnosis_open(comm, TUTTI_ERR_MISMATCH, cause);
}

static const char any_difference[] = "the operation, count, type, operator or root, here or in an earlier call";

void comm_fail_call(tutti_comm *comm, const struct call *call)
{
    const struct team *team = &comm->team;
    char text[ERROR_BYTES] = "";
    if (team->failure != TUTTI_ERR_MISMATCH || team->culprit == NOBODY) {
        name_call(text, comm, call->kind);
        text_append_member(text, sizeof text, comm, team->rank);
        text_append(text, sizeof text, ": %s", tutti_last_error());
        comm_fail_everywhere(comm, team->failure, text);
        return;
    }
    if (call_has_private_sizes(call) && (call->kind != CALL_GATHER || call->root == team->rank))
        text_append(text, sizeof text, "the size of a block: rank %d expects %zu %s", team->rank,
                    block_bytes(&call->recv, team->culprit) / tutti_type_size(call->type), tutti_type_name(call->type));
    suspect(comm, team->culprit, *text ? text : any_difference);
}

static void give_up_on(tutti_comm *comm, unsigned kind, tutti_status status, int rank)
{
    char cause[ERROR_BYTES];
    name_call(cause, comm, kind);
    if (status == TUTTI_ERR_LOST)
        comm_borrow_loss(comm);
    if (status == TUTTI_ERR_TIMEOUT) {
        text_append(cause, sizeof cause, "rank %d has waited %g s for ", comm->team.rank, comm->timeout);
        if (rank == NOBODY)
            text_append(cause, sizeof cause, "any rank");
        else
            text_append_member(cause, sizeof cause, comm, rank);
    } else if (comm->loss_text) { /* a rank that has left may only have learned of the loss sooner */
        text_append(cause, sizeof cause, "%s", comm->loss_text);
    } else {
        text_append_fate(cause, sizeof cause, comm, rank);
    }
    diagnosis_open(comm, status, cause);
}

static struct question question_about(tutti_comm *comm, uint64_t number)
{
    struct call_record record;
    uint64_t last = number;
    if (!number || !ring_read(&comm->recorder.collectives, &last, 1, &record))
        return (struct question){number, number <= load_acquire(&comm->recorder.finished) ? FORGOTTEN : NOT_MADE};
    return last == number ? (struct question){number, record_digest(&record)} : (struct question){number, NOT_MADE};
}

static void ask(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, int rank)
{
    if (rank == NOBODY || rank == comm->team.rank || comm->members[rank].is_asked ||
        watchdog->idle < fmax(first_question, watchdog->next_question))
        return;
    watchdog->next_question = watchdog->idle + question_seconds;
    comm->members[rank].is_asked = true;
    struct question question = question_about(comm, kind < CALL_SEND ? comm->recorder.collectives.started : 0);
    link_send_control(&comm->team.mailbox, comm->team.members[rank].address, CONTROL_QUESTION, &question,
                      sizeof question);
}

void watchdog_take_question(tutti_comm *comm, const struct control_message *control)
{
    if (control->bytes != sizeof(struct question))
        return;
    struct mailbox_address back = {control->peer, control->sender};
    struct question answer = question_about(comm, ((const struct question *)control->data)->number);
    if (comm_has_failed(comm))
        comm_tell_failure(comm, back);
    else
        link_send_control(&comm->team.mailbox, back, CONTROL_ANSWER, &answer, sizeof answer);
}

/* Catches the calls that are so unlike that they exchange no message. A rank that is too far ahead to remember has
 * long sent all that it ever will for this one. */
void watchdog_take_answer(tutti_comm *comm, const struct control_message *control, int sender)
{
    const struct question *answer = (const void *)control->data;
    if (control->bytes != sizeof *answer)
        return;
    struct wait waits[WAIT_KINDS];
    struct question own = question_about(comm, answer->number);
    comm->members[sender].is_asked = false;
    diagnosis_read_waits(comm, waits);
    bool is_stranded = waits[WAIT_COLLECTIVE].awaited == sender && waits[WAIT_COLLECTIVE].seconds >= stranded_seconds;
    if (own.digest > FORGOTTEN && own.number > load_acquire(&comm->recorder.finished) &&
        (answer->digest == FORGOTTEN ? is_stranded : answer->digest != NOT_MADE && answer->digest != own.digest))
        suspect(comm, sender, any_difference);
}

static void judge(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, int awaited, double now)
{
    uint32_t departure = awaited == NOBODY ? 0 : comm->members[awaited].departure;
    if (departure && departure <= watchdog->departures)
        give_up_on(comm, kind, TUTTI_ERR_LOST, awaited);
    else if (comm->lost_since && fmin(watchdog->idle, now - comm->lost_since) >= grace_seconds)
        give_up_on(comm, kind, TUTTI_ERR_LOST, comm->first_lost);
    else if (comm->timeout && watchdog->idle >= comm->timeout)
        give_up_on(comm, kind, TUTTI_ERR_TIMEOUT, awaited);
    else if (!departure)
        ask(watchdog, comm, kind, awaited);
}

static void note_wait(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, const struct transfer *transfer)
{
    struct wait wait = {watchdog->idle, .awaited = transfer ? transfer->rank : comm->team.culprit};
    if (transfer)
        wait.record = (struct call_record){
            kind, TUTTI_UINT8, OP_NONE, .rank = transfer->rank, transfer->bytes, (uint64_t)(int64_t)transfer->tag};
    diagnosis_note_wait(comm, transfer ? WAIT_MESSAGE : WAIT_COLLECTIVE, watchdog, &wait);
}

static _Atomic double *account_of(tutti_comm *comm, int rank)
{
    return rank == NOBODY ? NULL : &comm->members[rank].awaited_seconds;
}

bool watchdog_check(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, const struct transfer *transfer)
{
    double now = clock_now();
    if (!transfer) {
        ring_time(&comm->recorder.collectives, load_relaxed(&comm->recorder.collectives.started), now, 0);
        wait_timer_switch(&comm->recorder.wait_timer, account_of(comm, comm->team.culprit), now);
    } else if (!watchdog->checked) {
        engine_lock(); /* a match may be filling in the rank */
        wait_timer_switch(&watchdog->wait_timer, account_of(comm, transfer->rank), now);
        engine_unlock();
    }
    if (!watchdog->checked)
        watchdog->checked = now;
    if (now < watchdog->checked + check_seconds && !watchdog->has_news &&
        load_relaxed(&comm->departures) == watchdog->departures)
        return false;

    engine_lock();
    const struct team *team = &comm->team;
    uint64_t moves = (transfer || team->host_count > 1 ? team->mailbox.moves : 0) + (transfer ? 0 : team->host_moves);
    watchdog->idle = moves == watchdog->moves ? watchdog->idle + fmin(now - watchdog->checked, longest_gap) : 0;
    watchdog->next_question = fmin(watchdog->next_question, watchdog->idle + question_seconds);
    watchdog->moves = moves;
    watchdog->checked = now;
    if (transfer)
        wait_timer_switch(&watchdog->wait_timer, watchdog->wait_timer.account, now);
    if (!comm_has_failed(comm) && (!transfer || load_relaxed(&transfer->status) == TUTTI_PENDING)) {
        note_wait(watchdog, comm, kind, transfer);
        judge(watchdog, comm, kind, transfer ? transfer->rank : team->culprit, now);
    }
    watchdog->has_news = load_relaxed(&comm->departures) != watchdog->departures;
    watchdog->departures = load_relaxed(&comm->departures);
    engine_unlock();
    return watchdog->has_news || comm_has_failed(comm);
}

void watchdog_end(struct watchdog *watchdog, tutti_comm *comm, uint64_t number)
{
    if (comm->is_inherited)
        return;
    double now = clock_now(), start = watchdog->wait_timer.since - watchdog->idle;
    wait_timer_switch(&watchdog->wait_timer, NULL, now);
    if (now < start + check_seconds)
        return;
    engine_lock();
    diagnosis_forget_wait(comm, WAIT_MESSAGE, watchdog);
    if (number)
        ring_time(&comm->recorder.messages, number, start, now);
    engine_unlock();
}
