/* After a fault, each rank that lives prints its status and cause, once its streams have drained. */
#include "scenarios.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static void report(struct rank *self)
{
    CUDA(cuStreamSynchronize(self->stream));
    tutti_status status = tutti_comm_synchronize(self->comm);
    printf("%d|%s|%s\n", self->rank, tutti_status_text(status), status ? tutti_last_error() : "");
    fflush(stdout);
}

static void check_all_ones(struct rank *self, const uint32_t *on_device, size_t count)
{
    gpu_copy(self->stream, self->pinned, on_device, count * sizeof(uint32_t));
    CUDA(cuStreamSynchronize(self->stream));
    for (size_t i = 0; i < count; i++)
        CHECK(self->pinned[i] == UINT32_MAX);
}

/* A rank that the fault has not reached yet learns of it in a later call. */
static void go_on_and_report(struct rank *self)
{
    for (int i = 0; i < 3; i++)
        sum(self, self->stream, COUNT, TUTTI_SUM);
    report(self);
    OK(tutti_barrier(self->host, NULL));
}

void other_count(struct rank *self)
{
    sum(self, self->stream, self->rank == VICTIM ? COUNT / 2 : COUNT, TUTTI_SUM);
    go_on_and_report(self);
}

void other_operator(struct rank *self)
{
    fill(self, self->stream);
    if (sum(self, self->stream, COUNT, self->rank == VICTIM ? TUTTI_MAX : TUTTI_SUM) == TUTTI_OK)
        check_all_ones(self, self->data, COUNT);
    go_on_and_report(self);
}

void other_graph(struct rank *self)
{
    CUgraphExec graphs[2] = {capture_sum(self, COUNT)};
    graphs[1] = capture_sum(self, COUNT / 2);
    CUDA(cuGraphLaunch(graphs[self->rank == VICTIM], self->stream));
    report(self);
    OK(tutti_barrier(self->host, NULL));
}

void other_message(struct rank *self)
{
    if (self->rank == 0)
        tutti_send(self->comm, self->data, 100, TUTTI_UINT32, VICTIM, 0, NULL);
    if (self->rank == VICTIM)
        tutti_recv(self->comm, self->data, 200, TUTTI_UINT32, 0, 0, NULL, NULL);
    go_on_and_report(self);
}

void other_block(struct rank *self)
{
    size_t sends[self->size], receives[self->size];
    for (int peer = 0; peer < self->size; peer++) {
        sends[peer] = 100;
        receives[peer] = self->rank == VICTIM && peer == 0 ? 200 : 100;
    }
    tutti_alltoallv(self->comm, self->data, sends, NULL, self->spare, receives, NULL, TUTTI_UINT32, NULL);
    go_on_and_report(self);
}

void aborted(struct rank *self)
{
    if (self->rank == VICTIM) {
        sleep_for(0.1);
        OK(tutti_comm_abort(self->comm, "for the test"));
    }
    go_on_and_report(self);
}

/* Each launch ends without the host, and its graph is destroyed at once. */
void graphs_after_abort(struct rank *self)
{
    enum { GRAPHS = 4, LENGTH = 16 };
    CUgraphExec graphs[GRAPHS];
    for (int i = 0; i < GRAPHS; i++)
        graphs[i] = capture_sum(self, LENGTH);
    OK(tutti_barrier(self->host, NULL));
    OK(tutti_comm_abort(self->comm, "for the test"));
    EXPECT(tutti_comm_status(self->comm), TUTTI_ERR_ABORTED);
    for (int i = 0; i < GRAPHS; i++) {
        fill(self, self->stream);
        sleep_for(0.15); /* for the proxy thread to poll only seldom */
        CUDA(cuGraphLaunch(graphs[i], self->stream));
        CUDA(cuGraphExecDestroy(graphs[i]));
        check_all_ones(self, self->data, LENGTH);
    }
}

void absent(struct rank *self)
{
    OK(tutti_comm_set_timeout(self->comm, 0.5));
    if (self->rank != VICTIM)
        go_on_and_report(self);
    else
        OK(tutti_barrier(self->host, NULL));
}

void absent_sender(struct rank *self)
{
    OK(tutti_comm_set_timeout(self->comm, 0.5));
    if (self->rank != VICTIM) {
        tutti_recv(self->comm, self->data, COUNT, TUTTI_UINT32, VICTIM, 0, NULL, NULL);
        report(self);
    }
    OK(tutti_barrier(self->host, NULL));
}

