/* What the diagnosis of a failure (failure.c) and of a stall (stall.c) share. Every call needs the engine's lock. */
#ifndef DIAG_DIAGNOSIS_H
#define DIAG_DIAGNOSIS_H

#include "diag/internal.h"

static const double quiet_seconds = 0.6; /* after a query of a stall, in which no other starts */

/* What a query has found. It is reported once a second query has brought the suspects' stacks. */
struct finding {
    struct query *query;
    bool is_failure;
    struct snapshot snapshot; /* which `suspects` point into */
    struct suspects suspects;
    char text[ERROR_BYTES];
};

/* ---- diagnosis.c ---- */

double diagnosis_start_delay(const struct diag_comm *comm); /* low ranks start their queries first */
void diagnosis_start_query(struct diag_comm *comm, enum query_purpose purpose, double timeout, query_handler *handler);
void diagnosis_cancel_query(struct diagnosis *diagnosis);
void diagnosis_stop(struct diagnosis *diagnosis);

/* Another rank's query has arrived. */
void diagnosis_yield_to(struct engine *engine, const struct query_origin *origin);

/* Asks for the suspects' stacks, and takes over the snapshot. Returns false, and takes nothing, if none can be had.
 * Only a job that is failing anyway may have its threads stopped. */
bool finding_ask_for_stacks(struct diag_comm *comm, struct finding found, query_handler *handler);

/* For that handler, which must free the finding and its snapshot. */
struct finding *finding_take(struct diag_comm *comm);

const struct rank_status *snapshot_find_own(const struct snapshot *snapshot, const struct diag_comm *comm);
void diag_set_note(struct diag_comm *comm, const char *text);

/* Opens no new connection. Returns whether it sent. */
bool diag_send_if_connected(const struct diag_comm *comm, int rank, int kind, const void *data, size_t bytes);

/* ---- failure.c ---- */

/* As diag_explain(). `number` and `other_rank` are as in struct diagnosis. */
void failure_explain(struct diag_comm *comm, tutti_status status, const char *cause, uint64_t number, int other_rank);

void failure_receive_cause(struct diag_comm *comm, const struct control_message *message, int sender);
void failure_receive_final_report(struct diag_comm *comm, const struct control_message *message);

/* ---- stall.c ---- */

void stall_receive_logged(struct diag_comm *comm, const struct control_message *message);

#endif
