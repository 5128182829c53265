/* Times and checks collectives through the MPI interface, so one source measures every library.
 *
 *   collectives OP[,OP...] BYTES[,BYTES...]      prints "OP BYTES MICROSECONDS" a line
 *
 * BYTES is the size of the larger buffer on one rank. Calls under 16 KiB run back to back, each
 * with some new input that is checked. Larger inputs are rewritten before every call, outside the
 * timed part, as a program that computes would: an untouched buffer stays in the reader's cache
 * and flatters single-copy transports. A span runs from the first rank's start to the last rank's
 * end, so all ranks must share one clock. Roots rotate. The figure is the median batch.
 * A wrong result ends the run with status 1. The operation "memcpy" is the machine's limit: every
 * rank copies its own input at once, timed in the same way.
 *
 * A hypervisor may place two virtual cores anew whenever they idle: on one core, on one die or on two,
 * where a cache line takes 30, 70 or 300 ns to cross. Given a zeroed file in YARDSTICK_PAGE, the first
 * run records the usual crossing time there, and every run is timed in that placement alone.
 */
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

enum { BATCHES = 9, REWRITE_FROM = 16 << 10, MAX_CALLS = 5000, MAX_RANKS = 64, GUARD = 16 };
enum op { ALLREDUCE, INPLACE, REDUCE, BCAST, ALLGATHER, REDUCE_SCATTER, ALLTOALL, SENDRECV, BARRIER, MEMCPY, OPS };
static const char *const op_names[OPS] = {"allreduce",      "inplace",  "reduce",   "bcast",   "allgather",
                                          "reduce_scatter", "alltoall", "sendrecv", "barrier", "memcpy"};
static const double batch_seconds = 0.004;
static const float poison = -1;
static int rank, ranks;
static volatile float sink;

static struct {
    double usual_crossing; /* seconds; `compare` reads it */
    char padding[120];     /* keeps `counter` on cache lines of its own */
    atomic_long counter;
} * page;

struct job {
    enum op op;
    float *in, *out; /* one buffer for INPLACE, an allreduce whose result is then read */
    int n, part, round, root;
};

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

static _Noreturn void fail(const struct job *j, const char *what, int i)
{
    fprintf(stderr, "%s of %d floats: rank %d: %s at %d\n", op_names[j->op], j->n, rank, what, i);
    quit(1);
}

/* 18 bits, so that sums over MAX_RANKS are exact in any order. */
static float value(int of_rank, int i, int round)
{
    return (float)(int)(((unsigned)i * 2654435761u + (unsigned)of_rank * 2246822519u + (unsigned)round * 3266489917u) >>
                        14);
}

static float sum(int i, int round)
{
    float s = 0;
    for (int r = 0; r < ranks; r++)
        s += value(r, i, round);
    return s;
}

/* Starts a new round by rewriting every stride-th input. */
static void fill(struct job *j, int stride)
{
    int round = ++j->round, me = rank;
    float *in = j->in;
    j->root = j->root + 1 == ranks ? 0 : j->root + 1;
    if (stride == 1)
        for (int i = 0, n = j->n; i < n; i++)
            in[i] = value(me, i, round);
    else
        for (int i = 0; i < j->n; i += stride)
            in[i] = value(me, i, round);
}

static void call(const struct job *j)
{
    MPI_Comm all = MPI_COMM_WORLD;
    float seen = 0;
    switch (j->op) {
    case ALLREDUCE: MPI_Allreduce(j->in, j->out, j->n, MPI_FLOAT, MPI_SUM, all); break;
    case INPLACE:
        MPI_Allreduce(MPI_IN_PLACE, j->out, j->n, MPI_FLOAT, MPI_SUM, all);
        for (int i = 0; i < j->n; i += 16)
            seen += j->out[i];
        sink = seen;
        break;
    case REDUCE: MPI_Reduce(j->in, j->out, j->n, MPI_FLOAT, MPI_SUM, j->root, all); break;
    case BCAST: MPI_Bcast(rank == j->root ? j->in : j->out, j->n, MPI_FLOAT, j->root, all); break;
    case ALLGATHER: MPI_Allgather(j->in, j->part, MPI_FLOAT, j->out, j->part, MPI_FLOAT, all); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(j->in, j->out, j->part, MPI_FLOAT, MPI_SUM, all); break;
    case ALLTOALL: MPI_Alltoall(j->in, j->part, MPI_FLOAT, j->out, j->part, MPI_FLOAT, all); break;
    case SENDRECV:
        MPI_Sendrecv(j->in, j->n, MPI_FLOAT, (rank + 1) % ranks, 0, j->out, j->n, MPI_FLOAT, (rank + ranks - 1) % ranks,
                     0, all, MPI_STATUS_IGNORE);
        break;
    case MEMCPY: memcpy(j->out, j->in, (size_t)j->n * sizeof(float)); break;
    default: MPI_Barrier(all);
    }
}

