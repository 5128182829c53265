/* Buffers that Tutti has allocated, or has been told of. */
#include "comm/comm.h"
#include "comm/engine.h"
#include "link/link.h"

#include <search.h>

static void *registered; /* a tree of regions, under the engine's lock */

/* Each buffer keeps the engine running, since it is a part of the engine's file. */
tutti_status tutti_mem_alloc(void **memory, size_t bytes)
{
    if (!memory)
        return fail(TUTTI_ERR_ARGUMENT, "memory is NULL");
    *memory = NULL;
    tutti_status status = bytes ? engine_enter() : TUTTI_OK;
    if (!bytes || status != TUTTI_OK)
        return status;
    engine_lock();
    *memory = heap_alloc(bytes);
    engine_unlock();
    if (!*memory)
        engine_leave(false);
    return *memory ? TUTTI_OK : TUTTI_ERR_MEMORY;
}

tutti_status tutti_mem_free(void *memory)
{
    engine_lock();
    enum heap_origin origin = heap_free(memory);
    engine_unlock();
    if (origin == HEAP_OWN)
        engine_leave(false);
    if (memory && origin == HEAP_UNKNOWN)
        return fail(TUTTI_ERR_ARGUMENT, "%p is not memory that Tutti allocated, or has been freed", memory);
    return TUTTI_OK;
}

size_t tutti_mem_key(const void *memory, size_t bytes)
{
    engine_lock();
    size_t key = heap_offset(memory, bytes);
    engine_unlock();
    return key;
}

tutti_status tutti_mem_map(tutti_comm *comm, int rank, size_t key, size_t bytes, void **memory)
{
    if (!comm || !load_acquire(&comm->is_open))
        return comm_explain(comm, "comm");
    const struct team *team = &comm->team;
    if (!memory)
        return fail(TUTTI_ERR_ARGUMENT, "memory is NULL");
    if (tutti_comm_host(comm, rank) != team->members[team->rank].host)
        return fail(TUTTI_ERR_ARGUMENT, "rank %d is not on this host", rank);
    struct peer *peer = team->members[rank].address.peer;
    engine_lock();
    tutti_status status = peer_map(peer, key, bytes, (char **)memory);
    engine_unlock();
    return status;
}

static int compare(const void *left, const void *right)
{
    return ((uintptr_t)left > (uintptr_t)right) - ((uintptr_t)left < (uintptr_t)right);
}

tutti_status tutti_register(void *buffer, size_t bytes, tutti_region **region)
{
    if (!region || (bytes && !buffer))
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", region ? "buffer" : "region");
    engine_lock();
    if ((*region = region_add(buffer, bytes)) && !tsearch(*region, &registered, compare)) {
        region_remove(*region);
        *region = NULL;
    }
    engine_unlock();
    return *region ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no memory to keep track of another buffer");
}

tutti_status tutti_deregister(tutti_region *region)
{
    engine_lock();
    bool was_there = tdelete(region, &registered, compare);
    if (was_there)
        region_remove(region);
    engine_unlock();
    if (region && !was_there)
        return fail(TUTTI_ERR_ARGUMENT, "%p is not a region that is registered", (void *)region);
    return TUTTI_OK;
}
