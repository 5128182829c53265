/* MPI_Open_port, MPI_Comm_accept and MPI_Comm_connect, on the engine's ports. */
#include "dynamic/dynamic.h"

#include <math.h>
#include <search.h>

_Static_assert(TUTTI_PORT_NAME_BYTES <= MPI_MAX_PORT_NAME, "a program has room for a port's name");

/* The standard has a connect time out. This is the longer of MPICH's limit and Open MPI's. */
static const double connect_seconds = 600;

static void *open_names; /* a tree, under face_lock() */

static int compare(const void *left, const void *right)
{
    return strcmp(left, right);
}

static int port_result(tutti_status status)
{
    return status == TUTTI_OK ? MPI_SUCCESS : fail(MPI_ERR_PORT, "%s", tutti_last_error());
}

int mpi_open_port(struct info *info, char *port_name)
{
    (void)info;
    if (!process.world)
        return require_phase(RUNNING);
    TRY(engine_result(tutti_port_open(port_name, 0)));
    char *copy = text_duplicate(port_name);
    face_lock();
    void *node = tsearch(copy, &open_names, compare);
    face_unlock();
    require_memory(node);
    return MPI_SUCCESS;
}

int mpi_close_port(const char *port_name)
{
    TRY(port_result(tutti_port_close(port_name)));
    face_lock();
    char **node = tfind(port_name, &open_names, compare), *copy = node ? *node : NULL;
    tdelete(port_name, &open_names, compare);
    face_unlock();
    free(copy);
    return MPI_SUCCESS;
}

static void close_and_free(void *name)
{
    tutti_port_close(name);
    free(name);
}

void ports_close_all(void)
{
    tdestroy(open_names, close_and_free);
    open_names = NULL;
}

/* ---- Accept and connect ---- */

int port_accept(const char *name, const struct comm *local, double seconds, const char *awaited,
                struct connection_offer *terms)
{
    struct connection_offer own;
    TRY(connection_offer(&own, local, false, 0));
    *terms = own;
    int error = port_result(tutti_port_accept(name, terms, sizeof *terms, seconds, awaited));
    return connection_settle(terms, &own, false, error);
}

/* A server opens a local port only for a group on its own host, and then needs no network for the bootstrap either. */
int port_connect(const char *name, const struct comm *local, double seconds, struct connection_offer *terms,
                 bool *is_closed)
{
    struct connection_offer own;
    TRY(connection_offer(&own, local, true, tutti_port_is_local(name) ? TUTTI_ID_LOCAL : 0));
    *terms = own;
    tutti_status status = tutti_port_connect(name, terms, sizeof *terms, seconds);
    *is_closed = status == TUTTI_ERR_CANCELLED;
    return connection_settle(terms, &own, true, port_result(status));
}

int check_rooted(const struct comm *comm, int root)
{
    TRY(comm_require_intra(comm, "comm"));
    if (!is_peer(comm, root))
        return fail(MPI_ERR_ROOT, "root is %d, but the ranks are 0 to %d", root, comm->peer_count - 1);
    return MPI_SUCCESS;
}

/* Leaves *seconds as it is if `text` is NULL. */
static int parse_timeout(const char *name, const char *text, double *seconds)
{
    char *end;
    if (!text)
        return MPI_SUCCESS;
    *seconds = strtod(text, &end);
    if (end == text || end[strspn(end, " \t\r\n")] || !isgreaterequal(*seconds, 0))
        return fail(MPI_ERR_INFO_VALUE, "%s is '%.*s', but must be a number of seconds", name, UP_TO(100, text));
    return MPI_SUCCESS;
}

static int lead(const char *port_name, const struct info *info, const struct comm *comm, bool is_client,
                struct connection_offer *terms)
{
    static const char mpichs_variable[] = "MPIR_CVAR_CH4_COMM_CONNECT_TIMEOUT";
    double seconds = is_client ? connect_seconds : 0;
    if (!port_name)
        return fail_null("port_name");
    if (is_client)
        TRY(parse_timeout(mpichs_variable, getenv(mpichs_variable), &seconds));
    TRY(parse_timeout("the info key timeout", info_value(info, "timeout"), &seconds));
    return is_client ? port_connect(port_name, comm, seconds, terms, &(bool){false})
                     : port_accept(port_name, comm, seconds, NULL, terms);
}

static int open_through_port(const char *port_name, const struct info *info, int root, struct comm *comm,
                             bool is_client, struct comm **newcomm)
{
    TRY(check_rooted(comm, root));
    struct connection_offer terms = {0};
    int error = comm->rank == root ? lead(port_name, info, comm, is_client, &terms) : MPI_SUCCESS;
    return connection_open(comm, root, is_client, &terms, error, newcomm);
}

int mpi_comm_accept(const char *port_name, struct info *info, int root, struct comm *comm, struct comm **newcomm)
{
    return open_through_port(port_name, info, root, comm, false, newcomm);
}

int mpi_comm_connect(const char *port_name, struct info *info, int root, struct comm *comm, struct comm **newcomm)
{
    return open_through_port(port_name, info, root, comm, true, newcomm);
}
