/* Prints a line for each argument, with the ranks that MPI_Comm_split_type puts together with this one. An argument is
 * a resource type, a number for the split type, or "unguided", which splits until it cannot. "info" lists the
 * resources. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char type_key[] = "mpi_hw_resource_type";

static void print_ranks(MPI_Comm comm, int rank)
{
    int size = 0, ranks[64];
    if (comm != MPI_COMM_NULL) {
        MPI_Comm_size(comm, &size);
        MPI_Allgather(&rank, 1, MPI_INT, ranks, 1, MPI_INT, comm);
    }
    printf(size ? " " : " none");
    for (int i = 0; i < size; i++)
        printf("%d", ranks[i]);
}

static void print_value(MPI_Info info, const char *key, const char *label)
{
    char value[MPI_MAX_INFO_VAL];
    int length = sizeof value, is_set;
    MPI_Info_get_string(info, key, &length, value, &is_set);
    if (is_set)
        printf(" %s=%s", label, value);
}

static void print_resources(void)
{
    MPI_Info info;
    char key[MPI_MAX_INFO_KEY];
    int count;
    MPI_Get_hw_resource_info(&info);
    MPI_Info_get_nkeys(info, &count);
    for (int i = 0; i < count; i++) {
        MPI_Info_get_nthkey(info, i, key);
        print_value(info, key, key);
    }
    MPI_Info_free(&info);
}

static void split(const char *how, int rank)
{
    int is_unguided = strcmp(how, "unguided") == 0, number = (int)strtol(how, NULL, 10);
    int type = is_unguided ? MPI_COMM_TYPE_HW_UNGUIDED : number ? number : MPI_COMM_TYPE_HW_GUIDED;
    MPI_Comm comm = MPI_COMM_WORLD;
    do {
        MPI_Info info;
        MPI_Info_create(&info);
        if (!is_unguided)
            MPI_Info_set(info, type_key, how);
        MPI_Comm_split_type(comm, type, 0, info, &comm);
        if (is_unguided)
            print_value(info, type_key, "by");
        print_ranks(comm, rank);
        MPI_Info_free(&info);
    } while (is_unguided && comm != MPI_COMM_NULL);
}

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 1; i < argc; i++) {
        printf("%d|%s|", rank, argv[i]);
        if (strcmp(argv[i], "info") == 0)
            print_resources();
        else
            split(argv[i], rank);
        puts("");
    }
    return MPI_Finalize();
}
