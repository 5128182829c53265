/* Collectives among the ranks of one host, through shared memory. */
#ifndef COLL_SHM_SHM_H
#define COLL_SHM_SHM_H

#include "coll/team.h"

/* Up to this many ranks of a bootstrap on one host form a mesh: each pair connects, and reads the other's arena. More
 * share one arena of the host, as do all teams that are made from theirs, and need no link for their collectives. */
enum { SHM_MAX_MESH_RANKS = 8 };

/* ---- These need the engine's lock ---- */

tutti_status shm_coll_init(struct engine *engine);
void shm_coll_cleanup(struct engine *engine);

/* Allocates this rank's control segment for a new team, and sets team->shm_handle. `parent` has all of the team's
 * ranks, or is NULL. */
tutti_status shm_ctrl_alloc(struct team *team, const struct team *parent);

/* Moves a team that has no parent to the host's arena in `file`, which was created for that many bytes. Replaces the
 * `handles` of this host's ranks, which must all do the same. */
uint64_t shm_host_arena_bytes(int ranks);
tutti_status shm_use_host_arena(struct team *team, const struct descriptor *file, uint64_t *handles);

/* Creates team->shm from the handles of all the team's ranks. In a mesh, the ranks on this host must be connected. */
tutti_status shm_team_create(struct team *team, const struct team *parent, const uint64_t *handles);

/* Releases the control segment and team->shm, if the team has them. */
void shm_team_leave(struct team *team);

/* Whether the host's arena shows that a rank has destroyed the team. */
bool shm_has_closed(const struct team *team, int rank);

/* All ranks of a host may wait for one, and each ping would need a link. So in a host's arena, a rank has one pinger at
 * a time. Tells whether this rank is to ping, which it always is if it `insists`. */
bool shm_claim_ping(const struct team *team, int rank, bool insists);

/* ---- These do not ---- */

/* Starts a collective on team->shm. The call's root and blocks use the ranks within the host. All of those ranks start
 * the same calls in the same order, with the same signature. *call must last until it is done or shm_coll_stop(). */
void shm_coll_start(struct team *team, const struct call *call, uint64_t signature);

/* Never waits. After STEP_IDLE, progress by the awaited rank wakes any thread of this process that sleeps. */
enum step shm_coll_step(struct team *team);

/* Cancels the current call, if there is one. */
void shm_coll_stop(struct team *team);

#endif
