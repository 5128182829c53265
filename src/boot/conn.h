/* Connections on which both sides have proved that they know a job's key, and that carry whole messages. They serve
 * start-up; a link takes over the socket for its data. Every call here needs the engine's lock, and only the service
 * thread calls back. */
#ifndef BOOT_CONN_H
#define BOOT_CONN_H

#include "boot/address.h"
#include "boot/key.h"

enum { WIRE_VERSION = 7 };

enum conn_purpose { CONN_ELECTION, CONN_BOOTSTRAP, CONN_LINK, CONN_FLOW, CONN_PURPOSES };

/* How a wire that was dialled came to nothing. */
enum conn_error {
    CONN_UNREACHABLE,   /* see `error` */
    CONN_REFUSED,       /* nothing listens there */
    CONN_WRONG_PROCESS, /* something else listens there */
    CONN_DENIED,        /* it does not know the key */
    CONN_OTHER_FILE,    /* it does, but has another key file, or one side has none */
    CONN_OTHER_USER,
    CONN_OTHER_VERSION,
    CONN_DROPPED, /* it is there, but busy or on its way out */
};

struct conn_hello {
    uint32_t magic;
    uint16_t version; /* these two stay as they are in every version */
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

/* Called with each message, which is aligned and lasts for the call; or with NULL, after which it must close the wire.
 */
typedef void conn_handler(struct conn *conn, void *message, size_t bytes);

struct conn {
    struct engine *engine;
    conn_handler *handler;
    void *owner;
    size_t message_limit; /* a longer one ends the wire */
    const struct key *key;
    uint64_t remote;          /* the other side's process */
    bool local;               /* over a Unix socket */
    struct in6_addr ip;       /* if not */
    struct descriptor passed; /* the last one that came with a message */
    bool connected, open;     /* to something; and with the proof checked */
    enum conn_error reason;
    int error;

    /* The rest is private to conn.c. */
    struct descriptor socket;
    struct timer timer;
    struct list in_all;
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
    union {                      /* what is being received, unless that is `message` */
        struct conn_hello hello;
        struct conn_answer answer;
        unsigned char proof[PROOF_BYTES];
        uint32_t length;
    } fixed;
    char *message, *output;
    size_t expected, received, output_bytes, written;
    int output_fd;
};

struct listener {
    struct descriptor socket;
    struct timer backoff;
};

/* Both leave errno set if they fail. Port 0 asks for any, and is replaced. */
bool listener_open_local(struct engine *engine, struct listener *listener, uint64_t name);
bool listener_open_tcp(struct engine *engine, struct listener *listener, uint16_t *port);
void listener_close(struct listener *listener);

/* Opens this process's TCP port, unless it is open or the transports need none, and puts it in own_info. */
tutti_status conns_listen_on_network(struct engine *engine);

void conns_close(struct engine *engine);

/* Who gets the first message of each wire that comes in for that purpose. */
void conns_serve(struct engine *engine, enum conn_purpose purpose, conn_handler *handler);

/* Whether some closed wire still has a message to deliver. */
bool conns_are_flushing(struct engine *engine);

struct conn_params {
    const struct sockaddr *address;
    socklen_t length;
    const struct key *key;
    enum conn_purpose purpose;
    uint64_t expected;             /* the process there, or 0 for any */
    const struct in6_addr *source; /* or NULL for the kernel's choice */
};

/* Starts to connect. The handler gets an empty message once the wire is open. NULL if out of memory. */
struct conn *conn_connect(struct engine *engine, const struct conn_params *params, conn_handler *handler, void *owner);

/* This end's address, on the network. */
struct in6_addr conn_own_ip(const struct conn *conn);

/* The other side of a local wire, or 0 if our PID namespace does not show it. */
pid_t conn_pid(const struct conn *conn);

/* Sends a message in two parts, with a descriptor unless `fd` is -1. A failure reaches the handler later. */
void conn_send(struct conn *conn, const void *head, size_t head_bytes, const void *tail, size_t tail_bytes, int fd);

/* What was sent is still delivered. NULL is allowed. */
void conn_close(struct conn *conn);

/* Closes the wire, but for its socket, which is returned; -1 if a message is still to be sent. */
int conn_detach(struct conn *conn);

/* The other end of a datagram on a Unix socket that has SO_PASSCRED. */
struct datagram_peer {
    struct sockaddr_un name;
    socklen_t length;
    uid_t uid;
};

/* send() and recv() with one descriptor, unless `fd` is -1 or NULL. `to` and `from` are NULL on a connected socket. */
ssize_t send_with_fd(int socket, const void *data, size_t bytes, int fd, struct datagram_peer *to);
ssize_t recv_with_fd(int socket, void *data, size_t bytes, int *fd, struct datagram_peer *from);

#endif
