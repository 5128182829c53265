/* One run of the fault test: faults SEED FAULT HOSTS VICTIM SECOND_VICTIM
 *
 * The ranks make random calls and check every result, until the victim's fault ends that. Each prints the errors that
 * it gets, for test_faults.py to check. The survivors then shrink, check a sum, and check that nothing has leaked. */
#include "harness.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

enum { MOST_RANKS = 16, MOST_COUNT = 1 << 16, MOST_CALLS_BEFORE = 40, CALLS_AFTER = 60 };

enum fault { KILL, EXIT, STOP, PAUSE, CUT, MISLEAD, FAULTS };
static const char *const fault_names[] = {"kill", "exit", "stop", "pause", "cut", "mislead"};

/* The rooted calls are contiguous, and so are the reductions. */
enum kind {
    BARRIER,
    BROADCAST,
    GATHER,
    SCATTER,
    REDUCE,
    ALLREDUCE,
    SCAN,
    REDUCE_SCATTER,
    ALLGATHER,
    ALLTOALL,
    PASS,
    DUP,
    INIT,
    KINDS
};

struct call {
    enum kind kind;
    size_t count;
    tutti_type type;
    tutti_op op;
    int root;
    bool blocks;
    uint64_t number;
};

static struct {
    uint64_t seed;
    enum fault fault;
    int rank, victim, second_victim;
    uint32_t send[MOST_RANKS * (MOST_COUNT + 1)], recv[MOST_RANKS * (MOST_COUNT + 1)];
} run;

static uint64_t mix(uint64_t a, uint64_t b)
{
    a = (a ^ b) * 0x9e3779b97f4a7c15U + b;
    a = (a ^ a >> 31) * 0xbf58476d1ce4e5b9U;
    return a ^ a >> 29;
}

static uint64_t draw(uint64_t limit)
{
    return (run.seed = mix(run.seed, 1)) % limit;
}

static bool has_root(enum kind kind)
{
    return kind >= BROADCAST && kind <= REDUCE;
}

static bool reduces(enum kind kind)
{
    return kind >= REDUCE && kind <= REDUCE_SCATTER;
}

static struct call draw_call(int size, enum kind kinds)
{
    struct call call = {(enum kind)draw(kinds), .type = TUTTI_UINT32, .op = TUTTI_SUM};
    call.count = 1 + draw((uint64_t)1 << draw(17));
    call.root = (int)draw((uint64_t)size);
    call.blocks = draw(4);
    call.number = draw(UINT64_MAX);
    return call;
}

static void distort(struct call *call, int size, uint64_t how)
{
    if (how % 5 == 0 && has_root(call->kind))
        call->root = (call->root + 1) % size;
    else if (how % 5 == 1 && reduces(call->kind))
        call->op = TUTTI_BXOR;
    else if (how % 5 == 2 && reduces(call->kind))
        call->type = TUTTI_INT32;
    else if (how % 2 && call->kind != BARRIER)
        call->count = how % 3 ? call->count + 1 : call->count > MOST_COUNT / 2 ? 0 : MOST_COUNT;
    else
        call->kind = (enum kind)((call->kind + 1 + how / 10 % (PASS - 1)) % PASS);
}

/* ---- Calls and their results ---- */

/* The input depends on all arguments, so that data from a mismatched call cannot pass for the right result. */
static uint32_t input(const struct call *call, int rank, size_t index)
{
    uint64_t form = call->kind + 16 * (call->type + 16 * (call->op + 16 * ((uint64_t)call->root + 16 * call->count)));
    return (uint32_t)((call->number + form) * 2654435761U + (uint64_t)rank * 40503 * (index + 1) + index);
}

static uint32_t reduction(const struct call *call, int ranks, size_t index)
{
    uint32_t result = 0;
    for (int rank = 0; rank < ranks; rank++)
        result = call->op == TUTTI_SUM ? result + input(call, rank, index) : result ^ input(call, rank, index);
    return result;
}

static uint32_t expected(const struct call *call, int rank, int size, size_t index)
{
    size_t own = (size_t)rank * call->count;
    switch (call->kind) {
    case BROADCAST: return input(call, call->root, index);
    case SCATTER: return input(call, call->root, own + index);
    case GATHER:
    case ALLGATHER: return input(call, (int)(index / call->count), index % call->count);
    case ALLTOALL: return input(call, (int)(index / call->count), own + index % call->count);
    case SCAN: return reduction(call, rank + 1, index);
    case REDUCE_SCATTER: return reduction(call, size, own + index);
    case PASS: return input(call, (rank + size - 1) % size, index);
    default: return reduction(call, size, index);
    }
}

