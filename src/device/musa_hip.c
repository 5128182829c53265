/* MUSA and HIP, whose runtimes repeat CUDA's under another prefix. Tutti has no kernels for them, so they forward. */
#include "device/vendor.h"

#include <dlfcn.h>

enum { COPY_ANY_DIRECTION = 4 };

/* The start of musaPointerAttributes and of hipPointerAttribute_t. */
struct attributes {
    int type, device;
    void *rest[31];
};

/* The runtime's functions that are not among COMMON_FUNCTIONS. */
#define FUNCTIONS(X)                                           \
    X(GetLastError, void)                                      \
    X(GetDevice, int *)                                        \
    X(SetDevice, int)                                          \
    X(DeviceGetPCIBusId, char *, int, int)                     \
    X(PointerGetAttributes, struct attributes *, const void *) \
    X(MemcpyAsync, void *, const void *, size_t, int, void *)  \
    X(StreamIsCapturing, void *, int *)                        \
    X(EventRecord, void *, void *)

#define DECLARE(name, ...) int (*(name))(__VA_ARGS__);

static struct runtime {
    const char *driver_prefix, *driver; /* of the last three functions, and their library unless it is the runtime */
    FUNCTIONS(DECLARE)
    const char *(*GetErrorString)(int);
    int (*DeviceGetName)(char *, int, int);
    int (*StreamWriteValue64)(void *, void *, uint64_t, unsigned);
    int (*StreamWaitValue64)(void *, void *, uint64_t, unsigned, uint64_t mask); /* MUSA's has no mask to read */
} musa = {"mu", "libmusa.so.1"}, hip = {"hip"};

static struct runtime *runtime(void)
{
    return vendor == &musa_vendor ? &musa : &hip;
}

/* The program must not find Tutti's failure as its own last error. */
static const char *consume_error(int result)
{
    runtime()->GetLastError();
    return runtime()->GetErrorString(result);
}

#define CALL(name, ...) ((void)TRY_CALL(0, #name, runtime()->name(__VA_ARGS__)))

/* Newer MUSA drivers have a second version of some functions. */
static void *find(void *library, const char *prefix, const char *name, bool may_be_newer)
{
    void *function = may_be_newer ? dlsym(library, TEXT("%s%s_v2", prefix, name)) : NULL;
    return function ? function : vendor_find(library, TEXT("%s%s", prefix, name));
}

static int open_runtime(void *library)
{
    struct runtime *own = runtime();
    void *driver = own->driver ? dlopen(own->driver, RTLD_LAZY) : library;
    if (!driver)
        return vendor_status = fail(TUTTI_ERR_DEVICE, "%s", dlerror()), 0;
#define FIND_COMMON(name, ...) \
    *(void **)&vendor->api->name = find(library, vendor->prefix, vendor->api->name##_name = #name, false);
    COMMON_FUNCTIONS(FIND_COMMON)
#define FIND(name, ...) *(void **)&own->name = find(library, vendor->prefix, #name, false);
    FUNCTIONS(FIND)
    FIND(GetErrorString, )
    *(void **)&own->DeviceGetName = find(driver, own->driver_prefix, "DeviceGetName", false);
    *(void **)&own->StreamWriteValue64 = find(driver, own->driver_prefix, "StreamWriteValue64", true);
    *(void **)&own->StreamWaitValue64 = find(driver, own->driver_prefix, "StreamWaitValue64", true);
    int count = 0;
    VENDOR_CALL(GetDeviceCount, &count);
    return count;
}

static void name_device(int index, char *name, int capacity)
{
    CALL(DeviceGetName, name, capacity, index);
}

static void pci_address(int index, char *address, int capacity)
{
    CALL(DeviceGetPCIBusId, address, capacity, index);
}

static int current(void)
{
    int index = 0;
    vendor_check("GetDevice", runtime()->GetDevice(&index), 0);
    return index;
}

static void select_device(int index)
{
    vendor_check("SetDevice", runtime()->SetDevice(index), 0);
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

static void enqueue_mem_ops(void *stream, const struct mem_op *ops, int count)
{
    for (const struct mem_op *next = ops; next < ops + count; next++) {
        if (next->waits)
            CALL(StreamWaitValue64, stream, next->address, next->value, WAIT_EQUAL, UINT64_MAX);
        else
            CALL(StreamWriteValue64, stream, next->address, next->value, 0);
    }
}

static void record(void *stream, void *event, bool is_external)
{
    (void)is_external;
    CALL(EventRecord, event, stream);
}

#define RUNTIME_VENDOR(its_prefix, ...)                                                                                \
    {                                                                                                                  \
        .libraries = (const char *const[]){__VA_ARGS__, NULL}, .prefix = (its_prefix), .api = &(struct common_api){0}, \
        .open = open_runtime, .name_device = name_device, .pci_address = pci_address, .current = current,              \
        .save = save, .restore = restore, .select = select_device, .locate = locate, .consume_error = consume_error,   \
        .capture = capture, .copy = copy, .mem_ops = enqueue_mem_ops, .record = record                                 \
    }

const struct vendor musa_vendor =
    RUNTIME_VENDOR("musa", "libmusart.so.5", "libmusart.so.4", "libmusart.so.1.5", "libmusart.so.1.0", "libmusart.so");
const struct vendor hip_vendor =
    RUNTIME_VENDOR("hip", "libamdhip64.so.7", "libamdhip64.so.6"); /* version 5 numbers its memory types differently */
