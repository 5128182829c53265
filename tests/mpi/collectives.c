/* A random collective, in a random form, on a random communicator. Each rank lays out its buffers in its own way. */
#include "checks.h"

enum { MAX_RANKS = 16, WIDE = 100, GAP = -1 };
enum kind { BCAST, GATHER, SCATTER, ALLGATHER, ALLTOALL, REDUCE, ALLREDUCE, SCAN, EXSCAN, REDUCE_SCATTER, KINDS };
enum shape { EVEN, VARIED, TYPED };

static struct {
    MPI_Comm comm;
    int rank, size, peers[MAX_RANKS], peer_count;      /* the peers' ranks in the world */
    bool is_inter, in_place, is_root, has_root_across; /* the root is one of the peers */
    int kind, shape, form, root, length, width;
    uint32_t salt;
    MPI_Op op;
} call;

/* Ints, with `stride` - 1 gaps after each. Counts and displacements are in elements of call.width ints. */
struct buffer {
    int *ints, total, stride;
    MPI_Datatype type, types[MAX_RANKS];
    int counts[MAX_RANKS], places[MAX_RANKS], byte_places[MAX_RANKS];
};

/* ---- The model ---- */

/* Both are ranks of the world. A block that goes to everybody is the same for all. */
static int block_length(int from, int to)
{
    to = call.kind == ALLGATHER ? 0 : to;
    uint32_t pair = call.in_place && call.kind == ALLTOALL ? (uint32_t)(from + to) : mix((uint32_t)from, (uint32_t)to);
    return call.shape == EVEN ? call.length : (int)(mix(pair, call.salt) % (unsigned)(call.length + 1));
}

static int value(int from, int to, int index)
{
    to = call.kind == SCATTER || call.kind == ALLTOALL ? to : 0;
    return (int)(mix(call.salt + (uint32_t)(from * MAX_RANKS + to), (uint32_t)index) >> 8);
}

/* The user's operator: one map x -> ax + b of bytes after another, which does not commute. */
static int combine(int left, int right)
{
    if (call.op == MPI_SUM)
        return left + right;
    int a = right >> 8 & 255;
    return (a * (left >> 8 & 255) & 255) << 8 | ((a * (left & 255) + (right & 255)) & 255);
}

static void combine_all(void *in, void *inout, int *count, MPI_Datatype *type)
{
    MPI_Aint lb, extent;
    MPI_Type_get_extent(*type, &lb, &extent);
    for (int i = 0, stride = (int)(extent / sizeof(int)) / call.width; i < *count * call.width; i++)
        ((int *)inout)[i * stride] = combine(((int *)in)[i * stride], ((int *)inout)[i * stride]);
}

/* ---- Buffers ---- */

/* Blocks of different lengths lie in reverse order, with room between them. */
static void lay_out(struct buffer *buffer, int blocks, int stride)
{
    int end = 0;
    bool scatters = call.shape != EVEN && call.kind < REDUCE;
    buffer->stride = stride;
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, stride * (MPI_Aint)sizeof(int), &spaced);
    MPI_Type_contiguous(call.width, spaced, &buffer->type);
    MPI_Type_commit(&buffer->type);
    MPI_Type_free(&spaced);
    for (int i = 0; i < blocks; i++) {
        int block = scatters ? blocks - 1 - i : i;
        buffer->places[block] = end;
        buffer->byte_places[block] = end * stride * (int)sizeof(int);
        buffer->types[block] = buffer->type;
        end += buffer->counts[block] + scatters;
    }
    buffer->total = end * call.width * stride;
    buffer->ints = allocate((size_t)buffer->total, sizeof(int));
    memset(buffer->ints, GAP, (size_t)buffer->total * sizeof(int));
}

static int *at(const struct buffer *buffer, int block, int index)
{
    return &buffer->ints[(buffer->places[block] * call.width + index) * buffer->stride];
}

static void buffer_free(struct buffer *buffer)
{
    MPI_Type_free(&buffer->type);
    free(buffer->ints);
}

/* Checks one int, and turns it into a gap. */
static void expect(int *place, int wanted)
{
    if (*place != wanted)
        fail("kind %d, shape %d, form %d, length %d: %d is not %d", call.kind, call.shape, call.form, call.length,
             *place, wanted);
    *place = GAP;
}

static void expect_only_gaps(const struct buffer *buffer)
{
    for (int i = 0; i < buffer->total; i++)
        expect(&buffer->ints[i], GAP);
}

/* ---- Calls ---- */

static void complete(MPI_Request *request)
{
    if (call.form == 2)
        MPI_Start(request);
    for (int is_done = false; !is_done && draw_own(8);)
        MPI_Test(request, &is_done, MPI_STATUS_IGNORE);
    MPI_Wait(request, MPI_STATUS_IGNORE);
    if (call.form == 2)
        MPI_Request_free(request);
}

