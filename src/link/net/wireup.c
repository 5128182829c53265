/* Two processes agree on their fabric rails in frames of their channel, which TCP carries at first. Each greets the
 * other with its NICs, and both work out the same pairs.
 *
 * A pair connects in rounds, which either side may start. In each, both send a call with their NIC's address and a
 * nonce. One that has both calls takes messages for the connection that the nonces name, and says that it is ready. */
#include "base/wait.h"
#include "link/net/fabric.h"
#include "link/peer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A frame's `tag`. Of the last two, `source` is the pair and `token` the round. */
enum {
    WIREUP_HELLO,
    WIREUP_REFUSAL, /* with the reason */
    WIREUP_CALL,    /* with the address; `mailbox` is the NIC's tag, and `signature` the nonce */
    WIREUP_READY,
};

struct hello {
    uint32_t count, is_required;
    struct offer {
        char name[ADAPTER_NAME_BYTES];
        char kind[NIC_KIND_BYTES]; /* the library and its provider */
        uint8_t is_distant;
    } offers[ADAPTERS_MAX];
};

static const double first_pause = 0.01, longest_pause = 1, longest_pause_in_vain = 60;
static const double longest_round = 5;  /* that counts; a longer one had a peer that was not reading */
static const double patience = 20;      /* where there is no other way, and the peer answers over TCP */
static const double settled_after = 10; /* seconds of a connection, after which earlier faults are forgotten */

static void post(struct peer *peer, struct frame frame, const void *payload, size_t bytes)
{
    frame.kind = FRAME_WIREUP;
    frame.payload = (uint32_t)bytes;
    channel_send_copy(peer, &frame, payload);
}

static bool is_required_here(struct engine *engine)
{
    return fabric_is_required(engine->settings.transports);
}

/* `reason` follows "it" or "this process". */
static void do_without(struct peer *peer, const char *who, const char *reason)
{
    char text[ERROR_BYTES] = "";
    if (peer->needs_fabric) {
        text_append(text, sizeof text, "%s TUTTI_TRANSPORTS leaves out tcp, and %s %s",
                    is_required_here(peer->engine) ? "our" : "its", who, reason);
        peer_lose(peer, PEER_UNREACHABLE, text);
    } else if (peer->engine->links->nics.count) {
        log_later(peer->engine->links->has_warned_of_tcp ? LOG_INFO : LOG_WARN,
                  "messages to host %s, pid %d, go through TCP: %s %s", peer->info.host, peer->info.pid, who, reason);
        peer->engine->links->has_warned_of_tcp = true;
    }
}

static void refuse(struct peer *peer, const char *reason)
{
    post(peer, (struct frame){.tag = WIREUP_REFUSAL}, reason, strlen(reason) + 1);
    do_without(peer, "this process", reason);
}

/* ---- Connecting a pair ---- */

static struct endpoint *as_endpoint(struct rail *rail)
{
    return rail_is_fabric(rail) ? container_of(rail, struct endpoint, rail) : NULL;
}

static bool is_hopeless(const struct peer *peer)
{
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        if (as_endpoint(rail) && (rail->state == RAIL_UP || as_endpoint(rail)->futile_seconds < patience))
            return false;
    return true;
}

static void call(struct timer *timer);

static void call_later(struct endpoint *endpoint, bool is_futile)
{
    struct peer *peer = endpoint->rail.peer;
    bool may_rest = !endpoint->has_flowed && !peer->needs_fabric;
    endpoint->pause =
        is_futile ? fmin(may_rest ? longest_pause_in_vain : longest_pause, first_pause + 2 * endpoint->pause) : 0;
    endpoint->futile_seconds += endpoint->pause;
    timer_set(peer->engine, &endpoint->timer, endpoint->pause, call);
    if (peer->needs_fabric && is_hopeless(peer)) {
        char reason[ERROR_BYTES / 2];
        snprintf(reason, sizeof reason, "has had no %s connection from %s to %s for %g s",
                 endpoint->rail.transport->name, endpoint->rail.interface, endpoint->rail.far_end, patience);
        refuse(peer, reason);
    }
}

