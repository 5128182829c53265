/* A rank leaves a team without a barrier, while others may still read what it wrote. So its shared memory is freed only
 * when all have left. A control segment is reused only as a control segment, whose generation a late reader checks. */
#include "coll/shm/team.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_UNSHARED_SCRATCH = 16, SMALLEST_HALF = 256 << 10, LARGEST_HALF = 2 << 20, CTRL_BATCH_BYTES = 128 << 10 };

static bool has_left(const struct shm_member *member)
{
    return load_acquire(&member->ctrl->generation) != member->generation || /* pairs with shm_team_leave() */
           peer_state(member->peer) == PEER_EXITED || peer_state(member->peer) == PEER_LEFT;
}

/* Whether all other ranks have finished reading call `sequence`, or never will. */
static bool is_finished(const struct shm_team *shm, uint64_t sequence)
{
    for (const struct shm_member *other = shm->members; other < shm->members + shm->size; other++)
        if (other->ctrl != shm->own && ctrl_unfinished(other->ctrl, sequence) <= sequence && !has_left(other) &&
            !load_acquire(&other->ctrl->has_stopped)) /* pairs with shm_coll_stop() */
            return false;
    return true;
}

static bool all_have_left(const struct shm_team *shm)
{
    for (int rank = 0; rank < shm->size; rank++)
        if (!has_left(&shm->members[rank]))
            return false;
    return true;
}

static void shm_team_destroy(struct shm_team *shm)
{
    struct scratch *scratch = load_relaxed(&shm->idle_scratch);
    if (scratch)
        scratch->owner = NULL;
    for (int rank = 0; rank < shm->size; rank++)
        peer_release(shm->members[rank].peer);
    shm->own->next_free = shm->engine->shm.first_free_ctrl;
    shm->engine->shm.first_free_ctrl = (uint32_t)shm->own_offset;
    list_remove(&shm->in_retired);
    free(shm);
}

/* Checks only a few retired teams, in turn: a peer may keep thousands that this rank has destroyed. */
static void reclaim(struct engine *engine)
{
    for (int tries = 0; tries < 3 && !list_is_empty(&engine->shm.retired); tries++) {
        struct shm_team *shm = container_of(engine->shm.retired.next, struct shm_team, in_retired);
        list_remove(&shm->in_retired);
        if (all_have_left(shm))
            shm_team_destroy(shm);
        else
            list_append(&engine->shm.retired, &shm->in_retired);
    }
}

static struct shm_ctrl *ctrl_at(struct arena_view *arena, uint64_t handle)
{
    return arena_at(arena, (uint32_t)handle, sizeof(struct shm_ctrl));
}

/* On a read fault, the kernel maps all present pages of the same 64 KiB. So segments are made in batches, and
 * touched, which spares a later communicator's first call a fault for each of its ranks. */
static void add_free_ctrls(struct engine *engine)
{
    struct shm_ctrl *ctrls = arena_alloc(engine, CTRL_BATCH_BYTES);
    for (int i = CTRL_BATCH_BYTES / sizeof *ctrls - 1; ctrls && i >= 0; i--) {
        memset(&ctrls[i], 0, sizeof *ctrls);
        ctrls[i].next_free = engine->shm.first_free_ctrl;
        engine->shm.first_free_ctrl = (uint32_t)arena_offset(engine->view, &ctrls[i]);
    }
}

uint64_t shm_ctrl_alloc(struct engine *engine)
{
    reclaim(engine);
    if (!engine->shm.first_free_ctrl)
        add_free_ctrls(engine);
    if (!engine->shm.first_free_ctrl)
        return 0;
    struct shm_ctrl *ctrl = ctrl_at(engine->view, engine->shm.first_free_ctrl);
    engine->shm.first_free_ctrl = ctrl->next_free;
    store_relaxed(&ctrl->progress, 0);
    store_relaxed(&ctrl->has_stopped, false);
    for (int i = 0; i < SLOTS; i++)
        store_relaxed(&ctrl->slots[i].header.sequence, 0);
    return (uint64_t)load_relaxed(&ctrl->generation) << 32 | arena_offset(engine->view, ctrl);
}

/* Two ranks do best with staging that stays in their own caches. More ranks need more, or each ring gets short. */
static size_t half_bytes_for(size_t ranks, size_t cache)
{
    size_t bytes = SMALLEST_HALF;
    while (bytes < LARGEST_HALF && 2 * bytes <= cache / 4 * min_size(ranks, 8))
        bytes *= 2;
    return ranks > 256 ? LARGEST_HALF : bytes;
}

static int count_cpus(const struct shm_team *shm)
{
    int count = 0;
    for (int word = 0; word < CPU_MASK_WORDS; word++) {
        uint64_t cpus = 0;
        for (int rank = 0; rank < shm->size; rank++)
            cpus |= peer_info(shm->members[rank].peer)->cpus[word];
        count += __builtin_popcountll(cpus);
    }
    return count;
}

/* Sections add a round, which costs too much if the ranks outnumber the CPUs. */
static void find_leaders(struct shm_team *shm)
{
    struct shm_member *all = shm->members;
    int nodes = 1;
    for (int rank = 1; rank < shm->size; rank++) {
        bool shares_node = all[rank].arena->header->numa_node == all[rank - 1].arena->header->numa_node;
        all[rank].numa_leader = shares_node ? all[rank - 1].numa_leader : rank;
        nodes += !shares_node;
    }
    shm->has_sections = shm->size > 2 * SECTION_RANKS && !shm->is_oversubscribed;
    if (shm->rank == 0 && (nodes > 1 || shm->has_sections))
        log_later(LOG_INFO, "the %d ranks of this host have %d NUMA leaders and %d sections", shm->size, nodes,
                  shm->has_sections ? (shm->size - 1) / SECTION_RANKS + 1 : 1);
}

