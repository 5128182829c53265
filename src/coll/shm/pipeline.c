/* A rank stages its input chunk by chunk, and consumes each chunk of its sources. A large reduction takes two shots:
 * each rank reduces one slice (reduce-scatter), and then collects the other slices (allgather). */
#include "coll/shm/run.h"

#include <string.h>

/* Bytes that a rank would have to read from others in one shot. On shared cores, a second shot makes every rank run
 * once more. */
enum { TWO_SHOTS_FROM = 8 << 10, OVERSUBSCRIBED_TWO_SHOTS_FROM = 128 << 10 };
enum { CHUNKS_A_STEP = 32 };
static const uint32_t all_chunks = UINT32_MAX;

struct portion {
    char *start;
    size_t bytes;
};

/* ---- Where the data is ---- */

static ALWAYS_INLINE struct portion portion_of(const struct shm_run *run, const struct blocks *side, int block,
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

/* If only a pair of ranks knows a block's size, the size precedes the ring, so that the reader can compare it. */
static size_t prefix_bytes(const struct call *call)
{
    return call_has_private_sizes(call) ? sizeof(size_t) : 0;
}

static char *ring_of(const struct shm_team *shm, int rank, int block)
{
    return shm->members[rank].rings + (size_t)block * shm->members[rank].stride;
}

/* A rank writes cache lines faster if it was their last reader, so two ranks swap rings after each lap. */
static char *chunk_of(const struct shm_team *shm, int rank, int block, uint32_t chunk)
{
    const struct shm_run *run = &shm->run;
    bool is_swapped = run->swaps && (chunk & run->ring_chunks);
    char *start = is_swapped ? ring_of(shm, !rank, run->scatters ? rank : 0) : ring_of(shm, rank, block);
    return start + (chunk & (run->ring_chunks - 1)) * run->chunk;
}

/* A reduced slice overwrites one of its inputs, which the reducer has just pulled into its cache. Those lines then
 * cross between cores once each way; a buffer of the reducer's own would cross twice. */
static char *reduced_chunk_of(const struct shm_team *shm, int rank, uint32_t chunk)
{
    if (unlikely(shm->run.zero_copy == ZERO_COPY_AGREED))
        return shm->members[rank].output + (size_t)rank * shm->run.slice + chunk * shm->run.chunk;
    return chunk_of(shm, rank + 1 == shm->size ? 0 : rank + 1, rank, chunk);
}

static size_t longest_block(const struct shm_team *shm, const struct blocks *side)
{
    size_t longest = side->counts ? 0 : shm->run.slice ? shm->run.slice : side->bytes;
    for (int rank = 0; side->counts && rank < shm->size; rank++)
        longest = max_size(longest, block_bytes(side, rank));
    return longest;
}

/* ---- Staging ---- */

/* Finds room for this rank's rings: beside the header, in the slot, or in a scratch buffer. */
static ALWAYS_INLINE enum step place_rings(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    struct shm_member *own = &shm->members[shm->rank];
    struct slot *slot = slot_of(shm, shm->rank);
    if (!slot_is_free(team))
        return STEP_IDLE;

    size_t longest = min_size(longest_block(shm, &run->call->send), run->ring_chunks * run->chunk);
    size_t prefix = prefix_bytes(run->call), bytes = (prefix + longest) * (run->scatters ? (size_t)shm->size : 1);
    if (bytes <= sizeof slot->payload) {
        own->rings = slot_payload(slot, bytes) + prefix;
        own->stride = prefix + longest;
        return STEP_DONE;
    }
    enum step room = shm_await_scratch(team, &own->rings);
    if (room != STEP_DONE)
        return room;
    prefix = round_up(prefix, CACHE_LINE);
    own->rings += prefix;
    own->stride = prefix + round_up(longest, CACHE_LINE);
    assert(own->stride * (run->scatters ? (size_t)shm->size : 1) <= run->scratch->half_bytes);
    return STEP_DONE;
}

static void open_header(struct shm_team *shm)
{
    struct header *header = header_of(shm, shm->rank);
    header->rings = own_rings_offset(shm);
    header->stride = shm->members[shm->rank].stride;
    store_relaxed(&header->reduced, 0);
    publish_header(shm, header);
}

/* Places rings too, which are needed if another rank declines zero-copy. */
static enum step offer_buffers(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct header *header = header_of(shm, shm->rank);
    enum step room = place_rings(team);
    if (room != STEP_DONE)
        return room;
    header->offsets = shm->run.offsets;
    store_relaxed(&header->is_withdrawn, false);
    store_relaxed(&header->staged, 0);
    open_header(shm);
    shm->run.zero_copy = ZERO_COPY_OFFERED;
    return STEP_MOVED;
}

static ALWAYS_INLINE enum step stage(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    const struct call *call = run->call;
    uint32_t chunk = run->staged;
    bool opens = chunk == 0 && run->zero_copy == ZERO_COPY_OFF;
    enum step room = opens ? place_rings(team) : await_room(team);
    if (room != STEP_DONE)
        return room;

    for (int block = 0; block < (run->scatters ? shm->size : 1); block++) {
        if (run->scatters && block == shm->rank)
            continue;
        struct portion portion = portion_of(run, &call->send, block, chunk);
        if (portion.bytes)
            call_copy(call, chunk_of(shm, shm->rank, block, chunk), portion.start, portion.bytes);
        if (chunk == 0 && prefix_bytes(call))
            memcpy(ring_of(shm, shm->rank, block) - sizeof(size_t), &(size_t){block_bytes(&call->send, block)},
                   sizeof(size_t));
    }
    run->staged++;
    assert(run->staged <= run->to_stage && run->staged - run->freed <= run->ring_chunks);
    store_release(&header_of(shm, shm->rank)->staged,
                  run->staged < run->to_stage ? run->staged : all_chunks); /* pairs with consume() */
    if (opens)
        open_header(shm);
    return STEP_MOVED;
}

/* ---- Consuming ---- */

static ALWAYS_INLINE enum step read_header(struct team *team, int rank)
{
    struct shm_team *shm = team->shm;
    const struct shm_run *run = &shm->run;
    const struct call *call = run->call;
    size_t sent;
    if (rank != shm->rank) {
        enum step arrival = await_header(team, rank);
        if (arrival != STEP_DONE)
            return arrival;
        const struct header *header = header_of(shm, rank);
        if (unlikely(!load_acquire(&header->staged)))
            return wait_for(team, rank);
        if (unlikely(find_rings(team, rank) != STEP_DONE))
            return STEP_FAILED;
        shm->members[rank].stride = header->stride;
    }
    if (likely(!prefix_bytes(call)))
        return STEP_DONE;
    if (rank == shm->rank)
        sent = block_bytes(&call->send, rank);
    else
        memcpy(&sent, ring_of(shm, rank, run->scatters ? shm->rank : 0) - sizeof sent, sizeof sent);
    return sent == block_bytes(&call->recv, rank) ? STEP_DONE : fail_mismatch(team, rank);
}

static ALWAYS_INLINE void reduce(struct shm_team *shm, uint32_t chunk, size_t bytes)
{
    const struct shm_run *run = &shm->run;
    const struct call *call = run->call;
    struct kernel_args args = {shm->inputs, run->sources.end, .stream = run->streams, .divisor = run->sources.end,
                               .scales = call->reducer.scales};
    if (!run->slice || run->to_collect)
        args.output = portion_of(run, &call->recv, run->slice ? shm->rank : 0, chunk).start;
    if (run->slice && !run->to_collect)
        args.output = reduced_chunk_of(shm, shm->rank, chunk);
    else if (run->slice && call->kind == CALL_ALLREDUCE && run->zero_copy != ZERO_COPY_AGREED)
        args.second_output = reduced_chunk_of(shm, shm->rank, chunk);
    call_reduce(call, &args, bytes);
}

static ALWAYS_INLINE enum step consume(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    const struct call *call = run->call;
    uint32_t chunk = run->consumed;
    int block = run->scatters ? shm->rank : 0, count = run->sources.end - run->sources.first;
    bool reduces = call->reducer.op != OP_NONE;

    for (; run->sources_done < count; run->sources_done++) {
        int rank = source_at(shm, run->sources_done);
        if (run->zero_copy == ZERO_COPY_AGREED) {
            /* The peers' whole buffers are readable already. */
        } else if (chunk == 0) {
            enum step header = read_header(team, rank);
            if (header != STEP_DONE)
                return header;
        } else if (rank != shm->rank && load_acquire(&header_of(shm, rank)->staged) <= chunk) {
            return wait_for(team, rank);
        }
        char *from =
            rank == shm->rank ? portion_of(run, &call->send, block, chunk).start : chunk_of(shm, rank, block, chunk);
        if (reduces) {
            shm->inputs[rank] = from;
            continue;
        }
        struct portion to = portion_of(run, &call->recv, run->gathers ? rank : 0, chunk);
        if (to.bytes && to.start != from)
            copy_to_output(run, to.start, from, to.bytes);
    }
    size_t bytes = reduces && count ? portion_of(run, &call->send, block, chunk).bytes : 0;
    if (bytes)
        reduce(shm, chunk, bytes);
    note_sources_seen(shm);
    run->sources_done = 0;
    run->consumed++;
    assert(run->consumed <= run->to_consume);
    if (run->slice)
        store_release(&header_of(shm, shm->rank)->reduced, run->consumed); /* pairs with collect() */
    if (!run->to_collect && run->zero_copy != ZERO_COPY_AGREED)
        publish_progress(shm, run->consumed, run->to_consume);
    return STEP_MOVED;
}

static enum step collect(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    for (; run->collected_from < shm->size - 1; run->collected_from++) {
        int rank = (shm->rank + 1 + run->collected_from) % shm->size;
        if (load_acquire(&header_of(shm, rank)->reduced) <= run->collected)
            return wait_for(team, rank);
        struct portion to = portion_of(run, &run->call->recv, rank, run->collected);
        if (to.bytes)
            copy_to_output(run, to.start, reduced_chunk_of(shm, rank, run->collected), to.bytes);
    }
    run->collected_from = 0;
    run->collected++;
    assert(run->collected <= run->consumed);
    if (run->zero_copy != ZERO_COPY_AGREED)
        publish_progress(shm, run->collected, run->to_collect);
    return STEP_MOVED;
}

/* ---- Driving the stages ---- */

/* Collecting and consuming go first, while their data is in the cache, but staging keeps a chunk ahead so that no
 * reader waits. A chunk is staged before its output is written, since the call may be in place. */
static ALWAYS_INLINE enum step advance(struct team *team)
{
    struct shm_run *run = &team->shm->run;
    bool stages = run->staged < run->to_stage;
    bool is_ahead = run->staged > run->consumed + 1;
    enum step result = stages && !is_ahead ? stage(team) : STEP_IDLE;
    if (result == STEP_IDLE && run->collected < run->consumed && run->to_collect)
        result = collect(team);
    if (result == STEP_IDLE && run->consumed < run->to_consume && (run->consumed < run->staged || !stages))
        result = consume(team);
    return result == STEP_IDLE && stages && is_ahead ? stage(team) : result;
}

static bool is_complete(const struct shm_run *run)
{
    return run->consumed == run->to_consume && run->staged == run->to_stage && run->collected == run->to_collect;
}

enum step pipeline_step(struct team *team)
{
    struct shm_run *run = &team->shm->run;
    for (int chunks = 0; chunks < CHUNKS_A_STEP; chunks++) {
        bool is_chained = run->chain_chunk && run->zero_copy < ZERO_COPY_AGREED;
        enum step step = run->zero_copy == ZERO_COPY_WANTED    ? offer_buffers(team)
                         : run->zero_copy == ZERO_COPY_OFFERED ? zero_copy_negotiate(team)
                         : is_complete(run)                    ? zero_copy_end(team)
                         : is_chained                          ? chain_advance(team)
                                                               : advance(team);
        if (step == STEP_DONE || (step == STEP_MOVED && run->zero_copy < ZERO_COPY_AGREED && is_complete(run))) {
            run->zero_copy = ZERO_COPY_OFF;
            scratch_release(team->shm);
            return STEP_DONE;
        }
        if (step != STEP_MOVED)
            return step == STEP_IDLE && chunks ? STEP_MOVED : step;
    }
    return STEP_MOVED;
}

/* The sizes of slices and chunks depend only on what all ranks know, so all choose alike. */
void pipeline_start(struct shm_team *shm)
{
    struct shm_run *run = &shm->run;
    run->slice = run->to_collect = run->staged = run->consumed = run->collected = run->freed = 0;
    run->collected_from = 0;
    const struct call *call = run->call;
    size_t ranks = (size_t)shm->size, operand = call->reducer.operand_bytes;
    size_t unit = CACHE_LINE % operand ? operand : CACHE_LINE;
    size_t two_shots_from = shm->is_oversubscribed ? OVERSUBSCRIBED_TWO_SHOTS_FROM : TWO_SHOTS_FROM;
    if ((call->kind == CALL_ALLREDUCE || (call->kind == CALL_REDUCE && ranks > 2)) && ranks > 1 &&
        call->send.bytes > SLOT_BYTES && call->send.bytes >= two_shots_from / (ranks - 1)) {
        run->slice = round_up((call->send.bytes + ranks - 1) / ranks, unit);
        run->sources = run->readers = (struct rank_range){0, shm->size};
        run->scatters = true;
    }
    size_t sent = longest_block(shm, &call->send), received = longest_block(shm, &call->recv);
    size_t known = call_has_private_sizes(call) ? SIZE_MAX : max_size(sent, received);
    size_t ring_bytes =
        (shm->half_bytes / (run->scatters ? ranks : 1) - (prefix_bytes(call) ? CACHE_LINE : 0)) & -CACHE_LINE;

    /* Each chunk moves a flag between cores. Short chunks pay only if readers would otherwise idle, or with `swaps`. */
    bool is_exchange = run->slice || kind_is(call->kind, KIND(ALLREDUCE) | SLICED | KIND(ALLTOALL));
    run->swaps = ranks == 2 && is_exchange && !run->slice && !call->varied;
    size_t wanted = max_size(is_exchange && !run->swaps ? known : known / 4, SHORTEST_CHUNK);
    size_t longest =
        ranks == 2 ? min_size(shm->half_bytes / 8, LONGEST_CHUNK) : LONGEST_CHUNK; /* by the cache's size */
    size_t chunk = min_size(round_up(min_size(wanted, longest), unit), ring_bytes / 4);
    run->chunk = max_size(chunk / unit, 1) * unit;
    run->ring_chunks = run->swaps ? 2 : 1U << floor_log2(ring_bytes / run->chunk);

    run->to_stage = run->readers.end ? chunks_of(run, sent) : 0;
    run->to_consume = run->sources.end ? chunks_of(run, received) : 0;
    if (run->slice && (call->kind == CALL_ALLREDUCE || call->root == shm->rank))
        run->to_collect = run->to_consume;

    size_t output = run->slice ? call->recv.bytes : run->gathers ? received * ranks : received;
    size_t writers =
        call->kind == CALL_REDUCE || call->kind == CALL_GATHER ? 1 : ranks - (call->kind == CALL_BROADCAST);
    run->streams = !call->is_packed && call->send.base != call->recv.base &&
                   output * writers > shm->engine->machine.shared_cache_bytes / 2;
    run->zero_copy = is_exchange && zero_copy_prepare(shm) ? ZERO_COPY_WANTED : ZERO_COPY_OFF;
    run->chain_chunk = ranks > 2 ? chain_chunk(shm, unit) : 0;
    if (run->chain_chunk && run->zero_copy == ZERO_COPY_OFF)
        chain_start(shm);
    else if (!run->to_consume)
        publish_progress(shm, 0, 0);
    if (!run->to_consume && !run->to_stage)
        run->to_consume = 1; /* an exscan on one rank still needs a step to complete */
}
