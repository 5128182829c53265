/* Sets up the job: the launcher's processes, times -t threads, times -g ranks. */
#include "perf.h"
#include "cli.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

struct thread {
    pthread_t handle;
    struct perf_worker worker;
    tutti_id id;
    int first_rank, ranks;
    const struct perf_process *process; /* or NULL, if no process has a device */
};

static int group_of(const struct perf_options *options, int process)
{
    switch (options->split) {
    case '|': return process | options->split_operand;
    case '%': return process % options->split_operand;
    case '/': return process / options->split_operand;
    default: return process & options->split_operand;
    }
}

/* Every page of the buffers is written at the start, so buffers that exceed the memory would bring the out-of-memory
 * killer. */
static void require_memory(const struct perf_options *options, const struct perf_process *processes, int count,
                           int self)
{
    int ranks = 0;
    for (int i = 0; i < count; i++)
        ranks += strcmp(processes[i].host, processes[self].host) ? 0 : options->threads * options->thread_ranks;
    double needed = 2.0 * ranks * (double)perf_buffer_bytes(options);
    double present = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    if (needed > present)
        cli_usage_error(
            "-e is too large: two buffers for each of this host's %d ranks take %.1f GiB, and it has %.1f GiB", ranks,
            needed / (1 << 30), present / (1 << 30));
}

/* The first vendor that has devices, and that TUTTI_DEVICE allows. */
static void choose_vendor(struct perf_process *own)
{
    char wanted[TUTTI_SETTING_BYTES];
    perf_check(tutti_setting("TUTTI_DEVICE", wanted));
    for (tutti_vendor vendor = TUTTI_CUDA; vendor < TUTTI_VENDOR_COUNT && !own->device_count; vendor++) {
        if ((own->device_count = tutti_device_count(vendor)))
            own->first.vendor = vendor;
        else if (strcasecmp(wanted, tutti_vendor_name(vendor)) == 0)
            perf_check(TUTTI_ERR_DEVICE);
    }
    own->device_count += !own->device_count;
}

/* Gathers every process's host and devices, and prints the report's header. Returns whether any process has a
 * device. */
static bool exchange_process_info(const struct perf_options *options, tutti_comm *world, int argc, char **argv,
                                  struct perf_process *own_info)
{
    int self = tutti_comm_rank(world), count = tutti_comm_size(world);
    struct perf_process *processes = cli_alloc((size_t)count, sizeof *processes), *own = &processes[self];
    gethostname(own->host, sizeof own->host - 1);
    own->pid = getpid();
    own->group = group_of(options, self);
    choose_vendor(own);
    for (int earlier = 0; earlier < self; earlier++)
        if (tutti_comm_host(world, earlier) == tutti_comm_host(world, self))
            own->first.index += options->threads * options->thread_ranks;
    perf_check(tutti_allgather(world, own, processes, sizeof *own, TUTTI_UINT8, NULL));
    require_memory(options, processes, count, self);
    if (self == 0)
        perf_report_start(options, argc, argv, processes, count);
    bool has_devices = false;
    for (int i = 0; i < count; i++)
        has_devices |= processes[i].first.vendor != TUTTI_HOST;
    *own_info = *own;
    free(processes);
    return has_devices;
}

static void attach(struct thread *thread)
{
    struct perf_worker *worker = &thread->worker;
    int count = worker->options->thread_ranks, first = thread->first_rank % (worker->options->threads * count);
    tutti_request *requests[TUTTI_MAX_HOST_RANKS];
    worker->attached = cli_alloc((size_t)count, sizeof(tutti_comm *));
    perf_check(tutti_group_start());
    for (int i = 0; i < count; i++)
        perf_check(tutti_comm_dup(worker->comms[i], &worker->attached[i], NULL));
    perf_check(tutti_group_end(NULL));
    for (int i = 0; i < count; i++)
        perf_check(tutti_comm_attach(worker->attached[i], perf_device_of(thread->process, first + i), &requests[i]));
    for (int i = 0; i < count; i++)
        perf_check(tutti_wait(requests[i]));
}

