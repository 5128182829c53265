/* Operations on device memory, as copies, kernels, events and flags on streams. A communicator takes one route:
 *
 *   direct    ranks of one process pass a process barrier, and the last to arrive enqueues for all, on their buffers
 *   staged    ranks of one host copy through each other's staging memory (CUDA IPC), and streams wait for flags
 *   forward   all others copy through pinned memory, and the proxy thread runs the host's collective or message
 *
 * A function that enqueues may select devices, and its caller must then call device_leave(). */
#ifndef DEVICE_DEVICE_H
#define DEVICE_DEVICE_H

#include "coll/team.h"
#include "device/vendor.h"

#include <pthread.h>

/* Substreams are like NCCL's channels: they keep a group's messages from waiting for each other. Collectives use
 * substream 0, sends the odd ones and receives the even ones, by the distance to the peer. Each has two data slots. */
enum { MESSAGE_SUBSTREAMS = 8, SUBSTREAMS = 1 + 2 * MESSAGE_SUBSTREAMS, SLOTS = 2 };

typedef _Atomic uint64_t flag;

/* A substream writes this for the proxy thread; see flags.c. */
struct wait_record {
    flag wait;      /* the encoded stream_wait that it is in, or 0 */
    flag has_moved; /* set after each wait */
};

/* Host memory that all ranks of an IPC group map. It is in rank 0's arena. */
struct ipc_shm {
    uint64_t spare; /* the arena's allocator uses this word */
    _Atomic enum { RANK_PRESENT, RANK_CLOSED, RANK_GONE } states[MAX_IPC_RANKS];
    atomic_bool is_cause_claimed; /* by the first rank to publish a failure; see publish_failure() */
    _Atomic tutti_status status;
    char cause[ERROR_BYTES];
    _Alignas(LINE_PAIR) char words[]; /* each rank's wait records, then the flags */
};

/* Shared by a process's ranks of one communicator, if all its ranks have CUDA devices on this host. It outlives the
 * communicator until every other process has closed this one's staging memory. */
struct ipc_group {
    struct engine *engine;
    struct list in_all;
    uint64_t comm_id;
    int size, context_count;
    uint32_t locals; /* a bit for each rank of this process */
    bool has_freed;
    struct peer *peers[MAX_IPC_RANKS];
    struct ipc_shm *shm;

    pthread_mutex_t lock; /* guards the fields below; the engine's lock guards those above */
    struct pinned pinned; /* `shm`, while `pins` is not 0 */
    int pins;
    tutti_device devices[MAX_IPC_RANKS];
    char *staging[MAX_IPC_RANKS];
    struct work *arrivals[MAX_IPC_RANKS]; /* at the process barrier of the direct route */
    int arrival_count;
};

/* What the ranks allgather when they attach. */
struct device_info {
    tutti_device device;
    uint32_t can_stage;
    uint32_t shm; /* rank 0's, as an offset in its arena */
    uint64_t staging_bytes;
    char handle[HANDLE_BYTES]; /* of its staging memory */
};

struct device_context {
    struct team *team;
    tutti_device device;
    struct list in_all;
    uint64_t comm_id;
    size_t staging_bytes; /* the same on all ranks */

    struct ipc_group *ipc; /* or NULL */
    bool forwards;
    bool is_one_process;                                   /* all ranks are in this process */
    char *staging[MAX_IPC_RANKS];                          /* every rank's, as this device sees it */
    struct pinned pinned;                                  /* the IPC group's shm, or the slots of the forward route */
    struct wait_record *records;                           /* in `pinned` */
    flag *flags;                                           /* in `pinned` */
    uint64_t sent[MAX_IPC_RANKS], received[MAX_IPC_RANKS]; /* messages so far */

    void *stream;                 /* the caller's */
    void *checked_stream;         /* the last that work_check() has accepted */
    void *streams[2][SUBSTREAMS]; /* made on first use; the second set is for captures */
    void *sync_event;             /* recorded and waited for at once, to order two streams */
    void *last_op;                /* an event, recorded after each batch */
    void *last_op_in_capture;     /* the same, in the capture `last_capture` */
    uint64_t last_capture;

    /* This rank's share of the batch that is being enqueued. */
    struct batch_state {
        struct device_context *next;
        struct work *first;
        struct work *queues[SUBSTREAMS];
        uint32_t substreams;      /* a bit for each substream in use */
        bool is_forked;           /* if not, the caller's stream stands for all substreams */
        void *main_stream;        /* of substream 0 */
        struct work *next_direct; /* the next collective for the process barrier */
        bool has_arrived;
        bool is_due; /* queues[0] has steps left in enqueue_collective() */
    } batch;

