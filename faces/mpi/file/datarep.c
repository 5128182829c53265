/* Data representations other than "native": external32, and those from MPI_Register_datarep. */
#include "file.h"

struct datarep {
    struct datarep *next;
    const char *name;
    MPI_Datarep_extent_function *extent; /* NULL in external32 */
    /* Indexed by `writes`; if this and convert_large are NULL, bytes are copied. */
    MPI_Datarep_conversion_function *convert[2];
    MPI_Datarep_conversion_function_c *convert_large[2];
    void *extra_state;
};

static struct datarep external32 = {.name = "external32"};
static struct datarep *_Atomic newest = &external32;

int datarep_find(const char *name, const struct datarep **found)
{
    for (*found = newest; *found && strcasecmp((*found)->name, name) != 0;)
        *found = (*found)->next;
    if (*found || strcasecmp(name, "native") == 0 || strcasecmp(name, "internal") == 0)
        return MPI_SUCCESS;
    return fail(MPI_ERR_UNSUPPORTED_DATAREP, "datarep is '%s', but must be native, internal, external32 or registered",
                name);
}

static int datarep_register(struct datarep added)
{
    const struct datarep *known;
    if (strlen(added.name) >= MPI_MAX_DATAREP_STRING)
        return fail(MPI_ERR_ARG, "datarep has more than %d bytes", MPI_MAX_DATAREP_STRING - 1);
    face_lock();
    bool is_new = datarep_find(added.name, &known) != MPI_SUCCESS;
    if (is_new) {
        added.next = newest;
        added.name = text_duplicate(added.name);
        newest = duplicate(&added, 1, sizeof added);
    }
    face_unlock();
    return is_new ? MPI_SUCCESS : fail(MPI_ERR_DUP_DATAREP, "datarep '%s' exists already", added.name);
}

int mpi_register_datarep(const char *datarep_name, MPI_Datarep_conversion_function *read_fn,
                         MPI_Datarep_conversion_function *write_fn, MPI_Datarep_extent_function *extent_fn,
                         void *extra_state)
{
    return datarep_register((struct datarep){NULL, datarep_name, extent_fn, {read_fn, write_fn}, {0}, extra_state});
}

int mpi_register_datarep_c(const char *datarep_name, MPI_Datarep_conversion_function_c *read_fn,
                           MPI_Datarep_conversion_function_c *write_fn, MPI_Datarep_extent_function *extent_fn,
                           void *extra_state)
{
    return datarep_register((struct datarep){NULL, datarep_name, extent_fn, {0}, {read_fn, write_fn}, extra_state});
}

/* ---- Sizes and places ---- */

static int stored_size(const struct datarep *datarep, const struct datatype *element, MPI_Aint *size)
{
    MPI_Datatype handle = (MPI_Datatype)element->object.handle;
    *size = element->external_size;
    if (datarep->extent && (datarep->extent(handle, size, datarep->extra_state) || *size < 1))
        return fail(MPI_ERR_CONVERSION, "datarep '%s' gives no size for %s", datarep->name, element->object.name);
    return MPI_SUCCESS;
}

/* Takes over the reference to `part`. */
static void add_part(struct datatype *type, MPI_Aint displacement, MPI_Count length, struct datatype *part)
{
    contents_add_type(type, part);
    datatype_add(type, displacement, length, part);
    object_release(part);
}

/* Finishes `copy` with the repeats, stride and explicit bounds of `type`, scaling distances by `to` / `from`. */
static int finish_like(struct datatype *copy, int error, const struct datatype *type, MPI_Aint to, MPI_Aint from,
                       struct datatype **created)
{
    if (error || (error = datatype_finish(copy, type->repeats, type->stride / from * to))) {
        object_release(copy);
        return error;
    }
    if (type->contents.combiner == MPI_COMBINER_RESIZED)
        datatype_resize(copy, type->lb / from * to, type->extent / from * to);
    *created = copy;
    return MPI_SUCCESS;
}

/* Copies a type whose displacements are all multiples of the extent of `item`, with `stored` in place of `item`. */
static int rescale(struct datatype *type, const struct datatype *item, struct datatype *stored,
                   struct datatype **created)
{
    if (type == item) {
        *created = object_hold(stored);
        return MPI_SUCCESS;
    }
    struct datatype *copy = datatype_start(MPI_COMBINER_HINDEXED, type->block_count), *part;
    MPI_Aint from = item->extent ? item->extent : 1;
    int error = MPI_SUCCESS;
    for (const struct block *block = type->blocks; block < type->blocks + type->block_count && !error; block++)
        if (!(error = rescale(block->type, item, stored, &part)))
            add_part(copy, block->displacement / from * stored->extent, block->length, part);
    TRY(finish_like(copy, error, type, stored->extent, from, created));
    if (!type->size && type->has_lb && type->has_ub) /* an empty type has no block to inherit its bounds from */
        datatype_resize(copy, type->lb / from * stored->extent, type->extent / from * stored->extent);
    return MPI_SUCCESS;
}

/* The constructor's numeric argument at `index`. Valid for constructors whose addresses follow all their integers. */
static MPI_Count argument(const struct contents *contents, MPI_Count index)
{
    int list = CONTENTS_INTEGERS;
    for (; index >= contents->lists[list].count; list++)
        index -= contents->lists[list].count;
    return contents->lists[list].items[index].number;
}

/* For constructors with byte displacements, which are not scaled. Reads them from type->contents, since type->blocks
 * merges blocks that are adjacent in memory. */
