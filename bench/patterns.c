/* Times and checks what applications do between their collectives, through the MPI interface. Ranks work in pairs.
 *
 *   patterns NAME[,NAME...] COUNT[,COUNT...]      prints "NAME COUNT MICROSECONDS" a line
 *
 * The time is for COUNT messages in flight, COUNT blocks of a datatype, or COUNT calls in a row:
 *
 *   stream       MPI_Isend of one double each, into MPI_Irecv in the same order; MPI_Waitall, and an empty reply
 *   anysource    the same, from MPI_ANY_SOURCE
 *   reversed     the same, with the receives posted last to first
 *   waitany      the same as stream, with a loop of MPI_Waitany
 *   persistent   the same as stream, with MPI_Startall
 *   iprobe       MPI_Iprobe that finds nothing
 *   column       MPI_Sendrecv of a vector of single doubles
 *   indexed      the same, of three doubles at each of some irregular offsets
 *   newtype      the same as indexed, and the type is made and freed each time
 *   newcomm      a split, MPI_Iallreduce and MPI_Wait on it, and its release
 *   put          MPI_Put of one double, and a flush
 *   fetch_add    MPI_Fetch_and_op, and a flush
 *
 * A wrong result ends the run with status 1.
 */
#include "timing.h"

#include <stdbool.h>

#define WORLD MPI_COMM_WORLD

enum pattern {
    STREAM,
    ANYSOURCE,
    REVERSED,
    WAITANY,
    PERSISTENT,
    IPROBE,
    COLUMN,
    INDEXED,
    NEWTYPE,
    NEWCOMM,
    PUT,
    FETCH_ADD,
    PATTERNS
};
static const char *const names[PATTERNS] = {"stream", "anysource", "reversed", "waitany", "persistent", "iprobe",
                                            "column", "indexed",   "newtype",  "newcomm", "put",        "fetch_add"};
enum { ROW = 16, BLOCK = 3, UNUSED_TAG = 32000 }; /* the first two are in doubles */

struct job {
    enum pattern pattern;
    int count, partner;
    long round;
    double *sent, *received; /* a row for each of `count` */
    int *offsets;            /* of the datatype's blocks */
    MPI_Request *requests;
    MPI_Datatype type;
    MPI_Win window;
};

static void require(const struct job *j, bool holds)
{
    if (!holds) {
        fprintf(stderr, "%s of %d: rank %d: wrong result\n", names[j->pattern], j->count, rank);
        quit(1);
    }
}

static double value(const struct job *j, int of_rank, int i)
{
    return (double)((j->round * j->count + i) * MAX_RANKS + of_rank);
}

/* The even rank of a pair sends. */
static void start_messages(struct job *j)
{
    int source = j->pattern == ANYSOURCE ? MPI_ANY_SOURCE : j->partner;
    for (int i = 0; i < j->count; i++) {
        int tag = j->pattern == REVERSED ? j->count - 1 - i : i;
        j->sent[i] = value(j, rank, i);
        if (j->pattern != PERSISTENT && rank % 2)
            MPI_Irecv(&j->received[tag], 1, MPI_DOUBLE, source, tag, WORLD, &j->requests[i]);
        else if (j->pattern != PERSISTENT)
            MPI_Isend(&j->sent[i], 1, MPI_DOUBLE, j->partner, i, WORLD, &j->requests[i]);
    }
    if (j->pattern == PERSISTENT)
        MPI_Startall(j->count, j->requests);
}

static void pass_messages(struct job *j)
{
    start_messages(j);
    if (j->pattern == WAITANY)
        for (int i = 0, index; i < j->count; i++)
            MPI_Waitany(j->count, j->requests, &index, MPI_STATUS_IGNORE);
    else
        MPI_Waitall(j->count, j->requests, MPI_STATUSES_IGNORE);
    if (rank % 2 == 0) {
        MPI_Recv(NULL, 0, MPI_BYTE, j->partner, 0, WORLD, MPI_STATUS_IGNORE);
        return;
    }
    for (int i = 0; i < j->count; i++)
        require(j, j->received[i] == value(j, j->partner, i));
    MPI_Send(NULL, 0, MPI_BYTE, j->partner, 0, WORLD);
}

static void probe_in_vain(const struct job *j)
{
    for (int i = 0, is_found; i < j->count; i++) {
        MPI_Iprobe(MPI_ANY_SOURCE, UNUSED_TAG, WORLD, &is_found, MPI_STATUS_IGNORE);
        require(j, !is_found);
    }
}

static void make_type(struct job *j)
{
    if (j->pattern == COLUMN)
        MPI_Type_vector(j->count, 1, ROW, MPI_DOUBLE, &j->type);
    else
        MPI_Type_create_indexed_block(j->count, BLOCK, j->offsets, MPI_DOUBLE, &j->type);
    MPI_Type_commit(&j->type);
}

static void exchange_halos(struct job *j)
{
    if (j->pattern == NEWTYPE)
        make_type(j);
    for (int i = 0; i < j->count; i++)
        j->sent[j->offsets[i]] = value(j, rank, i);
    MPI_Sendrecv(j->sent, 1, j->type, j->partner, 0, j->received, 1, j->type, j->partner, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < j->count; i++)
        require(j, j->received[j->offsets[i]] == value(j, j->partner, i));
    if (j->pattern == NEWTYPE)
        MPI_Type_free(&j->type);
}

