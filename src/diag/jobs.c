/* Jobs as `tutti status` sees them: a verdict on each, and the state of its ranks. */
#include "diag/job.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_STALLS = 64, CALL_BYTES = 192 };
static const double stalled_seconds = 1;

/* ---- Telling jobs apart ---- */

static uint64_t comm_key(const struct rank_status *status)
{
    return status->comm_id ? status->comm_id : status->bootstrap;
}

static bool are_related(const struct report *a, const struct report *b)
{
    for (const struct rank_status *left = a->ranks; left < a->ranks + a->rank_count; left++)
        for (const struct rank_status *right = b->ranks; right < b->ranks + b->rank_count; right++)
            if (comm_key(left) && comm_key(left) == comm_key(right))
                return true;
    return a->id.process == b->id.process;
}

static int by_first_rank(const void *left, const void *right)
{
    return (*(struct report *const *)left)->ranks->rank - (*(struct report *const *)right)->ranks->rank;
}

/* Gathers the reports of reports[0]'s job at the front, and returns their number. */
static size_t separate_job(struct report **reports, size_t count)
{
    size_t members = 1;
    for (size_t member = 0; member < members; member++) {
        for (size_t other = members; other < count; other++) {
            struct report *report = reports[other];
            if (are_related(reports[member], report)) {
                reports[other] = reports[members];
                reports[members++] = report;
            }
        }
    }
    qsort(reports, members, sizeof(struct report *), by_first_rank);
    return members;
}

/* ---- The verdict ---- */

static bool finds_stall(struct job *job)
{
    struct stall worst = {SEVERITY_NONE};
    int tries = 0;
    snapshot_for_each(status, &job->snapshot) {
        const struct wait *wait = status_wait(status);
        char text[ERROR_BYTES] = "";
        if (!wait || wait->seconds < stalled_seconds || status->presence != PRESENT || tries++ >= MAX_STALLS)
            continue;
        struct mismatch mismatch = {0};
        if (diagnose_mismatch(&job->snapshot, status, &mismatch, job->verdict)) {
            job->subject = status;
            job->mismatch = mismatch;
            job->suspects = mismatch.suspects;
            job->public_part.health = "mismatched";
            return true;
        }
        struct stall stall = diagnose_stall(&job->snapshot, status, text);
        if (stall.severity > worst.severity ||
            (stall.severity == worst.severity && wait->seconds > status_wait(job->subject)->seconds)) {
            worst = stall;
            job->subject = status;
        }
    }
    if (job->subject) {
        struct stall stall = diagnose_stall(&job->snapshot, job->subject, job->verdict);
        job->culprit = stall.culprit;
        job->suspects = stall.suspects;
        job->public_part.health = "stalled";
    }
    return job->subject;
}

/* Whether any rank has gone on from the communicator of `like`. Ranks that were left out may never do so. */
static bool is_superseded(const struct snapshot *snapshot, const struct rank_status *like)
{
    snapshot_for_each(status, snapshot)
        if (like->comm_id && status->comm_id == like->comm_id && status->is_superseded)
            return true;
    return like->is_superseded;
}

/* A rank's revoke reaches the ranks that wait for it as an abort. */
static bool is_revoked(const struct snapshot *snapshot, const struct rank_status *like)
{
    snapshot_for_each(status, snapshot)
        if (like->result == TUTTI_ERR_ABORTED && status->comm_id == like->comm_id && status->presence == PRESENT &&
            status->is_ended_on_purpose)
            return true;
    return like->is_ended_on_purpose;
}

/* A parent may be aborted only after its successor was created, so any newer communicator that has not failed counts.
 */
static bool has_successor(const struct rank_status *status)
{
    const struct report *report = status->report;
    for (const struct rank_status *newer = status + 1; newer < report->ranks + report->rank_count; newer++)
        if (newer->result <= TUTTI_PENDING)
            return true;
    return false;
}

