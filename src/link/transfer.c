#include "link/transfer.h"

#include "base/pool.h"
#include "link/net/region.h"

#include <sched.h>

const tutti_packer device_packer = {NULL, NULL};

void transfer_set_device(struct transfer *transfer, const struct device_copier *copier, uint32_t mark)
{
    assert(transfer->bytes && !transfer->packer);
    transfer->packer = &device_packer;
    transfer->copier = copier->number;
    transfer->mark = mark;
}

void transfer_unlist(struct transfer *transfer)
{
    if (unlikely(transfer->entries))
        index_forget(transfer, MAILBOX_QUEUE | PEER_QUEUE);
    list_remove(&transfer->in_mailbox);
    list_remove(&transfer->in_peer);
    if (transfer->remote.peer && transfer->remote.peer->protocol.filling == transfer)
        transfer->remote.peer->protocol.filling = NULL;
}

void drain_watch(struct engine *engine)
{
    static const double check_seconds = 0.01;
    if (engine->links->nics.drain_timer.due == 0)
        timer_set(engine, &engine->links->nics.drain_timer, check_seconds, engine->links->check_drain);
}

/* Returns false if the transfer must stay pending: its cancel has had no answer, or a NIC still uses its buffer. */
static __attribute__((noinline)) bool prepare_to_end(struct transfer *transfer, tutti_status status)
{
    assert(!transfer->is_draining);
    if (transfer->is_cancelling && transfer->eager && status == TUTTI_OK) {
        transfer->phase = SEND_CANCELLING;
        list_append(&transfer->mailbox->moving, &transfer->in_mailbox);
        return false;
    }
    if (transfer->borrowers) {
        transfer->is_draining = true;
        transfer->outcome = (int8_t)status;
        transfer->mailbox->draining++;
        drain_watch(transfer->mailbox->engine);
    } else if (transfer->owns_region) {
        memory_region_destroy(transfer->region);
    }
    return !transfer->borrowers;
}

void transfer_return_buffer(struct transfer *transfer)
{
    assert(transfer->borrowers);
    if (--transfer->borrowers || !transfer->is_draining)
        return;
    transfer->is_draining = false;
    transfer->mailbox->draining--;
    transfer_complete(transfer, (tutti_status)transfer->outcome);
}

void transfer_complete(struct transfer *transfer, tutti_status status)
{
    struct engine *engine = transfer->mailbox->engine;
    assert(transfer != engine->links->copying && !is_in_device_step(transfer) &&
           (transfer->is_unexpected || (transfer->status == TUTTI_PENDING && engine->links->pending)));
    transfer_unlist(transfer);
    if (unlikely(transfer->borrowers || transfer->owns_region || transfer->is_cancelling) &&
        !prepare_to_end(transfer, status))
        return;
    if (transfer->phase > RECV_POSTED && transfer->eager)
        return_credit(transfer->remote.peer, transfer->sent_bytes);
    if (transfer->is_unexpected) {
        transfer->remote.peer->holds--;
        pool_free(transfer, sizeof *transfer + transfer->bytes);
        return;
    }
    if (unlikely(transfer->staging)) {
        list_remove(&transfer->in_copies);
        if (transfer->in_fifo)
            fifo_release(transfer->remote.peer);
        if (is_on_device(transfer) && transfer->ipc.header)
            ipc_release_slots(transfer);
        pool_free(transfer->staging - sizeof *transfer, sizeof *transfer + transfer->staging_bytes);
    }
    engine->links->cma_sends -= transfer->offers_cma;
    transfer_end(transfer, status);
}

/* A device's copy may be queued behind a collective that only this failure ends, so it is not awaited. */
void transfer_fail(struct transfer *transfer, tutti_status status)
{
    if (is_in_device_step(transfer)) {
        transfer_unlist(transfer);
        copier_of(transfer)->failure = status;
    } else {
        transfer_complete(transfer, status);
    }
}

void complete_if_whole(struct transfer *receive)
{
    if (receive->moved < receive->wanted || receive->copied < receive->staged)
        return;
    if (receive->is_unexpected)
        move_to(receive, NULL, RECV_UNEXPECTED_WHOLE);
    else
        transfer_complete(receive, receive->sent_bytes > receive->bytes ? TUTTI_ERR_TRUNCATED : TUTTI_OK);
}

void queue_cts(struct transfer *receive)
{
    struct protocol *protocol = &receive->remote.peer->protocol;
    move_to(receive, protocol->outgoing.next, RECV_SENDING_CTS); /* ahead of any long payload */
    mark_backlogged(receive->mailbox->engine, protocol);
}

/* queue_cts() puts each at the front. */
bool has_cts_to_send(const struct protocol *protocol)
{
    return !list_is_empty(&protocol->outgoing) &&
           container_of(protocol->outgoing.next, struct transfer, in_peer)->phase == RECV_SENDING_CTS;
}

/* The owner may free the buffer as soon as its transfer has failed, so a copy that is under way must end first. */
static void await_copy(struct links *links)
{
    while (load_acquire(&links->is_copying)) /* pairs with copy_end() */
        sched_yield();
    links->copying = NULL;
}

