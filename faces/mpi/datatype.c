/* The shape and bounds of a datatype, and what can be asked about one. */
#include "datatype.h"

/* The outermost call releases the deep types in a loop, since a recursion would overflow the stack. */
static void release_part(struct datatype *part)
{
    static _Thread_local struct {
        struct datatype **types;
        size_t count, capacity;
    } due;
    if (!part || part->depth < SHALLOW_DEPTH) {
        object_release(part);
        return;
    }
    bool is_outermost = !due.types;
    if (is_outermost || due.count == due.capacity)
        due.types = reallocate(due.types, due.capacity = 2 * due.capacity + 4, sizeof(struct datatype *));
    due.types[due.count++] = part;
    if (!is_outermost)
        return;
    while (due.count)
        object_release(due.types[--due.count]);
    free(due.types);
    due.types = NULL;
    due.capacity = 0;
}

static void datatype_destroy(void *self)
{
    struct datatype *type = self;
    attributes_destroy(&type->object);
    for (MPI_Count i = 0; i < type->contents.lists[CONTENTS_TYPES].count; i++)
        release_part(type->contents.lists[CONTENTS_TYPES].items[i].type);
    for (int list = 0; list < CONTENTS_LISTS; list++)
        free(type->contents.lists[list].items);
    release_part(type->shape);
    free(type->blocks);
}

/* Returns the first of `added` new items. */
static union contents_item *contents_append(struct datatype *type, int list, MPI_Count added)
{
    MPI_Count count = type->contents.lists[list].count, *capacity = &type->contents.lists[list].capacity;
    union contents_item **items = &type->contents.lists[list].items;
    if (count + added > *capacity)
        *items = reallocate(*items, (size_t)(*capacity = 2 * count + added + 3), sizeof **items);
    type->contents.lists[list].count += added;
    return &(*items)[count];
}

void contents_add(struct datatype *type, int list, MPI_Count number)
{
    contents_append(type, list, 1)->number = number;
}

void contents_add_all(struct datatype *type, int list, struct integers numbers, MPI_Count count)
{
    union contents_item *items = count > 0 ? contents_append(type, list, count) : NULL;
    for (MPI_Count i = 0; i < count; i++)
        items[i].number = integer_at(numbers, i);
}

void contents_add_type(struct datatype *type, struct datatype *part)
{
    contents_append(type, CONTENTS_TYPES, 1)->type = object_hold(part);
    type->depth = MAX(type->depth, part->depth + 1);
}

struct datatype *datatype_start(int combiner, MPI_Count most_blocks)
{
    struct datatype *type = object_create(KIND_DATATYPE, sizeof *type, datatype_destroy);
    type->contents.combiner = combiner;
    type->blocks = reallocate(NULL, (size_t)most_blocks, sizeof *type->blocks);
    return type;
}

SHORT_PATH void datatype_add(struct datatype *type, MPI_Aint displacement, MPI_Count length, struct datatype *part)
{
    if (length && (part->size || part->has_lb || part->has_ub))
        type->blocks[type->block_count++] = (struct block){displacement, length, 0, part};
}

/* A lower or upper bound. Explicit bounds (MPI_LB, MPI_UB, MPI_Type_create_resized) override those that the data
 * implies. */
struct bound {
    int128 value;
    enum { NO_BOUND, IMPLIED_BOUND, EXPLICIT_BOUND } strength;
};

static void bound_widen(struct bound *bound, int direction, int128 value, bool is_explicit)
{
    unsigned strength = is_explicit ? EXPLICIT_BOUND : IMPLIED_BOUND;
    if (strength > bound->strength || (strength == bound->strength && (value - bound->value) * direction > 0))
        *bound = (struct bound){value, strength};
}

static bool fits(int128 value)
{
    return value >= INT64_MIN && value <= INT64_MAX;
}

static bool find_bounds(struct datatype *type)
{
    struct bound lb = {0}, ub = {0}, true_lb = {0}, true_ub = {0};
    int128 reach = (int128)(type->repeats - 1) * type->stride;
    for (const struct block *block = type->blocks, *end = block + type->block_count; block < end; block++) {
        const struct datatype *part = block->type;
        MPI_Aint lowest = block->displacement, highest = lowest;
        for (; block + 1 < end && block[1].type == part && block[1].length == block->length; block++) {
            lowest = MIN(lowest, block[1].displacement); /* of like blocks, only the outermost count */
            highest = MAX(highest, block[1].displacement);
        }
        int128 span = (int128)(block->length - 1) * part->extent;
        if (!fits(span) || !fits(reach))
            return false;
        int128 low = lowest + MIN(span, 0) + MIN(reach, 0);
        int128 high = highest + MAX(span, 0) + MAX(reach, 0);
        bound_widen(&lb, -1, low + part->lb, part->has_lb);
        bound_widen(&ub, 1, high + part->lb + part->extent, part->has_ub);
        if (part->size) {
            bound_widen(&true_lb, -1, low + part->true_lb, false);
            bound_widen(&true_ub, 1, high + part->true_lb + part->true_extent, false);
        }
        type->alignment = MAX(type->alignment, part->alignment);
        type->depth = MAX(type->depth, part->depth + 1);
    }
    type->has_lb = lb.strength == EXPLICIT_BOUND;
    type->has_ub = ub.strength == EXPLICIT_BOUND;
    int128 extent = ub.value - lb.value;
    if (type->contents.combiner == MPI_COMBINER_STRUCT && !type->has_ub && extent > 0) /* as C pads a struct */
        extent += (type->alignment - extent % type->alignment) % type->alignment;
    type->lb = (MPI_Aint)lb.value;
    type->extent = (MPI_Aint)extent;
    type->true_lb = (MPI_Aint)true_lb.value;
    type->true_extent = (MPI_Aint)(true_ub.value - true_lb.value);
    return fits(lb.value) && fits(ub.value) && fits(extent) && fits(true_lb.value) && fits(true_ub.value) &&
           fits(true_ub.value - true_lb.value);
}

