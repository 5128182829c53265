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

enum { PIECE_BYTES = 16 << 10 }; /* of the copies that scattered data passes through */

/* The engine's operators keep their numbers. */
enum { OP_MINLOC = TUTTI_OP_COUNT, OP_MAXLOC, OP_REPLACE, OP_NO_OP, OP_USER };

/* Sets right[i] = left[i] OP right[i] in two streams. */
typedef void arithmetic(int op, const void *left, void *right, size_t count);

/* Some consecutive elements of another type. */
struct block {
    MPI_Aint displacement;
    MPI_Count length;
    MPI_Count start; /* in the stream of one repeat */
    struct datatype *type;
};

/* The arguments that a type was made from. */
enum { CONTENTS_INTEGERS, CONTENTS_ADDRESSES, CONTENTS_LARGE_COUNTS, CONTENTS_TYPES, CONTENTS_LISTS };
struct contents {
    int combiner;
    struct {
        MPI_Count count;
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
    bool is_dense;        /* an element's stream lies in one piece, at true_lb */
    bool is_contiguous;   /* and so does that of any number of elements */
    bool is_nonmonotonic; /* some byte of an element's stream does not lie past the one before it */

    /* Of a predefined type. The two sets have a bit for each operator. */
    uint32_t ops, engine_ops; /* that MPI defines on it; those that the engine does, on `components` of `engine_type` */
    tutti_type engine_type;
    unsigned components;
    unsigned code;          /* names it to other ranks, which may have another ABI */
    arithmetic *arithmetic; /* does the others */
    enum encoding { AS_UNSIGNED, AS_SIGNED, AS_LONG_DOUBLE } encoding; /* of each lane, in external32 */

    MPI_Aint lb, extent, true_lb, true_extent;
    bool has_lb, has_ub; /* that bound was set outright, and so prevails in the types made from this */
    int alignment;
    MPI_Count elements, external_size;
    struct datatype *basic; /* the one predefined type that all of it is made of, or NULL */

