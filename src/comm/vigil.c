/* The watch over a wait. A rank that merely leaves says nothing: whoever waits for it asks, and the question comes
 * back. */
#include "comm/failure.h"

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

/* The journal knows a collective better than `kind` does. */
static void name_call(char text[ERROR_BYTES], tutti_comm *comm, unsigned kind)
{
    struct act act = {kind};
    uint64_t number = UINT64_MAX;
    if (kind < CALL_SEND)
        ring_read(&comm->journal.collectives, &number, 1, &act);
    *text = '\0';
    text_append_act(text, ERROR_BYTES, &act, number);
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
    inquest_open(comm, TUTTI_ERR_MISMATCH, cause);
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
    inquest_open(comm, status, cause);
}

static struct question question_about(tutti_comm *comm, uint64_t number)
{
    struct act act;
    uint64_t last = number;
    if (!number || !ring_read(&comm->journal.collectives, &last, 1, &act))
        return (struct question){number, number <= load_acquire(&comm->journal.finished) ? FORGOTTEN : NOT_MADE};
    return last == number ? (struct question){number, act_digest(&act)} : (struct question){number, NOT_MADE};
}

static void ask(struct vigil *vigil, tutti_comm *comm, unsigned kind, int rank)
{
    if (rank == NOBODY || rank == comm->team.rank || comm->standings[rank].is_asked ||
        vigil->idle < fmax(first_question, vigil->next_question))
        return;
    vigil->next_question = vigil->idle + question_seconds;
    comm->standings[rank].is_asked = true;
    struct question question = question_about(comm, kind < CALL_SEND ? comm->journal.collectives.started : 0);
    link_notify(&comm->team.mailbox, comm->team.members[rank].address, NOTICE_QUESTION, &question, sizeof question);
}

void vigil_take_question(tutti_comm *comm, const struct notice *notice)
{
    if (notice->bytes != sizeof(struct question))
        return;
    struct mailbox_address back = {notice->peer, notice->sender};
    struct question answer = question_about(comm, ((const struct question *)notice->data)->number);
    if (comm_has_failed(comm))
        comm_tell_failure(comm, back);
    else
        link_notify(&comm->team.mailbox, back, NOTICE_ANSWER, &answer, sizeof answer);
}

/* Catches the calls that are so unlike that they exchange no message. A rank that is too far ahead to remember has
 * long sent all that it ever will for this one. */
void vigil_take_answer(tutti_comm *comm, const struct notice *notice, int sender)
{
    const struct question *answer = (const void *)notice->data;
    if (notice->bytes != sizeof *answer)
        return;
    struct wait waits[WAIT_KINDS];
    struct question own = question_about(comm, answer->number);
    comm->standings[sender].is_asked = false;
    inquest_read_waits(comm, waits);
    bool is_stranded = waits[WAIT_COLLECTIVE].awaited == sender && waits[WAIT_COLLECTIVE].seconds >= stranded_seconds;
    if (own.digest > FORGOTTEN && own.number > load_acquire(&comm->journal.finished) &&
        (answer->digest == FORGOTTEN ? is_stranded : answer->digest != NOT_MADE && answer->digest != own.digest))
        suspect(comm, sender, any_difference);
}

static void judge(struct vigil *vigil, tutti_comm *comm, unsigned kind, int awaited, double now)
{
    uint32_t departure = awaited == NOBODY ? 0 : comm->standings[awaited].departure;
    if (departure && departure <= vigil->departures)
        give_up_on(comm, kind, TUTTI_ERR_LOST, awaited);
    else if (comm->lost_since && fmin(vigil->idle, now - comm->lost_since) >= grace_seconds)
        give_up_on(comm, kind, TUTTI_ERR_LOST, comm->first_lost);
    else if (comm->timeout && vigil->idle >= comm->timeout)
        give_up_on(comm, kind, TUTTI_ERR_TIMEOUT, awaited);
    else if (!departure)
        ask(vigil, comm, kind, awaited);
}

static void note_wait(struct vigil *vigil, tutti_comm *comm, unsigned kind, const struct transfer *transfer)
{
    struct wait wait = {vigil->idle, .awaited = transfer ? transfer->rank : comm->team.culprit};
    if (transfer)
        wait.act = (struct act){
            kind, TUTTI_UINT8, OP_NONE, .rank = transfer->rank, transfer->bytes, (uint64_t)(int64_t)transfer->tag};
    inquest_note_wait(comm, transfer ? WAIT_MESSAGE : WAIT_COLLECTIVE, vigil, &wait);
}

static _Atomic double *account_of(tutti_comm *comm, int rank)
{
    return rank == NOBODY ? NULL : &comm->standings[rank].awaited_seconds;
}

bool vigil_check(struct vigil *vigil, tutti_comm *comm, unsigned kind, const struct transfer *transfer)
{
    double now = clock_now();
    if (!transfer) {
        ring_time(&comm->journal.collectives, load_relaxed(&comm->journal.collectives.started), now, 0);
        charge_to(&comm->journal.charge, account_of(comm, comm->team.culprit), now);
    } else if (!vigil->checked) {
        engine_lock(); /* a match may be filling in the rank */
        charge_to(&vigil->charge, account_of(comm, transfer->rank), now);
        engine_unlock();
    }
    if (!vigil->checked)
        vigil->checked = now;
    if (now < vigil->checked + check_seconds && !vigil->has_news &&
        load_relaxed(&comm->departures) == vigil->departures)
        return false;

    engine_lock();
    const struct team *team = &comm->team;
    uint64_t moves = (transfer || team->host_count > 1 ? team->mailbox.moves : 0) + (transfer ? 0 : team->host_moves);
    vigil->idle = moves == vigil->moves ? vigil->idle + fmin(now - vigil->checked, longest_gap) : 0;
    vigil->next_question = fmin(vigil->next_question, vigil->idle + question_seconds);
    vigil->moves = moves;
    vigil->checked = now;
    if (transfer)
        charge_to(&vigil->charge, vigil->charge.account, now);
    if (!comm_has_failed(comm) && (!transfer || load_relaxed(&transfer->status) == TUTTI_PENDING)) {
        note_wait(vigil, comm, kind, transfer);
        judge(vigil, comm, kind, transfer ? transfer->rank : team->culprit, now);
    }
    vigil->has_news = load_relaxed(&comm->departures) != vigil->departures;
    vigil->departures = load_relaxed(&comm->departures);
    engine_unlock();
    return vigil->has_news || comm_has_failed(comm);
}

void vigil_end(struct vigil *vigil, tutti_comm *comm, uint64_t number)
{
    if (comm->is_inherited)
        return;
    double now = clock_now(), start = vigil->charge.since - vigil->idle;
    charge_to(&vigil->charge, NULL, now);
    if (now < start + check_seconds)
        return;
    engine_lock();
    inquest_forget_wait(comm, WAIT_MESSAGE, vigil);
    if (number)
        ring_time(&comm->journal.messages, number, start, now);
    engine_unlock();
}
