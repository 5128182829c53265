/* Results, the last error, and the version. */
#include "face.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ERROR_BYTES = 1200 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char process_error[ERROR_BYTES];
static _Thread_local char thread_error[ERROR_BYTES];
static _Thread_local bool thread_has_failed;
_Thread_local ncclResult_t first_error;

static void set_last_error(const char *text)
{
    thread_has_failed = true;
    snprintf(thread_error, sizeof thread_error, "%s", text);
    pthread_mutex_lock(&lock);
    memcpy(process_error, thread_error, sizeof process_error);
    pthread_mutex_unlock(&lock);
}

ncclResult_t fail(const char *call, ncclResult_t result, const char *format, ...)
{
    char text[ERROR_BYTES];
    int length = snprintf(text, sizeof text, "%s: ", call + (*call == 'p'));
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + length, sizeof text - (size_t)length, format, arguments);
    va_end(arguments);
    set_last_error(text);
    tutti_warn(text); /* most programs print only the result's fixed text */
    if (first_error == ncclSuccess)
        first_error = result;
    return result;
}

int fail_unsupported(const char *call, const char *reason)
{
    return fail(call, ncclInvalidUsage, "Tutti does not support this call: %s", reason);
}

static ncclResult_t result_of(tutti_status status)
{
    switch (status) {
    case TUTTI_OK: return ncclSuccess;
    case TUTTI_PENDING: return ncclInProgress;
    case TUTTI_ERR_ARGUMENT: return ncclInvalidArgument;
    case TUTTI_ERR_USAGE:
    case TUTTI_ERR_SETTING:
    case TUTTI_ERR_TRUNCATED:
    case TUTTI_ERR_MISMATCH:
    case TUTTI_ERR_CANCELLED: return ncclInvalidUsage;
    case TUTTI_ERR_MEMORY:
    case TUTTI_ERR_SYSTEM: return ncclSystemError;
    case TUTTI_ERR_DEVICE: return ncclUnhandledCudaError;
    case TUTTI_ERR_LOST:
    case TUTTI_ERR_QUORUM:
    case TUTTI_ERR_ABORTED: return ncclRemoteError;
    case TUTTI_ERR_TIMEOUT: return ncclTimeout;
    default: return ncclInternalError;
    }
}

ncclResult_t engine_error(const char *call, tutti_status status)
{
    return fail(call, result_of(status), "%s", tutti_last_error());
}

ncclResult_t record_engine_error(tutti_status status)
{
    if (status > TUTTI_PENDING)
        set_last_error(tutti_last_error());
    return result_of(status);
}

API(const char *, GetLastError, ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    if (!thread_has_failed)
        memcpy(thread_error, process_error, sizeof thread_error);
    pthread_mutex_unlock(&lock);
    return thread_error;
}

API(const char *, GetErrorString, ncclResult_t result)
{
    static const char *const texts[ncclNumResults] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "a call to the GPU's runtime failed",
        [ncclSystemError] = "a system call failed, or memory ran out",
        [ncclInternalError] = "internal error",
        [ncclInvalidArgument] = "invalid argument",
        [ncclInvalidUsage] = "invalid usage",
        [ncclRemoteError] = "a remote process exited, aborted or cannot be reached",
        [ncclInProgress] = "operation in progress",
        [ncclTimeout] = "timeout",
    };
    return (unsigned)result < ncclNumResults ? texts[result] : "unknown result code";
}

API(ncclResult_t, GetVersion, int *version)
{
    if (check_pointer(__func__, version))
        return ncclInvalidArgument;
#ifdef FACE_IS_MCCL
    *version = FACE_VERSION;
    return ncclSuccess;
#else
    char value[TUTTI_SETTING_BYTES];
    tutti_status status = tutti_setting("TUTTI_NCCL_VERSION", value);
    *version = status == TUTTI_OK ? (int)strtol(value, NULL, 10) : FACE_VERSION;
    return from_engine(__func__, status);
#endif
}
