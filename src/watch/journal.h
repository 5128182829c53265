/* What one rank of one communicator has done: its last calls, and how many of each kind there have been. Each ring has
 * one writer at a time, which is the claimant or, for messages, the holder of the engine's lock. Anybody may read. */
#ifndef WATCH_JOURNAL_H
#define WATCH_JOURNAL_H

#include "coll/call.h"

enum { JOURNAL_DEPTH = 128 };

/* After the kinds of call come the collective that makes a communicator, its end, and the forms that end in v. */
enum { ACT_SPLIT = CALL_KIND_COUNT, ACT_FINALIZE, ACT_VARIED = 16, ACT_KINDS = 2 * ACT_VARIED };

/* A call as it is remembered, and as it travels. */
struct act {
    uint8_t kind, type, op;
    uint8_t is_timed; /* if not, it came in a burst of short calls, and has neither start nor end */
    int32_t rank;     /* the root, or the other side of a message */
    uint64_t bytes;   /* of one block; in a form that ends in v, of the larger buffer */
    uint64_t detail;  /* a message's tag; the signature of a call with counts or the user's operator */
    double start, end;
};

struct ring {
    _Atomic uint64_t started; /* calls are numbered from 1 */
    int64_t allowance;        /* of calls before the clock is read again */
    int64_t stride;
    double stamped;
    bool is_timing;
    struct ring_entry {
        _Atomic uint64_t form, bytes, detail;
        _Atomic double start, end;
    } entries[JOURNAL_DEPTH];
};

struct tally {
    _Atomic uint64_t calls, bytes;
};

/* A wait, and whom to charge for it. */
struct charge {
    double since;
    _Atomic double *account; /* NULL if nobody */
};

struct journal {
    _Atomic uint64_t finished; /* collectives */
    struct charge charge;      /* the claimant's */
    struct ring collectives, messages;
    struct tally tallies[ACT_KINDS];
};

static inline uint64_t act_form(unsigned kind, unsigned type, unsigned op, int rank)
{
    return kind | type << 8 | op << 16 | (uint64_t)(uint32_t)rank << 32;
}

static inline struct ring_entry *ring_entry(struct ring *ring, uint64_t number)
{
    return &ring->entries[number % JOURNAL_DEPTH];
}

void ring_stamp(struct ring *ring, uint64_t number);

/* Reading the clock would add a tenth to the quickest calls, so in a burst of those only some are timed. The stores
 * pair with ring_read(), which must not take a half-written entry for the older one that it replaces. */
static ALWAYS_INLINE uint64_t journal_write(struct journal *journal, struct ring *ring, uint64_t form, uint64_t bytes)
{
    uint64_t number = load_relaxed(&ring->started) + 1;
    struct tally *tally = &journal->tallies[form % ACT_KINDS];
    store_release(&ring_entry(ring, number)->form, form);
    store_release(&ring_entry(ring, number)->bytes, bytes);
    if (unlikely((ring->allowance -= 1 + (int64_t)(bytes >> 12)) < 0))
        ring_stamp(ring, number);
    store_release(&ring->started, number);
    store_relaxed(&tally->calls, load_relaxed(&tally->calls) + 1);
    store_relaxed(&tally->bytes, load_relaxed(&tally->bytes) + bytes);
    return number;
}

void journal_begin_in_detail(struct journal *journal, const struct call *call, int ranks);
void journal_end_timed(struct journal *journal);

static ALWAYS_INLINE void journal_begin(struct journal *journal, const struct call *call, int ranks)
{
    if (unlikely(call->varied || call->reducer.op == OP_USER))
        journal_begin_in_detail(journal, call, ranks);
    else
        journal_write(journal, &journal->collectives, act_form(call->kind, call->type, call->reducer.op, call->root),
                      call->send.bytes);
}

/* Only for a collective that has succeeded. */
static ALWAYS_INLINE void journal_end(struct journal *journal)
{
    if (unlikely(journal->collectives.is_timing))
        journal_end_timed(journal);
    store_release(&journal->finished, load_relaxed(&journal->collectives.started));
}

static inline void journal_begin_split(struct journal *journal, size_t bytes)
{
    journal_write(journal, &journal->collectives, act_form(ACT_SPLIT, TUTTI_UINT8, OP_NONE, 0), bytes);
}

/* Returns the message's number. */
static ALWAYS_INLINE uint64_t journal_message(struct journal *journal, enum call_kind kind, int rank, int tag,
                                              size_t bytes)
{
    struct ring *ring = &journal->messages;
    store_release(&ring_entry(ring, load_relaxed(&ring->started) + 1)->detail, (uint64_t)(int64_t)tag);
    return journal_write(journal, ring, act_form(kind, TUTTI_UINT8, OP_NONE, rank), bytes);
}

/* A call that has to wait is timed from then on, if it was not from its start. */
void ring_time(struct ring *ring, uint64_t number, double start, double end);

/* Charges the time since the last call, and opens the next stretch. */
void charge_to(struct charge *charge, _Atomic double *account, double now);

/* Copies the calls up to `*last`, at most `most` of them, and returns how many. Lowers *last to the last that it has.
 */
uint32_t ring_read(struct ring *ring, uint64_t *last, uint32_t most, struct act *acts);

/* ---- Acts ---- */

/* Makes one that came off the wire safe to use. */
void act_accept(struct act *act);

/* Like "allgatherv". */
const char *act_name(unsigned kind);

/* What tells two ranks' collectives apart; the same for calls that fit together. */
uint64_t act_digest(const struct act *act);
enum { NOT_MADE = 0, FORGOTTEN = 1 }; /* in place of one */

/* Whether that rank cannot finish the collective before all others have started it. */
bool act_hears_all(const struct act *act, int rank);

/* The factor from an act's bytes to those of its larger buffer. */
uint64_t act_blocks(unsigned kind, int ranks);

/* Appends the arguments, like "1024 float32, sum, root 0": all, or those in which it differs from `other`. */
void text_append_arguments(char *text, size_t capacity, const struct act *act, const struct act *other);

/* Appends "allreduce #412", or "recv". */
void text_append_act(char *text, size_t capacity, const struct act *act, uint64_t number);

#endif
