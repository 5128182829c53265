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

struct proc processes[MAX_PROCESSES];
int process_count;
struct thread *this_thread;

static struct scheduling scheduling;
static struct proc *first_on_host[MAX_HOSTS];
static int running_count;

void processes_init(struct scheduling chosen)
{
    scheduling = chosen;
}

/* ---- Scheduling ---- */

static double latency(void)
{
    return scheduling.longest_latency * 1e-3 * pick(50, 1000);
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
    if (world_time > start + scheduling.longest_latency)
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
    for (struct proc *process = first_on_host[host]; process; process = process->next_on_host)
        for (size_t i = 0; i < COUNT_OF(process->threads); i++)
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
        suspend(scheduling.busy_call_seconds);
    else if (process->state == PROCESS_ENDED || world_time < process->paused_until ||
             one_in(scheduling.calls_per_preemption))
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
    process->next_on_host = first_on_host[host];
    first_on_host[host] = process;
    return process;
}

void process_start(struct proc *process, void *(*run)(void *), void *argument, double delay)
{
    if (process->state != PROCESS_UNBORN)
        return;
    process->state = PROCESS_RUNNING;
    running_count++;
    start_thread(process, 0, run, argument, delay);
}

void process_end(struct proc *process)
{
    running_count -= process->state == PROCESS_RUNNING;
    process->state = PROCESS_ENDED;
    for (size_t i = 0; i < COUNT_OF(process->threads); i++) {
        process->threads[i].is_asleep = false;
        event_cancel(&process->threads[i].wakeup);
    }
    files_close_all(process);
}

bool processes_are_running(void)
{
    return running_count;
}

/* ---- The library's calls ---- */

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument)
{
    system_call();
    if (faults_deny(RESOURCE_MEMORY) || this_thread->process->threads[1].run) /* so none reads stacks */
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

long __wrap_syscall(long number, _Atomic uint32_t *futex, int operation, uint32_t value, const struct timespec *span)
{
    if (number !=
        SYS_futex) /* gettid(), or membarrier(): all threads here are one to a lock, which so must have no favourite */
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
