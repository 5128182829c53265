/* Matching, and the receiving half of the message protocol. It is the same over every link.
 *
 * An arriving envelope, FRAME_EAGER or FRAME_RTS, takes the earliest posted receive that it fits, or else becomes an
 * unexpected message. A new receive takes the earliest unexpected message that fits, or else is posted. */
#include "base/pool.h"
#include "kernel/copy.h"
#include "link/transfer.h"

#include <limits.h>
#include <string.h>

enum { LONGEST_LOCKED_COPY = 64 << 10, SHORT_FRAMES_AT_ONCE = 256 };

static bool fits(const struct mailbox *mailbox, int source, int tag, int wanted_source, int wanted_tag)
{
    return (wanted_source == source || (wanted_source == TUTTI_ANY_SOURCE && source < mailbox->size)) &&
           (wanted_tag == tag || (wanted_tag == TUTTI_ANY_TAG && (unsigned)tag < TUTTI_PRIVATE_TAGS));
}

static __attribute__((noinline)) struct transfer *search_unexpected(const struct mailbox *mailbox, int source, int tag)
{
    uint64_t key = envelope_key(mailbox, source, tag, KEY_ENVELOPE);
    return index_find(mailbox->engine->links, &mailbox->unexpected, wildcards_of(source, tag), &key, 1);
}

static ALWAYS_INLINE struct transfer *find_unexpected(const struct mailbox *mailbox, int source, int tag)
{
    return list_is_empty(&mailbox->unexpected) ? NULL : search_unexpected(mailbox, source, tag);
}

/* A posted receive's key has its wildcards in it, so a message has up to four keys to look for. */
static __attribute__((noinline)) struct transfer *search_wildcards(const struct mailbox *mailbox, int source, int tag)
{
    uint64_t keys[KEY_ANY_BOTH + 1];
    int count = 0;
    for (enum key_kind kind = KEY_ENVELOPE; kind <= KEY_ANY_BOTH; kind++)
        if (!(kind & ~mailbox->wildcards))
            keys[count++] = envelope_key(mailbox, source, tag, kind);
    return index_find(mailbox->engine->links, &mailbox->posted, KEY_ENVELOPE, keys, count);
}

static __attribute__((noinline)) struct transfer *search_posted(const struct mailbox *mailbox, int source, int tag)
{
    uint64_t key = envelope_key(mailbox, source, tag, KEY_ENVELOPE);
    return !mailbox->wildcards ? index_find(mailbox->engine->links, &mailbox->posted, KEY_ENVELOPE, &key, 1)
                               : search_wildcards(mailbox, source, tag);
}

static ALWAYS_INLINE struct transfer *find_posted(const struct mailbox *mailbox, int source, int tag)
{
    if (list_is_empty(&mailbox->posted))
        return NULL;
    struct transfer *first = container_of(mailbox->posted.next, struct transfer, in_mailbox);
    return likely(fits(mailbox, source, tag, first->rank, first->tag)) ? first : search_posted(mailbox, source, tag);
}

static bool is_eager(const struct frame *envelope)
{
    return envelope->kind == FRAME_EAGER || envelope->kind == FRAME_IPC_EAGER;
}

static bool offers_ipc(const struct frame *envelope)
{
    return envelope->kind == FRAME_IPC_EAGER || envelope->kind == FRAME_IPC_RTS;
}

static size_t first_staging(const struct transfer *receive, const struct frame *envelope)
{
    return is_on_device(receive) && offers_ipc(envelope) ? 0 : min_size(receive->wanted, receive->bytes);
}

