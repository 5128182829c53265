/* Opening and closing a file, and the collectives that concern the whole file. */
#include "file.h"

#include <unistd.h>

enum { LOCAL_AGGREGATORS = 8 }; /* for each host on a local file system; a network file system gets one for each host */

/* Strips the prefix by which ROMIO selects a file system. Tutti detects the file system itself. */
static const char *path_of(const char *filename)
{
    static const char *const prefixes[] = {"ufs:", "nfs:", "lustre:", "gpfs:", "daos:"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncasecmp(filename, prefixes[i], strlen(prefixes[i])) == 0)
            return filename + strlen(prefixes[i]);
    return filename;
}

/* ---- Opening ---- */

static int check_amode(int amode)
{
    enum {
        DIRECTIONS = MPI_MODE_RDONLY | MPI_MODE_WRONLY | MPI_MODE_RDWR,
        CREATION = MPI_MODE_CREATE | MPI_MODE_EXCL,
        OTHERS = MPI_MODE_APPEND | MPI_MODE_DELETE_ON_CLOSE | MPI_MODE_SEQUENTIAL | MPI_MODE_UNIQUE_OPEN,
    };
    if (amode & ~(DIRECTIONS | CREATION | OTHERS))
        return fail(MPI_ERR_AMODE, "amode is %d, which has a bit that is no mode", amode);
    if (__builtin_popcount((unsigned)amode & DIRECTIONS) != 1)
        return fail(MPI_ERR_AMODE, "amode must have one of MPI_MODE_RDONLY, MPI_MODE_WRONLY and MPI_MODE_RDWR");
    if (amode & MPI_MODE_RDONLY && amode & CREATION)
        return fail(MPI_ERR_AMODE, "amode has MPI_MODE_RDONLY along with MPI_MODE_CREATE or MPI_MODE_EXCL");
    if (amode & MPI_MODE_RDWR && amode & MPI_MODE_SEQUENTIAL)
        return fail(MPI_ERR_AMODE, "amode has MPI_MODE_RDWR along with MPI_MODE_SEQUENTIAL");
    return MPI_SUCCESS;
}

/* A collective that fails unless all ranks pass the same value. */
static int require_same(const struct file *file, MPI_Offset value, const char *argument)
{
    MPI_Offset bounds[] = {value, ~value};
    TRY(engine_result(tutti_allreduce(file->tutti, bounds, bounds, 2, TUTTI_INT64, TUTTI_MIN, NULL)));
    if (bounds[0] != ~bounds[1])
        return fail(MPI_ERR_NOT_SAME, "%s is %lld on one rank and %lld on another", argument, (long long)bounds[0],
                    ~(long long)bounds[1]);
    return MPI_SUCCESS;
}

/* Fills file->aggregators: the first rank of each host, then the second of each, and so on. Returns the number of
 * hosts. */
static int order_aggregators(struct file *file)
{
    int size = file->group->size, *seen = allocate(3 * (size_t)size + 1, sizeof *seen);
    int *turns = seen + size, *starts = turns + size;
    for (int rank = 0; rank < size; rank++)
        starts[1 + (turns[rank] = seen[tutti_comm_host(file->tutti, rank)]++)]++;
    int hosts = starts[1];
    for (int turn = 1; turn < size; turn++)
        starts[turn] += starts[turn - 1];
    file->aggregators = allocate((size_t)size, sizeof *file->aggregators);
    for (int rank = 0; rank < size; rank++)
        file->aggregators[starts[turns[rank]]++] = rank;
    free(seen);
    return hosts;
}

static int open_shared_pointer(struct file *file, struct comm *comm)
{
    struct info *hints = info_create();
    MPI_Offset *pointer;
    info_put(hints, "no_locks", "true");
    int error = mpi_win_allocate(comm->rank ? 0 : (MPI_Aint)sizeof *pointer, 1, hints, comm, &pointer, &file->shared,
                                 MPI_WIN_FLAVOR_ALLOCATE);
    object_release(hints);
    TRY(error);
    if (comm->rank == 0)
        *pointer = file->pointer;
    return mpi_win_lock_all(MPI_MODE_NOCHECK, file->shared);
}

static int file_open(struct file *file, struct comm *comm, const struct info *info)
{
    MPI_Offset size = 0;
    TRY(comm_require_intra(comm, "comm"));
    TRY(engine_result(tutti_comm_dup(comm->tutti, &file->tutti, NULL)));
    tutti_comm_set_name(file->tutti, "file");
    watcher_add(file->tutti, NULL);
    TRY(require_same(file, file->amode, "amode"));
    TRY(check_amode(file->amode));
    TRY(error_share(file->tutti, comm->rank ? MPI_SUCCESS : storage_open(file, true)));
    int error = comm->rank ? storage_open(file, false) : MPI_SUCCESS;
    TRY(error_share(file->tutti, error || !(file->amode & MPI_MODE_APPEND) ? error : storage_size(file, &size)));
    file->pointer = size;
    /* The file is local only if it is local on all ranks: one host may export its own disk to the others. */
    TRY(engine_result(tutti_allreduce(file->tutti, &file->is_local, &file->is_local, 1, TUTTI_UINT8, TUTTI_MIN, NULL)));
    file->hints.aggregators = (MPI_Count)order_aggregators(file) * (file->is_local ? LOCAL_AGGREGATORS : 1);
    file->hints.collective_bytes = file->is_local ? 1 << 20 : 16 << 20; /* 1 MiB stays in a core's cache */
    file->hints.sieve_bytes[false] = file->is_local ? 512 << 10 : 4 << 20;
    file->hints.sieve_bytes[true] = 512 << 10;
    TRY(view_init(&file->view, 0, datatype_of(MPI_BYTE), datatype_of(MPI_BYTE), "native"));
    TRY(open_shared_pointer(file, comm));
    return hints_update(file, info); /* its broadcast holds the other ranks until rank 0 has set the shared pointer */
}

