/* NCCL's groups. The engine's group holds the operations, and this one holds the tasks that NCCL's rules add. */
#include "face.h"

#include <stdlib.h>

_Thread_local struct group group;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards free_tasks */
static struct task *free_tasks;                          /* so that a warm group allocates nothing */

/* ---- Tasks ---- */

struct task *group_add_task(const char *call, enum task_kind kind, ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    struct task *task = free_tasks;
    if (task)
        free_tasks = task->next;
    pthread_mutex_unlock(&lock);
    if (!task && !(task = malloc(sizeof *task))) {
        fail(call, ncclSystemError, "out of memory");
        return NULL;
    }
    *task = (struct task){.next = group.tasks, .kind = kind, .comm = comm, .is_blocking = comm->is_blocking};
    comm->references++;
    if (kind != TASK_DESTROY)
        group_note_work(comm);
    return group.tasks = task;
}

static void release_tasks(struct task *tasks, bool rolls_back)
{
    for (struct task *task = tasks, *next; task; task = next) {
        next = task->next;
        if (task->kind == TASK_CREATE && rolls_back)
            *task->output = NULL;
        if (task->kind == TASK_DESTROY || (task->kind == TASK_CREATE && rolls_back))
            comm_destroy(task->comm);
        comm_release(task->comm);
        pthread_mutex_lock(&lock);
        task->next = free_tasks;
        free_tasks = task;
        pthread_mutex_unlock(&lock);
    }
}

/* A send to oneself needs its receive in the same group, or the group would never complete. */
static ncclResult_t check_self_messages(const char *call, const struct task *tasks)
{
    for (const struct task *task = tasks; task; task = task->next) {
        int unmatched_sends = 0;
        for (const struct task *other = tasks; other && task->is_with_self; other = other->next)
            if (other->comm == task->comm && other->is_with_self)
                unmatched_sends += other->kind == TASK_SEND_TO_SELF ? 1 : -1;
        if (unmatched_sends)
            return fail(call, ncclInvalidUsage, "%s in the same group",
                        unmatched_sends > 0 ? "a send to oneself needs its receive"
                                            : "a receive from oneself needs its send");
    }
    return ncclSuccess;
}

ncclResult_t check_received(const char *call, const tutti_envelope *envelope, size_t bytes)
{
    if (likely(envelope->bytes == bytes))
        return ncclSuccess;
    return fail(call, ncclInvalidUsage, "rank %d sent %zu bytes, but the receive is for %zu", envelope->source,
                envelope->bytes, bytes);
}

/* ---- Starting and ending ---- */

static ncclResult_t attach_all(const char *call, struct task *tasks)
{
    ncclResult_t result = ncclSuccess;
    start_attaching(tasks);
    for (const struct task *task = tasks; task; task = task->next) {
        if (task->kind != TASK_CREATE)
            continue;
        tutti_status status =
            task->attach_request ? tutti_wait(task->attach_request) : tutti_comm_status(task->comm->tutti);
        result = result ? result : from_engine(call, status);
    }
    return result;
}

static ncclResult_t group_run(const char *call, struct task *tasks)
{
    bool has_blocking = false, has_nonblocking = false;
    for (const struct task *task = tasks; task; task = task->next)
        if (is_lifecycle_task(task))
            *(task->is_blocking ? &has_blocking : &has_nonblocking) = true;
    ncclResult_t result = check_self_messages(call, tasks);
    if (has_blocking && has_nonblocking)
        result = fail(call, ncclInvalidArgument, "one group has both blocking and nonblocking communicators");
    if (result != ncclSuccess) {
        tutti_group_discard(NULL);
        return result;
    }
    if (has_nonblocking && !group.has_data)
        return async_start(call, tasks);
    result = from_engine(call, tutti_group_end(NULL));
    for (const struct task *task = tasks; task && result == ncclSuccess; task = task->next)
        if (task->kind == TASK_RECV)
            result = check_received(call, &task->envelope, task->bytes);
    return result || !(has_blocking || has_nonblocking) ? result : attach_all(call, tasks);
}

/* Unless `seconds` is NULL, discards the group and only predicts its time. */
static ncclResult_t group_end(const char *call, double *seconds)
{
    if (!group.depth)
        return fail(call, ncclInvalidUsage, "this thread has started no group");
    if (--group.depth)
        return ncclSuccess;
    struct task *tasks = group.tasks;
    group.tasks = NULL;
    ncclResult_t result = first_error;
    if (result != ncclSuccess || seconds)
        tutti_group_discard(seconds);
    else
        result = group_run(call, tasks);
    release_tasks(tasks, seconds || (result != ncclSuccess && result != ncclInProgress));
    return result;
}

ncclResult_t group_enter(const char *call)
{
    static atomic_uint groups;
    if (!group.depth) {
        tutti_status status = tutti_group_start();
        if (status != TUTTI_OK)
            return engine_error(call, status);
        group = (struct group){.number = ++groups};
        first_error = ncclSuccess;
    }
    group.depth++;
    return ncclSuccess;
}

ncclResult_t group_leave(const char *call, ncclResult_t result)
{
    ncclResult_t at_end = group_end(call, NULL);
    return result != ncclSuccess ? result : at_end;
}

API(ncclResult_t, GroupStart, void)
{
    return group_enter(__func__);
}

API(ncclResult_t, GroupEnd, void)
{
    KEEP_SITE();
    return group_end(__func__, NULL);
}

API(ncclResult_t, GroupSimulateEnd, ncclSimInfo_t *simInfo)
{
    static const ncclSimInfo_t fresh = NCCL_SIM_INFO_INITIALIZER;
    if (simInfo &&
        (simInfo->size < offsetof(ncclSimInfo_t, estimatedTime) + sizeof(float) || simInfo->magic != fresh.magic))
        fail(__func__, ncclInvalidArgument, "simInfo was not set to " MACRO_PREFIX "_SIM_INFO_INITIALIZER");
    else if (!simInfo)
        fail(__func__, ncclInvalidArgument, "simInfo is NULL");
    double seconds = 0;
    bool is_outermost = group.depth == 1;
    ncclResult_t result = group_end(__func__, &seconds);
    if (simInfo && result == ncclSuccess && is_outermost)
        simInfo->estimatedTime = (float)(seconds * 1e6);
    return result;
}
