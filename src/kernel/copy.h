/* The copy of payloads, whatever their size. */
#ifndef KERNEL_COPY_H
#define KERNEL_COPY_H

#include "base/base.h"
#include "kernel/kernel.h"

/* memcpy, without the call for the few bytes that the quickest operations move. */
static ALWAYS_INLINE void copy_bytes(char *to, const char *from, size_t bytes)
{
    if (bytes > 16) {
        if (bytes < KERNEL_LONG_COPY)
            __builtin_memcpy(to, from, bytes);
        else
            kernels->copy(to, from, bytes);
    } else if (bytes >= 8) {
        __builtin_memcpy(to, from, 8);
        __builtin_memcpy(to + bytes - 8, from + bytes - 8, 8);
    } else if (bytes >= 4) {
        __builtin_memcpy(to, from, 4);
        __builtin_memcpy(to + bytes - 4, from + bytes - 4, 4);
    } else if (bytes) {
        to[0] = from[0];
        to[bytes / 2] = from[bytes / 2];
        to[bytes - 1] = from[bytes - 1];
    }
}

/* On x86, GCC would emit a prefetch for reading unless it may assume a newer processor. Older ones ignore this one. */
static ALWAYS_INLINE void prefetch_for_writing(const char *line)
{
#ifdef __x86_64__
    __asm__("prefetchw %0" : : "m"(*line));
#else
    __builtin_prefetch(line, 1);
#endif
}

#endif
