/* Runs a consensus for each call, over control messages. Calls with one tag form a series, and run one at a time.
 *
 * Shrinks are one series, and agreements on flags another. Their calls are numbered, and a rank that has finished one
 * repeats its result to any rank that still asks. A rank misses the shrinks that exclude it, so one that hears a higher
 * number takes it. Other series need no numbers: their tree is fixed, and each edge carries the calls in order.
 *
 * A member that has accepted no value may abort the call, since no other can have decided. If it gives the call up
 * later, at a timeout or by the program's abort, others may yet commit. It then counts as left out by them. */
#include "comm/agree.h"

#include "comm/consensus.h"
#include "comm/exclusion.h"
#include "comm/fault.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TAG_SHRINKS = 1, TAG_FLAGS = 2, HASHED_TAG = 4 };
enum { PROGRAM_FLAGS, ALL_ACKNOWLEDGED }; /* the words of a consensus's flags */

static const double tick_seconds = 0.2;
static const double telling_seconds = 30; /* time enough for a quorum to evict a rank that cannot be told */
static const double relay_seconds = 1;    /* so that the first to time out is a rank whose neighbour never came */

/* Starts every message. */
struct header {
    uint64_t tag, list_hash;
    uint64_t number; /* from 1 in a numbered series, and otherwise 0 */
};

struct agree_message {
    struct header header;
    struct consensus_message body;
    char entries[];
};

struct agree_abort {
    struct header header;
    int32_t status;
    int32_t is_late; /* the rank that gave up had accepted a value */
    char text[ERROR_BYTES];
};

/* The sender will not commit call `skipped`. The header has the number of its current or next call. */
struct agree_ahead {
    struct header header;
    uint64_t skipped;
};

/* It lasts while it has calls or messages. */
struct series {
    uint64_t tag; /* first, for compare_tags() */
    struct list in_parent;
    struct list calls; /* only the first runs */
    struct list inbox; /* messages for calls that this rank has yet to make */
};

struct agreement {
    struct agree_call call;
    tutti_comm *parent;
    struct series *series;
    struct list in_series; /* until this rank's part has ended */
    struct header header;
    struct consensus consensus;
    struct timer timer;
    int ticks;
    double timeout;        /* its own, as in comm_timeout() */
    double started_at;     /* 0 while an earlier call of its series runs */
    uint32_t news;         /* the parent's, when the view was last checked */
    uint32_t acknowledged; /* the parent's, at the call */
    bool is_orphan;        /* its caller has given up, but it must keep its place in the series */

    _Atomic tutti_status status;
    uint64_t flags;
    char cause[ERROR_BYTES];

    struct agree_message *outbox;
    bool *is_gone, *is_heard; /* by place */
    int places[];             /* by rank in the parent; NOBODY if it is not a member */
};

static int member_at(const struct agreement *agreement, int place)
{
    return agreement->call.members ? agreement->call.members[place] : place;
}

static bool is_numbered(uint64_t tag)
{
    return tag == TAG_SHRINKS || tag == TAG_FLAGS;
}

static uint32_t *past_calls(tutti_comm *parent, uint64_t tag)
{
    assert(is_numbered(tag));
    return tag == TAG_SHRINKS ? &parent->past_shrinks : &parent->past_flag_agreements;
}

static bool is_running(const struct agreement *agreement)
{
    return !list_is_empty(&agreement->in_series);
}

static void send_to(struct consensus *consensus, int to, const struct consensus_message *body, const void *entries,
                    size_t bytes)
{
    struct agreement *agreement = container_of(consensus, struct agreement, consensus);
    *agreement->outbox = (struct agree_message){agreement->header, *body};
    memcpy(agreement->outbox->entries, entries, bytes);
    fault_send(agreement->parent, member_at(agreement, to), CONTROL_AGREE, agreement->outbox,
               sizeof *agreement->outbox + bytes);
}

/* ---- Ending ---- */

