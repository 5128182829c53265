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
    WIREUP_REQUEST, /* with the address; `mailbox` is the NIC's tag, and `signature` the nonce */
    WIREUP_READY,
};

struct hello {
    uint32_t count, is_required;
    struct nic_info {
        char name[ADAPTER_NAME_BYTES];
        char kind[NIC_KIND_BYTES]; /* the library and its provider */
        uint8_t is_distant;
    } nics[ADAPTERS_MAX];
};

static const double first_delay = 0.01, max_delay = 1, max_delay_never_up = 60;
static const double max_attempt_seconds = 5; /* that counts; a longer one had a peer that was not reading */
static const double give_up_seconds = 20;    /* where there is no other way, and the peer answers over TCP */
static const double stable_seconds = 10;     /* seconds of a connection, after which earlier faults are forgotten */

static void send_wireup(struct peer *peer, struct frame frame, const void *payload, size_t bytes)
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
static void fall_back_to_tcp(struct peer *peer, const char *who, const char *reason)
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
    send_wireup(peer, (struct frame){.tag = WIREUP_REFUSAL}, reason, strlen(reason) + 1);
    fall_back_to_tcp(peer, "this process", reason);
}

/* ---- Connecting a pair ---- */

static struct endpoint *as_endpoint(struct rail *rail)
{
    return rail_is_fabric(rail) ? container_of(rail, struct endpoint, rail) : NULL;
}

static bool have_all_timed_out(const struct peer *peer)
{
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        if (as_endpoint(rail) && (rail->state == RAIL_UP || as_endpoint(rail)->failing_seconds < give_up_seconds))
            return false;
    return true;
}

static void send_request(struct timer *timer);

static void request_later(struct endpoint *endpoint, bool has_failed)
{
    struct peer *peer = endpoint->rail.peer;
    bool is_optional = !endpoint->was_ever_up && !peer->needs_fabric;
    endpoint->delay =
        has_failed ? fmin(is_optional ? max_delay_never_up : max_delay, first_delay + 2 * endpoint->delay) : 0;
    endpoint->failing_seconds += endpoint->delay;
    timer_set(peer->engine, &endpoint->timer, endpoint->delay, send_request);
    if (peer->needs_fabric && have_all_timed_out(peer)) {
        char reason[ERROR_BYTES / 2];
        snprintf(reason, sizeof reason, "has had no %s connection from %s to %s for %g s",
                 endpoint->rail.transport->name, endpoint->rail.interface, endpoint->rail.far_end, give_up_seconds);
        refuse(peer, reason);
    }
}

static bool is_at_fault(const struct rail *rail)
{
    return rail->suspected_cause || rail->failures != rail->recoveries;
}

static void endpoint_reconnect(struct rail *rail)
{
    struct endpoint *endpoint = as_endpoint(rail);
    if (endpoint->timer.due != 0 || rail->peer->state != PEER_ALIVE || rail->peer->engine->links->is_retired)
        return;
    double lasted = endpoint->connected_at ? engine_now(rail->peer->engine) - endpoint->connected_at : 0;
    endpoint->was_ever_up |= endpoint->has_received;
    endpoint->failing_seconds =
        endpoint->has_received ? 0 : endpoint->failing_seconds + fmin(lasted, max_attempt_seconds);
    endpoint->delay = endpoint->has_received && lasted > stable_seconds ? 0 : endpoint->delay;
    bool has_failed = !endpoint->has_received || is_at_fault(rail);
    endpoint->has_received = false;
    endpoint->connected_at = 0;
    endpoint_forget_connection(endpoint);
    request_later(endpoint, has_failed);
}

static void send_ready(struct endpoint *endpoint)
{
    const struct control_message *theirs = endpoint->far_address;
    uint64_t connection = (endpoint->nonce ^ endpoint->far_nonce) | (uint64_t)1 << 63; /* above any that a socket has */
    if (endpoint_set_remote(endpoint, connection, endpoint->far_tag, theirs->data, theirs->bytes)) {
        send_wireup(endpoint->rail.peer,
                    (struct frame){.tag = WIREUP_READY, .source = endpoint->index, .token = endpoint->own_attempt},
                    NULL, 0);
        return;
    }
    if (endpoint->delay >= max_delay) /* before then, the NIC may merely have been closed since the call */
        rail_report_fault(&endpoint->rail, tutti_last_error());
    request_later(endpoint, true);
}

/* The library's own connection may be what has failed, and a new NIC is the one sure way to another. That holds up the
 * NIC's other rails, so it is rare while any of them flows. */