/* Not inlined, so that a report tells its call from its caller's even with no debug information. */
__attribute__((noinline)) static CUgraphExec capture_receive(struct rank *self, int source)
{
    CUDA(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(tutti_recv(self->comm, self->data, COUNT, TUTTI_UINT32, source, 0, NULL, NULL));
    return gpu_end_capture(self->stream);
}

/* Each rank waits for the next, and has a graph with the same receive that it never launches. */
void cycle_beside_graph(struct rank *self)
{
    int next = (self->rank + 1) % self->size;
    OK(tutti_comm_set_timeout(self->comm, 0.5));
    CUgraphExec graph = capture_receive(self, next);
    OK(tutti_barrier(self->host, NULL));
    tutti_recv(self->comm, self->data, COUNT, TUTTI_UINT32, next, 0, NULL, NULL);
    report(self);
    OK(tutti_barrier(self->host, NULL));
    CUDA(cuGraphExecDestroy(graph));
}

/* The victim has made the call, but its stream never reaches it. */
void stuck_stream(struct rank *self)
{
    OK(tutti_comm_set_timeout(self->comm, 0.5));
    if (self->rank == VICTIM)
        gpu_hold(self->stream, self->gate);
    sum(self, self->stream, COUNT, TUTTI_SUM);
    if (self->rank != VICTIM)
        report(self);
    OK(tutti_barrier(self->host, NULL));
    *self->gate = 1;
}

/* A server that replays a graph, and asks for errors only at the end. Each launch after the failure is filled too, and
 * a rank's own block, which is right, is kept. */
void never_asks(struct rank *self)
{
    enum { BLOCK = 100 };
    size_t counts[self->size];
    uint32_t *gathered = self->spare, *own = gathered + self->rank * BLOCK, *exchanged = gathered + self->size * BLOCK;
    for (int peer = 0; peer < self->size; peer++)
        counts[peer] = BLOCK;
    CUDA(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(sum(self, self->stream, COUNT, TUTTI_SUM));
    OK(tutti_allgather(self->comm, own, gathered, BLOCK, TUTTI_UINT32, NULL));
    OK(tutti_alltoallv(self->comm, self->data, counts, NULL, exchanged, counts, NULL, TUTTI_UINT32, NULL));
    CUgraphExec graph = gpu_end_capture(self->stream);
    OK(tutti_barrier(self->host, NULL));
    double start = now();
    OK(tutti_barrier(self->host, NULL));
    if (self->rank == VICTIM)
        OK(tutti_comm_abort(self->comm, "for the test"));
    for (int launch = 0; launch < 3 && self->rank != VICTIM; launch++) {
        fill(self, self->stream);
        gpu_copy(self->stream, own, self->data, BLOCK * sizeof(uint32_t));
        CUDA(cuGraphLaunch(graph, self->stream));
        check_all_ones(self, self->data, COUNT);
        CHECK(now() > start + 1); /* the stream was held */
        check_all_ones(self, gathered, (size_t)self->rank * BLOCK);
        check_all_ones(self, own + BLOCK, (size_t)(2 * self->size - self->rank - 1) * BLOCK);
        OK(tutti_device_copy(self->device, self->pinned, own, BLOCK * sizeof(uint32_t)));
        CHECK(self->pinned[BLOCK - 1] == BLOCK - 1 + (uint32_t)self->rank);
    }
    report(self);
    OK(tutti_barrier(self->host, NULL));
}

/* The victim gives up a scatter and reuses its buffer, before rank 2 has started to read that in place. */
void reused_buffer(struct rank *self)
{
    fill(self, self->stream);
    if (self->rank == 2)
        gpu_hold(self->stream, self->gate);
    OK(tutti_scatter(self->comm, self->data, self->spare, COUNT / 4, TUTTI_UINT32, VICTIM, NULL));
    if (self->rank == VICTIM) {
        sleep_for(0.2);
        OK(tutti_comm_revoke(self->comm));
        gpu_copy(self->stream, self->data, memset(self->pinned, 0, COUNT * sizeof(uint32_t)), COUNT * sizeof(uint32_t));
        CUDA(cuStreamSynchronize(self->stream));
    }
    OK(tutti_barrier(self->host, NULL));
    *self->gate = 1;
    if (self->rank == 2) {
        check_all_ones(self, self->spare, COUNT / 4);
        report(self);
    }
    OK(tutti_barrier(self->host, NULL));
}

/* Every rank has captured the graph, but the victim is busy with something else when the others launch it. */
static void launch_without_victim(struct rank *self, bool polls)
{
    CUgraphExec graph = capture_sum(self, COUNT);
    OK(tutti_barrier(self->host, NULL));
    OK(tutti_comm_set_timeout(self->comm, 0.5));
    if (self->rank != VICTIM)
        CUDA(cuGraphLaunch(graph, self->stream));
    while ((polls || self->rank == VICTIM) && tutti_comm_status(self->comm) == TUTTI_OK)
        sleep_for(1e-4);
    if (self->rank != VICTIM) {
        check_all_ones(self, self->data, COUNT);
        report(self);
    }
    OK(tutti_barrier(self->host, NULL));
}

void unlaunched_graph(struct rank *self)
{
    launch_without_victim(self, false);
}

void polled_graph(struct rank *self)
{
    launch_without_victim(self, true);
}

/* The root's buffer is its source too, and must outlive the failure. */
void failed_broadcast(struct rank *self)
{
    fill(self, self->stream);
    if (self->rank == VICTIM) {
        sleep_for(0.1);
        OK(tutti_comm_abort(self->comm, "for the test"));
    } else if (tutti_broadcast(self->comm, self->data, self->data, COUNT, TUTTI_UINT32, 0, NULL) == TUTTI_OK) {
        gpu_copy(self->stream, self->pinned, self->data, COUNT * sizeof(uint32_t));
        CUDA(cuStreamSynchronize(self->stream));
        for (uint32_t i = 0; i < COUNT; i++)
            CHECK(self->pinned[i] == i || (self->rank != 0 && self->pinned[i] == UINT32_MAX));
    }
    go_on_and_report(self);
}

static void *destroy_soon(void *comm)
{
    sleep_for(0.1);
    OK(tutti_comm_destroy(comm));
    return NULL;
}

/* A watchdog thread ends the communicator, while its owner is inside a call that no peer has made. */
void destroyed(struct rank *self)
{
    pthread_t watchdog;
    if (self->rank == VICTIM) {
        CHECK(!pthread_create(&watchdog, NULL, destroy_soon, self->comm));
        sum(self, self->stream, COUNT, TUTTI_SUM);
        CUDA(cuStreamSynchronize(self->stream));
        CHECK(!pthread_join(watchdog, NULL));
        self->comm = NULL;
    }
    OK(tutti_barrier(self->host, NULL));
    if (self->comm)
        go_on_and_report(self);
    else
        OK(tutti_barrier(self->host, NULL));
}

/* The others shrink, and go on. */
static void die_amid(struct rank *self, CUgraphExec graph)
{
    for (int i = 0; tutti_comm_status(self->comm) == TUTTI_OK; i++) {
        if (graph)
            CUDA(cuGraphLaunch(graph, self->stream));
        else
            sum(self, self->stream, COUNT, TUTTI_SUM);
        if (self->rank == VICTIM && i == 10)
            raise(SIGKILL);
        if (i % 4 == 0)
            CUDA(cuStreamSynchronize(self->stream));
    }
    report(self);
    tutti_comm *failed = self->comm;
    OK(tutti_comm_shrink(failed, &(int){VICTIM}, 1, &self->comm, NULL));
    OK(tutti_comm_destroy(failed));
    OK(tutti_comm_attach(self->comm, self->device, NULL));
    self->rank = tutti_comm_rank(self->comm);
    self->size--;
    check_one_sum(self, self->stream);
}

void killed(struct rank *self)
{
    die_amid(self, NULL);
}

void killed_in_graph(struct rank *self)
{
    die_amid(self, capture_sum(self, COUNT));
}

/* No rank has attached yet. In a host's arena, the one that tries here has no link to rank 0. */
void first_is_stopped(struct rank *self)
{
    enum { STRANGER = 7 };
    pid_t pid = getpid();
    OK(tutti_broadcast(self->host, &pid, &pid, sizeof pid, TUTTI_UINT8, 0, NULL));
    if (self->rank == 0)
        CHECK(raise(SIGSTOP) == 0);
    if (self->rank == STRANGER) {
        sleep_for(0.2);
        OK(tutti_comm_set_timeout(self->comm, 2));
        EXPECT(tutti_comm_attach(self->comm, self->device, NULL), TUTTI_ERR_TIMEOUT);
        puts(tutti_last_error());
        CHECK(kill(pid, SIGCONT) == 0);
    }
    while (tutti_comm_status(self->comm) == TUTTI_OK)
        sleep_for(0.05);
    OK(tutti_barrier(self->host, NULL));
}

/* For faults that the environment brings about. */
void plain(struct rank *self)
{
    go_on_and_report(self);
}
