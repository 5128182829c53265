/* The leader sends poll after poll down a tree of its own making, and the findings come back up. The tree grows from
 * the ranks that have answered, so it goes around cut links and stopped ranks. A poll that goes missing does no harm.
 *
 * Evictions are a lattice agreement (Faleiro et al., PODC 2012). A rank votes for every eviction that a poll proposes,
 * for good, and reports any other that it has voted for. A proposal is decided once a quorum has reported no other.
 * Several leaders are therefore safe. To save messages, a leader gives way to a lower rank. */
#include "comm/eviction.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { NONE = -1, WITNESSES = 2, FAN_OUT = 8, MAX_FAN_OUT = 256, MAX_DEPTH = 64 };

/* A suspected peer is tried every second, so a suspicion that lasts this long is not left over from a healed link. */
static const double unreached_seconds = 1.5, cut_link_seconds = 3;

static const double shortest_poll = 0.25, longest_poll = 2;
static const double child_share = 0.8;       /* of a poll's time: a child must answer before its parent does */
static const double last_probe_seconds = 12; /* time enough for a first connection to fail */

/* Neighbouring ranks tend to be cut off together, so ranks are asked in steps of a prime above any size. */
static const uint64_t scatter = 2654435761;

struct header {
    uint32_t is_reply;
    int32_t leader;
    uint32_t number;
    float seconds; /* that the receiver of a poll has for its reply */
    float period;  /* of the leader's polls */
};

struct row {
    int32_t parent;  /* NONE if the rank is not asked */
    int32_t verdict; /* an eviction that is proposed, a rank that is to withdraw, or one that no quorum can evict */
    int32_t witness;
};

struct poll {
    struct header header;
    struct row rows[]; /* by rank */
};

/* A poll as it is sent: the rows of the receiver's subtree, and those that have a verdict. */
struct packed_poll {
    struct header header;
    struct packed_row {
        int32_t rank;
        struct row row;
    } rows[];
};

struct reply {
    struct header header;
    struct finding {
        enum { ANSWERS, IS_SUSPECTED, HAS_OTHER_VOTE } kind;
        int32_t rank, witness;
    } findings[];
};

/* What the leader knows of a rank. */
struct record {
    bool answers, answered_before, has_ever_answered;
    int witnesses[WITNESSES]; /* on different hosts, or NONE */
    bool is_confirmed[WITNESSES];
    double since; /* when any of that last changed */
    int child_count;
    int host_cut_links; /* of the host with this number */
};

struct eviction {
    struct eviction_owner owner;
    int *votes; /* by rank: the witness for its eviction, or NONE */

    struct poll *poll; /* the latest that this rank has sent or followed */
    struct packed_poll *outbox;
    struct reply *reply;
    size_t finding_count, finding_room;
    int awaited;        /* children; NONE once the reply has gone */
    double deadline;    /* for the reply */
    double quiet_until; /* another rank leads */

    int last_probe; /* after a poll that found no quorum: this rank withdraws if it cannot reach that one either */
    double last_probe_until;

    bool leads;
    int turn; /* the last rank that was given a child */
    uint32_t poll_count;
    double started_at, polled_at, next_poll;
    double healed_at; /* when a new or suspected rank was last reached, so that other suspicions may be about to end */
    struct record *records;
};

static bool is_rank(const struct eviction *eviction, int rank)
{
    return rank >= 0 && rank < eviction->owner.size;
}

static bool is_gone(const struct eviction *eviction, int rank)
{
    return eviction->owner.is_gone[rank];
}

static int host_of(const struct eviction *eviction, int rank)
{
    return eviction->owner.host_of(eviction->owner.context, rank);
}

static bool suspects(const struct eviction *eviction, int rank)
{
    return !is_gone(eviction, rank) && eviction->owner.suspects(eviction->owner.context, rank);
}

static bool has_open_vote(const struct eviction *eviction, int rank)
{
    return eviction->votes[rank] != NONE && !is_gone(eviction, rank);
}

