#include "comm/host_arena.h"

#include "base/tree.h"
#include "coll/shm/shm.h"

/* The ranks of this rank's host, in order. */
struct host {
    int count, own;
    int ranks[TUTTI_MAX_HOST_RANKS];
};

/* Counts all of them, even if there are too many to list. */
static void list_host(const struct team *team, struct host *host)
{
    host->count = host->own = 0;
    for (int rank = 0; rank < team->size; rank++) {
        if (team->members[rank].host != team->members[team->rank].host)
            continue;
        host->own = rank == team->rank ? host->count : host->own;
        if (host->count < TUTTI_MAX_HOST_RANKS)
            host->ranks[host->count] = rank;
        host->count++;
    }
}

static void on_handover(struct handover *handover)
{
    const struct host_arena_setup *setup = container_of(handover, struct host_arena_setup, handover);
    events_post(handover->engine, NULL, &setup->comm->team.mailbox);
}

void host_arena_open(struct host_arena_setup *setup, tutti_comm *comm)
{
    *setup = (struct host_arena_setup){comm};
    handover_open(comm->engine, &setup->handover, comm->team.mailbox.id, on_handover);
}

/* shm_team_create() refuses a host with too many ranks. */
void host_arena_start(struct host_arena_setup *setup, const struct key *key)
{
    struct host host;
    list_host(&setup->comm->team, &host);
    setup->key = host.count > SHM_MAX_MESH_RANKS && host.count <= TUTTI_MAX_HOST_RANKS ? key : NULL;
}

static tutti_status map_and_pass_on(struct host_arena_setup *setup, uint64_t *shm_handles, int *awaited)
{
    tutti_comm *comm = setup->comm;
    struct team *team = &comm->team;
    struct handover *handover = &setup->handover;
    struct host host;
    list_host(team, &host);
    struct tree_node node = tree_node_of(host.own, host.count, NULL);
    tutti_status status = TUTTI_OK;
    setup->relays = 0;
    if (node.parent != TREE_NO_PARENT && !handover->has_arrived) {
        for (int place = node.parent; place > 0; place = tree_node_of(place, host.count, NULL).parent)
            setup->relays++;
        *awaited = host.ranks[node.parent];
        peer_connect(team_peer(team, *awaited), false); /* which finds out if it exits */
        return TUTTI_PENDING;
    }
    if (node.parent == TREE_NO_PARENT && !handover->has_arrived)
        status = arena_file_create(comm->engine, &handover->file, shm_host_arena_bytes(host.count));
    if (status != TUTTI_OK || (status = shm_use_host_arena(team, &handover->file, shm_handles)) != TUTTI_OK)
        return status;
    handover->has_arrived = setup->is_mapped = true;
    for (int i = node.child_count - 1; i >= 0; i--) { /* the largest subtree first */
        int rank = host.ranks[node.children[i]];
        if (!handover_send(handover, team_info(team, rank)->process, setup->key, team->members[rank].mailbox.id, rank))
            return fail(TUTTI_ERR_MEMORY, "out of memory");
    }
    return TUTTI_OK;
}

tutti_status host_arena_progress(struct host_arena_setup *setup, uint64_t *shm_handles, int *awaited)
{
    if (!setup->key)
        return TUTTI_OK;
    tutti_status status = setup->is_mapped ? TUTTI_OK : map_and_pass_on(setup, shm_handles, awaited);
    if (status == TUTTI_OK && is_error(status = handover_status(&setup->handover, awaited)))
        fail(status, "cannot pass shared memory to %s: %s", MEMBER_TEXT(&setup->comm->team, *awaited),
             tutti_last_error());
    return status;
}

void host_arena_close(struct host_arena_setup *setup)
{
    if (setup->comm)
        handover_close(&setup->handover);
}
