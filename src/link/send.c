/* The sending half of the message protocol: it cuts transfers into frames for the peer's link. */
#include "link/transfer.h"

enum { UNBATCHED_SENDS = 3, LARGEST_BATCHED = 2 << 10 };
static const double batch_seconds = 20e-6;

/* A short send must complete even if its receive never starts, but only that receive can name an IPC buffer. So the
 * send waits this long for a CTS, and then goes through the host, as those to the same peer then do for a while. */
static const double cts_seconds = 0.05;

/* A program that has made a send wait in vain is likely to do so in each of its steps, however long those are. So the
 * back-off grows, unless such waits are too rare to matter. */
static const double first_backoff = 0.5, backoff_growth = 8, rare_seconds = 60;

void backoff_start(struct backoff *backoff, double now)
{
    if (now < backoff->until)
        return; /* for a send that was waiting at the same time */
    bool is_recurring = backoff->seconds && now < backoff->until + rare_seconds;
    backoff->seconds = is_recurring ? backoff_growth * backoff->seconds : first_backoff;
    backoff->until = now + backoff->seconds;
}

static bool has_credit(const struct peer *peer, size_t bytes)
{
    return peer->protocol.credit_used + bytes + ENVELOPE_COST <= peer->link->credit_bytes;
}

static void mark_credit_returned(struct protocol *protocol)
{
    assert(protocol->credit_to_return <= protocol->peer_credit_used);
    protocol->peer_credit_used -= protocol->credit_to_return;
    protocol->credit_to_return = 0;
}

static bool push_cts_frame(struct peer *peer, const struct transfer *receive)
{
    struct frame cts = {.kind = FRAME_CTS,
                        .token = receive->token,
                        .was_read_refused = peer->was_read_refused,
                        .ipc_header = is_on_device(receive) ? receive->ipc.header : 0,
                        .bytes = receive->wanted,
                        .offset = receive->moved};
    return peer->link->push(peer, &cts, NULL, 0, NULL) != PUSH_FULL;
}

/* An eager payload may come at any time, so its receive must stay in `incoming`, and cannot queue a CTS. If the FIFO
 * has no room for that CTS now, the sender's deadline does its job. */
void send_ipc_answer(struct transfer *receive)
{
    struct peer *peer = receive->remote.peer;
    assert(receive->phase == RECV_MOVING && !receive->moved);
    if (!receive->eager)
        queue_cts(receive);
    else if (peer->link && peer->state == PEER_ALIVE)
        push_cts_frame(peer, receive);
}

void answer_ipc_offer(struct transfer *receive)
{
    if (is_on_device(receive) && copier_of(receive)->has_ipc) {
        const struct ipc_export *export = ipc_find_export(receive);
        if ((receive->ipc.needs_export = !export)) {
            queue_copy(receive);
            return;
        }
        receive->ipc.header = export->offset;
    }
    send_ipc_answer(receive);
}

static bool push_cts(struct peer *peer, struct transfer *receive)
{
    if (!push_cts_frame(peer, receive))
        return false;
    move_to(receive, &peer->protocol.incoming, RECV_MOVING);
    complete_if_whole(receive);
    return true;
}

/* Packed data stays in staging until all of it is sent, so that a full link causes no second packing. */
static enum push push_packed(struct peer *peer, struct frame *frame, struct transfer *send)
{
    if (send->moved < send->staged)
        return peer->link->push(peer, frame, send->staging + (send->moved - send->staging_from),
                                min_size(send->staged, send->wanted) - send->moved, NULL);
    if (list_is_empty(&send->in_copies))
        queue_copy(send);
    return PUSH_FULL;
}

/* A rendezvous keeps a long exchange within the caches. But on shared cores it makes both ranks run once more. */
static size_t eager_limit(const struct peer *peer)
{
    return peer->link->eager_bytes / (peer->arena && !load_relaxed(&peer->engine->is_oversubscribed) ? 2 : 1);
}

/* The FIFO's second copy costs little if the buffers fit in the cache of a core that the rank has to itself, or if they
 * miss every cache. CMA is offered for the sizes in between. */
