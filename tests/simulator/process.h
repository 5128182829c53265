/* Simulated processes and their threads. A thread runs until it sleeps, or until a system call preempts it. */
#ifndef PROCESS_H
#define PROCESS_H

#include "coroutine.h"
#include "events.h"

#include <poll.h>

enum { MAX_HOSTS = 1 << 14, MAX_PROCESSES = 1 << 14, FIRST_PID = 100 };
enum { MAX_SEEDED_HOSTS = 64 }; /* in a job that a seed picks, a set of hosts is a word of bits */

/* The kind of call that a program is in, so that a fault can aim at it. */
enum phase { PHASE_NONE, PHASE_INIT, PHASE_WORK, PHASE_CREATE, PHASE_GROW, PHASE_SHRINK, PHASE_AGREE };

struct thread {
    struct proc *process;
    void *(*run)(void *argument); /* NULL once it has returned */
    void *argument;
    struct event wakeup;
    bool is_asleep;        /* and nothing has woken it yet */
    const void *awaited;   /* a futex, or the thread that it joins */
    struct pollfd *polled; /* while it sleeps in poll() */
    nfds_t polled_count;
    int calls_in_a_row; /* system calls since it last had to wait */
    struct coroutine coroutine;
};

/* On stream sockets. A message is a system call that writes to one. */
struct traffic_count {
    size_t messages, bytes;               /* sent */
    size_t connections, most_connections; /* for which the process has a descriptor: now, and at any time */
    size_t depth; /* the longest chain of messages that has reached it, of which each was sent after the last came */
};

struct proc {
    int pid, host;
    enum { PROCESS_UNBORN, PROCESS_RUNNING, PROCESS_ENDED } state;
    enum phase phase;
    double paused_until;
    struct proc *next_on_host;
    struct traffic_count traffic;
    struct thread threads[2]; /* the program's, and the service thread */
    struct file **files;      /* files.c's own */
    int file_slots;

    bool is_exiting;    /* the program has decided to end */
    bool has_hit_limit; /* a fault has failed one of its allocations or system calls */
    const char *call;   /* the program's current call, or NULL */
    double call_start;
};

extern struct proc processes[MAX_PROCESSES];
extern int process_count;

/* NULL while the simulator itself runs. */
extern struct thread *this_thread;

struct scheduling {
    double longest_latency;   /* from when a thread can run until it does */
    double busy_call_seconds; /* for each system call of a thread that has made very many without waiting */
    int calls_per_preemption;
};

void processes_init(struct scheduling chosen);

struct proc *process_create(int host);

/* The process exits when `run` returns. One that was killed before its start stays dead. */
void process_start(struct proc *process, void *(*run)(void *), void *argument, double delay);

/* Closes its files, as the kernel does. If it is the current process, that stops at its next system call. */
void process_end(struct proc *process);

bool processes_are_running(void);

/* Sleeps for `seconds`, which may be infinite, or until thread_wake(). */
void thread_sleep(double seconds);
void thread_wake(struct thread *thread);

/* Begins each system call. Here faults strike, and the thread may be preempted, paused or killed. */
void system_call(void);

/* Sets errno, and returns -1. */
int system_error(int error);

#endif
