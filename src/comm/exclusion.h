/* Telling the ranks that a shrink leaves out, though they are not gone. If the members of the shrink are no quorum,
 * they go on only once all of those have been told. And of two groups that leave each other out of a failed
 * communicator, the second is refused. Every call needs the engine's lock. */
#ifndef COMM_EXCLUSION_H
#define COMM_EXCLUSION_H

#include "comm/comm.h"

/* `places` has each rank's place among the `count` members of the shrink, or NOBODY. */
void exclusion_begin(tutti_comm *parent, const int *places, int count);
void exclusion_end(tutti_comm *parent, const int *places, bool has_succeeded);

/* Whether this rank may contribute to the shrink, `seconds` after exclusion_begin(), if it has no rival. */
bool exclusion_is_done(tutti_comm *parent, double seconds);

/* A rank that this one has yet to tell, or NOBODY. */
int exclusion_awaited(const tutti_comm *parent);

/* A rank that may be going on without this one, or NOBODY. `places` is NULL in a shrink to the survivors. */
int exclusion_rival(const tutti_comm *parent, const int *places);

/* Tells a rank whether this one has left it out. */
void exclusion_tell(tutti_comm *parent, int rank);

void exclusion_receive(tutti_comm *parent, const struct control_message *message, int sender);

/* Before a destroy. */
void exclusion_close(tutti_comm *comm);

#endif
