/* The executor. It runs a plan once for each segment of a call, with a few segments under way at a time. */
#include "coll/plan/executor.h"

#include "base/pool.h"
#include "coll/plan/layout.h"
#include "coll/shm/shm.h"

#include <stdlib.h>
#include <string.h>

enum { CACHED = 8, QUEUE_DEPTH = 8, FIRST_TAG = TUTTI_ANY_TAG - 1 };

/* What calls that share a recipe have in common. */
struct key {
    uint64_t signature;
    int op;
    size_t operand_bytes;
    bool commutative, in_place;
};

struct recipe {
    struct key key;
    struct problem problem;
    struct choice choice; /* with no method while the recipe is unused */
    struct plan plans[2]; /* for even and odd segments */
    int plan_count, slots;
    size_t segments;
};

/* Transfers that are counted as complete in the order in which they started. */
struct queue {
    int started, complete;
    struct transfer transfers[QUEUE_DEPTH];
    int peers[QUEUE_DEPTH]; /* theirs, to be read without the lock that a match writes them under */
};

/* Runs every window-th segment, with a tag and scratch of its own. */
struct lane {
    size_t segment, slot_bytes;
    const struct plan *plan;
    char *scratch;
    int tag, step, host_phase;
    struct queue sends, receives;
};

struct executor {
    struct layout layout;
    struct recipe recipes[CACHED], *recipe;
    int evicted;
    struct choice logged[CALL_KIND_COUNT];

    struct team *team;
    const struct call *call;
    uint64_t signature;
    bool has_blocks, failed;
    size_t longest, segments, oldest; /* the oldest segment that is not complete */
    int window;
    char *scratch;
    size_t scratch_bytes;
    size_t operand_room; /* for a long operand; `scratch` starts with twice as much, for call_reduce_user() */
    struct lane lanes[MAX_WINDOW];

    struct lane *on_host;  /* the lane whose host phase is running */
    size_t host_phases[2]; /* how many segments have had their first, and their second */
    struct call host_call;
    size_t *host_counts, *host_offsets;
    uint64_t *host_scales; /* room for an element for each rank of the host */
    const void *inputs[];  /* one for each rank */
};

/* ---- From blocks to bytes ---- */

static bool has_block_for_each(const struct call *call, buffer place)
{
    enum call_kind kind = call->kind;
    return kind == CALL_ALLTOALL || (place == INPUT) == (kind == CALL_REDUCE_SCATTER || kind == CALL_SCATTER);
}

/* The side of the call that gives the sizes of a buffer's blocks. */
static const struct blocks *side_of(const struct call *call, buffer place)
{
    return place == INPUT || (place != OUTPUT && call->kind == CALL_REDUCE_SCATTER) ? &call->send : &call->recv;
}

static size_t offset_of(const struct executor *run, const struct lane *lane, int block)
{
    const struct choice *choice = &run->recipe->choice;
    return choice->piece * (run->has_blocks ? lane->segment : lane->segment * choice->blocks + block);
}

/* As the call's own type has them. */
static size_t bytes_of(const struct executor *run, const struct lane *lane, struct span span, buffer place)
{
    size_t offset = offset_of(run, lane, span.block), full = span.count * lane->slot_bytes;
    if (run->has_blocks && !run->call->varied)
        return full;
    size_t end = run->has_blocks ? block_bytes(side_of(run->call, place), span.block) : run->longest;
    return offset < end ? min_size(full, end - offset) : 0;
}

/* Only for blocks that have bytes, as a buffer without any may be NULL. */
static char *address_of(const struct executor *run, const struct lane *lane, int block, buffer place)
{
    if (place != INPUT && place != OUTPUT)
        return lane->scratch + (size_t)slot_of(place, block, run->recipe->choice.widening) * lane->slot_bytes;
    const struct blocks *side = side_of(run->call, place);
    char *start = run->has_blocks && has_block_for_each(run->call, place) ? block_start(side, block) : side->base;
    return start + offset_of(run, lane, block);
}

static size_t widening_of(const struct executor *run, buffer place)
{
    return buffer_is_wide(place) ? (size_t)run->recipe->choice.widening : 1;
}

