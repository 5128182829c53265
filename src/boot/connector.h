/* Reaching a process that has several addresses, any of which may be dead, slow, or somebody else's. Needs the
 * engine's lock. */
#ifndef BOOT_CONNECT_H
#define BOOT_CONNECT_H

#include "boot/conn.h"

struct connect_target {
    uint64_t process;    /* 0 for whoever knows the key, who may not be listening yet */
    uint64_t local_name; /* a Unix socket to try first, or 0 */
    bool loopback;       /* it may be on this machine */
    struct addresses addresses;
    const struct in6_addr *trusted; /* an address that it has answered at, or NULL */
};

enum connect_result {
    CONNECT_OPEN,
    CONNECT_GONE,   /* it has exited */
    CONNECT_DENIED, /* for its key, user or version */
    CONNECT_UNREACHABLE,
};

struct connector;

/* `conn` is the callee's to keep, with CONNECT_OPEN. The dial is over, but the callee must still destroy it. */
typedef void connect_handler(void *owner, enum connect_result result, struct conn *conn);

/* A process that is there but does not answer is waited for without end. NULL if out of memory. */
struct connector *connector_start(struct engine *engine, const struct connect_target *target, const struct key *key,
                                  enum conn_purpose purpose, connect_handler *handler, void *owner);

/* Appends each address and what came of it. */
void connector_describe(const struct connector *connector, char *text, size_t capacity);

/* NULL is allowed. */
void connector_destroy(struct connector *connector);

#endif
