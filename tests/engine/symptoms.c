/* Jobs with one known fault each, for test_watch.py: symptoms SCENE [ARGUMENT]
 * A rank prints "ready RANK PID" when its world is made, and "RANK: error" for each error that is part of the scene. */
#include "harness.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static tutti_comm *world;
static int rank, size;
static const char *argument;
static float data[MIB];

static tutti_status sum(tutti_comm *comm, size_t count)
{
    return tutti_allreduce(comm, data, data, count, TUTTI_FLOAT32, TUTTI_SUM, NULL);
}

static void tell(tutti_status status)
{
    printf("%d: %s\n", rank, status == TUTTI_OK ? "success" : tutti_last_error());
}

static bool is(const char *text)
{
    return argument && strcmp(argument, text) == 0;
}

static void differ(void)
{
    for (int i = 0; i < 411; i++)
        OK(sum(world, 1));
    size_t counts[8] = {1, 1, 1, 1, 1, 1, 1, 1}, more[8] = {1, 1, 2, 1, 1, 1, 1, 1};
    bool odd = rank == 3;
    if (is("block"))
        tell(tutti_alltoallv(world, data, counts, NULL, data + 64, odd ? more : counts, NULL, TUTTI_FLOAT32, NULL));
    else if (is("root"))
        tell(tutti_broadcast(world, data, data, 1024, TUTTI_FLOAT32, odd ? 1 : 0, NULL));
    else if (is("operation") && odd)
        tell(tutti_barrier(world, NULL));
    else
        tell(tutti_allreduce(world, data, data,
                             odd && is("count")       ? 1000
                             : odd && is("algorithm") ? MIB
                                                      : 1024,
                             odd && is("type") ? TUTTI_INT32 : TUTTI_FLOAT32,
                             odd && is("operator") ? TUTTI_MAX : TUTTI_SUM, NULL));
    tell(tutti_barrier(world, NULL));
}

/* The odd rank only sends, and then leaves or computes. */
static void send_oddly(void)
{
    if (rank != 3)
        sleep_for(0.3);
    tutti_status status = tutti_reduce(world, data, data, rank == 3 ? 3 : 4, TUTTI_FLOAT32, TUTTI_SUM, 0, NULL);
    if (rank == 0)
        tell(status);
    if (rank == 3 && is("computes"))
        pause();
}

static void compute_until_told(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    CHECK(sigwait(&signals, &(int){0}) == 0);
}

static void be_late(void)
{
    if (argument)
        OK(tutti_comm_set_name(world, argument));
    OK(sum(world, 1));
    if (rank == size - 1)
        compute_until_told();
    tell(sum(world, 1024));
}

/* The world waits for rank 1, which waits in another communicator for rank 2. Rank 2 is late, or closes the cycle. */
static void wait_elsewhere(void)
{
    tutti_comm *pair;
    OK(tutti_comm_split(world, rank == 1 || rank == 2 ? 0 : TUTTI_NO_COLOR, 0, &pair, NULL));
    if (pair)
        OK(tutti_comm_set_name(pair, "pair"));
    if (rank == 2 && !is("cycle"))
        compute_until_told();
    tell(rank == 1 ? tutti_barrier(pair, NULL) : sum(world, 1));
    OK(tutti_comm_destroy(pair));
}

static void receive_from_each_other(void)
{
    tell(tutti_recv(world, data, 1, TUTTI_FLOAT32, (rank + 1) % size, 7, NULL, NULL));
}

static void *meet_when_told(void *comm)
{
    compute_until_told();
    OK(tutti_barrier(comm, NULL));
    return NULL;
}

/* A right program. Each of two ranks waits for the other, and makes the call that the other waits for once it is told
 * to: from a second thread, or after a wait of its own that ends. Rank 2 passes the word on. */
