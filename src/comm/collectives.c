/* The collectives' entry points: each describes its two buffers, and one routine checks them and makes the call. */
#include "base/pool.h"
#include "comm/arguments.h"
#include "comm/create.h"
#include "comm/device/attached.h"

/* A buffer as the program gave it. */
struct side {
    enum { ONE_BLOCK, BLOCKS, VARIED } form;
    enum { ALL_RANKS, ROOT_ONLY, NOT_RANK_0, ACROSS_FROM_ROOT } used_by;
    const void *base;
    size_t count;
    const size_t *counts, *offsets; /* with ONE_BLOCK, this rank's entry of `counts` takes the place of `count` */
    const char *prefix;             /* of the count's and offsets' names in errors, or NULL */
    int boundary;                   /* on the send side of an INTER call */
};

enum { NO_OP = 0, NO_ROOT = 0, PACKED_FLAGS = TUTTI_PACKED_SEND | TUTTI_PACKED_RECV };

static tutti_status check_operands(const struct call *call, size_t count, const char *name)
{
    size_t operand = call->reducer.operand_bytes;
    if (count * type_sizes[call->type] % operand == 0)
        return TUTTI_OK;
    return bad_argument("%s has %zu elements of %s, which are not whole operands of %zu bytes", name, count,
                        tutti_type_name(call->type), operand);
}

static tutti_status check_varied(const struct call *call, struct side side, int ranks, const char *name,
                                 struct blocks *blocks)
{
    const char *prefix = side.prefix ? side.prefix : "";
    size_t unit = type_sizes[call->type], most = PTRDIFF_MAX / unit, total = 0;
    if (!side.counts)
        return bad_argument("%scounts is NULL", prefix);
    for (int rank = 0; rank < ranks; rank++) {
        size_t count = side.counts[rank];
        if (count > most - total)
            return bad_argument("%scounts[%d] is %zu, which makes a buffer larger than any can be", prefix, rank,
                                count);
        if (side.offsets && count && side.offsets[rank] > most - count)
            return bad_argument("%soffsets[%d] is %zu, which is past the end of any buffer", prefix, rank,
                                side.offsets[rank]);
        if (call->reducer.op == OP_USER && check_operands(call, count, "a block of counts") != TUTTI_OK)
            return TUTTI_ERR_ARGUMENT;
        total += count;
    }
    *blocks = (struct blocks){(char *)side.base, 0, side.counts, side.offsets, unit};
    return check_buffer(side.base, total * unit, name);
}

static ALWAYS_INLINE tutti_status check_side(const struct team *team, struct call *call, struct side side,
                                             const char *name, struct blocks *blocks)
{
    bool is_used = side.used_by == ROOT_ONLY          ? team->rank == call->root
                   : side.used_by == ACROSS_FROM_ROOT ? is_across_from_root(call, team->rank)
                                                      : side.used_by == ALL_RANKS || team->rank > 0;
    const char *prefix = side.prefix ? side.prefix : "";
    size_t unit = type_sizes[call->type], count = side.count, bytes;
    *blocks = (struct blocks){0};
    if (side.form == VARIED)
        return is_used ? check_varied(call, side, team->size, name, blocks) : TUTTI_OK;
    if (side.counts)
        count = side.counts[team->rank];
    if (check_count(count, side.form == BLOCKS ? unit * (size_t)team->size : unit, prefix, &bytes) ||
        (is_used && check_buffer(side.base, bytes, name)) ||
        (unlikely(call->reducer.op == OP_USER) && check_operands(call, count, "count")))
        return TUTTI_ERR_ARGUMENT;
    blocks->base = is_used ? (char *)side.base : NULL;
    blocks->bytes = count * unit;
    return TUTTI_OK;
}

/* Computes offsets for each side that has counts but no offsets. */
static bool fill_offsets(tutti_request *request, int ranks)
{
    struct blocks *sides[] = {&request->call.send, &request->call.recv};
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        if (!sides[i]->counts || sides[i]->offsets)
            continue;
        request->extra_bytes = COUNT_OF(sides) * (size_t)ranks * sizeof(size_t);
        if (!request->extra && !(request->extra = pool_alloc(request->extra_bytes)))
            return false;
        size_t *offsets = (size_t *)request->extra + i * (size_t)ranks, next = 0;
        for (int rank = 0; rank < ranks; next += sides[i]->counts[rank++])
            offsets[rank] = next;
        sides[i]->offsets = offsets;
    }
    return true;
}

