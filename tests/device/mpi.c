/* MPI's calls give the same on device memory as on the host's. Odd ranks keep one of their two buffers on the host.
 * With the argument "messages", it only passes messages between devices, for the stand-in to count. With
 * "ordered", it passes one while the default streams are busy. */
#include "gpu.h"

#include <mpi.h>
#include <pthread.h>

enum { BLOCK = 3000, MOST_RANKS = 4, COUNT = 2 * MOST_RANKS * BLOCK, BYTES = COUNT * sizeof(int) };

static int rank, size, next, previous, counts[MOST_RANKS], places[MOST_RANKS], even[MOST_RANKS];

#define WORLD MPI_COMM_WORLD
#define BLOCK_OF(buffer) buffer, BLOCK, MPI_INT
#define THEN_WAIT(call) ((call) || MPI_Wait(&request, MPI_STATUS_IGNORE))

static void add(void *left, void *right, int *count, MPI_Datatype *type)
{
    CHECK(*type == MPI_INT);
    for (int i = 0; i < *count; i++)
        ((int *)right)[i] += ((int *)left)[i];
}

static int with_own_operator(int *in, int *out)
{
    MPI_Op op;
    return MPI_Op_create(add, 0, &op) || MPI_Allreduce(in, BLOCK_OF(out), op, WORLD) || MPI_Op_free(&op);
}

/* The second start sends what the first has received. */
static int persistently(int *in, int *out)
{
    MPI_Request request;
    return MPI_Allreduce_init(in, BLOCK_OF(out), MPI_SUM, WORLD, MPI_INFO_NULL, &request) ||
           THEN_WAIT(MPI_Start(&request)) || MPI_Allreduce(out, BLOCK_OF(in), MPI_SUM, WORLD) ||
           THEN_WAIT(MPI_Start(&request)) || MPI_Request_free(&request);
}

static int buffered(int *in, int *out)
{
    static char room[BYTES];
    return MPI_Buffer_attach(room, sizeof room) || MPI_Bsend(BLOCK_OF(in), next, 0, WORLD) ||
           MPI_Recv(BLOCK_OF(out), previous, 0, WORLD, MPI_STATUS_IGNORE) || MPI_Buffer_detach(&(void *){0}, &(int){0});
}

static int by_pairs(int *in, int *out)
{
    MPI_Datatype types[MOST_RANKS];
    int offsets[MOST_RANKS];
    for (int peer = 0; peer < size; peer++) {
        types[peer] = MPI_INT;
        offsets[peer] = places[peer] * (int)sizeof(int);
    }
    return MPI_Alltoallw(in, even, offsets, types, out, even, offsets, types, WORLD);
}

static int in_partitions(int *in, int *out)
{
    MPI_Request requests[2];
    return MPI_Precv_init(out, 1, BLOCK, MPI_INT, previous, 0, WORLD, MPI_INFO_NULL, &requests[0]) ||
           MPI_Start(&requests[0]) || MPI_Barrier(WORLD) ||
           MPI_Psend_init(in, 4, BLOCK / 4, MPI_INT, next, 0, WORLD, MPI_INFO_NULL, &requests[1]) ||
           MPI_Start(&requests[1]) || MPI_Pready_range(0, 3, requests[1]) ||
           MPI_Wait(&requests[1], MPI_STATUS_IGNORE) || MPI_Wait(&requests[0], MPI_STATUS_IGNORE) ||
           MPI_Request_free(&requests[0]) || MPI_Request_free(&requests[1]);
}

static int after_a_cancel(int *in, int *out)
{
    MPI_Request request;
    MPI_Status status;
    int is_cancelled;
    return MPI_Isend(BLOCK_OF(in), next, 5, WORLD, &request) || MPI_Cancel(&request) || MPI_Wait(&request, &status) ||
           MPI_Test_cancelled(&status, &is_cancelled) || !is_cancelled || MPI_Barrier(WORLD) ||
           MPI_Sendrecv(in + 1, 1, MPI_INT, next, 5, BLOCK_OF(out), previous, 5, WORLD, &status);
}

