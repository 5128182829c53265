/* Two processes agree on their fabric rails in frames of their stream, which TCP carries at first. Each greets the
 * other with its ports, and both work out the same pairs.
 *
 * A pair connects in rounds, which either side may start. In each, both send a call with their port's address and a
 * nonce. One that has both calls takes messages for the connection that the nonces name, and says that it is ready. */
#include "link/peer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A frame's `tag`. Of the last two, `source` is the pair and `token` the round. */
enum {
    PAIRING_GREETING,
    PAIRING_REFUSAL, /* with the reason */
    PAIRING_CALL,    /* with the address; `mailbox` is the port's tag, and `signature` the nonce */
    PAIRING_READY,
};

struct greeting {
    uint32_t count, is_required;
    struct offer {
        char name[ADAPTER_NAME_BYTES];
        char kind[63]; /* the library and its provider */
        uint8_t is_distant;
    } offers[ADAPTERS_MAX];
};

static const double first_pause = 0.01, longest_pause = 1, longest_pause_in_vain = 60;
static const double longest_round = 5;  /* that counts; a longer one had a peer that was not reading */
static const double patience = 20;      /* where there is no other way, and the peer answers over TCP */
static const double settled_after = 10; /* seconds of a connection, after which earlier faults are forgotten */

static void post(struct peer *peer, struct frame frame, const void *payload, size_t bytes)
{
    frame.kind = FRAME_PAIRING;
    frame.payload = (uint32_t)bytes;
    stream_post(peer, &frame, payload);
}

static bool is_required_here(void)
{
    return fabric_is_required(settings.transports);
}

/* `reason` follows "it" or "this process". */
static void do_without(struct peer *peer, const char *who, const char *reason)
{
    char text[ERROR_BYTES] = "";
    if (peer->needs_fabric) {
        text_append(text, sizeof text, "%s TUTTI_TRANSPORTS leaves out tcp, and %s %s",
                    is_required_here() ? "our" : "its", who, reason);
        peer_lose(peer, PEER_UNREACHABLE, text);
    } else if (ports.count) {
        static bool has_warned;
        log_line(has_warned ? LOG_INFO : LOG_WARN, "messages to host %s, pid %d, go through TCP: %s %s",
                 peer->card.host, peer->card.pid, who, reason);
        has_warned = true;
    }
}

static void refuse(struct peer *peer, const char *reason)
{
    post(peer, (struct frame){.tag = PAIRING_REFUSAL}, reason, strlen(reason) + 1);
    do_without(peer, "this process", reason);
}

/* ---- Connecting a pair ---- */

static struct pair *as_pair(struct rail *rail)
{
    return rail_is_fabric(rail) ? container_of(rail, struct pair, rail) : NULL;
}

static bool is_hopeless(const struct peer *peer)
{
    list_for_each(struct rail, rail, &peer->stream.rails, in_stream)
        if (as_pair(rail) && (rail->state == RAIL_FLOWING || as_pair(rail)->futile_seconds < patience))
            return false;
    return true;
}

static void call(struct timer *timer);

static void call_later(struct pair *pair, bool is_futile)
{
    struct peer *peer = pair->rail.peer;
    bool may_rest = !pair->has_flowed && !peer->needs_fabric;
    pair->pause = is_futile ? fmin(may_rest ? longest_pause_in_vain : longest_pause, first_pause + 2 * pair->pause) : 0;
    pair->futile_seconds += pair->pause;
    timer_set(&pair->timer, pair->pause, call);
    if (peer->needs_fabric && is_hopeless(peer)) {
        char reason[ERROR_BYTES / 2];
        snprintf(reason, sizeof reason, "has had no %s connection from %s to %s for %g s", pair->rail.carrier->name,
                 pair->rail.interface, pair->rail.far_end, patience);
        refuse(peer, reason);
    }
}

static bool is_at_fault(const struct rail *rail)
{
    return rail->unreported || rail->failures != rail->recoveries;
}

void pair_mend(struct rail *rail)
{
    struct pair *pair = as_pair(rail);
    if (pair->timer.due != 0 || rail->peer->fate != PEER_PRESENT || fabrics_are_retired())
        return;
    double lasted = pair->connected_at ? clock_now() - pair->connected_at : 0;
    pair->has_flowed |= pair->has_carried;
    pair->futile_seconds = pair->has_carried ? 0 : pair->futile_seconds + fmin(lasted, longest_round);
    pair->pause = pair->has_carried && lasted > settled_after ? 0 : pair->pause;
    bool is_futile = !pair->has_carried || is_at_fault(rail);
    pair->has_carried = false;
    pair->connected_at = 0;
    pair_forget_connection(pair);
    call_later(pair, is_futile);
}

