#include "coll/plan/buffers.h"

#include "base/pool.h"

#include <stdlib.h>
#include <string.h>

/* One round of hash_mix() is too near to linear for sums. */
static uint64_t hash_edge(const char *edge)
{
    return hash_mix(hash_mix(0, (uintptr_t)edge), 0);
}

/* Sets the region to the blocks' extent. It stays empty if they may have gaps, which no peer is to read. Blocks that
 * are sent may overlap, so the sum of their sizes does not tell. But if they adjoin, in any order, each inner edge ends
 * one block and starts another, so the hashes of those edges cancel. */
static void span_blocks(struct memory_region *region, const struct blocks *side, int blocks)
{
    char *start = NULL, *end = NULL;
    size_t longest = 0;
    uint64_t edges = 0;
    for (int block = 0; block < blocks; block++) {
        if (!block_bytes(side, block))
            continue;
        char *first = block_start(side, block), *last = first + block_bytes(side, block);
        start = !start || first < start ? first : start;
        end = !end || last > end ? last : end;
        longest = max_size(longest, block_bytes(side, block));
        edges += hash_edge(last) - hash_edge(first);
    }
    size_t extent = (uintptr_t)end - (uintptr_t)start;
    region->start = start;
    region->bytes = longest == extent || edges == hash_edge(end) - hash_edge(start) ? extent : 0;
}

/* Off the root of a gather or a scatter, the side with a block for each rank has no valid base. */
static void describe_side(struct memory_region *region, const struct call *call, const struct team *team, bool is_input)
{
    const struct blocks *side = is_input ? &call->send : &call->recv;
    bool has_blocks = kind_is(call->kind, is_input ? SCATTERING : GATHERING);
    memory_region_init(region, side->base, 0, is_input ? ACCESS_SEND : ACCESS_SEND | ACCESS_RECEIVE);
    if (!side->base || call_packer(call, side->base) ||
        (has_blocks && kind_is(call->kind, GATHER_SCATTER) && team->rank != call->root))
        return;
    if (has_blocks && side->counts)
        span_blocks(region, side, team->size);
    else
        region->bytes = side->bytes * (size_t)(has_blocks ? team->size : 1);
    if (region->bytes < LINK_MIN_REGION_BYTES)
        region->bytes = 0;
}

/* A plan may send from its output. In place, the longer side stands for both. */
static void describe_sides(struct memory_region sides[2], const struct call *call, const struct team *team)
{
    struct memory_region *input = &sides[0], *output = &sides[1];
    describe_side(input, call, team, true);
    describe_side(output, call, team, false);
    if (memory_region_contains(output, input->start, input->bytes)) {
        input->bytes = 0;
    } else if (output->bytes && memory_region_contains(input, output->start, output->bytes)) {
        input->access |= ACCESS_RECEIVE;
        output->bytes = 0;
    }
}

void buffers_free(struct buffers *buffers, struct engine *engine)
{
    if (!buffers->scratch.start)
        return;
    engine_lock(engine);
    memory_region_release(&buffers->scratch);
    engine_unlock(engine);
    free(buffers->scratch.start);
    buffers->scratch = (struct memory_region){0};
}

/* Lasting scratch starts cleared, since the communicator's ranks can read all of it. */
char *buffers_begin(struct buffers *buffers, struct engine *engine, const struct call *call, const struct team *team,
                    size_t scratch_bytes)
{
    if (likely(!(buffers->is_on_fabric = link_has_nics(engine))))
        return scratch_bytes ? pool_alloc(scratch_bytes) : NULL;
    if (!kind_is(call->kind, SPARSE))
        describe_sides(buffers->sides, call, team);
    if (scratch_bytes > buffers->scratch.bytes) {
        size_t bytes = round_up(max_size(scratch_bytes, 2 * buffers->scratch.bytes), CACHE_LINE);
        buffers_free(buffers, engine);
        char *memory = aligned_alloc(CACHE_LINE, bytes);
        if (memory)
            memory_region_init(&buffers->scratch, memset(memory, 0, bytes), bytes, ACCESS_SEND | ACCESS_RECEIVE);
    }
    return scratch_bytes ? buffers->scratch.start : NULL;
}

/* If no region has the buffer, the one that is returned makes the link copy it. */
struct memory_region *buffers_region(struct buffers *buffers, const struct call *call, const struct transfer *transfer)
{
    if (kind_is(call->kind, SPARSE))
        return NULL;
    for (int side = 0; buffers->is_on_fabric && side < 2; side++)
        if (memory_region_contains(&buffers->sides[side], transfer->buffer, transfer->bytes))
            return &buffers->sides[side];
    return &buffers->scratch;
}

void buffers_end(struct buffers *buffers, struct engine *engine, char *scratch, size_t scratch_bytes)
{
    if (likely(!buffers->is_on_fabric)) {
        pool_free(scratch, scratch_bytes);
        return;
    }
    for (struct memory_region *side = buffers->sides; side < buffers->sides + 2; side++) {
        if (side->bytes) {
            engine_lock(engine);
            memory_region_release(side);
            engine_unlock(engine);
            side->bytes = 0;
        }
    }
}
