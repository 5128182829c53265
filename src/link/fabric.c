/* A frame is one message into a slot that the other port has posted. A long payload follows as a message of its own,
 * from and to its own buffer, under a tag that the header implies. Messages may arrive in any order.
 * On a port that reads payloads, the header comes with a window on that buffer, and a receipt with the tag goes back.
 *
 * Neither library can take back an operation that is under way. One on our own memory is left to end as an orphan. One
 * on borrowed memory is ended by closing the port, after which all of its pairs connect anew and their streams replay.
 */
#include "link/fabric.h"

#include "base/wait.h"
#include "kernel/copy.h"
#include "link/peer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_SENDS = 64, /* under way on one rail */
    MOST_BACKLOG = 4 << 20,
    MOST_ORPHANS = 256,
    FEWEST_DOUBTS = 6,
    MOST_DOUBTS = 40,
    BYTES_A_DOUBT = 32 << 10,
    BUCKETS = 1024,
};

/* The peers of a port that is closed may have to close their own. So for this long afterward nothing is borrowed, or
 * the wave could come round again, for ever. */
static const double wary_seconds = 1;

struct header {
    uint64_t connection;
    uint32_t serial;
    uint32_t is_counted; /* what is sent before the rail flows may be lost while the library settles on a connection */
    struct frame frame;
};

_Static_assert(sizeof(struct header) + WHOLE_BYTES <= PORT_SLOT_BYTES, "a slot has room for its header");

static struct {
    struct list buckets[BUCKETS]; /* pairs, by connection */
    double wary_until;
    bool is_retired;
} fabrics;

static struct pair *pair_of(struct rail *rail)
{
    return container_of(rail, struct pair, rail);
}

static bool fits_slot(const struct frame *frame)
{
    return frame->payload <= WHOLE_BYTES;
}

static uint64_t payload_tag(const struct header *header)
{
    return hash_mix(header->connection, header->serial) >> (64 - PORT_TAG_BITS);
}

/* Of what follows the header in its slot. */
static size_t trailer_bytes(const struct port *port, const struct frame *frame)
{
    return fits_slot(frame) ? frame->payload : port->reads_payloads ? sizeof(struct window) : 0;
}

/* An operation for the payload that follows the header. It is on `place` if that may be borrowed, and an orphan if
 * there is no pair. */
static struct operation *take_for_payload(struct port *port, struct pair *pair, const struct header *header,
                                          void *place)
{
    struct operation *operation =
        operation_take(port, clock_now() < fabrics.wary_until ? NULL : place, header->frame.payload);
    if (!operation)
        return NULL;
    operation->pair = pair;
    operation->tag = payload_tag(header);
    operation->frame = header->frame;
    if (pair) {
        pair->traffic.payload_bytes += header->frame.payload;
        pair->traffic.borrowed += operation->kind == BUFFER_BORROWED;
    }
    port->orphans += !pair;
    return operation;
}

/* ---- Sending ---- */

static void line_up(struct pair *pair, struct operation *send)
{
    send->is_send = true;
    send->pair = pair;
    send->remote = pair->remote;
    pair->traffic.sends++;
    pair->traffic.backlog += send->bytes;
    list_append(&pair->waiting, &send->in_port);
}

/* Turns a piece into sends, unless memory has run out. */
static bool prepare(struct pair *pair, struct piece *piece)
{
    const struct frame *frame = &piece->frame;
    struct operation *slot = slot_take(pair->port), *payload = NULL;
    if (!slot)
        return false;
    bool is_counted = pair->rail.state == RAIL_FLOWING;
    struct header *header = (struct header *)(void *)slot->buffer;
    *header = (struct header){pair->connection, pair->traffic.begun + 1, is_counted, *frame};
    if (!fits_slot(frame) && !(payload = take_for_payload(pair->port, pair, header, (void *)piece->payload))) {
        operation_give(slot);
        return false;
    }
    slot->tag = pair->remote_tag;
    slot->bytes = sizeof *header + trailer_bytes(pair->port, frame);
    line_up(pair, slot);
    if (payload)
        line_up(pair, payload);
    if (payload && pair->port->reads_payloads) {
        if (operation_expose(payload))
            memcpy(header + 1, &payload->window, sizeof payload->window);
        else
            operation_give(slot); /* the payload's error is about to break the rail */
    }
    pair->traffic.begun += is_counted;
    pair->rail.queued -= frame_bytes(frame);
    pair->rail.sent += sizeof *header + frame->payload;

    if (payload && payload->kind == BUFFER_BORROWED) {
        payload->piece = piece;
        list_remove(&piece->in_rail);
        list_append(&pair->rail.sending, &piece->in_rail);
    } else {
        copy_bytes(payload ? payload->buffer : (char *)(header + 1), piece->payload, frame->payload);
        stream_release(pair->rail.peer, piece);
    }
    return true;
}

