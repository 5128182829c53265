/* Another process, or this one: how to reach it, and whether it is still there. Needs the engine's lock. */
#ifndef LINK_PEER_H
#define LINK_PEER_H

#include "base/heap.h"
#include "boot/conn.h"
#include "boot/peer_info.h"
#include "link/net/channel.h"
#include "link/net/fabric.h"
#include "link/net/flow.h"
#include "link/shm/fifo.h"

enum peer_state {
    PEER_ALIVE,
    PEER_LEFT,        /* it said goodbye */
    PEER_EXITED,      /* with no goodbye that we heard */
    PEER_UNREACHABLE, /* or cannot be worked with; `loss_detail` says why */
};

struct peer {
    const struct link *link; /* NULL until it has first been connected */
    struct protocol protocol;
    struct fifos fifos;
    struct arena *arena; /* if it shares memory with us */
    struct heap_view *heap;
    pid_t readable_pid; /* 0 unless we may be able to read its memory */
    struct channel channel;

    struct peer_info info;
    enum peer_state state; /* once it is not PEER_ALIVE, all that it sent has been taken in */
    char *loss_detail;
    int holds;

    bool needs_fabric; /* since one of the two has no tcp in TUTTI_TRANSPORTS */
    const struct key *key;
    uint64_t epoch;             /* counts the connections that have been adopted */
    uint64_t connections_named; /* by the arbiter */

    /* peer.c's own. */
    struct list in_all;
    struct peer *in_bucket;
    struct connector *connector;
    struct conn *conn; /* dialled, and waiting for the peer's verdict */
    struct timer timer;
    struct in6_addr trusted;
    bool is_trusted;
};

/* Called in any thread: when a peer has connected or is gone, with no mailbox, and when a mailbox has a control
 * message. */
typedef void link_listener(struct peer *peer, struct mailbox *mailbox);

void peers_open(link_listener *listener);
tutti_status peers_listen(void);
void peers_tell_listener(struct peer *peer, struct mailbox *mailbox);

/* Whether nothing that was sent to the peer, or to any, would be lost if this process exited now. If something would,
 * they ask for an acknowledgement. */
bool peer_flush(struct peer *peer);
bool peers_flush(void);

void peers_say_goodbye(void);
void peers_close(void);

/* Finds or makes the peer, and holds it. NULL if out of memory. */
struct peer *peer_hold(const struct peer_info *info, const struct key *key);

struct peer *peer_find(uint64_t process);

static inline void peer_release(struct peer *peer)
{
    if (peer)
        peer->holds--;
}

/* Frees the peers that are gone and not held. A communicator that is being made may yet need what they left. */
void peers_collect(void);

/* Makes sure that the peer will be connected, or found to be gone. With `mutual`, it is doing the same. */
void peer_connect(struct peer *peer, bool mutual);

static inline bool peer_is_connected(const struct peer *peer)
{
    return peer->link && (peer->channel.rails_up || peer->info.process == own_info.process);
}

/* Whether this process is the one of the two that decides on their connections. */
static inline bool peer_is_arbiter(const struct peer *peer)
{
    return own_info.process < peer->info.process;
}

/* Appends what has come of dialling it so far, if anything. */
void peer_describe_connect(const struct peer *peer, char *text, size_t capacity);

void peers_visit(void (*visit)(const struct peer *peer, void *context), void *context);

/* Takes in all that the peer has sent so far. */
void peer_drain(struct peer *peer);

/* For the links: the last connection has broken, which led to that address if any, and another may help; or nothing
 * will. */
void peer_reconnect(struct peer *peer, const struct in6_addr *address);
void peer_lose(struct peer *peer, enum peer_state state, const char *detail);

#endif
