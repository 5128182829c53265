/* The first member leads. Each other one sends it a proposal, with its entry and a hash of its list, and gets a verdict
 * with all entries, or a refusal. A leader that fails owes a refusal to those who have not proposed yet, so all fail
 * once and their next tries meet. Reminders find members that have gone, or that follow another leader. A member that
 * has proposed leaves the outcome to its leader, which may have counted it in already.
 *
 * A leader may die when only some have its verdict. They would go on in the new communicator and the rest in the old,
 * each taking the others for lost. So in a shrink the first pass the verdict on, and the others wait a moment for it.
 */
#include "comm/making.h"
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

/* Opens every notice. An entry follows in a proposal, and all of them in a verdict. */
struct heading {
    uint64_t tag, list;
    uint64_t attempt; /* the sender's; in a refusal, the receiver's, or 0 if the sender has given up on its own */
    int64_t rival;    /* in a second proposal: a rank whose list differs from the sender's; else NOBODY */
};

struct refusal {
    struct heading heading;
    int32_t status, lost; /* the second is a rank of the parent, or -1 */
    char text[ERROR_BYTES];
};

struct muster {
    struct making *making;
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
static struct list musters;

static int member_at(const struct muster *muster, int place)
{
    return muster->making->members ? muster->making->members[place] : place;
}

static bool leads(const struct muster *muster)
{
    return muster->leader == muster->parent->team.rank;
}

static void notify(tutti_comm *parent, int rank, enum notice_kind kind, const void *data, size_t bytes)
{
    link_notify(&parent->team.mailbox, parent->team.members[rank].address, kind, data, bytes);
}

static void send_refusal(tutti_comm *parent, int rank, struct refusal *refusal, uint64_t attempt)
{
    refusal->heading.attempt = attempt;
    notify(parent, rank, NOTICE_REFUSAL, refusal, offsetof(struct refusal, text) + strlen(refusal->text) + 1);
}

static void refuse_all(struct muster *muster)
{
    tutti_comm *parent = muster->parent, *comm = muster->making->comm;
    struct refusal refusal = {muster->heading, comm->status, muster->lost, ""};
    text_append(refusal.text, sizeof refusal.text, "%s", comm->cause);
    if (!leads(muster)) {
        send_refusal(parent, muster->leader, &refusal, 0);
        return;
    }
    if (parent->refusal || (parent->refusal = malloc(sizeof refusal)))
        *parent->refusal = refusal;
    for (int place = 1; place < muster->count; place++) {
        int rank = member_at(muster, place);
        if (muster->rolls[rank].attempt)
            send_refusal(parent, rank, &refusal, muster->rolls[rank].attempt);
        else
            parent->standings[rank].is_owed_refusal = parent->refusal;
    }
}

void muster_end(struct muster *muster)
{
    if (!muster->is_settled)
        refuse_all(muster);
    inquest_forget_wait(muster->parent, WAIT_MAKING, muster->making);
    muster->making->muster = NULL;
    list_remove(&muster->in_all);
    free(muster->verdict);
    free(muster);
}

static void conclude(struct muster *muster)
{
    struct making *making = muster->making;
    struct heading *verdict = muster->verdict;
    bool is_kept = making->kind == MAKING_SHRINK;
    for (int place = 1; leads(muster) && place < muster->count; place++)
        notify(muster->parent, member_at(muster, place), NOTICE_VERDICT, verdict,
               sizeof *verdict + (size_t)muster->count * entry_bytes(making));
    muster->is_settled = true;
    muster->verdict = NULL;
    muster_end(muster);
    if (is_kept)
        making->comm->verdict = verdict;
    making_resume(making, verdict + 1);
    if (!is_kept)
        free(verdict);
}

/* Tells whether the muster has ended. */
static bool take_verdict(struct muster *muster, const struct notice *notice)
{
    const struct making *making = muster->making;
    const char *entries = notice->data + sizeof(struct heading);
    size_t bytes = entry_bytes(making), own = (size_t)muster->rolls[muster->parent->team.rank].place - 1;
    if (notice->bytes != sizeof(struct heading) + (size_t)muster->count * bytes ||
        memcmp(entries + own * bytes, &making->own, bytes) != 0) /* it answers an earlier try */
        return false;
    memcpy(muster->verdict, notice->data, notice->bytes);
    conclude(muster);
    return true;
}

/* All ranks have it already if this one has finished a call that takes them all. */
void muster_pass_on_verdict(tutti_comm *comm)
{
    const struct team *team = &comm->team;
    struct act act;
    uint64_t last = load_acquire(&comm->journal.finished);
    bool all_have_it = ring_read(&comm->journal.collectives, &last, 1, &act) && act_hears_all(&act, team->rank);
    for (int step = 1; comm->verdict && !all_have_it && step < team->size; step *= 2)
        notify(comm, (team->rank + step) % team->size, NOTICE_VERDICT, comm->verdict,
               sizeof(struct heading) + (size_t)team->size * sizeof(struct place));
    free(comm->verdict);
    comm->verdict = NULL;
}

/* Tells whether the muster has ended, or must go on although its leader is gone. */
static bool outlives_leader(struct muster *muster)
{
    list_for_each(struct notice, notice, &muster->making->comm->team.mailbox.notices, in_mailbox)
        if (notice->kind == NOTICE_VERDICT && take_verdict(muster, notice))
            return true;
    if (!muster->leader_lost_at)
        muster->leader_lost_at = clock_now();
    return clock_now() < muster->leader_lost_at + mourning_seconds;
}

static void describe_disagreement(const struct muster *muster, int rank, char text[ERROR_BYTES])
{
    text_append_member(text, ERROR_BYTES, muster->parent, rank);
    text_append(text, ERROR_BYTES, " and rank %d gave different lists of ranks", muster->parent->team.rank);
}

static void disagree(struct muster *muster, int rank)
{
    char text[ERROR_BYTES] = "";
    describe_disagreement(muster, rank, text);
    making_fail(muster->making, TUTTI_ERR_MISMATCH, "%s", text);
}

static void enter(struct muster *muster, int rank, uint64_t attempt, const void *entry)
{
    size_t bytes = entry_bytes(muster->making);
    muster->missing -= !muster->rolls[rank].attempt;
    muster->rolls[rank].attempt = attempt;
    memcpy((char *)(muster->verdict + 1) + (size_t)(muster->rolls[rank].place - 1) * bytes, entry, bytes);
}

/* Takes in the proposals that wait for this muster. Returns a rank whose list differs, or -1. */
static int take_proposals(struct muster *muster)
{
    int odd = -1;
    list_for_each(struct notice, notice, &muster->parent->proposals, in_mailbox) {
        const struct heading *proposal = (const void *)notice->data;
        if (proposal->tag != muster->heading.tag || !muster->rolls[notice->source].place ||
            notice->bytes != sizeof *proposal + entry_bytes(muster->making))
            continue;
        enter(muster, notice->source, proposal->attempt, proposal + 1);
        if (proposal->list != muster->heading.list)
            odd = notice->source;
        else if (proposal->rival >= 0 && proposal->rival < muster->parent->team.size)
            odd = (int)proposal->rival;
        notice_free(notice);
    }
    return odd;
}

/* The leader answers for all members, and the others only for the leader. */
static int find_gone(const struct muster *muster)
{
    const tutti_comm *parent = muster->parent;
    for (int place = 0; (parent->departures || parent->lost_since) && place < (leads(muster) ? muster->count : 1);
         place++) {
        const struct standing *standing = &parent->standings[member_at(muster, place)];
        if (standing->departure || standing->is_lost)
            return member_at(muster, place);
    }
    return -1;
}

void muster_review(struct muster *muster)
{
    tutti_comm *parent = muster->parent;
    int odd = leads(muster) ? take_proposals(muster) : -1;
    if ((muster->lost = find_gone(muster)) >= 0) {
        if (!leads(muster) && muster->making->kind == MAKING_SHRINK && outlives_leader(muster))
            return;
        char fate[ERROR_BYTES] = "";
        text_append_fate(fate, sizeof fate, parent, muster->lost);
        comm_learn_loss(parent, muster->lost, fate, -1);
        making_fail(muster->making, TUTTI_ERR_LOST, "%s", fate);
    } else if (odd >= 0) {
        disagree(muster, odd);
    } else if (muster->making->kind == MAKING_SUBSET && comm_has_failed(parent) && !parent->is_revoked) {
        making_fail(muster->making, parent->status, "%s", parent->cause);
    } else if (leads(muster) && !muster->missing) {
        conclude(muster);
    }
}

static void propose(struct muster *muster, int rival)
{
    size_t bytes = entry_bytes(muster->making);
    muster->verdict->rival = rival;
    memcpy(muster->verdict + 1, &muster->making->own, bytes);
    notify(muster->parent, muster->leader, NOTICE_PROPOSAL, muster->verdict, sizeof *muster->verdict + bytes);
}

void muster_start(struct making *making)
{
    tutti_comm *parent = making->parent;
    int count = making->members ? making->size : parent->team.size;
    struct muster *muster = calloc(1, sizeof *muster + (size_t)parent->team.size * sizeof *muster->rolls);
    struct heading *verdict = malloc(sizeof *verdict + (size_t)count * entry_bytes(making));
    if (!muster || !verdict) {
        free(muster);
        free(verdict);
        making_fail(making, TUTTI_ERR_MEMORY, "no memory for %d ranks", count);
        return;
    }
    *muster = (struct muster){making, parent, .count = count, .missing = count, .lost = -1, .verdict = verdict};
    uint64_t list = 0;
    for (int place = 0; place < count; place++) {
        muster->rolls[member_at(muster, place)].place = place + 1;
        list = hash_mix(list + 1, (uint64_t)member_at(muster, place));
    }
    uint64_t instance = making->kind == MAKING_SUBSET ? hash_mix(list, making->tag)
                        : making->members             ? 0
                                                      : ++parent->whole_musters;
    *verdict = muster->heading =
        (struct heading){hash_mix(hash_mix(1, making->kind), instance), list, making->comm->team.mailbox.id, NOBODY};
    muster->leader = member_at(muster, 0);
    making->muster = muster;
    list_append(&musters, &muster->in_all);

    if (leads(muster))
        enter(muster, muster->leader, muster->heading.attempt, &making->own);
    else
        propose(muster, NOBODY);
    muster_review(muster);
}

void muster_remind(struct muster *muster)
{
    for (int place = 0; place < (leads(muster) ? muster->count : 1); place++)
        if (!muster->rolls[member_at(muster, place)].attempt)
            notify(muster->parent, member_at(muster, place), NOTICE_REMINDER, &muster->heading, sizeof muster->heading);
}

int muster_awaited(const struct muster *muster)
{
    for (int place = 1; leads(muster) && place < muster->count; place++)
        if (!muster->rolls[member_at(muster, place)].attempt)
            return member_at(muster, place);
    return muster->leader;
}

void muster_describe(const struct muster *muster, char *text, size_t capacity)
{
    int size = muster->parent->team.size;
    bool *missing = leads(muster) ? malloc((size_t)size) : NULL;
    for (int rank = 0; missing && rank < size; rank++)
        missing[rank] = muster->rolls[rank].place && !muster->rolls[rank].attempt;
    if (missing)
        text_append_ranks(text, capacity, missing, size);
    else
        text_append_member(text, capacity, muster->parent, muster->leader);
    text_append(text, capacity, missing ? " never came" : " never came, or waits for another");
    free(missing);
}

/* ---- Notices ---- */

static void withdraw_proposal(tutti_comm *parent, int rank, uint64_t tag)
{
    list_for_each(struct notice, notice, &parent->proposals, in_mailbox)
        if (notice->source == rank && ((const struct heading *)notice->data)->tag == tag)
            notice_free(notice);
}

static bool take_proposal(tutti_comm *parent, struct notice *notice, int sender)
{
    const struct heading *proposal = (const void *)notice->data;
    if (parent->standings[sender].is_owed_refusal && parent->refusal->heading.tag == proposal->tag) {
        parent->standings[sender].is_owed_refusal = false;
        send_refusal(parent, sender, parent->refusal, proposal->attempt);
        return false;
    }
    notice->source = sender;
    list_remove(&notice->in_mailbox);
    list_append(&parent->proposals, &notice->in_mailbox);
    return true;
}

static void take_refusal(struct muster *muster, struct notice *notice, int sender)
{
    const struct refusal *refusal = (const void *)notice->data;
    if (notice->bytes <= offsetof(struct refusal, text) || refusal->status <= TUTTI_PENDING ||
        refusal->status > TUTTI_ERR_CANCELLED || refusal->lost >= muster->parent->team.size)
        return;
    notice->data[notice->bytes - 1] = '\0';
    if ((muster->lost = refusal->lost) >= 0)
        comm_learn_loss(muster->parent, refusal->lost, refusal->text, sender);
    muster->is_settled = sender == muster->leader;
    muster->rolls[sender].attempt = UINT64_MAX; /* it is owed nothing, and will pass over our refusal */
    comm_fail(muster->making->comm, (tutti_status)refusal->status, refusal->text);
}

/* The two have different leaders, so the sender would never hear of the difference otherwise. */
static void take_odd_reminder(struct muster *muster, const struct heading *reminder, int sender)
{
    tutti_comm *parent = muster->parent;
    struct refusal refusal = {*reminder, TUTTI_ERR_MISMATCH, -1, ""};
    text_append(refusal.text, sizeof refusal.text, "%s of \"%s\": ", muster->making->verb, parent->name);
    describe_disagreement(muster, sender, refusal.text);
    withdraw_proposal(parent, sender, reminder->tag);
    send_refusal(parent, sender, &refusal, reminder->attempt);
    if (leads(muster)) {
        muster->rolls[sender].attempt = UINT64_MAX;
        disagree(muster, sender);
    } else {
        propose(muster, sender);
    }
}

bool muster_take_notice(tutti_comm *parent, struct notice *notice, int sender)
{
    const struct heading *heading = (const void *)notice->data;
    if (notice->bytes < sizeof *heading)
        return false;
    if (notice->kind == NOTICE_PROPOSAL)
        return take_proposal(parent, notice, sender); /* for the review that follows all news */
    if (notice->kind == NOTICE_REFUSAL && !heading->attempt)
        withdraw_proposal(parent, sender, heading->tag);
    list_for_each(struct muster, muster, &musters, in_all) {
        if (muster->parent != parent || muster->heading.tag != heading->tag || !muster->rolls[sender].place)
            continue;
        bool agrees = muster->heading.list == heading->list;
        bool is_meant = heading->attempt ? heading->attempt == muster->heading.attempt : agrees && leads(muster);
        if (notice->kind == NOTICE_REFUSAL && is_meant)
            take_refusal(muster, notice, sender);
        else if (notice->kind == NOTICE_REMINDER && !agrees)
            take_odd_reminder(muster, heading, sender);
        else if (notice->kind == NOTICE_VERDICT && agrees && sender == muster->leader)
            take_verdict(muster, notice);
        break;
    }
    return false;
}

void musters_close(tutti_comm *parent)
{
    list_for_each(struct muster, muster, &musters, in_all)
        if (muster->parent == parent)
            making_fail(muster->making, TUTTI_ERR_ABORTED, "rank %d destroyed the parent meanwhile", parent->team.rank);
    list_for_each(struct notice, notice, &parent->proposals, in_mailbox)
        notice_free(notice);
}

void musters_open(void)
{
    list_init(&musters);
}
