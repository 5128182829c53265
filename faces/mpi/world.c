/* The life of an MPI process: start, end, failure, and what it can ask about itself. */
#include "face.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { WORLD = 1, SELF = 2 };
enum phase { FRESH, RUNNING, FINALIZED };

tutti_comm *face_comms[FACE_COMMS];
static _Atomic enum phase phase; /* any thread may ask for it at any time */

/* Prints the cause, and tells it to the other ranks. */
static void job_abort(const char *call, const char *cause)
{
    char reason[1024];
    snprintf(reason, sizeof reason, "%s: %s", call + strlen("P"), cause);
    fflush(NULL); /* the process will end without its exit handlers, which might call MPI */
    if (face_comms[WORLD]) {
        fprintf(stderr, "tutti: rank %d: %s\n", tutti_comm_rank(face_comms[WORLD]), reason);
        tutti_comm_abort(face_comms[WORLD], reason);
    } else {
        fprintf(stderr, "tutti: %s\n", reason);
    }
}

void face_fail(const char *call, int error_class, const char *format, ...)
{
    char cause[960];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    job_abort(call, cause);
    /* A launcher reports the first rank to fail, which should be the one at fault. */
    if (error_class == MPI_ERR_PROC_ABORTED)
        nanosleep(&(struct timespec){.tv_nsec = 500000000}, NULL);
    _exit(error_class);
}

static void phase_require(const char *call, enum phase wanted)
{
    static const char *const facts[] = {"MPI_Init has not been called", "MPI_Init has already been called",
                                        "MPI_Finalize has already been called"};
    if (phase != wanted)
        face_fail(call, MPI_ERR_OTHER, "%s", facts[phase]);
}

void face_fail_comm(const char *call, MPI_Comm comm)
{
    phase_require(call, RUNNING);
    face_fail(call, MPI_ERR_COMM, "comm %p is neither MPI_COMM_WORLD nor MPI_COMM_SELF", (void *)comm);
}

static int error_class_of(tutti_status status)
{
    switch (status) {
    case TUTTI_ERR_ARGUMENT: return MPI_ERR_ARG;
    case TUTTI_ERR_MEMORY: return MPI_ERR_NO_MEM;
    case TUTTI_ERR_TRUNCATED: return MPI_ERR_TRUNCATE;
    case TUTTI_ERR_MISMATCH: return MPI_ERR_NOT_SAME;
    case TUTTI_ERR_LOST:
    case TUTTI_ERR_ABORTED: return MPI_ERR_PROC_ABORTED;
    default: return MPI_ERR_OTHER;
    }
}

void face_fail_engine(const char *call, tutti_status status)
{
    face_fail(call, error_class_of(status), "%s", tutti_last_error());
}

static int world_start(const char *call)
{
    phase_require(call, FRESH);
    face_result(call, tutti_comm_init_world(&face_comms[WORLD]));
    face_result(call, tutti_comm_init_all(&face_comms[SELF], 1));
    face_result(call, tutti_comm_set_name(face_comms[WORLD], "MPI_COMM_WORLD"));
    face_result(call, tutti_comm_set_name(face_comms[SELF], "MPI_COMM_SELF"));
    /* A correct MPI program may wait for any length of time. */
    const char *timeout = getenv("TUTTI_TIMEOUT");
    if (!timeout || !timeout[strspn(timeout, " \t\r\n")])
        for (int comm = WORLD; comm <= SELF; comm++)
            face_result(call, tutti_comm_set_timeout(face_comms[comm], 0));
    phase = RUNNING;
    return MPI_SUCCESS;
}

int PMPI_Init(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    return world_start(__func__);
}
FACE_EXPORT(Init);

int PMPI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    (void)argc, (void)argv;
    face_require(__func__, provided, "provided");
    if (required != MPI_THREAD_SINGLE && required != MPI_THREAD_FUNNELED && required != MPI_THREAD_SERIALIZED &&
        required != MPI_THREAD_MULTIPLE)
        face_fail(__func__, MPI_ERR_ARG, "required is %d, which is not a level of thread support", required);
    *provided = required;
    return world_start(__func__);
}
FACE_EXPORT(Init_thread);

int PMPI_Initialized(int *flag)
{
    face_require(__func__, flag, "flag");
    *flag = phase != FRESH;
    return MPI_SUCCESS;
}
FACE_EXPORT(Initialized);

int PMPI_Finalize(void)
{
    /* A rank that skipped a collective shows up here as a mismatch, and a rank that only sent learns of one. */
    face_result(__func__, tutti_barrier(face_comm(__func__, MPI_COMM_WORLD), NULL));
    for (int index = SELF; index >= WORLD; index--) {
        tutti_comm *comm = face_comms[index];
        face_comms[index] = NULL;
        face_result(__func__, tutti_comm_destroy(comm));
    }
    phase = FINALIZED;
    return MPI_SUCCESS;
}
FACE_EXPORT(Finalize);

int PMPI_Finalized(int *flag)
{
    face_require(__func__, flag, "flag");
    *flag = phase == FINALIZED;
    return MPI_SUCCESS;
}
FACE_EXPORT(Finalized);

/* Ends the whole job, whatever the communicator, as MPI allows. */
int PMPI_Abort(MPI_Comm comm, int errorcode)
{
    (void)comm;
    char cause[64];
    snprintf(cause, sizeof cause, "called with error code %d", errorcode);
    job_abort(__func__, cause);
    _exit(errorcode && errorcode % 256 == 0 ? 1 : errorcode); /* a status has 8 bits, and 256 is no success */
}
FACE_EXPORT(Abort);

int PMPI_Comm_rank(MPI_Comm comm, int *rank)
{
    face_require(__func__, rank, "rank");
    *rank = tutti_comm_rank(face_comm(__func__, comm));
    return MPI_SUCCESS;
}
FACE_EXPORT(Comm_rank);

int PMPI_Comm_size(MPI_Comm comm, int *size)
{
    face_require(__func__, size, "size");
    *size = tutti_comm_size(face_comm(__func__, comm));
    return MPI_SUCCESS;
}
FACE_EXPORT(Comm_size);

int PMPI_Get_processor_name(char *name, int *resultlen)
{
    face_require(__func__, name, "name");
    face_require(__func__, resultlen, "resultlen");
    gethostname(name, MPI_MAX_PROCESSOR_NAME); /* cannot fail: Linux's names have at most 64 bytes */
    *resultlen = (int)strlen(name);
    return MPI_SUCCESS;
}
FACE_EXPORT(Get_processor_name);

double PMPI_Wtime(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
FACE_EXPORT(Wtime);