static bool is_at_fault(const struct rail *rail)
{
    return rail->unreported || rail->failures != rail->recoveries;
}

static void endpoint_reconnect(struct rail *rail)
{
    struct endpoint *endpoint = as_endpoint(rail);
    if (endpoint->timer.due != 0 || rail->peer->state != PEER_ALIVE || rail->peer->engine->links->is_retired)
        return;
    double lasted = endpoint->connected_at ? engine_now(rail->peer->engine) - endpoint->connected_at : 0;
    endpoint->has_flowed |= endpoint->has_carried;
    endpoint->futile_seconds = endpoint->has_carried ? 0 : endpoint->futile_seconds + fmin(lasted, longest_round);
    endpoint->pause = endpoint->has_carried && lasted > settled_after ? 0 : endpoint->pause;
    bool is_futile = !endpoint->has_carried || is_at_fault(rail);
    endpoint->has_carried = false;
    endpoint->connected_at = 0;
    endpoint_forget_connection(endpoint);
    call_later(endpoint, is_futile);
}

static void answer(struct endpoint *endpoint)
{
    const struct control_message *theirs = endpoint->far_address;
    uint64_t connection = (endpoint->nonce ^ endpoint->far_nonce) | (uint64_t)1 << 63; /* above any that a socket has */
    if (endpoint_set_remote(endpoint, connection, endpoint->far_tag, theirs->data, theirs->bytes)) {
        post(endpoint->rail.peer,
             (struct frame){.tag = WIREUP_READY, .source = endpoint->index, .token = endpoint->called}, NULL, 0);
        return;
    }
    if (endpoint->pause >= longest_pause) /* before then, the NIC may merely have been closed since the call */
        rail_report_fault(&endpoint->rail, tutti_last_error());
    call_later(endpoint, true);
}

/* The library's own connection may be what has failed, and a new NIC is the one sure way to another. That holds up the
 * NIC's other rails, so it is rare while any of them flows. */
static void renew_nic(const struct endpoint *endpoint)
{
    double spacing = longest_round / 2;
    list_for_each(struct endpoint, other, &endpoint->nic->endpoints, in_nic)
        if (other->rail.state == RAIL_UP)
            spacing = endpoint->futile_seconds < longest_round / 2 ? INFINITY : 2 * longest_round;
    if (endpoint->has_flowed && endpoint->rail.failures != endpoint->rail.recoveries &&
        engine_now(endpoint->nic->engine) - endpoint->nic->reset_at > spacing)
        nic_reset(endpoint->nic);
}

static void call(struct timer *timer)
{
    struct endpoint *endpoint = container_of(timer, struct endpoint, timer);
    struct nic *nic = endpoint->nic;
    if (endpoint->rail.peer->state != PEER_ALIVE || nic->engine->links->is_retired)
        return;
    timer_set(nic->engine, timer, 0, call); /* so that the reset takes this pair for reconnected */
    renew_nic(endpoint);
    peer_retain(endpoint->rail.peer); /* nic_open() lets go of the lock */
    bool is_open = nic->is_open || nic_open(nic);
    peer_release(endpoint->rail.peer);
    if (endpoint->rail.peer->state != PEER_ALIVE || nic->engine->links->is_retired)
        return;
    timer_cancel(timer); /* this round answers whatever has set it meanwhile */
    if (!is_open) {
        rail_report_fault(&endpoint->rail, tutti_last_error());
        call_later(endpoint, true);
        return;
    }
    endpoint->called = frame_precedes(endpoint->called, endpoint->heard) ? endpoint->heard : endpoint->called + 1;
    endpoint->nonce = random_word();
    log_later(LOG_TRACE, "%s calls %s of host %s, pid %d, in round %u", endpoint->rail.interface,
              endpoint->rail.far_end, endpoint->rail.peer->info.host, endpoint->rail.peer->info.pid, endpoint->called);
    struct frame frame = {.tag = WIREUP_CALL,
                          .source = endpoint->index,
                          .token = endpoint->called,
                          .mailbox = nic->tag,
                          .signature = endpoint->nonce};
    post(endpoint->rail.peer, frame, nic->address, nic->address_bytes);
    if (endpoint->heard == endpoint->called)
        answer(endpoint);
}

