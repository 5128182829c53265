/* A conn is a connection on which both sides have proved that they know a job's key. It carries whole messages during
 * start-up, and a link may then take over its socket for data. Every call here needs the engine's lock, and callbacks
 * run only in the service thread. */
#ifndef BOOT_CONN_H
#define BOOT_CONN_H

#include "boot/address.h"
#include "boot/key.h"

enum { WIRE_VERSION = 13 };

enum conn_purpose {
    CONN_ELECTION,
    CONN_BOOTSTRAP,
    CONN_LINK,
    CONN_FLOW,
    CONN_HANDOVER,
    CONN_PORT,
    CONN_REGISTRY,
    CONN_PURPOSES
};

/* Why a conn failed. */
enum conn_error {
    CONN_UNREACHABLE,   /* conn.error has the errno */
    CONN_REFUSED,       /* nothing listens there */
    CONN_WRONG_PROCESS, /* something else listens there */
    CONN_DENIED,        /* the server does not know the key */
    CONN_OTHER_FILE,    /* the key files differ, or one side has none */
    CONN_OTHER_USER,
    CONN_OTHER_VERSION,
    CONN_STARVED,   /* this process lacks descriptors or memory; conn.error has the errno */
    CONN_DROPPED,   /* the other side closed the connection: it is busy, or exiting */
    CONN_DISMISSED, /* the server gave up on the handshake, so it has read no message, and may well be alive */
};

struct conn_hello {
    uint32_t magic;
    uint16_t version; /* `magic` and `version` keep their offsets in every version */
    uint16_t purpose;
    uint64_t key;
    uint64_t process;
    unsigned char nonce[16];
};

struct conn_answer {
    struct conn_hello hello;
    unsigned char proof[PROOF_BYTES];
};

struct conn;

/* `message` is aligned, and valid during the call. If it is NULL, the conn has failed and must be closed. */
typedef void conn_handler(struct conn *conn, void *message, size_t bytes);

struct conn {
    struct engine *engine;
    conn_handler *handler;
    void *owner;
    size_t message_limit; /* a longer message fails the conn */
    const struct key *key;
    uint64_t remote;          /* the other side's peer_info.process */
    bool local;               /* over a Unix socket */
    struct in6_addr ip;       /* the other side's, unless `local` */
    struct descriptor passed; /* the last descriptor that came with a message */
    bool connected, open;     /* connect() has succeeded; the handshake has succeeded */
    enum conn_error reason;
    int error;

    /* The rest is private to conn.c. */
    struct descriptor socket;
    struct timer timer;
    struct list in_all;
    bool has_awaited_key_file;
    int starved_by; /* the errno for which output was dropped, or 0 */
    enum conn_phase {
        CONN_CONNECTING,
        CONN_AWAIT_HELLO,
        CONN_AWAIT_ANSWER,
        CONN_AWAIT_PROOF,
        CONN_AWAIT_LENGTH,
        CONN_AWAIT_MESSAGE,
        CONN_FLUSHING
    } phase;
    struct conn_hello hellos[2]; /* the client's and the server's */
    union {                      /* the receive buffer for all but `message` */
        struct conn_hello hello;
        struct conn_answer answer;
        unsigned char proof[PROOF_BYTES];
        uint32_t length;
    } fixed;
    char *message, *output;
    size_t expected, received, output_bytes, written;
    int output_fd;
};

/* Takes over an accepted socket, and awaits the client's hello. False if it had to close the socket. */
bool conn_accept(struct engine *engine, int fd, const struct sockaddr *address);

/* How many incoming conns have begun their handshake in the last `seconds`, and are still in it. */
unsigned conns_count_handshakes(struct engine *engine, double seconds);

/* Dismisses the oldest incoming conn that is still in its handshake, if there are more than `limit`. */
bool conns_limit_handshakes(struct engine *engine, int limit);

void conns_close(struct engine *engine);

/* Sets the handler for the first message of each incoming conn with that purpose. */
void conns_serve(struct engine *engine, enum conn_purpose purpose, conn_handler *handler);

/* For how long no connection could be accepted for lack of descriptors, or 0. A wait may fail once both have
 * lasted STARVED_SECONDS. */
enum { STARVED_SECONDS = 5 };
double conns_starved_seconds(struct engine *engine);

/* Whether a CONN_LINK with `process` is open on a Unix socket. It may hold a message even if that has exited. */
bool conns_have_local_link(struct engine *engine, uint64_t process);

/* Whether a closed conn still has output to send. */
bool conns_are_flushing(struct engine *engine);

struct conn_params {
    const struct sockaddr *address;
    socklen_t length;
    const struct key *key;
    enum conn_purpose purpose;
    uint64_t expected;             /* the server's peer_info.process, or 0 for any */
    const struct in6_addr *source; /* or NULL for the kernel's choice */
};

/* Starts to connect. The handler gets an empty message once the conn is open. NULL if out of memory. */
struct conn *conn_connect(struct engine *engine, const struct conn_params *params, conn_handler *handler, void *owner);

/* This side's IP address. */
struct in6_addr conn_own_ip(const struct conn *conn);

/* The other side's pid on a Unix socket, or 0 if it is outside this PID namespace. */
pid_t conn_pid(const struct conn *conn);

/* Whether data has arrived that the handler has yet to get. */
bool conn_has_input(const struct conn *conn);

/* Whether the other side is so far behind in reading that a message it can do without should not be sent. */
bool conn_is_backed_up(const struct conn *conn);

/* Sends `head` and `tail` as one message, with a descriptor unless `fd` is -1. A failure reaches the handler later. */
void conn_send(struct conn *conn, const void *head, size_t head_bytes, const void *tail, size_t tail_bytes, int fd);

/* Output that is queued is still sent. NULL is allowed. */
void conn_close(struct conn *conn);

/* Frees the conn and returns its socket. If output is still queued, closes the socket and returns -1. */
int conn_detach(struct conn *conn);

/* The other end of a datagram on a Unix socket that has SO_PASSCRED. */
struct datagram_peer {
    struct sockaddr_un name;
    socklen_t length;
    uid_t uid;
};

/* send() and recv() with one descriptor, unless `fd` is -1 or NULL. `to` and `from` are NULL on a connected socket. */
ssize_t send_with_fd(int socket, const void *data, size_t bytes, int fd, const struct datagram_peer *to);
ssize_t recv_with_fd(int socket, void *data, size_t bytes, int *fd, struct datagram_peer *from);

#endif
