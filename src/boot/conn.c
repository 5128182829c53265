/* The handshake is three messages of fixed size: the client's hello, the server's hello with its proof, and the
 * client's proof. A proof is a MAC of the prover's role and of both hellos, each of which has a fresh nonce. On a Unix
 * socket, SO_PEERCRED also gives the other side's user. */
#include "boot/conn.h"

#include "boot/boot.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

/* An incoming conn is dismissed if its handshake takes this long, or to make room for another. A real peer retries. */
static const double handshake_seconds = 10;
enum { MAX_HANDSHAKES = 256 };

/* TCP gives up on a peer that acknowledges nothing for SILENCE_MILLISECONDS. */
enum { KEEPALIVE_IDLE_SECONDS = 2, KEEPALIVE_PROBES = 3, SILENCE_MILLISECONDS = 4500 };

enum { MAGIC = 0x54555454, DEFAULT_MESSAGE_LIMIT = 4096 };

enum role { CLIENT, SERVER };

static bool prove(const struct conn *conn, enum role role, unsigned char proof[PROOF_BYTES])
{
    unsigned char transcript[sizeof conn->hellos + 1] = {(unsigned char)role};
    memcpy(transcript + 1, conn->hellos, sizeof conn->hellos);
    return key_prove(conn->engine, conn->key, conn->local, transcript, sizeof transcript, proof);
}

static bool is_proven(const struct conn *conn, enum role role, const unsigned char proof[PROOF_BYTES])
{
    unsigned char expected[PROOF_BYTES];
    return prove(conn, role, expected) && crypto_verify_32(proof, expected) == 0;
}

static struct ucred credentials_of(const struct conn *conn)
{
    struct ucred other = {0, (uid_t)-1, (gid_t)-1};
    getsockopt(conn->socket.fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other});
    return other;
}

pid_t conn_pid(const struct conn *conn)
{
    return credentials_of(conn).pid;
}

static bool is_other_user(const struct conn *conn, const struct key *key)
{
    return conn->local && !key->admits_other_users && credentials_of(conn).uid != geteuid();
}

static bool uses_key_file(const struct conn *conn)
{
    return !conn->local && conn->key->needs_file;
}

static void note_refusal(const struct conn *conn, const char *who)
{
    char ip[INET6_ADDRSTRLEN];
    snprintf(conn->engine->boot->conns.last_refusal, ERROR_BYTES, "%s by %s",
             conn->local ? "its own host" : address_ip_text(&conn->ip, ip), who);
}

/* Anybody can connect with a wrong key file, so the server only warns and the job goes on. A client on this host gets
 * no warning: it will retry on the Unix socket, which needs no key file. */
static void note_other_key_file(const struct conn *conn)
{
    struct engine *engine = conn->engine;
    char who[ERROR_BYTES / 4 * 3] = "a process that was refused: ";
    key_describe_file(engine, who, sizeof who);
    note_refusal(conn, who);
    struct in6_addr own = conn_own_ip(conn);
    if (IN6_ARE_ADDR_EQUAL(&own, &conn->ip))
        return;
    if (!engine->boot->conns.has_warned)
        log_later(LOG_WARN, "this job was contacted from %s", engine->boot->conns.last_refusal);
    engine->boot->conns.has_warned = true;
    engine->boot->conns.key_file_refusals += *engine->boot->keys.file.error != '\0';
}

static void destroy(struct conn *conn)
{
    list_remove(&conn->in_all);
    descriptor_close(&conn->socket);
    descriptor_close(&conn->passed);
    timer_cancel(&conn->timer);
    free(conn->message);
    free(conn->output);
    free(conn);
}

static bool is_own_limit(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS || error == ENOSPC;
}

static void end(struct conn *conn, enum conn_error reason)
{
    conn->error = conn->starved_by ? conn->starved_by : conn->error;
    conn->reason = is_own_limit(conn->error) ? CONN_STARVED : reason;
    if (conn->handler && conn->phase != CONN_FLUSHING)
        conn->handler(conn, NULL, 0);
    else
        destroy(conn);
}

