/* The flight recorder of one rank of one communicator: its last calls, and a count of each kind. Anybody may read it.
 * Collectives are written by the thread that has claimed the communicator, and messages under the engine's lock. */
#ifndef DIAG_RECORDER_H
#define DIAG_RECORDER_H

#include "coll/call.h"
#include "diag/caller.h"

enum { RECORDER_DEPTH = 128 };

/* A record's kind is an enum call_kind or one of these. RECORD_VARIED is added for the v-forms, like allgatherv. */
enum { RECORD_SPLIT = CALL_KIND_COUNT, RECORD_FINALIZE, RECORD_VARIED = 32, RECORD_KINDS = 2 * RECORD_VARIED };

/* One call, as read from a history and as sent in a report. */
struct call_record {
    uint8_t kind, type, op;
    uint8_t is_timed; /* if not, `start` and `end` are 0: see recorder_write_at() */
    int32_t rank;     /* the root, or a message's source or destination */
    uint64_t bytes;   /* of one block; in a v-form, of the larger buffer */
    uint64_t detail;  /* a message's tag; call_signature() for a v-form or a user's operator */
    double start, end;
    tutti_function caller; /* all zero if the engine's own name is to be used */
    uint64_t site;         /* the return address of the program's call, in its own process; 0 if unknown */
};

struct history {
    _Atomic uint64_t started; /* the number of the last call; the first is 1 */
    _Atomic uint64_t skipped; /* there is no record of this call, nor of any before it */
    int64_t untimed_left;     /* calls until the clock is read again; each 4 KiB counts as one more */
    uint64_t stride;
    double clock_read_at;
    bool is_timing;
    _Atomic int thread; /* of the program, that has made the last timed call; 0 if none has */
    struct history_entry {
        _Atomic uint64_t packed, bytes, detail;
        _Atomic double start, end;
        _Atomic tutti_caller caller;
    } entries[RECORDER_DEPTH];
};

struct call_count {
    _Atomic uint64_t calls, bytes;
};

/* Charges waiting time to the rank that is awaited. */
struct wait_timer {
    double since;
    _Atomic double *account; /* that rank's awaited_seconds, or NULL */
};

struct recorder {
    _Atomic uint64_t finished;    /* the number of the last collective that succeeded */
    struct wait_timer wait_timer; /* for the current collective */
    struct history collectives, messages;
    struct call_count counts[RECORD_KINDS];
};

static inline uint64_t record_pack(unsigned kind, unsigned type, unsigned op, int rank)
{
    return kind | type << 8 | op << 16 | (uint64_t)(uint32_t)rank << 32;
}

static inline struct history_entry *history_entry(struct history *history, uint64_t number)
{
    return &history->entries[number % RECORDER_DEPTH];
}

void history_read_clock(struct history *history, struct history_entry *entry);

/* Reading the clock would add a tenth to the quickest calls, so in a burst only some are timed. The release stores pair
 * with history_read(), which must not mistake a half-written entry for the older entry that it replaces. */
static ALWAYS_INLINE uint64_t recorder_write_at(struct recorder *recorder, struct history *history, uint64_t number,
                                                uint64_t packed, uint64_t bytes, tutti_caller caller)
{
    struct call_count *count = &recorder->counts[packed % RECORD_KINDS];
    struct history_entry *entry = history_entry(history, number);
    store_release(&entry->packed, packed);
    store_release(&entry->bytes, bytes);
    store_release(&entry->caller, caller);
    if (unlikely((history->untimed_left -= 1 + (int64_t)(bytes >> 12)) < 0))
        history_read_clock(history, entry);
    store_release(&history->started, number);
    add_relaxed(&count->calls, 1);
    add_relaxed(&count->bytes, bytes);
    return number;
}

static ALWAYS_INLINE uint64_t recorder_write(struct recorder *recorder, struct history *history, uint64_t packed,
                                             uint64_t bytes, tutti_caller caller)
{
    return recorder_write_at(recorder, history, load_relaxed(&history->started) + 1, packed, bytes, caller);
}

void recorder_begin_in_detail(struct recorder *recorder, const struct call *call, int ranks, tutti_caller caller);
void recorder_end_timed(struct recorder *recorder);

