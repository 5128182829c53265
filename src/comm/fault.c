/* News goes over the links that exist, which is quick and passes stopped ranks. It also goes to the rank's neighbours
 * in the tree of those that are not gone, and again whenever that tree changes. Sending to a neighbour that has gone
 * reveals that, so in the end every live rank has all news. */
#include "comm/fault.h"

#include "base/tree.h"
#include "boot/conn.h"
#include "coll/shm/shm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SHORTCUTS = 32 }; /* links outside the tree that a rank sends news on */

/* Two strings follow the facts: the cause of a failure, and the text of the first loss. */
struct news {
    int32_t status; /* TUTTI_OK unless the communicator has failed */
    int32_t has_collective_cause;
    int32_t first_lost;
    struct job_abort job_abort;
    uint32_t fact_count;
    struct fact {
        int32_t rank, fate, witness;
    } facts[];
};

static void ask_for_review(tutti_comm *comm)
{
    comm->needs_review = !list_is_empty(&comm->all_series);
    if (comm->needs_review)
        events_post(comm->engine, NULL, &comm->team.mailbox);
}

/* ---- Telling ---- */

/* All facts go in one message, or a rank could learn of the others' eviction without its own. `facts_after` is a value
 * of comm->news. */
static void leave_news(tutti_comm *comm, struct mailbox_address to, struct news *head, const char *cause,
                       uint32_t facts_after)
{
    for (int rank = 0; facts_after < comm->news && rank < comm->team.size; rank++)
        head->fact_count += comm->members[rank].noted_at > facts_after;
    const char *loss_text = head->fact_count && comm->loss_text ? comm->loss_text : "";
    size_t bytes = sizeof *head + head->fact_count * sizeof *head->facts + strlen(cause) + strlen(loss_text) + 2;
    struct news *news = malloc(bytes);
    if (!news) {
        peer_drop(to.peer, TUTTI_ERR_MEMORY, "out of memory");
        return;
    }
    *news = *head;
    news->job_abort = comm->job_abort;
    news->first_lost = *loss_text ? comm->first_lost : NOBODY;
    struct fact *fact = news->facts;
    for (int rank = 0; fact < news->facts + news->fact_count; rank++)
        if (comm->members[rank].noted_at > facts_after)
            *fact++ = (struct fact){rank, comm_fate(comm, rank), comm->diag.members[rank].witness};
    stpcpy(stpcpy((char *)fact, cause) + 1, loss_text);
    link_leave_notice(&comm->team.mailbox, to, CONTROL_NEWS, news, bytes);
    free(news);
}

static void leave_update(tutti_comm *comm, int rank)
{
    struct member *member = &comm->members[rank];
    struct news head = {TUTTI_OK};
    const char *cause = "";
    if (comm->failed_at > member->told_at) {
        head.status = comm->has_failed_everywhere ? comm->status : TUTTI_OK;
        head.has_collective_cause = !comm->has_failed_everywhere;
        cause = comm->has_failed_everywhere ? comm->cause : comm->collective_cause;
    }
    leave_news(comm, team_address(&comm->team, rank), &head, cause, member->told_at);
    member->told_at = comm->news;
}

static bool is_behind(const tutti_comm *comm, int rank)
{
    return rank != comm->team.rank && comm->members[rank].told_at != comm->news && !comm->members[rank].left_as;
}

void fault_update(tutti_comm *comm, int rank)
{
    if (!is_behind(comm, rank))
        return;
    peer_connect(comm_peer(comm, rank), false);
    leave_update(comm, rank);
}

void fault_send(tutti_comm *comm, int rank, enum control_kind kind, const void *data, size_t bytes)
{
    fault_update(comm, rank);
    comm_send_control(comm, rank, kind, data, bytes);
}

void fault_tell(tutti_comm *comm, struct mailbox_address to)
{
    leave_news(comm, to, &(struct news){load_relaxed(&comm->status)}, comm->cause, comm->news);
}

/* In a mesh, an informant on this host has told the host's ranks itself. That ranks have merely left is not worth
 * spreading. */
