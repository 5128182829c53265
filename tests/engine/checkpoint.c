/* checkpoint FILE: an NCCL program whose rank 0 is busy until that file is there. After a start in real time, the clock
 * of rank 1 runs fast, and it makes the file once it has waited for a quarter of an hour. */
#include "next.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <nccl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPEED = 500, WAIT_SECONDS = 900, REAL_SECONDS = 2, GIGA = 1000000000 };

static _Atomic int64_t fast_from = INT64_MAX;
static _Thread_local const char *file; /* in the thread that waits */

static int64_t nanoseconds(const struct timespec *time)
{
    return time->tv_sec * GIGA + time->tv_nsec;
}

static struct timespec timespec_of(int64_t nanoseconds)
{
    return (struct timespec){nanoseconds / GIGA, nanoseconds % GIGA};
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    int result = NEXT(clock_gettime)(clock, time);
    int64_t real = nanoseconds(time);
    if (clock == CLOCK_MONOTONIC && real > fast_from)
        *time = timespec_of(fast_from + (real - fast_from) * SPEED);
    return result;
}

/* The library does not count the time of a sleep that ends far too late, so its sleeps are as much shorter. */
static struct timespec shorten(const struct timespec *span)
{
    static int64_t slept;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (nanoseconds(&now) < fast_from)
        return *span;
    if (file && (slept += nanoseconds(span)) > (int64_t)WAIT_SECONDS * GIGA)
        close(creat(file, 0600));
    return timespec_of(nanoseconds(span) / SPEED);
}

int ppoll(struct pollfd *watched, nfds_t count, const struct timespec *span, const sigset_t *mask)
{
    struct timespec shorter = shorten(span);
    return NEXT(ppoll)(watched, count, &shorter, mask);
}

long syscall(long number, ...)
{
    long words[6];
    struct timespec shorter;
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        words[i] = va_arg(arguments, long);
    va_end(arguments);
    if (number == SYS_futex && (int)words[1] == FUTEX_WAIT && words[3]) {
        shorter = shorten((const struct timespec *)words[3]);
        words[3] = (long)&shorter;
    }
    return NEXT(syscall)(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

int main(int argc, char **argv)
{
    const char *place = getenv("RANK");
    int rank = place && *place == '1', one = 1;
    ncclUniqueId id;
    ncclComm_t comm;
    struct timespec now;
    if (argc != 2 || ncclGetUniqueId(&id) || ncclCommInitRank(&comm, 2, id, rank) ||
        clock_gettime(CLOCK_MONOTONIC, &now))
        return 1;
    while (rank == 0 && access(argv[1], F_OK) != 0)
        usleep(10000);
    if (rank == 1) {
        file = argv[1];
        fast_from = nanoseconds(&now) + (int64_t)REAL_SECONDS * GIGA;
    }
    printf("%s\n", ncclGetErrorString(ncclAllReduce(&one, &one, 1, ncclInt, ncclSum, comm, NULL)));
    return ncclCommDestroy(comm) || one != 2;
}
