/* What the files of src/diag share. Every call needs the engine's lock. */
#ifndef DIAG_INTERNAL_H
#define DIAG_INTERNAL_H

#include "diag/diag.h"
#include "diag/monitor.h"

enum { MAX_MONITOR_QUERIES = 16 };

/* For a query of a whole job: how many idle communicators a process reports, and how long a silent rank is awaited. */
enum { MAX_IDLE_COMMS = 256, QUERY_SECONDS = 1 };

struct diag {
    struct list comms, queries;
    uint32_t last_serial;

    /* The last two communicators whose queries of a stall have started here or passed through, the later first. */
    struct recent_query {
        uint64_t subject;
        double until;
    } recent[2];

    struct descriptor monitor_socket;
    struct monitor_query {
        struct engine *engine;
        struct query *query;
        struct monitor_address client;
    } monitor_queries[MAX_MONITOR_QUERIES];
};

/* ---- status.c: what this process says of its ranks ---- */

/* NULL if it has been destroyed. */
struct diag_comm *diag_comm_find(struct engine *engine, uint32_t serial);

bool wait_is_current(const struct diag_comm *comm, enum wait_kind kind, double now);

/* Fills in the waits that still go on, and tells whether there are any. */
bool waits_read(const struct diag_comm *comm, struct wait waits[WAIT_KINDS]);

/* Appends what became of a rank that is gone, like " exited". */
void text_append_ending(char *text, size_t capacity, const struct diag_comm *comm, int rank);

/* From malloc, and NULL if that fails. */
struct report *report_create(struct engine *engine, const struct report_options *options);

/* ---- query.c: a report from each process of a communicator, and from each process that those wait for ---- */

/* Called in the service thread, and may let go of the lock. It frees the snapshot. */
typedef void query_handler(void *owner, struct snapshot *snapshot);

/* A process that has not answered after `timeout` seconds counts as silent. NULL if out of memory. */
struct query *query_start(struct diag_comm *comm, const struct report_options *options, enum query_purpose purpose,
                          double timeout, query_handler *handler, void *owner);

/* With no call to the handler. NULL is allowed. */
void query_cancel(struct query *query);

/* Who started a query, and why. */
struct query_origin {
    uint64_t subject;
    int32_t rank;
    enum query_purpose purpose;
};

/* Forwards or handles a query or a report. Returns true, and sets *origin, if this process has answered a query. */
bool query_receive(struct diag_comm *comm, const struct control_message *message, int sender,
                   struct query_origin *origin);

/* ---- monitor.c ---- */

tutti_status monitor_open(struct engine *engine);
void monitor_close(struct engine *engine);

#endif
