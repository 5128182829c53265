/* The kernels' arithmetic on elements. It must give the same bits as the vector code in src/kernel/arithmetic.h. */
#ifndef DEVICE_KERNEL_ARITHMETIC_H
#define DEVICE_KERNEL_ARITHMETIC_H

#include "device/kernel/args.h"
#include "kernel/types.h"

/* An element while it is being combined: narrow floats are float32, and narrow integers have 32 bits. */
typedef union {
    float f32;
    double f64;
    uint32_t u32;
    uint64_t u64;
} term;

/* ---- Narrow floats ---- */

INLINE float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Converts a float of `width` bits, `fraction` of them in the mantissa. Magnitudes from `special` on are not finite.
 * The multiplication rebiases the exponent, and normalizes subnormals. */
INLINE float widen(uint32_t bits, int width, int fraction, uint32_t special)
{
    uint32_t sign = bits >> (width - 1) << 31, magnitude = bits & ((1U << (width - 1)) - 1);
    uint32_t bias = (1U << (width - fraction - 2)) - 1, moved = sign | magnitude << (23 - fraction);
    return magnitude >= special ? float_of(moved | 0x7f800000) : float_of(moved) * float_of((254 - bias) << 23);
}

/* Rounds to nearest even, and to `largest` at most. */
INLINE uint32_t narrow(float value, int width, int fraction, uint32_t largest)
{
    uint32_t bits = bits_of(value), magnitude = bits & 0x7fffffff, lost = 23 - fraction;
    uint32_t rebias = 128 - (1U << (width - fraction - 2));
    uint32_t normal = (magnitude - (rebias << 23) + (1U << (lost - 1)) - 1 + (magnitude >> lost & 1)) >> lost;
    uint32_t anchor = (rebias + 1 + lost) << 23; /* a float whose last bit is worth the smallest subnormal */
    uint32_t subnormal = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
    uint32_t rounded = magnitude < (rebias + 1) << 23 ? subnormal : normal < largest ? normal : largest;
    return magnitude > 0x7f800000 ? (1U << (width - 1)) - 1 : rounded | bits >> 31 << (width - 1);
}

/* ---- Elements ---- */

INLINE term to_term(tutti_type type, uint64_t element)
{
    term result;
    uint32_t bits = (uint32_t)element;
    result.u64 = 0;
    switch (type) {
    case TUTTI_INT8: result.u32 = (uint32_t)(int8_t)bits; break;
    case TUTTI_INT16: result.u32 = (uint32_t)(int16_t)bits; break;
    case TUTTI_FLOAT8_E4M3: result.f32 = widen(bits, 8, 3, 0x7f); break;
    case TUTTI_FLOAT8_E5M2: result.f32 = widen(bits, 8, 2, 0x7c); break;
    case TUTTI_FLOAT16: result.f32 = widen(bits, 16, 10, 0x7c00); break;
    case TUTTI_BFLOAT16: result.u32 = bits << 16; break;
    default: result.u64 = element;
    }
    return result;
}

INLINE uint64_t from_term(tutti_type type, term total)
{
    uint32_t bits = total.u32;
    bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    switch (type) {
    case TUTTI_FLOAT8_E4M3: return narrow(total.f32, 8, 3, 0x7e);
    case TUTTI_FLOAT8_E5M2: return narrow(total.f32, 8, 2, 0x7c);
    case TUTTI_FLOAT16: return narrow(total.f32, 16, 10, 0x7c00);
    case TUTTI_BFLOAT16: return is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    case TUTTI_FLOAT32: return is_nan ? 0x7fffffff : bits;
    case TUTTI_FLOAT64: return total.f64 != total.f64 ? UINT64_MAX >> 1 : total.u64;
    default: return type_size(type) == 8 ? total.u64 : bits & UINT32_MAX >> (32 - 8 * type_size(type)) % 32;
    }
}

