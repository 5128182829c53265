#include "link/shm/ipc.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SLOT_ALIGNMENT = 512,
    EXPORT_UNIT = 2 << 20, /* CUDA exports whole blocks of this size, with any other allocation that lies in them */
};

_Static_assert(sizeof(struct ipc_header) <= LINE_PAIR, "a header is allocated as LINE_PAIR bytes");

struct device_copier *copier_of(const struct transfer *transfer)
{
    struct device_copier *found = NULL;
    list_for_each(struct device_copier, copier, &transfer->mailbox->engine->links->devices.copiers, in_copiers)
        found = copier->number == transfer->copier ? copier : found;
    assert(found);
    return found;
}

/* Any other peer that is lost may still be running, with its imports open. */
static bool is_gone(const struct peer *peer)
{
    return !peer || peer->state == PEER_EXITED || peer->state == PEER_LEFT;
}

struct ipc_header *ipc_header_at(const struct peer *peer, uint64_t offset)
{
    return peer->view ? arena_at(peer->view, offset, LINE_PAIR) : NULL;
}

struct ipc_export *ipc_export_at(const struct peer *peer, uint64_t offset)
{
    list_for_each(struct ipc_export, export, &peer->engine->links->devices.exports, in_exports)
        if (export->peer == peer && export->offset && export->offset == offset)
            return export;
    return NULL;
}

/* A failure stands for all later peers of its device, since each attempt would keep more memory. */
struct ipc_export *ipc_find_export(const struct transfer *receive)
{
    struct ipc_export *failed = NULL;
    list_for_each(struct ipc_export, export, &receive->mailbox->engine->links->devices.exports, in_exports) {
        if (export->copier->number != receive->copier)
            continue;
        if (export->peer == receive->remote.peer)
            return export;
        failed = export->offset ? failed : export;
    }
    return failed;
}

struct ipc_import *ipc_find_import(const struct transfer *send)
{
    list_for_each(struct ipc_import, import, &send->mailbox->engine->links->devices.imports, in_imports)
        if (import->peer == send->remote.peer && import->offset == send->ipc.header &&
            import->copier->number == send->copier)
            return import;
    return NULL;
}

/* ---- Slots ---- */

int ipc_find_empty_slot(const struct ipc_import *import)
{
    for (int slot = 0; slot < IPC_SLOTS; slot++)
        if (!load_acquire(&import->header->is_full[slot])) /* pairs with ipc_release_slot() */
            return slot;
    return -1;
}

int ipc_find_piece(const struct ipc_export *export, const struct transfer *receive)
{
    for (int slot = 0; export && slot < IPC_SLOTS; slot++)
        if (export->pieces[slot].receive == receive)
            return slot;
    return -1;
}

void ipc_release_slot(struct ipc_export *export, int slot)
{
    export->pieces[slot].receive = NULL;
    store_release(&export->header->is_full[slot], false); /* pairs with ipc_find_empty_slot() */
    wakeup_signal(export->peer->engine, &export->peer->arena->wakeup);
}

void ipc_release_slots(const struct transfer *transfer)
{
    struct peer *peer = transfer->remote.peer;
    if (transfer->phase >= RECV_POSTED) {
        struct ipc_export *export = ipc_export_at(peer, transfer->ipc.header);
        for (int slot; (slot = ipc_find_piece(export, transfer)) >= 0;)
            ipc_release_slot(export, slot);
    } else if (transfer->moved < transfer->staged) { /* the receiver has not been told of this piece */
        store_relaxed(&ipc_header_at(peer, transfer->ipc.header)->is_full[transfer->ipc.slot], false);
    }
}

/* ---- Opening ---- */

static bool has_pieces(const struct ipc_export *export)
{
    for (int slot = 0; slot < IPC_SLOTS; slot++)
        if (export->pieces[slot].receive)
            return true;
    return false;
}

