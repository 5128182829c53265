/* A program whose stack is read: `subject WAY` waits in that way for ever, once it has printed "ready THREAD". A
 * comment that starts with "at" names its line for test_stack_reader.py. */
#include "driver.h"

#include <alloca.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOT_INLINED __attribute__((noinline))

static volatile int forever = 1;
static const char *way;

static int is(const char *name)
{
    return strcmp(way, name) == 0;
}

static void say_ready(void)
{
    char line[32];
    if (write(STDOUT_FILENO, line, (size_t)snprintf(line, sizeof line, "ready\t%d\n", gettid())) < 0)
        abort();
}

static void complain(const char *what)
{
    fprintf(stderr, "%s\n", what);
    _exit(1);
}

static void on_child(int number)
{
    _exit(number);
}

/* epoll_wait() is interrupted by any handler, and even by a stop. */
static NOT_INLINED void watch_for_harm(void)
{
    int poller = epoll_create1(0);
    signal(SIGCHLD, on_child);
    say_ready();
    while (forever) {
        if (epoll_wait(poller, &(struct epoll_event){0}, 1, 1) < 0)
            complain("epoll_wait was interrupted");
        if (waitpid(-1, NULL, WNOHANG) != -1 || errno != ECHILD)
            complain("waitpid has seen a child");
    }
}

static ssize_t block_in_write(void *cookie, const char *bytes, size_t length)
{
    (void)cookie, (void)bytes;
    say_ready();
    pause();
    return (ssize_t)length;
}

/* malloc_stats() prints with the arena locked, and the test allows only one arena. */
static NOT_INLINED void hold_malloc_lock(void)
{
    stderr = fopencookie(NULL, "w", (cookie_io_functions_t){.write = block_in_write});
    setvbuf(stderr, NULL, _IONBF, 0);
    malloc_stats();
    forever = 0;
}

static NOT_INLINED void on_signal(int number)
{
    pause();
    forever = !number;
}

static NOT_INLINED void recurse(int depth)
{
    if (depth)
        recurse(depth - 1);
    else if (is("recurse"))
        on_signal(0);
    forever++;
}

/* Its locals, and what alloca() adds, cover the frames of an earlier call of it. */
static NOT_INLINED void revisit(size_t bytes, int waits)
{
    volatile char *room = alloca(bytes);
    room[0] = 0;
    if (waits)
        pause();
    forever++;
}

static NOT_INLINED void visit_earlier(void)
{
    volatile unsigned char room[4000];
    room[0] = 0;
    revisit(16, room[0]);
    forever++;
}

/* Its locals cover the frames of an earlier recurse(), and no call leads straight to it. */
static NOT_INLINED void over_old_frames(void)
{
    volatile unsigned char room[2000];
    room[0] = 0;
    pause();
    forever = room[0];
}

static NOT_INLINED void by_tail_call(void)
{
    over_old_frames();
}

static NOT_INLINED void with_many_arguments(void)
{
    syscall(SYS_ppoll, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L); /* the last four are pushed */
    forever++;
}

static NOT_INLINED void aligned(void)
{
    _Alignas(64) volatile unsigned char room[64] = {0};
    with_many_arguments();
    forever = room[0];
}

static NOT_INLINED void with_large_frame(void)
{
    volatile unsigned char room[1 << 20];
    room[0] = 0;
    pause();
    forever = room[0];
}

static NOT_INLINED void fetch_shard(void)
{
    if (is("sleep")) {
        say_ready();
        sleep(1000); /* at sleep */
    } else if (is("pause")) {
        say_ready();
        pause();              /* at pause */
    } else if (is("epoll")) { /* even a stop ends this one */
        say_ready();
        epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, -1);
        _exit(1);
    } else if (is("compute")) {
        say_ready();
        /* clang-format off */
        while (forever) continue; /* at compute */
        /* clang-format on */
    } else if (is("yield")) {
        for (say_ready(); forever;)
            sched_yield();
    } else if (is("nap")) {
        for (say_ready(); forever;)
            usleep(200);
    } else if (is("clock")) {
        for (say_ready(); forever;)
            clock_gettime(CLOCK_MONOTONIC, &(struct timespec){0});
    } else if (is("stub")) { /* much of this loop's time is in the PLT */
        for (say_ready(); forever;)
            pthread_testcancel();
    } else if (is("harm")) {
        watch_for_harm();
    } else if (is("malloc")) {
        hold_malloc_lock();
    } else if (is("signal")) {
        signal(SIGUSR1, on_signal);
        say_ready();
        raise(SIGUSR1);
    } else if (is("recurse")) {
        say_ready();
        recurse(100);
    } else if (is("large")) {
        say_ready();
        with_large_frame();
    } else if (is("stale")) {
        say_ready();
        visit_earlier();
        void (*volatile by_pointer)(size_t, int) = revisit;
        by_pointer(8000, 1);
    } else if (is("tail")) {
        say_ready();
        recurse(100);
        by_tail_call();
    } else if (is("pointer")) {
        say_ready();
        recurse(100);
        void (*volatile by_pointer)(void) = over_old_frames;
        by_pointer();
    } else if (is("arguments")) {
        say_ready();
        aligned();
    }
    forever++;
}

static inline __attribute__((always_inline)) void load_batch(void)
{
    driver_note_site(); /* at site */
    fetch_shard();      /* at load_batch */
    forever++;
}

static NOT_INLINED void *train_step(void *unused)
{
    load_batch(); /* at train_step */
    return unused;
}

static void *exec_on_signal(void *signals)
{
    sigwait(signals, &(int){0});
    execlp("sleep", "sleep", "1000", NULL);
    return NULL;
}

int main(int argc, char **argv)
{
    static sigset_t signals;
    pthread_t thread;
    const char *twist = argc > 2 ? argv[2] : "";
    way = argv[1];
    if (chdir("/") != 0)
        return 1;
    if (strcmp(twist, "ignore-children") == 0)
        signal(SIGCHLD, SIG_IGN);
    if (strcmp(twist, "undumpable") == 0)
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
    if (strcmp(twist, "granted") == 0)
        driver_allow_siblings();
    if (strcmp(twist, "exec") == 0) {
        sigaddset(&signals, SIGUSR2);
        pthread_sigmask(SIG_BLOCK, &signals, NULL);
        pthread_create(&thread, NULL, exec_on_signal, &signals);
    }
    driver_start();
    if (strcmp(twist, "thread") == 0 && pthread_create(&thread, NULL, train_step, NULL) == 0)
        pthread_join(thread, NULL);
    train_step(NULL); /* at main */
    return forever;
}
