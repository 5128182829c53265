#include "base/pool.h"

#include "base/lock.h"

#include <stdlib.h>
#include <string.h>

/* Sizes are multiples of FINE_STEP up to FINE_BYTES, where requests are, and powers of two from there on. */
enum { FINE_ORDER = 10, FINE_BYTES = 1 << FINE_ORDER, FINE_STEP = 32, FINE_CLASSES = FINE_BYTES / FINE_STEP + 1 };
enum { LARGEST_ORDER = 26, CLASSES = FINE_CLASSES + LARGEST_ORDER - FINE_ORDER };

#ifdef __SANITIZE_ADDRESS__
enum { CACHE_LIMIT = 0 }; /* a cached block would hide a use after its free */
#else
enum { CACHE_LIMIT = 128 << 20 };
#endif

struct block {
    struct block *next;
};

static struct {
    struct lock lock;
    size_t cached_bytes;
    struct block *free_lists[CLASSES];
} pool;

/* Rounds *bytes up to its class. From CLASSES on, blocks are not cached. */
static ALWAYS_INLINE size_t class_of(size_t *bytes)
{
    if (likely(*bytes <= FINE_BYTES))
        return (*bytes = round_up(max_size(*bytes, 1), FINE_STEP)) / FINE_STEP;
    int order = ceil_log2(*bytes);
    if (order <= LARGEST_ORDER)
        *bytes = (size_t)1 << order;
    return (size_t)(FINE_CLASSES + order - FINE_ORDER - 1);
}

SHORT_PATH void *pool_alloc(size_t bytes)
{
    size_t index = class_of(&bytes);
    if (likely(index < CLASSES)) {
        lock_acquire(&pool.lock);
        struct block *block = pool.free_lists[index];
        if (likely(block)) {
            pool.free_lists[index] = block->next;
            pool.cached_bytes -= bytes;
        }
        lock_release(&pool.lock);
        if (likely(block))
            return block;
    }
    if (index < FINE_CLASSES) /* alignment would waste a fifth of these */
        return malloc(bytes);
    void *fresh;
    return posix_memalign(&fresh, CACHE_LINE, bytes) == 0 ? fresh : NULL;
}

SHORT_PATH void pool_free(void *block, size_t bytes)
{
    size_t index = class_of(&bytes);
    if (likely(block && index < CLASSES)) {
        lock_acquire(&pool.lock);
        if (likely(pool.cached_bytes + bytes <= CACHE_LIMIT)) {
            ((struct block *)block)->next = pool.free_lists[index];
            pool.free_lists[index] = block;
            pool.cached_bytes += bytes;
            block = NULL;
        }
        lock_release(&pool.lock);
    }
    if (unlikely(block))
        free(block);
}

void pool_favour(void)
{
    lock_favour(&pool.lock);
}

void pool_drain(void)
{
    lock_acquire(&pool.lock);
    for (int index = 0; index < CLASSES; index++) {
        while (pool.free_lists[index]) {
            struct block *block = pool.free_lists[index];
            pool.free_lists[index] = block->next;
            free(block);
        }
    }
    pool.cached_bytes = 0;
    lock_release(&pool.lock);
}

void pool_inherit(void)
{
    if (lock_is_busy(&pool.lock)) /* another thread may have been changing the lists at the fork */
        memset(&pool, 0, sizeof pool);
    pool.lock = (struct lock){0};
}
