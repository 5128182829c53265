/* One rank's part in one collective: its arguments, and what its buffers must hold afterwards. */
#include "properties.h"

/* How a buffer is laid out, and who has one. */
enum { ONE = 1, BLOCKS = 2, ROOT_ONLY = 4 };

/* Enumerator, send, recv, whether it reduces, whether it has a count for each peer. MESSAGES is an all-to-all made of
 * sends and receives in a group. */
#define KINDS(X)                                      \
    X(BARRIER, 0, 0, false, false)                    \
    X(BROADCAST, ONE | ROOT_ONLY, ONE, false, false)  \
    X(ALLREDUCE, ONE, ONE, true, false)               \
    X(REDUCE, ONE, ONE | ROOT_ONLY, true, false)      \
    X(SCAN, ONE, ONE, true, false)                    \
    X(EXSCAN, ONE, ONE, true, false)                  \
    X(REDUCE_SCATTER, BLOCKS, ONE, true, false)       \
    X(REDUCE_SCATTERV, BLOCKS, ONE, true, true)       \
    X(ALLGATHER, ONE, BLOCKS, false, false)           \
    X(ALLGATHERV, ONE, BLOCKS, false, true)           \
    X(GATHER, ONE, BLOCKS | ROOT_ONLY, false, false)  \
    X(GATHERV, ONE, BLOCKS | ROOT_ONLY, false, true)  \
    X(SCATTER, BLOCKS | ROOT_ONLY, ONE, false, false) \
    X(SCATTERV, BLOCKS | ROOT_ONLY, ONE, false, true) \
    X(ALLTOALL, BLOCKS, BLOCKS, false, false)         \
    X(ALLTOALLV, BLOCKS, BLOCKS, false, true)         \
    X(MESSAGES, BLOCKS, BLOCKS, false, true)

enum kind { KINDS(TUTTI_ENUMERATOR) };

#define KIND_ROW(name, ...) {#name, __VA_ARGS__},
static const struct traits {
    const char *name;
    int send, recv;
    bool reduces, varies;
} kinds[] = {KINDS(KIND_ROW)};

struct side {
    struct buffer buffer;
    int blocks; /* 0 where the argument is ignored */
    size_t *counts, *offsets;
    bool packed;
    unsigned char *argument;
    ptrdiff_t shift; /* from the buffer to the copy that the call is given */
};

struct call {
    struct team team;
    int round;
    size_t number;
    enum kind kind;
    struct reduction reduction; /* its seed and type serve the other kinds too */
    tutti_op op;
    size_t unit;   /* the fewest elements that make whole operands */
    size_t period; /* in units */
    size_t count;
    int root;
    bool in_place, symmetric, order_shows;
    struct side send, recv;
};

static size_t bytes_of(const struct call *call, size_t count)
{
    return count * tutti_type_size(call->reduction.type);
}

/* The elements that go from one rank to another. */
static size_t pair_count(const struct call *call, int from, int to)
{
    const struct traits *traits = &kinds[call->kind];
    if (!traits->varies)
        return call->count;
    from = traits->recv & BLOCKS ? from : 0;
    to = traits->send & BLOCKS ? to : 0;
    bool swap = call->symmetric && from > to;
    uint64_t random = hash(hash(call->reduction.seed, swap ? to : from), swap ? from : to);
    size_t most = call->count / call->unit;
    const size_t choices[] = {0, most, draw(&random, most + 1), most >> draw(&random, 12)};
    return choices[draw(&random, LENGTH(choices))] * call->unit;
}

static size_t pattern_length(const struct call *call)
{
    return bytes_of(call, call->period * call->unit);
}

/* Where in its sender's pattern a rank's data starts. */
static size_t phase(const struct call *call, int to)
{
    return kinds[call->kind].send & BLOCKS ? bytes_of(call, to % call->period * call->unit) : 0;
}

static struct pattern input_of(const struct call *call, int rank)
{
    if (kinds[call->kind].reduces)
        return reduction_input(&call->reduction, rank, pattern_length(call));
    return pattern_random(hash(call->reduction.seed, rank), pattern_length(call));
}