static void *thread_run(void *argument)
{
    struct thread *thread = argument;
    struct perf_worker *worker = &thread->worker;
    int count = worker->options->thread_ranks;
    worker->comms = cli_alloc((size_t)count, sizeof(tutti_comm *));
    perf_check(tutti_group_start());
    for (int i = 0; i < count; i++) {
        perf_check(tutti_comm_init(&worker->comms[i], &thread->id, thread->first_rank + i, thread->ranks, NULL));
        perf_check(tutti_comm_set_name(worker->comms[i], "perf"));
        if (worker->options->timeout)
            perf_check(tutti_comm_set_timeout(worker->comms[i], worker->options->timeout));
    }
    perf_check(tutti_group_end(NULL));
    worker->attached = worker->comms;
    if (thread->process)
        attach(thread);
    perf_measure_all(worker);
    if (thread->process) {
        for (int i = 0; i < count; i++)
            perf_check(tutti_comm_destroy(worker->attached[i]));
        free(worker->attached);
    }
    return NULL;
}

/* Returns the number of measurements with a wrong result, summed over this process's threads. */
static int run_threads(const struct perf_options *options, tutti_comm *group, bool reports,
                       const struct perf_process *own)
{
    int process = tutti_comm_rank(group), each = options->threads * options->thread_ranks, failures = 0;
    tutti_id id;
    if (process == 0)
        perf_check(tutti_id_create(&id));
    perf_check(tutti_broadcast(group, &id, &id, sizeof id, TUTTI_UINT8, 0, NULL));
    struct thread *threads = cli_alloc((size_t)options->threads, sizeof *threads);
    for (int i = 0; i < options->threads; i++) {
        threads[i] = (struct thread){.worker = {.options = options, .reports = reports && i == 0},
                                     .id = id,
                                     .first_rank = process * each + i * options->thread_ranks,
                                     .ranks = tutti_comm_size(group) * each,
                                     .process = own};
        int error = i ? pthread_create(&threads[i].handle, NULL, thread_run, &threads[i]) : 0;
        if (error)
            cli_fail("cannot start thread %d of %d: %s", i + 1, options->threads, strerror(error));
    }
    thread_run(&threads[0]);
    for (int i = 0; i < options->threads; i++) {
        if (i)
            pthread_join(threads[i].handle, NULL);
        failures += threads[i].worker.failures;
        for (int rank = 0; rank < options->thread_ranks; rank++)
            perf_check(tutti_comm_destroy(threads[i].worker.comms[rank]));
        free(threads[i].worker.comms);
    }
    free(threads);
    return failures;
}

int perf_main(int argc, char **argv)
{
    struct perf_options options;
    perf_options_parse(&options, argc, argv);
    tutti_comm *world, *group;
    perf_check(tutti_comm_init_world(&world));
    int self = tutti_comm_rank(world);
    perf_check(tutti_comm_split(world, group_of(&options, self), self, &group, NULL));
    int ranks = tutti_comm_size(group) * options.threads * options.thread_ranks;
    if (perf_operation_has_root(options.operation) && options.root >= ranks)
        cli_usage_error("-r (--root) is %d, but the ranks are 0 to %d", options.root, ranks - 1);
    struct perf_process own;
    bool has_devices = exchange_process_info(&options, world, argc, argv, &own);

    int failures = run_threads(&options, group, self == 0, has_devices ? &own : NULL), all_failures = 0;

    perf_check(tutti_comm_set_timeout(world, 0)); /* other groups may take any time longer */
    perf_check(tutti_allreduce(world, &failures, &all_failures, 1, TUTTI_INT32, TUTTI_SUM, NULL));
    bool passed = self != 0 || perf_report_end(all_failures);
    perf_check(
        tutti_barrier(world, NULL)); /* a launcher ends the job at the first failure, so the footer comes first */
    perf_check(tutti_comm_destroy(group));
    perf_check(tutti_comm_destroy(world));
    return passed && !failures ? 0 : CLI_FAILURE;
}
