/* The variables and procedures that MPI predefines for Fortran. C sees some, so they are in the C library.
 * MPICH's ABI has its own. */
#include "fortran/fortran.h"

/* The linker warns if a program's common block is aligned more strictly than ours. */
#define COMMON _Alignas(64)
COMMON int mpi_fortran_bottom_, mpi_fortran_in_place_, mpi_fortran_buffer_automatic_;
COMMON int mpi_fortran_unweighted_, mpi_fortran_weights_empty_, mpi_fortran_errcodes_ignore_;
COMMON int mpi_fortran_status_ignore_[MPI_F_STATUS_SIZE], mpi_fortran_statuses_ignore_[MPI_F_STATUS_SIZE];
COMMON char mpi_fortran_argv_null_, mpi_fortran_argvs_null_;

MPI_Fint *MPI_F_STATUS_IGNORE = mpi_fortran_status_ignore_, *MPI_F_STATUSES_IGNORE = mpi_fortran_statuses_ignore_;
MPI_F08_status *MPI_F08_STATUS_IGNORE = (MPI_F08_status *)mpi_fortran_status_ignore_;
MPI_F08_status *MPI_F08_STATUSES_IGNORE = (MPI_F08_status *)mpi_fortran_statuses_ignore_;

#pragma GCC diagnostic ignored "-Wunused-parameter"

static void null_copy(int *owner, int *keyval, void *state, void *in, void *out, int *flag, int *ierror)
{
    *flag = false;
    *ierror = MPI_SUCCESS;
}

static void duplicate(int *owner, int *keyval, void *state, const MPI_Aint *in, MPI_Aint *out, int *flag, int *ierror)
{
    *out = *in;
    *flag = true;
    *ierror = MPI_SUCCESS;
}

static void mpi1_duplicate(int *owner, int *keyval, void *state, const int *in, int *out, int *flag, int *ierror)
{
    *out = *in;
    *flag = true;
    *ierror = MPI_SUCCESS;
}

static void null_delete(int *owner, int *keyval, void *value, void *state, int *ierror)
{
    *ierror = MPI_SUCCESS;
}

static void never_called(void)
{
    abort();
}

/* Exports `target` in each compiler's spelling. The upper-case name is given as an asm label, since in C it is a
 * macro. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is declared */
#define EXPORT(name, target) extern __typeof__(target) name __attribute__((alias(#target)))
#define PROCEDURE(name, NAME, target) \
    EXPORT(mpi_##name, target);       \
    EXPORT(mpi_##name##_, target);    \
    EXPORT(mpi_##name##__, target);   \
    EXPORT(upper_case_##name __asm__("MPI_" #NAME), target)

PROCEDURE(null_copy_fn, NULL_COPY_FN, null_copy);
PROCEDURE(dup_fn, DUP_FN, mpi1_duplicate);
PROCEDURE(null_delete_fn, NULL_DELETE_FN, null_delete);
PROCEDURE(comm_null_copy_fn, COMM_NULL_COPY_FN, null_copy);
PROCEDURE(comm_dup_fn, COMM_DUP_FN, duplicate);
PROCEDURE(comm_null_delete_fn, COMM_NULL_DELETE_FN, null_delete);
PROCEDURE(type_null_copy_fn, TYPE_NULL_COPY_FN, null_copy);
PROCEDURE(type_dup_fn, TYPE_DUP_FN, duplicate);
PROCEDURE(type_null_delete_fn, TYPE_NULL_DELETE_FN, null_delete);
PROCEDURE(win_null_copy_fn, WIN_NULL_COPY_FN, null_copy);
PROCEDURE(win_dup_fn, WIN_DUP_FN, duplicate);
PROCEDURE(win_null_delete_fn, WIN_NULL_DELETE_FN, null_delete);
PROCEDURE(conversion_fn_null, CONVERSION_FN_NULL, never_called);
PROCEDURE(conversion_fn_null_c, CONVERSION_FN_NULL_C, never_called);
