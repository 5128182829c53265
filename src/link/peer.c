/* Either of two peers may dial, at first and after a break, so both may at once. The one with the lower process id is
 * the arbiter: the other bids with each new connection, and the arbiter's verdict adopts one. A bid says how many
 * verdicts the bidder has seen, which tells one that has lost a race from one that replaces a broken connection. */
#include "link/peer.h"

#include "boot/dial.h"
#include "boot/meeting.h"

#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 1024, REFUSAL_BYTES = 1 };
static const double courtesy_seconds = 0.3;  /* that a bidder leaves the first call to the arbiter */
static const double reprieve_seconds = 0.25; /* for a peer that refuses connections to answer over a fabric */

/* A bid or a verdict. Over a Unix socket, the sender's arena comes with it. */
struct introduction {
    struct card card;
    uint64_t epoch;
    uint64_t connection; /* a verdict's name for it */
    uint64_t lane_post;  /* where in that arena to post a lane */
};

static struct {
    struct list all;
    struct peer *buckets[BUCKETS];
    struct listener local;
    link_listener *listener;
} peers;

void peers_tell_listener(struct peer *peer, struct mailbox *mailbox)
{
    peers.listener(peer, mailbox);
}

static bool may_share_memory(const struct card *card)
{
    return own_card.realm && card->realm == own_card.realm;
}

struct peer *peer_find(uint64_t process)
{
    struct peer *peer = peers.buckets[process % BUCKETS];
    while (peer && peer->card.process != process)
        peer = peer->in_bucket;
    return peer;
}

struct peer *peer_hold(const struct card *card, const struct key *key)
{
    struct peer **bucket = &peers.buckets[card->process % BUCKETS], *peer = peer_find(card->process);
    if (!peer) {
        if (!(peer = calloc(1, sizeof *peer)))
            return NULL;
        peer->card = *card;
        peer->in_bucket = *bucket;
        *bucket = peer;
        list_append(&peers.all, &peer->in_all);
        exchange_init(&peer->exchange);
        stream_init(&peer->stream);
        lanes_init(&peer->lanes);
    }
    if (key && !peer->link) { /* an earlier meeting may have left it without a port, or without the key file */
        peer->card = *card;
        peer->key = key;
    }
    peer->holds++;
    return peer;
}

static void stop_dialling(struct peer *peer)
{
    timer_cancel(&peer->timer);
    dial_destroy(peer->dial);
    wire_close(peer->wire);
    peer->dial = NULL;
    peer->wire = NULL;
}

static void peer_destroy(struct peer *peer)
{
    struct peer **link = &peers.buckets[peer->card.process % BUCKETS];
    while (*link != peer)
        link = &(*link)->in_bucket;
    *link = peer->in_bucket;
    list_remove(&peer->in_all);
    list_remove(&peer->exchange.in_backlogged);
    stop_dialling(peer);
    stream_destroy(peer);
    lanes_destroy(peer);
    heap_view_close(peer->heap);
    if (peer->arena != own_arena)
        arena_unmap(peer->arena);
    free(peer->fate_detail);
    free(peer);
}

void peers_collect(void)
{
    list_for_each(struct peer, peer, &peers.all, in_all)
        if (peer->fate != PEER_PRESENT && peer->holds == 0)
            peer_destroy(peer);
}

void peer_drain(struct peer *peer)
{
    while (lane_receive(peer) || stream_receive(peer))
        continue;
}

void peer_lose(struct peer *peer, enum peer_fate fate, const char *detail)
{
    if (peer->fate != PEER_PRESENT)
        return;
    peer->fate = fate;
    peer->fate_detail = detail ? strdup(detail) : NULL;
    stop_dialling(peer);
    rails_close(peer);
    while (fate != PEER_UNREACHABLE && lane_receive(peer))
        continue;
    peers_tell_listener(peer, NULL);
}

/* Tells whether it could, and if not has lost the peer. */
static bool introduce(struct peer *peer, struct wire *wire, uint64_t connection)
{
    struct introduction own = {own_card, peer->epoch, connection, wire->local ? lanes_post(peer) : 0};
    if (wire->local && !own.lane_post) {
        peer_lose(peer, PEER_UNREACHABLE, tutti_last_error());
        return false;
    }
    wire_send(wire, &own, sizeof own, NULL, 0, wire->local ? arena_fd() : -1);
    return true;
}

