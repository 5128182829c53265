/* A frame starts on a cache line, and is there once its first word holds its position in the lane, so the receiver
 * polls the very line that brings a short message. Positions are salted, or old payload might pass for one.
 *
 * A longer payload goes in a crate, if the sender has one. Each ring has some behind it, and the receiver keeps those
 * that it has emptied: their lines are now in its cache, so in an exchange they cross once for each use, not twice. */
#include "kernel/copy.h"
#include "link/peer.h"

#include <string.h>

/* A process's lanes share one budget, so a host's memory grows with its ranks, not with their square. */
enum { BUDGET_BYTES = 2 << 20, LONGEST_LANE = 256 << 10, SHORTEST_LANE = 2 << 10, LARGEST_FRAME = 32 << 10 };

enum { CRATED_FROM = 2 << 10 };

/* In the receiver's arena. */
struct lane_post {
    _Atomic uint64_t consumed;
    _Atomic uint32_t offset; /* of the ring in the sender's arena; 0 until there is one */
    uint32_t bytes;
    uint64_t salt;
};

static struct {
    struct list open, unopened; /* of peers, by their lane toward us */
    uint32_t opened_seen;
    size_t peer_count;
} lanes;

static size_t payload_offset(size_t bytes)
{
    return sizeof(struct frame) + bytes <= CACHE_LINE ? sizeof(struct frame) : CACHE_LINE;
}

static size_t footprint(size_t bytes)
{
    return round_up(payload_offset(bytes) + bytes, CACHE_LINE);
}

static _Atomic uint64_t *stamp_at(const struct lane_end *end)
{
    return (void *)(end->ring + (end->position & (end->bytes - 1)));
}

/* A process numbers the crates behind its own ring first, so the other's number for a crate differs in one bit. */
static const struct lane_end *home_of(const struct peer *peer, unsigned crate)
{
    return crate < LANE_CRATES ? &peer->lanes.out : &peer->lanes.in;
}

static size_t crate_bytes(const struct peer *peer, unsigned crate)
{
    return home_of(peer, crate)->bytes / LANE_CRATES;
}

static char *crate_at(const struct peer *peer, unsigned crate)
{
    const struct lane_end *home = home_of(peer, crate);
    return home->ring + home->bytes + crate % LANE_CRATES * crate_bytes(peer, crate);
}

static bool open_lane(struct peer *peer)
{
    struct lane_post *post = peer->lanes.their_post;
    size_t bytes = LONGEST_LANE;
    while (bytes > SHORTEST_LANE && bytes * lanes.peer_count > BUDGET_BYTES)
        bytes /= 2;
    char *ring = arena_take(2 * bytes);
    if (!ring) {
        peer_lose(peer, PEER_UNREACHABLE, tutti_last_error());
        return false;
    }
    peer->lanes.out = (struct lane_end){ring, &post->consumed, .salt = random_word() | 1, .bytes = bytes};
    for (uint8_t crate = 0; crate < LANE_CRATES && bytes / LANE_CRATES >= WHOLE_BYTES; crate++)
        peer->lanes.crates[peer->lanes.crate_count++] = crate;
    post->bytes = (uint32_t)bytes;
    post->salt = peer->lanes.out.salt;
    store_release(&post->offset, arena_offset(ring)); /* pairs with find_lane() */
    atomic_fetch_add(&peer->arena->lanes_opened, 1);
    return true;
}

static enum push lane_push(struct peer *peer, struct frame *frame, const void *payload, size_t bytes,
                           struct transfer *owner)
{
    (void)owner;
    struct lane_end *out = &peer->lanes.out;
    if (unlikely(!out->ring) && !open_lane(peer))
        return PUSH_FULL;
    size_t to_end = out->bytes - (out->position & (out->bytes - 1));
    bool is_crated = bytes >= CRATED_FROM && peer->lanes.crate_count;
    unsigned crate = is_crated ? peer->lanes.crates[peer->lanes.crate_count - 1] : 0;
    if (is_crated)
        bytes = min_size(bytes, crate_bytes(peer, crate));
    else if (footprint(bytes) > CACHE_LINE)
        bytes = min_size(bytes, min_size(to_end - CACHE_LINE, min_size(out->bytes / 4, LARGEST_FRAME)));
    if (unlikely(bytes < frame->payload))
        return PUSH_FULL;
    uint64_t end = out->position + (is_crated ? CACHE_LINE : footprint(bytes));
    if (end - out->published > out->bytes) {
        out->published = load_acquire(out->consumed); /* pairs with lane_pass() */
        if (end - out->published > out->bytes)
            return PUSH_FULL;
    }
    char *line = (char *)stamp_at(out);
    frame->payload = (uint32_t)bytes;
    frame->crate = is_crated ? (uint16_t)((crate ^ LANE_CRATES) + 1) : 0;
    peer->lanes.crate_count -= is_crated;
    copy_bytes(is_crated ? crate_at(peer, crate) : line + payload_offset(bytes), payload, bytes);
    memcpy(line + sizeof frame->position, &frame->payload, sizeof *frame - sizeof frame->position);
    store_release(stamp_at(out), out->position ^ out->salt); /* pairs with lane_peek() */
    out->position = end;
    bell_ring(&peer->arena->bell);
    if (peer->lanes.in.ring) /* in an exchange, the peer's message has come meanwhile */
        __builtin_prefetch(stamp_at(&peer->lanes.in));
    return PUSH_COPIED;
}

