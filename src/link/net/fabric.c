/* A frame is one message into a slot that the other NIC has posted. A long payload follows as a message of its own,
 * from and to its own buffer, under a tag that the header implies. Messages may arrive in any order.
 * On a NIC that reads payloads, the header comes with a window on that buffer, and a receipt with the tag goes back.
 *
 * Neither library can take back an operation that is under way. One on our own memory is left to end as an orphan. One
 * on borrowed memory is ended by closing the NIC, after which all of its pairs connect anew and their channels replay.
 */
#include "link/net/fabric.h"

#include "base/wait.h"
#include "kernel/copy.h"
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_SENDS = 64, /* under way on one rail */
    MAX_BACKLOG = 4 << 20,
    MAX_ORPHANS = 256,
    MIN_PROBES = 6,
    MAX_PROBES = 40,
    BYTES_PER_PROBE = 32 << 10,
};

/* The peers of a NIC that is closed may have to close their own. So for this long afterward nothing is borrowed, or
 * the wave could come round again, for ever. */
static const double no_borrowing_seconds = 1;

struct header {
    uint64_t connection;
    uint32_t serial;
    uint32_t is_counted; /* what is sent before the rail flows may be lost while the library settles on a connection */
    struct frame frame;
};

_Static_assert(sizeof(struct header) + WHOLE_BYTES <= NIC_SLOT_BYTES, "a slot has room for its header");

static struct endpoint *endpoint_of(struct rail *rail)
{
    return container_of(rail, struct endpoint, rail);
}

static bool fits_slot(const struct frame *frame)
{
    return frame->payload <= WHOLE_BYTES;
}

static uint64_t payload_tag(const struct header *header)
{
    return hash_mix(header->connection, header->serial) >> (64 - NIC_TAG_BITS);
}

/* Of what follows the header in its slot. */
static size_t trailer_bytes(const struct nic *nic, const struct frame *frame)
{
    return fits_slot(frame) ? frame->payload : nic->reads_payloads ? sizeof(struct remote_buffer) : 0;
}

/* An operation for the payload that follows the header. It is on `place` if that may be borrowed, and an orphan if
 * there is no pair. */
static struct operation *payload_alloc(struct nic *nic, struct endpoint *endpoint, const struct header *header,
                                       void *place)
{
    struct operation *operation = operation_alloc(
        nic, engine_now(nic->engine) < nic->engine->links->no_borrowing_until ? NULL : place, header->frame.payload);
    if (!operation)
        return NULL;
    operation->endpoint = endpoint;
    operation->tag = payload_tag(header);
    operation->frame = header->frame;
    if (endpoint) {
        endpoint->traffic.payload_bytes += header->frame.payload;
        endpoint->traffic.borrowed += operation->kind == BUFFER_BORROWED;
    }
    nic->orphans += !endpoint;
    return operation;
}

/* ---- Sending ---- */

static void queue_send(struct endpoint *endpoint, struct operation *send)
{
    send->is_send = true;
    send->endpoint = endpoint;
    send->remote = endpoint->remote;
    endpoint->traffic.sends++;
    endpoint->traffic.backlog += send->bytes;
    list_append(&endpoint->waiting, &send->in_nic);
}

/* Turns a fragment into sends, unless memory has run out. */
static bool prepare(struct endpoint *endpoint, struct fragment *fragment)
{
    const struct frame *frame = &fragment->frame;
    struct operation *slot = slot_alloc(endpoint->nic), *payload = NULL;
    if (!slot)
        return false;
    bool is_counted = endpoint->rail.state == RAIL_UP;
    struct header *header = (struct header *)(void *)slot->buffer;
    *header = (struct header){endpoint->connection, endpoint->traffic.started + 1, is_counted, *frame};
    if (!fits_slot(frame) && !(payload = payload_alloc(endpoint->nic, endpoint, header, (void *)fragment->payload))) {
        operation_free(slot);
        return false;
    }
    slot->tag = endpoint->remote_tag;
    slot->bytes = sizeof *header + trailer_bytes(endpoint->nic, frame);
    queue_send(endpoint, slot);
    if (payload)
        queue_send(endpoint, payload);
    if (payload && endpoint->nic->reads_payloads) {
        if (operation_expose(payload))
            memcpy(header + 1, &payload->remote_buffer, sizeof payload->remote_buffer);
        else
            operation_free(slot); /* the payload's error is about to break the rail */
    }
    endpoint->traffic.started += is_counted;
    endpoint->rail.queued -= frame_bytes(frame);
    endpoint->rail.sent += sizeof *header + frame->payload;

    if (payload && payload->kind == BUFFER_BORROWED) {
        payload->fragment = fragment;
        list_move(&endpoint->rail.sending, &fragment->in_rail);
    } else {
        copy_bytes(payload ? payload->buffer : (char *)(header + 1), fragment->payload, frame->payload);
        channel_release(endpoint->rail.peer, fragment);
    }
    return true;
}

