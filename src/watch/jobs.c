#include "watch/jobs.h"

#include "watch/counters.h"
#include "watch/diagnosis.h"
#include "watch/monitor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_STALLS = 64, CALL_BYTES = 192 };
static const double local_patience = 0.4;
static const double stalled_seconds = 1;

struct job {
    tutti_job outside;
    struct picture picture;
    char verdict[ERROR_BYTES];
    const struct post *subject, *culprit; /* of the verdict; either may be NULL */
    struct mismatch mismatch;
};

/* ---- Gathering ---- */

static bool has_answered(const struct report *report)
{
    return !report->post_count || report->posts->presence == PRESENT;
}

static bool has_process(const struct picture *picture, uint64_t process, bool must_have_answered)
{
    for (size_t i = 0; i < picture->count; i++)
        if (picture->reports[i]->who.process == process && (!must_have_answered || has_answered(picture->reports[i])))
            return true;
    return false;
}

/* Moves over the reports that add something. */
static void merge(struct picture *into, struct picture *from)
{
    for (size_t i = 0; i < from->count; i++) {
        struct report *report = from->reports[i];
        if (report->post_count && (report->posts->presence == GONE || !has_process(into, report->who.process, true)))
            picture_add(into, report);
        else
            free(report);
    }
    from->count = 0;
    picture_free(from);
}

static bool lacks_ranks(const struct picture *picture, const struct post *like)
{
    int count = 0;
    picture_for_each(post, picture)
        count += post->identity == like->identity;
    return count < like->size;
}

/* Asks, of each process's largest communicator, for the ranks that have not answered here. Returns how many. */
static size_t choose_surveys(const struct picture *local, struct enquiry *enquiries)
{
    uint64_t *chosen = calloc(local->count + 1, sizeof *chosen);
    size_t count = 0;
    for (size_t i = 0; chosen && i < local->count; i++) {
        const struct report *report = local->reports[i];
        const struct post *largest = report->posts;
        for (const struct post *post = report->posts; post < report->posts + report->post_count; post++)
            largest = post->identity && (!largest->identity || post->size >= largest->size) ? post : largest;
        size_t twin = 0;
        while (twin < count && chosen[twin] != largest->identity)
            twin++;
        if (twin == count && largest->identity && lacks_ranks(local, largest)) {
            chosen[count] = largest->identity;
            enquiries[count++] = (struct enquiry){report->who, largest->serial};
        }
    }
    free(chosen);
    return count;
}

/* Anybody can make up a socket's name, so a process that says nothing must be seen to be this user's. */
static void add_silent(struct picture *picture, const struct who *who)
{
    struct process process;
    if (has_process(picture, who->process, false) || !process_read(who, &process))
        return;
    struct report *report = report_create_absent(who, &(struct post){.rank = -1, .size = -1}, silence_of(who), "");
    if (report) {
        report->posts->meeting = (uint64_t)process.parent + 1;
        memcpy(report->program, process.name, sizeof report->program);
    }
    picture_add(picture, report);
}

static tutti_status gather(struct picture *picture, const struct query *query)
{
    struct enquiry *processes = NULL;
    struct picture local = {0};
    size_t count = 0;
    tutti_status status = monitors_find(&processes, &count);
    if (status == TUTTI_OK)
        status = monitors_ask(processes, count, query, local_patience);
    for (size_t i = 0; i < count; i++)
        merge(&local, &processes[i].answer);

    struct enquiry *surveys = calloc(count + 1, sizeof *surveys);
    size_t survey_count = surveys ? choose_surveys(&local, surveys) : 0;
    if (status == TUTTI_OK)
        status = monitors_ask(surveys, survey_count, query, SURVEY_SECONDS);
    for (size_t i = 0; i < survey_count; i++)
        merge(picture, &surveys[i].answer);
    merge(picture, &local);
    for (size_t i = 0; i < count; i++)
        if (processes[i].is_silent)
            add_silent(picture, &processes[i].who);
    free(surveys);
    free(processes);
    return status;
}

static uint64_t family_of(const struct post *post)
{
    return post->identity ? post->identity : post->meeting;
}

