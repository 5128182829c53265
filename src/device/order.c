/* A rank's operations run in the order of their calls, whatever their streams, since they share its FIFOs and slots.
 * Events give that order. An event stands only for work that is already enqueued, so it cannot deadlock a queue. */
#include "device/device.h"

enum { EVENT_WAIT_EXTERNAL = 1 };

void *context_stream(struct device_context *context, bool is_capturing, int lane)
{
    void **stream = &context->streams[is_capturing][lane];
    if (!*stream)
        VENDOR_CALL(StreamCreateWithFlags, stream, STREAM_NON_BLOCKING);
    return *stream;
}

void stream_follow(const struct device_context *context, void *stream, void *other)
{
    if (stream == other)
        return;
    VENDOR_CALL(EventRecord, context->sync_event, other);
    VENDOR_CALL(StreamWaitEvent, stream, context->sync_event, 0);
}

/* The first operation of a capture waits through an external event node, so that each launch of the graph follows the
 * operation before it. */
void stream_follow_last_op(const struct device_context *context, void *stream, uint64_t capture)
{
    if (capture && capture == context->last_capture)
        VENDOR_CALL(StreamWaitEvent, stream, context->last_op_in_capture, 0);
    else
        VENDOR_CALL(StreamWaitEvent, stream, context->last_op, capture ? EVENT_WAIT_EXTERNAL : 0);
}

/* A node between two kernels delays the second, so a graph has one, which follows the rank's last operation in it. */
void stream_record_last_op(struct device_context *context, void *stream, uint64_t capture)
{
    VENDOR_CALL(EventRecord, capture ? context->last_op_in_capture : context->last_op, stream);
    if (!capture)
        return;
    if (capture != context->last_capture)
        context->record_node = NULL;
    context->last_capture = capture;
    vendor->record_in_graph(stream, context->last_op, &context->record_node);
}

tutti_status context_query(const struct device_context *context, bool waits)
{
    if (context_is_on_host(context))
        return TUTTI_OK;
    device_select(context->device);
    if (waits)
        VENDOR_CALL(EventSynchronize, context->last_op);
    bool is_busy = !waits && VENDOR_TRY(NOT_READY, EventQuery, context->last_op);
    tutti_status status = device_leave();
    return is_busy ? TUTTI_PENDING : status;
}
