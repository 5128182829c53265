/* Tagged messages between ranks, over whichever link reaches the peer. This is all that the other folders see of
 * src/link. Every call needs the engine's lock, unless it says otherwise. */
#ifndef LINK_LINK_H
#define LINK_LINK_H

#include "boot/peer_info.h"

struct peer; /* a process, this one included */
struct key;

/* Where one rank of one communicator receives. */
struct mailbox {
    struct engine *engine;
    uint64_t id;            /* partly random, so that only those who are told it can send here */
    int rank;               /* the source of what is sent from here */
    int size;               /* TUTTI_ANY_SOURCE matches only sources below it */
    tutti_status status;    /* once it is not TUTTI_OK, transfers end with it, and messages are dropped */
    bool drops_collectives; /* their messages are dropped, though `status` may be TUTTI_OK */
    uint8_t wildcards;      /* that receives have had since `posted` was empty, as an enum key_kind */
    unsigned claims;        /* tickets given out by mailbox_probe() */
    uint64_t moves;         /* grows with every frame of its transfers */
    struct list posted;     /* receives that no message has matched */
    struct list unexpected; /* messages that no receive has matched */
    struct list moving;     /* all other transfers that are not complete */
    struct list controls;   /* control messages that the owner has yet to handle */

    struct list publications; /* of receives whose sends have yet to start; see publish.c */
    unsigned draining;        /* transfers that have ended, but stay pending while a NIC uses their buffers */
};

struct mailbox_address {
    struct peer *peer;
    uint64_t id;
};

/* Where a sender's payload and its peer_info.process are, in its own memory. */
struct cma_source {
    void *buffer, *process;
};

/* A transfer's place in the hash table of index.c. */
struct index_entry {
    struct list in_bucket;
    const struct list *queue;
    uint64_t key;
    uint64_t number; /* orders the entries of different keys */
    struct transfer *transfer;
    struct index_entry *sibling; /* the transfer's next entry */
    unsigned kind;
};

/* Memory that each NIC registers at most once, when it first needs it. Its owner must call memory_region_release()
 * before the memory is freed, and after the last transfer in it is complete. */
struct memory_region {
    char *start;
    size_t bytes;
    unsigned access;
    bool is_added; /* by region_add() */
    struct list registrations;
};

enum { ACCESS_SEND = 1, ACCESS_RECEIVE = 2 };
enum { LINK_MIN_REGION_BYTES = 1 << 20 }; /* a shorter buffer is copied rather than registered for one use */

static inline void memory_region_init(struct memory_region *region, void *start, size_t bytes, unsigned access)
{
    *region = (struct memory_region){start, bytes, access};
    list_init(&region->registrations);
}

void memory_region_release(struct memory_region *region);

static inline bool memory_region_contains(const struct memory_region *region, const void *part, size_t bytes)
{
    return bytes <= region->bytes && (uintptr_t)part - (uintptr_t)region->start <= region->bytes - bytes;
}

/* A send or a receive. Between two ranks, those of one tag match in the order in which they were started. */
struct transfer {
    /* The caller sets these. */
    void *buffer;
    size_t bytes;       /* to send, or the capacity of a receive */
    int rank;           /* the other side; a receive's may be TUTTI_ANY_SOURCE until it is matched */
    int tag;            /* below TUTTI_ANY_TAG for collectives, whose messages no wildcard matches */
    uint64_t signature; /* a receive that matches a send with another ends in TUTTI_ERR_MISMATCH */

    const tutti_packer *packer; /* or NULL; with one, `buffer` is a packed address */
    bool is_synchronous;        /* a send that always waits for its receive */
    uint16_t copier;            /* see transfer_set_device() */

    /* TUTTI_PENDING until the link is done with the transfer and its buffer. May be read without the lock. */
    _Atomic tutti_status status;
    size_t sent_bytes; /* the length of the message, which is more than `bytes` after TUTTI_ERR_TRUNCATED */

