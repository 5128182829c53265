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
    vendor->record(other, context->sync_event, false);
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

void stream_record_last_op(struct device_context *context, void *stream, uint64_t capture)
{
    vendor->record(stream, context->last_op, capture);
    if (capture) {
        vendor->record(stream, context->last_op_in_capture, false);
        context->last_capture = capture;
    }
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
