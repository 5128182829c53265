/* Fault tolerance. Each check needs --with-ft ulfm and four ranks or more. A rank that dies on purpose says so. */
#include "checks.h"

#include <mpi-ext.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#define SUCCEEDS(call) check_class(call, MPI_SUCCESS, __LINE__)
#define RAISES(call, error_class) check_class(call, error_class, __LINE__)
#define MEETS_DEATH(call) check_class(call, MPIX_ERR_PROC_FAILED, __LINE__)
#define IS_REVOKED(call) check_class(call, MPIX_ERR_REVOKED, __LINE__)
#define MEETS_FAULT(call) CHECK(is_fault(call))

enum { LARGE = 8 << 20 }; /* bytes that no send buffers */
static char large[LARGE];

static void check_class(int code, int wanted, int line)
{
    char text[MPI_MAX_ERROR_STRING];
    MPI_Error_string(code, text, &(int){0});
    if (code != wanted)
        fail("%s:%d: '%s' is not of class %d", __FILE__, line, text, wanted);
}

static bool is_fault(int code)
{
    return code == MPIX_ERR_PROC_FAILED || code == MPIX_ERR_REVOKED;
}

static int size_of(MPI_Comm comm)
{
    int count;
    SUCCEEDS(MPI_Comm_size(comm, &count));
    return count;
}

/* A copy of the world that returns its errors. The world's own handler stays fatal. */
static MPI_Comm open_comm(void)
{
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return comm;
}

/* No rank leaves before all that are alive have come, so what follows cannot disturb an earlier call. */
static void meet(MPI_Comm comm)
{
    int code = MPIX_Comm_agree(comm, &(int){0});
    CHECK(code == MPI_SUCCESS || code == MPIX_ERR_PROC_FAILED);
}

static void kill_rank(int victim, MPI_Comm comm)
{
    meet(comm);
    if (rank == victim) {
        dprintf(STDOUT_FILENO, "rank %d dies\n", rank);
        raise(SIGKILL);
    }
}

/* Frees the group. `wanted` has ranks of the world. */
static void check_members(MPI_Group group, int count, const int *wanted)
{
    MPI_Group world;
    int found;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_size(group, &found);
    CHECK(found == count);
    for (int i = 0; i < count; i++) {
        MPI_Group_translate_ranks(group, 1, &i, world, &found);
        CHECK(found == wanted[i]);
    }
    MPI_Group_free(&world);
    MPI_Group_free(&group);
}

static void check_group(int (*get)(MPI_Comm, MPI_Group *), MPI_Comm comm, int count, const int *wanted)
{
    MPI_Group group;
    SUCCEEDS(get(comm, &group));
    check_members(group, count, wanted);
}

static void check_sum_of_ranks(MPI_Comm comm, int wanted)
{
    int sum;
    SUCCEEDS(MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm));
    CHECK(sum == wanted);
}

