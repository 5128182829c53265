/* The TCP transport: frames over a socket. flow.c opens the sockets. */
#include "link/peer.h"

#include <errno.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { WRITES_AT_ONCE = 128, POLLED_DIRECTLY = 2 }; /* with more sockets, epoll is quicker than a recv() on each */

static struct flow *flow_of(struct rail *rail)
{
    return container_of(rail, struct flow, rail);
}

static void on_ready(struct descriptor *socket, uint32_t events);

static bool watch(struct flow *flow)
{
    return descriptor_watch(&flow->socket, flow->rail.peer->arena ? LOOP_CONTROL : LOOP_DATA,
                            flow->rail.queued ? EPOLLIN | EPOLLOUT : EPOLLIN, on_ready);
}

static int gather(const struct flow *flow, struct iovec parts[2 * WRITES_AT_ONCE])
{
    int count = 0;
    size_t skip = flow->written;
    list_for_each(struct fragment, fragment, &flow->rail.queue, in_rail) {
        size_t whole = frame_bytes(&fragment->frame),
               head = fragment->payload == fragment->copy ? whole : sizeof fragment->frame;
        if (skip < head)
            parts[count++] = (struct iovec){(char *)&fragment->frame + skip, head - skip};
        skip = max_size(skip, head);
        if (skip < whole)
            parts[count++] = (struct iovec){(char *)fragment->payload + (skip - head), whole - skip};
        if (count + 2 > 2 * WRITES_AT_ONCE)
            break;
        skip = 0;
    }
    return count;
}

/* A socket's error is left to tcp_receive(), which first reads what the peer had sent. */
bool tcp_flush(struct rail *rail)
{
    struct flow *flow = flow_of(rail);
    if (!rail->queued)
        return false;
    struct iovec parts[2 * WRITES_AT_ONCE];
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = (size_t)gather(flow, parts)};
    ssize_t result = message.msg_iovlen == 1 ? send(flow->socket.fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL)
                                             : sendmsg(flow->socket.fd, &message, MSG_NOSIGNAL);
    if (result < 0 && errno == EFAULT) {
        peer_drop(rail->peer, TUTTI_ERR_SYSTEM, "a send buffer is not readable");
        return false;
    }
    size_t written = result > 0 ? (size_t)result : 0;
    rail->sent += written;
    rail->queued -= written;
    flow->written += written;
    list_for_each(struct fragment, fragment, &rail->queue, in_rail) {
        if (flow->written < frame_bytes(&fragment->frame))
            break;
        flow->written -= frame_bytes(&fragment->frame);
        channel_release(rail->peer, fragment);
    }
    watch(flow);
    return written > 0;
}

static size_t payload_left(const struct flow *flow)
{
    return flow->frame_filled < sizeof flow->frame ? 0 : frame_bytes(&flow->frame) - flow->frame_filled;
}

static void parse_payload(struct flow *flow, const char *data, size_t bytes)
{
    size_t offset = flow->frame_filled - sizeof flow->frame;
    flow->frame_filled = bytes == payload_left(flow) ? 0 : flow->frame_filled + bytes;
    channel_fill(flow->rail.peer, &flow->frame, offset, data, bytes);
}

static void parse_header(struct flow *flow, const char *data, size_t bytes)
{
    memcpy((char *)&flow->frame + flow->frame_filled, data, bytes);
    if ((flow->frame_filled += bytes) < sizeof flow->frame)
        return;
    if (flow->frame.payload == 0)
        flow->frame_filled = 0;
    channel_begin(&flow->rail, &flow->frame);
}

static void parse(struct flow *flow, const char *data, size_t bytes)
{
    for (size_t part; bytes && flow->rail.state != RAIL_DOWN; data += part, bytes -= part) {
        size_t left = payload_left(flow);
        part = min_size(bytes, left ? left : sizeof flow->frame - flow->frame_filled);
        (left ? parse_payload : parse_header)(flow, data, part);
    }
}

