/* One thread's share of the run: every type, operator, root and size, timed and then checked. */
#include "cli.h"
#include "perf.h"

#include <stdlib.h>
#include <string.h>

enum { PAGE = 4096, POISON = 0xa5 };

struct rank {
    int number;
    tutti_comm *control; /* on the host, for barriers and statistics */
    tutti_device device;
    char *send, *recv;     /* the whole buffers */
    char *host_copy;       /* where a device's data is generated and checked; NULL without a device */
    struct perf_call call; /* points to the start of the buffers */
    union {
        double seconds;
        int64_t wrong;
    } stat; /* to be combined over all ranks */
};

struct run {
    const struct perf_options *options;
    const struct perf_operation *operation;
    struct perf_worker *worker;
    struct rank *ranks, *ranks_end;
    struct perf_data data;
    struct perf_row row;
    size_t element_bytes;
};

static size_t size_after(const struct perf_options *options, size_t size)
{
    size_t factor = (size_t)options->step_factor;
    if (factor == 1)
        return size + options->step_bytes;
    return size > options->max_bytes / factor ? SIZE_MAX : size ? size * factor : 1;
}

size_t perf_buffer_bytes(const struct perf_options *options)
{
    return (options->max_bytes + (size_t)options->unalign * sizeof(uint64_t)) / PAGE * PAGE + PAGE;
}

static char *buffer_create(size_t bytes)
{
    char *buffer = aligned_alloc(PAGE, bytes);
    if (!buffer)
        cli_fail("out of memory for a buffer of %zu bytes; lower -e", bytes);
    return memset(buffer, POISON, bytes); /* so that no timed call takes its page faults */
}

static bool is_registered(const struct run *run, const struct rank *rank)
{
    return run->options->registered && !rank->host_copy;
}

static char *buffer_create_on(const struct run *run, const struct rank *rank)
{
    size_t bytes = perf_buffer_bytes(run->options);
    void *buffer;
    if (is_registered(run, rank)) {
        if (tutti_mem_alloc(&buffer, bytes) != TUTTI_OK)
            cli_fail("%s; lower -e", tutti_last_error());
        return memset(buffer, POISON, bytes);
    }
    if (!rank->host_copy)
        return buffer_create(bytes);
    if (tutti_device_alloc(rank->device, bytes, &buffer) != TUTTI_OK)
        cli_fail("%s; lower -e", tutti_last_error());
    perf_check(tutti_device_copy(rank->device, buffer, rank->host_copy, bytes));
    return buffer;
}

static void buffer_destroy(const struct run *run, const struct rank *rank, char *buffer)
{
    perf_check(is_registered(run, rank) ? tutti_mem_free(buffer) : tutti_device_free(rank->device, buffer));
}

/* The host memory that stands for `address`: host_copy with a device, or else `address` itself. */
static char *on_host(const struct rank *rank, char *address)
{
    return rank->host_copy ? rank->host_copy : address;
}

static void upload(const struct rank *rank, char *address, size_t bytes)
{
    if (rank->host_copy)
        perf_check(tutti_device_copy(rank->device, address, rank->host_copy, bytes));
}

static void synchronize(struct run *run)
{
    for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++)
        if (rank->host_copy)
            perf_check(tutti_comm_synchronize(rank->call.comm));
}

static void barrier(struct run *run)
{
    perf_check(tutti_group_start());
    for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++)
        perf_check(tutti_barrier(rank->control, NULL));
    perf_check(tutti_group_end(NULL));
}

static void reduce_stats(struct run *run, tutti_type type, tutti_op op)
{
    perf_check(tutti_group_start());
    for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++)
        perf_check(tutti_allreduce(rank->control, &rank->stat, &rank->stat, 1, type, op, NULL));
    perf_check(tutti_group_end(NULL));
}

static int blocks_of(const struct run *run, enum perf_trait side)
{
    return run->operation->traits & side ? run->data.ranks : 1;
}

/* `size` is that of the larger buffer. As in nccl-tests, a block is cut down to a multiple of 16 bytes. */
static void set_size(struct run *run, size_t size)
{
    size_t blocks = (size_t)blocks_of(run, SEND_BLOCKS | RECV_BLOCKS);
    size_t unit = run->operation->traits & (SEND_BLOCKS | RECV_BLOCKS) ? 16 : run->element_bytes;
    run->row.count = size / blocks / unit * unit / run->element_bytes;
    run->row.bytes = run->row.count * run->element_bytes * blocks;
}

static void set_buffers(struct run *run, bool in_place)
{
    size_t start = (size_t)run->options->unalign * run->element_bytes;
    unsigned sides = run->operation->traits & (SEND_BLOCKS | RECV_BLOCKS);
    for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++) {
        size_t own_block = in_place ? (size_t)rank->number * run->row.count * run->element_bytes : 0;
        rank->call.send = (in_place ? rank->recv : rank->send) + start + (sides == RECV_BLOCKS ? own_block : 0);
        rank->call.recv = rank->recv + start + (sides == SEND_BLOCKS ? own_block : 0);
        rank->call.spare = rank->send + start;
        rank->call.count = run->row.count;
        rank->call.root = run->row.root;
    }
}

