/* What a rank holds on its device. All of it is made when the rank attaches: an allocation or a load may wait for the
 * device's streams, and later one of those could be waiting for it. */
#include "base/arena.h"
#include "base/settings.h"
#include "device/device.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { STAGING_UNIT = 16 << 10, EXPORT_UNIT = 2 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* taken before a circle's and the engine's */
static struct list open_stations = LIST_EMPTY(open_stations), closed_stations = LIST_EMPTY(closed_stations);
static int batches; /* that are being enqueued */

static bool is_on_host(const struct station *station)
{
    return station->device.vendor == TUTTI_HOST;
}

static bool is_local(const struct station *station, int rank)
{
    return station->circle->locals >> rank & 1;
}

void *station_stream(struct station *station, bool is_capturing, int track)
{
    void **stream = &station->streams[is_capturing][track];
    return *stream ? *stream : (*stream = vendor->stream_create());
}

/* They may be too new for the driver or the chip, which can still forward. */
static bool load_kernels(const struct station *station)
{
    device_select(station->device);
    vendor->load_kernels();
    if (device_leave() == TUTTI_OK)
        return true;
    log_line(LOG_WARN, "%s:%d cannot load Tutti's kernels, so its communicator forwards through the host: %s",
             tutti_vendor_name(station->device.vendor), station->device.index, tutti_last_error());
    return false;
}

tutti_status station_open(struct station *station, struct team *team, tutti_device device, struct offer *own)
{
    *station = (struct station){team, device, .forwards = true};
    list_init(&station->in_all);
    *own = (struct offer){
        device, .staging_bytes = round_up((size_t)(team->engine->settings.device_staging * (1 << 20)), STAGING_UNIT)};
    if (is_on_host(station))
        return TUTTI_OK;
    device_select(device);
    station->stream = station->checked_stream = station_stream(station, false, 0);
    station->hop = vendor->event_create();
    station->order = vendor->event_create();
    station->order_in_capture = vendor->event_create();
    tutti_status status = device_leave();
    if (status != TUTTI_OK)
        return status;
    own->can_stage = vendor->reduce && team->host_count == 1 && team->size <= JOB_RANKS && load_kernels(station);
    pthread_mutex_lock(&lock);
    list_append(&open_stations, &station->in_all);
    pthread_mutex_unlock(&lock);
    if (!own->can_stage || team->rank != 0)
        return TUTTI_OK;
    engine_lock(team->engine);
    void *board = arena_alloc(team->engine, board_bytes(team->size));
    engine_unlock(team->engine);
    own->board = board ? arena_offset(team->engine->arena, board) : 0;
    return board ? TUTTI_OK : TUTTI_ERR_MEMORY;
}

/* A process can pin the board only once. */
static void pin_board(struct station *station)
{
    struct circle *circle = station->circle;
    size_t bytes = board_bytes(circle->size);
    if (!circle->pins)
        circle->pinned = (struct pinned){(char *)circle->board, vendor->pin(circle->board, bytes), bytes};
    if (vendor_status == TUTTI_OK) {
        station->pinned = circle->pinned;
        circle->pins++;
    }
}

static void unpin_board(struct station *station)
{
    struct circle *circle = station->circle;
    pthread_mutex_lock(&circle->lock);
    if (station->pinned.host == (char *)circle->board) {
        if (--circle->pins == 0)
            vendor->unpin(circle->board);
        station->pinned = (struct pinned){0};
    }
    pthread_mutex_unlock(&circle->lock);
}

tutti_status station_stage(struct station *station, uint64_t identity, const struct offer *offers, struct offer *own)
{
    const struct team *team = station->team;
    bool all_can_stage = true;
    station->identity = identity;
    station->staging_bytes = own->staging_bytes;
    for (int rank = 0; rank < team->size; rank++) {
        all_can_stage &= offers[rank].can_stage;
        station->staging_bytes = min_size(station->staging_bytes, offers[rank].staging_bytes);
    }
    if (!all_can_stage && own->board) {
        engine_lock(team->engine);
        arena_free(team->engine, (char *)team->engine->arena + own->board, board_bytes(team->size));
        engine_unlock(team->engine);
    }
    if (!all_can_stage)
        return TUTTI_OK;
    struct circle *circle = station->circle = circle_join(team, identity, offers->board);
    if (!circle)
        return TUTTI_ERR_MEMORY;
    station->is_whole = circle->locals == UINT32_MAX >> (32 - team->size);

    /* CUDA exports whole blocks, and would put the program's own data in the rest of one. */
    size_t bytes = round_up(staged_memory_bytes(station), station->is_whole ? 1 : EXPORT_UNIT);
    device_select(station->device);
    pthread_mutex_lock(&circle->lock);
    pin_board(station);
    circle->devices[team->rank] = station->device;
    char *staging = circle->staging[team->rank] = vendor->alloc(bytes);
    pthread_mutex_unlock(&circle->lock);
    own->can_stage = station->is_whole || vendor->export(staging, own->handle);
    tutti_status status = device_leave();
    if (status == TUTTI_ERR_MEMORY)
        fail(status, "no room for %zu bytes of staging memory (TUTTI_DEVICE_STAGING asks for less): %s", bytes,
             tutti_last_error());
    return status;
}