static int make_call(int which, int *in, int *out)
{
    MPI_Request request;
    switch (which) {
    case 0: return MPI_Sendrecv(BLOCK_OF(in), next, 1, out, COUNT, MPI_INT, previous, 1, WORLD, MPI_STATUS_IGNORE);
    case 1:
        return THEN_WAIT(MPI_Irecv(BLOCK_OF(out), MPI_ANY_SOURCE, 2, WORLD, &request) ||
                         MPI_Send(BLOCK_OF(in), next, 2, WORLD));
    case 2: return MPI_Sendrecv_replace(BLOCK_OF(in), next, 3, previous, 3, WORLD, MPI_STATUS_IGNORE);
    case 3: return MPI_Bcast(BLOCK_OF(in), 1, WORLD);
    case 4: return MPI_Allreduce(in, BLOCK_OF(out), MPI_SUM, WORLD);
    case 5: return THEN_WAIT(MPI_Iallreduce(MPI_IN_PLACE, BLOCK_OF(in), MPI_MAX, WORLD, &request));
    case 6: return MPI_Reduce(in, BLOCK_OF(out), MPI_SUM, 1, WORLD);
    case 7: return MPI_Exscan(in, BLOCK_OF(out), MPI_SUM, WORLD);
    case 8: return MPI_Reduce_scatter_block(in, BLOCK_OF(out), MPI_SUM, WORLD);
    case 9: return MPI_Reduce_scatter(MPI_IN_PLACE, in, counts, MPI_INT, MPI_SUM, WORLD);
    case 10: return MPI_Allgather(MPI_IN_PLACE, 0, MPI_INT, BLOCK_OF(in), WORLD);
    case 11: return MPI_Gatherv(in, counts[rank], MPI_INT, out, counts, places, MPI_INT, 1, WORLD);
    case 12: return MPI_Scatterv(in, counts, places, MPI_INT, out, counts[rank], MPI_INT, 0, WORLD);
    case 13: return MPI_Scatter(BLOCK_OF(in), BLOCK_OF(rank ? out : MPI_IN_PLACE), 0, WORLD);
    case 14: return MPI_Alltoall(BLOCK_OF(in), BLOCK_OF(out), WORLD);
    case 15: return MPI_Alltoallv(MPI_IN_PLACE, NULL, NULL, MPI_INT, in, even, places, MPI_INT, WORLD);
    case 16: return MPI_Pack(BLOCK_OF(in), out, BYTES, &(int){8}, WORLD);
    case 17: return with_own_operator(in, out);
    case 18: return persistently(in, out);
    case 19: return buffered(in, out);
    case 20: return by_pairs(in, out);
    case 21: return in_partitions(in, out);
    case 22: return after_a_cancel(in, out);
    default: return -1;
    }
}

static void refuse_gaps(int *on_device)
{
    MPI_Datatype gapped;
    char text[MPI_MAX_ERROR_STRING];
    int class, length;
    MPI_Type_vector(2, 1, 2, MPI_INT, &gapped);
    MPI_Type_commit(&gapped);
    int errors[] = {MPI_Send(on_device, 1, gapped, next, 0, WORLD), MPI_Bcast(on_device, 1, gapped, 0, WORLD),
                    MPI_Sendrecv_replace(on_device, 1, gapped, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE)};
    for (size_t i = 0; i < LENGTH(errors); i++)
        CHECK(!MPI_Error_class(errors[i], &class) && class == MPI_ERR_BUFFER);
    CHECK(!MPI_Error_string(errors[LENGTH(errors) - 1], text, &length) && strstr(text, "must be contiguous"));
    MPI_Type_free(&gapped);
}

