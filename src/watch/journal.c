#include "watch/journal.h"

#include <inttypes.h>
#include <string.h>

static const double burst_seconds = 40e-6; /* between timed calls, which keeps the clock's share to a thousandth */
enum { LONGEST_STRIDE = 96, TIMED = 1 << 24 };

_Static_assert((int)ACT_FINALIZE < (int)ACT_VARIED, "the kinds of act have one number each");

void ring_time(struct ring *ring, uint64_t number, double start, double end)
{
    struct ring_entry *entry = ring_entry(ring, number);
    uint64_t form = load_relaxed(&entry->form);
    if (number + JOURNAL_DEPTH <= load_relaxed(&ring->started))
        return;
    if (!(form & TIMED))
        store_release(&entry->start, start);
    store_release(&entry->end, end);
    store_release(&entry->form, form | TIMED);
    ring->is_timing = true;
}

/* The stride grows only as a burst goes on, so that calls after a pause are soon timed again. */
void ring_stamp(struct ring *ring, uint64_t number)
{
    double now = clock_now();
    if (now - ring->stamped > 2 * burst_seconds)
        ring->stride /= 4;
    else if (now - ring->stamped < burst_seconds && ring->stride < LONGEST_STRIDE)
        ring->stride += 1 + ring->stride / 8;
    ring->allowance = ring->stride;
    ring->stamped = now;
    ring_time(ring, number, now, 0);
}

static size_t total_bytes(const struct blocks *side, int ranks)
{
    size_t total = side->counts ? 0 : side->bytes;
    for (int rank = 0; side->counts && rank < ranks; rank++)
        total += block_bytes(side, rank);
    return total;
}

void journal_begin_in_detail(struct journal *journal, const struct call *call, int ranks)
{
    struct ring *ring = &journal->collectives;
    struct call common = *call;
    common.root = 0; /* which the form has, so that a difference in it is not taken for one in the counts */
    if (call->reducer.op != OP_USER)
        common.reducer.op = OP_NONE;
    else if (!call->varied)
        common.send.bytes = 0;
    store_release(&ring_entry(ring, load_relaxed(&ring->started) + 1)->detail, call_signature(&common, ranks));
    journal_write(journal, ring,
                  act_form(call->kind + (call->varied ? ACT_VARIED : 0), call->type, call->reducer.op, call->root),
                  max_size(total_bytes(&call->send, ranks), total_bytes(&call->recv, ranks)));
}

void charge_to(struct charge *charge, _Atomic double *account, double now)
{
    if (charge->account) {
        double sum = load_relaxed(charge->account);
        while (!atomic_compare_exchange_weak(charge->account, &sum, sum + (now - charge->since)))
            continue;
    }
    *charge = (struct charge){now, account};
}

void journal_end_timed(struct journal *journal)
{
    struct ring *ring = &journal->collectives;
    double now = clock_now();
    store_release(&ring_entry(ring, load_relaxed(&ring->started))->end, now);
    charge_to(&journal->charge, NULL, now);
    ring->is_timing = false;
}

static bool is_message(const struct act *act)
{
    return act->kind == CALL_SEND || act->kind == CALL_RECV;
}

static struct act read_entry(struct ring_entry *entry)
{
    uint64_t form = load_acquire(&entry->form);
    struct act act = {(uint8_t)form,       (uint8_t)(form >> 8),  (uint8_t)(form >> 16),
                      (form & TIMED) != 0, (int32_t)(form >> 32), load_acquire(&entry->bytes)};
    if (act.kind >= ACT_VARIED || act.op == OP_USER || is_message(&act))
        act.detail = load_acquire(&entry->detail);
    if (act.is_timed) {
        act.start = load_acquire(&entry->start);
        act.end = load_acquire(&entry->end);
    }
    return act;
}

uint32_t ring_read(struct ring *ring, uint64_t *last, uint32_t most, struct act *acts)
{
    *last = min_size(*last, load_acquire(&ring->started));
    uint64_t count = min_size(min_size(most, JOURNAL_DEPTH), *last), first = *last - count + 1;
    for (uint64_t number = *last; number >= first; number--) /* the newest first, since a writer may lap the ring */
        acts[number - first] = read_entry(ring_entry(ring, number));
    uint64_t being_written = load_acquire(&ring->started) + 1;
    uint64_t spoiled = min_size(count, max_size(being_written + 1, first + JOURNAL_DEPTH) - (first + JOURNAL_DEPTH));
    memmove(acts, acts + spoiled, (count - spoiled) * sizeof *acts);
    return (uint32_t)(count - spoiled);
}

