/* What the links report: control messages, and peers that have connected or are gone. They report in any thread, and
 * the service thread acts on it here. */
#include "comm/create.h"
#include "comm/fault.h"
#include "comm/progress.h"
#include "comm/watchdog.h"

/* A CONTROL_CLOSED gives no rank, since the mailbox that knew it is gone. */
static int sender_of(const tutti_comm *comm, const struct control_message *message)
{
    bool has_rank = message->source >= 0 && message->source < comm->team.size;
    for (int rank = has_rank ? message->source : 0; comm->members && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.id == message->sender && comm_peer(comm, rank) == message->peer)
            return rank;
    return NOBODY;
}

static void handle_message(tutti_comm *comm, struct control_message *message)
{
    int sender = sender_of(comm, message);
    if (message->kind == CONTROL_PING || message->kind == CONTROL_PING_REPLY)
        watchdog_receive(comm, message, sender);
    else if (sender != NOBODY && message->kind == CONTROL_CLOSED)
        fault_note_left(comm, sender);
    else if (sender != NOBODY && message->kind < CONTROL_DIAG_END)
        diag_receive(&comm->diag, message, sender);
    else if (sender != NOBODY && message->kind <= CONTROL_LOST)
        fault_receive(comm, message, sender);
    else if (sender != NOBODY && agree_receive(comm, message, sender))
        return;
    control_free(message);
}

/* Messages wait until the members are known, or never will be. They also wait for the end of a shrink, which must
 * succeed on all ranks or on none. */
static void handle_messages(tutti_comm *comm)
{
    struct list *messages = &comm->team.mailbox.controls;
    bool is_shrinking = comm->creation && comm->creation->kind == CREATE_SHRINK;
    while (!is_shrinking && (comm->members || comm_has_failed(comm)) && !list_is_empty(messages))
        handle_message(comm, container_of(messages->next, struct control_message, in_mailbox));
    agree_forward_commit(comm);
}

static void handle_losses(tutti_comm *comm)
{
    for (int rank = 0; comm->members && rank < comm->team.size; rank++)
        if (peer_state(comm_peer(comm, rank)) != PEER_ALIVE)
            fault_note_left(comm, rank);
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
