/* Ascend's runtime, from Huawei's public API reference for CANN 8.5 and later. Tutti has no kernels for it, so it
 * forwards. Its calls differ from CUDA's, so most of COMMON_FUNCTIONS are adapters.
 *
 * Its streams can write and wait for words in device memory only. So a callback on the host does that for the flags,
 * and blocks the stream meanwhile. aclrtLaunchHostFunc() does not promise a thread for each stream, and with a shared
 * thread one stream's wait would hold up the write that it waits for. So Tutti subscribes threads of its own. A stream
 * can have only one, and the program's may have one already, so the callbacks run on streams that exist for them. */
#include "device/vendor.h"

#include "base/engine.h"

#include <dlfcn.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <time.h>

enum {
    ERROR_REPEAT_INITIALIZE = 100002,
    ERROR_NOT_SUPPORTED = 207000,
    ERROR_MEMORY_ALLOCATION = 207001,
    MALLOC_HUGE_FIRST = 0,
    HOST_REGISTER_PINNED = 0x10000000,
    LOCATION_DEVICE = 1,
    MEMCPY_HOST_TO_DEVICE = 1,
    MEMCPY_DEVICE_TO_HOST = 2,
    MEMCPY_DEVICE_TO_DEVICE = 3,
    EVENT_SYNC = 1,
    EVENT_STATUS_COMPLETE = 1,
    CALLBACK_BLOCK = 1,
};

/* aclrtPtrAttributes. */
struct attributes {
    uint32_t device;
    int location;
    uint32_t page_bytes, reserved[4];
};

#define FUNCTIONS(X)                                                       \
    X(aclInit, const char *)                                               \
    X(aclrtGetDeviceCount, uint32_t *)                                     \
    X(aclrtGetDevice, int32_t *)                                           \
    X(aclrtSetDevice, int32_t)                                             \
    X(aclrtSynchronizeDevice, void)                                        \
    X(aclrtGetCurrentContext, void **)                                     \
    X(aclrtSetCurrentContext, void *)                                      \
    X(aclrtMalloc, void **, size_t, int)                                   \
    X(aclrtFree, void *)                                                   \
    X(aclrtHostRegisterV2, void *, uint64_t, uint32_t)                     \
    X(aclrtHostUnregister, void *)                                         \
    X(aclrtPointerGetAttributes, const void *, struct attributes *)        \
    X(aclrtMemcpyAsync, void *, size_t, const void *, size_t, int, void *) \
    X(aclrtCreateStream, void **)                                          \
    X(aclrtDestroyStream, void *)                                          \
    X(aclrtSynchronizeStream, void *)                                      \
    X(aclrtStreamWaitEvent, void *, void *)                                \
    X(aclmdlRICaptureGetInfo, void *, int *, void **)                      \
    X(aclrtCreateEventExWithFlag, void **, uint32_t)                       \
    X(aclrtDestroyEvent, void *)                                           \
    X(aclrtRecordEvent, void *, void *)                                    \
    X(aclrtQueryEventStatus, void *, int *)                                \
    X(aclrtSynchronizeEvent, void *)                                       \
    X(aclrtSubscribeReport, uint64_t, void *)                              \
    X(aclrtUnSubscribeReport, uint64_t, void *)                            \
    X(aclrtProcessReport, int32_t)                                         \
    X(aclrtLaunchCallback, void (*)(void *), void *, int, void *)

#define DECLARE(name, ...) static int (*(name))(__VA_ARGS__);
FUNCTIONS(DECLARE)
static const char *(*aclGetRecentErrMsg)(void), *(*aclrtGetSocName)(void);
static int (*aclrtDeviceGetPCIBusId)(int32_t, char *, int32_t); /* NULL before CANN 9.2 */

#define TRY(name, ...) TRY_CALL(0, #name, name(__VA_ARGS__))
#define CALL(name, ...) ((void)TRY(name, __VA_ARGS__))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* never held during a call of the runtime */

static struct npu {
    void *_Atomic context; /* the default one, which is retained for the life of the process */

