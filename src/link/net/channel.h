/* The network link, and every peer's path for control messages: numbered frames over any number of rails. Each side
 * keeps what it has sent until the other acknowledges it, and sends again what was on a rail that broke. The receiver
 * puts frames back in order, and takes each byte once. */
#ifndef LINK_CHANNEL_H
#define LINK_CHANNEL_H

#include "link/net/rail.h"

enum { MAX_FRAME_PAYLOAD = 1 << 20 }; /* of payload, but for control messages */

struct channel {
    struct list rails;
    int rails_up; /* how many of them */

    /* Each of the numbers is one past a frame's. */
    struct list fragments; /* frames that are not acknowledged, in order */
    uint32_t appended, acknowledged;
    uint32_t must_deliver;          /* the last frame that the peer would miss */
    uint32_t flush_requested;       /* what that was, when the peer was last asked to confirm */
    size_t unacked_bytes;           /* bytes of `fragments` */
    size_t bytes_since_ack_request; /* bytes since the last frame that wants an acknowledgement */

    uint32_t received_frames; /* also the number of the frame that is next */
    uint32_t acked_on_socket; /* what that was when it was last sent on a socket, ahead of an exit */
    bool is_begun, owes_ack;
    bool is_duplicate;               /* the last header was of a frame that another rail may yet complete */
    struct frame frame;              /* the next, once it is begun */
    size_t filled;                   /* of its payload */
    struct control_message *control; /* that it is */
    struct list early;               /* later frames, in order */

    /* rail.c's own. */
    struct list in_watched;
    uint32_t acknowledged_seen, must_deliver_seen; /* at the last inspection */
    bool has_probe_reply;                          /* since then */
    uint32_t breaks;                               /* that may be faults, so far */
};

enum push channel_push(struct peer *peer, struct frame *frame, const void *payload, size_t bytes,
                       struct transfer *owner);

/* Sends a copy of a frame, however full the channel is. */
void channel_send_copy(struct peer *peer, const struct frame *frame, const void *payload);

/* Ends the use of a transfer's buffer: frames that are under way finish from private copies. */
void channel_disown(struct peer *peer, const struct transfer *owner);

/* Whether the peer has all that it would miss; if not, asks it to say when. */
bool channel_flush(struct peer *peer);

/* Reads once from each rail, and tells whether anything came. */
bool channel_receive(struct peer *peer);

/* ---- For rail.c, and between the two halves ---- */

/* Whether a frame that the peer has is still held by a transport. */
bool channel_awaits_release(const struct channel *channel);

void channel_acknowledge(struct channel *channel, uint32_t received_frames);
void channel_drop_fragments(struct channel *channel);
void channel_drop_arrivals(struct channel *channel);

/* Sends a frame that has no number, and is lost if this rail is. */
void channel_send_unnumbered(struct rail *rail, struct frame frame);

/* Takes back the frames that were given to a rail that is down; and gives a rail to each that has none. */
void channel_reclaim(struct rail *rail);
void channel_replay(struct peer *peer);

/* ---- For transports. Any of these may take the rail down. ---- */

void channel_release(struct peer *peer, struct fragment *fragment);

/* Takes a frame's header. Its payload follows in order, but other frames may come in between. */
void channel_begin(struct rail *rail, const struct frame *frame);

/* Where the payload from `offset` on may be written directly, or NULL. The room is good until the next call on the
 * channel; one that is `lasting` is good until it is filled, or the transport is asked to withdraw. */
void *channel_buffer(struct peer *peer, const struct frame *frame, size_t offset, bool is_for_nic);

/* Takes `bytes` of the payload from `offset` on; `data` is NULL if they were written directly. */
void channel_fill(struct peer *peer, const struct frame *frame, size_t offset, const void *data, size_t bytes);

/* Ends a batch of frames, with an acknowledgement if one of them asked. */
void channel_end_batch(struct peer *peer);

#endif
