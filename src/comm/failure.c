/* A failure floods along whatever connections there are, which reach all ranks from the start. A rank that merely
 * leaves says nothing: whoever waits for it asks, and the question comes back. */
#include "comm/failure.h"

#include "comm/making.h"
#include "link/peer.h"
#include "watch/survey.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double check_seconds = 0.01;
static const double first_question = 0.1, question_seconds = 0.4;
static const double grace_seconds = 0.3; /* after a loss, for calls that the lost rank had done its part in */
static const double longest_gap = 1;     /* between checks that counts as waiting: this process may have been stopped */
static const double stranded_seconds = 0.8;
enum { MOST_HEIRS = 64 }; /* of a rank's last words */

/* One of a rank's collectives. The answer tells of the same one of the other rank's. */
struct question {
    uint64_t number, digest;
};

struct failure_notice {
    int32_t status, lost; /* the second is a rank, or NOBODY */
    char text[ERROR_BYTES];
};

static struct {
    struct list noticed; /* communicators */
    bool has_connections, has_departures;
} news;

void text_append_member(char *text, size_t capacity, const tutti_comm *comm, int rank)
{
    const struct card *card = &comm->team.members[rank].address.peer->card;
    text_append(text, capacity, "rank %d (host %s, pid %d)", rank, card->host, card->pid);
}

void text_append_fate(char *text, size_t capacity, const tutti_comm *comm, int rank)
{
    text_append_member(text, capacity, comm, rank);
    text_append_ending(text, capacity, comm, rank);
}

void text_append_ending(char *text, size_t capacity, const tutti_comm *comm, int rank)
{
    const struct peer *peer = comm->team.members[rank].address.peer;
    if (peer->fate == PEER_UNREACHABLE)
        text_append(text, capacity, " cannot be reached from host %s: %s", own_card.host,
                    peer->fate_detail ? peer->fate_detail : "no memory");
    else if (peer->fate == PEER_EXITED && !peer->link && peer->fate_detail)
        text_append(text, capacity, " exited, or is behind a firewall: %s", peer->fate_detail);
    else if (peer->fate == PEER_EXITED)
        text_append(text, capacity, " exited");
    else
        text_append(text, capacity, "%s",
                    comm->standings[rank].departure ? " has destroyed its communicator" : " is lost");
}

bool comm_has_lost_touch(const tutti_comm *comm, int rank)
{
    return comm->standings[rank].departure || comm->standings[rank].is_lost;
}

/* ---- Spreading the word ---- */

static void tell(tutti_comm *comm, struct mailbox_address to, enum notice_kind kind, int lost, const char *text)
{
    struct failure_notice notice = {load_relaxed(&comm->status), lost, ""};
    text_append(notice.text, sizeof notice.text, "%s", text);
    link_notify(&comm->team.mailbox, to, kind, &notice,
                offsetof(struct failure_notice, text) + strlen(notice.text) + 1);
}

/* A host's ranks are all connected, so an informant on this host has told them itself. */
static void flood(tutti_comm *comm, enum notice_kind kind, int lost, const char *text, int informant)
{
    const struct team *team = &comm->team;
    for (int rank = 0; comm->standings && rank < team->size; rank++) {
        const struct team_member *member = &team->members[rank];
        bool is_told = informant != NOBODY && (rank == informant || (team->members[informant].host == member->host &&
                                                                     team->members[team->rank].host == member->host));
        if (rank != team->rank && !is_told && member->address.peer->link && !comm->standings[rank].departure)
            tell(comm, member->address, kind, lost, text);
    }
}

bool comm_fail(tutti_comm *comm, tutti_status status, const char *cause)
{
    if (comm_has_failed(comm))
        return false;
    snprintf(comm->cause, sizeof comm->cause, "%s", cause);
    text_sanitize(comm->cause);
    store_release(&comm->status, status); /* pairs with comm_has_failed() */
    store_release(&comm->is_open, false);
    mailbox_fail(&comm->team.mailbox, status);
    inquest_close(comm);
    for (int kind = WAIT_COLLECTIVE; kind <= WAIT_MESSAGE; kind++)
        comm->inquest.waits[kind].waiter = NULL;
    if (comm->making)
        making_end(comm->making);
    bell_ring(own_bell);
    return true;
}

