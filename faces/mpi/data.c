/* Finds where a stream's bytes lie in memory, and copies any part of it out or in. */
#include "datatype.h"

const struct data_names plain_names = {"buf", "count", "datatype"};
const struct data_names send_names = {"sendbuf", "sendcount", "sendtype"};
const struct data_names recv_names = {"recvbuf", "recvcount", "recvtype"};

/* ---- Walking ---- */

/* Whether `length` consecutive elements are one contiguous run. */
static inline bool is_run(const struct walk *walk, const struct datatype *type, MPI_Count length)
{
    return (length == 1 ? type->is_dense : type->is_contiguous) &&
           (!walk->is_typed || (type->basic && !type->basic->block_count));
}

void runs_walk(struct walk *walk, struct runs runs, MPI_Count offset, MPI_Count bytes)
{
    if (runs.stride == runs.bytes || offset + bytes <= runs.bytes) {
        walk->visit(walk, &(struct runs){runs.start + offset, 0, bytes, 1, runs.type});
        return;
    }
    runs.start += offset / runs.bytes * runs.stride;
    if ((offset %= runs.bytes)) {
        MPI_Count head = MIN(bytes, runs.bytes - offset);
        walk->visit(walk, &(struct runs){runs.start + offset, 0, head, 1, runs.type});
        runs.start += runs.stride;
        bytes -= head;
    }
    if ((runs.count = bytes / runs.bytes))
        walk->visit(walk, &runs);
    if (bytes % runs.bytes)
        walk->visit(walk, &(struct runs){runs.start + runs.count * runs.stride, 0, bytes % runs.bytes, 1, runs.type});
}

static const struct block *block_at(const struct datatype *type, MPI_Count offset)
{
    const struct block *block = type->blocks;
    for (MPI_Count count = type->block_count; count > 1; count -= count / 2)
        if (block[count / 2].start <= offset)
            block += count / 2;
    return block;
}

static void walk_element(struct walk *walk, const struct datatype *type, MPI_Aint origin, MPI_Count offset,
                         MPI_Count bytes)
{
    const struct block *block = type->blocks;
    if (type->block_count == 1 && is_run(walk, block->type, block->length)) {
        MPI_Aint start = origin + block->displacement + block->type->true_lb;
        runs_walk(walk, (struct runs){start, type->stride, type->period, 0, block->type->basic}, offset, bytes);
        return;
    }
    if (offset) {
        origin += offset / type->period * type->stride;
        block = block_at(type, offset % type->period);
        offset = offset % type->period - block->start;
    }
    for (const struct block *end = type->blocks + type->block_count; bytes; offset = 0) {
        const struct datatype *part = block->type;
        MPI_Count piece = MIN(bytes, block->length * part->size - offset);
        MPI_Aint place = origin + block->displacement;
        if (walk->visit_blocks && type->has_only_runs && piece == block->length * part->size) {
            const struct block *stop = bytes < type->period - block->start ? block_at(type, block->start + bytes) : end;
            walk->visit_blocks(walk, origin, block, stop);
            piece = (stop == end ? type->period : stop->start) - block->start;
            block = stop - 1;
        } else if (is_run(walk, part, block->length))
            walk->visit(walk, &(struct runs){place + part->true_lb + offset, 0, piece, 1, part->basic});
        else
            datatype_walk(walk, part, place, offset, piece);
        bytes -= piece;
        if (++block == end) {
            block = type->blocks;
            origin += type->stride;
        }
    }
}