bool fabric_flush(struct rail *rail)
{
    struct endpoint *endpoint = endpoint_of(rail);
    bool moved = false;
    while (endpoint->nic->is_open) { /* it is closed only while its rails are being broken, one by one */
        if (list_is_empty(&endpoint->waiting)) {
            if (list_is_empty(&rail->queue) || endpoint->traffic.sends >= MAX_SENDS ||
                endpoint->traffic.backlog >= MAX_BACKLOG)
                break;
            if (!prepare(endpoint, container_of(rail->queue.next, struct fragment, in_rail))) {
                peer_lose_for_memory(rail->peer);
                break;
            }
        }
        if (!operation_start(container_of(endpoint->waiting.next, struct operation, in_nic)))
            break;
        moved = true;
    }
    if (list_is_empty(&endpoint->waiting))
        list_remove(&endpoint->in_blocked);
    else if (list_is_empty(&endpoint->in_blocked))
        list_append(&endpoint->nic->blocked, &endpoint->in_blocked);
    return moved;
}

static void complete_send(struct endpoint *endpoint, struct operation *send)
{
    endpoint->traffic.sends--;
    endpoint->traffic.backlog -= send->bytes;
    if (send->fragment)
        channel_release(endpoint->rail.peer, send->fragment);
    if (endpoint->rail.queued)
        fabric_flush(&endpoint->rail);
}

/* ---- Receiving. A call on the channel may disconnect the pair, which the operation in hand then shows. ---- */

static struct endpoint *find_endpoint(const struct nic *nic, uint64_t connection)
{
    list_for_each(struct endpoint, endpoint, &nic->engine->links->endpoint_buckets[connection % PEER_BUCKETS],
                  in_bucket)
        if (endpoint->connection == connection && endpoint->nic == nic && endpoint->rail.peer->state == PEER_ALIVE)
            return endpoint;
    return NULL;
}

/* A library may replace a connection unasked, and lose what was on it. Probes and answers then come, 10 to 20 a
 * second, while a message stays unfinished. They may also overtake a payload on a slow link, so a long one gets more
 * time. */
static bool has_lost_message(struct endpoint *endpoint, const struct header *header)
{
    if (frame_precedes(endpoint->traffic.highest_seen, header->serial))
        endpoint->traffic.highest_seen = header->serial;
    endpoint->traffic.finished += fits_slot(&header->frame);
    if (endpoint->traffic.finished == endpoint->traffic.highest_seen && !endpoint->traffic.payload_bytes)
        endpoint->traffic.probes_while_pending = 0;
    else
        endpoint->traffic.probes_while_pending +=
            header->frame.kind == FRAME_PROBE || header->frame.kind == FRAME_PROBE_REPLY;
    return endpoint->traffic.probes_while_pending >=
           min_size(MAX_PROBES, MIN_PROBES + endpoint->traffic.payload_bytes / BYTES_PER_PROBE);
}

static void read_payload(struct endpoint *endpoint, struct operation *read, const void *remote_buffer)
{
    memcpy(&read->remote_buffer, remote_buffer, sizeof read->remote_buffer);
    read->remote = endpoint->remote;
    list_append(&endpoint->waiting, &read->in_nic);
    fabric_flush(&endpoint->rail);
}

static void send_read_ack(struct endpoint *endpoint, uint64_t tag)
{
    struct operation *slot = slot_alloc(endpoint->nic);
    if (!slot) {
        peer_lose_for_memory(endpoint->rail.peer);
        return;
    }
    memcpy(slot->buffer, &tag, sizeof tag);
    slot->bytes = sizeof tag;
    slot->tag = endpoint->remote_tag;
    queue_send(endpoint, slot);
    fabric_flush(&endpoint->rail);
}

void endpoint_connect(struct endpoint *endpoint)
{
    endpoint->connected_at = engine_now(endpoint->nic->engine);
    rail_connect(&endpoint->rail, endpoint->connection);
}

static void handle_header(struct endpoint *endpoint, struct operation *slot, const struct header *header)
{
    struct rail *rail = &endpoint->rail;
    slot->endpoint = endpoint;
    if (rail->state == RAIL_DOWN)
        endpoint_connect(endpoint);
    if (header->is_counted || rail->state != RAIL_UP) /* a peer that goes on calling has not heard us */
        rail->received += slot->bytes;
    endpoint->traffic.has_received = true;
    if (slot->endpoint && header->is_counted && has_lost_message(endpoint, header))
        rail_break(rail, "it has lost a message");
    if (slot->endpoint)
        channel_begin(rail, &header->frame);
    if (slot->endpoint && header->frame.payload && fits_slot(&header->frame))
        channel_fill(rail->peer, &header->frame, 0, header + 1, header->frame.payload);
    if (slot->endpoint)
        channel_end_batch(rail->peer);
}