static size_t result_count(const struct call *call, int rank, int size)
{
    if (call->kind == BARRIER || ((call->kind == GATHER || call->kind == REDUCE) && rank != call->root))
        return 0;
    return call->count * (call->kind == GATHER || call->kind == ALLGATHER || call->kind == ALLTOALL ? (size_t)size : 1);
}

static tutti_status pass_along(tutti_comm *comm, size_t count, tutti_request **request)
{
    int rank = tutti_comm_rank(comm), size = tutti_comm_size(comm);
    OK(tutti_group_start());
    tutti_send(comm, run.send, count, TUTTI_UINT32, (rank + 1) % size, 0, NULL);
    tutti_recv(comm, run.recv, count, TUTTI_UINT32, (rank + size - 1) % size, 0, NULL, NULL);
    return tutti_group_end(request);
}

/* Nothing tells the others of a rank that dies before it has joined, so they need a deadline. */
static tutti_status init_again(tutti_comm *comm, tutti_comm **made)
{
    int rank = tutti_comm_rank(comm), size = tutti_comm_size(comm), root = (run.victim + 1) % size;
    tutti_request *request;
    tutti_id own = {{0}}, id;
    if (rank == root)
        OK(tutti_id_create(&own));
    tutti_status status = tutti_allreduce(comm, &own, &id, sizeof id, TUTTI_UINT8, TUTTI_BOR, NULL);
    if (status != TUTTI_OK && rank != root) /* a bootstrap that nobody joins would keep the root's engine running */
        return status;
    OK(tutti_comm_init(made, rank == root ? &own : &id, rank, size, &request));
    OK(tutti_comm_set_timeout(*made, run.fault == PAUSE ? 0 : 3));
    return tutti_wait(request);
}

/* A rank that fails in a new communicator tells those that have gone on in the old one. */
static tutti_status sum_in_new_comm(tutti_comm *comm, const struct call *call)
{
    tutti_comm *made = NULL;
    tutti_status status = call->kind == DUP ? tutti_comm_dup(comm, &made, NULL) : init_again(comm, &made);
    if (status == TUTTI_OK)
        status = tutti_allreduce(made, run.send, run.recv, call->count, call->type, call->op, NULL);
    if (status != TUTTI_OK)
        OK(tutti_comm_abort(comm, tutti_last_error()));
    OK(tutti_comm_destroy(made));
    return status;
}

static tutti_status start_call(tutti_comm *comm, const struct call *call, tutti_request **request)
{
    const void *send = run.send;
    void *recv = run.recv;
    size_t count = call->count;
    switch (call->kind) {
    case BARRIER: return tutti_barrier(comm, request);
    case BROADCAST: return tutti_broadcast(comm, send, recv, count, call->type, call->root, request);
    case GATHER: return tutti_gather(comm, send, recv, count, call->type, call->root, request);
    case SCATTER: return tutti_scatter(comm, send, recv, count, call->type, call->root, request);
    case REDUCE: return tutti_reduce(comm, send, recv, count, call->type, call->op, call->root, request);
    case ALLREDUCE: return tutti_allreduce(comm, send, recv, count, call->type, call->op, request);
    case SCAN: return tutti_scan(comm, send, recv, count, call->type, call->op, request);
    case REDUCE_SCATTER: return tutti_reduce_scatter(comm, send, recv, count, call->type, call->op, request);
    case ALLGATHER: return tutti_allgather(comm, send, recv, count, call->type, request);
    case ALLTOALL: return tutti_alltoall(comm, send, recv, count, call->type, request);
    case PASS: return pass_along(comm, count, request);
    default: return sum_in_new_comm(comm, call);
    }
}

