/* The ranks of a communicator as the collectives see them. A team runs one collective at a time, in any thread. */
#ifndef COLL_TEAM_H
#define COLL_TEAM_H

#include "base/ranks.h"
#include "coll/call.h"
#include "link/link.h"

enum { SWITCH_LEVELS = 3 };

struct team_member {
    struct mailbox_address mailbox;   /* its peer is &unused_peer until the first team_address() */
    int host;                         /* numbered from 0 in the order of the hosts' lowest ranks */
    uint32_t switches[SWITCH_LEVELS]; /* hashes of the path to each switch above its host, from the top; 0 if none */
    contact_id contact;
    int parent_rank; /* -1 if the communicator came from a bootstrap */
};

struct team {
    struct engine *engine;
    int rank, size;
    int host_count;
    int machine_cores; /* that the ranks may use, if all hosts are on one machine, as containers can be; else 0 */
    double gbits;      /* of the slowest host's NICs; 0 if that is not known, or if all hosts are on one machine */
    struct team_member *members;
    struct mailbox mailbox;
    struct shm_team *shm;      /* the ranks on this rank's host, in rank order, even if it is alone */
    struct shm_pool *shm_pool; /* NULL until shm_ctrl_alloc() */
    uint64_t shm_handle;       /* by which the other ranks of the host find this rank's control segment */
    bool is_host_meshed;       /* each rank of this host has a link to each other */
    struct executor *executor; /* NULL until the first call that runs a plan */
    const char *name;          /* the communicator's, for the log; read it under the engine's lock */

    /* After STEP_IDLE, a rank that this one waits for. After STEP_FAILED, the rank that it disagrees with, or -1. */
    int culprit;
    int host_culprit; /* after STEP_IDLE in a plan, a rank of this host that it waits for as well; or -1 */
    const struct transfer *awaited; /* after STEP_IDLE, the plan's transfer with that rank; or NULL */
    tutti_status failure;           /* after STEP_FAILED; any but TUTTI_ERR_MISMATCH comes with a last error */

    /* A hash of all earlier calls' signatures, which is added to each new signature. So no call can match another's
     * data, and ranks whose calls once differed unnoticed fail the next time that they exchange data. */
    uint64_t history;

    bool runs_plan;     /* the current call is the executor's */
    uint64_t shm_moves; /* steps in shared memory that made progress, for the watchdog */

    /* coll.c's own. */
    struct premul *premul;

    struct rank_map global_ranks; /* for texts; needs the engine's lock */
};

/* These need the engine's lock. The first two create the rank's peer, so a loop over all ranks must avoid them. */

static ALWAYS_INLINE struct mailbox_address team_address(const struct team *team, int rank)
{
    struct team_member *member = &team->members[rank];
    assert(holds_engine_lock);
    if (unlikely(member->mailbox.peer == &unused_peer))
        member->mailbox.peer = contact_peer(team->engine, member->contact);
    return member->mailbox;
}

static ALWAYS_INLINE struct peer *team_peer(const struct team *team, int rank)
{
    return team_address(team, rank).peer;
}

static inline struct peer *team_used_peer(const struct team *team, int rank)
{
    return contact_used_peer(team->engine, team->members[rank].contact);
}

static inline const struct peer_info *team_info(const struct team *team, int rank)
{
    return contact_info(team->engine, team->members[rank].contact);
}

static inline bool team_has_link(const struct team *team, int rank)
{
    const struct peer *peer = team_used_peer(team, rank);
    return peer && peer_has_link(peer);
}

static inline int team_global_rank(const struct team *team, int rank)
{
    assert(holds_engine_lock);
    return rank_map_get(&team->global_ranks, rank);
}

/* RANK_TEXT() for a rank of the team. Needs the engine's lock. */
#define TEAM_RANK_TEXT(team, rank) RANK_TEXT(rank, team_global_rank(team, rank))

/* The result of driving an operation as far as it goes without waiting. */
enum step { STEP_IDLE, STEP_MOVED, STEP_DONE, STEP_FAILED };

#endif
