/* The ranks of a communicator that are on this host: finding their shared memory, and what it says of them. */
#include "coll/shm/team.h"

#include <stdlib.h>

enum { SMALLEST_HALF = 256 << 10, LARGEST_HALF = 2 << 20 };

_Static_assert(2 * LARGEST_HALF <= ARENA_WINDOW_BYTES, "a scratch buffer is one block");

/* A pinger renews its claim with each ping, so this is longer than the time between two of those. */
static const double claim_seconds = 0.6;

/* Two ranks do best with staging that stays in their own caches. More ranks need more, or each ring gets short. */
static size_t half_bytes_for(size_t ranks, size_t cache)
{
    size_t bytes = SMALLEST_HALF;
    while (bytes < LARGEST_HALF && 2 * bytes <= cache / 4 * min_size(ranks, 8))
        bytes *= 2;
    return ranks > 256 ? LARGEST_HALF : bytes;
}

/* Ranks that outnumber the CPUs finish a call one after another, so the first can spare the others its work; a round
 * more would cost each a turn on a CPU. Ranks that run side by side finish together, and need sections for that. */
static void choose_combining(struct shm_team *shm)
{
    if (shm->is_oversubscribed)
        shm->combining = shm->pool->is_host_arena && shm->size > SHM_MAX_MESH_RANKS ? COMBINE_BY_FIRST : COMBINE_BY_ALL;
    else
        shm->combining = shm->size > 2 * SECTION_RANKS ? COMBINE_BY_LEADERS : COMBINE_BY_ALL;
}

/* All ranks must choose alike, so this reads only peer info. */
static void choose_methods(const struct team *team, struct shm_team *shm)
{
    uint64_t cpus[CPU_MASK_WORDS] = {0};
    const struct peer_info *last = NULL;
    int nodes = 0, cpu_count = 0;
    for (int rank = 0; rank < shm->size; rank++) {
        const struct peer_info *info = team_info(team, shm->members[rank].team_rank);
        bool shares_node = last && info->numa_node == last->numa_node;
        shm->members[rank].numa_leader = shares_node ? shm->members[rank - 1].numa_leader : rank;
        nodes += !shares_node;
        for (int word = 0; word < CPU_MASK_WORDS; word++)
            cpus[word] |= info->cpus[word];
        last = info;
    }
    for (int word = 0; word < CPU_MASK_WORDS; word++)
        cpu_count += __builtin_popcountll(cpus[word]);
    shm->half_bytes = half_bytes_for((size_t)shm->size, team_info(team, shm->members->team_rank)->core_cache_bytes);
    shm->is_oversubscribed = shm->size > cpu_count;
    choose_combining(shm);
    bool has_sections = shm->combining == COMBINE_BY_LEADERS;
    if (shm->rank == 0 && (nodes > 1 || has_sections))
        log_later(LOG_INFO, "the %d ranks of this host have %d NUMA leaders and %d sections", shm->size, nodes,
                  has_sections ? (shm->size - 1) / SECTION_RANKS + 1 : 1);
}

/* Peer info is long and cold, and a dup should not have to read it. */
static bool copy_methods(const struct team *team, struct shm_team *shm, const struct shm_team *parent)
{
    if (!parent || parent->size != shm->size)
        return false;
    for (int rank = 0; rank < shm->size; rank++) {
        if (team->members[shm->members[rank].team_rank].parent_rank != parent->members[rank].team_rank)
            return false;
        shm->members[rank].numa_leader = parent->members[rank].numa_leader;
    }
    shm->half_bytes = parent->half_bytes;
    shm->is_oversubscribed = parent->is_oversubscribed;
    shm->combining = parent->combining;
    return true;
}

static tutti_status add_member(const struct team *team, struct shm_team *shm, int rank, uint64_t handle)
{
    struct peer *peer = team->is_host_meshed ? team_peer(team, rank) : NULL;
    struct arena_view *arena = peer ? peer_arena(peer) : shm->pool->arena;
    if (!arena)
        return fail(TUTTI_ERR_SYSTEM, "%s is on this host, but shares no memory with this rank",
                    TEAM_RANK_TEXT(team, rank));
    size_t bytes = shared_result_offset(shm->slots) + (shm->pool->is_host_arena ? sizeof(struct shared_result) : 0);
    struct shm_ctrl *ctrl = arena_at(arena, ctrl_offset(handle), bytes);
    if (rank == team->rank)
        shm->rank = shm->size;
    shm->members[shm->size++] = (struct shm_member){ctrl, peer, arena, handle >> 32, rank};
    return ctrl ? TUTTI_OK : TUTTI_ERR_MEMORY;
}

tutti_status shm_team_create(struct team *team, const struct team *parent, const uint64_t *handles)
{
    int own_host = team->members[team->rank].host, size = 0;
    for (int rank = 0; rank < team->size; rank++)
        size += team->members[rank].host == own_host;
    if (size > TUTTI_MAX_HOST_RANKS)
        return fail(TUTTI_ERR_ARGUMENT, "%d ranks are on this host, and the limit is %d", size, TUTTI_MAX_HOST_RANKS);
    struct shm_team *shm = calloc(1, sizeof *shm + (size_t)size * (sizeof *shm->members + sizeof *shm->inputs));
    if (!shm)
        return fail(TUTTI_ERR_MEMORY, "out of memory");

    shm->engine = team->engine;
    shm->pool = team->shm_pool;
    shm->slots = shm->pool->slots;
    for (int rank = 0; rank < team->size; rank++) {
        tutti_status status =
            team->members[rank].host == own_host ? add_member(team, shm, rank, handles[rank]) : TUTTI_OK;
        if (status != TUTTI_OK) {
            free(shm);
            return status;
        }
    }
    for (int rank = 0; team->is_host_meshed && rank < size; rank++)
        peer_retain(shm->members[rank].peer);
    if (!copy_methods(team, shm, parent ? parent->shm : NULL))
        choose_methods(team, shm);
    shm->own = shm->members[shm->rank].ctrl;
    shm->own_offset = ctrl_offset(team->shm_handle);
    shm->unfinished = 1;
    shm->inputs = (const void **)(shm->members + size);
    team->shm = shm;
    return TUTTI_OK;
}

static int by_team_rank(const void *rank, const void *member)
{
    return *(const int *)rank - ((const struct shm_member *)member)->team_rank;
}

/* NULL unless the rank is on this host, and in its arena. */
static const struct shm_member *find_in_host_arena(const struct team *team, int rank)
{
    const struct shm_team *shm = team->is_host_meshed ? NULL : team->shm;
    return shm ? bsearch(&rank, shm->members, (size_t)shm->size, sizeof *shm->members, by_team_rank) : NULL;
}

bool shm_has_closed(const struct team *team, int rank)
{
    const struct shm_member *member = find_in_host_arena(team, rank);
    return member && shm_member_has_closed(member);
}

/* A rank that has left has given up its segment, but a claim in that only delays a ping about the next owner. */
bool shm_claim_ping(const struct team *team, int rank, bool insists)
{
    const struct shm_member *member = find_in_host_arena(team, rank);
    if (!member)
        return true;
    double now = clock_now(), claimed_at = load_relaxed(&member->ctrl->pinged_at);
    bool is_free = now >= claimed_at + claim_seconds || now < claimed_at - claim_seconds; /* time namespaces differ */
    return ((insists || is_free) && atomic_compare_exchange_strong(&member->ctrl->pinged_at, &claimed_at, now)) ||
           insists;
}
