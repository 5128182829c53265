/* Inputs, and a plain reference for their reductions.
 *
 * Every partial result of a float's inputs is exact in its type, so that any order on any number of ranks has one
 * right answer, bit for bit. A block repeats with a prime period: the reference stays cheap at any size, and data that
 * land a chunk or a page away still show. Elements are the low bytes of a uint64_t, on a little-endian host. */
#include "perf.h"

#include <math.h>
#include <string.h>

enum { PERIOD = 251 };

/* Names and order are nccl-tests', then come those that only Tutti has. */
const struct perf_type perf_types[PERF_TYPES] = {
    {"int8", TUTTI_INT8, true, 0, 0},          {"uint8", TUTTI_UINT8, false, 0, 0},
    {"int32", TUTTI_INT32, true, 0, 0},        {"uint32", TUTTI_UINT32, false, 0, 0},
    {"int64", TUTTI_INT64, true, 0, 0},        {"uint64", TUTTI_UINT64, false, 0, 0},
    {"half", TUTTI_FLOAT16, true, 5, 10},      {"float", TUTTI_FLOAT32, true, 8, 23},
    {"double", TUTTI_FLOAT64, true, 11, 52},   {"bfloat16", TUTTI_BFLOAT16, true, 8, 7},
    {"f8e4m3", TUTTI_FLOAT8_E4M3, true, 4, 3}, {"f8e5m2", TUTTI_FLOAT8_E5M2, true, 5, 2},
    {"int16", TUTTI_INT16, true, 0, 0},        {"uint16", TUTTI_UINT16, false, 0, 0},
};

const struct perf_operator perf_operators[PERF_OPERATORS] = {
    {"sum", TUTTI_SUM, false},  {"prod", TUTTI_PROD, false},    {"max", TUTTI_MAX, false},  {"min", TUTTI_MIN, false},
    {"avg", TUTTI_AVG, false},  {"mulsum", PERF_MULSUM, false}, {"band", TUTTI_BAND, true}, {"bor", TUTTI_BOR, true},
    {"bxor", TUTTI_BXOR, true}, {"land", TUTTI_LAND, true},     {"lor", TUTTI_LOR, true},   {"lxor", TUTTI_LXOR, true},
};

const struct perf_operator perf_no_operator = {"none", PERF_COPY, false};

static uint64_t scramble(uint64_t x)
{
    x = (x ^ x >> 31) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9;
    return x ^ x >> 32;
}

/* A rank's random bits for an element, and its position in a rotation of the ranks that differs for each element. If
 * the type is too narrow for every rank to contribute, only the ranks at the first positions do. */
struct sample {
    uint64_t bits, position;
};

static struct sample sample_for(const struct perf_data *data, int rank, uint64_t element)
{
    return (struct sample){scramble(element + (uint64_t)rank + 1),
                           ((element >> 1) + (uint64_t)rank) % (uint64_t)data->ranks};
}

static uint64_t element_seed(const struct perf_data *data, int block, size_t index)
{
    return scramble(scramble(data->round + 1) + (uint64_t)block * PERIOD + index);
}

static int scalar_of(int rank)
{
    return rank % 2 ? -1 : 2;
}

/* ---- Integers ---- */

/* Cuts a value to the type, and extends its sign. */
static uint64_t integer_wrap(const struct perf_type *type, uint64_t value)
{
    size_t spare = 64 - 8 * tutti_type_size(type->engine);
    return type->is_signed ? (uint64_t)((int64_t)(value << spare) >> spare) : value << spare >> spare;
}

/* With purely random inputs and many ranks, every product and AND would be 0 and every OR all ones, which would hide
 * errors. */
static uint64_t integer_input(const struct perf_data *data, struct sample sample)
{
    uint64_t value = integer_wrap(data->type, sample.bits >> 1 ^ sample.bits << 63),
             truth = sample.bits & 1 ? value : 0;
    bool contributes = sample.position < 2;
    switch (data->op) {
    case TUTTI_PROD: return value | 1;
    case TUTTI_BAND: return contributes ? value : UINT64_MAX;
    case TUTTI_BOR: return contributes ? value : 0;
    case TUTTI_LAND: return contributes ? truth : value | 2;
    case TUTTI_LOR: return contributes ? truth : 0;
    case TUTTI_LXOR: return truth;
    default: return value;
    }
}

static uint64_t integer_combine(const struct perf_data *data, uint64_t a, uint64_t b)
{
    bool less = data->type->is_signed ? (int64_t)a < (int64_t)b : a < b;
    switch (data->op) {
    case TUTTI_PROD: return a * b;
    case TUTTI_MIN: return less ? a : b;
    case TUTTI_MAX: return less ? b : a;
    case TUTTI_BAND:
    case TUTTI_LAND: return a & b;
    case TUTTI_BOR:
    case TUTTI_LOR: return a | b;
    case TUTTI_BXOR:
    case TUTTI_LXOR: return a ^ b;
    default: return a + b;
    }
}

