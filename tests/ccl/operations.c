/* Collectives, messages and groups. */
#include "suite.h"

#include <pthread.h>

/* Element i of the block that one rank has for another. */
static int element(int from, int to, size_t i)
{
    return from * 1000003 + to * 1009 + (int)i;
}

static void fill(int *block, size_t count, int from, int to)
{
    for (size_t i = 0; i < count; i++)
        block[i] = element(from, to, i);
}

static void check_block(const int *block, size_t count, int from, int to)
{
    for (size_t i = 0; i < count; i++)
        CHECK(block[i] == element(from, to, i));
}

static void check_sum(const int *block, size_t count, int to)
{
    for (size_t i = 0; i < count; i++)
        CHECK(block[i] == size * element(0, to, i) + element(size * (size - 1) / 2, 0, 0));
}

/* `all` has a block for each rank, and `one` is a buffer of one block or, in place, this rank's of `all`. */
static void run_collectives(int *all, int *one, size_t count, int root)
{
    int *own = all + (size_t)rank * count;
    fill(own, count, rank, 0);
    OK(ncclAllReduce(own, one, count, ncclInt, ncclSum, world, NULL));
    check_sum(one, count, 0);

    fill(own, count, rank, 1);
    OK(ncclReduce(own, rank == root ? one : NULL, count, ncclInt, ncclSum, root, world, NULL));
    if (rank == root)
        check_sum(one, count, 1);

    fill(own, count, rank, 2);
    OK(ncclBroadcast(rank == root ? own : NULL, one, count, ncclInt, root, world, NULL));
    check_block(one, count, root, 2);

    fill(one, count, rank, 3);
    OK(ncclBcast(one, count, ncclInt, root, world, NULL));
    check_block(one, count, root, 3);

    fill(one, count, rank, 4);
    OK(ncclAllGather(one, all, count, ncclInt, world, NULL));
    for (int peer = 0; peer < size; peer++)
        check_block(all + (size_t)peer * count, count, peer, 4);

    fill(one, count, rank, 5);
    OK(ncclGather(one, rank == root ? all : NULL, count, ncclInt, root, world, NULL));
    for (int peer = 0; peer < size && rank == root; peer++)
        check_block(all + (size_t)peer * count, count, peer, 5);

    for (int peer = 0; peer < size; peer++)
        fill(all + (size_t)peer * count, count, rank, peer);
    OK(ncclScatter(rank == root ? all : NULL, one, count, ncclInt, root, world, NULL));
    check_block(one, count, root, rank);

    fill(own, count, rank, rank);
    OK(ncclReduceScatter(all, one, count, ncclInt, ncclSum, world, NULL));
    check_sum(one, count, rank);
}

void test_collectives(void)
{
    for (size_t count = 1; count < 200000; count = count * 50 + 3) {
        int *all = calloc((size_t)size * count, sizeof(int)), *other = calloc((size_t)size * count, sizeof(int));
        CHECK(all && other);
        run_collectives(all, other, count, 0);
        run_collectives(all, all + (size_t)rank * count, count, size - 1);
        for (int peer = 0; peer < size; peer++)
            fill(all + (size_t)peer * count, count, rank, peer);
        OK(ncclAlltoAll(all, other, count, ncclInt, world, NULL));
        for (int peer = 0; peer < size; peer++)
            check_block(other + (size_t)peer * count, count, peer, rank);
        free(all);
        free(other);
    }
    if (rank == 1) { /* no elements, so no other rank is needed */
        OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, world, NULL));
        OK(ncclReduce(NULL, NULL, 0, ncclInt, ncclSum, 0, world, NULL));
        OK(ncclReduceScatter(NULL, NULL, 0, ncclInt, ncclSum, world, NULL));
        OK(ncclBcast(NULL, 0, ncclInt, 0, world, NULL));
        OK(ncclAllGather(NULL, NULL, 0, ncclInt, world, NULL));
        OK(ncclAlltoAll(NULL, NULL, 0, ncclInt, world, NULL));
        OK(ncclGather(NULL, NULL, 0, ncclInt, 0, world, NULL));
        OK(ncclScatter(NULL, NULL, 0, ncclInt, 0, world, NULL));
    }
    barrier();
}

