/* A rank's device context: its streams, events and memory. Memory is allocated and kernels are loaded at attach,
 * because either may wait for the device's streams, and later a stream could be waiting for this rank. */
#include "device/device.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { STAGING_UNIT = 16 << 10, MIN_SLOT_BYTES = 1 << 10 };

static bool is_in_process(const struct team *team, int rank)
{
    return team->members[rank].contact == team->members[team->rank].contact;
}

/* ---- Opening ---- */

/* Returns the blocks that a launch may have, or 0 if the kernels are too new for the driver or the chip. A block fills
 * a multiprocessor, and half of those are left for the program's kernels, which a peer may be waiting for. */
static uint32_t load_kernels(const struct device_context *context)
{
    device_select(context->device);
    int multiprocessors = vendor->load_kernels();
    if (device_leave() == TUTTI_OK)
        return (uint32_t)min_size(count_pieces((size_t)multiprocessors, 2),
                                  (size_t)context->team->engine->settings.device_blocks);
    log_line(LOG_WARN, "%s:%d cannot load Tutti's kernels, so its communicator forwards through the host: %s",
             tutti_vendor_name(context->device.vendor), context->device.index, tutti_last_error());
    return 0;
}

/* With `all`, the local ranks are those of this host, unless it has too many. Otherwise there is only this one. */
static void list_local_ranks(struct device_context *context, bool all)
{
    const struct team *team = context->team;
    int count = 0;
    for (int rank = 0; rank < team->size; rank++) {
        if (all ? team->members[rank].host != team->members[team->rank].host : rank != team->rank)
            continue;
        if (count == MAX_IPC_RANKS) {
            list_local_ranks(context, false);
            return;
        }
        if (rank == team->rank)
            context->kernel.local = (uint8_t)count;
        context->local_ranks[count++] = rank;
    }
    context->kernel.local_count = (uint8_t)count;
}

tutti_status context_open(struct device_context *context, struct team *team, tutti_device device,
                          struct device_info *own)
{
    struct engine *engine = team->engine;
    *context = (struct device_context){team, device, .forwards = true, .awaited = team->rank};
    list_init(&context->in_all);
    *own = (struct device_info){
        device, .staging_bytes = round_up((size_t)(engine->settings.device_staging * (1 << 20)), STAGING_UNIT)};
    if (context_is_on_host(context))
        return TUTTI_OK;
    device_select(device);
    context->stream = context->checked_stream = context_stream(context, false, 0);
    VENDOR_CALL(EventCreateWithFlags, &context->sync_event, EVENT_DISABLE_TIMING);
    VENDOR_CALL(EventCreateWithFlags, &context->last_op, EVENT_DISABLE_TIMING);
    VENDOR_CALL(EventCreateWithFlags, &context->last_op_in_capture, EVENT_DISABLE_TIMING);
    tutti_status status = device_leave();
    if (status != TUTTI_OK)
        return status;
    own->blocks = vendor->launch ? load_kernels(context) : 0;
    list_local_ranks(context, true);
    pthread_mutex_lock(&engine->devices.lock);
    list_append(&engine->devices.contexts, &context->in_all);
    pthread_mutex_unlock(&engine->devices.lock);
    if (!own->blocks || context->kernel.local != 0)
        return TUTTI_OK;
    engine_lock(engine);
    void *shm = arena_alloc(engine, ipc_shm_bytes(context->kernel.local_count));
    engine_unlock(engine);
    own->shm = shm ? (uint32_t)arena_offset(engine->view, shm) : 0;
    return shm ? TUTTI_OK : TUTTI_ERR_MEMORY;
}

/* ---- The FIFOs ---- */

/* Sets what all ranks must agree on, from the least that any can do. *most is the most ranks on a host, or 0 if the
 * ranks cannot all use FIFOs. */
