/* Cancelling sends. Each rank sends to the next one, which is itself if it is alone. */
#include "checks.h"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

enum mode { STANDARD, SYNCHRONOUS, BUFFERED, WITH_GAPS, MODES };
enum { LONGEST = 1 << 19, TAG = 5, OTHER_TAG };

static const int lengths[] = {0, 1, 100, 2500, 30000, 200000, LONGEST}; /* whole at once, eager, and rendezvous */
static int out[2 * LONGEST], in[LONGEST];

static int next_rank(void)
{
    return (rank + 1) % size;
}

static int previous_rank(void)
{
    return (rank + size - 1) % size;
}

static MPI_Request start_send(enum mode mode, bool is_persistent, int length, MPI_Comm comm)
{
    MPI_Request request;
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    (mode == SYNCHRONOUS ? (is_persistent ? MPI_Ssend_init : MPI_Issend)
     : mode == BUFFERED  ? (is_persistent ? MPI_Bsend_init : MPI_Ibsend)
                         : (is_persistent ? MPI_Send_init : MPI_Isend))(
        out, length, mode == WITH_GAPS ? spaced : MPI_INT, next_rank(), TAG, comm, &request);
    MPI_Type_free(&spaced);
    if (is_persistent)
        MPI_Start(&request);
    return request;
}

static bool was_cancelled(MPI_Request *request)
{
    MPI_Status status;
    int flag;
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &flag);
    return flag;
}

static bool cancel(MPI_Request *request)
{
    MPI_Cancel(request);
    return was_cancelled(request);
}

/* The next message with any tag is the one that is sent now. */
static void expect_nothing_left(void)
{
    MPI_Status status;
    MPI_Sendrecv(NULL, 0, MPI_INT, next_rank(), OTHER_TAG, in, LONGEST, MPI_INT, previous_rank(), MPI_ANY_TAG, WORLD,
                 &status);
    CHECK(status.MPI_TAG == OTHER_TAG);
    MPI_Barrier(WORLD);
}

static void cancel_unmatched_and_matched(enum mode mode, bool is_persistent, int length)
{
    MPI_Request send = start_send(mode, is_persistent, length, WORLD), receive;
    if (draw_common(2)) {
        MPI_Probe(previous_rank(), TAG, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
    }
    CHECK(cancel(&send));
    MPI_Barrier(WORLD);
    expect_nothing_left();

    if (is_persistent)
        MPI_Start(&send);
    else
        send = start_send(mode, false, length, WORLD);
    MPI_Message message;
    MPI_Mprobe(previous_rank(), TAG, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Cancel(&send);
    memset(in, 0, (size_t)length * sizeof *in);
    MPI_Imrecv(in, length, MPI_INT, &message, &receive);
    CHECK(!was_cancelled(&send) && !was_cancelled(&receive));
    CHECK(!length || in[length - 1] == out[(length - 1) * (mode == WITH_GAPS ? 2 : 1)]);
    if (is_persistent)
        MPI_Request_free(&send);
    MPI_Barrier(WORLD);
}

/* Each handle names its own message, and so does a copy of it. */
static void cancel_some_of_many(void)
{
    enum { MANY = 300 };
    MPI_Request sends[MANY];
    MPI_Status statuses[MANY];
    for (int i = 0; i < MANY; i++)
        MPI_Isend(&out[i], 1, MPI_INT, next_rank(), TAG, WORLD, &sends[i]);
    for (int i = MANY - 3; i >= 0; i -= 3)
        for (int again = 0; again < 2; again++)
            MPI_Cancel(&(MPI_Request){sends[i]});
    MPI_Waitall(MANY, sends, statuses);
    MPI_Barrier(WORLD);
    for (int i = 0, flag; i < MANY; i++) {
        MPI_Test_cancelled(&statuses[i], &flag);
        CHECK(flag == (i % 3 == 0) && sends[i] == MPI_REQUEST_NULL);
        CHECK(flag || (!MPI_Recv(in, 1, MPI_INT, previous_rank(), TAG, WORLD, MPI_STATUS_IGNORE) && in[0] == out[i]));
    }
    expect_nothing_left();
}

/* Its receipt's place has gone to another message, which must stay. */
static void cancel_an_old_send(void)
{
    MPI_Request first, later;
    MPI_Isend(&out[0], 1, MPI_INT, next_rank(), TAG, WORLD, &first);
    for (int i = 1; i <= TUTTI_RECEIPTS; i++) {
        MPI_Isend(&out[i], 1, MPI_INT, next_rank(), TAG, WORLD, &later);
        MPI_Barrier(WORLD);
        MPI_Wait(&later, MPI_STATUS_IGNORE);
        MPI_Iprobe(MPI_ANY_SOURCE, OTHER_TAG, WORLD, &(int){0}, MPI_STATUS_IGNORE);
    }
    int is_cancelled = cancel(&first);
    MPI_Sendrecv_replace(&is_cancelled, 1, MPI_INT, next_rank(), OTHER_TAG, previous_rank(), OTHER_TAG, WORLD,
                         MPI_STATUS_IGNORE);
    for (int i = is_cancelled; i <= TUTTI_RECEIPTS; i++)
        CHECK(!MPI_Recv(in, 1, MPI_INT, previous_rank(), TAG, WORLD, MPI_STATUS_IGNORE) && in[0] == out[i]);
    expect_nothing_left();
}

/* The receiver makes no call until the sender has written a file. */
static void cancel_while_the_receiver_computes(int length)
{
    MPI_Barrier(WORLD);
    if (rank == 0) {
        MPI_Request send = start_send(STANDARD, false, length, WORLD);
        CHECK(cancel(&send) && mkdir("cancelled", 0700) == 0);
    }
    while (rank == 1 % size && rmdir("cancelled") != 0)
        sleep_for(0.001);
    MPI_Barrier(WORLD);
    expect_nothing_left();
}

static void cancel_around_a_free(void)
{
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Request send = start_send(STANDARD, false, 1, comm);
    MPI_Cancel(&send);
    MPI_Request_free(&send);
    send = start_send(SYNCHRONOUS, false, 1, comm);
    MPI_Barrier(WORLD);
    if (rank % 2 == 0)
        CHECK(cancel(&send));
    if (rank % 2 == 0)
        MPI_Comm_free(&comm);
    MPI_Barrier(WORLD);
    if (rank % 2) {
        CHECK(cancel(&send));
        MPI_Comm_free(&comm);
    }
}

static void *cancel_later(void *request)
{
    sleep_for(0.02);
    MPI_Cancel(request);
    return NULL;
}

static void cancel_from_another_thread(void)
{
    MPI_Request send = start_send(SYNCHRONOUS, false, 1, WORLD), copy = send;
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, cancel_later, &copy) && was_cancelled(&send) && !pthread_join(thread, NULL));
    MPI_Barrier(WORLD);
    expect_nothing_left();
}

