/* Checks the rules that the stand-in enforces. With no argument, it breaks those for which CUDA returns an error, so a
 * real driver can confirm them. An argument names an undefined use, for which the stand-in must end the process. */
#include "gpu.h"

#define GIVES(call, error) CHECK((call) == CUDA_ERROR_##error)

static CUstream stream, other;
static CUevent event;
static CUdeviceptr memory;

static void begin(CUstream captured)
{
    CUDA(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static void break_rules_of_capture(void)
{
    CUgraph graph;
    CUdeviceptr more;
    begin(stream);
    GIVES(cuStreamSynchronize(stream), STREAM_CAPTURE_UNSUPPORTED);
    GIVES(cuStreamEndCapture(stream, &graph), STREAM_CAPTURE_INVALIDATED);

    begin(stream);
    GIVES(cuMemAlloc(&more, 1), STREAM_CAPTURE_UNSUPPORTED);
    GIVES(cuStreamEndCapture(stream, &graph), STREAM_CAPTURE_INVALIDATED);

    CUDA(cuMemcpyAsync(memory, memory + 8, 8, other));
    CUDA(cuEventRecordWithFlags(event, other, 0));
    begin(stream);
    GIVES(cuStreamWaitEvent(stream, event, 0), STREAM_CAPTURE_ISOLATION);
    GIVES(cuStreamEndCapture(stream, &graph), STREAM_CAPTURE_INVALIDATED);

    begin(stream);
    CUDA(cuEventRecordWithFlags(event, stream, 0));
    CUDA(cuStreamWaitEvent(other, event, 0));
    CUDA(cuMemcpyAsync(memory, memory + 8, 8, other));
    GIVES(cuStreamEndCapture(stream, &graph), STREAM_CAPTURE_UNJOINED);
}

static void break_other_rules(void)
{
    static CUstreamBatchMemOpParams batch[256];
    CUipcMemHandle handle;
    CUdeviceptr exported, imported;
    void *pinned = gpu_pinned(1);
    GIVES(cuMemHostRegister(pinned, 1, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
          HOST_MEMORY_ALREADY_REGISTERED);
    gpu_unpin(pinned);
    GIVES(cuStreamBatchMemOp(stream, LENGTH(batch), batch, 0), INVALID_VALUE);
    CHECK(cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_EXTERNAL) != CUDA_SUCCESS);
    CUDA(cuMemAlloc(&exported, 2 << 20));
    CUDA(cuIpcGetMemHandle(&handle, exported));
    CHECK(cuIpcOpenMemHandle(&imported, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) != CUDA_SUCCESS);
    CUDA(cuCtxSetCurrent(NULL));
    GIVES(cuMemAlloc(&imported, 1), INVALID_CONTEXT);
    gpu_select(0);
}

int main(int argc, char **argv)
{
    gpu_select(0);
    stream = gpu_stream();
    other = gpu_stream();
    CUDA(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CUDA(cuMemAlloc(&memory, 64));
    if (argc == 1) {
        break_other_rules();
        break_rules_of_capture();
        return 0;
    }
    if (!strcmp(argv[1], "touch"))
        return *(volatile char *)memory;
    if (!strcmp(argv[1], "dead_stream"))
        CUDA(cuStreamDestroy(stream));
    CUDA(cuMemcpyAsync(memory + (strcmp(argv[1], "overlap") ? 60 : 4), memory, 8, stream));
    CUDA(cuStreamSynchronize(stream));
    return 0;
}
