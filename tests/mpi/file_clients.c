/* What a client's cache of a network's file system could get wrong. These pass anywhere, and can fail only where the
 * ranks' working folders are different mounts of one folder. */
#include "disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PIECE = 100, COUNT = 20, MAX_BYTES = PIECE * COUNT * 8 };

static const char zeros[MAX_BYTES];

static void fill_cache(MPI_File file)
{
    char data[MAX_BYTES];
    FINE(MPI_File_read_at(file, 0, data, MAX_BYTES, MPI_BYTE, IGNORED));
    MPI_Barrier(WORLD);
}

/* Fails unless a read from the start finds just that many bytes, all with that value. */
static void check_contents(MPI_File file, bool is_collective, int bytes, int value)
{
    char data[MAX_BYTES];
    MPI_Status status;
    int got;
    FINE((is_collective ? MPI_File_read_at_all : MPI_File_read_at)(file, 0, data, MAX_BYTES, MPI_BYTE, &status));
    MPI_Get_count(&status, MPI_BYTE, &got);
    if (got != bytes)
        fail("a read has found %d bytes, not %d", got, bytes);
    for (int i = 0; i < bytes; i++)
        if (data[i] != value)
            fail("byte %d of a read is %d, not %d", i, data[i], value);
}

/* The ranks write different bytes of the same pages. */
void check_file_neighbours(void)
{
    enum { CONTIGUOUS, STRIDED, COLLECTIVE, WAY_COUNT };
    char data[PIECE * COUNT];
    memset(data, rank + 1, sizeof data);
    for (int pass = 0; pass < 2 * WAY_COUNT; pass++) {
        int way = pass / 2;
        file_store(zeros, pass % 2 * sizeof data * (size_t)size);
        MPI_File file = file_open(WORLD, (const char *[]){"cb_nodes", "8", "cb_buffer_size", "1000", NULL});
        fill_cache(file);
        set_striped_view(file, MPI_BYTE, PIECE, PIECE * size, "native");
        for (int i = 0; way == CONTIGUOUS && i < COUNT; i++)
            FINE(MPI_File_write(file, data, PIECE, MPI_BYTE, IGNORED));
        if (way != CONTIGUOUS)
            FINE((way == COLLECTIVE ? MPI_File_write_all : MPI_File_write)(file, data, sizeof data, MPI_BYTE, IGNORED));
        FINE(MPI_File_close(&file));
        check_stripes(PIECE, COUNT);
    }

    /* Where the file system cannot preallocate, the C library writes a zero wherever it reads one. */
    file_store(zeros, sizeof data);
    MPI_File file = file_open(WORLD, NULL);
    fill_cache(file);
    FINE(MPI_File_write_at(file, 0, data, rank == 1 % size ? sizeof data : 0, MPI_BYTE, IGNORED));
    FINE(MPI_File_preallocate(file, sizeof data));
    FINE(MPI_File_close(&file));
    file = file_open(WORLD, NULL);
    check_contents(file, false, sizeof data, 1 % size + 1);
    FINE(MPI_File_close(&file));
}

/* After sync, barrier and sync, all see the data and the size that one has written. */
void check_file_visibility(void)
{
    char data[MAX_BYTES];
    MPI_File reader, appender;
    MPI_Offset offset;
    file_store("", 0);
    MPI_File file = file_open(WORLD, NULL);
    FINE(MPI_File_open(WORLD, PATH, MPI_MODE_RDONLY, MPI_INFO_NULL, &reader));
    for (int turn = 0; turn < 4 * size; turn++) {
        int bytes = (1 + turn / 2) * 1000; /* every other turn leaves the size as it is */
        MPI_File seeing = turn / size % 2 ? reader : file;
        fill_cache(seeing);
        if (rank == turn % size)
            FINE(MPI_File_write_at(file, 0, memset(data, turn, sizeof data), bytes, MPI_BYTE, IGNORED));
        FINE(MPI_File_sync(file));
        MPI_Barrier(WORLD);
        FINE(MPI_File_sync(seeing));
        check_contents(seeing, false, bytes, turn);
        FINE(MPI_File_get_size(seeing, &offset));
        CHECK(offset == bytes);
    }
    FINE(MPI_File_close(&reader));

    /* The size needs only the writer's sync. */
    for (int turn = 0; turn < 4 * size; turn++) {
        MPI_Barrier(WORLD);
        if (rank == turn % size) {
            appender = file_open(MPI_COMM_SELF, NULL);
            FINE(MPI_File_write_at(appender, MAX_BYTES + turn, data, 1, MPI_BYTE, IGNORED));
            FINE(MPI_File_close(&appender));
        }
        MPI_Barrier(WORLD);
        if (turn / size == 0) {
            FINE(MPI_File_get_size(file, &offset));
        } else if (turn / size == 1) {
            FINE(MPI_File_seek(file, 0, MPI_SEEK_END));
            FINE(MPI_File_get_position(file, &offset));
        } else if (turn / size == 2) {
            MPI_Status status;
            int got;
            FINE(MPI_File_open(WORLD, PATH, MPI_MODE_RDONLY, MPI_INFO_NULL, &reader));
            FINE(MPI_File_read_at(reader, MAX_BYTES, data, MAX_BYTES, MPI_BYTE, &status));
            FINE(MPI_File_close(&reader));
            MPI_Get_count(&status, MPI_BYTE, &got);
            offset = MAX_BYTES + got;
        } else {
            FINE(MPI_File_open(WORLD, PATH, MPI_MODE_WRONLY | MPI_MODE_APPEND, MPI_INFO_NULL, &appender));
            FINE(MPI_File_get_position(appender, &offset));
            FINE(MPI_File_close(&appender));
        }
        CHECK(offset == MAX_BYTES + turn + 1);
    }
    FINE(MPI_File_close(&file));
}

