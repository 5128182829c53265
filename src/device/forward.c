/* Operations that pass through the host. The device fills a pinned slot with a piece, the host runs an ordinary
 * operation on the slot, and the device takes the result; meanwhile the other slot is filled or emptied. A rank that is
 * attached to the host cuts its collectives in the same way.
 *
 * The pinned memory has the host_words, the spans of one collective, and then two slots for each lane. */
#include "device/device.h"

#include <string.h>

enum { PAGE_BYTES = 4096, SHARE_UNIT = 128, MOST_WIDENING = 4 };

static_assert(sizeof(struct host_words) <= PAGE_BYTES, "the words fit their page");

/* ---- The layout ---- */

static size_t half_bytes(const struct device_context *context)
{
    return max_size(context->staging_bytes / 8, MOST_WIDENING * PACK_BYTES * (size_t)context->team->size);
}

size_t forward_message_piece(const struct device_context *context)
{
    return context->staging_bytes / 64;
}

static struct device_span *spans_of(const struct device_context *context)
{
    return (struct device_span *)(context->pinned.host + PAGE_BYTES);
}

/* Of pinned memory that starts at `base`. */
static struct host_slots slots_at(const struct device_context *context, const void *base)
{
    size_t spans = round_up(SIDES * (size_t)context->team->size * sizeof(struct device_span), PAGE_BYTES);
    return (struct host_slots){(uintptr_t)base + PAGE_BYTES + spans, (uint32_t)half_bytes(context),
                               (uint32_t)forward_message_piece(context)};
}

/* The lanes of sends and receives alternate, so a small communicator needs memory only for the first few. */
size_t forward_memory_bytes(const struct device_context *context)
{
    int pairs = context_is_on_host(context) ? 0 : (int)min_size(HOST_LANE_PAIRS, (size_t)context->team->size);
    return context->forwards ? round_up(host_slot(slots_at(context, NULL), 1 + 2 * pairs, 0, false), PAGE_BYTES)
                             : PAGE_BYTES;
}

char *forward_slot(const struct device_context *context, int lane, size_t piece, enum call_side side)
{
    return (char *)host_slot(slots_at(context, context->pinned.host), lane, piece, side == RECV);
}

void forward_describe(const struct device_context *context, struct kernel_rank *kernel)
{
    kernel->spans = pinned_on_device(&context->pinned, spans_of(context));
    kernel->slots = slots_at(context, context->pinned.device);
}

/* ---- Pieces ---- */

/* Reproducible sums must meet in the order of the ranks, so they cannot be reduced by hosts first. */
static bool fits_hierarchy(const struct work *work)
{
    const struct device_context *context = work->context;
    const struct call *call = &work->call;
    unsigned kinds = KIND(ALLREDUCE) | ROOTED | (context->has_equal_hosts ? SLICED : 0);
    return context->shares && !call->varied && kind_is(call->kind, kinds) &&
           !(context->team->engine->settings.reproducible && call_is_rounded(call));
}

/* A partial sum in float16 or float8 could overflow. One in bfloat16 cannot, and costs one more rounding. */
static void plan_hierarchy(struct work *work)
{
    const struct device_context *context = work->context;
    const struct call *call = &work->call;
    bool is_sliced = kind_is(call->kind, SLICED);
    if (call_is_rounded(call) && call->type <= TUTTI_FLOAT16)
        work->widening = (int)(sizeof(float) / tutti_type_size(call->type));
    size_t blocks = is_sliced ? (size_t)context->team->host_count : 1;
    size_t in_fifos = (size_t)context->kernel.channels * context->kernel.slot_bytes;
    work->share_bytes =
        is_sliced ? call->recv.bytes : round_up(count_pieces(call->recv.bytes, (size_t)context->shares), SHARE_UNIT);
    work->piece_bytes =
        min_size(in_fifos, half_bytes(context) / blocks / (size_t)work->widening / PACK_BYTES * PACK_BYTES);
    work->pieces = count_pieces(work->share_bytes, work->piece_bytes);
}

