/* PMIx, through its library, which is loaded only under a launcher that speaks it. The header's macros are avoided:
 * they call functions that differ between releases, while the structures and the calls here do not. */
#include "boot/launcher.h"

#if __has_include(<pmix.h>)

#include <dlfcn.h>
#include <pmix.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define CALLS(X) \
    X(Init) X(Finalize) X(Abort) X(Put) X(Commit) X(Fence_nb) X(Get) X(Spawn) X(Error_string) X(Get_version)
#define DECLARE(name) __typeof__(PMIx_##name) *(name);
#define LOAD(name) &&(*(void **)&pmix.name = dlsym(library, "PMIx_" #name))

static struct {
    CALLS(DECLARE)
    pid_t owner; /* the process that connected; 0 before that */
    pmix_proc_t self;
    int size;
    double stall; /* from the settings */
    struct daemon daemon;
    bool is_one_host;
    unsigned round;
    atomic_bool in_fence; /* stays set after a timeout, when the ranks' fences no longer pair */
    int fence_ended;      /* an eventfd */
    _Atomic pmix_status_t fence_result;
} pmix;

const char *pmix_version(void)
{
    void *library = pmix.Get_version ? NULL : dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL); /* for its plug-ins */
    if (pmix.Get_version || (library CALLS(LOAD)))
        return pmix.Get_version();
    fail(TUTTI_ERR_SYSTEM, "%s; install PMIx, or add the launcher's own to LD_LIBRARY_PATH", dlerror());
    return NULL;
}

static tutti_status refused(const char *call, pmix_status_t result)
{
    return fail(TUTTI_ERR_SYSTEM, "cannot talk to the launcher: %s gave %s", call, pmix.Error_string(result));
}

/* Copies a value of a known type and size. */
static tutti_status get(pmix_rank_t rank, const char *key, pmix_data_type_t type, void *into, size_t bytes)
{
    pmix_proc_t owner = pmix.self;
    owner.rank = rank;
    pmix_value_t *value;
    pmix_status_t result = pmix.Get(&owner, key, NULL, 0, &value);
    if (result != PMIX_SUCCESS)
        return refused(TEXT("PMIx_Get of %s", key), result);
    bool is_bytes = value->type == PMIX_BYTE_OBJECT, fits = value->type == type;
    fits = fits && (!is_bytes || value->data.bo.size == bytes);
    if (fits)
        memcpy(into, is_bytes ? (void *)value->data.bo.bytes : &value->data, bytes);
    if (is_bytes)
        free(value->data.bo.bytes);
    free(value);
    return fits ? TUTTI_OK : refused("PMIx_Get", PMIX_ERR_TYPE_MISMATCH);
}

static void end_fence(pmix_status_t result, void *unused)
{
    (void)unused;
    pmix.fence_result = result;
    eventfd_write(pmix.fence_ended, 1);
}

/* Keeps its own deadline, since servers may ignore PMIX_TIMEOUT. */
static tutti_status fence(double seconds)
{
    static pmix_info_t collect = {.key = PMIX_COLLECT_DATA, .value = {.type = PMIX_BOOL, .data.flag = true}};
    if (atomic_exchange(&pmix.in_fence, true))
        return fail(TUTTI_ERR_USAGE, "an earlier PMIx fence has not ended");
    pmix_status_t result = pmix.Fence_nb(NULL, 0, &collect, 1, end_fence, NULL);
    if (result == PMIX_SUCCESS) {
        pmix.daemon = daemon_find((int)pmix.self.rank, pmix.size);
        tutti_status status = pmi_wait(pmix.fence_ended, seconds, (int)pmix.self.rank, pmix.stall, &pmix.daemon);
        if (status != TUTTI_OK)
            return fail(status, "not every rank has started Tutti: %s",
                        status == TUTTI_ERR_TIMEOUT ? TEXT("PMIx's fence did not end within %g s", seconds)
                                                    : tutti_last_error());
        eventfd_read(pmix.fence_ended, &(eventfd_t){0});
        result = pmix.fence_result;
    }
    atomic_store(&pmix.in_fence, false);
    return result == PMIX_SUCCESS || result == PMIX_OPERATION_SUCCEEDED ? TUTTI_OK : refused("PMIx_Fence", result);
}

static tutti_status share_id(tutti_id *id, double seconds)
{
    pmix_key_t key;
    snprintf(key, sizeof key, "tutti-%u", pmix.round++); /* a fresh key, since caches may keep an old value */
    pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {id->bytes, sizeof *id}};
    pmix_status_t result = pmix.self.rank == 0 ? pmix.Put(PMIX_GLOBAL, key, &value) : PMIX_SUCCESS;
    if (result != PMIX_SUCCESS || (result = pmix.Commit()) != PMIX_SUCCESS)
        return refused("PMIx_Put", result);
    tutti_status status = fence(seconds);
    return status != TUTTI_OK || pmix.self.rank == 0 ? status : get(0, key, PMIX_BYTE_OBJECT, id, sizeof *id);
}

