/* Checks every kernel set against a reference that works on one element at a time, then prints a digest of the results.
 * It uses no test library, so that it can be linked statically for another processor.
 *
 *   kernel_test [--sample] [SEED]
 */
#include "kernel/kernel.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define NAME(enumerator, name, ...) name,
#define SIZE(enumerator, name, bytes) bytes,
#define OP_NAME(enumerator, name) name,
static const char *const type_names[] = {TUTTI_TYPES(NAME)};
static const size_t type_sizes[] = {TUTTI_TYPES(SIZE)};
static const char *const op_names[] = {TUTTI_OPS(OP_NAME) "premulsum"};

enum { MAX_SETS = 4, MAX_INPUTS = TUTTI_MAX_HOST_RANKS, ROOM = 1 << 17, GUARD = 64, GUARD_BYTE = 0xa5 };

static const struct kernel_set *sets[MAX_SETS + 1];
static uint64_t digest, random_state;

#define REQUIRE(condition, ...)           \
    do {                                  \
        if (!(condition)) {               \
            fprintf(stderr, __VA_ARGS__); \
            exit(1);                      \
        }                                 \
    } while (0)

static uint64_t random_bits(void)
{
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    uint64_t mixed = (random_state ^ random_state >> 32) * 0x9e3779b97f4a7c15U;
    return mixed ^ mixed >> 32;
}

static size_t random_below(size_t limit)
{
    return random_bits() % limit;
}

static uint64_t element_get(tutti_type type, const void *array, size_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, (const char *)array + index * type_sizes[type], type_sizes[type]);
    return bits;
}

static void element_put(tutti_type type, void *array, size_t index, uint64_t bits)
{
    memcpy((char *)array + index * type_sizes[type], &bits, type_sizes[type]);
}

static uint64_t sign_bit(tutti_type type)
{
    return UINT64_C(1) << (8 * type_sizes[type] - 1);
}

/* ---- The reference ---- */

static const struct format {
    int fraction_bits, bias;
    uint64_t largest; /* the bits of the largest finite value */
} formats[TUTTI_TYPE_COUNT] = {
    [TUTTI_FLOAT8_E4M3] = {3, 7, 0x7e},      [TUTTI_FLOAT8_E5M2] = {2, 15, 0x7b},
    [TUTTI_FLOAT16] = {10, 15, 0x7bff},      [TUTTI_BFLOAT16] = {7, 127, 0x7f7f},
    [TUTTI_FLOAT32] = {23, 127, 0x7f7fffff}, [TUTTI_FLOAT64] = {52, 1023, 0x7fefffffffffffff},
};

static bool is_float(tutti_type type)
{
    return formats[type].bias != 0;
}

static double float_decode(tutti_type type, uint64_t bits)
{
    struct format format = formats[type];
    uint64_t magnitude = bits & (sign_bit(type) - 1), one = UINT64_C(1) << format.fraction_bits;
    int exponent = (int)(magnitude >> format.fraction_bits);
    double value;
    if (magnitude > format.largest)
        value = magnitude % one ? NAN : INFINITY;
    else if (exponent == 0)
        value = ldexp((double)magnitude, 1 - format.bias - format.fraction_bits);
    else
        value = ldexp((double)(one + magnitude % one), exponent - format.bias - format.fraction_bits);
    return bits & sign_bit(type) ? -value : value;
}

static uint64_t float_encode(tutti_type type, double value)
{
    struct format format = formats[type];
    if (isnan(value))
        return sign_bit(type) - 1;
    uint64_t limit = format.largest + (type != TUTTI_FLOAT8_E4M3), magnitude = limit;
    if (!isinf(value)) {
        int lowest = 1 - format.bias, exponent = value != 0 && ilogb(value) > lowest ? ilogb(value) : lowest;
        magnitude = (uint64_t)rint(ldexp(fabs(value), format.fraction_bits - exponent)) +
                    ((uint64_t)(exponent - lowest) << format.fraction_bits);
    }
    return (signbit(value) ? sign_bit(type) : 0) | (magnitude < limit ? magnitude : limit);
}

