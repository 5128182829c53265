/* The libfabric driver. A NIC is a reliable datagram endpoint. Nearly all of libfabric's calls are inline and go
 * through tables in its objects, so few need dlsym().
 *
 * The RxM layer, which verbs needs, frees a connection before it handles that connection's last completions
 * (rxm_close_conn). It then crashes on any long message, whose protocol replies on the connection, and on any receive
 * buffer that returns to it. So RxM gets only short messages and RMA reads, and shares its buffers among connections.
 *
 * The tcp and net providers' own endpoints save a message that no receive awaits, and free it twice if its connection
 * ends while it is partly read (xnet_complete_rx). The variable that stops this is read once for the whole process, and
 * an MPI beside Tutti would hang without saved messages. So those providers go under RxM, where they save none. */
#include "link/net/nic.h"

#if __has_include(<rdma/fabric.h>)

#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

struct nic_state {
    struct fi_info *infos, *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    char address[256];
};

static char shared_buffers[] = "FI_OFI_RXM_USE_SRX=1";
static const char shared_buffers_name[] = "FI_OFI_RXM_USE_SRX";

/* Replaces putenv(), which could free `environ` while another thread's getenv() reads it. */
static bool append_variable(char *assignment)
{
    static char **variables;
    static size_t room;
    size_t count = 0;
    while (environ && environ[count])
        count++;
    if (!variables || environ != variables || count == room) {
        if (!(variables = calloc((room = count + 1) + 1, sizeof *variables)))
            return false;
        for (size_t i = 0; i < count; i++)
            variables[i] = environ[i];
    }
    /* Both stores pair with the dependent loads in getenv(). */
    __atomic_store_n(&variables[count], assignment, __ATOMIC_RELEASE);
    __atomic_store_n(&environ, variables, __ATOMIC_RELEASE);
    return true;
}

/* Before Linux 5.12, a fork could leave the NIC writing to the child's copy of a registered page. ibv_fork_init()
 * prevents that, but slows each registration, and must precede the process's first. */
static void prepare_for_forks(void)
{
    enum { FORK_UNNEEDED = 2 }; /* of enum ibv_fork_status */
    static void *verbs;
    if (verbs || !(verbs = dlopen("libibverbs.so.1", RTLD_NOW)))
        return;
    int (*status)(void), (*initialize)(void);
    *(void **)&status = dlsym(verbs, "ibv_is_fork_initialized");
    *(void **)&initialize = dlsym(verbs, "ibv_fork_init");
    if ((!status || status() != FORK_UNNEEDED) && initialize && initialize() != 0)
        log_line(LOG_WARN, "another library has registered memory for RDMA already, so on this kernel a fork() may "
                           "corrupt transfers; set RDMAV_FORK_SAFE=1");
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

/* It asks for no ordering, since the channel reorders frames itself. */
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
    int result = fi.getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, infos);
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

/* fi_getinfo() lists the best provider first, but among those over TCP only a safe one will do. Before 1.18, tcp
 * crashes if a connection is closed in the middle of a read, which tcpx_ep_flush_all_queues() completes twice. Its
 * successor was then called net. */
