/* A collective as the program called it, and the three ways to run one. */
#ifndef TUTTI_MPI_COLLECTIVE_H
#define TUTTI_MPI_COLLECTIVE_H

#include "request.h"

#pragma GCC visibility push(hidden)

/* A buffer that is one block, or has one for each peer. Its arguments are not checked before they are used, since many
 * mean nothing on some ranks. */
struct side {
    const void *buffer;
    struct datatype *type;
    MPI_Count count;
    bool is_varied; /* the arrays take the place of `count`; with no displacements, blocks are back to back */
    struct integers counts, displacements;
    bool has_types; /* one for each block, whose displacements are then in bytes */
    const MPI_Datatype *types;
    const struct data_names *names;
};

struct call {
    enum call_kind {
        BARRIER,
        BCAST,
        GATHER,
        SCATTER,
        ALLGATHER,
        ALLTOALL,
        REDUCE,
        ALLREDUCE,
        SCAN,
        EXSCAN,
        REDUCE_SCATTER
    } kind;
    struct comm *comm;
    struct side send, recv; /* those of a reduce-scatter both have the counts of all ranks' results */
    int root;
    bool with_neighbors;
    struct op *op;
    struct reducer reducer; /* of a reduction, once it is checked */
};

static inline MPI_Count side_count(const struct side *side, int block)
{
    return side->is_varied ? integer_at(side->counts, block) : side->count;
}

/* Whether the call's send buffer, or else its receive buffer, has a block for each peer. */
static inline bool has_blocks(enum call_kind kind, bool sends)
{
    return kind == ALLTOALL || (sends ? kind == SCATTER : kind == GATHER || kind == ALLGATHER);
}

/* Checks that a side with `blocks` blocks has its arrays. */
int side_check(const struct side *side, int blocks);

/* Checks and describes one block of a side that has displacements, or blocks of one size. */
int side_block(const struct side *side, int block, struct data *data);

/* Checks and describes this rank's two buffers, of which either may be empty. The output is the part of the result
 * that starts at *offset. */
int reduction_describe(const struct call *call, struct data *input, struct data *output, size_t *offset);

/* Each makes the request, which it sets even if it then finds an error. */
int direct_create(const struct call *call, struct request **request);   /* one collective of the engine */
int exchange_create(const struct call *call, struct request **request); /* a message for each pair of ranks */
int tree_create(const struct call *call, struct request **request);     /* a reduction out of messages */

#pragma GCC visibility pop

#endif
