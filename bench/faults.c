/* faults FAULT: the last rank of a job that is busy with allreduce injects a fault, and the others recover. Each rank
 * prints the time of each event, on the machine's clock. The program uses tutti.h or, with -DWITH_MPI, MPI's extensions
 * for fault tolerance. The script bench/faults runs both builds. */
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { COUNT = 1024, WARM_UP = 100, MAX_RANKS = 64 };

static float input[COUNT], output[COUNT];
static int rank, size;

#ifdef WITH_MPI
#include <mpi.h>
#if __has_include(<mpi-ext.h>) /* MPICH has its extensions in mpi.h */
#include <mpi-ext.h>
#endif

static MPI_Comm comm;

static void init_world(void)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_set_errhandler(comm = MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
}

static bool sum(int count)
{
    return MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, comm) == MPI_SUCCESS;
}

static void abort_comm(void)
{
    MPIX_Comm_revoke(comm);
}

static bool shrink(bool excludes_last)
{
    (void)excludes_last; /* it leaves out the ranks that it knows to have failed */
    MPIX_Comm_revoke(comm);
    return MPIX_Comm_shrink(comm, &comm) == MPI_SUCCESS;
}
#else
#include <tutti.h>

static tutti_comm *comm;

static void init_world(void)
{
    if (tutti_comm_init_world(&comm) != TUTTI_OK) {
        fprintf(stderr, "%s\n", tutti_last_error());
        exit(1);
    }
    rank = tutti_comm_rank(comm);
    size = tutti_comm_size(comm);
}

static bool sum(int count)
{
    return tutti_allreduce(comm, input, output, (size_t)count, TUTTI_FLOAT32, TUTTI_SUM, NULL) == TUTTI_OK;
}

static void abort_comm(void)
{
    tutti_comm_abort(comm, NULL);
}

static bool shrink(bool excludes_last)
{
    int lost[MAX_RANKS + 1] = {size - 1};
    int count = excludes_last + tutti_comm_lost(comm, lost + excludes_last, MAX_RANKS);
    return tutti_comm_shrink(comm, lost, count, &comm, NULL) == TUTTI_OK;
}
#endif

static void print_event(const char *event)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("%s %lld.%09ld\n", event, (long long)now.tv_sec, now.tv_nsec);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    const char *fault = argc == 2 ? argv[1] : "";
    bool is_cut = strcmp(fault, "cut") == 0, is_stop = strcmp(fault, "stop") == 0, is_kill = strcmp(fault, "kill") == 0;
    bool is_abort = strcmp(fault, "abort") == 0, is_mismatch = strcmp(fault, "mismatch") == 0;
    for (int i = 0; i < COUNT; i++)
        input[i] = 1;
    init_world();
    bool is_victim = rank == size - 1;
    if (size > MAX_RANKS)
        return 1;
    for (int i = 0; i < WARM_UP; i++)
        sum(COUNT); /* the fault may fail the last warm-up, and then fails the next call too */

    if (is_victim)
        print_event(is_cut ? "ready" : "fault");
    if (is_victim && (is_kill || is_stop))
        raise(is_kill ? SIGKILL : SIGSTOP);
    if (is_victim && is_abort)
        abort_comm();
    for (int count = is_victim && is_mismatch ? COUNT - 24 : COUNT; sum(count); count = COUNT)
        if (is_mismatch && !is_victim && output[COUNT - 1] != (float)size)
            print_event("wrong");
    if (!is_victim)
        print_event("error");

    float survivors = (float)(size - !(is_abort || is_mismatch));
    if (!(is_victim && is_cut) && shrink(is_stop) && sum(COUNT) && output[0] == survivors && !is_victim)
        print_event("good");
    pause(); /* until the launcher is ended, so that no rank's exit is the next fault */
}
