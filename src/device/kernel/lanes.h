/* The general kernel. Each block polls all lanes of the launch in turn, whichever ranks they belong to, and takes any
 * step that is ready. So no operation waits behind another lane's, and ranks that share a launch need nothing to run at
 * the same time. Every branch here is taken by the whole block. */
#ifndef DEVICE_KERNEL_LANES_H
#define DEVICE_KERNEL_LANES_H

#include "device/kernel/stages.h"

/* After so many polls that find nothing, a block reports its waits and reads the abort word, which cross PCIe. */
enum { POLLS_PER_REPORT = 64 };

enum phase { PHASE_QUEUED, PHASE_ANNOUNCED, PHASE_RUNNING };

struct cursor {
    uint32_t piece, segment;
};

/* A block's progress in a lane. Thread 0 changes it, between two barriers. */
struct lane {
    struct cursor cursors[MAX_STAGES]; /* the next step of each stage */
    uint16_t op;                       /* 1 + the index of the current operation, or 0 at the end */
    uint8_t phase;
    bool has_reported;
};

struct block_memory {
    struct move move;
    struct lane lanes[MAX_OPS];
    int lane_count;
    uint64_t ended; /* what flag_fetch_add() gave thread 0 in end_op() */
};

#define BY_ONE_THREAD(...) \
    do {                   \
        block_sync();      \
        if (THREAD == 0) { \
            __VA_ARGS__;   \
        }                  \
        block_sync();      \
    } while (0)

INLINE const struct kernel_op *op_at(const struct launch_args *args, int number)
{
    return (const struct kernel_op *)((const char *)args + offsetof(struct launch_args, ops)) + (number - 1);
}

INLINE const struct kernel_rank *rank_of(const struct launch_args *args, const struct kernel_op *op)
{
    return (const struct kernel_rank *)((const char *)args + op->rank);
}

/* Which of the operation's chunks is this block's; or -1 if it has none. */
INLINE int chunk_index(const struct launch_args *args, const struct kernel_op *op)
{
    int channels = rank_of(args, op)->channels, index = BLOCK - op->first_channel;
    index += index < 0 ? channels : 0;
    return BLOCK < channels && index < op->channels ? index : -1;
}

/* Moves the lane to the first operation, from `number` on, in which this block has a part. */
FUNCTION void lane_enter(struct lane *lane, const struct launch_args *args, int number)
{
    while (number && chunk_index(args, op_at(args, number)) < 0)
        number = op_at(args, number)->next;
    for (int i = 0; i < MAX_STAGES; i++)
        lane->cursors[i].piece = lane->cursors[i].segment = 0;
    lane->op = (uint16_t)number;
    lane->phase = PHASE_QUEUED;
    lane->has_reported = false;
}

/* ---- The start and the end of an operation ---- */

/* It may read what any block wrote for the lane's earlier operations. */
FUNCTION bool earlier_ops_have_ended(const struct step *step)
{
    const flag *ended_ops = &step->rank->state->lanes[step->op->lane].ended_ops;
    return flag_load_acquire(ended_ops) == step->op->position; /* pairs with reset_lane() */
}

FUNCTION void announce(const struct step *step)
{
    if (step->op->lane || !step->op->post || step->chunk)
        return;
    STORE(uint64_t, &step->rank->host->scalar, own_scalar(step->op));
    uint64_t word = step->op->post + (step->op->layout == BLOCKS_PINNED ? WAITS_FOR_SPANS : 0);
    flag_store_release(&step->rank->host->work, word); /* pairs with forward_take_work() */
}

FUNCTION bool has_spans(const struct step *step)
{
    return flag_load_acquire(&step->rank->host->has_spans); /* pairs with forward_take_work() */
}

FUNCTION bool begin_op(const struct step *step, struct lane *lane)
{
    const struct kernel_op *op = step->op;
    if (lane->phase == PHASE_QUEUED) {
        if (op->position && !block_all(THREAD != 0 || earlier_ops_have_ended(step)))
            return false;
        BY_ONE_THREAD(announce(step), lane->phase = PHASE_ANNOUNCED);
    }
    if (op->layout == BLOCKS_PINNED && !block_all(THREAD != 0 || has_spans(step)))
        return false;
    BY_ONE_THREAD(lane->phase = PHASE_RUNNING);
    return true;
}

/* Whether no peer still reads this rank's buffers. */
FUNCTION bool buffers_are_free(const struct step *step)
{
    const struct kernel_op *op = step->op;
    bool are_free = true;
    EACH_PEER(step->rank->local_count) {
        if (has_rank(op->peers, peer) && (op->send.same_address || op->send.export_number))
            are_free &= fifo_is_drained(step, op->fifo, peer);
        if (has_rank(op->peers, peer) && (op->recv.same_address || op->recv.export_number))
            are_free &= fifo_is_drained(step, FIFO_RESULTS, peer);
    }
    return block_all(are_free);
}

FUNCTION void reset_lane(const struct step *step)
{
    const struct kernel_op *op = step->op;
    struct lane_state *state = &step->rank->state->lanes[op->lane];
    for (int slot = 0; op->post && slot < SLOTS; slot++)
        flag_store_relaxed(&step->rank->host->slots[op->lane][slot].done, 0);
    if (op->layout == BLOCKS_PINNED)
        flag_store_relaxed(&step->rank->host->has_spans, false);
    flag_store_relaxed(&state->ended_blocks, 0);
    if (op->next || op->position) /* pairs with earlier_ops_have_ended() */
        flag_store_release(&state->ended_ops, op->next ? op->position + 1 : 0);
}

