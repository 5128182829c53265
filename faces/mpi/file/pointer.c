/* The individual file pointer, and the shared one, which is in a window on rank 0. */
#include "file.h"

int shared_pointer_update(struct file *file, MPI_Op op, MPI_Offset operand, MPI_Offset *old)
{
    TRY(mpi_fetch_and_op(&operand, old, datatype_of(MPI_OFFSET), 0, 0, object_find(KIND_OP, (uintptr_t)op),
                         file->shared));
    return mpi_win_flush(0, file->shared, FLUSH_LOCAL);
}

int shared_pointer_reserve_ordered(struct file *file, MPI_Offset length, MPI_Offset *offset)
{
    int last = file->group->size - 1;
    struct {
        MPI_Offset start, error;
    } taken = {0};
    TRY(engine_result(tutti_scan(file->tutti, &length, offset, 1, TUTTI_INT64, TUTTI_SUM, NULL)));
    if (file->group->rank == last)
        taken.error = shared_pointer_update(file, MPI_SUM, *offset, &taken.start);
    TRY(engine_result(tutti_broadcast(file->tutti, &taken, &taken, sizeof taken, TUTTI_UINT8, last, NULL)));
    *offset += taken.start - length;
    return taken.error ? fail((int)taken.error, "the shared pointer of '%s' is out of reach", file->path) : MPI_SUCCESS;
}

int require_seekable(const struct file *file)
{
    if (file->amode & MPI_MODE_SEQUENTIAL)
        return fail(MPI_ERR_UNSUPPORTED_OPERATION, "'%s' is open with MPI_MODE_SEQUENTIAL", file->path);
    return MPI_SUCCESS;
}

static int seek_target(struct file *file, MPI_Offset current, MPI_Offset offset, int whence, MPI_Offset *target)
{
    MPI_Offset from = whence == MPI_SEEK_CUR ? current : 0;
    TRY(require_seekable(file));
    if (whence == MPI_SEEK_END)
        TRY(view_find_end(file, &from));
    else if (whence != MPI_SEEK_SET && whence != MPI_SEEK_CUR)
        return fail(MPI_ERR_ARG, "whence is %d, which is none of MPI_SEEK_SET, MPI_SEEK_CUR and MPI_SEEK_END", whence);
    if (__builtin_add_overflow(from, offset, target) || *target < 0)
        return fail(MPI_ERR_ARG, "offset is %lld, which from %lld leads out of the view", (long long)offset,
                    (long long)from);
    return MPI_SUCCESS;
}

int mpi_file_seek(struct file *file, MPI_Offset offset, int whence)
{
    TRY(seek_target(file, file->pointer, offset, whence, &offset));
    file->pointer = offset;
    return MPI_SUCCESS;
}

int mpi_file_get_position(struct file *file, MPI_Offset *offset)
{
    *offset = file->pointer;
    return require_seekable(file);
}

int mpi_file_get_position_shared(struct file *file, MPI_Offset *offset)
{
    return shared_pointer_update(file, MPI_SUM, 0, offset);
}

static int seek_shared(struct file *file, MPI_Offset offset, int whence)
{
    MPI_Offset current;
    TRY(mpi_file_get_position_shared(file, &current));
    TRY(seek_target(file, current, offset, whence, &offset));
    return shared_pointer_update(file, MPI_REPLACE, offset, &current);
}

int mpi_file_seek_shared(struct file *file, MPI_Offset offset, int whence)
{
    file_wait_collectives(file);
    TRY(engine_result(tutti_barrier(file->tutti, NULL))); /* every rank has finished using the old pointer */
    return error_share(file->tutti, file->group->rank ? MPI_SUCCESS : seek_shared(file, offset, whence));
}
