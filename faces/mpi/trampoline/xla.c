/* The calls in which XLA, JAX's compiler, needs more than MPI promises. Any other caller gets the standard's.
 *
 * XLA asks for MPI_THREAD_FUNNELED, but goes on with a long computation in whichever thread of its pool is free. If the
 * first collective of a group comes up there, MPI_Is_thread_main makes XLA give up. So XLA gets MPI_THREAD_MULTIPLE,
 * and each of its threads counts as the main one. */
#include "trampoline/trampoline.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static bool is_xla;

static bool is_in_jaxlib(const void *code)
{
    Dl_info library;
    return dladdr(code, &library) && strstr(library.dli_fname, "/jaxlib/");
}

int MPIABI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    is_xla = is_in_jaxlib(__builtin_return_address(0));
    return STANDARD(MPI_Init_thread)(argc, argv, is_xla ? MPI_THREAD_MULTIPLE : required, provided);
}

int MPIABI_Is_thread_main(int *flag)
{
    int error = STANDARD(MPI_Is_thread_main)(flag);
    if (!error && is_xla)
        *flag = true;
    return error;
}

/* XLA's question about the thread also kept out a process with several devices, whose sums would lack some of them.
 * XLA splits once for each device, with its place in the group as `key`. If two places are in one process, the
 * communicator has too few ranks, and the last place is none of them. */
int MPIABI_Comm_split(MPI_Comm comm, int color, int key, MPI_Comm *newcomm)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* each device has a thread, and all split one `comm` */
    if (!is_xla)
        return STANDARD(MPI_Comm_split)(comm, color, key, newcomm);
    pthread_mutex_lock(&mutex);
    int rank = key, error = STANDARD(MPI_Comm_split)(comm, color, key, newcomm);
    if (!error && *newcomm != MPI_COMM_NULL)
        error = STANDARD(MPI_Comm_rank)(*newcomm, &rank);
    if (rank != key)
        error = STANDARD(MPII_Error_raise)("MPI_Comm_split", MPI_ERR_ARG,
                                           "JAX's MPI collectives need exactly one device in each process");
    pthread_mutex_unlock(&mutex);
    return error;
}

static void finalize(void)
{
    STANDARD(MPI_Finalize)();
}

/* JAX finalizes in one of Python's exit handlers, while computations whose results nobody has read are still running.
 * XLA waits for those as the interpreter shuts down, which is before C's exit handlers. */
int MPIABI_Finalize(void)
{
    return is_xla && atexit(finalize) == 0 ? MPI_SUCCESS : STANDARD(MPI_Finalize)();
}
