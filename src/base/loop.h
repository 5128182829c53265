/* The descriptors and timers that the service thread attends to. Every call needs the engine's lock. */
#ifndef BASE_LOOP_H
#define BASE_LOOP_H

#include "base/base.h"
#include "base/list.h"

#include <sys/epoll.h>

struct engine;

/* The service thread always attends to the first set. Callers that wait poll the second themselves. */
enum loop_set { LOOP_CONTROL, LOOP_DATA, LOOP_SETS };

/* An open descriptor, or none (all zero). A forked child closes them all. */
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
    double next_due;              /* when the service thread will next look at the timers */
    struct epoll_event batch[16]; /* being dispatched */
    int batch_size;
};

tutti_status loop_open(struct engine *engine);

/* Closes every descriptor that is still open, and cancels every timer. */
void loop_close(struct engine *engine);

static inline bool descriptor_is_open(const struct descriptor *descriptor)
{
    return descriptor->in_loop.next;
}

/* Takes over `fd`, and tells whether it is one: it may be the result of a call that failed. */
bool descriptor_open(struct engine *engine, struct descriptor *descriptor, int fd);

/* Has `ready` called while any of epoll's `events` holds. The set is fixed until the descriptor is released. */
void descriptor_watch(struct descriptor *descriptor, enum loop_set set, uint32_t events,
                      void (*ready)(struct descriptor *, uint32_t));

/* Gives the fd back, still open. */
int descriptor_release(struct descriptor *descriptor);
void descriptor_close(struct descriptor *descriptor);

void timer_set(struct engine *engine, struct timer *timer, double seconds, void (*fire)(struct timer *));
void timer_cancel(struct timer *timer);

/* Calls back for some of the set's ready descriptors, and tells whether there were any. */
bool loop_dispatch(struct engine *engine, enum loop_set set);

/* Fires the timers that are due, and returns when the next one is. */
double loop_fire_timers(struct engine *engine);

/* Readable while the set has a descriptor that is ready. These two need no lock. */
int loop_fd(struct engine *engine, enum loop_set set);

/* Wakes the service thread. */
void loop_wake(struct engine *engine);

#endif