/* Whether the ranks that are not gone, and of which `holds` is true, are a quorum. NULL is true of all. */
static bool has_quorum(const struct eviction *eviction, bool (*holds)(const struct eviction *eviction, int rank))
{
    int count = 0;
    bool has_rank_0 = false;
    for (int rank = 0; rank < eviction->owner.size; rank++) {
        bool counts = !is_gone(eviction, rank) && (!holds || holds(eviction, rank));
        count += counts;
        has_rank_0 |= counts && rank == 0;
    }
    return !eviction->owner.needs_quorum || is_quorum(count, eviction->owner.size, has_rank_0);
}

/* ---- Following a poll ---- */

/* A reply with findings missing could pass for a vote, so with no memory the poll goes unanswered. */
static void add_findings(struct eviction *eviction, const struct finding *findings, size_t count)
{
    size_t needed = eviction->finding_count + count;
    if (needed > eviction->finding_room) {
        struct reply *larger = realloc(eviction->reply, sizeof *larger + 2 * needed * sizeof *findings);
        if (!larger) {
            eviction->awaited = NONE;
            return;
        }
        eviction->reply = larger;
        eviction->finding_room = 2 * needed;
    }
    memcpy(eviction->reply->findings + eviction->finding_count, findings, count * sizeof *findings);
    eviction->finding_count = needed;
}

/* The ranks share out those that the leader has not reached, so that a leader with bad links takes no other with it. */
static void start_last_probe(struct eviction *eviction, double now)
{
    const struct eviction_owner *owner = &eviction->owner;
    const struct row *rows = eviction->poll->rows;
    int count = 0;
    for (int rank = 0; rank < owner->size; rank++)
        count += rows[rank].verdict == VERDICT_NO_QUORUM;
    for (int rank = 0, index = 0; count && rank < owner->size; rank++) {
        if (rows[rank].verdict == VERDICT_NO_QUORUM && index++ == owner->rank % count) {
            eviction->last_probe = rank;
            eviction->last_probe_until = now + last_probe_seconds;
            owner->send(owner->context, rank, NULL, 0);
        }
    }
}

/* Ranks that have stopped answering may be left in a cycle for one poll, so the climb has a limit. */
static bool is_under(const struct row *rows, int rank, int ancestor)
{
    for (int depth = 0; depth < MAX_DEPTH && rank != NONE && rank != ancestor; depth++)
        rank = rows[rank].parent;
    return rank == ancestor;
}

static void pass_on_poll(struct eviction *eviction, int child)
{
    const struct row *rows = eviction->poll->rows;
    struct packed_row *end = eviction->outbox->rows;
    eviction->outbox->header = eviction->poll->header;
    for (int rank = 0; rank < eviction->owner.size; rank++)
        if (rows[rank].verdict != VERDICT_NONE || is_under(rows, rank, child))
            *end++ = (struct packed_row){rank, rows[rank]};
    eviction->owner.send(eviction->owner.context, child, eviction->outbox,
                         (size_t)((char *)end - (char *)eviction->outbox));
}

static void follow_poll(struct eviction *eviction, double now)
{
    const struct eviction_owner *owner = &eviction->owner;
    struct poll *poll = eviction->poll;
    eviction->deadline = now + poll->header.seconds;
    poll->header.seconds *= (float)child_share;
    eviction->finding_count = 0;
    eviction->awaited = 0;
    for (int rank = 0; rank < owner->size; rank++) {
        if (poll->rows[rank].verdict == VERDICT_EVICTED && eviction->votes[rank] == NONE)
            eviction->votes[rank] = poll->rows[rank].witness;
        if (poll->rows[rank].parent == owner->rank && !is_gone(eviction, rank) && !suspects(eviction, rank)) {
            pass_on_poll(eviction, rank);
            eviction->awaited++;
        }
    }
    start_last_probe(eviction, now);
    if (poll->rows[owner->rank].verdict == VERDICT_CUT_LINK)
        owner->convict(owner->context, owner->rank, VERDICT_CUT_LINK, poll->rows[owner->rank].witness);
}

/* Returns whether the findings are whole. */
static bool finish_findings(struct eviction *eviction)
{
    int own = eviction->owner.rank;
    add_findings(eviction, &(struct finding){ANSWERS, own, own}, 1);
    for (int rank = 0; rank < eviction->owner.size; rank++) {
        if (suspects(eviction, rank))
            add_findings(eviction, &(struct finding){IS_SUSPECTED, rank, own}, 1);
        if (has_open_vote(eviction, rank) && eviction->poll->rows[rank].verdict != VERDICT_EVICTED)
            add_findings(eviction, &(struct finding){HAS_OTHER_VOTE, rank, eviction->votes[rank]}, 1);
    }
    bool is_whole = eviction->awaited != NONE;
    eviction->awaited = NONE;
    return is_whole;
}

