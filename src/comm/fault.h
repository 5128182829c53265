/* Faults: a communicator's first cause of failure, the fates of its ranks, and the spreading of both. A fate is a fact,
 * and never a suspicion. Every call needs the engine's lock. */
#ifndef COMM_FAULT_H
#define COMM_FAULT_H

#include "comm/comm.h"

/* ---- Failures. If the communicator is being created, call creations_review() before letting go of the lock ---- */

/* Fails the communicator on this rank, unless it has failed already: the first cause stays. Tells whether this is it.
 */
bool comm_fail(tutti_comm *comm, tutti_status status, const char *cause);

/* The same, on all ranks. */
void comm_fail_everywhere(tutti_comm *comm, tutti_status status, const char *cause);

/* On all ranks of a communicator that tolerates losses, fails the collectives alone. */
void collectives_fail_everywhere(tutti_comm *comm, const char *cause);

/* Records that the job is aborted, unless it is already. fault_spread() must follow. */
void fault_note_job_abort(tutti_comm *comm, struct job_abort abort);

/* ---- Fates ---- */

/* This rank has seen a member destroy its communicator, or its link to that member end for good. */
void fault_note_left(tutti_comm *comm, int rank);

/* Records a loss, which fault_spread() must follow. If it is this rank's own, the communicator fails here. */
void fault_note_lost(tutti_comm *comm, int rank, enum fate fate, int witness);

/* This rank has hit a limit of its own, which the last error describes. */
void fault_withdraw(tutti_comm *comm, tutti_status status);

/* Withdraws if the wait, of `seconds` so far, may be for a connection that this process cannot accept. */
void fault_check_descriptors(tutti_comm *comm, double seconds);

/* Why this rank is lost. Makes that the last error. */
tutti_status fault_own_loss(const tutti_comm *comm);

/* The text of the first loss, or NULL. It looks in the engine's other communicators too: a loss during creation may
 * keep some ranks from ever creating this one, and then no news can spread in it. */
const char *fault_find_loss(tutti_comm *comm);

/* A communicator that has had a loss, and of which the process of `rank` is a member too; or NULL. */
const tutti_comm *fault_find_damaged(const tutti_comm *comm, int rank);

/* ---- News ---- */

void fault_spread(tutti_comm *comm);

/* Tells a rank all that it has not been told. */
void fault_update(tutti_comm *comm, int rank);

/* Sends a control message after fault_update(), so that its receiver knows of every fate that this rank does. */
void fault_send(tutti_comm *comm, int rank, enum control_kind kind, const void *data, size_t bytes);

/* Tells why the communicator has failed here, even if the failure is only this rank's. */
void fault_tell(tutti_comm *comm, struct mailbox_address to);

void fault_receive(tutti_comm *comm, struct control_message *message, int sender);

/* Before a destroy. */
void fault_close(tutti_comm *comm);

#endif
