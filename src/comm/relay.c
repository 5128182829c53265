/* The thread that attends to a rank's streams. */
#include "base/pool.h"
#include "comm/devices.h"

#include <linux/futex.h>
#include <math.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A stream's write wakes nobody, so it is looked for: at once after the last, then ever less often. */
static const double shortest_nap = 20e-6, longest_nap = 1e-3, nap_share = 0.1;
static const double watch_seconds = 0.01;  /* between looks, while there are only waits to watch */
static const double comparing_seconds = 1; /* that the host gets to notice a mismatch which a flag shows */

/* ---- Collectives ---- */

void work_release(struct work *work)
{
    if (--work->holds)
        return;
    list_remove(&work->in_relay);
    work_destroy(work);
}

void relay_queue(struct relay *relay, struct work *work)
{
    tutti_request *request = pool_take(sizeof *request);
    if (!request) {
        comm_fail_everywhere(relay->comm, TUTTI_ERR_MEMORY, "no memory for a request");
        return;
    }
    *request = (tutti_request){REQUEST_COLLECTIVE, relay->comm, .call = work->call, .work = work, .is_relayed = true};
    queue_append(relay->comm, request);
}

void relay_end_errand(tutti_request *request)
{
    struct relay *relay = request->comm->relay;
    struct work *work = request->work;
    bool forwards = relay->station.forwards;
    if (forwards) {
        relay->errand = NULL;
        relay->expected--;
    }
    if (!forwards || !work->capture)
        work_release(work);
    pool_give(request, sizeof *request);
}

static bool relay_collective(struct relay *relay)
{
    if (relay->errand)
        return false;
    /* pairs with the stream's write */
    struct work *work = (struct work *)load_acquire(forward_slot(&relay->station, 0, 0).post);
    if (!work)
        return false;
    engine_lock();
    relay->errand = work;
    relay_queue(relay, work);
    engine_unlock();
    return true;
}

/* ---- Messages ---- */

static bool relay_message(struct relay *relay, int track)
{
    struct relayed *own = &relay->tracks[track];
    struct forward_slot slot = forward_slot(&relay->station, track, own->piece);
    if (own->request) {
        tutti_status status = tutti_test(own->request);
        if (status == TUTTI_PENDING)
            return false;
        own->request = NULL;
        if (status == TUTTI_OK)
            store_release(slot.done, 1); /* pairs with the stream's wait */
        own->piece = (own->piece + 1) % own->pieces;
        relay->expected -= own->piece == 0;
        return true;
    }
    uint64_t post = load_acquire(slot.post); /* pairs with the stream's write, which follows its copy */
    if (!post)
        return false;
    store_relaxed(slot.post, 0);
    size_t bytes = post / TUTTI_MAX_RANKS - 1, most = forward_message_piece(&relay->station);
    own->pieces = count_pieces(bytes, most);
    tutti_status status =
        piece_submit(relay->comm, track % 2 ? REQUEST_SEND : REQUEST_RECV, (int)(post % TUTTI_MAX_RANKS),
                     (struct span){slot.memory, min_size(most, bytes - own->piece * most)}, bytes, &own->request);
    if (status != TUTTI_OK)
        device_fail(relay->comm, status, track % 2 ? "send" : "recv");
    return true;
}

static enum progress forward(struct relay *relay, bool *is_busy)
{
    bool moved = relay_collective(relay);
    *is_busy = relay->errand;
    for (int track = 1; track < TRACKS; track++) {
        moved |= relay_message(relay, track);
        *is_busy |= relay->tracks[track].request != NULL;
    }
    enum progress progress = *is_busy ? engine_progress() : PROGRESS_NONE;
    return moved ? PROGRESS_MADE : progress;
}

/* ---- Waits for flags ---- */

static void check_board(struct relay *relay)
{
    const struct board *board = relay->station.circle ? relay->station.circle->board : NULL;
    tutti_status status = board ? load_acquire(&board->status) : TUTTI_OK; /* pairs with spoil() */
    if (status > TUTTI_PENDING && status <= TUTTI_ERR_CANCELLED) {
        char cause[ERROR_BYTES] = "";
        text_append(cause, sizeof cause, "%.*s", ERROR_BYTES - 1, board->cause);
        engine_lock();
        comm_fail(relay->comm, status, cause);
        engine_unlock();
    }
}

void relay_check_peers(struct relay *relay)
{
    if (relay_enter(relay))
        check_board(relay);
    relay_leave(relay);
}

/* Tells whether the peers can see the failure by now. The first rank gives the cause, unless it dies in doing so. */
static bool spoil(struct relay *relay)
{
    struct board *board = relay->station.circle->board;
    if (!load_acquire(&board->status) && (!atomic_exchange(&board->is_spoiled, true) || ++relay->spoilings > 1000)) {
        board->cause[0] = '\0';
        text_append(board->cause, sizeof board->cause, "%s", relay->comm->cause);
        store_release(&board->status, relay->comm->status);
    }
    return load_acquire(&board->status);
}

static bool release(struct relay *relay)
{
    bool moved = false;
    for (int track = 0; track < TRACKS; track++) {
        struct hitch hitch;
        if (track_is_held(&relay->station, track, &hitch) && (relay->station.forwards || spoil(relay))) {
            track_release(&relay->station, &hitch);
            moved = true;
        }
    }
    return moved;
}

