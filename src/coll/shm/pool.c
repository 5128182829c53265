/* Where a team's control segments and scratch buffers come from.
 *
 * A rank leaves a team without a barrier, while others may still read what it wrote. So its shared memory is freed only
 * when all have left. A control segment is reused only as a control segment, whose generation a late reader checks. */
#include "coll/shm/team.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_UNSHARED_SCRATCH = 16, LARGEST_CTRL_BATCH = 12 };

/* A host's arena has ARENA_BYTES for each rank, up to this many. A handle has 32 bits for an offset in LINE_PAIRs. */
enum { MOST_HOST_ARENA_SHARES = 256 };
_Static_assert(MOST_HOST_ARENA_SHARES <= UINT32_MAX / (ARENA_BYTES / LINE_PAIR), "a handle holds any offset");

enum { OWN_CTRL_BYTES = sizeof(struct shm_ctrl) + SLOTS * sizeof(struct slot) };

/* In a host's arena, segments fill whole windows. After room for the arena's header, such a window has a row of struct
 * shm_ctrl, a row for each slot and a row of struct shared_result, with a column for each segment. */
enum { FIRST_COLUMN = 4096, COLUMN_BYTES = sizeof(struct slot) };
enum { COLUMNS = (ARENA_WINDOW_BYTES - FIRST_COLUMN) / (SLOTS + 2) / COLUMN_BYTES, ROW_BYTES = COLUMNS * COLUMN_BYTES };
_Static_assert(sizeof(struct shm_ctrl) <= COLUMN_BYTES && sizeof(struct arena) <= FIRST_COLUMN, "each fits its place");
_Static_assert(sizeof(struct shared_result) <= COLUMN_BYTES, "a result fits its column");

/* ---- Teams that this rank has left ---- */

bool shm_member_has_closed(const struct shm_member *member)
{
    return load_acquire(&member->ctrl->generation) != member->generation; /* pairs with shm_team_leave() */
}

