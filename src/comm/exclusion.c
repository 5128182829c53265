#include "comm/exclusion.h"

#include "comm/eviction.h"
#include "comm/fault.h"

/* A stopped rank cannot reply, but it will read the notice before it does anything else. */
static const double reply_seconds = 1;

struct notice {
    uint8_t excludes;    /* the sender leaves the receiver out of a shrink after a failure */
    uint8_t wants_reply; /* if not, this may be the reply */
};

static struct notice notice_for(const tutti_comm *parent, int rank, bool wants_reply)
{
    return (struct notice){parent->members[rank].exclusion != INCLUDED, wants_reply};
}

static void notify(tutti_comm *parent, int rank, bool wants_reply)
{
    struct notice notice = notice_for(parent, rank, wants_reply);
    parent->members[rank].was_notified = notice.excludes;
    fault_send(parent, rank, CONTROL_EXCLUSION, &notice, sizeof notice);
}

/* The members share out the ranks to tell. A healthy or revoked communicator may be split up this way on purpose. */
void exclusion_begin(tutti_comm *parent, const int *places, int count)
{
    int size = parent->team.size;
    bool is_recovery = (collectives_have_failed(parent) && !parent->diag.is_revoked) || parent->lost_count;
    bool must_tell = parent->engine->settings.quorum && !is_quorum(count, size, places[0] != NOBODY);
    for (int rank = 0, turn = 0; rank < size; rank++) {
        struct member *member = &parent->members[rank];
        member->owes_reply = must_tell && places[rank] == NOBODY && turn++ % count == places[parent->team.rank] &&
                             !parent->is_gone[rank];
        if (places[rank] == NOBODY && is_recovery && member->exclusion == INCLUDED)
            member->exclusion = BEING_EXCLUDED;
        if (member->owes_reply)
            notify(parent, rank, true);
    }
}

/* After a failure, takes back what any rank may have been told. */
void exclusion_end(tutti_comm *parent, const int *places, bool has_succeeded)
{
    for (int rank = 0; rank < parent->team.size; rank++) {
        struct member *member = &parent->members[rank];
        member->owes_reply = false;
        if (has_succeeded && places[rank] != NOBODY) {
            member->exclusion = INCLUDED;
            member->has_excluded_this_rank = false;
        } else if (member->exclusion == BEING_EXCLUDED) {
            member->exclusion = has_succeeded ? EXCLUDED : INCLUDED;
            if (!has_succeeded && member->was_notified && !parent->is_gone[rank])
                notify(parent, rank, false);
        }
    }
}

int exclusion_awaited(tutti_comm *parent, double seconds)
{
    for (int rank = 0; rank < parent->team.size; rank++)
        if (parent->members[rank].owes_reply && !parent->is_gone[rank] &&
            !(seconds >= reply_seconds && peer_has_received(comm_peer(parent, rank))))
            return rank;
    return NOBODY;
}

int exclusion_rival(const tutti_comm *parent, const int *places)
{
    for (int rank = 0; parent->engine->settings.quorum && rank < parent->team.size; rank++)
        if (parent->members[rank].has_excluded_this_rank && (!places || places[rank] == NOBODY) &&
            comm_fate(parent, rank) != FATE_EXITED)
            return rank;
    return NOBODY;
}

void exclusion_receive(tutti_comm *parent, const struct control_message *message, int sender)
{
    const struct notice *notice = (const void *)message->data;
    struct member *member = &parent->members[sender];
    if (message->bytes != sizeof *notice)
        return;
    member->owes_reply &= notice->wants_reply;
    /* If this rank has left the sender out first, the reply refuses the sender. */
    member->has_excluded_this_rank = notice->excludes && !(notice->wants_reply && member->exclusion != INCLUDED);
    if (notice->wants_reply)
        notify(parent, sender, false);
}

/* An excluded rank must not conclude that this one has only left, and so needs no telling. */
void exclusion_close(tutti_comm *comm)
{
    for (int rank = 0; comm->members && rank < comm->team.size; rank++) {
        struct notice notice = notice_for(comm, rank, false);
        if (notice.excludes && !comm->is_gone[rank])
            link_leave_notice(&comm->team.mailbox, comm->team.members[rank].address, CONTROL_EXCLUSION, &notice,
                              sizeof notice);
    }
}
