/* What the kernels do for a stream socket, with no help from its process: TCP, and its Unix counterpart. */
#ifndef CONNECTION_H
#define CONNECTION_H

#include "files.h"

/* One direction of a connection. The bytes stay here until the receiver reads them, and packets carry only offsets. As
 * in TCP, the end of the stream counts as one more byte in `arrived` and `acknowledged`. */
struct stream {
    char *buffer;
    size_t buffer_offset, capacity;
    size_t written, arrived, acknowledged, read;
    size_t depth; /* of the last message, as in struct traffic_count */
    bool is_ended;
    struct file *passed; /* by SCM_RIGHTS, with the byte at `passed_at` */
    size_t passed_at;
};

struct socket {
    struct file file;
    int family;
    bool is_datagram, is_counted; /* the latter among its process's connections */
    enum { SOCKET_NEW, SOCKET_LISTENING, SOCKET_CONNECTING, SOCKET_HALF_OPEN, SOCKET_OPEN, SOCKET_DEAD } state;
    int error;
    int pid; /* of the process that has opened it, or its listener */

    struct endpoint {
        int host;
        uint32_t ip;
        uint64_t port; /* of a Unix socket, the hash of its name */
    } own, far;
    struct list in_bound;

    struct socket *peer, *listener;
    struct list backlog, in_backlog;
    struct stream out;
    bool is_shut, is_orphan; /* by shutdown(); by close() */
    int datagrams;           /* that wait. They only wake a sleeper, so their bytes are not kept. */

    struct socket_options {
        int keeps_alive, keepalive_idle, keepalive_interval, keepalive_count, user_timeout_ms, longest_rto_ms;
        bool resets_on_close;
    } options;

    /* connection.c's own. */
    struct event retransmission, keepalive;
    double unacknowledged_since, heard_at, last_arrival;
    int retransmits, probes;
};

/* Sets the least time that a packet takes, and the size of a socket's buffer. */
void connections_init(int host_count, double least_seconds, size_t buffer_bytes);

/* The least time that a packet takes. */
double connections_latency(void);

struct socket *socket_create(int family, int host, int pid);

/* Claims socket->own.port on its host. Returns false if that is taken. */
bool socket_bind(struct socket *socket);
struct socket *socket_find(int family, struct endpoint endpoint);

/* Starts to connect to socket->far. A Unix socket is open or dead on return. */
void connection_open(struct socket *socket);

/* Sends what has been added to socket->out, be it bytes or the end. */
void connection_push(struct socket *socket);

/* Does nothing unless the socket is open, and has asked for keepalive. */
void connection_restart_keepalive(struct socket *socket);

void connection_close(struct socket *socket);

size_t connection_readable(const struct socket *socket);
size_t connection_writable(const struct socket *socket);

/* Whether no more bytes will arrive. */
bool connection_is_ended(const struct socket *socket);

#endif
