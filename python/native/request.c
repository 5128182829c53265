/* Request: an operation that has started, and the wait for it. */
#include "native.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static const double slice_seconds = 0.05; /* between checks for a signal */

PyTypeObject *request_type;

static struct operation *orphans; /* operations whose Request was dropped while they were pending */

static void operation_free(struct operation *operation)
{
    Py_XDECREF(operation->keepalive);
    free(operation);
}

void request_reap_orphans(void)
{
    struct operation *complete = NULL;
    for (struct operation **link = &orphans, *orphan; (orphan = *link);) {
        if (!tutti_is_complete(orphan->request)) {
            link = &orphan->next_orphan;
            continue;
        }
        *link = orphan->next_orphan;
        orphan->next_orphan = complete;
        complete = orphan;
    }
    for (struct operation *next; complete;
         complete = next) { /* a second pass: freeing may run code that changes the list */
        next = complete->next_orphan;
        tutti_wait(complete->request);
        operation_free(complete);
    }
}

static void request_dealloc(Request *self)
{
    struct operation *operation = self->operation;
    if (operation->request) {
        operation->next_orphan = orphans;
        orphans = operation;
    } else {
        operation_free(operation);
    }
    Py_DECREF((PyObject *)self->comm);
    Py_XDECREF(self->cause);
    free_object((PyObject *)self);
}

Request *request_new(Comm *comm, PyObject *keepalive, size_t list_entries)
{
    if (orphans)
        request_reap_orphans();
    struct operation *operation = malloc(sizeof *operation + list_entries * sizeof(size_t));
    Request *self = operation ? PyObject_New(Request, request_type) : (Request *)PyErr_NoMemory();
    if (!self || !operation) {
        free(operation);
        return NULL;
    }
    *operation = (struct operation){.keepalive = Py_XNewRef(keepalive), .envelope.source = -1};
    self->operation = operation;
    self->comm = (Comm *)Py_NewRef((PyObject *)comm);
    self->cause = NULL;
    self->new_timeout = 0;
    self->has_waiter = false;
    return self;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static atomic_bool is_exiting;
static _Thread_local bool is_kept_at_exit;

PyObject *keep_thread_at_exit(PyObject *module, PyObject *unused)
{
    is_kept_at_exit = true;
    Py_RETURN_NONE;
}

PyObject *begin_exit(PyObject *module, PyObject *unused)
{
    is_exiting = true;
    return keep_thread_at_exit(module, NULL);
}

/* Python ends a daemon thread that asks for the GIL during finalization by unwinding its stack, which aborts the
 * process if that has frames of torch's C++. So such a thread stays in its wait, as it would on Gloo. */
static void stay_if_exiting(void)
{
    while (is_exiting && !is_kept_at_exit)
        pause();
}

/* Only one thread may wait in the engine, since completion frees the request. Any other thread sleeps briefly and
 * returns. */
static void wait_once(Request *self, double seconds)
{
    struct operation *operation = self->operation;
    bool is_first = !self->has_waiter;
    tutti_status status = TUTTI_PENDING;
    self->has_waiter = true;
    if (is_first && self->new_timeout && tutti_request_set_timeout(operation->request, self->new_timeout) == TUTTI_OK)
        self->new_timeout = 0;
    PyThreadState *thread = PyEval_SaveThread();
    if (is_first)
        status = tutti_wait_for(operation->request, seconds);
    else if (seconds > 0)
        usleep(50);
    stay_if_exiting();
    PyEval_RestoreThread(thread);
    if (is_first)
        self->has_waiter = false;
    if (status == TUTTI_PENDING)
        return;
    self->cause = status == TUTTI_OK ? NULL : cause_of(status);
    operation->request = NULL;
    Py_CLEAR(operation->keepalive);
}

static void raise_short_message(const Comm *comm, const struct operation *receive)
{
    const tutti_envelope *envelope = &receive->envelope;
    char global[32] = "";
    int global_rank = tutti_comm_global_rank(comm->tutti, envelope->source);
    if (global_rank >= 0)
        snprintf(global, sizeof global, " (global rank %d)", global_rank);
    PyErr_Format(comm->error, "rank %d%s sent %zu bytes, but the tensor has %zu", envelope->source, global,
                 envelope->bytes, receive->least_bytes);
}

PyObject *request_wait_for(Request *self, double seconds)
{
    const struct operation *operation = self->operation;
    for (double deadline = isinf(seconds) ? seconds : now() + seconds; operation->request;) {
        wait_once(self, seconds > 0 ? fmin(seconds, slice_seconds) : 0);
        if (PyErr_Occurred() || (operation->request && PyErr_CheckSignals() < 0))
            return NULL;
        if (operation->request && !((seconds = deadline - now()) > 0))
            Py_RETURN_FALSE;
    }
    if (self->cause)
        PyErr_SetObject(self->comm->error, self->cause);
    else if (operation->envelope.bytes < operation->least_bytes)
        raise_short_message(self->comm, operation);
    else
        Py_RETURN_TRUE;
    return NULL;
}

static PyObject *request_wait(Request *self, PyObject *const *arguments, Py_ssize_t count)
{
    double seconds = count && arguments[0] != Py_None ? PyFloat_AsDouble(arguments[0]) : INFINITY;
    return PyErr_Occurred() ? NULL : request_wait_for(self, seconds);
}

/* Another thread may be waiting, and free the engine's request at any time. So the next wait passes the timeout on. */
static PyObject *request_extend_timeout(Request *self, PyObject *number)
{
    double seconds = PyFloat_AsDouble(number);
    if (PyErr_Occurred())
        return NULL;
    if (self->comm->timeout > 0 && seconds > self->comm->timeout)
        self->new_timeout = seconds + self->comm->timeout;
    Py_RETURN_NONE;
}

static PyObject *request_envelope(Request *self, void *unused)
{
    tutti_envelope envelope = self->operation->request ? (tutti_envelope){-1} : self->operation->envelope;
    return Py_BuildValue("iin", envelope.source, envelope.tag, (Py_ssize_t)envelope.bytes);
}

static PyMethodDef methods[] = {
    METHOD("wait", request_wait, METH_FASTCALL), METHOD("extend_timeout", request_extend_timeout, METH_O), {NULL}};
static PyGetSetDef getters[] = {{"envelope", (getter)request_envelope}, {NULL}};
static PyType_Slot slots[] = {{Py_tp_dealloc, request_dealloc}, {Py_tp_methods, methods}, {Py_tp_getset, getters}, {0}};

PyType_Spec request_spec = {"tutti_ccl._native.Request", sizeof(Request), 0, Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
