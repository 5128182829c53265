/* Two ranks of an ordinary program on CUDA's runtime and nccl.h. It uses nothing of Tutti's, so it runs on whichever
 * libnccl.so.2 the loader finds, and prints that library, a digest of its results, and its times.
 *
 *   device_runtime CASE LAYOUT BYTES
 *
 * CASE is a name from `cases` below. LAYOUT is `thread` (one drives both ranks), `processes`, or `hosts`: processes
 * that claim to be on two hosts, which is how any version of NCCL lets them share a GPU. BYTES is the largest buffer.
 * A case has the same digest in every layout, and on every correct library. With LATE_SECONDS, rank 1's process
 * sleeps that long before its second round. */
#include "kernels.h"

#include <dlfcn.h>
#include <math.h>
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define CUDA(call) expect_cuda(call, #call)
#define NCCL(call) expect_nccl(call, #call)
/* Each rank of this process, with its GPU current. */
#define each_rank for (struct rank *rank = ranks; rank < ranks + own_ranks && switch_to(rank); rank++)

enum { RANKS = 2, SMALL = 256, UNEVEN = 30002, MOST_CHECKED = 1 << 20 }; /* the last three count floats */
enum operation { ALLREDUCE, ALLGATHER, REDUCE_SCATTER, BROADCAST, REDUCE, EXCHANGE, OPERATION_COUNT };

static const char *const operation_names[OPERATION_COUNT] = {"allreduce", "allgather", "reduce-scatter",
                                                             "broadcast", "reduce",    "send and receive"};

static const struct test_case {
    const char *name;
    void (*run)(void);
    enum { PLAIN, POOLED, MANAGED, FROM_NCCL } memory;
    enum { OWN_STREAM, NULL_STREAM, PER_THREAD_STREAM } stream;
    bool registers, loads_lazily, has_one_queue;
} * chosen;

static struct rank {
    int number, gpu;
    ncclComm_t comm;
    cudaStream_t stream;
    float *send, *recv;
    void *registrations[2];
    float *sources[OPERATION_COUNT], *results[OPERATION_COUNT]; /* pinned: the kernels read and write them in place */
    cudaGraph_t graph;
    cudaGraphExec_t instance;
} ranks[RANKS];
static int own_ranks;
static size_t largest, largest_checked; /* counts of floats */

/* What the processes share. */
static struct {
    pthread_barrier_t barrier;
    ncclUniqueId id;
    double seconds[RANKS];
    uint64_t digests[RANKS];
} * shared;

/* Exits without running the libraries' destructors, which may wait for a kernel that will never end. */
__attribute__((format(printf, 1, 2))) static _Noreturn void fail(const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED: %s\n", text);
    _exit(1);
}

static void expect_cuda(cudaError_t error, const char *call)
{
    if (error != cudaSuccess)
        fail("%s: %s", call, cudaGetErrorString(error));
}

static void expect_nccl(ncclResult_t result, const char *call)
{
    if (result != ncclSuccess)
        fail("%s: %s: %s", call, ncclGetErrorString(result), ncclGetLastError(NULL));
}

static bool switch_to(const struct rank *rank)
{
    static int current = -1; /* saves the call in timed loops */
    if (rank->gpu != current)
        CUDA(cudaSetDevice(current = rank->gpu));
    return true;
}

static void barrier(void)
{
    pthread_barrier_wait(&shared->barrier);
}

static void synchronize(void)
{
    each_rank {
        ncclResult_t status;
        CUDA(cudaStreamSynchronize(rank->stream));
        NCCL(ncclCommGetAsyncError(rank->comm, &status));
        NCCL(status);
    }
}

/* FNV-1a. */
static void add_to_digest(const struct rank *rank, const float *data, size_t count)
{
    uint64_t digest = shared->digests[rank->number];
    for (size_t i = 0; i < count * sizeof(float); i++)
        digest = (digest ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    shared->digests[rank->number] = digest;
}

/* ---- Memory ---- */

static float *allocate(const struct rank *rank, int memory)
{
    void *buffer = NULL;
    size_t bytes = largest * sizeof(float);
    switch (memory) {
    case POOLED: CUDA(cudaMallocAsync(&buffer, bytes, rank->stream)); break;
    case MANAGED: CUDA(cudaMallocManaged(&buffer, bytes, cudaMemAttachGlobal)); break;
    case FROM_NCCL: NCCL(ncclMemAlloc(&buffer, bytes)); break;
    default: CUDA(cudaMalloc(&buffer, bytes));
    }
    return buffer;
}

static void release(const struct rank *rank, int memory, float *buffer)
{
    switch (memory) {
    case POOLED: CUDA(cudaFreeAsync(buffer, rank->stream)); break;
    case FROM_NCCL: NCCL(ncclMemFree(buffer)); break;
    default: CUDA(cudaFree(buffer));
    }
}

static void register_buffers(void)
{
    NCCL(ncclGroupStart());
    each_rank {
        NCCL(ncclCommRegister(rank->comm, rank->send, largest * sizeof(float), &rank->registrations[0]));
        NCCL(ncclCommRegister(rank->comm, rank->recv, largest * sizeof(float), &rank->registrations[1]));
    }
    NCCL(ncclGroupEnd());
}

/* ---- A round: every operation once, between the program's own kernels, with no wait on the host ---- */

/* A whole number, so that sums are exact. */
static float input(int rank, enum operation operation, int round, size_t place)
{
    return (float)((place + 31 * (size_t)round + 7 * (size_t)operation) % 1009 * (size_t)(rank + 1) + (size_t)rank);
}

static float expected(int rank, enum operation operation, int round, size_t place, size_t count)
{
    size_t share = count / RANKS;
    switch (operation) {
    case ALLGATHER: return input(place >= share, operation, round, place >= share ? place - share : place);
    case BROADCAST: return input(1, operation, round, place);
    case EXCHANGE: return input(1 - rank, operation, round, place);
    case REDUCE_SCATTER: place += (size_t)rank * share; break;
    default: break;
    }
    return input(0, operation, round, place) + input(1, operation, round, place);
}

static size_t output_count(int rank, enum operation operation, size_t count)
{
    return operation == REDUCE_SCATTER ? count / RANKS : operation == REDUCE && rank != 0 ? 0 : count;
}

static void call(const struct rank *rank, enum operation operation, size_t count)
{
    const float *send = rank->send;
    float *recv = rank->recv;
    ncclComm_t comm = rank->comm;
    cudaStream_t stream = rank->stream;
    switch (operation) {
    case ALLREDUCE: NCCL(ncclAllReduce(send, recv, count, ncclFloat, ncclSum, comm, stream)); break;
    case ALLGATHER: NCCL(ncclAllGather(send, recv, count / RANKS, ncclFloat, comm, stream)); break;
    case REDUCE_SCATTER: NCCL(ncclReduceScatter(send, recv, count / RANKS, ncclFloat, ncclSum, comm, stream)); break;
    case BROADCAST: NCCL(ncclBroadcast(send, recv, count, ncclFloat, 1, comm, stream)); break;
    case REDUCE: NCCL(ncclReduce(send, recv, count, ncclFloat, ncclSum, 0, comm, stream)); break;
    default:
        NCCL(ncclSend(send, count, ncclFloat, 1 - rank->number, comm, stream));
        NCCL(ncclRecv(recv, count, ncclFloat, 1 - rank->number, comm, stream));
    }
}

static void call_on_all(enum operation operation, size_t count)
{
    NCCL(ncclGroupStart());
    each_rank
        call(rank, operation, count);
    NCCL(ncclGroupEnd());
}

static void produce(enum operation operation, size_t count)
{
    each_rank
        CUDA(launch_produce(rank->send, rank->sources[operation], count, rank->stream));
}

static void consume(enum operation operation, size_t count)
{
    each_rank
        CUDA(launch_consume(rank->results[operation], rank->send, rank->recv, count, rank->stream));
}

static void fill_round(int round, size_t count)
{
    const char *lateness = getenv("LATE_SECONDS");
    if (lateness && round == 1 && count <= UNEVEN && ranks->number == 1)
        sleep((unsigned)strtoul(lateness, NULL, 10));
    each_rank
        for (enum operation operation = 0; operation < OPERATION_COUNT; operation++)
            for (size_t place = 0; place < count; place++)
                rank->sources[operation][place] = input(rank->number, operation, round, place);
}

static void enqueue_round(size_t count)
{
    for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
        produce(operation, count);
        call_on_all(operation, count);
        consume(operation, count);
    }
}

static void check_round(int round, size_t count)
{
    synchronize();
    each_rank {
        for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
            const float *result = rank->results[operation];
            size_t outputs = output_count(rank->number, operation, count);
            for (size_t place = 0; place < outputs; place++) {
                float wanted = expected(rank->number, operation, round, place, count);
                if (result[place] != wanted)
                    fail("round %d, %s of %zu floats: rank %d has %g at %zu, and not %g", round,
                         operation_names[operation], count, rank->number, result[place], place, wanted);
            }
            add_to_digest(rank, result, outputs);
        }
    }
}

