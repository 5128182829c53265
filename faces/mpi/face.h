/* What every part of the MPI face uses: objects and their handles, errors, and the state of the process.
 *
 * The entry points are generated from table/. Each calls one function mpi_NAME() here, which returns an error class. */
#ifndef TUTTI_MPI_FACE_H
#define TUTTI_MPI_FACE_H

#include "mpii.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

#pragma GCC visibility push(hidden)

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define SHORT_PATH ALWAYS_INLINE /* link-time optimization inlines it into callers in other files */
#define NOINLINE __attribute__((noinline))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

/* Returns from the caller if there is an error. */
#define TRY(call)               \
    do {                        \
        int try_error = (call); \
        if (try_error)          \
            return try_error;   \
    } while (0)

/* Whether this is MPICH's ABI, whose programs get MPICH's way with errors where that differs from Open MPI's; see
 * table/handles.c.in. */
extern const bool follows_mpich;

/* ---- object.c ---- */

/* Each kind of object: its name in MPI_*_NULL, its name in messages, and the error class of a bad handle. */
#define KINDS(X)                                       \
    X(COMM, "communicator", MPI_ERR_COMM)              \
    X(DATATYPE, "datatype", MPI_ERR_TYPE)              \
    X(ERRHANDLER, "error handler", MPI_ERR_ERRHANDLER) \
    X(FILE, "file", MPI_ERR_FILE)                      \
    X(GROUP, "group", MPI_ERR_GROUP)                   \
    X(INFO, "info object", MPI_ERR_INFO)               \
    X(KEYVAL, "attribute key", MPI_ERR_KEYVAL)         \
    X(MESSAGE, "message", MPI_ERR_REQUEST)             \
    X(OP, "operator", MPI_ERR_OP)                      \
    X(REQUEST, "request", MPI_ERR_REQUEST)             \
    X(SESSION, "session", MPI_ERR_SESSION)             \
    X(WIN, "window", MPI_ERR_WIN)

#define KIND_ENUMERATOR(name, ...) KIND_##name,
enum kind { KINDS(KIND_ENUMERATOR) KIND_COUNT };

struct comm;
struct datatype;
struct errhandler;
struct file;
struct group;
struct info;
struct message;
struct op;
struct request;
struct session;
struct win;

/* The first member of every struct above, so the object_*() functions accept a pointer to any of them. */
struct object {
    uintptr_t handle; /* 0 until the program is given one */
    uint8_t kind;
    bool predefined;
    atomic_int references;        /* from the program's handles and from other objects; unused if predefined */
    atomic_int handles;           /* given to the program, and not freed by it; not counted for requests */
    void (*destroy)(void *self);  /* releases what the object holds, but not its own memory; may be NULL */
    char *name;                   /* or NULL */
    struct attribute *attributes; /* the newest first */
    struct errhandler *errhandler;
};

/* A handle made at run time is handle_base plus a number that no ABI predefines. The number's low SLOT_BITS select a
 * slot in object_pages. The two bits above them change whenever the slot is reused, which catches most stale
 * handles. Predefined handles are in the hash table predefined_objects.
 *
 * A handle is never dereferenced, since an argument that MPI ignores may hold anything. */
enum { SLOT_BITS = 24, PAGE_BITS = 12, PREDEFINED_BITS = 11 };
enum { FIRST_NUMBER = 1 << SLOT_BITS, NUMBER_LIMIT = 4 << SLOT_BITS };
extern const uintptr_t handle_base; /* in table/handles.c.in */
extern struct object **object_pages[1 << (SLOT_BITS - PAGE_BITS)];
extern struct object *predefined_objects[1 << PREDEFINED_BITS];
extern struct object no_object; /* in each empty entry of both, which saves a test. It has no kind. */

static inline bool is_run_time_number(uintptr_t number)
{
    return number - FIRST_NUMBER < NUMBER_LIMIT - FIRST_NUMBER;
}

/* The table entry for a run-time handle. NULL if its page was never allocated. */
static inline struct object **run_time_slot(uintptr_t handle)
{
    uintptr_t number = handle - handle_base;
    struct object **page = object_pages[number % FIRST_NUMBER >> PAGE_BITS];
    return page ? &page[number % (1U << PAGE_BITS)] : NULL;
}

/* The table entry that has a predefined handle's object, or else the empty one where that would go. */
static ALWAYS_INLINE struct object **predefined_slot(uintptr_t handle)
{
    size_t i = (uint32_t)handle * 0x9e3779b1U >> (32 - PREDEFINED_BITS);
    while (unlikely(predefined_objects[i]->handle != handle) && predefined_objects[i]->predefined)
        i = (i + 1) % COUNT_OF(predefined_objects);
    return &predefined_objects[i];
}

