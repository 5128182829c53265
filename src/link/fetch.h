/* A long message on one host, read straight from its sender's memory where that measures quicker than the lane. */
#ifndef LINK_FETCH_H
#define LINK_FETCH_H

#include "link/link.h"

struct origin fetch_origin(const struct transfer *send);

/* Returns how many bytes it has read, which is never all: the sender's last frame shows that it still held its buffer.
 * If it reads none, it may start the receive's stopwatch. */
size_t fetch_try(struct transfer *receive);

/* Copies the next piece of a receive that has a stopwatch. */
void fetch_time_lane(struct transfer *receive, const void *data, size_t bytes);

#endif
