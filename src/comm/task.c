/* Operations of the program's own, which its threads step whatever they wait for. */
#include "base/pool.h"
#include "comm/request.h"

#include <pthread.h>
#include <string.h>

atomic_int task_count, serving_count;

/* Held during steps, so a step's own tests do not start another. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list tasks = {&tasks, &tasks};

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
    pthread_mutex_lock(&lock);
    list_append(&tasks, &made->task.in_tasks);
    task_count++;
    serving_count += serves;
    pthread_mutex_unlock(&lock);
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
    pthread_mutex_lock(&lock);
    if (task_count) /* and so the engine runs */
        wakeup_signal(own_wakeup);
    pthread_mutex_unlock(&lock);
}

enum progress tasks_drive(bool in_service)
{
    if (pthread_mutex_trylock(&lock) != 0)
        return PROGRESS_CONTENDED;
    enum progress progress = PROGRESS_NONE;
    list_for_each(struct task, task, &tasks, in_tasks) {
        tutti_status status = in_service && !task->serves ? TUTTI_PENDING : task->step(task->context);
        if (status == TUTTI_PENDING)
            continue;
        task->cause = status == TUTTI_OK ? NULL : strdup(tutti_last_error());
        list_remove(&task->in_tasks);
        task_count--;
        serving_count -= task->serves;
        store_release(&task->status, status); /* pairs with task_result(), after which the task may be gone */
        wakeup_signal(own_wakeup);
        progress = PROGRESS_MADE;
    }
    pthread_mutex_unlock(&lock);
    return progress;
}

tutti_status task_result(const struct task *task)
{
    tutti_status status = load_acquire(&task->status);
    return status > TUTTI_PENDING ? fail(status, "%s", task->cause ? task->cause : tutti_status_text(status)) : status;
}
