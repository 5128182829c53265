/* Runs a communicator's eviction protocol, on the suspicions of the links. Every call needs the engine's lock. */
#ifndef COMM_SUSPICION_H
#define COMM_SUSPICION_H

#include "comm/comm.h"

/* The link to some member has become suspected. */
void suspicion_review(tutti_comm *comm);

void suspicion_receive(tutti_comm *comm, const struct control_message *message, int sender);

/* Before a destroy. */
void suspicion_close(tutti_comm *comm);

#endif
