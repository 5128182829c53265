#include "link/port.h"

#include "base/pool.h"
#include "boot/card.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { SLOTS_POSTED = 64 }; /* what comes while all are full waits for one */

static const struct driver *const drivers[] = {&ofi_driver, &ucx_driver};

struct ports ports;
static struct list regions = LIST_EMPTY(regions);

/* ---- Registrations ---- */

static struct registration *registration_create(struct port *port, void *buffer, size_t bytes, bool is_written)
{
    struct registration *registration = pool_take(sizeof *registration);
    void *handle = registration ? ports.driver->enroll(port, buffer, bytes, is_written) : NULL;
    if (!handle) {
        pool_give(registration, sizeof *registration);
        return NULL;
    }
    *registration = (struct registration){handle, buffer, 1};
    return registration;
}

static void registration_release(struct port *port, struct registration **held)
{
    if (*held && --(*held)->users == 0) {
        ports.driver->unenroll(port, (*held)->handle);
        pool_give(*held, sizeof **held);
    }
    *held = NULL;
}

void region_add(struct region *region, void *start, size_t bytes)
{
    *region = (struct region){.start = start, .bytes = bytes};
    list_append(&regions, &region->in_all);
}

void region_remove(struct region *region)
{
    list_remove(&region->in_all);
    for (int i = 0; i < ports.count; i++)
        registration_release(&ports.all[i], &region->registrations[i]);
}

/* Registering waits for the first use, so a device's memory, which never comes here, costs nothing. */
static struct registration *find_kept(struct port *port, const char *buffer, size_t bytes)
{
    ptrdiff_t index = port - ports.all;
    list_for_each(struct region, region, &regions, in_all) {
        if (bytes > region->bytes || (uintptr_t)buffer - (uintptr_t)region->start > region->bytes - bytes)
            continue;
        struct registration **kept = &region->registrations[index];
        if (!(region->ports_tried & 1U << index)) {
            region->ports_tried |= 1U << index;
            *kept = registration_create(port, region->start, region->bytes, true);
            log_line(LOG_TRACE, "%s %s a registration of %zu bytes", port->adapter.name,
                     *kept ? "keeps" : "has refused", region->bytes);
        }
        if (*kept) {
            (*kept)->users++;
            return *kept;
        }
    }
    return NULL;
}

/* Both libraries cache registrations, so one that is made for a single operation is cheap the next time. Ends an
 * operation that needs one and can have none. */
static bool register_buffer(struct operation *operation)
{
    struct port *port = operation->port;
    bool is_slot = operation->kind == BUFFER_SLOT;
    bool must_register = port->must_register || (port->reads_payloads && !is_slot && operation->is_send);
    if (!operation->registration && operation->kind == BUFFER_BORROWED)
        operation->registration = find_kept(port, operation->buffer, operation->bytes);
    if (!operation->registration && must_register)
        operation->registration = registration_create(
            port, operation->buffer, is_slot ? PORT_SLOT_BYTES : operation->bytes, is_slot || !operation->is_send);
    if (operation->registration || !must_register)
        return true;
    operation_end(operation, "a buffer cannot be registered; see `ulimit -l`");
    return false;
}

/* ---- Operations ---- */

static struct operation *operation_create(struct port *port, char *buffer, size_t bytes)
{
    struct operation *operation = buffer ? pool_take(sizeof *operation) : NULL;
    if (operation) {
        *operation = (struct operation){.port = port, .buffer = buffer, .bytes = bytes};
        list_init(&operation->in_port);
    }
    return operation;
}

struct operation *slot_take(struct port *port)
{
    if (!list_is_empty(&port->spare)) {
        struct operation *slot = container_of(port->spare.previous, struct operation, in_port);
        list_remove(&slot->in_port);
        return slot;
    }
    char *buffer = malloc(PORT_SLOT_BYTES);
    struct operation *slot = operation_create(port, buffer, PORT_SLOT_BYTES);
    if (!slot)
        free(buffer);
    return slot;
}

struct operation *operation_take(struct port *port, void *borrowed, size_t bytes)
{
    char *own = borrowed ? NULL : pool_take(bytes);
    struct operation *operation = operation_create(port, borrowed ? borrowed : own, bytes);
    if (operation)
        operation->kind = borrowed ? BUFFER_BORROWED : BUFFER_PRIVATE;
    else
        pool_give(own, bytes);
    return operation;
}

void operation_give(struct operation *operation)
{
    struct port *port = operation->port;
    list_remove(&operation->in_port);
    if (operation->kind == BUFFER_SLOT && port->is_open) {
        list_append(&port->spare, &operation->in_port);
        return;
    }
    registration_release(port, &operation->registration);
    if (operation->kind == BUFFER_SLOT)
        free(operation->buffer);
    if (operation->kind == BUFFER_PRIVATE)
        pool_give(operation->buffer, operation->frame.payload);
    pool_give(operation, sizeof *operation);
}

