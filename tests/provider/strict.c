/* A stand-in libfabric.so.1 for providers that need hardware. It has the real library move the data over TCP, on eth0,
 * and presents that as a provider of mlx5_0 that refuses what the real one refuses. What the real one would do slowly
 * or unsafely ends the process.
 *
 *   STRICT_LIBRARY     the real library
 *   STRICT_PROVIDER    "verbs;ofi_rxm" or "efa"
 *   STRICT_RANKS       the least size of an address vector
 *   STRICT_MEMLOCK     the longest registration, in bytes
 *   STRICT_FAIL_SEND   the number of a send that fails */
#include "strict.h"

#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition, text) ((condition) ? (void)0 : violation(text))

enum { MAX_REGIONS = 4096, MAX_ADDRESSES = 64, EAGER_BYTES = 16 << 10 };

static struct {
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
    __typeof__(fi_version) *version;
    struct fi_info *info;
    struct fi_ops_fabric fabric_calls;
    struct fi_ops_domain domain_calls;
    struct fi_ops_mr mr_calls;
    struct fi_ops region_calls;
    struct fi_ops_av av_calls;
    struct fi_ops_tagged tagged_calls;
    struct fi_ops_rma rma_calls;
} real;

static struct region {
    struct fid_mr *handle; /* NULL once it is closed */
    const char *start;
    size_t bytes;
    uint64_t access;
} regions[MAX_REGIONS];

static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER; /* only against strict_count_readable() */
static size_t region_count, address_count, send_count;
static char addresses[MAX_ADDRESSES][16];
static bool is_efa, has_cache;
static uint32_t api_version;

static _Noreturn void violation(const char *text)
{
    fprintf(stderr, "strict provider: %s\n", text);
    abort();
}

static size_t setting(const char *name, size_t otherwise)
{
    const char *text = getenv(name);
    return text ? strtoul(text, NULL, 10) : otherwise;
}

__attribute__((constructor)) static void load(void)
{
    void *library = dlopen(getenv("STRICT_LIBRARY"), RTLD_NOW);
    REQUIRE(library, dlerror());
    *(void **)&real.getinfo = dlsym(library, "fi_getinfo");
    *(void **)&real.freeinfo = dlsym(library, "fi_freeinfo");
    *(void **)&real.dupinfo = dlsym(library, "fi_dupinfo");
    *(void **)&real.fabric = dlsym(library, "fi_fabric");
    *(void **)&real.strerror = dlsym(library, "fi_strerror");
    *(void **)&real.version = dlsym(library, "fi_version");
}

/* ---- Memory ---- */

static bool is_writable(const char *address)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps, "cannot read the mappings");
    bool may_write = false;
    for (char line[4096], *rest; fgets(line, sizeof line, maps);)
        if (strtoul(line, &rest, 16) <= (uintptr_t)address && (uintptr_t)address < strtoul(rest + 1, &rest, 16))
            may_write = rest[2] == 'w';
    fclose(maps);
    return may_write;
}

static int close_region(struct fid *fid)
{
    pthread_mutex_lock(&regions_lock);
    for (struct region *region = regions; region < regions + region_count; region++)
        if (region->handle == (struct fid_mr *)fid)
            region->handle = NULL;
    pthread_mutex_unlock(&regions_lock);
    return real.region_calls.close(fid);
}

/* Both providers let peers read what may be sent. The cache of verbs asks for every right. */
static int register_region(struct fid *domain, const void *start, size_t bytes, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **handle, void *context)
{
    static struct fi_ops calls;
    REQUIRE(!(access & FI_REMOTE_WRITE), "peers may write to a region");
    REQUIRE(region_count < MAX_REGIONS, "memory is registered again and again");
    if (bytes > setting("STRICT_MEMLOCK", SIZE_MAX))
        return -FI_ENOMEM;
    if ((has_cache || (access & (FI_RECV | FI_READ))) && !is_writable(start))
        return -FI_EFAULT;
    int result = real.mr_calls.reg(domain, start, bytes, access, offset, key, flags, handle, context);
    if (result != 0)
        return result;
    calls = real.region_calls = *(*handle)->fid.ops;
    calls.close = close_region;
    (*handle)->fid.ops = &calls;
    pthread_mutex_lock(&regions_lock);
    regions[region_count++] =
        (struct region){*handle, start, bytes, access | (has_cache || (access & FI_SEND) ? FI_REMOTE_READ : 0)};
    pthread_mutex_unlock(&regions_lock);
    return 0;
}

