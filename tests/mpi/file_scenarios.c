/* What random accesses do not reach: pointers, errors, the number of system calls, and representations. */
#include "disk.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

void check_file_pointers(void)
{
    enum { RECORDS = 200 };
    MPI_Offset offset, end = size * (size + 1) / 2;
    MPI_Request requests[2];
    MPI_File file;
    size_t length;
    int mine[64], seen[64] = {0};
    for (int i = 0; i <= rank; i++)
        mine[i] = rank;
    file_store("", 0);
    file = file_open(WORLD, NULL);
    FINE(MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL));
    FINE(MPI_File_write_ordered(file, mine, rank + 1, MPI_INT, IGNORED));
    for (int i = 0; i < RECORDS; i++)
        FINE(MPI_File_write_shared(file, &rank, 1, MPI_INT, IGNORED));
    int *stored = (int *)file_load(&length), *next = stored;
    CHECK(length == (size_t)(end + (MPI_Offset)RECORDS * size) * sizeof(int));
    for (int owner = 0; owner < size; owner++)
        for (int i = 0; i <= owner; i++)
            CHECK(*next++ == owner);
    for (int i = 0; i < RECORDS * size; i++)
        CHECK(++seen[*next++] <= RECORDS);
    free(stored);
    FINE(MPI_File_seek_shared(file, (MPI_Offset)-RECORDS * size, MPI_SEEK_END));
    FINE(MPI_File_get_position_shared(file, &offset));
    CHECK(offset == end);

    FINE(MPI_File_set_size(file, (MPI_Offset)sizeof(int) * (4 * size + 1)));
    set_striped_view(file, MPI_INT, 2, 2 * size, "native");
    FINE(MPI_File_seek(file, 0, MPI_SEEK_END));
    FINE(MPI_File_get_position(file, &offset));
    CHECK(offset == 4 + (rank == 0));
    FINE(MPI_File_get_byte_offset(file, 3, &offset));
    CHECK(offset == (MPI_Offset)sizeof(int) * (2 * size + 2 * rank + 1));

    /* An independent access ends although a collective before it cannot. */
    if (rank)
        MPI_Bcast(seen, 1, MPI_INT, 0, WORLD);
    FINE(MPI_File_iwrite_at_all(file, 0, mine, 1, MPI_INT, &requests[0]));
    FINE(MPI_File_iwrite_at(file, 1, mine, 1, MPI_INT, &requests[1]));
    FINE(MPI_Wait(&requests[1], IGNORED));
    if (rank == 0)
        MPI_Bcast(seen, 1, MPI_INT, 0, WORLD);
    FINE(MPI_Wait(&requests[0], IGNORED));
    FINE(MPI_File_close(&file));

    file_store("12345", 5);
    FINE(MPI_File_open(WORLD, "ufs:" PATH, MPI_MODE_WRONLY | MPI_MODE_APPEND | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL,
                       &file));
    FINE(MPI_File_get_position(file, &offset));
    FINE(MPI_File_get_position_shared(file, &end));
    CHECK(offset == 5 && end == 5);
    FINE(MPI_File_preallocate(file, 9000));
    FINE(MPI_File_get_size(file, &end));
    FINE(MPI_File_close(&file));
    CHECK(end == 9000 && file == MPI_FILE_NULL);
    check_error(MPI_File_open(MPI_COMM_SELF, PATH, MPI_MODE_RDONLY, MPI_INFO_NULL, &file), MPI_ERR_NO_SUCH_FILE, PATH);

    file_store("", 0);
    file_open(WORLD, NULL); /* and MPI_Finalize finds it open */
}

