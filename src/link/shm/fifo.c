/* A frame starts on a cache line, and is valid once its first word holds its position in the FIFO. So the receiver
 * polls the very line that brings a short message. Positions are salted, so that old payload cannot pass for one.
 *
 * A longer payload goes in a bounce buffer, if the sender holds one. These lie behind each ring. The receiver keeps
 * those that it has emptied, for its own sends: their lines are in its cache, so in an exchange they cross once. */
#include "kernel/copy.h"
#include "link/peer.h"

#include <string.h>

/* A process's FIFOs share one budget, so a host's memory grows with its ranks, not with their square. Most
 * programs send to a few neighbours, so the first FIFOs may take as much again, to be of full length. */
enum { BUDGET_BYTES = 2 << 20, LONGEST_FIFO = 256 << 10, SHORTEST_FIFO = 2 << 10, LARGEST_FRAME = 32 << 10 };

enum { BOUNCED_FROM = 2 << 10, PREFETCH_BYTES = 8 * CACHE_LINE };

/* In the receiver's arena. The sender fills it in when it opens the FIFO. */
struct fifo_control {
    _Atomic uint64_t consumed;
    _Atomic uint32_t offset; /* of the ring in the sender's arena; 0 until there is one */
    uint32_t bytes;
    uint64_t salt;
};

static size_t payload_offset(size_t bytes)
{
    return sizeof(struct frame) + bytes <= CACHE_LINE ? sizeof(struct frame) : CACHE_LINE;
}

static size_t footprint(size_t bytes)
{
    return likely(payload_offset(bytes) < CACHE_LINE) ? CACHE_LINE : CACHE_LINE + round_up(bytes, CACHE_LINE);
}

/* Each side numbers the bounce buffers behind its own ring first, so the two sides' numbers differ by one bit. */
static const struct fifo_end *ring_of(const struct peer *peer, unsigned bounce)
{
    return bounce < FIFO_BOUNCES ? &peer->fifos.out : &peer->fifos.in;
}

static size_t bounce_bytes(const struct peer *peer, unsigned bounce)
{
    return ring_of(peer, bounce)->bytes / FIFO_BOUNCES;
}

static char *bounce_at(const struct peer *peer, unsigned bounce)
{
    const struct fifo_end *end = ring_of(peer, bounce);
    return end->ring + end->bytes + bounce % FIFO_BOUNCES * bounce_bytes(peer, bounce);
}

/* On shared cores, the ranks must switch each time that a FIFO is full. */
static size_t choose_length(struct peer *peer)
{
    struct links *links = peer->engine->links;
    size_t bytes = LONGEST_FIFO, full = load_relaxed(&peer->engine->is_oversubscribed) ? 2 * bytes : bytes;
    while (bytes > SHORTEST_FIFO && bytes * links->local_peer_count > BUDGET_BYTES)
        bytes /= 2;
    if (bytes == full || peer->is_self || links->fifo_bonus_bytes + full > BUDGET_BYTES)
        return bytes;
    links->fifo_bonus_bytes += full;
    peer->fifos.has_bonus = true;
    return full;
}

static __attribute__((cold)) bool open_fifo(struct peer *peer)
{
    struct fifo_control *control = peer->fifos.peer_control;
    size_t bytes = choose_length(peer);
    char *ring = arena_alloc(peer->engine, 2 * bytes);
    if (!ring) {
        peer_drop(peer, TUTTI_ERR_MEMORY, tutti_last_error());
        return false;
    }
    peer->fifos.out = (struct fifo_end){ring, &control->consumed, .salt = random_word() | 1, .bytes = bytes};
    for (uint8_t bounce = 0; bounce < FIFO_BOUNCES && bytes / FIFO_BOUNCES >= SHORT_PAYLOAD_BYTES; bounce++)
        peer->fifos.bounces[peer->fifos.bounce_count++] = bounce;
    control->bytes = (uint32_t)bytes;
    control->salt = peer->fifos.out.salt;
    store_release(&control->offset, (uint32_t)arena_offset(peer->engine->view, ring)); /* pairs with find_fifo() */
    atomic_fetch_add(&peer->arena->fifos_opened, 1);
    return true;
}

