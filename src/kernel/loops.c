/* The loops of one kernel set. This file is compiled once for each instruction set. */
#include "kernel/arithmetic.h"

enum { MAX_STEP = 2 }; /* vectors in one iteration of an unrolled loop */

/* ---- Reduce ----
 *
 * To limit code size, only sums get an unrolled loop, a loop for two inputs, and inlined edges. */

/* The part of every buffer that one step works on: whole vectors, or a few bytes at an edge. */
struct span {
    size_t at;
    int vectors;  /* 1 at an edge */
    size_t bytes; /* at an edge */
    size_t piece; /* VECTOR_BYTES for whole vectors; at an edge, WITH_PIECE()'s choice, or 0 to leave it to a call */
};

static __attribute__((noinline)) vector load_edge(const char *from, size_t bytes)
{
    return WITH_PIECE(bytes, vector_load_pieces, from, bytes);
}

static __attribute__((noinline)) void store_edge(char *to, vector value, size_t bytes)
{
    WITH_PIECE(bytes, vector_store_pieces, to, value, bytes);
}

INLINE vector span_load(struct span span, const char *buffer, int v)
{
    const char *from = buffer + span.at + (size_t)v * VECTOR_BYTES;
    if (span.piece == VECTOR_BYTES)
        return vector_load(from);
    return span.piece ? vector_load_pieces(from, span.bytes, span.piece) : load_edge(from, span.bytes);
}

INLINE void span_store(struct span span, char *buffer, int v, vector value, bool stream)
{
    char *to = buffer + span.at + (size_t)v * VECTOR_BYTES;
    if (span.piece == VECTOR_BYTES)
        stream ? vector_stream(to, value) : vector_store(to, value);
    else
        span.piece ? vector_store_pieces(to, value, span.bytes, span.piece) : store_edge(to, value, span.bytes);
}

/* Combines one input with the totals, or starts them. */
INLINE void accumulate(tutti_type type, tutti_op op, const struct kernel_args *args, struct span span, int index,
                       bool first, vector totals[MAX_STEP][MAX_PARTS])
{
    vector scale = op == KERNEL_PREMUL_SUM ? term_scale(type, args->scales, index) : (vector){0};
    int parts = type_parts(type);
    UNROLLED
    for (int v = 0; v < span.vectors; v++) {
        vector input = span_load(span, args->inputs[index], v);
        UNROLLED
        for (int part = 0; part < parts; part++) {
            vector term = to_term(type, op, input, part, scale);
            totals[v][part] = first ? term : term_combine(type, op, totals[v][part], term);
        }
    }
}

/* All inputs are read before anything is written, which is what lets an output be one of them. */
INLINE void reduce_span(tutti_type type, tutti_op op, const struct kernel_args *args, struct span span)
{
    vector totals[MAX_STEP][MAX_PARTS], results[MAX_STEP];
    accumulate(type, op, args, span, 0, true, totals);
    for (int index = 1; index < args->input_count; index++)
        accumulate(type, op, args, span, index, false, totals);

    int parts = type_parts(type);
    UNROLLED
    for (int v = 0; v < span.vectors; v++) {
        UNROLLED
        for (int part = 0; part < parts; part++)
            totals[v][part] = term_finish(type, op, totals[v][part], args);
        results[v] = from_terms(type, totals[v]);
    }
    UNROLLED
    for (int v = 0; v < span.vectors; v++) {
        span_store(span, args->output, v, results[v], args->stream);
        if (args->second_output)
            span_store(span, args->second_output, v, results[v], false);
    }
}

INLINE void reduce_pieces(tutti_type type, tutti_op op, const struct kernel_args *args, size_t at, size_t bytes,
                          size_t piece)
{
    if (piece >= type_size(type) || !piece)
        reduce_span(type, op, args, (struct span){at, 1, bytes, piece});
}

/* Reduces 1 to VECTOR_BYTES bytes. */
INLINE void reduce_short(tutti_type type, tutti_op op, const struct kernel_args *args, size_t at, size_t bytes)
{
    if (op == TUTTI_SUM && type_size(type) > 1)
        WITH_PIECE(bytes, reduce_pieces, type, op, args, at, bytes);
    else
        reduce_pieces(type, op, args, at, bytes, 0);
    vector_clear_upper_halves();
}

