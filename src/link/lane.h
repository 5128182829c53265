/* The shared-memory link: a ring of frames for each direction between two processes, in the sender's arena. */
#ifndef LINK_LANE_H
#define LINK_LANE_H

#include "link/frame.h"

enum { LANE_CRATES = 8 }; /* behind a ring, and together as long */

struct lane_end {
    char *ring;                 /* NULL until the first frame is sent */
    _Atomic uint64_t *consumed; /* the receiver's position, as last published */
    uint64_t position;
    uint64_t published; /* *consumed, when this end last read or wrote it */
    uint64_t salt;
    size_t bytes; /* a power of two */
};

struct lanes {
    struct lane_end in, out;
    struct lane_post *own_post, *their_post;
    struct list in_list;
    uint8_t crates[2 * LANE_CRATES], crate_count; /* that we may fill; the last is the warmest */
};

extern const struct link lane_link;

void lanes_open(void);
void lanes_init(struct lanes *of_peer);
void lanes_destroy(struct peer *peer);

/* Where in our arena the peer is to post its lane, once it opens one. 0, with a last error, if the arena is full. */
uint64_t lanes_post(struct peer *peer);

/* Takes the same from the peer, whose arena is mapped. Tells whether it makes sense. */
bool lanes_attach(struct peer *peer, uint64_t post);

/* Copies the header of the next frame and returns its payload, or NULL if none has come. It stays until it is passed.
 */
const void *lane_peek(struct peer *peer, struct frame *frame);
void lane_pass(struct peer *peer, const struct frame *frame);

/* Take one frame from the peer, or from each, and tell whether there was any. */
bool lane_receive(struct peer *peer);
bool lanes_poll(void);

#endif
