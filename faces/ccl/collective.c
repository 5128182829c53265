/* Collectives, messages, and their types and operators. */
#include "face.h"

#include <stdlib.h>
#include <string.h>

#define ALWAYS_INLINE inline __attribute__((always_inline))

static const tutti_type types[ncclNumTypes] = {
    [ncclInt8] = TUTTI_INT8,
    [ncclUint8] = TUTTI_UINT8,
    [ncclInt32] = TUTTI_INT32,
    [ncclUint32] = TUTTI_UINT32,
    [ncclInt64] = TUTTI_INT64,
    [ncclUint64] = TUTTI_UINT64,
    [ncclFloat16] = TUTTI_FLOAT16,
    [ncclFloat32] = TUTTI_FLOAT32,
    [ncclFloat64] = TUTTI_FLOAT64,
    [ncclBfloat16] = TUTTI_BFLOAT16,
    [ncclFloat8e4m3] = TUTTI_FLOAT8_E4M3,
    [ncclFloat8e5m2] = TUTTI_FLOAT8_E5M2,
};

static const tutti_op ops[ncclNumOps] = {
    [ncclSum] = TUTTI_SUM, [ncclProd] = TUTTI_PROD, [ncclMax] = TUTTI_MAX, [ncclMin] = TUTTI_MIN, [ncclAvg] = TUTTI_AVG,
};

static ALWAYS_INLINE ncclResult_t check_type(const char *call, ncclDataType_t datatype)
{
    if (likely((unsigned)datatype < ncclNumTypes))
        return ncclSuccess;
    fail(call, ncclInvalidArgument, "datatype is %d, but must be 0 to %d", datatype, ncclNumTypes - 1);
    return ncclInvalidArgument;
}

/* ---- Premultiplied sums ---- */

/* Returns the link that points to the operator, or the list's final NULL link. The caller holds comm->lock. */
static struct premul **find_premul(ncclComm_t comm, ncclRedOp_t handle)
{
    struct premul **link = &comm->premuls;
    while (*link && (*link)->handle != handle)
        link = &(*link)->next;
    return link;
}

static ncclResult_t fail_op(const char *call, ncclRedOp_t op)
{
    return fail(call, ncclInvalidArgument, "op %d was not created for this communicator, or has been destroyed", op);
}

API(ncclResult_t, RedOpCreatePreMulSum, ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
    ncclScalarResidence_t residence, ncclComm_t comm)
{
    static atomic_uint created;
    if (comm_check(__func__, comm) || check_pointer(__func__, op) || check_pointer(__func__, scalar) ||
        check_type(__func__, datatype))
        return ncclInvalidArgument;
    if ((unsigned)residence > ncclScalarHostImmediate)
        return fail(__func__, ncclInvalidArgument, "residence is %d, but must be 0 or 1", residence);
    struct premul *premul = malloc(sizeof *premul);
    if (!premul)
        return fail(__func__, ncclSystemError, "out of memory");
    *op = (ncclRedOp_t)(ncclNumOps + created++ % (ncclMaxRedOp - ncclNumOps));
    *premul = (struct premul){.handle = *op, .datatype = datatype, .scalar = scalar};
    if (residence == ncclScalarHostImmediate)
        premul->scalar = memcpy(&premul->copy, scalar, tutti_type_size(types[datatype]));
    pthread_mutex_lock(&comm->lock);
    premul->next = comm->premuls;
    comm->premuls = premul;
    pthread_mutex_unlock(&comm->lock);
    return ncclSuccess;
}

API(ncclResult_t, RedOpDestroy, ncclRedOp_t op, ncclComm_t comm)
{
    if (check_pointer(__func__, comm))
        return ncclInvalidArgument;
    pthread_mutex_lock(&comm->lock);
    struct premul **link = find_premul(comm, op), *premul = *link;
    if (premul)
        *link = premul->next;
    pthread_mutex_unlock(&comm->lock);
    if (!premul)
        return fail_op(__func__, op);
    free(premul);
    return ncclSuccess;
}

