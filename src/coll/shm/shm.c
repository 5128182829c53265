/* In every collective on a host, a rank stages its input for its readers, and takes that of its sources, copying or
 * reducing it in rank order. A call that fits a slot is done here, in one go; any other is a pipeline. */
#include "coll/shm/run.h"

/* ---- Waiting ---- */

/* Finding the bit set would prove nothing: a rank that shares it may have set it after the move that we missed. But
 * whoever clears it rings our wakeup, so one request lasts for as long as the wakeup's state does. */
void host_ask_to_be_woken(struct shm_team *host, struct neighbour *by)
{
    uint32_t state = atomic_load(&host->engine->arena->wakeup.state);
    if (by->asked_at != state) {
        by->asked_at = state;
        atomic_fetch_or(&by->block->sleepers, 1ULL << host->rank % 64);
        fence(); /* pairs with announce_move(): either that rank sees the bit, or our next look sees its move */
        host->must_look_again = true;
    }
}

static __attribute__((cold, noinline)) void wake_sleepers(struct shm_team *host)
{
    uint64_t sleepers = atomic_exchange(&host->own->sleepers, 0);
    for (int rank = 0; rank < host->size; rank++)
        if (sleepers >> rank % 64 & 1)
            wakeup_signal(host->engine, &peer_arena(host->neighbours[rank].peer)->wakeup);
}

static ALWAYS_INLINE void announce_move(struct team *team)
{
    team->shm_moves++;
    fence(); /* pairs with host_ask_to_be_woken() */
    if (unlikely(load_relaxed(&team->shm->own->sleepers)))
        wake_sleepers(team->shm);
}

void host_blame_absent(struct team *team, uint64_t sequence)
{
    struct shm_team *host = team->shm;
    for (int *rank = &host->run.present; *rank < host->size; ++*rank) {
        const struct neighbour *other = &host->neighbours[*rank];
        if (*rank != host->rank && load_relaxed(&other->block->slots[sequence % SLOTS].header.sequence) < sequence) {
            team->culprit = other->team_rank;
            return;
        }
    }
}

enum step host_await_finished(struct team *team, uint64_t sequence)
{
    struct shm_team *host = team->shm;
    uint64_t unfinished = host->sequence;
    for (int rank = 0; rank < host->size; rank++) {
        if (rank == host->rank)
            continue;
        uint64_t theirs = block_unfinished(host->neighbours[rank].block, sequence);
        if (theirs <= sequence)
            return wait_for(team, rank);
        unfinished = min_size(unfinished, theirs);
    }
    host->unfinished = unfinished;
    return STEP_DONE;
}

/* ---- Calls that fit a slot ---- */

static ALWAYS_INLINE void fill_slot(struct shm_team *host)
{
    struct host_run *run = &host->run;
    struct slot *slot = slot_of(host, host->rank);
    call_copy(run->call, slot_payload(slot, run->slot_bytes), run->call->send.base, run->slot_bytes);
    publish_header(host, &slot->header);
}

static ALWAYS_INLINE enum step take_slots(struct team *team)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    const struct call *call = run->call;
    size_t bytes = call->send.bytes, skip = run->deals ? (size_t)host->rank * bytes : 0;
    int count = run->sources.end - run->sources.first;
    bool reduces = call->reducer.op != OP_NONE;

    for (; run->taken_from < count; run->taken_from++) {
        int rank = source_at(host, run->taken_from);
        const char *from = call->send.base;
        if (rank != host->rank) {
            enum step header = await_header(team, rank);
            if (header != STEP_DONE)
                return header;
            from = slot_payload(slot_of(host, rank), run->slot_bytes);
        }
        if (!bytes)
            continue;
        char *to = call->recv.base + (run->gathers ? (size_t)rank * bytes : 0);
        if (reduces)
            host->inputs[rank] = from + skip;
        else if (to != from + skip)
            call_copy(call, to, from + skip, bytes);
    }
    if (reduces && count && bytes) {
        struct kernel_args args = {host->inputs, count, .output = call->recv.base, .divisor = count,
                                   .scales = call->reducer.scales};
        call_reduce(call, &args, bytes);
    }
    note_sources_seen(host);
    mark_consumed(host, 0, 0);
    return STEP_DONE;
}

static ALWAYS_INLINE enum step slots_step(struct team *team)
{
    struct host_run *run = &team->shm->run;
    if (!run->slot_is_due)
        return take_slots(team);
    if (!slot_is_free(team))
        return STEP_IDLE;
    fill_slot(team->shm);
    run->slot_is_due = false;
    enum step taken = take_slots(team);
    return taken == STEP_IDLE ? STEP_MOVED : taken;
}

