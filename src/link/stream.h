/* The network link, and every peer's path for notices: numbered frames over any number of rails. Each side keeps what
 * it has sent until the other acknowledges it, and sends again what was on a rail that broke. The receiver puts frames
 * back in order, and takes each byte once. */
#ifndef LINK_STREAM_H
#define LINK_STREAM_H

#include "link/rail.h"

enum { STREAM_LARGEST_FRAME = 1 << 20 }; /* of payload, but for notices */

struct stream {
    struct list rails;
    int flowing; /* how many of them */

    /* Each of the numbers is one past a frame's. */
    struct list pieces; /* frames that are not acknowledged, in order */
    uint32_t appended, acknowledged;
    uint32_t valued;  /* the last frame that the peer would miss */
    uint32_t queried; /* what that was, when the peer was last asked to confirm */
    size_t kept;      /* bytes of `pieces` */
    size_t unasked;   /* bytes since the last frame that wants an acknowledgement */

    uint32_t taken; /* also the number of the frame that is next */
    uint32_t told;  /* what that was when it was last sent on a socket, ahead of an exit */
    bool is_begun, owes_ack;
    bool is_repeat;        /* the last header was of a frame that another rail may yet complete */
    struct frame frame;    /* the next, once it is begun */
    size_t filled;         /* of its payload */
    struct notice *notice; /* that it is */
    struct list early;     /* later frames, in order */

    /* rail.c's own. */
    struct list in_watched;
    uint32_t acknowledged_seen, valued_seen; /* at the last inspection */
    bool has_answered;                       /* since then */
    uint32_t breaks;                         /* that may be faults, so far */
};

extern const struct link stream_link;

void stream_init(struct stream *stream);
void stream_destroy(struct peer *peer);

/* Sends a copy of a frame, however full the stream is. */
void stream_post(struct peer *peer, const struct frame *frame, const void *payload);

/* Ends the use of a transfer's buffer: frames that are under way finish from private copies. */
void stream_disown(struct peer *peer, const struct transfer *owner);

/* Whether the peer has all that it would miss; if not, asks it to say when. */
bool stream_confirm(struct peer *peer);

/* Reads once from each rail, and tells whether anything came. */
bool stream_receive(struct peer *peer);

/* ---- For rail.c, and between the two halves ---- */

/* Whether a frame that the peer has is still held by a carrier. */
bool stream_awaits_release(const struct stream *stream);

void stream_acknowledge(struct stream *stream, uint32_t taken);
void stream_drop_arrivals(struct stream *stream);

/* Sends a frame that has no number, and is lost if this rail is. */
void stream_signal(struct rail *rail, struct frame frame);

/* Takes back the frames that were given to a rail that is down; and gives a rail to each that has none. */
void stream_recall(struct rail *rail);
void stream_replay(struct peer *peer);

/* ---- For carriers. Any of these may take the rail down. ---- */

void stream_release(struct peer *peer, struct piece *piece);

/* Takes a frame's header. Its payload follows in order, but other frames may come in between. */
void stream_begin(struct rail *rail, const struct frame *frame);

/* Where the payload from `offset` on may be written directly, or NULL. The room is good until the next call on the
 * stream; one that is `lasting` is good until it is filled, or the carrier is asked to withdraw. */
void *stream_room(struct peer *peer, const struct frame *frame, size_t offset, bool lasting);

/* Takes `bytes` of the payload from `offset` on; `data` is NULL if they were written directly. */
void stream_fill(struct peer *peer, const struct frame *frame, size_t offset, const void *data, size_t bytes);

/* Ends a batch of frames, with an acknowledgement if one of them asked. */
void stream_settle(struct peer *peer);

#endif
