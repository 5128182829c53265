#include "process.h"

#include "base/list.h"
#include "chance.h"
#include "faults.h"
#include "files.h"

#include <errno.h>
#include <linux/futex.h>
#include <math.h>
#include <pthread.h>
#include <sys/syscall.h>

/* Code takes no time, so a thread that never waits would stop the clock. After this many calls, each takes a while. */
enum { BUSY_CALLS = 2000 };
static const double busy_call_seconds = 1e-3;

struct proc processes[MAX_PROCESSES];
int process_count;
struct thread *this_thread;

static double longest_latency; /* from when a thread can run until it does */
static int calls_per_preemption;

void processes_init(void)
{
    longest_latency = pick_scale(10e-6, 500e-6);
    calls_per_preemption = (int)pick_scale(20, 20000);
}

/* ---- Scheduling ---- */

static double latency(void)
{
    return longest_latency * 1e-3 * pick(50, 1000);
}

static void resume(struct event *wakeup)
{
    struct thread *thread = container_of(wakeup, struct thread, wakeup);
    thread->is_asleep = false;
    if (world_time < thread->process->paused_until) {
        event_set(wakeup, thread->process->paused_until + latency(), resume);
        return;
    }
    this_thread = thread;
    coroutine_resume(&thread->coroutine);
    this_thread = NULL;
}

static void suspend(double seconds)
{
    if (this_thread->process->state == PROCESS_RUNNING && seconds < INFINITY)
        event_set(&this_thread->wakeup, world_time + seconds + latency(), resume);
    coroutine_suspend(&this_thread->coroutine);
}

void thread_sleep(double seconds)
{
    double start = world_time;
    this_thread->is_asleep = true;
    suspend(seconds);
    if (world_time > start + longest_latency)
        this_thread->calls_in_a_row = 0;
}

void thread_wake(struct thread *thread)
{
    if (thread->is_asleep)
        event_set(&thread->wakeup, world_time + latency(), resume);
    thread->is_asleep = false;
}

static void wake_awaiting(int host, const void *awaited)
{
    for (struct proc *process = processes; process < processes + process_count; process++)
        for (size_t i = 0; process->host == host && i < COUNT_OF(process->threads); i++)
            if (process->threads[i].awaited == awaited)
                thread_wake(&process->threads[i]);
}

static void await(const void *awaited, double seconds)
{
    this_thread->awaited = awaited;
    thread_sleep(seconds);
    this_thread->awaited = NULL;
}

void system_call(void)
{
    struct proc *process = this_thread->process;
    faults_count_call(process);
    if (++this_thread->calls_in_a_row > BUSY_CALLS)
        suspend(busy_call_seconds);
    else if (process->state == PROCESS_ENDED || world_time < process->paused_until || one_in(calls_per_preemption))
        suspend(0);
}

int system_error(int error)
{
    errno = error;
    return -1;
}

/* ---- Starting and ending ---- */

static void run_thread(void)
{
    struct thread *thread = this_thread;
    thread->run(thread->argument);
    thread->run = NULL;
    if (thread == thread->process->threads)
        process_end(thread->process);
    wake_awaiting(thread->process->host, thread);
    suspend(INFINITY);
}

static void start_thread(struct proc *process, int index, void *(*run)(void *), void *argument, double delay)
{
    struct thread *thread = &process->threads[index];
    assert(!thread->run);
    *thread = (struct thread){process, run, argument, .coroutine = {run_thread}};
    event_set(&thread->wakeup, world_time + delay + latency(), resume);
}

struct proc *process_create(int host)
{
    assert(process_count < MAX_PROCESSES && host < MAX_HOSTS);
    struct proc *process = &processes[process_count];
    process->pid = FIRST_PID + process_count++;
    process->host = host;
    return process;
}

void process_start(struct proc *process, void *(*run)(void *), void *argument, double delay)
{
    if (process->state != PROCESS_UNBORN)
        return;
    process->state = PROCESS_RUNNING;
    start_thread(process, 0, run, argument, delay);
}

void process_end(struct proc *process)
{
    process->state = PROCESS_ENDED;
    for (size_t i = 0; i < COUNT_OF(process->threads); i++) {
        process->threads[i].is_asleep = false;
        event_cancel(&process->threads[i].wakeup);
    }
    files_close_all(process);
}

bool processes_are_running(void)
{
    for (int i = 0; i < process_count; i++)
        if (processes[i].state == PROCESS_RUNNING)
            return true;
    return false;
}

/* ---- The library's calls ---- */

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument)
{
    system_call();
    if (faults_deny(RESOURCE_MEMORY))
        return EAGAIN;
    start_thread(this_thread->process, 1, run, argument, 0);
    *thread = 1;
    return 0;
}

int __wrap_pthread_join(pthread_t thread, void **result)
{
    const struct thread *joined = &this_thread->process->threads[thread];
    while (joined->run)
        await(joined, INFINITY);
    return 0;
}

int __wrap_pthread_setname_np(pthread_t thread, const char *name)
{
    return 0;
}

/* The library has one key, for the last error. */
static THREAD_LOCAL const void *specific;

void *__wrap_pthread_getspecific(pthread_key_t key)
{
    return (void *)specific;
}

int __wrap_pthread_setspecific(pthread_key_t key, const void *value)
{
    specific = value;
    return 0;
}

/* The library calls syscall() only for futexes. */
long __wrap_syscall(long number, _Atomic uint32_t *futex, int operation, uint32_t value, const struct timespec *span)
{
    if (number != SYS_futex) /* membarrier(): all threads here are one to a lock, which so must have no favourite */
        return -1;
    system_call();
    if (operation == FUTEX_WAKE)
        wake_awaiting(this_thread->process->host, futex);
    else if (*futex == value)
        await(futex, (double)span->tv_sec + 1e-9 * (double)span->tv_nsec);
    return 0;
}

int __wrap_sched_yield(void)
{
    system_call();
    suspend(0);
    return 0;
}

int __wrap_nanosleep(const struct timespec *span, struct timespec *left)
{
    system_call();
    suspend((double)span->tv_sec + 1e-9 * (double)span->tv_nsec);
    return 0;
}
