/* Random messages in every mode meet random receives and probes. The outcome must obey MPI's rules of matching. */
#include "checks.h"

enum { MAX_MESSAGES = 40, MAX_RECEIVES = 2 * MAX_MESSAGES, LONGEST = 80000, TAGS = 3 };

/* Its first int is its place in the list, which all ranks draw alike. */
struct message {
    int source, destination, tag, comm, length;
    int matched_by; /* 1 + the index of the receive, in posting order */
    int *data;
};

struct receive {
    int source, tag, comm, stride;
    int *data;
};

static MPI_Comm comms[2];
static MPI_Datatype types[3]; /* by stride */
static struct message messages[MAX_MESSAGES];
static struct receive receives[MAX_RECEIVES];
static MPI_Request sending[MAX_MESSAGES], receiving[MAX_RECEIVES];
static int message_count, receive_count, missing;

static void start_send(int number)
{
    struct message *message = &messages[number];
    int stride = 1 + draw_own(2), mode = draw_own(5);
    message->data = allocate((size_t)message->length * stride, sizeof(int));
    for (int i = 0; i < message->length; i++)
        message->data[i * stride] = number + i;
#define ARGUMENTS \
    message->data, message->length, types[stride], message->destination, message->tag, comms[message->comm]
    if (mode == 0)
        MPI_Bsend(ARGUMENTS);
    else if (mode < 4)
        (mode == 1 ? MPI_Isend : mode == 2 ? MPI_Issend : MPI_Ibsend)(ARGUMENTS, &sending[number]);
    else if (MPI_Send_init(ARGUMENTS, &sending[number]) == MPI_SUCCESS)
        MPI_Start(&sending[number]);
}

static struct receive draw_receive(void)
{
    return (struct receive){draw_own(2) ? MPI_ANY_SOURCE : draw_own(size), draw_own(2) ? MPI_ANY_TAG : draw_own(TAGS),
                            draw_own(2), 1 + draw_own(2), NULL};
}

static int *post(struct receive receive)
{
    receive.data = allocate((size_t)LONGEST * receive.stride, sizeof(int));
    receiving[receive_count] = MPI_REQUEST_NULL;
    receives[receive_count++] = receive;
    return receive.data;
}

static bool fits(const struct message *message, const struct receive *receive)
{
    return message->destination == rank && message->comm == receive->comm &&
           (receive->source == MPI_ANY_SOURCE || receive->source == message->source) &&
           (receive->tag == MPI_ANY_TAG || receive->tag == message->tag);
}

static void take(int index, const MPI_Status *status)
{
    const struct receive *receive = &receives[index];
    int number = receive->data[0], length;
    CHECK(number >= 0 && number < message_count);
    struct message *message = &messages[number];
    MPI_Get_count(status, MPI_INT, &length);
    CHECK(fits(message, receive) && !message->matched_by);
    CHECK(status->MPI_SOURCE == message->source && status->MPI_TAG == message->tag && length == message->length);
    for (int i = 0; i < length * receive->stride; i++)
        CHECK(receive->data[i] == (i % receive->stride ? 0 : number + i / receive->stride));
    message->matched_by = 1 + index;
    missing--;
}

static void probe(void)
{
    struct receive wanted = draw_receive();
    MPI_Status seen, status;
    MPI_Message message = MPI_MESSAGE_NULL;
    int found;
    if (draw_own(2))
        MPI_Improbe(wanted.source, wanted.tag, comms[wanted.comm], &found, &message, &seen);
    else
        MPI_Iprobe(wanted.source, wanted.tag, comms[wanted.comm], &found, &seen);
    if (!found)
        return;
    if (message != MPI_MESSAGE_NULL)
        MPI_Mrecv(post(wanted), LONGEST, types[wanted.stride], &message, &status);
    else
        MPI_Recv(post(wanted), LONGEST, types[wanted.stride], seen.MPI_SOURCE, seen.MPI_TAG, comms[wanted.comm],
                 &status);
    CHECK(seen.MPI_SOURCE == status.MPI_SOURCE && seen.MPI_TAG == status.MPI_TAG);
    take(receive_count - 1, &status);
}

static void test_some(void)
{
    MPI_Status statuses[MAX_RECEIVES];
    int indices[MAX_RECEIVES], count;
    MPI_Testsome(receive_count, receiving, &count, indices, statuses);
    for (int i = 0; i < count; i++)
        take(indices[i], &statuses[i]);
}

static void check_rules(void)
{
    bool is_used[MAX_RECEIVES + 1] = {false};
    for (int i = 0; i < message_count; i++)
        is_used[messages[i].matched_by] = true;
    for (const struct message *message = messages; message < messages + message_count; message++) {
        for (int index = 0; index < message->matched_by - 1; index++) /* it skipped no earlier receive that matches */
            CHECK(is_used[1 + index] || !fits(message, &receives[index]));
        for (const struct message *earlier = messages; message->matched_by && earlier < message; earlier++)
            if (earlier->source == message->source && fits(earlier, &receives[message->matched_by - 1]))
                CHECK(earlier->matched_by < message->matched_by);
    }
}

static void finish(void)
{
    for (int i = 0; i < receive_count; i++) {
        MPI_Status status;
        int is_cancelled;
        if (receiving[i] != MPI_REQUEST_NULL) {
            MPI_Cancel(&receiving[i]);
            MPI_Wait(&receiving[i], &status);
            MPI_Test_cancelled(&status, &is_cancelled);
            CHECK(is_cancelled);
        }
        free(receives[i].data);
    }
    MPI_Waitall(message_count, sending, MPI_STATUSES_IGNORE);
    MPI_Buffer_detach(&(void *){NULL}, &(int){0});
    for (int i = 0; i < message_count; i++) {
        if (sending[i] != MPI_REQUEST_NULL)
            MPI_Request_free(&sending[i]);
        free(messages[i].data);
    }
    MPI_Type_free(&types[2]);
    MPI_Comm_free(&comms[1]);
    MPI_Barrier(WORLD);
}

void check_matching(void)
{
    comms[0] = WORLD;
    MPI_Comm_dup(WORLD, &comms[1]);
    types[1] = MPI_INT;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &types[2]);
    MPI_Type_commit(&types[2]);
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    message_count = 1 + draw_common(MAX_MESSAGES);
    receive_count = missing = 0;
    for (int i = 0; i < message_count; i++) {
        int source = draw_common(size), destination = draw_common(size), tag = draw_common(TAGS), comm = draw_common(2);
        messages[i] =
            (struct message){source, destination, tag, comm, 1 + draw_common(draw_common(8) ? 20 : LONGEST), 0, NULL};
        sending[i] = MPI_REQUEST_NULL;
        missing += destination == rank;
    }
    for (int i = 0; i < message_count; i++) {
        if (messages[i].source == rank)
            start_send(i);
        struct receive receive = draw_receive();
        if (draw_own(2 * size) == 0) {
            int *data = post(receive);
            MPI_Irecv(data, LONGEST, types[receive.stride], receive.source, receive.tag, comms[receive.comm],
                      &receiving[receive_count - 1]);
        }
        if (draw_own(4) == 0)
            probe();
    }
    while (missing) {
        test_some();
        probe();
    }
    check_rules();
    finish();
}
