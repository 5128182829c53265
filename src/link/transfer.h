/* A transfer's life, for the files of the message protocol.
 *
 * A message goes eagerly, payload and all, if it is short and the sender has credit for it. The receiver returns that
 * credit once a receive has the payload, so unexpected messages take bounded memory. Any other message goes by
 * rendezvous: an RTS carries only the envelope, the matching receive replies with a CTS, and the payload follows.
 *
 * A transfer on a device is like one with a packer, but the driver fills or empties its staging, in device_copy.c. Its
 * envelope never waits for that. Inside a host the envelope offers IPC, and the CTS of a receive that is on a device
 * too names an IPC buffer, which takes the place of both stagings. The sender may still choose the host, for all
 * of the payload or for the rest of it. */
#ifndef LINK_TRANSFER_H
#define LINK_TRANSFER_H

#include "link/index.h"
#include "link/shm/ipc.h"

enum { ENVELOPE_COST = 256 };     /* added to an eager message's credit, so that empty ones are bounded too */
enum { PACKED_BYTES = 64 << 10 }; /* that a packer is asked for at a time */
enum { DEVICE_BYTES = 1 << 20 };  /* that are copied between a device and the host at a time */

/* Has no functions. It marks a transfer on a device, and keeps the paths for plain memory away from its buffer. */
extern const tutti_packer device_packer;

static inline bool is_on_device(const struct transfer *transfer)
{
    return transfer->packer == &device_packer;
}

static inline bool is_in_device_step(const struct transfer *transfer)
{
    return is_on_device(transfer) && copier_of(transfer)->copying == transfer;
}

static inline void mark_backlogged(struct engine *engine, struct protocol *protocol)
{
    if (list_is_empty(&protocol->in_backlogged))
        list_append(&engine->links->backlogged, &protocol->in_backlogged);
}

static inline void return_credit(struct peer *peer, size_t payload)
{
    peer->protocol.credit_to_return += payload + ENVELOPE_COST;
    assert(peer->protocol.credit_to_return <= peer->protocol.peer_credit_used);
    if (peer->protocol.credit_to_return >= peer->link->credit_bytes / 4)
        mark_backlogged(peer->engine, &peer->protocol);
}

/* These two move a transfer to another queue. It must leave the index whenever it leaves a queue. */
static inline void move_to(struct transfer *transfer, struct list *place, enum phase phase)
{
    if (unlikely(transfer->entries))
        index_forget(transfer, PEER_QUEUE);
    list_remove(&transfer->in_peer);
    if (place)
        list_append(place, &transfer->in_peer);
    transfer->phase = phase;
}

static inline void move_in_mailbox(struct transfer *transfer, struct list *place)
{
    if (unlikely(transfer->entries))
        index_forget(transfer, MAILBOX_QUEUE);
    list_move(place, &transfer->in_mailbox);
}

/* Whether the two buffers of such a message would take half of the shared cache. */
static inline bool outgrows_cache(struct engine *engine, size_t bytes)
{
    return bytes > engine->machine.shared_cache_bytes / 4;
}

static inline void transfer_begin(struct transfer *transfer, struct mailbox *mailbox, struct list *list,
                                  enum phase phase)
{
    assert(holds_engine_lock);
    transfer->mailbox = mailbox;
    transfer->phase = phase;
    transfer->moved = transfer->staged = transfer->copied = 0;
    transfer->staging = NULL;
    transfer->entries = NULL;
    transfer->hashed_kinds = 0;
    transfer->is_unexpected = transfer->eager = transfer->offers_cma = transfer->is_timed = false;
    transfer->region = NULL;
    transfer->ticket = transfer->borrowers = 0;
    transfer->is_bulk = transfer->owns_region = transfer->is_draining = transfer->is_cancelling = false;
    store_relaxed(&transfer->status, TUTTI_PENDING);
    list_init(&transfer->in_peer);
    list_append(list, &transfer->in_mailbox);
    mailbox->engine->links->pending++;
}

/* Hands a transfer that is on no list back to its owner. */
static inline void transfer_end(struct transfer *transfer, tutti_status status)
{
    struct engine *engine = transfer->mailbox->engine;
    engine->links->pending--;
    transfer->mailbox->moves++;
    store_release(&transfer->status, status); /* pairs with the owner's load, after which the transfer may be gone */
    engine_wake_locked(engine);
}

/* ---- transfer.c ---- */

void transfer_unlist(struct transfer *transfer);
void transfer_fail(struct transfer *transfer, tutti_status status); /* at once, or after its device's step */
void transfer_abort(struct transfer *transfer,
                    tutti_status status); /* that, whatever a link or a copy is doing with it */
void complete_if_whole(struct transfer *receive);
void queue_cts(struct transfer *receive);
bool has_cts_to_send(const struct protocol *protocol);

/* If there is no memory for it, it completes the transfer and returns false. */
bool staging_alloc(struct transfer *transfer, size_t bytes);

/* A receive that has been offered IPC starts with an empty staging. This gives it one for the rest of its payload; or
 * fails the receive and returns false. */
bool staging_grow(struct transfer *receive);

/* Staging has the layout of an unexpected message, so a receive can take one over with no copy. */
void staging_adopt(struct transfer *transfer, struct transfer *unexpected);

/* Has the next poll pack, unpack or copy out the transfer's staging, or take its next step on a device. */
void queue_copy(struct transfer *transfer);

/* copy_begin() releases the lock, and copy_end() takes it again. The transfer's buffer may be used in between.
 * copy_end() is false if the transfer has failed meanwhile, and so may be freed. */
void copy_begin(struct transfer *transfer);
bool copy_end(struct engine *engine);

/* ---- publish.c ---- */

/* Tells the sender of a bulk receive that has just been posted, if that can be done now. */
void publish(struct transfer *receive, struct mailbox_address from);
struct transfer *find_published(const struct peer *peer, uint64_t ticket); /* NULL once it is matched */

bool handle_posted(struct peer *peer, const struct frame *posted); /* false if it breaks the protocol */

/* Whether the receive of a bulk send is published, so that the payload may follow the RTS at once. */
bool claim_publication(struct transfer *send);

/* ---- send.c ---- */

/* Sends the CTS of a receive that has matched an offer of IPC, or first has its IPC buffer exported. */
void answer_ipc_offer(struct transfer *receive);
void send_ipc_answer(struct transfer *receive); /* the CTS alone, for the buffer that the receive has by now */

void backoff_start(struct backoff *backoff, double now);

/* ---- copy.c ---- */

/* Reads or declines one of links.cma_receives, and returns whether there was one. */
bool link_poll_cma(struct engine *engine);

/* ---- device_copy.c ---- */

/* Wakes the copiers that have a step to take. */
void link_poll_devices(struct engine *engine);
bool mailbox_has_device_copy(const struct mailbox *mailbox);

/* ---- shm/cma.c: a long message on one host, read from the sender's memory where that is quicker than the FIFO ---- */

/* Sets receive->moved to what it has read, and is false if the transfer has failed meanwhile. The last byte always
 * comes through the FIFO, which proves that the sender's buffer was valid during the read. */
bool cma_try_read(struct transfer *receive);

/* The peer's CTS has said that the kernel refused it a read of this process. */
void cma_allow(struct peer *peer);

/* Copies the next payload of a receive that `is_timed`. */
void cma_time_fifo(struct transfer *receive, const void *data, size_t bytes);

#endif
