/* What the fabric libraries have in common: opening and closing NICs, sleeping, and the choice of a library. */
#include "boot/launcher.h"
#include "link/net/fabric.h"
#include "link/net/region.h"
#include "link/peer.h"

#include <ctype.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SLOTS_POSTED = 64 }; /* a message that finds no free slot waits in the library */

static const double nic_poll_seconds = 1e-3; /* the longest sleep while no descriptor would end it */

static const struct driver *const drivers[] = {&ofi_driver, &ucx_driver};

bool link_has_nics(struct engine *engine)
{
    return load_relaxed(&engine->links->nics.are_in_use);
}

void links_each_nic(struct engine *engine,
                    void (*visit)(const char *link, const char *name, const struct nic_counts *counts, void *context),
                    void *context)
{
    const struct nics *nics = &engine->links->nics;
    for (const struct nic *nic = nics->all; nic < nics->all + nics->count; nic++)
        visit(nic->driver->name, nic->adapter.name, &nic->counts, context);
}

/* ---- Sleeping ---- */

/* nic.fd stays readable until the NIC is armed again. If it stayed watched, each poll would seem to make progress, and
 * no thread would sleep and arm it. */
static void on_wake(struct descriptor *wake, uint32_t events)
{
    (void)events;
    descriptor_watch(wake, LOOP_DATA, 0, on_wake);
}

/* Prepares a sleep on LOOP_DATA, and returns how many seconds it may last. */
static double nic_arm(struct nic *nic)
{
    if (!descriptor_is_open(&nic->wake) || !descriptor_watch(&nic->wake, LOOP_DATA, EPOLLIN, on_wake))
        return list_is_empty(&nic->completed) ? nic_poll_seconds : 0;
    if (!nic->driver->arm(nic) || !list_is_empty(&nic->completed))
        return 0;
    return list_is_empty(&nic->unposted) && list_is_empty(&nic->blocked) ? INFINITY : nic_poll_seconds;
}

/* engine.before_sleep, which is called without the lock. */
static double arm_nics(struct engine *engine)
{
    if (!engine_try_lock(engine))
        return nic_poll_seconds;
    double seconds = INFINITY;
    for (struct nic *nic = engine->links->nics.all; nic < engine->links->nics.all + engine->links->nics.count; nic++)
        if (nic->is_open && !list_is_empty(&nic->endpoints))
            seconds = fmin(seconds, nic_arm(nic));
    engine_unlock(engine);
    return seconds;
}

/* ---- Opening and closing ---- */

pthread_mutex_t fabric_library_lock = PTHREAD_MUTEX_INITIALIZER;

/* Loads the library, and opens `nic` unless that is NULL. Returns the library's name, or NULL on failure.
 *
 * The libraries and their dependencies install signal handlers, and start threads that would receive signals. Signals
 * belong to the program, so all are blocked meanwhile, and the handlers are restored. */
static const char *call_library(const struct driver *driver, struct nic *nic)
{
    static const int hijacked[] = {SIGHUP, SIGINT, SIGILL, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGTERM};
    static _Atomic pid_t loader;
    assert(!holds_engine_lock);
    if (driver->missing || (loader && loader != getpid())) {
        last_error_set("%s", driver->missing ? driver->missing : "it was in use when this process was forked");
        return NULL;
    }
    loader = getpid();
    pthread_mutex_lock(&fabric_library_lock);
    struct sigaction actions[COUNT_OF(hijacked)];
    sigset_t all, kept;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &kept);
    for (size_t i = 0; i < COUNT_OF(hijacked); i++)
        sigaction(hijacked[i], NULL, &actions[i]);
    const char *library = driver->load();
    bool has_failed = library && nic && !driver->open(nic);
    if (has_failed || (library && nic && !nic->engine)) {
        driver->halt(nic);
        driver->close(nic);
    }
    for (size_t i = 0; i < COUNT_OF(hijacked); i++)
        sigaction(hijacked[i], &actions[i], NULL);
    pthread_sigmask(SIG_SETMASK, &kept, NULL);
    pthread_mutex_unlock(&fabric_library_lock);
    return has_failed ? NULL : library;
}

bool nic_open(struct nic *nic)
{
    struct engine *engine = nic->engine;
    engine->links->nics.opening_count++;
    engine_unlock(engine);
    bool is_open = call_library(nic->driver, nic);
    engine_lock(engine);
    engine->links->nics.opening_count--;
    if (!is_open)
        return false;
    nic->is_open = true;
    nic->tag = random_word() >> (64 - NIC_TAG_BITS);
    nic->orphans = 0;
    descriptor_open(engine, &nic->wake, fcntl(nic->fd, F_DUPFD_CLOEXEC, 0));
    int count = 0;
    for (struct operation *slot; count < SLOTS_POSTED && (slot = slot_alloc(nic)); count++)
        operation_receive(slot);
    if (!count)
        last_error_set("this process is out of memory");
    list_for_each(struct operation, failed, &nic->completed, in_nic)
        last_error_set("%s", failed->error);
    if (!count || !list_is_empty(&nic->completed))
        nic_close(nic);
    return nic->is_open;
}

