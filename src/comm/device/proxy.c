/* The proxy thread of an attached rank. */
#include "base/pool.h"
#include "comm/device/attached.h"

#include <linux/futex.h>
#include <math.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A device's write wakes no thread, so the proxy polls. It sleeps for a share of the time since the last progress. */
static const double min_sleep = 20e-6, max_sleep = 1e-3, sleep_share = 0.1;
static const double watch_seconds = 0.01; /* between polls, with nothing to forward */

/* ---- Works ---- */

void proxy_hold(struct proxy *proxy, struct work *work)
{
    assert(holds_engine_lock && list_is_empty(&work->in_proxy));
    work->references++;
    list_append(&proxy->works, &work->in_proxy);
}

/* Until release_device(), a device waits for the work that it has posted, so the work's graph is still alive. */
static void begin_host_side(struct proxy *proxy, struct work *work)
{
    if (!work->capture)
        return;
    engine_lock(proxy->comm->engine);
    proxy_hold(proxy, work);
    engine_unlock(proxy->comm->engine);
}

static void end_host_side(struct proxy *proxy, struct work *work)
{
    assert(holds_engine_lock && !list_is_empty(&work->in_proxy));
    if (work->forwards)
        proxy->expected--;
    list_remove(&work->in_proxy);
    work_release(work);
}

/* ---- Collectives ---- */

static void on_complete(tutti_request *request, tutti_status status)
{
    (void)status;
    struct proxy *proxy = request->comm->proxy;
    struct work *work = request->work;
    if (work->forwards)
        proxy->host_op = NULL;
    if (work->awaits_host_op) {
        work->awaits_host_op = false;
        engine_wake_locked(request->comm->engine);
    }
    end_host_side(proxy, work);
    pool_free(request, sizeof *request);
}

void proxy_queue(struct proxy *proxy, struct work *work)
{
    tutti_request *request = pool_alloc(sizeof *request);
    if (!request) {
        comm_fail_everywhere(proxy->comm, TUTTI_ERR_MEMORY, "no memory for a request");
        return;
    }
    *request = (tutti_request){REQUEST_COLLECTIVE, proxy->comm,  work->caller,
                               .call = work->call, .work = work, .on_complete = on_complete};
    comm_enqueue(proxy->comm, request);
}

static bool proxy_collective(struct proxy *proxy)
{
    struct work *work = proxy->host_op ? NULL : forward_take_work(&proxy->context);
    if (!work)
        return false;
    begin_host_side(proxy, work);
    engine_lock(proxy->comm->engine);
    proxy->host_op = work;
    proxy_queue(proxy, work);
    engine_unlock(proxy->comm->engine);
    return true;
}

/* ---- Messages ---- */

tutti_status piece_submit(tutti_comm *comm, enum request_kind kind, int peer, struct span piece, size_t whole_bytes,
                          tutti_caller caller, tutti_request **handle)
{
    tutti_request request = {
        .transfer = {.buffer = piece.start, .bytes = piece.bytes, .rank = peer, .signature = 1 + whole_bytes}};
    request_init(&request, kind, comm, caller);
    return request_submit(&request, handle);
}

/* Returns whether the lane's piece has ended, in success or not. */
static bool finish_piece(struct proxy *proxy, int lane)
{
    struct proxy_lane *own = &proxy->lanes[lane];
    tutti_status status = tutti_test(own->request);
    if (status == TUTTI_PENDING)
        return false;
    own->request = NULL;
    if (status != TUTTI_OK)
        return true;
    forward_complete(&proxy->context, lane, own->piece);
    own->piece = (own->piece + 1) % own->work->pieces;
    if (own->piece == 0) {
        engine_lock(proxy->comm->engine);
        end_host_side(proxy, own->work);
        engine_unlock(proxy->comm->engine);
        own->work = NULL;
    }
    return true;
}

static bool start_piece(struct proxy *proxy, int lane)
{
    struct proxy_lane *own = &proxy->lanes[lane];
    struct work *work = forward_posted_work(&proxy->context, lane, own->piece);
    if (!work)
        return false;
    if (!own->work)
        begin_host_side(proxy, own->work = work);
    assert(work == own->work && work->lane == lane);
    size_t bytes = call_largest_block(&work->call, 1);
    struct span piece = {forward_slot(&proxy->context, lane, own->piece, SEND),
                         piece_size(bytes, own->piece, work->piece_bytes)};
    tutti_status status = piece_submit(proxy->comm, work->call.kind == CALL_SEND ? REQUEST_SEND : REQUEST_RECV,
                                       work->call.root, piece, bytes, work->caller, &own->request);
    if (status != TUTTI_OK)
        device_fail(proxy->comm, status, call_kind_name(work->call.kind));
    return true;
}