    /* src/link's own. A short message touches none of the union. */
    struct mailbox *mailbox;
    struct mailbox_address remote;
    struct list in_mailbox, in_peer;
    size_t moved, wanted;        /* bytes of the message: that the link has carried, and that it is to carry */
    char *staging;               /* NULL, or data on its way between the link and `buffer`; see copy.c */
    size_t staged, copied;       /* offsets in the message: of the end of staging, and copied out */
    struct index_entry *entries; /* see index.c */
    uint32_t token;
    uint32_t mark; /* see transfer_set_device() */
    uint8_t phase;
    uint8_t hashed_kinds; /* a bit for the kind of each of `entries` */
    bool eager, is_unexpected, offers_cma, is_timed;
    bool offers_ipc;              /* of an unexpected message: its envelope did */
    struct memory_region *region; /* that has `buffer`, or NULL */
    uint32_t ticket;              /* of a published receive, or of the one that a send is for; or 0 */
    uint16_t borrowers;           /* operations of NICs on `buffer` */
    bool is_bulk : 1, owns_region : 1, is_draining : 1, is_cancelling : 1;
    int8_t outcome; /* the status that it is to have, if `is_draining` */
    union {
        struct index_entry own_entry; /* of a posted receive: hashing one allocates nothing */
        struct {
            struct list in_copies;
            size_t staging_bytes, staging_from; /* the latter is the offset in the message of staging[0] */
            const char *in_fifo; /* NULL, or the data that comes before staging[0], which is still in the FIFO */
            union {
                struct cma_source origin; /* of a receive that may read its payload from the sender's memory */
                double cts_deadline;      /* of a send in links.devices.eager_offers */
            };
            union {
                double fifo_seconds; /* spent copying out of the FIFO, if `is_timed` */
                struct {             /* of a transfer on a device; see shm/ipc.h */
                    uint32_t header; /* its offset in the receiver's arena; 0 if the payload passes through the host */
                    uint8_t slot;    /* that has a send's bytes from `moved` to `staged` */
                    bool needs_export; /* a receive whose CTS waits for its IPC buffer */
                } ipc;
            };
        };
    };
};

/* A number that changes whenever data of a pending transfer moves. Needs the engine's lock. */
static inline uint64_t transfer_progress(const struct transfer *transfer)
{
    return transfer->moved + transfer->copied;
}

enum { SHORT_PAYLOAD_BYTES = 8 << 10 }; /* the most that a link can be asked to send in one piece */
enum { LINK_NETWORK_EAGER_BYTES = 1 << 20, LINK_NETWORK_CREDIT_BYTES = 4 << 20 };

/* A send of up to the link's eager size goes at once, if the peer's unexpected messages leave credit for it. Any other
 * waits for its receive. Either call may complete the transfer before it returns. */
void link_send(struct mailbox *from, struct mailbox_address to, struct transfer *send);
void link_recv(struct mailbox *mailbox, struct transfer *receive);

/* The same for a part of a collective's buffer, which is in `region` unless that is NULL. Where there are NICs, a bulk
 * send waits for its receive, so that it is never copied. Both ends must agree on `is_bulk`, and then on the size. */
void link_send_part(struct mailbox *from, struct mailbox_address to, struct transfer *send,
                    struct memory_region *region, bool is_bulk);
void link_recv_part(struct mailbox *mailbox, struct mailbox_address from, struct transfer *receive,
                    struct memory_region *region, bool is_bulk);

/* Counts a send that has a request. Returns whether it is to go by link_send_batched(), and so share a system call with
 * the sends that follow. It then waits for the next poll, or for link_send_batches(). */
bool link_join_burst(struct peer *peer, size_t bytes);
void link_send_batched(struct mailbox *from, struct mailbox_address to, struct transfer *send);
void link_send_batches(struct engine *engine);

/* Sends a short message with no transfer, if it can go whole and at once. */
bool link_send_fast(struct mailbox *from, struct mailbox_address to, int tag, uint64_t signature, const void *data,
                    size_t bytes);

/* Receives the next frame of the peer's FIFO with no transfer, if it is a whole message that matches `envelope` and no
 * transfer is pending. It then fills in `envelope`. */
enum fast_recv { FAST_RECV_EMPTY, FAST_RECV_UNFIT, FAST_RECV_DONE };
enum fast_recv link_recv_fast(struct mailbox *mailbox, struct peer *peer, void *buffer, size_t room,
                              tutti_envelope *envelope);

/* Makes progress on all links without waiting for a peer, and returns whether anything moved. Both calls release the
 * lock during a long copy or a packer's call. link_finish_copies() does only that, for transfers that have just
 * started. */
bool link_poll(struct engine *engine);
bool link_finish_copies(struct engine *engine);

bool mailbox_open(struct engine *engine, struct mailbox *mailbox);
void mailbox_close(struct mailbox *mailbox);
struct mailbox *mailbox_find(struct engine *engine, uint64_t id); /* NULL once it is closed */

/* Ends all of the mailbox's transfers, now and later, with `status`. Control messages still flow. A transfer that a
 * device is copying, or whose buffer a NIC is using, stays pending until that is over. */
