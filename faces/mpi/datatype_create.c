/* The datatype constructors. Each records its arguments in the order that MPI_Type_get_contents returns them. */
#include "datatype.h"

/* A large-count form has all of its counts and displacements in one list. */
static int list_for(bool large, bool in_bytes)
{
    return large ? CONTENTS_LARGE_COUNTS : in_bytes ? CONTENTS_ADDRESSES : CONTENTS_INTEGERS;
}

static void record(struct datatype *type, bool large, bool in_bytes, MPI_Count number)
{
    contents_add(type, list_for(large, in_bytes), number);
}

static void record_all(struct datatype *type, bool large, bool in_bytes, struct integers numbers, MPI_Count count)
{
    contents_add_all(type, list_for(large, in_bytes), numbers, count);
}

static int finish(struct datatype *type, int error, MPI_Count repeats, MPI_Aint stride, struct datatype **newtype)
{
    error = error ? error : datatype_finish(type, repeats, stride);
    if (error)
        object_release(type);
    *newtype = error ? NULL : type;
    return error;
}

static ALWAYS_INLINE int scale(MPI_Count count, MPI_Aint unit, MPI_Aint *bytes)
{
    if (__builtin_mul_overflow(count, unit, bytes))
        return fail(MPI_ERR_ARG, "%lld elements of %lld bytes do not fit in 64 bits", (long long)count,
                    (long long)unit);
    return MPI_SUCCESS;
}

/* Starts a type with one block. */
static struct datatype *start_with(int combiner, MPI_Count length, struct datatype *oldtype)
{
    struct datatype *type = datatype_start(combiner, 1);
    contents_add_type(type, oldtype);
    datatype_add(type, 0, length, oldtype);
    return type;
}

int mpi_type_contiguous(MPI_Count count, struct datatype *oldtype, struct datatype **newtype, int large)
{
    struct datatype *type = start_with(MPI_COMBINER_CONTIGUOUS, count, oldtype);
    record(type, large, false, count);
    return finish(type, MPI_SUCCESS, 1, 0, newtype);
}

int mpi_type_vector(MPI_Count count, MPI_Count blocklength, MPI_Count stride, struct datatype *oldtype,
                    struct datatype **newtype, int large, int combiner)
{
    bool in_bytes = combiner == MPI_COMBINER_HVECTOR;
    MPI_Aint step;
    TRY(scale(stride, in_bytes ? 1 : oldtype->extent, &step));
    struct datatype *type = start_with(combiner, blocklength, oldtype);
    record(type, large, false, count);
    record(type, large, false, blocklength);
    record(type, large, in_bytes, stride);
    return finish(type, MPI_SUCCESS, count, step, newtype);
}

int mpi_type_create_resized(struct datatype *oldtype, MPI_Count lb, MPI_Count extent, struct datatype **newtype,
                            int large)
{
    if (__builtin_add_overflow(lb, extent, &(MPI_Aint){0}))
        return fail(MPI_ERR_ARG, "lb + extent does not fit in 64 bits");
    struct datatype *type = start_with(MPI_COMBINER_RESIZED, 1, oldtype);
    record(type, large, true, lb);
    record(type, large, true, extent);
    TRY(finish(type, MPI_SUCCESS, 1, 0, newtype));
    datatype_resize(type, lb, extent);
    return MPI_SUCCESS;
}

int mpi_type_dup(struct datatype *oldtype, struct datatype **newtype)
{
    struct datatype *type = start_with(MPI_COMBINER_DUP, 1, oldtype);
    TRY(finish(type, attributes_copy(&oldtype->object, &type->object), 1, 0, newtype));
    if (oldtype->is_committed)
        datatype_commit(type);
    return MPI_SUCCESS;
}

/* ---- Lists of blocks ---- */

struct block_list {
    int combiner;
    MPI_Count count;
    struct integers lengths, displacements;
    MPI_Count length;          /* of every block, if `lengths` is absent */
    struct datatype *type;     /* of every block; NULL for MPI_Type_create_struct */
    const MPI_Datatype *types; /* of each block, for MPI_Type_create_struct */
};

static ALWAYS_INLINE int add_block(struct datatype *type, const struct block_list *block_list, MPI_Count i,
                                   bool in_bytes)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a listing has one or the other */
    struct datatype *part = block_list->type ? block_list->type : datatype_of(block_list->types[i]);
    MPI_Count length = block_list->lengths.values ? integer_at(block_list->lengths, i) : block_list->length;
    MPI_Aint displacement;
    if (!part)
        return fail(MPI_ERR_TYPE, "types[%lld] is no datatype", (long long)i);
    if (length < 0)
        return fail(MPI_ERR_COUNT, "blocklengths[%lld] is %lld, which is negative", (long long)i, (long long)length);
    TRY(scale(integer_at(block_list->displacements, i), in_bytes ? 1 : part->extent, &displacement));
    if (!block_list->type)
        contents_add_type(type, part);
    datatype_add(type, displacement, length, part);
    return MPI_SUCCESS;
}

