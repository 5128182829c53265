/* Streams, events, and the calls that enqueue work. */
#include "driver.h"

enum { DEPTH = 1024 }; /* of a stream's queue: a call that finds it full waits */

static CUevent events;

CUstream stream_create(CUcontext context)
{
    CUstream stream = zeroed(sizeof *stream);
    stream->context = context;
    stream->next = all_streams;
    return all_streams = stream;
}

CUresult stream_find(CUstream *stream)
{
    static _Thread_local CUstream per_thread[MAX_DEVICES];
    if (*stream == CU_STREAM_PER_THREAD) {
        NEED(current, INVALID_CONTEXT);
        if (!per_thread[current->index])
            (per_thread[current->index] = stream_create(current))->is_blocking = true;
        *stream = per_thread[current->index];
    } else if (!*stream || *stream == CU_STREAM_LEGACY) {
        NEED(current, INVALID_CONTEXT);
        *stream = current->legacy;
        for (CUstream other = all_streams; other; other = other->next)
            if (other->is_blocking && other->capture && other->context == current)
                return capture_invalidate(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    CUstream known = all_streams;
    while (known && known != *stream)
        known = known->next;
    if (!known || known->is_destroyed)
        forbid("%p is not one of its streams", (void *)*stream);
    return CUDA_SUCCESS;
}

void stream_follow(CUstream stream, struct mark mark)
{
    if (mark.stream != stream && !has_passed(mark))
        processor_enqueue(stream, (struct operation){.kind = OP_FOLLOW, .mark = mark});
}

/* The legacy stream and the blocking ones wait for each other. */
static void follow_implicitly(CUstream stream)
{
    if (stream->is_blocking)
        stream_follow(stream, end_of(stream->context->legacy));
    for (CUstream other = all_streams; other && stream == stream->context->legacy; other = other->next)
        if (other->is_blocking && other->context == stream->context)
            stream_follow(stream, end_of(other));
}

CUresult stream_submit(CUstream stream, struct operation operation)
{
    if (stream->capture)
        return capture_add(stream, operation);
    if (stream->enqueued > DEPTH)
        processor_await((struct mark){stream, stream->enqueued - DEPTH});
    follow_implicitly(stream);
    processor_enqueue(stream, operation);
    return CUDA_SUCCESS;
}

void context_drain(CUcontext context)
{
    for (CUstream stream = all_streams; stream; stream = stream->next)
        if (stream->context == context)
            processor_await(end_of(stream));
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
    ENTER(true);
    NEED(Flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    (*phStream = stream_create(current))->is_blocking = !Flags;
    live_resources++;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream)
{
    ENTER(false);
    NEED((uintptr_t)hStream > (uintptr_t)CU_STREAM_PER_THREAD, INVALID_HANDLE);
    TRY(stream_find(&hStream));
    hStream->is_destroyed = true;
    live_resources--;
    return CUDA_SUCCESS;
}

static CUresult look_at(CUgraph capture, struct mark mark, bool waits)
{
    if (capture)
        return capture_invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    TRY(captures_allow());
    if (waits)
        processor_await(mark);
    return has_passed(mark) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamQuery(CUstream hStream)
{
    ENTER(false);
    TRY(stream_find(&hStream));
    return look_at(hStream->capture, end_of(hStream), false);
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    ENTER(false);
    TRY(stream_find(&hStream));
    return look_at(hStream->capture, end_of(hStream), true);
}

/* ---- Work ---- */

/* Pageable memory is pinned for the time of the copy, which is then complete on return. */
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream)
{
    ENTER(true);
    TRY(stream_find(&hStream));
    if (!ByteCount)
        return CUDA_SUCCESS;
    if (dst < src + ByteCount && src < dst + ByteCount)
        forbid("the two ends of a copy overlap");
    count_copy(hStream->context, dst, src, ByteCount);
    if (is_known(dst) && is_known(src))
        return stream_submit(hStream, (struct operation){.kind = OP_COPY, .to = dst, .from = src, .value = ByteCount});
    if (hStream->capture)
        forbid("a graph copies pageable memory");
    follow_implicitly(hStream);
    processor_await(end_of(hStream));
    memcpy(is_known(dst) ? resolve(current, dst, ByteCount, true) : (void *)dst,
           is_known(src) ? resolve(current, src, ByteCount, true) : (void *)src, ByteCount);
    return CUDA_SUCCESS;
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams *paramArray, unsigned flags)
{
    ENTER(true);
    TRY(stream_find(&stream));
    NEED(count > 0 && count < 256 && !flags, INVALID_VALUE);
    for (const CUstreamBatchMemOpParams *next = paramArray; next < paramArray + count; next++) {
        bool waits = next->operation == CU_STREAM_MEM_OP_WAIT_VALUE_64;
        CUdeviceptr address = next->waitValue.address;
        NEED(waits || next->operation == CU_STREAM_MEM_OP_WRITE_VALUE_64, NOT_SUPPORTED);
        NEED(next->waitValue.flags == (waits ? CU_STREAM_WAIT_VALUE_EQ : CU_STREAM_WRITE_VALUE_DEFAULT), NOT_SUPPORTED);
        NEED(is_known(address) && address % sizeof(uint64_t) == 0, INVALID_VALUE);
        TRY(stream_submit(
            stream,
            (struct operation){.kind = waits ? OP_WAIT : OP_WRITE, .to = address, .value = next->waitValue.value64}));
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ, unsigned blockDimX,
                        unsigned blockDimY, unsigned blockDimZ, unsigned sharedMemBytes, CUstream hStream,
                        void **kernelParams, void **extra)
{
    ENTER(true);
    TRY(stream_find(&hStream));
    NEED(f && f->context == current && hStream->context == current, INVALID_HANDLE);
    NEED(gridDimX > 0 && gridDimX <= INT32_MAX && gridDimY == 1 && gridDimZ == 1, INVALID_VALUE);
    NEED(blockDimX == BLOCK_THREADS && blockDimY == 1 && blockDimZ == 1 && !sharedMemBytes && !extra, INVALID_VALUE);
    if (f->kernel != KERNEL_ALLREDUCE && gridDimX > MULTIPROCESSORS)
        forbid("%u blocks wait for each other, but cannot all run at once", gridDimX);
    return stream_submit(hStream, (struct operation){.kind = OP_KERNEL,
                                                     .value = gridDimX,
                                                     .kernel = f->kernel,
                                                     .args_bytes = f->args_bytes,
                                                     .args = kernelParams[0]});
}

/* ---- Events ---- */

static CUevent *event_link(CUevent event)
{
    CUevent *link = &events;
    while (*link && *link != event)
        link = &(*link)->next;
    return link;
}

bool event_exists(CUevent event)
{
    return *event_link(event);
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    ENTER(true);
    NEED(Flags == CU_EVENT_DISABLE_TIMING, NOT_SUPPORTED);
    CUevent event = zeroed(sizeof *event);
    event->context = current;
    event->next = events;
    *phEvent = events = event;
    live_resources++;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent)
{
    ENTER(false);
    NEED(event_exists(hEvent), INVALID_HANDLE);
    *event_link(hEvent) = hEvent->next;
    free(hEvent);
    live_resources--;
    return CUDA_SUCCESS;
}

CUresult cuEventRecordWithFlags(CUevent hEvent, CUstream hStream, unsigned flags)
{
    ENTER(false);
    TRY(stream_find(&hStream));
    NEED(event_exists(hEvent) && hEvent->context == hStream->context, INVALID_HANDLE);
    if (flags) {
        NEED(flags == CU_EVENT_RECORD_EXTERNAL && hStream->capture, ILLEGAL_STATE);
        return capture_add(hStream, (struct operation){.kind = OP_RECORD_EXTERNAL, .event = hEvent});
    }
    if ((hEvent->capture = hStream->capture)) {
        hEvent->clock = hStream->clock;
        hEvent->mark =
            (struct mark){hStream->capture->branches[hStream->branch], hStream->clock.counts[hStream->branch]};
    } else {
        follow_implicitly(hStream);
        hEvent->mark = end_of(hStream);
    }
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags)
{
    ENTER(false);
    TRY(stream_find(&hStream));
    NEED(event_exists(hEvent), INVALID_HANDLE);
    if (Flags) {
        NEED(Flags == CU_EVENT_WAIT_EXTERNAL && hStream->capture, ILLEGAL_STATE);
        return capture_add(hStream, (struct operation){.kind = OP_WAIT_EXTERNAL, .event = hEvent});
    }
    if (hEvent->capture)
        return capture_follow(hStream, hEvent);
    if (hStream->capture)
        return capture_invalidate(hStream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    return stream_submit(hStream, (struct operation){.kind = OP_FOLLOW, .mark = hEvent->mark});
}

CUresult cuEventQuery(CUevent hEvent)
{
    ENTER(false);
    NEED(event_exists(hEvent), INVALID_HANDLE);
    return look_at(hEvent->capture, hEvent->mark, false);
}

CUresult cuEventSynchronize(CUevent hEvent)
{
    ENTER(false);
    NEED(event_exists(hEvent), INVALID_HANDLE);
    return look_at(hEvent->capture, hEvent->mark, true);
}
