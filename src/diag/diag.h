/* Diagnosis: the flight recorder, status queries, and the text that names a culprit. It is best effort, and knows a
 * communicator only as a team and the events that its owner reports here. Every call needs the engine's lock, unless it
 * says otherwise. */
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

/* Why a status query is made. A rank that is queried need not start its own query for the same purpose. */
enum query_purpose { QUERY_DEADLOCK, QUERY_STALL, QUERY_FAILURE, QUERY_USER };

/* One rank of one communicator. */
struct diag_comm {
    const struct team *team;
    void (*fail_everywhere)(struct diag_comm *comm, tutti_status status, const char *cause); /* on all ranks */

    /* The owner keeps these up to date. */
    uint64_t id;           /* the same on all ranks; 0 until the members are known */
    uint64_t bootstrap_id; /* until then, the same on all ranks that were given one tutti_id */
    bool is_created, is_revoked, has_devices;
    struct diag_member {
        bool has_left; /* it has destroyed the communicator, or its process has ended */
        bool is_gone;  /* it has left or is lost, and so answers no query */
        _Atomic double awaited_seconds;
        struct report *final_report;
    } * members;

    /* The rest is src/diag's own. */
    struct list in_all;
    uint32_t serial;        /* its number in this process */
    tutti_status failure;   /* TUTTI_OK until the communicator has failed */
    char note[ERROR_BYTES]; /* why it has failed or is about to, or what its creation waits for */
    struct current_wait {
        struct wait wait;
        const void *waiter; /* NULL if there is no such wait */
        uint64_t number;    /* of a collective */
        double noted_at;
    } waits[WAIT_KINDS]; /* the longest of each kind */
    struct diagnosis {
        struct query *query;
        enum query_purpose purpose;
        double queried_at[QUERY_USER]; /* when any rank last started a query, by purpose */
        double quiet_until;            /* no query of a stall starts before then */
        int deferrals;                 /* of a stall's report, in a row */

        /* The failure that is being explained. */
        tutti_status status; /* TUTTI_OK if there is none */
        uint64_t number;     /* of a collective that is known to differ, or 0 */
        double started_at;
        bool is_reporter;
        struct timer timer, deadline;
    } diagnosis;
    struct recorder recorder; /* needs no lock */
};

/* Without the lock, when the engine starts and stops. diag_close() follows unless engine->diag is NULL. */
tutti_status diag_open(struct engine *engine);
void diag_close(struct engine *engine);

/* For each turn of the service thread. It lets go of the lock while it writes a trace. */
void diag_progress(struct engine *engine);

/* ---- Events ---- */

/* `team` and `fail_everywhere` are set, and the rest is zero. The owner allocates `members`, and diag_comm_free() frees
 * them. */
void diag_comm_open(struct diag_comm *comm);
void diag_comm_close(struct diag_comm *comm);
void diag_comm_free(struct diag_comm *comm); /* needs no lock */

void diag_note_creation(struct diag_comm *comm, const char *awaited);
void diag_note_failure(struct diag_comm *comm, tutti_status status, const char *cause);
void diag_receive(struct diag_comm *comm, const struct control_message *message, int sender);

/* A wait goes on, and may be long enough to report. `waiter` tells it from other waits of its kind. */
void diag_note_wait(struct diag_comm *comm, enum wait_kind kind, const void *waiter, const struct wait *wait);
void diag_forget_wait(struct diag_comm *comm, enum wait_kind kind, const void *waiter);

/* A destroy has waited `seconds` for `peer`, or with NULL has ended. The destroyed communicator answers no query, so
 * the wait is shown in another one: a rank that waits there for this process must not blame it. */
void diag_note_destroy(struct engine *engine, const void *waiter, const struct peer *peer, double seconds);

/* Before a destroy: sends this rank's last calls to the others, if a mismatch in them may still be found. */
void diag_send_final_report(struct diag_comm *comm);

/* ---- Failures. Each call leads to comm->fail_everywhere() within about a second, with the best cause found by then.
 * ---- */

/* `cause` is the fallback. With `is_certain`, the ranks are queried only for the trace file. */
void diag_explain(struct diag_comm *comm, tutti_status status, const char *cause, bool is_certain);

/* The current collective does not fit that of `rank`. `call` may be NULL. */
void diag_explain_mismatch(struct diag_comm *comm, const struct call *call, int rank);

/* Explains a mismatch if `rank`'s recorder_hash() of collective `number` shows one. */
void diag_compare(struct diag_comm *comm, int rank, uint64_t number, uint64_t hash);

/* ---- Text ---- */

/* Appends `allreduce #412 on "world": `. For a collective, the recorder's last entry overrides `kind`. */
void text_append_operation(char text[ERROR_BYTES], struct diag_comm *comm, unsigned kind);

/* Appends "rank 3 (host b, pid 811)". text_append_loss() adds what became of that rank, like " exited". */
void text_append_member(char *text, size_t capacity, const struct team *team, int rank);
void text_append_loss(char *text, size_t capacity, const struct diag_comm *comm, int rank);

/* ---- For the program ---- */

/* Without the lock. */
tutti_status diag_counters_each(struct engine *engine, void (*visit)(const tutti_counter *counter, void *context),
                                void *context);

/* Queries all ranks for their last calls. `is_complete` is set, under the lock, within about a second. */
struct trace_query {
    struct engine *engine;
    struct snapshot snapshot;
    bool is_complete;
};

bool diag_start_trace(struct diag_comm *comm, struct trace_query *trace);

/* Without the lock: writes the calls under the verdict that `tutti status` would give, and frees the snapshot. */
tutti_status diag_write_trace(struct trace_query *trace, const char *path);

#endif
