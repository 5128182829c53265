/* What the links report of peers and of notices. The service thread hands each piece to the part that it is for. */
#include "comm/failure.h"
#include "comm/inquiry/survey.h"
#include "comm/making.h"
#include "link/peer.h"

static struct {
    struct list noticed; /* communicators */
    bool has_connections, has_departures;
} news;

void news_note(struct peer *peer, struct mailbox *mailbox)
{
    tutti_comm *comm = mailbox ? container_of(mailbox, tutti_comm, team.mailbox) : NULL;
    if (comm && list_is_empty(&comm->in_noticed))
        list_append(&news.noticed, &comm->in_noticed);
    news.has_connections |= !comm;
    news.has_departures |= !comm && peer->fate != PEER_PRESENT;
    loop_kick();
}

static void note_departure(tutti_comm *comm, int rank)
{
    if (comm->standings[rank].departure)
        return;
    struct peer *peer = comm->team.members[rank].address.peer;
    peer_drain(peer);
    comm->standings[rank].departure = ++comm->departures;
    if (peer->fate == PEER_EXITED || peer->fate == PEER_UNREACHABLE) {
        char text[ERROR_BYTES] = "";
        text_append_fate(text, sizeof text, comm, rank);
        comm_learn_loss(comm, rank, text, peer->fate == PEER_EXITED ? rank : NOBODY);
    }
    bell_ring(own_bell);
}

static int sender_of(const tutti_comm *comm, const struct notice *notice)
{
    bool has_rank = notice->source >= 0 && notice->source < comm->team.size;
    for (int rank = has_rank ? notice->source : 0; comm->standings && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.id == notice->sender &&
            comm->team.members[rank].address.peer == notice->peer)
            return rank;
    return NOBODY;
}

static void take_notice(tutti_comm *comm, struct notice *notice)
{
    int sender = sender_of(comm, notice);
    if (notice->kind == NOTICE_QUESTION)
        vigil_take_question(comm, notice);
    else if (sender != NOBODY && notice->kind == NOTICE_ANSWER)
        vigil_take_answer(comm, notice, sender);
    else if (sender != NOBODY && notice->kind == NOTICE_LOGGED)
        inquest_take_logged(comm, notice);
    else if (sender != NOBODY && notice->kind == NOTICE_FINDING)
        inquest_take_finding(comm, notice);
    else if (sender != NOBODY && notice->kind == NOTICE_LAST_WORDS)
        comm_take_last_words(comm, notice);
    else if (sender != NOBODY && (notice->kind == NOTICE_SURVEY || notice->kind == NOTICE_REPORT))
        survey_take_notice(comm, notice, sender);
    else if (sender != NOBODY && notice->kind == NOTICE_CLOSED)
        note_departure(comm, sender);
    else if (sender != NOBODY && notice->kind <= NOTICE_LOST)
        comm_take_failure(comm, notice, sender);
    else if (sender != NOBODY && muster_take_notice(comm, notice, sender))
        return;
    notice_free(notice);
}

/* They wait while the communicator does not know its members, unless it never will; and until a shrink is complete,
 * which must succeed on all ranks or on none. */
static void take_notices(tutti_comm *comm)
{
    struct list *notices = &comm->team.mailbox.notices;
    if (comm->making && comm->making->kind == MAKING_SHRINK)
        return;
    while ((comm->standings || comm_has_failed(comm)) && !list_is_empty(notices))
        take_notice(comm, container_of(notices->next, struct notice, in_mailbox));
}

static bool take_all_notices(void)
{
    bool had_any = !list_is_empty(&news.noticed);
    while (!list_is_empty(&news.noticed)) {
        tutti_comm *comm = container_of(news.noticed.next, tutti_comm, in_noticed);
        list_remove(&comm->in_noticed);
        take_notices(comm);
    }
    return had_any;
}

static void note_departures(tutti_comm *comm)
{
    for (int rank = 0; comm->standings && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.peer->fate != PEER_PRESENT)
            note_departure(comm, rank);
}

/* Notices come first: a rank's last words say more than its going does. */
void news_take(void)
{
    while (take_all_notices() || news.has_connections) {
        bool has_departures = news.has_departures;
        news.has_connections = news.has_departures = false;
        if (has_departures)
            list_for_each(tutti_comm, comm, &all_comms, in_all)
                note_departures(comm);
        makings_review();
    }
}

void news_recall(tutti_comm *comm)
{
    if (!list_is_empty(&comm->team.mailbox.notices))
        news_note(NULL, &comm->team.mailbox);
    for (int rank = 0; comm->standings && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.peer->fate != PEER_PRESENT)
            news_note(comm->team.members[rank].address.peer, NULL);
}

void news_open(void)
{
    list_init(&news.noticed);
    news.has_connections = news.has_departures = false;
}
