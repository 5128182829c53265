/* connect.c provides a peer's first connection. The arbiter alone opens the other flows, and reconnects them when they
 * break. A connection's id holds a count and its flow's slot, and a new connection in a slot replaces the old one. */
#include "link/peer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 256, FLOWS_PER_HASHED_ROUTE = 8, MAX_EXTRA_FLOWS = 256 }; /* the last is for the whole engine */
enum { BUSY_ROUTE_BYTES = 512 << 10, CHECKS_PER_REBALANCE = 3 };

static const double first_delay = 0.01, max_delay = 0.25, max_delay_never_up = 60;
static const double min_stall_seconds = 0.4, max_stall_delay = 30, stable_seconds = 10;

/* The arbiter's first message on a CONN_FLOW. The other side accepts it by sending it back. */
struct request {
    uint64_t epoch, connection;
};

static void flow_reconnect(struct rail *rail), flow_rebalance(struct rail *rail), flow_destroy(struct rail *rail);

static const struct transport tcp_transport = {.name = "tcp",
                                               .flush = tcp_flush,
                                               .receive = tcp_receive,
                                               .backlog = tcp_backlog,
                                               .disconnect = tcp_disconnect,
                                               .reconnect = flow_reconnect,
                                               .destroy = flow_destroy,
                                               .health = tcp_health,
                                               .rebalance = flow_rebalance};

static void set_route(struct flow *flow, struct route route)
{
    flow->route = route;
    snprintf(flow->rail.interface, sizeof flow->rail.interface, "%s", route.interface);
    address_ip_text(&route.far, flow->rail.far_end);
}

static struct route route_of(const struct conn *conn)
{
    return conn->local ? (struct route){0} : route_between(conn->engine, conn_own_ip(conn), conn->ip);
}

static bool is_on_route(const struct flow *flow, struct route route)
{
    return strcmp(flow->route.interface, route.interface) == 0;
}

static struct flow *first_on_route(const struct peer *peer, struct route route)
{
    list_for_each(struct flow, flow, &peer->flows, in_peer)
        if (is_on_route(flow, route))
            return flow;
    return NULL;
}

/* The arbiter fills the slots in order. */
static unsigned next_slot(const struct peer *peer)
{
    return list_is_empty(&peer->flows) ? 0 : container_of(peer->flows.previous, struct flow, in_peer)->slot + 1;
}

/* Finds or creates the flow. NULL if out of memory, or if a new one would exceed a limit. */
static struct flow *flow_in_slot(struct peer *peer, unsigned slot, bool is_extra)
{
    list_for_each(struct flow, flow, &peer->flows, in_peer)
        if (flow->slot == slot)
            return flow;
    int *extra_count = &peer->engine->links->flows.extra_count;
    struct flow *flow = slot < SLOTS && *extra_count + is_extra <= MAX_EXTRA_FLOWS ? malloc(sizeof *flow) : NULL;
    if (flow) {
        *flow = (struct flow){.slot = slot, .is_extra = is_extra};
        *extra_count += is_extra;
        list_append(&peer->flows, &flow->in_peer);
        rail_add(peer, &flow->rail, &tcp_transport);
    }
    return flow;
}

static void stop_connecting(struct flow *flow)
{
    timer_cancel(&flow->timer);
    conn_close(flow->conn);
    flow->conn = NULL;
}

static void flow_destroy(struct rail *rail)
{
    struct flow *flow = container_of(rail, struct flow, rail);
    stop_connecting(flow);
    list_remove(&flow->in_peer);
    rail->peer->engine->links->flows.extra_count -= flow->is_extra;
    free(flow);
}

static int flows_wanted(const struct flow *flow)
{
    struct engine *engine = flow->rail.peer->engine;
    return engine->settings.flows ? engine->settings.flows : flow->route.may_hash ? FLOWS_PER_HASHED_ROUTE : 1;
}

static void adopt_conn(struct flow *flow, struct conn *conn, uint64_t connection)
{
    set_route(flow, route_of(conn));
    timer_cancel(&flow->timer);
    flow->delay = 0;
    if (!tcp_attach(flow, conn_detach(conn), connection, flows_wanted(flow) > 1))
        flow_reconnect(&flow->rail);
    flow->carried_before = flow->rail.drained + flow->rail.received;
}

