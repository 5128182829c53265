/* Joins two groups that may be of different jobs. Their leaders swap offers by some channel of their own: a port, a
 * socket or a communicator. All ranks of both groups then bootstrap one communicator, as those of a new job do.
 *
 * The client is the bootstrap's root. So if it exits meanwhile, a server gets an error, and can serve the next. */
#include "comm.h"

_Static_assert(sizeof(struct connection_offer) <= TUTTI_PORT_MESSAGE_BYTES, "an offer goes through a port");

bool comm_is_on_one_host(const struct comm *comm)
{
    for (int rank = 0; rank < comm_engine_size(comm); rank++)
        if (tutti_comm_host(comm->tutti, rank) != 0)
            return false;
    return true;
}

/* An offer whose id could not be created has a size of 0. */
int connection_offer(struct connection_offer *offer, const struct comm *local, bool is_client, unsigned id_flags)
{
    memset(offer, 0, sizeof *offer);
    if (is_client)
        TRY(engine_result(tutti_id_create_with(&offer->id, id_flags)));
    offer->size = local->group->size;
    offer->name_scope = process.name_scope;
    return MPI_SUCCESS;
}

int connection_settle(struct connection_offer *theirs, const struct connection_offer *own, bool is_client, int error)
{
    if (!error && (theirs->size < 1 || theirs->size > TUTTI_MAX_RANKS))
        error = fail(MPI_ERR_OTHER, "the other group's leader has failed");
    if (is_client && error && own->size)
        tutti_id_discard(&own->id);
    if (is_client && !error)
        theirs->id = own->id;
    return error;
}

/* Losses are tolerated only if all ranks ask for that, since the engine needs them to agree. */
static int tolerate_losses(tutti_comm *both)
{
    int all_tolerate = process.tolerates_faults;
    TRY(engine_result(tutti_allreduce(both, &all_tolerate, &all_tolerate, 1, TUTTI_INT32, TUTTI_MIN, NULL)));
    if (!all_tolerate)
        return MPI_SUCCESS;
    TRY(engine_result(tutti_comm_tolerate_losses(both)));
    return meet_survivors(both); /* or a rank might die while that would still fail the communicator elsewhere */
}

int connection_adopt(struct comm *local, tutti_comm *both, bool is_client, struct comm **intercomm)
{
    tutti_comm_set_name(both, "intercommunicator");
    int error = tolerate_losses(both);
    if (error) {
        tutti_comm_destroy(both);
        return error;
    }
    int size = tutti_comm_size(both) - local->group->size, first = is_client ? 0 : local->group->size;
    int *members = allocate((size_t)size, sizeof *members);
    for (int rank = 0; rank < size; rank++)
        members[rank] = member_of(both, first + rank);
    struct comm *comm = *intercomm = comm_derive(local, both, object_hold(local->group), group_create(members, size));
    free(members);
    comm_order_groups(comm, is_client);
    object_release(comm->connection);
    comm->connection = object_create(KIND_COMM, sizeof(struct object), NULL);
    return MPI_SUCCESS;
}

int connection_open(struct comm *local, int leader, bool is_client, struct connection_offer *terms, int error,
                    struct comm **intercomm)
{
    bool is_root = is_client && local->rank == leader && !error;
    tutti_comm *both = NULL;
    if (!(error = error_share(local->tutti, error)))
        error = engine_result(tutti_broadcast(local->tutti, terms, terms, sizeof *terms, TUTTI_UINT8, leader, NULL));
    if (!error)
        error = engine_result(tutti_comm_init(&both, &terms->id, (is_client ? terms->size : 0) + local->rank,
                                              local->group->size + terms->size, NULL));
    if (error && is_root)
        tutti_id_discard(&terms->id);
    return error ? error : connection_adopt(local, both, is_client, intercomm);
}
