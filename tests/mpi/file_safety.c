/* That nothing in a file is lost: neither what MPI wrote, nor what others wrote beside it. */
#include "disk.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum way { INDEPENDENT, NONBLOCKING, SHARED, CONVERTED, ATOMIC, COLLECTIVE, WAY_COUNT };

static void write_in_way(MPI_File file, enum way way, const char *data, int bytes)
{
    MPI_Request request;
    if (way == NONBLOCKING) {
        FINE(MPI_File_iwrite_at(file, 0, data, bytes, MPI_BYTE, &request));
        FINE(MPI_Wait(&request, IGNORED));
    } else if (way == SHARED) {
        FINE(MPI_File_seek_shared(file, 0, MPI_SEEK_SET));
        FINE(MPI_File_write_shared(file, data, bytes, MPI_BYTE, IGNORED));
    } else {
        FINE((way == COLLECTIVE ? MPI_File_write_at_all : MPI_File_write_at)(file, 0, data, bytes, MPI_BYTE, IGNORED));
    }
}

/* Whether the last rank has come to a barrier that the others have started. It is the same on all of `comm`. */
static bool has_arrived(MPI_Request *barrier, MPI_Comm comm)
{
    int flag;
    MPI_Test(barrier, &flag, IGNORED);
    MPI_Allreduce(MPI_IN_PLACE, &flag, 1, MPI_INT, MPI_MIN, comm);
    return flag;
}

/* The last rank fills its pieces once, with no MPI and no lock, while the others write theirs again and again. */
static void write_beside_posix_writer(MPI_Comm writers, enum way way, int length)
{
    enum { COUNT = 300 };
    char *data = memset(allocate(COUNT, (size_t)length), rank + 1, COUNT * (size_t)length);
    MPI_Request barrier;
    file_store("", 0);
    if (rank == size - 1) {
        int descriptor = open(PATH, O_WRONLY);
        MPI_Barrier(WORLD);
        for (off_t i = 0; i < COUNT; i++)
            CHECK(pwrite(descriptor, data, (size_t)length, (i * size + rank) * length) == length);
        CHECK(close(descriptor) == 0);
        MPI_Ibarrier(WORLD, &barrier);
        MPI_Wait(&barrier, IGNORED);
    } else {
        MPI_File file = file_open(way == SHARED ? MPI_COMM_SELF : writers, NULL);
        set_striped_view(file, MPI_BYTE, length, length * size, way == CONVERTED ? "external32" : "native");
        FINE(MPI_File_set_atomicity(file, way == ATOMIC));
        MPI_Barrier(WORLD);
        MPI_Ibarrier(WORLD, &barrier);
        do
            write_in_way(file, way, data, COUNT * length);
        while (!has_arrived(&barrier, writers));
        FINE(MPI_File_close(&file));
    }
    check_stripes(length, COUNT);
    free(data);
}

void check_file_gaps(void)
{
    MPI_Comm writers;
    MPI_Comm_split(WORLD, rank == size - 1, 0, &writers);
    for (enum way way = 0; way < WAY_COUNT; way++)
        for (int length = 1; length < 5000; length *= 50)
            write_beside_posix_writer(writers, way, length);
    MPI_Comm_free(&writers);
}

/* Through a handle of its own, rank 0 writes into the gaps that the others rewrite: byte by byte, and by mappings. */
void check_file_sieving(void)
{
    enum { COUNT = 300 };
    char data[COUNT];
    memset(data, rank + 1, COUNT);
    for (int step = 1; step <= 100; step *= 100) {
        file_store("", 0);
        MPI_File file = file_open(MPI_COMM_SELF, rank ? (const char *[]){"romio_ds_write", "enable", NULL} : NULL);
        MPI_Request barrier;
        set_striped_view(file, MPI_BYTE, 1, size, "native");
        MPI_Barrier(WORLD);
        for (int i = 0; rank == 0 && i < COUNT; i += step)
            FINE(MPI_File_write_at(file, i, data, step, MPI_BYTE, IGNORED));
        MPI_Ibarrier(WORLD, &barrier);
        do
            write_in_way(file, INDEPENDENT, data, rank ? COUNT : 0);
        while (!has_arrived(&barrier, MPI_COMM_SELF));
        FINE(MPI_File_close(&file));
        check_stripes(1, COUNT);
    }
}

static int lowest_free_descriptor(void)
{
    int descriptor = open("/dev/null", O_RDONLY);
    CHECK(close(descriptor) == 0);
    return descriptor;
}

