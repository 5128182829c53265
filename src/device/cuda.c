/* CUDA, through the driver API. The declarations are repeated here so that Tutti builds with no toolkit. The tests
 * check them against a stand-in driver that is compiled with cuda.h. */
#include "device/vendor.h"

#include <dlfcn.h>
#include <pthread.h>

enum {
    NOT_INITIALIZED = 3,
    STUB_LIBRARY = 34,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    ATTRIBUTE_MULTIPROCESSORS = 16,
    ATTRIBUTE_64_BIT_STREAM_MEM_OPS = 122,
    POINTER_MEMORY_TYPE = 2,
    POINTER_BUFFER_ID = 7,
    POINTER_IS_MANAGED = 8,
    POINTER_DEVICE_ORDINAL = 9,
    POINTER_IS_LEGACY_IPC_CAPABLE = 10,
    POINTER_RANGE_START = 11,
    POINTER_RANGE_SIZE = 12,
    CAPTURE_MODE_RELAXED = 2,
    USER_OBJECT_NO_DESTRUCTOR_SYNC = 1,
    MEM_OP_WAIT_64 = 4,
    MEM_OP_WRITE_64 = 5,
    IPC_LAZY_ENABLE_PEER_ACCESS = 1,
};

struct handle {
    char bytes[HANDLE_BYTES];
};

struct batch_mem_op {
    int operation, padding;
    void *address;
    uint64_t value;
    unsigned flags, more_padding;
    uint64_t reserved[2];
};

/* Name, the suffix of its version in CUDA 12.0, and parameters. */
#define FUNCTIONS(X)                                                                                            \
    X(cuInit, "", unsigned)                                                                                     \
    X(cuDriverGetVersion, "", int *)                                                                            \
    X(cuGetErrorString, "", int, const char **)                                                                 \
    X(cuDeviceGet, "", int *, int)                                                                              \
    X(cuDeviceGetName, "", char *, int, int)                                                                    \
    X(cuDeviceGetPCIBusId, "", char *, int, int)                                                                \
    X(cuDeviceGetAttribute, "", int *, int, int)                                                                \
    X(cuDeviceCanAccessPeer, "", int *, int, int)                                                               \
    X(cuDevicePrimaryCtxRetain, "", void **, int)                                                               \
    X(cuCtxGetCurrent, "", void **)                                                                             \
    X(cuCtxSetCurrent, "", void *)                                                                              \
    X(cuCtxGetId, "", void *, unsigned long long *)                                                             \
    X(cuCtxGetDevice, "", int *)                                                                                \
    X(cuCtxEnablePeerAccess, "", void *, unsigned)                                                              \
    X(cuThreadExchangeStreamCaptureMode, "", int *)                                                             \
    X(cuPointerGetAttributes, "", unsigned, int *, void **, const void *)                                       \
    X(cuMemcpyAsync, "", void *, const void *, size_t, void *)                                                  \
    X(cuIpcGetMemHandle, "", struct handle *, void *)                                                           \
    X(cuIpcOpenMemHandle, "_v2", void **, struct handle, unsigned)                                              \
    X(cuIpcCloseMemHandle, "", void *)                                                                          \
    X(cuStreamGetCaptureInfo, "_v2", void *, int *, uint64_t *, void *, void *, void *)                         \
    X(cuUserObjectCreate, "", void **, void *, void (*)(void *), unsigned, unsigned)                            \
    X(cuUserObjectRelease, "", void *, unsigned)                                                                \
    X(cuGraphRetainUserObject, "", void *, void *, unsigned, unsigned)                                          \
    X(cuStreamBatchMemOp, "_v2", void *, unsigned, struct batch_mem_op *, unsigned)                             \
    X(cuEventRecordWithFlags, "", void *, void *, unsigned)                                                     \
    X(cuModuleLoadData, "", void **, const void *)                                                              \
    X(cuModuleGetFunction, "", void **, void *, const char *)                                                   \
    X(cuLaunchKernel, "", void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, \
      void **, void **)

#define DECLARE(name, suffix, ...) static int (*(name))(__VA_ARGS__);
FUNCTIONS(DECLARE)

/* The primary context, which the CUDA runtime uses too, is retained for the life of the process. */
static struct gpu {
    int handle;
    void *_Atomic context;
    void *kernels[KERNEL_COUNT];
} gpus[MAX_DEVICES];

static THREAD_LOCAL struct gpu *selected;
static THREAD_LOCAL int saved_capture_mode;

static const char *consume_error(int result)
{
    const char *text = NULL;
    cuGetErrorString(result, &text);
    return result == STUB_LIBRARY ? "the library path has the toolkit's stub before the driver" : text;
}

#define TRY(name, ...) TRY_CALL(0, #name, name(__VA_ARGS__))
#define CALL(name, ...) ((void)TRY(name, __VA_ARGS__))

