/* Fast paths for the calls that can take as little as 100 ns: contiguous data, and an operator that the engine has.
 *
 * Each fast_*() returns whether it made the call. It returns false for every other case, including invalid
 * arguments, and the entry point then takes the general path. A call that the engine refuses with TUTTI_ERR_ARGUMENT
 * has had no effect, so the checks that the engine makes are not repeated here. */
#ifndef TUTTI_MPI_FAST_PATH_H
#define TUTTI_MPI_FAST_PATH_H

#include "request.h"

#define FAST_PATH static inline __attribute__((always_inline)) bool

FAST_PATH was_accepted(tutti_status status, tutti_status *result)
{
    return (*result = status) != TUTTI_ERR_ARGUMENT;
}

FAST_PATH find_comm(MPI_Comm handle, const struct comm **comm)
{
    return (*comm = object_find(KIND_COMM, (uintptr_t)handle)) && !(*comm)->is_inter;
}

FAST_PATH find_bytes(const void *buffer, MPI_Count count, MPI_Datatype datatype, size_t *bytes)
{
    const struct datatype *type = datatype_of(datatype);
    return type && type->is_contiguous && type->is_committed && !type->true_lb && count >= 0 &&
           buffer != MPI_IN_PLACE && !__builtin_mul_overflow(count, type->size, bytes);
}

/* find_bytes() for two buffers, which must have the same size. */
FAST_PATH find_both(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, const void *recvbuf,
                    MPI_Count recvcount, MPI_Datatype recvtype, size_t *bytes)
{
    size_t sent;
    return find_bytes(sendbuf, sendcount, sendtype, &sent) && find_bytes(recvbuf, recvcount, recvtype, bytes) &&
           sent == *bytes;
}

struct engine_reduction {
    size_t count;
    tutti_type type;
    tutti_op op;
};

FAST_PATH find_reduction(const void *recvbuf, MPI_Count count, MPI_Datatype datatype, MPI_Op handle,
                         struct engine_reduction *reduction)
{
    const struct datatype *type = datatype_of(datatype);
    const struct op *op = object_find(KIND_OP, (uintptr_t)handle);
    if (!type || !op || !(type->engine_ops >> op->code & 1) || count < 0 || recvbuf == MPI_IN_PLACE)
        return false;
    *reduction = (struct engine_reduction){(size_t)count * type->components, type->engine_type, op->code};
    return true;
}

/* ---- Messages ---- */

FAST_PATH is_tag(int tag)
{
    return (unsigned)tag < TUTTI_PRIVATE_TAGS;
}

FAST_PATH translate_match(int *source, int *tag)
{
    if ((*source < 0 && *source != MPI_ANY_SOURCE) || (!is_tag(*tag) && *tag != MPI_ANY_TAG))
        return false;
    *source = *source < 0 ? TUTTI_ANY_SOURCE : *source;
    *tag = *tag < 0 ? TUTTI_ANY_TAG : *tag;
    return true;
}

FAST_PATH fill_status(tutti_status result, const tutti_envelope *envelope, size_t room, MPI_Status *status)
{
    if (status != MPI_STATUS_IGNORE && (result == TUTTI_OK || result == TUTTI_ERR_TRUNCATED))
        status_set(status, envelope->source, envelope->tag, MIN(envelope->bytes, room));
    return true;
}

FAST_PATH fast_send(const void *buf, MPI_Count count, MPI_Datatype datatype, int dest, int tag, MPI_Comm handle,
                    tutti_status *result)
{
    const struct comm *comm;
    size_t bytes;
    return find_comm(handle, &comm) && find_bytes(buf, count, datatype, &bytes) && dest >= 0 && is_tag(tag) &&
           was_accepted(tutti_send(comm->tutti, buf, bytes, TUTTI_UINT8, dest, tag, NULL), result);
}

FAST_PATH fast_recv(void *buf, MPI_Count count, MPI_Datatype datatype, int source, int tag, MPI_Comm handle,
                    MPI_Status *status, tutti_status *result)
{
    const struct comm *comm;
    tutti_envelope envelope;
    size_t bytes;
    return find_comm(handle, &comm) && find_bytes(buf, count, datatype, &bytes) && translate_match(&source, &tag) &&
           was_accepted(tutti_recv(comm->tutti, buf, bytes, TUTTI_UINT8, source, tag, &envelope, NULL), result) &&
           fill_status(*result, &envelope, bytes, status);
}

/* Starts the send first, since a peer waits for it. Once it has started, the general path is no longer an option, so
 * everything that tutti_recv() could refuse is checked beforehand. */
FAST_PATH fast_sendrecv(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, int dest, int sendtag,
                        void *recvbuf, MPI_Count recvcount, MPI_Datatype recvtype, int source, int recvtag,
                        MPI_Comm handle, MPI_Status *status, tutti_status *result)
{
    const struct comm *comm;
    tutti_request *send;
    tutti_envelope envelope;
    size_t sent, room;
    if (!find_comm(handle, &comm) || !find_bytes(sendbuf, sendcount, sendtype, &sent) || dest < 0 || !is_tag(sendtag) ||
        !find_bytes(recvbuf, recvcount, recvtype, &room) || !translate_match(&source, &recvtag) ||
        source >= comm->peer_count || (!recvbuf && room) || room > PTRDIFF_MAX ||
        tutti_send(comm->tutti, sendbuf, sent, TUTTI_UINT8, dest, sendtag, &send) != TUTTI_OK)
        return false;
    *result = tutti_recv(comm->tutti, recvbuf, room, TUTTI_UINT8, source, recvtag, &envelope, NULL);
    fill_status(*result, &envelope, room, status);
    tutti_status outcome = tutti_wait(send);
    *result = outcome == TUTTI_OK ? *result : outcome;
    return true;
}

