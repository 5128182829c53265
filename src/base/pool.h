/* Private memory that is kept for reuse, so that a warmed operation allocates nothing. Safe in any thread. */
#ifndef BASE_POOL_H
#define BASE_POOL_H

#include <stddef.h>

/* Aligned to a cache line, and not cleared. NULL if memory has run out. */
void *pool_alloc(size_t bytes);

/* `bytes` is what it was taken with. NULL is allowed. */
void pool_free(void *block, size_t bytes);

/* Frees all that is kept. */
void pool_drain(void);

/* In a forked child. */
void pool_inherit(void);

#endif
