/* The ranks of a communicator on one host, and the shared memory of their collectives. Each rank has a control segment
 * with a ring of slots for short calls, and borrows a scratch buffer for long ones. */
#ifndef COLL_SHM_TEAM_H
#define COLL_SHM_TEAM_H

#include "coll/shm/shm.h"
#include "link/link.h"

enum { SLOTS = 8, SLOT_BYTES = 1024, SECTION_RANKS = 16 };

/* Where a rank's buffers are in its shared heap, for zero-copy. */
struct heap_offsets {
    uint64_t send, recv;
};

/* Announces a rank's part in a call. Only that rank writes it. A short payload shares its cache line. */
struct header {
    _Atomic uint64_t sequence; /* of the call; written last */
    uint64_t signature;
    _Atomic uint32_t staged, reduced; /* chunks so far; `staged` is 0 in an offer of zero-copy */
    uint64_t rings : 40, stride : 24; /* the offset of the first ring in the writer's arena, and the rings' spacing */
    union {
        char payload[CACHE_LINE / 2];
        struct {
            struct heap_offsets offsets;
            atomic_bool is_withdrawn;
        };
    };
};

/* Call n uses slot n % SLOTS, so a rank can start a call while others still read its last. */
struct slot {
    _Alignas(LINE_PAIR) struct header header;
    _Alignas(LINE_PAIR) char payload[SLOT_BYTES];
};

/* In a host's arena, this follows a segment's last slot. The first rank to finish a call may leave its output here for
 * the others: SLOT_BYTES in each segment, from that of rank 0 on. Only rank 0's sequence numbers are used. */
struct shared_result {
    _Atomic uint64_t claimed;   /* the last call whose result a rank has undertaken to write */
    _Atomic uint64_t published; /* the last call whose result is whole */
    _Alignas(CACHE_LINE) char payload[SLOT_BYTES];
};

/* The start of a rank's control segment, in its own arena or in its host's. */
struct shm_ctrl {
    /* How far this rank has read: the low 32 bits of a call's sequence number, above a count of that call's chunks. */
    _Alignas(LINE_PAIR) _Atomic uint64_t progress;

    _Alignas(LINE_PAIR) _Atomic uint64_t sleepers; /* a bit for each word of `sleeper_bits` that may not be 0 */
    _Atomic uint32_t generation;                   /* changes when the rank leaves */
    atomic_bool has_stopped;                       /* a call has failed, so the rank reads nothing more */
    bool is_used;                                  /* by this team or an earlier one */
    _Atomic uint64_t wake_socket;                  /* as in the process's wakeup */
    _Atomic double pinged_at;                      /* see shm_claim_ping() */
    uint64_t next_free;                            /* an offset */
    _Atomic uint64_t sleeper_bits[TUTTI_MAX_HOST_RANKS / 64]; /* the ranks that wait for this one */
};

/* Where a segment's slots are, from its struct shm_ctrl. In a process's own arena they follow it. A host's arena has
 * the same slot of many segments side by side, so that a call reads a few pages, and not one for each rank. */
struct slot_layout {
    size_t first, stride;
};

static inline size_t slot_offset(struct slot_layout layout, uint64_t sequence)
{
    return layout.first + sequence % SLOTS * layout.stride;
}

static inline struct slot *slot_at(struct shm_ctrl *ctrl, size_t offset)
{
    return (struct slot *)((char *)ctrl + offset);
}

static inline size_t shared_result_offset(struct slot_layout layout)
{
    return layout.first + SLOTS * layout.stride;
}

static inline struct shared_result *shared_result_at(struct shm_ctrl *ctrl, struct slot_layout layout)
{
    return (struct shared_result *)((char *)ctrl + shared_result_offset(layout));
}

/* A buffer for staging more than a slot holds. A call uses one half, while readers may still be in the other. */
struct scratch {
    struct list in_all;
    struct shm_team *owner; /* the team that used it last, or NULL */
    char *start;
    uint64_t offset; /* of `start` in its arena */
    size_t half_bytes;
    uint64_t last_used[2]; /* the sequence number of the last call in each half */
};

/* What this process has taken from one arena. Needs the engine's lock. */
struct shm_pool {
    struct arena_view *arena;
    bool is_host_arena;
    struct slot_layout slots;
    int references;           /* teams that have not been left; and the engine, to the pool of its own arena */
    uint64_t first_free_ctrl; /* an offset */
    struct list retired, scratch_buffers;
    int scratch_count;
};

