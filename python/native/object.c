/* Between the engine's values and Python's objects. */
#include "native.h"

#include <string.h>

/* Programs tell a timeout from other failures by that word in the text. */
PyObject *cause_of(tutti_status status)
{
    return PyUnicode_FromFormat("%s%s", tutti_last_error(),
                                status == TUTTI_ERR_TIMEOUT ? "; the timeout has passed" : "");
}

PyObject *result_of(PyObject *error, tutti_status status)
{
    if (status == TUTTI_OK)
        Py_RETURN_NONE;
    PyObject *cause = cause_of(status);
    if (cause)
        PyErr_SetObject(status == TUTTI_ERR_ARGUMENT ? PyExc_ValueError : error, cause);
    Py_XDECREF(cause);
    return NULL;
}

int read_int(PyObject *number)
{
    long value = PyLong_AsLong(number);
    if (value != (int)value)
        PyErr_Format(PyExc_ValueError, "%ld is out of range for a rank or a tag", value);
    return (int)value;
}

int read_vendor(PyObject *string, tutti_vendor *vendor)
{
    const char *name = PyUnicode_AsUTF8AndSize(string, NULL);
    if (!name)
        return false;
    for (*vendor = 0; *vendor < TUTTI_VENDOR_COUNT; ++*vendor)
        if (strcmp(name, tutti_vendor_name(*vendor)) == 0)
            return true;
    PyErr_Format(PyExc_ValueError, "%s is not one of Tutti's vendors", name);
    return false;
}

void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}