/* While the timer is set, our last call is out of date. */
static void take_call(struct endpoint *endpoint, const struct frame *frame, struct control_message *address)
{
    free(endpoint->far_address);
    endpoint->far_address = address;
    endpoint->far_tag = frame->mailbox;
    endpoint->far_nonce = frame->signature;
    endpoint->heard = frame->token;
    if (frame_precedes(endpoint->called, endpoint->heard)) {
        rail_close(&endpoint->rail);
        endpoint_reconnect(&endpoint->rail);
    } else if (endpoint->heard == endpoint->called && endpoint->timer.due == 0 && endpoint->nic->is_open &&
               !endpoint->connection) {
        answer(endpoint);
    }
}

/* ---- Finding the pairs ---- */

#define TRANSPORT(its_name)                                                                      \
    {                                                                                            \
        .name = (its_name), .is_fabric = true, .flush = fabric_flush, .receive = fabric_receive, \
        .backlog = fabric_backlog, .withdraw = fabric_withdraw, .disconnect = fabric_disconnect, \
        .reconnect = endpoint_reconnect, .destroy = fabric_destroy                               \
    }

static const struct transport ofi_transport = TRANSPORT("ofi"), ucx_transport = TRANSPORT("ucx");

/* NULL if out of memory. */
static struct endpoint *endpoint_create(struct peer *peer, struct nic *nic)
{
    struct endpoint *endpoint = calloc(1, sizeof *endpoint);
    if (!endpoint)
        return NULL;
    for (int i = 0; i < PEER_BUCKETS && !peer->engine->links->endpoint_buckets[i].next; i++)
        list_init(&peer->engine->links->endpoint_buckets[i]);
    endpoint->nic = nic;
    list_init(&endpoint->in_blocked);
    list_init(&endpoint->in_bucket);
    list_init(&endpoint->waiting);
    list_append(&nic->endpoints, &endpoint->in_nic);
    rail_add(peer, &endpoint->rail, peer->engine->links->nics.driver == &ofi_driver ? &ofi_transport : &ucx_transport);
    return endpoint;
}

static struct hello own_hello(struct engine *engine)
{
    struct links *links = engine->links;
    struct hello own = {(uint32_t)links->nics.count, is_required_here(engine)};
    for (int i = 0; i < links->nics.count; i++) {
        const struct nic *nic = &links->nics.all[i];
        memcpy(own.offers[i].name, nic->adapter.name, sizeof own.offers[i].name);
        memcpy(own.offers[i].kind, nic->kind, sizeof nic->kind);
        own.offers[i].is_distant = nic->adapter.is_distant;
    }
    return own;
}

/* Gives each of the arbiter's NICs a partner, or -1. NICs of one name are on one network, in a cluster that has
 * several. The rest are paired in order. */
static void match(const struct hello *arbiter, const struct hello *other, int partners[ADAPTERS_MAX])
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

static void add_endpoint(struct peer *peer, int index, struct nic *nic, const char *far_end)
{
    struct endpoint *endpoint = endpoint_create(peer, nic);
    if (!endpoint) {
        peer_lose_for_memory(peer);
        return;
    }
    endpoint->index = index;
    snprintf(endpoint->rail.interface, sizeof endpoint->rail.interface, "%s", nic->adapter.name);
    snprintf(endpoint->rail.far_end, sizeof endpoint->rail.far_end, "%s", far_end);
    log_later(LOG_TRACE, "%s is paired with %s of host %s, pid %d", nic->adapter.name, far_end, peer->info.host,
              peer->info.pid);
    timer_set(peer->engine, &endpoint->timer, 0, call);
}