/* Lets go of the peers that are gone, so that their arenas can be unmapped. */
static void release_gone_peers(struct devices *devices)
{
    list_for_each(struct ipc_export, export, &devices->exports, in_exports) {
        if (is_gone(export->peer) && !has_pieces(export)) {
            peer_release(export->peer);
            export->peer = NULL;
        }
    }
}

static struct ipc_export *create_export(struct peer *peer, struct device_copier *copier)
{
    struct engine *engine = peer->engine;
    tutti_device device = copier->device;
    size_t slot_bytes = round_up((size_t)(engine->settings.device_staging * (1 << 20)) / IPC_SLOTS, SLOT_ALIGNMENT);
    struct ipc_export *export = malloc(sizeof *export);
    struct ipc_header *header = export ? arena_alloc(engine, LINE_PAIR) : NULL;
    if (!header) {
        free(export);
        return NULL;
    }
    void *memory = NULL;
    engine_unlock(engine);
    bool is_usable = copier->calls->alloc(device, round_up(IPC_SLOTS * slot_bytes, EXPORT_UNIT), &memory) == TUTTI_OK &&
                     (peer->is_self || copier->calls->export(device, memory, header->handle));
    if (!is_usable)
        log_line(LOG_INFO, "messages to device %d pass through the host: %s", device.index,
                 memory ? "its memory cannot be exported" : tutti_last_error());
    engine_lock(engine);
    header->memory = memory;
    header->slot_bytes = slot_bytes;
    *export = (struct ipc_export){.copier = copier,
                                  .memory = memory,
                                  .slot_bytes = slot_bytes,
                                  .header = header,
                                  .offset = is_usable ? (uint32_t)arena_offset(engine->view, header) : 0};
    list_append(&engine->links->devices.exports, &export->in_exports);
    return export;
}

tutti_status ipc_export(const struct transfer *receive)
{
    struct peer *peer = receive->remote.peer;
    struct devices *devices = &peer->engine->links->devices;
    struct device_copier *copier = copier_of(receive);
    struct ipc_export *export = NULL;
    assert(receive == copier->copying && !ipc_find_export(receive));
    release_gone_peers(devices);
    list_for_each(struct ipc_export, spare, &devices->exports, in_exports)
        export = !spare->peer && spare->copier == copier ? spare : export;
    if (!export && !(export = create_export(peer, copier)))
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    export->header->importers = 0;
    for (int slot = 0; slot < IPC_SLOTS; slot++)
        export->header->is_full[slot] = false;
    export->peer = peer;
    peer_retain(peer);
    return TUTTI_OK;
}

/* The count rises first, so that the receiver cannot free the memory while it is being opened. */
static char *open_import(const struct device_copier *copier, struct ipc_header *header)
{
    int importers = header->importers;
    while (importers >= 0 && !atomic_compare_exchange_weak(&header->importers, &importers, importers + 1))
        continue;
    if (importers < 0)
        return NULL;
    char *memory = copier->calls->import(copier->device, header->handle);
    if (!memory)
        header->importers--;
    return memory;
}

tutti_status ipc_import(const struct transfer *send)
{
    struct peer *peer = send->remote.peer;
    struct device_copier *copier = copier_of(send);
    struct ipc_header *header = ipc_header_at(peer, send->ipc.header);
    struct ipc_import *import = malloc(sizeof *import);
    assert(send == copier->copying && !ipc_find_import(send));
    if (!import)
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    *import = (struct ipc_import){
        .peer = peer, .copier = copier, .slot_bytes = header->slot_bytes, .header = header, .offset = send->ipc.header};
    peer_retain(peer);
    engine_unlock(peer->engine);
    import->memory = peer->is_self ? header->memory : open_import(copier, header);
    engine_lock(peer->engine);
    if (!import->memory)
        log_later(LOG_INFO, "messages from device %d to pid %d pass through the host: its memory cannot be imported",
                  copier->device.index, peer->info.pid);
    list_append(&peer->engine->links->devices.imports, &import->in_imports);
    return TUTTI_OK;
}

/* ---- Closing ---- */

