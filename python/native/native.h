/* tutti_ccl._native: communicators and requests for Python. _native.pyi is its reference.
 * The GIL guards every field here, and is released for each call that may take time. */
#ifndef TUTTI_PYTHON_NATIVE_H
#define TUTTI_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <tutti.h>

#define METHOD(name, function, flags)                        \
    {                                                        \
        name, (PyCFunction)(void (*)(void))(function), flags \
    }

typedef struct {
    PyObject ob_base;
    tutti_comm *tutti;
    PyObject *error;  /* the class of its exceptions */
    PyObject *closed; /* once it is, the text with which calls fail; `tutti` is destroyed when `callers` is 0 */
    int callers;      /* threads that are in a call on `tutti` */
    double timeout;   /* as last set */
    bool is_attached; /* to a device, so its operations give no request */
} Comm;

/* ---- object.c ---- */

/* The text of this thread's last error, whose kind is `status`. */
PyObject *cause_of(tutti_status status);

/* None for TUTTI_OK. Otherwise raises `error`, or ValueError for a refused argument. */
PyObject *result_of(PyObject *error, tutti_status status);

int read_int(PyObject *number);

/* A converter for PyArg_ParseTuple(), from a vendor's name. */
int read_vendor(PyObject *string, tutti_vendor *vendor);

void free_object(PyObject *self);

/* ---- request.c ---- */

/* All that the engine may use until an operation is complete. */
struct operation {
    struct operation *next_orphan;
    tutti_request *request; /* NULL once it has been waited for */
    PyObject *keepalive;
    tutti_envelope envelope;
    size_t least_bytes; /* of a receive: a shorter message is an error */
    size_t lists[];
};

typedef struct {
    PyObject ob_base;
    struct operation *operation;
    Comm *comm;
    PyObject *cause;    /* after a failure, the exception's text */
    double new_timeout; /* 0, or what the next wait gives the operation */
    bool has_waiter;
} Request;

extern PyType_Spec request_spec;
extern PyTypeObject *request_type;

Request *request_new(Comm *comm, PyObject *keepalive, size_t list_entries);

/* True once the operation has succeeded, or False after `seconds`. A failure or a signal's handler raises. */
PyObject *request_wait_for(Request *self, double seconds);

PyObject *keep_thread_at_exit(PyObject *module, PyObject *unused);
PyObject *begin_exit(PyObject *module, PyObject *unused);

/* Frees the complete operations whose Request is gone. */
void request_reap_orphans(void);

/* ---- call.c ---- */

/* clang-format off */
#define KINDS(X) \
    X(BARRIER) X(BROADCAST) X(ALLREDUCE) X(REDUCE) X(REDUCE_SCATTER) X(ALLGATHER) X(GATHER) X(SCATTER) X(ALLTOALL) \
    X(SEND) X(RECV)
/* clang-format on */

#define ENUMERATOR(name) name,
enum kind { KINDS(ENUMERATOR) };

struct buffer {
    char *address;
    size_t *counts, *offsets; /* of each rank's block, or NULL */
};

/* The arguments of one operation, as in tutti.h. */
struct call {
    enum kind kind;
    struct buffer send, recv;
    size_t count;
    tutti_type type;
    int op, root;   /* of a message: its tag, and its peer */
    bool is_varied; /* the form that ends in v */
    double seconds; /* its own timeout, or 0 */
};

/* Raises if it is not. */
bool comm_is_open(Comm *self);
void comm_destroy_if_unused(Comm *self);

/* Releases the GIL, unless the communicator is closed: then the result is NULL, with an exception. */
PyThreadState *comm_enter(Comm *self);

/* Takes the GIL back. On success returns `result`, or None if that is NULL. On failure drops `result` and raises. */
PyObject *comm_leave(Comm *self, PyThreadState *thread, tutti_status status, Request *result);

/* Ends a method with a call to the engine. */
#define RETURN_CALL(self, call, result)       \
    PyThreadState *thread = comm_enter(self); \
    return comm_leave(self, thread, thread ? (call) : TUTTI_OK, result)

/* Returns `request`, or drops it and raises. */
PyObject *comm_start_call(Comm *self, const struct call *call, Request *request);

/* ---- tensor.c and tensor_call.c ---- */

PyObject *bind_torch(PyObject *module, PyObject *arguments);
PyObject *comm_run_tensors(Comm *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *comm_start_tensors(Comm *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *comm_start_message(Comm *self, PyObject *const *arguments, Py_ssize_t count);

/* ---- comm.c ---- */

extern PyType_Spec comm_spec;
extern PyTypeObject *comm_type;

#endif
