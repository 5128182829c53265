/* What MPICH's ABI has beside the tables. Programs keep using MPICH's or Intel MPI's own libraries for Fortran and
 * C++, which need these symbols. */
#include "abi/abi.h"

/* ---- Sentinels ---- */

static int unweighted, weights_empty;
int *const MPI_UNWEIGHTED = &unweighted, *const MPI_WEIGHTS_EMPTY = &weights_empty;
struct MPIR_T_pvar_handle_s *const MPI_T_PVAR_ALL_HANDLES = (struct MPIR_T_pvar_handle_s *)&unweighted;

/* The common blocks of mpif.h, and the variables of mpi_f08. A program's own definitions override these. */
_Alignas(64) struct {
    MPI_Fint bottom, in_place, status_ignore[MPI_F_STATUS_SIZE];
} mpipriv1_;
_Alignas(64) struct {
    MPI_Fint statuses_ignore[MPI_F_STATUS_SIZE], errcodes_ignore;
} mpipriv2_;
_Alignas(64) struct {
    char argvs_null, argv_null;
} mpiprivc_;
_Alignas(64) MPI_Fint mpifcmb5_, mpifcmb9_, mpifcmba_, MPIR_F08_MPI_BOTTOM, MPIR_F08_MPI_IN_PLACE;
MPI_F08_status MPIR_F08_MPI_STATUS_IGNORE_OBJ, MPIR_F08_MPI_STATUSES_IGNORE_OBJ;

MPI_F08_status *MPI_F08_STATUS_IGNORE = &MPIR_F08_MPI_STATUS_IGNORE_OBJ;
MPI_F08_status *MPI_F08_STATUSES_IGNORE = &MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
MPI_Fint *MPI_F_STATUS_IGNORE, *MPI_F_STATUSES_IGNORE, *MPI_F_ERRCODES_IGNORE;
void *MPIR_F_MPI_BOTTOM, *MPIR_F_MPI_IN_PLACE, *MPIR_F_MPI_BUFFER_AUTOMATIC, *MPI_F_ARGV_NULL, *MPI_F_ARGVS_NULL;
void *MPIR_F_MPI_UNWEIGHTED, *MPIR_F_MPI_WEIGHTS_EMPTY, *MPIR_C_MPI_UNWEIGHTED, *MPIR_C_MPI_WEIGHTS_EMPTY;

__attribute__((constructor)) static void locate_sentinels(void)
{
    MPIR_F_MPI_BOTTOM = &mpipriv1_.bottom;
    MPIR_F_MPI_IN_PLACE = &mpipriv1_.in_place;
    MPI_F_STATUS_IGNORE = mpipriv1_.status_ignore;
    MPI_F_STATUSES_IGNORE = mpipriv2_.statuses_ignore;
    MPI_F_ERRCODES_IGNORE = &mpipriv2_.errcodes_ignore;
    MPI_F_ARGVS_NULL = &mpiprivc_.argvs_null;
    MPI_F_ARGV_NULL = &mpiprivc_.argv_null;
    MPIR_F_MPI_UNWEIGHTED = &mpifcmb5_;
    MPIR_F_MPI_WEIGHTS_EMPTY = &mpifcmb9_;
    MPIR_F_MPI_BUFFER_AUTOMATIC = &mpifcmba_;
    MPIR_C_MPI_UNWEIGHTED = MPI_UNWEIGHTED;
    MPIR_C_MPI_WEIGHTS_EMPTY = MPI_WEIGHTS_EMPTY;
}

/* Intel's Fortran library calls this. MPICH's Fortran library defines it too, and the loader uses whichever comes
 * first. */
void mpirinitf_(void) ALIAS(locate_sentinels);

int MPIR_fortran_true = 1, MPIR_fortran_false = 0;
const int MPII_F_TRUE = 1, MPII_F_FALSE = 0;

/* ---- Attributes and callbacks ---- */

int MPIR_Dup_fn(MPI_Comm comm, int keyval, void *extra_state, void *in, void *out, int *flag)
{
    return attribute_duplicate(comm, keyval, extra_state, in, out, flag);
}

/* MPICH's predefined keys are odd in C, and each is one higher in Fortran. */
int mpi_attribute_get_for_mpich(struct object *object, int keyval, void *attribute_val, int *flag, int type)
{
    bool is_fortran_key = keyval > MPI_TAG_UB && keyval % 2 == 0;
    return mpi_attribute_get(object, keyval - is_fortran_key, attribute_val, flag, type);
}

/* MPICH's C++ library creates an operator or error handler as if the program's function were in C, and then sets a
 * proxy that calls the function. The proxy is the same every time, so one variable for each kind suffices. */
