/* The simulator's own memory, which no fault denies. A run is a process of its own, so little is ever freed. */
#ifndef MEMORY_H
#define MEMORY_H

#include <stddef.h>

/* Zeroed, and for free(). */
void *allocate(size_t bytes);
void *reallocate(void *block, size_t bytes);

/* Zeroed pages that cost nothing until they are touched. */
void *reserve(size_t bytes);

#endif
