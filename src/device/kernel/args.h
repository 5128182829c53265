/* What the host and the kernels share: the arguments of a launch, and the layout of the memory that both use. */
#ifndef DEVICE_KERNEL_ARGS_H
#define DEVICE_KERNEL_ARGS_H

#include "kernel/types.h"

#ifdef __CUDACC__
typedef uint64_t flag;
#else
typedef _Atomic uint64_t flag;
#endif

typedef uint64_t device_address;

struct device_span {
    device_address start;
    uint64_t bytes;
};

enum {
    MAX_IPC_RANKS = 32, /* of a host. A set of them is a bit mask, by local rank */
    PACK_BYTES = 16,    /* of one load or store */
    BLOCK_THREADS = 512,
    SLOTS = 2, /* of a FIFO, and of a lane through the host */
    HANDLE_BYTES = 64,
};

/* A lane is a sequence of one rank's operations that runs in order, beside its other lanes. Collectives use lane 0.
 * Messages through the host share a few by their distance, sends the odd ones. Those in FIFOs have two for each peer.
 */
enum { HOST_LANE_PAIRS = 8, HOST_LANES = 1 + 2 * HOST_LANE_PAIRS, LANES = HOST_LANES + 2 * MAX_IPC_RANKS };

/* ---- Device memory ---- */

/* A rank has a FIFO of each kind from each peer, on each channel. Channel c belongs to block c of every launch. */
enum fifo_kind { FIFO_INPUTS, FIFO_RESULTS, FIFO_MESSAGES, FIFO_KINDS };

struct slot_header {
    flag number; /* of the piece in the slot, from 1 */
    uint64_t signature, block_bytes;
    device_address reference; /* of the piece in the sender's buffer, or 0 if it is in the slot */
    uint64_t scalar;          /* the sender's, in a premultiplied sum */
};

/* One rank's words of the FIFOs to and from one peer. Each is polled by the rank that has it. */
struct fifo {
    struct slot_header headers[SLOTS];
    flag credits;    /* how many of this rank's pieces the peer has consumed */
    flag is_revoked; /* the peer has failed, so its references may no longer be read */

    /* This rank's own. They outlast a launch, so a graph can be replayed. */
    uint64_t sent, received;
} __attribute__((aligned(128)));

/* All 0 between launches. */
struct lane_state {
    flag ended_blocks, ended_ops;
    flag filled_blocks[SLOTS];
};

/* What the blocks of one rank share. */
struct rank_state {
    flag has_failed, mismatches;
    struct lane_state lanes[LANES];
};

/* ---- Pinned memory ---- */

enum wait_class { WAITS_IN_COLLECTIVE, WAITS_IN_MESSAGE, WAIT_CLASSES };

/* A wait is reported as one word. From its low bits up: 1, 1 + the local rank or 0 for the host, the kind, the size. */
enum { WAIT_PEER_SHIFT = 1, WAIT_KIND_SHIFT = 8, WAIT_BYTES_SHIFT = 16 };

/* The device sets `post` once it has filled a slot. The host clears it, and sets `done`, once it has used it. */
struct slot_flags {
    flag post, done;
};

struct mismatch {
    flag wait; /* set last */
    uint64_t is_same_call, sent_bytes;
};

enum { WAITS_FOR_SPANS = 1 }; /* added to the address in host_words.work */

/* Between a rank's device and its proxy thread. */
struct host_words {
    struct slot_flags slots[HOST_LANES][SLOTS];
    flag work;       /* the forwarded collective that the device has reached; the host clears it */
    flag has_spans;  /* the host has written that collective's spans */
    uint64_t scalar; /* that collective's, if it is on the device */

    flag must_abort;
    flag waits[WAIT_CLASSES], has_moved[WAIT_CLASSES]; /* the kernel sets these, and the host clears them */
    struct mismatch mismatch;
};

/* Each lane has its slots in turn. One of lane 0 has a half for the input, and a half for the result. */
struct host_slots {
    device_address start;
    uint32_t half_bytes, message_bytes;
};

INLINE device_address host_slot(struct host_slots slots, int lane, uint64_t piece, bool is_result)
{
    uint64_t slot = piece % SLOTS, half = slots.half_bytes;
    if (lane == 0)
        return slots.start + (2 * slot + is_result) * half;
    return slots.start + SLOTS * 2 * half + ((uint64_t)(lane - 1) * SLOTS + slot) * slots.message_bytes;
}

/* An allocation that one rank lets the other processes of its host map. */
struct exported {
    flag start, bytes;          /* kernels refer to it only while `bytes` is not 0 */
    flag is_offered;            /* peers map it while this is set, which is until the last reference has been read */
    flag mapped[MAX_IPC_RANKS]; /* by each peer: its own address for `start`, or one of the states below */
    uint64_t id;                /* as in struct pointer_info */
    char handle[HANDLE_BYTES];
};