static bool is_worth_cma(const struct peer *peer, const struct transfer *send)
{
    size_t least = load_relaxed(&peer->engine->is_oversubscribed) ? peer->link->eager_bytes
                                                                  : peer->engine->machine.core_cache_bytes / 2;
    return peer->arena && !send->packer && send->bytes > least && !outgrows_cache(peer->engine, send->bytes);
}

/* This RTS takes two cache lines, and so may never fit at the end of a FIFO. The caller then sends a plain one. */
static bool push_cma_rts(struct peer *peer, struct frame rts, struct transfer *send)
{
    struct cma_source origin = {send->buffer, &peer->engine->self->process};
    rts.payload = sizeof origin;
    if (peer->link->push(peer, &rts, &origin, sizeof origin, NULL) == PUSH_FULL)
        return false;
    mark_credit_returned(&peer->protocol);
    send->mailbox->moves++;
    send->offers_cma = true;
    peer->engine->links->cma_sends++;
    move_to(send, &peer->protocol.awaiting_cts, SEND_AWAITING_CTS);
    return true;
}

/* The send leaves `outgoing` during each copy from its device, so that a busy device holds up no other message. */
static void continue_device_send(struct transfer *send)
{
    if (send->moved == send->wanted) {
        transfer_complete(send, TUTTI_OK);
    } else if (send->moved == send->staged) {
        move_to(send, NULL, SEND_COPYING);
        queue_copy(send);
    }
}

static void expire_offers(struct timer *timer)
{
    struct devices *devices = container_of(timer, struct devices, offer_timer);
    double now = clock_now();
    list_for_each(struct transfer, send, &devices->eager_offers, in_copies) {
        if (send->cts_deadline > now) {
            timer_set(send->mailbox->engine, timer, send->cts_deadline - now, expire_offers);
            return;
        }
        list_remove(&send->in_copies);
        backoff_start(&send->remote.peer->protocol.late_receives, now);
        continue_device_send(send);
    }
}

static bool push_device_envelope(struct peer *peer, struct frame envelope, struct transfer *send)
{
    struct devices *devices = &peer->engine->links->devices;
    double now = clock_now();
    bool offers_ipc = peer->arena && copier_of(send)->has_ipc && now >= peer->protocol.full_slots.until &&
                      (!send->eager || now >= peer->protocol.late_receives.until);
    if (offers_ipc)
        envelope.kind = send->eager ? FRAME_IPC_EAGER : FRAME_IPC_RTS;
    if (peer->link->push(peer, &envelope, NULL, 0, NULL) == PUSH_FULL)
        return false;
    mark_credit_returned(&peer->protocol);
    send->mailbox->moves++;
    if (send->eager)
        peer->protocol.credit_used += send->bytes + ENVELOPE_COST;
    if (envelope.kind == FRAME_EAGER)
        continue_device_send(send);
    else
        move_to(send, &peer->protocol.awaiting_cts, SEND_AWAITING_CTS);
    if (envelope.kind == FRAME_IPC_EAGER) {
        send->cts_deadline = now + cts_seconds;
        list_append(&devices->eager_offers, &send->in_copies);
        if (devices->offer_timer.due == 0)
            timer_set(peer->engine, &devices->offer_timer, cts_seconds, expire_offers);
    }
    return true;
}

static bool push_device_data(struct peer *peer, struct frame data, struct transfer *send)
{
    size_t bytes = send->staged - send->moved;
    if (bytes) {
        if (send->ipc.header) {
            data.kind = FRAME_IPC_DATA;
            data.ipc_header = send->ipc.header;
            data.tag = send->ipc.slot;
            data.bytes = bytes;
        }
        if ((send->ipc.header ? peer->link->push(peer, &data, NULL, 0, NULL) : push_packed(peer, &data, send)) ==
            PUSH_FULL)
            return false;
        mark_credit_returned(&peer->protocol);
        send->moved += send->ipc.header ? bytes : data.payload;
        send->mailbox->moves++;
    }
    continue_device_send(send);
    return true;
}

