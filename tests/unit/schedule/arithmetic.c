/* Stands in for the kernels, on symbols in place of numbers. */
#include "world.h"

#include <stdlib.h>
#include <string.h>

const char *call_kind_name(enum call_kind kind)
{
#define NAME(enumerator, name) name,
    return (const char *[]){CALL_KINDS(NAME)}[kind];
}

size_t tutti_type_size(tutti_type type)
{
    (void)type;
    return 1;
}

void call_copy_packed(const struct call *call, void *to, const void *from, size_t bytes)
{
    (void)call, (void)to, (void)from, (void)bytes;
    abort(); /* no call here is packed */
}

static void copy_plainly(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
}

const struct kernel_set *kernels = &(const struct kernel_set){.copy = copy_plainly};

uint64_t scale_of(const struct call *call)
{
    return call->reducer.op == OP_PREMUL_SUM ? SCALE : 1;
}

/* A wide element is a symbol with room after it. */
void call_reduce(const struct call *call, struct kernel_args *args, size_t bytes)
{
    size_t stride = call->reducer.operand_bytes / sizeof(struct symbol);
    REQUIRE(bytes % call->reducer.operand_bytes == 0 && (stride > 1) == (call->type != trial.type));
    for (size_t i = 0; i < bytes / sizeof(struct symbol); i += stride) {
        struct symbol sum = ((const struct symbol *)args->inputs[0])[i];
        for (int input = 1; input < args->input_count; input++) {
            struct symbol next = ((const struct symbol *)args->inputs[input])[i];
            sum.terms += next.terms;
            sum.last = sum.last + 1 == next.first ? next.last : DISORDERED;
            sum.bracketing = (uint16_t)hash(sum.bracketing, next.bracketing);
            sum.passes |= next.passes;
            sum.divisor |= next.divisor;
            sum.roundings = max_size(sum.roundings, next.roundings);
        }
        REQUIRE(!sum.divisor);
        sum.terms *= scale_of(call);
        sum.passes = sum.passes ? 2 : 1;
        sum.divisor = call->reducer.op == TUTTI_AVG ? args->divisor : 0;
        sum.roundings = min_size(sum.roundings + (stride == 1), 127);
        ((struct symbol *)args->output)[i] = sum;
    }
}

void call_reduce_user(const struct call *call, const struct kernel_args *args, size_t bytes, char *buffers,
                      size_t buffer_bytes)
{
    (void)call, (void)args, (void)bytes, (void)buffers, (void)buffer_bytes;
    abort(); /* a symbol is a short operand */
}

static size_t widening_of(const struct call *call)
{
    REQUIRE(call->type != TUTTI_FLOAT32);
    return call->type == TUTTI_FLOAT8_E4M3 ? 4 : 2;
}

void call_widen(const struct call *call, void *to, const void *from, size_t bytes)
{
    memset(to, 0, bytes * widening_of(call));
    for (size_t i = 0; i < bytes / sizeof(struct symbol); i++) {
        struct symbol *wide = (struct symbol *)to + i * widening_of(call);
        *wide = ((const struct symbol *)from)[i];
        wide->terms *= scale_of(call);
    }
}

void call_narrow(const struct call *call, void *to, const void *from, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(struct symbol); i++) {
        struct symbol *narrow = (struct symbol *)to + i;
        *narrow = ((const struct symbol *)from)[i * widening_of(call)];
        narrow->roundings++;
    }
}