/* Dense pieces go through mappings, which must not show. */
void check_file_mappings(void)
{
    enum { PIECE = 24, COUNT = 100000 }; /* over several mappings, with pieces that lie across their ends */
    char *data = memset(allocate(COUNT, PIECE), rank + 1, (size_t)COUNT * PIECE);
    struct stat facts;
    struct rlimit limit;
    file_store("", 0);
    MPI_File file = file_open(WORLD, NULL);
    set_striped_view(file, MPI_BYTE, PIECE, PIECE * size, "native");
    write_in_way(file, INDEPENDENT, data, COUNT * PIECE);
    check_stripes(PIECE, COUNT);

    CHECK(rank || utimensat(AT_FDCWD, PATH, (struct timespec[2]){0}, 0) == 0);
    MPI_Barrier(WORLD);
    write_in_way(file, INDEPENDENT, data, 1000 * PIECE);
    CHECK(stat(PATH, &facts) == 0 && facts.st_mtime > 0);

    /* The file shrinks under each mapping. A store of the library's own would raise SIGBUS. */
    disk.is_shrinking = true;
    write_in_way(file, INDEPENDENT, data, 5000 * PIECE);
    disk.is_shrinking = false;

    /* With no descriptor to spare. */
    FINE(MPI_File_set_size(file, 0));
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)lowest_free_descriptor(), limit.rlim_max}) == 0);
    write_in_way(file, INDEPENDENT, data, 5000 * PIECE);
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    check_stripes(PIECE, 5000);
    FINE(MPI_File_close(&file));
    free(data);
}

/* ---- Closing ---- */

static long syncs_in_close(MPI_File *file)
{
    disk.syncs = 0;
    FINE(MPI_File_close(file));
    return disk.syncs;
}

static MPI_File open_and_write(const char *path, int amode)
{
    MPI_File file;
    FINE(MPI_File_open(WORLD, path, MPI_MODE_WRONLY | amode, MPI_INFO_NULL, &file));
    FINE(MPI_File_write_at(file, rank, "x", 1, MPI_BYTE, IGNORED));
    return file;
}

static void check_late_error(atomic_int *place, int number, int amode, int wanted, const char *words)
{
    MPI_File file = open_and_write(PATH, amode);
    *place = rank == size - 1 ? number : 0;
    check_error(MPI_File_close(&file), wanted, words);
    *place = 0;
    CHECK(file == MPI_FILE_NULL);
}

void check_file_closing(void)
{
    char data[100] = {0};
    MPI_File file;
    file_store("", 0);
    for (enum way way = 0; way < WAY_COUNT; way++) {
        file = file_open(WORLD, (const char *[]){"romio_cb_write", "enable", "cb_nodes", "1", NULL});
        set_striped_view(file, MPI_BYTE, 1, 2 * size, way == CONVERTED ? "external32" : "native");
        FINE(MPI_File_set_atomicity(file, way == ATOMIC));
        write_in_way(file, way, data, rank == size - 1 ? sizeof data : 0);
        CHECK(syncs_in_close(&file) == (rank == (way == COLLECTIVE ? 0 : size - 1))); /* the aggregator has written */
    }
    file = file_open(WORLD, NULL);
    FINE(MPI_File_set_size(file, 1000));
    CHECK(syncs_in_close(&file) == (rank == 0));

    file = file_open(WORLD, NULL);
    FINE(MPI_File_read_all(file, data, sizeof data, MPI_BYTE, IGNORED));
    CHECK(syncs_in_close(&file) == 0);
    file = open_and_write(PATH, 0);
    FINE(MPI_File_sync(file));
    CHECK(syncs_in_close(&file) == 0);
    file = open_and_write("/dev/null", 0);
    FINE(MPI_File_close(&file));
    file = open_and_write(PATH, MPI_MODE_DELETE_ON_CLOSE);
    CHECK(syncs_in_close(&file) == 0);

    file_store("", 0);
    check_late_error(&disk.sync_error, ENOSPC, 0, MPI_ERR_NO_SPACE, "cannot flush '" PATH "'");
    check_late_error(&disk.sync_error, EIO, 0, MPI_ERR_IO, "cannot flush '" PATH "'");
    check_late_error(&disk.close_error, EDQUOT, MPI_MODE_DELETE_ON_CLOSE, MPI_ERR_QUOTA, "cannot close '" PATH "'");
    CHECK(access(PATH, F_OK) != 0);
}
