/* Making and ending communicators, and their failures. */
#include "suite.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

enum { EACH = 3 }; /* ranks that one thread drives */

static ncclComm_t copy_of_world(void)
{
    ncclComm_t comm;
    OK(ncclCommSplit(world, 0, 0, &comm, NULL));
    return comm;
}

static ncclResult_t sum_one(ncclComm_t comm)
{
    int value = 1;
    return ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL);
}

static void use_and_destroy_together(ncclComm_t comms[EACH], int ranks)
{
    int values[EACH];
    OK(ncclGroupStart());
    for (int i = 0; i < EACH; i++) {
        values[i] = 1;
        OK(ncclAllReduce(&values[i], &values[i], 1, ncclInt, ncclSum, comms[i], NULL));
        OK(ncclCommFinalize(comms[i]));
        OK(ncclCommDestroy(comms[i]));
    }
    OK(ncclGroupEnd());
    for (int i = 0; i < EACH; i++)
        CHECK(values[i] == ranks);
}

void test_one_thread(void)
{
    ncclComm_t comms[EACH], children[EACH];
    int device = -1;
    OK(ncclCommInitAll(comms, EACH, (int[]){5, 3, 4}));
    CHECK(ncclCommCuDevice(comms[1], &device) == ncclSuccess && device == 3);
    use_and_destroy_together(comms, EACH);

    ncclUniqueId id = shared_id(1);
    OK(ncclGroupStart());
    for (int i = 0; i < EACH; i++)
        OK(ncclCommInitRank(&comms[i], EACH * size, id, rank * EACH + i));
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int i = 0; i < EACH; i++)
        OK(ncclCommSplit(comms[i], i, 0, &children[i], NULL));
    OK(ncclGroupEnd());
    use_and_destroy_together(children, size);
    use_and_destroy_together(comms, EACH * size);
}

/* The config ends where its allocation does, and what it must not be read for is junk. */
static void init_with_old_config(size_t bytes, unsigned version, size_t sound_bytes)
{
    ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    fresh.size = bytes;
    fresh.version = version;
    void *config = malloc(bytes);
    CHECK(config);
    memcpy(memset(config, 0x81, bytes), &fresh, sound_bytes);
    ncclComm_t comm;
    OK(ncclCommInitRankConfig(&comm, size, shared_id(0), rank, config));
    check_comm(comm, rank, size);
    OK(ncclCommDestroy(comm));
    free(config);
}

