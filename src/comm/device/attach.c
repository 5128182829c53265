/* Attaching a communicator to a device, as a task that exchanges device_info among the ranks; and detaching it. */
#include "comm/device/attached.h"

#include <math.h>
#include <stdlib.h>

static const double ipc_close_seconds = 1; /* how long the last destroy waits for peers to close its memory */
static const double drain_seconds = 5;

struct attachment {
    tutti_comm *comm;
    struct proxy *proxy;
    enum { OPENING, OPENED, EXPORTED, CONNECTED } stage;
    struct watchdog watchdog; /* while it is opening */
    tutti_request *exchange;
    uint8_t is_connected;
    struct device_info own, *infos;
};

/* ---- Attaching ---- */

static tutti_status exchange_infos(struct attachment *attachment)
{
    tutti_status status = tutti_allgather(attachment->comm, &attachment->own, attachment->infos, sizeof attachment->own,
                                          TUTTI_UINT8, &attachment->exchange);
    return status == TUTTI_OK ? TUTTI_PENDING : status;
}

static void on_error(struct work *work, tutti_status status)
{
    device_fail(container_of(work->context, struct proxy, context)->comm, status, call_kind_name(work->call.kind));
}

static tutti_status finish(struct attachment *attachment)
{
    tutti_comm *comm = attachment->comm;
    struct proxy *proxy = attachment->proxy;
    const struct device_context *context = &proxy->context;
    proxy->context.on_error = on_error;
    tutti_status status = context_set_route(&proxy->context, attachment->infos, attachment->is_connected);
    if (status != TUTTI_OK || (context->device.vendor != TUTTI_HOST && (status = proxy_start(proxy)) != TUTTI_OK))
        return status;
    engine_lock(comm->engine);
    if (!comm_has_failed(comm)) {
        comm->proxy = proxy;
        comm->has_queue = comm->diag.has_devices = true;
        attachment->proxy = NULL;
        log_later(LOG_INFO, "rank %d of \"%s\" is on %s:%d, and its route is %s", comm->team.rank, comm->name,
                  tutti_vendor_name(context->device.vendor), context->device.index,
                  context->shares     ? "hierarchy"
                  : context->forwards ? "forward"
                                      : "kernel");
    }
    engine_unlock(comm->engine);
    return attachment->proxy ? comm_error(comm) : TUTTI_OK;
}

static bool has_devices(const struct attachment *attachment)
{
    for (int rank = 0; rank < attachment->comm->team.size; rank++)
        if (attachment->infos[rank].device.vendor != TUTTI_HOST)
            return true;
    return false;
}

/* Runs the next stage. Returns TUTTI_PENDING if that has started another exchange. */
static tutti_status advance(struct attachment *attachment)
{
    tutti_comm *comm = attachment->comm;
    struct device_context *context = &attachment->proxy->context;
    tutti_status status;
    switch (attachment->stage++) {
    case OPENING:
        if (!(attachment->infos = calloc((size_t)comm->team.size, sizeof attachment->own)))
            return fail(TUTTI_ERR_MEMORY, "no memory to attach %d ranks", comm->team.size);
        status = context_open(context, &comm->team, attachment->own.device, &attachment->own);
        return status == TUTTI_OK ? exchange_infos(attachment) : status;
    case OPENED:
        if (!has_devices(attachment))
            return TUTTI_OK;
        if (comm->tolerates_losses)
            return fail(TUTTI_ERR_ARGUMENT, "a communicator that tolerates losses cannot have devices");
        contexts_reclaim(comm->engine);
        if ((status = context_alloc_staging(context, comm->diag.id, attachment->infos, &attachment->own)) != TUTTI_OK)
            return status;
        return context->ipc ? exchange_infos(attachment) : finish(attachment);
    case EXPORTED:
        attachment->is_connected = context_connect(context, attachment->infos);
        status = tutti_allreduce(comm, &attachment->is_connected, &attachment->is_connected, 1, TUTTI_UINT8, TUTTI_MIN,
                                 &attachment->exchange);
        return status == TUTTI_OK ? TUTTI_PENDING : status;
    default: return finish(attachment);
    }
}