static inline uint64_t record_pack_call(const struct call *call)
{
    return record_pack(call->kind, call->type, call->reducer.op, call->root);
}

/* `packed` is record_pack_call(), which the short path can work out sooner and with fewer loads. */
static ALWAYS_INLINE void recorder_begin(struct recorder *recorder, const struct call *call, uint64_t packed, int ranks,
                                         tutti_caller caller)
{
    if (unlikely(call->varied || call->reducer.op == OP_USER))
        recorder_begin_in_detail(recorder, call, ranks, caller);
    else
        recorder_write(recorder, &recorder->collectives, packed, call->send.bytes, caller);
}

/* Only for a collective that has succeeded. */
static ALWAYS_INLINE void recorder_end(struct recorder *recorder)
{
    if (unlikely(recorder->collectives.is_timing))
        recorder_end_timed(recorder);
    store_release(&recorder->finished, load_relaxed(&recorder->collectives.started));
}

static inline void recorder_begin_split(struct recorder *recorder, size_t bytes, tutti_caller caller)
{
    recorder_write(recorder, &recorder->collectives, record_pack(RECORD_SPLIT, TUTTI_UINT8, OP_NONE, 0), bytes, caller);
}

/* Of the last collective. Only for the thread that has claimed the communicator. */
static inline tutti_caller recorder_last_caller(struct recorder *recorder)
{
    struct history *history = &recorder->collectives;
    return load_relaxed(&history_entry(history, load_relaxed(&history->started))->caller);
}

/* Returns the message's number. */
static ALWAYS_INLINE uint64_t recorder_message(struct recorder *recorder, enum call_kind kind, int rank, int tag,
                                               size_t bytes, tutti_caller caller)
{
    struct history *history = &recorder->messages;
    uint64_t number = load_relaxed(&history->started) + 1;
    store_release(&history_entry(history, number)->detail, (uint64_t)(int64_t)tag);
    return recorder_write_at(recorder, history, number, record_pack(kind, TUTTI_UINT8, OP_NONE, rank), bytes, caller);
}

/* Counts the next call, `number`, of which nothing is known. */
static inline void history_skip_to(struct history *history, uint64_t number)
{
    store_relaxed(&history->skipped, number);
    store_release(&history->started, number); /* pairs with history_read() */
}

/* Times a call that turns out to wait. A call that is timed already keeps its start. */
void history_set_time(struct history *history, uint64_t number, double start, double end);

/* Adds the time since the last switch to the old account, and starts charging `account`. */
void wait_timer_switch(struct wait_timer *wait_timer, _Atomic double *account, double now);

/* Copies at most `most` calls that end with number *last, which is lowered to the newest call. Returns how many. */
uint32_t history_read(struct history *history, uint64_t *last, uint32_t most, struct call_record *records);

/* ---- Records ---- */

/* Makes a record from a peer safe to use. */
void record_sanitize(struct call_record *record);

/* Like "allgatherv". */
const char *record_kind_name(unsigned kind);

/* Its caller's name, or else its kind's. */
const char *record_name(const struct call_record *record);

static inline void record_set_caller(struct call_record *record, tutti_caller caller)
{
    const tutti_function *function = caller_function(caller);
    if (function)
        record->caller = *function;
    record->site = caller_site(caller);
}

/* Equal for collectives that match across ranks, and never one of the HASH_ constants. */
uint64_t record_hash(const struct call_record *record);
enum { HASH_NOT_CALLED = 0, HASH_OVERWRITTEN = 1 };

/* The record_hash() of collective `number`, or a HASH_ constant if the recorder does not have it. */
uint64_t recorder_hash(struct recorder *recorder, uint64_t number);

/* Whether `rank` can finish collective `number` (UINT64_MAX for the last) only after all other ranks have started it.
 * False if there is no record of it. */
bool recorder_is_synchronizing(struct recorder *recorder, uint64_t number, int rank);

/* Appends the arguments, like "1024 float32, sum, root 0". With `other`, only those that differ. A composite
 * caller has none. */
void text_append_arguments(char *text, size_t capacity, const struct call_record *record,
                           const struct call_record *other);

/* Appends "allreduce #412", or "recv". */
void text_append_record(char *text, size_t capacity, const struct call_record *record, uint64_t number);

#endif
