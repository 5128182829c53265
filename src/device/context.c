/* A rank's device context: its streams, events and staging memory. Memory is allocated and kernels are loaded at
 * attach, because either may wait for the device's streams, and later a stream could be waiting for this rank. */
#include "device/device.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { STAGING_UNIT = 16 << 10, EXPORT_UNIT = 2 << 20 };

static bool is_on_host(const struct device_context *context)
{
    return context->device.vendor == TUTTI_HOST;
}

static bool is_local(const struct device_context *context, int rank)
{
    return context->ipc->locals >> rank & 1;
}

void *context_stream(struct device_context *context, bool is_capturing, int substream)
{
    void **stream = &context->streams[is_capturing][substream];
    if (!*stream)
        VENDOR_CALL(StreamCreateWithFlags, stream, STREAM_NON_BLOCKING);
    return *stream;
}

/* The kernels may be too new for the driver or the chip. The forward route needs none. */
static bool load_kernels(const struct device_context *context)
{
    device_select(context->device);
    vendor->load_kernels();
    if (device_leave() == TUTTI_OK)
        return true;
    log_line(LOG_WARN, "%s:%d cannot load Tutti's kernels, so its communicator forwards through the host: %s",
             tutti_vendor_name(context->device.vendor), context->device.index, tutti_last_error());
    return false;
}

tutti_status context_open(struct device_context *context, struct team *team, tutti_device device,
                          struct device_info *own)
{
    struct engine *engine = team->engine;
    *context = (struct device_context){team, device, .forwards = true};
    list_init(&context->in_all);
    *own = (struct device_info){
        device, .staging_bytes = round_up((size_t)(engine->settings.device_staging * (1 << 20)), STAGING_UNIT)};
    if (is_on_host(context))
        return TUTTI_OK;
    device_select(device);
    context->stream = context->checked_stream = context_stream(context, false, 0);
    VENDOR_CALL(EventCreateWithFlags, &context->sync_event, EVENT_DISABLE_TIMING);
    VENDOR_CALL(EventCreateWithFlags, &context->last_op, EVENT_DISABLE_TIMING);
    VENDOR_CALL(EventCreateWithFlags, &context->last_op_in_capture, EVENT_DISABLE_TIMING);
    tutti_status status = device_leave();
    if (status != TUTTI_OK)
        return status;
    own->can_stage = vendor->reduce && team->host_count == 1 && team->size <= MAX_IPC_RANKS && load_kernels(context);
    pthread_mutex_lock(&engine->devices.lock);
    list_append(&engine->devices.contexts, &context->in_all);
    pthread_mutex_unlock(&engine->devices.lock);
    if (!own->can_stage || team->rank != 0)
        return TUTTI_OK;
    engine_lock(engine);
    void *shm = arena_alloc(engine, ipc_shm_bytes(team->size));
    engine_unlock(engine);
    own->shm = shm ? arena_offset(engine->arena, shm) : 0;
    return shm ? TUTTI_OK : TUTTI_ERR_MEMORY;
}

tutti_status context_alloc_staging(struct device_context *context, uint64_t comm_id, const struct device_info *infos,
                                   struct device_info *own)
{
    const struct team *team = context->team;
    bool all_can_stage = true;
    context->comm_id = comm_id;
    context->staging_bytes = own->staging_bytes;
    for (int rank = 0; rank < team->size; rank++) {
        all_can_stage &= infos[rank].can_stage;
        context->staging_bytes = min_size(context->staging_bytes, infos[rank].staging_bytes);
    }
    if (!all_can_stage && own->shm) {
        engine_lock(team->engine);
        arena_free(team->engine, (char *)team->engine->arena + own->shm, ipc_shm_bytes(team->size));
        engine_unlock(team->engine);
    }
    if (!all_can_stage)
        return TUTTI_OK;
    struct ipc_group *ipc = context->ipc = ipc_group_join(team, comm_id, infos->shm);
    if (!ipc)
        return TUTTI_ERR_MEMORY;
    context->is_one_process = ipc->locals == UINT32_MAX >> (32 - team->size);

    /* CUDA IPC exports whole 2 MiB blocks, so a smaller allocation would expose the program's data beside it. */
    size_t bytes = round_up(staged_memory_bytes(context), context->is_one_process ? 1 : EXPORT_UNIT);
    device_select(context->device);
    pthread_mutex_lock(&ipc->lock);
    if (!ipc->pins) /* a process can pin a page only once */
        ipc->pinned = vendor_pin(ipc->shm, ipc_shm_bytes(ipc->size));
    if (vendor_status == TUTTI_OK) {
        context->pinned = ipc->pinned;
        ipc->pins++;
    }
    ipc->devices[team->rank] = context->device;
    char *staging = ipc->staging[team->rank] = vendor_alloc(bytes);
    pthread_mutex_unlock(&ipc->lock);
    own->can_stage = context->is_one_process || vendor->export(staging, own->handle);
    tutti_status status = device_leave();
    if (status == TUTTI_ERR_MEMORY)
        fail(status, "no room for %zu bytes of staging memory (TUTTI_DEVICE_STAGING asks for less): %s", bytes,
             tutti_last_error());
    return status;
}