/* One operation done in double and then rounded to float gives what it would in float. */
static double working_precision(tutti_type type, double value)
{
    return type == TUTTI_FLOAT64 ? value : (float)value;
}

static double float_combine(tutti_op op, double a, double b)
{
    if (op != TUTTI_MIN && op != TUTTI_MAX)
        return op == TUTTI_PROD ? a * b : a + b;
    if (isnan(a) || isnan(b))
        return NAN;
    bool less = a < b || (a == b && signbit(a));
    return less == (op == TUTTI_MIN) ? a : b;
}

static uint64_t float_reference(tutti_type type, tutti_op op, const struct kernel_args *args, size_t index)
{
    double total = 0;
    for (int i = 0; i < args->input_count; i++) {
        double term = float_decode(type, element_get(type, args->inputs[i], index));
        if (op == KERNEL_PREMUL_SUM)
            term = working_precision(type, term * float_decode(type, element_get(type, args->scales, (size_t)i)));
        total = i ? working_precision(type, float_combine(op, total, term)) : term;
    }
    return float_encode(type, op == TUTTI_AVG ? working_precision(type, total / args->divisor) : total);
}

/* Flipping the bit `sign`, 0 for unsigned types, puts integers in unsigned order. */
static uint64_t integer_combine(tutti_op op, uint64_t a, uint64_t b, uint64_t sign)
{
    switch (op) {
    case TUTTI_PROD: return a * b;
    case TUTTI_MIN: return (a ^ sign) < (b ^ sign) ? a : b;
    case TUTTI_MAX: return (a ^ sign) > (b ^ sign) ? a : b;
    case TUTTI_BAND: return a & b;
    case TUTTI_BOR: return a | b;
    case TUTTI_BXOR: return a ^ b;
    case TUTTI_LAND: return a && b;
    case TUTTI_LOR: return a || b;
    case TUTTI_LXOR: return !a != !b;
    default: return a + b;
    }
}

static uint64_t integer_reference(tutti_type type, tutti_op op, const struct kernel_args *args, size_t index)
{
    uint64_t total = 0, mask = 2 * sign_bit(type) - 1, sign = type_names[type][0] == 'i' ? sign_bit(type) : 0;
    for (int i = 0; i < args->input_count; i++) {
        uint64_t term = element_get(type, args->inputs[i], index);
        if (op == KERNEL_PREMUL_SUM)
            term *= element_get(type, args->scales, (size_t)i);
        total = (i ? integer_combine(op, total, term, sign) : term) & mask;
    }
    if (op == TUTTI_AVG)
        return total & sign ? -((-total & mask) / (uint64_t)args->divisor) : total / (uint64_t)args->divisor;
    return op == TUTTI_LAND || op == TUTTI_LOR || op == TUTTI_LXOR ? total != 0 : total;
}

/* ---- Buffers ---- */

/* A buffer in room number `room`. It starts or ends at a page that faults, or lies at any offset between guard bytes.
 */
