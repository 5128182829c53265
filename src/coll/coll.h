/* A team's collectives, on one host or across many. None of these is called with the engine's lock held. */
#ifndef COLL_COLL_H
#define COLL_COLL_H

#include "coll/plan/executor.h"
#include "coll/shm/shm.h"

/* Starts a call and runs its first step. *call must last until a step returns STEP_DONE, or until coll_stop().
 * `signature` is its call_signature(). */
enum step coll_start(struct team *team, const struct call *call, uint64_t signature);

/* Never waits. */
enum step coll_step(struct team *team);

/* Cancels a call that is not done. The team's mailbox must have failed, and the team runs no further call. */
void coll_stop(struct team *team);

#endif
