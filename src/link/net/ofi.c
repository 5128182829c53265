/* The libfabric driver. A NIC is a reliable datagram endpoint. Nearly all of libfabric's calls are inline and go
 * through tables in its objects, so few need dlsym().
 *
 * The RxM layer, which verbs needs, frees a connection before it handles that connection's last completions
 * (rxm_close_conn). It then crashes on any long message, whose protocol replies on the connection, and on any receive
 * buffer that returns to it. So RxM gets only short messages and RMA reads, and shares its buffers among connections.
 *
 * EFA gets reads too: it would copy a message of under 1 MiB, which is all of them, at both ends.
 *
 * The tcp and net providers' own endpoints save a message that no receive awaits, and free it twice if its connection
 * ends while it is partly read (xnet_complete_rx). The variable that stops this is read once for the whole process, and
 * an MPI beside Tutti would hang without saved messages. So those providers go under RxM, where they save none. */
#include "link/net/environment.h"
#include "link/net/region.h"

#if __has_include(<rdma/fabric.h>)

#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CALLS(X) X(getinfo) X(freeinfo) X(dupinfo) X(fabric) X(strerror) X(version)
#define DECLARE(name) __typeof__(fi_##name) *(name);
#define LOAD(name) &&(*(void **)&fi.name = dlsym(library, "fi_" #name))

_Static_assert(offsetof(struct operation, scratch) == 0 && sizeof(struct fi_context2) == sizeof(void *[8]),
               "an operation is its own context");

static struct {
    CALLS(DECLARE)
    char name[32];
    uint64_t keys; /* the last registration key that was requested */
} fi;

enum { ADDRESS_BYTES = 256 };

struct nic_state {
    struct fi_info *infos, *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    char address[ADDRESS_BYTES];
    void *known_addresses; /* a tree of them, by tsearch() */
};

/* An address that is in the address vector. */
struct known_address {
    _Alignas(16) char bytes[ADDRESS_BYTES];
    fi_addr_t entry;
};

/* Before Linux 5.12, a fork could leave the NIC writing to the child's copy of a registered page. ibv_fork_init()
 * prevents that, but slows each registration, and must precede the process's first. Returns whether it is needed. */
static bool prepare_for_forks(void)
{
    enum { FORK_UNNEEDED = 2 }; /* of enum ibv_fork_status */
    static void *verbs;
    static bool is_needed;
    if (verbs || !(verbs = dlopen("libibverbs.so.1", RTLD_NOW)))
        return is_needed;
    int (*status)(void), (*initialize)(void);
    *(void **)&status = dlsym(verbs, "ibv_is_fork_initialized");
    *(void **)&initialize = dlsym(verbs, "ibv_fork_init");
    is_needed = !status || status() != FORK_UNNEEDED;
    if (is_needed && initialize && initialize() != 0)
        log_line(LOG_WARN, "another library has registered memory for RDMA already, so on this kernel a fork() may "
                           "corrupt transfers; set RDMAV_FORK_SAFE=1");
    return is_needed;
}

static const char *load(void)
{
    void *library = *fi.name ? NULL : dlopen("libfabric.so.1", RTLD_NOW);
    if (library CALLS(LOAD))
        snprintf(fi.name, sizeof fi.name, "libfabric %u.%u", FI_MAJOR(fi.version()), FI_MINOR(fi.version()));
    if (!*fi.name)
        last_error_set("%s", dlerror());
    return *fi.name ? fi.name : NULL;
}

static bool succeeds(const char *call, int result)
{
    if (result != 0)
        last_error_set("%s gave \"%s\"", call, fi.strerror(-result));
    return result == 0;
}

/* It asks for no ordering, since the channel reorders frames itself. The first EFA cards do RDMA reads only for a
 * caller of version 1.18 or later. */
static bool get_infos(uint64_t capabilities, struct fi_info **infos)
{
    struct fi_info *hints = fi.dupinfo(NULL);
    if (!hints)
        return succeeds("fi_allocinfo", -FI_ENOMEM);
    hints->caps = capabilities;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->ep_attr->max_msg_size = MAX_FRAME_PAYLOAD;
    hints->ep_attr->mem_tag_format = ((uint64_t)1 << NIC_TAG_BITS) - 1;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->control_progress = hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    uint32_t version = fi.version() < FI_VERSION(1, 18) ? FI_VERSION(1, 9) : FI_VERSION(1, 18);
    int result = fi.getinfo(version, NULL, NULL, 0, hints, infos);
    fi.freeinfo(hints);
    return result == -FI_ENODATA || succeeds("fi_getinfo", result);
}