static void send_reply(struct eviction *eviction)
{
    const struct eviction_owner *owner = &eviction->owner;
    eviction->reply->header = eviction->poll->header;
    eviction->reply->header.is_reply = true;
    owner->send(owner->context, eviction->poll->rows[owner->rank].parent, eviction->reply,
                sizeof(struct reply) + eviction->finding_count * sizeof(struct finding));
}

static void clear_rows(struct eviction *eviction)
{
    for (int rank = 0; rank < eviction->owner.size; rank++)
        eviction->poll->rows[rank] = (struct row){NONE, VERDICT_NONE, NONE};
}

static bool is_valid_poll(const struct eviction *eviction, int from, const struct packed_poll *poll, size_t count)
{
    bool asks_this_rank = false;
    for (const struct packed_row *packed = poll->rows; packed < poll->rows + count; packed++) {
        if (!is_rank(eviction, packed->rank) ||
            (packed->row.parent != NONE && !is_rank(eviction, packed->row.parent)) ||
            (packed->row.verdict != VERDICT_NONE && !is_rank(eviction, packed->row.witness)))
            return false;
        if (packed->rank == eviction->owner.rank)
            asks_this_rank = packed->row.parent == from;
    }
    return asks_this_rank && poll->header.period <= longest_poll && poll->header.seconds <= longest_poll;
}

static void receive_poll(struct eviction *eviction, int from, const struct packed_poll *poll, size_t bytes, double now)
{
    size_t count = (bytes - sizeof *poll) / sizeof *poll->rows;
    bool has_leader = eviction->leads || now < eviction->quiet_until;
    int leader = eviction->leads ? eviction->owner.rank : eviction->poll->header.leader;
    if (!is_valid_poll(eviction, from, poll, count) ||
        (has_leader && poll->header.leader > leader && !is_gone(eviction, leader)))
        return;
    eviction->leads = false;
    eviction->quiet_until = now + 1 + 2 * poll->header.period;
    eviction->poll->header = poll->header;
    clear_rows(eviction);
    for (size_t i = 0; i < count; i++)
        eviction->poll->rows[poll->rows[i].rank] = poll->rows[i].row;
    follow_poll(eviction, now);
}

static void receive_reply(struct eviction *eviction, int from, const struct reply *reply, size_t bytes)
{
    const struct poll *poll = eviction->poll;
    size_t count = (bytes - sizeof *reply) / sizeof(struct finding);
    if (eviction->awaited <= 0 || reply->header.leader != poll->header.leader ||
        reply->header.number != poll->header.number || poll->rows[from].parent != eviction->owner.rank)
        return;
    for (size_t i = 0; i < count; i++)
        if (!is_rank(eviction, reply->findings[i].rank) || !is_rank(eviction, reply->findings[i].witness))
            return;
    eviction->awaited--;
    add_findings(eviction, reply->findings, count);
}

void eviction_receive(struct eviction *eviction, int from, const void *data, size_t bytes, double now)
{
    const struct header *header = data;
    if (bytes < sizeof *header || !is_rank(eviction, header->leader) || is_gone(eviction, eviction->owner.rank))
        return;
    if (header->is_reply)
        receive_reply(eviction, from, data, bytes);
    else
        receive_poll(eviction, from, data, bytes, now);
}

/* ---- The leader's records ---- */

#define findings_for_each(each, eviction)                            \
    for (const struct finding *(each) = (eviction)->reply->findings; \
         (each) < (eviction)->reply->findings + (eviction)->finding_count; (each)++)

static void add_witness(struct eviction *eviction, struct record *record, int witness, double now)
{
    int slot = record->witnesses[0] != NONE;
    if (is_gone(eviction, witness) || record->witnesses[slot] != NONE ||
        (slot && host_of(eviction, witness) == host_of(eviction, record->witnesses[0])))
        return;
    record->witnesses[slot] = witness;
    record->since = now;
}

