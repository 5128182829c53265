#include "base/pool.h"
#include "link/peer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum {
    LARGEST_FRAME = 256 << 10,
    LARGEST_COPIED = 128 << 10, /* a longer message is replayed from its own buffer, so it waits for an ack */
    COPIED_FIRST = 2 << 10,     /* a longer payload is copied only once it is on its way */
    ACK_EVERY = 256 << 10,      /* bytes of copies; a peer that sends acknowledges them unasked */
    INBOX_BYTES = 16 << 10,
    WRITES_AT_ONCE = 16,
    POLLED_DIRECTLY = 2, /* more sockets are quicker to ask through epoll */
};

struct piece {
    struct list in_stream;
    uint64_t start;
    const char *payload;
    struct transfer *owner; /* of a payload that is borrowed */
    bool is_last;           /* of the owner's */
    char *private_copy;
    size_t size; /* of this allocation */
    struct frame frame;
    char copy[];
};

static struct {
    struct list polled;
    int polled_count;
    char inbox[INBOX_BYTES];
} streams;

static uint64_t piece_end(const struct piece *piece)
{
    return piece->start + sizeof piece->frame + piece->frame.payload;
}

static struct piece *piece_after(const struct stream *stream, const struct list *node)
{
    return node->next == &stream->pieces ? NULL : container_of(node->next, struct piece, in_stream);
}

static void piece_destroy(struct piece *piece)
{
    list_remove(&piece->in_stream);
    pool_give(piece->private_copy, piece->frame.payload);
    pool_give(piece, piece->size);
}

static void on_ready(struct descriptor *socket, uint32_t events);

static void watch(struct peer *peer, bool for_room)
{
    descriptor_watch(&peer->stream.socket, peer->arena ? LOOP_CONTROL : LOOP_DATA,
                     for_room ? EPOLLIN | EPOLLOUT : EPOLLIN, on_ready);
}

static int gather(const struct stream *stream, struct iovec parts[2 * WRITES_AT_ONCE])
{
    int count = 0;
    size_t skip = stream->written - stream->unsent->start;
    for (struct piece *piece = stream->unsent; piece && count + 2 <= 2 * WRITES_AT_ONCE;
         piece = piece_after(stream, &piece->in_stream), skip = 0) {
        size_t head = sizeof piece->frame + (piece->payload == piece->copy ? piece->frame.payload : 0);
        size_t whole = sizeof piece->frame + piece->frame.payload;
        if (skip < head)
            parts[count++] = (struct iovec){(char *)&piece->frame + skip, head - skip};
        skip = max_size(skip, head);
        if (skip < whole)
            parts[count++] = (struct iovec){(char *)piece->payload + (skip - head), whole - skip};
    }
    return count;
}

/* A socket that fails here is left to the reading side, which first takes in what the peer had sent. */
static bool flush(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    if (!stream->unsent || stream->state != STREAM_FLOWING)
        return false;
    struct iovec parts[2 * WRITES_AT_ONCE];
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = (size_t)gather(stream, parts)};
    ssize_t written = message.msg_iovlen == 1 ? send(stream->socket.fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL)
                                              : sendmsg(stream->socket.fd, &message, MSG_NOSIGNAL);
    if (written < 0 && errno == EFAULT) {
        peer_lose(peer, PEER_UNREACHABLE, "a buffer that was sent to it is not readable");
        return false;
    }
    stream->written += written > 0 ? (size_t)written : 0;
    while (stream->unsent && piece_end(stream->unsent) <= stream->written)
        stream->unsent = piece_after(stream, &stream->unsent->in_stream);
    watch(peer, stream->unsent);
    return written > 0;
}

/* The payload is borrowed from `owner`, or copied if that is NULL. */
static struct piece *append(struct peer *peer, const struct frame *frame, const void *payload, struct transfer *owner)
{
    struct stream *stream = &peer->stream;
    size_t bytes = frame->payload, size = sizeof(struct piece) + (owner ? 0 : bytes);
    struct piece *piece = pool_take(size);
    if (!piece) {
        peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
        return NULL;
    }
    *piece =
        (struct piece){.start = stream->appended, .payload = payload, .owner = owner, .size = size, .frame = *frame};
    piece->frame.position = stream->received;
    stream->owes_ack = false;
    stream->appended = piece_end(piece);
    if (!owner && stream->appended - max_size(stream->acknowledged, stream->asked) >= ACK_EVERY)
        piece->frame.wants_ack = true;
    if (piece->frame.wants_ack)
        stream->asked = stream->appended;
    if (frame->kind != FRAME_ACK && frame->kind != FRAME_CREDIT && frame->kind != FRAME_FAREWELL)
        stream->valued = stream->appended;
    list_append(&stream->pieces, &piece->in_stream);
    if (!stream->unsent)
        stream->unsent = piece;

