/* The receiving half of the reliable channel. The next frame in order goes straight to match.c. An early frame is
 * stored until its turn: in the buffer of its receive if that is matched, and otherwise in a copy. */
#include "base/pool.h"
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

struct early {
    struct list in_channel;
    struct frame frame;
    size_t filled;
    bool is_in_place;
    char copy[];
};

static void early_destroy(struct early *early)
{
    list_remove(&early->in_channel);
    pool_free(early, sizeof *early + (early->is_in_place ? 0 : early->frame.payload));
}

static struct early *early_at(const struct list *node)
{
    return container_of(node, struct early, in_channel);
}

/* The node that frame `number` belongs after. New frames come near the end, and replayed ones at the start. */
static struct list *find_place(struct channel *channel, uint32_t number)
{
    struct list *node = channel->early.previous;
    if (node != &channel->early && frame_precedes(number, early_at(channel->early.next)->frame.number))
        return &channel->early;
    while (node != &channel->early && frame_precedes(number, early_at(node)->frame.number))
        node = node->previous;
    return node;
}

static struct early *find_early(struct channel *channel, uint32_t number)
{
    struct list *node = find_place(channel, number);
    return node != &channel->early && early_at(node)->frame.number == number ? early_at(node) : NULL;
}

/* NULL if the payload was in place, and its receive has failed. */
static char *early_payload(const struct peer *peer, struct early *early)
{
    return early->is_in_place ? message_destination(peer, &early->frame, NULL) : early->copy;
}

static void store_early(struct peer *peer, const struct frame *frame)
{
    bool is_in_place = frame->kind == FRAME_DATA && message_destination(peer, frame, NULL);
    struct early *early = pool_alloc(sizeof *early + (is_in_place ? 0 : frame->payload));
    if (!early) {
        peer_lose_for_memory(peer);
        return;
    }
    *early = (struct early){.frame = *frame, .is_in_place = is_in_place};
    list_append(find_place(&peer->channel, frame->number)->next, &early->in_channel);
}

static bool is_control(const struct frame *frame)
{
    return frame->kind == FRAME_CONTROL || frame->kind == FRAME_WIREUP;
}

static bool begin_next(struct peer *peer, const struct frame *frame)
{
    struct channel *channel = &peer->channel;
    assert(!channel->is_begun && frame->number == channel->received_frames); /* each frame once, and in order */
    channel->frame = *frame;
    channel->filled = 0;
    channel->is_begun = true;
    if (is_control(frame) && !(channel->control = control_create(peer, frame)))
        peer_lose_for_memory(peer);
    else if (frame->kind < FRAME_CONTROL && !message_begin(peer, frame))
        peer_lose_for_protocol(peer);
    return peer->state == PEER_ALIVE;
}

static void fill_next(struct peer *peer, const void *data, size_t bytes)
{
    struct channel *channel = &peer->channel;
    if (channel->control && data)
        memcpy(channel->control->data + channel->filled, data, bytes);
    else
        message_fill(peer, data, bytes);
    channel->filled += bytes;
    assert(channel->filled <= channel->frame.payload);
}

static void end_next(struct peer *peer)
{
    struct channel *channel = &peer->channel;
    struct control_message *control = channel->control;
    channel->received_frames++;
    channel->is_begun = false;
    channel->control = NULL;
    channel->owes_ack |= channel->frame.wants_ack != 0;
    if (channel->frame.kind == FRAME_WIREUP)
        peer->engine->links->on_wireup(&channel->frame, control);
    else if (control)
        control_deliver(control, channel->frame.mailbox);
    if (channel->frame.kind == FRAME_GOODBYE)
        peer_lose(peer, PEER_LEFT, NULL);
}

