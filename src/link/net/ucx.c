/* The UCX driver. A NIC is a worker, in a context of its own that has only that device. */
#include "link/net/region.h"

#if __has_include(<ucp/api/ucp.h>)
#include <ucp/api/ucp.h>
#endif

#if defined(UCP_API_MINOR) && UCP_API_MAJOR * 100 + UCP_API_MINOR >= 113

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucs/debug/log_def.h>

/* clang-format off */
#define CALLS(X)                                                                                                   \
    X(ucp_get_version) X(ucp_config_read) X(ucp_config_modify) X(ucp_config_release) X(ucp_init_version)           \
    X(ucp_cleanup) X(ucp_worker_create) X(ucp_worker_query) X(ucp_worker_release_address) X(ucp_worker_get_efd)    \
    X(ucp_worker_progress) X(ucp_worker_arm) X(ucp_worker_destroy) X(ucp_ep_create) X(ucp_ep_close_nbx)            \
    X(ucp_tag_send_nbx) X(ucp_tag_recv_nbx) X(ucp_request_cancel) X(ucp_request_free) X(ucp_mem_map)               \
    X(ucp_mem_unmap) X(ucs_status_string) X(ucs_log_push_handler)
/* clang-format on */
#define DECLARE(name) __typeof__(name) *(name);
#define LOAD(name) &&(*(void **)&ucx.name = dlsym(library, #name))

static struct {
    CALLS(DECLARE)
    char name[32];
} ucx;

struct nic_state {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
};

/* UCX would log to the program's standard output, and mostly about faults that the rails report or expect. */
__attribute__((format(printf, 6, 0))) static ucs_log_func_rc_t on_log(const char *file, unsigned line,
                                                                      const char *function, ucs_log_level_t level,
                                                                      const ucs_log_component_config_t *component,
                                                                      const char *format, va_list arguments)
{
    (void)file, (void)line, (void)function, (void)component;
    char text[ERROR_BYTES];
    if (level == UCS_LOG_LEVEL_FATAL)
        return UCS_LOG_FUNC_RC_CONTINUE;
    vsnprintf(text, sizeof text, format, arguments);
    log_later(LOG_INFO, "UCX says: %s", text);
    return UCS_LOG_FUNC_RC_STOP;
}

static const char *load(void)
{
    if (*ucx.name)
        return ucx.name;
    bool is_shared = dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD);
    void *library = dlopen("libucp.so.0", RTLD_NOW);
    if (!(library CALLS(LOAD))) {
        last_error_set("%s", dlerror());
        return NULL;
    }
    unsigned major, minor, release;
    ucx.ucp_get_version(&major, &minor, &release);
    if (major * 100 + minor < 113) {
        last_error_set("UCX is %u.%u, and Tutti needs 1.13", major, minor);
        return NULL;
    }
    if (!is_shared && !getenv("UCX_LOG_LEVEL") && !getenv("UCX_LOG_FILE"))
        ucx.ucs_log_push_handler(on_log);
    snprintf(ucx.name, sizeof ucx.name, "UCX %u.%u", major, minor);
    return ucx.name;
}

static bool succeeds(const char *call, ucs_status_t status)
{
    if (status != UCS_OK)
        last_error_set("%s gave \"%s\"", call, ucx.ucs_status_string(status));
    return status == UCS_OK;
}

/* UCX releases differ in whether this key needs its transport's prefix, so set both. An unknown key is harmless. */
static void set_for_transport(ucp_config_t *config, const char *key, const char *value)
{
    ucx.ucp_config_modify(config, key, value);
    ucx.ucp_config_modify(config, strchr(key, '_') + 1, value);
}