/* datatype_walk() with a stack on the heap, for the levels of a type that are too deep for recursion. */
static NOINLINE void walk_deep(struct walk *walk, const struct datatype *whole, MPI_Aint origin, MPI_Count offset,
                               MPI_Count bytes)
{
    struct range {
        const struct datatype *type;
        MPI_Aint origin;
        MPI_Count offset, bytes;
    } *stack = reallocate(NULL, whole->depth, sizeof *stack);
    stack[0] = (struct range){whole, origin, offset, bytes};
    for (size_t height = 1; height;) {
        struct range *top = &stack[height - 1];
        const struct datatype *type = top->type;
        if (!top->bytes || type->depth < SHALLOW_DEPTH || is_run(walk, type, 1)) {
            datatype_walk(walk, type, top->origin, top->offset, top->bytes);
            height--;
            continue;
        }
        const struct block *block = block_at(type, top->offset % type->period);
        MPI_Count skip = top->offset % type->period - block->start;
        MPI_Count piece = MIN(top->bytes, block->length * block->type->size - skip);
        MPI_Aint repeat =
            top->offset / type->size * type->extent + top->offset % type->size / type->period * type->stride;
        stack[height++] = (struct range){block->type, top->origin + repeat + block->displacement, skip, piece};
        top->offset += piece;
        top->bytes -= piece;
    }
    free(stack);
}

void datatype_walk(struct walk *walk, const struct datatype *type, MPI_Aint origin, MPI_Count offset, MPI_Count bytes)
{
    if (!bytes)
        return;
    if (is_run(walk, type, 1)) {
        runs_walk(walk, (struct runs){origin + type->true_lb, type->extent, type->size, 0, type->basic}, offset, bytes);
        return;
    }
    if (unlikely(type->depth >= SHALLOW_DEPTH)) {
        walk_deep(walk, type, origin, offset, bytes);
        return;
    }
    if (offset >= type->size) {
        origin += offset / type->size * type->extent;
        offset %= type->size;
    }
    for (; bytes; origin += type->extent, offset = 0) {
        MPI_Count piece = MIN(bytes, type->size - offset);
        walk_element(walk, type, origin, offset, piece);
        bytes -= piece;
    }
}

/* ---- Copying ---- */

/* Copies the first and the last `width` bytes, which may overlap. */
static ALWAYS_INLINE void copy_ends(char *to, const char *from, size_t bytes, size_t width)
{
    memcpy(to, from, width);
    memcpy(to + bytes - width, from + bytes - width, width);
}

/* Most runs are so short that a call of memcpy() would take longer than the copy. */
static ALWAYS_INLINE void copy_run(char *to, const char *from, size_t bytes)
{
    if (bytes > 64 || bytes < 4)
        memcpy(to, from, bytes);
    else if (bytes >= 16)
        bytes > 32 ? copy_ends(to, from, bytes, 32) : copy_ends(to, from, bytes, 16);
    else
        bytes >= 8 ? copy_ends(to, from, bytes, 8) : copy_ends(to, from, bytes, 4);
}

static ALWAYS_INLINE void copy_each(char *to, MPI_Aint to_step, const char *from, MPI_Aint from_step, size_t bytes,
                                    MPI_Count count)
{
#pragma GCC unroll 4
    for (MPI_Count i = 0; i < count; i++)
        __builtin_constant_p(bytes) ? (void)memcpy(to + i * to_step, from + i * from_step, bytes)
                                    : copy_run(to + i * to_step, from + i * from_step, bytes);
}

/* Switches on common sizes, so that the compiler turns each memcpy() into a load and a store. */
static ALWAYS_INLINE void copy_runs(char *to, MPI_Aint to_step, const char *from, MPI_Aint from_step,
                                    const struct runs *runs)
{
#define SIZE(bytes) \
    case bytes: copy_each(to, to_step, from, from_step, bytes, runs->count); break
    switch (runs->bytes) {
        SIZE(1);
        SIZE(2);
        SIZE(4);
        SIZE(8);
        SIZE(16);
    default: copy_each(to, to_step, from, from_step, (size_t)runs->bytes, runs->count);
    }
}

void pack_runs(struct walk *walk, const struct runs *runs)
{
    struct copying *copying = (struct copying *)walk;
    copy_runs(copying->stream, runs->bytes, (const char *)runs->start, runs->stride, runs);
    copying->stream += runs->bytes * runs->count;
}

