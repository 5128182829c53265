/* Translates a collective into one call of tutti.h. Data that is not reduced goes as bytes, since ranks may name
 * different types for it. */
#include "collective.h"

struct collective {
    struct request request;
    enum call_kind kind;
    int root;
    bool is_varied;
    size_t bytes;                                                    /* of a block, unless that varies */
    struct data send, recv;                                          /* their types are held */
    size_t *send_counts, *send_offsets, *recv_counts, *recv_offsets; /* in bytes; in a reduction, in elements */
    struct staging *send_staging, *recv_staging;                     /* or NULL */

    /* Of a reduction. */
    struct reducer reducer; /* its operator and type are held */
    tutti_type type;
    struct data result;   /* where `recv`, which is then on the heap, goes in the end; or all zero */
    size_t result_offset; /* of `result` in `recv` */

    /* Of a sparse call. The receives come first in both arrays. */
    tutti_block *blocks;
    struct held_block {   /* only for blocks that have a packer or may be on a device; NULL if there are none */
        struct data data; /* its type is held */
        struct staging *staging;
    } * held;
    int source_count, destination_count, most_blocks;
    char *copy; /* in place: what is sent, copied anew at each start */
};

static MPI_Count side_count(const struct side *side, int block)
{
    return side->is_varied ? integer_at(side->counts, block) : side->count;
}

/* Whether the call's send buffer, or else its receive buffer, has a block for each peer. */
static bool has_blocks(enum call_kind kind, bool sends)
{
    return kind == ALLTOALL || (sends ? kind == SCATTER : kind == GATHER || kind == ALLGATHER);
}

static tutti_status start_reduction(struct collective *call, const void *send, void *recv, int flags, tutti_op op,
                                    tutti_request **pending)
{
    tutti_comm *tutti = call->request.tutti;
    size_t count = call->bytes / tutti_type_size(call->type);
    tutti_type type = call->type | flags;
    const struct comm *comm = call->request.comm;
    int boundary = MAX(comm->first_own, comm->first_peer);
    if (comm->is_inter)
        return call->kind == REDUCE
                   ? tutti_inter_reduce(tutti, send, recv, count, type, op, call->root, boundary, pending)
                   : tutti_inter_allreduce(tutti, send, recv, count, type, op, boundary, pending);
    switch (call->kind) {
    case REDUCE: return tutti_reduce(tutti, send, recv, count, type, op, call->root, pending);
    case ALLREDUCE: return tutti_allreduce(tutti, send, recv, count, type, op, pending);
    case SCAN: return tutti_scan(tutti, send, recv, count, type, op, pending);
    case EXSCAN: return tutti_exscan(tutti, send, recv, count, type, op, pending);
    default:
        return call->is_varied ? tutti_reduce_scatterv(tutti, send, call->send_counts, NULL, recv, type, op, pending)
                               : tutti_reduce_scatter(tutti, send, recv, count, type, op, pending);
    }
}

static tutti_status start_copy(struct collective *call, const void *send, void *recv, int flags,
                               tutti_request **pending)
{
    tutti_comm *tutti = call->request.tutti;
    tutti_type type = TUTTI_UINT8 | flags;
    size_t bytes = call->bytes;
    int root = call->root;
    switch (call->kind) {
    case BARRIER: return tutti_barrier(tutti, pending);
    case BCAST: return tutti_broadcast(tutti, send, recv, bytes, type, root, pending);
    case GATHER:
        return call->is_varied
                   ? tutti_gatherv(tutti, send, bytes, recv, call->recv_counts, call->recv_offsets, type, root, pending)
                   : tutti_gather(tutti, send, recv, bytes, type, root, pending);
    case SCATTER:
        return call->is_varied ? tutti_scatterv(tutti, send, call->send_counts, call->send_offsets, recv, bytes, type,
                                                root, pending)
                               : tutti_scatter(tutti, send, recv, bytes, type, root, pending);
    case ALLGATHER:
        return call->is_varied
                   ? tutti_allgatherv(tutti, send, recv, call->recv_counts, call->recv_offsets, type, pending)
                   : tutti_allgather(tutti, send, recv, bytes, type, pending);
    default:
        return call->is_varied ? tutti_alltoallv(tutti, send, call->send_counts, call->send_offsets, recv,
                                                 call->recv_counts, call->recv_offsets, type, pending)
                               : tutti_alltoall(tutti, send, recv, bytes, type, pending);
    }
}

