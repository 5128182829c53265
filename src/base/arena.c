#include "base/engine.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL, PAGE_BYTES = 4096 };
static const uint64_t heap_bytes = 16ULL << 40;

struct arena *arena_map(int fd)
{
    struct stat file;
    if (fstat(fd, &file) != 0 || file.st_size < ARENA_BYTES || (fcntl(fd, F_GET_SEALS) & SEALS) != SEALS) {
        fail(TUTTI_ERR_SYSTEM, "its shared memory did not arrive (is the limit on open files, ulimit -n, too low?)");
        return NULL;
    }
    void *arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (arena == MAP_FAILED) {
        fail(TUTTI_ERR_MEMORY, "cannot map 1 GiB of address space (ulimit -v must allow that for each local rank): %m");
        return NULL;
    }
    madvise(arena, ARENA_BYTES, MADV_DONTFORK);
    madvise(arena, ARENA_BYTES, MADV_DONTDUMP); /* a core dump would allocate every page of the sparse file */
    return arena;
}

void arena_unmap(struct arena *arena)
{
    if (arena)
        munmap(arena, ARENA_BYTES);
}

tutti_status arena_open(struct engine *engine)
{
    struct descriptor *file = &engine->allocator.file;
    engine->allocator = (struct arena_allocator){.used = sizeof(struct arena)};
    struct rlimit limit = {RLIM_INFINITY};
    getrlimit(RLIMIT_FSIZE, &limit);
    uint64_t file_bytes = min_size(limit.rlim_cur, ARENA_BYTES + heap_bytes);
    if (file_bytes < ARENA_BYTES) /* ftruncate() would raise SIGXFSZ */
        return fail(TUTTI_ERR_SYSTEM, "ulimit -f must allow 1 GiB, the size of the sparse file that ranks share");
    if (!descriptor_open(engine, file, memfd_create("tutti", MFD_CLOEXEC | MFD_ALLOW_SEALING)) ||
        ftruncate(file->fd, (off_t)file_bytes) != 0 || fcntl(file->fd, F_ADD_SEALS, SEALS) != 0)
        return fail(TUTTI_ERR_SYSTEM, "cannot create shared memory: %m");
    if (!(engine->arena = arena_map(file->fd)))
        return TUTTI_ERR_MEMORY;
    engine->arena->file_bytes = file_bytes;
    return TUTTI_OK;
}

void arena_close(struct engine *engine)
{
    arena_unmap(engine->arena);
    engine->arena = NULL;
}

void *arena_alloc(struct engine *engine, size_t bytes)
{
    struct free_block **free_lists = &engine->allocator.free_lists[__builtin_ctzll(bytes)], *head = *free_lists;
    if (head && (bytes & (bytes - 1)) == 0) {
        *free_lists = head->next;
        return memset(head, 0, bytes);
    }
    size_t start = round_up(engine->allocator.used, bytes % PAGE_BYTES ? LINE_PAIR : PAGE_BYTES);
    if (bytes > ARENA_BYTES - start) {
        fail(TUTTI_ERR_MEMORY, "the process's 1 GiB of shared memory is full: it has too many communicators in use");
        return NULL;
    }
    engine->allocator.used = start + bytes;
    return (char *)engine->arena + start;
}

void arena_free(struct engine *engine, void *block, size_t bytes)
{
    struct free_block **free_lists = &engine->allocator.free_lists[__builtin_ctzll(bytes)], *head = block;
    if (head) {
        head->next = *free_lists;
        *free_lists = head;
    }
}
