#include "slice.h"

/* ---- Patterns ---- */

static bool extend(struct runs *last, const struct runs *next)
{
    if (next->count > 1)
        return false;
    if (last->count == 1 && last->start + last->bytes == next->start) {
        last->bytes += next->bytes;
        return true;
    }
    if (last->bytes != next->bytes || (last->count > 1 && last->start + last->count * last->stride != next->start))
        return false;
    if (last->count++ == 1)
        last->stride = next->start - last->start;
    return true;
}

void pattern_add(struct pattern *pattern, const struct runs *runs)
{
    pattern->bytes += (size_t)(runs->bytes * runs->count);
    if (pattern->count && extend(&pattern->runs[pattern->count - 1], runs))
        return;
    if (pattern->count == pattern->capacity)
        pattern->runs = reallocate(pattern->runs, pattern->capacity = 2 * pattern->capacity + 4, sizeof *runs);
    pattern->runs[pattern->count++] = (struct runs){runs->start, runs->stride, runs->bytes, runs->count};
}

void pattern_clear(struct pattern *pattern, size_t capacity)
{
    pattern->count = pattern->bytes = 0;
    if (capacity > pattern->capacity)
        pattern->runs = reallocate(pattern->runs, pattern->capacity = capacity, sizeof *pattern->runs);
}

/* Offsets nearly always rise from call to call, so the search resumes at pattern->current. */
static void pattern_walk(struct walk *walk, struct pattern *pattern, size_t offset, size_t bytes)
{
    if (offset < pattern->current_offset)
        pattern->current = pattern->current_offset = 0;
    while (bytes) {
        struct runs runs = pattern->runs[pattern->current];
        size_t end = pattern->current_offset + (size_t)(runs.bytes * runs.count);
        if (offset >= end) {
            pattern->current++;
            pattern->current_offset = end;
            continue;
        }
        size_t piece = MIN(bytes, end - offset);
        runs.start += pattern->origin;
        runs_walk(walk, runs, (MPI_Count)(offset - pattern->current_offset), (MPI_Count)piece);
        offset += piece;
        bytes -= piece;
    }
}

static void pattern_pack(const tutti_packer *pattern, size_t offset, void *to, size_t bytes)
{
    pattern_walk(&(struct copying){{pack_runs}, to}.walk, (struct pattern *)pattern, offset, bytes);
}

static void pattern_unpack(const tutti_packer *pattern, size_t offset, const void *from, size_t bytes)
{
    pattern_walk(&(struct copying){{unpack_runs}, (char *)from}.walk, (struct pattern *)pattern, offset, bytes);
}

/* ---- Slices ---- */

static void pack_part(const tutti_packer *packer, size_t offset, void *to, size_t bytes)
{
    const struct slice *slice = (const struct slice *)packer;
    slice->whole->pack(slice->whole, slice->offset + offset, to, bytes);
}

static void unpack_part(const tutti_packer *packer, size_t offset, const void *from, size_t bytes)
{
    const struct slice *slice = (const struct slice *)packer;
    slice->whole->unpack(slice->whole, slice->offset + offset, from, bytes);
}

struct slice slice_of_data(const struct data *data, size_t offset, size_t bytes)
{
    bool is_whole = data->is_contiguous || (data->type->is_dense && offset + bytes <= (size_t)data->type->size);
    char *start = is_whole ? (char *)(data->origin + data->type->true_lb + (MPI_Aint)offset) : NULL;
    return (struct slice){{pack_part, unpack_part}, &data->packer, start, offset, bytes};
}

struct slice slice_of_pattern(struct pattern *pattern, MPI_Aint origin)
{
    pattern->packer = (tutti_packer){pattern_pack, pattern_unpack};
    pattern->origin = origin;
    pattern->current = pattern->current_offset = 0;
    char *start = pattern->count == 1 && pattern->runs->count == 1 ? (char *)(origin + pattern->runs->start) : NULL;
    return (struct slice){{pack_part, unpack_part}, &pattern->packer, start, 0, pattern->bytes};
}

void slice_pack(const struct slice *slice, void *to)
{
    if (slice->start)
        memmove(to, slice->start, slice->bytes);
    else
        pack_part(&slice->packer, 0, to, slice->bytes);
}

void slice_unpack(const struct slice *slice, const void *from)
{
    if (slice->start)
        memmove(slice->start, from, slice->bytes);
    else
        unpack_part(&slice->packer, 0, from, slice->bytes);
}

static void copy_in_pieces(const struct slice *to, const struct slice *from)
{
    char copy[PIECE_BYTES];
    for (size_t done = 0; done < from->bytes; done += sizeof copy) {
        size_t piece = MIN(sizeof copy, from->bytes - done);
        pack_part(&from->packer, done, copy, piece);
        unpack_part(&to->packer, done, copy, piece);
    }
}

void slice_copy(const struct slice *to, const struct slice *from)
{
    if (from->start)
        slice_unpack(to, from->start);
    else if (to->start)
        slice_pack(from, to->start);
    else
        copy_in_pieces(to, from);
}

tutti_status slice_send(const struct slice *slice, tutti_comm *tutti, int rank, int tag, tutti_request **request)
{
    return tutti_send(tutti, slice->start ? (void *)slice->start : slice, slice->bytes,
                      TUTTI_UINT8 | (slice->start ? 0 : TUTTI_PACKED_SEND), rank, tag, request);
}

tutti_status slice_recv(const struct slice *slice, tutti_comm *tutti, int rank, int tag, tutti_request **request)
{
    return tutti_recv(tutti, slice->start ? (void *)slice->start : (void *)slice, slice->bytes,
                      TUTTI_UINT8 | (slice->start ? 0 : TUTTI_PACKED_RECV), rank, tag, NULL, request);
}
