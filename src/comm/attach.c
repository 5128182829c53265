/* Attaching a communicator to a device, and parting them again. */
#include "comm/devices.h"

#include <math.h>
#include <stdlib.h>

static const double lingering_seconds = 1; /* that the last communicator waits for its peers to close its memory */
static const double settling_seconds = 5;

struct attachment {
    tutti_comm *comm;
    struct proxy *proxy;
    enum { OPENING, OFFERED, EXPORTED, CONNECTED } stage;
    tutti_device device;
    tutti_request *exchange;
    uint8_t is_connected;
    struct offer own, *offers;
};

/* ---- Attaching ---- */

static tutti_status exchange_offers(struct attachment *attachment)
{
    tutti_status status = tutti_allgather(attachment->comm, &attachment->own, attachment->offers,
                                          sizeof attachment->own, TUTTI_UINT8, &attachment->exchange);
    return status == TUTTI_OK ? TUTTI_PENDING : status;
}

static tutti_status finish(struct attachment *attachment)
{
    tutti_comm *comm = attachment->comm;
    struct proxy *proxy = attachment->proxy;
    const struct station *station = &proxy->station;
    tutti_status status = station_settle(&proxy->station, attachment->is_connected);
    if (status != TUTTI_OK || (station->device.vendor != TUTTI_HOST && (status = proxy_start(proxy)) != TUTTI_OK))
        return status;
    engine_lock(comm->engine);
    if (!comm_has_failed(comm)) {
        comm->proxy = proxy;
        comm->has_queue = comm->diag.has_devices = true;
        attachment->proxy = NULL;
        log_later(LOG_INFO, "rank %d of \"%s\" is on %s:%d, and its route is %s", comm->team.rank, comm->name,
                  tutti_vendor_name(station->device.vendor), station->device.index,
                  station->forwards   ? "forward"
                  : station->is_whole ? "direct"
                                      : "staged");
    }
    engine_unlock(comm->engine);
    return attachment->proxy ? comm_error(comm) : TUTTI_OK;
}

static bool has_devices(const struct attachment *attachment)
{
    for (int rank = 0; rank < attachment->comm->team.size; rank++)
        if (attachment->offers[rank].device.vendor != TUTTI_HOST)
            return true;
    return false;
}

/* Takes the next stage, and returns TUTTI_PENDING if it has started another exchange. */
static tutti_status advance(struct attachment *attachment)
{
    tutti_comm *comm = attachment->comm;
    struct station *station = &attachment->proxy->station;
    tutti_status status;
    switch (attachment->stage++) {
    case OPENING:
        if (!(attachment->offers = calloc((size_t)comm->team.size, sizeof attachment->own)))
            return fail(TUTTI_ERR_MEMORY, "no memory to attach %d ranks", comm->team.size);
        status = station_open(station, &comm->team, attachment->device, &attachment->own);
        return status == TUTTI_OK ? exchange_offers(attachment) : status;
    case OFFERED:
        if (!has_devices(attachment))
            return TUTTI_OK;
        stations_sweep(comm->engine);
        if ((status = station_stage(station, comm->diag.id, attachment->offers, &attachment->own)) != TUTTI_OK)
            return status;
        return station->circle ? exchange_offers(attachment) : finish(attachment);
    case EXPORTED:
        attachment->is_connected = station_connect(station, attachment->offers);
        status = tutti_allreduce(comm, &attachment->is_connected, &attachment->is_connected, 1, TUTTI_UINT8, TUTTI_MIN,
                                 &attachment->exchange);
        return status == TUTTI_OK ? TUTTI_PENDING : status;
    default: return finish(attachment);
    }
}

static void proxy_destroy(struct proxy *proxy)
{
    if (!proxy)
        return;
    proxy_stop(proxy);
    station_close(&proxy->station);
    free(proxy);
}

