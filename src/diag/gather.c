/* Gathers reports from outside of the jobs: each process on this host gives its own, and one of each job queries the
 * rest. */
#include "diag/job.h"

#include <stdlib.h>
#include <string.h>

enum { QUERIES_PER_PROCESS = 2 };
static const double local_timeout = 0.4;

static bool has_process(const struct snapshot *snapshot, uint64_t process, bool must_have_answered)
{
    snapshot_for_each(status, snapshot) {
        if (status->report->id.process == process && (!must_have_answered || status->presence == PRESENT))
            return true;
    }
    return false;
}

/* Moves the reports to `into`, except those of processes that have already answered there. */
static void merge(struct snapshot *into, struct snapshot *from)
{
    for (size_t i = 0; i < from->count; i++) {
        struct report *report = from->reports[i];
        if (report->rank_count && (report->ranks->presence == GONE || !has_process(into, report->id.process, true)))
            snapshot_add(into, report);
        else
            free(report);
    }
    from->count = 0;
    snapshot_free(from);
}

static bool lacks_ranks(const struct snapshot *snapshot, const struct rank_status *like)
{
    int count = 0;
    snapshot_for_each(status, snapshot)
        count += status->comm_id == like->comm_id;
    return count < like->size;
}

static bool is_working(const struct rank_status *status)
{
    return status->presence == PRESENT && status->result == TUTTI_OK && !status->is_superseded;
}

/* The newest of the process's largest communicators, or NULL. */
static const struct rank_status *find_largest(const struct report *report, bool must_work)
{
    const struct rank_status *largest = NULL;
    for (const struct rank_status *status = report->ranks; status < report->ranks + report->rank_count; status++)
        if (status->comm_id && (!must_work || is_working(status)) && (!largest || status->size >= largest->size))
            largest = status;
    return largest;
}

/* Takes each process's largest communicator, and its largest working one, since ranks may have destroyed a parent that
 * this process keeps. Where some of the ranks have not answered on this host, picks one process to query them. Returns
 * the number of `targets`. */
static size_t choose_queries(const struct snapshot *local, struct monitor_target *targets)
{
    uint64_t *chosen = calloc(QUERIES_PER_PROCESS * local->count + 1, sizeof *chosen);
    size_t count = 0;
    for (size_t i = 0; chosen && i < QUERIES_PER_PROCESS * local->count; i++) {
        const struct rank_status *largest = find_largest(local->reports[i % local->count], i >= local->count);
        size_t twin = 0;
        while (largest && twin < count && chosen[twin] != largest->comm_id)
            twin++;
        if (largest && twin == count && lacks_ranks(local, largest)) {
            chosen[count] = largest->comm_id;
            targets[count++] = (struct monitor_target){largest->report->id, largest->serial};
        }
    }
    free(chosen);
    return count;
}

/* Anybody can bind a monitor's name, so list a silent process only if /proc shows that it is this user's. */
static void add_silent(struct snapshot *snapshot, const struct process_id *id)
{
    struct process process;
    if (has_process(snapshot, id->process, false) || !process_read(id, &process))
        return;
    struct report *report = report_create_absent(
        id, &(struct rank_status){.rank = -1, .size = -1, .global_rank = NO_GLOBAL_RANK}, presence_of_silent(id), "");
    if (report) {
        report->ranks->bootstrap = (uint64_t)process.parent + 1;
        memcpy(report->program, process.name, sizeof report->program);
    }
    snapshot_add(snapshot, report);
}

tutti_status gather_reports(struct snapshot *snapshot, const struct report_options *options)
{
    struct monitor_target *processes = NULL;
    struct snapshot local = {0};
    size_t count = 0;
    tutti_status status = monitors_find(&processes, &count);
    if (status == TUTTI_OK)
        status = monitors_query(processes, count, options, local_timeout);
    for (size_t i = 0; i < count; i++)
        merge(&local, &processes[i].answer);

    struct monitor_target *queries = calloc(QUERIES_PER_PROCESS * local.count + 1, sizeof *queries);
    size_t query_count = queries ? choose_queries(&local, queries) : 0;
    if (status == TUTTI_OK)
        status = monitors_query(queries, query_count, options, QUERY_SECONDS);
    for (size_t i = 0; i < query_count; i++)
        merge(snapshot, &queries[i].answer);
    merge(snapshot, &local);
    for (size_t i = 0; i < count; i++)
        if (processes[i].is_silent)
            add_silent(snapshot, &processes[i].id);
    free(queries);
    free(processes);
    return status;
}

/* ---- Stacks ---- */

static struct report *find_answer(const struct snapshot *snapshot, uint64_t process)
{
    for (size_t i = 0; i < snapshot->count; i++)
        if (snapshot->reports[i]->id.process == process && snapshot->reports[i]->now > 0)
            return snapshot->reports[i];
    return NULL;
}

static bool has_sent_stacks(const struct snapshot *stacks, uint64_t process)
{
    for (size_t i = 0; i < stacks->count; i++)
        if (stacks->reports[i]->id.process == process)
            return true;
    return false;
}

static bool has_remote_reader(const struct stack_options *options, const struct snapshot *local)
{
    bool has_any = options->has_all;
    for (int i = 0; i < MAX_SUSPECTS; i++)
        has_any |= options->requests[i].reader && !find_answer(local, options->requests[i].reader);
    return has_any;
}

static tutti_status collect_stacks(struct snapshot *stacks, struct monitor_target *targets, size_t count,
                                   const struct stack_options *options)
{
    tutti_status status = monitors_query(targets, count, &(struct report_options){.stacks = *options}, QUERY_SECONDS);
    for (struct monitor_target *target = targets; target < targets + count; target++) {
        for (size_t i = 0; i < target->answer.count; i++) {
            struct report *report = target->answer.reports[i];
            if (report->stack_count)
                snapshot_add(stacks, report);
            else
                free(report);
        }
        free(target->answer.reports);
    }
    return status;
}

/* A query of the other hosts asks this host's processes too, so it goes first, and none is asked twice. */
tutti_status gather_stacks(struct snapshot *stacks, const struct snapshot *job, const struct stack_options *options)
{
    struct monitor_target *processes = NULL;
    size_t count = 0;
    tutti_status status = monitors_find(&processes, &count);
    if (status != TUTTI_OK)
        return status;
    struct snapshot local = {calloc(count + 1, sizeof(struct report *))}; /* the reports stay the job's */
    struct monitor_target *targets = calloc(QUERIES_PER_PROCESS * count + 1, sizeof *targets);
    if (!local.reports || !targets)
        status = fail(TUTTI_ERR_MEMORY, "out of memory");
    for (size_t i = 0; status == TUTTI_OK && i < count; i++)
        local.count += (local.reports[local.count] = find_answer(job, processes[i].id.process)) != NULL;
    if (status == TUTTI_OK && has_remote_reader(options, &local))
        status = collect_stacks(stacks, targets, choose_queries(&local, targets), options);

    count = 0;
    for (size_t i = 0; i < local.count; i++) {
        const struct process_id *id = &local.reports[i]->id;
        if (stacks_are_asked_of(options, id->process) && !has_sent_stacks(stacks, id->process))
            targets[count++] = (struct monitor_target){*id};
    }
    if (status == TUTTI_OK)
        status = collect_stacks(stacks, targets, count, options);
    free(targets);
    free(local.reports);
    free(processes);
    return status;
}
