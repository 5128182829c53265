/* The loops of one kernel set. This file is compiled once for each instruction set. */
#include "kernel/arithmetic.h"

enum { MAX_STEP = 4 }; /* vectors in one turn of a loop */

/* ---- Reduce ---- */

/* Only sums are worth the code for unrolled loops and inlined edges. */
INLINE bool op_is_hot(tutti_op op)
{
    return op == TUTTI_SUM;
}

static __attribute__((noinline)) vector load_short(const char *from, size_t bytes)
{
    return vector_load_short(from, bytes);
}

static __attribute__((noinline)) void store_short(char *to, vector value, size_t bytes)
{
    vector_store_short(to, value, bytes);
}

/* Adds one input to the totals, or starts them. Reads `vectors` whole vectors or, if that is 0, only `bytes`. */
INLINE void accumulate(tutti_type type, tutti_op op, const struct kernel_job *job, int index, bool first, size_t at,
                       int vectors, size_t bytes, vector totals[MAX_STEP][MAX_PARTS])
{
    const char *from = (const char *)job->inputs[index] + at;
    vector scale = op == KERNEL_PREMUL_SUM ? term_scale(type, job->scales, index) : (vector){0};
    int turns = vectors ? vectors : 1, parts = type_parts(type);
    UNROLLED for (int v = 0; v < turns; v++)
    {
        vector input = vectors         ? vector_load(from + (size_t)v * VECTOR_BYTES)
                       : op_is_hot(op) ? vector_load_short(from, bytes)
                                       : load_short(from, bytes);
        UNROLLED for (int part = 0; part < parts; part++)
        {
            vector term = term_open(type, op, input, part, scale);
            totals[v][part] = first ? term : term_combine(type, op, totals[v][part], term);
        }
    }
}

/* All inputs are read before anything is written, which is what lets an output be one of them. */
INLINE void reduce_step(tutti_type type, tutti_op op, const struct kernel_job *job, size_t at, int vectors,
                        size_t bytes)
{
    vector totals[MAX_STEP][MAX_PARTS];
    accumulate(type, op, job, 0, true, at, vectors, bytes, totals);
    for (int index = 1; index < job->input_count; index++)
        accumulate(type, op, job, index, false, at, vectors, bytes, totals);

    char *output = job->output, *second_output = job->second_output;
    int turns = vectors ? vectors : 1, parts = type_parts(type);
    UNROLLED for (int v = 0; v < turns; v++, at += VECTOR_BYTES)
    {
        UNROLLED for (int part = 0; part < parts; part++) totals[v][part] =
            term_finish(type, op, totals[v][part], job->divisor);
        vector result = terms_close(type, totals[v]);
        if (!vectors) {
            op_is_hot(op) ? vector_store_short(output + at, result, bytes) : store_short(output + at, result, bytes);
            if (second_output)
                store_short(second_output + at, result, bytes);
            return;
        }
        job->stream ? vector_stream(output + at, result) : vector_store(output + at, result);
        if (second_output)
            vector_store(second_output + at, result);
    }
}

typedef void reduce_edge(const struct kernel_job *job, size_t at, size_t bytes);

INLINE void reduce_long(tutti_type type, tutti_op op, const struct kernel_job *given, reduce_edge *edge)
{
    struct kernel_job job = *given; /* a copy that no store can alias stays in registers */
    size_t bytes = job.count * type_size(type), at = 0;
    size_t head = -(uintptr_t)job.output % VECTOR_BYTES;
    if (head % type_size(type))
        job.stream = false; /* no element starts on a vector's boundary */
    if (job.stream && head) {
        edge(given, 0, head);
        at = head;
    }
    if (op_is_hot(op) && type_parts(type) < MAX_STEP) {
        int vectors = MAX_STEP / type_parts(type);
        for (size_t step = (size_t)vectors * VECTOR_BYTES; at + step <= bytes; at += step)
            reduce_step(type, op, &job, at, vectors, 0);
    }
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES)
        reduce_step(type, op, &job, at, 1, 0);
    if (at < bytes)
        edge(given, at, bytes - at);
    if (job.stream)
        vector_stream_fence();
}

static __attribute__((noinline, cold)) void reduce_in_standard_mode(kernel_reduce *kernel, const struct kernel_job *job)
{
    unsigned mode = float_mode_get();
    float_mode_set(FLOAT_MODE_STANDARD);
    kernel(job);
    float_mode_set(mode);
}

