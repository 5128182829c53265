/* Calls into the engine, on a communicator that another thread may close meanwhile. */
#include "native.h"

void comm_destroy_if_unused(Comm *self)
{
    tutti_comm *tutti = self->tutti;
    if (!self->closed || self->callers || !tutti)
        return;
    self->tutti = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_comm_destroy(tutti);
    PyEval_RestoreThread(thread);
    request_reap_orphans();
}

bool comm_is_open(Comm *self)
{
    if (self->closed)
        PyErr_SetObject(self->error, self->closed);
    return !self->closed;
}

PyThreadState *comm_enter(Comm *self)
{
    if (!comm_is_open(self))
        return NULL;
    self->callers++;
    return PyEval_SaveThread();
}

PyObject *comm_leave(Comm *self, PyThreadState *thread, tutti_status status, Request *result)
{
    PyObject *none = NULL;
    if (thread) {
        PyEval_RestoreThread(thread);
        self->callers--;
        none = result_of(self->error, status); /* first, as destroying may replace the last error */
        comm_destroy_if_unused(self);
    }
    if (!none || !result) {
        Py_XDECREF((PyObject *)result);
        return none;
    }
    Py_DECREF(none);
    return (PyObject *)result;
}

static tutti_status start_varied(tutti_comm *comm, const struct call *c, tutti_request **request)
{
    const size_t *send_counts = c->send.counts, *send_offsets = c->send.offsets;
    const size_t *recv_counts = c->recv.counts, *recv_offsets = c->recv.offsets;
    void *send = c->send.address, *recv = c->recv.address;
    switch (c->kind) {
    case REDUCE_SCATTER:
        return tutti_reduce_scatterv(comm, send, send_counts, send_offsets, recv, c->type, c->op, request);
    case ALLGATHER: return tutti_allgatherv(comm, send, recv, recv_counts, recv_offsets, c->type, request);
    case GATHER: return tutti_gatherv(comm, send, c->count, recv, recv_counts, recv_offsets, c->type, c->root, request);
    case SCATTER:
        return tutti_scatterv(comm, send, send_counts, send_offsets, recv, c->count, c->type, c->root, request);
    default:
        return tutti_alltoallv(comm, send, send_counts, send_offsets, recv, recv_counts, recv_offsets, c->type,
                               request);
    }
}

static tutti_status start(tutti_comm *comm, const struct call *c, tutti_envelope *envelope, tutti_request **request)
{
    if (c->is_varied)
        return start_varied(comm, c, request);
    void *send = c->send.address, *recv = c->recv.address;
    switch (c->kind) {
    case BARRIER: return tutti_barrier(comm, request);
    case BROADCAST: return tutti_broadcast(comm, send, recv, c->count, c->type, c->root, request);
    case ALLREDUCE: return tutti_allreduce(comm, send, recv, c->count, c->type, c->op, request);
    case REDUCE: return tutti_reduce(comm, send, recv, c->count, c->type, c->op, c->root, request);
    case REDUCE_SCATTER: return tutti_reduce_scatter(comm, send, recv, c->count, c->type, c->op, request);
    case ALLGATHER: return tutti_allgather(comm, send, recv, c->count, c->type, request);
    case GATHER: return tutti_gather(comm, send, recv, c->count, c->type, c->root, request);
    case SCATTER: return tutti_scatter(comm, send, recv, c->count, c->type, c->root, request);
    case ALLTOALL: return tutti_alltoall(comm, send, recv, c->count, c->type, request);
    case SEND: return tutti_send(comm, send, c->count, c->type, c->root, c->op, request);
    default: return tutti_recv(comm, recv, c->count, c->type, c->root, c->op, envelope, request);
    }
}

static tutti_status start_with_timeout(const Comm *self, const struct call *call, struct operation *operation)
{
    tutti_status status =
        start(self->tutti, call, &operation->envelope, self->is_attached ? NULL : &operation->request);
    return status == TUTTI_OK && call->seconds > 0 ? tutti_request_set_timeout(operation->request, call->seconds)
                                                   : status;
}

PyObject *comm_start_call(Comm *self, const struct call *call, Request *request)
{
    RETURN_CALL(self, start_with_timeout(self, call, request->operation), request);
}
