/* What the files of src/diag share. Every call needs the engine's lock. */
#ifndef DIAG_INTERNAL_H
#define DIAG_INTERNAL_H

#include "boot/conn.h"
#include "diag/diag.h"

#include <stdio.h>

enum { MAX_MONITOR_QUERIES = 16 };

/* For a query of a whole job: the most idle communicators that a process reports, and the timeout. */
enum { MAX_IDLE_COMMS = 256, QUERY_SECONDS = 1 };

struct diag {
    struct list comms, queries, batches;
    size_t comm_count;
    double last_stall_query; /* when this process started it */
    uint32_t last_serial;

    /* Faults are numbered from 1. The last that the process has followed with a new communicator, and with a call. */
    uint64_t faults, followed_by_creation, followed_by_call;

    /* The last two communicators whose stall queries this process has started or answered, newest first. */
    struct recent_query {
        uint64_t subject;
        double until;
    } recent[2];

    struct stack_reader *stack_reader; /* NULL until a stack is first asked for */
    bool has_stack_thread;

    struct descriptor monitor_socket;
    struct monitor_query {
        struct engine *engine;
        struct query *query;
        struct datagram_peer client;
    } monitor_queries[MAX_MONITOR_QUERIES];
};

/* Whether what all ranks must hear floods the communicator's tree. In a small one, it goes to each directly. */
static inline bool is_flooded(const struct diag_comm *comm)
{
    enum { MAX_DIRECT_RANKS = 8 };
    return comm->team->size > MAX_DIRECT_RANKS;
}

/* ---- places.c: where the ranks that a text blames are in the program ---- */

struct suspects {
    int count;
    struct suspect {
        const struct rank_status *status;
        const struct call_record *call; /* the one in question or, if it is late, its last; may be NULL */
        enum suspect_role { SUSPECT_LATE, SUSPECT_IN_CALL, SUSPECT_PAST_CALL } role;
    } all[MAX_SUSPECTS];
};

/* Ignores NULL, a rank that is gone or there already, and any past MAX_SUSPECTS. */
void suspects_add(struct suspects *suspects, const struct rank_status *status, const struct call_record *call,
                  enum suspect_role role);

/* Fills in options->requests. Returns false if no process in the snapshot can read any of the stacks. */
bool suspects_request(const struct suspects *suspects, const struct snapshot *snapshot, struct stack_options *options);

/* The frame of the program's call into Tutti or NCCL, if it is in one; or else 0. */
uint32_t stack_first_of_interest(const struct stack *stack);
bool stack_has_program(const struct stack *stack); /* whether any frame is the program's own */

/* Why a rank has no frames. `stack` is NULL if none has come. */
const char *stack_problem(const struct rank_status *status, const struct stack *stack);

/* Like "rank 2 is in fetch (data.py:88), from step (train.py:141)". It lasts as the result of TEXT() does. */
#define PLACE_TEXT(suspect, stacks) text_of_place(EMPTY_TEXT, suspect, stacks)
char *text_of_place(char text[ERROR_BYTES], const struct suspect *suspect, const struct snapshot *stacks);

/* Appends each of those after a semicolon, since an error is one line. */
void text_append_places(char text[ERROR_BYTES], const struct suspects *suspects, const struct snapshot *stacks);

/* ---- explain.c: finds the culprit in a snapshot. Each `text` has room for ERROR_BYTES, and is appended to ---- */

/* RANK_TEXT_AT() for a struct rank_status. */
#define STATUS_RANK_TEXT(status) RANK_TEXT_AT((status)->rank, (status)->global_rank, &(status)->report->id)

/* Appends the call that the rank waits in, or else its last collective, like "allreduce #412"; or nothing. */
void text_append_call(char *text, size_t capacity, const struct rank_status *status);

struct mismatch {
    uint64_t number;          /* of the collective; on input, one that is known to differ, or 0 */
    uint64_t majority_hash;   /* the record_hash() that most ranks have, or 0 in a tie */
    bool has_missing_rank;    /* some rank has not made that call yet, or has not answered */
    struct suspects suspects; /* a rank of each side */
};

/* Finds the first collective in `status` on which the ranks differ. Returns false if there is none. */
bool diagnose_mismatch(const struct snapshot *snapshot, const struct rank_status *status, struct mismatch *mismatch,
                       char *text);
bool mismatch_involves(const struct mismatch *mismatch, const struct rank_status *status);

/* Adds a rank that has made collective `number`. NULL is allowed. */
void suspect_of_collective(struct suspects *suspects, const struct rank_status *status, uint64_t number);

struct stall {
    enum severity severity;
    enum severity reported; /* the worst that has been logged for any wait in the chain */
    bool is_cycle;
    const struct rank_status *culprit; /* NULL for a cycle, or if any rank could end the wait */
    struct suspects suspects;          /* the culprit, or else the ranks of the chain */
};

/* Follows the chain of waits from `status`, which must be waiting. */
struct stall diagnose_stall(const struct snapshot *snapshot, const struct rank_status *status, char *text);

/* ---- counters.c ---- */

