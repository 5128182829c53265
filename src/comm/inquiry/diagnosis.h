/* Finding out who is at fault, before a communicator fails or while it stalls. All of it needs the engine's lock. */
#ifndef COMM_INQUIRY_DIAGNOSIS_H
#define COMM_INQUIRY_DIAGNOSIS_H

#include "diag/report.h"
#include "link/link.h"

/* Why a status query is made. Ranks that are asked need not make one of their own for the same reason. */
enum query_purpose { QUERY_FIRST_LOOK, QUERY_STALL, QUERY_FAILURE, QUERY_CURIOSITY };

struct diagnosis {
    struct query *query;
    enum query_purpose purpose;
    double surveyed[QUERY_CURIOSITY]; /* when any rank last began one for each purpose */
    double hushed_until;
    int deferrals; /* of a stall's report, in a row */

    /* Of the failure that is coming. The communicator's `cause` has what will be said if nothing better is found. */
    tutti_status status;
    uint64_t number; /* of the collective that is known to differ, or 0 */
    double opened;
    bool is_chair;
    struct timer timer, deadline;

    /* The longest wait of each kind. */
    struct held_wait {
        struct wait wait;
        const void *waiter; /* NULL if there is none */
        uint64_t number;    /* of a collective */
        double noted;
    } waits[WAIT_KINDS];
};

/* Fails the communicator on all ranks, soon: first one of them asks the rest what they are doing, for a better cause
 * than this one and for the trace. Later calls only see to it that the failure is not overdue. */
void diagnosis_open(tutti_comm *comm, tutti_status status, const char *cause);

/* The communicator has failed, or is being destroyed. */
void diagnosis_close(tutti_comm *comm);

/* A wait goes on, which may be worth reporting by now. `waiter` tells it from others of its kind. */
void diagnosis_note_wait(tutti_comm *comm, enum wait_kind kind, const void *waiter, const struct wait *wait);
void diagnosis_forget_wait(tutti_comm *comm, enum wait_kind kind, const void *waiter);

/* Fills in the waits that still go on, and tells whether there are any. */
bool diagnosis_read_waits(const tutti_comm *comm, struct wait waits[WAIT_KINDS]);

/* Another rank has logged the stall that this one is in. */
void diagnosis_take_logged(tutti_comm *comm, const struct control_message *control);

/* Another rank's status query has found the cause of the failure that is coming. */
void diagnosis_take_finding(tutti_comm *comm, const struct control_message *control);

/* Another process's status query of the communicator `subject` has reached this one. */
void diagnoses_note_query(uint64_t subject, int asker, enum query_purpose purpose);

/* What goes into a report's `other_query`. */
uint64_t diagnoses_find_rival(uint64_t subject);

#endif