static void seem_deadlocked(void)
{
    tutti_comm *pairs[2];
    tutti_request *requests[2];
    for (int i = 0; i < 2; i++)
        OK(tutti_comm_split(world, rank < 2 ? 0 : TUTTI_NO_COLOR, 0, &pairs[i], NULL));
    if (rank == 2) {
        compute_until_told();
        for (int other = 0; other < 2; other++)
            OK(tutti_send(world, data, 1, TUTTI_FLOAT32, other, 0, NULL));
        return;
    }
    pthread_t thread = {0};
    CHECK(!is("thread") || pthread_create(&thread, NULL, meet_when_told, pairs[!rank]) == 0);
    OK(tutti_barrier(pairs[rank], &requests[0]));
    sleep_for(0.1); /* so that the barrier's is the longest wait */
    OK(tutti_recv(world, data, 1, TUTTI_FLOAT32, 2, 0, NULL, &requests[1]));
    if (is("any"))
        OK(tutti_wait_any(requests, 2, INFINITY));
    while (is("deadline") && !tutti_is_complete(requests[1]))
        tutti_wait_any(requests, 1, 0.5);
    OK(tutti_wait(requests[!is("thread")]));
    if (is("thread"))
        CHECK(pthread_join(thread, NULL) == 0);
    else
        OK(tutti_barrier(pairs[!rank], NULL));
    tell(tutti_wait(requests[is("thread")]));
    for (int i = 0; i < 2; i++)
        OK(tutti_comm_destroy(pairs[i]));
}

static void *idle_or_listen(void *comm)
{
    if (is("listens"))
        OK(tutti_recv(comm, data + 1, 1, TUTTI_FLOAT32, TUTTI_ANY_SOURCE, 0, NULL, NULL));
    pause();
    return NULL;
}

static void deadlock_beside_a_thread(void)
{
    tutti_comm *copy;
    pthread_t thread;
    OK(tutti_comm_dup(world, &copy, NULL));
    CHECK(pthread_create(&thread, NULL, idle_or_listen, copy) == 0);
    sleep_for(0.3);
    receive_from_each_other();
}

static void work(void)
{
    if (argument)
        OK(tutti_comm_set_name(world, argument));
    tutti_status status = TUTTI_OK;
    while (status == TUTTI_OK) {
        sleep_for(rank == 2 ? 0.03 : 0);
        status = sum(world, 25000);
    }
    tell(status);
}

static void lag(void)
{
    do
        sleep_for(rank == 2 ? 0.1 : 0);
    while (sum(world, strtoul(argument, NULL, 10)) == TUTTI_OK);
}

static void print_counter(const tutti_counter *counter, void *context)
{
    (void)context;
    char line[1024];
    int length = snprintf(line, sizeof line, "%d: %s %.0f", rank, counter->name, counter->value);
    for (int i = 0; i < counter->label_count; i++)
        length += snprintf(line + length, 100, " %s=%s", counter->labels[i].name, counter->labels[i].value);
    puts(line);
}

static void keep_records(void)
{
    for (int i = 0; i < 300; i++)
        OK(sum(world, 10));
    OK(tutti_allgather(world, data, data + 5, 5, TUTTI_FLOAT32, NULL));
    OK(rank ? tutti_recv(world, data, 3, TUTTI_FLOAT32, 0, 9, NULL, NULL)
            : tutti_send(world, data, 3, TUTTI_FLOAT32, 1, 9, NULL));
    OK(tutti_counters_each(print_counter, NULL));
    OK(tutti_barrier(world, NULL));
    if (rank == 0)
        tell(tutti_comm_write_trace(world, argument));
    OK(tutti_barrier(world, NULL));
}

/* Rank 1 joins rank 0's bootstrap only when it is told to, and by then may have destroyed the world. */
static void join_a_gone_root(void)
{
    tutti_id id;
    tutti_comm *made;
    if (rank == 0)
        OK(tutti_id_create(&id));
    OK(tutti_broadcast(world, &id, &id, sizeof id, TUTTI_UINT8, 0, NULL));
    OK(tutti_barrier(world, NULL));
    if (rank == 2)
        compute_until_told();
    tell(TUTTI_OK);
    tell(tutti_barrier(world, NULL));
    compute_until_told();
    if (is("forgets")) {
        OK(tutti_comm_destroy(world));
        world = NULL;
    }
    tell(tutti_comm_init(&made, &id, rank, size, NULL));
}

/* ---- Global ranks ---- */

