/* Flags are words in pinned memory that order streams of different processes or graphs, and the host. A graph replays
 * the values that it was captured with, so a flag is set, waited for and reset, never counted up. Before each wait a
 * stream writes its wait_record, so the proxy thread can name the late rank, or end the wait, with no driver call. */
#include "device/device.h"

/* From its high bits down, wait_record.wait holds the awaited value, the kind of call, and 1 + the flag's index. */
enum { INDEX_BITS = 20, KIND_BITS = 64 - FLAG_VALUE_BITS - INDEX_BITS };

static void flush(struct mem_ops *ops)
{
    if (ops->count)
        vendor->mem_ops(ops->stream, ops->list, ops->count);
    ops->count = 0;
}

static void add(struct mem_ops *ops, bool waits, flag *target, uint64_t value)
{
    const struct pinned *pinned = &ops->work->context->pinned;
    if (ops->count == MAX_MEM_OPS)
        flush(ops);
    ops->list[ops->count++] = (struct mem_op){waits, pinned->device + ((char *)target - pinned->host), value};
}

static struct wait_record *record_of(const struct mem_ops *ops)
{
    return &ops->work->context->records[ops->work->substream];
}

void mem_ops_start(struct mem_ops *ops, const struct work *work, void *stream)
{
    ops->work = work;
    ops->stream = stream;
    ops->count = 0;
    ops->waits = false;
}

static void end_waits(struct mem_ops *ops)
{
    if (!ops->waits)
        return;
    add(ops, false, &record_of(ops)->wait, 0);
    add(ops, false, &record_of(ops)->has_moved, 1);
    ops->waits = false;
}

void mem_ops_write(struct mem_ops *ops, flag *target, uint64_t value)
{
    end_waits(ops);
    add(ops, false, target, value);
}

void mem_ops_wait(struct mem_ops *ops, flag *target, uint64_t value)
{
    uint64_t index = (uint64_t)(target - ops->work->context->flags);
    add(ops, false, &record_of(ops)->wait, (value << KIND_BITS | ops->work->call.kind) << INDEX_BITS | (1 + index));
    add(ops, true, target, value);
    ops->waits = true;
}

void mem_ops_flush(struct mem_ops *ops)
{
    end_waits(ops);
    flush(ops);
}

bool substream_is_blocked(const struct device_context *context, int substream, struct stream_wait *wait)
{
    flag *word = &context->records[substream].wait;
    uint64_t encoded = atomic_load(word);
    if (!encoded)
        return false;
    wait->index = encoded % (1 << INDEX_BITS) - 1;
    wait->kind = (encoded >> INDEX_BITS) % (1 << KIND_BITS);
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
