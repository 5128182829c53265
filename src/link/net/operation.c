/* A NIC's operations, and the memory that they use: a transfer's own buffer, a bounce buffer, or a slot. */
#include "base/pool.h"
#include "link/net/region.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_IDLE_BOUNCE_BYTES = 64 << 20 }; /* for each NIC */

/* Slots come many at a time, so that they share a registration and a busier call than any before rarely makes one. */
enum { SLOTS_IN_SLAB = 256 };
struct slab {
    struct list in_nic;
    struct memory_region region;
    struct operation slots[SLOTS_IN_SLAB];
    _Alignas(CACHE_LINE) char buffers[SLOTS_IN_SLAB][NIC_SLOT_BYTES];
};

_Static_assert(1 << (MIN_BOUNCE_ORDER + BOUNCE_CLASSES - 1) == MAX_FRAME_PAYLOAD, "each payload has a class");

/* A peer can read only registered memory, even where the NIC itself can use any. */
static bool needs_registration(const struct nic *nic, bool is_payload_send)
{
    return nic->must_register || (nic->reads_payloads && is_payload_send);
}

/* ---- Allocating ---- */

static struct operation *operation_create(struct nic *nic, int kind, void *buffer, size_t bytes)
{
    struct operation *operation = buffer ? pool_alloc(sizeof *operation) : NULL;
    if (operation) {
        *operation = (struct operation){.nic = nic, .kind = kind, .buffer = buffer, .capacity = bytes, .bytes = bytes};
        list_init(&operation->in_nic);
    } else if (kind != BUFFER_BORROWED) {
        pool_free(buffer, bytes);
    }
    return operation;
}

static void operation_destroy(struct operation *operation)
{
    list_remove(&operation->in_nic);
    registration_release(&operation->registration);
    if (operation->kind != BUFFER_BORROWED)
        pool_free(operation->buffer, operation->capacity);
    pool_free(operation, sizeof *operation);
}

struct operation *operation_borrow(struct nic *nic, struct transfer *owner, void *part, size_t bytes, bool is_send)
{
    bool is_needed = needs_registration(nic, is_send);
    struct operation *operation =
        owner->borrowers < UINT16_MAX ? operation_create(nic, BUFFER_BORROWED, part, bytes) : NULL;
    if (!operation)
        return NULL;
    operation->registration =
        registration_find(nic, owner, part, bytes, is_send ? ACCESS_SEND : ACCESS_RECEIVE, is_needed);
    if (is_needed && !operation->registration) {
        operation_destroy(operation);
        return NULL;
    }
    operation->is_send = is_send;
    operation->owner = owner;
    owner->borrowers++;
    return operation;
}

static struct list *class_of(struct bounce_cache *cache, size_t bytes)
{
    assert(bytes > (1 << MIN_BOUNCE_ORDER) / 2 && bytes <= MAX_FRAME_PAYLOAD);
    return &cache->idle[ceil_log2(bytes) - MIN_BOUNCE_ORDER];
}

/* A peer that is given a bounce buffer's key can read all of it, then and later. So a new one is cleared, and each
 * endpoint sends from a cache of its own. */
struct operation *bounce_alloc(struct nic *nic, struct bounce_cache *cache, size_t bytes, bool is_send)
{
    struct list *idle = class_of(cache, bytes);
    size_t capacity = (size_t)1 << ceil_log2(bytes);
    struct operation *operation;
    if (!list_is_empty(idle)) {
        operation = container_of(idle->previous, struct operation, in_nic);
        list_remove(&operation->in_nic);
        nic->idle_bounce_bytes -= capacity;
    } else if (!(operation = operation_create(nic, BUFFER_BOUNCE, pool_alloc(capacity), capacity))) {
        return NULL;
    } else if (is_send && needs_registration(nic, is_send)) {
        memset(operation->buffer + bytes, 0, capacity - bytes);
    }
    operation->is_send = is_send;
    operation->bytes = bytes;
    operation->cache = cache;
    return operation;
}

static bool add_slab(struct nic *nic)
{
    struct slab *slab = aligned_alloc(CACHE_LINE, sizeof *slab);
    if (!slab)
        return false;
    list_append(&nic->slabs, &slab->in_nic);
    memory_region_init(&slab->region, slab->buffers, sizeof slab->buffers, ACCESS_SLOT);
    for (int i = 0; i < SLOTS_IN_SLAB; i++) {
        slab->slots[i] =
            (struct operation){.nic = nic, .kind = BUFFER_SLOT, .buffer = slab->buffers[i], .slab = &slab->region};
        list_append(&nic->free_slots, &slab->slots[i].in_nic);
    }
    return true;
}