static bool map_arena(struct peer *peer, const struct wire *wire, const struct introduction *theirs)
{
    peer->readable_pid = wire_pid(wire);
    if (!peer->arena && !(peer->arena = arena_map(descriptor_is_open(&wire->passed) ? wire->passed.fd : -1)))
        peer_lose(peer, PEER_UNREACHABLE, tutti_last_error());
    else if (!lanes_attach(peer, theirs->lane_post))
        peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
    return peer->fate == PEER_PRESENT;
}

static void adopt(struct peer *peer, struct wire *wire, const struct introduction *theirs)
{
    peer->epoch = peer_is_arbiter(peer) ? peer->epoch + 1 : theirs->epoch;
    uint64_t connection = peer_is_arbiter(peer) ? flows_name(peer, wire) : theirs->connection;
    stop_dialling(peer);
    if ((wire->local && !map_arena(peer, wire, theirs)) ||
        (peer_is_arbiter(peer) && !introduce(peer, wire, connection))) {
        wire_close(wire);
        return;
    }
    bool is_first = !peer->link;
    if (is_first)
        log_line(LOG_TRACE, "connected to host %s, pid %d, through %s", peer->card.host, peer->card.pid,
                 wire->local ? lane_link.name : stream_link.name);
    peer->link = wire->local ? &lane_link : &stream_link;
    flows_adopt(peer, wire, connection);
    if (is_first && !peer->arena)
        pairing_greet(peer);
}

static void dial_now(struct timer *timer);

/* Knowing a key is not enough to be handed the arena: the caller must be in a meeting's table. While one is still on
 * its way here, the caller is left to dial again. */
static void turn_away(struct wire *wire)
{
    if (!meetings_are_joined())
        wire_send(wire, &(char){0}, REFUSAL_BYTES, NULL, 0, -1);
    wire_close(wire);
}

/* A wire that is open: dialled by either side, with or without a first message. */
static void on_wire(struct wire *wire, void *message, size_t bytes)
{
    struct introduction *theirs = message;
    struct peer *peer = wire->owner;
    if (peer && peer->wire == wire) {
        peer->wire = NULL;
        timer_set(&peer->timer, 0.01, dial_now); /* unless this one or another is adopted first */
        if (bytes == REFUSAL_BYTES)
            peer_lose(peer, PEER_UNREACHABLE, "it has given up on init, or on this process");
    }
    if (bytes != sizeof *theirs || !card_accept(&theirs->card) || theirs->card.process != wire->remote ||
        wire->remote == own_card.process || (wire->local && !may_share_memory(&theirs->card))) {
        wire_close(wire);
        return;
    }
    if (!(peer = peer_find(wire->remote))) {
        turn_away(wire);
        return;
    }
    bool fitting = peer->fate == PEER_PRESENT && (!peer->link || wire->local == (peer->link == &lane_link));
    bool is_call = !peer_is_arbiter(peer) && theirs->epoch == 0; /* the arbiter has dialled, and asks for a bid */
    if (fitting && is_call && introduce(peer, wire, 0))
        return;
    if (fitting && !is_call &&
        (peer_is_arbiter(peer) ? theirs->epoch == peer->epoch || flows_are_down(peer) : theirs->epoch > peer->epoch))
        adopt(peer, wire, theirs);
    else
        wire_close(wire);
}

/* A peer that answers over a fabric is dialled again, unless the stream can go no further without a socket. */
static void end_failed_dial(struct peer *peer, enum peer_fate fate)
{
    bool is_alive = rails_have_answered(peer);
    if (is_alive && !rails_need_socket(peer)) {
        stop_dialling(peer);
        timer_set(&peer->timer, 0, dial_now);
        return;
    }
    char tried[ERROR_BYTES] = "";
    dial_describe(peer->dial, tried, sizeof tried);
    peer_lose(peer, is_alive ? PEER_UNREACHABLE : fate, tried);
}

static void end_reprieve(struct timer *timer)
{
    end_failed_dial(container_of(timer, struct peer, timer), PEER_EXITED);
}

