#include "base/engine.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Waking from sleep takes tens of microseconds, so a thread sleeps only once it has waited for milliseconds. */
static const double spin_seconds = 50e-6, yield_seconds = 4e-3, oversubscribed_yield_seconds = 1e-3;
static const double longest_sleep = 1, unsure_sleep = 1e-3;

/* The first polls skip cpu_relax() and the clock: each costs half as much as moving a cache line between cores. */
enum { EAGER_POLLS = 64, UNTIMED_YIELDS = 16, POLLS_A_YIELD = 32 };

unsigned unix_address(uint64_t name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "tutti-%016" PRIx64, name);
    return (unsigned)offsetof(struct sockaddr_un, sun_path) + 1 + (unsigned)length;
}

tutti_status wakeup_open(struct engine *engine, uint64_t name)
{
    struct sockaddr_un address;
    engine->arena->wakeup.wake_socket = name;
    engine->is_oversubscribed = engine->has_sockets = engine->takes_datagrams = false;
    engine->before_sleep = NULL;
    if (!descriptor_open(engine, &engine->wake_socket, socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) ||
        bind(engine->wake_socket.fd, (struct sockaddr *)&address, unix_address(name, &address)) != 0)
        return fail(TUTTI_ERR_SYSTEM, "cannot open a Unix socket: %m");
    return TUTTI_OK;
}

/* A thread that is asleep on the futex must start over, and sleep on the socket. */
void wakeup_accept_datagrams(struct engine *engine)
{
    if (!atomic_exchange(&engine->takes_datagrams, true))
        engine_wake(engine);
}

static bool send_datagram(int fd, uint64_t wake_socket)
{
    struct sockaddr_un address;
    return sendto(fd, "", 1, 0, (struct sockaddr *)&address, unix_address(wake_socket, &address)) >= 0;
}

/* Unread datagrams count against their sender's socket, which has room for a few hundred. A new one has room again. */
void wakeup_send_datagram(struct engine *engine, uint64_t wake_socket)
{
    if (send_datagram(engine->wake_socket.fd, wake_socket) || errno != EAGAIN)
        return;
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0) {
        send_datagram(fd, wake_socket);
        close(fd);
    }
}

/* False if the wakeup is not armed, or another thread is waking the sleepers. */
static bool wake_futex(struct wakeup *wakeup)
{
    uint32_t state = atomic_load(&wakeup->state);
    if (!(state & 1) || !atomic_compare_exchange_strong(&wakeup->state, &state, state + 1))
        return false;
    syscall(SYS_futex, &wakeup->state, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    return true;
}

void wakeup_sleepers(struct engine *engine, struct wakeup *wakeup)
{
    if (wake_futex(wakeup) && atomic_load(&wakeup->on_sockets))
        wakeup_send_datagram(engine, wakeup->wake_socket);
}

void waiter_leave_sockets(struct waiter *waiter)
{
    waiter->on_sockets = false;
    atomic_store(&waiter->engine->arena->wakeup.on_sockets, false);
    engine_wake(waiter->engine); /* so that another sleeper takes over polling the sockets */
}

void waiter_arm(struct waiter *waiter)
{
    waiter->armed_state = atomic_fetch_or(&waiter->engine->arena->wakeup.state, 1) | 1;
    fence(); /* pairs with wakeup_signal() */

    /* Pairs with engine_wake_locked(): this thread sees what earlier holders did, and later ones see the wakeup armed.
     */
    if (!(waiter->may_miss_wake = !lock_try(&waiter->engine->lock)))
        lock_release(&waiter->engine->lock);
}

void waiter_sleep(struct waiter *waiter, int fd, double deadline)
{
    struct engine *engine = waiter->engine;
    double (*before_sleep)(struct engine *) = engine->before_sleep;
    double seconds = fmin(deadline - clock_now(), before_sleep ? before_sleep(engine) : INFINITY);
    seconds = fmax(0, fmin(seconds, waiter->may_miss_wake ? unsure_sleep : longest_sleep));
    struct timespec span = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};

    if (waiter->armed_state && !waiter->on_sockets && (fd >= 0 || engine->has_sockets || engine->takes_datagrams))
        waiter->on_sockets = !atomic_exchange(&engine->arena->wakeup.on_sockets, true);
    if (fd < 0 && !waiter->on_sockets) {
        syscall(SYS_futex, &engine->arena->wakeup.state, FUTEX_WAIT, waiter->armed_state, &span, NULL, 0);
        return;
    }
    struct pollfd watched[] = {
        {engine->wake_socket.fd, POLLIN, 0}, {loop_fd(engine, LOOP_DATA), POLLIN, 0}, {fd, POLLIN, 0}};
    char byte;
    if (!waiter->on_sockets)
        watched[0].fd = -1;
    else if (atomic_load(&engine->arena->wakeup.state) != waiter->armed_state)
        return; /* signalled before on_sockets was set, so no datagram will come */

    /* Unread sockets end ppoll() at once, and only the lock's holder can read them. That thread may need this core. */
    if (lock_is_busy(&engine->lock))
        sched_yield();
    if (ppoll(watched, COUNT_OF(watched), &span, NULL) <= 0 || !watched[0].revents)
        return;
    recv(engine->wake_socket.fd, &byte, sizeof byte, 0);
    if (engine->takes_datagrams) /* its sender may not have reached the futex */
        wake_futex(&engine->arena->wakeup);
}

void waiter_pause(struct waiter *waiter, double deadline)
{
    if (waiter->armed_state) {
        waiter_sleep(waiter, -1, deadline);
        waiter_arm(waiter);
        return;
    }
    bool oversubscribed = load_relaxed(&waiter->engine->is_oversubscribed);
    unsigned untimed = oversubscribed ? UNTIMED_YIELDS : EAGER_POLLS;
    double waited = 0;
    if (++waiter->pauses == untimed)
        waiter->since = clock_now();
    else if (waiter->pauses > untimed)
        waited = clock_now() - waiter->since;

    if (waited > (oversubscribed ? oversubscribed_yield_seconds : yield_seconds))
        waiter_arm(waiter);
    else if (oversubscribed || waited > spin_seconds)
        sched_yield();
    else if (waiter->pauses > EAGER_POLLS)
        cpu_relax();
}

/* The caller may have work of its own between its polls. So it yields only once they have cost about as much as a
 * switch. */
SHORT_PATH void waiter_yield_if_oversubscribed(const struct engine *engine)
{
    static THREAD_LOCAL unsigned idle_polls;
    if (unlikely(load_relaxed(&engine->is_oversubscribed)) && ++idle_polls % POLLS_A_YIELD == 0)
        sched_yield();
}