static tutti_status enqueue(tutti_comm *comm, const struct call *call, tutti_caller caller, tutti_request **handle)
{
    tutti_request request;
    request.call = *call;
    request.extra = NULL;
    request.extra_bytes = 0;
    request.on_complete = NULL;
    request.work = NULL;
    if (call->varied && !fill_offsets(&request, comm->team.size))
        return refuse(fail(TUTTI_ERR_MEMORY, "no memory for %d offsets", comm->team.size));
    request_init(&request, REQUEST_COLLECTIVE, comm, caller);
    return operation_submit(&request, handle);
}

static ALWAYS_INLINE tutti_status check(tutti_comm *comm, struct call *call, struct side send, struct side recv,
                                        tutti_type type, tutti_op op)
{
    const struct team *team = &comm->team;
    if (unlikely((unsigned)call->root >= (unsigned)team->size))
        return bad_argument("root is %d, but the ranks are 0 to %d", call->root, team->size - 1);
    bool reduces = kind_is(call->kind, REDUCTIONS);
    if (!reduces)
        call->reducer = NO_REDUCER;
    if (check_flagged_type(type, PACKED_FLAGS) || (reduces && check_op(op, call->type, &call->reducer)))
        return TUTTI_ERR_ARGUMENT;
    if (reduces && unlikely((unsigned)op >= TUTTI_OP_COUNT)) {
        if (call->reducer.is_on_device && tutti_comm_device(comm).vendor == TUTTI_HOST)
            return bad_argument("op has its scalar on a device, but this rank is on the host");
        call->needs_plan |= call->reducer.operand_bytes > TUTTI_MAX_OPERAND;
    }
    if (kind_is(call->kind, INTER) && (call->boundary < 1 || call->boundary >= team->size))
        return bad_argument("boundary is %d, but each group must have one of the %d ranks", call->boundary, team->size);
    if (kind_is(call->kind, INTER) && (op == TUTTI_AVG || call->reducer.op == OP_PREMUL_SUM))
        return bad_argument("op is %s, which cannot be used between two groups", tutti_op_name(op));
    if (recv.form == VARIED) /* first, since the other side's count may come from the same array */
        return check_side(team, call, recv, "recv", &call->recv) ? TUTTI_ERR_ARGUMENT
                                                                 : check_side(team, call, send, "send", &call->send);
    return check_side(team, call, send, "send", &call->send) ? TUTTI_ERR_ARGUMENT
                                                             : check_side(team, call, recv, "recv", &call->recv);
}

/* One packer for both sides means "in place", so they get the same addresses. */
static __attribute__((cold)) void set_packers(struct call *call, tutti_type type)
{
    call->packers[0] = type & TUTTI_PACKED_SEND ? (const tutti_packer *)call->send.base : NULL;
    call->packers[1] = type & TUTTI_PACKED_RECV ? (const tutti_packer *)call->recv.base : NULL;
    if (call->packers[0])
        call->send.base = packed_start(0);
    if (call->packers[1])
        call->recv.base = packed_start(call->packers[1] != call->packers[0]);
}

/* A subset knows its ranks from the start, so a collective can be checked and queued while it is being created.
 * Not `cold`: GCC would then optimize the callers' whole fast paths for size. */
static __attribute__((noinline)) bool can_queue_early(tutti_comm *comm)
{
    engine_lock(comm->engine);
    bool can_queue = comm->is_open || (comm->creation && comm->creation->kind == CREATE_SUBSET);
    engine_unlock(comm->engine);
    return can_queue;
}

static ALWAYS_INLINE bool accepts_collective(tutti_comm *comm, tutti_request **handle)
{
    if (handle)
        *handle = NULL;
    return likely(comm && load_acquire(&comm->is_open)) || /* pairs with the end of its creation */
           (comm && handle && !comm->is_inherited && can_queue_early(comm));
}

static ALWAYS_INLINE tutti_status run_or_enqueue(tutti_comm *comm, const struct call *call, bool must_enqueue,
                                                 tutti_request **handle)
{
    tutti_status status;
    if (likely(!handle && !group_depth && !must_enqueue) &&
        likely((status = collective_run_directly(comm, call, entry_caller())) != TUTTI_PENDING))
        return status;
    return enqueue(comm, call, entry_caller(), handle);
}