static tutti_status make_call(tutti_comm *comm, const struct call *call)
{
    int rank = tutti_comm_rank(comm), size = tutti_comm_size(comm);
    bool sends_blocks = call->kind == SCATTER || call->kind == REDUCE_SCATTER || call->kind == ALLTOALL;
    tutti_request *request = NULL;
    for (size_t i = 0; i < call->count * (sends_blocks ? (size_t)size : 1); i++)
        run.send[i] = input(call, rank, i);
    tutti_status status = start_call(comm, call, call->blocks ? NULL : &request);
    if (status == TUTTI_OK)
        status = tutti_wait(request);
    for (size_t i = 0; status == TUTTI_OK && i < result_count(call, rank, size); i++)
        if (run.recv[i] != expected(call, rank, size, i))
            fail("rank %d: call of kind %d succeeded with a wrong element %zu of %zu", rank, call->kind, i,
                 call->count);
    return status;
}

/* ---- Faults ---- */

static timer_t signal_self(int number, double seconds)
{
    timer_t timer;
    struct itimerspec when = {.it_value = {(time_t)seconds, 1 + (long)((seconds - (double)(time_t)seconds) * 1e9)}};
    when.it_interval.tv_sec = number == SIGCONT; /* on a busy machine, the first may come before the stop */
    CHECK(!timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number},
                        &timer));
    CHECK(!timer_settime(timer, 0, &when, NULL));
    return timer;
}

/* No SIGCONT may come during the exit: it would cancel the stop that LeakSanitizer then waits for. */
static timer_t stopper, continuer;

static double draw_delay(void)
{
    return (double)draw((uint64_t)1 << draw(13)) * 1e-6;
}

static void inflict(struct call *call, int size, double delay, uint64_t how)
{
    if (run.fault == PAUSE)
        continuer = signal_self(SIGCONT, 0.05 + (double)(how % 2500) * 1e-3);
    if (run.fault == EXIT)
        exit(0);
    else if (run.fault == MISLEAD)
        distort(call, size, how);
    else if (run.fault == CUT)
        puts("ready to be cut off");
    else
        stopper = signal_self(run.fault == KILL ? SIGKILL : SIGSTOP, delay);
}

static tutti_status call_until_failure(tutti_comm *world)
{
    int size = tutti_comm_size(world), moment = (int)draw(MOST_CALLS_BEFORE);
    double delay = draw_delay();
    uint64_t how = draw(UINT32_MAX);
    bool is_endless = run.fault != PAUSE && run.fault != MISLEAD;
    tutti_status status = TUTTI_OK;
    for (int i = 0; status == TUTTI_OK && (is_endless || i < moment + CALLS_AFTER); i++) {
        struct call call = draw_call(size, run.fault == MISLEAD && i == moment ? PASS
                                           : run.fault <= EXIT                 ? KINDS
                                                                               : INIT);
        if (i == moment && run.rank == run.victim)
            inflict(&call, size, delay, how);
        status = make_call(world, &call);
    }
    return status == TUTTI_OK ? tutti_barrier(world, NULL) : status;
}

static void print_error(const char *stage, tutti_status status)
{
    printf("%s|%d|%s|%s\n", stage, run.rank, tutti_status_text(status), tutti_last_error());
}

/* ---- Recovery ---- */

static tutti_comm *shrink(tutti_comm *comm)
{
    for (;;) {
        tutti_comm *smaller;
        int lost[MOST_RANKS + 1], count = tutti_comm_lost(comm, lost, MOST_RANKS);
        if (run.fault == STOP)
            lost[count++] = run.victim;
        tutti_status status = tutti_comm_shrink(comm, lost, count, &smaller, NULL);
        if (status == TUTTI_OK)
            return smaller;
        print_error("shrink", status);
        CHECK(status == TUTTI_ERR_LOST || status == TUTTI_ERR_MISMATCH);
    }
}

/* Shrinks until just the survivors are left, and their sum is right. Destroys the communicator. */
static void recover(tutti_comm *comm, uint32_t survivors, pid_t victim)
{
    tutti_comm *world = comm;
    uint32_t own = 1U << run.rank, sum = 0;
    double delay = draw_delay();
    if (run.rank == run.second_victim)
        signal_self(SIGKILL, delay);
    while (sum != survivors) {
        tutti_comm *smaller = shrink(comm);
        if (comm != world || run.fault != STOP) /* or the end would wait for the stopped rank to confirm what it got */
            OK(tutti_comm_destroy(comm));
        comm = smaller;
        for (tutti_status status = TUTTI_OK; status == TUTTI_OK && sum != survivors;) {
            status = tutti_allreduce(comm, &own, &sum, 1, TUTTI_UINT32, TUTTI_SUM, NULL);
            sum = status == TUTTI_OK ? sum : 0;
            CHECK(status != TUTTI_OK ||
                  ((sum & survivors) == survivors && __builtin_popcount(sum) == tutti_comm_size(comm)));
        }
    }
    check_sum(comm, MOST_COUNT);
    OK(tutti_comm_destroy(comm));
    if (run.fault == STOP) {
        if (run.rank == (run.victim == 0)) /* just one survivor, or a late signal could find the victim exiting */
            kill(victim, SIGCONT);
        OK(tutti_comm_destroy(world));
    }
}