static bool agree_on_limits(struct device_context *context, const struct device_info *infos, int *most)
{
    const struct team *team = context->team;
    int *counts = calloc((size_t)team->host_count, sizeof *counts);
    if (!counts)
        return false;
    size_t blocks = SIZE_MAX, fewest = SIZE_MAX;
    context->staging_bytes = SIZE_MAX;
    for (int rank = 0; rank < team->size; rank++) {
        blocks = min_size(blocks, infos[rank].blocks);
        context->staging_bytes = min_size(context->staging_bytes, infos[rank].staging_bytes);
        *most = (int)max_size((size_t)*most, (size_t)++counts[team->members[rank].host]);
    }
    for (int host = 0; host < team->host_count; host++)
        fewest = min_size(fewest, (size_t)counts[host]);
    free(counts);
    if (!blocks || *most > MAX_IPC_RANKS || *most < (team->host_count > 1 ? 2 : 1)) {
        *most = 0;
        return true;
    }
    size_t per_slot = context->staging_bytes / (size_t)*most / SLOTS; /* on all channels together */
    context->kernel.channels = (uint8_t)min_size(blocks, max_size(1, per_slot / MIN_SLOT_BYTES));
    context->kernel.slot_bytes = (uint32_t)(per_slot / context->kernel.channels / 128 * 128);
    context->shares = team->host_count > 1 ? (int)fewest : 0;
    context->has_equal_hosts = fewest == (size_t)*most;
    return true;
}

/* Allocates device memory that starts with a copy of `head`, and frees `head`, which is NULL if memory has run out. */
static char *alloc_with_head(struct device_context *context, size_t bytes, void *head, size_t head_bytes)
{
    if (!head && vendor_status == TUTTI_OK)
        vendor_status = fail(TUTTI_ERR_MEMORY, "no memory for %zu bytes", head_bytes);
    char *memory = vendor_alloc(bytes);
    vendor->copy(context->streams[false][0], memory, head, head_bytes);
    VENDOR_CALL(StreamSynchronize, context->streams[false][0]);
    free(head);
    return memory;
}

static tutti_status alloc_fifos(struct device_context *context, struct device_info *own)
{
    struct ipc_group *ipc = context->ipc;
    const struct kernel_rank *kernel = &context->kernel;
    bool is_one_process = ipc->in_process == ranks_below(ipc->size);
    size_t fifos = (size_t)FIFO_KINDS * kernel->channels * kernel->local_count, words = fifos * sizeof(struct fifo);
    size_t bytes = round_up(words + fifos * SLOTS * kernel->slot_bytes, is_one_process ? 1 : EXPORT_UNIT);
    device_select(context->device);
    char *staging = alloc_with_head(context, bytes, calloc(1, words), words);
    pthread_mutex_lock(&ipc->lock);
    if (!ipc->pins) /* a process can pin a page only once */
        ipc->pinned = vendor_pin(ipc->shm, ipc_shm_bytes(ipc->size));
    if (vendor_status == TUTTI_OK) {
        context->kernel.exports = pinned_on_device(&ipc->pinned, ipc->shm->exports[kernel->local]);
        ipc->pins++;
    }
    ipc->devices[kernel->local] = context->device;
    ipc->staging[kernel->local] = staging;
    pthread_mutex_unlock(&ipc->lock);
    own->has_handle = !is_one_process && vendor->export(staging, own->handle);
    tutti_status status = device_leave();
    if (status == TUTTI_ERR_MEMORY)
        fail(status, "no room for %zu bytes of staging memory (TUTTI_DEVICE_STAGING asks for less): %s", bytes,
             tutti_last_error());
    return status;
}

tutti_status context_alloc_staging(struct device_context *context, uint64_t comm_id, const struct device_info *infos,
                                   struct device_info *own)
{
    struct engine *engine = context->team->engine;
    int most = 0;
    context->comm_id = comm_id;
    bool has_memory = agree_on_limits(context, infos, &most);
    if (most)
        return (context->ipc = ipc_group_join(context, infos[context->local_ranks[0]].shm)) ? alloc_fifos(context, own)
                                                                                            : TUTTI_ERR_MEMORY;
    if (own->shm) {
        engine_lock(engine);
        arena_free(engine, arena_mapped_at(engine->view, own->shm), ipc_shm_bytes(context->kernel.local_count));
        engine_unlock(engine);
    }
    return has_memory ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no memory to count the ranks of each host");
}

/* The ranks of this process that are on this rank's device. Returns their number, of which `ranks` has the first. */
static int list_sharers(const struct device_context *context, const struct device_info *infos, int ranks[MAX_SHARERS])
{
    int count = 0;
    for (int rank = 0; rank < context->team->size; rank++)
        if (is_in_process(context->team, rank) && infos[rank].device.vendor == context->device.vendor &&
            infos[rank].device.index == context->device.index && count++ < MAX_SHARERS)
            ranks[count - 1] = rank;
    return count;
}

