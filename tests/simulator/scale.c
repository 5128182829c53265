/* The ranks start each step together, and the next begins only once all are done and rank 0 has gone quiet. */
#include "scale.h"

#include "comm/progress.h"
#include "connection.h"
#include "history.h"
#include "host.h"
#include "memory.h"
#include "swap.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { RESIDENT_BYTES_A_RANK = 256 << 10, WINDOW_BYTES = 16 << 20 };
static const double network_seconds = 20e-6, wakeup_seconds = 5e-6, call_seconds = 1e-6;
static const double quiet_seconds = 0.005, longest_step = 60;

struct rank {
    int number;
    tutti_comm *world, *half, *survivors;
    tutti_request *init;
    struct engine engine;
};

static struct {
    int size, victim, running, finished;
    tutti_id id;
    const struct job_step *step;
    size_t first_depth;   /* of this step's chains; a message left from the last has a lower one */
    size_t root_messages; /* when the network was last looked at */
    struct event timer;
} job;

static void expect(tutti_status status, tutti_status wanted)
{
    if (status != wanted)
        violation("errors are true", "pid %d has \"%s\" in place of \"%s\": %s", this_thread->process->pid,
                  tutti_status_text(status), tutti_status_text(wanted), tutti_last_error());
}

static void expect_number(const char *what, int64_t number, int64_t wanted)
{
    if (number != wanted)
        violation("results are right", "%s is %lld in pid %d, and not %lld", what, (long long)number,
                  this_thread->process->pid, (long long)wanted);
}

/* ---- The steps ---- */

static void start_init(struct rank *rank)
{
    expect(comm_init(&rank->engine, &rank->world, &job.id, rank->number, job.size, "world", &rank->init), TUTTI_OK);
}

/* Real ranks come over some seconds, and what they then wait for begins with the last. So that one is a step apart. */
static void join(struct rank *rank)
{
    if (rank->number < job.size - 1)
        start_init(rank);
}

static void init(struct rank *rank)
{
    if (!rank->init)
        start_init(rank);
    expect(tutti_wait(rank->init), TUTTI_OK);
}

static void split(struct rank *rank)
{
    expect(tutti_comm_split(rank->world, rank->number % 2, rank->number, &rank->half, NULL), TUTTI_OK);
    expect_number("the rank in a half", tutti_comm_rank(rank->half), rank->number / 2);
    expect_number("the size of a half", tutti_comm_size(rank->half), (job.size + 1 - rank->number % 2) / 2);
}

static void sum_ranks(const struct rank *rank, tutti_comm *comm, int64_t absent)
{
    int64_t sum = rank->number;
    expect(tutti_allreduce(comm, &sum, &sum, 1, TUTTI_INT64, TUTTI_SUM, NULL), TUTTI_OK);
    expect_number("the sum", sum, (int64_t)job.size * (job.size - 1) / 2 - absent);
}

static void allreduce(struct rank *rank)
{
    sum_ranks(rank, rank->world, 0);
}

static void query(struct rank *rank)
{
    struct trace_query trace;
    if (rank->number != job.victim)
        return;
    engine_lock(&rank->engine);
    expect_number("whether the query has started", diag_start_trace(&rank->world->diag, &trace), true);
    engine_unlock(&rank->engine);
    while (!trace.is_complete)
        thread_sleep(network_seconds);
    int present = 0;
    snapshot_for_each(status, &trace.snapshot)
        present += status->comm_id == rank->world->diag.id && status->presence == PRESENT;
    expect_number("the count of answers", present, job.size);
    snapshot_free(&trace.snapshot);
}

/* Every rank must learn of the death, whether it talks to the victim or not. */
static void death(struct rank *rank)
{
    if (rank->number == job.victim) {
        job.running--;
        process_end(this_thread->process);
        thread_sleep(INFINITY);
    }
    expect(tutti_barrier(rank->world, NULL), TUTTI_ERR_LOST);
    if (!strstr(tutti_last_error(), TEXT("pid %d) exited", processes[job.victim].pid)))
        violation("errors are true", "pid %d has \"%s\"", this_thread->process->pid, tutti_last_error());
}

static void shrink(struct rank *rank)
{
    expect(tutti_comm_shrink_to_survivors(rank->world, &rank->survivors, NULL), TUTTI_OK);
    expect_number("the rank among the survivors", tutti_comm_rank(rank->survivors),
                  rank->number - (rank->number > job.victim));
}

