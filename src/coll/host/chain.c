/* A long reduction among several ranks passes down a chain. The first rank stages a chunk, each next one combines its
 * own input with it in place, and those that want the result copy it out. So a partial result moves between cores once
 * for each rank, and between NUMA nodes once for each, and the host has one ring to keep in its caches. */
#include "coll/host/run.h"

enum { CHUNKS_A_RANK = 4 }; /* with fewer, too much of the time goes into filling the chain */

static size_t input_bytes(const struct host_team *host)
{
    const struct call *call = host->run.call;
    return call->send.bytes * (call->kind == CALL_REDUCE_SCATTER ? (size_t)host->size : 1);
}

/* Whether the element type holds a partial result, so that the bits are those of a single pass. */
static bool combines_in_steps(const struct call *call)
{
    bool is_widened = call->type >= TUTTI_FLOAT8_E4M3 && call->type < TUTTI_FLOAT32;
    return call->reducer.op == OP_USER || (call->reducer.op < OP_PREMUL_SUM && !is_widened);
}

size_t chain_chunk(const struct host_team *host, size_t unit)
{
    const struct call *call = host->run.call;
    size_t ranks = (size_t)host->size;
    if (ranks < 3 || call->varied || call->kind == CALL_SCAN || call->kind == CALL_EXSCAN || !combines_in_steps(call))
        return 0;
    size_t chunk = min_size(input_bytes(host) / (CHUNKS_A_RANK * ranks), host->half_bytes / (2 * ranks));
    return chunk < SHORTEST_CHUNK ? 0 : min_size(chunk, LONGEST_CHUNK) / unit * unit;
}

void chain_start(struct host_team *host)
{
    struct host_run *run = &host->run;
    run->chunk = run->chain_chunk;
    run->ring = 1U << (63 - __builtin_clzll(host->half_bytes / run->chunk));
    run->readers = (struct rank_range){0, host->size};
    run->to_collect = chunks_of(run, input_bytes(host));
    run->to_stage = host->rank == 0 ? run->to_collect : 0;
    run->to_take = run->to_collect - run->to_stage;
}

static char *link_of(const struct host_team *host, uint32_t chunk)
{
    return host->neighbours[0].cells + (chunk & (host->run.ring - 1)) * host->run.chunk;
}

static size_t chunk_bytes(const struct host_team *host, uint32_t chunk)
{
    return min_size(input_bytes(host) - chunk * host->run.chunk, host->run.chunk);
}

/* A rank that offered its buffers in vain has opened the call already. */
static enum step open_call(struct team *team)
{
    struct host_team *host = team->host;
    struct header *header = header_of(host, host->rank);
    if (load_relaxed(&header->sequence) == host->sequence)
        return STEP_DONE;
    if (!slot_is_free(team))
        return STEP_IDLE;
    enum step room = host->rank == 0 ? pipeline_lease(team, &host->neighbours[0].cells) : STEP_DONE;
    if (room != STEP_DONE)
        return room;
    header->cells = host->rank == 0 ? arena_offset(host->neighbours[0].cells) : 0;
    store_relaxed(&header->staged, 1);
    store_relaxed(&header->reduced, 0);
    publish_header(host, header);
    return STEP_MOVED;
}

static enum step await_chunk(struct team *team, int rank, uint32_t chunk)
{
    enum step header = await_header(team, rank);
    if (header != STEP_DONE)
        return header;
    return load_acquire(&header_of(team->host, rank)->reduced) > chunk ? STEP_DONE : wait_for(team, rank);
}

static enum step pass_on(struct host_team *host, uint32_t chunks)
{
    store_release(&header_of(host, host->rank)->reduced, chunks); /* pairs with await_chunk() */
    return STEP_MOVED;
}

static enum step stage(struct team *team)
{
    struct host_team *host = team->host;
    struct host_run *run = &host->run;
    uint32_t chunk = run->staged;
    enum step room = chunk - run->freed < run->ring ? STEP_DONE : pipeline_await_ring(team);
    if (room != STEP_DONE)
        return room;
    call_copy(run->call, link_of(host, chunk), run->call->send.base + chunk * run->chunk, chunk_bytes(host, chunk));
    return pass_on(host, ++run->staged);
}

static enum step combine(struct team *team)
{
    struct host_team *host = team->host;
    struct host_run *run = &host->run;
    uint32_t chunk = run->taken;
    enum step arrival = await_chunk(team, host->rank - 1, chunk);
    if (arrival != STEP_DONE)
        return arrival;
    if (chunk == 0) /* the ranks before this one have compared their headers with the first */
        host->neighbours[0].cells = host->neighbours[0].arena + header_of(host, 0)->cells;
    const void *inputs[] = {link_of(host, chunk), run->call->send.base + chunk * run->chunk};
    struct kernel_job job = {inputs, 2, .output = link_of(host, chunk),
                             .divisor = host->rank + 1 == host->size ? host->size : 1};
    call_reduce(run->call, &job, chunk_bytes(host, chunk));
    return pass_on(host, ++run->taken);
}

static enum step collect(struct team *team)
{
    struct host_team *host = team->host;
    struct host_run *run = &host->run;
    const struct call *call = run->call;
    size_t first = call->kind == CALL_REDUCE_SCATTER ? (size_t)host->rank * call->send.bytes : 0;
    size_t end = call->kind == CALL_REDUCE && call->root != host->rank ? 0 : first + call->send.bytes;
    size_t at = run->collected * run->chunk, from = max_size(at, first), to = min_size(at + run->chunk, end);
    if (from < to) {
        enum step arrival = await_chunk(team, host->size - 1, run->collected);
        if (arrival != STEP_DONE)
            return arrival;
        deliver(run, call->recv.base + (from - first), link_of(host, run->collected) + (from - at), to - from);
        host->unfinished = host->sequence;
    }
    mark_consumed(host, ++run->collected, run->to_collect);
    return STEP_MOVED;
}

/* Passing chunks on goes first, since the later ranks wait for it. */
enum step chain_advance(struct team *team)
{
    struct host_run *run = &team->host->run;
    uint32_t passed = run->staged + run->taken;
    enum step result = passed ? STEP_DONE : open_call(team);
    if (result != STEP_DONE)
        return result;
    result = passed == run->to_collect ? STEP_IDLE : run->to_stage ? stage(team) : combine(team);
    if (result == STEP_FAILED || run->collected == run->staged + run->taken)
        return result;
    enum step collected = collect(team);
    return collected == STEP_IDLE ? result : collected;
}
