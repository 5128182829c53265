/* The proxy thread of an attached rank. */
#include "base/pool.h"
#include "comm/device/attached.h"

#include <inttypes.h>
#include <linux/futex.h>
#include <math.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A stream's write wakes no thread, so the proxy polls. It sleeps for a share of the time since the last progress. */
static const double min_sleep = 20e-6, max_sleep = 1e-3, sleep_share = 0.1;
static const double watch_seconds = 0.01;  /* between polls, with nothing to forward */
static const double comparing_seconds = 1; /* for the host's barrier to explain a mismatch that a flag shows */

/* ---- Collectives ---- */

void work_release(struct work *work)
{
    assert(holds_engine_lock && work->references > 0);
    if (--work->references)
        return;
    list_remove(&work->in_proxy);
    work_destroy(work);
}

static void on_complete(tutti_request *request, tutti_status status)
{
    (void)status;
    struct proxy *proxy = request->comm->proxy;
    struct work *work = request->work;
    if (proxy->context.forwards) {
        proxy->host_op = NULL;
        proxy->expected--;
    }
    if (!proxy->context.forwards || !work->capture)
        work_release(work);
    pool_free(request, sizeof *request);
}

void proxy_queue(struct proxy *proxy, struct work *work)
{
    tutti_request *request = pool_alloc(sizeof *request);
    if (!request) {
        comm_fail_everywhere(proxy->comm, TUTTI_ERR_MEMORY, "no memory for a request");
        return;
    }
    *request =
        (tutti_request){REQUEST_COLLECTIVE, proxy->comm, .call = work->call, .work = work, .on_complete = on_complete};
    comm_enqueue(proxy->comm, request);
}

static bool proxy_collective(struct proxy *proxy)
{
    if (proxy->host_op)
        return false;
    /* pairs with the stream's write */
    struct work *work = (struct work *)load_acquire(forward_slot(&proxy->context, 0, 0).post);
    if (!work)
        return false;
    engine_lock(proxy->comm->engine);
    proxy->host_op = work;
    proxy_queue(proxy, work);
    engine_unlock(proxy->comm->engine);
    return true;
}

/* ---- Messages ---- */

tutti_status piece_submit(tutti_comm *comm, enum request_kind kind, int peer, struct span piece, size_t whole_bytes,
                          tutti_request **handle)
{
    tutti_request request = {
        .transfer = {.buffer = piece.start, .bytes = piece.bytes, .rank = peer, .signature = 1 + whole_bytes}};
    request_init(&request, kind, comm);
    return request_submit(&request, handle);
}

static bool proxy_message(struct proxy *proxy, int substream)
{
    struct proxy_substream *own = &proxy->substreams[substream];
    struct forward_slot slot = forward_slot(&proxy->context, substream, own->piece);
    if (own->request) {
        tutti_status status = tutti_test(own->request);
        if (status == TUTTI_PENDING)
            return false;
        own->request = NULL;
        if (status == TUTTI_OK)
            store_release(slot.done, 1); /* pairs with the stream's wait */
        own->piece = (own->piece + 1) % own->pieces;
        proxy->expected -= own->piece == 0;
        return true;
    }
    uint64_t post = load_acquire(slot.post); /* pairs with the stream's write, which follows its copy */
    if (!post)
        return false;
    store_relaxed(slot.post, 0);
    size_t bytes = post / TUTTI_MAX_RANKS - 1, most = forward_message_piece(&proxy->context);
    own->pieces = count_pieces(bytes, most);
    tutti_status status =
        piece_submit(proxy->comm, substream % 2 ? REQUEST_SEND : REQUEST_RECV, (int)(post % TUTTI_MAX_RANKS),
                     (struct span){slot.memory, min_size(most, bytes - own->piece * most)}, bytes, &own->request);
    if (status != TUTTI_OK)
        device_fail(proxy->comm, status, substream % 2 ? "send" : "recv");
    return true;
}

static enum progress forward(struct proxy *proxy, bool *is_busy)
{
    bool moved = proxy_collective(proxy);
    *is_busy = proxy->host_op;
    for (int substream = 1; substream < SUBSTREAMS; substream++) {
        moved |= proxy_message(proxy, substream);
        *is_busy |= proxy->substreams[substream].request != NULL;
    }
    enum progress progress = *is_busy ? engine_progress(proxy->comm->engine) : PROGRESS_NONE;
    return moved ? PROGRESS_MADE : progress;
}

/* ---- Stream waits ---- */

static void check_shm_status(struct proxy *proxy)
{
    const struct ipc_shm *shm = proxy->context.ipc ? proxy->context.ipc->shm : NULL;
    tutti_status status = shm ? load_acquire(&shm->status) : TUTTI_OK; /* pairs with publish_failure() */
    if (is_error(status)) {
        const char *cause = TEXT("%.*s", ERROR_BYTES - 1, shm->cause);
        engine_lock(proxy->comm->engine);
        comm_fail(proxy->comm, status, cause);
        engine_unlock(proxy->comm->engine);
    }
}