struct shm_member {
    struct shm_ctrl *ctrl;
    struct peer *peer; /* in a host's arena, NULL until the team is retired, and perhaps then too */
    struct arena_view *arena;
    uint32_t generation;
    int team_rank;
    int numa_leader;   /* the first of the consecutive ranks that share its NUMA node */
    uint32_t asked_at; /* our wakeup's state at our last shm_request_wakeup() to this rank */

    /* From the rank's header in the current call. */
    char *rings, *output; /* `output` only with zero-copy */
    size_t stride;
};

struct rank_range {
    int first, end;
};

/* The state of one call. A rank stages its input in one ring of chunks for all its readers or, if it scatters, in a
 * ring for each. It then consumes the chunks of its sources. All counts here are of chunks. */
struct shm_run {
    const struct call *call;
    uint64_t signature;
    struct rank_range sources, readers; /* of this rank; both may include it */
    bool scatters, gathers;             /* whether send and recv have a block for each rank */
    size_t slot_bytes;                  /* what a rank stages; more than a slot holds means a pipeline */
    bool slot_is_due;
    int sources_done; /* in the current chunk */
    int present;      /* ranks that shm_blame_absent() has found in the call */
    enum { ONLY_ROUND, SHARED_ROUND, TO_LEADERS, FROM_LEADERS } round;

    /* Only for a pipeline. */
    bool streams;
    bool swaps; /* two ranks exchange their rings after each lap */
    size_t chunk;
    size_t slice;       /* of a reduction in two shots, the bytes that each rank reduces; else 0 */
    size_t chain_chunk; /* the chunk size of a chain, which runs unless zero-copy is agreed; else 0 */
    uint32_t ring_chunks;
    uint32_t to_stage, to_consume, to_collect;
    uint32_t staged, consumed, collected;
    uint32_t freed; /* by all readers */
    int collected_from;
    struct scratch *scratch;
    enum zero_copy {
        ZERO_COPY_OFF,
        ZERO_COPY_WANTED,
        ZERO_COPY_OFFERED,
        ZERO_COPY_DECLINED,
        ZERO_COPY_AGREED,
        ZERO_COPY_READ
    } zero_copy;
    struct heap_offsets offsets;
};

struct shm_team {
    struct engine *engine;
    int rank, size;
    struct shm_ctrl *own;
    uint64_t own_offset; /* in its arena */
    uint64_t sequence;   /* of the current call, from 1 */
    size_t slot_offset;  /* of that call */
    struct slot_layout slots;
    uint64_t unfinished; /* all other ranks are known to have read all of the calls before this one */
    bool must_poll_again;
    enum { COMBINE_BY_ALL, COMBINE_BY_FIRST, COMBINE_BY_LEADERS } combining; /* who reads all slots of a call */
    bool is_oversubscribed; /* its ranks outnumber their CPUs; unlike the engine's flag, the same on all ranks */
    struct shm_run run;
    struct call from_leader;

    size_t half_bytes;                      /* of a scratch buffer; the same on all ranks */
    _Atomic(struct scratch *) idle_scratch; /* kept between calls; another team may take it */
    struct shm_pool *pool;
    bool is_linked; /* to all other ranks, as zero-copy needs */
    struct list in_retired;
    int left; /* once it is retired: the ranks below this are known to have left */
    const void **inputs;
    struct shm_member members[]; /* this rank too */
};

/* A handle has the generation of a control segment above its offset. */
static inline uint64_t ctrl_offset(uint64_t handle)
{
    return (uint64_t)(uint32_t)handle * LINE_PAIR;
}

bool shm_member_has_closed(const struct shm_member *member);

/* The sequence number of the first call that a rank has not read to its end. `near` supplies the high 32 bits. */
static inline uint64_t ctrl_unfinished(const struct shm_ctrl *ctrl, uint64_t near)
{
    uint32_t low = (uint32_t)(load_acquire(&ctrl->progress) >> 32); /* pairs with publish_progress() */
    return near + (uint64_t)(int32_t)(low - (uint32_t)near);
}

/* Never waits for a peer. NULL, with a last error, if the arena is full. */
struct scratch *scratch_acquire(struct shm_team *shm);

static inline void scratch_release(struct shm_team *shm)
{
    if (shm->run.scratch)
        store_release(&shm->idle_scratch, shm->run.scratch); /* pairs with scratch_acquire() and take_from_owner() */
    shm->run.scratch = NULL;
}

#endif
