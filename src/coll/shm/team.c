/* A rank leaves without meeting the others, who may go on reading what it wrote. So its block rests until they have
 * left too, and is only ever reused as a block: its generation stays readable. */
#include "coll/shm/team.h"

#include <stdlib.h>

enum { LEASES_BEFORE_SHARING = 16, SMALLEST_HALF = 256 << 10, LARGEST_HALF = 2 << 20 };

static bool has_left(const struct neighbour *neighbour)
{
    return load_acquire(&neighbour->block->generation) != neighbour->generation || /* pairs with shm_team_leave() */
           peer_state(neighbour->peer) == PEER_EXITED || peer_state(neighbour->peer) == PEER_LEFT;
}

/* Whether no other rank will touch the data of that call again. */
static bool is_finished(const struct shm_team *host, uint64_t sequence)
{
    for (const struct neighbour *other = host->neighbours; other < host->neighbours + host->size; other++)
        if (other->block != host->own && block_unfinished(other->block, sequence) <= sequence && !has_left(other))
            return false;
    return true;
}

static bool is_deserted(const struct shm_team *host)
{
    for (int rank = 0; rank < host->size; rank++)
        if (!has_left(&host->neighbours[rank]))
            return false;
    return true;
}

static void make_spare(struct engine *engine, struct shm_block *block)
{
    block->next_spare = engine->shm.first_free_ctrl;
    engine->shm.first_free_ctrl = arena_offset(engine->arena, block);
}

static void host_destroy(struct shm_team *host)
{
    struct lease *lease = load_relaxed(&host->idle_lease);
    if (lease)
        lease->tenant = NULL;
    for (int rank = 0; rank < host->size; rank++)
        peer_release(host->neighbours[rank].peer);
    make_spare(host->engine, host->own);
    list_remove(&host->in_retired);
    free(host);
}

/* Looks at a few only, in turn: a peer may keep thousands of communicators that this rank has destroyed. */
static void reclaim(struct engine *engine)
{
    for (int tries = 0; tries < 3 && !list_is_empty(&engine->shm.retired); tries++) {
        struct shm_team *host = container_of(engine->shm.retired.next, struct shm_team, in_retired);
        list_remove(&host->in_retired);
        if (is_deserted(host))
            host_destroy(host);
        else
            list_append(&engine->shm.retired, &host->in_retired);
    }
}

static struct shm_block *seat_block(struct arena *arena, uint64_t seat)
{
    return arena_at(arena, (uint32_t)seat, sizeof(struct shm_block));
}

uint64_t shm_ctrl_alloc(struct engine *engine)
{
    reclaim(engine);
    struct shm_block *block = seat_block(engine->arena, engine->shm.first_free_ctrl);
    if (!block)
        return (block = arena_alloc(engine, sizeof *block)) ? arena_offset(engine->arena, block) : 0;
    engine->shm.first_free_ctrl = block->next_spare;
    store_relaxed(&block->consumed, 0);
    for (int i = 0; i < SLOTS; i++)
        store_relaxed(&block->slots[i].header.sequence, 0);
    return (uint64_t)load_relaxed(&block->generation) << 32 | arena_offset(engine->arena, block);
}

/* Two ranks do best with staging that stays in their own caches. More need more, or the cells get short. */
static size_t half_bytes_for(size_t ranks, size_t cache)
{
    size_t bytes = SMALLEST_HALF;
    while (bytes < LARGEST_HALF && 2 * bytes <= cache / 4 * min_size(ranks, 8))
        bytes *= 2;
    return ranks > 256 ? LARGEST_HALF : bytes;
}

static int count_cpus(const struct shm_team *host)
{
    int count = 0;
    for (int word = 0; word < CPU_MASK_WORDS; word++) {
        uint64_t cpus = 0;
        for (int rank = 0; rank < host->size; rank++)
            cpus |= peer_info(host->neighbours[rank].peer)->cpus[word];
        count += __builtin_popcountll(cpus);
    }
    return count;
}

/* Sections add a round, which ranks that wait for a processor would pay for dearly. */
static void find_leaders(struct shm_team *host)
{
    struct neighbour *all = host->neighbours;
    int nodes = 1;
    for (int rank = 1; rank < host->size; rank++) {
        bool shares_node = peer_arena(all[rank].peer)->numa_node == peer_arena(all[rank - 1].peer)->numa_node;
        all[rank].node_leader = shares_node ? all[rank - 1].node_leader : rank;
        nodes += !shares_node;
    }
    host->has_sections = host->size > 2 * SECTION_RANKS && host->size <= count_cpus(host);
    if (host->rank == 0 && (nodes > 1 || host->has_sections))
        log_later(LOG_INFO, "the %d ranks of this host have %d NUMA leaders and %d sections", host->size, nodes,
                  host->has_sections ? (host->size - 1) / SECTION_RANKS + 1 : 1);
}

