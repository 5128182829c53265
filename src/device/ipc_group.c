/* The lifetime of memory that the ranks of one host share. A process sets its ranks to RANK_CLOSED when it has closed
 * its imports. Once all are closed or dead, each frees its staging memory and sets RANK_GONE; then the first frees shm.
 */
#include "device/device.h"

#include <stdlib.h>

enum { PAGE_ORDER = 12 };

size_t ipc_shm_bytes(int ranks)
{
    size_t needed = sizeof(struct ipc_shm) + (size_t)ranks * MAX_EXPORTS * sizeof(struct exported);
    return (size_t)1 << size_order(needed, PAGE_ORDER);
}

static struct ipc_group *create(const struct device_context *context, uint32_t offset)
{
    const struct team *team = context->team;
    int size = context->kernel.local_count;
    struct engine *engine = team->engine;
    const struct peer *first = team_peer(team, context->local_ranks[0]);
    struct arena_view *arena = peer_arena(first);
    struct ipc_shm *shm = arena ? arena_at(arena, offset, ipc_shm_bytes(size)) : NULL;
    struct ipc_group *ipc = shm ? malloc(sizeof *ipc) : NULL;
    if (!ipc) {
        fail(TUTTI_ERR_MEMORY,
             shm ? "no memory for a device's peers" : "the shared memory of this host's first rank is out of reach");
        return NULL;
    }
    *ipc = (struct ipc_group){engine, .comm_id = context->comm_id, .size = size, .shm = shm,
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&ipc->in_exporting);
    for (int rank = 0; rank < size; rank++) {
        struct peer *peer = ipc->peers[rank] = team_peer(team, context->local_ranks[rank]);
        peer_retain(peer);
        peer_connect(peer, true); /* so that all_are() learns of its exit */
        ipc->in_process |= (uint32_t)(peer_info(peer)->process == engine->self->process) << rank;
    }
    list_append(&engine->devices.ipc_groups, &ipc->in_all);
    return ipc;
}

struct ipc_group *ipc_group_join(const struct device_context *context, uint32_t shm)
{
    const struct team *team = context->team;
    struct ipc_group *found = NULL;
    engine_lock(team->engine);
    list_for_each(struct ipc_group, ipc, &team->engine->devices.ipc_groups, in_all)
        found = ipc->comm_id == context->comm_id && !ipc->has_freed ? ipc : found;
    if (found || (found = create(context, shm)))
        found->context_count++;
    engine_unlock(team->engine);
    return found;
}

static void set_states(const struct ipc_group *ipc, unsigned state)
{
    each_rank(rank, ipc->in_process)
        ipc->shm->states[rank] = state;
}

/* Whether every live rank has reached `state`. */
static bool all_are(const struct ipc_group *ipc, unsigned state)
{
    for (int rank = 0; rank < ipc->size; rank++)
        if (ipc->shm->states[rank] < state && peer_state(ipc->peers[rank]) == PEER_ALIVE)
            return false;
    return true;
}

void ipc_group_leave(struct ipc_group *ipc)
{
    engine_lock(ipc->engine);
    assert(ipc->context_count > 0 && !ipc->has_freed);
    if (--ipc->context_count == 0)
        set_states(ipc, RANK_CLOSED);
    engine_unlock(ipc->engine);
}

/* Only this function removes groups, and its caller holds devices.lock, so the loop survives the unlock. */
void ipc_groups_reclaim(struct engine *engine)
{
    engine_lock(engine);
    list_for_each(struct ipc_group, ipc, &engine->devices.ipc_groups, in_all) {
        if (!ipc->context_count && !ipc->has_freed && all_are(ipc, RANK_CLOSED)) {
            ipc->has_freed = true;
            engine_unlock(engine);
            exports_forget(ipc);
            set_states(ipc, RANK_GONE);
            each_rank(rank, ipc->in_process)
                tutti_device_free(ipc->devices[rank], ipc->staging[rank]);
            engine_lock(engine);
        }
        bool owns_shm = ipc->in_process & 1;
        if (!ipc->has_freed || (owns_shm && !all_are(ipc, RANK_GONE)))
            continue;
        if (owns_shm)
            arena_free(engine, ipc->shm, ipc_shm_bytes(ipc->size));
        for (int rank = 0; rank < ipc->size; rank++)
            peer_release(ipc->peers[rank]);
        list_remove(&ipc->in_all);
        free(ipc);
    }
    engine_unlock(engine);
}

bool ipc_groups_await_peers(struct engine *engine)
{
    list_for_each(struct ipc_group, ipc, &engine->devices.ipc_groups, in_all)
        if (!ipc->context_count && !ipc->has_freed && !all_are(ipc, RANK_CLOSED))
            return true;
    return false;
}