static void file_teardown(void *self)
{
    struct file *file = self;
    file_wait_all(file);
    if (storage_close(file)) /* the program never closed the file, so no call can return the error */
        tutti_warn(error_cause());
    buffers_close(file);
    object_release(file->shared);
    watcher_remove(file->tutti);
    tutti_comm_destroy(file->tutti);
    file->shared = NULL;
    file->tutti = NULL;
}

void files_close_all(void)
{
    objects_visit(KIND_FILE, file_teardown);
}

static void file_destroy(void *self)
{
    struct file *file = self;
    file_teardown(file);
    view_release(&file->view);
    object_release(file->group);
    free(file->aggregators);
    free(file->path);
}

int mpi_file_open(struct comm *comm, const char *filename, int amode, struct info *info, struct file **fh)
{
    struct file *file = object_create(KIND_FILE, sizeof *file, file_destroy);
    mpi_errhandler_get(NULL, &file->object.errhandler);
    file->group = object_hold(comm->group);
    file->path = text_duplicate(path_of(filename));
    file->amode = amode;
    file->descriptor = -1;
    pthread_mutex_init(&file->locking, NULL);
    worker_init(&file->workers[false]);
    worker_init(&file->workers[true]);
    int error = file_open(file, comm, info);
    if (error)
        object_release(file);
    else
        *fh = file;
    return error;
}

/* ---- Closing ---- */

int mpi_file_delete(const char *filename, struct info *info)
{
    (void)info;
    cache_revalidate_path(path_of(filename));
    return unlink(path_of(filename)) == 0 ? MPI_SUCCESS : fail_system("delete", path_of(filename));
}

static int file_close(struct file *file)
{
    file_wait_all(file);
    int error = error_share(file->tutti, storage_close(file));
    if (!(file->amode & MPI_MODE_DELETE_ON_CLOSE))
        return error;
    if (file->group->rank == 0 && unlink(file->path) != 0 && !error)
        error = fail_system("delete", file->path);
    return error_share(file->tutti, error);
}

/* The file is closed even after an error, which must still go to the file's handler. */
int mpi_file_close(struct file **fh)
{
    int error = file_close(*fh);
    int later_error = meet_survivors((*fh)->tutti); /* after a fault, they may still access this rank's buffers */
    error = error ? error : later_error;
    file_teardown(*fh);
    if (error)
        error_set_owner(*fh);
    object_release(*fh);
    *fh = NULL;
    return error;
}

/* ---- Other collectives, and queries ---- */

static int find_displacement(struct file *file, MPI_Offset *disp)
{
    MPI_Offset position;
    if (!(file->amode & MPI_MODE_SEQUENTIAL))
        return fail(MPI_ERR_ARG, "disp is MPI_DISPLACEMENT_CURRENT, but the file is not MPI_MODE_SEQUENTIAL");
    TRY(mpi_file_get_position_shared(file, &position));
    return mpi_file_get_byte_offset(file, position, disp);
}

int mpi_file_set_view(struct file *file, MPI_Offset disp, struct datatype *etype, struct datatype *filetype,
                      const char *datarep_name, struct info *info)
{
    struct view view = {0};
    TRY(mpi_file_set_info(file, info));
    int error = disp == MPI_DISPLACEMENT_CURRENT ? find_displacement(file, &disp) : MPI_SUCCESS;
    if ((error = error_share(file->tutti, error ? error : view_init(&view, disp, etype, filetype, datarep_name)))) {
        view_release(&view);
        return error;
    }
    view_release(&file->view);
    file->view = view;
    file->pointer = 0;
    return error_share(file->tutti,
                       file->group->rank ? MPI_SUCCESS : shared_pointer_update(file, MPI_REPLACE, 0, &disp));
}

int mpi_file_sync(struct file *file)
{
    file_wait_all(file);
    return error_share(file->tutti, storage_sync(file));
}

int mpi_file_resize(struct file *file, MPI_Offset size, int preallocates)
{
    file_wait_all(file);
    TRY(require_same(file, size, "size")); /* also a barrier: all earlier writes are done */
    if (size < 0)
        return fail_negative(MPI_ERR_ARG, "size", size);
    TRY(require_writable(file));
    return cache_refresh_all(file, file->group->rank ? MPI_SUCCESS : storage_resize(file, size, preallocates));
}

int mpi_file_set_atomicity(struct file *file, int flag)
{
    file_wait_all(file);
    TRY(require_same(file, flag != 0, "flag"));
    if (flag && !file->is_atomic)
        TRY(file_require_locks(file));
    file->is_atomic = flag;
    return MPI_SUCCESS;
}

int mpi_file_get_atomicity(struct file *file, int *flag)
{
    *flag = file->is_atomic;
    return MPI_SUCCESS;
}

int mpi_file_get_size(struct file *file, MPI_Offset *size)
{
    return storage_size(file, size);
}

int mpi_file_get_group(struct file *file, struct group **group)
{
    *group = object_hold(file->group);
    return MPI_SUCCESS;
}

int mpi_file_get_amode(struct file *file, int *amode)
{
    *amode = file->amode;
    return MPI_SUCCESS;
}
