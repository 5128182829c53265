/* The registry, in which the ranks of observed communicators find each other. A bootstrap waits for all ranks, and
 * needs rank 0's address. Here a rank knows only an id, and learns of whichever others come. Needs the engine's lock.
 */
#ifndef BOOT_REGISTRY_H
#define BOOT_REGISTRY_H

#include "boot/conn.h"
#include "boot/peer_info.h"

/* One rank. Sent as it is. */
struct registry_entry {
    uint64_t comm;
    uint64_t mailbox; /* opaque here; 0 if the rank has withdrawn */
    int32_t rank, global_rank;
    struct peer_info info; /* its process is 0 if the rank is not known */
};

/* What this process knows of one communicator. */
struct listing {
    uint64_t comm;
    uint64_t changes;
    int count;
    struct listed_rank {
        struct registry_entry entry;
        bool is_below; /* it has come from this process or a child, and not from the parent */
    } * ranks;
    struct list subscriptions, in_all;
};

struct subscription {
    struct listing *listing; /* NULL unless it is subscribed */
    struct conn *child;      /* NULL for a rank of this process */
    struct list in_listing;
};

/* The registry stays open for the life of the process. Hosts meet at `id`; if that has no address, each is alone. */
struct bootstrap_id;
tutti_status registry_open(struct engine *engine, const struct bootstrap_id *id);

/* What the ranks' links authenticate with. */
const struct key *registry_key(struct engine *engine);

/* Publishes a rank of this process, and subscribes to its communicator. `subscription` is all zero at first. False if
 * out of memory. */
bool registry_publish(struct engine *engine, struct subscription *subscription, const struct registry_entry *entry);
void registry_unsubscribe(struct engine *engine, struct subscription *subscription);

#endif