void pair_connect(struct pair *pair)
{
    pair->connected_at = clock_now();
    rail_connect(&pair->rail, pair->connection);
}

static void answer(struct pair *pair)
{
    const struct notice *theirs = pair->far_address;
    uint64_t connection = (pair->nonce ^ pair->far_nonce) | (uint64_t)1 << 63; /* above any that a socket has */
    if (pair_aim(pair, connection, pair->far_tag, theirs->data, theirs->bytes)) {
        post(pair->rail.peer, (struct frame){.tag = PAIRING_READY, .source = pair->index, .token = pair->called}, NULL,
             0);
        return;
    }
    if (pair->pause >= longest_pause) /* before then, the port may merely have been closed since the call */
        rail_report_fault(&pair->rail, tutti_last_error());
    call_later(pair, true);
}

/* The library's own connection may be what has failed, and a new port is the one sure way to another. That holds up the
 * port's other rails, so it is rare while any of them flows. */
static void renew_port(const struct pair *pair)
{
    double spacing = longest_round / 2;
    list_for_each(struct pair, other, &pair->port->pairs, in_port)
        if (other->rail.state == RAIL_FLOWING)
            spacing = pair->futile_seconds < longest_round / 2 ? INFINITY : 2 * longest_round;
    if (pair->has_flowed && pair->rail.failures != pair->rail.recoveries &&
        clock_now() - pair->port->reset_at > spacing)
        port_reset(pair->port);
}

static void call(struct timer *timer)
{
    struct pair *pair = container_of(timer, struct pair, timer);
    struct port *port = pair->port;
    if (pair->rail.peer->fate != PEER_PRESENT || fabrics_are_retired())
        return;
    timer_set(timer, 0, call); /* so that the reset takes this pair for mended */
    renew_port(pair);
    timer_cancel(timer);
    if (!port->is_open && !port_open(port)) {
        rail_report_fault(&pair->rail, tutti_last_error());
        call_later(pair, true);
        return;
    }
    pair->called = frame_precedes(pair->called, pair->heard) ? pair->heard : pair->called + 1;
    pair->nonce = random_word();
    log_line(LOG_TRACE, "%s calls %s of host %s, pid %d, in round %u", pair->rail.interface, pair->rail.far_end,
             pair->rail.peer->card.host, pair->rail.peer->card.pid, pair->called);
    struct frame frame = {.tag = PAIRING_CALL,
                          .source = pair->index,
                          .token = pair->called,
                          .mailbox = port->tag,
                          .signature = pair->nonce};
    post(pair->rail.peer, frame, port->address, port->address_bytes);
    if (pair->heard == pair->called)
        answer(pair);
}

/* While the timer is set, our last call is out of date. */
static void take_call(struct pair *pair, const struct frame *frame, struct notice *address)
{
    free(pair->far_address);
    pair->far_address = address;
    pair->far_tag = frame->mailbox;
    pair->far_nonce = frame->signature;
    pair->heard = frame->token;
    if (frame_precedes(pair->called, pair->heard)) {
        rail_close(&pair->rail);
        pair_mend(&pair->rail);
    } else if (pair->heard == pair->called && pair->timer.due == 0 && pair->port->is_open && !pair->connection) {
        answer(pair);
    }
}

/* ---- Finding the pairs ---- */

static struct greeting own_greeting(void)
{
    struct greeting own = {(uint32_t)ports.count, is_required_here()};
    for (int i = 0; i < ports.count; i++) {
        const struct port *port = &ports.all[i];
        memcpy(own.offers[i].name, port->adapter.name, sizeof own.offers[i].name);
        snprintf(own.offers[i].kind, sizeof own.offers[i].kind, "%s (%s)", ports.driver->name, port->provider);
        own.offers[i].is_distant = port->adapter.is_distant;
    }
    return own;
}

/* Gives each of the arbiter's ports a partner, or -1. Ports of one name are on one network, in a cluster that has
 * several. The rest are paired in order. */
static void match(const struct greeting *arbiter, const struct greeting *other, int partners[ADAPTERS_MAX])
{
    bool is_taken[ADAPTERS_MAX] = {0};
    memset(partners, -1, ADAPTERS_MAX * sizeof *partners);
    for (int by_name = 1; by_name >= 0; by_name--) {
        for (uint32_t i = 0; i < arbiter->count; i++) {
            for (uint32_t j = 0; j < other->count && partners[i] < 0; j++) {
                const struct offer *one = &arbiter->offers[i], *another = &other->offers[j];
                if (!is_taken[j] && strcmp(one->kind, another->kind) == 0 &&
                    (!by_name || strcmp(one->name, another->name) == 0))
                    is_taken[partners[i] = (int)j] = true;
            }
        }
    }
}

