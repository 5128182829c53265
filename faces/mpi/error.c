/* Error classes, their causes in words, and the handlers that they go to. A call returns a class as its code. */
#include "face.h"

#include <stdarg.h>
#include <stdio.h>

struct errhandler {
    struct object object;
    enum kind owner_kind;
    MPI_Comm_errhandler_function *function; /* NULL in a predefined one */
};

static struct errhandler fatal, aborting, returning;
struct object null_file = {.kind = KIND_FILE, .predefined = true, .errhandler = &returning};

static _Thread_local struct {
    int error;
    const char *function; /* NULL until the error is raised */
    struct object *blamed;
    char cause[1024];
} last;

#define CLASS(name, text) [MPI_ERR_##name] = "MPI_ERR_" #name ": " text
static const char *const class_texts[] = {
    [MPI_SUCCESS] = "MPI_SUCCESS: no error",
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
    CLASS(ERRHANDLER, "invalid error handler"),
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
};

__attribute__((constructor)) static void predefine_handlers(void)
{
    object_predefine(&fatal, KIND_ERRHANDLER, (uintptr_t)MPI_ERRORS_ARE_FATAL, NULL);
    object_predefine(&aborting, KIND_ERRHANDLER, (uintptr_t)MPI_ERRORS_ABORT, NULL);
    object_predefine(&returning, KIND_ERRHANDLER, (uintptr_t)MPI_ERRORS_RETURN, NULL);
}

/* ---- Causes ---- */

int fail(int error_class, const char *format, ...)
{
    char cause[sizeof last.cause]; /* the last one may be an argument */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    text_copy(last.cause, sizeof last.cause, cause);
    last.function = NULL;
    return last.error = error_class;
}

const char *error_cause(void)
{
    return last.cause;
}

static int class_of_status(tutti_status status)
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

int fail_engine(tutti_status status)
{
    return fail(class_of_status(status), "%s", tutti_last_error());
}