    if (bytes > COPIED_FIRST)
        flush(peer);
    if (!owner)
        piece->payload = bytes ? memcpy(piece->copy, payload, bytes) : piece->copy;
    if (bytes <= COPIED_FIRST)
        flush(peer);
    return piece;
}

void stream_post(struct peer *peer, const struct frame *frame, const void *payload)
{
    if (peer->fate == PEER_PRESENT)
        append(peer, frame, payload, NULL);
}

static enum push stream_push(struct peer *peer, struct frame *frame, const void *payload, size_t bytes,
                             struct transfer *owner)
{
    if (peer->stream.unsent || peer->stream.state != STREAM_FLOWING)
        return PUSH_FULL;
    bool borrows = bytes && owner && owner->wanted > LARGEST_COPIED;
    frame->payload = (uint32_t)min_size(bytes, LARGEST_FRAME);
    frame->wants_ack = borrows && frame->payload == bytes;
    struct piece *piece = append(peer, frame, payload, borrows ? owner : NULL);
    if (!piece)
        return PUSH_FULL;
    piece->is_last = frame->wants_ack;
    return borrows ? PUSH_BORROWED : PUSH_COPIED;
}

const struct link stream_link = {"tcp", LINK_NETWORK_EAGER_BYTES, LINK_NETWORK_CREDIT_BYTES, stream_push};

void stream_disown(struct peer *peer, const struct transfer *owner)
{
    list_for_each(struct piece, piece, &peer->stream.pieces, in_stream) {
        if (piece->owner != owner)
            continue;
        piece->owner = NULL;
        if (peer->fate == PEER_PRESENT && (piece->private_copy = pool_take(piece->frame.payload)))
            piece->payload = memcpy(piece->private_copy, piece->payload, piece->frame.payload);
        else
            peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
    }
}

bool stream_confirm(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    if (peer->arena) /* what is in a Unix socket stays readable whatever becomes of the writer */
        return stream->valued <= stream->written;
    if (stream->valued > max_size(stream->acknowledged, stream->queried)) {
        stream->queried = stream->valued;
        stream_post(peer, &(struct frame){.kind = FRAME_ACK, .wants_ack = true}, NULL);
    }
    return stream->valued <= stream->acknowledged;
}

static void acknowledge(struct stream *stream, uint64_t position)
{
    if (position <= stream->acknowledged)
        return;
    stream->acknowledged = position;
    list_for_each(struct piece, piece, &stream->pieces, in_stream) {
        if (piece_end(piece) > position)
            break;
        if (piece->owner && piece->is_last)
            message_returned(piece->owner);
        piece_destroy(piece);
    }
}

static bool begin_frame(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    const struct frame *frame = &stream->frame;
    if (frame->position > stream->written)
        return false;
    acknowledge(stream, frame->position);
    if (frame->kind == FRAME_NOTICE)
        return frame->payload <= NOTICE_MAX_BYTES && (stream->notice = notice_create(peer, frame));
    if (frame->kind == FRAME_ACK || frame->kind == FRAME_FAREWELL)
        return frame->payload == 0;
    return !peer->arena && frame->payload <= LARGEST_FRAME && message_begin(peer, frame);
}

static void end_frame(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    struct notice *notice = stream->notice;
    stream->frame_filled = 0;
    stream->notice = NULL;
    stream->owes_ack |= stream->frame.wants_ack != 0;
    if (notice)
        notice_deliver(notice, stream->frame.mailbox, stream->frame.signature);
    if (stream->frame.kind == FRAME_FAREWELL)
        peer_lose(peer, PEER_LEFT, NULL);
}

static size_t payload_left(const struct stream *stream)
{
    return stream->frame_filled < sizeof stream->frame
               ? 0
               : sizeof stream->frame + stream->frame.payload - stream->frame_filled;
}

static void take_placed(struct peer *peer, size_t bytes)
{
    struct stream *stream = &peer->stream;
    message_fill(peer, NULL, bytes);
    stream->frame_filled += bytes;
    stream->received += bytes;
    if (payload_left(stream) == 0)
        end_frame(peer);
}

