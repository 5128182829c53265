/* Groups that create or finalize nonblocking communicators, and so go on after their end has returned. */
#include "face.h"

#include <stdlib.h>

/* A nonblocking group that has started. Its communicators are in progress until all its requests are complete. */
struct async_group {
    int references;
    int pending;
    tutti_request *requests[]; /* the engine's group, and an attach for each new communicator */
};

static pthread_mutex_t async_lock = PTHREAD_MUTEX_INITIALIZER;

/* The caller holds async_lock. The requests' results are dropped, since each communicator's status shows them. */
static void async_leave(ncclComm_t comm)
{
    struct async_group *async = atomic_exchange(&comm->async, NULL);
    if (async && --async->references == 0) {
        while (async->pending) /* returns at once: all its communicators are destroyed */
            tutti_wait(async->requests[--async->pending]);
        free(async);
    }
}

bool async_poll(ncclComm_t comm)
{
    if (!comm->async)
        return true;
    pthread_mutex_lock(&async_lock);
    struct async_group *async = comm->async;
    while (async && async->pending && tutti_test(async->requests[async->pending - 1]) != TUTTI_PENDING)
        async->pending--;
    bool is_complete = !async || !async->pending;
    if (is_complete)
        async_leave(comm);
    pthread_mutex_unlock(&async_lock);
    return is_complete;
}

void async_release(ncclComm_t comm)
{
    pthread_mutex_lock(&async_lock);
    async_leave(comm);
    pthread_mutex_unlock(&async_lock);
}

void start_attaching(struct task *tasks)
{
    for (struct task *task = tasks; task; task = task->next)
        if (task->kind == TASK_CREATE &&
            tutti_comm_attach(task->comm->tutti, task->comm->device, &task->attach_request))
            tutti_comm_abort(task->comm->tutti, tutti_last_error());
}

ncclResult_t async_start(const char *call, struct task *tasks)
{
    size_t requests = 1;
    for (const struct task *task = tasks; task; task = task->next)
        requests += task->kind == TASK_CREATE;
    struct async_group *async = calloc(1, sizeof *async + requests * sizeof(tutti_request *));
    if (!async) {
        tutti_group_discard(NULL);
        return fail(call, ncclSystemError, "out of memory");
    }
    tutti_status status = tutti_group_end(&async->requests[async->pending++]);
    if (status != TUTTI_OK) {
        free(async);
        return engine_error(call, status);
    }
    start_attaching(tasks);
    pthread_mutex_lock(&async_lock);
    for (struct task *task = tasks; task; task = task->next) {
        if (task->attach_request)
            async->requests[async->pending++] = task->attach_request;
        if (is_lifecycle_task(task) && !task->comm->async) {
            async->references++;
            task->comm->async = async;
        }
    }
    pthread_mutex_unlock(&async_lock);
    return ncclInProgress;
}
