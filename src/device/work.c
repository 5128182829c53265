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
    *work = (struct work){*call, .context = context, .stream = context->stream, .references = 1, .bytes = bytes};
    list_init(&work->in_proxy);
    if (call->varied) {
        keep_arrays(&work->call.send, work->arrays, ranks);
        keep_arrays(&work->call.recv, work->arrays + 2 * ranks, ranks);
    }
    if (!work_is_message(work))
        work->signature = call_signature(call, (int)ranks);
    return work;
}

void work_release(struct work *work)
{
    int references = work->references--;
    assert(references > 0);
    if (references == 1)
        pool_free(work, work->bytes);
}

static void on_graph_destroyed(void *work)
{
    work_release(work);
}

void work_share_with_graph(struct work *work)
{
    device_select(work->context->device);
    work->references++;
    vendor->give_to_graph(work->stream, work, on_graph_destroyed);
}

static tutti_status check_address(const struct work *work, const void *address, const char *name,
                                  struct pointer_info *info)
{
    tutti_device own = work->context->device;
    const char *maker = tutti_vendor_name(own.vendor);
    struct pointer_info found = *info = vendor->locate(address);
    if (found.kind == MEMORY_PAGEABLE)
        return fail(TUTTI_ERR_ARGUMENT, "%s (%p) is not device memory, but the communicator is on %s:%d", name, address,
                    maker, own.index);
    if (found.kind == MEMORY_DEVICE && found.index != own.index)
        return fail(TUTTI_ERR_ARGUMENT, "%s (%p) is on %s:%d, but the communicator is on %s:%d", name, address, maker,
                    found.index, maker, own.index);
    return TUTTI_OK;
}

static tutti_status check_side(struct work *work, enum call_side side)
{
    const struct blocks *blocks = side == SEND ? &work->call.send : &work->call.recv;
    for (int rank = 0; blocks->base && rank < (blocks->counts ? work->context->team->size : 1); rank++)
        if (block_bytes(blocks, rank))
            return check_address(work, block_start(blocks, rank), side == SEND ? "send" : "recv", &work->buffers[side]);
    return TUTTI_OK;
}

tutti_status work_check(struct work *work)
{
    struct device_context *context = work->context;
    const struct reducer *reducer = &work->call.reducer;
    tutti_status status;
    device_select(context->device);
    if ((status = check_side(work, SEND)) || (status = check_side(work, RECV)) ||
        (reducer->is_on_device &&
         (status = check_address(work, (void *)reducer->scalar, "the operator's scalar", &(struct pointer_info){0})))) {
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

int work_distance(const struct work *work)
{
    const struct team *team = work->context->team;
    int ahead = work->call.root - team->rank;
    return work_is_message(work) ? ((work->call.kind == CALL_SEND ? ahead : -ahead) + team->size) % team->size : 0;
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

struct span call_block(const struct call *call, enum call_side side, int peer)
{
    const struct blocks *blocks = side == SEND ? &call->send : &call->recv;
    int index = call_has_blocks(call, side) ? peer : 0;
    size_t bytes = blocks->base ? block_bytes(blocks, index) : 0;
    return (struct span){bytes ? block_start(blocks, index) : NULL, bytes};
}

bool call_keeps_own_block(const struct call *call, int rank)
{
    char *start = call_block(call, SEND, rank).start;
    return kind_is(call->kind, KIND(BROADCAST) | KIND(ALLGATHER) | GATHER_SCATTER) && start &&
           start == call_block(call, RECV, rank).start;
}

size_t call_largest_block(const struct call *call, int ranks)
{
    size_t largest = 0;
    for (int rank = 0; rank < (call->varied ? ranks : 1); rank++)
        largest = max_size(largest, max_size(block_bytes(&call->send, rank), block_bytes(&call->recv, rank)));
    return largest;
}

void call_list_spans(const struct call *call, int ranks, struct device_span *spans)
{
    for (enum call_side side = SEND; side < SIDES; side++) {
        for (int rank = 0; rank < ranks; rank++) {
            struct span block = call_block(call, side, rank);
            *spans++ = (struct device_span){(uintptr_t)block.start, block.bytes};
        }
    }
}
