/* Flags are words in pinned memory that order streams of different processes or graphs, and the host. A graph replays
 * the values that it was captured with, so a flag is set, waited for and reset, never counted up. Before each wait a
 * stream writes its wait_record, so the proxy thread can name the late rank, or end the wait, with no driver call. */
#include "device/device.h"

/* From its high bits down, wait_record.wait holds the awaited value, the kind of call, and 1 + the flag's index. */
enum { INDEX_BITS = 20, KIND_BITS = 64 - FLAG_VALUE_BITS - INDEX_BITS };

/* A kind is stored as (kind - CALL_SEND) mod CALL_KIND_COUNT. That fits KIND_BITS for each kind that a device runs. */
static_assert(CALL_KIND_COUNT - CALL_SEND + CALL_ALLTOALL < 1 << KIND_BITS, "the kinds of call fit a wait record");

static void submit(const struct work *work)
{
    struct device_context *context = work->context;
    if (context->op_count)
        vendor->mem_ops(work->step_stream, context->ops, context->op_count);
    context->op_count = 0;
}

static void add(const struct work *work, bool waits, flag *target, uint64_t value)
{
    struct device_context *context = work->context;
    if (context->op_count == MAX_MEM_OPS)
        submit(work);
    char *address = context->pinned.device + ((char *)target - context->pinned.host);
    context->ops[context->op_count++] = (struct mem_op){waits, address, value};
    context->ops_end_in_wait = waits;
}

static void end_waits(const struct work *work)
{
    if (!work->context->ops_end_in_wait)
        return;
    add(work, false, &work->context->records[work->substream].wait, 0);
    add(work, false, &work->context->records[work->substream].has_moved, 1);
}

void flag_write(const struct work *work, flag *target, uint64_t value)
{
    end_waits(work);
    add(work, false, target, value);
}

void flag_wait(const struct work *work, flag *target, uint64_t value)
{
    uint64_t index = (uint64_t)(target - work->context->flags);
    unsigned kind = (work->call.kind + CALL_KIND_COUNT - CALL_SEND) % CALL_KIND_COUNT;
    uint64_t encoded = (value << KIND_BITS | kind) << INDEX_BITS | (1 + index);
    add(work, false, &work->context->records[work->substream].wait, encoded);
    add(work, true, target, value);
}

void flags_flush(const struct work *work)
{
    end_waits(work);
    submit(work);
}

bool substream_is_blocked(const struct device_context *context, int substream, struct stream_wait *wait)
{
    flag *word = &context->records[substream].wait;
    uint64_t encoded = atomic_load(word);
    if (!encoded)
        return false;
    wait->index = encoded % (1 << INDEX_BITS) - 1;
    wait->kind = ((encoded >> INDEX_BITS) % (1 << KIND_BITS) + CALL_SEND) % CALL_KIND_COUNT;
    wait->wanted = encoded >> (INDEX_BITS + KIND_BITS);
    wait->found = atomic_load(&context->flags[wait->index]);
    return wait->found != wait->wanted && atomic_load(word) == encoded;
}

bool substream_has_moved(const struct device_context *context, int substream)
{
    flag *word = &context->records[substream].has_moved;
    bool has_moved = atomic_load(word);
    if (has_moved)
        atomic_store(word, 0);
    return has_moved;
}
