/* The sending half of the reliable channel. */
#include "base/pool.h"
#include "link/peer.h"

#include <string.h>

enum {
    MAX_COPIED_MESSAGE = 128 << 10, /* a longer message is replayed from its own buffer, so it waits for an ack */
    MAX_COPY_BEFORE_SEND = 2 << 10, /* a longer payload goes to the socket first, and is then copied for replay */
    MAX_CORKED_BYTES = 12 << 10,
    ACK_EVERY_COPIED = 256 << 10, /* bytes between requests for an ack */
    ACK_EVERY_BORROWED = 4 << 20,
    MIN_UNACKED_LIMIT = 32 << 20, /* the limit also bounds the early frames that the peer stores behind a lost one */
};

static struct fragment *fragment_create(struct peer *peer, const struct frame *frame, size_t copied)
{
    struct fragment *fragment = pool_alloc(sizeof *fragment + copied);
    if (!fragment) {
        peer_lose_for_memory(peer);
        return NULL;
    }
    *fragment = (struct fragment){.payload = fragment->copy, .size = sizeof *fragment + copied, .frame = *frame};
    list_init(&fragment->in_channel);
    list_init(&fragment->in_rail);
    fragment->frame.received_frames = peer->channel.received_frames;
    peer->channel.owes_ack = false;
    return fragment;
}

static void fragment_destroy(struct fragment *fragment)
{
    list_remove(&fragment->in_channel);
    pool_free(fragment->private_copy, fragment->frame.payload);
    pool_free(fragment, fragment->size);
}

static void assign(struct rail *rail, struct fragment *fragment)
{
    assert(!fragment->rail && list_is_empty(&fragment->in_rail) && rail->state != RAIL_DOWN);
    fragment->rail = rail;
    rail->queued += frame_bytes(&fragment->frame);
    list_append(&rail->queue, &fragment->in_rail);
}

static void append_numbered(struct channel *channel, struct fragment *fragment)
{
    struct frame *frame = &fragment->frame;
    frame->number = channel->appended++;
    channel->unacked_bytes += frame_bytes(frame);
    channel->bytes_since_ack_request += frame_bytes(frame);
    frame->wants_ack |= channel->bytes_since_ack_request >= (fragment->owner ? ACK_EVERY_BORROWED : ACK_EVERY_COPIED);
    if (frame->wants_ack)
        channel->bytes_since_ack_request = 0;
    if (frame->kind != FRAME_CREDIT && frame->kind != FRAME_GOODBYE)
        channel->must_deliver = channel->appended;
    list_append(&channel->fragments, &fragment->in_channel);
}

/* A CTS that asks for data is not vital: its receive ends only once that data has come, or in failure. */
static bool is_vital(const struct frame *frame)
{
    switch (frame->kind) {
    case FRAME_EAGER:
    case FRAME_RTS:
    case FRAME_DATA: return true;
    case FRAME_CTS: return frame->offset >= frame->bytes;
    case FRAME_CONTROL: return !frame->is_notice;
    default: return false;
    }
}

/* The payload is borrowed from `owner`, or copied if that is NULL. With no `rail`, it waits for channel_replay(). */
static bool append(struct peer *peer, struct rail *rail, const struct frame *frame, const void *payload,
                   struct transfer *owner)
{
    size_t bytes = frame->payload;
    struct fragment *fragment = fragment_create(peer, frame, owner ? 0 : bytes);
    if (!fragment)
        return false;
    fragment->payload = payload;
    fragment->owner = owner;
    fragment->is_last = owner && frame->wants_ack;
    fragment->is_vital = is_vital(frame);
    append_numbered(&peer->channel, fragment);
    if (rail)
        assign(rail, fragment);
    /* A NIC drops its frames at exit, and even a lost FRAME_CREDIT would block the goodbye. */
    if (rail && rail->transport->cancel) {
        peer->channel.must_deliver = peer->channel.appended;
        fragment->is_vital = true;
    }

    bool goes_first = rail && bytes > MAX_COPY_BEFORE_SEND && !rail->transport->cancel;
    if (goes_first)
        rail->transport->flush(rail);
    if (!owner)
        fragment->payload = bytes ? memcpy(fragment->copy, payload, bytes) : fragment->copy;
    if (rail && !goes_first && !rail->is_corked)
        rail->transport->flush(rail);
    rails_watch(peer);
    return true;
}

/* With several rails it asks for an ack. Otherwise rails_check() would see a stall and probe, which wakes both ends. */
void channel_send_copy(struct peer *peer, const struct frame *frame, const void *payload)
{
    struct frame copy = *frame;
    copy.wants_ack |= peer->channel.rails_up > 1;
    assert(frame->kind >= FRAME_CONTROL || (peer->link && !peer->arena)); /* or is_valid() would refuse it */
    if (peer->state == PEER_ALIVE)
        append(peer, rails_choose_socket(peer, frame->payload), &copy, payload, NULL);
}

