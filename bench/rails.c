/* rails BYTES CALLS: checked allreduces through the MPI interface. Rank 0 prints "call SECONDS" after each. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s BYTES CALLS\n", argv[0]);
        return 2;
    }
    int rank, size, count = (int)(strtoul(argv[1], NULL, 10) / sizeof(int)), calls = (int)strtol(argv[2], NULL, 10);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int *data = malloc((size_t)count * sizeof *data), is_wrong = !data;
    for (int call = 0; call < calls && !is_wrong; call++) {
        for (int i = 0; i < count; i++)
            data[i] = i + call + rank;
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0)
            printf("call %.6f\n", MPI_Wtime() - start);
        fflush(stdout);
        for (int i = 0; i < count; i++)
            is_wrong |= data[i] != (i + call) * size + size * (size - 1) / 2;
    }
    free(data);
    if (is_wrong) {
        fputs("a wrong sum, or no memory\n", stderr);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return MPI_Finalize();
}
