/* Every read and write: where it starts, how it is converted, and which thread runs it. */
#include "file.h"

enum { CONVERSION_BYTES = 4 << 20 };

struct access {
    struct request request;
    struct job job;
    struct transfer transfer; /* holds its file and its type */
    MPI_Count stored_bytes;   /* the access's size in the file, after conversion */
    bool is_collective;
    int error;
    char *cause; /* the text of `error`, passed between the caller's thread and the worker */
};

/* ---- Running ---- */

/* Converts and moves up to CONVERSION_BYTES. Sets *is_last at the end of the data or of the file. */
static int run_chunk(struct access *access, struct transfer *stored, char *buffer, int error, bool *is_last)
{
    struct transfer *transfer = &access->transfer;
    const struct datarep *datarep = transfer->file->view.datarep;
    size_t rest = error || *is_last ? 0 : transfer->data.bytes - transfer->moved;
    struct chunk chunk = {transfer->moved, MIN(rest, CONVERSION_BYTES)};
    if (rest && !(error = datarep_fit(datarep, &transfer->data, CONVERSION_BYTES, &chunk)) && !chunk.bytes)
        error = fail(MPI_ERR_CONVERSION, "one element takes more than %d bytes in the file", CONVERSION_BYTES);
    if (!error && transfer->writes)
        error = datarep_convert(datarep, &transfer->data, chunk, buffer, true);
    stored->data = data_of_bytes(buffer, chunk.stored_bytes);
    TRY(access->is_collective ? transfer_collective(stored, error) : error ? error : transfer_independent(stored));
    if (stored->moved < chunk.stored_bytes) {
        *is_last = true;
        TRY(datarep_fit(datarep, &transfer->data, stored->moved, &chunk));
    }
    stored->position += (MPI_Count)chunk.stored_bytes;
    transfer->moved += chunk.bytes;
    *is_last |= transfer->moved == transfer->data.bytes;
    return transfer->writes ? MPI_SUCCESS : datarep_convert(datarep, &transfer->data, chunk, buffer, false);
}

static int run_converting(struct access *access, int error)
{
    struct transfer stored = access->transfer;
    tutti_comm *tutti = stored.file->tutti;
    char *buffer = NULL;
    bool is_last = false;
    error = error ? error : buffer_allocate(CONVERSION_BYTES, &buffer);
    for (uint8_t goes_on = true; goes_on;) {
        error = run_chunk(access, &stored, buffer, error, &is_last);
        goes_on = !error && !is_last;
        if (access->is_collective && tutti_allreduce(tutti, &goes_on, &goes_on, 1, TUTTI_UINT8, TUTTI_MAX, NULL))
            break;
    }
    free(buffer);
    return access->is_collective ? error_share(tutti, error) : error;
}

/* `error` is nonzero only in a collective, which a rank with an error must still join. */
static int run_whole(struct access *access, int error)
{
    if (access->transfer.file->view.datarep)
        return run_converting(access, error);
    return access->is_collective ? transfer_collective(&access->transfer, error)
                                 : transfer_independent(&access->transfer);
}

/* Atomic mode: the rank does its access independently, under one lock that spans all chunks. */
static int run_atomically(struct access *access)
{
    struct transfer *transfer = &access->transfer;
    const struct view *view = &transfer->file->view;
    if (!access->stored_bytes)
        return MPI_SUCCESS;
    MPI_Count last = transfer->position + access->stored_bytes - 1;
    TRY(file_lock(transfer->file, transfer->writes, view->is_nonmonotonic ? 0 : view_offset(view, transfer->position),
                  view->is_nonmonotonic ? INT64_MAX : view_offset(view, last) + 1));
    transfer->is_locked = true;
    access->is_collective = false;
    return file_unlock(transfer->file, run_whole(access, MPI_SUCCESS));
}

static int run(struct access *access, int error)
{
    struct file *file = access->transfer.file;
    if (!file->is_atomic)
        return run_whole(access, error);
    if (!access->is_collective)
        return run_atomically(access);
    TRY(error_share(file->tutti, error));
    return error_share(file->tutti, run_atomically(access));
}

/* ---- In a worker ---- */

static void keep_error(struct access *access, int error)
{
    free(access->cause);
    access->cause = (access->error = error) ? text_duplicate(error_cause()) : NULL;
}

static int kept_error(const struct access *access)
{
    return access->error ? fail(access->error, "%s", access->cause) : MPI_SUCCESS;
}

static void run_job(struct job *job)
{
    struct access *access = (struct access *)((char *)job - offsetof(struct access, job));
    keep_error(access, run(access, kept_error(access)));
    request_mark_done(&access->request);
}

static int access_start(struct request *request)
{
    struct access *access = (struct access *)request;
    TRY(request_start_manual(request));
    int error = worker_submit(&access->transfer.file->workers[access->is_collective], &access->job);
    if (error) {
        request_mark_done(request);
        tutti_wait(request->parts->pending);
    }
    return error;
}

static int access_finish(struct request *request)
{
    return kept_error((struct access *)request);
}

