/* Collectives among the ranks of one host, through shared memory. */
#ifndef COLL_HOST_HOST_H
#define COLL_HOST_HOST_H

#include "coll/team.h"

/* A rank's place in shared memory is opened first, and the other ranks of its host are told this word. 0, with a last
 * error, if the arena is full. These calls need the engine's lock. */
uint64_t host_seat_open(struct engine *engine);

/* Makes team->host from the seats of all the team's ranks. Those on this host must be connected. */
tutti_status host_join(struct team *team, const uint64_t *seats);

/* Closes a seat, and ends team->host if there is one. */
void host_leave(struct team *team, uint64_t seat);

void hosts_open(struct engine *engine);
void hosts_close(struct engine *engine);

/* Starts any collective on team->host, whose ranks are numbered from 0 in the call's root and blocks. All of them start
 * the same calls in the same order, with the same signature. The call lasts until it is done or host_stop(). */
void host_start(struct team *team, const struct call *call, uint64_t signature);

/* Never waits. Once it has returned STEP_IDLE, the peer's next move wakes any thread of this process that sleeps. */
enum step host_step(struct team *team);

/* Gives up a call that is not done, if there is one. */
void host_stop(struct team *team);

#endif