static void move_to(struct list *place, struct operation *operation)
{
    list_remove(&operation->in_port);
    list_append(place, &operation->in_port);
}

void operation_end(struct operation *operation, const char *error)
{
    operation->error = error;
    move_to(&operation->port->ended, operation);
}

bool operation_start(struct operation *operation)
{
    struct list *place = operation->in_port.next;
    move_to(&operation->port->posted, operation);
    if (!register_buffer(operation) || ports.driver->post(operation))
        return true;
    move_to(place, operation);
    return false;
}

bool operation_expose(struct operation *send)
{
    move_to(&send->port->posted, send);
    if (!register_buffer(send))
        return false;
    send->window = ports.driver->locate(send);
    return true;
}

void port_take_receipt(struct port *port, uint64_t tag)
{
    list_for_each(struct operation, send, &port->posted, in_port) {
        if (send->tag == tag && send->is_send && send->kind != BUFFER_SLOT) {
            operation_end(send, NULL);
            return;
        }
    }
}

static void post_receives(struct port *port)
{
    while (!list_is_empty(&port->unposted) &&
           operation_start(container_of(port->unposted.next, struct operation, in_port)))
        continue;
}

void operation_receive(struct operation *receive)
{
    struct port *port = receive->port;
    receive->is_send = false;
    if (receive->kind == BUFFER_SLOT) {
        receive->tag = port->tag;
        receive->bytes = PORT_SLOT_BYTES;
    }
    move_to(receive->kind == BUFFER_SLOT ? port->unposted.next : &port->unposted, receive);
    post_receives(port);
}

void port_progress(struct port *port)
{
    post_receives(port);
    ports.driver->progress(port);
}

/* ---- Sleeping ---- */

/* It stays readable until it is armed again, and would keep those who poll from ever coming to that. */
static void on_wake(struct descriptor *wake, uint32_t events)
{
    (void)events;
    descriptor_watch(wake, LOOP_DATA, 0, on_wake);
}

double port_arm(struct port *port)
{
    if (!descriptor_is_open(&port->wake))
        return list_is_empty(&port->ended) ? port_nap : 0;
    descriptor_watch(&port->wake, LOOP_DATA, EPOLLIN, on_wake);
    if (!ports.driver->arm(port) || !list_is_empty(&port->ended))
        return 0;
    return list_is_empty(&port->unposted) && list_is_empty(&port->blocked) ? INFINITY : port_nap;
}

/* ---- Opening and closing ---- */

static void init_lists(struct port *port)
{
    struct list *lists[] = {&port->unposted, &port->posted, &port->ended, &port->spare, &port->pairs, &port->blocked};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
}

/* The libraries and theirs install handlers for these when they are loaded, and start threads that would take signals.
 * Signals are the program's. */
static const int hijacked[] = {SIGHUP, SIGINT, SIGILL, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGTERM};

/* With a port, it opens that too. Returns the library's name, or NULL. */
static const char *call_library(const struct driver *driver, struct port *port)
{
    static pid_t loader;
    if (loader && loader != getpid()) {
        last_error_set("it was in use when this process was forked");
        return NULL;
    }
    loader = getpid();
    struct sigaction actions[COUNT_OF(hijacked)];
    sigset_t all, kept;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &kept);
    for (size_t i = 0; i < COUNT_OF(hijacked); i++)
        sigaction(hijacked[i], NULL, &actions[i]);
    const char *library = driver->load();
    if (library && port && !driver->open(port)) {
        driver->halt(port);
        driver->close(port);
        library = NULL;
    }
    for (size_t i = 0; i < COUNT_OF(hijacked); i++)
        sigaction(hijacked[i], &actions[i], NULL);
    pthread_sigmask(SIG_SETMASK, &kept, NULL);
    return library;
}

static bool has_failed_at_once(const struct port *port)
{
    list_for_each(struct operation, operation, &port->ended, in_port)
        last_error_set("%s", operation->error);
    return !list_is_empty(&port->ended);
}

bool port_open(struct port *port)
{
    if (!call_library(ports.driver, port))
        return false;
    port->is_open = true;
    port->tag = random_word() >> (64 - PORT_TAG_BITS);
    port->orphans = 0;
    descriptor_open(&port->wake, fcntl(port->fd, F_DUPFD_CLOEXEC, 0));
    int count = 0;
    for (struct operation *slot; count < SLOTS_POSTED && (slot = slot_take(port)); count++)
        operation_receive(slot);
    if (!count)
        last_error_set("this process is out of memory");
    if (!count || has_failed_at_once(port))
        port_close(port);
    return port->is_open;
}