static bool finds_failure(struct job *job)
{
    snapshot_for_each(status, &job->snapshot) {
        if (status->presence != PRESENT || status->result <= TUTTI_PENDING || status->is_superseded ||
            has_successor(status) || is_revoked(&job->snapshot, status) || is_superseded(&job->snapshot, status))
            continue;
        char unused[ERROR_BYTES] = "";
        diagnose_mismatch(&job->snapshot, job->subject = status, &job->mismatch, unused);
        text_append(job->verdict, sizeof job->verdict, "%s", status->note);
        job->public_part.health = "failed";
        return true;
    }
    return false;
}

static bool is_in_use(const struct snapshot *snapshot, const struct rank_status *like)
{
    snapshot_for_each(status, snapshot)
        if (status->comm_id == like->comm_id && status->presence == PRESENT && status->result == TUTTI_OK)
            return true;
    return !like->comm_id;
}

/* A rank that has left in good order is not missing. If another rank waits for it, that is a stall or a failure. */
static bool is_missing(const struct rank_status *status)
{
    return status->presence != PRESENT && !status->is_ended_on_purpose;
}

static bool finds_absence(struct job *job)
{
    snapshot_for_each(status, &job->snapshot) {
        if (!is_missing(status) || (status->presence == GONE && !is_in_use(&job->snapshot, status)) ||
            is_superseded(&job->snapshot, status))
            continue;
        if (status->comm_id)
            text_append(job->verdict, sizeof job->verdict, "%s", STATUS_RANK_TEXT(status));
        else
            text_append(job->verdict, sizeof job->verdict, "pid %d", status->report->id.pid);
        text_append(job->verdict, sizeof job->verdict, "%s",
                    status->presence == GONE      ? status->note
                    : status->presence == STOPPED ? " is stopped"
                                                  : " does not answer");
        job->culprit = status;
        suspects_add(&job->suspects, status, NULL, SUSPECT_LATE);
        job->public_part.health = "incomplete";
        return true;
    }
    return false;
}

static void diagnose_job(struct job *job)
{
    if (finds_stall(job) || finds_failure(job) || finds_absence(job))
        return;
    job->public_part.health = "healthy";
    bool has_absence = false, is_observed = false;
    snapshot_for_each(status, &job->snapshot) {
        has_absence |= status->presence != PRESENT;
        is_observed |= status->is_observed;
    }
    text_append(job->verdict, sizeof job->verdict, "all ranks %sanswer, and none has waited for a second",
                is_observed   ? "in view "
                : has_absence ? "that still take part "
                              : "");
}

/* ---- The ranks ---- */

static const char *state_of(const struct rank_status *status)
{
    static const char *const absences[] = {[SILENT] = "silent", [STOPPED] = "stopped", [GONE] = "gone"};
    if (status->presence != PRESENT)
        return absences[status->presence];
    if (status_wait(status))
        return "waiting";
    if (status->result > TUTTI_PENDING)
        return status->is_ended_on_purpose ? "revoked" : "failed";
    return status->result == TUTTI_PENDING || status->started > status->finished ? "calling" : "computing";
}

static void describe_call(char *text, const struct rank_status *status)
{
    const struct wait *wait = status_wait(status);
    const struct call_record *record =
        wait == &status->waits[WAIT_MESSAGE] ? &wait->record : status_collective(status, status->started);
    char arguments[CALL_BYTES] = "";
    text_append_call(text, CALL_BYTES, status);
    if (record && wait != &status->waits[WAIT_CREATION])
        text_append_arguments(arguments, sizeof arguments, record, NULL);
    if (*arguments)
        text_append(text, CALL_BYTES, " (%s)", arguments);
}

