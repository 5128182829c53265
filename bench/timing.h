/* What collectives.c and patterns.c share: the timing of one cell, which is the median of some batches of calls. A span
 * runs from the first rank's start to the last rank's end, so all ranks must share one clock.
 *
 * A hypervisor may place two virtual cores anew whenever they idle: on one core, on one die or on two,
 * where a cache line takes 30, 70 or 300 ns to cross. Given a zeroed file in YARDSTICK_PAGE, the first
 * run records the usual crossing time there, and every run is timed in that placement alone.
 */
#ifndef BENCH_TIMING_H
#define BENCH_TIMING_H

#define _GNU_SOURCE 1
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BATCHES = 9, MAX_CALLS = 5000, MAX_RANKS = 64 };
static const double batch_seconds = 0.004;
static int rank, ranks;

static struct {
    double usual_crossing; /* seconds; `compare` reads it */
    char padding[120];     /* keeps `counter` on cache lines of its own */
    atomic_long counter;
} * page;

static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}

static _Noreturn void quit(int status)
{
    MPI_Abort(MPI_COMM_WORLD, status);
    exit(status); /* MPI promises only its best attempt */
}

static void gather_times(double start, double end, double all[][2])
{
    double mine[2] = {start, end};
    MPI_Allgather(mine, 2, MPI_DOUBLE, all, 2, MPI_DOUBLE, MPI_COMM_WORLD);
}

static double span(double start, double end)
{
    double all[MAX_RANKS][2];
    gather_times(start, end, all);
    for (int r = 0; r < ranks; r++) {
        start = all[r][0] < start ? all[r][0] : start;
        end = all[r][1] > end ? all[r][1] : end;
    }
    return end - start;
}

static int ascending(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* The seconds that a cache line takes between cores 0 and 1, the same on every rank. */
static double crossing(void)
{
    double best = 1;
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank < 2) {
        static long count;
        cpu_set_t before, one;
        sched_getaffinity(0, sizeof before, &before);
        CPU_ZERO(&one);
        CPU_SET(rank, &one);
        sched_setaffinity(0, sizeof one, &one);
        for (int trial = 0; trial < 10; trial++) {
            double start = now();
            for (int i = 0; i < 100; i++, count += 2) {
                while (page->counter != count + rank)
                    ;
                atomic_store_explicit(&page->counter, count + rank + 1, memory_order_release);
            }
            double each = (now() - start) / 200;
            best = each < best ? each : best;
        }
        sched_setaffinity(0, sizeof before, &before);
    }
    double all[MAX_RANKS][2];
    gather_times(best, best, all);
    return all[0][0];
}

static void idle(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
}

static int usual_placement(void)
{
    double ratio = page ? crossing() / page->usual_crossing : 1;
    return ratio > 0.67 && ratio < 1.5;
}

static void open_page(const char *path)
{
    double samples[41];
    page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    if (page == MAP_FAILED) {
        perror(path);
        quit(2);
    }
    if (rank == 0)
        page->counter = 0;
    if (page->usual_crossing > 0)
        return;
    for (int i = 0; i < 41; i++) {
        idle();
        samples[i] = crossing();
    }
    qsort(samples, 41, sizeof *samples, ascending);
    page->usual_crossing = samples[20];
}

/* Prints "NAME SIZE MICROSECONDS", and "misplaced" if no attempt began and ended in the usual placement. `batch` makes
 * so many calls, and returns the seconds that one took, the same on every rank. */
static void time_cell(const char *name, long size, double (*batch)(void *job, int calls), void *job)
{
    batch(job, 3);
    double fit = batch_seconds / batch(job, 3), times[BATCHES];
    int calls = fit < 1 ? 1 : fit > MAX_CALLS ? MAX_CALLS : (int)fit, placed = 0;
    for (int attempt = 0; attempt < 4 && !placed; attempt++) {
        for (int wait = 0; wait < 25 && !(placed = usual_placement()); wait++)
            idle();
        for (int b = 0; b < BATCHES; b++)
            times[b] = batch(job, calls);
        placed = placed && usual_placement();
    }
    qsort(times, BATCHES, sizeof *times, ascending);
    if (rank == 0)
        printf("%s %ld %.3f%s\n", name, size, times[BATCHES / 2] * 1e6, placed ? "" : " misplaced");
}

static int find_name(const char *name, const char *const *known, int count)
{
    for (int i = 0; i < count; i++)
        if (strcmp(name, known[i]) == 0)
            return i;
    fprintf(stderr, "unknown operation %s\n", name);
    quit(2);
}

static void begin(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s NAME[,NAME...] SIZE[,SIZE...]\n", argv[0]);
        exit(2);
    }
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks > MAX_RANKS) {
        fprintf(stderr, "the most ranks are %d\n", MAX_RANKS);
        quit(2);
    }
    const char *page_path = getenv("YARDSTICK_PAGE");
    if (page_path && ranks > 1)
        open_page(page_path);
}

#endif