bool context_connect(struct device_context *context, const struct device_info *infos)
{
    struct ipc_group *ipc = context->ipc;
    bool is_connected = true;
    device_select(context->device);
    for (int rank = 0; rank < ipc->size && is_connected; rank++) {
        int index = infos[rank].device.index;
        if (is_local(context, rank) && (index == context->device.index || vendor->enable_peer(index)))
            context->staging[rank] = ipc->staging[rank];
        else if (!is_local(context, rank) && infos[rank].can_stage)
            context->staging[rank] = vendor->import(infos[rank].handle);
        if (!(is_connected = context->staging[rank]))
            log_line(LOG_INFO, "rank %d cannot reach the device memory of rank %d, so all forward through the host",
                     context->team->rank, rank);
    }
    return device_leave() == TUTTI_OK && is_connected;
}

/* device_leave() clears the sticky error, so a failed call does not skip the next. */
#define CLEAN_UP(call) (device_select(context->device), (call), (void)device_leave())

static void release(struct device_context *context)
{
    struct ipc_group *ipc = context->ipc;
    if (!ipc) {
        if (context->pinned.device)
            CLEAN_UP(VENDOR_CALL(HostUnregister, context->pinned.host));
        if (context->pinned.host)
            munmap(context->pinned.host, context->pinned.bytes);
        return;
    }
    for (int rank = 0; rank < ipc->size; rank++)
        if (context->staging[rank] && !is_local(context, rank))
            CLEAN_UP(vendor->close_import(context->staging[rank]));
    pthread_mutex_lock(&ipc->lock);
    if (context->pinned.host && --ipc->pins == 0)
        CLEAN_UP(VENDOR_CALL(HostUnregister, ipc->shm));
    pthread_mutex_unlock(&ipc->lock);
    ipc_group_leave(ipc);
}

/* Moves the context's memory to a copy of it, which contexts_reclaim() frees now or later. */
static void retire_memory(struct device_context *context)
{
    struct engine *engine = context->team->engine;
    struct device_context *retired = malloc(sizeof *retired);
    if (retired) {
        *retired = *context;
        pthread_mutex_lock(&engine->devices.lock);
        list_append(&engine->devices.retired, &retired->in_all);
        pthread_mutex_unlock(&engine->devices.lock);
    } else {
        release(context);
    }
    context->ipc = NULL;
    context->pinned = (struct pinned){0};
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
        ipc_groups_reclaim(engine);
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
    list_for_each(struct ipc_group, ipc, &engine->devices.ipc_groups, in_all)
        free(ipc);
}

tutti_status context_set_route(struct device_context *context, bool all_connected)
{
    const struct team *team = context->team;
    if (all_connected) {
        struct wait_record *records = (struct wait_record *)context->ipc->shm->words;
        context->records = records + team->rank * SUBSTREAMS;
        context->flags = (flag *)(records + team->size * SUBSTREAMS);
        context->forwards = false;
        return TUTTI_OK;
    }
    retire_memory(context);
    size_t bytes = forward_memory_bytes(context);
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return fail(TUTTI_ERR_MEMORY, "no memory for %zu bytes of staging: %m", bytes);
    madvise(memory, bytes, MADV_DONTFORK); /* copy-on-write would move it off the pages that the device has mapped */
    context->pinned = (struct pinned){memory, NULL, bytes};
    context->records = (struct wait_record *)memory;
    context->flags = (flag *)(context->records + SUBSTREAMS);
    if (is_on_host(context))
        return TUTTI_OK;
    device_select(context->device);
    context->pinned = vendor_pin(memory, bytes);
    return device_leave();
}

void context_close(struct device_context *context)
{
    struct engine *engine = context->team->engine;
    pthread_mutex_lock(&engine->devices.lock);
    list_remove(&context->in_all);
    pthread_mutex_unlock(&engine->devices.lock);
    retire_memory(context);
    for (int i = 0; i < 2 * SUBSTREAMS; i++)
        if (context->streams[i / SUBSTREAMS][i % SUBSTREAMS])
            CLEAN_UP(VENDOR_CALL(StreamDestroy, context->streams[i / SUBSTREAMS][i % SUBSTREAMS]));
    void *events[] = {context->sync_event, context->last_op, context->last_op_in_capture};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            CLEAN_UP(VENDOR_CALL(EventDestroy, events[i]));
}

tutti_status context_query(const struct device_context *context, bool waits)
{
    if (is_on_host(context))
        return TUTTI_OK;
    device_select(context->device);
    if (waits)
        VENDOR_CALL(EventSynchronize, context->last_op);
    bool is_busy = !waits && VENDOR_TRY(NOT_READY, EventQuery, context->last_op);
    tutti_status status = device_leave();
    return is_busy ? TUTTI_PENDING : status;
}