/* A client that has the server's answer counts the conn as open, and may take its end for the server's exit. So it is
 * first sent a message of length 0, which it reads as CONN_DISMISSED. */
static void dismiss(struct conn *conn)
{
    if (conn->phase == CONN_AWAIT_PROOF)
        send(conn->socket.fd, &(uint32_t){0}, sizeof conn->fixed.length, MSG_NOSIGNAL);
    destroy(conn);
}

static void expire_handshake(struct timer *timer)
{
    dismiss(container_of(timer, struct conn, timer));
}

static void on_ready(struct descriptor *socket, uint32_t events);

static void time_out(struct timer *timer)
{
    struct conn *conn = container_of(timer, struct conn, timer);
    int error = conn->error;
    union socket_address peer;
    if (error == ETIMEDOUT && conn->phase == CONN_CONNECTING &&
        !getpeername(conn->socket.fd, &peer.any, &(socklen_t){sizeof peer}))
        on_ready(&conn->socket, EPOLLOUT); /* connected after all: this process was stopped or starved */
    else
        end(conn, error == ECONNREFUSED ? CONN_REFUSED : error == EAGAIN ? CONN_DROPPED : CONN_UNREACHABLE);
}

ssize_t send_with_fd(int socket, const void *data, size_t bytes, int fd, const struct datagram_peer *to)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    memcpy(control, &(struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}, sizeof(struct cmsghdr));
    memcpy(control + CMSG_LEN(0), &fd, sizeof fd);
    struct iovec part = {(void *)data, bytes};
    struct msghdr message = {to ? (void *)&to->name : NULL, to ? to->length : 0, &part, 1, control,
                             fd < 0 ? 0 : sizeof control};
    return sendmsg(socket, &message, MSG_NOSIGNAL);
}

/* The control buffer has no room for a second descriptor, so the kernel closes any more that were sent. */
ssize_t recv_with_fd(int socket, void *data, size_t bytes, int *fd, struct datagram_peer *from)
{
    struct ucred user = {.uid = (uid_t)-1};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof user) + CMSG_LEN(sizeof *fd)];
    size_t room = (from ? CMSG_SPACE(sizeof user) : 0) + (fd ? CMSG_LEN(sizeof *fd) : 0);
    struct iovec whole = {data, bytes};
    struct msghdr message = {from ? &from->name : NULL, from ? sizeof from->name : 0, &whole, 1, control, room};
    ssize_t received = recvmsg(socket, &message, MSG_CMSG_CLOEXEC | (from ? MSG_TRUNC : 0));
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); received >= 0 && part; part = CMSG_NXTHDR(&message, part)) {
        if (part->cmsg_type == SCM_CREDENTIALS && part->cmsg_len == CMSG_LEN(sizeof user))
            memcpy(&user, CMSG_DATA(part), sizeof user);
        else if (part->cmsg_type == SCM_RIGHTS && part->cmsg_len == CMSG_LEN(sizeof *fd) && fd)
            memcpy(fd, CMSG_DATA(part), sizeof *fd);
    }
    if (from)
        *from = (struct datagram_peer){from->name, message.msg_namelen, user.uid};
    return received;
}

static void flush(struct conn *conn)
{
    size_t left = conn->output_bytes - conn->written;
    ssize_t written = send_with_fd(conn->socket.fd, conn->output + conn->written, left, conn->output_fd, NULL);
    if (written > 0) {
        conn->written += (size_t)written;
        conn->output_fd = -1;
    } else if (errno != EAGAIN) {
        conn->starved_by = is_own_limit(errno) ? errno : conn->starved_by;
        conn->written = conn->output_bytes;
        shutdown(conn->socket.fd, SHUT_RDWR); /* receive() then reports the error, after any data that has arrived */
    }
    if (conn->written == conn->output_bytes)
        conn->written = conn->output_bytes = 0;
    descriptor_watch(&conn->socket, LOOP_CONTROL, conn->output_bytes ? EPOLLIN | EPOLLOUT : EPOLLIN, on_ready);
}