/* The blocking and the nonblocking form take turns, in these two. */
static int agree(MPI_Comm comm, int *flag)
{
    static int calls;
    MPI_Request request;
    if (calls++ % 2)
        return MPIX_Comm_agree(comm, flag);
    SUCCEEDS(MPIX_Comm_iagree(comm, flag, &request));
    return MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void shrink(MPI_Comm *comm)
{
    static int calls;
    MPI_Comm old = *comm;
    MPI_Request request = MPI_REQUEST_NULL;
    SUCCEEDS(calls++ % 2 ? MPIX_Comm_shrink(old, comm) : MPIX_Comm_ishrink(old, comm, &request));
    SUCCEEDS(MPI_Wait(&request, MPI_STATUS_IGNORE));
    SUCCEEDS(MPI_Comm_free(&old));
}

void check_fault_none(void)
{
    MPI_Comm comm = open_comm(), twin;
    int flag, count;
#ifdef MPIX_FT
    int *is_on;
    MPI_Comm_get_attr(WORLD, MPIX_FT, &is_on, &flag);
    CHECK(flag && *is_on == 1);
#endif
    check_group(MPIX_Comm_get_failed, comm, 0, NULL);
    SUCCEEDS(MPIX_Comm_ack_failed(comm, size, &count));
    CHECK(count == 0);
    RAISES(MPIX_Comm_ack_failed(comm, -1, &count), MPI_ERR_ARG);
    SUCCEEDS(MPIX_Comm_is_revoked(comm, &flag));
    CHECK(!flag);

    /* Agreements have an order of their own, and several may be pending. */
    MPI_Request requests[2];
    int flags[] = {~(1 << rank), rank == 1 ? 6 : 3};
    if (rank % 2)
        SUCCEEDS(MPIX_Comm_iagree(comm, &flags[0], &requests[0]));
    SUCCEEDS(MPI_Barrier(comm));
    if (rank % 2 == 0)
        SUCCEEDS(MPIX_Comm_iagree(comm, &flags[0], &requests[0]));
    SUCCEEDS(MPIX_Comm_iagree(comm, &flags[1], &requests[1]));
    SUCCEEDS(MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
    CHECK(flags[0] == -(1 << size) && flags[1] == 2);

    SUCCEEDS(MPIX_Comm_shrink(comm, &twin));
    MPI_Comm_compare(comm, twin, &flag);
    CHECK(flag == MPI_CONGRUENT);
    SUCCEEDS(MPIX_Comm_shrink(MPI_COMM_SELF, &twin));
    CHECK(size_of(twin) == 1);
}

/* The lowest rank dies, until one is left. */
void check_fault_shrink(void)
{
    MPI_Comm comm = open_comm(), first = open_comm();
    int *dead = allocate((size_t)size, sizeof *dead), count;
    for (int victim = 0; victim < size - 1; victim++) {
        kill_rank(dead[victim] = victim, comm);
        MEETS_DEATH(MPI_Barrier(comm));
        int flag = ~(1 << rank), wanted = ~((1 << size) - (2 << victim));
        MEETS_DEATH(agree(comm, &flag));
        CHECK(flag == wanted);
        check_group(MPIX_Comm_get_failed, comm, 1, &victim);
        check_group(MPIX_Comm_failure_get_acked, comm, 0, NULL);
        SUCCEEDS(MPIX_Comm_failure_ack(comm));
        check_group(MPIX_Comm_failure_get_acked, comm, 1, &victim);
        SUCCEEDS(agree(comm, &flag));
        CHECK(flag == wanted);
        if (victim % 2)
            SUCCEEDS(MPIX_Comm_revoke(comm));
        shrink(&comm);
        CHECK(size_of(comm) == size - victim - 1);
        check_sum_of_ranks(comm, (size * (size - 1) - victim * (victim + 1)) / 2);

        meet(first);
        check_group(MPIX_Comm_get_failed, first, victim + 1, dead);
        SUCCEEDS(MPIX_Comm_ack_failed(first, victim, &count));
        CHECK(count == victim);
        check_group(MPIX_Comm_failure_get_acked, first, victim, dead);
    }
    free(dead);
}

void check_fault_messages(void)
{
    MPI_Comm comm = open_comm();
    MPI_Request early[2], persistent, collective, request;
    int victim = size - 1, number = 0;
    SUCCEEDS(MPI_Irecv(&number, 1, MPI_INT, victim, 0, comm, &early[0]));
    SUCCEEDS(MPI_Isend(large, LARGE, MPI_CHAR, victim, 1, comm, &early[1]));
    SUCCEEDS(MPI_Recv_init(&number, 1, MPI_INT, victim, 0, comm, &persistent));
    SUCCEEDS(MPI_Barrier_init(comm, MPI_INFO_NULL, &collective));
    SUCCEEDS(MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0));
    SUCCEEDS(MPI_Bsend(large, LARGE, MPI_CHAR, victim, 1, comm)); /* these two are left to MPI_Finalize */
    SUCCEEDS(MPI_Issend(NULL, 0, MPI_INT, victim, 1, comm, &request));
    SUCCEEDS(MPI_Request_free(&request));
    kill_rank(victim, comm);

    for (size_t i = 0; i < LENGTH(early); i++) {
        MEETS_DEATH(MPI_Wait(&early[i], MPI_STATUS_IGNORE));
        CHECK(early[i] == MPI_REQUEST_NULL);
    }
    MEETS_DEATH(MPI_Send(&number, 1, MPI_INT, victim, 0, comm));
    MEETS_DEATH(MPI_Recv(&number, 1, MPI_INT, victim, 0, comm, MPI_STATUS_IGNORE));
    MEETS_DEATH(MPI_Probe(victim, 0, comm, MPI_STATUS_IGNORE));
    for (int round = 0; round < 2; round++) { /* a start succeeds, and the wait has the error */
        SUCCEEDS(MPI_Isend(&number, 1, MPI_INT, victim, 0, comm, &request));
        MEETS_DEATH(MPI_Wait(&request, MPI_STATUS_IGNORE));
        SUCCEEDS(MPI_Ibarrier(comm, &request));
        MEETS_DEATH(MPI_Wait(&request, MPI_STATUS_IGNORE));
        SUCCEEDS(MPI_Start(&persistent));
        MEETS_DEATH(MPI_Wait(&persistent, MPI_STATUS_IGNORE));
        SUCCEEDS(MPI_Start(&collective));
        MEETS_DEATH(MPI_Wait(&collective, MPI_STATUS_IGNORE));
    }
    SUCCEEDS(MPI_Request_free(&persistent));
    SUCCEEDS(MPI_Request_free(&collective));

    int next = (rank + 1) % victim, previous = (rank + victim - 1) % victim;
    SUCCEEDS(MPI_Sendrecv(&rank, 1, MPI_INT, next, 2, &number, 1, MPI_INT, previous, 2, comm, MPI_STATUS_IGNORE));
    CHECK(number == previous);
    for (int i = 0; i < 4; i++) { /* the fault of the buffered message is not that of a later one */
        SUCCEEDS(MPI_Bsend(large, LARGE, MPI_CHAR, next, 3, comm));
        SUCCEEDS(MPI_Recv(large, LARGE, MPI_CHAR, previous, 3, comm, MPI_STATUS_IGNORE));
    }
    SUCCEEDS(MPI_Comm_disconnect(&comm));
}

static void check_each_wait_is_interrupted(MPI_Request request)
{
    MPI_Request requests[] = {MPI_REQUEST_NULL, request};
    MPI_Status statuses[2];
    int flag, index, count;
    RAISES(MPI_Wait(&requests[1], statuses), MPIX_ERR_PROC_FAILED_PENDING);
    RAISES(MPI_Test(&requests[1], &flag, statuses), MPIX_ERR_PROC_FAILED_PENDING);
    CHECK(!flag);
    RAISES(MPI_Waitany(2, requests, &index, statuses), MPIX_ERR_PROC_FAILED_PENDING);
    CHECK(index == 1);
    RAISES(MPI_Testany(2, requests, &index, &flag, statuses), MPIX_ERR_PROC_FAILED_PENDING);
    CHECK(index == 1 && !flag);
    for (int waits = 0; waits < 2; waits++) {
        RAISES((waits ? MPI_Waitsome : MPI_Testsome)(2, requests, &count, &index, statuses), MPI_ERR_IN_STATUS);
        CHECK(count == 1 && index == 1 && statuses[0].MPI_ERROR == MPIX_ERR_PROC_FAILED_PENDING);
        RAISES(waits ? MPI_Waitall(2, requests, statuses) : MPI_Testall(2, requests, &flag, statuses),
               MPI_ERR_IN_STATUS);
        CHECK(!flag && statuses[0].MPI_ERROR == MPI_SUCCESS && statuses[1].MPI_ERROR == MPIX_ERR_PROC_FAILED_PENDING);
    }
    CHECK(requests[1] == request);
}

void check_fault_any_source(void)
{
    MPI_Comm comm = open_comm();
    MPI_Request kept, cancelled, freed;
    MPI_Status status;
    int victim = size - 1, number = -1, flag;
    SUCCEEDS(MPI_Irecv(&number, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, &kept));
    kill_rank(victim, comm);

    check_each_wait_is_interrupted(kept);
    MEETS_DEATH(MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, comm, &status));
    MEETS_DEATH(MPI_Sendrecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 1, NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, comm, &status));
    MEETS_DEATH(MPI_Probe(MPI_ANY_SOURCE, 1, comm, &status));
    SUCCEEDS(MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, comm, &freed));
    SUCCEEDS(MPI_Request_free(&freed));
    SUCCEEDS(MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, comm, &cancelled));
    RAISES(MPI_Wait(&cancelled, &status), MPIX_ERR_PROC_FAILED_PENDING);
    SUCCEEDS(MPI_Cancel(&cancelled));
    SUCCEEDS(MPI_Wait(&cancelled, &status));
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);

    SUCCEEDS(MPIX_Comm_failure_ack(comm));
    SUCCEEDS(MPI_Test(&kept, &flag, &status));
    CHECK(!flag);
    meet(comm);
    SUCCEEDS(MPI_Send(&rank, 1, MPI_INT, (rank + 1) % victim, 0, comm));
    SUCCEEDS(MPI_Wait(&kept, &status));
    CHECK(number == (rank + victim - 1) % victim && status.MPI_SOURCE == number);
}

