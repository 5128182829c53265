/* All of a file's system calls: each is repeated until it is whole, and fails with MPI's class and the path. */
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { LARGEST_CALL = 1 << 30 }; /* Linux would cut one short at 2 GiB, and other systems refuse it */

static int class_of_errno(void)
{
    switch (errno) {
    case ENOENT: return MPI_ERR_NO_SUCH_FILE;
    case EEXIST: return MPI_ERR_FILE_EXISTS;
    case EACCES:
    case EPERM: return MPI_ERR_ACCESS;
    case EROFS: return MPI_ERR_READ_ONLY;
    case ENOSPC: return MPI_ERR_NO_SPACE;
    case EDQUOT: return MPI_ERR_QUOTA;
    case EBUSY:
    case ETXTBSY: return MPI_ERR_FILE_IN_USE;
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
    case ENOTDIR: return MPI_ERR_BAD_FILE;
    case ENOMEM: return MPI_ERR_NO_MEM;
    default: return MPI_ERR_IO;
    }
}

int fail_system(const char *action, const char *path)
{
    enum { LONGEST = 300 }; /* so that the reason fits in an error string */
    size_t length = strlen(path);
    return fail(class_of_errno(), "cannot %s '%s%s': %m", action, length > LONGEST ? "..." : "",
                path + length - MIN(length, LONGEST));
}

static enum file_system file_system_of(int descriptor)
{
    enum { ZFS_MAGIC = 0x2fc12fc1 };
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
    default: return FS_OTHER;
    }
}

static bool try_open(struct file *file, int flags)
{
    file->descriptor = (int)TEMP_FAILURE_RETRY(open(file->path, flags | O_CLOEXEC, 0666));
    file->is_readable = (flags & O_ACCMODE) != O_WRONLY;
    return file->descriptor >= 0;
}

int storage_open(struct file *file, bool creates)
{
    int amode = file->amode;
    int flags = creates && amode & MPI_MODE_CREATE ? O_CREAT | (amode & MPI_MODE_EXCL ? O_EXCL : 0) : 0;
    struct stat facts;
    /* Even a file that is only written is opened for reading if it may be: mappings and sieving need that. */
    if (!try_open(file, flags | (amode & MPI_MODE_RDONLY ? O_RDONLY : O_RDWR)) &&
        !(errno == EACCES && amode & MPI_MODE_WRONLY && try_open(file, flags | O_WRONLY)))
        return fail_system("open", file->path);
    if (fstat(file->descriptor, &facts) != 0 || (S_ISDIR(facts.st_mode) && (errno = EISDIR)))
        return fail_system("open", file->path);
    struct flock probe = {.l_type = F_WRLCK};
    file->system = S_ISREG(facts.st_mode) ? file_system_of(file->descriptor) : FS_OTHER;
    file->is_local =
        (file->system == FS_PAGE_CACHE || file->system == FS_ZFS) && fcntl(file->descriptor, F_OFD_GETLK, &probe) == 0;
    file->hints.stripe_bytes = file->is_local ? 0 : facts.st_blksize;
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
    /* A client of a network's file system must also forget what it has cached. */
    if (!file->is_local)
        posix_fadvise(file->descriptor, 0, 0, POSIX_FADV_DONTNEED);
    return MPI_SUCCESS;
}

int storage_size(const struct file *file, MPI_Offset *size)
{
    /* Unlike fstat(), this makes NFS ask the server. */
    *size = TEMP_FAILURE_RETRY(lseek(file->descriptor, 0, SEEK_END));
    return *size >= 0 ? MPI_SUCCESS : fail_system("find the size of", file->path);
}

int storage_resize(struct file *file, MPI_Offset size, bool preallocates)
{
    file->is_dirty = true;
    if (!preallocates)
        return TEMP_FAILURE_RETRY(ftruncate(file->descriptor, size)) ? fail_system("resize", file->path) : MPI_SUCCESS;
    while (size && (errno = posix_fallocate(file->descriptor, 0, size)))
        if (errno != EINTR)
            return fail_system("preallocate", file->path);
    return MPI_SUCCESS;
}

int storage_move(struct file *file, bool writes, void *buffer, size_t bytes, MPI_Offset offset, size_t *moved)
{
    if (writes)
        file->is_dirty = true;
    for (*moved = 0; *moved < bytes;) {
        char *rest = (char *)buffer + *moved;
        size_t piece = MIN(bytes - *moved, LARGEST_CALL);
        off_t at = offset + (off_t)*moved;
        ssize_t result = TEMP_FAILURE_RETRY(writes ? pwrite(file->descriptor, rest, piece, at)
                                                   : pread(file->descriptor, rest, piece, at));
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

/* The lock is the descriptor's, not the process's: it also keeps out this rank's other handles, and outlasts them. */
int storage_lock(struct file *file, bool is_exclusive, MPI_Offset offset, MPI_Offset end)
{
    /* A shared lock needs a descriptor that can read. */
    struct flock lock = {
        .l_type = is_exclusive || !file->is_readable ? F_WRLCK : F_RDLCK, .l_start = offset, .l_len = end - offset};
    pthread_mutex_lock(&file->locking);
    if (TEMP_FAILURE_RETRY(fcntl(file->descriptor, F_OFD_SETLKW, &lock)) == 0)
        return MPI_SUCCESS;
    int error = fail_system("lock", file->path);
    pthread_mutex_unlock(&file->locking);
    return error;
}

int storage_unlock(struct file *file, int error)
{
    if (TEMP_FAILURE_RETRY(fcntl(file->descriptor, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK})) != 0 && !error)
        error = fail_system("unlock", file->path);
    pthread_mutex_unlock(&file->locking);
    return error;
}

/* The lock keeps out a sieved write, which may come through another handle. Elsewhere than on a local disk, locks may
 * be slow or missing, so they are taken only if this handle sieves. */
bool writes_take_locks(const struct file *file)
{
    return file->is_local || file->hints.sieves[true] == ENABLE;
}

/* Only on request, since that undoes what a writer with no lock puts in the gaps meanwhile. */
bool may_rewrite_gaps(const struct file *file)
{
    return file->hints.sieves[true] == ENABLE && file->is_readable;
}

bool may_map(const struct file *file)
{
    return file->is_local && file->system == FS_PAGE_CACHE && file->is_readable;
}
