/* Very large buffers, peers that leave, and what a rank costs its host. */
#include "scenarios.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

static void *reserve(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* Blocks lie over 4 GiB apart, in memory that is otherwise never touched. */
void scenario_far_offsets(tutti_comm *world)
{
    int rank = tutti_comm_rank(world), size = tutti_comm_size(world);
    size_t span = size * (4 * GIB + 8 * MIB), counts[size], offsets[size];
    uint8_t *send = reserve(span), *recv = reserve(span);
    for (size_t count = 5; count < 8 * MIB; count *= 1000) {
        for (int peer = 0; peer < size; peer++) {
            counts[peer] = count;
            offsets[peer] = peer * (span / size);
            memset(send + offsets[peer], 1 + rank * size + peer, count);
            memset(recv + offsets[peer], 0, count);
        }
        OK(tutti_alltoallv(world, send, counts, offsets, recv, counts, offsets, TUTTI_UINT8, NULL));
        for (int peer = 0; peer < size; peer++)
            for (size_t i = 0; i < count; i++)
                CHECK(recv[offsets[peer] + i] == 1 + peer * size + rank);
        OK(tutti_reduce_scatterv(world, send, counts, offsets, recv, TUTTI_UINT8, TUTTI_MAX, NULL));
        for (size_t i = 0; i < count; i++)
            CHECK(recv[i] == 1 + (size - 1) * size + rank);
    }
    CHECK(!munmap(send, span) && !munmap(recv, span));
}

/* Each round takes an odd number of a FIFO's cache lines, so that an RTS starts on each line in turn. */
void scenario_long_at_any_place(tutti_comm *world)
{
    char *data = reserve(MIB);
    for (int round = 0; round < 10000; round++) {
        if (tutti_comm_rank(world) == 0)
            OK(tutti_send(world, data, MIB, TUTTI_UINT8, 1, 0, NULL));
        else
            EXPECT(tutti_recv(world, data, 1, TUTTI_UINT8, 0, 0, NULL, NULL), TUTTI_ERR_TRUNCATED);
    }
    CHECK(!munmap(data, MIB));
}

static void count_up(uint64_t *words, size_t count, uint64_t first)
{
    for (size_t i = 0; i < count; i++)
        words[i] = first + i;
}

static bool counts_up(const uint64_t *words, size_t count, uint64_t first)
{
    for (size_t i = 0; i < count; i++)
        if (words[i] != first + i)
            return false;
    return true;
}

/* More than 2^32 one-byte elements, on two ranks. */
void scenario_huge_buffers(tutti_comm *world)
{
    const size_t bytes = 4 * GIB + 16016, count = bytes / 8, half = count / 2;
    int rank = tutti_comm_rank(world);
    CHECK(tutti_comm_size(world) == 2);
    uint64_t *words = reserve(bytes);

    count_up(words, count, rank);
    OK(tutti_broadcast(world, words, words, bytes, TUTTI_UINT8, 1, NULL));
    CHECK(counts_up(words, count, 1));

    count_up(words, count, 2 + rank);
    tutti_envelope envelope = {.bytes = bytes};
    OK(rank ? tutti_recv(world, words, bytes, TUTTI_UINT8, 0, 0, &envelope, NULL)
            : tutti_send(world, words, bytes, TUTTI_UINT8, 1, 0, NULL));
    CHECK(counts_up(words, count, 2) && envelope.bytes == bytes);

    count_up(words + rank * half, half, 4 + rank * half);
    OK(tutti_allgather(world, words + rank * half, words, bytes / 2, TUTTI_UINT8, NULL));
    CHECK(counts_up(words, count, 4));

    for (size_t i = 0; i < count; i++)
        words[i] = rank ? ~i : (5 + i) ^ ~i;
    OK(tutti_allreduce(world, words, words, bytes, TUTTI_UINT8, TUTTI_BXOR, NULL));
    CHECK(counts_up(words, count, 5));
    CHECK(!munmap(words, bytes));
}

/* The last rank exits with status 0, so the launcher leaves the others alone. They wait in the given operation. */
void scenario_peer_exit(tutti_comm *world)
{
    int last = tutti_comm_size(world) - 1;
    check_sum(world, 1);
    /* It stays until the others have their sum, since they may disagree on a call that a death cuts short. */
    if (tutti_comm_rank(world) == last) {
        for (int peer = 0; peer < last; peer++)
            OK(tutti_recv(world, NULL, 0, TUTTI_UINT8, peer, 1, NULL, NULL));
        sleep_for(0.1);
        _exit(0);
    }
    OK(tutti_send(world, NULL, 0, TUTTI_UINT8, last, 1, NULL));

    uint8_t *data = allocate(8 * MIB, 1);
    tutti_status status = TUTTI_OK;
    if (!strcmp(scenario_argument, "barrier"))
        status = tutti_barrier(world, NULL);
    else if (!strcmp(scenario_argument, "allreduce"))
        status = tutti_allreduce(world, data, data, 8 * MIB, TUTTI_UINT8, TUTTI_SUM, NULL);
    else if (!strcmp(scenario_argument, "send"))
        status = tutti_send(world, data, 8 * MIB, TUTTI_UINT8, last, 0, NULL);
    else if (!strcmp(scenario_argument, "recv"))
        status = tutti_recv(world, data, 1, TUTTI_UINT8, last, 0, NULL, NULL);
    free(data);

    char culprit[32];
    snprintf(culprit, sizeof culprit, "rank %d", last);
    EXPECT(status, TUTTI_ERR_LOST);
    if (!strstr(tutti_last_error(), culprit))
        fail("the error does not name %s: %s", culprit, tutti_last_error());
    EXPECT(tutti_barrier(world, NULL), TUTTI_ERR_LOST);
    CHECK(strstr(tutti_last_error(), culprit));
    EXPECT(tutti_comm_status(world), TUTTI_ERR_LOST);
}

/* Rank 0 sleeps, and each other rank waits for it in its own way. The service thread's time counts too. */
void scenario_idle(tutti_comm *world)
{
    int rank = tutti_comm_rank(world);
    check_sum(world, 1);
    double start = now();
    clock_t used = clock();
    tutti_request *request;
    if (rank == 0) {
        sleep_for(3);
        if (tutti_comm_size(world) > 2)
            OK(tutti_send(world, NULL, 0, TUTTI_UINT8, 2, 0, NULL));
    } else if (rank == 2) {
        OK(tutti_recv(world, NULL, 0, TUTTI_UINT8, TUTTI_ANY_SOURCE, 0, NULL, NULL));
    }
    OK(tutti_barrier(world, rank == 3 ? &request : NULL));
    if (rank == 3) {
        sleep_for(1.5);
        OK(tutti_wait(request));
    }
    double share = (double)(clock() - used) / CLOCKS_PER_SEC / (now() - start);
    if (share >= 0.01)
        fail("waiting took %.2f%% of a core", 100 * share);
}

/* This process's share, in KiB, of the memory in its shared mappings. */
static uint64_t shared_kib(void)
{
    FILE *maps = fopen("/proc/self/smaps", "r");
    CHECK(maps);
    uint64_t total = 0;
    bool shared = false;
    for (char line[512], access[5]; fgets(line, sizeof line, maps);)
        if (sscanf(line, "%*[0-9a-f]-%*[0-9a-f] %4s", access) == 1)
            shared = access[3] == 's';
        else if (shared && !strncmp(line, "Pss:", 4))
            total += strtoull(line + 4, NULL, 10);
    fclose(maps);
    return total;
}

static void message_every_rank(tutti_comm *world, const uint8_t *send, uint8_t *recv, size_t block)
{
    OK(tutti_group_start());
    for (int peer = 0; peer < tutti_comm_size(world); peer++) {
        OK(tutti_send(world, send + (size_t)peer * block, block, TUTTI_UINT8, peer, 0, NULL));
        OK(tutti_recv(world, recv + (size_t)peer * block, block, TUTTI_UINT8, peer, 0, NULL, NULL));
    }
    OK(tutti_group_end(NULL));
}

/* Rank 0 prints the job's shared memory in KiB, after every pair has talked with buffers of the given MiB. Short
 * messages go round each FIFO first, since how much of it the long ones touch depends on timing. */
void scenario_shared_memory(tutti_comm *world)
{
    size_t size = tutti_comm_size(world), most = strtoul(scenario_argument, NULL, 10) * MIB;
    uint8_t *send = allocate(most, 1), *recv = allocate(most, 1);
    for (size_t sent = 0; sent < 4 * MIB; sent += size * 1024)
        message_every_rank(world, send, recv, 1024);
    for (size_t bytes = most / 4096; bytes <= most; bytes *= 8) {
        OK(tutti_allreduce(world, send, recv, bytes, TUTTI_UINT8, TUTTI_SUM, NULL));
        OK(tutti_alltoall(world, send, recv, bytes / size, TUTTI_UINT8, NULL));
        message_every_rank(world, send, recv, bytes / size);
    }
    OK(tutti_barrier(world, NULL));
    uint64_t total = shared_kib();
    OK(tutti_allreduce(world, &total, &total, 1, TUTTI_UINT64, TUTTI_SUM, NULL));
    if (tutti_comm_rank(world) == 0)
        printf("%llu\n", (unsigned long long)total);
    free(send);
    free(recv);
}

static atomic_bool keeps_core_busy;

static void *compute(void *unused)
{
    while (keeps_core_busy) {
    }
    return unused;
}

static long sleeps_so_far(void)
{
    struct rusage usage;
    CHECK(!getrusage(RUSAGE_THREAD, &usage));
    return usage.ru_nvcsw;
}

struct release {
    tutti_comm *world;
    tutti_request *send;
    long sleeps;
};

static tutti_status release_others(void *context)
{
    struct release *release = context;
    release->sleeps = sleeps_so_far() - release->sleeps;
    return tutti_send(release->world, NULL, 0, TUTTI_UINT8, 1, 0, &release->send);
}

/* Beside a thread that computes, one yield uses up all the time that a wait has before it sleeps. Rank 1 comes to the
 * barrier only once rank 0, which is already in it, has done its other work. */
void scenario_busy_core(tutti_comm *world)
{
    if (tutti_comm_rank(world) > 0) {
        if (tutti_comm_rank(world) == 1)
            OK(tutti_recv(world, NULL, 0, TUTTI_UINT8, 0, 0, NULL, NULL));
        OK(tutti_barrier(world, NULL));
        return;
    }
    pthread_t thread;
    tutti_request *task;
    struct release release = {.world = world};
    keeps_core_busy = true;
    CHECK(!pthread_create(&thread, NULL, compute, NULL));
    OK(tutti_task_start(release_others, &release, &task));
    release.sleeps = sleeps_so_far();
    OK(tutti_barrier(world, NULL));
    keeps_core_busy = false;
    CHECK(!pthread_join(thread, NULL));
    OK(tutti_wait(task));
    OK(tutti_wait(release.send));
    set_context("after %ld sleeps", release.sleeps);
    CHECK(release.sleeps < 4); /* a page fault can be one */
}