static void set_result(struct agreement *agreement, tutti_status status, const char *cause)
{
    if (agreement->status != TUTTI_PENDING)
        return;
    snprintf(agreement->cause, sizeof agreement->cause, "%s", cause);
    store_release(&agreement->status, status); /* pairs with agree_status() */
    engine_wake(agreement->parent->engine);
}

/* An error's text, which lasts as that of TEXT() does. */
#define CAUSE_TEXT(agreement, detail) \
    TEXT("%s of \"%s\": %s", (agreement)->call.verb, (agreement)->parent->name, detail)

static void finish(struct agreement *agreement, tutti_status status, const char *cause)
{
    tutti_comm *parent = agreement->parent;
    bool is_committed = agreement->consensus.phase == CONSENSUS_DECIDED;
    uint32_t number = (uint32_t)agreement->header.number;
    list_remove(&agreement->in_series);
    timer_cancel(&agreement->timer);
    diag_forget_wait(&parent->diag, WAIT_CREATION, agreement);
    if (number)
        *past_calls(parent, agreement->header.tag) = number;
    if (number && agreement->header.tag == TAG_SHRINKS) {
        for (int rank = 0; rank < parent->team.size; rank++)
            if (agreement->places[rank] != NOBODY)
                *(is_committed ? &parent->members[rank].committed_shrink : &parent->members[rank].aborted_shrink) =
                    number;
        exclusion_end(parent, agreement->places, is_committed);
    }
    set_result(agreement, status, cause);
}

static void send_abort(tutti_comm *parent, int rank, const struct agree_abort *abort)
{
    fault_send(parent, rank, CONTROL_AGREE_ABORT, abort, offsetof(struct agree_abort, text) + strlen(abort->text) + 1);
}

/* Tells the neighbours, apart from `informant`, which may be NOBODY. */
static void spread_abort(struct agreement *agreement, const struct agree_abort *abort, int informant)
{
    tutti_comm *parent = agreement->parent;
    const struct consensus *consensus = &agreement->consensus;
    for (int i = 0; consensus->view && i < tree_neighbour_count(&consensus->node); i++) {
        int rank = member_at(agreement, tree_neighbour(&consensus->node, i));
        if (rank != informant && !parent->is_gone[rank])
            send_abort(parent, rank, abort);
    }
    for (int rank = 0; abort->is_late && rank < parent->team.size; rank++)
        if (agreement->places[rank] != NOBODY && parent->members[rank].its_exclusion == INCLUDED)
            parent->members[rank].its_exclusion = EXCLUDED;
    if (abort->header.tag == TAG_SHRINKS &&
        (parent->last_shrink_abort || (parent->last_shrink_abort = malloc(sizeof *abort))))
        *parent->last_shrink_abort = *abort;
    finish(agreement, (tutti_status)abort->status, abort->text);
}

static void abort_call(struct agreement *agreement, tutti_status status, const char *cause)
{
    struct agree_abort abort = {agreement->header, status, agreement->consensus.ballot > 0};
    text_append(abort.text, sizeof abort.text, "%s", cause);
    spread_abort(agreement, &abort, NOBODY);
}

static void commit_call(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent;
    if (agreement->status == TUTTI_PENDING)
        agreement->flags = agreement->consensus.flags[PROGRAM_FLAGS];
    if (agreement->call.kind != AGREE_FLAGS || agreement->consensus.flags[ALL_ACKNOWLEDGED]) {
        finish(agreement, TUTTI_OK, "");
        return;
    }
    int lost = 0; /* the latest loss is the likeliest to be unacknowledged, here or on another rank */
    for (int rank = 0; rank < parent->team.size; rank++)
        lost = parent->members[rank].lost_as > parent->members[lost].lost_as ? rank : lost;
    finish(agreement, TUTTI_ERR_LOST, CAUSE_TEXT(agreement, LOSS_TEXT(&parent->diag, lost)));
}

/* ---- Members that are gone ---- */

/* Whether the member has destroyed the parent without doing its part, rather than after finishing. No member finishes a
 * uniform call before this rank has accepted a value. In other calls, a neighbour's last message comes before it
 * leaves. */