tutti_status shm_team_create(struct team *team, const uint64_t *handles)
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
    for (int rank = 0; rank < team->size; rank++) {
        if (team->members[rank].host != own_host)
            continue;
        struct peer *peer = team_peer(team, rank);
        struct shm_ctrl *ctrl = peer_arena(peer) ? ctrl_at(peer_arena(peer), handles[rank]) : NULL;
        if (!ctrl) {
            free(shm);
            return peer_arena(peer) ? TUTTI_ERR_MEMORY
                                    : fail(TUTTI_ERR_SYSTEM, "%s is on this host, but shares no memory with this rank",
                                           TEAM_RANK_TEXT(team, rank));
        }
        if (shm->size == 0) /* so that all ranks get the same size */
            shm->half_bytes = half_bytes_for((size_t)size, peer_arena(peer)->header->core_cache_bytes);
        if (rank == team->rank)
            shm->rank = shm->size;
        shm->members[shm->size++] = (struct shm_member){ctrl, peer, peer_arena(peer), handles[rank] >> 32, rank};
    }
    for (int rank = 0; rank < size; rank++)
        peer_retain(shm->members[rank].peer);
    shm->is_oversubscribed = size > count_cpus(shm);
    find_leaders(shm);
    shm->own = shm->members[shm->rank].ctrl;
    shm->own_offset = (uint32_t)handles[team->rank];
    shm->unfinished = 1;
    shm->inputs = (const void **)(shm->members + size);
    team->shm = shm;
    return TUTTI_OK;
}

void shm_team_leave(struct team *team, uint64_t handle)
{
    struct shm_ctrl *ctrl = ctrl_at(team->engine->view, handle);
    atomic_fetch_add(&ctrl->generation, 1);
    if (team->shm) /* without a team, there is no telling when others stop reading, so the segment leaks */
        list_append(team->engine->shm.retired.next, &team->shm->in_retired);
    team->shm = NULL;
    reclaim(team->engine);
}

static bool take_from_owner(struct scratch *scratch)
{
    struct scratch *idle = scratch;
    if (!atomic_compare_exchange_strong(&scratch->owner->idle_scratch, &idle, NULL))
        return false;
    if (is_finished(scratch->owner, max_size(scratch->last_used[0], scratch->last_used[1])))
        return true;
    store_release(&scratch->owner->idle_scratch, scratch);
    return false;
}

static struct scratch *scratch_create(struct engine *engine, size_t half_bytes)
{
    char *start = arena_alloc(engine, 2 * half_bytes);
    struct scratch *scratch = start ? malloc(sizeof *scratch) : NULL;
    if (!scratch) {
        if (start)
            fail(TUTTI_ERR_MEMORY, "out of memory");
        arena_free(engine, start, 2 * half_bytes);
        return NULL;
    }
    *scratch = (struct scratch){.start = start, .offset = arena_offset(engine->view, start), .half_bytes = half_bytes};
    list_init(&scratch->in_all);
    engine->shm.scratch_count++;
    return scratch;
}

/* A team that has stopped gives up its buffer at once, whose pages the readers have mapped already. */
static struct scratch *scratch_reuse(struct engine *engine, size_t half_bytes)
{
    reclaim(engine);
    list_for_each(struct scratch, scratch, &engine->shm.scratch_buffers, in_all) {
        bool may_take = engine->shm.scratch_count >= MOST_UNSHARED_SCRATCH ||
                        (scratch->owner && load_relaxed(&scratch->owner->own->has_stopped));
        if (scratch->half_bytes == half_bytes && (!scratch->owner || (may_take && take_from_owner(scratch))))
            return scratch;
    }
    return NULL;
}

struct scratch *scratch_acquire(struct shm_team *shm)
{
    struct engine *engine = shm->engine;
    struct scratch *scratch = atomic_exchange_explicit(&shm->idle_scratch, NULL, memory_order_acquire);
    if (likely(scratch))
        return scratch;
    engine_lock(engine);
    if (!(scratch = atomic_exchange(&shm->idle_scratch, NULL)) && /* take_from_owner() may have put it back */
        ((scratch = scratch_reuse(engine, shm->half_bytes)) || (scratch = scratch_create(engine, shm->half_bytes)))) {
        scratch->owner = shm;
        scratch->last_used[0] = scratch->last_used[1] = 0;
        list_move(&engine->shm.scratch_buffers, &scratch->in_all);
    }
    engine_unlock(engine);
    return scratch;
}

void shm_coll_init(struct engine *engine)
{
    list_init(&engine->shm.retired);
    list_init(&engine->shm.scratch_buffers);
    engine->shm.scratch_count = engine->shm.first_free_ctrl = 0;
}

void shm_coll_cleanup(struct engine *engine)
{
    list_for_each(struct shm_team, shm, &engine->shm.retired, in_retired)
        shm_team_destroy(shm);
    list_for_each(struct scratch, scratch, &engine->shm.scratch_buffers, in_all)
        free(scratch);
}