static void allreduce_again(struct rank *rank)
{
    sum_ranks(rank, rank->survivors, job.victim);
}

static const struct job_step {
    const char *name;
    void (*take)(struct rank *rank);
} steps[] = {{"join", join},   {"init", init},   {"split", split},   {"allreduce", allreduce},
             {"query", query}, {"death", death}, {"shrink", shrink}, {"allreduce again", allreduce_again}};

/* ---- Counting ---- */

static void keep_most(struct traffic_count *most, const struct traffic_count *count)
{
    most->messages = max_size(most->messages, count->messages);
    most->bytes = max_size(most->bytes, count->bytes);
    most->most_connections = max_size(most->most_connections, count->most_connections);
    most->depth = max_size(most->depth, count->depth);
}

/* Rank 0 is the bootstrap's root, which each rank must call once. So the others are also counted without it. */
static void print_counts(void)
{
    struct traffic_count all = {0}, others = {0};
    for (int rank = 0; rank < job.size; rank++) {
        const struct traffic_count *count = &processes[rank].traffic;
        keep_most(&all, count);
        if (rank)
            keep_most(&others, count);
    }
    printf("{\"step\": \"%s\", \"rounds\": %zu, \"messages\": [%zu, %zu], \"bytes\": [%zu, %zu], "
           "\"connections\": [%zu, %zu]}\n",
           job.step->name, all.depth - job.first_depth, all.messages, others.messages, all.bytes, others.bytes,
           all.most_connections, others.most_connections);
    job.first_depth = all.depth + 1;
    for (struct proc *process = processes; process < processes + job.size; process++) {
        size_t open = process->traffic.connections;
        process->traffic =
            (struct traffic_count){.connections = open, .most_connections = open, .depth = job.first_depth};
    }
}

/* ---- The job ---- */

static void time_out(struct event *timer)
{
    violation("calls end", "only %d of %d ranks have finished the %s", job.finished, job.running, job.step->name);
}

static void begin_step(const struct job_step *step)
{
    job.step = step;
    job.finished = 0;
    event_set(&job.timer, world_time + longest_step, time_out);
}

/* After the last step the job is simply killed. */
static void end_step(struct event *timer)
{
    if (job.root_messages != processes->traffic.messages) {
        job.root_messages = processes->traffic.messages;
        event_set(timer, world_time + quiet_seconds, end_step);
        return;
    }
    print_counts();
    if (job.step == steps) /* not sooner: what an engine allocates as it starts is needed whenever it runs */
        swap_start((size_t)job.size * RESIDENT_BYTES_A_RANK);
    bool is_last = job.step + 1 == steps + COUNT_OF(steps);
    if (!is_last)
        begin_step(job.step + 1);
    for (struct proc *process = processes; process < processes + job.size; process++) {
        if (is_last)
            process_end(process);
        else
            thread_wake(process->threads);
    }
}

static void *run_rank(void *argument)
{
    for (const struct job_step *step = steps;; step++) {
        step->take(argument);
        if (++job.finished == job.running)
            event_set(&job.timer, world_time + quiet_seconds, end_step);
        while (job.step == step)
            thread_sleep(INFINITY);
    }
    return NULL;
}

static struct rank *rank_create(int number)
{
    struct rank *rank = allocate(sizeof *rank);
    rank->number = number;
    rank->engine = (struct engine)ENGINE_INITIALIZER(rank->engine);
    return rank;
}

static void *run_root(void *argument)
{
    struct rank *rank = argument;
    expect(id_create(&rank->engine, &job.id, 0), TUTTI_OK);
    for (int other = 1; other < job.size; other++)
        process_start(&processes[other], run_rank, rank_create(other), 0);
    return run_rank(rank);
}

void scale_start(int ranks, int ranks_per_host)
{
    int host_count = (ranks + ranks_per_host - 1) / ranks_per_host;
    hosts_init(host_count);
    processes_init((struct scheduling){wakeup_seconds, call_seconds, INT32_MAX});
    connections_init(host_count, network_seconds, WINDOW_BYTES);
    job.size = job.running = ranks;
    job.victim = ranks / 2; /* it has a large subtree */
    for (int rank = 0; rank < ranks; rank++)
        process_create(rank / ranks_per_host);
    begin_step(steps);
    process_start(processes, run_root, rank_create(0), 0);
}
