#include "tensor.h"

/* clang-format off */
#define NAMES(X) \
    X(dtype) X(is_cpu) X(layout) X(is_nested) X(is_contiguous) X(is_neg) X(data_ptr) X(nbytes) X(shape) X(itemsize) \
    X(asyncOp) X(rootRank) X(reduceOp) X(timeout) X(total_seconds)
/* clang-format on */

#define FIELD(name) PyObject *name;
static struct {
    NAMES(FIELD)
} names;

/* The arguments of bind_torch(). */
static struct {
    PyObject *tensor, *parameter, *strided, *plain_dtypes, *reductions, *other_reduction, *no_time;
} torch;

PyObject *bind_torch(PyObject *module, PyObject *arguments)
{
#define INTERN(name) &&(names.name = PyUnicode_InternFromString(#name))
    if (!(PyArg_ParseTuple(arguments, "OOOOOOO", &torch.tensor, &torch.parameter, &torch.strided, &torch.plain_dtypes,
                           &torch.reductions, &torch.other_reduction, &torch.no_time) NAMES(INTERN)))
        return NULL;
    Py_INCREF(arguments); /* for good */
    Py_RETURN_NONE;
}

static PyObject *call_method(PyObject *object, PyObject *name)
{
    return PyObject_CallMethodObjArgs(object, name, NULL);
}

/* These three take over `value`, which may be NULL with an exception. */

static bool is(PyObject *value, PyObject *wanted)
{
    bool is_same = value == wanted;
    Py_XDECREF(value);
    return is_same;
}

static bool to_size(PyObject *value, size_t *size)
{
    *size = value ? PyLong_AsSize_t(value) : SIZE_MAX;
    Py_XDECREF(value);
    return *size != SIZE_MAX;
}

static bool to_double(PyObject *value, double *number)
{
    *number = value ? PyFloat_AsDouble(value) : 0;
    Py_XDECREF(value);
    return !PyErr_Occurred();
}

/* ---- Tensors ---- */

/* Whether its memory is on the host, and is its elements in order. */
static bool is_plain(PyObject *tensor, PyObject *dtype)
{
    return PySet_Contains(torch.plain_dtypes, dtype) == 1 && is(PyObject_GetAttr(tensor, names.is_cpu), Py_True) &&
           is(PyObject_GetAttr(tensor, names.layout), torch.strided) &&
           is(PyObject_GetAttr(tensor, names.is_nested), Py_False) &&
           is(call_method(tensor, names.is_contiguous), Py_True) && is(call_method(tensor, names.is_neg), Py_False);
}

bool tensor_read(struct tensors *tensors, PyObject *tensor, struct span *span)
{
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (!tensors->are_prepared && type != torch.tensor && type != torch.parameter)
        return false;
    PyObject *dtype = PyObject_GetAttr(tensor, names.dtype);
    Py_XDECREF(dtype);
    if (!dtype || !(tensors->are_prepared || is_plain(tensor, dtype)))
        return false;
    if (tensors->dtype && tensors->dtype != dtype) {
        PyErr_Format(PyExc_ValueError, "a call's tensors must have one dtype, but have %S and %S", tensors->dtype,
                     dtype);
        return false;
    }
    tensors->dtype = dtype;
    size_t address;
    if (!to_size(PyObject_GetAttr(tensor, names.nbytes), &span->bytes) ||
        !to_size(call_method(tensor, names.data_ptr), &address))
        return false;
    span->address = (char *)address;
    return (address || !span->bytes) && PyList_Append(tensors->keepalive, tensor) == 0;
}

PyObject *tensor_read_only(struct tensors *tensors, PyObject *argument, struct span *span)
{
    PyObject *tensor = argument;
    if (PyList_CheckExact(argument)) {
        if (PyList_Size(argument) != 1)
            return PyErr_Format(PyExc_ValueError, "tutti takes one tensor for each rank in a call, not %zd",
                                PyList_Size(argument));
        tensor = PyList_GetItem(argument, 0);
    }
    return tensor_read(tensors, tensor, span) ? tensor : NULL;
}

Py_ssize_t tensor_rows(PyObject *tensor)
{
    PyObject *shape = PyObject_GetAttr(tensor, names.shape);
    Py_ssize_t rows = !shape ? -1 : PyTuple_Size(shape) ? PyLong_AsSsize_t(PyTuple_GetItem(shape, 0)) : 1;
    Py_XDECREF(shape);
    return rows;
}

size_t tensor_elements(const struct tensors *tensors, size_t bytes)
{
    size_t itemsize;
    return to_size(PyObject_GetAttr(tensors->dtype, names.itemsize), &itemsize) ? bytes / itemsize : 0;
}

/* ---- Options ---- */

bool options_read(PyObject *options, bool has_root, struct call *call, bool *is_async)
{
    PyObject *flag = PyObject_GetAttr(options, names.asyncOp);
    if (!flag) {
        PyErr_Clear();
        return false;
    }
    *is_async = is(flag, Py_True);

    PyObject *timeout = PyObject_GetAttr(options, names.timeout);
    int is_set = timeout ? PyObject_RichCompareBool(timeout, torch.no_time, Py_GT) : -1;
    bool is_read = is_set == 0 || (is_set > 0 && to_double(call_method(timeout, names.total_seconds), &call->seconds));
    Py_XDECREF(timeout);
    if (!is_read || !has_root)
        return is_read;

    PyObject *root = PyObject_GetAttr(options, names.rootRank);
    call->root = root ? read_int(root) : 0;
    Py_XDECREF(root);
    return !PyErr_Occurred();
}

/* A ReduceOp's hash is its number, which any other way to read takes three times as long. */
static PyObject *find_reduction(PyObject *dtype, PyObject *op)
{
    PyObject *number = PyLong_FromSsize_t(PyObject_Hash(op));
    PyObject *of_dtype = number ? PyDict_GetItem(torch.reductions, dtype) : NULL;
    PyObject *found = of_dtype ? PyDict_GetItem(of_dtype, number) : NULL;
    Py_XDECREF(number);
    if (PyErr_Occurred())
        return NULL;
    return found ? Py_NewRef(found) : PyObject_CallFunctionObjArgs(torch.other_reduction, dtype, op, NULL);
}

bool options_read_reduction(PyObject *options, PyObject *dtype, struct call *call, size_t *unit)
{
    PyObject *op = PyObject_GetAttr(options, names.reduceOp);
    PyObject *reduction = op ? find_reduction(dtype, op) : NULL;
    Py_XDECREF(op);
    if (!reduction)
        return false;
    call->type = read_int(PyTuple_GetItem(reduction, 0));
    *unit = tutti_type_size(call->type);
    PyObject *how = PyTuple_GetItem(reduction, 1);
    if (PyBytes_CheckExact(how))
        Py_XDECREF(
            result_of(PyExc_MemoryError, tutti_op_create_premul_sum(&call->op, PyBytes_AsString(how), call->type)));
    else
        call->op = read_int(how);
    Py_DECREF(reduction);
    return !PyErr_Occurred();
}
