/* Checks that all operations share. Each error starts with the argument's name. */
#ifndef COMM_ARGUMENTS_H
#define COMM_ARGUMENTS_H

#include "coll/call.h"

extern const unsigned char type_sizes[TUTTI_TYPE_COUNT];

/* fail() with a constant result, so that the compiler knows that the checks end here and keeps arguments in
 * registers. */
#define bad_argument(...) (fail(TUTTI_ERR_ARGUMENT, __VA_ARGS__), TUTTI_ERR_ARGUMENT)

/* `flags` are those that the call allows beside the type. */
static inline tutti_status check_flagged_type(tutti_type type, unsigned flags)
{
    return likely((type & ~flags) < TUTTI_TYPE_COUNT) ? TUTTI_OK
                                                      : bad_argument("type %d is not one of Tutti's", (int)type);
}

static inline tutti_status check_type(tutti_type type)
{
    return check_flagged_type(type, 0);
}

/* `prefix` comes before "count" in the argument's name. */
static inline tutti_status check_count(size_t count, size_t unit, const char *prefix, size_t *bytes)
{
    if (unlikely(__builtin_mul_overflow(count, unit, bytes) || *bytes > PTRDIFF_MAX))
        return bad_argument("%scount is %zu, which makes a buffer larger than any can be", prefix, count);
    return TUTTI_OK;
}

static inline tutti_status check_buffer(const void *buffer, size_t bytes, const char *name)
{
    return likely(buffer || !bytes) ? TUTTI_OK : bad_argument("%s is NULL, but must hold %zu bytes", name, bytes);
}

/* The slow path of check_op(): an operator that the program made, or an error. */
tutti_status reducer_find(struct reducer *reducer, tutti_op op, tutti_type type);

static inline tutti_status check_op(tutti_op op, tutti_type type, struct reducer *reducer)
{
    if (unlikely((unsigned)op >= TUTTI_OP_COUNT || !kernels->reduce[type][op]))
        return reducer_find(reducer, op, type);
    *reducer = (struct reducer){op, .commutative = true, .operand_bytes = type_sizes[type]};
    return TUTTI_OK;
}

#endif
