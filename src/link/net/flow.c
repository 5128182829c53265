/* peer.c makes sure of one connection. The arbiter alone dials any others, and dials them again when they break. It
 * names each connection by a count and a slot; a new one in a slot replaces the old. */
#include "link/net/flow.h"

#include "base/settings.h"
#include "link/peer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 256 };
enum { FLOWS_PER_HASHED_ROUTE = 8, MAX_EXTRA_FLOWS = 256 }; /* on one route; and in the process, beyond the first */
enum { BUSY_ROUTE_BYTES = 512 << 10, CHECKS_PER_REBALANCE = 3 };

static const double first_delay = 0.01, max_delay = 0.25;
static const double max_delay_never_up = 60; /* for a route that has never worked */

/* A path that drops only large packets takes each new connection, and then holds up the channel. */
static const double min_stall_seconds = 0.4, max_stall_delay = 30;
static const double stable_seconds = 10; /* seconds of a connection, after which earlier stalls are forgotten */

/* The arbiter's first message on a wire, which the other side sends back. */
struct request {
    uint64_t epoch, connection;
};

static void flow_reconnect(struct rail *rail), flow_rebalance(struct rail *rail), flow_destroy(struct rail *rail);

static const struct transport tcp_transport = {.name = "tcp",
                                               .flush = tcp_flush,
                                               .receive = tcp_receive,
                                               .backlog = tcp_backlog,
                                               .health = tcp_health,
                                               .disconnect = tcp_disconnect,
                                               .reconnect = flow_reconnect,
                                               .rebalance = flow_rebalance,
                                               .destroy = flow_destroy};

static struct flow *as_flow(struct rail *rail)
{
    return rail->transport == &tcp_transport ? container_of(rail, struct flow, rail) : NULL;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): its first argument is a name */
