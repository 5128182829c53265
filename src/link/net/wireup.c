/* Wireup: two processes set up their fabric rails through frames of their channel, which TCP carries at first. Each
 * sends a hello that lists its NICs, and both derive the same pairs from the two lists.
 *
 * A pair connects in numbered attempts, which either side may start. In each, both send a request with their NIC's
 * address and a nonce. A side that has both requests derives the connection's id from the nonces, starts to accept its
 * messages, and sends WIREUP_READY. */
#include "link/net/fabric.h"
#include "link/peer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The `tag` of a FRAME_WIREUP. In the last two, `source` is the endpoint's index and `token` the attempt. */
enum {
    WIREUP_HELLO,
    WIREUP_REFUSAL, /* with the reason */
    WIREUP_REQUEST, /* with the address; `mailbox` is the NIC's tag */
    WIREUP_READY,
};

struct hello {
    uint32_t count, is_required;
    struct nic_info {
        char name[ADAPTER_NAME_BYTES];
        char kind[NIC_KIND_BYTES];
        uint8_t is_distant;
    } nics[ADAPTERS_MAX];
};

static const double first_delay = 0.01, max_delay = 1, max_delay_never_up = 60;
static const double max_attempt_seconds = 5; /* an attempt counts for no more, since the peer may have been stopped */
static const double give_up_seconds = 20;    /* of failed attempts, after which a peer that needs a fabric is lost */
static const double stable_seconds = 10;     /* a connection that lasts so long resets the back-off */

static void send_wireup(struct peer *peer, struct frame frame, const void *payload, size_t bytes)
{
    frame.kind = FRAME_WIREUP;
    frame.payload = (uint32_t)bytes;
    channel_send_copy(peer, &frame, payload);
}

/* Loses the peer if TCP is not allowed. `who` is "it" or "this process", and `reason` continues that sentence. */
static void fall_back_to_tcp(struct peer *peer, const char *who, const char *reason)
{
    struct nics *nics = &peer->engine->links->nics;
    if (peer->needs_fabric) {
        peer_lose(peer, PEER_BROKEN,
                  TEXT("%s TUTTI_TRANSPORTS leaves out tcp, and %s %s",
                       fabric_is_required(&peer->engine->settings) ? "our" : "its", who, reason));
    } else if (nics->count) {
        log_later(nics->has_warned_of_tcp ? LOG_INFO : LOG_WARN, "messages to host %s, pid %d, go through TCP: %s %s",
                  peer->info.host, peer->info.pid, who, reason);
        nics->has_warned_of_tcp = true;
    }
}

static void refuse(struct peer *peer, const char *reason)
{
    send_wireup(peer, (struct frame){.tag = WIREUP_REFUSAL}, reason, strlen(reason) + 1);
    fall_back_to_tcp(peer, "this process", reason);
}

/* ---- Connecting a pair ---- */

static bool have_all_timed_out(const struct peer *peer)
{
    for (struct endpoint *const *each = peer->endpoints; each < peer->endpoints + ADAPTERS_MAX; each++)
        if (*each && ((*each)->rail.state == RAIL_UP || (*each)->failing_seconds < give_up_seconds))
            return false;
    return true;
}

static bool may_connect(const struct endpoint *endpoint)
{
    return endpoint->rail.peer->state == PEER_ALIVE && !endpoint->nic->engine->links->nics.is_retired;
}

static void send_request(struct timer *timer);

static void request_later(struct endpoint *endpoint, bool has_failed)
{
    struct peer *peer = endpoint->rail.peer;
    double longest = endpoint->was_ever_up || peer->needs_fabric ? max_delay : max_delay_never_up;
    endpoint->delay = has_failed ? backoff_next(endpoint->delay, first_delay, longest) : 0;
    endpoint->failing_seconds += endpoint->delay;
    timer_set(peer->engine, &endpoint->timer, endpoint->delay, send_request);
    if (peer->needs_fabric && have_all_timed_out(peer)) {
        refuse(peer, TEXT("has had no %s connection from %s to %s for %g s", endpoint->rail.transport->name,
                          endpoint->rail.interface, endpoint->rail.far_end, give_up_seconds));
    }
}

