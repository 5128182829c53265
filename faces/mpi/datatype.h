/* Datatypes, the data that they describe, and the operators that combine it.
 *
 * The "stream" of some elements is their bytes in the order of the type map, with no gaps: what a message carries. */
#ifndef TUTTI_MPI_DATATYPE_H
#define TUTTI_MPI_DATATYPE_H

#include "face.h"

#include <float.h>

#pragma GCC visibility push(hidden)

#if LDBL_MANT_DIG == 113
typedef long double quad;
#else
typedef __float128 quad;
#endif

__extension__ typedef __int128 int128; /* holds any product of two counts */

enum { PIECE_BYTES = 16 << 10 }; /* the size of temporary buffers for noncontiguous data */
enum { SHALLOW_DEPTH = 256 };    /* types that are nested deeper are not handled by recursion */

/* Operator codes: the engine's tutti_op values, followed by those that only MPI has. */
enum { OP_MINLOC = TUTTI_OP_COUNT, OP_MAXLOC, OP_REPLACE, OP_NO_OP, OP_USER };

/* Sets right[i] = left[i] OP right[i] in two streams. */
typedef void arithmetic(int op, const void *left, void *right, size_t count);

/* Some consecutive elements of another type. */
struct block {
    MPI_Aint displacement;
    MPI_Count length;
    MPI_Count start; /* byte offset in the stream of one repeat */
    struct datatype *type;
};

/* The constructor's arguments, for MPI_Type_get_contents. */
enum { CONTENTS_INTEGERS, CONTENTS_ADDRESSES, CONTENTS_LARGE_COUNTS, CONTENTS_TYPES, CONTENTS_LISTS };
struct contents {
    int combiner;
    struct {
        MPI_Count count, capacity;
        union contents_item {
            MPI_Count number;
            struct datatype *type; /* held */
        } * items;
    } lists[CONTENTS_LISTS];
};

struct datatype {
    struct object object;
    MPI_Count size;
    bool is_committed;
    bool is_plain;        /* committed, contiguous, and with no gap before the first element */
    bool is_dense;        /* one element is contiguous in memory, from true_lb on */
    bool is_contiguous;   /* is_dense, and there is no gap between elements */
    bool is_nonmonotonic; /* the type map's displacements go backward or overlap somewhere */
    bool goes_backward;   /* the former */
    bool has_only_runs;   /* each of its blocks is contiguous in memory */
    size_t depth;         /* of nesting; 0 in a predefined type */

    /* Of a predefined type. `ops` has a bit for each operator that MPI defines on the type. `engine_ops` has those that
     * the engine can apply, treating an element as `components` values of `engine_type`. */
    uint32_t ops, engine_ops;
    tutti_type engine_type;
    unsigned components;
    unsigned code;          /* identifies the type to other ranks, which may use another ABI */
    arithmetic *arithmetic; /* applies the operators that are not in engine_ops */
    enum encoding { AS_UNSIGNED, AS_SIGNED, AS_LONG_DOUBLE } encoding; /* of each component, in external32 */

    MPI_Aint lb, extent, true_lb, true_extent;
    MPI_Aint last_displacement; /* in the type map */
    bool has_lb, has_ub;        /* the bound is explicit, so derived types inherit it */
    int alignment;
    MPI_Count elements, external_size;
    struct datatype *basic; /* the predefined type that all elements have, or NULL if they differ */

    /* Every derived type is a list of nonempty blocks, repeated `repeats` times at `stride`. Of the predefined
     * types, only the pairs (MPI_2INT and its like) have blocks. `contents` or `shape` holds the references to the
     * blocks' types. */
    struct block *blocks;
    MPI_Count block_count, repeats, period; /* `period` is the packed size of one repeat */
    MPI_Aint stride;
    struct contents contents;
    struct datatype *shape; /* the nested type that implements a subarray or darray */
};

/* ---- datatype.c ---- */

