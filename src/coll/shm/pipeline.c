/* A rank stages its input chunk by chunk, and takes each chunk from its sources. A large reduction takes two shots:
 * each rank reduces one slice, and then collects the others. */
#include "coll/shm/run.h"

#include <string.h>

enum {
    TWO_SHOTS_FROM = 8 << 10, /* bytes that a rank would have to read from others in one shot */
    CHUNKS_A_STEP = 32,
};
static const uint32_t all_chunks = UINT32_MAX;

struct portion {
    char *start;
    size_t bytes;
};

/* ---- Where the data is ---- */

static ALWAYS_INLINE struct portion portion_of(const struct host_run *run, const struct blocks *side, int block,
                                               uint32_t chunk)
{
    size_t skip = chunk * run->chunk, end = block_bytes(side, block);
    if (run->slice) {
        skip += (size_t)block * run->slice;
        end = min_size(end, (size_t)(block + 1) * run->slice);
        block = 0;
    }
    return skip < end ? (struct portion){block_start(side, block) + skip, min_size(end - skip, run->chunk)}
                      : (struct portion){0};
}

/* Where sizes are private, each cell opens with that of its block. */
static size_t prefix_bytes(const struct call *call)
{
    return call_has_private_sizes(call) ? sizeof(size_t) : 0;
}

static char *cell_of(const struct shm_team *host, int rank, int cell)
{
    return host->neighbours[rank].cells + (size_t)cell * host->neighbours[rank].stride;
}

/* Lines that a rank has just read are cheaper for it to write than those that the other has, hence the swap. */
static char *chunk_of(const struct shm_team *host, int rank, int cell, uint32_t chunk)
{
    const struct host_run *run = &host->run;
    bool is_swapped = run->swaps && (chunk & run->ring);
    char *start = is_swapped ? cell_of(host, !rank, run->deals ? rank : 0) : cell_of(host, rank, cell);
    return start + (chunk & (run->ring - 1)) * run->chunk;
}

/* A reduced slice replaces one of its inputs, whose lines the reducer has just pulled into its cache. They then cross
 * between cores once each way, where a buffer of the reducer's own would cross twice. */
static char *reduced_chunk_of(const struct shm_team *host, int rank, uint32_t chunk)
{
    if (unlikely(host->run.lending == LENDING_AGREED))
        return host->neighbours[rank].output + (size_t)rank * host->run.slice + chunk * host->run.chunk;
    return chunk_of(host, rank + 1 == host->size ? 0 : rank + 1, rank, chunk);
}

static size_t longest_block(const struct shm_team *host, const struct blocks *side)
{
    size_t longest = side->counts ? 0 : host->run.slice ? host->run.slice : side->bytes;
    for (int rank = 0; side->counts && rank < host->size; rank++)
        longest = max_size(longest, block_bytes(side, rank));
    return longest;
}

/* ---- Staging ---- */

enum step pipeline_await_ring(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    uint32_t freed = run->swaps ? run->taken : run->to_collect ? run->collected : run->staged;
    for (int rank = run->readers.first; !run->swaps && rank < run->readers.end; rank++) {
        if (rank == host->rank)
            continue;
        int64_t theirs = (int64_t)(load_acquire(&host->neighbours[rank].block->consumed) - (host->sequence << 32));
        if (theirs + run->ring <= run->staged)
            return wait_for(team, rank);
        freed = theirs < freed ? (uint32_t)theirs : freed;
    }
    run->freed = freed;
    return run->staged - freed < run->ring ? STEP_DONE : STEP_IDLE;
}

/* The half that was used last is still in the caches, so it serves again if it is known to be free. */
SHORT_PATH enum step pipeline_lease(struct team *team, char **start)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    if (!run->lease && !(run->lease = lease_find(host))) {
        team->failure = TUTTI_ERR_MEMORY;
        return STEP_FAILED;
    }
    uint64_t *last_used = run->lease->last_used;
    int half = last_used[1] < last_used[0];
    if (host->unfinished > last_used[!half])
        half = !half;
    else if (host->unfinished <= last_used[half] && host_await_finished(team, last_used[half]) != STEP_DONE)
        return STEP_IDLE;
    last_used[half] = host->sequence;
    *start = run->lease->start + (size_t)half * run->lease->half_bytes;
    return STEP_DONE;
}