static void fail_and_flood(tutti_comm *comm, tutti_status status, const char *cause, int informant)
{
    if (comm_fail(comm, status, cause))
        flood(comm, NOTICE_FAILED, comm->lost_since ? comm->first_lost : NOBODY, comm->cause, informant);
}

void comm_fail_everywhere(tutti_comm *comm, tutti_status status, const char *cause)
{
    fail_and_flood(comm, status, cause, NOBODY);
}

static bool mark_lost(tutti_comm *comm, int rank, const char *text)
{
    if (comm->standings[rank].is_lost || rank == comm->team.rank)
        return false;
    comm->standings[rank].is_lost = true;
    if (rank == 0)
        muster_pass_on_verdict(comm);
    if (!comm->lost_since) {
        comm->lost_since = clock_now();
        comm->first_lost = rank;
        comm->loss_text = strdup(text);
    }
    return true;
}

void comm_learn_loss(tutti_comm *comm, int rank, const char *text, int informant)
{
    if (mark_lost(comm, rank, text))
        flood(comm, NOTICE_LOST, rank, text, informant);
}

/* A call in which this rank has heard from all others has been compared with theirs, and so have all before it. */
void comm_leave_last_words(tutti_comm *comm)
{
    const struct team *team = &comm->team;
    struct act act;
    uint64_t last = UINT64_MAX;
    if (!ring_read(&comm->journal.collectives, &last, 1, &act) || act_hears_all(&act, team->rank))
        return;
    struct report *report = report_create(&(struct query){comm->identity, .depth = 16, .is_subject_alone = true});
    for (int i = 1, heirs = 0; report && i < team->size; i++) {
        int rank = (team->rank + i) % team->size;
        if (team->members[rank].address.peer->link && !comm_has_lost_touch(comm, rank) &&
            (rank == act.rank || heirs++ < MOST_HEIRS))
            link_notify(&team->mailbox, team->members[rank].address, NOTICE_LAST_WORDS, report, report->bytes);
    }
    free(report);
}

/* ---- Vigils ---- */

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

/* Catches the calls that are so unlike that they exchange no message. A rank that is too far ahead to remember has
 * long sent all that it ever will for this one. */
