/* Checks by the counters what a fabric copies and registers. Each rank has one NIC.
 *
 *     zero_copy MIB CHECK... */
#include "harness.h"
#include "strict.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

static tutti_comm *world;
static int rank, size;
static size_t bytes; /* of each buffer */

struct counts {
    double bytes, copied, registrations, resets, round_trips;
    int nics;
};

static void add_counter(const tutti_counter *counter, void *context)
{
    struct counts *counts = context;
    counts->nics += strcmp(counter->name, "nic_bytes") == 0;
    counts->bytes += strcmp(counter->name, "nic_bytes") == 0 ? counter->value : 0;
    counts->copied += strcmp(counter->name, "nic_copied_bytes") == 0 ? counter->value : 0;
    counts->registrations += strcmp(counter->name, "nic_registrations") == 0 ? counter->value : 0;
    counts->resets += strcmp(counter->name, "nic_resets") == 0 ? counter->value : 0;
    counts->round_trips += strcmp(counter->name, "link_round_trips") == 0 ? counter->value : 0;
}

static struct counts count(void)
{
    struct counts counts = {0};
    OK(tutti_counters_each(add_counter, &counts));
    return counts;
}

static uint32_t *map(void *address, size_t length)
{
    void *memory =
        mmap(address, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* ---- Calls whose results are checked ---- */

typedef void call(uint32_t *input, uint32_t *output);

static uint32_t salt; /* makes each call's data its own */

static uint32_t value(int of_rank, size_t index)
{
    return (uint32_t)index * 2654435761U + salt * 40503U + (uint32_t)of_rank;
}

static void fill(uint32_t *input)
{
    salt++;
    for (size_t i = 0; i < bytes / 4; i++)
        input[i] = value(rank, i);
}

static void allreduce(uint32_t *input, uint32_t *output)
{
    OK(tutti_allreduce(world, input, output, bytes / 4, TUTTI_UINT32, TUTTI_SUM, NULL));
    for (size_t i = 0; i < bytes / 4; i++)
        CHECK(output[i] == (uint32_t)size * value(0, i) + (uint32_t)(size * (size - 1) / 2));
}

static void shift(uint32_t *input, uint32_t *output)
{
    int from = (rank + size - 1) % size;
    tutti_request *receive;
    OK(tutti_recv(world, output, bytes, TUTTI_UINT8, from, 0, NULL, &receive));
    OK(tutti_send(world, input, bytes, TUTTI_UINT8, (rank + 1) % size, 0, NULL));
    OK(tutti_wait(receive));
    for (size_t i = 0; i < bytes / 4; i++)
        CHECK(output[i] == value(from, i));
}

static void alltoall(uint32_t *input, uint32_t *output)
{
    size_t each = bytes / 4 / (size_t)size;
    OK(tutti_alltoall(world, input, output, each, TUTTI_UINT32, NULL));
    for (size_t i = 0; i < each * (size_t)size; i++)
        CHECK(output[i] == value((int)(i / each), (size_t)rank * each + i % each));
}

static const struct {
    const char *name;
    call *run;
} calls[] = {{"allreduce", allreduce}, {"send", shift}, {"alltoall", alltoall}};

/* TCP carries the data until the fabric's rails are up. */
static void await_fabric(void)
{
    uint32_t *data = allocate(64 * KIB, 2 * (size_t)size);
    for (uint8_t is_up = 0; !is_up;) {
        double before = count().bytes;
        OK(tutti_alltoall(world, data, data + 16 * KIB * size, 16 * KIB, TUTTI_UINT32, NULL));
        CHECK(count().nics == 1);
        is_up = count().bytes - before >= 2.0 * 64 * KIB * (size - 1);
        OK(tutti_allreduce(world, &is_up, &is_up, 1, TUTTI_UINT8, TUTTI_MIN, NULL));
    }
    free(data);
}

/* Prints what one call has added to the counters. */
static struct counts measure(const char *title, call *run, uint32_t *input, uint32_t *output)
{
    struct counts before = count();
    OK(tutti_barrier(world, NULL));
    run(input, output);
    struct counts after = count(), gain = {after.bytes - before.bytes,
                                           after.copied - before.copied,
                                           after.registrations - before.registrations,
                                           after.resets - before.resets,
                                           after.round_trips - before.round_trips,
                                           after.nics};
    printf("rank %d, %s: %.0f bytes, %.0f copied, %.0f registrations, %.0f round trips\n", rank, title, gain.bytes,
           gain.copied, gain.registrations, gain.round_trips);
    fflush(stdout);
    CHECK(gain.bytes >= (double)bytes / 2 && gain.resets == 0);
    return gain;
}

/* ---- The checks ---- */

static void check_warmed(uint32_t *input, uint32_t *output, int registrations)
{
    for (size_t i = 0; i < LENGTH(calls); i++) {
        set_context("rank %d, %s", rank, calls[i].name);
        fill(input);
        calls[i].run(input, output);
        fill(input);
        struct counts gain = measure(calls[i].name, calls[i].run, input, output);
        CHECK(gain.copied < gain.bytes / 100 && gain.registrations <= registrations && gain.round_trips <= 1);
    }
}

static void plain(uint32_t *input, uint32_t *output)
{
    check_warmed(input, output, 2);
    fill(input);
    CHECK(measure("in place", allreduce, input, input).registrations <= 1);
}

static void registered(uint32_t *input, uint32_t *output)
{
    tutti_region *regions[2];
    OK(tutti_register(input, bytes, &regions[0]));
    OK(tutti_register(output, bytes, &regions[1]));
    check_warmed(input, output, 0);
    OK(tutti_deregister(regions[0]));
    OK(tutti_deregister(regions[1]));
}

/* A registration that outlived its call would still have the old pages. */
static void remapped(uint32_t *input, uint32_t *output)
{
    for (size_t i = 0; i < 4; i++) {
        CHECK(munmap(input, bytes) == 0 && map(input, bytes) == input);
        CHECK(munmap(output, bytes) == 0 && map(output, bytes) == output);
        fill(input);
        calls[i / 2].run(input, output);
    }
}

/* Returns the share of the bytes that was copied. */
static double send_constants(uint32_t *input, uint32_t *output)
{
    struct counts before = count();
    tutti_region *region = NULL;
    fill(input);
    CHECK(mprotect(input, bytes, PROT_READ) == 0);
    shift(input, output);
    allreduce(input, output);
    OK(tutti_register(input, bytes, &region));
    shift(input, output);
    OK(tutti_deregister(region));
    CHECK(mprotect(input, bytes, PROT_READ | PROT_WRITE) == 0);
    struct counts after = count();
    CHECK(after.resets == before.resets);
    return (after.copied - before.copied) / (after.bytes - before.bytes);
}

static void constant(uint32_t *input, uint32_t *output)
{
    CHECK(send_constants(input, output) < 0.01);
}

/* The same where the NIC refuses the buffer. */
static void refused(uint32_t *input, uint32_t *output)
{
    CHECK(send_constants(input, output) > 0.25);
}

/* Needs the stand-in provider, and must come first. */
static void guarded(uint32_t *input, uint32_t *output)
{
    __typeof__(strict_count_readable) *readable;
    *(void **)&readable = dlsym(dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD), "strict_count_readable");
    CHECK(readable);
    fill(input);
    shift(input, output);
    CHECK(readable(input, false) == 1 && !readable(input, true) && !readable(output, false));
    allreduce(input, output);
    CHECK(!readable(input, true) && !readable(output, true));

    size_t *counts = allocate((size_t)size, sizeof *counts), *offsets = allocate((size_t)size, sizeof *offsets);
    uint32_t *blocks = map(NULL, 2 * MIB * (size_t)size);
    for (int overlaps = 0; overlaps <= 1; overlaps++) { /* an overlap may be as long as the gap */
        for (int i = 0; i < size; i++) {
            counts[i] = MIB;
            offsets[i] = 2 * MIB * (size_t)(overlaps ? i == size - 1 : i);
        }
        OK(tutti_alltoallv(world, blocks, counts, offsets, output, counts, NULL, TUTTI_UINT8, NULL));
        CHECK(!readable((char *)blocks + MIB, false));
    }
    for (int i = 0; i < size; i++)
        offsets[i] = MIB * (size_t)((i + 1) % size);
    OK(tutti_alltoallv(world, blocks, counts, offsets, output, counts, NULL, TUTTI_UINT8, NULL));
    CHECK(readable((char *)blocks + MIB, false)); /* blocks that adjoin need no copy, in any order */
    free(counts);
    free(offsets);
}

/* Starts long transfers on a new communicator, and returns once some of their data has come. */
static tutti_comm *start_doomed(char *out, char *in, bool is_collective, tutti_request *requests[2])
{
    tutti_comm *doomed;
    OK(tutti_comm_dup(world, &doomed, NULL));
    memset(out, 1, bytes);
    memset(in, 0, bytes);
    if (is_collective) {
        OK(tutti_allreduce(doomed, out, in, bytes, TUTTI_UINT8, TUTTI_SUM, &requests[0]));
    } else {
        OK(tutti_recv(doomed, in, bytes, TUTTI_UINT8, (rank + size - 1) % size, 0, NULL, &requests[0]));
        OK(tutti_send(doomed, out, bytes, TUTTI_UINT8, (rank + 1) % size, 0, &requests[1]));
    }
    while (!((volatile char *)in)[MIB] && !tutti_is_complete(requests[0]))
        continue;
    return doomed;
}

/* Once a request has ended, its buffer is the program's: the test fails if it is written, or if what the program then
 * puts in a send buffer reaches a peer. */
static void end_doomed(char *out, char *in, tutti_request *requests[2])
{
    for (int i = 0; i < 2; i++)
        if (requests[i])
            tutti_wait(requests[i]);
    memset(out, 'x', bytes);
    CHECK(!memchr(in, 'x', bytes));
    memset(in, 'x', bytes);
}

static void aborted(uint32_t *input, uint32_t *output)
{
    char *out = allocate(bytes, 1), *in = allocate(bytes, 1);
    for (int is_collective = 0; is_collective <= 1; is_collective++) {
        tutti_request *requests[2] = {NULL}, *other;
        fill(input);
        tutti_comm *doomed = start_doomed(out, in, is_collective, requests);
        OK(tutti_barrier(world, NULL)); /* or a rank might start its transfers after the abort */
        OK(tutti_allreduce(world, input, output, bytes / 4, TUTTI_UINT32, TUTTI_MAX, &other));
        OK(tutti_comm_abort(doomed, "on purpose"));
        end_doomed(out, in, requests);
        OK(tutti_wait(other));
        tutti_comm_destroy(doomed);
        CHECK(memcmp(in, out, bytes) == 0);
        CHECK(count().resets == 0);
        for (size_t i = 0; i < bytes / 4; i++)
            CHECK(output[i] >= value(rank, i) && output[i] - value(0, i) < (uint32_t)size);
    }
    free(out);
    free(in);
}

/* The last rank is stopped or killed in the middle of a collective, and the others go on among themselves. */
static void outlive_last_rank(uint32_t *input, uint32_t *output, int signal)
{
    char *out = allocate(bytes, 1), *in = allocate(bytes, 1);
    tutti_request *requests[2] = {NULL};
    tutti_comm *others;
    int32_t last = getpid();
    OK(tutti_broadcast(world, &last, &last, 1, TUTTI_INT32, size - 1, NULL));
    OK(tutti_comm_split(world, rank < size - 1 ? 0 : TUTTI_NO_COLOR, 0, &others, NULL));
    tutti_comm *doomed = start_doomed(out, in, true, requests);
    if (!others) {
        raise(signal);
        _exit(0);
    }
    if (signal == SIGSTOP) {
        sleep_for(0.2);
        OK(tutti_comm_abort(doomed, "a rank has stopped"));
    }
    if (signal == SIGSTOP && rank == 0) { /* a destroy too must get the buffers back */
        tutti_comm_abandon(doomed);
        doomed = NULL;
    }
    end_doomed(out, in, requests);
    tutti_comm *whole = world;
    world = others;
    size--;
    fill(input);
    allreduce(input, output);
    CHECK(memcmp(in, out, bytes) == 0);
    printf("rank %d has gone on, with %.0f resets\n", rank, count().resets);
    OK(tutti_barrier(world, NULL));
    if (signal == SIGSTOP && rank == 0)
        kill(last, SIGCONT);
    tutti_comm_destroy(doomed);
    tutti_comm_destroy(whole);
    free(out);
    free(in);
}

static void killed(uint32_t *input, uint32_t *output)
{
    outlive_last_rank(input, output, SIGKILL);
}

static void stopped(uint32_t *input, uint32_t *output)
{
    outlive_last_rank(input, output, SIGSTOP);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        call *run;
    } checks[] = {{"plain", plain},       {"registered", registered}, {"remapped", remapped},
                  {"constant", constant}, {"refused", refused},       {"guarded", guarded},
                  {"aborted", aborted},   {"killed", killed},         {"stopped", stopped}};
    OK(tutti_comm_init_world(&world));
    rank = tutti_comm_rank(world);
    size = tutti_comm_size(world);
    CHECK(argc > 2);
    bytes = strtoul(argv[1], NULL, 10) * MIB;
    uint32_t *input = map(NULL, bytes), *output = map(NULL, bytes);
    await_fabric();
    for (int i = 2; i < argc; i++) {
        size_t check = 0;
        while (strcmp(checks[check].name, argv[i]) != 0)
            CHECK(++check < LENGTH(checks));
        set_context("rank %d, %s", rank, argv[i]);
        checks[check].run(input, output);
    }
    OK(tutti_comm_destroy(world));
    return 0;
}