static int lay_out_list(const struct datarep *datarep, const struct datatype *type, struct datatype **created)
{
    const struct contents *contents = &type->contents;
    const union contents_item *types = contents->lists[CONTENTS_TYPES].items;
    MPI_Count count = argument(contents, 0), lengths = contents->combiner == MPI_COMBINER_HINDEXED_BLOCK ? 1 : count;
    struct datatype *copy = datatype_start(MPI_COMBINER_HINDEXED, count), *part = NULL;
    int error = MPI_SUCCESS;
    for (MPI_Count i = 0; i < count; i++) {
        if (i && (contents->combiner != MPI_COMBINER_STRUCT || types[i].type == types[i - 1].type))
            object_hold(part);
        else if ((error = datarep_lay_out(datarep, types[i].type, &part)))
            break;
        add_part(copy, argument(contents, 1 + lengths + i), argument(contents, 1 + i % lengths), part);
    }
    return finish_like(copy, error, type, 1, 1, created);
}

/* A file has no padding, so the members of a pair adjoin. */
static int lay_out_predefined(const struct datarep *datarep, struct datatype *type, struct datatype **created)
{
    MPI_Aint total = 0, size;
    if (!type->size) { /* MPI_LB or MPI_UB */
        *created = type;
        return MPI_SUCCESS;
    }
    if (!type->block_count)
        TRY(stored_size(datarep, type, &total));
    for (const struct block *block = type->blocks; block < type->blocks + type->block_count; block++) {
        TRY(stored_size(datarep, block->type, &size));
        total += block->length * size;
    }
    return mpi_type_contiguous(total, datatype_of(MPI_BYTE), created, true);
}

int datarep_lay_out(const struct datarep *datarep, struct datatype *type, struct datatype **created)
{
    int combiner = type->contents.combiner;
    if (!datarep) {
        *created = object_hold(type);
        return MPI_SUCCESS;
    }
    if (type->depth >= SHALLOW_DEPTH)
        return fail(MPI_ERR_TYPE,
                    "a datatype is nested %zu deep, but outside the native representation the limit is %d", type->depth,
                    SHALLOW_DEPTH - 1);
    if (type->object.predefined)
        return lay_out_predefined(datarep, type, created);
    if (combiner == MPI_COMBINER_STRUCT || combiner == MPI_COMBINER_HINDEXED || combiner == MPI_COMBINER_HINDEXED_BLOCK)
        return lay_out_list(datarep, type, created);
    struct datatype *item = type->contents.lists[CONTENTS_TYPES].items->type, *stored;
    TRY(datarep_lay_out(datarep, item, &stored));
    if (combiner == MPI_COMBINER_HVECTOR || combiner == MPI_COMBINER_RESIZED) {
        struct datatype *copy = datatype_start(MPI_COMBINER_HINDEXED, 1);
        add_part(copy, 0, combiner == MPI_COMBINER_HVECTOR ? argument(&type->contents, 1) : 1, stored);
        return finish_like(copy, MPI_SUCCESS, type, 1, 1, created);
    }
    int error = rescale(type, item, stored, created);
    object_release(stored);
    return error;
}

/* ---- Converting ---- */

struct fitting {
    struct walk walk;
    const struct datarep *datarep;
    size_t room;
    struct chunk chunk;
    bool is_full;
    int error;
};

static void fit_runs(struct walk *walk, const struct runs *runs)
{
    struct fitting *fitting = (struct fitting *)walk;
    MPI_Aint size;
    if (fitting->is_full || fitting->error || (fitting->error = stored_size(fitting->datarep, runs->type, &size)))
        return;
    size_t available = (size_t)(runs->bytes / runs->type->size * runs->count);
    size_t taken = MIN(available, (fitting->room - fitting->chunk.stored_bytes) / (size_t)size);
    fitting->chunk.bytes += taken * (size_t)runs->type->size;
    fitting->chunk.stored_bytes += taken * (size_t)size;
    fitting->is_full = taken < available;
}

int datarep_fit(const struct datarep *datarep, const struct data *data, size_t room, struct chunk *chunk)
{
    struct fitting fitting = {{fit_runs, .is_typed = true}, datarep, room, {chunk->offset}};
    datatype_walk(&fitting.walk, data->type, data->origin, (MPI_Count)chunk->offset, (MPI_Count)chunk->bytes);
    *chunk = fitting.chunk;
    return fitting.error;
}

int datarep_convert(const struct datarep *datarep, const struct data *data, struct chunk chunk, void *stored,
                    bool writes)
{
    MPI_Datarep_conversion_function *convert = datarep->convert[writes];
    MPI_Datarep_conversion_function_c *convert_large = datarep->convert_large[writes];
    if (!chunk.bytes)
        return MPI_SUCCESS;
    if (datarep == &external32) {
        writes ? external_pack(data, chunk.offset, stored, chunk.bytes)
               : external_unpack(data, chunk.offset, stored, chunk.bytes);
        return MPI_SUCCESS;
    }
    if (!convert && !convert_large && chunk.bytes == chunk.stored_bytes) {
        writes ? data_pack(data, chunk.offset, stored, chunk.bytes)
               : data_unpack(data, chunk.offset, stored, chunk.bytes);
        return MPI_SUCCESS;
    }
    MPI_Datatype handle = (MPI_Datatype)data->type->object.handle;
    MPI_Count first = length_convert(data->type, (MPI_Count)chunk.offset, true);
    MPI_Count count = length_convert(data->type, (MPI_Count)chunk.offset + (MPI_Count)chunk.bytes, true) - first;
    void *buffer = (void *)data->origin, *state = datarep->extra_state;
    if (convert ? convert(buffer, handle, (int)count, stored, first, state)
                : !convert_large || convert_large(buffer, handle, count, stored, first, state))
        return fail(MPI_ERR_CONVERSION, "datarep '%s' could not convert the data", datarep->name);
    return MPI_SUCCESS;
}
