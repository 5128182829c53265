/* A communicator: one rank's team, its queue of collectives, and what it knows of failures.
 *
 * The files of src/comm call each other in one direction, each only those before it: comm, fault, suspicion, exclusion,
 * agree, members, host_arena, create, watchdog, job_abort, events, queue, progress, service, engine, lifetime, request,
 * and then the entry points. The protocols in eviction and consensus know no communicator. */
#ifndef COMM_COMM_H
#define COMM_COMM_H

#include "diag/diag.h"

/* Whether a shrink has left a rank out, and whether its parent had failed, lost a rank or been revoked. */
enum exclusion { INCLUDED, EXCLUDED, EXCLUDED_IN_RECOVERY };

/* What this rank knows of another. */
struct member {
    uint32_t left_as; /* n if this rank saw it leave as the nth, else 0. By then all that it sent has been received. */
    uint32_t lost_as; /* n if it was the nth that this rank knew to be lost, else 0 */
    bool is_pinged;   /* by the watchdog, with no reply yet */

    /* fault.c's own: the values of the communicator's `news` when its fate was noted, and when it was last told. */
    uint32_t noted_at, told_at;

    /* exclusion.c's own. */
    enum exclusion exclusion, pending_exclusion; /* of it, by this rank's shrinks: those past, and the one under way */
    enum exclusion its_exclusion;                /* of this rank */
    bool is_notified, owes_reply;
    double notice_arrived_at; /* in seconds since the shrink began, or 0 */

    /* agree.c's own: the numbers of the last shrinks that listed it. */
    uint32_t committed_shrink, aborted_shrink;
};

/* A rank's call of tutti_comm_abort_job(). */
struct job_abort {
    int32_t rank; /* its global rank, if it has one */
    uint8_t is_set, status;
    uint8_t follows_loss; /* that rank knew of a lost one */
    uint8_t unused;
};

struct tutti_comm { /* NOLINT(clang-analyzer-optin.performance.Padding): its fields are grouped by owner */
    struct engine *engine;
    struct team team;
    atomic_bool is_open;   /* to new operations */
    atomic_bool is_driven; /* by the one thread that may step the team's collectives */
    atomic_bool has_queue; /* queued collectives or a proxy, so that no collective may bypass the queue */
    struct proxy *proxy;   /* NULL unless a rank has a device */

    _Atomic tutti_status status; /* TUTTI_PENDING during creation; `cause` is fixed once this is an error */
    atomic_bool is_created;      /* its creation succeeded; a later failure does not clear this */
    atomic_int rank, size;       /* -1 until they are known */
    _Atomic uint32_t left_count;
    atomic_bool collectives_have_failed; /* along with the communicator, or alone if it tolerates losses */
    atomic_bool has_new_loss;            /* one that the program has not acknowledged */
    atomic_bool is_told;                 /* the program has had its failure as a result, or has caused it */
    bool is_attached;
    bool is_inherited; /* by a forked child, where every call on it fails */

    /* The rest needs the engine's lock. */
    size_t references; /* the handle's, and one for each request; only the program's threads hold any */
    struct list queue; /* collectives that are not complete */
    struct list in_all, in_queued, in_events;
    struct member *members; /* NULL until they are known */
    struct creation *creation;
    double timeout;
    bool is_closed;
    bool is_hurried;   /* by tutti_comm_abandon(); only the destroying thread uses this, so it needs no lock */
    bool is_abortive;  /* it was destroyed after a failure or with work pending, so its messages need not arrive */
    uint64_t children; /* so far, for their names */

    bool needs_review; /* something has changed on which any of its agreements may depend */
    bool tolerates_losses;
    uint32_t acknowledged; /* losses */

