/* The calls of ULFM (User Level Failure Mitigation), by which a program finds out who has died, and goes on.
 *
 * The engine does the work. An intercommunicator is one engine communicator, so each call covers both its groups. */
#include "request.h"

/* ---- Revoking ---- */

int mpi_comm_revoke(struct comm *comm)
{
    if (!process.tolerates_faults) /* the other ranks would take it for MPI_Abort */
        return fail(MPI_ERR_UNSUPPORTED_OPERATION,
                    "fault tolerance is off: start the job with --with-ft ulfm, or set TUTTI_WITH_FT=ulfm");
    TRY(engine_result(tutti_comm_abort(comm->tutti, "MPIX_Comm_revoke")));
    watcher_spread_faults();
    return MPI_SUCCESS;
}

int mpi_comm_is_revoked(struct comm *comm, int *flag)
{
    *flag = comm_is_revoked(comm);
    return MPI_SUCCESS;
}

/* ---- Who has died ---- */

/* The first `most` ranks that are known to be dead, in the order in which they became known. */
static struct group *group_of_dead(const struct comm *comm, int most)
{
    int *members = allocate((size_t)most, sizeof *members), known = tutti_comm_losses(comm->tutti, members, most);
    int count = MIN(known, most);
    for (int i = 0; i < count; i++)
        members[i] = comm_member(comm, members[i]);
    struct group *group = group_create(members, count);
    free(members);
    return group;
}

int mpi_comm_get_failed(struct comm *comm, struct group **failedgrp)
{
    *failedgrp = group_of_dead(comm, comm_engine_size(comm));
    return MPI_SUCCESS;
}

int mpi_comm_ack_failed(struct comm *comm, int num_to_ack, int *num_acked)
{
    *num_acked = tutti_comm_acknowledge(comm->tutti, num_to_ack);
    return MPI_SUCCESS;
}

int mpi_comm_failure_ack(struct comm *comm)
{
    tutti_comm_acknowledge(comm->tutti, comm_engine_size(comm));
    return MPI_SUCCESS;
}

int mpi_comm_failure_get_acked(struct comm *comm, struct group **failedgrp)
{
    *failedgrp = group_of_dead(comm, tutti_comm_acknowledge(comm->tutti, 0));
    return MPI_SUCCESS;
}

/* ---- Agreeing ---- */

/* Each group of an intercommunicator has half of `flags`, and gets the other group's half as its result. */
struct agreement {
    struct request request;
    int *flag;
    unsigned long long flags;
};

/* The shift of a group's half, by its first rank in the engine. */
static int half_of(int first_rank)
{
    return first_rank ? 32 : 0;
}

static int agreement_start(struct request *request)
{
    struct agreement *agreement = (struct agreement *)request;
    unsigned long long cleared = ~(uint32_t)*agreement->flag;
    agreement->flags = ~(cleared << half_of(request->comm->first_own));
    return engine_result(tutti_comm_agree(request->tutti, &agreement->flags, &request->parts->pending));
}

/* This is not the class's `finish`, because the flag is valid after MPIX_ERR_PROC_FAILED too. */
static int agreement_report(struct request *request, MPI_Status *status)
{
    (void)status;
    struct agreement *agreement = (struct agreement *)request;
    *agreement->flag = (int)(uint32_t)(agreement->flags >> half_of(request->comm->first_peer));
    return MPI_SUCCESS;
}

int mpi_comm_agree(struct comm *comm, int *flag, int form, struct request **request)
{
    static const struct request_class class = {.start = agreement_start, .report = agreement_report};
    struct agreement *agreement = request_create(&class, sizeof *agreement, comm, 1);
    agreement->flag = flag;
    return request_launch(&agreement->request, MPI_SUCCESS, form, NULL, request);
}

/* ---- Shrinking ---- */

/* MPIX_Comm_ishrink gives out the handle at once, so `survivors` has the parent's groups until it is complete. */
struct shrinking {
    struct request request;
    struct comm *survivors; /* held */
};

static int shrinking_start(struct request *request)
{
    struct comm *survivors = ((struct shrinking *)request)->survivors;
    return engine_result(tutti_comm_shrink_to_survivors(request->tutti, &survivors->tutti, &request->parts->pending));
}

static int shrinking_finish(struct request *request)
{
    comm_drop_absent(((struct shrinking *)request)->survivors);
    return MPI_SUCCESS;
}

static void shrinking_destroy(struct request *request)
{
    object_release(((struct shrinking *)request)->survivors);
}

int mpi_comm_shrink(struct comm *comm, struct comm **newcomm, int form, struct request **request)
{
    static const struct request_class class = {
        .start = shrinking_start, .finish = shrinking_finish, .destroy = shrinking_destroy};
    struct shrinking *shrinking = request_create(&class, sizeof *shrinking, comm, 1);
    struct comm *survivors = comm_copy(comm);
    shrinking->survivors = object_hold(survivors);
    int error = request_launch(&shrinking->request, MPI_SUCCESS, form, NULL, request);
    if (error)
        object_release(survivors);
    else
        *newcomm = survivors;
    return error;
}