static struct blocks region_of(const struct executor *run, const struct lane *lane, struct span span, buffer place)
{
    size_t bytes = bytes_of(run, lane, span, place) * widening_of(run, place);
    return (struct blocks){bytes ? address_of(run, lane, span.block, place) : NULL, .bytes = bytes};
}

/* ---- Steps ---- */

static void start_transfer(struct executor *run, struct lane *lane, const struct plan_step *step)
{
    const struct call *call = run->call;
    bool sends = step->verb == VERB_SEND;
    struct queue *queue = sends ? &lane->sends : &lane->receives;
    queue->peers[queue->started % QUEUE_DEPTH] = step->peer;
    struct transfer *transfer = &queue->transfers[queue->started++ % QUEUE_DEPTH];
    buffer place = sends ? step->from : step->to;
    struct blocks region = region_of(run, lane, step->span, place);
    if (!region.bytes && lane->segment) { /* only the first segment has to meet */
        store_relaxed(&transfer->status, TUTTI_OK);
        return;
    }
    transfer->buffer = region.base;
    transfer->bytes = region.bytes;
    transfer->rank = step->peer;
    transfer->tag = lane->tag;
    transfer->packer = call_packer(call, region.base);
    transfer->is_synchronous = false;
    transfer->signature = run->signature;
    if (call->varied) {
        transfer->signature = hash_mix(run->signature, block_bytes(side_of(call, place), step->span.block));
    } else if (kind_is(call->kind, SPARSE)) {
        const tutti_block *block = &(sends ? &call->sends : &call->recvs)->blocks[step->span.block];
        transfer->buffer = block->packer ? packed_start(0) : block->buffer;
        transfer->bytes = block->bytes;
        transfer->packer = block->packer;
        transfer->signature = hash_mix(run->signature, block->bytes);
    }
    engine_lock(run->team->engine);
    if (sends)
        link_send(&run->team->mailbox, run->team->members[step->peer].address, transfer);
    else
        link_recv(&run->team->mailbox, transfer);
    engine_unlock(run->team->engine);
}

static void count_complete(struct executor *run, struct queue *queue)
{
    for (int i = queue->complete; i < queue->started && !run->failed; i++) {
        const struct transfer *transfer = &queue->transfers[i % QUEUE_DEPTH];
        tutti_status status = load_acquire(&transfer->status); /* pairs with the link's letting go of the buffer */
        if (status == TUTTI_OK) {
            queue->complete += i == queue->complete;
        } else if (status != TUTTI_PENDING) {
            bool differs = status == TUTTI_ERR_MISMATCH || status == TUTTI_ERR_TRUNCATED;
            run->failed = true;
            run->team->culprit = differs ? transfer->rank : -1;
            run->team->failure = differs ? TUTTI_ERR_MISMATCH : fail(status, "%s", tutti_status_text(status));
        }
    }
}

/* The call as a step on partial results sees it. An average is a sum until it is finished, and so is a premultiplied
 * sum once its inputs have been scaled. */
static const struct call *partial_call(const struct executor *run, bool finishes, struct call *room)
{
    const struct choice *choice = &run->recipe->choice;
    int op = run->call->reducer.op;
    if (op != TUTTI_AVG && !choice->opens_inputs)
        return run->call;
    *room = *run->call;
    if (op == OP_PREMUL_SUM || (op == TUTTI_AVG && !finishes))
        room->reducer.op = TUTTI_SUM;
    if (choice->widening > 1) {
        room->type = TUTTI_FLOAT32;
        room->reducer.operand_bytes *= (size_t)choice->widening;
    }
    return room;
}

static void move(const struct executor *run, const struct lane *lane, const struct plan_step *step, char *to)
{
    const struct call *call = run->call;
    const void *from = address_of(run, lane, step->span.block, step->from);
    size_t bytes = bytes_of(run, lane, step->span, step->to);
    if (step->verb == VERB_COPY)
        call_copy(call, to, from, bytes);
    else if (step->verb == VERB_NARROW)
        call_narrow(call, to, from, bytes);
    else if (buffer_is_wide(step->to))
        call_widen(call, to, from, bytes);
    else
        call_reduce(call, &(struct kernel_args){&from, 1, .output = to, .scales = &call->reducer.scalar}, bytes);
}

