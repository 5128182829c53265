#include "comm/engine.h"

#include "base/aliases.h"
#include "base/pool.h"
#include "base/settings.h"
#include "boot/bootstrap.h"
#include "coll/host/host.h"
#include "comm/create.h"
#include "comm/inquiry/query.h"
#include "comm/inquiry/visits.h"
#include "device/device.h"
#include "link/peer.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

static const double brisk_tick = 1e-3, slow_tick = 25e-3; /* of the service thread, while callers do the work */
static const double brisk_seconds = 0.1;                  /* that it expects more work after the last */
static const double longest_sleep = 0.1;                  /* so that watchdogs are kept */
static const double flush_seconds = 5, hasty_flush_seconds = 0.04;

atomic_bool engine_has_caller;
THREAD_LOCAL bool is_library_thread;
static atomic_int sleeping_callers;
static _Atomic double last_awakening;

static pthread_mutex_t life = PTHREAD_MUTEX_INITIALIZER; /* taken before the engine's lock */
static int users;
static atomic_bool is_running;

static struct {
    pthread_t thread;
    bool must_stop, has_new_work, is_brisk;
} service;

/* ---- Progress ---- */

static enum progress progress_all(bool in_service)
{
    if (!engine_try_lock())
        return PROGRESS_CONTENDED;
    bool moved = link_poll();
    enum progress progress = queues_drive(in_service);
    engine_unlock();
    enum progress of_tasks = unlikely(load_relaxed(&task_count)) ? tasks_drive(in_service) : PROGRESS_NONE;
    return moved ? PROGRESS_MADE : of_tasks > progress ? of_tasks : progress;
}

enum progress engine_progress(void)
{
    engine_note_caller();
    return progress_all(is_library_thread);
}

/* The thread that is in the way may be waiting for a core, which frequent looks would only take from it. */
static double wake_time(struct waiter *waiter, enum progress progress, double deadline)
{
    waiter->nap = progress == PROGRESS_CONTENDED ? fmax(brisk_tick, 1.5 * waiter->nap) : 0;
    return fmin(deadline, clock_now() + (waiter->nap ? fmin(waiter->nap, longest_sleep) : longest_sleep));
}

/* A rank that waits long asks after its peers and rails. To spin after each answer would take 1% of a core. */
static bool expects_answers(void)
{
    static const double answer_seconds = 0.05;
    return clock_now() < link_probed_at + answer_seconds;
}

void engine_pause(struct waiter *waiter, enum progress progress, double deadline)
{
    if (progress == PROGRESS_MADE) {
        if (!waiter->ticket || !expects_answers())
            waiter_reset(waiter);
    } else if (!waiter->ticket) {
        waiter_pause(waiter, deadline);
    } else {
        sleeping_callers++;
        waiter_pause(waiter, wake_time(waiter, progress, deadline));
        last_awakening = clock_now();
        sleeping_callers--;
    }
}

bool engine_has_sleeper(void)
{
    return sleeping_callers > 0 || clock_now() < last_awakening + longest_sleep / 2;
}

void engine_flush(bool (*is_flushed)(void *context), void *context, bool in_haste)
{
    struct waiter waiter = {0};
    double deadline = clock_now() + (in_haste ? hasty_flush_seconds : flush_seconds);
    for (bool flushed = false; !flushed && clock_now() < deadline;) {
        if (engine_try_lock()) { /* exit() may come from a signal handler that interrupted the lock's holder */
            link_poll();
            flushed = is_flushed(context);
            engine_unlock();
        }
        if (!flushed)
            engine_pause(&waiter, PROGRESS_CONTENDED, deadline); /* an acknowledgement rings no wakeup */
    }
    waiter_reset(&waiter);
}

/* ---- The service thread ---- */

void engine_expect_work(void)
{
    engine_note_caller();
    service.has_new_work = true;
    if (!service.is_brisk) {
        service.is_brisk = true;
        loop_wake();
    }
}

static void stand_by(double deadline)
{
    double seconds = fmax(0, fmin(deadline - clock_now(), 1));
    poll(&(struct pollfd){loop_fd(LOOP_CONTROL), POLLIN, 0}, 1, (int)ceil(seconds * 1e3));
}

/* It never spins: the program is computing, perhaps on this very core. */
static void stand_in(struct waiter *waiter, bool has_work, double deadline)
{
    if (has_work)
        waiter_arm(waiter);
    else
        waiter_reset(waiter);
    enum progress progress = progress_all(true);
    if (serving_count) /* what their steps have started is not a sign of the program */
        store_relaxed(&engine_has_caller, false);
    if (progress != PROGRESS_MADE)
        waiter_sleep(waiter, loop_fd(LOOP_CONTROL),
                     has_work || progress ? wake_time(waiter, progress, deadline) : deadline);
}

static void *serve(void *unused)
{
    struct waiter waiter = {0};
    double last_caller = 0, last_work = -brisk_seconds;
    is_library_thread = true;
    for (engine_lock(); !service.must_stop; engine_lock()) {
        loop_dispatch(LOOP_CONTROL);
        loop_fire_timers();
        news_take();
        queries_review();
        double due = loop_fire_timers(), now = clock_now();
        if (service.has_new_work)
            last_work = now;
        service.has_new_work = false;
        bool is_brisk = service.is_brisk = now < last_work + brisk_seconds;
        bool has_work = link_is_busy() || !queues_are_empty() || serving_count;
        engine_unlock();

        if (atomic_exchange(&engine_has_caller, false) || sleeping_callers)
            last_caller = now;
        if (is_brisk && !has_work)
            due = fmin(due, now + brisk_tick);
        if (now >= last_caller + brisk_tick) {
            stand_in(&waiter, has_work, is_brisk ? fmin(due, now + brisk_tick) : due);
            continue;
        }
        waiter_reset(&waiter);
        is_brisk |= serving_count > 0; /* a request may come just after the program's last call */
        stand_by(fmin(due, now + (is_brisk ? brisk_tick : has_work || wait_has_sockets ? slow_tick : INFINITY)));
    }
    engine_unlock();
    waiter_reset(&waiter);
    return unused;
}