enum { IMPORT_NONE, IMPORT_OPENING, IMPORT_REFUSED };

/* ---- Arguments ---- */

enum { REDUCE_PREMUL_SUM = TUTTI_OP_COUNT, REDUCE_COPY };

/* An operation is cut into pieces, and each piece passes up to four stages. */
enum stage {
    STAGE_NONE,
    STAGE_PUSH,           /* from the send buffer to the peers' FIFOs */
    STAGE_RECEIVE,        /* from each FIFO to its block of the recv buffer */
    STAGE_REDUCE,         /* from all FIFOs into one result, for the recv buffer and the peers */
    STAGE_REDUCE_TO_HOST, /* the same, but into a slot of the host */
    STAGE_FROM_HOST,      /* from that slot to the recv buffer and the peers */
    STAGE_GATHER,         /* the peers' results to the recv buffer */
    STAGE_UPLOAD,         /* all blocks of the send buffer to a slot of the host */
    STAGE_DOWNLOAD,       /* and from there to the recv buffer */
};
enum { MAX_STAGES = 4 };

enum block_layout {
    BLOCKS_STRIDED, /* block i has `bytes`, at i * stride */
    BLOCKS_SLICED,  /* the buffer has `bytes`, in slices of `stride` */
    BLOCKS_BY_HOST, /* strided, and a step takes the blocks of one host's ranks */
    BLOCKS_LISTED,  /* as spans in the arguments: those of the send side, then those of the recv side */
    BLOCKS_PINNED,  /* the same, in pinned memory */
};

struct kernel_side {
    device_address base;
    uint64_t stride;
    uint32_t blocks;        /* that an upload or a download moves; elsewhere, the hosts whose blocks a piece has */
    uint32_t same_address;  /* the peers that may read it in place, at this rank's address */
    uint32_t export_number; /* 1 + the index of the export that others may read it through, or 0 */
};

struct kernel_op {
    struct kernel_side send, recv;
    uint64_t bytes, signature;
    uint64_t scalar; /* or its address */
    uint64_t post;   /* what tells the host of a slot */
    uint32_t pieces, piece_bytes;
    uint32_t chunk_bytes; /* one thread block's part of a piece */
    uint32_t slot_bytes;  /* a message has fewer channels than a collective, and so longer slots */

    uint32_t peers;            /* that exchange a first header with this rank, whether or not they have data */
    uint32_t push_to, sources; /* who gets this rank's input, and whose inputs it takes */
    uint32_t targets, owners;  /* who gets this rank's result, and whose results it gathers */

    uint32_t output_blocks; /* that a failure fills */
    uint32_t kept_block;    /* 1 + the one of those that is in place from the start, or 0 */

    uint16_t rank, spans;    /* offsets in the arguments */
    uint16_t next, position; /* 1 + the index of the lane's next operation, or 0; and how many come before this one */
    uint8_t lane, first_channel, channels;
    uint8_t stages[MAX_STAGES], layout, fifo;
    uint8_t kind, type, op, widening;
    bool has_device_scalar;
    bool gathers_own_input; /* a broadcast's root has every slice, so no peer's failure can spoil it */
};

struct kernel_rank {
    struct rank_state *state;
    const int32_t *ranks_by_host; /* in device memory */

    /* In pinned memory. */
    struct host_words *host;
    const struct device_span *spans;
    const struct exported *exports;
    struct host_slots slots;

    uint32_t team_size, slot_bytes;
    uint8_t local, local_count, channels;
    device_address staging[MAX_IPC_RANKS]; /* each local rank's FIFOs, then their slots. A launch drops the unused. */
};

/* The arguments of the general kernel: its operations, and then what they refer to by offset. It is built for two
 * sizes, since a launch takes longer with more. */
enum { SHORT_ARGS_BYTES = 4096, LONG_ARGS_BYTES = 32760 };
enum { MAX_OPS = LONG_ARGS_BYTES / sizeof(struct kernel_op) };

struct launch_args {
    uint64_t op_count;
    struct kernel_op ops[1];
};

/* An allreduce whose ranks are all in one launch needs no FIFO. */
struct allreduce_args {
    uint64_t bytes;
    int type, op, ranks;
    device_address inputs[MAX_IPC_RANKS], outputs[MAX_IPC_RANKS];
    uint64_t scalars[MAX_IPC_RANKS];
};

/* Enumerator, name, and the bytes of its argument. */
#define KERNELS(X)                               \
    X(KERNEL_SHORT, run_short, SHORT_ARGS_BYTES) \
    X(KERNEL_LONG, run_long, LONG_ARGS_BYTES)    \
    X(KERNEL_ALLREDUCE, run_allreduce, sizeof(struct allreduce_args))

enum kernel { KERNELS(TUTTI_ENUMERATOR) KERNEL_COUNT };

#endif
