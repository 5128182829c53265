/* The process's one engine. It runs while there is a communicator, or a bootstrap that this process hosts. */
#ifndef COMM_ENGINE_H
#define COMM_ENGINE_H

#include "base/wait.h"

#include <pthread.h>

/* Neither is called with the engine's lock held, or in the service thread. */
tutti_status engine_enter(void);
void engine_leave(bool in_haste);

/* Starts a thread that takes none of the program's signals. */
tutti_status thread_start(pthread_t *thread, void *(*run)(void *context), void *context, const char *name);

/* Set by a thread of ours that waits as the program's do, but must run none of its code. */
extern THREAD_LOCAL bool is_library_thread;

/* Picks the kernels that the settings ask for, or fails with the reason. */
struct kernel_set;
tutti_status kernels_choose(int setting, const struct kernel_set **chosen);

/* Polls the links until `is_flushed`, which is called under the lock, or for a few seconds; in haste, for a moment. */
void engine_flush(bool (*is_flushed)(void *context), void *context, bool in_haste);

enum progress {
    PROGRESS_NONE,
    PROGRESS_CONTENDED, /* another thread is at it, so this one's look was not at everything */
    PROGRESS_MADE,
};

/* Moves all of the process's operations as far as they go without waiting. For the program's threads. */
enum progress engine_progress(void);

/* The one step of every wait in the program's threads: it follows a look that found `progress`. */
void engine_pause(struct waiter *waiter, enum progress progress, double deadline);

/* While the program's threads keep setting this, the service thread leaves the links and the operations to them. */
extern atomic_bool engine_has_caller;

static inline void engine_note_caller(void)
{
    if (!load_relaxed(&engine_has_caller))
        store_relaxed(&engine_has_caller, true);
}

/* Whether one of the program's threads sleeps in a call. */
bool engine_has_sleeper(void);

/* An operation has started that no thread may wait for. Needs the engine's lock. */
void engine_expect_work(void);

#endif
