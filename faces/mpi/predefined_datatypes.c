/* The predefined datatypes. Fortran's have the sizes that its compilers use by default. */
#include "datatype.h"

#include <wchar.h>

enum {
    SUMS = 1 << TUTTI_SUM,
    PRODUCTS = 1 << TUTTI_PROD,
    REAL = SUMS | PRODUCTS | 1 << TUTTI_MIN | 1 << TUTTI_MAX,
    BITWISE = 1 << TUTTI_BAND | 1 << TUTTI_BOR | 1 << TUTTI_BXOR,
    LOGICAL = 1 << TUTTI_LAND | 1 << TUTTI_LOR | 1 << TUTTI_LXOR,
    INTEGER = REAL | BITWISE | LOGICAL,
};

/* Initializers of struct datatype, for ROW(). */
#define SHAPE(c_type, component_count, external)                                                                \
    .size = (component_count) * sizeof(c_type), .alignment = _Alignof(c_type), .components = (component_count), \
    .external_size = (component_count) * (external)
#define IS_SIGNED(c_type) ((c_type)-1 < 1)
#define INTEGRAL(c_type, allowed, external)                                                                         \
    SHAPE(c_type, 1, external), .ops = (allowed), .engine_ops = (allowed),                                          \
                                .engine_type = TUTTI_INT8 + 2 * __builtin_ctz(sizeof(c_type)) + !IS_SIGNED(c_type), \
                                .encoding = IS_SIGNED(c_type) ? AS_SIGNED : AS_UNSIGNED
#define INTEGER_OF(c_type) INTEGRAL(c_type, INTEGER, sizeof(c_type))
#define LOGICAL_OF(c_type) INTEGRAL(c_type, LOGICAL, sizeof(c_type))
#define REAL_OF(c_type, tutti) SHAPE(c_type, 1, sizeof(c_type)), .ops = REAL, .engine_ops = REAL, .engine_type = (tutti)
#define COMPLEX_OF(c_type, tutti)                                                                         \
    SHAPE(c_type, 2, sizeof(c_type)), .ops = SUMS | PRODUCTS, .engine_ops = SUMS, .engine_type = (tutti), \
                                      .arithmetic = c_type##_complex_arithmetic
#define WITH_ARITHMETIC(c_type, component_count, allowed, function) \
    SHAPE(c_type, component_count, 16), .ops = (allowed), .arithmetic = (function)
#define HALF_COMPLEX SHAPE(uint16_t, 2, 2), .ops = SUMS, .engine_ops = SUMS, .engine_type = TUTTI_FLOAT16
#define LONG_DOUBLE_COMPLEX \
    WITH_ARITHMETIC(long double, 2, SUMS | PRODUCTS, long_double_complex_arithmetic), .encoding = AS_LONG_DOUBLE
#define ROW(name, ...)            \
    {                             \
        MPI_##name, "MPI_" #name, \
        {                         \
            __VA_ARGS__           \
        }                         \
    }