/* ---- Collectives ---- */

FAST_PATH fast_barrier(MPI_Comm handle, tutti_status *result)
{
    const struct comm *comm;
    return find_comm(handle, &comm) && was_accepted(tutti_barrier(comm->tutti, NULL), result);
}

FAST_PATH fast_bcast(void *buffer, MPI_Count count, MPI_Datatype datatype, int root, MPI_Comm handle,
                     tutti_status *result)
{
    const struct comm *comm;
    size_t bytes;
    return find_comm(handle, &comm) && find_bytes(buffer, count, datatype, &bytes) &&
           was_accepted(tutti_broadcast(comm->tutti, buffer, buffer, bytes, TUTTI_UINT8, root, NULL), result);
}

FAST_PATH fast_gather(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, void *recvbuf,
                      MPI_Count recvcount, MPI_Datatype recvtype, int root, MPI_Comm handle, tutti_status *result)
{
    const struct comm *comm;
    size_t bytes;
    return find_comm(handle, &comm) &&
           (comm->rank == root ? find_both(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, &bytes)
                               : find_bytes(sendbuf, sendcount, sendtype, &bytes)) &&
           was_accepted(tutti_gather(comm->tutti, sendbuf, recvbuf, bytes, TUTTI_UINT8, root, NULL), result);
}

FAST_PATH fast_scatter(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, void *recvbuf,
                       MPI_Count recvcount, MPI_Datatype recvtype, int root, MPI_Comm handle, tutti_status *result)
{
    const struct comm *comm;
    size_t bytes;
    return find_comm(handle, &comm) &&
           (comm->rank == root ? find_both(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, &bytes)
                               : find_bytes(recvbuf, recvcount, recvtype, &bytes)) &&
           was_accepted(tutti_scatter(comm->tutti, sendbuf, recvbuf, bytes, TUTTI_UINT8, root, NULL), result);
}

FAST_PATH fast_allgather(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, void *recvbuf,
                         MPI_Count recvcount, MPI_Datatype recvtype, MPI_Comm handle, tutti_status *result)
{
    const struct comm *comm;
    size_t bytes;
    return find_comm(handle, &comm) && find_both(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, &bytes) &&
           was_accepted(tutti_allgather(comm->tutti, sendbuf, recvbuf, bytes, TUTTI_UINT8, NULL), result);
}

FAST_PATH fast_alltoall(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, void *recvbuf,
                        MPI_Count recvcount, MPI_Datatype recvtype, MPI_Comm handle, tutti_status *result)
{
    const struct comm *comm;
    size_t bytes;
    return find_comm(handle, &comm) && find_both(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, &bytes) &&
           was_accepted(tutti_alltoall(comm->tutti, sendbuf, recvbuf, bytes, TUTTI_UINT8, NULL), result);
}

FAST_PATH fast_reduce(const void *sendbuf, void *recvbuf, MPI_Count count, MPI_Datatype datatype, MPI_Op op, int root,
                      MPI_Comm handle, tutti_status *result)
{
    const struct comm *comm;
    struct engine_reduction reduction;
    return find_comm(handle, &comm) && find_reduction(recvbuf, count, datatype, op, &reduction) &&
           (sendbuf != MPI_IN_PLACE || comm->rank == root) &&
           was_accepted(tutti_reduce(comm->tutti, sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf, recvbuf, reduction.count,
                                     reduction.type, reduction.op, root, NULL),
                        result);
}

FAST_PATH fast_allreduce(const void *sendbuf, void *recvbuf, MPI_Count count, MPI_Datatype datatype, MPI_Op op,
                         MPI_Comm handle, tutti_status *result)
{
    const struct comm *comm;
    struct engine_reduction reduction;
    return find_comm(handle, &comm) && find_reduction(recvbuf, count, datatype, op, &reduction) &&
           was_accepted(tutti_allreduce(comm->tutti, sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf, recvbuf,
                                        reduction.count, reduction.type, reduction.op, NULL),
                        result);
}

FAST_PATH fast_reduce_scatter_block(const void *sendbuf, void *recvbuf, MPI_Count recvcount, MPI_Datatype datatype,
                                    MPI_Op op, MPI_Comm handle, tutti_status *result)
{
    const struct comm *comm;
    struct engine_reduction reduction;
    return find_comm(handle, &comm) && find_reduction(recvbuf, recvcount, datatype, op, &reduction) &&
           sendbuf != MPI_IN_PLACE &&
           was_accepted(
               tutti_reduce_scatter(comm->tutti, sendbuf, recvbuf, reduction.count, reduction.type, reduction.op, NULL),
               result);
}

#endif