void proxy_check_peers(struct proxy *proxy)
{
    if (proxy_enter(proxy))
        check_shm_status(proxy);
    proxy_leave(proxy);
}

/* Peers must see the failure before this rank's released stream writes flags for bad data. One rank writes the cause;
 * after 1000 attempts another takes it to have died. Returns whether the failure is visible. */
static bool publish_failure(struct proxy *proxy)
{
    struct ipc_shm *shm = proxy->context.ipc->shm;
    if (!load_acquire(&shm->status) &&
        (!atomic_exchange(&shm->is_cause_claimed, true) || ++proxy->publish_attempts > 1000)) {
        shm->cause[0] = '\0';
        text_append(shm->cause, sizeof shm->cause, "%s", proxy->comm->cause);
        store_release(&shm->status, proxy->comm->status);
    }
    return load_acquire(&shm->status);
}

static bool release_waits(struct proxy *proxy)
{
    bool moved = false;
    for (int substream = 0; substream < SUBSTREAMS; substream++) {
        struct stream_wait wait;
        if (substream_is_blocked(&proxy->context, substream, &wait) &&
            (proxy->context.forwards || publish_failure(proxy))) {
            atomic_store(&proxy->context.flags[wait.index], wait.wanted);
            moved = true;
        }
    }
    return moved;
}

static void report_mismatch(tutti_comm *comm, const struct stream_wait *wait, int peer)
{
    const char *what = wait->kind != CALL_RECV
                           ? "a block, or in the graphs that they launched"
                           : TEXT("a message: the first sent %" PRIu64 " bytes, and the second expects %" PRIu64,
                                  wait->found - 1, wait->wanted - 1);
    engine_lock(comm->engine);
    const char *cause = TEXT("%s on \"%s\": %s and %s differ in the size of %s", call_kind_name(wait->kind), comm->name,
                             MEMBER_TEXT(&comm->team, peer), MEMBER_TEXT(&comm->team, comm->team.rank), what);
    comm_fail_everywhere(comm, TUTTI_ERR_MISMATCH, cause);
    engine_unlock(comm->engine);
}

/* Runs the watchdog on a stream wait that has not changed since the last poll. While a collective is still in the
 * host's queue, its own watchdog gives the better diagnosis, so substream 0 is left alone. */
static void watch_wait(struct proxy *proxy, int substream)
{
    tutti_comm *comm = proxy->comm;
    struct proxy_substream *own = &proxy->substreams[substream];
    struct stream_wait wait = {0};
    bool is_blocked = substream_is_blocked(&proxy->context, substream, &wait);
    bool is_same = !substream_has_moved(&proxy->context, substream) && wait.index == own->wait.index &&
                   wait.wanted == own->wait.wanted && wait.found == own->wait.found;
    own->wait = wait;
    if (!is_same)
        own->changed = clock_now();
    if (is_blocked && is_same && substream == 0) {
        engine_lock(comm->engine);
        bool is_undiagnosed = clock_now() > own->changed + comparing_seconds && comm->diag.diagnosis.status == TUTTI_OK;
        is_blocked = list_is_empty(&comm->queue) || (wait.found && is_undiagnosed);
        engine_unlock(comm->engine);
    }
    if (!is_blocked || !is_same) {
        if (own->watchdog.checked)
            watchdog_end(&own->watchdog, comm, 0);
        own->watchdog = (struct watchdog){0};
        return;
    }
    own->awaited = (struct transfer){.bytes = wait.kind == CALL_RECV ? wait.wanted - 1 : 0,
                                     .rank = staged_flag_peer(&proxy->context, wait.index),
                                     .status = TUTTI_PENDING};
    if (wait.found && wait.wanted)
        report_mismatch(comm, &wait, own->awaited.rank);
    else
        watchdog_check(&own->watchdog, comm, wait.kind, &own->awaited);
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
        enum progress progress = PROGRESS_NONE;
        if (has_failed) {
            progress = release_waits(proxy) ? PROGRESS_MADE : PROGRESS_NONE;
        } else if (proxy->context.forwards) {
            progress = forward(proxy, &is_busy);
        } else {
            check_shm_status(proxy);
            for (int substream = 0; substream < SUBSTREAMS; substream++)
                watch_wait(proxy, substream);
        }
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
    for (struct proxy_substream *own = proxy->substreams; own < proxy->substreams + SUBSTREAMS; own++) {
        tutti_wait(own->request);
        if (own->watchdog.checked)
            watchdog_end(&own->watchdog, proxy->comm, 0);
    }
    context_close(&proxy->context);
}