static bool has_deserted(const struct agreement *agreement, int place)
{
    const struct consensus *consensus = &agreement->consensus;
    int rank = member_at(agreement, place);
    if (consensus->is_uniform)
        return !consensus->ballot && comm_fate(agreement->parent, rank) == FATE_LEFT;
    return (agreement->parent->members[rank].left_as || comm_has_left_out_of_reach(agreement->parent, rank)) &&
           tree_find_neighbour(&consensus->node, place) >= 0;
}

static void note_deserters(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent;
    uint32_t news = parent->news;
    for (int place = 0; place < agreement->call.count; place++)
        if (has_deserted(agreement, place))
            fault_note_lost(parent, member_at(agreement, place), FATE_DESERTED, parent->team.rank);
    if (parent->news != news)
        fault_spread(parent);
}

static void update_view(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent;
    struct consensus *consensus = &agreement->consensus;
    uint64_t flags[CONSENSUS_FLAG_WORDS] = {[PROGRAM_FLAGS] = agreement->call.flags, [ALL_ACKNOWLEDGED] = true};
    bool is_new = !consensus->view;
    int lost = NOBODY;
    note_deserters(agreement);
    agreement->news = parent->news;
    for (int place = 0; place < agreement->call.count; place++) {
        int rank = member_at(agreement, place);
        bool is_gone = consensus->is_uniform && parent->is_gone[rank];
        is_new |= is_gone != agreement->is_gone[place];
        agreement->is_gone[place] = is_gone;
        flags[ALL_ACKNOWLEDGED] &= parent->members[rank].lost_as <= agreement->acknowledged;
        lost = comm_is_lost(parent, rank) && (lost == NOBODY || rank == parent->first_lost) ? rank : lost;
    }
    if (lost != NOBODY && agreement->call.kind <= AGREE_SHRINK && !consensus->ballot)
        abort_call(agreement, TUTTI_ERR_LOST, CAUSE_TEXT(agreement, LOSS_TEXT(&parent->diag, lost)));
    else if (is_new)
        consensus_enter_view(consensus, agreement->is_gone, flags);
}

/* ---- Messages for a running call ---- */

static void send_ahead(tutti_comm *parent, int rank, uint64_t skipped)
{
    struct agree_ahead ahead = {{TAG_SHRINKS, 0, parent->past_shrinks + 1}, skipped};
    fault_send(parent, rank, CONTROL_AGREE_AHEAD, &ahead, sizeof ahead);
}

/* A value that this rank has accepted may be decided, unless a member says that it has skipped this very call. */
static bool may_renumber(const struct agreement *agreement, const struct control_message *message)
{
    const struct agree_ahead *ahead = (const void *)message->data;
    return agreement->header.tag == TAG_SHRINKS && ahead->header.number > agreement->header.number &&
           (!agreement->consensus.ballot ||
            (message->kind == CONTROL_AGREE_AHEAD && ahead->skipped == agreement->header.number));
}

/* The neighbours may be waiting for an answer under the old number. */
static void renumber(struct agreement *agreement, uint64_t number)
{
    struct consensus *consensus = &agreement->consensus;
    agreement->parent->past_shrinks = (uint32_t)number - 1;
    for (int i = 0; i < tree_neighbour_count(&consensus->node); i++)
        send_ahead(agreement->parent, member_at(agreement, tree_neighbour(&consensus->node, i)),
                   agreement->header.number);
    agreement->header.number = number;
    consensus->view = consensus->ballot = 0;
    memset(agreement->is_heard, 0, (size_t)agreement->call.count);
    update_view(agreement);
}

static void handle_abort(struct agreement *agreement, const struct control_message *message)
{
    struct agree_abort abort = {0};
    memcpy(&abort, message->data, min_size(message->bytes, offsetof(struct agree_abort, text) + ERROR_BYTES - 1));
    if (is_error(abort.status))
        spread_abort(agreement, &abort, message->source);
}