/* ---- Devices ---- */

static int open_driver(void *library)
{
#define FIND(name, suffix, ...) *(void **)&(name) = vendor_find(library, #name suffix);
    FUNCTIONS(FIND)
#define FIND_COMMON(name, cuda_name, suffix, ...)                          \
    *(void **)&vendor->api->name = vendor_find(library, cuda_name suffix); \
    vendor->api->name##_name = cuda_name;
    COMMON_FUNCTIONS(FIND_COMMON)
    int count = 0, has_mem_ops = 1;
    CALL(cuInit, 0);
    VENDOR_CALL(GetDeviceCount, &count);
    for (int i = 0; i < count && i < MAX_DEVICES && has_mem_ops; i++) {
        CALL(cuDeviceGet, &gpus[i].handle, i);
        CALL(cuDeviceGetAttribute, &has_mem_ops, ATTRIBUTE_64_BIT_STREAM_MEM_OPS, gpus[i].handle);
    }
    if (!has_mem_ops)
        vendor_unsupported("64-bit stream memory operations");
    return count;
}

static bool is_started(void *library)
{
    int (*get_count)(int *);
    *(void **)&get_count = dlsym(library, "cuDeviceGetCount");
    return get_count && get_count(&(int){0}) != NOT_INITIALIZED;
}

static int driver_version(void *library)
{
    int (*get_version)(int *), version;
    *(void **)&get_version = dlsym(library, "cuDriverGetVersion");
    return get_version && get_version(&version) == 0 ? version : 0;
}

static void name_device(int index, char *name, int capacity)
{
    CALL(cuDeviceGetName, name, capacity, gpus[index].handle);
}

static void pci_address(int index, char *address, int capacity)
{
    CALL(cuDeviceGetPCIBusId, address, capacity, gpus[index].handle);
}

/* A thread with no context would get device 0 from the runtime. */
static int current(void)
{
    void *context = NULL;
    int handle = gpus->handle, index = 0;
    CALL(cuCtxGetCurrent, &context);
    if (context)
        CALL(cuCtxGetDevice, &handle);
    while (index < MAX_DEVICES - 1 && gpus[index].handle != handle)
        index++;
    return index;
}

/* In the relaxed capture mode, Tutti's allocations and queries do not invalidate the program's graph captures. */
static void *save(void)
{
    void *context = NULL;
    saved_capture_mode = CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(&saved_capture_mode);
    cuCtxGetCurrent(&context);
    return context;
}

static void restore(void *context)
{
    cuThreadExchangeStreamCaptureMode(&saved_capture_mode);
    cuCtxSetCurrent(context);
}

static void *context_of(struct gpu *gpu)
{
    void *context = gpu->context;
    if (!context && TRY(cuDevicePrimaryCtxRetain, &context, gpu->handle))
        gpu->context = context;
    return context;
}

static void select_device(int index)
{
    selected = &gpus[index];
    void *context = context_of(selected);
    if (context)
        vendor_check("cuCtxSetCurrent", cuCtxSetCurrent(context), 0);
}

/* A reset keeps the primary context's handle, which is in error until the context is initialized anew. */
static uint64_t context_id(void)
{
    unsigned long long id = 0;
    return vendor_status == TUTTI_OK && cuCtxGetId(selected->context, &id) == 0 ? id + 1 : 0;
}

static struct pointer_info locate(const void *address)
{
    int attributes[] = {POINTER_MEMORY_TYPE, POINTER_IS_MANAGED, POINTER_DEVICE_ORDINAL, POINTER_IS_LEGACY_IPC_CAPABLE,
                        POINTER_RANGE_START, POINTER_RANGE_SIZE, POINTER_BUFFER_ID};
    int type = 0, is_managed = 0, is_plain = 0;
    struct pointer_info found = {MEMORY_PAGEABLE};
    void *values[] = {&type,    &is_managed, &found.index, &is_plain, &found.allocation.start, &found.allocation.bytes,
                      &found.id};
    if (cuPointerGetAttributes(COUNT_OF(attributes), attributes, values, address) || !type)
        return (struct pointer_info){MEMORY_PAGEABLE};
    found.kind = type == MEMORY_TYPE_DEVICE && !is_managed ? MEMORY_DEVICE : MEMORY_SHARED;
    found.is_peer_accessible = is_plain;
    return found;
}

/* ---- Streams ---- */

static uint64_t capture(void *stream)
{
    int status = 0;
    uint64_t id = 0;
    CALL(cuStreamGetCaptureInfo, stream, &status, &id, NULL, NULL, NULL);
    return status ? id + 1 : 0;
}