/* To build a type, call these three in order. datatype_finish() fails if a size or bound overflows. */
struct datatype *datatype_start(int combiner, MPI_Count most_blocks);
void datatype_add(struct datatype *type, MPI_Aint displacement, MPI_Count length, struct datatype *part);
int datatype_finish(struct datatype *type, MPI_Count repeats, MPI_Aint stride);

void datatype_commit(struct datatype *type);
void datatype_resize(struct datatype *type, MPI_Aint lb, MPI_Aint extent);
void contents_add(struct datatype *type, int list, MPI_Count number);
void contents_add_all(struct datatype *type, int list, struct integers numbers, MPI_Count count);
void contents_add_type(struct datatype *type, struct datatype *part);

static inline struct datatype *datatype_of(MPI_Datatype handle)
{
    return object_find(KIND_DATATYPE, (uintptr_t)handle);
}

/* `type` is NULL if its handle was invalid. */
static inline int datatype_require_committed(const struct datatype *type, const char *argument)
{
    if (type && type->is_committed)
        return MPI_SUCCESS;
    fail(MPI_ERR_TYPE, "%s is %s", argument, type ? "not committed" : "null, freed or no datatype");
    return MPI_ERR_TYPE;
}

/* ---- predefined_datatypes.c ---- */

extern const bool byte_is_integer; /* MPI_BYTE takes all integer operators, as in Open MPI; see table/handles.c.in */

struct datatype *basic_type_of(unsigned code); /* NULL if this ABI has no such type */

/* ---- data.c ---- */

/* `count` runs of `bytes` each, `stride` apart. */
struct runs {
    MPI_Aint start, stride;
    MPI_Count bytes, count;
    const struct datatype *type; /* the runs' predefined type; valid if walk->is_typed */
};

struct walk {
    void (*visit)(struct walk *walk, const struct runs *runs);
    bool is_typed; /* no run may mix predefined types */

    /* Optional. Takes the place of a visit for each of some blocks that are all contiguous. */
    void (*visit_blocks)(struct walk *walk, MPI_Aint origin, const struct block *first, const struct block *end);
};

/* Calls walk->visit, in order, with the memory that holds `bytes` of the stream from `offset` on, for elements that
 * start at `origin`. Seeking to `offset` costs one binary search for each level of the type, so a long stream can be
 * walked in pieces. */
void datatype_walk(struct walk *walk, const struct datatype *type, MPI_Aint origin, MPI_Count offset, MPI_Count bytes);

/* datatype_walk() for `runs` repeated without end: runs.count is ignored. */
void runs_walk(struct walk *walk, struct runs runs, MPI_Count offset, MPI_Count bytes);

/* A walk that copies what it visits to a stream, or from one. */
struct copying {
    struct walk walk;
    char *stream;
};
void pack_runs(struct walk *walk, const struct runs *runs);
void unpack_runs(struct walk *walk, const struct runs *runs);

/* A program's buffer: the (buffer, count, datatype) of an MPI call. */
struct data {
    tutti_packer packer;
    MPI_Aint origin;
    struct datatype *type; /* not held */
    size_t bytes;          /* packed size */
    bool is_contiguous;
};

/* What the MPI function calls its buffer, count and datatype, for error messages. */
struct data_names {
    const char *buffer, *count, *type;
};
extern const struct data_names plain_names, send_names, recv_names;

/* Checks the arguments and fills *data. A NULL `type` is reported as an invalid datatype. */
int data_describe(struct data *data, const void *buffer, MPI_Count count, struct datatype *type,
                  const struct data_names *names);
struct data data_of_bytes(const void *buffer, size_t bytes);

/* The buffer argument for the engine: the address of contiguous data, or else the packer. data_flag() gives the
 * TUTTI_PACKED_* flag that must go with a packer. */
static inline void *data_buffer(const struct data *data)
{
    return data->is_contiguous ? (void *)(data->origin + data->type->true_lb) : (void *)&data->packer;
}

static inline int data_flag(const struct data *data, int flag)
{
    return data->is_contiguous ? 0 : flag;
}

