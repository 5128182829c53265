/* MPI's collectives. */
#include "face.h"

#include <string.h>

int PMPI_Barrier(MPI_Comm comm)
{
    return face_result(__func__, tutti_barrier(face_comm(__func__, comm), NULL));
}
FACE_EXPORT(Barrier);

int PMPI_Bcast(void *buffer, int count, MPI_Datatype datatype, int root, MPI_Comm comm)
{
    tutti_comm *engine = face_comm(__func__, comm);
    size_t bytes = face_bytes(__func__, count, datatype);
    face_refuse_in_place(__func__, buffer, "buffer");
    return face_result(__func__, tutti_broadcast(engine, buffer, buffer, bytes, TUTTI_UINT8, root, NULL));
}
FACE_EXPORT(Bcast);

int PMPI_Reduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op, int root,
                MPI_Comm comm)
{
    tutti_comm *engine = face_comm(__func__, comm);
    const struct face_type *type = face_type(__func__, datatype);
    if (sendbuf == MPI_IN_PLACE || recvbuf == MPI_IN_PLACE) {
        if (tutti_comm_rank(engine) != root) {
            face_refuse_in_place(__func__, sendbuf, "away from the root, sendbuf");
        } else {
            face_refuse_in_place(__func__, recvbuf, "recvbuf");
            sendbuf = recvbuf;
        }
    }
    return face_result(__func__, tutti_reduce(engine, sendbuf, recvbuf, face_count(__func__, count), type->engine,
                                              face_op(__func__, op, type), root, NULL));
}
FACE_EXPORT(Reduce);

int PMPI_Allreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op, MPI_Comm comm)
{
    tutti_comm *engine = face_comm(__func__, comm);
    const struct face_type *type = face_type(__func__, datatype);
    face_refuse_in_place(__func__, recvbuf, "recvbuf");
    return face_result(__func__,
                       tutti_allreduce(engine, sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf, recvbuf,
                                       face_count(__func__, count), type->engine, face_op(__func__, op, type), NULL));
}
FACE_EXPORT(Allreduce);

static inline void *own_block(tutti_comm *comm, void *blocks, size_t bytes)
{
    return blocks ? (char *)blocks + (size_t)tutti_comm_rank(comm) * bytes : NULL;
}

int PMPI_Reduce_scatter_block(const void *sendbuf, void *recvbuf, int recvcount, MPI_Datatype datatype, MPI_Op op,
                              MPI_Comm comm)
{
    tutti_comm *engine = face_comm(__func__, comm);
    const struct face_type *type = face_type(__func__, datatype);
    size_t count = face_count(__func__, recvcount);
    face_refuse_in_place(__func__, recvbuf, "recvbuf");
    /* In place, the engine leaves the result in this rank's block, and MPI in the first. */
    void *result = recvbuf;
    if (sendbuf == MPI_IN_PLACE) {
        sendbuf = recvbuf;
        result = own_block(engine, recvbuf, count * type->bytes);
    }
    face_result(__func__,
                tutti_reduce_scatter(engine, sendbuf, result, count, type->engine, face_op(__func__, op, type), NULL));
    if (result != recvbuf)
        memcpy(recvbuf, result, count * type->bytes);
    return MPI_SUCCESS;
}
FACE_EXPORT(Reduce_scatter_block);

/* The size of a block, on which the two sides of a call must agree. */
static inline size_t block_bytes(const char *call, const void *sendbuf, int sendcount, MPI_Datatype sendtype,
                                 const void *recvbuf, int recvcount, MPI_Datatype recvtype)
{
    face_refuse_in_place(call, recvbuf, "recvbuf");
    size_t received = face_bytes(call, recvcount, recvtype);
    size_t sent = sendbuf == MPI_IN_PLACE ? received : face_bytes(call, sendcount, sendtype);
    if (sent != received)
        face_fail(call, MPI_ERR_COUNT, "sendcount comes to %zu bytes, but recvcount to %zu", sent, received);
    return received;
}

int PMPI_Allgather(const void *sendbuf, int sendcount, MPI_Datatype sendtype, void *recvbuf, int recvcount,
                   MPI_Datatype recvtype, MPI_Comm comm)
{
    tutti_comm *engine = face_comm(__func__, comm);
    size_t bytes = block_bytes(__func__, sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype);
    if (sendbuf == MPI_IN_PLACE)
        sendbuf = own_block(engine, recvbuf, bytes);
    return face_result(__func__, tutti_allgather(engine, sendbuf, recvbuf, bytes, TUTTI_UINT8, NULL));
}
FACE_EXPORT(Allgather);

int PMPI_Alltoall(const void *sendbuf, int sendcount, MPI_Datatype sendtype, void *recvbuf, int recvcount,
                  MPI_Datatype recvtype, MPI_Comm comm)
{
    tutti_comm *engine = face_comm(__func__, comm);
    size_t bytes = block_bytes(__func__, sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype);
    if (sendbuf == MPI_IN_PLACE)
        sendbuf = recvbuf;
    return face_result(__func__, tutti_alltoall(engine, sendbuf, recvbuf, bytes, TUTTI_UINT8, NULL));
}
FACE_EXPORT(Alltoall);
