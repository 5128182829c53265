/* The collectives that the engine has. Whatever is not reduced goes as bytes, since ranks may name different types. */
#include "collective.h"

struct direct {
    struct request request;
    enum call_kind kind;
    int root;
    bool is_varied;
    size_t bytes;                                                    /* of a block, unless that varies */
    struct data send, recv;                                          /* their types are held */
    size_t *send_counts, *send_offsets, *recv_counts, *recv_offsets; /* in bytes; in a reduction, in elements */
    struct staging *send_staging, *recv_staging;                     /* or NULL */

    /* Of a reduction. */
    struct reducer reducer; /* its operator is held */
    tutti_type type;
    struct data result; /* where `recv`, which is then on the heap, goes in the end; or all zero */

    /* Of one that has to wait for the shadow communicator. */
    uint64_t turn;
    tutti_request *pending;
};

static tutti_status start_reduction(struct direct *call, const void *send, void *recv, int flags, tutti_op op,
                                    tutti_request **pending)
{
    tutti_comm *engine = call->request.engine;
    size_t count = call->bytes / tutti_type_size(call->type);
    tutti_type type = call->type | flags;
    switch (call->kind) {
    case REDUCE: return tutti_reduce(engine, send, recv, count, type, op, call->root, pending);
    case ALLREDUCE: return tutti_allreduce(engine, send, recv, count, type, op, pending);
    case SCAN: return tutti_scan(engine, send, recv, count, type, op, pending);
    case EXSCAN: return tutti_exscan(engine, send, recv, count, type, op, pending);
    default:
        return call->is_varied ? tutti_reduce_scatterv(engine, send, call->send_counts, NULL, recv, type, op, pending)
                               : tutti_reduce_scatter(engine, send, recv, count, type, op, pending);
    }
}

static tutti_status start_copy(struct direct *call, const void *send, void *recv, int flags, tutti_request **pending)
{
    tutti_comm *engine = call->request.engine;
    tutti_type type = TUTTI_UINT8 | flags;
    size_t bytes = call->bytes;
    int root = call->root;
    switch (call->kind) {
    case BARRIER: return tutti_barrier(engine, pending);
    case BCAST: return tutti_broadcast(engine, send, recv, bytes, type, root, pending);
    case GATHER:
        return call->is_varied ? tutti_gatherv(engine, send, bytes, recv, call->recv_counts, call->recv_offsets, type,
                                               root, pending)
                               : tutti_gather(engine, send, recv, bytes, type, root, pending);
    case SCATTER:
        return call->is_varied ? tutti_scatterv(engine, send, call->send_counts, call->send_offsets, recv, bytes, type,
                                                root, pending)
                               : tutti_scatter(engine, send, recv, bytes, type, root, pending);
    case ALLGATHER:
        return call->is_varied
                   ? tutti_allgatherv(engine, send, recv, call->recv_counts, call->recv_offsets, type, pending)
                   : tutti_allgather(engine, send, recv, bytes, type, pending);
    default:
        return call->is_varied ? tutti_alltoallv(engine, send, call->send_counts, call->send_offsets, recv,
                                                 call->recv_counts, call->recv_offsets, type, pending)
                               : tutti_alltoall(engine, send, recv, bytes, type, pending);
    }
}

/* ---- Buffers on a device ---- */

static int count_blocks(const struct direct *call, bool sends)
{
    return has_blocks(call->kind, sends) ? call->request.comm->peer_count : 1;
}

/* Returns the bytes of a block. */
static size_t find_block(const struct direct *call, bool sends, int block, size_t *offset)
{
    bool is_varied = call->is_varied && count_blocks(call, sends) > 1;
    size_t bytes =
        is_varied ? (sends ? call->send_counts : call->recv_counts)[block] : (sends ? &call->send : &call->recv)->bytes;
    *offset = is_varied ? (sends ? call->send_offsets : call->recv_offsets)[block] : (size_t)block * bytes;
    return bytes;
}

static int make_staging(struct direct *call, bool sends)
{
    size_t extent = 0;
    for (int block = 0; block < count_blocks(call, sends); block++) {
        size_t offset, bytes = find_block(call, sends, block, &offset);
        extent = MAX(extent, offset + bytes);
    }
    return data_stage(sends ? &call->send : &call->recv, extent, sends ? &call->send_staging : &call->recv_staging);
}

/* Block by block, since the gaps are not ours. A broadcast's root only sends, and the others only receive. */
static int copy_staging(struct direct *call, bool sends)
{
    if (call->kind == BCAST && sends != (call->root == call->request.comm->rank))
        return MPI_SUCCESS;
    for (int block = 0; block < count_blocks(call, sends); block++) {
        size_t offset, bytes = find_block(call, sends, block, &offset);
        TRY(sends ? staging_load(call->send_staging, offset, bytes) : staging_store(call->recv_staging, offset, bytes));
    }
    return MPI_SUCCESS;
}

