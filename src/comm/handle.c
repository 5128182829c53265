/* The entry points that end a communicator, and those that read or set its properties. */
#include "comm/device/attached.h"
#include "comm/job_abort.h"

#include <math.h>
#include <stdio.h>

tutti_status tutti_comm_close(tutti_comm *comm)
{
    if (!comm || comm->is_inherited)
        return TUTTI_OK;
    engine_lock(comm->engine);
    bool is_closed = comm->is_closed;
    engine_unlock(comm->engine);
    if (!is_closed)
        comm_close(comm, device_prepare_detach(comm));
    return TUTTI_OK;
}

tutti_status tutti_comm_destroy(tutti_comm *comm)
{
    if (!comm || comm->is_inherited)
        return TUTTI_OK;
    tutti_comm_close(comm);
    device_detach(comm);
    comm_linger(comm);
    comm_release(comm);
    return TUTTI_OK;
}

tutti_status tutti_comm_abandon(tutti_comm *comm)
{
    if (comm)
        comm->is_hurried = true;
    return tutti_comm_destroy(comm);
}

tutti_status tutti_comm_abort(tutti_comm *comm, const char *reason)
{
    if (!comm || comm->is_inherited)
        return comm_explain(comm, "comm");
    engine_lock(comm->engine);
    comm_abort(comm, "aborted", reason, true);
    engine_unlock(comm->engine);
    return TUTTI_OK;
}

int tutti_comm_abort_job(tutti_comm *comm, int status, const char *reason)
{
    if (!comm || comm->is_inherited || !comm->is_created)
        return status;
    engine_lock(comm->engine);
    int rank = team_global_rank(&comm->team, comm->rank);
    fault_note_job_abort(comm, (struct job_abort){rank == NO_GLOBAL_RANK ? comm->rank : rank, true, (uint8_t)status,
                                                  .follows_loss = comm->lost_count > 0});
    job_abort_obey(comm);
    comm_abort(comm, "aborted", reason, true);
    fault_spread(comm); /* which the abort has not, if the communicator had failed before */
    status = comm->job_abort.status;
    engine_unlock(comm->engine);
    return status;
}

tutti_status tutti_comm_revoke(tutti_comm *comm)
{
    if (!comm || comm->is_inherited)
        return comm_explain(comm, "comm");
    engine_lock(comm->engine);
    comm->diag.is_revoked = comm->is_created;
    comm_abort(comm, "revoked", NULL, false);
    engine_unlock(comm->engine);
    return TUTTI_OK;
}

tutti_status tutti_comm_finalize(tutti_comm *comm, tutti_request **request)
{
    tutti_request finalize;
    if (request)
        *request = NULL;
    if (!comm || !comm->is_open)
        return refuse(comm_explain(comm, "comm"));
    request_init(&finalize, REQUEST_FINALIZE, comm, entry_caller());
    finalize.number = 0;
    finalize.transfer = (struct transfer){.rank = NOBODY, .status = TUTTI_OK};
    return request_submit(&finalize, request);
}

int tutti_comm_rank(const tutti_comm *comm)
{
    return comm ? load_relaxed(&comm->rank) : -1;
}

int tutti_comm_size(const tutti_comm *comm)
{
    return comm ? load_relaxed(&comm->size) : -1;
}

int tutti_comm_host(const tutti_comm *comm, int rank)
{
    bool exists = comm && comm->is_created && rank >= 0 && rank < comm->team.size;
    return exists ? comm->team.members[rank].host : -1;
}

unsigned long long tutti_comm_process(const tutti_comm *comm, int rank)
{
    if (tutti_comm_host(comm, rank) < 0 || comm->is_inherited)
        return 0;
    engine_lock(comm->engine);
    uint64_t process = team_info(&comm->team, rank)->process;
    engine_unlock(comm->engine);
    return process;
}

int tutti_comm_parent_rank(const tutti_comm *comm, int rank)
{
    bool exists = comm && comm->is_created && rank >= 0 && rank < comm->team.size;
    return exists ? comm->team.members[rank].parent_rank : -1;
}

tutti_status tutti_comm_status(tutti_comm *comm)
{
    if (!comm)
        return comm_explain(comm, "comm");
    if (unlikely(load_relaxed(&comm->has_new_loss)) && !comm->is_inherited)
        watchdog_check_idle(comm);
    tutti_status status = load_acquire(&comm->status);
    return status > TUTTI_PENDING ? comm_report(comm) : status;
}

tutti_status tutti_comm_synchronize(tutti_comm *comm)
{
    if (!comm)
        return comm_explain(comm, "comm");
    comm_hold(comm);
    device_is_idle(comm, true);
    tutti_status status = tutti_comm_status(comm);
    comm_release(comm);
    return status;
}

tutti_status tutti_comm_set_name(tutti_comm *comm, const char *name)
{
    if (!comm || !name)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", comm ? "name" : "comm");
    engine_lock(comm->engine);
    snprintf(comm->name, sizeof comm->name, "%s", name);
    engine_unlock(comm->engine);
    return TUTTI_OK;
}

tutti_status tutti_comm_set_global_ranks(tutti_comm *comm, const int *ranks)
{
    if (!comm || !ranks)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", comm ? "ranks" : "comm");
    int size = tutti_comm_size(comm);
    if (size < 0)
        return comm_explain(comm, "comm");
    for (int rank = 0; rank < size; rank++)
        if (ranks[rank] < 0)
            return fail(TUTTI_ERR_ARGUMENT, "ranks[%d] is %d, but must be 0 or more", rank, ranks[rank]);
    engine_lock(comm->engine);
    bool is_set = rank_map_set(&comm->team.global_ranks, ranks, size);
    engine_unlock(comm->engine);
    return is_set ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no memory for %d ranks", size);
}

int tutti_comm_global_rank(tutti_comm *comm, int rank)
{
    if (!comm)
        return NO_GLOBAL_RANK;
    engine_lock(comm->engine);
    int global_rank = rank_map_get(&comm->team.global_ranks, rank);
    engine_unlock(comm->engine);
    return global_rank;
}

tutti_status tutti_comm_set_timeout(tutti_comm *comm, double seconds)
{
    if (!comm)
        return comm_explain(comm, "comm");
    if (!(seconds >= 0))
        return fail(TUTTI_ERR_ARGUMENT, "seconds is %g, but must be 0 or more", seconds);
    engine_lock(comm->engine);
    comm->timeout = seconds;
    engine_unlock(comm->engine);
    return TUTTI_OK;
}

static bool has_trace(void *trace)
{
    return ((struct trace_query *)trace)->is_complete;
}

tutti_status tutti_comm_write_trace(tutti_comm *comm, const char *path)
{
    if (!comm || comm->is_inherited || !comm->is_created)
        return comm_explain(comm, "comm");
    if (!path)
        return fail(TUTTI_ERR_ARGUMENT, "path is NULL");
    struct trace_query trace = {0};
    engine_lock(comm->engine);
    bool has_started = diag_start_trace(&comm->diag, &trace);
    engine_unlock(comm->engine);
    if (!has_started)
        return fail(TUTTI_ERR_MEMORY, "no memory for %d ranks", comm->team.size);
    engine_wait(comm->engine, POLL_ALL, has_trace, &trace, INFINITY);
    return diag_write_trace(&trace, path);
}

tutti_status tutti_counters_each(void (*visit)(const tutti_counter *counter, void *context), void *context)
{
    return visit ? diag_counters_each(&process_engine, visit, context) : fail(TUTTI_ERR_ARGUMENT, "visit is NULL");
}
