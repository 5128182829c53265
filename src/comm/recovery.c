/* The entry points for going on after a loss, apart from the shrinks in constructors.c. */
#include "comm/request.h"

static int list_lost(tutti_comm *comm, int *ranks, int capacity, bool by_rank)
{
    int count = 0;
    if (!comm || comm->is_inherited)
        return 0;
    engine_lock(comm->engine);
    for (int rank = 0; comm->members && rank < comm->team.size; rank++) {
        if (!comm->members[rank].lost_as)
            continue;
        int index = by_rank ? count : (int)comm->members[rank].lost_as - 1;
        if (ranks && index < capacity)
            ranks[index] = rank;
        count++;
    }
    engine_unlock(comm->engine);
    return count;
}

int tutti_comm_lost(tutti_comm *comm, int *ranks, int capacity)
{
    return list_lost(comm, ranks, capacity, true);
}

int tutti_comm_losses(tutti_comm *comm, int *ranks, int capacity)
{
    return list_lost(comm, ranks, capacity, false);
}

int tutti_comm_acknowledge(tutti_comm *comm, int count)
{
    if (!comm || comm->is_inherited)
        return 0;
    engine_lock(comm->engine);
    if (count > 0)
        comm->acknowledged = (uint32_t)max_size(comm->acknowledged, min_size((size_t)count, comm->lost_count));
    if (comm->tolerates_losses)
        store_relaxed(&comm->has_new_loss, comm->acknowledged < comm->lost_count);
    count = (int)comm->acknowledged;
    engine_unlock(comm->engine);
    return count;
}

tutti_status tutti_comm_tolerate_losses(tutti_comm *comm)
{
    if (!comm || comm->is_inherited)
        return comm_explain(comm, "comm");
    if (comm->proxy)
        return fail(TUTTI_ERR_ARGUMENT, "a communicator with devices cannot tolerate losses");
    engine_lock(comm->engine);
    comm->tolerates_losses = true;
    engine_unlock(comm->engine);
    return TUTTI_OK;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the request writes *flags when it ends */
tutti_status tutti_comm_agree(tutti_comm *comm, unsigned long long *flags, tutti_request **request)
{
    tutti_request agree;
    if (request)
        *request = NULL;
    if (!comm || comm->is_inherited || !comm->is_created)
        return refuse(comm_explain(comm, "comm"));
    if (!flags)
        return refuse(fail(TUTTI_ERR_ARGUMENT, "flags is NULL"));
    request_init(&agree, REQUEST_AGREEMENT, comm, entry_caller());
    agree.agreement = NULL;
    agree.flags = flags;
    return request_submit(&agree, request);
}
