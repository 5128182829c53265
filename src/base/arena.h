/* The arena is the memory that a process shares with its peers on the host: one sparse, sealed memfd, which each peer
 * maps once. Every call here needs the engine's lock. */
#ifndef BASE_ARENA_H
#define BASE_ARENA_H

#include "base/loop.h"
#include "base/wait.h"

enum { ARENA_BYTES = 1 << 30 };

/* The header at offset 0. */
struct arena {
    _Alignas(LINE_PAIR) struct wakeup wakeup;
    _Alignas(LINE_PAIR) _Atomic uint32_t fifos_opened; /* FIFOs that peers have opened to the owner */
    uint32_t core_cache_bytes, numa_node;              /* from the owner's struct machine */
    uint64_t file_bytes;                               /* of the memfd; past ARENA_BYTES is the heap */
};

struct arena_allocator {
    struct descriptor file;
    size_t used;
    struct free_block {
        struct free_block *next;
    } * free_lists[31]; /* blocks of 2^index bytes */
};

tutti_status arena_open(struct engine *engine);
void arena_close(struct engine *engine);

/* Maps a peer's arena. NULL, with a last error, if `fd` is not a sealed file of the right size. */
struct arena *arena_map(int fd);
void arena_unmap(struct arena *arena);

/* Zeroed, and aligned to LINE_PAIR. NULL, with a last error, if the arena is full. */
void *arena_alloc(struct engine *engine, size_t bytes);

/* `bytes` is the size that was allocated, and a power of two. No peer may still use the block. */
void arena_free(struct engine *engine, void *block, size_t bytes);

static inline uint32_t arena_offset(const struct arena *arena, const void *block)
{
    return (uint32_t)((const char *)block - (const char *)arena);
}

/* The block at an `offset` that a peer has sent, or NULL if that is misaligned or out of bounds. */
static inline void *arena_at(struct arena *arena, uint64_t offset, uint64_t bytes)
{
    bool fits =
        offset >= sizeof *arena && offset % LINE_PAIR == 0 && offset < ARENA_BYTES && bytes <= ARENA_BYTES - offset;
    return fits ? (char *)arena + offset : NULL;
}

#endif
