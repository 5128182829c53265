/* The loops in which a group of threads copies, reduces or fills memory. None of them synchronizes. */
#ifndef DEVICE_KERNEL_LOOPS_H
#define DEVICE_KERNEL_LOOPS_H

#include "device/kernel/arithmetic.h"

/* The loads that a thread has in flight. A few multiprocessors fill a link only if each keeps tens of KiB moving. */
enum { UNROLL = 4 };

typedef struct {
    uint32_t words[PACK_BYTES / 4];
} __attribute__((aligned(PACK_BYTES), may_alias)) pack;

struct threads {
    uint64_t index, count;
};

/* An address of 0 is skipped. */
struct outputs {
    const device_address *starts;
    int count;
};

INLINE uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* The result is a multiple of a power of two only if all the addresses are. */
INLINE uint64_t merge_addresses(const device_address *addresses, int count)
{
    uint64_t merged = 0;
    for (int i = 0; i < count; i++)
        merged |= addresses[i];
    return merged;
}

#define EACH_OUTPUT(outputs)                                 \
    for (int output = 0; output < (outputs).count; output++) \
        if ((outputs).starts[output])

/* ---- Copying ---- */

/* A unit is a pack, a word or a byte. */
INLINE pack unit_load(uint64_t unit, device_address from)
{
    pack loaded = {{0}};
    if (unit == PACK_BYTES)
        return LOAD(pack, from);
    loaded.words[0] = unit == 1 ? LOAD(uint8_t, from) : LOAD(uint32_t, from);
    return loaded;
}

INLINE void unit_store(uint64_t unit, device_address to, pack stored)
{
    if (unit == PACK_BYTES)
        STORE(pack, to, stored);
    else if (unit == 1)
        STORE(uint8_t, to, (uint8_t)stored.words[0]);
    else
        STORE(uint32_t, to, stored.words[0]);
}

/* Copies the whole units between `start` and `bytes`, and returns where they end. */
INLINE uint64_t copy_units(uint64_t unit, device_address from, struct outputs to, uint64_t start, uint64_t bytes,
                           struct threads threads)
{
    uint64_t stride = threads.count * unit, end = bytes - bytes % unit;
    for (uint64_t at = start + threads.index * unit; at < end; at += UNROLL * stride) {
        pack loaded[UNROLL] = {{{0}}};
        UNROLLED_FOR(i, UNROLL)
            if (at + i * stride < end)
                loaded[i] = unit_load(unit, from + at + i * stride);
        EACH_OUTPUT(to) {
            UNROLLED_FOR(i, UNROLL)
                if (at + i * stride < end)
                    unit_store(unit, to.starts[output] + at + i * stride, loaded[i]);
        }
    }
    return end;
}

NOT_INLINED void copy(device_address from, struct outputs to, uint64_t bytes, struct threads threads)
{
    uint64_t merged = from | merge_addresses(to.starts, to.count), done = 0;
    if (merged % PACK_BYTES == 0)
        done = copy_units(PACK_BYTES, from, to, 0, bytes, threads);
    else if (merged % sizeof(uint32_t) == 0)
        done = copy_units(sizeof(uint32_t), from, to, 0, bytes, threads);
    copy_units(1, from, to, done, bytes, threads);
}

/* All bits set is a NaN in every type of float. */
FUNCTION void fill_with_ones(struct device_span span, struct threads threads)
{
    uint64_t head = least(span.bytes, -span.start % sizeof(uint64_t)), words = (span.bytes - head) / sizeof(uint64_t);
    for (uint64_t i = threads.index; i < words; i += threads.count)
        STORE(uint64_t, span.start + head + i * sizeof(uint64_t), UINT64_MAX);
    for (uint64_t i = threads.index; i < span.bytes - words * sizeof(uint64_t); i += threads.count)
        STORE(uint8_t, span.start + (i < head ? i : i + words * sizeof(uint64_t)), UINT8_MAX);
}

/* ---- Reducing ---- */

