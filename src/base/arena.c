#include "base/engine.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL, PAGE_BYTES = 4096 };
enum { ANCHOR_BYTES = 64 << 10 }; /* the largest page size */

/* ---- Mapping ---- */

static char *fail_to_map(size_t bytes)
{
    fail(TUTTI_ERR_MEMORY, "cannot map %zu KiB of shared memory (is ulimit -v too low?): %m", bytes >> 10);
    return NULL;
}

static char *map_file(int fd, uint64_t offset, size_t bytes)
{
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, (off_t)offset);
    if (start == MAP_FAILED)
        return fail_to_map(bytes);
    madvise(start, bytes, MADV_DONTFORK);
    madvise(start, bytes, MADV_DONTDUMP); /* a core dump would allocate every page of the sparse file */
    return start;
}

/* A descriptor for each peer's file would double those of a rank that talks to all. So the anchor is stretched over the
 * wanted bytes instead, and what lies between the two is unmapped. */
char *arena_map(struct arena_view *view, uint64_t offset, size_t bytes)
{
    if (!view->anchor)
        return map_file(view->fd, offset, bytes);
    assert(offset > ANCHOR_BYTES);
    char *start = mremap(view->anchor, ANCHOR_BYTES, offset + bytes, MREMAP_MAYMOVE);
    if (start == MAP_FAILED)
        return fail_to_map(offset + bytes);
    munmap(start + ANCHOR_BYTES, offset - ANCHOR_BYTES);
    view->anchor = start;
    return start + offset;
}

void *arena_at(struct arena_view *view, uint64_t offset, uint64_t bytes)
{
    if (offset < sizeof(struct arena) || offset % LINE_PAIR || offset >= view->bytes ||
        bytes > ARENA_WINDOW_BYTES - offset % ARENA_WINDOW_BYTES) {
        fail(TUTTI_ERR_SYSTEM, "a peer has named shared memory that does not exist");
        return NULL;
    }
    if (!arena_mapped_at(view, offset))
        store_release(&view->windows[offset / ARENA_WINDOW_BYTES], /* pairs with arena_mapped_at() */
                      arena_map(view, offset - offset % ARENA_WINDOW_BYTES, ARENA_WINDOW_BYTES));
    return arena_mapped_at(view, offset);
}

uint64_t arena_offset(const struct arena_view *view, const void *block)
{
    for (uint64_t offset = 0;; offset += ARENA_WINDOW_BYTES) {
        assert(offset < view->bytes);
        const char *window = arena_mapped_at(view, offset);
        if (window && (uintptr_t)block - (uintptr_t)window < ARENA_WINDOW_BYTES)
            return offset + (uint64_t)((const char *)block - window);
    }
}

/* ---- Views ---- */

struct arena_view *arena_view_open(const struct descriptor *file, uint64_t bytes, enum arena_file_use use)
{
    struct stat facts;
    if (!descriptor_is_open(file) || fstat(file->fd, &facts) != 0 || facts.st_size < ARENA_BYTES ||
        (fcntl(file->fd, F_GET_SEALS) & SEALS) != SEALS) {
        fail(TUTTI_ERR_SYSTEM, "its shared memory did not arrive (is the limit on open files, ulimit -n, too low?)");
        return NULL;
    }
    bytes = min_size(bytes, (uint64_t)facts.st_size) / ARENA_WINDOW_BYTES * ARENA_WINDOW_BYTES;
    struct arena_view *view = calloc(1, sizeof *view + bytes / ARENA_WINDOW_BYTES * sizeof *view->windows);
    if (!view) {
        fail(TUTTI_ERR_MEMORY, "out of memory");
        return NULL;
    }
    view->fd = use == ARENA_KEEPS_FILE ? file->fd : -1;
    view->bytes = bytes;
    view->file_bytes = (uint64_t)facts.st_size;
    view->header = (struct arena *)map_file(file->fd, 0, ARENA_WINDOW_BYTES);
    store_relaxed(&view->windows[0], (char *)view->header);
    if (!view->header || (view->fd < 0 && !(view->anchor = map_file(file->fd, 0, ANCHOR_BYTES)))) {
        arena_view_close(view);
        return NULL;
    }
    return view;
}