/* The reduction of one element over the first two ranks, as its bits. The byte after it must stay as it is. */
static uint64_t reduce_pair(ncclComm_t pair, ncclDataType_t type, size_t bytes, ncclRedOp_t op, uint64_t first,
                            uint64_t second)
{
    uint64_t input[2] = {rank == 0 ? first : second}, bits = 0;
    unsigned char output[9];
    memset(output, 0xee, sizeof output);
    OK(ncclAllReduce(input, output, 1, type, op, pair, NULL));
    CHECK(output[bytes] == 0xee);
    memcpy(&bits, output, bytes);
    return bits;
}

void test_types(void)
{
    /* Each type's bits for 2, 4, 3, 6, 8 and -2. */
    static const struct {
        ncclDataType_t type;
        bool is_signed;
        size_t bytes;
        uint64_t two, four, three, six, eight, minus_two;
    } types[] = {
        {ncclInt8, true, 1, 2, 4, 3, 6, 8, 0xfe},
        {ncclUint8, false, 1, 2, 4, 3, 6, 8, 0xfe},
        {ncclInt32, true, 4, 2, 4, 3, 6, 8, 0xfffffffe},
        {ncclUint32, false, 4, 2, 4, 3, 6, 8, 0xfffffffe},
        {ncclInt64, true, 8, 2, 4, 3, 6, 8, UINT64_MAX - 1},
        {ncclUint64, false, 8, 2, 4, 3, 6, 8, UINT64_MAX - 1},
        {ncclFloat8e4m3, true, 1, 0x40, 0x48, 0x44, 0x4c, 0x50, 0xc0},
        {ncclFloat8e5m2, true, 1, 0x40, 0x44, 0x42, 0x46, 0x48, 0xc0},
        {ncclFloat16, true, 2, 0x4000, 0x4400, 0x4200, 0x4600, 0x4800, 0xc000},
        {ncclBfloat16, true, 2, 0x4000, 0x4080, 0x4040, 0x40c0, 0x4100, 0xc000},
        {ncclFloat32, true, 4, 0x40000000, 0x40800000, 0x40400000, 0x40c00000, 0x41000000, 0xc0000000},
        {ncclFloat64, true, 8, 0x4000ULL << 48, 0x4010ULL << 48, 0x4008ULL << 48, 0x4018ULL << 48, 0x4020ULL << 48,
         0xc000ULL << 48},
    };
    ncclComm_t pair;
    OK(ncclCommSplit(world, rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &pair, NULL));
    if (!pair)
        return;
    for (size_t i = 0; i < LENGTH(types); i++) {
#define REDUCED(op, second) reduce_pair(pair, types[i].type, types[i].bytes, op, types[i].two, types[i].second)
        CHECK(REDUCED(ncclSum, four) == types[i].six && REDUCED(ncclProd, four) == types[i].eight);
        CHECK(REDUCED(ncclAvg, four) == types[i].three && REDUCED(ncclMax, four) == types[i].four);
        CHECK(REDUCED(ncclMin, minus_two) == (types[i].is_signed ? types[i].minus_two : types[i].two));
    }
    CHECK(reduce_pair(pair, ncclInt8, 1, ncclAvg, 100, 101) == (uint8_t)-27); /* -55 / 2 */
    CHECK(reduce_pair(pair, ncclUint8, 1, ncclAvg, 200, 101) == 22);
    OK(ncclCommDestroy(pair));
}

