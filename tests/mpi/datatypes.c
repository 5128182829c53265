/* Random nested datatypes, against a model that lists every element's place. */
#include "checks.h"

enum { MOST_CELLS = 40000, MOST_BLOCKS = 4, UNTOUCHED = 0xee };

struct cell {
    MPI_Aint place;
    int bytes;
};

struct model {
    MPI_Datatype type;
    int combiner, count;
    struct cell *cells;
    MPI_Aint lb, ub;
    bool is_bounded, is_resized; /* it has bounds at all; they were set outright */
};

static MPI_Aint extent_of(const struct model *model)
{
    return model->ub - model->lb;
}

static void add_cell(struct model *model, struct cell cell)
{
    if ((model->count & (model->count - 1)) == 0)
        CHECK((model->cells = realloc(model->cells, (2 * (size_t)model->count + 1) * sizeof cell)));
    model->cells[model->count++] = cell;
}

/* Appends `length` elements of `part`. */
static void add_block(struct model *model, MPI_Aint place, int length, const struct model *part)
{
    for (int i = 0; i < length && part->is_bounded; i++, place += extent_of(part)) {
        for (int j = 0; j < part->count; j++)
            add_cell(model, (struct cell){place + part->cells[j].place, part->cells[j].bytes});
        if (model->is_resized && !part->is_resized)
            continue;
        bool replaces = !model->is_bounded || (part->is_resized && !model->is_resized);
        model->lb = replaces || place + part->lb < model->lb ? place + part->lb : model->lb;
        model->ub = replaces || place + part->ub > model->ub ? place + part->ub : model->ub;
        model->is_bounded = true;
        model->is_resized = part->is_resized;
    }
}

static void set_bounds(struct model *model, MPI_Aint lb, MPI_Aint extent)
{
    model->lb = lb;
    model->ub = lb + extent;
    model->is_bounded = model->is_resized = true;
}

static void model_free(struct model *model)
{
    if (model->combiner != MPI_COMBINER_NAMED)
        MPI_Type_free(&model->type);
    free(model->cells);
}

static struct model draw_model(int depth);

static void draw_vector(struct model *model, const struct model *part)
{
    int count = draw_common(8) ? 1 + draw_common(4) : draw_common(1 + MOST_CELLS / 4 / (part->count + 4));
    int length = draw_common(16) ? 1 + draw_common(3) : 0,
        stride = (length + draw_common(3)) * (draw_common(4) ? 1 : -1);
    MPI_Aint step = stride * extent_of(part);
    if (model->combiner == MPI_COMBINER_VECTOR)
        MPI_Type_vector(count, length, stride, part->type, &model->type);
    else
        MPI_Type_create_hvector_c(count, length, step += draw_common(3), part->type, &model->type);
    for (int i = 0; i < count; i++)
        add_block(model, i * step, length, part);
}

static void draw_list(struct model *model, const struct model *part, int depth)
{
    int how = model->combiner, count = 1 + draw_common(MOST_BLOCKS), lengths[MOST_BLOCKS], indices[MOST_BLOCKS];
    int length = 1 + draw_common(3), next = draw_common(5) - 2, alignment = 1;
    MPI_Aint places[MOST_BLOCKS], end = draw_common(16) - 8;
    MPI_Datatype types[MOST_BLOCKS];
    struct model members[MOST_BLOCKS];
    for (int i = 0; i < count; i++) {
        const struct model *its = how == MPI_COMBINER_STRUCT ? (members[i] = draw_model(depth - 1), &members[i]) : part;
        bool in_bytes = how != MPI_COMBINER_INDEXED && how != MPI_COMBINER_INDEXED_BLOCK;
        lengths[i] = how == MPI_COMBINER_INDEXED_BLOCK || how == MPI_COMBINER_HINDEXED_BLOCK ? length : draw_common(4);
        indices[i] = draw_common(6) ? next : -next - 4;
        next += lengths[i] + draw_common(2);
        places[i] = in_bytes ? end - its->lb : indices[i] * extent_of(its);
        end += lengths[i] * extent_of(its) + draw_common(2) * draw_common(9);
        types[i] = its->type;
        add_block(model, places[i], lengths[i], its);
    }
    switch (how) {
    case MPI_COMBINER_INDEXED: MPI_Type_indexed(count, lengths, indices, part->type, &model->type); break;
    case MPI_COMBINER_HINDEXED: MPI_Type_create_hindexed(count, lengths, places, part->type, &model->type); break;
    case MPI_COMBINER_INDEXED_BLOCK:
        MPI_Type_create_indexed_block(count, length, indices, part->type, &model->type);
        break;
    case MPI_COMBINER_HINDEXED_BLOCK:
        MPI_Type_create_hindexed_block(count, length, places, part->type, &model->type);
        break;
    default:
        MPI_Type_create_struct(count, lengths, places, types, &model->type);
        for (int i = 0; i < count; i++)
            model_free(&members[i]);
        for (int i = 0; i < model->count; i++)
            alignment = model->cells[i].bytes > alignment ? model->cells[i].bytes : alignment;
        while (!model->is_resized && extent_of(model) % alignment)
            model->ub++;
    }
}

