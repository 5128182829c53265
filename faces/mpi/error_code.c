/* Error classes and their texts, and the classes and codes that the program adds. */
#include "face.h"

#define CLASS(name, text)                          \
    {                                              \
        MPI_ERR_##name, "MPI_ERR_" #name ": " text \
    }
#define TOOL_CLASS(name, text)                         \
    {                                                  \
        MPI_T_ERR_##name, "MPI_T_ERR_" #name ": " text \
    }
static const struct {
    int code;
    const char *text;
} classes[] = {
    {MPI_SUCCESS, "MPI_SUCCESS: no error"},
    CLASS(ABI, "the binary interface is not as expected"),
    CLASS(ACCESS, "permission denied"),
    CLASS(AMODE, "invalid access mode"),
    CLASS(ARG, "invalid argument"),
    CLASS(ASSERT, "invalid assertion"),
    CLASS(BAD_FILE, "invalid file name"),
    CLASS(BASE, "invalid base address"),
    CLASS(BUFFER, "invalid buffer"),
    CLASS(COMM, "invalid communicator"),
    CLASS(CONVERSION, "a conversion function failed"),
    CLASS(COUNT, "invalid count"),
    CLASS(DIMS, "invalid dimensions"),
    CLASS(DISP, "invalid displacement"),
    CLASS(DUP_DATAREP, "the data representation exists already"),
    CLASS(FILE, "invalid file"),
    CLASS(FILE_EXISTS, "the file exists"),
    CLASS(FILE_IN_USE, "the file is in use"),
    CLASS(GROUP, "invalid group"),
    CLASS(INFO, "invalid info object"),
    CLASS(INFO_KEY, "invalid info key"),
    CLASS(INFO_NOKEY, "no such info key"),
    CLASS(INFO_VALUE, "invalid info value"),
    CLASS(INTERN, "internal error"),
    CLASS(IN_STATUS, "the errors are in the statuses"),
    CLASS(IO, "input or output failed"),
    CLASS(KEYVAL, "invalid attribute key"),
    CLASS(LOCKTYPE, "invalid lock type"),
    CLASS(NAME, "no such service"),
    CLASS(NOT_SAME, "the ranks made different calls"),
    CLASS(NO_MEM, "out of memory"),
    CLASS(NO_SPACE, "no space left"),
    CLASS(NO_SUCH_FILE, "no such file"),
    CLASS(OP, "invalid operator"),
    CLASS(OTHER, "error of no other class"),
    CLASS(PENDING, "the request is still pending"),
    CLASS(PORT, "invalid port name"),
    CLASS(PROC_ABORTED, "another rank aborted or was lost"),
    CLASS(QUOTA, "quota exceeded"),
    CLASS(RANK, "invalid rank"),
    CLASS(READ_ONLY, "the file is read-only"),
    CLASS(REQUEST, "invalid request"),
    CLASS(RMA_ATTACH, "the memory cannot be attached"),
    CLASS(RMA_CONFLICT, "conflicting accesses to a window"),
    CLASS(RMA_FLAVOR, "wrong flavor of window"),
    CLASS(RMA_RANGE, "access outside the window"),
    CLASS(RMA_SHARED, "the memory cannot be shared"),
    CLASS(RMA_SYNC, "wrong synchronization of a window"),
    CLASS(ROOT, "invalid root"),
    CLASS(SERVICE, "invalid service name"),
    CLASS(SESSION, "invalid session"),
    CLASS(SIZE, "invalid size"),
    CLASS(SPAWN, "the processes cannot be spawned"),
    CLASS(TAG, "invalid tag"),
    CLASS(TOPOLOGY, "invalid topology"),
    CLASS(TRUNCATE, "message truncated"),
    CLASS(TYPE, "invalid datatype"),
    CLASS(UNKNOWN, "unknown error"),
    CLASS(UNSUPPORTED_DATAREP, "unsupported data representation"),
    CLASS(UNSUPPORTED_OPERATION, "unsupported operation"),
    CLASS(VALUE_TOO_LARGE, "the value is too large to store"),
    CLASS(WIN, "invalid window"),
    TOOL_CLASS(CANNOT_INIT, "the tool interface cannot be initialized"),
    TOOL_CLASS(CVAR_SET_NEVER, "the variable cannot be set any more"),
    TOOL_CLASS(CVAR_SET_NOT_NOW, "the variable cannot be set now"),
    TOOL_CLASS(INVALID, "invalid use of the tool interface"),
    TOOL_CLASS(INVALID_HANDLE, "invalid handle"),
    TOOL_CLASS(INVALID_INDEX, "invalid index"),
    TOOL_CLASS(INVALID_ITEM, "invalid item"),
    TOOL_CLASS(INVALID_NAME, "nothing has that name"),
    TOOL_CLASS(INVALID_SESSION, "invalid session"),
    TOOL_CLASS(MEMORY, "out of memory"),
    TOOL_CLASS(NOT_ACCESSIBLE, "the variable cannot be reached now"),
    TOOL_CLASS(NOT_INITIALIZED, "MPI_T_init_thread has not been called"),
    TOOL_CLASS(NOT_SUPPORTED, "unsupported operation"),
    TOOL_CLASS(OUT_OF_HANDLES, "out of handles"),
    TOOL_CLASS(OUT_OF_SESSIONS, "out of sessions"),
    TOOL_CLASS(PVAR_NO_ATOMIC, "the variable cannot be read and reset at once"),
    TOOL_CLASS(PVAR_NO_STARTSTOP, "the variable cannot be started or stopped"),
    TOOL_CLASS(PVAR_NO_WRITE, "the variable cannot be written"),
#if MPI_ERR_ERRHANDLER != MPI_ERR_ARG
    CLASS(ERRHANDLER, "invalid error handler"),
#endif
    {MPIX_ERR_PROC_FAILED, "MPIX_ERR_PROC_FAILED: a process has failed"},
    {MPIX_ERR_PROC_FAILED_PENDING, "MPIX_ERR_PROC_FAILED_PENDING: a process that might have sent has failed"},
    {MPIX_ERR_REVOKED, "MPIX_ERR_REVOKED: the communicator has been revoked"},
    {MPI_ERR_LASTCODE, "MPI_ERR_LASTCODE: the last predefined code"},
};