static struct pattern output_of(const struct call *call, int block)
{
    const struct traits *traits = &kinds[call->kind];
    if (!traits->reduces)
        return input_of(call, traits->recv & BLOCKS ? block : call->root);
    int ranks = call->kind == SCAN ? call->team.rank + 1 : call->kind == EXSCAN ? call->team.rank : call->team.size;
    return reduction_result(&call->reduction, ranks, pattern_length(call));
}

/* What all ranks agree on. Consecutive numbers go through every kind, type and operator before any comes again. */
static void plan(struct call *call, uint64_t random, size_t max_bytes)
{
    _Static_assert(LENGTH(kinds) == 17 && TUTTI_TYPE_COUNT == 14 && OP_KINDS == 14, "see the remainders below");
    struct reduction *reduction = &call->reduction;
    size_t walk = call->number + options.seed % 1000000;
    call->kind = walk % LENGTH(kinds);
    reduction->type = walk % TUTTI_TYPE_COUNT;
    reduction->op = (int)((walk + walk / TUTTI_TYPE_COUNT) % OP_KINDS);
    bool is_float = type_is_float(reduction->type);
    if (!kinds[call->kind].reduces || (is_float && reduction->op > TUTTI_AVG && reduction->op < OP_PREMUL))
        reduction->op = TUTTI_SUM;
    if (options.builtin_only && reduction->op >= OP_USER)
        reduction->op = reduction->op == OP_USER ? OP_PREMUL : TUTTI_AVG;
    reduction->seed = random;
    reduction->ranks = call->team.size;

    const size_t element = bytes_of(call, 1),
                 operands[] = {1, 2, 3, 8, 12, 16, 24, 100, TUTTI_MAX_OPERAND, TUTTI_MAX_OPERAND + 1, 20000};
    reduction->operand_bytes = reduction->op >= OP_USER ? operands[draw(&random, LENGTH(operands))] : element;
    for (call->unit = 1; bytes_of(call, call->unit) % reduction->operand_bytes;)
        call->unit++;
    if ((kinds[call->kind].send | kinds[call->kind].recv) & BLOCKS)
        max_bytes /= (call->team.size + 3) / 4;
    call->count = call->unit * draw_count(&random, bytes_of(call, call->unit), call->team.size, max_bytes | 1);
    call->period = draw_period(&random);
    call->root = (int)draw(&random, call->team.size);

    if (options.any_order && is_float && reduction->op < OP_USER && reduction->op != TUTTI_MIN &&
        reduction->op != TUTTI_MAX) {
        call->order_shows = call->kind == ALLREDUCE && draw(&random, 2);
        reduction->exact = !call->order_shows;
    }

    size_t who = call->kind == MESSAGES ? 0 : draw(&random, 4); /* none, none, all or some */
    call->symmetric = who > 1;
    call->in_place = who == 2 || (who == 3 && hash(random, call->team.rank) % 2);
}

/* Lays out the blocks, in the v forms often shuffled and with gaps. Returns the elements that they span. */
static size_t lay_out(const struct call *call, struct side *side, uint64_t random)
{
    bool sending = side == &call->send;
    int shape = sending ? kinds[call->kind].send : kinds[call->kind].recv, rank = call->team.rank;
    if (!shape || (shape & ROOT_ONLY && rank != call->root) || (!sending && call->kind == EXSCAN && rank == 0))
        return 0;
    side->blocks = shape & BLOCKS ? call->team.size : 1;
    side->counts = allocate(side->blocks, sizeof(size_t));
    side->offsets = allocate(side->blocks, sizeof(size_t));
    side->packed = !kinds[call->kind].varies || side->blocks == 1 || draw(&random, 3) == 0;
    int order[side->blocks];
    shuffle(&random, order, side->blocks);
    size_t span = 0;
    for (int i = 0; i < side->blocks; i++) {
        int block = side->packed ? i : order[i];
        side->counts[block] = sending ? pair_count(call, rank, block) : pair_count(call, block, rank);
        side->offsets[block] = span + (side->packed ? 0 : draw(&random, 4));
        span = side->offsets[block] + side->counts[block];
    }
    return span;
}

