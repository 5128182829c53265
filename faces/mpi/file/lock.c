/* Byte-range locks, and which writes take them. */
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static int try_lock(const struct file *file, struct flock *lock)
{
    return TEMP_FAILURE_RETRY(fcntl(file->descriptor, F_OFD_SETLK, lock));
}

static bool is_contended(int result)
{
    return result != 0 && (errno == EAGAIN || errno == EACCES);
}

/* F_OFD_SETLKW has no timeout. So poll for TUTTI_STALL seconds, then log a warning and block. */
static int await_lock(const struct file *file, struct flock *lock)
{
    enum { FIRST_PAUSE_US = 20, LONGEST_PAUSE_US = 5000 };
    char text[TUTTI_SETTING_BYTES];
    double stall = tutti_setting("TUTTI_STALL", text) == TUTTI_OK ? strtod(text, NULL) : 0, waited = 0;
    for (useconds_t pause = FIRST_PAUSE_US; waited < stall; pause = MIN(2 * pause, LONGEST_PAUSE_US)) {
        usleep(pause);
        waited += pause * 1e-6;
        int result = try_lock(file, lock);
        if (!is_contended(result))
            return result;
    }
    snprintf(text, sizeof text,
             "a lock on '%.300s' has been held up for %g s by another lock; lslocks lists those of a host", file->path,
             stall);
    if (stall)
        tutti_warn(text);
    return TEMP_FAILURE_RETRY(fcntl(file->descriptor, F_OFD_SETLKW, lock));
}

/* An OFD lock belongs to the descriptor, not to the process. So it also excludes this rank's other handles of the
 * file, and closing one of those does not release it. */
int file_lock(struct file *file, bool is_exclusive, MPI_Offset offset, MPI_Offset end)
{
    /* A shared lock needs a descriptor that can read. */
    struct flock lock = {
        .l_type = is_exclusive || !file->is_readable ? F_WRLCK : F_RDLCK, .l_start = offset, .l_len = end - offset};
    pthread_mutex_lock(&file->locking);
    int result = try_lock(file, &lock);
    if ((is_contended(result) ? await_lock(file, &lock) : result) == 0)
        return MPI_SUCCESS;
    int error = fail_system("lock", file->path);
    pthread_mutex_unlock(&file->locking);
    return error;
}

/* Flushes before an unlock. NFS would flush as it unlocks, but it hides an error and then waits for the pages that
 * the error left unsent. fdatasync() also stops at an error, but drops the failed pages, so a few calls get through
 * all of them. */
static int drain(const struct file *file, int error)
{
    enum { MAX_CALLS = 16 };
    for (int i = 0; i < MAX_CALLS && TEMP_FAILURE_RETRY(fdatasync(file->descriptor)) != 0; i++)
        error = error ? error : fail_system("write", file->path);
    return error;
}

int file_unlock(struct file *file, int error)
{
    if (file->system == FS_NFS && file->is_dirty)
        error = drain(file, error);
    if (TEMP_FAILURE_RETRY(fcntl(file->descriptor, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK})) != 0 && !error)
        error = fail_system("unlock", file->path);
    pthread_mutex_unlock(&file->locking);
    return error;
}

/* Tests by trying to lock, since F_OFD_GETLK over Linux 6.1's NFS 3 does not see another host's lock. */
static bool is_locked_out(struct file *file, MPI_Offset offset)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = offset, .l_len = 1};
    pthread_mutex_lock(&file->locking);
    bool is_refused = is_contended(try_lock(file, &lock));
    file_unlock(file, MPI_SUCCESS);
    return is_refused;
}

/* A write locks for two reasons. The lock excludes a sieved write, which may come through another handle. It also
 * stops NFS from widening the write to whole pages that hold stale bytes (nfs_can_extend_write() in Linux's
 * fs/nfs/write.c). For that even a host-local lock will do, unless it covers the whole file, which a lock that ends
 * by INT64_MAX never does.
 *
 * On FUSE and unknown file systems locks may be slow or missing, so writes lock only if this handle sieves. */
bool writes_take_locks(const struct file *file)
{
    return (file->system != FS_OTHER && file->system != FS_FUSE) || file->hints.data_sieving[true] == ENABLE;
}

/* Only if the hint asks for it: rewriting a gap loses whatever an unlocked writer puts there meanwhile. */
bool may_rewrite_gaps(const struct file *file)
{
    return file->hints.data_sieving[true] == ENABLE && file->is_readable;
}

/* NFS with `nolock`, Lustre with `localflock` and most FUSE file systems grant locks that other hosts do not see. So
 * rank 0 takes a lock, and the others check that it excludes them. */
int file_require_locks(struct file *file)
{
    if (file->is_local || file->amode & MPI_MODE_RDONLY)
        return MPI_SUCCESS;
    bool holds = file->group->rank == 0;
    int error = holds ? file_lock(file, false, SPARE_OFFSET, SPARE_OFFSET + 1) : MPI_SUCCESS;
    holds &= !error;
    error = error_share(file->tutti, error);
    if (!error && !holds && !is_locked_out(file, SPARE_OFFSET))
        error =
            fail(MPI_ERR_UNSUPPORTED_OPERATION, "locks on '%s' do not bind all hosts, as it is mounted", file->path);
    error = error_share(file->tutti, error);
    return holds ? file_unlock(file, error) : error;
}
