/* The module's functions and constants. */
#include "native.h"

static PyObject *address(PyObject *module, PyObject *object)
{
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_C_CONTIGUOUS) < 0)
        return NULL;
    PyObject *result = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return result;
}

static PyObject *check_vendor(PyObject *module, PyObject *name)
{
    tutti_vendor vendor;
    if (!read_vendor(name, &vendor))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int count = tutti_device_count(vendor);
    PyEval_RestoreThread(thread);
    return result_of(PyExc_ValueError, count ? TUTTI_OK : TUTTI_ERR_DEVICE);
}

static PyObject *inform(PyObject *module, PyObject *string)
{
    const char *text = PyUnicode_AsUTF8AndSize(string, NULL);
    if (!text)
        return NULL;
    tutti_inform(text);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    METHOD("address", address, METH_O),
    METHOD("begin_exit", begin_exit, METH_NOARGS),
    METHOD("keep_thread_at_exit", keep_thread_at_exit, METH_NOARGS),
    METHOD("bind_torch", bind_torch, METH_VARARGS),
    METHOD("check_vendor", check_vendor, METH_O),
    METHOD("inform", inform, METH_O),
    {NULL},
};

static bool add_type(PyObject *module, PyTypeObject **type, PyType_Spec *spec)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && PyModule_AddType(module, *type) == 0;
}

static bool add_object(PyObject *module, const char *name, PyObject *object)
{
    bool is_added = PyModule_AddObjectRef(module, name, object) == 0;
    Py_XDECREF(object);
    return is_added;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
#define FORMAT(...) "si"
#define PAIR(enumerator, ...) , FIRST(__VA_ARGS__, ), enumerator
#define FIRST(name, ...) name
#define ADD_KIND(name) &&PyModule_AddIntConstant(module, #name, name) == 0
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tutti_ccl._native", NULL, -1, functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && add_type(module, &request_type, &request_spec) && add_type(module, &comm_type, &comm_spec) &&
        add_object(module, "TYPES", Py_BuildValue("{" TUTTI_TYPES(FORMAT) "}" TUTTI_TYPES(PAIR))) &&
        add_object(module, "OPS", Py_BuildValue("{" TUTTI_OPS(FORMAT) "}" TUTTI_OPS(PAIR))) &&
        PyModule_AddIntConstant(module, "PRIVATE_TAGS", TUTTI_PRIVATE_TAGS) == 0 &&
        PyModule_AddIntConstant(module, "ANY_MEMORY", TUTTI_ANY_MEMORY) == 0 &&
        PyModule_AddStringConstant(module, "VERSION", tutti_version()) == 0 KINDS(ADD_KIND))
        return module;
    Py_XDECREF(module);
    return NULL;
}
