/* The forward route. An operation is cut into pieces. The stream copies a piece into a pinned slot, the host runs an
 * ordinary operation on the slot, and the stream copies the result back; meanwhile the other slot is filled or emptied.
 * A rank that is attached to the host cuts its collectives in the same way, and uses memcpy(). */
#include "coll/coll.h"
#include "device/device.h"

#include <string.h>

/* The pinned memory starts with the wait records, the flags and a scalar. Then each substream has two slots. A slot for
 * collectives has a send half and a recv half. */
enum { HEAD_BYTES = 4096, SCALAR_OFFSET = HEAD_BYTES - PACK_BYTES, SLOT_FLAGS = 2, DONE = 1 };
enum side { SEND, RECV, SIDES };

static size_t half_bytes(const struct device_context *context)
{
    return max_size(context->staging_bytes / 8, PACK_BYTES * (size_t)context->team->size);
}

size_t forward_message_piece(const struct device_context *context)
{
    return context->staging_bytes / 64;
}

/* Send and receive substreams alternate, so a small communicator needs memory only for the first few. */
static size_t substream_offset(const struct device_context *context, size_t substream)
{
    return HEAD_BYTES +
           (substream ? SLOTS * (SIDES * half_bytes(context) + (substream - 1) * forward_message_piece(context)) : 0);
}

size_t forward_memory_bytes(const struct device_context *context)
{
    size_t pairs = context->device.vendor == TUTTI_HOST ? 0 : min_size(MESSAGE_SUBSTREAMS, (size_t)context->team->size);
    return round_up(substream_offset(context, 1 + 2 * pairs), HEAD_BYTES);
}

struct forward_slot forward_slot(const struct device_context *context, int substream, size_t piece)
{
    size_t slot = piece % SLOTS, bytes = substream ? forward_message_piece(context) : SIDES * half_bytes(context);
    flag *flags = &context->flags[((size_t)substream * SLOTS + slot) * SLOT_FLAGS];
    return (struct forward_slot){flags, flags + 1,
                                 context->pinned.host + substream_offset(context, (size_t)substream) + slot * bytes};
}

/* How much of each block one piece holds. */
static size_t piece_bytes(const struct work *work)
{
    const struct device_context *context = work->context;
    if (work_is_message(work))
        return forward_message_piece(context);
    size_t blocks = call_scatters(&work->call) || call_gathers(&work->call) ? (size_t)context->team->size : 1;
    return half_bytes(context) / blocks / PACK_BYTES * PACK_BYTES;
}

static size_t own_pieces(const struct work *work)
{
    return count_pieces(call_largest_block(&work->call, work->context->team->size), piece_bytes(work));
}

static char *half_of(const struct work *work, size_t piece, enum side side)
{
    return forward_slot(work->context, work->substream, piece).memory +
           (side == RECV && !work_is_message(work) ? half_bytes(work->context) : 0);
}

/* In a slot, the blocks of a piece lie back to back. */
static void move_piece(const struct work *work, size_t piece, enum side side)
{
    char *slot = half_of(work, piece, side);
    size_t most = piece_bytes(work);
    int blocks = (side == SEND ? call_scatters : call_gathers)(&work->call) ? work->context->team->size : 1;
    for (int rank = 0; rank < blocks; rank++) {
        struct span block = span_piece((side == SEND ? call_outgoing : call_incoming)(&work->call, rank), piece, most);
        char *to = side == SEND ? slot : block.start, *from = side == SEND ? block.start : slot;
        if (work->context->device.vendor != TUTTI_HOST)
            stream_copy(work->step_stream, to, from, block.bytes);
        else if (block.bytes)
            memcpy(to, from, block.bytes);
        slot += block.bytes;
    }
}

/* ---- The stream's side ---- */

bool forward_is_ending(const struct work *work)
{
    return work->context->forwards && work->step + 1 == own_pieces(work) + SLOTS;
}

bool forward_step(struct work *work)
{
    const struct device_context *context = work->context;
    const struct call *call = &work->call;
    bool is_last = forward_is_ending(work);
    size_t step = work->step++, pieces = own_pieces(work);
    struct forward_slot slot = forward_slot(context, work->substream, step);
    if (step >= SLOTS) {
        flag_wait(work, slot.done, DONE);
        flag_write(work, slot.done, 0);
        flags_flush(work);
        move_piece(work, step - SLOTS, RECV);
    }
    if (step == 0 && call->reducer.is_on_device)
        stream_put_scalar(work->step_stream, call, context->pinned.host + SCALAR_OFFSET);
    if (step < pieces) {
        move_piece(work, step, SEND);
        flag_write(work, slot.post,
                   work_is_message(work) ? message_post(call_largest_block(call, 1), call->root) : (uintptr_t)work);
        flags_flush(work);
    }
    return is_last;
}

