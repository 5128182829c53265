/* Calls the program's Fortran procedures, which take all arguments by address, and handles as their numbers. */
#include "fortran/fortran.h"

/* ---- Operators ---- */

static void call_op(void *in, void *inout, MPI_Count length, MPI_Datatype datatype, void *function)
{
    ((void (*)(void *, void *, int *, int *))function)(in, inout, &(int){(int)length},
                                                       &(int){PMPI_Type_toint(datatype)});
}

static void call_large_op(void *in, void *inout, MPI_Count length, MPI_Datatype datatype, void *function)
{
    ((void (*)(void *, void *, MPI_Count *, int *))function)(in, inout, &length, &(int){PMPI_Type_toint(datatype)});
}

int fortran_op_create(procedure *function, int commute, MPI_Op *op)
{
    return PMPIX_Op_create_x(call_op, NULL, commute, function, op);
}

int fortran_op_create_c(procedure *function, int commute, MPI_Op *op)
{
    return PMPIX_Op_create_x(call_large_op, NULL, commute, function, op);
}

/* ---- Error handlers ---- */

#define ERRHANDLER(kind, Kind)                                                                        \
    static void call_##kind##_handler(MPI_##Kind owner, int error, void *function)                    \
    {                                                                                                 \
        ((void (*)(int *, int *))function)(&(int){PMPI_##Kind##_toint(owner)}, &error);               \
    }                                                                                                 \
                                                                                                      \
    int fortran_##kind##_create_errhandler(procedure *function, MPI_Errhandler *errhandler)           \
    {                                                                                                 \
        return PMPIX_##Kind##_create_errhandler_x(call_##kind##_handler, NULL, function, errhandler); \
    }

ERRHANDLER(comm, Comm)
ERRHANDLER(file, File)
ERRHANDLER(session, Session)
ERRHANDLER(win, Win)

/* ---- Attributes ---- */

/* An attribute value is an address-sized integer, or an int in MPI 1. On a little-endian machine both start at the
 * same address, so one pair of proxies serves both. */
static int call_copy(MPI_Comm_copy_attr_function *function, int owner, int keyval, void *state, int type, void *value,
                     void **copy, int *flag)
{
    typedef void subroutine(int *, int *, void **, void **, void **, int *, int *);
    int error = MPI_SUCCESS;
    (void)type;
    *copy = NULL;
    ((subroutine *)(void *)function)(&owner, &keyval, &state, &value, copy, flag, &error);
    return error;
}

static int call_mpi1_copy(MPI_Comm_copy_attr_function *function, int owner, int keyval, void *state, int type,
                          void *value, void **copy, int *flag)
{
    int error = call_copy(function, owner, keyval, state, type, value, copy, flag);
    *copy = (void *)(intptr_t)(int)(intptr_t)*copy; /* extends its sign */
    return error;
}

static int call_delete(MPI_Comm_delete_attr_function *function, int owner, int keyval, int type, void *value,
                       void *state)
{
    typedef void subroutine(int *, int *, void **, void **, int *);
    int error = MPI_SUCCESS;
    (void)type;
    ((subroutine *)(void *)function)(&owner, &keyval, &value, &state, &error);
    return error;
}

#define KEYVAL(name, create, copy_proxy)                                                 \
    int name(procedure *copy, procedure *delete, int *keyval, void *state)               \
    {                                                                                    \
        int error = create((void *)copy, (void *)delete, keyval, state);                 \
        return error ? error : PMPII_Keyval_set_proxy(*keyval, copy_proxy, call_delete); \
    }

KEYVAL(fortran_comm_create_keyval, PMPI_Comm_create_keyval, call_copy)
KEYVAL(fortran_type_create_keyval, PMPI_Type_create_keyval, call_copy)
KEYVAL(fortran_win_create_keyval, PMPI_Win_create_keyval, call_copy)
KEYVAL(fortran_keyval_create, PMPI_Keyval_create, call_mpi1_copy)

/* ---- Generalized requests ---- */

/* As in MPICH and Open MPI, the callbacks get the program's own extra_state variable, not a copy. */
int fortran_grequest_start(procedure *query, procedure *release, procedure *cancel, void *state, MPI_Request *request)
{
    int error = PMPI_Grequest_start((void *)query, (void *)release, (void *)cancel, state, request);
    return error ? error : PMPII_Grequest_set_lang_f77(*request);
}

/* ---- Data representations ---- */

/* Never freed, since MPI cannot unregister a datarep. */
struct datarep {
    procedure *read, *write, *extent;
    void *state;
};

/* A procedure that declares `count` as an int reads its low bytes. Data is converted in chunks, so the count fits. */
static int convert(procedure *function, void *buffer, MPI_Datatype datatype, MPI_Count count, void *stored,
                   MPI_Offset position, void *state)
{
    typedef void subroutine(void *, int *, MPI_Count *, void *, MPI_Offset *, void **, int *);
    int error = MPI_SUCCESS;
    ((subroutine *)function)(buffer, &(int){PMPI_Type_toint(datatype)}, &count, stored, &position, &state, &error);
    return error;
}

static int call_read(void *buffer, MPI_Datatype datatype, MPI_Count count, void *stored, MPI_Offset position,
                     void *self)
{
    const struct datarep *datarep = self;
    return convert(datarep->read, buffer, datatype, count, stored, position, datarep->state);
}

static int call_write(void *buffer, MPI_Datatype datatype, MPI_Count count, void *stored, MPI_Offset position,
                      void *self)
{
    const struct datarep *datarep = self;
    return convert(datarep->write, buffer, datatype, count, stored, position, datarep->state);
}

static int call_extent(MPI_Datatype datatype, MPI_Aint *extent, void *self)
{
    typedef void subroutine(int *, MPI_Aint *, void **, int *);
    struct datarep *datarep = self;
    int error = MPI_SUCCESS;
    ((subroutine *)datarep->extent)(&(int){PMPI_Type_toint(datatype)}, extent, &datarep->state, &error);
    return error;
}

/* Both names are aliases of one function, but a program that is not position-independent gives each its own address. */
static bool is_null(procedure *function)
{
    return function == mpi_conversion_fn_null_ || function == mpi_conversion_fn_null_c_;
}

int fortran_register_datarep(const char *name, procedure *read, procedure *write, procedure *extent, void *state)
{
    struct datarep *datarep = fortran_allocate(1, sizeof *datarep);
    *datarep = (struct datarep){read, write, extent, state};
    int error = PMPI_Register_datarep_c(name, is_null(read) ? NULL : call_read, is_null(write) ? NULL : call_write,
                                        call_extent, datarep);
    if (error)
        free(datarep);
    return error;
}
