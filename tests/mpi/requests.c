/* Scenarios about messages and their requests. Each runs on any number of ranks. */
#include "checks.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#define NEXT ((rank + 1) % size)
#define PREVIOUS ((rank + size - 1) % size)

static bool is_complete(MPI_Request request)
{
    int flag;
    MPI_Request_get_status(request, &flag, MPI_STATUS_IGNORE);
    return flag;
}

void check_send_modes(void)
{
    MPI_Request request;
    int got = -1;
    MPI_Issend(NULL, 0, MPI_INT, NEXT, 1, WORLD, &request);
    MPI_Probe(PREVIOUS, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    CHECK(!is_complete(request));
    MPI_Barrier(WORLD);
    MPI_Recv(NULL, 0, MPI_INT, PREVIOUS, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    MPI_Recv_init(&got, 1, MPI_INT, PREVIOUS, 2, WORLD, &request);
    for (int i = 0; i < 3; i++) {
        MPI_Start(&request);
        MPI_Barrier(WORLD);
        MPI_Rsend(&i, 1, MPI_INT, NEXT, 2, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(got == i && request != MPI_REQUEST_NULL);
    }
    MPI_Request_free(&request);

    /* All ranks send first, which only a buffer makes safe. */
    int bytes = 4 << 20, detached_bytes;
    char *buffer = allocate((size_t)bytes + MPI_BSEND_OVERHEAD, 1), *data = allocate((size_t)bytes, 1), *detached;
    MPI_Buffer_attach(buffer, bytes + MPI_BSEND_OVERHEAD);
    MPI_Bsend(memset(data, rank + 1, (size_t)bytes), bytes, MPI_CHAR, NEXT, 3, WORLD);
    MPI_Recv(memset(data, 0, (size_t)bytes), bytes, MPI_CHAR, PREVIOUS, 3, WORLD, MPI_STATUS_IGNORE);
    MPI_Buffer_detach(&detached, &detached_bytes);
    CHECK(data[bytes - 1] == PREVIOUS + 1 && detached == buffer && detached_bytes == bytes + MPI_BSEND_OVERHEAD);
    MPI_Sendrecv_replace(data, bytes, MPI_CHAR, PREVIOUS, 4, NEXT, 4, WORLD, MPI_STATUS_IGNORE);
    CHECK(data[0] == rank + 1 && data[bytes - 1] == rank + 1);
    free(buffer);
    free(data);
}

void check_completions(void)
{
    enum { COUNT = 100 };
    MPI_Request requests[COUNT];
    MPI_Status statuses[COUNT];
    int got[COUNT], indices[COUNT], index, flag;
    for (int i = 0; i < COUNT; i++)
        MPI_Irecv(&got[i], 1, MPI_INT, PREVIOUS, i, WORLD, &requests[i]);
    MPI_Testany(COUNT, requests, &index, &flag, statuses);
    CHECK(!flag && index == MPI_UNDEFINED);
    for (int i = COUNT - 1; i >= 2; i--) {
        MPI_Barrier(WORLD);
        MPI_Send(&i, 1, MPI_INT, NEXT, i, WORLD);
        if (i % 2)
            MPI_Waitany(COUNT, requests, indices, statuses);
        else
            CHECK(MPI_Waitsome(COUNT, requests, &index, indices, statuses) == MPI_SUCCESS && index == 1);
        CHECK(indices[0] == i && got[i] == i && statuses[0].MPI_TAG == i && requests[i] == MPI_REQUEST_NULL);
    }
    MPI_Barrier(WORLD);
    MPI_Send(&rank, 1, MPI_INT, NEXT, 0, WORLD);
    while (!is_complete(requests[0]))
        continue;
    MPI_Testall(COUNT, requests, &flag, statuses);
    CHECK(!flag && requests[0] != MPI_REQUEST_NULL);
    MPI_Barrier(WORLD);

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Send((int[]){7, 8}, 2, MPI_INT, NEXT, 1, WORLD);
    CHECK(MPI_Waitall(COUNT, requests, statuses) == MPI_ERR_IN_STATUS);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && statuses[1].MPI_ERROR == MPI_ERR_TRUNCATE && got[2] == 2);
    MPI_Waitsome(COUNT, requests, &index, indices, statuses);
    CHECK(index == MPI_UNDEFINED);
}

/* MPI_Waitany gives complete requests in the order of their starts, even to a program that moves them meanwhile. */
void check_any_in_order(void)
{
    enum { COUNT = 300 };
    MPI_Request requests[COUNT];
    MPI_Status status;
    int got[COUNT], index;
    for (int compacts = 0; compacts < 2; compacts++) {
        for (int i = 0; i < COUNT; i++)
            MPI_Irecv(&got[i], 1, MPI_INT, PREVIOUS, MPI_ANY_TAG, WORLD, &requests[i * 7 % COUNT]);
        for (int i = 0; i < COUNT; i++)
            MPI_Send(&i, 1, MPI_INT, NEXT, i, WORLD);
        for (int i = 0, left = COUNT; i < COUNT; i++) {
            MPI_Waitany(left, requests, &index, &status);
            CHECK(status.MPI_TAG == i && got[i] == i && requests[index] == MPI_REQUEST_NULL);
            if (compacts)
                requests[index] = requests[--left];
        }
    }

    /* A send that is complete at once does not pass an older receive. */
    MPI_Irecv(got, 1, MPI_INT, rank, 0, WORLD, &requests[1]);
    MPI_Ssend(&rank, 1, MPI_INT, rank, 0, WORLD);
    MPI_Isend(&rank, 1, MPI_INT, rank, 1, WORLD, &requests[0]);
    MPI_Waitany(2, requests, &index, &status);
    CHECK(index == 1);
    MPI_Recv(got, 1, MPI_INT, rank, 1, WORLD, &status);
    MPI_Waitany(2, requests, &index, &status);
    CHECK(index == 0);

    /* Nor does a younger send pass it. */
    MPI_Isend(&rank, 1, MPI_INT, rank, 0, WORLD, &requests[0]);
    MPI_Issend(&rank, 1, MPI_INT, rank, 0, WORLD, &requests[1]);
    for (int i = 0; i < 2; i++)
        MPI_Recv(got, 1, MPI_INT, rank, 0, WORLD, &status);
    for (int is_complete = false; !is_complete;)
        MPI_Request_get_status(requests[1], &is_complete, &status);
    for (int i = 0; i < 2; i++) {
        MPI_Waitany(2, requests, &index, &status);
        CHECK(index == i);
    }

    /* What one call has found is forgotten once other sends take its place. */
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < 3; i++)
            (round < 2 ? MPI_Isend : MPI_Issend)(&rank, 1, MPI_INT, rank, 0, WORLD, &requests[i]);
        for (int i = 0; i < 3; i++)
            MPI_Recv(got, 1, MPI_INT, rank, 0, WORLD, &status);
        MPI_Waitany(3, requests, &index, &status);
        CHECK(index == 0);
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    }
}

