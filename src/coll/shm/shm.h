/* Collectives among the ranks of one host, through shared memory. */
#ifndef COLL_SHM_SHM_H
#define COLL_SHM_SHM_H

#include "coll/team.h"

/* A rank's place in shared memory is opened first, and the other ranks of its host are told this word. 0, with a last
 * error, if the arena is full. These calls need the engine's lock. */
uint64_t shm_ctrl_alloc(struct engine *engine);

/* Makes team->shm from the seats of all the team's ranks. Those on this host must be connected. */
tutti_status shm_team_create(struct team *team, const uint64_t *seats);

/* Closes a seat, and ends team->shm if there is one. */
void shm_team_leave(struct team *team, uint64_t seat);

void shm_coll_init(struct engine *engine);
void shm_coll_cleanup(struct engine *engine);

/* Starts any collective on team->shm, whose ranks are numbered from 0 in the call's root and blocks. All of them start
 * the same calls in the same order, with the same signature. The call lasts until it is done or shm_coll_stop(). */
void shm_coll_start(struct team *team, const struct call *call, uint64_t signature);

/* Never waits. Once it has returned STEP_IDLE, the peer's next move wakes any thread of this process that sleeps. */
enum step shm_coll_step(struct team *team);

/* Gives up a call that is not done, if there is one. */
void shm_coll_stop(struct team *team);

#endif