/* A witness keeps its place for as long as every poll confirms it. */
static void update_records(struct eviction *eviction, double now)
{
    struct record *records = eviction->records, *end = records + eviction->owner.size;
    for (struct record *record = records; record < end; record++)
        *record = (struct record){.answered_before = record->answers,
                                  record->has_ever_answered || record->answers,
                                  {record->witnesses[0], record->witnesses[1]},
                                  .since = record->since};
    findings_for_each(finding, eviction)
    {
        struct record *record = &records[finding->rank];
        record->answers |= finding->kind == ANSWERS && !is_gone(eviction, finding->rank);
        for (int i = 0; finding->kind == IS_SUSPECTED && i < WITNESSES; i++)
            record->is_confirmed[i] |= record->witnesses[i] == finding->witness && !is_gone(eviction, finding->witness);
    }
    for (struct record *record = records; record < end; record++) {
        if (record->answers != record->answered_before)
            record->since = now;
        if (record->answers && !record->answered_before && (!record->has_ever_answered || record->witnesses[0] != NONE))
            eviction->healed_at = now;
        for (int i = WITNESSES - 1; i >= 0; i--) {
            if (record->witnesses[i] == NONE || record->is_confirmed[i])
                continue;
            if (record->answers)
                eviction->healed_at = now;
            record->witnesses[i] = record->witnesses[1];
            record->witnesses[1] = NONE;
            record->since = now;
        }
    }
    findings_for_each(finding, eviction) if (finding->kind == IS_SUSPECTED && !is_gone(eviction, finding->rank))
        add_witness(eviction, &records[finding->rank], finding->witness, now);
}

static bool answers(const struct eviction *eviction, int rank)
{
    return eviction->records[rank].answers;
}

/* One host's word is enough only if no other host answers. */
static int witnesses_needed(const struct eviction *eviction)
{
    for (int rank = 0; rank < eviction->owner.size; rank++)
        if (answers(eviction, rank) && host_of(eviction, rank) != host_of(eviction, eviction->owner.rank))
            return WITNESSES;
    return 1;
}

static bool is_unreached(const struct eviction *eviction, int rank, int witnesses)
{
    return !answers(eviction, rank) && eviction->records[rank].witnesses[witnesses - 1] != NONE;
}

/* ---- The leader's verdicts, which it writes into the rows of the next poll ---- */

/* Decides what the last poll has proposed, unless a rank has voted for more. */
static void count_votes(struct eviction *eviction)
{
    const struct eviction_owner *owner = &eviction->owner;
    struct row *rows = eviction->poll->rows;
    bool is_decided = has_quorum(eviction, answers);
    findings_for_each(finding, eviction)
    {
        if (finding->kind == HAS_OTHER_VOTE && !is_gone(eviction, finding->rank)) {
            eviction->votes[finding->rank] = finding->witness;
            is_decided = false;
        }
    }
    for (int rank = 0; is_decided && rank < owner->size; rank++)
        if (rows[rank].verdict == VERDICT_EVICTED && !is_gone(eviction, rank))
            owner->convict(owner->context, rank, VERDICT_EVICTED, rows[rank].witness);
}

static bool may_yet_answer(const struct eviction *eviction, int rank)
{
    return eviction->poll->rows[rank].verdict != VERDICT_NO_QUORUM;
}

/* Votes to evict the unreached ranks, if a quorum answers. Returns one of them if none ever can, and otherwise NONE. */
static int judge_unreached(struct eviction *eviction, double now)
{
    struct row *rows = eviction->poll->rows;
    int witnesses = witnesses_needed(eviction), unreached = NONE;
    for (int rank = eviction->owner.size - 1; rank >= 0; rank--) {
        const struct record *record = &eviction->records[rank];
        bool is_due = !is_gone(eviction, rank) && is_unreached(eviction, rank, witnesses) &&
                      now >= fmax(record->since, eviction->healed_at) + unreached_seconds;
        rows[rank].verdict = is_due ? VERDICT_NO_QUORUM : VERDICT_NONE;
        rows[rank].witness = record->witnesses[0];
        unreached = is_due && (unreached == NONE || suspects(eviction, rank)) ? rank : unreached;
    }
    if (unreached != NONE && !has_quorum(eviction, may_yet_answer))
        return unreached;
    bool may_vote = has_quorum(eviction, answers);
    for (int rank = 0; rank < eviction->owner.size; rank++) {
        if (rows[rank].verdict == VERDICT_NO_QUORUM && may_vote && eviction->votes[rank] == NONE)
            eviction->votes[rank] = rows[rank].witness;
        rows[rank].verdict = has_open_vote(eviction, rank) ? VERDICT_EVICTED : VERDICT_NONE;
        rows[rank].witness = eviction->votes[rank];
    }
    return NONE;
}

