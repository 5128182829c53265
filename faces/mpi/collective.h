/* A collective as the program called it. */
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

/* Checks the call's buffers, and makes a request that runs it. Sets *request even if it returns an error. */
int collective_request_create(const struct call *call, struct request **request);

/* Gives the request an engine communicator of its own, since ranks may start persistent collectives in any order. */
int collective_request_persist(const struct call *call, struct request *request);

#pragma GCC visibility pop

#endif
