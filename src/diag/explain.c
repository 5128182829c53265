#include "diag/internal.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GROUPS = 4, MAX_CHAIN = 16 };
static const double cycle_seconds = 0.9; /* reports are not simultaneous, so shorter waits prove no cycle */

#define append(text, ...) text_append(text, ERROR_BYTES, __VA_ARGS__)

void text_append_call(char *text, size_t capacity, const struct rank_status *status)
{
    const struct wait *wait = status_wait(status);
    const struct call_record *last = status_collective(status, status->started);
    if (wait == &status->waits[WAIT_CREATION])
        text_append(text, capacity, "%s", record_name(&wait->record));
    else if (wait == &status->waits[WAIT_MESSAGE])
        text_append_record(text, capacity, &wait->record, 0);
    else if (last)
        text_append_record(text, capacity, last, status->started);
    else if (status->started)
        text_append(text, capacity, "collective #%" PRIu64, status->started);
}

static void append_chosen(char *text, const struct rank_table *table)
{
    text_append_ranks(text, ERROR_BYTES, table->chosen, table->size, &table->global_ranks);
}

/* ---- Mismatches ---- */

struct group {
    uint64_t hash;
    int count, first;
};

static uint64_t hash_at(const struct rank_status *status, uint64_t number)
{
    const struct call_record *record = status ? status_collective(status, number) : NULL;
    return record ? record_hash(record) : status && status->started >= number ? HASH_OVERWRITTEN : HASH_NOT_CALLED;
}

/* Different functions may come to one operation, as MPI_Finalize and MPI_Barrier do. They match, but are listed apart.
 */
static uint64_t group_at(const struct rank_status *status, uint64_t number)
{
    uint64_t hash = hash_at(status, number);
    return hash > HASH_OVERWRITTEN ? hash_text(hash, status_collective(status, number)->caller.name) | 2 : hash;
}

bool mismatch_involves(const struct mismatch *mismatch, const struct rank_status *status)
{
    uint64_t hash = group_at(status, mismatch->number);
    return hash > HASH_OVERWRITTEN && hash != mismatch->majority_hash;
}

static uint64_t find_difference(const struct rank_table *table, const struct rank_status *status, uint64_t known)
{
    for (uint64_t number = status->last_collective - status->collective_count + 1; number <= status->last_collective;
         number++) {
        uint64_t own = hash_at(status, number);
        for (int rank = 0; rank < table->size; rank++) {
            uint64_t theirs = hash_at(table->ranks[rank], number);
            if (theirs != own && (theirs > HASH_OVERWRITTEN || (theirs == HASH_OVERWRITTEN && number == known)))
                return number;
        }
    }
    return 0;
}

static int by_count(const void *left, const void *right)
{
    const struct group *a = left, *b = right;
    return a->count != b->count ? a->count - b->count : a->first - b->first;
}

/* Groups the ranks by their collective `number`, the smallest group first. Returns the number of groups. */
static int find_groups(const struct rank_table *table, uint64_t number, struct group groups[MAX_GROUPS], bool *has_more)
{
    int count = 0;
    for (int rank = 0; rank < table->size; rank++) {
        uint64_t hash = group_at(table->ranks[rank], number);
        struct group *group = groups;
        while (group < groups + count && group->hash != hash)
            group++;
        *has_more |= hash != HASH_NOT_CALLED && group == groups + MAX_GROUPS;
        if (hash == HASH_NOT_CALLED || group == groups + MAX_GROUPS)
            continue;
        if (group == groups + count)
            groups[count++] = (struct group){hash, 0, rank};
        group->count++;
    }
    qsort(groups, (size_t)count, sizeof *groups, by_count);
    return count;
}

static void append_group(char *text, struct rank_table *table, uint64_t number, const struct group *group, bool is_odd)
{
    for (int rank = 0; rank < table->size; rank++)
        table->chosen[rank] = group_at(table->ranks[rank], number) == group->hash;
    if (group->count == 1 && is_odd)
        append(text, "%s", STATUS_RANK_TEXT(table->ranks[group->first]));
    else
        append_chosen(text, table);
}

