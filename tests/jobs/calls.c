/* Each rank makes the call that its argument names: `calls MPI_File_close MPI_Barrier pause`. An error is printed. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ALL MPI_COMM_WORLD

static MPI_Comm ring, made;
static MPI_File file;
static MPI_Win win;
static MPI_Request request;
static int next, in[8], out[8], ones[] = {1, 1}, places[] = {0, 1};

static int wait_for(int error)
{
    return error ? error : MPI_Wait(&request, MPI_STATUS_IGNORE); /* NOLINT(clang-analyzer-optin.mpi.MPI-Checker) */
}

static int start(int error)
{
    return wait_for(error ? error : MPI_Start(&request));
}

static int call_back(MPI_Comm comm, int keyval, void *value, void *state)
{
    (void)keyval, (void)value, (void)state;
    return MPI_Barrier(comm);
}

static int finalize_with_callback(void)
{
    int keyval;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, call_back, &keyval, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, keyval, NULL);
    return MPI_Finalize();
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not follow `request` into wait_for() */
static int call(const char *name)
{
#define CALL(function, finish, ...)   \
    if (strcmp(name, #function) == 0) \
    return finish(function(__VA_ARGS__))
    CALL(MPI_Barrier, , ALL);
    CALL(MPI_Bcast, , in, 2, MPI_INT, 1, ALL);
    CALL(MPI_Iallreduce, wait_for, in, out, 1, MPI_INT, MPI_SUM, ALL, &request);
    CALL(MPI_Neighbor_alltoallv, , in, ones, places, MPI_INT, out, ones, places, MPI_INT, ring);
    CALL(MPI_Comm_split, , ALL, 0, 0, &made);
    CALL(MPI_Comm_dup, , ALL, &made);
    CALL(MPI_Probe, , next, 5, ALL, MPI_STATUS_IGNORE);
    CALL(MPI_Sendrecv, , in, 1, MPI_INT, next, 0, out, 1, MPI_INT, next, 1, ALL, MPI_STATUS_IGNORE);
    CALL(MPI_Irecv, wait_for, out, 1, MPI_INT, next, 1, ALL, &request);
    CALL(MPI_Recv_init, start, out, 1, MPI_INT, next, 1, ALL, &request);
    CALL(MPI_File_close, , &file);
    CALL(MPI_File_write_at_all, , file, 0, in, 1, MPI_INT, MPI_STATUS_IGNORE);
    CALL(MPI_File_iwrite_all, wait_for, file, in, 1, MPI_INT, &request);
    CALL(MPI_Win_fence, , 0, win);
    return strcmp(name, "MPI_Finalize") == 0 ? finalize_with_callback() : pause();
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

int main(int argc, char **argv)
{
    int rank, size, length;
    char text[MPI_MAX_ERROR_STRING];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(ALL, &rank);
    MPI_Comm_size(ALL, &size);
    next = (rank + 1) % size;
    MPI_Comm_set_errhandler(ALL, MPI_ERRORS_RETURN);
    MPI_Cart_create(ALL, 1, &size, ones, 0, &ring);
    MPI_Win_create(out, sizeof out, 1, MPI_INFO_NULL, ALL, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    if (strncmp(argv[1], "MPI_File", strlen("MPI_File")) == 0) /* the ABIs differ in the mode's values */
        MPI_File_open(ALL, "data", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_Error_string(call(argv[1 + rank]), text, &length);
    printf("%d: %s\n", rank, text);
    fflush(stdout);
    return pause();
}