/* ---- Sections ----
 *
 * Among very many ranks, only the first of each section reads all slots, and then broadcasts to its section. So no line
 * has more than a few readers. */

static __attribute__((cold, noinline)) void start_rounds(struct shm_team *host)
{
    if (host->run.call->kind != CALL_BARRIER && host->run.call->kind != CALL_ALLREDUCE)
        return;
    host->run.round = TO_LEADERS;
    host->run.present = 0;
    if (host->rank % SECTION_RANKS)
        host->run.sources.end = 0;
}

static __attribute__((cold, noinline)) enum step follow_round(struct team *team, enum step result)
{
    struct shm_team *host = team->shm;
    struct call *call = &host->from_leader;
    if (result == STEP_IDLE && host->run.round == FROM_LEADERS && wakeup_is_armed(&team->engine->arena->wakeup))
        host_blame_absent(team, host->sequence - 1);
    if (result != STEP_DONE)
        return result;
    if (host->run.round == FROM_LEADERS) {
        host->run.round = ONLY_ROUND;
        host->unfinished = host->sequence - 1; /* the leader has seen every rank in the first round */
        return STEP_DONE;
    }
    *call = *host->run.call;
    call->kind = CALL_BROADCAST;
    call->root = host->rank - host->rank % SECTION_RANKS;
    call->send = call->recv;
    call->reducer.op = OP_NONE;
    shm_coll_start(team, call, host->run.signature);
    host->run.round = FROM_LEADERS;
    return STEP_MOVED;
}

/* ---- Any call ---- */

static ALWAYS_INLINE void assign_roles(const struct shm_team *host, struct host_run *run)
{
    enum call_kind kind = run->call->kind;
    int rank = host->rank, root = run->call->root;
    struct rank_range all = {0, host->size}, only_root = {root, root + 1}, none = {0, 0};
    run->sources = run->readers = all;
    run->deals = kind == CALL_REDUCE_SCATTER || kind == CALL_SCATTER || kind == CALL_ALLTOALL;
    run->gathers = kind == CALL_ALLGATHER || kind == CALL_GATHER || kind == CALL_ALLTOALL;
    if (kind == CALL_BROADCAST || kind == CALL_SCATTER) {
        run->sources = only_root;
        run->readers = rank == root ? all : none;
    } else if (kind == CALL_REDUCE || kind == CALL_GATHER) {
        run->sources = rank == root ? all : none;
        run->readers = rank == root ? none : only_root;
    } else if (kind == CALL_SCAN || kind == CALL_EXSCAN) {
        run->sources.end = rank + (kind == CALL_SCAN);
        run->readers = rank + 1 < host->size ? (struct rank_range){rank + 1, host->size} : none;
    }
    if (host->size == 1)
        run->readers = none;
}

SHORT_PATH void shm_coll_start(struct team *team, const struct call *call, uint64_t signature)
{
    struct shm_team *host = team->shm;
    struct host_run *run = &host->run;
    host->sequence++;
    run->call = call;
    run->signature = signature;
    run->taken_from = 0;
    assign_roles(host, run);
    run->slot_bytes = call->varied ? SIZE_MAX : call->send.bytes * (run->deals ? (size_t)host->size : 1);
    run->slot_is_due = run->readers.end > 0;
    if (run->slot_bytes > SLOT_BYTES)
        pipeline_start(host);
    else if (unlikely(host->has_sections))
        start_rounds(host);
}

SHORT_PATH enum step shm_coll_step(struct team *team)
{
    struct shm_team *host = team->shm;
    enum step result;
    do {
        host->must_look_again = false;
        result = host->run.slot_bytes <= SLOT_BYTES ? slots_step(team) : pipeline_step(team);
    } while (unlikely(host->must_look_again) && result == STEP_IDLE);
    if (unlikely(host->run.round != ONLY_ROUND))
        result = follow_round(team, result);
    if (result != STEP_IDLE)
        announce_move(team);
    return result;
}

void shm_coll_stop(struct team *team)
{
    struct shm_team *host = team->shm;
    if (host->run.lending > LENDING_DUE)
        lending_withdraw(host);
    host->run.lending = NOT_LENDING;
    host->run.round = ONLY_ROUND;
    if (host->run.lease)
        store_release(&host->idle_lease, host->run.lease); /* pairs with whoever takes it next */
    host->run.lease = NULL;
}
