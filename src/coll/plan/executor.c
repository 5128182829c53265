/* The executor. It runs a plan once for each segment of a call, with a few segments under way at a time. */
#include "coll/plan/executor.h"

#include "coll/plan/buffers.h"
#include "coll/plan/layout.h"
#include "coll/plan/prefixed.h"
#include "coll/shm/shm.h"

#include <stdlib.h>
#include <string.h>

enum { CACHED = 8, QUEUE_DEPTH = 8, FIRST_TAG = TUTTI_ANY_TAG - 1 };

struct cache_entry {
    uint64_t key; /* a hash of all that the plans depend on */
    struct problem problem;
    struct choice choice; /* with no method while the entry is unused */
    struct plan plans[2]; /* see layout_plan() */
    int plan_count, slots;
    size_t segments;
};

/* Transfers that are counted as complete in the order in which they started. */
struct queue {
    int started, complete;
    struct transfer transfers[QUEUE_DEPTH];
    int peers[QUEUE_DEPTH]; /* copies of transfer->rank, which a match writes under the lock */
};

/* A segment in progress. Its place in the window has a tag and scratch of its own. */
struct segment {
    size_t index, slot_bytes;
    bool is_prefixed; /* its scratch is executor.prefixed */
    const struct plan *plan;
    size_t scratch_offset;
    int tag, step, host_phase;
    struct queue sends, receives;
};

struct executor {
    struct layout layout;
    struct leaders *leaders; /* NULL until the first network phase */
    struct cache_entry cache[CACHED], *entry;
    int evicted;
    struct choice logged[CALL_KIND_COUNT][2]; /* by call->varied: to a user, the form in v is another operation */

    struct team *team;
    const struct call *call;
    uint64_t signature;
    bool has_blocks, failed;
    size_t longest, segments, oldest; /* the oldest segment that is not complete */
    int window;
    struct buffers buffers;
    char *scratch;
    size_t scratch_bytes;
    size_t operand_room; /* for a long operand; `scratch` starts with twice as much, for call_reduce_user() */
    struct segment active[MAX_WINDOW];
    struct prefixed prefixed; /* at the end of `scratch`, if the choice has short_bytes */

    struct segment *on_host; /* the segment whose host phase is running */
    size_t host_phases[2];   /* how many segments have finished their first host phase, and their second */
    struct call host_call;
    size_t *host_counts, *host_offsets;
    uint64_t *host_scales; /* room for an element for each rank of the host */
    const void *inputs[];  /* one for each rank */
};

/* ---- From blocks to bytes ---- */

/* The side of the call that gives the sizes of a buffer's blocks. */
static const struct blocks *side_of(const struct call *call, buffer place)
{
    return place == INPUT || (place != OUTPUT && call->kind == CALL_REDUCE_SCATTER) ? &call->send : &call->recv;
}

/* How many segments come before the one with the first piece of each block. */
static size_t prefixed_segments(const struct executor *exec)
{
    return exec->entry->choice.short_bytes > 0;
}

static size_t offset_of(const struct executor *exec, const struct segment *seg, int block)
{
    const struct choice *choice = &exec->entry->choice;
    return choice->piece *
           (exec->has_blocks ? seg->index - prefixed_segments(exec) : seg->index * choice->blocks + block);
}

/* The bytes of a span in the call's own type, before any widening. */
static size_t bytes_of(const struct executor *exec, const struct segment *seg, struct span span, buffer place)
{
    size_t offset = offset_of(exec, seg, span.block), full = span.count * seg->slot_bytes;
    if (exec->has_blocks && !exec->call->varied)
        return full;
    size_t end = exec->has_blocks ? block_bytes(side_of(exec->call, place), span.block) : exec->longest;
    return offset < end && end > exec->entry->choice.short_bytes ? min_size(full, end - offset) : 0;
}

/* Only for blocks that have bytes, as a buffer without any may be NULL. */
static char *address_of(const struct executor *exec, const struct segment *seg, int block, buffer place)
{
    if (place != INPUT && place != OUTPUT)
        return exec->scratch + seg->scratch_offset +
               (size_t)slot_of(place, block, exec->entry->choice.widening) * seg->slot_bytes;
    const struct blocks *side = side_of(exec->call, place);
    char *start =
        kind_is(exec->call->kind, place == INPUT ? SCATTERING : GATHERING) ? block_start(side, block) : side->base;
    return start + offset_of(exec, seg, block);
}