static void spread(tutti_comm *comm, int informant)
{
    const struct team *team = &comm->team;
    if (!comm->members || (comm->first_lost == NOBODY && !comm->failed_at && !comm->job_abort.is_set))
        return;
    struct tree_node node = tree_node_of(team->rank, team->size, comm->is_gone);
    for (int i = tree_neighbour_count(&node) - 1; i >= 0; i--)
        fault_update(comm, tree_neighbour(&node, i));
    int own_host = team->members[team->rank].host;
    bool host_is_told = informant == team->rank ||
                        (informant != NOBODY && team->is_host_meshed && team->members[informant].host == own_host);
    for (int i = 1, shortcuts = 0; i < team->size && shortcuts < MAX_SHORTCUTS; i++) {
        int rank = team->rank + i < team->size ? team->rank + i : team->rank + i - team->size;
        if (!team_has_link(team, rank) || (host_is_told && team->members[rank].host == own_host))
            continue;
        fault_update(comm, rank);
        shortcuts += !comm->is_gone[rank];
    }
}

void fault_spread(tutti_comm *comm)
{
    spread(comm, NOBODY);
}

/* An evicted rank that comes back must not conclude that this one has only left, and so go on without a quorum. */
void fault_close(tutti_comm *comm)
{
    for (int rank = 0; comm->members && comm->lost_count && rank < comm->team.size; rank++)
        if (comm_fate(comm, rank) == FATE_EVICTED && is_behind(comm, rank))
            leave_update(comm, rank);
}

/* ---- Failures ---- */

static void stop_collectives(tutti_comm *comm)
{
    store_release(&comm->collectives_have_failed, true); /* pairs with collectives_have_failed() */
    store_relaxed(&comm->has_queue, true);
    engine_wake(comm->engine);
}

bool comm_fail(tutti_comm *comm, tutti_status status, const char *cause)
{
    assert(holds_engine_lock && is_error(status));
    if (comm_has_failed(comm))
        return false;
    snprintf(comm->cause, sizeof comm->cause, "%s", cause);
    text_sanitize(comm->cause);
    store_release(&comm->status, status); /* pairs with comm_has_failed() */
    store_release(&comm->is_open, false);
    mailbox_fail(&comm->team.mailbox, status);
    diag_note_failure(&comm->diag, status, comm->cause);
    stop_collectives(comm);
    ask_for_review(comm);
    return true;
}

static void note_failure(tutti_comm *comm, tutti_status status, const char *cause)
{
    if (!comm_fail(comm, status, cause))
        return;
    comm->has_failed_everywhere = true;
    comm->failed_at = ++comm->news;
}

void comm_fail_everywhere(tutti_comm *comm, tutti_status status, const char *cause)
{
    if (comm_has_failed(comm))
        return;
    note_failure(comm, status, cause);
    spread(comm, NOBODY);
}

static void note_collective_failure(tutti_comm *comm, const char *cause)
{
    if (collectives_have_failed(comm))
        return;
    snprintf(comm->collective_cause, sizeof comm->collective_cause, "%s", cause);
    text_sanitize(comm->collective_cause);
    comm->failed_at = ++comm->news;
    stop_collectives(comm);
}

/* Most ranks of a host find this for themselves, so the tree is enough there. */
void collectives_fail_everywhere(tutti_comm *comm, const char *cause)
{
    note_collective_failure(comm, cause);
    spread(comm, comm->team.rank);
}

void fault_note_job_abort(tutti_comm *comm, struct job_abort abort)
{
    if (!abort.is_set || comm->job_abort.is_set)
        return;
    comm->job_abort = abort;
    comm->news++;
}

/* ---- Fates ---- */

/* Tells whether it is new. A rank that has left may yet turn out lost, but a loss is final. */
static bool note_fate(tutti_comm *comm, int rank, enum fate fate, int witness)
{
    assert(comm->members && rank >= 0 && rank < comm->team.size && fate != FATE_PRESENT);
    if (comm_fate(comm, rank) == fate || comm_is_lost(comm, rank))
        return false;
    diag_note_fate(&comm->diag, rank, fate, witness);
    comm->is_gone[rank] = true;
    comm->members[rank].noted_at = ++comm->news;
    mailbox_settle_cancels(&comm->team.mailbox, rank);
    ask_for_review(comm);
    engine_wake(comm->engine);
    return true;
}

