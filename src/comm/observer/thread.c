/* The observers' thread, and their lives. It does all that may take time, such as starting the engine and resolving the
 * master's name, so that the observed library never waits. The thread and its engine last as long as the process. */
#include "boot/bootstrap.h"
#include "boot/launcher.h"
#include "comm/observer/observer.h"
#include "comm/progress.h"

#include <inttypes.h>
#include <math.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { TICK_MICROSECONDS = 200 * 1000 };
static const double longest_gap = 1; /* between ticks, that counts as waiting: this process may have been stopped */

/* After an abort, NCCL's proxy thread may still report on a communicator that has been finalized. */
static const double quarantine_seconds = 10;

/* Not process_engine, which the program may use for MPI with its own settings. */
static struct engine engine = ENGINE_INITIALIZER(engine);

static struct {
    pthread_once_t once;
    pid_t pid; /* in which the thread runs, or 0 */
    sem_t wakeup;
    tutti_observer *_Atomic arrivals;
    bool is_ready; /* the thread's own, as is the next */
    int global_rank;
} observers = {PTHREAD_ONCE_INIT};

/* ---- The thread ---- */

static tutti_status start_engine(void)
{
    struct launcher launcher;
    struct addresses master = {0};
    engine.only_observes = true;
    tutti_status status = engine_enter(&engine);
    if (status != TUTTI_OK)
        return status;
    launcher_peek(&launcher, &engine.settings);
    observers.global_rank = launcher.rank;
    if (*launcher.master_host && addresses_resolve(&master, launcher.master_host) != TUTTI_OK)
        log_line(LOG_INFO, "this host reports for itself: %s", tutti_last_error());
    master.port = (uint16_t)launcher.master_port;
    struct bootstrap_id id = bootstrap_id_at(&master, launcher.job, SEED_PUBLIC);
    engine_lock(&engine);
    status = registry_open(&engine, &id);
    engine_unlock(&engine);
    return status;
}

/* A thread that has made a call may have ended since, as NCCL's own do. */
static int find_thread(const tutti_observer *observer)
{
    int thread = load_relaxed(&observer->thread);
    return thread && syscall(SYS_tgkill, observers.pid, thread, 0) == 0 ? thread : observers.pid;
}

/* Returns whether the observer may be freed. */
static bool tick(tutti_observer *observer, double seconds)
{
    if (load_acquire(&observer->is_destroyed) && !observer->destroyed_at) /* pairs with tutti_observer_destroy() */
        observer->destroyed_at = clock_now();
    bool has_ended = observer->destroyed_at || load_relaxed(&observer->has_withdrawn);
    if (!observer->comm && !observer->is_over && load_acquire(&observer->is_joined)) /* pairs with the join */
        observer->is_over = !observers.is_ready || !ranks_open(&engine, observer, observers.global_rank);
    if (observer->comm && has_ended) {
        ranks_close(observer);
        observer->is_over = true;
    } else if (observer->comm) {
        observer->comm->diag.thread = find_thread(observer);
        engine_lock(&engine);
        ranks_update(observer);
        watch_tick(observer, seconds);
        engine_unlock(&engine);
    }
    return observer->destroyed_at && clock_now() > observer->destroyed_at + quarantine_seconds;
}

/* Appends in the order of creation, which is the order in which uses of one id are counted. */
static void take_arrivals(tutti_observer **end)
{
    while (*end)
        end = &(*end)->next;
    for (tutti_observer *observer = atomic_exchange(&observers.arrivals, NULL), *next; observer; observer = next) {
        next = observer->next;
        observer->next = *end;
        *end = observer;
    }
}

static void *run(void *unused)
{
    tutti_observer *all = NULL;
    if (!(observers.is_ready = start_engine() == TUTTI_OK))
        log_line(LOG_WARN, "this process's calls are not observed: %s", tutti_last_error());
    for (double last = clock_now();; usleep(TICK_MICROSECONDS)) {
        if (!all)
            sem_wait(&observers.wakeup);
        take_arrivals(&all);
        double now = clock_now(), seconds = fmin(fmax(now - last, 1e-6), longest_gap);
        last = now;
        for (tutti_observer **link = &all, *observer; (observer = *link);) {
            if (tick(observer, seconds)) {
                *link = observer->next;
                free(observer);
            } else {
                link = &observer->next;
            }
        }
        log_flush();
    }
    return unused;
}

/* ---- Forks. A child that kept the sockets would hide its parent's exit, and hold on to the registry's port ---- */

/* engine_lock() asserts that a thread holds one engine's lock at most, and process_engine's handler takes another. */
static void before_fork(void)
{
    pthread_mutex_lock(&engine.life_lock);
    lock_acquire(&engine.lock);
}

static void after_fork(void)
{
    lock_release(&engine.lock);
    pthread_mutex_unlock(&engine.life_lock);
}

static void in_forked_child(void)
{
    if (engine.is_running)
        loop_close(&engine);
    engine.is_running = false;
    engine.lock = (struct lock){0}; /* the child has none of its contenders */
    pthread_mutex_unlock(&engine.life_lock);
}

static void start_thread(void)
{
    pthread_t thread;
    observers.pid = getpid();
    if (sem_init(&observers.wakeup, 0, 0) != 0 || pthread_atfork(before_fork, after_fork, in_forked_child) != 0 ||
        thread_start(&thread, run, NULL, "tutti-observer") != TUTTI_OK)
        observers.pid = 0;
}

/* ---- Entry points ---- */

tutti_observer *tutti_observer_create(tutti_observed_parts parts)
{
    pthread_once(&observers.once, start_thread);
    tutti_observer *observer = observers.pid == getpid() ? calloc(1, sizeof *observer) : NULL;
    if (!observer)
        return NULL;
    observer->has_parts = parts != TUTTI_PARTS_NONE;
    observer->infers_waits = parts != TUTTI_PARTS_EXACT;
    observer->is_recording = true;
    for (observer->next = observers.arrivals;
         !atomic_compare_exchange_weak(&observers.arrivals, &observer->next, observer);)
        continue;
    sem_post(&observers.wakeup);
    return observer;
}

void tutti_observer_join(tutti_observer *observer, uint64_t id, const char *name, int rank, int size)
{
    if (!observer || load_relaxed(&observer->is_joined) || size < 0 || size > TUTTI_MAX_RANKS || rank < 0 ||
        rank >= (size ? size : TUTTI_MAX_RANKS))
        return;
    observer->id = id;
    observer->rank = rank;
    observer->size = size;
    if (name && *name)
        text_append(observer->name, sizeof observer->name, "%s", name);
    else
        text_append(observer->name, sizeof observer->name, "%#" PRIx64, id);
    text_sanitize(observer->name);
    store_release(&observer->is_joined, true); /* pairs with tick() */
}

void tutti_observer_destroy(tutti_observer *observer)
{
    if (observer)
        store_release(&observer->is_destroyed, true); /* pairs with tick() */
}
