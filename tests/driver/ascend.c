/* Ascend's runtime, over a private copy of the stand-in. Where the reference documents an error it returns one, and
 * where the reference only says "must", it ends the process. An error whose number the reference does not tie to the
 * call is ACL_ERROR_RT_PARAM_INVALID. STANDIN_FAIL takes the name of the CUDA function that a call here is made of. */
#include "ascend.h"

#include "driver.h"

#include <stdatomic.h>
#include <time.h>

enum { MAX_SUBSCRIPTIONS = 1024 };

static atomic_bool is_initialized;
static _Thread_local bool is_in_callback;
static _Thread_local const char *recent_message;

static int refuse(int error, const char *message)
{
    recent_message = message;
    return error;
}

static int translate(CUresult result)
{
    if (result == CUDA_SUCCESS)
        return 0;
    return refuse(result == CUDA_ERROR_OUT_OF_MEMORY ? ACL_ERROR_RT_MEMORY_ALLOCATION : ACL_ERROR_RT_PARAM_INVALID,
                  "the stand-in refuses");
}

static void check_caller(const char *function)
{
    if (!is_initialized)
        forbid("%s is called before aclInit", function);
    if (is_in_callback)
        forbid("%s is called in a callback", function);
}

#define REQUIRE(condition, error)                                      \
    do {                                                               \
        if (!(condition))                                              \
            return refuse(ACL_ERROR_##error, "not true: " #condition); \
    } while (0)

/* A thread has no device until it sets one. */
#define REQUIRE_CONTEXT()   \
    check_caller(__func__); \
    REQUIRE(current, RT_CONTEXT_NULL)

/* ---- Devices ---- */

/* Its stream counts in `due` the callbacks that it has reached, and waits for the thread to count them in `done`. */
static struct subscription {
    _Atomic uint64_t due, done;
    CUstream stream; /* NULL if this entry is free */
    uint64_t thread, launched;
    struct callback {
        struct callback *next;
        void (*function)(void *);
        void *argument;
    } * first, *last;
} subscriptions[MAX_SUBSCRIPTIONS], *subscriptions_end = subscriptions;

static pthread_mutex_t subscriptions_lock = PTHREAD_MUTEX_INITIALIZER;

#define each_subscription for (struct subscription *each = subscriptions; each < subscriptions_end; each++)

/* Streams reach only pinned memory. This pin is the runtime's own, so it does not count as left at exit. */
static void pin_subscriptions(void)
{
    if (cuMemHostRegister(subscriptions, sizeof subscriptions,
                          CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP))
        forbid("the stand-in cannot pin its own memory");
    pthread_mutex_lock(&lock);
    live_resources--;
    pthread_mutex_unlock(&lock);
}

int aclInit(const char *configPath)
{
    REQUIRE(!configPath, RT_FEATURE_NOT_SUPPORT);
    CUresult result = cuInit(0);
    if (result != CUDA_SUCCESS)
        return translate(result);
    REQUIRE(!atomic_exchange(&is_initialized, true), REPEAT_INITIALIZE);
    return 0;
}

const char *aclGetRecentErrMsg(void)
{
    const char *message = recent_message;
    recent_message = NULL;
    return message;
}

const char *aclrtGetSocName(void)
{
    check_caller(__func__);
    return "Stand-in";
}

int aclrtGetDeviceCount(uint32_t *count)
{
    check_caller(__func__);
    return translate(cuDeviceGetCount((int *)count));
}

int aclrtDeviceGetPCIBusId(int32_t deviceId, char *pciBusId, int32_t len)
{
    check_caller(__func__);
    return translate(cuDeviceGetPCIBusId(pciBusId, len, deviceId));
}

int aclrtSetDevice(int32_t deviceId)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    check_caller(__func__);
    CUresult result = cuDevicePrimaryCtxRetain(&current, deviceId);
    if (result == CUDA_SUCCESS)
        pthread_once(&once, pin_subscriptions);
    return translate(result);
}

int aclrtGetDevice(int32_t *deviceId)
{
    REQUIRE(current, RT_CONTEXT_NULL);
    return translate(cuCtxGetDevice(deviceId));
}

int aclrtSynchronizeDevice(void)
{
    REQUIRE_CONTEXT();
    pthread_mutex_lock(&lock);
    context_drain(current);
    pthread_mutex_unlock(&lock);
    return 0;
}

int aclrtGetCurrentContext(void **context)
{
    REQUIRE_CONTEXT();
    *context = current;
    return 0;
}

int aclrtSetCurrentContext(void *context)
{
    check_caller(__func__);
    REQUIRE(context, RT_PARAM_INVALID);
    return translate(cuCtxSetCurrent(context));
}

/* ---- Memory ---- */

int aclrtMalloc(void **devPtr, size_t size, int policy)
{
    REQUIRE_CONTEXT();
    REQUIRE(policy == ACL_MEM_MALLOC_HUGE_FIRST, RT_FEATURE_NOT_SUPPORT);
    return translate(cuMemAlloc((CUdeviceptr *)devPtr, size));
}

