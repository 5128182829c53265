/* Collectives across hosts. None of these is called with the engine's lock held. */
#ifndef COLL_SCHEDULE_SCHEDULE_H
#define COLL_SCHEDULE_SCHEDULE_H

#include "coll/team.h"

/* Picks an algorithm for the call, which lasts until schedule_stop(). Its signature goes with every message. */
tutti_status schedule_start(struct team *team, const struct call *call, uint64_t signature);

/* Never waits. It polls the links itself, and returns STEP_IDLE only if nothing can move until a peer does. */
enum step schedule_step(struct team *team);

/* Ends the call that was started, done or not. If not, the mailbox has failed, so no transfer is pending. */
void schedule_stop(struct team *team);

void schedule_team_destroy(struct schedule_team *schedule);

/* The seconds that the cost model gives the call, on one host too. It may run beside a collective of the team. */
double schedule_predict(struct team *team, const struct call *call);
double schedule_predict_message(const struct team *team, int peer, size_t bytes);

/* Of the settings that pick algorithms, on which all ranks must agree. */
uint64_t schedule_settings_hash(const struct settings *with);

#endif
