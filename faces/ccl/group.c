/* Groups. The engine's group holds the operations; this one holds what NCCL's rules add to them. */
#include "face.h"

#include <stdlib.h>

_Thread_local struct group group;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of the spare notes */
static struct note *spare_notes;                         /* so that a warm group allocates nothing */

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
    ncclResult_t result = first_error;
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
        first_error = ncclSuccess;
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
