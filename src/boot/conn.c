/* The handshake is three messages of fixed size: the dialler's greeting, the listener's greeting with its proof, and
 * the dialler's proof. A proof is a MAC of both greetings, each of which has a fresh nonce, and of the prover's role.
 * On a Unix socket, the kernel also says whose the other process is. */
#include "boot/conn.h"

#include "boot/boot.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

/* A connection that has not proved itself is dropped after this long, or to make room for a newer one. A member that
 * is dropped dials again. */
static const double handshake_seconds = 10;
enum { MAX_HANDSHAKES = 256 };

/* A path that answers nothing for this long is broken. */
enum { KEEPALIVE_IDLE_SECONDS = 2, SILENCE_MILLISECONDS = 4500 };

enum { MAGIC = 0x54555454, DEFAULT_MESSAGE_LIMIT = 4096 };

struct hello {
    uint32_t magic;
    uint16_t version; /* these two stay as they are in every version */
    uint16_t purpose;
    uint64_t key;
    uint64_t process;
    unsigned char nonce[16];
};

struct answer {
    struct hello hello;
    unsigned char proof[PROOF_BYTES];
};

enum phase { CONNECTING, AWAIT_HELLO, AWAIT_ANSWER, AWAIT_PROOF, AWAIT_LENGTH, AWAIT_MESSAGE, FLUSHING };
enum role { CLIENT, SERVER };

struct connection {
    struct conn conn;
    struct descriptor socket;
    struct timer timer;
    struct list in_list;
    enum phase phase;
    struct hello hellos[2]; /* by role */

    union {
        struct hello hello;
        struct answer answer;
        unsigned char proof[PROOF_BYTES];
        uint32_t length;
    } fixed;
    char *message;
    size_t expected, received;

    char *output;
    size_t output_bytes, written;
    int output_fd;
};

static bool prove(const struct connection *c, enum role role, unsigned char proof[PROOF_BYTES])
{
    unsigned char transcript[sizeof c->hellos + 1] = {(unsigned char)role};
    memcpy(transcript + 1, c->hellos, sizeof c->hellos);
    return key_prove(c->conn.engine, c->conn.key, c->conn.local, transcript, sizeof transcript, proof);
}

static bool is_proven(const struct connection *c, enum role role, const unsigned char proof[PROOF_BYTES])
{
    unsigned char expected[PROOF_BYTES];
    return prove(c, role, expected) && crypto_verify_32(proof, expected) == 0;
}

static struct ucred credentials_of(const struct connection *c)
{
    struct ucred other = {0, (uid_t)-1, (gid_t)-1};
    getsockopt(c->socket.fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other});
    return other;
}

static bool is_other_user(const struct connection *c, const struct key *key)
{
    return c->conn.local && !key->admits_other_users && credentials_of(c).uid != geteuid();
}

static bool uses_key_file(const struct connection *c)
{
    return !c->conn.local && c->conn.key->needs_file;
}

static void note_refusal(const struct connection *c, const char *who)
{
    char ip[INET6_ADDRSTRLEN];
    snprintf(c->conn.engine->boot->conns.last_refusal, sizeof c->conn.engine->boot->conns.last_refusal, "%s by %s",
             c->conn.local ? "its own host" : address_ip_text(&c->conn.ip, ip), who);
}

/* The job must outlive a stranger's call, so this side only warns. A rank of this host will be back on the Unix
 * socket, which needs no file. */
static void note_other_key_file(const struct connection *c)
{
    struct engine *engine = c->conn.engine;
    char who[ERROR_BYTES / 4 * 3] = "a process that was refused: ";
    key_describe_file(engine, who, sizeof who);
    note_refusal(c, who);
    struct in6_addr own = conn_own_ip(&c->conn);
    if (IN6_ARE_ADDR_EQUAL(&own, &c->conn.ip))
        return;
    if (!engine->boot->conns.has_warned)
        log_later(LOG_WARN, "this job was called from %s", engine->boot->conns.last_refusal);
    engine->boot->conns.has_warned = true;
    engine->boot->conns.key_file_refusals += key_file_has_failed(engine);
}

