/* Connecting to a peer. Either side may connect, at first and after a break, so both may at once. The one with the
 * lower process id is the arbiter. The other sends a request on each new conn, and the arbiter accepts one of them. If
 * it is the arbiter that opened the conn, it first sends an invitation, which has epoch 0. A request carries the epoch
 * that its sender last saw accepted, so one that has lost a race differs from one that replaces a broken connection. */
#include "boot/bootstrap.h"
#include "boot/connector.h"
#include "link/net/fabric.h"
#include "link/shm/ipc.h"

#include <math.h>

/* A suspected peer is tried afresh this often, since the kernel's own retries soon grow too far apart. */
static const double first_retry_seconds = 1, longest_retry_seconds = 30, retry_share = 0.01; /* of the time so far */
static const double fabric_probe_seconds = 0.25; /* for a peer that refuses TCP to reply over a fabric */
static const double unread_seconds = 0.001;      /* for a conn to bring what a peer sent before it exited */

/* An invitation, a request or an acceptance. Over a Unix socket, the sender's arena comes with it. */
struct handshake {
    struct peer_info info;
    uint64_t epoch;
    uint64_t connection;   /* its id, in an acceptance */
    uint64_t fifo_control; /* the offset in that arena of the struct fifo_control that the receiver fills in */
    uint32_t incarnation, far_incarnation; /* as in the sender's struct peer */
};

/* The answer to a process that is unknown or lost. */
struct refusal {
    uint64_t is_own_fault; /* the sender has dropped the receiver */
    struct bootstrap_failure failure;
};

_Static_assert(sizeof(struct refusal) != sizeof(struct handshake), "the size tells them apart");

/* A FIFO outlives its sender, so what it holds is still received. */
static void close_shm(struct peer *peer)
{
    rails_close(peer);
    while (peer->state < PEER_BROKEN && fifo_receive(peer))
        continue;
    ipc_wake_closers(peer);
}

const struct link shm_link = {"shm", 512 << 10, 1 << 20, fifo_push, fifo_receive, NULL, close_shm};
const struct link net_link = {"tcp",
                              LINK_NETWORK_EAGER_BYTES,
                              LINK_NETWORK_CREDIT_BYTES,
                              channel_push,
                              channel_receive,
                              channel_detach,
                              rails_close,
                              channel_uncork};

static bool may_share_memory(struct engine *engine, const struct peer_info *info)
{
    return engine->self->shm_domain && info->shm_domain == engine->self->shm_domain;
}

/* On failure it loses the peer, and returns false. */
static bool send_handshake(struct peer *peer, struct conn *conn, uint64_t connection)
{
    struct handshake own = {*peer->engine->self, peer->epoch,
                            connection,          conn->local ? fifos_control_offset(peer) : 0,
                            peer->incarnation,   peer->far_incarnation};
    if (conn->local && !own.fifo_control) {
        peer_drop(peer, TUTTI_ERR_MEMORY, tutti_last_error());
        return false;
    }
    conn_send(conn, &own, sizeof own, NULL, 0, conn->local ? peer->engine->allocator.file.fd : -1);
    return true;
}

static bool map_arena(struct peer *peer, const struct conn *conn, const struct handshake *theirs)
{
    peer->readable_pid = conn_pid(conn);
    if (!peer->view && (peer->view = arena_view_open(&conn->passed, ARENA_BYTES, ARENA_FORGETS_FILE)))
        peer->arena = peer->view->header;
    if (!peer->view || !fifos_attach(peer, theirs->fifo_control))
        peer_drop(peer, TUTTI_ERR_SYSTEM, tutti_last_error());
    return peer->state == PEER_ALIVE;
}

static void adopt(struct peer *peer, struct conn *conn, const struct handshake *theirs)
{
    peer->epoch = peer_is_arbiter(peer) ? peer->epoch + 1 : theirs->epoch;
    uint64_t connection = peer_is_arbiter(peer) ? flows_new_connection_id(peer, conn) : theirs->connection;
    peer_stop_connecting(peer);
    peer_suspect(peer, NULL);
    peer->was_suspected = false;
    peer->far_incarnation = theirs->incarnation;
    if ((conn->local && !map_arena(peer, conn, theirs)) ||
        (peer_is_arbiter(peer) && !send_handshake(peer, conn, connection))) {
        conn_close(conn);
        return;
    }
    bool is_first = !peer->link;
    if (is_first)
        log_later(LOG_TRACE, "connected to host %s, pid %d, through %s", peer->info.host, peer->info.pid,
                  conn->local ? shm_link.name : net_link.name);
    peer->link = conn->local ? &shm_link : &net_link;
    flows_adopt(peer, conn, connection);
    if (is_first && peer->arena)
        engine_wake_locked(peer->engine); /* a caller may be waiting to map its memory */
    else if (is_first)
        wireup_start(peer);
}

