/* libtutti_trampoline.so.2 is what MPITRAMPOLINE_LIB names. MPItrampoline, which is how JAX reaches MPI, looks up each
 * function and constant in it under a name like MPIABI_Send.
 *
 * It forwards to the standard ABI, whose handles and integers have the same sizes. MPItrampoline takes the values of
 * constants from here, and has room for the standard's strings. So only a status needs converting. */
#ifndef TUTTI_MPI_TRAMPOLINE_H
#define TUTTI_MPI_TRAMPOLINE_H

#include "mpii.h"

#include <stddef.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes" /* those of the exports are in MPItrampoline */
#pragma GCC visibility push(hidden)

/* ---- load.c ---- */

/* The address of the standard ABI's function of that name, which is kept in *cache. Ends the process if the library
 * cannot be loaded. */
void *standard_function(void *_Atomic *cache, const char *name);

#define STANDARD(name)                                        \
    __extension__({                                           \
        static void *_Atomic cache;                           \
        (__typeof__(name) *)standard_function(&cache, #name); \
    })

/* ---- status.c ---- */

struct trampoline_status {
    union {
        int internal[5];
        size_t alignment; /* the room is for MPICH's status or Open MPI's, which has a size_t */
    };
    int source, tag, error;
};

/* Each takes NULL, which is MPI_STATUS_IGNORE, and the first two then return it. */
const MPI_Status *status_to_standard(const struct trampoline_status *status, MPI_Status *copy);

/* These convert an array in place, before a call and after it. What the call does not write keeps its value. */
MPI_Status *statuses_to_standard(struct trampoline_status *statuses, int count);
void statuses_from_standard(struct trampoline_status *statuses, int count);

#pragma GCC visibility pop

#endif
