/* A long message on one host, read straight from its sender's memory where that measures quicker than the FIFO. */
#ifndef LINK_SHM_CMA_H
#define LINK_SHM_CMA_H

#include "link/link.h"

struct cma_source cma_source_of(const struct transfer *send);

/* Returns how many bytes it has read, which is never all: the sender's last frame shows that it still held its buffer.
 * If it reads none, it may start the receive's stopwatch. */
size_t cma_try_read(struct transfer *receive);

/* Copies the next fragment of a receive that has a stopwatch. */
void cma_time_fifo(struct transfer *receive, const void *data, size_t bytes);

#endif
