/* Independent access. Pieces that lie close together use data sieving: one system call moves them along with the
 * gaps between them. Writes sieve only if romio_ds_write is "enable". */
#include "file.h"

struct independent {
    struct walk walk;
    struct transfer *transfer;
    struct batch *batch;
    char *buffer; /* or NULL, until it is needed */
    size_t capacity;
    bool is_at_end;
};

/* ---- Run by run ---- */

static void move_runs(struct walk *walk, const struct runs *runs)
{
    for (MPI_Count i = 0; i < runs->count; i++)
        batch_add(((struct independent *)walk)->batch, runs->start + i * runs->stride, (size_t)runs->bytes);
}

static int need_buffer(struct independent *independent)
{
    return independent->buffer ? MPI_SUCCESS : buffer_allocate(independent->capacity, &independent->buffer);
}

static int move_each(struct independent *independent, struct slice memory, MPI_Count position)
{
    struct transfer *transfer = independent->transfer;
    const struct view *view = &transfer->file->view;
    if (!memory.start)
        TRY(need_buffer(independent));
    if (!memory.start && transfer->writes)
        slice_pack(&memory, independent->buffer);
    char *start = independent->batch->stream = memory.start ? memory.start : independent->buffer;
    datatype_walk(&independent->walk, view->tile, view->displacement, position, (MPI_Count)memory.bytes);
    int error = batch_flush(independent->batch);
    independent->is_at_end = independent->batch->is_at_end;
    transfer->moved += memory.bytes = (size_t)(independent->batch->stream - start);
    if (!memory.start && !transfer->writes)
        slice_unpack(&memory, independent->buffer);
    return error;
}

/* ---- Sieving ---- */

static int sieve_locked(struct independent *independent, struct slice memory, MPI_Count position, MPI_Offset start,
                        size_t span)
{
    struct transfer *transfer = independent->transfer;
    const struct view *view = &transfer->file->view;
    size_t got;
    TRY(storage_read_padded(transfer->file, independent->buffer, span, start, &got));
    if (!transfer->writes && (independent->is_at_end = got < span))
        memory.bytes =
            (size_t)(view_search(view, start + (MPI_Offset)got, position, position + (MPI_Count)memory.bytes) -
                     position);
    struct data image = data_at((MPI_Aint)independent->buffer + (view->displacement - start), view->tile, 0);
    struct slice stored = slice_of_data(&image, (size_t)position, memory.bytes);
    slice_copy(transfer->writes ? &stored : &memory, transfer->writes ? &memory : &stored);
    if (transfer->writes)
        TRY(storage_move(transfer->file, true, independent->buffer, span, start, &got));
    transfer->moved += memory.bytes;
    return MPI_SUCCESS;
}

static int sieve(struct independent *independent, struct slice memory, MPI_Count position, MPI_Offset start,
                 size_t span)
{
    struct file *file = independent->transfer->file;
    TRY(need_buffer(independent));
    if (!independent->transfer->writes || independent->transfer->is_locked)
        return sieve_locked(independent, memory, position, start, span);
    TRY(file_lock(file, true, start, start + (MPI_Offset)span));
    return file_unlock(file, sieve_locked(independent, memory, position, start, span));
}

/* Moves the next part of the transfer: what lies within one buffer's length of the file, or more if no buffer is
 * needed. */
static int move_some(struct independent *independent)
{
    struct transfer *transfer = independent->transfer;
    const struct file *file = transfer->file;
    const struct view *view = &file->view;
    MPI_Count position = transfer->position + (MPI_Count)transfer->moved,
              choice = file->hints.data_sieving[transfer->writes];
    size_t rest = transfer->data.bytes - transfer->moved, bytes = MIN(rest, independent->capacity);
    struct slice memory = slice_of_data(&transfer->data, transfer->moved, rest);
    MPI_Offset start = view_offset(view, position),
               limit = start + MIN((MPI_Offset)independent->capacity, INT64_MAX - start);
    bool is_one_run = view_offset(view, position + (MPI_Count)rest - 1) + 1 - start == (MPI_Offset)rest;
    if (is_one_run || view->is_nonmonotonic || choice == DISABLE || (transfer->writes && !may_rewrite_gaps(file))) {
        memory.bytes = memory.start ? rest : bytes;
        return move_each(independent, memory, position);
    }
    MPI_Count end = view_search(view, limit, position, position + (MPI_Count)bytes);
    MPI_Count span = view_offset(view, end - 1) + 1 - start;
    memory.bytes = (size_t)(end - position);
    if (span == end - position ||
        (choice == AUTOMATIC && view_count_runs(view, position, end - position) * CALL_COST_BYTES < span))
        return move_each(independent, memory, position);
    return sieve(independent, memory, position, start, (size_t)span);
}

int transfer_independent(struct transfer *transfer)
{
    size_t capacity = (size_t)transfer->file->hints.sieve_bytes[transfer->writes];
    struct batch batch;
    struct independent independent = {{move_runs}, transfer, &batch, .capacity = capacity};
    int error = MPI_SUCCESS;
    batch_open(&batch, transfer);
    for (transfer->moved = 0; !error && !independent.is_at_end && transfer->moved < transfer->data.bytes;)
        error = move_some(&independent);
    batch_close(&batch);
    free(independent.buffer);
    return error;
}