static bool flush(struct rail *rail)
{
    struct pair *pair = pair_of(rail);
    bool moved = false;
    while (pair->port->is_open) { /* it is closed only while its rails are being broken, one by one */
        if (list_is_empty(&pair->waiting)) {
            if (list_is_empty(&rail->queue) || pair->traffic.sends >= MOST_SENDS ||
                pair->traffic.backlog >= MOST_BACKLOG)
                break;
            if (!prepare(pair, container_of(rail->queue.next, struct piece, in_rail))) {
                peer_lose(rail->peer, PEER_UNREACHABLE, "this process is out of memory");
                break;
            }
        }
        if (!operation_start(container_of(pair->waiting.next, struct operation, in_port)))
            break;
        moved = true;
    }
    if (list_is_empty(&pair->waiting))
        list_remove(&pair->in_blocked);
    else if (list_is_empty(&pair->in_blocked))
        list_append(&pair->port->blocked, &pair->in_blocked);
    return moved;
}

static void end_send(struct pair *pair, struct operation *send)
{
    pair->traffic.sends--;
    pair->traffic.backlog -= send->bytes;
    if (send->piece)
        stream_release(pair->rail.peer, send->piece);
    if (pair->rail.queued)
        flush(&pair->rail);
}

/* ---- Receiving. A call on the stream may disconnect the pair, which the operation in hand then shows. ---- */

static struct pair *find_pair(const struct port *port, uint64_t connection)
{
    list_for_each(struct pair, pair, &fabrics.buckets[connection % BUCKETS], in_bucket)
        if (pair->connection == connection && pair->port == port && pair->rail.peer->fate == PEER_PRESENT)
            return pair;
    return NULL;
}

/* A library may replace a connection unasked, and lose what was on it. Probes and answers then come, 10 to 20 a
 * second, while a message stays unfinished. They may also overtake a payload on a slow link, so a long one gets more
 * time. */
static bool has_lost_message(struct pair *pair, const struct header *header)
{
    if (frame_precedes(pair->traffic.highest_seen, header->serial))
        pair->traffic.highest_seen = header->serial;
    pair->traffic.finished += fits_slot(&header->frame);
    if (pair->traffic.finished == pair->traffic.highest_seen && !pair->traffic.payload_bytes)
        pair->traffic.doubts = 0;
    else
        pair->traffic.doubts += header->frame.kind == FRAME_PROBE || header->frame.kind == FRAME_ANSWER;
    return pair->traffic.doubts >= min_size(MOST_DOUBTS, FEWEST_DOUBTS + pair->traffic.payload_bytes / BYTES_A_DOUBT);
}

static void read_payload(struct pair *pair, struct operation *read, const void *window)
{
    memcpy(&read->window, window, sizeof read->window);
    read->remote = pair->remote;
    list_append(&pair->waiting, &read->in_port);
    flush(&pair->rail);
}

static void send_receipt(struct pair *pair, uint64_t tag)
{
    struct operation *slot = slot_take(pair->port);
    if (!slot) {
        peer_lose(pair->rail.peer, PEER_UNREACHABLE, "this process is out of memory");
        return;
    }
    memcpy(slot->buffer, &tag, sizeof tag);
    slot->bytes = sizeof tag;
    slot->tag = pair->remote_tag;
    line_up(pair, slot);
    flush(&pair->rail);
}

static void take_header(struct pair *pair, struct operation *slot, const struct header *header)
{
    struct rail *rail = &pair->rail;
    slot->pair = pair;
    if (rail->state == RAIL_DOWN)
        pair_connect(pair);
    if (header->is_counted || rail->state != RAIL_FLOWING) /* a peer that goes on calling has not heard us */
        rail->received += slot->bytes;
    pair->traffic.is_heard = true;
    if (slot->pair && header->is_counted && has_lost_message(pair, header))
        rail_break(rail, "it has lost a message");
    if (slot->pair)
        stream_begin(rail, &header->frame);
    if (slot->pair && header->frame.payload && fits_slot(&header->frame))
        stream_fill(rail->peer, &header->frame, 0, header + 1, header->frame.payload);
    if (slot->pair)
        stream_settle(rail->peer);
}