static void report_mismatch(tutti_comm *comm, const struct hitch *hitch, int peer)
{
    char cause[ERROR_BYTES] = "";
    engine_lock();
    text_append(cause, sizeof cause, "%s on \"%s\": ", call_kind_name(hitch->kind), comm->name);
    text_append_member(cause, sizeof cause, comm, peer);
    text_append(cause, sizeof cause, " and ");
    text_append_member(cause, sizeof cause, comm, comm->team.rank);
    if (hitch->kind == CALL_RECV)
        text_append(cause, sizeof cause,
                    " differ in the size of a message: the first sent %llu bytes, and the second expects %llu",
                    (unsigned long long)hitch->found - 1, (unsigned long long)hitch->wanted - 1);
    else
        text_append(cause, sizeof cause, " differ in the size of a block, or in the graphs that they launched");
    comm_fail_everywhere(comm, TUTTI_ERR_MISMATCH, cause);
    engine_unlock();
}

/* The host knows more of a collective that it is still comparing, so that one is left to it. */
static void watch(struct relay *relay, int track)
{
    tutti_comm *comm = relay->comm;
    struct relayed *own = &relay->tracks[track];
    struct hitch hitch = {0};
    bool is_held = track_is_held(&relay->station, track, &hitch);
    bool is_same = !track_has_moved(&relay->station, track) && hitch.index == own->hitch.index &&
                   hitch.wanted == own->hitch.wanted && hitch.found == own->hitch.found;
    own->hitch = hitch;
    if (!is_same)
        own->changed = clock_now();
    if (is_held && is_same && track == 0) {
        engine_lock();
        bool is_overlooked = clock_now() > own->changed + comparing_seconds && comm->inquest.status == TUTTI_OK;
        is_held = list_is_empty(&comm->queue) || (hitch.found && is_overlooked);
        engine_unlock();
    }
    if (!is_held || !is_same) {
        if (own->vigil.checked)
            vigil_end(&own->vigil, comm, 0);
        own->vigil = (struct vigil){0};
        return;
    }
    own->awaited = (struct transfer){.bytes = hitch.kind == CALL_RECV ? hitch.wanted - 1 : 0,
                                     .rank = staged_flag_peer(&relay->station, hitch.index),
                                     .status = TUTTI_PENDING};
    if (hitch.found && hitch.wanted)
        report_mismatch(comm, &hitch, own->awaited.rank);
    else
        vigil_check(&own->vigil, comm, hitch.kind, &own->awaited);
}

/* ---- The thread ---- */

static void nap(struct relay *relay, uint32_t expected, double seconds)
{
    struct timespec span = {0, (long)(seconds * 1e9)};
    syscall(SYS_futex, &relay->expected, FUTEX_WAIT_PRIVATE, expected, &span, NULL, 0);
}

static void wake(struct relay *relay)
{
    if (relay->expected++ == 0)
        syscall(SYS_futex, &relay->expected, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

void relay_expect(struct relay *relay, const struct work *work)
{
    if (work->capture)
        relay->has_graphs = true;
    wake(relay);
}

static void *attend(void *context)
{
    struct relay *relay = context;
    struct waiter waiter = {0};
    is_library_thread = true;
    for (double moved = clock_now(); !relay->must_stop;) {
        uint32_t expected = relay->expected;
        bool has_failed = comm_has_failed(relay->comm), is_busy = false;
        enum progress progress = PROGRESS_NONE;
        if (has_failed) {
            progress = release(relay) ? PROGRESS_MADE : PROGRESS_NONE;
        } else if (relay->station.forwards) {
            progress = forward(relay, &is_busy);
        } else {
            check_board(relay);
            for (int track = 0; track < TRACKS; track++)
                watch(relay, track);
        }
        double now = clock_now();
        moved = progress == PROGRESS_MADE ? now : moved;
        double seconds = fmax(shortest_nap, fmin((now - moved) * nap_share, has_failed ? watch_seconds : longest_nap));
        if (is_busy || progress == PROGRESS_MADE || (now < moved + 10 * shortest_nap)) {
            engine_pause(&waiter, progress, now + seconds);
            continue;
        }
        waiter_reset(&waiter);
        if (!has_failed && !expected && !relay->has_graphs) {
            nap(relay, expected, watch_seconds);
            moved = relay->expected ? clock_now() : moved;
        } else {
            nap(relay, expected, seconds);
        }
    }
    waiter_reset(&waiter);
    return NULL;
}

tutti_status relay_start(struct relay *relay)
{
    tutti_status status = thread_start(&relay->thread, attend, relay, "tutti-device");
    relay->is_running = status == TUTTI_OK;
    return status;
}

void relay_stop(struct relay *relay)
{
    if (!relay->is_running)
        return;
    relay->must_stop = true;
    wake(relay);
    pthread_join(relay->thread, NULL);
    relay->is_running = false;
    for (int track = 0; track < TRACKS; track++) {
        tutti_wait(relay->tracks[track].request);
        if (relay->tracks[track].vigil.checked)
            vigil_end(&relay->tracks[track].vigil, relay->comm, 0);
    }
}

void relay_free(struct relay *relay)
{
    if (!relay)
        return;
    list_for_each(struct work, work, &relay->works, in_relay)
        work_destroy(work);
    free(relay);
}