/* After a failure it starts nothing, and only ends what may still use the slots. */
static enum progress forward(struct proxy *proxy, bool has_failed, bool *is_busy)
{
    bool moved = !has_failed && proxy_collective(proxy);
    *is_busy = proxy->host_op;
    for (int lane = 1; lane < HOST_LANES; lane++) {
        moved |= proxy->lanes[lane].request ? finish_piece(proxy, lane) : !has_failed && start_piece(proxy, lane);
        *is_busy |= proxy->lanes[lane].request != NULL;
    }
    enum progress progress = *is_busy ? engine_progress(proxy->comm->engine) : PROGRESS_NONE;
    return moved ? PROGRESS_MADE : progress;
}

/* ---- Imports ---- */

/* A rank that only replays graphs, or has stopped calling, must still map and close its peers' buffers. */
static void *importer_main(void *argument)
{
    struct proxy *proxy = argument;
    for (; !proxy->must_stop; usleep((useconds_t)(watch_seconds * 1e6)))
        if (imports_are_stale(&proxy->context))
            contexts_reclaim(proxy->comm->engine);
    return NULL;
}

/* ---- The thread ---- */

void proxy_expect(struct proxy *proxy)
{
    if (proxy->expected++ == 0)
        syscall(SYS_futex, &proxy->expected, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void *proxy_main(void *argument)
{
    struct proxy *proxy = argument;
    struct engine *engine = proxy->comm->engine;
    struct waiter waiter = {engine};
    is_library_thread = true;
    for (double moved = clock_now(); !proxy->must_stop;) {
        uint32_t expected = proxy->expected;
        bool has_failed = comm_has_failed(proxy->comm), is_busy = false;
        enum progress progress = proxy->context.forwards ? forward(proxy, has_failed, &is_busy) : PROGRESS_NONE;
        if (!has_failed && proxy->context.has_kernels)
            watch_kernel(proxy);
        else if (has_failed && !is_busy && release_device(proxy))
            progress = PROGRESS_MADE;
        if (!proxy->has_importer && imports_are_stale(&proxy->context))
            proxy->has_importer = thread_start(&proxy->importer, importer_main, proxy, "tutti-import") == TUTTI_OK;
        double now = clock_now();
        moved = progress == PROGRESS_MADE ? now : moved;
        double seconds = fmax(min_sleep, fmin((now - moved) * sleep_share, has_failed ? watch_seconds : max_sleep));
        if (is_busy || progress == PROGRESS_MADE || (now < moved + 10 * min_sleep)) {
            engine_pause(&waiter, progress, now + seconds);
            continue;
        }
        waiter_reset(&waiter);
        bool is_idle = !has_failed && !expected && !proxy->has_graphs;
        struct timespec timeout = {0, (long)((is_idle ? watch_seconds : seconds) * 1e9)};
        syscall(SYS_futex, &proxy->expected, FUTEX_WAIT_PRIVATE, expected, &timeout, NULL, 0);
        moved = is_idle && proxy->expected ? clock_now() : moved;
    }
    waiter_reset(&waiter);
    return NULL;
}

tutti_status proxy_start(struct proxy *proxy)
{
    tutti_status status = thread_start(&proxy->thread, proxy_main, proxy, "tutti-device");
    proxy->is_running = status == TUTTI_OK;
    return status;
}

void proxy_close(struct proxy *proxy)
{
    if (proxy->is_running) {
        proxy->must_stop = true;
        proxy_expect(proxy);
        pthread_join(proxy->thread, NULL);
    }
    if (proxy->has_importer)
        pthread_join(proxy->importer, NULL);
    for (int lane = 0; lane < HOST_LANES; lane++)
        tutti_wait(proxy->lanes[lane].request);
    for (enum wait_class which = 0; which < WAIT_CLASSES; which++)
        watch_end(proxy->comm, &proxy->waits[which].watched);
    context_close(&proxy->context);
}
