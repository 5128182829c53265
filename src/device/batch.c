/* Enqueues the works of a call or a group. A single work goes on the caller's stream. Several fork from there onto
 * substreams and join again, so that none waits behind another, even if ranks were given the same stream. */
#include "device/device.h"

#define PER_THREAD_STREAM ((void *)2) /* cudaStreamPerThread, which no other thread can enqueue on */

enum { EVENT_WAIT_EXTERNAL = 1 };

/* ---- Planning ---- */

/* Ranks that capture separate graphs cannot share events, so a captured collective is direct only if this batch has
 * all of its ranks in one capture. */
static bool is_direct(const struct work *work, struct device_context *contexts)
{
    const struct device_context *own = work->context;
    int capturing = 0;
    if (own->forwards || !own->is_one_process || !work->capture)
        return !own->forwards && own->is_one_process;
    each_context(context, contexts)
        capturing += context->ipc == own->ipc && context->batch.first->capture == work->capture;
    return capturing == own->team->size;
}

static int distance_of(const struct work *work)
{
    const struct team *team = work->context->team;
    int ahead = work->call.root - team->rank;
    return work_is_message(work) ? ((work->call.kind == CALL_SEND ? ahead : -ahead) + team->size) % team->size : 0;
}

/* Messages that share a substream are sorted by distance, so the nearest pending one is first at both of its ends. */
static void queue_on_substream(struct work *work)
{
    int distance = distance_of(work);
    work->substream =
        work_is_message(work) ? 1 + 2 * (distance % MESSAGE_SUBSTREAMS) + (work->call.kind == CALL_RECV) : 0;
    struct work **place = &work->context->batch.queues[work->substream];
    while (*place && distance_of(*place) <= distance)
        place = &(*place)->next_in_queue;
    work->next_in_queue = *place;
    *place = work;
    work->context->batch.substreams |= 1U << work->substream;
}

struct device_context *batch_plan(struct work *works)
{
    struct device_context *contexts = NULL, **last = &contexts;
    each_work(work, works)
        work->context->batch.first = NULL;
    each_work(work, works) {
        struct batch_state *batch = &work->context->batch;
        if (batch->first)
            continue;
        *batch = (struct batch_state){.first = work};
        *last = work->context;
        last = &batch->next;
    }
    each_work(work, works) {
        struct batch_state *batch = &work->context->batch;
        if (!work_is_message(work))
            work->is_direct = is_direct(work, contexts);
        else if (!work->context->forwards && !work->partner)
            direct_pair(work);
        if (!work->is_direct)
            queue_on_substream(work);
        batch->is_forked |= work->stream != batch->first->stream ||
                            (work->is_direct ? work->stream == PER_THREAD_STREAM : works->next != NULL);
    }
    return contexts;
}

/* ---- Enqueuing ---- */

/* Makes the main stream wait for `other`, or `other` for the main stream. */
static void link_with_main(struct device_context *context, void *other, bool main_waits)
{
    void *main_stream = context->batch.main_stream;
    if (other == main_stream)
        return;
    vendor->record(main_waits ? other : main_stream, context->sync_event, false);
    VENDOR_CALL(StreamWaitEvent, main_waits ? main_stream : other, context->sync_event, 0);
}

static void *stream_of(struct device_context *context, int substream)
{
    const struct batch_state *batch = &context->batch;
    return batch->is_forked ? context_stream(context, batch->first->capture, substream) : batch->first->stream;
}

static void link_caller_streams(struct device_context *context, struct work *works, bool forks)
{
    void *last = context->batch.main_stream;
    each_work(work, works)
        if (work->context == context && work->stream != last)
            link_with_main(context, last = work->stream, forks);
}

static void link_substreams(struct device_context *context, bool forks)
{
    for (int substream = 1; substream < SUBSTREAMS; substream++)
        if (context->batch.substreams >> substream & 1)
            link_with_main(context, stream_of(context, substream), !forks);
}

/* Orders this batch after the last, whatever their streams. The first batch of a capture waits through an external
 * event node, so that each launch of the graph follows the operation before it. */
static void wait_last_op(struct device_context *context)
{
    uint64_t capture = context->batch.first->capture;
    if (capture && capture == context->last_capture)
        VENDOR_CALL(StreamWaitEvent, context->batch.main_stream, context->last_op_in_capture, 0);
    else
        VENDOR_CALL(StreamWaitEvent, context->batch.main_stream, context->last_op, capture ? EVENT_WAIT_EXTERNAL : 0);
}

static void record_last_op(struct device_context *context)
{
    uint64_t capture = context->batch.first->capture;
    vendor->record(context->batch.main_stream, context->last_op, capture);
    if (capture) {
        vendor->record(context->batch.main_stream, context->last_op_in_capture, false);
        context->last_capture = capture;
    }
}

/* Returns whether the step was the last of its work. */
static bool enqueue_step(struct device_context *context, int substream)
{
    struct work **queue = &context->batch.queues[substream];
    device_select(context->device);
    (*queue)->step_stream = stream_of(context, substream);
    bool is_last = context->forwards ? forward_step(*queue) : staged_step(*queue);
    *queue = is_last ? (*queue)->next_in_queue : *queue;
    return is_last;
}

/* Enqueues the first collective of the communicator with the lowest id, so that all processes pick the same order.
 * Ranks may need different numbers of steps, so two collectives are never interleaved. False if none is left. */
static bool enqueue_collective(struct device_context *contexts)
{
    const struct device_context *first = NULL;
    each_context(context, contexts)
        if (context->batch.queues[0] && (!first || context->comm_id < first->comm_id))
            first = context;
    if (!first)
        return false;
    each_context(context, contexts)
        context->batch.is_due = context->batch.queues[0] && context->comm_id == first->comm_id;
    for (bool has_more = true; has_more && vendor_status == TUTTI_OK;) {
        has_more = false;
        each_context(context, contexts) {
            if (context->batch.is_due && !forward_is_ending(context->batch.queues[0])) {
                context->batch.is_due = !enqueue_step(context, 0);
                has_more = true;
            }
        }
    }
    each_context(context, contexts)
        if (context->batch.is_due)
            enqueue_step(context, 0);
    return true;
}

/* Enqueues one step on each message substream. Returns false if none is left. */
static bool enqueue_messages(struct device_context *contexts)
{
    bool has_any = false;
    each_context(context, contexts) {
        for (int substream = 1; context->batch.substreams >> substream; substream++) {
            if (context->batch.queues[substream]) {
                enqueue_step(context, substream);
                has_any = true;
            }
        }
    }
    return has_any;
}

void batch_begin(struct device_context *contexts, struct work *works)
{
    contexts_count_batch(contexts->team->engine, 1);
    each_context(context, contexts) {
        device_select(context->device);
        context->batch.main_stream = stream_of(context, 0);
        link_caller_streams(context, works, true);
        wait_last_op(context);
        link_substreams(context, true);
    }
    while (vendor_status == TUTTI_OK && (enqueue_collective(contexts) || enqueue_messages(contexts)))
        continue;
    direct_copy_pairs(works);
}

void batch_end(struct device_context *contexts, struct work *works)
{
    each_context(context, contexts) {
        device_select(context->device);
        link_substreams(context, false);
        record_last_op(context);
        link_caller_streams(context, works, false);
    }
    contexts_count_batch(contexts->team->engine, -1);
}
