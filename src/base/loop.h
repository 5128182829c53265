/* The service thread's event loop: descriptors and timers. Every call needs the engine's lock. */
#ifndef BASE_LOOP_H
#define BASE_LOOP_H

#include "base/base.h"
#include "base/list.h"

#include <sys/epoll.h>

struct engine;

/* Two epoll sets. Only the service thread polls LOOP_CONTROL. Callers that wait also poll LOOP_DATA. */
enum loop_set { LOOP_CONTROL, LOOP_DATA, LOOP_SETS };

/* An open descriptor, or none (all zero). The loop lists them so that a forked child can close them all. */
struct descriptor {
    struct engine *engine;
    int fd;
    void (*ready)(struct descriptor *descriptor, uint32_t events);
    uint32_t events;
    enum loop_set set;
    struct list in_loop;
};

struct timer {
    struct engine *engine;
    double due; /* 0 while it is not set */
    void (*fire)(struct timer *timer);
    struct list in_loop;
};

struct loop {
    struct descriptor sets[LOOP_SETS], wake_fd;
    struct list descriptors, timers;
    double next_due; /* when the service thread will next check the timers */
    struct batch {   /* in loop_dispatch(); one for each set, since a LOOP_CONTROL callback may release the lock */
        struct epoll_event events[16];
        int count;
    } batches[LOOP_SETS];
};

tutti_status loop_open(struct engine *engine);

/* Closes every descriptor that is still open, and cancels every timer. */
void loop_close(struct engine *engine);

static inline bool descriptor_is_open(const struct descriptor *descriptor)
{
    return descriptor->in_loop.next;
}

/* Takes ownership of `fd`. Returns false if it is negative, so the result of socket() can be passed unchecked. */
bool descriptor_open(struct engine *engine, struct descriptor *descriptor, int fd);

/* Calls `ready` while any of epoll's `events` holds. `set` cannot change until the descriptor is released. Only the
 * first call can fail, at a limit of the kernel's, and it then sets errno. */
bool descriptor_watch(struct descriptor *descriptor, enum loop_set set, uint32_t events,
                      void (*ready)(struct descriptor *, uint32_t));

/* Removes the descriptor from the loop, and returns its fd, still open. */
int descriptor_release(struct descriptor *descriptor);
void descriptor_close(struct descriptor *descriptor);

void timer_set(struct engine *engine, struct timer *timer, double seconds, void (*fire)(struct timer *));
void timer_cancel(struct timer *timer);

/* Handles one batch of the set's ready descriptors. Returns false if none was ready. */
bool loop_dispatch(struct engine *engine, enum loop_set set);

/* Fires the timers that are due, and returns the time at which the next is due. */
double loop_fire_timers(struct engine *engine);

/* Lets the timers that are set wait until then. Returns the same as loop_fire_timers(). */
double loop_postpone_timers(struct engine *engine, double until);

/* The set's epoll descriptor. Needs no lock. */
int loop_fd(struct engine *engine, enum loop_set set);

/* Set by the service thread while it has yet to look at its timers and events, and so need not wake itself. */
extern THREAD_LOCAL bool is_loop_awake;

/* Wakes the service thread. Needs no lock. */
void loop_wake(struct engine *engine);

#endif
