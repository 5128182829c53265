/* Publication: a rendezvous with no round trip, for the bulk transfers of collectives over a fabric.
 *
 * A piece that went eagerly would be copied whenever it beat its receive, and one that waited for a CTS would cost a
 * round trip. So a bulk receive tells its sender as soon as it is posted, in a FRAME_POSTED, which stands for the CTS
 * whether it comes before the RTS has gone or crosses it. The payload names the receive by a ticket, so it lands in
 * place even while its RTS still waits behind earlier frames.
 *
 * The sender gives each publication to the earliest bulk send of that rank and tag that has had none, and no CTS. That
 * is the send which the receive will match, provided that every earlier receive has been published or has sent its CTS.
 * A receive for which this does not hold is not published, and sends a CTS as usual. */
#include "base/pool.h"
#include "link/transfer.h"

/* A FRAME_POSTED that has come before its send. */
struct publication {
    struct list in_mailbox;
    struct frame frame;
};

/* ---- The receiver ---- */

static bool follows_unpublished(const struct transfer *receive)
{
    const struct list *posted = &receive->mailbox->posted;
    for (const struct list *node = receive->in_mailbox.previous; node != posted; node = node->previous) {
        const struct transfer *earlier = container_of(node, struct transfer, in_mailbox);
        if (earlier->is_bulk && earlier->rank == receive->rank && earlier->tag == receive->tag)
            return !earlier->ticket;
    }
    return false;
}

/* A peer that has a fabric rail has NICs, and so sends no bulk transfer eagerly: it uses up every publication. */
void publish(struct transfer *receive, struct mailbox_address from)
{
    struct peer *peer = from.peer;
    struct protocol *protocol = &peer->protocol;
    assert(receive->is_bulk && receive->phase == RECV_POSTED && receive->tag < TUTTI_ANY_TAG);
    if (!peer->channel.has_had_fabric || peer->state != PEER_ALIVE || has_cts_to_send(protocol) ||
        follows_unpublished(receive))
        return;
    struct frame frame = {.kind = FRAME_POSTED,
                          .token = protocol->last_ticket == UINT32_MAX ? 1 : protocol->last_ticket + 1,
                          .tag = receive->tag,
                          .mailbox = from.id,
                          .bytes = receive->bytes,
                          .signature = receive->signature,
                          .source = receive->mailbox->rank};
    if (peer->link->push(peer, &frame, NULL, 0, NULL) == PUSH_FULL)
        return;
    receive->ticket = protocol->last_ticket = frame.token;
    receive->remote = from;
    list_append(&protocol->published, &receive->in_peer);
}

struct transfer *find_published(const struct peer *peer, uint64_t ticket)
{
    list_for_each(struct transfer, receive, &peer->protocol.published, in_peer)
        if (receive->ticket == ticket)
            return receive;
    return NULL;
}

/* ---- The sender ---- */

/* If the ranks' calls differ, the RTS alone goes, and its receive reports the mismatch. */
static bool accept_publication(struct transfer *send, const struct frame *posted)
{
    if (!send->is_bulk || send->rank != posted->source || send->tag != posted->tag || send->bytes != posted->bytes ||
        send->signature != posted->signature)
        return false;
    send->ticket = posted->token;
    send->wanted = send->bytes;
    return true;
}

bool handle_posted(struct peer *peer, const struct frame *posted)
{
    struct mailbox *mailbox = mailbox_find(peer->engine, posted->mailbox);
    if (peer->arena || !peer->engine->links->nics.count || posted->payload || !posted->token)
        return false;
    if (!mailbox || mailbox->status != TUTTI_OK || mailbox->drops_collectives)
        return true;
    list_for_each(struct transfer, send, &peer->protocol.awaiting_cts, in_peer) {
        if (send->mailbox == mailbox && accept_publication(send, posted)) {
            move_to(send, &peer->protocol.outgoing, SEND_MOVING);
            mark_backlogged(peer->engine, &peer->protocol);
            return true;
        }
    }
    struct publication *publication = pool_alloc(sizeof *publication);
    if (publication) {
        publication->frame = *posted;
        list_append(&mailbox->publications, &publication->in_mailbox);
    } else {
        peer_lose_for_memory(peer);
    }
    return true;
}

static void publication_destroy(struct publication *publication)
{
    list_remove(&publication->in_mailbox);
    pool_free(publication, sizeof *publication);
}

bool claim_publication(struct transfer *send)
{
    list_for_each(struct publication, publication, &send->mailbox->publications, in_mailbox) {
        if (accept_publication(send, &publication->frame)) {
            publication_destroy(publication);
            return true;
        }
    }
    return false;
}

void publications_drop(struct mailbox *mailbox)
{
    list_for_each(struct publication, publication, &mailbox->publications, in_mailbox)
        publication_destroy(publication);
}