static ALWAYS_INLINE tutti_status submit(tutti_comm *comm, enum call_kind kind, struct side send, struct side recv,
                                         tutti_type type, tutti_op op, int root, tutti_request **handle)
{
    if (!accepts_collective(comm, handle))
        return refuse(comm_explain(comm, "comm"));
    struct call call;
    if ((call.needs_plan = kind_is(kind, INTER)))
        call.boundary = send.boundary;
    call.kind = kind;
    call.varied = send.form == VARIED || recv.form == VARIED;
    call.is_network_phase = false;
    call.type = type & ~PACKED_FLAGS;
    call.is_packed = call.type != type;
    call.root = root;
    tutti_status status = check(comm, &call, send, recv, type, op);
    if (unlikely(status != TUTTI_OK))
        return refuse(status);
    if (unlikely(call.is_packed))
        set_packers(&call, type);
    bool lacks_offsets = (send.form == VARIED && call.send.counts && !send.offsets) ||
                         (recv.form == VARIED && call.recv.counts && !recv.offsets);
    return run_or_enqueue(comm, &call, lacks_offsets, handle);
}

#define SIDE(form, used_by, ...) ((struct side){form, used_by, __VA_ARGS__})

tutti_status tutti_barrier(tutti_comm *comm, tutti_request **request)
{
    return submit(comm, CALL_BARRIER, SIDE(ONE_BLOCK, ALL_RANKS, NULL), SIDE(ONE_BLOCK, ALL_RANKS, NULL), TUTTI_UINT8,
                  NO_OP, NO_ROOT, request);
}

tutti_status tutti_broadcast(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                             tutti_request **request)
{
    return submit(comm, CALL_BROADCAST, SIDE(ONE_BLOCK, ROOT_ONLY, send, count),
                  SIDE(ONE_BLOCK, ALL_RANKS, recv, count), type, NO_OP, root, request);
}

tutti_status tutti_allreduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                             tutti_request **request)
{
    return submit(comm, CALL_ALLREDUCE, SIDE(ONE_BLOCK, ALL_RANKS, send, count),
                  SIDE(ONE_BLOCK, ALL_RANKS, recv, count), type, op, NO_ROOT, request);
}

tutti_status tutti_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                          int root, tutti_request **request)
{
    return submit(comm, CALL_REDUCE, SIDE(ONE_BLOCK, ALL_RANKS, send, count), SIDE(ONE_BLOCK, ROOT_ONLY, recv, count),
                  type, op, root, request);
}

tutti_status tutti_scan(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                        tutti_request **request)
{
    return submit(comm, CALL_SCAN, SIDE(ONE_BLOCK, ALL_RANKS, send, count), SIDE(ONE_BLOCK, ALL_RANKS, recv, count),
                  type, op, NO_ROOT, request);
}

tutti_status tutti_exscan(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                          tutti_request **request)
{
    return submit(comm, CALL_EXSCAN, SIDE(ONE_BLOCK, ALL_RANKS, send, count), SIDE(ONE_BLOCK, NOT_RANK_0, recv, count),
                  type, op, NO_ROOT, request);
}

tutti_status tutti_reduce_scatter(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                  tutti_op op, tutti_request **request)
{
    return submit(comm, CALL_REDUCE_SCATTER, SIDE(BLOCKS, ALL_RANKS, send, count),
                  SIDE(ONE_BLOCK, ALL_RANKS, recv, count), type, op, NO_ROOT, request);
}

tutti_status tutti_reduce_scatterv(tutti_comm *comm, const void *send, const size_t *counts, const size_t *offsets,
                                   void *recv, tutti_type type, tutti_op op, tutti_request **request)
{
    return submit(comm, CALL_REDUCE_SCATTER, SIDE(VARIED, ALL_RANKS, send, 0, counts, offsets),
                  SIDE(ONE_BLOCK, ALL_RANKS, recv, 0, counts), type, op, NO_ROOT, request);
}

tutti_status tutti_allgather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                             tutti_request **request)
{
    return submit(comm, CALL_ALLGATHER, SIDE(ONE_BLOCK, ALL_RANKS, send, count), SIDE(BLOCKS, ALL_RANKS, recv, count),
                  type, NO_OP, NO_ROOT, request);
}

tutti_status tutti_allgatherv(tutti_comm *comm, const void *send, void *recv, const size_t *counts,
                              const size_t *offsets, tutti_type type, tutti_request **request)
{
    return submit(comm, CALL_ALLGATHER, SIDE(ONE_BLOCK, ALL_RANKS, send, 0, counts),
                  SIDE(VARIED, ALL_RANKS, recv, 0, counts, offsets), type, NO_OP, NO_ROOT, request);
}

tutti_status tutti_gather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                          tutti_request **request)
{
    return submit(comm, CALL_GATHER, SIDE(ONE_BLOCK, ALL_RANKS, send, count), SIDE(BLOCKS, ROOT_ONLY, recv, count),
                  type, NO_OP, root, request);
}