int aclrtFree(void *devPtr)
{
    REQUIRE_CONTEXT();
    return translate(cuMemFree((uintptr_t)devPtr));
}

int aclrtHostRegisterV2(void *ptr, uint64_t size, uint32_t flags)
{
    REQUIRE_CONTEXT();
    REQUIRE((uintptr_t)ptr % 4096 == 0, RT_PARAM_INVALID);
    REQUIRE(flags == ACL_HOST_REG_PINNED, RT_FEATURE_NOT_SUPPORT);
    return translate(cuMemHostRegister(ptr, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
}

int aclrtHostUnregister(void *ptr)
{
    REQUIRE_CONTEXT();
    return translate(cuMemHostUnregister(ptr));
}

int aclrtPointerGetAttributes(const void *ptr, aclrtPtrAttributes *attributes)
{
    check_caller(__func__);
    int type = 0, device = 0;
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    CUresult result = cuPointerGetAttributes(2, wanted, (void *[]){&type, &device}, (uintptr_t)ptr);
    *attributes = (aclrtPtrAttributes){.pageSize = 4096};
    attributes->location.id = type == CU_MEMORYTYPE_DEVICE ? (uint32_t)device : UINT32_MAX;
    attributes->location.type = type == CU_MEMORYTYPE_DEVICE ? ACL_MEM_LOCATION_TYPE_DEVICE
                                : type                       ? ACL_MEM_LOCATION_TYPE_HOST
                                                             : ACL_MEM_LOCATION_TYPE_UNREGISTERED;
    return translate(result);
}

static bool is_on_device(const void *address)
{
    aclrtPtrAttributes attributes;
    return aclrtPointerGetAttributes(address, &attributes) == 0 &&
           attributes.location.type == ACL_MEM_LOCATION_TYPE_DEVICE;
}

int aclrtMemcpyAsync(void *dst, size_t destMax, const void *src, size_t count, int kind, void *stream)
{
    REQUIRE_CONTEXT();
    REQUIRE(kind != ACL_MEMCPY_HOST_TO_HOST, RT_FEATURE_NOT_SUPPORT);
    REQUIRE(count <= destMax, RT_PARAM_INVALID);
    REQUIRE(is_on_device(src) == (kind != ACL_MEMCPY_HOST_TO_DEVICE), RT_PARAM_INVALID);
    REQUIRE(is_on_device(dst) == (kind != ACL_MEMCPY_DEVICE_TO_HOST), RT_PARAM_INVALID);
    return translate(cuMemcpyAsync((uintptr_t)dst, (uintptr_t)src, count, stream));
}

/* ---- Callbacks ---- */

/* Needs subscriptions_lock. With NULL, it finds a free entry. */
static struct subscription *find_subscription(CUstream stream)
{
    each_subscription if (each->stream == stream) return each;
    return !stream && subscriptions_end < subscriptions + MAX_SUBSCRIPTIONS ? subscriptions_end++ : NULL;
}

static struct subscription *subscription_of(CUstream stream)
{
    pthread_mutex_lock(&subscriptions_lock);
    struct subscription *found = stream ? find_subscription(stream) : NULL;
    pthread_mutex_unlock(&subscriptions_lock);
    return found;
}

/* A stream has one thread at most, and a thread serves one device. */
int aclrtSubscribeReport(uint64_t threadId, void *stream)
{
    REQUIRE_CONTEXT();
    REQUIRE(stream, RT_FEATURE_NOT_SUPPORT);
    bool is_allowed = true;
    pthread_mutex_lock(&subscriptions_lock);
    each_subscription if (each->stream == stream || (each->stream && each->thread == threadId &&
                                                     each->stream->context != ((CUstream)stream)->context)) is_allowed =
        false;
    struct subscription *entry = is_allowed ? find_subscription(NULL) : NULL;
    if (entry) {
        entry->stream = stream;
        entry->thread = threadId;
    }
    pthread_mutex_unlock(&subscriptions_lock);
    REQUIRE(entry, RT_PARAM_INVALID);
    return 0;
}

int aclrtUnSubscribeReport(uint64_t threadId, void *stream)
{
    REQUIRE_CONTEXT();
    struct subscription *entry = subscription_of(stream);
    REQUIRE(entry && entry->thread == threadId, RT_PARAM_INVALID);
    if (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY)
        forbid("a stream's thread is unsubscribed before its tasks are complete");
    pthread_mutex_lock(&subscriptions_lock);
    entry->stream = NULL;
    pthread_mutex_unlock(&subscriptions_lock);
    return 0;
}

int aclrtLaunchCallback(void (*fn)(void *), void *userData, int blockType, void *stream)
{
    REQUIRE_CONTEXT();
    REQUIRE(blockType == ACL_CALLBACK_BLOCK, RT_FEATURE_NOT_SUPPORT);
    struct subscription *entry = subscription_of(stream);
    REQUIRE(fn && entry, RT_PARAM_INVALID);
    uint64_t number = entry->launched + 1;
    CUstreamBatchMemOpParams steps[] = {
        {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_64, (uintptr_t)&entry->due, .value64 = number}},
        {.waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_64, (uintptr_t)&entry->done, .value64 = number,
                       .flags = CU_STREAM_WAIT_VALUE_EQ}}};
    CUresult result = cuStreamBatchMemOp(stream, 2, steps, 0);
    if (result != CUDA_SUCCESS)
        return translate(result);
    struct callback *callback = zeroed(sizeof *callback);
    *callback = (struct callback){NULL, fn, userData};
    pthread_mutex_lock(&subscriptions_lock);
    entry->launched = number;
    *(entry->first ? &entry->last->next : &entry->first) = callback;
    entry->last = callback;
    pthread_mutex_unlock(&subscriptions_lock);
    return 0;
}