/* A domain has its device's name, to which EFA adds "-rdm". The verbs provider has an fi_info for each address. */
static bool is_on(const struct fi_info *info, const struct adapter *adapter)
{
    const char *domain = info->domain_attr->name;
    size_t length = strlen(adapter->device);
    if (!domain || strncmp(domain, adapter->device, length) != 0 ||
        (domain[length] && strcmp(domain + length, "-rdm") != 0))
        return false;
    if (info->addr_format != FI_SOCKADDR_IN && info->addr_format != FI_SOCKADDR_IN6)
        return info->addr_format != FI_SOCKADDR_IB || IN6_IS_ADDR_UNSPECIFIED(&adapter->ip);
    struct in6_addr ip = info->src_addr ? address_from_socket(info->src_addr) : in6addr_any;
    return IN6_IS_ADDR_UNSPECIFIED(&adapter->ip) ? !IN6_IS_ADDR_LINKLOCAL(&ip) : IN6_ARE_ADDR_EQUAL(&ip, &adapter->ip);
}

static bool open_queue(struct nic *nic, struct nic_state *own)
{
    struct fi_cq_attr queue = {.size = own->info->tx_attr->size + own->info->rx_attr->size,
                               .format = FI_CQ_FORMAT_MSG,
                               .wait_obj = FI_WAIT_FD};
    nic->fd = -1;
    bool can_sleep = strcmp(nic->provider, "net") != 0; /* whose fi_trywait() leaves the descriptor readable */
    if (can_sleep && fi_cq_open(own->domain, &queue, &own->cq, NULL) == 0) {
        fi_control(&own->cq->fid, FI_GETWAIT, &nic->fd);
        return true;
    }
    queue.wait_obj = FI_WAIT_NONE;
    return succeeds("fi_cq_open", fi_cq_open(own->domain, &queue, &own->cq, NULL));
}

static struct fi_info *find_provider(struct fi_info *info, const struct adapter *adapter, const char *provider)
{
    while (info && !(is_on(info, adapter) && (!provider || strcmp(info->fabric_attr->prov_name, provider) == 0)))
        info = info->next;
    return info;
}

/* Of the providers over TCP, only a safe one will do. Before 1.18, tcp crashes if a connection is closed in the middle
 * of a read, which tcpx_ep_flush_all_queues() completes twice. Its successor was then called net. */
static struct fi_info *find_over_tcp(struct fi_info *infos, const struct adapter *adapter)
{
    bool is_old = fi.version() < FI_VERSION(1, 18);
    const struct {
        const char *provider;
        const char *variable, *value; /* a setting that it needs, to be safe or to show that the user insists */
    } over_tcp[] = {{"net", "FI_NET_MAX_SAVED", "0"},
                    {"tcp", "FI_TCP_MAX_SAVED", "0"},
                    {"net;ofi_rxm"},
                    {"tcp;ofi_rxm", is_old ? "FI_PROVIDER" : NULL, "tcp;ofi_rxm"}};
    struct fi_info *best = find_provider(infos, adapter, NULL);
    for (size_t i = 0; i < COUNT_OF(over_tcp); i++) {
        struct fi_info *info = find_provider(infos, adapter, over_tcp[i].provider);
        const char *name = over_tcp[i].variable, *value = name ? getenv(name) : NULL;
        if (info && (!name || (value && strcmp(value, over_tcp[i].value) == 0)))
            return info;
        if (info) {
            last_error_set("its provider %s can crash, so it is used only if %s is %s", over_tcp[i].provider, name,
                           over_tcp[i].value);
            best = NULL;
        }
    }
    return best;
}

/* Closing the endpoint is the only way to stop a send, or a receive that has begun. */
static void halt(struct nic *nic)
{
    struct nic_state *own = nic->state;
    if (own && own->ep)
        fi_close(&own->ep->fid);
}