#define COUNTERS(X)                                                                                                  \
    X(COUNTER_CALLS, "calls", "Operations that the rank has started.")                                               \
    X(COUNTER_BYTES, "bytes", "Bytes in the larger buffer of those operations.")                                     \
    X(COUNTER_WAITED, "waited_seconds", "Time that the rank has waited for the rank in the label awaited.")          \
    X(COUNTER_SENT, "link_sent_bytes", "Bytes that the process has sent to a peer, headers included.")               \
    X(COUNTER_RECEIVED, "link_received_bytes", "Bytes that the process has received from a peer, likewise.")         \
    X(COUNTER_RAIL_SENT, "rail_sent_bytes", "Bytes that the process has sent on a rail, with all of its flows.")     \
    X(COUNTER_RAIL_RECEIVED, "rail_received_bytes", "Bytes that the process has received on a rail, likewise.")      \
    X(COUNTER_FAILURES, "rail_failures", "Times that the rail has failed. It is down while they exceed recoveries.") \
    X(COUNTER_RECOVERIES, "rail_recoveries", "Times that the rail has rejoined.")                                    \
    X(COUNTER_SHARED, "link_shared_bytes", "Bytes of the rank's collectives that went through shared memory.")       \
    X(COUNTER_ROUND_TRIPS, "link_round_trips",                                                                       \
      "Messages over a fabric whose posted receive still had to ask for them.")                                      \
    X(COUNTER_NIC_BYTES, "nic_bytes", "Bytes of messages that the process has sent and received on an RDMA NIC.")    \
    X(COUNTER_NIC_COPIED, "nic_copied_bytes", "Those of them that it has copied on their way.")                      \
    X(COUNTER_NIC_REGISTRATIONS, "nic_registrations", "Times that it has registered memory with the NIC.")           \
    X(COUNTER_NIC_RESETS, "nic_resets", "Times that it has closed the NIC to end the transfers on it.")

enum counter_kind { COUNTERS(TUTTI_ENUMERATOR) COUNTER_KINDS };

#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Serializes all of the engine's counters for a report. Each is its value, its kind in one byte, its labels as strings
 * (name, value, name, ...), and an empty string. */
void counters_write(struct engine *engine, FILE *stream);

/* Each adds counters that are about to go to the engine's `ended_counters`. */
void counters_end_comm(const struct diag_comm *comm);
void counters_end_links(struct engine *engine);

typedef void counter_visitor(const tutti_counter *counter, void *context);
void counters_visit(const struct report *report, counter_visitor *visit, void *context);

/* ---- recovery.c: whether the process has gone on since a communicator's fault ---- */

void recovery_note_failure(struct diag_comm *comm);

/* Takes into account the creation and the calls of `comm` so far. */
void recovery_review(const struct diag_comm *comm);

/* Whether the program no longer depends on `comm`. Review all communicators first. */
bool recovery_has_superseded(const struct diag_comm *comm);

/* ---- status.c: this process's own report ---- */

/* NULL if the communicator has been destroyed. */
struct diag_comm *diag_comm_find(struct engine *engine, uint32_t serial);

/* Whether `rank` cannot answer a query. */
bool member_is_gone(const struct diag_comm *comm, int rank);

bool wait_is_current(const struct diag_comm *comm, enum wait_kind kind, double now);

/* Fills in the waits that are still current. Returns false if there are none. */
bool waits_read(const struct diag_comm *comm, struct wait waits[WAIT_KINDS]);

/* From malloc, and NULL if that fails. */
struct report *report_create(struct engine *engine, const struct report_options *options);

/* ---- stack_reader.c ---- */

/* Called in the service thread, with a copy of the context. It may release the lock. */
typedef void stacks_handler(struct engine *engine, const void *context, const struct report *stacks);

/* Starts to read the stacks that `options` ask of this process. Does nothing if there are none, or if that is under
 * way for the same `id` or for too many others. */
void stack_reader_start(struct engine *engine, const struct stack_options *options, uint64_t id,
                        stacks_handler *handler, const void *context, size_t context_bytes);

void stack_reader_progress(struct engine *engine); /* calls the handlers; may release the lock */
void stack_reader_close(struct engine *engine);

/* ---- query.c and reply.c: a report from each process of a communicator, and from each that those wait for ---- */

/* Called in the service thread. It must free the snapshot, and may release the lock. */
typedef void query_handler(void *owner, struct snapshot *snapshot);

/* A process that has not answered after `timeout` seconds counts as silent. Stacks may take stack_seconds()
 * longer. With requests for some, the query ends as soon as those have come. NULL if out of memory. */
struct query *query_start(struct diag_comm *comm, const struct report_options *options, enum query_purpose purpose,
                          double timeout, query_handler *handler, void *owner);

/* The handler is not called. NULL is allowed. */
void query_cancel(struct query *query);

/* Passes on the replies that `comm` holds back, since it is about to close. */
void query_end_batches(struct diag_comm *comm);

/* Who started a query, and why. */
struct query_origin {
    uint64_t subject;
    int32_t rank;
    enum query_purpose purpose;
};

/* Forwards or handles a query or a reply. Returns true, and sets *origin, if this process has answered a query. */
bool query_receive(struct diag_comm *comm, const struct control_message *message, int sender,
                   struct query_origin *origin);

/* ---- monitor.c: queries from outside the job, as by `tutti status` ---- */

/* A process to query. The request is a datagram to its Unix socket, and the reply carries a memfd of reports. Each side
 * checks through the kernel that the other is the same user. */
struct monitor_target {
    struct process_id id;
    uint32_t serial; /* the communicator whose ranks it is to query; 0 for only its own report */
    struct snapshot answer;
    bool is_silent; /* it has not answered, but its socket is still open */
};

/* Finds this user's processes in this network namespace. The list comes from malloc. */
tutti_status monitors_find(struct monitor_target **targets, size_t *count);

/* Fills in each target's `answer`. Waits for `timeout` seconds, plus a margin for the targets' own queries. */
tutti_status monitors_query(struct monitor_target *targets, size_t count, const struct report_options *options,
                            double timeout);

tutti_status monitor_open(struct engine *engine);
void monitor_close(struct engine *engine);

#endif
