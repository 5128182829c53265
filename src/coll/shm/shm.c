/* In every collective on a host, a rank stages its input for its readers, and copies or reduces that of its sources in
 * rank order. A call that fits a slot is done here in one pass; a longer one goes to pipeline.c. */
#include "coll/shm/run.h"

/* ---- Waking ---- */

/* A wakeup is in its process's own arena, which only a mesh is sure to have mapped. */
static void wake(const struct shm_team *shm, const struct shm_member *member)
{
    if (shm->pool->is_host_arena)
        wakeup_send_datagram(shm->engine, load_relaxed(&member->ctrl->wake_socket));
    else
        wakeup_signal(shm->engine, &member->arena->header->wakeup);
}

/* A segment may still have bits from its last team. */
static __attribute__((cold, noinline)) void wake_sleepers(struct shm_team *shm)
{
    for (uint64_t words = atomic_exchange(&shm->own->sleepers, 0); words; words &= words - 1) {
        int word = __builtin_ctzll(words);
        for (uint64_t bits = atomic_exchange(&shm->own->sleeper_bits[word], 0); bits; bits &= bits - 1)
            if (64 * word + __builtin_ctzll(bits) < shm->size)
                wake(shm, &shm->members[64 * word + __builtin_ctzll(bits)]);
    }
}

static ALWAYS_INLINE void notify_progress(struct team *team)
{
    team->shm_moves++;
    fence(); /* pairs with shm_request_wakeup() */
    if (unlikely(load_relaxed(&team->shm->own->sleepers)))
        wake_sleepers(team->shm);
}

/* ---- Calls that fit a slot ---- */

static ALWAYS_INLINE void fill_slot(struct shm_team *shm)
{
    struct shm_run *run = &shm->run;
    struct slot *slot = slot_of(shm, shm->rank);
    call_copy(run->call, slot_payload(slot, run->slot_bytes), run->call->send.base, run->slot_bytes);
    publish_header(shm, &slot->header);
}

static ALWAYS_INLINE enum step consume_slots(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    const struct call *call = run->call;
    size_t bytes = call->send.bytes, skip = run->scatters ? (size_t)shm->rank * bytes : 0;
    int count = run->sources.end - run->sources.first;
    bool reduces = call->reducer.op != OP_NONE;

    for (; run->sources_done < count; run->sources_done++) {
        int rank = source_at(shm, run->sources_done);
        const char *from = call->send.base;
        if (rank != shm->rank) {
            enum step header = await_header(team, rank);
            if (header != STEP_DONE)
                return header;
            from = slot_payload(slot_of(shm, rank), run->slot_bytes);
        }
        if (!bytes)
            continue;
        char *to = call->recv.base + (run->gathers ? (size_t)rank * bytes : 0);
        if (reduces)
            shm->inputs[rank] = from + skip;
        else if (to != from + skip)
            call_copy(call, to, from + skip, bytes);
    }
    if (reduces && count && bytes) {
        struct kernel_args args = {shm->inputs, count, .output = call->recv.base, .divisor = count,
                                   .scales = call->reducer.scales};
        call_reduce(call, &args, bytes);
    }
    note_sources_seen(shm);
    publish_progress(shm, 0, 0);
    return STEP_DONE;
}

static ALWAYS_INLINE enum step slots_step(struct team *team)
{
    struct shm_run *run = &team->shm->run;
    if (!run->slot_is_due)
        return consume_slots(team);
    if (!slot_is_free(team))
        return STEP_IDLE;
    fill_slot(team->shm);
    run->slot_is_due = false;
    enum step result = consume_slots(team);
    return result == STEP_IDLE ? STEP_MOVED : result;
}

static ALWAYS_INLINE enum step poll_call(struct team *team)
{
    struct shm_team *shm = team->shm;
    enum step result;
    do {
        shm->must_poll_again = false;
        result = shm->run.slot_bytes <= SLOT_BYTES ? slots_step(team) : pipeline_step(team);
    } while (unlikely(shm->must_poll_again) && result == STEP_IDLE);
    return result;
}