int strict_count_readable(const void *address, bool is_now)
{
    int count = 0;
    pthread_mutex_lock(&regions_lock);
    for (const struct region *region = regions; region < regions + region_count; region++)
        count += (region->access & FI_REMOTE_READ) && (uintptr_t)address - (uintptr_t)region->start < region->bytes &&
                 (!is_now || region->handle || has_cache);
    pthread_mutex_unlock(&regions_lock);
    return count;
}

static void check_descriptor(const void *descriptor, const char *buffer, size_t bytes, uint64_t access)
{
    for (const struct region *region = regions; region < regions + region_count; region++)
        if (region->handle && fi_mr_desc(region->handle) == descriptor && buffer >= region->start &&
            buffer + bytes <= region->start + region->bytes && (region->access & access) == access)
            return;
    violation("a buffer is not registered for its operation");
}

/* ---- Transfers ---- */

static bool is_to_fail(void)
{
    return ++send_count == setting("STRICT_FAIL_SEND", 0);
}

static ssize_t inject(struct fid_ep *ep, const void *buffer, size_t bytes, fi_addr_t to, uint64_t tag)
{
    return is_to_fail() ? -FI_EIO : real.tagged_calls.inject(ep, buffer, bytes, to, tag);
}

static ssize_t send_tagged(struct fid_ep *ep, const void *buffer, size_t bytes, void *descriptor, fi_addr_t to,
                           uint64_t tag, void *context)
{
    REQUIRE(bytes <= EAGER_BYTES, "EFA copies such a message, and RxM may crash on it");
    check_descriptor(descriptor, buffer, bytes, is_efa ? FI_SEND : 0);
    return is_to_fail() ? -FI_EIO : real.tagged_calls.send(ep, buffer, bytes, descriptor, to, tag, context);
}

static ssize_t receive_tagged(struct fid_ep *ep, void *buffer, size_t bytes, void *descriptor, fi_addr_t from,
                              uint64_t tag, uint64_t ignored, void *context)
{
    check_descriptor(descriptor, buffer, bytes, FI_RECV);
    return real.tagged_calls.recv(ep, buffer, bytes, descriptor, from, tag, ignored, context);
}

static ssize_t read_remote(struct fid_ep *ep, void *buffer, size_t bytes, void *descriptor, fi_addr_t from,
                           uint64_t address, uint64_t key, void *context)
{
    REQUIRE(!is_efa || api_version >= FI_VERSION(1, 18), "the first EFA cards only emulate reads for this version");
    check_descriptor(descriptor, buffer, bytes, FI_READ);
    return real.rma_calls.read(ep, buffer, bytes, descriptor, from, address, key, context);
}

static int insert_address(struct fid_av *av, const void *address, size_t count, fi_addr_t *entries, uint64_t flags,
                          void *context)
{
    REQUIRE(count == 1 && address_count < MAX_ADDRESSES, "too many addresses");
    for (size_t i = 0; i < address_count; i++)
        REQUIRE(memcmp(addresses[i], address, sizeof *addresses) != 0, "an address is inserted twice");
    memcpy(addresses[address_count++], address, sizeof *addresses);
    return real.av_calls.insert(av, address, count, entries, flags, context);
}

/* ---- Objects. A process has one of each at a time. ---- */

