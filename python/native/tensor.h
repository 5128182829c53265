/* Torch's objects, read through their Python attributes: the extension is compiled against no version of torch.
 * A function that returns false with no exception has declined its arguments, and Python must prepare them. */
#ifndef TUTTI_PYTHON_TENSOR_H
#define TUTTI_PYTHON_TENSOR_H

#include "native.h"

/* What the tensors of one call have in common. */
struct tensors {
    bool are_prepared;   /* Python has made them dense and contiguous; otherwise only plain host tensors are taken */
    PyObject *keepalive; /* a list of all that have been read */
    PyObject *dtype;     /* borrowed, as torch never frees a dtype; NULL until one has been read */
};

struct span {
    char *address;
    size_t bytes;
};

bool tensor_read(struct tensors *tensors, PyObject *tensor, struct span *span);

/* The same, of a tensor or a list of one. Returns the tensor, borrowed. */
PyObject *tensor_read_only(struct tensors *tensors, PyObject *argument, struct span *span);

/* The length of its first dimension, which is 1 for a scalar; or -1, with an exception. */
Py_ssize_t tensor_rows(PyObject *tensor);

/* How many elements of the call's dtype are in that many bytes. */
size_t tensor_elements(const struct tensors *tensors, size_t bytes);

/* Reads the timeout into `call`, and the root if `has_root`. Declines what is none of torch's classes of options. */
bool options_read(PyObject *options, bool has_root, struct call *call, bool *is_async);

/* Reads the operator, and sets the call's type and op. `unit` is the size of that type. The caller destroys an op that
 * is not built in. */
bool options_read_reduction(PyObject *options, PyObject *dtype, struct call *call, size_t *unit);

#endif