static int count_deletion(MPI_Comm comm, int key, void *count, void *state)
{
    (void)comm, (void)key, (void)state;
    ++*(int *)count;
    return MPI_SUCCESS;
}

/* A request that is reused shows nothing of its earlier use. */
void check_reused_requests(void)
{
    MPI_Request requests[3], stale;
    MPI_Status statuses[3];
    MPI_Comm comm;
    int key, got[2] = {0}, count, deletions = 0, one = 1;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, count_deletion, &key, NULL);
    for (int round = 0; round < 8; round++) {
        bool truncates = round % 4 == 1, frees_early = round % 2 == 0;
        MPI_Comm_dup(WORLD, &comm);
        MPI_Comm_set_attr(comm, key, &deletions);
        for (int i = 0; i < 2; i++) { /* the second is on the fast path */
            MPI_Iallreduce(&one, &count, 1, MPI_INT, MPI_SUM, comm, requests);
            check_error(MPI_Cancel(requests), MPI_ERR_REQUEST, "cannot be cancelled");
            CHECK(MPI_Wait(requests, statuses) == MPI_SUCCESS && count == size);
        }
        MPI_Irecv(got, 2 - truncates, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &requests[0]);
        int sent[] = {round, rank};
        MPI_Isend(sent, 2, MPI_INT, NEXT, round, comm, &requests[1]);
        MPI_Irecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, comm, &requests[2]);
        stale = requests[0];
        if (frees_early)
            MPI_Comm_free(&comm);
        CHECK(MPI_Waitall(3, requests, statuses) == (truncates ? MPI_ERR_IN_STATUS : MPI_SUCCESS));
        MPI_Get_count(statuses, MPI_INT, &count);
        CHECK(got[0] == round && count == 2 - truncates && statuses[0].MPI_TAG == round);
        CHECK(statuses[0].MPI_SOURCE == PREVIOUS && statuses[2].MPI_SOURCE == MPI_PROC_NULL);
        CHECK(requests[0] == MPI_REQUEST_NULL && requests[1] == MPI_REQUEST_NULL && requests[2] == MPI_REQUEST_NULL);
        check_error(MPI_Wait(&stale, statuses), MPI_ERR_REQUEST, "has been freed");
        if (!frees_early)
            MPI_Comm_free(&comm);
        CHECK(deletions == round + 1);
    }
    MPI_Comm_free_keyval(&key);
}