/* Joins a receive to a message. Returns whether the receive gets the payload of the envelope's frame. */
static bool match(struct transfer *receive, struct peer *peer, const struct frame *envelope)
{
    assert(receive->is_unexpected ||
           (receive->phase == RECV_POSTED &&
            fits(receive->mailbox, envelope->source, envelope->tag, receive->rank, receive->tag)));
    receive->remote.peer = peer;
    receive->rank = envelope->source;
    receive->tag = envelope->tag;
    receive->token = envelope->token;
    receive->sent_bytes = envelope->bytes;
    receive->eager = is_eager(envelope);
    receive->wanted = receive->eager ? envelope->bytes : min_size(envelope->bytes, receive->bytes);
    move_to(receive, &peer->protocol.incoming, RECV_MOVING);
    if (receive->is_unexpected) {
        if (!receive->eager)
            move_to(receive, NULL, RECV_UNEXPECTED_RTS);
        return receive->eager || envelope->payload;
    }
    move_in_mailbox(receive, &receive->mailbox->moving);
    if (receive->signature != envelope->signature) {
        transfer_complete(receive, TUTTI_ERR_MISMATCH);
        return false;
    }
    if (unlikely(receive->packer) && !receive->staging && !staging_alloc(receive, first_staging(receive, envelope)))
        return false;
    if (unlikely(offers_ipc(envelope)))
        answer_ipc_offer(receive);
    else if (!receive->eager && envelope->payload)
        move_to(receive, &peer->engine->links->cma_receives, RECV_AWAITING_CMA);
    else if (!receive->eager && !(receive->ticket && envelope->bytes == receive->bytes))
        queue_cts(receive);
    return receive->eager || envelope->payload;
}

static struct transfer *unexpected_create(struct mailbox *mailbox, struct peer *peer, const struct frame *envelope)
{
    size_t bytes = is_eager(envelope) ? envelope->bytes : 0;
    struct transfer *unexpected = pool_alloc(sizeof *unexpected + bytes);
    if (!unexpected) {
        mailbox_fail(mailbox, TUTTI_ERR_MEMORY);
        return NULL;
    }
    *unexpected =
        (struct transfer){unexpected + 1,        bytes,           .signature = envelope->signature, .mailbox = mailbox,
                          .is_unexpected = true, .origin = {NULL}};
    unexpected->offers_ipc = offers_ipc(envelope);
    list_init(&unexpected->in_peer);
    list_append(&mailbox->unexpected, &unexpected->in_mailbox);
    peer->holds++;
    engine_wake_locked(peer->engine); /* a thread may be waiting in a probe */
    return unexpected;
}

static struct transfer *find_receive(struct peer *peer, const struct frame *envelope)
{
    struct mailbox *mailbox = mailbox_find(peer->engine, envelope->mailbox);
    if (!mailbox || mailbox->status != TUTTI_OK)
        return NULL;
    struct transfer *receive = find_posted(mailbox, envelope->source, envelope->tag);
    if (receive)
        return receive;
    if (unlikely(mailbox->drops_collectives) && envelope->tag < TUTTI_ANY_TAG)
        return NULL;
    return unexpected_create(mailbox, peer, envelope);
}

static bool handle_envelope(struct peer *peer, const struct frame *envelope)
{
    struct protocol *protocol = &peer->protocol;
    bool eager = is_eager(envelope);
    bool has_cma_source = !eager && peer->arena && envelope->payload == sizeof(struct cma_source);
    if (envelope->source < 0 || envelope->tag == TUTTI_ANY_TAG ||
        (envelope->payload > (eager ? envelope->bytes : 0) && !has_cma_source) ||
        (eager && (envelope->bytes > peer->link->eager_bytes ||
                   (protocol->peer_credit_used += envelope->bytes + ENVELOPE_COST) > peer->link->credit_bytes)))
        return false;
    struct transfer *receive = find_receive(peer, envelope);
    if (!receive && eager)
        return_credit(peer, envelope->bytes);
    if (receive && !eager && !receive->is_unexpected && !receive->ticket)
        protocol->round_trips++;
    if (receive && match(receive, peer, envelope)) {
        protocol->filling = receive;
        if (eager)
            complete_if_whole(receive); /* if it is empty */
    }
    return true;
}

/* NULL if the transfer's mailbox has failed. */
static struct transfer *find_token(const struct peer *peer, const struct list *queue, uint32_t token)
{
    return index_find(peer->engine->links, queue, KEY_TOKEN, &(uint64_t){token_key(token)}, 1);
}

