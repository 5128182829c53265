#include "base/loop.h"

#include "base/lock.h"

#include <math.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { EVENTS_A_CALL = 16 };

static struct lock lock;

static struct {
    struct descriptor sets[LOOP_SETS], kick;
    struct list descriptors, timers;
    double next_due;                         /* when the service thread will next look at the timers */
    struct epoll_event batch[EVENTS_A_CALL]; /* being dispatched */
    int batch_size;
} loop;

static bool note_lock(bool holds)
{
#ifndef NDEBUG
    holds_engine_lock = holds;
#endif
    return holds;
}

void engine_lock(void)
{
    assert(!holds_engine_lock);
    lock_acquire(&lock);
    note_lock(true);
}

bool engine_try_lock(void)
{
    return lock_try(&lock) && note_lock(true);
}

void engine_unlock(void)
{
    assert(holds_engine_lock);
    note_lock(false);
    lock_release(&lock);
}

bool engine_lock_is_busy(void)
{
    return load_relaxed(&lock.is_held) || load_relaxed(&lock.contenders);
}

void engine_lock_reset(void)
{
    lock = (struct lock){0};
    note_lock(false);
}

static void take_kick(struct descriptor *kick, uint32_t events)
{
    (void)events;
    eventfd_t count;
    eventfd_read(kick->fd, &count);
}

tutti_status loop_open(void)
{
    list_init(&loop.descriptors);
    list_init(&loop.timers);
    loop.next_due = 0;
    if (!descriptor_open(&loop.sets[LOOP_CONTROL], epoll_create1(EPOLL_CLOEXEC)) ||
        !descriptor_open(&loop.sets[LOOP_DATA], epoll_create1(EPOLL_CLOEXEC)) ||
        !descriptor_open(&loop.kick, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)))
        return fail(TUTTI_ERR_SYSTEM, "cannot open the engine's descriptors: %m");
    descriptor_watch(&loop.kick, LOOP_CONTROL, EPOLLIN, take_kick);
    return TUTTI_OK;
}

void loop_close(void)
{
    /* No epoll_ctl here: a forked child shares its parent's sets. */
    list_for_each(struct descriptor, descriptor, &loop.descriptors, in_loop) {
        close(descriptor->fd);
        *descriptor = (struct descriptor){0};
    }
    list_for_each(struct timer, timer, &loop.timers, in_loop)
        timer_cancel(timer);
    list_init(&loop.descriptors);
}

bool descriptor_open(struct descriptor *descriptor, int fd)
{
    if (fd < 0)
        return false;
    *descriptor = (struct descriptor){.fd = fd};
    list_append(&loop.descriptors, &descriptor->in_loop);
    return true;
}

void descriptor_watch(struct descriptor *descriptor, enum loop_set set, uint32_t events,
                      void (*ready)(struct descriptor *, uint32_t))
{
    if (!descriptor->ready || descriptor->events != events) {
        struct epoll_event event = {.events = events, .data.ptr = descriptor};
        if (epoll_ctl(loop_fd(set), descriptor->ready ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, descriptor->fd, &event) != 0)
            log_later(LOG_WARN, "cannot watch a socket: %m");
    }
    descriptor->set = set;
    descriptor->events = events;
    descriptor->ready = ready;
}

int descriptor_release(struct descriptor *descriptor)
{
    int fd = descriptor->fd;
    if (descriptor->ready)
        epoll_ctl(loop_fd(descriptor->set), EPOLL_CTL_DEL, fd, NULL);
    for (int i = 0; i < loop.batch_size; i++)
        if (loop.batch[i].data.ptr == descriptor)
            loop.batch[i].data.ptr = NULL;
    list_remove(&descriptor->in_loop);
    *descriptor = (struct descriptor){0};
    return fd;
}

void descriptor_close(struct descriptor *descriptor)
{
    if (descriptor_is_open(descriptor))
        close(descriptor_release(descriptor));
}

bool loop_dispatch(enum loop_set set)
{
    int count = loop.batch_size = epoll_wait(loop_fd(set), loop.batch, EVENTS_A_CALL, 0);
    for (int i = 0; i < count; i++) {
        struct descriptor *descriptor = loop.batch[i].data.ptr;
        if (descriptor)
            descriptor->ready(descriptor, loop.batch[i].events);
    }
    loop.batch_size = 0;
    return count > 0;
}

void timer_set(struct timer *timer, double seconds, void (*fire)(struct timer *))
{
    if (timer->due == 0)
        list_append(&loop.timers, &timer->in_loop);
    timer->due = clock_now() + seconds;
    timer->fire = fire;
    if (timer->due < loop.next_due) {
        loop.next_due = timer->due;
        loop_wake();
    }
}

void timer_cancel(struct timer *timer)
{
    if (timer->due != 0)
        list_remove(&timer->in_loop);
    timer->due = 0;
}

double loop_fire_timers(void)
{
    double now = clock_now();
    if (now < loop.next_due)
        return loop.next_due;
    for (loop.next_due = 0;;) { /* a callback may set or cancel any timer, so each search starts afresh */
        struct timer *first = NULL;
        list_for_each(struct timer, timer, &loop.timers, in_loop)
            if (!first || timer->due < first->due)
                first = timer;
        if (!first || first->due > now)
            return loop.next_due = first ? first->due : INFINITY;
        timer_cancel(first);
        first->fire(first);
    }
}

int loop_fd(enum loop_set set)
{
    return loop.sets[set].fd;
}

void loop_wake(void)
{
    eventfd_write(loop.kick.fd, 1);
}
