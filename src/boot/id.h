/* The inside of a tutti_id: where a bootstrap is, and the seed of its key. */
#ifndef BOOT_ID_H
#define BOOT_ID_H

#include "boot/address.h"
#include "boot/key.h"

enum { SEED_BYTES = 16 };

struct bootstrap_id {
    uint8_t version; /* this and `magic` stay where they are in every version */
    uint8_t seed_kind;
    uint16_t magic;
    struct addresses addresses; /* with no port, only the root's Unix socket leads to the bootstrap */
    uint64_t process; /* the root's; 0 if only its address is known, and rank 0 will open the bootstrap there */
    unsigned char seed[SEED_BYTES];
};

tutti_status bootstrap_id_read(struct bootstrap_id *id, const tutti_id *bytes);

/* An id with this process as its root, and a random seed. */
struct bootstrap_id bootstrap_id_new(struct engine *engine, const struct addresses *addresses, enum seed_kind kind);

/* An id that all ranks can work out, from a known address and the text `job`. With no address, the port only tells the
 * bootstrap from others on this host. */
struct bootstrap_id bootstrap_id_at(const struct addresses *addresses, const char *job, enum seed_kind kind);

/* These two need the engine's lock. NULL if out of memory. */
const struct key *bootstrap_id_key(struct engine *engine, const struct bootstrap_id *id);

/* The name of the root's Unix socket. */
uint64_t bootstrap_id_local_name(struct engine *engine, const struct bootstrap_id *id, const struct key *key);

#endif
