/* What tutti.h promises beyond the results that the property test checks. */
#include "scenarios.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

void scenario_sum(tutti_comm *world)
{
    for (size_t count = 1; count <= 64 * KIB; count *= 16)
        check_sum(world, count);
}

#define CHECK_STATUS(status, text) CHECK(!strcmp(tutti_status_text(status), text));
#define CHECK_TYPE(type, name, bytes) CHECK(!strcmp(tutti_type_name(type), name) && tutti_type_size(type) == (bytes));
#define CHECK_OP(op, name) CHECK(!strcmp(tutti_op_name(op), name));

void scenario_names(void)
{
    CHECK(!strcmp(tutti_last_error(), ""));
    TUTTI_STATUSES(CHECK_STATUS)
    TUTTI_TYPES(CHECK_TYPE)
    TUTTI_OPS(CHECK_OP)
    CHECK(tutti_status_text(-1) && tutti_status_text(1000));
    CHECK(!tutti_type_name(TUTTI_TYPE_COUNT) && !tutti_type_name(-1) && !tutti_op_name(-1));
    CHECK(!tutti_type_size(TUTTI_TYPE_COUNT) && !tutti_type_size(-1) && !tutti_op_name(TUTTI_OP_COUNT));
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", TUTTI_VERSION_MAJOR, TUTTI_VERSION_MINOR, TUTTI_VERSION_PATCH);
    CHECK(!strcmp(tutti_version(), version));
}

