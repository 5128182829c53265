/* Sends events as each version of NCCL does. It shares no declaration with the plug-in: the offsets are those of NCCL's
 * own headers on a 64-bit machine, and all other bytes of an event are poison. */
#include "mock.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GROUP = 1, COLL = 2, P2P = 4, PROXY_OP = 8, KERNEL_CH = 64, GROUP_API = 256, COLL_API = 512, P2P_API = 1024 };
enum { KERNEL_CH_STOP = 22, FLOAT32 = 7, INT8 = 0 };

const char *const function_names[] = {"Broadcast", "Reduce",   "AllGather", "ReduceScatter",
                                      "AllReduce", "SendRecv", "Send",      "Recv"};
int version;

static void *library;
static int users, mask;
static const struct {
    const char *name;
    void (*init)(void);
    int (*start)(void *context, void **handle, void *event);
    void (*stop)(void);
    int (*record)(void *handle, int state, void *arguments);
    int (*finalize)(void *context);
} * plugin;

static void check(bool is_true, const char *what)
{
    if (!is_true) {
        fprintf(stderr, "mock: %s has failed\n", what);
        _Exit(1);
    }
}

void plugin_init(const char *path, struct comm *comm)
{
    char symbol[32];
    uint32_t config[2] = {0};
    snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", version);
    if (!version)
        return;
    if (users++ == 0)
        check((library = dlopen(path, RTLD_NOW | RTLD_LOCAL)) && (plugin = dlsym(library, symbol)), "loading");
    int result;
    if (version <= 3)
        result = ((int (*)(void **, int *))plugin->init)(&comm->context, &mask);
    else if (version == 4)
        result = ((int (*)(void **, int *, const char *, uint64_t, int, int, int, void *))plugin->init)(
            &comm->context, &mask, comm->name, comm->id, 1, comm->size, comm->rank, NULL);
    else if (version <= 7)
        result = ((int (*)(void **, uint64_t, int *, const char *, int, int, int, void *))plugin->init)(
            &comm->context, comm->id, &mask, comm->name, 1, comm->size, comm->rank, NULL);
    else
        result = ((int (*)(void **, uint64_t, int *, const char *, int, int, int, void *, void *))plugin->init)(
            &comm->context, comm->id, &mask, comm->name, 1, comm->size, comm->rank, NULL, config);
    check(result == 0 && !config[0] && !config[1] && !(mask & ~(COLL | P2P | KERNEL_CH)), "init");
    check(version > 3 || !(mask & KERNEL_CH), "keeping 2.26.2's proxy thread from waiting forever after a replay");
}

void plugin_finalize(struct comm *comm)
{
    if (!version)
        return;
    check(plugin->finalize(comm->context) == 0, "finalize");
    if (--users == 0)
        dlclose(library);
}

/* ---- Events ---- */

struct event {
    _Alignas(8) unsigned char bytes[192];
};

#define PUT(event, offset, type, value) memcpy((event)->bytes + (offset), &(type){value}, sizeof(type))

static struct event event_of(int type, void *parent, int rank)
{
    struct event event;
    memset(&event, 0xa5, sizeof event);
    if (version <= 4)
        PUT(&event, 0, uint8_t, (uint8_t)type);
    else
        PUT(&event, 0, uint64_t, (uint64_t)type);
    PUT(&event, 8, void *, parent);
    PUT(&event, 16, int, rank);
    return event;
}

static void *start(void *context, struct event event)
{
    if (!version)
        return NULL;
    void *handle = &event; /* NCCL reuses its handles, and some of its versions do not clear them */
    check(plugin->start(context, &handle, &event) == 0 && handle != &event, "startEvent");
    return handle;
}

static void stop(void *handle)
{
    if (handle && version <= 7)
        check(((int (*)(void *))plugin->stop)(handle) == 0, "stopEvent");
    else if (handle)
        check(((int (*)(void *, void *))plugin->stop)(handle, NULL) == 0, "stopEvent");
}

void send_call_events(struct task *task, bool is_captured)
{
    if (version < 5)
        return;
    void *group = start(task->comm->context, event_of(GROUP_API, NULL, 0));
    struct event call = event_of(task->function >= SEND ? P2P_API : COLL_API, group, 0);
    int at = version == 8 ? 40 : 24;
    PUT(&call, at, const char *, function_names[task->function]);
    PUT(&call, at + (task->function >= SEND ? 32 : 40), bool, is_captured);
    task->call_handle = start(task->comm->context, call);
    stop(task->call_handle);
    stop(group);
}

static void put_term(struct event *event, int offset, int number, const char *name)
{
    if (version == 1)
        PUT(event, offset, uint8_t, (uint8_t)number);
    else
        PUT(event, offset, const char *, name);
}

/* NCCL turns an allgather or a broadcast into bytes. */
static struct event event_of_task(const struct task *task, void *parent)
{
    bool is_bytes = task->function == ALLGATHER || task->function == BROADCAST;
    struct event event = event_of(task->function >= SEND ? P2P : COLL, parent, task->comm->rank);
    int at = version <= 3 || version == 8 ? 40 : 24;
    if (version <= 3) {
        PUT(&event, 24, const char *, task->comm->name);
        PUT(&event, 32, uint64_t, task->comm->id);
    }
    if (task->function >= SEND) {
        put_term(&event, at, task->function, function_names[task->function]);
        put_term(&event, at + 16, FLOAT32, "ncclFloat32");
        PUT(&event, at + 24, size_t, task->count);
        PUT(&event, at + 32, int, task->rank);
    } else {
        PUT(&event, at, uint64_t, task->sequence);
        put_term(&event, at + 8, task->function, function_names[task->function]);
        PUT(&event, at + 32, size_t, task->count * (is_bytes ? sizeof(float) : 1));
        PUT(&event, at + 40, int, task->rank);
        put_term(&event, at + (version == 1 ? 44 : 48), is_bytes ? INT8 : FLOAT32,
                 is_bytes ? "ncclInt8" : "ncclFloat32");
    }
    return event;
}

void send_task_events(struct task *tasks, size_t count)
{
    void *group = start(tasks->comm->context, event_of(GROUP, NULL, 0));
    if (!group && version <= 4)
        return;
    for (struct task *task = tasks; task < tasks + count; task++)
        task->handle = start(task->comm->context, event_of_task(task, version < 5 ? group : task->call_handle));
    for (struct task *task = tasks; task < tasks + count; task++)
        stop(task->handle);
    stop(group);
}

void send_kernel_starts(struct task *task)
{
    for (int channel = 0; mask & KERNEL_CH && channel < 2; channel++)
        task->channel_handles[channel] = start(task->comm->context, event_of(KERNEL_CH, task->handle, 0));
}

void send_kernel_stops(struct task *task)
{
    for (int channel = 0; channel < 2; channel++) {
        void *handle = task->channel_handles[channel];
        if (handle && version >= 4)
            check(plugin->record(handle, KERNEL_CH_STOP, (uint64_t[3]){0}) == 0, "recordEventState");
        stop(handle);
    }
}

void send_foreign_event(void)
{
    void *foreign = (void *)4096; /* NOLINT(performance-no-int-to-ptr) */
    stop(start(foreign, event_of(PROXY_OP, foreign, 0)));
}
