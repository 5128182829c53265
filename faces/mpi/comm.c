/* Communicators: the predefined ones, freeing, checks and queries. comm_create.c makes new ones. */
#include "comm.h"
#include "request.h"

static struct comm world, self;
static struct comm *_Atomic spawner;

/* The info keys that a communicator stores and reports. They do not change what the engine does. */
static const char *const assertions[] = {"mpi_assert_no_any_tag", "mpi_assert_no_any_source", "mpi_assert_exact_length",
                                         "mpi_assert_allow_overtaking",
                                         "mpi_assert_strict_persistent_collective_ordering"};

static void comm_close(void *any)
{
    struct comm *comm = any;
    struct shadow *shadow = &comm->shadow;
    watcher_remove(shadow->tutti);
    tutti_comm_destroy(shadow->tutti);
    tutti_wait(shadow->creation);
    shadow->tutti = NULL;
    shadow->creation = NULL;
    tutti_comm_destroy(comm->tutti);
    comm->tutti = NULL;
    object_release(comm->connection);
    comm->connection = NULL;
}

static void comm_destroy(void *any)
{
    struct comm *comm = any;
    attributes_destroy(&comm->object);
    comm_close(comm);
    object_release(comm->group);
    object_release(comm->peers);
    object_release(comm->hints);
    topology_free(comm->topology);
}

void comm_order_groups(struct comm *comm, bool remote_is_first)
{
    comm->first_own = comm->is_inter && remote_is_first ? comm->peer_count : 0;
    comm->first_peer = comm->is_inter && !remote_is_first ? comm->group->size : 0;
}

static void set_groups(struct comm *comm, struct group *group, struct group *remote, bool remote_is_first)
{
    comm->group = group;
    comm->peers = remote ? remote : object_hold(group);
    comm->is_inter = remote;
    comm->rank = group->rank;
    comm->peer_count = comm->peers->size;
    comm_order_groups(comm, remote_is_first);
}

static void comm_fill(struct comm *comm, tutti_comm *tutti, struct group *group, struct group *remote,
                      struct errhandler *errhandler)
{
    comm->tutti = tutti;
    set_groups(comm, group, remote, false);
    errhandler_init(&comm->object, errhandler);
}

struct comm *comm_alloc(tutti_comm *tutti, struct group *group, struct group *remote, struct errhandler *errhandler)
{
    struct comm *comm = object_create(KIND_COMM, sizeof *comm, comm_destroy);
    comm_fill(comm, tutti, group, remote, errhandler);
    return comm;
}

struct comm *comm_derive(struct comm *parent, tutti_comm *tutti, struct group *group, struct group *remote)
{
    struct errhandler *errhandler;
    mpi_errhandler_get(&parent->object, &errhandler);
    struct comm *comm = comm_alloc(tutti, group_inherit(group, parent->group), remote, errhandler);
    group_inherit(comm->peers, parent->group);
    object_release(errhandler);
    comm->connection = object_hold(parent->connection);
    comm_order_groups(comm, parent->first_own > 0);
    return comm;
}

struct comm *comm_copy(struct comm *parent)
{
    return comm_derive(parent, NULL, object_hold(parent->group), parent->is_inter ? object_hold(parent->peers) : NULL);
}

/* The members of `group` that `child` has. In the engine's parent of `child`, the group starts at rank `first`. */
static struct group *group_present(const struct group *group, int first, const tutti_comm *child)
{
    int count = 0, *members = allocate((size_t)group->size, sizeof *members);
    for (int rank = 0; rank < tutti_comm_size(child); rank++) {
        int in_group = tutti_comm_parent_rank(child, rank) - first;
        if (in_group >= 0 && in_group < group->size)
            members[count++] = group->members[in_group];
    }
    struct group *present = group_create(members, count);
    free(members);
    return group_inherit(present, group);
}

void comm_drop_absent(struct comm *comm)
{
    struct group *group = comm->group, *peers = comm->peers;
    set_groups(comm, group_present(group, comm->first_own, comm->tutti),
               comm->is_inter ? group_present(peers, comm->first_peer, comm->tutti) : NULL, comm->first_own > 0);
    object_release(group);
    object_release(peers);
}

int comms_open_world(void)
{
    tutti_comm *alone, *all = process.world;
    if (process.tolerates_faults)
        TRY(engine_result(tutti_comm_dup(process.world, &all, NULL)));
    TRY(engine_result(tutti_comm_subset(process.world, &process.rank, 1, 0, &alone, NULL)));
    comm_fill(&self, alone, group_create_range(process.rank, 1), NULL, NULL);
    comm_fill(&world, all, group_create_range(0, process.size), NULL, NULL);
    object_predefine(&self, KIND_COMM, (uintptr_t)MPI_COMM_SELF, NULL);
    object_predefine(&world, KIND_COMM, (uintptr_t)MPI_COMM_WORLD, NULL);
    mpi_comm_set_name(&self, "MPI_COMM_SELF");
    return mpi_comm_set_name(&world, "MPI_COMM_WORLD");
}

void comms_close_world(void)
{
    object_invalidate(&world);
    object_invalidate(&self);
    comm_close(&self);
    if (world.tutti == process.world) /* which init.c destroys */
        world.tutti = NULL;
    comm_close(&world);
}

