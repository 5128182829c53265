/* A profiler plug-in for NVIDIA's NCCL, which gives each communicator an observer. Every callback succeeds at once.
 *
 * A collective's or a message's event ends as soon as it is enqueued. The events of its kernel's channels, which come
 * from a thread of NCCL's, tell when it runs. They also make each replay of a graph send its events again, on all ranks
 * alike. The events of the network's proxy are not asked for: they cost more, they cover only the network, and under
 * PXN they come in another process, with this one's pointers. */
#include "interface.h"
#include "threads.h"

#include <string.h>
#include <tutti.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* ---- Functions and types, with the numbers that version 1 has for them. The commonest are first ---- */

struct term {
    const char *name;
    int number, meaning;
};

static const struct term functions[] = {
    {"AllReduce", 4, TUTTI_OBSERVED_ALLREDUCE},
    {"Send", 6, TUTTI_OBSERVED_SEND},
    {"Recv", 7, TUTTI_OBSERVED_RECV},
    {"AllGather", 2, TUTTI_OBSERVED_ALLGATHER},
    {"ReduceScatter", 3, TUTTI_OBSERVED_REDUCE_SCATTER},
    {"Broadcast", 0, TUTTI_OBSERVED_BROADCAST},
    {"Reduce", 1, TUTTI_OBSERVED_REDUCE},
};

/* NCCL has no name for uint8. So a type that is not here counts as that, which it does on all ranks alike. */
static const struct term types[] = {
    {"ncclFloat32", 7, TUTTI_FLOAT32},
    {"ncclBfloat16", 9, TUTTI_BFLOAT16},
    {"ncclInt8", 0, TUTTI_INT8},
    {"ncclFloat16", 6, TUTTI_FLOAT16},
    {"ncclInt64", 4, TUTTI_INT64},
    {"ncclInt32", 2, TUTTI_INT32},
    {"ncclFloat64", 8, TUTTI_FLOAT64},
    {"ncclUint32", 3, TUTTI_UINT32},
    {"ncclUint64", 5, TUTTI_UINT64},
    {"ncclFloat8e4m3", 10, TUTTI_FLOAT8_E4M3},
    {"ncclFloat8e5m2", 11, TUTTI_FLOAT8_E5M2},
};

enum { NO_FUNCTION = -1, NO_NUMBER = -1 };

static int look_up(const struct term *terms, size_t count, const char *name, int number, int otherwise)
{
    for (const struct term *term = terms; term < terms + count; term++)
        if (name ? strcmp(name, term->name) == 0 : number == term->number)
            return term->meaning;
    return otherwise;
}

static tutti_observed_kind kind_of(const char *name, int number)
{
    return (tutti_observed_kind)look_up(functions, COUNT_OF(functions), name, number, NO_FUNCTION);
}

static tutti_type type_of(const char *name, int number)
{
    return (tutti_type)look_up(types, COUNT_OF(types), name, number, TUTTI_UINT8);
}

/* ---- Events. A task's handle is its ticket, which is odd; a channel's is a tutti_running_call ---- */

static void *enqueue(tutti_observer *observer, tutti_observed_call call)
{
    if (call.kind > TUTTI_OBSERVED_REDUCE && call.kind < TUTTI_OBSERVED_SEND) /* it has no root */
        call.rank = 0;
    return (void *)(uintptr_t)tutti_observer_enqueue(observer, &call); /* NOLINT(performance-no-int-to-ptr) */
}