static void handle_other_list(struct agreement *agreement, int sender)
{
    tutti_comm *parent = agreement->parent;
    const char *detail = TEXT("%s and %s gave different lists of ranks", MEMBER_TEXT(&parent->team, sender),
                              TEAM_RANK_TEXT(&parent->team, parent->team.rank));
    abort_call(agreement, TUTTI_ERR_MISMATCH, CAUSE_TEXT(agreement, detail));
}

/* An entry names the child's mailbox, so a value without this rank's entry is that of an attempt that it gave up. */
static bool is_stale_proposal(const struct agreement *agreement, const struct agree_message *message, size_t bytes)
{
    const struct agree_call *call = &agreement->call;
    size_t offset = (size_t)agreement->consensus.place * call->entry_bytes;
    return message->body.kind == CONSENSUS_PROPOSAL && bytes >= offset + call->entry_bytes &&
           memcmp(message->entries + offset, call->entry, call->entry_bytes) != 0;
}

/* Tells whether it is done with the message. If not, that is for an earlier call or a later one. */
static bool handle_message(struct agreement *agreement, struct control_message *message)
{
    const struct agree_message *content = (const void *)message->data;
    struct consensus *consensus = &agreement->consensus;
    int place = agreement->places[message->source];
    if (place == NOBODY)
        return false;
    bool is_commit = message->kind == CONTROL_AGREE && content->body.kind == CONSENSUS_COMMIT;
    if (agreement->is_gone[place] && !is_commit)
        return false;
    if (may_renumber(agreement, message))
        renumber(agreement, content->header.number);
    if (content->header.number != agreement->header.number || !is_running(agreement))
        return false;
    if (message->kind == CONTROL_AGREE_ABORT && (consensus->is_uniform || agreement->is_heard[place]))
        handle_abort(agreement, message);
    if (message->kind != CONTROL_AGREE)
        return true;
    if (content->header.list_hash != agreement->header.list_hash) {
        handle_other_list(agreement, message->source);
        return false; /* so that its sender gets the abort */
    }
    size_t bytes = message->bytes - sizeof *content;
    agreement->is_heard[place] = true;
    if (!is_stale_proposal(agreement, content, bytes))
        consensus_receive(consensus, place, &content->body, content->entries, bytes);
    return true;
}

/* ---- Messages for no running call ---- */

/* Answers a message of a numbered call that this rank has finished or skipped. */
static void handle_past_message(tutti_comm *parent, const struct control_message *message)
{
    const struct agree_message *content = (const void *)message->data;
    struct header header = content->header;
    struct member *member = &parent->members[message->source];
    bool is_commit = message->kind == CONTROL_AGREE && content->body.kind == CONSENSUS_COMMIT;
    bool has_committed = header.tag == TAG_FLAGS || header.number == member->committed_shrink;
    bool has_aborted = !has_committed && header.number == member->aborted_shrink && parent->last_shrink_abort;
    if (is_commit && has_aborted) { /* the sender goes on in a child that this rank has given up */
        member->its_exclusion = EXCLUDED_IN_RECOVERY;
        parent->needs_review = true;
    }
    if (is_commit || message->kind == CONTROL_AGREE_AHEAD || (message->kind == CONTROL_AGREE_ABORT && !has_committed))
        return;
    if (has_committed) {
        struct agree_message commit = {header, {CONSENSUS_COMMIT}};
        fault_send(parent, message->source, CONTROL_AGREE, &commit, sizeof commit);
    } else if (has_aborted) {
        parent->last_shrink_abort->header = header;
        send_abort(parent, message->source, parent->last_shrink_abort);
    } else {
        if (member->exclusion == EXCLUDED_IN_RECOVERY)
            exclusion_tell(parent, message->source);
        send_ahead(parent, message->source, header.number);
    }
}

/* The sender of `abort` has given up a call that this rank has not made yet. It may try again. */
static void drop_attempt(struct series *series, const struct control_message *abort)
{
    list_for_each(struct control_message, message, &series->inbox, in_mailbox) {
        if (message == abort)
            break;
        if (message->source == abort->source)
            control_free(message);
    }
}

