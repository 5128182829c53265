/* Groups that create or finalize nonblocking communicators, and so go on after their end has returned. */
#include "face.h"

#include <stdlib.h>

/* A nonblocking group that has started. Its communicators are in progress until it is over. */
struct job {
    int references;
    int pending;
    tutti_request *requests[]; /* the engine's group, and the attachments of what it makes */
};

static pthread_mutex_t job_lock = PTHREAD_MUTEX_INITIALIZER;

/* Needs the jobs' lock. The result is in the state of the communicators themselves. */
static void job_leave(ncclComm_t comm)
{
    struct job *job = atomic_exchange(&comm->job, NULL);
    if (job && --job->references == 0) {
        while (job->pending) /* at once, since all of its communicators have ended */
            tutti_wait(job->requests[--job->pending]);
        free(job);
    }
}

bool job_is_over(ncclComm_t comm)
{
    if (!comm->job)
        return true;
    pthread_mutex_lock(&job_lock);
    struct job *job = comm->job;
    while (job && job->pending && tutti_test(job->requests[job->pending - 1]) != TUTTI_PENDING)
        job->pending--;
    bool is_over = !job || !job->pending;
    if (is_over)
        job_leave(comm);
    pthread_mutex_unlock(&job_lock);
    return is_over;
}

void job_abandon(ncclComm_t comm)
{
    pthread_mutex_lock(&job_lock);
    job_leave(comm);
    pthread_mutex_unlock(&job_lock);
}

void start_attachments(struct note *notes)
{
    for (struct note *note = notes; note; note = note->next)
        if (note->kind == NOTE_MADE && tutti_comm_attach(note->comm->engine, note->comm->device, &note->attachment))
            tutti_comm_abort(note->comm->engine, tutti_last_error());
}

ncclResult_t job_start(const char *call, struct note *notes)
{
    size_t requests = 1;
    for (const struct note *note = notes; note; note = note->next)
        requests += note->kind == NOTE_MADE;
    struct job *job = calloc(1, sizeof *job + requests * sizeof(tutti_request *));
    if (!job) {
        tutti_group_discard(NULL);
        return refuse(call, ncclSystemError, "out of memory");
    }
    tutti_status status = tutti_group_end(&job->requests[job->pending++]);
    if (status != TUTTI_OK) {
        free(job);
        return engine_error(call, status);
    }
    start_attachments(notes);
    pthread_mutex_lock(&job_lock);
    for (struct note *note = notes; note; note = note->next) {
        if (note->attachment)
            job->requests[job->pending++] = note->attachment;
        if (is_management(note) && !note->comm->job) {
            job->references++;
            note->comm->job = job;
        }
    }
    pthread_mutex_unlock(&job_lock);
    return ncclInProgress;
}
