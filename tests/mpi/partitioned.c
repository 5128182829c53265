/* Partitioned messages. Each rank sends to the next one, which is itself if it is alone. */
#include "checks.h"

#include <pthread.h>

#define NEXT ((rank + 1) % size)
#define PREVIOUS ((rank + size - 1) % size)

/* `total` ints, `spacing` apart, in elements of `width` of them. */
struct side {
    int partitions, width, spacing, total;
    int *data;
    MPI_Request request;
};

static struct side side_create(bool sends, int partitions, int width, int total, int tag, MPI_Comm comm)
{
    struct side side = {partitions, width, 1 + draw_own(2), total, .request = MPI_REQUEST_NULL};
    MPI_Datatype vector, type;
    side.data = allocate((size_t)total * 2 + 1, sizeof(int));
    MPI_Type_vector(width, 1, side.spacing, MPI_INT, &vector);
    MPI_Type_create_resized(vector, 0, (MPI_Aint)sizeof(int) * width * side.spacing, &type);
    MPI_Type_commit(&type);
    if (sends)
        MPI_Psend_init(side.data, partitions, total / partitions / width, type, NEXT, tag, comm, MPI_INFO_NULL,
                       &side.request);
    else
        MPI_Precv_init(side.data, partitions, total / partitions / width, type, PREVIOUS, tag, comm, MPI_INFO_NULL,
                       &side.request);
    MPI_Type_free(&type);
    MPI_Type_free(&vector);
    return side;
}

static void side_free(struct side *side)
{
    MPI_Request_free(&side->request);
    free(side->data);
}

static void fill(const struct side *side, int partition, int salt)
{
    int length = side->total / side->partitions;
    for (int i = partition * length; i < (partition + 1) * length; i++)
        side->data[(size_t)i * side->spacing] = i + salt;
}

static void verify(const struct side *side, int partition, int salt)
{
    int length = side->total / side->partitions;
    for (int i = partition * length; i < (partition + 1) * length; i++)
        CHECK(side->data[(size_t)i * side->spacing] == i + salt && (side->spacing == 1 || !side->data[2 * i + 1]));
}

static bool has_arrived(const struct side *side, int partition)
{
    int flag;
    MPI_Parrived(side->request, partition, &flag);
    return flag;
}

/* A receive's partition arrives once, and only once, all that it overlaps are ready. */
static void pass_one_by_one(struct side *out, struct side *in, int salt)
{
    bool is_ready[16] = {0};
    for (int left = out->partitions; left; left--) {
        int partition = draw_common(out->partitions);
        while (is_ready[partition])
            partition = (partition + 1) % out->partitions;
        is_ready[partition] = true;
        fill(out, partition, salt);
        MPI_Pready(partition, out->request);
        for (int own = 0; own < in->partitions; own++) {
            bool is_due = true;
            for (int share = own * out->partitions; share < (own + 1) * out->partitions; share++)
                is_due &= is_ready[share / in->partitions];
            while (is_due && !has_arrived(in, own))
                continue;
            CHECK(has_arrived(in, own) == is_due);
            if (is_due)
                verify(in, own, salt);
        }
        MPI_Barrier(WORLD);
    }
}

static void pass_in_bulk(struct side *out, int salt)
{
    int list[16], half = out->partitions / 2;
    for (int i = 0; i < out->partitions; i++) {
        fill(out, i, salt);
        list[i] = half - 1 - i;
    }
    MPI_Pready_range(half, out->partitions - 1, out->request);
    MPI_Pready_list(half, list, out->request);
}

static void complete_both(MPI_Request requests[2], MPI_Status *of_second)
{
    MPI_Status statuses[2];
    int way = draw_own(3), index;
    if (way == 0)
        MPI_Waitall(2, requests, statuses);
    for (int flag = way != 1; !flag;)
        MPI_Testall(2, requests, &flag, statuses);
    for (int i = 0; way == 2 && i < 2; i++) {
        MPI_Waitany(2, requests, &index, of_second);
        statuses[index] = *of_second;
    }
    *of_second = statuses[1];
}