static int create_from_blocks(const struct block_list *block_list, bool large, struct datatype **newtype)
{
    int combiner = block_list->combiner, error = MPI_SUCCESS;
    bool in_bytes = combiner != MPI_COMBINER_INDEXED && combiner != MPI_COMBINER_INDEXED_BLOCK;
    struct datatype *type = datatype_start(combiner, block_list->count);
    record(type, large, false, block_list->count);
    if (combiner == MPI_COMBINER_INDEXED_BLOCK || combiner == MPI_COMBINER_HINDEXED_BLOCK)
        record(type, large, false, block_list->length);
    else
        record_all(type, large, false, block_list->lengths, block_list->count);
    record_all(type, large, in_bytes, block_list->displacements, block_list->count);
    if (block_list->type)
        contents_add_type(type, block_list->type);
    const struct block_list list = *block_list; /* a copy that no store can alias stays in registers */
    for (MPI_Count i = 0; i < list.count && !error; i++)
        error = add_block(type, &list, i, in_bytes);
    return finish(type, error, 1, 0, newtype);
}

int mpi_type_indexed(MPI_Count count, struct integers blocklengths, struct integers displacements,
                     struct datatype *oldtype, struct datatype **newtype, int large, int combiner)
{
    return create_from_blocks(&(struct block_list){combiner, count, blocklengths, displacements, .type = oldtype},
                              large, newtype);
}

int mpi_type_create_indexed_block(MPI_Count count, MPI_Count blocklength, struct integers displacements,
                                  struct datatype *oldtype, struct datatype **newtype, int large, int combiner)
{
    return create_from_blocks(&(struct block_list){combiner, count, {0}, displacements, blocklength, oldtype}, large,
                              newtype);
}

int mpi_type_create_struct(MPI_Count count, struct integers blocklengths, struct integers displacements,
                           const MPI_Datatype types[], struct datatype **newtype, int large)
{
    return create_from_blocks(
        &(struct block_list){MPI_COMBINER_STRUCT, count, blocklengths, displacements, .types = types}, large, newtype);
}

int mpi_type_hindexed(int count, int blocklengths[], MPI_Aint displacements[], struct datatype *oldtype,
                      struct datatype **newtype)
{
    return mpi_type_indexed(count, INTEGERS(blocklengths), INTEGERS(displacements), oldtype, newtype, false,
                            MPI_COMBINER_HINDEXED);
}

int mpi_type_struct(int count, int blocklengths[], MPI_Aint displacements[], MPI_Datatype types[],
                    struct datatype **newtype)
{
    return mpi_type_create_struct(count, INTEGERS(blocklengths), INTEGERS(displacements), types, newtype, false);
}

/* ---- Parts of arrays ---- */

/* The indices selected in a dimension of `size`: blocks of `length`, `step` apart, from `first` on. */
struct selection {
    MPI_Count size, first, length, step;
};

/* Adds a dimension: replaces *type with a type that holds the chosen elements of a row of *type. Releases the old
 * *type. */
static int select_along(struct datatype **type, struct selection chosen)
{
    struct datatype *item = *type, *cycles = NULL, *row = datatype_start(MPI_COMBINER_RESIZED, 2);
    MPI_Count rest = MAX(chosen.size - chosen.first, 0), length = MIN(chosen.length, rest);
    MPI_Count whole = length ? (rest - length) / chosen.step + 1 : 0;
    MPI_Aint extent;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): fail() never gives 0 */
    int error = scale(chosen.size, item->extent, &extent);
    contents_add_type(row, item);
    if (!error && whole == 1)
        datatype_add(row, chosen.first * item->extent, length, item);
    if (!error && whole > 1 &&
        !(error = mpi_type_vector(whole, length, chosen.step, item, &cycles, true, MPI_COMBINER_VECTOR))) {
        contents_add_type(row, cycles);
        datatype_add(row, chosen.first * item->extent, 1, cycles);
    }
    if (!error && whole && chosen.step < rest - (whole - 1) * chosen.step)
        datatype_add(row, (chosen.first + whole * chosen.step) * item->extent, rest - whole * chosen.step, item);
    object_release(cycles);
    object_release(item);
    TRY(finish(row, error, 1, 0, type));
    datatype_resize(row, 0, extent);
    return MPI_SUCCESS;
}