static int handled;

static void note_error(MPI_Comm *comm, int *code, ...)
{
    (void)comm;
    handled = *code;
}

/* MPI_Waitall reports the death, though an earlier request waits for a rank that is alive. */
void check_fault_waitall(void)
{
    MPI_Comm comm = open_comm();
    MPI_Request requests[3];
    MPI_Status statuses[3];
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(note_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    int sources[] = {(rank + 1) % (size - 1), size - 1, MPI_PROC_NULL};
    for (int i = 0; i < 3; i++)
        SUCCEEDS(MPI_Irecv(NULL, 0, MPI_INT, sources[i], 0, comm, &requests[i]));
    kill_rank(size - 1, comm);
    check_error(MPI_Waitall(3, requests, statuses), MPI_ERR_IN_STATUS, "requests[1]");
    CHECK(handled == MPIX_ERR_PROC_FAILED);
    CHECK(statuses[0].MPI_ERROR == MPI_ERR_PENDING && requests[0] != MPI_REQUEST_NULL);
    CHECK(statuses[1].MPI_ERROR == MPIX_ERR_PROC_FAILED && requests[1] == MPI_REQUEST_NULL);
    CHECK(statuses[2].MPI_ERROR == MPI_SUCCESS && requests[2] == MPI_REQUEST_NULL);
    meet(comm);
    SUCCEEDS(MPIX_Comm_revoke(comm));
    IS_REVOKED(MPI_Wait(&requests[0], statuses));
}

/* A message may match the interrupted receive while MPI_Waitall runs. The call must still not succeed too early. */
void check_fault_waitall_again(void)
{
    MPI_Comm comm = open_comm();
    kill_rank(size - 1, comm);
    MEETS_DEATH(MPI_Recv(NULL, 0, MPI_INT, size - 1, 0, comm, MPI_STATUS_IGNORE));
    for (int round = 0; rank == 0 && round < 50; round++) {
        MPI_Request requests[2];
        SUCCEEDS(MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, comm, &requests[0]));
        SUCCEEDS(MPI_Irecv(NULL, 0, MPI_INT, 1, 2, comm, &requests[1]));
        SUCCEEDS(MPI_Send(NULL, 0, MPI_INT, 1, 0, comm));
        while (MPI_Waitall(2, requests, (MPI_Status[2]){0}) != MPI_SUCCESS)
            continue;
        CHECK(requests[0] == MPI_REQUEST_NULL && requests[1] == MPI_REQUEST_NULL);
    }
    for (int round = 0; rank == 1 && round < 50; round++) {
        SUCCEEDS(MPI_Recv(NULL, 0, MPI_INT, 0, 0, comm, MPI_STATUS_IGNORE));
        for (int tag = 1; tag <= 2; tag++) {
            sleep_for(0.001);
            SUCCEEDS(MPI_Send(NULL, 0, MPI_INT, 0, tag, comm));
        }
    }
}