void arena_view_close(struct arena_view *view)
{
    if (!view)
        return;
    uint64_t used = view->header ? min_size(load_relaxed(&view->header->used), view->bytes) : 0;
    for (uint64_t offset = 0; offset == 0 || offset < used; offset += ARENA_WINDOW_BYTES)
        if (arena_mapped_at(view, offset))
            munmap(arena_mapped_at(view, offset), ARENA_WINDOW_BYTES);
    for (struct heap_window *window; (window = view->heap); free(window)) {
        munmap(window->start, window->bytes);
        view->heap = window->smaller;
    }
    if (view->anchor)
        munmap(view->anchor, ANCHOR_BYTES);
    free(view);
}

tutti_status arena_file_create(struct engine *engine, struct descriptor *file, uint64_t bytes)
{
    struct rlimit limit = {RLIM_INFINITY};
    getrlimit(RLIMIT_FSIZE, &limit);
    if (limit.rlim_cur < ARENA_BYTES) /* ftruncate() would raise SIGXFSZ */
        return fail(TUTTI_ERR_SYSTEM, "ulimit -f must allow 1 GiB, the size of the sparse file that ranks share");
    if (!descriptor_open(engine, file, memfd_create("tutti", MFD_CLOEXEC | MFD_ALLOW_SEALING)) ||
        ftruncate(file->fd, (off_t)min_size(limit.rlim_cur, bytes)) != 0 || fcntl(file->fd, F_ADD_SEALS, SEALS) != 0)
        return fail(TUTTI_ERR_SYSTEM, "cannot create shared memory: %m");
    return TUTTI_OK;
}

/* ---- Blocks ---- */

void *arena_take(struct arena_view *view, size_t bytes)
{
    uint64_t used = load_relaxed(&view->header->used), start;
    assert(bytes <= ARENA_WINDOW_BYTES);
    do {
        start = round_up(max_size(used, sizeof(struct arena)), bytes % PAGE_BYTES ? LINE_PAIR : PAGE_BYTES);
        if (start % ARENA_WINDOW_BYTES + bytes > ARENA_WINDOW_BYTES)
            start = round_up(start, ARENA_WINDOW_BYTES);
        if (start >= view->bytes) {
            fail(TUTTI_ERR_MEMORY, "the %zu GiB of shared memory are full: too many communicators are in use",
                 (size_t)(view->bytes >> 30));
            return NULL;
        }
    } while (!atomic_compare_exchange_weak(&view->header->used, &used, start + bytes));
    return arena_at(view, start, bytes);
}

tutti_status arena_open(struct engine *engine)
{
    static const uint64_t heap_bytes = 16ULL << 40;
    engine->allocator = (struct arena_allocator){0};
    tutti_status status = arena_file_create(engine, &engine->allocator.file, ARENA_BYTES + heap_bytes);
    if (status != TUTTI_OK)
        return status;
    if (!(engine->view = arena_view_open(&engine->allocator.file, ARENA_BYTES, ARENA_KEEPS_FILE)))
        return TUTTI_ERR_MEMORY;
    engine->arena = engine->view->header;
    return TUTTI_OK;
}

void arena_close(struct engine *engine)
{
    arena_view_close(engine->view);
    engine->view = NULL;
    engine->arena = NULL;
}

void *arena_alloc(struct engine *engine, size_t bytes)
{
    struct free_block **free_lists = &engine->allocator.free_lists[__builtin_ctzll(bytes)], *head = *free_lists;
    if (!head || (bytes & (bytes - 1)) != 0)
        return arena_take(engine->view, bytes);
    *free_lists = head->next;
    return memset(head, 0, bytes);
}

void arena_free(struct engine *engine, void *block, size_t bytes)
{
    struct free_block **free_lists = &engine->allocator.free_lists[__builtin_ctzll(bytes)], *head = block;
    if (head) {
        head->next = *free_lists;
        *free_lists = head;
    }
}
