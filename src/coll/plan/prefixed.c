#include "coll/plan/prefixed.h"

#include <string.h>

enum { PREFIX_BYTES = sizeof(size_t) };

size_t prefixed_room(int slots, size_t short_bytes)
{
    return (size_t)slots * (sizeof(size_t) + PREFIX_BYTES + short_bytes);
}

void prefixed_init(struct prefixed *scratch, void *memory, int slots, size_t short_bytes)
{
    size_t table_bytes = (size_t)slots * sizeof *scratch->slack;
    *scratch = (struct prefixed){short_bytes, memset(memory, 0, table_bytes), (char *)memory + table_bytes};
}

static char *block_at(const struct prefixed *scratch, int slot)
{
    return scratch->slots + (size_t)slot * (PREFIX_BYTES + scratch->short_bytes) - scratch->slack[slot];
}

static size_t size_at(const struct prefixed *scratch, int slot)
{
    size_t size;
    memcpy(&size, block_at(scratch, slot), PREFIX_BYTES);
    return size;
}

/* Places the next block after that of `slot`, and returns the bytes of data between the two. No size from a peer can
 * lead out of the slots. */
static size_t pass_block(struct prefixed *scratch, int slot, size_t size)
{
    size_t data_bytes = size <= scratch->short_bytes ? size : 0;
    scratch->slack[slot + 1] = scratch->slack[slot] + scratch->short_bytes - data_bytes;
    return data_bytes;
}

void prefixed_put(struct prefixed *scratch, int slot, const struct call *call, int block)
{
    size_t size = block_bytes(&call->send, block);
    memcpy(block_at(scratch, slot), &size, PREFIX_BYTES);
    if (pass_block(scratch, slot, size))
        call_copy(call, block_at(scratch, slot) + PREFIX_BYTES, block_start(&call->send, block), size);
}

bool prefixed_get(struct prefixed *scratch, int slot, const struct call *call, int block)
{
    size_t size = size_at(scratch, slot);
    if (size != block_bytes(&call->recv, block))
        return false;
    if (pass_block(scratch, slot, size))
        call_copy(call, block_start(&call->recv, block), block_at(scratch, slot) + PREFIX_BYTES, size);
    return true;
}

void prefixed_copy(struct prefixed *scratch, int to, int from, int count)
{
    for (int i = 0; i < count; i++) {
        size_t size = size_at(scratch, from + i);
        pass_block(scratch, from + i, size);
        pass_block(scratch, to + i, size);
    }
    char *start = block_at(scratch, from);
    copy_bytes(block_at(scratch, to), start, (size_t)(block_at(scratch, from + count) - start));
}

struct blocks prefixed_message(const struct prefixed *scratch, int slot, int count, bool is_written)
{
    assert(!scratch->slack[slot]);
    size_t room = (size_t)count * (PREFIX_BYTES + scratch->short_bytes);
    return (struct blocks){block_at(scratch, slot), .bytes = room - (is_written ? scratch->slack[slot + count] : 0)};
}
