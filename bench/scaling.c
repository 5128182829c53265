/* One job of `scaling`. Rank 0 prints a line of JSON. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tutti.h>

enum { COMMUNICATORS = 10, FLOATS = 1 << 18 };

static tutti_comm *world;

static double seconds_of(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void check(int failed, const char *what)
{
    if (failed) {
        fprintf(stderr, "scaling: %s failed: %s\n", what, tutti_last_error());
        exit(1);
    }
}

static double reduce_over_ranks(tutti_op op, double own)
{
    check(tutti_allreduce(world, &own, &own, 1, TUTTI_FLOAT64, op, NULL), "allreduce");
    return own;
}

/* The proportional set size: a page that n processes share counts for 1 / n. */
static double mean_kibibytes(void)
{
    check(tutti_barrier(world, NULL), "barrier");
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    check(!file, "opening smaps_rollup");
    char line[256];
    double pss = 0;
    while (fgets(line, sizeof line, file))
        if (strncmp(line, "Pss:", 4) == 0)
            pss = strtod(line + 4, NULL);
    fclose(file);
    return reduce_over_ranks(TUTTI_AVG, pss);
}

static double max_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    check(!folder, "listing descriptors");
    int count = -3; /* ".", ".." and the folder's own */
    while (readdir(folder))
        count++;
    closedir(folder);
    return reduce_over_ranks(TUTTI_MAX, count);
}

/* A 1 MiB allreduce, and a message to every rank. Returns max_descriptors() between the two. */
static double work(int rank, int size)
{
    static float numbers[FLOATS];
    numbers[FLOATS - 1] = 1;
    check(tutti_allreduce(world, numbers, numbers, FLOATS, TUTTI_FLOAT32, TUTTI_SUM, NULL), "allreduce");
    check(numbers[FLOATS - 1] != (float)size, "checking the sum");
    double descriptors = max_descriptors();
    check(tutti_group_start(), "group");
    for (int peer = 0; peer < size; peer++)
        check(tutti_send(world, &numbers[FLOATS - 1], 1, TUTTI_FLOAT32, (rank + peer) % size, 0, NULL) ||
                  tutti_recv(world, &numbers[peer], 1, TUTTI_FLOAT32, peer, 0, NULL, NULL),
              "a message");
    check(tutti_group_end(NULL), "group");
    for (int peer = 0; peer < size; peer++)
        check(numbers[peer] != (float)size, "checking a message");
    return descriptors;
}

/* The processor time of all ranks for one new communicator and a barrier on it, as a mean. None is destroyed meanwhile,
 * so each needs new memory. */
static double creation_seconds(int halves, int rank)
{
    tutti_comm *created[COMMUNICATORS];
    check(tutti_barrier(world, NULL), "barrier");
    double start = seconds_of(CLOCK_PROCESS_CPUTIME_ID);
    for (int i = 0; i < COMMUNICATORS; i++) {
        check(halves ? tutti_comm_split(world, rank % 2, rank, &created[i], NULL)
                     : tutti_comm_dup(world, &created[i], NULL),
              "creating a communicator");
        check(tutti_barrier(created[i], NULL), "barrier");
    }
    return reduce_over_ranks(TUTTI_SUM, seconds_of(CLOCK_PROCESS_CPUTIME_ID) - start) / COMMUNICATORS;
}

int main(void)
{
    check(tutti_comm_init_world(&world) || tutti_barrier(world, NULL), "init");
    int rank = tutti_comm_rank(world), size = tutti_comm_size(world);
    double start = reduce_over_ranks(TUTTI_SUM, seconds_of(CLOCK_PROCESS_CPUTIME_ID)), fresh = mean_kibibytes();
    double dup = creation_seconds(0, rank), split = creation_seconds(1, rank);
    double descriptors = work(rank, size), used = mean_kibibytes(), talking = max_descriptors();
    if (rank == 0)
        printf("{\"start\": %f, \"dup\": %f, \"split\": %f, \"fresh\": %f, \"used\": %f, \"descriptors\": %f, "
               "\"talking\": %f}\n",
               start, dup, split, fresh, used, descriptors, talking);
    return tutti_comm_destroy(world) != TUTTI_OK;
}
