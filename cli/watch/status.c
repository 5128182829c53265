/* `tutti status`: what each rank of this user's jobs is doing. */
#include "watch.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 16, MAX_QUIET_COMMS = 4 };

static const char usage[] = "Usage: tutti status [--all] [--stacks] [--json] [--trace FILE] [PID]\n\n"
                            "Asks this user's jobs on this host, or the one with process PID, what each rank\n"
                            "is doing, and gives a verdict with the culprit's line of code. A * marks the\n"
                            "ranks that are at fault.\n\n"
                            "Options:\n"
                            "  --all         a line for every rank of every communicator, and every failed rail\n"
                            "  --stacks      also all ranks' stacks; a thread may be stopped for a moment\n"
                            "  --json        the same as JSON\n"
                            "  --trace FILE  also write the ranks' last calls, as a trace that Perfetto opens\n";

struct view {
    unsigned details;
    json_t *jobs; /* NULL for text */
    const char *trace;
    int count;
};

static bool are_alike(const tutti_rank_state *a, const tutti_rank_state *b)
{
    return !a->is_odd && !b->is_odd && a->rank + 1 == b->rank && strcmp(a->state, b->state) == 0 &&
           strncmp(a->call, b->call, strcspn(a->call, "#") + 1) == 0;
}

/* A row of several ranks has the numbers of its first and its last. `between` stands for those of the others. */
static void print_ranks(FILE *stream, int first, int last, const char *between)
{
    char *ranks = first < 0 || last < 0 ? cli_format("?")
                  : first == last       ? cli_format("%d", first)
                                        : cli_format("%d%s%d", first, between, last);
    fprintf(stream, "%-9s ", ranks);
    free(ranks);
}

static void print_row(FILE *stream, const tutti_rank_state *first, const tutti_rank_state *last, int host_width,
                      bool has_global)
{
    fprintf(stream, "%c ", first->is_odd ? '*' : ' ');
    print_ranks(stream, first->rank, last->rank, "-");
    if (has_global)
        print_ranks(stream, first->global_rank, last->global_rank, "..");
    fprintf(stream, "%-*s %-8d %-*s%s", host_width, first->host, first->pid, *first->call ? 11 : 0, first->state,
            first->call);
    if (first->waited > 0)
        fprintf(stream, ", %.1f s", first->waited);
    if (first->awaited >= 0)
        fprintf(stream, " for rank %d", first->awaited);
    fputc('\n', stream);
}

static void print_comm(FILE *stream, const tutti_rank_state *first, const tutti_rank_state *end, bool merges)
{
    int host_width = (int)strlen("HOST");
    bool has_global = false;
    for (const tutti_rank_state *rank = first; rank < end; rank++) {
        host_width = (int)strlen(rank->host) > host_width ? (int)strlen(rank->host) : host_width;
        has_global |= rank->global_rank >= 0;
    }
    if (first->size > 0)
        fprintf(stream, "\n\"%s\" (%08x), size %d", first->comm, first->comm_id, first->size);
    fprintf(stream, "\n  %-9s %s%-*s %-8s %-11s%s\n", "RANK", has_global ? "GLOBAL    " : "", host_width, "HOST", "PID",
            "STATE", "CURRENT OR LAST CALL");
    for (const tutti_rank_state *last; first < end; first = last + 1) {
        for (last = first; merges && last + 1 < end && are_alike(last, last + 1);)
            last++;
        print_row(stream, first, last, host_width, has_global);
    }
}

static void print_tables(FILE *stream, const tutti_job *job, bool shows_all)
{
    int quiet = 0, hidden = 0;
    json_t *rails = rails_of_job(job);
    rails_print_faults(stream, rails, shows_all);
    json_decref(rails);
    for (const tutti_rank_state *first = job->ranks, *end; first < job->ranks + job->rank_count; first = end) {
        bool is_notable = shows_all;
        for (end = first; end < job->ranks + job->rank_count && end->comm_id == first->comm_id; end++)
            is_notable |= end->is_odd || end->waited > 0;
        if (is_notable || first == job->ranks || (first->size > 1 && ++quiet < MAX_QUIET_COMMS))
            print_comm(stream, first, end, !shows_all && end - first > MAX_ROWS);
        else
            hidden++;
    }
    if (hidden)
        fprintf(stream, "\nNobody waits in %d more communicator%s, which --all shows.\n", hidden,
                hidden == 1 ? "" : "s");
}