const struct link lane_link = {"shm", 256 << 10, 1 << 20, lane_push};

static bool find_lane(struct peer *peer)
{
    struct lane_post *post = peer->lanes.own_post;
    uint32_t offset = post && peer->lanes.their_post ? load_acquire(&post->offset) : 0;
    if (!offset)
        return false;
    size_t bytes = post->bytes;
    char *ring = arena_at(peer->arena, offset, 2 * bytes);
    if (!ring || bytes < SHORTEST_LANE || (bytes & (bytes - 1)) != 0)
        return false;
    peer->lanes.in = (struct lane_end){ring, &post->consumed, .salt = post->salt, .bytes = bytes};
    list_remove(&peer->lanes.in_list);
    list_append(&lanes.open, &peer->lanes.in_list);
    return true;
}

SHORT_PATH const void *lane_peek(struct peer *peer, struct frame *frame)
{
    struct lane_end *in = &peer->lanes.in;
    if ((unlikely(!in->ring) && !find_lane(peer)) || load_acquire(stamp_at(in)) != (in->position ^ in->salt) ||
        unlikely(peer->fate == PEER_UNREACHABLE))
        return NULL;
    const char *line = (const char *)stamp_at(in);
    memcpy(frame, line, sizeof *frame);
    if (likely(!frame->crate && footprint(frame->payload) <= (size_t)(in->ring + in->bytes - line)))
        return line + payload_offset(frame->payload);
    unsigned crate = frame->crate - 1U;
    if (crate < 2 * LANE_CRATES && peer->lanes.crate_count < (peer->lanes.out.ring ? 2 : 1) * LANE_CRATES &&
        crate_bytes(peer, crate) >= max_size(frame->payload, WHOLE_BYTES))
        return crate_at(peer, crate);
    peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
    return NULL;
}

SHORT_PATH void lane_pass(struct peer *peer, const struct frame *frame)
{
    struct lane_end *in = &peer->lanes.in;
    in->position += frame->crate ? CACHE_LINE : footprint(frame->payload);
    if (frame->crate)
        peer->lanes.crates[peer->lanes.crate_count++] = (uint8_t)(frame->crate - 1);

    /* A sender waits only when more than half of the lane is in use. */
    if (in->position - in->published >= in->bytes / 4) {
        store_release(in->consumed, in->published = in->position); /* pairs with lane_push() */
        bell_ring(&peer->arena->bell);
    }
}

bool lane_receive(struct peer *peer)
{
    struct frame frame;
    const void *payload = lane_peek(peer, &frame);
    if (!payload)
        return false;
    if (!message_begin(peer, &frame)) {
        peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
        return false;
    }
    message_fill(peer, payload, frame.payload);
    lane_pass(peer, &frame);
    return true;
}

bool lanes_poll(void)
{
    uint32_t opened = load_acquire(&own_arena->lanes_opened);
    if (unlikely(opened != lanes.opened_seen)) {
        lanes.opened_seen = opened;
        list_for_each(struct peer, peer, &lanes.unopened, lanes.in_list)
            find_lane(peer);
    }
    bool moved = false;
    list_for_each(struct peer, peer, &lanes.open, lanes.in_list)
        moved |= lane_receive(peer);
    return moved;
}

uint64_t lanes_post(struct peer *peer)
{
    if (!peer->lanes.own_post)
        peer->lanes.own_post = arena_take(LINE_PAIR);
    return peer->lanes.own_post ? arena_offset(peer->lanes.own_post) : 0;
}

bool lanes_attach(struct peer *peer, uint64_t post)
{
    if (!peer->lanes.their_post && (peer->lanes.their_post = arena_at(peer->arena, post, LINE_PAIR))) {
        lanes.peer_count++;
        list_append(&lanes.unopened, &peer->lanes.in_list);
        find_lane(peer);
    }
    return peer->lanes.their_post;
}

void lanes_open(void)
{
    memset(&lanes, 0, sizeof lanes);
    list_init(&lanes.open);
    list_init(&lanes.unopened);
}

void lanes_init(struct lanes *of_peer)
{
    list_init(&of_peer->in_list);
}

void lanes_destroy(struct peer *peer)
{
    list_remove(&peer->lanes.in_list);
    lanes.peer_count -= peer->lanes.their_post != NULL;

    /* A peer that is still there may yet use them. */
    if (peer->fate == PEER_EXITED || peer->fate == PEER_LEFT) {
        arena_give(peer->lanes.own_post, LINE_PAIR);
        if (peer->lanes.out.ring)
            arena_give(peer->lanes.out.ring, 2 * peer->lanes.out.bytes);
    }
}
