/* Collectives that run as plans: all those across hosts, and on one host those with `needs_plan`.
 * None of these is called with the engine's lock held. */
#ifndef COLL_PLAN_EXECUTOR_H
#define COLL_PLAN_EXECUTOR_H

#include "coll/team.h"

/* Picks an algorithm for the call, which must last until it is done or executor_stop(). Its signature goes with every
 * message. */
tutti_status executor_start(struct team *team, const struct call *call, uint64_t signature);

/* Never waits. It polls the links itself, and returns STEP_IDLE only if nothing can move until a peer does. */
enum step executor_step(struct team *team);

/* Gives up a call that is not done. The mailbox must have failed, so that no transfer is pending. */
void executor_stop(struct team *team);

void executor_destroy(struct executor *exec);

/* The seconds that the cost model gives the call, on one host too. It may run beside a collective of the team. */
double coll_predict(struct team *team, const struct call *call);
double coll_predict_message(const struct team *team, int peer, size_t bytes);

/* Of the settings that pick algorithms, on which all ranks must agree. */
uint64_t coll_settings_hash(const struct settings *with);

#endif
