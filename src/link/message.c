/* Matching, and the protocol that cuts messages into frames: the same over every link. */
#include "base/pool.h"
#include "base/wait.h"
#include "kernel/copy.h"
#include "link/peer.h"
#include "link/shm/cma.h"

#include <limits.h>
#include <string.h>

enum phase {
    SEND_QUEUED,       /* in `outgoing`, with its envelope to send */
    SEND_AWAITING_CTS, /* in `awaiting_cts` */
    SEND_MOVING,       /* in `outgoing`, with payload to send */
    SEND_BORROWED,     /* the link has it all, and still uses the buffer */
    RECV_POSTED,
    RECV_UNEXPECTED_RTS,   /* a stand-in for an offer */
    RECV_FETCHABLE,        /* in `fetchable` */
    RECV_SENDING_CTS,      /* in `outgoing` */
    RECV_MOVING,           /* in `incoming` */
    RECV_UNEXPECTED_WHOLE, /* a stand-in that has all of its payload */
};

enum { ENVELOPE_COST = 256 }; /* of an eager message's credit, so that empty ones are bounded too */
enum { PIECE_BYTES = 64 << 10, PACKED_A_TURN = 16 };

static struct {
    struct list backlogged; /* peers */
    struct list fetchable;  /* receives; they wait for the next poll, by when the caller has started its sends too */
    size_t pending;         /* transfers, stand-ins apart */
    size_t fetchable_sends;
} messages;

static void mark_backlogged(struct protocol *protocol)
{
    if (list_is_empty(&protocol->in_backlogged))
        list_append(&messages.backlogged, &protocol->in_backlogged);
}

static void return_credit(struct peer *peer, size_t payload)
{
    peer->protocol.owed += payload + ENVELOPE_COST;
    if (peer->protocol.owed >= peer->link->credit_bytes / 4)
        mark_backlogged(&peer->protocol);
}

static void unlist(struct transfer *transfer)
{
    list_remove(&transfer->in_mailbox);
    list_remove(&transfer->in_peer);
    if (transfer->remote.peer && transfer->remote.peer->protocol.filling == transfer)
        transfer->remote.peer->protocol.filling = NULL;
}

static void unexpected_destroy(struct transfer *unexpected)
{
    unlist(unexpected);
    peer_release(unexpected->remote.peer);
    pool_free(unexpected, sizeof *unexpected + unexpected->bytes);
}

static void complete(struct transfer *transfer, tutti_status status)
{
    unlist(transfer);
    if (transfer->phase > RECV_POSTED && transfer->eager)
        return_credit(transfer->remote.peer, transfer->sent_bytes);
    if (transfer->is_unexpected) {
        unexpected_destroy(transfer);
        return;
    }
    if (unlikely(transfer->fragment))
        pool_free(transfer->fragment, min_size(transfer->bytes, PIECE_BYTES));
    messages.pending--;
    messages.fetchable_sends -= transfer->is_fetchable;
    transfer->mailbox->moves++;
    store_release(&transfer->status, status); /* pairs with the owner's load, after which the transfer may be gone */
    wakeup_signal(own_wakeup);
}

static void begin(struct transfer *transfer, struct mailbox *mailbox, struct list *list, enum phase phase)
{
    transfer->mailbox = mailbox;
    transfer->phase = phase;
    transfer->moved = transfer->packed = 0;
    transfer->fragment = NULL;
    transfer->is_unexpected = transfer->eager = transfer->is_fetchable = transfer->has_stopwatch = false;
    store_relaxed(&transfer->status, TUTTI_PENDING);
    list_init(&transfer->in_peer);
    list_append(list, &transfer->in_mailbox);
    messages.pending++;
}

static void move_to(struct transfer *transfer, struct list *place, enum phase phase)
{
    list_remove(&transfer->in_peer);
    if (place)
        list_append(place, &transfer->in_peer);
    transfer->phase = phase;
}

/* Whether the two buffers of such a message would take half of the shared cache. */
static bool outgrows_cache(size_t bytes)
{
    return bytes > own_machine.shared_cache_bytes / 4;
}

/* ---- Receiving ---- */

