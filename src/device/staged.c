/* The staged route: ranks on one host, with peer access or IPC. In each round of a collective, a rank copies a piece of
 * its input to its staging memory, passes a barrier of flags, reads its peers' pieces, and passes a second barrier. A
 * message is written to the receiver's memory. So once a rank's stream has passed an operation, no peer needs it. */
#include "device/device.h"

enum {
    SCALAR_BYTES = 256,         /* staging memory starts with this rank's scalar; then come three equal regions */
    TWO_SHOT_BYTES = 256 << 10, /* from this size, an allreduce is a reduce-scatter and an allgather */
    ALIGNMENT = 128,
};
enum region { INPUT, RESULT, MESSAGES, REGIONS };

/* Each ordered pair of ranks has a flag for each barrier and each message slot. A rank that has passed one barrier
 * knows that its peers have reset the flags of the other. */
enum barrier { STAGED, CONSUMED, BARRIERS };
enum { PAIR_FLAGS = BARRIERS + SLOTS };

size_t staged_memory_bytes(const struct device_context *context)
{
    return SCALAR_BYTES + REGIONS * context->staging_bytes;
}

size_t staged_flag_count(int ranks)
{
    return (size_t)ranks * (size_t)ranks * PAIR_FLAGS;
}

static flag *flag_of(const struct device_context *context, int from, int to, size_t which)
{
    return &context->flags[(size_t)(to * context->team->size + from) * PAIR_FLAGS + which];
}

int staged_flag_peer(const struct device_context *context, size_t index)
{
    int pair = (int)(index / PAIR_FLAGS), to = pair / context->team->size;
    return to == context->team->rank ? pair % context->team->size : to;
}

static char *region_of(const struct device_context *context, int rank, enum region region)
{
    return context->staging[rank] + SCALAR_BYTES + region * context->staging_bytes;
}

static size_t share_of(const struct device_context *context, int shares)
{
    return context->staging_bytes / (size_t)shares / ALIGNMENT * ALIGNMENT;
}

/* ---- Messages ---- */

/* A slot's flag is 0 while the slot is free, and otherwise 1 + the size of the whole message. */
static bool message_step(struct work *work)
{
    const struct device_context *context = work->context;
    bool sends = work->call.kind == CALL_SEND;
    int own = context->team->rank, from = sends ? own : work->call.root, to = sends ? work->call.root : own;
    struct span whole = sends ? call_outgoing(&work->call, to) : call_incoming(&work->call, from);
    size_t slot_bytes = share_of(context, context->team->size * SLOTS), pieces = count_pieces(whole.bytes, slot_bytes);
    size_t step = work->step++, index = sends ? step : step - 1;
    if (index < pieces) {
        struct span piece = span_piece(whole, index, slot_bytes);
        char *slot = region_of(context, to, MESSAGES) + ((size_t)from * SLOTS + index % SLOTS) * slot_bytes;
        flag *state = flag_of(context, from, to, BARRIERS + index % SLOTS);
        flag_wait(work, state, sends ? 0 : 1 + whole.bytes);
        flags_flush(work);
        stream_copy(work->step_stream, sends ? slot : piece.start, sends ? piece.start : slot, piece.bytes);
        flag_write(work, state, sends ? 1 + whole.bytes : 0);
        flags_flush(work);
    }
    return step == pieces;
}

/* ---- Collectives ---- */

struct round {
    const struct work *work;
    const struct call *call;
    const struct device_context *context;
    void *stream;
    int own, ranks;
    size_t index, piece_bytes;
    bool has_two_shots;
};

static struct span outgoing(const struct round *round, int to)
{
    struct span whole = call_connects(round->call, round->own, to) ? call_outgoing(round->call, to) : (struct span){0};
    return span_piece(whole, round->index, round->piece_bytes);
}

static struct span incoming(const struct round *round, int from)
{
    struct span whole =
        call_connects(round->call, from, round->own) ? call_incoming(round->call, from) : (struct span){0};
    return span_piece(whole, round->index, round->piece_bytes);
}

/* Whether the round's barriers include `peer`. In gatherv, scatterv and alltoallv only a pair knows its block's size,
 * so each pair has its own number of rounds. A direct work needs no flags: run_staged() orders it with events. */
static bool syncs_with(const struct round *round, int peer)
{
    return peer != round->own && !round->work->is_direct &&
           (!call_has_private_sizes(round->call) || round->index == 0 || outgoing(round, peer).bytes ||
            incoming(round, peer).bytes);
}

/* A hash of the call, so that ranks whose calls differ block instead of reading each other's data. */
static uint64_t flag_value(const struct round *round, int from, int to)
{
    const struct call *call = round->call;
    size_t bytes = 0;
    if (call_has_private_sizes(call) && call_connects(call, from, to))
        bytes = from == round->own ? call_outgoing(call, to).bytes : call_incoming(call, from).bytes;
    return hash_mix(round->work->signature, bytes) >> (64 - FLAG_VALUE_BITS) | 1;
}