/* The payload of a connection that is over is received too, since it could hold up those behind it. */
static void take_slot(struct port *port, struct operation *slot)
{
    const struct header *header = (const struct header *)(void *)slot->buffer;
    const struct frame *frame = &header->frame;
    if (port->reads_payloads && slot->bytes == sizeof slot->tag)
        port_take_receipt(port, *(const uint64_t *)(void *)slot->buffer);
    if (slot->bytes < sizeof *header || frame->payload > STREAM_LARGEST_FRAME ||
        slot->bytes != sizeof *header + trailer_bytes(port, frame))
        return;
    struct pair *pair = find_pair(port, header->connection);
    if (pair)
        take_header(pair, slot, header);
    if (fits_slot(frame) || !port->is_open)
        return;
    pair = slot->pair;
    if (!pair && port->reads_payloads) /* where it holds up nothing */
        return;
    struct operation *payload =
        take_for_payload(port, pair, header, pair ? stream_room(pair->rail.peer, frame, 0, true) : NULL);
    if (payload && port->reads_payloads)
        read_payload(pair, payload, header + 1);
    else if (payload)
        operation_receive(payload);
    else if (pair)
        peer_lose(pair->rail.peer, PEER_UNREACHABLE, "this process is out of memory");
}

static void end_payload(struct pair *pair, const struct operation *receive)
{
    struct peer *peer = pair->rail.peer;
    pair->traffic.finished++;
    pair->rail.received += receive->bytes;
    if (pair->port->reads_payloads)
        send_receipt(pair, receive->tag);
    if (receive->pair)
        stream_fill(peer, &receive->frame, 0, receive->kind == BUFFER_BORROWED ? NULL : receive->buffer,
                    receive->bytes);
    if (receive->pair)
        stream_settle(peer);
}

static void drop_remote(struct pair *pair)
{
    if (pair->remote_tag && ports.driver->disconnect)
        ports.driver->disconnect(pair->port, pair->remote);
    pair->remote_tag = 0;
}

/* A library's connections may fail while both ends make them at once, or just after a port has been closed. That is a
 * fault only if it goes on. */
static void fail_pair(struct pair *pair, const char *error)
{
    static const double pause_excused = 0.1;
    bool is_unsettled = pair->rail.state == RAIL_OPENING || clock_now() < fabrics.wary_until;
    rail_break(&pair->rail, is_unsettled && pair->pause < pause_excused ? NULL : error);
    drop_remote(pair); /* an endpoint of UCX's that has failed stays so */
}

static void take_ended(struct port *port, struct operation *operation)
{
    struct pair *pair = operation->pair;
    bool is_slot = operation->kind == BUFFER_SLOT;
    if (is_slot && !operation->is_send) {
        if (!operation->error) /* otherwise nothing tells whose it was, and it will be missed */
            take_slot(port, operation);
        return;
    }
    if (!pair) {
        port->orphans--;
        return;
    }
    if (!is_slot) {
        pair->traffic.payload_bytes -= operation->frame.payload;
        pair->traffic.borrowed -= operation->kind == BUFFER_BORROWED;
        pair->traffic.doubts = 0;
    }
    if (operation->error || (!is_slot && operation->bytes != operation->frame.payload))
        fail_pair(pair, operation->error ? operation->error : "a message was cut short");
    else if (operation->is_send)
        end_send(pair, operation);
    else
        end_payload(pair, operation);
}

static bool poll_port(struct port *port)
{
    if (!port->is_open || port->in_hand || list_is_empty(&port->pairs))
        return false;
    if (list_is_empty(&port->ended))
        port_progress(port);
    bool moved = !list_is_empty(&port->ended);
    for (int turn = 0; turn < 4 * MOST_SENDS && !list_is_empty(&port->ended); turn++) {
        struct operation *operation = port->in_hand = container_of(port->ended.next, struct operation, in_port);
        list_remove(&operation->in_port);
        take_ended(port, operation);
        port->in_hand = NULL;
        operation->pair = NULL;
        if (port->is_open && operation->kind == BUFFER_SLOT && !operation->is_send)
            operation_receive(operation);
        else
            operation_give(operation);
    }
    struct list due = LIST_EMPTY(due); /* a flush may break other rails */
    list_append(&port->blocked, &due);
    list_remove(&port->blocked);
    while (!list_is_empty(&due)) {
        struct pair *pair = container_of(due.next, struct pair, in_blocked);
        list_remove(&pair->in_blocked);
        moved |= flush(&pair->rail);
    }
    return moved;
}

bool fabrics_poll(void)
{
    bool moved = false;
    for (int i = 0; i < ports.count; i++)
        moved |= poll_port(&ports.all[i]);
    return moved;
}

static bool receive(struct rail *rail)
{
    return poll_port(pair_of(rail)->port);
}

static double before_sleep(void)
{
    if (!engine_try_lock())
        return port_nap;
    double seconds = INFINITY;
    for (int i = 0; i < ports.count; i++)
        if (ports.all[i].is_open && !list_is_empty(&ports.all[i].pairs))
            seconds = fmin(seconds, port_arm(&ports.all[i]));
    engine_unlock();
    return seconds;
}

/* ---- Connections ---- */

