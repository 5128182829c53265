/* One register of the instruction set being built, and the few things that the compilers' vector extensions cannot say
 * about it. No other file knows which set that is. */
#ifndef KERNEL_VECTOR_H
#define KERNEL_VECTOR_H

#include "kernel/types.h"

#if defined(KERNEL_AVX512)
#define VECTOR_BYTES 64
#elif defined(KERNEL_AVX2)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "Tutti runs on x86-64 and AArch64"
#endif

#ifdef __clang__
#define UNROLLED /* clang unrolls by itself; a pragma would act before the count is known */
#else
#define UNROLLED _Pragma("GCC unroll 4")
#endif

#define VECTOR_OF(lane) lane __attribute__((vector_size(VECTOR_BYTES)))
typedef VECTOR_OF(int8_t) vector_i8;
typedef VECTOR_OF(uint8_t) vector_u8;
typedef VECTOR_OF(int16_t) vector_i16;
typedef VECTOR_OF(uint16_t) vector_u16;
typedef VECTOR_OF(int32_t) vector_i32;
typedef VECTOR_OF(uint32_t) vector_u32;
typedef VECTOR_OF(int64_t) vector_i64;
typedef VECTOR_OF(uint64_t) vector_u64;
typedef VECTOR_OF(float) vector_f32;
typedef VECTOR_OF(double) vector_f64;
typedef uint16_t half_vector __attribute__((vector_size(VECTOR_BYTES / 2)));   /* as many lanes as vector_f32 */
typedef uint8_t quarter_vector __attribute__((vector_size(VECTOR_BYTES / 4))); /* as many lanes as vector_f32 */
typedef vector_u32 vector;                                                     /* lanes of any type */

/* A comparison sets all bits of the lanes where it holds. */
#define SELECT(comparison, yes, no) (((vector)(comparison) & (vector)(yes)) | (~(vector)(comparison) & (vector)(no)))

/* ---- Memory ---- */

INLINE vector vector_load(const char *from)
{
    vector value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void vector_store(char *to, vector value)
{
    memcpy(to, &value, sizeof value);
}

/* Stores past the cache, to an address aligned to VECTOR_BYTES. */
INLINE void vector_stream(char *to, vector value)
{
#if defined(KERNEL_AVX512)
    _mm512_stream_si512((void *)to, (__m512i)value);
#elif defined(KERNEL_AVX2)
    _mm256_stream_si256((void *)to, (__m256i)value);
#elif defined(KERNEL_NEON)
    __asm__("stnp %d1, %d2, %0" : "=Q"(*(char(*)[VECTOR_BYTES])to) : "w"(value), "w"(vget_high_u32(value)));
#else
    vector_store(to, value);
#endif
}

/* Pairs with the acquire load of whatever flag the caller then raises: on x86, a release store alone does not order
 * streaming stores. On Arm it does. */
INLINE void vector_stream_fence(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}

/* While the registers' upper halves are in use, the program's SSE code runs up to seven times slower. GCC clears them
 * itself, but not in a function that has passed a vector to another. */
INLINE void vector_clear_upper_halves(void)
{
#if defined(KERNEL_AVX512) || defined(KERNEL_AVX2)
    _mm256_zeroupper();
#endif
}

/* Up to VECTOR_BYTES bytes are moved as a first and a last `piece`, a power of two, which may overlap. Masked moves
 * would touch the next cache line, and defeat store-to-load forwarding. */
#define WITH_PIECE(bytes, function, ...)                             \
    (VECTOR_BYTES > 32 && (bytes) > 32   ? function(__VA_ARGS__, 32) \
     : VECTOR_BYTES > 16 && (bytes) > 16 ? function(__VA_ARGS__, 16) \
     : (bytes) >= 8                      ? function(__VA_ARGS__, 8)  \
     : (bytes) >= 4                      ? function(__VA_ARGS__, 4)  \
     : (bytes) >= 2                      ? function(__VA_ARGS__, 2)  \
                                         : function(__VA_ARGS__, 1))

INLINE vector vector_load_pieces(const char *from, size_t bytes, size_t piece)
{
    const char *last = from + bytes - piece;
#ifdef KERNEL_AVX512
    if (piece == 32)
        return (vector)_mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const void *)from)),
                                          _mm256_loadu_si256((const void *)last), 1);
    if (piece == 16)
        return (vector)_mm512_zextsi256_si512(_mm256_loadu2_m128i((const void *)last, (const void *)from));
#elif defined(KERNEL_AVX2)
    if (piece == 16)
        return (vector)_mm256_loadu2_m128i((const void *)last, (const void *)from);
#endif
    uint64_t low = 0, high = 0;
    memcpy(&low, from, piece);
    memcpy(&high, last, piece);
    return (vector)(vector_u64){low, high};
}

