/* Cancelling a transfer. A receive, or a send whose envelope has not gone, ends here and now. Any other send is decided
 * by its receiver, which withdraws the message if it is still unexpected. That is the one place where it could be
 * matched, so either the cancel or the message succeeds. */
#include "link/transfer.h"

void link_cancel(struct transfer *transfer)
{
    if (load_relaxed(&transfer->status) == TUTTI_PENDING && transfer->phase == RECV_POSTED)
        transfer_complete(transfer, TUTTI_ERR_CANCELLED);
}

/* Receives all that the peer's FIFO has now, though not all that a busy peer adds meanwhile. A control message takes
 * the socket, and so may have overtaken it. */
static void catch_up(struct peer *peer)
{
    const struct fifo_end *in = &peer->fifos.in;
    for (uint64_t start = in->position; fifo_receive(peer) && in->position - start < in->bytes;)
        continue;
}

/* ---- The receiver ---- */

bool mailbox_withdraw(struct mailbox *mailbox, struct peer *peer, uint32_t token)
{
    catch_up(peer);
    list_for_each(struct transfer, message, &mailbox->unexpected, in_mailbox) {
        if (message->remote.peer == peer && message->token == token && message->tag < TUTTI_TICKETS) {
            transfer_abort(message, TUTTI_ERR_CANCELLED);
            return true;
        }
    }
    return false;
}

/* ---- The sender ---- */

SHORT_PATH uint32_t link_last_token(const struct peer *peer)
{
    return peer->protocol.next_token - 1;
}

void link_restore_send(struct mailbox *from, struct mailbox_address to, uint32_t token, struct transfer *send)
{
    send->mailbox = from;
    send->remote = to;
    send->token = token;
    send->eager = true;
    store_relaxed(&send->status, TUTTI_OK);
}

bool link_cancel_send(struct transfer *send)
{
    tutti_status status = load_relaxed(&send->status);
    if (send->mailbox->status != TUTTI_OK)
        return false;
    if (status == TUTTI_OK && send->eager) {
        transfer_begin(send, send->mailbox, &send->mailbox->moving, SEND_CANCELLING);
        return send->is_cancelling = true;
    }
    if (status != TUTTI_PENDING || send->is_cancelling || list_is_empty(&send->in_mailbox)) /* it is about to end */
        return false;
    if (send->phase == SEND_QUEUED) {
        transfer_abort(send, TUTTI_ERR_CANCELLED);
        return false;
    }
    return send->is_cancelling = send->eager || send->phase == SEND_AWAITING_CTS;
}

static void settle(struct transfer *send, bool is_withdrawn)
{
    send->is_cancelling = false;
    if (is_withdrawn)
        transfer_abort(send, TUTTI_ERR_CANCELLED);
    else if (send->phase == SEND_CANCELLING)
        transfer_complete(send, TUTTI_OK);
}

/* A rendezvous that was matched may be complete before the answer comes. */
void mailbox_settle_cancel(struct mailbox *mailbox, const struct peer *peer, uint32_t token, bool is_withdrawn)
{
    list_for_each(struct transfer, send, &mailbox->moving, in_mailbox) {
        if (send->is_cancelling && send->remote.peer == peer && send->token == token) {
            settle(send, is_withdrawn);
            return;
        }
    }
}

static struct transfer *find_cancelling(const struct mailbox *mailbox, int rank)
{
    list_for_each(struct transfer, send, &mailbox->moving, in_mailbox)
        if (send->is_cancelling && (send->rank == rank || rank < 0))
            return send;
    return NULL;
}

void mailbox_settle_cancels(struct mailbox *mailbox, int rank)
{
    struct transfer *send = find_cancelling(mailbox, rank);
    if (send)
        catch_up(send->remote.peer); /* for a CTS */
    while ((send = find_cancelling(mailbox, rank)))
        settle(send, send->phase == SEND_AWAITING_CTS || (send->eager && send->moved < send->wanted));
}

bool mailbox_is_cancelling(const struct mailbox *mailbox)
{
    return find_cancelling(mailbox, -1);
}
