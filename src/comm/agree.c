/* The first member is the leader. Each other member sends it a request, with its entry and a hash of its list of
 * members, and gets back a commit with all entries, or an abort. Having sent its request, a member leaves the outcome
 * to the leader, which may have counted it in already.
 *
 * A leader that fails owes an abort to each member whose request comes later. So each member fails exactly once, and
 * their next attempts match. Pings find the members that have gone, or that follow another leader.
 *
 * A leader may die when only some members have its commit. Those would go on in the child and the rest in the parent,
 * each side taking the other for lost. So in a shrink, members forward the commit, and the rest wait a moment for it.
 */
#include "comm/agree.h"

#include "comm/fault.h"

#include <stdlib.h>
#include <string.h>

/* Starts every message. One entry follows in a request, and all entries in a commit. */
struct header {
    uint64_t tag, list_hash;
    uint64_t attempt;  /* the sender's; in an abort, the receiver's, or 0 if a member withdraws its request */
    int64_t dissenter; /* in a repeated request, a rank whose list differs from the sender's; otherwise NOBODY */
};

struct agree_abort {
    struct header header;
    int32_t status;
    int32_t lost; /* a rank of the parent, or NOBODY */
    char text[ERROR_BYTES];
};

struct agreement {
    struct agree_call call;
    tutti_comm *parent;
    struct list in_active; /* until it is committed or aborted */
    struct header header;
    int leader, missing, lost;
    bool is_committed;
    double leader_lost_at; /* 0 while the leader is not lost */
    struct header *commit; /* with room for all entries */
    struct participant {
        int place;        /* in the list of members, from 1; 0 if it is not a member */
        uint64_t attempt; /* of its request, or 0 */
    } participants[];     /* by rank in the parent */
};

static const uint64_t NOT_OWED = UINT64_MAX; /* an attempt that no member makes, so all ignore an abort for it */
static const double forwarding_seconds = 0.35;

static int member_at(const struct agreement *agreement, int place)
{
    return agreement->call.members ? agreement->call.members[place] : place;
}

static bool leads(const struct agreement *agreement)
{
    return agreement->leader == agreement->parent->team.rank;
}

/* The leader waits for all members, and any other member only for the leader, whose place is 0. */
static int awaited_count(const struct agreement *agreement)
{
    return leads(agreement) ? agreement->call.count : 1;
}

static size_t commit_bytes(const struct agree_call *call)
{
    return sizeof(struct header) + (size_t)call->count * call->entry_bytes;
}

static char *entry_of(const struct agreement *agreement, const struct header *commit, int rank)
{
    assert(agreement->participants[rank].place > 0);
    return (char *)(commit + 1) + (size_t)(agreement->participants[rank].place - 1) * agreement->call.entry_bytes;
}

/* ---- Aborting ---- */

static void send_abort(tutti_comm *parent, int rank, struct agree_abort *abort, uint64_t attempt)
{
    abort->header.attempt = attempt;
    comm_send_control(parent, rank, CONTROL_AGREE_ABORT, abort,
                      offsetof(struct agree_abort, text) + strlen(abort->text) + 1);
}

/* Tells the other members that the child has failed. */
static void abort_all(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent, *child = agreement->call.child;
    struct agree_abort abort = {agreement->header, child->status, agreement->lost, ""};
    assert(comm_has_failed(child) && !agreement->is_committed);
    text_append(abort.text, sizeof abort.text, "%s", child->cause);
    list_remove(&agreement->in_active);
    if (!leads(agreement)) {
        send_abort(parent, agreement->leader, &abort, 0);
        return;
    }
    if (parent->abort || (parent->abort = malloc(sizeof abort)))
        *parent->abort = abort;
    for (int place = 1; place < agreement->call.count; place++) {
        int rank = member_at(agreement, place);
        if (agreement->participants[rank].attempt)
            send_abort(parent, rank, &abort, agreement->participants[rank].attempt);
        else
            parent->members[rank].is_owed_abort = parent->abort;
    }
}

static void fail_agreement(struct agreement *agreement, tutti_status status, const char *detail)
{
    comm_fail(agreement->call.child, status, TEXT("%s%s", agreement->call.prefix, detail));
    abort_all(agreement);
}

static char *append_dissent(char text[ERROR_BYTES], const struct agreement *agreement, int rank)
{
    const struct team *team = &agreement->parent->team;
    return text_append(text, ERROR_BYTES, "%s and rank %d gave different lists of ranks", MEMBER_TEXT(team, rank),
                       team->rank);
}

