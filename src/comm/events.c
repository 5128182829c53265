/* What the links report of peers and of control messages. The service thread hands each piece to the part that it is
 * for. */
#include "comm/create.h"
#include "comm/fault.h"
#include "comm/inquiry/query.h"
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
    news.has_departures |= !comm && peer->state != PEER_ALIVE;
    loop_wake();
}

static void note_departure(tutti_comm *comm, int rank)
{
    if (comm->members[rank].departure)
        return;
    struct peer *peer = comm->team.members[rank].address.peer;
    peer_drain(peer);
    comm->members[rank].departure = ++comm->departures;
    if (peer->state == PEER_EXITED || peer->state == PEER_UNREACHABLE) {
        char text[ERROR_BYTES] = "";
        text_append_fate(text, sizeof text, comm, rank);
        comm_learn_loss(comm, rank, text, peer->state == PEER_EXITED ? rank : NOBODY);
    }
    wakeup_signal(own_wakeup);
}

static int sender_of(const tutti_comm *comm, const struct control_message *control)
{
    bool has_rank = control->source >= 0 && control->source < comm->team.size;
    for (int rank = has_rank ? control->source : 0; comm->members && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.id == control->sender &&
            comm->team.members[rank].address.peer == control->peer)
            return rank;
    return NOBODY;
}

static void take_control(tutti_comm *comm, struct control_message *control)
{
    int sender = sender_of(comm, control);
    if (control->kind == CONTROL_QUESTION)
        watchdog_take_question(comm, control);
    else if (sender != NOBODY && control->kind == CONTROL_ANSWER)
        watchdog_take_answer(comm, control, sender);
    else if (sender != NOBODY && control->kind == CONTROL_LOGGED)
        diagnosis_take_logged(comm, control);
    else if (sender != NOBODY && control->kind == CONTROL_FINDING)
        diagnosis_take_finding(comm, control);
    else if (sender != NOBODY && control->kind == CONTROL_LAST_WORDS)
        comm_take_last_words(comm, control);
    else if (sender != NOBODY && (control->kind == CONTROL_QUERY || control->kind == CONTROL_REPORT))
        query_take_control(comm, control, sender);
    else if (sender != NOBODY && control->kind == CONTROL_CLOSED)
        note_departure(comm, sender);
    else if (sender != NOBODY && control->kind <= CONTROL_LOST)
        comm_take_failure(comm, control, sender);
    else if (sender != NOBODY && agreement_take_control(comm, control, sender))
        return;
    control_free(control);
}

/* They wait while the communicator does not know its members, unless it never will; and until a shrink is complete,
 * which must succeed on all ranks or on none. */
static void take_notices(tutti_comm *comm)
{
    struct list *controls = &comm->team.mailbox.controls;
    if (comm->creation && comm->creation->kind == CREATION_SHRINK)
        return;
    while ((comm->members || comm_has_failed(comm)) && !list_is_empty(controls))
        take_control(comm, container_of(controls->next, struct control_message, in_mailbox));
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
    for (int rank = 0; comm->members && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.peer->state != PEER_ALIVE)
            note_departure(comm, rank);
}

/* Control messages come first: a rank's last words say more than its going does. */
void news_take(void)
{
    while (take_all_notices() || news.has_connections) {
        bool has_departures = news.has_departures;
        news.has_connections = news.has_departures = false;
        if (has_departures)
            list_for_each(tutti_comm, comm, &all_comms, in_all)
                note_departures(comm);
        creations_review();
    }
}

void news_recall(tutti_comm *comm)
{
    if (!list_is_empty(&comm->team.mailbox.controls))
        news_note(NULL, &comm->team.mailbox);
    for (int rank = 0; comm->members && rank < comm->team.size; rank++)
        if (comm->team.members[rank].address.peer->state != PEER_ALIVE)
            news_note(comm->team.members[rank].address.peer, NULL);
}

void news_open(void)
{
    list_init(&news.noticed);
    news.has_connections = news.has_departures = false;
}