/* `peer` is NULL if it is unknown. */
static void send_refusal(struct conn *conn, const struct peer *peer)
{
    struct refusal refusal = {peer && peer->state == PEER_DROPPED};
    if (!peer)
        refusal.failure = bootstraps_last_failure(conn->engine);
    conn_send(conn, &refusal, sizeof refusal, NULL, 0, -1);
}

static void handle_refusal(struct peer *peer, const struct refusal *refusal)
{
    const char *cause = refusal->failure.cause;
    peer->unopened_mailbox = refusal->failure.address;
    peer_lose(peer, refusal->is_own_fault ? PEER_WITHDRAWN : PEER_BROKEN,
              TEXT("it has given up on init, or on this process%s%.*s", *cause ? "; its last error was " : "",
                   ERROR_BYTES, cause));
}

/* The first message on a conn that either side has opened, or its end. */
void connect_on_handshake(struct conn *conn, void *message, size_t bytes)
{
    struct engine *engine = conn->engine;
    struct handshake *theirs = message;
    struct peer *peer = conn->owner;
    if (peer && peer->conn == conn) {
        peer->conn = NULL;
        timer_set(engine, &peer->timer, 0.01, connect_now); /* adopt() cancels it */
        if (bytes == sizeof(struct refusal))
            handle_refusal(peer, message);
    }
    if (bytes != sizeof *theirs || !peer_info_validate(&theirs->info) || theirs->info.process != conn->remote ||
        conn->remote == engine->self->process || (conn->local && !may_share_memory(engine, &theirs->info))) {
        conn_close(conn);
        return;
    }
    if (!conn->local) /* before the connection is used, so that no call returns while a library loads */
        nics_open(engine);
    /* A key is not enough to be handed the arena: the sender must be in a bootstrap's table. If a table is still on its
     * way here, no refusal is sent, and so the sender connects again. */
    contact_id contact = contact_find(&engine->links->directory, conn->remote);
    peer = contact ? contact_peer(engine, contact) : NULL;
    bool is_outdated = peer && theirs->far_incarnation && theirs->far_incarnation != peer->incarnation;
    if (peer && !is_outdated && peer->far_incarnation && peer->far_incarnation != theirs->incarnation)
        peer_lose(peer, PEER_BROKEN, "it has given up its link to this process");
    if (!peer || is_outdated || peer->state != PEER_ALIVE) {
        if (peer || !bootstraps_are_joined(engine))
            send_refusal(conn, peer);
        conn_close(conn);
        return;
    }
    bool is_acceptable = !peer->link || conn->local == (peer->link == &shm_link);
    bool is_invitation = !peer_is_arbiter(peer) && theirs->epoch == 0;
    if (is_acceptable && is_invitation && send_handshake(peer, conn, 0))
        return;
    if (is_acceptable && !is_invitation &&
        (peer_is_arbiter(peer) ? theirs->epoch == peer->epoch || flows_are_down(peer) : theirs->epoch > peer->epoch))
        adopt(peer, conn, theirs);
    else
        conn_close(conn);
}

/* Whether a frame that is too long for a fabric waits for a rail, and so blocks all frames behind it. */
static bool needs_socket(const struct channel *channel)
{
    list_for_each(struct fragment, fragment, &channel->fragments, in_channel)
        if (!fragment->rail && fragment->frame.payload > MAX_FRAME_PAYLOAD &&
            !frame_precedes(fragment->frame.number, channel->acknowledged))
            return true;
    return false;
}

/* A peer that replies over a fabric is in reach, unless the channel is stuck without a socket. */
static bool is_reached_by_fabric(struct peer *peer)
{
    return rails_probe(peer) && !needs_socket(&peer->channel);
}

static void connect_afresh(struct peer *peer)
{
    peer_stop_connecting(peer);
    peer_schedule_connect(peer, 0);
}

/* It looks for an answer several times in each attempt. A peer that nobody holds is given up, which frees the frames
 * that wait for it. */
