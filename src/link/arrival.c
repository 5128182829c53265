/* The receiving half of a stream. The frame that is next goes straight to the message protocol. One that comes before
 * its turn is held until then: in its receive's buffer if that is known already, and otherwise in a copy. */
#include "base/pool.h"
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

struct early {
    struct list in_stream;
    struct frame frame;
    size_t filled;
    bool is_in_place;
    char copy[];
};

static size_t early_size(const struct frame *frame, bool is_in_place)
{
    return sizeof(struct early) + (is_in_place ? 0 : frame->payload);
}

static void early_destroy(struct early *early)
{
    list_remove(&early->in_stream);
    pool_give(early, early_size(&early->frame, early->is_in_place));
}

static struct early *early_at(const struct list *node)
{
    return container_of(node, struct early, in_stream);
}

/* The node that such a frame belongs after. New frames come near the end, and those that are replayed at the start. */
static struct list *find_place(struct stream *stream, uint32_t number)
{
    struct list *node = stream->early.previous;
    if (node != &stream->early && frame_precedes(number, early_at(stream->early.next)->frame.number))
        return &stream->early;
    while (node != &stream->early && frame_precedes(number, early_at(node)->frame.number))
        node = node->previous;
    return node;
}

static struct early *find_early(struct stream *stream, uint32_t number)
{
    struct list *node = find_place(stream, number);
    return node != &stream->early && early_at(node)->frame.number == number ? early_at(node) : NULL;
}

/* NULL if its receive has failed. */
static char *early_payload(const struct peer *peer, struct early *early)
{
    return early->is_in_place ? message_place(peer, &early->frame) : early->copy;
}

static void hold(struct peer *peer, const struct frame *frame)
{
    bool is_in_place = frame->kind == FRAME_DATA && message_place(peer, frame);
    struct early *early = pool_take(early_size(frame, is_in_place));
    if (!early) {
        peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
        return;
    }
    *early = (struct early){.frame = *frame, .is_in_place = is_in_place};
    list_append(find_place(&peer->stream, frame->number)->next, &early->in_stream);
}

static bool is_taken_whole(const struct frame *frame)
{
    return frame->kind == FRAME_NOTICE || frame->kind == FRAME_PAIRING;
}

static bool begin_next(struct peer *peer, const struct frame *frame)
{
    struct stream *stream = &peer->stream;
    stream->frame = *frame;
    stream->filled = 0;
    stream->is_begun = true;
    if (is_taken_whole(frame) && !(stream->notice = notice_create(peer, frame)))
        peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
    else if (frame->kind < FRAME_NOTICE && !message_begin(peer, frame))
        peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
    return peer->fate == PEER_PRESENT;
}

static void fill_next(struct peer *peer, const void *data, size_t bytes)
{
    struct stream *stream = &peer->stream;
    if (stream->notice && data)
        memcpy(stream->notice->data + stream->filled, data, bytes);
    else
        message_fill(peer, data, bytes);
    stream->filled += bytes;
}

static void end_next(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    struct notice *notice = stream->notice;
    stream->taken++;
    stream->is_begun = false;
    stream->notice = NULL;
    stream->owes_ack |= stream->frame.wants_ack != 0;
    if (stream->frame.kind == FRAME_PAIRING)
        pairing_hear(&stream->frame, notice);
    else if (notice)
        notice_deliver(notice, stream->frame.mailbox, stream->frame.signature);
    if (stream->frame.kind == FRAME_FAREWELL)
        peer_lose(peer, PEER_LEFT, NULL);
}

static void advance(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    while (peer->fate == PEER_PRESENT) {
        if (stream->is_begun && stream->filled == stream->frame.payload)
            end_next(peer);
        if (stream->is_begun || list_is_empty(&stream->early) || peer->fate != PEER_PRESENT)
            return;
        struct early *early = early_at(stream->early.next);
        if (early->frame.number != stream->taken || early->filled < early->frame.payload)
            return;
        if (begin_next(peer, &early->frame))
            fill_next(peer, early->is_in_place ? NULL : early->copy, early->filled);
        early_destroy(early);
    }
}

static bool makes_sense(const struct peer *peer, const struct frame *frame)
{
    if (frame_precedes(peer->stream.appended, frame->taken))
        return false;
    if (frame->kind < FRAME_NOTICE)
        return !peer->arena && frame->payload <= STREAM_LARGEST_FRAME;
    return frame->kind < FRAME_KINDS && frame->payload <= (is_taken_whole(frame) ? NOTICE_MAX_BYTES : 0);
}

/* The header of the frame that has this number, if a copy of it has begun to arrive. */
static const struct frame *find_unfinished(struct stream *stream, uint32_t number)
{
    if (number == stream->taken && stream->is_begun)
        return &stream->frame;
    const struct early *early = find_early(stream, number);
    return early ? &early->frame : NULL;
}

void stream_begin(struct rail *rail, const struct frame *frame)
{
    struct peer *peer = rail->peer;
    struct stream *stream = &peer->stream;
    if (!makes_sense(peer, frame)) {
        peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
        return;
    }
    stream_acknowledge(stream, frame->taken);
    if (unlikely(rail->state == RAIL_OPENING))
        rail_begin_to_flow(rail);

    const struct frame *first = find_unfinished(stream, frame->number);
    stream->is_repeat = first;
    if (frame->kind >= FRAME_ACK)
        rail_hear(rail, frame);
    else if (frame_precedes(frame->number, stream->taken))
        stream->owes_ack |= frame->wants_ack != 0;
    else if (first && memcmp(first, frame, sizeof *frame) != 0)
        peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
    else if (first)
        rails_withdraw(peer, rail); /* or the first copy might land after the second has completed the receive */
    else if (frame->number != stream->taken)
        hold(peer, frame);
    else if (begin_next(peer, frame))
        advance(peer);
}

void *stream_room(struct peer *peer, const struct frame *frame, size_t offset, bool lasting)
{
    struct stream *stream = &peer->stream;
    if (frame_precedes(frame->number, stream->taken) || (lasting && stream->is_repeat))
        return NULL;
    struct early *early = find_early(stream, frame->number);
    if (early ? early->filled != offset : stream->filled != offset || stream->notice)
        return NULL;
    if (!early && !lasting)
        return message_room(peer, frame->payload - offset);
    char *start = early ? early_payload(peer, early) : message_place(peer, frame);
    return start ? start + offset : NULL;
}

void stream_fill(struct peer *peer, const struct frame *frame, size_t offset, const void *data, size_t bytes)
{
    struct stream *stream = &peer->stream;
    if (frame_precedes(frame->number, stream->taken) || peer->fate != PEER_PRESENT)
        return;
    struct early *early = find_early(stream, frame->number);
    size_t known = (early ? early->filled : stream->filled) - offset; /* from another copy of the frame */
    if (known >= bytes)
        return;
    data = data ? (const char *)data + known : NULL;
    bytes -= known;
    if (early) {
        char *start = data ? early_payload(peer, early) : NULL;
        if (start)
            memcpy(start + early->filled, data, bytes);
        early->filled += bytes;
    } else {
        fill_next(peer, data, bytes);
    }
    advance(peer);
}

bool stream_receive(struct peer *peer)
{
    bool moved = false;
    list_for_each(struct rail, rail, &peer->stream.rails, in_stream)
        moved |= rail->state != RAIL_DOWN && rail->carrier->receive(rail);
    return moved;
}

void stream_drop_arrivals(struct stream *stream)
{
    list_for_each(struct early, early, &stream->early, in_stream)
        early_destroy(early);
    free(stream->notice);
}