void test_configs(void)
{
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 2;
    FAILS(ncclCommSplit(world, 0, 0, &comm, &config), ncclInvalidArgument, "config.blocking is 2");
    config.blocking = 1, config.minCTAs = 4, config.maxCTAs = 2;
    FAILS(ncclCommSplit(world, 0, 0, &comm, &config), ncclInvalidArgument, "config.maxCTAs is 2");
    config.magic = 0;
    FAILS(ncclCommSplit(world, 0, 0, &comm, &config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");

    size_t to_name = offsetof(ncclConfig_t, commName);
    init_with_old_config(to_name, NCCL_VERSION_CODE, to_name);
    init_with_old_config(sizeof config + 64, 29900, sizeof config);
    if (NCCL_MINOR >= 14) { /* the version counts too */
        init_with_old_config(24, 21403, offsetof(ncclConfig_t, cgaClusterSize));
        init_with_old_config(sizeof config, 22605, to_name);
    }
}

void test_nonblocking(void)
{
    ncclComm_t comm = NULL, child;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclUniqueId id = shared_id(0);
    int count;
    if (rank == 0) { /* the others have not joined yet */
        ncclResult_t state;
        CHECK(ncclCommInitRankConfig(&comm, size, id, rank, &config) == ncclInProgress);
        CHECK(ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress);
        FAILS(sum_one(comm), ncclInvalidArgument, "in progress");
        FAILS(ncclCommCount(comm, &count), ncclInvalidArgument, "in progress");
        FAILS(ncclCommDestroy(comm), ncclInvalidArgument, "in progress");
    }
    barrier();
    if (rank != 0)
        CHECK(ncclCommInitRankConfig(&comm, size, id, rank, &config) == ncclInProgress);
    OK(settle(comm));
    check_comm(comm, rank, size);

    CHECK(ncclCommSplit(comm, rank ? 0 : NCCL_SPLIT_NOCOLOR, 0, &child, NULL) == ncclInProgress);
    OK(settle(comm));
    if (rank) {
        check_comm(child, rank - 1, size - 1);
        CHECK(ncclCommFinalize(child) == ncclInProgress); /* it has its parent's config */
        OK(settle(child));
    }
    OK(ncclCommDestroy(child));

    ncclComm_t blocking;
    OK(ncclGroupStart());
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    OK(ncclCommSplit(world, 0, 0, &blocking, NULL));
    FAILS(ncclGroupEnd(), ncclInvalidArgument, "both blocking and nonblocking");
    OK(ncclCommDestroy(comm));

    ncclComm_t comms[EACH];
    id = shared_id(0);
    OK(ncclGroupStart());
    for (int i = 0; i < EACH; i++)
        OK(ncclCommInitRankConfig(&comms[i], EACH * size, id, rank * EACH + i, &config));
    CHECK(ncclGroupEnd() == ncclInProgress);
    for (int i = 0; i < EACH; i++)
        OK(settle(comms[i]));
    use_and_destroy_together(comms, EACH * size);

    OK(ncclGetUniqueId(&id)); /* for a bootstrap that no other rank joins */
    CHECK(ncclCommInitRankConfig(&comm, 2, id, 0, &config) == ncclInProgress);
    OK(ncclCommAbort(comm));
}

void test_scalable(void)
{
    ncclComm_t comm;
    ncclUniqueId ids[2];
    ids[0] = shared_id(1);
    ids[1] = shared_id(2);
    OK(ncclCommInitRankScalable(&comm, size, rank, 2, ids, NULL));
    check_comm(comm, rank, size);
    OK(ncclCommDestroy(comm));
    FAILS(ncclCommInitRank(&comm, 2, ids[1], rank % 2), ncclInvalidUsage, "the bootstrap is over");
    barrier();
}

void test_split(void)
{
    ncclComm_t comm;
    OK(ncclCommSplit(world, rank % 2, 7, &comm, NULL));
    check_comm(comm, rank / 2, (size + 1 - rank % 2) / 2);
    OK(ncclCommDestroy(comm));
    comm = world;
    OK(ncclCommSplit(world, rank ? INT_MAX : NCCL_SPLIT_NOCOLOR, -rank, &comm, NULL));
    CHECK(!comm == !rank);
    if (rank)
        check_comm(comm, size - 1 - rank, size - 1);
    OK(ncclCommDestroy(comm));
}

static void shrink_without_rank_1(ncclComm_t parent, int flags)
{
    ncclComm_t comm;
    if (rank == 1)
        return;
    OK(ncclCommShrink(parent, (int[]){1}, 1, &comm, NULL, flags));
    check_comm(comm, rank - (rank > 1), size - 1);
    OK(ncclCommDestroy(comm));
}

void test_shrink(void)
{
    ncclComm_t parent = copy_of_world();
    shrink_without_rank_1(parent, NCCL_SHRINK_DEFAULT);
    check_comm(parent, rank, size);
    barrier();
    shrink_without_rank_1(parent, NCCL_SHRINK_ABORT);
    if (rank != 1) {
        FAILS(sum_one(parent), ncclInvalidUsage, "aborted by a shrink");
        OK(ncclCommFinalize(parent));
    }
    OK(ncclCommDestroy(parent));
}

void test_grow(void)
{
    ncclComm_t parent, comm;
    ncclUniqueId id;
    OK(ncclCommSplit(world, rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &parent, NULL));
    if (rank == 0)
        OK(ncclCommGetUniqueId(parent, &id));
    OK(ncclBcast(&id, sizeof id, ncclChar, 0, world, NULL));
    OK(ncclCommGrow(parent, size, rank == 1 ? NULL : &id, parent ? -1 : rank, &comm, NULL));
    check_comm(comm, rank, size);
    OK(ncclCommDestroy(comm));
    OK(ncclCommDestroy(parent));
}

void test_revoke(void)
{
    ncclComm_t parent = copy_of_world(), comm;
    barrier();
    OK(ncclCommRevoke(parent, NCCL_REVOKE_DEFAULT));
    OK(settle(parent));
    FAILS(sum_one(parent), ncclInvalidUsage, "has been revoked");
    FAILS(ncclCommRevoke(parent, NCCL_REVOKE_DEFAULT), ncclInvalidArgument, "has been revoked");
    FAILS(ncclCommFinalize(parent), ncclInvalidArgument, "has been revoked");
    OK(ncclCommSplit(parent, 0, 0, &comm, NULL));
    check_comm(comm, rank, size);
    OK(ncclCommDestroy(comm));
    shrink_without_rank_1(parent, NCCL_SHRINK_DEFAULT);
    OK(ncclCommDestroy(parent));
}

void test_endings(void)
{
    OK(ncclCommFinalize(NULL));
    OK(ncclCommDestroy(NULL));
    OK(ncclCommAbort(NULL));
    OK(ncclCommRevoke(NULL, NCCL_REVOKE_DEFAULT));
    ncclComm_t comm = copy_of_world();
    OK(ncclCommFinalize(comm));
    FAILS(ncclCommFinalize(comm), ncclInvalidArgument, "has been finalized");
    FAILS(sum_one(comm), ncclInvalidUsage, "has been finalized");
    OK(ncclCommDestroy(comm));

    for (int i = 0; i < 10; i++) { /* an abort after the last operation does not fail a slower rank's */
        comm = copy_of_world();
        check_comm(comm, rank, size);
        OK(ncclCommAbort(comm));
    }
}

void test_mismatch(void)
{
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "gradients";
    int values[2] = {0};
    OK(ncclCommSplit(world, 0, 0, &comm, &config));
    barrier();
    FAILS(ncclAllReduce(values, values, rank == 1 ? 2 : 1, ncclInt, ncclSum, comm, NULL), ncclInvalidUsage, "rank 1");
    FAILS(settle(comm), ncclInvalidUsage, "gradients");
    barrier();
    OK(ncclCommAbort(comm));
}

/* Its messages tell the other ranks that it has begun to wait. */
static void *wait_in_group(void *comm)
{
    int value = 0, sum;
    OK(ncclGroupStart());
    OK(ncclAllReduce(&value, &sum, 1, ncclInt, ncclSum, comm, NULL));
    for (int peer = 1; peer < size; peer++)
        OK(ncclSend(&value, 1, ncclInt, peer, comm, NULL));
    FAILS(ncclGroupEnd(), ncclRemoteError, "rank 0");
    return NULL;
}

void test_aborts(void)
{
    ncclComm_t comm = copy_of_world(); /* rank 0 aborts it with nothing pending */
    barrier();
    if (rank != 0)
        FAILS(sum_one(comm), ncclRemoteError, "rank 0");
    OK(ncclCommAbort(comm));

    comm = copy_of_world(); /* and now as a watchdog does, while another thread waits */
    barrier();
    if (rank == 0) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, wait_in_group, comm) == 0);
        for (int value = 0, peer = 1; peer < size; peer++)
            OK(ncclRecv(&value, 1, ncclInt, peer, world, NULL));
        OK(ncclCommAbort(comm));
        CHECK(pthread_join(thread, NULL) == 0);
    } else {
        int value;
        OK(ncclRecv(&value, 1, ncclInt, 0, comm, NULL));
        OK(ncclSend(&value, 1, ncclInt, 0, world, NULL));
        FAILS(ncclRecv(&value, 1, ncclInt, 0, comm, NULL), ncclRemoteError, "rank 0");
        OK(ncclCommAbort(comm));
    }
    barrier();
}

/* The last rank stops itself, so it acknowledges nothing that the others send it before they abort. */
void test_stopped(void)
{
    int value = 0;
    for (int peer = 0; peer < size - 1; peer++) { /* an eager send needs a connection */
        if (rank == size - 1)
            OK(ncclSend(&value, 1, ncclInt, peer, world, NULL));
        else if (rank == peer)
            OK(ncclRecv(&value, 1, ncclInt, size - 1, world, NULL));
    }
    if (rank == size - 1)
        raise(SIGSTOP);
    usleep(300000);
    OK(ncclSend(&value, 1, ncclInt, size - 1, world, NULL));
    time_t start = time(NULL);
    OK(ncclCommAbort(world));
    CHECK(time(NULL) - start <= 2);
    world = NULL;
}

void test_loss(void)
{
    if (rank == 1)
        _exit(0);
    FAILS(sum_one(world), ncclRemoteError, "rank 1");
    FAILS(settle(world), ncclRemoteError, "rank 1");
    shrink_without_rank_1(world, NCCL_SHRINK_ABORT);
}
