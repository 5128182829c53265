/* Joins two groups into an intercommunicator, and merges one. */
#include "comm.h"

/* The leaders exchange this, and each then broadcasts the other's to its own group. */
struct leader_info {
    int size; /* 0 if the leader has failed */
    int tag;
    int fault;        /* the class of the leader's error, if is_fault() */
    bool spans_jobs;  /* the two groups are not all of one job, so process.world cannot join them */
    bool is_one_host; /* the group is on its leader's host */
    bool is_client;   /* if it spans jobs: the receiver's part in connection_open() */
};

/* How a leader reaches the remote leader. */
struct bridge {
    tutti_comm *tutti;
    int peer, tag;
    int member; /* the remote leader */
};

static int leader_sendrecv(const struct bridge *bridge, const void *mine, size_t my_bytes, void *theirs,
                           size_t their_bytes)
{
    tutti_group_start();
    tutti_send(bridge->tutti, mine, my_bytes, TUTTI_UINT8, bridge->peer, bridge->tag, NULL);
    tutti_recv(bridge->tutti, theirs, their_bytes, TUTTI_UINT8, bridge->peer, bridge->tag, NULL, NULL);
    return engine_result(tutti_group_end(NULL));
}

static int exchange_offers(const struct bridge *bridge, const struct comm *local, const struct leader_info *other,
                           struct connection_offer *terms)
{
    int rank = tutti_comm_rank(bridge->tutti);
    bool is_one_host = other->is_one_host && comm_is_on_one_host(local) &&
                       tutti_comm_host(bridge->tutti, rank) == tutti_comm_host(bridge->tutti, bridge->peer);
    struct connection_offer own;
    int error = connection_offer(&own, local, other->is_client, is_one_host ? TUTTI_ID_LOCAL : 0);
    int exchange_error = leader_sendrecv(bridge, &own, sizeof own, terms, sizeof *terms);
    return connection_settle(terms, &own, other->is_client, error ? error : exchange_error);
}

/* The ranks of a revoked `local` will not hear from their leader, so the other group must not wait for them. */
static int exchange_groups(const struct bridge *bridge, const struct comm *local, struct leader_info *other,
                           int *members, struct connection_offer *terms)
{
    const struct group *group = local->group;
    static atomic_uint call_count; /* gives concurrent calls from different threads different tags */
    struct leader_info own = {group->size,
                              tag_of_string("intercomm", call_count++ * (unsigned)process.size + process.rank),
                              comm_check_revoked(local),
                              !is_of_own_job(bridge->member) || !group_is_of_own_job(group),
                              comm_is_on_one_host(local),
                              tutti_comm_rank(bridge->tutti) < bridge->peer};
    TRY(leader_sendrecv(bridge, &own, sizeof own, other, sizeof *other));
    if (own.fault || other->fault)
        return fail(MPIX_ERR_REVOKED, "local_comm has been revoked in one of the groups");
    other->tag = MIN(own.tag, other->tag);
    if ((other->spans_jobs |= own.spans_jobs))
        return exchange_offers(bridge, local, other, terms);
    return leader_sendrecv(bridge, group->members, (size_t)group->size * sizeof(int), members,
                           (size_t)process.size * sizeof(int));
}

static int create_engine_comm(struct comm *comm, int tag)
{
    int size = comm_engine_size(comm), *in_own = group_invert(comm->group), error = MPI_SUCCESS;
    for (int i = 0; i < comm->peers->size; i++)
        if (in_own[comm->peers->members[i]] != MPI_UNDEFINED)
            error = fail(MPI_ERR_GROUP, "rank %d of the job is in both groups", comm->peers->members[i]);
    free(in_own);
    TRY(error);
    comm_order_groups(comm, comm->peers->members[0] < comm->group->members[0]);
    int *members = allocate((size_t)size, sizeof *members);
    memcpy(members + comm->first_own, comm->group->members, (size_t)comm->group->size * sizeof *members);
    memcpy(members + comm->first_peer, comm->peers->members, (size_t)comm->peers->size * sizeof *members);
    error = engine_result(tutti_comm_subset(process.world, members, size, tag, &comm->tutti, NULL));
    free(members);
    return error;
}

/* `error` is what the leader's argument checks found. A leader that has failed must still broadcast, or its group
 * would hang. */