void forward_plan(struct work *work)
{
    const struct device_context *context = work->context;
    const struct call *call = &work->call;
    int ranks = context->team->size, is_recv = call->kind == CALL_RECV;
    int peer = work_is_message(work) && context->ipc ? local_rank_of(context, call->root) : NOT_LOCAL;
    work->widening = 1;
    work->forwards = context->forwards && peer == NOT_LOCAL;
    if (work_is_message(work))
        work->lane =
            is_recv + (work->forwards ? 1 + 2 * (work_distance(work) % HOST_LANE_PAIRS) : HOST_LANES + 2 * peer);
    if (!work->forwards)
        return;
    if ((work->is_hierarchical = fits_hierarchy(work))) {
        plan_hierarchy(work);
        return;
    }
    size_t blocks = call_has_blocks(call, SEND) || call_has_blocks(call, RECV) ? (size_t)ranks : 1;
    work->piece_bytes =
        work_is_message(work) ? forward_message_piece(context) : half_bytes(context) / blocks / PACK_BYTES * PACK_BYTES;
    work->pieces = count_pieces(call_largest_block(call, ranks), work->piece_bytes);
}

/* In a slot, the pieces of blocks of one size lie back to back, and others a whole piece apart. */
void forward_copy(const struct work *work, size_t piece, enum call_side side, void *stream)
{
    const struct device_context *context = work->context;
    const struct call *call = &work->call;
    int own = context->team->rank, blocks = call_has_blocks(call, side) ? context->team->size : 1;
    int kept = side == RECV && call_keeps_own_block(call, own) ? own % blocks : -1;
    for (int rank = 0; rank < blocks; rank++) {
        struct span block = span_piece(call_block(call, side, rank), piece, work->piece_bytes);
        char *slot =
            forward_slot(context, work->lane, piece, side) + rank * (call->varied ? work->piece_bytes : block.bytes);
        char *to = side == SEND ? slot : block.start, *from = side == SEND ? block.start : slot;
        if (!block.bytes || rank == kept)
            continue;
        if (context_is_on_host(context))
            memcpy(to, from, block.bytes);
        else
            vendor->copy(stream, to, from, block.bytes);
    }
}

/* ---- The host's side ---- */

/* The spans of a large communicator would not fit a kernel's arguments, so the kernel waits for them here.
 * After a failure it waits for nothing else, and then any other work may be gone with its graph, and is not read. */
struct work *forward_take_work(const struct device_context *context)
{
    struct host_words *words = context->words;
    if (!load_relaxed(&words->work))
        return NULL;
    uint64_t word = atomic_exchange(&words->work, 0); /* pairs with announce() */
    struct work *work = (struct work *)(word & ~(uint64_t)WAITS_FOR_SPANS);
    if (word & WAITS_FOR_SPANS) {
        call_list_spans(&work->call, context->team->size, spans_of(context));
        store_release(&words->has_spans, true); /* pairs with has_spans() */
    }
    return work;
}

struct work *forward_posted_work(const struct device_context *context, int lane, size_t piece)
{
    const flag *post = &context->words->slots[lane][piece % SLOTS].post;
    return (struct work *)load_acquire(post); /* pairs with the device's write */
}

/* A graph replays a stream's waits with the values that they were captured with, so a stream waits for 1 and resets the
 * flag. The blocks of a kernel cannot reset it for each other, so they wait for the piece's number. */
void forward_complete(const struct device_context *context, int lane, size_t piece)
{
    struct slot_flags *flags = &context->words->slots[lane][piece % SLOTS];
    store_relaxed(&flags->post, 0);
    store_release(&flags->done, context->has_kernels ? piece + 1 : 1); /* pairs with the device's wait */
}

bool forward_has_posted_slots(const struct device_context *context)
{
    for (int i = 0; i < HOST_LANES * SLOTS; i++)
        if (forward_posted_work(context, i / SLOTS, (size_t)i))
            return true;
    return false;
}

void forward_fail_slots(const struct device_context *context)
{
    for (int i = 0; i < HOST_LANES * SLOTS; i++) {
        int lane = i / SLOTS;
        if (!forward_posted_work(context, lane, (size_t)i))
            continue;
        memset(forward_slot(context, lane, (size_t)i, RECV), 0xff,
               lane ? forward_message_piece(context) : half_bytes(context));
        forward_complete(context, lane, (size_t)i);
    }
}