static void run_round(int round, size_t count)
{
    fill_round(round, count);
    enqueue_round(count);
    check_round(round, count);
}

/* ---- The cases ---- */

static void run_sizes(void)
{
    run_round(0, SMALL);
    run_round(1, UNEVEN);
    run_round(2, largest_checked);
}

/* A graph for each rank, in the mode that forbids the most, which is torch's. */
static void capture_round(size_t count)
{
    each_rank
        CUDA(cudaStreamBeginCapture(rank->stream, cudaStreamCaptureModeGlobal));
    enqueue_round(count);
    each_rank
        CUDA(cudaStreamEndCapture(rank->stream, &rank->graph));
    each_rank
        CUDA(cudaGraphInstantiate(&rank->instance, rank->graph, 0));
}

/* Replays have new data each, and plain calls come between them. */
static void replay_graphs(size_t count)
{
    run_round(0, count);
    capture_round(count);
    for (int round = 1; round < 6; round += 2) {
        fill_round(round, count);
        each_rank
            CUDA(cudaGraphLaunch(rank->instance, rank->stream));
        check_round(round, count);
        run_round(round + 1, SMALL);
    }
    each_rank {
        CUDA(cudaGraphExecDestroy(rank->instance));
        CUDA(cudaGraphDestroy(rank->graph));
    }
}

