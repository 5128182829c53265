/* A short send has no request, so what it takes to cancel it is kept in a ring, under a number. */
#ifndef COMM_RECEIPT_H
#define COMM_RECEIPT_H

#include "comm/comm.h"

#include <stdlib.h>

struct receipt {
    uint64_t mailbox; /* the sender's id, since its communicator is not held */
    int rank, tag;
    uint32_t token, bytes;
};

/* Both need the engine's lock. The first gives 0 if memory has run out, and the second NULL if the ring has moved on.
 */
static ALWAYS_INLINE uint64_t receipt_add(struct engine *engine, struct receipt receipt)
{
    if (unlikely(!engine->receipts) && !(engine->receipts = calloc(TUTTI_RECEIPTS, sizeof receipt)))
        return 0;
    uint64_t number = ++engine->last_receipt;
    engine->receipts[number % TUTTI_RECEIPTS] = receipt;
    return number;
}

static inline const struct receipt *receipt_find(const struct engine *engine, uint64_t number)
{
    bool is_kept = number && engine->receipts && engine->last_receipt - number < TUTTI_RECEIPTS;
    return is_kept ? &engine->receipts[number % TUTTI_RECEIPTS] : NULL;
}

#endif