static void append_call(char *text, const struct call_record *record, const struct call_record *other,
                        bool kinds_differ, bool is_first)
{
    char arguments[ERROR_BYTES] = "";
    if (record)
        text_append_arguments(arguments, sizeof arguments, record, kinds_differ ? NULL : other);
    if (!record)
        append(text, " made another call, too long ago to be remembered");
    else if (kinds_differ)
        append(text, *arguments ? " called %s (%s)" : " called %s%s", record_name(record), arguments);
    else if (record->caller.is_composite)
        append(text, " passed %s", is_first ? "some arguments" : "others");
    else
        append(text, " passed %s", *arguments ? arguments : "nothing");
}

static bool is_other_function(const struct call_record *record, const struct call_record *other)
{
    return strcmp(record_name(record), record_name(other)) != 0 ||
           (record->kind != other->kind && !record->caller.is_composite);
}

/* An observer that is told of no kernels only guesses whether the last call has finished. */
void suspect_of_collective(struct suspects *suspects, const struct rank_status *status, uint64_t number)
{
    if (status)
        suspects_add(suspects, status, status_collective(status, number),
                     (status->is_observed ? status->started > number : status->finished >= number) ? SUSPECT_PAST_CALL
                                                                                                   : SUSPECT_IN_CALL);
}

static void append_mismatch(char *text, struct rank_table *table, const struct rank_status *status,
                            struct mismatch *mismatch)
{
    struct group groups[MAX_GROUPS];
    const struct call_record *records[MAX_GROUPS], *heading = NULL;
    bool has_more = false, kinds_differ = false;
    int count = find_groups(table, mismatch->number, groups, &has_more), last = count - 1;
    for (int i = 0; i < count; i++) {
        records[i] = status_collective(table->ranks[groups[i].first], mismatch->number);
        kinds_differ |= heading && records[i] && is_other_function(records[i], heading);
        heading = records[i] ? records[i] : heading;
    }
    if (count < 2 || !heading)
        return;
    mismatch->majority_hash = groups[last].count > groups[last - 1].count ? groups[last].hash : 0;
    text_append_record(text, ERROR_BYTES, heading, mismatch->number);
    append(text, " on \"%s\": ", status->name);
    for (int i = 0; i < count; i++) {
        append(text, "%s", i ? ", " : "");
        append_group(text, table, mismatch->number, &groups[i], groups[i].hash != mismatch->majority_hash);
        append_call(text, records[i], count == 2 ? records[last - i] : NULL, kinds_differ, i == 0);
        suspect_of_collective(&mismatch->suspects, table->ranks[groups[i].first], mismatch->number);
    }
    append(text, "%s", has_more ? ", and others differ again" : "");

    for (int rank = 0; rank < table->size; rank++)
        mismatch->has_missing_rank |= table->chosen[rank] =
            (table->ranks[rank] || !status->is_observed) &&
            hash_at(table->ranks[rank], mismatch->number) == HASH_NOT_CALLED;
    if (mismatch->has_missing_rank) {
        append(text, "; no call yet from ");
        append_chosen(text, table);
    }
}

bool diagnose_mismatch(const struct snapshot *snapshot, const struct rank_status *status, struct mismatch *mismatch,
                       char *text)
{
    struct rank_table *table = snapshot_ranks(snapshot, status);
    if (!table)
        return false;
    if ((*mismatch = (struct mismatch){find_difference(table, status, mismatch->number)}).number)
        append_mismatch(text, table, status, mismatch);
    free(table);
    return mismatch->number;
}

/* ---- Stalls ---- */

static bool wait_is_collective(const struct rank_status *status)
{
    return status_wait(status) == &status->waits[WAIT_COLLECTIVE];
}

static bool waits_in_collective(const struct rank_status *status, uint64_t number)
{
    return status && status->presence == PRESENT && status->started == number &&
           status->waits[WAIT_COLLECTIVE].seconds > 0;
}

/* Ranks inside a collective wait for each other in the algorithm's order, so follow those waits to the first rank that
 * is not waiting in it. If that rank has made the call and is healthy, blame any rank that has not made it. */
static const struct rank_status *find_late_rank(struct rank_table *table, const struct rank_status *status)
{
    const struct rank_status *at = status;
    for (int steps = 0; steps < table->size && waits_in_collective(at, status->started); steps++) {
        int awaited = at->waits[WAIT_COLLECTIVE].awaited;
        at = awaited == NOBODY ? NULL : table->ranks[awaited];
    }
    if (at && (at->presence != PRESENT || at->started < status->started || at->result != TUTTI_OK))
        return at;
    for (int rank = 0; rank < table->size; rank++) {
        const struct rank_status *other = table->ranks[rank];
        if (other && other->started < status->started) /* `started` is 0 for a rank that has not answered */
            return other;
    }
    return at;
}