void mailbox_fail(struct mailbox *mailbox, tutti_status status);

/* Ends only the pending transfers with one rank; or those of collectives, whose later messages are dropped. */
void mailbox_fail_rank(struct mailbox *mailbox, int rank, tutti_status status);
void mailbox_fail_collectives(struct mailbox *mailbox, tutti_status status);

/* The other rank of the nth pending transfer of a collective, counting round; or -1 if there is none. */
int mailbox_collective_partner(const struct mailbox *mailbox, int n);

/* Whether one of the mailbox's transfers waits for a copy in this process, and so not for a peer. */
bool mailbox_is_copying(const struct mailbox *mailbox);

/* Finds an unexpected message. With `ticket`, the message gets a unique tag, which is stored there. */
bool mailbox_probe(struct mailbox *mailbox, int source, int tag, tutti_envelope *envelope, int *ticket);

/* Whether any transfer of the process is not complete. */
bool link_is_busy(struct engine *engine);

/* A short message about a communicator. It needs no credit and no receive, and reaches a peer that is computing. */
struct control_message {
    struct list in_mailbox;
    struct peer *peer; /* held until control_free() */
    uint64_t sender;   /* the id of the sender's mailbox */
    int source, kind;  /* `source` is -1 in a CONTROL_CLOSED */
    size_t bytes;
    _Alignas(16) char data[];
};

/* A closed mailbox replies to control messages with this kind. A mailbox's owner defines the other kinds. */
enum { CONTROL_CLOSED = 0, CONTROL_MAX_BYTES = 64 << 20 };

void link_send_control(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes);

/* Sends a notice: a control message that its receiver can do without. No destroy waits long for a notice, and a peer
 * that only notices have tried to reach is not lost if they fail. */
void link_send_notice(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes);

/* The same, but with no link to the peer, the notice waits until there is one for another reason. */
void link_leave_notice(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes);

void control_free(struct control_message *control);

/* ---- Cancelling; see cancel.c ---- */

/* Ends a receive with TUTTI_ERR_CANCELLED, unless it is matched. */
void link_cancel(struct transfer *transfer);

/* Returns whether the receiver must decide. The send is then pending, even if it was complete. Its owner passes its
 * token to the receiver's mailbox_withdraw(), and the result of that to mailbox_settle_cancel(). */
bool link_cancel_send(struct transfer *send);

/* For a message that link_send_fast() has sent: its token, and then a complete send that stands for it. */
uint32_t link_last_token(const struct peer *peer);
void link_restore_send(struct mailbox *from, struct mailbox_address to, uint32_t token, struct transfer *send);

/* Drops the peer's message and returns true, unless it has been matched or claimed. */
bool mailbox_withdraw(struct mailbox *mailbox, struct peer *peer, uint32_t token);
void mailbox_settle_cancel(struct mailbox *mailbox, const struct peer *peer, uint32_t token, bool is_withdrawn);

/* For a rank that will not answer. A send is cancelled if it is certain that the rank has not received it. */
void mailbox_settle_cancels(struct mailbox *mailbox, int rank);

bool mailbox_is_cancelling(const struct mailbox *mailbox);

/* ---- Buffers on a device ---- */

enum { IPC_HANDLE_BYTES = 64 };

struct device_copier;

/* The calls upward that such transfers need. */
struct copier_calls {
    /* These run under the engine's lock. The first two have a thread call copier_step() and copier_close_imports(). */
    void (*wake)(struct device_copier *copier);
    void (*wake_closer)(struct device_copier *copier);
    bool (*has_passed)(const struct device_copier *copier, uint32_t mark); /* see transfer_set_device() */
    void (*report)(struct mailbox *mailbox, tutti_status status);          /* a failed copy's last error */

    /* These use the driver, and run without the lock. A copy is complete on return. */
    tutti_status (*copy)(struct device_copier *copier, void *to, const void *from, size_t bytes);
    tutti_status (*alloc)(tutti_device device, size_t bytes, void **memory);
    bool (*export)(tutti_device device, void *memory, char handle[IPC_HANDLE_BYTES]);
    void *(*import)(tutti_device device, const char handle[IPC_HANDLE_BYTES]); /* NULL if it fails */

    /* These two also wait for all of the device's streams. They do nothing if `context` has been reset. */
    void (*close_import)(tutti_device device, uint64_t context, void *memory);
    void (*free)(tutti_device device, uint64_t context, void *memory);
};

