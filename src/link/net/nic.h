/* A NIC is one adapter, opened through libfabric or UCX. All peers share it. It sends and receives tagged messages
 * reliably, in any order. The functions here need the engine's lock. */
#ifndef LINK_NET_NIC_H
#define LINK_NET_NIC_H

#include "boot/address.h"
#include "link/net/channel.h"

enum {
    NIC_TAG_BITS = 48, /* some fabrics have no more */
    NIC_KIND_BYTES = 63,
    NIC_SLOT_BYTES =
        SHORT_PAYLOAD_BYTES + 128, /* a slot is a reusable, registered buffer for a header and a short payload */
    ENDPOINT_BUCKETS = 1024,
};

/* What an RDMA read needs to know of its source. */
struct remote_buffer {
    uint64_t address, key;
};

enum { ACCESS_SLOT = 4 }; /* beside ACCESS_SEND and ACCESS_RECEIVE: no peer needs access to the memory */

/* Idle bounce buffers, which stay registered, by the logarithm of their size. */
enum { MIN_BOUNCE_ORDER = 14, BOUNCE_CLASSES = 7 };
struct bounce_cache {
    struct list idle[BOUNCE_CLASSES];
};

/* One send or one receive. With nic.reads_payloads, a payload's send only exposes it, and its receive reads it. */
struct operation {
    void *scratch[8]; /* the driver's */
    struct list in_nic;
    struct nic *nic;
    bool is_send;
    enum { BUFFER_SLOT, BUFFER_BOUNCE, BUFFER_BORROWED } kind;
    void *remote;                       /* the target of a send or a read */
    struct remote_buffer remote_buffer; /* set at both ends of a read */
    uint64_t tag;
    char *buffer;
    size_t capacity, bytes; /* a receive's completion sets `bytes` to how many came */
    struct registration *registration;
    struct memory_region *slab; /* that has a slot's buffer */
    struct transfer *owner;     /* whose buffer it borrows, until operation_return() */
    struct bounce_cache *cache; /* that its bounce buffer goes back to, or NULL */
    const char *error;          /* set at completion; NULL on success */

    /* fabric.c's. */
    struct endpoint *endpoint; /* NULL in an orphan, whose result is ignored */
    struct fragment *fragment; /* whose payload a send borrows */
    double queued_at;          /* of a payload's send */
    struct frame frame;        /* that the payload belongs to */
};

struct nic {
    struct engine *engine; /* NULL in a NIC that nics_describe() only tries */
    const struct driver *driver;
    struct adapter adapter;
    char kind[NIC_KIND_BYTES]; /* the driver and provider, like "ofi (verbs)"; two NICs can talk if it is the same */
    bool is_open;
    int job_size; /* in ranks, as far as that was known when the NICs were chosen; or 0 */
    int distance; /* of its rails: 0 if it is the nearest to an attached GPU, or if there is none */
    double rate;  /* of its port, in bytes a second; 0 if it is not known */
    uint64_t tag; /* of its slots. It is random and new at each opening, so only those who are told it can send here. */

    /* driver.open sets these without the lock, so only an open NIC's may be read. */
    bool must_register;  /* every buffer */
    bool reads_payloads; /* long payloads move by RDMA read, and only slots as messages */
    int fd;              /* readable on a completion after driver.arm; or -1 */
    struct nic_state *state;
    char provider[48]; /* which is kept when it opens again */
    const void *address;
    size_t address_bytes;

    struct list unposted, posted, completed; /* operations; `unposted` are receives for which there is no room yet */
    struct list slabs, free_slots;           /* they outlast a reset */
    struct bounce_cache bounce_buffers;      /* for receives; each endpoint has its own for sends */
    size_t idle_bounce_bytes;                /* in all of those */
    struct list registrations;               /* of regions */
    struct nic_counts counts;
    struct operation *current; /* whose completion is being handled; it is on no list */
    struct descriptor wake;

    /* fabric.c's. */
    struct list endpoints, blocked; /* all of its endpoints; and those with operations in `waiting` */
    double reset_at;
    int orphans; /* pending operations of disconnected endpoints */

    struct {                             /* drain.c's */
        int count;                       /* of operations that were draining at the last check */
        int idle_checks, closing_checks; /* in a row: that found the same count; and that found a closed mailbox */
    } drain;
};

