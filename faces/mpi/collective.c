/* The collectives' entry points: each describes its call, and run() checks what all calls share. */
#include "collective.h"

static int check_root(const struct call *call)
{
    const struct comm *comm = call->comm;
    if (comm->is_inter && (call->root == MPI_ROOT || call->root == MPI_PROC_NULL))
        return MPI_SUCCESS;
    if (call->root < 0 || call->root >= comm->peer_count)
        return fail(MPI_ERR_ROOT, "root is %d, but the ranks are 0 to %d", call->root, comm->peer_count - 1);
    return MPI_SUCCESS;
}

static int check_reduction(struct call *call)
{
    if (call->kind == SCAN || call->kind == EXSCAN)
        TRY(comm_require_intra(call->comm, "comm"));
    if (call->comm->is_inter && call->kind == REDUCE && call->root == MPI_PROC_NULL)
        return MPI_SUCCESS;
    TRY(data_describe(&(struct data){0}, NULL, 0, call->send.type, call->send.names));
    TRY(reducer_describe(&call->reducer, call->op, call->send.type));
    if (call->op->code == OP_REPLACE || call->op->code == OP_NO_OP)
        return fail(MPI_ERR_OP, "op is %s, which is for one-sided calls only", call->op->object.name);
    return MPI_SUCCESS;
}

static int run(struct call *call, int form, struct request **handle)
{
    const struct comm *comm = call->comm;
    TRY(check_root(call));
    if (call->kind >= REDUCE)
        TRY(check_reduction(call));
    if (call->with_neighbors && !comm->topology)
        return fail(MPI_ERR_TOPOLOGY, "comm has no topology");

    struct request *request;
    int error = collective_request_create(call, &request);
    if (!error && form == PERSISTENT)
        error = collective_request_persist(call, request);
    return request_launch(request, error, form, NULL, handle);
}

/* ---- Data that is only moved ---- */

#define EVEN(side)                                                 \
    {                                                              \
        side##buf, side##type, side##count, .names = &side##_names \
    }
#define VARIED(side, places)                                                         \
    {                                                                                \
        side##buf, side##type, 0, true, side##counts, places, .names = &side##_names \
    }
#define TYPED(side, places)                                                              \
    {                                                                                    \
        side##buf, NULL, 0, true, side##counts, places, true, side##types, &side##_names \
    }

int mpi_barrier(struct comm *comm, int form, struct request **request)
{
    return run(&(struct call){BARRIER, comm}, form, request);
}

int mpi_bcast(void *buffer, MPI_Count count, struct datatype *datatype, int root, struct comm *comm, int form,
              struct request **request)
{
    static const struct data_names names = {"buffer", "count", "datatype"};
    struct side side = {buffer, datatype, count, .names = &names};
    return run(&(struct call){BCAST, comm, side, side, root}, form, request);
}

int mpi_gather(const void *sendbuf, MPI_Count sendcount, struct datatype *sendtype, void *recvbuf, MPI_Count recvcount,
               struct datatype *recvtype, int root, struct comm *comm, int form, struct request **request)
{
    return run(&(struct call){GATHER, comm, EVEN(send), EVEN(recv), root}, form, request);
}

int mpi_gatherv(const void *sendbuf, MPI_Count sendcount, struct datatype *sendtype, void *recvbuf,
                struct integers recvcounts, struct integers rdispls, struct datatype *recvtype, int root,
                struct comm *comm, int form, struct request **request)
{
    return run(&(struct call){GATHER, comm, EVEN(send), VARIED(recv, rdispls), root}, form, request);
}

int mpi_scatter(const void *sendbuf, MPI_Count sendcount, struct datatype *sendtype, void *recvbuf, MPI_Count recvcount,
                struct datatype *recvtype, int root, struct comm *comm, int form, struct request **request)
{
    return run(&(struct call){SCATTER, comm, EVEN(send), EVEN(recv), root}, form, request);
}

int mpi_scatterv(const void *sendbuf, struct integers sendcounts, struct integers sdispls, struct datatype *sendtype,
                 void *recvbuf, MPI_Count recvcount, struct datatype *recvtype, int root, struct comm *comm, int form,
                 struct request **request)
{
    return run(&(struct call){SCATTER, comm, VARIED(send, sdispls), EVEN(recv), root}, form, request);
}

int mpi_allgather(const void *sendbuf, MPI_Count sendcount, struct datatype *sendtype, void *recvbuf,
                  MPI_Count recvcount, struct datatype *recvtype, struct comm *comm, int neighbors, int form,
                  struct request **request)
{
    return run(&(struct call){ALLGATHER, comm, EVEN(send), EVEN(recv), 0, neighbors}, form, request);
}

