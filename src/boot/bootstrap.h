/* Bootstrap: how the ranks of a new communicator exchange peer info, given only its id. Needs the engine's lock. */
#ifndef BOOT_BOOTSTRAP_H
#define BOOT_BOOTSTRAP_H

#include "base/ranks.h"
#include "boot/conn.h"
#include "boot/peer_info.h"

enum { SEED_BYTES = 16 };

struct bootstrap_id {
    uint8_t version; /* `version` and `magic` keep their offsets in every version */
    uint8_t seed_kind;
    uint16_t magic;
    struct addresses addresses; /* the root's; with no port, only its Unix socket can be reached */
    uint64_t process;           /* the root's; 0 for a known address, at which rank 0 will open the root */
    unsigned char seed[SEED_BYTES];
};

tutti_status bootstrap_id_read(struct bootstrap_id *id, const tutti_id *bytes);

/* An id with this process as its root, and a random seed. */
struct bootstrap_id bootstrap_id_new(struct engine *engine, const struct addresses *addresses, enum seed_kind kind);

/* An id that each rank can compute, from a known address and the text `job`. With no address, the port only
 * distinguishes the bootstrap from others on this host. */
struct bootstrap_id bootstrap_id_at(const struct addresses *addresses, const char *job, enum seed_kind kind);

/* NULL if out of memory. */
const struct key *bootstrap_id_key(struct engine *engine, const struct bootstrap_id *id);

/* The name of the root's Unix socket. */
uint64_t bootstrap_id_local_name(struct engine *engine, const struct bootstrap_id *id, const struct key *key);

/* One rank's entry in the table that the bootstrap gives to all ranks. */
struct bootstrap_entry {
    struct peer_info info;
    uint64_t host;          /* the same for ranks that can share memory */
    uint64_t settings_hash; /* of the settings that ranks must agree on */
    uint64_t address[2];    /* opaque here: src/comm's mailbox and shared-memory handle */
};

/* Opens a bootstrap with this process as its root. With `is_local`, it opens no TCP port. */
tutti_status bootstrap_create(struct engine *engine, struct bootstrap_id *id, enum seed_kind kind, bool is_local);

/* Closes the bootstrap, if this process is its root. */
void bootstrap_discard(struct engine *engine, const struct bootstrap_id *id);

/* `table` has an entry for each rank, and is valid during the call. On failure it is NULL, and there is a last error.
 * The ranks' links authenticate with `key`. */
typedef void bootstrap_handler(void *owner, tutti_status status, const struct bootstrap_entry *table,
                               const struct key *key);

/* Names the root in errors, since an id has only its process id. If the owner knows `process` from another
 * communicator, appends its name to `who` and any earlier loss to `earlier`. Each has room for ERROR_BYTES. */
typedef bool bootstrap_root_namer(void *owner, uint64_t process, char *who, char *earlier);

struct bootstrap;

/* Ignores own->info and own->host, which it finds itself. The bootstrap is freed when it calls `handler`, later.
 * `global_ranks` is read whenever a text names a rank, so it must last until then, and may change meanwhile. */
tutti_status bootstrap_join(struct engine *engine, struct bootstrap **result, const struct bootstrap_id *id, int rank,
                            int size, const struct rank_map *global_ranks, const struct bootstrap_entry *own,
                            bootstrap_root_namer *name_root, bootstrap_handler *handler, void *owner);

/* Fails the bootstrap on all ranks, and frees it. The handler is not called. */
void bootstrap_abandon(struct bootstrap *bootstrap, tutti_status status, const char *cause);

/* Whether the rank has yet to reach the root, has been told that others have not joined, or neither. */
enum bootstrap_wait { AWAITS_ROOT, AWAITS_RANKS, AWAITS_TABLE } bootstrap_awaits(const struct bootstrap *bootstrap);

/* Appends what the rank is waiting for, such as "ranks 2-3 of 4 never came". */
void bootstrap_describe(const struct bootstrap *bootstrap, char *text, size_t capacity);

/* Start and stop all of src/boot, without the lock. boot_close() must follow unless engine->boot is NULL. */
tutti_status boot_open(struct engine *engine);
void boot_close(struct engine *engine);

/* Whether this process is the root of a bootstrap that has not ended, or has a port open. */
bool bootstraps_are_open(struct engine *engine);

/* Whether a rank of this process is still waiting for its table, or may yet learn of others from the registry. */
bool bootstraps_are_joined(struct engine *engine);

struct bootstrap_failure {
    uint64_t address; /* the first word of the one in the rank's entry */
    char cause[ERROR_BYTES];
};

/* Of a rank of this process that has lately left a bootstrap without its table, or all zero. Others may have theirs. */
struct bootstrap_failure bootstraps_last_failure(struct engine *engine);

#endif