static char *buffer_place(int room, size_t bytes)
{
    static char *rooms[MAX_INPUTS + 3];
    if (!rooms[room]) {
        char *mapping = mmap(NULL, (size_t)3 * ROOM, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE(mapping != MAP_FAILED && !mprotect(mapping + ROOM, ROOM, PROT_READ | PROT_WRITE), "out of memory\n");
        rooms[room] = mapping + ROOM;
    }
    size_t skew = random_below(GUARD), offsets[] = {0, ROOM - bytes, skew, skew / 8 * 8};
    size_t offset = offsets[random_below(4)];
    return rooms[room] + (offset <= ROOM - bytes ? offset : 0);
}

/* Sets the bytes around a buffer, or tells whether they are still set. Next to a page there may be fewer. */
static bool buffer_guard(char *buffer, size_t bytes, bool set)
{
    enum { SMALLEST_PAGE = 4096 };
    size_t before = (uintptr_t)buffer % SMALLEST_PAGE, after = -(uintptr_t)(buffer + bytes) % SMALLEST_PAGE;
    char *starts[] = {buffer - (before < GUARD ? before : GUARD), buffer + bytes};
    char *ends[] = {buffer, buffer + bytes + (after < GUARD ? after : GUARD)};
    for (int side = 0; side < 2; side++)
        for (char *byte = starts[side]; byte < ends[side]; byte++)
            if (set)
                *byte = (char)GUARD_BYTE;
            else if (*byte != (char)GUARD_BYTE)
                return false;
    return true;
}

/* ---- Floating-point modes ---- */

#ifdef __x86_64__
#include <xmmintrin.h>
/* Flush to zero; denormals are zero; round down, up and to zero; every trap. */
static const unsigned hostile_modes[] = {0x9f80, 0x1fc0, 0x3f80, 0x5f80, 0x7f80, 0x0000};

static unsigned mode_swap(unsigned mode)
{
    unsigned old = _mm_getcsr() & ~(unsigned)_MM_EXCEPT_MASK;
    _mm_setcsr(mode);
    return old;
}
#else
/* Flush to zero; default NaN; the other half-precision format; round up, down and to zero. */
static const unsigned hostile_modes[] = {1 << 24, 1 << 25, 1 << 26, 1 << 22, 2 << 22, 3 << 22};

static unsigned mode_swap(unsigned mode)
{
    unsigned long old;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"((unsigned long)mode));
    return (unsigned)old;
}
#endif

/* ---- Reductions ---- */

typedef uint64_t generator(tutti_type type, int input, size_t index);

static uint64_t any_bits(tutti_type type, int input, size_t index)
{
    (void)type, (void)input, (void)index;
    return random_bits();
}

/* Floats near 1, so that every input changes the result and their order shows. Odd integers, for products. */
static uint64_t similar_values(tutti_type type, int input, size_t index)
{
    uint64_t bits = any_bits(type, input, index), one = UINT64_C(1) << formats[type].fraction_bits;
    if (!is_float(type))
        return bits | 1;
    return (bits & sign_bit(type)) | ((uint64_t)(formats[type].bias - 2) * one + bits % (4 * one));
}

/* Zeros, subnormals, the largest values, infinities and NaNs, or an integer's extremes and single bits. */
static uint64_t special_values(tutti_type type, int input, size_t index)
{
    uint64_t one = UINT64_C(1) << formats[type].fraction_bits, top = sign_bit(type) - 1;
    uint64_t largest = is_float(type) ? formats[type].largest : UINT64_C(1) << random_below(8 * type_sizes[type]);
    uint64_t similar = similar_values(type, input, index);
    uint64_t values[] = {0, 0, 1, 3, one - 1, one, largest, largest + 1, largest + 2, top, similar};
    uint64_t value = values[random_below(sizeof values / sizeof *values)];
    return value ^ (random_bits() & sign_bit(type));
}

static uint64_t every_byte_pair(tutti_type type, int input, size_t index)
{
    return input < 2 ? index >> 8 * input : any_bits(type, input, index);
}

/* Each 16-bit value, with others up to 16 binades smaller: ties, cancellation and overflow are all common. */
static uint64_t every_value(tutti_type type, int input, size_t index)
{
    uint64_t smaller = index - random_below((size_t)16 << formats[type].fraction_bits);
    return input ? smaller ^ (random_bits() & sign_bit(type)) : index;
}

/* Whether a vector register has anything past its low 128 bits, which would slow the program's SSE code. */
static bool are_upper_halves_in_use(void)
{
#ifdef __x86_64__
    uint32_t upper[16][4], any = 0;
    if (!__builtin_cpu_supports("avx"))
        return false;
    __asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n vextractf128 $1, %%ymm\\n, 16*\\n(%1)\n .endr"
                     : "=m"(upper)
                     : "r"(upper));
    for (int i = 0; i < 16 * 4; i++)
        any |= upper[i / 4][i % 4];
    return any;
#else
    return false;
#endif
}

#define REQUIRE_CLEAN_REGISTERS(set) \
    REQUIRE(!are_upper_halves_in_use(), "%s: no vzeroupper, line %d\n", (set)->name, __LINE__)