/* The entry only chooses, so that a short job does not pay for saving the registers of a long one. */
INLINE void reduce(tutti_type type, tutti_op op, const struct kernel_job *job, kernel_reduce *self, reduce_edge *edge,
                   kernel_reduce *loop)
{
    size_t bytes = job->count * type_size(type);
    bool uses_floats = type_is_float(type) || op == TUTTI_AVG;
    if (uses_floats && (float_mode_get() & ~(unsigned)FLOAT_MODE_STICKY_FLAGS) != FLOAT_MODE_STANDARD)
        reduce_in_standard_mode(self, job);
    else if (bytes > VECTOR_BYTES)
        loop(job);
    else if (bytes)
        edge(job, 0, bytes);
}

#define DEFINE(type, op)                                                                                            \
    static __attribute__((noinline)) void edge_##type##_##op(const struct kernel_job *job, size_t at, size_t bytes) \
    {                                                                                                               \
        reduce_step(TUTTI_##type, op, job, at, 0, bytes);                                                           \
    }                                                                                                               \
    static __attribute__((noinline)) void loop_##type##_##op(const struct kernel_job *job)                          \
    {                                                                                                               \
        reduce_long(TUTTI_##type, op, job, edge_##type##_##op);                                                     \
    }                                                                                                               \
    static void reduce_##type##_##op(const struct kernel_job *job)                                                  \
    {                                                                                                               \
        reduce(TUTTI_##type, op, job, reduce_##type##_##op, edge_##type##_##op, loop_##type##_##op);                \
    }

#define ORDER_OPS(X, type) X(type, TUTTI_MIN) X(type, TUTTI_MAX) X(type, TUTTI_AVG)
#define RING_OPS(X, type) X(type, TUTTI_SUM) X(type, TUTTI_PROD) X(type, KERNEL_PREMUL_SUM)
#define BIT_OPS(X, type) \
    X(type, TUTTI_BAND)  \
    X(type, TUTTI_BOR) X(type, TUTTI_BXOR) X(type, TUTTI_LAND) X(type, TUTTI_LOR) X(type, TUTTI_LXOR)
#define EACH_WIDTH(X) X(8) X(16) X(32) X(64)
#define EACH_FLOAT(X) X(FLOAT8_E4M3) X(FLOAT8_E5M2) X(FLOAT16) X(BFLOAT16) X(FLOAT32) X(FLOAT64)

/* Signed integers borrow the unsigned kernels wherever the bits come out the same. */
#define SIGNLESS_OPS(X, bits) RING_OPS(X, UINT##bits) BIT_OPS(X, UINT##bits)
#define DEFINE_INTEGERS(bits) SIGNLESS_OPS(DEFINE, bits) ORDER_OPS(DEFINE, UINT##bits) ORDER_OPS(DEFINE, INT##bits)
#define DEFINE_FLOAT(type) RING_OPS(DEFINE, type) ORDER_OPS(DEFINE, type)
EACH_WIDTH(DEFINE_INTEGERS)
EACH_FLOAT(DEFINE_FLOAT)

/* ---- Copy ---- */

static void copy(void *to, const void *from, size_t bytes)
{
    if (bytes)
        memcpy(to, from, bytes);
}

static void copy_streaming(void *destination, const void *source, size_t bytes)
{
    char *to = destination;
    const char *from = source;
    size_t at = -(uintptr_t)to % VECTOR_BYTES;
    if (bytes < at + VECTOR_BYTES) {
        copy(to, from, bytes);
        return;
    }
    copy(to, from, at);
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES)
        vector_stream(to + at, vector_load(from + at));
    copy(to + at, from + at, bytes - at);
    vector_stream_fence();
}

/* ---- The set ---- */

#define ENTRY(type, op) [op] = reduce_##type##_##op,
#define INTEGER_ROWS(bits)                                                       \
    [TUTTI_INT##bits] = {SIGNLESS_OPS(ENTRY, bits) ORDER_OPS(ENTRY, INT##bits)}, \
    [TUTTI_UINT##bits] = {SIGNLESS_OPS(ENTRY, bits) ORDER_OPS(ENTRY, UINT##bits)},
#define FLOAT_ROW(type) [TUTTI_##type] = {RING_OPS(ENTRY, type) ORDER_OPS(ENTRY, type)},

const struct kernel_set KERNEL_SET = {
    .name = KERNEL_NAME,
    .reduce = {EACH_WIDTH(INTEGER_ROWS) EACH_FLOAT(FLOAT_ROW)},
    .copy = copy,
    .copy_streaming = copy_streaming,
};