/* Only the nearest pairs are used: the others are near other ranks, and their traffic would cross between sockets. */
static void take_hello(struct peer *peer, const struct hello *theirs)
{
    struct hello own = own_hello(peer->engine);
    bool is_arbiter = peer_is_arbiter(peer);
    const struct hello *arbiter = is_arbiter ? &own : theirs, *other = is_arbiter ? theirs : &own;
    int partners[ADAPTERS_MAX], distances[ADAPTERS_MAX], nearest = INT32_MAX;
    match(arbiter, other, partners);
    for (int i = 0; i < ADAPTERS_MAX; i++) {
        distances[i] =
            partners[i] < 0 ? INT32_MAX : arbiter->offers[i].is_distant + other->offers[partners[i]].is_distant;
        nearest = distances[i] < nearest ? distances[i] : nearest;
    }
    for (int i = 0; i < ADAPTERS_MAX; i++)
        if (partners[i] >= 0 && distances[i] == nearest)
            add_endpoint(peer, i, &peer->engine->links->nics.all[is_arbiter ? i : partners[i]],
                         theirs->offers[is_arbiter ? partners[i] : i].name);

    char reason[ERROR_BYTES / 2];
    snprintf(reason, sizeof reason, "has %s, where this process has %s", theirs->offers->kind, own.offers->kind);
    if (nearest == INT32_MAX)
        do_without(peer, "it", reason);
}

static bool accept_hello(struct control_message *payload)
{
    struct hello *theirs = (struct hello *)(void *)payload->data;
    if (payload->bytes != sizeof *theirs || theirs->count > ADAPTERS_MAX)
        return false;
    for (struct offer *offer = theirs->offers; offer < theirs->offers + ADAPTERS_MAX; offer++) {
        offer->name[sizeof offer->name - 1] = offer->kind[sizeof offer->kind - 1] = '\0';
        text_sanitize(offer->name);
        text_sanitize(offer->kind);
    }
    return true;
}

static struct endpoint *find_endpoint(const struct peer *peer, int index)
{
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        if (as_endpoint(rail) && as_endpoint(rail)->index == index)
            return as_endpoint(rail);
    return NULL;
}

void wireup_receive(const struct frame *frame, struct control_message *payload)
{
    struct peer *peer = payload->peer;
    struct endpoint *endpoint = find_endpoint(peer, frame->source);
    if (frame->tag == WIREUP_CALL && endpoint && frame->mailbox && payload->bytes) {
        take_call(endpoint, frame, payload);
        return;
    }
    if (frame->tag == WIREUP_READY && endpoint) {
        if (frame->token == endpoint->called && endpoint->connection && endpoint->rail.state == RAIL_DOWN)
            endpoint_connect(endpoint);
    } else if (frame->tag == WIREUP_REFUSAL && payload->bytes) {
        payload->data[payload->bytes - 1] = '\0';
        text_sanitize(payload->data);
        do_without(peer, "it", payload->data);
    } else if (frame->tag == WIREUP_HELLO && accept_hello(payload)) {
        const struct hello *theirs = (struct hello *)(void *)payload->data;
        char reason[ERROR_BYTES] = "has no fabric: ";
        text_append(reason, sizeof reason, "%s", peer->engine->links->nics.refusal);
        peer->needs_fabric |= theirs->is_required;
        if (peer->engine->links->nics.count)
            take_hello(peer, theirs);
        else
            refuse(peer, reason);
    } else {
        peer_lose_for_protocol(peer);
    }
    free(payload);
}

/* A process with no NIC sends no hello, and answers one with a refusal. */
void wireup_start(struct peer *peer)
{
    struct hello own = own_hello(peer->engine);
    peer->needs_fabric = own.is_required;
    if (own.count)
        post(peer, (struct frame){.tag = WIREUP_HELLO}, &own, sizeof own);
}

tutti_status wireup_prepare(struct engine *engine)
{
    if (!is_required_here(engine))
        return TUTTI_OK;
    engine_lock(engine);
    nics_open(engine);
    engine_unlock(engine);
    return engine->links->nics.count
               ? TUTTI_OK
               : fail(TUTTI_ERR_SETTING, "TUTTI_TRANSPORTS leaves out tcp, but no fabric can be had: %s",
                      engine->links->nics.refusal);
}