static struct row {
    MPI_Datatype handle;
    const char *name;
    struct datatype type;
} rows[] = {
    ROW(BYTE, INTEGRAL(uint8_t, BITWISE, 1)),
    ROW(PACKED, INTEGRAL(uint8_t, 0, 1)),
    ROW(CHAR, INTEGER_OF(char)),
    ROW(SIGNED_CHAR, INTEGER_OF(signed char)),
    ROW(UNSIGNED_CHAR, INTEGER_OF(unsigned char)),
    ROW(WCHAR, SHAPE(wchar_t, 1, 2)),
    ROW(SHORT, INTEGER_OF(short)),
    ROW(UNSIGNED_SHORT, INTEGER_OF(unsigned short)),
    ROW(INT, INTEGER_OF(int)),
    ROW(UNSIGNED, INTEGER_OF(unsigned)),
    ROW(LONG, INTEGRAL(long, INTEGER, 4)),
    ROW(UNSIGNED_LONG, INTEGRAL(unsigned long, INTEGER, 4)),
    ROW(LONG_LONG_INT, INTEGER_OF(long long)),
    ROW(UNSIGNED_LONG_LONG, INTEGER_OF(unsigned long long)),
    ROW(INT8_T, INTEGER_OF(int8_t)),
    ROW(INT16_T, INTEGER_OF(int16_t)),
    ROW(INT32_T, INTEGER_OF(int32_t)),
    ROW(INT64_T, INTEGER_OF(int64_t)),
    ROW(UINT8_T, INTEGER_OF(uint8_t)),
    ROW(UINT16_T, INTEGER_OF(uint16_t)),
    ROW(UINT32_T, INTEGER_OF(uint32_t)),
    ROW(UINT64_T, INTEGER_OF(uint64_t)),
    ROW(AINT, INTEGER_OF(MPI_Aint)),
    ROW(COUNT, INTEGER_OF(MPI_Count)),
    ROW(OFFSET, INTEGER_OF(MPI_Offset)),
    ROW(C_BOOL, LOGICAL_OF(uint8_t)),
    ROW(CXX_BOOL, LOGICAL_OF(uint8_t)),
    ROW(FLOAT, REAL_OF(float, TUTTI_FLOAT32)),
    ROW(DOUBLE, REAL_OF(double, TUTTI_FLOAT64)),
    ROW(LONG_DOUBLE, WITH_ARITHMETIC(long double, 1, REAL, long_double_arithmetic), .encoding = AS_LONG_DOUBLE),
    ROW(C_COMPLEX, COMPLEX_OF(float, TUTTI_FLOAT32)),
    ROW(C_DOUBLE_COMPLEX, COMPLEX_OF(double, TUTTI_FLOAT64)),
    ROW(C_LONG_DOUBLE_COMPLEX, LONG_DOUBLE_COMPLEX),
    ROW(CXX_FLOAT_COMPLEX, COMPLEX_OF(float, TUTTI_FLOAT32)),
    ROW(CXX_DOUBLE_COMPLEX, COMPLEX_OF(double, TUTTI_FLOAT64)),
    ROW(CXX_LONG_DOUBLE_COMPLEX, LONG_DOUBLE_COMPLEX),

    ROW(CHARACTER, INTEGER_OF(char)),
    ROW(LOGICAL, LOGICAL_OF(int32_t)),
    ROW(INTEGER, INTEGER_OF(int32_t)),
    ROW(REAL, REAL_OF(float, TUTTI_FLOAT32)),
    ROW(DOUBLE_PRECISION, REAL_OF(double, TUTTI_FLOAT64)),
    ROW(COMPLEX, COMPLEX_OF(float, TUTTI_FLOAT32)),
    ROW(DOUBLE_COMPLEX, COMPLEX_OF(double, TUTTI_FLOAT64)),
    ROW(LOGICAL1, LOGICAL_OF(int8_t)),
    ROW(LOGICAL2, LOGICAL_OF(int16_t)),
    ROW(LOGICAL4, LOGICAL_OF(int32_t)),
    ROW(LOGICAL8, LOGICAL_OF(int64_t)),
    ROW(LOGICAL16, WITH_ARITHMETIC(quad, 1, LOGICAL, int128_arithmetic)),
    ROW(INTEGER1, INTEGER_OF(int8_t)),
    ROW(INTEGER2, INTEGER_OF(int16_t)),
    ROW(INTEGER4, INTEGER_OF(int32_t)),
    ROW(INTEGER8, INTEGER_OF(int64_t)),
    ROW(INTEGER16, WITH_ARITHMETIC(quad, 1, INTEGER, int128_arithmetic)),
    ROW(REAL2, REAL_OF(uint16_t, TUTTI_FLOAT16)),
    ROW(REAL4, REAL_OF(float, TUTTI_FLOAT32)),
    ROW(REAL8, REAL_OF(double, TUTTI_FLOAT64)),
    ROW(REAL16, WITH_ARITHMETIC(quad, 1, REAL, quad_arithmetic)),
    ROW(COMPLEX4, HALF_COMPLEX),
    ROW(COMPLEX8, COMPLEX_OF(float, TUTTI_FLOAT32)),
    ROW(COMPLEX16, COMPLEX_OF(double, TUTTI_FLOAT64)),
    ROW(COMPLEX32, WITH_ARITHMETIC(quad, 2, SUMS | PRODUCTS, quad_complex_arithmetic)),
    ROW(LB, .has_lb = true, .alignment = 1),
    ROW(UB, .has_ub = true, .alignment = 1),

/* A type's code is its position here. Types that some ABIs lack come last, so that the others have the same code in
 * every ABI. */
#ifdef MPIX_C_FLOAT16
    {MPIX_C_FLOAT16, "MPIX_C_FLOAT16", {REAL_OF(uint16_t, TUTTI_FLOAT16)}},
#endif
#ifdef MPIX_BFLOAT16
    {MPIX_BFLOAT16, "MPIX_BFLOAT16", {REAL_OF(uint16_t, TUTTI_BFLOAT16)}},
#endif
#ifdef MPI_2COMPLEX
    ROW(2COMPLEX, SHAPE(float, 4, sizeof(float))),
    ROW(2DOUBLE_COMPLEX, SHAPE(double, 4, sizeof(double))),
    {MPIX_C_SHORT_FLOAT_COMPLEX, "MPIX_C_SHORT_FLOAT_COMPLEX", {HALF_COMPLEX}},
    {MPIX_CXX_SHORT_FLOAT_COMPLEX, "MPIX_CXX_SHORT_FLOAT_COMPLEX", {HALF_COMPLEX}},
#endif
};

