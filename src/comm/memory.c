/* The entry points for shared and registered memory. */
#include "comm/progress.h"
#include "comm/watchdog.h"
#include "device/device.h"

#include <math.h>
#include <search.h>

/* Each buffer keeps the engine running, since it lies in the arena's file. */
tutti_status tutti_mem_alloc(void **memory, size_t bytes)
{
    if (!memory)
        return fail(TUTTI_ERR_ARGUMENT, "memory is NULL");
    *memory = NULL;
    tutti_status status = bytes ? engine_enter(&process_engine) : TUTTI_OK;
    if (!bytes || status != TUTTI_OK)
        return status;
    engine_lock(&process_engine);
    *memory = heap_alloc(&process_engine, bytes);
    engine_unlock(&process_engine);
    if (!*memory)
        engine_leave(&process_engine, false);
    return *memory ? TUTTI_OK : TUTTI_ERR_MEMORY;
}

tutti_status tutti_mem_free(void *memory)
{
    engine_lock(&process_engine);
    enum heap_origin origin = heap_free(&process_engine, memory);
    engine_unlock(&process_engine);
    if (origin == HEAP_OWN)
        engine_leave(&process_engine, false);
    if (memory && origin == HEAP_UNKNOWN)
        return fail(TUTTI_ERR_ARGUMENT, "%p is not memory that Tutti allocated, or has been freed", memory);
    return TUTTI_OK;
}

size_t tutti_mem_key(const void *memory, size_t bytes)
{
    engine_lock(&process_engine);
    size_t key = heap_offset(&process_engine, memory, bytes);
    engine_unlock(&process_engine);
    return key;
}

struct connection {
    tutti_comm *comm;
    int rank;
    tutti_status status;
    struct watchdog watchdog;
};

static bool has_ended(void *context)
{
    struct connection *connection = context;
    connection->status = watchdog_connect(&connection->watchdog, connection->comm, connection->rank, "map");
    return connection->status != TUTTI_PENDING;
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
    struct connection connection = {comm, rank, TUTTI_PENDING};
    engine_lock(comm->engine);
    if (!has_ended(&connection) && !is_library_thread) { /* it is the service thread that connects */
        engine_unlock(comm->engine);
        engine_wait(comm->engine, POLL_LINKS, has_ended, &connection, INFINITY);
        engine_lock(comm->engine);
    }
    tutti_status status = connection.status;
    if (status == TUTTI_PENDING)
        status = fail(TUTTI_ERR_TIMEOUT, "%s does not answer", MEMBER_TEXT(team, rank));
    else if (status == TUTTI_OK)
        status = heap_at(peer_arena(team_peer(team, rank)), key, bytes, (char **)memory);
    engine_unlock(comm->engine);
    return status;
}

static int compare(const void *left, const void *right)
{
    return ((uintptr_t)left > (uintptr_t)right) - ((uintptr_t)left < (uintptr_t)right);
}

/* The engine need not be running, but must not start or stop meanwhile. */
tutti_status tutti_register(void *buffer, size_t bytes, tutti_region **region)
{
    if (!region || (bytes && !buffer))
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", region ? "buffer" : "region");
    pthread_mutex_lock(&process_engine.life_lock);
    engine_lock(&process_engine);
    if ((*region = region_add(&process_engine, buffer, bytes)) &&
        !tsearch(*region, &process_engine.region_tree, compare)) {
        region_remove(&process_engine, *region);
        *region = NULL;
    }
    engine_unlock(&process_engine);
    pthread_mutex_unlock(&process_engine.life_lock);
    if (*region && bytes)
        region_share(*region, buffer);
    return *region ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no memory to keep track of another buffer");
}

tutti_status tutti_deregister(tutti_region *region)
{
    if (region)
        region_unshare(region);
    pthread_mutex_lock(&process_engine.life_lock);
    engine_lock(&process_engine);
    bool was_there = tdelete(region, &process_engine.region_tree, compare);
    if (was_there)
        region_remove(&process_engine, region);
    engine_unlock(&process_engine);
    pthread_mutex_unlock(&process_engine.life_lock);
    if (region && !was_there)
        return fail(TUTTI_ERR_ARGUMENT, "%p is not a region that is registered", (void *)region);
    return TUTTI_OK;
}