/* With no sync, a rank reads what it has written, though an aggregator does one of the two for it. */
void check_file_own_writes(void)
{
    char data[PIECE * COUNT];
    file_store("", 0);
    MPI_File file = file_open(WORLD, (const char *[]){"cb_nodes", "1", NULL});
    set_striped_view(file, MPI_BYTE, PIECE, PIECE * size, "native");
    for (int turn = 1; turn <= 4; turn++) {
        memset(data, turn, sizeof data);
        FINE((turn <= 2 ? MPI_File_write_at_all : MPI_File_write_at)(file, 0, data, rank ? sizeof data : 0, MPI_BYTE,
                                                                     IGNORED));
        if (rank || turn > 2) /* rank 0 has written nothing that would refresh its cache */
            check_contents(file, turn > 2, size > 1 ? sizeof data : 0, rank ? turn : 0);
        MPI_Barrier(WORLD);
    }
    FINE(MPI_File_set_view(file, 0, MPI_BYTE, MPI_BYTE, "native", MPI_INFO_NULL));
    fill_cache(file);
    FINE(MPI_File_set_size(file, 0));
    check_contents(file, false, 0, 0);
    FINE(MPI_File_close(&file));
}

/* A resize starts from the file's real size, and not from the one that the resizing rank last saw. */
void check_file_resize(void)
{
    char data[MAX_BYTES];
    MPI_Offset bytes;
    memset(data, 1, sizeof data);
    for (int turn = 0; turn < 2 * size; turn++) {
        bool preallocates = turn >= size;
        file_store(data, PIECE);
        MPI_File file = file_open(WORLD, NULL);
        MPI_Barrier(WORLD); /* with no read, which would make FUSE ask for the attributes again */
        if (rank == turn % size)
            FINE(MPI_File_write_at(file, PIECE, data, MAX_BYTES - PIECE, MPI_BYTE, IGNORED));
        FINE(preallocates ? MPI_File_preallocate(file, MAX_BYTES) : MPI_File_set_size(file, PIECE));
        FINE(MPI_File_get_size(file, &bytes));
        CHECK(bytes == (preallocates ? MAX_BYTES : PIECE));
        check_contents(file, false, (int)bytes, 1);
        FINE(MPI_File_close(&file));
    }
}

