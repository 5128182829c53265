/* An arena is memory that the processes of a host share: one sparse, sealed memfd. Each process has its own, which it
 * hands to the peers that it connects to, and a host with many ranks has one for their collectives. An arena is mapped
 * in windows, each on first use, so it takes only as much address space as is needed. Every call here needs the
 * engine's lock, unless it says otherwise. */
#ifndef BASE_ARENA_H
#define BASE_ARENA_H

#include "base/loop.h"
#include "base/wait.h"

enum { ARENA_BYTES = 1 << 30, ARENA_WINDOW_BYTES = 4 << 20 }; /* no block crosses the end of a window */

/* The header at offset 0. */
struct arena {
    _Alignas(LINE_PAIR) struct wakeup wakeup;
    _Alignas(LINE_PAIR) _Atomic uint32_t fifos_opened; /* FIFOs that peers have opened to the owner */
    _Alignas(LINE_PAIR) _Atomic uint64_t used;         /* the end of the last block, or 0 */
    _Atomic uint64_t last_ctrl;                        /* src/coll/shm's, in a host's arena */
};

/* This process's mappings of one arena. Addresses in them stay valid until arena_view_close(). */
struct arena_view {
    struct arena *header;
    uint64_t bytes, file_bytes; /* the file's bytes past the arena's are the heap */
    int fd;                     /* or -1 if `anchor` takes its place */
    char *anchor;               /* a mapping of the file's start, from which mremap() reaches the rest */
    struct heap_window {
        char *start; /* of the heap */
        size_t bytes;
        struct heap_window *smaller;
    } * heap;
    _Atomic(char *) windows[]; /* NULL until they are mapped */
};

/* Creates an arena's file, as close to `bytes` as ulimit -f allows. */
tutti_status arena_file_create(struct engine *engine, struct descriptor *file, uint64_t bytes);

/* Opens the arena that takes up to `bytes` of the file. With ARENA_KEEPS_FILE, the file must stay open for as long as
 * the view. NULL, with a last error, if memory has run out or the file is not open, sealed and large enough. */
enum arena_file_use { ARENA_KEEPS_FILE, ARENA_FORGETS_FILE };
struct arena_view *arena_view_open(const struct descriptor *file, uint64_t bytes, enum arena_file_use use);
void arena_view_close(struct arena_view *view); /* NULL is allowed */

/* Maps any whole pages of the file, which the caller must unmap. NULL, with a last error, if that fails. */
char *arena_map(struct arena_view *view, uint64_t offset, size_t bytes);

/* The block at an `offset` that a peer has sent. NULL, with a last error, if that is misaligned, is out of bounds or
 * cannot be mapped. */
void *arena_at(struct arena_view *view, uint64_t offset, uint64_t bytes);

/* The address of a valid offset, or NULL if its window has yet to be mapped. Needs no lock. */
static inline char *arena_mapped_at(const struct arena_view *view, uint64_t offset)
{
    char *window = load_acquire(&view->windows[offset / ARENA_WINDOW_BYTES]); /* pairs with arena_at() */
    return window ? window + offset % ARENA_WINDOW_BYTES : NULL;
}

/* Needs no lock. */
uint64_t arena_offset(const struct arena_view *view, const void *block);

/* A new block, which is zeroed and aligned to LINE_PAIR. Any number of processes may take blocks from one arena at
 * once. NULL, with a last error, if the arena is full or cannot be mapped. */
void *arena_take(struct arena_view *view, size_t bytes);

/* ---- The process's own arena ---- */

struct arena_allocator {
    struct descriptor file;
    struct free_block {
        struct free_block *next;
    } * free_lists[31]; /* blocks of 2^index bytes */
};

tutti_status arena_open(struct engine *engine);
void arena_close(struct engine *engine);

/* arena_take(), unless a block of that size has been freed. */
void *arena_alloc(struct engine *engine, size_t bytes);

/* `bytes` is the size that was allocated, and a power of two. No peer may still use the block. */
void arena_free(struct engine *engine, void *block, size_t bytes);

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

/* The address of these bytes in the heap of any process. It stays valid until arena_view_close(). */
tutti_status heap_at(struct arena_view *view, uint64_t offset, uint64_t bytes, char **at);

#endif