/* Combines `bytes` of elements of each input, first to last. An output may be exactly one of the inputs. */
struct reduction {
    tutti_type type;
    int op;
    uint64_t bytes;
    int input_count;
    const device_address *inputs;
    const uint64_t *scalars; /* of a premultiplied sum: one for each input */
    struct outputs outputs;
    bool has_wide_inputs, has_wide_outputs; /* these hold float32 in place of `type` */
};

/* A buffer needs no alignment at all. */
FUNCTION uint64_t element_load(device_address from, uint64_t size)
{
    uint64_t element = 0;
    if (from % size == 0 && size > 1)
        return size == 2 ? LOAD(uint16_t, from) : size == 4 ? LOAD(uint32_t, from) : LOAD(uint64_t, from);
    for (uint64_t i = 0; i < size; i++)
        element |= (uint64_t)LOAD(uint8_t, from + i) << 8 * i;
    return element;
}

FUNCTION void element_store(device_address to, uint64_t size, uint64_t element)
{
    if (to % size || size == 1)
        for (uint64_t i = 0; i < size; i++)
            STORE(uint8_t, to + i, (uint8_t)(element >> 8 * i));
    else if (size == 2)
        STORE(uint16_t, to, (uint16_t)element);
    else if (size == 4)
        STORE(uint32_t, to, (uint32_t)element);
    else
        STORE(uint64_t, to, element);
}

/* The general loop, for what lies past `start` bytes. Only it takes wide inputs. */
NOT_INLINED void reduce_elements(const struct reduction *with, uint64_t start, struct threads threads)
{
    tutti_type type = with->type, input_type = with->has_wide_inputs ? TUTTI_FLOAT32 : type;
    tutti_type output_type = with->has_wide_outputs ? TUTTI_FLOAT32 : type;
    uint64_t input_size = type_size(input_type), output_size = type_size(output_type);
    for (uint64_t at = start / type_size(type) + threads.index; at * type_size(type) < with->bytes;
         at += threads.count) {
        term total = {0};
        for (int input = 0; input < with->input_count; input++) {
            term next = to_term(input_type, element_load(with->inputs[input] + at * input_size, input_size));
            terms_prepare(type, with->op, &next, 1, &with->scalars[input]);
            if (input)
                terms_combine(type, with->op, &total, &next, 1);
            else
                total = next;
        }
        uint64_t result =
            from_term(output_type, with->op == TUTTI_AVG ? divide(type, total, with->input_count) : total);
        EACH_OUTPUT(with->outputs)
            element_store(with->outputs.starts[output] + at * output_size, output_size, result);
    }
}

INLINE uint64_t pack_get(tutti_type type, const pack *from, int index)
{
    int bits = 8 * (int)type_size(type), word = index * bits / 32;
    if (bits == 64)
        return from->words[word] | (uint64_t)from->words[word + 1] << 32;
    return from->words[word] >> index * bits % 32 & UINT32_MAX >> (32 - bits);
}

/* Stores as many terms as fill a pack of `type`. */
INLINE void pack_store(tutti_type type, const term *terms, struct outputs to, uint64_t offset)
{
    int bits = 8 * (int)type_size(type), count = PACK_BYTES / (int)type_size(type);
    pack stored = {{0}};
    UNROLLED_FOR(i, count) {
        uint64_t element = from_term(type, terms[i]);
        stored.words[i * bits / 32] |= (uint32_t)element << i * bits % 32;
        if (bits == 64)
            stored.words[2 * i + 1] = (uint32_t)(element >> 32);
    }
    EACH_OUTPUT(to)
        STORE(pack, to.starts[output] + offset, stored);
}

/* A float narrower than float32 may be stored as one, and then takes several packs. */
INLINE void pack_store_results(tutti_type type, const struct reduction *with, const term *totals, uint64_t offset)
{
    enum { FLOATS = PACK_BYTES / sizeof(float) };
    if (!type_is_float(type) || type_size(type) >= sizeof(float) || !with->has_wide_outputs) {
        pack_store(type, totals, with->outputs, offset);
        return;
    }
    UNROLLED_FOR(i, (int)(sizeof(float) / type_size(type)))
        pack_store(TUTTI_FLOAT32, &totals[i * FLOATS], with->outputs,
                   offset / type_size(type) * sizeof(float) + i * PACK_BYTES);
}

