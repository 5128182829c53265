/* Groups. The engine's group holds the operations; this one holds what NCCL's rules add to them. */
#include "face.h"

#include <stdlib.h>

_Thread_local struct group group;

/* A nonblocking group that has started. Its communicators are in progress until it is over. */
struct job {
    int references;
    int pending;
    tutti_request *requests[]; /* the engine's group, and the attachments of what it makes */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of the spare notes */
static struct note *spare_notes;                         /* so that a warm group allocates nothing */
static pthread_mutex_t job_lock = PTHREAD_MUTEX_INITIALIZER;

/* ---- Jobs ---- */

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

static bool is_management(const struct note *note)
{
    return note->kind == NOTE_MADE || note->kind == NOTE_BUSY;
}

/* Ranks on the host attach too, since others may have devices. A failure shows in the communicator's state. */
static void start_attachments(struct note *notes)
{
    for (struct note *note = notes; note; note = note->next)
        if (note->kind == NOTE_MADE && tutti_comm_attach(note->comm->engine, note->comm->device, &note->attachment))
            tutti_comm_abort(note->comm->engine, tutti_last_error());
}

static ncclResult_t attach_all(const char *call, struct note *notes)
{
    ncclResult_t result = ncclSuccess;
    start_attachments(notes);
    for (const struct note *note = notes; note; note = note->next) {
        if (note->kind != NOTE_MADE)
            continue;
        tutti_status status = note->attachment ? tutti_wait(note->attachment) : tutti_comm_status(note->comm->engine);
        result = result ? result : from_engine(call, status);
    }
    return result;
}

static ncclResult_t job_start(const char *call, struct note *notes)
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

/* ---- Notes ---- */

struct note *group_note(const char *call, enum note_kind kind, ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    struct note *note = spare_notes;
    if (note)
        spare_notes = note->next;
    pthread_mutex_unlock(&lock);
    if (!note && !(note = malloc(sizeof *note))) {
        refuse(call, ncclSystemError, "out of memory");
        return NULL;
    }
    *note = (struct note){.next = group.notes, .kind = kind, .comm = comm, .is_blocking = comm->is_blocking};
    comm->references++;
    return group.notes = note;
}

static void drop_notes(struct note *notes, bool undoes)
{
    for (struct note *note = notes, *next; note; note = next) {
        next = note->next;
        if (note->kind == NOTE_MADE && undoes)
            *note->output = NULL;
        if (note->kind == NOTE_DESTROY || (note->kind == NOTE_MADE && undoes))
            comm_end(note->comm);
        comm_release(note->comm);
        pthread_mutex_lock(&lock);
        note->next = spare_notes;
        spare_notes = note;
        pthread_mutex_unlock(&lock);
    }
}

/* A message to oneself that has no partner here could never get one. */
static ncclResult_t check_self_messages(const char *call, const struct note *notes)
{
    for (const struct note *note = notes; note; note = note->next) {
        int unmatched_sends = 0;
        for (const struct note *other = notes; other && note->is_with_self; other = other->next)
            if (other->comm == note->comm && other->is_with_self)
                unmatched_sends += other->kind == NOTE_SEND_TO_SELF ? 1 : -1;
        if (unmatched_sends)
            return refuse(call, ncclInvalidUsage, "%s in the same group",
                          unmatched_sends > 0 ? "a send to oneself needs its receive"
                                              : "a receive from oneself needs its send");
    }
    return ncclSuccess;
}

ncclResult_t check_received(const char *call, const tutti_envelope *envelope, size_t bytes)
{
    if (likely(envelope->bytes == bytes))
        return ncclSuccess;
    return refuse(call, ncclInvalidUsage, "rank %d sent %zu bytes, but the receive is for %zu", envelope->source,
                  envelope->bytes, bytes);
}

/* ---- Starting and ending ---- */

static ncclResult_t run(const char *call, struct note *notes)
{
    bool has_blocking = false, has_nonblocking = false;
    for (const struct note *note = notes; note; note = note->next)
        if (is_management(note))
            *(note->is_blocking ? &has_blocking : &has_nonblocking) = true;
    ncclResult_t result = check_self_messages(call, notes);
    if (has_blocking && has_nonblocking)
        result = refuse(call, ncclInvalidArgument, "one group has both blocking and nonblocking communicators");
    if (result != ncclSuccess) {
        tutti_group_discard(NULL);
        return result;
    }
    if (has_nonblocking && !group.has_data)
        return job_start(call, notes);
    result = from_engine(call, tutti_group_end(NULL));
    for (const struct note *note = notes; note && result == ncclSuccess; note = note->next)
        if (note->kind == NOTE_RECV)
            result = check_received(call, &note->envelope, note->bytes);
    return result || !(has_blocking || has_nonblocking) ? result : attach_all(call, notes);
}

/* With `seconds`, it only predicts. */
static ncclResult_t end(const char *call, double *seconds)
{
    if (!group.depth)
        return refuse(call, ncclInvalidUsage, "this thread has started no group");
    if (--group.depth)
        return ncclSuccess;
    struct note *notes = group.notes;
    group.notes = NULL;
    ncclResult_t result = group.error;
    if (result != ncclSuccess || seconds)
        tutti_group_discard(seconds);
    else
        result = run(call, notes);
    drop_notes(notes, seconds || (result != ncclSuccess && result != ncclInProgress));
    return result;
}

ncclResult_t group_enter(const char *call)
{
    if (!group.depth) {
        tutti_status status = tutti_group_start();
        if (status != TUTTI_OK)
            return engine_error(call, status);
        group = (struct group){0};
    }
    group.depth++;
    return ncclSuccess;
}

ncclResult_t group_leave(const char *call, ncclResult_t result)
{
    ncclResult_t at_end = end(call, NULL);
    return result != ncclSuccess ? result : at_end;
}

API(ncclResult_t, GroupStart, void)
{
    return group_enter(__func__);
}

API(ncclResult_t, GroupEnd, void)
{
    return end(__func__, NULL);
}

API(ncclResult_t, GroupSimulateEnd, ncclSimInfo_t *simInfo)
{
    static const ncclSimInfo_t fresh = NCCL_SIM_INFO_INITIALIZER;
    if (simInfo &&
        (simInfo->size < offsetof(ncclSimInfo_t, estimatedTime) + sizeof(float) || simInfo->magic != fresh.magic))
        refuse(__func__, ncclInvalidArgument, "simInfo was not set to " MACRO_PREFIX "_SIM_INFO_INITIALIZER");
    else if (!simInfo)
        refuse(__func__, ncclInvalidArgument, "simInfo is NULL");
    double seconds = 0;
    bool is_outermost = group.depth == 1;
    ncclResult_t result = end(__func__, &seconds);
    if (simInfo && result == ncclSuccess && is_outermost)
        simInfo->estimatedTime = (float)(seconds * 1e6);
    return result;
}
