/* Strings and arrays, between Fortran and C. */
#include "fortran/fortran.h"

#include <stdio.h>
#include <string.h>

void *fortran_allocate(size_t count, size_t size)
{
    void *memory = reallocarray(NULL, count ? count : 1, size);
    if (!memory) {
        fprintf(stderr, "tutti: there is no memory to pass %zu items of %zu bytes from Fortran\n", count, size);
        exit(PMPI_Abort(MPI_COMM_WORLD, MPI_ERR_NO_MEM));
    }
    return memory;
}

int peer_count(int comm)
{
    int is_inter, count = 0;
    if (PMPI_Comm_test_inter(PMPI_Comm_fromint(comm), &is_inter) == MPI_SUCCESS)
        (is_inter ? PMPI_Comm_remote_size : PMPI_Comm_size)(PMPI_Comm_fromint(comm), &count);
    return count;
}

int neighbor_count(int comm, bool sends)
{
    MPI_Comm handle = PMPI_Comm_fromint(comm);
    int topology = MPI_UNDEFINED, rank, count = 0, out_count = 0;
    PMPI_Topo_test(handle, &topology);
    switch (topology) {
    case MPI_CART: PMPI_Cartdim_get(handle, &count); return 2 * count;
    case MPI_GRAPH:
        PMPI_Comm_rank(handle, &rank);
        PMPI_Graph_neighbors_count(handle, rank, &count);
        return count;
    case MPI_DIST_GRAPH:
        PMPI_Dist_graph_neighbors_count(handle, &count, &out_count, &(int){0});
        return sends ? out_count : count;
    default: return 0; /* the MPI call itself reports the error */
    }
}

char *string_to_c(const char *string, int length)
{
    for (; length > 0 && *string == ' '; length--)
        string++;
    while (length > 0 && string[length - 1] == ' ')
        length--;
    char *text = memcpy(fortran_allocate((size_t)length + 1, 1), string, (size_t)length);
    text[length] = '\0';
    return text;
}

void string_from_c(char *string, int length, const char *text)
{
    size_t used = strnlen(text, (size_t)length);
    memset(mempcpy(string, text, used), ' ', (size_t)length - used);
}
