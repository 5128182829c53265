/* NCCL's interface for profiler plug-ins, as far as this one reads it. NCCL looks for ncclProfiler_vN, from its own
 * version down. These releases brought the versions:
 *
 *   1   2.23   functions and types are numbers
 *   2   2.24   they are names
 *   3   2.26   events of the kernels' channels
 *   4   2.27   init is told the communicator, which the events no longer name
 *   5   2.28   events of the program's calls, and so a wider event type
 *   6   2.29   events of the copy engines
 *   7   2.31   more members at the ends of the events, and a thread of its own for the kernels'
 *   8   2.32   timestamps at the start of each event, and more parameters for init and stop */
#ifndef PROFILER_INTERFACE_H
#define PROFILER_INTERFACE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { NCCL_SUCCESS } nccl_result;

/* An event's type, and a bit of the mask. */
enum {
    EVENT_GROUP = 1 << 0,
    EVENT_COLLECTIVE = 1 << 1,
    EVENT_MESSAGE = 1 << 2,
    EVENT_KERNEL_CHANNEL = 1 << 6,
    EVENT_COLLECTIVE_CALL = 1 << 9,
    EVENT_MESSAGE_CALL = 1 << 10,
};

/* ---- Events ---- */

struct comm_label {
    const char *name;
    uint64_t id;
};

struct collective_v1 {
    uint64_t sequence;
    uint8_t function;
    const void *buffers[2];
    size_t count;
    int root;
    uint8_t type;
};

struct message_v1 {
    uint8_t function;
    const void *buffer;
    uint8_t type;
    size_t count;
    int peer;
};

/* From version 2 on. */
struct collective {
    uint64_t sequence;
    const char *function;
    const void *buffers[2];
    size_t count;
    int root;
    const char *type;
};

struct message {
    const char *function;
    const void *buffer;
    const char *type;
    size_t count;
    int peer;
};

/* From version 5 on. */
struct collective_call {
    const char *function;
    size_t count;
    const char *type;
    int root;
    void *stream;
    bool is_captured;
};

union task {
    struct collective_call call;
    struct collective collective;
    struct message message;
};

struct event_v1 {
    uint8_t type;
    void *parent;
    int rank;
    struct comm_label comm;
    union {
        struct collective_v1 collective;
        struct message_v1 message;
    };
};

struct event_v2 { /* and 3 */
    uint8_t type;
    void *parent;
    int rank;
    struct comm_label comm;
    union task task;
};

struct event_v4 {
    uint8_t type;
    void *parent;
    int rank;
    union task task;
};

struct event_v5 { /* to 7 */
    uint64_t type;
    void *parent;
    int rank;
    union task task;
};

struct event_v8 {
    uint64_t type;
    void *parent;
    int rank;
    uint64_t time, time_error;
    union task task;
};

/* ---- Plug-ins ---- */

typedef void nccl_logger(int level, unsigned long flags, const char *file, int line, const char *format, ...);

typedef nccl_result init_v1(void **context, int *mask);
typedef nccl_result init_v4(void **context, int *mask, const char *name, uint64_t id, int nodes, int size, int rank,
                            nccl_logger *logger);
typedef nccl_result init_v5(void **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank,
                            nccl_logger *logger);
typedef nccl_result init_v8(void **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank,
                            nccl_logger *logger, void *config);
typedef nccl_result stop_v1(void *handle);
typedef nccl_result stop_v8(void *handle, const struct event_v8 *time);

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */
#define PLUGIN(init_type, event_type, stop_type)                                           \
    struct {                                                                               \
        const char *name;                                                                  \
        init_type *init;                                                                   \
        nccl_result (*start_event)(void *context, void **handle, const event_type *event); \
        stop_type *stop_event;                                                             \
        nccl_result (*record_state)(void *handle, int state, const void *arguments);       \
        nccl_result (*finalize)(void *context);                                            \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