static float expected(const struct job *j, int block, int offset)
{
    int i = block * j->part + offset;
    switch (j->op) {
    case BCAST: return value(j->root, i, j->round);
    case ALLGATHER: return value(block, offset, j->round);
    case ALLTOALL: return value(block, rank * j->part + offset, j->round);
    case REDUCE_SCATTER: return sum(rank * j->part + offset, j->round);
    case SENDRECV: return value((rank + ranks - 1) % ranks, i, j->round);
    case MEMCPY: return value(rank, i, j->round);
    default: return sum(i, j->round);
    }
}

static void check(const struct job *j, int stride)
{
    if (j->op == BARRIER || (j->op == REDUCE && rank != j->root) || (j->op == BCAST && rank == j->root))
        return;
    for (int block = 0; block < (j->op == REDUCE_SCATTER ? 1 : ranks); block++)
        for (int offset = 0; offset < j->part; offset += stride)
            if (j->out[block * j->part + offset] != expected(j, block, offset))
                fail(j, "wrong result", block * j->part + offset);
}

static void gather_times(double start, double end, double all[][2])
{
    double mine[2] = {start, end};
    MPI_Allgather(mine, 2, MPI_DOUBLE, all, 2, MPI_DOUBLE, MPI_COMM_WORLD);
}

/* Untimed: one rank comes late, and every element, the input and the bytes past the output are checked. */
static void verify(struct job *j, int late)
{
    double all[MAX_RANKS][2];
    for (int i = 0; i < j->n + GUARD; i++)
        j->out[i] = poison;
    fill(j, 1);
    if (rank == late)
        nanosleep(&(struct timespec){.tv_nsec = 3000000}, NULL);
    double start = now();
    call(j);
    double end = now();
    check(j, 1);
    for (int i = 0; i < j->n && j->op != INPLACE; i++)
        if (j->in[i] != value(rank, i, j->round))
            fail(j, "input changed", i);
    for (int i = j->op == REDUCE_SCATTER ? j->part : j->n; i < j->n + GUARD; i++)
        if (j->out[i] != poison)
            fail(j, "write past the output", i);
    gather_times(start, end, all);
    if (j->op == BARRIER && end < all[late][0])
        fail(j, "left before the last rank came", late);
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

/* Returns the seconds a call took, the same on every rank. */
static double batch(struct job *j, int calls)
{
    double spent = 0;
    if ((size_t)j->n * sizeof(float) < REWRITE_FROM) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = now();
        for (int c = 0; c < calls; c++) {
            fill(j, j->op == INPLACE ? 1 : j->part);
            call(j);
            check(j, j->part);
        }
        return span(start, now()) / calls;
    }
    for (int c = 0; c < calls; c++) {
        fill(j, 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = now();
        call(j);
        spent += span(start, now());
        check(j, 1021);
    }
    return spent / calls;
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

/* Returns whether the cores were in their usual placement both before and after the batches. It makes a few
 * attempts. */
static int time_batches(struct job *j, int calls, double times[BATCHES])
{
    int placed = 0;
    for (int attempt = 0; attempt < 4 && !placed; attempt++) {
        for (int wait = 0; wait < 25 && !(placed = usual_placement()); wait++)
            idle();
        for (int b = 0; b < BATCHES; b++)
            times[b] = batch(j, calls);
        placed = placed && usual_placement();
    }
    return placed;
}

static void measure(enum op op, long bytes)
{
    struct job j = {.op = op, .part = (int)((bytes / (long)sizeof(float) + ranks - 1) / ranks)};
    j.n = j.part * ranks;
    size_t room = ((size_t)j.n + GUARD) * sizeof(float);
    j.out = malloc(room);
    j.in = op == INPLACE ? j.out : malloc(room);
    if (!j.in || !j.out || ranks > MAX_RANKS)
        fail(&j, "too large", 0);
    verify(&j, 0);
    batch(&j, 3);
    double fit = batch_seconds / batch(&j, 3), times[BATCHES];
    int placed = time_batches(&j, fit < 1 ? 1 : fit > MAX_CALLS ? MAX_CALLS : (int)fit, times);
    verify(&j, ranks - 1);
    qsort(times, BATCHES, sizeof *times, ascending);
    if (rank == 0)
        printf("%s %ld %.3f%s\n", op_names[op], bytes, times[BATCHES / 2] * 1e6, placed ? "" : " misplaced");
    if (op != INPLACE)
        free(j.in);
    free(j.out);
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s OP[,OP...] BYTES[,BYTES...]\n", argv[0]);
        return 2;
    }
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const char *page_path = getenv("YARDSTICK_PAGE");
    if (page_path && ranks > 1)
        open_page(page_path);
    for (char *name = strtok(argv[1], ","); name; name = strtok(NULL, ",")) {
        int op = 0;
        while (op < OPS && strcmp(name, op_names[op]) != 0)
            op++;
        if (op == OPS) {
            fprintf(stderr, "unknown operation %s\n", name);
            quit(2);
        }
        for (char *next = argv[2]; *next;) {
            measure((enum op)op, strtol(next, &next, 10));
            next += *next != '\0';
            if (op == BARRIER)
                break;
        }
    }
    MPI_Finalize();
    return 0;
}
