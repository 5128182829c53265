/* The ways to make a communicator from another, or from a group. */
#include "comm.h"
#include "request.h"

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
    struct comm *copy = duplication->copy = comm_copy(comm);
    copy->topology = topology_copy(comm->topology);
    mpi_comm_set_info(copy, info);
    int error = attributes_copy(&comm->object, &copy->object);
    if (!error)
        error = engine_result(tutti_comm_dup(comm->tutti, &copy->tutti, &duplication->request.parts->pending));
    object_hold(copy);
    error = request_launch(&duplication->request, error, form, NULL, request);
    if (!error && form == BLOCKING && copy->topology && copy->topology->kind != MPI_CART)
        error = comm_open_shadow(copy, BLOCKING);
    if (error)
        object_release(copy);
    else
        *newcomm = copy;
    return error;
}

struct split_entry {
    int color, key, rank;
    int uses_shadows;
};

static int by_key(const void *left, const void *right)
{
    const struct split_entry *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

/* The members of `group` that chose this color, sorted by key. Overwrites `entries`. */
static struct group *group_of_color(const struct group *group, struct split_entry *entries, int color)
{
    int count = 0;
    for (int rank = 0; rank < group->size; rank++)
        if (entries[rank].color == color && color != MPI_UNDEFINED)
            entries[count++] = entries[rank];
    qsort(entries, (size_t)count, sizeof *entries, by_key);
    int *members = allocate((size_t)count, sizeof *members);
    for (int i = 0; i < count; i++)
        members[i] = group->members[entries[i].rank];
    struct group *chosen = group_create(members, count);
    free(members);
    return chosen;
}

int mpi_comm_split(struct comm *comm, int color, int key, struct comm **newcomm)
{
    if (color < 0 && color != MPI_UNDEFINED)
        return fail_negative(MPI_ERR_ARG, "color", color);
    struct split_entry *entries = allocate((size_t)tutti_comm_size(comm->tutti), sizeof *entries);
    struct comm *part = NULL;
    int error = engine_result(tutti_allgather(
        comm->tutti, &(struct split_entry){color, key, comm->rank, atomic_exchange(&process.uses_shadows, false)},
        entries, sizeof *entries, TUTTI_UINT8, NULL));
    bool needs_shadow = !error && !process.tolerates_faults;
    for (int rank = 0; needs_shadow && rank < tutti_comm_size(comm->tutti); rank++)
        needs_shadow = entries[rank].uses_shadows;
    if (!error) {
        struct group *group = group_of_color(comm->group, entries + comm->first_own, color);
        struct group *remote = comm->is_inter ? group_of_color(comm->peers, entries + comm->first_peer, color) : NULL;
        if (group->size && (!remote || remote->size)) {
            part = comm_derive(comm, NULL, group, remote);
        } else {
            object_release(group);
            object_release(remote);
        }
        error = engine_result(tutti_comm_split(comm->tutti, part ? color : TUTTI_NO_COLOR,
                                               part ? part->first_own + part->rank : 0,
                                               part ? &part->tutti : &(tutti_comm *){NULL}, NULL));
    }
    /* Opened on first use, a shadow takes an agreement, which costs ten times as much as a copy that is made now. */
    if (!error && part && needs_shadow && tutti_comm_size(part->tutti) > 1)
        error = engine_result(tutti_comm_dup(part->tutti, &part->shadow.tutti, NULL));
    free(entries);
    if (error)
        object_release(part);
    else
        *newcomm = part;
    return error;
}

int mpi_comm_create(struct comm *comm, struct group *group, struct comm **newcomm)
{
    int *ranks, error = group_locate(group, comm->group, "comm", &ranks);
    int color = group->rank == MPI_UNDEFINED ? MPI_UNDEFINED : comm->is_inter ? 0 : ranks[0];
    free(ranks);
    return error ? error : mpi_comm_split(comm, color, group->rank, newcomm);
}

int mpi_comm_create_group(struct comm *comm, struct group *group, int tag, struct comm **newcomm)
{
    TRY(comm_require_intra(comm, "comm"));
    TRY(check_tag(tag, "tag"));
    tutti_comm *tutti = NULL;
    int *ranks, error = group_locate(group, comm->group, "comm", &ranks);
    if (!error && group->rank != MPI_UNDEFINED)
        error = engine_result(tutti_comm_subset(comm->tutti, ranks, group->size, tag, &tutti, NULL));
    free(ranks);
    *newcomm = tutti ? comm_derive(comm, tutti, object_hold(group), NULL) : NULL;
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

/* Uses tutti_comm_subset() because, unlike tutti_comm_dup(), it is not ordered with the parent's collectives. */
int comm_open_shadow(struct comm *comm, enum form form)
{
    struct shadow *shadow = &comm->shadow;
    if (shadow->tutti || tutti_comm_size(comm->tutti) == 1)
        return MPI_SUCCESS;
    struct group *all = group_create_range(0, tutti_comm_size(comm->tutti));
    int error = engine_result(tutti_comm_subset(comm->tutti, all->members, all->size, tag_of_string("shadow", 1),
                                                &shadow->tutti, form == BLOCKING ? NULL : &shadow->creation));
    object_release(all);
    if (!error)
        watcher_add(shadow->tutti, comm->tutti);
    return error;
}

int mpi_comm_create_from_group(struct group *group, const char *stringtag, struct info *info,
                               struct errhandler *errhandler, struct comm **newcomm)
{
    tutti_comm *tutti;
    if (strlen(stringtag) >= MPI_MAX_STRINGTAG_LEN)
        return fail(MPI_ERR_ARG, "stringtag is longer than %d bytes", MPI_MAX_STRINGTAG_LEN - 1);
    if (group->rank == MPI_UNDEFINED)
        return MPI_SUCCESS;
    if (!group_is_of_own_job(group))
        return fail(MPI_ERR_GROUP, "the group has processes of another job, so use MPI_Comm_create_group");
    TRY(engine_result(
        tutti_comm_subset(process.world, group->members, group->size, tag_of_string(stringtag, 0), &tutti, NULL)));
    *newcomm = comm_alloc(tutti, object_hold(group), NULL, errhandler);
    return mpi_comm_set_info(*newcomm, info);
}