    struct mem_op ops[MAX_MEM_OPS]; /* for the next flags_flush() */
    int op_count;
    bool ops_end_in_wait;
};

/* One collective, send or receive. For a message, call.root is the peer. */
struct work {
    struct call call;
    uint64_t signature;
    struct device_context *context;
    void *stream; /* the caller's */
    uint64_t capture;
    bool is_peer_accessible; /* its buffers are; see struct pointer_info */
    bool is_direct;

    /* While it is being enqueued. */
    struct work *next, *next_in_queue;
    struct work *partner; /* the other end of a direct message */
    int substream;
    size_t step;
    void *step_stream; /* that the next step is enqueued on */
    atomic_bool is_enqueued;

    /* The host's side of a collective, one piece at a time. */
    struct host_op {
        size_t piece, pieces;
        bool is_running, is_counting;
        struct call call;
    } host_op;
    struct list in_proxy;
    int references;

    size_t bytes;    /* of this struct */
    size_t arrays[]; /* the counts and offsets of `call`, then those of host_op.call */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): their first arguments are names */
#define each_context(context, contexts) \
    for (struct device_context *context = (contexts); context; context = context->batch.next)
#define each_work(item, works) for (struct work *item = (works); item; item = item->next)
#define each_rank(rank, set)                                                                           \
    for (uint32_t rank##_rest = (set), rank; rank##_rest && (rank = __builtin_ctz(rank##_rest), true); \
         rank##_rest &= rank##_rest - 1)
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- work.c: which bytes go where ---- */

struct span {
    char *start;
    size_t bytes;
};

/* Copies the call and its arrays. Returns NULL if memory has run out. */
struct work *work_create(struct device_context *context, const struct call *call);
void work_destroy(struct work *work);

/* Refuses buffers and streams that the device cannot use, and sets `capture` and `is_peer_accessible`. */
tutti_status work_check(struct work *work);

static inline bool work_is_message(const struct work *work)
{
    return work->call.kind >= CALL_SEND;
}

static inline bool work_reduces(const struct work *work)
{
    return work->call.reducer.op != OP_NONE;
}

/* Whether the send buffer has a block for each rank; and the same for the recv buffer. */
bool call_scatters(const struct call *call);
bool call_gathers(const struct call *call);

/* Whether rank `from` sends data to rank `to`; and this rank's block for `to`, and from `from`. */
bool call_connects(const struct call *call, int from, int to);
struct span call_outgoing(const struct call *call, int to);
struct span call_incoming(const struct call *call, int from);

/* The bytes of the largest block that this rank knows of. */
size_t call_largest_block(const struct call *call, int ranks);

static inline struct span span_piece(struct span whole, size_t piece, size_t piece_bytes)
{
    size_t start = min_size(piece * piece_bytes, whole.bytes);
    return (struct span){start ? whole.start + start : whole.start, min_size(whole.bytes - start, piece_bytes)};
}

/* An empty buffer is one piece. */
static inline size_t count_pieces(size_t bytes, size_t piece_bytes)
{
    return bytes ? (bytes - 1) / piece_bytes + 1 : 1;
}

/* These enqueue nothing for an empty range, or for a copy in place. */
void stream_copy(void *stream, void *to, const void *from, size_t bytes);
void stream_reduce(void *stream, const struct call *call, struct reduce_args *args);

/* Enqueues a write of the scalar to `to`, if the operator is a premultiplied sum. */
void stream_put_scalar(void *stream, const struct call *call, void *to);

/* ---- context.c; these call device_leave() themselves, except context_stream() ---- */

/* The stages of an attach. The ranks allgather `own` after the first two, and allreduce the result of the third. */
tutti_status context_open(struct device_context *context, struct team *team, tutti_device device,
                          struct device_info *own);
tutti_status context_alloc_staging(struct device_context *context, uint64_t comm_id, const struct device_info *infos,
                                   struct device_info *own);
bool context_connect(struct device_context *context, const struct device_info *infos);
tutti_status context_set_route(struct device_context *context, bool all_connected);

/* The context's streams must have drained. contexts_reclaim() frees its memory, now or later. */
void context_close(struct device_context *context);

/* cuMemFree() waits for all streams of the device, and a stream may be waiting for this thread's next call. So this
 * frees retired memory only if all contexts are idle and no batch is being enqueued, and holds off new batches. */
void contexts_reclaim(struct engine *engine);
void contexts_count_batch(struct engine *engine, int change);

/* At the start of the engine; and at its stop, or in a forked child. */
void contexts_init(struct engine *engine);
void contexts_forget(struct engine *engine);

void *context_stream(struct device_context *context, bool is_capturing, int substream);

/* TUTTI_OK if the device has run all of the context's operations, TUTTI_PENDING if not, or the driver's error. */
tutti_status context_query(const struct device_context *context, bool waits);

/* ---- ipc_group.c ---- */

size_t ipc_shm_bytes(int ranks);

/* Finds or creates the group. `shm` is an offset in rank 0's arena. Returns NULL, with a last error, on failure. */
struct ipc_group *ipc_group_join(const struct team *team, uint64_t comm_id, uint32_t shm);
void ipc_group_leave(struct ipc_group *ipc);

/* For contexts_reclaim(): frees the memory that no peer uses any more. */
void ipc_groups_reclaim(struct engine *engine);

/* Whether a live peer has yet to close the staging memory of an unused group. Needs the engine's lock. */
bool ipc_groups_await_peers(struct engine *engine);

/* ---- flags.c: how streams wait for what the driver cannot see ---- */

/* Writes and waits collect in the context, until flags_flush() enqueues them with one cuStreamBatchMemOp(). */
void flag_write(const struct work *work, flag *target, uint64_t value);
void flag_wait(const struct work *work, flag *target, uint64_t value);
void flags_flush(const struct work *work);

enum { FLAG_VALUE_BITS = 40 }; /* of a value that is waited for */

/* A stream's wait for a flag, as the proxy thread reads it. */
struct stream_wait {
    enum call_kind kind;
    size_t index; /* of the flag */
    uint64_t wanted, found;
};

/* Whether the substream waits for a flag with another value; and whether it has passed a wait since the last call. */
bool substream_is_blocked(const struct device_context *context, int substream, struct stream_wait *wait);
bool substream_has_moved(const struct device_context *context, int substream);

/* ---- The routes ----
 *
 * A work is enqueued in steps; each returns whether it was the last. A step waits only for what peers write in earlier
 * steps, so ranks whose steps alternate cannot deadlock even if the driver puts their streams in one hardware queue. */

bool staged_step(struct work *work);
bool forward_step(struct work *work);

/* Whether the work is forwarded and its next step is the last. For a collective, that step breaks the rule above: it
 * waits for all but the last step of every peer. */
bool forward_is_ending(const struct work *work);

/* staged.c */
size_t staged_memory_bytes(const struct device_context *context);
size_t staged_flag_count(int ranks);
int staged_flag_peer(const struct device_context *context, size_t index);

/* forward.c */
size_t forward_memory_bytes(const struct device_context *context);
size_t forward_message_piece(const struct device_context *context);

/* A slot holds a piece. The stream sets `post` once it has filled the slot, and the host `done` once it has used it. */
struct forward_slot {
    flag *post, *done;
    char *memory;
};

struct forward_slot forward_slot(const struct device_context *context, int substream, size_t piece);

/* The value of `post` for a message. For a collective, it is the address of the work. */
static inline uint64_t message_post(size_t bytes, int peer)
{
    return (bytes + 1) * TUTTI_MAX_RANKS + (uint64_t)peer;
}

/* The host's side of a collective, in place of coll_start() and coll_step(). On the direct and staged routes it is a
 * barrier, which only compares the ranks' calls. */
enum step host_op_start(struct work *work);
enum step host_op_step(struct work *work);

/* direct.c: the process barrier. If the calls match, the last to arrive enqueues for all, and sets is_enqueued. */
void direct_arrive(struct work *work);
void direct_withdraw(struct work *work);

/* Marks the messages of `first`'s IPC group as direct if both ends of each are in the batch; and enqueues those. */
void direct_pair(struct work *first);
void direct_copy_pairs(struct work *works);

/* ---- batch.c: the works of a call or a group, linked by `next` ---- */

/* Decides the works' routes, and returns their contexts, linked by batch.next. It calls no driver. */
struct device_context *batch_plan(struct work *works);

/* Between these, the caller takes each direct collective through direct_arrive(). */
void batch_begin(struct device_context *contexts, struct work *works);
void batch_end(struct device_context *contexts, struct work *works);

#endif
