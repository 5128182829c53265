/* Starting and stopping the engine, and what a fork or an exit does to it. */
#include "comm/request.h"

#include "boot/bootstrap.h"
#include "coll/coll.h"
#include "comm/device_copier.h"
#include "device/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

tutti_status kernels_choose(int setting, const struct kernel_set **chosen)
{
    const char *name = settings_kernel_names[setting];
    for (int i = 0; (*chosen = kernel_set_at(i)); i++)
        if (setting == 0 || strcmp((*chosen)->name, name) == 0)
            return TUTTI_OK;
    return fail(TUTTI_ERR_SETTING, "TUTTI_KERNELS is \"%s\", which this processor cannot run", name);
}

struct engine process_engine = ENGINE_INITIALIZER(process_engine);

static void forget_layers(struct engine *engine)
{
    engine->diag = NULL;
    engine->shm_pool = NULL;
    engine->links = NULL;
    engine->receipts = NULL;
    engine->boot = NULL;
}

static void close_layers(struct engine *engine)
{
    if (engine->diag)
        diag_close(engine);
    contexts_forget(engine);
    shm_coll_cleanup(engine);
    free(engine->receipts);
    if (engine->links)
        links_close(engine);
    if (engine->boot)
        boot_close(engine);
    forget_layers(engine);
    loop_close(engine);
    heap_forget(engine);
    arena_close(engine);
    log_flush();
    while (engine->spare_requests)
        pool_free(request_take_spare(engine), sizeof(tutti_request));
    pool_drain();
}

/* What an engine that only observes leaves alone: the process's kernels, its pool and its devices. */
static tutti_status prepare_process(struct engine *engine)
{
    const struct kernel_set *chosen;
    tutti_status status;
    if ((status = settings_read(&engine->settings, true)) ||
        (status = kernels_choose(engine->settings.kernels, &chosen)))
        return status;
    if (kernels != chosen) /* they are the process's, and another engine may be using them */
        kernels = chosen;
    if (engine->settings.debug != LOG_WARN)
        log_line(LOG_VERSION, "Tutti %s, with %s kernels", tutti_version(), kernels->name);
    aliases_log();
    lock_favour(&engine->lock); /* before there is a second thread, with which the kernel would take milliseconds */
    pool_favour();
    devices_report_current(engine);
    return TUTTI_OK;
}

static tutti_status start(struct engine *engine)
{
    tutti_status status = TUTTI_OK;
    if (engine->only_observes)
        settings_read_for_observer(&engine->settings);
    else if ((status = prepare_process(engine)))
        return status;
    LISTS_INIT(&engine->queued, &engine->with_events, &engine->creations);
    contexts_init(engine);
    engine->queued_count = engine->queue_drivers = 0;
    engine->view = NULL; /* a forked child still has its parent's */
    if (!(status = loop_open(engine)) && !(status = boot_open(engine)) && !(status = arena_open(engine)) &&
        !(status = wakeup_open(engine, random_word())) && !(status = links_open(engine, events_post)) &&
        !(status = shm_coll_init(engine)) && !(status = diag_open(engine)))
        status = service_start(engine);
    if (status != TUTTI_OK)
        close_layers(engine);
    engine->is_running = status == TUTTI_OK;
    return status;
}

static bool is_all_flushed(void *engine)
{
    return links_flush(engine, FLUSH_ALL) && !conns_are_flushing(engine);
}

static bool is_vital_flushed(void *engine)
{
    return links_flush(engine, FLUSH_VITAL) && !conns_are_flushing(engine);
}

/* Everything gets a moment to arrive, and only what the peers need gets longer. */
static void linger(struct engine *engine, bool is_abortive)
{
    engine_wait(engine, POLL_LINKS, is_all_flushed, engine, linger_seconds(true));
    if (!is_abortive)
        engine_wait(engine, POLL_LINKS, is_vital_flushed, engine, linger_seconds(false));
}

static void stop(struct engine *engine, bool is_abortive)
{
    linger(engine, is_abortive);
    device_copiers_stop(engine);
    engine_lock(engine);
    links_say_goodbye(engine);
    engine_unlock(engine);
    service_stop(engine);
    device_copiers_free(engine, is_abortive);
    engine->is_running = false;
    close_layers(engine);
}

static void before_fork(void)
{
    log_flush(); /* or the child would write those lines again */
    pthread_mutex_lock(&process_engine.life_lock);
    pthread_mutex_lock(&fabric_library_lock);
    engine_lock(&process_engine);
}

