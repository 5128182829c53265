#include "link/net/region.h"

#include "base/pool.h"

#include <stdlib.h>

struct tutti_region {
    struct list in_all;
    struct memory_region region;
};

/* ---- Registrations ---- */

/* With no handle if the NIC refuses it. NULL if out of memory. */
static struct registration *try_to_register(struct nic *nic, void *buffer, size_t bytes, unsigned access)
{
    struct registration *registration = pool_alloc(sizeof *registration);
    if (!registration)
        return NULL;
    *registration = (struct registration){.nic = nic, .start = buffer, .access = access, .users = 1};
    LISTS_INIT(&registration->in_nic, &registration->in_region);
    registration->handle = nic->driver->register_memory(nic, buffer, bytes, access);
    nic->counts.registrations += registration->handle != NULL;
    return registration;
}

struct registration *registration_create(struct nic *nic, void *buffer, size_t bytes, unsigned access)
{
    struct registration *registration = try_to_register(nic, buffer, bytes, access);
    if (registration && !registration->handle)
        registration_release(&registration);
    return registration;
}

void registration_release(struct registration **held)
{
    struct registration *registration = *held;
    *held = NULL;
    if (!registration || --registration->users)
        return;
    assert(list_is_empty(&registration->in_nic) && list_is_empty(&registration->in_region));
    if (registration->handle)
        registration->nic->driver->deregister_memory(registration->nic, registration->handle);
    pool_free(registration, sizeof *registration);
}

static void take_from_region(struct registration *registration)
{
    list_remove(&registration->in_nic);
    list_remove(&registration->in_region);
    registration_release(&registration);
}

void registrations_drop(struct nic *nic)
{
    list_for_each(struct registration, registration, &nic->registrations, in_nic)
        take_from_region(registration);
}

/* ---- Regions ---- */

void memory_region_release(struct memory_region *region)
{
    assert(holds_engine_lock);
    list_for_each(struct registration, registration, &region->registrations, in_region)
        take_from_region(registration);
}

void memory_region_destroy(struct memory_region *region)
{
    memory_region_release(region);
    pool_free(region, sizeof *region);
}

tutti_region *region_add(struct engine *engine, void *start, size_t bytes)
{
    tutti_region *added = malloc(sizeof *added);
    if (added) {
        memory_region_init(&added->region, start, bytes, ACCESS_SEND | ACCESS_RECEIVE);
        added->region.is_added = true;
        list_append(&engine->regions, &added->in_all);
    }
    return added;
}

void region_remove(struct engine *engine, tutti_region *region)
{
    (void)engine;
    list_remove(&region->in_all);
    memory_region_release(&region->region);
    free(region);
}

/* A refusal is kept too, so that each piece does not ask again. Memory that might have been written, like a
 * broadcast's buffer at its root, may turn out to be read-only. */
static struct registration *register_region(struct nic *nic, struct memory_region *region)
{
    list_for_each(struct registration, known, &region->registrations, in_region)
        if (known->nic == nic)
            return known;
    struct registration *registration = try_to_register(nic, region->start, region->bytes, region->access);
    if (registration && !registration->handle && region->access == (ACCESS_SEND | ACCESS_RECEIVE)) {
        registration_release(&registration);
        registration = try_to_register(nic, region->start, region->bytes, ACCESS_SEND);
    }
    if (!registration)
        return NULL;
    list_append(&nic->registrations, &registration->in_nic);
    list_append(&region->registrations, &registration->in_region);
    if (!registration->handle)
        log_later(LOG_TRACE, "%s has refused a registration of %zu bytes", nic->adapter.name, region->bytes);
    else if (region->is_added)
        log_later(LOG_TRACE, "%s keeps a registration of %zu bytes", nic->adapter.name, region->bytes);
    return registration;
}

struct registration *registration_retain(struct nic *nic, struct memory_region *region, const char *part, size_t bytes,
                                         unsigned access)
{
    struct registration *registration =
        memory_region_contains(region, part, bytes) ? register_region(nic, region) : NULL;
    if (!registration || !registration->handle || (access & ~registration->access))
        return NULL;
    registration->users++;
    return registration;
}

struct registration *registration_find(struct nic *nic, struct transfer *transfer, const char *part, size_t bytes,
                                       unsigned access, bool is_needed)
{
    list_for_each(tutti_region, added, &nic->engine->regions, in_all) {
        struct registration *registration = registration_retain(nic, &added->region, part, bytes, access);
        if (registration)
            return registration;
    }
    if (!is_needed)
        return NULL;
    /* A receive may have far more room than its message needs. A published one has no message yet. */
    size_t used = transfer->sent_bytes ? min_size(transfer->sent_bytes, transfer->bytes) : transfer->bytes;
    if (!transfer->region && used >= LINK_MIN_REGION_BYTES &&
        (transfer->region = pool_alloc(sizeof(struct memory_region)))) {
        memory_region_init(transfer->region, transfer->buffer, used, access);
        transfer->owns_region = true;
    }
    return transfer->region ? registration_retain(nic, transfer->region, part, bytes, access) : NULL;
}