static void compute(struct executor *run, const struct lane *lane, const struct plan_step *step)
{
    const struct call *call = run->call;
    struct blocks to = region_of(run, lane, step->span, step->to);
    if (!to.bytes)
        return;
    if (step->verb < VERB_REDUCE) {
        move(run, lane, step, to.base);
        return;
    }
    const buffer *inputs = (const buffer *)lane->plan->inputs.items + step->first_input;
    for (int i = 0; i < step->input_count; i++)
        run->inputs[i] = address_of(run, lane, step->span.block, inputs[i]);
    struct kernel_args args = {run->inputs, step->input_count, .output = to.base, .divisor = run->team->size};
    if (call->kind == CALL_SCAN || call->kind == CALL_EXSCAN)
        args.divisor = run->team->rank + (call->kind == CALL_SCAN);
    if (call->reducer.op == OP_PREMUL_SUM)
        args.scales = call->reducer.scales;
    struct call room;
    if (run->operand_room)
        call_reduce_user(call, &args, to.bytes, run->scratch, run->operand_room);
    else
        call_reduce(partial_call(run, step->verb == VERB_FINISH, &room), &args, to.bytes);
}

static const void *gather_host_scales(struct executor *run)
{
    size_t size = tutti_type_size(run->call->type);
    for (int local = 0; local < run->layout.local_count; local++)
        memcpy((char *)run->host_scales + local * size,
               (const char *)run->call->reducer.scales + run->layout.local_ranks[local] * size, size);
    return run->host_scales;
}

static void start_host_phase(struct executor *run, struct lane *lane, const struct plan_step *step)
{
    bool collects = step->verb == VERB_COLLECT;
    struct span all = {0, run->recipe->choice.blocks};
    struct blocks whole = region_of(run, lane, all, collects ? step->from : step->to);
    struct blocks mine = region_of(run, lane, step->span, collects ? step->to : step->from);
    struct call room, *call = &run->host_call;
    *call = (struct call){.type = run->call->type, .reducer = NO_REDUCER};
    if ((call->is_packed = run->call->is_packed))
        memcpy(call->packers, run->call->packers, sizeof call->packers);
    if (step->leader == ALL_CARRIERS) {
        const struct span *shares = lane->plan->shares.items;
        size_t widening = widening_of(run, step->to);
        for (int local = 0; local < run->layout.local_count; local++) {
            run->host_counts[local] = bytes_of(run, lane, shares[local], OUTPUT) * widening;
            run->host_offsets[local] = min_size(shares[local].block * lane->slot_bytes * widening, whole.bytes);
        }
        whole = (struct blocks){whole.base, 0, run->host_counts, run->host_offsets, 1};
        call->kind = collects ? CALL_REDUCE_SCATTER : CALL_ALLGATHER;
        call->varied = true;
    } else {
        mine.bytes = whole.bytes;
        call->kind = run->call->kind == CALL_BARRIER ? CALL_BARRIER : collects ? CALL_REDUCE : CALL_BROADCAST;
        call->root = step->leader;
    }
    call->send = collects ? whole : mine;
    call->recv = collects ? mine : whole;
    if (collects && run->call->reducer.op == OP_PREMUL_SUM && !buffer_is_wide(step->to)) {
        call->reducer = run->call->reducer;
        call->reducer.scales = gather_host_scales(run);
    } else if (collects) {
        const struct call *partial = partial_call(run, false, &room);
        call->type = partial->type;
        call->reducer = partial->reducer;
    }
    run->on_host = lane;
    shm_coll_start(run->team, call, run->signature);
}

/* The ranks of a host must take its phases in one order, whatever their timing: first phases by segment, and each
 * second phase after the first ones of the whole window. */
static bool is_hosts_turn(const struct executor *run, const struct lane *lane)
{
    if (run->on_host || run->host_phases[lane->host_phase] != lane->segment)
        return false;
    return !lane->host_phase || run->host_phases[0] == min_size(lane->segment + run->window, run->segments);
}