static bool are_related(const struct report *a, const struct report *b)
{
    for (const struct post *left = a->posts; left < a->posts + a->post_count; left++)
        for (const struct post *right = b->posts; right < b->posts + b->post_count; right++)
            if (family_of(left) && family_of(left) == family_of(right))
                return true;
    return a->who.process == b->who.process;
}

static int first_rank(const struct report *report)
{
    return report->posts->rank;
}

static int by_first_rank(const void *left, const void *right)
{
    return first_rank(*(struct report *const *)left) - first_rank(*(struct report *const *)right);
}

/* Brings the reports of the first one's job to the front, and returns their number. */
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
    struct stall worst = {GRAVITY_NONE};
    int looks = 0;
    picture_for_each(post, &job->picture) {
        const struct wait *wait = post_wait(post);
        char text[ERROR_BYTES] = "";
        if (!wait || wait->seconds < stalled_seconds || post->presence != PRESENT || looks++ >= MOST_STALLS)
            continue;
        struct mismatch mismatch = {0};
        if (diagnose_mismatch(&job->picture, post, &mismatch, job->verdict)) {
            job->subject = post;
            job->mismatch = mismatch;
            job->outside.health = "mismatched";
            return true;
        }
        struct stall stall = diagnose_stall(&job->picture, post, text);
        if (stall.gravity > worst.gravity ||
            (stall.gravity == worst.gravity && wait->seconds > post_wait(job->subject)->seconds)) {
            worst = stall;
            job->subject = post;
        }
    }
    if (job->subject) {
        job->culprit = diagnose_stall(&job->picture, job->subject, job->verdict).culprit;
        job->outside.health = "stalled";
    }
    return job->subject;
}

/* A process that has made a communicator since has recovered. */
static bool is_latest(const struct post *post)
{
    return post->presence == PRESENT && post == post->report->posts + post->report->post_count - 1;
}

static bool finds_failure(struct job *job)
{
    picture_for_each(post, &job->picture) {
        if (!is_latest(post) || post->status <= TUTTI_PENDING || post->is_ended_by_choice)
            continue;
        char unused[ERROR_BYTES] = "";
        diagnose_mismatch(&job->picture, job->subject = post, &job->mismatch, unused);
        text_append(job->verdict, sizeof job->verdict, "%s", post->note);
        job->outside.health = "failed";
        return true;
    }
    return false;
}

static bool is_in_use(const struct picture *picture, const struct post *like)
{
    picture_for_each(post, picture)
        if (post->identity == like->identity && post->presence == PRESENT && post->status == TUTTI_OK)
            return true;
    return !like->identity;
}

static bool finds_absence(struct job *job)
{
    picture_for_each(post, &job->picture) {
        if (post->presence == PRESENT || (post->presence == GONE && !is_in_use(&job->picture, post)))
            continue;
        if (post->identity)
            text_append_who(job->verdict, post->rank, &post->report->who);
        else
            text_append(job->verdict, sizeof job->verdict, "pid %d", post->report->who.pid);
        text_append(job->verdict, sizeof job->verdict, "%s",
                    post->presence == GONE      ? post->note
                    : post->presence == STOPPED ? " is stopped"
                                                : " does not answer");
        job->culprit = post;
        job->outside.health = "incomplete";
        return true;
    }
    return false;
}

static void judge(struct job *job)
{
    if (finds_stall(job) || finds_failure(job) || finds_absence(job))
        return;
    job->outside.health = "healthy";
    text_append(job->verdict, sizeof job->verdict, "all ranks answer, and none has waited for a second");
}

/* ---- The ranks ---- */

static const char *state_of(const struct post *post)
{
    static const char *const absences[] = {[SILENT] = "silent", [STOPPED] = "stopped", [GONE] = "gone"};
    if (post->presence != PRESENT)
        return absences[post->presence];
    if (post_wait(post))
        return "waiting";
    if (post->status > TUTTI_PENDING)
        return post->is_ended_by_choice ? "revoked" : "failed";
    return post->status == TUTTI_PENDING || post->started > post->finished ? "calling" : "computing";
}

static void describe_call(char *text, const struct post *post)
{
    const struct wait *wait = post_wait(post);
    const struct act *act = wait == &post->waits[WAIT_MESSAGE] ? &wait->act : post_collective(post, post->started);
    char arguments[CALL_BYTES] = "";
    text_append_call(text, CALL_BYTES, post);
    if (act && wait != &post->waits[WAIT_MAKING])
        text_append_arguments(arguments, sizeof arguments, act, NULL);
    if (*arguments)
        text_append(text, CALL_BYTES, " (%s)", arguments);
}

