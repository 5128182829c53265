/* What MPICH's binary interface has beside the standard's. Prebuilt programs refer to these symbols. */
#include "face.h"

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

/* A status has one layout in all three languages. */
int mpi_status_copy(const MPI_Status *from, MPI_Fint *to)
{
    memcpy(to, from, sizeof *from);
    return MPI_SUCCESS;
}
