/* All that Tutti asks of a GPU driver. A thread calls device_select(), then the driver, then device_leave(). Errors are
 * sticky: after a failed call the rest are skipped, so no peer sees a flag for data that was never copied. */
#ifndef DEVICE_VENDOR_H
#define DEVICE_VENDOR_H

#include "base/base.h"
#include "device/kernel/args.h"

enum { MAX_DEVICES = 64, MAX_MEM_OPS = 2 };

/* CUDA IPC exports whole blocks of this size, and with any other would expose whatever lies beside an allocation. */
enum { EXPORT_UNIT = 2 << 20 };

/* A stream memory operation: a write of a word, or a wait until the word has `value`. */
struct mem_op {
    bool waits;
    void *address; /* a device address */
    uint64_t value;
};

struct pointer_info {
    enum { MEMORY_PAGEABLE, MEMORY_SHARED, MEMORY_DEVICE } kind; /* shared: pinned or managed */
    int index;
    bool is_peer_accessible; /* other devices reach it once peer access is on, unlike memory from pools and mappings */
    struct device_span allocation; /* these two only if `is_peer_accessible` */
    uint64_t id;                   /* of the allocation, and never reused */
};

/* Pinned memory, with its address on the host and on all devices. */
struct pinned {
    char *host, *device;
    size_t bytes;
};

/* The functions whose parameters and constants are the same for all vendors: the name in a runtime, after its prefix;
 * the name in CUDA's driver, and the suffix of its version in CUDA 12.0; and the parameters. */
#define COMMON_FUNCTIONS(X)                                                                \
    X(GetDeviceCount, "cuDeviceGetCount", "", int *)                                       \
    X(Malloc, "cuMemAlloc", "_v2", void **, size_t)                                        \
    X(Free, "cuMemFree", "_v2", void *)                                                    \
    X(HostRegister, "cuMemHostRegister", "_v2", void *, size_t, unsigned)                  \
    X(HostGetDevicePointer, "cuMemHostGetDevicePointer", "_v2", void **, void *, unsigned) \
    X(HostUnregister, "cuMemHostUnregister", "", void *)                                   \
    X(StreamCreateWithFlags, "cuStreamCreate", "", void **, unsigned)                      \
    X(StreamDestroy, "cuStreamDestroy", "_v2", void *)                                     \
    X(StreamSynchronize, "cuStreamSynchronize", "", void *)                                \
    X(StreamWaitEvent, "cuStreamWaitEvent", "", void *, void *, unsigned)                  \
    X(EventCreateWithFlags, "cuEventCreate", "", void **, unsigned)                        \
    X(EventDestroy, "cuEventDestroy", "_v2", void *)                                       \
    X(EventQuery, "cuEventQuery", "", void *)                                              \
    X(EventSynchronize, "cuEventSynchronize", "", void *)

enum { NOT_READY = 600, STREAM_NON_BLOCKING = 1, EVENT_DISABLE_TIMING = 2, MEMORY_TYPE_DEVICE = 2, WAIT_EQUAL = 1 };

struct common_api {
#define COMMON_FIELD(name, cuda_name, suffix, ...) \
    int (*(name))(__VA_ARGS__);                    \
    const char *name##_name;
    COMMON_FUNCTIONS(COMMON_FIELD)
};

struct vendor {
    const char *const *libraries; /* the names that its driver may have, ending in NULL */
    const char *prefix;           /* of the function names given to vendor_check() */
    struct common_api *api;       /* filled by open() */

    /* Looks up the driver's functions, and returns the number of devices. */
    int (*open)(void *library);
    void (*name_device)(int index, char *name, int capacity);
    void (*pci_address)(int index, char *address, int capacity); /* like "0000:1A:00.0"; may be NULL */
    int (*current)(void);
    void *(*save)(void); /* the thread's current context or device */
    void (*restore)(void *saved);
    void (*select)(int index);
    struct pointer_info (*locate)(const void *address);
    const char *(*consume_error)(int result); /* clears the thread's last error, and returns the text of `result` */

    uint64_t (*capture)(void *stream); /* an id of the stream's graph capture, or 0 */
    void (*copy)(void *stream, void *to, const void *from, size_t bytes);
    void (*mem_ops)(void *stream, const struct mem_op *ops, int count);
    void (*record)(void *stream, void *event, bool is_external); /* as with CU_EVENT_RECORD_EXTERNAL */

    /* Calls `release` once the graph that `stream` is capturing, its instances and their launches are all gone; or on a
     * failure. That may be in a thread of the driver's. NULL if capture() only returns 0. */
    void (*give_to_graph)(void *stream, void *object, void (*release)(void *object));

    /* A vendor without these uses the forward route. export(), import() and enable_peer() fail without an error. */
    int (*load_kernels)(void); /* returns the number of multiprocessors */
    void (*launch)(void *stream, enum kernel kernel, int blocks, const void *args);
    bool (*export)(void *memory, char handle[HANDLE_BYTES]);
    void (*close_import)(void *memory);
    void *(*import)(const char handle[HANDLE_BYTES]);
    bool (*enable_peer)(int index);

    /* An id of the selected device's context, which a reset of the device changes; 0 while it has none. May be NULL. */
    uint64_t (*context_id)(void);

    /* Whether the program has initialized the driver. If NULL, a loaded library counts as initialized. */
    bool (*is_started)(void *library);

    /* The driver's version, as 1000 * major + 10 * minor. It works before open(). Either of these may be NULL. */
    int (*version)(void *library);
    const char *toolkit; /* the version that built the kernels */
};

extern const struct vendor cuda_vendor, musa_vendor, hip_vendor, ascend_vendor;

/* ---- vendor.c ---- */

extern THREAD_LOCAL const struct vendor *vendor;
extern THREAD_LOCAL tutti_status vendor_status;

/* For open(). A missing feature logs a warning too, since Tutti would take this vendor's buffers for host memory. */
void vendor_unsupported(const char *what);
void *vendor_find(void *library, const char *name);

/* Records a failure in vendor_status, unless `result` is 0 or `tolerated`. Returns whether it is `tolerated`. */
bool vendor_check(const char *function, int result, int tolerated);

#define TRY_CALL(tolerated, name, call) (vendor_status == TUTTI_OK && vendor_check(name, call, tolerated))
#define VENDOR_TRY(tolerated, name, ...) TRY_CALL(tolerated, vendor->api->name##_name, vendor->api->name(__VA_ARGS__))
#define VENDOR_CALL(name, ...) ((void)VENDOR_TRY(0, name, __VA_ARGS__))

void *vendor_alloc(size_t bytes);
struct pinned vendor_pin(void *memory, size_t bytes);

/* ---- driver.c ---- */

/* The device must have passed device_check(). */
void device_select(tutti_device device);

/* Restores what the thread had selected, and returns and clears vendor_status. */
tutti_status device_leave(void);

/* Checks that the device exists, loading its driver if need be. */
tutti_status device_check(tutti_device device);

/* Tell the links which GPUs the process works on: an attached one, or those that the program has given this thread. */
struct engine;
void devices_report_attached(struct engine *engine, tutti_device device);
void devices_report_current(struct engine *engine);

/* Whether the program has asked for one hardware queue, in which all of the device's work may run in turn. */
bool device_has_one_queue(tutti_device device);

void devices_describe(fact_visitor *visit, void *context);

#endif
