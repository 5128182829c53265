/* The predefined operators on the types that the engine has no kernels for. Streams have no alignment or padding. */
#include "datatype.h"

#define ARITHMETIC(name, members, ...)                                          \
    void name##_arithmetic(int op, const void *left, void *right, size_t count) \
    {                                                                           \
        typedef struct __attribute__((packed, may_alias)) {                     \
            members;                                                            \
        } operand;                                                              \
        const operand *a = left;                                                \
        for (operand *b = right; count--; a++, b++) {                           \
            __VA_ARGS__;                                                        \
        }                                                                       \
    }

/* As in the engine, NaN wins in a minimum or a maximum. */
#define REAL(name, type)                                                                                            \
    ARITHMETIC(name, type value, type x = a->value, y = b->value;                                                   \
               bool takes_left = x != x || (op == TUTTI_MIN ? x < y : x > y); b->value = op == TUTTI_SUM    ? x + y \
                                                                                         : op == TUTTI_PROD ? x * y \
                                                                                         : takes_left       ? x     \
                                                                                                            : y)

#define COMPLEX(name, type)                                                                                      \
    ARITHMETIC(                                                                                                  \
        name##_complex, type part[2], operand y = *b;                                                            \
        b->part[0] = op == TUTTI_SUM ? a->part[0] + y.part[0] : a->part[0] * y.part[0] - a->part[1] * y.part[1]; \
        b->part[1] = op == TUTTI_SUM ? a->part[1] + y.part[1] : a->part[0] * y.part[1] + a->part[1] * y.part[0])

#define PAIR(name, value_type, index_type)                                                                     \
    ARITHMETIC(name, value_type value;                                                                         \
               index_type index, bool is_better = op == OP_MINLOC ? a->value < b->value : a->value > b->value; \
               if (is_better || (a->value == b->value && a->index < b->index)) *b = *a)

__extension__ typedef unsigned __int128 uint128;

static int128 combine_integers(int op, int128 a, int128 b)
{
    switch (op) {
    case TUTTI_SUM: return (int128)((uint128)a + (uint128)b);
    case TUTTI_PROD: return (int128)((uint128)a * (uint128)b);
    case TUTTI_MIN: return MIN(a, b);
    case TUTTI_MAX: return MAX(a, b);
    case TUTTI_BAND: return a & b;
    case TUTTI_BOR: return a | b;
    case TUTTI_BXOR: return a ^ b;
    case TUTTI_LAND: return a && b;
    case TUTTI_LOR: return a || b;
    default: return !a != !b;
    }
}

ARITHMETIC(int128, int128 value, b->value = combine_integers(op, a->value, b->value))
REAL(long_double, long double)
REAL(quad, quad)
COMPLEX(float, float)
COMPLEX(double, double)
COMPLEX(long_double, long double)
COMPLEX(quad, quad)
PAIR(float_int, float, int)
PAIR(double_int, double, int)
PAIR(long_double_int, long double, int)
PAIR(short_int, short, int)
PAIR(int_int, int, int)
PAIR(long_int, long, int)
PAIR(float_float, float, float)
PAIR(double_double, double, double)