/* A rank's buffer has its own block, and then one that each kind of call receives from the previous rank. */
static void pass_messages(tutti_device device)
{
    enum { LONG = 200000, KINDS = 4 };
    static int blocks[1 + KINDS][LONG];
    int(*memory)[LONG], count;
    MPI_Request requests[2];
    MPI_Message message;
    MPI_Status status;
    for (int i = 0; i < LONG; i++)
        blocks[0][i] = i + rank;
    OK(tutti_device_alloc(device, sizeof blocks, (void **)&memory));
    OK(tutti_device_copy(device, memory, blocks, sizeof blocks));

    CHECK(!MPI_Sendrecv(memory, LONG, MPI_INT, next, 1, memory[1], LONG, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &status));
    CHECK(status.MPI_SOURCE == previous);

    CHECK(!MPI_Isend(memory, LONG, MPI_INT, next, 2, WORLD, requests));
    CHECK(!MPI_Mprobe(previous, MPI_ANY_TAG, WORLD, &message, &status) && status.MPI_TAG == 2);
    CHECK(!MPI_Mrecv(memory[2], LONG, MPI_INT, &message, &status) && !MPI_Wait(requests, MPI_STATUS_IGNORE));

    CHECK(!MPI_Recv_init(memory[3], LONG, MPI_INT, previous, 3, WORLD, &requests[0]));
    CHECK(!MPI_Ssend_init(memory, 10, MPI_INT, next, 3, WORLD, &requests[1]));
    for (int turn = 0; turn < 2; turn++) {
        CHECK(!MPI_Startall(2, requests) && !MPI_Wait(&requests[0], &status) &&
              !MPI_Wait(&requests[1], MPI_STATUS_IGNORE));
        CHECK(!MPI_Get_count(&status, MPI_INT, &count) && count == 10);
    }
    CHECK(!MPI_Request_free(&requests[0]) && !MPI_Request_free(&requests[1]));

    int class;
    CHECK(!MPI_Isend(memory, LONG, MPI_INT, next, 4, WORLD, requests));
    CHECK(!MPI_Error_class(MPI_Recv(memory[4], LONG / 2, MPI_INT, previous, 4, WORLD, &status), &class));
    CHECK(class == MPI_ERR_TRUNCATE && !MPI_Wait(requests, MPI_STATUS_IGNORE));

    OK(tutti_device_copy(device, blocks, memory, sizeof blocks));
    const int lengths[KINDS] = {LONG, LONG, 10, LONG / 2};
    for (int kind = 0; kind < KINDS; kind++)
        for (int i = 0; i < LONG; i++)
            CHECK(blocks[1 + kind][i] == (i < lengths[kind] ? i + previous : 0));
    OK(tutti_device_free(device, memory));
    if (rank == 0)
        printf("%zu\n", sizeof blocks);
}

static void *open_later(void *gate)
{
    sleep_for(0.3 * (rank + 1));
    *(_Atomic uint64_t *)gate = 1;
    return NULL;
}

/* The default stream has yet to read the receive's buffer, and to fill the send's. */
static void follow_the_default_stream(tutti_device device)
{
    int values[2] = {rank + 1, 0}, *memory;
    pthread_t opener;
    OK(tutti_device_alloc(device, sizeof values, (void **)&memory));
    OK(tutti_device_copy(device, memory, values, sizeof values));
    gpu_select(device.index);
    void *gate = gpu_pinned(sizeof(uint64_t));
    gpu_hold(NULL, gate);
    gpu_copy(NULL, &memory[1], memory, sizeof *memory);
    CHECK(!pthread_create(&opener, NULL, open_later, gate));
    CHECK(!MPI_Sendrecv(&memory[1], 1, MPI_INT, next, 0, memory, 1, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE));
    CHECK(!pthread_join(opener, NULL));
    gpu_unpin(gate);
    OK(tutti_device_copy(device, values, memory, sizeof values));
    CHECK(values[0] == previous + 1 && values[1] == rank + 1);
    OK(tutti_device_free(device, memory));
}

int main(int argc, char **argv)
{
    static int expected[2][COUNT], got[2][COUNT];
    int *memory;
    MPI_Init(&argc, &argv);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(size > 1 && size <= MOST_RANKS);
    next = (rank + 1) % size;
    previous = (rank + size - 1) % size;
    for (int peer = 0; peer < size; peer++) {
        even[peer] = BLOCK;
        counts[peer] = BLOCK - 7 * peer;
        places[peer] = (size - 1 - peer) * (BLOCK + 5) + 3;
    }
    CHECK(!make_call(4, expected[0], expected[1]));
    CHECK(cuDeviceGetCount(&(int){0}) == CUDA_ERROR_NOT_INITIALIZED); /* looking at a buffer starts no driver */

    tutti_device device = device_from("cuda:0,cuda:1", rank);
    if (argc > 1) {
        (strcmp(argv[1], "messages") ? follow_the_default_stream : pass_messages)(device);
        return MPI_Finalize();
    }
    OK(tutti_device_alloc(device, sizeof got, (void **)&memory));
    for (int which = 0, error; which < 21; which++) {
        set_context("rank %d, call %d", rank, which);
        for (int i = 0; i < 2 * COUNT; i++)
            got[i / COUNT][i % COUNT] = expected[i / COUNT][i % COUNT] = (int)(i * 31 + rank * 1009) % 10007;
        OK(tutti_device_copy(device, memory, got, sizeof got));
        int *out = rank % 2 ? got[1] : memory + COUNT;
        if ((error = make_call(which, expected[0], expected[1])) || (error = make_call(which, memory, out)))
            fail("error %d", error);
        OK(tutti_device_copy(device, got, memory, rank % 2 ? BYTES : sizeof got));
        CHECK(!memcmp(got, expected, sizeof got));
    }
    refuse_gaps(memory);
    OK(tutti_device_free(device, memory));
    return MPI_Finalize();
}
