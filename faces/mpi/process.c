/* The state of the process, which init.c sets, and MPI_Abort. */
#include "face.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

struct process process;

static void *flush_units(void *flush)
{
    ((void (*)(const int *unit))flush)(NULL);
    return NULL;
}

/* process_abort() skips the exit handlers, which might call MPI, so C's and Fortran's output is flushed here.
 * gfortran's FLUSH deadlocks if this thread is inside an output statement, so it runs in another thread, for one
 * second at most. */
static void flush_files(void)
{
    void *flush = dlsym(RTLD_DEFAULT, "_gfortran_flush_i4");
    pthread_t thread;
    struct timespec deadline;
    fflush(NULL);
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    if (flush && pthread_create(&thread, NULL, flush_units, flush) == 0)
        pthread_timedjoin_np(thread, NULL, &deadline);
}

void process_abort(const char *function, const char *cause, int status)
{
    char reason[1200];
    snprintf(reason, sizeof reason, "%s: %s", function, cause);
    flush_files();
    if (process.world) {
        fprintf(stderr, "tutti: rank %d: %s\n", process.rank, reason);
        tutti_comm_abort(process.world, reason);
    } else {
        fprintf(stderr, "tutti: %s\n", reason);
    }
    /* A launcher blames the first rank to exit. This rank only reacts to another's failure, so it lets that one exit
     * first. */
    if (status == MPI_ERR_PROC_ABORTED)
        nanosleep(&(struct timespec){.tv_nsec = 500000000}, NULL);
    _exit(status && status % 256 == 0 ? 1 : status); /* an exit status has 8 bits, so 256 would read as success */
}

/* Ends the whole job, whatever the communicator, as MPI allows. */
int mpi_abort(struct comm *comm, int errorcode)
{
    (void)comm;
    char cause[64];
    snprintf(cause, sizeof cause, "called with error code %d", errorcode);
    process_abort("MPI_Abort", cause, errorcode);
}
