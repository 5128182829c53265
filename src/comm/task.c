/* Operations of the program's own, which its threads step whatever they wait for. */
#include "base/pool.h"
#include "comm/request.h"

#include <pthread.h>
#include <string.h>

static tutti_status start(tutti_status (*step)(void *context), void *context, bool serves, tutti_request **request)
{
    if (!step || !request)
        return refuse(fail(TUTTI_ERR_ARGUMENT, "%s is NULL", step ? "request" : "step"));
    *request = NULL;
    if (group_depth)
        return refuse(fail(TUTTI_ERR_USAGE, "a task cannot start inside a group"));
    tutti_request *made = pool_alloc(sizeof *made);
    tutti_status status = made ? engine_enter() : fail(TUTTI_ERR_MEMORY, "no memory for a request");
    if (status != TUTTI_OK) {
        pool_free(made, sizeof *made);
        return status;
    }
    *made = (tutti_request){.kind = REQUEST_TASK, .task = {step, context, serves, .status = TUTTI_PENDING}};
    pthread_mutex_lock(&progress_state.task_lock);
    list_append(&progress_state.tasks, &made->task.in_tasks);
    progress_state.task_count++;
    progress_state.serving_count += serves;
    pthread_mutex_unlock(&progress_state.task_lock);
    *request = made;
    tutti_task_wake();
    return TUTTI_OK;
}

tutti_status tutti_task_start(tutti_status (*step)(void *context), void *context, tutti_request **request)
{
    return start(step, context, false, request);
}

tutti_status tutti_task_serve(tutti_status (*step)(void *context), void *context, tutti_request **request)
{
    tutti_status status = start(step, context, true, request);
    if (status == TUTTI_OK) {
        engine_lock();
        engine_expect_work();
        engine_unlock();
    }
    return status;
}

void tutti_thread_hide(void)
{
    is_library_thread = true;
}

void tutti_task_wake(void)
{
    pthread_mutex_lock(&progress_state.task_lock);
    if (progress_state.task_count) /* and so the engine runs */
        wakeup_signal(own_wakeup);
    pthread_mutex_unlock(&progress_state.task_lock);
}