/* The payload of a connection that is over is received too, since it could hold up those behind it. */
static void handle_slot(struct nic *nic, struct operation *slot)
{
    const struct header *header = (const struct header *)(void *)slot->buffer;
    const struct frame *frame = &header->frame;
    if (nic->reads_payloads && slot->bytes == sizeof slot->tag)
        nic_handle_read_ack(nic, *(const uint64_t *)(void *)slot->buffer);
    if (slot->bytes < sizeof *header || frame->payload > MAX_FRAME_PAYLOAD ||
        slot->bytes != sizeof *header + trailer_bytes(nic, frame))
        return;
    struct endpoint *endpoint = find_endpoint(nic, header->connection);
    if (endpoint)
        handle_header(endpoint, slot, header);
    if (fits_slot(frame) || !nic->is_open)
        return;
    endpoint = slot->endpoint;
    if (!endpoint && nic->reads_payloads) /* where it holds up nothing */
        return;
    struct operation *payload =
        payload_alloc(nic, endpoint, header, endpoint ? channel_buffer(endpoint->rail.peer, frame, 0, true) : NULL);
    if (payload && nic->reads_payloads)
        read_payload(endpoint, payload, header + 1);
    else if (payload)
        operation_receive(payload);
    else if (endpoint)
        peer_lose_for_memory(endpoint->rail.peer);
}

static void complete_payload(struct endpoint *endpoint, const struct operation *receive)
{
    struct peer *peer = endpoint->rail.peer;
    endpoint->traffic.finished++;
    endpoint->rail.received += receive->bytes;
    if (endpoint->nic->reads_payloads)
        send_read_ack(endpoint, receive->tag);
    if (receive->endpoint)
        channel_fill(peer, &receive->frame, 0, receive->kind == BUFFER_BORROWED ? NULL : receive->buffer,
                     receive->bytes);
    if (receive->endpoint)
        channel_end_batch(peer);
}

static void drop_remote(struct endpoint *endpoint)
{
    if (endpoint->remote_tag && endpoint->nic->engine->links->nics.driver->disconnect)
        endpoint->nic->engine->links->nics.driver->disconnect(endpoint->nic, endpoint->remote);
    endpoint->remote_tag = 0;
}

/* A library's connections may fail while both ends make them at once, or just after a NIC has been closed. That is a
 * fault only if it goes on. */
static void fail_endpoint(struct endpoint *endpoint, const char *error)
{
    static const double max_excused_delay = 0.1;
    bool is_transient = endpoint->rail.state == RAIL_CONNECTING ||
                        engine_now(endpoint->nic->engine) < endpoint->nic->engine->links->no_borrowing_until;
    rail_break(&endpoint->rail, is_transient && endpoint->delay < max_excused_delay ? NULL : error);
    drop_remote(endpoint); /* an endpoint of UCX's that has failed stays so */
}

static void handle_completion(struct nic *nic, struct operation *operation)
{
    struct endpoint *endpoint = operation->endpoint;
    bool is_slot = operation->kind == BUFFER_SLOT;
    if (is_slot && !operation->is_send) {
        if (!operation->error) /* otherwise nothing tells whose it was, and it will be missed */
            handle_slot(nic, operation);
        return;
    }
    if (!endpoint) {
        nic->orphans--;
        return;
    }
    if (!is_slot) {
        endpoint->traffic.payload_bytes -= operation->frame.payload;
        endpoint->traffic.borrowed -= operation->kind == BUFFER_BORROWED;
        endpoint->traffic.probes_while_pending = 0;
    }
    if (operation->error || (!is_slot && operation->bytes != operation->frame.payload))
        fail_endpoint(endpoint, operation->error ? operation->error : "a message was cut short");
    else if (operation->is_send)
        complete_send(endpoint, operation);
    else
        complete_payload(endpoint, operation);
}

static bool poll_nic(struct nic *nic)
{
    if (!nic->is_open || nic->current || list_is_empty(&nic->endpoints))
        return false;
    if (list_is_empty(&nic->completed))
        nic_progress(nic);
    bool moved = !list_is_empty(&nic->completed);
    for (int turn = 0; turn < 4 * MAX_SENDS && !list_is_empty(&nic->completed); turn++) {
        struct operation *operation = nic->current = container_of(nic->completed.next, struct operation, in_nic);
        list_remove(&operation->in_nic);
        handle_completion(nic, operation);
        nic->current = NULL;
        operation->endpoint = NULL;
        if (nic->is_open && operation->kind == BUFFER_SLOT && !operation->is_send)
            operation_receive(operation);
        else
            operation_free(operation);
    }
    struct list due = LIST_EMPTY(due); /* a flush may break other rails */
    list_append(&nic->blocked, &due);
    list_remove(&nic->blocked);
    while (!list_is_empty(&due)) {
        struct endpoint *endpoint = container_of(due.next, struct endpoint, in_blocked);
        list_remove(&endpoint->in_blocked);
        moved |= fabric_flush(&endpoint->rail);
    }
    return moved;
}