/* Leaves only the messages for calls that this rank has yet to make. */
static void sweep_inbox(tutti_comm *parent, struct series *series)
{
    list_for_each(struct control_message, message, &series->inbox, in_mailbox) {
        const struct agree_message *content = (const void *)message->data;
        bool is_early = is_numbered(series->tag)
                            ? content->header.number > *past_calls(parent, series->tag)
                            : message->kind == CONTROL_AGREE && content->body.kind <= CONSENSUS_CONTRIBUTION;
        if (parent->is_gone[message->source] || parent->is_gone[parent->team.rank])
            fault_update(parent, message->source);
        else if (is_early)
            continue;
        else if (is_numbered(series->tag))
            handle_past_message(parent, message);
        else if (message->kind == CONTROL_AGREE_ABORT)
            drop_attempt(series, message);
        control_free(message);
    }
}

/* ---- Progress ---- */

static void tick(struct timer *timer);

static void begin(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent;
    agreement->started_at = clock_now();
    timer_set(parent->engine, &agreement->timer, tick_seconds, tick);
    agreement->consensus.node = tree_node_of(agreement->consensus.place, agreement->call.count, NULL);
    if (is_numbered(agreement->header.tag))
        agreement->header.number = *past_calls(parent, agreement->header.tag) + 1;
    if (agreement->is_orphan && agreement->call.kind != AGREE_FLAGS)
        abort_call(agreement, agreement->status, agreement->cause);
    else if (agreement->call.kind == AGREE_SHRINK)
        exclusion_begin(parent, agreement->places, agreement->call.count);
}

/* Ends the call if this rank may not go on with it. */
static void check_standing(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent;
    enum agree_kind kind = agreement->call.kind;
    int rival = agreement->header.tag == TAG_SHRINKS && !agreement->consensus.ballot
                    ? exclusion_rival(parent, kind == AGREE_SHRINK ? agreement->places : NULL)
                    : NOBODY;
    if (parent->is_gone[parent->team.rank]) {
        tutti_status status = fault_own_loss(parent);
        if (status == TUTTI_ERR_QUORUM && kind < AGREE_SHRINK)
            status = TUTTI_ERR_LOST; /* as any other operation has it */
        finish(agreement, status, CAUSE_TEXT(agreement, tutti_last_error()));
    } else if (kind == AGREE_SUBSET && comm_has_failed(parent) && !parent->diag.is_revoked) {
        abort_call(agreement, parent->status, CAUSE_TEXT(agreement, parent->cause));
    } else if (rival != NOBODY) {
        const char *detail = TEXT("%s has shrunk without %s, and only one group may go on "
                                  "(TUTTI_QUORUM=0 allows more)",
                                  MEMBER_TEXT(&parent->team, rival), TEAM_RANK_TEXT(&parent->team, parent->team.rank));
        abort_call(agreement, TUTTI_ERR_QUORUM, CAUSE_TEXT(agreement, detail));
    }
}

/* A message in the child's mailbox stands in for a commit that is held up. Its sender has decided on a value that names
 * that mailbox, and the only such value that can be decided is the one that this rank has accepted. */
static void infer_commit(struct agreement *agreement)
{
    struct consensus *consensus = &agreement->consensus;
    if (agreement->call.child && !list_is_empty(&agreement->call.child->team.mailbox.controls) && consensus->ballot)
        consensus_receive(consensus, consensus->place, &(struct consensus_message){CONSENSUS_COMMIT}, NULL, 0);
}

static bool is_undecided(const struct agreement *agreement)
{
    return is_running(agreement) && agreement->consensus.phase != CONSENSUS_DECIDED;
}

static void review(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent;
    struct consensus *consensus = &agreement->consensus;
    if (!agreement->started_at)
        begin(agreement);
    if (is_running(agreement))
        check_standing(agreement);
    if (is_running(agreement))
        infer_commit(agreement);
    if (is_undecided(agreement) &&
        (!consensus->view || agreement->news != parent->news || (!consensus->is_uniform && parent->news)))
        update_view(agreement);
    if (is_undecided(agreement) && !consensus->is_ready &&
        exclusion_is_done(parent, clock_now() - agreement->started_at))
        consensus_set_ready(consensus);
    list_for_each(struct control_message, message, &agreement->series->inbox, in_mailbox)
        if (is_undecided(agreement) && handle_message(agreement, message))
            control_free(message);
    if (is_running(agreement) && consensus->phase == CONSENSUS_DECIDED)
        commit_call(agreement);
}

