#include "boot/listener.h"

#include "boot/boot.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

static const double listener_backoff_seconds = 0.1;

/* All ranks call a bootstrap's root at once, and it holds each until that has attached to its parent. While it is busy
 * with this many, the rest wait in the kernel's backlog. They are let in slowly even then, since one may be for a
 * parent in this process. A handshake counts only while it is new, or strangers who say nothing could keep the ranks
 * out. */
enum { MAX_ADMITTED = 16 };
static const double admission_seconds = 0.002;

static void on_accept(struct descriptor *socket, uint32_t events);

static void resume_listening(struct timer *backoff)
{
    struct descriptor *socket = &container_of(backoff, struct listener, backoff)->socket;
    if (!descriptor_watch(socket, LOOP_CONTROL, EPOLLIN, on_accept))
        timer_set(socket->engine, backoff, listener_backoff_seconds, resume_listening);
}

static void pause_listening(struct descriptor *socket, double seconds)
{
    descriptor_watch(socket, LOOP_CONTROL, 0, on_accept);
    timer_set(socket->engine, &container_of(socket, struct listener, socket)->backoff, seconds, resume_listening);
}

static void on_accept(struct descriptor *socket, uint32_t events)
{
    struct engine *engine = socket->engine;
    static atomic_bool warned;
    (void)events;
    union socket_address address = {0};
    int fd = accept4(socket->fd, &address.any, &(socklen_t){sizeof address}, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
        if (conns_limit_handshakes(engine, 0))
            return;
        if (!engine->boot->conns.starved_since)
            engine->boot->conns.starved_since = clock_now();
        if (!atomic_exchange(&warned, true))
            log_later(LOG_WARN, "cannot accept a connection: %m; raise the limit with ulimit -n");
        pause_listening(socket, listener_backoff_seconds);
    }
    if (fd >= 0 && conn_accept(engine, fd, &address.any) &&
        engine->boot->conns.redirected + conns_count_handshakes(engine, admission_seconds) >= MAX_ADMITTED)
        pause_listening(socket, admission_seconds);
}

static bool listener_open(struct engine *engine, struct listener *listener, struct sockaddr *address, socklen_t length)
{
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (!descriptor_open(engine, &listener->socket, fd))
        return false;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (address->sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, address, length) != 0 || listen(fd, SOMAXCONN) != 0 || getsockname(fd, address, &length) != 0) {
        int error = errno;
        listener_close(listener);
        errno = error;
        return false;
    }
    resume_listening(&listener->backoff);
    return true;
}

bool listener_open_local(struct engine *engine, struct listener *listener, uint64_t name)
{
    struct sockaddr_un address;
    return listener_open(engine, listener, (struct sockaddr *)&address, unix_address(name, &address));
}

bool listener_open_tcp(struct engine *engine, struct listener *listener, uint16_t *port)
{
    union socket_address both = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(*port)}};
    union socket_address v4_only = {.v4 = {.sin_family = AF_INET, .sin_port = htons(*port)}};
    if (listener_open(engine, listener, &both.any, sizeof both.v6))
        *port = ntohs(both.v6.sin6_port);
    else if (errno != EADDRINUSE && listener_open(engine, listener, &v4_only.any, sizeof v4_only.v4))
        *port = ntohs(v4_only.v4.sin_port);
    return descriptor_is_open(&listener->socket);
}

void listener_close(struct listener *listener)
{
    descriptor_close(&listener->socket);
    timer_cancel(&listener->backoff);
}

tutti_status conns_listen_on_network(struct engine *engine)
{
    if (engine->self->addresses.port || engine->settings.transports == TRANSPORT_SHM)
        return TUTTI_OK;
    struct port_range range = engine->settings.port_range;
    uint64_t count = (uint64_t)(range.last - range.first) + 1;
    for (uint64_t i = 0; i < count; i++) {
        uint16_t port = (uint16_t)((uint64_t)range.first + (engine->self->process % count + i) % count);
        if (listener_open_tcp(engine, &engine->boot->conns.tcp, &port)) {
            engine->self->addresses.port = port;
            return TUTTI_OK;
        }
    }
    if (!range.first)
        return fail(TUTTI_ERR_SYSTEM, "cannot listen on TCP: %m");
    return fail(TUTTI_ERR_SETTING,
                "TUTTI_PORT_RANGE is %d-%d, but none of those can be had, and each process needs one: %m", range.first,
                range.last);
}
