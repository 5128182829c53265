/* Allreduce among ranks that share GPU 0, beside the time that its memory traffic takes as plain copies: each rank's
 * input is read once, and its output written once. That is one copy for each rank.
 *
 *   device_bench RANKS BYTES       one thread drives all ranks, each on a stream of its own
 *   tutti run -n RANKS device_bench 0 BYTES */
#include "../tests/device/gpu.h"

enum { MAX_RANKS = 32, TRIALS = 5 };

static const tutti_device gpu = {TUTTI_CUDA, 0};
static const double trial_seconds = 0.1;

static tutti_comm *comms[MAX_RANKS], *host;
static CUstream streams[MAX_RANKS];
static float *inputs[MAX_RANKS], *outputs[MAX_RANKS];
static int own_ranks;
static size_t bytes;

static void copy(void)
{
    gpu_copy(streams[0], outputs[0], inputs[0], bytes);
}

static void allreduce(void)
{
    OK(tutti_group_start());
    for (int i = 0; i < own_ranks; i++)
        OK(tutti_allreduce(comms[i], inputs[i], outputs[i], bytes / sizeof(float), TUTTI_FLOAT32, TUTTI_SUM, NULL));
    OK(tutti_group_end(NULL));
}

/* The mean time of calls made back to back. Unless `comm` is NULL, it is the slowest rank's. */
static double time_calls(void (*call)(void), int calls, tutti_comm *comm)
{
    if (comm)
        OK(tutti_barrier(comm, NULL));
    double start = now();
    for (int i = 0; i < calls; i++)
        call();
    for (int i = 0; i < own_ranks; i++)
        CUDA(cuStreamSynchronize(streams[i]));
    double seconds = (now() - start) / calls;
    if (comm)
        OK(tutti_allreduce(comm, &seconds, &seconds, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    return seconds;
}

static int compare(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static double median_time(void (*call)(void), tutti_comm *comm)
{
    double seconds[TRIALS];
    time_calls(call, 1, comm);
    int calls = 1 + (int)(trial_seconds / time_calls(call, 2, comm));
    for (int trial = 0; trial < TRIALS; trial++)
        seconds[trial] = time_calls(call, calls, comm);
    qsort(seconds, TRIALS, sizeof *seconds, compare);
    return seconds[TRIALS / 2];
}

static void open_ranks(float *data)
{
    tutti_request *requests[MAX_RANKS];
    for (int i = 0; i < own_ranks; i++)
        OK(tutti_comm_attach(comms[i], gpu, &requests[i]));
    for (int i = 0; i < own_ranks; i++) {
        OK(tutti_wait(requests[i]));
        OK(tutti_comm_set_stream(comms[i], streams[i] = gpu_stream()));
        OK(tutti_device_alloc(gpu, bytes, (void **)&inputs[i]));
        OK(tutti_device_alloc(gpu, bytes, (void **)&outputs[i]));
        for (size_t place = 0; place < bytes / sizeof(float); place++)
            data[place] = (float)(place % 1021 + (size_t)tutti_comm_rank(comms[i]));
        OK(tutti_device_copy(gpu, inputs[i], data, bytes));
    }
}

static void check_and_close_ranks(float *data, size_t ranks)
{
    size_t sum_of_ranks = ranks * (ranks - 1) / 2;
    for (int i = 0; i < own_ranks; i++) {
        OK(tutti_comm_synchronize(comms[i]));
        OK(tutti_device_copy(gpu, data, outputs[i], bytes));
        for (size_t place = 0; place < bytes / sizeof(float); place++)
            CHECK(data[place] == (float)(place % 1021 * ranks + sum_of_ranks));
        OK(tutti_comm_destroy(comms[i]));
    }
}

int main(int argc, char **argv)
{
    if (argc != 3 || (own_ranks = (int)strtol(argv[1], NULL, 10)) < 0 || own_ranks > MAX_RANKS ||
        !(bytes = strtoull(argv[2], NULL, 10) / sizeof(float) * sizeof(float)))
        fail("usage: device_bench RANKS BYTES, with up to %d ranks, or 0 under a launcher", MAX_RANKS);
    if (own_ranks) {
        OK(tutti_comm_init_all(comms, own_ranks));
    } else {
        OK(tutti_comm_init_world(&host));
        OK(tutti_comm_dup(host, comms, NULL));
        own_ranks = 1;
    }
    int ranks = tutti_comm_size(comms[0]);
    bool is_first = tutti_comm_rank(comms[0]) == 0;
    float *data = allocate(bytes, 1);
    gpu_select(gpu.index);
    open_ranks(data);
    if (host) /* so that the copies have the GPU to themselves */
        OK(tutti_barrier(host, NULL));
    double traffic = is_first ? ranks * median_time(copy, NULL) : 0, seconds = median_time(allreduce, host);
    check_and_close_ranks(data, (size_t)ranks);
    if (is_first)
        printf("%d ranks in %-12s %9zu bytes: allreduce %9.1f us, its traffic as copies %9.1f us, %3.0f%%\n", ranks,
               host ? "processes," : "one process,", bytes, seconds * 1e6, traffic * 1e6, 100 * traffic / seconds);
    OK(tutti_comm_destroy(host));
    free(data);
    return 0;
}
