/* Jobs that go on after several faults, for test_recovery.py: recovery SCENE [ARGUMENT...]
 * A rank prints "RANK: text" for each outcome that is part of the scene. RANKS_PER_HOST deals the ranks to hosts. */
#include "harness.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MOST_RANKS = 32 };

static tutti_comm *world;
static int rank, size;
static char **arguments;

static int number_in(const char *text)
{
    return text ? (int)strtol(text, NULL, 10) : 0;
}

static void tell(tutti_status status)
{
    printf("%d: %s: %s\n", rank, tutti_status_text(status), status == TUTTI_OK ? "" : tutti_last_error());
}

/* A bit for each of the world's ranks that is in `comm`. */
static tutti_status find_members(tutti_comm *comm, uint32_t *members)
{
    uint32_t own = 1U << rank;
    return tutti_allreduce(comm, &own, members, 1, TUTTI_UINT32, TUTTI_SUM, NULL);
}

static void tell_members(tutti_status status, tutti_comm *comm)
{
    uint32_t members;
    if (status == TUTTI_OK && (status = find_members(comm, &members)) == TUTTI_OK)
        printf("%d: ends with %#x\n", rank, members);
    else
        tell(status);
    OK(tutti_comm_destroy(comm));
}

static tutti_status shrink(tutti_comm *comm, tutti_comm **smaller)
{
    if (!getenv("BY_LIST"))
        return tutti_comm_shrink_to_survivors(comm, smaller, NULL);
    tutti_status status = TUTTI_ERR_LOST;
    for (int lost[MOST_RANKS]; status == TUTTI_ERR_LOST || status == TUTTI_ERR_MISMATCH;)
        status = tutti_comm_shrink(comm, lost, tutti_comm_lost(comm, lost, MOST_RANKS), smaller, NULL);
    return status;
}

/* Sums, and shrinks after each loss, until `is_over` holds on all ranks. Prints who is left. */
static void go_on(bool (*is_over)(uint32_t members))
{
    for (int32_t ends = false; !ends;) {
        uint32_t members;
        tutti_comm *smaller;
        tutti_status status = find_members(world, &members);
        int32_t own = status == TUTTI_OK && is_over(members);
        if (status == TUTTI_OK)
            status = tutti_allreduce(world, &own, &ends, 1, TUTTI_INT32, TUTTI_LAND, NULL);
        if (status == TUTTI_OK && ends)
            printf("%d: ends with %#x\n", rank, members);
        if (status == TUTTI_OK) {
            sleep_for(0.02);
            continue;
        }
        tell(status);
        if ((status = shrink(world, &smaller)) != TUTTI_OK) {
            tell(status);
            return;
        }
        OK(tutti_comm_destroy(world));
        world = smaller;
        ends = false;
    }
}

static uint32_t victims(void)
{
    uint32_t bits = 0;
    for (char **each = arguments; *each; each++)
        bits |= 1U << number_in(*each);
    return bits;
}

static bool lacks_victims(uint32_t members)
{
    return !(members & victims());
}

/* The victims die in turn, while the others are between calls. */
static void die_in_turn(void)
{
    for (int i = 0; arguments[i]; i++) {
        sleep_for(0.1);
        if (rank == number_in(arguments[i]))
            (void)raise(SIGKILL);
    }
    sleep_for(0.2);
    go_on(lacks_victims);
}

/* After the death of the first victim, rank 0 dies at a moment of the shrink, for which rank 1 is stopped. */
static void lose_root_beside_stopped(void)
{
    pid_t pids[MOST_RANKS];
    OK(tutti_allgather(world, &(pid_t){getpid()}, pids, sizeof *pids, TUTTI_UINT8, NULL));
    OK(tutti_barrier(world, NULL));
    sleep_for(0.1);
    if (rank == number_in(arguments[0]))
        (void)raise(SIGKILL);
    if (rank == 0) {
        tutti_comm *smaller;
        tutti_request *request;
        sleep_for(0.4); /* the others have called the shrink */
        CHECK(kill(pids[1], SIGSTOP) == 0);
        if (fork() == 0) {
            sleep_for(1);
            _exit(kill(pids[1], SIGCONT));
        }
        OK(getenv("BY_LIST") ? tutti_comm_shrink(world, &(int){number_in(arguments[0])}, 1, &smaller, &request)
                             : tutti_comm_shrink_to_survivors(world, &smaller, &request));
        sleep_for(0.05);
        (void)raise(SIGKILL);
    }
    go_on(lacks_victims);
}