/* ---- Leaks ---- */

struct holdings {
    int descriptors, threads, mappings;
};

static int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    int count = 0;
    while (folder && readdir(folder))
        count++;
    CHECK(folder && closedir(folder) == 0);
    return count;
}

/* Private memory is the C library's to keep, and LeakSanitizer's to check. */
static void *do_nothing(void *unused)
{
    return unused;
}

/* ThreadSanitizer starts a thread of its own along with a program's first, and keeps it. */
static void start_runtime_threads(void)
{
#ifdef __SANITIZE_THREAD__
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, do_nothing, NULL) == 0 && pthread_join(thread, NULL) == 0);
    sleep_for(0.05); /* a joined thread stays in /proc for a moment */
#else
    (void)do_nothing;
#endif
}

static struct holdings count_holdings(void)
{
    struct holdings holdings = {count_entries("/proc/self/fd"), count_entries("/proc/self/task"), 0};
    FILE *maps = fopen("/proc/self/maps", "re");
    for (char line[4096]; maps && fgets(line, sizeof line, maps);)
        holdings.mappings += strchr(line, ' ')[4] == 's' || strstr(line, "memfd");
    CHECK(maps && fclose(maps) == 0);
    return holdings;
}

static void check_holdings(struct holdings before)
{
    struct holdings after = count_holdings();
    for (double end = now() + 10; after.threads > before.threads && now() < end; after = count_holdings())
        sleep_for(0.001); /* the kernel lists a thread for a moment after it is joined */
    if (memcmp(&before, &after, sizeof after) != 0)
        fail("rank %d has leaked %d descriptors, %d threads and %d mappings", run.rank,
             after.descriptors - before.descriptors, after.threads - before.threads, after.mappings - before.mappings);
}

static int number_in(const char *text)
{
    return text ? (int)strtol(text, NULL, 10) : 0;
}

int main(int argc, char **argv)
{
    CHECK(argc == 6);
    setlinebuf(stdout);
    run.seed = strtoull(argv[1], NULL, 10);
    while (run.fault < FAULTS && strcmp(argv[2], fault_names[run.fault]) != 0)
        run.fault++;
    CHECK(run.fault < FAULTS);
    run.rank = number_in(getenv("RANK"));
    run.victim = number_in(argv[4]);
    run.second_victim = number_in(argv[5]);
    int hosts = number_in(argv[3]);
    CHECK(hosts > 0);
    setenv("TUTTI_HOSTID", (char[]){(char)('a' + run.rank % hosts), '\0'}, true);

    start_runtime_threads();
    struct holdings before = count_holdings();
    tutti_comm *world;
    pid_t victim = getpid();
    OK(tutti_comm_init_world(&world));
    OK(tutti_broadcast(world, &victim, &victim, sizeof victim, TUTTI_UINT8, run.victim, NULL));
    tutti_status status = tutti_barrier(world, NULL);
    OK(tutti_comm_set_timeout(world, run.fault == STOP ? 2 : 0));
    tutti_status ending = status == TUTTI_OK ? call_until_failure(world) : status;
    print_error("call", ending);
    OK(tutti_comm_set_timeout(world, 0));

    uint32_t survivors = (1U << tutti_comm_size(world)) - 1;
    survivors &= run.fault == MISLEAD ? ~0U : ~(1U << run.victim);
    survivors &= run.second_victim < 0 ? ~0U : ~(1U << run.second_victim);
    if (ending == TUTTI_OK || (run.rank == run.victim && run.fault != MISLEAD))
        OK(tutti_comm_destroy(world));
    else
        recover(world, survivors, victim);
    if (run.fault == PAUSE && run.rank == run.victim)
        CHECK(!timer_delete(stopper) && !timer_delete(continuer));
    check_holdings(before);
    printf("end|%d||\n", run.rank);
    return 0;
}
