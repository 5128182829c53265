/* Long queues of posted receives and unexpected messages, against a model that searches them from the front. Messages
 * arrive in a known order, from this rank and the previous one, and all ranks draw alike. So each match is known. */
#include "checks.h"

enum { MOST = 1500, NONE = -1 };

struct envelope {
    int source, tag;
    int partner; /* the index of the receive or the message that it has matched */
    bool is_open;
    MPI_Request request;
    int value;
};

static struct envelope messages[MOST], receives[2 * MOST];
static int message_count, receive_count, tags;
static MPI_Comm comm;

static bool fits(const struct envelope *message, const struct envelope *receive)
{
    return message->is_open && receive->is_open &&
           (receive->source == MPI_ANY_SOURCE || receive->source == message->source) &&
           (receive->tag == MPI_ANY_TAG || receive->tag == message->tag);
}

static void pair(int message, int receive)
{
    messages[message].is_open = receives[receive].is_open = false;
    receives[receive].partner = message;
}

static int first_message_for(const struct envelope *receive)
{
    for (int i = 0; i < message_count; i++)
        if (fits(&messages[i], receive))
            return i;
    return NONE;
}

/* A message on another communicator follows them on the same link, and shows that they have arrived. */
static void send_some(int count)
{
    int step = draw_common(2), source = (rank + size - step) % size, destination = (rank + step) % size;
    MPI_Barrier(WORLD);
    for (; count && message_count < MOST; count--, message_count++) {
        struct envelope *message = &messages[message_count];
        *message = (struct envelope){source, draw_common(tags), NONE, true, .value = message_count};
        (draw_common(3) ? MPI_Isend : MPI_Issend)(&message->value, 1, MPI_INT, destination, message->tag, comm,
                                                  &message->request);
        for (int i = 0; i < receive_count && message->is_open; i++)
            if (fits(message, &receives[i]))
                pair(message_count, i);
    }
    MPI_Sendrecv(NULL, 0, MPI_INT, destination, 0, NULL, 0, MPI_INT, source, 0, WORLD, MPI_STATUS_IGNORE);
}

static struct envelope draw_receive(int wildcard_odds)
{
    int source = draw_common(wildcard_odds) ? (rank + size - draw_common(2)) % size : MPI_ANY_SOURCE;
    return (struct envelope){source, draw_common(wildcard_odds) ? draw_common(tags) : MPI_ANY_TAG, NONE,
                             .is_open = true};
}

/* Sometimes through a matched probe. */
static void receive_one(struct envelope wanted)
{
    struct envelope *receive = &receives[receive_count];
    MPI_Message claimed;
    int message = first_message_for(&wanted), is_found = false;
    *receive = wanted;
    if (!draw_common(4)) {
        MPI_Improbe(wanted.source, wanted.tag, comm, &is_found, &claimed, MPI_STATUS_IGNORE);
        CHECK(is_found == (message != NONE));
    }
    if (is_found)
        MPI_Imrecv(&receive->value, 1, MPI_INT, &claimed, &receive->request);
    else
        MPI_Irecv(&receive->value, 1, MPI_INT, wanted.source, wanted.tag, comm, &receive->request);
    if (message != NONE)
        pair(message, receive_count);
    receive_count++;
}

static void cancel(struct envelope *receive)
{
    if (receive->is_open)
        MPI_Cancel(&receive->request);
    receive->is_open = false;
}

static void check_outcome(struct envelope *receive)
{
    MPI_Status status;
    int is_cancelled;
    MPI_Wait(&receive->request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(is_cancelled == (receive->partner == NONE));
    CHECK(is_cancelled || (receive->value == receive->partner && status.MPI_TAG == messages[receive->partner].tag &&
                           status.MPI_SOURCE == messages[receive->partner].source));
}

void check_queues(void)
{
    MPI_Comm_dup(WORLD, &comm);
    message_count = receive_count = 0;
    tags = 1 << draw_common(11);
    for (int phases = 1 + draw_common(12); phases; phases--) {
        int count = draw_common(draw_common(3) ? 100 : 500), wildcard_odds = 2 << draw_common(10);
        if (draw_common(2))
            send_some(count);
        else
            while (count-- && receive_count < MOST)
                receive_one(draw_receive(wildcard_odds));
        for (int i = draw_common(8); i && receive_count; i--)
            cancel(&receives[draw_common(receive_count)]);
    }
    for (int i = 0; i < receive_count; i++)
        cancel(&receives[i]);
    for (int i = 0; i < message_count; i++)
        if (messages[i].is_open)
            receive_one((struct envelope){messages[i].source, messages[i].tag, NONE, .is_open = true});
    for (int i = 0; i < receive_count; i++)
        check_outcome(&receives[i]);
    for (int i = 0; i < message_count; i++)
        MPI_Wait(&messages[i].request, MPI_STATUS_IGNORE);
    MPI_Comm_free(&comm);
}