static void destroy(struct agreement *agreement)
{
    free(agreement->consensus.entries);
    free(agreement->outbox);
    free(agreement->is_gone);
    free(agreement);
}

/* ---- Series ---- */

static int compare_tags(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* Finds or adds it. NULL if out of memory. */
static struct series *series_for(tutti_comm *parent, uint64_t tag)
{
    struct series **found = tfind(&tag, &parent->series_tree, compare_tags),
                  *series = found ? *found : malloc(sizeof *series);
    if (found || !series)
        return series;
    series->tag = tag;
    if (!tsearch(series, &parent->series_tree, compare_tags)) {
        free(series);
        return NULL;
    }
    LISTS_INIT(&series->calls, &series->inbox);
    list_append(&parent->all_series, &series->in_parent);
    return series;
}

static void series_destroy(tutti_comm *parent, struct series *series)
{
    tdelete(series, &parent->series_tree, compare_tags);
    list_remove(&series->in_parent);
    free(series);
}

static void series_review(tutti_comm *parent, struct series *series)
{
    list_for_each(struct agreement, agreement, &series->calls, in_series) {
        review(agreement);
        if (is_running(agreement))
            break;
        if (agreement->is_orphan)
            destroy(agreement);
    }
    sweep_inbox(parent, series);
    if (list_is_empty(&series->calls) && list_is_empty(&series->inbox))
        series_destroy(parent, series);
}

void agree_review(struct agreement *agreement)
{
    if (is_running(agreement))
        series_review(agreement->parent, agreement->series);
}

void agreements_review(tutti_comm *parent)
{
    parent->needs_review = false;
    list_for_each(struct series, series, &parent->all_series, in_parent)
        series_review(parent, series);
}

void agree_receive(tutti_comm *parent, struct control_message *message, int sender)
{
    size_t least = message->kind == CONTROL_AGREE ? sizeof(struct agree_message) : sizeof(struct agree_ahead);
    struct series *series = message->bytes < least ? NULL : series_for(parent, ((struct header *)message->data)->tag);
    if (!series) {
        if (message->bytes >= least)
            fault_withdraw(parent, fail(TUTTI_ERR_MEMORY, "no memory for an agreement"));
        control_free(message);
        return;
    }
    message->source = sender;
    list_move(&series->inbox, &message->in_mailbox);
    series_review(parent, series);
}

/* ---- Waiting ---- */

/* The place of a neighbour that it waits for, and preferably of one that has not made the call; or NOBODY. */
static int find_awaited(const struct agreement *agreement)
{
    const struct consensus *consensus = &agreement->consensus;
    int awaited = consensus->view ? consensus->node.parent : NOBODY;
    for (int i = consensus->node.child_count - 1; consensus->view && i >= 0; i--)
        if (consensus->awaited >> i & 1 &&
            (awaited == NOBODY || agreement->is_heard[awaited] || !agreement->is_heard[consensus->node.children[i]]))
            awaited = consensus->node.children[i];
    return awaited;
}

static int find_untold(const struct agreement *agreement)
{
    return agreement->started_at && !agreement->consensus.is_ready ? exclusion_awaited(agreement->parent) : NOBODY;
}

void agree_describe(const struct agreement *agreement, char *text, size_t capacity)
{
    const struct team *team = &agreement->parent->team;
    int untold = find_untold(agreement), awaited = find_awaited(agreement);
    if (untold != NOBODY)
        text_append(text, capacity, "%s cannot be told that it is left out, and the members are no quorum",
                    MEMBER_TEXT(team, untold));
    else if (awaited == NOBODY)
        text_append(text, capacity, "an earlier call has not ended");
    else
        text_append(text, capacity, "%s %s", MEMBER_TEXT(team, member_at(agreement, awaited)),
                    agreement->is_heard[awaited] ? "is stopped, or waits for another" : "never came");
}

static void give_up(struct agreement *agreement, tutti_status status, double seconds)
{
    char *detail = TEXT("after %g s, ", seconds);
    agree_describe(agreement, detail, ERROR_BYTES);
    if (status == TUTTI_ERR_QUORUM)
        text_append(detail, ERROR_BYTES, " (TUTTI_QUORUM=0 lets them go on, in a job that is fenced by other means)");
    if (agreement->call.kind != AGREE_FLAGS) {
        abort_call(agreement, status, CAUSE_TEXT(agreement, detail));
        return;
    }
    /* Only the callers give up. The calls go on, so that the ranks' later ones still match. */
    list_for_each(struct agreement, waiting, &agreement->series->calls, in_series)
        set_result(waiting, status, CAUSE_TEXT(agreement, detail));
    agreement->ticks = 0;
}

void agree_set_timeout(struct agreement *agreement, double timeout)
{
    agreement->timeout = timeout;
}

/* A call goes on after its caller has given up, and then holds up the next one that has a caller. */
static double find_timeout(const struct agreement *running)
{
    const tutti_comm *comm = running->call.child ? running->call.child : running->parent;
    list_for_each(struct agreement, agreement, &running->series->calls, in_series)
        if (agreement->status == TUTTI_PENDING)
            return comm_timeout(comm, agreement->timeout);
    return comm->timeout;
}

/* The wait is noted in the parent, whose ranks can be queried. */
static void tick(struct timer *timer)
{
    struct agreement *agreement = container_of(timer, struct agreement, timer);
    tutti_comm *parent = agreement->parent;
    int untold = find_untold(agreement), awaited = find_awaited(agreement);
    double timeout = find_timeout(agreement);
    struct wait wait = {++agreement->ticks * tick_seconds,
                        .agreement = hash_mix(agreement->header.tag, agreement->header.number) | 1};
    wait.awaited = untold != NOBODY || awaited == NOBODY ? untold : member_at(agreement, awaited);
    wait_set_name(&wait, agreement->call.caller, agreement->call.verb);
    timer_set(parent->engine, timer, tick_seconds, tick);
    diag_note_wait(&parent->diag, WAIT_CREATION, agreement, &wait);
    fault_check_descriptors(parent, wait.seconds);
    bool is_relay = untold == NOBODY && awaited != NOBODY && agreement->is_heard[awaited];
    if (timeout && wait.seconds >= timeout + is_relay * relay_seconds)
        give_up(agreement, TUTTI_ERR_TIMEOUT, timeout);
    else if (untold != NOBODY && wait.seconds >= telling_seconds)
        give_up(agreement, TUTTI_ERR_QUORUM, telling_seconds);
    series_review(parent, agreement->series);
    events_post(parent->engine, NULL, &parent->team.mailbox); /* for its creation */
}

/* ---- A call's life ---- */

static struct header header_for(const struct agree_call *call)
{
    uint64_t list_hash = call->kind;
    for (int place = 0; call->members && place < call->count; place++)
        list_hash = hash_mix(list_hash, (uint64_t)call->members[place]);
    switch (call->kind) {
    case AGREE_ALL:
        return (struct header){hash_mix(++call->parent->full_agreements, call->entry_bytes) | HASHED_TAG, list_hash};
    case AGREE_SUBSET: return (struct header){hash_mix(list_hash, call->tag) | HASHED_TAG, list_hash};
    case AGREE_FLAGS: return (struct header){TAG_FLAGS, list_hash};
    default: return (struct header){TAG_SHRINKS, list_hash};
    }
}

struct agreement *agree_start(const struct agree_call *call)
{
    tutti_comm *parent = call->parent;
    size_t count = (size_t)call->count, table_bytes = count * call->entry_bytes;
    struct agreement *agreement = malloc(sizeof *agreement + (size_t)parent->team.size * sizeof *agreement->places);
    if (!agreement)
        return NULL;
    *agreement = (struct agreement){*call, parent, .acknowledged = parent->acknowledged, .status = TUTTI_PENDING,
                                    .flags = call->flags};
    agreement->consensus = (struct consensus){.count = call->count,
                                              .entry = call->entry ? call->entry : "",
                                              .entry_bytes = call->entry_bytes,
                                              .entries = malloc(table_bytes + 1),
                                              .send = send_to,
                                              .is_uniform = call->kind >= AGREE_SHRINK,
                                              .is_ready = call->kind != AGREE_SHRINK};
    agreement->header = header_for(call);
    agreement->outbox = malloc(sizeof *agreement->outbox + table_bytes);
    agreement->is_gone = calloc(2 * count, sizeof(bool));
    if (!agreement->consensus.entries || !agreement->outbox || !agreement->is_gone ||
        !(agreement->series = series_for(parent, agreement->header.tag))) {
        destroy(agreement);
        return NULL;
    }
    agreement->call.entry = agreement->consensus.entry;
    agreement->is_heard = agreement->is_gone + count;
    for (int rank = 0; rank < parent->team.size; rank++)
        agreement->places[rank] = NOBODY;
    for (int place = 0; place < call->count; place++)
        agreement->places[member_at(agreement, place)] = place;
    agreement->consensus.place = agreement->places[parent->team.rank];
    assert(agreement->consensus.place != NOBODY && !parent->is_closed);
    bool is_first = list_is_empty(&agreement->series->calls);
    list_append(&agreement->series->calls, &agreement->in_series);
    if (is_first)
        series_review(parent, agreement->series);
    return agreement;
}

tutti_status agree_status(const struct agreement *agreement)
{
    tutti_status status = load_acquire(&agreement->status); /* pairs with set_result() */
    return is_error(status) ? fail(status, "%s", agreement->cause) : status;
}

const void *agree_entries(const struct agreement *agreement)
{
    return agreement->consensus.entries;
}

uint64_t agree_flags(const struct agreement *agreement)
{
    return agreement->flags;
}

void agree_end(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent, *child = agreement->call.child;
    if (is_running(agreement) && child && agreement->started_at) {
        abort_call(agreement, child->status, child->cause);
        parent->needs_review = true; /* for the next call of the series */
        events_post(parent->engine, NULL, &parent->team.mailbox);
    } else if (is_running(agreement) && child) {
        set_result(agreement, child->status, child->cause);
        agreement->call.child = NULL;
    }
    agreement->is_orphan = is_running(agreement);
    if (!agreement->is_orphan)
        destroy(agreement);
}

/* A call that needs every member is aborted, if that is still safe. Any other goes on without this rank, once the
 * neighbours know that it has left. */
static void leave_call(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent;
    const struct consensus *consensus = &agreement->consensus;
    const char *cause =
        CAUSE_TEXT(agreement, TEXT("%s destroyed it meanwhile", TEAM_RANK_TEXT(&parent->team, parent->team.rank)));
    if (agreement->call.kind < AGREE_SURVIVORS && !consensus->ballot) {
        abort_call(agreement, TUTTI_ERR_ABORTED, cause);
        return;
    }
    for (int i = 0; consensus->view && i < tree_neighbour_count(&consensus->node); i++)
        fault_send(parent, member_at(agreement, tree_neighbour(&consensus->node, i)), (enum control_kind)CONTROL_CLOSED,
                   "", 0);
    finish(agreement, TUTTI_ERR_ABORTED, cause);
}

/* The messages go back to the mailbox, which answers them with CONTROL_CLOSED as it closes. */
void agree_close(tutti_comm *comm)
{
    list_for_each(struct series, series, &comm->all_series, in_parent) {
        list_for_each(struct agreement, agreement, &series->calls, in_series) {
            leave_call(agreement);
            if (agreement->is_orphan)
                destroy(agreement);
        }
        list_for_each(struct control_message, message, &series->inbox, in_mailbox)
            list_move(&comm->team.mailbox.controls, &message->in_mailbox);
        series_destroy(comm, series);
    }
    free(comm->last_shrink_abort);
    comm->last_shrink_abort = NULL;
}
