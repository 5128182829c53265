/* Helpers for mpich.c and openmpi.c. */
#ifndef TUTTI_MPI_ABI_H
#define TUTTI_MPI_ABI_H

#include "datatype.h"

#define ALIAS(target) __attribute__((alias(#target)))

/* Defines a function that raises an error with its name, whatever its arguments are. */
#define UNSUPPORTED(name)                                                       \
    int name(void)                                                              \
    {                                                                           \
        return error_raise(#name, NULL, fail_unsupported("another MPI's own")); \
    }

#endif
