/* All of a file's system calls: each is repeated until it is whole, and fails with MPI's class and the path. */
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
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

/* A network's client trusts its cached attributes for up to a minute, even in fstat() and lseek(). This makes it ask
 * the server. If it fails, so does the call that needs the attributes, or else a sandbox has no statx(). */
static void revalidate(int descriptor, const char *path)
{
    struct statx facts;
    statx(descriptor, path, AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_SIZE, &facts);
}

/* While a folder seems unchanged, NFS goes by what a name there meant when this host last looked: by then it may have
 * meant no file, or one that has since been renamed. */
static void revalidate_folder(const char *path)
{
    char *copy = text_duplicate(path);
    revalidate(AT_FDCWD, dirname(copy));
    free(copy);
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
    revalidate_folder(file->path);
    /* Even a file that is only written is opened for reading if it may be: mappings and sieving need that. */
    if (!try_open(file, flags | (amode & MPI_MODE_RDONLY ? O_RDONLY : O_RDWR)) &&
        !(errno == EACCES && amode & MPI_MODE_WRONLY && try_open(file, flags | O_WRONLY)))
        return fail_system("open", file->path);
    if (fstat(file->descriptor, &facts) != 0 || (S_ISDIR(facts.st_mode) && (errno = EISDIR)))
        return fail_system("open", file->path);
    struct flock probe = {.l_type = F_WRLCK};
    file->system = S_ISREG(facts.st_mode) ? file_system_of(file->descriptor) : FS_OTHER;
    file->is_local = file->system == FS_PAGE_CACHE || file->system == FS_ZFS;
    if (file->is_local && fcntl(file->descriptor, F_OFD_GETLK, &probe) != 0) { /* as in some sandboxes */
        file->system = FS_OTHER;
        file->is_local = false;
    }
    file->hints.stripe_bytes = file->is_local ? 0 : facts.st_blksize;
    return MPI_SUCCESS;
}

static void set_direct(const struct file *file, bool is_direct)
{
    int flags = fcntl(file->descriptor, F_GETFL) & ~O_DIRECT;
    fcntl(file->descriptor, F_SETFL, is_direct ? flags | O_DIRECT : flags);
}

/* FUSE's write-back cache writes whole pages, with stale bytes around ours, and no lock stops it. O_DIRECT goes past
 * that cache, and FUSE itself asks for no alignment. */
void storage_share(const struct file *file)
{
    if (file->system == FS_FUSE && !(file->amode & MPI_MODE_RDONLY))
        set_direct(file, true);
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

/* For the client of a network's file system, which may have cached what other hosts have since changed. */
static int drop_cache(struct file *file)
{
    /* NFS drops a file's data and attributes whenever it takes a lock, even one that binds this host alone (do_setlk()
     * in Linux's fs/nfs/file.c). Revalidating would miss a change within one tick of an NFS 3 server's clock. */
    if (file->system == FS_NFS) {
        TRY(storage_lock(file, false, SPARE_OFFSET, SPARE_OFFSET + 1));
        return storage_unlock(file, MPI_SUCCESS);
    }
    revalidate(file->descriptor, "");
    posix_fadvise(file->descriptor, 0, 0, POSIX_FADV_DONTNEED);
    return MPI_SUCCESS;
}

int storage_sync(struct file *file)
{
    if (TEMP_FAILURE_RETRY(fsync(file->descriptor)) != 0 && errno != EINVAL) /* a device with nothing to flush */
        return fail_system("flush", file->path);
    file->is_dirty = false;
    return file->is_local ? MPI_SUCCESS : drop_cache(file);
}

/* The clients of Lustre and its like keep their caches coherent. */
int storage_refresh(struct file *file)
{
    return file->system == FS_NFS || file->system == FS_FUSE ? drop_cache(file) : MPI_SUCCESS;
}

int storage_size(const struct file *file, MPI_Offset *size)
{
    if (!file->is_local)
        revalidate(file->descriptor, "");
    *size = TEMP_FAILURE_RETRY(lseek(file->descriptor, 0, SEEK_END)); /* which also knows a block device's */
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
    file->is_dirty = true;
    if (!preallocates)
        return TEMP_FAILURE_RETRY(ftruncate(file->descriptor, size)) ? fail_system("resize", file->path) : MPI_SUCCESS;
    if (!size)
        return MPI_SUCCESS;
    if (!writes_take_locks(file))
        return preallocate(file, size);
    /* Where there is no fallocate(), as on NFS 3, the C library writes a zero to each block in which it reads one. */
    TRY(storage_lock(file, true, 0, size));
    return storage_unlock(file, preallocate(file, size));
}

int storage_move(struct file *file, bool writes, void *buffer, size_t bytes, MPI_Offset offset, size_t *moved)
{
    if (writes)
        file->is_dirty = true;
    bool may_be_direct = file->system == FS_FUSE;
    for (*moved = 0; *moved < bytes;) {
        char *rest = (char *)buffer + *moved;
        size_t piece = MIN(bytes - *moved, LARGEST_CALL);
        off_t at = offset + (off_t)*moved;
        ssize_t result = TEMP_FAILURE_RETRY(writes ? pwrite(file->descriptor, rest, piece, at)
                                                   : pread(file->descriptor, rest, piece, at));
        if (result < 0 && errno == EINVAL && may_be_direct) { /* FUSE has passed O_DIRECT on to a disk */
            set_direct(file, may_be_direct = false);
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

/* NFS flushes as it unlocks, but hides an error, and then waits for pages that the error has left unsent. fdatasync()
 * also stops at an error, but drops the pages that failed, so a few calls get through all. */
static int drain(const struct file *file, int error)
{
    enum { MOST_CALLS = 16 };
    for (int i = 0; i < MOST_CALLS && TEMP_FAILURE_RETRY(fdatasync(file->descriptor)) != 0; i++)
        error = error ? error : fail_system("write", file->path);
    return error;
}

int storage_unlock(struct file *file, int error)
{
    if (file->system == FS_NFS && file->is_dirty)
        error = drain(file, error);
    if (TEMP_FAILURE_RETRY(fcntl(file->descriptor, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK})) != 0 && !error)
        error = fail_system("unlock", file->path);
    pthread_mutex_unlock(&file->locking);
    return error;
}

/* It tries for the lock, since F_OFD_GETLK over Linux 6.1's NFS 3 does not find another host's. */
bool storage_is_locked_out(struct file *file, MPI_Offset offset)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = offset, .l_len = 1};
    pthread_mutex_lock(&file->locking);
    bool is_refused =
        TEMP_FAILURE_RETRY(fcntl(file->descriptor, F_OFD_SETLK, &lock)) != 0 && (errno == EAGAIN || errno == EACCES);
    storage_unlock(file, MPI_SUCCESS);
    return is_refused;
}

/* The lock keeps out a sieved write, which may come through another handle. It also keeps NFS from widening a write to
 * whole pages, with stale bytes around it (nfs_can_extend_write() in Linux's fs/nfs/write.c). For that, a lock that
 * binds this host alone will do, but not one on the whole file, which no lock that ends by INT64_MAX is. Elsewhere
 * locks may be slow or missing, so they are taken only if this handle sieves. */
bool writes_take_locks(const struct file *file)
{
    return (file->system != FS_OTHER && file->system != FS_FUSE) || file->hints.sieves[true] == ENABLE;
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