static void run_graphs(void)
{
    replay_graphs(SMALL);
    replay_graphs(largest_checked);
}

/* Random bits, but for each element's top byte, which gives a float of any width a magnitude of at most 2 that is far
 * from the subnormals. Libraries may differ in those and in NaNs. */
static void fill_randomly(const struct rank *rank, size_t width)
{
    uint8_t *bytes = (uint8_t *)rank->sources[ALLREDUCE];
    uint64_t state = (uint64_t)rank->number + 1;
    for (size_t i = 0; i < UNEVEN * sizeof(float); i++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        uint8_t byte = (uint8_t)(state >> 56);
        bytes[i] = i % width == width - 1 ? (byte & 0x83) | 0x3c : byte;
    }
}

/* Two inputs are combined with one rounding in any order, so another library's digest is the check of these bits. */
static void run_types(void)
{
    static const ncclRedOp_t operators[] = {ncclSum, ncclProd, ncclMax, ncclMin};
    static const struct {
        ncclDataType_t type;
        size_t width;
    } types[] = {{ncclInt8, 1},   {ncclUint8, 1},   {ncclInt32, 4},    {ncclUint32, 4},  {ncclInt64, 8},
                 {ncclUint64, 8}, {ncclFloat16, 2}, {ncclBfloat16, 2}, {ncclFloat32, 4}, {ncclFloat64, 8}};
    for (size_t type = 0; type < LENGTH(types); type++) {
        each_rank
            fill_randomly(rank, types[type].width);
        for (size_t op = 0; op < LENGTH(operators); op++) {
            produce(ALLREDUCE, UNEVEN);
            NCCL(ncclGroupStart());
            each_rank
                NCCL(ncclAllReduce(rank->send, rank->recv, UNEVEN * sizeof(float) / types[type].width, types[type].type,
                                   operators[op], rank->comm, rank->stream));
            NCCL(ncclGroupEnd());
            consume(ALLREDUCE, UNEVEN);
            synchronize();
            each_rank
                add_to_digest(rank, rank->results[ALLREDUCE], UNEVEN);
        }
    }
    barrier();
    if (shared->digests[0] != shared->digests[1])
        fail("the ranks have different bits");
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* The slower process's time, so that both make the same number of calls. */
static double time_allreduces(int calls, size_t count)
{
    barrier();
    double start = now();
    for (int i = 0; i < calls; i++)
        call_on_all(ALLREDUCE, count);
    synchronize();
    shared->seconds[ranks->number] = now() - start;
    barrier();
    return fmax(shared->seconds[0], shared->seconds[1]);
}

static void print_time(size_t count)
{
    int calls = 1;
    double seconds;
    time_allreduces(1, count); /* the first call of a size may connect or allocate */
    while ((seconds = time_allreduces(calls, count)) < 0.1)
        calls *= 2;
    if (ranks->number == 0)
        printf("allreduce of %zu bytes: %.1f us\n", count * sizeof(float), seconds / calls * 1e6);
}

static void run_timed(void)
{
    run_sizes();
    print_time(SMALL);
    print_time(largest);
}

/* Rank 0 waits for a message that never comes, until both ranks abort in a group, as torch does. */
static void run_abort(void)
{
    bool has_receiver = ranks->number == 0;
    run_round(0, SMALL);
    if (has_receiver && switch_to(ranks)) {
        NCCL(ncclRecv(ranks->recv, SMALL, ncclFloat, 1, ranks->comm, ranks->stream));
        CUDA(launch_consume(ranks->results[EXCHANGE], ranks->send, ranks->recv, SMALL, ranks->stream));
        usleep(100000);
        if (cudaStreamQuery(ranks->stream) != cudaErrorNotReady)
            fail("the stream has passed a receive that has no sender");
    }
    barrier();
    double start = now();
    NCCL(ncclGroupStart());
    each_rank {
        NCCL(ncclCommAbort(rank->comm));
        rank->comm = NULL;
    }
    NCCL(ncclGroupEnd());
    each_rank
        CUDA(cudaStreamSynchronize(rank->stream));
    if (has_receiver) { /* NCCL leaves the output undefined, so it is reported and not checked */
        int spoiled = 0;
        for (int place = 0; place < SMALL; place++)
            spoiled += isnan(ranks->results[EXCHANGE][place]) != 0;
        printf("the abort took %.1f ms, and left %d of %d outputs NaN\n", (now() - start) * 1e3, spoiled, SMALL);
    }
}

static const struct test_case cases[] = {
    {"malloc", .run = run_timed},
    {"types", .run = run_types},
    {"graph", .run = run_graphs},
    {"nccl_memory", .run = run_timed, .memory = FROM_NCCL, .registers = true},
    {"one_queue", .run = run_sizes, .has_one_queue = true},
    {"abort", .run = run_abort},
    {"lazy_loading", .run = run_sizes, .loads_lazily = true},
    {"null_stream", .run = run_sizes, .stream = NULL_STREAM},
    {"per_thread_stream", .run = run_sizes, .stream = PER_THREAD_STREAM},
    {"registered", .run = run_sizes, .registers = true},
    {"malloc_async", .run = run_sizes, .memory = POOLED},
    {"managed", .run = run_sizes, .memory = MANAGED},
};

/* ---- Ranks and processes ---- */

static void open_ranks(int first)
{
    int gpus = 0;
    CUDA(cudaGetDeviceCount(&gpus));
    for (int i = 0; i < own_ranks; i++)
        ranks[i] = (struct rank){.number = first + i, .gpu = (first + i) % gpus};
    each_rank {
        if (chosen->stream == OWN_STREAM)
            CUDA(cudaStreamCreateWithFlags(&rank->stream, cudaStreamNonBlocking));
        else
            rank->stream = chosen->stream == PER_THREAD_STREAM ? cudaStreamPerThread : NULL;
        for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
            CUDA(cudaMallocHost((void **)&rank->sources[operation], largest_checked * sizeof(float)));
            CUDA(cudaMallocHost((void **)&rank->results[operation], largest_checked * sizeof(float)));
        }
        rank->send = allocate(rank, chosen->memory);
        rank->recv = allocate(rank, chosen->memory);
    }
    if (!chosen->loads_lazily) { /* a first launch loads its kernel, which may wait for all that are running */
        produce(ALLREDUCE, SMALL);
        consume(ALLREDUCE, SMALL);
    }

    if (first == 0)
        NCCL(ncclGetUniqueId(&shared->id));
    barrier();
    NCCL(ncclGroupStart());
    each_rank
        NCCL(ncclCommInitRank(&rank->comm, RANKS, shared->id, rank->number));
    NCCL(ncclGroupEnd());
    if (chosen->registers)
        register_buffers();
}