static void enqueue(struct conn *conn, const void *data, size_t bytes)
{
    char *output = bytes ? realloc(conn->output, conn->output_bytes + bytes) : NULL;
    if (output) {
        memcpy(output + conn->output_bytes, data, bytes);
        conn->output = output;
        conn->output_bytes += bytes;
    } else if (bytes) {
        conn->starved_by = ENOMEM;
        shutdown(conn->socket.fd, SHUT_RDWR);
    }
}

static void expect(struct conn *conn, enum conn_phase phase, size_t bytes)
{
    conn->phase = phase;
    conn->expected = bytes;
    conn->received = 0;
}

static struct conn_hello *make_hello(struct conn *conn, enum role role, unsigned purpose, uint64_t key)
{
    struct conn_hello *hello = &conn->hellos[role];
    *hello = (struct conn_hello){MAGIC, WIRE_VERSION, (uint16_t)purpose, key, conn->engine->self->process, {0}};
    randombytes_buf(hello->nonce, sizeof hello->nonce);
    return hello;
}

static void resume_handshake(struct timer *timer);

static bool awaits_key_file(struct conn *conn, const struct key *key)
{
    bool awaits = key && !conn->has_awaited_key_file && key_awaits_file(conn->engine, key, conn->local);
    conn->has_awaited_key_file |= awaits;
    if (awaits)
        timer_set(conn->engine, &conn->timer, 0, resume_handshake);
    return awaits;
}

/* A refused client still gets an answer, so that its error can say why. The proof is all zeros if the server rejects
 * the key, and all ones if the server only lacks its key file. */
static void handle_hello(struct conn *conn)
{
    const struct conn_hello *theirs = memcpy(&conn->hellos[CLIENT], &conn->fixed, sizeof *theirs);
    if (theirs->magic != MAGIC) {
        destroy(conn);
        return;
    }
    const struct key *key = key_find(conn->engine, theirs->key);
    if (awaits_key_file(conn, key))
        return;
    struct conn_answer answer = {*make_hello(conn, SERVER, theirs->purpose, theirs->key), {0}};
    if (theirs->version != WIRE_VERSION)
        note_refusal(conn, "a version of Tutti that cannot talk to this one");
    else if (!key && theirs->purpose == CONN_BOOTSTRAP)
        note_refusal(conn, "a process with another secret, so it is another job's, or TUTTI_SECRET differs");
    else if (key && theirs->purpose < CONN_PURPOSES && !is_other_user(conn, key))
        conn->key = key;
    if (conn->key && !prove(conn, SERVER, answer.proof))
        memset(answer.proof, 0xff, sizeof answer.proof);
    enqueue(conn, &answer, sizeof answer);
    flush(conn);
    if (conn->key)
        expect(conn, CONN_AWAIT_PROOF, sizeof conn->fixed.proof);
    else
        destroy(conn);
}

static void handle_answer(struct conn *conn)
{
    const struct conn_hello *theirs = memcpy(&conn->hellos[SERVER], &conn->fixed, sizeof *theirs);
    if (theirs->magic != MAGIC || (conn->remote && theirs->process != conn->remote)) {
        end(conn, CONN_WRONG_PROCESS);
    } else if (theirs->version != WIRE_VERSION) {
        end(conn, CONN_OTHER_VERSION);
    } else if (is_other_user(conn, conn->key)) {
        end(conn, CONN_OTHER_USER);
    } else if (awaits_key_file(conn, conn->key)) {
        return;
    } else if (!is_proven(conn, SERVER, conn->fixed.answer.proof)) {
        bool blames_file = uses_key_file(conn) && !sodium_is_zero(conn->fixed.answer.proof, PROOF_BYTES);
        if (blames_file) { /* send a wrong proof, so that the server can log the cause too */
            enqueue(conn, (unsigned char[PROOF_BYTES]){0}, PROOF_BYTES);
            flush(conn);
        }
        end(conn, blames_file ? CONN_OTHER_FILE : CONN_DENIED);
    } else {
        prove(conn, CLIENT, conn->fixed.proof);
        enqueue(conn, conn->fixed.proof, sizeof conn->fixed.proof);
        flush(conn);
        conn->remote = theirs->process;
        conn->open = true;
        expect(conn, CONN_AWAIT_LENGTH, sizeof conn->fixed.length);
        conn->handler(conn, &conn->fixed, 0);
    }
}