/* ---- Acts ---- */

void act_accept(struct act *act)
{
    if ((act->kind > ACT_FINALIZE && act->kind < ACT_VARIED) || act->kind > ACT_VARIED + CALL_ALLTOALL ||
        act->type >= TUTTI_TYPE_COUNT || act->op > OP_NONE)
        *act = (struct act){.op = OP_NONE};
    if (!(act->start >= 0 && act->start < 1e12 && act->end >= 0 && act->end < 1e12))
        act->start = act->end = act->is_timed = 0;
}

const char *act_name(unsigned kind)
{
#define VARIED_NAME(kind, name) name "v",
    static const char *const varied[] = {CALL_KINDS(VARIED_NAME)};
    if (kind >= ACT_VARIED)
        return varied[kind - ACT_VARIED];
    return kind == ACT_SPLIT ? "split" : kind == ACT_FINALIZE ? "finalize" : call_kind_name(kind);
}

/* As in call_signature(), a type counts only in a built-in reduction. */
uint64_t act_digest(const struct act *act)
{
    uint64_t form = act_form(act->kind, act->op < OP_USER ? act->type : 0, act->op, act->rank);
    return hash_mix(hash_mix(hash_mix(0, form), act->kind >= ACT_VARIED ? 0 : act->bytes), act->detail) | 2;
}

bool act_hears_all(const struct act *act, int rank)
{
    switch (act->kind) {
    case CALL_BARRIER:
    case ACT_SPLIT: return true;
    case CALL_REDUCE:
    case CALL_GATHER: return rank == act->rank;
    default:
        return act->kind == CALL_ALLREDUCE || (act->kind >= CALL_REDUCE_SCATTER && act->kind <= CALL_ALLGATHER) ||
               act->kind == CALL_ALLTOALL;
    }
}

uint64_t act_blocks(unsigned kind, int ranks)
{
    return kind >= CALL_REDUCE_SCATTER && kind <= CALL_ALLTOALL ? (uint64_t)ranks : 1;
}

static bool has_root(unsigned kind)
{
    kind %= ACT_VARIED;
    return kind == CALL_BROADCAST || kind == CALL_REDUCE || kind == CALL_GATHER || kind == CALL_SCATTER;
}

static void text_append_message(char *text, size_t capacity, const struct act *act)
{
    text_append(text, capacity, "%" PRIu64 " bytes %s ", act->bytes, act->kind == CALL_SEND ? "to" : "from");
    if (act->rank == TUTTI_ANY_SOURCE)
        text_append(text, capacity, "any rank");
    else
        text_append(text, capacity, "rank %d", act->rank);
    if ((int)act->detail == TUTTI_ANY_TAG)
        text_append(text, capacity, ", any tag");
    else
        text_append(text, capacity, ", tag %d", (int)act->detail);
}

void text_append_arguments(char *text, size_t capacity, const struct act *act, const struct act *other)
{
    static const char *const made_ops[] = {"premulsum", "a user's operator"};
    if (is_message(act))
        text_append_message(text, capacity, act);
    if (is_message(act) || act->kind == CALL_BARRIER || act->kind == ACT_SPLIT || act->kind == ACT_FINALIZE)
        return;
    char list[160] = "";
    bool is_varied = act->kind >= ACT_VARIED, detail_differs = other && other->detail != act->detail;
    if (!other || other->type != act->type || (is_varied ? detail_differs : other->bytes != act->bytes))
        text_append(list, sizeof list, ", %s%" PRIu64 " %s", is_varied ? "counts that come to " : "",
                    act->bytes / tutti_type_size(act->type), tutti_type_name(act->type));
    if (act->op != OP_NONE && (!other || other->op != act->op || (!is_varied && detail_differs)))
        text_append(list, sizeof list, ", %s",
                    act->op < TUTTI_OP_COUNT ? tutti_op_name(act->op) : made_ops[act->op - OP_PREMUL_SUM]);
    if (detail_differs && other->op == act->op && (!is_varied || other->bytes == act->bytes))
        text_append(list, sizeof list, " (hash %04x)", (unsigned)(act->detail >> 48));
    if (has_root(act->kind) && (!other || other->rank != act->rank))
        text_append(list, sizeof list, ", root %d", act->rank);
    text_append(text, capacity, "%s", *list ? list + 2 : "the same");
}

void text_append_act(char *text, size_t capacity, const struct act *act, uint64_t number)
{
    text_append(text, capacity, "%s", act_name(act->kind));
    if (!is_message(act) && act->kind != ACT_FINALIZE)
        text_append(text, capacity, " #%" PRIu64, number);
}
