/* The system calls that open, size, read, write and sync a file. Reads and writes retry until they are complete. */
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { MAX_CALL_BYTES = 1 << 30 }; /* Linux would cut one short at 2 GiB, and other systems refuse it */

static enum file_system file_system_of(int descriptor)
{
    enum { FUSE_MAGIC = 0x65735546, ZFS_MAGIC = 0x2fc12fc1 }; /* which older headers lack */
    struct statfs system;
    if (fstatfs(descriptor, &system) != 0)
        return FS_OTHER;
    switch ((uint32_t)system.f_type) {
    case BTRFS_SUPER_MAGIC:
    case EXT4_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case OVERLAYFS_SUPER_MAGIC:
    case TMPFS_MAGIC:
    case XFS_SUPER_MAGIC: return FS_PAGE_CACHE;
    case ZFS_MAGIC: return FS_ZFS;
    case NFS_SUPER_MAGIC: return FS_NFS;
    case FUSE_MAGIC: return FS_FUSE;
    default: return FS_OTHER;
    }
}

static int open_path(const char *path, int flags)
{
    return (int)TEMP_FAILURE_RETRY(open(path, flags | O_CLOEXEC, 0666));
}

/* ENOENT may come from a cached name. FUSE keeps that of a file that another host has deleted, and NFS 3 misses a file
 * that was created within a tick of the folder's last change. An exclusive creation makes either ask the server. */
static int open_uncached(const char *path, int flags)
{
    int descriptor = open_path(path, flags | O_CREAT | O_EXCL);
    if (descriptor < 0 && errno == EEXIST)
        return open_path(path, flags);
    if (flags & O_CREAT)
        return descriptor;
    if (descriptor >= 0) { /* this rank does not share the folder of the one that has created the file */
        close(descriptor);
        unlink(path);
    }
    errno = ENOENT;
    return -1;
}

static bool try_open(struct file *file, int flags)
{
    file->descriptor = open_path(file->path, flags);
    if (file->descriptor < 0 && errno == ENOENT && file->amode & MPI_MODE_CREATE)
        file->descriptor = open_uncached(file->path, flags);
    file->is_readable = (flags & O_ACCMODE) != O_WRONLY;
    return file->descriptor >= 0;
}

int storage_open(struct file *file, bool creates)
{
    int amode = file->amode;
    int flags = creates && amode & MPI_MODE_CREATE ? O_CREAT | (amode & MPI_MODE_EXCL ? O_EXCL : 0) : 0;
    struct stat facts;
    cache_revalidate_path(file->path);
    /* Open a write-only file for reading too if permitted, since mappings and sieving need that. */
    if (!try_open(file, flags | (amode & MPI_MODE_RDONLY ? O_RDONLY : O_RDWR)) &&
        !(errno == EACCES && amode & MPI_MODE_WRONLY && try_open(file, flags | O_WRONLY)))
        return fail_system("open", file->path);
    if (fstat(file->descriptor, &facts) != 0 || (S_ISDIR(facts.st_mode) && (errno = EISDIR)))
        return fail_system("open", file->path);
    struct flock probe = {.l_type = F_WRLCK};
    file->system = S_ISREG(facts.st_mode) ? file_system_of(file->descriptor) : FS_OTHER;
    file->is_local = file->system == FS_PAGE_CACHE || file->system == FS_ZFS;
    if (file->is_local && fcntl(file->descriptor, F_OFD_GETLK, &probe) != 0) { /* some sandboxes lack OFD locks */
        file->system = FS_OTHER;
        file->is_local = false;
    }
    /* Lustre's block size is not its stripe size. Only the hints of the rank that creates the file count. */
    MPI_Count stripe_bytes = creates && file->system == FS_OTHER ? lustre_stripe_bytes(file->descriptor) : 0;
    file->hints.stripe_bytes = file->is_local ? 0 : stripe_bytes ? stripe_bytes : facts.st_blksize;
    cache_revalidate_size(file); /* NFS revalidates on open, but FUSE does not */
    cache_bypass(file, true);
    return MPI_SUCCESS;
}

