/* Buffers from tutti_mem_alloc() need no staging. A rank that has such buffers offers them in its header, and waits for
 * the other headers. If all ranks offer, they read each other's buffers directly; otherwise all stage as usual. */
#include "coll/shm/run.h"

enum {
    ZERO_COPY_FROM = 16 << 10
}; /* bytes of the larger buffer; less is quicker to stage than to wait for its readers */

static size_t side_bytes(const struct shm_team *shm, const struct blocks *side, bool has_blocks)
{
    return side->bytes * (has_blocks && !shm->run.slice ? (size_t)shm->size : 1);
}

bool zero_copy_prepare(struct shm_team *shm)
{
    struct shm_run *run = &shm->run;
    const struct call *call = run->call;
    size_t sent = side_bytes(shm, &call->send, run->scatters), received = side_bytes(shm, &call->recv, run->gathers);
    bool overwrites_input = !run->slice && call->send.base == call->recv.base &&
                            (call->kind == CALL_ALLREDUCE || call->kind == CALL_ALLTOALL);
    if (!load_relaxed(&shm->engine->heap.buffers) || call->varied || call->is_packed || call->kind == CALL_REDUCE ||
        shm->size == 1 || max_size(sent, received) < ZERO_COPY_FROM || overwrites_input)
        return false;
    engine_lock(shm->engine);
    run->offsets.send = heap_offset(shm->engine, call->send.base, sent);
    run->offsets.recv = run->slice ? heap_offset(shm->engine, call->recv.base, received) : run->offsets.send;
    engine_unlock(shm->engine);
    return run->offsets.send && run->offsets.recv;
}

/* A peer's heap comes with its link. No rank has finished the call, so none can have left in good order. */
static bool link_to_all(struct team *team)
{
    struct shm_team *shm = team->shm;
    shm->is_linked = true;
    engine_lock(team->engine);
    for (int rank = 0; rank < shm->size; rank++) {
        struct peer *peer = team_peer(team, shm->members[rank].team_rank);
        if (peer_arena(peer))
            continue;
        peer_connect(peer, true);
        team->culprit = shm->members[rank].team_rank;
        shm->is_linked = false;
    }
    engine_unlock(team->engine);
    return shm->is_linked;
}

static bool map_buffers(struct team *team, int rank)
{
    struct shm_team *shm = team->shm;
    const struct shm_run *run = &shm->run;
    struct shm_member *member = &shm->members[rank];
    struct arena_view *arena = peer_arena(team_peer(team, member->team_rank));
    struct heap_offsets offsets = header_of(shm, rank)->offsets;
    size_t sent = side_bytes(shm, &run->call->send, run->scatters);
    member->stride = run->slice ? run->slice : run->call->send.bytes;
    return heap_at(arena, offsets.send, sent, &member->rings) == TUTTI_OK &&
           heap_at(arena, offsets.recv, sent, &member->output) == TUTTI_OK;
}

enum step zero_copy_negotiate(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    for (; run->sources_done < shm->size; run->sources_done++) {
        enum step header = await_header(team, run->sources_done);
        if (header != STEP_DONE)
            return header;
        if (load_relaxed(&header_of(shm, run->sources_done)->staged))
            break;
    }
    if (run->sources_done == shm->size && unlikely(!shm->is_linked) && !link_to_all(team))
        return STEP_IDLE;
    run->zero_copy = run->sources_done == shm->size ? ZERO_COPY_AGREED : ZERO_COPY_DECLINED;
    run->sources_done = 0;
    if (run->zero_copy == ZERO_COPY_DECLINED) {
        if (run->chain_chunk)
            chain_start(shm);
        return STEP_MOVED;
    }

    bool is_mapped = true;
    engine_lock(team->engine);
    for (int rank = 0; rank < shm->size && is_mapped; rank++)
        is_mapped = rank == shm->rank || map_buffers(team, rank);
    engine_unlock(team->engine);
    if (!is_mapped) {
        team->failure = TUTTI_ERR_MEMORY;
        return STEP_FAILED;
    }
    run->staged = run->to_stage;
    run->ring_chunks = 1U << 31;
    return STEP_MOVED;
}

enum step zero_copy_end(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    if (run->zero_copy == ZERO_COPY_READ)
        return shm_await_finished(team, shm->sequence);

    fence(); /* pairs with shm_coll_stop(): if we read data changed after a cancel, we see is_withdrawn */
    for (int rank = 0; rank < shm->size; rank++)
        if (load_relaxed(&header_of(shm, rank)->is_withdrawn))
            return wait_for(team, rank); /* until the communicator's failure arrives */
    publish_progress(shm, 0, 0);
    run->zero_copy = ZERO_COPY_READ;
    return STEP_MOVED;
}
