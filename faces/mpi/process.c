/* The state of the process, which init.c sets, and the aborts that end it. */
#include "comm.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

struct process process;
static atomic_bool is_aborting; /* this rank has its own exit status to give, and obeys no abort */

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

static bool has_whole_job(const struct comm *comm)
{
    int count = 0;
    for (int rank = 0; rank < comm_engine_size(comm); rank++)
        count += is_of_own_job(comm_member(comm, rank));
    return count == process.size;
}

/* Tells this job's ranks in `comm` to end. The rest of the job will see them as dead. */
static void abort_members(const struct comm *comm)
{
    static const double patience = 1; /* in seconds: a rank that is stopped takes no message */
    tutti_request *pending;
    for (int rank = 0; rank < comm_engine_size(comm); rank++)
        if (comm_member(comm, rank) != process.rank && is_of_own_job(comm_member(comm, rank)))
            tutti_send(process.world, NULL, 0, TUTTI_UINT8, comm_member(comm, rank), TAG_ABORT, &pending);
    if (tutti_comm_finalize(process.world, &pending) == TUTTI_OK)
        tutti_wait_for(pending, patience);
}

/* Ends every rank of the job, and returns this one's exit status. */
static int abort_job(int status, const char *reason)
{
    bool is_reaction = status == MPI_ERR_PROC_ABORTED;
    status = tutti_comm_abort_job(process.world, status, reason);
    /* A launcher blames the first rank to exit. This rank only reacts to another's failure, so it lets that one exit
     * first. */
    if (is_reaction)
        nanosleep(&(struct timespec){.tv_nsec = 500000000}, NULL);
    if (process.world || process.phase != FINALIZED) /* after an init that has failed too, since others wait in it */
        tutti_launcher_abort(status, reason);
    return status;
}

void process_abort_comm(const struct comm *comm, const char *function, const char *cause, int status)
{
    char reason[CAUSE_BYTES + sizeof(tutti_function)];
    is_aborting = true;
    snprintf(reason, sizeof reason, "%s: %s", function, cause);
    flush_files();
    if (process.world)
        fprintf(stderr, "tutti: rank %d: %s\n", process.rank, reason);
    else
        fprintf(stderr, "tutti: %s\n", reason);
    /* In 8 bits, 256 would read as success. So would 0 to the parent of a spawned job, which must end too. */
    status = (status || process.is_spawned) && status % 256 == 0 ? 1 : status & 255;
    if (comm && comm->connection && !process.tolerates_faults) /* its ranks of other jobs must end too */
        tutti_comm_abort_job(comm->tutti, status, reason);
    if (!process.world || !process.tolerates_faults || !comm || has_whole_job(comm))
        _exit(abort_job(status, reason));
    abort_members(comm);
    _exit(status);
}

void process_abort(const char *function, const char *cause, int status)
{
    process_abort_comm(NULL, function, cause, status);
}

/* With fault tolerance on, a launcher ends no rank for another's exit, so each must end itself. SIGKILL leaves the
 * job's exit status to the rank that aborted. */
void process_obey_abort(void)
{
    if (!process.tolerates_faults || !process.world)
        return;
    tutti_envelope order;
    tutti_comm_acknowledge(process.world, process.size); /* or a probe of any source would fail */
    tutti_status status = tutti_probe(process.world, TUTTI_ANY_SOURCE, TAG_ABORT, 0, &order);
    if (is_aborting || (status != TUTTI_OK && status != TUTTI_ERR_ABORTED))
        return;
    if (status == TUTTI_OK)
        dprintf(STDERR_FILENO, "tutti: rank %d: ended by the abort of rank %d\n", process.rank, order.source);
    else
        dprintf(STDERR_FILENO, "tutti: rank %d: %s\n", process.rank, tutti_last_error());
    raise(SIGKILL);
}

int mpi_abort(struct comm *comm, int errorcode)
{
    char cause[64];
    snprintf(cause, sizeof cause, "called with error code %d", errorcode);
    process_abort_comm(comm, "MPI_Abort", cause, errorcode);
}
