#include "boot/key.h"

#include "boot/boot.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

_Static_assert(PROOF_BYTES == crypto_auth_BYTES && KEY_BYTES == crypto_auth_KEYBYTES, "a proof is crypto_auth's");

const struct key *key_find(struct engine *engine, uint64_t id)
{
    const struct key *key = engine->boot->keys.all;
    while (key && key->id != id)
        key = key->next;
    return key;
}

const struct key *key_of(struct engine *engine, const void *seed, size_t bytes, enum seed_kind kind)
{
    bool has_secret = *engine->settings.secret;
    struct key made = {engine->boot->keys.all, .admits_other_users = has_secret || kind == SEED_LAUNCHED,
                       .needs_file = !has_secret && kind == SEED_PUBLIC};
    unsigned char digest[sizeof made.bytes + sizeof made.id];
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, sizeof digest);
    crypto_generichash_update(&state, &(unsigned char){kind}, 1);
    crypto_generichash_update(&state, (const unsigned char *)engine->settings.secret,
                              strlen(engine->settings.secret) + 1);
    crypto_generichash_update(&state, seed, bytes);
    crypto_generichash_final(&state, digest, sizeof digest);
    memcpy(made.bytes, digest, sizeof made.bytes);
    memcpy(&made.id, digest + sizeof made.bytes, sizeof made.id);
    made.local_name = made.admits_other_users ? made.id : hash_mix(made.id, geteuid());

    const struct key *known = key_find(engine, made.id);
    struct key *key = known ? NULL : malloc(sizeof *key);
    if (!key)
        return known;
    *key = made;
    return engine->boot->keys.all = key;
}

static void read_file(struct timer *timer)
{
    struct key_file file = {0};
    engine_unlock(timer->engine);
    file.is_read = key_file_read(&file) == TUTTI_OK;
    snprintf(file.error, sizeof file.error, "%s", file.is_read ? "" : tutti_last_error());
    engine_lock(timer->engine);
    timer->engine->boot->keys.file = file;
    sodium_memzero(&file, sizeof file);
}

/* A job on one host must not need a home folder, so the key file is read only for a TCP connection. Each one tries
 * until a read succeeds, since an error may pass. */
bool key_awaits_file(struct engine *engine, const struct key *key, bool is_local)
{
    bool awaits = key->needs_file && !is_local && !engine->boot->keys.file.is_read;
    if (awaits && engine->boot->keys.file_timer.due == 0)
        timer_set(engine, &engine->boot->keys.file_timer, 0, read_file);
    return awaits;
}

bool key_prove(struct engine *engine, const struct key *key, bool is_local, const void *message, size_t bytes,
               unsigned char proof[PROOF_BYTES])
{
    const struct key_file *file = &engine->boot->keys.file;
    unsigned char mixed[KEY_BYTES];
    bool uses_file = key->needs_file && !is_local;
    if (uses_file && !file->is_read)
        return false;
    if (uses_file)
        crypto_generichash(mixed, sizeof mixed, key->bytes, KEY_BYTES, file->digest, sizeof file->digest);
    crypto_auth(proof, message, bytes, uses_file ? mixed : key->bytes);
    return true;
}

void key_describe_file(struct engine *engine, char *text, size_t capacity)
{
    static const char differs[] =
        "its key file is not the same as %s here, so it is another user's, or the hosts share no home folder";
    const struct key_file *file = &engine->boot->keys.file;
    text_append(text, capacity, file->is_read ? differs : "%s", file->is_read ? file->path : file->error);
    text_append(text, capacity,
                ". To run with no key file, add this line to the job: export TUTTI_SECRET=<random text, the same on "
                "all hosts>");
}

void keys_close(struct engine *engine)
{
    struct keys *keys = &engine->boot->keys;
    timer_cancel(&keys->file_timer);
    for (struct key *key; (key = keys->all); free(key)) {
        keys->all = key->next;
        sodium_memzero(key, sizeof *key);
    }
    sodium_memzero(&keys->file, sizeof keys->file);
}