static void reset_nic_if_stuck(const struct endpoint *endpoint)
{
    double spacing = max_attempt_seconds / 2;
    list_for_each(struct endpoint, other, &endpoint->nic->endpoints, in_nic)
        if (other->rail.state == RAIL_UP)
            spacing = endpoint->failing_seconds < max_attempt_seconds / 2 ? INFINITY : 2 * max_attempt_seconds;
    if (endpoint->was_ever_up && endpoint->rail.failures != endpoint->rail.recoveries &&
        engine_now(endpoint->nic->engine) - endpoint->nic->reset_at > spacing)
        nic_reset(endpoint->nic);
}

static void send_request(struct timer *timer)
{
    struct endpoint *endpoint = container_of(timer, struct endpoint, timer);
    struct nic *nic = endpoint->nic;
    if (endpoint->rail.peer->state != PEER_ALIVE || nic->engine->links->is_retired)
        return;
    timer_set(nic->engine, timer, 0, send_request); /* so that the reset takes this pair for reconnected */
    reset_nic_if_stuck(endpoint);
    peer_retain(endpoint->rail.peer); /* nic_open() lets go of the lock */
    bool is_open = nic->is_open || nic_open(nic);
    peer_release(endpoint->rail.peer);
    if (endpoint->rail.peer->state != PEER_ALIVE || nic->engine->links->is_retired)
        return;
    timer_cancel(timer); /* this round answers whatever has set it meanwhile */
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
                          .signature = endpoint->nonce};
    send_wireup(endpoint->rail.peer, frame, nic->address, nic->address_bytes);
    if (endpoint->far_attempt == endpoint->own_attempt)
        send_ready(endpoint);
}

/* While the timer is set, our last call is out of date. */
static void handle_request(struct endpoint *endpoint, const struct frame *frame, struct control_message *address)
{
    free(endpoint->far_address);
    endpoint->far_address = address;
    endpoint->far_tag = frame->mailbox;
    endpoint->far_nonce = frame->signature;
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

#define TRANSPORT(its_name)                                                                      \
    {                                                                                            \
        .name = (its_name), .is_fabric = true, .flush = fabric_flush, .receive = fabric_receive, \
        .backlog = fabric_backlog, .cancel = fabric_cancel, .disconnect = fabric_disconnect,     \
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
        memcpy(own.nics[i].name, nic->adapter.name, sizeof own.nics[i].name);
        memcpy(own.nics[i].kind, nic->kind, sizeof nic->kind);
        own.nics[i].is_distant = nic->adapter.is_distant;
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
    timer_set(peer->engine, &endpoint->timer, 0, send_request);
}

/* Only the nearest pairs are used: the others are near other ranks, and their traffic would cross between sockets. */
static void handle_hello(struct peer *peer, const struct hello *theirs)
{
    struct hello own = own_hello(peer->engine);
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

    char reason[ERROR_BYTES / 2];
    snprintf(reason, sizeof reason, "has %s, where this process has %s", theirs->nics->kind, own.nics->kind);
    if (nearest == INT32_MAX)
        fall_back_to_tcp(peer, "it", reason);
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
    if (frame->tag == WIREUP_REQUEST && endpoint && frame->mailbox && payload->bytes) {
        handle_request(endpoint, frame, payload);
        return;
    }
    if (frame->tag == WIREUP_READY && endpoint) {
        if (frame->token == endpoint->own_attempt && endpoint->connection && endpoint->rail.state == RAIL_DOWN)
            endpoint_connect(endpoint);
    } else if (frame->tag == WIREUP_REFUSAL && payload->bytes) {
        payload->data[payload->bytes - 1] = '\0';
        text_sanitize(payload->data);
        fall_back_to_tcp(peer, "it", payload->data);
    } else if (frame->tag == WIREUP_HELLO && validate_hello(payload)) {
        const struct hello *theirs = (struct hello *)(void *)payload->data;
        char reason[ERROR_BYTES] = "has no fabric: ";
        text_append(reason, sizeof reason, "%s", peer->engine->links->nics.refusal);
        peer->needs_fabric |= theirs->is_required;
        if (peer->engine->links->nics.count)
            handle_hello(peer, theirs);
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
        send_wireup(peer, (struct frame){.tag = WIREUP_HELLO}, &own, sizeof own);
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
               : fail(TUTTI_ERR_SETTING, "TUTTI_TRANSPORTS leaves out tcp, but no fabric is available: %s",
                      engine->links->nics.refusal);
}
