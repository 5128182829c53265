/* What each operator does to a vector of each type. An input is converted to terms (float32 for narrow floats), the
 * terms are combined with the running totals, and the totals are rounded to the type again. */
#ifndef KERNEL_ARITHMETIC_H
#define KERNEL_ARITHMETIC_H

#include "kernel/kernel.h"
#include "kernel/vector.h"

enum { MAX_PARTS = 4 };

/* How many vectors of terms one input vector becomes. */
INLINE int type_parts(tutti_type type)
{
    return type_is_float(type) && type_size(type) < 4 ? 4 / (int)type_size(type) : 1;
}

INLINE bool op_is_logical(tutti_op op)
{
    return op == TUTTI_LAND || op == TUTTI_LOR || op == TUTTI_LXOR;
}

/* `a OPERATOR b` in lanes of the type's terms: signed (i) or unsigned (u) integers, or floats. */
#define LANES(lane, a, OPERATOR, b) ((vector)((vector_##lane)(a)OPERATOR(vector_##lane)(b)))
#define INTEGERS(sign, type, ...)                          \
    (type_size(type) == 1   ? LANES(sign##8, __VA_ARGS__)  \
     : type_size(type) == 2 ? LANES(sign##16, __VA_ARGS__) \
     : type_size(type) == 4 ? LANES(sign##32, __VA_ARGS__) \
                            : LANES(sign##64, __VA_ARGS__))
#define FLOATS(type, ...) ((type) == TUTTI_FLOAT64 ? LANES(f64, __VA_ARGS__) : LANES(f32, __VA_ARGS__))
#define NUMBERS(type, ...) (type_is_float(type) ? FLOATS(type, __VA_ARGS__) : INTEGERS(u, type, __VA_ARGS__))

/* ---- Narrow floats ----
 *
 * e5m2 is the upper byte of a float16. e4m3, shifted right by one bit, is a float16 of a 256th of its value. */

INLINE vector_f32 float8_widen(tutti_type type, vector bytes, int part)
{
    vector_u16 halves = part / 2 ? (vector_u16)bytes & 0xff00 : (vector_u16)bytes << 8;
    if (type == TUTTI_FLOAT8_E4M3) {
        halves = (vector_u16)((vector_i16)halves >> 1) & 0xbfff;
        halves |= (halves + 0x80) & 0x4000; /* only NaN carries into that bit */
    }
    return vector_from_float16((vector)halves, part % 2);
}

/* Cuts to 7 significant bits, and sets the last if any was lost. float16 holds that exactly, unless the 8-bit float
 * will be zero or overflow, so going through float16 rounds only once. */
INLINE vector float_round_to_odd(vector bits)
{
    return (bits | ((bits & 0x1ffff) + 0x1ffff)) & ~0x1ffffU;
}

/* The results are in the high bytes of 16-bit lanes. */
INLINE vector_u16 float8_narrow(tutti_type type, vector first, vector second)
{
    vector_u16 halves = (vector_u16)vector_to_float16((vector_f32)first, (vector_f32)second);
    vector_u16 zero = {0}, rounded = halves + 0x7f + (halves >> 8 & 1);
    vector_i16 magnitude = (vector_i16)(halves & 0x7fff);
    if (type == TUTTI_FLOAT8_E4M3) {
        rounded = halves + halves + 0x7f + (halves >> 7 & 1);
        rounded = (vector_u16)SELECT(magnitude > 0x3f00, zero + 0x7e00, rounded) | (halves & 0x8000);
    }
    return (vector_u16)SELECT(magnitude > 0x7c00, zero + 0x7f00, rounded);
}

/* The result is in the high halves of 32-bit lanes. */
INLINE vector bfloat16_narrow(vector bits)
{
    return SELECT(LANES(f32, bits, !=, bits), (vector){0} + 0x7fffffff, bits + 0x7fff + (bits >> 16 & 1));
}

/* ---- The three steps ---- */

INLINE vector term_widen(tutti_type type, vector input, int part)
{
    switch (type) {
    case TUTTI_FLOAT8_E4M3:
    case TUTTI_FLOAT8_E5M2: return (vector)float8_widen(type, input, part);
    case TUTTI_FLOAT16: return (vector)vector_from_float16(input, part);
    case TUTTI_BFLOAT16: return part ? input & 0xffff0000 : input << 16;
    default: return input;
    }
}

/* e4m3 terms are a 256th of their value. That cancels in sums and comparisons, but a factor must be scaled back. */
INLINE vector term_rescale(tutti_type type, vector term, float factor)
{
    return type == TUTTI_FLOAT8_E4M3 ? (vector)((vector_f32)term * factor) : term;
}

INLINE vector term_sign_bits(tutti_type type)
{
    return type == TUTTI_FLOAT64 ? (vector)((vector_u64){0} + (UINT64_C(1) << 63)) : (vector){0} + 0x80000000;
}

/* Element `index` of `scales`, as a term in every lane. */
INLINE vector term_scale(tutti_type type, const char *scales, int index)
{
    size_t size = type_size(type);
    uint64_t element = 0;
    memcpy(&element, scales + (size_t)index * size, size);
    uint64_t repeated = element * (UINT64_MAX / (UINT64_MAX >> (64 - 8 * size)));
    return term_rescale(type, term_widen(type, (vector)((vector_u64){0} + repeated), 0), 256);
}

INLINE vector to_term(tutti_type type, tutti_op op, vector input, int part, vector scale)
{
    vector term = term_widen(type, input, part), zero = {0};
    if (op == KERNEL_PREMUL_SUM)
        return NUMBERS(type, term, *, scale);
    if (op == TUTTI_PROD)
        return term_rescale(type, term, 256);
    if (op == TUTTI_MAX && type_is_float(type))
        return term ^ term_sign_bits(type); /* the maximum is minus the minimum of the negated */
    return op_is_logical(op) ? INTEGERS(u, type, term, !=, zero) : term;
}

INLINE vector term_combine(tutti_type type, tutti_op op, vector total, vector term)
{
    switch (op) {
    case TUTTI_PROD: return NUMBERS(type, total, *, term);
    case TUTTI_MIN:
    case TUTTI_MAX: {
        /* If neither float is greater, ORing their bits keeps a NaN and prefers -0. */
        if (type_is_float(type))
            return (total & ~FLOATS(type, total, >, term)) | (term & ~FLOATS(type, term, >, total));
        vector less = type_is_signed(type) ? INTEGERS(i, type, total, <, term) : INTEGERS(u, type, total, <, term);
        return op == TUTTI_MIN ? SELECT(less, total, term) : SELECT(less, term, total);
    }
    case TUTTI_BAND:
    case TUTTI_LAND: return total & term;
    case TUTTI_BOR:
    case TUTTI_LOR: return total | term;
    case TUTTI_BXOR:
    case TUTTI_LXOR: return total ^ term;
    default: return NUMBERS(type, total, +, term);
    }
}

/* Up to 32 bits, division in double truncates to the same integer, and unlike integer division it vectorizes. */
static __attribute__((noinline)) vector integers_divide(tutti_type type, vector sums, int divisor)
{
#define DIVIDE(lane, quotient)                                         \
    {                                                                  \
        lane lanes[VECTOR_BYTES / sizeof(lane)];                       \
        memcpy(lanes, &sums, sizeof sums);                             \
        for (size_t i = 0; i < VECTOR_BYTES / sizeof(lane); i++)       \
            lanes[i] = (lane)((quotient)lanes[i] / (quotient)divisor); \
        return vector_load((const char *)lanes);                       \
    }
    switch (type) {
    case TUTTI_INT8: DIVIDE(int8_t, double)
    case TUTTI_UINT8: DIVIDE(uint8_t, double)
    case TUTTI_INT16: DIVIDE(int16_t, double)
    case TUTTI_UINT16: DIVIDE(uint16_t, double)
    case TUTTI_INT32: DIVIDE(int32_t, double)
    case TUTTI_UINT32: DIVIDE(uint32_t, double)
    case TUTTI_INT64: DIVIDE(int64_t, int64_t)
    default: DIVIDE(uint64_t, uint64_t)
    }
}

INLINE vector term_divide(tutti_type type, vector total, int divisor)
{
    if (!type_is_float(type))
        return integers_divide(type, total, divisor);
    return type == TUTTI_FLOAT64 ? (vector)((vector_f64)total / (double)divisor)
                                 : (vector)((vector_f32)total / (float)divisor);
}

INLINE vector term_finish(tutti_type type, tutti_op op, vector total, const struct kernel_args *args)
{
    vector zero = {0};
    if (op == TUTTI_AVG)
        total = term_divide(type, total, args->divisor);
    if (!type_is_float(type))
        return op_is_logical(op) ? INTEGERS(u, type, zero, -, total) : total;
    if (op == TUTTI_MIN || op == TUTTI_MAX)
        return op == TUTTI_MAX ? total ^ term_sign_bits(type) : total;
    if (op == TUTTI_PROD)
        total = term_rescale(type, total, 0x1p-8F);
    /* 8-bit floats are rounded through float16. With over twice their digits, that is exact enough for one addition. */
    bool single_addition = op == TUTTI_SUM && args->input_count == 2;
    return type_size(type) == 1 && !single_addition ? float_round_to_odd(total) : total;
}

/* Rounds finished totals to the type, and makes every NaN the canonical one. */
INLINE vector from_terms(tutti_type type, const vector totals[MAX_PARTS])
{
    switch (type) {
    case TUTTI_FLOAT8_E4M3:
    case TUTTI_FLOAT8_E5M2:
        return (vector)(float8_narrow(type, totals[0], totals[1]) >> 8 |
                        (float8_narrow(type, totals[2], totals[3]) & 0xff00));
    case TUTTI_FLOAT16: {
        vector_i16 halves = (vector_i16)vector_to_float16((vector_f32)totals[0], (vector_f32)totals[1]);
        return SELECT((halves & 0x7fff) > 0x7c00, (vector_i16){0} + 0x7fff, halves);
    }
    case TUTTI_BFLOAT16: return bfloat16_narrow(totals[0]) >> 16 | (bfloat16_narrow(totals[1]) & 0xffff0000);
    case TUTTI_FLOAT32:
    case TUTTI_FLOAT64: return SELECT(FLOATS(type, totals[0], !=, totals[0]), ~term_sign_bits(type), totals[0]);
    default: return totals[0];
    }
}

#endif
