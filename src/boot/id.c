#include "boot/bootstrap.h"

#include <sodium.h>
#include <string.h>

_Static_assert(sizeof(struct bootstrap_id) == sizeof(tutti_id), "an id has no padding");

enum { ID_MAGIC = 0x5475 };

tutti_status bootstrap_id_read(struct bootstrap_id *id, const tutti_id *bytes)
{
    memcpy(id, bytes, sizeof *id);
    if (id->magic == ID_MAGIC && id->version != WIRE_VERSION)
        return fail(TUTTI_ERR_ARGUMENT, "id was made by a version of Tutti that cannot talk to this one");
    if (id->magic != ID_MAGIC || id->seed_kind >= SEED_KINDS || id->addresses.count > ADDRESSES_MAX)
        return fail(TUTTI_ERR_ARGUMENT, "id is not one that Tutti has made: were all of its 128 bytes copied?");
    return TUTTI_OK;
}

struct bootstrap_id bootstrap_id_new(struct engine *engine, const struct addresses *addresses, enum seed_kind kind)
{
    struct bootstrap_id id = {WIRE_VERSION, kind, ID_MAGIC, *addresses, engine->self->process, {0}};
    randombytes_buf(id.seed, sizeof id.seed);
    return id;
}

struct bootstrap_id bootstrap_id_at(const struct addresses *addresses, const char *job, enum seed_kind kind)
{
    char text[2 * SETTING_TEXT_BYTES] = "";
    struct bootstrap_id id = {WIRE_VERSION, kind, ID_MAGIC, *addresses, 0, {0}};
    text_append(text, sizeof text, "%d\n%s", addresses->port, job);
    (void)!sodium_init(); /* tutti_id_at() starts no engine. If this fails, so will the engine's start. */
    crypto_generichash(id.seed, sizeof id.seed, (unsigned char *)text, strlen(text), NULL, 0);
    if (!addresses->count)
        id.addresses.port = 0;
    return id;
}

/* The key of a generated id covers all of its bytes, so a copy with a changed address has another key. The key of a
 * known address covers only the seed, since the name may resolve differently on each host. */
const struct key *bootstrap_id_key(struct engine *engine, const struct bootstrap_id *id)
{
    return id->process ? key_of(engine, id, sizeof *id, id->seed_kind)
                       : key_of(engine, id->seed, sizeof id->seed, id->seed_kind);
}

/* Two jobs of one user have the same key if they use the same port. A rank on the host of the other job's root must not
 * find that root's socket, so the name includes the root's addresses unless one of them is this host's. */
uint64_t bootstrap_id_local_name(struct engine *engine, const struct bootstrap_id *id, const struct key *key)
{
    if (id->process)
        return id->process;
    enum address_locality locality[ADDRESSES_MAX];
    addresses_locality(engine, &id->addresses, locality);
    uint64_t name = key->local_name;
    for (int i = 0; i < id->addresses.count; i++) {
        uint64_t halves[2];
        if (locality[i] == ADDRESS_OWN)
            return key->local_name;
        memcpy(halves, &id->addresses.ips[i], sizeof halves);
        name += hash_mix(halves[0], halves[1]); /* a sum, since DNS may return them in any order */
    }
    return name;
}