/* Builds type->shape from the selections, one dimension at a time, and frees `selections`. */
static int finish_array(struct datatype *type, int error, int ndims, struct selection *selections, int order,
                        struct datatype *oldtype, struct datatype **newtype)
{
    struct datatype *shape = object_hold(oldtype);
    if (!error && order != MPI_ORDER_C && order != MPI_ORDER_FORTRAN)
        error = fail(MPI_ERR_ARG, "order is %d, which is neither MPI_ORDER_C nor MPI_ORDER_FORTRAN", order);
    for (int i = 0; i < ndims && !error; i++)
        error = select_along(&shape, selections[order == MPI_ORDER_C ? ndims - 1 - i : i]);
    free(selections);
    contents_add_type(type, oldtype);
    type->shape = shape;
    if (!error)
        datatype_add(type, 0, 1, shape);
    return finish(type, error, 1, 0, newtype);
}

int mpi_type_create_subarray(int ndims, struct integers sizes, struct integers subsizes, struct integers starts,
                             int order, struct datatype *oldtype, struct datatype **newtype, int large)
{
    struct datatype *type = datatype_start(MPI_COMBINER_SUBARRAY, 1);
    struct selection *selections = allocate((size_t)ndims, sizeof *selections);
    int error = MPI_SUCCESS;
    for (int i = 0; i < ndims && !error; i++) {
        MPI_Count size = integer_at(sizes, i), length = integer_at(subsizes, i), first = integer_at(starts, i);
        if (size < 0 || length < 0 || first < 0 || first > size - length)
            error =
                fail(MPI_ERR_ARG, "in dimension %d, subsizes (%lld) from starts (%lld) do not lie within sizes (%lld)",
                     i, (long long)length, (long long)first, (long long)size);
        selections[i] = (struct selection){size, first, length, size};
    }
    contents_add(type, CONTENTS_INTEGERS, ndims);
    record_all(type, large, false, sizes, ndims);
    record_all(type, large, false, subsizes, ndims);
    record_all(type, large, false, starts, ndims);
    contents_add(type, CONTENTS_INTEGERS, order);
    return finish_array(type, error, ndims, selections, order, oldtype, newtype);
}

/* Describes any distribution as a block-cyclic one. */
static int distribute(int dimension, MPI_Count size, int how, int argument, int processes, int coordinate,
                      struct selection *selection)
{
    MPI_Count least = size / processes + (size % processes != 0), length = argument;
    if (how == MPI_DISTRIBUTE_NONE) {
        *selection = (struct selection){size, 0, size, size};
        return MPI_SUCCESS;
    }
    if (how != MPI_DISTRIBUTE_BLOCK && how != MPI_DISTRIBUTE_CYCLIC)
        return fail(MPI_ERR_ARG, "distribs[%d] is %d, which is no distribution", dimension, how);
    if (argument == MPI_DISTRIBUTE_DFLT_DARG)
        length = how == MPI_DISTRIBUTE_BLOCK ? least : 1;
    else if (argument < 1 || (how == MPI_DISTRIBUTE_BLOCK && argument < least))
        return fail(MPI_ERR_ARG, "dargs[%d] is %d, which is too small", dimension, argument);
    MPI_Aint step;
    TRY(scale(length, processes, &step));
    *selection = (struct selection){size, coordinate * length, length, step};
    return MPI_SUCCESS;
}

int mpi_type_create_darray(int size, int rank, int ndims, struct integers gsizes, const int distribs[],
                           const int dargs[], const int psizes[], int order, struct datatype *oldtype,
                           struct datatype **newtype, int large)
{
    if (rank < 0 || rank >= size)
        return fail(MPI_ERR_RANK, "rank is %d, but size is %d", rank, size);
    struct datatype *type = datatype_start(MPI_COMBINER_DARRAY, 1);
    struct selection *selections = allocate((size_t)ndims, sizeof *selections);
    int error = MPI_SUCCESS, rest = size;
    for (int i = 0; i < ndims && !error; i++) {
        if (psizes[i] < 1 || rest % psizes[i] || (i == ndims - 1 && rest != psizes[i]))
            error = fail(MPI_ERR_ARG, "psizes do not come to a size of %d", size);
        else if (integer_at(gsizes, i) < 0)
            error = fail(MPI_ERR_ARG, "gsizes[%d] is negative", i);
        else
            error = distribute(i, integer_at(gsizes, i), distribs[i], dargs[i], psizes[i],
                               rank / (rest /= psizes[i]) % psizes[i], &selections[i]);
    }
    record_all(type, false, false, INTEGERS(((int[]){size, rank, ndims})), 3);
    record_all(type, large, false, gsizes, ndims);
    record_all(type, false, false, INTEGERS(distribs), ndims);
    record_all(type, false, false, INTEGERS(dargs), ndims);
    record_all(type, false, false, INTEGERS(psizes), ndims);
    contents_add(type, CONTENTS_INTEGERS, order);
    return finish_array(type, error, ndims, selections, order, oldtype, newtype);
}
