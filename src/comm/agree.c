/* The first member leads. Each other one sends it a proposal, with its entry and a hash of its list, and gets a verdict
 * with all entries, or a refusal. A leader that fails owes a refusal to those who have not proposed yet, so all fail
 * once and their next tries meet. Reminders find members that have gone, or that follow another leader. A member that
 * has proposed leaves the outcome to its leader, which may have counted it in already.
 *
 * A leader may die when only some have its verdict. They would go on in the new communicator and the rest in the old,
 * each taking the others for lost. So in a shrink the first pass the verdict on, and the others wait a moment for it.
 */
#include "comm/create.h"
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

/* Opens every control message. An entry follows in a proposal, and all of them in a verdict. */
struct heading {
    uint64_t tag, list;
    uint64_t attempt;    /* the sender's; in a refusal, the receiver's, or 0 if the sender has given up on its own */
    int64_t other_query; /* in a second proposal: a rank whose list differs from the sender's; else NOBODY */
};

struct refusal {
    struct heading heading;
    int32_t status, lost; /* the second is a rank of the parent, or -1 */
    char text[ERROR_BYTES];
};

struct agreement {
    struct creation *creation;
    tutti_comm *parent;
    struct list in_all;
    struct heading heading;
    int leader, count, missing, lost;
    bool is_settled;         /* the leader knows how it ended */
    double leader_lost_at;   /* 0 while it is not */
    struct heading *verdict; /* as it will be sent */
    struct roll {
        int place;        /* in the list, from 1; 0 if it is not in it */
        uint64_t attempt; /* in which it has proposed, or 0 */
    } rolls[];            /* one for each rank of the parent */
};

static const double mourning_seconds = 0.35;
static struct list agreements;

static int member_at(const struct agreement *agreement, int place)
{
    return agreement->creation->members ? agreement->creation->members[place] : place;
}

static bool leads(const struct agreement *agreement)
{
    return agreement->leader == agreement->parent->team.rank;
}

static void notify(tutti_comm *parent, int rank, enum control_kind kind, const void *data, size_t bytes)
{
    link_send_control(&parent->team.mailbox, parent->team.members[rank].address, kind, data, bytes);
}

static void send_refusal(tutti_comm *parent, int rank, struct refusal *refusal, uint64_t attempt)
{
    refusal->heading.attempt = attempt;
    notify(parent, rank, CONTROL_REFUSAL, refusal, offsetof(struct refusal, text) + strlen(refusal->text) + 1);
}

static void refuse_all(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent, *comm = agreement->creation->comm;
    struct refusal refusal = {agreement->heading, comm->status, agreement->lost, ""};
    text_append(refusal.text, sizeof refusal.text, "%s", comm->cause);
    if (!leads(agreement)) {
        send_refusal(parent, agreement->leader, &refusal, 0);
        return;
    }
    if (parent->refusal || (parent->refusal = malloc(sizeof refusal)))
        *parent->refusal = refusal;
    for (int place = 1; place < agreement->count; place++) {
        int rank = member_at(agreement, place);
        if (agreement->rolls[rank].attempt)
            send_refusal(parent, rank, &refusal, agreement->rolls[rank].attempt);
        else
            parent->members[rank].is_owed_refusal = parent->refusal;
    }
}

void agreement_end(struct agreement *agreement)
{
    if (!agreement->is_settled)
        refuse_all(agreement);
    diagnosis_forget_wait(agreement->parent, WAIT_CREATION, agreement->creation);
    agreement->creation->agreement = NULL;
    list_remove(&agreement->in_all);
    free(agreement->verdict);
    free(agreement);
}

static void conclude(struct agreement *agreement)
{
    struct creation *creation = agreement->creation;
    struct heading *verdict = agreement->verdict;
    bool is_kept = creation->kind == CREATION_SHRINK;
    for (int place = 1; leads(agreement) && place < agreement->count; place++)
        notify(agreement->parent, member_at(agreement, place), CONTROL_VERDICT, verdict,
               sizeof *verdict + (size_t)agreement->count * entry_bytes(creation));
    agreement->is_settled = true;
    agreement->verdict = NULL;
    agreement_end(agreement);
    if (is_kept)
        creation->comm->verdict = verdict;
    creation_resume(creation, verdict + 1);
    if (!is_kept)
        free(verdict);
}

