/* The calls that finalize, destroy and abort communicators. */
#include "face.h"

API(ncclResult_t, CommFinalize, ncclComm_t comm)
{
    KEEP_SITE();
    ncclResult_t result = ncclSuccess;
    if (!comm || (result = comm_check(__func__, comm)) || (result = comm_check_not_ending(__func__, comm)))
        return result;
    if (comm->state == COMM_SHRINK_ABORTED) /* it has nothing left to flush */
        return ncclSuccess;
    if ((result = group_enter(__func__)))
        return result;
    if (!group_add_task(__func__, TASK_BUSY, comm))
        result = ncclSystemError;
    else if (!(result = from_engine(__func__, tutti_comm_finalize(comm->tutti, NULL))))
        comm->state = COMM_FINALIZED;
    return group_leave(__func__, result);
}

/* Inside a group, destruction waits for the end, since the group may have operations on the communicator. */
static ncclResult_t destroy_after_group(const char *call, ncclComm_t comm)
{
    if (group.depth)
        return group_add_task(call, TASK_DESTROY, comm) ? ncclSuccess : ncclSystemError;
    comm_destroy(comm);
    return ncclSuccess;
}

API(ncclResult_t, CommDestroy, ncclComm_t comm)
{
    ncclResult_t result = comm ? comm_check(__func__, comm) : ncclSuccess;
    if (result || !comm)
        return result;
    comm->sync_on_destroy = comm->device.vendor != TUTTI_HOST;
    return destroy_after_group(__func__, comm);
}

/* Programs also call this on a normal exit, when a slower rank must still be able to finish its last operation. So this
 * only abandons the communicator: the engine fails the other ranks at once only if this rank has operations pending.
 *
 * torch aborts all its communicators in one group, since one's operation may be on a stream behind another's. So each
 * is closed at once, and the group's end, which waits for the device, finds none that still holds a stream. But work
 * that the group itself holds on a communicator must run first, as a shrink before its parent's abort does. */
API(ncclResult_t, CommAbort, ncclComm_t comm)
{
    if (!comm)
        return ncclSuccess;
    comm->references++; /* the close lets another thread's destroy finish */
    comm->is_aborted = true;
    if (!group_has_work(comm))
        comm_close(comm);
    ncclResult_t result = destroy_after_group(__func__, comm);
    comm_release(comm);
    return result;
}
