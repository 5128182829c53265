/* The system calls on sockets, all of them nonblocking. */
#include "connection.h"
#include "faults.h"
#include "host.h"
#include "memory.h"

#include <errno.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { RTO_MAX_MS = 44 }; /* TCP's option, from Linux 6.15 */

static uint32_t socket_events(const struct file *file)
{
    const struct socket *socket = (const struct socket *)file;
    if (socket->is_datagram || socket->state == SOCKET_LISTENING)
        return socket->datagrams || !list_is_empty(&socket->backlog) ? EPOLLIN : 0;
    if (socket->state == SOCKET_DEAD || socket->is_shut)
        return EPOLLIN | EPOLLOUT | EPOLLHUP | (socket->error ? EPOLLERR : 0);
    return (connection_readable(socket) || connection_is_ended(socket) ? EPOLLIN : 0) |
           (connection_writable(socket) ? EPOLLOUT : 0);
}

static void socket_close(struct file *file)
{
    file->owner->traffic.connections -= ((struct socket *)file)->is_counted;
    connection_close((struct socket *)file);
}

static void count_connection(struct socket *socket)
{
    struct traffic_count *traffic = &this_thread->process->traffic;
    socket->is_counted = true;
    traffic->most_connections = max_size(traffic->most_connections, ++traffic->connections);
}

static const struct file_type socket_type = {socket_events, socket_close};

static struct socket *begin_call(int fd)
{
    system_call();
    return file_at(fd, &socket_type);
}

static int take_error(struct socket *socket)
{
    int error = socket->error;
    socket->error = 0;
    return error;
}

/* ---- Addresses. A host has only IPv4 ones, and an IPv6 socket is a listener for both families. ---- */

static struct endpoint read_address(int own_host, const void *address, socklen_t length)
{
    const struct sockaddr_in *v4 = address;
    if (v4->sin_family == AF_INET)
        return (struct endpoint){host_at(ntohl(v4->sin_addr.s_addr), own_host), ntohl(v4->sin_addr.s_addr),
                                 ntohs(v4->sin_port)};
    if (v4->sin_family == AF_INET6)
        return (struct endpoint){own_host, INADDR_ANY, ntohs(((const struct sockaddr_in6 *)address)->sin6_port)};
    uint64_t hash = 0;
    for (size_t i = offsetof(struct sockaddr_un, sun_path); i < length; i++)
        hash = hash_mix(hash, ((const unsigned char *)address)[i]);
    return (struct endpoint){own_host, .port = hash};
}

static int write_address(const struct socket *socket, struct endpoint endpoint, void *address, socklen_t *length)
{
    struct sockaddr_in v4 = {(sa_family_t)socket->family, htons((uint16_t)endpoint.port), {htonl(endpoint.ip)}};
    struct sockaddr_in6 v6 = {AF_INET6, v4.sin_port, .sin6_addr.s6_addr32 = {0, 0, htonl(0xffff), v4.sin_addr.s_addr}};
    socklen_t bytes = socket->family == AF_INET6  ? sizeof v6
                      : socket->family == AF_INET ? sizeof v4
                                                  : sizeof v4.sin_family;
    memcpy(address, socket->family == AF_INET6 ? (void *)&v6 : &v4, min_size(bytes, *length));
    *length = bytes;
    return 0;
}

int __wrap_getsockname(int fd, struct sockaddr *address, socklen_t *length)
{
    struct socket *socket = begin_call(fd);
    return socket ? write_address(socket, socket->own, address, length) : -1;
}

int __wrap_getpeername(int fd, struct sockaddr *address, socklen_t *length)
{
    struct socket *socket = begin_call(fd);
    if (!socket)
        return -1;
    return socket->state == SOCKET_OPEN ? write_address(socket, socket->far, address, length) : system_error(ENOTCONN);
}

/* ---- Opening and closing ---- */

int __wrap_socket(int family, int type, int protocol)
{
    system_call();
    if (faults_deny(RESOURCE_DESCRIPTORS) || faults_deny(RESOURCE_BUFFERS))
        return -1;
    struct socket *socket = socket_create(family, this_thread->process->host, this_thread->process->pid);
    socket->is_datagram = (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_DGRAM;
    return file_open(&socket->file, &socket_type);
}

int __wrap_bind(int fd, const struct sockaddr *address, socklen_t length)
{
    struct socket *socket = begin_call(fd);
    if (!socket)
        return -1;
    socket->own = read_address(socket->own.host, address, length);
    if (!socket->own.port)
        socket->own.port = host_take_port(socket->own.host);
    return socket_bind(socket) ? 0 : system_error(EADDRINUSE);
}

int __wrap_listen(int fd, int backlog)
{
    struct socket *socket = begin_call(fd);
    if (!socket)
        return -1;
    socket->state = SOCKET_LISTENING;
    return 0;
}

int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length)
{
    struct socket *socket = begin_call(fd);
    if (!socket || faults_deny(RESOURCE_BUFFERS))
        return -1;
    int host = socket->own.host;
    socket->far = read_address(host, address, length);
    if (!socket->own.port)
        socket->own =
            (struct endpoint){host, socket->far.host == host ? socket->far.ip : host_ip(host), host_take_port(host)};
    count_connection(socket);
    connection_open(socket);
    if (socket->state == SOCKET_OPEN)
        return 0;
    return system_error(socket->state == SOCKET_DEAD ? take_error(socket) : EINPROGRESS);
}

