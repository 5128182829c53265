/* The stages of an operation. In a step, the block's threads each prepare the input and the output of one peer, all
 * move the data if all are ready, and each then tells its peer. A step never waits. */
#ifndef DEVICE_KERNEL_STAGES_H
#define DEVICE_KERNEL_STAGES_H

#include "device/kernel/fifo.h"

#define EACH_PEER(count) for (int peer = THREAD; peer < (count); peer += THREADS)

/* ---- Which bytes ---- */

INLINE struct device_span span_of(device_address start, uint64_t bytes)
{
    struct device_span span = {start, bytes};
    return span;
}

INLINE struct device_span subspan(struct device_span whole, uint64_t offset, uint64_t most)
{
    return span_of(whole.start + offset, offset < whole.bytes ? least(whole.bytes - offset, most) : 0);
}

FUNCTION struct device_span block_at(const struct step *step, const struct kernel_side *side, uint32_t index)
{
    const struct kernel_op *op = step->op;
    uint32_t entry = (side == &op->recv ? step->rank->team_size : 0) + index;
    switch (op->layout) {
    case BLOCKS_SLICED: return subspan(span_of(side->base, op->bytes), index * side->stride, side->stride);
    case BLOCKS_LISTED: return ((const struct device_span *)((const char *)step->args + op->spans))[entry];
    case BLOCKS_PINNED: return LOAD(struct device_span, &step->rank->spans[entry]);
    default: return span_of(side->base + index * side->stride, op->bytes);
    }
}

/* The block that stands for a local rank in this step, or none unless `is_used`. */
FUNCTION struct device_span block_for(const struct step *step, const struct kernel_side *side, int peer, bool is_used)
{
    const struct kernel_rank *rank = step->rank;
    if (!is_used)
        return span_of(0, 0);
    if (step->op->layout == BLOCKS_BY_HOST)
        peer = LOAD(int32_t, &rank->ranks_by_host[step->segment * rank->local_count + peer]);
    return block_at(step, side, (uint32_t)peer);
}

INLINE struct device_span piece_of(const struct step *step, struct device_span block)
{
    return subspan(block, (uint64_t)step->piece * step->op->piece_bytes, step->op->piece_bytes);
}

INLINE struct device_span chunk_of(const struct step *step, struct device_span block)
{
    return subspan(piece_of(step, block), (uint64_t)step->chunk * step->op->chunk_bytes, step->op->chunk_bytes);
}

/* What this rank reduces in this step, and where its result goes. */
INLINE struct device_span own_input(const struct step *step)
{
    return block_for(step, &step->op->send, step->rank->local, step->op->sources);
}

INLINE struct device_span own_result(const struct step *step)
{
    return block_for(step, &step->op->recv, step->rank->local, step->op->targets);
}

/* ---- The host's slots ---- */

INLINE struct slot_flags *host_flags(const struct step *step)
{
    return &step->rank->host->slots[step->op->lane][step->piece % SLOTS];
}

/* Where this step's chunk of the `index`th block lies. It agrees with forward_copy(). */
FUNCTION device_address host_place(const struct step *step, bool is_result, uint32_t index, struct device_span block)
{
    const struct kernel_op *op = step->op;
    device_address slot = host_slot(step->rank->slots, op->lane, step->piece, is_result);
    uint64_t stride = op->layout == BLOCKS_PINNED ? op->piece_bytes : piece_of(step, block).bytes;
    return slot + (index * stride + (uint64_t)step->chunk * step->op->chunk_bytes) * op->widening;
}

FUNCTION bool host_is_done(const struct step *step)
{
    /* pairs with forward_complete() */
    return flag_load_acquire(&host_flags(step)->done) == step->piece + 1 || wait_for(step, THE_HOST);
}

/* The last block to fill its chunk hands the slot over. */
FUNCTION void host_post(const struct step *step)
{
    flag *filled = &step->rank->state->lanes[step->op->lane].filled_blocks[step->piece % SLOTS];
    if (flag_fetch_add(filled, 1) + 1 < step->op->channels) /* pairs with itself in the other blocks */
        return;
    flag_store_relaxed(filled, 0);
    flag_store_release(&host_flags(step)->post, step->op->post); /* pairs with forward_posted_work() */
}

/* ---- Preparing one peer's part of a step ---- */

FUNCTION bool prepare_push(const struct step *step, int peer)
{
    const struct kernel_op *op = step->op;
    struct device_span block = block_for(step, &op->send, peer, has_rank(op->push_to, peer));
    struct device_span chunk = chunk_of(step, block);
    if (!has_rank(op->peers, peer) || (!chunk.bytes && !step->is_first))
        return true;
    step->move->inputs[peer] = chunk.start;
    step->move->sizes[peer] = (uint32_t)chunk.bytes;
    return fifo_reserve(step, op->fifo, peer, &op->send, chunk, block.bytes);
}

