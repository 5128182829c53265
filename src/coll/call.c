#include "coll/call.h"

#include <string.h>

const struct kernel_set *kernels;

const char *call_kind_name(enum call_kind kind)
{
#define KIND_NAME(kind, name) name,
    static const char *const names[] = {CALL_KINDS(KIND_NAME)};
    return names[kind];
}

uint64_t call_signature(const struct call *call, int ranks)
{
    const struct reducer *reducer = &call->reducer;
    uint64_t form = (uint64_t)call->root << 32 | call->kind << 24 | call->varied << 23 | (unsigned)reducer->op << 16;
    if (reducer->op < OP_USER)
        form |= call->type;
    else if (reducer->op == OP_USER)
        form = hash_mix(form, 2 * reducer->operand_bytes + reducer->commutative);
    if (!call->varied)
        return hash_mix(hash_mix(0, form), call->send.bytes);
    uint64_t signature = hash_mix(0, form);
    for (int rank = 0; !call_has_private_sizes(call) && rank < ranks; rank++)
        signature = hash_mix(signature, block_bytes(call->kind == CALL_ALLGATHER ? &call->recv : &call->send, rank));
    return signature;
}

/* The user's function overwrites its right operand and may count on alignment, so it only sees copies. */
static void fold(const struct reducer *reducer, const struct kernel_job *job, size_t bytes)
{
    _Alignas(CACHE_LINE) char buffers[2][4096];
    size_t most = sizeof *buffers / reducer->operand_bytes * reducer->operand_bytes;
    for (size_t done = 0; done < bytes; done += most) {
        size_t part = min_size(most, bytes - done);
        const char *result = memcpy(buffers[0], (const char *)job->inputs[0] + done, part);
        for (int i = 1; i < job->input_count; i++) {
            char *right = memcpy(buffers[i % 2], (const char *)job->inputs[i] + done, part);
            reducer->combine(result, right, part / reducer->operand_bytes, reducer->context);
            result = right;
        }
        memcpy((char *)job->output + done, result, part);
        if (job->second_output)
            memcpy((char *)job->second_output + done, result, part);
    }
}

void call_reduce(const struct call *call, struct kernel_job *job, size_t bytes)
{
    if (unlikely(call->reducer.op == OP_USER)) {
        fold(&call->reducer, job, bytes);
        return;
    }
    job->count = bytes >> __builtin_ctz(call->reducer.operand_bytes);
    kernels->reduce[call->type][call->reducer.op](job);
}
