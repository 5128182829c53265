/* Fast paths for the calls that can take as little as 100 ns: contiguous data, and an operator that the engine has.
 * Messages may have gaps too.
 *
 * Each fast_*() returns whether it made the call. It returns false for every other case, including invalid
 * arguments, and the entry point then takes the general path. A call that the engine refuses with TUTTI_ERR_ARGUMENT
 * has had no effect, so the checks that the engine makes are not repeated here. */
#ifndef TUTTI_MPI_FAST_PATH_H
#define TUTTI_MPI_FAST_PATH_H

#include "request.h"

#define FAST_PATH static ALWAYS_INLINE bool

FAST_PATH was_accepted(tutti_status status, tutti_status *result)
{
    return (*result = status) != TUTTI_ERR_ARGUMENT;
}

FAST_PATH find_comm(MPI_Comm handle, struct comm **comm)
{
    return (*comm = object_find(KIND_COMM, (uintptr_t)handle)) && !(*comm)->is_inter;
}

FAST_PATH find_bytes(const void *buffer, MPI_Count count, MPI_Datatype datatype, size_t *bytes)
{
    return is_plain(count, datatype_of(datatype), bytes) && buffer != MPI_IN_PLACE;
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

FAST_PATH fill_status(tutti_status result, const tutti_envelope *envelope, size_t room, MPI_Status *status)
{
    if (status != MPI_STATUS_IGNORE && (result == TUTTI_OK || result == TUTTI_ERR_TRUNCATED))
        status_set(status, envelope->source, envelope->tag, MIN(envelope->bytes, room));
    return true;
}

/* A message's data, as the engine takes it. */
struct payload {
    void *buffer;
    size_t bytes;
    tutti_type type;
    struct data data;
};

/* A type with gaps is not held, so no other thread may be able to free it. */
FAST_PATH find_payload(const void *buffer, MPI_Count count, MPI_Datatype datatype, int packed_flag,
                       struct payload *payload)
{
    struct datatype *type = datatype_of(datatype);
    payload->buffer = (void *)buffer;
    payload->type = TUTTI_UINT8;
    if (likely(is_plain(count, type, &payload->bytes)))
        return buffer != MPI_IN_PLACE;
    if (!type || type->is_contiguous || !type->is_committed || !process.serial || process.may_have_devices || !buffer ||
        buffer == MPI_IN_PLACE || count < 0 || __builtin_mul_overflow(count, type->size, &payload->bytes))
        return false;
    payload->data = data_at((MPI_Aint)buffer, type, payload->bytes);
    payload->buffer = &payload->data.packer;
    payload->type |= packed_flag;
    return true;
}

/* A send that the engine refuses has had no effect, so the general path can repeat it and report the error. */
FAST_PATH fast_isend(const void *buf, MPI_Count count, MPI_Datatype datatype, int dest, int tag, MPI_Comm handle,
                     MPI_Request *request, tutti_status *result)
{
    struct comm *comm = object_find(KIND_COMM, (uintptr_t)handle);
    size_t bytes;
    tutti_request *pending;
    tutti_receipt receipt;
    if (!comm || !find_bytes(buf, count, datatype, &bytes) || !is_peer(comm, dest) || !is_tag(tag) ||
        (*result = tutti_send_with_receipt(comm->tutti, buf, bytes, TUTTI_UINT8, comm->first_peer + dest, tag, &pending,
                                           &receipt)) != TUTTI_OK)
        return false;
    if (likely(!pending)) {
        *request = handle_of_receipt(receipt);
        return true;
    }
    struct request *send = plain_request_create(&pt2pt_class, comm, PART_SEND);
    send->parts->pending = pending;
    request_set_started(send, TUTTI_OK);
    *request = (MPI_Request)object_get_handle(KIND_REQUEST, send);
    return true;
}

/* `request` is NULL in the blocking form. */
FAST_PATH fast_send(const void *buf, MPI_Count count, MPI_Datatype datatype, int dest, int tag, MPI_Comm handle,
                    MPI_Request *request, tutti_status *result)
{
    if (request)
        return fast_isend(buf, count, datatype, dest, tag, handle, request, result);
    struct comm *comm;
    struct payload out;
    return find_comm(handle, &comm) && find_payload(buf, count, datatype, TUTTI_PACKED_SEND, &out) && dest >= 0 &&
           is_tag(tag) &&
           was_accepted(tutti_send(comm->tutti, out.buffer, out.bytes, out.type, dest, tag, NULL), result);
}

FAST_PATH fast_recv(void *buf, MPI_Count count, MPI_Datatype datatype, int source, int tag, MPI_Comm handle,
                    MPI_Status *status, tutti_status *result)
{
    struct comm *comm;
    tutti_envelope envelope;
    struct payload in;
    return find_comm(handle, &comm) && find_payload(buf, count, datatype, TUTTI_PACKED_RECV, &in) &&
           translate_valid_match(comm, &source, &tag) &&
           was_accepted(tutti_recv(comm->tutti, in.buffer, in.bytes, in.type, source, tag, &envelope, NULL), result) &&
           fill_status(*result, &envelope, in.bytes, status);
}

/* Starts the send first, since a peer waits for it. Once it has started, the general path is no longer an option, so
 * everything that tutti_recv() could refuse is checked beforehand. */
FAST_PATH fast_sendrecv(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, int dest, int sendtag,
                        void *recvbuf, MPI_Count recvcount, MPI_Datatype recvtype, int source, int recvtag,
                        MPI_Comm handle, MPI_Status *status, tutti_status *result)
{
    struct comm *comm;
    tutti_request *send;
    tutti_envelope envelope;
    struct payload out, in;
    if (!find_comm(handle, &comm) || !find_payload(sendbuf, sendcount, sendtype, TUTTI_PACKED_SEND, &out) || dest < 0 ||
        !is_tag(sendtag) || !find_payload(recvbuf, recvcount, recvtype, TUTTI_PACKED_RECV, &in) ||
        !translate_valid_match(comm, &source, &recvtag) || (!recvbuf && in.bytes) || in.bytes > PTRDIFF_MAX ||
        tutti_send(comm->tutti, out.buffer, out.bytes, out.type, dest, sendtag, &send) != TUTTI_OK)
        return false;
    *result = tutti_recv(comm->tutti, in.buffer, in.bytes, in.type, source, recvtag, &envelope, NULL);
    fill_status(*result, &envelope, in.bytes, status);
    tutti_status outcome = tutti_wait(send);
    *result = outcome == TUTTI_OK ? *result : outcome;
    return true;
}

/* ---- Collectives, whose `request` is NULL in the blocking form ---- */

struct route {
    struct comm *comm;
    tutti_comm *tutti;
    MPI_Request *request;
    tutti_request **pending, *started; /* `pending` is the engine's last argument */
};

/* The general path opens the shadow. */
FAST_PATH find_route(MPI_Comm handle, MPI_Request *request, struct route *route)
{
    if (!find_comm(handle, &route->comm))
        return false;
    route->tutti = request ? route->comm->shadow.tutti : route->comm->tutti;
    route->request = request;
    route->pending = request ? &route->started : NULL;
    return !request || (route->tutti && !process.tolerates_faults);
}

FAST_PATH was_started(tutti_status status, const struct route *route, tutti_status *result)
{
    static const struct request_class class = {0};
    if (route->request && status == TUTTI_OK) {
        struct request *request = plain_request_create(&class, route->comm, PART_OTHER);
        request->parts->pending = route->started;
        request_set_started(request, TUTTI_OK);
        note_shadow_use();
        *route->request = (MPI_Request)object_get_handle(KIND_REQUEST, request);
    }
    return was_accepted(status, result);
}

/* `many` has a block of `bytes` for each rank, or is one block if that is 0. */
FAST_PATH are_unaliased(const void *one, const void *many, size_t bytes, const struct route *route)
{
    return !follows_mpich || (uintptr_t)one != (uintptr_t)many + (size_t)route->comm->rank * bytes;
}

FAST_PATH fast_barrier(MPI_Comm handle, MPI_Request *request, tutti_status *result)
{
    struct route route;
    return find_route(handle, request, &route) &&
           was_started(tutti_barrier(route.tutti, route.pending), &route, result);
}

FAST_PATH fast_bcast(void *buffer, MPI_Count count, MPI_Datatype datatype, int root, MPI_Comm handle,
                     MPI_Request *request, tutti_status *result)
{
    struct route route;
    size_t bytes;
    return find_route(handle, request, &route) && find_bytes(buffer, count, datatype, &bytes) &&
           was_started(tutti_broadcast(route.tutti, buffer, buffer, bytes, TUTTI_UINT8, root, route.pending), &route,
                       result);
}

FAST_PATH fast_gather(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, void *recvbuf,
                      MPI_Count recvcount, MPI_Datatype recvtype, int root, MPI_Comm handle, MPI_Request *request,
                      tutti_status *result)
{
    struct route route;
    size_t bytes;
    return find_route(handle, request, &route) &&
           (route.comm->rank == root ? find_both(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, &bytes)
                                     : find_bytes(sendbuf, sendcount, sendtype, &bytes)) &&
           are_unaliased(sendbuf, recvbuf, bytes, &route) &&
           was_started(tutti_gather(route.tutti, sendbuf, recvbuf, bytes, TUTTI_UINT8, root, route.pending), &route,
                       result);
}

FAST_PATH fast_scatter(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, void *recvbuf,
                       MPI_Count recvcount, MPI_Datatype recvtype, int root, MPI_Comm handle, MPI_Request *request,
                       tutti_status *result)
{
    struct route route;
    size_t bytes;
    return find_route(handle, request, &route) &&
           (route.comm->rank == root ? find_both(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, &bytes)
                                     : find_bytes(recvbuf, recvcount, recvtype, &bytes)) &&
           are_unaliased(recvbuf, sendbuf, bytes, &route) &&
           was_started(tutti_scatter(route.tutti, sendbuf, recvbuf, bytes, TUTTI_UINT8, root, route.pending), &route,
                       result);
}

FAST_PATH fast_allgather(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, void *recvbuf,
                         MPI_Count recvcount, MPI_Datatype recvtype, MPI_Comm handle, MPI_Request *request,
                         tutti_status *result)
{
    struct route route;
    size_t bytes;
    return find_route(handle, request, &route) &&
           find_both(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, &bytes) &&
           are_unaliased(sendbuf, recvbuf, bytes, &route) &&
           was_started(tutti_allgather(route.tutti, sendbuf, recvbuf, bytes, TUTTI_UINT8, route.pending), &route,
                       result);
}

FAST_PATH fast_alltoall(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype, void *recvbuf,
                        MPI_Count recvcount, MPI_Datatype recvtype, MPI_Comm handle, MPI_Request *request,
                        tutti_status *result)
{
    struct route route;
    size_t bytes;
    return find_route(handle, request, &route) &&
           find_both(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, &bytes) &&
           are_unaliased(sendbuf, recvbuf, 0, &route) &&
           was_started(tutti_alltoall(route.tutti, sendbuf, recvbuf, bytes, TUTTI_UINT8, route.pending), &route,
                       result);
}

FAST_PATH fast_reduce(const void *sendbuf, void *recvbuf, MPI_Count count, MPI_Datatype datatype, MPI_Op op, int root,
                      MPI_Comm handle, MPI_Request *request, tutti_status *result)
{
    struct route route;
    struct engine_reduction reduction;
    return find_route(handle, request, &route) && find_reduction(recvbuf, count, datatype, op, &reduction) &&
           (sendbuf != MPI_IN_PLACE || route.comm->rank == root) && are_unaliased(sendbuf, recvbuf, 0, &route) &&
           was_started(tutti_reduce(route.tutti, sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf, recvbuf, reduction.count,
                                    reduction.type, reduction.op, root, route.pending),
                       &route, result);
}

FAST_PATH fast_allreduce(const void *sendbuf, void *recvbuf, MPI_Count count, MPI_Datatype datatype, MPI_Op op,
                         MPI_Comm handle, MPI_Request *request, tutti_status *result)
{
    struct route route;
    struct engine_reduction reduction;
    return find_route(handle, request, &route) && find_reduction(recvbuf, count, datatype, op, &reduction) &&
           are_unaliased(sendbuf, recvbuf, 0, &route) &&
           was_started(tutti_allreduce(route.tutti, sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf, recvbuf,
                                       reduction.count, reduction.type, reduction.op, route.pending),
                       &route, result);
}

FAST_PATH fast_reduce_scatter_block(const void *sendbuf, void *recvbuf, MPI_Count recvcount, MPI_Datatype datatype,
                                    MPI_Op op, MPI_Comm handle, MPI_Request *request, tutti_status *result)
{
    struct route route;
    struct engine_reduction reduction;
    return find_route(handle, request, &route) && find_reduction(recvbuf, recvcount, datatype, op, &reduction) &&
           sendbuf != MPI_IN_PLACE && are_unaliased(sendbuf, recvbuf, 0, &route) &&
           was_started(tutti_reduce_scatter(route.tutti, sendbuf, recvbuf, reduction.count, reduction.type,
                                            reduction.op, route.pending),
                       &route, result);
}

#endif
