/* A host with too many ranks for a mesh, so that most pairs have no link. The last rank is a leaf of the tree, and no
 * neighbour of rank 1. */
#include "scenarios.h"

#include <dirent.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static uint64_t count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    uint64_t count = 0;
    CHECK(folder);
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += *entry->d_name != '.';
    closedir(folder);
    return count - 1; /* the folder's own */
}

/* How many of the library's files are mapped, and the KiB of address space that they take. */
static void count_mappings(uint64_t *files, uint64_t *kib)
{
    unsigned long inodes[TUTTI_MAX_HOST_RANKS + 1];
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    *files = *kib = 0;
    for (char line[512], *end, inode[32]; fgets(line, sizeof line, maps);) {
        if (!strstr(line, "memfd:tutti") || sscanf(line, "%*s %*s %*s %*s %31s", inode) != 1)
            continue;
        unsigned long start = strtoul(line, &end, 16);
        *kib += (strtoul(end + 1, NULL, 16) - start) / KIB;
        inodes[*files] = strtoul(inode, NULL, 10);
        size_t first = 0;
        while (inodes[first] != inodes[*files])
            first++;
        *files += first == *files;
    }
    fclose(maps);
}

/* Rank 0 prints the name of a step, and the most descriptors, files and KiB that any rank has after it. */
static void report(tutti_comm *world, const char *step)
{
    uint64_t counts[3];
    OK(tutti_barrier(world, NULL));
    counts[0] = count_descriptors();
    count_mappings(&counts[1], &counts[2]);
    OK(tutti_allreduce(world, counts, counts, LENGTH(counts), TUTTI_UINT64, TUTTI_MAX, NULL));
    if (tutti_comm_rank(world) == 0)
        printf("%s %llu %llu %llu\n", step, (unsigned long long)counts[0], (unsigned long long)counts[1],
               (unsigned long long)counts[2]);
}

/* The argument is a path for a trace. */
void scenario_footprint(tutti_comm *world)
{
    int rank = tutti_comm_rank(world), last = tutti_comm_size(world) - 1;
    tutti_comm *copy, *half, *survivors;
    report(world, "init");
    OK(tutti_comm_dup(world, &copy, NULL));
    check_sum(copy, 1);
    report(world, "dup");
    OK(tutti_comm_split(world, rank % 2, rank, &half, NULL));
    check_sum(half, 1);
    report(world, "split");
    OK(tutti_comm_shrink_to_survivors(copy, &survivors, NULL));
    check_sum(survivors, 1);
    report(world, "shrink");
    if (rank == last)
        OK(tutti_comm_write_trace(world, scenario_argument));
    report(world, "query");
    if (rank == last) /* long enough for every rank to want to ping it */
        sleep_for(0.8);
    report(world, "straggler");
    check_sum(world, 64 * KIB);
    report(world, "allreduce");
    OK(tutti_comm_destroy(survivors));
    OK(tutti_comm_destroy(half));
    OK(tutti_comm_destroy(copy));
}

/* Each sender exits as soon as its first message is complete, when the receiver may still be connecting. */
void scenario_first_message_outlives_sender(tutti_comm *world)
{
    int rank = tutti_comm_rank(world), last = tutti_comm_size(world) - 1, received = -1;
    OK(tutti_comm_tolerate_losses(world));
    OK(tutti_barrier(world, NULL));
    if (rank < last) {
        OK(tutti_send(world, &rank, 1, TUTTI_INT32, last, 0, NULL));
        _exit(0);
    }
    for (int sender = last - 1; sender >= 0; sender--) {
        OK(tutti_recv(world, &received, 1, TUTTI_INT32, sender, 0, NULL, NULL));
        CHECK(received == sender);
    }
}

/* The last rank has said goodbye only to its neighbours, and its process is gone by the time that rank 1 asks. */
void scenario_stranger_leaves(tutti_comm *world)
{
    int rank = tutti_comm_rank(world), last = tutti_comm_size(world) - 1;
    pid_t pid = getpid();
    OK(tutti_comm_tolerate_losses(world));
    OK(tutti_broadcast(world, &pid, &pid, sizeof pid, TUTTI_UINT8, last, NULL));
    if (rank != 1)
        return;
    while (kill(pid, 0) == 0)
        sleep_for(0.01);
    EXPECT(tutti_recv(world, NULL, 0, TUTTI_UINT8, last, 0, NULL, NULL), TUTTI_ERR_LOST);
    set_context("%s", tutti_last_error());
    CHECK(strstr(tutti_last_error(), "has destroyed its communicator"));
    CHECK(tutti_comm_lost(world, NULL, 0) == 0);
}