void slots_free(struct nic *nic)
{
    assert(!nic->is_open && !nic->current);
    list_for_each(struct slab, slab, &nic->slabs, in_nic)
        free(slab);
    LISTS_INIT(&nic->slabs, &nic->free_slots);
}

struct operation *slot_alloc(struct nic *nic)
{
    if (list_is_empty(&nic->free_slots) && !add_slab(nic))
        return NULL;
    struct operation *slot = container_of(nic->free_slots.previous, struct operation, in_nic);
    list_remove(&slot->in_nic);
    return slot;
}

void operation_return(struct operation *operation)
{
    struct transfer *owner = operation->owner;
    if (!owner)
        return;
    operation->owner = NULL;
    registration_release(&operation->registration);
    transfer_return_buffer(owner);
}

void operation_free(struct operation *operation)
{
    struct nic *nic = operation->nic;
    operation_return(operation);
    if (operation->kind == BUFFER_SLOT) {
        registration_release(&operation->registration);
        list_move(&nic->free_slots, &operation->in_nic);
    } else if (nic->is_open && operation->cache && operation->registration &&
               nic->idle_bounce_bytes < MAX_IDLE_BOUNCE_BYTES) {
        list_move(class_of(operation->cache, operation->capacity), &operation->in_nic);
        nic->idle_bounce_bytes += operation->capacity;
    } else {
        operation_destroy(operation);
    }
}

void bounce_cache_init(struct bounce_cache *cache)
{
    for (int i = 0; i < BOUNCE_CLASSES; i++)
        list_init(&cache->idle[i]);
}

void bounce_cache_clear(struct bounce_cache *cache)
{
    for (int i = 0; i < BOUNCE_CLASSES; i++) {
        list_for_each(struct operation, idle, &cache->idle[i], in_nic) {
            idle->nic->idle_bounce_bytes -= idle->capacity;
            operation_destroy(idle);
        }
    }
}

/* ---- Posting ---- */

/* A slot or a bounce buffer is registered at its first use. On failure the operation completes with an error. */
static bool register_buffer(struct operation *operation)
{
    bool is_slot = operation->kind == BUFFER_SLOT;
    if (operation->registration || !needs_registration(operation->nic, !is_slot && operation->is_send))
        return true;
    assert(operation->kind != BUFFER_BORROWED);
    unsigned access = operation->is_send ? ACCESS_SEND : ACCESS_RECEIVE;
    operation->registration =
        is_slot ? registration_retain(operation->nic, operation->slab, operation->buffer, operation->bytes, ACCESS_SLOT)
                : registration_create(operation->nic, operation->buffer, operation->capacity, access);
    if (!operation->registration)
        operation_complete(operation, "a buffer cannot be registered; see `ulimit -l`");
    return operation->registration;
}

bool operation_start(struct operation *operation)
{
    struct list *place = operation->in_nic.next;
    list_move(&operation->nic->posted, &operation->in_nic);
    if (!register_buffer(operation) || operation->nic->driver->post(operation))
        return true;
    list_move(place, &operation->in_nic);
    return false;
}

bool operation_expose(struct operation *send)
{
    list_move(&send->nic->posted, &send->in_nic);
    if (!register_buffer(send))
        return false;
    send->remote_buffer = send->nic->driver->describe_buffer(send);
    return true;
}

static void post_receives(struct nic *nic)
{
    while (!list_is_empty(&nic->unposted) &&
           operation_start(container_of(nic->unposted.next, struct operation, in_nic)))
        continue;
}

void operation_receive(struct operation *receive)
{
    struct nic *nic = receive->nic;
    receive->is_send = false;
    if (receive->kind == BUFFER_SLOT) {
        receive->tag = nic->tag;
        receive->bytes = NIC_SLOT_BYTES;
    }
    list_move(receive->kind == BUFFER_SLOT ? nic->unposted.next : &nic->unposted, &receive->in_nic);
    post_receives(nic);
}

void nic_progress(struct nic *nic)
{
    post_receives(nic);
    nic->driver->progress(nic);
}