/* `block` gives the size that is expected. A collective takes its own input straight from the send buffer. */
FUNCTION bool prepare_input(const struct step *step, int peer, struct device_span block)
{
    const struct kernel_op *op = step->op;
    if (has_rank(op->peers, peer))
        return (!chunk_of(step, block).bytes && !step->is_first) || fifo_peek(step, op->fifo, peer, block.bytes);
    if (!has_rank(op->sources, peer))
        return true;
    struct device_span own = own_input(step);
    step->move->inputs[peer] = chunk_of(step, own).start;
    step->move->scalars[peer] = own_scalar(op);
    return own.bytes == block.bytes || refuse_peer(step, peer, true, own.bytes, block.bytes);
}

FUNCTION bool prepare_receive(const struct step *step, int peer, bool gathers)
{
    const struct kernel_op *op = step->op;
    struct device_span block = block_for(step, &op->recv, peer, has_rank(gathers ? op->owners : op->sources, peer));
    struct device_span chunk = chunk_of(step, block);
    step->move->outputs[peer] = chunk.start;
    step->move->sizes[peer] = (uint32_t)chunk.bytes;
    if (gathers && op->gathers_own_input) {
        step->move->inputs[peer] = chunk_of(step, block_for(step, &op->send, peer, true)).start;
        return true;
    }
    if (gathers)
        return !chunk.bytes || fifo_peek(step, FIFO_RESULTS, peer, block.bytes);
    return prepare_input(step, peer, block);
}

FUNCTION bool prepare_term(const struct step *step, int peer)
{
    return prepare_input(step, peer, has_rank(step->op->sources, peer) ? own_input(step) : span_of(0, 0));
}

FUNCTION bool prepare_result(const struct step *step, int peer)
{
    struct device_span block = own_result(step), chunk = chunk_of(step, block);
    if (!has_rank(step->op->targets, peer) || !chunk.bytes)
        return true;
    if (peer != step->rank->local)
        return fifo_reserve(step, FIFO_RESULTS, peer, &step->op->recv, chunk, block.bytes);
    step->move->outputs[peer] = chunk.start;
    return true;
}

/* An upload or a download has no peers. It moves as many blocks in a step as there could be. */
FUNCTION void prepare_forward(const struct step *step, int entry, bool downloads)
{
    const struct kernel_side *side = downloads ? &step->op->recv : &step->op->send;
    uint32_t index = step->segment * MAX_IPC_RANKS + (uint32_t)entry;
    if (index >= side->blocks)
        return;
    struct device_span block = block_at(step, side, index), chunk = chunk_of(step, block);
    device_address place = host_place(step, downloads, index, block);
    step->move->inputs[entry] = downloads ? place : chunk.start;
    step->move->outputs[entry] = downloads ? chunk.start : place;
    step->move->sizes[entry] = (uint32_t)chunk.bytes;
}

FUNCTION bool prepare(const struct step *step, int stage, int peer)
{
    struct move *move = step->move;
    move->inputs[peer] = move->outputs[peer] = move->sizes[peer] = 0;
    move->fills[peer] = move->takes[peer] = FIFO_KINDS;
    move->reads_in_place[peer] = false;
    switch (stage) {
    case STAGE_PUSH: return prepare_push(step, peer);
    case STAGE_RECEIVE: return prepare_receive(step, peer, false);
    case STAGE_GATHER: return prepare_receive(step, peer, true);
    case STAGE_REDUCE: return prepare_term(step, peer) && prepare_result(step, peer);
    case STAGE_REDUCE_TO_HOST:
        move->outputs[peer] = peer ? 0 : host_place(step, false, step->segment, own_input(step));
        return prepare_term(step, peer);
    case STAGE_FROM_HOST:
        move->inputs[peer] = host_place(step, true, step->segment, own_result(step));
        return (peer || host_is_done(step)) && prepare_result(step, peer);
    default:
        prepare_forward(step, peer, stage == STAGE_DOWNLOAD);
        return stage == STAGE_UPLOAD || peer || host_is_done(step);
    }
}

/* ---- Moving the data ---- */

INLINE struct threads whole_block(void)
{
    struct threads all = {(uint64_t)THREAD, (uint64_t)THREADS};
    return all;
}

