/* Ways for an MPI job to end. With no argument, it only prints its rank.
 *
 *   abort CODE   the last rank aborts, while the others compute
 *   late CODE    the same, on a communicator that has failed
 *   children     ranks 0 and 1 start programs that use MPI themselves; with another word, after MPI_Finalize too
 *   die-once     rank 1 is killed unless it has been started again, while the others wait for it */
#include <mpi.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum child { INHERITS, CLOSES, ABORTS };

static void run_child(const char *program, enum child how)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        for (int fd = STDERR_FILENO + 1; how == CLOSES && fd < 1024; fd++)
            close(fd);
        execl(program, program, how == ABORTS ? "abort" : NULL, "5", NULL);
        _exit(127);
    }
    if (waitpid(child, &status, 0) != child || !WIFEXITED(status) || WEXITSTATUS(status) != (how == ABORTS ? 5 : 0))
        abort();
}

/* Unlike a barrier, this leaves no other rank in a call that the last one's abort could fail. */
static void tell_last_rank(int rank, int size)
{
    if (rank < size - 1)
        MPI_Send(NULL, 0, MPI_INT, size - 1, 0, MPI_COMM_WORLD);
    for (int other = 0; rank == size - 1 && other < rank; other++)
        MPI_Recv(NULL, 0, MPI_INT, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void fail_world(int rank)
{
    int values[2] = {0};
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(MPI_COMM_WORLD);
    if (MPI_Allreduce(MPI_IN_PLACE, values, 1 + (rank == 0), MPI_INT, MPI_SUM, MPI_COMM_WORLD) == MPI_SUCCESS)
        abort();
}

int main(int argc, char **argv)
{
    const char *way = argc > 1 ? argv[1] : "";
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (strcmp(way, "late") == 0)
        fail_world(rank);
    else
        tell_last_rank(rank, size);
    bool aborts = argc > 2 && strcmp(way, "children") != 0;
    if (aborts && rank == size - 1) {
        puts("before");
        MPI_Abort(MPI_COMM_WORLD, (int)strtol(argv[2], NULL, 10));
    }
    if (aborts)
        sleep(600);
    bool has_children = strcmp(way, "children") == 0 && rank < 2;
    for (enum child how = INHERITS; has_children && how <= ABORTS; how++)
        run_child(argv[0], how);
    if (strcmp(way, "die-once") == 0 && rank == 1 && !getenv("TUTTI_RESPAWNED"))
        raise(SIGKILL);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d of %d\n", rank, size);
    MPI_Finalize();
    if (has_children && argc > 2)
        run_child(argv[0], INHERITS);
    return 0;
}
