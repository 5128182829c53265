/* The timers are Linux's. There is no congestion control, and a packet is lost only to a cut. A segment stands for all
 * of the stream up to its offset, so the first to get through repairs every earlier loss. */
#include "connection.h"

#include "chance.h"
#include "faults.h"
#include "memory.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/socket.h>

static const double first_rto = 0.2, first_syn_rto = 1, fin_timeout = 60;
enum { SYN_RETRIES = 6, ORPHAN_RETRIES = 8, RETRIES = 15 };

enum packet_kind {
    PACKET_SYN,
    PACKET_SYN_ACK,
    PACKET_SEGMENT, /* data, the end, or a keepalive probe */
    PACKET_ACK,
    PACKET_RESET,
    PACKET_UNREACHABLE, /* ICMP's */
};

struct packet {
    struct event arrival;
    enum packet_kind kind;
    struct socket *socket; /* that it is for; of a SYN, that has sent it */
    size_t offset, acknowledged;
};

static struct list bound[MAX_HOSTS];
static double latency;
static size_t window_bytes;

void connections_init(int host_count, double least_seconds, size_t buffer_bytes)
{
    for (int host = 0; host < host_count; host++)
        list_init(&bound[host]);
    latency = least_seconds;
    window_bytes = buffer_bytes;
}

double connections_latency(void)
{
    return latency;
}

/* ---- Sockets ---- */

struct socket *socket_create(int family, int host, int pid)
{
    struct socket *socket = allocate(sizeof *socket);
    socket->family = family;
    socket->pid = pid;
    socket->own.host = host;
    socket->options = (struct socket_options){false, 7200, 75, 9, .longest_rto_ms = 120000};
    LISTS_INIT(&socket->in_bound, &socket->backlog, &socket->in_backlog);
    return socket;
}

struct socket *socket_find(int family, struct endpoint endpoint)
{
    list_for_each(struct socket, socket, &bound[endpoint.host], in_bound)
        if (socket->own.port == endpoint.port && (socket->family == AF_UNIX) == (family == AF_UNIX))
            return socket;
    return NULL;
}

bool socket_bind(struct socket *socket)
{
    if (socket_find(socket->family, socket->own))
        return false;
    list_append(&bound[socket->own.host], &socket->in_bound);
    return true;
}

static size_t end_of(const struct stream *stream)
{
    return stream->written + stream->is_ended;
}

size_t connection_readable(const struct socket *socket)
{
    const struct stream *in = socket->peer ? &socket->peer->out : NULL;
    return in ? min_size(in->arrived, in->written) - in->read : 0;
}

size_t connection_writable(const struct socket *socket)
{
    const struct stream *out = &socket->out;
    return socket->state == SOCKET_OPEN ? window_bytes - (out->written - min_size(out->acknowledged, out->read)) : 0;
}

bool connection_is_ended(const struct socket *socket)
{
    return socket->state == SOCKET_DEAD || socket->is_shut ||
           (socket->peer && socket->peer->out.arrived > socket->peer->out.written);
}

static void die(struct socket *socket, int error)
{
    socket->state = SOCKET_DEAD;
    socket->error = error;
    event_cancel(&socket->retransmission);
    event_cancel(&socket->keepalive);
    file_changed(&socket->file);
}

/* ---- Sending ---- */

static void arrive(struct event *arrival);

/* The packets for one socket arrive in order. */
static void launch(struct packet packet, int from, int to)
{
    double time = world_time + latency * 1e-3 * pick(1000, 3000) + faults_delay(from, to);
    if (packet.kind != PACKET_SYN)
        time = packet.socket->last_arrival = fmax(time, packet.socket->last_arrival + 1e-9);
    struct packet *copy = reallocate(NULL, sizeof *copy);
    *copy = packet;
    event_set(&copy->arrival, time, arrive);
}

static void send_to(struct socket *receiver, enum packet_kind kind, size_t offset)
{
    if (faults_route(receiver->far.host, receiver->own.host) == ROUTE_OPEN)
        launch((struct packet){{0}, kind, receiver, offset, receiver->out.arrived}, receiver->far.host,
               receiver->own.host);
}

