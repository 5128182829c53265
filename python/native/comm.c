/* Comm: a communicator, and its methods. */
#include "native.h"

PyTypeObject *comm_type;

static PyObject *comm_start(Comm *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 8)
        return PyErr_Format(PyExc_TypeError, "start() takes 8 arguments");
    struct call call = {
        read_int(arguments[0]),        {PyLong_AsVoidPtr(arguments[2])}, {PyLong_AsVoidPtr(arguments[3])},
        PyLong_AsSize_t(arguments[4]), read_int(arguments[5]),           read_int(arguments[6]),
        read_int(arguments[7])};
    Request *request = PyErr_Occurred() ? NULL : request_new(self, arguments[1], 0);
    return request ? comm_start_call(self, &call, request) : NULL;
}

static PyObject *comm_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    PyObject *error;
    Comm *self = PyArg_ParseTuple(arguments, "O", &error) ? (Comm *)PyType_GenericAlloc(type, 0) : NULL;
    if (self)
        self->error = Py_NewRef(error);
    return (PyObject *)self;
}

static PyObject *comm_close(Comm *self, PyObject *arguments)
{
    const char *reason = "the communicator has been closed";
    if (!PyArg_ParseTuple(arguments, "|s", &reason) ||
        (!self->closed && !(self->closed = PyUnicode_FromString(reason))))
        return NULL;
    comm_destroy_if_unused(self);
    Py_RETURN_NONE;
}

static void comm_dealloc(Comm *self)
{
    if (!self->closed)
        self->closed = Py_NewRef(Py_None); /* no call can follow */
    comm_destroy_if_unused(self);
    Py_DECREF(self->closed);
    Py_DECREF(self->error);
    free_object((PyObject *)self);
}

static PyObject *comm_create_id(Comm *self, PyObject *is_local)
{
    tutti_id id;
    tutti_status status = tutti_id_create_with(&id, TUTTI_ID_PUBLIC | (is_local == Py_True ? TUTTI_ID_LOCAL : 0));
    return status == TUTTI_OK ? PyBytes_FromStringAndSize(id.bytes, sizeof id) : result_of(self->error, status);
}

static PyObject *comm_init(Comm *self, PyObject *arguments)
{
    const char *id;
    Py_ssize_t id_bytes;
    int rank, size;
    if (!PyArg_ParseTuple(arguments, "y#ii", &id, &id_bytes, &rank, &size))
        return NULL;
    if (id_bytes != sizeof(tutti_id))
        return PyErr_Format(PyExc_ValueError, "an id has %zu bytes, not %zd", sizeof(tutti_id), id_bytes);
    tutti_status status = tutti_id_check_public((const tutti_id *)id);
    if (status != TUTTI_OK)
        return result_of(self->error, status);
    Request *result = request_new(self, NULL, 0);
    if (!result)
        return NULL;
    RETURN_CALL(self, tutti_comm_init(&self->tutti, (const tutti_id *)id, rank, size, &result->operation->request),
                result);
}

static PyObject *comm_init_world(Comm *self, PyObject *unused)
{
    RETURN_CALL(self, tutti_comm_init_world(&self->tutti), NULL);
}

static PyObject *comm_split(Comm *self, PyObject *arguments)
{
    Comm *child;
    int color, key;
    Request *result =
        PyArg_ParseTuple(arguments, "O!ii", comm_type, &child, &color, &key) ? request_new(self, NULL, 0) : NULL;
    if (!result)
        return NULL;
    RETURN_CALL(self, tutti_comm_split(self->tutti, color, key, &child->tutti, &result->operation->request), result);
}

/* The list's ranks, as the bytes of an array of int. */
static PyObject *read_ranks(PyObject *list, int *count)
{
    Py_ssize_t length = PyList_Size(list);
    PyObject *array = length < 0 ? NULL : PyBytes_FromStringAndSize(NULL, length * (Py_ssize_t)sizeof(int));
    for (*count = 0; array && *count < length; ++*count) {
        ((int *)PyBytes_AsString(array))[*count] = read_int(PyList_GetItem(list, *count));
        if (PyErr_Occurred())
            Py_CLEAR(array);
    }
    return array;
}

static PyObject *comm_shrink(Comm *self, PyObject *arguments)
{
    Comm *child;
    PyObject *list;
    int count;
    PyObject *array = PyArg_ParseTuple(arguments, "O!O", comm_type, &child, &list) ? read_ranks(list, &count) : NULL;
    Request *result = array ? request_new(self, array, 0) : NULL;
    Py_XDECREF(array);
    if (!result)
        return NULL;
    const int *excluded = (int *)PyBytes_AsString(array);
    RETURN_CALL(self, tutti_comm_shrink(self->tutti, excluded, count, &child->tutti, &result->operation->request),
                result);
}

