/* What Open MPI's binary interface has beside the tables and fortran/predefined.c. The C++ library of its version 4.1
 * stays in use, and reaches into a few of its structs. */
#include "abi/abi.h"

/* ---- The predefined callbacks of attributes ---- */

int OMPI_C_MPI_DUP_FN(MPI_Comm owner, int keyval, void *extra_state, void *in, void *out, int *flag)
{
    return attribute_duplicate(owner, keyval, extra_state, in, out, flag);
}

int OMPI_C_MPI_NULL_COPY_FN(MPI_Comm owner, int keyval, void *extra_state, void *in, void *out, int *flag)
{
    (void)owner, (void)keyval, (void)extra_state, (void)in, (void)out;
    *flag = false;
    return MPI_SUCCESS;
}

int OMPI_C_MPI_NULL_DELETE_FN(MPI_Comm owner, int keyval, void *value, void *extra_state)
{
    (void)owner, (void)keyval, (void)value, (void)extra_state;
    return MPI_SUCCESS;
}

/* The callbacks for communicators, datatypes and windows differ only in the handle's pointer type, so they are
 * aliases. */
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wattribute-alias"
#endif
#define CALLBACKS(KIND, Kind)                                                                        \
    MPI_##Kind##_copy_attr_function OMPI_C_MPI_##KIND##_DUP_FN ALIAS(OMPI_C_MPI_DUP_FN);             \
    MPI_##Kind##_copy_attr_function OMPI_C_MPI_##KIND##_NULL_COPY_FN ALIAS(OMPI_C_MPI_NULL_COPY_FN); \
    MPI_##Kind##_delete_attr_function OMPI_C_MPI_##KIND##_NULL_DELETE_FN ALIAS(OMPI_C_MPI_NULL_DELETE_FN)
CALLBACKS(COMM, Comm);
CALLBACKS(TYPE, Type);
CALLBACKS(WIN, Win);

/* ---- For libmpi_cxx. No header of ours has these prototypes. ---- */

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { MAX_CXX_HANDLERS = 1024 };
_Static_assert(MAX_CXX_HANDLERS <= COUNT_OF(predefined_objects) / 2, "they are found as the predefined objects are");

/* Open MPI's ompi_errhandler_t. The C++ library writes `comm_function` and the next two, or else `dispatch`. */
struct cxx_errhandler {
    char header[24 + MPI_MAX_OBJECT_NAME];
    MPI_Comm_errhandler_function *comm_function;
    void *file_function, *win_function, *fortran_function;
    void (*dispatch)(void *owner, int *error, const char *message, void *function);
};

static void call_cxx_handler(MPI_Comm owner, int error, void *state)
{
    const struct cxx_errhandler *handler = state;
    if (handler->dispatch)
        handler->dispatch(&owner, &error, error_cause(), handler->comm_function);
    else if (handler->comm_function)
        handler->comm_function(&owner, &error);
    else
        process_abort("MPI::ERRORS_THROW_EXCEPTIONS", error_cause(), error); /* MPI::Init has not set it up */
}

/* libmpi_cxx writes through the handle, so the handle must be the struct's address. Only predefined objects can have
 * such a handle, so the handler is never freed. */
static void predefine_cxx_handler(void *theirs)
{
    struct errhandler *handler;
    mpi_errhandler_create_x(call_cxx_handler, NULL, theirs, &handler, KIND_COUNT);
    face_lock();
    object_predefine(handler, KIND_ERRHANDLER, (uintptr_t)theirs, NULL);
    face_unlock();
}

__attribute__((constructor)) static void predefine_throwing_handler(void)
{
    predefine_cxx_handler(MPIX_ERRORS_THROW_EXCEPTIONS);
}

struct cxx_errhandler *ompi_errhandler_create(int kind, MPI_Comm_errhandler_function *function, int language)
{
    static atomic_int count;
    (void)kind, (void)language;
    if (++count > MAX_CXX_HANDLERS)
        process_abort("MPI::Create_errhandler", "a process can make 1,024 error handlers in C++", MPI_ERR_NO_MEM);
    struct cxx_errhandler *handler = duplicate(&(struct cxx_errhandler){.comm_function = function}, 1, sizeof *handler);
    predefine_cxx_handler(handler);
    return handler;
}

int ompi_errhandler_invoke(void *handler, void *owner, int kind, int error, const char *function)
{
    (void)handler, (void)owner, (void)kind;
    return mpi_error_raise(function, error, "it failed in the C++ library");
}

/* libmpi_cxx creates every operator with the same proxy, which takes the program's function as a fifth argument. */
static void (*_Atomic op_proxy)(void *in, void *inout, int *length, MPI_Datatype *datatype, void *function);

static void call_cxx_op(void *in, void *inout, MPI_Count length, MPI_Datatype datatype, void *function)
{
    op_proxy(in, inout, &(int){(int)length}, &datatype, function);
}

void ompi_op_set_cxx_callback(MPI_Op handle, void *function)
{
    struct op *op = object_find(KIND_OP, (uintptr_t)handle);
    op_proxy = op->state;
    op->function = call_cxx_op;
    op->state = function;
}

int ompi_attr_create_keyval(int kind, MPI_Comm_copy_attr_function *copy, MPI_Comm_delete_attr_function *delete,
                            int *keyval, void *extra_state)
{
    static const enum kind kinds[] = {[1] = KIND_COMM, KIND_DATATYPE, KIND_WIN};
    return mpi_keyval_create(copy, delete, keyval, extra_state, kinds[kind]);
}

/* An empty opal_list_t, to which the library appends what it keeps for MPI::Register_datarep. */
struct {
    char header[16];
    struct {
        char header[16];
        void *next, *previous, *rest;
    } sentinel;
    size_t length;
} ompi_registered_datareps = {
    .sentinel = {.next = &ompi_registered_datareps.sentinel, .previous = &ompi_registered_datareps.sentinel}};

/* An empty list of Open MPI's inner error codes. */
int ompi_errcode_intern_lastused;
char ompi_errcodes_intern[256];

UNSUPPORTED(OMPI_Affinity_str)