static void finalize(int exit_status, void *unused)
{
    (void)unused;
    if (exit_status == 0 && pmix.owner == getpid() && !atomic_load(&pmix.in_fence))
        pmix.Finalize(NULL, 0);
    else if (pmix.daemon.has_lost_rank)
        pmix_abort(exit_status, "a rank has exited before it joined");
}

void pmix_abort(int status, const char *reason)
{
    if (pmix.owner == getpid())
        pmix.Abort(status, reason, NULL, 0);
}

static tutti_status connect_to_server(void)
{
    if (!pmix_version())
        return fail(TUTTI_ERR_SYSTEM, "the launcher speaks PMIx, but its library is missing: %s", tutti_last_error());
    pmix_status_t result = pmix.Init(&pmix.self, NULL, 0);
    if (result != PMIX_SUCCESS)
        return refused("PMIx_Init", result);
    uint32_t size = 0;
    tutti_status status = get(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE, PMIX_UINT32, &size, sizeof size);
    if (status != TUTTI_OK)
        return status;
    if (size > TUTTI_MAX_RANKS || pmix.self.rank >= size)
        return fail(TUTTI_ERR_SETTING, "PMIx gave rank %u of %u, and the limit is %d ranks", pmix.self.rank, size,
                    TUTTI_MAX_RANKS);
    pmix.size = (int)size;
    uint32_t here = 0; /* local ranks reach the launcher over loopback, so they share one network namespace */
    pmix.is_one_host =
        get(PMIX_RANK_WILDCARD, PMIX_LOCAL_SIZE, PMIX_UINT32, &here, sizeof here) == TUTTI_OK && here == size;
    if ((pmix.fence_ended = eventfd(0, EFD_CLOEXEC)) < 0)
        return fail(TUTTI_ERR_SYSTEM, "cannot open an eventfd: %m");
    pmix.owner = getpid();
    on_exit(finalize, NULL);
    return TUTTI_OK;
}

int pmix_appnum(void)
{
    uint32_t number = 0;
    bool is_given =
        pmix.owner == getpid() && get(pmix.self.rank, PMIX_APPNUM, PMIX_UINT32, &number, sizeof number) == TUTTI_OK;
    return is_given ? (int)number : -1;
}

tutti_status pmix_open(struct launcher *launcher)
{
    if (pmix.owner && pmix.owner != getpid())
        return fail(TUTTI_ERR_USAGE, "this process was forked from a rank, and is not one of the launcher's");
    tutti_status status = pmix.owner ? TUTTI_OK : connect_to_server();
    launcher->rank = (int)pmix.self.rank;
    pmix.stall = launcher->settings->stall;
    launcher->size = pmix.size;
    launcher->is_one_host = pmix.is_one_host;
    launcher->share_id = share_id;
    return status;
}

static void add_string(pmix_app_t *app, const char *key, const char *value)
{
    if (!value)
        return;
    pmix_info_t *info = &app->info[app->ninfo++];
    snprintf(info->key, sizeof info->key, "%s", key);
    info->value = (pmix_value_t){PMIX_STRING, .data.string = (char *)value};
}

static tutti_status spawn(struct launcher *launcher, const tutti_program *programs, int count, const char *port)
{
    (void)launcher;
    pmix_app_t *apps = calloc((size_t)count, sizeof *apps);
    pmix_info_t(*infos)[2] = calloc((size_t)count, sizeof *infos);
    char *environment[] = {TEXT("TUTTI_SPAWN_PORT=%s", port), NULL};
    pmix_status_t result = PMIX_ERR_NOMEM;
    pmix_nspace_t job;
    for (int i = 0; apps && infos && i < count; i++) {
        apps[i] = (pmix_app_t){*programs[i].argv, programs[i].argv, environment, "/", programs[i].count, infos[i]};
        add_string(&apps[i], PMIX_HOST, programs[i].hosts);
        add_string(&apps[i], PMIX_HOSTFILE, programs[i].hostfile);
        apps[i].info = apps[i].ninfo ? infos[i] : NULL; /* with a count of 0, PMIx would look for an end mark */
    }
    if (apps && infos)
        result = pmix.Spawn(NULL, 0, apps, (size_t)count, job);
    free(apps);
    free(infos);
    if (result == PMIX_SUCCESS)
        return TUTTI_OK;
    return fail(TUTTI_ERR_SYSTEM,
                "the launcher has not started the processes: PMIx_Spawn gave %s. It needs a free slot "
                "for each, or --oversubscribe",
                pmix.Error_string(result));
}

const struct spawner openmpi_spawner = {spawn};

#else

const struct spawner openmpi_spawner; /* never used, since pmix_open() fails */

const char *pmix_version(void)
{
    fail(TUTTI_ERR_SYSTEM, "Tutti was built without pmix.h; install PMIx's headers and build it again");
    return NULL;
}

tutti_status pmix_open(struct launcher *launcher)
{
    (void)launcher;
    pmix_version();
    return fail(TUTTI_ERR_SYSTEM, "the launcher speaks PMIx, but %s", tutti_last_error());
}

int pmix_appnum(void)
{
    return -1;
}

void pmix_abort(int status, const char *reason)
{
    (void)status, (void)reason;
}

#endif