/* Rank 1 learns of the death first, and skips the collective. Its MPI_Finalize is no mismatch with that. */
void check_fault_finalize(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    kill_rank(size - 1, WORLD);
    if (rank == 1) {
        MEETS_DEATH(MPI_Recv(NULL, 0, MPI_INT, size - 1, 0, WORLD, MPI_STATUS_IGNORE));
    } else {
        sleep_for(rank == 2 ? 2 : 0.02);
        MEETS_DEATH(MPI_Allreduce(&rank, &(int){0}, 1, MPI_INT, MPI_SUM, WORLD));
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* All but rank 0 have operations pending, when it revokes. With `has_shadow`, one was nonblocking before. */
static void check_revoke_ends_all(bool has_shadow)
{
    MPI_Comm comm = open_comm(), copy;
    MPI_Request requests[4], persistent;
    int flag = 1;
    SUCCEEDS(MPI_Barrier_init(comm, MPI_INFO_NULL, &persistent));
    if (has_shadow) {
        SUCCEEDS(MPI_Ibarrier(comm, requests));
        SUCCEEDS(MPI_Wait(requests, MPI_STATUS_IGNORE));
    }
    meet(comm);
    if (rank == 0) {
        SUCCEEDS(MPI_Request_free(&persistent));
        sleep_for(0.05);
        SUCCEEDS(MPIX_Comm_revoke(comm));
    } else {
        SUCCEEDS(MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, comm, &requests[0]));
        SUCCEEDS(MPI_Isend(large, LARGE, MPI_CHAR, 0, 0, comm, &requests[1]));
        SUCCEEDS(MPI_Ibarrier(comm, &requests[2]));
        SUCCEEDS(MPI_Comm_idup(comm, &copy, &requests[3]));
        for (int i = 0; i < 4; i++)
            IS_REVOKED(MPI_Wait(&requests[i], MPI_STATUS_IGNORE));
        SUCCEEDS(MPI_Start(&persistent));
        IS_REVOKED(MPI_Wait(&persistent, MPI_STATUS_IGNORE));
        SUCCEEDS(MPI_Request_free(&persistent));
        SUCCEEDS(MPI_Comm_free(&copy));
    }
    SUCCEEDS(MPIX_Comm_is_revoked(comm, &flag));
    CHECK(flag);
    IS_REVOKED(MPI_Barrier(comm));
    IS_REVOKED(MPI_Send(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, comm));
    IS_REVOKED(MPI_Recv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, comm, MPI_STATUS_IGNORE));
    IS_REVOKED(MPI_Bsend(NULL, 0, MPI_INT, 0, 0, comm));
    IS_REVOKED(MPI_Comm_dup(comm, &copy));
    SUCCEEDS(agree(comm, &flag));
    shrink(&comm);
    check_sum_of_ranks(comm, size * (size - 1) / 2);
    SUCCEEDS(MPI_Comm_free(&comm));
}

