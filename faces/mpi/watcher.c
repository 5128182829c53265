/* With fault tolerance on, a thread looks for faults that no call of the program would come upon: an abort while this
 * rank computes, or a reason to revoke a communicator that only the face knows.
 *
 * It polls, because a receive or a task that is always pending would take every message off the engine's fast path. */
#include "face.h"

#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { ROUND_MILLISECONDS = 100 };

struct watched {
    struct watched *next;
    tutti_comm *tutti, *parent;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* guards the list that starts at `newest` */
static struct watched *newest;

static pthread_t thread;
static bool is_running;
static int stop_event;

/* ---- Private communicators ---- */

void watcher_add(tutti_comm *tutti, tutti_comm *parent)
{
    if (!process.tolerates_faults)
        return;
    pthread_mutex_lock(&mutex);
    newest = duplicate(&(struct watched){newest, tutti, parent}, 1, sizeof *newest);
    pthread_mutex_unlock(&mutex);
}

static void unlink_watched(struct watched **link)
{
    struct watched *watched = *link;
    *link = watched->next;
    free(watched);
}

void watcher_remove(const tutti_comm *tutti)
{
    if (!process.tolerates_faults || !tutti)
        return;
    pthread_mutex_lock(&mutex);
    struct watched **link = &newest;
    while (*link && (*link)->tutti != tutti)
        link = &(*link)->next;
    if (*link)
        unlink_watched(link);
    pthread_mutex_unlock(&mutex);
}

static bool revoke_if_due(const struct watched *watched)
{
    char reason[64];
    int lost;
    if (watched->parent && tutti_comm_status(watched->parent) == TUTTI_ERR_ABORTED)
        snprintf(reason, sizeof reason, "its communicator has been revoked");
    else if (!watched->parent && tutti_comm_losses(watched->tutti, &lost, 1) > 0)
        snprintf(reason, sizeof reason, "rank %d has died", lost);
    else
        return false;
    tutti_comm_abort(watched->tutti, reason);
    return true;
}

void watcher_spread_faults(void)
{
    pthread_mutex_lock(&mutex);
    for (struct watched **link = &newest; *link;) {
        if (revoke_if_due(*link))
            unlink_watched(link);
        else
            link = &(*link)->next;
    }
    pthread_mutex_unlock(&mutex);
}

/* ---- The thread ---- */

static void *run_rounds(void *unused)
{
    tutti_thread_hide();
    while (poll(&(struct pollfd){stop_event, POLLIN}, 1, ROUND_MILLISECONDS) <= 0) {
        process_obey_abort();
        watcher_spread_faults();
    }
    return unused;
}

int watcher_start(void)
{
    if ((stop_event = eventfd(0, EFD_CLOEXEC)) < 0)
        return fail(MPI_ERR_OTHER, "cannot create an eventfd: %m");
    TRY(thread_start(&thread, run_rounds, NULL));
    is_running = true;
    return MPI_SUCCESS;
}

void watcher_stop(void)
{
    if (!is_running)
        return;
    eventfd_write(stop_event, 1);
    pthread_join(thread, NULL);
    close(stop_event);
    is_running = false;
    while (newest)
        watcher_remove(newest->tutti);
}
