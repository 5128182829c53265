/* A rail's life: it connects, is inspected while it has traffic, and if it breaks its frames go to the other rails. */
#include "base/wait.h"
#include "link/peer.h"

/* A channel whose acknowledgements have stopped for a round sends a probe on each rail, and again each round. A rail is
 * cut if it carries nothing while the peer answers on another, so a peer that is not reading condemns none. */
enum { MAX_MISSED_PROBES = 5, SILENT_CHECKS = 2, MAX_CHECKS = 40 };

static const double warning_interval = 60; /* one interface's fault is that of its rails to all peers */

static bool should_warn(const struct rail *rail)
{
    struct engine *engine = rail->peer->engine;
    uint64_t interface = hash_text(0, rail->interface);
    size_t place = 0;
    for (size_t i = 1;
         i < COUNT_OF(engine->links->rail_warnings) && engine->links->rail_warnings[place].interface != interface; i++)
        if (engine->links->rail_warnings[i].interface == interface ||
            engine->links->rail_warnings[i].until < engine->links->rail_warnings[place].until)
            place = i;
    if (engine->links->rail_warnings[place].interface == interface &&
        engine_now(engine) < engine->links->rail_warnings[place].until)
        return false;
    engine->links->rail_warnings[place].interface = interface;
    engine->links->rail_warnings[place].until = engine_now(engine) + warning_interval;
    return true;
}

void rail_report_fault(struct rail *rail, const char *cause)
{
    if (rail->failures != rail->recoveries)
        return;
    rail->failures++;
    loop_wake(rail->peer->engine); /* to write the line */
    log_later(
        should_warn(rail) ? LOG_WARN : LOG_INFO,
        "the %s rail from %s to %s (host %s, pid %d) has failed: %s. What was on it is sent again, and it rejoins "
        "when it heals",
        rail->transport->name, rail->interface, rail->far_end, rail->peer->info.host, rail->peer->info.pid, cause);
}

static void report_recovery(struct rail *rail)
{
    if (rail->failures == rail->recoveries || rail->state != RAIL_UP || rail_is_silent(rail))
        return;
    rail->recoveries++;
    log_later(LOG_INFO, "the %s rail from %s to %s (host %s, pid %d) has rejoined", rail->transport->name,
              rail->interface, rail->far_end, rail->peer->info.host, rail->peer->info.pid);
}

bool rail_is_silent(const struct rail *rail)
{
    return rail->silent_checks >= SILENT_CHECKS;
}

static void probe(struct rail *rail)
{
    if (!rail->awaits_reply) {
        rail->awaits_reply = true;
        rail->peer->engine->probed_at = engine_now(rail->peer->engine);
        channel_send_unnumbered(rail, (struct frame){.kind = FRAME_PROBE, .token = rail->peer->channel.breaks});
    }
}

void rails_probe(struct peer *peer)
{
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        if (rail->state == RAIL_UP)
            probe(rail);
}

bool rails_have_replied(struct peer *peer)
{
    bool has_probe_reply = false;
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        has_probe_reply |= rail->state == RAIL_UP && !rail->awaits_reply;
    rails_probe(peer);
    return has_probe_reply;
}

static void update_health(struct rail *rail)
{
    struct rail_health health = rail->transport->health ? rail->transport->health(rail) : (struct rail_health){0};
    rail->latency = health.latency;
    rail->silent_checks = health.is_silent ? rail->silent_checks + 1 : 0;
}

void rail_connect(struct rail *rail, uint64_t connection)
{
    assert(rail->state == RAIL_DOWN && list_is_empty(&rail->queue) && list_is_empty(&rail->sending));
    rail->state = RAIL_CONNECTING;
    rail->connection = connection;
    rail->drained = rail->drained_seen = rail->sent;
    rail_reset_rate(rail);
    rail->was_busy = rail->awaits_reply = false;
    rails_watch(rail->peer);
    if (rail->peer->arena)
        channel_send_unnumbered(rail, (struct frame){.kind = FRAME_ACK});
    else
        probe(rail);
}

void rail_mark_up(struct rail *rail)
{
    struct peer *peer = rail->peer;
    assert(rail->state == RAIL_CONNECTING);
    rail->state = RAIL_UP;
    rail->awaits_reply &= !rail_is_fabric(rail); /* whose first probe may be lost */
    peer->channel.rails_up++;
    if (!peer->arena)
        update_health(rail);
    report_recovery(rail);
    channel_replay(peer);
    protocol_progress(peer);
    if (peer->channel.rails_up == 1)
        peer->engine->links->listener(peer->engine, peer, NULL);
}

static void disconnect(struct rail *rail, bool discards)
{
    if (rail->state == RAIL_DOWN)
        return;
    rail->peer->channel.rails_up -= rail->state == RAIL_UP;
    rail->state = RAIL_DOWN;
    rail->missed_probes = rail->silent_checks = 0;
    rail->transport->disconnect(rail, discards);
    channel_reclaim(rail);
}

void rail_close(struct rail *rail)
{
    disconnect(rail, true);
    channel_replay(rail->peer);
}

void rail_break(struct rail *rail, const char *cause)
{
    struct peer *peer = rail->peer;
    if (rail->state == RAIL_DOWN)
        return;
    disconnect(rail, true);
    if (cause && !peer->arena && rail->failures == rail->recoveries) {
        rail->suspected_cause = cause;
        peer->channel.breaks++;
    }
    list_for_each(struct rail, other, &peer->channel.rails, in_channel) {
        channel_send_unnumbered(
            other, (struct frame){.kind = FRAME_RAIL_DOWN, .tag = cause != NULL, .signature = rail->connection});
        if (cause)
            probe(other);
    }
    channel_replay(peer);
    if (peer->state == PEER_ALIVE)
        rail->transport->reconnect(rail);
}