/* Rank 0 has no neighbors, so it is no part of the persistent collective that rank 1 waits in for rank 2. */
static void check_revoke_reaches_a_graph(void)
{
    MPI_Comm graph;
    MPI_Request request;
    int degree = rank == 1 || rank == 2, other = 3 - rank, weight = 1, number;
    MPI_Dist_graph_create_adjacent(WORLD, degree, &other, &weight, degree, &other, &weight, MPI_INFO_NULL, 0, &graph);
    MPI_Comm_set_errhandler(graph, MPI_ERRORS_RETURN);
    SUCCEEDS(MPI_Neighbor_allgather_init(&rank, 1, MPI_INT, &number, 1, MPI_INT, graph, MPI_INFO_NULL, &request));
    if (rank == 1)
        SUCCEEDS(MPI_Start(&request));
    meet(graph);
    if (rank == 0)
        SUCCEEDS(MPIX_Comm_revoke(graph));
    if (rank == 1)
        IS_REVOKED(MPI_Wait(&request, MPI_STATUS_IGNORE));
    meet(graph);
    SUCCEEDS(MPI_Request_free(&request));
    SUCCEEDS(MPI_Comm_free(&graph));
}

/* The even ranks of `comm`, and the odd ones. */
static MPI_Comm join_halves(MPI_Comm comm)
{
    MPI_Comm half, inter;
    SUCCEEDS(MPI_Comm_split(comm, rank % 2, 0, &half));
    SUCCEEDS(MPI_Intercomm_create(half, 0, comm, 1 - rank % 2, 0, &inter));
    SUCCEEDS(MPI_Comm_free(&half));
    return inter;
}

void check_fault_revoke(void)
{
    check_revoke_ends_all(false);
    check_revoke_ends_all(true);
    check_revoke_reaches_a_graph();

    /* Communicators can still be made after the world is revoked. */
    MPI_Comm comm = open_comm();
    meet(comm);
    MPIX_Comm_revoke(WORLD);
    SUCCEEDS(MPI_Barrier(join_halves(comm)));
}

