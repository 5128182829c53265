/* The calls that finalize, destroy and abort communicators. */
#include "face.h"

API(ncclResult_t, CommFinalize, ncclComm_t comm)
{
    ncclResult_t result = ncclSuccess;
    if (!comm || (result = comm_check(__func__, comm)) || (result = comm_check_not_ending(__func__, comm)))
        return result;
    if (comm->state == COMM_HALTED) /* so nothing is left to flush */
        return ncclSuccess;
    if ((result = group_enter(__func__)))
        return result;
    if (!group_note(__func__, NOTE_BUSY, comm))
        result = ncclSystemError;
    else if (!(result = from_engine(__func__, tutti_comm_finalize(comm->engine, NULL))))
        comm->state = COMM_FINALIZED;
    return group_leave(__func__, result);
}

/* The group may have operations on it. */
static ncclResult_t end_after_group(const char *call, ncclComm_t comm)
{
    if (group.depth)
        return group_note(call, NOTE_DESTROY, comm) ? ncclSuccess : ncclSystemError;
    comm_end(comm);
    return ncclSuccess;
}

API(ncclResult_t, CommDestroy, ncclComm_t comm)
{
    ncclResult_t result = comm ? comm_check(__func__, comm) : ncclSuccess;
    if (result || !comm)
        return result;
    comm->finishes_first = comm->device.vendor != TUTTI_HOST;
    return end_after_group(__func__, comm);
}

/* Programs also end well with this call, and a slower rank must still be able to finish its last operation. So it
 * leaves the rest to the engine, which fails the other ranks at once only if this one has operations pending. */
API(ncclResult_t, CommAbort, ncclComm_t comm)
{
    return comm ? end_after_group(__func__, comm) : ncclSuccess;
}