void test_premul(void)
{
    float scalar = (float)rank + 1, value = 2, sum = 0, expected = (float)(size * (size + 1));
    ncclRedOp_t now, later;
    OK(ncclRedOpCreatePreMulSum(&now, &scalar, ncclFloat, ncclScalarHostImmediate, world));
    OK(ncclRedOpCreatePreMulSum(&later, &scalar, ncclFloat, ncclScalarDevice, world));
    scalar *= 3;
    CHECK(ncclAllReduce(&value, &sum, 1, ncclFloat, later, world, NULL) == ncclSuccess && sum == 3 * expected);
    FAILS(ncclAllReduce(&value, &sum, 1, ncclInt, now, world, NULL), ncclInvalidArgument, "scalar is float32");

    ncclComm_t other;
    OK(ncclCommSplit(world, 0, 0, &other, NULL));
    FAILS(ncclAllReduce(&value, &sum, 1, ncclFloat, now, other, NULL), ncclInvalidArgument, "for this communicator");
    FAILS(ncclRedOpDestroy(now, other), ncclInvalidArgument, "for this communicator");
    OK(ncclCommDestroy(other));

    OK(ncclGroupStart());
    OK(ncclAllReduce(&value, &sum, 1, ncclFloat, now, world, NULL));
    OK(ncclRedOpDestroy(now, world));
    CHECK(ncclGroupEnd() == ncclSuccess && sum == expected);
    FAILS(ncclAllReduce(&value, &sum, 1, ncclFloat, now, world, NULL), ncclInvalidArgument, "destroyed");
    FAILS(ncclRedOpDestroy(ncclSum, world), ncclInvalidArgument, "op 0");
    FAILS(ncclRedOpCreatePreMulSum(&now, NULL, ncclFloat, ncclScalarDevice, world), ncclInvalidArgument, "scalar");
}

void test_messages(void)
{
    enum { COUNT = 300000 }; /* too many to be sent before the receive starts */
    int *out = malloc((size_t)size * COUNT * sizeof(int)), *in = calloc((size_t)size * COUNT, sizeof(int));
    CHECK(out && in);
    OK(ncclGroupStart());
    for (int peer = 0; peer < size; peer++) {
        fill(out + peer * COUNT, COUNT, rank, peer);
        OK(ncclSend(out + peer * COUNT, COUNT, ncclInt, peer, world, NULL));
    }
    for (int peer = 0; peer < size; peer++)
        OK(ncclRecv(in + peer * COUNT, COUNT, ncclInt, peer, world, NULL));
    OK(ncclGroupEnd());
    for (int peer = 0; peer < size; peer++)
        check_block(in + peer * COUNT, COUNT, peer, rank);

    for (size_t count = 0; count < 6 && rank == 0; count++)
        OK(ncclSend(out, count, ncclInt, size - 1, world, NULL));
    if (rank == size - 1) {
        OK(ncclRecv(NULL, 0, ncclInt, 0, world, NULL));
        OK(ncclRecv(in, 1, ncclInt, 0, world, NULL));
        FAILS(ncclRecv(in, 1, ncclInt, 0, world, NULL), ncclInvalidUsage, "rank 0 sent 8 bytes");
        FAILS(ncclRecv(in, 9, ncclInt, 0, world, NULL), ncclInvalidUsage, "rank 0 sent 12 bytes");
        OK(ncclGroupStart());
        OK(ncclRecv(in, 9, ncclInt, 0, world, NULL));
        FAILS(ncclGroupEnd(), ncclInvalidUsage, "rank 0 sent 16 bytes");
        OK(ncclRecv(in, 5, ncclInt, 0, world, NULL));
        check_block(in, 5, 0, 0);
    }
    FAILS(ncclSend(out, 1, ncclInt, rank, world, NULL), ncclInvalidUsage, "needs its receive in the same group");
    FAILS(ncclRecv(in, 1, ncclInt, rank, world, NULL), ncclInvalidUsage, "needs its send in the same group");
    free(out);
    free(in);
}

static void *use_world(void *unused)
{
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");
    barrier();
    return unused;
}

