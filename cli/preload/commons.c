/* libtutti-commons.so: the variables that Fortran knows MPI's sentinels by.
 *
 * Each Fortran library has its own definitions of these, and all must use the same ones. A face that dlopen.c loads
 * ahead of them would use its own, so this library is first made global. The face is not, since it would hide the stubs
 * that serial libraries have under MPI's names. */

typedef struct {
    _Alignas(64) char bytes[64]; /* more than any has */
} block;

/* MPICH's */
block mpipriv1_, mpipriv2_, mpiprivc_, mpifcmb5_, mpifcmb9_, mpifcmba_;
block MPIR_F08_MPI_BOTTOM, MPIR_F08_MPI_IN_PLACE, MPIR_F08_MPI_STATUS_IGNORE_OBJ, MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
block MPIR_C_MPI_UNWEIGHTED, MPIR_C_MPI_WEIGHTS_EMPTY;

/* Open MPI's, and ours */
block mpi_fortran_bottom_, mpi_fortran_in_place_, mpi_fortran_buffer_automatic_;
block mpi_fortran_unweighted_, mpi_fortran_weights_empty_, mpi_fortran_status_ignore_, mpi_fortran_statuses_ignore_;
