/* The sending half of a stream. */
#include "base/pool.h"
#include "link/peer.h"

#include <string.h>

enum {
    LARGEST_COPIED = 128 << 10, /* a longer message is replayed from its own buffer, so it waits for an ack */
    COPIED_FIRST = 2 << 10,     /* a longer payload is copied only once it is on its way */
    ACK_EVERY_COPIED = 256 << 10,
    ACK_EVERY_BORROWED = 4 << 20, /* bytes; a peer that sends acknowledges them unasked */
    MOST_KEPT = 32 << 20,         /* which bounds what the peer holds while it waits for a frame that was lost */
};

static struct piece *piece_create(struct peer *peer, const struct frame *frame, size_t copied)
{
    struct piece *piece = pool_take(sizeof *piece + copied);
    if (!piece) {
        peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
        return NULL;
    }
    *piece = (struct piece){.payload = piece->copy, .size = sizeof *piece + copied, .frame = *frame};
    list_init(&piece->in_stream);
    list_init(&piece->in_rail);
    piece->frame.taken = peer->stream.taken;
    peer->stream.owes_ack = false;
    return piece;
}

static void piece_destroy(struct piece *piece)
{
    list_remove(&piece->in_stream);
    pool_give(piece->private_copy, piece->frame.payload);
    pool_give(piece, piece->size);
}

static void give(struct rail *rail, struct piece *piece)
{
    piece->rail = rail;
    rail->queued += frame_bytes(&piece->frame);
    list_append(&rail->queue, &piece->in_rail);
}

static void keep(struct stream *stream, struct piece *piece)
{
    struct frame *frame = &piece->frame;
    frame->number = stream->appended++;
    stream->kept += frame_bytes(frame);
    stream->unasked += frame_bytes(frame);
    frame->wants_ack |= stream->unasked >= (piece->owner ? ACK_EVERY_BORROWED : ACK_EVERY_COPIED);
    if (frame->wants_ack)
        stream->unasked = 0;
    if (frame->kind != FRAME_CREDIT && frame->kind != FRAME_FAREWELL)
        stream->valued = stream->appended;
    list_append(&stream->pieces, &piece->in_stream);
}

/* The payload is borrowed from `owner`, or copied if that is NULL. With no rail, it waits for one. */
static bool append(struct peer *peer, struct rail *rail, const struct frame *frame, const void *payload,
                   struct transfer *owner)
{
    size_t bytes = frame->payload;
    struct piece *piece = piece_create(peer, frame, owner ? 0 : bytes);
    if (!piece)
        return false;
    piece->payload = payload;
    piece->owner = owner;
    piece->is_last = owner && frame->wants_ack;
    keep(&peer->stream, piece);
    if (rail)
        give(rail, piece);
    if (rail && rail->carrier->withdraw) /* even credit, whose loss at an exit would hold up the farewell */
        peer->stream.valued = peer->stream.appended;

    bool goes_first = rail && bytes > COPIED_FIRST && !rail->carrier->withdraw;
    if (goes_first)
        rail->carrier->flush(rail);
    if (!owner)
        piece->payload = bytes ? memcpy(piece->copy, payload, bytes) : piece->copy;
    if (rail && !goes_first)
        rail->carrier->flush(rail);
    rails_watch(peer);
    return true;
}

/* Among several rails, a last frame that stayed unacknowledged would have them all probed, which wakes both ends. */
void stream_post(struct peer *peer, const struct frame *frame, const void *payload)
{
    struct frame asking = *frame;
    asking.wants_ack |= peer->stream.flowing > 1;
    if (peer->fate == PEER_PRESENT)
        append(peer, rails_choose_socket(peer, frame->payload), &asking, payload, NULL);
}

static enum push stream_push(struct peer *peer, struct frame *frame, const void *payload, size_t bytes,
                             struct transfer *owner)
{
    size_t share = min_size(bytes, STREAM_LARGEST_FRAME);
    struct rail *rail = rails_choose(peer, &share);
    if (!rail || rail->queued || peer->stream.kept >= MOST_KEPT)
        return PUSH_FULL;
    if (unlikely(peer->needs_fabric) && !rail_is_fabric(rail) && !fabrics_are_retired())
        return PUSH_FULL;
    bool borrows = bytes && owner && owner->wanted > LARGEST_COPIED;
    frame->payload = (uint32_t)share;
    frame->wants_ack = borrows && share == bytes;
    if (!append(peer, rail, frame, payload, borrows ? owner : NULL))
        return PUSH_FULL;
    return borrows ? PUSH_BORROWED : PUSH_COPIED;
}

const struct link stream_link = {"tcp", LINK_NETWORK_EAGER_BYTES, LINK_NETWORK_CREDIT_BYTES, stream_push};

void stream_signal(struct rail *rail, struct frame frame)
{
    struct piece *piece = rail->state == RAIL_DOWN ? NULL : piece_create(rail->peer, &frame, 0);
    if (piece) {
        give(rail, piece);
        rail->carrier->flush(rail);
    }
}