static enum step run_host_phase(struct executor *run, struct lane *lane, const struct plan_step *step)
{
    bool starts = is_hosts_turn(run, lane);
    if (starts)
        start_host_phase(run, lane, step);
    if (run->on_host != lane)
        return STEP_IDLE;
    enum step result = shm_coll_step(run->team);
    run->failed = result == STEP_FAILED;
    if (result == STEP_DONE) {
        run->on_host = NULL;
        run->host_phases[lane->host_phase++]++;
    }
    return result;
}

/* ---- Lanes ---- */

static void enter_segment(struct executor *run, struct lane *lane, size_t segment)
{
    size_t piece = run->recipe->choice.piece;
    lane->segment = segment;
    lane->slot_bytes = run->has_blocks ? min_size(piece, run->longest - segment * piece) : piece;
    lane->plan = &run->recipe->plans[segment & (run->recipe->plan_count - 1)];
    lane->step = lane->host_phase = 0;
    lane->sends.started = lane->sends.complete = lane->receives.started = lane->receives.complete = 0;
}

static bool has_room(const struct queue *queue)
{
    return queue->started - queue->complete < QUEUE_DEPTH;
}

static bool post_receive(struct executor *run, struct lane *lane)
{
    if (lane->receives.started == lane->plan->receives.count || !has_room(&lane->receives))
        return false;
    const struct plan_step *step = (const struct plan_step *)lane->plan->receives.items + lane->receives.started;
    if (lane->step < step->after_steps || lane->sends.complete < step->after_sends)
        return false;
    start_transfer(run, lane, step);
    return true;
}

static enum step run_step(struct executor *run, struct lane *lane)
{
    if (lane->step == lane->plan->steps.count)
        return STEP_IDLE;
    const struct plan_step *step = (const struct plan_step *)lane->plan->steps.items + lane->step;
    if (lane->receives.complete < step->after_receives || lane->sends.complete < step->after_sends)
        return STEP_IDLE;
    if (step->verb >= VERB_COLLECT)
        return run_host_phase(run, lane, step);
    if (step->verb != VERB_SEND)
        compute(run, lane, step);
    else if (has_room(&lane->sends))
        start_transfer(run, lane, step);
    else
        return STEP_IDLE;
    return STEP_DONE;
}

/* Takes the lane's segment as far as it goes, and tells whether it moved. */
static bool advance_lane(struct executor *run, struct lane *lane)
{
    for (bool moved = false;; moved = true) {
        count_complete(run, &lane->receives);
        count_complete(run, &lane->sends);
        if (run->failed)
            return moved;
        if (post_receive(run, lane))
            continue;
        enum step result = run_step(run, lane);
        if (result != STEP_DONE)
            return moved || result == STEP_MOVED;
        lane->step++;
    }
}

static bool lane_is_done(const struct lane *lane)
{
    return lane->step == lane->plan->steps.count && lane->receives.complete == lane->plan->receives.count &&
           lane->sends.complete == lane->sends.started;
}

static struct lane *lane_of(struct executor *run, size_t segment)
{
    return &run->lanes[segment & (run->window - 1)];
}

/* Gives each lane a turn, the oldest first. */
static bool advance(struct executor *run)
{
    bool moved = false;
    size_t end = min_size(run->oldest + run->window, run->segments);
    for (size_t segment = run->oldest; segment < end && !run->failed; segment++) {
        struct lane *lane = lane_of(run, segment);
        moved |= advance_lane(run, lane);
        if (segment == run->oldest && lane_is_done(lane)) {
            moved = true;
            if (run->oldest++ + run->window < run->segments)
                enter_segment(run, lane, segment + run->window);
        }
    }
    return moved;
}

static int awaited_rank(struct executor *run)
{
    const struct lane *lane = lane_of(run, run->oldest);
    const struct queue *queue = lane->receives.complete < lane->receives.started ? &lane->receives : &lane->sends;
    return queue->complete < queue->started ? queue->peers[queue->complete % QUEUE_DEPTH] : -1;
}