#define PAIR(name, value, index, function)                           \
    {                                                                \
        MPI_##name, "MPI_" #name, MPI_##value, MPI_##index, function \
    }
static const struct pair {
    MPI_Datatype handle;
    const char *name;
    MPI_Datatype value, index;
    arithmetic *arithmetic;
} pairs[] = {
    PAIR(FLOAT_INT, FLOAT, INT, float_int_arithmetic),
    PAIR(DOUBLE_INT, DOUBLE, INT, double_int_arithmetic),
    PAIR(LONG_DOUBLE_INT, LONG_DOUBLE, INT, long_double_int_arithmetic),
    PAIR(SHORT_INT, SHORT, INT, short_int_arithmetic),
    PAIR(2INT, INT, INT, int_int_arithmetic),
    PAIR(LONG_INT, LONG, INT, long_int_arithmetic),
    PAIR(2INTEGER, INTEGER, INTEGER, int_int_arithmetic),
    PAIR(2REAL, REAL, REAL, float_float_arithmetic),
    PAIR(2DOUBLE_PRECISION, DOUBLE_PRECISION, DOUBLE_PRECISION, double_double_arithmetic),
};

static void predefine(struct datatype *type, MPI_Datatype handle, const char *name, size_t code)
{
    type->code = (unsigned)code;
    type->contents.combiner = MPI_COMBINER_NAMED;
    datatype_commit(type);
    type->basic = type;
    object_predefine(type, KIND_DATATYPE, (uintptr_t)handle, name);
}

__attribute__((constructor)) static void predefine_datatypes(void)
{
    for (struct row *row = rows; row < rows + COUNT_OF(rows); row++) {
        struct datatype *type = &row->type;
        type->extent = type->true_extent = type->size;
        type->elements = type->size > 0;
        type->is_dense = type->is_contiguous = true;
        predefine(type, row->handle, row->name, COUNT_OF(pairs) + (size_t)(row - rows));
    }
    if (byte_is_integer)
        datatype_of(MPI_BYTE)->ops = datatype_of(MPI_BYTE)->engine_ops = INTEGER;
    for (const struct pair *pair = pairs; pair < pairs + COUNT_OF(pairs); pair++) {
        struct datatype *type = datatype_start(MPI_COMBINER_STRUCT, 2);
        struct datatype *value = datatype_of(pair->value), *index = datatype_of(pair->index);
        datatype_add(type, 0, 1, value);
        datatype_add(type, MAX(value->size, index->alignment), 1, index);
        datatype_finish(type, 1, 0);
        type->ops = 1 << OP_MINLOC | 1 << OP_MAXLOC;
        type->arithmetic = pair->arithmetic;
        predefine(type, pair->handle, pair->name, (size_t)(pair - pairs));
    }
}

/* Codes number `pairs` first, and then `rows`. */
struct datatype *basic_type_of(unsigned code)
{
    if (code < COUNT_OF(pairs))
        return datatype_of(pairs[code].handle);
    return code - COUNT_OF(pairs) < COUNT_OF(rows) ? &rows[code - COUNT_OF(pairs)].type : NULL;
}

