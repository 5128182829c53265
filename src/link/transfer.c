#include "link/transfer.h"

#include "base/pool.h"

#include <sched.h>

void transfer_unlist(struct transfer *transfer)
{
    list_remove(&transfer->in_mailbox);
    list_remove(&transfer->in_peer);
    if (transfer->remote.peer && transfer->remote.peer->protocol.filling == transfer)
        transfer->remote.peer->protocol.filling = NULL;
}

void transfer_complete(struct transfer *transfer, tutti_status status)
{
    struct engine *engine = transfer->mailbox->engine;
    assert(transfer != engine->links->copying &&
           (transfer->is_unexpected || (transfer->status == TUTTI_PENDING && engine->links->pending)));
    transfer_unlist(transfer);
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
        pool_free(transfer->staging - sizeof *transfer, sizeof *transfer + transfer->staging_bytes);
    }
    engine->links->pending--;
    engine->links->cma_sends -= transfer->offers_cma;
    transfer->mailbox->moves++;
    store_release(&transfer->status, status); /* pairs with the owner's load, after which the transfer may be gone */
    engine_wake(engine);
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

void link_cancel(struct transfer *transfer)
{
    if (load_relaxed(&transfer->status) == TUTTI_PENDING && transfer->phase == RECV_POSTED)
        transfer_complete(transfer, TUTTI_ERR_CANCELLED);
}

/* The owner may free a buffer as soon as its transfer has failed, so a copy that is under way must end first. */
void mailbox_fail(struct mailbox *mailbox, tutti_status status)
{
    struct list *lists[] = {&mailbox->posted, &mailbox->unexpected, &mailbox->moving};
    mailbox->status = status;
    if (mailbox->engine->links->copying && mailbox->engine->links->copying->mailbox == mailbox) {
        while (load_acquire(&mailbox->engine->links->is_copying)) /* pairs with copy_end() */
            sched_yield();
        mailbox->engine->links->copying = NULL;
    }
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        while (!list_is_empty(lists[i])) {
            struct transfer *transfer = container_of(lists[i]->next, struct transfer, in_mailbox);
            bool is_in_link =
                transfer->phase == SEND_MOVING || transfer->phase == SEND_BORROWED || transfer->phase == RECV_MOVING;
            if (is_in_link && transfer->remote.peer->link->detach)
                transfer->remote.peer->link->detach(transfer->remote.peer, transfer);
            transfer_complete(transfer, status);
        }
    }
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

void queue_copy(struct transfer *transfer)
{
    if (list_is_empty(&transfer->in_copies))
        list_append(&transfer->mailbox->engine->links->copies, &transfer->in_copies);
    engine_wake(transfer->mailbox->engine);
}

bool mailbox_is_copying(const struct mailbox *mailbox)
{
    list_for_each(struct transfer, transfer, &mailbox->engine->links->copies, in_copies)
        if (transfer->mailbox == mailbox)
            return true;
    return false;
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
    engine_wake(engine); /* a thread that has found the copier busy may be asleep */
    return is_alive;
}