/* The engine's operator lasts for one call, so that it has the scalar's value of that moment. */
static ncclResult_t make_premul(const char *call, ncclComm_t comm, ncclRedOp_t op, ncclDataType_t datatype,
                                tutti_op *engine_op)
{
    pthread_mutex_lock(&comm->lock);
    const struct premul *premul = *find_premul(comm, op);
    ncclResult_t result;
    if (!premul)
        result = fail_op(call, op);
    else if (premul->datatype != datatype)
        result = fail(call, ncclInvalidArgument, "datatype is %s, but the operator's scalar is %s",
                      tutti_type_name(types[datatype]), tutti_type_name(types[premul->datatype]));
    else if (comm->device.vendor != TUTTI_HOST && premul->scalar != &premul->copy)
        result = from_engine(call, tutti_op_create_device_premul_sum(engine_op, premul->scalar, types[datatype]));
    else
        result = from_engine(call, tutti_op_create_premul_sum(engine_op, premul->scalar, types[datatype]));
    pthread_mutex_unlock(&comm->lock);
    return result;
}

/* ---- Collectives ---- */

enum collective { ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, GATHER, SCATTER };

static ALWAYS_INLINE bool is_ready(ncclComm_t comm)
{
    return likely(comm) && likely(comm->state == COMM_OPEN) && likely(!comm->async);
}

static ALWAYS_INLINE ncclResult_t check_operation(const char *call, ncclComm_t comm, ncclDataType_t datatype,
                                                  cudaStream_t stream)
{
    ncclResult_t result = likely(is_ready(comm)) ? ncclSuccess : comm_check_open(call, comm);
    if (result)
        return result;
    group.has_data = true;
    group_note_work(comm);
    if (unlikely(comm->device.vendor != TUTTI_HOST))
        tutti_comm_set_stream(comm->tutti, stream);
    return check_type(call, datatype);
}

static ncclResult_t check_rank(const char *call, ncclComm_t comm, const char *name, int rank)
{
    int size = tutti_comm_size(comm->tutti);
    if (size < 0 || (rank >= 0 && rank < size)) /* size < 0: the engine reports that comm is not ready */
        return ncclSuccess;
    return fail(call, ncclInvalidArgument, "%s is %d, but the ranks are 0 to %d", name, rank, size - 1);
}

static ALWAYS_INLINE tutti_status start(enum collective kind, tutti_comm *comm, const void *send, void *recv,
                                        size_t count, tutti_type type, tutti_op op, int root)
{
    switch (kind) {
    case ALLREDUCE: return tutti_allreduce(comm, send, recv, count, type, op, NULL);
    case REDUCE: return tutti_reduce(comm, send, recv, count, type, op, root, NULL);
    case REDUCE_SCATTER: return tutti_reduce_scatter(comm, send, recv, count, type, op, NULL);
    case BROADCAST: return tutti_broadcast(comm, send, recv, count, type, root, NULL);
    case ALLGATHER: return tutti_allgather(comm, send, recv, count, type, NULL);
    case ALLTOALL: return tutti_alltoall(comm, send, recv, count, type, NULL);
    case GATHER: return tutti_gather(comm, send, recv, count, type, root, NULL);
    default: return tutti_scatter(comm, send, recv, count, type, root, NULL);
    }
}

/* The general path. Another thread may abort the communicator during the engine's call, so `comm` is not touched
 * afterward. */
static __attribute__((noinline)) ncclResult_t run_any(const char *call, enum collective kind, const void *send,
                                                      void *recv, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                                                      int root, ncclComm_t comm, cudaStream_t stream)
{
    bool is_premul = (unsigned)op >= ncclNumOps;
    tutti_op engine_op = is_premul ? TUTTI_SUM : ops[op];
    ncclResult_t result = check_operation(call, comm, datatype, stream);
    if (unlikely(result || (!count && (result = check_rank(call, comm, "root", root))) ||
                 (is_premul && (result = make_premul(call, comm, op, datatype, &engine_op)))))
        return result;
    if (likely(count))
        result = from_engine(call, start(kind, comm->tutti, send, recv, count, types[datatype], engine_op, root));
    if (unlikely(is_premul))
        tutti_op_destroy(engine_op);
    return result;
}