static void move_to(struct connection *c, struct list *list)
{
    if (!c->conn.open && !c->conn.handler && !list_is_empty(&c->in_list))
        c->conn.engine->boot->conns.unproven_count--;
    list_remove(&c->in_list);
    if (list)
        list_append(list, &c->in_list);
}

static void destroy(struct connection *c)
{
    move_to(c, NULL);
    descriptor_close(&c->socket);
    descriptor_close(&c->conn.passed);
    timer_cancel(&c->timer);
    free(c->message);
    free(c->output);
    free(c);
}

static void end(struct connection *c, enum conn_error reason)
{
    c->conn.reason = reason;
    if (c->conn.handler && c->phase != FLUSHING)
        c->conn.handler(&c->conn, NULL, 0);
    else
        destroy(c);
}

static void on_ready(struct descriptor *socket, uint32_t events);

static void time_out(struct timer *timer)
{
    struct connection *c = container_of(timer, struct connection, timer);
    int error = c->conn.error;
    union socket_address peer;
    if (error == ETIMEDOUT && c->phase == CONNECTING &&
        !getpeername(c->socket.fd, &peer.any, &(socklen_t){sizeof peer}))
        on_ready(&c->socket, EPOLLOUT); /* it was this process that was stopped or starved */
    else
        end(c, error == ECONNREFUSED ? CONN_REFUSED : error == EAGAIN ? CONN_DROPPED : CONN_UNREACHABLE);
}

union passed_fd {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
};

static void flush(struct connection *c)
{
    struct iovec part = {c->output + c->written, c->output_bytes - c->written};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    union passed_fd control = {.room = {0}};
    if (c->output_fd >= 0) {
        control.header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), &c->output_fd, sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    ssize_t written = sendmsg(c->socket.fd, &message, MSG_NOSIGNAL);
    if (written > 0) {
        c->written += (size_t)written;
        c->output_fd = -1;
    } else if (errno != EAGAIN) {
        c->written = c->output_bytes;
        shutdown(c->socket.fd, SHUT_RDWR); /* the reading side reports it, after what has already come */
    }
    if (c->written == c->output_bytes)
        c->written = c->output_bytes = 0;
    descriptor_watch(&c->socket, LOOP_CONTROL, c->output_bytes ? EPOLLIN | EPOLLOUT : EPOLLIN, on_ready);
}

static void enqueue(struct connection *c, const void *data, size_t bytes)
{
    char *output = bytes ? realloc(c->output, c->output_bytes + bytes) : NULL;
    if (output) {
        memcpy(output + c->output_bytes, data, bytes);
        c->output = output;
        c->output_bytes += bytes;
    } else if (bytes) {
        shutdown(c->socket.fd, SHUT_RDWR);
    }
}

static void expect(struct connection *c, enum phase phase, size_t bytes)
{
    c->phase = phase;
    c->expected = bytes;
    c->received = 0;
}

static struct hello *make_hello(struct connection *c, enum role role, unsigned purpose, uint64_t key)
{
    struct hello *hello = &c->hellos[role];
    *hello = (struct hello){MAGIC, WIRE_VERSION, (uint16_t)purpose, key, c->conn.engine->self->process, {0}};
    randombytes_buf(hello->nonce, sizeof hello->nonce);
    return hello;
}

static void resume_handshake(struct timer *timer);

static bool awaits_key_file(struct connection *c, const struct key *key)
{
    bool awaits = key && key_awaits_file(c->conn.engine, key, c->conn.local);
    if (awaits)
        timer_set(c->conn.engine, &c->timer, 0, resume_handshake);
    return awaits;
}

/* A caller that is refused still gets an answer, so that it can say why: with a proof of zeros or, if only the key file
 * is lacking here, a false one. */
