#include "diag/recorder.h"

#include "base/engine.h"

#include <inttypes.h>
#include <string.h>

static const double burst_seconds = 40e-6; /* the aim between timed calls: the clock then costs 0.1% */
enum { LONGEST_STRIDE = 96, TIMED = 1 << 24 };

_Static_assert((int)RECORD_FINALIZE < (int)RECORD_VARIED, "record kinds must not overlap");

void history_set_time(struct history *history, uint64_t number, double start, double end)
{
    struct history_entry *entry = history_entry(history, number);
    uint64_t packed = load_relaxed(&entry->packed);
    if (number + RECORDER_DEPTH <= load_relaxed(&history->started))
        return;
    if (!(packed & TIMED))
        store_release(&entry->start, start);
    store_release(&entry->end, end);
    store_release(&entry->packed, load_relaxed(&entry->packed) | TIMED);
    history->is_timing = true;
}

/* thread_id(), once it is needed. A forked child keeps one that it lacks, and that stands for its main thread. */
static THREAD_LOCAL int own_thread = -1;

static __attribute__((cold, noinline)) void note_thread(struct history *history)
{
    if (is_library_thread)
        return;
    if (own_thread < 0)
        own_thread = thread_id();
    store_relaxed(&history->thread, own_thread);
}

/* `stride` is the number of calls left untimed. It grows slowly during a burst and shrinks quickly after a pause. */
void history_read_clock(struct history *history, struct history_entry *entry)
{
    double now = clock_now();
    if (now - history->clock_read_at > 2 * burst_seconds)
        history->stride /= 4;
    else if (now - history->clock_read_at < burst_seconds && history->stride < LONGEST_STRIDE)
        history->stride += 1 + history->stride / 8;
    history->untimed_left = (int64_t)history->stride;
    history->clock_read_at = now;
    history->is_timing = true;
    store_release(&entry->start, now);
    store_release(&entry->end, 0);
    store_release(&entry->packed, load_relaxed(&entry->packed) | TIMED);
    if (unlikely(load_relaxed(&history->thread) != own_thread))
        note_thread(history);
}

static size_t total_bytes(const struct blocks *side, int ranks)
{
    size_t total = side->counts ? 0 : side->bytes;
    for (int rank = 0; side->counts && rank < ranks; rank++)
        total += block_bytes(side, rank);
    return total;
}

void recorder_begin_in_detail(struct recorder *recorder, const struct call *call, int ranks, tutti_caller caller)
{
    struct history *history = &recorder->collectives;
    struct call common = *call;
    common.root = 0; /* the record has the root already; a different root must not look like different counts */
    if (call->reducer.op != OP_USER)
        common.reducer.op = OP_NONE;
    else if (!call->varied)
        common.send.bytes = 0;
    store_release(&history_entry(history, load_relaxed(&history->started) + 1)->detail, call_signature(&common, ranks));
    recorder_write(
        recorder, history,
        record_pack(call->kind + (call->varied ? RECORD_VARIED : 0), call->type, call->reducer.op, call->root),
        max_size(total_bytes(&call->send, ranks), total_bytes(&call->recv, ranks)), caller);
}

void wait_timer_switch(struct wait_timer *wait_timer, _Atomic double *account, double now)
{
    if (wait_timer->account) {
        double sum = load_relaxed(wait_timer->account);
        while (!atomic_compare_exchange_weak(wait_timer->account, &sum, sum + (now - wait_timer->since)))
            continue;
    }
    *wait_timer = (struct wait_timer){now, account};
}

void recorder_end_timed(struct recorder *recorder)
{
    struct history *history = &recorder->collectives;
    double now = clock_now();
    store_release(&history_entry(history, load_relaxed(&history->started))->end, now);
    if (recorder->wait_timer.account)
        wait_timer_switch(&recorder->wait_timer, NULL, now);
    history->is_timing = false;
}

static bool is_message(const struct call_record *record)
{
    return record->kind == CALL_SEND || record->kind == CALL_RECV;
}

static struct call_record read_entry(struct history_entry *entry)
{
    uint64_t packed = load_acquire(&entry->packed);
    struct call_record record = {(uint8_t)packed,       (uint8_t)(packed >> 8),  (uint8_t)(packed >> 16),
                                 (packed & TIMED) != 0, (int32_t)(packed >> 32), load_acquire(&entry->bytes)};
    record_set_caller(&record, load_acquire(&entry->caller));
    if (record.kind >= RECORD_VARIED || record.op == OP_USER || is_message(&record))
        record.detail = load_acquire(&entry->detail);
    if (record.is_timed) {
        record.start = load_acquire(&entry->start);
        record.end = load_acquire(&entry->end);
    }
    return record;
}

uint32_t history_read(struct history *history, uint64_t *last, uint32_t most, struct call_record *records)
{
    *last = min_size(*last, load_acquire(&history->started));
    uint64_t known = *last - min_size(*last, load_relaxed(&history->skipped));
    uint64_t count = min_size(min_size(most, RECORDER_DEPTH), known), first = *last - count + 1;
    for (uint64_t number = *last; number >= first; number--) /* newest first: a writer may overwrite the oldest */
        records[number - first] = read_entry(history_entry(history, number));
    uint64_t being_written = load_acquire(&history->started) + 1;
    uint64_t overwritten =
        min_size(count, max_size(being_written + 1, first + RECORDER_DEPTH) - (first + RECORDER_DEPTH));
    memmove(records, records + overwritten, (count - overwritten) * sizeof *records);
    return (uint32_t)(count - overwritten);
}

/* ---- Records ---- */