static void prepare(void)
{
    for (size_t i = 0; i < LENGTH(out); i++)
        out[i] = (int)i + 1;
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
}

void check_cancelled_sends(void)
{
    int level;
    prepare();
    for (enum mode mode = 0; mode < MODES; mode++)
        for (size_t i = 0; i < 2 * LENGTH(lengths); i++)
            cancel_unmatched_and_matched(mode, i % 2, lengths[i / 2]);
    cancel_some_of_many();
    cancel_an_old_send();
    for (size_t i = 0; i < LENGTH(lengths); i++)
        cancel_while_the_receiver_computes(lengths[i]);
    cancel_around_a_free();
    MPI_Query_thread(&level);
    if (level == MPI_THREAD_MULTIPLE)
        cancel_from_another_thread();
}

/* A cancel races with the receive, and exactly one of them wins. */
void check_cancel_races(void)
{
    prepare();
    for (int round = 0; round < 200; round++) {
        int length = lengths[1 + draw_common(LENGTH(lengths) - 1)], is_cancelled, count;
        MPI_Request send = start_send((enum mode)draw_common(MODES), false, length, WORLD), receive;
        MPI_Status status;
        MPI_Cancel(&send);
        if (draw_own(2))
            sleep_for(draw_own(300) * 1e-6);
        in[0] = 0;
        MPI_Irecv(in, length, MPI_INT, previous_rank(), TAG, WORLD, &receive);
        is_cancelled = was_cancelled(&send);
        MPI_Sendrecv_replace(&is_cancelled, 1, MPI_INT, next_rank(), OTHER_TAG, previous_rank(), OTHER_TAG, WORLD,
                             MPI_STATUS_IGNORE);
        if (is_cancelled)
            CHECK(cancel(&receive) && in[0] == 0);
        else
            CHECK(!MPI_Wait(&receive, &status) && !MPI_Get_count(&status, MPI_INT, &count) && count == length &&
                  in[0] == 1);
        MPI_Barrier(WORLD);
    }
    expect_nothing_left();
}