/* All ranks find the file that has the name now, whatever had it when they last looked. */
void check_file_names(void)
{
    MPI_File file;
    for (int turn = 0; turn < 2; turn++) {
        CHECK(access("new", F_OK) == 0 || turn == 0);
        sleep_for(0.02); /* NFS 3 knows a change by its time, which moves in ticks of up to 10 ms */
        MPI_Barrier(WORLD);
        CHECK(rank || turn == 0 || rename("new", "old") == 0);
        FINE(MPI_File_open(WORLD, "new", MPI_MODE_RDWR | MPI_MODE_CREATE, MPI_INFO_NULL, &file));
        check_contents(file, false, 0, 0);
        MPI_Barrier(WORLD);
        FINE(MPI_File_write_at(file, rank, "x", 1, MPI_BYTE, IGNORED));
        FINE(MPI_File_close(&file));
    }
    CHECK(rank || (unlink("new") == 0 && unlink("old") == 0));

    /* A delete too, as when a program removes its last output at each step. */
    if (rank == 0)
        check_error(MPI_File_delete("late", MPI_INFO_NULL), MPI_ERR_NO_SUCH_FILE, "late");
    sleep_for(0.02);
    MPI_Barrier(WORLD);
    if (rank == 1 % size) {
        FINE(MPI_File_open(MPI_COMM_SELF, "late", MPI_MODE_RDWR | MPI_MODE_CREATE, MPI_INFO_NULL, &file));
        FINE(MPI_File_close(&file));
    }
    MPI_Barrier(WORLD);
    if (rank == 0)
        FINE(MPI_File_delete("late", MPI_INFO_NULL));

    /* Nor does it matter that they have looked for the file's folders before one of them made those. */
    CHECK(access("a", F_OK) != 0);
    sleep_for(0.02);
    MPI_Barrier(WORLD);
    CHECK(rank || (mkdir("a", 0777) == 0 && mkdir("a/b", 0777) == 0));
    FINE(MPI_File_open(WORLD, "a/b/new", MPI_MODE_RDWR | MPI_MODE_CREATE, MPI_INFO_NULL, &file));
    FINE(MPI_File_close(&file));
    CHECK(rank || (unlink("a/b/new") == 0 && rmdir("a/b") == 0 && rmdir("a") == 0));
}

/* Every rank writes a byte to a new file, and finds all those bytes in it. */
static void create_together(const char *path, int amode)
{
    MPI_File file;
    FINE(MPI_File_open(WORLD, path, MPI_MODE_RDWR | MPI_MODE_CREATE | amode, MPI_INFO_NULL, &file));
    check_contents(file, false, 0, 0);
    MPI_Barrier(WORLD);
    FINE(MPI_File_write_at(file, rank, "x", 1, MPI_BYTE, IGNORED));
    FINE(MPI_File_sync(file));
    MPI_Barrier(WORLD);
    FINE(MPI_File_sync(file));
    check_contents(file, false, size, 'x');
    FINE(MPI_File_close(&file));
    sleep_for(0.02); /* for the next change to have another time on NFS 3 */
    MPI_Barrier(WORLD);
}

/* A folder on the way to the file has been replaced, as when a program sets its last checkpoint aside. */
void check_file_folders(void)
{
    CHECK(rank || (mkdir("a", 0777) == 0 && mkdir("a/b", 0777) == 0));
    create_together("a/b/new", 0);
    CHECK(rank || (rename("a", "old") == 0 && mkdir("a", 0777) == 0 && mkdir("a/b", 0777) == 0));
    create_together("a/b/new", 0);
    CHECK(rank || (unlink("a/b/new") == 0 && rmdir("a/b") == 0 && mkdir("a/b", 0777) == 0));
    create_together("a/b/new", 0);
    CHECK(rank || (unlink("old/b/new") == 0 && symlink("a", "link") == 0));
    create_together("link/b/other", MPI_MODE_DELETE_ON_CLOSE);
    CHECK(rank || (unlink("link") == 0 && symlink("old", "link") == 0));
    create_together("link/b/new", MPI_MODE_DELETE_ON_CLOSE);
    CHECK(rank || (unlink("a/b/new") == 0 && rmdir("a/b") == 0 && rmdir("a") == 0));
    CHECK(rank || (unlink("link") == 0 && rmdir("old/b") == 0 && rmdir("old") == 0));
}

/* A file is created again, whichever host has deleted it. Some turns fall within one tick of the server's clock. */
void check_file_recreation(void)
{
    for (int turn = 0; turn < 12 * size; turn++) {
        create_together("new", turn % 2 ? MPI_MODE_EXCL : 0);
        if (rank == turn / 2 % size)
            FINE(MPI_File_delete("new", MPI_INFO_NULL));
        MPI_Barrier(WORLD);
    }
    create_together("new", MPI_MODE_DELETE_ON_CLOSE);
}

/* No read finds a part of a write, and none needs a sync. */
void check_file_atomic_mode(void)
{
    char data[MAX_BYTES];
    file_store(zeros, sizeof data);
    MPI_File file = file_open(WORLD, NULL);
    FINE(MPI_File_set_atomicity(file, true));
    for (int turn = 1; turn <= 2 * size; turn++) {
        if (rank == turn % size)
            FINE(MPI_File_write_at(file, 0, memset(data, turn, sizeof data), sizeof data, MPI_BYTE, IGNORED));
        FINE(MPI_File_read_at(file, 0, data, sizeof data, MPI_BYTE, IGNORED));
        CHECK(memcmp(data, data + 1, sizeof data - 1) == 0);
        MPI_Barrier(WORLD);
        check_contents(file, false, sizeof data, turn);
        MPI_Barrier(WORLD);
    }
    FINE(MPI_File_close(&file));
}

