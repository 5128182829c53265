/* One job of `scaling`. Rank 0 prints a line of JSON. The ranks must share one clock. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tutti.h>

enum { COMMUNICATORS = 3, FLOATS = 1 << 18 };

static tutti_comm *world;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void need(int failed, const char *what)
{
    if (failed) {
        fprintf(stderr, "scaling: %s failed: %s\n", what, tutti_last_error());
        exit(1);
    }
}

static double over_ranks(tutti_op op, double own)
{
    need(tutti_allreduce(world, &own, &own, 1, TUTTI_FLOAT64, op, NULL), "allreduce");
    return own;
}

/* The proportional set size: a page that n processes share counts for 1 / n. */
static double mean_kibibytes(void)
{
    need(tutti_barrier(world, NULL), "barrier");
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    need(!file, "opening smaps_rollup");
    char line[256];
    double pss = 0;
    while (fgets(line, sizeof line, file))
        if (strncmp(line, "Pss:", 4) == 0)
            pss = strtod(line + 4, NULL);
    fclose(file);
    return over_ranks(TUTTI_AVG, pss);
}

static double most_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    need(!folder, "listing descriptors");
    int count = -3; /* ".", ".." and the folder's own */
    while (readdir(folder))
        count++;
    closedir(folder);
    return over_ranks(TUTTI_MAX, count);
}

/* A 1 MiB allreduce, and a message to every rank. */
static void work(int rank, int size)
{
    static float numbers[FLOATS];
    numbers[FLOATS - 1] = 1;
    need(tutti_allreduce(world, numbers, numbers, FLOATS, TUTTI_FLOAT32, TUTTI_SUM, NULL), "allreduce");
    need(numbers[FLOATS - 1] != (float)size, "checking the sum");
    need(tutti_group_start(), "group");
    for (int peer = 0; peer < size; peer++)
        need(tutti_send(world, &numbers[FLOATS - 1], 1, TUTTI_FLOAT32, (rank + peer) % size, 0, NULL) ||
                 tutti_recv(world, &numbers[peer], 1, TUTTI_FLOAT32, peer, 0, NULL, NULL),
             "a message");
    need(tutti_group_end(NULL), "group");
    for (int peer = 0; peer < size; peer++)
        need(numbers[peer] != (float)size, "checking a message");
}

/* The least time from the first rank's start to the last rank's end of a barrier on the new communicator. */
static double making_seconds(int halves, int rank)
{
    tutti_comm *made[COMMUNICATORS];
    double least = 1e9;
    for (int i = 0; i < COMMUNICATORS; i++) {
        need(tutti_barrier(world, NULL), "barrier");
        double start = now();
        need(halves ? tutti_comm_split(world, rank % 2, rank, &made[i], NULL) : tutti_comm_dup(world, &made[i], NULL),
             "making a communicator");
        need(tutti_barrier(made[i], NULL), "barrier");
        double end = over_ranks(TUTTI_MAX, now()), seconds = end - over_ranks(TUTTI_MIN, start);
        least = seconds < least ? seconds : least;
    }
    for (int i = 0; i < COMMUNICATORS; i++)
        need(tutti_comm_destroy(made[i]), "destroying a communicator");
    return least;
}

int main(void)
{
    need(tutti_comm_init_world(&world) || tutti_barrier(world, NULL), "init");
    int rank = tutti_comm_rank(world), size = tutti_comm_size(world);
    double ready = over_ranks(TUTTI_MAX, now()), fresh = mean_kibibytes();
    work(rank, size);
    double used = mean_kibibytes(), descriptors = most_descriptors();
    double dup = making_seconds(0, rank), split = making_seconds(1, rank);
    if (rank == 0)
        printf("{\"ready\": %f, \"fresh\": %f, \"used\": %f, \"descriptors\": %f, \"dup\": %f, \"split\": %f}\n", ready,
               fresh, used, descriptors, dup, split);
    return tutti_comm_destroy(world) != TUTTI_OK;
}