static void endpoint_reconnect(struct rail *rail)
{
    struct endpoint *endpoint = container_of(rail, struct endpoint, rail);
    if (endpoint->timer.due != 0 || !may_connect(endpoint))
        return;
    double lasted = rail->connected_at ? clock_now() - rail->connected_at : 0;
    endpoint->was_ever_up |= endpoint->has_received;
    endpoint->failing_seconds =
        endpoint->has_received ? 0 : endpoint->failing_seconds + fmin(lasted, max_attempt_seconds);
    endpoint->delay = endpoint->has_received && lasted > stable_seconds ? 0 : endpoint->delay;
    bool has_failed = !endpoint->has_received || rail->suspected_cause || rail->is_faulty;
    endpoint->has_received = false;
    rail->connected_at = 0;
    endpoint_forget_connection(endpoint);
    request_later(endpoint, has_failed);
}

static void send_ready(struct endpoint *endpoint)
{
    uint64_t connection = (endpoint->nonce ^ endpoint->far_nonce) | (uint64_t)1 << 63; /* unlike any flow's id */
    if (endpoint_accept(endpoint, connection)) {
        send_wireup(endpoint->rail.peer,
                    (struct frame){.tag = WIREUP_READY, .source = endpoint->index, .token = endpoint->own_attempt},
                    NULL, 0);
        return;
    }
    if (endpoint->delay >= max_delay) /* at first, the peer may merely have reset its NIC since its request */
        rail_report_fault(&endpoint->rail, tutti_last_error());
    request_later(endpoint, true);
}

/* The library's own connection may be what has failed, and only a reset of the NIC is sure to replace it. A reset
 * interrupts the NIC's other rails, so it is rarer while any of them is up. */
static void reset_nic_if_stuck(const struct endpoint *endpoint)
{
    double spacing = max_attempt_seconds / 2;
    list_for_each(struct endpoint, other, &endpoint->nic->endpoints, in_nic)
        if (other->rail.state == RAIL_UP)
            spacing = endpoint->failing_seconds < max_attempt_seconds / 2 ? INFINITY : 2 * max_attempt_seconds;
    if (endpoint->was_ever_up && endpoint->rail.is_faulty && clock_now() - endpoint->nic->reset_at > spacing)
        nic_reset(endpoint->nic);
}

static void send_request(struct timer *timer)
{
    struct endpoint *endpoint = container_of(timer, struct endpoint, timer);
    struct nic *nic = endpoint->nic;
    if (!may_connect(endpoint))
        return;
    timer_set(nic->engine, timer, 0, send_request); /* so that endpoint_reconnect() does nothing meanwhile */
    reset_nic_if_stuck(endpoint);
    peer_retain(endpoint->rail.peer); /* nic_open() releases the lock */
    bool is_open = nic->is_open || nic_open(nic);
    peer_release(endpoint->rail.peer);
    if (!may_connect(endpoint))
        return;
    timer_cancel(timer); /* this attempt also serves any request that has come meanwhile */
    if (!is_open) {
        rail_report_fault(&endpoint->rail, tutti_last_error());
        request_later(endpoint, true);
        return;
    }
    endpoint->own_attempt = frame_precedes(endpoint->own_attempt, endpoint->far_attempt) ? endpoint->far_attempt
                                                                                         : endpoint->own_attempt + 1;
    endpoint->nonce = random_word();
    log_later(LOG_TRACE, "%s connects to %s of host %s, pid %d, attempt %u", endpoint->rail.interface,
              endpoint->rail.far_end, endpoint->rail.peer->info.host, endpoint->rail.peer->info.pid,
              endpoint->own_attempt);
    struct frame frame = {.tag = WIREUP_REQUEST,
                          .source = endpoint->index,
                          .token = endpoint->own_attempt,
                          .mailbox = nic->tag,
                          .nonce = endpoint->nonce};
    send_wireup(endpoint->rail.peer, frame, nic->address, nic->address_bytes);
    if (endpoint->far_attempt == endpoint->own_attempt)
        send_ready(endpoint);
}

