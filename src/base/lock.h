/* A spinlock, for critical sections that never wait. All zero is unlocked.
 *
 * One atomic operation costs a fifth of all that a short message does, and most programs call from one thread. So a
 * lock may have a favourite thread. Once that has taken it many times in a row, the lock is biased: the favourite
 * enters with plain stores. Any other thread revokes the bias, and pays for both threads' fences with a membarrier().
 */
#ifndef BASE_LOCK_H
#define BASE_LOCK_H

#include "base/base.h"

struct lock {
    _Atomic uintptr_t biased_to; /* `favourite` or 0; changed only with `is_taken` */
    atomic_bool is_entered;      /* by the favourite, through the bias; no other thread writes it */
    atomic_bool is_taken;        /* without the bias */
    atomic_int contenders;

    /* The holder's. */
    bool is_held_unbiased;
    unsigned streak; /* of the favourite */
    uintptr_t favourite;
};

/* Makes this thread the favourite, if there is none yet and the kernel has membarrier(). */
void lock_favour(struct lock *lock);

bool lock_try_unbiased(struct lock *lock);
void lock_contend(struct lock *lock) __attribute__((cold));

static inline uintptr_t this_thread_token(void)
{
    return (uintptr_t)&holds_engine_lock; /* any thread-local address would do */
}

/* Fails while other threads contend, or a thread that polls in a loop would starve them. */
static ALWAYS_INLINE bool lock_try(struct lock *lock)
{
    uintptr_t self = this_thread_token();
    if (likely(load_relaxed(&lock->biased_to) == self && !load_relaxed(&lock->is_entered))) {
        store_relaxed(&lock->is_entered, true);
        atomic_signal_fence(memory_order_seq_cst); /* pairs with the membarrier() in revoke_bias() */
        if (likely(load_relaxed(&lock->biased_to)))
            return true;
        store_release(&lock->is_entered, false);
    }
    return lock_try_unbiased(lock);
}

static ALWAYS_INLINE void lock_acquire(struct lock *lock)
{
    if (unlikely(!lock_try(lock)))
        lock_contend(lock);
}

static ALWAYS_INLINE void lock_release(struct lock *lock)
{
    if (likely(!lock->is_held_unbiased)) {
        store_release(&lock->is_entered, false); /* pairs with take() */
    } else {
        lock->is_held_unbiased = false;
        store_release(&lock->is_taken, false); /* pairs with take() */
    }
}

/* Whether some thread holds the lock or waits for it. */
static inline bool lock_is_busy(const struct lock *lock)
{
    return load_relaxed(&lock->is_taken) || load_relaxed(&lock->is_entered) || load_relaxed(&lock->contenders);
}

#endif