void test_groups(void)
{
    int one = 1, sum = 0;
    OK(ncclGroupStart());
    OK(ncclGroupStart());
    OK(ncclAllReduce(&one, &sum, 1, ncclInt, ncclSum, world, NULL));
    CHECK(ncclGroupEnd() == ncclSuccess && sum == 0);
    pthread_t thread; /* which is in no group */
    CHECK(pthread_create(&thread, NULL, use_world, NULL) == 0 && pthread_join(thread, NULL) == 0 && sum == 0);
    CHECK(ncclGroupEnd() == ncclSuccess && sum == size);

    if (rank == 0) { /* had any of these started, the barrier would find the ranks out of step */
        ncclComm_t child;
        OK(ncclGroupStart());
        OK(ncclAllReduce(&one, &sum, 1, ncclInt, ncclMax, world, NULL));
        OK(ncclCommSplit(world, 0, 0, &child, NULL));
        FAILS(ncclSend(&one, 1, ncclInt, size, world, NULL), ncclInvalidArgument, "peer is");
        OK(ncclSend(&one, 1, ncclInt, 1, world, NULL));
        FAILS(ncclGroupEnd(), ncclInvalidArgument, "peer is");
        CHECK(sum == size && !child);
    }
    OK(ncclGroupStart());
    OK(ncclGroupEnd());
    barrier();
}