static void close_ranks(void)
{
    each_rank
        for (size_t i = 0; i < LENGTH(rank->registrations) && chosen->registers; i++)
            NCCL(ncclCommDeregister(rank->comm, rank->registrations[i]));
    each_rank
        NCCL(ncclCommDestroy(rank->comm)); /* NULL after an abort, which is allowed */
    barrier();                             /* no peer has the buffers open any more */
    each_rank {
        release(rank, chosen->memory, rank->send);
        release(rank, chosen->memory, rank->recv);
        for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
            CUDA(cudaFreeHost(rank->sources[operation]));
            CUDA(cudaFreeHost(rank->results[operation]));
        }
    }
}

static void print_library(void)
{
    Dl_info library;
    int version;
    NCCL(ncclGetVersion(&version));
    if (!dladdr(dlsym(RTLD_DEFAULT, "ncclAllReduce"), &library))
        fail("ncclAllReduce is in no library");
    printf("library: %s, version %d\n", library.dli_fname, version);
}

static void run_ranks(int first)
{
    if (first == 0)
        print_library();
    open_ranks(first);
    chosen->run();
    close_ranks();
}

/* CUDA does not survive a fork, so the parent never starts it. */
static void run_processes(bool on_two_hosts)
{
    for (int number = 0; number < RANKS; number++) {
        pid_t child = fork();
        if (child < 0)
            fail("fork: %m");
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL); /* if one rank fails, the parent's exit ends the other */
            if (on_two_hosts)
                setenv("NCCL_HOSTID", number ? "second" : "first", 1);
            run_ranks(number);
            exit(0);
        }
    }
    for (int status; wait(&status) > 0;) {
        if (WIFSIGNALED(status))
            fail("a rank was ended by signal %d", WTERMSIG(status));
        if (status)
            fail("a rank exited with %d", WEXITSTATUS(status));
    }
}

