/* Groups: ordered sets of processes. */
#include "comm.h"

static struct group empty = {.rank = MPI_UNDEFINED};

__attribute__((constructor)) static void predefine_empty_group(void)
{
    object_predefine(&empty, KIND_GROUP, (uintptr_t)MPI_GROUP_EMPTY, NULL);
}

static struct group *group_start(int capacity)
{
    struct group *group = object_create(KIND_GROUP, sizeof *group + (size_t)capacity * sizeof(int), NULL);
    group->rank = MPI_UNDEFINED;
    return group;
}

static void group_add(struct group *group, int member)
{
    if (member == process.rank)
        group->rank = group->size;
    group->members[group->size++] = member;
}

static struct group *group_finish(struct group *group)
{
    if (group->size)
        return group;
    object_release(group);
    return &empty;
}

struct group *group_create(const int *members, int size)
{
    struct group *group = group_start(size);
    for (int i = 0; i < size; i++)
        group_add(group, members[i]);
    return group_finish(group);
}

struct group *group_create_range(int first, int size)
{
    struct group *group = group_start(size);
    for (int i = 0; i < size; i++)
        group_add(group, first + i);
    return group;
}

bool group_is_of_own_job(const struct group *group)
{
    for (int rank = 0; rank < group->size; rank++)
        if (!is_of_own_job(group->members[rank]))
            return false;
    return true;
}

int *group_invert(const struct group *group)
{
    int count = member_count(), *ranks = allocate((size_t)count, sizeof *ranks);
    for (int member = 0; member < count; member++)
        ranks[member] = MPI_UNDEFINED;
    for (int rank = 0; rank < group->size; rank++)
        ranks[group->members[rank]] = rank;
    return ranks;
}

int group_locate(const struct group *group, const struct group *whole, const char *whole_name, int **ranks)
{
    int *in_whole = group_invert(whole), error = MPI_SUCCESS;
    *ranks = allocate((size_t)group->size, sizeof **ranks);
    for (int i = 0; i < group->size && !error; i++)
        if (((*ranks)[i] = in_whole[group->members[i]]) == MPI_UNDEFINED)
            error = fail(MPI_ERR_GROUP, "rank %d of group is not in %s", i, whole_name);
    free(in_whole);
    return error;
}

int group_check_rank(const struct group *group, int rank, const char *argument)
{
    if (rank < 0 || rank >= group->size)
        return fail(MPI_ERR_RANK, "%s is %d, but the ranks are 0 to %d", argument, rank, group->size - 1);
    return MPI_SUCCESS;
}

int mpi_group_size(struct group *group, int *size)
{
    *size = group->size;
    return MPI_SUCCESS;
}

int mpi_group_rank(struct group *group, int *rank)
{
    *rank = group->rank;
    return MPI_SUCCESS;
}

static int check_member(const struct group *group, const char *argument, int index, int rank)
{
    if (rank < 0 || rank >= group->size)
        return fail(MPI_ERR_RANK, "%s[%d] names rank %d, but the group has %d", argument, index, rank, group->size);
    return MPI_SUCCESS;
}

int mpi_group_translate_ranks(struct group *group1, int n, const int ranks1[], struct group *group2, int ranks2[])
{
    for (int i = 0; i < n; i++)
        if (ranks1[i] != MPI_PROC_NULL)
            TRY(check_member(group1, "ranks1", i, ranks1[i]));
    int *in_second = group_invert(group2);
    for (int i = 0; i < n; i++)
        ranks2[i] = ranks1[i] == MPI_PROC_NULL ? MPI_PROC_NULL : in_second[group1->members[ranks1[i]]];
    free(in_second);
    return MPI_SUCCESS;
}

int mpi_group_compare(struct group *group1, struct group *group2, int *result)
{
    int *in_second = group_invert(group2);
    *result = group1->size == group2->size ? MPI_IDENT : MPI_UNEQUAL;
    for (int rank = 0; rank < group1->size && *result != MPI_UNEQUAL; rank++) {
        int there = in_second[group1->members[rank]];
        if (there != rank)
            *result = there == MPI_UNDEFINED ? MPI_UNEQUAL : MPI_SIMILAR;
    }
    free(in_second);
    return MPI_SUCCESS;
}

/* Adds the members of `from` that are, or are not, in `other`. */
static void add_filtered(struct group *group, const struct group *from, const struct group *other, bool inside)
{
    int *in_other = group_invert(other);
    for (int rank = 0; rank < from->size; rank++)
        if ((in_other[from->members[rank]] != MPI_UNDEFINED) == inside)
            group_add(group, from->members[rank]);
    free(in_other);
}

int mpi_group_combine(struct group *group1, struct group *group2, struct group **newgroup, int operation)
{
    struct group *group = group_start(group1->size + group2->size);
    add_filtered(group, group1, operation == GROUP_UNION ? &empty : group2, operation == GROUP_INTERSECTION);
    if (operation == GROUP_UNION)
        add_filtered(group, group2, group1, false);
    *newgroup = group_inherit(group_inherit(group_finish(group), group1), group2);
    return MPI_SUCCESS;
}

int mpi_group_select(struct group *group, int n, const int ranks[], struct group **newgroup, int exclude)
{
    for (int i = 0; i < n; i++)
        TRY(check_member(group, "ranks", i, ranks[i]));
    bool *named = allocate((size_t)group->size, sizeof *named);
    for (int i = 0; i < n; i++) {
        if (named[ranks[i]]) {
            free(named);
            return fail(MPI_ERR_RANK, "rank %d is named twice", ranks[i]);
        }
        named[ranks[i]] = true;
    }
    struct group *chosen = group_start(exclude ? group->size - n : n);
    for (int i = 0; i < (exclude ? group->size : n); i++)
        if (!exclude || !named[i])
            group_add(chosen, group->members[exclude ? i : ranks[i]]);
    free(named);
    *newgroup = group_inherit(group_finish(chosen), group);
    return MPI_SUCCESS;
}

int mpi_group_select_ranges(struct group *group, int n, int ranges[][3], struct group **newgroup, int exclude)
{
    int *ranks = allocate((size_t)group->size + 1, sizeof *ranks), count = 0, error = MPI_SUCCESS;
    for (int i = 0; i < n && !error; i++) {
        long long last = ranges[i][1], stride = ranges[i][2];
        if (!stride)
            error = fail(MPI_ERR_ARG, "ranges[%d] has a stride of 0", i);
        /* Stop at size + 1 ranks: by then one is a duplicate, which mpi_group_select() reports. */
        for (long long rank = ranges[i][0]; !error && count <= group->size && (last - rank) * stride >= 0;
             rank += stride)
            error = check_member(group, "ranges", i, ranks[count++] = (int)rank);
    }
    error = error ? error : mpi_group_select(group, count, ranks, newgroup, exclude);
    free(ranks);
    return error;
}