static void barrier_arrive(const struct round *round, enum barrier barrier)
{
    int own = round->own;
    for (int peer = 0; peer < round->ranks; peer++)
        if (syncs_with(round, peer))
            flag_write(round->work, flag_of(round->context, own, peer, barrier), flag_value(round, own, peer));
    flags_flush(round->work);
}

static void barrier_wait(const struct round *round, enum barrier barrier)
{
    int own = round->own;
    for (int peer = 0; peer < round->ranks; peer++)
        if (syncs_with(round, peer))
            flag_wait(round->work, flag_of(round->context, peer, own, barrier), flag_value(round, peer, own));
    for (int peer = 0; peer < round->ranks; peer++)
        if (syncs_with(round, peer))
            flag_write(round->work, flag_of(round->context, peer, own, barrier), 0);
    flags_flush(round->work);
}

static char *staged_for(const struct round *round, int from, int to)
{
    return region_of(round->context, from, INPUT) + (call_scatters(round->call) ? (size_t)to * round->piece_bytes : 0);
}

/* The offsets of the slice that this rank reduces for all in a two-shot round. */
static void own_slice(const struct round *round, size_t *start, size_t *end)
{
    size_t bytes = outgoing(round, round->own).bytes;
    size_t share = round_up(count_pieces(bytes, (size_t)round->ranks), ALIGNMENT);
    *start = min_size((size_t)round->own * share, bytes);
    *end = min_size(*start + share, bytes);
}

static void copy_other_slices(const struct round *round, char *to, const char *from)
{
    size_t start, end;
    own_slice(round, &start, &end);
    stream_copy(round->stream, to, from, start);
    stream_copy(round->stream, to + end, from + end, outgoing(round, round->own).bytes - end);
}

static void stage(const struct round *round)
{
    if (round->index == 0)
        stream_put_scalar(round->stream, round->call, round->context->staging[round->own]);
    if (round->has_two_shots) {
        copy_other_slices(round, staged_for(round, round->own, 0), outgoing(round, 0).start);
        return;
    }
    for (int peer = 0; peer < round->ranks; peer++) {
        struct span piece = outgoing(round, peer);
        if (peer == round->own || !piece.bytes)
            continue;
        stream_copy(round->stream, staged_for(round, round->own, peer), piece.start, piece.bytes);
        if (!call_scatters(round->call))
            break;
    }
}

static const char *input_from(const struct round *round, int rank)
{
    return rank == round->own ? outgoing(round, rank).start : staged_for(round, rank, round->own);
}

static void reduce_inputs(const struct round *round)
{
    struct span output = incoming(round, 0);
    size_t start = 0, end = output.bytes;
    if (round->has_two_shots)
        own_slice(round, &start, &end);
    if (start == end)
        return;
    struct reduce_args args = {end - start, .output_count = 1, .outputs = {output.start + start}};
    for (int rank = 0; rank < round->ranks && call_connects(round->call, rank, round->own); rank++) {
        args.scales[args.input_count] = round->context->staging[rank];
        args.inputs[args.input_count++] = input_from(round, rank) + start;
        if (round->has_two_shots && rank != round->own)
            args.outputs[args.output_count++] = region_of(round->context, rank, RESULT) + start;
    }
    stream_reduce(round->stream, round->call, &args);
}

/* Each rank starts at a different peer, to spread the load over the links. */
static void copy_inputs(const struct round *round)
{
    for (int distance = 0; distance < round->ranks; distance++) {
        int rank = (round->own + distance) % round->ranks;
        struct span piece = incoming(round, rank);
        stream_copy(round->stream, piece.start, input_from(round, rank), piece.bytes);
    }
}

bool staged_step(struct work *work)
{
    if (work_is_message(work))
        return message_step(work);
    const struct device_context *context = work->context;
    const struct call *call = &work->call;
    int ranks = context->team->size;
    size_t step = work->step++, largest = call_largest_block(call, ranks);
    struct round round = {work, call, context, work->step_stream, context->team->rank, ranks, .index = step / 2};
    round.piece_bytes = share_of(context, call_scatters(call) ? ranks : 1);
    round.has_two_shots =
        call->kind == CALL_ALLREDUCE && ranks > 2 && largest >= min_size(TWO_SHOT_BYTES, round.piece_bytes);
    if (step % 2) {
        barrier_wait(&round, STAGED);
        (work_reduces(work) ? reduce_inputs : copy_inputs)(&round);
        barrier_arrive(&round, CONSUMED);
        return false;
    }
    if (step) {
        struct round last = round;
        last.index--;
        barrier_wait(&last, CONSUMED);
        if (last.has_two_shots)
            copy_other_slices(&last, incoming(&last, 0).start, region_of(context, last.own, RESULT));
    }
    if (round.index == count_pieces(largest, round.piece_bytes))
        return true;
    stage(&round);
    barrier_arrive(&round, STAGED);
    return false;
}
