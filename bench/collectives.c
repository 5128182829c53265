/* Times and checks collectives through the MPI interface, so one source measures every library.
 *
 *   collectives OP[,OP...] BYTES[,BYTES...]      prints "OP BYTES MICROSECONDS" a line
 *
 * BYTES is the size of the larger buffer on one rank. Calls under 16 KiB run back to back, each
 * with some new input that is checked. Larger inputs are rewritten before every call, outside the
 * timed part, as a program that computes would: an untouched buffer stays in the reader's cache
 * and flatters single-copy transports. Roots rotate.
 * A wrong result ends the run with status 1. The operation "memcpy" is the machine's limit: every
 * rank copies its own input at once, timed in the same way.
 */
#include "timing.h"

enum { REWRITE_FROM = 16 << 10, GUARD = 16 };
enum op { ALLREDUCE, INPLACE, REDUCE, BCAST, ALLGATHER, REDUCE_SCATTER, ALLTOALL, SENDRECV, BARRIER, MEMCPY, OPS };
static const char *const op_names[OPS] = {"allreduce",      "inplace",  "reduce",   "bcast",   "allgather",
                                          "reduce_scatter", "alltoall", "sendrecv", "barrier", "memcpy"};
static const float poison = -1;
static volatile float sink;

struct job {
    enum op op;
    float *in, *out; /* one buffer for INPLACE, an allreduce whose result is then read */
    int n, part, round, root;
};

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

/* Returns the seconds a call took, the same on every rank. */
static double batch(void *job, int calls)
{
    struct job *j = job;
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

static void measure(enum op op, long bytes)
{
    struct job j = {.op = op, .part = (int)((bytes / (long)sizeof(float) + ranks - 1) / ranks)};
    j.n = j.part * ranks;
    size_t room = ((size_t)j.n + GUARD) * sizeof(float);
    j.out = malloc(room);
    j.in = op == INPLACE ? j.out : malloc(room);
    if (!j.in || !j.out)
        fail(&j, "too large", 0);
    verify(&j, 0);
    time_cell(op_names[op], bytes, batch, &j);
    verify(&j, ranks - 1);
    if (op != INPLACE)
        free(j.in);
    free(j.out);
}

int main(int argc, char **argv)
{
    begin(argc, argv);
    for (char *name = strtok(argv[1], ","); name; name = strtok(NULL, ",")) {
        int op = find_name(name, op_names, OPS);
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
