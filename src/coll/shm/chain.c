/* A long reduction among several ranks passes down a chain. The first rank stages a chunk, each next one combines its
 * own input with it in place, and those that want the result copy it out. Each NUMA node has one ring for that, so data
 * enters a node once as a partial result, and once as the whole. A broadcast between nodes is the second half alone. */
#include "coll/shm/run.h"

enum { CHUNKS_A_RANK = 4 }; /* with fewer, too much of the time goes into filling the chain */

static size_t input_bytes(const struct shm_team *shm)
{
    const struct call *call = shm->run.call;
    return call->send.bytes * (call->kind == CALL_REDUCE_SCATTER ? (size_t)shm->size : 1);
}

size_t chain_chunk(const struct shm_team *shm, size_t unit)
{
    const struct call *call = shm->run.call;
    /* A chain keeps partial results in the call's own type, which must give the bits of a single pass. */
    bool is_widened = call->type >= TUTTI_FLOAT8_E4M3 && call->type < TUTTI_FLOAT32;
    bool is_exact = call->reducer.op == OP_USER || (call->reducer.op < OP_PREMUL_SUM && !is_widened);
    bool spans_numa_nodes = shm->members[shm->size - 1].numa_leader > 0;
    if (call->kind == CALL_BROADCAST ? !spans_numa_nodes : !is_exact || call->varied || kind_is(call->kind, SCANS))
        return 0;
    size_t ranks = (size_t)shm->size;
    size_t chunk = min_size(input_bytes(shm) / (CHUNKS_A_RANK * ranks), shm->half_bytes / (2 * ranks));
    return chunk < SHORTEST_CHUNK ? 0 : min_size(chunk, LONGEST_CHUNK) / unit * unit;
}

void chain_start(struct shm_team *shm)
{
    struct shm_run *run = &shm->run;
    run->chunk = run->chain_chunk;
    run->ring_chunks = 1U << floor_log2(shm->half_bytes / run->chunk);
    assert(run->ring_chunks * run->chunk <= shm->half_bytes);
    run->readers = (struct rank_range){0, shm->size};
    run->to_collect = chunks_of(run, input_bytes(shm));
    bool broadcasts = run->call->kind == CALL_BROADCAST;
    run->to_stage = shm->rank == (broadcasts ? run->call->root : 0) ? run->to_collect : 0;
    run->to_consume = run->to_collect - run->to_stage;
    run->consumed = broadcasts ? run->to_consume : 0;
    run->present = broadcasts ? shm->size : 0;
}

/* The rank whose step completes a chunk's result. */
static int last_of(const struct shm_team *shm)
{
    return shm->run.call->kind == CALL_BROADCAST ? shm->run.call->root : shm->size - 1;
}

/* The rank whose scratch buffer has the ring of `rank`'s node. */
static int ring_owner(const struct shm_team *shm, int rank)
{
    const struct call *call = shm->run.call;
    int leader = shm->members[rank].numa_leader;
    return call->kind == CALL_BROADCAST && leader == shm->members[call->root].numa_leader ? call->root : leader;
}

/* Valid for this rank's own ring, and after await_count() for `rank`. */
static char *chunk_at(const struct shm_team *shm, int rank, uint32_t chunk)
{
    return shm->members[ring_owner(shm, rank)].rings + (chunk & (shm->run.ring_chunks - 1)) * shm->run.chunk;
}

static size_t chunk_bytes(const struct shm_team *shm, uint32_t chunk)
{
    return min_size(input_bytes(shm) - chunk * shm->run.chunk, shm->run.chunk);
}

/* Publishes this rank's header, unless a declined offer of zero-copy has done so. */
static enum step open_call(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct header *header = header_of(shm, shm->rank);
    if (load_relaxed(&header->sequence) == shm->sequence)
        return STEP_DONE;
    if (!slot_is_free(team))
        return STEP_IDLE;
    if (ring_owner(shm, shm->rank) == shm->rank) {
        enum step room = shm_await_scratch(team, &shm->members[shm->rank].rings);
        if (room != STEP_DONE)
            return room;
        header->rings = own_rings_offset(shm);
    }
    store_relaxed(&header->staged, 1); /* 0 would offer zero-copy */
    store_relaxed(&header->reduced, 0);
    publish_header(shm, header);
    return STEP_MOVED;
}

/* A chunk that `rank` has published implies that its ring owner's header is published and compared. */
static enum step await_count(struct team *team, int rank, const _Atomic uint32_t *count, uint32_t above)
{
    enum step header = await_header(team, rank);
    if (header != STEP_DONE)
        return header;
    return load_acquire(count) > above ? find_rings(team, ring_owner(team->shm, rank)) : wait_for(team, rank);
}

