/* The shared-memory link: a ring of frames for each direction between two processes, in the sender's arena. */
#ifndef LINK_SHM_FIFO_H
#define LINK_SHM_FIFO_H

#include "link/frame.h"

enum { FIFO_BOUNCES = 8 }; /* bounce buffers behind a ring; together they are as long as the ring */

struct fifo_end {
    char *ring;                 /* NULL until the first frame is sent */
    _Atomic uint64_t *consumed; /* the receiver's position, as last published */
    uint64_t position;
    uint64_t published; /* *consumed, when this end last read or wrote it */
    uint64_t salt;
    size_t bytes; /* a power of two */
};

struct fifos {
    struct fifo_end in, out;
    struct fifo_control *own_control, *peer_control;
    struct list in_list;
    uint8_t bounces[2 * FIFO_BOUNCES], bounce_count; /* that this side may fill; the last is the warmest */
    bool has_bonus;                                  /* `out` counts in links.fifo_bonus_bytes */
    bool is_held;         /* a popped payload is still being read, so no room is given back to the sender */
    uint16_t held_bounce; /* that payload's, as in a frame */
};

static inline _Atomic uint64_t *stamp_at(const struct fifo_end *end)
{
    return (void *)(end->ring + (end->position & (end->bytes - 1)));
}

/* Only for a FIFO that is open. */
static inline bool fifo_has_frame(const struct fifos *fifos)
{
    return load_acquire(stamp_at(&fifos->in)) == (fifos->in.position ^ fifos->in.salt); /* pairs with fifo_push() */
}

enum push fifo_push(struct peer *peer, struct frame *frame, const void *payload, size_t bytes, struct transfer *owner);
void fifos_destroy(struct peer *peer);

/* The offset in our arena of the struct fifo_control for the peer's FIFO. 0, with a last error, if out of memory. */
uint64_t fifos_control_offset(struct peer *peer);

/* Accepts the peer's fifos_control_offset(), once its arena is mapped. False, with a last error, if that fails. */
bool fifos_attach(struct peer *peer, uint64_t control);

/* Copies the next frame's header and returns its payload, which is valid until fifo_pop(); or NULL. */
const void *fifo_peek(struct peer *peer, struct frame *frame);
void fifo_pop(struct peer *peer, const struct frame *frame);

/* Like fifo_pop(), but the payload stays valid until fifo_release(). One frame at a time may be held. */
void fifo_hold(struct peer *peer, const struct frame *frame);
void fifo_release(struct peer *peer);

/* Moves the peers that have opened a FIFO toward this process to links.open_fifos. */
void fifos_find_opened(struct engine *engine);

#endif