    /* `lock` guards these. */
    int stream_count; /* from create_stream() */
    struct callback_stream *callback_streams;
} npus[MAX_DEVICES];

/* The one that select_device() has given this thread. */
static struct npu *selected_npu(void)
{
    int32_t index = 0;
    aclrtGetDevice(&index);
    assert(index >= 0 && index < MAX_DEVICES);
    return &npus[index];
}

/* NOT_READY comes from query_event(), and the runtime has no message for it. */
static const char *consume_error(int result)
{
    return result == NOT_READY ? NULL : aclGetRecentErrMsg();
}

/* ---- Callback streams ---- */

/* A stream with a thread for its callbacks. It serves one other stream until it has run them all. */
struct callback_stream {
    void *context, *stream, *event;
    pthread_t thread;
    bool has_thread, is_subscribed;
    atomic_bool must_stop;
    atomic_int pending; /* callbacks */

    /* `lock` guards these. */
    struct callback_stream *next;
    void *client;
    bool is_taken; /* a thread is enqueuing on it */
};

/* Nothing wakes a thread of this file when a flag changes, so it polls: without a pause at first, and then after a
 * tenth of the time that it has waited. */
static void pause_since(double start)
{
    static const double yield_seconds = 200e-6, max_sleep = 1e-3;
    double waited = clock_now() - start;
    if (waited < yield_seconds)
        sched_yield();
    else
        nanosleep(&(struct timespec){0, (long)(fmin(waited / 10, max_sleep) * 1e9)}, NULL);
}

static void *process_callbacks(void *argument)
{
    enum { TIMEOUT_MILLISECONDS = 20 }; /* bounds how long must_stop goes unseen */
    struct callback_stream *own = argument;
    aclrtSetCurrentContext(own->context);
    for (double last = clock_now(); !own->must_stop;) {
        if (aclrtProcessReport(TIMEOUT_MILLISECONDS) == 0)
            last = clock_now();
        else /* a timeout, or an immediate error while the thread is not yet subscribed */
            pause_since(last);
    }
    return NULL;
}

/* Takes a list, whose streams may be partly made. All threads are told first, so that their timeouts overlap. */
static void callback_streams_destroy(struct callback_stream *all)
{
    for (struct callback_stream *each = all; each; each = each->next) {
        if (each->stream)
            aclrtSynchronizeStream(each->stream);
        each->must_stop = true;
    }
    for (struct callback_stream *each = all, *next; each; each = next) {
        next = each->next;
        if (each->has_thread)
            pthread_join(each->thread, NULL);
        if (each->is_subscribed)
            aclrtUnSubscribeReport(each->thread, each->stream);
        if (each->event)
            aclrtDestroyEvent(each->event);
        if (each->stream)
            aclrtDestroyStream(each->stream);
        free(each);
    }
}

static struct callback_stream *callback_stream_create(struct npu *npu, void *client)
{
    struct callback_stream *own = malloc(sizeof *own);
    if (!own)
        return vendor_status = fail(TUTTI_ERR_MEMORY, "no memory for a stream"), NULL;
    *own = (struct callback_stream){npu->context, .client = client, .is_taken = true};
    CALL(aclrtCreateStream, &own->stream);
    CALL(aclrtCreateEventExWithFlag, &own->event, EVENT_SYNC);
    if (vendor_status == TUTTI_OK)
        vendor_status = thread_start(&own->thread, process_callbacks, own, "tutti-ascend");
    own->has_thread = vendor_status == TUTTI_OK;
    own->is_subscribed = TRY(aclrtSubscribeReport, own->thread, own->stream);
    if (!own->is_subscribed)
        return callback_streams_destroy(own), NULL;
    pthread_mutex_lock(&lock);
    assert(npu->stream_count > 0); /* or nothing would destroy it */
    own->next = npu->callback_streams;
    npu->callback_streams = own;
    pthread_mutex_unlock(&lock);
    return own;
}

