/* The reliable channel: numbered frames over any number of rails. It is the link to a peer on another host, and carries
 * every peer's control messages. The sender keeps each frame until it is acknowledged, and replays those that were on a
 * rail that broke. The receiver puts frames back in order, and drops duplicates. */
#ifndef LINK_NET_CHANNEL_H
#define LINK_NET_CHANNEL_H

#include "link/net/rail.h"

enum { MAX_FRAME_PAYLOAD = 1 << 20 }; /* only a control message may be longer */

enum { PIECES_IN_WINDOW = 4 }; /* at least, so that a rail never waits for one piece */

/* Each frame number here is one past the frame that its comment names. */
struct channel {
    struct list rails;
    int rails_up;
    bool has_had_fabric; /* a fabric rail has been up */

    /* channel_send.c's. */
    struct list fragments; /* the unacknowledged frames, in order */
    uint32_t appended, acknowledged;
    uint32_t must_deliver;    /* the last frame that the peer should get even if this process exits */
    uint32_t flush_requested; /* `must_deliver`, when channel_flush() last asked for an acknowledgement */
    uint32_t acked_on_socket; /* `received_frames`, when channel_flush() last sent it on a socket */
    size_t unacked_bytes, bytes_since_ack_request;

    /* channel_receive.c's. */
    uint32_t received_frames; /* also the number of the next frame */
    bool is_begun, owes_ack;
    bool is_duplicate;               /* the last header was of a frame that is also arriving on another rail */
    struct frame frame;              /* the next frame, if `is_begun` */
    size_t filled;                   /* bytes of its payload so far */
    struct control_message *control; /* takes that payload, in a control frame */
    struct list early;               /* frames that came out of order, by number */

    /* failover.c's. */
    struct list in_watched;
    uint32_t acknowledged_seen, must_deliver_seen; /* at the last check */
    bool has_probe_reply;                          /* since that check */
    uint32_t breaks;                               /* that had a cause; each probe carries this count */
};

/* ---- channel_send.c ---- */

/* These three implement struct link. */
enum push channel_push(struct peer *peer, struct frame *frame, const void *payload, size_t bytes,
                       struct transfer *owner);
void channel_detach(struct peer *peer, const struct transfer *owner);
void channel_uncork(struct peer *peer);

/* Sends a copy of a control frame, however full the channel is. */
void channel_send_copy(struct peer *peer, const struct frame *frame, const void *payload);

/* Sends a frame on this very rail. It is never replayed. */
void channel_send_unnumbered(struct rail *rail, struct frame frame);

/* Implements link_flush() and links_flush(). With FLUSH_VITAL, a `mailbox` other than 0 leaves out other mailboxes. */
bool channel_flush(struct peer *peer, enum flush_scope scope, uint64_t mailbox);

void channel_acknowledge(struct channel *channel, uint32_t received_frames);
void channel_drop_fragments(struct channel *channel);

/* channel_reclaim() takes the fragments off a rail that is down, and channel_replay() assigns them to other rails. */
void channel_reclaim(struct rail *rail);
void channel_replay(struct peer *peer);

/* For transports: the fragment is no longer read. */
void channel_release(struct peer *peer, struct fragment *fragment);

/* For transports: no more frames have arrived for now. It sends an acknowledgement, if one of them asked for it. */
void channel_end_batch(struct peer *peer);

/* ---- channel_receive.c ---- */

bool channel_receive(struct peer *peer); /* implements struct link */
void channel_drop_arrivals(struct channel *channel);

/* For transports: a header has arrived. Its payload must follow in order, but other frames may come in between. */
void channel_begin(struct rail *rail, const struct frame *frame);

/* For transports: where the payload from `offset` on may be written directly, or NULL. The buffer is valid until the
 * next call on the channel. */
void *channel_buffer(struct peer *peer, const struct frame *frame, size_t offset);

/* For transports, just after channel_begin(): the payload's place in the buffer of the receive *owner, or NULL. A NIC
 * may write there for as long as it counts itself in the receive's `borrowers`, or until transport.cancel is called. */
void *channel_destination(struct peer *peer, const struct frame *frame, struct transfer **owner);

/* For transports: `bytes` of payload have arrived for `offset`. `data` is NULL if they are in channel_buffer(). */
void channel_fill(struct peer *peer, const struct frame *frame, size_t offset, const void *data, size_t bytes);

#endif
