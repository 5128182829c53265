/* Communicators: their life, what can be asked of them, and the ways to make one from another. */
#include "comm.h"
#include "request.h"

static struct comm world, self;

/* The hints that are kept. None of them changes what the engine does. */
static const char *const assertions[] = {"mpi_assert_no_any_tag", "mpi_assert_no_any_source", "mpi_assert_exact_length",
                                         "mpi_assert_allow_overtaking",
                                         "mpi_assert_strict_persistent_collective_ordering"};

static void comm_close(void *any)
{
    struct comm *comm = any;
    struct sideline *sideline = &comm->sideline;
    tutti_comm_destroy(sideline->engine);
    if (sideline->released == sideline->deferred) /* or else its request keeps the sideline for those that look at it */
        tutti_wait(sideline->making);
    sideline->engine = NULL;
    sideline->making = NULL;
    tutti_comm_destroy(comm->engine);
    comm->engine = NULL;
}

static void comm_destroy(void *any)
{
    struct comm *comm = any;
    comm_close(comm);
    object_release(comm->group);
    object_release(comm->peers);
    object_release(comm->hints);
    topology_free(comm->topology);
}

static void comm_fill(struct comm *comm, tutti_comm *engine, struct group *group, struct group *remote,
                      struct errhandler *errhandler)
{
    comm->engine = engine;
    comm->group = group;
    comm->peers = remote ? remote : object_hold(group);
    comm->is_inter = remote;
    comm->rank = group->rank;
    comm->peer_count = comm->peers->size;
    if (remote && remote->members[0] < group->members[0])
        comm->first_own = remote->size;
    else if (remote)
        comm->first_peer = group->size;
    errhandler_init(&comm->object, errhandler);
}

struct comm *comm_create(tutti_comm *engine, struct group *group, struct group *remote, struct errhandler *errhandler)
{
    struct comm *comm = object_create(KIND_COMM, sizeof *comm, comm_destroy);
    comm_fill(comm, engine, group, remote, errhandler);
    return comm;
}

struct comm *comm_derive(struct comm *parent, tutti_comm *engine, struct group *group, struct group *remote)
{
    struct errhandler *errhandler;
    mpi_errhandler_get(&parent->object, &errhandler);
    struct comm *comm = comm_create(engine, group, remote, errhandler);
    object_release(errhandler);
    return comm;
}

int comms_open_world(void)
{
    tutti_comm *alone;
    TRY(engine_result(tutti_comm_subset(process.everyone, &process.rank, 1, 0, &alone, NULL)));
    comm_fill(&self, alone, group_create_range(process.rank, 1), NULL, NULL);
    comm_fill(&world, process.everyone, group_create_range(0, process.size), NULL, NULL);
    object_predefine(&self, KIND_COMM, (uintptr_t)MPI_COMM_SELF, NULL);
    object_predefine(&world, KIND_COMM, (uintptr_t)MPI_COMM_WORLD, NULL);
    mpi_comm_set_name(&self, "MPI_COMM_SELF");
    return mpi_comm_set_name(&world, "MPI_COMM_WORLD");
}

void comms_close_world(void)
{
    *object_slot(world.object.handle) = *object_slot(self.object.handle) = NULL;
    comm_close(&self);
    world.engine = NULL; /* which is the process's */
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
    TRY(buffer_close(&(*comm)->buffer));
    object_release(*comm);
    *comm = NULL;
    return MPI_SUCCESS;
}

int mpi_comm_disconnect(struct comm **comm)
{
    TRY(engine_result(tutti_barrier((*comm)->engine, NULL)));
    return mpi_comm_free(comm);
}

/* ---- Checks ---- */

int comm_require_intra(const struct comm *comm, const char *argument)
{
    return comm->is_inter ? fail(MPI_ERR_COMM, "%s must not be an intercommunicator", argument) : MPI_SUCCESS;
}

static int require_inter(const struct comm *comm)
{
    return comm->is_inter ? MPI_SUCCESS : fail(MPI_ERR_COMM, "comm is not an intercommunicator");
}

int comm_check_rank(const struct comm *comm, int rank, const char *argument)
{
    if (rank < 0 || rank >= comm->peer_count)
        return fail(MPI_ERR_RANK, "%s is %d, but the ranks are 0 to %d", argument, rank, comm->peer_count - 1);
    return MPI_SUCCESS;
}

int check_tag(int tag, const char *argument)
{
    if (tag < 0 || tag >= TUTTI_PRIVATE_TAGS)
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
    TRY(require_inter(comm));
    return mpi_group_size(comm->peers, size);
}

