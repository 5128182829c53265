/* A NIC is this process's endpoint on one adapter, through libfabric or UCX. All peers share it. It sends and receives
 * tagged messages reliably, in any order. Needs the engine's lock. */
#ifndef LINK_NIC_H
#define LINK_NIC_H

#include "boot/adapter.h"
#include "link/net/channel.h"

enum { NIC_TAG_BITS = 48 /* all that some fabrics have */, NIC_KIND_BYTES = 63 };

/* Where a peer may read a buffer. */
struct remote_buffer {
    uint64_t address, key;
};

/* One send or one receive. Where payloads are read, the send of one only exposes it, and the receive reads it. */
struct operation {
    void *scratch[8]; /* the driver's */
    struct list in_nic;
    struct nic *nic;
    bool is_send;
    void *remote;                       /* where a send or a read goes */
    struct remote_buffer remote_buffer; /* of either end of a read */
    uint64_t tag;
    char *buffer;
    size_t bytes; /* once a receive has ended, how many came */
    struct registration *registration;
    const char *error; /* once it has ended; NULL if all went well */

    /* fabric.c's own. */
    enum { BUFFER_SLOT, BUFFER_PRIVATE, BUFFER_BORROWED } kind;
    struct endpoint *endpoint; /* NULL once nobody cares what comes of it */
    struct fragment *fragment; /* that a send borrows */
    struct frame frame;        /* whose payload a receive takes */
};

struct registration {
    void *handle;
    const char *start;
    int users;
};

struct nic {
    struct engine *engine; /* NULL in one that is opened only to be described */
    struct adapter adapter;
    uint64_t tag; /* random, and new at each opening: only those who are told it can send here */
    bool is_open;
    char kind[NIC_KIND_BYTES]; /* like "ofi (verbs)". Unlike `provider`, it is not written at a reopening. */

    /* The driver sets these when it opens. */
    bool must_register;  /* every buffer */
    bool reads_payloads; /* only slots are sent as messages */
    int fd;              /* readable when there is news, if armed; -1 if there is none */
    void *state;
    char provider[48]; /* two NICs can talk only if it is the same */
    const void *address;
    size_t address_bytes;

    struct list unposted, posted, completed; /* operations; the first are receives for which there was no room yet */
    struct list free_slots;                  /* slots that are not in use */
    struct operation *current;               /* taken from `ended`, and not yet given back */
    struct descriptor wake;

    /* fabric.c's own. */
    struct list endpoints, blocked;
    int orphans; /* operations of pairs that have been disconnected */
    double reset_at;
};

/* A library. Calls that fail say why in the last error. */
struct driver {
    const char *name;
    unsigned transport;

    const char *(*load)(void); /* gives its name and version, or NULL */
    bool (*open)(struct nic *nic);

    /* After this it touches no buffer, and has ended or forgotten each operation. `close` follows, also where `open`
     * has failed. */
    void (*halt)(struct nic *nic);
    void (*close)(struct nic *nic);

    bool (*connect)(struct nic *nic, const void *address, size_t bytes, void **remote);
    void (*disconnect)(struct nic *nic, void *remote); /* may be NULL */

    /* Starts it, unless there is no room for it now. It calls operation_end() once, perhaps before it returns. */
    bool (*post)(struct operation *operation);
    void (*progress)(struct nic *nic);

    /* Whether all news has been taken, and `fd` will tell of more. */
    bool (*arm)(struct nic *nic);

    void *(*register_memory)(struct nic *nic, void *buffer, size_t bytes, bool is_written); /* NULL if it cannot */
    void (*deregister_memory)(struct nic *nic, void *handle);
    struct remote_buffer (*describe_buffer)(const struct operation *exposed); /* only where payloads are read */
};

extern const struct driver ofi_driver, ucx_driver;

/* For the drivers. `error` must last. */
static inline void operation_complete(struct operation *operation, const char *error)
{
    operation->error = error;
    list_move(&operation->nic->completed, &operation->in_nic);
}

struct nics {
    bool is_chosen;              /* nics_open() has been called */
    const struct driver *driver; /* NULL while there are none */
    int count;
    struct nic all[ADAPTERS_MAX]; /* nearest first */
    char refusal[ERROR_BYTES];    /* why there are none */
};

/* Whether TUTTI_TRANSPORTS leaves messages no other way between hosts. */
static inline bool fabric_is_required(unsigned transports)
{
    return !(transports & TRANSPORT_TCP) && (transports & TRANSPORT_FABRICS);
}

/* Chooses a library, and opens what NICs it can. It lets go of the lock meanwhile, as does nic_open(). */
void nics_open(struct engine *engine);

/* Closing drops every operation that is on the NIC's lists. One that is in hand is the caller's to give back. */
bool nic_open(struct nic *nic);
void nic_close(struct nic *nic);

/* Moves operations to `ended`, and calls nothing above. */
void nic_progress(struct nic *nic);

/* The buffer of a slot, which is kept for reuse with its registration. NULL if out of memory. */
enum { NIC_SLOT_BYTES = WHOLE_BYTES + 128 };
struct operation *slot_alloc(struct nic *nic);

/* An operation on `borrowed`, or on a private buffer if that is NULL. NULL if out of memory. */
struct operation *operation_alloc(struct nic *nic, void *borrowed, size_t bytes);

void operation_free(struct operation *operation);

static inline bool operation_is_read(const struct operation *operation)
{
    return operation->nic->reads_payloads && operation->kind != BUFFER_SLOT && !operation->is_send;
}

/* A send or a read that finds no room stays where it is. A receive waits its turn on `unposted`. */
bool operation_start(struct operation *operation);
void operation_receive(struct operation *receive);

/* Gives a send its window, or ends it. It then lasts until the reader's receipt for its tag comes. */
bool operation_expose(struct operation *send);
void nic_handle_read_ack(struct nic *nic, uint64_t tag);

/* When the engine starts: in a forked child, the regions' registrations are the parent's. */
void regions_forget(struct engine *engine);

#endif