#define RUN(Name, name, ...)                                                    \
    do {                                                                        \
        MPI_Request request = MPI_REQUEST_NULL;                                 \
        if (call.form == 0)                                                     \
            MPI_##Name(__VA_ARGS__, call.comm);                                 \
        else if (call.form == 1)                                                \
            MPI_I##name(__VA_ARGS__, call.comm, &request);                      \
        else                                                                    \
            MPI_##Name##_init(__VA_ARGS__, call.comm, MPI_INFO_NULL, &request); \
        complete(&request);                                                     \
    } while (0)

static void call_to_move(const struct buffer *send, const struct buffer *recv, bool in_place)
{
#define ONE(side) side##buf, (side)->counts[0], (side)->type
#define MANY(side) side##buf, (side)->counts, (side)->places, (side)->type
#define EACH(side) side##buf, (side)->counts, (side)->byte_places, (side)->types
    void *sendbuf = in_place && call.kind != SCATTER ? MPI_IN_PLACE : send->ints;
    void *recvbuf = in_place && call.kind == SCATTER ? MPI_IN_PLACE : recv->ints;
    const struct buffer *only = call.is_root ? send : recv;
    if (call.kind == BCAST)
        RUN(Bcast, bcast, only->ints, call.length, only->type, call.root);
    else if (call.kind == GATHER && call.shape == EVEN)
        RUN(Gather, gather, ONE(send), ONE(recv), call.root);
    else if (call.kind == GATHER)
        RUN(Gatherv, gatherv, ONE(send), MANY(recv), call.root);
    else if (call.kind == SCATTER && call.shape == EVEN)
        RUN(Scatter, scatter, ONE(send), ONE(recv), call.root);
    else if (call.kind == SCATTER)
        RUN(Scatterv, scatterv, MANY(send), ONE(recv), call.root);
    else if (call.kind == ALLGATHER && call.shape == EVEN)
        RUN(Allgather, allgather, ONE(send), ONE(recv));
    else if (call.kind == ALLGATHER)
        RUN(Allgatherv, allgatherv, ONE(send), MANY(recv));
    else if (call.shape == EVEN)
        RUN(Alltoall, alltoall, ONE(send), ONE(recv));
    else if (call.shape == VARIED)
        RUN(Alltoallv, alltoallv, MANY(send), MANY(recv));
    else
        RUN(Alltoallw, alltoallw, EACH(send), EACH(recv));
}

/* The ranks of the world that this one sends a block to, or gets one from. */
static int partners(bool sends, const int **ranks)
{
    bool roots_half = sends == (call.kind != GATHER), is_rooted = call.kind <= SCATTER;
    *ranks = call.peers;
    if (is_rooted && !roots_half) {
        *ranks += call.has_root_across ? call.root : 0;
        return call.has_root_across && !(call.kind == BCAST && call.is_root);
    }
    return is_rooted && !call.is_root                                ? 0
           : sends && (call.kind == BCAST || call.kind == ALLGATHER) ? 1
                                                                     : call.peer_count;
}

static void check_move(void)
{
    const int *targets, *sources;
    int target_count = partners(true, &targets), source_count = partners(false, &sources);
    bool in_place = call.in_place && call.kind != BCAST && (call.is_root || call.kind > SCATTER);
    struct buffer send = {0}, recv = {0};
    for (int i = 0; i < target_count; i++)
        send.counts[i] = block_length(rank, targets[i]);
    for (int i = 0; i < source_count; i++)
        recv.counts[i] = block_length(sources[i], rank);
    lay_out(&send, target_count, 1 + draw_own(2));
    lay_out(&recv, source_count, 1 + draw_own(2));
    for (int i = 0; i < target_count; i++) {
        for (int j = 0; j < send.counts[i]; j++) {
            bool is_in_recv = in_place && call.kind != SCATTER;
            *(is_in_recv ? at(&recv, call.kind == ALLTOALL ? i : call.rank, j) : at(&send, i, j)) =
                value(rank, targets[i], j);
        }
    }
    call_to_move(&send, &recv, in_place);
    for (int i = 0; i < source_count && !(in_place && call.kind == SCATTER); i++)
        for (int j = 0; j < recv.counts[i]; j++)
            expect(at(&recv, i, j), value(sources[i], rank, j));
    expect_only_gaps(&recv);
    buffer_free(&send);
    buffer_free(&recv);
}