static void take_answer(tutti_comm *comm, const struct question *answer, int sender)
{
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

/* ---- News ---- */

void news_note(struct peer *peer, struct mailbox *mailbox)
{
    tutti_comm *comm = mailbox ? container_of(mailbox, tutti_comm, team.mailbox) : NULL;
    if (comm && list_is_empty(&comm->in_noticed))
        list_append(&news.noticed, &comm->in_noticed);
    news.has_connections |= !comm;
    news.has_departures |= !comm && peer->fate != PEER_PRESENT;
    loop_kick();
}

static void note_departure(tutti_comm *comm, int rank)
{
    if (comm->standings[rank].departure)
        return;
    struct peer *peer = comm->team.members[rank].address.peer;
    peer_drain(peer);
    comm->standings[rank].departure = ++comm->departures;
    if (peer->fate == PEER_EXITED || peer->fate == PEER_UNREACHABLE) {
        char text[ERROR_BYTES] = "";
        text_append_fate(text, sizeof text, comm, rank);
        comm_learn_loss(comm, rank, text, peer->fate == PEER_EXITED ? rank : NOBODY);
    }
    bell_ring(own_bell);
}

static int sender_of(const tutti_comm *comm, const struct notice *notice)
{
    bool has_rank = notice->source >= 0 && notice->source < comm->team.size;
    for (int rank = has_rank ? notice->source : 0; comm->standings && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.id == notice->sender &&
            comm->team.members[rank].address.peer == notice->peer)
            return rank;
    return NOBODY;
}

static void take_failure(tutti_comm *comm, struct notice *notice, int sender)
{
    const struct failure_notice *failure = (const void *)notice->data;
    if (notice->bytes <= offsetof(struct failure_notice, text) || failure->lost < NOBODY ||
        failure->lost >= comm->team.size)
        return;
    notice->data[notice->bytes - 1] = '\0';
    if (notice->kind == NOTICE_LOST && failure->lost != NOBODY)
        comm_learn_loss(comm, failure->lost, failure->text, sender);
    if (notice->kind != NOTICE_FAILED || failure->status <= TUTTI_PENDING || failure->status > TUTTI_ERR_CANCELLED)
        return;
    if (failure->lost != NOBODY)
        mark_lost(comm, failure->lost, failure->text);
    fail_and_flood(comm, (tutti_status)failure->status, failure->text, sender);
}

static void take_question(tutti_comm *comm, const struct notice *notice)
{
    struct mailbox_address back = {notice->peer, notice->sender};
    struct question answer = question_about(comm, ((const struct question *)notice->data)->number);
    if (comm_has_failed(comm))
        tell(comm, back, NOTICE_FAILED, comm->lost_since ? comm->first_lost : NOBODY, comm->cause);
    else
        link_notify(&comm->team.mailbox, back, NOTICE_ANSWER, &answer, sizeof answer);
}

static void take_last_words(tutti_comm *comm, const struct notice *notice)
{
    struct report *report = report_accept(notice->data, notice->bytes);
    const struct post *post = report && report->post_count ? report->posts : NULL;
    if (post && post->identity == comm->identity && post->size == comm->team.size &&
        !comm->standings[post->rank].last_words)
        comm->standings[post->rank].last_words = report;
    else
        free(report);
}

static void take_notice(tutti_comm *comm, struct notice *notice)
{
    int sender = sender_of(comm, notice);
    if (notice->kind == NOTICE_QUESTION && notice->bytes == sizeof(struct question))
        take_question(comm, notice);
    else if (sender != NOBODY && notice->kind == NOTICE_ANSWER && notice->bytes == sizeof(struct question))
        take_answer(comm, (const struct question *)notice->data, sender);
    else if (sender != NOBODY && notice->kind == NOTICE_LOGGED)
        inquest_take_logged(comm, notice);
    else if (sender != NOBODY && notice->kind == NOTICE_LAST_WORDS)
        take_last_words(comm, notice);
    else if (sender != NOBODY && (notice->kind == NOTICE_SURVEY || notice->kind == NOTICE_REPORT))
        survey_take_notice(comm, notice, sender);
    else if (sender != NOBODY && notice->kind == NOTICE_CLOSED)
        note_departure(comm, sender);
    else if (sender != NOBODY && notice->kind <= NOTICE_LOST)
        take_failure(comm, notice, sender);
    else if (sender != NOBODY && muster_take_notice(comm, notice, sender))
        return;
    notice_free(notice);
}

/* They wait while the communicator does not know its members, unless it never will; and until a shrink is complete,
 * which must succeed on all ranks or on none. */
static void take_notices(tutti_comm *comm)
{
    struct list *notices = &comm->team.mailbox.notices;
    if (comm->making && comm->making->kind == MAKING_SHRINK)
        return;
    while ((comm->standings || comm_has_failed(comm)) && !list_is_empty(notices))
        take_notice(comm, container_of(notices->next, struct notice, in_mailbox));
}

static bool take_all_notices(void)
{
    bool had_any = !list_is_empty(&news.noticed);
    while (!list_is_empty(&news.noticed)) {
        tutti_comm *comm = container_of(news.noticed.next, tutti_comm, in_noticed);
        list_remove(&comm->in_noticed);
        take_notices(comm);
    }
    return had_any;
}

static void note_departures(tutti_comm *comm)
{
    for (int rank = 0; comm->standings && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.peer->fate != PEER_PRESENT)
            note_departure(comm, rank);
}

/* Notices come first: a rank's last words say more than its going does. */
void news_take(void)
{
    while (take_all_notices() || news.has_connections) {
        bool has_departures = news.has_departures;
        news.has_connections = news.has_departures = false;
        if (has_departures)
            list_for_each(tutti_comm, comm, &all_comms, in_all)
                note_departures(comm);
        makings_review();
    }
}

void news_recall(tutti_comm *comm)
{
    if (!list_is_empty(&comm->team.mailbox.notices))
        news_note(NULL, &comm->team.mailbox);
    for (int rank = 0; comm->standings && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.peer->fate != PEER_PRESENT)
            news_note(comm->team.members[rank].address.peer, NULL);
}

void news_open(void)
{
    list_init(&news.noticed);
    news.has_connections = news.has_departures = false;
}