/* ---- Committing ---- */

static void commit(struct agreement *agreement)
{
    assert(!leads(agreement) || agreement->missing == 0);
    for (int place = 1; leads(agreement) && place < agreement->call.count; place++)
        comm_send_control(agreement->parent, member_at(agreement, place), CONTROL_AGREE_COMMIT, agreement->commit,
                          commit_bytes(&agreement->call));
    agreement->is_committed = true;
    list_remove(&agreement->in_active);
}

/* An entry names the child's mailbox, so a commit that lacks this rank's entry is that of an earlier attempt. */
static void handle_commit(struct agreement *agreement, const struct control_message *message)
{
    const struct agree_call *call = &agreement->call;
    if (message->bytes != commit_bytes(call) ||
        memcmp(entry_of(agreement, (const void *)message->data, call->parent->team.rank), call->entry,
               call->entry_bytes) != 0)
        return;
    memcpy(agreement->commit, message->data, message->bytes);
    commit(agreement);
}

/* Every rank has the commit already if this one has finished a synchronizing collective on the child. */
void agree_forward_commit(tutti_comm *comm)
{
    const struct team *team = &comm->team;
    struct recorder *recorder = &comm->diag.recorder;
    if (!comm->commit || !comm->members || !comm->members[0].is_lost)
        return;
    bool all_have_it = recorder_is_synchronizing(recorder, load_acquire(&recorder->finished), team->rank);
    for (int step = 1; !all_have_it && step < team->size; step *= 2)
        comm_send_control(comm, (team->rank + step) % team->size, CONTROL_AGREE_COMMIT, comm->commit,
                          comm->commit_bytes);
    free(comm->commit);
    comm->commit = NULL;
}

/* A forwarded commit comes to the child's mailbox. Tells whether one has come, or may yet come. */
static bool awaits_forwarded_commit(struct agreement *agreement)
{
    struct engine *engine = agreement->parent->engine;
    list_for_each(struct control_message, message, &agreement->call.child->team.mailbox.controls, in_mailbox)
        if (message->kind == CONTROL_AGREE_COMMIT && !agreement->is_committed)
            handle_commit(agreement, message);
    if (!agreement->leader_lost_at)
        agreement->leader_lost_at = engine_now(engine);
    return agreement->is_committed || engine_now(engine) < agreement->leader_lost_at + forwarding_seconds;
}

/* ---- Requests ---- */

static void add_entry(struct agreement *agreement, int rank, uint64_t attempt, const void *entry)
{
    agreement->missing -= !agreement->participants[rank].attempt;
    assert(agreement->missing >= 0);
    agreement->participants[rank].attempt = attempt;
    memcpy(entry_of(agreement, agreement->commit, rank), entry, agreement->call.entry_bytes);
}

/* Adds the requests that have come for this agreement. Returns a rank whose list differs, or NOBODY. */
static int add_requests(struct agreement *agreement)
{
    int dissenter = NOBODY;
    list_for_each(struct control_message, message, &agreement->parent->early_requests, in_mailbox) {
        const struct header *request = (const void *)message->data;
        if (request->tag != agreement->header.tag || !agreement->participants[message->source].place ||
            message->bytes != sizeof *request + agreement->call.entry_bytes)
            continue;
        add_entry(agreement, message->source, request->attempt, request + 1);
        if (request->list_hash != agreement->header.list_hash)
            dissenter = message->source;
        else if (request->dissenter >= 0 && request->dissenter < agreement->parent->team.size)
            dissenter = (int)request->dissenter;
        control_free(message);
    }
    return dissenter;
}

/* Until the commit comes, its buffer serves for the request. */
static void send_request(struct agreement *agreement, int dissenter)
{
    struct header *request = agreement->commit;
    request->dissenter = dissenter;
    memcpy(request + 1, agreement->call.entry, agreement->call.entry_bytes);
    comm_send_control(agreement->parent, agreement->leader, CONTROL_AGREE_REQUEST, request,
                      sizeof *request + agreement->call.entry_bytes);
}

