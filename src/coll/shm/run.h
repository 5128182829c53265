/* What the shared-memory algorithms have in common: headers, and waiting for another rank's flags. */
#ifndef COLL_SHM_RUN_H
#define COLL_SHM_RUN_H

#include "coll/shm/team.h"

enum { SHORTEST_CHUNK = 8 << 10, LONGEST_CHUNK = 64 << 10 };

/* For a call that may not fit a slot. Its sources and readers are already set. */
void pipeline_start(struct shm_team *shm);
enum step pipeline_step(struct team *team);

/* These wait until half of a scratch buffer is free, and until the ring has room for another chunk. */
enum step shm_await_scratch(struct team *team, char **start);
enum step shm_await_ring(struct team *team);

/* The chunk size, in whole units, with which the call would run as a chain; 0 if a chain would be slower. */
size_t chain_chunk(const struct shm_team *shm, size_t unit);
void chain_start(struct shm_team *shm);
enum step chain_advance(struct team *team);

/* Whether this rank's buffers allow zero-copy. If so, sets run->offsets. */
bool zero_copy_prepare(struct shm_team *shm);

/* zero_copy_negotiate() follows this rank's offer. zero_copy_end() follows the last chunk, if all ranks offered. */
enum step zero_copy_negotiate(struct team *team);
enum step zero_copy_end(struct team *team);

/* The slow part of find_rings(). */
enum step shm_map_rings(struct team *team, int rank) __attribute__((cold));

void shm_request_wakeup(struct shm_team *shm, struct shm_member *by) __attribute__((cold));

/* Sets team->culprit to the first rank that has not started call `sequence`, if any: the others only wait for it. */
void shm_blame_absent(struct team *team, uint64_t sequence);

/* STEP_DONE once all other ranks have finished reading call `sequence`. */
enum step shm_await_finished(struct team *team, uint64_t sequence);

static inline struct slot *slot_of(const struct shm_team *shm, int rank)
{
    return slot_at(shm->members[rank].ctrl, shm->slot_offset);
}

static inline struct header *header_of(const struct shm_team *shm, int rank)
{
    return &slot_of(shm, rank)->header;
}

static inline char *slot_payload(struct slot *slot, size_t bytes)
{
    return bytes <= sizeof slot->header.payload ? slot->header.payload : slot->payload;
}

static inline enum step wait_for(struct team *team, int rank)
{
    struct shm_member *member = &team->shm->members[rank];
    team->culprit = member->team_rank;
    if (unlikely(wakeup_is_armed(&team->engine->arena->wakeup)))
        shm_request_wakeup(team->shm, member);
    return STEP_IDLE;
}

static inline enum step fail_mismatch(struct team *team, int rank)
{
    team->culprit = team->shm->members[rank].team_rank;
    team->failure = TUTTI_ERR_MISMATCH;
    return STEP_FAILED;
}

static inline bool slot_is_free(struct team *team)
{
    uint64_t sequence = team->shm->sequence;
    return likely(team->shm->unfinished + SLOTS > sequence) || shm_await_finished(team, sequence - SLOTS) == STEP_DONE;
}

static ALWAYS_INLINE enum step await_room(struct team *team)
{
    const struct shm_run *run = &team->shm->run;
    return run->staged - run->freed < run->ring_chunks ? STEP_DONE : shm_await_ring(team);
}

static inline void publish_header(const struct shm_team *shm, struct header *header)
{
    assert(load_relaxed(&header->sequence) < shm->sequence && shm->unfinished + SLOTS > shm->sequence);
    header->signature = shm->run.signature;
    store_release(&header->sequence, shm->sequence); /* pairs with await_header() */
}

static ALWAYS_INLINE enum step await_header(struct team *team, int rank)
{
    const struct shm_team *shm = team->shm;
    const struct header *header = header_of(shm, rank);
    if (load_acquire(&header->sequence) != shm->sequence)
        return wait_for(team, rank);
    return likely(header->signature == shm->run.signature) ? STEP_DONE : fail_mismatch(team, rank);
}

/* Sets the member's `rings` from its header, which has arrived. */
static ALWAYS_INLINE enum step find_rings(struct team *team, int rank)
{
    struct shm_member *member = &team->shm->members[rank];
    member->rings = arena_mapped_at(member->arena, header_of(team->shm, rank)->rings);
    return likely(member->rings) ? STEP_DONE : shm_map_rings(team, rank);
}

/* The offset in the arena of this rank's rings, which are in its scratch buffer or else in its slot. */
static inline uint64_t own_rings_offset(const struct shm_team *shm)
{
    const struct scratch *scratch = shm->run.scratch;
    const char *rings = shm->members[shm->rank].rings;
    return scratch ? scratch->offset + (uint64_t)(rings - scratch->start)
                   : shm->own_offset + (uint64_t)(rings - (const char *)shm->own);
}

/* Ranks start at their own data, which needs no waiting, and so that no two read the same source at once. */
static inline int source_at(const struct shm_team *shm, int index)
{
    const struct rank_range *sources = &shm->run.sources;
    int rank = (sources->end - sources->first < shm->size ? sources->first : shm->rank) + index;
    return rank < shm->size ? rank : rank - shm->size;
}

/* A rank whose header we have seen has finished all earlier calls. If that is every rank, all earlier slots are
 * free. */
static inline void note_sources_seen(struct shm_team *shm)
{
    const struct rank_range *sources = &shm->run.sources;
    bool lacks_own = shm->rank < sources->first || shm->rank >= sources->end;
    if (sources->end - sources->first + lacks_own == shm->size)
        shm->unfinished = shm->sequence;
}

static inline uint32_t chunks_of(const struct shm_run *run, size_t bytes)
{
    return bytes <= run->chunk ? 1 : (uint32_t)((bytes + run->chunk - 1) / run->chunk);
}

static ALWAYS_INLINE void copy_to_output(const struct shm_run *run, char *to, const char *from, size_t bytes)
{
    if (unlikely(run->streams))
        kernels->copy_streaming(to, from, bytes);
    else
        call_copy(run->call, to, from, bytes);
}

static inline void publish_progress(struct shm_team *shm, uint32_t chunks, uint32_t of)
{
    uint64_t mark = chunks < of ? shm->sequence << 32 | chunks : (shm->sequence + 1) << 32;
    assert((int64_t)(mark - load_relaxed(&shm->own->progress)) >= 0);
    store_release(&shm->own->progress, mark); /* pairs with ctrl_unfinished() and shm_await_ring() */
}

#endif