static tutti_status start_sparse(struct collective *call, tutti_request **pending)
{
    static const tutti_pattern patterns[] = {[BCAST] = TUTTI_SPARSE_BROADCAST,
                                             [GATHER] = TUTTI_SPARSE_GATHER,
                                             [SCATTER] = TUTTI_SPARSE_SCATTER,
                                             [ALLGATHER] = TUTTI_SPARSE_ALLGATHER,
                                             [ALLTOALL] = TUTTI_SPARSE_ALLTOALL};
    return tutti_sparse(call->request.tutti, patterns[call->kind], call->blocks + call->source_count,
                        call->destination_count, call->blocks, call->source_count, pending);
}

/* ---- Buffers on a device ---- */

static int count_blocks(const struct collective *call, bool sends)
{
    return has_blocks(call->kind, sends) ? call->request.comm->peer_count : 1;
}

/* Returns the bytes of a block. */
static size_t find_block(const struct collective *call, bool sends, int block, size_t *offset)
{
    bool is_varied = call->is_varied && count_blocks(call, sends) > 1;
    size_t bytes =
        is_varied ? (sends ? call->send_counts : call->recv_counts)[block] : (sends ? &call->send : &call->recv)->bytes;
    *offset = is_varied ? (sends ? call->send_offsets : call->recv_offsets)[block] : (size_t)block * bytes;
    return bytes;
}

static int make_staging(struct collective *call, bool sends)
{
    size_t extent = 0;
    for (int block = 0; block < count_blocks(call, sends); block++) {
        size_t offset, bytes = find_block(call, sends, block, &offset);
        extent = MAX(extent, offset + bytes);
    }
    return data_stage(sends ? &call->send : &call->recv, extent, sends ? &call->send_staging : &call->recv_staging);
}

/* Block by block, since the gaps are not ours. A broadcast's root only sends, and the others only receive. */
static int copy_staging(struct collective *call, bool sends)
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

static tutti_status call_engine(struct collective *call, tutti_request **pending)
{
    if (call->blocks)
        return start_sparse(call, pending);
    bool in_place = call->send.origin == call->recv.origin && call->send.type == call->recv.type;
    const void *send = data_buffer(in_place ? &call->recv : &call->send);
    void *recv = data_buffer(&call->recv);
    int flags = data_flag(&call->send, TUTTI_PACKED_SEND) | data_flag(&call->recv, TUTTI_PACKED_RECV);
    struct reducer *reducer = &call->reducer;
    if (call->kind < REDUCE)
        return start_copy(call, send, recv, flags, pending);
    if (!reducer->op) /* MPI_PROC_NULL as the root, with which the other arguments mean nothing */
        return start_reduction(call, NULL, NULL, 0, TUTTI_SUM, pending);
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

static int load_sparse_sends(struct collective *call)
{
    for (int i = 0; i < call->destination_count; i++) {
        const tutti_block *send = &call->blocks[call->source_count + i], *from = call->copy ? &call->blocks[i] : send;
        if (call->held)
            TRY(staging_load(call->held[from - call->blocks].staging, 0, from->bytes));
        if (call->copy && from->packer)
            from->packer->pack(from->packer, 0, send->buffer, from->bytes);
        else if (call->copy && from->bytes)
            memcpy(send->buffer, from->buffer, from->bytes);
    }
    return MPI_SUCCESS;
}

static int collective_start(struct request *request)
{
    struct collective *call = (struct collective *)request;
    if (call->send_staging)
        TRY(copy_staging(call, true));
    if (call->copy || call->held)
        TRY(load_sparse_sends(call));
    if (!request->is_blocking)
        TRY(comm_check_revoked(request->comm));
    if (!request->is_blocking && !request->is_persistent && tutti_comm_size(request->tutti) > 1) {
        TRY(comm_open_shadow(request->comm, NONBLOCKING));
        request->tutti = request->comm->shadow.tutti;
        note_shadow_use();
    }
    return engine_result(call_engine(call, request->is_blocking ? NULL : &request->parts->pending));
}

static int collective_finish(struct request *request)
{
    struct collective *call = (struct collective *)request;
    if (call->result.type)
        data_unpack(&call->result, 0, (char *)data_buffer(&call->recv) + call->result_offset, call->result.bytes);
    for (int i = 0; call->held && i < call->source_count; i++)
        TRY(staging_store(call->held[i].staging, 0, call->blocks[i].bytes));
    return call->recv_staging ? copy_staging(call, false) : MPI_SUCCESS;
}

static void collective_destroy(struct request *request)
{
    struct collective *call = (struct collective *)request;
    free(call->send_staging);
    free(call->recv_staging);
    free(call->copy);
    for (int i = 0; call->held && i < call->most_blocks; i++) {
        object_release(call->held[i].data.type);
        free(call->held[i].staging);
    }
    free(call->held);
    if (call->result.type)
        free(data_buffer(&call->recv));
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): that buffer is no part of the call */
    object_release(call->send.type);
    object_release(call->recv.type);
    object_release(call->result.type);
    object_release(call->reducer.type);
    object_release(call->reducer.op);
}