/* Finds a callback stream on which `client` waits for no other stream's callbacks. NULL on failure. */
static struct callback_stream *callback_stream_take(void *client)
{
    struct npu *npu = selected_npu();
    struct callback_stream *found = NULL;
    pthread_mutex_lock(&lock);
    for (struct callback_stream *each = npu->callback_streams; each; each = each->next)
        if (!each->is_taken && (each->client == client || (!found && !each->pending)))
            found = each;
    if (found) {
        found->client = client;
        found->is_taken = true;
    }
    pthread_mutex_unlock(&lock);
    return found ? found : callback_stream_create(npu, client);
}

static void callback_stream_return(struct callback_stream *taken)
{
    pthread_mutex_lock(&lock);
    taken->is_taken = false;
    pthread_mutex_unlock(&lock);
}

/* ---- Flags ---- */

/* If the client could not be made to wait for a callback, nothing keeps its flags mapped or ends its waits. So a
 * callback starts only once it is known to be JOINED, and does nothing if it is CANCELLED. It frees itself. */
struct callback {
    _Atomic enum { ENQUEUING, JOINED, CANCELLED } state;
    struct callback_stream *stream;
    int count;
    struct mem_op ops[];
};

static void run_callback(void *argument)
{
    struct callback *callback = argument;
    for (double start = clock_now(); callback->state == ENQUEUING;)
        pause_since(start);
    for (int i = 0; i < callback->count && callback->state == JOINED; i++) {
        const struct mem_op *op = &callback->ops[i];
        _Atomic uint64_t *word = op->address;
        if (!op->waits)
            atomic_store(word, op->value);
        for (double start = clock_now(); op->waits && atomic_load(word) != op->value;)
            pause_since(start);
    }
    callback->stream->pending--;
    free(callback);
}

static void order_streams(void *first, void *second, void *event)
{
    CALL(aclrtRecordEvent, event, first);
    CALL(aclrtStreamWaitEvent, second, event);
}

static void enqueue_mem_ops(void *stream, const struct mem_op *ops, int count)
{
    struct callback_stream *taken = vendor_status == TUTTI_OK ? callback_stream_take(stream) : NULL;
    if (!taken)
        return;
    struct callback *callback = malloc(sizeof *callback + (size_t)count * sizeof *ops);
    if (callback) {
        *callback = (struct callback){ENQUEUING, taken, count};
        memcpy(callback->ops, ops, (size_t)count * sizeof *ops);
    } else {
        vendor_status = fail(TUTTI_ERR_MEMORY, "no memory for a callback");
    }
    order_streams(stream, taken->stream, taken->event);
    if (callback && TRY(aclrtLaunchCallback, run_callback, callback, CALLBACK_BLOCK, taken->stream)) {
        taken->pending++;
        order_streams(taken->stream, stream, taken->event);
        callback->state = vendor_status == TUTTI_OK ? JOINED : CANCELLED;
    } else {
        free(callback);
    }
    callback_stream_return(taken);
}

/* ---- Adapters for COMMON_FUNCTIONS, which return the runtime's result ---- */

static int count_devices(int *count)
{
    uint32_t found = 0;
    int result = aclrtGetDeviceCount(&found);
    *count = (int)found;
    return result;
}

/* vendor_check() knows only CUDA's number for this error. */
static int allocate(void **memory, size_t bytes)
{
    int result = aclrtMalloc(memory, bytes, MALLOC_HUGE_FIRST);
    if (result == ERROR_MEMORY_ALLOCATION)
        vendor_status = fail(TUTTI_ERR_MEMORY, "aclrtMalloc: out of memory (error %d)", result);
    return result;
}

/* The reference warns that registering pageable memory misbehaves on Linux 5.10 and earlier, and promises no error. */
static int register_host(void *memory, size_t bytes, unsigned flags)
{
    (void)flags;
    struct utsname system = {0};
    uname(&system);
    if (strverscmp(system.release, "5.11") >= 0)
        return aclrtHostRegisterV2(memory, bytes, HOST_REGISTER_PINNED);
    vendor_status =
        fail(TUTTI_ERR_DEVICE, "aclrtHostRegisterV2 needs Linux 5.11 or later, and this is %s", system.release);
    return ERROR_NOT_SUPPORTED;
}

