/* The MUSA or HIP runtime, over a private copy of the stand-in. RUNTIME and DRIVER are the functions' prefixes. */
#include "driver.h"

#define JOIN(prefix, name) prefix##name
#define NAME(prefix, name) JOIN(prefix, name)

/* As in a runtime, a call gives the thread a device if it has none, and an error is kept until it is asked for. */
/* NOLINTBEGIN(bugprone-macro-parentheses): one argument is a list of parameters */
#define CALL(prefix, name, parameters, result)        \
    int NAME(prefix, name) parameters;                \
    int NAME(prefix, name) parameters                 \
    {                                                 \
        CUresult error = cuInit(0);                   \
        current = current ? current : contexts;       \
        error = error ? error : (result);             \
        last_error = error ? (int)error : last_error; \
        return (int)error;                            \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

struct attributes {
    int type, device;
};

static _Thread_local int last_error;

int NAME(RUNTIME, GetLastError)(void);
int NAME(RUNTIME, GetLastError)(void)
{
    int error = last_error;
    last_error = 0;
    return error;
}

const char *NAME(RUNTIME, GetErrorString)(int error);
const char *NAME(RUNTIME, GetErrorString)(int error)
{
    const char *text;
    cuGetErrorString((CUresult)error, &text);
    return text;
}

static CUresult set_device(int index)
{
    return cuDevicePrimaryCtxRetain(&current, index);
}

/* Like the older runtimes, it fails for pageable memory. */
static CUresult locate(struct attributes *found, CUdeviceptr address)
{
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    TRY(cuPointerGetAttributes(2, wanted, (void *[]){&found->type, &found->device}, address));
    return found->type ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult use_word(CUstream stream, CUstreamBatchMemOpType kind, CUdeviceptr word, uint64_t value, unsigned flags)
{
    CUstreamBatchMemOpParams use = {.waitValue = {kind, word, .value64 = value, .flags = flags}};
    return cuStreamBatchMemOp(stream, 1, &use, 0);
}

enum { COPY_ANY_DIRECTION = 4 };

/* clang-format off */
CALL(RUNTIME, GetDeviceCount, (int *count), cuDeviceGetCount(count))
CALL(RUNTIME, GetDevice, (int *index), cuCtxGetDevice(index))
CALL(RUNTIME, SetDevice, (int index), set_device(index))
CALL(DRIVER, DeviceGetName, (char *name, int capacity, int index), cuDeviceGetName(name, capacity, index))
CALL(RUNTIME, DeviceGetPCIBusId, (char *address, int capacity, int index),
     cuDeviceGetPCIBusId(address, capacity, index))
CALL(RUNTIME, PointerGetAttributes, (struct attributes *found, CUdeviceptr address), locate(found, address))
CALL(RUNTIME, Malloc, (CUdeviceptr *memory, size_t bytes), cuMemAlloc(memory, bytes))
CALL(RUNTIME, Free, (CUdeviceptr memory), cuMemFree(memory))
CALL(RUNTIME, HostRegister, (void *memory, size_t bytes, unsigned flags), cuMemHostRegister(memory, bytes, flags))
CALL(RUNTIME, HostGetDevicePointer, (CUdeviceptr *mapped, void *memory, unsigned flags),
     cuMemHostGetDevicePointer(mapped, memory, flags))
CALL(RUNTIME, HostUnregister, (void *memory), cuMemHostUnregister(memory))
CALL(RUNTIME, MemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, int kind, CUstream stream),
     kind == COPY_ANY_DIRECTION ? cuMemcpyAsync(to, from, bytes, stream) : CUDA_ERROR_NOT_SUPPORTED)
CALL(RUNTIME, StreamCreateWithFlags, (CUstream *stream, unsigned flags), cuStreamCreate(stream, flags))
CALL(RUNTIME, StreamDestroy, (CUstream stream), cuStreamDestroy(stream))
CALL(RUNTIME, StreamSynchronize, (CUstream stream), cuStreamSynchronize(stream))
CALL(RUNTIME, StreamBeginCapture, (CUstream stream, CUstreamCaptureMode mode), cuStreamBeginCapture(stream, mode))
CALL(RUNTIME, StreamEndCapture, (CUstream stream, CUgraph *graph), cuStreamEndCapture(stream, graph))
CALL(RUNTIME, StreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status),
     cuStreamGetCaptureInfo_v2(stream, status, NULL, NULL, NULL, NULL))
CALL(RUNTIME, StreamWaitEvent, (CUstream stream, CUevent event, unsigned flags),
     cuStreamWaitEvent(stream, event, flags))
CALL(DRIVER, StreamWriteValue64, (CUstream stream, CUdeviceptr word, uint64_t value, unsigned flags),
     use_word(stream, CU_STREAM_MEM_OP_WRITE_VALUE_64, word, value, flags))
CALL(DRIVER, StreamWaitValue64, (CUstream stream, CUdeviceptr word, uint64_t value, unsigned flags),
     use_word(stream, CU_STREAM_MEM_OP_WAIT_VALUE_64, word, value, flags))
CALL(RUNTIME, EventCreateWithFlags, (CUevent *event, unsigned flags), cuEventCreate(event, flags))
CALL(RUNTIME, EventDestroy, (CUevent event), cuEventDestroy(event))
CALL(RUNTIME, EventRecord, (CUevent event, CUstream stream), cuEventRecordWithFlags(event, stream, 0))
CALL(RUNTIME, EventQuery, (CUevent event), cuEventQuery(event))
CALL(RUNTIME, EventSynchronize, (CUevent event), cuEventSynchronize(event))
/* clang-format on */
