#include "base/pool.h"

#include "base/base.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { SMALLEST_ORDER = 6, LARGEST_ORDER = 26, KEPT_LIMIT = 128 << 20 };

struct block {
    struct block *next;
};

static struct {
    atomic_bool busy; /* held for a few instructions, and cheaper than a mutex */
    size_t kept_bytes;
    struct block *kept[LARGEST_ORDER + 1]; /* blocks of 2^index bytes */
} pool;

static void lock(void)
{
    while (atomic_exchange_explicit(&pool.busy, true, memory_order_acquire))
        sched_yield();
}

static void unlock(void)
{
    store_release(&pool.busy, false);
}

static int order_of(size_t bytes)
{
    return bytes <= 1 << SMALLEST_ORDER ? SMALLEST_ORDER : 64 - __builtin_clzll(bytes - 1);
}

void *pool_take(size_t bytes)
{
    int order = order_of(bytes);
    void *fresh;
    if (order <= LARGEST_ORDER) {
        bytes = (size_t)1 << order;
        lock();
        struct block *block = pool.kept[order];
        if (block) {
            pool.kept[order] = block->next;
            pool.kept_bytes -= bytes;
        }
        unlock();
        if (block)
            return block;
    }
    return posix_memalign(&fresh, CACHE_LINE, bytes) == 0 ? fresh : NULL;
}

void pool_give(void *block, size_t bytes)
{
    int order = order_of(bytes);
    if (block && order <= LARGEST_ORDER) {
        lock();
        if (pool.kept_bytes < KEPT_LIMIT) {
            ((struct block *)block)->next = pool.kept[order];
            pool.kept[order] = block;
            pool.kept_bytes += (size_t)1 << order;
            block = NULL;
        }
        unlock();
    }
    if (block)
        free(block);
}

void pool_drain(void)
{
    lock();
    for (int order = SMALLEST_ORDER; order <= LARGEST_ORDER; order++) {
        while (pool.kept[order]) {
            struct block *block = pool.kept[order];
            pool.kept[order] = block->next;
            free(block);
        }
    }
    pool.kept_bytes = 0;
    unlock();
}

void pool_forget(void)
{
    memset(&pool, 0, sizeof pool);
}
