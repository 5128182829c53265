#include "checks.h"

#include "base/ranks.h"
#include "faults.h"
#include "files.h"
#include "history.h"
#include "memory.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char same_decision[] = "all decide the same", one_group[] = "one group goes on",
                  no_innocent[] = "no innocent is lost", calls_end[] = "calls end", true_errors[] = "errors are true",
                  no_leak[] = "no descriptor leaks";

static const double longest_call = 90; /* once the faults have stopped */
enum { MAX_GENERATIONS = 100 };

static double creation_timeout;
static bool has_aborted;

static int this_pid(void)
{
    return this_thread->process->pid;
}

static bool has(uint64_t set, int member)
{
    return set >> member & 1;
}

/* ---- Calls end ---- */

static void watch_calls(struct event *timer)
{
    for (const struct proc *process = processes; process < processes + process_count; process++) {
        bool may_time_out = process->phase == PHASE_INIT || process->phase == PHASE_GROW;
        double deadline =
            fmax(process->call_start, faults_end()) + longest_call + (may_time_out ? creation_timeout : 0);
        if (process->state == PROCESS_RUNNING && process->call && world_time > deadline)
            violation(calls_end, "%s in pid %d has not returned since %.6f s", process->call, process->pid,
                      process->call_start);
    }
    event_set(timer, world_time + 1, watch_calls);
}

void checks_init(double timeout)
{
    static struct event timer;
    creation_timeout = timeout;
    watch_calls(&timer);
}

/* ---- No innocent is lost ---- */

static bool is_gone(const struct proc *process)
{
    return process->state != PROCESS_RUNNING || process->is_exiting;
}

static bool has_failed(const struct proc *process)
{
    return is_gone(process) || process->has_hit_limit;
}

/* Whether a lone cut leaves the process among a quorum of healthy ranks. One that has destroyed the communicator
 * cannot vote in it. */
static bool is_in_quorum(const struct group *group, const struct proc *process)
{
    uint64_t side = faults_side_of(process->host);
    int votes = 0; /* two a rank, and one more for rank 0 to break a tie */
    for (int rank = 0; rank < group->size; rank++)
        if (has(side, group->members[rank]->host) && !has_failed(group->members[rank]) && !has(group->destroyed, rank))
            votes += 2 + (rank == 0);
    return votes > group->size;
}

static bool may_be_evicted(const struct group *group, const struct proc *process)
{
    for (int rank = 0; rank < group->size; rank++)
        if (faults_have_parted(process->host, group->members[rank]->host))
            return !is_in_quorum(group, process);
    return false;
}

static void check_loss(const struct group *group, int rank, const char *evidence)
{
    const struct proc *process = group->members[rank];
    if (!has_failed(process) && !has(group->destroyed, rank) && !may_be_evicted(group, process))
        violation(no_innocent, "%s in pid %d: rank %d, pid %d, %s", evidence, this_pid(), rank, process->pid,
                  is_in_quorum(group, process) ? "is on the side that has a quorum" : "is healthy and reachable");
}

void check_lost(const struct group *group, tutti_comm *comm)
{
    int lost[MAX_RANKS], count = tutti_comm_lost(comm, lost, MAX_RANKS);
    for (int i = 0; i < count; i++) {
        history_add(this_thread->process, "lists rank %d, pid %d, as lost", lost[i], group->members[lost[i]]->pid);
        check_loss(group, lost[i], "listed as lost");
    }
}

/* ---- Errors are true ---- */

static bool is_to_blame(const struct group *group, const struct proc *process)
{
    for (int rank = 0; rank < group->size; rank++)
        if (group->members[rank] == process && has(group->destroyed | group->dropped_child, rank))
            return true;
    for (const struct proc *other = processes; other < processes + process_count; other++)
        if (faults_have_parted(process->host, other->host))
            return true;
    return has_failed(process);
}

static bool has_hit_limit(const struct group *group, const struct proc *process)
{
    return process->has_hit_limit;
}