/* A fabric library. A call that fails sets the last error. */
struct driver {
    const char *name;
    unsigned transport;  /* its bit in TUTTI_TRANSPORTS */
    const char *missing; /* why it is not built in, in which case it has no functions; or NULL */

    const char *(*load)(void); /* returns the library's name and version, or NULL */
    bool (*open)(struct nic *nic);

    /* After `halt` the library touches no buffer, and has completed or dropped each operation. Memory is deregistered
     * between the two. Both are called after a failed `open` too. */
    void (*halt)(struct nic *nic);
    void (*close)(struct nic *nic);

    bool (*connect)(struct nic *nic, const void *address, size_t bytes, void **remote);
    void (*disconnect)(struct nic *nic, void *remote); /* may be NULL */

    /* False if there is no room now. Otherwise it calls operation_complete() once, perhaps before it returns. */
    bool (*post)(struct operation *operation);
    void (*cancel)(struct operation *receive); /* completes a posted, tagged receive unless its message has begun */
    void (*progress)(struct nic *nic);
    bool (*arm)(struct nic *nic); /* false if completions are pending, so that a sleep on `fd` might miss them */

    void *(*register_memory)(struct nic *nic, void *buffer, size_t bytes, unsigned access); /* NULL on failure */
    void (*deregister_memory)(struct nic *nic, void *handle);
    struct remote_buffer (*describe_buffer)(const struct operation *exposed); /* only with nic.reads_payloads */
};

extern const struct driver ofi_driver, ucx_driver;

/* For the drivers. `error` is a static string, or NULL. */
static inline void operation_complete(struct operation *operation, const char *error)
{
    operation->error = error;
    list_move(&operation->nic->completed, &operation->in_nic);
}

/* An engine's NICs. All have the same driver. */
struct nics {
    bool is_chosen;  /* nics_open() has been called */
    bool is_retired; /* the process is exiting, so the NICs stay closed */
    bool has_warned_of_tcp;
    atomic_bool are_in_use; /* `count` is not 0; for link_has_nics() */
    int count;
    int opening_count;            /* calls that are loading a library or opening a NIC, and have released the lock */
    struct nic all[ADAPTERS_MAX]; /* nearest first */
    struct transport transport;   /* of their rails, named after the driver */
    char report[ERROR_BYTES];     /* what was opened, or why nothing was */
    double no_borrowing_until;    /* see nic_reset() */
    struct timer drain_timer;
    struct list endpoints[ENDPOINT_BUCKETS]; /* by connection id */
};

/* Whether TUTTI_TRANSPORTS leaves out tcp, so that hosts must talk through ofi or ucx. */
static inline bool fabric_is_required(const struct settings *settings)
{
    return !(settings->transports & TRANSPORT_TCP) && (settings->transports & TRANSPORT_FABRICS);
}

/* ---- nic.c ---- */

/* The first call of nics_open() chooses a library, and opens all the NICs that it can. Both functions release the lock
 * meanwhile, so once the engine runs only the service thread may call them. */
void nics_open(struct engine *engine);
bool nic_open(struct nic *nic);

/* Frees every operation but nic.current. */
void nic_close(struct nic *nic);

/* ---- operation.c ---- */

/* An operation on a part of the buffer of `owner`. NULL if that cannot be registered, or is not worth it. */
struct operation *operation_borrow(struct nic *nic, struct transfer *owner, void *part, size_t bytes, bool is_send);

/* Operations on buffers of their own. NULL if out of memory. */
struct operation *bounce_alloc(struct nic *nic, struct bounce_cache *cache, size_t bytes, bool is_send);
struct operation *slot_alloc(struct nic *nic);

/* Gives back what an operation has borrowed, which may complete its owner. operation_free() does that too. */
void operation_return(struct operation *operation);
void operation_free(struct operation *operation);

void slots_free(struct nic *nic); /* once it is closed for good */

void bounce_cache_init(struct bounce_cache *cache);
void bounce_cache_clear(struct bounce_cache *cache);

/* Moves finished operations to nic.completed. It calls no handler. */
void nic_progress(struct nic *nic);

/* Posts a send or a read. False if there is no room, and it then stays on its list. */
bool operation_start(struct operation *operation);

/* Posts a receive, or queues it on nic.unposted. */
void operation_receive(struct operation *receive);

/* Registers a payload for the peer to read, and sets its remote_buffer. On failure it completes with an error. */
bool operation_expose(struct operation *send);

#endif