/* The rails that share the frames are much alike. Each has its window in flight, and as much again may await an ack.
 * On a fabric there is always room to ask for data, since a receive that cannot be published costs a round trip. */
static bool has_room(const struct peer *peer, const struct rail *rail, const struct frame *frame)
{
    if (rail->transport->is_fabric && (frame->kind == FRAME_POSTED || frame->kind == FRAME_CTS))
        return true;
    return (!rail->queued || rail->is_corked) &&
           peer->channel.unacked_bytes < max_size(MIN_UNACKED_LIMIT, 2 * rail->window * (size_t)peer->channel.rails_up);
}

enum push channel_push(struct peer *peer, struct frame *frame, const void *payload, size_t bytes,
                       struct transfer *owner)
{
    size_t share = min_size(bytes, MAX_FRAME_PAYLOAD);
    struct rail *rail = rails_choose(peer, &share);
    if (!rail || !has_room(peer, rail, frame))
        return PUSH_FULL;
    if (unlikely(peer->needs_fabric) && !rail->transport->is_fabric && !peer->engine->links->nics.is_retired)
        return PUSH_FULL;
    if (rail->window && share > rail->window / PIECES_IN_WINDOW + SHORT_PAYLOAD_BYTES)
        share = rail->window / PIECES_IN_WINDOW / 4096 * 4096;
    bool borrows = bytes && owner && (owner->wanted > MAX_COPIED_MESSAGE || owner->is_bulk);
    rail->is_corked = owner && owner->in_peer.next != &peer->protocol.outgoing && !rail->transport->is_fabric &&
                      share <= MAX_COPY_BEFORE_SEND && rail->queued + share < MAX_CORKED_BYTES - 2 * sizeof *frame;
    frame->payload = (uint32_t)share;
    frame->wants_ack = borrows && share == bytes;
    if (!append(peer, rail, frame, payload, borrows ? owner : NULL))
        return PUSH_FULL;
    return borrows ? PUSH_BORROWED : PUSH_COPIED;
}

void channel_uncork(struct peer *peer)
{
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel) {
        bool was_corked = rail->is_corked;
        rail->is_corked = false;
        if (was_corked && rail->state != RAIL_DOWN)
            rail->transport->flush(rail);
    }
}

void channel_send_unnumbered(struct rail *rail, struct frame frame)
{
    struct fragment *fragment = rail->state == RAIL_DOWN ? NULL : fragment_create(rail->peer, &frame, 0);
    if (fragment) {
        assign(rail, fragment);
        rail->transport->flush(rail);
    }
}

void channel_end_batch(struct peer *peer)
{
    struct rail *rail = peer->channel.owes_ack ? rails_choose(peer, &(size_t){0}) : NULL;
    if (rail)
        channel_send_unnumbered(rail, (struct frame){.kind = FRAME_ACK});
}

/* A frame may be acknowledged while a transport is still replaying it, and is then freed by channel_release(). */
static void free_acknowledged(struct channel *channel)
{
    list_for_each(struct fragment, fragment, &channel->fragments, in_channel) {
        if (!frame_precedes(fragment->frame.number, channel->acknowledged) || !list_is_empty(&fragment->in_rail))
            break;
        if (fragment->owner && fragment->is_last)
            transfer_complete(fragment->owner, TUTTI_OK);
        assert(channel->unacked_bytes >= frame_bytes(&fragment->frame));
        channel->unacked_bytes -= frame_bytes(&fragment->frame);
        fragment_destroy(fragment);
    }
    assert(list_is_empty(&channel->fragments) == (channel->unacked_bytes == 0));
    channel->bytes_since_ack_request = min_size(channel->bytes_since_ack_request, channel->unacked_bytes);
}

void channel_acknowledge(struct channel *channel, uint32_t received_frames)
{
    assert(!frame_precedes(channel->appended, received_frames));
    if (frame_precedes(channel->acknowledged, received_frames)) {
        channel->acknowledged = received_frames;
        free_acknowledged(channel);
    }
}

void channel_release(struct peer *peer, struct fragment *fragment)
{
    list_remove(&fragment->in_rail);
    if (list_is_empty(&fragment->in_channel))
        fragment_destroy(fragment);
    else if (unlikely(frame_precedes(fragment->frame.number, peer->channel.acknowledged)))
        free_acknowledged(&peer->channel);
}

void channel_reclaim(struct rail *rail)
{
    struct list *lists[] = {&rail->sending, &rail->queue};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        while (!list_is_empty(lists[i]))
            channel_release(rail->peer, container_of(lists[i]->next, struct fragment, in_rail));
    rail->queued = 0;
    list_for_each(struct fragment, fragment, &rail->peer->channel.fragments, in_channel)
        if (fragment->rail == rail)
            fragment->rail = NULL;
}