static void close_nic(struct nic *nic)
{
    struct nic_state *own = nic->state;
    if (!own)
        return;
    void *objects[] = {own->cq, own->av, own->domain, own->fabric}; /* each starts with its fid */
    for (size_t i = 0; i < COUNT_OF(objects); i++)
        if (objects[i])
            fi_close(objects[i]);
    tdestroy(own->known_addresses, free);
    fi.freeinfo(own->infos);
    free(own);
    nic->state = NULL;
}

static void note_no_provider(void)
{
    const char *chosen = getenv("FI_PROVIDER");
    last_error_set("no provider has reliable tagged endpoints at its address%s%.64s",
                   chosen ? ", where FI_PROVIDER is " : "", chosen ? chosen : "");
}

static bool is_rxm(const struct nic *nic)
{
    return strstr(nic->provider, "ofi_rxm");
}

/* Opens nic.provider. */
static bool open_endpoint(struct nic *nic)
{
    struct nic_state *own = nic->state = calloc(1, sizeof *own);
    if (!own)
        return succeeds("calloc", -FI_ENOMEM);
    nic->reads_payloads = is_rxm(nic) || strcmp(nic->provider, "efa") == 0;
    uint64_t reads = nic->reads_payloads ? FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_REMOTE_READ : 0;
    if (!get_infos(FI_TAGGED | reads, &own->infos))
        return false;
    if (!(own->info = find_provider(own->infos, &nic->adapter, nic->provider))) {
        note_no_provider();
        return false;
    }
    const struct fi_link_attr *link = own->info->nic ? own->info->nic->link_attr : NULL;
    if (!nic->rate && link && nic->adapter.is_rdma) /* a container may hide the interface that has it */
        nic->rate = (double)link->speed / 8;
    nic->must_register = own->info->domain_attr->mr_mode & FI_MR_LOCAL;
    nic->address = own->address;
    nic->address_bytes = sizeof own->address;
    struct fi_av_attr addresses = {.count = (size_t)nic->job_size};
    return succeeds("fi_fabric", fi.fabric(own->info->fabric_attr, &own->fabric, NULL)) &&
           succeeds("fi_domain", fi_domain(own->fabric, own->info, &own->domain, NULL)) &&
           succeeds("fi_av_open", fi_av_open(own->domain, &addresses, &own->av, NULL)) && open_queue(nic, own) &&
           succeeds("fi_endpoint", fi_endpoint(own->domain, own->info, &own->ep, NULL)) &&
           succeeds("fi_ep_bind", fi_ep_bind(own->ep, &own->av->fid, 0)) &&
           succeeds("fi_ep_bind", fi_ep_bind(own->ep, &own->cq->fid, FI_TRANSMIT | FI_RECV)) &&
           succeeds("fi_enable", fi_enable(own->ep)) &&
           succeeds("fi_getname", fi_getname(&own->ep->fid, own->address, &nic->address_bytes));
}

static bool try_offer(struct nic *nic, const struct fi_info *offer)
{
    snprintf(nic->provider, sizeof nic->provider, "%s", offer->fabric_attr->prov_name);
    if (open_endpoint(nic))
        return true;
    if (nic->adapter.is_rdma)
        log_line(LOG_INFO, "the provider %s cannot use %s: %s", nic->provider, nic->adapter.name, tutti_last_error());
    halt(nic);
    close_nic(nic);
    return false;
}

/* psm3 offers itself first on any maker's card, where it sends datagrams and copies them. So does RxD. */
static bool is_last_resort(const struct fi_info *offer)
{
    return strcmp(offer->fabric_attr->prov_name, "psm3") == 0 || strstr(offer->fabric_attr->prov_name, "ofi_rxd");
}

/* Tries each provider once, in libfabric's order but for the last resorts. */
static bool try_offers(struct nic *nic, struct fi_info *offers)
{
    note_no_provider();
    if (!nic->adapter.is_rdma) {
        const struct fi_info *offer = find_over_tcp(offers, &nic->adapter);
        return offer && try_offer(nic, offer);
    }
    for (int last = 0; last <= 1; last++)
        for (const struct fi_info *offer = offers; offer; offer = offer->next)
            if (is_last_resort(offer) == last &&
                offer == find_provider(offers, &nic->adapter, offer->fabric_attr->prov_name) && try_offer(nic, offer))
                return true;
    return false;
}

/* A NIC that opens again keeps its provider, by which its peers have paired it. */
static bool choose_and_open(struct nic *nic)
{
    if (*nic->provider)
        return open_endpoint(nic);
    struct fi_info *offers = NULL;
    bool is_open = get_infos(FI_TAGGED, &offers) && try_offers(nic, offers);
    fi.freeinfo(offers);
    return is_open;
}