/* NULL for a null, stale or wild handle. */
static ALWAYS_INLINE void *object_find(enum kind kind, uintptr_t handle)
{
    if (is_run_time_number(handle - handle_base)) {
        struct object **slot = run_time_slot(handle), *object;
        return slot && (object = *slot)->handle == handle && object->kind == kind ? object : NULL;
    }
    struct object *object = *predefined_slot(handle);
    return object->kind == kind ? object : NULL;
}

/* In Fortran a handle is an integer. Where predefined handles are addresses (Open MPI), numberings[kind] lists them
 * by that integer. */
extern const struct numbering {
    int count;
    const void *const *handles;
} numberings[KIND_COUNT];
uintptr_t handle_of_number(enum kind kind, int number);
int number_of_handle(enum kind kind, uintptr_t handle);

/* Returns a zeroed object with one reference. */
void *object_create(enum kind kind, size_t bytes, void (*destroy)(void *self));
void object_predefine(void *any, enum kind kind, uintptr_t handle, const char *name);
void object_invalidate(void *predefined); /* object_find() no longer finds it */

/* For an object that is kept for reuse: its handle becomes stale, and it gets the slot's next one. object_find() finds
 * that once `kind` is set again. */
void object_recycle(struct object *object);

/* Returns the object's handle, which is allocated on first use. For NULL, returns the kind's null handle. */
uintptr_t object_get_handle(enum kind kind, void *any);

/* An object outlives its handles while others hold it, so a second free through a copy of a handle would drop one of
 * their references. object_give() is object_get_handle() for a handle that the program must free. object_take_back()
 * comes before that free, and is false if the program has none left. */
uintptr_t object_give(enum kind kind, void *any);
bool object_take_back(void *any);

/* The error for an argument that object_find() did not find. */
int fail_handle(enum kind kind, const char *argument, uintptr_t handle) __attribute__((cold));

/* Calls `visit` with each object of that kind that was made at run time and has a handle. */
void objects_visit(enum kind kind, void (*visit)(void *object));

/* object_hold() adds a reference and returns its argument, and object_release() drops one. Both accept NULL. */
static inline void *object_hold(void *any)
{
    struct object *object = any;
    if (object && !object->predefined)
        atomic_fetch_add_explicit(&object->references, 1, memory_order_relaxed);
    return any;
}
void object_release(void *any);

/* Guards the handle table and other state that threads share. Never held while waiting or calling the program. */
void face_lock(void);
void face_unlock(void);

/* ---- attribute.c ---- */

/* What MPI_COMM_DUP_FN does. */
MPI_Comm_copy_attr_function attribute_duplicate;

int attributes_copy(struct object *from, struct object *to);
int attributes_delete(struct object *object);

/* attributes_delete() for the start of a destructor, which cannot return an error. */
void attributes_destroy(struct object *object);

/* MPI_Comm_get_attr and its like, for a key that the program created. */
int attribute_get(struct object *object, int keyval, void *attribute_val, int *flag, int type);

/* ---- error.c ---- */

/* Each records the cause as this thread's latest error, and returns the error class. */
int fail(int error_class, const char *format, ...) __attribute__((cold, format(printf, 2, 3)));
int fail_engine(tutti_status status) __attribute__((cold));
int fail_negative(int error_class, const char *argument, MPI_Count value) __attribute__((cold));
int fail_null(const char *argument) __attribute__((cold));
int fail_unsupported(const char *chapter) __attribute__((cold));
const char *error_cause(void);
enum { CAUSE_BYTES = 1280 }; /* for the engine's longest text, which has 1,024, and what this face puts before it */

static inline bool is_inside_character(char byte)
{
    return (byte & 0xc0) == 0x80;
}

/* The length of the whole UTF-8 characters in the first `most` bytes. UP_TO() gives the arguments of a "%.*s". */
int text_fit(const char *text, int most);
#define UP_TO(most, text) text_fit(text, most), text

enum phase { UNINITIALIZED, RUNNING, FINALIZED };
int require_phase(enum phase wanted);

/* Records the MPI function that raises the latest error. */
void error_set_function(const char *function);

/* Appends ": FUNCTION: CAUSE" to `text` if this thread's latest raised error has that class. */
void error_append_latest(int error_class, char *text, int capacity);

