/* Operations on device memory. A communicator takes one route:
 *
 *   kernel      ranks of one host exchange data through FIFOs in each other's device memory
 *   hierarchy   the same inside each host, as the first and last phase; each rank takes a share across the network
 *   forward     each rank's data passes through pinned memory, and the proxy thread runs the host's operation on it
 *
 * On every route, a rank that has kernels enqueues a call or a group as one launch: see kernel/lanes.h. One that has
 * none forwards with copies and stream waits.
 *
 * A function that enqueues may select devices, and its caller must then call device_leave(). */
#ifndef DEVICE_DEVICE_H
#define DEVICE_DEVICE_H

#include "coll/team.h"
#include "device/vendor.h"

#include <pthread.h>

enum {
    MAX_SHARERS = 16, /* ranks of one process on one GPU that can share a launch */
    MAX_EXPORTS = 64, /* allocations that one rank offers at a time */
    SHARED_LANES = 1 + 2 * MAX_SHARERS,
    NOT_LOCAL = -1,
};

/* Host memory that all ranks of an IPC group map. It is in the first one's arena. */
struct ipc_shm {
    uint64_t spare; /* the arena's allocator uses this word */
    _Atomic enum { RANK_PRESENT, RANK_CLOSED, RANK_GONE } states[MAX_IPC_RANKS];
    flag export_changes;
    struct exported exports[][MAX_EXPORTS];
};

/* The ranks that a communicator has on this host, by local rank. Those of one process share this record. It outlives
 * the communicator until every other process has closed this one's staging memory. */
struct ipc_group {
    struct engine *engine;
    struct list in_all, in_exporting;
    uint64_t comm_id;
    int size, context_count;
    uint32_t in_process; /* a bit for each rank of this process */
    bool has_freed;
    struct peer *peers[MAX_IPC_RANKS];
    struct ipc_shm *shm;

    pthread_mutex_t lock; /* guards the fields below; the engine's lock guards those above */
    struct pinned pinned; /* `shm`, while `pins` is not 0 */
    int pins;
    tutti_device devices[MAX_IPC_RANKS];
    char *staging[MAX_IPC_RANKS];

    const struct device_context *exporters[MAX_IPC_RANKS]; /* exports.c's own: those that are open and have offered */
};

/* What the ranks allgather when they attach. */
struct device_info {
    tutti_device device;
    uint32_t blocks; /* that its launches may have; 0 if it has no kernels */
    uint32_t shm;    /* of a host's first rank, as an offset in its arena */
    uint64_t staging_bytes;
    bool has_handle;
    char handle[HANDLE_BYTES]; /* of its staging memory */
};

/* The works of one call or group that are on one device, and in one capture or none. */
struct part {
    struct part *next; /* of the same group */
    struct device_context *context;
    uint64_t capture;

    /* Those that are not launched yet, linked by next_in_queue: `works` may be, and `later` wait for their turn. */
    struct work *works, *later, **end;

    /* sharing.c's own. */
    struct pool *pool; /* NULL if none of its works waits for other ranks */
    struct list in_pool;
    uint64_t cohort; /* the same in all parts whose works have matched */
    pthread_t thread;
    double since; /* when `works` were admitted */
    bool drives_several, has_local_messages, goes_alone;
};

struct device_context {
    struct team *team;
    tutti_device device;
    struct list in_all;
    uint64_t comm_id;
    size_t staging_bytes; /* the same on all ranks */
    bool has_kernels;
    bool forwards; /* its collectives pass through the host */
    int shares;    /* in a hierarchy, how many ranks of each host use the network; otherwise 0 */
    bool has_equal_hosts;

    /* Fails the communicator with the last error. Any thread that launches the rank's work may call it. */
    void (*on_error)(struct work *work, tutti_status status);

    struct ipc_group *ipc;          /* or NULL */
    struct kernel_rank kernel;      /* its local ranks are those that FIFOs reach, and always this one */
    int local_ranks[MAX_IPC_RANKS]; /* their ranks in the team */
    uint32_t same_device;           /* those of them that are in this process and on this device */
    bool can_import;                /* under the lock of engine->devices */
    flag seen_export_changes;

