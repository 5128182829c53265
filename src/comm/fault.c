/* A fault is flooded over the connections that exist. Those that create.c opens reach every rank. */
#include "comm/fault.h"

#include <stdio.h>
#include <string.h>

struct fault_message {
    int32_t status;
    int32_t lost; /* a rank, or NOBODY */
    char text[ERROR_BYTES];
};

static void tell(tutti_comm *comm, struct mailbox_address to, enum control_kind kind, int lost, const char *text)
{
    struct fault_message fault = {load_relaxed(&comm->status), lost, ""};
    text_append(fault.text, sizeof fault.text, "%s", text);
    link_send_notice(&comm->team.mailbox, to, kind, &fault,
                     offsetof(struct fault_message, text) + strlen(fault.text) + 1);
}

/* A host's ranks are all connected to each other, so an informant on this host has told them itself. */
static void flood(tutti_comm *comm, enum control_kind kind, int lost, const char *text, int informant)
{
    const struct team *team = &comm->team;
    for (int rank = 0; comm->members && rank < team->size; rank++) {
        const struct team_member *member = &team->members[rank];
        bool is_told = informant != NOBODY && (rank == informant || (team->members[informant].host == member->host &&
                                                                     team->members[team->rank].host == member->host));
        if (rank != team->rank && !is_told && peer_has_link(member->address.peer) && !comm->members[rank].left_as)
            tell(comm, member->address, kind, lost, text);
    }
}

bool comm_fail(tutti_comm *comm, tutti_status status, const char *cause)
{
    assert(holds_engine_lock && is_error(status));
    if (comm_has_failed(comm))
        return false;
    snprintf(comm->cause, sizeof comm->cause, "%s", cause);
    text_sanitize(comm->cause);
    store_release(&comm->status, status); /* pairs with comm_has_failed() */
    store_release(&comm->is_open, false);
    mailbox_fail(&comm->team.mailbox, status);
    diag_note_failure(&comm->diag, status, comm->cause);
    engine_wake(comm->engine);
    return true;
}

void comm_fail_everywhere(tutti_comm *comm, tutti_status status, const char *cause)
{
    if (comm_fail(comm, status, cause))
        flood(comm, CONTROL_FAILED, comm->first_lost, comm->cause, NOBODY);
}

void fault_tell(tutti_comm *comm, struct mailbox_address to)
{
    tell(comm, to, CONTROL_FAILED, comm->first_lost, comm->cause);
}

/* Tells whether the loss is new. */
static bool mark_lost(tutti_comm *comm, int rank, const char *text)
{
    assert(comm->members && rank >= 0 && rank < comm->team.size);
    if (comm->members[rank].is_lost || rank == comm->team.rank)
        return false;
    comm->members[rank].is_lost = true;
    diag_note_loss(&comm->diag, rank);
    if (comm->commit) /* which may now have to be forwarded */
        events_post(comm->engine, NULL, &comm->team.mailbox);
    if (comm->first_lost == NOBODY) {
        comm->lost_since = engine_now(comm->engine);
        comm->first_lost = rank;
        comm->loss_text = strdup(text);
    }
    return true;
}

void fault_note_lost(tutti_comm *comm, int rank, const char *text, int informant)
{
    if (mark_lost(comm, rank, text))
        flood(comm, CONTROL_LOST, rank, text, informant);
}

/* The other ranks of an exited one's host see the exit for themselves, so it counts as their informant. */
void fault_note_left(tutti_comm *comm, int rank)
{
    if (comm->members[rank].left_as)
        return;
    peer_drain(comm_peer(comm, rank));
    enum peer_state state = peer_state(comm_peer(comm, rank));
    comm->members[rank].left_as = ++comm->left_count;
    assert(comm->left_count <= (uint32_t)comm->team.size);
    comm->diag.members[rank].has_left = comm->diag.members[rank].is_gone = true;
    if (state == PEER_EXITED || state == PEER_UNREACHABLE)
        fault_note_lost(comm, rank, LOSS_TEXT(&comm->diag, rank), state == PEER_EXITED ? rank : NOBODY);
    engine_wake(comm->engine);
}

void fault_import_losses(tutti_comm *comm)
{
    list_for_each(tutti_comm, other, &comm->engine->comms, in_all)
        for (int rank = 0; other->first_lost != NOBODY && comm->first_lost == NOBODY && rank < comm->team.size; rank++)
            if (comm_peer(comm, rank) == comm_peer(other, other->first_lost))
                fault_note_lost(comm, rank, LOSS_TEXT(&comm->diag, rank), NOBODY);
}

void fault_receive(tutti_comm *comm, struct control_message *message, int sender)
{
    const struct fault_message *fault = (const void *)message->data;
    if (message->bytes <= offsetof(struct fault_message, text) || fault->lost < NOBODY ||
        fault->lost >= comm->team.size)
        return;
    message->data[message->bytes - 1] = '\0';
    if (message->kind == CONTROL_LOST && fault->lost != NOBODY)
        fault_note_lost(comm, fault->lost, fault->text, sender);
    if (message->kind != CONTROL_FAILED || !is_error(fault->status))
        return;
    if (fault->lost != NOBODY)
        mark_lost(comm, fault->lost, fault->text);
    if (comm_fail(comm, (tutti_status)fault->status, fault->text))
        flood(comm, CONTROL_FAILED, comm->first_lost, comm->cause, sender);
}