/* The terms of more packs than this would not fit a thread's registers. */
INLINE int packs_at_once(tutti_type type)
{
    return type_size(type) == 1 ? UNROLL / 2 : UNROLL;
}

INLINE void packs_load(tutti_type type, pack *loaded, device_address from, uint64_t stride, uint64_t left)
{
    UNROLLED_FOR(i, packs_at_once(type))
        if (i * stride < left)
            loaded[i] = LOAD(pack, from + i * stride);
}

/* Reduces a few packs, `stride` apart. Each input's loads overlap the arithmetic on the one before it. */
INLINE void reduce_packs(tutti_type type, const struct reduction *with, uint64_t at, uint64_t stride, uint64_t end)
{
    enum { MOST_TERMS = 32 };
    const int per_pack = PACK_BYTES / (int)type_size(type), count = packs_at_once(type) * per_pack;
    term totals[MOST_TERMS] = {{0}}, terms[MOST_TERMS] = {{0}};
    pack loaded[UNROLL] = {{{0}}};
    packs_load(type, loaded, with->inputs[0] + at, stride, end - at);
    for (int input = 0; input < with->input_count; input++) {
        UNROLLED_FOR(i, count)
            terms[i] = to_term(type, pack_get(type, &loaded[i / per_pack], i % per_pack));
        if (input + 1 < with->input_count)
            packs_load(type, loaded, with->inputs[input + 1] + at, stride, end - at);
        terms_prepare(type, with->op, terms, count, &with->scalars[input]);
        if (input)
            terms_combine(type, with->op, totals, terms, count);
        else
            UNROLLED_FOR(i, count)
                totals[i] = terms[i];
    }
    if (with->op == TUTTI_AVG)
        UNROLLED_FOR(i, count)
            totals[i] = divide(type, totals[i], with->input_count);
    UNROLLED_FOR(i, packs_at_once(type))
        if (at + i * stride < end)
            pack_store_results(type, with, &totals[i * per_pack], at + i * stride);
}

/* A function for each type, in which all that depends on the type folds away. */
#define DEFINE_REDUCE(type, ...)                                                                        \
    NOT_INLINED void reduce_##type(const struct reduction *given, uint64_t end, struct threads threads) \
    {                                                                                                   \
        const struct reduction with = *given;                                                           \
        uint64_t stride = threads.count * PACK_BYTES;                                                   \
        for (uint64_t at = threads.index * PACK_BYTES; at < end; at += packs_at_once(type) * stride)    \
            reduce_packs(type, &with, at, stride, end);                                                 \
    }
TUTTI_TYPES(DEFINE_REDUCE)

FUNCTION void reduce(const struct reduction *with, struct threads threads)
{
    if (with->op == REDUCE_COPY) {
        copy(with->inputs[0], with->outputs, with->bytes, threads);
        return;
    }
    uint64_t merged =
        merge_addresses(with->inputs, with->input_count) | merge_addresses(with->outputs.starts, with->outputs.count);
    uint64_t in_packs = merged % PACK_BYTES ? 0 : with->bytes - with->bytes % PACK_BYTES;
#define CALL_REDUCE(type, ...) \
    case type: reduce_##type(with, in_packs, threads); break;
    switch (in_packs ? with->type : TUTTI_TYPE_COUNT) {
        TUTTI_TYPES(CALL_REDUCE)
    default: break;
    }
    if (in_packs < with->bytes)
        reduce_elements(with, in_packs, threads);
}

/* The body of run_allreduce. */
INLINE void allreduce_in_one_launch(const struct allreduce_args *args)
{
    struct outputs outputs = {args->outputs, args->ranks};
    struct reduction all = {(tutti_type)args->type, args->op, args->bytes, args->ranks, args->inputs,
                            args->scalars,          outputs,  false,       false};
    struct threads grid = {(uint64_t)BLOCK * THREADS + THREAD, (uint64_t)BLOCKS * THREADS};
    reduce(&all, grid);
}

#endif