/* Makes `calls` calls on every rank. As in nccl-tests, each call uses the next part of the buffers, so that its data is
 * not still cached from the previous call. A single call is not put in a group, since a program would not do that. */
static void iterate(struct run *run, int calls, size_t *offset)
{
    bool grouped = calls > 1 || run->options->thread_ranks > 1;
    if (grouped)
        perf_check(tutti_group_start());
    for (int i = 0; i < calls; i++) {
        for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++) {
            struct perf_call call = rank->call;
            call.send += *offset;
            call.recv += *offset;
            call.spare += *offset;
            perf_check(run->operation->call(&call));
        }
        if (run->options->blocking == PERF_BARRIER_EACH_CALL)
            barrier(run);
        *offset = *offset + 2 * run->row.bytes <= run->options->max_bytes ? *offset + run->row.bytes : 0;
    }
    if (grouped)
        perf_check(tutti_group_end(NULL));
    if (run->options->blocking)
        synchronize(run);
}

/* Fills the part of the input buffer that `calls` calls will read with valid elements. */
static void fill_for_calls(struct run *run, bool in_place, size_t calls)
{
    size_t slots = run->row.bytes ? run->options->max_bytes / run->row.bytes : 0;
    size_t count = (calls < slots ? calls : slots) * (run->row.bytes / run->element_bytes);
    size_t start = (size_t)run->options->unalign * run->element_bytes;
    synchronize(run);
    for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++) {
        char *input = (in_place ? rank->recv : rank->send) + start;
        perf_data_fill(&run->data, rank->number, 0, on_host(rank, input), count);
        upload(rank, input, count * run->element_bytes);
    }
}

static double time_calls(struct run *run, bool in_place)
{
    const struct perf_options *options = run->options;
    size_t calls = (size_t)options->iterations * (size_t)options->aggregated, offset = 0;
    fill_for_calls(run, in_place, calls + 1);
    iterate(run, 1, &offset);
    synchronize(run);
    barrier(run);
    double seconds = 0, start = cli_now();
    for (int i = 0; i < options->iterations; i++) {
        iterate(run, options->aggregated, &offset);
        if (options->blocking == PERF_BARRIER_UNTIMED) {
            seconds += cli_now() - start;
            barrier(run);
            start = cli_now();
        }
    }
    if (!options->cpu_time)
        synchronize(run);
    seconds += cli_now() - start;
    synchronize(run);
    for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++)
        rank->stat.seconds = seconds / (double)calls;
    if (options->average)
        reduce_stats(run, TUTTI_FLOAT64, (tutti_op[]){TUTTI_AVG, TUTTI_MIN, TUTTI_MAX}[options->average - 1]);
    return run->ranks->stat.seconds;
}

static int64_t count_wrong(const struct run *run, const struct rank *rank, bool in_place)
{
    size_t count = run->row.count, wrong = 0;
    for (int block = 0; block < blocks_of(run, RECV_BLOCKS); block++) {
        struct perf_inputs inputs =
            perf_operation_inputs(run->operation, rank->number, run->data.ranks, run->row.root, block);
        if (inputs.last < inputs.first)
            continue;
        size_t start = (size_t)block * count, first = 0;
        char *output = rank->call.recv + start * run->element_bytes;
        if (rank->host_copy)
            perf_check(tutti_device_copy(rank->device, rank->host_copy, output, count * run->element_bytes));
        size_t found = perf_data_check(&run->data, inputs, on_host(rank, output), count, &first);
        if (found && !wrong)
            cli_error("rank %d: wrong result, first at element %zu: %s of %zu %s, operator %s, %s", rank->number,
                      start + first, run->operation->name, count, run->row.type, run->row.operator_,
                      in_place ? "in place" : "out of place");
        wrong += found;
    }
    return (int64_t)wrong;
}

/* One call on new inputs. Returns the number of wrong elements on all ranks. */
static int64_t check_call(struct run *run, bool in_place)
{
    size_t block_bytes = run->row.count * run->element_bytes, offset = 0;
    run->data.round++;
    for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++) {
        size_t output_bytes = (size_t)blocks_of(run, RECV_BLOCKS) * block_bytes;
        memset(on_host(rank, rank->call.recv), POISON, output_bytes);
        upload(rank, rank->call.recv, output_bytes);
        for (int block = 0; block < blocks_of(run, SEND_BLOCKS); block++)
            perf_data_fill(&run->data, rank->number, block,
                           on_host(rank, rank->call.send) + (size_t)block * block_bytes, run->row.count);
        upload(rank, rank->call.send, (size_t)blocks_of(run, SEND_BLOCKS) * block_bytes);
        if (in_place && run->operation->source == FROM_PREVIOUS)
            upload(rank, rank->call.spare, block_bytes);
    }
    iterate(run, 1, &offset);
    synchronize(run);
    bool failed = false;
    for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++) {
        rank->stat.wrong = count_wrong(run, rank, in_place);
        failed |= rank->stat.wrong > 0;
    }
    run->worker->failures += failed;
    reduce_stats(run, TUTTI_INT64, TUTTI_SUM);
    return run->ranks->stat.wrong;
}