/* While the timer is set, our last request is out of date, and send_request() will reply instead. */
static void handle_request(struct endpoint *endpoint, const struct frame *frame, struct control_message *address)
{
    free(endpoint->far_address);
    endpoint->far_address = address;
    endpoint->far_tag = frame->mailbox;
    endpoint->far_nonce = frame->nonce;
    endpoint->far_attempt = frame->token;
    if (frame_precedes(endpoint->own_attempt, endpoint->far_attempt)) {
        rail_close(&endpoint->rail);
        endpoint_reconnect(&endpoint->rail);
    } else if (endpoint->far_attempt == endpoint->own_attempt && endpoint->timer.due == 0 && endpoint->nic->is_open &&
               !endpoint->connection) {
        send_ready(endpoint);
    }
}

/* ---- Finding the pairs ---- */

static struct hello own_hello(struct engine *engine)
{
    struct hello own = {(uint32_t)engine->links->nics.count, fabric_is_required(&engine->settings)};
    for (uint32_t i = 0; i < own.count; i++) {
        const struct nic *nic = &engine->links->nics.all[i];
        memcpy(own.nics[i].name, nic->adapter.name, sizeof nic->adapter.name);
        memcpy(own.nics[i].kind, nic->kind, sizeof nic->kind);
        own.nics[i].is_distant = nic->adapter.is_distant;
    }
    return own;
}

/* Gives each of the arbiter's NICs a partner, or -1. NICs of the same name are paired first, since in a cluster with
 * several networks they are on the same one. The rest are paired in order. */
static void match(const struct hello *arbiter, const struct hello *other, int partners[ADAPTERS_MAX])
{
    bool is_taken[ADAPTERS_MAX] = {0};
    memset(partners, -1, ADAPTERS_MAX * sizeof *partners);
    for (int by_name = 1; by_name >= 0; by_name--) {
        for (uint32_t i = 0; i < arbiter->count; i++) {
            for (uint32_t j = 0; j < other->count && partners[i] < 0; j++) {
                const struct nic_info *one = &arbiter->nics[i], *another = &other->nics[j];
                if (!is_taken[j] && strcmp(one->kind, another->kind) == 0 &&
                    (!by_name || strcmp(one->name, another->name) == 0))
                    is_taken[partners[i] = (int)j] = true;
            }
        }
    }
}

static void add_endpoint(struct peer *peer, int index, struct nic *nic, const char *far_end)
{
    struct endpoint *endpoint = peer->endpoints[index] = malloc(sizeof *endpoint);
    if (!endpoint) {
        peer_lose_for_memory(peer);
        return;
    }
    *endpoint = (struct endpoint){
        .rail = {.distance = nic->distance, .line_rate = nic->rate, .window = MIN_WINDOW}, .nic = nic, .index = index};
    bounce_cache_init(&endpoint->bounce_buffers);
    LISTS_INIT(&endpoint->in_blocked, &endpoint->in_bucket, &endpoint->waiting);
    list_append(&nic->endpoints, &endpoint->in_nic);
    struct transport *transport = &peer->engine->links->nics.transport;
    *transport = (struct transport){nic->driver->name,
                                    .is_fabric = true,
                                    .flush = fabric_flush,
                                    .receive = fabric_receive,
                                    .backlog = fabric_backlog,
                                    .cancel = fabric_cancel,
                                    .disconnect = fabric_disconnect,
                                    .reconnect = endpoint_reconnect,
                                    .destroy = fabric_destroy};
    rail_add(peer, &endpoint->rail, transport);
    snprintf(endpoint->rail.interface, sizeof endpoint->rail.interface, "%s", nic->adapter.name);
    snprintf(endpoint->rail.far_end, sizeof endpoint->rail.far_end, "%s", far_end);
    log_later(LOG_TRACE, "%s is paired with %s of host %s, pid %d", nic->adapter.name, far_end, peer->info.host,
              peer->info.pid);
    timer_set(peer->engine, &endpoint->timer, 0, send_request);
}