static void parse(struct peer *peer, const char *data, size_t bytes)
{
    struct stream *stream = &peer->stream;
    while (bytes && peer->fate == PEER_PRESENT) {
        bool in_header = stream->frame_filled < sizeof stream->frame;
        size_t part = min_size(bytes, in_header ? sizeof stream->frame - stream->frame_filled : payload_left(stream));
        if (in_header)
            memcpy((char *)&stream->frame + stream->frame_filled, data, part);
        else if (stream->notice)
            memcpy(stream->notice->data + (stream->frame_filled - sizeof stream->frame), data, part);
        else
            message_fill(peer, data, part);
        stream->frame_filled += part;
        stream->received += part;
        data += part;
        bytes -= part;

        if (stream->frame_filled < sizeof stream->frame)
            break;
        if (in_header && !begin_frame(peer))
            peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
        else if (payload_left(stream) == 0)
            end_frame(peer);
    }
}

/* Each side opens a connection by saying how much it has received. */
static void resume(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    if (stream->resume_at < stream->acknowledged || stream->resume_at > stream->written) {
        peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
        return;
    }
    stream->state = STREAM_FLOWING;
    acknowledge(stream, stream->written = stream->resume_at);
    stream->unsent = piece_after(stream, &stream->pieces);
    flush(peer);
    exchange_pump(peer);
    peers_tell_listener(peer, NULL);
}

bool stream_receive(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    if (stream->state == STREAM_DISCONNECTED)
        return false;
    size_t left = payload_left(stream);
    char *room = left && !stream->notice ? message_room(peer, left) : NULL;
    ssize_t received;
    if (stream->state == STREAM_RESUMING) {
        received = recv(stream->socket.fd, (char *)&stream->resume_at + stream->resume_filled,
                        sizeof stream->resume_at - stream->resume_filled, 0);
    } else if (room) { /* with just the next header, whose payload can then go straight to its place too */
        struct iovec parts[] = {{room, left}, {streams.inbox, sizeof stream->frame}};
        received = recvmsg(stream->socket.fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
    } else {
        received = recv(stream->socket.fd, streams.inbox, sizeof streams.inbox, 0);
    }
    if (received < 0 && errno == EAGAIN)
        return false;

    if (received < 0 && errno == EFAULT) {
        peer_lose(peer, PEER_UNREACHABLE, "the buffer for its message is not writable");
    } else if (received <= 0) {
        peer_redial(peer);
    } else if (stream->state == STREAM_RESUMING) {
        if ((stream->resume_filled += (size_t)received) == sizeof stream->resume_at)
            resume(peer);
    } else {
        size_t placed = room ? min_size(left, (size_t)received) : 0;
        if (placed)
            take_placed(peer, placed);
        parse(peer, streams.inbox, (size_t)received - placed);
        if (stream->owes_ack)
            stream_post(peer, &(struct frame){.kind = FRAME_ACK}, NULL);
    }
    return true;
}

static void on_ready(struct descriptor *socket, uint32_t events)
{
    struct peer *peer = container_of(socket, struct peer, stream.socket);
    if ((events & EPOLLOUT) && flush(peer))
        exchange_pump(peer);
    if (events & ~EPOLLOUT)
        stream_receive(peer);
}

bool streams_poll(void)
{
    if (streams.polled_count > POLLED_DIRECTLY)
        return loop_dispatch(LOOP_DATA);
    bool moved = false;
    list_for_each(struct peer, peer, &streams.polled, stream.in_polled) {
        moved |= flush(peer);
        moved |= stream_receive(peer);
    }
    return moved;
}

void stream_connect(struct peer *peer, int fd)
{
    struct stream *stream = &peer->stream;
    stream_disconnect(peer);
    if (!descriptor_open(&stream->socket, fd)) {
        peer_redial(peer);
        return;
    }
    stream->state = STREAM_RESUMING;
    stream->resume_filled = 0;
    watch(peer, false);
    if (!peer->arena) {
        list_append(&streams.polled, &stream->in_polled);
        streams.polled_count++;
        wait_has_sockets = true;
        bell_ring(own_bell); /* a sleeper may not be watching sockets yet */
    }
    if (send(fd, &stream->received, sizeof stream->received, MSG_NOSIGNAL) != sizeof stream->received)
        shutdown(fd, SHUT_WR);
}

void stream_disconnect(struct peer *peer)
{
    struct stream *stream = &peer->stream;
    descriptor_close(&stream->socket);
    stream->state = STREAM_DISCONNECTED;
    streams.polled_count -= !list_is_empty(&stream->in_polled);
    list_remove(&stream->in_polled);
}

void streams_open(void)
{
    list_init(&streams.polled);
    streams.polled_count = 0;
}

void stream_init(struct stream *stream)
{
    list_init(&stream->pieces);
    list_init(&stream->in_polled);
}

void stream_destroy(struct peer *peer)
{
    stream_disconnect(peer);
    list_for_each(struct piece, piece, &peer->stream.pieces, in_stream)
        piece_destroy(piece);
    free(peer->stream.notice);
}