int require_writable(const struct file *file)
{
    if (file->amode & MPI_MODE_RDONLY)
        return fail(MPI_ERR_READ_ONLY, "'%s' is open with MPI_MODE_RDONLY", file->path);
    return MPI_SUCCESS;
}

int storage_close(struct file *file)
{
    if (file->descriptor < 0)
        return MPI_SUCCESS;
    int error = file->is_dirty && !(file->amode & MPI_MODE_DELETE_ON_CLOSE) ? storage_sync(file) : MPI_SUCCESS;
    if (close(file->descriptor) != 0 && errno != EINTR && !error) /* Linux frees the descriptor even then */
        error = fail_system("close", file->path);
    file->descriptor = -1;
    return error;
}

int storage_sync(struct file *file)
{
    if (TEMP_FAILURE_RETRY(fsync(file->descriptor)) != 0 && errno != EINVAL) /* a device with nothing to flush */
        return fail_system("flush", file->path);
    file->is_dirty = false;
    return cache_drop(file);
}

int storage_size(const struct file *file, MPI_Offset *size)
{
    cache_revalidate_size(file);
    *size = TEMP_FAILURE_RETRY(lseek(file->descriptor, 0, SEEK_END)); /* unlike fstat(), also works on a block device */
    return *size >= 0 ? MPI_SUCCESS : fail_system("find the size of", file->path);
}

static int preallocate(const struct file *file, MPI_Offset size)
{
    while ((errno = posix_fallocate(file->descriptor, 0, size)))
        if (errno != EINTR)
            return fail_system("preallocate", file->path);
    return MPI_SUCCESS;
}

int storage_resize(struct file *file, MPI_Offset size, bool preallocates)
{
    /* Both ways trust the cached size. NFS skips a truncation to that size (nfs_setattr() in Linux's fs/nfs/inode.c),
     * and the C library's stand-in for fallocate() writes zeros past it. */
    cache_revalidate_size(file);
    file->is_dirty = true;
    if (!preallocates)
        return TEMP_FAILURE_RETRY(ftruncate(file->descriptor, size)) ? fail_system("resize", file->path) : MPI_SUCCESS;
    if (!size)
        return MPI_SUCCESS;
    if (!writes_take_locks(file))
        return preallocate(file, size);
    /* Without fallocate(), as on NFS 3, the C library reads a byte of each block and writes it back if it is zero.
     * The lock keeps that from overwriting a concurrent write. */
    TRY(file_lock(file, true, 0, size));
    return file_unlock(file, preallocate(file, size));
}

int storage_move(struct file *file, bool writes, void *buffer, size_t bytes, MPI_Offset offset, size_t *moved)
{
    if (writes)
        file->is_dirty = true;
    bool may_be_direct = file->system == FS_FUSE;
    for (*moved = 0; *moved < bytes;) {
        char *rest = (char *)buffer + *moved;
        size_t piece = MIN(bytes - *moved, MAX_CALL_BYTES);
        off_t at = offset + (off_t)*moved;
        ssize_t result = TEMP_FAILURE_RETRY(writes ? pwrite(file->descriptor, rest, piece, at)
                                                   : pread(file->descriptor, rest, piece, at));
        /* FUSE passed O_DIRECT on to a disk that wants alignment. */
        if (result < 0 && errno == EINVAL && may_be_direct) {
            may_be_direct = false;
            cache_bypass(file, false);
            continue;
        }
        if (result == 0 && !writes)
            break;
        if (result == 0)
            errno = ENOSPC;
        if (result <= 0)
            return fail_system(writes ? "write" : "read", file->path);
        *moved += (size_t)result;
    }
    return MPI_SUCCESS;
}

int storage_read_padded(struct file *file, char *buffer, size_t bytes, MPI_Offset offset, size_t *got)
{
    TRY(storage_move(file, false, buffer, bytes, offset, got));
    memset(buffer + *got, 0, bytes - *got);
    return MPI_SUCCESS;
}
