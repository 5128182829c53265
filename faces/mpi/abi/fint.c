/* What the binary interfaces that have MPI_Fint share. */
#include "face.h"

/* A status has one layout in C and in both styles of Fortran. */
int mpi_status_copy(const MPI_Status *from, MPI_Fint *to)
{
    memcpy(to, from, sizeof *from);
    return MPI_SUCCESS;
}
