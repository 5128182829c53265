/* The buffers of tutti_mem_alloc(). They lie in the arena's memfd, past ARENA_BYTES, and a peer maps that part only
 * when it first needs it. Every call here needs the engine's lock. */
#ifndef BASE_HEAP_H
#define BASE_HEAP_H

#include "base/arena.h"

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