struct agreement *agree_start(const struct agree_call *call)
{
    tutti_comm *parent = call->parent;
    struct agreement *agreement = calloc(1, sizeof *agreement + (size_t)parent->team.size * sizeof(struct participant));
    struct header *room = agreement ? malloc(commit_bytes(call)) : NULL;
    if (!room) {
        free(agreement);
        return NULL;
    }
    *agreement = (struct agreement){*call, parent, .missing = call->count, .lost = NOBODY, .commit = room};
    uint64_t list_hash = 0;
    for (int place = 0; place < call->count; place++) {
        assert(!agreement->participants[member_at(agreement, place)].place);
        agreement->participants[member_at(agreement, place)].place = place + 1;
        list_hash = hash_mix(list_hash, (uint64_t)member_at(agreement, place));
    }
    /* All shrinks of a parent share a tag, so that ranks with different lists match, and are told of that. */
    uint64_t instance = call->kind == AGREE_SUBSET ? hash_mix(list_hash, call->tag)
                        : call->kind == AGREE_ALL  ? hash_mix(++parent->full_agreements, call->entry_bytes)
                                                   : 0;
    *room = agreement->header =
        (struct header){hash_mix(call->kind, instance), list_hash, call->child->team.mailbox.id, NOBODY};
    agreement->leader = member_at(agreement, 0);
    list_append(&parent->engine->agreements, &agreement->in_active);
    if (leads(agreement))
        add_entry(agreement, agreement->leader, agreement->header.attempt, call->entry);
    else
        send_request(agreement, NOBODY);
    return agreement;
}

static int find_gone(const struct agreement *agreement)
{
    const tutti_comm *parent = agreement->parent;
    for (int place = 0; (parent->left_count || parent->first_lost != NOBODY) && place < awaited_count(agreement);
         place++) {
        const struct member *member = &parent->members[member_at(agreement, place)];
        if (member->left_as || member->is_lost)
            return member_at(agreement, place);
    }
    return NOBODY;
}

static void review(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent;
    int dissenter = leads(agreement) ? add_requests(agreement) : NOBODY;
    if ((agreement->lost = find_gone(agreement)) != NOBODY) {
        if (!leads(agreement) && agreement->call.kind == AGREE_SHRINK && awaits_forwarded_commit(agreement))
            return;
        const char *loss = LOSS_TEXT(&parent->diag, agreement->lost);
        fault_note_lost(parent, agreement->lost, loss, NOBODY);
        fail_agreement(agreement, TUTTI_ERR_LOST, loss);
    } else if (dissenter != NOBODY) {
        fail_agreement(agreement, TUTTI_ERR_MISMATCH, append_dissent(EMPTY_TEXT, agreement, dissenter));
    } else if (agreement->call.kind == AGREE_SUBSET && comm_has_failed(parent) && !parent->diag.is_revoked) {
        fail_agreement(agreement, parent->status, parent->cause);
    } else if (leads(agreement) && !agreement->missing) {
        commit(agreement);
    }
}

const void *agree_progress(struct agreement *agreement)
{
    if (!list_is_empty(&agreement->in_active))
        review(agreement);
    return agreement->is_committed ? agreement->commit + 1 : NULL;
}

void agree_end(struct agreement *agreement)
{
    tutti_comm *child = agreement->call.child;
    if (!list_is_empty(&agreement->in_active))
        abort_all(agreement);
    if (agreement->is_committed && agreement->call.kind == AGREE_SHRINK) {
        child->commit = agreement->commit;
        child->commit_bytes = commit_bytes(&agreement->call);
    } else {
        free(agreement->commit);
    }
    free(agreement);
}

void agree_ping(struct agreement *agreement)
{
    for (int place = 0; place < awaited_count(agreement); place++)
        if (!agreement->participants[member_at(agreement, place)].attempt)
            comm_send_control(agreement->parent, member_at(agreement, place), CONTROL_AGREE_PING, &agreement->header,
                              sizeof agreement->header);
}

int agree_awaited(const struct agreement *agreement)
{
    for (int place = 1; place < awaited_count(agreement); place++)
        if (!agreement->participants[member_at(agreement, place)].attempt)
            return member_at(agreement, place);
    return agreement->leader;
}

void agree_describe(const struct agreement *agreement, char *text, size_t capacity)
{
    int size = agreement->parent->team.size;
    bool *missing = leads(agreement) ? malloc((size_t)size) : NULL;
    for (int rank = 0; missing && rank < size; rank++)
        missing[rank] = agreement->participants[rank].place && !agreement->participants[rank].attempt;
    if (missing)
        text_append_ranks(text, capacity, missing, size);
    else
        text_append(text, capacity, "%s", MEMBER_TEXT(&agreement->parent->team, agreement->leader));
    text_append(text, capacity, missing ? " never came" : " never came, or waits for another");
    free(missing);
}

