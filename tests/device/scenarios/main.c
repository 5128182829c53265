/* device_scenarios NAME THREADS [DEVICES] runs one scenario. With 0 threads, a rank is a process. */
#include "scenarios.h"

static const char *devices = "cuda";
static void (*scenario)(struct rank *self);

void fill(struct rank *self, CUstream stream)
{
    for (uint32_t i = 0; i < COUNT; i++)
        self->pinned[i] = i + (uint32_t)self->rank;
    gpu_copy(stream, self->data, self->pinned, COUNT * sizeof(uint32_t));
}

tutti_status sum(struct rank *self, CUstream stream, size_t count, tutti_op op)
{
    OK(tutti_comm_set_stream(self->comm, stream));
    return tutti_allreduce(self->comm, self->data, self->data, count, TUTTI_UINT32, op, NULL);
}

void check(struct rank *self, CUstream stream, uint32_t factor)
{
    uint32_t size = (uint32_t)self->size;
    gpu_copy(stream, self->pinned, self->data, COUNT * sizeof(uint32_t));
    CUDA(cuStreamSynchronize(stream));
    OK(tutti_comm_status(self->comm));
    for (uint32_t i = 0; i < COUNT; i++)
        CHECK(self->pinned[i] == factor * (i * size + size * (size - 1) / 2));
}

void check_one_sum(struct rank *self, CUstream stream)
{
    fill(self, stream);
    OK(sum(self, stream, COUNT, TUTTI_SUM));
    check(self, stream, 1);
}

CUgraphExec capture_sum(struct rank *self, size_t count)
{
    CUDA(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(sum(self, self->stream, count, TUTTI_SUM));
    return gpu_end_capture(self->stream);
}

static void tell(tutti_comm *world)
{
    struct rank self = {.host = world, .rank = tutti_comm_rank(world), .size = tutti_comm_size(world)};
    self.device = device_from(devices, self.rank);
    gpu_select(self.device.index);
    self.stream = gpu_stream();
    self.other_stream = gpu_stream();
    self.pinned = gpu_pinned(COUNT * sizeof(uint32_t));
    self.gate = gpu_pinned(2 * sizeof *self.gate);
    OK(tutti_device_alloc(self.device, 2 * COUNT * sizeof(uint32_t), (void **)&self.data));
    self.spare = self.data + COUNT;
    OK(tutti_comm_dup(world, &self.comm, NULL));
    OK(tutti_comm_set_name(self.comm, "devices"));
    if (scenario != first_is_stopped && tutti_comm_attach(self.comm, self.device, NULL) != TUTTI_OK &&
        scenario != plain)
        fail("%s", tutti_last_error());
    OK(tutti_comm_set_stream(self.comm, self.stream));
    OK(tutti_barrier(world, NULL)); /* or the scenario's fault would end a slower rank's attach */
    scenario(&self);
    OK(tutti_comm_destroy(self.comm));
    OK(tutti_device_free(self.device, self.data));
    gpu_unpin(self.pinned);
    gpu_unpin((void *)self.gate);
    CUDA(cuStreamDestroy(self.stream));
    CUDA(cuStreamDestroy(self.other_stream));
}

int main(int argc, char **argv)
{
#define CHOOSE(name) scenario = argc > 2 && !strcmp(argv[1], #name) ? (name) : scenario;
    SCENARIOS(CHOOSE)
    if (!scenario)
        fail("usage: device_scenarios NAME THREADS [DEVICES]");
    devices = argc > 3 ? argv[3] : devices;
    run_device_ranks((int)strtol(argv[2], NULL, 10), tell);
    return 0;
}
