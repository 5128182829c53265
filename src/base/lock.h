/* A spinlock, for critical sections that never wait. It costs one atomic operation where a mutex costs two, and the
 * second would be a tenth of a short message's latency. All zero is unlocked. */
#ifndef BASE_LOCK_H
#define BASE_LOCK_H

#include "base/base.h"

struct lock {
    atomic_bool is_held;
    atomic_int contenders;
};

void lock_contend(struct lock *lock) __attribute__((cold));

/* Fails while other threads contend, or a thread that polls in a loop would starve them. */
static inline bool lock_try(struct lock *lock)
{
    return !load_relaxed(&lock->contenders) && !atomic_exchange_explicit(&lock->is_held, true, memory_order_acquire);
}

static inline void lock_acquire(struct lock *lock)
{
    if (unlikely(!lock_try(lock)))
        lock_contend(lock);
}

static inline void lock_release(struct lock *lock)
{
    store_release(&lock->is_held, false); /* pairs with the next holder's exchange */
}

#endif