void channel_replay(struct peer *peer)
{
    struct channel *channel = &peer->channel;
    if (!channel->rails_up || peer->state != PEER_ALIVE)
        return;
    list_for_each(struct fragment, fragment, &channel->fragments, in_channel) {
        size_t bytes = fragment->frame.payload;
        if (fragment->rail || frame_precedes(fragment->frame.number, channel->acknowledged))
            continue;
        struct rail *rail =
            fragment->frame.kind < FRAME_CONTROL ? rails_choose(peer, &bytes) : rails_choose_socket(peer, bytes);
        if (rail)
            assign(rail, fragment);
    }
    list_for_each(struct rail, rail, &channel->rails, in_channel)
        if (rail->queued)
            rail->transport->flush(rail);
    rails_watch(peer);
}

/* Frames of `owner` that are unacknowledged continue from private copies. A NIC finishes those that it has begun from
 * the buffer itself, which transfer_complete() holds back until then. */
void channel_detach(struct peer *peer, const struct transfer *owner)
{
    bool lacks_memory = false;
    list_for_each(struct fragment, fragment, &peer->channel.fragments, in_channel) {
        if (fragment->owner != owner)
            continue;
        fragment->owner = NULL;
        if (peer->state == PEER_ALIVE && (fragment->private_copy = pool_alloc(fragment->frame.payload)))
            fragment->payload = memcpy(fragment->private_copy, fragment->payload, fragment->frame.payload);
        else
            lacks_memory = true;
    }
    if (lacks_memory)
        peer_lose_for_memory(peer);
}

/* Whether a vital frame for `mailbox` is unacknowledged. A frame that names no mailbox may be for any. */
static bool lacks_vital_ack(const struct channel *channel, uint64_t mailbox)
{
    list_for_each(struct fragment, fragment, &channel->fragments, in_channel) {
        const struct frame *frame = &fragment->frame;
        if (fragment->is_vital && !frame_precedes(frame->number, channel->acknowledged) &&
            (!mailbox || !frame->mailbox || frame->mailbox == mailbox))
            return true;
    }
    return false;
}

bool channel_flush(struct peer *peer, enum flush_scope scope, uint64_t mailbox)
{
    struct channel *channel = &peer->channel;
    bool is_wanted = peer->link || peer->connector || peer->conn || peer->timer.due; /* see link_leave_notice() */
    if (peer->state != PEER_ALIVE || peer->suspected_since || !is_wanted)
        return true;
    /* The peer's sends wait for our acks, and an ack on a fabric may be lost when this process exits. */
    if (unlikely(peer->engine->links->nics.count) && channel->acked_on_socket != channel->received_frames) {
        struct rail *socket = rails_choose_socket(peer, 0);
        if (socket != rails_choose(peer, &(size_t){0})) {
            channel->acked_on_socket = channel->received_frames;
            channel_send_unnumbered(socket, (struct frame){.kind = FRAME_ACK});
        }
    }
    if (!frame_precedes(channel->acknowledged, channel->must_deliver) ||
        (scope == FLUSH_VITAL && !lacks_vital_ack(channel, mailbox)))
        return true;
    struct fragment *last = container_of(channel->fragments.previous, struct fragment, in_channel);
    if (peer->arena) /* what is written to a Unix socket stays readable after the writer has exited */
        return last->rail && list_is_empty(&last->in_rail);
    if (!peer->link) { /* it may yet be a Unix socket, which takes no FRAME_CREDIT */
        last->frame.wants_ack = true;
    } else if (channel->flush_requested != channel->must_deliver) {
        channel->flush_requested = channel->must_deliver;
        channel_send_copy(peer, &(struct frame){.kind = FRAME_CREDIT, .wants_ack = true}, NULL);
    }
    return false;
}

bool peer_has_received(struct peer *peer)
{
    list_for_each(struct fragment, fragment, &peer->channel.fragments, in_channel) {
        struct rail *rail = fragment->rail;
        if (!frame_precedes(fragment->frame.number, peer->channel.acknowledged) &&
            (!rail || !list_is_empty(&fragment->in_rail) || (!peer->arena && rail->transport->backlog(rail))))
            return false;
    }
    return peer->state == PEER_ALIVE;
}

bool link_flush(struct mailbox_address to)
{
    return channel_flush(to.peer, FLUSH_VITAL, to.id);
}

void link_abandon(struct mailbox_address to)
{
    list_for_each(struct fragment, fragment, &to.peer->channel.fragments, in_channel)
        if (fragment->frame.kind != FRAME_CONTROL && fragment->frame.mailbox == to.id)
            fragment->is_vital = false;
}

void channel_drop_fragments(struct channel *channel)
{
    list_for_each(struct fragment, fragment, &channel->fragments, in_channel)
        fragment_destroy(fragment);
}
