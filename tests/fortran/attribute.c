/* The part of checks.F90 that is in C. */
#include <mpi.h>

MPI_Aint attribute_in_c(MPI_Fint comm, int keyval);

MPI_Aint attribute_in_c(MPI_Fint comm, int keyval)
{
    MPI_Aint *value;
    int found;
    MPI_Comm_get_attr(MPI_Comm_f2c(comm), keyval, &value, &found);
    return found ? *value : 0;
}
