/* An observer's calls, on the other library's threads. None waits, allocates or takes the engine's lock.
 *
 * Diagnosis takes a rank's last collective to be the one that it is in. So a call is only queued at first, and enters
 * the recorder when the GPU reaches it. */
#include "comm/observer/observer.h"

bool calls_read(const struct call_queue *queue, uint64_t number, struct call_record *record, uint64_t *digest)
{
    const struct queued_call *call = &queue->calls[number % QUEUED_CALLS];
    if (!number || load_acquire(&call->number) != number) /* each load pairs with a store in enqueue() */
        return false;
    uint64_t packed = load_acquire(&call->packed);
    *record = (struct call_record){
        (uint8_t)packed,   (uint8_t)(packed >> 8), OP_NONE, .rank = (int32_t)(packed >> 32), load_acquire(&call->bytes),
        TUTTI_PRIVATE_TAGS};
    *digest = load_acquire(&call->digest);
    return load_acquire(&call->number) == number;
}

/* ---- The recorder ---- */

static void record_message(tutti_observer *observer, uint64_t number, const struct call_record *record)
{
    struct recorder *recorder = &observer->comm->diag.recorder;
    _Atomic uint32_t *count = &observer->message_counts[record->rank][record->kind == CALL_RECV];
    store_relaxed(count, load_relaxed(count) + 1);
    store_relaxed(&observer->messages.runs[number % RUNNING_CALLS].ordinal, load_relaxed(count));
    recorder_message(recorder, record->kind, record->rank, TUTTI_PRIVATE_TAGS, record->bytes, 0);
}

/* Returns whether there was any new call. */
static bool record_reached(tutti_observer *observer, const struct call_queue *queue, struct history *history)
{
    uint64_t first = load_relaxed(&history->started) + 1, last = load_acquire(&queue->reached), digest;
    struct call_record record;
    for (uint64_t number = first; number <= last; number++) {
        if (!calls_read(queue, number, &record, &digest))
            history_skip_to(history, number);
        else if (queue == &observer->messages)
            record_message(observer, number, &record);
        else
            recorder_write(&observer->comm->diag.recorder, history,
                           record_pack(record.kind, record.type, OP_NONE, record.rank), record.bytes, 0);
    }
    return first <= last;
}

/* Returns the last call that has finished. While any part runs, the last call to have started counts as running. */
static uint64_t record_queue(tutti_observer *observer, const struct call_queue *queue, struct history *history,
                             double now)
{
    bool is_running = load_relaxed(&queue->running), has_new = record_reached(observer, queue, history);
    uint64_t started = load_relaxed(&history->started);
    if (now && started && (has_new || !is_running))
        history_set_time(history, started, now, is_running ? 0 : now);
    return started - (started && is_running);
}

static void record(tutti_observer *observer, const struct call_queue *timed, double now)
{
    if (atomic_exchange_explicit(&observer->is_recording, true, memory_order_acquire)) /* pairs with the store below */
        return;
    struct recorder *recorder = &observer->comm->diag.recorder;
    if (timed != &observer->messages) {
        uint64_t finished = record_queue(observer, &observer->collectives, &recorder->collectives, now);
        if (observer->has_parts)
            store_release(&recorder->finished, finished);
    }
    if (timed != &observer->collectives)
        record_queue(observer, &observer->messages, &recorder->messages, now);
    store_release(&observer->is_recording, false);
}

void calls_record(tutti_observer *observer)
{
    record(observer, NULL, 0);
}

/* ---- Entry points ---- */

/* A ticket is a call's number and its queue, with the lowest bit set. */
enum { TICKET_BIT = 1, MESSAGE_BIT = 2, TICKET_SHIFT = 2 };

static uint64_t enqueue(struct call_queue *queue, uint64_t packed, uint64_t bytes, uint64_t digest)
{
    uint64_t number = load_relaxed(&queue->enqueued) + 1;
    struct queued_call *call = &queue->calls[number % QUEUED_CALLS];
    store_relaxed(&call->number, 0);
    store_release(&call->packed, packed);
    store_release(&call->bytes, bytes);
    store_release(&call->digest, digest);
    store_release(&call->number, number);
    store_release(&queue->enqueued, number);
    return number;
}

/* Numbers that skip show that calls were missed, as while somebody had switched the events off. */
static bool is_in_sequence(tutti_observer *observer, const tutti_observed_call *call)
{
    if (call->sequence > observer->next_sequence[call->kind])
        return false;
    observer->next_sequence[call->kind] = call->sequence + 1;
    return true;
}

static const enum call_kind kinds[] = {CALL_BROADCAST, CALL_REDUCE, CALL_ALLGATHER, CALL_REDUCE_SCATTER,
                                       CALL_ALLREDUCE, CALL_SEND,   CALL_RECV};

