/* The engine's lock, and the descriptors and timers that the service thread attends to under it. */
#ifndef BASE_LOOP_H
#define BASE_LOOP_H

#include "base/base.h"
#include "base/list.h"

/* Guards this file, boot, link, and the communicators' lists. Never held while waiting, reducing or in user code. */
void engine_lock(void);
bool engine_try_lock(void);
void engine_unlock(void);
bool engine_lock_is_busy(void); /* held or awaited, a moment ago */
void engine_lock_reset(void);   /* in a forked child, which has none of the contenders */

/* The service thread always attends to the first set. Callers that wait poll the second themselves. */
enum loop_set { LOOP_CONTROL, LOOP_DATA, LOOP_SETS };

/* An open descriptor, or none (all zero). A forked child closes them all. */
struct descriptor {
    int fd;
    void (*ready)(struct descriptor *descriptor, uint32_t events);
    uint32_t events;
    enum loop_set set;
    struct list in_loop;
};

struct timer {
    double due; /* 0 while it is not set */
    void (*fire)(struct timer *timer);
    struct list in_loop;
};

tutti_status loop_open(void);

/* Closes every descriptor that is still open, and cancels every timer. */
void loop_close(void);

static inline bool descriptor_is_open(const struct descriptor *descriptor)
{
    return descriptor->in_loop.next;
}

/* Takes over `fd`, and tells whether it is one: it may be the result of a call that failed. */
bool descriptor_open(struct descriptor *descriptor, int fd);

/* Has `ready` called while any of epoll's `events` holds. The set is fixed until the descriptor is released. */
void descriptor_watch(struct descriptor *descriptor, enum loop_set set, uint32_t events,
                      void (*ready)(struct descriptor *, uint32_t));

/* Gives the fd back, still open. */
int descriptor_release(struct descriptor *descriptor);
void descriptor_close(struct descriptor *descriptor);

void timer_set(struct timer *timer, double seconds, void (*fire)(struct timer *));
void timer_cancel(struct timer *timer);

/* Calls back for some of the set's ready descriptors, and tells whether there were any. */
bool loop_dispatch(enum loop_set set);

/* Fires the timers that are due, and returns when the next one is. */
double loop_fire_timers(void);

/* Readable while the set has a descriptor that is ready. These two need no lock. */
int loop_fd(enum loop_set set);

/* Wakes the service thread. */
void loop_wake(void);

#endif
