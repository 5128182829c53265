/* The operations: how each is called, and where its output comes from. */
#include "cli.h"
#include "perf.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#define CALL(name, ...)                                                              \
    static tutti_status call_##name(const struct perf_call *c)                       \
    {                                                                                \
        return tutti_##name(c->comm, c->send, c->recv, c->count, __VA_ARGS__, NULL); \
    }

CALL(allreduce, c->type, c->op)
CALL(reduce, c->type, c->op, c->root)
CALL(broadcast, c->type, c->root)
CALL(allgather, c->type)
CALL(reduce_scatter, c->type, c->op)
CALL(alltoall, c->type)
CALL(gather, c->type, c->root)
CALL(scatter, c->type, c->root)
CALL(scan, c->type, c->op)
CALL(exscan, c->type, c->op)

static tutti_status call_barrier(const struct perf_call *c)
{
    return tutti_barrier(c->comm, NULL);
}

/* Sends to the next rank of a ring. A send and a receive cannot share a buffer, so in place it sends from a copy. */
static tutti_status call_sendrecv(const struct perf_call *c)
{
    int rank = tutti_comm_rank(c->comm), ranks = tutti_comm_size(c->comm);
    const char *send = c->send == c->recv ? c->spare : c->send;
    if (c->send == c->recv && tutti_comm_device(c->comm).vendor == TUTTI_HOST)
        memcpy(c->spare, c->send, c->count * tutti_type_size(c->type));
    perf_check(tutti_group_start());
    perf_check(tutti_send(c->comm, send, c->count, c->type, (rank + 1) % ranks, 0, NULL));
    perf_check(tutti_recv(c->comm, c->recv, c->count, c->type, (rank + ranks - 1) % ranks, 0, NULL, NULL));
    return tutti_group_end(NULL);
}

static const struct perf_operation operations[] = {
    {"allreduce", "all_reduce_perf", call_allreduce, FROM_ALL, REDUCES, 2},
    {"reduce", "reduce_perf", call_reduce, FROM_ALL, REDUCES | TO_ROOT, 0},
    {"broadcast", "broadcast_perf", call_broadcast, FROM_ROOT, 0, 0},
    {"allgather", "all_gather_perf", call_allgather, FROM_BLOCK, RECV_BLOCKS, 1},
    {"reduce_scatter", "reduce_scatter_perf", call_reduce_scatter, FROM_ALL, REDUCES | SEND_BLOCKS, 1},
    {"alltoall", "alltoall_perf", call_alltoall, FROM_BLOCK, SEND_BLOCKS | RECV_BLOCKS, 1},
    {"gather", "gather_perf", call_gather, FROM_BLOCK, RECV_BLOCKS | TO_ROOT, 1},
    {"scatter", "scatter_perf", call_scatter, FROM_ROOT, SEND_BLOCKS, 1},
    {"sendrecv", "sendrecv_perf", call_sendrecv, FROM_PREVIOUS, 0, 0},
    {"scan", "scan_perf", call_scan, FROM_SELF_AND_LOWER, REDUCES, 0},
    {"exscan", "exscan_perf", call_exscan, FROM_LOWER, REDUCES, 0},
    {"barrier", "barrier_perf", call_barrier, FROM_NONE, 0, 0},
};

/* AllReduce, all-reduce and all_reduce are one name. */
static bool same_name(const char *a, const char *b)
{
    for (;; a++, b++) {
        a += strspn(a, "-_ \t\r\n");
        b += strspn(b, "_");
        if (tolower((unsigned char)*a) != *b)
            return false;
        if (!*a)
            return true;
    }
}

const struct perf_operation *perf_operation_find(const char *name)
{
    if (same_name(name, "bcast"))
        name = "broadcast";
    for (size_t i = 0; i < CLI_COUNT(operations); i++)
        if (same_name(name, operations[i].name) || same_name(name, operations[i].program))
            return &operations[i];
    CLI_UNKNOWN("operation", name, operations);
}

void perf_operation_list(void)
{
    for (size_t i = 0; i < CLI_COUNT(operations); i++)
        printf("%s%s", i % 8 ? " " : "\n  ", operations[i].name);
}

bool perf_operation_has_root(const struct perf_operation *operation)
{
    return operation->source == FROM_ROOT || operation->traits & TO_ROOT;
}

struct perf_inputs perf_operation_inputs(const struct perf_operation *operation, int rank, int ranks, int root,
                                         int block)
{
    int sent = operation->traits & SEND_BLOCKS ? rank : 0, previous = (rank + ranks - 1) % ranks;
    switch (operation->traits & TO_ROOT && rank != root ? FROM_NONE : operation->source) {
    case FROM_ALL: return (struct perf_inputs){0, ranks - 1, sent};
    case FROM_ROOT: return (struct perf_inputs){root, root, sent};
    case FROM_BLOCK: return (struct perf_inputs){block, block, sent};
    case FROM_PREVIOUS: return (struct perf_inputs){previous, previous, sent};
    case FROM_SELF_AND_LOWER: return (struct perf_inputs){0, rank, sent};
    case FROM_LOWER: return (struct perf_inputs){0, rank - 1, sent};
    default: return (struct perf_inputs){0, -1, sent};
    }
}