static __attribute__((noinline)) bool push_device_send(struct peer *peer, const struct frame *frame,
                                                       struct transfer *send)
{
    return (send->phase == SEND_QUEUED ? push_device_envelope : push_device_data)(peer, *frame, send);
}

static bool push_send(struct peer *peer, struct transfer *send)
{
    struct frame frame = {.kind = FRAME_DATA,
                          .token = send->token,
                          .tag = send->tag,
                          .mailbox = send->remote.id,
                          .bytes = send->phase == SEND_QUEUED ? send->bytes : send->moved,
                          .signature = send->phase == SEND_QUEUED ? send->signature : send->ticket,
                          .source = send->mailbox->rank,
                          .credit = (uint32_t)peer->protocol.credit_to_return};
    if (send->phase == SEND_QUEUED) {
        if (unlikely(send->is_bulk)) /* only now that there is a link is it known whether there are NICs */
            send->is_bulk = !peer->arena && peer->engine->links->nics.count;
        send->eager = !send->is_synchronous && !send->is_bulk && send->bytes <= eager_limit(peer) &&
                      has_credit(peer, send->bytes);
        send->wanted = send->eager ? send->bytes : 0;
        frame.kind = send->eager ? FRAME_EAGER : FRAME_RTS;
        if (!send->eager && is_worth_cma(peer, send) && push_cma_rts(peer, frame, send))
            return true;
    }
    if (unlikely(is_on_device(send)))
        return push_device_send(peer, &frame, send);
    size_t left = send->wanted - send->moved;
    enum push push = unlikely(send->packer) && left
                         ? push_packed(peer, &frame, send)
                         : peer->link->push(peer, &frame, left ? (char *)send->buffer + send->moved : NULL, left, send);
    if (push == PUSH_FULL)
        return false;
    mark_credit_returned(&peer->protocol);
    send->phase = SEND_MOVING;
    send->moved += frame.payload;
    send->mailbox->moves++;
    if (frame.kind == FRAME_EAGER)
        peer->protocol.credit_used += send->bytes + ENVELOPE_COST;
    assert(send->moved <= send->wanted && peer->protocol.credit_used <= peer->link->credit_bytes);
    if (frame.kind == FRAME_RTS && !(send->is_bulk && claim_publication(send)))
        move_to(send, &peer->protocol.awaiting_cts, SEND_AWAITING_CTS);
    else if (send->moved == send->wanted && push == PUSH_BORROWED)
        move_to(send, NULL, SEND_BORROWED);
    else if (send->moved == send->wanted)
        transfer_complete(send, TUTTI_OK);
    return true;
}

static bool push_outgoing(struct peer *peer)
{
    struct protocol *protocol = &peer->protocol;
    bool moved = false;
    while (peer->link && peer->state == PEER_ALIVE) {
        if (protocol->credit_to_return >= peer->link->credit_bytes / 4) {
            struct frame credit = {.kind = FRAME_CREDIT, .credit = (uint32_t)protocol->credit_to_return};
            if (peer->link->push(peer, &credit, NULL, 0, NULL) == PUSH_FULL)
                break;
            mark_credit_returned(protocol);
        }
        if (list_is_empty(&protocol->outgoing)) {
            list_remove(&protocol->in_backlogged);
            return moved;
        }
        struct transfer *first = container_of(protocol->outgoing.next, struct transfer, in_peer);
        /* In a long exchange the two directions take turns, so that what passes stays in the caches. */
        if (moved && first->phase == SEND_MOVING && !list_is_empty(&protocol->incoming))
            break;
        if (!(first->phase == RECV_SENDING_CTS ? push_cts : push_send)(peer, first))
            break;
        moved = true;
    }
    mark_backlogged(peer->engine, protocol);
    return moved;
}

bool protocol_progress(struct peer *peer)
{
    bool moved = push_outgoing(peer);
    if (moved && peer->link->uncork)
        peer->link->uncork(peer);
    return moved;
}