/* Only the nearest pairs become rails. Other NICs are near other ranks, and using them would cross NUMA nodes. */
static void handle_hello(struct peer *peer, const struct hello *theirs)
{
    struct hello own = own_hello(peer->engine);
    peer->needs_fabric |= theirs->is_required;
    if (!own.count) {
        refuse(peer, TEXT("has no fabric: %s", peer->engine->links->nics.report));
        return;
    }
    bool is_arbiter = peer_is_arbiter(peer);
    const struct hello *arbiter = is_arbiter ? &own : theirs, *other = is_arbiter ? theirs : &own;
    int partners[ADAPTERS_MAX], distances[ADAPTERS_MAX], nearest = INT32_MAX;
    match(arbiter, other, partners);
    for (int i = 0; i < ADAPTERS_MAX; i++) {
        distances[i] = partners[i] < 0 ? INT32_MAX : arbiter->nics[i].is_distant + other->nics[partners[i]].is_distant;
        nearest = distances[i] < nearest ? distances[i] : nearest;
    }
    for (int i = 0; i < ADAPTERS_MAX; i++)
        if (partners[i] >= 0 && distances[i] == nearest)
            add_endpoint(peer, i, &peer->engine->links->nics.all[is_arbiter ? i : partners[i]],
                         theirs->nics[is_arbiter ? partners[i] : i].name);
    if (nearest == INT32_MAX)
        fall_back_to_tcp(peer, "it", TEXT("has %s, where this process has %s", theirs->nics->kind, own.nics->kind));
}

static bool validate_hello(struct control_message *payload)
{
    struct hello *theirs = (struct hello *)(void *)payload->data;
    if (payload->bytes != sizeof *theirs || theirs->count > ADAPTERS_MAX)
        return false;
    for (struct nic_info *info = theirs->nics; info < theirs->nics + ADAPTERS_MAX; info++) {
        info->name[sizeof info->name - 1] = info->kind[sizeof info->kind - 1] = '\0';
        text_sanitize(info->name);
        text_sanitize(info->kind);
    }
    return true;
}

void wireup_receive(const struct frame *frame, struct control_message *payload)
{
    struct peer *peer = payload->peer;
    struct endpoint *endpoint = (uint32_t)frame->source < ADAPTERS_MAX ? peer->endpoints[frame->source] : NULL;
    if (frame->tag == WIREUP_REQUEST && endpoint && frame->mailbox && payload->bytes) {
        handle_request(endpoint, frame, payload);
        return;
    }
    if (frame->tag == WIREUP_READY && endpoint) {
        if (frame->token == endpoint->own_attempt && endpoint->connection && endpoint->rail.state == RAIL_DOWN)
            rail_connect(&endpoint->rail, endpoint->connection);
    } else if (frame->tag == WIREUP_REFUSAL && payload->bytes) {
        payload->data[payload->bytes - 1] = '\0';
        text_sanitize(payload->data);
        fall_back_to_tcp(peer, "it", payload->data);
    } else if (frame->tag == WIREUP_HELLO && validate_hello(payload)) {
        handle_hello(peer, (struct hello *)(void *)payload->data);
    } else {
        peer_lose_for_protocol(peer);
    }
    free(payload);
}

/* A process with no NIC sends no hello, and replies to one with a refusal. */
void wireup_start(struct peer *peer)
{
    struct hello own = own_hello(peer->engine);
    peer->needs_fabric = own.is_required;
    if (own.count)
        send_wireup(peer, (struct frame){.tag = WIREUP_HELLO}, &own, sizeof own);
}