enum step executor_step(struct team *team)
{
    struct executor *run = team->executor;
    bool moved = advance(run);
    if (!run->failed && run->oldest < run->segments) {
        engine_lock(team->engine);
        bool arrived = link_poll(team->engine);
        engine_unlock(team->engine);
        if (arrived)
            advance(run);
        moved |= arrived;
    }
    if (run->failed)
        return STEP_FAILED;
    if (run->oldest == run->segments) {
        executor_stop(team);
        return STEP_DONE;
    }
    if (!moved && (!run->on_host || awaited_rank(run) >= 0))
        team->culprit = awaited_rank(run);
    return moved ? STEP_MOVED : STEP_IDLE;
}

/* ---- Starting and stopping ---- */

static struct executor *create(struct team *team)
{
    struct executor *run = calloc(1, sizeof *run + team->size * sizeof *run->inputs);
    if (!run)
        return NULL;
    run->team = team;
    run->recipe = run->recipes;
    if (!layout_init(&run->layout, team) || !(run->host_counts = calloc(run->layout.local_count, 3 * sizeof(size_t)))) {
        executor_destroy(run);
        return NULL;
    }
    run->host_offsets = run->host_counts + run->layout.local_count;
    run->host_scales = run->host_offsets + run->layout.local_count;
    return run;
}

void executor_destroy(struct executor *schedule)
{
    if (!schedule)
        return;
    for (int i = 0; i < 2 * CACHED; i++)
        plan_free(&schedule->recipes[i / 2].plans[i % 2]);
    layout_free(&schedule->layout);
    free(schedule->host_counts);
    free(schedule);
}

/* Whether both of the call's buffers apply to this rank. */
static bool has_both_sides(const struct call *call, int rank)
{
    return rank == call->root || (call->kind != CALL_GATHER && call->kind != CALL_SCATTER);
}

static bool is_in_place(const struct call *call, int rank)
{
    if (!kind_has_blocks(call->kind) || call->kind == CALL_ALLTOALL)
        return call->send.base && call->send.base == call->recv.base;
    bool scatters = has_block_for_each(call, INPUT);
    const struct blocks *many = scatters ? &call->send : &call->recv, *one = scatters ? &call->recv : &call->send;
    return has_both_sides(call, rank) && many->base && one->base == block_start(many, rank);
}

static bool recipe_fits(const struct recipe *recipe, const struct key *key)
{
    return recipe->key.signature == key->signature && recipe->key.op == key->op &&
           recipe->key.operand_bytes == key->operand_bytes && recipe->key.commutative == key->commutative &&
           recipe->key.in_place == key->in_place && recipe->choice.method;
}

static void log_choice(struct executor *run, const struct recipe *recipe)
{
    const struct choice *choice = &recipe->choice;
    struct choice *logged = &run->logged[run->call->kind];
    if (logged->method == choice->method && logged->carriers == choice->carriers &&
        logged->widening == choice->widening)
        return;
    *logged = *choice;
    char size[64] = "", form[96] = "";
    if (recipe->problem.longest != SIZE_MAX)
        text_append(size, sizeof size, " of %zu bytes", recipe->problem.bytes);
    if (choice->carriers && recipe->problem.spread.most > 1)
        text_append(form, sizeof form, ", hierarchical with %d of each host's ranks", choice->carriers);
    if (choice->widening > 1)
        text_append(form, sizeof form, ", with partial results in float32");
    engine_lock(run->team->engine);
    log_later(LOG_INFO, "%s: %s%s on %d hosts: algorithm %s (%s)%s", run->team->name, call_kind_name(run->call->kind),
              size, run->team->host_count, settings_algorithm_names[choice->method->algorithm], choice->method->title,
              form);
    engine_unlock(run->team->engine);
}

static struct recipe *find_recipe(struct executor *run, const struct key *key)
{
    if (recipe_fits(run->recipe, key))
        return run->recipe;
    for (struct recipe *recipe = run->recipes; recipe < run->recipes + CACHED; recipe++)
        if (recipe_fits(recipe, key))
            return recipe;

