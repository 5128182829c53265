/* The memory of a call as NICs see it. Each of the call's two buffers is one region, which ends with the call. Scratch
 * is another, and on a fabric it lasts as long as the communicator, so that a warmed call registers none. */
#ifndef COLL_PLAN_BUFFERS_H
#define COLL_PLAN_BUFFERS_H

#include "coll/coll.h"

/* All zero at first. These functions are called without the engine's lock. */
struct buffers {
    struct memory_region sides[2], scratch;
    bool is_on_fabric; /* in this call */
};

/* Returns scratch for the call, or NULL if it needs none or memory has run out. `team` takes part in the call. */
char *buffers_begin(struct buffers *buffers, struct engine *engine, const struct call *call, const struct team *team,
                    size_t scratch_bytes);

/* The region for a transfer of the call, whose buffer is set. It is NULL if the transfer has a buffer to itself. */
struct memory_region *buffers_region(struct buffers *buffers, const struct call *call, const struct transfer *transfer);

/* No transfer of the call may be pending. */
void buffers_end(struct buffers *buffers, struct engine *engine, char *scratch, size_t scratch_bytes);

void buffers_free(struct buffers *buffers, struct engine *engine);

#endif