static size_t widening_of(const struct executor *exec, buffer place)
{
    return buffer_is_wide(place) ? (size_t)exec->entry->choice.widening : 1;
}

static struct blocks region_of(const struct executor *exec, const struct segment *seg, struct span span, buffer place)
{
    size_t bytes = bytes_of(exec, seg, span, place) * widening_of(exec, place);
    assert(!bytes || place == INPUT || place == OUTPUT ||
           address_of(exec, seg, span.block, place) + bytes <= exec->scratch + exec->scratch_bytes);
    return (struct blocks){bytes ? address_of(exec, seg, span.block, place) : NULL, .bytes = bytes};
}

/* ---- Steps ---- */

/* Both ends must get the same answer, so it rests only on what both know. A short call is quicker with copies, and
 * the receiver of prefixed blocks does not know their size. */
static bool is_bulk(const struct executor *exec, const struct segment *seg)
{
    return !seg->is_prefixed && (seg->index || exec->entry->problem.bytes >= LINK_MIN_REGION_BYTES);
}

static void start_transfer(struct executor *exec, struct segment *seg, const struct plan_step *step)
{
    const struct call *call = exec->call;
    bool sends = step->opcode == PLAN_SEND;
    struct queue *queue = sends ? &seg->sends : &seg->receives;
    assert(queue->complete <= queue->started && queue->started - queue->complete < QUEUE_DEPTH);
    int rank = unlikely(call->is_network_phase) ? exec->leaders->ranks[step->peer] : step->peer;
    assert(rank >= 0 && rank < exec->team->size);
    queue->peers[queue->started % QUEUE_DEPTH] = rank;
    struct transfer *transfer = &queue->transfers[queue->started++ % QUEUE_DEPTH];
    buffer place = sends ? step->from : step->to;
    transfer->signature = exec->signature;
    if (kind_is(call->kind, SPARSE)) {
        const tutti_block *block = &(sends ? &call->sends : &call->recvs)->blocks[step->span.block];
        transfer->buffer = block->packer ? packed_start(0) : block->buffer;
        transfer->bytes = block->bytes;
        transfer->packer = block->packer;
        transfer->signature = hash_mix(exec->signature, block->bytes);
    } else {
        struct blocks region =
            seg->is_prefixed ? prefixed_message(&exec->prefixed, place + step->span.block, step->span.count, sends)
                             : region_of(exec, seg, step->span, place);
        transfer->buffer = region.base;
        transfer->bytes = region.bytes;
        transfer->packer = call_packer(call, region.base);
    }
    if (!transfer->bytes && seg->index) { /* only segment 0 sends empty messages, to compare signatures */
        store_relaxed(&transfer->status, TUTTI_OK);
        return;
    }
    if (call->varied && !seg->is_prefixed)
        transfer->signature = hash_mix(exec->signature, block_bytes(side_of(call, place), step->span.block));
    transfer->rank = rank;
    transfer->tag = seg->tag;
    transfer->is_synchronous = false;
    struct mailbox *mailbox = &exec->team->mailbox;
    engine_lock(exec->team->engine);
    struct mailbox_address peer = team_address(exec->team, rank);
    if (unlikely(transfer->bytes > SHORT_PAYLOAD_BYTES))
        (sends ? link_send_part : link_recv_part)(mailbox, peer, transfer,
                                                  buffers_region(&exec->buffers, call, transfer), is_bulk(exec, seg));
    else if (!sends)
        link_recv(mailbox, transfer);
    else if (!transfer->packer &&
             link_send_fast(mailbox, peer, seg->tag, transfer->signature, transfer->buffer, transfer->bytes))
        store_relaxed(&transfer->status, TUTTI_OK);
    else
        link_send(mailbox, peer, transfer);
    engine_unlock(exec->team->engine);
}

/* Returns how many more transfers it has counted. */
static ALWAYS_INLINE int count_complete(struct executor *exec, struct queue *queue)
{
    int before = queue->complete;
    for (int i = queue->complete; i < queue->started && !exec->failed; i++) {
        const struct transfer *transfer = &queue->transfers[i % QUEUE_DEPTH];
        tutti_status status = load_acquire(&transfer->status); /* pairs with transfer_complete() */
        if (status == TUTTI_OK) {
            queue->complete += i == queue->complete;
        } else if (status != TUTTI_PENDING) {
            bool differs = status == TUTTI_ERR_MISMATCH || status == TUTTI_ERR_TRUNCATED;
            exec->failed = true;
            exec->team->culprit = differs ? transfer->rank : -1;
            exec->team->failure = differs ? TUTTI_ERR_MISMATCH : fail(status, "%s", tutti_status_text(status));
        }
    }
    return queue->complete - before;
}

