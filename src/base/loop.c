#include "base/engine.h"

#include <math.h>
#include <sys/eventfd.h>
#include <unistd.h>

THREAD_LOCAL bool is_loop_awake;

static void drain_wake_fd(struct descriptor *wake_fd, uint32_t events)
{
    (void)events;
    eventfd_t count;
    eventfd_read(wake_fd->fd, &count);
}

tutti_status loop_open(struct engine *engine)
{
    list_init(&engine->loop.descriptors);
    list_init(&engine->loop.timers);
    engine->loop.next_due = 0;
    if (!descriptor_open(engine, &engine->loop.sets[LOOP_CONTROL], epoll_create1(EPOLL_CLOEXEC)) ||
        !descriptor_open(engine, &engine->loop.sets[LOOP_DATA], epoll_create1(EPOLL_CLOEXEC)) ||
        !descriptor_open(engine, &engine->loop.wake_fd, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) ||
        !descriptor_watch(&engine->loop.wake_fd, LOOP_CONTROL, EPOLLIN, drain_wake_fd))
        return fail(TUTTI_ERR_SYSTEM, "cannot open the engine's descriptors: %m");
    return TUTTI_OK;
}

void loop_close(struct engine *engine)
{
    /* No epoll_ctl() here: a forked child shares its epoll sets with the parent, and must not change them. */
    list_for_each(struct descriptor, descriptor, &engine->loop.descriptors, in_loop) {
        close(descriptor->fd);
        *descriptor = (struct descriptor){0};
    }
    list_for_each(struct timer, timer, &engine->loop.timers, in_loop)
        timer_cancel(timer);
    list_init(&engine->loop.descriptors);
}

bool descriptor_open(struct engine *engine, struct descriptor *descriptor, int fd)
{
    if (fd < 0)
        return false;
    *descriptor = (struct descriptor){engine, fd};
    list_append(&engine->loop.descriptors, &descriptor->in_loop);
    return true;
}

bool descriptor_watch(struct descriptor *descriptor, enum loop_set set, uint32_t events,
                      void (*ready)(struct descriptor *, uint32_t))
{
    if (!descriptor->ready || descriptor->events != events) {
        struct epoll_event event = {.events = events, .data.ptr = descriptor};
        if (epoll_ctl(loop_fd(descriptor->engine, set), descriptor->ready ? EPOLL_CTL_MOD : EPOLL_CTL_ADD,
                      descriptor->fd, &event) != 0)
            return false;
    }
    descriptor->set = set;
    descriptor->events = events;
    descriptor->ready = ready;
    return true;
}

int descriptor_release(struct descriptor *descriptor)
{
    int fd = descriptor->fd;
    if (descriptor->ready)
        epoll_ctl(loop_fd(descriptor->engine, descriptor->set), EPOLL_CTL_DEL, fd, NULL);
    struct batch *batch = &descriptor->engine->loop.batches[descriptor->set];
    for (int i = 0; i < batch->count; i++)
        if (batch->events[i].data.ptr == descriptor)
            batch->events[i].data.ptr = NULL;
    list_remove(&descriptor->in_loop);
    *descriptor = (struct descriptor){0};
    return fd;
}

void descriptor_close(struct descriptor *descriptor)
{
    if (descriptor_is_open(descriptor))
        close(descriptor_release(descriptor));
}

bool loop_dispatch(struct engine *engine, enum loop_set set)
{
    struct batch *batch = &engine->loop.batches[set];
    int count = batch->count = epoll_wait(loop_fd(engine, set), batch->events, COUNT_OF(batch->events), 0);
    for (int i = 0; i < count; i++) {
        struct descriptor *descriptor = batch->events[i].data.ptr;
        if (descriptor)
            descriptor->ready(descriptor, batch->events[i].events);
    }
    batch->count = 0;
    return count > 0;
}

void timer_set(struct engine *engine, struct timer *timer, double seconds, void (*fire)(struct timer *))
{
    timer_cancel(timer);
    list_append(&engine->loop.timers, &timer->in_loop);
    timer->due = clock_now() + seconds;
    timer->fire = fire;
    timer->engine = engine;
    if (timer->due < engine->loop.next_due) {
        engine->loop.next_due = timer->due;
        loop_wake(engine);
    }
}

void timer_cancel(struct timer *timer)
{
    if (timer->due != 0)
        list_remove(&timer->in_loop);
    timer->due = 0;
}

double loop_fire_timers(struct engine *engine)
{
    double now = clock_now();
    if (now < engine->loop.next_due)
        return engine->loop.next_due;
    for (engine->loop.next_due = 0;;) { /* a callback may set or cancel any timer, even one in `due` */
        struct list due = LIST_EMPTY(due);
        double next = INFINITY;
        list_for_each(struct timer, timer, &engine->loop.timers, in_loop)
            if (timer->due <= now)
                list_move(&due, &timer->in_loop);
            else
                next = fmin(next, timer->due);
        if (list_is_empty(&due))
            return engine->loop.next_due = next;
        while (!list_is_empty(&due)) {
            struct timer *timer = container_of(due.next, struct timer, in_loop);
            timer_cancel(timer);
            timer->fire(timer);
        }
    }
}

double loop_postpone_timers(struct engine *engine, double until)
{
    return engine->loop.next_due = fmax(engine->loop.next_due, until);
}

int loop_fd(struct engine *engine, enum loop_set set)
{
    return engine->loop.sets[set].fd;
}

void loop_wake(struct engine *engine)
{
    if (!is_loop_awake)
        eventfd_write(engine->loop.wake_fd.fd, 1);
}