void stream_settle(struct peer *peer)
{
    struct rail *rail = peer->stream.owes_ack ? rails_choose(peer, &(size_t){0}) : NULL;
    if (rail)
        stream_signal(rail, (struct frame){.kind = FRAME_ACK});
}

/* The first copy of a frame may be acknowledged while a carrier is in the middle of the second. */
static void forget_acknowledged(struct stream *stream)
{
    list_for_each(struct piece, piece, &stream->pieces, in_stream) {
        if (!frame_precedes(piece->frame.number, stream->acknowledged) || !list_is_empty(&piece->in_rail))
            break;
        if (piece->owner && piece->is_last)
            message_returned(piece->owner);
        stream->kept -= frame_bytes(&piece->frame);
        piece_destroy(piece);
    }
    stream->unasked = min_size(stream->unasked, stream->kept);
}

bool stream_awaits_release(const struct stream *stream)
{
    return !list_is_empty(&stream->pieces) &&
           frame_precedes(container_of(stream->pieces.next, struct piece, in_stream)->frame.number,
                          stream->acknowledged);
}

void stream_acknowledge(struct stream *stream, uint32_t taken)
{
    if (frame_precedes(stream->acknowledged, taken)) {
        stream->acknowledged = taken;
        forget_acknowledged(stream);
    }
}

void stream_release(struct peer *peer, struct piece *piece)
{
    list_remove(&piece->in_rail);
    if (list_is_empty(&piece->in_stream))
        piece_destroy(piece);
    else if (unlikely(frame_precedes(piece->frame.number, peer->stream.acknowledged)))
        forget_acknowledged(&peer->stream);
}

void stream_recall(struct rail *rail)
{
    struct list *lists[] = {&rail->sending, &rail->queue};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        while (!list_is_empty(lists[i]))
            stream_release(rail->peer, container_of(lists[i]->next, struct piece, in_rail));
    rail->queued = 0;
    list_for_each(struct piece, piece, &rail->peer->stream.pieces, in_stream)
        if (piece->rail == rail)
            piece->rail = NULL;
}

void stream_replay(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    if (!stream->flowing || peer->fate != PEER_PRESENT)
        return;
    list_for_each(struct piece, piece, &stream->pieces, in_stream) {
        size_t bytes = piece->frame.payload;
        if (piece->rail || frame_precedes(piece->frame.number, stream->acknowledged))
            continue;
        struct rail *rail =
            piece->frame.kind < FRAME_NOTICE ? rails_choose(peer, &bytes) : rails_choose_socket(peer, bytes);
        if (rail)
            give(rail, piece);
    }
    list_for_each(struct rail, rail, &stream->rails, in_stream)
        if (rail->queued)
            rail->carrier->flush(rail);
    rails_watch(peer);
}

void stream_disown(struct peer *peer, const struct transfer *owner)
{
    bool lacks_memory = false;
    list_for_each(struct piece, piece, &peer->stream.pieces, in_stream) {
        if (piece->owner != owner)
            continue;
        piece->owner = NULL;
        if (peer->fate == PEER_PRESENT && (piece->private_copy = pool_take(piece->frame.payload)))
            piece->payload = memcpy(piece->private_copy, piece->payload, piece->frame.payload);
        else
            lacks_memory = true;
    }
    if (lacks_memory)
        peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
    rails_withdraw(peer, NULL);
}

/* What is in a Unix socket stays readable whatever becomes of the writer. */
static bool is_written(const struct stream *stream)
{
    if (list_is_empty(&stream->pieces))
        return true;
    const struct piece *last = container_of(stream->pieces.previous, struct piece, in_stream);
    return last->rail && list_is_empty(&last->in_rail);
}

/* The peer's sends wait for our acknowledgements, and one on a fabric may not outlast this process. */
static void acknowledge_on_socket(struct peer *peer)
{
    struct rail *best = rails_choose(peer, &(size_t){0}), *socket = rails_choose_socket(peer, 0);
    if (socket != best && peer->stream.told != peer->stream.taken) {
        peer->stream.told = peer->stream.taken;
        stream_signal(socket, (struct frame){.kind = FRAME_ACK});
    }
}

bool stream_confirm(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    if (unlikely(ports.count))
        acknowledge_on_socket(peer);
    if (!frame_precedes(stream->acknowledged, stream->valued))
        return true;
    if (peer->arena)
        return is_written(stream);
    if (stream->queried != stream->valued) {
        stream->queried = stream->valued;
        stream_post(peer, &(struct frame){.kind = FRAME_CREDIT, .wants_ack = true}, NULL);
    }
    return false;
}

void stream_init(struct stream *stream)
{
    list_init(&stream->rails);
    list_init(&stream->pieces);
    list_init(&stream->early);
    list_init(&stream->in_watched);
}

void stream_destroy(struct peer *peer)
{
    rails_destroy(peer);
    list_for_each(struct piece, piece, &peer->stream.pieces, in_stream)
        piece_destroy(piece);
    stream_drop_arrivals(&peer->stream);
}