/* The call as a step on partial results must see it. An average is a sum until it is finished, and a premultiplied sum
 * is a plain sum once its inputs are scaled. May return `room`. */
static const struct call *partial_call(const struct executor *exec, bool finishes, struct call *room)
{
    const struct choice *choice = &exec->entry->choice;
    int op = exec->call->reducer.op;
    if (op != TUTTI_AVG && !choice->has_pre_op)
        return exec->call;
    *room = *exec->call;
    if (op == OP_PREMUL_SUM || (op == TUTTI_AVG && !finishes))
        room->reducer.op = TUTTI_SUM;
    if (choice->widening > 1) {
        room->type = TUTTI_FLOAT32;
        room->reducer.operand_bytes *= (size_t)choice->widening;
    }
    return room;
}

static void move(const struct executor *exec, const struct segment *seg, const struct plan_step *step, char *to)
{
    const struct call *call = exec->call;
    const void *from = address_of(exec, seg, step->span.block, step->from);
    size_t bytes = bytes_of(exec, seg, step->span, step->to);
    if (step->opcode == PLAN_COPY)
        call_copy(call, to, from, bytes);
    else if (step->opcode == PLAN_NARROW)
        call_narrow(call, to, from, bytes);
    else if (buffer_is_wide(step->to))
        call_widen(call, to, from, bytes);
    else
        call_reduce(call, &(struct kernel_args){&from, 1, .output = to, .scales = &call->reducer.scalar}, bytes);
}

static void compute(struct executor *exec, const struct segment *seg, const struct plan_step *step)
{
    const struct call *call = exec->call;
    struct blocks to = region_of(exec, seg, step->span, step->to);
    if (!to.bytes)
        return;
    if (step->opcode < PLAN_REDUCE) {
        move(exec, seg, step, to.base);
        return;
    }
    const buffer *inputs = (const buffer *)seg->plan->inputs.items + step->first_input;
    for (int i = 0; i < step->input_count; i++)
        exec->inputs[i] = address_of(exec, seg, step->span.block, inputs[i]);
    struct kernel_args args = {exec->inputs, step->input_count, .output = to.base, .divisor = exec->team->size};
    if (call->kind == CALL_SCAN || call->kind == CALL_EXSCAN)
        args.divisor = exec->team->rank + (call->kind == CALL_SCAN);
    if (call->reducer.op == OP_PREMUL_SUM)
        args.scales = call->reducer.scales;
    struct call room;
    if (exec->operand_room)
        call_reduce_user(call, &args, to.bytes, exec->scratch, exec->operand_room);
    else
        call_reduce(partial_call(exec, step->opcode == PLAN_FINISH, &room), &args, to.bytes);
}

/* A block of the wrong size is found here, since it came in a message with others. */
static enum step copy_prefixed(struct executor *exec, const struct plan_step *step)
{
    int block = step->span.block;
    assert(step->opcode == PLAN_COPY);
    if (step->from == INPUT) {
        prefixed_put(&exec->prefixed, step->to + block, exec->call, block);
    } else if (step->to != OUTPUT) {
        prefixed_copy(&exec->prefixed, step->to + block, step->from + block, step->span.count);
    } else if (!prefixed_get(&exec->prefixed, step->from + block, exec->call, block)) {
        exec->failed = true;
        exec->team->culprit = block;
        exec->team->failure = TUTTI_ERR_MISMATCH;
        return STEP_FAILED;
    }
    return STEP_DONE;
}

static const void *gather_host_scales(struct executor *exec)
{
    size_t size = tutti_type_size(exec->call->type);
    for (int local = 0; local < exec->layout.local_count; local++)
        memcpy((char *)exec->host_scales + local * size,
               (const char *)exec->call->reducer.scales + exec->layout.local_ranks[local] * size, size);
    return exec->host_scales;
}