/* Blame a stopped rank before a silent or gone one, which may only have been waiting for it in init. */
static const struct rank_status *prefer_stopped(const struct rank_table *table, const struct rank_status *late)
{
    bool is_in_doubt = late && (late->presence == SILENT || late->presence == GONE);
    for (int rank = 0; is_in_doubt && rank < table->size; rank++)
        if (table->ranks[rank] && table->ranks[rank]->presence == STOPPED)
            return table->ranks[rank];
    return late;
}

/* A thread that only listens may wait for any rank for ever, so prefer a wait for one rank, then the longer. */
static bool is_likelier_cause(const struct wait *wait, const struct wait *other)
{
    bool is_named = wait->awaited != NOBODY;
    return is_named != (other->awaited != NOBODY) ? is_named : wait->seconds > other->seconds;
}

/* The rank status whose wait keeps `awaited` from making its call: the likeliest in its process. If the process has
 * several ranks of this communicator, each may have its own thread, so only the wait of `awaited` itself counts. */
static const struct rank_status *find_other_wait(const struct rank_status *awaited)
{
    const struct report *report = awaited->report;
    const struct rank_status *found = NULL;
    for (const struct rank_status *status = report->ranks; status < report->ranks + report->rank_count; status++) {
        if (status != awaited && status->comm_id == awaited->comm_id)
            return status_wait(awaited) ? awaited : NULL;
        if (status_wait(status) && (!found || is_likelier_cause(status_wait(status), status_wait(found))))
            found = status;
    }
    return found;
}

static void append_unresponsive(char *text, const struct rank_status *status)
{
    if (status->presence == GONE)
        append(text, ", which%s", status->note);
    else if (status->presence == STOPPED)
        append(text, ", which is stopped");
    else
        append(text, ", which does not answer: it is stopped or starved, or its host is cut off");
}

static void append_lateness(char *text, const struct rank_status *status, const struct rank_status *waiter)
{
    bool is_collective = wait_is_collective(waiter);
    if (status->result > TUTTI_PENDING && status_wait(waiter) != &waiter->waits[WAIT_CREATION]) {
        append(text, ", where the communicator has ended: %s", status->note);
    } else if (is_collective && status->started >= waiter->started) {
        append(text, ", which has made the call, and %s",
               status->finished < status->started ? "is busy in it" : "gone on");
    } else if (status->is_queued ||
               (status_wait(waiter) == &waiter->waits[WAIT_MESSAGE] && status_wait(waiter)->record.kind < CALL_SEND)) {
        append(text, ", whose stream has not reached it");
    } else {
        append(text, ", which has not made the call");
        if (status->started) {
            append(text, " (its last collective there was ");
            text_append_call(text, ERROR_BYTES, status);
            append(text, ")");
        }
    }
}

static void append_others_late(char *text, struct rank_table *table, const struct rank_status *status,
                               const struct rank_status *named)
{
    bool any = false;
    for (int rank = 0; rank < table->size; rank++)
        any |= table->chosen[rank] =
            table->ranks[rank] && table->ranks[rank] != named && table->ranks[rank]->started < status->started;
    if (any) {
        append(text, "; also missing: ");
        append_chosen(text, table);
    }
}

static void append_waiters(char *text, struct rank_table *table, const struct rank_status *status)
{
    const struct wait *wait = status_wait(status);
    double longest = wait->seconds;
    int count = 0;
    for (int rank = 0; rank < table->size; rank++) {
        const struct rank_status *other = table->ranks[rank];
        bool is_same_comm = wait == &status->waits[WAIT_COLLECTIVE] && waits_in_collective(other, status->started);
        count += table->chosen[rank] = is_same_comm || rank == status->rank;
        longest = is_same_comm ? fmax(longest, other->waits[WAIT_COLLECTIVE].seconds) : longest;
    }
    text_append_call(text, ERROR_BYTES, status);
    append(text, " on \"%s\": ", status->name);
    append_chosen(text, table);
    append(text, " %s waited %d.%d s for ", count == 1 ? "has" : "have", (int)longest, (int)(longest * 10) % 10);
}