int __wrap_accept4(int fd, struct sockaddr *address, socklen_t *length, int flags)
{
    struct socket *listener = begin_call(fd);
    if (!listener || faults_deny(RESOURCE_DESCRIPTORS) || faults_deny(RESOURCE_BUFFERS))
        return -1;
    if (list_is_empty(&listener->backlog))
        return system_error(EAGAIN);
    struct socket *socket = container_of(listener->backlog.next, struct socket, in_backlog);
    list_remove(&socket->in_backlog);
    file_changed(&listener->file);
    count_connection(socket);
    write_address(socket, socket->far, address, length);
    return file_open(&socket->file, &socket_type);
}

int __wrap_shutdown(int fd, int how)
{
    struct socket *socket = begin_call(fd);
    assert(how == SHUT_RDWR);
    if (!socket)
        return -1;
    if (socket->state != SOCKET_OPEN)
        return system_error(ENOTCONN);
    socket->is_shut = socket->out.is_ended = true;
    connection_push(socket);
    return 0;
}

/* ---- Sending ---- */

static void append(struct stream *stream, const void *data, size_t bytes)
{
    if (stream->read == stream->written)
        stream->buffer_offset = stream->written;
    size_t used = stream->written - stream->buffer_offset;
    if (used + bytes > stream->capacity)
        stream->buffer = reallocate(stream->buffer, stream->capacity = 2 * (used + bytes));
    if (bytes)
        memcpy(stream->buffer + used, data, bytes);
    stream->written += bytes;
}

static void attach_file(struct stream *stream, const struct msghdr *message)
{
    int fd;
    memcpy(&fd, CMSG_DATA((struct cmsghdr *)message->msg_control), sizeof fd);
    assert(!stream->passed); /* the library awaits an answer before it passes another */
    stream->passed = file_at(fd, NULL);
    stream->passed_at = stream->written;
}

ssize_t __wrap_sendmsg(int fd, const struct msghdr *message, int flags)
{
    struct socket *socket = begin_call(fd);
    if (!socket || faults_deny(RESOURCE_BUFFERS))
        return -1;
    if (socket->state == SOCKET_DEAD || socket->is_shut)
        return system_error(socket->error ? take_error(socket) : EPIPE);
    size_t room = connection_writable(socket), start = socket->out.written;
    if (!room)
        return system_error(EAGAIN);
    if (message->msg_controllen)
        attach_file(&socket->out, message);
    for (const struct iovec *part = message->msg_iov; part < message->msg_iov + message->msg_iovlen; part++)
        append(&socket->out, part->iov_base, min_size(part->iov_len, start + room - socket->out.written));
    struct traffic_count *traffic = &this_thread->process->traffic;
    traffic->messages++;
    traffic->bytes += socket->out.written - start;
    socket->out.depth = traffic->depth + 1;
    if (socket->out.written > start)
        connection_push(socket);
    return (ssize_t)(socket->out.written - start);
}

ssize_t __wrap_send(int fd, const void *data, size_t bytes, int flags)
{
    struct iovec whole = {(void *)data, bytes};
    return __wrap_sendmsg(fd, &(struct msghdr){.msg_iov = &whole, .msg_iovlen = 1}, flags);
}

ssize_t __wrap_sendto(int fd, const void *data, size_t bytes, int flags, const struct sockaddr *to, socklen_t length)
{
    struct socket *socket = begin_call(fd);
    if (!socket || faults_deny(RESOURCE_BUFFERS))
        return -1;
    struct socket *receiver = socket_find(AF_UNIX, read_address(socket->own.host, to, length));
    if (!receiver)
        return system_error(ECONNREFUSED);
    receiver->datagrams++;
    file_changed(&receiver->file);
    return (ssize_t)bytes;
}

/* ---- Receiving ---- */

/* As in Linux, a passed file is dropped if the reader has no room for it, or no descriptor left. */
static void detach_file(struct stream *stream, struct msghdr *message, size_t room)
{
    struct file *file = stream->passed;
    stream->passed = NULL;
    if (room < CMSG_LEN(sizeof(int)) || faults_deny(RESOURCE_DESCRIPTORS)) {
        message->msg_flags |= MSG_CTRUNC;
        return;
    }
    int fd = file_open(file, file->type);
    struct cmsghdr *part = message->msg_control;
    *part = (struct cmsghdr){message->msg_controllen = CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(part), &fd, sizeof fd);
}

