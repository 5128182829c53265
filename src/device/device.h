/* Operations on device memory. A rank's station turns each into copies, kernels, events and flags on streams.
 *
 *   direct    ranks of one process meet on the host, and the last enqueues the work on all their buffers
 *   staged    ranks of one host pass data through each other's device memory, and wait for flags
 *   forward   all others pass it through pinned memory to the host's own collectives and messages
 *
 * Unless a function says otherwise, it selects devices, and its caller follows it with device_leave(). */
#ifndef DEVICE_DEVICE_H
#define DEVICE_DEVICE_H

#include "coll/team.h"
#include "device/vendor.h"

#include <pthread.h>

/* A track is a stream, so that a group's messages do not wait for each other. Collectives have the first; then come
 * those for sends and those for receives, by the distance to the peer. Each moves data through two slots in turn. */
enum { MESSAGE_SUBSTREAMS = 8, SUBSTREAMS = 1 + 2 * MESSAGE_SUBSTREAMS, SLOTS = 2 };

typedef _Atomic uint64_t flag;

/* What a track's stream tells the host. */
struct wait_record {
    flag wait;      /* what it is waiting for, or 0 */
    flag has_moved; /* set whenever it has got past a wait */
};

/* The ranks of one host share this, in the arena of the first. */
struct ipc_shm {
    uint64_t spare; /* the arena's */
    _Atomic enum { RANK_PRESENT, RANK_CLOSED, RANK_GONE } states[MAX_IPC_RANKS];
    atomic_bool is_cause_claimed; /* a rank has let its streams run on after a failure, which is this: */
    _Atomic tutti_status status;
    char cause[ERROR_BYTES];
    _Alignas(LINE_PAIR) char words[]; /* each rank's notes, then the flags */
};

/* What a process's ranks of one communicator share, if all ranks have devices on this host. It outlives them until no
 * other process uses their memory. */
struct ipc_group {
    struct engine *engine;
    struct list in_all;
    uint64_t comm_id;
    int size, context_count;
    uint32_t locals; /* a bit for each rank of this process */
    bool has_freed;
    struct peer *peers[MAX_IPC_RANKS];
    struct ipc_shm *shm;

    pthread_mutex_t lock; /* for the rest */
    struct pinned pinned; /* the board */
    int pins;
    tutti_device devices[MAX_IPC_RANKS];
    char *staging[MAX_IPC_RANKS];
    struct work *arrivals[MAX_IPC_RANKS]; /* at the next meeting */
    int arrival_count;
};

/* What each rank tells the others when it attaches. */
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
    bool is_one_process;          /* all ranks are in this process */
    char *staging[MAX_IPC_RANKS]; /* every rank's, as this device sees it */
    struct pinned pinned;         /* the circle's board, or the slots that it forwards through */
    struct wait_record *records;  /* in there */
    flag *flags;                  /* likewise */
    uint64_t sent[MAX_IPC_RANKS], received[MAX_IPC_RANKS]; /* messages */

    void *stream;                 /* the caller's */
    void *checked_stream;         /* the last that was found to be on the device */
    void *streams[2][SUBSTREAMS]; /* made on first use; the second set is for captures */
    void *sync_event;             /* an event that is recorded and awaited at once */
    void *last_op;                /* an event after the last operation */
    void *last_op_in_capture;     /* the same, in the capture `last_capture` */
    uint64_t last_capture;

    /* Its part in the batch that is being enqueued. */
    struct batch_state {
        struct device_context *next;
        struct work *first;
        struct work *queues[SUBSTREAMS];
        uint32_t substreams;      /* a bit for each whose stream is in use */
        bool is_forked;           /* if not, it is all on the caller's stream */
        void *main_stream;        /* the stream of track 0 */
        struct work *next_direct; /* the next direct collective */
        bool has_arrived;
        bool is_due; /* its first collective is being enqueued */
    } batch;
};

/* One operation. A message has its peer as its root. */
struct work {
    struct call call;
    uint64_t signature;
    struct device_context *context;
    void *stream; /* the caller's */
    uint64_t capture;
    bool is_peer_accessible; /* its buffers are */
    bool is_direct;

    /* While it is being enqueued. */
    struct work *next, *next_in_queue;
    struct work *partner; /* the other end of a direct message */
    int substream;
    size_t step;
    atomic_bool is_enqueued;

    /* While the host runs its side of a collective. */
    struct host_op {
        size_t piece, pieces;
        bool is_running, is_counting;
        struct call call;
    } host_op;
    struct list in_proxy;
    int references;