void nic_close(struct nic *nic)
{
    struct list *lists[] = {&nic->unposted, &nic->posted, &nic->completed};
    if (!nic->is_open)
        return;
    nic->is_open = false;
    descriptor_close(&nic->wake);
    nic->driver->halt(nic);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_for_each(struct operation, operation, lists[i], in_nic)
            operation_free(operation);
    if (nic->current)
        registration_release(&nic->current->registration);
    bounce_cache_clear(&nic->bounce_buffers);
    list_for_each(struct endpoint, endpoint, &nic->endpoints, in_nic)
        bounce_cache_clear(&endpoint->bounce_buffers);
    registrations_drop(nic);
    nic->driver->close(nic);
}

/* ---- The NICs nearest to the GPUs ---- */

/* Lowers each NIC's distance to how much farther it is from this GPU than the GPU's nearest NIC is. Whether a
 * peer has a rail on that NIC is up to its wireup, so the log tells only the ranking. */
static void rank_nics_for(struct nics *nics, const char gpu[PCI_ADDRESS_BYTES])
{
    struct gpus one = {.count = 1};
    enum distance distances[ADAPTERS_MAX] = {0}, nearest = DISTANCE_SYS;
    char chosen[ERROR_BYTES] = "";
    memcpy(one.addresses[0], gpu, PCI_ADDRESS_BYTES);
    for (int i = 0; i < nics->count; i++) {
        distances[i] = device_distance(nics->all[i].adapter.folder, &one);
        nearest = distances[i] < nearest ? distances[i] : nearest;
    }
    for (int i = 0; i < nics->count; i++) {
        struct nic *nic = &nics->all[i];
        int excess = (int)(distances[i] - nearest);
        nic->distance = excess < nic->distance ? excess : nic->distance;
        if (!excess)
            text_append(chosen, sizeof chosen, "%s%s", *chosen ? ", " : "", nic->adapter.name);
    }
    log_later(LOG_INFO, "GPU %s is nearest to %s, at distance %s", gpu, chosen, distance_name(nearest));
}

/* The rails stay as they were paired, so a GPU may become known at any time, and the peers need not be told. Each side
 * only chooses among them for what it sends, and the other rails stand by for a failure. */
static void rank_nics(struct engine *engine)
{
    struct nics *nics = &engine->links->nics;
    if (!engine->gpus.are_attached || !nics->count)
        return;
    for (int i = 0; i < nics->count; i++)
        nics->all[i].distance = DISTANCE_SYS;
    for (int i = 0; i < engine->gpus.count; i++)
        rank_nics_for(nics, engine->gpus.addresses[i]);
    for (int i = 0; i < nics->count; i++)
        list_for_each(struct endpoint, endpoint, &nics->all[i].endpoints, in_nic)
            endpoint->rail.distance = nics->all[i].distance;
}

/* The first attach replaces the guesses. */
void links_add_gpu(struct engine *engine, const char *pci_address, bool is_attached)
{
    struct gpus *gpus = &engine->gpus;
    char address[PCI_ADDRESS_BYTES] = "";
    assert(holds_engine_lock && strlen(pci_address) < sizeof address);
    for (size_t i = 0; pci_address[i]; i++)
        address[i] = (char)tolower((unsigned char)pci_address[i]);
    if (is_attached && !gpus->are_attached)
        *gpus = (struct gpus){.are_attached = true};
    bool is_new = is_attached == gpus->are_attached && gpus->count < GPUS_MAX;
    for (int i = 0; i < gpus->count; i++)
        is_new &= strcmp(gpus->addresses[i], address) != 0;
    if (!is_new)
        return;
    memcpy(gpus->addresses[gpus->count++], address, sizeof address);
    if (engine->links)
        rank_nics(engine);
}

/* ---- Choosing a library ---- */

/* Without the lock. A NIC with no engine is closed again at once. */
static bool try_nic(struct nic *nic)
{
    if (!nic->engine)
        return call_library(nic->driver, nic);
    engine_lock(nic->engine);
    bool is_open = nic_open(nic);
    if (!is_open)
        slots_free(nic);
    engine_unlock(nic->engine);
    return is_open;
}