/* ---- The request ---- */

static tutti_status issue(struct direct *call, tutti_request **pending)
{
    bool in_place = call->send.origin == call->recv.origin && call->send.type == call->recv.type;
    const void *send = data_buffer(in_place ? &call->recv : &call->send);
    void *recv = data_buffer(&call->recv);
    int flags = data_flag(&call->send, TUTTI_PACKED_SEND) | data_flag(&call->recv, TUTTI_PACKED_RECV);
    struct reducer *reducer = &call->reducer;
    if (!reducer->op)
        return start_copy(call, send, recv, flags, pending);
    if (reducer->is_native)
        return start_reduction(call, send, recv, flags, reducer->op->code, pending);
    tutti_op op;
    tutti_status status =
        tutti_op_create(&op, reduce_streams, reducer, reducer->operand_bytes, reducer->op->is_commutative);
    if (status != TUTTI_OK)
        return status;
    status = start_reduction(call, send, recv, flags, op, pending);
    tutti_op_destroy(op);
    return status;
}

static tutti_status deferred_step(void *context)
{
    struct direct *call = context;
    struct shadow *shadow = &call->request.comm->shadow;
    if (shadow->released == call->turn && tutti_comm_status(call->request.engine) != TUTTI_PENDING) {
        tutti_status status = issue(call, &call->pending);
        shadow->released++;
        if (status != TUTTI_OK)
            return status;
    }
    return shadow->released > call->turn && tutti_is_complete(call->pending) ? tutti_wait(call->pending)
                                                                             : TUTTI_PENDING;
}

static int start_on_shadow(struct direct *call, tutti_request **pending)
{
    struct shadow *shadow = &call->request.comm->shadow;
    TRY(comm_open_shadow(call->request.comm));
    call->request.engine = shadow->engine;
    if (shadow->released == shadow->deferred && tutti_comm_status(shadow->engine) != TUTTI_PENDING)
        return engine_result(issue(call, pending));
    call->turn = shadow->deferred;
    TRY(engine_result(tutti_task_serve(deferred_step, call, pending)));
    shadow->deferred++;
    return MPI_SUCCESS;
}

static int direct_start(struct request *request)
{
    struct direct *call = (struct direct *)request;
    tutti_request **pending = request->is_blocking ? NULL : &request->parts->pending;
    if (call->send_staging)
        TRY(copy_staging(call, true));
    if (request->is_blocking || request->is_persistent || tutti_comm_size(request->engine) == 1)
        return engine_result(issue(call, pending));
    return start_on_shadow(call, pending);
}

static int direct_finish(struct request *request)
{
    struct direct *call = (struct direct *)request;
    if (call->result.type)
        data_unpack(&call->result, 0, data_buffer(&call->recv), call->result.bytes);
    return call->recv_staging ? copy_staging(call, false) : MPI_SUCCESS;
}

static void direct_destroy(struct request *request)
{
    struct direct *call = (struct direct *)request;
    free(call->send_staging);
    free(call->recv_staging);
    if (call->result.type)
        free(data_buffer(&call->recv));
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): that buffer is no part of the call */
    object_release(call->send.type);
    object_release(call->recv.type);
    object_release(call->reducer.op);
}

/* Describes a side that has a block for each rank. A varied one starts at its lowest block. */
static int describe_blocks(const struct side *side, int ranks, struct data *whole, size_t *counts, size_t *offsets)
{
    TRY(side_check(side, ranks));
    if (!side->is_varied)
        return side_block(side, 0, whole);
    int lowest = 0;
    for (int rank = 0; rank < ranks; rank++) {
        TRY(side_block(side, rank, whole));
        counts[rank] = whole->bytes;
        if (counts[rank] &&
            (!counts[lowest] || integer_at(side->displacements, rank) < integer_at(side->displacements, lowest)))
            lowest = rank;
    }
    for (int rank = 0; rank < ranks; rank++) {
        size_t elements =
            (size_t)integer_at(side->displacements, rank) - (size_t)integer_at(side->displacements, lowest);
        offsets[rank] = counts[rank] ? elements * (size_t)side->type->size : 0;
    }
    return side_block(side, lowest, whole);
}

static int check_same_size(const struct data *sent, const struct data *received)
{
    if (sent->bytes == received->bytes)
        return MPI_SUCCESS;
    return fail(sent->bytes > received->bytes ? MPI_ERR_TRUNCATE : MPI_ERR_COUNT,
                "sendcount comes to %zu bytes, but recvcount to %zu", sent->bytes, received->bytes);
}