static const struct rank_status *find_awaited(const struct snapshot *snapshot, const struct rank_status *status)
{
    struct rank_table *table = wait_is_collective(status) ? snapshot_ranks(snapshot, status) : NULL;
    const struct rank_status *awaited = table ? prefer_stopped(table, find_late_rank(table, status)) : NULL;
    free(table);
    return awaited ? awaited : snapshot_find(snapshot, status, status_wait(status)->awaited);
}

/* A process that has not answered is listed under only one of its communicators, so search by process. */
static const struct rank_status *find_absent(const struct snapshot *snapshot, const struct process_id *id)
{
    snapshot_for_each(status, snapshot)
        if (status->presence != PRESENT && status->report->id.process == id->process)
            return status;
    return NULL;
}

/* Any rank with the same wait may have logged this stall already. */
static void note_logged(const struct snapshot *snapshot, const struct rank_status *status, struct stall *stall)
{
    const struct wait *wait = status_wait(status);
    snapshot_for_each(other, snapshot) {
        const struct wait *theirs = &other->waits[wait - status->waits];
        bool is_alike = wait != &status->waits[WAIT_MESSAGE] || theirs->awaited == wait->awaited;
        if (other->comm_id == status->comm_id && is_alike && theirs->reported > stall->reported)
            stall->reported = theirs->reported;
    }
}

static bool wait_in_same_collective(const struct rank_status *status, const struct rank_status *other)
{
    return status->comm_id == other->comm_id && waits_in_collective(status, other->started) &&
           wait_is_collective(status) && wait_is_collective(other);
}

/* The index in `chain` at which `next` closes a cycle, or `length` if it closes none. */
static int find_in_chain(const struct rank_status *const *chain, int length, const struct rank_status *next)
{
    int place = 0;
    while (place < length && chain[place] != next && !wait_in_same_collective(chain[place], next))
        place++;
    return place;
}

/* Whether `awaited` has finished the waiter's collective, or its process is waiting in that same collective. */
static bool has_done_its_part(const struct rank_status *awaited, const struct rank_status *next,
                              const struct rank_status *waiter)
{
    return wait_in_same_collective(waiter, next) ||
           (wait_is_collective(waiter) && awaited->finished >= waiter->started);
}

/* Ranks that have all made one call need nothing more of each other's programs. */
static bool wait_in_one_agreement(const struct rank_status *const *ranks, int count)
{
    uint64_t agreement = status_wait(ranks[0])->agreement;
    for (int i = 1; i < count; i++)
        if (ranks[i]->comm_id != ranks[0]->comm_id || status_wait(ranks[i])->agreement != agreement)
            return false;
    return agreement != 0;
}

/* A rank waits for itself while its stream has yet to reach the collective. */
static bool waits_for_itself(const struct rank_status *status)
{
    return status_wait(status)->awaited == status->rank;
}

/* Whether the process can make no call until its wait ends. With several waits, some run in the background, and its
 * thread may be blocked in one that does end. */
static bool is_held_by_wait(const struct report *report)
{
    int waits = 0;
    for (const struct rank_status *status = report->ranks; status < report->ranks + report->rank_count; status++)
        for (int kind = 0; kind < WAIT_KINDS; kind++)
            waits += status->waits[kind].seconds > 0;
    return report->blocked_seconds > 0 && waits == 1;
}

/* The waits form a loop but no rank is at fault. A query may miss ranks of communicators other than its subject. */
static void append_no_cycle(char *text, const struct snapshot *snapshot, const struct rank_status *waiter)
{
    struct rank_table *table = snapshot_ranks(snapshot, waiter);
    bool is_whole = table;
    for (int rank = 0; is_whole && rank < waiter->size; rank++)
        is_whole = table->ranks[rank];
    free(table);
    append(text, is_whole ? ": messages are held up on the way" : ": a rank there that has not reported may be late");
}

/* An observed call does not tell whom it waits for, and none of the ranks that have reported is late. */
static void append_unseen(char *text, const struct snapshot *snapshot, const struct rank_status *waiter)
{
    struct rank_table *table = snapshot_ranks(snapshot, waiter);
    bool has_any = false;
    for (int rank = 0; table && rank < table->size; rank++)
        has_any |= table->chosen[rank] = !table->ranks[rank];
    append(text, "the network or a rank that is not in view");
    if (has_any) {
        append(text, "; not in view: ");
        append_chosen(text, table);
    }
    free(table);
}

static void suspect_of_wait(struct suspects *suspects, const struct rank_status *status)
{
    if (wait_is_collective(status))
        suspect_of_collective(suspects, status, status->started);
    else
        suspects_add(suspects, status, &status_wait(status)->record, SUSPECT_IN_CALL);
}

