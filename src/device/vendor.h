/* All that Tutti asks of a device's driver. A thread selects a device, makes calls through `vendor`, and leaves. After
 * the first call that fails the rest do nothing, so no peer is told of data that was never copied. */
#ifndef DEVICE_VENDOR_H
#define DEVICE_VENDOR_H

#include "base/base.h"
#include "device/reduce_args.h"

enum { MAX_DEVICES = 64, MAX_MEM_OPS = 255, HANDLE_BYTES = 64 };

/* A stream's write of a word, or its wait until the word has that value. */
struct mem_op {
    bool waits;
    void *address; /* as the device knows it */
    uint64_t value;
};

struct pointer_info {
    enum { MEMORY_PAGEABLE, MEMORY_SHARED, MEMORY_DEVICE } kind; /* the second is pinned or managed */
    int index;
    bool is_peer_accessible; /* other devices reach it once peer access is on, unlike memory from pools and mappings */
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

    /* Takes its functions from the driver, and returns the number of devices. */
    int (*open)(void *library);
    void (*name_device)(int index, char *name, int capacity);
    int (*current)(void);
    void *(*save)(void); /* what the calling thread has selected */
    void (*restore)(void *saved);
    void (*select)(int index);
    struct pointer_info (*locate)(const void *address);
    const char *(*consume_error)(int result); /* clears the thread's last error, and returns the text of `result` */

    uint64_t (*capture)(void *stream); /* that the stream is part of, or 0 */
    void (*copy)(void *stream, void *to, const void *from, size_t bytes);
    void (*mem_ops)(void *stream, const struct mem_op *ops, int count);
    void (*record)(void *stream, void *event, bool is_external); /* as with CU_EVENT_RECORD_EXTERNAL */

    /* A vendor without these forwards through the host. The last two fail quietly. */
    void (*load_kernels)(void);
    void (*reduce)(void *stream, tutti_type type, const struct reduce_args *args);
    bool (*export)(void *memory, char handle[HANDLE_BYTES]);
    void (*close_import)(void *memory);
    void *(*import)(const char handle[HANDLE_BYTES]);
    bool (*enable_peer)(int index);

    /* Whether the program has started the driver. Without this, loading it counts as that. */
    bool (*is_started)(void *library);

    /* The driver's version, as 1000 * major + 10 * minor, and that of the toolkit that built the kernels, as text. The
     * first works before open(), even with a driver that is too old for that. Either may be NULL. */
    int (*version)(void *library);
    const char *toolkit;
};

extern const struct vendor cuda_vendor, musa_vendor, hip_vendor;

/* ---- vendor.c ---- */

extern THREAD_LOCAL const struct vendor *vendor;
extern THREAD_LOCAL tutti_status vendor_status;

/* For a vendor's open(). The first fails with a warning, since the program may go on to pass us device memory. */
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

/* Gives the thread back what it had selected, and returns the first failure since the last time. */
tutti_status device_leave(void);

/* Loads the vendor's driver if need be. */
tutti_status device_check(tutti_device device);

void devices_describe(void (*visit)(const tutti_fact *fact, void *context), void *context);

#endif