/* Returns whether the send is in `outgoing`, and has not failed at once. */
static bool queue_send(struct mailbox *from, struct mailbox_address to, struct transfer *send)
{
    struct peer *peer = to.peer;
    if (unlikely(!peer->link))
        peer_connect(peer, false);
    else if (unlikely(!has_credit(peer, min_size(send->bytes, peer->link->eager_bytes))))
        while (peer->link->receive(peer))
            continue; /* a rank that only sends would never read the credit that is returned */
    send->remote = to;
    send->sent_bytes = send->bytes;
    send->token = peer->protocol.next_token++;
    transfer_begin(send, from, &from->moving, SEND_QUEUED);
    if (unlikely(from->status != TUTTI_OK)) {
        transfer_complete(send, from->status);
        return false;
    }
    if (unlikely(send->packer) &&
        !staging_alloc(send, min_size(send->bytes, is_on_device(send) ? DEVICE_BYTES : PACKED_BYTES)))
        return false;
    list_append(&peer->protocol.outgoing, &send->in_peer);
    return true;
}

void link_send(struct mailbox *from, struct mailbox_address to, struct transfer *send)
{
    if (queue_send(from, to, send))
        protocol_progress(to.peer);
}

void link_send_part(struct mailbox *from, struct mailbox_address to, struct transfer *send,
                    struct memory_region *region, bool is_bulk)
{
    if (!queue_send(from, to, send))
        return;
    send->region = region;
    send->is_bulk = is_bulk;
    protocol_progress(to.peer);
}

/* A burst is a row of sends with no poll between them. Its first few go at once, so that a halo exchange overlaps with
 * the computation after it. Then there is at most one system call in batch_seconds. */
static bool is_in_burst(struct peer *peer)
{
    struct protocol *protocol = &peer->protocol;
    if (protocol->burst_poll != peer->engine->links->polls)
        protocol->burst_sends = 0;
    protocol->burst_poll = peer->engine->links->polls;
    if (++protocol->burst_sends < UNBATCHED_SENDS)
        return false;
    double now = clock_now();
    if (protocol->burst_sends > UNBATCHED_SENDS && now < protocol->burst_sent_at + batch_seconds)
        return true;
    protocol->burst_sent_at = now;
    return false;
}

SHORT_PATH bool link_join_burst(struct peer *peer, size_t bytes)
{
    return peer->link && peer->link->uncork && bytes <= LARGEST_BATCHED && !peer->engine->links->nics.count &&
           is_in_burst(peer);
}

void link_send_batched(struct mailbox *from, struct mailbox_address to, struct transfer *send)
{
    if (queue_send(from, to, send))
        mark_backlogged(from->engine, &to.peer->protocol);
}

SHORT_PATH bool link_send_fast(struct mailbox *from, struct mailbox_address to, int tag, uint64_t signature,
                               const void *data, size_t bytes)
{
    struct peer *peer = to.peer;
    if (bytes > SHORT_PAYLOAD_BYTES || from->status != TUTTI_OK || !peer->link || peer->state != PEER_ALIVE ||
        !list_is_empty(&peer->protocol.in_backlogged) || !has_credit(peer, bytes))
        return false;
    struct frame frame = {.payload = (uint32_t)bytes,
                          .kind = FRAME_EAGER,
                          .token = peer->protocol.next_token++,
                          .tag = tag,
                          .mailbox = to.id,
                          .bytes = bytes,
                          .signature = signature,
                          .source = from->rank};
    if ((peer->arena ? fifo_push(peer, &frame, data, bytes, NULL) /* which is inlined */
                     : peer->link->push(peer, &frame, data, bytes, NULL)) == PUSH_FULL)
        return false;
    peer->protocol.credit_used += bytes + ENVELOPE_COST;
    from->moves++;
    return true;
}

void link_send_batches(struct engine *engine)
{
    list_for_each(struct peer, peer, &engine->links->backlogged, protocol.in_backlogged)
        if (peer->link && peer->link->uncork)
            protocol_progress(peer);
}