    struct recipe *recipe = &run->recipes[run->evicted = (run->evicted + 1) % CACHED];
    recipe->key = *key;
    recipe->problem = problem_of(run->call, run->layout.spread, &run->team->engine->settings);
    recipe->choice = choice_best(&recipe->problem, &run->team->engine->settings);
    recipe->segments = choice_segments(&recipe->choice, &recipe->problem);
    recipe->plan_count = recipe->choice.method->builders[1] && recipe->segments > 1 ? 2 : 1;
    recipe->slots = 0;
    for (int odd = 0; odd < recipe->plan_count; odd++) {
        if (!layout_plan(&recipe->plans[odd], &run->layout, run->team, &recipe->choice, run->call, key->in_place,
                         odd)) {
            recipe->choice.method = NULL;
            return NULL;
        }
        recipe->slots = (int)max_size(recipe->slots, recipe->plans[odd].slots);
    }
    return recipe;
}

/* For the calls in which a rank knows only the blocks that it sends or receives. */
static tutti_status measure_own_blocks(struct executor *run)
{
    const struct call *call = run->call;
    int rank = run->team->rank;
    bool both = has_both_sides(call, rank);
    if (both && block_bytes(&call->send, rank) != block_bytes(&call->recv, rank))
        return fail(TUTTI_ERR_MISMATCH, "rank %d sends itself %zu bytes, but expects %zu", rank,
                    block_bytes(&call->send, rank), block_bytes(&call->recv, rank));
    run->longest = both ? 0 : call->kind == CALL_GATHER ? call->send.bytes : call->recv.bytes;
    for (int peer = 0; both && peer < run->team->size; peer++)
        run->longest = max_size(run->longest, max_size(block_bytes(&call->send, peer), block_bytes(&call->recv, peer)));
    run->segments = max_size(1, divide_up(run->longest, run->recipe->choice.piece));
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
    struct executor *run = team->executor;
    const struct reducer *reducer = &call->reducer;
    run->call = call;
    if (kind_is(call->kind, INTER))
        signature = hash_mix(signature, call->boundary);
    run->signature = signature + team->history;
    if (kind_is(call->kind, SPARSE)) { /* its plan depends only on this rank's peers */
        run->signature = hash_mix(team->history, call->kind);
        signature = hash_peers(hash_peers(call->kind, &call->sends), &call->recvs);
    }
    struct recipe *recipe = find_recipe(run, &(struct key){signature, reducer->op, reducer->operand_bytes,
                                                           reducer->commutative, is_in_place(call, team->rank)});
    if (!recipe)
        return fail(TUTTI_ERR_MEMORY, "no memory for the plan of %s", call_kind_name(call->kind));
    if (team->engine->settings.debug >= LOG_INFO && team->rank == 0)
        log_choice(run, recipe);

    run->recipe = recipe;
    run->has_blocks = kind_has_blocks(call->kind);
    run->longest = recipe->problem.longest;
    run->segments = recipe->segments;
    if (run->longest == SIZE_MAX && measure_own_blocks(run) != TUTTI_OK)
        return TUTTI_ERR_MISMATCH;
    run->window = recipe->choice.window;
    run->oldest = run->host_phases[0] = run->host_phases[1] = 0;
    run->failed = false;
    run->on_host = NULL;

    size_t lanes = min_size(run->window, run->segments);
    size_t slot_bytes = run->has_blocks ? min_size(recipe->choice.piece, run->longest) : recipe->choice.piece;
    size_t lane_bytes = round_up(recipe->slots * slot_bytes, CACHE_LINE);
    size_t operand_bytes = recipe->problem.operand_bytes;
    run->operand_room = operand_bytes > TUTTI_MAX_OPERAND ? round_up(max_size(operand_bytes, 16 << 10), CACHE_LINE) : 0;
    run->scratch_bytes = 2 * run->operand_room + lanes * lane_bytes;
    if (!(run->scratch = pool_alloc(run->scratch_bytes)))
        return fail(TUTTI_ERR_MEMORY, "no memory for %zu bytes of scratch", run->scratch_bytes);
    for (size_t i = 0; i < lanes; i++) {
        run->lanes[i].scratch = run->scratch + 2 * run->operand_room + i * lane_bytes;
        run->lanes[i].tag = FIRST_TAG - (int)i;
        enter_segment(run, &run->lanes[i], i);
    }
    team->runs_plan = true;
    return TUTTI_OK;
}

void executor_stop(struct team *team)
{
    struct executor *run = team->executor;
    pool_free(run->scratch, run->scratch_bytes);
    team->runs_plan = false;
}
