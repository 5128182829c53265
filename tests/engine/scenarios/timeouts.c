/* tutti_request_set_timeout(). Rank 0 gives the timeouts, and the others are late or never come. */
#include "scenarios.h"

#include <math.h>

enum operation { BARRIER, RECV, SEND, GROUP, DUP, SUBSET, AGREE, OPERATIONS };

static const double brief = 0.2, late = 0.7, ample = 30;

struct attempt {
    tutti_comm *comm, *child;
    tutti_request *request;
    unsigned long long flags;
    char byte;
};

/* A copy of the world, of which only rank 0 has the timeout. */
static struct attempt begin(tutti_comm *world, double timeout)
{
    struct attempt attempt = {0};
    OK(tutti_comm_dup(world, &attempt.comm, NULL));
    OK(tutti_barrier(world, NULL));
    OK(tutti_comm_set_timeout(attempt.comm, tutti_comm_rank(world) == 0 ? timeout : 0));
    return attempt;
}

static void end(tutti_comm *world, struct attempt *attempt)
{
    OK(tutti_barrier(world, NULL));
    OK(tutti_comm_destroy(attempt->child));
    OK(tutti_comm_destroy(attempt->comm));
}

/* Messages and the subset are between ranks 0 and 1. */
static void start(struct attempt *attempt, enum operation operation)
{
    tutti_comm *comm = attempt->comm;
    tutti_request **request = &attempt->request;
    int rank = tutti_comm_rank(comm);
    set_context("operation %d", operation);
    if (operation == BARRIER) {
        OK(tutti_barrier(comm, request));
    } else if (operation == GROUP) {
        OK(tutti_group_start());
        OK(tutti_barrier(comm, NULL));
        OK(tutti_barrier(comm, NULL));
        OK(tutti_group_end(request));
    } else if (operation == DUP) {
        OK(tutti_comm_dup(comm, &attempt->child, request));
    } else if (operation == AGREE) {
        OK(tutti_comm_agree(comm, &attempt->flags, request));
    } else if (rank < 2 && operation == SUBSET) {
        OK(tutti_comm_subset(comm, (int[]){0, 1}, 2, 0, &attempt->child, request));
    } else if (rank < 2 && (operation == RECV) == (rank == 0)) {
        OK(tutti_recv(comm, &attempt->byte, 1, TUTTI_UINT8, !rank, 0, NULL, request));
    } else if (rank < 2) {
        OK(tutti_send_synchronous(comm, &attempt->byte, 1, TUTTI_UINT8, !rank, 0, request));
    }
}

/* Unless `waits`, it makes no call that drives the operation before the timeout has passed. */
static void expect_timeout(tutti_request *request, bool waits)
{
    double started = now();
    OK(tutti_request_set_timeout(request, ample));
    OK(tutti_request_set_timeout(request, brief));
    while (!waits && !tutti_is_complete(request)) {
        CHECK(now() < started + ample / 2);
        sleep_for(0.01);
    }
    EXPECT(tutti_wait_for(request, ample / 2), TUTTI_ERR_TIMEOUT);
    CHECK(now() >= started + brief / 2 && strstr(tutti_last_error(), " (host "));
}

static void try_shorter(tutti_comm *world, enum operation operation, bool waits)
{
    struct attempt attempt = begin(world, ample);
    if (tutti_comm_rank(world) == 0) {
        start(&attempt, operation);
        expect_timeout(attempt.request, waits);
        CHECK(operation > DUP || strstr(tutti_last_error(), ", which ")); /* says what the late rank does */
        EXPECT(tutti_comm_status(attempt.comm), operation > DUP ? TUTTI_OK : TUTTI_ERR_TIMEOUT);
    }
    end(world, &attempt);
}

static void try_beside_traffic(tutti_comm *world)
{
    struct attempt attempt = begin(world, ample);
    if (tutti_comm_rank(world) == 0) {
        start(&attempt, RECV);
        OK(tutti_request_set_timeout(attempt.request, brief));
    }
    tutti_status status = TUTTI_OK;
    for (int turn = 0; turn < 100 * ample && (status = tutti_barrier(attempt.comm, NULL)) == TUTTI_OK; turn++)
        sleep_for(0.01);
    CHECK(status == TUTTI_ERR_TIMEOUT);
    if (tutti_comm_rank(world) == 0)
        EXPECT(tutti_wait(attempt.request), TUTTI_ERR_TIMEOUT);
    end(world, &attempt);
}