void status_print_job(FILE *stream, const tutti_job *job, unsigned details)
{
    watch_print_heading(stream, job);
    fflush(stream); /* stacks can take seconds */
    json_t *places = stacks_find_places(job, details & STATUS_MAY_STOP);
    for (size_t i = 0; i < json_array_size(places); i++)
        fprintf(stream, "%s\n", json_string_value(json_array_get(places, i)));
    json_decref(places);
    print_tables(stream, job, details & STATUS_ALL);
    if (details & STATUS_STACKS) {
        json_t *stacks = stacks_of_job(job);
        stacks_print(stream, stacks);
        json_decref(stacks);
    }
}

static json_t *rank_as_json(int rank)
{
    return rank < 0 ? json_null() : json_integer(rank);
}

static json_t *job_as_json(const tutti_job *job, unsigned details)
{
    json_t *ranks = json_array();
    for (const tutti_rank_state *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
        char *id = cli_format("%08x", rank->comm_id);
        json_array_append_new(ranks,
                              json_pack("{ss ss si so si ss si ss ss sf so sb ss}", "comm", rank->comm, "comm_id", id,
                                        "rank", rank->rank, "global_rank", rank_as_json(rank->global_rank), "size",
                                        rank->size, "host", rank->host, "pid", rank->pid, "state", rank->state, "call",
                                        rank->call, "waited", rank->waited, "awaited", rank_as_json(rank->awaited),
                                        "odd", rank->is_odd, "note", rank->note));
        free(id);
    }
    return json_pack("{ss si ss so so so so so*}", "program", job->program, "hosts", watch_count_hosts(job), "health",
                     job->health, "verdict", cli_json_string(job->verdict), "places",
                     stacks_find_places(job, details & STATUS_MAY_STOP), "ranks", ranks, "rails", rails_of_job(job),
                     "stacks", details & STATUS_STACKS ? stacks_of_job(job) : NULL);
}

static void show_job(const tutti_job *job, void *context)
{
    struct view *view = context;
    if (view->jobs) {
        json_array_append_new(view->jobs, job_as_json(job, view->details));
    } else {
        fputs(view->count ? "\n\n" : "", stdout);
        status_print_job(stdout, job, view->details);
    }
    if (view->count++ == 0 && view->trace && tutti_job_write_trace(job, view->trace) != TUTTI_OK)
        cli_fail("%s", tutti_last_error());
}

int status_main(int argc, char **argv)
{
    static const struct option options[] = {{"all", 0, NULL, 'a'},   {"stacks", 0, NULL, 's'}, {"json", 0, NULL, 'j'},
                                            {"trace", 1, NULL, 't'}, {"help", 0, NULL, 'h'},   {0}};
    struct view view = {0};
    int pid = 0;
    for (int option; (option = watch_next_option(argc, argv, options, usage, &pid)) != -1;) {
        view.details |= option == 'a' ? STATUS_ALL : option == 's' ? STATUS_STACKS | STATUS_MAY_STOP : 0;
        view.jobs = option == 'j' && !view.jobs ? json_array() : view.jobs;
        view.trace = option == 't' ? optarg : view.trace;
    }
    watch_jobs(pid, TUTTI_WITH_COUNTERS | (view.trace ? TUTTI_WITH_CALLS : 0), show_job, &view);
    if (view.jobs) {
        json_t *all = json_pack("{so}", "jobs", view.jobs);
        json_dumpf(all, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6));
        putchar('\n');
        json_decref(all);
    } else if (!view.count && !pid) {
        puts("This user has no job on this host.");
    }
    cli_flush();
    if (!view.count && pid)
        cli_fail("process %d is not a rank of any of this user's jobs", pid);
    if (view.trace && view.count != 1)
        cli_fail(view.count ? "the trace is of the first job only; a PID chooses another"
                            : "there is nothing to trace");
    return 0;
}