static void send_syn(struct socket *socket)
{
    int from = socket->own.host, to = socket->far.host;
    enum route_state route = faults_route(from, to);
    if (route != ROUTE_SILENT)
        launch((struct packet){{0}, route == ROUTE_OPEN ? PACKET_SYN : PACKET_UNREACHABLE, socket}, from, to);
}

static void reset(struct socket *socket, int error)
{
    if (socket->peer && socket->state != SOCKET_CONNECTING)
        send_to(socket->peer, PACKET_RESET, 0);
    die(socket, error);
}

/* ---- Timers ---- */

static double user_deadline(const struct socket *socket, double since)
{
    return socket->options.user_timeout_ms ? since + 1e-3 * socket->options.user_timeout_ms : INFINITY;
}

static void retransmit(struct event *timer);

static void await_acknowledgement(struct socket *socket)
{
    double rto = ldexp(socket->state == SOCKET_CONNECTING ? first_syn_rto : first_rto, socket->retransmits);
    if (!socket->retransmits)
        socket->unacknowledged_since = world_time;
    double time = fmin(world_time + fmin(rto, 1e-3 * socket->options.longest_rto_ms),
                       user_deadline(socket, socket->unacknowledged_since));
    event_set(&socket->retransmission, time, retransmit);
}

static void retransmit(struct event *timer)
{
    struct socket *socket = container_of(timer, struct socket, retransmission);
    int retries = socket->state == SOCKET_CONNECTING ? SYN_RETRIES : socket->is_orphan ? ORPHAN_RETRIES : RETRIES;
    if (socket->retransmits++ == retries || world_time >= user_deadline(socket, socket->unacknowledged_since)) {
        die(socket, ETIMEDOUT);
        return;
    }
    if (socket->state == SOCKET_CONNECTING)
        send_syn(socket);
    else
        send_to(socket->peer, PACKET_SEGMENT, end_of(&socket->out));
    await_acknowledgement(socket);
}

static void keep_alive(struct event *timer)
{
    struct socket *socket = container_of(timer, struct socket, keepalive);
    const struct socket_options *options = &socket->options;
    bool is_overdue = options->user_timeout_ms ? socket->probes && world_time >= user_deadline(socket, socket->heard_at)
                                               : socket->probes >= options->keepalive_count;
    if (socket->retransmission.place) {
        event_set(timer, world_time + options->keepalive_idle, keep_alive);
    } else if (world_time < socket->heard_at + options->keepalive_idle) {
        event_set(timer, socket->heard_at + options->keepalive_idle, keep_alive);
    } else if (is_overdue) {
        reset(socket, ETIMEDOUT);
    } else {
        socket->probes++;
        send_to(socket->peer, PACKET_SEGMENT, 0);
        event_set(timer, world_time + options->keepalive_interval, keep_alive);
    }
}

void connection_restart_keepalive(struct socket *socket)
{
    if (socket->state == SOCKET_OPEN && socket->options.keeps_alive && !socket->is_orphan)
        event_set(&socket->keepalive, world_time + socket->options.keepalive_idle, keep_alive);
}

static void forget_orphan(struct event *timer)
{
    die(container_of(timer, struct socket, keepalive), 0);
}

/* ---- Receiving ---- */

static void establish(struct socket *socket)
{
    socket->state = SOCKET_OPEN;
    socket->heard_at = world_time;
    socket->retransmits = 0;
    event_cancel(&socket->retransmission);
    connection_restart_keepalive(socket);
    file_changed(&socket->file);
    if (socket->listener) {
        list_append(&socket->listener->backlog, &socket->in_backlog);
        file_changed(&socket->listener->file);
    }
}

/* Gives the client its other end, if anything listens. */
static bool pair(struct socket *client)
{
    struct socket *listener = socket_find(client->family, client->far);
    if (!listener || listener->state != SOCKET_LISTENING)
        return false;
    struct socket *server = client->peer = socket_create(listener->family, client->far.host, listener->pid);
    server->state = SOCKET_HALF_OPEN;
    server->own = client->far;
    server->far = client->own;
    server->peer = client;
    server->listener = listener;
    return true;
}