static bool has_stop_file(uint32_t members)
{
    (void)members;
    return access(arguments[0], F_OK) == 0;
}

static void run_until_told(void)
{
    printf("%d: ready\n", rank);
    go_on(has_stop_file);
    if (!getenv("REJOIN"))
        return;
    tutti_comm *again; /* a rank that was refused still holds the old world, which the others have destroyed */
    while (access(arguments[0], F_OK) != 0)
        sleep_for(0.02);
    tutti_status status = tutti_comm_init_world(&again);
    tell_members(status, again);
}

/* Rank 5 has no descriptor left for its first connection with rank 2. The argument is the one that sends. */
static void run_out_of_descriptors(void)
{
    int sender = number_in(arguments[0]), receiver = 7 - sender, word = 0;
    uint32_t members;
    tutti_comm *smaller = NULL;
    sleep_for(0.2);
    if (rank == 5) {
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}) == 0);
        while (open("/dev/null", O_RDONLY | O_CLOEXEC) >= 0)
            continue;
    }
    sleep_for(0.2);
    tutti_status status = rank == sender     ? tutti_send(world, &word, 1, TUTTI_INT32, receiver, 0, NULL)
                          : rank == receiver ? tutti_recv(world, &word, 1, TUTTI_INT32, sender, 0, NULL, NULL)
                                             : TUTTI_OK;
    tell(status == TUTTI_OK ? tutti_barrier(world, NULL) : status);
    if (shrink(world, &smaller) == TUTTI_OK && find_members(smaller, &members) == TUTTI_OK)
        printf("%d: ends with %#x\n", rank, members);
    OK(tutti_comm_destroy(smaller));
}

/* With an argument, rank 0 never receives the last message. */
static void poll_while_idle(void)
{
    sleep_for(0.1);
    if (rank == size - 1) {
        OK(tutti_send(world, &rank, 1, TUTTI_INT32, 0, 0, NULL));
        sleep_for(0.1);
        (void)raise(SIGKILL);
    }
    if (rank == 0 && size == 2 && !arguments[0]) { /* a poll does not cost it the last message */
        sleep_for(1);
        OK(tutti_comm_status(world));
        OK(tutti_recv(world, &(int){0}, 1, TUTTI_INT32, 1, 0, NULL, NULL));
    }
    while (tutti_comm_status(world) == TUTTI_OK)
        sleep_for(0.02);
    tell(tutti_comm_status(world));
}

/* Ranks 0 to 2 and the rest leave each other out, the rest a little later. With an argument, after a failure. */
static void exclude_each_other(void)
{
    int others[MOST_RANKS], count = 0;
    tutti_comm *part = NULL, *side;
    OK(tutti_comm_dup(world, &side, NULL));
    OK(tutti_barrier(side, NULL));
    if (arguments[0])
        OK(tutti_comm_abort(world, NULL));
    for (int other = 0; other < size; other++)
        if ((other < 3) != (rank < 3))
            others[count++] = other;
    if (rank >= 3)
        OK(tutti_barrier(side, NULL));
    tell(tutti_comm_shrink(world, others, count, &part, NULL));
    if (rank < 3)
        OK(tutti_barrier(side, NULL));
    OK(tutti_barrier(side, NULL));
    OK(tutti_comm_destroy(part));
    OK(tutti_comm_destroy(side));
}

/* The others leave out a rank that is stopped, which then wakes and tries to go on by itself at once. The arguments are
 * that rank, what the others first do to the parent, and how the sleeper shrinks. */
static void wake_too_late(void)
{
    int sleeper = number_in(arguments[0]), others[MOST_RANKS], count = 0;
    pid_t pids[MOST_RANKS];
    tutti_comm *smaller, *parent;
    OK(tutti_comm_dup(world, &parent, NULL));
    OK(tutti_alltoall(parent, pids, pids, sizeof *pids, TUTTI_UINT8, NULL));
    OK(tutti_allgather(world, &(pid_t){getpid()}, pids, sizeof *pids, TUTTI_UINT8, NULL));
    for (int other = 0; other < size; other++)
        if (other != sleeper)
            others[count++] = other;
    sleep_for(0.2);
    if (strcmp(arguments[1], "revoke") == 0)
        OK(tutti_comm_revoke(parent));
    if (rank == sleeper) {
        (void)raise(SIGSTOP);
        tutti_status status = strcmp(arguments[2], "by_list") == 0
                                  ? tutti_comm_shrink(parent, others, count, &smaller, NULL)
                                  : tutti_comm_shrink_to_survivors(parent, &smaller, NULL);
        tell_members(status, smaller);
    } else {
        sleep_for(0.3);
        OK(tutti_comm_shrink(parent, &sleeper, 1, &smaller, NULL));
        if (strcmp(arguments[1], "destroy") == 0) {
            OK(tutti_comm_destroy(parent));
            parent = NULL;
        }
        tell_members(TUTTI_OK, smaller);
        CHECK(kill(pids[sleeper], SIGCONT) == 0);
    }
    OK(tutti_barrier(world, NULL));
    OK(tutti_comm_destroy(parent));
}