/* ---- From the arguments ---- */

/* Checks that a side with `blocks` blocks has its arrays. */
static int side_check(const struct side *side, int blocks)
{
    if (blocks && side->is_varied && !side->counts.values)
        return fail(MPI_ERR_ARG, "%ss is NULL", side->names->count);
    if (blocks && side->has_types && !side->types)
        return fail(MPI_ERR_ARG, "%ss is NULL", side->names->type);
    if (blocks && side->is_varied && !side->displacements.values)
        return fail(MPI_ERR_ARG, "the displacements for %s are NULL", side->names->buffer);
    return MPI_SUCCESS;
}

/* Checks and describes one block of a side that has displacements, or blocks of one size. */
static int side_block(const struct side *side, int block, struct data *data)
{
    MPI_Count count = side_count(side, block);
    struct datatype *type = !count            ? datatype_of(MPI_BYTE)
                            : side->has_types ? datatype_of(side->types[block])
                                              : side->type;
    MPI_Aint place = side->is_varied ? integer_at(side->displacements, block) : block * count;
    if (side->has_types && side->buffer == MPI_BOTTOM) /* the displacements are addresses */
        return data_describe(data, (const void *)place, count, type, side->names);
    TRY(data_describe(data, side->buffer, count, type, side->names));
    if (count && (__builtin_mul_overflow(place, side->has_types ? 1 : type->extent, &place) ||
                  __builtin_add_overflow(data->origin, place, &data->origin)))
        return fail(MPI_ERR_ARG, "block %d of %s lies outside of memory", block, side->names->buffer);
    return MPI_SUCCESS;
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
static int describe_fan(struct collective *collective, const struct call *call)
{
    int rank = call->comm->rank;
    bool scatters = call->kind == SCATTER;
    const struct side *many = scatters ? &call->send : &call->recv, *one = scatters ? &call->recv : &call->send;
    struct data *whole = scatters ? &collective->send : &collective->recv,
                *own = scatters ? &collective->recv : &collective->send, block;
    if (call->kind != ALLGATHER && rank != call->root) {
        TRY(side_block(one, 0, own));
    } else {
        TRY(describe_blocks(many, call->comm->peer_count, whole,
                            scatters ? collective->send_counts : collective->recv_counts,
                            scatters ? collective->send_offsets : collective->recv_offsets));
        TRY(side_block(many, rank, &block));
        TRY(one->buffer == MPI_IN_PLACE ? side_block(many, rank, own) : side_block(one, 0, own));
        TRY(scatters ? check_same_size(&block, own) : check_same_size(own, &block));
    }
    collective->bytes = own->bytes;
    return MPI_SUCCESS;
}

static int describe_alltoall(struct collective *collective, const struct call *call)
{
    int ranks = call->comm->peer_count;
    const struct side *send = call->send.buffer == MPI_IN_PLACE ? &call->recv : &call->send;
    TRY(describe_blocks(send, ranks, &collective->send, collective->send_counts, collective->send_offsets));
    TRY(describe_blocks(&call->recv, ranks, &collective->recv, collective->recv_counts, collective->recv_offsets));
    collective->bytes = collective->send.bytes;
    return collective->is_varied ? MPI_SUCCESS : check_same_size(&collective->send, &collective->recv);
}

/* Checks and describes this rank's two buffers, of which either may be empty. The output is the part of the result
 * that starts at *offset. */
static int describe_operands(const struct call *call, struct data *input, struct data *output, size_t *offset)
{
    const struct comm *comm = call->comm;
    const struct side *send = &call->send, *recv = &call->recv;
    bool is_root = comm->is_inter ? call->root == MPI_ROOT : call->root == comm->rank;
    bool has_input = call->kind != REDUCE || !comm->is_inter || !is_root;
    bool has_output = call->kind == REDUCE ? is_root : call->kind != EXSCAN || comm->rank > 0;
    bool in_place = send->buffer == MPI_IN_PLACE && !comm->is_inter && (call->kind != REDUCE || is_root);
    MPI_Count total = call->kind == REDUCE_SCATTER ? 0 : send->count, before = 0;
    for (int rank = 0; call->kind == REDUCE_SCATTER && rank < comm->group->size; rank++) {
        before = rank == comm->rank ? total : before;
        if (side_count(send, rank) < 0 || __builtin_add_overflow(total, side_count(send, rank), &total))
            return fail(MPI_ERR_COUNT, "the recvcount of rank %d is negative or too large", rank);
    }
    TRY(data_describe(input, (in_place ? recv : send)->buffer, has_input ? total : 0, send->type,
                      (in_place ? recv : send)->names));
    *offset = (size_t)(before * send->type->size);
    return data_describe(output, recv->buffer, has_output ? side_count(recv, comm->rank) : 0, recv->type, recv->names);
}

static int describe_reduction(struct collective *collective, const struct call *call)
{
    const struct comm *comm = call->comm;
    size_t offset = 0;
    if (comm->is_inter && call->kind == REDUCE) /* any other rank of this group stands for a root that is not known */
        collective->root = call->root == MPI_ROOT        ? comm->first_own + comm->rank
                           : call->root == MPI_PROC_NULL ? comm->first_own + (comm->rank + 1) % comm->group->size
                                                         : comm->first_peer + call->root;
    if (!call->reducer.op)
        return MPI_SUCCESS;
    collective->reducer = call->reducer;
    object_hold(call->op);
    collective->type = call->reducer.is_native ? call->reducer.type->basic->engine_type : TUTTI_UINT8;
    TRY(describe_operands(call, &collective->send, &collective->recv, &offset));
    bool scatters = call->kind == REDUCE_SCATTER;
    collective->bytes =
        scatters && !comm->is_inter ? collective->recv.bytes : MAX(collective->send.bytes, collective->recv.bytes);
    for (int rank = 0; collective->is_varied && !comm->is_inter && rank < comm->peer_count; rank++)
        collective->send_counts[rank] =
            (size_t)(side_count(&call->send, rank) * call->send.type->size) / tutti_type_size(collective->type);

    /* In place, MPI puts a rank's block of the result where the first block of its input was. Between two groups, each
     * rank gets the whole result and keeps its block. */
    if (scatters && collective->bytes && (comm->is_inter || (call->send.buffer == MPI_IN_PLACE && offset))) {
        void *room;
        TRY(buffer_allocate(collective->bytes, &room));
        collective->result = collective->recv;
        collective->result_offset = comm->is_inter ? offset : 0;
        collective->recv = data_of_bytes(room, collective->bytes);
    }
    return MPI_SUCCESS;
}

/* The ranks that a sparse call sends to, or receives from. With no array, they are those from 0 on. */
static struct neighbors find_peers(const struct call *call, bool sends)
{
    const struct comm *comm = call->comm;
    struct neighbors all = {comm->peer_count}, none = {0}, root = {1, (int *)&call->root};
    if (call->with_neighbors)
        return sends ? comm->topology->destinations : comm->topology->sources;
    if (call->kind == ALLGATHER || call->kind == ALLTOALL)
        return all;
    bool at_root = sends == (call->kind != GATHER); /* whether this is the root's half of the call */
    if (call->root == MPI_ROOT)
        return at_root ? all : none;
    return at_root || call->root == MPI_PROC_NULL ? none : root;
}

static int list_blocks(struct collective *collective, const struct call *call, bool sends)
{
    const struct side *side = sends ? &call->send : &call->recv;
    struct neighbors peers = find_peers(call, sends);
    /* In a grid, one rank may be both neighbors along a dimension. What is sent down must then arrive from above. */
    bool swaps_pairs = sends && call->with_neighbors && call->comm->topology->kind == MPI_CART;
    TRY(side_check(side, peers.count));
    for (int n = 0; n < peers.count; n++) {
        int i = n ^ swaps_pairs, peer = peers.ranks ? peers.ranks[i] : i;
        int index = collective->source_count + collective->destination_count;
        struct data described, *data = &described;
        if (peer == MPI_PROC_NULL)
            continue;
        TRY(side_block(side, has_blocks(call->kind, sends) ? i : 0, data));
        if (!data->is_contiguous || process.may_have_devices) {
            if (!collective->held)
                collective->held = allocate((size_t)collective->most_blocks, sizeof *collective->held);
            data = &collective->held[index].data;
            *data = described;
            object_hold(data->type);
            if (process.may_have_devices)
                TRY(data_stage(data, data->bytes, &collective->held[index].staging));
        }
        collective->blocks[index] = (tutti_block){call->comm->first_peer + peer, data_buffer(data), data->bytes,
                                                  data->is_contiguous ? NULL : &data->packer};
        ++*(sends ? &collective->destination_count : &collective->source_count);
    }
    return MPI_SUCCESS;
}

static int describe_sparse(struct collective *collective, const struct call *call)
{
    TRY(list_blocks(collective, call, false));
    if (call->send.buffer != MPI_IN_PLACE || call->with_neighbors || call->comm->is_inter)
        return list_blocks(collective, call, true);
    tutti_block *recvs = collective->blocks, *sends = recvs + collective->source_count;
    size_t total = 0;
    for (int i = 0; i < collective->source_count; i++)
        total += recvs[i].bytes;
    TRY(buffer_allocate(total, &collective->copy));
    char *next = collective->copy;
    for (int i = 0; i < collective->source_count; next += recvs[i++].bytes)
        sends[collective->destination_count++] = (tutti_block){recvs[i].rank, next, recvs[i].bytes};
    return MPI_SUCCESS;
}

static int describe(struct collective *collective, const struct call *call)
{
    switch (call->kind) {
    case BARRIER: return MPI_SUCCESS;
    case BCAST:
        TRY(side_block(&call->send, 0, &collective->send));
        collective->recv = collective->send;
        collective->bytes = collective->send.bytes;
        return MPI_SUCCESS;
    case GATHER:
    case SCATTER:
    case ALLGATHER: return describe_fan(collective, call);
    case ALLTOALL: return describe_alltoall(collective, call);
    default: return describe_reduction(collective, call);
    }
}

/* Refuses a call whose rank sends its own block to where that is. The engine would take it as a call in place. */
static int check_unaliased(const struct call *call)
{
    int rank = call->comm->rank;
    bool is_rooted = call->kind == GATHER || call->kind == SCATTER || call->kind == REDUCE;
    if (!follows_mpich || call->kind <= BCAST || call->with_neighbors || call->comm->is_inter ||
        (is_rooted && rank != call->root) || call->send.buffer == MPI_IN_PLACE || call->recv.buffer == MPI_IN_PLACE)
        return MPI_SUCCESS;
    bool is_aliased;
    if (call->kind >= REDUCE) {
        is_aliased = call->send.buffer == call->recv.buffer && side_count(&call->recv, rank) && call->recv.type->size;
    } else {
        struct data sent, received;
        TRY(side_block(&call->send, has_blocks(call->kind, true) ? rank : 0, &sent));
        TRY(side_block(&call->recv, has_blocks(call->kind, false) ? rank : 0, &received));
        is_aliased = sent.bytes && sent.origin == received.origin && sent.type == received.type;
    }
    return is_aliased ? fail(MPI_ERR_BUFFER, "sendbuf and recvbuf are the same memory: use MPI_IN_PLACE") : MPI_SUCCESS;
}

int collective_request_create(const struct call *call, struct request **request)
{
    static const struct request_class class = {
        .start = collective_start, .finish = collective_finish, .destroy = collective_destroy};
    bool is_sparse = call->with_neighbors || call->send.has_types ||
                     (call->comm->is_inter && call->kind != BARRIER && call->kind < REDUCE);
    bool is_varied = call->send.is_varied || call->recv.is_varied;
    size_t ranks = is_varied && !is_sparse ? (size_t)call->comm->peer_count : 0;
    int blocks = is_sparse ? find_peers(call, true).count + find_peers(call, false).count : 0;
    size_t bytes = sizeof(struct collective) + 4 * ranks * sizeof(size_t) + (size_t)blocks * sizeof(tutti_block);
    struct collective *collective = request_create(&class, bytes, call->comm, 1);
    *request = &collective->request;
    collective->kind = call->kind;
    collective->root = call->root;
    if (is_sparse) {
        collective->most_blocks = blocks;
        collective->blocks = (tutti_block *)(collective + 1);
        TRY(describe_sparse(collective, call));
        return check_unaliased(call);
    }
    collective->is_varied = is_varied;
    collective->send = collective->recv = data_of_bytes(NULL, 0);
    collective->send_counts = (size_t *)(collective + 1);
    collective->send_offsets = collective->send_counts + ranks;
    collective->recv_counts = collective->send_offsets + ranks;
    collective->recv_offsets = collective->recv_counts + ranks;
    int error = describe(collective, call);
    if (!error && process.may_have_devices && !(error = make_staging(collective, true)))
        error = make_staging(collective, false);
    object_hold(collective->send.type);
    object_hold(collective->recv.type);
    object_hold(collective->result.type);
    object_hold(collective->reducer.type);
    return error ? error : check_unaliased(call);
}

/* ---- Persistent calls ---- */

static int by_value(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static void request_own_tutti(struct request *request)
{
    request->owns_tutti = true;
    watcher_add(request->tutti, request->comm->tutti);
}

/* Ranks with no neighbors may skip the call, so the communicator leaves them out, and the blocks are renumbered. */
static int persist_on_graph(struct collective *call)
{
    struct comm *comm = call->request.comm;
    int block_count = call->source_count + call->destination_count;
    struct neighbors members = block_count ? comm->topology->connected : (struct neighbors){1, &comm->rank};
    TRY(engine_result(tutti_comm_subset(comm->tutti, members.ranks, members.count, tag_of_string("persistent", 1),
                                        &call->request.tutti, NULL)));
    request_own_tutti(&call->request);
    if (members.count < comm->peer_count) /* so that a report says how it numbers the ranks */
        tutti_comm_set_name(call->request.tutti, "graph, not counting ranks with no neighbors");
    for (tutti_block *block = call->blocks; block < call->blocks + block_count; block++) {
        const int *member = bsearch(&block->rank, members.ranks, (size_t)members.count, sizeof *member, by_value);
        if (!member)
            return fail(MPI_ERR_TOPOLOGY, "rank %d is a neighbor of this rank, but lists no neighbor itself",
                        block->rank);
        block->rank = (int)(member - members.ranks);
    }
    return MPI_SUCCESS;
}

int collective_request_persist(const struct call *call, struct request *request)
{
    if (call->with_neighbors && call->comm->topology->kind != MPI_CART)
        return persist_on_graph((struct collective *)request);
    TRY(engine_result(tutti_comm_dup(call->comm->tutti, &request->tutti, NULL)));
    request_own_tutti(request);
    return MPI_SUCCESS;
}