static void settle(struct transfer *receive)
{
    if (receive->moved < receive->wanted)
        return;
    if (receive->is_unexpected)
        move_to(receive, NULL, RECV_UNEXPECTED_WHOLE);
    else
        complete(receive, receive->sent_bytes > receive->bytes ? TUTTI_ERR_TRUNCATED : TUTTI_OK);
}

static bool fits(const struct mailbox *mailbox, int source, int tag, int wanted_source, int wanted_tag)
{
    return (wanted_source == source || (wanted_source == TUTTI_ANY_SOURCE && source < mailbox->size)) &&
           (wanted_tag == tag || (wanted_tag == TUTTI_ANY_TAG && (unsigned)tag < TUTTI_PRIVATE_TAGS));
}

static struct transfer *find_unexpected(const struct mailbox *mailbox, int source, int tag)
{
    list_for_each(struct transfer, unexpected, &mailbox->unexpected, in_mailbox)
        if (fits(mailbox, unexpected->rank, unexpected->tag, source, tag))
            return unexpected;
    return NULL;
}

static void queue_cts(struct transfer *receive)
{
    struct protocol *protocol = &receive->remote.peer->protocol;
    move_to(receive, protocol->outgoing.next, RECV_SENDING_CTS); /* ahead of any long payload */
    mark_backlogged(protocol);
}

/* Joins a receive to a message, and tells whether it is now waiting for eager payload or for an origin. */
static bool match(struct transfer *receive, struct peer *peer, const struct frame *envelope)
{
    receive->remote.peer = peer;
    receive->rank = envelope->source;
    receive->tag = envelope->tag;
    receive->token = envelope->token;
    receive->sent_bytes = envelope->bytes;
    receive->eager = envelope->kind == FRAME_EAGER;
    receive->wanted = receive->eager ? envelope->bytes : min_size(envelope->bytes, receive->bytes);
    move_to(receive, &peer->protocol.incoming, RECV_MOVING);
    if (receive->is_unexpected) {
        if (!receive->eager)
            move_to(receive, NULL, RECV_UNEXPECTED_RTS);
        return receive->eager || envelope->payload;
    }
    list_remove(&receive->in_mailbox);
    list_append(&receive->mailbox->moving, &receive->in_mailbox);
    if (receive->signature != envelope->signature) {
        complete(receive, TUTTI_ERR_MISMATCH);
        return false;
    }
    if (!receive->eager && envelope->payload)
        move_to(receive, &messages.fetchable, RECV_FETCHABLE);
    else if (!receive->eager)
        queue_cts(receive);
    return receive->eager || envelope->payload;
}

static struct transfer *unexpected_create(struct mailbox *mailbox, struct peer *peer, const struct frame *envelope)
{
    size_t bytes = envelope->kind == FRAME_EAGER ? envelope->bytes : 0;
    struct transfer *unexpected = pool_alloc(sizeof *unexpected + bytes);
    if (!unexpected) {
        mailbox_fail(mailbox, TUTTI_ERR_MEMORY);
        return NULL;
    }
    *unexpected = (struct transfer){unexpected + 1, bytes, .signature = envelope->signature, .mailbox = mailbox,
                                    .is_unexpected = true};
    list_init(&unexpected->in_peer);
    list_append(&mailbox->unexpected, &unexpected->in_mailbox);
    peer->holds++;
    wakeup_signal(own_wakeup); /* for a probe */
    return unexpected;
}

static struct transfer *find_receive(struct peer *peer, const struct frame *envelope)
{
    struct mailbox *mailbox = mailbox_find(envelope->mailbox);
    if (!mailbox || mailbox->status != TUTTI_OK)
        return NULL;
    list_for_each(struct transfer, receive, &mailbox->posted, in_mailbox)
        if (fits(mailbox, envelope->source, envelope->tag, receive->rank, receive->tag))
            return receive;
    return unexpected_create(mailbox, peer, envelope);
}

static bool handle_envelope(struct peer *peer, const struct frame *envelope)
{
    struct protocol *protocol = &peer->protocol;
    bool eager = envelope->kind == FRAME_EAGER;
    bool brings_origin = !eager && peer->link == &fifo_link && envelope->payload == sizeof(struct cma_source);
    if (envelope->source < 0 || envelope->tag == TUTTI_ANY_TAG ||
        (envelope->payload > (eager ? envelope->bytes : 0) && !brings_origin) ||
        (eager && (envelope->bytes > peer->link->eager_bytes ||
                   (protocol->lent += envelope->bytes + ENVELOPE_COST) > peer->link->credit_bytes)))
        return false;
    struct transfer *receive = find_receive(peer, envelope);
    if (!receive && eager)
        return_credit(peer, envelope->bytes);
    if (receive && match(receive, peer, envelope)) {
        protocol->filling = receive;
        if (eager)
            settle(receive); /* if it is empty */
    }
    return true;
}

