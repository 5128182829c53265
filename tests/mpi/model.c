#include "model.h"

enum { MAX_BLOCKS = 4 };

MPI_Aint extent_of(const struct model *model)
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
        model->is_padded |= part->is_padded;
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

void model_free(struct model *model)
{
    if (model->combiner != MPI_COMBINER_NAMED)
        MPI_Type_free(&model->type);
    free(model->cells);
}

static void draw_vector(struct model *model, const struct model *part)
{
    int count = draw_common(8) ? 1 + draw_common(4) : draw_common(1 + MAX_CELLS / 4 / (part->count + 4));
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
    int how = model->combiner, count = 1 + draw_common(MAX_BLOCKS), lengths[MAX_BLOCKS], indices[MAX_BLOCKS];
    int length = 1 + draw_common(3), next = draw_common(5) - 2, alignment = 1;
    MPI_Aint places[MAX_BLOCKS], end = draw_common(16) - 8;
    MPI_Datatype types[MAX_BLOCKS];
    struct model members[MAX_BLOCKS];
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
        for (; !model->is_resized && extent_of(model) % alignment; model->ub++)
            model->is_padded = true;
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

struct model draw_model(int depth)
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
    if (part.count > MAX_CELLS / 125)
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

void measure(const struct model *model, int *bytes, MPI_Aint *low, MPI_Aint *high)
{
    *bytes = 0;
    *low = *high = model->count ? model->cells[0].place : 0;
    for (const struct cell *cell = model->cells; cell < model->cells + model->count; *bytes += cell++->bytes) {
        *low = cell->place < *low ? cell->place : *low;
        *high = cell->place + cell->bytes > *high ? cell->place + cell->bytes : *high;
    }
}

void *origin(const struct sample *sample, const unsigned char *memory)
{
    return (void *)((uintptr_t)memory - (uintptr_t)sample->low);
}

struct sample sample_create(const struct model *model, int count)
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

void check_arrival(const struct sample *sample, int cells)
{
    for (const struct cell *cell = sample->all.cells; cell < sample->all.cells + cells; cell++) {
        MPI_Aint place = cell->place - sample->low;
        CHECK(memcmp(sample->blank + place, sample->memory + place, (size_t)cell->bytes) == 0);
        memset(sample->blank + place, UNTOUCHED, (size_t)cell->bytes);
    }
    for (size_t i = 0; i < sample->span; i++)
        CHECK(sample->blank[i] == UNTOUCHED);
}

void sample_free(struct sample *sample)
{
    free(sample->all.cells);
    free(sample->memory);
    free(sample->blank);
    free(sample->stream);
    free(sample->scratch);
}

struct sample draw_sample(struct model *model, int most_bytes)
{
    for (;; model_free(model)) {
        *model = draw_model(draw_common(4));
        MPI_Type_commit(&model->type);
        struct sample sample = sample_create(model, draw_common(1 + most_bytes / 8 / (model->count + 1)) + 1);
        if (!sample.overlaps)
            return sample;
        sample_free(&sample);
    }
}
