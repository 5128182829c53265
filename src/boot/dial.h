/* Reaching a process that has several addresses, any of which may be dead, slow, or somebody else's. Needs the
 * engine's lock. */
#ifndef BOOT_DIAL_H
#define BOOT_DIAL_H

#include "boot/wire.h"

struct dial_target {
    uint64_t process;    /* 0 for whoever knows the key, who may not be listening yet */
    uint64_t local_name; /* a Unix socket to try first, or 0 */
    bool loopback;       /* it may be on this machine */
    struct addresses addresses;
    const struct in6_addr *trusted; /* an address that it has answered at, or NULL */
};

enum dial_result {
    DIAL_OPEN,
    DIAL_GONE,   /* it has exited */
    DIAL_DENIED, /* for its key, user or version */
    DIAL_UNREACHABLE,
};

struct dial;

/* `wire` is the callee's to keep, with DIAL_OPEN. The dial is over, but the callee must still destroy it. */
typedef void dial_handler(void *owner, enum dial_result result, struct wire *wire);

/* A process that is there but does not answer is waited for without end. NULL if out of memory. */
struct dial *dial_start(const struct dial_target *target, const struct key *key, enum wire_purpose purpose,
                        dial_handler *handler, void *owner);

/* Appends each address and what came of it. */
void dial_describe(const struct dial *dial, char *text, size_t capacity);

/* NULL is allowed. */
void dial_destroy(struct dial *dial);

#endif