/* `text` may be NULL. */
static void note_loss(tutti_comm *comm, int rank, const char *text)
{
    comm->lost_since = clock_now();
    comm->diag.may_diverge = comm->tolerates_losses;
    if (rank != comm->team.rank) {
        comm->members[rank].lost_as = ++comm->lost_count;
        store_relaxed(&comm->has_new_loss, true);
    }
    if (comm->first_lost == NOBODY) {
        comm->first_lost = rank;
        comm->loss_text = strdup(text ? text : LOSS_TEXT(&comm->diag, rank));
    }
}

/* The failure stays with this rank: the others may tolerate its loss, and may have evicted it already. */
static void withdraw(tutti_comm *comm, tutti_status status, const char *text)
{
    comm->withdrawal = status;
    comm->withdrawal_text = strdup(text);
    comm_fail(comm, status == TUTTI_ERR_QUORUM ? TUTTI_ERR_LOST : status, TEXT("\"%s\": %s", comm->name, text));
}

static void note_own_loss(tutti_comm *comm, enum fate fate, int witness)
{
    char *text = EMPTY_TEXT;
    if (peer_is_suspected(comm_peer(comm, witness)))
        text_append(text, ERROR_BYTES, "%s; ", LOSS_TEXT(&comm->diag, witness));
    if (fate == FATE_NO_QUORUM)
        text_append(text, ERROR_BYTES,
                    "too few of the %d ranks are in reach for a quorum, so %s may not go on (TUTTI_QUORUM=0 "
                    "allows it, in a job that is fenced by other means)",
                    comm->team.size, TEAM_RANK_TEXT(&comm->team, comm->team.rank));
    else
        text_append(text, ERROR_BYTES, "the others go on without this rank: %s",
                    LOSS_TEXT(&comm->diag, comm->team.rank));
    withdraw(comm, TUTTI_ERR_QUORUM, text);
}

static void note_fact(tutti_comm *comm, struct fact fact, const char *text)
{
    bool is_own = fact.rank == comm->team.rank;
    if ((is_own && fact.fate == FATE_LEFT) || !note_fate(comm, fact.rank, (enum fate)fact.fate, fact.witness) ||
        fact.fate == FATE_LEFT)
        return;
    note_loss(comm, fact.rank, text);
    if (is_own)
        note_own_loss(comm, (enum fate)fact.fate, fact.witness);

    /* A wait for the rank ends at once only on this rank's own evidence, which on one host costs next to nothing. */
    if (fact.fate == FATE_EXITED && comm->team.members[fact.rank].host == comm->team.members[comm->team.rank].host)
        peer_connect(comm_peer(comm, fact.rank), false);
}

void fault_note_lost(tutti_comm *comm, int rank, enum fate fate, int witness)
{
    assert(fate >= FATE_EXITED);
    note_fact(comm, (struct fact){rank, fate, witness}, NULL);
}

/* In a mesh, the other ranks of an exited one's host see the exit for themselves, so it counts as their informant. If
 * that is all the ranks, and there is no earlier news for a new neighbour, nobody needs telling. A process that had no
 * link to this one has said no goodbye here, but its host's arena may show that it left first. */
void fault_note_left(tutti_comm *comm, int rank)
{
    if (comm->members[rank].left_as)
        return;
    peer_drain(comm_peer(comm, rank));
    enum peer_state state = peer_state(comm_peer(comm, rank));
    if (state == PEER_EXITED && !team_has_link(&comm->team, rank) && shm_has_closed(&comm->team, rank))
        state = PEER_LEFT;
    enum fate fate = state == PEER_EXITED ? FATE_EXITED : state == PEER_WITHDRAWN ? FATE_OWN_LIMIT : FATE_LEFT;
    comm->members[rank].left_as = ++comm->left_count;
    assert(comm->left_count <= (uint32_t)comm->team.size);
    note_fact(comm, (struct fact){rank, fate, rank}, NULL);
    if (fate != FATE_EXITED || comm->team.host_count > 1 || !comm->team.is_host_meshed || comm->news > 1)
        spread(comm, state == PEER_WITHDRAWN ? NOBODY : rank);
    engine_wake(comm->engine);
}

