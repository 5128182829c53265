/* A connector opens a conn to a process that has several addresses, any of which may be dead, slow, or another
 * process's. It tries each as a path, staggered as in Happy Eyeballs. Needs the engine's lock. */
#ifndef BOOT_CONNECTOR_H
#define BOOT_CONNECTOR_H

#include "boot/conn.h"

struct connect_target {
    uint64_t process;    /* 0 for any process with the key; it may not be listening yet */
    uint64_t local_name; /* the name of a Unix socket to try first, or 0 */
    bool loopback;       /* also try loopback: the target may be on this machine */
    struct addresses addresses;
    const struct in6_addr *trusted; /* an address at which the target has answered before, or NULL */
};

enum connect_result {
    CONNECT_OPEN,
    CONNECT_GONE,   /* the target has exited */
    CONNECT_DENIED, /* its key, user or version differs */
    CONNECT_UNREACHABLE,
    CONNECT_STARVED, /* this process lacks the descriptors or the memory for a socket */
};

struct connector;

/* With CONNECT_OPEN, the handler owns `conn`. Whatever the result, it must still call connector_destroy(). */
typedef void connect_handler(void *owner, enum connect_result result, struct conn *conn);

/* There is no timeout for a process that accepts the connection but does not answer. NULL if out of memory. */
struct connector *connector_start(struct engine *engine, const struct connect_target *target, const struct key *key,
                                  enum conn_purpose purpose, connect_handler *handler, void *owner);

/* Whether the target's kernel has accepted a connection, which the target has yet to answer. */
bool connector_is_accepted(const struct connector *connector);

/* Appends each address that was tried, and its result. */
void connector_describe(const struct connector *connector, char *text, size_t capacity);

/* NULL is allowed. */
void connector_destroy(struct connector *connector);

#endif