static void on_dialled(void *owner, enum dial_result result, struct wire *wire)
{
    struct peer *peer = owner;
    if (result == DIAL_GONE && peer->stream.flowing) {
        timer_set(&peer->timer, reprieve_seconds, end_reprieve);
        rails_probe(peer);
        return;
    }
    if (result != DIAL_OPEN) {
        end_failed_dial(peer, result == DIAL_GONE ? PEER_EXITED : PEER_UNREACHABLE);
        return;
    }
    stop_dialling(peer);
    peer->wire = wire;
    wire->owner = peer;
    wire->handler = on_wire;
    if (peer_is_arbiter(peer))
        wire_send(wire, &(struct introduction){.card = own_card}, sizeof(struct introduction), NULL, 0, -1);
    else
        introduce(peer, wire, 0);
}

static void dial_now(struct timer *timer)
{
    struct peer *peer = container_of(timer, struct peer, timer);
    const struct card *card = &peer->card;
    bool local = may_share_memory(card) && peer->link != &stream_link;
    struct dial_target target = {card->process, local ? card->process : 0, card->machine == own_card.machine,
                                 card->addresses, peer->is_trusted ? &peer->trusted : NULL};
    if (peer->link == &lane_link || !own_card.addresses.port)
        target.addresses.port = 0;
    if (!local && !target.addresses.port)
        peer_lose(peer, PEER_UNREACHABLE, "it shares no memory with this process, and TUTTI_TRANSPORTS leaves out tcp");
    else if (!(peer->dial = dial_start(&target, peer->key, WIRE_LINK, on_dialled, peer)))
        peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
}

void peer_connect(struct peer *peer, bool mutual)
{
    if (peer->link || peer->fate != PEER_PRESENT || peer->dial || peer->wire)
        return;
    if (peer->card.process != own_card.process) {
        timer_set(&peer->timer, mutual && !peer_is_arbiter(peer) ? courtesy_seconds : 0, dial_now);
        return;
    }
    peer->arena = own_arena;
    if (lanes_attach(peer, lanes_post(peer)))
        peer->link = &lane_link;
    else
        peer_lose(peer, PEER_UNREACHABLE, tutti_last_error());
}

void peer_describe_dial(const struct peer *peer, char *text, size_t capacity)
{
    if (peer->dial) {
        text_append(text, capacity, ": ");
        dial_describe(peer->dial, text, capacity);
    }
}

void peers_visit(void (*visit)(const struct peer *peer, void *context), void *context)
{
    list_for_each(struct peer, peer, &peers.all, in_all)
        visit(peer, context);
}

void peer_redial(struct peer *peer, const struct in6_addr *address)
{
    if ((peer->is_trusted = address))
        peer->trusted = *address;
    if (peer->fate == PEER_PRESENT && !peer->dial && !peer->wire)
        timer_set(&peer->timer, 0, dial_now);
}

bool link_poll(void)
{
    bool moved = messages_pump();
    moved |= lanes_poll();
    moved |= unlikely(ports.count) && fabrics_poll();
    return sockets_poll() || moved;
}

void peers_open(link_listener *listener)
{
    memset(&peers, 0, sizeof peers);
    peers.listener = listener;
    list_init(&peers.all);
    messages_open();
    lanes_open();
    rails_open();
    sockets_open();
    flows_open();
    fabrics_open();
    wires_serve(WIRE_LINK, on_wire);
}

tutti_status peers_listen(void)
{
    if (!listener_open_local(&peers.local, own_card.process))
        return fail(TUTTI_ERR_SYSTEM, "cannot open a Unix socket: %m");
    return pairings_prepare();
}

bool peer_flush(struct peer *peer)
{
    return peer->fate != PEER_PRESENT || stream_confirm(peer);
}

bool peers_flush(void)
{
    bool is_flushed = true;
    list_for_each(struct peer, peer, &peers.all, in_all)
        is_flushed &= peer_flush(peer);
    return is_flushed;
}

void peers_say_farewell(void)
{
    list_for_each(struct peer, peer, &peers.all, in_all)
        if (peer->link && peer->arena != own_arena)
            stream_post(peer, &(struct frame){.kind = FRAME_FAREWELL}, NULL);
}

void peers_close(void)
{
    list_for_each(struct peer, peer, &peers.all, in_all)
        peer_destroy(peer);
    fabrics_close();
    listener_close(&peers.local);
    messages_close();
}