/* Computes the sizes, drops the blocks that only gave bounds, and merges adjacent blocks. Returns false on overflow. */
static bool find_sizes(struct datatype *type)
{
    struct block *kept = type->blocks;
    const struct block *block = type->blocks, *end = block + type->block_count;
    MPI_Count period = 0, bytes;
    int128 elements = 0, external = 0;
    type->has_only_runs = true;
    while (block < end) { /* once for each row of blocks that have one type */
        const struct datatype *part = block->type;
        const struct block *first_kept = kept;
        MPI_Count size = part->size, extent = part->extent, start = period;
        bool has_long_block = false;
        for (; block < end && block->type == part; block++) {
            MPI_Count at = period, length = block->length;
            if (__builtin_mul_overflow(length, size, &bytes) || __builtin_add_overflow(period, bytes, &period))
                return false;
            if (!size)
                continue;
            if (kept > first_kept && kept[-1].displacement + (int128)kept[-1].length * extent == block->displacement)
                kept[-1].length += length;
            else
                *kept++ = (struct block){block->displacement, length, at, block->type};
            has_long_block |= kept[-1].length > 1;
        }
        if (!size)
            continue;
        type->basic = !start || type->basic == part->basic ? part->basic : NULL;
        type->has_only_runs &= has_long_block ? part->is_contiguous : part->is_dense;
        elements += (int128)((period - start) / size) * part->elements;
        external += (int128)((period - start) / size) * part->external_size;
    }
    type->block_count = kept - type->blocks;
    type->period = period;
    type->elements = (MPI_Count)(elements * type->repeats);
    type->external_size = (MPI_Count)(external * type->repeats);
    return !__builtin_mul_overflow(period, type->repeats, &type->size);
}

static bool is_dense(const struct datatype *type)
{
    for (const struct block *block = type->blocks; block < type->blocks + type->block_count; block++)
        if (!type->has_only_runs || block->displacement + block->type->true_lb != type->true_lb + block->start)
            return false;
    return type->repeats <= 1 || !type->size || type->stride == type->period;
}

static bool is_nonmonotonic(const struct datatype *type)
{
    MPI_Aint end = type->true_lb;
    for (const struct block *block = type->blocks; block < type->blocks + type->block_count; block++) {
        const struct datatype *part = block->type;
        MPI_Aint start = block->displacement + part->true_lb;
        if (part->is_nonmonotonic || start < end || (block->length > 1 && part->extent < part->true_extent))
            return true;
        end = start + (block->length - 1) * part->extent + part->true_extent;
    }
    return type->repeats > 1 && type->stride < end - type->true_lb;
}

/* Sets last_displacement, which is valid if the result is false. The first displacement is then true_lb. */
static bool goes_backward(struct datatype *type)
{
    MPI_Aint last = type->true_lb;
    for (const struct block *block = type->blocks; block < type->blocks + type->block_count; block++) {
        const struct datatype *part = block->type;
        if (part->goes_backward || block->displacement + part->true_lb < last ||
            (block->length > 1 && part->extent < part->last_displacement - part->true_lb))
            return true;
        last = block->displacement + (block->length - 1) * part->extent + part->last_displacement;
    }
    if (!type->block_count)
        return false;
    type->last_displacement = last + (type->repeats - 1) * type->stride;
    return type->repeats > 1 && type->stride < last - type->true_lb;
}

int datatype_finish(struct datatype *type, MPI_Count repeats, MPI_Aint stride)
{
    type->repeats = repeats;
    type->stride = stride;
    type->alignment = 1;
    if (!repeats)
        type->block_count = 0;
    if (!find_bounds(type) || !find_sizes(type))
        return fail(MPI_ERR_ARG, "the new datatype's size or bounds do not fit in 64 bits");
    type->is_dense = is_dense(type);
    type->is_nonmonotonic = is_nonmonotonic(type);
    type->goes_backward = goes_backward(type);
    type->is_contiguous = type->is_dense && (type->extent == type->size || !type->size);
    return MPI_SUCCESS;
}

void datatype_resize(struct datatype *type, MPI_Aint lb, MPI_Aint extent)
{
    type->lb = lb;
    type->extent = extent;
    type->has_lb = type->has_ub = true;
    type->is_contiguous = type->is_dense && (extent == type->size || !type->size);
}