/* An IPC group's shared memory is in the arena of its host's first rank. */
static tutti_status await_opening(struct attachment *attachment)
{
    tutti_comm *comm = attachment->comm;
    tutti_status status = load_acquire(&comm->status);
    if (status != TUTTI_OK || attachment->own.device.vendor == TUTTI_HOST)
        return status;
    int first = NOBODY, count = 0;
    for (int rank = comm->team.size - 1; rank >= 0; rank--) {
        bool is_local = comm->team.members[rank].host == comm->team.members[comm->team.rank].host;
        first = is_local ? rank : first;
        count += is_local;
    }
    engine_lock(comm->engine);
    status = count <= MAX_IPC_RANKS ? watchdog_connect(&attachment->watchdog, comm, first, "attach") : TUTTI_OK;
    engine_unlock(comm->engine);
    return status;
}

static tutti_status step(void *argument)
{
    struct attachment *attachment = argument;
    tutti_comm *comm = attachment->comm;
    tutti_status status;
    do {
        status = attachment->stage == OPENING ? await_opening(attachment) : tutti_test(attachment->exchange);
        if (status == TUTTI_PENDING)
            return status;
        int depth = group_depth;
        group_depth = 0; /* an exchange must start now, even if the thread has a group open */
        status = status == TUTTI_OK ? advance(attachment) : status;
        group_depth = depth;
    } while (status == TUTTI_PENDING);
    if (status != TUTTI_OK && !comm_has_failed(comm))
        device_fail(comm, status, "attach");
    if (attachment->proxy && attachment->proxy->context.team) /* opened, but failed or not needed */
        proxy_close(attachment->proxy);
    free(attachment->proxy);
    free(attachment->infos);
    free(attachment);
    if (status != TUTTI_OK)
        status = comm_error(comm);
    comm_release(comm);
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
    devices_report_attached(comm->engine, device);
    struct attachment *attachment = calloc(1, sizeof *attachment);
    struct proxy *proxy = calloc(1, sizeof *proxy);
    status = TUTTI_ERR_MEMORY;
    if (attachment && proxy) {
        proxy->comm = comm;
        list_init(&proxy->works);
        *attachment = (struct attachment){comm, proxy, OPENING, .own = {device}};
        int depth = group_depth;
        tutti_caller outer = tutti_current_caller;
        group_depth = 0;
        tutti_current_caller = entry_caller(); /* for the task's collectives */
        comm_hold(comm);
        if ((status = tutti_task_start(step, attachment, &own)) != TUTTI_OK)
            comm_release(comm);
        group_depth = depth;
        tutti_current_caller = outer;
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
        comm->proxy->context.stream = stream;
    return TUTTI_OK;
}

/* ---- Detaching ---- */

static bool host_has_caught_up(void *comm)
{
    return !comm_is_busy(comm) || comm_has_failed(comm);
}

/* Waits for the host's barriers, which compare the ranks' last calls and may lag behind the streams. */
bool device_prepare_detach(tutti_comm *comm)
{
    if (!comm->proxy || comm->proxy->context.device.vendor == TUTTI_HOST)
        return false;
    if (comm->proxy->callers || !device_is_idle(comm, false))
        return true;
    engine_wait(comm->engine, POLL_ALL, host_has_caught_up, comm, drain_seconds);
    return false;
}

/* The engine stops with the last communicator, and cannot then learn when peers have closed its staging memory. */
static bool can_stop_engine(void *argument)
{
    struct engine *engine = argument;
    return !list_is_empty(&engine->comms) || !ipc_groups_await_peers(engine);
}

static bool callers_have_left(void *proxy)
{
    return !((struct proxy *)proxy)->callers;
}

void device_detach(tutti_comm *comm)
{
    struct engine *engine = comm->engine;
    struct proxy *proxy = comm->proxy;
    if (proxy) {
        proxy->is_detached = true;
        engine_wait(engine, POLL_ALL, callers_have_left, proxy, INFINITY);
        context_query(&proxy->context, true);
        proxy_close(proxy);
    }
    engine_wait(engine, POLL_ALL, can_stop_engine, engine,
                comm->is_abortive || comm->is_hurried ? ipc_close_seconds / 10 : ipc_close_seconds);
    contexts_reclaim(engine);
}
