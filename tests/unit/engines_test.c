/* Several engines in one process, on real sockets and threads. */
#include "comm/progress.h"

#undef fail /* cmocka has its own */

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

enum { RANKS = 4, LONG_COUNT = 1 << 19 };

static void assert_ok(tutti_status status)
{
    if (status != TUTTI_OK)
        fail_msg("%s: %s", tutti_status_text(status), tutti_last_error());
}

static void assert_error(tutti_status status, tutti_status expected, const char *words)
{
    if (status != expected || !strstr(tutti_last_error(), words))
        fail_msg("\"%s\" (%s) is not the error that has \"%s\"", tutti_last_error(), tutti_status_text(status), words);
}

struct sum {
    int size;
    size_t count;
    uint32_t *data[RANKS];
    tutti_request *requests[RANKS];
};

/* A rank whose communicator is NULL makes no call. */
static struct sum start_sum(tutti_comm *const *comms, int size, size_t count)
{
    struct sum sum = {size, count};
    for (int rank = 0; rank < size; rank++) {
        if (!comms[rank])
            continue;
        uint32_t *data = sum.data[rank] = malloc(count * sizeof *data);
        for (size_t i = 0; i < count; i++)
            data[i] = (uint32_t)i << rank;
        assert_ok(tutti_allreduce(comms[rank], data, data, count, TUTTI_UINT32, TUTTI_SUM, &sum.requests[rank]));
    }
    return sum;
}

static void check_sum(struct sum sum)
{
    for (int rank = 0; rank < sum.size; rank++) {
        assert_ok(tutti_wait(sum.requests[rank]));
        for (size_t i = 0; i < sum.count; i++)
            if (sum.data[rank][i] != i * ((1U << sum.size) - 1))
                fail_msg("rank %d has %u at %zu", rank, sum.data[rank][i], i);
        free(sum.data[rank]);
    }
}

static void check_sum_fails(struct sum sum, tutti_status expected, const char *words)
{
    for (int rank = 0; rank < sum.size; rank++) {
        if (sum.data[rank])
            assert_error(tutti_wait(sum.requests[rank]), expected, words);
        free(sum.data[rank]);
    }
}

static void destroy_all(tutti_comm *const *comms, int size)
{
    for (int rank = 0; rank < size; rank++)
        assert_ok(tutti_comm_destroy(comms[rank]));
}

/* Two engines on each of two hosts. An engine reads its own settings when it starts. */
static void open_real(struct engine engines[4], tutti_comm *comms[4])
{
    tutti_request *requests[4];
    tutti_id id;
    setenv("TUTTI_SOCKET_IFNAME", "lo", true);
    for (int rank = 0; rank < 4; rank++) {
        engines[rank] = (struct engine)ENGINE_INITIALIZER(engines[rank]);
        setenv("TUTTI_HOSTID", rank < 2 ? "left" : "right", true);
        assert_ok(engine_enter(&engines[rank]));
    }
    assert_ok(id_create(&engines[0], &id, 0));
    for (int rank = 0; rank < 4; rank++)
        assert_ok(comm_init(&engines[rank], &comms[rank], &id, rank, 4, "four", &requests[rank]));
    for (int rank = 0; rank < 4; rank++) {
        assert_ok(tutti_wait(requests[rank]));
        engine_leave(&engines[rank], false); /* its communicator keeps it running */
    }
}

static void engines_are_processes_to_each_other(void **state)
{
    (void)state;
    static struct engine engines[4];
    tutti_comm *comms[4];
    open_real(engines, comms);
    assert_int_equal(tutti_comm_host(comms[0], 1), 0);
    assert_int_equal(tutti_comm_host(comms[0], 2), 1);
    check_sum(start_sum(comms, 4, 2));
    check_sum(start_sum(comms, 4, LONG_COUNT));

    tutti_comm_destroy(comms[3]);
    assert_false(engines[3].is_running);
    assert_false(process_engine.is_running);
    comms[3] = NULL;
    check_sum_fails(start_sum(comms, 4, 2), TUTTI_ERR_LOST, "rank 3 (host right");
    destroy_all(comms, 4);
}

/* It blocks in its first call, until it is let go. */
static struct {
    tutti_packer packer;
    atomic_bool has_entered, may_return, has_returned;
} slow;

static void block(void)
{
    slow.has_entered = true;
    while (!slow.may_return)
        usleep(1000);
    slow.has_returned = true;
}

static void pack_slowly(const tutti_packer *packer, size_t offset, void *to, size_t bytes)
{
    (void)packer, (void)offset;
    memset(to, 0, bytes);
    block();
}

static void unpack_slowly(const tutti_packer *packer, size_t offset, const void *from, size_t bytes)
{
    (void)packer, (void)offset, (void)from, (void)bytes;
    block();
}

static struct {
    tutti_comm *comm;
    bool sends;
    int peer;
    tutti_status status;
} packed;

static void *call_with_packer(void *unused)
{
    packed.status = packed.sends ? tutti_send(packed.comm, &slow.packer, LONG_COUNT, TUTTI_UINT32 | TUTTI_PACKED_SEND,
                                              packed.peer, 0, NULL)
                                 : tutti_recv(packed.comm, &slow.packer, LONG_COUNT, TUTTI_UINT32 | TUTTI_PACKED_RECV,
                                              packed.peer, 0, NULL, NULL);
    return unused;
}

static void *let_go_later(void *unused)
{
    usleep(50 * 1000);
    slow.may_return = true;
    return unused;
}

/* Had the packer the lock, the message in the middle would never pass. An abort hands the buffer back, so it does wait.
 */
static void a_packer_holds_up_nothing_but_an_abort(void **state)
{
    (void)state;
    static struct engine engines[4];
    static uint32_t data[LONG_COUNT];
    for (int trial = 0; trial < 4; trial++) {
        tutti_comm *comms[4];
        tutti_request *request;
        pthread_t caller, timer;
        open_real(engines, comms);
        slow.packer = (tutti_packer){pack_slowly, unpack_slowly};
        slow.has_entered = slow.may_return = slow.has_returned = false;
        packed.comm = comms[0];
        packed.sends = trial % 2;
        packed.peer = 1 + trial / 2; /* over shared memory, and over TCP */
        tutti_comm *peer = comms[packed.peer];
        assert_ok(packed.sends ? tutti_recv(peer, data, LONG_COUNT, TUTTI_UINT32, 0, 0, NULL, &request)
                               : tutti_send(peer, data, LONG_COUNT, TUTTI_UINT32, 0, 0, &request));
        pthread_create(&caller, NULL, call_with_packer, NULL);
        while (!slow.has_entered)
            usleep(1000);

        int sent = 42, received = 0;
        assert_ok(tutti_send(comms[3], &sent, 1, TUTTI_INT32, 0, 1, NULL));
        assert_ok(tutti_recv(comms[0], &received, 1, TUTTI_INT32, 3, 1, NULL, NULL));
        assert_int_equal(received, 42);

        pthread_create(&timer, NULL, let_go_later, NULL);
        assert_ok(tutti_comm_abort(comms[0], NULL));
        assert_true(slow.has_returned);
        pthread_join(timer, NULL);
        pthread_join(caller, NULL);
        assert_int_equal(packed.status, TUTTI_ERR_ABORTED);
        tutti_wait(request); /* a send may have been complete already */
        destroy_all(comms, 4);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(engines_are_processes_to_each_other),
        cmocka_unit_test(a_packer_holds_up_nothing_but_an_abort),
    };
    setenv("TUTTI_TRACE", "none", true);
    setenv("TUTTI_DEVICE", "host", true);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
