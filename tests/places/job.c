/* job SCENE [in-thread]: an MPI job in which rank 2 is late or makes another call. test_stacks.py finds lines by their
 * comments. */
#include <malloc.h>
#include <mpi.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))

static const char *scene;
static volatile int steps; /* keeps calls from becoming jumps */

static int is_scene(const char *name)
{
    return strcmp(scene, name) == 0;
}

/* malloc_stats() writes to standard error while it holds the allocator's lock. */
static void make_standard_error_block(void)
{
    int ends[2];
    static const char filler[1 << 16];
    if (pipe(ends) != 0 || write(ends[1], filler, sizeof filler) != sizeof filler || dup2(ends[1], STDERR_FILENO) < 0)
        abort();
}

static void note_signal(int number)
{
    _exit(number);
}

static NOINLINE void fetch_shard(void)
{
    signal(SIGCHLD, note_signal);
    /* clang-format off */
    if (is_scene("computes")) for (;;) steps++; /* computes */
    /* clang-format on */
    if (is_scene("allocates")) {
        make_standard_error_block();
        malloc_stats(); /* allocates */
    }
    if (is_scene("stops"))
        raise(SIGSTOP);        /* stops */
    if (poll(NULL, 0, -1) < 0) /* sleeps */
        abort();
}

static NOINLINE int sum_loss(float *data, int count)
{
    int error = MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); /* sums loss */
    steps++;
    return error;
}

static NOINLINE int sum_metrics(float *data)
{
    int error = MPI_Allreduce(MPI_IN_PLACE, data, 3, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); /* sums metrics */
    steps++;
    return error;
}

static NOINLINE int share_weights(float *data, int count)
{
    int error = MPI_Bcast(data, count, MPI_FLOAT, 2, MPI_COMM_WORLD); /* shares weights */
    steps++;
    return error;
}

static NOINLINE int train_step(int rank, int size)
{
    float data[8] = {0};
    int error = MPI_SUCCESS;
    if (is_scene("differs")) {
        error = rank == 2 ? sum_metrics(data) : sum_loss(data, 8);
    } else if (is_scene("goes-on")) {
        error = share_weights(data, rank == 2 ? 3 : 8);
        if (rank == 2)
            fetch_shard();
    } else if (is_scene("cycles")) {
        error = MPI_Recv(data, 1, MPI_FLOAT, (rank + 1) % size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* receives */
    } else {
        if (rank == 2)
            fetch_shard();         /* fetches */
        error = sum_loss(data, 8); /* steps */
    }
    steps++;
    return error;
}

/* The main thread of a rank that makes its calls from this one only waits. */
static void *work(void *rank)
{
    int size;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int i = 0; i < 3; i++)      /* a thread is noted at a call that is timed */
        MPI_Barrier(MPI_COMM_WORLD); /* works */
    train_step(*(int *)rank, size);
    return NULL;
}

int main(int argc, char **argv)
{
    int rank, size, length;
    char text[MPI_MAX_ERROR_STRING];
    pthread_t worker;
    scene = argv[1];
    MPI_Init_thread(&argc, &argv, argc > 2 ? MPI_THREAD_SERIALIZED : MPI_THREAD_SINGLE, &(int){0});
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD); /* meets */
    dprintf(STDOUT_FILENO, "ready %d %d\n", rank, getpid());
    if (argc > 2 && pthread_create(&worker, NULL, work, &rank) == 0)
        pthread_join(worker, NULL);
    MPI_Error_string(train_step(rank, size), text, &length); /* trains */
    dprintf(STDOUT_FILENO, "%d: %s\n", rank, text);
    pause();
}
