/* What a rank holds on its device. All of it is made when the rank attaches: an allocation or a load may wait for the
 * device's streams, and later one of those could be waiting for it. */
#include "base/arena.h"
#include "base/settings.h"
#include "device/device.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { STAGING_UNIT = 16 << 10, EXPORT_UNIT = 2 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* taken before a circle's and the engine's */
static struct list open_contexts = LIST_EMPTY(open_contexts), retired_contexts = LIST_EMPTY(retired_contexts);
static int batches; /* that are being enqueued */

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
    return *stream ? *stream : (*stream = vendor->stream_create());
}

/* They may be too new for the driver or the chip, which can still forward. */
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
    *context = (struct device_context){team, device, .forwards = true};
    list_init(&context->in_all);
    *own = (struct device_info){
        device, .staging_bytes = round_up((size_t)(team->engine->settings.device_staging * (1 << 20)), STAGING_UNIT)};
    if (is_on_host(context))
        return TUTTI_OK;
    device_select(device);
    context->stream = context->checked_stream = context_stream(context, false, 0);
    context->sync_event = vendor->event_create();
    context->last_op = vendor->event_create();
    context->last_op_in_capture = vendor->event_create();
    tutti_status status = device_leave();
    if (status != TUTTI_OK)
        return status;
    own->can_stage = vendor->reduce && team->host_count == 1 && team->size <= MAX_IPC_RANKS && load_kernels(context);
    pthread_mutex_lock(&lock);
    list_append(&open_contexts, &context->in_all);
    pthread_mutex_unlock(&lock);
    if (!own->can_stage || team->rank != 0)
        return TUTTI_OK;
    engine_lock(team->engine);
    void *shm = arena_alloc(team->engine, ipc_shm_bytes(team->size));
    engine_unlock(team->engine);
    own->shm = shm ? arena_offset(team->engine->arena, shm) : 0;
    return shm ? TUTTI_OK : TUTTI_ERR_MEMORY;
}

/* A process can pin the board only once. */
static void pin_shm(struct device_context *context)
{
    struct ipc_group *ipc = context->ipc;
    size_t bytes = ipc_shm_bytes(ipc->size);
    if (!ipc->pins)
        ipc->pinned = (struct pinned){(char *)ipc->shm, vendor->pin(ipc->shm, bytes), bytes};
    if (vendor_status == TUTTI_OK) {
        context->pinned = ipc->pinned;
        ipc->pins++;
    }
}

static void unpin_shm(struct device_context *context)
{
    struct ipc_group *ipc = context->ipc;
    pthread_mutex_lock(&ipc->lock);
    if (context->pinned.host == (char *)ipc->shm) {
        if (--ipc->pins == 0)
            vendor->unpin(ipc->shm);
        context->pinned = (struct pinned){0};
    }
    pthread_mutex_unlock(&ipc->lock);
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

    /* CUDA exports whole blocks, and would put the program's own data in the rest of one. */
    size_t bytes = round_up(staged_memory_bytes(context), context->is_one_process ? 1 : EXPORT_UNIT);
    device_select(context->device);
    pthread_mutex_lock(&ipc->lock);
    pin_shm(context);
    ipc->devices[team->rank] = context->device;
    char *staging = ipc->staging[team->rank] = vendor->alloc(bytes);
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

/* Each step is tried, whatever came of the last. */
#define CLEAN_UP(call) (device_select(context->device), (call), (void)device_leave())

static void leave_ipc_group(struct device_context *context)
{
    if (!context->ipc)
        return;
    for (int rank = 0; rank < context->ipc->size; rank++)
        if (context->staging[rank] && !is_local(context, rank))
            CLEAN_UP(vendor->close_import(context->staging[rank]));
    CLEAN_UP(unpin_shm(context));
    ipc_group_leave(context->ipc);
}

static void release(struct device_context *context)
{
    leave_ipc_group(context);
    if (context->pinned.device)
        CLEAN_UP(vendor->unpin(context->pinned.host));
    if (context->pinned.host)
        munmap(context->pinned.host, context->pinned.bytes);
}

/* Hands the station's memory to the next sweep. */
static void retire_memory(struct device_context *context)
{
    struct device_context *retired = malloc(sizeof *retired);
    if (retired) {
        *retired = *context;
        pthread_mutex_lock(&lock);
        list_append(&retired_contexts, &retired->in_all);
        pthread_mutex_unlock(&lock);
    } else {
        release(context);
    }
    context->ipc = NULL;
    context->pinned = (struct pinned){0};
}

void contexts_reclaim(struct engine *engine)
{
    pthread_mutex_lock(&lock);
    bool are_idle = !batches;
    list_for_each(struct device_context, context, &open_contexts, in_all) {
        bool is_idle;
        are_idle = are_idle && (context_is_idle(context, false, &is_idle) != TUTTI_OK || is_idle);
    }
    if (are_idle) {
        list_for_each(struct device_context, context, &retired_contexts, in_all) {
            release(context);
            free(context);
        }
        list_init(&retired_contexts);
        ipc_groups_reclaim(engine);
    }
    pthread_mutex_unlock(&lock);
}

void contexts_count_batch(int change)
{
    pthread_mutex_lock(&lock);
    batches += change;
    pthread_mutex_unlock(&lock);
}

void contexts_forget(struct engine *engine)
{
    list_for_each(struct device_context, context, &retired_contexts, in_all)
        free(context);
    list_init(&retired_contexts);
    list_init(&open_contexts);
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    batches = 0;
    ipc_groups_forget(engine);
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
    contexts_reclaim(team->engine);
    size_t bytes = forward_memory_bytes(context);
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return fail(TUTTI_ERR_MEMORY, "no memory for %zu bytes of staging: %m", bytes);
    madvise(memory, bytes, MADV_DONTFORK); /* a copy on write would part it from the pages that the device has */
    context->pinned = (struct pinned){memory, NULL, bytes};
    context->records = (struct wait_record *)memory;
    context->flags = (flag *)(context->records + SUBSTREAMS);
    if (is_on_host(context))
        return TUTTI_OK;
    device_select(context->device);
    context->pinned.device = vendor->pin(memory, bytes);
    return device_leave();
}

void context_close(struct device_context *context)
{
    if (!context->team) /* it was never opened */
        return;
    pthread_mutex_lock(&lock);
    list_remove(&context->in_all);
    pthread_mutex_unlock(&lock);
    retire_memory(context);
    contexts_reclaim(context->team->engine);
    for (int i = 0; i < 2 * SUBSTREAMS; i++)
        if (context->streams[i / SUBSTREAMS][i % SUBSTREAMS])
            CLEAN_UP(vendor->stream_destroy(context->streams[i / SUBSTREAMS][i % SUBSTREAMS]));
    void *events[] = {context->sync_event, context->last_op, context->last_op_in_capture};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            CLEAN_UP(vendor->event_destroy(events[i]));
}

tutti_status context_is_idle(struct device_context *context, bool waits, bool *is_idle)
{
    *is_idle = true;
    if (is_on_host(context))
        return TUTTI_OK;
    device_select(context->device);
    *is_idle = vendor->event_is_complete(context->last_op, waits);
    return device_leave();
}
