/* A stopped rank cannot reply, so a notice also counts once it has lain in that rank's kernel for a while. That is safe
 * because each side writes its own notices first, and then reads the other's, before it contributes. */
#include "comm/exclusion.h"

#include "comm/eviction.h"
#include "comm/fault.h"

static const double reply_seconds = 1;

struct notice {
    uint8_t exclusion;   /* of the receiver, by the sender */
    uint8_t wants_reply; /* the sender's group is no quorum, and has not gone on yet */
};

static struct notice notice_for(const struct member *member, bool wants_reply)
{
    return (struct notice){
        member->pending_exclusion > member->exclusion ? member->pending_exclusion : member->exclusion, wants_reply};
}

static void notify(tutti_comm *parent, int rank, bool wants_reply)
{
    struct notice notice = notice_for(&parent->members[rank], wants_reply);
    parent->members[rank].is_notified = true;
    link_send_notice(&parent->team.mailbox, team_address(&parent->team, rank), CONTROL_EXCLUSION, &notice,
                     sizeof notice);
}

void exclusion_tell(tutti_comm *parent, int rank)
{
    fault_update(parent, rank);
    notify(parent, rank, false);
}

/* Members that are no quorum share out the ranks to tell. A quorum opens no connection for that, and waits for nobody.
 */
void exclusion_begin(tutti_comm *parent, const int *places, int count)
{
    int size = parent->team.size;
    bool is_recovery = collectives_have_failed(parent) || parent->lost_count;
    bool has_quorum = is_quorum(count, size, places[0] != NOBODY);
    parent->has_read_notices = false;
    for (int rank = 0, turn = 0; parent->engine->settings.quorum && rank < size; rank++) {
        struct member *member = &parent->members[rank];
        if (places[rank] != NOBODY)
            continue;
        member->owes_reply = !has_quorum && turn++ % count == places[parent->team.rank] && !parent->is_gone[rank];
        member->pending_exclusion = parent->is_gone[rank] ? INCLUDED : is_recovery ? EXCLUDED_IN_RECOVERY : EXCLUDED;
        member->is_notified = false;
        member->notice_arrived_at = 0;
        if (member->owes_reply ||
            (has_quorum && member->pending_exclusion == EXCLUDED_IN_RECOVERY && team_has_link(&parent->team, rank)))
            notify(parent, rank, member->owes_reply);
    }
}

void exclusion_end(tutti_comm *parent, const int *places, bool has_succeeded)
{
    for (int rank = 0; rank < parent->team.size; rank++) {
        struct member *member = &parent->members[rank];
        bool takes_back = !has_succeeded && member->pending_exclusion && member->is_notified && !parent->is_gone[rank];
        if (has_succeeded && places[rank] != NOBODY)
            member->exclusion = member->its_exclusion = INCLUDED;
        else if (has_succeeded)
            member->exclusion = (enum exclusion)notice_for(member, false).exclusion;
        member->pending_exclusion = INCLUDED;
        member->owes_reply = false;
        if (takes_back)
            notify(parent, rank, false);
    }
}

/* A first connection is only a notice's, so a rank that has left in good order is not lost by it. One that takes long
 * becomes a real one, so that a quorum can evict the rank. */
static bool is_told(tutti_comm *parent, int rank, double seconds)
{
    struct member *member = &parent->members[rank];
    struct peer *peer = comm_peer(parent, rank);
    if (parent->is_gone[rank] || peer_has_refused(peer))
        return true;
    if (seconds >= reply_seconds)
        peer_connect(peer, false);
    if (!member->notice_arrived_at && seconds > 0 && peer_has_received(peer))
        member->notice_arrived_at = seconds;
    return member->notice_arrived_at && seconds >= member->notice_arrived_at + reply_seconds;
}

bool exclusion_is_done(tutti_comm *parent, double seconds)
{
    for (int rank = 0; rank < parent->team.size; rank++) {
        struct member *member = &parent->members[rank];
        member->owes_reply = member->owes_reply && !is_told(parent, rank, seconds);
        if (member->pending_exclusion == EXCLUDED_IN_RECOVERY && team_has_link(&parent->team, rank))
            peer_drain(comm_peer(parent, rank));
    }
    if (!list_is_empty(&parent->team.mailbox.controls)) {
        parent->needs_review = true;
        return false;
    }
    parent->has_read_notices = true;
    return exclusion_awaited(parent) == NOBODY;
}

int exclusion_awaited(const tutti_comm *parent)
{
    for (int rank = 0; rank < parent->team.size; rank++)
        if (parent->members[rank].owes_reply)
            return rank;
    return NOBODY;
}

/* A healthy communicator may be split up by shrinks on purpose. A rank that did so is a rival only if this one takes it
 * for lost, as it does a rank that destroys the parent in place of joining a shrink. */
int exclusion_rival(const tutti_comm *parent, const int *places)
{
    for (int rank = 0; parent->engine->settings.quorum && rank < parent->team.size; rank++) {
        enum exclusion exclusion = parent->members[rank].its_exclusion;
        enum fate fate = comm_fate(parent, rank);
        if (exclusion == INCLUDED || fate == FATE_EXITED || (places && places[rank] != NOBODY))
            continue;
        if (exclusion == EXCLUDED_IN_RECOVERY || fate == FATE_DESERTED || (!places && fate == FATE_LEFT))
            return rank;
    }
    return NOBODY;
}

void exclusion_receive(tutti_comm *parent, const struct control_message *message, int sender)
{
    const struct notice *notice = (const void *)message->data;
    struct member *member = &parent->members[sender];
    if (message->bytes != sizeof *notice || notice->exclusion > EXCLUDED_IN_RECOVERY)
        return;
    bool is_first = member->exclusion == EXCLUDED_IN_RECOVERY ||
                    (member->pending_exclusion == EXCLUDED_IN_RECOVERY && parent->has_read_notices);
    if (!notice->wants_reply || !is_first) /* or else the reply refuses the sender */
        member->its_exclusion = (enum exclusion)notice->exclusion;
    member->owes_reply &= notice->wants_reply;
    parent->needs_review = true;
    if (notice->wants_reply)
        exclusion_tell(parent, sender);
}

/* An excluded rank must not conclude that this one has only left, and so needs no telling. */
void exclusion_close(tutti_comm *comm)
{
    for (int rank = 0; comm->members && rank < comm->team.size; rank++) {
        struct notice notice = notice_for(&comm->members[rank], false);
        if (notice.exclusion != INCLUDED && !comm->is_gone[rank])
            link_leave_notice(&comm->team.mailbox, team_address(&comm->team, rank), CONTROL_EXCLUSION, &notice,
                              sizeof notice);
    }
}