/* Makes the driver's calls for the transfers on one context of a device, in a thread of its own. Any such call can
 * block behind the program's work on that device, so link_poll() makes none. */
struct device_copier {
    /* The owner sets these. */
    const struct copier_calls *calls;
    struct engine *engine;
    tutti_device device;
    uint64_t context;
    bool has_ipc;

    /* src/link's own. */
    struct list in_copiers;
    uint16_t number;
    bool is_awake;            /* its thread will call copier_step() again */
    struct transfer *copying; /* by that thread, which has released the lock */
    double copying_since;
    tutti_status failure; /* with which that thread is to end `copying`; or TUTTI_OK */
};

/* A copier lasts until the links close. links_copiers() lists them by `in_copiers`. */
void links_add_copier(struct device_copier *copier);
struct list *links_copiers(struct engine *engine);

/* Says that the buffer of a transfer, which is not empty and has not started, is on the copier's device. No copy
 * touches the buffer before has_passed() is true of `mark`. Needs no lock. */
void transfer_set_device(struct transfer *transfer, const struct device_copier *copier, uint32_t mark);

/* Takes one step of one transfer, and releases the lock meanwhile. The copier's thread calls it again unless the result
 * is COPIER_IDLE. */
enum copier_result { COPIER_IDLE, COPIER_STEPPED, COPIER_AWAITS_MARK };
enum copier_result copier_step(struct device_copier *copier);

/* Closes the IPC buffers that the copier has imported from the peers that are lost, or from all. Call it without the
 * lock, and in one thread at a time. */
enum import_scope { IMPORTS_OF_LOST_PEERS, IMPORTS_OF_ALL };
void copier_close_imports(struct device_copier *copier, enum import_scope scope);

/* These need no lock, but the copiers' threads and the service thread must have ended. Memory that a peer still has
 * open is left to the next engine's links_free_exports(). */
bool links_have_importers(struct engine *engine);
void links_free_exports(struct engine *engine);

/* ---- Contacts: the processes that bootstraps have named ---- */

typedef uint32_t contact_id;
enum { NO_CONTACT = 0 };

/* Makes room for `count` calls of contact_hold(). False if out of memory. */
bool contacts_reserve(struct engine *engine, size_t count);

/* Finds or adds the process, and retains it. Its connections must prove `key`, unless that is NULL. */
contact_id contact_hold(struct engine *engine, const struct peer_info *info, const struct key *key);

/* A contact that is held keeps its peer too. */
void contact_retain(struct engine *engine, contact_id id);
void contact_release(struct engine *engine, contact_id id);

/* Valid until the next contacts_reserve(). */
const struct peer_info *contact_info(const struct engine *engine, contact_id id);

/* Whether it runs under this process's kernel. */
bool contact_is_on_machine(const struct engine *engine, contact_id id);
struct nic_rates contact_rates(const struct engine *engine, contact_id id);

/* The first creates the peer on first use; if memory has run out, it gives one that is PEER_DROPPED. The second gives
 * NULL until then. Such a process has sent nothing to this one, and is not known to be gone. */
struct peer *contact_peer(struct engine *engine, contact_id id) __attribute__((cold, returns_nonnull));
struct peer *contact_used_peer(const struct engine *engine, contact_id id);

/* May stand for a peer that has yet to be created, in link_join_burst() and the fast calls, which decline it. */
extern struct peer unused_peer;

/* ---- Peers ---- */

/* Every state but the first is final. */
enum peer_state {
    PEER_ALIVE,
    PEER_LEFT,      /* it said goodbye */
    PEER_EXITED,    /* with no goodbye */
    PEER_BROKEN,    /* it refuses this process, broke the protocol, or has no transport in common with it */
    PEER_DROPPED,   /* by this process, for a fault of its own, like a lack of memory */
    PEER_WITHDRAWN, /* it has dropped this process */
};

void peer_retain(struct peer *peer);
void peer_release(struct peer *peer); /* NULL is allowed */

/* Frees the peers that are gone and not held, after visiting their traffic for the last time. */
struct traffic;
typedef void traffic_visitor(const struct traffic *traffic, void *context);
void peers_collect(struct engine *engine, traffic_visitor *visit, void *context);

const struct peer_info *peer_info(const struct peer *peer);
enum peer_state peer_state(const struct peer *peer); /* once it is not PEER_ALIVE, all that it sent has been received */
bool peer_has_link(const struct peer *peer);         /* it has been connected at some time */
bool peer_is_connected(const struct peer *peer);
bool peer_has_refused(const struct peer *peer); /* a notice has found its process gone, before any connection */