/* ---- Shared results ----
 *
 * A barrier, an allreduce and an allgather give all ranks the same output. The first rank to have read all slots
 * publishes that, and the others copy it. Until then each reads slots as usual, up to the first rank that is absent,
 * which for a random order of arrival is O(log ranks) slots on average. So no rank ever waits for the result: a late or
 * dead rank and a mismatch are found, and sleepers are woken, just as in any call. */

static struct shared_result *shared_result_of(const struct shm_team *shm, size_t rank)
{
    assert(shm->pool->is_host_arena && rank < (size_t)shm->size);
    return shared_result_at(shm->members[rank].ctrl, shm->slots);
}

static size_t output_bytes(const struct shm_team *shm)
{
    return shm->run.slot_bytes * (shm->run.gathers ? (size_t)shm->size : 1);
}

/* This rank has seen all headers of this call, so no rank still reads or writes an earlier result. */
static void publish_result(const struct shm_team *shm)
{
    const struct call *call = shm->run.call;
    struct shared_result *first = shared_result_of(shm, 0);
    assert(shm->unfinished == shm->sequence);
    if (atomic_exchange_explicit(&first->claimed, shm->sequence, memory_order_relaxed) == shm->sequence)
        return;
    for (size_t done = 0, bytes = output_bytes(shm); done < bytes; done += SLOT_BYTES)
        call_copy(call, shared_result_of(shm, done / SLOT_BYTES)->payload, call->recv.base + done,
                  min_size(bytes - done, SLOT_BYTES));
    store_release(&first->published, shm->sequence); /* pairs with take_result() */
}

/* The publisher has compared every rank's signature with its own, this rank's too. */
static bool take_result(struct shm_team *shm)
{
    const struct call *call = shm->run.call;
    if (load_acquire(&shared_result_of(shm, 0)->published) != shm->sequence) /* pairs with publish_result() */
        return false;
    assert(!shm->run.slot_is_due);
    for (size_t done = 0, bytes = output_bytes(shm); done < bytes; done += SLOT_BYTES)
        call_copy(call, call->recv.base + done, shared_result_of(shm, done / SLOT_BYTES)->payload,
                  min_size(bytes - done, SLOT_BYTES));
    note_sources_seen(shm);
    publish_progress(shm, 0, 0);
    return true;
}

static enum step shared_round_step(struct team *team)
{
    struct shm_team *shm = team->shm;
    if (!take_result(shm)) {
        enum step result = poll_call(team);
        if (result != STEP_DONE)
            return result;
        publish_result(shm);
    }
    shm->run.round = ONLY_ROUND;
    return STEP_DONE;
}

/* ---- Sections ----
 *
 * Very many ranks are divided into sections of SECTION_RANKS. Only each section's leader reads all slots, and then
 * broadcasts to its section, so that no cache line has many readers. */

static void start_sections(struct shm_team *shm)
{
    shm->run.round = TO_LEADERS;
    shm->run.present = 0;
    if (shm->rank % SECTION_RANKS)
        shm->run.sources.end = 0;
}

static enum step sections_step(struct team *team)
{
    struct shm_team *shm = team->shm;
    struct call *call = &shm->from_leader;
    enum step result = poll_call(team);
    if (result == STEP_IDLE && shm->run.round == FROM_LEADERS && wakeup_is_armed(&team->engine->arena->wakeup))
        shm_blame_absent(team, shm->sequence - 1);
    if (result != STEP_DONE)
        return result;
    if (shm->run.round == FROM_LEADERS) {
        shm->run.round = ONLY_ROUND;
        shm->unfinished = shm->sequence - 1; /* the leader has seen every rank in the first round */
        return STEP_DONE;
    }
    *call = *shm->run.call;
    call->kind = CALL_BROADCAST;
    call->root = shm->rank - shm->rank % SECTION_RANKS;
    call->send = call->recv;
    call->reducer.op = OP_NONE;
    shm_coll_start(team, call, shm->run.signature);
    shm->run.round = FROM_LEADERS;
    return STEP_MOVED;
}