static int create_intercomm(struct comm *local, int leader, const struct bridge *bridge, int error,
                            struct comm **intercomm)
{
    struct leader_info other = {0};
    struct connection_offer terms = {0};
    int *members = allocate((size_t)process.size, sizeof *members);
    if (local->rank == leader && (error || (error = exchange_groups(bridge, local, &other, members, &terms))))
        other = (struct leader_info){.fault = is_fault(error) ? error : MPI_SUCCESS};
    tutti_status status = tutti_broadcast(local->tutti, &other, &other, sizeof other, TUTTI_UINT8, leader, NULL);
    if (status == TUTTI_OK && !other.spans_jobs)
        status = tutti_broadcast(local->tutti, members, members, (size_t)other.size, TUTTI_INT32, leader, NULL);
    error = error ? error : engine_result(status);
    if (!error && !other.size)
        error = fail(other.fault ? other.fault : MPI_ERR_OTHER,
                     "the leader, rank %d, did not reach the other group's leader", leader);
    if (!error && other.spans_jobs) {
        error = connection_open(local, leader, other.is_client, &terms, MPI_SUCCESS, intercomm);
    } else if (!error) {
        *intercomm = comm_derive(local, NULL, object_hold(local->group), group_create(members, other.size));
        if ((error = create_engine_comm(*intercomm, other.tag)))
            object_release(*intercomm);
    }
    free(members);
    return error;
}

int mpi_intercomm_create(struct comm *local_comm, int local_leader, struct comm *peer_comm, int remote_leader, int tag,
                         struct comm **newintercomm)
{
    TRY(comm_require_intra(local_comm, "local_comm"));
    TRY(comm_check_rank(local_comm, local_leader, "local_leader"));
    TRY(check_tag(tag, "tag"));
    struct bridge bridge = {0};
    int error = MPI_SUCCESS;
    if (local_comm->rank == local_leader && !peer_comm)
        error = fail(MPI_ERR_COMM, "peer_comm is no communicator");
    else if (local_comm->rank == local_leader && !(error = comm_check_rank(peer_comm, remote_leader, "remote_leader")))
        bridge = (struct bridge){peer_comm->tutti, peer_comm->first_peer + remote_leader, TAG_LEADERS + tag % TAG_RANGE,
                                 peer_comm->peers->members[remote_leader]};
    return create_intercomm(local_comm, local_leader, &bridge, error, newintercomm);
}

int mpi_intercomm_create_from_groups(struct group *local_group, int local_leader, struct group *remote_group,
                                     int remote_leader, const char *stringtag, struct info *info,
                                     struct errhandler *errhandler, struct comm **newintercomm)
{
    struct comm *local = NULL;
    if (remote_group && !remote_group->size)
        return MPI_SUCCESS;
    TRY(mpi_comm_create_from_group(local_group, stringtag, NULL, errhandler, &local));
    if (!local)
        return MPI_SUCCESS;
    struct bridge bridge = {process.world, 0, TAG_LEADERS + tag_of_string(stringtag, 0) % TAG_RANGE};
    int error = comm_check_rank(local, local_leader, "local_leader"), at_leader = MPI_SUCCESS;
    if (local->rank == local_leader && !remote_group)
        at_leader = fail(MPI_ERR_GROUP, "remote_group is no group");
    else if (local->rank == local_leader &&
             !(at_leader = group_check_rank(remote_group, remote_leader, "remote_leader")))
        bridge.member = bridge.peer = remote_group->members[remote_leader];
    if (!is_of_own_job(bridge.member))
        at_leader = fail(MPI_ERR_GROUP, "the remote leader is of another job, so use MPI_Intercomm_create");
    error = error ? error : create_intercomm(local, local_leader, &bridge, at_leader, newintercomm);
    object_release(local);
    return error ? error : mpi_comm_set_info(*newintercomm, info);
}

int mpi_intercomm_merge(struct comm *intercomm, int high, struct comm **newintracomm)
{
    TRY(comm_require_inter(intercomm, "intercomm"));
    tutti_comm *tutti;
    TRY(engine_result(tutti_comm_split(intercomm->tutti, 0, high != 0, &tutti, NULL)));
    int size = tutti_comm_size(tutti), *members = allocate((size_t)size, sizeof *members);
    for (int rank = 0; rank < size; rank++)
        members[rank] = comm_member(intercomm, tutti_comm_parent_rank(tutti, rank));
    *newintracomm = comm_derive(intercomm, tutti, group_create(members, size), NULL);
    free(members);
    return MPI_SUCCESS;
}