void check_fault_creation(void)
{
    MPI_Comm comm = open_comm(), half, made = MPI_COMM_NULL;
    MPI_Group all, alive;
    MPI_Request request;
    MPI_Win win;
    MPI_File file;
    int victim = 1;
    SUCCEEDS(MPI_Comm_split(comm, rank % 2, 0, &half));
    MPI_Comm_group(comm, &all);
    MPI_Group_excl(all, 1, &victim, &alive);
    kill_rank(victim, comm);

    MEETS_DEATH(MPI_Comm_dup(comm, &made));
    MEETS_DEATH(MPI_Comm_split(comm, 0, 0, &made));
    MEETS_DEATH(MPI_Comm_create(comm, alive, &made));
    MEETS_DEATH(MPI_Comm_create_group(comm, all, 0, &made));
    MEETS_DEATH(MPI_Cart_create(comm, 1, &size, &victim, 0, &made));
    MEETS_DEATH(MPI_Intercomm_create(half, 0, comm, 1 - rank % 2, 0, &made));
    MEETS_DEATH(MPI_Barrier_init(comm, MPI_INFO_NULL, &request));
    MEETS_DEATH(MPI_Win_create(large, LARGE, 1, MPI_INFO_NULL, comm, &win));
    MEETS_DEATH(MPI_File_open(comm, "never", MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
    CHECK(made == MPI_COMM_NULL);
    SUCCEEDS(MPI_Comm_idup(comm, &made, &request));
    MEETS_DEATH(MPI_Wait(&request, MPI_STATUS_IGNORE));
    SUCCEEDS(MPI_Comm_free(&made));

    /* What leaves the dead rank out goes on working. */
    RAISES(MPI_Barrier(half), rank % 2 ? MPIX_ERR_PROC_FAILED : MPI_SUCCESS);
    SUCCEEDS(MPI_Comm_create_group(comm, alive, 1, &made));
    check_sum_of_ranks(made, size * (size - 1) / 2 - victim);
    meet(comm);
    SUCCEEDS(MPI_Comm_free(&comm));
}

/* Rank 0 adds nothing, so this holds after its death too. */
static int sum_of_parity(int parity)
{
    int sum = 0;
    for (int each = parity; each < size; each += 2)
        sum += each;
    return sum;
}

/* Rank 0 dies, so the group that was first no longer has the lowest rank. Then all of the other group dies. */
void check_fault_intercomm(void)
{
    MPI_Comm inter = join_halves(open_comm()), copy, merged;
    int victim = 0, flag = ~(1 << rank), wanted = ~0, count;
    for (int other = rank % 2 ? 2 : 1; other < size; other += 2)
        wanted &= ~(1 << other);
    kill_rank(victim, inter);
    MEETS_DEATH(MPI_Barrier(inter));
    MEETS_DEATH(agree(inter, &flag));
    CHECK(flag == wanted);
    check_group(MPIX_Comm_get_failed, inter, 1, &victim);
    shrink(&inter);
    SUCCEEDS(MPI_Comm_dup(inter, &copy));
    check_sum_of_ranks(inter, sum_of_parity(1 - rank % 2));
    check_sum_of_ranks(copy, sum_of_parity(1 - rank % 2));
    SUCCEEDS(MPI_Intercomm_merge(copy, rank % 2, &merged));
    SUCCEEDS(MPI_Comm_rank(merged, &count));
    CHECK(count == (rank % 2 ? (size - 1) / 2 + rank / 2 : rank / 2 - 1));

    for (victim = 1; victim < size; victim += 2)
        kill_rank(victim, inter);
    meet(inter);
    shrink(&inter);
    SUCCEEDS(MPI_Comm_remote_size(inter, &count));
    CHECK(count == 0 && size_of(inter) == (size - 1) / 2);
    SUCCEEDS(MPI_Comm_free(&inter));
}

/* The victim holds a lock of one window. On the other, rank 0 waits for rank 1, which never posts. */
void check_fault_window(void)
{
    MPI_Comm comm = open_comm();
    MPI_Group all, second;
    MPI_Win locked, posted;
    int victim = size - 1, *memory;
    SUCCEEDS(MPI_Win_allocate(sizeof *memory, 1, MPI_INFO_NULL, comm, &memory, &locked));
    SUCCEEDS(MPI_Win_create(large, LARGE, 1, MPI_INFO_NULL, comm, &posted));
    MPI_Win_set_errhandler(locked, MPI_ERRORS_RETURN);
    MPI_Win_set_errhandler(posted, MPI_ERRORS_RETURN);
    MPI_Comm_group(comm, &all);
    MPI_Group_incl(all, 1, &(int){1}, &second);
    if (rank == victim)
        SUCCEEDS(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, locked));
    if (rank == 2)
        SUCCEEDS(MPI_Win_post(second, 0, posted));
    kill_rank(victim, comm);

    MEETS_FAULT(MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, locked));
    MEETS_FAULT(rank == 0 ? MPI_Win_start(second, 0, posted) : MPI_Win_fence(0, posted));
    SUCCEEDS(MPI_Win_free(&locked));
    SUCCEEDS(MPI_Win_free(&posted));
    CHECK(locked == MPI_WIN_NULL && posted == MPI_WIN_NULL);

    shrink(&comm);
    SUCCEEDS(MPI_Win_allocate(sizeof *memory, 1, MPI_INFO_NULL, comm, &memory, &locked));
    MPI_Win_fence(0, locked);
    MPI_Put(&rank, 1, MPI_INT, (rank + 1) % victim, 0, 1, MPI_INT, locked);
    MPI_Win_fence(0, locked);
    CHECK(*memory == (rank + victim - 1) % victim);
    kill_rank(0, comm); /* this window is left to MPI_Finalize */
}

