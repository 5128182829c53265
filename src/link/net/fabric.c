/* Frames over a fabric. A header is one message into a slot that the peer's NIC has posted, and a short payload goes
 * with it. A long payload follows as a message of its own, with no copy, under a tag that is derived from the header.
 * With nic.reads_payloads the header brings a struct remote_buffer instead: the receiver reads the payload, and sends
 * the tag back as a read ack. Messages may arrive in any order.
 *
 * When a connection ends, its operations are left to complete as orphans. drain.c sees to those on borrowed memory. */
#include "link/net/fabric.h"

#include "kernel/copy.h"
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_SENDS = 256, MAX_ORPHANS = 1024 };                         /* pending on a rail; and on a NIC */
enum { MIN_PROBES = 6, MAX_PROBES = 40, BYTES_PER_PROBE = 32 << 10 }; /* see has_lost_message() */

struct header {
    uint64_t connection;
    uint32_t serial;
    uint32_t is_counted; /* 0 until the rail is up, since the library may lose messages while it connects */
    struct frame frame;
};

_Static_assert(sizeof(struct header) + SHORT_PAYLOAD_BYTES <= NIC_SLOT_BYTES, "a slot has room for its header");

static struct endpoint *endpoint_of(struct rail *rail)
{
    return container_of(rail, struct endpoint, rail);
}

static bool may_borrow(const struct nic *nic)
{
    return clock_now() >= nic->engine->links->nics.no_borrowing_until;
}

static bool fits_slot(const struct frame *frame)
{
    return frame->payload <= SHORT_PAYLOAD_BYTES;
}

static uint64_t payload_tag(const struct header *header)
{
    return hash_mix(header->connection, header->serial) >> (64 - NIC_TAG_BITS);
}

/* The length of what follows the header in its slot. */
static size_t trailer_bytes(const struct nic *nic, const struct frame *frame)
{
    return fits_slot(frame) ? frame->payload : nic->reads_payloads ? sizeof(struct remote_buffer) : 0;
}

static void count_payload(struct nic *nic, const struct frame *frame, bool is_copied)
{
    size_t bytes = frame->kind < FRAME_CONTROL ? frame->payload : 0;
    nic->counts.bytes += bytes;
    nic->counts.copied_bytes += is_copied ? bytes : 0;
}

/* An operation for a long payload, on its `place` in the buffer of `owner` if there is one and that may be borrowed.
 * With no `endpoint` it is an orphan. */
