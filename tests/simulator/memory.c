/* Allocation that a fault can deny, and shared memory. */
#include "memory.h"

#include "base/arena.h"
#include "faults.h"
#include "files.h"
#include "swap.h"

#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

__typeof__(calloc) __real_calloc;
__typeof__(realloc) __real_realloc;
__typeof__(aligned_alloc) __real_aligned_alloc;
__typeof__(posix_memalign) __real_posix_memalign;
__typeof__(strdup) __real_strdup;
__typeof__(free) __real_free;
__typeof__(mmap) __real_mmap;

void *allocate(size_t bytes)
{
    void *block = __real_calloc(1, bytes);
    assert(block);
    return block;
}

void *reallocate(void *block, size_t bytes)
{
    size_t room = swap_block_bytes(block);
    if (room >= bytes && room)
        return block;
    void *larger = swap_alloc(bytes, false);
    if (!larger) {
        larger = __real_realloc(block, bytes);
    } else if (block) {
        memcpy(larger, block, room ? room : min_size(malloc_usable_size(block), bytes));
        free(block);
    }
    assert(larger);
    return larger;
}

void *reserve(size_t bytes)
{
    void *pages = __real_mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert(pages != MAP_FAILED);
    return pages;
}

/* ---- The library's allocations ---- */

static bool is_denied(void)
{
    return this_thread && faults_deny(RESOURCE_MEMORY);
}

void *__wrap_malloc(size_t bytes)
{
    return is_denied() ? NULL : reallocate(NULL, bytes);
}

void *__wrap_calloc(size_t count, size_t bytes)
{
    if (is_denied())
        return NULL;
    void *block = swap_alloc(count * bytes, true);
    return block ? block : __real_calloc(count, bytes);
}

void *__wrap_realloc(void *block, size_t bytes)
{
    return is_denied() ? NULL : reallocate(block, bytes);
}

void *__wrap_reallocarray(void *block, size_t count, size_t bytes)
{
    return __wrap_realloc(block, count * bytes);
}

void *__wrap_aligned_alloc(size_t alignment, size_t bytes)
{
    return is_denied() ? NULL : __real_aligned_alloc(alignment, bytes);
}

int __wrap_posix_memalign(void **block, size_t alignment, size_t bytes)
{
    if (is_denied())
        return ENOMEM;
    return (*block = swap_alloc(bytes, false)) ? 0 : __real_posix_memalign(block, alignment, bytes);
}

char *__wrap_strdup(const char *text)
{
    return is_denied() ? NULL : __real_strdup(text);
}

void __wrap_free(void *block)
{
    if (swap_block_bytes(block))
        swap_free(block);
    else
        __real_free(block);
}

/* ---- Arenas. All processes are in one address space, so each mapping of a memfd is the same pages. ---- */

struct memfd {
    struct file file;
    char *pages;
    off_t bytes;
};

static const struct file_type memfd_type;

int __wrap_memfd_create(const char *name, unsigned flags)
{
    system_call();
    if (faults_deny(RESOURCE_DESCRIPTORS))
        return -1;
    struct memfd *memfd = allocate(sizeof *memfd);
    memfd->pages = reserve(ARENA_BYTES);
    return file_open(&memfd->file, &memfd_type);
}

int __wrap_ftruncate(int fd, off_t bytes)
{
    struct memfd *memfd = file_at(fd, &memfd_type);
    if (memfd)
        memfd->bytes = bytes;
    return memfd ? 0 : -1;
}

int __wrap_fstat(int fd, struct stat *status)
{
    const struct memfd *memfd = file_at(fd, &memfd_type);
    *status = (struct stat){.st_size = memfd ? memfd->bytes : 0};
    return memfd ? 0 : -1;
}

int __wrap_fcntl(int fd, int command)
{
    assert(command == F_ADD_SEALS || command == F_GET_SEALS);
    if (!file_at(fd, &memfd_type))
        return -1;
    return command == F_GET_SEALS ? F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL : 0;
}

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    system_call();
    struct memfd *memfd = file_at(fd, &memfd_type);
    assert(memfd && (size_t)offset + bytes <= ARENA_BYTES);
    return is_denied() ? MAP_FAILED : memfd->pages + offset;
}

void *__wrap_mremap(void *address, size_t old_bytes, size_t bytes, int flags)
{
    system_call();
    assert(bytes <= ARENA_BYTES);
    return is_denied() ? MAP_FAILED : address;
}

int __wrap_madvise(void *address, size_t bytes, int advice)
{
    return 0;
}

int __wrap_munmap(void *address, size_t bytes)
{
    return 0;
}
