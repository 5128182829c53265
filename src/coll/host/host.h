/* Collectives among the ranks of one host, through shared memory. */
#ifndef COLL_HOST_HOST_H
#define COLL_HOST_HOST_H

#include "coll/team.h"

/* Starts any collective on team->host, whose ranks are numbered from 0 in the call's root and blocks. All of them start
 * the same calls in the same order, with the same signature. The call lasts until it is done or host_stop(). */
void host_start(struct team *team, const struct call *call, uint64_t signature);

/* Never waits. Once it has returned STEP_IDLE, the peer's next move wakes any thread of this process that sleeps. */
enum step host_step(struct team *team);

/* Gives up a call that is not done, if there is one. */
void host_stop(struct team *team);

#endif