static void start_host_phase(struct executor *exec, struct segment *seg, const struct plan_step *step)
{
    bool reduces = step->opcode == PLAN_HOST_REDUCE;
    struct span all = {0, exec->entry->choice.blocks};
    struct blocks whole = region_of(exec, seg, all, reduces ? step->from : step->to);
    struct blocks mine = region_of(exec, seg, step->span, reduces ? step->to : step->from);
    struct call room, *call = &exec->host_call;
    *call = (struct call){.type = exec->call->type, .reducer = NO_REDUCER};
    if ((call->is_packed = exec->call->is_packed))
        memcpy(call->packers, exec->call->packers, sizeof call->packers);
    if (step->leader == ALL_LEADERS) {
        const struct span *shares = seg->plan->shares.items;
        size_t widening = widening_of(exec, step->to);
        for (int local = 0; local < exec->layout.local_count; local++) {
            exec->host_counts[local] = bytes_of(exec, seg, shares[local], OUTPUT) * widening;
            exec->host_offsets[local] = min_size(shares[local].block * seg->slot_bytes * widening, whole.bytes);
        }
        whole = (struct blocks){whole.base, 0, exec->host_counts, exec->host_offsets, 1};
        call->kind = reduces ? CALL_REDUCE_SCATTER : CALL_ALLGATHER;
        call->varied = true;
    } else {
        mine.bytes = whole.bytes;
        call->kind = exec->call->kind == CALL_BARRIER ? CALL_BARRIER : reduces ? CALL_REDUCE : CALL_BROADCAST;
        call->root = step->leader;
    }
    call->send = reduces ? whole : mine;
    call->recv = reduces ? mine : whole;
    if (reduces && exec->call->reducer.op == OP_PREMUL_SUM && !buffer_is_wide(step->to)) {
        call->reducer = exec->call->reducer;
        call->reducer.scales = gather_host_scales(exec);
    } else if (reduces) {
        const struct call *partial = partial_call(exec, false, &room);
        call->type = partial->type;
        call->reducer = partial->reducer;
    }
    assert(!exec->on_host && !exec->call->needs_plan);
    exec->on_host = seg;
    shm_coll_start(exec->team, call, exec->signature);
}

/* The ranks of a host must run host phases in one order, whatever their timing. First phases run in the order of their
 * segments, and a second phase follows the first phases of the whole window. */
static bool may_start_host_phase(const struct executor *exec, const struct segment *seg)
{
    if (exec->on_host || exec->host_phases[seg->host_phase] != seg->index)
        return false;
    return !seg->host_phase || exec->host_phases[0] == min_size(seg->index + exec->window, exec->segments);
}

static enum step run_host_phase(struct executor *exec, struct segment *seg, const struct plan_step *step)
{
    bool starts = may_start_host_phase(exec, seg);
    if (starts)
        start_host_phase(exec, seg, step);
    if (exec->on_host != seg)
        return STEP_IDLE;
    enum step result = shm_coll_step(exec->team);
    exec->failed |= result == STEP_FAILED;
    if (result == STEP_DONE) {
        exec->on_host = NULL;
        exec->host_phases[seg->host_phase++]++;
    }
    return result;
}

/* ---- Segments ---- */

static void enter_segment(struct executor *exec, struct segment *seg, size_t segment)
{
    size_t piece = exec->entry->choice.piece;
    assert(segment < exec->segments && segment - exec->oldest < (size_t)exec->window);
    assert(seg->sends.complete == seg->sends.started && seg->receives.complete == seg->receives.started);
    seg->index = segment;
    seg->is_prefixed = segment < prefixed_segments(exec);
    seg->slot_bytes =
        exec->has_blocks && !seg->is_prefixed ? min_size(piece, exec->longest - offset_of(exec, seg, 0)) : piece;
    seg->plan = &exec->entry->plans[prefixed_segments(exec) ? segment > 0 : segment & (exec->entry->plan_count - 1)];
    seg->step = seg->host_phase = 0;
    seg->sends.started = seg->sends.complete = seg->receives.started = seg->receives.complete = 0;
}

static bool has_room(const struct queue *queue)
{
    return queue->started - queue->complete < QUEUE_DEPTH;
}

static bool post_receive(struct executor *exec, struct segment *seg)
{
    if (seg->receives.started == seg->plan->receives.count || !has_room(&seg->receives))
        return false;
    const struct plan_step *step = (const struct plan_step *)seg->plan->receives.items + seg->receives.started;
    if (seg->step < step->after_steps || seg->sends.complete < step->after_sends)
        return false;
    start_transfer(exec, seg, step);
    return true;
}

