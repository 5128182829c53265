/* The host's side of a device's collective: an ordinary collective on each piece that the device posts. */
#include "coll/coll.h"
#include "device/device.h"

/* Points one side of the call at the slot, as forward_copy() lays it out. */
static void slice_blocks(struct work *work, enum call_side side, struct blocks *blocks)
{
    size_t ranks = (size_t)work->context->team->size, piece = work->host_op.piece, most = work->piece_bytes;
    blocks->base = blocks->base ? forward_slot(work->context, 0, piece, side) : NULL;
    blocks->bytes = piece_size(blocks->bytes, piece, most);
    if (!blocks->counts)
        return;
    size_t *counts = work->arrays + 2 * (SIDES + side) * ranks, *offsets = counts + ranks, units = most / blocks->unit;
    for (size_t rank = 0; rank < ranks; rank++) {
        counts[rank] = piece_size(blocks->counts[rank], piece, units);
        offsets[rank] = rank * units;
    }
    blocks->counts = counts;
    blocks->offsets = offsets;
}

static void describe_piece(struct work *work, struct call *call)
{
    slice_blocks(work, SEND, &call->send);
    slice_blocks(work, RECV, &call->recv);
    if (call->reducer.is_on_device)
        call->reducer.scalar = work->context->words->scalar;
}

/* The kernel has run the phases inside the host, and applied any scalars. Returns false if this rank has no share. The
 * first rank of each host always takes part, so that the hosts compare their calls. */
static bool describe_network_phase(const struct work *work, struct call *call)
{
    const struct device_context *context = work->context;
    const struct team *team = context->team;
    size_t piece = work->host_op.piece, local = context->kernel.local;
    size_t share =
        kind_is(call->kind, SLICED) ? work->share_bytes : piece_size(call->recv.bytes, local, work->share_bytes);
    size_t bytes = piece_size(share, piece, work->piece_bytes) * (size_t)work->widening;
    call->is_network_phase = true;
    call->root = kind_is(call->kind, ROOTED) ? team->members[call->root].host : 0;
    bool is_on_root_host = team->members[team->rank].host == call->root;
    call->send = (struct blocks){
        call->kind != CALL_BROADCAST || is_on_root_host ? forward_slot(context, 0, piece, SEND) : NULL, bytes};
    call->recv = (struct blocks){
        call->kind != CALL_REDUCE || is_on_root_host ? forward_slot(context, 0, piece, RECV) : NULL, bytes};
    if (call->reducer.op == OP_PREMUL_SUM)
        call->reducer.op = TUTTI_SUM;
    if (work->widening > 1) {
        call->type = TUTTI_FLOAT32;
        call->reducer.operand_bytes = sizeof(float);
    }
    return bytes || local == 0;
}

/* Where sizes differ by rank, the call may have more pieces than this rank has, and fail in one of those. The device
 * must not have gone on by then, so its last piece is completed only with the call's last. */
static void complete_piece(struct work *work)
{
    const struct host_op *host_op = &work->host_op;
    size_t last = work->pieces - 1;
    if (context_is_on_host(work->context))
        forward_copy(work, host_op->piece, RECV, NULL);
    else if (host_op->piece < last || host_op->piece + 1 == host_op->pieces)
        forward_complete(work->context, 0, min_size(host_op->piece, last));
}

static enum step after_step(struct work *work, enum step step)
{
    struct host_op *host_op = &work->host_op;
    if (step != STEP_DONE || !work->forwards)
        return step;
    if (!host_op->is_counting) {
        complete_piece(work);
        host_op->piece++;
    }
    host_op->is_counting = host_op->is_running = false;
    work->context->team->shm_moves++;
    return host_op->piece == host_op->pieces ? STEP_DONE : STEP_MOVED;
}

enum step host_op_step(struct work *work)
{
    const struct device_context *context = work->context;
    struct host_op *host_op = &work->host_op;
    struct team *team = context->team;
    if (host_op->is_running)
        return after_step(work, coll_step(team));
    team->culprit = context->awaited;
    if (context_is_on_host(work->context))
        forward_copy(work, host_op->piece, SEND, NULL);
    else if (host_op->piece < work->pieces && !forward_posted_work(context, 0, host_op->piece))
        return STEP_IDLE;
    host_op->call = work->call;
    if (!work->is_hierarchical)
        describe_piece(work, &host_op->call);
    else if (!describe_network_phase(work, &host_op->call))
        return after_step(work, STEP_DONE);
    host_op->call.reducer.is_on_device = false;
    host_op->is_running = true;
    return after_step(work, coll_start(team, &host_op->call, call_signature(&host_op->call, team->size)));
}

enum step host_op_start(struct work *work)
{
    struct host_op *host_op = &work->host_op;
    struct team *team = work->context->team;
    /* The history is compared among ranks, so pieces of different calls never match, even if they look alike. */
    team->history = hash_mix(team->history, work->signature);
    *host_op =
        (struct host_op){.pieces = work->pieces, .call = {CALL_BARRIER, .type = TUTTI_UINT8, .reducer = NO_REDUCER}};
    if (work->forwards && !call_has_private_sizes(&work->call))
        return host_op_step(work);
    if (work->forwards) {
        struct blocks count = {(char *)&host_op->pieces, sizeof host_op->pieces};
        host_op->call =
            (struct call){CALL_ALLREDUCE, .type = TUTTI_UINT64, .send = count, .recv = count,
                          .reducer = {TUTTI_MAX, .commutative = true, .operand_bytes = sizeof host_op->pieces}};
        host_op->is_counting = true; /* the ranks first agree on the number of pieces */
    }
    host_op->is_running = true;
    return after_step(work, coll_start(team, &host_op->call, call_signature(&host_op->call, team->size)));
}