static struct transfer *find_token(const struct list *list, uint32_t token)
{
    list_for_each(struct transfer, transfer, list, in_peer)
        if (transfer->token == token)
            return transfer;
    return NULL; /* its mailbox has failed */
}

static bool handle_cts(struct peer *peer, const struct frame *cts)
{
    struct transfer *send = find_token(&peer->protocol.awaiting_cts, cts->token);
    if (!send)
        return true;
    if (cts->bytes > send->bytes || cts->signature > (send->is_fetchable ? cts->bytes : 0))
        return false;
    send->wanted = cts->bytes;
    send->moved = cts->signature;
    move_to(send, &peer->protocol.outgoing, SEND_MOVING);
    mark_backlogged(&peer->protocol);
    return true;
}

bool message_begin(struct peer *peer, const struct frame *frame)
{
    struct protocol *protocol = &peer->protocol;
    protocol->filling = NULL;
    if (frame->credit > protocol->spent)
        return false;
    protocol->spent -= frame->credit;
    switch (frame->kind) {
    case FRAME_EAGER:
    case FRAME_RTS: return handle_envelope(peer, frame);
    case FRAME_DATA:
        protocol->filling = find_token(&protocol->incoming, frame->token);
        return !protocol->filling || frame->payload <= protocol->filling->wanted - protocol->filling->moved;
    case FRAME_CTS: return handle_cts(peer, frame);
    case FRAME_CREDIT: return true;
    default: return false;
    }
}

void *message_room(const struct peer *peer, size_t bytes)
{
    const struct transfer *receive = peer->protocol.filling;
    if (!receive || receive->packer || receive->moved + bytes > receive->bytes)
        return NULL;
    return (char *)receive->buffer + receive->moved;
}

void *message_place(const struct peer *peer, const struct frame *frame)
{
    const struct transfer *receive = find_token(&peer->protocol.incoming, frame->token);
    size_t offset = frame->kind == FRAME_DATA ? frame->bytes : 0;
    if (!receive || receive->is_unexpected || receive->packer || offset > receive->bytes ||
        frame->payload > receive->bytes - offset)
        return NULL;
    return (char *)receive->buffer + offset;
}

static void fill(struct transfer *receive, const void *data, size_t bytes)
{
    if (data && receive->moved < receive->bytes) {
        size_t fitting = min_size(bytes, receive->bytes - receive->moved);
        if (unlikely(receive->packer))
            receive->packer->unpack(receive->packer, packed_offset(receive->buffer) + receive->moved, data, fitting);
        else if (unlikely(receive->has_stopwatch))
            cma_time_fifo(receive, data, fitting);
        else if (unlikely(outgrows_cache(receive->wanted)))
            kernels->copy_streaming((char *)receive->buffer + receive->moved, data, fitting);
        else
            copy_bytes((char *)receive->buffer + receive->moved, data, fitting);
    }
    receive->moved += bytes;
    receive->mailbox->moves++;
    settle(receive);
}

void message_fill(struct peer *peer, const void *data, size_t bytes)
{
    struct transfer *receive = peer->protocol.filling;
    if (!receive || !bytes)
        return;
    if (likely(receive->phase == RECV_MOVING))
        fill(receive, data, bytes);
    else
        memcpy(&receive->origin, data, sizeof receive->origin);
}

/* A short message from this very process waits for nobody, so both its ends are complete once it is matched. */
static void finish_own(struct peer *self, const struct transfer *receive)
{
    while (load_relaxed(&receive->status) == TUTTI_PENDING && (fifo_receive(self) || protocol_progress(self)))
        continue;
}