/* Shrinks until a sum succeeds, and returns its members, or 0 if this rank is refused. Takes over `comm`. */
static uint32_t recover_impatiently(tutti_comm *comm, double patience)
{
    uint32_t members = 0;
    for (tutti_status status = TUTTI_ERR_LOST; status != TUTTI_OK && status != TUTTI_ERR_QUORUM;) {
        tutti_comm *smaller;
        tutti_request *request;
        OK(tutti_comm_shrink_to_survivors(comm, &smaller, &request));
        if ((status = tutti_wait_for(request, patience)) == TUTTI_PENDING) {
            OK(tutti_comm_abort(smaller, NULL));
            status = tutti_wait(request);
        }
        patience = INFINITY;
        OK(tutti_comm_destroy(status == TUTTI_OK ? comm : smaller));
        if (status == TUTTI_OK && (status = find_members(comm = smaller, &members)) != TUTTI_OK)
            members = 0;
    }
    OK(tutti_comm_destroy(comm));
    return members;
}

/* The last rank gives up its first shrink, a little later in each round. */
static void give_up_shrinks(void)
{
    for (int round = 0; round < 600; round++) {
        uint32_t all[MOST_RANKS];
        tutti_comm *comm;
        OK(tutti_comm_dup(world, &comm, NULL));
        OK(tutti_barrier(world, NULL));
        OK(tutti_comm_abort(comm, NULL));
        uint32_t members = recover_impatiently(comm, rank == size - 1 ? round % 100 * 6e-6 : INFINITY);
        OK(tutti_allgather(world, &members, all, 1, TUTTI_UINT32, NULL));
        for (int other = 0; other < size; other++)
            CHECK(!members || !all[other] || all[other] == members);
    }
    tell(TUTTI_OK);
}

/* Shrinks of one healthy parent with random lists, which ranks enter at different times. The argument is the seed. */
static void shrink_in_series(void)
{
    unsigned lists = (unsigned)number_in(arguments[0]), delays = lists + 1 + (unsigned)rank;
    for (int round = 0; round < 600; round++) {
        int excluded[MOST_RANKS], count = 0;
        bool is_member = true;
        tutti_comm *smaller;
        for (int other = 0; other < size; other++)
            if (rand_r(&lists) % 100 < 45)
                is_member &= (excluded[count++] = other) != rank;
        if (rand_r(&delays) % 4 == 0)
            sleep_for(rand_r(&delays) % 3000 * 1e-6);
        if (!is_member)
            continue;
        OK(tutti_comm_shrink(world, excluded, count, &smaller, NULL));
        CHECK(tutti_comm_size(smaller) == size - count);
        OK(tutti_comm_destroy(smaller));
    }
    tell(tutti_barrier(world, NULL));
}

/* The first five ranks finish in good order, and the rest shrink. */
static void stay_behind(void)
{
    tutti_comm *smaller;
    if (rank < 5)
        return;
    sleep_for(0.5);
    OK(tutti_comm_shrink(world, (int[]){0, 1, 2, 3, 4}, 5, &smaller, NULL));
    tell_members(TUTTI_OK, smaller);
    CHECK(tutti_comm_lost(world, NULL, 0) == 0);
}

/* Odd ranks start the subsets in the opposite order. */
static void keep_many_pending(void)
{
    enum { SUBSETS = 500, AGREEMENTS = 4000 };
    static tutti_comm *subsets[SUBSETS];
    static tutti_request *requests[SUBSETS + AGREEMENTS];
    static unsigned long long flags[AGREEMENTS];
    for (int i = 0; i < SUBSETS; i++)
        OK(tutti_comm_subset(world, (int[]){0, 1, 2, 3}, size, rank % 2 ? SUBSETS - 1 - i : i, &subsets[i],
                             &requests[i]));
    for (int i = 0; i < AGREEMENTS; i++) {
        flags[i] = (unsigned long long)i << 4 | 1U << rank;
        OK(tutti_comm_agree(world, &flags[i], &requests[SUBSETS + i]));
    }
    for (size_t i = 0; i < LENGTH(requests); i++)
        OK(tutti_wait(requests[i]));
    for (int i = 0; i < AGREEMENTS; i++)
        CHECK(flags[i] == (unsigned long long)i << 4);
    for (int i = 0; i < SUBSETS; i++)
        OK(tutti_comm_destroy(subsets[i]));
    tell(TUTTI_OK);
}