/* All other devices are disabled, so that ucp_init() fails without the adapter instead of using shared memory. */
static void configure(ucp_config_t *config, const struct adapter *adapter)
{
    ucx.ucp_config_modify(config, "NET_DEVICES", adapter->name);
    ucx.ucp_config_modify(config, "SHM_DEVICES", "");
    ucx.ucp_config_modify(config, "ACC_DEVICES", "");
    ucx.ucp_config_modify(config, "SELF_DEVICES", "");
    if (adapter->gid_index >= 0)
        set_for_transport(config, "IB_GID_INDEX", TEXT("%d", adapter->gid_index));
    if (adapter->is_rdma) {
        /* Rails have their own probes. Keepalives add a UD lane, and 1.13 aborts if that closes while it connects. */
        ucx.ucp_config_modify(config, "KEEPALIVE_INTERVAL", "inf");
        /* A cached registration would stay open to peers after its transfer. 1.13 has a second cache under UCP's. */
        ucx.ucp_config_modify(config, "RCACHE_ENABLE", "n");
        set_for_transport(config, "IB_REG_METHODS", "direct");
    } else {
        set_for_transport(config, "TCP_CONN_NB", "y");  /* or connect() over a cut link would block for minutes */
        set_for_transport(config, "TCP_MAX_POLL", "1"); /* 1.13 aborts if one event closes the socket of the next */
        ucx.ucp_config_modify(config, "RNDV_THRESH", "inf");  /* 1.13 aborts if a worker is closed in mid-rendezvous */
        ucx.ucp_config_modify(config, "ZCOPY_THRESH", "inf"); /* a zero-copy send that meets a reset completes twice */
    }
}

/* UCX chooses its transports and the sizes of their queues by the number of endpoints. */
static bool open_context(struct nic *nic)
{
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
                           .estimated_num_eps = max_size(1, (size_t)nic->job_size)};
    ucp_config_t *config;
    if (!succeeds("ucp_config_read", ucx.ucp_config_read(NULL, NULL, &config)))
        return false;
    configure(config, &nic->adapter);
    ucs_status_t status = ucx.ucp_init_version(1, 13, &wanted, config, &nic->state->context);
    ucx.ucp_config_release(config);
    return succeeds("ucp_init", status);
}

static bool open_nic(struct nic *nic)
{
    ucp_worker_params_t wanted = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_attr_t facts = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    struct nic_state *own = nic->state = calloc(1, sizeof *own);
    if (!own)
        return succeeds("calloc", UCS_ERR_NO_MEMORY);
    if (!open_context(nic) ||
        !succeeds("ucp_worker_create", ucx.ucp_worker_create(own->context, &wanted, &own->worker)) ||
        !succeeds("ucp_worker_query", ucx.ucp_worker_query(own->worker, &facts)))
        return false;
    snprintf(nic->provider, sizeof nic->provider, "%s", nic->adapter.is_rdma ? "verbs" : "tcp");
    nic->must_register = nic->adapter.is_rdma;
    nic->address = own->address = facts.address;
    nic->address_bytes = facts.address_length;
    return succeeds("ucp_worker_get_efd", ucx.ucp_worker_get_efd(own->worker, &nic->fd));
}

static void progress(struct nic *nic)
{
    ucx.ucp_worker_progress(nic->state->worker);
}

static void cancel(struct operation *receive)
{
    ucx.ucp_request_cancel(receive->nic->state->worker, receive->scratch[0]);
}

/* Only a receive that has not begun can be cancelled. The other operations end with the worker. Over TCP there are no
 * closed endpoints to finish. */
static void halt(struct nic *nic)
{
    enum { TURNS_TO_CLOSE = 100 };
    struct nic_state *own = nic->state;
    if (!own || !own->worker)
        return;
    list_for_each(struct operation, operation, &nic->posted, in_nic)
        if (!operation->is_send)
            cancel(operation);
    for (int turn = 0; nic->adapter.is_rdma && turn < TURNS_TO_CLOSE && ucx.ucp_worker_progress(own->worker); turn++)
        continue;
    if (own->address)
        ucx.ucp_worker_release_address(own->worker, own->address);
    ucx.ucp_worker_destroy(own->worker);
}