static void handle_hello(struct connection *c)
{
    const struct hello *theirs = memcpy(&c->hellos[CLIENT], &c->fixed, sizeof *theirs);
    if (theirs->magic != MAGIC) {
        destroy(c);
        return;
    }
    const struct key *key = key_find(c->conn.engine, theirs->key);
    if (awaits_key_file(c, key))
        return;
    struct answer answer = {*make_hello(c, SERVER, theirs->purpose, theirs->key), {0}};
    if (theirs->version != WIRE_VERSION)
        note_refusal(c, "a version of Tutti that cannot talk to this one");
    else if (!key && theirs->purpose == CONN_BOOTSTRAP)
        note_refusal(c, "a process with another secret, so it is another job's, or TUTTI_SECRET differs");
    else if (key && theirs->purpose < CONN_PURPOSES && !is_other_user(c, key))
        c->conn.key = key;
    if (c->conn.key && !prove(c, SERVER, answer.proof))
        memset(answer.proof, 0xff, sizeof answer.proof);
    enqueue(c, &answer, sizeof answer);
    flush(c);
    if (c->conn.key)
        expect(c, AWAIT_PROOF, sizeof c->fixed.proof);
    else
        destroy(c);
}

static void handle_answer(struct connection *c)
{
    const struct hello *theirs = memcpy(&c->hellos[SERVER], &c->fixed, sizeof *theirs);
    if (theirs->magic != MAGIC || (c->conn.remote && theirs->process != c->conn.remote)) {
        end(c, CONN_WRONG_PROCESS);
    } else if (theirs->version != WIRE_VERSION) {
        end(c, CONN_OTHER_VERSION);
    } else if (is_other_user(c, c->conn.key)) {
        end(c, CONN_OTHER_USER);
    } else if (awaits_key_file(c, c->conn.key)) {
        return;
    } else if (!is_proven(c, SERVER, c->fixed.answer.proof)) {
        bool blames_file = uses_key_file(c) && !sodium_is_zero(c->fixed.answer.proof, PROOF_BYTES);
        if (blames_file) { /* a false proof in return lets the listener say why, too */
            enqueue(c, (unsigned char[PROOF_BYTES]){0}, PROOF_BYTES);
            flush(c);
        }
        end(c, blames_file ? CONN_OTHER_FILE : CONN_DENIED);
    } else {
        prove(c, CLIENT, c->fixed.proof);
        enqueue(c, c->fixed.proof, sizeof c->fixed.proof);
        flush(c);
        c->conn.remote = theirs->process;
        c->conn.open = true;
        expect(c, AWAIT_LENGTH, sizeof c->fixed.length);
        c->conn.handler(&c->conn, &c->fixed, 0);
    }
}

static void resume_handshake(struct timer *timer)
{
    struct connection *c = container_of(timer, struct connection, timer);
    if (c->phase == AWAIT_HELLO)
        timer_set(timer->engine, timer, handshake_seconds, time_out);
    (c->phase == AWAIT_HELLO ? handle_hello : handle_answer)(c);
}

static void handle_proof(struct connection *c)
{
    conn_handler *server = c->conn.engine->boot->conns.servers[c->hellos[CLIENT].purpose];
    if (!server || !is_proven(c, CLIENT, c->fixed.proof)) {
        if (server && uses_key_file(c))
            note_other_key_file(c);
        destroy(c);
        return;
    }
    move_to(c, &c->conn.engine->boot->conns.others);
    timer_cancel(&c->timer);
    c->conn.handler = server;
    c->conn.remote = c->hellos[CLIENT].process;
    c->conn.open = true;
    expect(c, AWAIT_LENGTH, sizeof c->fixed.length);
}

static void handle_length(struct connection *c)
{
    size_t length = c->fixed.length;
    if (length == 0 || length > c->conn.message_limit || !(c->message = malloc(length)))
        end(c, CONN_DROPPED);
    else
        expect(c, AWAIT_MESSAGE, length);
}

static void handle_message(struct connection *c)
{
    char *message = c->message;
    size_t bytes = c->expected;
    c->message = NULL;
    expect(c, AWAIT_LENGTH, sizeof c->fixed.length);
    c->conn.handler(&c->conn, message, bytes);
    free(message);
}

