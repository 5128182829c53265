/* Rail failover. A peer's rails are checked ten times a second while it has traffic. If no ack has come for a whole
 * check, each rail is probed. A rail is broken if it carries nothing while the peer replies on another rail, so a peer
 * that is merely not reading breaks none. The frames of a broken rail are replayed on the others. */
#include "link/peer.h"

enum { MAX_MISSED_PROBES = 5, SILENT_CHECKS = 2, MAX_CHECKS = 40 };

static const double warning_interval = 60;

/* A fault of one interface breaks its rails to all peers, and is worth one warning. */
static bool should_warn(struct engine *engine, uint64_t interface)
{
    struct rail_warning *warnings = engine->links->rail_warnings, *oldest = warnings;
    for (struct rail_warning *warning = warnings; warning < warnings + COUNT_OF(engine->links->rail_warnings);
         warning++) {
        if (warning->interface == interface && clock_now() < warning->until)
            return false;
        oldest = warning->until < oldest->until ? warning : oldest;
    }
    *oldest = (struct rail_warning){interface, clock_now() + warning_interval};
    return true;
}

void rail_report_fault(struct rail *rail, const char *cause)
{
    if (rail->is_faulty)
        return;
    rail->is_faulty = true;
    rail->failures++;
    loop_wake(rail->peer->engine); /* the service thread writes the log */
    log_later(
        should_warn(rail->peer->engine, hash_text(0, rail->interface)) ? LOG_WARN : LOG_INFO,
        "the %s rail from %s to %s (host %s, pid %d) has failed: %s. What was on it is sent again, and it rejoins "
        "when it heals",
        rail->transport->name, rail->interface, rail->far_end, rail->peer->info.host, rail->peer->info.pid, cause);
}

static void report_recovery(struct rail *rail)
{
    if (!rail->is_faulty || rail->state != RAIL_UP || rail->is_silent)
        return;
    rail->is_faulty = false;
    log_later(LOG_INFO, "the %s rail from %s to %s (host %s, pid %d) has rejoined", rail->transport->name,
              rail->interface, rail->far_end, rail->peer->info.host, rail->peer->info.pid);
}

static void probe(struct rail *rail)
{
    if (!rail->awaits_reply) {
        rail->awaits_reply = true;
        rail->peer->engine->pinged_at = clock_now();
        channel_send_unnumbered(rail, (struct frame){.kind = FRAME_PROBE, .token = rail->peer->channel.breaks});
    }
}

bool rails_probe(struct peer *peer)
{
    bool has_reply = false;
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel) {
        if (rail->state == RAIL_UP) {
            has_reply |= !rail->awaits_reply;
            probe(rail);
        }
    }
    return has_reply;
}

static void update_health(struct rail *rail)
{
    struct rail_health health = rail->transport->health ? rail->transport->health(rail) : (struct rail_health){0};
    rail->latency = health.latency;
    rail->silent_checks = health.is_silent ? rail->silent_checks + 1 : 0;
    rail->is_silent = rail->silent_checks >= SILENT_CHECKS;
}

void rail_connect(struct rail *rail, uint64_t connection)
{
    assert(rail->state == RAIL_DOWN && list_is_empty(&rail->queue) && list_is_empty(&rail->sending));
    rail->state = RAIL_CONNECTING;
    rail->connection = connection;
    rail->connected_at = clock_now();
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
    rail->awaits_reply &= !rail->transport->is_fabric; /* a fabric may have lost the first probe */
    peer->channel.rails_up++;
    peer->channel.has_had_fabric |= rail->transport->is_fabric;
    peer->has_been_heard = true;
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
    rail->is_silent = false;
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
    if (cause && !peer->arena && !rail->is_faulty) {
        rail->suspected_cause = cause;
        peer->channel.breaks++;
    }
    list_for_each(struct rail, other, &peer->channel.rails, in_channel) {
        channel_send_unnumbered(
            other, (struct frame){.kind = FRAME_RAIL_DOWN, .tag = cause != NULL, .connection = rail->connection});
        if (cause)
            probe(other);
    }
    channel_replay(peer);
    if (peer->state == PEER_ALIVE)
        rail->transport->reconnect(rail);
}