/* Only run_callback() uses this address, and that runs on the host. */
static int map_host(void **mapped, void *memory, unsigned flags)
{
    (void)flags;
    *mapped = memory;
    return 0;
}

/* Like CUDA's, it first waits for the device, since a batch that failed halfway may have left work on the memory. */
static int unregister_host(void *memory)
{
    aclrtSynchronizeDevice();
    return aclrtHostUnregister(memory);
}

/* No stream of Ascend's waits for the default one. */
static int create_stream(void **stream, unsigned flags)
{
    assert(flags == STREAM_NON_BLOCKING);
    (void)flags;
    struct npu *npu = selected_npu();
    int result = aclrtCreateStream(stream);
    pthread_mutex_lock(&lock);
    npu->stream_count += result == 0;
    pthread_mutex_unlock(&lock);
    return result;
}

/* Each device context has a stream. So once the last is gone, no context needs the callback streams. */
static int destroy_stream(void *stream)
{
    struct npu *npu = selected_npu();
    struct callback_stream *unused = NULL;
    pthread_mutex_lock(&lock);
    assert(npu->stream_count > 0);
    if (--npu->stream_count == 0) {
        unused = npu->callback_streams;
        npu->callback_streams = NULL;
    }
    pthread_mutex_unlock(&lock);
    aclrtSynchronizeStream(stream); /* the reference asks for this first */
    callback_streams_destroy(unused);
    return aclrtDestroyStream(stream);
}

static int wait_event(void *stream, void *event, unsigned flags)
{
    assert(!flags); /* they are for graphs, which capture() refuses */
    (void)flags;
    return aclrtStreamWaitEvent(stream, event);
}

/* Only an event from this call may be recorded again while a stream still waits for its last record. */
static int create_event(void **event, unsigned flags)
{
    (void)flags;
    return aclrtCreateEventExWithFlag(event, EVENT_SYNC);
}

static int query_event(void *event)
{
    int status = 0, result = aclrtQueryEventStatus(event, &status);
    return result || status == EVENT_STATUS_COMPLETE ? result : NOT_READY;
}

/* ---- Devices ---- */

static int open_runtime(void *library)
{
#define FIND(name, ...) *(void **)&(name) = vendor_find(library, #name);
    FUNCTIONS(FIND)
    FIND(aclGetRecentErrMsg, )
    FIND(aclrtGetSocName, )
    *(void **)&aclrtDeviceGetPCIBusId = dlsym(library, "aclrtDeviceGetPCIBusId");
#define COMMON(name, function, runtime_name) .name = (function), .name##_name = #runtime_name
    *vendor->api = (struct common_api){
        COMMON(GetDeviceCount, count_devices, aclrtGetDeviceCount),
        COMMON(Malloc, allocate, aclrtMalloc),
        COMMON(Free, aclrtFree, aclrtFree),
        COMMON(HostRegister, register_host, aclrtHostRegisterV2),
        COMMON(HostGetDevicePointer, map_host, aclrtHostRegisterV2),
        COMMON(HostUnregister, unregister_host, aclrtHostUnregister),
        COMMON(StreamCreateWithFlags, create_stream, aclrtCreateStream),
        COMMON(StreamDestroy, destroy_stream, aclrtDestroyStream),
        COMMON(StreamSynchronize, aclrtSynchronizeStream, aclrtSynchronizeStream),
        COMMON(StreamWaitEvent, wait_event, aclrtStreamWaitEvent),
        COMMON(EventCreateWithFlags, create_event, aclrtCreateEventExWithFlag),
        COMMON(EventDestroy, aclrtDestroyEvent, aclrtDestroyEvent),
        COMMON(EventQuery, query_event, aclrtQueryEventStatus),
        COMMON(EventSynchronize, aclrtSynchronizeEvent, aclrtSynchronizeEvent),
    };
    int count = 0;
    (void)TRY_CALL(ERROR_REPEAT_INITIALIZE, "aclInit", aclInit(NULL));
    VENDOR_CALL(GetDeviceCount, &count);
    return count;
}