tutti_status tutti_gatherv(tutti_comm *comm, const void *send, size_t send_count, void *recv, const size_t *recv_counts,
                           const size_t *recv_offsets, tutti_type type, int root, tutti_request **request)
{
    return submit(comm, CALL_GATHER, SIDE(ONE_BLOCK, ALL_RANKS, send, send_count, .prefix = "send_"),
                  SIDE(VARIED, ROOT_ONLY, recv, 0, recv_counts, recv_offsets, "recv_"), type, NO_OP, root, request);
}

tutti_status tutti_scatter(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                           tutti_request **request)
{
    return submit(comm, CALL_SCATTER, SIDE(BLOCKS, ROOT_ONLY, send, count), SIDE(ONE_BLOCK, ALL_RANKS, recv, count),
                  type, NO_OP, root, request);
}

tutti_status tutti_scatterv(tutti_comm *comm, const void *send, const size_t *send_counts, const size_t *send_offsets,
                            void *recv, size_t recv_count, tutti_type type, int root, tutti_request **request)
{
    return submit(comm, CALL_SCATTER, SIDE(VARIED, ROOT_ONLY, send, 0, send_counts, send_offsets, "send_"),
                  SIDE(ONE_BLOCK, ALL_RANKS, recv, recv_count, .prefix = "recv_"), type, NO_OP, root, request);
}

tutti_status tutti_alltoall(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                            tutti_request **request)
{
    return submit(comm, CALL_ALLTOALL, SIDE(BLOCKS, ALL_RANKS, send, count), SIDE(BLOCKS, ALL_RANKS, recv, count), type,
                  NO_OP, NO_ROOT, request);
}

tutti_status tutti_alltoallv(tutti_comm *comm, const void *send, const size_t *send_counts, const size_t *send_offsets,
                             void *recv, const size_t *recv_counts, const size_t *recv_offsets, tutti_type type,
                             tutti_request **request)
{
    return submit(comm, CALL_ALLTOALL, SIDE(VARIED, ALL_RANKS, send, 0, send_counts, send_offsets, "send_"),
                  SIDE(VARIED, ALL_RANKS, recv, 0, recv_counts, recv_offsets, "recv_"), type, NO_OP, NO_ROOT, request);
}

tutti_status tutti_inter_allreduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                   tutti_op op, int boundary, tutti_request **request)
{
    return submit(comm, CALL_INTER_ALLREDUCE, SIDE(ONE_BLOCK, ALL_RANKS, send, count, .boundary = boundary),
                  SIDE(ONE_BLOCK, ALL_RANKS, recv, count), type, op, NO_ROOT, request);
}

tutti_status tutti_inter_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                tutti_op op, int root, int boundary, tutti_request **request)
{
    return submit(comm, CALL_INTER_REDUCE, SIDE(ONE_BLOCK, ACROSS_FROM_ROOT, send, count, .boundary = boundary),
                  SIDE(ONE_BLOCK, ROOT_ONLY, recv, count), type, op, root, request);
}

static tutti_status check_list(const struct block_list *list, int ranks, const char *name, size_t *total)
{
    if (list->count < 0 || (list->count && !list->blocks))
        return bad_argument("%s is %s, with a count of %d", name, list->blocks ? "given" : "NULL", list->count);
    for (int i = 0; i < list->count; i++) {
        const tutti_block *block = &list->blocks[i];
        if (block->rank < 0 || block->rank >= ranks)
            return bad_argument("%s[%d].rank is %d, but the ranks are 0 to %d", name, i, block->rank, ranks - 1);
        if (block->bytes > PTRDIFF_MAX || (block->bytes && !block->buffer && !block->packer))
            return bad_argument("%s[%d].buffer cannot hold %zu bytes", name, i, block->bytes);
        *total += block->bytes;
    }
    return TUTTI_OK;
}

tutti_status tutti_sparse(tutti_comm *comm, tutti_pattern pattern, const tutti_block *sends, int send_count,
                          const tutti_block *recvs, int recv_count, tutti_request **request)
{
    if (!accepts_collective(comm, request))
        return refuse(comm_explain(comm, "comm"));
    if ((unsigned)pattern > TUTTI_SPARSE_ALLTOALL)
        return refuse(bad_argument("pattern %d is not one of Tutti's", (int)pattern));
    struct call call = {CALL_SPARSE_BROADCAST + pattern, .needs_plan = true,           .type = TUTTI_UINT8,
                        .reducer = NO_REDUCER,           .sends = {sends, send_count}, .recvs = {recvs, recv_count}};
    if (check_list(&call.sends, comm->team.size, "sends", &call.send.bytes) ||
        check_list(&call.recvs, comm->team.size, "recvs", &call.recv.bytes))
        return refuse(TUTTI_ERR_ARGUMENT);
    return run_or_enqueue(comm, &call, false, request);
}