static tutti_rank_state describe_rank(const struct job *job, const struct post *post, char *call)
{
    const struct wait *wait = post_wait(post);
    bool differs =
        job->mismatch.number && post->identity == job->subject->identity && mismatch_involves(&job->mismatch, post);
    describe_call(call, post);
    return (tutti_rank_state){
        .comm = post->name,
        .comm_id = (uint32_t)family_of(post),
        .rank = post->rank,
        .size = post->size,
        .host = post->report->who.host,
        .pid = post->report->who.pid,
        .state = state_of(post),
        .call = call,
        .note = post->note + (*post->note == ' '),
        .waited = wait ? wait->seconds : 0,
        .awaited = wait ? wait->awaited : NOBODY,
        .is_odd = differs || post == job->culprit || post->presence != PRESENT,
    };
}

static int by_comm_and_rank(const void *left, const void *right)
{
    const tutti_rank_state *a = left, *b = right;
    if (a->comm_id == b->comm_id)
        return a->rank != b->rank ? a->rank - b->rank : a->pid - b->pid;
    return a->size != b->size ? b->size - a->size : (a->comm_id > b->comm_id) - (a->comm_id < b->comm_id);
}

static tutti_status visit_job(struct picture picture, void (*visit)(const tutti_job *, void *), void *context)
{
    struct job job = {.picture = picture, .outside.program = ""};
    size_t most = 1, count = 0;
    for (size_t i = picture.count; i-- > 0;) {
        most += picture.reports[i]->post_count;
        job.outside.program = *picture.reports[i]->program ? picture.reports[i]->program : job.outside.program;
    }
    tutti_rank_state *ranks = calloc(most, sizeof *ranks + CALL_BYTES);
    if (!ranks)
        return fail(TUTTI_ERR_MEMORY, "no memory for %zu ranks", most);
    judge(&job);
    picture_for_each(post, &picture) {
        if (post->presence == PRESENT || picture_find(&picture, post, post->rank) == post) {
            ranks[count] = describe_rank(&job, post, (char *)(ranks + most) + count * CALL_BYTES);
            count++;
        }
    }
    qsort(ranks, count, sizeof *ranks, by_comm_and_rank);
    job.outside.verdict = job.verdict;
    job.outside.ranks = ranks;
    job.outside.rank_count = count;
    visit(&job.outside, context);
    free(ranks);
    return TUTTI_OK;
}

tutti_status tutti_jobs_each(unsigned details, void (*visit)(const tutti_job *job, void *context), void *context)
{
    if (!visit)
        return fail(TUTTI_ERR_ARGUMENT, "visit is NULL");
    struct query query = {.depth = details & TUTTI_WITH_CALLS ? JOURNAL_DEPTH : 8,
                          .most_posts = MOST_POSTS,
                          .has_counters = (details & TUTTI_WITH_COUNTERS) != 0};
    struct picture all = {0};
    tutti_status status = gather(&all, &query);
    for (size_t done = 0, members; done < all.count && status == TUTTI_OK; done += members) {
        members = separate_job(all.reports + done, all.count - done);
        status = visit_job((struct picture){all.reports + done, members}, visit, context);
    }
    picture_free(&all);
    return status;
}

tutti_status tutti_job_counters_each(const tutti_job *job, counter_visitor *visit, void *context)
{
    if (!job || !visit)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", job ? "visit" : "job");
    const struct picture *picture = &((const struct job *)job)->picture;
    for (size_t i = 0; i < picture->count; i++)
        counters_visit(picture->reports[i], visit, context);
    return TUTTI_OK;
}

tutti_status tutti_job_write_trace(const tutti_job *job, const char *path)
{
    if (!job || !path)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", job ? "path" : "job");
    return trace_write(&((const struct job *)job)->picture, job->verdict, path);
}

tutti_status picture_write_trace(const struct picture *picture, const char *path)
{
    struct job job = {.picture = *picture};
    judge(&job);
    return trace_write(picture, job.verdict, path);
}