bool station_connect(struct station *station, const struct offer *offers)
{
    struct circle *circle = station->circle;
    bool is_connected = true;
    device_select(station->device);
    for (int rank = 0; rank < circle->size && is_connected; rank++) {
        int index = offers[rank].device.index;
        if (is_local(station, rank) && (index == station->device.index || vendor->reach(index)))
            station->staging[rank] = circle->staging[rank];
        else if (!is_local(station, rank) && offers[rank].can_stage)
            station->staging[rank] = vendor->import(offers[rank].handle);
        if (!(is_connected = station->staging[rank]))
            log_line(LOG_INFO, "rank %d cannot reach the device memory of rank %d, so all forward through the host",
                     station->team->rank, rank);
    }
    return device_leave() == TUTTI_OK && is_connected;
}

/* Each step is tried, whatever came of the last. */
#define CLEANING(call) (device_select(station->device), (call), (void)device_leave())

static void leave_circle(struct station *station)
{
    if (!station->circle)
        return;
    for (int rank = 0; rank < station->circle->size; rank++)
        if (station->staging[rank] && !is_local(station, rank))
            CLEANING(vendor->close_import(station->staging[rank]));
    CLEANING(unpin_board(station));
    circle_leave(station->circle);
}

static void release(struct station *station)
{
    leave_circle(station);
    if (station->pinned.device)
        CLEANING(vendor->unpin(station->pinned.host));
    if (station->pinned.host)
        munmap(station->pinned.host, station->pinned.bytes);
}

/* Hands the station's memory to the next sweep. */
static void abandon_memory(struct station *station)
{
    struct station *remains = malloc(sizeof *remains);
    if (remains) {
        *remains = *station;
        pthread_mutex_lock(&lock);
        list_append(&closed_stations, &remains->in_all);
        pthread_mutex_unlock(&lock);
    } else {
        release(station);
    }
    station->circle = NULL;
    station->pinned = (struct pinned){0};
}

void stations_sweep(struct engine *engine)
{
    pthread_mutex_lock(&lock);
    bool are_idle = !batches;
    list_for_each(struct station, station, &open_stations, in_all) {
        bool is_idle;
        are_idle = are_idle && (station_is_idle(station, false, &is_idle) != TUTTI_OK || is_idle);
    }
    if (are_idle) {
        list_for_each(struct station, station, &closed_stations, in_all) {
            release(station);
            free(station);
        }
        list_init(&closed_stations);
        circles_sweep(engine);
    }
    pthread_mutex_unlock(&lock);
}

void stations_count_batch(int change)
{
    pthread_mutex_lock(&lock);
    batches += change;
    pthread_mutex_unlock(&lock);
}

void stations_forget(struct engine *engine)
{
    list_for_each(struct station, station, &closed_stations, in_all)
        free(station);
    list_init(&closed_stations);
    list_init(&open_stations);
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    batches = 0;
    circles_forget(engine);
}

tutti_status station_settle(struct station *station, bool all_connected)
{
    const struct team *team = station->team;
    if (all_connected) {
        struct note *notes = (struct note *)station->circle->board->words;
        station->notes = notes + team->rank * TRACKS;
        station->flags = (flag *)(notes + team->size * TRACKS);
        station->forwards = false;
        return TUTTI_OK;
    }
    abandon_memory(station);
    stations_sweep(team->engine);
    size_t bytes = forward_memory_bytes(station);
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return fail(TUTTI_ERR_MEMORY, "no memory for %zu bytes of staging: %m", bytes);
    madvise(memory, bytes, MADV_DONTFORK); /* a copy on write would part it from the pages that the device has */
    station->pinned = (struct pinned){memory, NULL, bytes};
    station->notes = (struct note *)memory;
    station->flags = (flag *)(station->notes + TRACKS);
    if (is_on_host(station))
        return TUTTI_OK;
    device_select(station->device);
    station->pinned.device = vendor->pin(memory, bytes);
    return device_leave();
}

void station_close(struct station *station)
{
    if (!station->team) /* it was never opened */
        return;
    pthread_mutex_lock(&lock);
    list_remove(&station->in_all);
    pthread_mutex_unlock(&lock);
    abandon_memory(station);
    stations_sweep(station->team->engine);
    for (int i = 0; i < 2 * TRACKS; i++)
        if (station->streams[i / TRACKS][i % TRACKS])
            CLEANING(vendor->stream_destroy(station->streams[i / TRACKS][i % TRACKS]));
    void *events[] = {station->hop, station->order, station->order_in_capture};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            CLEANING(vendor->event_destroy(events[i]));
}

tutti_status station_is_idle(struct station *station, bool waits, bool *is_idle)
{
    *is_idle = true;
    if (is_on_host(station))
        return TUTTI_OK;
    device_select(station->device);
    *is_idle = vendor->has_happened(station->order, waits);
    return device_leave();
}