/* Reduces as many whole steps of `vectors` as fit from `at` on, and returns where they end. */
INLINE size_t reduce_steps(tutti_type type, tutti_op op, const struct kernel_args *args, size_t at, int vectors)
{
    for (size_t step = (size_t)vectors * VECTOR_BYTES; at + step <= args->count * type_size(type); at += step)
        reduce_span(type, op, args, (struct span){at, vectors, 0, VECTOR_BYTES});
    return at;
}

typedef void reduce_edge(const struct kernel_args *args, size_t at, size_t bytes);

INLINE void reduce_long(tutti_type type, tutti_op op, const struct kernel_args *given, reduce_edge *edge)
{
    struct kernel_args args = *given; /* a copy that no store can alias stays in registers */
    size_t bytes = args.count * type_size(type), at = 0;
    size_t head = -(uintptr_t)args.output % VECTOR_BYTES;
    if (head % type_size(type))
        args.stream = false; /* no element starts on a vector's boundary */
    if (args.stream && head) {
        edge(given, 0, head);
        at = head;
    }
    if (op == TUTTI_SUM && args.input_count == 2) {
        struct kernel_args pair = args;
        pair.inputs = (const void *[]){args.inputs[0], args.inputs[1]};
        pair.input_count = 2;
        at = reduce_steps(type, op, &pair, at, MAX_STEP);
    } else if (op == TUTTI_SUM) {
        at = reduce_steps(type, op, &args, at, MAX_STEP);
    }
    at = reduce_steps(type, op, &args, at, 1);
    if (at < bytes)
        edge(given, at, bytes - at);
    if (args.stream)
        vector_stream_fence();
    vector_clear_upper_halves();
}

INLINE bool is_in_standard_mode(void)
{
    return (float_mode_get() & ~(unsigned)FLOAT_MODE_STICKY_FLAGS) == FLOAT_MODE_STANDARD;
}

static __attribute__((noinline, cold)) void reduce_in_standard_mode(kernel_reduce *kernel,
                                                                    const struct kernel_args *args)
{
    unsigned mode = float_mode_get();
    float_mode_set(FLOAT_MODE_STANDARD);
    kernel(args);
    float_mode_set(mode);
}

/* The entry point only dispatches, so that a short reduction does not pay for saving a long one's registers. */
INLINE void reduce(tutti_type type, tutti_op op, const struct kernel_args *args, kernel_reduce *self, reduce_edge *edge,
                   kernel_reduce *loop)
{
    size_t bytes = args->count * type_size(type);
    bool uses_floats = type_is_float(type) || op == TUTTI_AVG;
    if (uses_floats && !is_in_standard_mode())
        reduce_in_standard_mode(self, args);
    else if (bytes > VECTOR_BYTES)
        loop(args);
    else if (bytes)
        edge(args, 0, bytes);
}

