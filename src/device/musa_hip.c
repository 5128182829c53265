/* MUSA and HIP, whose runtimes repeat CUDA's calls and values under another prefix. They only copy and wait. */
#include "device/vendor.h"

#include <dlfcn.h>
#include <stdio.h>

enum {
    NOT_READY = 600,
    MEMORY_TYPE_DEVICE = 2,
    REGISTER_PORTABLE_AND_MAPPED = 3,
    STREAM_NON_BLOCKING = 1,
    COPY_ANY_DIRECTION = 4,
    EVENT_DISABLE_TIMING = 2,
    WAIT_EQUAL = 1,
};

/* How both vendors' structs start. */
struct attributes {
    int type, device;
    void *rest[31];
};

#define FUNCTIONS(X)                                           \
    X(GetLastError, void)                                      \
    X(GetDeviceCount, int *)                                   \
    X(GetDevice, int *)                                        \
    X(SetDevice, int)                                          \
    X(PointerGetAttributes, struct attributes *, const void *) \
    X(Malloc, void **, size_t)                                 \
    X(Free, void *)                                            \
    X(HostRegister, void *, size_t, unsigned)                  \
    X(HostGetDevicePointer, void **, void *, unsigned)         \
    X(HostUnregister, void *)                                  \
    X(MemcpyAsync, void *, const void *, size_t, int, void *)  \
    X(StreamCreateWithFlags, void **, unsigned)                \
    X(StreamDestroy, void *)                                   \
    X(StreamSynchronize, void *)                               \
    X(StreamIsCapturing, void *, int *)                        \
    X(StreamWaitEvent, void *, void *, unsigned)               \
    X(EventCreateWithFlags, void **, unsigned)                 \
    X(EventDestroy, void *)                                    \
    X(EventRecord, void *, void *)                             \
    X(EventQuery, void *)                                      \
    X(EventSynchronize, void *)

#define DECLARE(name, ...) int (*(name))(__VA_ARGS__);

static struct runtime {
    const char *prefix;
    const char *driver_prefix, *driver; /* of the last three, and their library if it is another */
    FUNCTIONS(DECLARE)
    const char *(*GetErrorString)(int);
    int (*DeviceGetName)(char *, int, int);
    int (*StreamWriteValue64)(void *, void *, uint64_t, unsigned);
    int (*StreamWaitValue64)(void *, void *, uint64_t, unsigned, uint64_t mask); /* MUSA's has no mask to read */
} musa = {"musa", "mu", "libmusa.so.1"}, hip = {"hip", "hip"};

static struct runtime *runtime(void)
{
    return vendor == &musa_vendor ? &musa : &hip;
}

/* Tells whether the result is `tolerated`. The program must not find our failure as its own last error. */
static bool check(const char *function, int result, int tolerated)
{
    char name[64];
    if (result)
        runtime()->GetLastError();
    if (result && result != tolerated) {
        snprintf(name, sizeof name, "%s%s", runtime()->prefix, function);
        vendor_fail(name, result, runtime()->GetErrorString(result));
    }
    return result == tolerated;
}

#define TRY(tolerated, name, ...) (vendor_status == TUTTI_OK && check(#name, runtime()->name(__VA_ARGS__), tolerated))
#define CALL(name, ...) ((void)TRY(0, name, __VA_ARGS__))

/* Newer MUSA drivers have a second version of some functions. */
static void *find(void *library, const char *prefix, const char *name, bool may_be_newer)
{
    char symbol[64];
    snprintf(symbol, sizeof symbol, "%s%s_v2", prefix, name);
    void *function = may_be_newer ? dlsym(library, symbol) : NULL;
    snprintf(symbol, sizeof symbol, "%s%s", prefix, name);
    return function ? function : vendor_find(library, symbol);
}

static int open_runtime(void *library)
{
    struct runtime *own = runtime();
    void *driver = own->driver ? dlopen(own->driver, RTLD_LAZY) : library;
    if (!driver)
        return vendor_status = fail(TUTTI_ERR_DEVICE, "%s", dlerror()), 0;
#define FIND(name, ...) *(void **)&own->name = find(library, own->prefix, #name, false);
    FUNCTIONS(FIND)
    FIND(GetErrorString, )
    *(void **)&own->DeviceGetName = find(driver, own->driver_prefix, "DeviceGetName", false);
    *(void **)&own->StreamWriteValue64 = find(driver, own->driver_prefix, "StreamWriteValue64", true);
    *(void **)&own->StreamWaitValue64 = find(driver, own->driver_prefix, "StreamWaitValue64", true);
    int count = 0;
    CALL(GetDeviceCount, &count);
    return count;
}

