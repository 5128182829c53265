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

/* The buffers of tutti_mem_alloc(). They lie in the arena's memfd, past ARENA_BYTES, and a peer maps that part only
 * when it first needs it. Every call here needs the engine's lock. */
struct heap {
    atomic_size_t buffers; /* the count; may be read without the lock */
    void *tree;            /* the buffers by address, for tsearch() */
    unsigned epoch;
    uint64_t used;
    struct heap_buffer *free_lists[64]; /* unused ranges of 2^index bytes */
};

/* Zeroed. NULL, with a last error, if there is no room. */
void *heap_alloc(struct engine *engine, size_t bytes);

/* HEAP_INHERITED is a buffer from before a fork: the child's heap does not have it, but may still free it. Releases the
 * lock while it unmaps the memory. */
enum heap_origin { HEAP_UNKNOWN, HEAP_OWN, HEAP_INHERITED };
enum heap_origin heap_free(struct engine *engine, void *start);

/* The offset of these bytes in the memfd, or 0 unless they lie within one buffer. */
uint64_t heap_offset(struct engine *engine, const void *start, size_t bytes);

/* Starts a new, empty epoch. Called when the arena closes, and in a forked child. */
void heap_forget(struct engine *engine);

/* This process's mappings of a peer's heap. Starts as NULL. Addresses in it stay valid until heap_view_close(). */
struct heap_view;

tutti_status heap_view_at(struct heap_view **view, struct arena *arena, uint64_t offset, uint64_t bytes, char **at);
void heap_view_close(struct heap_view *view);

#endif