    /* Every constructor comes down to a list of blocks, repeated at a stride. Only a pair, of the predefined types,
     * has blocks. None is empty, and their types are held through the contents, or as `shape`. */
    struct block *blocks;
    MPI_Count block_count, repeats, period; /* the last is the size of one repeat */
    MPI_Aint stride;
    struct contents contents;
    struct datatype *shape; /* of a part of an array */
};

/* ---- datatype.c ---- */

/* A type is made by these three. The last returns an error if it is too large. */
struct datatype *datatype_start(int combiner, MPI_Count most_blocks);
void datatype_add(struct datatype *type, MPI_Aint displacement, MPI_Count length, struct datatype *part);
int datatype_finish(struct datatype *type, MPI_Count repeats, MPI_Aint stride);

void datatype_resize(struct datatype *type, MPI_Aint lb, MPI_Aint extent);
void contents_add(struct datatype *type, int list, MPI_Count number);
void contents_add_type(struct datatype *type, struct datatype *part);

static inline struct datatype *datatype_of(MPI_Datatype handle)
{
    return object_find(KIND_DATATYPE, (uintptr_t)handle);
}

/* ---- predefined_datatypes.c ---- */

extern const bool
    byte_is_integer; /* in table/handles.c.in: MPI_BYTE takes all operators, and not only the bitwise ones */

struct datatype *basic_type_of(unsigned code); /* NULL if this ABI has no such type */

/* ---- data.c ---- */

/* `count` runs of `bytes` each, `stride` apart. */
struct runs {
    MPI_Aint start, stride;
    MPI_Count bytes, count;
    const struct datatype *type; /* in a typed walk, the predefined one that they consist of */
};

struct walk {
    void (*visit)(struct walk *walk, const struct runs *runs);
    bool is_typed; /* no run may mix predefined types */
};

/* Visits, in order, the places of `bytes` of the stream of the elements at `origin`, from `offset` on. Starting costs
 * only a binary search for each level of the type, so a long stream can be walked in pieces. */
void datatype_walk(struct walk *walk, const struct datatype *type, MPI_Aint origin, MPI_Count offset, MPI_Count bytes);

/* The same for endless `runs`. */
void runs_walk(struct walk *walk, struct runs runs, MPI_Count offset, MPI_Count bytes);

/* A walk that copies what it visits to a stream, or from one. */
struct copying {
    struct walk walk;
    char *stream;
};
void pack_runs(struct walk *walk, const struct runs *runs);
void unpack_runs(struct walk *walk, const struct runs *runs);

/* A buffer of the program's. */
struct data {
    tutti_packer packer;
    MPI_Aint origin;
    struct datatype *type; /* not held */
    size_t bytes;          /* of its stream */
    bool is_contiguous;
};

/* The names of three arguments, for errors. */
struct data_names {
    const char *buffer, *count, *type;
};
extern const struct data_names plain_names, send_names, recv_names;

/* Checks the arguments, of which `type` may be NULL. */
int data_describe(struct data *data, const void *buffer, MPI_Count count, struct datatype *type,
                  const struct data_names *names);
struct data data_of_bytes(const void *buffer, size_t bytes);

/* What the engine takes for it: its address, or its packer along with `flag` in the type. */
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

/* The same with no checks, for `bytes` of the stream of any number of elements. */
struct data data_at(MPI_Aint origin, struct datatype *type, size_t bytes);

/* ---- status.c ---- */

/* Turns a length of the type's stream from bytes into predefined elements, or back. -1 if it ends inside one. */
MPI_Count length_convert(const struct datatype *type, MPI_Count length, bool from_bytes);

/* ---- device.c; none of these is needed unless process.may_have_devices ---- */

struct staging {
    tutti_device device;
    char *device_address;
    _Alignas(max_align_t) char bytes[];
};

bool is_on_device(const void *buffer);

/* Refuses data that is on a device. */
int data_require_host(const struct data *data, const char *argument);

/* If the data is on a device, moves it to a new twin of `extent` bytes, which is to be freed. It copies nothing. */
int data_stage(struct data *data, size_t extent, struct staging **created);

/* From the device, and to it. Both take NULL. */
int staging_load(struct staging *staging, size_t offset, size_t bytes);
int staging_store(const struct staging *staging, size_t offset, size_t bytes);

/* Copies, and returns true, if either end is on a device. */
bool device_copy(void *to, const void *from, size_t bytes);

/* ---- external32.c ---- */

/* Convert whole predefined elements: `bytes` of the data's stream. Both return the bytes of external32. */
size_t external_pack(const struct data *data, size_t offset, void *to, size_t bytes);
size_t external_unpack(const struct data *data, size_t offset, const void *from, size_t bytes);

/* ---- op.c ---- */

struct op {
    struct object object;
    int code;
    bool is_commutative;

    /* Of a user's operator. Each language has its own `function`, which finds the program's in `state`. */
    MPIX_User_function_x *function;       /* takes up to INT_MAX elements */
    MPIX_Destructor_function *destructor; /* or NULL */
    void *state;
};

struct op *predefined_op(int code);

/* An operator on a datatype. Neither is held. */
struct reducer {
    struct op *op;
    struct datatype *type;
    size_t operand_bytes; /* a stream may be cut at multiples of this */
    bool is_native;       /* the engine has the operator: op->code, on type->basic->engine_type */
};

/* Checks that the operator, which may be NULL, is defined on the type. It allows MPI_REPLACE and MPI_NO_OP. */
int reducer_describe(struct reducer *reducer, struct op *op, struct datatype *type);

/* A tutti_combine, whose context is a struct fold: right = left OP right, for `count` operands of two streams. */
void reduce_streams(const void *left, void *right, size_t count, void *context);

/* ---- arithmetic.c ---- */

arithmetic long_double_arithmetic, quad_arithmetic, int128_arithmetic;
arithmetic float_complex_arithmetic, double_complex_arithmetic, long_double_complex_arithmetic, quad_complex_arithmetic;
arithmetic float_int_arithmetic, double_int_arithmetic, long_double_int_arithmetic, short_int_arithmetic,
    int_int_arithmetic, long_int_arithmetic, float_float_arithmetic, double_double_arithmetic;

#pragma GCC visibility pop

#endif
