/* Loading drivers, and finding and selecting their devices. */
#include "device/vendor.h"

#include "base/settings.h"
#include "link/link.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

static THREAD_LOCAL struct {
    uint8_t vendors; /* a bit for each that is in `saved` */
    uint8_t vendor;  /* with `index`, the selected device */
    int index;
    void *saved[TUTTI_VENDOR_COUNT - TUTTI_CUDA]; /* static TLS is scarce, so the host has no place here */
} selection;

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static struct driver {
    const struct vendor *vendor;
    void *_Atomic found;  /* its library, if the program has loaded that */
    atomic_bool is_tried; /* the fields below are constant once this is set */
    int count, version;
    char off_reason[256];
} drivers[] = {[TUTTI_CUDA] = {&cuda_vendor},
               [TUTTI_MUSA] = {&musa_vendor},
               [TUTTI_HIP] = {&hip_vendor},
               [TUTTI_ASCEND] = {&ascend_vendor}};

const char *tutti_vendor_name(tutti_vendor id)
{
    return (unsigned)id < TUTTI_VENDOR_COUNT ? settings_device_names[1 + id] : NULL;
}

/* Precedes every load of a driver and every call into one, any of which can block. */
static void use_vendor(tutti_vendor id)
{
    assert(!holds_engine_lock);
    vendor = drivers[id].vendor;
}

/* ---- Loading ---- */

/* Prefers a version that the program has loaded already. */
static void *find_library(tutti_vendor id, bool may_load)
{
    void *library = NULL;
    use_vendor(id);
    for (const char *const *name = vendor->libraries; *name && !library; name++)
        library = dlopen(*name, RTLD_LAZY | RTLD_NOLOAD);
    for (const char *const *name = vendor->libraries; *name && !library && may_load; name++)
        library = dlopen(*name, RTLD_LAZY);
    return library;
}

static void load(tutti_vendor id)
{
    struct driver *driver = &drivers[id];
    int wanted = TUTTI_HOST;
    void *library = NULL;
    if (settings_read_device(&wanted) != TUTTI_OK) {
        /* the last error says why */
    } else if (wanted >= 0 && wanted != (int)id) {
        fail(TUTTI_ERR_SETTING, "TUTTI_DEVICE is %s", tutti_vendor_name((tutti_vendor)wanted));
    } else if (!(library = find_library(id, true))) {
        fail(TUTTI_ERR_DEVICE, "%s", dlerror());
    } else {
        driver->version = vendor->version ? vendor->version(library) : 0;
        int count = vendor->open(library);
        if (device_leave() == TUTTI_OK && !(driver->count = count < MAX_DEVICES ? count : MAX_DEVICES))
            fail(TUTTI_ERR_DEVICE, "the driver shows no device");
    }
    if (!driver->count)
        text_append(driver->off_reason, sizeof driver->off_reason, "%s", tutti_last_error());
}

static const struct driver *driver_of(tutti_vendor id)
{
    if (!load_acquire(&drivers[id].is_tried)) { /* pairs with the store below */
        pthread_mutex_lock(&loading);
        if (!drivers[id].is_tried)
            load(id);
        store_release(&drivers[id].is_tried, true);
        pthread_mutex_unlock(&loading);
    }
    return &drivers[id];
}

int tutti_device_count(tutti_vendor id)
{
    if (!tutti_vendor_name(id))
        return fail(TUTTI_ERR_ARGUMENT, "vendor %d is not one of Tutti's", (int)id), 0;
    if (id == TUTTI_HOST)
        return 1;
    const struct driver *driver = driver_of(id);
    if (!driver->count)
        fail(TUTTI_ERR_DEVICE, "%s is off: %s", tutti_vendor_name(id), driver->off_reason);
    return driver->count;
}

tutti_status device_check(tutti_device device)
{
    int count = tutti_device_count(device.vendor);
    if (!count)
        return tutti_vendor_name(device.vendor) ? TUTTI_ERR_DEVICE : TUTTI_ERR_ARGUMENT;
    if (device.vendor != TUTTI_HOST && (device.index < 0 || device.index >= count))
        return fail(TUTTI_ERR_ARGUMENT, "device is %s:%d, but the devices are 0 to %d",
                    tutti_vendor_name(device.vendor), device.index, count - 1);
    return TUTTI_OK;
}

bool device_has_one_queue(tutti_device device)
{
    char queues[TUTTI_SETTING_BYTES];
    return device.vendor == TUTTI_CUDA && variable_read("CUDA_DEVICE_MAX_CONNECTIONS", queues) &&
           strcmp(queues, "1") == 0;
}

/* ---- Selecting ---- */

void device_select(tutti_device device)
{
    if (selection.vendor == device.vendor && selection.index == device.index)
        return;
    use_vendor(device.vendor);
    if (!(selection.vendors >> device.vendor & 1))
        selection.saved[device.vendor - TUTTI_CUDA] = vendor->save();
    selection.vendors |= 1U << device.vendor;
    selection.vendor = device.vendor;
    selection.index = device.index;
    vendor->select(device.index);
}

tutti_status device_leave(void)
{
    for (; selection.vendors; selection.vendors &= selection.vendors - 1) {
        tutti_vendor id = __builtin_ctz(selection.vendors);
        use_vendor(id);
        vendor->restore(selection.saved[id - TUTTI_CUDA]);
    }
    tutti_status status = vendor_status;
    selection.vendor = TUTTI_HOST;
    vendor_status = TUTTI_OK;
    return status;
}

tutti_device tutti_device_current(tutti_vendor id)
{
    if (id == TUTTI_HOST || !tutti_device_count(id))
        return (tutti_device){TUTTI_HOST};
    use_vendor(id);
    int index = vendor->current();
    return device_leave() == TUTTI_OK ? (tutti_device){id, index} : (tutti_device){TUTTI_HOST};
}