static bool has_left(const struct shm_member *member)
{
    return shm_member_has_closed(member) ||
           (member->peer && (peer_state(member->peer) == PEER_EXITED || peer_state(member->peer) == PEER_LEFT));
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

static bool all_have_left(struct shm_team *shm)
{
    while (shm->left < shm->size && has_left(&shm->members[shm->left]))
        shm->left++;
    return shm->left == shm->size;
}

static void add_free_ctrl(struct shm_pool *pool, struct shm_ctrl *ctrl, uint64_t offset)
{
    ctrl->next_free = pool->first_free_ctrl;
    pool->first_free_ctrl = offset;
}

static void shm_team_destroy(struct shm_team *shm)
{
    struct scratch *scratch = load_relaxed(&shm->idle_scratch);
    if (scratch)
        scratch->owner = NULL;
    for (int rank = 0; rank < shm->size; rank++)
        peer_release(shm->members[rank].peer);
    add_free_ctrl(shm->pool, shm->own, shm->own_offset);
    list_remove(&shm->in_retired);
    free(shm);
}

/* Checks only a few retired teams, in turn: a peer may keep thousands that this rank has destroyed. */
static void reclaim(struct shm_pool *pool)
{
    int tries = 3;
    list_for_each(struct shm_team, shm, &pool->retired, in_retired) {
        if (all_have_left(shm))
            shm_team_destroy(shm);
        else
            list_move(&pool->retired, &shm->in_retired);
        if (--tries == 0)
            break;
    }
}

/* ---- Pools ---- */

static struct shm_pool *pool_create(struct arena_view *arena, bool is_host_arena)
{
    struct shm_pool *pool = malloc(sizeof *pool);
    if (!pool) {
        fail(TUTTI_ERR_MEMORY, "out of memory");
        return NULL;
    }
    struct slot_layout in_rows = {ROW_BYTES, ROW_BYTES}, in_one_piece = {sizeof(struct shm_ctrl), sizeof(struct slot)};
    *pool = (struct shm_pool){arena, is_host_arena, is_host_arena ? in_rows : in_one_piece, .references = 1};
    LISTS_INIT(&pool->retired, &pool->scratch_buffers);
    return pool;
}

/* No memory of the pool is used again, so no reader need be awaited. The kernel frees it with the last mapping. */
static void pool_release(struct shm_pool *pool)
{
    if (--pool->references)
        return;
    list_for_each(struct shm_team, shm, &pool->retired, in_retired)
        shm_team_destroy(shm);
    list_for_each(struct scratch, scratch, &pool->scratch_buffers, in_all)
        free(scratch);
    if (pool->is_host_arena)
        arena_view_close(pool->arena);
    free(pool);
}

tutti_status shm_coll_init(struct engine *engine)
{
    return (engine->shm_pool = pool_create(engine->view, false)) ? TUTTI_OK : TUTTI_ERR_MEMORY;
}

void shm_coll_cleanup(struct engine *engine)
{
    if (engine->shm_pool)
        pool_release(engine->shm_pool);
}

/* ---- Control segments ---- */

/* On a read fault, the kernel maps all present pages of the same 64 KiB. So segments are made in growing batches, and
 * touched, which spares a later communicator's first call a fault for each of its ranks. */
static void add_batch(struct shm_pool *pool)
{
    size_t count = min_size((size_t)pool->references, LARGEST_CTRL_BATCH);
    char *batch = arena_take(pool->arena, count * OWN_CTRL_BYTES);
    for (size_t i = count; batch && i-- > 0;)
        add_free_ctrl(pool, memset(batch + i * OWN_CTRL_BYTES, 0, OWN_CTRL_BYTES),
                      arena_offset(pool->arena, batch) + i * OWN_CTRL_BYTES);
}

static uint64_t column_offset(size_t index)
{
    return index / COLUMNS * ARENA_WINDOW_BYTES + FIRST_COLUMN + index % COLUMNS * COLUMN_BYTES;
}

/* The ranks of a new team come here at about the same time, so they get columns side by side. If two start a new window
 * at once, one of the windows stays empty. */
static void add_column(struct shm_pool *pool)
{
    uint64_t last = load_relaxed(&pool->arena->header->last_ctrl), offset;
    do {
        offset = last + COLUMN_BYTES;
        if (offset % ARENA_WINDOW_BYTES < FIRST_COLUMN + ROW_BYTES)
            continue;
        const char *window = arena_take(pool->arena, ARENA_WINDOW_BYTES);
        if (!window)
            return;
        offset = arena_offset(pool->arena, window) + FIRST_COLUMN;
    } while (!atomic_compare_exchange_strong(&pool->arena->header->last_ctrl, &last, offset));
    struct shm_ctrl *ctrl = arena_at(pool->arena, offset, sizeof *ctrl);
    if (ctrl)
        add_free_ctrl(pool, ctrl, offset);
}

/* The slots of a new segment are left untouched, since each may be on a page of its own. */
static void take_ctrl(struct team *team, struct shm_pool *pool, struct shm_ctrl *ctrl, uint64_t offset)
{
    store_relaxed(&ctrl->progress, 0);
    store_relaxed(&ctrl->has_stopped, false);
    store_relaxed(&ctrl->wake_socket, team->engine->arena->wakeup.wake_socket);
    for (int i = 0; i < SLOTS && ctrl->is_used; i++)
        store_relaxed(&slot_at(ctrl, slot_offset(pool->slots, i))->header.sequence, 0);
    if (ctrl->is_used && pool->is_host_arena) {
        store_relaxed(&shared_result_at(ctrl, pool->slots)->claimed, 0);
        store_relaxed(&shared_result_at(ctrl, pool->slots)->published, 0);
    }
    ctrl->is_used = true;
    team->shm_pool = pool;
    team->shm_handle = (uint64_t)load_relaxed(&ctrl->generation) << 32 | offset / LINE_PAIR;
    team->is_host_meshed = !pool->is_host_arena;
}

tutti_status shm_ctrl_alloc(struct team *team, const struct team *parent)
{
    struct shm_pool *pool = parent ? parent->shm_pool : team->engine->shm_pool;
    reclaim(pool);
    if (!pool->first_free_ctrl)
        (pool->is_host_arena ? add_column : add_batch)(pool);
    uint64_t offset = pool->first_free_ctrl;
    if (!offset)
        return TUTTI_ERR_MEMORY;
    struct shm_ctrl *ctrl = (void *)arena_mapped_at(pool->arena, offset);
    pool->first_free_ctrl = ctrl->next_free;
    pool->references++;
    take_ctrl(team, pool, ctrl, offset);
    return TUTTI_OK;
}

static struct shm_ctrl *own_ctrl(const struct team *team)
{
    return (void *)arena_mapped_at(team->shm_pool->arena, ctrl_offset(team->shm_handle));
}

/* With no link, only a rank's peer here shows that it has exited. So a retired team keeps those that exist. */
void shm_team_leave(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_pool *pool = team->shm_pool;
    if (!pool)
        return;
    atomic_fetch_add(&own_ctrl(team)->generation, 1); /* pairs with shm_member_has_closed() */
    for (int rank = 0; shm && pool->is_host_arena && rank < shm->size; rank++)
        if ((shm->members[rank].peer = team_used_peer(team, shm->members[rank].team_rank)))
            peer_retain(shm->members[rank].peer);
    if (shm) /* without a team, there is no telling when others stop reading, so the segment leaks */
        list_append(pool->retired.next, &shm->in_retired);
    team->shm = NULL;
    team->shm_pool = NULL;
    reclaim(pool);
    pool_release(pool);
}

/* ---- A host's arena ---- */

uint64_t shm_host_arena_bytes(int ranks)
{
    return min_size((size_t)ranks, MOST_HOST_ARENA_SHARES) * ARENA_BYTES;
}

/* The first team has the first columns. No rank has been told of this rank's segment in its own arena but those of the
 * team, which all come here, so that is free again. */
tutti_status shm_use_host_arena(struct team *team, const struct descriptor *file, uint64_t *handles)
{
    struct shm_pool *own_pool = team->shm_pool;
    size_t count = 0;
    assert(!own_pool->is_host_arena && !team->shm);
    for (int rank = 0; rank < team->size; rank++)
        if (team->members[rank].host == team->members[team->rank].host)
            handles[rank] = column_offset(count++) / LINE_PAIR;
    struct arena_view *arena = arena_view_open(file, shm_host_arena_bytes((int)count), ARENA_FORGETS_FILE);
    if (!arena)
        return descriptor_is_open(file) ? TUTTI_ERR_MEMORY : TUTTI_ERR_SYSTEM;
    uint64_t last = column_offset(count - 1); /* the first rank to come here reserves the columns */
    atomic_compare_exchange_strong(&arena->header->used, &(uint64_t){0}, round_up(last, ARENA_WINDOW_BYTES));
    atomic_compare_exchange_strong(&arena->header->last_ctrl, &(uint64_t){0}, last);
    uint64_t offset = ctrl_offset(handles[team->rank]);
    struct shm_ctrl *ctrl = arena_at(arena, offset, sizeof *ctrl);
    struct shm_pool *pool = ctrl ? pool_create(arena, true) : NULL;
    if (!pool) {
        arena_view_close(arena);
        return TUTTI_ERR_MEMORY;
    }
    add_free_ctrl(own_pool, own_ctrl(team), ctrl_offset(team->shm_handle));
    pool_release(own_pool);
    take_ctrl(team, pool, ctrl, offset);
    wakeup_accept_datagrams(team->engine);
    return TUTTI_OK;
}

/* ---- Scratch buffers ---- */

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

static struct scratch *scratch_create(struct shm_pool *pool, size_t half_bytes)
{
    struct scratch *scratch = malloc(sizeof *scratch);
    char *start = scratch ? arena_take(pool->arena, 2 * half_bytes) : NULL;
    if (!start) {
        if (!scratch)
            fail(TUTTI_ERR_MEMORY, "out of memory");
        free(scratch);
        return NULL;
    }
    *scratch = (struct scratch){.start = start, .offset = arena_offset(pool->arena, start), .half_bytes = half_bytes};
    list_init(&scratch->in_all);
    pool->scratch_count++;
    return scratch;
}

/* A team that has stopped gives up its buffer at once, whose pages the readers have mapped already. */
static struct scratch *scratch_reuse(struct shm_pool *pool, size_t half_bytes)
{
    reclaim(pool);
    list_for_each(struct scratch, scratch, &pool->scratch_buffers, in_all) {
        bool may_take = pool->scratch_count >= MOST_UNSHARED_SCRATCH ||
                        (scratch->owner && load_relaxed(&scratch->owner->own->has_stopped));
        if (scratch->half_bytes == half_bytes && (!scratch->owner || (may_take && take_from_owner(scratch))))
            return scratch;
    }
    return NULL;
}

struct scratch *scratch_acquire(struct shm_team *shm)
{
    struct shm_pool *pool = shm->pool;
    struct scratch *scratch = atomic_exchange_explicit(&shm->idle_scratch, NULL, memory_order_acquire);
    if (likely(scratch))
        return scratch;
    engine_lock(shm->engine);
    if (!(scratch = atomic_exchange(&shm->idle_scratch, NULL)) && /* take_from_owner() may have put it back */
        ((scratch = scratch_reuse(pool, shm->half_bytes)) || (scratch = scratch_create(pool, shm->half_bytes)))) {
        scratch->owner = shm;
        scratch->last_used[0] = scratch->last_used[1] = 0;
        list_move(&pool->scratch_buffers, &scratch->in_all);
    }
    engine_unlock(shm->engine);
    return scratch;
}