static void reduce_in_new_pair(struct job *j)
{
    MPI_Comm pair;
    MPI_Comm_split(WORLD, rank / 2, 0, &pair);
    for (int i = 0; i < j->count; i++) {
        *j->sent = value(j, rank, i);
        MPI_Iallreduce(j->sent, j->received, 1, MPI_DOUBLE, MPI_SUM, pair, j->requests);
        MPI_Wait(j->requests, MPI_STATUS_IGNORE);
        require(j, *j->received == value(j, rank, i) + value(j, j->partner, i));
    }
    MPI_Comm_free(&pair);
}

static void put_each(struct job *j)
{
    for (int i = 0; i < j->count; i++) {
        j->sent[i] = value(j, rank, i);
        MPI_Put(&j->sent[i], 1, MPI_DOUBLE, j->partner, i, 1, MPI_DOUBLE, j->window);
        MPI_Win_flush(j->partner, j->window);
    }
    int sample = (int)(j->round % j->count);
    MPI_Get(j->received, 1, MPI_DOUBLE, j->partner, sample, 1, MPI_DOUBLE, j->window);
    MPI_Win_flush(j->partner, j->window);
    require(j, *j->received == j->sent[sample]);
}

static void count_remotely(const struct job *j)
{
    const long step = 1;
    for (long expected = j->round * j->count, end = expected + j->count, old; expected < end; expected++) {
        MPI_Fetch_and_op(&step, &old, MPI_LONG, j->partner, 0, MPI_SUM, j->window);
        MPI_Win_flush(j->partner, j->window);
        require(j, old == expected);
    }
}

static double batch(void *job, int calls)
{
    struct job *j = job;
    MPI_Barrier(WORLD);
    double start = now();
    for (int call = 0; call < calls; call++, j->round++) {
        switch (j->pattern) {
        case IPROBE: probe_in_vain(j); break;
        case COLUMN:
        case INDEXED:
        case NEWTYPE: exchange_halos(j); break;
        case NEWCOMM: reduce_in_new_pair(j); break;
        case PUT: put_each(j); break;
        case FETCH_ADD: count_remotely(j); break;
        default: pass_messages(j);
        }
    }
    return span(start, now()) / calls;
}

static void set_up(struct job *j)
{
    for (int i = 1; i < j->count; i++) /* gaps of 0 to 12 doubles */
        j->offsets[i] =
            j->offsets[i - 1] + (j->pattern == COLUMN ? ROW : BLOCK + (int)((long)i * i % 101 % (ROW - BLOCK)));
    if (j->pattern == COLUMN || j->pattern == INDEXED)
        make_type(j);
    for (int i = 0; i < j->count && j->pattern == PERSISTENT; i++)
        if (rank % 2)
            MPI_Recv_init(&j->received[i], 1, MPI_DOUBLE, j->partner, i, WORLD, &j->requests[i]);
        else
            MPI_Send_init(&j->sent[i], 1, MPI_DOUBLE, j->partner, i, WORLD, &j->requests[i]);
    if (j->pattern >= PUT) {
        long *own;
        MPI_Win_allocate((MPI_Aint)sizeof(double) * j->count, sizeof(double), MPI_INFO_NULL, WORLD, &own, &j->window);
        MPI_Win_lock_all(0, j->window);
        *own = 0;
        MPI_Win_sync(j->window);
    }
}

static void tear_down(struct job *j)
{
    if (j->pattern == COLUMN || j->pattern == INDEXED)
        MPI_Type_free(&j->type);
    for (int i = 0; i < j->count && j->pattern == PERSISTENT; i++)
        MPI_Request_free(&j->requests[i]);
    if (j->pattern >= PUT) {
        MPI_Win_unlock_all(j->window);
        MPI_Win_free(&j->window);
    }
}

static void measure(enum pattern pattern, int count)
{
    struct job j = {pattern,
                    count,
                    rank ^ 1,
                    .sent = calloc((size_t)count, ROW * sizeof(double)),
                    .received = calloc((size_t)count, ROW * sizeof(double)),
                    .offsets = calloc((size_t)count, sizeof(int)),
                    .requests = calloc((size_t)count, sizeof(MPI_Request))};
    if (count < 1 || ranks % 2 || !j.sent || !j.received || !j.offsets || !j.requests) {
        fprintf(stderr, "the ranks must be even, and a count at least 1 and not too large\n");
        quit(2);
    }
    set_up(&j);
    time_cell(names[pattern], count, batch, &j);
    tear_down(&j);
    free(j.sent);
    free(j.received);
    free(j.offsets);
    free(j.requests);
}

int main(int argc, char **argv)
{
    begin(argc, argv);
    for (char *name = strtok(argv[1], ","); name; name = strtok(NULL, ",")) {
        int pattern = find_name(name, names, PATTERNS);
        for (char *next = argv[2]; *next; next += *next != '\0')
            measure((enum pattern)pattern, (int)strtol(next, &next, 10));
    }
    return MPI_Finalize();
}