static int *cut_links_of(const struct eviction *eviction, int rank)
{
    return &eviction->records[host_of(eviction, rank)].host_cut_links;
}

/* Of the two ends of a cut link, the one whose host has more cut links withdraws, or else the higher rank. */
static void judge_cut_links(struct eviction *eviction, double now)
{
    struct row *rows = eviction->poll->rows;
    findings_for_each(finding, eviction)
    {
        if (finding->kind == IS_SUSPECTED && answers(eviction, finding->rank) && answers(eviction, finding->witness)) {
            ++*cut_links_of(eviction, finding->rank);
            ++*cut_links_of(eviction, finding->witness);
        }
    }
    for (int rank = 0; rank < eviction->owner.size; rank++) {
        const struct record *record = &eviction->records[rank];
        int other = record->witnesses[0];
        if (!record->answers || other == NONE || now < record->since + cut_link_seconds || is_gone(eviction, rank) ||
            is_gone(eviction, other) || rows[rank].verdict != VERDICT_NONE || rows[other].verdict != VERDICT_NONE)
            continue;
        int excess = *cut_links_of(eviction, rank) - *cut_links_of(eviction, other);
        int dropped = excess > 0 || (excess == 0 && rank > other) ? rank : other;
        rows[dropped].verdict = VERDICT_CUT_LINK;
        rows[dropped].witness = rank + other - dropped;
    }
}

/* ---- The leader's tree ---- */

static bool may_be_parent(const struct eviction *eviction, int parent, int child)
{
    int witness = eviction->records[child].witnesses[0];
    return parent != NONE && answers(eviction, parent) && !is_gone(eviction, parent) &&
           (answers(eviction, child) || witness == NONE || host_of(eviction, parent) != host_of(eviction, witness));
}

/* The ranks that answer keep their parents, and take turns to ask those that do not. The fan-out grows with time, or a
 * few stopped children could keep the rest from ever being asked. Returns whether any rank has a new parent. */
static bool plan_tree(struct eviction *eviction, double now)
{
    struct row *rows = eviction->poll->rows;
    int size = eviction->owner.size, own = eviction->owner.rank, witnesses = witnesses_needed(eviction), room = 0;
    int fan_out = (int)fmin(MAX_FAN_OUT, FAN_OUT * (1 + (now - eviction->started_at) / 2));
    for (int rank = 0; rank < size; rank++) {
        room += answers(eviction, rank) && !is_gone(eviction, rank) ? fan_out : 0;
        if (is_gone(eviction, rank) || is_unreached(eviction, rank, witnesses) ||
            !may_be_parent(eviction, rows[rank].parent, rank))
            rows[rank].parent = NONE;
        else
            eviction->records[rows[rank].parent].child_count++, room--;
    }
    bool has_grown = false;
    for (uint64_t i = 0; i < (uint64_t)size && room > 0; i++) {
        int rank = (int)(((uint64_t)own + i * scatter) % (uint64_t)size);
        if (rank == own || rows[rank].parent != NONE || is_gone(eviction, rank) ||
            is_unreached(eviction, rank, witnesses))
            continue;
        for (int tries = 0; tries < size && rows[rank].parent == NONE; tries++) {
            int turn = eviction->turn = (eviction->turn + 1) % size;
            if (turn != rank && may_be_parent(eviction, turn, rank) && eviction->records[turn].child_count < fan_out) {
                eviction->records[rows[rank].parent = turn].child_count++, room--;
                has_grown = true;
            }
        }
    }
    return has_grown;
}

/* ---- Leading ---- */

/* A vote that is open must be seen through now, or it would evict its rank much later, along with another. */
static bool has_cause_to_lead(const struct eviction *eviction)
{
    bool may_decide = has_quorum(eviction, NULL);
    for (int rank = 0; rank < eviction->owner.size; rank++)
        if (suspects(eviction, rank) || (may_decide && has_open_vote(eviction, rank)) ||
            (eviction->leads && !is_gone(eviction, rank) && eviction->records[rank].witnesses[0] != NONE))
            return true;
    return false;
}