/* Reads no further than the piece that it expects, since a link may take over what follows. */
static void receive(struct connection *c)
{
    struct iovec part = {(c->message ? c->message : (char *)&c->fixed) + c->received, c->expected - c->received};
    union passed_fd control = {.room = {0}};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    if (c->conn.open && c->conn.local) {
        message.msg_control = &control;
        message.msg_controllen = CMSG_LEN(sizeof(int));
    }
    ssize_t received = recvmsg(c->socket.fd, &message, MSG_CMSG_CLOEXEC);
    if (received < 0 && errno == EAGAIN)
        return;
    if (received <= 0) {
        c->conn.error = received < 0 ? errno : 0;
        end(c, received == 0 || errno == ECONNRESET ? CONN_DROPPED : CONN_UNREACHABLE);
        return;
    }
    if (message.msg_controllen >= CMSG_LEN(sizeof(int)) && control.header.cmsg_type == SCM_RIGHTS) {
        int fd;
        memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
        descriptor_close(&c->conn.passed);
        descriptor_open(c->conn.engine, &c->conn.passed, fd);
    }
    static void (*const handle[])(struct connection *) = {
        [AWAIT_HELLO] = handle_hello,   [AWAIT_ANSWER] = handle_answer,   [AWAIT_PROOF] = handle_proof,
        [AWAIT_LENGTH] = handle_length, [AWAIT_MESSAGE] = handle_message,
    };
    c->received += (size_t)received;
    if (c->received == c->expected)
        handle[c->phase](c);
}

static void finish_connecting(struct connection *c)
{
    getsockopt(c->socket.fd, SOL_SOCKET, SO_ERROR, &c->conn.error, &(socklen_t){sizeof(int)});
    if (c->conn.error) {
        time_out(&c->timer);
        return;
    }
    timer_cancel(&c->timer); /* the other side may be stopped, and answer in an hour */
    c->conn.connected = true;
    enqueue(c, &c->hellos[CLIENT], sizeof(struct hello));
    flush(c);
    expect(c, AWAIT_ANSWER, sizeof c->fixed.answer);
}

static void on_ready(struct descriptor *socket, uint32_t events)
{
    struct connection *c = container_of(socket, struct connection, socket);
    if (c->phase == CONNECTING) {
        finish_connecting(c);
        return;
    }
    if (c->output_bytes)
        flush(c);
    if (c->phase == FLUSHING) {
        if (!c->output_bytes || (events & EPOLLIN))
            destroy(c);
    } else if (events & ~EPOLLOUT) {
        receive(c);
    }
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

static struct connection *create(struct engine *engine, int fd, const union socket_address *address)
{
    int error = errno;
    struct connection *c = calloc(1, sizeof *c);
    if (!c) {
        close(fd);
        return NULL;
    }
    list_init(&c->in_list);
    c->output_fd = -1;
    c->conn.engine = engine;
    c->conn.message_limit = DEFAULT_MESSAGE_LIMIT;
    c->conn.local = address->any.sa_family == AF_UNIX;
    if (!descriptor_open(engine, &c->socket, fd)) {
        c->conn.error = error;
    } else if (!c->conn.local) {
        c->conn.ip = address_from_socket(address);
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
        set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS);
        set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
        set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, SILENCE_MILLISECONDS);
    }
    return c;
}

/* The port is left to connect(), which can use one for many destinations. */
static bool bind_source(int fd, const struct in6_addr *source)
{
    union socket_address address;
    set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    return bind(fd, &address.any, address_to_socket(source, 0, &address)) == 0;
}

struct conn *conn_connect(struct engine *engine, const struct conn_params *params, conn_handler *handler, void *owner)
{
    static const double connect_seconds = 2.5; /* time for the kernel to send its SYN twice */
    union socket_address copy;
    memcpy(&copy, params->address, min_size(params->length, sizeof copy));
    struct connection *c =
        create(engine, socket(copy.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), &copy);
    if (!c)
        return NULL;
    list_append(&engine->boot->conns.others, &c->in_list);
    c->conn.key = params->key;
    c->conn.remote = params->expected;
    c->conn.handler = handler;
    c->conn.owner = owner;
    make_hello(c, CLIENT, params->purpose, params->key->id);
    if (!c->conn.error && params->source && !bind_source(c->socket.fd, params->source))
        c->conn.error = errno;
    if (!c->conn.error && connect(c->socket.fd, params->address, params->length) != 0 && errno != EINPROGRESS)
        c->conn.error = errno;
    timer_set(engine, &c->timer, c->conn.error ? 0 : connect_seconds, time_out);
    if (!c->conn.error) {
        c->conn.error = ETIMEDOUT;
        descriptor_watch(&c->socket, LOOP_CONTROL, EPOLLOUT, on_ready);
    }
    return &c->conn;
}

