#include "base/lock.h"

#include "base/wait.h"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPINS = 32, YIELDS = 32, NAP_NANOSECONDS = 50000, MOST_NAPS = 200, UNFENCED_NANOSECONDS = 20000000 };

/* A revocation may interrupt another core, which costs about as much as so many atomic operations. */
enum { STREAK_FOR_BIAS = 512 };

void lock_favour(struct lock *lock)
{
    bool can_revoke = syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
    lock_acquire(lock);
    if (can_revoke && !lock->favourite) /* a second favourite would race with the first for is_entered */
        lock->favourite = this_thread_token();
    lock_release(lock);
}

/* Afterward, either the favourite sees that the bias is gone, or this thread sees is_entered. */
static void revoke_bias(struct lock *lock)
{
    store_relaxed(&lock->biased_to, 0);
    lock->streak = 0;
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0) /* pairs with the fence in lock_try() */
        return;

    /* A seccomp filter has come, or a checkpoint has lost the registration. Any interrupt does the work of the fence,
     * and no store stays in its core's buffer for nearly this long. */
    lock->favourite = 0;
    for (struct timespec left = {.tv_nsec = UNFENCED_NANOSECONDS}; nanosleep(&left, &left) != 0;)
        continue;
}

static bool take(struct lock *lock)
{
    if (atomic_exchange_explicit(&lock->is_taken, true, memory_order_acquire))
        return false;
    if (unlikely(load_relaxed(&lock->biased_to)))
        revoke_bias(lock);
    if (unlikely(load_acquire(&lock->is_entered))) { /* pairs with lock_release() */
        store_release(&lock->is_taken, false);
        return false;
    }
    lock->streak = lock->favourite == this_thread_token() ? lock->streak + 1 : 0;
    if (likely(lock->streak < STREAK_FOR_BIAS)) {
        lock->is_held_unbiased = true;
        return true;
    }
    store_relaxed(&lock->is_entered, true);
    store_relaxed(&lock->biased_to, lock->favourite);
    store_release(&lock->is_taken, false); /* pairs with the exchange above */
    return true;
}

__attribute__((noinline)) bool lock_try_unbiased(struct lock *lock)
{
    return !load_relaxed(&lock->contenders) && take(lock);
}

void lock_contend(struct lock *lock)
{
    lock->contenders++;
    for (unsigned tries = 0; load_relaxed(&lock->is_taken) || !take(lock); tries++) {
        if (tries < SPINS)
            cpu_relax();
        else if (tries < SPINS + YIELDS)
            sched_yield();
        else /* the holder is not running: it has a lower priority, or waits for a core */
            nanosleep(
                &(struct timespec){.tv_nsec = NAP_NANOSECONDS * (long)min_size(tries - SPINS - YIELDS + 1, MOST_NAPS)},
                NULL);
    }
    lock->contenders--;
}