/* This end may have seen the connection fail before it hears that the peer has closed it on purpose. */
static void handle_rail_down(struct rail *rail, bool is_fault)
{
    if (!is_fault)
        rail->suspected_cause = NULL;
    rail_break(rail, is_fault ? "the other end has lost it" : NULL);
}

void rail_handle_unnumbered(struct rail *rail, const struct frame *frame)
{
    struct channel *channel = &rail->peer->channel;
    if (frame->kind == FRAME_PROBE) {
        rail->peer->engine->probed_at = engine_now(rail->peer->engine);
        channel_send_unnumbered(rail, (struct frame){.kind = FRAME_PROBE_REPLY, .token = frame->token});
    } else if (frame->kind == FRAME_PROBE_REPLY) {
        rail->awaits_reply = false;
        channel->has_probe_reply = true;
        if (frame->token != channel->breaks) { /* it is older than a break, which may have been the peer's exit */
            probe(rail);
            return;
        }
        list_for_each(struct rail, broken, &channel->rails, in_channel) {
            if (broken->suspected_cause) {
                rail_report_fault(broken, broken->suspected_cause);
                report_recovery(broken);
            }
            broken->suspected_cause = NULL;
        }
    } else if (frame->kind == FRAME_RAIL_DOWN) {
        list_for_each(struct rail, named, &channel->rails, in_channel)
            if (named->connection == frame->signature)
                handle_rail_down(named, frame->tag);
    }
}

static bool has_healthy_sibling(const struct rail *rail)
{
    list_for_each(struct rail, other, &rail->peer->channel.rails, in_channel)
        if (other != rail && other->state == RAIL_UP && !other->silent_checks && !other->missed_probes)
            return true;
    return false;
}

/* The last rail is kept through a silence, since its connection may yet go on sooner than a new one could.
 * If both ends connect at once, libfabric may drop both connections, and the first probes with them. */
static void check_health(struct rail *rail, bool has_probe_reply)
{
    bool has_received = rail->received != rail->received_seen || rail->drained - rail->drained_seen >= BUSY_BYTES;
    rail->received_seen = rail->received;
    rail->drained_seen = rail->drained;
    rail->missed_probes = has_received ? 0 : rail->missed_probes + (has_probe_reply && rail->awaits_reply);
    if (rail_is_silent(rail))
        rail_report_fault(rail, "its packets get no answer");
    report_recovery(rail);
    bool is_connecting = rail->state == RAIL_CONNECTING && rail_is_fabric(rail); /* which takes its library a while */
    if (rail->missed_probes >= (is_connecting ? MAX_CHECKS : MAX_MISSED_PROBES) || rail->silent_checks >= MAX_CHECKS ||
        (rail_is_silent(rail) && has_healthy_sibling(rail)))
        rail_break(rail, "its packets get no answer");
    else if (is_connecting && has_probe_reply && rail->missed_probes % MAX_MISSED_PROBES == 0 &&
             rail->drained == rail->sent)
        rail->awaits_reply = false; /* so that it is probed again */
}

/* Tells whether the peer needs another round. */
static bool check_peer(struct peer *peer, double now)
{
    struct channel *channel = &peer->channel;
    bool is_stalled = channel->acknowledged == channel->acknowledged_seen &&
                      frame_precedes(channel->acknowledged, channel->must_deliver_seen);
    is_stalled |= channel->acknowledged == channel->acknowledged_seen && channel_awaits_release(channel);
    bool has_probe_reply = channel->has_probe_reply, is_active = false;
    int connected = 0;
    channel->acknowledged_seen = channel->acknowledged;
    channel->must_deliver_seen = channel->must_deliver;
    channel->has_probe_reply = false;

    list_for_each(struct rail, rail, &channel->rails, in_channel) {
        if (rail->state != RAIL_DOWN) {
            rail_sample_rate(rail, now);
            update_health(rail);
        }
    }
    rails_raise_idle_rates(peer);
    list_for_each(struct rail, rail, &channel->rails, in_channel) {
        if (rail->state == RAIL_DOWN)
            continue;
        is_active |= rail->drained != rail->sent || rail->queued || rail->received - rail->received_seen >= BULK_BYTES;
        check_health(rail, has_probe_reply);
        is_stalled |= rail->state == RAIL_CONNECTING || rail->missed_probes;
        connected += rail->state != RAIL_DOWN;
    }
    list_for_each(struct rail, rail, &channel->rails, in_channel)
        if (rail->transport->rebalance)
            rail->transport->rebalance(rail);
    if (connected < 2)
        return is_active;
    if (is_stalled)
        list_for_each(struct rail, rail, &channel->rails, in_channel)
            probe(rail);
    return is_active || is_stalled || frame_precedes(channel->acknowledged, channel->must_deliver);
}

void rails_check(struct timer *timer)
{
    struct list due = LIST_EMPTY(due); /* an inspection may touch other peers, through a fabric that they share */
    list_append(&timer->engine->links->watched_peers, &due);
    list_remove(&timer->engine->links->watched_peers);
    while (!list_is_empty(&due)) {
        struct peer *peer = container_of(due.next, struct peer, channel.in_watched);
        list_remove(&peer->channel.in_watched);
        if (peer->state == PEER_ALIVE && check_peer(peer, engine_now(timer->engine)))
            rails_watch(peer);
    }
}

void rails_close(struct peer *peer)
{
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        disconnect(rail, false);
}

void rails_destroy(struct peer *peer)
{
    rails_close(peer);
    list_remove(&peer->channel.in_watched);
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel) {
        list_remove(&rail->in_channel);
        rail->transport->destroy(rail);
    }
}