static void call_to_reduce(const void *sendbuf, void *recvbuf, const int *counts, MPI_Datatype type)
{
    if (call.kind == REDUCE)
        RUN(Reduce, reduce, sendbuf, recvbuf, counts[0], type, call.op, call.root);
    else if (call.kind == ALLREDUCE)
        RUN(Allreduce, allreduce, sendbuf, recvbuf, counts[0], type, call.op);
    else if (call.kind == SCAN)
        RUN(Scan, scan, sendbuf, recvbuf, counts[0], type, call.op);
    else if (call.kind == EXSCAN)
        RUN(Exscan, exscan, sendbuf, recvbuf, counts[0], type, call.op);
    else if (call.shape == EVEN)
        RUN(Reduce_scatter_block, reduce_scatter_block, sendbuf, recvbuf, counts[0], type, call.op);
    else
        RUN(Reduce_scatter, reduce_scatter, sendbuf, recvbuf, counts, type, call.op);
}

static void check_reduction(void)
{
    bool scatters = call.kind == REDUCE_SCATTER, in_place = call.in_place && (call.kind != REDUCE || call.is_root);
    int blocks = scatters ? call.size : 1, own = scatters ? call.rank : 0, stride = 1 + draw_common(2);
    call.op = MPI_SUM;
    if (draw_common(2))
        MPI_Op_create(combine_all, false, &call.op);
    call.width = draw_common(4) ? 1 : WIDE;
    call.length = (call.length + call.width - 1) / call.width;
    struct buffer send = {0}, recv = {0};
    for (int i = 0; i < blocks; i++) /* two groups' inputs must be of one length */
        send.counts[i] = !scatters ? call.length : call.is_inter ? call.length * call.peer_count : block_length(i, 0);
    recv.counts[0] = send.counts[own];
    lay_out(&send, blocks, stride);
    lay_out(&recv, 1, stride);
    for (int i = 0; i < send.total / stride; i++)
        *at(&send, 0, i) = value(rank, 0, i);

    struct buffer *result = in_place ? &send : &recv;
    bool is_plain = stride == 1 && call.width == 1;
    call_to_reduce(in_place ? MPI_IN_PLACE : send.ints, result->ints, send.counts, is_plain ? MPI_INT : send.type);
    int inputs = call.kind == SCAN ? call.rank + 1 : call.kind == EXSCAN ? call.rank : call.peer_count;
    for (int i = 0; i < recv.counts[0] * call.width && inputs && (call.kind != REDUCE || call.is_root); i++) {
        int index = send.places[own] * call.width + i, wanted = value(call.peers[0], 0, index);
        for (int peer = 1; peer < inputs; peer++)
            wanted = combine(wanted, value(call.peers[peer], 0, index));
        expect(at(result, 0, i), wanted);
    }
    expect_only_gaps(&recv);
    buffer_free(&send);
    buffer_free(&recv);
    if (call.op != MPI_SUM)
        MPI_Op_free(&call.op);
}

/* The world, one half of it in reverse, or the two halves facing each other. Returns this rank's half. */
static int draw_comm(void)
{
    int way = size > 1 ? draw_common(3) : 0, cut = way ? 1 + draw_common(size - 1) : size, half = rank >= cut;
    MPI_Comm_split(WORLD, half, way ? -rank : rank, &call.comm);
    if ((call.is_inter = way == 2)) {
        MPI_Comm local = call.comm;
        MPI_Intercomm_create(local, 0, WORLD, half ? cut - 1 : size - 1, 5, &call.comm);
        MPI_Comm_free(&local);
    }
    MPI_Comm_rank(call.comm, &call.rank);
    MPI_Comm_size(call.comm, &call.size);
    bool are_upper = half != call.is_inter;
    call.peer_count = are_upper ? size - cut : cut;
    for (int i = 0; i < call.peer_count; i++)
        call.peers[i] = !way ? i : (are_upper ? size : cut) - 1 - i;
    return half;
}

void check_collectives(void)
{
    CHECK(size <= MAX_RANKS);
    int half = draw_comm(), roots_half = draw_common(2), root = draw_common(MAX_RANKS);
    call.has_root_across = !call.is_inter || half != roots_half;
    call.root = root % (call.has_root_across ? call.peer_count : call.size);
    call.is_root = (!call.is_inter || half == roots_half) && call.root == call.rank;
    if (!call.has_root_across)
        call.root = call.is_root ? MPI_ROOT : MPI_PROC_NULL;
    for (int i = 0; i < 4; i++) {
        do
            call.kind = draw_common(KINDS);
        while (call.is_inter && (call.kind == SCAN || call.kind == EXSCAN));
        call.shape = call.kind == BCAST ? EVEN : draw_common(3);
        call.form = draw_common(3);
        call.in_place = draw_common(3) == 0 && !call.is_inter;
        call.length = draw_common(1 << draw_common(18));
        call.salt = (uint32_t)draw_common(1 << 30);
        call.width = 1;
        (call.kind < REDUCE ? check_move : check_reduction)();
    }
    MPI_Comm_free(&call.comm);
}
