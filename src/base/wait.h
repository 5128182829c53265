/* The one way to wait: spin, then yield, then sleep until the process's wakeup is signalled. */
#ifndef BASE_WAIT_H
#define BASE_WAIT_H

#include "base/base.h"

#include <sys/un.h>

/* A process's wakeup, in memory that its peers share. A thread arms it, polls once more, and sleeps. Whoever changes
 * something that may be awaited then calls wakeup_signal(), which costs a system call only if the wakeup is armed. */
struct wakeup {
    _Atomic uint32_t state; /* a futex: odd while armed, and incremented by each wake */
    atomic_bool on_sockets; /* one sleeper is in ppoll(), where a futex cannot wake it */
    uint64_t wake_socket;   /* names the datagram socket that wakes that sleeper */
};

struct engine;

tutti_status wakeup_open(struct engine *engine, uint64_t socket_name);
void wakeup_sleepers(struct engine *engine, struct wakeup *wakeup);

/* A process that has not mapped a wakeup can signal it with a datagram to its `wake_socket`, once the wakeup's owner
 * accepts those. That costs a system call even if the wakeup is not armed. */
void wakeup_accept_datagrams(struct engine *engine);
void wakeup_send_datagram(struct engine *engine, uint64_t wake_socket);

static inline bool wakeup_is_armed(const struct wakeup *wakeup)
{
    return load_relaxed(&wakeup->state) & 1;
}

/* Orders a store before a later load. ThreadSanitizer does not support atomic_thread_fence(). */
static inline void fence(void)
{
#ifdef __SANITIZE_THREAD__
    __sync_synchronize();
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

/* One thread's wait. Initialize only `engine`. Call waiter_reset() after any progress, and when the wait ends. */
struct waiter {
    struct engine *engine;
    unsigned pauses;
    uint32_t armed_state; /* wakeup.state when this thread armed it; 0 until it is about to sleep */
    bool on_sockets;
    bool may_miss_wake; /* the engine's lock was held at that time, and its holder may not have seen the change */
    double since, backoff;
};

/* Spins, yields or sleeps once, but not past `deadline`. Call it only after a poll of everything made no progress. */
void waiter_pause(struct waiter *waiter, double deadline);

/* For a thread that never spins: arm, poll, then sleep. The sleep also ends when `fd` is readable, unless it is -1. */
void waiter_arm(struct waiter *waiter);
void waiter_sleep(struct waiter *waiter, int fd, double deadline);

/* For a caller that polls in a loop of its own, and has found nothing. */
void waiter_yield_if_oversubscribed(const struct engine *engine);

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

/* Fills in the address of an abstract Unix socket, which is private to a network namespace. Returns its length. */
unsigned unix_address(uint64_t name, struct sockaddr_un *address);

#endif
