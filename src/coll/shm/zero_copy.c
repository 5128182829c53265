/* Buffers from Tutti's allocator need no staging. A rank that has them offers them in its header, and waits for the
 * other headers. If all offer, they read each other's buffers in place of cells; if not, it stages after all. */
#include "base/heap.h"
#include "coll/shm/run.h"

enum { LENT_FROM = 16 << 10 }; /* bytes of the larger buffer; less is quicker to stage than to wait for its readers */

static size_t side_bytes(const struct shm_team *host, const struct blocks *side, bool has_blocks)
{
    return side->bytes * (has_blocks && !host->run.slice ? (size_t)host->size : 1);
}

bool lending_prepare(struct shm_team *host)
{
    struct host_run *run = &host->run;
    const struct call *call = run->call;
    size_t sent = side_bytes(host, &call->send, run->deals), received = side_bytes(host, &call->recv, run->gathers);
    bool overwrites_input = !run->slice && call->send.base == call->recv.base &&
                            (call->kind == CALL_ALLREDUCE || call->kind == CALL_ALLTOALL);
    if (!load_relaxed(&host->engine->heap.buffers) || call->varied || call->is_packed || call->kind == CALL_REDUCE ||
        host->size == 1 || max_size(sent, received) < LENT_FROM || overwrites_input)
        return false;
    engine_lock(host->engine);
    run->offer.send = heap_offset(host->engine, call->send.base, sent);
    run->offer.recv = run->slice ? heap_offset(host->engine, call->recv.base, received) : run->offer.send;
    engine_unlock(host->engine);
    return run->offer.send && run->offer.recv;
}

static bool borrow(struct shm_team *host, int rank)
{
    const struct host_run *run = &host->run;
    struct neighbour *lender = &host->neighbours[rank];
    struct peer *peer = lender->peer;
    struct offer offer = header_of(host, rank)->offer;
    size_t sent = side_bytes(host, &run->call->send, run->deals);
    lender->stride = run->slice ? run->slice : run->call->send.bytes;
    return peer_map(peer, offer.send, sent, &lender->cells) == TUTTI_OK &&
           peer_map(peer, offer.recv, sent, &lender->output) == TUTTI_OK;
}

enum step lending_settle(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    for (; run->taken_from < host->size; run->taken_from++) {
        enum step header = await_header(team, run->taken_from);
        if (header != STEP_DONE)
            return header;
        if (load_relaxed(&header_of(host, run->taken_from)->staged))
            break;
    }
    run->lending = run->taken_from == host->size ? LENDING_AGREED : LENDING_DECLINED;
    run->taken_from = 0;
    if (run->lending == LENDING_DECLINED) {
        if (run->chain_chunk)
            chain_start(host);
        return STEP_MOVED;
    }

    bool is_mapped = true;
    engine_lock(team->engine);
    for (int rank = 0; rank < host->size && is_mapped; rank++)
        is_mapped = rank == host->rank || borrow(host, rank);
    engine_unlock(team->engine);
    if (!is_mapped) {
        team->failure = TUTTI_ERR_MEMORY;
        return STEP_FAILED;
    }
    run->staged = run->to_stage;
    run->ring = 1U << 31;
    return STEP_MOVED;
}

enum step lending_end(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    if (run->lending == LENDING_READ)
        return host_await_finished(team, host->sequence);

    fence(); /* pairs with lending_withdraw(): if we read what a lender wrote after giving up, we see that it did */
    for (int rank = 0; rank < host->size; rank++)
        if (load_relaxed(&header_of(host, rank)->is_withdrawn))
            return wait_for(team, rank); /* until we hear why */
    mark_consumed(host, 0, 0);
    run->lending = LENDING_READ;
    return STEP_MOVED;
}

void lending_withdraw(struct shm_team *host)
{
    store_relaxed(&header_of(host, host->rank)->is_withdrawn, true);
    fence();
}
