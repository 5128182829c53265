/* The TCP link, and every peer's path for notices: frames in a stream of bytes that outlives its connections. Each side
 * keeps what it has sent until the other acknowledges it, and a new connection resumes at the first byte that was not
 * received. */
#ifndef LINK_STREAM_H
#define LINK_STREAM_H

#include "link/frame.h"

struct stream {
    struct descriptor socket;
    enum { STREAM_DISCONNECTED, STREAM_RESUMING, STREAM_FLOWING } state;
    struct list in_polled;

    /* Positions count bytes from the stream's start. */
    struct list pieces;   /* frames that are not acknowledged, in order */
    struct piece *unsent; /* the first that is not wholly written */
    uint64_t appended, written, acknowledged;
    uint64_t valued;  /* the end of the last frame that the peer would miss */
    uint64_t queried; /* what that was, when the peer was last asked to confirm */
    uint64_t asked;   /* the end of the last frame that wants an acknowledgement */

    uint64_t received;
    bool owes_ack;
    struct frame frame;    /* that is arriving */
    size_t frame_filled;   /* its header and payload so far */
    struct notice *notice; /* that is arriving */
    uint64_t resume_at;
    size_t resume_filled;
};

extern const struct link stream_link;

void streams_open(void);
void stream_init(struct stream *stream);
void stream_destroy(struct peer *peer);

/* Takes over the socket, in place of any other. */
void stream_connect(struct peer *peer, int fd);
void stream_disconnect(struct peer *peer);

/* Sends a copy of a frame, however full the stream is. */
void stream_post(struct peer *peer, const struct frame *frame, const void *payload);

/* Ends the use of a transfer's buffer: frames that are under way finish from private copies. */
void stream_disown(struct peer *peer, const struct transfer *owner);

/* Whether the peer has all that it would miss; if not, asks it to say when. */
bool stream_confirm(struct peer *peer);

/* Read once from the peer, or from all on the network that have something, and tell whether anything came. */
bool stream_receive(struct peer *peer);
bool streams_poll(void);

#endif
