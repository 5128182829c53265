/* Forwarding through the host. An operation is cut into pieces. The stream copies each into a pinned slot, the host
 * runs an ordinary operation on it, and the stream copies the result back; meanwhile the other slot is filled or
 * emptied. A rank whose buffers are on the host cuts its collectives alike, and makes the copies itself. */
#include "coll/coll.h"
#include "device/device.h"

#include <string.h>

/* The memory has the notes, the flags and a scalar; then two slots for each track. A collective's has two halves. */
enum { HEAD_BYTES = 4096, SCALAR_OFFSET = HEAD_BYTES - JOB_LINE, SLOT_FLAGS = 2, DONE = 1 };
enum side { SEND, RECV, SIDES };

static size_t half_bytes(const struct station *station)
{
    return max_size(station->staging_bytes / 8, JOB_LINE * (size_t)station->team->size);
}

size_t forward_message_piece(const struct station *station)
{
    return station->staging_bytes / 64;
}

/* Tracks for sends and for receives alternate, so a small communicator needs only the first few. */
static size_t track_offset(const struct station *station, size_t track)
{
    return HEAD_BYTES +
           (track ? SLOTS * (SIDES * half_bytes(station) + (track - 1) * forward_message_piece(station)) : 0);
}

size_t forward_memory_bytes(const struct station *station)
{
    size_t lanes = station->device.vendor == TUTTI_HOST ? 0 : min_size(LANES, (size_t)station->team->size);
    return round_up(track_offset(station, 1 + 2 * lanes), HEAD_BYTES);
}

struct forward_slot forward_slot(const struct station *station, int track, size_t piece)
{
    size_t slot = piece % SLOTS, bytes = track ? forward_message_piece(station) : SIDES * half_bytes(station);
    flag *flags = &station->flags[((size_t)track * SLOTS + slot) * SLOT_FLAGS];
    return (struct forward_slot){flags, flags + 1,
                                 station->pinned.host + track_offset(station, (size_t)track) + slot * bytes};
}

/* The most that a piece has of each block. */
static size_t piece_bytes(const struct work *work)
{
    const struct station *station = work->station;
    if (work_is_message(work))
        return forward_message_piece(station);
    size_t blocks = call_deals(&work->call) || call_gathers(&work->call) ? (size_t)station->team->size : 1;
    return half_bytes(station) / blocks / JOB_LINE * JOB_LINE;
}

static size_t own_pieces(const struct work *work)
{
    return count_pieces(call_largest_block(&work->call, work->station->team->size), piece_bytes(work));
}

static int count_blocks(const struct work *work, enum side side)
{
    return (side == SEND ? call_deals : call_gathers)(&work->call) ? work->station->team->size : 1;
}

static char *half_of(const struct work *work, size_t piece, enum side side)
{
    return forward_slot(work->station, work->track, piece).memory +
           (side == RECV && !work_is_message(work) ? half_bytes(work->station) : 0);
}

/* In a slot, the blocks of a piece lie back to back. */
static void move_piece(const struct work *work, size_t piece, enum side side, void *stream)
{
    char *slot = half_of(work, piece, side);
    size_t most = piece_bytes(work);
    for (int rank = 0; rank < count_blocks(work, side); rank++) {
        struct span part = span_piece((side == SEND ? call_outgoing : call_incoming)(&work->call, rank), piece, most);
        char *to = side == SEND ? slot : part.start, *from = side == SEND ? part.start : slot;
        if (work->station->device.vendor != TUTTI_HOST)
            stream_copy(stream, to, from, part.bytes);
        else if (part.bytes)
            memcpy(to, from, part.bytes);
        slot += part.bytes;
    }
}

/* ---- The stream's side ---- */

bool forward_is_ending(const struct work *work)
{
    return work->turn + 1 == own_pieces(work) + SLOTS;
}