#define DEFINE(type, op)                                                                                              \
    static __attribute__((noinline)) void edge_##type##_##op(const struct kernel_args *args, size_t at, size_t bytes) \
    {                                                                                                                 \
        reduce_short(TUTTI_##type, op, args, at, bytes);                                                              \
    }                                                                                                                 \
    static __attribute__((noinline)) void loop_##type##_##op(const struct kernel_args *args)                          \
    {                                                                                                                 \
        reduce_long(TUTTI_##type, op, args, edge_##type##_##op);                                                      \
    }                                                                                                                 \
    static void reduce_##type##_##op(const struct kernel_args *args)                                                  \
    {                                                                                                                 \
        reduce(TUTTI_##type, op, args, reduce_##type##_##op, edge_##type##_##op, loop_##type##_##op);                 \
    }

#define ORDER_OPS(X, type) X(type, TUTTI_MIN) X(type, TUTTI_MAX) X(type, TUTTI_AVG)
#define RING_OPS(X, type) X(type, TUTTI_SUM) X(type, TUTTI_PROD) X(type, KERNEL_PREMUL_SUM)
#define BIT_OPS(X, type) \
    X(type, TUTTI_BAND)  \
    X(type, TUTTI_BOR) X(type, TUTTI_BXOR) X(type, TUTTI_LAND) X(type, TUTTI_LOR) X(type, TUTTI_LXOR)
#define EACH_WIDTH(X) X(8) X(16) X(32) X(64)
#define EACH_NARROW_FLOAT(X) X(FLOAT8_E4M3) X(FLOAT8_E5M2) X(FLOAT16) X(BFLOAT16)
#define EACH_FLOAT(X) EACH_NARROW_FLOAT(X) X(FLOAT32) X(FLOAT64)

/* Signed integers borrow the unsigned kernels wherever the bits come out the same. */
#define SIGNLESS_OPS(X, bits) RING_OPS(X, UINT##bits) BIT_OPS(X, UINT##bits)
#define DEFINE_INTEGERS(bits) SIGNLESS_OPS(DEFINE, bits) ORDER_OPS(DEFINE, UINT##bits) ORDER_OPS(DEFINE, INT##bits)
#define DEFINE_FLOAT(type) RING_OPS(DEFINE, type) ORDER_OPS(DEFINE, type)
EACH_WIDTH(DEFINE_INTEGERS)
EACH_FLOAT(DEFINE_FLOAT)

/* ---- Between narrow floats and float32 ----
 *
 * These floats go to other hosts, so unlike terms they keep their order and their true value. The conversions use
 * TUTTI_PROD because its e4m3 terms are scaled to the true value. */

enum { FLOAT_LANES = VECTOR_BYTES / sizeof(float) };

INLINE void widen_step(tutti_type type, char *to, const char *from, size_t count, vector scale)
{
    half_vector halves = {0};
    quarter_vector bytes = {0};
    if (type_size(type) == 1) {
        memcpy(&bytes, from, count);
        halves = __builtin_convertvector(bytes, half_vector);
    } else {
        memcpy(&halves, from, 2 * count);
    }
    vector input = type == TUTTI_BFLOAT16 ? __builtin_convertvector(halves, vector) : vector_from_first_part(halves);
    vector floats = FLOATS(type, to_term(type, TUTTI_PROD, input, 0, scale), *, scale);
    memcpy(to, &floats, count * sizeof(float));
}

INLINE void narrow_step(tutti_type type, char *to, const char *from, size_t count)
{
    vector floats = {0};
    memcpy(&floats, from, count * sizeof(float));
    floats = term_finish(type, TUTTI_PROD, floats, &(struct kernel_args){0});
    vector rounded = from_terms(type, (vector[MAX_PARTS]){floats});
    half_vector halves =
        type == TUTTI_BFLOAT16 ? __builtin_convertvector(rounded, half_vector) : vector_first_part(rounded);
    quarter_vector bytes = __builtin_convertvector(halves, quarter_vector);
    if (type_size(type) == 1)
        memcpy(to, &bytes, count);
    else
        memcpy(to, &halves, 2 * count);
}

INLINE void convert(tutti_type type, bool widens, const struct kernel_args *args, kernel_reduce *self)
{
    if (!is_in_standard_mode()) {
        reduce_in_standard_mode(self, args);
        return;
    }
    vector scale = widens && args->scales ? term_scale(type, args->scales, 0) : (vector)((vector_f32){0} + 1);
    const char *from = args->inputs[0];
    char *to = args->output;
    size_t left = args->count;
    for (; left >= FLOAT_LANES; left -= FLOAT_LANES) {
        widens ? widen_step(type, to, from, FLOAT_LANES, scale) : narrow_step(type, to, from, FLOAT_LANES);
        from += widens ? FLOAT_LANES * type_size(type) : VECTOR_BYTES;
        to += widens ? VECTOR_BYTES : FLOAT_LANES * type_size(type);
    }
    if (left)
        widens ? widen_step(type, to, from, left, scale) : narrow_step(type, to, from, left);
    vector_clear_upper_halves();
}

#define DEFINE_CONVERSIONS(type)                              \
    static void widen_##type(const struct kernel_args *args)  \
    {                                                         \
        convert(TUTTI_##type, true, args, widen_##type);      \
    }                                                         \
    static void narrow_##type(const struct kernel_args *args) \
    {                                                         \
        convert(TUTTI_##type, false, args, narrow_##type);    \
    }
EACH_NARROW_FLOAT(DEFINE_CONVERSIONS)

/* ---- Copy ---- */

enum { LINE_BYTES = 64, BLOCK_VECTORS = 4, BLOCK_BYTES = BLOCK_VECTORS * VECTOR_BYTES };

/* Prefetch distances: about the bytes copied while one line arrives from memory, and from another core. */
enum { LOOKAHEAD = 2048, WRITE_AHEAD = 1024 };

INLINE void copy_block(char *to, const char *from)
{
    vector values[BLOCK_VECTORS];
    UNROLLED
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        values[v] = vector_load(from + v * VECTOR_BYTES);
    UNROLLED
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        vector_store(to + v * VECTOR_BYTES, values[v]);
}

/* On x86, memcpy() uses `rep movsb` for such sizes, which at some alignments is three times slower on AMD's older
 * chips, and does not prefetch lines that another core holds. But see kernel_copies_strings. */
static void copy(void *destination, const void *source, size_t bytes)
{
    char *to = destination;
    const char *from = source;
    if (VECTOR_BYTES < 32) {
        memcpy(to, from, bytes);
        return;
    }
#ifdef KERNEL_AVX512
    if (kernel_copies_strings) {
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
        return;
    }
#endif
    copy_block(to, from);
    size_t at = BLOCK_BYTES - (uintptr_t)to % LINE_BYTES;
    for (; at + WRITE_AHEAD + BLOCK_BYTES <= bytes; at += BLOCK_BYTES) {
        UNROLLED
        for (size_t line = 0; line < BLOCK_BYTES; line += LINE_BYTES)
            __builtin_prefetch(to + at + WRITE_AHEAD + line, 1);
        copy_block(to + at, from + at);
    }
    for (; at + BLOCK_BYTES < bytes; at += BLOCK_BYTES)
        copy_block(to + at, from + at);
    copy_block(to + bytes - BLOCK_BYTES, from + bytes - BLOCK_BYTES);
}

static void copy_streaming(void *destination, const void *source, size_t bytes)
{
    char *to = destination;
    const char *from = source;
    size_t at = -(uintptr_t)to % VECTOR_BYTES;
    if (bytes < at + VECTOR_BYTES) {
        memcpy(to, from, bytes);
        return;
    }
    memcpy(to, from, at);
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) {
        if (at + LOOKAHEAD < bytes)
            __builtin_prefetch(from + at + LOOKAHEAD);
        vector_stream(to + at, vector_load(from + at));
    }
    memcpy(to + at, from + at, bytes - at);
    vector_stream_fence();
}

/* ---- The set ---- */

#define ENTRY(type, op) [op] = reduce_##type##_##op,
#define INTEGER_ROWS(bits)                                                       \
    [TUTTI_INT##bits] = {SIGNLESS_OPS(ENTRY, bits) ORDER_OPS(ENTRY, INT##bits)}, \
    [TUTTI_UINT##bits] = {SIGNLESS_OPS(ENTRY, bits) ORDER_OPS(ENTRY, UINT##bits)},
#define FLOAT_ROW(type) [TUTTI_##type] = {RING_OPS(ENTRY, type) ORDER_OPS(ENTRY, type)},
#define WIDEN(type) [TUTTI_##type] = widen_##type,
#define NARROW(type) [TUTTI_##type] = narrow_##type,

const struct kernel_set KERNEL_SET = {
    .name = KERNEL_NAME,
    .reduce = {EACH_WIDTH(INTEGER_ROWS) EACH_FLOAT(FLOAT_ROW)},
    .widen = {EACH_NARROW_FLOAT(WIDEN)},
    .narrow = {EACH_NARROW_FLOAT(NARROW)},
    .copy = copy,
    .copy_streaming = copy_streaming,
};
