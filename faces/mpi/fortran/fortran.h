/* Argument conversions for Fortran's generated entry points. This folder calls only exported MPI functions. */
#ifndef TUTTI_MPI_FORTRAN_H
#define TUTTI_MPI_FORTRAN_H

#include "mpii.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <tutti.h>

typedef void procedure(void); /* any Fortran procedure of the program's */

/* ---- predefined.c ---- */

/* The common blocks that hold the sentinels. A program's own definitions override these. */
extern int mpi_fortran_bottom_, mpi_fortran_in_place_, mpi_fortran_buffer_automatic_;
extern int mpi_fortran_unweighted_, mpi_fortran_weights_empty_, mpi_fortran_errcodes_ignore_;
extern char mpi_fortran_argv_null_, mpi_fortran_argvs_null_;
extern int mpi_fortran_status_ignore_[MPI_F_STATUS_SIZE], mpi_fortran_statuses_ignore_[MPI_F_STATUS_SIZE];

procedure mpi_conversion_fn_null_, mpi_conversion_fn_null_c_;

#pragma GCC visibility push(hidden)

static inline void *buffer_of(void *buffer)
{
    return buffer == &mpi_fortran_in_place_           ? MPI_IN_PLACE
           : buffer == &mpi_fortran_bottom_           ? MPI_BOTTOM
           : buffer == &mpi_fortran_buffer_automatic_ ? MPI_BUFFER_AUTOMATIC
                                                      : buffer;
}

static inline int *weights_of(int *weights)
{
    return weights == &mpi_fortran_unweighted_      ? MPI_UNWEIGHTED
           : weights == &mpi_fortran_weights_empty_ ? MPI_WEIGHTS_EMPTY
                                                    : weights;
}

static inline int *errcodes_of(int *errcodes)
{
    return errcodes == &mpi_fortran_errcodes_ignore_ ? MPI_ERRCODES_IGNORE : errcodes;
}

/* Also converts an array of statuses, since MPI_STATUSES_IGNORE equals MPI_STATUS_IGNORE in C. */
static inline MPI_Status *status_of(int *status)
{
    bool is_ignored = status == mpi_fortran_status_ignore_ || status == mpi_fortran_statuses_ignore_;
    return is_ignored ? MPI_STATUS_IGNORE : (MPI_Status *)status;
}

static inline void report(int *ierror, int error)
{
    if (ierror)
        *ierror = error;
}

/* Leaves the entry point's return address for caller_of(), until site_leave() is given the result. An entry point that
 * takes descriptors has done so already when it calls the plain one. */
static inline __attribute__((always_inline)) tutti_caller site_enter(void)
{
    tutti_caller outer = tutti_current_caller;
    tutti_current_caller = outer > 0 ? outer : (intptr_t)__builtin_return_address(0);
    return outer;
}

static inline void site_leave(tutti_caller outer)
{
    tutti_current_caller = outer;
}

/* Converts C's indices to Fortran's. `count` may be MPI_UNDEFINED, which is negative. */
static inline void count_from_one(int *positions, int count)
{
    for (int i = 0; i < count; i++)
        positions[i]++;
}

/* ---- The functions that only Fortran has ---- */

/* MPI_F_sync_reg only has to be a call that the Fortran compiler cannot see into. */
static inline void fortran_f_sync_reg(const void *buffer)
{
    (void)buffer;
}

/* The mpi module's status array and mpi_f08's type(MPI_Status) both have C's layout. */
static inline int fortran_status_f2f08(const MPI_Status *from, MPI_Status *to)
{
    if (from == MPI_STATUS_IGNORE || to == MPI_STATUS_IGNORE)
        return PMPII_Error_raise("MPI_Status_f2f08 or MPI_Status_f082f", MPI_ERR_ARG, "a status is MPI_STATUS_IGNORE");
    *to = *from;
    return MPI_SUCCESS;
}
#define fortran_status_f082f fortran_status_f2f08

/* ---- arguments.c ---- */

void *fortran_allocate(size_t count, size_t size) __attribute__((returns_nonnull)); /* aborts the job on failure */

/* Returns room for a converted array: the caller's `few` if `count` is at most FEW, and otherwise heap memory. */
enum { FEW = 32 };

static inline void *array_open(void *few, MPI_Count count, size_t size)
{
    return count <= 0 ? NULL : count <= FEW ? few : fortran_allocate((size_t)count, size);
}

static inline void array_close(void *array, const void *few)
{
    if (array != few)
        free(array);
}

/* The length of the datatype arrays of MPI_Alltoallw, and of MPI_Neighbor_alltoallw. */
int peer_count(int comm);
int neighbor_count(int comm, bool sends);

enum { STRING_BYTES = 8192 }; /* more than any string that MPI gives */
_Static_assert(STRING_BYTES >= MPI_MAX_LIBRARY_VERSION_STRING, "that is the longest");

char *string_to_c(const char *string, int length); /* without the blanks around it; the caller frees it */
void string_from_c(char *string, int length, const char *text);

/* For a spawn. Each makes an array that ends in NULL, of every `stride`th string. An argv ends at a blank string, and
 * argvs has a row for each command. */
bool is_root(int comm, int root);
char **strings_to_c(const char *strings, int length, int stride, int count);
char **argv_to_c(const char *argv, int length, int stride);
char ***argvs_to_c(const char *argvs, int length, int count);
void strings_free(char **strings);
void argvs_free(char ***argvs);

static inline int capacity_to_c(int characters)
{
    return characters <= 0 ? characters : characters < STRING_BYTES ? characters + 1 : STRING_BYTES;
}

/* ---- callbacks.c: each is the C function of that name, for procedures in Fortran ---- */

int fortran_op_create(procedure *function, int commute, MPI_Op *op);
int fortran_op_create_c(procedure *function, int commute, MPI_Op *op);
int fortran_comm_create_errhandler(procedure *function, MPI_Errhandler *errhandler);
int fortran_file_create_errhandler(procedure *function, MPI_Errhandler *errhandler);
int fortran_session_create_errhandler(procedure *function, MPI_Errhandler *errhandler);
int fortran_win_create_errhandler(procedure *function, MPI_Errhandler *errhandler);
#define fortran_errhandler_create fortran_comm_create_errhandler
int fortran_comm_create_keyval(procedure *copy, procedure *delete, int *keyval, void *state);
int fortran_type_create_keyval(procedure *copy, procedure *delete, int *keyval, void *state);
int fortran_win_create_keyval(procedure *copy, procedure *delete, int *keyval, void *state);
int fortran_keyval_create(procedure *copy, procedure *delete, int *keyval, void *state);
int fortran_grequest_start(procedure *query, procedure *release, procedure *cancel, void *state, MPI_Request *request);
int fortran_register_datarep(const char *name, procedure *read, procedure *write, procedure *extent, void *state);
#define fortran_register_datarep_c fortran_register_datarep

#pragma GCC visibility pop

#endif