bool tcp_receive(struct rail *rail)
{
    struct flow *flow = flow_of(rail);
    struct peer *peer = rail->peer;
    struct flows *flows = &peer->engine->links->flows;
    size_t left = payload_left(flow);
    char *buffer = left ? channel_buffer(peer, &flow->frame, flow->frame.payload - left) : NULL;
    ssize_t received;
    if (buffer) { /* read no further than the next header, so that its payload can go in place too */
        struct iovec parts[] = {{buffer, left}, {flows->inbox, sizeof flow->frame}};
        received = recvmsg(flow->socket.fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
    } else {
        received = recv(flow->socket.fd, flows->inbox, sizeof flows->inbox, 0);
    }
    if (received < 0 && errno == EAGAIN)
        return false;

    if (received < 0 && errno == EFAULT) {
        peer_drop(peer, TUTTI_ERR_SYSTEM, "a receive buffer is not writable");
    } else if (received <= 0) {
        const char *cause = !received || errno == ECONNRESET ? "its connection was reset" : "its packets get no answer";
        bool is_replaced = flow->conn && flow->conn->open; /* the peer has switched to the flow's next connection */
        rail_break(rail, is_replaced ? NULL : cause);
    } else {
        size_t placed = buffer ? min_size(left, (size_t)received) : 0;
        rail->received += (size_t)received;
        if (placed) {
            rails_watch(peer); /* the arbiter adds flows at its checks, even if it only receives */
            parse_payload(flow, NULL, placed);
        }
        parse(flow, flows->inbox, (size_t)received - placed);
        channel_end_batch(peer);
    }
    return true;
}

static void on_ready(struct descriptor *socket, uint32_t events)
{
    struct rail *rail = &container_of(socket, struct flow, socket)->rail;
    if ((events & EPOLLOUT) && tcp_flush(rail))
        protocol_progress(rail->peer);
    if ((events & ~EPOLLOUT) && rail->state != RAIL_DOWN)
        tcp_receive(rail);
}

bool tcp_poll(struct engine *engine)
{
    if (engine->links->flows.polled_count > POLLED_DIRECTLY)
        return loop_dispatch(engine, LOOP_DATA);
    struct rail *rails[POLLED_DIRECTLY]; /* a copy, since a frame on one flow may close another */
    int count = 0;
    list_for_each(struct flow, flow, &engine->links->flows.polled, in_polled)
        rails[count++] = &flow->rail;
    bool moved = false;
    for (int i = 0; i < count; i++) {
        moved |= tcp_flush(rails[i]);
        moved |= rails[i]->state != RAIL_DOWN && tcp_receive(rails[i]);
    }
    return moved;
}

size_t tcp_backlog(struct rail *rail)
{
    int bytes = 0;
    ioctl(flow_of(rail)->socket.fd, SIOCOUTQ, &bytes);
    return (size_t)bytes;
}

/* tcpi_probes counts unanswered zero-window probes. A live kernel may skip one of those, but not two in a row. */
struct rail_health tcp_health(struct rail *rail)
{
    struct tcp_info info = {0};
    getsockopt(flow_of(rail)->socket.fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return (struct rail_health){info.tcpi_min_rtt * 0.5e-6, info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2};
}

void tcp_disconnect(struct rail *rail, bool discards)
{
    struct flow *flow = flow_of(rail);
    if (discards)
        setsockopt(flow->socket.fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    descriptor_close(&flow->socket);
    rail->peer->engine->links->flows.polled_count -= !list_is_empty(&flow->in_polled);
    list_remove(&flow->in_polled);
}

/* A conn's TCP_USER_TIMEOUT would also drop a peer that is merely not reading, so only keepalive is left on. From Linux
 * 6.15, TCP_RTO_MAX_MS makes the kernel retransmit each second, which shortens the pause after a link heals. */
static void set_timeouts(int fd)
{
    enum { RTO_MAX_MS = 44 };
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){0}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){3}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, RTO_MAX_MS, &(int){1000}, sizeof(int));
}

/* BBR does not slow down for a loss, so several flows on one path keep overflowing a short queue, and the whole channel
 * waits for each lost packet. CUBIC may be restricted, but any user may choose Reno. */
static void avoid_bbr(int fd)
{
    char name[16] = "";
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name - 1});
    if (strcmp(name, "bbr") == 0 && setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "cubic", strlen("cubic")) != 0)
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
}

bool tcp_attach(struct flow *flow, int fd, uint64_t connection, bool shares_path)
{
    struct engine *engine = flow->rail.peer->engine;
    rail_close(&flow->rail);
    if (!descriptor_open(engine, &flow->socket, fd))
        return false;
    flow->written = flow->frame_filled = 0;
    list_init(&flow->in_polled);
    if (!watch(flow)) {
        descriptor_close(&flow->socket);
        peer_drop(flow->rail.peer, TUTTI_ERR_SYSTEM, TEXT("cannot watch a socket: %m"));
        return false;
    }
    if (!flow->rail.peer->arena) {
        set_timeouts(fd);
        if (shares_path)
            avoid_bbr(fd);
        list_append(&engine->links->flows.polled, &flow->in_polled);
        engine->links->flows.polled_count++;
        engine->has_sockets = true;
        engine_wake(engine); /* a sleeper may not be watching sockets yet */
    }
    rail_connect(&flow->rail, connection);
    return true;
}