static void close_nic(struct nic *nic)
{
    struct nic_state *own = nic->state;
    if (own && own->context)
        ucx.ucp_cleanup(own->context);
    free(own);
}

/* The endpoint's sends fail too, and that breaks the rail. */
static void ignore_failure(void *unused, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)unused, (void)endpoint, (void)status;
}

static bool connect_to(struct nic *nic, const void *address, size_t bytes, void **remote)
{
    (void)bytes;
    ucp_ep_params_t wanted = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = address,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {ignore_failure}};
    return succeeds("ucp_ep_create", ucx.ucp_ep_create(nic->state->worker, &wanted, (ucp_ep_h *)remote));
}

/* Over TCP, an endpoint stays until its worker is destroyed. One that is closed with output left keeps its socket, and
 * if the other end closes too, uct_tcp_iface_handle_events() frees it on reading that and then writes from it. UCX
 * closes the socket of an endpoint that has failed, so this keeps only a little memory. */
static void disconnect(struct nic *nic, void *remote)
{
    if (!nic->adapter.is_rdma)
        return;
    ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucx.ucp_ep_close_nbx(remote, &how);
    if (UCS_PTR_IS_PTR(request))
        ucx.ucp_request_free(request);
}

static void on_sent(void *request, ucs_status_t status, void *operation)
{
    operation_complete(operation, status == UCS_OK ? NULL : ucx.ucs_status_string(status));
    ucx.ucp_request_free(request);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *message, void *operation)
{
    if (status == UCS_OK)
        ((struct operation *)operation)->bytes = message->length;
    on_sent(request, status, operation);
}

/* UCX queues what it has no room for. Only a receive's callback is sure to give its length, hence NO_IMM_CMPL. */
static bool post(struct operation *operation)
{
    ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                               UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                               .user_data = operation,
                               .memory_type = UCS_MEMORY_TYPE_HOST};
    if (operation->registration) {
        how.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        how.memh = operation->registration->handle;
    }
    void *request;
    if (operation->is_send) {
        how.cb.send = on_sent;
        request = ucx.ucp_tag_send_nbx(operation->remote, operation->buffer, operation->bytes, operation->tag, &how);
    } else {
        how.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        how.cb.recv = on_received;
        request = ucx.ucp_tag_recv_nbx(operation->nic->state->worker, operation->buffer, operation->bytes,
                                       operation->tag, UINT64_MAX, &how);
    }
    operation->scratch[0] = request;
    if (!UCS_PTR_IS_PTR(request))
        operation_complete(operation, request ? ucx.ucs_status_string(UCS_PTR_STATUS(request)) : NULL);
    return true;
}

static bool arm(struct nic *nic)
{
    return ucx.ucp_worker_progress(nic->state->worker) == 0 && ucx.ucp_worker_arm(nic->state->worker) != UCS_ERR_BUSY;
}

static void *register_memory(struct nic *nic, void *buffer, size_t bytes, unsigned access)
{
    (void)access; /* UCX's verbs give every registration all rights */
    ucp_mem_map_params_t wanted = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = buffer,
                                   .length = bytes};
    ucp_mem_h handle;
    return ucx.ucp_mem_map(nic->state->context, &wanted, &handle) == UCS_OK ? handle : NULL;
}

static void deregister_memory(struct nic *nic, void *handle)
{
    ucx.ucp_mem_unmap(nic->state->context, handle);
}

const struct driver ucx_driver = {.name = "ucx",
                                  .transport = TRANSPORT_UCX,
                                  .load = load,
                                  .open = open_nic,
                                  .halt = halt,
                                  .close = close_nic,
                                  .connect = connect_to,
                                  .disconnect = disconnect,
                                  .post = post,
                                  .cancel = cancel,
                                  .progress = progress,
                                  .arm = arm,
                                  .register_memory = register_memory,
                                  .deregister_memory = deregister_memory};

#else

const struct driver ucx_driver = {"ucx", TRANSPORT_UCX,
                                  .missing = "Tutti was built without the headers of UCX 1.13 or later"};

#endif