/* ---- Any call ---- */

static __attribute__((noinline)) void start_combining(struct shm_team *shm)
{
    enum call_kind kind = shm->run.call->kind;
    bool combines = kind == CALL_BARRIER || kind == CALL_ALLREDUCE;
    if (shm->combining == COMBINE_BY_FIRST && (combines || kind == CALL_ALLGATHER))
        shm->run.round = SHARED_ROUND;
    else if (shm->combining == COMBINE_BY_LEADERS && combines)
        start_sections(shm);
}

static __attribute__((noinline)) enum step combining_step(struct team *team)
{
    return team->shm->run.round == SHARED_ROUND ? shared_round_step(team) : sections_step(team);
}

static ALWAYS_INLINE void assign_roles(const struct shm_team *shm, struct shm_run *run)
{
    enum call_kind kind = run->call->kind;
    int rank = shm->rank, root = run->call->root;
    struct rank_range all = {0, shm->size}, only_root = {root, root + 1}, none = {0, 0};
    run->sources = run->readers = all;
    run->scatters = kind_is(kind, SCATTERING);
    run->gathers = kind_is(kind, GATHERING);
    if (kind == CALL_BROADCAST || kind == CALL_SCATTER) {
        run->sources = only_root;
        run->readers = rank == root ? all : none;
    } else if (kind == CALL_REDUCE || kind == CALL_GATHER) {
        run->sources = rank == root ? all : none;
        run->readers = rank == root ? none : only_root;
    } else if (kind == CALL_SCAN || kind == CALL_EXSCAN) {
        run->sources.end = rank + (kind == CALL_SCAN);
        run->readers = rank + 1 < shm->size ? (struct rank_range){rank + 1, shm->size} : none;
    }
    if (shm->size == 1)
        run->readers = none;
}

SHORT_PATH void shm_coll_start(struct team *team, const struct call *call, uint64_t signature)
{
    struct shm_team *shm = team->shm;
    struct shm_run *run = &shm->run;
    assert(shm->unfinished <= shm->sequence + 1 && !run->scratch && run->zero_copy == ZERO_COPY_OFF);
    assert(call->kind <= CALL_ALLTOALL && call->reducer.operand_bytes <= TUTTI_MAX_OPERAND && call->root < shm->size);
    shm->slot_offset = slot_offset(shm->slots, ++shm->sequence);
    run->call = call;
    run->signature = signature;
    run->sources_done = 0;
    assign_roles(shm, run);
    run->slot_bytes = call->varied ? SIZE_MAX : call->send.bytes * (run->scatters ? (size_t)shm->size : 1);
    run->slot_is_due = run->readers.end > 0;
    if (run->slot_bytes > SLOT_BYTES)
        pipeline_start(shm);
    else if (unlikely(shm->combining != COMBINE_BY_ALL))
        start_combining(shm);
}

SHORT_PATH enum step shm_coll_step(struct team *team)
{
    enum step result = likely(team->shm->run.round == ONLY_ROUND) ? poll_call(team) : combining_step(team);
    if (result != STEP_IDLE)
        notify_progress(team);
    return result;
}

void shm_coll_stop(struct team *team)
{
    struct shm_team *shm = team->shm;
    if (shm->run.zero_copy > ZERO_COPY_WANTED) { /* the program may now change buffers that others are reading */
        store_relaxed(&header_of(shm, shm->rank)->is_withdrawn, true);
        fence(); /* pairs with zero_copy_end() */
    }
    shm->run.zero_copy = ZERO_COPY_OFF;
    shm->run.round = ONLY_ROUND;
    scratch_release(shm);
    store_release(&shm->own->has_stopped, true); /* pairs with is_finished() */
}