void data_pack(const struct data *data, size_t offset, void *to, size_t bytes);
void data_unpack(const struct data *data, size_t offset, const void *from, size_t bytes);

/* data_describe() without checks, and with a length in bytes. */
struct data data_at(MPI_Aint origin, struct datatype *type, size_t bytes);

/* ---- status.c ---- */

/* Converts a length of the type's stream from bytes to predefined elements, or back. Returns -1 if the length ends
 * inside an element. */
MPI_Count length_convert(const struct datatype *type, MPI_Count length, bool from_bytes);

/* ---- device.c; none of these is needed unless process.may_have_devices ---- */

struct staging {
    tutti_device device;
    char *device_address;
    _Alignas(max_align_t) char bytes[];
};

bool is_on_device(const void *buffer);

/* Whether the arguments are valid and describe *bytes in a row, from the start of the buffer. Fast paths take no
 * others. */
static ALWAYS_INLINE bool is_plain(MPI_Count count, const struct datatype *type, size_t *bytes)
{
    return type && type->is_plain && count >= 0 && !__builtin_mul_overflow((size_t)count, (size_t)type->size, bytes);
}

static ALWAYS_INLINE bool is_plain_on_host(const void *buffer, MPI_Count count, const struct datatype *type,
                                           size_t *bytes)
{
    return is_plain(count, type, bytes) && buffer != MPI_IN_PLACE && (buffer || !*bytes) &&
           !(unlikely(process.may_have_devices) && is_on_device(buffer));
}

/* Refuses data that is on a device. */
int data_require_host(const struct data *data, const char *argument);

/* If the data is on a device, allocates a host staging buffer of `extent` bytes and points *data at it. Copies
 * nothing. The caller frees *created. */
int data_stage(struct data *data, size_t extent, struct staging **created);

/* staging_load() copies from the device, and staging_store() to it. Both accept NULL. */
int staging_load(struct staging *staging, size_t offset, size_t bytes);
int staging_store(const struct staging *staging, size_t offset, size_t bytes);

/* If `to` or `from` is on a device, copies and returns true. Otherwise does nothing. */
bool device_copy(void *to, const void *from, size_t bytes);

/* ---- external32.c ---- */

/* Convert `bytes` of the data's stream, which must be whole predefined elements. Both return the size in external32. */
size_t external_pack(const struct data *data, size_t offset, void *to, size_t bytes);
size_t external_unpack(const struct data *data, size_t offset, const void *from, size_t bytes);

/* ---- op.c ---- */

struct op {
    struct object object;
    int code;
    bool is_commutative;

    /* Of a user-defined operator. `function` is the language binding's adapter, and `state` the program's function. */
    MPIX_User_function_x *function;       /* takes up to INT_MAX elements */
    MPIX_Destructor_function *destructor; /* or NULL */
    void *state;
};

struct op *predefined_op(int code);

/* An operator bound to a datatype. Holds no reference to either. */
struct reducer {
    struct op *op;
    struct datatype *type;
    size_t operand_bytes; /* a stream may be split only at multiples of this */
    bool is_native;       /* the engine can apply op->code to type->basic->engine_type */
};

/* Checks that `op` is not NULL and is defined on the type, and fills *reducer. Allows MPI_REPLACE and MPI_NO_OP. */
int reducer_describe(struct reducer *reducer, struct op *op, struct datatype *type);

/* Sets right = left OP right for `count` packed operands. It is a tutti_combine whose context is a struct reducer. */
void reduce_streams(const void *left, void *right, size_t count, void *context);

/* ---- arithmetic.c ---- */

arithmetic long_double_arithmetic, quad_arithmetic, int128_arithmetic;
arithmetic float_complex_arithmetic, double_complex_arithmetic, long_double_complex_arithmetic, quad_complex_arithmetic;
arithmetic float_int_arithmetic, double_int_arithmetic, long_double_int_arithmetic, short_int_arithmetic,
    int_int_arithmetic, long_int_arithmetic, float_float_arithmetic, double_double_arithmetic;

#pragma GCC visibility pop

#endif
