/* Performance variables, which are the counters. A handle has what its counter has gained while it was started. */
#include "tool.h"

#include <stdio.h>

struct pvar_session {
    struct tool_item item;
    struct tool_item *handles;
};

struct pvar_handle {
    struct tool_item item;
    int index;
    bool is_started, is_timer;
    double value, counter; /* as of the last handle_update() */
};

static struct tool_item *sessions;

static int find_counter(int index, tutti_counter *counter)
{
    return tutti_counter_total(index, counter) == TUTTI_OK ? MPI_SUCCESS : MPI_T_ERR_INVALID_INDEX;
}

/* As in Prometheus, a counter's name has its unit. */
static int class_of(const tutti_counter *counter)
{
    return strstr(counter->name, "seconds") ? MPI_T_PVAR_CLASS_TIMER
           : strstr(counter->name, "bytes") ? MPI_T_PVAR_CLASS_AGGREGATE
                                            : MPI_T_PVAR_CLASS_COUNTER;
}

bool pvar_name(int index, char name[TOOL_NAME_BYTES])
{
    tutti_counter counter;
    return !find_counter(index, &counter) && snprintf(name, TOOL_NAME_BYTES, "tutti_%s", counter.name);
}

int mpi_t_pvar_get_info(int index, char *name, int *name_len, int *verbosity, int *var_class, MPI_Datatype *datatype,
                        MPI_T_enum *enumtype, char *desc, int *desc_len, int *bind, int *readonly, int *continuous,
                        int *atomic)
{
    tutti_counter counter;
    char own_name[TOOL_NAME_BYTES];
    TRY(find_counter(index, &counter));
    pvar_name(index, own_name);
    tell_text(name, name_len, own_name);
    tell_text(desc, desc_len, counter.help);
    TELL(verbosity, MPI_T_VERBOSITY_USER_BASIC);
    TELL(var_class, class_of(&counter));
    TELL(datatype, class_of(&counter) == MPI_T_PVAR_CLASS_TIMER ? MPI_DOUBLE : MPI_UNSIGNED_LONG_LONG);
    TELL(enumtype, MPI_T_ENUM_NULL);
    TELL(bind, MPI_T_BIND_NO_OBJECT);
    TELL(readonly, false);
    TELL(continuous, false);
    TELL(atomic, true);
    return MPI_SUCCESS;
}

/* ---- Sessions ---- */

static int find_session(MPI_T_pvar_session handle, struct pvar_session **session)
{
    *session = (struct pvar_session *)*item_link(&sessions, handle);
    return *session ? MPI_SUCCESS : MPI_T_ERR_INVALID_SESSION;
}

int mpi_t_pvar_session_create(MPI_T_pvar_session *session)
{
    if (!session)
        return MPI_T_ERR_INVALID;
    *session = item_add(&sessions, sizeof(struct pvar_session));
    return MPI_SUCCESS;
}

static void session_free(struct pvar_session *session)
{
    while (item_free(&session->handles, session->handles))
        continue;
    item_free(&sessions, session);
}

int mpi_t_pvar_session_free(MPI_T_pvar_session *handle)
{
    struct pvar_session *session;
    TRY(handle ? find_session(*handle, &session) : MPI_T_ERR_INVALID_SESSION);
    session_free(session);
    *handle = MPI_T_PVAR_SESSION_NULL;
    return MPI_SUCCESS;
}

void pvars_close(void)
{
    while (sessions)
        session_free((struct pvar_session *)sessions);
}

/* ---- Handles ---- */

int mpi_t_pvar_handle_alloc(MPI_T_pvar_session in, int index, void *object, MPI_T_pvar_handle *handle, int *count)
{
    struct pvar_session *session;
    tutti_counter counter;
    (void)object;
    TRY(find_session(in, &session));
    TRY(find_counter(index, &counter));
    if (!handle)
        return MPI_T_ERR_INVALID;
    struct pvar_handle *created = item_add(&session->handles, sizeof *created);
    created->index = index;
    created->is_timer = class_of(&counter) == MPI_T_PVAR_CLASS_TIMER;
    *handle = (MPI_T_pvar_handle)created;
    TELL(count, 1);
    return MPI_SUCCESS;
}

int mpi_t_pvar_handle_free(MPI_T_pvar_session in, MPI_T_pvar_handle *handle)
{
    struct pvar_session *session;
    TRY(find_session(in, &session));
    if (!handle || !item_free(&session->handles, *handle))
        return MPI_T_ERR_INVALID_HANDLE;
    *handle = MPI_T_PVAR_HANDLE_NULL;
    return MPI_SUCCESS;
}

static void handle_update(struct pvar_handle *handle)
{
    tutti_counter counter;
    tutti_counter_total(handle->index, &counter);
    if (handle->is_started)
        handle->value += MAX(counter.value - handle->counter, 0);
    handle->counter = counter.value;
}

static int begin_access(MPI_T_pvar_session in, MPI_T_pvar_handle given, const void *buf, struct pvar_handle **handle)
{
    struct pvar_session *session;
    TRY(find_session(in, &session));
    if (!(*handle = (struct pvar_handle *)*item_link(&session->handles, given)))
        return MPI_T_ERR_INVALID_HANDLE;
    if (!buf)
        return MPI_T_ERR_INVALID;
    handle_update(*handle);
    return MPI_SUCCESS;
}

int mpi_t_pvar_read(MPI_T_pvar_session session, MPI_T_pvar_handle given, void *buf, int resets)
{
    struct pvar_handle *handle;
    TRY(begin_access(session, given, buf, &handle));
    if (handle->is_timer)
        *(double *)buf = handle->value;
    else
        *(unsigned long long *)buf = handle->value < 0x1p64 ? (unsigned long long)handle->value : ULLONG_MAX;
    if (resets)
        handle->value = 0;
    return MPI_SUCCESS;
}

int mpi_t_pvar_write(MPI_T_pvar_session session, MPI_T_pvar_handle given, const void *buf)
{
    struct pvar_handle *handle;
    TRY(begin_access(session, given, buf, &handle));
    handle->value = handle->is_timer ? *(const double *)buf : (double)*(const unsigned long long *)buf;
    return MPI_SUCCESS;
}

int mpi_t_pvar_control(MPI_T_pvar_session in, MPI_T_pvar_handle given, int control)
{
    struct pvar_session *session;
    TRY(find_session(in, &session));
    if (given != MPI_T_PVAR_ALL_HANDLES && !*item_link(&session->handles, given))
        return MPI_T_ERR_INVALID_HANDLE;
    for (struct tool_item *item = session->handles; item; item = item->next) {
        struct pvar_handle *handle = (struct pvar_handle *)item;
        if (given != MPI_T_PVAR_ALL_HANDLES && given != (MPI_T_pvar_handle)handle)
            continue;
        handle_update(handle);
        if (control == PVAR_RESET)
            handle->value = 0;
        else
            handle->is_started = control == PVAR_START;
    }
    return MPI_SUCCESS;
}