static int access_report(struct request *request, MPI_Status *status)
{
    status_set(status, MPI_ANY_SOURCE, MPI_ANY_TAG, ((struct access *)request)->transfer.moved);
    return MPI_SUCCESS;
}

static void access_destroy(struct request *request)
{
    struct access *access = (struct access *)request;
    object_release(access->transfer.data.type);
    object_release(access->transfer.file);
    free(access->cause);
}

static int launch(const struct access *described, int error, struct request **request)
{
    static const struct request_class class = {
        .start = access_start, .finish = access_finish, .report = access_report, .destroy = access_destroy};
    struct access *access = request_create(&class, sizeof *access, NULL, 1);
    access->transfer = described->transfer;
    access->stored_bytes = described->stored_bytes;
    access->is_collective = described->is_collective;
    access->job.run = run_job;
    access->request.owner = object_hold(access->transfer.file);
    object_hold(access->transfer.data.type);
    keep_error(access, error);
    return request_launch(&access->request, MPI_SUCCESS, NONBLOCKING, NULL, request);
}

/* ---- The calls ---- */

/* Checks the arguments, and gives the access's length in etypes. */
static int describe(struct transfer *transfer, int pointer, const void *buf, MPI_Count count, struct datatype *datatype,
                    MPI_Offset *length)
{
    const struct file *file = transfer->file;
    struct datatype *stored;
    MPI_Count bytes;
    if (transfer->writes)
        TRY(require_writable(file));
    if (!transfer->writes && file->amode & MPI_MODE_WRONLY)
        return fail(MPI_ERR_ACCESS, "'%s' is open with MPI_MODE_WRONLY", file->path);
    if (pointer != SHARED)
        TRY(require_seekable(file));
    TRY(data_describe(&transfer->data, buf, count, datatype, &plain_names));
    TRY(data_require_host(&transfer->data, "buf"));
    TRY(datarep_lay_out(file->view.datarep, datatype, &stored));
    bool overflows = __builtin_mul_overflow(count, stored->size, &bytes);
    object_release(stored);
    if (overflows || bytes % file->view.unit)
        return fail(MPI_ERR_TYPE, "count and datatype come to no whole number of etypes of %lld bytes",
                    (long long)file->view.unit);
    *length = bytes / file->view.unit;
    return MPI_SUCCESS;
}

static int place(struct access *access, MPI_Offset offset, int pointer, MPI_Offset length)
{
    struct file *file = access->transfer.file;
    if (pointer == INDIVIDUAL)
        offset = atomic_fetch_add(&file->pointer, length);
    else if (pointer == SHARED && access->is_collective)
        TRY(shared_pointer_reserve_ordered(file, length, &offset));
    else if (pointer == SHARED)
        TRY(shared_pointer_update(file, MPI_SUM, length, &offset));
    if (offset < 0)
        return fail_negative(MPI_ERR_ARG, "offset", offset);
    if (length && access->transfer.writes && file->view.tile->is_nonmonotonic)
        return fail(MPI_ERR_TYPE, "the view's filetype has parts that overlap, so it can only be read");
    access->stored_bytes = length * file->view.unit;
    TRY(view_check(&file->view, (int128)offset * file->view.unit, (size_t)access->stored_bytes));
    access->transfer.position = length ? offset * file->view.unit : 0;
    return MPI_SUCCESS;
}

int mpi_file_access(struct file *file, MPI_Offset offset, int pointer, const void *buf, MPI_Count count,
                    struct datatype *datatype, MPI_Status *status, int writes, int collective, int form,
                    struct request **request)
{
    struct access access = {.transfer = {file, writes}, .is_collective = collective};
    MPI_Offset length = 0;
    if (collective && form == BLOCKING)
        file_wait_collectives(file);
    /* A rank with a wrong argument still takes part in a collective, so that the others learn of it. */
    int error = describe(&access.transfer, pointer, buf, count, datatype, &length);
    if (!error || collective) {
        int later_error = place(&access, error ? 0 : offset, pointer, length);
        error = error ? error : later_error;
    }
    if (error && !collective)
        return error;
    if (form == NONBLOCKING)
        return launch(&access, error, request);
    error = run(&access, error);
    status_set(status, MPI_ANY_SOURCE, MPI_ANY_TAG, error ? 0 : access.transfer.moved);
    return error;
}

/* MPI lets either half of a split collective do the work. */
int mpi_file_begin(struct file *file, MPI_Offset offset, int pointer, const void *buf, MPI_Count count,
                   struct datatype *datatype, int writes)
{
    if (file->is_split)
        return fail(MPI_ERR_IO, "a split collective on '%s' has begun already", file->path);
    TRY(mpi_file_access(file, offset, pointer, buf, count, datatype, &file->split_status, writes, true, BLOCKING,
                        NULL));
    file->is_split = true;
    return MPI_SUCCESS;
}

int mpi_file_end(struct file *file, const void *buf, MPI_Status *status)
{
    (void)buf;
    if (!file->is_split)
        return fail(MPI_ERR_IO, "no split collective on '%s' has begun", file->path);
    file->is_split = false;
    if (status)
        *status = file->split_status;
    return MPI_SUCCESS;
}