/* Whether the peer has said that the communicator of that mailbox failed in its bootstrap, and so never existed there.
 */
bool link_has_given_up_init(struct mailbox_address address);

/* Whether the peer is PEER_BROKEN, or is PEER_ALIVE but cannot be reached. The link to the latter loses nothing: it is
 * tried again for as long as the peer is held, and the suspicion ends once the peer's kernel answers. */
bool peer_is_suspected(const struct peer *peer);
double peer_suspected_seconds(const struct peer *peer); /* so far; 0 if it is not suspected */

/* Makes the peer PEER_DROPPED, for an error that peer_own_error() returns and makes the last error. */
void peer_drop(struct peer *peer, tutti_status status, const char *detail);
tutti_status peer_own_error(const struct peer *peer);

/* Makes sure that the peer will be connected, suspected, or found to be gone. With `mutual`, the peer is doing the
 * same. */
void peer_connect(struct peer *peer, bool mutual);

/* Appends the result of the attempts to connect so far, if there are any. */
void peer_describe_connect(const struct peer *peer, char *text, size_t capacity);

/* If the peer has exited or cannot be reached, appends that, like " exited", and returns true. */
bool peer_describe_loss(const struct peer *peer, char *text, size_t capacity);

/* Receives all that has arrived from the peer. */
void peer_drain(struct peer *peer);

/* Whether `to` would get all that was sent to it, notices apart, even if this process exited now. If not, it asks for
 * an ack. */
bool link_flush(struct mailbox_address to);

/* The transfers that were sent to `to` so far need no longer arrive, so no flush waits for them. */
void link_abandon(struct mailbox_address to);

/* Whether the peer's kernel has all that was sent, though the peer may be stopped. */
bool peer_has_received(struct peer *peer);

/* Its arena, or NULL until it is connected through shared memory. */
struct arena_view *peer_arena(const struct peer *peer);

/* ---- All links ---- */

/* Held while the process's signal handlers and environment are a fabric library's. Taken before an engine's lock. */
extern pthread_mutex_t fabric_library_lock;

/* Called in any thread: with a mailbox that has a control message, or with NULL if the peer connects, is suspected or
 * goes. */
typedef void link_listener(struct engine *engine, struct peer *peer, struct mailbox *mailbox);

/* Without the lock. Even if it fails, links_close() must follow unless engine->links is NULL. */
tutti_status links_open(struct engine *engine, link_listener *listener);
void links_close(struct engine *engine);

enum flush_scope { FLUSH_VITAL, FLUSH_ALL /* notices and abandoned transfers too */ };
bool links_flush(struct engine *engine, enum flush_scope scope); /* link_flush() of all peers' mailboxes */
void links_say_goodbye(struct engine *engine);

/* At exit: closes the NICs before their libraries' destructors run. False if it must be called again. */
bool links_retire(struct engine *engine);

/* The bytes to and from a peer, headers included: over one link, or with `interface` over one of its rails. */
struct traffic {
    const struct peer_info *peer;
    const char *link, *interface, *far_end;
    uint64_t sent, received;
    unsigned failures;
    bool is_down;
    uint64_t round_trips; /* of a fabric's link: see struct protocol */
};

void links_each_traffic(struct engine *engine, traffic_visitor *visit, void *context);

/* What the process has done on one of its NICs. */
struct nic_counts {
    uint64_t bytes;        /* of messages, sent and received */
    uint64_t copied_bytes; /* those that the NIC did not take from, or put in, the buffer of their transfer */
    uint64_t registrations, resets;
};

void links_each_nic(struct engine *engine,
                    void (*visit)(const char *link, const char *name, const struct nic_counts *counts, void *context),
                    void *context);

bool link_has_nics(struct engine *engine); /* needs no lock */

/* Memory that stays registered with each NIC, from its first use there until it is removed. The engine need not be
 * running. NULL if out of memory. */
tutti_region *region_add(struct engine *engine, void *start, size_t bytes);
void region_remove(struct engine *engine, tutti_region *region);

/* Tells of a GPU that this process works on. Its nearest NIC is opened and paired, if the NICs have yet to be opened,
 * and is preferred for sending once a communicator is attached to the GPU. The engine need not be running. */
void links_add_gpu(struct engine *engine, const char *pci_address, bool is_attached);

/* Without the lock: visits the "components" facts about libfabric and UCX. */
void nics_describe(const struct settings *given, fact_visitor *visit, void *context);

#endif