static void make_shared(void)
{
    pthread_barrierattr_t attributes;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        fail("mmap: %m");
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, (unsigned)(RANKS / own_ranks));
    pthread_barrierattr_destroy(&attributes);
    for (int number = 0; number < RANKS; number++)
        shared->digests[number] = 0xcbf29ce484222325;
}

static void read_arguments(int argc, char **argv)
{
    if (argc == 4) {
        for (size_t i = 0; i < LENGTH(cases); i++)
            chosen = strcmp(argv[1], cases[i].name) ? chosen : &cases[i];
        if (!strcmp(argv[2], "thread"))
            own_ranks = RANKS;
        if (!strcmp(argv[2], "processes") || !strcmp(argv[2], "hosts"))
            own_ranks = 1;
        largest = strtoull(argv[3], NULL, 10) / sizeof(float) / RANKS * RANKS;
        largest_checked = largest < MOST_CHECKED ? largest : MOST_CHECKED;
    }
    if (chosen && own_ranks && largest >= UNEVEN)
        return;
    fprintf(stderr, "usage: device_runtime CASE thread|processes|hosts BYTES, with at least %zu bytes\ncases:",
            UNEVEN * sizeof(float));
    for (size_t i = 0; i < LENGTH(cases); i++)
        fprintf(stderr, " %s", cases[i].name);
    fputc('\n', stderr);
    exit(2);
}

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    read_arguments(argc, argv);
    if (chosen->loads_lazily) /* CUDA reads both variables when it starts */
        setenv("CUDA_MODULE_LOADING", "LAZY", 1);
    if (chosen->has_one_queue)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    make_shared();
    if (own_ranks == RANKS)
        run_ranks(0);
    else
        run_processes(!strcmp(argv[2], "hosts"));
    printf("digest: %016llx %016llx\n", (unsigned long long)shared->digests[0], (unsigned long long)shared->digests[1]);
    return 0;
}