/* mpi_error_string() for a string of any capacity. */
int error_describe(int errorcode, char *string, int capacity);

static inline int engine_result(tutti_status status)
{
    return status == TUTTI_OK ? MPI_SUCCESS : fail_engine(status);
}

/* Whether a death or a revocation caused the error. Only a process that tolerates faults has these classes. */
static inline bool is_fault(int error)
{
    return error == MPIX_ERR_PROC_FAILED || error == MPIX_ERR_REVOKED;
}

/* For the calls that free something, which a fault must not prevent. */
static inline int ignore_fault(int error)
{
    return is_fault(error) ? MPI_SUCCESS : error;
}

/* A barrier of the ranks that are alive, which works on a revoked communicator too. Does nothing unless the process
 * tolerates faults. */
int meet_survivors(tutti_comm *tutti);

/* A collective that spreads errors. A rank with an error returns its own, and every other rank returns that of the
 * lowest rank that has one. */
int error_share(tutti_comm *tutti, int error);

/* ---- errhandler.c ---- */

/* Sends this call's error to the handler of `owner`. For calls such as MPI_Wait, whose arguments include no
 * communicator, window, file or session. */
void error_set_owner(void *owner);

/* For a call that returns MPI_ERR_IN_STATUS: its handler gets this error of a request instead, which it can act on. */
void error_set_handler_code(int error);

/* Runs the error handler of `owner`, or the default handler if `owner` is NULL. */
int error_raise(const char *function, void *owner, int error) __attribute__((cold));

/* For a call that creates an object of that kind with `handler`, which is run with the null handle. NULL stands for the
 * default handler. */
int error_raise_for_new(const char *function, enum kind kind, struct errhandler *handler, int error)
    __attribute__((cold));
int error_raise_engine(const char *function, MPI_Comm comm, tutti_status status) __attribute__((cold));

/* `function` is the language binding's adapter, and `state` the program's function. A file's adapter takes an
 * MPI_File. */
struct errhandler {
    struct object object;
    enum kind owner_kind;                      /* KIND_COUNT if it suits any kind of object */
    MPIX_Comm_errhandler_function_x *function; /* NULL in a predefined handler, and for a function in C */
    MPIX_Destructor_function *destructor;      /* or NULL */
    void *state;
};

/* Sets a new object's handler: `chosen`, or MPI_ERRORS_ARE_FATAL for NULL. */
void errhandler_init(struct object *object, struct errhandler *chosen);

extern struct object null_file; /* has the handler of MPI_FILE_NULL */

/* ---- error_code.c ---- */

extern int last_used_error_code;

/* ---- info.c ---- */

/* Returns NULL if `info` is NULL or lacks the key. The string is valid until the key is next changed. */
const char *info_value(const struct info *info, const char *key);
struct info *info_create(void);
struct info *info_copy(const struct info *info); /* a copy of NULL is empty */
void info_put(struct info *info, const char *key, const char *value);
void info_put_number(struct info *info, const char *key, long long value);
bool info_is(const struct info *info, const char *key, const char *word); /* ignores case and outer spaces */
void info_describe_environment(void);                                     /* fills MPI_INFO_ENV */

/* ---- file/, window/ ---- */

/* For MPI_Finalize: destroy the engine communicators of the files and windows that the program has not freed. */
void files_close_all(void);
void windows_close_all(void);

/* Returns whether `keyval` is a predefined key of windows, and if so sets *value. */
bool win_predefines(struct win *win, int keyval, void **value);

/* ---- memory.c ---- */

/* Allocates memory that the host's other ranks can map, or private memory if that fails. Free it with
 * mpi_free_mem(). */
int mappable_allocate(size_t bytes, void *address);

/* Maps another rank's memory by its tutti_mem_key(). Returns NULL if that is impossible, and the caller must then
 * use messages. */
void *mappable_find(tutti_comm *tutti, int rank, size_t key, size_t bytes);

/* ---- watcher.c: only a process that tolerates faults starts it ---- */

int watcher_start(void);
void watcher_stop(void); /* does nothing if it has not started */

/* The program cannot revoke an engine communicator that is private to the face, so the watcher does: once `parent` is
 * revoked or, if that is NULL, once `tutti` has lost a rank. Call watcher_remove() before destroying either. */
void watcher_add(tutti_comm *tutti, tutti_comm *parent);
void watcher_remove(const tutti_comm *tutti);

/* Revokes those that are due, without waiting for the watcher's next round. */
void watcher_spread_faults(void);

/* ---- process.c ---- */