static tutti_rank_state describe_rank(const struct job *job, const struct rank_status *status, char *call)
{
    const struct wait *wait = status_wait(status);
    bool differs =
        job->mismatch.number && status->comm_id == job->subject->comm_id && mismatch_involves(&job->mismatch, status);
    describe_call(call, status);
    return (tutti_rank_state){
        .comm = status->name,
        .comm_id = (uint32_t)comm_key(status),
        .rank = status->rank,
        .size = status->size,
        .global_rank = status->global_rank,
        .host = status->report->id.host,
        .pid = status->report->id.pid,
        .state = state_of(status),
        .call = call,
        .note = status->note + (*status->note == ' '),
        .waited = wait ? wait->seconds : 0,
        .awaited = wait ? wait->awaited : NOBODY,
        .is_odd = differs || status == job->culprit || is_missing(status),
    };
}

static int by_comm_and_rank(const void *left, const void *right)
{
    const tutti_rank_state *a = left, *b = right;
    if (a->comm_id == b->comm_id)
        return a->rank != b->rank ? a->rank - b->rank : a->pid - b->pid;
    return a->size != b->size ? b->size - a->size : (a->comm_id > b->comm_id) - (a->comm_id < b->comm_id);
}

static tutti_status visit_job(struct snapshot snapshot, void (*visit)(const tutti_job *, void *), void *context)
{
    struct job job = {.snapshot = snapshot, .public_part.program = ""};
    size_t most = 1, count = 0;
    for (size_t i = snapshot.count; i-- > 0;) {
        most += snapshot.reports[i]->rank_count;
        job.public_part.program =
            *snapshot.reports[i]->program ? snapshot.reports[i]->program : job.public_part.program;
    }
    tutti_rank_state *ranks = calloc(most, sizeof *ranks + CALL_BYTES);
    if (!ranks)
        return fail(TUTTI_ERR_MEMORY, "no memory for %zu ranks", most);
    diagnose_job(&job);
    snapshot_for_each(status, &snapshot) {
        if (status->presence == PRESENT || snapshot_find(&snapshot, status, status->rank) == status) {
            ranks[count] = describe_rank(&job, status, (char *)(ranks + most) + count * CALL_BYTES);
            count++;
        }
    }
    qsort(ranks, count, sizeof *ranks, by_comm_and_rank);
    job.public_part.verdict = job.verdict;
    job.public_part.ranks = ranks;
    job.public_part.rank_count = count;
    visit(&job.public_part, context);
    free(ranks);
    return TUTTI_OK;
}

tutti_status tutti_jobs_each(unsigned details, void (*visit)(const tutti_job *job, void *context), void *context)
{
    if (!visit)
        return fail(TUTTI_ERR_ARGUMENT, "visit is NULL");
    struct report_options options = {.depth = details & TUTTI_WITH_CALLS ? RECORDER_DEPTH : 8,
                                     .max_idle_comms = MAX_IDLE_COMMS,
                                     .has_counters = (details & TUTTI_WITH_COUNTERS) != 0};
    struct snapshot all = {0};
    tutti_status status = gather_reports(&all, &options);
    for (size_t done = 0, members; done < all.count && status == TUTTI_OK; done += members) {
        members = separate_job(all.reports + done, all.count - done);
        status = visit_job((struct snapshot){all.reports + done, members}, visit, context);
    }
    snapshot_free(&all);
    return status;
}

tutti_status tutti_job_counters_each(const tutti_job *job, counter_visitor *visit, void *context)
{
    if (!job || !visit)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", job ? "visit" : "job");
    const struct snapshot *snapshot = &((const struct job *)job)->snapshot;
    for (size_t i = 0; i < snapshot->count; i++)
        counters_visit(snapshot->reports[i], visit, context);
    return TUTTI_OK;
}

tutti_status tutti_job_write_trace(const tutti_job *job, const char *path)
{
    if (!job || !path)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", job ? "path" : "job");
    return trace_write(&((const struct job *)job)->snapshot, job->verdict, path);
}

tutti_status diag_write_trace(struct trace_query *trace, const char *path)
{
    struct job job = {.snapshot = trace->snapshot};
    diagnose_job(&job);
    tutti_status status = trace_write(&trace->snapshot, job.verdict, path);
    snapshot_free(&trace->snapshot);
    return status;
}