static enum step run_step(struct executor *exec, struct segment *seg)
{
    if (seg->step == seg->plan->steps.count)
        return STEP_IDLE;
    const struct plan_step *step = (const struct plan_step *)seg->plan->steps.items + seg->step;
    if (seg->receives.complete < step->after_receives || seg->sends.complete < step->after_sends)
        return STEP_IDLE;
    if (step->opcode >= PLAN_HOST_REDUCE)
        return run_host_phase(exec, seg, step);
    if (step->opcode != PLAN_SEND && seg->is_prefixed)
        return copy_prefixed(exec, step);
    if (step->opcode != PLAN_SEND)
        compute(exec, seg, step);
    else if (has_room(&seg->sends))
        start_transfer(exec, seg, step);
    else
        return STEP_IDLE;
    return STEP_DONE;
}

/* Runs the segment's steps until one has to wait. Returns whether any made progress. */
static bool advance_segment(struct executor *exec, struct segment *seg)
{
    bool moved = false;
    do {
        for (enum step result = STEP_DONE; result == STEP_DONE; seg->step += result == STEP_DONE) {
            while (post_receive(exec, seg))
                moved = true;
            result = run_step(exec, seg);
            moved |= result != STEP_IDLE;
        }
    } while (count_complete(exec, &seg->receives) + count_complete(exec, &seg->sends) && !exec->failed);
    return moved;
}

static bool segment_is_done(const struct segment *seg)
{
    return seg->step == seg->plan->steps.count && seg->receives.complete == seg->plan->receives.count &&
           seg->sends.complete == seg->sends.started;
}

/* Advances each segment of the window, the oldest first. */
static bool advance(struct executor *exec)
{
    bool moved = false;
    size_t end = min_size(exec->oldest + exec->window, exec->segments);
    for (size_t segment = exec->oldest; segment < end && !exec->failed; segment++) {
        struct segment *seg = &exec->active[segment & (exec->window - 1)];
        assert(seg->index == segment);
        moved |= advance_segment(exec, seg);
        if (segment == exec->oldest && segment_is_done(seg)) {
            moved = true;
            if (exec->oldest++ + exec->window < exec->segments)
                enter_segment(exec, seg, segment + exec->window);
        }
    }
    return moved;
}

static void note_awaited(struct executor *exec)
{
    const struct segment *seg = &exec->active[exec->oldest & (exec->window - 1)];
    const struct queue *queue = seg->receives.complete < seg->receives.started ? &seg->receives : &seg->sends;
    bool has_transfer = queue->complete < queue->started;
    exec->team->awaited = has_transfer ? &queue->transfers[queue->complete % QUEUE_DEPTH] : NULL;
    exec->team->host_culprit = exec->on_host ? exec->team->culprit : -1;
    if (has_transfer || !exec->on_host)
        exec->team->culprit = has_transfer ? queue->peers[queue->complete % QUEUE_DEPTH] : -1;
}

enum step executor_step(struct team *team)
{
    struct executor *exec = team->executor;
    bool moved = advance(exec);
    if (!exec->failed && exec->oldest < exec->segments) {
        engine_lock(team->engine);
        bool arrived = link_poll(team->engine);
        engine_unlock(team->engine);
        if (arrived)
            advance(exec);
        moved |= arrived;
    }
    if (exec->failed)
        return STEP_FAILED;
    if (exec->oldest == exec->segments) {
        executor_stop(team);
        return STEP_DONE;
    }
    if (!moved)
        note_awaited(exec);
    return moved ? STEP_MOVED : STEP_IDLE;
}

/* ---- Starting and stopping ---- */

static struct executor *create(struct team *team)
{
    struct executor *exec = calloc(1, sizeof *exec + team->size * sizeof *exec->inputs);
    if (!exec)
        return NULL;
    exec->team = team;
    if (!layout_init(&exec->layout, team) ||
        !(exec->host_counts = calloc(exec->layout.local_count, 3 * sizeof(size_t)))) {
        executor_destroy(exec);
        return NULL;
    }
    exec->host_offsets = exec->host_counts + exec->layout.local_count;
    exec->host_scales = exec->host_offsets + exec->layout.local_count;
    return exec;
}

void executor_destroy(struct executor *exec)
{
    if (!exec)
        return;
    for (int i = 0; i < 2 * CACHED; i++)
        plan_free(&exec->cache[i / 2].plans[i % 2]);
    buffers_free(&exec->buffers, exec->team->engine);
    leaders_destroy(exec->leaders);
    layout_free(&exec->layout);
    free(exec->host_counts);
    free(exec);
}