void link_recv(struct mailbox *mailbox, struct transfer *receive)
{
    receive->remote.peer = NULL;
    receive->sent_bytes = 0;
    begin(receive, mailbox, &mailbox->posted, RECV_POSTED);
    if (unlikely(mailbox->status != TUTTI_OK)) {
        complete(receive, mailbox->status);
        return;
    }
    struct transfer *unexpected = find_unexpected(mailbox, receive->rank, receive->tag);
    if (!unexpected)
        return;
    struct peer *peer = unexpected->remote.peer;
    struct frame envelope = {.payload = unexpected->origin.buffer ? sizeof unexpected->origin : 0,
                             .kind = unexpected->eager ? FRAME_EAGER : FRAME_RTS,
                             .token = unexpected->token,
                             .tag = unexpected->tag,
                             .bytes = unexpected->sent_bytes,
                             .signature = unexpected->signature,
                             .source = unexpected->rank};
    receive->origin = unexpected->origin;
    if (envelope.payload)
        wakeup_signal(own_wakeup); /* for whoever polls, since nothing is sent before that */
    if (match(receive, peer, &envelope) && unexpected->eager) {
        if (peer->protocol.filling == unexpected)
            peer->protocol.filling = receive;
        fill(receive, unexpected->buffer, unexpected->moved);
    }
    unexpected_destroy(unexpected);
    if (!list_is_empty(&peer->protocol.in_backlogged))
        protocol_progress(peer);
    if (unlikely(peer->info.process == own_info.process) && envelope.bytes <= peer->link->eager_bytes)
        finish_own(peer, receive);
}

SHORT_PATH enum fast_recv link_recv_fast(struct mailbox *mailbox, struct peer *peer, void *buffer, size_t room,
                                         tutti_envelope *envelope)
{
    struct frame frame;
    if (peer->link != &fifo_link || messages.pending || mailbox->status != TUTTI_OK ||
        !list_is_empty(&mailbox->unexpected))
        return FAST_RECV_UNFIT;
    const void *payload = fifo_peek(peer, &frame);
    if (!payload)
        return FAST_RECV_EMPTY;
    if (frame.kind != FRAME_EAGER || frame.mailbox != mailbox->id || frame.payload != frame.bytes ||
        frame.bytes > room || frame.signature || frame.credit ||
        !fits(mailbox, frame.source, frame.tag, envelope->source, envelope->tag))
        return FAST_RECV_UNFIT;
    copy_bytes(buffer, payload, frame.bytes);
    *envelope = (tutti_envelope){frame.source, frame.tag, frame.bytes};
    fifo_pop(peer, &frame);
    mailbox->moves++;
    peer->protocol.lent += frame.bytes + ENVELOPE_COST;
    return_credit(peer, frame.bytes);
    if (unlikely(!list_is_empty(&peer->protocol.in_backlogged)))
        protocol_progress(peer);
    return FAST_RECV_DONE;
}

bool mailbox_probe(struct mailbox *mailbox, int source, int tag, tutti_envelope *envelope, int *ticket)
{
    struct transfer *unexpected = find_unexpected(mailbox, source, tag);
    if (unexpected && envelope)
        *envelope = (tutti_envelope){unexpected->rank, unexpected->tag, unexpected->sent_bytes};
    if (unexpected && ticket)
        *ticket = unexpected->tag = TUTTI_TICKETS + (int)(mailbox->claims++ % (1U + INT_MAX - TUTTI_TICKETS));
    return unexpected;
}

void link_cancel(struct transfer *transfer)
{
    if (load_relaxed(&transfer->status) == TUTTI_PENDING && transfer->phase == RECV_POSTED)
        complete(transfer, TUTTI_ERR_CANCELLED);
}

/* ---- Sending ---- */

static bool has_credit(const struct peer *peer, size_t bytes)
{
    return peer->protocol.spent + bytes + ENVELOPE_COST <= peer->link->credit_bytes;
}

static void settle_credit(struct protocol *protocol)
{
    protocol->lent -= protocol->owed;
    protocol->owed = 0;
}

static bool push_cts(struct peer *peer, struct transfer *receive)
{
    struct frame cts = {
        .kind = FRAME_CTS, .token = receive->token, .bytes = receive->wanted, .signature = receive->moved};
    if (peer->link->push(peer, &cts, NULL, 0, NULL) == PUSH_FULL)
        return false;
    move_to(receive, &peer->protocol.incoming, RECV_MOVING);
    settle(receive);
    return true;
}

