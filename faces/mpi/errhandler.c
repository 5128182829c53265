/* Error handlers, and which of them an error goes to. */
#include "face.h"

static struct errhandler fatal = {.owner_kind = KIND_COUNT}, aborting = {.owner_kind = KIND_COUNT},
                         returning = {.owner_kind = KIND_COUNT};
/* MPI_ERRORS_ARE_FATAL, where the program has not chosen it. */
static struct errhandler unchosen = {
    {.handle = (uintptr_t)MPI_ERRORS_ARE_FATAL, .kind = KIND_ERRHANDLER, .predefined = true}, KIND_COUNT};
struct object null_file = {.kind = KIND_FILE, .predefined = true, .errhandler = &returning};

static _Thread_local struct object *next_owner; /* set by error_set_owner(), for the next error_raise() */
static _Thread_local int next_code;             /* likewise, by error_set_handler_code() */

__attribute__((constructor)) static void predefine_handlers(void)
{
    object_predefine(&fatal, KIND_ERRHANDLER, (uintptr_t)MPI_ERRORS_ARE_FATAL, NULL);
    object_predefine(&aborting, KIND_ERRHANDLER, (uintptr_t)MPI_ERRORS_ABORT, NULL);
    object_predefine(&returning, KIND_ERRHANDLER, (uintptr_t)MPI_ERRORS_RETURN, NULL);
}

void errhandler_init(struct object *object, struct errhandler *chosen)
{
    object->errhandler = chosen ? object_hold(chosen) : follows_mpich ? &unchosen : &fatal;
}

static void errhandler_destroy(void *self)
{
    struct errhandler *errhandler = self;
    if (errhandler->destructor)
        errhandler->destructor(errhandler->state);
}

int mpi_errhandler_create_x(MPIX_Comm_errhandler_function_x *function, MPIX_Destructor_function *destructor_fn,
                            void *extra_state, struct errhandler **errhandler, int kind)
{
    struct errhandler *created = *errhandler = object_create(KIND_ERRHANDLER, sizeof *created, errhandler_destroy);
    created->owner_kind = kind;
    created->function = function;
    created->destructor = destructor_fn;
    created->state = extra_state;
    return MPI_SUCCESS;
}

int mpi_errhandler_create(MPI_Comm_errhandler_function *function, struct errhandler **errhandler, int kind)
{
    return mpi_errhandler_create_x(NULL, NULL, function, errhandler, kind);
}

int mpi_errhandler_set(struct object *object, struct errhandler *errhandler)
{
    object = object ? object : &null_file;
    if (errhandler->owner_kind != KIND_COUNT && errhandler->owner_kind != object->kind)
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

static bool is_fatal(const struct errhandler *handler)
{
    return handler == &fatal || handler == &unchosen;
}

/* Whether it only carries a handler, for a null handle. */
static bool is_null(const struct object *owner)
{
    return owner->predefined && !owner->handle;
}

/* MPI_File is a pointer even in MPICH's ABI, where other handles are ints. */
static int call_program(const struct errhandler *handler, struct object *owner, int error)
{
    uintptr_t handle = object_get_handle(owner->kind, is_null(owner) ? NULL : owner);
    if (handler->function && owner->kind == KIND_FILE)
        ((MPIX_File_errhandler_function_x *)(void *)handler->function)((MPI_File)handle, error, handler->state);
    else if (handler->function)
        handler->function((MPI_Comm)handle, error, handler->state);
    else if (owner->kind == KIND_FILE)
        ((MPI_File_errhandler_function *)handler->state)(&(MPI_File){(MPI_File)handle}, &error);
    else
        ((MPI_Comm_errhandler_function *)handler->state)(&(MPI_Comm){(MPI_Comm)handle}, &error);
    return error;
}

/* Returns the error, which a handler in C may have changed. */
static int handler_run(const char *function, struct object *owner, int error)
{
    struct errhandler *handler = &fatal;
    if (owner)
        mpi_errhandler_get(owner, &handler);
    process_obey_abort(); /* a rank that has aborted this one must not pass for a death to recover from */
    if (handler == &aborting && owner->kind == KIND_COMM && !is_null(owner))
        process_abort_comm((struct comm *)owner, function, error_cause(), error);
    if (is_fatal(handler) || handler == &aborting)
        process_abort(function, error_cause(), error);
    if (handler->function || handler->state)
        error = call_program(handler, owner, error);
    object_release(handler);
    return error;
}

int mpi_errhandler_call(struct object *object, int errorcode)
{
    char text[CAUSE_BYTES] = "";
    error_describe(errorcode, text, sizeof text);
    fail(errorcode, "the program raised error %d (%s)", errorcode, text);
    handler_run("MPI", object ? object : &null_file, errorcode);
    return MPI_SUCCESS;
}

void error_set_owner(void *owner)
{
    if (!next_owner)
        next_owner = object_hold(owner);
}

void error_set_handler_code(int error)
{
    next_code = error;
}

/* The owner of an error that concerns no object. MPI 4 says MPI_COMM_SELF, but older programs set a handler only on
 * MPI_COMM_WORLD. */
static struct object *default_owner(void)
{
    struct object *self = object_find(KIND_COMM, (uintptr_t)MPI_COMM_SELF);
    return self && !is_fatal(self->errhandler) ? self : object_find(KIND_COMM, (uintptr_t)MPI_COMM_WORLD);
}

int error_raise(const char *function, void *owner, int error)
{
    struct object *blamed = next_owner;
    int code = next_code ? next_code : error;
    next_owner = NULL;
    next_code = MPI_SUCCESS;
    error_set_function(function);
    if (blamed && (!owner || owner == &null_file))
        owner = blamed;
    if (owner && ((struct object *)owner)->errhandler == &unchosen) /* MPICH then takes the default handler */
        owner = NULL;
    int handled = handler_run(function, owner ? owner : default_owner(), code);
    object_release(blamed);
    return handled == code ? error : handled;
}

int error_raise_for_new(const char *function, enum kind kind, struct errhandler *handler, int error)
{
    struct object null = {.kind = kind, .predefined = true, .errhandler = handler};
    return error_raise(function, handler ? &null : NULL, error);
}

int error_raise_engine(const char *function, MPI_Comm comm, tutti_status status)
{
    return error_raise(function, object_find(KIND_COMM, (uintptr_t)comm), fail_engine(status));
}

int mpi_error_raise(const char *function, int errorclass, const char *cause)
{
    return error_raise(function, NULL, fail(errorclass, "%s", cause));
}