tutti_status thread_start(pthread_t *thread, void *(*run)(void *context), void *context, const char *name)
{
    sigset_t all, kept;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &kept);
    errno = pthread_create(thread, NULL, run, context);
    tutti_status status = errno ? fail(TUTTI_ERR_SYSTEM, "cannot start a thread: %m") : TUTTI_OK;
    pthread_sigmask(SIG_SETMASK, &kept, NULL);
    if (status == TUTTI_OK)
        pthread_setname_np(*thread, name);
    return status;
}

/* ---- Starting and stopping ---- */

tutti_status kernels_choose(int setting, const struct kernel_set **chosen)
{
    const char *name = settings_kernel_names[setting];
    for (int i = 0; (*chosen = kernel_set_at(i)); i++)
        if (setting == 0 || strcmp((*chosen)->name, name) == 0)
            return TUTTI_OK;
    return fail(TUTTI_ERR_SETTING, "TUTTI_KERNELS is \"%s\", which this processor cannot run", name);
}

static void before_fork(void)
{
    pthread_mutex_lock(&life);
    engine_lock();
}

static void after_fork(void)
{
    engine_unlock();
    pthread_mutex_unlock(&life);
}

/* The child has no service thread and no arena. It may start an engine of its own. */
static void in_forked_child(void)
{
    if (is_running) {
        loop_close();
        comms_disinherit();
        stations_forget();
    }
    pool_inherit();
    heap_forget();
    is_running = false;
    users = 0;
    sleeping_callers = 0;
    engine_lock_reset();
    pthread_mutex_unlock(&life);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork, in_forked_child);
}

static void close_parts(void)
{
    visits_close();
    stations_forget();
    hosts_close();
    bootstraps_close();
    peers_close();
    conns_close();
    loop_close();
    heap_forget();
    arena_close();
    pool_drain();
}

static tutti_status start(void)
{
    tutti_status status;
    if ((status = settings_read(&settings)) || (status = kernels_choose(settings.kernels, &kernels)) ||
        (status = peer_info_init()))
        return status;
    if (settings.debug != LOG_WARN)
        log_line(LOG_VERSION, "Tutti %s, with %s kernels", tutti_version(), kernels->name);
    aliases_log();
    conns_open();
    bootstraps_open();
    peers_open(news_note);
    hosts_open();
    queues_open();
    news_open();
    creations_open();
    queries_open();
    own_arena = NULL;
    if (!(status = loop_open()) && !(status = arena_open()) &&
        !(status = wakeup_open(&own_arena->wakeup, random_word())) && !(status = peers_listen()) &&
        !(status = visits_open())) {
        own_arena->core_cache_bytes = (uint32_t)own_machine.core_cache_bytes;
        own_arena->numa_node = own_machine.numa_node;
        memset(&service, 0, sizeof service);
        status = thread_start(&service.thread, serve, NULL, "tutti");
    }
    if (status != TUTTI_OK)
        close_parts();
    is_running = status == TUTTI_OK;
    return status;
}

static bool all_is_flushed(void *unused)
{
    (void)unused;
    return peers_flush() && !conns_are_flushing();
}

static void stop(bool in_haste)
{
    engine_flush(all_is_flushed, NULL, in_haste);
    engine_lock();
    peers_say_goodbye();
    service.must_stop = true;
    loop_wake();
    engine_unlock();
    pthread_join(service.thread, NULL);
    is_running = false;
    close_parts();
}

tutti_status engine_enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&life);
    tutti_status status = is_running ? TUTTI_OK : start();
    users += status == TUTTI_OK;
    pthread_mutex_unlock(&life);
    return status;
}

void engine_leave(bool in_haste)
{
    pthread_mutex_lock(&life);
    engine_lock();
    bool is_needed = --users > 0 || bootstraps_are_open();
    engine_unlock();
    if (!is_needed)
        stop(in_haste);
    pthread_mutex_unlock(&life);
}

void tutti_warn(const char *text)
{
    char cause[ERROR_BYTES];
    snprintf(cause, sizeof cause, "%s", tutti_last_error());
    pthread_mutex_lock(&life);
    if (!is_running && settings_read(&settings) != TUTTI_OK) /* they say where the log goes */
        last_error_set("%s", cause);
    log_line(LOG_WARN, "%s", text ? text : "");
    pthread_mutex_unlock(&life);
}

static bool retire_fabrics(void *unused)
{
    (void)unused;
    fabrics_retire();
    return true;
}

/* A send that was complete must arrive, even if the program exits with no further call. */
static __attribute__((destructor)) void flush_at_exit(void)
{
    if (pthread_mutex_trylock(&life) != 0)
        return;
    if (is_running)
        engine_flush(all_is_flushed, NULL, false);
    if (is_running && wait_before_sleep)
        engine_flush(retire_fabrics, NULL, false);
    pthread_mutex_unlock(&life);
}