bool flows_are_down(const struct peer *peer)
{
    list_for_each(struct flow, flow, &peer->flows, in_peer)
        if (flow->rail.state != RAIL_DOWN)
            return false;
    return true;
}

/* With all flows down, connect.c reconnects the peer in a new epoch, and that connection replaces all others. */
static bool may_add(const struct peer *peer, uint64_t epoch)
{
    return peer->state == PEER_ALIVE && epoch == peer->epoch && !peer->arena && !flows_are_down(peer);
}

/* ---- The arbiter ---- */

static void connect_flow(struct timer *timer);

static void connect_later(struct flow *flow)
{
    timer_set(flow->rail.peer->engine, &flow->timer, flow->delay, connect_flow);
    flow->delay = backoff_next(flow->delay, first_delay, flow->rail.connection ? max_delay : max_delay_never_up);
}

/* A path that drops only large packets accepts each new connection, and then stalls the channel. So back off after a
 * connection that carried little. Skip the back-off while a fabric rail is up, since sockets then carry little. */
static void connect_again(struct flow *broken)
{
    struct rail *rail = &broken->rail, *best = rails_choose(rail->peer, &(size_t){0});
    double lasted = clock_now() - rail->connected_at;
    if (rail->drained + rail->received - broken->carried_before >= BUSY_ROUTE_BYTES || lasted >= stable_seconds ||
        (best && best->transport->is_fabric)) {
        broken->stall_delay = 0;
    } else if (lasted >= min_stall_seconds) {
        broken->delay = broken->stall_delay;
        broken->stall_delay = fmin(max_stall_delay, 1 + 3 * broken->stall_delay);
    }
    connect_later(broken);
}

static void on_connected(struct conn *conn, void *message, size_t bytes)
{
    struct flow *flow = conn->owner;
    struct peer *peer = flow->rail.peer;
    const struct request *reply = message;
    if (message && !bytes) {
        struct request request = {peer->epoch, ++peer->connection_count * SLOTS + flow->slot};
        conn_send(conn, &request, sizeof request, NULL, 0, -1);
        return;
    }
    flow->conn = NULL;
    if (reply && bytes == sizeof *reply && may_add(peer, reply->epoch)) {
        adopt_conn(flow, conn, reply->connection);
        return;
    }
    conn_close(conn);
    if (flow->rail.state == RAIL_DOWN)
        connect_later(flow);
}

static void connect_flow(struct timer *timer)
{
    struct flow *flow = container_of(timer, struct flow, timer);
    struct peer *peer = flow->rail.peer;
    if (flow->conn || !may_add(peer, peer->epoch))
        return;
    union socket_address far;
    socklen_t length = address_to_socket(&flow->route.far, peer->info.addresses.port, &far);
    struct conn_params params = {&far.any, length, peer->key, CONN_FLOW, peer->info.process, &flow->route.own};
    if (!(flow->conn = conn_connect(peer->engine, &params, on_connected, flow)))
        connect_later(flow);
}

static bool add_flow(struct peer *peer, struct route route, bool is_extra)
{
    struct flow *flow = flow_in_slot(peer, next_slot(peer), is_extra);
    if (flow) {
        set_route(flow, route);
        connect_later(flow);
    }
    return flow;
}

static void connect_others(struct peer *peer, const struct flow *first)
{
    struct route routes[ADDRESSES_MAX] = {first->route};
    int count = routes_find(peer->engine, &peer->info.addresses, routes);
    list_for_each(struct flow, flow, &peer->flows, in_peer) {
        flow->delay = 0;
        if (flow != first)
            connect_later(flow);
    }
    for (int i = 1; i < count; i++)
        if (!first_on_route(peer, routes[i]))
            add_flow(peer, routes[i], false);
}

uint64_t flows_new_connection_id(struct peer *peer, const struct conn *conn)
{
    const struct flow *flow = first_on_route(peer, route_of(conn));
    return ++peer->connection_count * SLOTS + (flow ? flow->slot : next_slot(peer) % SLOTS);
}

static uint64_t moved_lately(const struct flow *flow)
{
    return flow->rail.sent + flow->rail.received - flow->moved_seen;
}