static int open_addresses(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **av, void *context)
{
    static struct fi_ops_av calls;
    REQUIRE(attributes->count >= setting("STRICT_RANKS", 0), "the address vector is not sized for the job");
    int result = real.domain_calls.av_open(domain, attributes, av, context);
    if (result != 0)
        return result;
    address_count = 0;
    calls = real.av_calls = *(*av)->ops;
    calls.insert = insert_address;
    (*av)->ops = &calls;
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
    static struct fi_ops_tagged tagged;
    static struct fi_ops_rma rma;
    (void)info;
    int result = real.domain_calls.endpoint(domain, real.info, ep, context);
    if (result != 0)
        return result;
    tagged = real.tagged_calls = *(*ep)->tagged;
    tagged.inject = inject;
    tagged.send = send_tagged;
    tagged.recv = receive_tagged;
    rma = real.rma_calls = *(*ep)->rma;
    rma.read = read_remote;
    (*ep)->tagged = &tagged;
    (*ep)->rma = &rma;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
    static struct fi_ops_domain calls;
    static struct fi_ops_mr mr;
    (void)info;
    int result = real.fabric_calls.domain(fabric, real.info, domain, context);
    if (result != 0)
        return result;
    calls = real.domain_calls = *(*domain)->ops;
    calls.av_open = open_addresses;
    calls.endpoint = open_endpoint;
    mr = real.mr_calls = *(*domain)->mr;
    mr.reg = register_region;
    (*domain)->ops = &calls;
    (*domain)->mr = &mr;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
    static struct fi_ops_fabric calls;
    REQUIRE(strcmp(attr->prov_name, "psm3") != 0, "psm3 is chosen over the card's own provider");
    int result =
        strcmp(attr->prov_name, "broken") == 0 ? -FI_ENODEV : real.fabric(real.info->fabric_attr, fabric, context);
    if (result != 0)
        return result;
    calls = real.fabric_calls = *(*fabric)->ops;
    calls.domain = open_domain;
    (*fabric)->ops = &calls;
    return 0;
}

/* ---- Offers ---- */

static void refuse_fork(void)
{
    violation("EFA aborts at a fork on this kernel without FI_EFA_FORK_SAFE");
}

/* The library reads these once. */
static void read_environment(void)
{
    enum { FORK_UNNEEDED = 2 };
    const char *provider = getenv("STRICT_PROVIDER");
    is_efa = provider && strcmp(provider, "efa") == 0;
    has_cache = !is_efa && setting("FI_MR_CACHE_MAX_COUNT", 1024);
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    int (*fork_status)(void);
    *(void **)&fork_status = verbs ? dlsym(verbs, "ibv_is_fork_initialized") : NULL;
    if (is_efa && fork_status && fork_status() != FORK_UNNEEDED && !setting("FI_EFA_FORK_SAFE", 0))
        pthread_atfork(refuse_fork, NULL, NULL);
}

static void replace(char **text, const char *with)
{
    free(*text);
    *text = strdup(with);
}

static struct fi_info *offer(const char *provider, struct fi_info *next)
{
    struct fi_info *info = real.dupinfo(real.info);
    replace(&info->fabric_attr->prov_name, provider);
    replace(&info->domain_attr->name, is_efa ? "mlx5_0-rdm" : "mlx5_0");
    info->domain_attr->mr_mode |= FI_MR_LOCAL;
    info->next = next;
    return info;
}

/* Before 1.18 the provider that survives a closed connection was called net. */
static bool is_usable(const struct fi_info *info)
{
    const char *provider = real.version() < FI_VERSION(1, 18) ? "net;ofi_rxm" : "tcp;ofi_rxm";
    return strcmp(info->fabric_attr->prov_name, provider) == 0 && strcmp(info->domain_attr->name, "eth0") == 0 &&
           info->addr_format == FI_SOCKADDR_IN;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **info)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_environment);
    api_version = version;
    struct fi_info *infos, *found;
    int result = real.getinfo(version < real.version() ? version : real.version(), node, service, flags, hints, &infos);
    if (result != 0)
        return result;
    for (found = infos; found && !is_usable(found);)
        found = found->next;
    REQUIRE(found, "the real library has no provider for eth0");
    real.freeinfo(real.info);
    real.info = real.dupinfo(found);
    real.freeinfo(infos);
    *info = offer("psm3", offer("broken", offer(is_efa ? "efa" : "verbs;ofi_rxm", NULL)));
    return 0;
}

void fi_freeinfo(struct fi_info *info)
{
    real.freeinfo(info);
}

struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    return real.dupinfo(info);
}

const char *fi_strerror(int errnum)
{
    return real.strerror(errnum);
}

uint32_t fi_version(void)
{
    return FI_VERSION(2, 6);
}
