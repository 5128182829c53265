/* A cache of private memory, so that a warmed operation never calls malloc(). Safe in any thread. */
#ifndef BASE_POOL_H
#define BASE_POOL_H

#include <stddef.h>

/* Not cleared. A block of over 1 KiB is aligned to a cache line. NULL if memory has run out. */
void *pool_alloc(size_t bytes);

/* `bytes` is the size that was allocated. NULL is allowed. */
void pool_free(void *block, size_t bytes);

/* lock_favour() for the pool's lock. */
void pool_favour(void);

/* Frees all cached blocks. */
void pool_drain(void);

/* Resets the pool's lock in a forked child. */
void pool_inherit(void);

#endif