tutti_status shm_team_create(struct team *team, const uint64_t *seats)
{
    int own_host = team->members[team->rank].host, size = 0;
    for (int rank = 0; rank < team->size; rank++)
        size += team->members[rank].host == own_host;
    if (size > TUTTI_MAX_HOST_RANKS)
        return fail(TUTTI_ERR_ARGUMENT, "%d ranks are on this host, and the limit is %d", size, TUTTI_MAX_HOST_RANKS);
    struct shm_team *host = calloc(1, sizeof *host + (size_t)size * (sizeof *host->neighbours + sizeof *host->inputs));
    if (!host)
        return fail(TUTTI_ERR_MEMORY, "out of memory");

    host->engine = team->engine;
    for (int rank = 0; rank < team->size; rank++) {
        struct peer *peer = team->members[rank].address.peer;
        if (team->members[rank].host != own_host)
            continue;
        struct shm_block *block = peer_arena(peer) ? seat_block(peer_arena(peer), seats[rank]) : NULL;
        if (!block) {
            free(host);
            return fail(TUTTI_ERR_SYSTEM, "rank %d is on this host, but shares no memory with this rank", rank);
        }
        if (host->size == 0) /* all ranks go by the first one's cache */
            host->half_bytes = half_bytes_for((size_t)size, peer_arena(peer)->core_cache_bytes);
        if (rank == team->rank)
            host->rank = host->size;
        host->neighbours[host->size++] =
            (struct neighbour){block, peer, (char *)peer_arena(peer), seats[rank] >> 32, rank};
    }
    for (int rank = 0; rank < size; rank++)
        peer_retain(host->neighbours[rank].peer);
    find_leaders(host);
    host->own = host->neighbours[host->rank].block;
    host->unfinished = 1;
    host->inputs = (const void **)(host->neighbours + size);
    team->shm = host;
    return TUTTI_OK;
}

void shm_team_leave(struct team *team, uint64_t seat)
{
    struct shm_block *block = seat_block(team->engine->arena, seat);
    atomic_fetch_add(&block->generation, 1);
    if (team->shm) /* if not, others may have joined all the same, and there is no telling when they leave */
        list_append(team->engine->shm.retired.next, &team->shm->in_retired);
    team->shm = NULL;
    reclaim(team->engine);
}

static bool take_from_tenant(struct lease *lease)
{
    struct lease *idle = lease;
    if (!atomic_compare_exchange_strong(&lease->tenant->idle_lease, &idle, NULL))
        return false;
    if (is_finished(lease->tenant, max_size(lease->last_used[0], lease->last_used[1])))
        return true;
    store_release(&lease->tenant->idle_lease, lease);
    return false;
}

static struct lease *lease_create(struct engine *engine, size_t half_bytes)
{
    char *start = arena_alloc(engine, 2 * half_bytes);
    struct lease *lease = start ? malloc(sizeof *lease) : NULL;
    if (!lease) {
        if (start)
            fail(TUTTI_ERR_MEMORY, "out of memory");
        arena_free(engine, start, 2 * half_bytes);
        return NULL;
    }
    *lease = (struct lease){.start = start, .half_bytes = half_bytes};
    list_init(&lease->in_all);
    engine->shm.scratch_count++;
    return lease;
}

static struct lease *lease_reuse(struct engine *engine, size_t half_bytes)
{
    reclaim(engine);
    list_for_each(struct lease, lease, &engine->shm.scratch_buffers, in_all)
        if (lease->half_bytes == half_bytes &&
            (!lease->tenant || (engine->shm.scratch_count >= LEASES_BEFORE_SHARING && take_from_tenant(lease))))
            return lease;
    return NULL;
}

struct lease *lease_find(struct shm_team *host)
{
    struct engine *engine = host->engine;
    struct lease *lease = atomic_exchange_explicit(&host->idle_lease, NULL, memory_order_acquire);
    if (likely(lease))
        return lease;
    engine_lock(engine);
    if (!(lease = atomic_exchange(&host->idle_lease, NULL)) && /* another team may only have looked at it */
        ((lease = lease_reuse(engine, host->half_bytes)) || (lease = lease_create(engine, host->half_bytes)))) {
        lease->tenant = host;
        lease->last_used[0] = lease->last_used[1] = 0;
        list_move(&engine->shm.scratch_buffers, &lease->in_all);
    }
    engine_unlock(engine);
    return lease;
}

void shm_coll_init(struct engine *engine)
{
    list_init(&engine->shm.retired);
    list_init(&engine->shm.scratch_buffers);
    engine->shm.scratch_count = engine->shm.first_free_ctrl = 0;
}

void shm_coll_cleanup(struct engine *engine)
{
    list_for_each(struct shm_team, host, &engine->shm.retired, in_retired)
        host_destroy(host);
    list_for_each(struct lease, lease, &engine->shm.scratch_buffers, in_all)
        free(lease);
}
