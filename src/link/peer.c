/* Either of two peers may dial, at first and after a break, so both may at once. The one with the lower process id is
 * the arbiter: the other bids with each new connection, and the arbiter's verdict adopts one. A bid says how many
 * verdicts the bidder has seen, which tells one that has lost a race from one that replaces a broken connection. */
#include "link/peer.h"

#include "boot/bootstrap.h"
#include "boot/connector.h"

#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 1024, REFUSAL_BYTES = 1 };
static const double connect_delay = 0.3;         /* that a bidder leaves the first call to the arbiter */
static const double fabric_probe_seconds = 0.25; /* for a peer that refuses connections to answer over a fabric */

/* A bid or a verdict. Over a Unix socket, the sender's arena comes with it. */
struct handshake {
    struct peer_info info;
    uint64_t epoch;
    uint64_t connection;   /* a verdict's name for it */
    uint64_t fifo_control; /* where in that arena to post a FIFO */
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

static bool may_share_memory(const struct peer_info *info)
{
    return own_info.shm_domain && info->shm_domain == own_info.shm_domain;
}

struct peer *peer_find(uint64_t process)
{
    struct peer *peer = peers.buckets[process % BUCKETS];
    while (peer && peer->info.process != process)
        peer = peer->in_bucket;
    return peer;
}

struct peer *peer_hold(const struct peer_info *info, const struct key *key)
{
    struct peer **bucket = &peers.buckets[info->process % BUCKETS], *peer = peer_find(info->process);
    if (!peer) {
        if (!(peer = calloc(1, sizeof *peer)))
            return NULL;
        peer->info = *info;
        peer->in_bucket = *bucket;
        *bucket = peer;
        list_append(&peers.all, &peer->in_all);
        protocol_init(&peer->protocol);
        channel_init(&peer->channel);
        fifos_init(&peer->fifos);
    }
    if (key && !peer->link) { /* an earlier bootstrap may have left it without a NIC, or without the key file */
        peer->info = *info;
        peer->key = key;
    }
    peer->holds++;
    return peer;
}

static void stop_connecting(struct peer *peer)
{
    timer_cancel(&peer->timer);
    connector_destroy(peer->connector);
    conn_close(peer->conn);
    peer->connector = NULL;
    peer->conn = NULL;
}

static void peer_destroy(struct peer *peer)
{
    struct peer **link = &peers.buckets[peer->info.process % BUCKETS];
    while (*link != peer)
        link = &(*link)->in_bucket;
    *link = peer->in_bucket;
    list_remove(&peer->in_all);
    list_remove(&peer->protocol.in_backlogged);
    stop_connecting(peer);
    channel_destroy(peer);
    fifos_destroy(peer);
    heap_view_close(peer->heap);
    if (peer->arena != own_arena)
        arena_unmap(peer->arena);
    free(peer->loss_detail);
    free(peer);
}

void peers_collect(void)
{
    list_for_each(struct peer, peer, &peers.all, in_all)
        if (peer->state != PEER_ALIVE && peer->holds == 0)
            peer_destroy(peer);
}

void peer_drain(struct peer *peer)
{
    while (fifo_receive(peer) || channel_receive(peer))
        continue;
}

void peer_lose(struct peer *peer, enum peer_state state, const char *detail)
{
    if (peer->state != PEER_ALIVE)
        return;
    peer->state = state;
    peer->loss_detail = detail ? strdup(detail) : NULL;
    stop_connecting(peer);
    rails_close(peer);
    while (state != PEER_UNREACHABLE && fifo_receive(peer))
        continue;
    peers_tell_listener(peer, NULL);
}

/* Tells whether it could, and if not has lost the peer. */
static bool send_handshake(struct peer *peer, struct conn *conn, uint64_t connection)
{
    struct handshake own = {own_info, peer->epoch, connection, conn->local ? fifos_control_offset(peer) : 0};
    if (conn->local && !own.fifo_control) {
        peer_lose(peer, PEER_UNREACHABLE, tutti_last_error());
        return false;
    }
    conn_send(conn, &own, sizeof own, NULL, 0, conn->local ? arena_fd() : -1);
    return true;
}

static bool map_arena(struct peer *peer, const struct conn *conn, const struct handshake *theirs)
{
    peer->readable_pid = conn_pid(conn);
    if (!peer->arena && !(peer->arena = arena_map(descriptor_is_open(&conn->passed) ? conn->passed.fd : -1)))
        peer_lose(peer, PEER_UNREACHABLE, tutti_last_error());
    else if (!fifos_attach(peer, theirs->fifo_control))
        peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
    return peer->state == PEER_ALIVE;
}

static void adopt(struct peer *peer, struct conn *conn, const struct handshake *theirs)
{
    peer->epoch = peer_is_arbiter(peer) ? peer->epoch + 1 : theirs->epoch;
    uint64_t connection = peer_is_arbiter(peer) ? flows_name(peer, conn) : theirs->connection;
    stop_connecting(peer);
    if ((conn->local && !map_arena(peer, conn, theirs)) ||
        (peer_is_arbiter(peer) && !send_handshake(peer, conn, connection))) {
        conn_close(conn);
        return;
    }
    bool is_first = !peer->link;
    if (is_first)
        log_line(LOG_TRACE, "connected to host %s, pid %d, through %s", peer->info.host, peer->info.pid,
                 conn->local ? fifo_link.name : net_link.name);
    peer->link = conn->local ? &fifo_link : &net_link;
    flows_adopt(peer, conn, connection);
    if (is_first && !peer->arena)
        wireup_start(peer);
}

static void connect_now(struct timer *timer);

/* Knowing a key is not enough to be handed the arena: the caller must be in a bootstrap's table. While one is still on
 * its way here, the caller is left to dial again. */
static void reject(struct conn *conn)
{
    if (!bootstraps_are_joined())
        conn_send(conn, &(char){0}, REFUSAL_BYTES, NULL, 0, -1);
    conn_close(conn);
}

/* A wire that is open: dialled by either side, with or without a first message. */
static void on_conn(struct conn *conn, void *message, size_t bytes)
{
    struct handshake *theirs = message;
    struct peer *peer = conn->owner;
    if (peer && peer->conn == conn) {
        peer->conn = NULL;
        timer_set(&peer->timer, 0.01, connect_now); /* unless this one or another is adopted first */
        if (bytes == REFUSAL_BYTES)
            peer_lose(peer, PEER_UNREACHABLE, "it has given up on init, or on this process");
    }
    if (bytes != sizeof *theirs || !peer_info_validate(&theirs->info) || theirs->info.process != conn->remote ||
        conn->remote == own_info.process || (conn->local && !may_share_memory(&theirs->info))) {
        conn_close(conn);
        return;
    }
    if (!(peer = peer_find(conn->remote))) {
        reject(conn);
        return;
    }
    bool fitting = peer->state == PEER_ALIVE && (!peer->link || conn->local == (peer->link == &fifo_link));
    bool is_call = !peer_is_arbiter(peer) && theirs->epoch == 0; /* the arbiter has dialled, and asks for a bid */
    if (fitting && is_call && send_handshake(peer, conn, 0))
        return;
    if (fitting && !is_call &&
        (peer_is_arbiter(peer) ? theirs->epoch == peer->epoch || flows_are_down(peer) : theirs->epoch > peer->epoch))
        adopt(peer, conn, theirs);
    else
        conn_close(conn);
}

/* A peer that answers over a fabric is dialled again, unless the channel can go no further without a socket. */
static void end_failed_connect(struct peer *peer, enum peer_state state)
{
    bool is_alive = rails_have_answered(peer);
    if (is_alive && !rails_need_socket(peer)) {
        stop_connecting(peer);
        timer_set(&peer->timer, 0, connect_now);
        return;
    }
    char tried[ERROR_BYTES] = "";
    connector_describe(peer->connector, tried, sizeof tried);
    peer_lose(peer, is_alive ? PEER_UNREACHABLE : state, tried);
}

static void end_fabric_probe(struct timer *timer)
{
    end_failed_connect(container_of(timer, struct peer, timer), PEER_EXITED);
}

static void on_connected(void *owner, enum connect_result result, struct conn *conn)
{
    struct peer *peer = owner;
    if (result == CONNECT_GONE && peer->channel.rails_up) {
        timer_set(&peer->timer, fabric_probe_seconds, end_fabric_probe);
        rails_probe(peer);
        return;
    }
    if (result != CONNECT_OPEN) {
        end_failed_connect(peer, result == CONNECT_GONE ? PEER_EXITED : PEER_UNREACHABLE);
        return;
    }
    stop_connecting(peer);
    peer->conn = conn;
    conn->owner = peer;
    conn->handler = on_conn;
    if (peer_is_arbiter(peer))
        conn_send(conn, &(struct handshake){.info = own_info}, sizeof(struct handshake), NULL, 0, -1);
    else
        send_handshake(peer, conn, 0);
}

static void connect_now(struct timer *timer)
{
    struct peer *peer = container_of(timer, struct peer, timer);
    const struct peer_info *info = &peer->info;
    bool local = may_share_memory(info) && peer->link != &net_link;
    struct connect_target target = {info->process, local ? info->process : 0, info->machine == own_info.machine,
                                    info->addresses, peer->is_trusted ? &peer->trusted : NULL};
    if (peer->link == &fifo_link || !own_info.addresses.port)
        target.addresses.port = 0;
    if (!local && !target.addresses.port)
        peer_lose(peer, PEER_UNREACHABLE, "it shares no memory with this process, and TUTTI_TRANSPORTS leaves out tcp");
    else if (!(peer->connector = connector_start(&target, peer->key, CONN_LINK, on_connected, peer)))
        peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
}

void peer_connect(struct peer *peer, bool mutual)
{
    if (peer->link || peer->state != PEER_ALIVE || peer->connector || peer->conn)
        return;
    if (peer->info.process != own_info.process) {
        timer_set(&peer->timer, mutual && !peer_is_arbiter(peer) ? connect_delay : 0, connect_now);
        return;
    }
    peer->arena = own_arena;
    if (fifos_attach(peer, fifos_control_offset(peer)))
        peer->link = &fifo_link;
    else
        peer_lose(peer, PEER_UNREACHABLE, tutti_last_error());
}

void peer_describe_connect(const struct peer *peer, char *text, size_t capacity)
{
    if (peer->connector) {
        text_append(text, capacity, ": ");
        connector_describe(peer->connector, text, capacity);
    }
}

void peers_visit(void (*visit)(const struct peer *peer, void *context), void *context)
{
    list_for_each(struct peer, peer, &peers.all, in_all)
        visit(peer, context);
}

void peer_reconnect(struct peer *peer, const struct in6_addr *address)
{
    if ((peer->is_trusted = address))
        peer->trusted = *address;
    if (peer->state == PEER_ALIVE && !peer->connector && !peer->conn)
        timer_set(&peer->timer, 0, connect_now);
}

bool link_poll(void)
{
    bool moved = messages_progress();
    moved |= fifos_poll();
    moved |= unlikely(nics.count) && fabrics_poll();
    return sockets_poll() || moved;
}

void peers_open(link_listener *listener)
{
    memset(&peers, 0, sizeof peers);
    peers.listener = listener;
    list_init(&peers.all);
    messages_open();
    fifos_open();
    rails_open();
    sockets_open();
    flows_open();
    fabrics_open();
    conns_serve(CONN_LINK, on_conn);
}

tutti_status peers_listen(void)
{
    if (!listener_open_local(&peers.local, own_info.process))
        return fail(TUTTI_ERR_SYSTEM, "cannot open a Unix socket: %m");
    return wireup_prepare();
}

bool peer_flush(struct peer *peer)
{
    return peer->state != PEER_ALIVE || channel_confirm(peer);
}

bool peers_flush(void)
{
    bool is_flushed = true;
    list_for_each(struct peer, peer, &peers.all, in_all)
        is_flushed &= peer_flush(peer);
    return is_flushed;
}

void peers_say_goodbye(void)
{
    list_for_each(struct peer, peer, &peers.all, in_all)
        if (peer->link && peer->arena != own_arena)
            channel_send_copy(peer, &(struct frame){.kind = FRAME_GOODBYE}, NULL);
}

void peers_close(void)
{
    list_for_each(struct peer, peer, &peers.all, in_all)
        peer_destroy(peer);
    fabrics_close();
    listener_close(&peers.local);
    messages_close();
}