/* Runs one reduction on every set. Placement, aliasing, streaming and the floating-point mode are drawn at random. */
static void check_reduce(tutti_type type, tutti_op op, int input_count, size_t count, generator *generate)
{
    static char expected[ROOM], saved[ROOM];
    static char *inputs[MAX_INPUTS];
    size_t bytes = count * type_sizes[type];
    char *scales = buffer_place(MAX_INPUTS, (size_t)input_count * type_sizes[type]);
    for (int i = 0; i < input_count; i++) {
        inputs[i] = buffer_place(i, bytes);
        for (size_t index = 0; index < count; index++)
            element_put(type, inputs[i], index, generate(type, i, index));
        element_put(type, scales, (size_t)i, (generate == special_values ? generate : similar_values)(type, i, 0));
    }

    char *outputs[2];
    for (int i = 0; i < 2; i++)
        outputs[i] = buffer_place(MAX_INPUTS + 1 + i, bytes);
    char *aliased = inputs[random_below((size_t)input_count)];
    size_t which = random_below(4);
    if (which < 2)
        outputs[which] = aliased;
    memcpy(saved, aliased, bytes);
    int output_count = 1 + (int)random_below(2);
    struct kernel_args args = {.inputs = (const void *const *)inputs,
                               .input_count = input_count,
                               .count = count,
                               .output = outputs[0],
                               .second_output = output_count == 2 ? outputs[1] : NULL,
                               .stream = random_below(2),
                               .scales = op == KERNEL_PREMUL_SUM ? scales : NULL};
    if (op == TUTTI_AVG)
        args.divisor = random_below(2) ? input_count : 1 + (int)random_below((size_t)1 << random_below(21));
    for (size_t index = 0; index < count; index++)
        element_put(type, expected, index,
                    (is_float(type) ? float_reference : integer_reference)(type, op, &args, index));

    unsigned standard = mode_swap(hostile_modes[0]);
    mode_swap(standard);
    unsigned mode = random_below(2) ? standard : hostile_modes[random_below(sizeof hostile_modes / sizeof mode)];
    for (const struct kernel_set **set = sets; *set; set++) {
        for (int i = 0; i < output_count; i++) {
            memset(outputs[i], GUARD_BYTE, bytes);
            buffer_guard(outputs[i], bytes, true);
        }
        memcpy(aliased, saved, bytes);
        mode_swap(mode);
        (*set)->reduce[type][op](&args);
        REQUIRE_CLEAN_REGISTERS(*set);
        bool mode_kept = mode_swap(standard) == mode;

        for (int i = 0; i < output_count; i++) {
            size_t same = memcmp(outputs[i], expected, bytes) ? 0 : count;
            while (same < count && element_get(type, outputs[i], same) == element_get(type, expected, same))
                same++;
            const char *fault = same < count                              ? "wrong result"
                                : !buffer_guard(outputs[i], bytes, false) ? "wrote outside the buffer"
                                : !mode_kept                              ? "changed the floating-point mode"
                                                                          : NULL;
            REQUIRE(!fault, "%s %s %s, %d inputs, mode %#x, output %d: %s (the first %zu of %zu elements are right)\n",
                    (*set)->name, type_names[type], op_names[op], input_count, mode, i, fault, same, count);
        }
    }
    for (size_t i = 0; i < bytes; i++)
        digest = (digest + (unsigned char)outputs[0][i]) * 0x100000001b3;
}