void scenario_map_stranger(tutti_comm *world)
{
    int rank = tutti_comm_rank(world), size = tutti_comm_size(world), other = (rank + size / 2 + 1) % size;
    void *own, *theirs;
    size_t keys[size];
    OK(tutti_mem_alloc(&own, sizeof rank));
    memcpy(own, &rank, sizeof rank);
    keys[rank] = tutti_mem_key(own, sizeof rank);
    OK(tutti_allgather(world, &keys[rank], keys, sizeof *keys, TUTTI_UINT8, NULL));
    OK(tutti_mem_map(world, other, keys[other], sizeof rank, &theirs));
    CHECK(!memcmp(theirs, &other, sizeof other));
    OK(tutti_barrier(world, NULL));
    OK(tutti_mem_free(own));
}

/* Rank 1 prints why it cannot map the memory of the last rank. */
void scenario_map_stopped_stranger(tutti_comm *world)
{
    int rank = tutti_comm_rank(world), last = tutti_comm_size(world) - 1;
    pid_t pid = getpid();
    tutti_comm *copy;
    void *theirs;
    OK(tutti_comm_dup(world, &copy, NULL));
    OK(tutti_broadcast(world, &pid, &pid, sizeof pid, TUTTI_UINT8, last, NULL));
    if (rank == last)
        CHECK(raise(SIGSTOP) == 0);
    if (rank == 1) {
        sleep_for(0.2);
        OK(tutti_comm_set_timeout(copy, 2));
        EXPECT(tutti_mem_map(copy, last, 1, 1, &theirs), TUTTI_ERR_TIMEOUT);
        puts(tutti_last_error());
        CHECK(kill(pid, SIGCONT) == 0);
    }
    while (tutti_comm_status(copy) == TUTTI_OK)
        sleep_for(0.05);
    OK(tutti_barrier(world, NULL));
    OK(tutti_comm_destroy(copy));
}

static int files_until_stop; /* or 0 for never */

/* Takes the place of the C library's. */
__attribute__((visibility("default"))) int memfd_create(const char *name, unsigned flags)
{
    if (files_until_stop && --files_until_stop == 0)
        CHECK(raise(SIGSTOP) == 0);
    return (int)syscall(SYS_memfd_create, name, flags);
}

/* Rank 0 stops as it creates its second arena, which is the host's. The others print why their init fails. */
void scenario_first_stops_in_init(void)
{
    const char *rank = getenv("RANK");
    tutti_comm *world;
    files_until_stop = rank && !strcmp(rank, "0") ? 2 : 0;
    EXPECT(tutti_comm_init_world(&world), TUTTI_ERR_TIMEOUT);
    puts(tutti_last_error());
}

static void check_gathered(tutti_comm *comm, size_t bytes, int round)
{
    size_t rank = (size_t)tutti_comm_rank(comm), total = bytes * (size_t)tutti_comm_size(comm);
    uint8_t *all = allocate(total, 1);
    for (size_t i = rank * bytes; i < (rank + 1) * bytes; i++)
        all[i] = (uint8_t)(i % 251 + (size_t)round);
    OK(tutti_allgather(comm, all + rank * bytes, all, bytes, TUTTI_UINT8, NULL));
    for (size_t i = 0; i < total; i++)
        CHECK(all[i] == (uint8_t)(i % 251 + (size_t)round));
    free(all);
}

/* The terms differ so much in size that their sum depends on its order. */
static void check_rank_order(tutti_comm *comm, int round)
{
    float own = 0, wanted = 0;
    for (int rank = 0; rank < tutti_comm_size(comm); rank++) {
        float term = (float)(round + rank + 1) * (rank % 3 == 0 ? 1e7F : rank % 3 == 1 ? 0.3F : -1e7F);
        wanted += term;
        own = rank == tutti_comm_rank(comm) ? term : own;
    }
    OK(tutti_allreduce(comm, &own, &own, 1, TUTTI_FLOAT32, TUTTI_SUM, NULL));
    CHECK(own == wanted);
}

/* For ranks that share a CPU, and so copy the result of the first to finish. Later copies of the world reuse the
 * segments of earlier ones, whose last result had the number that their own first or second call has. */
void scenario_shared_results(tutti_comm *world)
{
    static const size_t sizes[] = {1, 33, 1000, KIB};
    int rank = tutti_comm_rank(world), size = tutti_comm_size(world);
    for (int round = 0; round < 2 * size; round++) {
        tutti_comm *copy;
        set_context("round %d", round);
        OK(tutti_comm_dup(world, &copy, NULL));
        if (rank == round) /* long enough for the others to fall asleep */
            sleep_for(0.02);
        check_rank_order(copy, round);
        if (round % 3 == 0)
            check_gathered(copy, sizes[(size_t)round % LENGTH(sizes)], round);
        OK(tutti_comm_destroy(copy));
    }

    char culprit[32];
    int32_t numbers[2] = {0};
    snprintf(culprit, sizeof culprit, "rank %d", size / 2);
    EXPECT(tutti_allreduce(world, numbers, numbers, rank == size / 2 ? 2 : 1, TUTTI_INT32, TUTTI_SUM, NULL),
           TUTTI_ERR_MISMATCH);
    set_context("%s", tutti_last_error());
    CHECK(strstr(tutti_last_error(), culprit));
}
