/* The memory that a process shares with the others on its host: one sparse, sealed memfd that each of them maps once.
 * Every call here needs the engine's lock. */
#ifndef BASE_ARENA_H
#define BASE_ARENA_H

#include "base/loop.h"
#include "base/wait.h"

enum { ARENA_BYTES = 1 << 30 };

/* The start of an arena. */
struct arena {
    _Alignas(LINE_PAIR) struct wakeup wakeup;
    _Alignas(LINE_PAIR) _Atomic uint32_t fifos_opened; /* toward the owner, by anybody */
    uint32_t core_cache_bytes, numa_node;              /* as the owner sees them */
    uint64_t file_bytes;                               /* what lies past the arena is for heap.h */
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

/* Maps a peer's arena. NULL, with a last error, if `fd` is not one. */
struct arena *arena_map(int fd);
void arena_unmap(struct arena *arena);

/* Zeroed, and aligned to LINE_PAIR. NULL, with a last error, if the arena is full. */
void *arena_alloc(struct engine *engine, size_t bytes);

/* `bytes` is what the block was taken with, and a power of two. No peer may still use it. */
void arena_free(struct engine *engine, void *block, size_t bytes);

static inline uint32_t arena_offset(const struct arena *arena, const void *block)
{
    return (uint32_t)((const char *)block - (const char *)arena);
}

/* The block that a peer has named by its offset, or NULL if there can be no such block. */
static inline void *arena_at(struct arena *arena, uint64_t offset, uint64_t bytes)
{
    bool fits =
        offset >= sizeof *arena && offset % LINE_PAIR == 0 && offset < ARENA_BYTES && bytes <= ARENA_BYTES - offset;
    return fits ? (char *)arena + offset : NULL;
}

#endif