#define APPLY(type, a, ASSIGN, b)                            \
    ((type) == TUTTI_FLOAT64 ? (void)((a).f64 ASSIGN(b).f64) \
     : type_is_float(type)   ? (void)((a).f32 ASSIGN(b).f32) \
     : type_size(type) == 8  ? (void)((a).u64 ASSIGN(b).u64) \
                             : (void)((a).u32 ASSIGN(b).u32))

INLINE bool is_less(tutti_type type, term a, term b)
{
    if (type_is_float(type))
        return type == TUTTI_FLOAT64 ? a.f64 < b.f64 : a.f32 < b.f32;
    if (type_is_signed(type))
        return type == TUTTI_INT64 ? (int64_t)a.u64 < (int64_t)b.u64 : (int32_t)a.u32 < (int32_t)b.u32;
    return type == TUTTI_UINT64 ? a.u64 < b.u64 : a.u32 < b.u32;
}

/* Min or max. If neither is less, ORing the bits keeps a NaN, and picks -0 for min; `sign` picks +0 for max. */
INLINE term extreme(tutti_type type, bool is_max, term a, term b)
{
    uint64_t sign = !is_max || !type_is_float(type) ? 0 : type == TUTTI_FLOAT64 ? UINT64_C(1) << 63 : 1U << 31;
    if (is_less(type, a, b))
        return is_max ? b : a;
    if (is_less(type, b, a))
        return is_max ? a : b;
    a.u64 = (a.u64 | b.u64) ^ ((a.u64 ^ b.u64) & sign);
    return a;
}

/* An integer sum is first wrapped to its type. */
INLINE term divide(tutti_type type, term total, int divisor)
{
    if (!type_is_float(type))
        total = to_term(type, from_term(type, total));
    if (type == TUTTI_FLOAT64)
        total.f64 /= divisor;
    else if (type_is_float(type))
        total.f32 /= (float)divisor;
    else if (type_size(type) == 8)
        total.u64 = type == TUTTI_INT64 ? (uint64_t)((int64_t)total.u64 / divisor) : total.u64 / (unsigned)divisor;
    else
        total.u32 = type_is_signed(type) ? (uint32_t)((int32_t)total.u32 / divisor) : total.u32 / (unsigned)divisor;
    return total;
}

/* ---- Several terms at once, so that the choice of operator stays outside an unrolled loop ---- */

INLINE void terms_prepare(tutti_type type, int op, term *terms, int count, const uint64_t *scalar)
{
    if (op == REDUCE_PREMUL_SUM) {
        term scale = to_term(type, *scalar);
        UNROLLED_FOR(i, count)
            APPLY(type, terms[i], *=, scale);
    } else if (!type_is_float(type) && op >= TUTTI_LAND) {
        UNROLLED_FOR(i, count)
            terms[i].u64 = terms[i].u64 != 0;
    }
}

INLINE void terms_combine(tutti_type type, int op, term *totals, const term *terms, int count)
{
    if (op == TUTTI_PROD)
        UNROLLED_FOR(i, count)
            APPLY(type, totals[i], *=, terms[i]);
    else if (op == TUTTI_MIN || op == TUTTI_MAX)
        UNROLLED_FOR(i, count)
            totals[i] = extreme(type, op == TUTTI_MAX, totals[i], terms[i]);
    else if (type_is_float(type) || op < TUTTI_BAND || op == REDUCE_PREMUL_SUM)
        UNROLLED_FOR(i, count)
            APPLY(type, totals[i], +=, terms[i]);
    else if (op == TUTTI_BAND || op == TUTTI_LAND)
        UNROLLED_FOR(i, count)
            totals[i].u64 &= terms[i].u64;
    else if (op == TUTTI_BOR || op == TUTTI_LOR)
        UNROLLED_FOR(i, count)
            totals[i].u64 |= terms[i].u64;
    else
        UNROLLED_FOR(i, count)
            totals[i].u64 ^= terms[i].u64;
}

#endif