bool pair_aim(struct pair *pair, uint64_t connection, uint64_t tag, const void *address, size_t address_bytes)
{
    if (tag != pair->remote_tag) {
        drop_remote(pair);
        if (!ports.driver->connect(pair->port, address, address_bytes, &pair->remote))
            return false;
    }
    pair->remote_tag = tag;
    pair->connection = connection;
    list_append(&fabrics.buckets[connection % BUCKETS], &pair->in_bucket);
    return true;
}

void pair_forget_connection(struct pair *pair)
{
    pair->connection = 0;
    list_remove(&pair->in_bucket);
}

void port_reset(struct port *port)
{
    if (!port->is_open)
        return;
    log_line(LOG_TRACE, "%s is closed, to end all that is under way on it", port->adapter.name);
    list_for_each(struct pair, pair, &port->pairs, in_port) {
        list_for_each(struct operation, send, &pair->waiting, in_port)
            operation_give(send);
        drop_remote(pair);
    }
    port_close(port);
    port->reset_at = clock_now();
    fabrics.wary_until = port->reset_at + wary_seconds;
    if (port->in_hand)
        port->in_hand->pair = NULL;
    list_for_each(struct pair, pair, &port->pairs, in_port) {
        rail_break(&pair->rail, NULL);
        pair_mend(&pair->rail);
    }
}

/* Makes orphans of the pair's operations on a list, and tells whether any was on borrowed memory. */
static bool abandon(struct pair *pair, const struct list *operations)
{
    bool has_borrowed = false;
    list_for_each(struct operation, operation, operations, in_port) {
        if (operation->pair == pair) {
            operation->pair = NULL;
            pair->port->orphans++;
            has_borrowed |= operation->kind == BUFFER_BORROWED;
        }
    }
    return has_borrowed;
}

static void disconnect(struct rail *rail, bool discards)
{
    (void)discards;
    struct pair *pair = pair_of(rail);
    struct port *port = pair->port;
    if (port->is_open && pair->traffic.borrowed)
        port_progress(port); /* they may have ended by now */
    pair_forget_connection(pair);
    list_remove(&pair->in_blocked);
    list_for_each(struct operation, send, &pair->waiting, in_port)
        operation_give(send);
    if (port->in_hand && port->in_hand->pair == pair)
        port->in_hand->pair = NULL;
    pair->has_carried = pair->traffic.is_heard;
    memset(&pair->traffic, 0, sizeof pair->traffic);
    abandon(pair, &port->ended);
    bool holds_memory = abandon(pair, &port->posted);
    if (abandon(pair, &port->unposted) || holds_memory || port->orphans > MOST_ORPHANS)
        port_reset(port);
}

static void withdraw(struct rail *rail)
{
    if (pair_of(rail)->traffic.borrowed)
        rail_break(rail, NULL);
}

static size_t backlog(struct rail *rail)
{
    return pair_of(rail)->traffic.backlog;
}

static void destroy(struct rail *rail)
{
    struct pair *pair = pair_of(rail);
    timer_cancel(&pair->timer);
    pair_forget_connection(pair);
    drop_remote(pair);
    list_remove(&pair->in_port);
    if (list_is_empty(&pair->port->pairs))
        port_close(pair->port);
    free(pair->far_address);
    free(pair);
}

#define CARRIER(its_name)                                                                                 \
    {                                                                                                     \
        .name = (its_name), .flush = flush, .receive = receive, .backlog = backlog, .withdraw = withdraw, \
        .disconnect = disconnect, .mend = pair_mend, .destroy = destroy                                   \
    }

static const struct carrier ofi_carrier = CARRIER("ofi"), ucx_carrier = CARRIER("ucx");

struct pair *pair_create(struct peer *peer, struct port *port)
{
    struct pair *pair = calloc(1, sizeof *pair);
    if (!pair)
        return NULL;
    for (int i = 0; i < BUCKETS && !fabrics.buckets[i].next; i++)
        list_init(&fabrics.buckets[i]);
    pair->port = port;
    list_init(&pair->in_blocked);
    list_init(&pair->in_bucket);
    list_init(&pair->waiting);
    list_append(&port->pairs, &pair->in_port);
    rail_add(peer, &pair->rail, ports.driver == &ofi_driver ? &ofi_carrier : &ucx_carrier);
    wait_before_sleep = before_sleep;
    return pair;
}

void fabrics_retire(void)
{
    fabrics.is_retired = true;
    for (int i = 0; i < ports.count; i++)
        port_reset(&ports.all[i]);
}

bool fabrics_are_retired(void)
{
    return fabrics.is_retired;
}

void fabrics_open(void)
{
    if (fabrics.buckets->next)
        memset(&fabrics, 0, sizeof fabrics);
    ports_forget();
}

void fabrics_close(void)
{
    for (int i = 0; i < ports.count; i++)
        port_close(&ports.all[i]);
    ports_forget();
}