void check_fault_file(void)
{
    MPI_Comm comm = open_comm();
    MPI_File file;
    MPI_Request request;
    int number;
    SUCCEEDS(MPI_File_open(comm, "file", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    kill_rank(0, comm);
    MEETS_FAULT(MPI_File_write_at_all(file, 0, &rank, 1, MPI_INT, MPI_STATUS_IGNORE));
    SUCCEEDS(MPI_File_iwrite_at_all(file, 0, &rank, 1, MPI_INT, &request));
    MEETS_FAULT(MPI_Wait(&request, MPI_STATUS_IGNORE));
    SUCCEEDS(MPI_File_write_at(file, rank * (MPI_Offset)sizeof rank, &rank, 1, MPI_INT, MPI_STATUS_IGNORE));
    MEETS_FAULT(MPI_File_close(&file));
    CHECK(file == MPI_FILE_NULL);

    shrink(&comm);
    SUCCEEDS(MPI_File_open(comm, "file", MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
    SUCCEEDS(MPI_File_read_at_all(file, (size - 1) * (MPI_Offset)sizeof rank, &number, 1, MPI_INT, MPI_STATUS_IGNORE));
    CHECK(number == size - 1);
    SUCCEEDS(MPI_File_close(&file));
}

static void kill_self(int signal_number)
{
    (void)signal_number;
    raise(SIGKILL);
}

/* Each of these counts the ranks of `comm` in its own way, and returns its first error. */
static int count_blocking(MPI_Comm comm, int *count)
{
    return MPI_Allreduce(&(int){1}, count, 1, MPI_INT, MPI_SUM, comm);
}

static int count_nonblocking(MPI_Comm comm, int *count)
{
    MPI_Request request;
    int one = 1;
    SUCCEEDS(MPI_Iallreduce(&one, count, 1, MPI_INT, MPI_SUM, comm, &request));
    return MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static int count_in_split(MPI_Comm comm, int *count)
{
    MPI_Comm copy;
    int code = MPI_Comm_split(comm, 0, -rank, &copy);
    if (code)
        return code;
    *count = size_of(copy);
    return MPI_Comm_free(&copy);
}

static int count_in_window(MPI_Comm comm, int *count)
{
    MPI_Win win;
    int *counter, one = 1, code = MPI_Win_allocate(sizeof *counter, 1, MPI_INFO_NULL, comm, &counter, &win);
    if (code)
        return code;
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    *counter = 0;
    code = MPI_Win_fence(0, win);
    for (int target = 0; !code && target < size_of(comm); target++)
        code = MPI_Accumulate(&one, 1, MPI_INT, target, 0, 1, MPI_INT, MPI_SUM, win);
    int last_code = MPI_Win_fence(0, win);
    *count = *counter;
    SUCCEEDS(MPI_Win_free(&win));
    return code ? code : last_code;
}

static int count_in_file(MPI_Comm comm, int *count)
{
    MPI_File file;
    MPI_Status status;
    MPI_Offset bytes = 0;
    int code = MPI_File_open(comm, "count", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    if (code)
        return code;
    code = MPI_File_write_ordered(file, "x", 1, MPI_CHAR, &status);
    code = code ? code : MPI_File_get_position_shared(file, &bytes);
    int last_code = MPI_File_close(&file);
    *count = (int)bytes;
    return code ? code : last_code;
}

/* A result that is reported as a success is right, whoever dies meanwhile. */
static void count_until_fault(MPI_Comm comm, unsigned turn)
{
    static int (*const ways[])(MPI_Comm, int *) = {count_blocking, count_nonblocking, count_in_split, count_in_window,
                                                   count_in_file};
    int count, code;
    while ((code = ways[turn++ % LENGTH(ways)](comm, &count)) == MPI_SUCCESS)
        CHECK(count == size_of(comm));
    CHECK(is_fault(code));
}

/* All but two ranks die, at times close enough for a death to fall into the recovery from another. */
void check_fault_anytime(void)
{
    MPI_Comm comm = open_comm();
    int spared = draw_common(size);
    meet(comm);
    if (rank != spared && rank != (spared + 1) % size) {
        dprintf(STDOUT_FILENO, "rank %d dies\n", rank);
        signal(SIGALRM, kill_self);
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 1 + draw_own(30000)}, NULL);
    }
    while (size_of(comm) > 2) {
        count_until_fault(comm, (unsigned)draw_common(1000));
        SUCCEEDS(MPIX_Comm_revoke(comm));
        shrink(&comm);
    }
    check_sum_of_ranks(comm, spared + (spared + 1) % size);
}

/* Rank 1 is stopped, so that the cancels have had no answer when it dies. */
void check_fault_cancels_and_partitions(void)
{
    MPI_Comm comm = open_comm();
    MPI_Request sends[2], matched, unmatched, send;
    MPI_Status statuses[2];
    int pid = getpid(), flag, data[4] = {0};
    MPI_Bcast(&pid, 1, MPI_INT, 1, comm);
    if (rank == 1)
        MPI_Psend_init(data, 2, 1, MPI_INT, 0, 0, comm, MPI_INFO_NULL, &send);
    meet(comm);
    if (rank == 1) {
        dprintf(STDOUT_FILENO, "rank 1 dies\n");
        MPI_Ssend(NULL, 0, MPI_INT, 0, 0, comm);
        pause();
    }
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_INT, 1, 0, comm, MPI_STATUS_IGNORE);
        MPI_Precv_init(data, 2, 1, MPI_INT, 1, 0, comm, MPI_INFO_NULL, &matched);
        MPI_Precv_init(data + 2, 2, 1, MPI_INT, 1, 1, comm, MPI_INFO_NULL, &unmatched);
        MPI_Psend_init(large, 2, LARGE / 2, MPI_BYTE, 1, 0, comm, MPI_INFO_NULL, &send);
        SUCCEEDS(MPI_Startall(3, (MPI_Request[]){matched, unmatched, send}));
        MPI_Isend(data, 1, MPI_INT, 1, 0, comm, &sends[0]);
        MPI_Isend(large, LARGE, MPI_BYTE, 1, 0, comm, &sends[1]);
        kill(pid, SIGSTOP);
        SUCCEEDS(MPI_Cancel(&sends[0]) || MPI_Cancel(&sends[1]));
        kill(pid, SIGKILL);
        SUCCEEDS(MPI_Waitall(2, sends, statuses));
        CHECK(!MPI_Test_cancelled(&statuses[1], &flag) && flag);
        MEETS_DEATH(MPI_Wait(&matched, MPI_STATUS_IGNORE));
        int code;
        do
            code = MPI_Parrived(unmatched, 0, &flag);
        while (!code && !flag);
        MEETS_DEATH(code);
        MEETS_DEATH(MPI_Wait(&unmatched, MPI_STATUS_IGNORE));
        SUCCEEDS(MPI_Pready_range(0, 1, send));
        MEETS_DEATH(MPI_Wait(&send, MPI_STATUS_IGNORE));
        SUCCEEDS(MPI_Request_free(&matched) || MPI_Request_free(&unmatched) || MPI_Request_free(&send));
    }
    meet(comm);
    MPI_Comm_free(&comm);
}