static struct fi_info *find_best(struct fi_info *infos, const struct adapter *adapter)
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
    const char *chosen = getenv("FI_PROVIDER");
    last_error_set("no provider has reliable tagged endpoints at its address%s%.64s",
                   chosen ? ", where FI_PROVIDER is " : "", chosen ? chosen : "");
    for (size_t i = 0; i < COUNT_OF(over_tcp) && !adapter->is_rdma; i++) {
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

static bool choose_info(struct nic *nic, uint64_t capabilities)
{
    struct nic_state *own = nic->state;
    fi.freeinfo(own->infos);
    own->infos = NULL;
    if (!get_infos(capabilities, &own->infos) || !(own->info = find_best(own->infos, &nic->adapter)))
        return false;
    snprintf(nic->provider, sizeof nic->provider, "%s", own->info->fabric_attr->prov_name);
    return true;
}

static bool open_endpoint(struct nic *nic)
{
    struct nic_state *own = nic->state = calloc(1, sizeof *own);
    if (!own)
        return succeeds("calloc", -FI_ENOMEM);
    if (!nic->reads_payloads) { /* it is known already if the NIC is being reopened */
        if (!choose_info(nic, FI_TAGGED))
            return false;
        nic->reads_payloads = strstr(nic->provider, "ofi_rxm");
    }
    if (nic->reads_payloads && !choose_info(nic, FI_TAGGED | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_REMOTE_READ))
        return false;
    nic->must_register = own->info->domain_attr->mr_mode & FI_MR_LOCAL;
    nic->address = own->address;
    nic->address_bytes = sizeof own->address;
    return succeeds("fi_fabric", fi.fabric(own->info->fabric_attr, &own->fabric, NULL)) &&
           succeeds("fi_domain", fi_domain(own->fabric, own->info, &own->domain, NULL)) &&
           succeeds("fi_av_open", fi_av_open(own->domain, &(struct fi_av_attr){0}, &own->av, NULL)) &&
           open_queue(nic, own) && succeeds("fi_endpoint", fi_endpoint(own->domain, own->info, &own->ep, NULL)) &&
           succeeds("fi_ep_bind", fi_ep_bind(own->ep, &own->av->fid, 0)) &&
           succeeds("fi_ep_bind", fi_ep_bind(own->ep, &own->cq->fid, FI_TRANSMIT | FI_RECV)) &&
           succeeds("fi_enable", fi_enable(own->ep)) &&
           succeeds("fi_getname", fi_getname(&own->ep->fid, own->address, &nic->address_bytes));
}

/* Only FI_OFI_RXM_USE_SRX makes RxM share its buffers. RxM reads it in each fi_getinfo(), fi_domain() and
 * fi_endpoint(), so it is set only while a NIC opens, and another user of libfabric keeps its own choice. */
static bool open_nic(struct nic *nic)
{
    if (nic->adapter.is_rdma)
        prepare_for_forks();
    const char *theirs = getenv(shared_buffers_name);
    if (theirs ? putenv(shared_buffers) != 0 : !append_variable(shared_buffers))
        return succeeds("putenv", -FI_ENOMEM);
    bool is_open = open_endpoint(nic);
    if (theirs) /* neither call reallocates `environ` */
        setenv(shared_buffers_name, theirs, true);
    else
        unsetenv(shared_buffers_name);
    return is_open;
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
    fi.freeinfo(own->infos);
    free(own);
}

/* No address is ever removed, since what that does to operations under way is undefined. */
static bool connect_to(struct nic *nic, const void *address, size_t bytes, void **remote)
{
    struct nic_state *own = nic->state;
    fi_addr_t entry = FI_ADDR_NOTAVAIL;
    _Alignas(16) char padded[sizeof own->address] = ""; /* the provider reads as many bytes as its own address has */
    memcpy(padded, address, min_size(bytes, sizeof padded - 1));
    int result = fi_av_insert(own->av, padded, 1, &entry, 0, NULL);
    *remote = (void *)(uintptr_t)entry;
    return result == 1 || succeeds("fi_av_insert", result ? result : -FI_EADDRNOTAVAIL);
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

/* Closing the endpoint is the only way to stop a send, or a receive that has begun. */
static void halt(struct nic *nic)
{
    struct nic_state *own = nic->state;
    if (own && own->ep)
        fi_close(&own->ep->fid);
}

static bool arm(struct nic *nic)
{
    return fi_trywait(nic->state->fabric, &(struct fid *){&nic->state->cq->fid}, 1) != -FI_EAGAIN;
}

static void *register_memory(struct nic *nic, void *buffer, size_t bytes, bool is_written)
{
    struct nic_state *own = nic->state;
    struct fid_mr *region;
    if (!nic->must_register && (own->info->domain_attr->mr_mode & FI_MR_ENDPOINT))
        return NULL; /* an endpoint cannot be closed while a region is bound to it */
    uint64_t access = FI_SEND | (is_written ? FI_RECV : 0), key = ++fi.keys;
    if (nic->reads_payloads) {
        access |= FI_REMOTE_READ | (is_written ? FI_READ : 0);
        key = random_word(); /* whoever knows the key may read the buffer */
    }
    if (fi_mr_reg(own->domain, buffer, bytes, access, 0, key, 0, &region, NULL) != 0)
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
                                  .progress = progress,
                                  .arm = arm,
                                  .register_memory = register_memory,
                                  .deregister_memory = deregister_memory,
                                  .describe_buffer = describe_buffer};

#else

const struct driver ofi_driver = {"ofi", TRANSPORT_OFI, .missing = "Tutti was built without libfabric's headers"};

#endif
