/* Faults: a communicator's first cause of failure, its set of lost ranks, and the spreading of both. Every call needs
 * the engine's lock. */
#ifndef COMM_FAULT_H
#define COMM_FAULT_H

#include "comm/comm.h"

/* Fails the communicator on this rank, unless it has failed already: the first cause stays. Tells whether this is it.
 * If the communicator is being created, the caller must call creations_review() before it lets go of the lock. */
bool comm_fail(tutti_comm *comm, tutti_status status, const char *cause);

/* The same, on all ranks. */
void comm_fail_everywhere(tutti_comm *comm, tutti_status status, const char *cause);

/* Tells one rank why the communicator has failed. */
void fault_tell(tutti_comm *comm, struct mailbox_address to);

/* A member has destroyed its communicator, or its process has ended. It is also lost, if its peer has exited or is
 * unreachable. */
void fault_note_left(tutti_comm *comm, int rank);

/* Records that a rank is lost, and spreads that. `informant` is the rank that reported it, or NOBODY. */
void fault_note_lost(tutti_comm *comm, int rank, const char *text, int informant);

/* Records the losses that the engine's other communicators know of. A loss during creation may keep some ranks from
 * ever creating this one, and then no report can spread in it. */
void fault_import_losses(tutti_comm *comm);

void fault_receive(tutti_comm *comm, struct control_message *message, int sender);

#endif
