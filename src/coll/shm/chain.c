/* A long reduction among several ranks passes down a chain. The first rank stages a chunk, each next one combines its
 * own input with it in place, and those that want the result copy it out. Each NUMA node has one ring for that, so data
 * enters a node once as a partial result, and once as the whole. A broadcast between nodes is the second half alone. */
#include "coll/shm/run.h"

enum { CHUNKS_A_RANK = 4 }; /* with fewer, too much of the time goes into filling the chain */

static size_t input_bytes(const struct shm_team *host)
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

static bool suits(const struct shm_team *host)
{
    const struct call *call = host->run.call;
    if (call->kind == CALL_BROADCAST)
        return host->neighbours[host->size - 1].node_leader > 0;
    return (call->kind == CALL_ALLREDUCE || call->kind == CALL_REDUCE || call->kind == CALL_REDUCE_SCATTER) &&
           !call->varied && combines_in_steps(call);
}

size_t chain_chunk(const struct shm_team *host, size_t unit)
{
    size_t ranks = (size_t)host->size;
    if (!suits(host))
        return 0;
    size_t chunk = min_size(input_bytes(host) / (CHUNKS_A_RANK * ranks), host->half_bytes / (2 * ranks));
    return chunk < SHORTEST_CHUNK ? 0 : min_size(chunk, LONGEST_CHUNK) / unit * unit;
}

void chain_start(struct shm_team *host)
{
    struct host_run *run = &host->run;
    run->chunk = run->chain_chunk;
    run->ring = 1U << (63 - __builtin_clzll(host->half_bytes / run->chunk));
    run->readers = (struct rank_range){0, host->size};
    run->to_collect = chunks_of(run, input_bytes(host));
    bool broadcasts = run->call->kind == CALL_BROADCAST;
    run->to_stage = host->rank == (broadcasts ? run->call->root : 0) ? run->to_collect : 0;
    run->to_take = run->to_collect - run->to_stage;
    run->taken = broadcasts ? run->to_take : 0;
    run->present = broadcasts ? host->size : 0;
}

/* The rank after which a chunk is whole. */
static int last_of(const struct shm_team *host)
{
    return host->run.call->kind == CALL_BROADCAST ? host->run.call->root : host->size - 1;
}

/* The rank whose lease holds the ring of `rank`'s node. */
static int keeper_of(const struct shm_team *host, int rank)
{
    const struct call *call = host->run.call;
    int leader = host->neighbours[rank].node_leader;
    return call->kind == CALL_BROADCAST && leader == host->neighbours[call->root].node_leader ? call->root : leader;
}

/* Once `rank` has passed on a chunk, its keeper's header is there, and has been compared. */
static char *chunk_at(const struct shm_team *host, int rank, uint32_t chunk)
{
    int keeper = keeper_of(host, rank);
    char *ring = host->neighbours[keeper].arena + header_of(host, keeper)->cells;
    return ring + (chunk & (host->run.ring - 1)) * host->run.chunk;
}

static size_t chunk_bytes(const struct shm_team *host, uint32_t chunk)
{
    return min_size(input_bytes(host) - chunk * host->run.chunk, host->run.chunk);
}

/* A rank that offered its buffers in vain has opened the call already. */
static enum step open_call(struct team *team)
{
    struct shm_team *host = team->shm;
    struct header *header = header_of(host, host->rank);
    if (load_relaxed(&header->sequence) == host->sequence)
        return STEP_DONE;
    if (!slot_is_free(team))
        return STEP_IDLE;
    if (keeper_of(host, host->rank) == host->rank) {
        char *ring;
        enum step room = pipeline_lease(team, &ring);
        if (room != STEP_DONE)
            return room;
        header->cells = arena_offset(team->engine->arena, ring);
    }
    store_relaxed(&header->staged, 1); /* no offer */
    store_relaxed(&header->reduced, 0);
    publish_header(host, header);
    return STEP_MOVED;
}

static enum step await_count(struct team *team, int rank, const _Atomic uint32_t *count, uint32_t above)
{
    enum step header = await_header(team, rank);
    if (header != STEP_DONE)
        return header;
    return load_acquire(count) > above ? STEP_DONE : wait_for(team, rank);
}

static enum step await_chunk(struct team *team, int rank, uint32_t chunk)
{
    return await_count(team, rank, &header_of(team->shm, rank)->reduced, chunk);
}

