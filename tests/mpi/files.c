/* Random views, buffers, hints and calls, against an array that stands for the file. Ranks' views may overlap: a byte's
 * new value depends on its offset alone. */
#include "disk.h"

enum { LARGEST_FILE = 1 << 19 };

struct access {
    struct model tile, element;
    struct sample memory;
    MPI_Offset displacement, position;
    MPI_Offset *offsets; /* of each byte of the memory's stream */
};

static struct {
    unsigned char bytes[LARGEST_FILE];
    size_t length;
} model;

/* The ranks' pieces of `length` bytes take turns, perhaps with a gap after each turn. */
static struct model interleaving_tile(int length, int gap, int owner)
{
    struct model tile = {.combiner = MPI_COMBINER_SUBARRAY, .count = 1, .ub = size * length + gap};
    MPI_Type_create_subarray(1, (int[]){(int)tile.ub}, &length, (int[]){owner * length}, MPI_ORDER_C, MPI_BYTE,
                             &tile.type);
    *(tile.cells = allocate(1, sizeof *tile.cells)) = (struct cell){(MPI_Aint)owner * length, length};
    return tile;
}

static bool goes_backward(const struct model *tile)
{
    for (int i = 1; i < tile->count; i++)
        if (tile->cells[i].place < tile->cells[i - 1].place)
            return true;
    return false;
}

