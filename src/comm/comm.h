/* A communicator: one rank's team, its queue of collectives, and what it knows of failures.
 *
 * The files of src/comm call each other in one direction, each only those before it: comm, fault, agree, create,
 * watchdog, events, queue, progress, service, engine, lifetime, request, and then the entry points. */
#ifndef COMM_COMM_H
#define COMM_COMM_H

#include "diag/diag.h"

/* What this rank knows of another. */
struct member {
    uint32_t left_as;   /* n if it was the nth to leave, else 0. By then all that it sent has been received. */
    bool is_lost;       /* by this rank's own evidence, or another's report */
    bool is_pinged;     /* by the watchdog, with no reply yet */
    bool is_owed_abort; /* of an agreement that this rank led, and that it had not joined yet */
};

struct tutti_comm {
    struct engine *engine;
    struct team team;
    atomic_bool is_open;   /* to new operations */
    atomic_bool is_driven; /* by the one thread that may step the team's collectives */
    atomic_bool has_queue; /* queued collectives or a proxy, so that no collective may bypass the queue */
    struct proxy *proxy;   /* NULL unless a rank has a device */

    _Atomic tutti_status status; /* TUTTI_PENDING during creation; `cause` is fixed once this is an error */
    atomic_bool is_created;      /* its creation succeeded; a later failure does not clear this */
    atomic_int rank, size;       /* -1 until they are known */
    atomic_int references;       /* the handle's, and one for each request; only the program's threads hold any */
    _Atomic uint32_t left_count;
    bool is_attached;
    bool is_inherited; /* by a forked child, where every call on it fails */

    /* The rest needs the engine's lock. */
    struct list queue; /* collectives that are not complete */
    struct list in_all, in_queued, in_events;
    struct member *members; /* NULL until they are known */
    uint64_t shm_handle;    /* from shm_ctrl_alloc(), or 0 */
    struct creation *creation;
    double timeout;
    bool is_closed;
    bool is_hurried;   /* by tutti_comm_abandon(); only the destroying thread uses this, so it needs no lock */
    bool is_abortive;  /* it was destroyed after a failure or with work pending, so its messages need not arrive */
    uint64_t children; /* so far, for their names */

    /* fault.c's own. */
    double lost_since; /* 0 while no rank is known to be lost */
    int first_lost;
    char *loss_text;

    /* agree.c's own. */
    struct list early_requests; /* for agreements that this rank has yet to start or to review */
    struct agree_abort *abort;  /* of the last agreement that failed with this rank as its leader */
    uint64_t full_agreements;   /* so far, among all ranks */
    void *commit;               /* of the shrink that created this communicator, until it has been forwarded */
    size_t commit_bytes;

    char name[NAME_BYTES];
    char cause[ERROR_BYTES];
    struct diag_comm diag;
};

enum control_kind {
    CONTROL_FAILED = CONTROL_DIAG_END, /* fault.c's */
    CONTROL_LOST,
    CONTROL_PING, /* watchdog.c's */
    CONTROL_PING_REPLY,
    CONTROL_AGREE_REQUEST, /* agree.c's */
    CONTROL_AGREE_PING,
    CONTROL_AGREE_COMMIT,
    CONTROL_AGREE_ABORT,
};

static inline struct peer *comm_peer(const tutti_comm *comm, int rank)
{
    return comm->team.members[rank].address.peer;
}

static inline void comm_hold(tutti_comm *comm)
{
    atomic_fetch_add_explicit(&comm->references, 1, memory_order_relaxed);
}

static inline bool comm_has_failed(const tutti_comm *comm)
{
    return load_acquire(&comm->status) > TUTTI_PENDING; /* pairs with comm_fail() */
}

/* Makes a failed communicator's cause the last error. */
static inline tutti_status comm_error(const tutti_comm *comm)
{
    tutti_status status = load_acquire(&comm->status);
    return fail(status, "%s", comm->cause);
}

/* The error for a call on a communicator that is NULL or not open. `argument` is its name in that call. */
tutti_status comm_explain(tutti_comm *comm, const char *argument) __attribute__((cold));

/* ---- These need the engine's lock ---- */

void comm_send_control(const tutti_comm *comm, int rank, enum control_kind kind, const void *data, size_t bytes);

/* Asks the members to acknowledge what this communicator has sent. Returns one that has not yet, or NOBODY. */
int comm_flush(tutti_comm *comm);

/* Whether it has an operation that is not complete. */
bool comm_is_busy(const tutti_comm *comm);

void comm_enqueue(tutti_comm *comm, tutti_request *collective);

/* Has the service thread call events_handle(), for the mailbox's communicator or, with none, for the peer. */
link_listener events_post;

#endif