/* Tells whether the agreement has ended. */
static bool take_verdict(struct agreement *agreement, const struct control_message *control)
{
    const struct creation *creation = agreement->creation;
    const char *entries = control->data + sizeof(struct heading);
    size_t bytes = entry_bytes(creation), own = (size_t)agreement->rolls[agreement->parent->team.rank].place - 1;
    if (control->bytes != sizeof(struct heading) + (size_t)agreement->count * bytes ||
        memcmp(entries + own * bytes, &creation->own, bytes) != 0) /* it answers an earlier try */
        return false;
    memcpy(agreement->verdict, control->data, control->bytes);
    conclude(agreement);
    return true;
}

/* All ranks have it already if this one has finished a call that takes them all. */
void agreement_pass_on_verdict(tutti_comm *comm)
{
    const struct team *team = &comm->team;
    struct call_record record;
    uint64_t last = load_acquire(&comm->recorder.finished);
    bool all_have_it =
        ring_read(&comm->recorder.collectives, &last, 1, &record) && record_is_synchronizing(&record, team->rank);
    for (int step = 1; comm->verdict && !all_have_it && step < team->size; step *= 2)
        notify(comm, (team->rank + step) % team->size, CONTROL_VERDICT, comm->verdict,
               sizeof(struct heading) + (size_t)team->size * sizeof(struct place));
    free(comm->verdict);
    comm->verdict = NULL;
}

/* Tells whether the agreement has ended, or must go on although its leader is gone. */
static bool outlives_leader(struct agreement *agreement)
{
    list_for_each(struct control_message, control, &agreement->creation->comm->team.mailbox.controls, in_mailbox)
        if (control->kind == CONTROL_VERDICT && take_verdict(agreement, control))
            return true;
    if (!agreement->leader_lost_at)
        agreement->leader_lost_at = clock_now();
    return clock_now() < agreement->leader_lost_at + mourning_seconds;
}

static void describe_disagreement(const struct agreement *agreement, int rank, char text[ERROR_BYTES])
{
    text_append_member(text, ERROR_BYTES, agreement->parent, rank);
    text_append(text, ERROR_BYTES, " and rank %d gave different lists of ranks", agreement->parent->team.rank);
}

static void disagree(struct agreement *agreement, int rank)
{
    char text[ERROR_BYTES] = "";
    describe_disagreement(agreement, rank, text);
    creation_fail(agreement->creation, TUTTI_ERR_MISMATCH, "%s", text);
}

static void enter(struct agreement *agreement, int rank, uint64_t attempt, const void *entry)
{
    size_t bytes = entry_bytes(agreement->creation);
    agreement->missing -= !agreement->rolls[rank].attempt;
    agreement->rolls[rank].attempt = attempt;
    memcpy((char *)(agreement->verdict + 1) + (size_t)(agreement->rolls[rank].place - 1) * bytes, entry, bytes);
}

/* Takes in the proposals that wait for this agreement. Returns a rank whose list differs, or -1. */
static int take_proposals(struct agreement *agreement)
{
    int odd = -1;
    list_for_each(struct control_message, control, &agreement->parent->proposals, in_mailbox) {
        const struct heading *proposal = (const void *)control->data;
        if (proposal->tag != agreement->heading.tag || !agreement->rolls[control->source].place ||
            control->bytes != sizeof *proposal + entry_bytes(agreement->creation))
            continue;
        enter(agreement, control->source, proposal->attempt, proposal + 1);
        if (proposal->list != agreement->heading.list)
            odd = control->source;
        else if (proposal->other_query >= 0 && proposal->other_query < agreement->parent->team.size)
            odd = (int)proposal->other_query;
        control_free(control);
    }
    return odd;
}

/* The leader answers for all members, and the others only for the leader. */
static int find_gone(const struct agreement *agreement)
{
    const tutti_comm *parent = agreement->parent;
    for (int place = 0; (parent->departures || parent->lost_since) && place < (leads(agreement) ? agreement->count : 1);
         place++) {
        const struct member_state *member = &parent->members[member_at(agreement, place)];
        if (member->departure || member->is_lost)
            return member_at(agreement, place);
    }
    return -1;
}

