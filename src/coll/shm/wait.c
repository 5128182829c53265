/* Waiting for the other ranks of a host to finish reading. Nothing here blocks: STEP_IDLE means to poll again. */
#include "coll/shm/run.h"

/* Whoever clears this rank's bit wakes it, so a request holds until the state of our wakeup changes. */
void shm_request_wakeup(struct shm_team *shm, struct shm_member *by)
{
    uint32_t state = atomic_load(&shm->engine->arena->wakeup.state);
    if (by->asked_at != state) {
        by->asked_at = state;
        atomic_fetch_or(&by->ctrl->sleeper_bits[shm->rank / 64], 1ULL << shm->rank % 64);
        atomic_fetch_or(&by->ctrl->sleepers, 1ULL << shm->rank / 64);
        fence(); /* pairs with notify_progress(): that rank sees the bit, or our next poll sees its progress */
        shm->must_poll_again = true;
    }
}

enum step shm_map_rings(struct team *team, int rank)
{
    struct shm_member *member = &team->shm->members[rank];
    uint64_t offset = header_of(team->shm, rank)->rings;
    engine_lock(team->engine);
    bool is_mapped = arena_at(member->arena, offset - offset % LINE_PAIR, LINE_PAIR);
    engine_unlock(team->engine);
    if (!is_mapped) {
        team->failure = TUTTI_ERR_MEMORY;
        return STEP_FAILED;
    }
    member->rings = arena_mapped_at(member->arena, offset);
    return STEP_DONE;
}

void shm_blame_absent(struct team *team, uint64_t sequence)
{
    struct shm_team *shm = team->shm;
    for (int *rank = &shm->run.present; *rank < shm->size; ++*rank) {
        const struct shm_member *other = &shm->members[*rank];
        if (*rank != shm->rank &&
            load_relaxed(&slot_at(other->ctrl, slot_offset(shm->slots, sequence))->header.sequence) < sequence) {
            team->culprit = other->team_rank;
            return;
        }
    }
}

enum step shm_await_finished(struct team *team, uint64_t sequence)
{
    struct shm_team *shm = team->shm;
    uint64_t unfinished = shm->sequence;
    for (int rank = 0; rank < shm->size; rank++) {
        if (rank == shm->rank)
            continue;
        uint64_t theirs = ctrl_unfinished(shm->members[rank].ctrl, sequence);
        if (theirs <= sequence)
            return wait_for(team, rank);
        unfinished = min_size(unfinished, theirs);
    }
    shm->unfinished = unfinished;
    return STEP_DONE;
}

enum step shm_await_ring(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    uint32_t freed = run->swaps ? run->consumed : run->to_collect ? run->collected : run->staged;
    for (int rank = run->readers.first; !run->swaps && rank < run->readers.end; rank++) {
        if (rank == shm->rank)
            continue;
        int64_t theirs = (int64_t)(load_acquire(&shm->members[rank].ctrl->progress) - (shm->sequence << 32));
        if (theirs + run->ring_chunks <= run->staged)
            return wait_for(team, rank);
        freed = theirs < freed ? (uint32_t)theirs : freed;
    }
    run->freed = freed;
    return run->staged - freed < run->ring_chunks ? STEP_DONE : STEP_IDLE;
}

/* Prefers the half that was used last, which is still in the caches, if it is known to be free. */
SHORT_PATH enum step shm_await_scratch(struct team *team, char **start)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    if (!run->scratch && !(run->scratch = scratch_acquire(shm))) {
        team->failure = TUTTI_ERR_MEMORY;
        return STEP_FAILED;
    }
    uint64_t *last_used = run->scratch->last_used;
    int half = last_used[1] < last_used[0];
    if (shm->unfinished > last_used[!half])
        half = !half;
    else if (shm->unfinished <= last_used[half] && shm_await_finished(team, last_used[half]) != STEP_DONE)
        return STEP_IDLE;
    assert(run->scratch->owner == shm && last_used[half] < shm->unfinished);
    last_used[half] = shm->sequence;
    *start = run->scratch->start + (size_t)half * run->scratch->half_bytes;
    return STEP_DONE;
}