void rail_handle_unnumbered(struct rail *rail, const struct frame *frame)
{
    struct channel *channel = &rail->peer->channel;
    if (frame->kind == FRAME_PROBE) {
        rail->peer->engine->pinged_at = clock_now();
        channel_send_unnumbered(rail, (struct frame){.kind = FRAME_PROBE_REPLY, .token = frame->token});
    } else if (frame->kind == FRAME_PROBE_REPLY) {
        rail->awaits_reply = false;
        channel->has_probe_reply = true;
        if (frame->token != channel->breaks) { /* sent before a break, which may be the peer's exit */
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
        list_for_each(struct rail, named, &channel->rails, in_channel) {
            if (named->connection != frame->connection)
                continue;
            if (!frame->tag) /* the peer has closed it on purpose, which this end may have seen as a failure */
                named->suspected_cause = NULL;
            rail_break(named, frame->tag ? "the other end has lost it" : NULL);
        }
    }
}

static bool has_healthy_sibling(const struct rail *rail)
{
    list_for_each(struct rail, other, &rail->peer->channel.rails, in_channel)
        if (other != rail && other->state == RAIL_UP && !other->silent_checks && !other->missed_probes)
            return true;
    return false;
}

/* A silent rail with no healthy sibling gets MAX_CHECKS, since its connection may resume sooner than a new one could
 * open. So does a fabric rail that is connecting, which takes its library a while. That rail is also probed again: if
 * both ends connect at once, libfabric may drop both connections, and the first probes with them. */
static void check_health(struct rail *rail, bool has_probe_reply)
{
    bool has_received = rail->received != rail->received_seen || rail->drained - rail->drained_seen >= BUSY_BYTES;
    rail->received_seen = rail->received;
    rail->drained_seen = rail->drained;
    rail->missed_probes = has_received ? 0 : rail->missed_probes + (has_probe_reply && rail->awaits_reply);
    if (rail->is_silent)
        rail_report_fault(rail, "its packets get no answer");
    report_recovery(rail);
    bool is_connecting = rail->state == RAIL_CONNECTING && rail->transport->is_fabric;
    if (rail->missed_probes >= (is_connecting ? MAX_CHECKS : MAX_MISSED_PROBES) || rail->silent_checks >= MAX_CHECKS ||
        (rail->is_silent && has_healthy_sibling(rail)))
        rail_break(rail, "its packets get no answer");
    else if (is_connecting && has_probe_reply && rail->missed_probes % MAX_MISSED_PROBES == 0 &&
             rail->drained == rail->sent)
        rail->awaits_reply = false; /* so that it is probed again */
}

/* Returns whether the peer needs another check. */
static bool check_peer(struct peer *peer, double now)
{
    struct channel *channel = &peer->channel;
    /* A frame that is acknowledged but still listed is stuck in a transport. */
    const struct fragment *oldest = container_of(channel->fragments.next, struct fragment, in_channel);
    bool is_stalled =
        channel->acknowledged == channel->acknowledged_seen &&
        (frame_precedes(channel->acknowledged, channel->must_deliver_seen) ||
         (!list_is_empty(&channel->fragments) && frame_precedes(oldest->frame.number, channel->acknowledged)));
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
    struct list due = LIST_EMPTY(due); /* a check may touch other peers, through a NIC that they share */
    list_append(&timer->engine->links->watched_peers, &due);
    list_remove(&timer->engine->links->watched_peers);
    while (!list_is_empty(&due)) {
        struct peer *peer = container_of(due.next, struct peer, channel.in_watched);
        list_remove(&peer->channel.in_watched);
        if (peer->state == PEER_ALIVE && check_peer(peer, clock_now()))
            rails_watch(peer);
    }
}

void rails_close(struct peer *peer)
{
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        disconnect(rail, false);
}
