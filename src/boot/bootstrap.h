/* How the ranks of a new communicator learn of each other, given only its id. Needs the engine's lock. */
#ifndef BOOT_BOOTSTRAP_H
#define BOOT_BOOTSTRAP_H

#include "boot/conn.h"
#include "boot/peer_info.h"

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

/* One rank's entry in the table that all get. */
struct bootstrap_entry {
    struct peer_info info;
    uint64_t host;          /* the same for ranks that can share memory */
    uint64_t settings_hash; /* what ranks must agree on */
    uint64_t address[2];    /* the communicator's own business */
};

/* Opens a bootstrap with this process as its root. Unless it `is_local`, other hosts can reach it. */
tutti_status bootstrap_create(struct engine *engine, struct bootstrap_id *id, enum seed_kind kind, bool is_local);

/* Closes the bootstrap, if this process is its root. */
void bootstrap_discard(struct engine *engine, const struct bootstrap_id *id);

/* `table` has an entry for each rank, and lasts for the call; or is NULL, and there is a last error. The ranks' links
 * are to prove `key`. */
typedef void bootstrap_handler(void *owner, tutti_status status, const struct bootstrap_entry *table,
                               const struct key *key);

/* For errors, since an id does not say whose it is. If the process is known from elsewhere, appends its name to `who`,
 * and any loss that came before to `earlier`. Each has room for ERROR_BYTES. */
typedef bool bootstrap_root_namer(void *owner, uint64_t process, char *who, char *earlier);

struct bootstrap;

/* Fills in own->peer info and own->host itself. The handler is called later, and the bootstrap is gone by then. */
tutti_status bootstrap_join(struct engine *engine, struct bootstrap **joined, const struct bootstrap_id *id, int rank,
                            int size, const struct bootstrap_entry *own, bootstrap_root_namer *name_root,
                            bootstrap_handler *handler, void *owner);

/* Fails the bootstrap for all, and frees it with no call to the handler. */
void bootstrap_abandon(struct bootstrap *bootstrap, tutti_status status, const char *cause);

/* Appends what the rank is waiting for, such as "ranks 2-3 have not joined". */
void bootstrap_describe(const struct bootstrap *bootstrap, char *text, size_t capacity);

/* Without the lock, for all of src/boot. boot_close() follows unless engine->boot is NULL. */
tutti_status boot_open(struct engine *engine);
void boot_close(struct engine *engine);

/* Whether this process is the root of a bootstrap that has not ended. */
bool bootstraps_are_open(struct engine *engine);

/* Whether a rank of this process is still waiting for its table. */
bool bootstraps_are_joined(struct engine *engine);

#endif