/* ---- Whose memory it is ---- */

static int count_loads(struct dl_phdr_info *object, size_t size, void *loads)
{
    (void)size;
    *(unsigned long long *)loads = object->dlpi_adds;
    return 1;
}

/* Finds the drivers that the program has loaded since the last time. */
static void find_loaded_drivers(void)
{
    static atomic_ullong seen_loads;
    unsigned long long loads = 0;
    dl_iterate_phdr(count_loads, &loads);
    if (loads == load_acquire(&seen_loads)) /* pairs with the store below */
        return;
    for (tutti_vendor id = TUTTI_CUDA; id < TUTTI_VENDOR_COUNT; id++)
        if (!drivers[id].is_tried && !drivers[id].found)
            drivers[id].found = find_library(id, false);
    store_release(&seen_loads, loads);
}

/* Initializing a driver here would freeze CUDA_VISIBLE_DEVICES, and keep the program's forked children off the GPU. */
static bool is_in_use(tutti_vendor id)
{
    void *library = drivers[id].found;
    if (drivers[id].is_tried || !library)
        return drivers[id].is_tried;
    use_vendor(id);
    return !vendor->is_started || vendor->is_started(library);
}

tutti_device tutti_device_of(const void *address)
{
    find_loaded_drivers();
    for (tutti_vendor id = TUTTI_CUDA; address && id < TUTTI_VENDOR_COUNT; id++) {
        if (!is_in_use(id) || !driver_of(id)->count)
            continue;
        use_vendor(id);
        struct pointer_info found = vendor->locate(address);
        if (found.kind == MEMORY_DEVICE)
            return (tutti_device){id, found.index};
    }
    return (tutti_device){TUTTI_HOST};
}

int tutti_device_is_possible(void)
{
    static const char *const nodes[] = {"/dev/nvidiactl", "/dev/dxg", "/dev/mtgpu.0", "/dev/kfd",
                                        "/dev/davinci_manager"};
    int wanted = TUTTI_HOST;
    if (settings_read_device(&wanted) != TUTTI_OK || wanted == TUTTI_HOST)
        return false;
    bool is_possible = wanted > TUTTI_HOST;
    find_loaded_drivers();
    for (tutti_vendor id = TUTTI_CUDA; id < TUTTI_VENDOR_COUNT; id++)
        is_possible |= drivers[id].found || (drivers[id].is_tried && drivers[id].count);
    for (size_t i = 0; i < COUNT_OF(nodes); i++)
        is_possible |= access(nodes[i], F_OK) == 0;
    return is_possible;
}

/* ---- For the choice of NICs ---- */

/* Without an address, the NICs are still ranked by the process's cores. So a failure here fails nothing. */
static void report(struct engine *engine, tutti_device device, bool is_attached)
{
    char address[PCI_ADDRESS_BYTES] = "";
    use_vendor(device.vendor);
    if (vendor->pci_address)
        vendor->pci_address(device.index, address, sizeof address - 1);
    if (device_leave() != TUTTI_OK || !*address)
        return;
    engine_lock(engine);
    links_add_gpu(engine, address, is_attached);
    engine_unlock(engine);
}

void devices_report_attached(struct engine *engine, tutti_device device)
{
    if (device.vendor != TUTTI_HOST)
        report(engine, device, true);
}

/* A vendor without is_started() is left out. Asking its runtime would start it, and would give device 0 to a thread
 * that has set none. The others' save() returns NULL for such a thread. */
void devices_report_current(struct engine *engine)
{
    find_loaded_drivers();
    for (tutti_vendor id = TUTTI_CUDA; id < TUTTI_VENDOR_COUNT; id++) {
        if (!drivers[id].vendor->is_started || !is_in_use(id) || !driver_of(id)->count)
            continue;
        use_vendor(id);
        void *context = vendor->save();
        vendor->restore(context);
        tutti_device device = context ? tutti_device_current(id) : (tutti_device){TUTTI_HOST};
        if (device.vendor != TUTTI_HOST)
            report(engine, device, false);
    }
}

/* ---- For `tutti info` ---- */

static void describe_versions(tutti_vendor id, fact_visitor *visit, void *context)
{
    visit(&(tutti_fact){"devices", TEXT("%s driver", tutti_vendor_name(id)),
                        TEXT("%d.%d", drivers[id].version / 1000, drivers[id].version % 1000 / 10), ""},
          context);
    if (drivers[id].vendor->toolkit)
        visit(&(tutti_fact){"devices", TEXT("%s toolkit", tutti_vendor_name(id)), drivers[id].vendor->toolkit,
                            "which built the kernels"},
              context);
}

void devices_describe(fact_visitor *visit, void *context)
{
    for (tutti_vendor id = TUTTI_CUDA; id < TUTTI_VENDOR_COUNT; id++) {
        const struct driver *driver = driver_of(id);
        const char *how = driver->vendor->launch ? ""
                          : id == TUTTI_CUDA     ? "forwards through the host, as Tutti was built without nvcc"
                                                 : "forwards through the host";
        visit(&(tutti_fact){"devices", tutti_vendor_name(id), driver->count ? "on" : "off",
                            driver->count ? how : driver->off_reason},
              context);
        if (driver->version)
            describe_versions(id, visit, context);
        for (int index = 0; index < driver->count; index++) {
            char model[128] = "";
            use_vendor(id);
            vendor->name_device(index, model, sizeof model - 1);
            text_sanitize(model);
            visit(&(tutti_fact){"devices", TEXT("%s:%d", tutti_vendor_name(id), index), model,
                                device_leave() == TUTTI_OK ? "" : tutti_last_error()},
                  context);
        }
    }
}