void check_partitions(void)
{
    static const int scales[] = {0, 1, 1, 7, 100, 3000};
    int out_count = 1 + draw_common(6), in_count = 1 + draw_common(6), tag = draw_common(1 << 30);
    int out_width = 1 + draw_common(2), in_width = 1 + draw_common(3), count;
    int total = out_count * in_count * out_width * in_width * scales[draw_common(LENGTH(scales))];
    struct side out, in;
    bool receives_first = draw_own(2);
    if (receives_first)
        in = side_create(false, in_count, in_width, total, tag, WORLD);
    out = side_create(true, out_count, out_width, total, tag, WORLD);
    if (!receives_first)
        in = side_create(false, in_count, in_width, total, tag, WORLD);
    for (int rounds = draw_common(4), salt = 1; salt <= rounds; salt++) {
        MPI_Request requests[] = {out.request, in.request};
        MPI_Status status;
        MPI_Startall(2, requests);
        if (draw_common(3))
            pass_in_bulk(&out, salt);
        else
            pass_one_by_one(&out, &in, salt);
        complete_both(requests, &status);
        MPI_Get_count(&status, MPI_INT, &count);
        CHECK(status.MPI_SOURCE == PREVIOUS && status.MPI_TAG == tag && count == total && has_arrived(&in, 0));
        for (int i = 0; i < in_count; i++)
            verify(&in, i, salt);
    }
    side_free(&out);
    side_free(&in);
}

/* Requests pair up by communicator and tag, then in the order of their initialization, and no other receive sees them.
 */
void check_partition_order(void)
{
    static const int tags[] = {3, 3, 3, (1 << 30) - 1, 3 + (1 << 27), 3}, recv_order[] = {5, 4, 3, 0, 1, 2};
    struct side out[LENGTH(tags)], in[LENGTH(tags)];
    MPI_Request other;
    MPI_Comm copy;
    int got = 0, flag;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &other);
    for (int i = 0; i < 6; i++)
        in[recv_order[i]] = side_create(false, 2, 1, 600000, tags[recv_order[i]], recv_order[i] == 5 ? copy : WORLD);
    side_free(&in[0]);
    for (int i = 1; i < 6; i++)
        MPI_Start(&in[i].request);
    MPI_Barrier(WORLD);
    for (int i = 0; i < 6; i++)
        out[i] = side_create(true, 3, 1, 600000, tags[i], i == 5 ? copy : WORLD);
    MPI_Comm_free(&copy);
    for (int i = 5; i > 0; i--) { /* each completes while its receiver waits for something else */
        MPI_Start(&out[i].request);
        pass_in_bulk(&out[i], i);
        MPI_Wait(&out[i].request, MPI_STATUS_IGNORE);
    }
    MPI_Barrier(WORLD);
    MPI_Test(&other, &flag, MPI_STATUS_IGNORE);
    CHECK(!flag);
    MPI_Send(&size, 1, MPI_INT, rank, 3, WORLD);
    CHECK(!MPI_Wait(&other, MPI_STATUS_IGNORE) && got == size);
    side_free(&out[0]);
    for (int i = 1; i < 6; i++) {
        MPI_Wait(&in[i].request, MPI_STATUS_IGNORE);
        verify(&in[i], 1, i);
        side_free(&in[i]);
        side_free(&out[i]);
    }
}

enum { THREADS = 4 };

struct worker {
    const struct side *out, *in;
    int number, salt;
};

static void *work(void *context)
{
    const struct worker *worker = context;
    for (int i = worker->number; i < worker->out->partitions; i += THREADS) {
        fill(worker->out, i, worker->salt);
        MPI_Pready(i, worker->out->request);
    }
    for (int i = worker->number; i < worker->in->partitions; i += THREADS) {
        while (!has_arrived(worker->in, i))
            sleep_for(1e-4);
        verify(worker->in, i, worker->salt);
    }
    return NULL;
}

/* The main thread waits for the send before its partitions are ready. */
void check_partition_threads(void)
{
    struct side out = side_create(true, 64, 1, 64 * 24 * 50, 0, WORLD),
                in = side_create(false, 24, 2, out.total, 0, WORLD);
    for (int salt = 0; salt < 10; salt++) {
        struct worker workers[THREADS];
        pthread_t threads[THREADS];
        MPI_Start(&out.request);
        MPI_Start(&in.request);
        for (int i = 0; i < THREADS; i++) {
            workers[i] = (struct worker){&out, &in, i, salt};
            CHECK(!pthread_create(&threads[i], NULL, work, &workers[i]));
        }
        MPI_Wait(&out.request, MPI_STATUS_IGNORE);
        for (int i = 0; i < THREADS; i++)
            pthread_join(threads[i], NULL);
        MPI_Wait(&in.request, MPI_STATUS_IGNORE);
    }
    side_free(&out);
    side_free(&in);
}

