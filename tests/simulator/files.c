#include "files.h"

#include "faults.h"
#include "memory.h"

#include <errno.h>
#include <math.h>
#include <sys/eventfd.h>

/* Far above the real descriptors, so that a call that is not simulated fails with EBADF. */
enum { FIRST_FD = 1 << 20 };

/* ---- Descriptors ---- */

int file_open(struct file *file, const struct file_type *type)
{
    struct proc *process = this_thread->process;
    int slot = 0;
    while (slot < process->file_slots && process->files[slot])
        slot++;
    if (slot == process->file_slots)
        process->files = reallocate(process->files, (size_t)++process->file_slots * sizeof *process->files);
    process->files[slot] = file;
    file->type = type;
    file->owner = process;
    list_init(&file->in_ready);
    return FIRST_FD + slot;
}

static struct file *find(const struct proc *process, int fd)
{
    return fd >= FIRST_FD && fd - FIRST_FD < process->file_slots ? process->files[fd - FIRST_FD] : NULL;
}

void *file_at(int fd, const struct file_type *type)
{
    struct file *file = find(this_thread->process, fd);
    assert(!file || !type || file->type == type);
    if (!file)
        errno = EBADF;
    return file;
}

static void unwatch(struct file *file)
{
    list_remove(&file->in_ready);
    file->epoll = NULL;
}

static void close_slot(struct proc *process, int slot)
{
    struct file *file = process->files[slot];
    process->files[slot] = NULL;
    unwatch(file);
    if (file->type->close)
        file->type->close(file);
}

int __wrap_close(int fd)
{
    system_call();
    if (!file_at(fd, NULL))
        return -1;
    close_slot(this_thread->process, fd - FIRST_FD);
    return 0;
}

int files_count(const struct proc *process)
{
    int count = 0;
    for (int slot = 0; slot < process->file_slots; slot++)
        count += process->files[slot] != NULL;
    return count;
}

void files_close_all(struct proc *process)
{
    for (int slot = 0; slot < process->file_slots; slot++)
        if (process->files[slot])
            close_slot(process, slot);
}

static uint32_t events_of(const struct file *file, uint32_t wanted)
{
    return file && file->type->events ? file->type->events(file) & (wanted | EPOLLERR | EPOLLHUP) : 0;
}

/* ---- poll(), whose events have the values of epoll's ---- */

static int scan(const struct proc *process, struct pollfd *polled, nfds_t count)
{
    int ready = 0;
    for (struct pollfd *entry = polled; entry < polled + count; entry++) {
        entry->revents = (short)events_of(find(process, entry->fd), (uint32_t)entry->events);
        ready += entry->revents != 0;
    }
    return ready;
}

static int poll_for(struct pollfd *polled, nfds_t count, double seconds)
{
    system_call();
    struct thread *thread = this_thread;
    int ready = scan(thread->process, polled, count);
    if (ready)
        return ready;
    thread->polled = polled;
    thread->polled_count = count;
    thread_sleep(seconds);
    thread->polled = NULL;
    return scan(thread->process, polled, count);
}

int __wrap_poll(struct pollfd *polled, nfds_t count, int milliseconds)
{
    return poll_for(polled, count, milliseconds < 0 ? INFINITY : 1e-3 * milliseconds);
}

int __wrap_ppoll(struct pollfd *polled, nfds_t count, const struct timespec *span, const sigset_t *signals)
{
    return poll_for(polled, count, (double)span->tv_sec + 1e-9 * (double)span->tv_nsec);
}

/* ---- epoll, level-triggered ---- */

struct epoll {
    struct file file;
    struct list ready;
};

static uint32_t epoll_events(const struct file *file)
{
    return list_is_empty(&((const struct epoll *)file)->ready) ? 0 : EPOLLIN;
}

static const struct file_type epoll_type = {epoll_events};

void file_changed(struct file *file)
{
    if (!file->owner)
        return;
    if (file->epoll && !events_of(file, file->interest.events)) {
        list_remove(&file->in_ready);
        return;
    }
    if (file->epoll && list_is_empty(&file->in_ready))
        list_append(&file->epoll->ready, &file->in_ready);
    for (size_t i = 0; i < COUNT_OF(file->owner->threads); i++) {
        struct thread *thread = &file->owner->threads[i];
        if (thread->is_asleep && thread->polled && scan(file->owner, thread->polled, thread->polled_count))
            thread_wake(thread);
    }
}

int __wrap_epoll_create1(int flags)
{
    system_call();
    if (faults_deny(RESOURCE_DESCRIPTORS))
        return -1;
    struct epoll *epoll = allocate(sizeof *epoll);
    list_init(&epoll->ready);
    return file_open(&epoll->file, &epoll_type);
}

int __wrap_epoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
    system_call();
    struct epoll *epoll = file_at(epoll_fd, &epoll_type);
    struct file *file = file_at(fd, NULL);
    if (!epoll || !file || (operation == EPOLL_CTL_ADD && faults_deny(RESOURCE_MEMORY)))
        return -1;
    if (file->epoll != (operation == EPOLL_CTL_ADD ? NULL : epoll))
        return system_error(operation == EPOLL_CTL_ADD ? EEXIST : ENOENT);
    if (operation == EPOLL_CTL_DEL) {
        unwatch(file);
        return 0;
    }
    file->epoll = epoll;
    file->interest = *event;
    file_changed(file);
    return 0;
}

/* A file that is reported goes to the end of the list, as in Linux, so that none starves. */
int __wrap_epoll_wait(int fd, struct epoll_event *events, int capacity, int milliseconds)
{
    system_call();
    struct epoll *epoll = file_at(fd, &epoll_type);
    assert(epoll && milliseconds == 0);
    int count = 0;
    for (const struct list *last = epoll->ready.previous; count < capacity && !list_is_empty(&epoll->ready);) {
        struct file *file = container_of(epoll->ready.next, struct file, in_ready);
        events[count++] = (struct epoll_event){events_of(file, file->interest.events), file->interest.data};
        list_remove(&file->in_ready);
        list_append(&epoll->ready, &file->in_ready);
        if (&file->in_ready == last)
            break;
    }
    return count;
}

/* ---- eventfd ---- */

struct counter {
    struct file file;
    eventfd_t value;
};

static uint32_t counter_events(const struct file *file)
{
    return ((const struct counter *)file)->value ? EPOLLIN : 0;
}

static const struct file_type counter_type = {counter_events};

int __wrap_eventfd(unsigned initial, int flags)
{
    system_call();
    return faults_deny(RESOURCE_DESCRIPTORS) ? -1 : file_open(allocate(sizeof(struct counter)), &counter_type);
}

int __wrap_eventfd_write(int fd, eventfd_t value)
{
    system_call();
    struct counter *counter = file_at(fd, &counter_type);
    if (!counter)
        return -1;
    counter->value += value;
    file_changed(&counter->file);
    return 0;
}

int __wrap_eventfd_read(int fd, eventfd_t *value)
{
    system_call();
    struct counter *counter = file_at(fd, &counter_type);
    if (!counter)
        return -1;
    *value = counter->value;
    counter->value = 0;
    file_changed(&counter->file);
    return *value ? 0 : system_error(EAGAIN);
}