void tutti_observer_begin(tutti_observer *observer, tutti_observed_kind kind)
{
    if (!observer || kind < TUTTI_OBSERVED_ALLGATHER || kind > TUTTI_OBSERVED_ALLREDUCE)
        return;
    store_relaxed(&observer->begun, load_relaxed(&observer->begun) + 1);
    store_relaxed(&observer->begun_kind, 1 + kinds[kind]);
}

uint64_t tutti_observer_enqueue(tutti_observer *observer, const tutti_observed_call *call)
{
    if (!observer || (unsigned)call->kind >= COUNT_OF(kinds) || (unsigned)call->type >= TUTTI_TYPE_COUNT ||
        !load_relaxed(&observer->is_joined) ||
        (unsigned)call->rank >= (unsigned)(observer->size ? observer->size : TUTTI_MAX_RANKS))
        return 0;
    bool is_message = call->kind >= TUTTI_OBSERVED_SEND;
    if (!is_message && !is_in_sequence(observer, call))
        tutti_observer_withdraw(observer);
    if (load_relaxed(&observer->has_withdrawn))
        return 0;
    struct call_queue *queue = is_message ? &observer->messages : &observer->collectives;
    uint64_t packed = record_pack(kinds[call->kind], call->type, OP_NONE, call->rank);
    uint64_t bytes = call->count * tutti_type_size(call->type);

    /* As in record_hash() of a call with no operator, the type counts only by its size. */
    if (!is_message)
        observer->digest =
            hash_mix(hash_mix(observer->digest, record_pack(kinds[call->kind], 0, 0, call->rank)), bytes);
    uint64_t number = enqueue(queue, packed, bytes, observer->digest);
    if (!is_message)
        store_relaxed(&observer->begun_kind, 0);
    if (!observer->has_parts) {
        store_release(&queue->reached, number); /* pairs with record_reached() */
        record(observer, queue, 0);
    }
    return number << TICKET_SHIFT | (is_message ? MESSAGE_BIT : 0) | TICKET_BIT;
}

/* Not inlined, so that the other parts of a call take only a few instructions. */
static __attribute__((noinline)) tutti_running_call *start_call(tutti_observer *observer, struct call_queue *queue,
                                                                uint64_t number)
{
    if (!observer->has_parts || number > load_acquire(&queue->enqueued)) /* no such ticket was given */
        return NULL;
    tutti_running_call *run = &queue->runs[number % RUNNING_CALLS];
    int running = load_relaxed(&queue->running);
    double now = clock_now();
    run->observer = observer;
    run->queue = queue;
    store_relaxed(&run->number, number);
    store_relaxed(&run->parts, 1);
    if (!running)
        store_relaxed(&queue->busy_since, now);
    store_relaxed(&queue->running, running + 1);
    if (number > load_relaxed(&queue->reached))
        store_release(&queue->reached, number); /* pairs with record_reached() */
    record(observer, queue, now);
    return run;
}

static __attribute__((noinline)) void stop_call(const tutti_running_call *run)
{
    struct call_queue *queue = run->queue;
    int running = load_relaxed(&queue->running) - 1;
    assert(running >= 0);
    store_relaxed(&queue->running, running);
    store_relaxed(&queue->stops, load_relaxed(&queue->stops) + 1);
    if (running)
        return;
    double now = clock_now();
    store_relaxed(&queue->busy_seconds, load_relaxed(&queue->busy_seconds) + now - load_relaxed(&queue->busy_since));
    record(run->observer, queue, now);
}

/* A call runs while any of its parts does. NCCL's count of the parts is not always right, so none is awaited. */
tutti_running_call *tutti_observer_start(tutti_observer *observer, uint64_t ticket)
{
    if (!observer || !(ticket & TICKET_BIT))
        return NULL;
    struct call_queue *queue = ticket & MESSAGE_BIT ? &observer->messages : &observer->collectives;
    uint64_t number = ticket >> TICKET_SHIFT;
    tutti_running_call *run = &queue->runs[number % RUNNING_CALLS];
    int parts = load_relaxed(&run->parts);
    if (!parts)
        return start_call(observer, queue, number);
    if (load_relaxed(&run->number) != number)
        return NULL;
    store_relaxed(&run->parts, parts + 1);
    return run;
}

void tutti_observer_stop(tutti_running_call *run)
{
    if (!run)
        return;
    int parts = load_relaxed(&run->parts) - 1;
    store_relaxed(&run->parts, parts);
    if (!parts)
        stop_call(run);
}

void tutti_observer_set_thread(tutti_observer *observer, int thread)
{
    if (observer && load_relaxed(&observer->thread) != thread)
        store_relaxed(&observer->thread, thread);
}

void tutti_observer_withdraw(tutti_observer *observer)
{
    if (observer)
        store_relaxed(&observer->has_withdrawn, true);
}
