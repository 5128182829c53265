/* Scratch for blocks whose sizes only their sender and their receiver know, so that node leaders can relay them.
 *
 * A block is stored as its size and then, if it has at most `short_bytes`, its data. A plan sees slots with room for
 * the longest such block, but the blocks of a message lie back to back. So a block's place is known only once the block
 * before it has been written or read, and a spare slot must follow each message. */
#ifndef COLL_PLAN_PREFIXED_H
#define COLL_PLAN_PREFIXED_H

#include "coll/call.h"

struct prefixed {
    size_t short_bytes;
    size_t *slack; /* for each slot, how many bytes before it its block starts */
    char *slots;
};

/* The bytes of `memory` that prefixed_init() needs. */
size_t prefixed_room(int slots, size_t short_bytes);
void prefixed_init(struct prefixed *scratch, void *memory, int slots, size_t short_bytes);

/* These two copy a block from the call's send side, and to its receive side. The second returns false if the block has
 * another size than the call expects. */
void prefixed_put(struct prefixed *scratch, int slot, const struct call *call, int block);
bool prefixed_get(struct prefixed *scratch, int slot, const struct call *call, int block);

void prefixed_copy(struct prefixed *scratch, int to, int from, int count);

/* The message in `count` slots: the bytes that have been written, or else the room for receiving. */
struct blocks prefixed_message(const struct prefixed *scratch, int slot, int count, bool is_written);

#endif
