/* libtutti-commons.so: the common blocks whose addresses are Fortran's MPI_IN_PLACE, MPI_BOTTOM and so on.
 *
 * Each Fortran library defines these, and all must resolve to the same definitions. A face that dlopen.c loads before
 * those libraries would bind to its own, so this library is loaded first, with RTLD_GLOBAL. The face itself stays
 * local, since it would override the MPI stubs that serial libraries define. */

typedef struct {
    _Alignas(64) char bytes[64]; /* larger than any of the common blocks */
} block;

/* MPICH's */
block mpipriv1_, mpipriv2_, mpiprivc_, mpifcmb5_, mpifcmb9_, mpifcmba_;
block MPIR_F08_MPI_BOTTOM, MPIR_F08_MPI_IN_PLACE, MPIR_F08_MPI_STATUS_IGNORE_OBJ, MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
block MPIR_C_MPI_UNWEIGHTED, MPIR_C_MPI_WEIGHTS_EMPTY;

/* Open MPI's, and ours */
block mpi_fortran_bottom_, mpi_fortran_in_place_, mpi_fortran_buffer_automatic_;
block mpi_fortran_unweighted_, mpi_fortran_weights_empty_, mpi_fortran_status_ignore_, mpi_fortran_statuses_ignore_;
block mpi_fortran_argv_null_, mpi_fortran_argvs_null_, mpi_fortran_errcodes_ignore_;