static bool handle_cts(struct peer *peer, const struct frame *cts)
{
    if (unlikely(cts->was_read_refused))
        cma_allow(peer);
    struct transfer *send = find_token(peer, &peer->protocol.awaiting_cts, cts->token);
    if (!send)
        return true;
    if (cts->bytes > send->bytes || cts->offset > (send->offers_cma ? cts->bytes : 0))
        return false;
    if (unlikely(is_on_device(send))) {
        if ((send->eager && cts->bytes != send->bytes) || (cts->ipc_header && !ipc_header_at(peer, cts->ipc_header)))
            return false;
        send->ipc.header = (uint32_t)cts->ipc_header;
        list_remove(&send->in_copies); /* from `eager_offers` */
    }
    send->wanted = cts->bytes;
    send->moved = cts->offset;
    move_to(send, &peer->protocol.outgoing, SEND_MOVING);
    mark_backlogged(peer->engine, &peer->protocol);
    return true;
}

/* The slot stays full until the piece has been copied out, unless its receive has failed or has no room for it. */
static bool handle_ipc_data(struct peer *peer, const struct frame *data)
{
    struct ipc_export *export = ipc_export_at(peer, data->ipc_header);
    if (!export || (unsigned)data->tag >= IPC_SLOTS || export->pieces[data->tag].receive ||
        data->bytes > export->slot_bytes)
        return false;
    struct transfer *receive = find_token(peer, &peer->protocol.incoming, data->token);
    if (!receive) {
        ipc_release_slot(export, data->tag);
        return true;
    }
    if (!is_on_device(receive) || receive->ipc.header != export->offset ||
        data->bytes > receive->wanted - receive->moved)
        return false;
    size_t fitting = min_size(data->bytes, receive->bytes - min_size(receive->moved, receive->bytes));
    if (fitting) {
        export->pieces[data->tag] = (struct ipc_piece){receive, receive->moved, fitting};
        receive->staged += fitting;
        queue_copy(receive);
    } else {
        ipc_release_slot(export, data->tag);
    }
    receive->moved += data->bytes;
    receive->mailbox->moves++;
    complete_if_whole(receive);
    return true;
}

bool message_begin(struct peer *peer, const struct frame *frame)
{
    struct protocol *protocol = &peer->protocol;
    protocol->filling = NULL;
    if (frame->credit > protocol->credit_used)
        return false;
    protocol->credit_used -= frame->credit;
    switch (frame->kind) {
    case FRAME_EAGER:
    case FRAME_RTS: return handle_envelope(peer, frame);
    case FRAME_DATA:
        protocol->filling = find_token(peer, &protocol->incoming, frame->token);
        return !protocol->filling || frame->payload <= protocol->filling->wanted - protocol->filling->moved;
    case FRAME_CTS: return handle_cts(peer, frame);
    case FRAME_POSTED: return handle_posted(peer, frame);
    case FRAME_CREDIT: return true;
    case FRAME_IPC_EAGER:
    case FRAME_IPC_RTS: return !frame->payload && frame->bytes && handle_envelope(peer, frame);
    case FRAME_IPC_DATA: return handle_ipc_data(peer, frame);
    default: return false;
    }
}

void *message_buffer(const struct peer *peer, size_t bytes)
{
    const struct transfer *receive = peer->protocol.filling;
    if (!receive || receive->moved + bytes > receive->bytes)
        return NULL;
    return receive->packer ? receive->staging + (receive->moved - receive->staging_from)
                           : (char *)receive->buffer + receive->moved;
}

void *message_destination(const struct peer *peer, const struct frame *frame, struct transfer **owner)
{
    struct transfer *receive = find_token(peer, &peer->protocol.incoming, frame->token);
    if (!receive && frame->kind == FRAME_DATA)
        receive = find_published(peer, frame->ticket);
    size_t offset = frame->kind == FRAME_DATA ? frame->bytes : 0;
    if (!receive || receive->is_unexpected || receive->packer || offset > receive->bytes ||
        frame->payload > receive->bytes - offset)
        return NULL;
    if (owner)
        *owner = receive;
    return (char *)receive->buffer + offset;
}