/* NCCL also sends the ancestors of the events in the mask, and stops none that has NULL. */
static void *start_other(tutti_observer *observer, uint64_t type, const union task *task)
{
    const struct collective *collective = &task->collective;
    const struct message *message = &task->message;
    switch (type) {
    case EVENT_COLLECTIVE:
        return enqueue(observer, (tutti_observed_call){kind_of(collective->function, NO_NUMBER),
                                                       type_of(collective->type, NO_NUMBER), collective->count,
                                                       collective->root, collective->sequence});
    case EVENT_MESSAGE:
        return enqueue(observer,
                       (tutti_observed_call){kind_of(message->function, NO_NUMBER), type_of(message->type, NO_NUMBER),
                                             message->count, message->peer});
    case EVENT_COLLECTIVE_CALL:
        if (!task->call.is_captured)
            tutti_observer_begin(observer, kind_of(task->call.function, NO_NUMBER));
        tutti_observer_set_thread(observer, thread_id());
        return NULL;
    case EVENT_MESSAGE_CALL: tutti_observer_set_thread(observer, thread_id()); return NULL;
    default: return NULL;
    }
}

/* Returns the event's handle. A collective may have dozens of channels. */
static inline void *start(tutti_observer *observer, uint64_t type, void *parent, const union task *task)
{
    return type == EVENT_KERNEL_CHANNEL ? tutti_observer_start(observer, (uintptr_t)parent)
                                        : start_other(observer, type, task);
}

static bool is_task(uint64_t type)
{
    return type == EVENT_COLLECTIVE || type == EVENT_MESSAGE;
}

/* Before version 5, NCCL sends a group's tasks only if the group has a handle. It is odd, so stop() ignores it. */
#define GROUP_HANDLE ((void *)1)

/* Before version 5, only a task's event shows which thread makes the calls, and not when a graph replays it. Returns
 * whether the thread is the program's. */
static bool note_thread(tutti_observer *observer)
{
    if (thread_is_cudas())
        return false;
    tutti_observer_set_thread(observer, thread_id());
    return true;
}

/* With no events of kernels, only the ranks that use the network get those of a graph, so no two can be compared. */
static void note_task_v1(tutti_observer *observer, const struct comm_label *comm, int rank)
{
    if (!note_thread(observer))
        tutti_observer_withdraw(observer);
    tutti_observer_join(observer, comm->id, comm->name, rank, 0);
}

static nccl_result start_v1(void *observer, void **handle, const struct event_v1 *event)
{
    const struct collective_v1 *collective = &event->collective;
    const struct message_v1 *message = &event->message;
    if (is_task(event->type))
        note_task_v1(observer, &event->comm, event->rank);
    if (event->type == EVENT_COLLECTIVE)
        *handle = enqueue(observer,
                          (tutti_observed_call){kind_of(NULL, collective->function), type_of(NULL, collective->type),
                                                collective->count, collective->root, collective->sequence});
    else if (event->type == EVENT_MESSAGE)
        *handle = enqueue(observer, (tutti_observed_call){kind_of(NULL, message->function),
                                                          type_of(NULL, message->type), message->count, message->peer});
    else
        *handle = event->type == EVENT_GROUP ? GROUP_HANDLE : NULL;
    return NCCL_SUCCESS;
}

static nccl_result start_v2(void *observer, void **handle, const struct event_v2 *event)
{
    if (is_task(event->type))
        note_task_v1(observer, &event->comm, event->rank);
    *handle = event->type == EVENT_GROUP ? GROUP_HANDLE : start(observer, event->type, event->parent, &event->task);
    return NCCL_SUCCESS;
}

static nccl_result start_v4(void *observer, void **handle, const struct event_v4 *event)
{
    if (is_task(event->type))
        note_thread(observer);
    *handle = event->type == EVENT_GROUP ? GROUP_HANDLE : start(observer, event->type, event->parent, &event->task);
    return NCCL_SUCCESS;
}

static nccl_result start_v5(void *observer, void **handle, const struct event_v5 *event)
{
    *handle = start(observer, event->type, event->parent, &event->task);
    return NCCL_SUCCESS;
}

static nccl_result start_v8(void *observer, void **handle, const struct event_v8 *event)
{
    *handle = start(observer, event->type, event->parent, &event->task);
    return NCCL_SUCCESS;
}