    struct pinned pinned;     /* `words`, the spans, and the slots of the forward route */
    tutti_region *region;     /* keeps `pinned` registered with the NICs; may be NULL */
    struct host_words *words; /* NULL until the route is set */
    atomic_int awaited;       /* the rank that the kernel last waited for in a collective, or else this one */

    struct sharing *sharing; /* NULL unless other ranks of the process are on this device */
    int sharer;              /* this rank's number among those */

    void *stream;                 /* the caller's */
    void *checked_stream;         /* the last that work_check() has accepted */
    void *streams[2][HOST_LANES]; /* made on first use; the second set is for captures */
    void *sync_event;             /* recorded and waited for at once, to order two streams */
    void *last_op;                /* an event, recorded after each call or group */
    void *last_op_in_capture;     /* the same, in the capture `last_capture` */
    uint64_t last_capture;

    /* While a call or a group is being enqueued: sharing.c's own, launch.c's, and streams.c's. */
    struct part part;
    uint32_t numbers[SHARED_LANES];
    struct launch_state {
        struct device_context *next;
        uint16_t offset;          /* of `kernel` in the arguments, or 0 */
        uint16_t last_ops[LANES]; /* as kernel_op.next counts */
    } launch;
    struct batch_state {
        struct device_context *next;
        struct work *first;
        struct work *queues[HOST_LANES];
        uint32_t lanes;    /* a bit for each in use */
        bool is_forked;    /* if not, the caller's stream stands for all lanes */
        void *main_stream; /* of lane 0 */
        bool is_due;       /* queues[0] has steps left in enqueue_collective() */
    } batch;
};

enum call_side { SEND, RECV, SIDES };

/* One collective, send or receive. For a message, call.root is the peer. */
struct work {
    struct call call;
    uint64_t signature;
    struct device_context *context;
    tutti_caller caller;
    void *stream; /* the caller's */
    uint64_t capture;
    struct pointer_info buffers[SIDES];
    int lane;

    /* If it passes through the host. */
    bool forwards, is_hierarchical;
    size_t pieces, piece_bytes; /* the latter of each block */
    size_t share_bytes;         /* of a hierarchical allreduce, reduce or broadcast */
    int widening;               /* how many times the bytes of its type a partial result has */

    /* While it is being enqueued. */
    struct work *next, *next_in_queue;
    struct part *part;
    int shared_lane; /* that it waits in for ranks that share its launch, or -1 */
    uint64_t number; /* grows along its lane, and is the same in works that must share a launch */
    bool is_forked;  /* from the calling thread's own stream, which another thread could not have used */
    size_t ordinal;  /* among its launch's collectives of one communicator, or messages of one sender and receiver */
    atomic_bool is_launched;
    size_t step;

    /* The host's side of a collective, one piece at a time. */
    struct host_op {
        size_t piece, pieces;
        bool is_running, is_counting;
        struct call call;
    } host_op;
    atomic_bool awaits_host_op; /* its caller waits for that to end */
    struct list in_proxy;

    atomic_int references; /* of its caller, of the proxy while it is in_proxy, and of the graph that captured it */

    size_t bytes;    /* of this struct */
    size_t arrays[]; /* the counts and offsets of `call`, then those of host_op.call */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): their first arguments are names */
#define each_context(context, contexts) \
    for (struct device_context *context = (contexts); context; context = context->batch.next)