int mpi_type_get_value_index(struct datatype *value_type, struct datatype *index_type, struct datatype **pair_type)
{
    for (const struct pair *pair = pairs; pair < pairs + COUNT_OF(pairs); pair++)
        if (datatype_of(pair->value) == value_type && datatype_of(pair->index) == index_type)
            *pair_type = datatype_of(pair->handle);
    return MPI_SUCCESS;
}

/* Fortran's kinds, by their decimal digits and their range of exponents. */
static const struct fortran_kind {
    int combiner, typeclass;
    MPI_Datatype handle;
    int precision, range;
} kinds[] = {
    {MPI_COMBINER_F90_INTEGER, MPI_TYPECLASS_INTEGER, MPI_INTEGER1, 0, 2},
    {MPI_COMBINER_F90_INTEGER, MPI_TYPECLASS_INTEGER, MPI_INTEGER2, 0, 4},
    {MPI_COMBINER_F90_INTEGER, MPI_TYPECLASS_INTEGER, MPI_INTEGER4, 0, 9},
    {MPI_COMBINER_F90_INTEGER, MPI_TYPECLASS_INTEGER, MPI_INTEGER8, 0, 18},
    {MPI_COMBINER_F90_INTEGER, MPI_TYPECLASS_INTEGER, MPI_INTEGER16, 0, 38},
    {0, MPI_TYPECLASS_REAL, MPI_REAL2, 3, 4},
    {MPI_COMBINER_F90_REAL, MPI_TYPECLASS_REAL, MPI_REAL4, 6, 37},
    {MPI_COMBINER_F90_REAL, MPI_TYPECLASS_REAL, MPI_REAL8, 15, 307},
    {MPI_COMBINER_F90_REAL, MPI_TYPECLASS_REAL, MPI_REAL16, 33, 4931},
    {0, MPI_TYPECLASS_COMPLEX, MPI_COMPLEX4, 3, 4},
    {MPI_COMBINER_F90_COMPLEX, MPI_TYPECLASS_COMPLEX, MPI_COMPLEX8, 6, 37},
    {MPI_COMBINER_F90_COMPLEX, MPI_TYPECLASS_COMPLEX, MPI_COMPLEX16, 15, 307},
    {MPI_COMBINER_F90_COMPLEX, MPI_TYPECLASS_COMPLEX, MPI_COMPLEX32, 33, 4931},
};

int mpi_type_match_size(int typeclass, int size, struct datatype **datatype)
{
    for (const struct fortran_kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++)
        if (kind->typeclass == typeclass && datatype_of(kind->handle)->size == size)
            *datatype = datatype_of(kind->handle);
    return *datatype ? MPI_SUCCESS : fail(MPI_ERR_ARG, "no datatype of typeclass %d has a size of %d", typeclass, size);
}

/* MPI treats these types as predefined: they are never freed, and the same arguments return the same type. */
int mpi_type_create_f90(int p, int r, struct datatype **newtype, int combiner)
{
    static struct created {
        struct created *next;
        int p, r;
        struct datatype *type;
    } * all;
    const struct fortran_kind *kind = kinds;
    while (kind < kinds + COUNT_OF(kinds) && (kind->combiner != combiner || kind->precision < p || kind->range < r))
        kind++;
    if (kind == kinds + COUNT_OF(kinds) || (p == MPI_UNDEFINED && r == MPI_UNDEFINED))
        return fail(MPI_ERR_ARG, "no datatype has a precision p of %d and a range r of %d", p, r);
    face_lock();
    struct created *created = all;
    while (created && (created->p != p || created->r != r || created->type->contents.combiner != combiner))
        created = created->next;
    if (!created) {
        created = all = duplicate(&(struct created){all, p, r, datatype_start(combiner, 1)}, 1, sizeof *created);
        if (combiner != MPI_COMBINER_F90_INTEGER)
            contents_add(created->type, CONTENTS_INTEGERS, p);
        contents_add(created->type, CONTENTS_INTEGERS, r);
        datatype_add(created->type, 0, 1, datatype_of(kind->handle));
        datatype_finish(created->type, 1, 0);
        datatype_commit(created->type);
        created->type->object.predefined = true;
    }
    face_unlock();
    *newtype = created->type;
    return MPI_SUCCESS;
}