void check_file_errors(void)
{
    MPI_File file;
    int data[2] = {0}, last = rank == size - 1;
#define OPEN(path, amode) MPI_File_open(WORLD, path, amode, MPI_INFO_NULL, &file)
    file_store("", 0);
    check_error(OPEN("no such", MPI_MODE_RDONLY), MPI_ERR_NO_SUCH_FILE, "MPI_File_open: ");
    check_error(OPEN(last ? "no such" : PATH, MPI_MODE_RDONLY), MPI_ERR_NO_SUCH_FILE, "'no such'");
    check_error(OPEN(PATH, MPI_MODE_WRONLY | MPI_MODE_CREATE | MPI_MODE_EXCL), MPI_ERR_FILE_EXISTS, PATH);
    check_error(OPEN(".", MPI_MODE_RDONLY), MPI_ERR_BAD_FILE, "'.'");
    check_error(OPEN(PATH, MPI_MODE_RDONLY | MPI_MODE_CREATE), MPI_ERR_AMODE, "amode");
    check_error(OPEN(PATH, 0), MPI_ERR_AMODE, "amode");
    if (size > 1) {
        check_error(OPEN(PATH, last ? MPI_MODE_RDONLY : MPI_MODE_RDWR), MPI_ERR_NOT_SAME, "amode");
        /* Only rank 0 creates, so the next check still finds no such file. */
        check_error(OPEN(last ? "no such" : PATH, MPI_MODE_RDWR | MPI_MODE_CREATE), MPI_ERR_NO_SUCH_FILE, "'no such'");
    }
    check_error(MPI_File_delete("no such", MPI_INFO_NULL), MPI_ERR_NO_SUCH_FILE, "'no such'");
    check_error(MPI_File_sync(MPI_FILE_NULL), MPI_ERR_FILE, "fh is MPI_FILE_NULL");

    FINE(OPEN(PATH, MPI_MODE_RDONLY));
    check_error(MPI_File_write(file, data, 1, MPI_INT, IGNORED), MPI_ERR_READ_ONLY, PATH);
    FINE(MPI_File_close(&file));
    FINE(OPEN(PATH, MPI_MODE_WRONLY | MPI_MODE_SEQUENTIAL));
    check_error(MPI_File_read_shared(file, data, 1, MPI_INT, IGNORED), MPI_ERR_ACCESS, PATH);
    check_error(MPI_File_seek(file, 0, MPI_SEEK_SET), MPI_ERR_UNSUPPORTED_OPERATION, "MPI_MODE_SEQUENTIAL");
    FINE(MPI_File_close(&file));

    file = file_open(WORLD, NULL);
    check_error(MPI_File_set_view(file, 0, MPI_INT, last ? MPI_SHORT : MPI_INT, "native", MPI_INFO_NULL), MPI_ERR_TYPE,
                "filetype");
    check_error(MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "xdr", MPI_INFO_NULL), MPI_ERR_UNSUPPORTED_DATAREP, "xdr");
    FINE(MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL));
    check_error(MPI_File_write(file, data, 1, MPI_SHORT, IGNORED), MPI_ERR_TYPE, "whole number of etypes");
    check_error(MPI_File_write_at(file, INT64_MAX / 2, data, 1, MPI_INT, IGNORED), MPI_ERR_ARG, "offset");
    check_error(MPI_File_write_at_all(file, last ? -1 : 0, data, 1, MPI_INT, IGNORED), MPI_ERR_ARG, "offset is -1");
    check_error(MPI_File_write_ordered(file, data, last ? -1 : 1, MPI_INT, IGNORED), MPI_ERR_COUNT, "count is -1");
    check_error(MPI_File_read_all_end(file, data, IGNORED), MPI_ERR_IO, "no split collective");
    check_error(MPI_File_seek(file, -1, MPI_SEEK_SET), MPI_ERR_ARG, "offset is -1");
    FINE(MPI_File_close(&file));
}

/* On a file system of 1 MiB. */
void check_full_disk(void)
{
    char *data = allocate(2 * MIB, 1);
    file_store("", 0);
    MPI_File file = file_open(WORLD, (const char *[]){"cb_nodes", "1", NULL});
    set_striped_view(file, MPI_BYTE, 8, 8 * size, "native");
    check_error(MPI_File_write_all(file, data, 2 * MIB, MPI_BYTE, IGNORED), MPI_ERR_NO_SPACE, "'" PATH "': No space");
    check_error(MPI_File_preallocate(file, 8 * MIB), MPI_ERR_NO_SPACE, PATH);
    FINE(MPI_File_set_size(file, 0));
    FINE(MPI_File_write_at_all(file, 0, data, 1000, MPI_BYTE, IGNORED));

    /* Pieces with gaps go through a mapping, past the end of the file or into its holes. */
    set_striped_view(file, MPI_BYTE, 64, 128 * size, "native");
    for (int pass = 0; pass < 4; pass++) {
        FINE(MPI_File_set_size(file, 0));
        FINE(MPI_File_set_size(file, pass % 2 ? 64 * MIB : 0));
        check_error((pass < 2 ? MPI_File_write_at : MPI_File_write_at_all)(file, 0, data, 2 * MIB, MPI_BYTE, IGNORED),
                    MPI_ERR_NO_SPACE, "'" PATH "': No space");
    }
    FINE(MPI_File_close(&file));
    free(data);
}