static nccl_result stop(void *handle)
{
    if ((uintptr_t)handle % 2 == 0)
        tutti_observer_stop(handle);
    return NCCL_SUCCESS;
}

static nccl_result stop_with_time(void *handle, const struct event_v8 *time)
{
    return stop(handle);
}

static nccl_result ignore_state(void *handle, int state, const void *arguments)
{
    return NCCL_SUCCESS;
}

/* ---- Communicators. The mask is the process's, so it is set even if this one gets no observer ---- */

static nccl_result create(void **context, int *mask, tutti_observed_parts parts)
{
    *mask = EVENT_COLLECTIVE | EVENT_MESSAGE | (parts == TUTTI_PARTS_NONE ? 0 : EVENT_KERNEL_CHANNEL);
    *context = tutti_observer_create(parts);
    return NCCL_SUCCESS;
}

/* Version 3 has events of kernels. But after a graph's replays, 2.26.2 waits for ones that never come, and its
 * ncclCommDestroy() then hangs. */
static nccl_result create_v1(void **context, int *mask)
{
    threads_find_cuda();
    return create(context, mask, TUTTI_PARTS_NONE);
}

/* NCCL sends a channel's events when the GPU's count of work reaches its own. Up to version 6, its own leaves out each
 * message to oneself, and each replay that follows an uncaptured call. */
static nccl_result create_v5(void **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank,
                             nccl_logger *logger)
{
    create(context, mask, TUTTI_PARTS_EARLY);
    tutti_observer_join(*context, id, name, rank, size);
    return NCCL_SUCCESS;
}

static nccl_result create_v4(void **context, int *mask, const char *name, uint64_t id, int nodes, int size, int rank,
                             nccl_logger *logger)
{
    threads_find_cuda();
    return create_v5(context, id, mask, name, nodes, size, rank, logger);
}

/* No wait may be inferred: NCCL's RAS client can switch the events off, which it does on each rank at another call. */
static nccl_result create_v7(void **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank,
                             nccl_logger *logger)
{
    create(context, mask, TUTTI_PARTS_EXACT);
    tutti_observer_join(*context, id, name, rank, size);
    return NCCL_SUCCESS;
}

/* `config` asks for timestamps, and is zero for none. */
static nccl_result create_v8(void **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank,
                             nccl_logger *logger, void *config)
{
    return create_v7(context, id, mask, name, nodes, size, rank, logger);
}

static nccl_result finalize(void *observer)
{
    tutti_observer_destroy(observer);
    return NCCL_SUCCESS;
}

#define MEMBERS(init, start, stop)                         \
    {                                                      \
        "Tutti", init, start, stop, ignore_state, finalize \
    }
#define EXPORT __attribute__((visibility("default"))) const

EXPORT PLUGIN(init_v1, struct event_v1, stop_v1) ncclProfiler_v1 = MEMBERS(create_v1, start_v1, stop);
EXPORT PLUGIN(init_v1, struct event_v2, stop_v1) ncclProfiler_v2 = MEMBERS(create_v1, start_v2, stop);
EXPORT PLUGIN(init_v1, struct event_v2, stop_v1) ncclProfiler_v3 = MEMBERS(create_v1, start_v2, stop);
EXPORT PLUGIN(init_v4, struct event_v4, stop_v1) ncclProfiler_v4 = MEMBERS(create_v4, start_v4, stop);
EXPORT PLUGIN(init_v5, struct event_v5, stop_v1) ncclProfiler_v5 = MEMBERS(create_v5, start_v5, stop);
EXPORT PLUGIN(init_v5, struct event_v5, stop_v1) ncclProfiler_v6 = MEMBERS(create_v5, start_v5, stop);
EXPORT PLUGIN(init_v5, struct event_v5, stop_v1) ncclProfiler_v7 = MEMBERS(create_v7, start_v5, stop);
EXPORT PLUGIN(init_v8, struct event_v8, stop_v8) ncclProfiler_v8 = MEMBERS(create_v8, start_v8, stop_with_time);