struct in6_addr conn_own_ip(const struct conn *conn)
{
    union socket_address own = {0};
    getsockname(container_of(conn, struct connection, conn)->socket.fd, &own.any, &(socklen_t){sizeof own});
    return address_from_socket(&own);
}

pid_t conn_pid(const struct conn *conn)
{
    return credentials_of(container_of(conn, struct connection, conn)).pid;
}

void conn_send(struct conn *conn, const void *head, size_t head_bytes, const void *tail, size_t tail_bytes, int fd)
{
    struct connection *c = container_of(conn, struct connection, conn);
    uint32_t length = (uint32_t)(head_bytes + tail_bytes);
    enqueue(c, &length, sizeof length);
    enqueue(c, head, head_bytes);
    enqueue(c, tail, tail_bytes);
    c->output_fd = fd;
    flush(c);
}

void conn_close(struct conn *conn)
{
    if (!conn)
        return;
    struct connection *c = container_of(conn, struct connection, conn);
    if (!conn->open || !c->output_bytes) {
        destroy(c);
        return;
    }
    c->phase = FLUSHING;
    move_to(c, &conn->engine->boot->conns.flushing);
}

int conn_detach(struct conn *conn)
{
    struct connection *c = container_of(conn, struct connection, conn);
    int fd = c->output_bytes ? -1 : descriptor_release(&c->socket);
    destroy(c);
    return fd;
}

static void drop_oldest_unproven(struct engine *engine)
{
    destroy(container_of(engine->boot->conns.unproven.next, struct connection, in_list));
}

static void on_accept(struct descriptor *socket, uint32_t events);

static void resume_listening(struct timer *backoff)
{
    descriptor_watch(&container_of(backoff, struct listener, backoff)->socket, LOOP_CONTROL, EPOLLIN, on_accept);
}

static void on_accept(struct descriptor *socket, uint32_t events)
{
    struct engine *engine = socket->engine;
    static atomic_bool warned;
    (void)events;
    union socket_address address = {0};
    int fd = accept4(socket->fd, &address.any, &(socklen_t){sizeof address}, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
        if (engine->boot->conns.unproven_count > 0) {
            drop_oldest_unproven(engine);
            return;
        }
        if (!atomic_exchange(&warned, true))
            log_later(LOG_WARN, "cannot accept a connection: %m; raise the limit with ulimit -n");
        descriptor_watch(socket, LOOP_CONTROL, 0, on_accept);
        timer_set(engine, &container_of(socket, struct listener, socket)->backoff, 0.1, resume_listening);
    }
    struct connection *c = fd < 0 ? NULL : create(engine, fd, &address);
    if (!c)
        return;
    list_append(&engine->boot->conns.unproven, &c->in_list);
    expect(c, AWAIT_HELLO, sizeof c->fixed.hello);
    descriptor_watch(&c->socket, LOOP_CONTROL, EPOLLIN, on_ready);
    timer_set(engine, &c->timer, handshake_seconds, time_out);
    if (++engine->boot->conns.unproven_count > MAX_HANDSHAKES)
        drop_oldest_unproven(engine);
}

static bool listener_open(struct engine *engine, struct listener *listener, struct sockaddr *address, socklen_t length)
{
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (!descriptor_open(engine, &listener->socket, fd))
        return false;
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->sa_family == AF_INET6)
        set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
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

void conns_serve(struct engine *engine, enum conn_purpose purpose, conn_handler *handler)
{
    engine->boot->conns.servers[purpose] = handler;
}

bool conns_are_flushing(struct engine *engine)
{
    return !list_is_empty(&engine->boot->conns.flushing);
}

const char *conns_last_refusal(struct engine *engine)
{
    return *engine->boot->conns.last_refusal ? engine->boot->conns.last_refusal : NULL;
}

unsigned conns_count_own_refusals(struct engine *engine)
{
    return engine->boot->conns.key_file_refusals;
}

void conns_close(struct engine *engine)
{
    struct list *lists[] = {&engine->boot->conns.unproven, &engine->boot->conns.flushing, &engine->boot->conns.others};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_for_each(struct connection, c, lists[i], in_list)
            destroy(c);
    listener_close(&engine->boot->conns.tcp);
}