#define for_each_flow(flow, peer)                                               \
    list_for_each(struct rail, flow##_rail, &(peer)->channel.rails, in_channel) \
        for (struct flow *flow = as_flow(flow##_rail); flow; flow = NULL)
/* NOLINTEND(bugprone-macro-parentheses) */

static void set_route(struct flow *flow, const struct route *route)
{
    flow->route = *route;
    snprintf(flow->rail.interface, sizeof flow->rail.interface, "%s", route->interface);
    address_ip_text(&route->far, flow->rail.far_end);
}

static unsigned count_flows(const struct peer *peer)
{
    unsigned count = 0;
    for_each_flow(flow, peer) count++;
    return count;
}

/* NULL if out of memory. */
static struct flow *flow_in_slot(struct peer *peer, unsigned slot)
{
    for_each_flow(flow, peer) if (flow->slot == slot) return flow;
    struct flow *flow = calloc(1, sizeof *flow);
    if (flow) {
        flow->slot = slot;
        rail_add(peer, &flow->rail, &tcp_transport);
    }
    return flow;
}

static struct flow *flow_on_interface(const struct peer *peer, const char *interface)
{
    for_each_flow(flow, peer) if (strcmp(flow->route.interface, interface) == 0) return flow;
    return NULL;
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
    rail->peer->engine->links->extra_flow_count -= flow->is_extra;
    free(flow);
}

static uint64_t new_connection_id(struct peer *peer, unsigned slot)
{
    return ++peer->connection_count * SLOTS + slot;
}

static struct route route_of(const struct conn *conn)
{
    return conn->local ? (struct route){0} : route_between(conn->engine, conn_own_ip(conn), conn->ip);
}

static uint64_t carried(const struct flow *flow)
{
    return flow->rail.drained + flow->rail.received;
}

static int flows_wanted(const struct flow *flow)
{
    struct engine *engine = flow->rail.peer->engine;
    return engine->settings.flows ? engine->settings.flows : flow->route.may_hash ? FLOWS_PER_HASHED_ROUTE : 1;
}

static void adopt_conn(struct flow *flow, struct conn *conn, uint64_t connection)
{
    struct route route = route_of(conn);
    set_route(flow, &route);
    timer_cancel(&flow->timer);
    flow->delay = 0;
    if (!tcp_attach(flow, conn_detach(conn), connection))
        flow_reconnect(&flow->rail);
    if (flows_wanted(flow) > 1 && flow->rail.state != RAIL_DOWN && !flow->rail.peer->arena)
        tcp_avoid_bbr(flow);
    flow->connected_at = engine_now(flow->rail.peer->engine);
    flow->carried_before = carried(flow);
}

bool flows_are_down(const struct peer *peer)
{
    for_each_flow(flow, peer) if (flow->rail.state != RAIL_DOWN) return false;
    return true;
}

/* A peer that has no connection is peer.c's to dial, and whatever it adopts will replace all others. */
static bool may_add(const struct peer *peer, uint64_t epoch)
{
    return peer->state == PEER_ALIVE && epoch == peer->epoch && !peer->arena && !flows_are_down(peer);
}

/* ---- The arbiter ---- */

static void connect_flow(struct timer *timer);

static void connect_later(struct flow *flow)
{
    timer_set(flow->rail.peer->engine, &flow->timer, flow->delay, connect_flow);
    flow->delay = fmin(flow->rail.connection ? max_delay : max_delay_never_up, first_delay + 2 * flow->delay);
}

/* Beside a fabric, a socket carries too little either to prove itself or to hold up much. */
static bool is_beside_fabric(const struct flow *flow)
{
    list_for_each(struct rail, rail, &flow->rail.peer->channel.rails, in_channel)
        if (rail->state == RAIL_UP && rail_is_fabric(rail))
            return true;
    return false;
}

static void connect_again(struct flow *broken)
{
    double lasted = engine_now(broken->rail.peer->engine) - broken->connected_at;
    if (carried(broken) - broken->carried_before >= BUSY_ROUTE_BYTES || lasted >= stable_seconds ||
        is_beside_fabric(broken)) {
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
        struct request request = {peer->epoch, new_connection_id(peer, flow->slot)};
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

static struct flow *add_flow(struct peer *peer, const struct route *route)
{
    unsigned slot = count_flows(peer);
    struct flow *flow = slot < SLOTS ? flow_in_slot(peer, slot) : NULL;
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
    for_each_flow(flow, peer)
    {
        flow->delay = 0;
        if (flow != first)
            connect_later(flow);
    }
    for (int i = 1; i < count; i++)
        if (!flow_on_interface(peer, routes[i].interface))
            add_flow(peer, &routes[i]);
}

uint64_t flows_new_connection_id(struct peer *peer, const struct conn *conn)
{
    struct route route = route_of(conn);
    const struct flow *flow = flow_on_interface(peer, route.interface);
    return new_connection_id(peer, flow ? flow->slot : count_flows(peer) % SLOTS);
}

static bool shares_route(const struct flow *flow, const struct flow *first)
{
    return strcmp(flow->route.interface, first->route.interface) == 0;
}

static uint64_t moved_lately(const struct flow *flow)
{
    return flow->rail.sent + flow->rail.received - flow->moved_seen;
}

/* A new source NIC hashes to a new path. Flows that have all hashed to one are equally slow, so one is also moved now
 * and then, ever more rarely. The slowest shares its path, and leaves none empty. */
static void move_slowest(struct flow *first)
{
    struct flow *slowest = NULL;
    uint64_t most = 0;
    for_each_flow(flow, first->rail.peer)
    {
        if (shares_route(flow, first) && flow->rail.state == RAIL_UP) {
            most = max_size(most, moved_lately(flow));
            slowest = !slowest || moved_lately(flow) < moved_lately(slowest) ? flow : slowest;
        }
    }
    for_each_flow(flow, first->rail.peer)
    {
        if (shares_route(flow, first)) {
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

static void rebalance_route(struct flow *first, int wanted)
{
    struct peer *peer = first->rail.peer;
    uint64_t moved = 0;
    int count = 0;
    for_each_flow(flow, peer)
    {
        if (shares_route(flow, first)) {
            moved += flow->rail.sent + flow->rail.received;
            count++;
        }
    }
    bool is_bulk = moved - first->route_moved >= BUSY_ROUTE_BYTES;
    first->route_moved = moved;
    if (!is_bulk)
        return;
    if (count > 1 && ++first->busy_checks % CHECKS_PER_REBALANCE == 0)
        move_slowest(first);
    for (struct flow *spare; count < wanted && peer->engine->links->extra_flow_count < MAX_EXTRA_FLOWS &&
                             (spare = add_flow(peer, &first->route));) {
        spare->is_extra = true;
        peer->engine->links->extra_flow_count++;
        count++;
    }
}

/* Adds flows where they may help, and moves those that are slow. */
static void flow_rebalance(struct rail *rail)
{
    struct flow *flow = as_flow(rail);
    if (peer_is_arbiter(rail->peer) && !flow->is_extra && flows_wanted(flow) > 1)
        rebalance_route(flow, flows_wanted(flow));
}

/* ---- Both sides ---- */

/* A process that many peers dial has the same limit as one that dials. */
static struct flow *admit(struct peer *peer, const struct conn *conn, unsigned slot)
{
    struct links *links = peer->engine->links;
    for_each_flow(flow, peer) if (flow->slot == slot) return flow;
    struct route route = route_of(conn);
    bool is_extra = flow_on_interface(peer, route.interface);
    struct flow *flow = is_extra && links->extra_flow_count >= MAX_EXTRA_FLOWS ? NULL : flow_in_slot(peer, slot);
    if (flow) {
        flow->is_extra = is_extra;
        links->extra_flow_count += is_extra;
    }
    return flow;
}

void flow_on_request(struct conn *conn, void *message, size_t bytes)
{
    const struct request *request = message;
    struct peer *peer = bytes == sizeof *request && !conn->local ? peer_find(conn->engine, conn->remote) : NULL;
    struct flow *flow = peer && !peer_is_arbiter(peer) && may_add(peer, request->epoch)
                            ? admit(peer, conn, request->connection % SLOTS)
                            : NULL;
    if (!flow || request->connection <= flow->rail.connection) {
        conn_close(conn);
        return;
    }
    conn_send(conn, request, sizeof *request, NULL, 0, -1);
    adopt_conn(flow, conn, request->connection);
}

static void close_all(struct peer *peer)
{
    for_each_flow(flow, peer)
    {
        stop_connecting(flow);
        rail_close(&flow->rail);
    }
}

void flows_adopt(struct peer *peer, struct conn *conn, uint64_t connection)
{
    close_all(peer);
    struct flow *flow = flow_in_slot(peer, connection % SLOTS);
    if (!flow) {
        conn_close(conn);
        peer_lose_for_memory(peer);
        return;
    }
    adopt_conn(flow, conn, connection);
    if (peer_is_arbiter(peer) && !peer->arena)
        connect_others(peer, flow);
}

static void flow_reconnect(struct rail *rail)
{
    struct flow *broken = container_of(rail, struct flow, rail);
    struct peer *peer = rail->peer;
    for_each_flow(flow, peer)
    {
        if (flow->rail.state != RAIL_DOWN && !rail_is_silent(&flow->rail)) {
            if (peer_is_arbiter(peer))
                connect_again(broken);
            return;
        }
    }
    close_all(peer);
    peer_reconnect(peer, peer->arena ? NULL : &broken->route.far);
}
