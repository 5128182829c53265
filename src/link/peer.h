/* A peer, and the state that the files of src/link share. All of it needs the engine's lock.
 *
 * Each file calls only those before it: peer, mailbox, shm/fifo, directory, shm/ipc, index, net/region, transfer,
 * shm/cma, publish, send, match, cancel, device_copy, copy; in net/, rail, channel_send, ../control, failover,
 * channel_receive and the transports; then connect and link. */
#ifndef LINK_PEER_H
#define LINK_PEER_H

#include "boot/listener.h"
#include "link/net/flow.h"
#include "link/net/nic.h"
#include "link/shm/fifo.h"

struct peer {
    struct engine *engine;
    const struct link *link; /* NULL until it has first been connected */
    struct protocol protocol;
    struct fifos fifos;
    struct arena *arena; /* the header of `view`, if it shares memory with this process */
    struct arena_view *view;
    pid_t readable_pid;                        /* for process_vm_readv(); 0 once that is known not to work */
    bool was_read_refused, is_allowed_to_read; /* a read of its memory; and its reads of this process's */
    struct channel channel;
    struct list flows;
    struct endpoint *endpoints[ADAPTERS_MAX]; /* by the number of the arbiter's NIC; NULL where that is not paired */

    struct peer_info info;
    enum peer_state state;
    tutti_status own_error; /* if it is PEER_DROPPED */
    double retried_at;      /* while it is suspected */
    double suspected_since; /* 0 while it is alive and can be reached */
    char *loss_detail;      /* may be NULL */
    contact_id contact;
    int holds;                  /* apart from its contact's */
    bool is_self, needs_fabric; /* the latter if either side has no tcp in TUTTI_TRANSPORTS */
    struct list in_all;

    /* connect.c's. */
    const struct key *key;
    uint64_t epoch;            /* how many connections the arbiter has accepted */
    uint64_t connection_count; /* in the arbiter: how many ids it has given out */
    /* A random number, and the other side's once connected. A side that has forgotten the link has a new one. */
    uint32_t incarnation, far_incarnation;
    struct connector *connector;
    struct conn *conn; /* open, and waiting for the peer's handshake */
    struct timer timer, retry_timer;
    struct in6_addr last_address; /* of its last connection over the network, or all zero */
    uint64_t unopened_mailbox;    /* of an init that it has given up, as its refusal said; or 0 */
    bool is_required;             /* peer_connect() was called, so a failure to connect loses the peer */
    bool has_refused;
    bool has_been_heard; /* on a rail, so it has the link too */
    bool was_suspected;  /* since its last connection */
};

/* Its arrays are indexed by contact_id. A loop over all ranks of a large job reads only the first two. */
struct directory {
    struct peer **peers; /* NULL until first use */
    struct contact_state {
        uint32_t holds : 30;
        uint32_t is_on_machine : 1;
        uint32_t is_hashed : 1; /* not once a new contact for the same process has replaced it */
        struct nic_rates rates; /* as in its info */
    } * states;
    struct contact {
        struct peer_info info;
        uint64_t key;    /* the id of the key that its connections must prove, or 0 */
        contact_id next; /* in its bucket, or among the free ones */
    } * contacts;
    contact_id *buckets;
    contact_id capacity, count, last_used, first_free;
};

struct links {
    size_t pending;         /* transfers that are not complete, apart from unexpected messages */
    struct list backlogged; /* peers for which frames wait */
    uint64_t polls;
    struct mailbox_slot {
        struct mailbox *mailbox;
        size_t next_free;
    } * mailboxes;
    size_t mailbox_count, first_free_mailbox;

    struct index {            /* index.c's */
        struct list *buckets; /* 2^(64 - shift) of them, or NULL */
        int shift;
        size_t room; /* entries that may be added before there is one for every other bucket */
        uint64_t added;
    } index;

    /* copy.c's. */
    struct list copies, cma_receives;
    size_t cma_sends;
    struct transfer *copying; /* by a thread that has released the lock; mailbox_fail() clears it */
    atomic_bool is_copying;   /* that thread still uses the buffer */
    bool has_copier;          /* that thread has yet to take the lock back */

    struct devices { /* for transfers whose buffers are on a device */
        struct list copiers;
        struct list copies;       /* transfers that need the driver, now or once there is a slot or more payload */
        struct list eager_offers; /* sends whose FRAME_IPC_EAGER has had no CTS, by their deadlines */
        struct timer offer_timer;
        struct list exports, imports;
    } devices;

    /* shm/'s. */
    struct list open_fifos, unopened_fifos; /* peers, by the state of their FIFO toward this process */
    uint32_t fifos_opened_seen;
    size_t local_peer_count, fifo_bonus_bytes;
    struct cma_record {
        double seconds_per_byte[2];
        unsigned messages;
    } cma_records[64]; /* indexed by the logarithm of the message size */

    /* net/'s. */
    struct list watched_peers; /* that the next rails_check() visits */
    struct timer check_timer;
    struct rail_warning {
        uint64_t interface; /* a hash of its name */
        double until;
    } rail_warnings[16];
    struct flows flows;
    struct nics nics;

    struct directory directory;
    struct list peers;
    struct peer unallocated_peer; /* stands for each peer that there was no memory for, and is PEER_DROPPED */
    struct listener local_socket;
    link_listener *listener;

    /* Calls from a lower file to a higher one: connect_now(), rails_check(), drain_check() and wireup_receive(). */
    void (*connect)(struct timer *timer), (*check)(struct timer *timer), (*check_drain)(struct timer *timer);
    void (*on_wireup)(const struct frame *frame, struct control_message *payload);
    const struct link *self_link; /* shm_link */
};

/* ---- peer.c ---- */

/* Whether this process, and not the peer, decides which connections between the two are used. */
bool peer_is_arbiter(const struct peer *peer);

/* Has connect_now() called after `delay`, unless the peer is lost or an attempt is under way. */
void peer_schedule_connect(struct peer *peer, double delay);
void peer_stop_connecting(struct peer *peer);

/* A peer stops being PEER_ALIVE only here, for any reason. It closes the link, and tells the listener. `detail` may be
 * NULL. */
void peer_lose(struct peer *peer, enum peer_state state, const char *detail);

static inline void peer_lose_for_memory(struct peer *peer)
{
    peer_drop(peer, TUTTI_ERR_MEMORY, "out of memory");
}

static inline void peer_lose_for_protocol(struct peer *peer)
{
    peer_lose(peer, PEER_BROKEN, "it broke the protocol");
}

/* Starts a suspicion; or with NULL, ends any that there is. */
void peer_suspect(struct peer *peer, const char *detail);

/* ---- directory.c ---- */

/* NO_CONTACT if the process is unknown. */
contact_id contact_find(const struct directory *directory, uint64_t process);

/* Takes some of the room that contacts_reserve() has made. */
contact_id contact_add(struct engine *engine, const struct peer_info *info);

/* The first keeps contact_find() from finding it. The second frees its id too. */
void contact_unhash(struct directory *directory, contact_id id);
void contact_remove(struct directory *directory, contact_id id);

void directory_free(struct directory *directory);

void peer_init(struct peer *peer, struct engine *engine, const struct peer_info *info);

/* NULL if the process is unknown, or its peer has not been used. */
struct peer *peer_find(struct engine *engine, uint64_t process);

bool peer_is_held(const struct peer *peer);

/* ---- connect.c ---- */

extern const struct link shm_link, net_link;

void connect_now(struct timer *peer_timer);
void connect_on_handshake(struct conn *conn, void *message, size_t bytes); /* the handler of CONN_LINK */

#endif