/* Of a world of 6, ranks 5, 0, 1 and 3 in that order; NULL on the others. The argument says which call makes it. */
static tutti_comm *make_part(void)
{
    static const int members[] = {5, 0, 1, 3};
    tutti_comm *rotated, *part = NULL;
    bool is_member = rank != 2 && rank != 4;
    OK(tutti_comm_split(world, 0, (rank + 1) % size, &rotated, NULL));
    if (is("split"))
        OK(tutti_comm_split(rotated, is_member ? 0 : TUTTI_NO_COLOR, 0, &part, NULL));
    if (is("subset") && is_member)
        OK(tutti_comm_subset(rotated, (int[]){0, 1, 2, 4}, 4, 0, &part, NULL));
    if (is("shrink") && is_member)
        OK(tutti_comm_shrink(rotated, (int[]){3, 5}, 2, &part, NULL));
    if (is("init")) {
        tutti_id id;
        if (rank == 0)
            OK(tutti_id_create(&id));
        OK(tutti_broadcast(world, &id, &id, sizeof id, TUTTI_UINT8, 0, NULL));
        for (int own = 0; own < 4; own++) {
            if (members[own] == rank) {
                OK(tutti_comm_init(&part, &id, own, 4, NULL));
                OK(tutti_comm_set_global_ranks(part, members));
            }
        }
    }
    OK(tutti_barrier(world, NULL));
    OK(tutti_comm_destroy(rotated));
    return part;
}

static tutti_comm *copy_part(tutti_comm *part)
{
    tutti_comm *copy;
    OK(tutti_comm_dup(part, &copy, NULL));
    OK(tutti_comm_set_name(copy, "part"));
    OK(tutti_barrier(part, NULL));
    return copy;
}

/* World rank 3 is at fault in one way after another, and at last is late until it is told to go on. */
static void fail_in_part(void)
{
    tutti_comm *part = make_part(), *copies[4];
    if (!part) {
        compute_until_told();
        return;
    }
    for (size_t i = 0; i < LENGTH(copies); i++)
        copies[i] = copy_part(part);
    if (rank == 3)
        OK(tutti_send(part, data, 2, TUTTI_FLOAT32, 1, 0, NULL));
    if (rank == 0)
        tell(tutti_recv(part, data, 1, TUTTI_FLOAT32, 3, 0, NULL, NULL));
    OK(tutti_barrier(part, NULL));
    tell(sum(copies[0], rank == 3 ? 2 : 1));
    tell(rank == 3 ? tutti_comm_abort(copies[1], "enough") : sum(copies[1], 1));
    OK(tutti_comm_set_timeout(copies[2], 0.3));
    if (rank == 3)
        compute_until_told();
    tell(sum(copies[2], 1));
    if (rank == 3)
        compute_until_told();
    tell(sum(copies[3], 1));
    pause();
}

/* Ranks 1 and 2 of 4 never come. The root is in rank 2 of the world, which has no rank there. */
static void miss_in_init(void)
{
    tutti_id id;
    tutti_comm *comm;
    tutti_request *request;
    if (rank == 2)
        OK(tutti_id_create(&id));
    OK(tutti_broadcast(world, &id, &id, sizeof id, TUTTI_UINT8, 2, NULL));
    if (rank != 2) {
        OK(tutti_comm_init(&comm, &id, 3 * rank, 4, &request));
        EXPECT(tutti_comm_set_global_ranks(comm, NULL), TUTTI_ERR_ARGUMENT);
        EXPECT(tutti_comm_set_global_ranks(comm, (int[]){0, 1, -1, 3}), TUTTI_ERR_ARGUMENT);
        OK(tutti_comm_set_global_ranks(comm, is("own") ? (int[]){0, 1, 2, 3} : (int[]){30, 20, 10, 0}));
        OK(tutti_request_set_timeout(request, 2));
        tell(tutti_wait(request));
        OK(tutti_comm_destroy(comm));
    }
    OK(tutti_barrier(world, NULL));
}

/* Ranks 1 and 2 grow by rank 0, which has no global rank there. Only rank 2 then makes a call. */
static void fail_in_grown(void)
{
    tutti_id id;
    tutti_comm *pair, *grown;
    if (rank == 0)
        OK(tutti_id_create(&id));
    OK(tutti_broadcast(world, &id, &id, sizeof id, TUTTI_UINT8, 0, NULL));
    OK(tutti_comm_split(world, rank ? 0 : TUTTI_NO_COLOR, 0, &pair, NULL));
    OK(pair ? tutti_comm_grow(pair, &id, 3, &grown, NULL) : tutti_comm_init(&grown, &id, 2, 3, NULL));
    OK(tutti_barrier(world, NULL));
    OK(tutti_comm_set_timeout(grown, 0.3));
    if (rank == 2)
        tell(tutti_barrier(grown, NULL));
    pause();
}

/* ---- Recovery ---- */

