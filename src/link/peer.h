/* A peer, and the state that the files of src/link share. All of it needs the engine's lock.
 *
 * The files call each other in one direction, each only those before it: peer, mailbox, shm/fifo, transfer, shm/cma,
 * send, match, copy; then in net/ rail, channel_send, ../control, failover, channel_receive and the transports; then
 * connect and link. */
#ifndef LINK_PEER_H
#define LINK_PEER_H

#include "boot/conn.h"
#include "link/net/channel.h"
#include "link/net/nic.h"
#include "link/shm/fifo.h"

struct peer {
    struct engine *engine;
    const struct link *link; /* NULL until it has first been connected */
    struct protocol protocol;
    struct fifos fifos;
    struct arena *arena; /* if it shares memory with this process */
    struct heap_view *heap;
    pid_t readable_pid; /* for process_vm_readv(); 0 once that is known not to work */
    struct channel channel;

    struct peer_info info;
    enum peer_state state;
    char *loss_detail; /* may be NULL */
    int holds;
    bool is_self;
    bool needs_fabric; /* since one side has no tcp in TUTTI_TRANSPORTS */
    struct list in_all;
    struct peer *in_bucket;

    /* For connecting. */
    const struct key *key;
    uint64_t epoch;            /* counts the connections that have been adopted */
    uint64_t connection_count; /* by the arbiter */
    struct connector *connector;
    struct conn *conn; /* open, and waiting for the peer's handshake */
    struct timer timer;
    struct in6_addr trusted; /* the address of its last connection */
    bool is_trusted;
};

enum { PEER_BUCKETS = 1024, TCP_INBOX_BYTES = 16 << 10 };

struct links {
    size_t pending;         /* transfers that are not complete, apart from unexpected messages */
    struct list backlogged; /* peers for which frames wait */
    struct mailbox_slot {
        struct mailbox *mailbox;
        size_t next_free;
    } * mailboxes;
    size_t mailbox_count, first_free_mailbox;

    /* copy.c's. */
    struct list copies, fetchable;
    size_t fetchable_sends;
    struct transfer *copying; /* by a thread that has let go of the lock; NULL again if it has failed meanwhile */
    atomic_bool is_copying;   /* that thread is still at its buffer */
    bool has_copier;          /* that thread has yet to take the lock back */

    /* shm/'s. */
    struct list open_fifos, unopened_fifos; /* peers, by the state of their FIFO toward this process */
    uint32_t fifos_opened_seen;
    size_t local_peer_count;
    struct cma_record {
        double seconds_a_byte[2];
        unsigned messages;
    } cma_records[64]; /* for each power of two of bytes */

    /* net/'s. */
    struct list polled_flows, watched_peers;
    int polled_flow_count, extra_flow_count;
    struct timer check_timer;
    struct {
        uint64_t interface;
        double until;
    } rail_warnings[16];
    struct nics nics;
    struct list endpoint_buckets[PEER_BUCKETS]; /* by connection */
    double no_borrowing_until;
    bool is_retired, has_warned_of_tcp;
    char tcp_inbox[TCP_INBOX_BYTES];

    struct list peers;
    struct peer *buckets[PEER_BUCKETS];
    struct listener local_socket;
    link_listener *listener;

    /* The three calls that go upward, which link.c fills in. The first two are timers' callbacks. */
    void (*connect)(struct timer *timer), (*check)(struct timer *timer);
    void (*on_wireup)(const struct frame *frame, struct control_message *payload);
};

/* ---- peer.c ---- */

struct peer *peer_find(struct engine *engine, uint64_t process);

/* Whether this process, and not the peer, decides which of their connections are used. */
bool peer_is_arbiter(const struct peer *peer);

/* The last connection has broken. `address` is where it led, or NULL on this host. */
void peer_reconnect(struct peer *peer, const struct in6_addr *address);
void peer_stop_connecting(struct peer *peer);

/* Every death of a peer ends here: it closes the link, and tells the listener. `detail` may be NULL. */
void peer_lose(struct peer *peer, enum peer_state state, const char *detail);

static inline void peer_lose_for_memory(struct peer *peer)
{
    peer_lose(peer, PEER_UNREACHABLE, "this process is out of memory");
}

static inline void peer_lose_for_protocol(struct peer *peer)
{
    peer_lose(peer, PEER_UNREACHABLE, "it broke the protocol");
}

/* ---- connect.c ---- */

extern const struct link shm_link, net_link;

void connect_now(struct timer *peer_timer);
void connect_on_handshake(struct conn *conn, void *message, size_t bytes);

#endif
