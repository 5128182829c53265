/* Reduce and copy loops, picked for the processor at run time. Every instruction set gives the same bits. */
#ifndef KERNEL_KERNEL_H
#define KERNEL_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <tutti.h>

/* Combines `count` elements of each input, first to last, in one pass. Nothing needs alignment, and an output may be
 * exactly one of the inputs. */
struct kernel_args {
    const void *const *inputs;
    int input_count; /* 1 or more */
    size_t count;
    void *output;
    void *second_output; /* gets the same result, or NULL */
    bool stream;         /* write `output` past the cache; the stores are fenced before the kernel returns */
    int divisor;         /* TUTTI_AVG: what the sum is divided by */
    const void *scales;  /* KERNEL_PREMUL_SUM: one element for each input */
};

typedef void kernel_reduce(const struct kernel_args *args);

enum { KERNEL_PREMUL_SUM = TUTTI_OP_COUNT, KERNEL_OP_COUNT };
enum { KERNEL_LONG_COPY = 2048 };

struct kernel_set {
    const char *name;                                         /* "avx512", "avx2", "neon" or "plain" */
    kernel_reduce *reduce[TUTTI_TYPE_COUNT][KERNEL_OP_COUNT]; /* NULL where the type lacks the operator */

    /* From one input of an 8- or 16-bit float to float32, times the scale unless `scales` is NULL; and back. A sum that
     * goes through these has the bits of one that `reduce` makes. NULL for other types. */
    kernel_reduce *widen[TUTTI_TYPE_COUNT], *narrow[TUTTI_TYPE_COUNT];

    /* memcpy, of KERNEL_LONG_COPY bytes or more. */
    void (*copy)(void *to, const void *from, size_t bytes);

    /* memcpy, past the cache. */
    void (*copy_streaming)(void *to, const void *from, size_t bytes);
};

/* Whether the AVX-512 set copies with `rep movsb`. From Zen 5 on, that takes whole lines from another core without
 * reading them first, which makes it twice as fast as any loop there, and four times between dies. */
extern bool kernel_copies_strings;

/* The index-th fastest set that this processor runs, or NULL past the last. */
const struct kernel_set *kernel_set_at(int index);

/* The set that TUTTI_KERNELS picks. */
extern const struct kernel_set *kernels;

#endif
