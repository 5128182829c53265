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

struct vendor {
    const char *const *libraries; /* the names that its driver may have, ending in NULL */

    /* Takes its functions from the driver, and returns the number of devices. */
    int (*open)(void *library);
    void (*name_device)(int index, char *name, int capacity);
    int (*current)(void);
    void *(*save)(void); /* what the calling thread has selected */
    void (*restore)(void *saved);
    void (*select)(int index);
    struct pointer_info (*locate)(const void *address);

    void *(*alloc)(size_t bytes);
    void (*free)(void *memory);
    void *(*pin)(void *memory, size_t bytes); /* returns its address on all devices */
    void (*unpin)(void *memory);
    void (*copy_now)(void *to, const void *from, size_t bytes);

    void *(*stream_create)(void); /* which does not wait for the default stream */
    void (*stream_destroy)(void *stream);
    uint64_t (*capture)(void *stream); /* that the stream is part of, or 0 */
    void (*copy)(void *stream, void *to, const void *from, size_t bytes);
    void (*mem_ops)(void *stream, const struct mem_op *ops, int count);

    /* With `is_external`, a capture makes these nodes of its graph, which order it with work outside. */
    void *(*event_create)(void);
    void (*event_destroy)(void *event);
    void (*record)(void *stream, void *event, bool is_external);
    void (*wait_event)(void *stream, void *event, bool is_external);
    bool (*event_is_complete)(void *event, bool waits);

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

extern THREAD_LOCAL const struct vendor *vendor;
extern THREAD_LOCAL tutti_status vendor_status;

/* The device must have passed device_check(). */
void device_select(tutti_device device);

/* Gives the thread back what it had selected, and returns the first failure since the last time. */
tutti_status device_leave(void);

/* Loads the vendor's driver if need be. */
tutti_status device_check(tutti_device device);

/* For a vendor's open(). The first fails with a warning, since the program may go on to pass us device memory. */
void vendor_unsupported(const char *what);
void *vendor_find(void *library, const char *name);

/* For a vendor: records a failure, unless there is one already. */
void vendor_fail(const char *function, int code, const char *text);

void devices_describe(void (*visit)(const tutti_fact *fact, void *context), void *context);

#endif