int last_used_error_code = MPI_ERR_LASTCODE;

/* Code MPI_ERR_LASTCODE + 1 + i is codes[i]. */
static struct added_code {
    int error_class; /* 0 if it has been removed */
    char *text;
} * codes;
static int code_count;

/* NULL unless the code is predefined. */
static const char *class_text(int code)
{
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        if (classes[i].code == code)
            return classes[i].text;
    return NULL;
}

static bool is_predefined(int code)
{
    return class_text(code);
}

/* find_last_class() and added() need face_lock(). */
static struct added_code *added(int code)
{
    int index = code > MPI_ERR_LASTCODE ? code - MPI_ERR_LASTCODE - 1 : code_count;
    return index < code_count && codes[index].error_class ? &codes[index] : NULL;
}

static void find_last_class(void)
{
    last_used_error_code = MPI_ERR_LASTCODE + code_count;
    while (last_used_error_code > MPI_ERR_LASTCODE &&
           codes[last_used_error_code - MPI_ERR_LASTCODE - 1].error_class != last_used_error_code)
        last_used_error_code--;
}

static int fail_code(int code)
{
    return fail(MPI_ERR_ARG, "errorcode %d is not one that this call takes", code);
}

int mpi_error_class(int errorcode, int *errorclass)
{
    face_lock();
    int found = is_predefined(errorcode) ? errorcode : added(errorcode) ? added(errorcode)->error_class : -1;
    face_unlock();
    if (found < 0)
        return fail_code(errorcode);
    *errorclass = found;
    return MPI_SUCCESS;
}

/* If `errorcode` is the class of this thread's latest error, the text ends with that error's cause. */
int error_describe(int errorcode, char *string, int capacity)
{
    TRY(mpi_error_class(errorcode, &(int){0}));
    face_lock();
    const char *text = is_predefined(errorcode) ? class_text(errorcode)
                       : added(errorcode)       ? added(errorcode)->text
                                                : NULL;
    text_copy(string, (size_t)capacity, text ? text : "");
    face_unlock();
    if (is_predefined(errorcode))
        error_append_latest(errorcode, string, capacity);
    return MPI_SUCCESS;
}

int mpi_error_string(int errorcode, char *string, int *resultlen)
{
    TRY(error_describe(errorcode, string, MPI_MAX_ERROR_STRING));
    *resultlen = (int)strlen(string);
    return MPI_SUCCESS;
}

/* Adds a new class if error_class is 0, and otherwise a code in that class. */
static int add_code(int error_class)
{
    face_lock();
    codes = reallocate(codes, (size_t)code_count + 1, sizeof *codes);
    int code = MPI_ERR_LASTCODE + 1 + code_count;
    codes[code_count++] = (struct added_code){error_class ? error_class : code, NULL};
    find_last_class();
    face_unlock();
    return code;
}

int mpi_add_error_class(int *errorclass)
{
    *errorclass = add_code(0);
    return MPI_SUCCESS;
}

int mpi_add_error_code(int errorclass, int *errorcode)
{
    int its_class;
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): fail() never gives 0 */
    if (!errorclass || mpi_error_class(errorclass, &its_class) || its_class != errorclass)
        return fail(MPI_ERR_ARG, "errorclass %d is not an error class", errorclass);
    *errorcode = add_code(errorclass);
    return MPI_SUCCESS;
}

static int set_text(int errorcode, const char *text)
{
    face_lock();
    struct added_code *code = added(errorcode);
    bool valid = code && (text || code->text);
    if (valid) {
        free(code->text);
        code->text = text ? text_duplicate(text) : NULL;
    }
    face_unlock();
    return valid ? MPI_SUCCESS : fail_code(errorcode);
}

int mpi_add_error_string(int errorcode, const char *string)
{
    if (strlen(string) >= MPI_MAX_ERROR_STRING)
        return fail(MPI_ERR_ARG, "string is longer than %d bytes", MPI_MAX_ERROR_STRING - 1);
    return set_text(errorcode, string);
}

int mpi_remove_error_string(int errorcode)
{
    return set_text(errorcode, NULL);
}

int mpi_remove_error(int errorcode, int is_class)
{
    face_lock();
    struct added_code *code = added(errorcode);
    bool valid = code && (code->error_class == errorcode) == is_class, in_use = valid && code->text;
    for (int i = 0; valid && i < code_count; i++)
        in_use |= &codes[i] != code && codes[i].error_class == errorcode;
    if (valid && !in_use) {
        code->error_class = 0;
        while (code_count && !codes[code_count - 1].error_class)
            code_count--;
        find_last_class();
    }
    face_unlock();
    if (in_use)
        return fail(MPI_ERR_ARG, "error %d still has a string, or codes of its class", errorcode);
    return valid ? MPI_SUCCESS : fail_code(errorcode);
}