void port_close(struct port *port)
{
    ptrdiff_t index = port - ports.all;
    struct list *lists[] = {&port->unposted, &port->posted, &port->ended, &port->spare};
    if (!port->is_open)
        return;
    port->is_open = false;
    descriptor_close(&port->wake);
    ports.driver->halt(port);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_for_each(struct operation, operation, lists[i], in_port)
            operation_give(operation);
    if (port->in_hand)
        registration_release(port, &port->in_hand->registration);
    list_for_each(struct region, region, &regions, in_all) {
        registration_release(port, &region->registrations[index]);
        region->ports_tried &= ~(1U << index);
    }
    ports.driver->close(port);
}

/* ---- Choosing ---- */

/* Tries the library on the RDMA ports, or on ordinary interfaces. Appends what it has opened to `report`, or why
 * nothing, and returns how many. `try` sets the last error if it fails. */
static int try_adapters(const struct driver *driver, const struct settings *given, bool on_rdma,
                        bool (*try)(const struct driver *, struct port *), struct port *into, char report[ERROR_BYTES])
{
    struct adapter adapters[ADAPTERS_MAX];
    char opened[ERROR_BYTES] = "", refused[ERROR_BYTES] = "";
    int count = 0, candidates = on_rdma ? adapters_find(given, adapters) : adapters_from_interfaces(given, adapters);
    const char *library = candidates ? call_library(driver, NULL) : NULL;
    if (!library && !strstr(report, tutti_last_error()))
        text_append(report, ERROR_BYTES, "%s%s", *report ? "; " : "", tutti_last_error());
    if (!library)
        return 0;
    for (int i = 0; i < candidates; i++) {
        struct port *port = &into[count];
        *port = (struct port){.adapter = adapters[i], .reset_at = -INFINITY};
        init_lists(port);
        if (try(driver, port))
            text_append(opened, sizeof opened, "%s%s (%s)", count++ ? ", " : " on ", port->adapter.name,
                        port->provider);
        else
            text_append(refused, sizeof refused, "%s %s: %s", *refused ? "," : " cannot use", port->adapter.name,
                        tutti_last_error());
    }
    if (count && *report)
        log_line(LOG_INFO, "%s is taken, since %s", library, report);
    if (count)
        *report = '\0';
    text_append(report, ERROR_BYTES, "%s%s%s%s%s", *report ? "; " : "", library, opened,
                count && *refused ? ", but" : "", refused);
    return count;
}

static bool open_for_use(const struct driver *driver, struct port *port)
{
    ports.driver = driver;
    return port_open(port);
}

/* Any library on RDMA hardware is better than one that imitates it. */
void ports_open(void)
{
    bool is_required = fabric_is_required(settings.transports);
    for (int imitates = 0; imitates <= is_required; imitates++)
        for (size_t i = 0; i < COUNT_OF(drivers) && !ports.count; i++)
            if (settings.transports & drivers[i]->transport)
                ports.count = try_adapters(drivers[i], &settings, !imitates, open_for_use, ports.all, ports.refusal);
    if (ports.count) {
        log_line(LOG_INFO, "between hosts, messages go through %s", ports.refusal);
        *ports.refusal = '\0';
        return;
    }
    ports.driver = NULL;
    if (!*ports.refusal)
        snprintf(ports.refusal, sizeof ports.refusal, "TUTTI_TRANSPORTS has neither ofi nor ucx");
    bool is_wasted =
        (settings.transports & TRANSPORT_FABRICS) && adapters_find(&settings, (struct adapter[ADAPTERS_MAX]){0});
    if (!is_required)
        log_line(is_wasted ? LOG_WARN : LOG_INFO, "between hosts, messages go through TCP: %s", ports.refusal);
}

/* In a forked child, the regions' registrations are the parent's. */
void ports_forget(void)
{
    ports.driver = NULL;
    ports.count = 0;
    *ports.refusal = '\0';
    list_for_each(struct region, region, &regions, in_all) {
        memset(region->registrations, 0, sizeof region->registrations);
        region->ports_tried = 0;
    }
}

static bool open_for_show(const struct driver *driver, struct port *port)
{
    if (!call_library(driver, port))
        return false;
    driver->halt(port);
    driver->close(port);
    return true;
}

void ports_describe(const struct settings *given, void (*visit)(const tutti_fact *fact, void *context), void *context)
{
    for (size_t i = 0; i < COUNT_OF(drivers); i++) {
        struct port shown[ADAPTERS_MAX];
        char note[ERROR_BYTES] = "";
        bool is_listed = given->transports & drivers[i]->transport, is_on = false;
        engine_lock();
        for (int imitates = 0; is_listed && !is_on && imitates <= fabric_is_required(given->transports); imitates++)
            is_on = try_adapters(drivers[i], given, !imitates, open_for_show, shown, note);
        engine_unlock();
        visit(&(tutti_fact){"components", drivers[i]->name, is_on ? "on" : "off",
                            is_listed ? note : "TUTTI_TRANSPORTS leaves it out"},
              context);
    }
}