/* Goes through all of an array's elements, and asks of each whether it belongs. */
static void draw_array(struct model *model, const struct model *part)
{
    int dimensions = 1 + draw_common(3), order = draw_common(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, total = 1;
    int sizes[3], lengths[3], starts[3], ways[3], arguments[3], grid[3], coordinates[3], processes = 1, own = 0;
    for (int d = 0; d < dimensions; d++) {
        total *= sizes[d] = 1 + draw_common(dimensions == 1 ? 12 : 5);
        starts[d] = draw_common(sizes[d]);
        lengths[d] = 1 + draw_common(sizes[d] - starts[d]);
        ways[d] = (int[]){MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC}[draw_common(3)];
        processes *= grid[d] = ways[d] == MPI_DISTRIBUTE_NONE ? 1 : 1 + draw_common(3);
        own = own * grid[d] + (coordinates[d] = draw_common(grid[d]));
        int usual = ways[d] == MPI_DISTRIBUTE_CYCLIC ? 1 : (sizes[d] + grid[d] - 1) / grid[d], extra = draw_common(3);
        arguments[d] = extra ? usual + extra - 1 : MPI_DISTRIBUTE_DFLT_DARG;
        if (model->combiner == MPI_COMBINER_DARRAY)
            lengths[d] = extra ? arguments[d] : usual;
    }
    if (model->combiner == MPI_COMBINER_SUBARRAY)
        MPI_Type_create_subarray(dimensions, sizes, lengths, starts, order, part->type, &model->type);
    else
        MPI_Type_create_darray(processes, own, dimensions, sizes, ways, arguments, grid, order, part->type,
                               &model->type);
    for (int element = 0; element < total; element++) {
        bool belongs = true;
        for (int i = 0, rest = element; i < dimensions; i++) {
            int d = order == MPI_ORDER_C ? dimensions - 1 - i : i, at = rest % sizes[d];
            rest /= sizes[d];
            belongs &= model->combiner == MPI_COMBINER_SUBARRAY ? at >= starts[d] && at < starts[d] + lengths[d]
                                                                : at / lengths[d] % grid[d] == coordinates[d];
        }
        add_block(model, element * extent_of(part), belongs, part);
    }
    set_bounds(model, 0, total * extent_of(part));
}

static struct model draw_model(int depth)
{
    static const int combiners[] = {
        MPI_COMBINER_DUP,      MPI_COMBINER_CONTIGUOUS,    MPI_COMBINER_VECTOR,         MPI_COMBINER_HVECTOR,
        MPI_COMBINER_INDEXED,  MPI_COMBINER_INDEXED_BLOCK, MPI_COMBINER_HINDEXED_BLOCK, MPI_COMBINER_HINDEXED,
        MPI_COMBINER_SUBARRAY, MPI_COMBINER_DARRAY,        MPI_COMBINER_RESIZED,        MPI_COMBINER_STRUCT};
    if (depth <= 0) {
        int order = draw_common(4), bytes = 1 << order;
        struct model model = {(MPI_Datatype[]){MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE}[order], MPI_COMBINER_NAMED,
                              .ub = bytes, .is_bounded = true};
        add_cell(&model, (struct cell){0, bytes});
        return model;
    }
    struct model part = draw_model(depth - 1), model = {.combiner = combiners[draw_common(LENGTH(combiners))]};
    int count = 1 + draw_common(4);
    if (part.count > MOST_CELLS / 125)
        model.combiner = MPI_COMBINER_DUP;
    switch (model.combiner) {
    case MPI_COMBINER_DUP:
        MPI_Type_dup(part.type, &model.type);
        add_block(&model, 0, 1, &part);
        break;
    case MPI_COMBINER_CONTIGUOUS:
        MPI_Type_contiguous(count, part.type, &model.type);
        add_block(&model, 0, count, &part);
        break;
    case MPI_COMBINER_RESIZED:
        add_block(&model, 0, 1, &part);
        set_bounds(&model, part.lb + draw_common(5) - 2,
                   extent_of(&part) + draw_common(12) - (extent_of(&part) > 2 ? 2 : 0));
        MPI_Type_create_resized(part.type, model.lb, extent_of(&model), &model.type);
        break;
    case MPI_COMBINER_VECTOR:
    case MPI_COMBINER_HVECTOR: draw_vector(&model, &part); break;
    case MPI_COMBINER_SUBARRAY:
    case MPI_COMBINER_DARRAY: draw_array(&model, &part); break;
    default: draw_list(&model, &part, depth);
    }
    model_free(&part); /* which the new type must outlive */
    return model;
}

/* Some elements of a type in memory, and what must come of them. */
struct sample {
    struct model all;
    MPI_Datatype type;
    int count, bytes;
    MPI_Aint low;
    size_t span;
    bool overlaps;
    unsigned char *memory, *stream, *scratch, *blank;
};

static void measure(const struct model *model, int *bytes, MPI_Aint *low, MPI_Aint *high)
{
    *bytes = 0;
    *low = *high = model->count ? model->cells[0].place : 0;
    for (const struct cell *cell = model->cells; cell < model->cells + model->count; *bytes += cell++->bytes) {
        *low = cell->place < *low ? cell->place : *low;
        *high = cell->place + cell->bytes > *high ? cell->place + cell->bytes : *high;
    }
}

static void *origin(const struct sample *sample, const unsigned char *memory)
{
    return (void *)((uintptr_t)memory - (uintptr_t)sample->low);
}

static struct sample sample_create(const struct model *model, int count)
{
    struct sample sample = {.type = model->type, .count = count};
    MPI_Aint high;
    add_block(&sample.all, 0, count, model);
    measure(&sample.all, &sample.bytes, &sample.low, &high);
    sample.span = (size_t)(high - sample.low);
    sample.memory = allocate(sample.span, 1);
    sample.blank = allocate(sample.span, 1);
    sample.stream = allocate((size_t)sample.bytes, 1);
    sample.scratch = allocate((size_t)sample.bytes, 1);
    for (size_t i = 0; i < sample.span; i++)
        sample.memory[i] = (unsigned char)(mix((uint32_t)i, 2) % UNTOUCHED);
    for (int i = 0, at = 0; i < sample.all.count; i++) {
        for (int j = 0; j < sample.all.cells[i].bytes; j++) {
            MPI_Aint place = sample.all.cells[i].place + j - sample.low;
            sample.stream[at++] = sample.memory[place];
            sample.overlaps |= sample.blank[place]++;
        }
    }
    memset(sample.blank, UNTOUCHED, sample.span);
    return sample;
}

/* The first `cells` have arrived in the blank memory, and nothing else has. It is blank again afterward. */
static void check_arrival(const struct sample *sample, int cells)
{
    for (const struct cell *cell = sample->all.cells; cell < sample->all.cells + cells; cell++) {
        MPI_Aint place = cell->place - sample->low;
        CHECK(memcmp(sample->blank + place, sample->memory + place, (size_t)cell->bytes) == 0);
        memset(sample->blank + place, UNTOUCHED, (size_t)cell->bytes);
    }
    for (size_t i = 0; i < sample->span; i++)
        CHECK(sample->blank[i] == UNTOUCHED);
}

static void check_stream(const struct sample *sample)
{
    CHECK(memcmp(sample->scratch, sample->stream, (size_t)sample->bytes) == 0);
    memset(sample->scratch, UNTOUCHED, (size_t)sample->bytes);
}

static void check_packing(const struct sample *sample)
{
    void *full = origin(sample, sample->memory), *blank = origin(sample, sample->blank);
    int position = 0;
    MPI_Pack(full, sample->count, sample->type, sample->scratch, sample->bytes, &position, WORLD);
    CHECK(position == sample->bytes);
    check_stream(sample);

    MPI_Aint end = 0;
    MPI_Pack_external("external32", full, sample->count, sample->type, sample->scratch, sample->bytes, &end);
    CHECK(end == sample->bytes);
    for (int i = 0, at = 0; i < sample->all.count; at += sample->all.cells[i++].bytes)
        for (int j = 0; j < sample->all.cells[i].bytes; j++)
            CHECK(sample->scratch[at + j] == sample->stream[at + sample->all.cells[i].bytes - 1 - j]);
    if (sample->overlaps)
        return;
    MPI_Unpack_external("external32", sample->scratch, end, &(MPI_Aint){0}, blank, sample->count, sample->type);
    check_arrival(sample, sample->all.count);
    MPI_Unpack(sample->stream, sample->bytes, &(int){0}, blank, sample->count, sample->type, WORLD);
    check_arrival(sample, sample->all.count);
}

static void check_transfers(const struct sample *sample)
{
    void *full = origin(sample, sample->memory), *blank = origin(sample, sample->blank);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size, count = sample->count;
    MPI_Status status;
    MPI_Sendrecv(full, count, sample->type, next, 0, sample->scratch, sample->bytes, MPI_PACKED, previous, 0, WORLD,
                 &status);
    check_stream(sample);
    if (sample->overlaps)
        return;
    MPI_Sendrecv(full, count, sample->type, next, 0, blank, count, sample->type, previous, 0, WORLD, &status);
    check_arrival(sample, sample->all.count);

    /* A message may end after any element. */
    int cells = draw_common(sample->all.count + 1), bytes = 0, got;
    for (int i = 0; i < cells; i++)
        bytes += sample->all.cells[i].bytes;
    MPI_Sendrecv(sample->stream, bytes, MPI_PACKED, next, 0, blank, count, sample->type, previous, 0, WORLD, &status);
    check_arrival(sample, cells);
    MPI_Get_elements(&status, sample->type, &got);
    CHECK(got == cells);
    MPI_Get_count(&status, sample->type, &got);
    int each = sample->all.count / count;
    CHECK(got == (!cells ? 0 : cells % each ? MPI_UNDEFINED : cells / each));

    int root = draw_common(size);
    if (draw_own(2)) {
        MPI_Bcast(rank == root ? full : blank, count, sample->type, root, WORLD);
        check_arrival(sample, rank == root ? 0 : sample->all.count);
    } else {
        MPI_Bcast(rank == root ? sample->stream : sample->scratch, sample->bytes, MPI_PACKED, root, WORLD);
        if (rank != root)
            check_stream(sample);
    }
}

void check_datatypes(void)
{
    struct model model = draw_model(1 + draw_common(4));
    MPI_Aint lb, extent, low, high;
    MPI_Count unused;
    int bytes, got;
    measure(&model, &bytes, &low, &high);
    MPI_Type_commit(&model.type);
    MPI_Type_size(model.type, &got);
    CHECK(got == bytes);
    MPI_Type_get_extent(model.type, &lb, &extent);
    CHECK(lb == model.lb && extent == extent_of(&model));
    MPI_Type_get_true_extent(model.type, &lb, &extent);
    CHECK(lb == low && extent == high - low);
    MPI_Type_get_envelope_c(model.type, &unused, &unused, &unused, &unused, &got);
    CHECK(got == model.combiner);

    int most = draw_common(8) ? 3 : (int)(MOST_CELLS * 8 / (8 + bytes + llabs(extent_of(&model))));
    struct sample sample = sample_create(&model, 1 + draw_common(most + 1));
    check_packing(&sample);
    check_transfers(&sample);
    void *blocks[] = {sample.all.cells, sample.memory, sample.blank, sample.stream, sample.scratch};
    for (size_t i = 0; i < LENGTH(blocks); i++)
        free(blocks[i]);
    model_free(&model);
}