bool forward_turn(struct work *work, void *stream)
{
    const struct station *station = work->station;
    const struct call *call = &work->call;
    bool is_last = forward_is_ending(work);
    size_t turn = work->turn++, pieces = own_pieces(work);
    struct forward_slot slot = forward_slot(station, work->track, turn);
    struct signals signals;
    signals_start(&signals, work, stream);
    if (turn >= SLOTS) {
        signals_await(&signals, slot.done, DONE);
        signals_set(&signals, slot.done, 0);
        signals_send(&signals);
        move_piece(work, turn - SLOTS, RECV, stream);
    }
    if (turn == 0 && call->reducer.is_on_device)
        stream_put_scalar(stream, call, station->pinned.host + SCALAR_OFFSET);
    if (turn < pieces) {
        move_piece(work, turn, SEND, stream);
        signals_set(&signals, slot.post,
                    work_is_message(work) ? message_post(call_largest_block(call, 1), call->root) : (uintptr_t)work);
        signals_send(&signals);
    }
    return is_last;
}

/* ---- The host's side ---- */

static void cut_side(struct work *work, enum side side, struct blocks *blocks)
{
    size_t ranks = (size_t)work->station->team->size, piece = work->errand.piece, most = piece_bytes(work);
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

/* Tells whether the next piece is in its slot, and if so makes the call for it. */
static bool take_piece(struct work *work)
{
    const struct station *station = work->station;
    struct errand *errand = &work->errand;
    flag *post = forward_slot(station, 0, errand->piece).post;
    if (station->device.vendor == TUTTI_HOST) {
        move_piece(work, errand->piece, SEND, NULL);
    } else if (errand->piece < own_pieces(work)) {
        if (!load_acquire(post)) /* pairs with the stream's write, which follows its copies */
            return false;
        store_relaxed(post, 0);
    }
    errand->call = work->call;
    cut_side(work, SEND, &errand->call.send);
    cut_side(work, RECV, &errand->call.recv);
    if (work->call.reducer.is_on_device)
        memcpy(&errand->call.reducer.scalar, station->pinned.host + SCALAR_OFFSET, sizeof(uint64_t));
    errand->call.reducer.is_on_device = false;
    return true;
}

/* The stream's last piece is held back until the whole call has succeeded. */
static void give_piece(struct work *work)
{
    const struct errand *errand = &work->errand;
    size_t last = own_pieces(work) - 1;
    if (work->station->device.vendor == TUTTI_HOST)
        move_piece(work, errand->piece, RECV, NULL);
    else if (errand->piece < last || errand->piece + 1 == errand->pieces) /* pairs with the stream's wait */
        store_release(forward_slot(work->station, 0, min_size(errand->piece, last)).done, DONE);
}

static enum step follow(struct work *work, enum step step)
{
    struct errand *errand = &work->errand;
    struct team *team = work->station->team;
    if (step != STEP_DONE || !work->station->forwards)
        return step;
    if (errand->is_counting) {
        errand->pieces = errand->count;
    } else {
        give_piece(work);
        errand->piece++;
    }
    errand->is_counting = errand->is_running = false;
    team->shm_moves++;
    return errand->piece == errand->pieces ? STEP_DONE : STEP_MOVED;
}

enum step errand_step(struct work *work)
{
    struct team *team = work->station->team;
    if (work->errand.is_running)
        return follow(work, coll_step(team));
    team->culprit = team->rank;
    work->errand.is_running = take_piece(work);
    return work->errand.is_running ? follow(work, coll_start(team, &work->errand.call)) : STEP_IDLE;
}

enum step errand_start(struct work *work)
{
    struct errand *errand = &work->errand;
    struct team *team = work->station->team;
    team->history =
        hash_mix(team->history, work->signature + work->is_direct); /* so that no piece passes for another call's */
    *errand =
        (struct errand){.call = {CALL_BARRIER, .type = TUTTI_UINT8, .reducer = {OP_NONE, 1, .commutative = true}}};
    if (work->station->forwards) {
        errand->pieces = errand->count = own_pieces(work);
        if (!call_has_private_sizes(&work->call))
            return errand_step(work);
        struct blocks count = {(char *)&errand->count, sizeof errand->count};
        errand->call = (struct call){CALL_ALLREDUCE, .type = TUTTI_UINT64, .send = count, .recv = count,
                                     .reducer = {TUTTI_MAX, sizeof errand->count, .commutative = true}};
        errand->is_counting = true;
    }
    errand->is_running = true;
    return follow(work, coll_start(team, &errand->call));
}
