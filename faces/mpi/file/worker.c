/* A disk may take any time, so nonblocking accesses have threads of their own, which start on first use. */
#include "file.h"

void worker_init(struct worker *worker)
{
    pthread_mutex_init(&worker->mutex, NULL);
    pthread_cond_init(&worker->changed, NULL);
}

/* Waits for a job. Returns NULL once the queue is empty and must_stop is set. */
static struct job *dequeue_job(struct worker *worker)
{
    pthread_mutex_lock(&worker->mutex);
    while (!worker->first && !worker->must_stop)
        pthread_cond_wait(&worker->changed, &worker->mutex);
    struct job *job = worker->first;
    if (job)
        worker->first = job->next;
    pthread_mutex_unlock(&worker->mutex);
    return job;
}

static void *work(void *worker)
{
    tutti_thread_hide();
    for (struct job *job; (job = dequeue_job(worker));) {
        tutti_current_caller = job->caller;
        job->run(job);
    }
    return NULL;
}

int worker_submit(struct worker *worker, struct job *job)
{
    pthread_mutex_lock(&worker->mutex);
    int error = worker->is_running ? MPI_SUCCESS : thread_start(&worker->thread, work, worker);
    if (!error) {
        worker->is_running = true;
        job->next = NULL;
        job->caller = tutti_current_caller;
        *(worker->first ? &worker->last->next : &worker->first) = job;
        worker->last = job;
    }
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->changed);
    return error;
}

/* Waits for the queued jobs and ends the thread. The next worker_submit() starts a new one. */
static void worker_stop(struct worker *worker)
{
    if (!worker->is_running)
        return;
    pthread_mutex_lock(&worker->mutex);
    worker->must_stop = true;
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->changed);
    pthread_join(worker->thread, NULL);
    worker->is_running = worker->must_stop = false;
}

void file_wait_collectives(struct file *file)
{
    worker_stop(&file->workers[true]);
}

void file_wait_all(struct file *file)
{
    file_wait_collectives(file);
    worker_stop(&file->workers[false]);
}