/* A fragment is kept until it has all gone, so a full link does not have it packed again. */
static enum push push_packed(struct peer *peer, struct frame *frame, struct transfer *send)
{
    if (send->moved == send->packed) {
        size_t bytes = min_size(send->wanted - send->moved, PIECE_BYTES);
        send->packer->pack(send->packer, packed_offset(send->buffer) + send->moved, send->fragment, bytes);
        send->packed += bytes;
    }
    return peer->link->push(peer, frame, send->fragment + send->moved % PIECE_BYTES,
                            min_size(send->packed, send->wanted) - send->moved, NULL);
}

/* A second copy costs little while the buffers stay in a core's cache, which takes a core of one's own, or if they miss
 * every cache. */
static bool is_worth_fetching(const struct peer *peer, const struct transfer *send)
{
    size_t least = load_relaxed(&wait_is_oversubscribed) ? fifo_link.eager_bytes : own_machine.core_cache_bytes / 2;
    return peer->link == &fifo_link && !send->packer && send->bytes > least && !outgrows_cache(send->bytes);
}

/* It needs two lines, so it may not fit before the end of a FIFO, however long it waits. */
static bool push_origin(struct peer *peer, struct frame rts, struct transfer *send)
{
    struct cma_source origin = cma_source_of(send);
    rts.payload = sizeof origin;
    if (peer->link->push(peer, &rts, &origin, sizeof origin, NULL) == PUSH_FULL)
        return false;
    settle_credit(&peer->protocol);
    send->mailbox->moves++;
    send->is_fetchable = true;
    messages.fetchable_sends++;
    move_to(send, &peer->protocol.awaiting_cts, SEND_AWAITING_CTS);
    return true;
}

static bool push_send(struct peer *peer, struct transfer *send)
{
    struct frame frame = {.kind = FRAME_DATA,
                          .token = send->token,
                          .tag = send->tag,
                          .mailbox = send->remote.id,
                          .bytes = send->phase == SEND_QUEUED ? send->bytes : send->moved,
                          .signature = send->signature,
                          .source = send->mailbox->rank,
                          .credit = (uint32_t)peer->protocol.owed};
    if (send->phase == SEND_QUEUED) {
        send->eager = !send->is_synchronous && send->bytes <= peer->link->eager_bytes && has_credit(peer, send->bytes);
        send->wanted = send->eager ? send->bytes : 0;
        frame.kind = send->eager ? FRAME_EAGER : FRAME_RTS;
        if (!send->eager && is_worth_fetching(peer, send) && push_origin(peer, frame, send))
            return true;
    }
    size_t left = send->wanted - send->moved;
    enum push push = unlikely(send->packer) && left
                         ? push_packed(peer, &frame, send)
                         : peer->link->push(peer, &frame, left ? (char *)send->buffer + send->moved : NULL, left, send);
    if (push == PUSH_FULL)
        return false;
    settle_credit(&peer->protocol);
    send->phase = SEND_MOVING;
    send->moved += frame.payload;
    send->mailbox->moves++;
    if (frame.kind == FRAME_EAGER)
        peer->protocol.spent += send->bytes + ENVELOPE_COST;
    if (frame.kind == FRAME_RTS)
        move_to(send, &peer->protocol.awaiting_cts, SEND_AWAITING_CTS);
    else if (send->moved == send->wanted && push == PUSH_BORROWED)
        move_to(send, NULL, SEND_BORROWED);
    else if (send->moved == send->wanted)
        complete(send, TUTTI_OK);
    return true;
}

void message_returned(struct transfer *owner)
{
    complete(owner, TUTTI_OK);
}

bool protocol_progress(struct peer *peer)
{
    struct protocol *protocol = &peer->protocol;
    bool moved = false;
    /* Packing may be slower than the link, which is then never full, and must get its turn to read acknowledgements. */
    for (int packed = 0; peer->link && peer->state == PEER_ALIVE && packed < PACKED_A_TURN;) {
        if (protocol->owed >= peer->link->credit_bytes / 4) {
            struct frame credit = {.kind = FRAME_CREDIT, .credit = (uint32_t)protocol->owed};
            if (peer->link->push(peer, &credit, NULL, 0, NULL) == PUSH_FULL)
                break;
            settle_credit(protocol);
        }
        if (list_is_empty(&protocol->outgoing)) {
            list_remove(&protocol->in_backlogged);
            return moved;
        }
        struct transfer *first = container_of(protocol->outgoing.next, struct transfer, in_peer);
        packed += first->fragment != NULL;
        /* In a long exchange the two directions take turns, so that what passes stays in the caches. */
        if (moved && first->phase == SEND_MOVING && !list_is_empty(&protocol->incoming))
            break;
        if (!(first->phase == RECV_SENDING_CTS ? push_cts : push_send)(peer, first))
            break;
        moved = true;
    }
    mark_backlogged(protocol);
    return moved;
}

