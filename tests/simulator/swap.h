/* Swap space for the large blocks of a job of thousands of ranks. Each rank has tables with a row for every other,
 * which together are far larger than this machine's memory. But their contents are almost the same in all ranks. */
#ifndef SWAP_H
#define SWAP_H

#include "base/base.h"

/* From now on, large blocks take at most `resident_bytes` of memory, and one copy of each distinct line. */
void swap_start(size_t resident_bytes);

/* NULL if the block is too small to be swapped, or swapping is off. */
void *swap_alloc(size_t bytes, bool is_zeroed);

/* The room in a block from swap_alloc(), or 0 for any other. */
size_t swap_block_bytes(const void *block);

void swap_free(void *block);

#endif
