/* The arithmetic that tutti.h promises, one element at a time and sharing nothing with the library; and inputs that
 * try it. An element is held in the low bits of a uint64_t, and the host is little-endian. */
#include "properties.h"

#include <math.h>

_Thread_local bool in_program_thread;

static const struct format {
    int exponent_bits, fraction_bits;
} formats[TUTTI_TYPE_COUNT] = {
    [TUTTI_FLOAT8_E4M3] = {4, 3}, [TUTTI_FLOAT8_E5M2] = {5, 2}, [TUTTI_FLOAT16] = {5, 10},
    [TUTTI_BFLOAT16] = {8, 7},    [TUTTI_FLOAT32] = {8, 23},    [TUTTI_FLOAT64] = {11, 52},
};

bool type_is_float(tutti_type type)
{
    return formats[type].exponent_bits;
}

static uint64_t sign_bit(tutti_type type)
{
    return (uint64_t)1 << (8 * tutti_type_size(type) - 1);
}

static int least_exponent(tutti_type type)
{
    return 2 - (1 << formats[type].exponent_bits) / 2;
}

/* What too large a magnitude becomes. */
static uint64_t overflow_bits(tutti_type type)
{
    return sign_bit(type) - (type == TUTTI_FLOAT8_E4M3 ? 2 : (uint64_t)1 << formats[type].fraction_bits);
}

double float_decode(tutti_type type, uint64_t bits)
{
    int fraction_bits = formats[type].fraction_bits;
    uint64_t magnitude = bits & (sign_bit(type) - 1);
    double sign = bits & sign_bit(type) ? -1 : 1;
    if (magnitude > overflow_bits(type))
        return NAN;
    if (magnitude == overflow_bits(type) && type != TUTTI_FLOAT8_E4M3)
        return sign * INFINITY;
    uint64_t binade = magnitude >> fraction_bits ? (magnitude >> fraction_bits) - 1 : 0;
    double steps = (double)(magnitude - (binade << fraction_bits));
    return sign * ldexp(steps, least_exponent(type) + (int)binade - fraction_bits);
}

uint64_t float_encode(tutti_type type, double value)
{
    if (isnan(value))
        return sign_bit(type) - 1;
    uint64_t magnitude = overflow_bits(type);
    if (isfinite(value)) {
        int fraction_bits = formats[type].fraction_bits;
        int exponent = (int)fmax(logb(value), least_exponent(type));
        uint64_t steps = (uint64_t)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
        uint64_t rounded = ((uint64_t)(exponent - least_exponent(type)) << fraction_bits) + steps;
        magnitude = rounded < magnitude ? rounded : magnitude;
    }
    return (signbit(value) ? sign_bit(type) : 0) | magnitude;
}

/* ---- Inputs ---- */

/* Small whole numbers and powers of two, such that every partial result fits the type. */
static double exact_input(const struct reduction *reduction, int rank, uint64_t column, uint64_t random)
{
    int turn = (int)((column / 4 + rank) % reduction->ranks);
    double sign = draw(&random, 2) ? 1 : -1;
    if (reduction->op == TUTTI_PROD)
        return turn < 4 ? ldexp(sign, (int)draw(&random, 3) - 1) : sign;
    uint64_t room = (uint64_t)1 << formats[reduction->type].fraction_bits; /* half of it all: scalars reach 2 */
    if (room < (uint64_t)reduction->ranks)
        return (uint64_t)turn < room ? sign : 0;
    return sign * (double)draw(&random, room / reduction->ranks + 1);
}

/* All ranks' elements at one index are of one sort, or NaNs and overflows would hide nearly every result. */
static uint64_t input(const struct reduction *reduction, int rank, size_t index)
{
    tutti_type type = reduction->type;
    uint64_t column = hash(reduction->seed, index), bits = hash(column, rank), sign = sign_bit(type);
    if (!type_is_float(type)) {
        const uint64_t edges[] = {0, 0, 0, 1, UINT64_MAX, sign, sign - 1, sign >> 1};
        return column % 4 == 0 ? edges[bits % LENGTH(edges)] : bits | (column % 4 == 1);
    }
    if (reduction->exact)
        return float_encode(type, exact_input(reduction, rank, column, bits));
    uint64_t normal = (uint64_t)1 << formats[type].fraction_bits, top = overflow_bits(type);
    const uint64_t edges[] = {0, 0, 1, normal - 1, normal, float_encode(type, 1), top - 1, top, top + 1};
    switch (column % 8) {
    case 0: return bits;
    case 1: return (bits & sign) | edges[hash(bits, 0) % (1 + column / 8 % LENGTH(edges))];
    case 2: return bits & (sign | (2 * normal - 1));
    case 3: return (bits & sign) | (top - 1 - hash(bits, 0) % (2 * normal));
    default: return (bits & sign) | (float_encode(type, 0.25) + hash(bits, 0) % (4 * normal));
    }
}

static uint64_t scalar(const struct reduction *reduction, int rank)
{
    uint64_t bits = hash(~reduction->seed, rank);
    if (!type_is_float(reduction->type))
        return bits;
    double fraction = reduction->exact ? (double)(bits / 2 % 2) : ldexp((double)(bits >> 11), -53);
    return float_encode(reduction->type, (bits % 2 ? 1 : -1) * (1 + fraction));
}