static float simulate(size_t count, int calls, bool sends)
{
    static float unused[1 << 20];
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    for (int i = 0; i < calls; i++)
        OK(sends ? ncclSend(unused, count, ncclFloat, 0, world, NULL)
                 : ncclAllReduce(unused, unused, count, ncclFloat, ncclSum, world, NULL));
    OK(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

void test_simulation(void)
{
    if (rank == size - 1) {
        float large = simulate(1 << 20, 1, false);
        CHECK(simulate(1, 0, false) == 0 && simulate(1, 1, false) > 0 && simulate(1, 1, false) < large / 10);
        CHECK(large > 20 && large < 1e6 && simulate(1 << 20, 2, false) == 2 * large);
        CHECK(simulate(1, 1, true) > 0 && simulate(1 << 20, 1, true) > 10 * simulate(1, 1, true));
        OK(ncclGroupStart());
        FAILS(ncclGroupSimulateEnd(&(ncclSimInfo_t){0}), ncclInvalidArgument, "NCCL_SIM_INFO_INITIALIZER");
        FAILS(ncclGroupSimulateEnd(&(ncclSimInfo_t)NCCL_SIM_INFO_INITIALIZER), ncclInvalidUsage, "no group");
    }
    barrier();
}

void test_refusals(void)
{
    int value = 0;
    ncclComm_t comm;
    ncclUniqueId junk = {{0}};
    FAILS(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, NULL, NULL), ncclInvalidArgument,
          "ncclAllReduce: comm is NULL");
    FAILS(ncclAllReduce(NULL, &value, 1, ncclInt, ncclSum, world, NULL), ncclInvalidArgument, "send is NULL");
    FAILS(ncclAllReduce(&value, &value, 1, ncclNumTypes, ncclSum, world, NULL), ncclInvalidArgument, "datatype is 12");
    FAILS(ncclAllReduce(&value, &value, 0, ncclInt, (ncclRedOp_t)-1, world, NULL), ncclInvalidArgument, "op -1");
    FAILS(ncclAllGather(&value, &value, SIZE_MAX / 2, ncclInt, world, NULL), ncclInvalidArgument, "count is");
    for (size_t count = 0; count < 2; count++)
        FAILS(ncclBcast(&value, count, ncclInt, size, world, NULL), ncclInvalidArgument, "root is");
    FAILS(ncclRecv(&value, 1, ncclInt, -1, world, NULL), ncclInvalidArgument, "peer is -1");
    FAILS(ncclCommCount(world, NULL), ncclInvalidArgument, "is NULL");
    FAILS(ncclCommGetAsyncError(world, NULL), ncclInvalidArgument, "asyncError is NULL");
    FAILS(ncclGetVersion(NULL), ncclInvalidArgument, "version is NULL");
    FAILS(ncclGetUniqueId(NULL), ncclInvalidArgument, "uniqueId is NULL");
    FAILS(ncclCommInitRank(NULL, 1, junk, 0), ncclInvalidArgument, "is NULL");
    FAILS(ncclCommInitRank(&comm, 1, junk, 0), ncclInvalidArgument, "128 bytes");
    FAILS(ncclCommInitRank(&comm, 0, junk, 0), ncclInvalidArgument, "size is 0");
    FAILS(ncclCommInitAll(&comm, -1, NULL), ncclInvalidArgument, "ndev is -1");
    FAILS(ncclCommInitAll(&comm, 1, (int[]){-1}), ncclInvalidArgument, "devlist[0] is -1");
    FAILS(ncclCommInitRankScalable(&comm, 1, 0, 0, &junk, NULL), ncclInvalidArgument, "nId is 0");
    FAILS(ncclCommSplit(world, -2, 0, &comm, NULL), ncclInvalidArgument, "color is -2");
    FAILS(ncclCommShrink(world, &rank, 1, &comm, NULL, NCCL_SHRINK_ABORT), ncclInvalidArgument, "the caller");
    FAILS(ncclCommShrink(world, &size, 1, &comm, NULL, 0), ncclInvalidArgument, "the ranks are 0 to");
    FAILS(ncclCommGrow(world, size, NULL, -1, &comm, NULL), ncclInvalidArgument, "more than the parent's");
    FAILS(ncclCommGrow(world, size + 1, NULL, 0, &comm, NULL), ncclInvalidArgument, "must pass -1");
    FAILS(ncclCommGrow(NULL, size + 1, NULL, size, &comm, NULL), ncclInvalidArgument, "id is NULL");
    FAILS(ncclCommRevoke(world, 1), ncclInvalidArgument, "revokeFlags is 1");
    FAILS(ncclSignal(0, 0, 0, 0, world, NULL), ncclInvalidUsage, "ncclSignal: Tutti does not support");
    for (int result = 0; result < ncclNumResults; result++)
        CHECK(strcmp(ncclGetErrorString(result), ncclGetErrorString(result + 1)) != 0);
    barrier();
}

void test_memory(void)
{
    enum { COUNT = 1 << 16 };
    void *memory, *handle, *forgotten;
    ncclWindow_t window = (ncclWindow_t)&window;
    OK(ncclMemAlloc(&memory, COUNT * sizeof(int)));
    CHECK((uintptr_t)memory % NCCL_WIN_REQUIRED_ALIGNMENT == 0);
    OK(ncclCommRegister(world, memory, COUNT * sizeof(int), &handle));
    OK(ncclCommRegister(world, &size, sizeof size, &forgotten));
    CHECK(ncclCommWindowRegister(world, memory, 4096, &window, NCCL_WIN_COLL_SYMMETRIC) == ncclSuccess && !window);
    fill(memory, COUNT, rank, 0);
    OK(ncclAllReduce(memory, memory, COUNT, ncclInt, ncclSum, world, NULL));
    check_sum(memory, COUNT, 0);
    OK(ncclCommWindowDeregister(world, window));
    OK(ncclCommDeregister(world, handle));
    FAILS(ncclCommDeregister(world, handle), ncclInvalidUsage, "not registered");
    OK(ncclMemFree(memory));
    FAILS(ncclMemFree(memory), ncclInvalidArgument, "has been freed");
    OK(ncclMemFree(NULL));
    FAILS(ncclMemAlloc(&memory, SIZE_MAX / 2), ncclSystemError, "cannot allocate");

    uint64_t is_suspended;
    OK(ncclCommSuspend(world, NCCL_SUSPEND_MEM));
    CHECK(ncclCommMemStats(world, ncclStatGpuMemSuspended, &is_suspended) == ncclSuccess && is_suspended);
    FAILS(ncclBcast(&is_suspended, 1, ncclInt, 0, world, NULL), ncclInvalidUsage, "is suspended");
    OK(ncclCommResume(world));
    FAILS(ncclCommResume(world), ncclInvalidUsage, "is not suspended");
    barrier();
}
