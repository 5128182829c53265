/* The shared memory behind a communicator's collectives on one host, and who may still be using it. */
#ifndef COLL_SHM_TEAM_H
#define COLL_SHM_TEAM_H

#include "coll/shm/shm.h"
#include "link/link.h"

enum { SLOTS = 8, SLOT_BYTES = 1024, SECTION_RANKS = 16 };

/* Where a rank's buffers are in its heap. */
struct offer {
    uint64_t send, recv;
};

/* Opens a rank's part in a call. It has one writer, and brings a short payload in the same cache line. */
struct header {
    _Atomic uint64_t sequence; /* of the call; written last */
    uint64_t signature;
    _Atomic uint32_t staged, reduced; /* chunks so far; none staged means an offer */
    uint32_t cells, stride;           /* where in the writer's arena its data is, and the distance between cells */
    union {
        char payload[CACHE_LINE / 2];
        struct {
            struct offer offer;
            atomic_bool is_withdrawn;
        };
    };
};

/* Calls take slots in turn, so none needs a closing barrier. */
struct slot {
    _Alignas(LINE_PAIR) struct header header;
    _Alignas(LINE_PAIR) char payload[SLOT_BYTES];
};

/* One rank's, in its arena. */
struct shm_block {
    /* How far it has read: the low half of a call's sequence number, above the chunks of that call. */
    _Alignas(LINE_PAIR) _Atomic uint64_t consumed;

    _Alignas(LINE_PAIR) _Atomic uint64_t sleepers; /* that wait for this rank: a bit for each, modulo 64 */
    _Atomic uint32_t generation;                   /* changes when the rank leaves */
    uint32_t next_spare;
    struct slot slots[SLOTS];
};

/* Room to stage more than a slot holds. A call takes one half, while the other may still be read. */
struct lease {
    struct list in_all;
    struct shm_team *tenant; /* the last to use it, or NULL */
    char *start;
    size_t half_bytes;
    uint64_t last_used[2]; /* by the call of this number */
};

struct neighbour {
    struct shm_block *block;
    struct peer *peer;
    char *arena;
    uint32_t generation;
    int team_rank;
    int node_leader;   /* the first of the consecutive ranks that share its NUMA node */
    uint32_t asked_at; /* our wakeup's state when we last asked it to wake us */

    /* From its header in the current call. */
    char *cells, *output; /* the latter only if it lends its buffers */
    size_t stride;
};

struct rank_range {
    int first, end;
};

/* One call. Each rank stages its input in one cell for all readers, or deals it into a cell for each. A cell is a ring
 * of chunks, and all the counts here are of chunks. */
struct host_run {
    const struct call *call;
    uint64_t signature;
    struct rank_range sources, readers; /* of this rank; both may include it */
    bool deals, gathers;                /* whether send and recv have a block for each rank */
    size_t slot_bytes;                  /* what a rank stages; more than a slot holds means a pipeline */
    bool slot_is_due;
    int taken_from; /* ranks, in the current chunk */
    int present;    /* ranks, as far as host_blame_absent() has looked */
    enum { ONLY_ROUND, TO_LEADERS, FROM_LEADERS } round;

    /* A pipeline's. */
    bool streams;
    bool swaps; /* two ranks exchange their cells after each lap of the ring */
    size_t chunk;
    size_t slice;       /* of a reduction in two shots, the bytes that each rank reduces; else 0 */
    size_t chain_chunk; /* if it goes down a chain, unless all lend their buffers; else 0 */
    uint32_t ring;
    uint32_t to_stage, to_take, to_collect;
    uint32_t staged, taken, collected;
    uint32_t freed; /* by all readers */
    int collected_from;
    struct lease *lease;
    enum lending { NOT_LENDING, LENDING_DUE, LENDING_OFFERED, LENDING_DECLINED, LENDING_AGREED, LENDING_READ } lending;
    struct offer offer;
};

struct shm_team {
    struct engine *engine;
    int rank, size;
    struct shm_block *own;
    uint64_t sequence;   /* of the current call, from 1 */
    uint64_t unfinished; /* all other ranks are known to have read all of the calls before this one */
    bool must_look_again, has_sections;
    struct host_run run;
    struct call from_leader;

    size_t half_bytes;                  /* of a lease; the same on all ranks */
    _Atomic(struct lease *) idle_lease; /* kept between calls, unless another team takes it */
    struct list in_retired;
    const void **inputs;
    struct neighbour neighbours[]; /* this rank too */
};

/* The first call that a rank has not read to its end. It is never far from `near`. */
static inline uint64_t block_unfinished(const struct shm_block *block, uint64_t near)
{
    uint32_t low = (uint32_t)(load_acquire(&block->consumed) >> 32); /* pairs with mark_consumed() */
    return near + (uint64_t)(int32_t)(low - (uint32_t)near);
}

/* Never waits for a peer. NULL, with a last error, if the arena is full. Give it back through host->idle_lease. */
struct lease *lease_find(struct shm_team *host);

#endif
