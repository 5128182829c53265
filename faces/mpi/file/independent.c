/* One rank's access. Pieces that lie close together are sieved: one call moves them along with the gaps between. A
 * write does that only on request. */
#include "file.h"

struct alone {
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
        batch_add(((struct alone *)walk)->batch, runs->start + i * runs->stride, (size_t)runs->bytes);
}

static int need_buffer(struct alone *alone)
{
    return alone->buffer ? MPI_SUCCESS : buffer_allocate(alone->capacity, &alone->buffer);
}

static int move_each(struct alone *alone, struct slice memory, MPI_Count position)
{
    struct transfer *transfer = alone->transfer;
    const struct view *view = &transfer->file->view;
    if (!memory.start)
        TRY(need_buffer(alone));
    if (!memory.start && transfer->writes)
        slice_pack(&memory, alone->buffer);
    char *start = alone->batch->stream = memory.start ? memory.start : alone->buffer;
    datatype_walk(&alone->walk, view->tile, view->displacement, position, (MPI_Count)memory.bytes);
    int error = batch_flush(alone->batch);
    alone->is_at_end = alone->batch->is_at_end;
    transfer->moved += memory.bytes = (size_t)(alone->batch->stream - start);
    if (!memory.start && !transfer->writes)
        slice_unpack(&memory, alone->buffer);
    return error;
}

/* ---- Sieving ---- */

static int sieve_locked(struct alone *alone, struct slice memory, MPI_Count position, MPI_Offset start, size_t span)
{
    struct transfer *transfer = alone->transfer;
    const struct view *view = &transfer->file->view;
    size_t got;
    TRY(storage_read_padded(transfer->file, alone->buffer, span, start, &got));
    if (!transfer->writes && (alone->is_at_end = got < span))
        memory.bytes =
            (size_t)(view_search(view, start + (MPI_Offset)got, position, position + (MPI_Count)memory.bytes) -
                     position);
    struct data image = data_at((MPI_Aint)alone->buffer + (view->displacement - start), view->tile, 0);
    struct slice stored = slice_of_data(&image, (size_t)position, memory.bytes);
    slice_copy(transfer->writes ? &stored : &memory, transfer->writes ? &memory : &stored);
    if (transfer->writes)
        TRY(storage_move(transfer->file, true, alone->buffer, span, start, &got));
    transfer->moved += memory.bytes;
    return MPI_SUCCESS;
}

static int sieve(struct alone *alone, struct slice memory, MPI_Count position, MPI_Offset start, size_t span)
{
    struct file *file = alone->transfer->file;
    TRY(need_buffer(alone));
    if (!alone->transfer->writes || alone->transfer->is_locked)
        return sieve_locked(alone, memory, position, start, span);
    TRY(file_lock(file, true, start, start + (MPI_Offset)span));
    return file_unlock(file, sieve_locked(alone, memory, position, start, span));
}

/* Moves what lies within one buffer's length of the file, or more if no buffer is needed. */
static int move_some(struct alone *alone)
{
    struct transfer *transfer = alone->transfer;
    const struct file *file = transfer->file;
    const struct view *view = &file->view;
    MPI_Count position = transfer->position + (MPI_Count)transfer->moved, choice = file->hints.sieves[transfer->writes];
    size_t rest = transfer->data.bytes - transfer->moved, bytes = MIN(rest, alone->capacity);
    struct slice memory = slice_of_data(&transfer->data, transfer->moved, rest);
    MPI_Offset start = view_offset(view, position), limit = start + MIN((MPI_Offset)alone->capacity, INT64_MAX - start);
    bool is_one_run = view_offset(view, position + (MPI_Count)rest - 1) + 1 - start == (MPI_Offset)rest;
    if (is_one_run || view->is_tangled || choice == DISABLE || (transfer->writes && !may_rewrite_gaps(file))) {
        memory.bytes = memory.start ? rest : bytes;
        return move_each(alone, memory, position);
    }
    MPI_Count end = view_search(view, limit, position, position + (MPI_Count)bytes);
    MPI_Count span = view_offset(view, end - 1) + 1 - start;
    memory.bytes = (size_t)(end - position);
    if (span == end - position ||
        (choice == AUTOMATIC && view_count_runs(view, position, end - position) * CALL_COST_BYTES < span))
        return move_each(alone, memory, position);
    return sieve(alone, memory, position, start, (size_t)span);
}

int transfer_alone(struct transfer *transfer)
{
    size_t capacity = (size_t)transfer->file->hints.sieve_bytes[transfer->writes];
    struct batch batch;
    struct alone alone = {{move_runs}, transfer, &batch, .capacity = capacity};
    int error = MPI_SUCCESS;
    batch_open(&batch, transfer);
    for (transfer->moved = 0; !error && !alone.is_at_end && transfer->moved < transfer->data.bytes;)
        error = move_some(&alone);
    batch_close(&batch);
    free(alone.buffer);
    return error;
}