/* Sends in a row keep their order, and all arrive though the sender makes only calls that need no poll. */
void check_bursts(void)
{
    enum { COUNT = 2000 };
    static int data[COUNT], got[COUNT];
    static MPI_Request requests[COUNT];
    for (int i = 0; i < COUNT; i++)
        data[i] = i;
    for (int count = 4; count <= 196 && size > 1; count *= 7) {
        MPI_Barrier(WORLD);
        for (int i = 0; i < count && rank == 0; i++)
            MPI_Isend(data + i, count == 196 && i % 50 == 9 ? COUNT - i : 1, MPI_INT, 1, i, WORLD, &requests[i]);
        for (double start = now(); rank == 0 && access("arrived", F_OK) != 0;) {
            MPI_Request request;
            MPI_Irecv(NULL, 0, MPI_INT, 0, 0, WORLD, &request);
            MPI_Cancel(&request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            CHECK(now() < start + 60);
        }
        if (rank == 0)
            CHECK(unlink("arrived") == 0 && MPI_Waitall(count, requests, MPI_STATUSES_IGNORE) == MPI_SUCCESS);
        for (int i = 0; i < count && rank == 1; i++)
            CHECK(MPI_Recv(got, COUNT, MPI_INT, 0, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS && *got == i);
        if (rank == 1)
            fclose(fopen("arrived", "w"));
    }
}

/* Each first nonblocking collective sets up a second communicator, and here thousands do so at once. */
void check_many_shadows(void)
{
    enum { COUNT = 10000 };
    static MPI_Comm comms[COUNT];
    static MPI_Request requests[COUNT];
    for (int i = 0; i < COUNT; i++)
        MPI_Comm_dup(WORLD, &comms[i]);
    for (int i = 0; i < COUNT; i++)
        MPI_Ibarrier(comms[rank % 2 ? COUNT - 1 - i : i], &requests[i]);
    CHECK(MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE) == MPI_SUCCESS);
    for (int i = 0; i < COUNT; i++)
        MPI_Comm_free(&comms[i]);
}

/* A nonblocking collective may overtake a blocking one, however and whenever the communicator was made. */
void check_shadows(void)
{
    for (int round = 0; round < 4; round++) {
        MPI_Comm comm;
        MPI_Request request;
        int sum = 0, most = 0;
        MPI_Comm_split(WORLD, round == 0 && rank == 0 ? MPI_UNDEFINED : 0, rank, &comm); /* so not all have used one */
        for (int call = 0; call < 3 && comm != MPI_COMM_NULL; call++) {
            if (rank % 2)
                MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm, &request);
            MPI_Allreduce(&rank, &most, 1, MPI_INT, MPI_MAX, comm);
            if (rank % 2 == 0)
                MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            CHECK(sum == size * (size - 1) / 2 && most == size - 1);
        }
        if (comm != MPI_COMM_NULL)
            MPI_Comm_free(&comm);
    }
}