void transfer_abort(struct transfer *transfer, tutti_status status)
{
    struct links *links = transfer->mailbox->engine->links;
    if (links->copying == transfer)
        await_copy(links);
    bool is_in_link =
        transfer->phase == SEND_MOVING || transfer->phase == SEND_BORROWED || transfer->phase == RECV_MOVING;
    if (is_in_link && transfer->remote.peer->link->detach)
        transfer->remote.peer->link->detach(transfer->remote.peer, transfer);
    transfer_fail(transfer, status);
}

enum { ALL_TRANSFERS = -1, COLLECTIVE_TRANSFERS = -2 }; /* or else a rank */

/* A rank's unexpected messages can still be received, and its part in a collective ends with the collective. */
static bool is_chosen(const struct transfer *transfer, int choice)
{
    bool is_collective = transfer->tag < TUTTI_ANY_TAG;
    if (choice < 0)
        return choice == ALL_TRANSFERS || is_collective;
    return transfer->rank == choice && !transfer->is_unexpected && !is_collective;
}

/* Ending one transfer may complete others, so the chosen ones are first set apart. */
static void fail_transfers(struct mailbox *mailbox, int choice, tutti_status status)
{
    struct links *links = mailbox->engine->links;
    struct list *lists[] = {&mailbox->posted, &mailbox->unexpected, &mailbox->moving}, chosen = LIST_EMPTY(chosen);
    if (links->copying && links->copying->mailbox == mailbox && is_chosen(links->copying, choice))
        await_copy(links);
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        list_for_each(struct transfer, transfer, lists[i], in_mailbox) {
            if (!is_chosen(transfer, choice))
                continue;
            transfer->is_cancelling = false;
            move_in_mailbox(transfer, &chosen);
        }
    }
    while (!list_is_empty(&chosen))
        transfer_abort(container_of(chosen.next, struct transfer, in_mailbox), status);
}

void mailbox_fail(struct mailbox *mailbox, tutti_status status)
{
    mailbox->status = status;
    fail_transfers(mailbox, ALL_TRANSFERS, status);
}

void mailbox_fail_rank(struct mailbox *mailbox, int rank, tutti_status status)
{
    assert(rank >= 0);
    fail_transfers(mailbox, rank, status);
}

void mailbox_fail_collectives(struct mailbox *mailbox, tutti_status status)
{
    mailbox->drops_collectives = true;
    fail_transfers(mailbox, COLLECTIVE_TRANSFERS, status);
}

int mailbox_collective_partner(const struct mailbox *mailbox, int n)
{
    const struct list *lists[] = {&mailbox->posted, &mailbox->moving};
    int count = 0;
    for (int pass = 0; pass < 2; pass++) { /* the first counts them, unless there are more than n */
        int index = 0, wanted = count ? n % count : n;
        for (size_t i = 0; i < COUNT_OF(lists); i++)
            list_for_each(struct transfer, transfer, lists[i], in_mailbox)
                if (is_chosen(transfer, COLLECTIVE_TRANSFERS) && index++ == wanted)
                    return transfer->rank;
        count = index;
    }
    return -1;
}

bool link_is_busy(struct engine *engine)
{
    return engine->links->pending > 0;
}

/* ---- Copies without the lock ---- */

void staging_adopt(struct transfer *transfer, struct transfer *unexpected)
{
    transfer->staging = (char *)(unexpected + 1);
    transfer->staging_bytes = unexpected->bytes;
    transfer->staging_from = 0;
    transfer->in_fifo = NULL;
    transfer->ipc.header = 0;
    transfer->ipc.needs_export = false;
    list_init(&transfer->in_copies);
}

bool staging_alloc(struct transfer *transfer, size_t bytes)
{
    struct transfer *block = pool_alloc(sizeof *block + bytes);
    if (block) {
        block->bytes = bytes;
        staging_adopt(transfer, block);
    } else {
        transfer_complete(transfer, TUTTI_ERR_MEMORY);
    }
    return block;
}

bool staging_grow(struct transfer *receive)
{
    assert(is_on_device(receive) && !receive->staging_bytes && receive->staged == receive->moved);
    size_t bytes = min_size(receive->wanted, receive->bytes) - receive->moved;
    struct transfer *block = pool_alloc(sizeof *block + bytes);
    if (!block) {
        transfer_fail(receive, TUTTI_ERR_MEMORY);
        return false;
    }
    pool_free(receive->staging - sizeof *block, sizeof *block);
    receive->staging = (char *)(block + 1);
    receive->staging_bytes = bytes;
    receive->staging_from = receive->moved;
    return true;
}

void queue_copy(struct transfer *transfer)
{
    struct links *links = transfer->mailbox->engine->links;
    if (list_is_empty(&transfer->in_copies))
        list_append(is_on_device(transfer) ? &links->devices.copies : &links->copies, &transfer->in_copies);
    engine_wake_locked(transfer->mailbox->engine);
}

void copy_begin(struct transfer *transfer)
{
    struct engine *engine = transfer->mailbox->engine;
    assert(!engine->links->has_copier);
    engine->links->copying = transfer;
    engine->links->has_copier = true;
    store_relaxed(&engine->links->is_copying, true);
    engine_unlock(engine);
}

bool copy_end(struct engine *engine)
{
    struct links *links = engine->links;
    store_release(&links->is_copying, false); /* pairs with mailbox_fail() */
    engine_lock(engine);
    bool is_alive = links->copying;
    links->copying = NULL;
    links->has_copier = false;
    engine_wake_locked(engine); /* a thread that has found the copier busy may be asleep */
    return is_alive;
}