static void *abort_soon(void *comm)
{
    sleep_for(0.2);
    OK(tutti_comm_abort(comm, "enough"));
    return NULL;
}

static void abort_from_thread(void)
{
    pthread_t thread = {0};
    OK(tutti_barrier(world, NULL));
    if (rank == 2)
        raise(SIGSTOP);
    CHECK(rank != 0 || pthread_create(&thread, NULL, abort_soon, world) == 0);
    tell(sum(world, MIB));
    CHECK(rank != 0 || pthread_join(thread, NULL) == 0);
}

static void revoke_and_split(void)
{
    tutti_request *request;
    tutti_comm *copy;
    OK(tutti_recv(world, data, 1, TUTTI_FLOAT32, TUTTI_ANY_SOURCE, 0, NULL, &request));
    OK(tutti_comm_revoke(world));
    EXPECT(tutti_wait(request), TUTTI_ERR_ABORTED);
    EXPECT(sum(world, 1), TUTTI_ERR_ABORTED);
    for (int i = 0; i < 3; i++) {
        OK(tutti_comm_split(world, rank % 2, -rank, &copy, NULL));
        CHECK(tutti_comm_size(copy) == size / 2 && tutti_comm_rank(copy) == (size - 1 - rank) / 2);
        check_sum(copy, 1000);
        OK(tutti_comm_destroy(copy));
    }
}

static void finalize(void)
{
    tutti_request *pending, *ending;
    sleep_for(rank ? 0.2 : 0);
    OK(tutti_allreduce(world, data, data, MIB, TUTTI_FLOAT32, TUTTI_SUM, &pending));
    OK(tutti_comm_finalize(world, &ending));
    EXPECT(sum(world, 1), TUTTI_ERR_USAGE);
    OK(tutti_wait(ending));
    OK(tutti_test(pending));
}

static void finalize_in_vain(void)
{
    tutti_request *request;
    if (rank == 1 && is("leaves"))
        return;
    if (rank == 1)
        compute_until_told();
    OK(tutti_recv(world, data, 1, TUTTI_FLOAT32, 1, 0, NULL, &request));
    tell(tutti_comm_finalize(world, NULL));
    CHECK(tutti_wait(request) != TUTTI_OK);
}

/* Rank 1 leaves, after a try in which the lists differ, and comes back as the last rank. */
static void shrink_and_grow(void)
{
    tutti_comm *smaller = NULL, *larger;
    tutti_id id;
    if (rank == 0)
        OK(tutti_id_create(&id));
    OK(tutti_broadcast(world, &id, &id, sizeof id, TUTTI_UINT8, 0, NULL));
    if (rank != 1) {
        EXPECT(tutti_comm_shrink(world, (int[]){1, 2}, rank == 3 ? 2 : 1, &smaller, NULL), TUTTI_ERR_MISMATCH);
        OK(tutti_comm_shrink(world, (int[]){1}, 1, &smaller, NULL));
        check_sum(smaller, 1000);
    }
    OK(smaller ? tutti_comm_grow(smaller, rank ? NULL : &id, size, &larger, NULL)
               : tutti_comm_init(&larger, &id, size - 1, size, NULL));
    CHECK(tutti_comm_rank(larger) == (rank == 1 ? size - 1 : rank - (rank > 1)));
    check_sum(larger, 1000);
    OK(tutti_comm_destroy(larger));
    OK(tutti_comm_destroy(smaller));
}

/* A right program in which some communicator or rank has ended. It says when it has got there. */
static void go_on(void)
{
    tutti_comm *other = NULL;
    int last = size - 1;
    if (is("destroyed") || is("aborted") || is("evicted"))
        OK(tutti_comm_dup(world, &other, NULL));
    if (is("destroyed") && rank % 2) {
        OK(tutti_comm_destroy(other));
        other = NULL;
    } else if (is("aborted")) {
        OK(tutti_barrier(world, NULL));
        OK(tutti_comm_abort(other, NULL));
        OK(tutti_barrier(world, NULL));
    } else if (is("revoked")) {
        if (rank == 0)
            OK(tutti_comm_revoke(world));
        EXPECT(tutti_barrier(world, NULL), TUTTI_ERR_ABORTED);
    } else if (is("evicted") || is("shrunk")) {
        if (is("evicted")) {
            OK(tutti_barrier(other, NULL)); /* so that the abort fails no rank's init or dup */
            OK(tutti_comm_destroy(other));
            other = NULL;
            OK(tutti_comm_abort(world, NULL));
        }
        if (rank != last)
            OK(tutti_comm_shrink(world, &last, 1, &other, NULL));
    }
    tell(TUTTI_OK);
    if (is("finished") && rank > 1)
        return;
    compute_until_told();
    CHECK(!is("finished") || tutti_comm_lost(world, NULL, 0) == 0);
    OK(tutti_comm_destroy(other));
}

