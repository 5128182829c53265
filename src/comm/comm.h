/* A communicator: one rank's team, with its queue of collectives and what it knows of failures. */
#ifndef COMM_COMM_H
#define COMM_COMM_H

#include "coll/team.h"
#include "comm/inquiry/diagnosis.h"

/* What this rank knows of another. */
struct member_state {
    uint32_t departure; /* its place among the departures, from 1, once all that it sent has been taken in */
    bool is_lost;       /* by our own evidence or another's word */
    bool is_asked;      /* what it is doing, and has not answered */
    bool is_owed_refusal;
    _Atomic double awaited_seconds;
    struct report *final_report; /* or NULL */
};

struct tutti_comm {
    struct team team;
    atomic_bool is_open;    /* to new operations */
    atomic_bool is_claimed; /* by the one thread that may step the team's collectives */
    atomic_bool has_queue;  /* or a proxy: either way, no collective is run in passing */
    struct proxy *proxy;    /* NULL unless a rank has a device */

    _Atomic tutti_status status; /* TUTTI_PENDING while it is being made; `cause` is fixed once it is an error */
    atomic_bool is_made;         /* and stays so if it fails later */
    atomic_int rank, size;       /* -1 until they are known */
    atomic_int references;       /* the handle's, and one for each request; only the program's threads hold any */
    _Atomic uint32_t departures;
    bool is_attached;
    bool is_inherited; /* by a forked child, where it is only a husk */

    /* The rest needs the engine's lock. */
    struct list queue; /* collectives that are not complete */
    struct list in_all, in_queued, in_noticed;
    struct member_state *members; /* NULL until the members are known */
    uint64_t seat;                /* on this host; 0 if it has none */
    uint64_t comm_id;             /* the same on all ranks; 0 until the members are known */
    uint32_t serial;              /* its number in this process */
    struct creation *creation;
    double timeout;
    bool is_revoked, is_closed, ends_in_haste;
    uint64_t children; /* to name them by */

    struct list proposals;   /* that wait for this rank to start their agreement */
    struct refusal *refusal; /* of the last agreement that failed under this rank's lead */
    uint64_t whole_agreements;
    void *verdict; /* of the shrink that made it, until that has been passed on */

    double lost_since; /* 0 while no rank is known to be lost */
    int first_lost;
    char *loss_text;
    struct diagnosis diagnosis;

    char name[64];
    char cause[ERROR_BYTES];

    struct recorder recorder; /* which needs no lock */
};

enum control_kind {
    CONTROL_FAILED = CONTROL_CLOSED + 1,
    CONTROL_LOST,
    CONTROL_QUESTION,
    CONTROL_ANSWER,
    CONTROL_LAST_WORDS,
    CONTROL_LOGGED,
    CONTROL_FINDING,
    CONTROL_QUERY,
    CONTROL_REPORT,
    CONTROL_PROPOSAL, /* this and the rest are a agreement's */
    CONTROL_REMINDER,
    CONTROL_VERDICT,
    CONTROL_REFUSAL,
};

/* Starts the engine if need be. The communicator is TUTTI_PENDING, and has no members. */
tutti_status comm_create(tutti_comm **created, tutti_comm *parent);

static inline void comm_hold(tutti_comm *comm)
{
    atomic_fetch_add_explicit(&comm->references, 1, memory_order_relaxed);
}

/* Without the engine's lock. It leaves the last error as it is. */
void comm_release(tutti_comm *comm);

/* Why a communicator, which may be NULL, takes no operation. `argument` is its name in the call. */
tutti_status comm_explain(tutti_comm *comm, const char *argument) __attribute__((cold));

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

/* A rank that may not have all that was sent to it, or NOBODY. Asks all such to confirm. Needs the engine's lock. */
int comm_flush(tutti_comm *comm);

/* Whether it has an operation that is not complete. Needs the engine's lock, as does the list. */
bool comm_is_busy(const tutti_comm *comm);
extern struct list all_comms;

/* NULL if it has been destroyed. Needs the engine's lock. */
tutti_comm *comm_find(uint32_t serial);

/* In a forked child. */
void comms_disinherit(void);

#endif