static void fill(struct transfer *receive, const void *data, size_t bytes)
{
    assert(receive->phase == RECV_MOVING && bytes <= receive->wanted - receive->moved);
    if (bytes && receive->moved < receive->bytes) {
        size_t fitting = min_size(bytes, receive->bytes - receive->moved);
        if (unlikely(receive->packer)) {
            if (!receive->staging_bytes && !staging_grow(receive))
                return;
            if (data)
                memcpy(receive->staging + (receive->moved - receive->staging_from), data, fitting);
            receive->staged += fitting;
            queue_copy(receive);
        } else if (data && unlikely(receive->is_timed)) {
            cma_time_fifo(receive, data, fitting);
        } else if (data && unlikely(outgrows_cache(receive->mailbox->engine, receive->wanted))) {
            kernels->copy_streaming((char *)receive->buffer + receive->moved, data, fitting);
        } else if (data) {
            copy_bytes((char *)receive->buffer + receive->moved, data, fitting);
        }
    }
    receive->moved += bytes;
    receive->mailbox->moves++;
    complete_if_whole(receive);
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

/* Unpacking straight from the FIFO saves the copy into staging. Data must be unpacked in order, so staging must be
 * empty. */
static bool can_unpack_in_place(const struct transfer *receive)
{
    return receive->phase == RECV_MOVING && receive->copied == receive->staged && receive->moved < receive->bytes &&
           !receive->remote.peer->fifos.is_held && !is_on_device(receive);
}

/* Counts an eager message that came whole in one frame, and was received at once. */
static ALWAYS_INLINE void account_short(struct peer *peer, size_t bytes)
{
    peer->protocol.peer_credit_used += bytes + ENVELOPE_COST;
    return_credit(peer, bytes);
}

/* The common case, with none of a transfer's phases: a whole message that a posted receive takes as it is. */
static ALWAYS_INLINE bool receive_short(struct peer *peer, const struct frame *frame, const void *payload)
{
    if (frame->kind != FRAME_EAGER || frame->payload != frame->bytes || frame->credit || frame->source < 0 ||
        frame->tag == TUTTI_ANY_TAG)
        return false;
    struct mailbox *mailbox = mailbox_find(peer->engine, frame->mailbox);
    struct transfer *receive = mailbox ? find_posted(mailbox, frame->source, frame->tag) : NULL;
    if (!receive || receive->packer || receive->bytes < frame->bytes || receive->signature != frame->signature)
        return false;
    copy_bytes(receive->buffer, payload, frame->bytes);
    receive->rank = frame->source;
    receive->tag = frame->tag;
    receive->sent_bytes = frame->bytes;
    if (unlikely(receive->entries))
        index_forget(receive, MAILBOX_QUEUE);
    list_unlink(&receive->in_mailbox);
    account_short(peer, frame->bytes);
    transfer_end(receive, TUTTI_OK);
    return true;
}

static __attribute__((noinline)) bool receive_any(struct peer *peer, struct frame frame, const void *payload)
{
    if (!message_begin(peer, &frame)) {
        peer_lose_for_protocol(peer);
        return false;
    }
    struct transfer *receive = peer->protocol.filling;
    if (receive && unlikely(receive->packer) && can_unpack_in_place(receive) && frame.payload) {
        fifo_hold(peer, &frame);
        fill(receive, NULL, frame.payload);
        receive->in_fifo = payload;
        receive->staging_from = receive->staged;
    } else {
        message_fill(peer, payload, frame.payload);
        fifo_pop(peer, &frame);
    }
    return true;
}

/* It stops once no receive is left, since a message that stays in the FIFO is not copied twice. */
bool fifo_receive(struct peer *peer)
{
    for (int count = 0; count < SHORT_FRAMES_AT_ONCE; count++) {
        struct frame frame;
        const void *payload = fifo_peek(peer, &frame);
        if (!payload)
            return count;
        if (!receive_short(peer, &frame, payload))
            return receive_any(peer, frame, payload);
        fifo_pop(peer, &frame);
        if (!peer->engine->links->pending || frame.bounce)
            break;
    }
    return true;
}

/* An eager message to this very process needs no peer, so its send and receive complete as soon as they match. */
static void finish_self_message(struct peer *self, const struct transfer *receive)
{
    while (load_relaxed(&receive->status) == TUTTI_PENDING && (fifo_receive(self) || protocol_progress(self)))
        continue;
}

/* The receive takes over the unexpected message's memory if it has to be copied out without the lock. */
static __attribute__((noinline)) void match_unexpected(struct transfer *receive, struct transfer *unexpected)
{
    struct peer *peer = unexpected->remote.peer;
    size_t arrived = unexpected->moved;
    bool is_arriving = peer->protocol.filling == unexpected, eager = unexpected->eager;
    bool is_staged = eager && receive->bytes && (receive->packer || arrived > LONGEST_LOCKED_COPY);
    struct frame envelope = {.payload = unexpected->origin.buffer ? sizeof unexpected->origin : 0,
                             .kind = eager ? FRAME_EAGER : FRAME_RTS,
                             .token = unexpected->token,
                             .tag = unexpected->tag,
                             .bytes = unexpected->sent_bytes,
                             .signature = unexpected->signature,
                             .source = unexpected->rank};
    if (unlikely(unexpected->offers_ipc) && !arrived) /* or else the sender has given up waiting for a CTS */
        envelope.kind = eager ? FRAME_IPC_EAGER : FRAME_IPC_RTS;
    receive->origin = unexpected->origin;
    transfer_unlist(unexpected);
    peer->holds--;
    if (is_staged)
        staging_adopt(receive, unexpected);
    if (envelope.payload)
        engine_wake_locked(peer->engine); /* only link_poll() starts a CMA read */
    if (match(receive, peer, &envelope) && eager) {
        if (is_arriving)
            peer->protocol.filling = receive;
        if (is_staged && !receive->packer) {
            receive->staged = min_size(arrived, receive->bytes);
            queue_copy(receive);
        }
        fill(receive, is_staged ? NULL : unexpected->buffer, arrived);
    }
    if (!is_staged)
        pool_free(unexpected, sizeof *unexpected + unexpected->bytes);
    if (!list_is_empty(&peer->protocol.in_backlogged))
        protocol_progress(peer);
    if (unlikely(peer->is_self) && envelope.bytes <= peer->link->eager_bytes)
        finish_self_message(peer, receive);
}

static ALWAYS_INLINE void post_receive(struct mailbox *mailbox, struct transfer *receive)
{
    receive->remote.peer = NULL;
    receive->sent_bytes = 0;
    if (list_is_empty(&mailbox->posted))
        mailbox->wildcards = 0;
    if (unlikely((receive->rank | receive->tag) < 0))
        mailbox->wildcards |= wildcards_of(receive->rank, receive->tag);
    transfer_begin(receive, mailbox, &mailbox->posted, RECV_POSTED);
}

/* Returns whether the receive is still posted. */
static ALWAYS_INLINE bool search_for_message(struct mailbox *mailbox, struct transfer *receive)
{
    struct transfer *unexpected = find_unexpected(mailbox, receive->rank, receive->tag);
    if (unlikely(mailbox->status != TUTTI_OK))
        transfer_complete(receive, mailbox->status);
    else if (unexpected)
        match_unexpected(receive, unexpected);
    else
        return true;
    return false;
}

SHORT_PATH void link_recv(struct mailbox *mailbox, struct transfer *receive)
{
    post_receive(mailbox, receive);
    search_for_message(mailbox, receive);
}

void link_recv_part(struct mailbox *mailbox, struct mailbox_address from, struct transfer *receive,
                    struct memory_region *region, bool is_bulk)
{
    post_receive(mailbox, receive);
    receive->region = region;
    receive->is_bulk = is_bulk;
    if (search_for_message(mailbox, receive) && is_bulk)
        publish(receive, from);
}

SHORT_PATH enum fast_recv link_recv_fast(struct mailbox *mailbox, struct peer *peer, void *buffer, size_t room,
                                         tutti_envelope *envelope)
{
    struct frame frame;
    if (!peer->arena || peer->engine->links->pending || mailbox->status != TUTTI_OK ||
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
    account_short(peer, frame.bytes);
    if (unlikely(!list_is_empty(&peer->protocol.in_backlogged)))
        protocol_progress(peer);
    return FAST_RECV_DONE;
}

SHORT_PATH bool mailbox_probe(struct mailbox *mailbox, int source, int tag, tutti_envelope *envelope, int *ticket)
{
    struct transfer *unexpected = find_unexpected(mailbox, source, tag);
    if (unexpected && envelope)
        *envelope = (tutti_envelope){unexpected->rank, unexpected->tag, unexpected->sent_bytes};
    if (unexpected && ticket) {
        move_in_mailbox(unexpected, &mailbox->unexpected); /* as a newcomer to the index */
        *ticket = unexpected->tag = TUTTI_TICKETS + (int)(mailbox->claims++ % (1U + INT_MAX - TUTTI_TICKETS));
    }
    return unexpected;
}