SHORT_PATH enum push fifo_push(struct peer *peer, struct frame *frame, const void *payload, size_t bytes,
                               struct transfer *owner)
{
    (void)owner;
    struct fifo_end *out = &peer->fifos.out;
    if (unlikely(!out->ring) && !open_fifo(peer))
        return PUSH_FULL;
    size_t to_end = out->bytes - (out->position & (out->bytes - 1));
    bool is_bounced = bytes >= BOUNCED_FROM && peer->fifos.bounce_count;
    unsigned bounce = is_bounced ? peer->fifos.bounces[peer->fifos.bounce_count - 1] : 0;
    if (is_bounced)
        bytes = min_size(bytes, bounce_bytes(peer, bounce));
    else if (footprint(bytes) > CACHE_LINE)
        bytes = min_size(bytes, min_size(to_end - CACHE_LINE, min_size(out->bytes / 4, LARGEST_FRAME)));
    if (unlikely(bytes < frame->payload))
        return PUSH_FULL;
    uint64_t end = out->position + (is_bounced ? CACHE_LINE : footprint(bytes));
    if (end - out->published > out->bytes) {
        out->published = load_acquire(out->consumed); /* pairs with fifo_pop() */
        if (end - out->published > out->bytes)
            return PUSH_FULL;
    }
    char *line = (char *)stamp_at(out);
    frame->payload = (uint32_t)bytes;
    frame->bounce = is_bounced ? (uint16_t)((bounce ^ FIFO_BOUNCES) + 1) : 0;
    peer->fifos.bounce_count -= is_bounced;
    copy_bytes(is_bounced ? bounce_at(peer, bounce) : line + payload_offset(bytes), payload, bytes);
    memcpy(line + sizeof frame->position, &frame->payload, sizeof *frame - sizeof frame->position);
    store_release(stamp_at(out), out->position ^ out->salt); /* pairs with fifo_has_frame() */
    assert(end - out->published <= out->bytes && peer->fifos.bounce_count <= 2 * FIFO_BOUNCES);
    out->position = end;

    /* The fence in wakeup_signal() waits until this core owns the frame's line, so later lines are asked for early. */
    if (end + PREFETCH_BYTES - out->published < out->bytes)
        prefetch_for_writing(out->ring + ((end + PREFETCH_BYTES) & (out->bytes - 1)));
    wakeup_signal(peer->engine, &peer->arena->wakeup);
    if (peer->fifos.in.ring) /* in an exchange, the peer's message has come meanwhile */
        __builtin_prefetch(stamp_at(&peer->fifos.in));
    return PUSH_COPIED;
}

static __attribute__((cold)) bool find_fifo(struct peer *peer)
{
    struct fifo_control *control = peer->fifos.own_control;
    uint32_t offset = control && peer->fifos.peer_control ? load_acquire(&control->offset) : 0;
    if (!offset)
        return false;
    size_t bytes = control->bytes;
    if (bytes < SHORTEST_FIFO || (bytes & (bytes - 1)) != 0)
        return false;
    char *ring = arena_at(peer->view, offset, 2 * bytes);
    if (!ring) {
        peer_drop(peer, TUTTI_ERR_MEMORY, tutti_last_error());
        return false;
    }
    peer->fifos.in = (struct fifo_end){ring, &control->consumed, .salt = control->salt, .bytes = bytes};
    list_move(&peer->engine->links->open_fifos, &peer->fifos.in_list);
    return true;
}