/* The fast path, for host memory and a built-in operator. Everything else, errors included, goes to run_any(). */
static ALWAYS_INLINE ncclResult_t run(const char *call, enum collective kind, const void *send, void *recv,
                                      size_t count, ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm,
                                      cudaStream_t stream)
{
    if (unlikely(!is_ready(comm) || comm->device.vendor != TUTTI_HOST || !count || (unsigned)datatype >= ncclNumTypes ||
                 (unsigned)op >= ncclNumOps)) {
        KEEP_SITE();
        return run_any(call, kind, send, recv, count, datatype, op, root, comm, stream);
    }
    group.has_data = true;
    group_note_work(comm);
    KEEP_SITE();
    return from_engine(call, start(kind, comm->tutti, send, recv, count, types[datatype], ops[op], root));
}

API(ncclResult_t, AllReduce, const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return run(__func__, ALLREDUCE, sendbuff, recvbuff, count, datatype, op, 0, comm, stream);
}

API(ncclResult_t, Reduce, const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
    int root, ncclComm_t comm, cudaStream_t stream)
{
    return run(__func__, REDUCE, sendbuff, recvbuff, count, datatype, op, root, comm, stream);
}

API(ncclResult_t, ReduceScatter, const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return run(__func__, REDUCE_SCATTER, sendbuff, recvbuff, count, datatype, op, 0, comm, stream);
}

API(ncclResult_t, Broadcast, const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream)
{
    return run(__func__, BROADCAST, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}

API(ncclResult_t, Bcast, void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
    cudaStream_t stream)
{
    return run(__func__, BROADCAST, buff, buff, count, datatype, ncclSum, root, comm, stream);
}

API(ncclResult_t, AllGather, const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
    ncclComm_t comm, cudaStream_t stream)
{
    return run(__func__, ALLGATHER, sendbuff, recvbuff, count, datatype, ncclSum, 0, comm, stream);
}

API(ncclResult_t, AlltoAll, const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
    ncclComm_t comm, cudaStream_t stream)
{
    return run(__func__, ALLTOALL, sendbuff, recvbuff, count, datatype, ncclSum, 0, comm, stream);
}

API(ncclResult_t, Gather, const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream)
{
    return run(__func__, GATHER, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}

API(ncclResult_t, Scatter, const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream)
{
    return run(__func__, SCATTER, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}

/* ---- Messages ---- */

/* A receive in a group, and any message to oneself, is checked at the group's end, so it adds a task. */
static ALWAYS_INLINE ncclResult_t send_or_recv(const char *call, bool sends, void *buffer, size_t count,
                                               ncclDataType_t datatype, int peer, ncclComm_t comm, cudaStream_t stream)
{
    KEEP_SITE();
    ncclResult_t result = check_operation(call, comm, datatype, stream);
    if (result || (result = check_rank(call, comm, "peer", peer)))
        return result;
    tutti_type type = types[datatype];
    bool is_self = peer == tutti_comm_rank(comm->tutti);
    size_t bytes = count * tutti_type_size(type);
    if (sends && !is_self)
        return from_engine(call, tutti_send(comm->tutti, buffer, count, type, peer, 0, NULL));
    if (!group.depth && !is_self) {
        tutti_envelope envelope;
        result = from_engine(call, tutti_recv(comm->tutti, buffer, count, type, peer, 0, &envelope, NULL));
        return result ? result : check_received(call, &envelope, bytes);
    }
    if ((result = group_enter(call)))
        return result;
    struct task *task = group_add_task(call, sends ? TASK_SEND_TO_SELF : TASK_RECV, comm);
    if (!task)
        return group_leave(call, ncclSystemError);
    task->is_with_self = is_self;
    task->bytes = bytes;
    tutti_status status = sends ? tutti_send(comm->tutti, buffer, count, type, peer, 0, NULL)
                                : tutti_recv(comm->tutti, buffer, count, type, peer, 0, &task->envelope, NULL);
    return group_leave(call, from_engine(call, status));
}

API(ncclResult_t, Send, const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
    cudaStream_t stream)
{
    return send_or_recv(__func__, true, (void *)sendbuff, count, datatype, peer, comm, stream);
}

API(ncclResult_t, Recv, void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
    cudaStream_t stream)
{
    return send_or_recv(__func__, false, recvbuff, count, datatype, peer, comm, stream);
}
