/* The keys that connections prove, and so who may join a job. Needs the engine's lock. */
#ifndef BOOT_KEY_H
#define BOOT_KEY_H

#include "base/engine.h"

#include <limits.h>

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

void keys_close(struct engine *engine);

/* ---- key_file.c: random text that is made on first use, so hosts with one home folder share it ---- */

struct key_file {
    bool is_read;
    unsigned char digest[32]; /* of its text */
    char path[PATH_MAX];
    char error[ERROR_BYTES]; /* why it could not be read */
};

/* Makes the file if there is none. Any number of processes may do so at once, on any hosts. */
tutti_status key_file_read(struct key_file *file);

#endif