static void receive_segment(struct socket *socket, const struct packet *packet)
{
    struct stream *in = &socket->peer->out;
    socket->heard_at = world_time;
    socket->probes = 0;
    if (packet->acknowledged > socket->out.acknowledged) {
        socket->out.acknowledged = packet->acknowledged;
        socket->retransmits = 0;
        if (packet->acknowledged < end_of(&socket->out))
            await_acknowledgement(socket);
        else
            event_cancel(&socket->retransmission);
    }
    if ((socket->is_orphan || socket->is_shut) && min_size(packet->offset, in->written) > in->arrived) {
        reset(socket, ECONNRESET); /* nobody will read those bytes */
        return;
    }
    in->arrived = max_size(in->arrived, packet->offset);
    if (packet->kind != PACKET_ACK)
        send_to(socket->peer, PACKET_ACK, 0);
    file_changed(&socket->file);
}

static void receive(struct socket *socket, const struct packet *packet)
{
    bool is_connecting = socket->state == SOCKET_CONNECTING;
    if (packet->kind == PACKET_SYN) {
        send_to(socket, socket->peer || pair(socket) ? PACKET_SYN_ACK : PACKET_RESET, 0);
    } else if (packet->kind == PACKET_UNREACHABLE) {
        if (is_connecting)
            die(socket, EHOSTUNREACH);
    } else if (packet->kind == PACKET_RESET) {
        if (socket->state != SOCKET_DEAD)
            die(socket, is_connecting ? ECONNREFUSED : connection_is_ended(socket) ? 0 : ECONNRESET);
    } else if (socket->state == SOCKET_DEAD) {
        send_to(socket->peer, PACKET_RESET, 0);
    } else if (socket->state == SOCKET_HALF_OPEN && socket->listener->state != SOCKET_LISTENING) {
        reset(socket, 0);
    } else {
        if (socket->state != SOCKET_OPEN)
            establish(socket);
        receive_segment(socket, packet);
    }
}

static void arrive(struct event *arrival)
{
    struct packet *packet = container_of(arrival, struct packet, arrival);
    receive(packet->socket, packet);
    free(packet);
}

/* ---- What a process asks for ---- */

void connection_open(struct socket *socket)
{
    socket->state = SOCKET_CONNECTING;
    if (socket->family != AF_UNIX) {
        send_syn(socket);
        await_acknowledgement(socket);
    } else if (pair(socket)) {
        establish(socket);
        establish(socket->peer);
    } else {
        die(socket, ECONNREFUSED);
    }
}

void connection_push(struct socket *socket)
{
    struct stream *out = &socket->out;
    if (socket->family == AF_UNIX) {
        out->arrived = out->acknowledged = end_of(out);
        file_changed(&socket->peer->file);
    } else {
        if (one_in(16)) /* so that a read may end anywhere */
            send_to(socket->peer, PACKET_SEGMENT, (size_t)pick((int)out->acknowledged, (int)end_of(out)));
        send_to(socket->peer, PACKET_SEGMENT, end_of(out));
        if (!socket->retransmission.place)
            await_acknowledgement(socket);
    }
    file_changed(&socket->file);
}

void connection_close(struct socket *socket)
{
    socket->is_orphan = true;
    list_remove(&socket->in_bound);
    list_for_each(struct socket, waiting, &socket->backlog, in_backlog) {
        waiting->options.resets_on_close = true;
        connection_close(waiting);
    }
    bool resets = socket->options.resets_on_close || connection_readable(socket);
    if (socket->state != SOCKET_OPEN) {
        die(socket, 0);
    } else if (socket->family == AF_UNIX) {
        die(socket->peer, resets ? ECONNRESET : 0);
        die(socket, 0);
    } else if (resets) {
        reset(socket, 0);
    } else {
        socket->out.is_ended = true;
        connection_push(socket);
        event_set(&socket->keepalive, world_time + fin_timeout, forget_orphan);
    }
}
