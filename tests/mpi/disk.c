#include "disk.h"

#include "../engine/next.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

struct disk disk;
static atomic_int written_descriptor = -1;

static ssize_t call(bool writes, int descriptor, void *buffer, size_t bytes, off_t offset)
{
    uint32_t draw = mix((uint32_t)disk.calls++, 3);
    if ((long)bytes > disk.largest_call)
        disk.largest_call = (long)bytes;
    for (size_t i = 0; writes && disk.owned && i < bytes; i++)
        if (!disk.owned[(size_t)offset + i])
            fail("a write of %zu bytes at %ld covers byte %zu, which is in a gap", bytes, offset, (size_t)offset + i);
    disk.direct_calls += disk.is_fuse && fcntl(descriptor, F_GETFL) & O_DIRECT;
    if (disk.is_flaky && draw % 4 == 0)
        return errno = EINTR, -1;
    if (disk.is_flaky && draw % 4 == 1 && bytes)
        bytes = 1 + draw / 4 % bytes;
    if (writes && disk.full_from && offset >= disk.full_from)
        return errno = ENOSPC, -1;
    if (writes && disk.full_from && bytes > (size_t)(disk.full_from - offset))
        bytes = (size_t)(disk.full_from - offset);
    return writes ? NEXT(pwrite)(descriptor, buffer, bytes, offset) : NEXT(pread)(descriptor, buffer, bytes, offset);
}

ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset)
{
    return call(false, fd, buf, nbytes, offset);
}

ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset)
{
    written_descriptor = fd;
    ssize_t result = call(true, fd, (void *)buf, n, offset);
    CHECK(!disk.is_shrinking || ftruncate(fd, 0) == 0);
    return result;
}

int fsync(int fd)
{
    disk.syncs++;
    return disk.sync_error ? (errno = disk.sync_error, -1) : NEXT(fsync)(fd);
}

int close(int fd)
{
    int result = NEXT(close)(fd);
    return disk.close_error && fd == written_descriptor ? (errno = disk.close_error, -1) : result;
}

int fstatfs(int fildes, struct statfs *buf)
{
    int result = NEXT(fstatfs)(fildes, buf);
    if (disk.is_remote)
        buf->f_type = NFS_SUPER_MAGIC;
    if (disk.is_fuse)
        buf->f_type = 0x65735546; /* FUSE_SUPER_MAGIC, which older headers lack */
    if (disk.layout)
        buf->f_type = 0x0BD00BD0; /* Lustre's LL_SUPER_MAGIC */
    return result;
}

ssize_t fgetxattr(int fd, const char *name, void *value, size_t room); /* the header's `size` is a global here */
ssize_t fgetxattr(int fd, const char *name, void *value, size_t room)
{
    if (!disk.layout || strcmp(name, "lustre.lov") != 0)
        return NEXT(fgetxattr)(fd, name, value, room);
    CHECK(room >= disk.layout_bytes);
    memcpy(value, disk.layout, disk.layout_bytes);
    return (ssize_t)disk.layout_bytes;
}

void file_store(const void *bytes, size_t length)
{
    MPI_Barrier(WORLD);
    if (rank == 0) {
        unlink(PATH);
        FILE *file = fopen(PATH, "w");
        CHECK(file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0);
    }
    MPI_Barrier(WORLD);
}

unsigned char *file_load(size_t *length)
{
    MPI_Barrier(WORLD);
    FILE *file = fopen(PATH, "r");
    /* Revalidate, so that the server's contents are checked and not this client's cache. */
    CHECK(file && statx(fileno(file), "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_SIZE, &(struct statx){0}) == 0);
    CHECK(posix_fadvise(fileno(file), 0, 0, POSIX_FADV_DONTNEED) == 0);
    CHECK(fseek(file, 0, SEEK_END) == 0);
    *length = (size_t)ftell(file);
    unsigned char *bytes = allocate(*length, 1);
    CHECK(fseek(file, 0, SEEK_SET) == 0 && fread(bytes, 1, *length, file) == *length && fclose(file) == 0);
    MPI_Barrier(WORLD);
    return bytes;
}

MPI_File file_open(MPI_Comm comm, const char *const *hints)
{
    MPI_File file;
    MPI_Info info;
    MPI_Info_create(&info);
    for (; hints && *hints; hints += 2)
        MPI_Info_set(info, hints[0], hints[1]);
    check_error(MPI_File_open(comm, PATH, MPI_MODE_RDWR, info, &file), MPI_SUCCESS, "");
    MPI_Info_free(&info);
    return file;
}

void set_striped_view(MPI_File file, MPI_Datatype element, int length, int period, const char *representation)
{
    MPI_Datatype tile;
    MPI_Type_create_subarray(1, &period, &length, (int[]){rank * length}, MPI_ORDER_C, element, &tile);
    MPI_Type_commit(&tile);
    FINE(MPI_File_set_view(file, 0, element, tile, representation, MPI_INFO_NULL));
    MPI_Type_free(&tile);
}

void check_stripes(int length, int count)
{
    size_t found_length;
    unsigned char *found = file_load(&found_length);
    CHECK(found_length == (size_t)length * (size_t)count * (size_t)size);
    for (size_t i = 0; i < found_length; i++)
        if (found[i] != i / (size_t)length % (size_t)size + 1)
            fail("in pieces of %d bytes, byte %zu is %d", length, i, found[i]);
    free(found);
}

bool sieves_writes(MPI_File file)
{
    char value[16];
    MPI_Info info;
    MPI_File_get_info(file, &info);
    MPI_Info_get_string(info, "romio_ds_write", &(int){sizeof value}, value, &(int){0});
    MPI_Info_free(&info);
    return strcmp(value, "enable") == 0;
}