/* The low half of ended_blocks counts the blocks, and the high half those that have failed. */
FUNCTION uint64_t count_ended_block(const struct step *step, bool has_failed)
{
    uint64_t own = 1 + ((uint64_t)has_failed << 32);
    if (step->op->channels == 1)
        return own;
    return own + flag_fetch_add(&step->rank->state->lanes[step->op->lane].ended_blocks, own); /* pairs with itself */
}

/* If any block has failed, the last to end fills all outputs, which no other block then writes. */
FUNCTION void end_op(const struct step *step, struct lane *lane, struct block_memory *shared, bool has_failed)
{
    const struct kernel_op *op = step->op;
    if (has_failed) {
        flag_store_relaxed(&step->rank->state->has_failed, true);
        EACH_PEER(step->rank->local_count)
            if (has_rank(op->peers, peer))
                fifo_revoke(step->rank, peer);
    }
    BY_ONE_THREAD(shared->ended = count_ended_block(step, has_failed));
    bool is_last = (uint32_t)shared->ended == op->channels;
    for (uint32_t block = 0; is_last && shared->ended >> 32 && block < op->output_blocks; block++)
        if (block + 1 != op->kept_block)
            fill_with_ones(block_at(step, &op->recv, block), whole_block());
    BY_ONE_THREAD(if (is_last) reset_lane(step); lane_enter(lane, step->args, op->next));
}

/* ---- Polling ---- */

/* A stage follows the one before it. A slot of the host is refilled only once this block has emptied it. */
FUNCTION bool stage_is_due(const struct kernel_op *op, const struct lane *lane, int index)
{
    struct cursor own = lane->cursors[index], before = lane->cursors[index ? index - 1 : 0];
    if (index && (before.piece < own.piece || (before.piece == own.piece && before.segment <= own.segment)))
        return false;
    if (stage_fills_host_slot(op->stages[index]) && own.piece >= lane->cursors[index + 1].piece + SLOTS)
        return false;
    return own.piece < op->pieces;
}

FUNCTION void cursor_advance(struct cursor *cursor, uint32_t segments)
{
    cursor->segment = (cursor->segment + 1) % segments;
    cursor->piece += cursor->segment == 0;
}

/* Tries one step of each stage, and returns whether any has run. */
FUNCTION bool advance_stages(struct step *step, struct lane *lane, bool *is_complete)
{
    const struct kernel_op *op = step->op;
    bool has_moved = false;
    for (int index = 0; index < MAX_STAGES && op->stages[index]; index++) {
        struct cursor *cursor = &lane->cursors[index];
        step->piece = cursor->piece;
        step->segment = cursor->segment;
        step->is_first = !step->piece && !step->segment && !step->chunk;
        if (stage_is_due(op, lane, index) && try_step(step, op->stages[index])) {
            BY_ONE_THREAD(cursor_advance(cursor, stage_segments(op, op->stages[index])));
            has_moved = true;
        }
        *is_complete = cursor->piece == op->pieces;
    }
    return has_moved;
}

FUNCTION bool must_abort(const struct step *step)
{
    if (flag_load_relaxed(&step->rank->state->has_failed))
        return true;
    return flag_load_acquire(&step->rank->host->must_abort); /* pairs with release_device() */
}

FUNCTION void note_report(const struct step *step, struct lane *lane, bool has_moved)
{
    if (has_moved)
        flag_store_relaxed(&step->rank->host->has_moved[wait_class_of(step->op)], true);
    lane->has_reported = !has_moved;
}

/* Returns whether the lane has made progress. */
FUNCTION bool lane_poll(struct lane *lane, const struct launch_args *args, struct block_memory *shared, bool reports)
{
    const struct kernel_op *op = op_at(args, lane->op);
    struct step step = {args,  op,     rank_of(args, op), &shared->move, 0, 0, (uint32_t)chunk_index(args, op),
                        false, reports};
    if (lane->phase != PHASE_RUNNING && !begin_op(&step, lane))
        return false;
    bool is_complete = false, has_moved = advance_stages(&step, lane, &is_complete);
    is_complete = is_complete && buffers_are_free(&step);
    if (reports || (lane->has_reported && (has_moved || is_complete)))
        BY_ONE_THREAD(note_report(&step, lane, has_moved || is_complete));
    bool has_failed = reports && !has_moved && !is_complete && !block_all(THREAD != 0 || !must_abort(&step));
    if (is_complete || has_failed)
        end_op(&step, lane, shared, has_failed);
    return has_moved || is_complete || has_failed;
}

FUNCTION void find_lanes(const struct launch_args *args, struct block_memory *shared)
{
    int count = 0;
    for (int number = 1; number <= (int)args->op_count; number++) {
        if (op_at(args, number)->position)
            continue;
        lane_enter(&shared->lanes[count], args, number);
        count += shared->lanes[count].op != 0;
    }
    shared->lane_count = count;
}

NOT_INLINED void run_lanes(const struct launch_args *args, struct block_memory *shared)
{
    BY_ONE_THREAD(find_lanes(args, shared));
    for (unsigned idle_polls = 0;;) {
        bool is_pending = false, has_moved = false;
        bool reports = idle_polls % POLLS_PER_REPORT == POLLS_PER_REPORT - 1;
        for (struct lane *lane = shared->lanes; lane < shared->lanes + shared->lane_count; lane++) {
            has_moved |= lane->op && lane_poll(lane, args, shared, reports);
            is_pending |= lane->op != 0;
        }
        if (!is_pending)
            return;
        idle_polls = has_moved ? 0 : idle_polls + 1;
        if (!has_moved)
            spin_pause();
    }
}

#endif
