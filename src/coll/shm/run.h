/* What the methods share: a call's flags, and waiting for those of another rank. */
#ifndef COLL_SHM_RUN_H
#define COLL_SHM_RUN_H

#include "coll/shm/team.h"

enum { SHORTEST_CHUNK = 8 << 10, LONGEST_CHUNK = 64 << 10 };

/* For a call that may not fit a slot. Its roles are already assigned. */
void pipeline_start(struct shm_team *host);
enum step pipeline_step(struct team *team);

/* Wait for half of a lease, and for room in the ring that it holds. */
enum step pipeline_lease(struct team *team, char **start);
enum step pipeline_await_ring(struct team *team);

/* The chunk, in whole units, with which a call would go down a chain; 0 if it does better without. */
size_t chain_chunk(const struct shm_team *host, size_t unit);
void chain_start(struct shm_team *host);
enum step chain_advance(struct team *team);

/* Whether this rank can offer its buffers for an exchange. */
bool lending_prepare(struct shm_team *host);

/* The steps that follow an offer, and the last chunk of a call in which all have offered. */
enum step lending_settle(struct team *team);
enum step lending_end(struct team *team);

/* Tells the readers that a call was given up, and its buffers are the program's again. */
void lending_withdraw(struct shm_team *host);

void host_ask_to_be_woken(struct shm_team *host, struct neighbour *by) __attribute__((cold));

/* A rank that waits through others blames the first that has yet to open that call, if any. */
void host_blame_absent(struct team *team, uint64_t sequence);

/* Whether all others have read the call that last used a slot or a lease. */
enum step host_await_finished(struct team *team, uint64_t sequence);

static inline struct slot *slot_of(const struct shm_team *host, int rank)
{
    return &host->neighbours[rank].block->slots[host->sequence % SLOTS];
}

static inline struct header *header_of(const struct shm_team *host, int rank)
{
    return &slot_of(host, rank)->header;
}

static inline char *slot_payload(struct slot *slot, size_t bytes)
{
    return bytes <= sizeof slot->header.payload ? slot->header.payload : slot->payload;
}

static inline enum step wait_for(struct team *team, int rank)
{
    struct neighbour *neighbour = &team->shm->neighbours[rank];
    team->culprit = neighbour->team_rank;
    if (unlikely(wakeup_is_armed(&team->engine->arena->wakeup)))
        host_ask_to_be_woken(team->shm, neighbour);
    return STEP_IDLE;
}

static inline enum step disagree(struct team *team, int rank)
{
    team->culprit = team->shm->neighbours[rank].team_rank;
    team->failure = TUTTI_ERR_MISMATCH;
    return STEP_FAILED;
}

static inline bool slot_is_free(struct team *team)
{
    uint64_t sequence = team->shm->sequence;
    return likely(team->shm->unfinished + SLOTS > sequence) || host_await_finished(team, sequence - SLOTS) == STEP_DONE;
}

static inline void publish_header(const struct shm_team *host, struct header *header)
{
    header->signature = host->run.signature;
    store_release(&header->sequence, host->sequence); /* pairs with await_header() */
}

static ALWAYS_INLINE enum step await_header(struct team *team, int rank)
{
    const struct shm_team *host = team->shm;
    const struct header *header = header_of(host, rank);
    if (load_acquire(&header->sequence) != host->sequence)
        return wait_for(team, rank);
    return likely(header->signature == host->run.signature) ? STEP_DONE : disagree(team, rank);
}

/* A rank's own part comes first, since it needs no waiting, and so that no two ranks read the same source at once. */
static inline int source_at(const struct shm_team *host, int index)
{
    const struct rank_range *sources = &host->run.sources;
    int rank = (sources->end - sources->first < host->size ? sources->first : host->rank) + index;
    return rank < host->size ? rank : rank - host->size;
}

/* A rank whose header we have seen has finished all earlier calls. */
static inline void note_sources_seen(struct shm_team *host)
{
    const struct rank_range *sources = &host->run.sources;
    bool lacks_own = host->rank < sources->first || host->rank >= sources->end;
    if (sources->end - sources->first + lacks_own == host->size)
        host->unfinished = host->sequence;
}

static inline uint32_t chunks_of(const struct host_run *run, size_t bytes)
{
    return bytes <= run->chunk ? 1 : (uint32_t)((bytes + run->chunk - 1) / run->chunk);
}

static ALWAYS_INLINE void deliver(const struct host_run *run, char *to, const char *from, size_t bytes)
{
    if (unlikely(run->streams))
        kernels->copy_streaming(to, from, bytes);
    else
        call_copy(run->call, to, from, bytes);
}

static inline void mark_consumed(struct shm_team *host, uint32_t chunks, uint32_t of)
{
    uint64_t mark = chunks < of ? host->sequence << 32 | chunks : (host->sequence + 1) << 32;
    store_release(&host->own->consumed, mark); /* pairs with the loads of those who would overwrite what we read */
}

#endif
