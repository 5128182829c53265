/* What the files of the NCCL and MCCL faces share. */
#ifndef FACE_H
#define FACE_H

#include "export.h"

#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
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
    ncclRedOp_t handle; /* no other in the process has it, so one from another communicator is noticed */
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
    COMM_HALTED, /* by a shrink that aborts */
    COMM_REVOKED,
    COMM_FINALIZED,
};

struct ncclComm {
    tutti_comm *engine;
    _Atomic enum comm_state state;
    struct job *_Atomic job; /* the nonblocking group that it is still in, or NULL */
    bool is_blocking;
    tutti_device device;   /* on the host too, its index is the one that the program gave */
    bool finishes_first;   /* its device's work, when it ends */
    atomic_int references; /* the program's, and one for each note in a group */
    atomic_bool is_ended;

    pthread_mutex_t lock; /* of the two lists */
    struct premul *premuls;
    struct registration *registrations;
};

/* What a group has to see to when it ends. */
struct note {
    struct note *next;
    enum note_kind { NOTE_SEND_TO_SELF, NOTE_RECV, NOTE_MADE, NOTE_BUSY, NOTE_DESTROY } kind;
    ncclComm_t comm;
    ncclComm_t *output; /* where the program has one that is made */
    bool is_blocking;   /* the call that makes it, or keeps it busy */
    bool is_with_self;  /* a message, as are the rest */
    size_t bytes;
    tutti_envelope envelope;
    tutti_request *attachment; /* of one that is made */
};

/* ---- error.c ---- */

/* This thread's first error since its outermost group started. */
extern _Thread_local ncclResult_t first_error;

/* Each sets the last error, and spoils this thread's group. `call` is the exported function's __func__. */
ncclResult_t refuse(const char *call, ncclResult_t result, const char *format, ...)
    __attribute__((cold, format(printf, 3, 4)));
ncclResult_t engine_error(const char *call, tutti_status status) __attribute__((cold));

/* Only sets the last error, to the engine's. */
ncclResult_t engine_cause(tutti_status status);

static inline ncclResult_t from_engine(const char *call, tutti_status status)
{
    return likely(status == TUTTI_OK) ? ncclSuccess : engine_error(call, status);
}

/* `pointer` is one of the parameters of `call`. */
#define check_pointer(call, pointer) \
    ((pointer) ? ncclSuccess : (refuse(call, ncclInvalidArgument, #pointer " is NULL"), ncclInvalidArgument))

/* ---- async.c ---- */

static inline bool is_management(const struct note *note)
{
    return note->kind == NOTE_MADE || note->kind == NOTE_BUSY;
}

/* Ranks on the host attach too, since others may have devices. A failure shows in the communicator's state. */
void start_attachments(struct note *notes);

/* Starts the engine's group without waiting for it. Returns ncclInProgress, or an error. */
ncclResult_t job_start(const char *call, struct note *notes);

/* Moves a communicator's job on, and tells whether it has none left. */
bool job_is_over(ncclComm_t comm);
void job_abandon(ncclComm_t comm);

/* ---- comm.c ---- */

/* The calling thread's, or the host if it has none of the face's vendor and TUTTI_DEVICE does not ask for one. */
ncclResult_t current_device(const char *call, tutti_device *device);

ncclComm_t comm_allocate(bool is_blocking, tutti_device device); /* NULL if there is no memory */
void comm_release(ncclComm_t comm);

/* Destroys the engine's communicator and drops the program's reference, unless that has been done. */
void comm_end(ncclComm_t comm);

/* Refuses a communicator that is NULL or in progress. The second also refuses one that takes no operations. */
ncclResult_t comm_check(const char *call, ncclComm_t comm);
ncclResult_t comm_check_open(const char *call, ncclComm_t comm);

/* Fails if the communicator has been revoked or finalized. */
ncclResult_t comm_check_not_ending(const char *call, ncclComm_t comm);

/* Unlinks, deregisters and frees *link. */
void registration_remove(struct registration **link);

/* ---- group.c ---- */

extern _Thread_local struct group {
    int depth;
    bool has_data; /* a collective or a message */
    struct note *notes;
} group;

/* A call that needs a note runs between these two, as a group of its own if it is in no other. */
ncclResult_t group_enter(const char *call);
ncclResult_t group_leave(const char *call, ncclResult_t result);

/* NULL, with the call refused, if there is no memory. */
struct note *group_note(const char *call, enum note_kind kind, ncclComm_t comm);

ncclResult_t check_received(const char *call, const tutti_envelope *envelope, size_t bytes);

#endif