int mpi_allgatherv(const void *sendbuf, MPI_Count sendcount, struct datatype *sendtype, void *recvbuf,
                   struct integers recvcounts, struct integers rdispls, struct datatype *recvtype, struct comm *comm,
                   int neighbors, int form, struct request **request)
{
    return run(&(struct call){ALLGATHER, comm, EVEN(send), VARIED(recv, rdispls), 0, neighbors}, form, request);
}

int mpi_alltoall(const void *sendbuf, MPI_Count sendcount, struct datatype *sendtype, void *recvbuf,
                 MPI_Count recvcount, struct datatype *recvtype, struct comm *comm, int neighbors, int form,
                 struct request **request)
{
    return run(&(struct call){ALLTOALL, comm, EVEN(send), EVEN(recv), 0, neighbors}, form, request);
}

int mpi_alltoallv(const void *sendbuf, struct integers sendcounts, struct integers sdispls, struct datatype *sendtype,
                  void *recvbuf, struct integers recvcounts, struct integers rdispls, struct datatype *recvtype,
                  struct comm *comm, int neighbors, int form, struct request **request)
{
    return run(&(struct call){ALLTOALL, comm, VARIED(send, sdispls), VARIED(recv, rdispls), 0, neighbors}, form,
               request);
}

int mpi_alltoallw(const void *sendbuf, struct integers sendcounts, struct integers sdispls,
                  const MPI_Datatype sendtypes[], void *recvbuf, struct integers recvcounts, struct integers rdispls,
                  const MPI_Datatype recvtypes[], struct comm *comm, int neighbors, int form, struct request **request)
{
    return run(&(struct call){ALLTOALL, comm, TYPED(send, sdispls), TYPED(recv, rdispls), 0, neighbors}, form, request);
}

/* ---- Reductions ---- */

static int reduce(enum call_kind kind, const void *sendbuf, struct side recv, struct op *op, int root,
                  struct comm *comm, int form, struct request **request)
{
    static const struct data_names names[2][2] = {
        {{"sendbuf", "count", "datatype"}, {"recvbuf", "count", "datatype"}},
        {{"sendbuf", "recvcount", "datatype"}, {"recvbuf", "recvcount", "datatype"}},
    };
    struct call call = {kind, comm, recv, recv, root, .op = op};
    call.send.buffer = sendbuf;
    call.send.names = &names[kind == REDUCE_SCATTER][0];
    call.recv.names = &names[kind == REDUCE_SCATTER][1];
    return run(&call, form, request);
}

int mpi_reduce(const void *sendbuf, void *recvbuf, MPI_Count count, struct datatype *datatype, struct op *op, int root,
               struct comm *comm, int form, struct request **request)
{
    return reduce(REDUCE, sendbuf, (struct side){recvbuf, datatype, count}, op, root, comm, form, request);
}

int mpi_allreduce(const void *sendbuf, void *recvbuf, MPI_Count count, struct datatype *datatype, struct op *op,
                  struct comm *comm, int form, struct request **request)
{
    return reduce(ALLREDUCE, sendbuf, (struct side){recvbuf, datatype, count}, op, 0, comm, form, request);
}

int mpi_scan(const void *sendbuf, void *recvbuf, MPI_Count count, struct datatype *datatype, struct op *op,
             struct comm *comm, int form, struct request **request)
{
    return reduce(SCAN, sendbuf, (struct side){recvbuf, datatype, count}, op, 0, comm, form, request);
}

int mpi_exscan(const void *sendbuf, void *recvbuf, MPI_Count count, struct datatype *datatype, struct op *op,
               struct comm *comm, int form, struct request **request)
{
    return reduce(EXSCAN, sendbuf, (struct side){recvbuf, datatype, count}, op, 0, comm, form, request);
}

int mpi_reduce_scatter_block(const void *sendbuf, void *recvbuf, MPI_Count recvcount, struct datatype *datatype,
                             struct op *op, struct comm *comm, int form, struct request **request)
{
    return reduce(REDUCE_SCATTER, sendbuf, (struct side){recvbuf, datatype, recvcount}, op, 0, comm, form, request);
}

int mpi_reduce_scatter(const void *sendbuf, void *recvbuf, struct integers recvcounts, struct datatype *datatype,
                       struct op *op, struct comm *comm, int form, struct request **request)
{
    return reduce(REDUCE_SCATTER, sendbuf, (struct side){recvbuf, datatype, 0, true, recvcounts}, op, 0, comm, form,
                  request);
}