/* These settings have no other interface. RxM reads the first in each fi_getinfo(), fi_domain() and fi_endpoint(), so
 * another user of libfabric keeps its own choice. The rest are read once, in the process's first fi_getinfo(). */
static bool open_nic(struct nic *nic)
{
    enum { DEFAULT_UNIVERSE = 1024, MAX_UNIVERSE = 16384 }; /* RxM's completion queue has 128 entries for each */
    static struct variable shared_buffers = {"FI_OFI_RXM_USE_SRX"}, cache = {"FI_MR_CACHE_MAX_COUNT"},
                           universe = {"FI_UNIVERSE_SIZE"}, fork_safe = {"FI_EFA_FORK_SAFE"};
    bool has_memory = variable_set(&shared_buffers, 1);
    /* The verbs provider's cache lets peers write to all that it holds, and so refuses read-only memory. */
    if (strstr(nic->adapter.folder, "/infiniband/"))
        has_memory &= variable_suggest(&cache, 0);
    if (nic->job_size > DEFAULT_UNIVERSE)
        has_memory &= variable_suggest(&universe, nic->job_size < MAX_UNIVERSE ? nic->job_size : MAX_UNIVERSE);
    /* EFA would use huge pages, which ibv_fork_init() does not protect. It aborts if it is asked for both. */
    if (nic->adapter.is_rdma && prepare_for_forks() && !getenv("FI_EFA_USE_HUGE_PAGE"))
        has_memory &= variable_suggest(&fork_safe, 1);
    bool is_open = has_memory ? choose_and_open(nic) : succeeds("putenv", -FI_ENOMEM);
    struct variable *all[] = {&fork_safe, &universe, &cache, &shared_buffers};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        variable_restore(all[i]);
    return is_open;
}

static int compare_addresses(const void *left, const void *right)
{
    return memcmp(left, right, ADDRESS_BYTES);
}

/* An address may be inserted only once. None is ever removed, since what that does to operations under way is
 * undefined. The provider reads as many bytes as its own address has, so the rest are zero. */
static bool connect_to(struct nic *nic, const void *address, size_t bytes, void **remote)
{
    struct nic_state *own = nic->state;
    struct known_address *fresh = calloc(1, sizeof *fresh), **known = NULL;
    if (fresh) {
        memcpy(fresh->bytes, address, min_size(bytes, sizeof fresh->bytes - 1));
        known = tsearch(fresh, &own->known_addresses, compare_addresses);
    }
    int inserted = !known            ? -FI_ENOMEM
                   : *known != fresh ? 1
                                     : fi_av_insert(own->av, fresh->bytes, 1, &fresh->entry, 0, NULL);
    if (inserted != 1) {
        if (known)
            tdelete(fresh, &own->known_addresses, compare_addresses);
        free(fresh);
        return succeeds("fi_av_insert", inserted ? inserted : -FI_EADDRNOTAVAIL);
    }
    *remote = (void *)(uintptr_t)(*known)->entry;
    if (*known != fresh)
        free(fresh);
    return true;
}

static bool is_read(const struct operation *operation)
{
    return operation->nic->reads_payloads && operation->kind != BUFFER_SLOT && !operation->is_send;
}

static bool post(struct operation *operation)
{
    struct nic_state *own = operation->nic->state;
    void *buffer = operation->buffer;
    void *descriptor = operation->registration ? fi_mr_desc(operation->registration->handle) : NULL;
    fi_addr_t to = (uintptr_t)operation->remote;
    bool is_injected = operation->is_send && operation->bytes <= own->info->tx_attr->inject_size;
    ssize_t result;
    if (is_injected) /* it is copied, and has no completion */
        result = fi_tinject(own->ep, buffer, operation->bytes, to, operation->tag);
    else if (operation->is_send)
        result = fi_tsend(own->ep, buffer, operation->bytes, descriptor, to, operation->tag, operation);
    else if (is_read(operation))
        result = fi_read(own->ep, buffer, operation->bytes, descriptor, to, operation->remote_buffer.address,
                         operation->remote_buffer.key, operation);
    else
        result = fi_trecv(own->ep, buffer, operation->bytes, descriptor, FI_ADDR_UNSPEC, operation->tag, 0, operation);
    if (result == -FI_EAGAIN) /* a queue is full, or a connection is being made */
        return false;
    if (result != 0 || is_injected)
        operation_complete(operation, result ? fi.strerror((int)-result) : NULL);
    return true;
}

