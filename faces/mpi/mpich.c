/* What MPICH's binary interface has beside the standard's. Prebuilt programs refer to these symbols. */
#include "collective.h"

static int unweighted, weights_empty;
static MPI_Fint f_status, f_statuses;
static MPI_F08_status f08_status, f08_statuses;

int *const MPI_UNWEIGHTED = &unweighted, *const MPI_WEIGHTS_EMPTY = &weights_empty;
MPI_Fint *MPI_F_STATUS_IGNORE = &f_status, *MPI_F_STATUSES_IGNORE = &f_statuses;
MPI_F08_status *MPI_F08_STATUS_IGNORE = &f08_status, *MPI_F08_STATUSES_IGNORE = &f08_statuses;
struct MPIR_T_pvar_handle_s *const MPI_T_PVAR_ALL_HANDLES = (struct MPIR_T_pvar_handle_s *)&unweighted;

int MPIR_Dup_fn(MPI_Comm comm, int keyval, void *extra_state, void *in, void *out, int *flag)
{
    (void)comm, (void)keyval, (void)extra_state;
    memcpy(out, &in, sizeof in);
    *flag = true;
    return MPI_SUCCESS;
}

/* MPICH's extension, which mpi4py uses where it finds it. A lost rank is an error here, as in any collective. */
int MPIX_Comm_iagree(MPI_Comm comm, int *flag, MPI_Request *request)
{
    struct side side = {flag, datatype_of(MPI_INT), 1, .names = &(struct data_names){"flag", "count", "datatype"}};
    struct call call = {ALLREDUCE, object_find(KIND_COMM, (uintptr_t)comm), side, side, .is_agreement = true};
    struct request *made = NULL;
    int error = !call.comm ? fail_handle(KIND_COMM, "comm", (uintptr_t)comm)
                : !request ? fail_null("request")
                           : fold_describe(&call.fold, object_find(KIND_OP, MPI_BAND), side.type);
    if (!error) {
        error = tree_create(&call, &made);
        error = request_launch(made, error, NONBLOCKING, NULL, &made);
    }
    if (error)
        return error_raise("MPIX_Comm_iagree", call.comm, error);
    *request = (MPI_Request)object_publish(KIND_REQUEST, made);
    return MPI_SUCCESS;
}

/* A status has one layout in all three languages. */
int mpi_status_copy(const MPI_Status *from, MPI_Fint *to)
{
    memcpy(to, from, sizeof *from);
    return MPI_SUCCESS;
}