int fail_handle(enum kind kind, const char *argument, uintptr_t handle)
{
#define KIND_ROW(name, words, error_class) {#name, words, error_class},
    static const struct {
        const char *name, *words;
        int error_class;
    } kinds[] = {KINDS(KIND_ROW)};
    if (kind == KIND_COMM && (handle == (uintptr_t)MPI_COMM_WORLD || handle == (uintptr_t)MPI_COMM_SELF))
        return fail(MPI_ERR_OTHER,
                    process.phase == FRESH ? "MPI_Init has not been called" : "MPI_Finalize has already been called");
    if (handle == object_publish(kind, NULL))
        return fail(kinds[kind].error_class, "%s is MPI_%s_NULL", argument, kinds[kind].name);
    return fail(kinds[kind].error_class, "%s (%#x) is no %s, or has been freed", argument, (unsigned)handle,
                kinds[kind].words);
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

int error_share(tutti_comm *engine, int error)
{
    int rank = tutti_comm_rank(engine), first = error ? rank : INT_MAX;
    TRY(engine_result(tutti_allreduce(engine, &first, &first, 1, TUTTI_INT32, TUTTI_MIN, NULL)));
    if (first == INT_MAX)
        return MPI_SUCCESS;
    struct {
        int error;
        char cause[sizeof last.cause];
    } report = {error};
    text_copy(report.cause, sizeof report.cause, last.cause);
    TRY(engine_result(tutti_broadcast(engine, &report, &report, sizeof report, TUTTI_UINT8, first, NULL)));
    return error ? error : fail(report.error, "on rank %d, %s", first, report.cause);
}

/* ---- Handlers ---- */

void errhandler_init(struct object *object, struct errhandler *chosen)
{
    object->errhandler = chosen ? object_hold(chosen) : &fatal;
}

int mpi_errhandler_create(MPI_Comm_errhandler_function *function, struct errhandler **errhandler, int kind)
{
    *errhandler = object_create(KIND_ERRHANDLER, sizeof **errhandler, NULL);
    (*errhandler)->owner_kind = kind;
    (*errhandler)->function = function;
    return MPI_SUCCESS;
}

int mpi_errhandler_set(struct object *object, struct errhandler *errhandler)
{
    object = object ? object : &null_file;
    if (errhandler->function && errhandler->owner_kind != object->kind)
        return fail(MPI_ERR_ERRHANDLER, "errhandler was created for another kind of object");
    face_lock();
    struct errhandler *old = object->errhandler;
    object->errhandler = object_hold(errhandler);
    face_unlock();
    object_release(old);
    return MPI_SUCCESS;
}

int mpi_errhandler_get(struct object *object, struct errhandler **errhandler)
{
    face_lock();
    *errhandler = object_hold((object ? object : &null_file)->errhandler);
    face_unlock();
    return MPI_SUCCESS;
}

static void handler_run(const char *function, struct object *owner, int error)
{
    struct errhandler *handler = &fatal;
    if (owner)
        mpi_errhandler_get(owner, &handler);
    if (handler == &fatal || handler == &aborting)
        process_abort(function, last.cause, error);
    if (handler->function) {
        uintptr_t handle = object_publish(owner->kind, owner == &null_file ? NULL : owner);
        union {
            MPI_Comm any;
            MPI_File file; /* the only kind with another representation */
        } argument;
        if (owner->kind == KIND_FILE)
            argument.file = (MPI_File)handle;
        else
            argument.any = (MPI_Comm)handle;
        handler->function(&argument.any, &error);
    }
    object_release(handler);
}

int mpi_errhandler_call(struct object *object, int errorcode)
{
    char text[MPI_MAX_ERROR_STRING] = "";
    mpi_error_string(errorcode, text, &(int){0});
    fail(errorcode, "the program raised error %d (%s)", errorcode, text);
    handler_run("MPI", object ? object : &null_file, errorcode);
    return MPI_SUCCESS;
}

void error_blame(void *owner)
{
    if (!last.blamed)
        last.blamed = object_hold(owner);
}

/* MPI 4 names MPI_COMM_SELF, but older programs set a handler on MPI_COMM_WORLD alone. */
static struct object *default_owner(void)
{
    struct object *self = object_find(KIND_COMM, (uintptr_t)MPI_COMM_SELF);
    return self && self->errhandler != &fatal ? self : object_find(KIND_COMM, (uintptr_t)MPI_COMM_WORLD);
}

int error_raise(const char *function, void *owner, int error)
{
    struct object *blamed = last.blamed;
    last.blamed = NULL;
    last.function = function;
    if (blamed && (!owner || owner == &null_file))
        owner = blamed;
    handler_run(function, owner ? owner : default_owner(), error);
    object_release(blamed);
    return error;
}

int error_raise_engine(const char *function, MPI_Comm comm, tutti_status status)
{
    return error_raise(function, object_find(KIND_COMM, (uintptr_t)comm), fail_engine(status));
}

/* ---- Classes and codes, the program's own among them ---- */

int last_used_error_code = MPI_ERR_LASTCODE;

/* Code MPI_ERR_LASTCODE + 1 + i is codes[i]. */
static struct added_code {
    int error_class; /* 0 if it has been removed */
    char *text;
} * codes;
static int code_count;

static bool is_predefined(int code)
{
    return code == MPI_ERR_LASTCODE || ((size_t)code < COUNT_OF(class_texts) && class_texts[code]);
}

/* These two need the lock. */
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

/* The text of this thread's latest error ends with its cause. */
int mpi_error_string(int errorcode, char *string, int *resultlen)
{
    TRY(mpi_error_class(errorcode, &(int){0}));
    face_lock();
    const char *text = errorcode == MPI_ERR_LASTCODE ? "MPI_ERR_LASTCODE: the last predefined code"
                       : is_predefined(errorcode)    ? class_texts[errorcode]
                       : added(errorcode)            ? added(errorcode)->text
                                                     : NULL;
    int length = text_copy(string, MPI_MAX_ERROR_STRING, text ? text : "");
    face_unlock();
    if (is_predefined(errorcode) && errorcode == last.error && last.function)
        snprintf(string + length, (size_t)(MPI_MAX_ERROR_STRING - length), ": %s: %.*s", last.function,
                 MPI_MAX_ERROR_STRING - length - 1, last.cause);
    *resultlen = (int)strlen(string);
    return MPI_SUCCESS;
}

/* With no class, the code is a class itself. */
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
