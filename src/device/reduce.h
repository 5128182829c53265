/* One thread of the reduce kernel, in plain C so that the tests' stand-in driver can run it. It must give the same bits
 * as the vector code in kernel/arithmetic.h. */
#ifndef DEVICE_REDUCE_H
#define DEVICE_REDUCE_H

#include "device/reduce_args.h"
#include "kernel/types.h"

#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED
#endif

/* The bytes of one 128-bit load or store. */
typedef struct {
    uint32_t words[PACK_BYTES / 4];
} __attribute__((aligned(PACK_BYTES), may_alias)) pack;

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

/* ---- Packs ---- */

#define EACH_LANE UNROLLED for (int lane = 0; lane < PACK_BYTES / (int)type_size(type); lane++)

INLINE uint64_t pack_get(tutti_type type, const pack *from, int lane)
{
    int bits = 8 * (int)type_size(type), word = lane * bits / 32;
    if (bits == 64)
        return from->words[word] | (uint64_t)from->words[word + 1] << 32;
    return from->words[word] >> lane * bits % 32 & UINT32_MAX >> (32 - bits);
}

INLINE void pack_put(tutti_type type, pack *to, int lane, uint64_t element)
{
    int bits = 8 * (int)type_size(type), word = lane * bits / 32;
    to->words[word] |= (uint32_t)element << lane * bits % 32;
    if (bits == 64)
        to->words[word + 1] = (uint32_t)(element >> 32);
}

/* The last pack of a buffer may be short, and a buffer needs no alignment at all. */
INLINE pack pack_load(const char *from, size_t bytes)
{
    if (bytes >= PACK_BYTES && (uintptr_t)from % PACK_BYTES == 0)
        return *(const pack *)from;
    pack loaded = {{0}};
    UNROLLED for (unsigned i = 0; i < PACK_BYTES; i++) loaded.words[i / 4] |=
        i < bytes ? (uint32_t)(unsigned char)from[i] << i % 4 * 8 : 0;
    return loaded;
}

INLINE void pack_store(char *to, size_t bytes, pack stored)
{
    if (bytes >= PACK_BYTES && (uintptr_t)to % PACK_BYTES == 0) {
        *(pack *)to = stored;
        return;
    }
    UNROLLED for (unsigned i = 0; i < PACK_BYTES; i++) if (i < bytes) to[i] = (char)(stored.words[i / 4] >> i % 4 * 8);
}

INLINE void to_terms(tutti_type type, const struct reduce_args *args, int input, pack loaded, term *terms)
{
    EACH_LANE terms[lane] = to_term(type, pack_get(type, &loaded, lane));
    if (args->op == REDUCE_PREMUL_SUM) {
        term scale = to_term(type, pack_get(type, (const pack *)args->scales[input], 0));
        EACH_LANE APPLY(type, terms[lane], *=, scale);
    } else if (!type_is_float(type) && args->op >= TUTTI_LAND) {
        EACH_LANE terms[lane].u64 = terms[lane].u64 != 0;
    }
}

INLINE void terms_combine(tutti_type type, int op, term *totals, const term *terms)
{
    if (op == TUTTI_PROD)
        EACH_LANE APPLY(type, totals[lane], *=, terms[lane]);
    else if (op == TUTTI_MIN || op == TUTTI_MAX)
        EACH_LANE totals[lane] = extreme(type, op == TUTTI_MAX, totals[lane], terms[lane]);
    else if (type_is_float(type) || op < TUTTI_BAND || op == REDUCE_PREMUL_SUM)
        EACH_LANE APPLY(type, totals[lane], +=, terms[lane]);
    else if (op == TUTTI_BAND || op == TUTTI_LAND)
        EACH_LANE totals[lane].u64 &= terms[lane].u64;
    else if (op == TUTTI_BOR || op == TUTTI_LOR)
        EACH_LANE totals[lane].u64 |= terms[lane].u64;
    else
        EACH_LANE totals[lane].u64 ^= terms[lane].u64;
}

/* Reduces pack `index` of all inputs into all outputs. Each load overlaps the arithmetic on the input before it. */
INLINE void reduce_pack(tutti_type type, const struct reduce_args *args, size_t index)
{
    size_t offset = index * PACK_BYTES, left = args->bytes - offset;
    term totals[PACK_BYTES] = {{0}}, terms[PACK_BYTES] = {{0}};
    pack first = pack_load(args->inputs[0] + offset, left), next = first, result = {{0}};
    if (args->input_count > 1)
        next = pack_load(args->inputs[1] + offset, left);
    to_terms(type, args, 0, first, totals);
    for (int input = 1; input < args->input_count; input++) {
        pack loaded = next;
        if (input + 1 < args->input_count)
            next = pack_load(args->inputs[input + 1] + offset, left);
        to_terms(type, args, input, loaded, terms);
        terms_combine(type, args->op, totals, terms);
    }
    if (args->op == TUTTI_AVG)
        EACH_LANE totals[lane] = divide(type, totals[lane], args->input_count);
    EACH_LANE pack_put(type, &result, lane, from_term(type, totals[lane]));
    for (int output = 0; output < args->output_count; output++)
        pack_store(args->outputs[output] + offset, left, result);
}

INLINE void reduce_thread(tutti_type type, const struct reduce_args *args, size_t thread, size_t threads)
{
    for (size_t index = thread; index * PACK_BYTES < args->bytes; index += threads)
        reduce_pack(type, args, index);
}

#endif