    /* fault.c's own. */
    bool *is_gone;      /* by rank: it has left or is lost, by this rank's own evidence or by report */
    uint32_t news;      /* counts what this rank has had to tell */
    uint32_t failed_at; /* the value of `news` at the last failure that is for all ranks, or 0 */
    bool has_failed_everywhere;
    uint32_t lost_count; /* of other ranks */
    double lost_since;   /* the time of the last loss */
    int first_lost;
    char *loss_text;         /* of the first */
    tutti_status withdrawal; /* why this rank can take part in no agreement, once it is lost itself */
    char *withdrawal_text;
    char collective_cause[ERROR_BYTES];
    struct job_abort job_abort; /* the first that this rank has learned of */

    /* suspicion.c's own. */
    struct eviction *eviction; /* NULL until a rank is suspected */
    struct timer eviction_timer;

    bool has_read_notices; /* exclusion.c's own: the shrink under way has read what the excluded ranks had sent */

    /* agree.c's own. */
    struct list all_series;
    void *series_tree; /* the same, by tag */
    struct agree_abort *last_shrink_abort;
    uint32_t past_shrinks, past_flag_agreements;
    uint64_t full_agreements; /* so far, among all ranks */

    /* Both are NULL unless it stands for another library's; see src/comm/observer. */
    tutti_observer *observer;
    void (*receive_for_observer)(tutti_comm *comm, const struct control_message *message, int sender);

    char name[NAME_BYTES];
    char cause[ERROR_BYTES];
    struct diag_comm diag;
};

enum control_kind {
    CONTROL_NEWS = CONTROL_DIAG_END, /* fault.c's */
    CONTROL_EVICTION,                /* suspicion.c's */
    CONTROL_EXCLUSION,               /* exclusion.c's */
    CONTROL_PING,                    /* watchdog.c's */
    CONTROL_PING_REPLY,
    CONTROL_CANCEL, /* a send's token, from cancel.c; events.c answers with one of the next two, and that token */
    CONTROL_CANCEL_DONE,
    CONTROL_CANCEL_REFUSED,
    CONTROL_PROGRESS, /* observer/watch.c's */
    CONTROL_PROBE,
    CONTROL_PROBE_REPLY,
    CONTROL_AGREE, /* agree.c's */
    CONTROL_AGREE_ABORT,
    CONTROL_AGREE_AHEAD,
};

static inline struct peer *comm_peer(const tutti_comm *comm, int rank)
{
    return team_peer(&comm->team, rank);
}

static inline contact_id comm_contact(const tutti_comm *comm, int rank)
{
    return comm->team.members[rank].contact;
}

static inline void comm_hold(tutti_comm *comm)
{
    engine_lock(comm->engine);
    comm->references++;
    engine_unlock(comm->engine);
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

/* comm_error(), as the result of one of the program's calls. A device's streams are held back until then. */
static inline tutti_status comm_report(tutti_comm *comm)
{
    comm->is_told = true;
    return comm_error(comm);
}

static inline bool collectives_have_failed(const tutti_comm *comm)
{
    return load_acquire(&comm->collectives_have_failed); /* pairs with stop_collectives() */
}

/* The same as comm_error(), once its collectives have failed. */
static inline tutti_status collective_error(const tutti_comm *comm)
{
    return comm_has_failed(comm) ? comm_error(comm) : fail(TUTTI_ERR_LOST, "%s", comm->collective_cause);
}

/* The timeout of an operation on `comm`; 0 for none. `own` is the operation's: 0 if it has not been given one, and
 * INFINITY for never. Needs the engine's lock. */
static inline double comm_timeout(const tutti_comm *comm, double own)
{
    return own ? own : comm->timeout;
}

static inline enum fate comm_fate(const tutti_comm *comm, int rank)
{
    return comm->diag.members[rank].fate;
}

static inline bool comm_is_lost(const tutti_comm *comm, int rank)
{
    return comm_fate(comm, rank) >= FATE_EXITED;
}

/* Whether only others have seen the rank leave, and its link is cut. Nobody evicts such a rank, so no wait for it would
 * ever end. */
static inline bool comm_has_left_out_of_reach(const tutti_comm *comm, int rank)
{
    return comm_fate(comm, rank) == FATE_LEFT && team_used_peer(&comm->team, rank) &&
           peer_is_suspected(comm_peer(comm, rank));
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
