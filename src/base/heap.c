/* The file is sparse, so rounding each buffer's range up to a power of two costs no memory. */
#include "base/engine.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SMALLEST_ORDER = 16 }; /* 64 KiB, the largest page size */

struct heap_buffer {
    char *start;
    size_t bytes;
    uint64_t offset;
    unsigned epoch;
    struct heap_buffer *next_free;
};

static int compare(const void *left, const void *right)
{
    const struct heap_buffer *a = left, *b = right;
    return ((uintptr_t)a->start >= (uintptr_t)b->start + b->bytes) -
           ((uintptr_t)b->start >= (uintptr_t)a->start + a->bytes);
}

static struct heap_buffer *find(struct engine *engine, const void *address)
{
    struct heap_buffer **node = tfind(&(struct heap_buffer){(char *)address, 1}, &engine->heap.tree, compare);
    return node ? *node : NULL;
}

static void add_to_free_list(struct heap *heap, struct heap_buffer *buffer)
{
    struct heap_buffer **list = &heap->free_lists[size_order(buffer->bytes, SMALLEST_ORDER)];
    buffer->next_free = *list;
    *list = buffer;
}

static struct heap_buffer *reserve(struct heap *heap, size_t bytes, uint64_t file_bytes)
{
    int order = size_order(bytes, SMALLEST_ORDER);
    struct heap_buffer *buffer = heap->free_lists[order];
    if (buffer) {
        heap->free_lists[order] = buffer->next_free;
    } else if (1ULL << order <= file_bytes - ARENA_BYTES - heap->used && (buffer = malloc(sizeof *buffer))) {
        *buffer = (struct heap_buffer){.offset = ARENA_BYTES + heap->used, .epoch = heap->epoch};
        heap->used += 1ULL << order;
    }
    return buffer;
}

void *heap_alloc(struct engine *engine, size_t bytes)
{
    uint64_t file_bytes = engine->view->file_bytes;
    struct heap_buffer *buffer = bytes < file_bytes ? reserve(&engine->heap, bytes, file_bytes) : NULL;
    if (!buffer) {
        fail(TUTTI_ERR_MEMORY, "cannot allocate %zu bytes: that is past 16 TiB in all, or past ulimit -f", bytes);
        return NULL;
    }
    buffer->bytes = bytes;
    buffer->start =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, engine->allocator.file.fd, (off_t)buffer->offset);
    if (buffer->start != MAP_FAILED && tsearch(buffer, &engine->heap.tree, compare)) {
        engine->heap.buffers++;
        return buffer->start;
    }
    fail(TUTTI_ERR_MEMORY, "cannot allocate %zu bytes: %m", bytes);
    if (buffer->start != MAP_FAILED)
        munmap(buffer->start, bytes);
    add_to_free_list(&engine->heap, buffer);
    return NULL;
}

enum heap_origin heap_free(struct engine *engine, void *start)
{
    struct heap_buffer *buffer = find(engine, start);
    if (!buffer || buffer->start != start)
        return HEAP_UNKNOWN;
    bool is_own = buffer->epoch == engine->heap.epoch;
    tdelete(buffer, &engine->heap.tree, compare);
    engine_unlock(engine);
    if (is_own && madvise(start, buffer->bytes, MADV_REMOVE) != 0)
        memset(start, 0, buffer->bytes); /* MADV_REMOVE fails on pages under mlock() */
    munmap(start, buffer->bytes);
    engine_lock(engine);
    if (!is_own) {
        free(buffer);
        return HEAP_INHERITED;
    }
    engine->heap.buffers--;
    add_to_free_list(&engine->heap, buffer);
    return HEAP_OWN;
}

uint64_t heap_offset(struct engine *engine, const void *start, size_t bytes)
{
    const struct heap_buffer *buffer = find(engine, start);
    if (!buffer || buffer->epoch != engine->heap.epoch)
        return 0;
    size_t skip = (size_t)((const char *)start - buffer->start);
    return bytes <= buffer->bytes - skip ? buffer->offset + skip : 0;
}

void heap_forget(struct engine *engine)
{
    for (size_t order = 0; order < COUNT_OF(engine->heap.free_lists); order++) {
        for (struct heap_buffer *head; (head = engine->heap.free_lists[order]); free(head))
            engine->heap.free_lists[order] = head->next_free;
    }
    engine->heap.epoch++;
    engine->heap.used = 0;
    engine->heap.buffers = 0;
}

/* A window always begins where the heap does, and each is at least twice as large as the last. */
tutti_status heap_at(struct arena_view *view, uint64_t offset, uint64_t bytes, char **at)
{
    if (offset < ARENA_BYTES || offset >= view->file_bytes || bytes > view->file_bytes - offset)
        return fail(TUTTI_ERR_ARGUMENT, "key is not that of any memory");
    offset -= ARENA_BYTES;
    if (!view->heap || view->heap->bytes < offset + bytes) {
        size_t size = (size_t)1 << size_order(offset + bytes, SMALLEST_ORDER);
        struct heap_window *larger = malloc(sizeof *larger);
        char *start = larger ? arena_map(view, ARENA_BYTES, size) : NULL;
        if (!start) {
            free(larger);
            return fail(TUTTI_ERR_MEMORY, "cannot map %zu KiB of address space for a peer's buffers: %m", size >> 10);
        }
        *larger = (struct heap_window){start, size, view->heap};
        view->heap = larger;
    }
    *at = view->heap->start + offset;
    return TUTTI_OK;
}