/* ---- Messages ---- */

static void drop_request(tutti_comm *parent, int rank, uint64_t tag)
{
    list_for_each(struct control_message, message, &parent->early_requests, in_mailbox)
        if (message->source == rank && ((const struct header *)message->data)->tag == tag)
            control_free(message);
}

/* Tells whether it has kept the message, for the next agree_progress(). */
static bool handle_request(tutti_comm *parent, struct control_message *message, int sender)
{
    const struct header *request = (const void *)message->data;
    if (parent->members[sender].is_owed_abort && parent->abort->header.tag == request->tag) {
        parent->members[sender].is_owed_abort = false;
        send_abort(parent, sender, parent->abort, request->attempt);
        return false;
    }
    message->source = sender;
    list_move(&parent->early_requests, &message->in_mailbox);
    return true;
}

static void handle_abort(struct agreement *agreement, struct control_message *message, int sender)
{
    const struct agree_abort *abort = (const void *)message->data;
    if (message->bytes <= offsetof(struct agree_abort, text) || !is_error(abort->status) ||
        abort->lost >= agreement->parent->team.size)
        return;
    message->data[message->bytes - 1] = '\0';
    if ((agreement->lost = abort->lost) >= 0)
        fault_note_lost(agreement->parent, abort->lost, abort->text, sender);
    agreement->participants[sender].attempt = NOT_OWED;
    comm_fail(agreement->call.child, (tutti_status)abort->status, abort->text);
    if (sender == agreement->leader)
        list_remove(&agreement->in_active);
    else
        abort_all(agreement);
}

/* The sender has another list and follows another leader, so only this abort can tell it of the difference. */
static void handle_dissenting_ping(struct agreement *agreement, const struct header *ping, int sender)
{
    struct agree_abort abort = {*ping, TUTTI_ERR_MISMATCH, NOBODY, ""};
    text_append(abort.text, sizeof abort.text, "%s", agreement->call.prefix);
    append_dissent(abort.text, agreement, sender);
    drop_request(agreement->parent, sender, ping->tag);
    send_abort(agreement->parent, sender, &abort, ping->attempt);
    if (leads(agreement)) {
        agreement->participants[sender].attempt = NOT_OWED;
        fail_agreement(agreement, TUTTI_ERR_MISMATCH, append_dissent(EMPTY_TEXT, agreement, sender));
    } else {
        send_request(agreement, sender);
    }
}

bool agree_receive(tutti_comm *parent, struct control_message *message, int sender)
{
    const struct header *header = (const void *)message->data;
    if (message->bytes < sizeof *header)
        return false;
    if (message->kind == CONTROL_AGREE_REQUEST)
        return handle_request(parent, message, sender);
    if (message->kind == CONTROL_AGREE_ABORT && !header->attempt)
        drop_request(parent, sender, header->tag);
    list_for_each(struct agreement, agreement, &parent->engine->agreements, in_active) {
        if (agreement->parent != parent || agreement->header.tag != header->tag ||
            !agreement->participants[sender].place)
            continue;
        bool has_same_list = agreement->header.list_hash == header->list_hash;
        bool is_ours =
            header->attempt ? header->attempt == agreement->header.attempt : has_same_list && leads(agreement);
        if (message->kind == CONTROL_AGREE_ABORT && is_ours)
            handle_abort(agreement, message, sender);
        else if (message->kind == CONTROL_AGREE_PING && !has_same_list)
            handle_dissenting_ping(agreement, header, sender);
        else if (message->kind == CONTROL_AGREE_COMMIT && has_same_list && sender == agreement->leader)
            handle_commit(agreement, message);
        break;
    }
    return false;
}

void agree_close(tutti_comm *comm)
{
    list_for_each(struct agreement, agreement, &comm->engine->agreements, in_active)
        if (agreement->parent == comm)
            fail_agreement(agreement, TUTTI_ERR_ABORTED,
                           TEXT("rank %d destroyed the parent meanwhile", comm->team.rank));
    list_for_each(struct control_message, message, &comm->early_requests, in_mailbox)
        control_free(message);
    agree_forward_commit(comm);
    free(comm->commit);
    free(comm->abort);
    comm->commit = comm->abort = NULL;
}
