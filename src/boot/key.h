/* The keys that conns authenticate with, and so who may join a job. Needs the engine's lock. */
#ifndef BOOT_KEY_H
#define BOOT_KEY_H

#include "base/engine.h"

#include <limits.h>

enum { KEY_BYTES = 32, PROOF_BYTES = 32 };

/* Who can know the seed that a key is derived from. It is part of an id. */
enum seed_kind {
    SEED_PRIVATE,  /* only those to whom the program or PMI has passed the id */
    SEED_PUBLIC,   /* anybody */
    SEED_LAUNCHED, /* the ranks of one `tutti run`, which may belong to several users */
    SEED_KINDS
};

struct key {
    struct key *next;
    uint64_t id;             /* sent in the clear, to select the key */
    uint64_t local_name;     /* names Unix sockets; differs by user, unless admits_other_users */
    bool admits_other_users; /* on a Unix socket */
    bool needs_file;         /* over TCP, also prove the key file: the seed is public, with no secret */
    unsigned char bytes[KEY_BYTES];
};

/* Derives a key from a seed and TUTTI_SECRET. Until the engine stops, the process then admits anybody who proves that
 * key. NULL if out of memory. */
const struct key *key_of(struct engine *engine, const void *seed, size_t bytes, enum seed_kind kind);

const struct key *key_find(struct engine *engine, uint64_t id);

/* Whether the key file must be read before key_prove(). If so, it sets a timer for that read. Timers fire in order, so
 * the caller retries in one of its own. */
bool key_awaits_file(struct engine *engine, const struct key *key, bool is_local);

/* Computes a MAC of the message. False if that needs the key file, and the file could not be read. */
bool key_prove(struct engine *engine, const struct key *key, bool is_local, const void *message, size_t bytes,
               unsigned char proof[PROOF_BYTES]);

/* Appends why the proof of the key file has failed, and what the user can do. */
void key_describe_file(struct engine *engine, char *text, size_t capacity);

void keys_close(struct engine *engine);

/* ---- key_file.c: random text that is created on first use, so hosts with one home folder share it ---- */

struct key_file {
    bool is_read;
    unsigned char digest[32]; /* of its text */
    char path[PATH_MAX];
    char error[ERROR_BYTES]; /* why it could not be read */
};

/* Creates the file if there is none. Any number of processes, on any hosts, may do so at once. */
tutti_status key_file_read(struct key_file *file);

#endif