static bool is_in_place(const struct call *call, int rank)
{
    if (!kind_has_blocks(call->kind) || call->kind == CALL_ALLTOALL)
        return call->send.base && call->send.base == call->recv.base;
    bool scatters = kind_is(call->kind, SCATTERING);
    const struct blocks *many = scatters ? &call->send : &call->recv, *one = scatters ? &call->recv : &call->send;
    return (rank == call->root || !kind_is(call->kind, GATHER_SCATTER)) && many->base &&
           one->base == block_start(many, rank);
}

static void log_choice(struct executor *exec, const struct cache_entry *entry)
{
    const struct choice *choice = &entry->choice;
    struct choice *logged = &exec->logged[exec->call->kind][exec->call->varied];
    if (logged->method == choice->method && logged->leaders == choice->leaders && logged->widening == choice->widening)
        return;
    *logged = *choice;
    const char *size = entry->problem.longest == SIZE_MAX ? "" : TEXT(" of %zu bytes", entry->problem.bytes);
    const char *form = choice->leaders && entry->problem.placement.most > 1
                           ? TEXT(", hierarchical with %d of each host's ranks", choice->leaders)
                           : "";
    engine_lock(exec->team->engine);
    log_later(LOG_INFO, "%s: %s%s on %d hosts: algorithm %s (%s)%s%s", exec->team->name,
              call_kind_name(exec->call->kind), size, exec->team->host_count,
              settings_algorithm_names[choice->method->algorithm], choice->method->title, form,
              choice->widening > 1 ? ", with partial results in float32" : "");
    engine_unlock(exec->team->engine);
}

static struct cache_entry *cache_lookup(struct executor *exec, uint64_t signature)
{
    bool is_network_phase = exec->call->is_network_phase;
    if (is_network_phase && !exec->leaders && !(exec->leaders = leaders_create(&exec->layout, exec->team)))
        return NULL;
    const struct team *team = is_network_phase ? &exec->leaders->team : exec->team;
    const struct layout *layout = is_network_phase ? &exec->leaders->layout : &exec->layout;
    bool in_place = is_in_place(exec->call, team->rank);
    uint64_t key = hash_mix(signature, in_place + 2 * is_network_phase);
    for (struct cache_entry *entry = exec->cache; entry < exec->cache + CACHED; entry++)
        if (entry->key == key && entry->choice.method)
            return entry;

    struct cache_entry *entry = &exec->cache[exec->evicted = (exec->evicted + 1) % CACHED];
    entry->key = key;
    entry->problem = problem_of(exec->call, layout->placement, &exec->team->engine->settings);
    entry->choice = choice_best(&entry->problem, &exec->team->engine->settings);
    entry->segments = choice_segments(&entry->choice, &entry->problem);
    entry->plan_count = entry->choice.short_bytes || (entry->choice.method->builders[1] && entry->segments > 1) ? 2 : 1;
    entry->slots = 0;
    for (int which = 0; which < entry->plan_count; which++) {
        if (!layout_plan(&entry->plans[which], layout, team, &entry->choice, exec->call, in_place, which)) {
            entry->choice.method = NULL;
            return NULL;
        }
        if (which || !entry->choice.short_bytes) /* prefixed scratch is apart */
            entry->slots = (int)max_size(entry->slots, entry->plans[which].slots);
    }
    return entry;
}

/* Sets the number of segments in a call where a rank knows only the sizes of its own blocks. */
static tutti_status measure_own_blocks(struct executor *exec)
{
    const struct call *call = exec->call;
    int rank = exec->team->rank;
    bool both = rank == call->root || call->kind == CALL_ALLTOALL; /* whether this rank sends and receives */
    if (both && block_bytes(&call->send, rank) != block_bytes(&call->recv, rank))
        return fail(TUTTI_ERR_MISMATCH, "rank %d sends itself %zu bytes, but expects %zu", rank,
                    block_bytes(&call->send, rank), block_bytes(&call->recv, rank));
    exec->longest = both ? 0 : call->kind == CALL_GATHER ? call->send.bytes : call->recv.bytes;
    for (int peer = 0; both && peer < exec->team->size; peer++)
        exec->longest =
            max_size(exec->longest, max_size(block_bytes(&call->send, peer), block_bytes(&call->recv, peer)));
    if (exec->longest <= exec->entry->choice.short_bytes)
        exec->longest = 0;
    exec->segments = max_size(1, prefixed_segments(exec) + divide_up(exec->longest, exec->entry->choice.piece));
    return TUTTI_OK;
}

