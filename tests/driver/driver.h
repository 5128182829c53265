/* A stand-in for a GPU's driver, which keeps the rules of cuda.h as harshly as they allow. Where that documents an
 * error it returns it, and where it says "undefined" it ends the process.
 *
 *   STANDIN_DEVICES=N            how many there are (2)
 *   STANDIN_VERSION=N            that it claims, like 12040 (that of cuda.h)
 *   STANDIN_PEERS=0              they cannot reach each other
 *   STANDIN_IPC=0                memory cannot be exported
 *   STANDIN_MEMORY=MIB           of each, for each process (4096)
 *   STANDIN_SEED=N               of the order in which streams run
 *   STANDIN_THREADS=N            that stand for the threads of a block (1)
 *   STANDIN_RELAX=FUNCTION       see ptx.h
 *   STANDIN_FAIL=FUNCTION:N      its Nth call fails
 *   STANDIN_TIDY=1               the process must have given everything back when it exits
 *   CUDA_DEVICE_MAX_CONNECTIONS=1  a device runs one thing at a time, in the order of the calls */
#ifndef DRIVER_H
#define DRIVER_H

#include "counts.h"
#include "device/kernel/args.h"

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEVICES = 8, MAX_BRANCHES = 256, MULTIPROCESSORS = 132 };

/* A device, and its primary context. */
struct CUctx_st {
    int index;
    unsigned peers; /* a bit for each device that it has enabled */
    size_t used;    /* of its memory */
    CUstream legacy;
    struct counts counts;
};

struct CUfunc_st {
    CUcontext context;
    enum kernel kernel;
    size_t args_bytes;
};

/* The point after a stream's first `count` operations. A mark with no stream counts as passed. */
struct mark {
    CUstream stream;
    uint64_t count;
};

struct operation {
    struct operation *next;
    enum { OP_COPY, OP_KERNEL, OP_WRITE, OP_WAIT, OP_FOLLOW, OP_RECORD_EXTERNAL, OP_WAIT_EXTERNAL, OP_RELEASE } kind;
    uint64_t ticket; /* in the order of the calls */
    CUstream stream; /* in a graph, its branch */
    CUdeviceptr to, from;
    uint64_t value; /* the bytes of a copy, or the blocks of a kernel */
    uint64_t done;  /* how much of a copy has run */
    struct mark mark;
    CUevent event;
    enum kernel kernel;
    void *args;
    size_t args_bytes;
    struct grid *grid;    /* once the kernel runs */
    CUuserObject objects; /* that a graph has held */
};

/* How many of each branch's operations come before a point in a capture. */
struct clock {
    uint32_t counts[MAX_BRANCHES];
};

struct CUstream_st {
    CUstream next;
    CUcontext context;
    bool is_blocking, is_destroyed;
    struct operation *first, *last;
    uint64_t enqueued, finished;
    unsigned priority;
    CUgraph capture;
    int branch;
    struct clock clock;
};

struct CUevent_st {
    CUevent next;
    CUcontext context;
    struct mark mark;
    CUgraph capture; /* in which it was last recorded, if any; `mark` is then on a branch */
    struct clock clock;
};

/* A stream that joins a capture gets a branch: a stream of the graph's own, on which each launch replays its work. */
struct CUgraph_st {
    CUgraph next;
    cuuint64_t id;
    CUstreamCaptureStatus status;
    CUstreamCaptureMode mode;
    pthread_t thread;
    struct operation *first, *last;
    int branch_count;
    CUstream branches[MAX_BRANCHES];
    struct clock clock;
    int handles; /* its own, and its instances' */
    CUuserObject objects;
};

/* ---- context.c ---- */

extern struct config {
    int devices, block_threads;
    const char *relaxed;
    bool has_peers, has_ipc, is_serial;
    size_t memory;
    uint64_t seed;
} config;

extern struct CUctx_st contexts[MAX_DEVICES];
extern _Thread_local CUcontext current;
extern pthread_mutex_t lock; /* of everything */
extern int live_resources;   /* allocations, imports, pins, streams and events */

CUresult enter(const char *function, bool needs_context);
void leave(const CUresult *entered);

#define NEED(condition, error)         \
    do {                               \
        if (!(condition))              \
            return CUDA_ERROR_##error; \
    } while (0)
#define TRY(call)                 \
    do {                          \
        CUresult failed = (call); \
        if (failed)               \
            return failed;        \
    } while (0)

/* Holds the lock until the function returns. */
#define ENTER(needs_context)                                                           \
    __attribute__((cleanup(leave))) CUresult entered = enter(__func__, needs_context); \
    TRY(entered)

__attribute__((format(printf, 1, 2))) _Noreturn void forbid(const char *format, ...);
void *zeroed(size_t bytes);

/* ---- memory.c ---- */

/* Translates a device address to the mapping that the streams use. A copy may reach all memory that the driver knows; a
 * kernel or a memory operation only what the context has access to. */
char *resolve(CUcontext context, CUdeviceptr address, size_t bytes, bool is_copy);
bool is_known(CUdeviceptr address);
void count_copy(CUcontext context, CUdeviceptr to, CUdeviceptr from, size_t bytes);

/* A copy of what a context's kernels have access to, which ends in one of 0 bytes. */
struct mapping {
    uint64_t start, bytes;
    char *backing;
    bool is_pinned, is_peers;
};

struct mapping *list_mappings(CUcontext context);

/* ---- streams.c ---- */

CUresult stream_find(CUstream *stream); /* turns the default ones' handles into streams */
CUstream stream_create(CUcontext context);
CUresult stream_submit(CUstream stream, struct operation operation);
void stream_follow(CUstream stream, struct mark mark);
bool event_exists(CUevent event);
void context_drain(CUcontext context);

static inline struct mark end_of(CUstream stream)
{
    return (struct mark){stream, stream->enqueued};
}

static inline bool has_passed(struct mark mark)
{
    return !mark.stream || mark.stream->finished >= mark.count;
}

/* ---- graphs.c ---- */

CUresult capture_add(CUstream stream, struct operation operation);
CUresult capture_follow(CUstream stream, CUevent event);
CUresult capture_invalidate(CUgraph capture, CUresult error);
void objects_release(CUuserObject objects);

/* Precedes a call that may synchronize, which is an error during some captures. */
CUresult captures_allow(void);

/* Drivers keep the versions that later headers have dropped. */
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **nodes, size_t *node_count);

/* ---- processor.c ---- */

extern CUstream all_streams;

void processor_enqueue(CUstream stream, struct operation operation);
void processor_wake(void); /* needs no lock */
void processor_await(struct mark mark);
struct operation *operation_copy(struct operation operation);

/* ---- grid.c and kernels.c ---- */

struct grid *grid_start(CUcontext context, const struct operation *operation);
bool grid_has_ended(const struct grid *grid);
void grid_finish(struct grid *grid);

extern const size_t block_memory_bytes;
void kernel_run(enum kernel kernel, const void *args, void *block_memory);

#endif