static void retry_suspected(struct timer *timer)
{
    struct peer *peer = container_of(timer, struct peer, retry_timer);
    double now = clock_now();
    double period = fmax(first_retry_seconds, fmin(retry_share * (now - peer->suspected_since), longest_retry_seconds));
    bool is_reached =
        peer->conn || (peer->connector && connector_is_accepted(peer->connector)) || is_reached_by_fabric(peer);
    if (peer->state != PEER_ALIVE) /* a probe may have run out of memory */
        return;
    if (is_reached) {
        peer_suspect(peer, NULL);
        peer->was_suspected = !peer->channel.rails_up;
    } else if (!peer_is_held(peer)) {
        peer_lose(peer, PEER_BROKEN, peer->loss_detail);
    } else {
        if (now >= peer->retried_at + period) {
            connect_afresh(peer);
            peer->retried_at = now;
        }
        timer_set(peer->engine, timer, period / 4, retry_suspected);
    }
}

static void end_failed_connect(struct peer *peer, enum connect_result result)
{
    /* An arbiter on this host needs no ack, so it may have accepted, filled its FIFO and exited. Read that first. */
    if (result == CONNECT_GONE && !peer->link && conns_have_local_link(peer->engine, peer->info.process)) {
        peer_stop_connecting(peer);
        peer_schedule_connect(peer, unread_seconds);
        return;
    }
    if (result == CONNECT_GONE && peer->link == &net_link && !peer->has_been_heard && !peer->is_required)
        peer->link = NULL;                   /* it ended before our acceptance arrived */
    if (!peer->link && !peer->is_required) { /* it may have left in good order, with no link for its goodbye */
        peer->has_refused = result == CONNECT_GONE;
        peer_stop_connecting(peer);
        return;
    }
    char tried[ERROR_BYTES] = "";
    connector_describe(peer->connector, tried, sizeof tried);
    bool replies = rails_probe(peer);
    if (peer->state != PEER_ALIVE || (replies && !needs_socket(&peer->channel))) {
        connect_afresh(peer);
    } else if (result == CONNECT_STARVED) {
        peer_drop(peer, TUTTI_ERR_SYSTEM, TEXT("cannot open a socket: %s", tried));
    } else if (result == CONNECT_UNREACHABLE) {
        peer_suspect(peer, tried);
        peer_stop_connecting(peer);
        peer->retried_at = 0;
        timer_set(peer->engine, &peer->retry_timer, 0, retry_suspected);
    } else {
        /* A peer that ended while it was out of reach may have gone on without this process first. So only a quorum, or
         * a rank that saw it exit, can settle that it is lost. */
        bool has_exited = result == CONNECT_GONE && !replies && !peer->suspected_since;
        peer_lose(peer, has_exited ? PEER_EXITED : PEER_BROKEN, tried);
    }
}

static void end_fabric_probe(struct timer *timer)
{
    end_failed_connect(container_of(timer, struct peer, timer), CONNECT_GONE);
}

static void on_connected(void *owner, enum connect_result result, struct conn *conn)
{
    struct peer *peer = owner;
    if (result == CONNECT_GONE && peer->channel.rails_up) {
        timer_set(peer->engine, &peer->timer, fabric_probe_seconds, end_fabric_probe);
        rails_probe(peer);
        return;
    }
    if (result != CONNECT_OPEN) {
        end_failed_connect(peer, result);
        return;
    }
    peer_stop_connecting(peer);
    peer->conn = conn;
    conn->owner = peer;
    conn->handler = connect_on_handshake;
    bool is_local = conn->local; /* a handshake that fails closes the conn */
    if (peer_is_arbiter(peer))
        conn_send(conn,
                  &(struct handshake){*peer->engine->self, .incarnation = peer->incarnation, peer->far_incarnation},
                  sizeof(struct handshake), NULL, 0, -1);
    else
        send_handshake(peer, conn, 0);
    if (!is_local)
        nics_open(peer->engine); /* while the peer opens its own */
}

void connect_now(struct timer *timer)
{
    struct peer *peer = container_of(timer, struct peer, timer);
    struct engine *engine = peer->engine;
    const struct peer_info *info = &peer->info;
    bool local = may_share_memory(engine, info) && peer->link != &net_link;
    struct connect_target target = {info->process, local ? info->process : 0, info->machine == engine->self->machine,
                                    info->addresses,
                                    IN6_IS_ADDR_UNSPECIFIED(&peer->last_address) ? NULL : &peer->last_address};
    if (peer->link == &shm_link || !engine->self->addresses.port)
        target.addresses.port = 0;
    if (!peer->key) /* it is known only from a parent, whose own link to it was given up */
        peer_lose(peer, PEER_BROKEN, "its link has been given up");
    else if (!local && !target.addresses.port)
        peer_lose(peer, PEER_BROKEN, "it shares no memory with this process, and TUTTI_TRANSPORTS leaves out tcp");
    else if (!(peer->connector = connector_start(engine, &target, peer->key, CONN_LINK, on_connected, peer)))
        peer_lose_for_memory(peer);
}