void agreement_review(struct agreement *agreement)
{
    tutti_comm *parent = agreement->parent;
    int odd = leads(agreement) ? take_proposals(agreement) : -1;
    if ((agreement->lost = find_gone(agreement)) >= 0) {
        if (!leads(agreement) && agreement->creation->kind == CREATION_SHRINK && outlives_leader(agreement))
            return;
        char state[ERROR_BYTES] = "";
        text_append_fate(state, sizeof state, parent, agreement->lost);
        comm_learn_loss(parent, agreement->lost, state, -1);
        creation_fail(agreement->creation, TUTTI_ERR_LOST, "%s", state);
    } else if (odd >= 0) {
        disagree(agreement, odd);
    } else if (agreement->creation->kind == CREATION_SUBSET && comm_has_failed(parent) && !parent->is_revoked) {
        creation_fail(agreement->creation, parent->status, "%s", parent->cause);
    } else if (leads(agreement) && !agreement->missing) {
        conclude(agreement);
    }
}

static void propose(struct agreement *agreement, int other_query)
{
    size_t bytes = entry_bytes(agreement->creation);
    agreement->verdict->other_query = other_query;
    memcpy(agreement->verdict + 1, &agreement->creation->own, bytes);
    notify(agreement->parent, agreement->leader, CONTROL_PROPOSAL, agreement->verdict,
           sizeof *agreement->verdict + bytes);
}

void agreement_start(struct creation *creation)
{
    tutti_comm *parent = creation->parent;
    int count = creation->members ? creation->size : parent->team.size;
    struct agreement *agreement = calloc(1, sizeof *agreement + (size_t)parent->team.size * sizeof *agreement->rolls);
    struct heading *verdict = malloc(sizeof *verdict + (size_t)count * entry_bytes(creation));
    if (!agreement || !verdict) {
        free(agreement);
        free(verdict);
        creation_fail(creation, TUTTI_ERR_MEMORY, "no memory for %d ranks", count);
        return;
    }
    *agreement = (struct agreement){creation, parent, .count = count, .missing = count, .lost = -1, .verdict = verdict};
    uint64_t list = 0;
    for (int place = 0; place < count; place++) {
        agreement->rolls[member_at(agreement, place)].place = place + 1;
        list = hash_mix(list + 1, (uint64_t)member_at(agreement, place));
    }
    uint64_t instance = creation->kind == CREATION_SUBSET ? hash_mix(list, creation->tag)
                        : creation->members               ? 0
                                                          : ++parent->whole_agreements;
    *verdict = agreement->heading = (struct heading){hash_mix(hash_mix(1, creation->kind), instance), list,
                                                     creation->comm->team.mailbox.id, NOBODY};
    agreement->leader = member_at(agreement, 0);
    creation->agreement = agreement;
    list_append(&agreements, &agreement->in_all);

    if (leads(agreement))
        enter(agreement, agreement->leader, agreement->heading.attempt, &creation->own);
    else
        propose(agreement, NOBODY);
    agreement_review(agreement);
}

void agreement_remind(struct agreement *agreement)
{
    for (int place = 0; place < (leads(agreement) ? agreement->count : 1); place++)
        if (!agreement->rolls[member_at(agreement, place)].attempt)
            notify(agreement->parent, member_at(agreement, place), CONTROL_REMINDER, &agreement->heading,
                   sizeof agreement->heading);
}

int agreement_awaited(const struct agreement *agreement)
{
    for (int place = 1; leads(agreement) && place < agreement->count; place++)
        if (!agreement->rolls[member_at(agreement, place)].attempt)
            return member_at(agreement, place);
    return agreement->leader;
}

void agreement_describe(const struct agreement *agreement, char *text, size_t capacity)
{
    int size = agreement->parent->team.size;
    bool *missing = leads(agreement) ? malloc((size_t)size) : NULL;
    for (int rank = 0; missing && rank < size; rank++)
        missing[rank] = agreement->rolls[rank].place && !agreement->rolls[rank].attempt;
    if (missing)
        text_append_ranks(text, capacity, missing, size);
    else
        text_append_member(text, capacity, agreement->parent, agreement->leader);
    text_append(text, capacity, missing ? " never came" : " never came, or waits for another");
    free(missing);
}