static enum step await_chunk(struct team *team, int rank, uint32_t chunk)
{
    return await_count(team, rank, &header_of(team->shm, rank)->reduced, chunk);
}

static enum step publish_chunks(struct shm_team *shm, uint32_t chunks)
{
    store_release(&header_of(shm, shm->rank)->reduced, chunks); /* pairs with await_count() */
    return STEP_MOVED;
}

static enum step stage(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    uint32_t chunk = run->staged;
    enum step room = await_room(team);
    if (room != STEP_DONE)
        return room;
    call_copy(run->call, chunk_at(shm, shm->rank, chunk), run->call->send.base + chunk * run->chunk,
              chunk_bytes(shm, chunk));
    return publish_chunks(shm, ++run->staged);
}

static enum step combine(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    uint32_t chunk = run->consumed;
    enum step arrival = await_chunk(team, shm->rank - 1, chunk);
    if (arrival != STEP_DONE)
        return arrival;
    const void *inputs[] = {chunk_at(shm, shm->rank - 1, chunk), run->call->send.base + chunk * run->chunk};
    struct kernel_args args = {inputs, 2, .output = chunk_at(shm, shm->rank, chunk),
                               .divisor = shm->rank + 1 == shm->size ? shm->size : 1};
    call_reduce(run->call, &args, chunk_bytes(shm, chunk));
    return publish_chunks(shm, ++run->consumed);
}

/* Finds the next chunk of the result. If all ranks want it, the ring owner of each other NUMA node first copies it into
 * its own ring, and announces chunk c as `staged` = c + 2. */
static enum step await_result(struct team *team, const char **result)
{
    struct shm_team *shm = team->shm;
    const struct shm_run *run = &shm->run;
    int last = last_of(shm), owner = ring_owner(shm, shm->rank);
    uint32_t chunk = run->collected;
    bool is_relayed =
        owner != ring_owner(shm, last) && (run->call->kind == CALL_ALLREDUCE || run->call->kind == CALL_BROADCAST);
    bool is_owner = owner == shm->rank;
    enum step arrival = is_relayed && !is_owner ? await_count(team, owner, &header_of(shm, owner)->staged, chunk + 1)
                                                : await_chunk(team, last, chunk);
    if (arrival != STEP_DONE)
        return arrival;
    if (is_relayed && is_owner) {
        copy_bytes(chunk_at(shm, owner, chunk), chunk_at(shm, last, chunk), chunk_bytes(shm, chunk));
        store_release(&header_of(shm, owner)->staged, chunk + 2); /* pairs with await_count() */
    }
    *result = chunk_at(shm, is_relayed ? owner : last, chunk);
    return STEP_DONE;
}

static enum step collect(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    const struct call *call = run->call;
    size_t first = call->kind == CALL_REDUCE_SCATTER ? (size_t)shm->rank * call->send.bytes : 0;
    bool is_root = call->root == shm->rank;
    bool wants_none = call->kind == CALL_REDUCE
                          ? !is_root
                          : call->kind == CALL_BROADCAST && is_root && call->send.base == call->recv.base;
    size_t end = wants_none ? 0 : first + call->send.bytes;
    size_t at = run->collected * run->chunk, from = max_size(at, first), to = min_size(at + run->chunk, end);
    if (from < to) {
        const char *result;
        enum step arrival = await_result(team, &result);
        if (arrival != STEP_DONE)
            return arrival;
        copy_to_output(run, call->recv.base + (from - first), result + (from - at), to - from);
        if (call->kind != CALL_BROADCAST)
            shm->unfinished = shm->sequence; /* every rank has contributed to this chunk */
    }
    publish_progress(shm, ++run->collected, run->to_collect);
    return STEP_MOVED;
}

/* Publishing chunks goes first, since the later ranks wait for them. */
enum step chain_advance(struct team *team)
{
    struct shm_run *run = &team->shm->run;
    uint32_t passed = run->staged + run->consumed;
    enum step result = run->collected ? STEP_DONE : open_call(team);
    if (result != STEP_DONE)
        return result;
    result = passed == run->to_collect ? STEP_IDLE : run->to_stage ? stage(team) : combine(team);
    enum step collected =
        result != STEP_FAILED && run->collected < run->staged + run->consumed ? collect(team) : STEP_IDLE;
    if (collected == STEP_IDLE && result == STEP_IDLE)
        shm_blame_absent(team, team->shm->sequence);
    return collected == STEP_IDLE ? result : collected;
}