static void name_device(int index, char *name, int capacity)
{
    CALL(DeviceGetName, name, capacity, index);
}

static int current(void)
{
    int index = 0;
    check("GetDevice", runtime()->GetDevice(&index), 0);
    return index;
}

static void select_device(int index)
{
    check("SetDevice", runtime()->SetDevice(index), 0);
}

static void *save(void)
{
    return (void *)(intptr_t)current();
}

static void restore(void *saved)
{
    select_device((int)(intptr_t)saved);
}

/* Older runtimes fail for pageable memory. */
static struct pointer_info locate(const void *address)
{
    struct attributes found = {0};
    if (runtime()->PointerGetAttributes(&found, address)) {
        runtime()->GetLastError();
        found.type = 0;
    }
    return (struct pointer_info){!found.type                        ? MEMORY_PAGEABLE
                                 : found.type == MEMORY_TYPE_DEVICE ? MEMORY_DEVICE
                                                                    : MEMORY_SHARED,
                                 found.device};
}

static void *alloc(size_t bytes)
{
    void *memory = NULL;
    return TRY(0, Malloc, &memory, bytes) ? memory : NULL;
}

static void release(void *memory)
{
    CALL(Free, memory);
}

static void *pin(void *memory, size_t bytes)
{
    void *mapped = NULL;
    CALL(HostRegister, memory, bytes, REGISTER_PORTABLE_AND_MAPPED);
    CALL(HostGetDevicePointer, &mapped, memory, 0);
    return mapped;
}

static void unpin(void *memory)
{
    CALL(HostUnregister, memory);
}

static void *stream_create(void)
{
    void *stream = NULL;
    CALL(StreamCreateWithFlags, &stream, STREAM_NON_BLOCKING);
    return stream;
}

static void stream_destroy(void *stream)
{
    CALL(StreamDestroy, stream);
}

static uint64_t capture(void *stream)
{
    int is_capturing = 0;
    CALL(StreamIsCapturing, stream, &is_capturing);
    if (is_capturing)
        vendor_status = fail(TUTTI_ERR_USAGE, "it is being captured, and Tutti works in CUDA's graphs only");
    return 0;
}

static void copy(void *stream, void *to, const void *from, size_t bytes)
{
    CALL(MemcpyAsync, to, from, bytes, COPY_ANY_DIRECTION, stream);
}

static void copy_now(void *to, const void *from, size_t bytes)
{
    copy(NULL, to, from, bytes);
    CALL(StreamSynchronize, NULL);
}

static void enqueue_mem_ops(void *stream, const struct mem_op *ops, int count)
{
    for (const struct mem_op *next = ops; next < ops + count; next++) {
        if (next->waits)
            CALL(StreamWaitValue64, stream, next->address, next->value, WAIT_EQUAL, UINT64_MAX);
        else
            CALL(StreamWriteValue64, stream, next->address, next->value, 0);
    }
}

static void *event_create(void)
{
    void *event = NULL;
    CALL(EventCreateWithFlags, &event, EVENT_DISABLE_TIMING);
    return event;
}

static void event_destroy(void *event)
{
    CALL(EventDestroy, event);
}

static void record(void *stream, void *event, bool is_external)
{
    (void)is_external;
    CALL(EventRecord, event, stream);
}

static void wait_event(void *stream, void *event, bool is_external)
{
    (void)is_external;
    CALL(StreamWaitEvent, stream, event, 0);
}

static bool event_is_complete(void *event, bool waits)
{
    return waits ? TRY(0, EventSynchronize, event) : !TRY(NOT_READY, EventQuery, event);
}

#define RUNTIME_VENDOR(...)                                                                                         \
    {                                                                                                               \
        .libraries = (const char *const[]){__VA_ARGS__, NULL}, .open = open_runtime, .name_device = name_device,    \
        .current = current, .save = save, .restore = restore, .select = select_device, .locate = locate,            \
        .alloc = alloc, .free = release, .pin = pin, .unpin = unpin, .copy_now = copy_now,                          \
        .stream_create = stream_create, .stream_destroy = stream_destroy, .capture = capture, .copy = copy,         \
        .mem_ops = enqueue_mem_ops, .event_create = event_create, .event_destroy = event_destroy, .record = record, \
        .wait_event = wait_event, .event_is_complete = event_is_complete                                            \
    }

const struct vendor musa_vendor =
    RUNTIME_VENDOR("libmusart.so.5", "libmusart.so.4", "libmusart.so.1.5", "libmusart.so.1.0", "libmusart.so");
const struct vendor hip_vendor =
    RUNTIME_VENDOR("libamdhip64.so.7", "libamdhip64.so.6"); /* 5 numbered its kinds of memory differently */