void datatype_commit(struct datatype *type)
{
    type->is_committed = true;
    type->is_plain = type->is_contiguous && !type->true_lb;
}

int mpi_type_commit(struct datatype **datatype)
{
    if (!(*datatype)->is_committed)
        datatype_commit(*datatype);
    return MPI_SUCCESS;
}

int mpi_type_free(struct datatype **datatype)
{
    struct object *object = &(*datatype)->object;
    if (!object->predefined && object->references == 1) /* the destructor could not return a callback's error */
        TRY(attributes_delete(object));
    TRY(mpi_object_free(&object));
    *datatype = NULL;
    return MPI_SUCCESS;
}

/* ---- Queries ---- */

int mpi_type_size(struct datatype *datatype, MPI_Count *size)
{
    *size = datatype->size;
    return MPI_SUCCESS;
}

int mpi_type_get_extent(struct datatype *datatype, MPI_Count *lb, MPI_Count *extent)
{
    *lb = datatype->lb;
    *extent = datatype->extent;
    return MPI_SUCCESS;
}

int mpi_type_get_true_extent(struct datatype *datatype, MPI_Count *true_lb, MPI_Count *true_extent)
{
    *true_lb = datatype->true_lb;
    *true_extent = datatype->true_extent;
    return MPI_SUCCESS;
}

int mpi_type_extent(struct datatype *datatype, MPI_Aint *extent)
{
    *extent = datatype->extent;
    return MPI_SUCCESS;
}

int mpi_type_bound(struct datatype *datatype, MPI_Aint *displacement, int upper)
{
    *displacement = datatype->lb + (upper ? datatype->extent : 0);
    return MPI_SUCCESS;
}

int mpi_type_get_envelope_c(struct datatype *datatype, MPI_Count *num_integers, MPI_Count *num_addresses,
                            MPI_Count *num_large_counts, MPI_Count *num_datatypes, int *combiner)
{
    MPI_Count *counts[] = {num_integers, num_addresses, num_large_counts, num_datatypes};
    for (int list = 0; list < CONTENTS_LISTS; list++)
        *counts[list] = datatype->contents.lists[list].count;
    *combiner = datatype->contents.combiner;
    return MPI_SUCCESS;
}

int mpi_type_get_envelope(struct datatype *datatype, int *num_integers, int *num_addresses, int *num_datatypes,
                          int *combiner)
{
    MPI_Count integers, addresses, large_counts, datatypes;
    mpi_type_get_envelope_c(datatype, &integers, &addresses, &large_counts, &datatypes, combiner);
    if (large_counts)
        return fail(MPI_ERR_TYPE, "datatype was made by a large-count function, so it needs MPI_Type_get_envelope_c");
    *num_integers = count_narrow(integers);
    *num_addresses = count_narrow(addresses);
    *num_datatypes = count_narrow(datatypes);
    return MPI_SUCCESS;
}

int mpi_type_get_contents_c(struct datatype *datatype, MPI_Count max_integers, MPI_Count max_addresses,
                            MPI_Count max_large_counts, MPI_Count max_datatypes, int integers[], MPI_Aint addresses[],
                            MPI_Count large_counts[], MPI_Datatype datatypes[])
{
    static const char *const names[] = {"max_integers", "max_addresses", "max_large_counts", "max_datatypes"};
    const MPI_Count room[] = {max_integers, max_addresses, max_large_counts, max_datatypes};
    const struct contents *contents = &datatype->contents;
    if (contents->combiner == MPI_COMBINER_NAMED)
        return fail(MPI_ERR_TYPE, "datatype is predefined, and has no contents");
    for (int list = 0; list < CONTENTS_LISTS; list++)
        if (room[list] < contents->lists[list].count)
            return fail(MPI_ERR_ARG, "%s is %lld, but must be %lld or more", names[list], (long long)room[list],
                        (long long)contents->lists[list].count);
    for (int list = 0; list < CONTENTS_LISTS; list++) {
        for (MPI_Count i = 0; i < contents->lists[list].count; i++) {
            union contents_item item = contents->lists[list].items[i];
            switch (list) {
            case CONTENTS_INTEGERS: integers[i] = (int)item.number; break;
            case CONTENTS_ADDRESSES: addresses[i] = item.number; break;
            case CONTENTS_LARGE_COUNTS: large_counts[i] = item.number; break;
            default: datatypes[i] = (MPI_Datatype)object_give(KIND_DATATYPE, object_hold(item.type));
            }
        }
    }
    return MPI_SUCCESS;
}

int mpi_get_address(const void *location, MPI_Aint *address)
{
    *address = (MPI_Aint)location;
    return MPI_SUCCESS;
}

MPI_Aint mpi_aint_add(MPI_Aint base, MPI_Aint disp)
{
    return (MPI_Aint)((uintptr_t)base + (uintptr_t)disp);
}

MPI_Aint mpi_aint_diff(MPI_Aint addr1, MPI_Aint addr2)
{
    return (MPI_Aint)((uintptr_t)addr1 - (uintptr_t)addr2);
}