/* Each rank in turn comes late, and nobody may leave before it has come. */
void scenario_barrier(tutti_comm *world)
{
    for (int late = 0; late < tutti_comm_size(world); late++) {
        if (tutti_comm_rank(world) == late)
            sleep_for(0.02);
        double came = now();
        OK(tutti_barrier(world, NULL));
        double left = now();
        OK(tutti_allreduce(world, &came, &came, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
        CHECK(left >= came);
    }
}

/* The limit of a wait leaves the operation pending; that of a communicator fails it. */
void scenario_time_limits(tutti_comm *world)
{
    tutti_comm *parent, *child;
    OK(tutti_comm_dup(world, &parent, NULL));
    tutti_request *request = NULL;
    OK(tutti_wait(request));
    OK(tutti_test(request));
    bool first = tutti_comm_rank(world) == 0;
    if (first) {
        OK(tutti_barrier(parent, &request));
        OK(tutti_cancel(request));
        EXPECT(tutti_test(request), TUTTI_PENDING);
        double start = now();
        EXPECT(tutti_wait_for(request, 0.05), TUTTI_PENDING);
        EXPECT(tutti_probe(parent, TUTTI_ANY_SOURCE, 0, 0.05, &(tutti_envelope){0}), TUTTI_PENDING);
        CHECK(now() - start >= 0.1);
    }
    OK(tutti_barrier(world, NULL));
    OK(first ? tutti_wait(request) : tutti_barrier(parent, NULL));

    OK(tutti_comm_dup(parent, &child, NULL));
    if (first) {
        OK(tutti_comm_set_name(child, "impatient"));
        OK(tutti_comm_set_timeout(child, 0.2));
        double start = now();
        EXPECT(tutti_barrier(child, NULL), TUTTI_ERR_TIMEOUT);
        CHECK(now() - start >= 0.2 && strstr(tutti_last_error(), "impatient"));
        EXPECT(tutti_comm_status(child), TUTTI_ERR_TIMEOUT);
        EXPECT(tutti_barrier(child, NULL), TUTTI_ERR_TIMEOUT);
    }
    check_sum(parent, 10);
    OK(tutti_comm_destroy(child));
    OK(tutti_comm_destroy(parent));
}

static tutti_id share_id(tutti_comm *world, int host)
{
    tutti_id id;
    if (tutti_comm_rank(world) == host)
        OK(tutti_id_create(&id));
    OK(tutti_broadcast(world, &id, &id, sizeof id, TUTTI_UINT8, host, NULL));
    return id;
}

static void check_and_destroy(tutti_comm *comm, int rank, int size)
{
    OK(tutti_comm_status(comm));
    CHECK(tutti_comm_rank(comm) == rank && tutti_comm_size(comm) == size);
    scenario_sum(comm);
    OK(tutti_comm_destroy(comm));
}

void scenario_ids(tutti_comm *world)
{
    int rank = tutti_comm_rank(world), size = tutti_comm_size(world), mirrored = size - 1 - rank;
    tutti_comm *comm, *pair[2];
    tutti_request *request;

    tutti_id id = share_id(world, 0);
    OK(tutti_comm_init(&comm, &id, mirrored, size, NULL));
    check_and_destroy(comm, mirrored, size);

    /* The bootstrap root is not a member. */
    if (size > 1)
        id = share_id(world, size - 1);
    if (rank < size - 1) {
        OK(tutti_comm_init(&comm, &id, rank, size - 1, &request));
        OK(tutti_comm_set_name(comm, "pending"));
        OK(tutti_wait(request));
        check_and_destroy(comm, rank, size - 1);
    }

    /* Each thread drives two ranks, which are not adjacent. */
    id = share_id(world, 0);
    int32_t sums[] = {rank, rank + size};
    OK(tutti_group_start());
    for (int i = 0; i < 2; i++)
        OK(tutti_comm_init(&pair[i], &id, rank + i * size, 2 * size, NULL));
    OK(tutti_group_end(NULL));
    OK(tutti_group_start());
    for (int i = 0; i < 2; i++)
        OK(tutti_allreduce(pair[i], &sums[i], &sums[i], 1, TUTTI_INT32, TUTTI_SUM, NULL));
    OK(tutti_group_end(NULL));
    for (int i = 0; i < 2; i++) {
        CHECK(sums[i] == size * (2 * size - 1));
        OK(tutti_comm_destroy(pair[i]));
    }
}

/* Rank 0 needs nothing from the others, so it may be gone before they come for its data. */
void scenario_sent_before_destroy(tutti_comm *world)
{
    tutti_comm *comm;
    OK(tutti_comm_dup(world, &comm, NULL));
    int rank = tutti_comm_rank(comm);
    if (rank)
        sleep_for(0.2);
    for (int32_t sent = 0; sent < 3; sent++) {
        int32_t got = -1;
        for (int peer = 1; rank == 0 && peer < tutti_comm_size(comm); peer++)
            OK(tutti_send(comm, &sent, 1, TUTTI_INT32, peer, 0, NULL));
        if (rank) {
            OK(tutti_recv(comm, &got, 1, TUTTI_INT32, 0, 0, NULL, NULL));
            CHECK(got == sent);
        }
        OK(tutti_broadcast(comm, &(int32_t){~sent}, &got, 1, TUTTI_INT32, 0, NULL));
        CHECK(got == ~sent);
    }
    OK(tutti_comm_destroy(comm));
}

void scenario_destroy_pending(tutti_comm *world)
{
    tutti_comm *comm;
    tutti_request *requests[3] = {0};
    OK(tutti_comm_dup(world, &comm, NULL));
    OK(tutti_barrier(world, NULL));
    if (tutti_comm_rank(world) == 0) {
        uint8_t *data = allocate(3, 8 * MIB);
        OK(tutti_allreduce(comm, data, data, 8 * MIB, TUTTI_UINT8, TUTTI_SUM, &requests[0]));
        OK(tutti_recv(comm, data + 8 * MIB, 8 * MIB, TUTTI_UINT8, 1, 0, NULL, &requests[1]));
        OK(tutti_send(comm, data + 16 * MIB, 8 * MIB, TUTTI_UINT8, 1, 0, &requests[2]));
        OK(tutti_comm_destroy(comm));
        comm = NULL;
        for (size_t i = 0; i < LENGTH(requests); i++)
            EXPECT(tutti_wait(requests[i]), TUTTI_ERR_ABORTED);
        free(data);
    }
    scenario_sum(world);
    OK(tutti_comm_destroy(comm));
}

struct worker {
    pthread_t thread;
    tutti_comm *world, *own;
    int tag;
    tutti_request *begun_elsewhere;
};

static void *work(void *argument)
{
    struct worker *worker = argument;
    int rank = tutti_comm_rank(worker->world), size = tutti_comm_size(worker->world);
    OK(tutti_wait(worker->begun_elsewhere));
    for (int32_t round = 0; round < 100; round++) {
        check_sum(worker->own, (size_t)1 << (round + worker->tag) % 18);
        int32_t got;
        tutti_request *request;
        OK(tutti_send(worker->world, &round, 1, TUTTI_INT32, (rank + 1) % size, worker->tag, &request));
        OK(tutti_recv(worker->world, &got, 1, TUTTI_INT32, TUTTI_ANY_SOURCE, worker->tag, NULL, NULL));
        OK(tutti_wait(request));
        CHECK(got == round);
    }
    OK(tutti_comm_destroy(worker->own));
    return NULL;
}

/* A rank's threads run collectives on communicators of their own, and share one for messages. */
void scenario_concurrent_threads(tutti_comm *world)
{
    struct worker workers[3];
    for (int i = 0; i < (int)LENGTH(workers); i++) {
        workers[i] = (struct worker){.world = world, .tag = i};
        OK(tutti_comm_dup(world, &workers[i].own, &workers[i].begun_elsewhere));
        CHECK(!pthread_create(&workers[i].thread, NULL, work, &workers[i]));
    }
    scenario_sum(world);
    for (size_t i = 0; i < LENGTH(workers); i++)
        CHECK(!pthread_join(workers[i].thread, NULL));
}

void scenario_many_communicators(tutti_comm *world)
{
    enum { COUNT = 3000 };
    tutti_comm *comms[COUNT];
    for (int i = 0; i < COUNT; i++) {
        OK(tutti_comm_dup(i % 2 ? comms[i / 2] : world, &comms[i], NULL));
        check_sum(comms[i], i % 64 ? 1 : 64 * KIB);
    }
    /* Every other one is replaced, so that new communicators get the slots of old ones. */
    for (int i = 0; i < COUNT; i += 2) {
        OK(tutti_comm_destroy(comms[i]));
        OK(tutti_comm_split(world, (tutti_comm_rank(world) + i / 2) % 3 / 2, 0, &comms[i], NULL));
    }
    for (int i = 0; i < COUNT; i++) {
        check_sum(comms[i], 1 + i);
        OK(tutti_comm_destroy(comms[i]));
    }
}

/* Rank 0 starts its operations and stays out of Tutti until rank 1 has finished them, and made the given file. */
void scenario_background(tutti_comm *world)
{
    enum { COUNT = 4 << 20 };
    int rank = tutti_comm_rank(world);
    CHECK(tutti_comm_size(world) == 2);
    int32_t(*data)[COUNT] = allocate(3, sizeof *data);
    for (int i = 0; i < COUNT; i++)
        data[0][i] = data[1][i] = i + rank;
    tutti_request *requests[3] = {0};
    OK(tutti_allreduce(world, data[0], data[0], COUNT, TUTTI_INT32, TUTTI_SUM, &requests[0]));
    OK(tutti_send(world, data[1], COUNT, TUTTI_INT32, !rank, 0, &requests[1]));
    OK(tutti_recv(world, data[2], COUNT, TUTTI_INT32, !rank, 0, NULL, &requests[2]));
    for (double deadline = now() + 15; rank == 0 && access(scenario_argument, F_OK);)
        CHECK(now() < deadline);
    for (size_t i = 0; i < LENGTH(requests); i++)
        OK(tutti_wait(requests[i]));
    if (rank == 1)
        CHECK(!close(creat(scenario_argument, 0600)));
    for (int i = 0; i < COUNT; i++)
        CHECK(data[0][i] == 2 * i + 1 && data[2][i] == i + !rank);
    free(data);
}

enum { CACHE_RANKS = 16 };

/* Rank 1 sends its number of the call to the first `count` of `peers`. */
static void check_sparse(tutti_comm **comms, tutti_pattern pattern, const int peers[2], int count)
{
    static int number;
    int received[CACHE_RANKS] = {0};
    tutti_block sends[2] = {{peers[0], &number, sizeof number, NULL}, {peers[1], &number, sizeof number, NULL}};
    tutti_block recvs[CACHE_RANKS];
    number++;
    OK(tutti_group_start());
    for (int rank = 0; rank < CACHE_RANKS; rank++) {
        recvs[rank] = (tutti_block){1, &received[rank], sizeof number, NULL};
        OK(tutti_sparse(comms[rank], pattern, sends, rank == 1 ? count : 0, &recvs[rank],
                        rank == peers[0] || (count == 2 && rank == peers[1]), NULL));
    }
    OK(tutti_group_end(NULL));
    CHECK(received[peers[0]] == number && received[peers[count - 1]] == number);
}

static void add_bytes(const void *left, void *right, size_t count, void *operand_bytes)
{
    for (size_t i = 0; i < count * *(size_t *)operand_bytes; i++)
        ((uint8_t *)right)[i] += ((const uint8_t *)left)[i];
}

/* Reduces 12 MiB to rank 0, or to both ranks. */
static void check_long_operands(tutti_comm **pair, size_t operand_bytes, bool to_all)
{
    const size_t bytes = 12 * MIB;
    uint8_t *in = memset(allocate(bytes, 1), 1, bytes), *out = allocate(bytes, 2);
    tutti_op op;
    OK(tutti_op_create(&op, add_bytes, &operand_bytes, operand_bytes, true));
    OK(tutti_group_start());
    for (int rank = 0; rank < 2; rank++)
        OK(to_all ? tutti_allreduce(pair[rank], in, out + rank * bytes, bytes, TUTTI_UINT8, op, NULL)
                  : tutti_reduce(pair[rank], in, out, bytes, TUTTI_UINT8, op, 0, NULL));
    OK(tutti_group_end(NULL));
    CHECK(out[0] == 2 && out[2 * bytes - 1] == (to_all ? 2 : 0));
    OK(tutti_op_destroy(op));
    free(in);
    free(out);
}

/* Calls that differ in two small numbers at once, which a weak hash confuses, must not share a plan. */
void scenario_plan_cache(void)
{
    tutti_comm *comms[CACHE_RANKS + 2], **pair = comms + CACHE_RANKS;
    OK(tutti_comm_init_all(comms, CACHE_RANKS));
    OK(tutti_comm_init_all(pair, 2));
    for (int peer = 2; peer < CACHE_RANKS; peer++) {
        check_sparse(comms, TUTTI_SPARSE_BROADCAST, (int[]){peer, 0}, 1);
        check_sparse(comms, TUTTI_SPARSE_BROADCAST, (int[]){peer, 0}, 2);
        check_sparse(comms, TUTTI_SPARSE_GATHER, (int[]){peer < 4 ? peer : peer ^ 3, 0}, 1);
    }
    check_long_operands(pair, 12 * MIB, false);
    check_long_operands(pair, 4 * MIB, true);
    for (size_t i = 0; i < LENGTH(comms); i++)
        OK(tutti_comm_destroy(comms[i]));
}

static void ignore_plan(const tutti_plan *plan, void *context)
{
    (void)plan, (void)context;
}

/* A query reads the settings anew, but a running engine keeps its own. */
void scenario_log_is_kept(void)
{
    tutti_comm *comm;
    OK(tutti_comm_init_all(&comm, 1));
    CHECK(!setenv("TUTTI_DEBUG", "none", true));
    OK(tutti_plan_each(&(tutti_cluster){.hosts = 2, .host_ranks = 1}, "allreduce", 8, ignore_plan, NULL));
    tutti_warn("still here");
    OK(tutti_comm_destroy(comm));
}

void scenario_early_log(void)
{
    tutti_inform("a fact");
    tutti_warn("a worry");
}