/* Runs one of this thread's callbacks, if a stream has reached any. */
static bool run_due_callback(bool *is_subscribed)
{
    struct subscription *entry = NULL;
    pthread_mutex_lock(&subscriptions_lock);
    each_subscription
    {
        bool is_own = each->stream && each->thread == pthread_self();
        *is_subscribed |= is_own;
        if (is_own && each->first && each->due > each->done)
            entry = each;
    }
    struct callback *callback = entry ? entry->first : NULL;
    if (callback)
        entry->first = callback->next;
    pthread_mutex_unlock(&subscriptions_lock);
    if (!callback)
        return false;
    is_in_callback = true;
    callback->function(callback->argument);
    is_in_callback = false;
    free(callback);
    entry->done++;
    return true;
}

int aclrtProcessReport(int32_t timeout)
{
    enum { LONGEST_NAP = 1000000 };
    REQUIRE_CONTEXT();
    REQUIRE(timeout == -1 || timeout > 0, RT_PARAM_INVALID);
    for (int64_t slept = 0, nap = 20000; timeout == -1 || slept < timeout * INT64_C(1000000); slept += nap) {
        bool is_subscribed = false;
        if (run_due_callback(&is_subscribed))
            return 0;
        REQUIRE(is_subscribed, RT_PARAM_INVALID);
        nap = nap < LONGEST_NAP ? nap + nap / 2 : nap;
        nanosleep(&(struct timespec){0, nap}, NULL);
    }
    return refuse(ACL_ERROR_RT_PARAM_INVALID, "no callback came in time");
}

/* ---- Streams and events ---- */

int aclrtCreateStream(void **stream)
{
    REQUIRE_CONTEXT();
    return translate(cuStreamCreate((CUstream *)stream, CU_STREAM_NON_BLOCKING));
}

int aclrtDestroyStream(void *stream)
{
    REQUIRE_CONTEXT();
    REQUIRE(stream, RT_PARAM_INVALID);
    if (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY || subscription_of(stream))
        forbid("a stream is destroyed while it has tasks or a thread");
    if (((CUstream)stream)->context != current)
        forbid("a stream is destroyed outside its context");
    return translate(cuStreamDestroy(stream));
}

int aclrtCreateEventExWithFlag(void **event, uint32_t flags)
{
    REQUIRE_CONTEXT();
    REQUIRE(flags == ACL_EVENT_SYNC, RT_FEATURE_NOT_SUPPORT); /* no stream could wait for any other */
    return translate(cuEventCreate((CUevent *)event, CU_EVENT_DISABLE_TIMING));
}

int aclrtQueryEventStatus(void *event, int *status)
{
    REQUIRE_CONTEXT();
    CUresult result = cuEventQuery(event);
    *status = result == CUDA_SUCCESS ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
    return result == CUDA_ERROR_NOT_READY ? 0 : translate(result);
}

/* These are CUDA's calls under another name. */
/* NOLINTBEGIN(bugprone-macro-parentheses): one argument is a list of parameters */
#define SAME_AS(name, parameters, result) \
    int name parameters                   \
    {                                     \
        REQUIRE_CONTEXT();                \
        return translate(result);         \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
SAME_AS(aclrtSynchronizeStream, (void *stream), cuStreamSynchronize(stream))
SAME_AS(aclrtStreamWaitEvent, (void *stream, void *event), cuStreamWaitEvent(stream, event, 0))
SAME_AS(aclmdlRICaptureBegin, (void *stream, int mode), cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode))
SAME_AS(aclmdlRICaptureGetInfo, (void *stream, int *status, void **modelRI),
        (*modelRI = NULL, cuStreamGetCaptureInfo_v2(stream, (CUstreamCaptureStatus *)status, NULL, NULL, NULL, NULL)))
SAME_AS(aclmdlRICaptureEnd, (void *stream, void **modelRI), cuStreamEndCapture(stream, (CUgraph *)modelRI))
SAME_AS(aclmdlRIDestroy, (void *modelRI), cuGraphDestroy(modelRI))
SAME_AS(aclrtDestroyEvent, (void *event), cuEventDestroy(event))
SAME_AS(aclrtRecordEvent, (void *event, void *stream), cuEventRecordWithFlags(event, stream, 0))
SAME_AS(aclrtSynchronizeEvent, (void *event), cuEventSynchronize(event))
/* clang-format on */