void check_cancelling(void)
{
    MPI_Request request;
    MPI_Status status;
    int got = -1, is_cancelled;
    MPI_Recv_init(&got, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, &request);
    for (int is_matched = 0; is_matched < 2; is_matched++) {
        MPI_Start(&request);
        if (is_matched)
            MPI_Ssend(&rank, 1, MPI_INT, rank, 0, WORLD);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &is_cancelled);
        CHECK(is_cancelled == !is_matched && got == (is_matched ? rank : -1));
    }
    MPI_Request_free(&request);
}

static int query(void *calls, MPI_Status *status)
{
    ((int *)calls)[0]++;
    status->MPI_TAG = 9;
    return MPI_Status_set_elements(status, MPI_INT, 3);
}

static int release(void *calls)
{
    ((int *)calls)[1]++;
    return MPI_SUCCESS;
}

static void *complete_later(void *request)
{
    sleep_for(0.05);
    MPI_Grequest_complete(*(MPI_Request *)request);
    return NULL;
}

void check_generalized(void)
{
    MPI_Request request;
    MPI_Status status;
    int calls[2] = {0}, count;
    MPI_Grequest_start(query, release, NULL, calls, &request);
    CHECK(!is_complete(request) && !calls[0]);
    MPI_Grequest_complete(request);
    MPI_Wait(&request, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    CHECK(calls[0] == 1 && calls[1] == 1 && status.MPI_TAG == 9 && count == 3);
}

/* mpi4py's tests free both buffers at this point. */
void check_own_messages(void)
{
    MPI_Request requests[2];
    MPI_Message message;
    int got = -1;
    MPI_Issend(&rank, 1, MPI_INT, rank, 0, WORLD, &requests[0]);
    MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Imrecv(&got, 1, MPI_INT, &message, &requests[1]);
    CHECK(got == rank);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

static void add_all(void *in, void *inout, int *count, MPI_Datatype *type)
{
    int bytes;
    MPI_Type_size(*type, &bytes);
    for (int i = 0; i < *count * bytes / (int)sizeof(int); i++)
        ((int *)inout)[i] += ((int *)in)[i];
}

/* Rank 0 sends only once its reductions are complete, so the others must take part in them from inside a receive. */
void check_progress(void)
{
    MPI_Datatype wide;
    MPI_Op add;
    MPI_Request requests[3];
    int sums[3][100];
    for (int i = 0; i < 300; i++)
        sums[i / 100][i % 100] = 1;
    MPI_Type_contiguous(100, MPI_INT, &wide);
    MPI_Type_commit(&wide);
    MPI_Op_create(add_all, true, &add);
    MPI_Iallreduce(MPI_IN_PLACE, sums[0], 100, MPI_INT, MPI_SUM, WORLD, &requests[0]);
    MPI_Iallreduce(MPI_IN_PLACE, sums[1], 100, MPI_INT, add, WORLD, &requests[1]);
    MPI_Iallreduce(MPI_IN_PLACE, sums[2], 1, wide, add, WORLD, &requests[2]);
    MPI_Type_free(&wide);
    MPI_Op_free(&add);
    if (rank > 0)
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    for (int peer = 1; peer < size && rank == 0; peer++)
        MPI_Send(NULL, 0, MPI_INT, peer, 0, WORLD);
    CHECK(sums[0][99] == size && sums[1][99] == size && sums[2][99] == size);

    /* A nonblocking collective may pass a blocking one, the first on a communicator too. */
    MPI_Comm fresh;
    MPI_Comm_dup(WORLD, &fresh);
    for (int early = 0; early < size; early++) {
        sums[0][0] = sums[1][0] = rank + 1;
        if (rank != early)
            MPI_Barrier(fresh);
        MPI_Iallreduce(MPI_IN_PLACE, sums[0], 1, MPI_INT, MPI_MAX, fresh, &requests[0]);
        MPI_Ibcast(sums[1], 1, MPI_INT, early, fresh, &requests[1]);
        if (rank == early)
            MPI_Barrier(fresh);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(sums[0][0] == size && sums[1][0] == early + 1);
    }
    MPI_Comm_free(&fresh);

    /* Persistent collectives may start in any order. */
    for (int i = 0; i < 2; i++)
        MPI_Allreduce_init(MPI_IN_PLACE, sums[i], 1, MPI_INT, i ? MPI_MAX : MPI_SUM, WORLD, MPI_INFO_NULL,
                           &requests[i]);
    for (int round = 0; round < 2; round++) {
        sums[0][0] = sums[1][0] = rank + round;
        MPI_Start(&requests[rank % 2]);
        MPI_Start(&requests[1 - rank % 2]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(sums[0][0] == size * (size - 1) / 2 + size * round && sums[1][0] == size - 1 + round);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
}

enum { THREADS = 4, THREAD_ROUNDS = 50 };

/* Whichever thread claims a message on the world gets it. */
static void *work(void *comm)
{
    uintptr_t total = 0;
    for (int round = 0; round < THREAD_ROUNDS; round++) {
        MPI_Comm copy;
        MPI_Request request;
        MPI_Message message;
        int sum, got;
        MPI_Comm_dup(*(MPI_Comm *)comm, &copy);
        MPI_Issend(&round, 1, MPI_INT, NEXT, round, WORLD, &request);
        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(&got, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
        total += (uintptr_t)got;
        MPI_Allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, copy);
        CHECK(sum == round * size);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Comm_free(&copy);
    }
    return (void *)total;
}

void check_threads(void)
{
    pthread_t threads[THREADS];
    MPI_Comm comms[THREADS];
    uintptr_t total = 0;
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_dup(WORLD, &comms[i]);
        CHECK(pthread_create(&threads[i], NULL, work, &comms[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        void *part;
        pthread_join(threads[i], &part);
        total += (uintptr_t)part;
        MPI_Comm_free(&comms[i]);
    }
    CHECK(total == THREADS * THREAD_ROUNDS * (THREAD_ROUNDS - 1) / 2);

    MPI_Request request;
    int calls[2] = {0};
    MPI_Grequest_start(query, release, NULL, calls, &request);
    MPI_Request copy = request;
    CHECK(pthread_create(threads, NULL, complete_later, &copy) == 0);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    pthread_join(threads[0], NULL);
    CHECK(calls[1] == 1);
}

static size_t peak_bytes(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return (size_t)usage.ru_maxrss * KIB;
}

/* Scattered data takes no room of its own size on its way. */
void check_in_pieces(void)
{
    enum { BLOCK = 63, BLOCKS = 1 << 18 };
    size_t bytes = (size_t)BLOCKS * (BLOCK + 1) * sizeof(int);
    int *data = memset(allocate(bytes, 1), 1, bytes), *last = data + bytes / sizeof(int) - 2;
    MPI_Datatype type;
    MPI_Type_vector(BLOCKS, BLOCK, BLOCK + 1, MPI_INT, &type);
    MPI_Type_commit(&type);
    size_t before = peak_bytes();
    *last = rank + 1;
    MPI_Allreduce(MPI_IN_PLACE, data, 1, type, MPI_MAX, WORLD);
    CHECK(*last == size);
    *last = rank;
    MPI_Bcast(data, 1, type, size - 1, WORLD);
    CHECK(*last == size - 1);
    if (rank > 0)
        MPI_Recv(data, 1, type, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
    ++*last;
    if (rank + 1 < size)
        MPI_Send(data, 1, type, rank + 1, 0, WORLD);
    CHECK(*last == size + rank && peak_bytes() - before < bytes / 2);
    MPI_Type_free(&type);
    free(data);
}
