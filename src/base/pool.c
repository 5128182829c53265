#include "base/pool.h"

#include "base/lock.h"

#include <stdlib.h>
#include <string.h>

enum { SMALLEST_ORDER = 6, LARGEST_ORDER = 26, CACHE_LIMIT = 128 << 20 };

struct block {
    struct block *next;
};

static struct {
    struct lock lock;
    size_t cached_bytes;
    struct block *free_lists[LARGEST_ORDER + 1]; /* blocks of 2^index bytes */
} pool;

void *pool_alloc(size_t bytes)
{
    int order = size_order(bytes, SMALLEST_ORDER);
    void *fresh;
    if (order <= LARGEST_ORDER) {
        bytes = (size_t)1 << order;
        lock_acquire(&pool.lock);
        struct block *block = pool.free_lists[order];
        if (block) {
            pool.free_lists[order] = block->next;
            pool.cached_bytes -= bytes;
        }
        lock_release(&pool.lock);
        if (block)
            return block;
    }
    return posix_memalign(&fresh, CACHE_LINE, bytes) == 0 ? fresh : NULL;
}

void pool_free(void *block, size_t bytes)
{
    int order = size_order(bytes, SMALLEST_ORDER);
    if (block && order <= LARGEST_ORDER) {
        lock_acquire(&pool.lock);
        if (pool.cached_bytes < CACHE_LIMIT) {
            ((struct block *)block)->next = pool.free_lists[order];
            pool.free_lists[order] = block;
            pool.cached_bytes += (size_t)1 << order;
            block = NULL;
        }
        lock_release(&pool.lock);
    }
    if (block)
        free(block);
}

void pool_drain(void)
{
    lock_acquire(&pool.lock);
    for (int order = SMALLEST_ORDER; order <= LARGEST_ORDER; order++) {
        while (pool.free_lists[order]) {
            struct block *block = pool.free_lists[order];
            pool.free_lists[order] = block->next;
            free(block);
        }
    }
    pool.cached_bytes = 0;
    lock_release(&pool.lock);
}

void pool_inherit(void)
{
    if (load_relaxed(&pool.lock.is_held)) /* another thread was changing the lists at the fork */
        memset(&pool, 0, sizeof pool);
    pool.lock = (struct lock){0};
}