void record_sanitize(struct call_record *record)
{
    if ((record->kind > RECORD_FINALIZE && record->kind < RECORD_VARIED) ||
        record->kind > RECORD_VARIED + CALL_ALLTOALL || record->type >= TUTTI_TYPE_COUNT || record->op > OP_NONE)
        *record = (struct call_record){.op = OP_NONE};
    if (!(record->start >= 0 && record->start < 1e12 && record->end >= 0 && record->end < 1e12))
        record->start = record->end = record->is_timed = 0;
    record->caller.name[sizeof record->caller.name - 1] = '\0';
    text_sanitize(record->caller.name);
}

const char *record_kind_name(unsigned kind)
{
#define VARIED_NAME(kind, name) name "v",
    static const char *const varied[] = {CALL_KINDS(VARIED_NAME)};
    if (kind >= RECORD_VARIED)
        return varied[kind - RECORD_VARIED];
    return kind == RECORD_SPLIT ? "split" : kind == RECORD_FINALIZE ? "finalize" : call_kind_name(kind);
}

const char *record_name(const struct call_record *record)
{
    return *record->caller.name ? record->caller.name : record_kind_name(record->kind);
}

/* As in call_signature(), the type counts only in a built-in reduction. The `| 2` avoids the HASH_ constants. */
uint64_t record_hash(const struct call_record *record)
{
    if (record->kind < CALL_SEND && kind_is(record->kind, PRIVATE_ARGUMENTS))
        return hash_mix(0, record->kind) | 2;
    uint64_t packed = record_pack(record->kind, record->op < OP_USER ? record->type : 0, record->op, record->rank);
    return hash_mix(hash_mix(packed, record->kind >= RECORD_VARIED ? 0 : record->bytes), record->detail) | 2;
}

uint64_t recorder_hash(struct recorder *recorder, uint64_t number)
{
    struct call_record record;
    uint64_t last = number;
    if (!history_read(&recorder->collectives, &last, 1, &record))
        return number <= load_acquire(&recorder->finished) ? HASH_OVERWRITTEN : HASH_NOT_CALLED;
    return last == number ? record_hash(&record) : HASH_NOT_CALLED;
}

bool recorder_is_synchronizing(struct recorder *recorder, uint64_t number, int rank)
{
    struct call_record record;
    if (!history_read(&recorder->collectives, &number, 1, &record))
        return false;
    if (record.kind == CALL_REDUCE || record.kind == CALL_GATHER)
        return rank == record.rank;
    return record.kind == CALL_BARRIER || record.kind == RECORD_SPLIT || record.kind == CALL_ALLREDUCE ||
           record.kind == CALL_REDUCE_SCATTER || record.kind == CALL_ALLGATHER || record.kind == CALL_ALLTOALL;
}

static bool has_root(unsigned kind)
{
    kind %= RECORD_VARIED;
    return kind_is(kind, ROOTED | GATHER_SCATTER | KIND(INTER_REDUCE));
}

static void text_append_message(char *text, size_t capacity, const struct call_record *record)
{
    text_append(text, capacity, "%" PRIu64 " bytes %s ", record->bytes, record->kind == CALL_SEND ? "to" : "from");
    if (record->rank == TUTTI_ANY_SOURCE)
        text_append(text, capacity, "any rank");
    else
        text_append(text, capacity, "rank %d", record->rank);
    if ((int)record->detail == TUTTI_ANY_TAG)
        text_append(text, capacity, ", any tag");
    else if ((int)record->detail < TUTTI_PRIVATE_TAGS) /* or else the program has never seen it */
        text_append(text, capacity, ", tag %d", (int)record->detail);
}

void text_append_arguments(char *text, size_t capacity, const struct call_record *record,
                           const struct call_record *other)
{
    static const char *const made_ops[] = {"premulsum", "a user's operator"};
    if (record->caller.is_composite)
        return;
    if (is_message(record))
        text_append_message(text, capacity, record);
    if (is_message(record) || record->kind == CALL_BARRIER || record->kind == RECORD_SPLIT ||
        record->kind == RECORD_FINALIZE)
        return;
    char list[160] = "";
    bool is_varied = record->kind >= RECORD_VARIED, detail_differs = other && other->detail != record->detail;
    if (!other || other->type != record->type || (is_varied ? detail_differs : other->bytes != record->bytes))
        text_append(list, sizeof list, ", %s%" PRIu64 " %s", is_varied ? "counts that come to " : "",
                    record->bytes / tutti_type_size(record->type), tutti_type_name(record->type));
    if (record->op != OP_NONE && (!other || other->op != record->op || (!is_varied && detail_differs)))
        text_append(list, sizeof list, ", %s",
                    record->op < TUTTI_OP_COUNT ? tutti_op_name(record->op) : made_ops[record->op - OP_PREMUL_SUM]);
    if (detail_differs && other->op == record->op && (!is_varied || other->bytes == record->bytes))
        text_append(list, sizeof list, " (hash %04x)", (unsigned)(record->detail >> 48));
    if (has_root(record->kind) && (!other || other->rank != record->rank))
        text_append(list, sizeof list, ", root %d", record->rank);
    text_append(text, capacity, "%s", *list ? list + 2 : "the same");
}

void text_append_record(char *text, size_t capacity, const struct call_record *record, uint64_t number)
{
    text_append(text, capacity, "%s", record_name(record));
    if (is_message(record) || record->kind == RECORD_FINALIZE)
        return;
    if (number)
        text_append(text, capacity, " #%" PRIu64, number);
    else if (record->kind < CALL_SEND) /* a kernel's wait: the host does not count what graphs replay */
        text_append(text, capacity, " (on the GPU)");
}