void comms_close_all(void)
{
    objects_visit(KIND_COMM, comm_close);
}

int mpi_comm_free(struct comm **comm)
{
    if ((*comm)->object.predefined)
        return fail(MPI_ERR_COMM, "comm is predefined, and cannot be freed");
    TRY(attributes_delete(&(*comm)->object));
    TRY(ignore_fault(buffer_close(&(*comm)->buffer)));
    if (*comm == spawner)
        spawner = NULL;
    object_release(*comm);
    *comm = NULL;
    return MPI_SUCCESS;
}

/* Programs often disconnect on one side, and only finalize on the other. A rank that has so left is not lost. */
int mpi_comm_disconnect(struct comm **comm)
{
    tutti_status status = tutti_barrier((*comm)->tutti, NULL);
    if (status != TUTTI_ERR_LOST || !(*comm)->connection || tutti_comm_lost((*comm)->tutti, NULL, 0))
        TRY(ignore_fault(engine_result(status)));
    return mpi_comm_free(comm);
}

/* ---- Checks ---- */

int comm_require_intra(const struct comm *comm, const char *argument)
{
    return comm->is_inter ? fail(MPI_ERR_COMM, "%s must not be an intercommunicator", argument) : MPI_SUCCESS;
}

int comm_require_inter(const struct comm *comm, const char *argument)
{
    return comm->is_inter ? MPI_SUCCESS : fail(MPI_ERR_COMM, "%s is not an intercommunicator", argument);
}

int comm_check_rank(const struct comm *comm, int rank, const char *argument)
{
    return group_check_rank(comm->peers, rank, argument);
}

bool comm_is_revoked(const struct comm *comm)
{
    return process.tolerates_faults && tutti_comm_status(comm->tutti) == TUTTI_ERR_ABORTED;
}

int comm_check_revoked(const struct comm *comm)
{
    return comm_is_revoked(comm) ? fail_engine(TUTTI_ERR_ABORTED) : MPI_SUCCESS;
}

int check_tag(int tag, const char *argument)
{
    if (!is_tag(tag))
        return fail(MPI_ERR_TAG, "%s is %d, but tags are 0 to %d", argument, tag, TUTTI_PRIVATE_TAGS - 1);
    return MPI_SUCCESS;
}

/* ---- Queries ---- */

int mpi_comm_size(struct comm *comm, int *size)
{
    return mpi_group_size(comm->group, size);
}

int mpi_comm_rank(struct comm *comm, int *rank)
{
    *rank = comm->rank;
    return MPI_SUCCESS;
}

int mpi_comm_group(struct comm *comm, struct group **group)
{
    *group = object_hold(comm->group);
    return MPI_SUCCESS;
}

int mpi_comm_test_inter(struct comm *comm, int *flag)
{
    *flag = comm->is_inter;
    return MPI_SUCCESS;
}

int mpi_comm_remote_size(struct comm *comm, int *size)
{
    TRY(comm_require_inter(comm, "comm"));
    return mpi_group_size(comm->peers, size);
}

int mpi_comm_remote_group(struct comm *comm, struct group **group)
{
    TRY(comm_require_inter(comm, "comm"));
    *group = object_hold(comm->peers);
    return MPI_SUCCESS;
}

int mpi_comm_compare(struct comm *comm1, struct comm *comm2, int *result)
{
    int own, peers;
    mpi_group_compare(comm1->group, comm2->group, &own);
    mpi_group_compare(comm1->peers, comm2->peers, &peers);
    *result = comm1 == comm2                               ? MPI_IDENT
              : own == MPI_UNEQUAL || peers == MPI_UNEQUAL ? MPI_UNEQUAL
              : own == MPI_SIMILAR || peers == MPI_SIMILAR ? MPI_SIMILAR
                                                           : MPI_CONGRUENT;
    return MPI_SUCCESS;
}

void comm_set_parent(struct comm *parent)
{
    spawner = parent;
}

int mpi_comm_get_parent(struct comm **parent)
{
    *parent = spawner;
    return MPI_SUCCESS;
}

int mpi_comm_set_name(struct comm *comm, const char *name)
{
    mpi_object_set_name(&comm->object, name);
    return engine_result(tutti_comm_set_name(comm->tutti, name));
}

int mpi_comm_set_info(struct comm *comm, struct info *info)
{
    for (size_t i = 0; comm && i < COUNT_OF(assertions); i++) {
        const char *value = info_value(info, assertions[i]);
        if (value && !comm->hints)
            comm->hints = info_create();
        if (value)
            info_put(comm->hints, assertions[i], value);
    }
    return MPI_SUCCESS;
}

int mpi_comm_get_info(struct comm *comm, struct info **info_used)
{
    *info_used = info_copy(comm->hints);
    for (size_t i = 0; i < COUNT_OF(assertions); i++)
        if (!info_value(*info_used, assertions[i]) && strlen(assertions[i]) < MPI_MAX_INFO_KEY)
            info_put(*info_used, assertions[i], "false");
    info_put(*info_used, "mpi_memory_alloc_kinds", "mpi,system");
    return MPI_SUCCESS;
}
