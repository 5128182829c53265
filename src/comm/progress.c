/* Progress, and waiting for it. Any thread that waits drives all of the engine's operations. */
#include "comm/request.h"

#include <math.h>

static const double shortest_backoff = 1e-3;
static const double longest_sleep = 0.1; /* so that the watchdog gets its turns */
static const double reply_seconds = 0.05;

static __attribute__((noinline)) enum progress tasks_drive(struct engine *engine)
{
    if (pthread_mutex_trylock(&engine->task_lock) != 0)
        return PROGRESS_CONTENDED;
    enum progress progress = PROGRESS_NONE;
    tutti_caller outer = tutti_current_caller;
    list_for_each(struct task, task, &engine->tasks, in_tasks) {
        tutti_current_caller = container_of(task, tutti_request, task)->caller;
        tutti_status status = is_library_thread && !task->serves ? TUTTI_PENDING : task->step(task->context);
        if (status == TUTTI_PENDING)
            continue;
        list_remove(&task->in_tasks);
        engine->task_count--;
        engine->serving_count -= task->serves;
        outcome_set(&task->outcome, status);
        engine_wake(engine);
        progress = PROGRESS_MADE;
    }
    tutti_current_caller = outer;
    pthread_mutex_unlock(&engine->task_lock);
    return progress;
}

SHORT_PATH enum progress engine_poll_and_unlock(struct engine *engine)
{
    bool moved = link_poll(engine);
    enum progress progress =
        load_relaxed(&engine->queued_count) ? queues_drive(engine, is_library_thread) : PROGRESS_NONE;
    engine_unlock(engine);
    enum progress of_tasks = unlikely(load_relaxed(&engine->task_count)) ? tasks_drive(engine) : PROGRESS_NONE;
    return moved ? PROGRESS_MADE : of_tasks > progress ? of_tasks : progress;
}

enum progress engine_poll(struct engine *engine)
{
    return engine_try_lock(engine) ? engine_poll_and_unlock(engine) : PROGRESS_CONTENDED;
}

enum progress engine_progress(struct engine *engine)
{
    engine_note_caller(engine);
    return engine_poll(engine);
}

/* After a contended poll, nothing will signal when to try again. The pause grows, since the thread that is in the way
 * may be waiting for this core. */
double engine_wake_time(struct waiter *waiter, enum progress progress, double deadline)
{
    waiter->backoff = progress == PROGRESS_CONTENDED ? fmax(shortest_backoff, 1.5 * waiter->backoff) : 0;
    return fmin(deadline, clock_now() + (waiter->backoff ? fmin(waiter->backoff, longest_sleep) : longest_sleep));
}

/* Progress restarts the spin, unless it is likely to be only the reply to a ping. A rank that waits long sends pings,
 * and a spin after each reply would take 1% of a core. */
void engine_pause(struct waiter *waiter, enum progress progress, double deadline)
{
    struct engine *engine = waiter->engine;
    if (progress == PROGRESS_MADE) {
        if (!waiter->armed_state || clock_now() >= engine->pinged_at + reply_seconds)
            waiter_reset(waiter);
    } else if (!waiter->armed_state) {
        waiter_pause(waiter, deadline);
    } else {
        engine->sleeping_callers++;
        waiter_pause(waiter, engine_wake_time(waiter, progress, deadline));
        engine->sleeping_callers--;
    }
}

/* What `is_done` reads may change with no wakeup, so an idle poll counts as contended. The lock is only tried, since
 * exit() may come here from a signal handler that has interrupted its holder. */
void engine_wait(struct engine *engine, enum poll_scope scope, bool (*is_done)(void *context), void *context,
                 double seconds)
{
    struct waiter waiter = {engine};
    for (double deadline = clock_now() + seconds; clock_now() < deadline;) {
        if (engine_try_lock(engine)) {
            link_poll(engine);
            bool ends = is_done(context);
            engine_unlock(engine);
            if (ends)
                break;
        }
        bool moved = scope == POLL_ALL && engine_progress(engine) == PROGRESS_MADE;
        engine_pause(&waiter, moved ? PROGRESS_MADE : PROGRESS_CONTENDED, deadline);
    }
    waiter_reset(&waiter);
}

SHORT_PATH void engine_expect_work(struct engine *engine)
{
    engine_note_caller(engine);
    engine->has_new_work = true;
    if (unlikely(!engine->ticks_fast)) {
        engine->ticks_fast = true;
        loop_wake(engine);
    }
}
