/* What works, and what is refused, with no fault. */
#include "scenarios.h"

#include <malloc.h>

#define REFUSED(call, status, words)                                           \
    do {                                                                       \
        EXPECT(call, status);                                                  \
        if (!strstr(tutti_last_error(), words))                                \
            fail("%s: \"%s\" lacks \"%s\"", #call, tutti_last_error(), words); \
    } while (0)

/* ---- Order ---- */

/* Calls return while their stream stands still, and keep their order on other streams and in graphs. */
void order(struct rank *self)
{
    CUDA(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    CUgraphExec graph = gpu_end_capture(self->stream);
    gpu_hold(self->stream, self->gate);
    fill(self, self->stream);
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    CUDA(cuGraphLaunch(graph, self->other_stream));
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    OK(sum(self, self->other_stream, COUNT, TUTTI_SUM));
    sleep_for(0.05);
    CHECK(cuStreamQuery(self->other_stream) == CUDA_ERROR_NOT_READY);
    *self->gate = 1;
    check(self, self->other_stream, (uint32_t)(self->size * self->size * self->size * self->size));
}

void default_streams(struct rank *self)
{
    check_one_sum(self, CU_STREAM_PER_THREAD);
    check_one_sum(self, NULL);
    check_one_sum(self, CU_STREAM_LEGACY);
}

/* The scalar is read when the stream gets there, and again in each launch. */
void scalar(struct rank *self)
{
    tutti_op op;
    OK(tutti_op_create_device_premul_sum(&op, self->spare, TUTTI_UINT32));
    CUDA(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(sum(self, self->stream, COUNT, op));
    CUgraphExec graph = gpu_end_capture(self->stream);
    for (uint32_t factor = 2; factor < 6; factor++) {
        gpu_hold(self->stream, self->gate);
        self->gate[1] = factor;
        gpu_copy(self->stream, self->spare, (void *)&self->gate[1], sizeof factor);
        fill(self, self->stream);
        if (factor % 2)
            CUDA(cuGraphLaunch(graph, self->stream));
        else
            OK(sum(self, self->stream, COUNT, op));
        *self->gate = 1;
        check(self, self->stream, factor);
    }
    REFUSED(tutti_allreduce(self->host, self->pinned, self->pinned, 1, TUTTI_UINT32, op, NULL), TUTTI_ERR_ARGUMENT,
            "its scalar on a device");
    OK(tutti_op_destroy(op));
}

/* One rank destroys a communicator while another's stream waits for what it will send next. */
void destroy_beside_wait(struct rank *self)
{
    tutti_comm *extra;
    OK(tutti_comm_dup(self->host, &extra, NULL));
    OK(tutti_comm_attach(extra, self->device, NULL));
    if (self->rank != 0)
        OK(tutti_comm_destroy(extra));
    if (self->rank == 1)
        OK(tutti_recv(self->comm, self->data, 1, TUTTI_UINT32, 0, 0, NULL, NULL));
    OK(tutti_barrier(self->host, NULL));
    if (self->rank == 0) {
        OK(tutti_comm_destroy(extra));
        OK(tutti_send(self->comm, self->data, 1, TUTTI_UINT32, 1, 0, NULL));
    }
    check_one_sum(self, self->stream);
}

/* An attach allocates, pins and opens IPC handles, here while a kernel waits for what is sent only after it. */
void attach_beside_wait(struct rank *self)
{
    tutti_comm *extra;
    OK(tutti_comm_dup(self->host, &extra, NULL));
    if (self->rank == 1)
        OK(tutti_recv(self->comm, self->data, 1, TUTTI_UINT32, 0, 0, NULL, NULL));
    OK(tutti_barrier(self->host, NULL));
    OK(tutti_comm_attach(extra, self->device, NULL));
    OK(tutti_barrier(self->host, NULL));
    if (self->rank == 0)
        OK(tutti_send(self->comm, self->data, 1, TUTTI_UINT32, 1, 0, NULL));
    check_one_sum(self, self->stream);
    OK(tutti_comm_destroy(extra));
}

void finalize(struct rank *self)
{
    tutti_request *request;
    gpu_hold(self->stream, self->gate);
    fill(self, self->stream);
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    OK(tutti_comm_finalize(self->comm, &request));
    EXPECT(tutti_wait_for(request, 0.05), TUTTI_PENDING);
    *self->gate = 1;
    OK(tutti_wait(request));
    check(self, self->other_stream, 1);
}

/* ---- Groups and messages ---- */

/* Each collective of a group sees the result of the one before it, and there are too many for one launch. */
void long_group(struct rank *self)
{
    /* With no kernels, these overfill a stream's queue, so the first messages end while the last are enqueued. */
    enum { MESSAGES = 600, LENGTH = 7, SUMS = 3 };
    int next = (self->rank + 1) % self->size, previous = (self->rank + self->size - 1) % self->size;
    uint32_t factor = 1, *received = self->spare + MESSAGES * LENGTH;
    fill(self, self->stream);
    gpu_copy(self->stream, self->spare, self->data, MESSAGES * LENGTH * sizeof(uint32_t));
    OK(tutti_group_start());
    for (int i = 0; i < MESSAGES; i++) {
        OK(tutti_recv(self->comm, received + i * LENGTH, LENGTH, TUTTI_UINT32, previous, 0, NULL, NULL));
        OK(tutti_send(self->comm, self->spare + i * LENGTH, LENGTH, TUTTI_UINT32, next, 0, NULL));
    }
    for (uint32_t i = 0, half = COUNT / 2; i < SUMS; factor *= i++ ? (uint32_t)self->size : 1) {
        /* The halves are cut among the blocks in another way than the whole. */
        OK(sum(self, self->stream, i % 2 ? half : COUNT, TUTTI_SUM));
        OK(tutti_allreduce(self->comm, self->data + half, self->data + half, i % 2 * half, TUTTI_UINT32, TUTTI_SUM,
                           NULL));
    }
    OK(tutti_group_end(NULL));
    check(self, self->stream, factor);
    OK(tutti_device_copy(self->device, self->pinned, received, MESSAGES * LENGTH * sizeof(uint32_t)));
    for (uint32_t i = 0; i < MESSAGES * LENGTH; i++)
        CHECK(self->pinned[i] == i + (uint32_t)previous);
}

/* Rank 0's group takes several launches, and rank 1 makes a group of each pair of its messages. */
void long_group_of_one_rank(struct rank *self)
{
    enum { PAIRS = 250 };
    fill(self, self->stream);
    OK(self->rank == 0 ? tutti_group_start() : TUTTI_OK);
    for (int i = 0; i < PAIRS && self->rank < 2; i++) {
        OK(tutti_group_start());
        OK(tutti_send(self->comm, self->data + i, 1, TUTTI_UINT32, !self->rank, 0, NULL));
        OK(tutti_recv(self->comm, self->spare + i, 1, TUTTI_UINT32, !self->rank, 0, NULL, NULL));
        OK(tutti_group_end(NULL));
    }
    OK(self->rank == 0 ? tutti_group_end(NULL) : TUTTI_OK);
    OK(tutti_comm_synchronize(self->comm));
    OK(tutti_device_copy(self->device, self->pinned, self->spare, PAIRS * sizeof(uint32_t)));
    for (uint32_t i = 0; i < PAIRS && self->rank < 2; i++)
        CHECK(self->pinned[i] == i + !self->rank);
}

static void pass_on(struct rank *self, bool sends, bool receives)
{
    OK(tutti_group_start());
    if (sends)
        OK(tutti_send(self->comm, self->data, COUNT, TUTTI_UINT32, (self->rank + 1) % self->size, 0, NULL));
    if (receives)
        OK(tutti_recv(self->comm, self->spare, COUNT, TUTTI_UINT32, (self->rank + self->size - 1) % self->size, 0, NULL,
                      NULL));
    OK(tutti_group_end(NULL));
}

/* The graph is destroyed while its launches are pending, which CUDA allows. */
static void capture_and_run(struct rank *self)
{
    enum { PAIRS = 100 };
    fill(self, self->stream);
    CUDA(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(tutti_group_start());
    for (int i = 0; i < PAIRS; i++) {
        OK(tutti_send(self->comm, self->data + i, 1, TUTTI_UINT32, (self->rank + 1) % self->size, 0, NULL));
        OK(tutti_recv(self->comm, self->spare + i, 1, TUTTI_UINT32, (self->rank + self->size - 1) % self->size, 0, NULL,
                      NULL));
    }
    OK(tutti_group_end(NULL));
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    CUgraphExec graph = gpu_end_capture(self->stream);
    CUDA(cuGraphLaunch(graph, self->stream));
    CUDA(cuGraphLaunch(graph, self->stream));
    CUDA(cuGraphExecDestroy(graph));
    check(self, self->stream, (uint32_t)self->size);
}

/* Prints how far the heap grows with each graph, in a program that captures every step anew. */
void recaptured(struct rank *self)
{
    enum { WARM_STEPS = 4, STEPS = 16 };
    double before = 0;
    for (int step = -WARM_STEPS; step < STEPS; step++) {
        before = step == 0 ? (double)mallinfo2().uordblks : before;
        capture_and_run(self);
    }
    printf("%d|grew|%.0f\n", self->rank, ((double)mallinfo2().uordblks - before) / STEPS);
}

static void check_passed(struct rank *self, CUstream stream)
{
    gpu_copy(stream, self->pinned, self->spare, COUNT * sizeof(uint32_t));
    CUDA(cuStreamSynchronize(stream));
    OK(tutti_comm_status(self->comm));
    for (uint32_t i = 0; i < COUNT; i++)
        CHECK(self->pinned[i] == i + (uint32_t)((self->rank + self->size - 1) % self->size));
}

/* On the NULL stream, with the ranks arriving in many orders. */
void ring(struct rank *self)
{
    unsigned seed = (unsigned)self->rank;
    OK(tutti_comm_set_stream(self->comm, NULL));
    for (int round = 0; round < 20; round++) {
        fill(self, NULL);
        sleep_for(rand_r(&seed) % 8 * 1e-3);
        pass_on(self, true, true);
        check_passed(self, NULL);
        OK(tutti_barrier(self->host, NULL));
    }
}

/* Rank 0's group is complete only after two groups of each other rank. */
void chain(struct rank *self)
{
    OK(tutti_comm_set_stream(self->comm, NULL));
    fill(self, NULL);
    pass_on(self, self->rank == 0, true);
    pass_on(self, self->rank != 0, false);
    check_passed(self, NULL);
}

/* A sender may overwrite its buffer once the stream has passed the send, though the receiver's kernel still runs. */
void overwritten(struct rank *self)
{
    fill(self, self->stream);
    if (self->rank == 0) {
        OK(tutti_send(self->comm, self->data, COUNT, TUTTI_UINT32, 1, 0, NULL));
        gpu_copy(self->stream, self->data, self->spare, COUNT * sizeof(uint32_t));
        OK(tutti_send(self->comm, NULL, 0, TUTTI_UINT32, 1, 0, NULL));
    } else if (self->rank == 1) {
        OK(tutti_group_start());
        OK(tutti_recv(self->comm, self->spare, COUNT, TUTTI_UINT32, 0, 0, NULL, NULL));
        OK(tutti_recv(self->comm, NULL, 0, TUTTI_UINT32, 0, 0, NULL, NULL));
        OK(tutti_group_end(NULL));
        check_passed(self, self->stream);
    }
    OK(tutti_comm_synchronize(self->comm));
}

/* The threads' groups list two communicators in different orders, and then one thread makes no group. */
void any_order(struct rank *self)
{
    tutti_comm *comms[2] = {self->comm};
    OK(tutti_comm_dup(self->host, &comms[1], NULL));
    OK(tutti_comm_attach(comms[1], self->device, NULL));
    OK(tutti_comm_set_stream(comms[1], self->stream));
    for (int round = 0; round < 4; round++) {
        bool is_grouped = round < 2 || self->rank != 1;
        fill(self, self->stream);
        OK(is_grouped ? tutti_group_start() : TUTTI_OK);
        for (int i = 0; i < 2; i++) {
            int which = (i + self->rank) % 2;
            uint32_t *half = self->data + which * COUNT / 2;
            OK(tutti_allreduce(comms[which], half, half, COUNT / 2, TUTTI_UINT32, TUTTI_SUM, NULL));
        }
        OK(is_grouped ? tutti_group_end(NULL) : TUTTI_OK);
        check(self, self->stream, 1);
    }
    OK(tutti_comm_destroy(comms[1]));
}

/* ---- Buffers that peers map ---- */

/* The stand-in ends a process that frees what a peer has open. More are used in turn than can be offered at once. */
void mapped_buffers(struct rank *self)
{
    uint32_t *own = self->data;
    for (int round = 0; round < 70; round++) {
        tutti_region *region = NULL;
        CUdeviceptr memory;
        if (round % 2) {
            CUDA(cuMemAlloc(&memory, 2 * MIB));
            OK(tutti_register(self->data = (uint32_t *)memory + round, COUNT * sizeof(uint32_t), &region));
        } else {
            OK(tutti_device_alloc(self->device, 2 * MIB, (void **)&self->data));
        }
        CUgraphExec graph = capture_sum(self, COUNT);
        for (int i = 0; i < 3; i++)
            check_one_sum(self, self->stream);
        OK(tutti_deregister(region));
        OK(region ? tutti_barrier(self->host, NULL) : TUTTI_OK); /* a busy rank would close it too late */
        fill(self, self->stream);
        CUDA(cuGraphLaunch(graph, self->stream));
        check(self, self->stream, 1);
        if (region)
            CUDA(cuMemFree(memory));
        else
            OK(tutti_device_free(self->device, self->data));
    }
    self->data = own;
}

/* Rank 0's kernel has sent a reference to the buffer when that is freed, and rank 1 follows it much later. */
void freed_while_pending(struct rank *self)
{
    uint32_t *own = self->data;
    OK(tutti_device_alloc(self->device, 2 * MIB, (void **)&self->data));
    for (int i = 0; i < 3; i++)
        check_one_sum(self, self->stream);
    fill(self, self->stream);
    if (self->rank == 0) {
        OK(tutti_send(self->comm, self->data, COUNT, TUTTI_UINT32, 1, 0, NULL));
        sleep_for(0.05);
    }
    OK(tutti_device_free(self->device, self->data));
    self->data = own;
    if (self->rank == 1) {
        sleep_for(0.3);
        pass_on(self, false, true);
        check_passed(self, self->stream);
    }
    OK(tutti_comm_synchronize(self->comm));
    OK(tutti_barrier(self->host, NULL));
}

/* ---- Numbers ---- */

/* Any bits at all, which are often NaN, infinite or subnormal in the narrow types; and in the second half, zeros and
 * the values beside them and beside infinity. */
void same_bits(struct rank *self)
{
    enum { BYTES = 32 << 10 };
    static const unsigned char edges[] = {0, 0, 0, 0x80, 0x7f, 0xff, 0xf0, 1};
    unsigned char *input = allocate(2, BYTES), *expected = input + BYTES;
    unsigned seed = (unsigned)self->rank;
    for (size_t i = 0; i < BYTES; i++)
        input[i] = i < BYTES / 2 ? (unsigned char)(rand_r(&seed) >> 8) : edges[(rand_r(&seed) >> 8) % LENGTH(edges)];
    gpu_copy(self->stream, self->spare, memcpy(self->pinned, input, BYTES), BYTES);
    OK(tutti_comm_set_stream(self->comm, self->stream));
    for (tutti_type type = 0; type < TUTTI_TYPE_COUNT; type++) {
        for (tutti_op op = 0; op < (type < TUTTI_FLOAT8_E4M3 ? TUTTI_OP_COUNT : TUTTI_BAND); op++) {
            size_t count = BYTES / tutti_type_size(type);
            set_context("rank %d: %s of %s", self->rank, tutti_op_name(op), tutti_type_name(type));
            OK(tutti_allreduce(self->host, input, expected, count, type, op, NULL));
            OK(tutti_allreduce(self->comm, self->spare, self->data, count, type, op, NULL));
            gpu_copy(self->stream, self->pinned, self->data, BYTES);
            CUDA(cuStreamSynchronize(self->stream));
            CHECK(!memcmp(self->pinned, expected, BYTES));
        }
    }
    free(input);
}

/* The sum of the first two ranks is infinite in the narrow types, and the third brings it back. */
void partial_sums(struct rank *self)
{
    static const struct {
        tutti_type type;
        uint16_t largest, sign;
    } types[] = {
        {TUTTI_FLOAT16, 0x7bff, 0x8000}, {TUTTI_FLOAT8_E5M2, 0x7b7b, 0x8080}, {TUTTI_FLOAT8_E4M3, 0x7e7e, 0x8080}};
    uint16_t *words = (uint16_t *)self->pinned;
    for (size_t i = 0; i < LENGTH(types); i++) {
        for (size_t word = 0; word < COUNT; word++)
            words[word] = self->rank > 2 ? 0 : types[i].largest | (self->rank == 2 ? types[i].sign : 0);
        OK(tutti_device_copy(self->device, self->data, words, 2 * COUNT));
        OK(tutti_allreduce(self->comm, self->data, self->data, 2 * COUNT / tutti_type_size(types[i].type),
                           types[i].type, TUTTI_SUM, NULL));
        OK(tutti_comm_synchronize(self->comm));
        OK(tutti_device_copy(self->device, words, self->data, 2 * COUNT));
        for (size_t word = 0; word < COUNT; word++)
            CHECK(words[word] == types[i].largest);
    }
}

/* ---- Refusals ---- */

static void refuse_other_device(struct rank *self)
{
    tutti_device other = {TUTTI_CUDA, !self->device.index};
    void *memory;
    OK(tutti_device_alloc(other, 4, &memory));
    CHECK(tutti_device_of(memory).vendor == TUTTI_CUDA && tutti_device_of(memory).index == other.index);
    REFUSED(tutti_allreduce(self->comm, self->data, memory, 1, TUTTI_UINT32, TUTTI_SUM, NULL), TUTTI_ERR_ARGUMENT,
            other.index ? "is on cuda:1, but the communicator is on cuda:0" : "is on cuda:0, but the communicator");
    gpu_select(other.index);
    CUstream stream = gpu_stream();
    REFUSED(sum(self, stream, 1, TUTTI_SUM), TUTTI_ERR_ARGUMENT, "cannot be used on cuda:");
    CHECK(tutti_device_current(TUTTI_CUDA).index == other.index);
    CUDA(cuStreamDestroy(stream));
    OK(tutti_device_free(other, memory));
    gpu_select(self->device.index);
}

static void never_called(const void *left, void *right, size_t count, void *context)
{
    fail("an operator ran on %p, %p, %zu and %p", left, right, count, context);
}

void refusals(struct rank *self)
{
    uint32_t word = 0;
    void *memory;
    tutti_op op;
    double seconds;
    REFUSED(tutti_allreduce(self->comm, &word, self->data, 1, TUTTI_UINT32, TUTTI_SUM, NULL), TUTTI_ERR_ARGUMENT,
            "is not device memory");
    REFUSED(tutti_recv(self->comm, &word, 1, TUTTI_UINT32, 0, 0, NULL, NULL), TUTTI_ERR_ARGUMENT, "recv (0x");
    REFUSED(tutti_send(self->comm, self->data, 1, TUTTI_UINT32, 0, 7, NULL), TUTTI_ERR_ARGUMENT, "tags other than 0");
    REFUSED(tutti_probe(self->comm, 0, 0, 0, NULL), TUTTI_ERR_ARGUMENT, "probes");
    OK(tutti_op_create(&op, never_called, NULL, 4, 1));
    REFUSED(sum(self, self->stream, 1, op), TUTTI_ERR_ARGUMENT, "the user's own operators");
    OK(tutti_op_destroy(op));
    REFUSED(tutti_comm_attach(self->comm, self->device, NULL), TUTTI_ERR_USAGE, "attached already");
    REFUSED(tutti_comm_attach(self->host, ((tutti_device){TUTTI_CUDA, 99}), NULL), TUTTI_ERR_ARGUMENT, "cuda:99");
    REFUSED(tutti_device_alloc(self->device, GIB << 16, &memory), TUTTI_ERR_MEMORY, "cannot allocate");
    CHECK(tutti_device_of(&word).vendor == TUTTI_HOST && tutti_device_of(self->pinned).vendor == TUTTI_HOST);
    if (tutti_device_count(TUTTI_CUDA) > 1)
        refuse_other_device(self);

    /* Neither of these groups starts anything. */
    fill(self, self->stream);
    OK(tutti_group_start());
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    EXPECT(tutti_send(self->comm, &word, 1, TUTTI_UINT32, 0, 0, NULL), TUTTI_ERR_ARGUMENT);
    REFUSED(tutti_group_end(NULL), TUTTI_ERR_ARGUMENT, "is not device memory");
    OK(tutti_group_start());
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    OK(tutti_group_discard(&seconds));
    CHECK(seconds > 0);
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    check(self, self->stream, 1);

    tutti_comm *tolerant;
    OK(tutti_comm_dup(self->host, &tolerant, NULL));
    OK(tutti_comm_tolerate_losses(tolerant));
    OK(tutti_barrier(self->host, NULL));
    REFUSED(tutti_comm_attach(tolerant, self->device, NULL), TUTTI_ERR_ARGUMENT, "tolerates losses");
    OK(tutti_comm_destroy(tolerant));

    tutti_comm *mixed;
    OK(tutti_comm_dup(self->host, &mixed, NULL));
    OK(tutti_comm_attach(mixed, self->rank ? self->device : (tutti_device){TUTTI_HOST, 0}, NULL));
    if (self->rank == 0)
        REFUSED(tutti_broadcast(mixed, self->data, self->data, 1, TUTTI_UINT32, 0, NULL), TUTTI_ERR_ARGUMENT,
                "this rank is attached to the host");
    OK(tutti_comm_destroy(mixed));
}
