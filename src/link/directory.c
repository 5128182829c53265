/* The directory has a contact for each process that a bootstrap has named. Most of those are never talked to, so a
 * contact gets its peer, which is several times as large, only on first use. */
#include "boot/key.h"
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

/* ---- The table ---- */

static contact_id *bucket_of(const struct directory *directory, uint64_t process)
{
    return &directory->buckets[process % directory->capacity];
}

static void hash(struct directory *directory, contact_id id)
{
    contact_id *bucket = bucket_of(directory, directory->contacts[id].info.process);
    directory->contacts[id].next = *bucket;
    directory->states[id].is_hashed = true;
    *bucket = id;
}

void contact_unhash(struct directory *directory, contact_id id)
{
    if (!directory->states[id].is_hashed)
        return;
    contact_id *link = bucket_of(directory, directory->contacts[id].info.process);
    while (*link != id)
        link = &directory->contacts[*link].next;
    *link = directory->contacts[id].next;
    directory->states[id].is_hashed = false;
}

contact_id contact_find(const struct directory *directory, uint64_t process)
{
    contact_id id = directory->capacity ? *bucket_of(directory, process) : NO_CONTACT;
    while (id && directory->contacts[id].info.process != process)
        id = directory->contacts[id].next;
    return id;
}

void directory_free(struct directory *directory)
{
    free(directory->peers);
    free(directory->states);
    free(directory->contacts);
    free(directory->buckets);
}

/* A contact that nobody holds stays, so that a rank of a destroyed communicator can still connect and be told of that.
 * It goes with its peer; or if it never had one, when its place is needed. */
static void remove_unused(struct directory *directory)
{
    for (contact_id id = 1; id <= directory->last_used; id++)
        if (directory->states[id].is_hashed && !directory->states[id].holds && !directory->peers[id])
            contact_remove(directory, id);
}

bool contacts_reserve(struct engine *engine, size_t count)
{
    struct directory *old = &engine->links->directory;
    if (old->count + count >= old->capacity)
        remove_unused(old);
    if (old->count + count < old->capacity)
        return true;
    size_t capacity = max_size(old->count + count + 1, 2 * (size_t)old->capacity);
    struct directory new = {calloc(capacity, sizeof(struct peer *)),
                            calloc(capacity, sizeof *new.states),
                            calloc(capacity, sizeof *new.contacts),
                            calloc(capacity, sizeof *new.buckets),
                            (contact_id)capacity,
                            old->count,
                            old->last_used,
                            old->first_free};
    if (!new.peers || !new.states || !new.contacts || !new.buckets) {
        directory_free(&new);
        return false;
    }
    for (contact_id id = 1; id <= old->last_used; id++) {
        new.peers[id] = old->peers[id];
        new.states[id] = old->states[id];
        new.contacts[id] = old->contacts[id];
        if (new.states[id].is_hashed)
            hash(&new, id);
    }
    directory_free(old);
    *old = new;
    return true;
}

contact_id contact_add(struct engine *engine, const struct peer_info *info)
{
    struct directory *directory = &engine->links->directory;
    contact_id id = directory->first_free ? directory->first_free : ++directory->last_used;
    assert(id < directory->capacity && !directory->peers[id]);
    directory->first_free = directory->contacts[id].next;
    directory->count++;
    directory->contacts[id] = (struct contact){*info};
    directory->states[id] =
        (struct contact_state){.rates = info->rates, .is_on_machine = info->machine == engine->self->machine};
    hash(directory, id);
    return id;
}

void contact_remove(struct directory *directory, contact_id id)
{
    contact_unhash(directory, id);
    directory->peers[id] = NULL;
    directory->contacts[id].next = directory->first_free;
    directory->first_free = id;
    directory->count--;
}

void contact_retain(struct engine *engine, contact_id id)
{
    engine->links->directory.states[id].holds++;
}

void contact_release(struct engine *engine, contact_id id)
{
    assert(engine->links->directory.states[id].holds > 0);
    engine->links->directory.states[id].holds--;
}

const struct peer_info *contact_info(const struct engine *engine, contact_id id)
{
    assert(holds_engine_lock && id != NO_CONTACT);
    return &engine->links->directory.contacts[id].info;
}

bool contact_is_on_machine(const struct engine *engine, contact_id id)
{
    return engine->links->directory.states[id].is_on_machine;
}

struct nic_rates contact_rates(const struct engine *engine, contact_id id)
{
    return engine->links->directory.states[id].rates;
}

/* ---- Peers ---- */

struct peer unused_peer; /* it has no link, and is never written */

void peer_init(struct peer *peer, struct engine *engine, const struct peer_info *info)
{
    *peer = (struct peer){engine, .info = *info, .is_self = info->process == engine->self->process};
    peer->incarnation = (uint32_t)random_word() | 1;
    LISTS_INIT(&peer->protocol.outgoing, &peer->protocol.awaiting_cts, &peer->protocol.incoming,
               &peer->protocol.in_backlogged, &peer->channel.rails, &peer->channel.fragments, &peer->channel.early,
               &peer->channel.in_watched, &peer->flows, &peer->fifos.in_list, &peer->protocol.published);
}

static struct peer *peer_create(struct engine *engine, contact_id id)
{
    struct links *links = engine->links;
    const struct contact *contact = &links->directory.contacts[id];
    struct peer *peer = malloc(sizeof *peer);
    if (!peer) {
        links->listener(engine, &links->unallocated_peer, NULL);
        return &links->unallocated_peer;
    }
    peer_init(peer, engine, &contact->info);
    peer->contact = id;
    peer->key = contact->key ? key_find(engine, contact->key) : NULL;
    list_append(&links->peers, &peer->in_all);
    if (peer->is_self) {
        peer->arena = engine->arena;
        peer->view = engine->view;
        uint64_t control = fifos_control_offset(peer);
        if (control && fifos_attach(peer, control))
            peer->link = links->self_link;
        else
            peer_drop(peer, TUTTI_ERR_MEMORY, tutti_last_error());
    }
    return peer;
}

struct peer *contact_peer(struct engine *engine, contact_id id)
{
    struct peer **peer = &engine->links->directory.peers[id];
    assert(holds_engine_lock && id != NO_CONTACT);
    return *peer ? *peer : (*peer = peer_create(engine, id));
}

struct peer *contact_used_peer(const struct engine *engine, contact_id id)
{
    return engine->links->directory.peers[id];
}

struct peer *peer_find(struct engine *engine, uint64_t process)
{
    contact_id id = contact_find(&engine->links->directory, process);
    return id ? contact_used_peer(engine, id) : NULL;
}

bool peer_is_held(const struct peer *peer)
{
    return peer->holds || peer->engine->links->directory.states[peer->contact].holds;
}