SHORT_PATH const void *fifo_peek(struct peer *peer, struct frame *frame)
{
    struct fifo_end *in = &peer->fifos.in;
    if ((unlikely(!in->ring) && !find_fifo(peer)) || !fifo_has_frame(&peer->fifos) ||
        unlikely(peer->state >= PEER_BROKEN))
        return NULL;
    const char *line = (const char *)stamp_at(in);
    memcpy(frame, line, sizeof *frame);
    if (likely(!frame->bounce && payload_offset(frame->payload) < CACHE_LINE))
        return line + sizeof *frame;
    if (likely(!frame->bounce && footprint(frame->payload) <= (size_t)(in->ring + in->bytes - line)))
        return line + payload_offset(frame->payload);
    unsigned bounce = frame->bounce - 1U;
    if (bounce < 2 * FIFO_BOUNCES &&
        peer->fifos.bounce_count + (peer->fifos.is_held && peer->fifos.held_bounce) <
            (peer->fifos.out.ring ? 2 : 1) * FIFO_BOUNCES &&
        bounce_bytes(peer, bounce) >= max_size(frame->payload, SHORT_PAYLOAD_BYTES))
        return bounce_at(peer, bounce);
    peer_lose_for_protocol(peer);
    return NULL;
}

/* A sender waits only when more than half of the FIFO is in use, so room is given back a quarter at a time. */
static ALWAYS_INLINE void give_back(struct peer *peer, unsigned bounce)
{
    struct fifo_end *in = &peer->fifos.in;
    if (bounce)
        peer->fifos.bounces[peer->fifos.bounce_count++] = (uint8_t)(bounce - 1);
    if (in->position - in->published >= in->bytes / 4 && !peer->fifos.is_held) {
        store_release(in->consumed, in->published = in->position); /* pairs with fifo_push() */
        wakeup_signal(peer->engine, &peer->arena->wakeup);
    }
}

SHORT_PATH void fifo_pop(struct peer *peer, const struct frame *frame)
{
    peer->fifos.in.position += frame->bounce ? CACHE_LINE : footprint(frame->payload);
    give_back(peer, frame->bounce);
}

void fifo_hold(struct peer *peer, const struct frame *frame)
{
    assert(!peer->fifos.is_held);
    peer->fifos.in.position += frame->bounce ? CACHE_LINE : footprint(frame->payload);
    peer->fifos.is_held = true;
    peer->fifos.held_bounce = frame->bounce;
}

void fifo_release(struct peer *peer)
{
    peer->fifos.is_held = false;
    give_back(peer, peer->fifos.held_bounce);
}

SHORT_PATH void fifos_find_opened(struct engine *engine)
{
    uint32_t opened = load_acquire(&engine->arena->fifos_opened); /* pairs with open_fifo() */
    if (unlikely(opened != engine->links->fifos_opened_seen)) {
        engine->links->fifos_opened_seen = opened;
        list_for_each(struct peer, peer, &engine->links->unopened_fifos, fifos.in_list)
            find_fifo(peer);
    }
}

uint64_t fifos_control_offset(struct peer *peer)
{
    if (!peer->fifos.own_control)
        peer->fifos.own_control = arena_alloc(peer->engine, LINE_PAIR);
    return peer->fifos.own_control ? arena_offset(peer->engine->view, peer->fifos.own_control) : 0;
}

bool fifos_attach(struct peer *peer, uint64_t control)
{
    if (!peer->fifos.peer_control && (peer->fifos.peer_control = arena_at(peer->view, control, LINE_PAIR))) {
        peer->engine->links->local_peer_count++;
        list_append(&peer->engine->links->unopened_fifos, &peer->fifos.in_list);
        find_fifo(peer);
    }
    return peer->fifos.peer_control;
}

void fifos_destroy(struct peer *peer)
{
    list_remove(&peer->fifos.in_list);
    peer->engine->links->local_peer_count -= peer->fifos.peer_control != NULL;

    /* A peer that is still there may yet use them. */
    if (peer->state == PEER_EXITED || peer->state == PEER_LEFT) {
        arena_free(peer->engine, peer->fifos.own_control, LINE_PAIR);
        peer->engine->links->fifo_bonus_bytes -= peer->fifos.has_bonus ? peer->fifos.out.bytes : 0;
        if (peer->fifos.out.ring)
            arena_free(peer->engine, peer->fifos.out.ring, 2 * peer->fifos.out.bytes);
    }
}