static void give_to_graph(void *stream, void *object, void (*release)(void *object))
{
    void *graph = NULL, *user_object = NULL;
    CALL(cuStreamGetCaptureInfo, stream, &(int){0}, NULL, &graph, NULL, NULL);
    CALL(cuUserObjectCreate, &user_object, object, release, 1, USER_OBJECT_NO_DESTRUCTOR_SYNC);
    CALL(cuGraphRetainUserObject, graph, user_object, 1, 0);
    if (user_object)
        cuUserObjectRelease(user_object, 1);
    else
        release(object);
}

static void copy(void *stream, void *to, const void *from, size_t bytes)
{
    CALL(cuMemcpyAsync, to, from, bytes, stream);
}

static void enqueue_mem_ops(void *stream, const struct mem_op *ops, int count)
{
    struct batch_mem_op batch[MAX_MEM_OPS];
    for (int i = 0; i < count; i++)
        batch[i] = (struct batch_mem_op){ops[i].waits ? MEM_OP_WAIT_64 : MEM_OP_WRITE_64, .address = ops[i].address,
                                         .value = ops[i].value, .flags = ops[i].waits ? WAIT_EQUAL : 0};
    CALL(cuStreamBatchMemOp, stream, (unsigned)count, batch, 0);
}

static void record(void *stream, void *event, bool is_external)
{
    CALL(cuEventRecordWithFlags, event, stream, is_external);
}

/* ---- Kernels and peers ---- */

#ifdef KERNELS_FILE
__asm__(".pushsection .rodata\n.balign 64\nkernels_image: .incbin \"" KERNELS_FILE "\"\n.popsection");
extern const char kernels_image[] __attribute__((visibility("hidden")));

/* Loads all kernels now. A lazy load at the first launch could wait for a kernel that is waiting for that launch. */
static int load_kernels(void)
{
#define KERNEL_NAME(kernel, name, bytes) #name,
    static const char *const names[] = {KERNELS(KERNEL_NAME)};
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    enum { HAS_LONG_ARGUMENTS = 12010 };
    void *module = NULL;
    int version = 0, multiprocessors = 0;
    if (TRY(cuDriverGetVersion, &version) && version < HAS_LONG_ARGUMENTS)
        vendor_status = fail(TUTTI_ERR_DEVICE, "they need the driver of CUDA 12.1 or later");
    pthread_mutex_lock(&lock);
    if (!selected->kernels[KERNEL_COUNT - 1] && TRY(cuModuleLoadData, &module, kernels_image))
        for (int kernel = 0; kernel < KERNEL_COUNT; kernel++)
            CALL(cuModuleGetFunction, &selected->kernels[kernel], module, names[kernel]);
    pthread_mutex_unlock(&lock);
    CALL(cuDeviceGetAttribute, &multiprocessors, ATTRIBUTE_MULTIPROCESSORS, selected->handle);
    return multiprocessors;
}

static void launch(void *stream, enum kernel kernel, int blocks, const void *args)
{
    CALL(cuLaunchKernel, selected->kernels[kernel], (unsigned)blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream,
         (void *[]){(void *)args}, NULL);
}

static bool export(void *memory, char handle[HANDLE_BYTES])
{
    return vendor_status == TUTTI_OK && cuIpcGetMemHandle((struct handle *)handle, memory) == 0;
}

static void *import(const char handle[HANDLE_BYTES])
{
    void *memory = NULL;
    return cuIpcOpenMemHandle(&memory, *(const struct handle *)handle, IPC_LAZY_ENABLE_PEER_ACCESS) ? NULL : memory;
}

static void close_import(void *memory)
{
    CALL(cuIpcCloseMemHandle, memory);
}

static bool enable_peer(int index)
{
    int can = 0, result;
    return !cuDeviceCanAccessPeer(&can, selected->handle, gpus[index].handle) && can &&
           (!(result = cuCtxEnablePeerAccess(context_of(&gpus[index]), 0)) || result == PEER_ACCESS_ALREADY_ENABLED);
}
#endif

const struct vendor cuda_vendor = {
    .libraries = (const char *const[]){"libcuda.so.1", NULL},
    .prefix = "",
    .api = &(struct common_api){0},
    .open = open_driver,
    .is_started = is_started,
    .version = driver_version,
    .name_device = name_device,
    .pci_address = pci_address,
    .current = current,
    .save = save,
    .restore = restore,
    .select = select_device,
    .context_id = context_id,
    .locate = locate,
    .consume_error = consume_error,
    .capture = capture,
    .give_to_graph = give_to_graph,
    .copy = copy,
    .mem_ops = enqueue_mem_ops,
    .record = record,
#ifdef KERNELS_FILE
    .toolkit = KERNELS_TOOLKIT,
    .load_kernels = load_kernels,
    .launch = launch,
    .export = export,
    .close_import = close_import,
    .import = import,
    .enable_peer = enable_peer,
#endif
};