#define each_work(item, works) for (struct work *item = (works); item; item = item->next)
#define each_queued(item, works) for (struct work *item = (works); item; item = item->next_in_queue)
#define each_rank(rank, set)                                                                           \
    for (uint32_t rank##_rest = (set), rank; rank##_rest && (rank = __builtin_ctz(rank##_rest), true); \
         rank##_rest &= rank##_rest - 1)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline bool context_is_on_host(const struct device_context *context)
{
    return context->device.vendor == TUTTI_HOST;
}

/* The set of the local ranks below `count`. */
static inline uint32_t ranks_below(int count)
{
    return (uint32_t)((UINT64_C(1) << count) - 1);
}

static inline int local_rank_of(const struct device_context *context, int rank)
{
    for (int local = 0; local < context->kernel.local_count; local++)
        if (context->local_ranks[local] == rank)
            return local;
    return NOT_LOCAL;
}

static inline void *pinned_on_device(const struct pinned *pinned, const void *on_host)
{
    return pinned->device + ((const char *)on_host - pinned->host);
}

/* ---- work.c: which bytes go where ---- */

struct span {
    char *start;
    size_t bytes;
};

/* Copies the call and its arrays. Returns NULL if memory has run out. */
struct work *work_create(struct device_context *context, const struct call *call);
void work_release(struct work *work); /* in any thread, even once its context is closed */

/* A graph posts the address of a forwarded work at each launch, so it holds a reference. This selects the device. */
void work_share_with_graph(struct work *work);

/* Refuses buffers and streams that the device cannot use, and sets `capture` and `buffers`. */
tutti_status work_check(struct work *work);

static inline bool work_is_message(const struct work *work)
{
    return work->call.kind >= CALL_SEND;
}

/* How far a message's receiver is ahead of its sender, round the ranks; 0 for a collective. */
int work_distance(const struct work *work);

/* Whether that side of the call has a block for each rank. */
static inline bool call_has_blocks(const struct call *call, enum call_side side)
{
    return kind_is(call->kind, side == SEND ? SCATTERING : GATHERING);
}

/* Whether rank `from` sends data to rank `to`; and this rank's block for, or from, `peer`. */
bool call_connects(const struct call *call, int from, int to);
struct span call_block(const struct call *call, enum call_side side, int peer);

/* Whether the block that this rank has for itself is already where it belongs, and so must survive a failure. */
bool call_keeps_own_block(const struct call *call, int rank);

/* The bytes of the largest block that this rank knows of. */
size_t call_largest_block(const struct call *call, int ranks);

/* Writes the blocks of the send side, and then those of the recv side, one for each rank. */
void call_list_spans(const struct call *call, int ranks, struct device_span *spans);

/* Of one piece of `whole`, which is 0 past its end. */
static inline size_t piece_size(size_t whole, size_t piece, size_t most)
{
    return min_size(whole - min_size(piece * most, whole), most);
}

static inline struct span span_piece(struct span whole, size_t piece, size_t piece_bytes)
{
    size_t start = min_size(piece * piece_bytes, whole.bytes);
    return (struct span){start ? whole.start + start : whole.start, piece_size(whole.bytes, piece, piece_bytes)};
}

/* An empty buffer is one piece. */
static inline size_t count_pieces(size_t bytes, size_t piece_bytes)
{
    return bytes ? (bytes - 1) / piece_bytes + 1 : 1;
}

/* ---- order.c: the order of a rank's operations, whatever their streams ---- */

void *context_stream(struct device_context *context, bool is_capturing, int lane);

/* Makes `stream` wait for all that `other` has so far. */
void stream_follow(const struct device_context *context, void *stream, void *other);

/* These bracket a call or a group. */
void stream_follow_last_op(const struct device_context *context, void *stream, uint64_t capture);
void stream_record_last_op(struct device_context *context, void *stream, uint64_t capture);

/* TUTTI_OK if the device has run all of the context's operations, TUTTI_PENDING if not, or the driver's error. */
tutti_status context_query(const struct device_context *context, bool waits);

/* ---- exports.c: buffers that other processes read in place ---- */

/* Lets peers map the allocation at `address`, if it is on a device and can be exported, until `key` is removed. Removal
 * waits a while for them to close it. If they have not, the allocation is left for regions_reclaim() to free. */
void region_share(const void *key, const void *address);
void region_unshare(const void *key);
bool region_unshare_for_free(void *memory); /* whether it may be freed now */
void regions_reclaim(void);

/* The export_number of a buffer, which it offers to the peers if it has not yet. */
uint32_t export_find(struct device_context *context, const struct pointer_info *buffer);
void exports_detach(const struct device_context *context); /* whose operations have drained */
void exports_forget(struct ipc_group *ipc);

/* Opens what peers have offered, and closes what they have withdrawn, or with `closes_all` everything. Either may wait
 * for the device's streams. */
void imports_update(struct device_context *context, bool closes_all);

static inline bool imports_are_stale(const struct device_context *context)
{
    return context->ipc && context->ipc->shm->export_changes != context->seen_export_changes;
}

/* ---- ipc_group.c ---- */

size_t ipc_shm_bytes(int ranks);

/* Finds or creates the group of the context's local ranks. Returns NULL, with a last error, on failure. */
struct ipc_group *ipc_group_join(const struct device_context *context, uint32_t shm);
void ipc_group_leave(struct ipc_group *ipc);

/* For contexts_reclaim(): frees the memory that no peer uses any more. */
void ipc_groups_reclaim(struct engine *engine);

/* Whether a live peer has yet to close the staging memory of an unused group. Needs the engine's lock. */
bool ipc_groups_await_peers(struct engine *engine);

/* ---- forward.c: the pinned slots between a device and the host ---- */

/* Decides whether a new work passes through the host, in which pieces, and in which lane. */
void forward_plan(struct work *work);

size_t forward_memory_bytes(const struct device_context *context);
void forward_describe(const struct device_context *context, struct kernel_rank *kernel);
size_t forward_message_piece(const struct device_context *context);

/* A collective's slot has a half for each side. */
char *forward_slot(const struct device_context *context, int lane, size_t piece, enum call_side side);

/* Copies one side of a piece between its buffer and its slot: on `stream`, unless the rank is on the host. */
void forward_copy(const struct work *work, size_t piece, enum call_side side, void *stream);

/* What the device posts with each slot. So a work must live until the host has completed its last piece. */
static inline uint64_t forward_post(const struct work *work)
{
    return (uintptr_t)work;
}

/* The host's side. A slot is the host's from the time that it is posted, until forward_complete(). */
struct work *forward_take_work(const struct device_context *context);
struct work *forward_posted_work(const struct device_context *context, int lane, size_t piece); /* or NULL */
void forward_complete(const struct device_context *context, int lane, size_t piece);

/* After a failure, the second completes each posted slot, with all ones as its result. */
bool forward_has_posted_slots(const struct device_context *context);
void forward_fail_slots(const struct device_context *context);

/* ---- host_op.c ---- */

/* The host's side of a collective, in place of coll_start() and coll_step(). On the kernel route it is a barrier, which
 * only compares the ranks' calls. */
enum step host_op_start(struct work *work);
enum step host_op_step(struct work *work);

/* ---- streams.c ---- */

/* Enqueues those of the works, linked by `next`, whose ranks have no kernels. */
void streams_enqueue(struct work *works);

/* ---- op.c and launch.c ---- */

/* Fills in all but the fields that refer to other places in the arguments. */
void op_describe(struct kernel_op *op, const struct work *work);

/* Launches works of one device and one capture, linked by next_in_queue. */
void launch_works(struct work *works);

/* ---- sharing.c: ranks of one process on one GPU share their launches ---- */

/* These need the lock of engine->devices. `ranks` are all that share the context's device, itself included. */
bool sharing_join(struct device_context *context, const int *ranks, int count);
void sharing_leave(struct device_context *context);

/* Launches those of the works, linked by `next`, whose ranks have kernels; or leaves them for the thread that completes
 * their launch. Once all have is_launched, the caller ends with sharing_finish(). Both call device_leave(). */
void sharing_submit(struct work *works);
void sharing_finish(struct work *works);

/* For a work that is not launched yet. sharing_poll() returns one of its part that waits for *rank, or NULL. */
const struct work *sharing_poll(struct work *work, int *rank);
void sharing_withdraw(struct work *work); /* and all other works of its rank */

/* ---- context.c; these call device_leave() themselves ---- */

/* The stages of an attach. The ranks allgather `own` after the first two, and allreduce the result of the third. */
tutti_status context_open(struct device_context *context, struct team *team, tutti_device device,
                          struct device_info *own);
tutti_status context_alloc_staging(struct device_context *context, uint64_t comm_id, const struct device_info *infos,
                                   struct device_info *own);
bool context_connect(struct device_context *context, const struct device_info *infos);
tutti_status context_set_route(struct device_context *context, const struct device_info *infos, bool all_connected);

/* The context's streams must have drained. contexts_reclaim() frees its memory, now or later. */
void context_close(struct device_context *context);

/* cuMemFree() and its like wait for all streams of the device, and a stream may be waiting for this thread's next call.
 * So this frees retired memory, and updates imports, only if all contexts are idle and no call is being enqueued. */
void contexts_reclaim(struct engine *engine);
void contexts_count_batch(struct engine *engine, int change);

/* At the start of the engine; and at its stop, or in a forked child. */
void contexts_init(struct engine *engine);
void contexts_forget(struct engine *engine);

#endif
