/* What the links report: control messages, and peers that have connected, are suspected or are gone. They report in any
 * thread, and the service thread acts on it here. */
#include "comm/create.h"
#include "comm/exclusion.h"
#include "comm/fault.h"
#include "comm/job_abort.h"
#include "comm/progress.h"
#include "comm/suspicion.h"
#include "comm/watchdog.h"

#include <string.h>

/* A CONTROL_CLOSED gives no rank, since the mailbox that knew it is gone. */
static int sender_of(const tutti_comm *comm, const struct control_message *message)
{
    bool has_rank = message->source >= 0 && message->source < comm->team.size;
    for (int rank = has_rank ? message->source : 0; comm->members && rank < comm->team.size; rank++)
        if (comm->team.members[rank].mailbox.id == message->sender && comm_peer(comm, rank) == message->peer)
            return rank;
    return NOBODY;
}

static void handle_cancel(tutti_comm *comm, const struct control_message *message, int sender)
{
    struct mailbox *mailbox = &comm->team.mailbox;
    uint32_t token;
    if (message->bytes != sizeof token)
        return;
    memcpy(&token, message->data, sizeof token);
    if (message->kind != CONTROL_CANCEL) {
        mailbox_settle_cancel(mailbox, message->peer, token, message->kind == CONTROL_CANCEL_DONE);
        return;
    }
    bool is_withdrawn = mailbox_withdraw(mailbox, message->peer, token);
    comm_send_control(comm, sender, is_withdrawn ? CONTROL_CANCEL_DONE : CONTROL_CANCEL_REFUSED, &token, sizeof token);
}

static void handle_message(tutti_comm *comm, struct control_message *message)
{
    int sender = sender_of(comm, message);
    if (sender != NOBODY && message->kind >= CONTROL_AGREE) {
        agree_receive(comm, message, sender);
        return;
    }
    if (message->kind == CONTROL_PING || message->kind == CONTROL_PING_REPLY)
        watchdog_receive(comm, message, sender);
    else if (sender != NOBODY && message->kind == CONTROL_CLOSED)
        fault_note_left(comm, sender);
    else if (sender != NOBODY && message->kind == CONTROL_NEWS)
        fault_receive(comm, message, sender);
    else if (sender != NOBODY && message->kind == CONTROL_EVICTION)
        suspicion_receive(comm, message, sender);
    else if (sender != NOBODY && message->kind == CONTROL_EXCLUSION)
        exclusion_receive(comm, message, sender);
    else if (sender != NOBODY && message->kind >= CONTROL_CANCEL && message->kind <= CONTROL_CANCEL_REFUSED)
        handle_cancel(comm, message, sender);
    else if (sender != NOBODY && message->kind >= CONTROL_PROGRESS && comm->observer)
        comm->receive_for_observer(comm, message, sender);
    else if (sender != NOBODY)
        diag_receive(&comm->diag, message, sender);
    control_free(message);
}

/* Messages wait until the members are known, or never will be. They also wait for the end of a shrink, which must
 * succeed on all ranks or on none. If a shrink has refused this rank, the others may still have the child, and a reply
 * would fail it; the destroy answers them instead. */
static void handle_messages(tutti_comm *comm)
{
    struct list *messages = &comm->team.mailbox.controls;
    bool may_handle =
        comm->members ? !creation_is_shrink(comm->creation) : comm_has_failed(comm) && comm->status != TUTTI_ERR_QUORUM;
    while (may_handle && !list_is_empty(messages))
        handle_message(comm, container_of(messages->next, struct control_message, in_mailbox));
    job_abort_obey(comm);
    if (comm->needs_review)
        agreements_review(comm);
}

/* While a communicator is being created, its creation deals with the links that it needs. */
static void handle_losses(tutti_comm *comm)
{
    bool has_suspect = false;
    for (int rank = 0; comm->members && rank < comm->team.size; rank++) {
        const struct peer *peer = team_used_peer(&comm->team, rank);
        if (!peer || comm_fate(comm, rank) == FATE_UNSEEN)
            continue;
        bool has_given_up = comm->is_created && link_has_given_up_init(team_address(&comm->team, rank));
        if (peer_is_suspected(peer) && !has_given_up)
            has_suspect |= !comm->is_gone[rank];
        else if (peer_state(peer) == PEER_DROPPED && !comm->is_gone[rank] && comm->is_created)
            fault_withdraw(comm, peer_own_error(peer));
        else if (peer_state(peer) != PEER_ALIVE && peer_state(peer) != PEER_DROPPED)
            fault_note_left(comm, rank);
    }
    if (has_suspect && comm->is_created && !comm->observer) /* an observer has no say in who goes on */
        suspicion_review(comm);
}

/* Messages come before losses: what a rank said before it exited is a better cause than its exit. */
void events_handle(struct engine *engine)
{
    while (!list_is_empty(&engine->with_events) || engine->has_peer_events) {
        while (!list_is_empty(&engine->with_events)) {
            tutti_comm *comm = container_of(engine->with_events.next, tutti_comm, in_events);
            list_remove(&comm->in_events);
            handle_messages(comm);
        }
        bool has_losses = engine->has_peer_losses;
        engine->has_peer_events = engine->has_peer_losses = false;
        if (has_losses)
            list_for_each(tutti_comm, comm, &engine->comms, in_all)
                handle_losses(comm);
        creations_review(engine);
    }
}