static PyObject *comm_attach(Comm *self, PyObject *arguments)
{
    tutti_device device;
    Request *result = PyArg_ParseTuple(arguments, "O&i", read_vendor, &device.vendor, &device.index)
                          ? request_new(self, NULL, 0)
                          : NULL;
    if (!result)
        return NULL;
    self->is_attached = true;
    RETURN_CALL(self, tutti_comm_attach(self->tutti, device, &result->operation->request), result);
}

static PyObject *comm_finalize(Comm *self, PyObject *unused)
{
    Request *result = request_new(self, NULL, 0);
    if (!result)
        return NULL;
    RETURN_CALL(self, tutti_comm_finalize(self->tutti, &result->operation->request), result);
}

static PyObject *comm_set_stream(Comm *self, PyObject *handle)
{
    void *stream = PyLong_AsVoidPtr(handle);
    if (PyErr_Occurred())
        return NULL;
    RETURN_CALL(self, tutti_comm_set_stream(self->tutti, stream), NULL);
}

static PyObject *comm_set_timeout(Comm *self, PyObject *number)
{
    double seconds = PyFloat_AsDouble(number);
    if (PyErr_Occurred())
        return NULL;
    self->timeout = seconds;
    RETURN_CALL(self, tutti_comm_set_timeout(self->tutti, seconds), NULL);
}

static PyObject *call_with_text(Comm *self, PyObject *string, tutti_status (*call)(tutti_comm *, const char *))
{
    const char *text = PyUnicode_AsUTF8AndSize(string, NULL);
    if (!text)
        return NULL;
    RETURN_CALL(self, call(self->tutti, text), NULL);
}

static PyObject *comm_set_name(Comm *self, PyObject *name)
{
    return call_with_text(self, name, tutti_comm_set_name);
}

static PyObject *comm_set_global_ranks(Comm *self, PyObject *list)
{
    int count;
    PyObject *array = comm_is_open(self) ? read_ranks(list, &count) : NULL;
    if (!array)
        return NULL;
    PyObject *result =
        count == tutti_comm_size(self->tutti)
            ? result_of(self->error, tutti_comm_set_global_ranks(self->tutti, (int *)PyBytes_AsString(array)))
            : PyErr_Format(PyExc_ValueError, "there are %d global ranks for %d ranks", count,
                           tutti_comm_size(self->tutti));
    Py_DECREF(array);
    return result;
}

static PyObject *comm_abort(Comm *self, PyObject *reason)
{
    return call_with_text(self, reason, tutti_comm_abort);
}

static PyObject *comm_check(Comm *self, PyObject *unused)
{
    RETURN_CALL(self, tutti_comm_status(self->tutti), NULL);
}

static PyObject *comm_rank_and_size(Comm *self, void *unused)
{
    return Py_BuildValue("ii", tutti_comm_rank(self->tutti), tutti_comm_size(self->tutti));
}

static PyMethodDef methods[] = {
    METHOD("start", comm_start, METH_FASTCALL),
    METHOD("run_tensors", comm_run_tensors, METH_FASTCALL),
    METHOD("start_tensors", comm_start_tensors, METH_FASTCALL),
    METHOD("start_message", comm_start_message, METH_FASTCALL),
    METHOD("create_id", comm_create_id, METH_O),
    METHOD("init", comm_init, METH_VARARGS),
    METHOD("init_world", comm_init_world, METH_NOARGS),
    METHOD("split", comm_split, METH_VARARGS),
    METHOD("shrink", comm_shrink, METH_VARARGS),
    METHOD("attach", comm_attach, METH_VARARGS),
    METHOD("set_stream", comm_set_stream, METH_O),
    METHOD("set_timeout", comm_set_timeout, METH_O),
    METHOD("set_name", comm_set_name, METH_O),
    METHOD("set_global_ranks", comm_set_global_ranks, METH_O),
    METHOD("check", comm_check, METH_NOARGS),
    METHOD("abort", comm_abort, METH_O),
    METHOD("finalize", comm_finalize, METH_NOARGS),
    METHOD("close", comm_close, METH_VARARGS),
    {NULL},
};

static PyGetSetDef getters[] = {{"rank_and_size", (getter)comm_rank_and_size}, {NULL}};
static PyType_Slot slots[] = {
    {Py_tp_new, comm_new}, {Py_tp_dealloc, comm_dealloc}, {Py_tp_methods, methods}, {Py_tp_getset, getters}, {0}};

PyType_Spec comm_spec = {"tutti_ccl._native.Comm", sizeof(Comm), 0, 0, slots};