/* A gather or a scatter: one side has a block for each rank, where it applies, and the other is this rank's alone. */
static int describe_fan(struct direct *direct, const struct call *call)
{
    int rank = call->comm->rank;
    bool scatters = call->kind == SCATTER;
    const struct side *many = scatters ? &call->send : &call->recv, *one = scatters ? &call->recv : &call->send;
    struct data *whole = scatters ? &direct->send : &direct->recv, *own = scatters ? &direct->recv : &direct->send,
                block;
    if (call->kind != ALLGATHER && rank != call->root) {
        TRY(side_block(one, 0, own));
    } else {
        TRY(describe_blocks(many, call->comm->peer_count, whole, scatters ? direct->send_counts : direct->recv_counts,
                            scatters ? direct->send_offsets : direct->recv_offsets));
        TRY(side_block(many, rank, &block));
        TRY(one->buffer == MPI_IN_PLACE ? side_block(many, rank, own) : side_block(one, 0, own));
        TRY(scatters ? check_same_size(&block, own) : check_same_size(own, &block));
    }
    direct->bytes = own->bytes;
    return MPI_SUCCESS;
}

static int describe_alltoall(struct direct *direct, const struct call *call)
{
    int ranks = call->comm->peer_count;
    const struct side *send = call->send.buffer == MPI_IN_PLACE ? &call->recv : &call->send;
    TRY(describe_blocks(send, ranks, &direct->send, direct->send_counts, direct->send_offsets));
    TRY(describe_blocks(&call->recv, ranks, &direct->recv, direct->recv_counts, direct->recv_offsets));
    direct->bytes = direct->send.bytes;
    return direct->is_varied ? MPI_SUCCESS : check_same_size(&direct->send, &direct->recv);
}

static int describe_reduction(struct direct *direct, const struct call *call)
{
    size_t offset;
    direct->reducer = call->reducer;
    object_hold(call->op);
    direct->type = call->reducer.is_native ? call->reducer.type->basic->engine_type : TUTTI_UINT8;
    TRY(reduction_describe(call, &direct->send, &direct->recv, &offset));
    direct->bytes = call->kind == REDUCE_SCATTER ? direct->recv.bytes : direct->send.bytes;
    for (int rank = 0; direct->is_varied && rank < call->comm->peer_count; rank++)
        direct->send_counts[rank] =
            (size_t)(side_count(&call->send, rank) * call->send.type->size) / tutti_type_size(direct->type);

    /* In place, MPI puts a rank's block of the result where the first block of its input was. */
    if (call->send.buffer == MPI_IN_PLACE && offset && direct->recv.bytes) {
        void *room;
        TRY(buffer_allocate(direct->recv.bytes, &room));
        direct->result = direct->recv;
        direct->recv = data_of_bytes(room, direct->result.bytes);
    }
    return MPI_SUCCESS;
}

static int describe(struct direct *direct, const struct call *call)
{
    switch (call->kind) {
    case BARRIER: return MPI_SUCCESS;
    case BCAST:
        TRY(side_block(&call->send, 0, &direct->send));
        direct->recv = direct->send;
        direct->bytes = direct->send.bytes;
        return MPI_SUCCESS;
    case GATHER:
    case SCATTER:
    case ALLGATHER: return describe_fan(direct, call);
    case ALLTOALL: return describe_alltoall(direct, call);
    default: return describe_reduction(direct, call);
    }
}

int direct_create(const struct call *call, struct request **request)
{
    static const struct request_class class = {
        .start = direct_start, .finish = direct_finish, .destroy = direct_destroy};
    bool is_varied = call->send.is_varied || call->recv.is_varied;
    size_t ranks = is_varied ? (size_t)call->comm->peer_count : 0;
    struct direct *direct = request_create(&class, sizeof *direct + 4 * ranks * sizeof(size_t), call->comm, 1);
    *request = &direct->request;
    direct->kind = call->kind;
    direct->root = call->root;
    direct->is_varied = is_varied;
    direct->send = direct->recv = data_of_bytes(NULL, 0);
    direct->send_counts = (size_t *)(direct + 1);
    direct->send_offsets = direct->send_counts + ranks;
    direct->recv_counts = direct->send_offsets + ranks;
    direct->recv_offsets = direct->recv_counts + ranks;
    int error = describe(direct, call);
    if (!error && process.may_have_devices && !(error = make_staging(direct, true)))
        error = make_staging(direct, false);
    object_hold(direct->send.type);
    object_hold(direct->recv.type);
    return error;
}