static struct perf_outcome measure(struct run *run, bool in_place)
{
    set_buffers(run, in_place);
    double seconds = time_calls(run, in_place), bandwidth = (double)run->row.bytes / seconds * 1e-9;
    double passes = run->operation->bus_passes, ranks = run->data.ranks;
    struct perf_outcome outcome = {seconds * 1e6, bandwidth, bandwidth * (passes ? passes * (ranks - 1) / ranks : 1),
                                   -1};
    for (int i = 0; i < run->options->checks && outcome.wrong <= 0; i++)
        outcome.wrong = check_call(run, in_place);
    return outcome;
}

static void measure_sizes(struct run *run)
{
    const struct perf_options *options = run->options;
    for (size_t size = options->min_bytes; size <= options->max_bytes; size = size ? 2 * size : 1) {
        size_t offset = 0;
        set_size(run, size);
        set_buffers(run, false);
        for (int i = 0; i < options->warmups; i++)
            iterate(run, 1, &offset);
    }
    for (long cycle = 0; cycle < options->cycles || options->cycles == 0; cycle++) {
        for (size_t size = options->min_bytes; size <= options->max_bytes; size = size_after(options, size)) {
            set_size(run, size);
            run->row.outcomes[0] = measure(run, false);
            run->row.outcomes[1] = measure(run, true);
            if (run->worker->reports)
                perf_report_row(&run->row);
        }
    }
}

static bool is_chosen(int choice, int index)
{
    return choice == PERF_ALL || choice == index;
}

static void measure_roots(struct run *run, const struct perf_type *type, const struct perf_operator *operator_)
{
    run->data.type = type;
    run->data.op = operator_->engine;
    run->element_bytes = tutti_type_size(type->engine);
    run->row = (struct perf_row){
        .type = run->operation->source == FROM_NONE ? "none" : type->name, .operator_ = operator_->name, .root = -1};
    for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++) {
        uint64_t scalar = perf_data_scalar(type, rank->number);
        rank->call.type = type->engine;
        rank->call.op = operator_->engine;
        if (operator_->engine == PERF_MULSUM)
            perf_check(tutti_op_create_premul_sum(&rank->call.op, &scalar, type->engine));
    }
    if (!perf_operation_has_root(run->operation))
        measure_sizes(run);
    else
        for (run->row.root = 0; run->row.root < run->data.ranks; run->row.root++)
            if (is_chosen(run->options->root, run->row.root))
                measure_sizes(run);
    if (operator_->engine == PERF_MULSUM)
        for (struct rank *rank = run->ranks; rank < run->ranks_end; rank++)
            perf_check(tutti_op_destroy(rank->call.op));
}

void perf_measure_all(struct perf_worker *worker)
{
    const struct perf_options *options = worker->options;
    struct run run = {.options = options, .operation = options->operation, .worker = worker};
    run.data.ranks = tutti_comm_size(worker->comms[0]);
    run.ranks = cli_alloc((size_t)options->thread_ranks, sizeof *run.ranks);
    run.ranks_end = run.ranks + options->thread_ranks;
    for (struct rank *rank = run.ranks; rank < run.ranks_end; rank++) {
        rank->control = worker->comms[rank - run.ranks];
        rank->call.comm = worker->attached[rank - run.ranks];
        rank->device = tutti_comm_device(rank->call.comm);
        rank->host_copy = rank->device.vendor == TUTTI_HOST ? NULL : buffer_create(perf_buffer_bytes(options));
        rank->number = tutti_comm_rank(rank->call.comm);
        rank->send = buffer_create_on(&run, rank);
        rank->recv = buffer_create_on(&run, rank);
    }
    for (int type = 0; type < PERF_TYPES; type++) {
        if (!is_chosen(options->type, type))
            continue;
        if (!(run.operation->traits & REDUCES))
            measure_roots(&run, &perf_types[type], &perf_no_operator);
        else
            for (int op = 0; op < PERF_OPERATORS; op++)
                if (is_chosen(options->operator_, op) &&
                    !(perf_operators[op].integers_only && perf_types[type].exponent_bits))
                    measure_roots(&run, &perf_types[type], &perf_operators[op]);
    }
    for (struct rank *rank = run.ranks; rank < run.ranks_end; rank++) {
        buffer_destroy(&run, rank, rank->send);
        buffer_destroy(&run, rank, rank->recv);
        free(rank->host_copy);
    }
    free(run.ranks);
}
