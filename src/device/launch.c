/* Turns works into one kernel launch, on the stream of the first, and orders the others' streams around it. */
#include "base/pool.h"
#include "device/device.h"

#include <stdlib.h>
#include <string.h>

struct launch {
    struct work **works;
    size_t count;
    struct device_context *contexts; /* linked by launch.next */
    size_t args_bytes;
};

/* ---- Which works ---- */

static int sender_of(const struct work *work)
{
    return !work_is_message(work) ? -1 : work->call.kind == CALL_SEND ? work->context->team->rank : work->call.root;
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Works are equal if they are collectives of one communicator, or messages of one sender and one receiver. */
static int compare_sequences(const struct work *a, const struct work *b)
{
    int order = COMPARE(a->context->comm_id, b->context->comm_id);
    order = order ? order : COMPARE(work_distance(a), work_distance(b));
    return order ? order : COMPARE(sender_of(a), sender_of(b));
}

static int compare_numbers(const void *left, const void *right)
{
    const struct work *a = *(struct work *const *)left, *b = *(struct work *const *)right;
    int order = compare_sequences(a, b);
    return order ? order : COMPARE(a->number, b->number);
}

/* Only the works of one collective, or the two ends of one message, are equal. */
static int compare_works(const void *left, const void *right)
{
    const struct work *a = *(struct work *const *)left, *b = *(struct work *const *)right;
    return a->ordinal != b->ordinal ? COMPARE(a->ordinal, b->ordinal) : compare_sequences(a, b);
}

/* The first of each sequence come first, then the second, and so on. All ranks sort alike, so a group can be cut into
 * launches, and its messages can share lanes: the earliest pending operation is always at the front for all its ranks.
 */
static void sort_works(struct work **works, size_t count)
{
    qsort(works, count, sizeof *works, compare_numbers);
    for (size_t i = 0; i < count; i++) {
        const struct work *last = i && !compare_sequences(works[i - 1], works[i]) ? works[i - 1] : NULL;
        works[i]->ordinal = last ? last->ordinal + (last->number != works[i]->number) : 0;
    }
    qsort(works, count, sizeof *works, compare_works);
}

static size_t rank_bytes(const struct device_context *context)
{
    return offsetof(struct kernel_rank, staging) + context->kernel.local_count * sizeof(device_address);
}

static size_t spans_bytes(const struct work *work)
{
    return work->call.varied && !work->forwards ? SIDES * (size_t)work->context->team->size * sizeof(struct device_span)
                                                : 0;
}

static_assert(sizeof(struct launch_args) + MAX_SHARERS * (sizeof(struct kernel_op) + sizeof(struct kernel_rank) +
                                                          SIDES * MAX_IPC_RANKS * sizeof(struct device_span)) <=
                  LONG_ARGS_BYTES,
              "the works of one collective fit a launch");

/* Shortens the launch to the works whose arguments fit. */
static void measure(struct launch *launch)
{
    size_t available = launch->count, bytes = offsetof(struct launch_args, ops);
    for (size_t i = 0; i < available; i++)
        launch->works[i]->context->launch.offset = 0;
    for (size_t i = 0; i < available; i++) {
        struct work *work = launch->works[i];
        struct device_context *context = work->context;
        bytes += sizeof(struct kernel_op) + spans_bytes(work) + (context->launch.offset ? 0 : rank_bytes(context));
        context->launch.offset = 1;
        if (bytes > LONG_ARGS_BYTES)
            return;
        if (i + 1 == available || compare_works(&launch->works[i], &launch->works[i + 1])) {
            launch->count = i + 1;
            launch->args_bytes = bytes;
        }
    }
}

/* Lists the contexts, and places their records after the operations. Returns the end of those. */
static size_t list_contexts(struct launch *launch)
{
    size_t offset = offsetof(struct launch_args, ops) + launch->count * sizeof(struct kernel_op);
    for (size_t i = 0; i < launch->count; i++)
        launch->works[i]->context->launch.offset = 0;
    for (size_t i = 0; i < launch->count; i++) {
        struct device_context *context = launch->works[i]->context;
        if (context->launch.offset)
            continue;
        context->launch = (struct launch_state){launch->contexts, (uint16_t)offset};
        launch->contexts = context;
        offset += rank_bytes(context);
    }
    return offset;
}

/* ---- The kernels ---- */

static bool is_one_whole_allreduce(const struct launch *launch)
{
    const struct work *first = launch->works[0];
    if (first->call.kind != CALL_ALLREDUCE || first->forwards || launch->count != (size_t)first->context->team->size)
        return false;
    for (size_t i = 0; i < launch->count; i++) {
        const struct work *work = launch->works[i];
        if (compare_works(&first, &work) || work->signature != first->signature || work->call.reducer.is_on_device)
            return false;
    }
    return true;
}

/* It reads each input once, and has the blocks of all its ranks. */
static void launch_allreduce(const struct launch *launch, void *stream)
{
    const struct work *first = launch->works[0];
    struct allreduce_args args = {first->call.send.bytes, (int)first->call.type, first->call.reducer.op,
                                  (int)launch->count};
    for (size_t i = 0; i < launch->count; i++) {
        const struct work *work = launch->works[i];
        int rank = work->context->team->rank;
        args.inputs[rank] = (uintptr_t)work->call.send.base;
        args.outputs[rank] = (uintptr_t)work->call.recv.base;
        args.scalars[rank] = work->call.reducer.scalar;
    }
    size_t blocks =
        min_size(count_pieces(args.bytes, BLOCK_THREADS * PACK_BYTES), launch->count * first->context->kernel.channels);
    vendor->launch(stream, KERNEL_ALLREDUCE, (int)blocks, &args);
}

/* Returns how many blocks the operation needs the launch to have. */
static size_t add_op(struct kernel_op *ops, size_t index, const struct work *work)
{
    struct kernel_op *op = &ops[index];
    struct launch_state *state = &work->context->launch;
    op_describe(op, work);
    op->rank = state->offset;
    uint16_t *last = &state->last_ops[op->lane];
    if (*last) {
        ops[*last - 1].next = (uint16_t)(index + 1);
        op->position = ops[*last - 1].position + 1;
    }
    *last = (uint16_t)(index + 1);
    return min_size(op->first_channel + op->channels, work->context->kernel.channels);
}

static void launch_lanes(const struct launch *launch, size_t spans_offset, void *stream)
{
    bool is_short = launch->args_bytes <= SHORT_ARGS_BYTES;
    size_t bytes = is_short ? SHORT_ARGS_BYTES : LONG_ARGS_BYTES, blocks = 0;
    char *args = pool_alloc(bytes);
    if (!args) {
        vendor_status = fail(TUTTI_ERR_MEMORY, "no memory for a kernel's arguments");
        return;
    }
    struct kernel_op *ops = (struct kernel_op *)(args + offsetof(struct launch_args, ops));
    ((struct launch_args *)args)->op_count = launch->count;
    for (struct device_context *context = launch->contexts; context; context = context->launch.next)
        memcpy(args + context->launch.offset, &context->kernel, rank_bytes(context));
    for (size_t i = 0; i < launch->count; i++) {
        const struct work *work = launch->works[i];
        blocks = max_size(blocks, add_op(ops, i, work));
        ops[i].spans = (uint16_t)spans_offset;
        if (spans_bytes(work))
            call_list_spans(&work->call, work->context->team->size, (struct device_span *)(args + spans_offset));
        spans_offset += spans_bytes(work);
    }
    assert(spans_offset == launch->args_bytes);
    vendor->launch(stream, is_short ? KERNEL_SHORT : KERNEL_LONG, (int)blocks, args);
    pool_free(args, bytes);
}

/* ---- The streams ---- */

static void link_streams(const struct launch *launch, bool is_before)
{
    const struct work *first = launch->works[0];
    for (size_t i = 1; i < launch->count; i++) {
        const struct work *work = launch->works[i];
        const struct device_context *context = work->context;
        if (work->stream == first->stream || work->stream == launch->works[i - 1]->stream)
            continue;
        if (is_before)
            stream_follow(context, first->stream, work->stream);
        else
            VENDOR_CALL(StreamWaitEvent, work->stream, work->capture ? context->last_op_in_capture : context->last_op,
                        0);
    }
}

static void enqueue(struct launch *launch)
{
    void *stream = launch->works[0]->stream;
    uint64_t capture = launch->works[0]->capture;
    size_t spans_offset = list_contexts(launch);
    link_streams(launch, true);
    for (struct device_context *context = launch->contexts; context; context = context->launch.next)
        stream_follow_last_op(context, stream, capture);
    if (is_one_whole_allreduce(launch))
        launch_allreduce(launch, stream);
    else
        launch_lanes(launch, spans_offset, stream);
    for (struct device_context *context = launch->contexts; context; context = context->launch.next)
        stream_record_last_op(context, stream, capture);
    link_streams(launch, false);
}

void launch_works(struct work *works)
{
    size_t count = 0;
    each_queued(work, works)
        count++;
    struct work **sorted = pool_alloc(count * sizeof *sorted), **next = sorted;
    if (!sorted) {
        vendor_status = fail(TUTTI_ERR_MEMORY, "no memory to launch %zu operations", count);
        return;
    }
    each_queued(work, works)
        *next++ = work;
    sort_works(sorted, count);
    device_select(works->context->device);
    for (size_t done = 0; done < count;) {
        struct launch launch = {sorted + done, min_size(count - done, MAX_OPS + MAX_SHARERS)};
        measure(&launch);
        enqueue(&launch);
        done += launch.count;
    }
    pool_free(sorted, count * sizeof *sorted);
}