static void resume_handshake(struct timer *timer)
{
    struct conn *conn = container_of(timer, struct conn, timer);
    if (conn->phase == CONN_AWAIT_HELLO)
        timer_set(timer->engine, timer, handshake_seconds, expire_handshake);
    (conn->phase == CONN_AWAIT_HELLO ? handle_hello : handle_answer)(conn);
}

static void handle_proof(struct conn *conn)
{
    conn_handler *server = conn->engine->boot->conns.servers[conn->hellos[CLIENT].purpose];
    if (!server || !is_proven(conn, CLIENT, conn->fixed.proof)) {
        if (server && uses_key_file(conn))
            note_other_key_file(conn);
        destroy(conn);
        return;
    }
    timer_cancel(&conn->timer);
    conn->handler = server;
    conn->remote = conn->hellos[CLIENT].process;
    conn->open = true;
    expect(conn, CONN_AWAIT_LENGTH, sizeof conn->fixed.length);
}

static void handle_length(struct conn *conn)
{
    size_t length = conn->fixed.length;
    if (length == 0 || length > conn->message_limit) {
        end(conn, length ? CONN_DROPPED : CONN_DISMISSED);
    } else if (!(conn->message = malloc(length))) {
        conn->error = ENOMEM;
        end(conn, CONN_STARVED);
    } else {
        expect(conn, CONN_AWAIT_MESSAGE, length);
    }
}

static void handle_message(struct conn *conn)
{
    char *message = conn->message;
    size_t bytes = conn->expected;
    conn->message = NULL;
    expect(conn, CONN_AWAIT_LENGTH, sizeof conn->fixed.length);
    conn->handler(conn, message, bytes);
    free(message);
}

/* Never reads past the expected bytes: after conn_detach(), the rest of the stream belongs to a link. */
static void receive(struct conn *conn)
{
    char *into = (conn->message ? conn->message : (char *)&conn->fixed) + conn->received;
    int fd = -1, *wanted_fd = conn->open && conn->local ? &fd : NULL;
    ssize_t received = recv_with_fd(conn->socket.fd, into, conn->expected - conn->received, wanted_fd, NULL);
    if (received < 0 && errno == EAGAIN)
        return;
    if (received <= 0) {
        conn->error = received < 0 ? errno : 0;
        end(conn, received == 0 || errno == ECONNRESET ? CONN_DROPPED : CONN_UNREACHABLE);
        return;
    }
    if (fd >= 0) {
        descriptor_close(&conn->passed);
        descriptor_open(conn->engine, &conn->passed, fd);
    }
    static void (*const handle[])(struct conn *) = {
        [CONN_AWAIT_HELLO] = handle_hello,   [CONN_AWAIT_ANSWER] = handle_answer,   [CONN_AWAIT_PROOF] = handle_proof,
        [CONN_AWAIT_LENGTH] = handle_length, [CONN_AWAIT_MESSAGE] = handle_message,
    };
    conn->received += (size_t)received;
    if (conn->received == conn->expected)
        handle[conn->phase](conn);
}

static void finish_connecting(struct conn *conn)
{
    getsockopt(conn->socket.fd, SOL_SOCKET, SO_ERROR, &conn->error, &(socklen_t){sizeof(int)});
    if (conn->error) {
        time_out(&conn->timer);
        return;
    }
    timer_cancel(&conn->timer); /* no timeout for the answer: the server may be stopped for an hour */
    conn->connected = true;
    enqueue(conn, &conn->hellos[CLIENT], sizeof(struct conn_hello));
    flush(conn);
    expect(conn, CONN_AWAIT_ANSWER, sizeof conn->fixed.answer);
}