/* ---- Control messages ---- */

static void withdraw_proposal(tutti_comm *parent, int rank, uint64_t tag)
{
    list_for_each(struct control_message, control, &parent->proposals, in_mailbox)
        if (control->source == rank && ((const struct heading *)control->data)->tag == tag)
            control_free(control);
}

static bool take_proposal(tutti_comm *parent, struct control_message *control, int sender)
{
    const struct heading *proposal = (const void *)control->data;
    if (parent->members[sender].is_owed_refusal && parent->refusal->heading.tag == proposal->tag) {
        parent->members[sender].is_owed_refusal = false;
        send_refusal(parent, sender, parent->refusal, proposal->attempt);
        return false;
    }
    control->source = sender;
    list_remove(&control->in_mailbox);
    list_append(&parent->proposals, &control->in_mailbox);
    return true;
}

static void take_refusal(struct agreement *agreement, struct control_message *control, int sender)
{
    const struct refusal *refusal = (const void *)control->data;
    if (control->bytes <= offsetof(struct refusal, text) || refusal->status <= TUTTI_PENDING ||
        refusal->status > TUTTI_ERR_CANCELLED || refusal->lost >= agreement->parent->team.size)
        return;
    control->data[control->bytes - 1] = '\0';
    if ((agreement->lost = refusal->lost) >= 0)
        comm_learn_loss(agreement->parent, refusal->lost, refusal->text, sender);
    agreement->is_settled = sender == agreement->leader;
    agreement->rolls[sender].attempt = UINT64_MAX; /* it is owed nothing, and will pass over our refusal */
    comm_fail(agreement->creation->comm, (tutti_status)refusal->status, refusal->text);
}

/* The two have different leaders, so the sender would never hear of the difference otherwise. */
static void take_odd_reminder(struct agreement *agreement, const struct heading *reminder, int sender)
{
    tutti_comm *parent = agreement->parent;
    struct refusal refusal = {*reminder, TUTTI_ERR_MISMATCH, -1, ""};
    text_append(refusal.text, sizeof refusal.text, "%s of \"%s\": ", agreement->creation->verb, parent->name);
    describe_disagreement(agreement, sender, refusal.text);
    withdraw_proposal(parent, sender, reminder->tag);
    send_refusal(parent, sender, &refusal, reminder->attempt);
    if (leads(agreement)) {
        agreement->rolls[sender].attempt = UINT64_MAX;
        disagree(agreement, sender);
    } else {
        propose(agreement, sender);
    }
}

bool agreement_take_control(tutti_comm *parent, struct control_message *control, int sender)
{
    const struct heading *heading = (const void *)control->data;
    if (control->bytes < sizeof *heading)
        return false;
    if (control->kind == CONTROL_PROPOSAL)
        return take_proposal(parent, control, sender); /* for the review that follows all news */
    if (control->kind == CONTROL_REFUSAL && !heading->attempt)
        withdraw_proposal(parent, sender, heading->tag);
    list_for_each(struct agreement, agreement, &agreements, in_all) {
        if (agreement->parent != parent || agreement->heading.tag != heading->tag || !agreement->rolls[sender].place)
            continue;
        bool agrees = agreement->heading.list == heading->list;
        bool is_meant = heading->attempt ? heading->attempt == agreement->heading.attempt : agrees && leads(agreement);
        if (control->kind == CONTROL_REFUSAL && is_meant)
            take_refusal(agreement, control, sender);
        else if (control->kind == CONTROL_REMINDER && !agrees)
            take_odd_reminder(agreement, heading, sender);
        else if (control->kind == CONTROL_VERDICT && agrees && sender == agreement->leader)
            take_verdict(agreement, control);
        break;
    }
    return false;
}

void agreements_close(tutti_comm *parent)
{
    list_for_each(struct agreement, agreement, &agreements, in_all)
        if (agreement->parent == parent)
            creation_fail(agreement->creation, TUTTI_ERR_ABORTED, "rank %d destroyed the parent meanwhile",
                          parent->team.rank);
    list_for_each(struct control_message, control, &parent->proposals, in_mailbox)
        control_free(control);
}

void agreements_open(void)
{
    list_init(&agreements);
}