static void add_pair(struct peer *peer, int index, struct port *port, const char *far_end)
{
    struct pair *pair = pair_create(peer, port);
    if (!pair) {
        peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
        return;
    }
    pair->index = index;
    snprintf(pair->rail.interface, sizeof pair->rail.interface, "%s", port->adapter.name);
    snprintf(pair->rail.far_end, sizeof pair->rail.far_end, "%s", far_end);
    log_line(LOG_TRACE, "%s is paired with %s of host %s, pid %d", port->adapter.name, far_end, peer->card.host,
             peer->card.pid);
    timer_set(&pair->timer, 0, call);
}

/* Only the nearest pairs are used: the others are near other ranks, and their traffic would cross between sockets. */
static void take_greeting(struct peer *peer, const struct greeting *theirs)
{
    struct greeting own = own_greeting();
    bool is_arbiter = peer_is_arbiter(peer);
    const struct greeting *arbiter = is_arbiter ? &own : theirs, *other = is_arbiter ? theirs : &own;
    int partners[ADAPTERS_MAX], distances[ADAPTERS_MAX], nearest = INT32_MAX;
    match(arbiter, other, partners);
    for (int i = 0; i < ADAPTERS_MAX; i++) {
        distances[i] =
            partners[i] < 0 ? INT32_MAX : arbiter->offers[i].is_distant + other->offers[partners[i]].is_distant;
        nearest = distances[i] < nearest ? distances[i] : nearest;
    }
    for (int i = 0; i < ADAPTERS_MAX; i++)
        if (partners[i] >= 0 && distances[i] == nearest)
            add_pair(peer, i, &ports.all[is_arbiter ? i : partners[i]],
                     theirs->offers[is_arbiter ? partners[i] : i].name);

    char reason[ERROR_BYTES / 2];
    snprintf(reason, sizeof reason, "has %s, where this process has %s", theirs->offers->kind, own.offers->kind);
    if (nearest == INT32_MAX)
        do_without(peer, "it", reason);
}

static bool accept_greeting(struct notice *payload)
{
    struct greeting *theirs = (struct greeting *)(void *)payload->data;
    if (payload->bytes != sizeof *theirs || theirs->count > ADAPTERS_MAX)
        return false;
    for (struct offer *offer = theirs->offers; offer < theirs->offers + ADAPTERS_MAX; offer++) {
        offer->name[sizeof offer->name - 1] = offer->kind[sizeof offer->kind - 1] = '\0';
        text_sanitize(offer->name);
        text_sanitize(offer->kind);
    }
    return true;
}

static struct pair *find_pair(const struct peer *peer, int index)
{
    list_for_each(struct rail, rail, &peer->stream.rails, in_stream)
        if (as_pair(rail) && as_pair(rail)->index == index)
            return as_pair(rail);
    return NULL;
}

void pairing_hear(const struct frame *frame, struct notice *payload)
{
    struct peer *peer = payload->peer;
    struct pair *pair = find_pair(peer, frame->source);
    if (frame->tag == PAIRING_CALL && pair && frame->mailbox && payload->bytes) {
        take_call(pair, frame, payload);
        return;
    }
    if (frame->tag == PAIRING_READY && pair) {
        if (frame->token == pair->called && pair->connection && pair->rail.state == RAIL_DOWN)
            pair_connect(pair);
    } else if (frame->tag == PAIRING_REFUSAL && payload->bytes) {
        payload->data[payload->bytes - 1] = '\0';
        text_sanitize(payload->data);
        do_without(peer, "it", payload->data);
    } else if (frame->tag == PAIRING_GREETING && accept_greeting(payload)) {
        const struct greeting *theirs = (struct greeting *)(void *)payload->data;
        char reason[ERROR_BYTES] = "has no fabric: ";
        text_append(reason, sizeof reason, "%s", ports.refusal);
        peer->needs_fabric |= theirs->is_required;
        if (ports.count)
            take_greeting(peer, theirs);
        else
            refuse(peer, reason);
    } else {
        peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
    }
    free(payload);
}

/* A process with no fabric says nothing, unless it is greeted. */
void pairing_greet(struct peer *peer)
{
    if (!ports.count && !*ports.refusal)
        ports_open();
    struct greeting own = own_greeting();
    peer->needs_fabric = own.is_required;
    if (own.count)
        post(peer, (struct frame){.tag = PAIRING_GREETING}, &own, sizeof own);
}

tutti_status pairings_prepare(void)
{
    if (!is_required_here())
        return TUTTI_OK;
    engine_lock();
    ports_open();
    engine_unlock();
    return ports.count ? TUTTI_OK
                       : fail(TUTTI_ERR_SETTING, "TUTTI_TRANSPORTS leaves out tcp, but no fabric can be had: %s",
                              ports.refusal);
}