static void test_reduce(tutti_type type, tutti_op op, bool is_sample)
{
    bool exists = !is_float(type) || op < TUTTI_BAND || op == KERNEL_PREMUL_SUM;
    for (const struct kernel_set **set = sets; *set; set++)
        REQUIRE(!(*set)->reduce[type][op] == !exists, "%s %s %s: wrongly present or absent\n", (*set)->name,
                type_names[type], op_names[op]);
    if (!exists)
        return;

    generator *generators[] = {any_bits, similar_values, special_values};
    size_t size = type_sizes[type];
    for (size_t count = 0; count <= 130 / size; count++)
        check_reduce(type, op, 1 + (int)(count % 3), count, generators[random_below(3)]);
    for (int round = 0; round < 36; round++)
        check_reduce(type, op, 1 + round % 9, random_below(1200 / size), generators[round / 9 % 3]);
    for (int input_count = 1; input_count <= 3; input_count++)
        check_reduce(type, op, input_count, 1000 + 4096 / size, special_values);
    check_reduce(type, op, MAX_INPUTS, 65 / size + 1, similar_values);
    if (is_sample && random_below(6))
        return;
    if (size == 1)
        check_reduce(type, op, 2, 1 << 16, every_byte_pair);
    if (size == 2)
        check_reduce(type, op, 2, 1 << 16, every_value);
    if (size <= 2 && is_float(type)) {
        check_reduce(type, op, 1, (size_t)1 << 8 * size, every_value);
        check_reduce(type, op, 3, 1 << 16, size == 1 ? every_byte_pair : every_value);
    }
}

/* Results worked out on paper, which hold the reference itself to the promises in tutti.h. */
static void test_reference(void)
{
    static const struct {
        tutti_type type;
        tutti_op op;
        uint64_t inputs[3], result;
    } cases[] = {
        {TUTTI_FLOAT16, TUTTI_SUM, {0x6800, 0x3c00, 0x3c00}, 0x6801},        /* 2048 + 1 + 1, rounded once */
        {TUTTI_FLOAT16, TUTTI_AVG, {0x7bff, 0x7bff, 0x7bff}, 0x7bff},        /* divided before it can overflow */
        {TUTTI_BFLOAT16, TUTTI_SUM, {0x4380, 0x4000, 0x3f80}, 0x4382},       /* 256 + 2 + 1 ties to 260 */
        {TUTTI_FLOAT8_E4M3, TUTTI_SUM, {0xfe, 0xfe, 0x38}, 0xfe},            /* saturates at -448 */
        {TUTTI_FLOAT8_E5M2, TUTTI_SUM, {0x7b, 0x7b, 0x00}, 0x7c},            /* overflows */
        {TUTTI_FLOAT32, TUTTI_SUM, {0x4b800000, 0x3f800000, 0xcb800000}, 0}, /* (2^24 + 1) - 2^24 */
        {TUTTI_FLOAT32, TUTTI_MIN, {0, 0x80000000, 0}, 0x80000000},
        {TUTTI_FLOAT32, TUTTI_MAX, {0x7f800000, 0xff800001, 0}, 0x7fffffff},
        {TUTTI_INT8, TUTTI_AVG, {100, 100, 0}, (uint8_t)-18}, /* wraps to -56 */
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const void *inputs[] = {&cases[i].inputs[0], &cases[i].inputs[1], &cases[i].inputs[2]};
        struct kernel_args args = {.inputs = inputs, .input_count = 3, .divisor = 3};
        tutti_type type = cases[i].type;
        uint64_t result = (is_float(type) ? float_reference : integer_reference)(type, cases[i].op, &args, 0);
        REQUIRE(element_get(type, &result, 0) == cases[i].result, "the reference gets case %zu wrong\n", i);
    }
}

/* ---- Conversions ---- */

static void check_conversion(tutti_type type, bool widens, const void *from, size_t count, const uint64_t *scale)
{
    tutti_type in = widens ? type : TUTTI_FLOAT32, out = widens ? TUTTI_FLOAT32 : type;
    size_t bytes = count * type_sizes[out];
    char *to = buffer_place(1, bytes);
    for (const struct kernel_set **set = sets; *set; set++) {
        buffer_guard(to, bytes, true);
        unsigned standard = mode_swap(hostile_modes[random_below(sizeof hostile_modes / sizeof *hostile_modes)]);
        if (random_below(2))
            mode_swap(standard);
        (widens ? (*set)->widen : (*set)->narrow)[type](
            &(struct kernel_args){.inputs = &from, .input_count = 1, .count = count, .output = to, .scales = scale});
        REQUIRE_CLEAN_REGISTERS(*set);
        mode_swap(standard);
        REQUIRE(buffer_guard(to, bytes, false), "%s %s: a conversion wrote outside\n", (*set)->name, type_names[type]);
        for (size_t i = 0; i < count; i++) {
            double value = float_decode(in, element_get(in, from, i)) * (scale ? float_decode(type, *scale) : 1);
            uint64_t got = element_get(out, to, i);
            REQUIRE(got == float_encode(out, value) || (widens && isnan(value) && isnan(float_decode(out, got))),
                    "%s: %a from %s to %s gave %#" PRIx64 "\n", (*set)->name, value, type_names[in], type_names[out],
                    got);
        }
    }
}