/* Polls slow down as they go on, so that they outlast any delay. */
static void send_poll(struct eviction *eviction, double now)
{
    float period = (float)fmin(longest_poll, shortest_poll + (now - eviction->started_at) / 10);
    eviction->poll->header = (struct header){false, eviction->owner.rank, ++eviction->poll_count, period, period};
    eviction->polled_at = now;
    eviction->next_poll = now + period;
    follow_poll(eviction, now);
}

static void start_leading(struct eviction *eviction, double now)
{
    for (int rank = 0; rank < eviction->owner.size; rank++)
        eviction->records[rank] = (struct record){.witnesses = {NONE, NONE}, .since = now};
    clear_rows(eviction);
    eviction->leads = true;
    eviction->started_at = now;
    send_poll(eviction, now);
}

static void conclude_poll(struct eviction *eviction, double now)
{
    const struct eviction_owner *owner = &eviction->owner;
    update_records(eviction, now);
    count_votes(eviction);
    if (is_gone(eviction, owner->rank) || !has_cause_to_lead(eviction)) {
        eviction->leads = false;
        return;
    }
    int unreached = judge_unreached(eviction, now);
    if (unreached != NONE) {
        send_poll(eviction, now);
        owner->convict(owner->context, owner->rank, VERDICT_NO_QUORUM, unreached);
        return;
    }
    judge_cut_links(eviction, now);
    bool is_urgent = plan_tree(eviction, now);
    for (int rank = 0; rank < owner->size; rank++)
        is_urgent |= eviction->poll->rows[rank].verdict == VERDICT_EVICTED && has_quorum(eviction, answers);
    if (is_urgent)
        eviction->next_poll = now;
}

double eviction_tick(struct eviction *eviction, double now)
{
    const struct eviction_owner *owner = &eviction->owner;
    if (!is_gone(eviction, owner->rank) && now < eviction->last_probe_until && suspects(eviction, eviction->last_probe))
        owner->convict(owner->context, owner->rank, VERDICT_NO_QUORUM, eviction->last_probe);
    if (eviction->leads && now > eviction->polled_at + 2 * longest_poll) { /* this process was stopped */
        eviction->leads = false;
        eviction->awaited = NONE;
    }
    while (!is_gone(eviction, owner->rank)) {
        if (eviction->awaited > 0 && now < eviction->deadline)
            return eviction->deadline;
        if (eviction->awaited != NONE) {
            bool is_whole = finish_findings(eviction);
            if (is_whole && eviction->leads)
                conclude_poll(eviction, now);
            else if (is_whole)
                send_reply(eviction);
        } else if (eviction->leads) {
            if (now < eviction->next_poll)
                return eviction->next_poll;
            send_poll(eviction, now);
        } else if (!has_cause_to_lead(eviction)) {
            break;
        } else if (now < eviction->quiet_until) {
            return eviction->quiet_until;
        } else {
            start_leading(eviction, now);
        }
    }
    return INFINITY;
}

struct eviction *eviction_create(const struct eviction_owner *owner)
{
    size_t size = (size_t)owner->size;
    struct eviction *eviction = malloc(sizeof *eviction);
    if (!eviction)
        return NULL;
    *eviction = (struct eviction){*owner, malloc(size * sizeof(int)), .awaited = NONE};
    eviction->poll = calloc(1, sizeof(struct poll) + size * sizeof(struct row));
    eviction->outbox = malloc(sizeof(struct packed_poll) + size * sizeof(struct packed_row));
    eviction->records = calloc(size, sizeof *eviction->records);
    if (!eviction->votes || !eviction->poll || !eviction->outbox || !eviction->records) {
        eviction_destroy(eviction);
        return NULL;
    }
    for (size_t rank = 0; rank < size; rank++)
        eviction->votes[rank] = NONE;
    return eviction;
}

void eviction_destroy(struct eviction *eviction)
{
    if (!eviction)
        return;
    free(eviction->votes);
    free(eviction->poll);
    free(eviction->outbox);
    free(eviction->reply);
    free(eviction->records);
    free(eviction);
}