bool context_connect(struct device_context *context, const struct device_info *infos)
{
    struct ipc_group *ipc = context->ipc;
    bool is_connected = list_sharers(context, infos, (int[MAX_SHARERS]){0}) <= MAX_SHARERS;
    device_select(context->device);
    for (int local = 0; local < ipc->size && is_connected; local++) {
        const struct device_info *info = &infos[context->local_ranks[local]];
        bool is_own = ipc->in_process >> local & 1, is_same = is_own && info->device.index == context->device.index;
        void *staging = NULL;
        if (is_same || (is_own && vendor->enable_peer(info->device.index)))
            staging = ipc->staging[local];
        else if (!is_own && info->has_handle)
            staging = vendor->import(info->handle);
        context->same_device |= (uint32_t)is_same << local;
        context->kernel.staging[local] = (uintptr_t)staging;
        if (!(is_connected = staging))
            log_line(LOG_INFO, "rank %d cannot reach the device memory of rank %d, so all forward through the host",
                     context->team->rank, context->local_ranks[local]);
    }
    return device_leave() == TUTTI_OK && is_connected;
}

/* ---- Freeing ---- */

/* device_leave() clears the sticky error, so a failed call does not skip the next. */
#define CLEAN_UP(call) (device_select(context->device), (call), (void)device_leave())

static void release(struct device_context *context)
{
    struct ipc_group *ipc = context->ipc;
    if (context->kernel.state)
        CLEAN_UP(VENDOR_CALL(Free, context->kernel.state));
    if (context->pinned.device)
        CLEAN_UP(VENDOR_CALL(HostUnregister, context->pinned.host));
    if (context->pinned.host)
        munmap(context->pinned.host, context->pinned.bytes);
    if (!ipc)
        return;
    imports_update(context, true);
    each_rank(peer, ranks_below(ipc->size) & ~ipc->in_process)
        if (context->kernel.staging[peer])
            CLEAN_UP(vendor->close_import((void *)context->kernel.staging[peer]));
    pthread_mutex_lock(&ipc->lock);
    if (context->kernel.exports && --ipc->pins == 0)
        CLEAN_UP(VENDOR_CALL(HostUnregister, ipc->shm));
    pthread_mutex_unlock(&ipc->lock);
    ipc_group_leave(ipc);
}

/* Moves the context's memory to a copy of it, which contexts_reclaim() frees now or later. */
static void retire_memory(struct device_context *context)
{
    struct engine *engine = context->team->engine;
    engine_lock(engine);
    if (context->region)
        region_remove(engine, context->region);
    engine_unlock(engine);
    context->region = NULL;
    struct device_context *retired = malloc(sizeof *retired);
    if (retired) {
        memcpy(retired, context, sizeof *retired);
        pthread_mutex_lock(&engine->devices.lock);
        list_append(&engine->devices.retired, &retired->in_all);
        pthread_mutex_unlock(&engine->devices.lock);
    } else {
        release(context);
    }
    context->ipc = NULL;
    context->pinned = (struct pinned){0};
    context->kernel = (struct kernel_rank){0};
    contexts_reclaim(engine);
}

void contexts_reclaim(struct engine *engine)
{
    pthread_mutex_lock(&engine->devices.lock);
    bool are_idle = !engine->devices.batches;
    list_for_each(struct device_context, context, &engine->devices.contexts, in_all)
        are_idle = are_idle && context_query(context, false) != TUTTI_PENDING;
    if (are_idle) {
        list_for_each(struct device_context, context, &engine->devices.retired, in_all) {
            release(context);
            free(context);
        }
        list_init(&engine->devices.retired);
        list_for_each(struct device_context, context, &engine->devices.contexts, in_all)
            if (context->can_import && imports_are_stale(context))
                imports_update(context, false);
        ipc_groups_reclaim(engine);
        regions_reclaim();
    }
    pthread_mutex_unlock(&engine->devices.lock);
}

void contexts_count_batch(struct engine *engine, int change)
{
    pthread_mutex_lock(&engine->devices.lock);
    engine->devices.batches += change;
    pthread_mutex_unlock(&engine->devices.lock);
}

void contexts_init(struct engine *engine)
{
    engine->devices = (__typeof__(engine->devices)){PTHREAD_MUTEX_INITIALIZER};
    LISTS_INIT(&engine->devices.contexts, &engine->devices.retired, &engine->devices.ipc_groups);
}

