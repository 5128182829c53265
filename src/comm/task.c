/* Tasks: operations that the program defines with a step function. progress.c steps them during every wait. */
#include "base/pool.h"
#include "comm/request.h"

static tutti_status start(struct engine *engine, tutti_status (*step)(void *context), void *context, bool serves,
                          tutti_request **request)
{
    if (!step || !request)
        return refuse(fail(TUTTI_ERR_ARGUMENT, "%s is NULL", step ? "request" : "step"));
    *request = NULL;
    if (group_depth)
        return refuse(fail(TUTTI_ERR_USAGE, "a task cannot start inside a group"));
    tutti_request *task = pool_alloc(sizeof *task);
    tutti_status status = task ? engine_enter(engine) : fail(TUTTI_ERR_MEMORY, "no memory for a request");
    if (status != TUTTI_OK) {
        pool_free(task, sizeof *task);
        return status;
    }
    *task = (tutti_request){.kind = REQUEST_TASK,
                            .caller = tutti_current_caller,
                            .task = {step, context, serves, .outcome = {TUTTI_PENDING}}};
    pthread_mutex_lock(&engine->task_lock);
    list_append(&engine->tasks, &task->task.in_tasks);
    engine->task_count++;
    engine->serving_count += serves;
    pthread_mutex_unlock(&engine->task_lock);
    *request = task;
    tutti_task_wake();
    return TUTTI_OK;
}

tutti_status tutti_task_start(tutti_status (*step)(void *context), void *context, tutti_request **request)
{
    return start(&process_engine, step, context, false, request);
}

tutti_status tutti_task_serve(tutti_status (*step)(void *context), void *context, tutti_request **request)
{
    tutti_status status = start(&process_engine, step, context, true, request);
    if (status == TUTTI_OK) {
        engine_lock(&process_engine);
        engine_expect_work(&process_engine);
        engine_unlock(&process_engine);
    }
    return status;
}

void tutti_thread_hide(void)
{
    is_library_thread = true;
}

void tutti_task_wake(void)
{
    pthread_mutex_lock(&process_engine.task_lock);
    if (process_engine.task_count) /* each task keeps the engine running */
        engine_wake(&process_engine);
    pthread_mutex_unlock(&process_engine.task_lock);
}