static struct operation *payload_alloc(struct nic *nic, struct endpoint *endpoint, const struct header *header,
                                       struct transfer *owner, void *place, bool is_send)
{
    size_t bytes = header->frame.payload;
    struct operation *operation = owner && may_borrow(nic) ? operation_borrow(nic, owner, place, bytes, is_send) : NULL;
    if (!operation)
        operation = bounce_alloc(nic, is_send ? &endpoint->bounce_buffers : &nic->bounce_buffers, bytes, is_send);
    if (!operation)
        return NULL;
    operation->endpoint = endpoint;
    operation->tag = payload_tag(header);
    operation->frame = header->frame;
    if (endpoint) {
        endpoint->traffic.payload_bytes += bytes;
        endpoint->traffic.borrowed += operation->kind == BUFFER_BORROWED && !is_send;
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

/* Turns a fragment into sends. False if out of memory. */
static bool prepare(struct endpoint *endpoint, struct fragment *fragment)
{
    const struct frame *frame = &fragment->frame;
    struct operation *slot = slot_alloc(endpoint->nic), *payload = NULL;
    if (!slot)
        return false;
    bool is_counted = endpoint->rail.state == RAIL_UP;
    struct header *header = (struct header *)(void *)slot->buffer;
    *header = (struct header){endpoint->connection, endpoint->traffic.started + 1, is_counted, *frame};
    if (!fits_slot(frame) &&
        !(payload = payload_alloc(endpoint->nic, endpoint, header, fragment->owner, (void *)fragment->payload, true))) {
        operation_free(slot);
        return false;
    }
    slot->tag = endpoint->remote_tag;
    slot->bytes = sizeof *header + trailer_bytes(endpoint->nic, frame);
    queue_send(endpoint, slot);
    if (payload) {
        payload->queued_at = clock_now();
        queue_send(endpoint, payload);
    }
    if (payload && endpoint->nic->reads_payloads) {
        if (operation_expose(payload))
            memcpy(header + 1, &payload->remote_buffer, sizeof payload->remote_buffer);
        else
            operation_free(slot); /* the payload's error is about to break the rail */
    }
    endpoint->traffic.started += is_counted;
    endpoint->rail.queued -= frame_bytes(frame);
    endpoint->rail.sent += sizeof *header + frame->payload;

    bool is_borrowed = payload && payload->kind == BUFFER_BORROWED;
    count_payload(endpoint->nic, frame, !is_borrowed);
    if (is_borrowed) {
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
    while (endpoint->nic->is_open) { /* nic_reset() closes it before it breaks the rails */
        if (list_is_empty(&endpoint->waiting)) {
            if (list_is_empty(&rail->queue) || endpoint->traffic.sends >= MAX_SENDS ||
                endpoint->traffic.backlog >= rail->window)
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

/* The window grows to cover the port's rate for as long as a piece is in flight: two round trips of a loaded network,
 * and a poll at each end. It shrinks if pieces queue for long, as where the network is far slower than the port, since
 * probes wait behind them and the rail would seem to have failed. */
static void adjust_window(struct endpoint *endpoint, const struct operation *sent)
{
    static const double flight_seconds = 250e-6, max_queued_seconds = 0.05;
    size_t *window = &endpoint->rail.window;
    size_t most = max_size(PIECES_IN_WINDOW * MAX_FRAME_PAYLOAD, (size_t)(endpoint->nic->rate * flight_seconds));
    if (clock_now() > sent->queued_at + max_queued_seconds)
        *window = max_size(MIN_WINDOW, *window - min_size(*window, sent->bytes / 2));
    else if (endpoint->traffic.backlog >= *window / 2) /* or this window is untried */
        *window = min_size(most, *window + sent->bytes);
}

static void complete_send(struct endpoint *endpoint, struct operation *send)
{
    if (send->kind != BUFFER_SLOT)
        adjust_window(endpoint, send);
    endpoint->traffic.sends--;
    endpoint->traffic.backlog -= send->bytes;
    if (send->fragment)
        channel_release(endpoint->rail.peer, send->fragment);
    if (endpoint->rail.queued)
        fabric_flush(&endpoint->rail);
}

/* ---- Receiving. A call on the channel may disconnect the endpoint, which clears nic.current->endpoint. ---- */

static struct endpoint *find_endpoint(const struct nic *nic, uint64_t connection)
{
    list_for_each(struct endpoint, endpoint, &nic->engine->links->nics.endpoints[connection % ENDPOINT_BUCKETS],
                  in_bucket)
        if (endpoint->connection == connection && endpoint->nic == nic && endpoint->rail.peer->state == PEER_ALIVE)
            return endpoint;
    return NULL;
}

/* A library may silently replace a connection, and lose what was on it. The channel then stalls, so probes and replies
 * arrive, 10 to 20 a second, while a message stays unfinished. On a slow link they may also overtake a payload, so more
 * of them are allowed for a long one. */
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

static void handle_header(struct endpoint *endpoint, struct operation *slot, const struct header *header)
{
    struct rail *rail = &endpoint->rail;
    slot->endpoint = endpoint;
    if (rail->state == RAIL_DOWN)
        rail_connect(rail, endpoint->connection);
    /* A peer that still sends uncounted probes receives nothing from us, so those are no sign of health. */
    if (header->is_counted || rail->state != RAIL_UP)
        rail->received += slot->bytes;
    endpoint->has_received = true;
    if (slot->endpoint && header->is_counted && has_lost_message(endpoint, header))
        rail_break(rail, "it has lost a message");
    if (slot->endpoint)
        channel_begin(rail, &header->frame);
    if (slot->endpoint && header->frame.payload && fits_slot(&header->frame)) {
        count_payload(endpoint->nic, &header->frame, true);
        channel_fill(rail->peer, &header->frame, 0, header + 1, header->frame.payload);
    }
    if (slot->endpoint)
        channel_end_batch(rail->peer);
}

static void handle_read_ack(struct nic *nic, uint64_t tag)
{
    list_for_each(struct operation, send, &nic->posted, in_nic) {
        if (send->tag == tag && send->is_send && send->kind != BUFFER_SLOT) {
            operation_complete(send, NULL);
            return;
        }
    }
}

/* The payload of a closed connection is received too, as an orphan, since it could block the messages behind it. */
static void handle_slot(struct nic *nic, struct operation *slot)
{
    const struct header *header = (const struct header *)(void *)slot->buffer;
    const struct frame *frame = &header->frame;
    if (nic->reads_payloads && slot->bytes == sizeof slot->tag)
        handle_read_ack(nic, *(const uint64_t *)(void *)slot->buffer);
    if (slot->bytes < sizeof *header || frame->payload > MAX_FRAME_PAYLOAD ||
        slot->bytes != sizeof *header + trailer_bytes(nic, frame))
        return;
    struct endpoint *endpoint = find_endpoint(nic, header->connection);
    if (endpoint)
        handle_header(endpoint, slot, header);
    if (fits_slot(frame) || !nic->is_open)
        return;
    endpoint = slot->endpoint;
    bool is_read = nic->reads_payloads;
    if (!endpoint && is_read) /* a payload that is never read blocks nothing */
        return;
    struct transfer *owner = NULL;
    void *place = endpoint ? channel_destination(endpoint->rail.peer, frame, &owner) : NULL;
    struct operation *payload = payload_alloc(nic, endpoint, header, owner, place, false);
    if (payload && is_read) {
        memcpy(&payload->remote_buffer, header + 1, sizeof payload->remote_buffer);
        payload->remote = endpoint->remote;
        list_append(&endpoint->waiting, &payload->in_nic);
        fabric_flush(&endpoint->rail);
    } else if (payload) {
        operation_receive(payload);
    } else if (endpoint) {
        peer_lose_for_memory(endpoint->rail.peer);
    }
}

static void complete_payload(struct endpoint *endpoint, const struct operation *receive)
{
    struct peer *peer = endpoint->rail.peer;
    endpoint->traffic.finished++;
    endpoint->rail.received += receive->bytes;
    count_payload(endpoint->nic, &receive->frame, receive->kind != BUFFER_BORROWED);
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
    if (endpoint->remote_tag && endpoint->nic->driver->disconnect)
        endpoint->nic->driver->disconnect(endpoint->nic, endpoint->remote);
    endpoint->remote_tag = 0;
}

/* A library's connection may fail while both ends open it at once, or just after a NIC was reset. The network is blamed
 * only if that repeats. */
static void fail_endpoint(struct endpoint *endpoint, const char *error)
{
    static const double max_excused_delay = 0.1;
    bool is_transient = endpoint->rail.state == RAIL_CONNECTING || !may_borrow(endpoint->nic);
    rail_break(&endpoint->rail, is_transient && endpoint->delay < max_excused_delay ? NULL : error);
    drop_remote(endpoint); /* a ucp_ep that has failed never recovers */
}

static void handle_completion(struct nic *nic, struct operation *operation)
{
    struct endpoint *endpoint = operation->endpoint;
    bool is_slot = operation->kind == BUFFER_SLOT;
    if (is_slot && !operation->is_send) {
        if (!operation->error) /* a failed receive has no sender; has_lost_message() will notice */
            handle_slot(nic, operation);
        return;
    }
    operation_return(operation); /* first, so that what follows can complete the owner at once */
    if (!endpoint) {
        nic->orphans--;
        return;
    }
    if (!is_slot) {
        endpoint->traffic.payload_bytes -= operation->frame.payload;
        endpoint->traffic.borrowed -= operation->kind == BUFFER_BORROWED && !operation->is_send;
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
    for (int turn = 0; turn < MAX_SENDS && !list_is_empty(&nic->completed); turn++) {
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

bool endpoint_accept(struct endpoint *endpoint, uint64_t connection)
{
    struct nic *nic = endpoint->nic;
    if (endpoint->far_tag != endpoint->remote_tag) {
        drop_remote(endpoint);
        if (!nic->driver->connect(nic, endpoint->far_address->data, endpoint->far_address->bytes, &endpoint->remote))
            return false;
    }
    endpoint->remote_tag = endpoint->far_tag;
    endpoint->connection = connection;
    list_append(&nic->engine->links->nics.endpoints[connection % ENDPOINT_BUCKETS], &endpoint->in_bucket);
    return true;
}

void endpoint_forget_connection(struct endpoint *endpoint)
{
    endpoint->connection = 0;
    list_remove(&endpoint->in_bucket);
}

/* The peers may have to reset their own NICs in turn. Nothing is borrowed for a second afterward, or they could make
 * each other reset for ever. */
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
    nic->counts.resets++;
    nic->reset_at = clock_now();
    nic->engine->links->nics.no_borrowing_until = nic->reset_at + 1;
    if (nic->current)
        nic->current->endpoint = NULL;
    list_for_each(struct endpoint, endpoint, &nic->endpoints, in_nic) {
        rail_break(&endpoint->rail, NULL);
        endpoint->rail.transport->reconnect(&endpoint->rail);
    }
}

static void make_orphan(struct operation *operation)
{
    operation->endpoint = NULL;
    operation->cache = NULL; /* which may be the endpoint's, and gone by the time it completes */
}

void fabric_disconnect(struct rail *rail, bool discards)
{
    (void)discards;
    struct endpoint *endpoint = endpoint_of(rail);
    struct nic *nic = endpoint->nic;
    endpoint_forget_connection(endpoint);
    list_remove(&endpoint->in_blocked);
    list_for_each(struct operation, send, &endpoint->waiting, in_nic)
        operation_free(send);
    if (nic->current && nic->current->endpoint == endpoint)
        make_orphan(nic->current);
    memset(&endpoint->traffic, 0, sizeof endpoint->traffic);
    struct list *lists[] = {&nic->completed, &nic->posted, &nic->unposted};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        list_for_each(struct operation, operation, lists[i], in_nic) {
            if (operation->endpoint != endpoint)
                continue;
            make_orphan(operation);
            nic->orphans++;
            if (operation->owner)
                drain_watch(nic->engine);
        }
    }
    if (nic->orphans > MAX_ORPHANS)
        nic_reset(nic);
}

static bool has_orphan_receive(const struct list *operations, const struct peer *from)
{
    list_for_each(struct operation, operation, operations, in_nic)
        if (!operation->endpoint && !operation->is_send && operation->owner && operation->owner->remote.peer == from)
            return true;
    return false;
}

void fabric_cancel(struct rail *rail, bool spares_current)
{
    struct nic *nic = endpoint_of(rail)->nic;
    if (!spares_current && endpoint_of(rail)->traffic.borrowed)
        rail_break(rail, NULL);
    if (nic->is_open && nic->orphans)
        nic_progress(nic); /* if those operations have completed, no reset is needed */
    if (has_orphan_receive(&nic->posted, rail->peer) || has_orphan_receive(&nic->unposted, rail->peer))
        nic_reset(nic);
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
    bounce_cache_clear(&endpoint->bounce_buffers);
    list_remove(&endpoint->in_nic);
    if (list_is_empty(&endpoint->nic->endpoints))
        nic_close(endpoint->nic);
    free(endpoint->far_address);
    free(endpoint);
}

bool links_retire(struct engine *engine)
{
    struct nics *nics = &engine->links->nics;
    nics->is_retired = true;
    for (int i = 0; i < nics->count; i++)
        nic_reset(&nics->all[i]);
    return !nics->opening_count;
}