static void try_longer(tutti_comm *world, enum operation operation, double seconds)
{
    struct attempt attempt = begin(world, brief);
    sleep_for(tutti_comm_rank(world) == 0 ? 0 : late);
    start(&attempt, operation);
    OK(tutti_request_set_timeout(attempt.request, seconds));
    OK(tutti_wait(attempt.request));
    end(world, &attempt);
}

/* Behind a collective with a long timeout are one with the communicator's, and one with a short one of its own. */
static void try_behind_long(tutti_comm *world)
{
    struct attempt attempt = begin(world, brief);
    tutti_request *requests[3];
    sleep_for(tutti_comm_rank(world) == 0 ? 0 : 3 * late);
    for (size_t i = 0; i < LENGTH(requests); i++)
        OK(tutti_barrier(attempt.comm, &requests[i]));
    OK(tutti_request_set_timeout(requests[0], ample));
    OK(tutti_request_set_timeout(requests[2], late));
    for (size_t i = LENGTH(requests); i-- > 0;)
        OK(tutti_wait(requests[i]));
    end(world, &attempt);
}

/* The wait of the first collective, which has no timeout, began long before the second's. */
static void try_behind_untimed(tutti_comm *world)
{
    struct attempt attempt = begin(world, 0);
    if (tutti_comm_rank(world) == 0) {
        tutti_request *first;
        OK(tutti_barrier(attempt.comm, &first));
        EXPECT(tutti_wait_for(first, late), TUTTI_PENDING);
        start(&attempt, BARRIER);
        expect_timeout(attempt.request, true);
        EXPECT(tutti_wait(first), TUTTI_ERR_TIMEOUT);
    }
    end(world, &attempt);
}

/* Neither a complete operation's timeout nor a cancelled one's outlives it. */
static void try_ended(tutti_comm *world)
{
    struct attempt attempt = begin(world, 0);
    OK(tutti_recv(attempt.comm, NULL, 0, TUTTI_UINT8, TUTTI_ANY_SOURCE, 0, NULL, &attempt.request));
    OK(tutti_request_set_timeout(attempt.request, late));
    OK(tutti_cancel(attempt.request));
    OK(tutti_request_set_timeout(attempt.request, 1e-9));
    EXPECT(tutti_wait(attempt.request), TUTTI_ERR_CANCELLED);
    OK(tutti_recv(attempt.comm, NULL, 0, TUTTI_UINT8, TUTTI_ANY_SOURCE, 0, NULL, &attempt.request));
    OK(tutti_request_set_timeout(attempt.request, late));
    OK(tutti_send(attempt.comm, NULL, 0, TUTTI_UINT8, tutti_comm_rank(world), 0, NULL));
    sleep_for(late + brief);
    OK(tutti_wait(attempt.request));
    OK(tutti_barrier(attempt.comm, NULL));
    end(world, &attempt);
}

static void try_init(void)
{
    tutti_id id;
    tutti_comm *comm;
    tutti_request *request;
    OK(tutti_id_create_with(&id, TUTTI_ID_LOCAL));
    OK(tutti_comm_init(&comm, &id, 0, 2, &request));
    OK(tutti_request_set_timeout(request, brief));
    EXPECT(tutti_wait_for(request, ample / 2), TUTTI_ERR_TIMEOUT);
    OK(tutti_comm_destroy(comm));
}

static tutti_status get_status(void *status)
{
    return *(tutti_status *)status;
}

static void try_refusals(void)
{
    tutti_request *task;
    tutti_status status = TUTTI_PENDING;
    OK(tutti_request_set_timeout(NULL, 1));
    EXPECT(tutti_request_set_timeout(NULL, -1), TUTTI_ERR_ARGUMENT);
    EXPECT(tutti_request_set_timeout(NULL, NAN), TUTTI_ERR_ARGUMENT);
    OK(tutti_task_start(get_status, &status, &task));
    EXPECT(tutti_request_set_timeout(task, 1), TUTTI_ERR_ARGUMENT);
    status = TUTTI_OK;
    OK(tutti_wait(task));
}

void scenario_own_timeouts(tutti_comm *world)
{
    CHECK(tutti_comm_size(world) > 1);
    for (enum operation operation = 0; operation < OPERATIONS; operation++) {
        try_shorter(world, operation, true);
        try_shorter(world, operation, false);
        try_longer(world, operation, operation % 2 ? ample : 0);
    }
    try_beside_traffic(world);
    try_behind_long(world);
    try_behind_untimed(world);
    try_ended(world);
    try_init();
    try_refusals();
}