/* A FIFO's two copies run side by side, which one copy cannot beat unless this process has its own to make. */
static void fetch_first(void)
{
    struct transfer *receive = container_of(messages.fetchable.next, struct transfer, in_peer);
    if (messages.fetchable_sends)
        receive->moved = cma_try_read(receive);
    receive->mailbox->moves++;
    queue_cts(receive);
}

bool messages_progress(void)
{
    bool moved = !list_is_empty(&messages.fetchable);
    if (unlikely(moved))
        fetch_first();
    list_for_each(struct peer, peer, &messages.backlogged, protocol.in_backlogged)
        moved |= protocol_progress(peer);
    return moved;
}

void link_send(struct mailbox *from, struct mailbox_address to, struct transfer *send)
{
    struct peer *peer = to.peer;
    if (unlikely(!peer->link))
        peer_connect(peer, false);
    else if (unlikely(!has_credit(peer, min_size(send->bytes, peer->link->eager_bytes))))
        peer_drain(peer); /* a rank that only sends has no other reason to read its credit */
    send->remote = to;
    send->sent_bytes = send->bytes;
    send->token = peer->protocol.next_token++;
    begin(send, from, &from->moving, SEND_QUEUED);
    if (unlikely(from->status != TUTTI_OK)) {
        complete(send, from->status);
        return;
    }
    if (unlikely(send->packer) && send->bytes && !(send->fragment = pool_alloc(min_size(send->bytes, PIECE_BYTES)))) {
        complete(send, TUTTI_ERR_MEMORY);
        return;
    }
    list_append(&peer->protocol.outgoing, &send->in_peer);
    protocol_progress(peer);
}

bool link_send_fast(struct mailbox *from, struct mailbox_address to, int tag, const void *data, size_t bytes)
{
    struct peer *peer = to.peer;
    if (bytes > WHOLE_BYTES || from->status != TUTTI_OK || !peer->link || peer->state != PEER_ALIVE ||
        !list_is_empty(&peer->protocol.in_backlogged) || !has_credit(peer, bytes))
        return false;
    struct frame frame = {.payload = (uint32_t)bytes,
                          .kind = FRAME_EAGER,
                          .token = peer->protocol.next_token++,
                          .tag = tag,
                          .mailbox = to.id,
                          .bytes = bytes,
                          .source = from->rank};
    if (peer->link->push(peer, &frame, data, bytes, NULL) == PUSH_FULL)
        return false;
    peer->protocol.spent += bytes + ENVELOPE_COST;
    from->moves++;
    return true;
}

/* ---- The whole ---- */

void mailbox_fail(struct mailbox *mailbox, tutti_status status)
{
    struct list *lists[] = {&mailbox->posted, &mailbox->unexpected, &mailbox->moving};
    mailbox->status = status;
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        while (!list_is_empty(lists[i])) {
            struct transfer *transfer = container_of(lists[i]->next, struct transfer, in_mailbox);
            if (transfer->phase == SEND_MOVING || transfer->phase == SEND_BORROWED || transfer->phase == RECV_MOVING)
                channel_disown(transfer->remote.peer, transfer);
            complete(transfer, status);
        }
    }
}

bool link_is_busy(void)
{
    return messages.pending > 0;
}

void protocol_init(struct protocol *protocol)
{
    list_init(&protocol->outgoing);
    list_init(&protocol->awaiting_cts);
    list_init(&protocol->incoming);
    list_init(&protocol->in_backlogged);
}

void messages_open(void)
{
    list_init(&messages.backlogged);
    list_init(&messages.fetchable);
    messages.pending = messages.fetchable_sends = 0;
    mailboxes_open();
}

void messages_close(void)
{
    mailboxes_close();
}