static void on_ready(struct descriptor *socket, uint32_t events)
{
    struct conn *conn = container_of(socket, struct conn, socket);
    if (conn->phase == CONN_CONNECTING) {
        finish_connecting(conn);
        return;
    }
    if (conn->output_bytes)
        flush(conn);
    if (conn->phase == CONN_FLUSHING) {
        if (!conn->output_bytes || (events & EPOLLIN))
            destroy(conn);
    } else if (events & ~EPOLLOUT) {
        receive(conn);
    }
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

static struct conn *create(struct engine *engine, int fd, const struct sockaddr *address)
{
    int error = errno;
    struct conn *conn = calloc(1, sizeof *conn);
    if (!conn) {
        close(fd);
        return NULL;
    }
    list_append(&engine->boot->conns.all, &conn->in_all);
    conn->output_fd = -1;
    conn->engine = engine;
    conn->message_limit = DEFAULT_MESSAGE_LIMIT;
    conn->local = address->sa_family == AF_UNIX;
    if (!descriptor_open(engine, &conn->socket, fd)) {
        conn->error = error;
    } else if (!conn->local) {
        conn->ip = address_from_socket(address);
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
        set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS);
        set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
        set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
        set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, SILENCE_MILLISECONDS);
    }
    return conn;
}

/* Leaves the choice of port to connect(), which can share one port among many destinations. */
static bool bind_source(int fd, const struct in6_addr *source)
{
    union socket_address address;
    set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    return bind(fd, &address.any, address_to_socket(source, 0, &address)) == 0;
}

struct conn *conn_connect(struct engine *engine, const struct conn_params *params, conn_handler *handler, void *owner)
{
    static const double connect_seconds = 2.5; /* time for the kernel to send its SYN twice */
    int fd = socket(params->address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    struct conn *conn = create(engine, fd, params->address);
    if (!conn)
        return NULL;
    conn->key = params->key;
    conn->remote = params->expected;
    conn->handler = handler;
    conn->owner = owner;
    make_hello(conn, CLIENT, params->purpose, params->key->id);
    if (!conn->error && params->source && !bind_source(conn->socket.fd, params->source))
        conn->error = errno;
    if (!conn->error && connect(conn->socket.fd, params->address, params->length) != 0 && errno != EINPROGRESS)
        conn->error = errno;
    if (!conn->error && !descriptor_watch(&conn->socket, LOOP_CONTROL, EPOLLOUT, on_ready))
        conn->error = errno;
    timer_set(engine, &conn->timer, conn->error ? 0 : connect_seconds, time_out);
    if (!conn->error)
        conn->error = ETIMEDOUT;
    return conn;
}

struct in6_addr conn_own_ip(const struct conn *conn)
{
    union socket_address own = {0};
    getsockname(conn->socket.fd, &own.any, &(socklen_t){sizeof own});
    return address_from_socket(&own);
}

bool conn_has_input(const struct conn *conn)
{
    int bytes = 0;
    return ioctl(conn->socket.fd, SIOCINQ, &bytes) == 0 && bytes > 0;
}

/* The peer's receive window, or 0 before Linux 5.4, whose struct tcp_info ends before this field. */
static uint32_t send_window(int fd)
{
    struct {
        char earlier_fields[228];
        uint32_t tcpi_snd_wnd;
    } info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_snd_wnd;
}

/* A Unix socket holds few messages. TCP's window must stay open: keepalives stop once output waits for it. */
bool conn_is_backed_up(const struct conn *conn)
{
    enum { MAX_UNREAD_BYTES = 16 << 10, MIN_WINDOW_BYTES = 8 << 10 };
    if (conn->output_bytes)
        return true;
    if (!conn->local) {
        uint32_t window = send_window(conn->socket.fd);
        return window && window < MIN_WINDOW_BYTES;
    }
    int unread = 0;
    ioctl(conn->socket.fd, SIOCOUTQ, &unread);
    return unread > MAX_UNREAD_BYTES;
}

/* TCP_USER_TIMEOUT also ends a connection whose receiver is merely not reading, as when it is stopped. So it is off
 * while output waits for the receiver's window, unless packets are being lost. */
static void choose_silence_timeout(int fd)
{
    struct tcp_info info = {0};
    int unsent = 0;
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    ioctl(fd, SIOCOUTQNSD, &unsent);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, unsent && !info.tcpi_retransmits ? 0 : SILENCE_MILLISECONDS);
}