    size_t bytes;    /* of this struct */
    size_t arrays[]; /* the call's counts and offsets, then the errand's */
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

/* Copies the call. NULL if memory has run out. */
struct work *work_create(struct device_context *context, const struct call *call);
void work_destroy(struct work *work);

/* Refuses buffers and streams that the station's device cannot use, and notes what it finds. It leaves the device. */
tutti_status work_check(struct work *work);

static inline bool work_is_message(const struct work *work)
{
    return work->call.kind >= CALL_SEND;
}

static inline bool work_reduces(const struct work *work)
{
    return work->call.reducer.op != OP_NONE;
}

/* Whether the call's send buffer has a block for each rank, and whether its recv buffer has. */
bool call_scatters(const struct call *call);
bool call_gathers(const struct call *call);

/* Whether data goes from the one rank to the other; and where it is on this rank, if that is `from`, and `to`. */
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

/* There is always one. */
static inline size_t count_pieces(size_t bytes, size_t piece_bytes)
{
    return bytes ? (bytes - 1) / piece_bytes + 1 : 1;
}

/* These two do nothing where there is nothing to do. */
void stream_copy(void *stream, void *to, const void *from, size_t bytes);
void stream_reduce(void *stream, const struct call *call, struct reduce_args *args);

/* Has the stream put a premultiplied sum's scalar at `to`. */
void stream_put_scalar(void *stream, const struct call *call, void *to);

/* ---- station.c ---- */

/* A station opens in steps, between which its ranks exchange offers. They leave the device. */
tutti_status context_open(struct device_context *context, struct team *team, tutti_device device,
                          struct device_info *own);
tutti_status context_alloc_staging(struct device_context *context, uint64_t comm_id, const struct device_info *infos,
                                   struct device_info *own);
bool context_connect(struct device_context *context, const struct device_info *infos);
tutti_status context_set_route(struct device_context *context, bool all_connected);

/* Its streams must have drained. What it holds is given back by a sweep. */
void context_close(struct device_context *context);

/* A driver frees memory only once all streams have drained, and one of them may be waiting for the caller's next call.
 * So this frees nothing unless all stations are idle, and keeps new batches from starting meanwhile. */
void contexts_reclaim(struct engine *engine);
void contexts_count_batch(struct engine *engine, int change);

/* At the start of the engine; and at its stop, or in a forked child. */
void contexts_init(struct engine *engine);
void contexts_forget(struct engine *engine);

void *context_stream(struct device_context *context, bool is_capturing, int substream);

/* Whether the device has run all of its operations. It leaves the device. */
tutti_status context_query(const struct device_context *context, bool waits);

/* ---- circle.c; none of these is called with the engine's lock, but the last two ---- */

size_t ipc_shm_bytes(int ranks);

/* NULL, with a last error, if that fails. */
struct ipc_group *ipc_group_join(const struct team *team, uint64_t comm_id, uint32_t shm);
void ipc_group_leave(struct ipc_group *ipc);

/* A part of contexts_reclaim(): frees the memory that no peer uses any more. */
void ipc_groups_reclaim(struct engine *engine);

/* Whether a later sweep would free some. */
bool ipc_groups_await_peers(struct engine *engine);

/* ---- flags.c: how streams wait for what the driver cannot see ---- */

/* Signals for a stream, which go to it together. */
struct mem_ops {
    const struct work *work;
    void *stream;
    int count;
    bool waits;
    struct mem_op list[MAX_MEM_OPS];
};

void mem_ops_start(struct mem_ops *ops, const struct work *work, void *stream);
void mem_ops_write(struct mem_ops *ops, flag *target, uint64_t value);
void mem_ops_wait(struct mem_ops *ops, flag *target, uint64_t value);
void mem_ops_flush(struct mem_ops *ops);

enum { FLAG_VALUE_BITS = 40 }; /* of a value that is waited for */

/* A wait that a stream is in. */
struct stream_wait {
    enum call_kind kind;
    size_t index; /* of the flag */
    uint64_t wanted, found;
};

/* For the host. The first tells whether the track waits for a flag that does not have its value. */
bool substream_is_blocked(const struct device_context *context, int substream, struct stream_wait *wait);
bool substream_has_moved(const struct device_context *context, int substream);

/* ---- The routes ----
 *
 * A work is enqueued in turns, each of which tells whether it was the last. A turn waits only for what peers signal in
 * earlier turns, so ranks whose turns alternate cannot deadlock even where the driver runs their streams as one. */

bool staged_step(struct work *work, void *stream);
bool forward_step(struct work *work, void *stream);

/* Whether the next turn is the last. A collective's is the exception: it waits for all of its peers' other turns. */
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

/* A collective's post is the address of its work. */
static inline uint64_t message_post(size_t bytes, int peer)
{
    return (bytes + 1) * TUTTI_MAX_RANKS + (uint64_t)peer;
}

/* The host's side of a collective, in place of coll_start() and coll_step(). On a route that the host has no part in,
 * it only compares the ranks' calls. */
enum step host_op_start(struct work *work);
enum step host_op_step(struct work *work);

/* direct.c. The last to arrive enqueues the collective for all, and sets `is_enqueued`, unless their calls differ. */
void direct_arrive(struct work *work);
void direct_withdraw(struct work *work);

/* Pairs the batch's messages where none has its other end outside, and enqueues those. */
void direct_pair(struct work *works);
void direct_copy_pairs(struct work *works);

/* ---- batch.c: the works of a call or a group, linked by `next` ---- */

/* Decides their routes, and returns the first of their stations. It calls no vendor. */
struct device_context *batch_plan(struct work *works);

/* Between these two come the meetings of the direct collectives. */
void batch_begin(struct device_context *contexts, struct work *works);
void batch_end(struct device_context *contexts, struct work *works);

#endif