void contexts_forget(struct engine *engine)
{
    list_for_each(struct device_context, context, &engine->devices.retired, in_all)
        free(context);
    list_for_each(struct ipc_group, ipc, &engine->devices.ipc_groups, in_all) {
        if (!list_is_empty(&ipc->in_exporting))
            exports_forget(ipc);
        free(ipc);
    }
}

void context_close(struct device_context *context)
{
    struct engine *engine = context->team->engine;
    pthread_mutex_lock(&engine->devices.lock);
    list_remove(&context->in_all);
    sharing_leave(context);
    pthread_mutex_unlock(&engine->devices.lock);
    exports_detach(context);
    retire_memory(context);
    for (int i = 0; i < 2 * HOST_LANES; i++)
        if (context->streams[i / HOST_LANES][i % HOST_LANES])
            CLEAN_UP(VENDOR_CALL(StreamDestroy, context->streams[i / HOST_LANES][i % HOST_LANES]));
    void *events[] = {context->sync_event, context->last_op, context->last_op_in_capture};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            CLEAN_UP(VENDOR_CALL(EventDestroy, events[i]));
}

/* ---- The route ---- */

static tutti_status alloc_pinned(struct device_context *context)
{
    size_t bytes = forward_memory_bytes(context);
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return fail(TUTTI_ERR_MEMORY, "no memory for %zu bytes of staging: %m", bytes);
    madvise(memory, bytes, MADV_DONTFORK); /* copy-on-write would move it off the pages that the device has mapped */
    context->pinned = (struct pinned){memory, NULL, bytes};
    context->words = (struct host_words *)memory;
    engine_lock(context->team->engine);
    context->region = context->team->host_count > 1 ? region_add(context->team->engine, memory, bytes) : NULL;
    engine_unlock(context->team->engine);
    if (context_is_on_host(context))
        return TUTTI_OK;
    device_select(context->device);
    context->pinned = vendor_pin(memory, bytes);
    return device_leave();
}

/* The kernel's own memory: a rank_state, and for a hierarchy of equal hosts the ranks of each in turn. */
static tutti_status alloc_state(struct device_context *context)
{
    const struct team *team = context->team;
    struct kernel_rank *kernel = &context->kernel;
    size_t listed = context->shares && context->has_equal_hosts ? (size_t)team->size : 0;
    size_t bytes = sizeof *kernel->state + listed * sizeof(int32_t);
    struct rank_state *state = calloc(1, bytes + (size_t)team->host_count * sizeof(int32_t));
    for (size_t rank = 0; state && rank < listed; rank++) {
        int32_t *ranks = (int32_t *)(state + 1), *counts = ranks + listed, host = team->members[rank].host;
        ranks[host * kernel->local_count + counts[host]++] = (int32_t)rank;
    }
    device_select(context->device);
    if ((kernel->state = (struct rank_state *)alloc_with_head(context, bytes, state, bytes)))
        kernel->ranks_by_host = (int32_t *)(kernel->state + 1);
    kernel->host = pinned_on_device(&context->pinned, context->words);
    kernel->team_size = (uint32_t)team->size;
    if (context->forwards)
        forward_describe(context, kernel);
    return device_leave();
}

tutti_status context_set_route(struct device_context *context, const struct device_info *infos, bool all_connected)
{
    const struct team *team = context->team;
    struct engine *engine = team->engine;
    int sharers[MAX_SHARERS], sharer_count = list_sharers(context, infos, sharers);
    context->has_kernels = infos[team->rank].blocks && sharer_count <= MAX_SHARERS;
    context->forwards = !all_connected || team->host_count > 1;
    if (!all_connected) {
        retire_memory(context);
        list_local_ranks(context, false);
        context->kernel.channels = (uint8_t)infos[team->rank].blocks;
        context->shares = 0;
    }
    tutti_status status = alloc_pinned(context);
    if (status != TUTTI_OK || !context->has_kernels || (status = alloc_state(context)) != TUTTI_OK)
        return status;
    pthread_mutex_lock(&engine->devices.lock);
    context->can_import = all_connected;
    bool has_joined = sharer_count == 1 || sharing_join(context, sharers, sharer_count);
    pthread_mutex_unlock(&engine->devices.lock);
    return has_joined ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no memory for the ranks that share a device");
}