void conn_send(struct conn *conn, const void *head, size_t head_bytes, const void *tail, size_t tail_bytes, int fd)
{
    uint32_t length = (uint32_t)(head_bytes + tail_bytes);
    enqueue(conn, &length, sizeof length);
    enqueue(conn, head, head_bytes);
    enqueue(conn, tail, tail_bytes);
    conn->output_fd = fd;
    flush(conn);
    if (!conn->local)
        choose_silence_timeout(conn->socket.fd);
}

void conn_close(struct conn *conn)
{
    if (conn && conn->open && conn->output_bytes)
        conn->phase = CONN_FLUSHING;
    else if (conn)
        destroy(conn);
}

int conn_detach(struct conn *conn)
{
    int fd = conn->output_bytes ? -1 : descriptor_release(&conn->socket);
    destroy(conn);
    return fd;
}

static bool is_in_server_handshake(const struct conn *conn)
{
    return conn->phase == CONN_AWAIT_HELLO || conn->phase == CONN_AWAIT_PROOF;
}

unsigned conns_count_handshakes(struct engine *engine, double seconds)
{
    unsigned count = 0;
    double new_if_due_after = clock_now() - seconds + handshake_seconds;
    list_for_each(struct conn, conn, &engine->boot->conns.all, in_all)
        count += is_in_server_handshake(conn) && conn->timer.due > new_if_due_after;
    return count;
}

bool conns_limit_handshakes(struct engine *engine, int limit)
{
    struct conn *oldest = NULL;
    list_for_each(struct conn, conn, &engine->boot->conns.all, in_all) {
        if (!is_in_server_handshake(conn))
            continue;
        oldest = oldest ? oldest : conn;
        if (limit-- == 0) {
            dismiss(oldest);
            return true;
        }
    }
    return false;
}

bool conn_accept(struct engine *engine, int fd, const struct sockaddr *address)
{
    struct conn *conn = create(engine, fd, address);
    if (!conn)
        return false;
    engine->boot->conns.starved_since = 0;
    expect(conn, CONN_AWAIT_HELLO, sizeof conn->fixed.hello);
    if (!descriptor_watch(&conn->socket, LOOP_CONTROL, EPOLLIN, on_ready)) {
        destroy(conn); /* the client tries again */
        return false;
    }
    timer_set(engine, &conn->timer, handshake_seconds, expire_handshake);
    conns_limit_handshakes(engine, MAX_HANDSHAKES);
    return true;
}

void conns_serve(struct engine *engine, enum conn_purpose purpose, conn_handler *handler)
{
    engine->boot->conns.servers[purpose] = handler;
}

double conns_starved_seconds(struct engine *engine)
{
    double since = engine->boot->conns.starved_since;
    return since ? clock_now() - since : 0;
}

bool conns_have_local_link(struct engine *engine, uint64_t process)
{
    list_for_each(struct conn, conn, &engine->boot->conns.all, in_all)
        if (conn->open && conn->local && conn->remote == process && conn->hellos[CLIENT].purpose == CONN_LINK)
            return true;
    return false;
}

bool conns_are_flushing(struct engine *engine)
{
    list_for_each(struct conn, conn, &engine->boot->conns.all, in_all)
        if (conn->phase == CONN_FLUSHING)
            return true;
    return false;
}

void conns_close(struct engine *engine)
{
    list_for_each(struct conn, conn, &engine->boot->conns.all, in_all)
        destroy(conn);
}