static long peak_bytes(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss << 10;
}

/* Millions of pieces take few calls, none larger than the hinted buffers, and little memory. */
void check_file_calls(void)
{
    enum { BYTES = 16 << 20, BUFFER = 256 << 10 };
    char *data = memset(allocate(BYTES, 1), 1, BYTES);
    file_store("", 0);
    MPI_File file = file_open(WORLD, (const char *[]){"cb_buffer_size", "524288", "cb_nodes", "1", "ind_rd_buffer_size",
                                                      "262144", "ind_wr_buffer_size", "262144", NULL});
    set_striped_view(file, MPI_BYTE, 4, 4 * size, "native");
    long before = peak_bytes(), sections = (long)size * (BYTES / BUFFER);
    FINE(MPI_File_write_at_all(file, 0, data, BYTES, MPI_BYTE, IGNORED));
    FINE(MPI_File_read_at_all(file, 0, data, BYTES, MPI_BYTE, IGNORED));
    CHECK(disk.calls == (rank ? 0 : 2 * sections));
    disk.calls = 0;
    FINE(MPI_File_read_at(file, 0, data, BYTES, MPI_BYTE, IGNORED));
    CHECK(disk.calls == sections);
    FINE(MPI_File_write_at(file, 0, data, BYTES, MPI_BYTE, IGNORED));
    CHECK(disk.calls <= sections + BYTES / 4 / 1000); /* a mapping takes a thousand pieces for each pwrite() */
    FINE(MPI_File_close(&file));
    file = file_open(WORLD, (const char *[]){"romio_ds_write", "enable", "ind_wr_buffer_size", "262144", NULL});
    set_striped_view(file, MPI_BYTE, 4, 4 * size, "native");
    disk.calls = 0;
    FINE(MPI_File_write_at(file, 0, data, BYTES, MPI_BYTE, IGNORED));
    CHECK(disk.calls == 2 * sections && disk.largest_call <= BUFFER && peak_bytes() - before < BYTES / 2);
    FINE(MPI_File_close(&file));

    /* The last rank is a client of NFS, so even the host that has the disk maps nothing. */
    disk.is_remote = rank == size - 1;
    file = file_open(WORLD, NULL);
    set_striped_view(file, MPI_BYTE, 1, 2 * size, "native");
    disk.calls = disk.largest_call = 0;
    FINE(MPI_File_write_at(file, 0, data, 100, MPI_BYTE, IGNORED));
    CHECK(disk.calls == 100 && disk.largest_call == 1);
    FINE(MPI_File_close(&file));
    free(data);
}

/* One call, past what the kernel takes in one. */
void check_huge_file(void)
{
    const size_t bytes = 2 * GIB + 12345;
    char *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MPI_Status status;
    MPI_Count moved;
    CHECK(data != MAP_FAILED);
    for (size_t at = 0; at < bytes; at += 64 * MIB)
        data[at] = (char)(1 + at / (64 * MIB));
    file_store("", 0);
    MPI_File file = file_open(WORLD, NULL);
    FINE(MPI_File_write_at_c(file, 1, data, (MPI_Count)bytes, MPI_BYTE, IGNORED));
    FINE(MPI_File_read_at_c(file, 2, data + 1, (MPI_Count)bytes, MPI_BYTE, &status));
    MPI_Get_count_c(&status, MPI_BYTE, &moved);
    CHECK(moved == (MPI_Count)bytes - 1 && data[2 * GIB] == 33 && data[GIB] == 17 && data[bytes - 1] == 0);
    FINE(MPI_File_close(&file));
    FINE(MPI_File_delete(PATH, MPI_INFO_NULL));
}

/* ---- Representations ---- */

static int one_byte_each(MPI_Datatype type, MPI_Aint *extent, void *state)
{
    *extent = 1;
    return type != MPI_INT || state != &disk;
}

static int locked_chunks;