static void cancel(struct operation *receive)
{
    fi_cancel(&receive->nic->state->ep->fid, receive);
}

/* An error's context may be NULL, an operation of the provider's own, or one that has failed already. */
static void read_error(struct nic *nic)
{
    struct {
        struct fi_cq_err_entry entry;
        uint64_t added_later[8]; /* a newer library writes a longer entry */
    } error = {0};
    if (fi_cq_readerr(nic->state->cq, &error.entry, 0) != 1)
        return;
    list_for_each(struct operation, operation, &nic->posted, in_nic)
        if (operation == error.entry.op_context)
            operation_complete(operation, fi.strerror(abs(error.entry.err)));
}

static void progress(struct nic *nic)
{
    struct fi_cq_msg_entry entries[128];
    ssize_t count = fi_cq_read(nic->state->cq, entries, COUNT_OF(entries));
    if (count == -FI_EAVAIL)
        read_error(nic);
    for (ssize_t i = 0; i < count; i++) {
        struct operation *operation = entries[i].op_context;
        if (!operation->is_send && !is_read(operation))
            operation->bytes = entries[i].len;
        operation_complete(operation, NULL);
    }
}

static bool arm(struct nic *nic)
{
    return fi_trywait(nic->state->fabric, &(struct fid *){&nic->state->cq->fid}, 1) != -FI_EAGAIN;
}

/* Peers may read only what is sent from, and may write nothing. RxM would take FI_SEND to imply FI_REMOTE_READ, and
 * needs no flag to send a slot. */
static uint64_t access_flags(const struct nic *nic, unsigned access)
{
    if (access & ACCESS_SLOT)
        return is_rxm(nic) ? FI_RECV : FI_SEND | FI_RECV;
    uint64_t source = nic->reads_payloads ? FI_REMOTE_READ : FI_SEND,
             target = nic->reads_payloads ? FI_RECV | FI_READ : FI_RECV;
    return (access & ACCESS_SEND ? source : 0) | (access & ACCESS_RECEIVE ? target : 0);
}

static void *register_memory(struct nic *nic, void *buffer, size_t bytes, unsigned access)
{
    struct nic_state *own = nic->state;
    struct fid_mr *region;
    if (!nic->must_register && (own->info->domain_attr->mr_mode & FI_MR_ENDPOINT))
        return NULL; /* an endpoint cannot be closed while a region is bound to it */
    uint64_t key = nic->reads_payloads ? random_word() : ++fi.keys; /* whoever knows it may read the buffer */
    if (fi_mr_reg(own->domain, buffer, bytes, access_flags(nic, access), 0, key, 0, &region, NULL) != 0)
        return NULL;
    if ((own->info->domain_attr->mr_mode & FI_MR_ENDPOINT) &&
        (fi_mr_bind(region, &own->ep->fid, 0) != 0 || fi_mr_enable(region) != 0)) {
        fi_close(&region->fid);
        return NULL;
    }
    return region;
}

static void deregister_memory(struct nic *nic, void *handle)
{
    (void)nic;
    fi_close(handle);
}

static struct remote_buffer describe_buffer(const struct operation *exposed)
{
    const char *origin =
        exposed->nic->state->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? NULL : exposed->registration->start;
    return (struct remote_buffer){(uintptr_t)exposed->buffer - (uintptr_t)origin,
                                  fi_mr_key(exposed->registration->handle)};
}

const struct driver ofi_driver = {.name = "ofi",
                                  .transport = TRANSPORT_OFI,
                                  .load = load,
                                  .open = open_nic,
                                  .halt = halt,
                                  .close = close_nic,
                                  .connect = connect_to,
                                  .post = post,
                                  .cancel = cancel,
                                  .progress = progress,
                                  .arm = arm,
                                  .register_memory = register_memory,
                                  .deregister_memory = deregister_memory,
                                  .describe_buffer = describe_buffer};

#else

const struct driver ofi_driver = {"ofi", TRANSPORT_OFI, .missing = "Tutti was built without libfabric's headers"};

#endif
