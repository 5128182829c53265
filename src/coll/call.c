#include "coll/call.h"

#include <string.h>

const char *call_kind_name(enum call_kind kind)
{
#define KIND_NAME(kind, name) name,
    static const char *const names[] = {CALL_KINDS(KIND_NAME)};
    return names[kind];
}

SHORT_PATH uint64_t call_signature(const struct call *call, int ranks)
{
    const struct reducer *reducer = &call->reducer;
    uint64_t form = (uint64_t)call->root << 32 | call->kind << 24 | call->varied << 23 | (unsigned)reducer->op << 16;
    if (reducer->op < OP_USER)
        form |= call->type;
    else if (reducer->op == OP_USER)
        form = hash_mix(form, 2 * reducer->operand_bytes + reducer->commutative);
    if (!call->varied)
        return hash_mix(form, call->send.bytes);
    uint64_t signature = hash_mix(0, form);
    for (int rank = 0; !call_has_private_sizes(call) && rank < ranks; rank++)
        signature = hash_mix(signature, block_bytes(call->kind == CALL_ALLGATHER ? &call->recv : &call->send, rank));
    return signature;
}

enum { PIECE_BYTES = 8 << 10 }; /* of the copies that packed data passes through */

void call_copy_packed(const struct call *call, void *to, const void *from, size_t bytes)
{
    const tutti_packer *source = call_packer(call, from), *target = call_packer(call, to);
    if (source && target) {
        char piece[PIECE_BYTES];
        for (size_t done = 0; done < bytes; done += sizeof piece) {
            source->pack(source, packed_offset(from) + done, piece, min_size(sizeof piece, bytes - done));
            target->unpack(target, packed_offset(to) + done, piece, min_size(sizeof piece, bytes - done));
        }
    } else if (source) {
        source->pack(source, packed_offset(from), to, bytes);
    } else if (target) {
        target->unpack(target, packed_offset(to), from, bytes);
    } else {
        copy_bytes(to, from, bytes);
    }
}

/* The user's function may count on alignment. Short operands are always copied, since other ranks may be reading them
 * in shared memory. */
static bool is_usable_directly(const struct call *call, const void *address)
{
    return call->needs_plan && !call_packer(call, address) && (uintptr_t)address % _Alignof(max_align_t) == 0;
}

void call_reduce_user(const struct call *call, const struct kernel_args *args, size_t bytes, char *buffers,
                      size_t buffer_bytes)
{
    const struct reducer *reducer = &call->reducer;
    size_t most = buffer_bytes / reducer->operand_bytes * reducer->operand_bytes;
    assert(most || !bytes);
    for (size_t done = 0; done < bytes; done += most) {
        size_t part = min_size(most, bytes - done);
        char *output = (char *)args->output + done;
        const char *result = (const char *)args->inputs[0] + done;
        if (!is_usable_directly(call, result)) {
            call_copy(call, buffers, result, part);
            result = buffers;
        }
        for (int i = 1; i < args->input_count; i++) {
            const char *input = (const char *)args->inputs[i] + done;
            bool writes_output = i == args->input_count - 1 && result != output && is_usable_directly(call, output);
            char *right = writes_output ? output : buffers + i % 2 * buffer_bytes;
            if (right != input)
                call_copy(call, right, input, part);
            reducer->combine(result, right, part / reducer->operand_bytes, reducer->context);
            result = right;
        }
        if (result != output)
            call_copy(call, output, result, part);
        if (args->second_output)
            call_copy(call, (char *)args->second_output + done, result, part);
    }
}

static __attribute__((noinline)) void reduce_user_on_stack(const struct call *call, const struct kernel_args *args,
                                                           size_t bytes)
{
    _Alignas(CACHE_LINE) char buffers[PIECE_BYTES];
    call_reduce_user(call, args, bytes, buffers, sizeof buffers / 2);
}

static ALWAYS_INLINE void reduce_in_memory(const struct call *call, struct kernel_args *args, size_t bytes)
{
    args->count = bytes >> __builtin_ctzll(call->reducer.operand_bytes);
    kernels->reduce[call->type][call->reducer.op](args);
}

/* At most two inputs are packed: one from each side of the call. */
static __attribute__((noinline)) void reduce_packed(const struct call *call, const struct kernel_args *args,
                                                    size_t bytes)
{
    _Alignas(CACHE_LINE) char result[PIECE_BYTES], copies[2][PIECE_BYTES];
    const void **inputs = (const void **)args->inputs;
    const char *origins[2] = {NULL, NULL};
    for (int i = 0, found = 0; i < args->input_count && found < 2; i++) {
        if (call_packer(call, inputs[i])) {
            origins[found] = inputs[i];
            inputs[i] = copies[found++];
        }
    }
    for (size_t done = 0; done < bytes; done += PIECE_BYTES) {
        size_t part = min_size(PIECE_BYTES, bytes - done);
        for (int i = 0; i < 2 && origins[i]; i++)
            call_copy_packed(call, copies[i], origins[i] + done, part);
        struct kernel_args piece = {inputs, args->input_count, .output = result, .divisor = args->divisor,
                                    .scales = args->scales};
        reduce_in_memory(call, &piece, part);
        call_copy_packed(call, (char *)args->output + done, result, part);
        if (args->second_output)
            call_copy_packed(call, (char *)args->second_output + done, result, part);
        for (int i = 0; i < args->input_count; i++)
            if (inputs[i] != copies[0] && inputs[i] != copies[1])
                inputs[i] = (const char *)inputs[i] + part;
    }
}

SHORT_PATH void call_reduce(const struct call *call, struct kernel_args *args, size_t bytes)
{
    if (unlikely(call->reducer.op == OP_USER))
        reduce_user_on_stack(call, args, bytes);
    else if (unlikely(call->is_packed))
        reduce_packed(call, args, bytes);
    else
        reduce_in_memory(call, args, bytes);
}

void call_widen(const struct call *call, void *to, const void *from, size_t bytes)
{
    _Alignas(CACHE_LINE) char piece[PIECE_BYTES];
    size_t size = call->reducer.operand_bytes, most = call_packer(call, from) ? sizeof piece : bytes;
    for (size_t done = 0; done < bytes; done += most) {
        size_t part = min_size(most, bytes - done);
        const void *input = (const char *)from + done;
        if (call_packer(call, from)) {
            call_copy_packed(call, piece, input, part);
            input = piece;
        }
        kernels->widen[call->type](
            &(struct kernel_args){&input, 1, part / size, (float *)to + done / size,
                                  .scales = call->reducer.op == OP_PREMUL_SUM ? &call->reducer.scalar : NULL});
    }
}

void call_narrow(const struct call *call, void *to, const void *from, size_t bytes)
{
    _Alignas(CACHE_LINE) char piece[PIECE_BYTES];
    size_t size = call->reducer.operand_bytes, most = call_packer(call, to) ? sizeof piece : bytes;
    for (size_t done = 0; done < bytes; done += most) {
        size_t part = min_size(most, bytes - done);
        const void *input = (const float *)from + done / size;
        char *output = call_packer(call, to) ? piece : (char *)to + done;
        kernels->narrow[call->type](&(struct kernel_args){&input, 1, part / size, output});
        if (output == piece)
            call_copy_packed(call, (char *)to + done, piece, part);
    }
}