static uint64_t hash_peers(uint64_t hash, const struct block_list *list)
{
    for (int i = 0; i < list->count; i++)
        hash = hash_mix(hash, list->blocks[i].rank);
    return hash_mix(hash, UINT64_MAX);
}

tutti_status executor_start(struct team *team, const struct call *call, uint64_t signature)
{
    if (!team->executor && !(team->executor = create(team)))
        return fail(TUTTI_ERR_MEMORY, "no memory for the layout of %d ranks", team->size);
    struct executor *exec = team->executor;
    exec->call = call;
    if (kind_is(call->kind, INTER))
        signature = hash_mix(signature, call->boundary);
    exec->signature = signature + team->history;
    if (kind_is(call->kind, SPARSE)) { /* its plan depends only on this rank's peers */
        exec->signature = hash_mix(team->history, call->kind);
        signature = hash_peers(hash_peers(call->kind, &call->sends), &call->recvs);
    }
    struct cache_entry *entry = cache_lookup(exec, signature);
    if (!entry)
        return fail(TUTTI_ERR_MEMORY, "no memory for the plan of %s", call_kind_name(call->kind));
    if (team->engine->settings.debug >= LOG_INFO && team->rank == 0)
        log_choice(exec, entry);

    assert(!team->runs_plan && entry->problem.varied == call->varied);
    assert(entry->problem.kind == (call->kind == CALL_BARRIER ? CALL_ALLREDUCE : call->kind));
    assert(!entry->problem.longest || entry->problem.operand_bytes == call->reducer.operand_bytes);
    assert(entry->choice.piece % entry->problem.operand_bytes == 0 && entry->choice.window <= MAX_WINDOW);
    exec->entry = entry;
    exec->has_blocks = kind_has_blocks(call->kind);
    exec->longest = entry->problem.longest;
    exec->segments = entry->segments;
    if (exec->longest == SIZE_MAX && measure_own_blocks(exec) != TUTTI_OK)
        return TUTTI_ERR_MISMATCH;
    exec->window = entry->choice.window;
    exec->oldest = exec->host_phases[0] = exec->host_phases[1] = 0;
    exec->failed = false;
    exec->on_host = NULL;

    size_t active = min_size(exec->window, exec->segments);
    size_t slot_bytes = exec->has_blocks ? min_size(entry->choice.piece, exec->longest) : entry->choice.piece;
    size_t segment_bytes = round_up(entry->slots * slot_bytes, CACHE_LINE);
    size_t operand_bytes = entry->problem.operand_bytes;
    exec->operand_room =
        operand_bytes > TUTTI_MAX_OPERAND ? round_up(max_size(operand_bytes, 16 << 10), CACHE_LINE) : 0;
    size_t short_bytes = entry->choice.short_bytes;
    size_t prefixed_bytes = short_bytes ? prefixed_room(entry->plans->slots, short_bytes) : 0;
    exec->scratch_bytes = 2 * exec->operand_room + active * segment_bytes + prefixed_bytes;
    exec->scratch = buffers_begin(&exec->buffers, team->engine, call,
                                  call->is_network_phase ? &exec->leaders->team : team, exec->scratch_bytes);
    if (exec->scratch_bytes && !exec->scratch)
        return fail(TUTTI_ERR_MEMORY, "no memory for %zu bytes of scratch", exec->scratch_bytes);
    if (short_bytes)
        prefixed_init(&exec->prefixed, exec->scratch + exec->scratch_bytes - prefixed_bytes, entry->plans->slots,
                      short_bytes);
    for (size_t i = 0; i < active; i++) {
        exec->active[i].scratch_offset = 2 * exec->operand_room + i * segment_bytes;
        exec->active[i].tag = FIRST_TAG - (int)i;
        enter_segment(exec, &exec->active[i], i);
    }
    team->runs_plan = true;
    return TUTTI_OK;
}

void executor_stop(struct team *team)
{
    struct executor *exec = team->executor;
    buffers_end(&exec->buffers, team->engine, exec->scratch, exec->scratch_bytes);
    team->runs_plan = false;
}