static enum step pass_on(struct shm_team *host, uint32_t chunks)
{
    store_release(&header_of(host, host->rank)->reduced, chunks); /* pairs with await_count() */
    return STEP_MOVED;
}

static enum step stage(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    uint32_t chunk = run->staged;
    enum step room = chunk - run->freed < run->ring ? STEP_DONE : pipeline_await_ring(team);
    if (room != STEP_DONE)
        return room;
    call_copy(run->call, chunk_at(host, host->rank, chunk), run->call->send.base + chunk * run->chunk,
              chunk_bytes(host, chunk));
    return pass_on(host, ++run->staged);
}

static enum step combine(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    uint32_t chunk = run->taken;
    enum step arrival = await_chunk(team, host->rank - 1, chunk);
    if (arrival != STEP_DONE)
        return arrival;
    const void *inputs[] = {chunk_at(host, host->rank - 1, chunk), run->call->send.base + chunk * run->chunk};
    struct kernel_args args = {inputs, 2, .output = chunk_at(host, host->rank, chunk),
                               .divisor = host->rank + 1 == host->size ? host->size : 1};
    call_reduce(run->call, &args, chunk_bytes(host, chunk));
    return pass_on(host, ++run->taken);
}

/* Finds a whole chunk. If all want it, the keeper of a far node copies it over the partial one, and counts it in
 * `staged`, from 1. */
static enum step await_whole(struct team *team, const char **whole)
{
    struct shm_team *host = team->shm;
    const struct host_run *run = &host->run;
    int last = last_of(host), keeper = keeper_of(host, host->rank);
    uint32_t chunk = run->collected;
    bool is_relayed =
        keeper != keeper_of(host, last) && (run->call->kind == CALL_ALLREDUCE || run->call->kind == CALL_BROADCAST);
    bool is_keeper = keeper == host->rank;
    enum step arrival = is_relayed && !is_keeper
                            ? await_count(team, keeper, &header_of(host, keeper)->staged, chunk + 1)
                            : await_chunk(team, last, chunk);
    if (arrival != STEP_DONE)
        return arrival;
    if (is_relayed && is_keeper) {
        copy_bytes(chunk_at(host, keeper, chunk), chunk_at(host, last, chunk), chunk_bytes(host, chunk));
        store_release(&header_of(host, keeper)->staged, chunk + 2); /* pairs with await_count() */
    }
    *whole = chunk_at(host, is_relayed ? keeper : last, chunk);
    return STEP_DONE;
}

static enum step collect(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    const struct call *call = run->call;
    size_t first = call->kind == CALL_REDUCE_SCATTER ? (size_t)host->rank * call->send.bytes : 0;
    bool is_root = call->root == host->rank;
    bool wants_none = call->kind == CALL_REDUCE
                          ? !is_root
                          : call->kind == CALL_BROADCAST && is_root && call->send.base == call->recv.base;
    size_t end = wants_none ? 0 : first + call->send.bytes;
    size_t at = run->collected * run->chunk, from = max_size(at, first), to = min_size(at + run->chunk, end);
    if (from < to) {
        const char *whole;
        enum step arrival = await_whole(team, &whole);
        if (arrival != STEP_DONE)
            return arrival;
        deliver(run, call->recv.base + (from - first), whole + (from - at), to - from);
        if (call->kind != CALL_BROADCAST)
            host->unfinished = host->sequence; /* every rank has had a part in it */
    }
    mark_consumed(host, ++run->collected, run->to_collect);
    return STEP_MOVED;
}

/* Passing chunks on goes first, since the later ranks wait for it. */
enum step chain_advance(struct team *team)
{
    struct host_run *run = &team->shm->run;
    uint32_t passed = run->staged + run->taken;
    enum step result = run->collected ? STEP_DONE : open_call(team);
    if (result != STEP_DONE)
        return result;
    result = passed == run->to_collect ? STEP_IDLE : run->to_stage ? stage(team) : combine(team);
    enum step collected =
        result != STEP_FAILED && run->collected < run->staged + run->taken ? collect(team) : STEP_IDLE;
    if (collected == STEP_IDLE && result == STEP_IDLE)
        host_blame_absent(team, team->shm->sequence);
    return collected == STEP_IDLE ? result : collected;
}
