/* Collectives among the ranks of one host, through shared memory. */
#ifndef COLL_SHM_SHM_H
#define COLL_SHM_SHM_H

#include "coll/team.h"

/* Allocates this rank's control segment for a new team, and returns a handle for the other ranks of the host. 0, with a
 * last error, if the arena is full. This and the next four functions need the engine's lock. */
uint64_t shm_ctrl_alloc(struct engine *engine);

/* Creates team->shm from the handles of all the team's ranks. The ranks on this host must be connected. */
tutti_status shm_team_create(struct team *team, const uint64_t *handles);

/* Releases a control segment, and team->shm if there is one. */
void shm_team_leave(struct team *team, uint64_t handle);

void shm_coll_init(struct engine *engine);
void shm_coll_cleanup(struct engine *engine);

/* Starts a collective on team->shm. The call's root and blocks use the ranks within the host. All of those ranks start
 * the same calls in the same order, with the same signature. *call must last until it is done or shm_coll_stop(). */
void shm_coll_start(struct team *team, const struct call *call, uint64_t signature);

/* Never waits. After STEP_IDLE, progress by the awaited rank wakes any thread of this process that sleeps. */
enum step shm_coll_step(struct team *team);

/* Cancels the current call, if there is one. */
void shm_coll_stop(struct team *team);

#endif