INLINE bool has_copy(const struct move *move, int peer)
{
    return move->sizes[peer] && move->outputs[peer] && move->outputs[peer] != move->inputs[peer];
}

/* The warps are dealt out among the peers, so that all links are busy at once. */
FUNCTION void copy_each(const struct move *move, int count)
{
    int copies = 0;
    for (int peer = 0; peer < count; peer++)
        copies += has_copy(move, peer);
    if (!copies)
        return;
    int groups = (int)least((uint64_t)copies, (uint64_t)(THREADS / WARP_THREADS));
    int group_threads = THREADS / WARP_THREADS / groups * WARP_THREADS;
    struct threads group = {(uint64_t)(THREAD % group_threads), (uint64_t)group_threads};
    for (int peer = 0, number = 0; peer < count; peer++) {
        struct outputs to = {&move->outputs[peer], 1};
        if (has_copy(move, peer) && number++ % groups == THREAD / group_threads)
            copy(move->inputs[peer], to, move->sizes[peer], group);
    }
}

/* The sources are consecutive ranks. */
FUNCTION void reduce_inputs(const struct step *step)
{
    const struct kernel_op *op = step->op;
    const struct move *move = step->move;
    int first = 0, count = 0;
    for (int peer = step->rank->local_count - 1; peer >= 0; peer--) {
        first = has_rank(op->sources, peer) ? peer : first;
        count += has_rank(op->sources, peer);
    }
    struct outputs outputs = {move->outputs, step->rank->local_count};
    uint64_t bytes = chunk_of(step, own_input(step)).bytes;
    struct reduction all = {(tutti_type)op->type,  op->op,  bytes, count,           &move->inputs[first],
                            &move->scalars[first], outputs, false, op->widening > 1};
    reduce(&all, whole_block());
}

/* A result in float32 is narrowed as a sum of one input. */
FUNCTION void spread_host_result(const struct step *step)
{
    const struct move *move = step->move;
    struct outputs outputs = {move->outputs, step->rank->local_count};
    uint64_t bytes = chunk_of(step, own_result(step)).bytes;
    struct reduction one = {
        (tutti_type)step->op->type, TUTTI_SUM, bytes, 1, move->inputs, move->scalars, outputs, true, false};
    if (step->op->widening > 1)
        reduce_elements(&one, 0, whole_block());
    else
        copy(move->inputs[0], outputs, bytes, whole_block());
}

/* ---- A step ---- */

INLINE bool stage_forwards(int stage)
{
    return stage == STAGE_UPLOAD || stage == STAGE_DOWNLOAD;
}

INLINE bool stage_fills_host_slot(int stage)
{
    return stage == STAGE_UPLOAD || stage == STAGE_REDUCE_TO_HOST;
}

/* How many steps it takes for each piece. */
INLINE uint32_t stage_segments(const struct kernel_op *op, int stage)
{
    bool is_late = stage == STAGE_FROM_HOST || stage == STAGE_GATHER || stage == STAGE_DOWNLOAD;
    uint32_t blocks = is_late ? op->recv.blocks : op->send.blocks;
    return blocks <= 1 ? 1 : stage_forwards(stage) ? (blocks - 1) / MAX_IPC_RANKS + 1 : blocks;
}

/* Returns whether it has run. After a failure the FIFOs are out of step, so no step runs again. */
FUNCTION bool try_step(const struct step *step, int stage)
{
    const struct kernel_rank *rank = step->rank;
    const struct move *move = step->move;
    int count = stage_forwards(stage) ? (int)MAX_IPC_RANKS : rank->local_count;
    bool is_ready = THREAD != THREADS - 1 || !flag_load_relaxed(&rank->state->has_failed);
    EACH_PEER(count)
        is_ready &= prepare(step, stage, peer);
    if (!block_all(is_ready))
        return false;

    if (stage == STAGE_REDUCE || stage == STAGE_REDUCE_TO_HOST)
        reduce_inputs(step);
    else if (stage == STAGE_FROM_HOST)
        spread_host_result(step);
    else
        copy_each(move, count);
    block_sync();

    EACH_PEER(count)
        is_ready &= fifo_read_is_valid(step, peer);
    if (!block_all(is_ready))
        return false;
    EACH_PEER(count) {
        if (move->fills[peer] != FIFO_KINDS)
            fifo_post(rank, move->fills[peer], peer);
        if (move->takes[peer] != FIFO_KINDS)
            fifo_return_credit(rank, move->takes[peer], peer);
    }
    if (THREAD == 0 && stage_fills_host_slot(stage) && step->segment + 1 == stage_segments(step->op, stage))
        host_post(step);
    return true;
}

#endif