struct process {
    tutti_comm *world; /* all ranks of the job; NULL unless MPI_Init or a session has started it */
    int rank, size;
    int appnum;                    /* or -1 */
    unsigned long long name_scope; /* of published names: the same in a job and in all that it spawns */
    int thread_level;
    _Atomic enum phase phase; /* of MPI_Init and MPI_Finalize */
    bool serial;              /* below MPI_THREAD_MULTIPLE and with no session, so some locks can be skipped */
    bool may_have_devices, is_spawned;
    atomic_bool uses_shadows; /* it has started a nonblocking collective since its last split */
    bool tolerates_faults; /* ULFM is on. MPI_COMM_WORLD is then a copy of `world`, which the program cannot revoke. */
};
extern struct process process;

/* Prints the cause, tells it to the other ranks, and exits. */
_Noreturn void process_abort(const char *function, const char *cause, int status);

/* The same, but if the process tolerates faults, only the ranks of `comm` end. NULL stands for the whole job. */
_Noreturn void process_abort_comm(const struct comm *comm, const char *function, const char *cause, int status);

/* Ends this process if it tolerates faults and another rank has aborted it. */
void process_obey_abort(void);

/* ---- thread.c ---- */

/* The thread takes no signals. */
int thread_start(pthread_t *thread, void *(*run)(void *argument), void *argument);

/* ---- alloc.c ---- */

static inline void *require_memory(void *memory)
{
    if (!memory)
        process_abort("MPI", "out of memory", MPI_ERR_NO_MEM);
    return memory;
}

/* Memory for bookkeeping: if there is none, these abort the job. allocate() zeroes it. Buffers whose size depends on
 * a message come from buffer_allocate(), which returns an error instead. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull, malloc));
void *reallocate(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
void *duplicate(const void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
char *text_duplicate(const char *text) __attribute__((returns_nonnull));
int buffer_allocate(size_t bytes, void *buffer_address);

/* Copies as much as fits, always NUL-terminated, and returns the length of the copy. */
int text_copy(char *to, size_t capacity, const char *from);

/* ---- init.c ---- */

/* Joins the job for a session, until the process exits. */
int process_join_until_exit(void);

/* ---- tool/: MPI_T, which has one lock for all of its calls ---- */

void tool_lock(void);
void tool_unlock(void);
bool tool_is_initialized(void);

/* ---- What the entry points pass ---- */

/* The caller for an entry point that has registered *function, and that returns to `site`. A site alone in
 * tutti_current_caller comes first: Fortran's entry point has put it there, and then called C's. */
static ALWAYS_INLINE tutti_caller caller_of(const tutti_caller *function, const void *site)
{
    tutti_caller caller = tutti_current_caller > 0 ? tutti_current_caller : (intptr_t)site;
    return caller | *function;
}

/* Has the engine's reports name `caller`, until caller_leave() is given the result. */
static ALWAYS_INLINE tutti_caller caller_enter(tutti_caller caller)
{
    tutti_caller outer = tutti_current_caller;
    tutti_current_caller = caller;
    return outer;
}

static ALWAYS_INLINE void caller_leave(tutti_caller outer)
{
    tutti_current_caller = outer;
}

enum form { BLOCKING, NONBLOCKING, PERSISTENT };
enum send_mode { SEND_STANDARD, SEND_SYNCHRONOUS, SEND_BUFFERED };
enum file_pointer { EXPLICIT, INDIVIDUAL, SHARED };
enum flushing { FLUSH_LOCAL, FLUSH_REMOTE, FLUSH_AND_UNLOCK };
enum tool_list { TOOL_CATEGORIES, TOOL_CVARS, TOOL_PVARS, TOOL_NOTHING };
enum pvar_control { PVAR_START, PVAR_STOP, PVAR_RESET };
enum group_operation { GROUP_UNION, GROUP_INTERSECTION, GROUP_DIFFERENCE };

/* An array of int, or in a large-count form one of MPI_Count or MPI_Aint. */
struct integers {
    const void *values;
    bool is_large;
};
#define INTEGERS(array) ((struct integers){(array), sizeof *(array) > sizeof(int)})

static inline MPI_Count integer_at(struct integers array, MPI_Count index)
{
    return array.is_large ? ((const MPI_Aint *)array.values)[index] : ((const int *)array.values)[index];
}

static inline int count_narrow(MPI_Count count)
{
    return count > INT_MAX ? MPI_UNDEFINED : (int)count;
}

#include "implementations.h"

#pragma GCC visibility pop

#endif