static uint64_t integer_result(const struct perf_data *data, struct perf_inputs inputs, uint64_t element)
{
    uint64_t result = 0;
    for (int rank = inputs.first; rank <= inputs.last; rank++) {
        uint64_t value = integer_input(data, sample_for(data, rank, element));
        if (data->op == PERF_MULSUM)
            value *= (uint64_t)scalar_of(rank);
        if (data->op == TUTTI_LAND || data->op == TUTTI_LOR || data->op == TUTTI_LXOR)
            value = value != 0;
        result = rank == inputs.first ? value : integer_wrap(data->type, integer_combine(data, result, value));
    }
    if (data->op != TUTTI_AVG)
        return result;
    int terms = inputs.last - inputs.first + 1;
    return data->type->is_signed ? (uint64_t)((int64_t)result / terms) : result / (uint64_t)terms;
}

/* ---- Floats ---- */

/* Rounds to nearest even. The value is within the type's range. */
static uint64_t float_encode(const struct perf_type *type, double value)
{
    int least = 2 - (1 << (type->exponent_bits - 1)), exponent = value == 0 ? least : ilogb(value);
    exponent = exponent < least ? least : exponent;
    /* The significand's leading one, or its carry, adds to the exponent field. */
    uint64_t significand = (uint64_t)llrint(scalbn(fabs(value), type->fraction_bits - exponent));
    uint64_t sign = (uint64_t)(signbit(value) != 0) << (type->exponent_bits + type->fraction_bits);
    return sign | (((uint64_t)(exponent - least) << type->fraction_bits) + significand);
}

static double float_input(const struct perf_data *data, struct sample sample)
{
    uint64_t exact = (uint64_t)2 << data->type->fraction_bits; /* the type holds every whole number up to this */
    uint64_t bits = sample.bits >> 1, ranks = (uint64_t)data->ranks;
    double sign = sample.bits & 1 ? -1 : 1;
    if (data->op == TUTTI_PROD && sample.position > 0) /* 16 times `exact` is in every type's range */
        return sign * (sample.position > 4 ? 1 : bits & 1 ? 2 : 0.5);
    if (data->op != TUTTI_SUM && data->op != TUTTI_AVG && data->op != PERF_MULSUM)
        return sign * (double)(1 + bits % exact);
    uint64_t total = data->op == PERF_MULSUM ? exact / 2 : exact, terms = ranks < total ? ranks : total;
    return sample.position < terms ? sign * (double)(1 + bits % (total / terms)) : 0;
}

static double float_combine(tutti_op op, double a, double b)
{
    return op == TUTTI_PROD ? a * b : op == TUTTI_MIN ? fmin(a, b) : op == TUTTI_MAX ? fmax(a, b) : a + b;
}

static uint64_t float_result(const struct perf_data *data, struct perf_inputs inputs, uint64_t element)
{
    double result = 0;
    for (int rank = inputs.first; rank <= inputs.last; rank++) {
        double value =
            float_input(data, sample_for(data, rank, element)) * (data->op == PERF_MULSUM ? scalar_of(rank) : 1);
        result = rank == inputs.first ? value : float_combine(data->op, result, value);
    }
    if (data->op == TUTTI_AVG)
        result /= inputs.last - inputs.first + 1;
    return float_encode(data->type, data->type->engine == TUTTI_FLOAT64 ? result : (float)result);
}

/* ---- Blocks ---- */

uint64_t perf_data_scalar(const struct perf_type *type, int rank)
{
    return type->exponent_bits ? float_encode(type, scalar_of(rank)) : (uint64_t)scalar_of(rank);
}

void perf_data_fill(const struct perf_data *data, int rank, int block, char *buffer, size_t count)
{
    size_t size = tutti_type_size(data->type->engine);
    for (size_t i = 0; i < count && i < PERIOD; i++) {
        struct sample sample = sample_for(data, rank, element_seed(data, block, i));
        uint64_t element = data->type->exponent_bits ? float_encode(data->type, float_input(data, sample))
                                                     : integer_input(data, sample);
        memcpy(buffer + i * size, &element, size);
    }
    for (size_t done = PERIOD; done < count; done += PERIOD)
        memcpy(buffer + done * size, buffer, (count - done < PERIOD ? count - done : PERIOD) * size);
}

size_t perf_data_check(const struct perf_data *data, struct perf_inputs inputs, const char *buffer, size_t count,
                       size_t *first_wrong)
{
    char expected[PERIOD * sizeof(uint64_t)];
    size_t size = tutti_type_size(data->type->engine), wrong = 0;
    for (size_t i = 0; i < count && i < PERIOD; i++) {
        uint64_t seed = element_seed(data, inputs.block, i);
        uint64_t element =
            data->type->exponent_bits ? float_result(data, inputs, seed) : integer_result(data, inputs, seed);
        memcpy(expected + i * size, &element, size);
    }
    for (size_t done = 0; done < count; done += PERIOD) {
        size_t length = count - done < PERIOD ? count - done : PERIOD;
        if (memcmp(buffer + done * size, expected, length * size) == 0)
            continue;
        for (size_t i = 0; i < length; i++)
            if (memcmp(buffer + (done + i) * size, expected + i * size, size) != 0 && wrong++ == 0)
                *first_wrong = done + i;
    }
    return wrong;
}
