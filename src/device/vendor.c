/* What the vendors' files share: the thread's sticky error, and the calls that are the same for all. */
#include "device/vendor.h"

#include <dlfcn.h>

enum { OUT_OF_MEMORY = 2, REGISTER_PORTABLE_AND_MAPPED = 3 };

THREAD_LOCAL const struct vendor *vendor;
THREAD_LOCAL tutti_status vendor_status;

bool vendor_check(const char *function, int result, int tolerated)
{
    const char *text = unlikely(result) ? vendor->consume_error(result) : NULL;
    if (result && result != tolerated && vendor_status == TUTTI_OK)
        vendor_status = fail(result == OUT_OF_MEMORY ? TUTTI_ERR_MEMORY : TUTTI_ERR_DEVICE, "%s%s: %s (error %d)",
                             vendor->prefix, function, text ? text : "unknown error", result);
    return result == tolerated;
}

void vendor_unsupported(const char *what)
{
    if (vendor_status != TUTTI_OK)
        return;
    vendor_status = fail(TUTTI_ERR_DEVICE, "the driver is too old: it has no %s", what);
    log_line(LOG_WARN, "%s cannot be used: %s", vendor->libraries[0], tutti_last_error());
}

void *vendor_find(void *library, const char *name)
{
    void *function = dlsym(library, name);
    if (!function)
        vendor_unsupported(name);
    return function;
}

void *vendor_alloc(size_t bytes)
{
    void *memory = NULL;
    return VENDOR_TRY(0, Malloc, &memory, bytes) ? memory : NULL;
}

struct pinned vendor_pin(void *memory, size_t bytes)
{
    void *mapped = NULL;
    VENDOR_CALL(HostRegister, memory, bytes, REGISTER_PORTABLE_AND_MAPPED);
    VENDOR_CALL(HostGetDevicePointer, &mapped, memory, 0);
    return (struct pinned){memory, mapped, bytes};
}
