/* An operation as the routes see it: which bytes go from each rank to each other. */
#include "base/pool.h"
#include "device/device.h"

#include <string.h>

enum { CALL_ARRAYS = 4 };

static void keep_arrays(struct blocks *blocks, size_t *kept, size_t ranks)
{
    if (!blocks->counts)
        return;
    blocks->counts = memcpy(kept, blocks->counts, ranks * sizeof *kept);
    blocks->offsets = memcpy(kept + ranks, blocks->offsets, ranks * sizeof *kept);
}

struct work *work_create(struct device_context *context, const struct call *call)
{
    size_t ranks = (size_t)context->team->size;
    size_t bytes = sizeof(struct work) + (call->varied ? 2 * CALL_ARRAYS * ranks * sizeof(size_t) : 0);
    struct work *work = pool_alloc(bytes);
    if (!work)
        return NULL;
    *work = (struct work){*call, .context = context, .stream = context->stream, .bytes = bytes};
    list_init(&work->in_proxy);
    if (call->varied) {
        keep_arrays(&work->call.send, work->arrays, ranks);
        keep_arrays(&work->call.recv, work->arrays + 2 * ranks, ranks);
    }
    if (!work_is_message(work))
        work->signature = call_signature(call, (int)ranks);
    return work;
}

void work_destroy(struct work *work)
{
    pool_free(work, work->bytes);
}

static tutti_status check_address(struct work *work, const void *address, const char *name)
{
    tutti_device own = work->context->device;
    const char *maker = tutti_vendor_name(own.vendor);
    struct pointer_info found = vendor->locate(address);
    work->is_peer_accessible &= found.is_peer_accessible;
    if (found.kind == MEMORY_PAGEABLE)
        return fail(TUTTI_ERR_ARGUMENT, "%s (%p) is not device memory, but the communicator is on %s:%d", name, address,
                    maker, own.index);
    if (found.kind == MEMORY_DEVICE && found.index != own.index)
        return fail(TUTTI_ERR_ARGUMENT, "%s (%p) is on %s:%d, but the communicator is on %s:%d", name, address, maker,
                    found.index, maker, own.index);
    return TUTTI_OK;
}

static tutti_status check_blocks(struct work *work, const struct blocks *blocks, const char *name)
{
    for (int rank = 0; blocks->base && rank < (blocks->counts ? work->context->team->size : 1); rank++)
        if (block_bytes(blocks, rank))
            return check_address(work, block_start(blocks, rank), name);
    return TUTTI_OK;
}

tutti_status work_check(struct work *work)
{
    struct device_context *context = work->context;
    const struct reducer *reducer = &work->call.reducer;
    tutti_status status;
    work->is_peer_accessible = true;
    device_select(context->device);
    if ((status = check_blocks(work, &work->call.send, "send")) ||
        (status = check_blocks(work, &work->call.recv, "recv")) ||
        (reducer->is_on_device && (status = check_address(work, (void *)reducer->scalar, "the operator's scalar")))) {
        device_leave();
        return status;
    }
    work->capture = vendor->capture(work->stream);
    if (work->stream != context->checked_stream) /* fails if the stream is on another device */
        vendor->record(work->stream, context->sync_event, false);
    if (device_leave() != TUTTI_OK)
        return fail(TUTTI_ERR_ARGUMENT, "stream %p cannot be used on %s:%d: %s", work->stream,
                    tutti_vendor_name(context->device.vendor), context->device.index, tutti_last_error());
    context->checked_stream = work->stream;
    return TUTTI_OK;
}

bool call_scatters(const struct call *call)
{
    return call->kind == CALL_REDUCE_SCATTER || call->kind == CALL_SCATTER || call->kind == CALL_ALLTOALL;
}

bool call_gathers(const struct call *call)
{
    return call->kind == CALL_ALLGATHER || call->kind == CALL_GATHER || call->kind == CALL_ALLTOALL;
}

bool call_connects(const struct call *call, int from, int to)
{
    switch (call->kind) {
    case CALL_BARRIER: return false;
    case CALL_BROADCAST:
    case CALL_SCATTER: return from == call->root;
    case CALL_REDUCE:
    case CALL_GATHER: return to == call->root;
    case CALL_SCAN: return from <= to;
    case CALL_EXSCAN: return from < to;
    default: return true;
    }
}

static struct span block_of(const struct blocks *blocks, int rank)
{
    size_t bytes = blocks->base ? block_bytes(blocks, rank) : 0;
    return (struct span){bytes ? block_start(blocks, rank) : NULL, bytes};
}

struct span call_outgoing(const struct call *call, int to)
{
    return block_of(&call->send, call_scatters(call) ? to : 0);
}

struct span call_incoming(const struct call *call, int from)
{
    return block_of(&call->recv, call_gathers(call) ? from : 0);
}

size_t call_largest_block(const struct call *call, int ranks)
{
    size_t largest = 0;
    for (int rank = 0; rank < (call->varied ? ranks : 1); rank++)
        largest = max_size(largest, max_size(block_bytes(&call->send, rank), block_bytes(&call->recv, rank)));
    return largest;
}

void stream_copy(void *stream, void *to, const void *from, size_t bytes)
{
    if (bytes && to != from)
        vendor->copy(stream, to, from, bytes);
}

void stream_reduce(void *stream, const struct call *call, struct reduce_args *args)
{
    _Static_assert((int)REDUCE_PREMUL_SUM == (int)OP_PREMUL_SUM, "the kernel numbers its operators as calls do");
    args->op = call->reducer.op;
    if (args->bytes && args->input_count && args->output_count)
        vendor->reduce(stream, call->type, args);
}

void stream_put_scalar(void *stream, const struct call *call, void *to)
{
    if (call->reducer.op == OP_PREMUL_SUM && call->reducer.is_on_device)
        vendor->copy(stream, to, (void *)call->reducer.scalar, call->reducer.operand_bytes);
    else if (call->reducer.op == OP_PREMUL_SUM)
        vendor->mem_ops(stream, &(struct mem_op){false, to, call->reducer.scalar}, 1);
}