int mpi_comm_remote_group(struct comm *comm, struct group **group)
{
    TRY(require_inter(comm));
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

int mpi_comm_get_parent(struct comm **parent)
{
    *parent = NULL;
    return MPI_SUCCESS;
}

int mpi_comm_set_name(struct comm *comm, const char *name)
{
    mpi_object_set_name(&comm->object, name);
    return engine_result(tutti_comm_set_name(comm->engine, name));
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
        if (!info_value(*info_used, assertions[i]))
            info_put(*info_used, assertions[i], "false");
    info_put(*info_used, "mpi_memory_alloc_kinds", "mpi,system");
    return MPI_SUCCESS;
}

/* ---- New ones ---- */

struct duplication {
    struct request request;
    struct comm *copy;
};

static void duplication_destroy(struct request *request)
{
    object_release(((struct duplication *)request)->copy);
}

int mpi_comm_dup(struct comm *comm, struct info *info, struct comm **newcomm, int form, struct request **request)
{
    static const struct request_class class = {.destroy = duplication_destroy};
    struct duplication *duplication = request_create(&class, sizeof *duplication, comm, 1);
    struct comm *copy = duplication->copy =
        comm_derive(comm, NULL, object_hold(comm->group), comm->is_inter ? object_hold(comm->peers) : NULL);
    copy->topology = topology_copy(comm->topology);
    mpi_comm_set_info(copy, info);
    int error = attributes_copy(&comm->object, &copy->object);
    if (!error)
        error = engine_result(tutti_comm_dup(comm->engine, &copy->engine, &duplication->request.parts->pending));
    object_hold(copy);
    error = request_launch(&duplication->request, error, form, NULL, request);
    if (error)
        object_release(copy);
    else
        *newcomm = copy;
    return error;
}

struct choice {
    int color, key, rank;
};

static int by_key(const void *left, const void *right)
{
    const struct choice *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

/* Those of a group who chose this color, in the order of their keys. Reorders `choices`. */
static struct group *group_of_color(const struct group *group, struct choice *choices, int color)
{
    int count = 0;
    for (int rank = 0; rank < group->size; rank++)
        if (choices[rank].color == color && color != MPI_UNDEFINED)
            choices[count++] = choices[rank];
    qsort(choices, (size_t)count, sizeof *choices, by_key);
    int *members = allocate((size_t)count, sizeof *members);
    for (int i = 0; i < count; i++)
        members[i] = group->members[choices[i].rank];
    struct group *chosen = group_create(members, count);
    free(members);
    return chosen;
}

int mpi_comm_split(struct comm *comm, int color, int key, struct comm **newcomm)
{
    if (color < 0 && color != MPI_UNDEFINED)
        return fail_negative(MPI_ERR_ARG, "color", color);
    struct choice *choices = allocate((size_t)tutti_comm_size(comm->engine), sizeof *choices);
    struct comm *part = NULL;
    int error = engine_result(tutti_allgather(comm->engine, &(struct choice){color, key, comm->rank}, choices,
                                              sizeof *choices, TUTTI_UINT8, NULL));
    if (!error) {
        struct group *group = group_of_color(comm->group, choices + comm->first_own, color);
        struct group *remote = comm->is_inter ? group_of_color(comm->peers, choices + comm->first_peer, color) : NULL;
        if (group->size && (!remote || remote->size)) {
            part = comm_derive(comm, NULL, group, remote);
        } else {
            object_release(group);
            object_release(remote);
        }
        error = engine_result(tutti_comm_split(comm->engine, part ? color : TUTTI_NO_COLOR,
                                               part ? part->first_own + part->rank : 0,
                                               part ? &part->engine : &(tutti_comm *){NULL}, NULL));
    }
    free(choices);
    if (error)
        object_release(part);
    else
        *newcomm = part;
    return error;
}

static bool hint_is(const struct info *info, const char *key, const char *wanted)
{
    const char *value = info_value(info, key);
    return value && strcasecmp(value, wanted) == 0;
}

/* The one kind of resource that is known is the host. */
int mpi_comm_split_type(struct comm *comm, int split_type, int key, struct info *info, struct comm **newcomm)
{
    int host = tutti_comm_host(comm->engine, comm->first_own + comm->rank), color = MPI_UNDEFINED;
    switch (split_type) {
    case MPI_UNDEFINED: break;
    case MPI_COMM_TYPE_SHARED: color = host; break;
    case MPI_COMM_TYPE_HW_UNGUIDED:
        for (int rank = 0; rank < tutti_comm_size(comm->engine); rank++)
            if (tutti_comm_host(comm->engine, rank) != host)
                color = host;
        if (info && color != MPI_UNDEFINED)
            info_put(info, "mpi_hw_resource_type", "mpi_shared_memory");
        break;
    case MPI_COMM_TYPE_HW_GUIDED:
    case MPI_COMM_TYPE_RESOURCE_GUIDED:
        if (hint_is(info, "mpi_hw_resource_type", "mpi_shared_memory") ||
            hint_is(info, "mpi_hw_resource_type", "hwloc://Machine"))
            color = host;
        else if (hint_is(info, "mpi_pset_name", "mpi://WORLD"))
            color = 0;
        else if (hint_is(info, "mpi_pset_name", "mpi://SELF"))
            color = process.rank;
        break;
    default: return fail(MPI_ERR_ARG, "split_type is %d, which is no way to split", split_type);
    }
    return mpi_comm_split(comm, color, key, newcomm);
}

/* The ranks in `comm` of a group's members. The caller frees them. */
static int locate_members(const struct comm *comm, const struct group *group, int **ranks)
{
    int *in_comm = group_invert(comm->group), stranger = -1;
    *ranks = allocate((size_t)group->size, sizeof **ranks);
    for (int i = 0; i < group->size; i++)
        if (((*ranks)[i] = in_comm[group->members[i]]) == MPI_UNDEFINED)
            stranger = i;
    free(in_comm);
    return stranger < 0 ? MPI_SUCCESS : fail(MPI_ERR_GROUP, "rank %d of group is not in comm", stranger);
}

int mpi_comm_create(struct comm *comm, struct group *group, struct comm **newcomm)
{
    int *ranks, error = locate_members(comm, group, &ranks);
    free(ranks);
    int color = group->rank == MPI_UNDEFINED ? MPI_UNDEFINED : comm->is_inter ? 0 : group->members[0];
    return error ? error : mpi_comm_split(comm, color, group->rank, newcomm);
}

int mpi_comm_create_group(struct comm *comm, struct group *group, int tag, struct comm **newcomm)
{
    TRY(comm_require_intra(comm, "comm"));
    TRY(check_tag(tag, "tag"));
    tutti_comm *engine = NULL;
    int *ranks, error = locate_members(comm, group, &ranks);
    if (!error && group->rank != MPI_UNDEFINED)
        error = engine_result(tutti_comm_subset(comm->engine, ranks, group->size, tag, &engine, NULL));
    free(ranks);
    *newcomm = engine ? comm_derive(comm, engine, object_hold(group), NULL) : NULL;
    return error;
}

/* FNV-1a, above the tags that a program can give to MPI_Comm_create_group. */
int tag_of_string(const char *text, uint32_t salt)
{
    uint32_t hash = 2166136261U ^ salt;
    while (*text)
        hash = (hash ^ (unsigned char)*text++) * 16777619U;
    return (int)(TUTTI_PRIVATE_TAGS + hash % TUTTI_PRIVATE_TAGS);
}

/* Unlike a dup, a subset has no place in the order of the parent's collectives. */
int comm_open_sideline(struct comm *comm)
{
    struct sideline *sideline = &comm->sideline;
    if (sideline->engine)
        return MPI_SUCCESS;
    struct group *all = group_create_range(0, tutti_comm_size(comm->engine));
    int error = engine_result(tutti_comm_subset(comm->engine, all->members, all->size, tag_of_string("sideline", 1),
                                                &sideline->engine, &sideline->making));
    object_release(all);
    return error;
}

int mpi_comm_create_from_group(struct group *group, const char *stringtag, struct info *info,
                               struct errhandler *errhandler, struct comm **newcomm)
{
    tutti_comm *engine;
    if (strlen(stringtag) >= MPI_MAX_STRINGTAG_LEN)
        return fail(MPI_ERR_ARG, "stringtag is longer than %d bytes", MPI_MAX_STRINGTAG_LEN - 1);
    if (group->rank == MPI_UNDEFINED)
        return MPI_SUCCESS;
    TRY(engine_result(
        tutti_comm_subset(process.everyone, group->members, group->size, tag_of_string(stringtag, 0), &engine, NULL)));
    *newcomm = comm_create(engine, object_hold(group), NULL, errhandler);
    return mpi_comm_set_info(*newcomm, info);
}