/* Opens the RDMA ports, or else the ordinary interfaces, and returns how many. Appends the result to `report`. */
static int try_adapters(const struct driver *driver, const struct settings *given, const struct gpus *gpus,
                        int job_size, bool on_rdma, struct engine *engine, struct nic *into, char report[ERROR_BYTES])
{
    struct adapter adapters[ADAPTERS_MAX];
    char opened[ERROR_BYTES] = "", refused[ERROR_BYTES] = "";
    int count = 0,
        candidates = on_rdma ? adapters_find(given, gpus, adapters) : adapters_from_interfaces(given, gpus, adapters);
    const char *library = candidates ? call_library(driver, NULL) : NULL;
    if (!library && !strstr(report, tutti_last_error()))
        text_append(report, ERROR_BYTES, "%s%s", *report ? "; " : "", tutti_last_error());
    if (!library)
        return 0;
    for (int i = 0; i < candidates; i++) {
        struct nic *nic = &into[count];
        *nic = (struct nic){engine,
                            driver,
                            .adapter = adapters[i],
                            .job_size = job_size,
                            .rate = adapters[i].gbits * 1e9 / 8,
                            .reset_at = -INFINITY};
        LISTS_INIT(&nic->unposted, &nic->posted, &nic->completed, &nic->free_slots, &nic->endpoints, &nic->blocked,
                   &nic->registrations, &nic->slabs);
        bounce_cache_init(&nic->bounce_buffers);
        if (try_nic(nic))
            text_append(opened, sizeof opened, "%s%s (%s)", count++ ? ", " : " on ", nic->adapter.name, nic->provider);
        else
            text_append(refused, sizeof refused, "%s %s: %s", *refused ? "," : " cannot use", nic->adapter.name,
                        tutti_last_error());
    }
    if (count && *report)
        log_line(LOG_INFO, "%s is used, since %s", library, report);
    if (count)
        *report = '\0';
    text_append(report, ERROR_BYTES, "%s%s%s%s%s", *report ? "; " : "", library, opened,
                count && *refused ? ", but" : "", refused);
    return count;
}

/* The NICs may open before any communicator, or for one that is a small part of the job. */
static int guess_job_size(const struct links *links)
{
    int size = launcher_guess_size();
    for (size_t i = 0; i < links->mailbox_count; i++) {
        const struct mailbox *mailbox = links->mailboxes[i].mailbox;
        size = mailbox && mailbox->size > size ? mailbox->size : size;
    }
    return size;
}

/* Either library on an RDMA port is better than one on its TCP provider, which is tried only if tcp is left out. */
void nics_open(struct engine *engine)
{
    struct nics *nics = &engine->links->nics;
    const struct settings *settings = &engine->settings;
    if (nics->is_chosen)
        return;
    nics->is_chosen = true;
    engine->before_sleep = arm_nics;
    nics->opening_count++;
    struct gpus gpus = engine->gpus;
    int job_size = guess_job_size(engine->links);
    engine_unlock(engine);
    int count = 0;
    for (int over_tcp = 0; over_tcp <= fabric_is_required(settings); over_tcp++)
        for (size_t i = 0; i < COUNT_OF(drivers) && !count; i++)
            if (settings->transports & drivers[i]->transport)
                count = try_adapters(drivers[i], settings, &gpus, job_size, !over_tcp, engine, nics->all, nics->report);
    if (!*nics->report)
        text_append(nics->report, sizeof nics->report, "TUTTI_TRANSPORTS has neither ofi nor ucx");
    bool has_unused_port = !count && (settings->transports & TRANSPORT_FABRICS) &&
                           adapters_find(settings, &gpus, (struct adapter[ADAPTERS_MAX]){0});
    if (count || !fabric_is_required(settings))
        log_line(has_unused_port ? LOG_WARN : LOG_INFO, "between hosts, messages go through %s%s",
                 count ? "" : "TCP: ", nics->report);
    for (struct nic *nic = nics->all; nic < nics->all + count; nic++)
        text_append(nic->kind, sizeof nic->kind, "%s (%s)", nic->driver->name, nic->provider);
    for (int i = 0; count && i < ENDPOINT_BUCKETS; i++)
        list_init(&nics->endpoints[i]);
    engine_lock(engine);
    nics->count = count;
    store_relaxed(&nics->are_in_use, count > 0);
    rank_nics(engine);
    engine->before_sleep = count ? arm_nics : NULL;
    nics->opening_count--;
}

void nics_describe(const struct settings *given, fact_visitor *visit, void *context)
{
    for (size_t i = 0; i < COUNT_OF(drivers); i++) {
        struct nic shown[ADAPTERS_MAX];
        char note[ERROR_BYTES] = "";
        bool is_listed = given->transports & drivers[i]->transport, is_on = false;
        for (int over_tcp = 0; is_listed && !is_on && over_tcp <= fabric_is_required(given); over_tcp++)
            is_on = try_adapters(drivers[i], given, &(struct gpus){0}, 0, !over_tcp, NULL, shown, note);
        visit(&(tutti_fact){"components", drivers[i]->name, is_on ? "on" : "off",
                            is_listed ? note : "TUTTI_TRANSPORTS leaves it out"},
              context);
    }
}
