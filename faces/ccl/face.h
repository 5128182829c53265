/* What the files of the NCCL and MCCL faces share. */
#ifndef FACE_H
#define FACE_H

#include "export.h"

#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <tutti.h>

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

#ifdef FACE_IS_MCCL
#define FACE_VENDOR TUTTI_MUSA
#else
#define FACE_VENDOR TUTTI_CUDA
#endif

struct premul {
    struct premul *next;
    ncclRedOp_t handle; /* unique in the process, so an operator of another communicator is detected */
    ncclDataType_t datatype;
    const void *scalar;
    uint64_t copy;
};

struct registration {
    struct registration *next;
    tutti_region *region;
};

enum comm_state {
    COMM_OPEN,
    COMM_SUSPENDED,
    COMM_SHRINK_ABORTED, /* the parent of a shrink with NCCL_SHRINK_ABORT */
    COMM_REVOKED,
    COMM_FINALIZED,
};

struct ncclComm {
    tutti_comm *tutti;
    _Atomic enum comm_state state;
    struct async_group *_Atomic async; /* the nonblocking group that keeps it in progress, or NULL */
    bool is_blocking;
    tutti_device device;    /* even on the host, the index is the one that the program gave */
    bool sync_on_destroy;   /* wait for the device's work before destroying */
    atomic_int references;  /* the program's, and one for each task in a group */
    atomic_bool is_aborted; /* the destroy must be prompt */
    atomic_bool is_destroyed;
    atomic_uint last_group; /* the number of the last group that has held work on it */

    pthread_mutex_t close_lock; /* guards is_closed, and is held while the engine's communicator is being closed */
    bool is_closed;

    pthread_mutex_t lock; /* guards premuls and registrations */
    struct premul *premuls;
    struct registration *registrations;
};

/* Work that a group does when it ends: check a message, attach a new communicator to its device, keep a communicator in
 * progress (TASK_BUSY), or destroy one. */
struct task {
    struct task *next;
    enum task_kind { TASK_SEND_TO_SELF, TASK_RECV, TASK_CREATE, TASK_BUSY, TASK_DESTROY } kind;
    ncclComm_t comm;
    ncclComm_t *output; /* TASK_CREATE: the program's variable for the new communicator */
    bool is_blocking;   /* TASK_CREATE and TASK_BUSY: whether the call blocks */
    bool is_with_self;  /* this field and the next two are for messages */
    size_t bytes;
    tutti_envelope envelope;
    tutti_request *attach_request; /* TASK_CREATE: from tutti_comm_attach() */
};

static inline void caller_restore(const tutti_caller *outer)
{
    tutti_current_caller = *outer;
}

/* Until the block ends, the engine records its operations with the place in the program that has made this call. Only
 * for an exported function, or one that is always inlined into those. */
#define KEEP_SITE()                                                                                   \
    __attribute__((cleanup(caller_restore), unused)) const tutti_caller outer = tutti_current_caller; \
    tutti_current_caller = (intptr_t)__builtin_return_address(0)

/* ---- error.c ---- */

/* This thread's first error since its outermost group started. */
extern _Thread_local ncclResult_t first_error;

/* Both set the last error and first_error, which fails this thread's group. `call` is the exported function's
 * __func__. */
ncclResult_t fail(const char *call, ncclResult_t result, const char *format, ...)
    __attribute__((cold, format(printf, 3, 4)));
ncclResult_t engine_error(const char *call, tutti_status status) __attribute__((cold));

/* Sets the last error to the engine's, without logging it or failing the group. */
ncclResult_t record_engine_error(tutti_status status);

static inline ncclResult_t from_engine(const char *call, tutti_status status)
{
    return likely(status == TUTTI_OK) ? ncclSuccess : engine_error(call, status);
}

/* `pointer` is one of the parameters of `call`. */
#define check_pointer(call, pointer) \
    ((pointer) ? ncclSuccess : (fail(call, ncclInvalidArgument, #pointer " is NULL"), ncclInvalidArgument))

/* ---- async.c ---- */

static inline bool is_lifecycle_task(const struct task *task)
{
    return task->kind == TASK_CREATE || task->kind == TASK_BUSY;
}

/* Starts to attach each new communicator to its device. Attaching is collective, so ranks on the host do it too. A
 * failure shows in the communicator's status. */
void start_attaching(struct task *tasks);

/* Starts the engine's group without waiting for it. Returns ncclInProgress, or an error. */
ncclResult_t async_start(const char *call, struct task *tasks);

/* async_poll() tests the communicator's nonblocking group, and returns true once there is none pending. async_release()
 * drops the communicator's reference to that group. */
bool async_poll(ncclComm_t comm);
void async_release(ncclComm_t comm);

/* ---- comm.c ---- */

/* The calling thread's device. It is the host if the thread has no device of the face's vendor, unless TUTTI_DEVICE
 * asks for one. */
ncclResult_t current_device(const char *call, tutti_device *device);

ncclComm_t comm_alloc(bool is_blocking, tutti_device device); /* NULL if there is no memory */
void comm_release(ncclComm_t comm);

/* Ends the communicator's operations, unless that has been done. Another thread may be in comm_destroy(). */
void comm_close(ncclComm_t comm);

/* Destroys the engine's communicator and drops the program's reference, unless that has been done. */
void comm_destroy(ncclComm_t comm);

/* Both fail if the communicator is NULL or in progress. comm_check_open() also fails unless its state is COMM_OPEN. */
ncclResult_t comm_check(const char *call, ncclComm_t comm);
ncclResult_t comm_check_open(const char *call, ncclComm_t comm);

/* Fails if the communicator has been revoked or finalized. */
ncclResult_t comm_check_not_ending(const char *call, ncclComm_t comm);

/* Unlinks, deregisters and frees *link. */
void registration_remove(struct registration **link);

/* ---- group.c ---- */

extern _Thread_local struct group {
    int depth;
    bool has_data;   /* a collective or a message */
    unsigned number; /* tells it from the process's other groups */
    struct task *tasks;
} group;

static inline void group_note_work(ncclComm_t comm)
{
    atomic_store_explicit(&comm->last_group, group.number, memory_order_relaxed);
}

/* Only one thread at a time may make calls that start work on a communicator. */
static inline bool group_has_work(ncclComm_t comm)
{
    return group.depth && comm->last_group == group.number;
}

/* A call that adds a task runs between group_enter() and group_leave(). Outside any group, that makes it a group of its
 * own. */
ncclResult_t group_enter(const char *call);
ncclResult_t group_leave(const char *call, ncclResult_t result);

/* If there is no memory, fails the call and returns NULL. */
struct task *group_add_task(const char *call, enum task_kind kind, ncclComm_t comm);

ncclResult_t check_received(const char *call, const tutti_envelope *envelope, size_t bytes);

#endif
