/* Reads or writes pieces of a file without touching the gaps between them: by one system call for each piece, or
 * through a mapping.
 *
 * A store into a mapping raises SIGBUS if the disk is full or the file has been truncated. So the kernel does the
 * stores, in a preadv() from a memfd into the mapping, which turns such a fault into EFAULT. */
#include "file.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    PAGE_BYTES = 4 << 10,
    /* Covers whole folios: if a folio is mapped in part, ext4 goes over all of it for each page. */
    MAPPING_BYTES = 2 << 20,
    STAGED_BYTES = 128 << 10, /* small enough to stay in a core's cache while it passes through the memfd */
    MIN_MAPPED_PIECES = 64,   /* making a mapping and a memfd takes about as long as this many pwrite() calls */
};

void batch_open(struct batch *batch, const struct transfer *transfer)
{
    batch->transfer = transfer;
    batch->count = batch->bytes = 0;
    batch->is_at_end = false;
    batch->error = MPI_SUCCESS;
    batch->mapping = NULL;
    batch->memfd = -1;
}

static void unmap(struct batch *batch)
{
    if (batch->mapping)
        munmap(batch->mapping, MAPPING_BYTES);
    batch->mapping = NULL;
}

void batch_close(struct batch *batch)
{
    unmap(batch);
    if (batch->memfd >= 0)
        close(batch->memfd);
}

static MPI_Offset end_of(const struct piece *piece)
{
    return piece->offset + (MPI_Offset)piece->bytes;
}

static MPI_Offset mapping_of(MPI_Offset offset)
{
    return offset & -(MPI_Offset)MAPPING_BYTES;
}

/* ---- Through a mapping ---- */

static bool may_map(const struct file *file)
{
    return file->is_local && file->system == FS_PAGE_CACHE && file->is_readable;
}

/* The fault on each page takes about as long as one and a half pwrite() calls. */
static bool is_worth_mapping(const struct batch *batch)
{
    MPI_Offset pages = 0, next_page = 0;
    for (const struct piece *piece = batch->pieces; piece < batch->pieces + batch->count - 1; piece++) {
        MPI_Offset first_page = MAX(piece->offset / PAGE_BYTES, next_page);
        next_page = (end_of(piece) - 1) / PAGE_BYTES + 1;
        pages += next_page - first_page;
    }
    return batch->count >= MIN_MAPPED_PIECES && 2 * (MPI_Offset)batch->count > 3 * pages;
}

static bool map(struct batch *batch)
{
    MPI_Offset offset = mapping_of(batch->pieces->offset);
    if (batch->mapping && batch->mapping_offset == offset)
        return true;
    unmap(batch);
    char *mapping = mmap(NULL, MAPPING_BYTES, PROT_WRITE, MAP_SHARED, batch->transfer->file->descriptor, offset);
    batch->mapping = mapping == MAP_FAILED ? NULL : mapping;
    batch->mapping_offset = offset;
    return batch->mapping;
}

/* Tells whether the first `count` pieces, which hold `bytes`, have all been written. */
static bool copy_into_mapping(struct batch *batch, size_t count, size_t bytes)
{
    struct iovec places[BATCH_PIECES];
    if (batch->memfd < 0)
        batch->memfd = memfd_create("tutti-file", MFD_CLOEXEC);
    if (batch->memfd < 0 || !map(batch))
        return false;
    for (size_t i = 0; i < count; i++)
        places[i] =
            (struct iovec){batch->mapping + (batch->pieces[i].offset - batch->mapping_offset), batch->pieces[i].bytes};
    return pwritev(batch->memfd, &(struct iovec){batch->stream, bytes}, 1, 0) == (ssize_t)bytes &&
           preadv(batch->memfd, places, (int)count, 0) == (ssize_t)bytes;
}

/* ---- Moving a batch ---- */

static int move_each(struct batch *batch)
{
    const struct transfer *transfer = batch->transfer;
    for (const struct piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++) {
        size_t moved;
        TRY(storage_move(transfer->file, transfer->writes, batch->stream, piece->bytes, piece->offset, &moved));
        batch->stream += moved;
        if ((batch->is_at_end = moved < piece->bytes))
            break;
    }
    return MPI_SUCCESS;
}

static int write_pieces(struct batch *batch)
{
    struct file *file = batch->transfer->file;
    if (!may_map(file) || !is_worth_mapping(batch))
        return move_each(batch);
    /* A mapping cannot extend the file, so write the last piece first with pwrite(), which also updates the file's
     * times. Extending with ftruncate() could cut off what another writer has just put further on. */
    const struct piece *last = &batch->pieces[batch->count - 1];
    size_t bytes = batch->bytes - last->bytes, moved;
    TRY(storage_move(file, true, batch->stream + bytes, last->bytes, last->offset, &moved));
    if (!copy_into_mapping(batch, batch->count - 1, bytes))
        return move_each(batch); /* needs no mapping or memfd, and reports the real error if there is one */
    batch->stream += batch->bytes;
    return MPI_SUCCESS;
}

static int move_pieces(struct batch *batch)
{
    struct file *file = batch->transfer->file;
    if (!batch->transfer->writes)
        return move_each(batch);
    if (batch->transfer->is_locked || !writes_take_locks(file))
        return write_pieces(batch);
    /* Writers that do not touch the gaps can share a lock. On a remote file system the lock is exclusive, since a
     * server's locks may be mandatory. */
    TRY(file_lock(file, !file->is_local, batch->pieces->offset, end_of(&batch->pieces[batch->count - 1])));
    return file_unlock(file, write_pieces(batch));
}

int batch_flush(struct batch *batch)
{
    if (batch->count && !batch->error && !batch->is_at_end)
        batch->error = move_pieces(batch);
    batch->count = batch->bytes = 0;
    return batch->error;
}

/* A batch's pieces have increasing offsets and all start in one mapping, so only the last can reach beyond it. */
static bool has_room(const struct batch *batch, const struct piece *last, MPI_Offset offset)
{
    return batch->count < BATCH_PIECES && offset > end_of(last) && mapping_of(offset) == mapping_of(last->offset) &&
           (batch->bytes < STAGED_BYTES || !may_map(batch->transfer->file));
}

void batch_add(struct batch *batch, MPI_Offset offset, size_t bytes)
{
    struct piece *last = batch->count ? &batch->pieces[batch->count - 1] : NULL;
    if (last && offset == end_of(last)) {
        last->bytes += bytes;
    } else {
        if (last && !has_room(batch, last, offset))
            batch_flush(batch);
        batch->pieces[batch->count++] = (struct piece){offset, bytes};
    }
    batch->bytes += bytes;
}