static void expect_agreement(tutti_status status)
{
    unsigned long long flags = ~(1ULL << rank);
    EXPECT(tutti_comm_agree(world, &flags, NULL), status);
    CHECK(flags == ~0xdULL); /* rank 1 has no part */
}

/* Rank 1 of 4 dies. */
static void tolerate(void)
{
    int word = rank, lost[MOST_RANKS];
    tutti_request *any = NULL;
    tutti_comm *smaller;
    OK(tutti_comm_tolerate_losses(world));
    unsigned long long flags = 3 + (rank == 2);
    OK(tutti_comm_agree(world, &flags, NULL));
    CHECK(flags == 0);
    if (rank == 1) {
        OK(tutti_send(world, &word, 1, TUTTI_INT32, 3, 5, NULL));
        sleep_for(0.2);
        (void)raise(SIGKILL);
    }
    if (rank == 0)
        OK(tutti_recv(world, &word, 1, TUTTI_INT32, TUTTI_ANY_SOURCE, 0, NULL, &any));
    EXPECT(tutti_barrier(world, NULL), TUTTI_ERR_LOST);
    EXPECT(tutti_recv(world, lost, 1, TUTTI_INT32, 1, 0, NULL, NULL), TUTTI_ERR_LOST);
    EXPECT(tutti_probe(world, 1, 0, 0, NULL), TUTTI_ERR_LOST);
    EXPECT(tutti_probe(world, 1, 0, 30, NULL), TUTTI_ERR_LOST);
    EXPECT(tutti_recv(world, lost, 1, TUTTI_INT32, TUTTI_ANY_SOURCE, 9, NULL, NULL), TUTTI_ERR_LOST);
    EXPECT(tutti_wait(any), rank == 0 ? TUTTI_ERR_UNACKNOWLEDGED : TUTTI_OK);
    CHECK(tutti_comm_losses(world, lost, MOST_RANKS) == 1 && lost[0] == 1);
    if (rank == 3) /* what it sent first can still be received */
        OK(tutti_recv(world, lost, 1, TUTTI_INT32, 1, 5, NULL, NULL));

    CHECK(rank == 2 || tutti_comm_acknowledge(world, MOST_RANKS) == 1);
    expect_agreement(TUTTI_ERR_LOST);
    CHECK(tutti_comm_acknowledge(world, MOST_RANKS) == 1);
    if (rank == 2)
        OK(tutti_send(world, &word, 1, TUTTI_INT32, 0, 0, NULL));
    OK(tutti_wait(any));
    CHECK(rank != 0 || word == 2);
    expect_agreement(TUTTI_OK);

    OK(tutti_comm_abort(world, NULL));
    expect_agreement(TUTTI_OK);
    OK(tutti_comm_shrink_to_survivors(world, &smaller, NULL));
    CHECK(tutti_comm_size(smaller) == 3 && tutti_comm_parent_rank(smaller, 1) == 2);
    check_sum(smaller, 1000);
    tell(tutti_comm_destroy(smaller));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*play)(void);
    } scenes[] = {{"deaths", die_in_turn},      {"root", lose_root_beside_stopped},
                  {"steady", run_until_told},   {"descriptors", run_out_of_descriptors},
                  {"idle", poll_while_idle},    {"rivals", exclude_each_other},
                  {"wake", wake_too_late},      {"impatient", give_up_shrinks},
                  {"series", shrink_in_series}, {"behind", stay_behind},
                  {"many", keep_many_pending},  {"tolerate", tolerate}};
    CHECK(argc >= 2);
    setlinebuf(stdout);
    arguments = argv + 2;
    int per_host = number_in(getenv("RANKS_PER_HOST"));
    if (per_host)
        setenv("TUTTI_HOSTID", (char[]){(char)('a' + number_in(getenv("RANK")) / per_host), '\0'}, true);
    OK(tutti_comm_init_world(&world));
    rank = tutti_comm_rank(world);
    size = tutti_comm_size(world);
    CHECK(size <= MOST_RANKS);
    for (size_t i = 0; i < LENGTH(scenes); i++)
        if (strcmp(argv[1], scenes[i].name) == 0)
            scenes[i].play();
    return tutti_comm_destroy(world);
}
