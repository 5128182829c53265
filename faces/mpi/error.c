/* The cause of each thread's latest error, in words. A call returns an error class as its error code. */
#include "face.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local struct {
    int error;
    const char *function; /* NULL until the error is raised */
    char cause[CAUSE_BYTES];
} last;

int text_fit(const char *text, int most)
{
    int length = (int)strnlen(text, (size_t)most);
    while (length && is_inside_character(text[length]))
        length--;
    return length;
}

/* Ends a text that fills `capacity` in "...". */
static void mark_cut(char *text, int capacity)
{
    memcpy(text + text_fit(text, capacity - (int)sizeof "..."), "...", sizeof "...");
}

int fail(int error_class, const char *format, ...)
{
    char cause[sizeof last.cause]; /* an argument may point into last.cause */
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(cause, sizeof cause, format, arguments) >= CAUSE_BYTES)
        mark_cut(cause, CAUSE_BYTES);
    va_end(arguments);
    memcpy(last.cause, cause, strlen(cause) + 1);
    last.function = NULL;
    return last.error = error_class;
}

const char *error_cause(void)
{
    return last.cause;
}

void error_set_function(const char *function)
{
    last.function = function;
}

void error_append_latest(int error_class, char *text, int capacity)
{
    int used = (int)strlen(text), room = capacity - used;
    if (error_class == last.error && last.function &&
        snprintf(text + used, (size_t)room, ": %s: %s", last.function, last.cause) >= room)
        mark_cut(text, capacity);
}

static int class_of_status(tutti_status status)
{
    switch (status) {
    case TUTTI_ERR_ARGUMENT: return MPI_ERR_ARG;
    case TUTTI_ERR_MEMORY: return MPI_ERR_NO_MEM;
    case TUTTI_ERR_TRUNCATED: return MPI_ERR_TRUNCATE;
    case TUTTI_ERR_MISMATCH: return MPI_ERR_NOT_SAME;
    case TUTTI_ERR_LOST: return process.tolerates_faults ? MPIX_ERR_PROC_FAILED : MPI_ERR_PROC_ABORTED;
    case TUTTI_ERR_ABORTED: return process.tolerates_faults ? MPIX_ERR_REVOKED : MPI_ERR_PROC_ABORTED;
    default: return MPI_ERR_OTHER;
    }
}

int fail_engine(tutti_status status)
{
    return fail(class_of_status(status), "%s", tutti_last_error());
}

int require_phase(enum phase wanted)
{
    static const char *const facts[] = {[UNINITIALIZED] = "MPI_Init has not been called",
                                        [RUNNING] = "MPI_Init has already been called",
                                        [FINALIZED] = "MPI_Finalize has already been called"};
    return process.phase == wanted ? MPI_SUCCESS : fail(MPI_ERR_OTHER, "%s", facts[process.phase]);
}

int fail_negative(int error_class, const char *argument, MPI_Count value)
{
    return fail(error_class, "%s is %lld, which is negative", argument, (long long)value);
}

int fail_null(const char *argument)
{
    return fail(MPI_ERR_ARG, "%s is NULL", argument);
}

int fail_unsupported(const char *chapter)
{
    return fail(MPI_ERR_UNSUPPORTED_OPERATION, "Tutti does not support this function (%s)", chapter);
}

int meet_survivors(tutti_comm *tutti)
{
    unsigned long long flags = 0;
    return process.tolerates_faults ? ignore_fault(engine_result(tutti_comm_agree(tutti, &flags, NULL))) : MPI_SUCCESS;
}

int error_share(tutti_comm *tutti, int error)
{
    int rank = tutti_comm_rank(tutti), first = error ? rank : INT_MAX;
    TRY(engine_result(tutti_allreduce(tutti, &first, &first, 1, TUTTI_INT32, TUTTI_MIN, NULL)));
    if (first == INT_MAX)
        return MPI_SUCCESS;
    struct {
        int error;
        char cause[sizeof last.cause];
    } report = {error};
    memcpy(report.cause, last.cause, sizeof report.cause);
    TRY(engine_result(tutti_broadcast(tutti, &report, &report, sizeof report, TUTTI_UINT8, first, NULL)));
    return error ? error : fail(report.error, "on rank %d, %s", first, report.cause);
}