/* The job goes on from one failure, but not from a second. */
static void fail_again(void)
{
    tutti_comm *copy;
    OK(tutti_comm_dup(world, &copy, NULL));
    OK(tutti_barrier(world, NULL));
    OK(tutti_comm_abort(copy, "first"));
    OK(tutti_barrier(world, NULL));
    compute_until_told();
    OK(tutti_comm_abort(world, "second"));
    pause();
}

/* Rank 0 ends once it is told that rank 1 is stopped, and prints how many whole seconds that took. */
static void end_beside_a_stopped_rank(void)
{
    tutti_comm *copy;
    tutti_request *request = NULL;
    OK(tutti_comm_dup(world, &copy, NULL));
    if (rank == 0)
        OK(tutti_comm_finalize(world, NULL)); /* so that rank 1 has acknowledged the dup */
    tell(TUTTI_OK);
    compute_until_told();
    if (is("pinged")) {
        OK(tutti_recv(copy, data, 1, TUTTI_FLOAT32, 1, 0, NULL, &request));
        EXPECT(tutti_wait_for(request, 0.3), TUTTI_PENDING);
        OK(tutti_cancel(request));
    } else {
        OK(tutti_send(copy, data, is("aborted") ? MIB / 4 : 1, TUTTI_FLOAT32, 1, 0, &request));
    }
    double start = now();
    if (is("aborted"))
        OK(tutti_comm_abort(copy, NULL));
    tutti_wait(request);
    OK(is("abandoned") ? tutti_comm_abandon(copy) : tutti_comm_destroy(copy));
    OK(tutti_comm_destroy(world));
    world = NULL;
    printf("%d: %d\n", rank, (int)(now() - start));
}

/* Rank 2 dies in a grow before it has joined the bootstrap, whose root, rank 3, is stopped. */
static void die_in_grow(void)
{
    tutti_comm *parent, *larger;
    tutti_request *request;
    tutti_id id;
    OK(tutti_comm_split(world, rank == 3, 0, &parent, NULL));
    if (rank == 3)
        OK(tutti_id_create(&id));
    OK(tutti_broadcast(world, &id, &id, sizeof id, TUTTI_UINT8, 3, NULL));
    if (rank == 3)
        raise(SIGSTOP);
    sleep_for(0.3);
    OK(tutti_comm_grow(parent, &id, size, &larger, &request));
    if (rank == 2 && tutti_wait_for(request, 0.5) == TUTTI_PENDING)
        raise(SIGKILL);
    tell(tutti_wait(request));
    pause();
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*play)(void);
    } scenes[] = {
        {"differ", differ},
        {"send", send_oddly},
        {"late", be_late},
        {"elsewhere", wait_elsewhere},
        {"receive", receive_from_each_other},
        {"seeming", seem_deadlocked},
        {"threaded", deadlock_beside_a_thread},
        {"work", work},
        {"lag", lag},
        {"records", keep_records},
        {"late-join", join_a_gone_root},
        {"part", fail_in_part},
        {"missing", miss_in_init},
        {"grown", fail_in_grown},
        {"abort", abort_from_thread},
        {"idle", compute_until_told},
        {"revoke", revoke_and_split},
        {"finalize", finalize},
        {"vain", finalize_in_vain},
        {"grow", shrink_and_grow},
        {"go-on", go_on},
        {"again", fail_again},
        {"end", end_beside_a_stopped_rank},
        {"die", die_in_grow},
    };
    size_t scene = 0;
    while (argc > 1 && scene < LENGTH(scenes) && strcmp(argv[1], scenes[scene].name) != 0)
        scene++;
    CHECK(argc > 1 && scene < LENGTH(scenes));
    argument = argv[2];
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    setlinebuf(stdout);

    OK(tutti_comm_init_world(&world));
    rank = tutti_comm_rank(world);
    size = tutti_comm_size(world);
    printf("ready %d %d\n", rank, getpid());
    scenes[scene].play();
    OK(tutti_comm_destroy(world));
    return 0;
}
