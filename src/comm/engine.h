/* The engine's threads and its life. It runs while it has a communicator, or is the root of a bootstrap. */
#ifndef COMM_ENGINE_H
#define COMM_ENGINE_H

#include "comm/comm.h"

#include <pthread.h>

/* ---- events.c ---- */

/* Hands each control message and each loss of a peer to the part that it is for. Needs the engine's lock. */
void events_handle(void);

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
enum progress queues_drive(bool in_library_thread);

/* ---- progress.c ---- */

extern struct progress_state {
    atomic_bool has_caller; /* while the program's threads keep setting it, the service thread leaves progress to them */
    bool has_new_work, ticks_fast, must_stop;
    pthread_t service_thread;
    pthread_mutex_t task_lock; /* held during steps, so that a step's own tests start no other step */
    struct list tasks;
    atomic_int task_count, serving_count; /* the tasks that are not complete; and those of them that serve */
    pthread_mutex_t life_lock; /* for starting and stopping; taken before the engine's lock */
    int users;
    bool is_running;
} progress_state;

/* Set by a thread of Tutti's that waits as the program's do, but must run none of the program's code. */
extern THREAD_LOCAL bool is_library_thread;

static inline void engine_note_caller(void)
{
    if (!load_relaxed(&progress_state.has_caller))
        store_relaxed(&progress_state.has_caller, true);
}

/* Moves all operations as far as they go without waiting. engine_progress() also notes a caller. */
enum progress engine_poll(void);
enum progress engine_progress(void);

/* The one step of every wait in the program's threads. It follows a poll that found `progress`. */
void engine_pause(struct waiter *waiter, enum progress progress, double deadline);

/* When a sleep that follows such a poll must end. */
double engine_wake_time(struct waiter *waiter, enum progress progress, double deadline);

/* Polls until `is_done`, which is called under the lock, or for `seconds`. POLL_LINKS steps no collective and no task. */
enum poll_scope { POLL_LINKS, POLL_ALL };
void engine_wait(enum poll_scope scope, bool (*is_done)(void *context), void *context, double seconds);

/* An operation has started that no thread may wait for. Needs the engine's lock. */
void engine_expect_work(void);

/* ---- service.c ---- */

/* One turn of the service thread's own work: sockets, timers, events and the log. Returns when the next is due. */
double service_turn(void);

tutti_status service_start(void);
void service_stop(void);

/* Starts a thread that takes none of the program's signals. */
tutti_status thread_start(pthread_t *thread, void *(*run)(void *context), void *context, const char *name);

/* ---- engine.c; none of these is called with the engine's lock, or in the service thread ---- */

/* The first user starts the engine, and the last stops it. */
tutti_status engine_enter(void);
void engine_leave(bool is_abortive);

/* How long a destroy or an exit waits for what it has sent to arrive. */
static inline double linger_seconds(bool is_abortive)
{
    return is_abortive ? 0.04 : 5;
}

/* Picks the kernels that TUTTI_KERNELS asks for, or fails with the reason. */
tutti_status kernels_choose(int setting, const struct kernel_set **chosen);

/* ---- lifetime.c; only comm_abort() is called with the engine's lock ---- */

/* A communicator that is TUTTI_PENDING, and has no members yet. */
tutti_status comm_alloc(tutti_comm **allocated, tutti_comm *parent);

/* Fails it with TUTTI_ERR_ABORTED, saying that this rank has `verb` it. `reason` may be NULL. */
void comm_abort(tutti_comm *comm, const char *verb, const char *reason, bool everywhere);

/* A destroy is these three in turn: the end of its operations, the wait for its messages to arrive, and the release of
 * the handle's reference. None changes the last error. */
void comm_close(tutti_comm *comm, bool device_is_busy);
void comm_linger(tutti_comm *comm);
void comm_release(tutti_comm *comm);

#endif
