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

/* ---- The arguments of a spawn ---- */

bool is_root(int comm, int root)
{
    int rank;
    return PMPI_Comm_rank(PMPI_Comm_fromint(comm), &rank) == MPI_SUCCESS && rank == root;
}

static const char *string_at(const char *strings, int length, int stride, int index)
{
    return strings + (size_t)index * (size_t)stride * (size_t)length;
}

char **strings_to_c(const char *strings, int length, int stride, int count)
{
    if (count < 0)
        return NULL;
    char **array = fortran_allocate((size_t)count + 1, sizeof *array);
    for (int i = 0; i < count; i++)
        array[i] = string_to_c(string_at(strings, length, stride, i), length);
    array[count] = NULL;
    return array;
}

static bool is_blank(const char *string, int length)
{
    while (length > 0 && string[length - 1] == ' ')
        length--;
    return length <= 0;
}

char **argv_to_c(const char *argv, int length, int stride)
{
    if (argv == &mpi_fortran_argv_null_)
        return MPI_ARGV_NULL;
    int count = 0;
    while (!is_blank(string_at(argv, length, stride, count), length))
        count++;
    return strings_to_c(argv, length, stride, count);
}

char ***argvs_to_c(const char *argvs, int length, int count)
{
    if (argvs == &mpi_fortran_argvs_null_ || count < 0)
        return MPI_ARGVS_NULL;
    char ***array = fortran_allocate((size_t)count + 1, sizeof *array);
    for (int i = 0; i < count; i++)
        array[i] = argv_to_c(string_at(argvs, length, 1, i), length, count);
    array[count] = NULL;
    return array;
}

void strings_free(char **strings)
{
    for (char **string = strings; string && *string; string++)
        free(*string);
    free(strings);
}

void argvs_free(char ***argvs)
{
    for (char ***argv = argvs; argv && *argv; argv++)
        strings_free(*argv);
    free(argvs);
}