static tutti_status proceed(struct attachment *attachment)
{
    tutti_comm *comm = attachment->comm;
    tutti_status status;
    do {
        status = attachment->stage == OPENING ? load_acquire(&comm->status) : tutti_test(attachment->exchange);
        if (status == TUTTI_PENDING)
            return status;
        attachment->exchange = NULL;
    } while (status == TUTTI_OK && (status = advance(attachment)) == TUTTI_PENDING);
    if (status != TUTTI_OK && !comm_has_failed(comm))
        device_fail(comm, status, "attach");
    proxy_destroy(attachment->proxy);
    free(attachment->offers);
    free(attachment);
    if (status != TUTTI_OK)
        status = comm_error(comm);
    comm_release(comm);
    return status;
}

/* The exchanges are no part of a group that the thread has open. */
static tutti_status step(void *attachment)
{
    int depth = group_depth;
    group_depth = 0;
    tutti_status status = proceed(attachment);
    group_depth = depth;
    return status;
}

tutti_status tutti_comm_attach(tutti_comm *comm, tutti_device device, tutti_request **request)
{
    tutti_request *own;
    tutti_status status;
    if (request)
        *request = NULL;
    if (!comm || (load_acquire(&comm->status) != TUTTI_PENDING && !comm->is_open))
        return comm_explain(comm, "comm");
    if (comm->is_attached)
        return fail(TUTTI_ERR_USAGE, "comm has been attached already");
    if ((status = device_check(device)) != TUTTI_OK)
        return status;
    struct attachment *attachment = calloc(1, sizeof *attachment);
    struct proxy *proxy = calloc(1, sizeof *proxy);
    status = TUTTI_ERR_MEMORY;
    if (attachment && proxy) {
        proxy->comm = comm;
        list_init(&proxy->works);
        *attachment = (struct attachment){comm, proxy, OPENING, device};
        int depth = group_depth;
        group_depth = 0;
        comm_hold(comm);
        if ((status = tutti_task_start(step, attachment, &own)) != TUTTI_OK)
            comm_release(comm);
        group_depth = depth;
    }
    if (status != TUTTI_OK) {
        free(attachment);
        free(proxy);
        return fail(status, "no memory to attach a communicator");
    }
    comm->is_attached = true;
    if (!request)
        return tutti_wait(own);
    *request = own;
    return TUTTI_OK;
}

/* ---- While it is attached ---- */

tutti_status tutti_comm_set_stream(tutti_comm *comm, void *stream)
{
    if (!comm)
        return comm_explain(comm, "comm");
    if (comm->proxy)
        comm->proxy->station.stream = stream;
    return TUTTI_OK;
}

/* ---- Detaching ---- */

static bool host_has_caught_up(void *context)
{
    const tutti_comm *comm = context;
    return !comm_is_busy(comm) || comm_has_failed(comm);
}

/* The host's comparison of the last calls may lag behind the streams. */
bool device_prepare_detach(tutti_comm *comm)
{
    if (!comm->proxy || comm->proxy->station.device.vendor == TUTTI_HOST)
        return false;
    if (comm->proxy->callers || !device_is_idle(comm, false))
        return true;
    engine_wait(comm->engine, POLL_ALL, host_has_caught_up, comm, settling_seconds);
    return false;
}

/* With the last communicator goes the engine, and with it the means to tell when the memory can be freed. */
static bool can_let_go(void *context)
{
    const tutti_comm *comm = context;
    (void)comm;
    return !list_is_empty(&comm->engine->comms) || !circles_linger(comm->engine);
}

static bool callers_have_left(void *context)
{
    const tutti_comm *comm = context;
    return !comm->proxy->callers;
}

void device_detach(tutti_comm *comm)
{
    struct engine *engine = comm->engine;
    struct proxy *proxy = comm->proxy;
    if (proxy) {
        bool is_idle;
        proxy->is_detached = true;
        engine_wait(engine, POLL_ALL, callers_have_left, comm, INFINITY);
        station_is_idle(&proxy->station, true, &is_idle);
        proxy_stop(proxy);
        station_close(&proxy->station);
    }
    engine_wait(engine, POLL_ALL, can_let_go, comm, comm->is_abortive ? lingering_seconds / 10 : lingering_seconds);
    stations_sweep(engine);
}