static int narrow(void *memory, MPI_Datatype type, int count, void *stored, MPI_Offset first, void *state)
{
    struct flock lock = {.l_type = F_WRLCK};
    int descriptor = open(PATH, O_RDONLY);
    CHECK(fcntl(descriptor, F_OFD_GETLK, &lock) == 0 && close(descriptor) == 0);
    locked_chunks += lock.l_type != F_UNLCK;
    for (int i = 0; i < count; i++)
        ((char *)stored)[i] = (char)((int *)memory)[first + i];
    return type != MPI_INT || state != &disk;
}

static int widen(void *memory, MPI_Datatype type, int count, void *stored, MPI_Offset first, void *state)
{
    for (int i = 0; i < count; i++)
        ((int *)memory)[first + i] = ((unsigned char *)stored)[i];
    return type != MPI_INT || state != &disk;
}

void check_representations(void)
{
    enum { COUNT = 1200000 }; /* more than is converted at a time */
    long longs[] = {-2 - rank, 258}, back[3] = {0};
    MPI_Aint extent;
    MPI_Status status;
    MPI_Datatype spaced;
    size_t length;
    int count;
    file_store("", 0);
    MPI_File file = file_open(WORLD, NULL);
    set_striped_view(file, MPI_LONG, 1, size, "external32"); /* in which a long has four bytes */
    FINE(MPI_File_write_at_all(file, 0, longs, 2, MPI_LONG, IGNORED));
    unsigned char *found = file_load(&length);
    CHECK(length == 8 * (size_t)size && memcmp(found, "\xff\xff\xff\xfe", 4) == 0);
    CHECK(memcmp(found + length - 4, "\0\0\1\2", 4) == 0);
    free(found);
    FINE(MPI_File_read_at_all(file, 0, back, 3, MPI_LONG, &status));
    MPI_Get_count(&status, MPI_LONG, &count);
    CHECK(count == 2 && back[0] == longs[0] && back[1] == 258 && back[2] == 0);
    MPI_Type_create_hindexed_block(2, 1, (MPI_Aint[]){0, 8}, MPI_LONG, &spaced);
    FINE(MPI_File_get_type_extent(file, spaced, &extent));
    CHECK(extent == 12);
    MPI_Type_free(&spaced);

    /* A part of an array that is empty still has the array's bounds. */
    MPI_Datatype empty;
    MPI_Type_create_darray(4, 3, 1, (int[]){3}, (int[]){MPI_DISTRIBUTE_BLOCK}, (int[]){MPI_DISTRIBUTE_DFLT_DARG},
                           (int[]){4}, MPI_ORDER_C, MPI_LONG, &empty);
    MPI_Type_create_hvector(2, 2, 100, empty, &spaced);
    FINE(MPI_File_get_type_extent(file, spaced, &extent));
    CHECK(extent == 100 + 2 * 3 * 4);
    MPI_Type_free(&spaced);
    MPI_Type_free(&empty);

    FINE(MPI_Register_datarep("narrow", widen, narrow, one_byte_each, &disk));
    check_error(MPI_Register_datarep("narrow", widen, narrow, one_byte_each, NULL), MPI_ERR_DUP_DATAREP, "narrow");
    int *values = allocate(COUNT, sizeof *values), own_count = rank ? 10 : COUNT;
    for (int i = 0; i < COUNT; i++)
        values[i] = (i + rank) % 251;
    set_striped_view(file, MPI_INT, 1, size, "narrow");
    FINE(MPI_File_write_at_all(file, 0, values, own_count, MPI_INT, IGNORED));
    memset(values, 0, COUNT * sizeof *values);
    FINE(MPI_File_read_at_all(file, 0, values, own_count, MPI_INT, IGNORED));
    found = file_load(&length);
    for (int i = 0; i < own_count; i++)
        CHECK(values[i] == (i + rank) % 251 && found[i * size + rank] == values[i]);

    /* In atomic mode, no other access comes between the chunks. */
    locked_chunks = 0;
    FINE(MPI_File_set_atomicity(file, true));
    FINE(MPI_File_write_at_all(file, 0, values, own_count, MPI_INT, IGNORED));
    CHECK(locked_chunks == (rank ? 1 : 2));
    check_error(MPI_File_write_at(file, 0, longs, 1, MPI_LONG, IGNORED), MPI_ERR_CONVERSION, "MPI_LONG");
    FINE(MPI_File_close(&file));
    free(found);
    free(values);
}