/* Ends the next frame if it is whole, and then delivers the early frames that follow it. */
static void advance(struct peer *peer)
{
    struct channel *channel = &peer->channel;
    while (peer->state == PEER_ALIVE) {
        if (channel->is_begun && channel->filled == channel->frame.payload)
            end_next(peer);
        if (channel->is_begun || list_is_empty(&channel->early) || peer->state != PEER_ALIVE)
            return;
        struct early *early = early_at(channel->early.next);
        if (early->frame.number != channel->received_frames || early->filled < early->frame.payload)
            return;
        if (begin_next(peer, &early->frame))
            fill_next(peer, early->is_in_place ? NULL : early->copy, early->filled);
        early_destroy(early);
    }
}

static bool is_valid(const struct peer *peer, const struct frame *frame)
{
    if (frame_precedes(peer->channel.appended, frame->received_frames))
        return false;
    if (frame->kind < FRAME_CONTROL)
        return !peer->arena && frame->payload <= MAX_FRAME_PAYLOAD;
    return frame->kind < FRAME_CHANNEL_KINDS && frame->payload <= (is_control(frame) ? CONTROL_MAX_BYTES : 0);
}

/* The header of frame `number`, if it has begun to arrive and is not delivered yet. */
static const struct frame *find_unfinished(struct channel *channel, uint32_t number)
{
    if (number == channel->received_frames && channel->is_begun)
        return &channel->frame;
    const struct early *early = find_early(channel, number);
    return early ? &early->frame : NULL;
}

void channel_begin(struct rail *rail, const struct frame *frame)
{
    struct peer *peer = rail->peer;
    struct channel *channel = &peer->channel;
    if (!is_valid(peer, frame)) {
        peer_lose_for_protocol(peer);
        return;
    }
    channel_acknowledge(channel, frame->received_frames);
    if (unlikely(rail->state == RAIL_CONNECTING))
        rail_mark_up(rail);

    const struct frame *first = find_unfinished(channel, frame->number);
    channel->is_duplicate = first;
    if (frame->kind >= FRAME_ACK)
        rail_handle_unnumbered(rail, frame);
    else if (frame_precedes(frame->number, channel->received_frames))
        channel->owes_ack |= frame->wants_ack != 0;
    else if (first && memcmp(first, frame, sizeof *frame) != 0)
        peer_lose_for_protocol(peer);
    else if (first)
        rails_cancel(peer, rail); /* or a NIC might fetch the original once the sender has reused its buffer */
    else if (frame->number != channel->received_frames)
        store_early(peer, frame);
    else if (begin_next(peer, frame))
        advance(peer);
}

void *channel_buffer(struct peer *peer, const struct frame *frame, size_t offset)
{
    struct channel *channel = &peer->channel;
    if (frame_precedes(frame->number, channel->received_frames))
        return NULL;
    struct early *early = find_early(channel, frame->number);
    if (early ? early->filled != offset : channel->filled != offset || channel->control)
        return NULL;
    if (!early)
        return message_buffer(peer, frame->payload - offset);
    char *start = early_payload(peer, early);
    return start ? start + offset : NULL;
}

void *channel_destination(struct peer *peer, const struct frame *frame, struct transfer **owner)
{
    struct channel *channel = &peer->channel;
    if (frame_precedes(frame->number, channel->received_frames) || channel->is_duplicate || is_control(frame))
        return NULL;
    const struct early *early = find_early(channel, frame->number);
    return !early || early->is_in_place ? message_destination(peer, frame, owner) : NULL;
}

void channel_fill(struct peer *peer, const struct frame *frame, size_t offset, const void *data, size_t bytes)
{
    struct channel *channel = &peer->channel;
    if (frame_precedes(frame->number, channel->received_frames) || peer->state != PEER_ALIVE)
        return;
    struct early *early = find_early(channel, frame->number);
    size_t known = (early ? early->filled : channel->filled) - offset; /* bytes that a duplicate has brought already */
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

bool channel_receive(struct peer *peer)
{
    bool moved = false;
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        moved |= rail->state != RAIL_DOWN && rail->transport->receive(rail);
    return moved;
}

void channel_drop_arrivals(struct channel *channel)
{
    list_for_each(struct early, early, &channel->early, in_channel)
        early_destroy(early);
    free(channel->control);
}
