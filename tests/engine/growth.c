/* `growth CASE N` makes N things pending on one rank, for callgrind to count: see test_instructions.py. */
#include "harness.h"

#include <mpi.h>
#include <valgrind/callgrind.h>

#define WORLD MPI_COMM_WORLD

static int n, *in, *out;
static MPI_Request *requests;

static void send_all(int (*send)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *))
{
    for (int i = 0; i < n; i++)
        send(&in[i], 1, MPI_INT, 0, i, WORLD, &requests[n + i]);
}

/* In the order that is worst for a search from either end. */
static void post_all(int source)
{
    for (int i = 0; i < n; i++) {
        int tag = (int)((long)i * 7919 % n);
        MPI_Irecv(&out[tag], 1, MPI_INT, source, tag, WORLD, &requests[i]);
    }
}

static void posted(void)
{
    post_all(MPI_ANY_SOURCE);
    send_all(MPI_Isend);
}

static void unexpected(void)
{
    send_all(MPI_Isend);
    MPI_Probe(0, n - 1, WORLD, MPI_STATUS_IGNORE);
    post_all(0);
}

static void synchronous(void)
{
    send_all(MPI_Issend);
    MPI_Probe(MPI_ANY_SOURCE, n - 1, WORLD, MPI_STATUS_IGNORE);
    post_all(MPI_ANY_SOURCE);
}

/* From two arrays in turn. All are complete first, or the number of scans would depend on the service thread's timing.
 */
static void any(void)
{
    posted();
    for (int i = 0, is_complete; i < 2 * n; i += is_complete)
        MPI_Request_get_status(requests[i], &is_complete, MPI_STATUS_IGNORE);
    CALLGRIND_ZERO_STATS; /* how long that loop spins depends on the same timing */
    for (int i = 0, index; i < 2 * n; i++)
        MPI_Waitany(n, requests + i % 2 * n, &index, MPI_STATUS_IGNORE);
}

static void collectives(void)
{
    for (int i = 0; i < n; i++)
        MPI_Allreduce_init(&in[i], &out[i], 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[i]);
    MPI_Startall(n, requests);
    MPI_Waitall(n, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < n; i++)
        MPI_Request_free(&requests[i]);
}

static void communicators(void)
{
    MPI_Comm *comms = allocate((size_t)n, sizeof *comms);
    for (int i = 0; i < n; i++) {
        MPI_Comm_dup(WORLD, &comms[i]);
        MPI_Iallreduce(&in[i], &out[i], 1, MPI_INT, MPI_SUM, comms[i], &requests[i]);
    }
    for (int i = 0; i < n; i++)
        MPI_Comm_free(&comms[i]);
    free(comms);
}

static void datatypes(void)
{
    MPI_Datatype *types = allocate((size_t)n, sizeof *types);
    for (int i = 0; i < n; i++) {
        MPI_Type_vector(1, 1, 2, i ? types[i - 1] : MPI_INT, &types[i]);
        MPI_Type_commit(&types[i]);
        MPI_Irecv(&out[i], 1, types[i], 0, i, WORLD, &requests[i]);
    }
    send_all(MPI_Isend);
    for (int i = 0; i < n; i++)
        MPI_Type_free(&types[i]);
    free(types);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        {"posted", posted},           {"unexpected", unexpected},       {"synchronous", synchronous}, {"any", any},
        {"collectives", collectives}, {"communicators", communicators}, {"datatypes", datatypes}};
    size_t chosen = 0;
    CHECK(argc == 3);
    while (strcmp(cases[chosen].name, argv[1]) != 0)
        CHECK(++chosen < LENGTH(cases));
    n = (int)strtol(argv[2], NULL, 10);
    in = allocate((size_t)n, sizeof *in);
    out = allocate((size_t)n, sizeof *out);
    requests = allocate(2 * (size_t)n, sizeof *requests);
    MPI_Init(NULL, NULL);
    for (int i = 0; i < n; i++) {
        in[i] = i + 1;
        requests[i] = requests[n + i] = MPI_REQUEST_NULL;
    }
    CALLGRIND_START_INSTRUMENTATION;
    cases[chosen].run();
    MPI_Waitall(2 * n, requests, MPI_STATUSES_IGNORE);
    CALLGRIND_STOP_INSTRUMENTATION;
    CHECK(memcmp(in, out, (size_t)n * sizeof *in) == 0);
    return MPI_Finalize();
}