void unpack_runs(struct walk *walk, const struct runs *runs)
{
    struct copying *copying = (struct copying *)walk;
    copy_runs((char *)runs->start, runs->stride, copying->stream, runs->bytes, runs);
    copying->stream += runs->bytes * runs->count;
}

static ALWAYS_INLINE void copy_blocks(struct walk *walk, MPI_Aint origin, const struct block *block,
                                      const struct block *end, bool packs)
{
    char *stream = ((struct copying *)walk)->stream;
    for (; block < end; block++) {
        char *place = (char *)(origin + block->displacement + block->type->true_lb);
        size_t bytes = (size_t)(block->length * block->type->size);
        copy_run(packs ? stream : place, packs ? place : stream, bytes);
        stream += bytes;
    }
    ((struct copying *)walk)->stream = stream;
}

static void pack_blocks(struct walk *walk, MPI_Aint origin, const struct block *first, const struct block *end)
{
    copy_blocks(walk, origin, first, end, true);
}

static void unpack_blocks(struct walk *walk, MPI_Aint origin, const struct block *first, const struct block *end)
{
    copy_blocks(walk, origin, first, end, false);
}

void data_pack(const struct data *data, size_t offset, void *to, size_t bytes)
{
    if (process.may_have_devices && data->is_contiguous && device_copy(to, (char *)data_buffer(data) + offset, bytes))
        return;
    struct copying copying = {{pack_runs, .visit_blocks = pack_blocks}, to};
    datatype_walk(&copying.walk, data->type, data->origin, (MPI_Count)offset, (MPI_Count)bytes);
}

void data_unpack(const struct data *data, size_t offset, const void *from, size_t bytes)
{
    if (process.may_have_devices && data->is_contiguous && device_copy((char *)data_buffer(data) + offset, from, bytes))
        return;
    struct copying copying = {{unpack_runs, .visit_blocks = unpack_blocks}, (char *)from};
    datatype_walk(&copying.walk, data->type, data->origin, (MPI_Count)offset, (MPI_Count)bytes);
}

static void packer_pack(const tutti_packer *packer, size_t offset, void *to, size_t bytes)
{
    data_pack((const struct data *)packer, offset, to, bytes);
}

static void packer_unpack(const tutti_packer *packer, size_t offset, const void *from, size_t bytes)
{
    data_unpack((const struct data *)packer, offset, from, bytes);
}

int data_describe(struct data *data, const void *buffer, MPI_Count count, struct datatype *type,
                  const struct data_names *names)
{
    MPI_Count bytes;
    if (count < 0)
        return fail_negative(MPI_ERR_COUNT, names->count, count);
    TRY(datatype_require_committed(type, names->type));
    if (__builtin_mul_overflow(count, type->size, &bytes))
        return fail(MPI_ERR_COUNT, "%s is %lld, which is more than any buffer holds", names->count, (long long)count);
    if (buffer == MPI_IN_PLACE && bytes)
        return fail(MPI_ERR_BUFFER, "%s cannot be MPI_IN_PLACE here", names->buffer);
    if (!buffer && bytes && !type->true_lb) /* NULL may be MPI_BOTTOM if the type holds addresses */
        return fail(MPI_ERR_BUFFER, "%s is NULL, but must hold %lld bytes", names->buffer, (long long)bytes);
    if (!type->is_contiguous && process.may_have_devices && bytes &&
        is_on_device((void *)((MPI_Aint)buffer + type->true_lb)))
        return fail(MPI_ERR_BUFFER, "%s is on a device, so %s must be contiguous", names->buffer, names->type);
    *data = data_at((MPI_Aint)buffer, type, (size_t)bytes);
    return MPI_SUCCESS;
}

struct data data_at(MPI_Aint origin, struct datatype *type, size_t bytes)
{
    return (struct data){{packer_pack, packer_unpack}, origin, type, bytes, type->is_contiguous};
}

struct data data_of_bytes(const void *buffer, size_t bytes)
{
    return data_at((MPI_Aint)buffer, datatype_of(MPI_BYTE), bytes);
}