/* Its last call of the kind that `waiter` waits in, or else of the other. */
static const struct call_record *last_call(const struct rank_status *late, const struct rank_status *waiter)
{
    const struct call_record *collective = status_collective(late, late->started);
    bool is_message = late->message_count && (!collective || status_wait(waiter) == &waiter->waits[WAIT_MESSAGE]);
    return is_message ? &late->messages[late->message_count - 1] : collective;
}

/* Appends who waits for whom, starting at `status`, and fills in `stall`. Returns the first awaited rank. */
static const struct rank_status *append_chain(char *text, const struct snapshot *snapshot,
                                              const struct rank_status *status, struct stall *stall)
{
    const struct rank_status *chain[MAX_CHAIN], *first = NULL;
    /* The last places in `chain` whose awaited process has done its part, is free to call, and has waited briefly. */
    int last_blameless = -1, last_free = -1, last_brief = -1;
    int length = 0;
    while (length < MAX_CHAIN) {
        const struct wait *wait = status_wait(chain[length++] = status);
        const struct rank_status *awaited = stall->culprit = find_awaited(snapshot, status);
        first = first ? first : awaited;
        if (!awaited && wait->awaited == NOBODY && status->is_observed)
            append_unseen(text, snapshot, status);
        else if (!awaited && wait->awaited == NOBODY)
            append(text, status->comm_id ? "any rank" : "others: %s", status->note);
        else
            append(text, "%s",
                   awaited ? STATUS_RANK_TEXT(awaited) : RANK_TEXT_AT(wait->awaited, wait->global_rank, &wait->id));
        if (!awaited && (wait->awaited == NOBODY || !(awaited = stall->culprit = find_absent(snapshot, &wait->id))))
            break;
        if (awaited->presence != PRESENT) {
            append_unresponsive(text, awaited);
            stall->severity = SEVERITY_CERTAIN;
            break;
        }
        const struct rank_status *next = find_other_wait(awaited);
        if (!next || (wait_in_same_collective(status, next) && waits_for_itself(next))) {
            append_lateness(text, awaited, status);
            break;
        }
        wait = status_wait(next);
        note_logged(snapshot, next, stall);
        if (!is_held_by_wait(next->report))
            last_free = length - 1;
        if (fmin(wait->seconds, next->report->blocked_seconds) < cycle_seconds)
            last_brief = length - 1;
        append(text, ", which waits in ");
        text_append_call(text, ERROR_BYTES, next);
        append(text, " on \"%s\"", next->name);
        if (has_done_its_part(awaited, next, status))
            last_blameless = length - 1;
        int place = find_in_chain(chain, length, next);
        if (place < length) {
            if (wait_in_one_agreement(chain + place, length - place))
                last_blameless = place;
            stall->is_cycle = place > last_blameless;
            if (stall->is_cycle)
                append(text, ": a cycle%s", place > last_free ? "" : ", unless another thread or a later call ends it");
            else
                append_no_cycle(text, snapshot, chain[last_blameless]);
            stall->culprit = NULL;
            stall->severity =
                stall->is_cycle && place > last_free && place > last_brief ? SEVERITY_CERTAIN : SEVERITY_LATE;
            break;
        }
        append(text, " for %s", length == MAX_CHAIN ? "another" : "");
        status = next;
    }
    if (stall->culprit)
        suspects_add(&stall->suspects, stall->culprit, last_call(stall->culprit, status), SUSPECT_LATE);
    for (int i = 0; !stall->culprit && i < length; i++)
        suspect_of_wait(&stall->suspects, chain[i]);
    return first;
}

struct stall diagnose_stall(const struct snapshot *snapshot, const struct rank_status *status, char *text)
{
    struct stall stall = {SEVERITY_LATE};
    struct rank_table *table = snapshot_ranks(snapshot, status);
    if (!table) {
        append(text, "%s of \"%s\": after %d s, %s", record_name(&status_wait(status)->record), status->name,
               (int)status_wait(status)->seconds, *status->note ? status->note : "it still waits");
        return stall;
    }
    append_waiters(text, table, status);
    note_logged(snapshot, status, &stall);
    const struct rank_status *first = append_chain(text, snapshot, status, &stall);
    if (wait_is_collective(status))
        append_others_late(text, table, status, first);
    free(table);
    return stall;
}