/* Finds room for this rank's cells: beside the header, in the slot, or in a lease. */
static ALWAYS_INLINE enum step place_cells(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    struct neighbour *own = &host->neighbours[host->rank];
    struct slot *slot = slot_of(host, host->rank);
    if (!slot_is_free(team))
        return STEP_IDLE;

    size_t longest = min_size(longest_block(host, &run->call->send), run->ring * run->chunk);
    size_t prefix = prefix_bytes(run->call), bytes = (prefix + longest) * (run->deals ? (size_t)host->size : 1);
    if (bytes <= sizeof slot->payload) {
        own->cells = slot_payload(slot, bytes) + prefix;
        own->stride = prefix + longest;
        return STEP_DONE;
    }
    enum step room = pipeline_lease(team, &own->cells);
    if (room != STEP_DONE)
        return room;
    prefix = round_up(prefix, CACHE_LINE);
    own->cells += prefix;
    own->stride = prefix + round_up(longest, CACHE_LINE);
    return STEP_DONE;
}

static void open_header(struct shm_team *host)
{
    struct header *header = header_of(host, host->rank);
    header->cells = arena_offset(host->engine->arena, host->neighbours[host->rank].cells);
    header->stride = (uint32_t)host->neighbours[host->rank].stride;
    store_relaxed(&header->reduced, 0);
    publish_header(host, header);
}

/* It has cells all the same, in case another rank has nothing to offer. */
static enum step offer(struct team *team)
{
    struct shm_team *host = team->shm;
    struct header *header = header_of(host, host->rank);
    enum step room = place_cells(team);
    if (room != STEP_DONE)
        return room;
    header->offer = host->run.offer;
    store_relaxed(&header->is_withdrawn, false);
    store_relaxed(&header->staged, 0);
    open_header(host);
    host->run.lending = LENDING_OFFERED;
    return STEP_MOVED;
}

static ALWAYS_INLINE enum step stage(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    const struct call *call = run->call;
    uint32_t chunk = run->staged;
    bool opens = chunk == 0 && run->lending == NOT_LENDING;
    enum step room = opens ? place_cells(team) : chunk - run->freed < run->ring ? STEP_DONE : pipeline_await_ring(team);
    if (room != STEP_DONE)
        return room;

    for (int cell = 0; cell < (run->deals ? host->size : 1); cell++) {
        if (run->deals && cell == host->rank)
            continue;
        struct portion portion = portion_of(run, &call->send, cell, chunk);
        if (portion.bytes)
            call_copy(call, chunk_of(host, host->rank, cell, chunk), portion.start, portion.bytes);
        if (chunk == 0 && prefix_bytes(call))
            memcpy(cell_of(host, host->rank, cell) - sizeof(size_t), &(size_t){block_bytes(&call->send, cell)},
                   sizeof(size_t));
    }
    run->staged++;
    store_release(&header_of(host, host->rank)->staged,
                  run->staged < run->to_stage ? run->staged : all_chunks); /* pairs with take() */
    if (opens)
        open_header(host);
    return STEP_MOVED;
}

/* ---- Taking ---- */

static ALWAYS_INLINE enum step read_header(struct team *team, int rank)
{
    struct shm_team *host = team->shm;
    const struct host_run *run = &host->run;
    const struct call *call = run->call;
    size_t sent;
    if (rank != host->rank) {
        enum step arrival = await_header(team, rank);
        if (arrival != STEP_DONE)
            return arrival;
        const struct header *header = header_of(host, rank);
        if (unlikely(!load_acquire(&header->staged)))
            return wait_for(team, rank);
        host->neighbours[rank].cells = host->neighbours[rank].arena + header->cells;
        host->neighbours[rank].stride = header->stride;
    }
    if (likely(!prefix_bytes(call)))
        return STEP_DONE;
    if (rank == host->rank)
        sent = block_bytes(&call->send, rank);
    else
        memcpy(&sent, cell_of(host, rank, run->deals ? host->rank : 0) - sizeof sent, sizeof sent);
    return sent == block_bytes(&call->recv, rank) ? STEP_DONE : disagree(team, rank);
}

