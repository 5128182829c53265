/* The one way to wait: spin, then yield, then sleep until the process's wakeup rings. */
#ifndef BASE_WAIT_H
#define BASE_WAIT_H

#include "base/base.h"

#include <sys/un.h>

/* A process's wakeup, in memory that its peers share. A thread arms it, looks once more at all that it waits for, and
 * sleeps. Whoever changes such a thing rings it afterward, which costs a system call only if it is armed. */
struct wakeup {
    _Atomic uint32_t state; /* a futex: odd while armed, and counting up */
    atomic_bool on_sockets; /* one of the sleepers is in poll(), and hears only the doorbell */
    uint64_t wake_socket;   /* the name of a datagram socket */
};

struct engine;

tutti_status wakeup_open(struct engine *engine, uint64_t socket_name);
void wakeup_sleepers(struct engine *engine, struct wakeup *wakeup);

static inline bool wakeup_is_armed(const struct wakeup *wakeup)
{
    return load_relaxed(&wakeup->state) & 1;
}

/* Orders a store before a later load. ThreadSanitizer has no model of fences, and needs none for these. */
static inline void fence(void)
{
#ifdef __SANITIZE_THREAD__
    __sync_synchronize();
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

/* One thread's wait. It starts with only `engine` set, and waiter_reset() follows any progress and ends it. */
struct waiter {
    struct engine *engine;
    unsigned pauses;
    uint32_t armed_state; /* the wakeup's state when it was armed; 0 while this thread does not mean to sleep */
    bool on_sockets;
    double since, backoff;
};

/* Passes some time, but not beyond clock_now() == deadline. Call it only when a look at everything found no progress.
 */
void waiter_pause(struct waiter *waiter, double deadline);

/* The two halves of a sleep, for a thread that never spins. The sleep also ends when `fd` is readable, unless it is -1.
 */
void waiter_arm(struct waiter *waiter);
void waiter_sleep(struct waiter *waiter, int fd, double deadline);

void waiter_leave_sockets(struct waiter *waiter);

static inline void waiter_reset(struct waiter *waiter)
{
    if (unlikely(waiter->on_sockets))
        waiter_leave_sockets(waiter);
    waiter->pauses = waiter->armed_state = 0;
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* The address of an abstract Unix socket, which only processes in this network namespace reach. Returns its length. */
unsigned unix_address(uint64_t name, struct sockaddr_un *address);

#endif