/* Whether the last error names a process that fits. If it names none by pid, any process will do. */
static bool names_one(const struct group *group, bool (*fits)(const struct group *, const struct proc *))
{
    const char *text = tutti_last_error();
    for (const char *at = text; (at = strstr(at, "pid ")); at++) {
        long index = strtol(at + strlen("pid "), NULL, 10) - FIRST_PID;
        if (index >= 0 && index < process_count && fits(group, &processes[index]))
            return true;
    }
    for (int index = 0; !strstr(text, "pid ") && index < process_count; index++)
        if (fits(group, &processes[index]))
            return true;
    return false;
}

/* Why the error cannot be true, or NULL. */
static const char *refute(const struct group *group, const struct proc *process, tutti_status status)
{
    bool recovers = process->phase == PHASE_SHRINK || process->phase == PHASE_AGREE;
    if (!faults_have_harmed() && !has_aborted)
        return "nothing has failed";
    switch (status) {
    case TUTTI_ERR_LOST: return names_one(group, is_to_blame) ? NULL : "it names no rank that has failed";
    case TUTTI_ERR_QUORUM: return is_to_blame(group, process) ? NULL : "this rank was not cut off";
    case TUTTI_ERR_MISMATCH: return process->phase == PHASE_SHRINK ? NULL : "the calls match";
    case TUTTI_ERR_ABORTED:
        if (recovers)
            return "an abort does not end this call";
        return has_aborted || names_one(group, is_to_blame) ? NULL : "nobody has aborted";
    case TUTTI_ERR_TIMEOUT: /* another rank's init or grow may fail a communicator that is already open here */
        if (!recovers && (strstr(tutti_last_error(), "init: after") || strstr(tutti_last_error(), "grow of")))
            return NULL;
        return process->phase == PHASE_INIT || process->phase == PHASE_GROW ? NULL : "this call has no timeout";
    case TUTTI_ERR_MEMORY:
    case TUTTI_ERR_SYSTEM:
        return process->has_hit_limit || (!recovers && names_one(group, has_hit_limit)) ? NULL : "it has hit no limit";
    default: return "the program is right";
    }
}

void call_begin(enum phase phase, const char *name)
{
    struct proc *process = this_thread->process;
    process->phase = phase;
    process->call = name;
    process->call_start = world_time;
    history_add(process, "%s ...", name);
}

tutti_status call_end(const struct group *group, tutti_status status)
{
#define STATUS_NAME(name, text) #name,
    static const char *const names[] = {TUTTI_STATUSES(STATUS_NAME)};
    struct proc *process = this_thread->process;
    history_add(process, "%s: %s %s", process->call, names[status], status ? tutti_last_error() : "");
    if (status == TUTTI_ERR_QUORUM && (process->phase == PHASE_SHRINK || process->phase == PHASE_AGREE))
        for (int rank = 0; rank < group->size; rank++)
            if (group->members[rank] == process)
                check_loss(group, rank, names[status]);
    const char *refutation = status ? refute(group, process, status) : NULL;
    if (refutation)
        violation(true_errors, "%s gives %s, but %s: pid %d has \"%s\"", process->call, names[status], refutation,
                  process->pid, tutti_last_error());
    process->phase = PHASE_NONE;
    process->call = NULL;
    return status;
}

void check_abort(void)
{
    history_add(this_thread->process, "abort");
    has_aborted = true;
}

/* No program here can deadlock. */
void check_warning(const char *text)
{
    if (strstr(text, "a cycle") && !faults_have_harmed() && !has_aborted)
        violation(true_errors, "a warning of a cycle in pid %d: %s", this_pid(), text);
}

/* ---- All decide the same, and one group goes on ---- */

enum { SHRINK = -1 };

struct decision {
    int number;       /* of the agreement, or SHRINK */
    uint64_t members; /* the ranks that it includes */
    tutti_status status;
    bool is_success;
    int first_pid;
    struct group *child;
    struct decision *next;
};

static bool has_live_member(const struct group *group, uint64_t members)
{
    for (int rank = 0; rank < group->size; rank++)
        if (has(members, rank) && !is_gone(group->members[rank]))
            return true;
    return false;
}

/* Whether each of these ranks was cut off from a quorum, which may then have evicted it without its hearing of that. */
static bool were_cut_off(const struct group *group, uint64_t members)
{
    for (int rank = 0; rank < group->size; rank++)
        if (has(members, rank) && !may_be_evicted(group, group->members[rank]))
            return false;
    return true;
}

