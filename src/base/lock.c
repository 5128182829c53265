#include "base/lock.h"

#include "base/wait.h"

#include <sched.h>
#include <time.h>

enum { SPINS = 32, YIELDS = 32, NAP_NANOSECONDS = 50000, MOST_NAPS = 200 };

void lock_contend(struct lock *lock)
{
    lock->contenders++;
    for (unsigned tries = 0; load_relaxed(&lock->is_held) || atomic_exchange(&lock->is_held, true); tries++) {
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