/* Reconnects the route's slowest flow if it lags, since a new source port hashes to a new path. Flows that all hash to
 * one path are equally slow, so it also does that at rebalancings 1, 2, 4, 8 and so on. The slowest flow is likely to
 * share its path, so moving it leaves no path unused. */
static void move_slowest(struct flow *first)
{
    struct flow *slowest = NULL;
    uint64_t most = 0;
    list_for_each(struct flow, flow, &first->rail.peer->flows, in_peer) {
        if (is_on_route(flow, first->route) && flow->rail.state == RAIL_UP) {
            most = max_size(most, moved_lately(flow));
            slowest = !slowest || moved_lately(flow) < moved_lately(slowest) ? flow : slowest;
        }
    }
    list_for_each(struct flow, flow, &first->rail.peer->flows, in_peer) {
        if (is_on_route(flow, first->route)) {
            flow->slow_rebalances = moved_lately(flow) < most / 4 ? flow->slow_rebalances + 1 : 0;
            flow->moved_seen += moved_lately(flow);
        }
    }
    first->rebalances++;
    if (slowest && (slowest->slow_rebalances >= 2 || (first->rebalances & (first->rebalances - 1)) == 0)) {
        slowest->slow_rebalances = 0;
        connect_flow(&slowest->timer);
    }
}

/* A route's first flow adds the extra flows once the route is busy, and moves those that are slow. */
static void flow_rebalance(struct rail *rail)
{
    struct flow *first = container_of(rail, struct flow, rail);
    if (!peer_is_arbiter(rail->peer) || first->is_extra || flows_wanted(first) == 1)
        return;
    uint64_t moved = 0;
    int count = 0;
    list_for_each(struct flow, flow, &rail->peer->flows, in_peer) {
        if (is_on_route(flow, first->route)) {
            moved += flow->rail.sent + flow->rail.received;
            count++;
        }
    }
    bool is_busy = moved - first->route_moved >= BUSY_ROUTE_BYTES;
    first->route_moved = moved;
    if (is_busy && count > 1 && ++first->busy_checks % CHECKS_PER_REBALANCE == 0)
        move_slowest(first);
    while (is_busy && count < flows_wanted(first) && add_flow(rail->peer, first->route, true))
        count++;
}

/* ---- Both sides ---- */

void flow_on_request(struct conn *conn, void *message, size_t bytes)
{
    const struct request *request = message;
    struct peer *peer = bytes == sizeof *request && !conn->local ? peer_find(conn->engine, conn->remote) : NULL;
    struct flow *flow = NULL;
    if (peer && !peer_is_arbiter(peer) && may_add(peer, request->epoch))
        flow = flow_in_slot(peer, request->connection % SLOTS, first_on_route(peer, route_of(conn)));
    if (!flow || request->connection <= flow->rail.connection) {
        conn_close(conn);
        return;
    }
    conn_send(conn, request, sizeof *request, NULL, 0, -1);
    adopt_conn(flow, conn, request->connection);
}

static void close_all(struct peer *peer)
{
    list_for_each(struct flow, flow, &peer->flows, in_peer) {
        stop_connecting(flow);
        rail_close(&flow->rail);
    }
}

void flows_adopt(struct peer *peer, struct conn *conn, uint64_t connection)
{
    close_all(peer);
    struct flow *flow = flow_in_slot(peer, connection % SLOTS, false);
    if (!flow) {
        conn_close(conn);
        peer_lose_for_memory(peer);
        return;
    }
    adopt_conn(flow, conn, connection);
    if (peer_is_arbiter(peer) && !peer->arena)
        connect_others(peer, flow);
}

/* With no working flow left, the connector finds out whether the peer has exited. */
static void flow_reconnect(struct rail *rail)
{
    struct flow *broken = container_of(rail, struct flow, rail);
    struct peer *peer = rail->peer;
    list_for_each(struct flow, flow, &peer->flows, in_peer) {
        if (flow->rail.state != RAIL_DOWN && !flow->rail.is_silent) {
            if (peer_is_arbiter(peer))
                connect_again(broken);
            return;
        }
    }
    close_all(peer);
    peer->last_address = broken->route.far;
    peer_schedule_connect(peer, 0);
}