static ALWAYS_INLINE void reduce(struct shm_team *host, uint32_t chunk, size_t bytes)
{
    const struct host_run *run = &host->run;
    const struct call *call = run->call;
    struct kernel_args args = {host->inputs, run->sources.end, .stream = run->streams, .divisor = run->sources.end,
                               .scales = call->reducer.scales};
    if (!run->slice || run->to_collect)
        args.output = portion_of(run, &call->recv, run->slice ? host->rank : 0, chunk).start;
    if (run->slice && !run->to_collect)
        args.output = reduced_chunk_of(host, host->rank, chunk);
    else if (run->slice && call->kind == CALL_ALLREDUCE && run->lending != LENDING_AGREED)
        args.second_output = reduced_chunk_of(host, host->rank, chunk);
    call_reduce(call, &args, bytes);
}

static ALWAYS_INLINE enum step take(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    const struct call *call = run->call;
    uint32_t chunk = run->taken;
    int cell = run->deals ? host->rank : 0, count = run->sources.end - run->sources.first;
    bool reduces = call->reducer.op != OP_NONE;

    for (; run->taken_from < count; run->taken_from++) {
        int rank = source_at(host, run->taken_from);
        if (run->lending == LENDING_AGREED) {
            /* All is there to be read. */
        } else if (chunk == 0) {
            enum step header = read_header(team, rank);
            if (header != STEP_DONE)
                return header;
        } else if (rank != host->rank && load_acquire(&header_of(host, rank)->staged) <= chunk) {
            return wait_for(team, rank);
        }
        char *from =
            rank == host->rank ? portion_of(run, &call->send, cell, chunk).start : chunk_of(host, rank, cell, chunk);
        if (reduces) {
            host->inputs[rank] = from;
            continue;
        }
        struct portion to = portion_of(run, &call->recv, run->gathers ? rank : 0, chunk);
        if (to.bytes && to.start != from)
            deliver(run, to.start, from, to.bytes);
    }
    size_t bytes = reduces && count ? portion_of(run, &call->send, cell, chunk).bytes : 0;
    if (bytes)
        reduce(host, chunk, bytes);
    note_sources_seen(host);
    run->taken_from = 0;
    run->taken++;
    if (run->slice)
        store_release(&header_of(host, host->rank)->reduced, run->taken); /* pairs with collect() */
    if (!run->to_collect && run->lending != LENDING_AGREED)
        mark_consumed(host, run->taken, run->to_take);
    return STEP_MOVED;
}

static enum step collect(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    for (; run->collected_from < host->size - 1; run->collected_from++) {
        int rank = (host->rank + 1 + run->collected_from) % host->size;
        if (load_acquire(&header_of(host, rank)->reduced) <= run->collected)
            return wait_for(team, rank);
        struct portion to = portion_of(run, &run->call->recv, rank, run->collected);
        if (to.bytes)
            deliver(run, to.start, reduced_chunk_of(host, rank, run->collected), to.bytes);
    }
    run->collected_from = 0;
    run->collected++;
    if (run->lending != LENDING_AGREED)
        mark_consumed(host, run->collected, run->to_collect);
    return STEP_MOVED;
}

/* ---- The whole ---- */

/* The later stages go first, while their data is warm, but staging keeps a chunk ahead so that no reader runs dry.
 * A chunk is staged before its output is written, which may be in the same place. */
static ALWAYS_INLINE enum step advance(struct team *team)
{
    struct host_run *run = &team->shm->run;
    bool stages = run->staged < run->to_stage;
    bool is_ahead = run->staged > run->taken + 1;
    enum step result = stages && !is_ahead ? stage(team) : STEP_IDLE;
    if (result == STEP_IDLE && run->collected < run->taken && run->to_collect)
        result = collect(team);
    if (result == STEP_IDLE && run->taken < run->to_take && (run->taken < run->staged || !stages))
        result = take(team);
    return result == STEP_IDLE && stages && is_ahead ? stage(team) : result;
}

static bool is_chained(const struct host_run *run)
{
    return run->chain_chunk && run->lending < LENDING_AGREED;
}

static bool is_through(const struct host_run *run)
{
    return run->taken == run->to_take && run->staged == run->to_stage && run->collected == run->to_collect;
}

