/* Diagnosis: the flight recorder, status queries, and the text that names a culprit. It is best effort. It knows a
 * communicator only as a team, and through the events that the owner (src/comm) reports here. Every call needs the
 * engine's lock, unless it says otherwise. */
#ifndef DIAG_DIAG_H
#define DIAG_DIAG_H

#include "coll/team.h"
#include "diag/report.h"

enum diag_control_kind {
    CONTROL_FINAL_REPORT = CONTROL_CLOSED + 1,
    CONTROL_STALL_LOGGED,
    CONTROL_CAUSE,
    CONTROL_QUERY,
    CONTROL_REPORT,
    CONTROL_DIAG_END /* the owner numbers its own kinds from here */
};

/* Why a status query is made. A rank that answers a query skips its own for the same purpose. */
enum query_purpose { QUERY_DEADLOCK, QUERY_STALL, QUERY_FAILURE, QUERY_USER };

/* What has become of a rank. From FATE_EXITED on, it is lost. */
enum fate {
    FATE_PRESENT,
    FATE_UNSEEN, /* in an observed communicator, its process is not known, so no report speaks of it */
    FATE_LEFT,   /* it has destroyed the communicator */
    FATE_EXITED,
    FATE_DESERTED,  /* it had left when an agreement needed it */
    FATE_EVICTED,   /* by a quorum; its witness could not reach it */
    FATE_NO_QUORUM, /* it has withdrawn, as in the next two; it could not reach its witness */
    FATE_CUT_LINK,  /* its witness is the other end */
    FATE_OWN_LIMIT,
    FATES
};

/* One rank of one communicator. */
struct diag_comm {
    const struct team *team;
    void (*fail_everywhere)(struct diag_comm *comm, tutti_status status, const char *cause);
    bool may_diverge; /* it tolerates losses and has had one, so a right program's ranks may make different calls */

    /* The owner keeps these up to date. */
    uint64_t id;           /* the communicator's, the same on all ranks; 0 until the members are known */
    uint64_t bootstrap_id; /* stands for `id` until then; the same on ranks that share a tutti_id */
    bool is_created, is_revoked, is_shrunk, has_devices;
    _Atomic int thread; /* the one whose stack is the rank's, from gettid(); at first, the one that has opened it */
    bool is_observed;   /* its calls are another library's, which its failure does not end */
    bool is_queued;     /* it is observed, and has a call that its stream has yet to reach */
    struct diag_member {
        enum fate fate; /* set by diag_note_fate() */
        int witness;
        _Atomic double awaited_seconds;
        struct report *final_report;
    } * members;

    /* The rest is private to src/diag. */
    struct list in_all;
    uint32_t serial;        /* numbers the communicators of this process, from 1 */
    tutti_status failure;   /* TUTTI_OK until the communicator has failed */
    char note[ERROR_BYTES]; /* the cause of the failure, or what the creation is waiting for */
    struct recovery {
        uint64_t last_fault;       /* the number of its latest failure or loss; 0 if it has had none */
        uint64_t faults_at_open;   /* of the whole process */
        uint64_t calls_at_failure; /* its own, when any communicator of the process last failed */
    } recovery;
    struct current_wait {
        struct wait wait;
        const void *waiter; /* identifies the wait; NULL if there is none */
        uint64_t number;    /* the last collective that had started */
        double noted_at;
    } waits[WAIT_KINDS]; /* the longest of each kind */
    struct diagnosis {
        struct query *query;
        enum query_purpose purpose;
        double queried_at[QUERY_USER]; /* when any rank last started a query, by purpose */
        double quiet_until;            /* no query of a stall starts before then */
        int deferrals;                 /* how often in a row a stall's warning was put off */

        /* The failure that is being explained. */
        tutti_status status; /* TUTTI_OK if no failure is being explained */
        uint64_t number;     /* a collective whose arguments are known to differ, or 0 */
        int other_rank;      /* whose call that differs from, or NOBODY */
        double started_at, due;
        bool is_reporter;
        struct timer timer, deadline;

        struct finding *finding; /* a warning or a cause that waits for its suspects' stacks; or NULL */
    } diagnosis;
    struct recorder recorder; /* needs no lock */
};

/* Called without the lock when the engine starts and stops. diag_close() must follow unless engine->diag is NULL. */
tutti_status diag_open(struct engine *engine);
void diag_close(struct engine *engine);

