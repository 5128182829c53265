#include "device/message_copy.h"

#include <stdlib.h>

struct mark_event {
    struct list in_stream;
    void *event;
};

uint64_t message_context(tutti_device device)
{
    device_select(device);
    uint64_t context = vendor->context_id ? vendor->context_id() : 0;
    device_leave();
    return context;
}

/* ---- The stream ---- */

void message_stream_init(struct message_stream *stream, tutti_device device, uint64_t context)
{
    *stream = (struct message_stream){.device = device, .context = context, .lock = PTHREAD_MUTEX_INITIALIZER};
    LISTS_INIT(&stream->pending, &stream->spare);
}

static void destroy_events(struct list *events, bool has_context)
{
    list_for_each(struct mark_event, each, events, in_stream) {
        if (has_context && each->event)
            VENDOR_CALL(EventDestroy, each->event);
        free(each);
    }
}

void message_stream_destroy(struct message_stream *stream)
{
    bool has_context = message_context(stream->device) == stream->context;
    device_select(stream->device);
    destroy_events(&stream->pending, has_context);
    destroy_events(&stream->spare, has_context);
    if (has_context && stream->stream)
        VENDOR_CALL(StreamDestroy, stream->stream);
    device_leave();
}

tutti_status message_copy(struct message_stream *stream, void *to, const void *from, size_t bytes)
{
    tutti_device device = stream->device;
    device_select(device);
    if (!stream->stream)
        VENDOR_CALL(StreamCreateWithFlags, &stream->stream, STREAM_NON_BLOCKING);
    vendor->copy(stream->stream, to, from, bytes);
    VENDOR_CALL(StreamSynchronize, stream->stream);
    tutti_status status = device_leave();
    if (status != TUTTI_OK)
        fail(status, "cannot copy %zu bytes on %s:%d: %s", bytes, tutti_vendor_name(device.vendor), device.index,
             tutti_last_error());
    return status;
}

/* ---- Marks ---- */

/* After a driver's error a mark counts as passed, so that its copy runs and reports that error. */
static void pass_marks(struct message_stream *stream)
{
    list_for_each(struct mark_event, oldest, &stream->pending, in_stream) {
        if (VENDOR_TRY(NOT_READY, EventQuery, oldest->event))
            return;
        list_move(&stream->spare, &oldest->in_stream);
        stream->passed++;
    }
}

/* Returns one that is in `spare`, or NULL if there is no memory. */
static struct mark_event *find_spare_event(struct message_stream *stream)
{
    if (!list_is_empty(&stream->spare))
        return container_of(stream->spare.next, struct mark_event, in_stream);
    struct mark_event *added = calloc(1, sizeof *added);
    if (added)
        list_append(&stream->spare, &added->in_stream);
    return added;
}

tutti_status message_mark(struct message_stream *stream, uint32_t *mark)
{
    pthread_mutex_lock(&stream->lock);
    struct mark_event *next = find_spare_event(stream);
    if (!next) {
        pthread_mutex_unlock(&stream->lock);
        return fail(TUTTI_ERR_MEMORY, "no memory for an event");
    }
    device_select(stream->device);
    if (!next->event)
        VENDOR_CALL(EventCreateWithFlags, &next->event, EVENT_DISABLE_TIMING);
    vendor->record(NULL, next->event, false);
    if (vendor_status == TUTTI_OK) {
        list_move(&stream->pending, &next->in_stream);
        *mark = ++stream->marked;
        pass_marks(stream);
    }
    pthread_mutex_unlock(&stream->lock);
    return device_leave();
}

/* The lock's holder may be blocked by a full queue, and the copier must go on meanwhile. */
void message_poll_marks(struct message_stream *stream)
{
    if (pthread_mutex_trylock(&stream->lock) != 0)
        return;
    device_select(stream->device);
    pass_marks(stream);
    device_leave();
    pthread_mutex_unlock(&stream->lock);
}

/* Only the numbers after `passed` and up to `marked` are pending, so a mark of any age is judged rightly. */
bool message_has_passed(const struct message_stream *stream, uint32_t mark)
{
    uint32_t passed = stream->passed;
    return mark - passed - 1 >= stream->marked - passed;
}

/* ---- IPC ---- */

bool message_has_ipc(tutti_device device)
{
    return device.vendor == TUTTI_CUDA && cuda_vendor.export;
}

bool message_export(tutti_device device, void *memory, char handle[HANDLE_BYTES])
{
    device_select(device);
    bool is_exported = vendor->export(memory, handle);
    return device_leave() == TUTTI_OK && is_exported;
}

void *message_import(tutti_device device, const char handle[HANDLE_BYTES])
{
    device_select(device);
    void *memory = vendor_status == TUTTI_OK ? vendor->import(handle) : NULL;
    device_leave();
    return memory;
}

void message_close_import(tutti_device device, uint64_t context, void *memory)
{
    if (message_context(device) != context)
        return;
    device_select(device);
    vendor->close_import(memory);
    device_leave();
}

void message_free(tutti_device device, uint64_t context, void *memory)
{
    if (message_context(device) == context)
        tutti_device_free(device, memory);
}