static _Atomic(MPII_Op_proxy_function *) op_proxy;
static _Atomic(MPII_Errhandler_proxy_function *) errhandler_proxy;

static void call_cxx_op(void *in, void *inout, MPI_Count length, MPI_Datatype datatype, void *function)
{
    op_proxy(in, inout, (int)length, datatype, function);
}

int mpi_op_set_cxx(struct op *op, MPII_Op_proxy_function *proxy)
{
    op_proxy = proxy;
    op->function = call_cxx_op;
    return MPI_SUCCESS;
}

/* Nothing to do: an mpi_f08 operator takes the same arguments as a C operator. */
int mpi_op_set_f08(struct op *op)
{
    (void)op;
    return MPI_SUCCESS;
}

static void call_cxx_handler(MPI_Comm owner, int error, void *function)
{
    errhandler_proxy(object_find(KIND_WIN, (uintptr_t)owner) ? 2 : 0, &owner, &error, function);
}

static void call_cxx_file_handler(MPI_File owner, int error, void *function)
{
    errhandler_proxy(1, &owner, &error, function);
}

int mpi_errhandler_set_cxx(struct errhandler *errhandler, MPII_Errhandler_proxy_function *proxy)
{
    errhandler_proxy = proxy;
    errhandler->function =
        errhandler->owner_kind == KIND_FILE ? (void *)call_cxx_file_handler : (void *)call_cxx_handler;
    return MPI_SUCCESS;
}

/* MPI::ERRORS_THROW_EXCEPTIONS only has to return the error: the C++ library then throws. */
__attribute__((constructor)) static void predefine_throwing_handler(void)
{
    static struct errhandler returning = {.owner_kind = KIND_COUNT};
    object_predefine(&returning, KIND_ERRHANDLER, (uintptr_t)MPIX_ERRORS_THROW_EXCEPTIONS, NULL);
}

/* ---- Extensions ---- */

int mpi_gpu_query_support(int gpu_type, int *is_supported)
{
    enum { CUDA, ZE, HIP };
    if (gpu_type != CUDA && gpu_type != ZE && gpu_type != HIP)
        return fail(MPI_ERR_ARG, "gpu_type is %d, which is no kind of GPU", gpu_type);
    *is_supported = gpu_type == ZE ? mpi_query_ze_support() : mpi_query_device_support();
    return MPI_SUCCESS;
}

int mpi_comm_test_threadcomm(struct comm *comm, int *flag)
{
    (void)comm;
    *flag = false;
    return MPI_SUCCESS;
}

/* ---- Names that have no prototype in any header of ours ---- */

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

int MPIR_Err_create_code(int earlier, int is_fatal, const char *function, int line, int error_class, const char *cause,
                         ...)
{
    (void)earlier, (void)is_fatal, (void)function, (void)line;
    return fail(error_class, "%s", cause);
}

/* `owner` would be an internal object of MPICH's libmpi, so the libraries outside it pass NULL. */
int MPIR_Err_return_comm(void *owner, const char *function, int error)
{
    (void)owner;
    return error_raise(function, NULL, error);
}
extern __typeof__(MPIR_Err_return_comm) MPIR_Err_return_comm_create_from_group ALIAS(MPIR_Err_return_comm),
    MPIR_Err_return_group ALIAS(MPIR_Err_return_comm), MPIR_Err_return_win ALIAS(MPIR_Err_return_comm),
    MPIR_Err_return_session ALIAS(MPIR_Err_return_comm), MPIR_Err_return_session_init ALIAS(MPIR_Err_return_comm);

void *impi_malloc(size_t bytes)
{
    return malloc(bytes);
}

void *impi_realloc(void *memory, size_t bytes)
{
    return realloc(memory, bytes);
}

void impi_free(void *memory)
{
    free(memory);
}

/* What mpichversion prints, in version 4.0. */
const char MPII_Version_string[] = "Tutti", MPII_Version_ABI[] = "", MPII_Version_CC[] = "", MPII_Version_CXX[] = "",
           MPII_Version_F77[] = "", MPII_Version_FC[] = "", MPII_Version_configure[] = "", MPII_Version_custom[] = "",
           MPII_Version_date[] = "", MPII_Version_device[] = "";

UNSUPPORTED(QMPI_Get_calling_address)
UNSUPPORTED(QMPI_Get_function)
UNSUPPORTED(QMPI_Get_tool_storage)
UNSUPPORTED(QMPI_Register_function)
UNSUPPORTED(QMPI_Register_tool_name)
UNSUPPORTED(QMPI_Register_tool_storage)