/* Completes queries, on each turn of the service thread. Releases the lock while it writes a trace. */
void diag_progress(struct engine *engine);

/* While this holds, no team may change its size. */
bool diag_is_querying(const struct engine *engine);

/* ---- Events ---- */

/* Before diag_comm_open(), set `team` and `fail_everywhere` and zero the rest. The owner allocates `members`, and
 * diag_comm_free() frees them. A failure after diag_comm_close() is that of the destroy, and no fault. */
void diag_comm_open(struct diag_comm *comm);
void diag_comm_close(struct diag_comm *comm);
void diag_comm_free(struct diag_comm *comm); /* needs no lock */

void diag_note_creation(struct diag_comm *comm, const char *awaited);
void diag_note_failure(struct diag_comm *comm, tutti_status status, const char *cause);
void diag_note_fate(struct diag_comm *comm, int rank, enum fate fate, int witness);
void diag_receive(struct diag_comm *comm, const struct control_message *message, int sender);

/* Called regularly during a long wait, and may start a query. `waiter` is any pointer that identifies the wait. */
void diag_note_wait(struct diag_comm *comm, enum wait_kind kind, const void *waiter, const struct wait *wait);
void diag_forget_wait(struct diag_comm *comm, enum wait_kind kind, const void *waiter);

/* A destroy has waited `seconds` for `peer`; NULL ends the wait. A destroyed communicator answers no query, so the wait
 * is shown in another communicator that has `peer`. Otherwise a rank that waits there would blame this process. */
void diag_note_destroy(struct engine *engine, const void *waiter, const struct peer *peer, double seconds);

/* Before a destroy: sends this rank's last calls to its peers, which may yet find a mismatch in them. */
void diag_send_final_report(struct diag_comm *comm);

/* ---- Failures. Within about a second, each call leads to fail_everywhere() with the best cause found ---- */

/* `cause` is used unless a better one is found. With `is_certain`, the ranks are queried only for the trace file. */
void diag_explain(struct diag_comm *comm, tutti_status status, const char *cause, bool is_certain);

/* This rank's current collective, `call`, does not match that of `rank`. `call` may be NULL. */
void diag_explain_mismatch(struct diag_comm *comm, const struct call *call, int rank);

/* `hash` is `rank`'s recorder_hash() of collective `number`. Explains a mismatch if it differs from this rank's. */
void diag_compare(struct diag_comm *comm, int rank, uint64_t number, uint64_t hash);

/* ---- Text, which lasts as that of TEXT() does ---- */

/* `allreduce #412 on "world"`. For a collective, the recorder's last entry overrides `kind`. For any other,
 * tutti_current_caller does. */
#define OPERATION_TEXT(comm, kind) text_of_operation(EMPTY_TEXT, comm, kind)
char *text_of_operation(char text[ERROR_BYTES], struct diag_comm *comm, unsigned kind);

/* RANK_TEXT_AT() for a member. LOSS_TEXT() adds what became of that rank, like " exited". */
#define MEMBER_TEXT(team, rank) text_of_member(EMPTY_TEXT, team, rank)
#define LOSS_TEXT(comm, rank) text_append_ending(MEMBER_TEXT((comm)->team, rank), comm, rank)
char *text_of_member(char text[ERROR_BYTES], const struct team *team, int rank);
char *text_append_ending(char text[ERROR_BYTES], const struct diag_comm *comm, int rank);

/* ---- For the program ---- */

/* Without the lock. */
tutti_status diag_counters_each(struct engine *engine, void (*visit)(const tutti_counter *counter, void *context),
                                void *context);

/* For tutti_counter_total(). The engine need not be running, but must not start or stop meanwhile. */
tutti_status diag_counter_total(struct engine *engine, int index, tutti_counter *total);

/* For peers_collect(): keeps a peer's traffic in those totals. */
struct traffic;
void diag_end_traffic(const struct traffic *traffic, void *engine);

/* A query of all ranks for their last calls. `is_complete` is set, under the lock, within about a second. */
struct trace_query {
    struct engine *engine;
    struct snapshot snapshot;
    bool is_complete;
};

bool diag_start_trace(struct diag_comm *comm, struct trace_query *trace);

/* Without the lock: writes the calls, with the verdict that `tutti status` would give, and frees the snapshot. */
tutti_status diag_write_trace(struct trace_query *trace, const char *path);

#endif
