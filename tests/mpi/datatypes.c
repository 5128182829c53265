/* Random nested datatypes, against their models. */
#include "model.h"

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

    int most = draw_common(8) ? 3 : (int)(MAX_CELLS * 8 / (8 + bytes + llabs(extent_of(&model))));
    struct sample sample = sample_create(&model, 1 + draw_common(most + 1));
    check_packing(&sample);
    check_transfers(&sample);
    sample_free(&sample);
    model_free(&model);
}

/* Each level adds an int to the one before it, as a loop over a list would. No call may recurse that deep. */
void check_deep_types(void)
{
    enum { DEPTH = 100000, PART = DEPTH / 2 + 1 };
    int *data = allocate(4 * DEPTH, sizeof *data), *got = allocate(4 * DEPTH, sizeof *got), elements;
    MPI_Datatype type = MPI_INT, next;
    MPI_Status status;
    for (int i = 1; i < DEPTH; i++) {
        MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 2L * i * sizeof(int)}, (MPI_Datatype[]){type, MPI_INT},
                               &next);
        if (i > 1)
            MPI_Type_free(&type);
        type = next;
    }
    MPI_Type_commit(&type);
    for (int i = 0; i < 4 * DEPTH; i++)
        data[i] = i + 1;
    MPI_Sendrecv(data, 2, type, rank, 0, got, 2 * DEPTH, MPI_INT, rank, 0, WORLD, &status);
    for (int i = 0; i < 2 * DEPTH; i++)
        CHECK(got[i] == 2 * i + (i < DEPTH));
    memset(got, 0, 4 * DEPTH * sizeof *got);
    MPI_Sendrecv(data, PART, MPI_INT, rank, 0, got, 1, type, rank, 0, WORLD, &status);
    for (int i = 0; i < 2 * DEPTH; i++)
        CHECK(got[i] == (i % 2 || i / 2 >= PART ? 0 : i / 2 + 1));
    MPI_Get_elements(&status, type, &elements);
    CHECK(elements == PART);

    MPI_File file;
    MPI_File_open(WORLD, "deep", MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "external32", MPI_INFO_NULL);
    check_error(MPI_File_write(file, data, 1, type, &status), MPI_ERR_TYPE, "nested 99999 deep");
    MPI_File_close(&file);
    MPI_Type_free(&type);
    free(data);
    free(got);
}