void fault_withdraw(tutti_comm *comm, tutti_status status)
{
    int own = comm->team.rank;
    const char *text = TEXT("%s has hit a limit of its own: %s", MEMBER_TEXT(&comm->team, own), tutti_last_error());
    if (!note_fate(comm, own, FATE_OWN_LIMIT, own))
        return;
    note_loss(comm, own, text);
    withdraw(comm, status, text);
    spread(comm, NOBODY);
}

void fault_check_descriptors(tutti_comm *comm, double seconds)
{
    if (seconds >= STARVED_SECONDS && conns_starved_seconds(comm->engine) >= STARVED_SECONDS)
        fault_withdraw(comm, fail(TUTTI_ERR_SYSTEM, "it has no descriptor for a connection; raise ulimit -n"));
}

tutti_status fault_own_loss(const tutti_comm *comm)
{
    assert(comm->withdrawal != TUTTI_OK);
    return fail(comm->withdrawal, "%s", comm->withdrawal_text ? comm->withdrawal_text : comm->cause);
}

/* An eviction is one communicator's, so only an exit is recorded in this one too. */
const char *fault_find_loss(tutti_comm *comm)
{
    list_for_each(tutti_comm, other, &comm->engine->comms, in_all) {
        for (int rank = 0; other->first_lost != NOBODY && comm->first_lost == NOBODY && rank < comm->team.size;
             rank++) {
            if (comm_contact(comm, rank) != comm_contact(other, other->first_lost) || rank == comm->team.rank)
                continue;
            if (comm_fate(other, other->first_lost) == FATE_EXITED) {
                fault_note_lost(comm, rank, FATE_EXITED, rank);
                spread(comm, NOBODY);
            } else if (comm_fate(other, other->first_lost) != FATE_DESERTED && other->loss_text) {
                return other->loss_text;
            }
        }
    }
    return comm->loss_text;
}

const tutti_comm *fault_find_damaged(const tutti_comm *comm, int rank)
{
    list_for_each(tutti_comm, other, &comm->engine->comms, in_all)
        for (int i = 0; other->loss_text && other->members && i < other->team.size; i++)
            if (comm_contact(other, i) == comm_contact(comm, rank))
                return other;
    return NULL;
}

/* ---- Hearing ---- */

static bool is_valid(const tutti_comm *comm, const struct fact *fact)
{
    return fact->rank >= 0 && fact->rank < comm->team.size && fact->witness >= 0 && fact->witness < comm->team.size &&
           fact->fate > FATE_PRESENT && fact->fate < FATES;
}

void fault_receive(tutti_comm *comm, struct control_message *message, int sender)
{
    const struct news *news = (const void *)message->data;
    if (message->bytes < sizeof *news || message->bytes < sizeof *news + news->fact_count * sizeof *news->facts + 2)
        return;
    const struct fact *end = news->facts + news->fact_count;
    const char *cause = (const char *)end, *last = &message->data[message->bytes - 1];
    message->data[message->bytes - 1] = '\0';
    const char *loss_text = cause + min_size(strlen(cause) + 1, (size_t)(last - cause));
    uint32_t before = comm->news;
    bool may_fail_others = comm_fate(comm, sender) < FATE_EVICTED;
    for (const struct fact *fact = news->facts; fact < end; fact++) /* the sender's first loss is the likeliest cause */
        if (is_valid(comm, fact) && fact->rank == news->first_lost)
            note_fact(comm, *fact, loss_text);
    for (const struct fact *fact = news->facts; fact < end; fact++)
        if (is_valid(comm, fact))
            note_fact(comm, *fact, NULL);
    if (may_fail_others && news->job_abort.rank >= 0 && news->job_abort.rank < TUTTI_MAX_RANKS)
        fault_note_job_abort(comm, news->job_abort);
    if (may_fail_others && is_error(news->status))
        note_failure(comm, (tutti_status)news->status, cause);
    else if (may_fail_others && news->has_collective_cause)
        note_collective_failure(comm, cause);
    if (comm->members[sender].told_at == before)
        comm->members[sender].told_at = comm->news;
    if (comm->news != before)
        spread(comm, sender);
}