static void after_fork(void)
{
    engine_unlock(&process_engine);
    pthread_mutex_unlock(&fabric_library_lock);
    pthread_mutex_unlock(&process_engine.life_lock);
}

/* The child has no service thread and no arena. It may start the engine anew. */
static void in_forked_child(void)
{
    struct engine *engine = &process_engine;
    if (engine->is_running) {
        loop_close(engine);
        contexts_forget(engine);
        list_for_each(tutti_comm, comm, &engine->comms, in_all) {
            snprintf(comm->cause, sizeof comm->cause, "\"%s\" belongs to the process that this one was forked from",
                     comm->name);
            comm->status = TUTTI_ERR_USAGE;
            comm->is_open = false;
            comm->is_inherited = true;
        }
    }
    list_init(&engine->comms);
    pool_inherit();
    heap_forget(engine);
    engine->is_running = false;
    engine->users = 0;
    engine->sleeping_callers = 0;
    engine->blocked_since = 0;
    engine->lock = (struct lock){0}; /* the child has none of its contenders */
    note_lock(false);
    forget_layers(engine);
    pthread_mutex_unlock(&fabric_library_lock);
    pthread_mutex_unlock(&engine->life_lock);
}

/* The handlers need a working allocator, so they must be registered after its own. jemalloc's first call does that. */
static __attribute__((constructor)) void watch_forks(void)
{
    void *volatile first = malloc(1);
    free(first);
    pthread_atfork(before_fork, after_fork, in_forked_child);
}

tutti_status engine_enter(struct engine *engine)
{
    pthread_mutex_lock(&engine->life_lock);
    tutti_status status = engine->is_running ? TUTTI_OK : start(engine);
    engine->users += status == TUTTI_OK;
    pthread_mutex_unlock(&engine->life_lock);
    return status;
}

void engine_leave(struct engine *engine, bool is_abortive)
{
    pthread_mutex_lock(&engine->life_lock);
    engine_lock(engine);
    bool is_needed = --engine->users > 0 || bootstraps_are_open(engine);
    engine_unlock(engine);
    if (!is_needed)
        stop(engine, is_abortive);
    pthread_mutex_unlock(&engine->life_lock);
}

/* With no engine running, nothing may have configured the log yet. */
static void log_for_program(enum log_level level, const char *text)
{
    const char *cause = TEXT("%s", tutti_last_error());
    pthread_mutex_lock(&process_engine.life_lock);
    if (!process_engine.is_running && settings_read(&(struct settings){0}, true) != TUTTI_OK)
        last_error_set("%s", cause);
    log_line(level, "%s", text ? text : "");
    pthread_mutex_unlock(&process_engine.life_lock);
}

void tutti_warn(const char *text)
{
    log_for_program(LOG_WARN, text);
}

void tutti_inform(const char *text)
{
    log_for_program(LOG_INFO, text);
}

tutti_status tutti_setting_override(const char *name, const char *value)
{
    if (!name || !value)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", name ? "value" : "name");
    pthread_mutex_lock(&process_engine.life_lock);
    tutti_status status =
        process_engine.is_running ? fail(TUTTI_ERR_USAGE, "the settings are in use") : settings_override(name, value);
    pthread_mutex_unlock(&process_engine.life_lock);
    return status;
}

tutti_status tutti_counter_total(int index, tutti_counter *total)
{
    if (!total)
        return fail(TUTTI_ERR_ARGUMENT, "total is NULL");
    pthread_mutex_lock(&process_engine.life_lock);
    engine_lock(&process_engine);
    tutti_status status = diag_counter_total(&process_engine, index, total);
    engine_unlock(&process_engine);
    pthread_mutex_unlock(&process_engine.life_lock);
    return status;
}

static bool retire_links(void *engine)
{
    return links_retire(engine);
}

/* A send that was complete must arrive, even if the program exits with no further call. */
static __attribute__((destructor)) void flush_at_exit(void)
{
    struct engine *engine = &process_engine;
    if (pthread_mutex_trylock(&engine->life_lock) != 0)
        return;
    if (engine->is_running)
        linger(engine, false);
    if (engine->is_running && engine->before_sleep)
        engine_wait(engine, POLL_LINKS, retire_links, engine, linger_seconds(false));
    log_flush();
    pthread_mutex_unlock(&engine->life_lock);
}
