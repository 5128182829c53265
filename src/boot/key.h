/* The keys that connections prove, and so who may join a job. Needs the engine's lock. */
#ifndef BOOT_KEY_H
#define BOOT_KEY_H

#include "base/engine.h"

enum { KEY_BYTES = 32, PROOF_BYTES = 32 };

/* Who can know the bytes that a key is made from. It travels in ids. */
enum seed_kind {
    SEED_PRIVATE,  /* those whom the program or PMI has told */
    SEED_PUBLIC,   /* anybody */
    SEED_LAUNCHED, /* the ranks of one `tutti run`, which may be of several users */
    SEED_KINDS
};

struct key {
    struct key *next;
    uint64_t id;         /* public */
    uint64_t local_name; /* for Unix sockets, which users who do not admit each other must not take from each other */
    bool admits_other_users; /* on a Unix socket */
    bool needs_file;         /* on the network, where nothing else keeps strangers out */
    unsigned char bytes[KEY_BYTES];
};

/* The key of a seed and TUTTI_SECRET. The process admits all who prove it from now until the engine stops. NULL if out
 * of memory. */
const struct key *key_of(struct engine *engine, const void *seed, size_t bytes, enum seed_kind kind);

const struct key *key_find(struct engine *engine, uint64_t id);

/* Whether a proof must wait for the key file. If so, it is read before any timer that is set after this call fires. */
bool key_awaits_file(struct engine *engine, const struct key *key, bool is_local);

/* A MAC of the message. False if that needs the user's key file, which cannot be had. */
bool key_prove(struct engine *engine, const struct key *key, bool is_local, const void *message, size_t bytes,
               unsigned char proof[PROOF_BYTES]);

/* For a proof that has failed on the network with a key that needs the file: appends why, and what to do. */
void key_describe_file(struct engine *engine, char *text, size_t capacity);

/* Whether the key file has been wanted, and could not be had. */
bool key_file_has_failed(struct engine *engine);

void keys_close(struct engine *engine);

#endif