/* Ranks that were left out or evicted may never hear of `earlier`. Exits need no quorum, so they may decide otherwise
 * once its members have exited. A value that they had accepted before the cut still lists those members. */
static bool may_follow(const struct group *group, const struct decision *earlier, const struct decision *own, int rank)
{
    uint64_t dropped = earlier->members & ~own->members;
    if (!has(earlier->members, rank) && were_cut_off(group, 1ULL << rank) && !has_live_member(group, earlier->members))
        return true;
    return were_cut_off(group, earlier->members & own->members) && dropped && !has_live_member(group, dropped);
}

static const char *decision_text(char text[ERROR_BYTES], const struct decision *decision)
{
    bool chosen[MAX_RANKS];
    for (int rank = 0; rank < MAX_RANKS; rank++)
        chosen[rank] = has(decision->members, rank);
    text_append(text, ERROR_BYTES, "pid %d has ", decision->first_pid);
    text_append_ranks(text, ERROR_BYTES, chosen, MAX_RANKS, &(struct rank_map){0});
    if (decision->number != SHRINK)
        text_append(text, ERROR_BYTES, " (%s, work %s)", tutti_status_text(decision->status),
                    decision->is_success ? "done" : "failed");
    return text;
}

/* Returns the first decision that was like `own`. */
static struct decision *check_decision(struct group *group, int own_rank, struct decision own)
{
    const char *call = own.number == SHRINK ? "shrink" : "agree";
    own.first_pid = this_pid();
    if (history_is_shown)
        history_add(this_thread->process, "%s decided: %s", call, decision_text(EMPTY_TEXT, &own));
    if (!has(own.members, own_rank))
        violation(same_decision, "%s leaves out its caller: %s", call, decision_text(EMPTY_TEXT, &own));
    for (struct decision *other = group->decisions; other; other = other->next) {
        if (other->number != own.number)
            continue;
        if (other->members == own.members && other->status == own.status && other->is_success == own.is_success)
            return other;
        if (!may_follow(group, other, &own, own_rank))
            violation(other->members & own.members ? same_decision : one_group, "%s: %s, but %s", call,
                      decision_text(EMPTY_TEXT, other), decision_text(EMPTY_TEXT, &own));
    }
    for (int rank = 0; rank < group->size; rank++)
        if (!has(own.members, rank))
            check_loss(group, rank, TEXT("left out by %s", call));
    own.next = group->decisions;
    group->decisions = allocate(sizeof own);
    *group->decisions = own;
    return group->decisions;
}

void check_agreement(struct group *group, int number, int rank, tutti_status status, uint64_t flags)
{
    struct decision own = {number, ~flags & ~FLAG_SUCCESS, status, flags & FLAG_SUCCESS};
    bool is_right = own.is_success || (group->failed_work & own.members);
    for (int other = 0; other < MAX_RANKS; other++)
        is_right &= !has(own.members, other) || group->agreements[other] > number;
    if (!is_right)
        violation(same_decision, "agree gives flags that nobody has passed: pid %d has %#" PRIx64, this_pid(), flags);
    check_decision(group, rank, own);
}

struct group *check_shrink(struct group *group, int rank, tutti_comm *child)
{
    struct group next = {group->generation + 1, tutti_comm_size(child), .script = hash_mix(group->script, 0)};
    struct decision own = {SHRINK};
    for (int i = 0; i < next.size; i++) {
        int member = tutti_comm_parent_rank(child, i);
        if (member < 0 || member >= group->size || own.members >> member ||
            (member == rank) != (i == tutti_comm_rank(child)))
            violation(same_decision, "shrink does not keep the order of the ranks, in pid %d", this_pid());
        own.members |= 1ULL << member;
        next.members[i] = group->members[member];
    }
    if (next.generation == MAX_GENERATIONS)
        violation(calls_end, "the job has shrunk %d times", next.generation);
    struct decision *decision = check_decision(group, rank, own);
    if (!decision->child)
        decision->child = memcpy(allocate(sizeof next), &next, sizeof next);
    return decision->child;
}

void check_descriptors(void)
{
    int count = files_count(this_thread->process);
    if (count)
        violation(no_leak, "pid %d has destroyed its communicators, and still has %d", this_pid(), count);
}