static MPI_Request to_self(bool sends, int *data, int partitions, int tag)
{
    MPI_Request request;
    CHECK(!(sends ? MPI_Psend_init(data, partitions, 1, MPI_INT, rank, tag, WORLD, MPI_INFO_NULL, &request)
                  : MPI_Precv_init(data, partitions, 1, MPI_INT, rank, tag, WORLD, MPI_INFO_NULL, &request)));
    return request;
}

static void misuse_arguments(void)
{
    MPI_Request request;
    MPI_Info none = MPI_INFO_NULL;
    int data[1];
    check_error(MPI_Psend_init(data, 0, 1, MPI_INT, 0, 0, WORLD, none, &request), MPI_ERR_ARG, "partitions is 0");
    check_error(MPI_Psend_init(data, 1 << 30, 0, MPI_INT, 0, 0, WORLD, none, &request), MPI_ERR_ARG, "to 4194304");
    check_error(MPI_Psend_init(data, 1, -1, MPI_INT, 0, 0, WORLD, none, &request), MPI_ERR_COUNT, "count is -1");
    check_error(MPI_Psend_init(data, 4, INT64_MAX / 2, MPI_INT, 0, 0, WORLD, none, &request), MPI_ERR_COUNT,
                "any buffer");
    check_error(MPI_Precv_init(data, 1, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, none, &request), MPI_ERR_RANK, "source");
    check_error(MPI_Precv_init(data, 1, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD, none, &request), MPI_ERR_TAG, "tag");
}

static void misuse_requests(void)
{
    int out[3] = {1, 2, 3}, in[3] = {0}, flag = 0;
    MPI_Request send = to_self(true, out, 3, 0), receive = to_self(false, in, 2, 0);
    check_error(MPI_Pready(0, send), MPI_ERR_REQUEST, "has not been started");
    check_error(MPI_Pready(0, receive), MPI_ERR_REQUEST, "does not come from MPI_Psend_init");
    check_error(MPI_Parrived(send, 0, &flag), MPI_ERR_REQUEST, "does not come from MPI_Precv_init");
    check_error(MPI_Parrived(receive, 2, &flag), MPI_ERR_ARG, "there is no partition 2");
    CHECK(!MPI_Parrived(receive, 0, &flag) && flag && !MPI_Parrived(MPI_REQUEST_NULL, 0, &flag) && flag);
    MPI_Start(&send);
    MPI_Start(&receive);
    check_error(MPI_Pready_range(1, 3, send), MPI_ERR_ARG, "there is no partition 3");
    check_error(MPI_Pready_range(2, 1, send), MPI_ERR_ARG, "no range");
    check_error(MPI_Pready_list(3, (int[]){0, 1, 0}, send), MPI_ERR_ARG, "partition 0 is marked ready twice");
    check_error(MPI_Request_free(&send), MPI_ERR_REQUEST, "must be waited for");
    check_error(MPI_Cancel(&receive), MPI_ERR_REQUEST, "cannot be cancelled");
    CHECK(!MPI_Test(&send, &flag, MPI_STATUS_IGNORE) && !flag);
    CHECK(!MPI_Pready_range(0, 2, send) && !MPI_Wait(&send, MPI_STATUS_IGNORE));
    check_error(MPI_Wait(&receive, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE,
                "have 12 bytes, but the receive has room for 8");
    CHECK(in[1] == 2 && !in[2] && !MPI_Request_free(&receive));

    MPI_Query_thread(&flag);
    if (flag != MPI_THREAD_MULTIPLE) {
        MPI_Start(&send);
        MPI_Pready(0, send);
        check_error(MPI_Wait(&send, MPI_STATUS_IGNORE), MPI_ERR_REQUEST, "partition 1 was never marked ready");
    }
    MPI_Request_free(&send);

    send = to_self(true, out, 1, 1);
    receive = to_self(false, in, 1, 134217690);
    MPI_Start(&receive);
    check_error(MPI_Wait(&receive, MPI_STATUS_IGNORE), MPI_ERR_TAG, "tags 1 and 134217690");
    MPI_Request_free(&send);
    MPI_Request_free(&receive);
}

void check_partition_errors(void)
{
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Psend_init(NULL, 2, 5, MPI_INT, MPI_PROC_NULL, 0, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Precv_init(NULL, 2, 5, MPI_INT, MPI_PROC_NULL, 0, WORLD, MPI_INFO_NULL, &requests[1]);
    MPI_Startall(2, requests);
    MPI_Pready_range(0, 1, requests[0]);
    MPI_Waitall(2, requests, statuses);
    CHECK(statuses[1].MPI_SOURCE == MPI_PROC_NULL && statuses[1].MPI_TAG == MPI_ANY_TAG);
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    misuse_arguments();
    misuse_requests();
}