/* Widens every value. Narrows each again, and what lies around the tie between it and the next. */
static void test_conversions(tutti_type type)
{
    size_t values = (size_t)1 << 8 * type_sizes[type];
    for (size_t first = 0, count; first < values; first += count) {
        count = 1 + random_below(values - first < 70 ? values - first : 70);
        char *narrow = buffer_place(0, count * type_sizes[type]), *wide = buffer_place(2, count * sizeof(float));
        for (size_t i = 0; i < count; i++)
            element_put(type, narrow, i, first + i);
        check_conversion(type, true, narrow, count, NULL);
        check_conversion(type, true, narrow, count, &(uint64_t){random_below(values)});
        for (int round = 0; round < 5; round++) {
            for (size_t i = 0; i < count; i++) {
                double value = float_decode(type, first + i), next = float_decode(type, (first + i + 1) % values);
                uint64_t bits = round < 3    ? float_encode(TUTTI_FLOAT32, (value + next) / 2) + (uint64_t)round - 1
                                : round == 3 ? float_encode(TUTTI_FLOAT32, value)
                                             : random_bits();
                element_put(TUTTI_FLOAT32, wide, i, bits);
            }
            check_conversion(type, false, wide, count, NULL);
        }
    }
}

/* ---- Copies ---- */

static void check_copy(size_t bytes)
{
    char *from = buffer_place(0, bytes), *to = buffer_place(1, bytes);
    for (size_t i = 0; i < bytes; i++)
        from[i] = (char)random_bits();
    for (const struct kernel_set **set = sets; *set; set++) {
        memset(to, GUARD_BYTE, bytes);
        buffer_guard(to, bytes, true);
        (*set)->copy_streaming(to, from, bytes);
        REQUIRE_CLEAN_REGISTERS(*set);
        REQUIRE(!memcmp(to, from, bytes) && buffer_guard(to, bytes, false), "%s: wrong copy of %zu bytes\n",
                (*set)->name, bytes);
        if (bytes < KERNEL_LONG_COPY)
            continue;
        memset(to, GUARD_BYTE, bytes);
        (*set)->copy(to, from, bytes);
        REQUIRE_CLEAN_REGISTERS(*set);
        REQUIRE(!memcmp(to, from, bytes) && buffer_guard(to, bytes, false), "%s: wrong cached copy of %zu bytes\n",
                (*set)->name, bytes);
    }
}

/* With --sample, only some of the operators get every value of the narrow types. */
int main(int argc, char **argv)
{
    bool is_sample = argc > 1 && strcmp(argv[1], "--sample") == 0;
    random_state = argc > 1 + is_sample ? strtoull(argv[1 + is_sample], NULL, 0) : 1;
    int set_count = 0;
    while (set_count < MAX_SETS && (sets[set_count] = kernel_set_at(set_count)))
        fprintf(stderr, "checking %s\n", sets[set_count++]->name);
    REQUIRE(set_count && !strcmp(sets[set_count - 1]->name, "plain"), "the last set is not the plain one\n");

    test_reference();
    for (tutti_type type = 0; type < TUTTI_TYPE_COUNT; type++)
        for (tutti_op op = 0; op < KERNEL_OP_COUNT; op++)
            test_reduce(type, op, is_sample);
    for (tutti_type type = TUTTI_FLOAT8_E4M3; type < TUTTI_FLOAT32; type++)
        test_conversions(type);
    for (size_t bytes = 0; bytes <= ROOM; bytes += bytes < 1200 ? 1 : bytes / 16)
        check_copy(bytes);
    printf("%016" PRIx64 "\n", digest);
    return 0;
}