static void give_buffer(const struct call *call, struct side *side, size_t span, uint64_t *random)
{
    /* An ignored argument points to nothing, or to what must stay as it is. */
    side->buffer = buffer_create(random, bytes_of(call, span));
    side->argument = span || draw(random, 2) ? side->buffer.data : NULL;
}

/* Gives both sides memory, and fills in the input and the expected output. */
static void fill(struct call *call, uint64_t random)
{
    struct side *send = &call->send, *recv = &call->recv, *send_owner = send, *recv_owner = recv;
    size_t send_span = lay_out(call, send, random), recv_span = lay_out(call, recv, random + !call->in_place);
    size_t send_start = 0, recv_start = 0;
    int rank = call->team.rank;
    if (call->in_place && send->blocks >= recv->blocks && send->blocks) {
        recv_owner = send;
        recv_start = recv->blocks == 1 && send->blocks > 1 ? bytes_of(call, send->offsets[rank]) : 0;
        give_buffer(call, send, send_span, &random);
        recv->argument = send->argument ? send->argument + recv_start : NULL;
    } else if (call->in_place && recv->blocks) {
        send_owner = recv;
        send_start = send->blocks ? bytes_of(call, recv->offsets[rank]) : 0;
        give_buffer(call, recv, recv_span, &random);
        send->argument = recv->argument ? recv->argument + send_start : NULL;
    } else {
        give_buffer(call, send, send_span, &random);
        give_buffer(call, recv, recv_span, &random);
    }

    struct pattern input = input_of(call, rank);
    for (int block = 0; block < send->blocks; block++)
        buffer_fill(&send_owner->buffer, send_start + bytes_of(call, send->offsets[block]),
                    bytes_of(call, send->counts[block]), input, phase(call, block));
    free(input.bytes);
    for (int block = 0; block < recv->blocks; block++) {
        struct pattern output = output_of(call, block);
        unsigned char *to = recv_owner->buffer.expected + recv_start + bytes_of(call, recv->offsets[block]);
        pattern_tile(output, phase(call, rank), to, bytes_of(call, recv->counts[block]));
        free(output.bytes);
    }
}

void call_describe(const struct call *call)
{
    set_context("--seed=%llu round %d call %zu, rank %d of %d: %s of %s%zu %s, %s (operand %zu), root %d%s",
                (unsigned long long)options.seed, call->round, call->number, call->team.rank, call->team.size,
                kinds[call->kind].name, kinds[call->kind].varies ? "up to " : "", call->count,
                tutti_type_name(call->reduction.type), reduction_name(&call->reduction), call->reduction.operand_bytes,
                call->root, call->in_place ? ", in place" : "");
}

struct call *call_prepare(const struct team *team, int round, size_t number, size_t max_bytes)
{
    struct call *call = allocate(1, sizeof *call);
    *call = (struct call){.team = *team, .round = round, .number = number};
    uint64_t random = hash(team->id, number);
    plan(call, random, max_bytes);
    call_describe(call);
    fill(call, hash(~random, team->rank));
    call->op = reduction_make_op(&call->reduction, team->rank);
    return call;
}

struct buffer *call_relocate(struct call *call, int which, void *to)
{
    struct side *side = which ? &call->recv : &call->send, *other = which ? &call->send : &call->recv;
    if (side->buffer.data)
        side->shift = (ptrdiff_t)((uintptr_t)to + side->buffer.before - (uintptr_t)side->buffer.data);
    if (side->buffer.data && !other->buffer.data)
        other->shift = side->shift;
    return &side->buffer;
}

static void *relocated(const struct side *side, const unsigned char *address)
{
    return address ? (void *)((uintptr_t)address + (uintptr_t)side->shift) : NULL;
}