/* No call tells whether aclInit() has run. This one succeeds once the thread has a device, which takes that. */
static bool is_started(void *library)
{
    int (*get_device)(int32_t *);
    *(void **)&get_device = dlsym(library, "aclrtGetDevice");
    return get_device && get_device(&(int32_t){0}) == 0;
}

/* The runtime names only its first device. */
static void name_device(int index, char *name, int capacity)
{
    (void)index;
    const char *model = aclrtGetSocName();
    text_append(name, (size_t)capacity, "%s", model ? model : "unknown");
}

static void pci_address(int index, char *address, int capacity)
{
    if (aclrtDeviceGetPCIBusId)
        CALL(aclrtDeviceGetPCIBusId, index, address, capacity);
}

/* Unlike CUDA's runtime, this one gives a thread no device by default, and then fails. */
static int current(void)
{
    int32_t index = 0;
    CALL(aclrtGetDevice, &index);
    return index;
}

static void *save(void)
{
    void *context = NULL;
    if (aclrtGetCurrentContext(&context) == 0)
        return context;
    aclGetRecentErrMsg();
    return NULL;
}

/* A context cannot be taken from a thread, so one that had none keeps the last that was selected. */
static void restore(void *context)
{
    if (context)
        aclrtSetCurrentContext(context);
}

/* Each aclrtSetDevice() counts a reference, so it is called only to find the context. */
static void select_device(int index)
{
    struct npu *npu = &npus[index];
    void *context = npu->context;
    if (context)
        vendor_check("aclrtSetCurrentContext", aclrtSetCurrentContext(context), 0);
    else if (TRY(aclrtSetDevice, index) && TRY(aclrtGetCurrentContext, &context))
        npu->context = context;
}

/* ---- Memory and streams ---- */

/* A stream cannot copy from host memory to host memory, so a pinned buffer is of no more use than a pageable one. */
static struct pointer_info locate(const void *address)
{
    struct attributes found = {0};
    if (aclrtPointerGetAttributes(address, &found) != 0)
        aclGetRecentErrMsg();
    else if (found.location == LOCATION_DEVICE)
        return (struct pointer_info){MEMORY_DEVICE, (int)found.device};
    return (struct pointer_info){MEMORY_PAGEABLE};
}

static uint64_t capture(void *stream)
{
    int status = 0;
    CALL(aclmdlRICaptureGetInfo, stream, &status, &(void *){NULL});
    if (status)
        vendor_status = fail(TUTTI_ERR_USAGE, "it is being captured, and Tutti works in CUDA's graphs only");
    return 0;
}

static void copy(void *stream, void *to, const void *from, size_t bytes)
{
    bool is_to_device = locate(to).kind == MEMORY_DEVICE, is_from_device = locate(from).kind == MEMORY_DEVICE;
    int kind = !is_from_device ? MEMCPY_HOST_TO_DEVICE : is_to_device ? MEMCPY_DEVICE_TO_DEVICE : MEMCPY_DEVICE_TO_HOST;
    if (is_to_device || is_from_device)
        CALL(aclrtMemcpyAsync, to, bytes, from, bytes, kind, stream);
    else if (TRY(aclrtSynchronizeStream, stream)) /* only tutti_device_copy() comes here, and it waits anyway */
        memcpy(to, from, bytes);
}

static void record(void *stream, void *event, bool is_external)
{
    (void)is_external;
    CALL(aclrtRecordEvent, event, stream);
}

const struct vendor ascend_vendor = {
    .libraries = (const char *const[]){"libascendcl.so", NULL},
    .prefix = "",
    .api = &(struct common_api){0},
    .open = open_runtime,
    .name_device = name_device,
    .pci_address = pci_address,
    .current = current,
    .save = save,
    .restore = restore,
    .select = select_device,
    .locate = locate,
    .consume_error = consume_error,
    .capture = capture,
    .copy = copy,
    .mem_ops = enqueue_mem_ops,
    .record = record,
    .is_started = is_started,
};
