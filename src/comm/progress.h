/* Progress, the service thread, and the lives of the engine and of a communicator. */
#ifndef COMM_PROGRESS_H
#define COMM_PROGRESS_H

#include "comm/comm.h"

/* ---- events.c ---- */

/* Hands each control message and each loss of a peer to the part that it is for. Needs the engine's lock. */
void events_handle(struct engine *engine);

/* ---- queue.c ---- */

enum progress {
    PROGRESS_NONE,
    PROGRESS_CONTENDED, /* another thread was in the way, so this one may have missed something */
    PROGRESS_MADE,
};

/* The right to step a communicator's collectives. Once it is released, the communicator may be destroyed. */
static inline bool queue_try_acquire(tutti_comm *comm)
{
    return !atomic_exchange_explicit(&comm->is_driven, true, memory_order_acquire);
}

static inline void queue_release(tutti_comm *comm)
{
    store_release(&comm->is_driven, false); /* pairs with queue_try_acquire() */
}

/* Follows a step that has failed. Stops the call and returns true, unless the cause is still being diagnosed. */
bool queue_stop_call(tutti_comm *comm, const struct call *call) __attribute__((cold));

/* These need the engine's lock, and let go of it during each step. A library thread runs no user's operator. */
enum progress queue_drive(tutti_comm *comm, bool in_library_thread);
enum progress queues_drive(struct engine *engine, bool in_library_thread);

/* ---- progress.c ---- */

static inline void engine_note_caller(struct engine *engine)
{
    if (!load_relaxed(&engine->has_caller))
        store_relaxed(&engine->has_caller, true);
}

/* Moves all operations as far as they go without waiting. engine_progress() also notes a caller. */
enum progress engine_poll(struct engine *engine);
enum progress engine_progress(struct engine *engine);
enum progress engine_poll_and_unlock(struct engine *engine); /* for the holder of its lock */

/* The one step of every wait in the program's threads. It follows a poll that found `progress`. */
void engine_pause(struct waiter *waiter, enum progress progress, double deadline);

/* A caller is blocked once it sleeps in a wait for one operation, with no deadline. It can then make no other call,
 * which is how diagnosis knows that a cycle is a deadlock. Such a wait calls engine_note_blocked() before each pause,
 * and engine_note_unblocked() at its end. */
static inline void engine_note_blocked(const struct waiter *waiter)
{
    if (unlikely(waiter->armed_state) && load_relaxed(&waiter->engine->blocked_since) == 0)
        store_relaxed(&waiter->engine->blocked_since, clock_now());
}

static inline void engine_note_unblocked(struct engine *engine)
{
    if (unlikely(load_relaxed(&engine->blocked_since) != 0))
        store_relaxed(&engine->blocked_since, 0);
}

/* When a sleep that follows such a poll must end. */
double engine_wake_time(struct waiter *waiter, enum progress progress, double deadline);

enum poll_scope { POLL_LINKS, POLL_ALL /* collectives and tasks too */ };

/* Polls until `is_done`, which is called under the lock, or for `seconds`. */
void engine_wait(struct engine *engine, enum poll_scope scope, bool (*is_done)(void *context), void *context,
                 double seconds);

/* An operation has started that no thread may wait for. Needs the engine's lock. */
void engine_expect_work(struct engine *engine);

/* ---- service.c ---- */

/* One turn of the service thread's own work: sockets, timers, events and the log. Returns when the next is due. */
double service_turn(struct engine *engine);

tutti_status service_start(struct engine *engine);
void service_stop(struct engine *engine);

/* ---- engine.c; none of these is called with the engine's lock, or in the service thread ---- */

/* The one that tutti.h's calls use. */
extern struct engine process_engine;

/* The first user starts the engine. The last stops it, unless it is still the root of a bootstrap. */
tutti_status engine_enter(struct engine *engine);
void engine_leave(struct engine *engine, bool is_abortive);

/* How long a destroy or an exit waits for what it has sent to arrive. */
static inline double linger_seconds(bool is_abortive)
{
    return is_abortive ? 0.04 : 5;
}

/* Picks the kernels that TUTTI_KERNELS asks for, or fails with the reason. */
tutti_status kernels_choose(int setting, const struct kernel_set **chosen);

/* ---- lifetime.c; only comm_abort() and the last are called with the engine's lock ---- */

/* A communicator that is TUTTI_PENDING, and has no members yet. */
tutti_status comm_alloc(struct engine *engine, tutti_comm **allocated, tutti_comm *parent);

/* Fails it with TUTTI_ERR_ABORTED, saying that this rank has `verb` it. `reason` may be NULL. */
void comm_abort(tutti_comm *comm, const char *verb, const char *reason, bool everywhere);

/* A destroy is these three in turn: the end of its operations, the wait for its messages to arrive, and the release of
 * the handle's reference. None changes the last error. */
void comm_close(tutti_comm *comm, bool device_is_busy);
void comm_linger(tutti_comm *comm);
void comm_release(tutti_comm *comm);

/* comm_release() for a holder of the engine's lock, which it releases too. */
void comm_release_and_unlock(tutti_comm *comm);

/* ---- constructors.c: tutti.h's calls, on any engine ---- */

tutti_status id_create(struct engine *engine, tutti_id *id, unsigned flags);
tutti_status comm_init(struct engine *engine, tutti_comm **comm, const tutti_id *id, int rank, int size,
                       const char *name, tutti_request **request);

/* Starts to create a communicator whose rank r is on engines[r]. With NULL, all are on process_engine. */
tutti_status comm_init_all(struct engine *const *engines, tutti_comm **comms, int size);

#endif
