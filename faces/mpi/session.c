/* The Sessions model: MPI without MPI_Init. */
#include "comm.h"
#include "request.h"

enum { WORLD, SELF };
static const char *const process_sets[] = {[WORLD] = "mpi://WORLD", [SELF] = "mpi://SELF"};

/* Every session has MPI_THREAD_MULTIPLE, whatever it asks for. */
static int check_thread_level(const struct info *info)
{
    static const char *const levels[] = {"MPI_THREAD_SINGLE", "MPI_THREAD_FUNNELED", "MPI_THREAD_SERIALIZED",
                                         "MPI_THREAD_MULTIPLE"};
    const char *wanted = info_value(info, "thread_level");
    for (size_t i = 0; i < COUNT_OF(levels); i++)
        if (!wanted || info_is(info, "thread_level", levels[i]))
            return MPI_SUCCESS;
    return fail(MPI_ERR_INFO_VALUE, "thread_level is '%s', and not a name such as MPI_THREAD_MULTIPLE", wanted);
}

int mpi_session_init(struct info *info, struct errhandler *errhandler, struct session **session)
{
    TRY(check_thread_level(info));
    TRY(process_join_until_exit());
    *session = object_create(KIND_SESSION, sizeof **session, NULL);
    errhandler_init(&(*session)->object, errhandler);
    return MPI_SUCCESS;
}

int mpi_session_finalize(struct session **session)
{
    TRY(buffer_close(&(*session)->buffer));
    object_release(*session);
    *session = NULL;
    return MPI_SUCCESS;
}

int mpi_session_get_info(struct session *session, struct info **info_used)
{
    (void)session;
    info_put(*info_used = info_create(), "thread_level", "MPI_THREAD_MULTIPLE");
    info_put(*info_used, "mpi_memory_alloc_kinds", "mpi,system");
    return MPI_SUCCESS;
}

#ifdef OPEN_MPI
/* MPI lets an implementation ignore any hint, and none changes what a session does. */
int mpi_session_set_info(struct session *session, struct info *info)
{
    (void)session, (void)info;
    return MPI_SUCCESS;
}
#endif

int mpi_session_get_num_psets(struct session *session, struct info *info, int *npset_names)
{
    (void)session, (void)info;
    *npset_names = COUNT_OF(process_sets);
    return MPI_SUCCESS;
}

int mpi_session_get_nth_pset(struct session *session, struct info *info, int n, int *pset_len, char *pset_name)
{
    (void)session, (void)info;
    if (n < 0 || n >= (int)COUNT_OF(process_sets))
        return fail(MPI_ERR_ARG, "n is %d, but there are %zu process sets", n, COUNT_OF(process_sets));
    if (*pset_len > 0 && !pset_name)
        return fail_null("pset_name");
    if (*pset_len > 0)
        text_copy(pset_name, (size_t)*pset_len, process_sets[n]);
    *pset_len = (int)strlen(process_sets[n]) + 1;
    return MPI_SUCCESS;
}

int mpi_group_from_session_pset(struct session *session, const char *pset_name, struct group **newgroup)
{
    if (strcasecmp(pset_name, process_sets[WORLD]) == 0)
        *newgroup = group_create_range(0, process.size);
    else if (strcasecmp(pset_name, process_sets[SELF]) == 0)
        *newgroup = group_create_range(process.rank, 1);
    else
        return fail(MPI_ERR_ARG, "pset_name '%s' is neither mpi://WORLD nor mpi://SELF", pset_name);
    (*newgroup)->session = session->object.handle;
    return MPI_SUCCESS;
}

int mpi_session_get_pset_info(struct session *session, const char *pset_name, struct info **info)
{
    struct group *group = NULL;
    TRY(mpi_group_from_session_pset(session, pset_name, &group));
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): fail() never gives 0 */
    info_put_number(*info = info_create(), "mpi_size", group->size);
    object_release(group);
    return MPI_SUCCESS;
}