/* ---- The host's side ---- */

static void slice_blocks(struct work *work, enum side side, struct blocks *blocks)
{
    size_t ranks = (size_t)work->context->team->size, piece = work->host_op.piece, most = piece_bytes(work);
    blocks->base = blocks->base ? half_of(work, piece, side) : NULL;
    blocks->bytes = min_size(blocks->bytes - min_size(piece * most, blocks->bytes), most);
    if (!blocks->counts)
        return;
    size_t *counts = work->arrays + 2 * (SIDES + side) * ranks, *offsets = counts + ranks, units = most / blocks->unit;
    for (size_t rank = 0, next = 0; rank < ranks; next += counts[rank++]) {
        counts[rank] = min_size(blocks->counts[rank] - min_size(piece * units, blocks->counts[rank]), units);
        offsets[rank] = next;
    }
    blocks->counts = counts;
    blocks->offsets = offsets;
}

/* Sets host_op.call to the call for the next piece. Returns false if the stream has yet to post that piece. */
static bool prepare_piece(struct work *work)
{
    const struct device_context *context = work->context;
    struct host_op *host_op = &work->host_op;
    flag *post = forward_slot(context, 0, host_op->piece).post;
    if (context->device.vendor == TUTTI_HOST) {
        move_piece(work, host_op->piece, SEND);
    } else if (host_op->piece < own_pieces(work)) {
        if (!load_acquire(post)) /* pairs with the stream's write, which follows its copies */
            return false;
        store_relaxed(post, 0);
    }
    host_op->call = work->call;
    slice_blocks(work, SEND, &host_op->call.send);
    slice_blocks(work, RECV, &host_op->call.recv);
    if (work->call.reducer.is_on_device)
        memcpy(&host_op->call.reducer.scalar, context->pinned.host + SCALAR_OFFSET, sizeof(uint64_t));
    host_op->call.reducer.is_on_device = false;
    return true;
}

/* Where sizes differ by rank, the call may outlast this rank's pieces, and yet fail. So its last piece completes last.
 */
static void complete_piece(struct work *work)
{
    const struct host_op *host_op = &work->host_op;
    size_t last = own_pieces(work) - 1;
    if (work->context->device.vendor == TUTTI_HOST)
        move_piece(work, host_op->piece, RECV);
    else if (host_op->piece < last || host_op->piece + 1 == host_op->pieces) /* pairs with the stream's wait */
        store_release(forward_slot(work->context, 0, min_size(host_op->piece, last)).done, DONE);
}

static enum step after_step(struct work *work, enum step step)
{
    struct host_op *host_op = &work->host_op;
    struct team *team = work->context->team;
    if (step != STEP_DONE || !work->context->forwards)
        return step;
    if (!host_op->is_counting) {
        complete_piece(work);
        host_op->piece++;
    }
    host_op->is_counting = host_op->is_running = false;
    team->shm_moves++;
    return host_op->piece == host_op->pieces ? STEP_DONE : STEP_MOVED;
}

enum step host_op_step(struct work *work)
{
    struct team *team = work->context->team;
    if (work->host_op.is_running)
        return after_step(work, coll_step(team));
    team->culprit = team->rank;
    work->host_op.is_running = prepare_piece(work);
    return work->host_op.is_running ? after_step(work, coll_start(team, &work->host_op.call)) : STEP_IDLE;
}

enum step host_op_start(struct work *work)
{
    struct host_op *host_op = &work->host_op;
    struct team *team = work->context->team;
    /* The history is compared among ranks, so pieces of different calls never match, even if they look alike. */
    team->history = hash_mix(team->history, work->signature + work->is_direct);
    *host_op = (struct host_op){.call = {CALL_BARRIER, .type = TUTTI_UINT8, .reducer = NO_REDUCER}};
    if (work->context->forwards) {
        host_op->pieces = own_pieces(work);
        if (!call_has_private_sizes(&work->call))
            return host_op_step(work);
        struct blocks count = {(char *)&host_op->pieces, sizeof host_op->pieces};
        host_op->call =
            (struct call){CALL_ALLREDUCE, .type = TUTTI_UINT64, .send = count, .recv = count,
                          .reducer = {TUTTI_MAX, .commutative = true, .operand_bytes = sizeof host_op->pieces}};
        host_op->is_counting = true; /* the ranks first agree on the number of pieces */
    }
    host_op->is_running = true;
    return after_step(work, coll_start(team, &host_op->call));
}