void ipc_wake_closers(const struct peer *peer)
{
    list_for_each(struct ipc_import, import, &peer->engine->links->devices.imports, in_imports)
        if (import->peer == peer)
            import->copier->calls->wake_closer(import->copier);
}

/* A step that is under way may be writing to the buffer. It wakes the closer again when it ends. */
static bool is_closable(const struct ipc_import *import, enum import_scope scope)
{
    const struct transfer *copying = import->copier->copying;
    return !(copying && copying->remote.peer == import->peer) &&
           (scope == IMPORTS_OF_ALL || import->peer->state != PEER_ALIVE);
}

void copier_close_imports(struct device_copier *copier, enum import_scope scope)
{
    struct list closing = LIST_EMPTY(closing);
    engine_lock(copier->engine);
    list_for_each(struct ipc_import, import, &copier->engine->links->devices.imports, in_imports)
        if (import->copier == copier && is_closable(import, scope))
            list_move(&closing, &import->in_imports);
    engine_unlock(copier->engine);
    list_for_each(struct ipc_import, import, &closing, in_imports) {
        if (import->memory && !import->peer->is_self) {
            copier->calls->close_import(copier->device, copier->context, import->memory);
            import->header->importers--;
        }
        engine_lock(copier->engine);
        peer_release(import->peer);
        engine_unlock(copier->engine);
        free(import);
    }
}

bool links_have_importers(struct engine *engine)
{
    list_for_each(struct ipc_export, export, &engine->links->devices.exports, in_exports)
        if (!is_gone(export->peer) && export->header->importers > 0)
            return true;
    return false;
}

/* A buffer that a peer still had open when its engine stopped. Its header outlives the arena in a mapping of its own.
 */
struct orphan {
    struct list in_orphans;
    const struct copier_calls *calls;
    tutti_device device;
    uint64_t context;
    void *memory, *page;
    struct ipc_header *header;
};

static pthread_mutex_t orphans_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list orphans = LIST_EMPTY(orphans);

static bool shut_out_importers(struct ipc_header *header)
{
    return atomic_compare_exchange_strong(&header->importers, &(int){0}, -1);
}

/* If there is no memory for this, the buffer is never freed. */
static void add_orphan(const struct ipc_export *export, size_t page_bytes)
{
    const struct device_copier *copier = export->copier;
    size_t in_page = export->offset % page_bytes;
    struct orphan *orphan = malloc(sizeof *orphan);
    char *page = orphan ? mmap(NULL, page_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, copier->engine->allocator.file.fd,
                               (off_t)(export->offset - in_page))
                        : MAP_FAILED;
    log_line(LOG_INFO, "a buffer on device %d cannot be freed yet, since pid %d has it open", copier->device.index,
             export->peer->info.pid);
    if (page == MAP_FAILED) {
        free(orphan);
        return;
    }
    *orphan = (struct orphan){.calls = copier->calls,
                              .device = copier->device,
                              .context = copier->context,
                              .memory = export->memory,
                              .page = page,
                              .header = (void *)(page + in_page)};
    list_append(&orphans, &orphan->in_orphans);
}

static void free_orphans(size_t page_bytes)
{
    list_for_each(struct orphan, orphan, &orphans, in_orphans) {
        if (!shut_out_importers(orphan->header))
            continue;
        orphan->calls->free(orphan->device, orphan->context, orphan->memory);
        munmap(orphan->page, page_bytes);
        list_remove(&orphan->in_orphans);
        free(orphan);
    }
}

void links_free_exports(struct engine *engine)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    pthread_mutex_lock(&orphans_lock);
    free_orphans(page_bytes);
    list_for_each(struct ipc_export, export, &engine->links->devices.exports, in_exports) {
        const struct device_copier *copier = export->copier;
        if (is_gone(export->peer) || shut_out_importers(export->header))
            copier->calls->free(copier->device, copier->context, export->memory);
        else
            add_orphan(export, page_bytes);
        list_remove(&export->in_exports);
        peer_release(export->peer);
        free(export);
    }
    pthread_mutex_unlock(&orphans_lock);
}