static ssize_t receive_datagram(struct socket *socket)
{
    if (!socket->datagrams)
        return system_error(EAGAIN);
    socket->datagrams--;
    file_changed(&socket->file);
    return 0;
}

/* Bytes that have arrived are read before an error is. */
ssize_t __wrap_recvmsg(int fd, struct msghdr *message, int flags)
{
    struct socket *socket = begin_call(fd);
    size_t control_room = message->msg_controllen;
    message->msg_controllen = 0;
    message->msg_flags = 0;
    if (!socket)
        return -1;
    if (socket->is_datagram)
        return receive_datagram(socket);
    if (!connection_readable(socket) && socket->error)
        return system_error(take_error(socket));
    if (!connection_readable(socket))
        return connection_is_ended(socket) ? 0 : system_error(EAGAIN);

    struct stream *in = &socket->peer->out;
    size_t start = in->read;
    for (const struct iovec *part = message->msg_iov; part < message->msg_iov + message->msg_iovlen; part++) {
        size_t bytes = min_size(part->iov_len, connection_readable(socket));
        if (bytes)
            memcpy(part->iov_base, in->buffer + (in->read - in->buffer_offset), bytes);
        in->read += bytes;
    }
    if (in->passed && in->passed_at < in->read)
        detach_file(in, message, control_room);
    this_thread->process->traffic.depth = max_size(this_thread->process->traffic.depth, in->depth);
    if (in->read == in->written) { /* a socket is never freed */
        free(in->buffer);
        in->buffer = NULL;
        in->capacity = 0;
    }
    file_changed(&socket->file);
    file_changed(&socket->peer->file);
    return (ssize_t)(in->read - start);
}

ssize_t __wrap_recv(int fd, void *data, size_t bytes, int flags)
{
    struct iovec whole = {data, bytes};
    return __wrap_recvmsg(fd, &(struct msghdr){.msg_iov = &whole, .msg_iovlen = 1}, flags);
}

/* ---- Options. Those that are not listed change nothing that is simulated. ---- */

static int *integer_option(struct socket *socket, int level, int name)
{
    struct socket_options *options = &socket->options;
    if (level != IPPROTO_TCP)
        return level == SOL_SOCKET && name == SO_KEEPALIVE ? &options->keeps_alive : NULL;
    switch (name) {
    case TCP_KEEPIDLE: return &options->keepalive_idle;
    case TCP_KEEPINTVL: return &options->keepalive_interval;
    case TCP_KEEPCNT: return &options->keepalive_count;
    case TCP_USER_TIMEOUT: return &options->user_timeout_ms;
    case RTO_MAX_MS: return host_has_new_kernel(socket->own.host) ? &options->longest_rto_ms : NULL;
    default: return NULL;
    }
}

int __wrap_setsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
    struct socket *socket = file_at(fd, &socket_type);
    if (!socket)
        return -1;
    int *option = integer_option(socket, level, name);
    if (option) {
        *option = *(const int *)value;
        if (option == &socket->options.keeps_alive || option == &socket->options.keepalive_idle)
            connection_restart_keepalive(socket);
    } else if (level == SOL_SOCKET && name == SO_LINGER) {
        const struct linger *linger = value;
        socket->options.resets_on_close = linger->l_onoff && !linger->l_linger;
    }
    return 0;
}

/* The caller's struct tcp_info may be the C library's, which is shorter than the kernel's. */
static void describe_tcp(const struct socket *socket, void *value, size_t capacity)
{
    struct tcp_info info = {.tcpi_retransmits = (uint8_t)socket->retransmits,
                            .tcpi_probes = (uint8_t)socket->probes,
                            .tcpi_min_rtt = (uint32_t)(2e6 * connections_latency())};
    memcpy(value, &info, min_size(sizeof info, capacity));
}

int __wrap_getsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
    struct socket *socket = file_at(fd, &socket_type);
    if (!socket)
        return -1;
    if (level == SOL_SOCKET && name == SO_ERROR)
        *(int *)value = take_error(socket);
    else if (level == SOL_SOCKET && name == SO_PEERCRED && socket->peer)
        *(struct ucred *)value = (struct ucred){socket->peer->pid, host_user(), 0};
    else if (level == IPPROTO_TCP && name == TCP_INFO)
        describe_tcp(socket, value, *length);
    else
        return system_error(ENOPROTOOPT);
    return 0;
}

int __wrap_ioctl(int fd, unsigned long request, int *bytes)
{
    struct socket *socket = file_at(fd, &socket_type);
    assert(request == SIOCINQ || request == SIOCOUTQ || request == SIOCOUTQNSD);
    if (!socket)
        return -1;
    if (request == SIOCINQ)
        *bytes = (int)connection_readable(socket);
    else if (request == SIOCOUTQ)
        *bytes = (int)(socket->out.written - min_size(socket->out.acknowledged, socket->out.written));
    else
        *bytes = 0; /* a send takes no more than the window has room for, so no byte waits unsent */
    return 0;
}
