/* The inside of a tutti_id: where a meeting is, and the seed of its key. */
#ifndef BOOT_ID_H
#define BOOT_ID_H

#include "boot/address.h"
#include "boot/key.h"

enum { SEED_BYTES = 16 };

struct meeting_id {
    uint8_t version; /* this and `magic` stay where they are in every version */
    uint8_t seed_kind;
    uint16_t magic;
    struct addresses addresses; /* with no port, only the root's Unix socket leads to the meeting */
    uint64_t process;           /* the root's; 0 if only its address is known, and rank 0 will open the meeting there */
    unsigned char seed[SEED_BYTES];
};

tutti_status meeting_id_read(struct meeting_id *id, const tutti_id *bytes);

/* An id with this process as its root, and a random seed. */
struct meeting_id meeting_id_new(const struct addresses *addresses, enum seed_kind kind);

/* An id that all ranks can work out, from a known address and the text `job`. With no address, the port only tells the
 * meeting from others on this host. */
struct meeting_id meeting_id_at(const struct addresses *addresses, const char *job, enum seed_kind kind);

/* These two need the engine's lock. NULL if out of memory. */
const struct key *meeting_id_key(const struct meeting_id *id);

/* The name of the root's Unix socket. */
uint64_t meeting_id_local_name(const struct meeting_id *id, const struct key *key);

#endif