/* Only for mounts whose locks bind one host alone. What needs locks must be refused there. */
void check_file_split_locks(void)
{
    int is_atomic;
    file_store("", 0);
    MPI_File file = file_open(WORLD, (const char *[]){"romio_ds_write", "enable", NULL});
    check_error(MPI_File_set_atomicity(file, true), MPI_ERR_UNSUPPORTED_OPERATION, "locks on '" PATH "'");
    FINE(MPI_File_get_atomicity(file, &is_atomic));
    CHECK(!is_atomic && !sieves_writes(file));
    FINE(MPI_File_close(&file));
}

/* Only for a server with less than 8 MiB of room. */
void check_file_full_server(void)
{
    char *data = allocate(8 * MIB, 1);
    file_store("", 0);
    MPI_File file = file_open(WORLD, NULL);
    check_error(MPI_File_write_at_all(file, 0, data, rank == 1 ? 8 * MIB : 0, MPI_BYTE, IGNORED), MPI_ERR_NO_SPACE,
                PATH);
    FINE(MPI_File_set_size(file, 0));
    FINE(MPI_File_write_at(file, rank, data, 1, MPI_BYTE, IGNORED));
    FINE(MPI_File_close(&file));
    free(data);
}

/* Writes go past FUSE's cache, even if the disk under the simulated FUSE wants alignment. */
void check_file_fuse_cache(void)
{
    char data[PIECE];
    file_store("", 0);
    int descriptor = open(PATH, O_RDONLY | O_DIRECT); /* which tmpfs refuses before Linux 6.6 */
    CHECK(descriptor < 0 || close(descriptor) == 0);
    disk.is_fuse = true;
    MPI_File file = file_open(WORLD, NULL);
    FINE(MPI_File_write_at(file, (MPI_Offset)rank * PIECE, memset(data, rank + 1, PIECE), PIECE, MPI_BYTE, IGNORED));
    CHECK(disk.direct_calls == (descriptor >= 0));
    FINE(MPI_File_close(&file));
    check_stripes(PIECE, 1);
}

static long striping_unit_with(const void *layout, size_t bytes)
{
    char value[32];
    MPI_Info info;
    disk.layout = layout;
    disk.layout_bytes = bytes;
    MPI_File file = file_open(WORLD, NULL);
    MPI_File_get_info(file, &info);
    MPI_Info_get_string(info, "striping_unit", &(int){sizeof value}, value, &(int){0});
    MPI_Info_free(&info);
    FINE(MPI_File_close(&file));
    disk.layout = NULL;
    return strtol(value, NULL, 10);
}

/* The simulated Lustre has the structures of its lustre_user.h. A layout that is cut short leaves the block size. */
void check_file_lustre_stripes(void)
{
    struct plain {
        uint32_t magic, pattern;
        uint64_t object[2];
        uint32_t stripe_size;
        uint16_t stripe_count, generation;
    } plain = {.magic = 0x0BD10BD0, .stripe_size = 3 << 20};
    struct composite {
        uint32_t magic, size, generation;
        uint16_t flags, entry_count;
        uint64_t padding[2];
        struct {
            uint32_t id, flags;
            uint64_t extent[2];
            uint32_t offset, size;
            uint64_t padding[2];
        } entries[3];
        struct plain components[3];
    } composite = {.magic = 0x0BD60BD0, .entry_count = 3, .entries[2].flags = 0x40 /* an extension */};
    for (uint32_t i = 0; i < 3; i++) {
        composite.entries[i].offset = offsetof(struct composite, components) + i * sizeof plain;
        composite.components[i] = (struct plain){.magic = 0x0BD30BD0, .stripe_size = (i + 1) << 20};
    }
    struct stat facts;
    file_store("", 0);
    CHECK(stat(PATH, &facts) == 0);
    CHECK(striping_unit_with(&plain, sizeof plain) == 3 << 20);
    CHECK(striping_unit_with(&composite, sizeof composite) == 2 << 20);
    CHECK(striping_unit_with(&composite, offsetof(struct composite, components[1])) == facts.st_blksize);
}
