#include "comm/request.h"

tutti_status comm_explain(tutti_comm *comm, const char *argument)
{
    if (!comm)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", argument);
    if (comm_has_failed(comm))
        return comm_report(comm);
    return fail(TUTTI_ERR_USAGE, "%s %s", argument, comm->is_created ? "has been finalized" : "is still being created");
}

int comm_flush(tutti_comm *comm)
{
    int unconfirmed = NOBODY;
    for (int rank = 0; comm->members && rank < comm->team.size; rank++)
        if (team_used_peer(&comm->team, rank) && !comm_is_lost(comm, rank) &&
            !link_flush(team_address(&comm->team, rank)))
            unconfirmed = rank;
    return unconfirmed;
}

bool comm_is_busy(const tutti_comm *comm)
{
    return !list_is_empty(&comm->queue) || load_relaxed(&comm->is_driven) ||
           !list_is_empty(&comm->team.mailbox.posted) || !list_is_empty(&comm->team.mailbox.moving);
}

void comm_send_control(const tutti_comm *comm, int rank, enum control_kind kind, const void *data, size_t bytes)
{
    assert(comm->members && rank >= 0 && rank < comm->team.size);
    link_send_control(&comm->team.mailbox, team_address(&comm->team, rank), kind, data, bytes);
}

void comm_enqueue(tutti_comm *comm, tutti_request *collective)
{
    collective->is_started = false;
    store_relaxed(&collective->status, TUTTI_PENDING);
    if (list_is_empty(&comm->queue)) {
        list_append(&comm->engine->queued, &comm->in_queued);
        store_relaxed(&comm->engine->queued_count, load_relaxed(&comm->engine->queued_count) + 1);
        store_relaxed(&comm->has_queue, true);
    }
    list_append(&comm->queue, &collective->in_queue);
    engine_wake_locked(comm->engine); /* a sleeper must step it once, to learn which rank to be woken by */
}

void events_post(struct engine *engine, struct peer *peer, struct mailbox *mailbox)
{
    tutti_comm *comm = mailbox ? container_of(mailbox, tutti_comm, team.mailbox) : NULL;
    assert(!comm || !comm->is_closed);
    if (comm && list_is_empty(&comm->in_events))
        list_append(&engine->with_events, &comm->in_events);
    engine->has_peer_events |= !comm;
    engine->has_peer_losses |= !comm && (peer_state(peer) != PEER_ALIVE || peer_is_suspected(peer));
    loop_wake(engine);
}