bool fabrics_poll(struct engine *engine)
{
    bool moved = false;
    for (int i = 0; i < engine->links->nics.count; i++)
        moved |= poll_nic(&engine->links->nics.all[i]);
    return moved;
}

bool fabric_receive(struct rail *rail)
{
    return poll_nic(endpoint_of(rail)->nic);
}

/* ---- Connections ---- */

bool endpoint_set_remote(struct endpoint *endpoint, uint64_t connection, uint64_t tag, const void *address,
                         size_t address_bytes)
{
    struct links *links = endpoint->nic->engine->links;
    if (tag != endpoint->remote_tag) {
        drop_remote(endpoint);
        if (!links->nics.driver->connect(endpoint->nic, address, address_bytes, &endpoint->remote))
            return false;
    }
    endpoint->remote_tag = tag;
    endpoint->connection = connection;
    list_append(&links->endpoint_buckets[connection % PEER_BUCKETS], &endpoint->in_bucket);
    return true;
}

void endpoint_forget_connection(struct endpoint *endpoint)
{
    endpoint->connection = 0;
    list_remove(&endpoint->in_bucket);
}

void nic_reset(struct nic *nic)
{
    if (!nic->is_open)
        return;
    log_later(LOG_TRACE, "%s is closed, to end all that is under way on it", nic->adapter.name);
    list_for_each(struct endpoint, endpoint, &nic->endpoints, in_nic) {
        list_for_each(struct operation, send, &endpoint->waiting, in_nic)
            operation_free(send);
        drop_remote(endpoint);
    }
    nic_close(nic);
    nic->reset_at = engine_now(nic->engine);
    nic->engine->links->no_borrowing_until = nic->reset_at + no_borrowing_seconds;
    if (nic->current)
        nic->current->endpoint = NULL;
    list_for_each(struct endpoint, endpoint, &nic->endpoints, in_nic) {
        rail_break(&endpoint->rail, NULL);
        endpoint->rail.transport->reconnect(&endpoint->rail);
    }
}

/* Makes orphans of the pair's operations on a list, and tells whether any was on borrowed memory. */
static bool orphan_operations(struct endpoint *endpoint, const struct list *operations)
{
    bool has_borrowed = false;
    list_for_each(struct operation, operation, operations, in_nic) {
        if (operation->endpoint == endpoint) {
            operation->endpoint = NULL;
            endpoint->nic->orphans++;
            has_borrowed |= operation->kind == BUFFER_BORROWED;
        }
    }
    return has_borrowed;
}

void fabric_disconnect(struct rail *rail, bool discards)
{
    (void)discards;
    struct endpoint *endpoint = endpoint_of(rail);
    struct nic *nic = endpoint->nic;
    if (nic->is_open && endpoint->traffic.borrowed)
        nic_progress(nic); /* they may have ended by now */
    endpoint_forget_connection(endpoint);
    list_remove(&endpoint->in_blocked);
    list_for_each(struct operation, send, &endpoint->waiting, in_nic)
        operation_free(send);
    if (nic->current && nic->current->endpoint == endpoint)
        nic->current->endpoint = NULL;
    endpoint->has_received = endpoint->traffic.has_received;
    memset(&endpoint->traffic, 0, sizeof endpoint->traffic);
    orphan_operations(endpoint, &nic->completed);
    bool holds_memory = orphan_operations(endpoint, &nic->posted);
    if (orphan_operations(endpoint, &nic->unposted) || holds_memory || nic->orphans > MAX_ORPHANS)
        nic_reset(nic);
}

void fabric_cancel(struct rail *rail)
{
    if (endpoint_of(rail)->traffic.borrowed)
        rail_break(rail, NULL);
}

size_t fabric_backlog(struct rail *rail)
{
    return endpoint_of(rail)->traffic.backlog;
}

void fabric_destroy(struct rail *rail)
{
    struct endpoint *endpoint = endpoint_of(rail);
    timer_cancel(&endpoint->timer);
    endpoint_forget_connection(endpoint);
    drop_remote(endpoint);
    list_remove(&endpoint->in_nic);
    if (list_is_empty(&endpoint->nic->endpoints))
        nic_close(endpoint->nic);
    free(endpoint->far_address);
    free(endpoint);
}

bool links_retire(struct engine *engine)
{
    struct links *links = engine->links;
    links->is_retired = true;
    for (int i = 0; i < links->nics.count; i++)
        nic_reset(&links->nics.all[i]);
    return !engine->opening_nics;
}