INLINE void vector_store_pieces(char *to, vector value, size_t bytes, size_t piece)
{
    char *last = to + bytes - piece;
#ifdef KERNEL_AVX512
    if (piece == 32) {
        _mm256_storeu_si256((void *)to, _mm512_castsi512_si256((__m512i)value));
        _mm256_storeu_si256((void *)last, _mm512_extracti64x4_epi64((__m512i)value, 1));
    } else if (piece == 16)
        _mm256_storeu2_m128i((void *)last, (void *)to, _mm512_castsi512_si256((__m512i)value));
#elif defined(KERNEL_AVX2)
    if (piece == 16)
        _mm256_storeu2_m128i((void *)last, (void *)to, (__m256i)value);
#endif
    uint64_t low = ((vector_u64)value)[0], high = ((vector_u64)value)[1];
    if (piece <= sizeof low) {
        memcpy(to, &low, piece);
        memcpy(last, &high, piece);
    }
}

/* ---- float16 ---- */

/* Converts half of the lanes. Which half is `part` 0 varies by instruction set; the functions below agree on it. */
INLINE vector_f32 vector_from_float16(vector halves, int part)
{
#if defined(KERNEL_AVX512)
    return _mm512_cvtph_ps(part ? _mm512_extracti64x4_epi64((__m512i)halves, 1)
                                : _mm512_castsi512_si256((__m512i)halves));
#elif defined(KERNEL_AVX2)
    return _mm256_cvtph_ps(part ? _mm256_extracti128_si256((__m256i)halves, 1)
                                : _mm256_castsi256_si128((__m256i)halves));
#elif defined(KERNEL_NEON)
    return part ? vcvt_high_f32_f16((float16x8_t)halves) : vcvt_f32_f16(vget_low_f16((float16x8_t)halves));
#else
    vector high = part ? halves : halves << 16;
    vector_i32 magnitude = (vector_i32)(high & 0x7fff0000) >> 3;
    vector_f32 subnormal = (vector_f32)(magnitude + (113 << 23)) - 0x1p-14F;
    vector finite = SELECT(magnitude < 1 << 23, subnormal, magnitude + (112 << 23));
    return (vector_f32)((high & 0x80000000) | finite | (vector)((magnitude >= 31 << 23) & 0x7f800000));
#endif
}

/* Rounds to nearest even. A NaN stays a NaN. */
INLINE vector vector_to_float16(vector_f32 first, vector_f32 second)
{
#if defined(KERNEL_AVX512)
    return (vector)_mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT)),
                                      _mm512_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT), 1);
#elif defined(KERNEL_AVX2)
    return (vector)_mm256_set_m128i(_mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
#elif defined(KERNEL_NEON)
    return (vector)vcvt_high_f16_f32(vcvt_f16_f32(first), second);
#else
    vector halves = {0};
    UNROLLED
    for (int part = 0; part < 2; part++) {
        vector bits = (vector)(part ? second : first), zero = {0};
        vector_i32 magnitude = (vector_i32)(bits & 0x7fffffff);
        vector capped = SELECT(magnitude > 143 << 23, zero + (143 << 23), magnitude);
        vector exponent = SELECT(magnitude < 113 << 23, zero + (113 << 23), capped & 0x7f800000);
        /* Adding a number whose last place is the result's leaves the rounding to the adder. */
        vector shifter = exponent + (13 << 23);
        vector places = (vector)((vector_f32)capped + (vector_f32)shifter) - shifter;
        vector half = (places + ((exponent - (113 << 23)) >> 13)) | (vector)((magnitude > 0x7f800000) & 0x3ff);
        halves |= (half | (bits >> 16 & 0x8000)) << 16 * part;
    }
    return halves;
#endif
}

/* Puts the values, in order, in the lanes that are part 0. */
INLINE vector vector_from_first_part(half_vector values)
{
#if defined(KERNEL_AVX512)
    return (vector)_mm512_zextsi256_si512((__m256i)values);
#elif defined(KERNEL_AVX2)
    return (vector)_mm256_zextsi128_si256((__m128i)values);
#elif defined(KERNEL_NEON)
    return (vector)vcombine_u16((uint16x4_t)values, vdup_n_u16(0));
#else
    return __builtin_convertvector(values, vector);
#endif
}

INLINE half_vector vector_first_part(vector halves)
{
#if defined(KERNEL_AVX512)
    return (half_vector)_mm512_castsi512_si256((__m512i)halves);
#elif defined(KERNEL_AVX2)
    return (half_vector)_mm256_castsi256_si128((__m256i)halves);
#elif defined(KERNEL_NEON)
    return (half_vector)vget_low_u16((uint16x8_t)halves);
#else
    return __builtin_convertvector(halves, half_vector);
#endif
}

/* ---- The thread's floating-point mode ---- */

/* In the standard mode, results round to nearest even, subnormals are kept and nothing traps. */
#ifdef __x86_64__
enum { FLOAT_MODE_STANDARD = _MM_MASK_MASK, FLOAT_MODE_STICKY_FLAGS = _MM_EXCEPT_MASK };

INLINE unsigned float_mode_get(void)
{
    return _mm_getcsr();
}

INLINE void float_mode_set(unsigned mode)
{
    _mm_setcsr(mode);
}
#else
enum { FLOAT_MODE_STANDARD = 0, FLOAT_MODE_STICKY_FLAGS = 0 };

INLINE unsigned float_mode_get(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return (unsigned)mode;
}

INLINE void float_mode_set(unsigned mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)mode) : "memory");
}
#endif

#endif
