/* The memory that stacks_read() shares with the reader program. Only one of the two runs at a time. */
#ifndef STACK_REQUEST_H
#define STACK_REQUEST_H

#include "stack/stack.h"

/* The reader's descriptors. The second is /proc/PID/mem, which Yama would not let the reader open; it may be closed. */
enum { REQUEST_DESCRIPTOR = 3, MEMORY_DESCRIPTOR };

/* DWARF's numbers. The link register is where a call's return address is said to be. */
#if defined(__x86_64__)
enum { FRAME_POINTER = 6, STACK_POINTER = 7, LINK_REGISTER = 16, REGISTER_COUNT = 17 };
#elif defined(__aarch64__)
enum { FRAME_POINTER = 29, LINK_REGISTER = 30, STACK_POINTER = 31, REGISTER_COUNT = 32 };
#else
#error "Tutti runs on x86-64 and aarch64"
#endif

struct registers {
    uint64_t pc;
    uint64_t values[REGISTER_COUNT];
    uint64_t known; /* a bit for each of `values` */
};

/* A thread at one instant. */
struct snapshot {
    struct registers registers; /* none is known if there is no snapshot */
    size_t length;
    char memory[65528]; /* from the stack pointer up; as much as perf_event_open() can give */
};

struct lookup {
    pid_t thread;               /* the one to read; 0 for a site */
    bool is_running, is_hidden; /* why /proc gave no snapshot */
    bool is_settled;            /* another run of the reader could find no more */
    struct snapshot snapshot;
    /* The reader may be killed at any moment, so it writes the spare one of these, and then switches. */
    struct stack answers[2];
    atomic_int current;
};

struct request {
    char version[32]; /* an upgrade may replace the reader while a job runs */
    pid_t process;
    bool may_stop;
    bool needs_grant; /* Yama has kept the reader from stopping a thread */
    bool has_elfutils;
    char elfutils[200]; /* its version, or why it is missing */
    int count;
    struct lookup lookups[MAX_STACKS];
};

#define REQUEST_VERSION TEXT("%s %zu", tutti_version(), sizeof(struct request))

static inline void register_set(struct registers *registers, int number, uint64_t value)
{
    registers->values[number] = value;
    registers->known |= UINT64_C(1) << number;
}

#endif
