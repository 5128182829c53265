/* Starting and stopping the engine, and what a fork or an exit does to it. */
#include "comm/engine.h"

#include "base/aliases.h"
#include "base/heap.h"
#include "base/pool.h"
#include "boot/bootstrap.h"
#include "coll/host/host.h"
#include "device/device.h"

#include <stdio.h>
#include <string.h>

tutti_status kernels_choose(int setting, const struct kernel_set **chosen)
{
    const char *name = settings_kernel_names[setting];
    for (int i = 0; (*chosen = kernel_set_at(i)); i++)
        if (setting == 0 || strcmp((*chosen)->name, name) == 0)
            return TUTTI_OK;
    return fail(TUTTI_ERR_SETTING, "TUTTI_KERNELS is \"%s\", which this processor cannot run", name);
}


static void on_link_event(struct peer *peer, struct mailbox *mailbox)
{
    if (mailbox)
        comm_post_event(container_of(mailbox, tutti_comm, team.mailbox));
    else
        peer_post_event(peer);
}

static void close_layers(void)
{
    diag_close();
    stations_forget();
    hosts_close();
    bootstraps_close();
    links_close();
    conns_close();
    loop_close();
    heap_forget();
    arena_close();
    log_flush();
    pool_drain();
}

static tutti_status start(void)
{
    tutti_status status;
    if ((status = settings_read(&settings)) || (status = kernels_choose(settings.kernels, &kernels)) || (status = peer_info_init()))
        return status;
    if (settings.debug != LOG_WARN)
        log_line(LOG_VERSION, "Tutti %s, with %s kernels", tutti_version(), kernels->name);
    aliases_log();
    comms = (struct comms){LIST_EMPTY(comms.all), LIST_EMPTY(comms.queued), LIST_EMPTY(comms.with_events), LIST_EMPTY(comms.creations), LIST_EMPTY(comms.agreements)};
    conns_open();
    bootstraps_open();
    hosts_open();
    own_arena = NULL;
    if (!(status = loop_open()) && !(status = arena_open()) && !(status = wakeup_open(&own_arena->wakeup, random_word())) &&
        !(status = links_open(on_link_event)) && !(status = diag_open())) {
        own_arena->core_cache_bytes = (uint32_t)own_machine.core_cache_bytes;
        own_arena->numa_node = own_machine.numa_node;
        status = service_start();
    }
    if (status != TUTTI_OK)
        close_layers();
    progress_state.is_running = status == TUTTI_OK;
    return status;
}

static bool is_flushed(void *unused)
{
    (void)unused;
    return links_flush() && !conns_are_flushing();
}

static void stop(bool is_abortive)
{
    engine_wait(POLL_LINKS, is_flushed, NULL, linger_seconds(is_abortive));
    engine_lock();
    links_say_goodbye();
    engine_unlock();
    service_stop();
    progress_state.is_running = false;
    close_layers();
}

static void before_fork(void)
{
    pthread_mutex_lock(&progress_state.life_lock);
    engine_lock();
}

static void after_fork(void)
{
    engine_unlock();
    pthread_mutex_unlock(&progress_state.life_lock);
}

/* The child has no service thread and no arena. It may start the engine anew. */
static void in_forked_child(void)
{
    if (progress_state.is_running) {
        loop_close();
        stations_forget();
        list_for_each(tutti_comm, comm, &comms.all, in_all) {
            snprintf(comm->cause, sizeof comm->cause, "\"%s\" belongs to the process that this one was forked from", comm->name);
            comm->status = TUTTI_ERR_USAGE;
            comm->is_open = false;
            comm->is_inherited = true;
        }
    }
    pool_inherit();
    heap_forget();
    progress_state.is_running = false;
    progress_state.users = 0;
    sleeping_callers = 0;
    engine_lock_reset();
    pthread_mutex_unlock(&progress_state.life_lock);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork, in_forked_child);
}

tutti_status engine_enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&progress_state.life_lock);
    tutti_status status = progress_state.is_running ? TUTTI_OK : start();
    progress_state.users += status == TUTTI_OK;
    pthread_mutex_unlock(&progress_state.life_lock);
    return status;
}

void engine_leave(bool is_abortive)
{
    pthread_mutex_lock(&progress_state.life_lock);
    engine_lock();
    bool is_needed = --progress_state.users > 0 || bootstraps_are_open();
    engine_unlock();
    if (!is_needed)
        stop(is_abortive);
    pthread_mutex_unlock(&progress_state.life_lock);
}

void tutti_warn(const char *text)
{
    char cause[ERROR_BYTES];
    snprintf(cause, sizeof cause, "%s", tutti_last_error());
    pthread_mutex_lock(&progress_state.life_lock);
    if (!progress_state.is_running && settings_read(&settings) != TUTTI_OK) /* the settings say where the log goes */
        last_error_set("%s", cause);
    log_line(LOG_WARN, "%s", text ? text : "");
    pthread_mutex_unlock(&progress_state.life_lock);
}

static bool retire_links(void *unused)
{
    (void)unused;
    return links_retire();
}

/* A send that was complete must arrive, even if the program exits with no further call. */
static __attribute__((destructor)) void flush_at_exit(void)
{
    if (pthread_mutex_trylock(&progress_state.life_lock) != 0)
        return;
    if (progress_state.is_running)
        engine_wait(POLL_LINKS, is_flushed, NULL, linger_seconds(false));
    if (progress_state.is_running && wait_before_sleep)
        engine_wait(POLL_LINKS, retire_links, NULL, linger_seconds(false));
    log_flush();
    pthread_mutex_unlock(&progress_state.life_lock);
}