static tutti_status start_messages(const struct call *call, tutti_request **request)
{
    const struct side *send = &call->send, *recv = &call->recv;
    OK(tutti_group_start());
    for (int peer = 0; peer < call->team.size; peer++) {
        OK(tutti_send(call->team.comm, relocated(send, send->buffer.data + bytes_of(call, send->offsets[peer])),
                      send->counts[peer], call->reduction.type, peer, 0, NULL));
        OK(tutti_recv(call->team.comm, relocated(recv, recv->buffer.data + bytes_of(call, recv->offsets[peer])),
                      recv->counts[peer], call->reduction.type, peer, 0, NULL, NULL));
    }
    return tutti_group_end(request);
}

static tutti_status start(const struct call *call, tutti_request **request)
{
    tutti_comm *comm = call->team.comm;
    void *send = relocated(&call->send, call->send.argument), *recv = relocated(&call->recv, call->recv.argument);
    const size_t *send_counts = call->send.counts, *send_offsets = call->send.packed ? NULL : call->send.offsets;
    const size_t *recv_counts = call->recv.counts, *recv_offsets = call->recv.packed ? NULL : call->recv.offsets;
    size_t count = call->count, own_count = pair_count(call, call->team.rank, call->team.rank);
    tutti_type type = call->reduction.type;
    tutti_op op = call->op;
    int root = call->root;
    switch (call->kind) {
    case BARRIER: return tutti_barrier(comm, request);
    case BROADCAST: return tutti_broadcast(comm, send, recv, count, type, root, request);
    case ALLREDUCE: return tutti_allreduce(comm, send, recv, count, type, op, request);
    case REDUCE: return tutti_reduce(comm, send, recv, count, type, op, root, request);
    case SCAN: return tutti_scan(comm, send, recv, count, type, op, request);
    case EXSCAN: return tutti_exscan(comm, send, recv, count, type, op, request);
    case REDUCE_SCATTER: return tutti_reduce_scatter(comm, send, recv, count, type, op, request);
    case REDUCE_SCATTERV: return tutti_reduce_scatterv(comm, send, send_counts, send_offsets, recv, type, op, request);
    case ALLGATHER: return tutti_allgather(comm, send, recv, count, type, request);
    case ALLGATHERV: return tutti_allgatherv(comm, send, recv, recv_counts, recv_offsets, type, request);
    case GATHER: return tutti_gather(comm, send, recv, count, type, root, request);
    case GATHERV: return tutti_gatherv(comm, send, own_count, recv, recv_counts, recv_offsets, type, root, request);
    case SCATTER: return tutti_scatter(comm, send, recv, count, type, root, request);
    case SCATTERV: return tutti_scatterv(comm, send, send_counts, send_offsets, recv, own_count, type, root, request);
    case ALLTOALL: return tutti_alltoall(comm, send, recv, count, type, request);
    case ALLTOALLV:
        return tutti_alltoallv(comm, send, send_counts, send_offsets, recv, recv_counts, recv_offsets, type, request);
    default: return start_messages(call, request);
    }
}

void call_start(struct call *call, tutti_request **request)
{
    call_describe(call);
    OK(start(call, request));
}

void call_release_op(struct call *call)
{
    if (call->op >= TUTTI_OP_COUNT || call->op < 0)
        OK(tutti_op_destroy(call->op));
    call->op = TUTTI_SUM;
}

uint64_t call_check_and_free(struct call *call)
{
    call_describe(call);
    call_release_op(call);
    uint64_t digest = 0;
    if (call->order_shows) {
        struct buffer *result = call->in_place ? &call->send.buffer : &call->recv.buffer;
        memcpy(result->expected, result->data, result->bytes);
        for (size_t i = 0; i < result->bytes; i++)
            digest = digest * 31 + result->data[i];
    }
    for (struct side *side = &call->send; side; side = side == &call->send ? &call->recv : NULL) {
        buffer_check_and_free(&side->buffer, call->in_place ? "the buffer" : side == &call->send ? "send" : "recv");
        free(side->counts);
        free(side->offsets);
    }
    free(call);
    return digest;
}
