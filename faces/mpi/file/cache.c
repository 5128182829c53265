/* The client of a network file system caches data, sizes and names, which other hosts may have changed since. */
#include "file.h"

#include <fcntl.h>
#include <sys/stat.h>

/* Makes the client ask the server, since it trusts cached attributes for up to a minute, even in fstat() and
 * lseek(). A failure is ignored: either the call that needs the attributes fails too, or a sandbox lacks statx(). */
static void revalidate(int descriptor, const char *path)
{
    struct statx facts;
    statx(descriptor, path, AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_SIZE, &facts);
}

void cache_revalidate_size(const struct file *file)
{
    if (!file->is_local)
        revalidate(file->descriptor, "");
}

/* NFS caches name lookups for as long as the folder seems unchanged. The cached answer may be "no such file", or a
 * file that has since been renamed. That goes for each name in the path, so start from its first folder. */
void cache_revalidate_path(const char *path)
{
    char *copy = text_duplicate(path);
    revalidate(AT_FDCWD, *path == '/' ? "/" : ".");
    for (char *slash = strchr(copy + strspn(copy, "/"), '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        revalidate(AT_FDCWD, copy);
        *slash = '/';
    }
    free(copy);
}

int cache_drop(struct file *file)
{
    if (file->is_local)
        return MPI_SUCCESS;
    /* NFS drops a file's data and attributes whenever it takes a lock, even one that binds this host alone (do_setlk()
     * in Linux's fs/nfs/file.c). Revalidating would miss a change within one tick of an NFS 3 server's clock. */
    if (file->system == FS_NFS) {
        TRY(file_lock(file, false, SPARE_OFFSET, SPARE_OFFSET + 1));
        return file_unlock(file, MPI_SUCCESS);
    }
    revalidate(file->descriptor, "");
    posix_fadvise(file->descriptor, 0, 0, POSIX_FADV_DONTNEED);
    return MPI_SUCCESS;
}

/* The clients of Lustre and its like keep their caches coherent. */
int cache_refresh(struct file *file)
{
    return file->system == FS_NFS || file->system == FS_FUSE ? cache_drop(file) : MPI_SUCCESS;
}

int cache_refresh_all(struct file *file, int error)
{
    error = error_share(file->tutti, error); /* also a barrier: every rank has finished writing */
    return error || file->is_local ? error : error_share(file->tutti, cache_refresh(file));
}

/* FUSE's write-back cache writes whole pages, with stale bytes around ours, and no lock stops it. O_DIRECT goes past
 * that cache, and FUSE itself asks for no alignment. */
void cache_bypass(const struct file *file, bool bypasses)
{
    if (file->system != FS_FUSE || file->amode & MPI_MODE_RDONLY)
        return;
    int flags = fcntl(file->descriptor, F_GETFL) & ~O_DIRECT;
    fcntl(file->descriptor, F_SETFL, bypasses ? flags | O_DIRECT : flags);
}
