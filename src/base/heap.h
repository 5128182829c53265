/* Buffers that the program has asked for, in the part of the arena's file that lies past the arena. Peers map that part
 * once they need it. Every call here needs the engine's lock. */
#ifndef BASE_HEAP_H
#define BASE_HEAP_H

#include "base/arena.h"

struct heap {
    atomic_size_t buffers; /* how many there are; may be read without the lock */
    void *tree;            /* of buffers, by address */
    unsigned epoch;
    uint64_t used;
    struct heap_buffer *free_lists[64]; /* with 2^index bytes of the file */
};

/* Zeroed. NULL, with a last error, if there is no room. */
void *heap_alloc(struct engine *engine, size_t bytes);

/* A buffer that a forked child has inherited is no longer in its heap, but may still be freed. The lock is let go
 * while the memory is unmapped. */
enum heap_origin { HEAP_UNKNOWN, HEAP_OWN, HEAP_INHERITED };
enum heap_origin heap_free(struct engine *engine, void *start);

/* Where these bytes are in the file, or 0 unless one buffer holds them all. */
uint64_t heap_offset(struct engine *engine, const void *start, size_t bytes);

/* When the arena closes, and in a forked child. */
void heap_forget(struct engine *engine);

/* A process's file as another sees it. It starts as NULL, and what it has given out stays valid until it is closed. */
struct heap_view;

tutti_status heap_view_at(struct heap_view **view, struct arena *arena, uint64_t offset, uint64_t bytes, char **at);
void heap_view_close(struct heap_view *view);

#endif