static void check_refusal(const struct model *tile)
{
    MPI_File file;
    CHECK(MPI_File_open(MPI_COMM_SELF, PATH, MPI_MODE_RDONLY, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    check_error(MPI_File_set_view(file, 0, MPI_BYTE, tile->type, "native", MPI_INFO_NULL), MPI_ERR_TYPE,
                "filetype has a displacement that is lower");
    MPI_File_close(&file);
}

/* Tells whether MPI allows the view, and whether the access stays in the model. */
static bool find_offsets(struct access *access, bool writes, bool is_external)
{
    const struct model *tile = &access->tile;
    MPI_Offset position = 0, last = -1, end = access->position + access->memory.bytes;
    if (!tile->count || extent_of(tile) < 0 || (is_external && tile->is_padded))
        return false;
    if (goes_backward(tile)) {
        check_refusal(tile);
        return false;
    }
    for (MPI_Offset start = access->displacement; position < end || !position; start += extent_of(tile)) {
        for (const struct cell *cell = tile->cells; cell < tile->cells + tile->count; cell++) {
            for (MPI_Offset offset = start + cell->place; offset < start + cell->place + cell->bytes; last = offset++) {
                if (offset < 0 || offset >= LARGEST_FILE || (writes && offset <= last))
                    return false;
                if (position >= access->position && position < end)
                    access->offsets[position - access->position] = offset;
                position++;
            }
        }
    }
    return true;
}

static void access_free(struct access *access)
{
    model_free(&access->tile);
    model_free(&access->element);
    sample_free(&access->memory);
    free(access->offsets);
}

/* One for each rank. */
static struct access *draw_accesses(bool writes, bool is_external)
{
    struct access *accesses = allocate((size_t)size, sizeof *accesses);
    int length = draw_common(3) ? 0 : 1 + draw_common(draw_common(2) ? 16 : 3000),
        gap = draw_common(2) * draw_common(9);
    for (struct access *access = accesses; access < accesses + size;) {
        access->tile = length ? interleaving_tile(length, gap, (int)(access - accesses)) : draw_model(draw_common(4));
        MPI_Type_commit(&access->tile.type);
        access->memory = draw_sample(&access->element, draw_common(4) ? 2000 : 60000);
        access->displacement = length ? 7 : draw_common(draw_common(4) ? 300 : 100000);
        access->position = (MPI_Offset)draw_common(2) * draw_common(100);
        access->offsets = allocate((size_t)access->memory.bytes, sizeof *access->offsets);
        if (find_offsets(access, writes, is_external))
            access++;
        else
            access_free(access);
    }
    return accesses;
}

static void accesses_free(struct access *accesses)
{
    for (int i = 0; i < size; i++)
        access_free(&accesses[i]);
    free(accesses);
}

/* Sets the memory to what `image` has at its offsets, and returns how many cells lie whole before `length`. */
static int fill_memory(const struct access *access, const unsigned char *image, size_t length, bool is_external,
                       int *bytes)
{
    const struct sample *memory = &access->memory;
    *bytes = 0;
    for (int i = 0; i < memory->all.count; *bytes += memory->all.cells[i++].bytes) {
        struct cell cell = memory->all.cells[i];
        for (int j = 0; j < cell.bytes; j++) {
            size_t offset = (size_t)access->offsets[*bytes + j];
            unsigned char *place = &memory->memory[cell.place - memory->low + (is_external ? cell.bytes - 1 - j : j)];
            if (offset >= length) {
                /* A native read stops at the very byte, and a converted one before the element. */
                for (int k = 0; k < j && !is_external; k++, ++*bytes) {
                    CHECK(memory->blank[cell.place - memory->low + k] == place[k - j]);
                    memory->blank[cell.place - memory->low + k] = UNTOUCHED;
                }
                return i;
            }
            *place = image[offset];
        }
    }
    return memory->all.count;
}

enum way { AT, POINTER, NONBLOCKING, AT_ALL, ALL, NONBLOCKING_ALL, SPLIT, WAY_COUNT };

static int run(MPI_File file, const struct access *access, enum way way, bool writes, bool is_external, int *bytes)
{
    const struct sample *memory = &access->memory;
    void *buffer = origin(memory, writes ? memory->memory : memory->blank);
    MPI_Offset at = access->position, after;
    MPI_Status status;
    MPI_Request request;
    check_error(MPI_File_set_view(file, access->displacement, MPI_BYTE, access->tile.type,
                                  is_external ? "external32" : "native", MPI_INFO_NULL),
                MPI_SUCCESS, "");
    CHECK(MPI_File_seek(file, at, MPI_SEEK_SET) == MPI_SUCCESS);
#define DATA buffer, memory->count, memory->type
#define EITHER(head, tail, ...) \
    (writes ? MPI_File_##head##write##tail(file, __VA_ARGS__) : MPI_File_##head##read##tail(file, __VA_ARGS__))
    int error = way == AT                ? EITHER(, _at, at, DATA, &status)
                : way == POINTER         ? EITHER(, , DATA, &status)
                : way == NONBLOCKING     ? EITHER(i, _at, at, DATA, &request)
                : way == AT_ALL          ? EITHER(, _at_all_c, at, DATA, &status)
                : way == ALL             ? EITHER(, _all, DATA, &status)
                : way == NONBLOCKING_ALL ? EITHER(i, _all, DATA, &request)
                                         : EITHER(, _at_all_begin, at, DATA);
    if (!error && (way == NONBLOCKING || way == NONBLOCKING_ALL))
        error = MPI_Wait(&request, &status);
    if (!error && way == SPLIT)
        error = EITHER(, _at_all_end, buffer, &status);
    if (error)
        return error;
    MPI_Get_count(&status, MPI_BYTE, bytes);
    MPI_File_get_position(file, &after);
    CHECK(after == at + (way == POINTER || way == ALL || way == NONBLOCKING_ALL ? memory->bytes : 0));
    return MPI_SUCCESS;
}

static void check_write(MPI_File file, bool is_external)
{
    static unsigned char fresh[LARGEST_FILE], wanted[LARGEST_FILE];
    static bool owned[LARGEST_FILE];
    struct access *accesses = draw_accesses(true, is_external);
    enum way way = (enum way)draw_common(WAY_COUNT);
    size_t length = model.length, written_end = 0, own_end = 0, found_length;
    uint32_t salt = (uint32_t)draw_common(1000);
    memcpy(wanted, model.bytes, sizeof wanted);
    memset(owned, 0, sizeof owned);
    for (int owner = 0; owner < size; owner++) {
        for (int i = 0; i < accesses[owner].memory.bytes; i++) {
            /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): an access that was freed has been drawn again */
            size_t offset = (size_t)accesses[owner].offsets[i];
            wanted[offset] = fresh[offset] = (unsigned char)(mix((uint32_t)offset, salt) % UNTOUCHED);
            owned[offset] = true;
            length = offset < length ? length : offset + 1;
            written_end = offset < written_end ? written_end : offset + 1;
            own_end = owner == rank ? offset + 1 : own_end;
        }
    }
    int bytes;
    size_t full_from = draw_common(6) ? 0 : 1 + (size_t)draw_common((int)length + 1);
    fill_memory(&accesses[rank], fresh, LARGEST_FILE, is_external, &bytes);
    disk.full_from = (long)full_from;
    disk.owned = sieves_writes(file) ? NULL : owned;
    int error = run(file, &accesses[rank], way, true, is_external, &bytes);
    disk.full_from = 0;
    disk.owned = NULL;
    bool fails = full_from && (way >= AT_ALL ? written_end : own_end) > full_from;
    check_error(error, fails ? MPI_ERR_NO_SPACE : MPI_SUCCESS, fails ? PATH : "");
    CHECK(fails || bytes == accesses[rank].memory.bytes);

    unsigned char *found = file_load(&found_length);
    bool is_whole = !full_from || written_end <= full_from;
    CHECK(is_whole ? found_length == length : found_length >= model.length && found_length <= length);
    for (size_t i = 0; i < found_length; i++)
        if (found[i] != wanted[i] && (is_whole || found[i] != model.bytes[i]))
            fail("after a write in way %d, byte %zu is %d, not %d", way, i, found[i], wanted[i]);
    memcpy(model.bytes, found, model.length = found_length);
    free(found);
    accesses_free(accesses);
}

static void check_read(MPI_File file, bool is_external)
{
    struct access *accesses = draw_accesses(false, is_external);
    int bytes = -1, wanted_bytes;
    check_error(run(file, &accesses[rank], (enum way)draw_common(WAY_COUNT), false, is_external, &bytes), MPI_SUCCESS,
                "");
    int cells = fill_memory(&accesses[rank], model.bytes, model.length, is_external, &wanted_bytes);
    CHECK(bytes == wanted_bytes);
    check_arrival(&accesses[rank].memory, cells);
    accesses_free(accesses);
}

void check_files(void)
{
    static const char *const choices[] = {"automatic", "enable", "disable", " Enable\r\n"};
    static const char *const sizes[] = {"300", "4096", "10000", "1048576"}, *const counts[] = {"1", "2", "64"};
#define DRAW(array) array[draw_common(LENGTH(array))]
    const char *hints[] = {"romio_cb_read",
                           DRAW(choices),
                           "romio_cb_write",
                           DRAW(choices),
                           "romio_ds_read",
                           DRAW(choices),
                           "romio_ds_write",
                           DRAW(choices),
                           "ind_rd_buffer_size",
                           DRAW(sizes),
                           "ind_wr_buffer_size",
                           DRAW(sizes),
                           "cb_buffer_size",
                           DRAW(sizes),
                           "cb_nodes",
                           DRAW(counts),
                           "striping_unit",
                           DRAW(sizes),
                           NULL};
    memset(model.bytes, 0, sizeof model.bytes);
    model.length = (size_t)draw_common(draw_common(2) ? 1000 : 200000);
    for (size_t i = 0; i < model.length; i++)
        model.bytes[i] = (unsigned char)(mix((uint32_t)i, 4) % UNTOUCHED);
    file_store(model.bytes, model.length);
    MPI_File file = file_open(WORLD, hints);
    CHECK(MPI_File_set_atomicity(file, draw_common(8) == 0) == MPI_SUCCESS);
    disk.is_flaky = draw_common(3) == 0;
    check_write(file, draw_common(4) == 0);
    check_read(file, draw_common(4) == 0);
    CHECK(MPI_File_close(&file) == MPI_SUCCESS);
}