struct pattern reduction_input(const struct reduction *reduction, int rank, size_t length)
{
    struct pattern pattern = pattern_random(hash(reduction->seed, rank), length);
    size_t size = tutti_type_size(reduction->type);
    if (reduction->op >= OP_USER)
        for (size_t at = 0; at < length; at += reduction->operand_bytes)
            pattern.bytes[at] |= 1; /* an odd factor loses nothing of what it multiplies */
    else
        for (size_t at = 0; at < length; at += size)
            memcpy(pattern.bytes + at, &(uint64_t){input(reduction, rank, at / size)}, size);
    return pattern;
}

/* ---- Operators ---- */

/* An operand is the map x -> first byte * x + other bytes, and the ordered operator composes them. Both operators give
 * another result if an operand is cut in two. */
static void combine(const void *left_operands, void *right_operands, size_t count, void *context)
{
    const struct reduction *reduction = context;
    const unsigned char *left = left_operands;
    unsigned char *right = right_operands;
    size_t bytes = reduction->operand_bytes;
    CHECK(in_program_thread);
    for (; count--; left += bytes, right += bytes)
        for (size_t i = 0; i < bytes; i++)
            right[i] = reduction->op == OP_USER ? left[i] + right[i] + (int)i : left[0] * right[i] + (i ? left[i] : 0);
}

tutti_op reduction_make_op(struct reduction *reduction, int rank)
{
    tutti_op op = reduction->op;
    if (op == OP_PREMUL)
        OK(tutti_op_create_premul_sum(&op, &(uint64_t){scalar(reduction, rank)}, reduction->type));
    else if (op >= OP_USER)
        OK(tutti_op_create(&op, combine, reduction, reduction->operand_bytes, op == OP_USER));
    return op;
}

const char *reduction_name(const struct reduction *reduction)
{
    static const char *const made[] = {"premulsum", "user", "ordered user"};
    return reduction->op < OP_PREMUL ? tutti_op_name(reduction->op) : made[reduction->op - OP_PREMUL];
}

/* A double has over twice a float's digits, so this gives what the same operation in floats would. */
static double narrow(tutti_type type, double value)
{
    return type == TUTTI_FLOAT64 ? value : (double)(float)value;
}

static bool float_less(double a, double b)
{
    return a < b || (a == b && signbit(a) && !signbit(b));
}

static uint64_t reduce_floats(const struct reduction *reduction, int ranks, size_t index)
{
    tutti_type type = reduction->type;
    int op = reduction->op;
    double result = 0;
    for (int rank = 0; rank < ranks; rank++) {
        double next = float_decode(type, input(reduction, rank, index));
        if (op == OP_PREMUL)
            next = narrow(type, next * float_decode(type, scalar(reduction, rank)));
        if (rank == 0 || isnan(next))
            result = next;
        else if (op == TUTTI_MIN || op == TUTTI_MAX)
            result = (op == TUTTI_MIN ? float_less(next, result) : float_less(result, next)) ? next : result;
        else
            result = narrow(type, op == TUTTI_PROD ? result * next : result + next);
    }
    return float_encode(type, op == TUTTI_AVG ? narrow(type, result / ranks) : result);
}

static uint64_t reduce_integers(const struct reduction *reduction, int ranks, size_t index)
{
    tutti_type type = reduction->type;
    bool is_signed = type == TUTTI_INT8 || type == TUTTI_INT16 || type == TUTTI_INT32 || type == TUTTI_INT64;
    uint64_t mask = 2 * sign_bit(type) - 1, sign = is_signed ? sign_bit(type) : 0, result = 0;
    int op = reduction->op;
    for (int rank = 0; rank < ranks; rank++) {
        uint64_t next = input(reduction, rank, index) & mask;
        if (op == OP_PREMUL)
            next *= scalar(reduction, rank);
        if (op == TUTTI_LAND || op == TUTTI_LOR || op == TUTTI_LXOR)
            next = next != 0;
        switch (rank ? op : TUTTI_SUM) {
        case TUTTI_PROD: result *= next; break;
        case TUTTI_MIN: result = (next ^ sign) < (result ^ sign) ? next : result; break;
        case TUTTI_MAX: result = (next ^ sign) > (result ^ sign) ? next : result; break;
        case TUTTI_BAND:
        case TUTTI_LAND: result &= next; break;
        case TUTTI_BOR:
        case TUTTI_LOR: result |= next; break;
        case TUTTI_BXOR:
        case TUTTI_LXOR: result ^= next; break;
        default: result += next;
        }
    }
    if (op == TUTTI_AVG)
        return result & sign ? -((-result & mask) / ranks) : (result & mask) / ranks;
    return result;
}

/* The reduction over ranks 0 to `ranks` - 1. */
struct pattern reduction_result(const struct reduction *reduction, int ranks, size_t length)
{
    CHECK(ranks > 0);
    if (reduction->op >= OP_USER) {
        struct reduction context = *reduction;
        struct pattern result = reduction_input(reduction, ranks - 1, length);
        for (int rank = ranks - 2; rank >= 0; rank--) {
            struct pattern left = reduction_input(reduction, rank, length);
            combine(left.bytes, result.bytes, length / reduction->operand_bytes, &context);
            free(left.bytes);
        }
        return result;
    }
    struct pattern result = {allocate(length, 1), length};
    size_t size = tutti_type_size(reduction->type);
    for (size_t i = 0; i < length / size; i++) {
        uint64_t bits = (type_is_float(reduction->type) ? reduce_floats : reduce_integers)(reduction, ranks, i);
        memcpy(result.bytes + i * size, &bits, size);
    }
    return result;
}
