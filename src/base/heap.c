/* The file is sparse, so each buffer can have a power of two of it, and a freed one leaves only a hole. */
#include "base/heap.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SMALLEST_ORDER = 16 }; /* no page is larger */

struct buffer {
    char *start;
    size_t bytes;
    uint64_t offset;
    unsigned epoch;
    struct buffer *next_spare;
};

struct heap_view {
    char *start;
    size_t bytes;
    struct heap_view *smaller;
};

atomic_size_t heap_buffers;

static struct {
    void *tree; /* of buffers, by address */
    unsigned epoch;
    uint64_t used;
    struct buffer *spares[64]; /* with 2^index bytes of the file */
} heap;

static int order_of(size_t bytes)
{
    return bytes <= 1 << SMALLEST_ORDER ? SMALLEST_ORDER : 64 - __builtin_clzll(bytes - 1);
}

static int compare(const void *left, const void *right)
{
    const struct buffer *a = left, *b = right;
    return ((uintptr_t)a->start >= (uintptr_t)b->start + b->bytes) -
           ((uintptr_t)b->start >= (uintptr_t)a->start + a->bytes);
}

static struct buffer *find(const void *address)
{
    struct buffer **node = tfind(&(struct buffer){(char *)address, 1}, &heap.tree, compare);
    return node ? *node : NULL;
}

static void make_spare(struct buffer *buffer)
{
    buffer->next_spare = heap.spares[order_of(buffer->bytes)];
    heap.spares[order_of(buffer->bytes)] = buffer;
}

static struct buffer *find_room(int order)
{
    struct buffer *buffer = heap.spares[order];
    if (buffer) {
        heap.spares[order] = buffer->next_spare;
    } else if (1ULL << order <= own_arena->file_bytes - ARENA_BYTES - heap.used && (buffer = malloc(sizeof *buffer))) {
        *buffer = (struct buffer){.offset = ARENA_BYTES + heap.used, .epoch = heap.epoch};
        heap.used += 1ULL << order;
    }
    return buffer;
}

void *heap_alloc(size_t bytes)
{
    struct buffer *buffer = bytes < own_arena->file_bytes ? find_room(order_of(bytes)) : NULL;
    if (!buffer) {
        fail(TUTTI_ERR_MEMORY, "cannot allocate %zu bytes: that is past 16 TiB in all, or past ulimit -f", bytes);
        return NULL;
    }
    buffer->bytes = bytes;
    buffer->start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, arena_fd(), (off_t)buffer->offset);
    if (buffer->start != MAP_FAILED && tsearch(buffer, &heap.tree, compare)) {
        heap_buffers++;
        return buffer->start;
    }
    fail(TUTTI_ERR_MEMORY, "cannot allocate %zu bytes: %m", bytes);
    if (buffer->start != MAP_FAILED)
        munmap(buffer->start, bytes);
    make_spare(buffer);
    return NULL;
}

enum heap_origin heap_free(void *start)
{
    struct buffer *buffer = find(start);
    if (!buffer || buffer->start != start)
        return HEAP_UNKNOWN;
    bool is_own = buffer->epoch == heap.epoch;
    tdelete(buffer, &heap.tree, compare);
    if (is_own && madvise(start, buffer->bytes, MADV_REMOVE) != 0)
        memset(start, 0, buffer->bytes); /* it is locked in memory */
    munmap(start, buffer->bytes);
    if (!is_own) {
        free(buffer);
        return HEAP_INHERITED;
    }
    heap_buffers--;
    make_spare(buffer);
    return HEAP_OWN;
}

uint64_t heap_offset(const void *start, size_t bytes)
{
    const struct buffer *buffer = find(start);
    if (!buffer || buffer->epoch != heap.epoch)
        return 0;
    size_t skip = (size_t)((const char *)start - buffer->start);
    return bytes <= buffer->bytes - skip ? buffer->offset + skip : 0;
}

void heap_forget(void)
{
    for (size_t order = 0; order < COUNT_OF(heap.spares); order++) {
        for (struct buffer *spare; (spare = heap.spares[order]); free(spare))
            heap.spares[order] = spare->next_spare;
    }
    heap.epoch++;
    heap.used = 0;
    heap_buffers = 0;
}

/* With an old size of 0, mremap() maps more of the arena's file, so no descriptor has to be kept for each peer. */
tutti_status heap_view_at(struct heap_view **view, struct arena *arena, uint64_t offset, uint64_t bytes, char **at)
{
    if (offset < ARENA_BYTES || offset >= arena->file_bytes || bytes > arena->file_bytes - offset)
        return fail(TUTTI_ERR_ARGUMENT, "key is not that of any memory");
    if (!*view || (*view)->bytes < offset + bytes) {
        size_t size = (size_t)1 << order_of(offset + bytes);
        struct heap_view *larger = malloc(sizeof *larger);
        char *start = larger ? mremap(arena, 0, size, MREMAP_MAYMOVE) : MAP_FAILED;
        if (start == MAP_FAILED) {
            free(larger);
            return fail(TUTTI_ERR_MEMORY, "cannot map %zu GiB of address space for a peer's buffers: %m", size >> 30);
        }
        *larger = (struct heap_view){start, size, *view};
        *view = larger;
    }
    *at = (*view)->start + offset;
    return TUTTI_OK;
}

void heap_view_close(struct heap_view *view)
{
    while (view) {
        struct heap_view *smaller = view->smaller;
        munmap(view->start, view->bytes);
        free(view);
        view = smaller;
    }
}