enum step pipeline_step(struct team *team)
{
    struct host_run *run = &team->shm->run;
    for (int chunks = 0; chunks < CHUNKS_A_STEP; chunks++) {
        enum step step = run->lending == LENDING_DUE       ? offer(team)
                         : run->lending == LENDING_OFFERED ? lending_settle(team)
                         : is_through(run)                 ? lending_end(team)
                         : is_chained(run)                 ? chain_advance(team)
                                                           : advance(team);
        if (step == STEP_DONE || (step == STEP_MOVED && run->lending < LENDING_AGREED && is_through(run))) {
            run->lending = NOT_LENDING;
            shm_coll_stop(team);
            return STEP_DONE;
        }
        if (step != STEP_MOVED)
            return step == STEP_IDLE && chunks ? STEP_MOVED : step;
    }
    return STEP_MOVED;
}

/* The cut uses only what all ranks know. */
void pipeline_start(struct shm_team *host)
{
    struct host_run *run = &host->run;
    run->slice = run->to_collect = run->staged = run->taken = run->collected = run->freed = 0;
    run->collected_from = 0;
    const struct call *call = run->call;
    size_t ranks = (size_t)host->size, operand = call->reducer.operand_bytes;
    size_t unit = CACHE_LINE % operand ? operand : CACHE_LINE;
    if ((call->kind == CALL_ALLREDUCE || (call->kind == CALL_REDUCE && ranks > 2)) && ranks > 1 &&
        call->send.bytes > SLOT_BYTES && call->send.bytes >= TWO_SHOTS_FROM / (ranks - 1)) {
        run->slice = round_up((call->send.bytes + ranks - 1) / ranks, unit);
        run->sources = run->readers = (struct rank_range){0, host->size};
        run->deals = true;
    }
    size_t sent = longest_block(host, &call->send), received = longest_block(host, &call->recv);
    size_t known = call_has_private_sizes(call) ? SIZE_MAX : max_size(sent, received);
    size_t cell = (host->half_bytes / (run->deals ? ranks : 1) - (prefix_bytes(call) ? CACHE_LINE : 0)) & -CACHE_LINE;

    /* Each chunk costs a flag's crossing. That pays only where readers would otherwise idle, or cells are swapped. */
    bool is_exchange = run->slice || call->kind == CALL_ALLREDUCE || call->kind == CALL_REDUCE_SCATTER ||
                       call->kind == CALL_ALLGATHER || call->kind == CALL_ALLTOALL;
    run->swaps = ranks == 2 && is_exchange && !run->slice && !call->varied;
    size_t wanted = max_size(is_exchange && !run->swaps ? known : known / 4, SHORTEST_CHUNK);
    size_t chunk = min_size(round_up(min_size(wanted, ranks == 2 ? LONGEST_CHUNK / 2 : LONGEST_CHUNK), unit), cell / 4);
    run->chunk = max_size(chunk / unit, 1) * unit;
    run->ring = run->swaps ? 2 : 1U << (63 - __builtin_clzll(cell / run->chunk));

    run->to_stage = run->readers.end ? chunks_of(run, sent) : 0;
    run->to_take = run->sources.end ? chunks_of(run, received) : 0;
    if (run->slice && (call->kind == CALL_ALLREDUCE || call->root == host->rank))
        run->to_collect = run->to_take;

    size_t output = run->slice ? call->recv.bytes : run->gathers ? received * ranks : received;
    size_t writers =
        call->kind == CALL_REDUCE || call->kind == CALL_GATHER ? 1 : ranks - (call->kind == CALL_BROADCAST);
    run->streams = !call->is_packed && call->send.base != call->recv.base &&
                   output * writers > host->engine->machine.shared_cache_bytes / 2;
    run->lending = is_exchange && lending_prepare(host) ? LENDING_DUE : NOT_LENDING;
    run->chain_chunk = ranks > 2 ? chain_chunk(host, unit) : 0;
    if (run->chain_chunk && run->lending == NOT_LENDING)
        chain_start(host);
    else if (!run->to_take)
        mark_consumed(host, 0, 0);
    if (!run->to_take && !run->to_stage)
        run->to_take = 1; /* of nothing: an exscan on one rank */
}
