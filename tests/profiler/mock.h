/* A mock of NCCL's side of the profiler interface. */
#ifndef PROFILER_MOCK_H
#define PROFILER_MOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* With NCCL's numbers. */
enum function { BROADCAST, REDUCE, ALLGATHER, REDUCE_SCATTER, ALLREDUCE, SEND_RECV, SEND, RECV, FUNCTIONS };
extern const char *const function_names[FUNCTIONS];

struct comm {
    uint64_t id;
    int rank, size;
    const char *name;
    void *context;
    uint64_t sequences[FUNCTIONS];
};

struct task {
    struct comm *comm;
    enum function function;
    size_t count;
    int rank; /* the root or the peer */
    uint64_t sequence;
    void *call_handle, *handle, *channel_handles[2];
};

extern int version; /* 0 for a rank that has no plug-in */

void plugin_init(const char *path, struct comm *comm);
void plugin_finalize(struct comm *comm);

/* In the program's call. */
void send_call_events(struct task *task, bool is_captured);

/* In the launch of a group's tasks, or in each replay of its graph. */
void send_task_events(struct task *tasks, size_t count);

/* On the proxy thread. */
void send_kernel_starts(struct task *task);
void send_kernel_stops(struct task *task);

/* Under PXN, another process's proxy operation arrives with that process's pointers. */
void send_foreign_event(void);

void run_on_driver_thread(void (*run)(void *argument), void *argument);

#endif
