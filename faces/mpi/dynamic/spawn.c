/* MPI_Comm_spawn. The root opens a port and has a launcher start the children, which connect to it in MPI_Init. */
#include "dynamic/dynamic.h"

#include <stdio.h>

/* The arguments of MPI_Comm_spawn_multiple, which count only at the root. */
struct commands {
    int count;
    char **names, ***argvs;
    const int *maxprocs;
    struct info *const *infos;
};

/* The root's state. */
struct spawn {
    tutti_program *programs; /* those that have any processes */
    int program_count;
    int *errcodes, errcode_count;
    char name[256];          /* for messages */
    struct spawned_job *job; /* NULL if another launcher has started the children */
};

static void add_errcodes(struct spawn *spawn, int maxprocs, int started)
{
    spawn->errcodes = reallocate(spawn->errcodes, (size_t)spawn->errcode_count + (size_t)maxprocs + 1, sizeof(int));
    for (int i = 0; i < maxprocs; i++)
        spawn->errcodes[spawn->errcode_count++] = i < started ? MPI_SUCCESS : MPI_ERR_SPAWN;
}

static int prepare(struct spawn *spawn, const struct commands *commands)
{
    if (commands->count < 1)
        return fail(MPI_ERR_ARG, "count is %d, but must be 1 or more", commands->count);
    if (!commands->names || !commands->maxprocs)
        return fail_null(commands->names ? "array_of_maxprocs" : "array_of_commands");
    spawn->programs = allocate((size_t)commands->count, sizeof *spawn->programs);
    int error = MPI_SUCCESS;
    for (int i = 0; i < commands->count; i++) { /* it goes on after an error, since each process needs a code */
        tutti_program program = {0};
        if (commands->maxprocs[i] > TUTTI_MAX_RANKS - spawn->errcode_count)
            return fail(MPI_ERR_SPAWN, "a job can have %d processes at most", TUTTI_MAX_RANKS);
        if (!error)
            error = command_prepare(&program, i, commands->names[i], commands->argvs ? commands->argvs[i] : NULL,
                                    commands->maxprocs[i], commands->infos[i]);
        add_errcodes(spawn, MAX(commands->maxprocs[i], 0), program.count);
        if (!error && program.count)
            spawn->programs[spawn->program_count++] = program;
        else
            command_free(&program);
    }
    TRY(error);
    snprintf(spawn->name, sizeof spawn->name, "'%.*s'%s", UP_TO(200, commands->names[0]),
             commands->count > 1 ? " with the other commands" : "");
    return spawn->program_count ? MPI_SUCCESS : fail(MPI_ERR_SPAWN, "maxprocs and the info key soft allow no process");
}

static bool stays_on_host(const struct spawn *spawn, const struct comm *comm)
{
    for (int i = 0; i < spawn->program_count; i++)
        if (spawn->programs[i].hosts || spawn->programs[i].hostfile)
            return false;
    return comm_is_on_one_host(comm);
}

static int launch_and_accept(struct spawn *spawn, const struct comm *comm, struct connection_offer *terms)
{
    char port[TUTTI_PORT_NAME_BYTES], awaited[sizeof spawn->name + 64];
    bool uses_launcher = tutti_launcher_can_spawn();
    TRY(engine_result(tutti_port_open(port, !uses_launcher && stays_on_host(spawn, comm) ? TUTTI_ID_LOCAL : 0)));
    snprintf(awaited, sizeof awaited, "%s has not completed MPI_Init", spawn->name);
    int error = uses_launcher
                    ? engine_result(tutti_launcher_spawn(spawn->programs, spawn->program_count, port))
                    : spawned_job_start(&spawn->job, spawn->programs, spawn->program_count, spawn->name, port);
    if (!error)
        error = port_accept(port, comm, 0, awaited, terms);
    tutti_port_close(port);
    return error ? fail(MPI_ERR_SPAWN, "%s", error_cause()) : MPI_SUCCESS;
}

/* All ranks get the codes, though only the root knows how many there are. `errcodes` may be MPI_ERRCODES_IGNORE. */
static int share_errcodes(struct spawn *spawn, int root, const struct comm *comm, int *errcodes, bool has_failed)
{
    int count = spawn->errcode_count;
    TRY(engine_result(tutti_broadcast(comm->tutti, &count, &count, 1, TUTTI_INT32, root, NULL)));
    int *codes = spawn->errcodes = reallocate(spawn->errcodes, (size_t)count + 1, sizeof *codes);
    TRY(engine_result(tutti_broadcast(comm->tutti, codes, codes, (size_t)count, TUTTI_INT32, root, NULL)));
    for (int i = 0; errcodes && i < count; i++)
        errcodes[i] = has_failed ? MPI_ERR_SPAWN : codes[i];
    return MPI_SUCCESS;
}

static int spawn_commands(const struct commands *commands, int root, struct comm *comm, struct comm **intercomm,
                          int *errcodes)
{
    TRY(check_rooted(comm, root));
    struct spawn spawn = {0};
    struct connection_offer terms = {0};
    int error = MPI_SUCCESS;
    if (comm->rank == root && !(error = prepare(&spawn, commands)))
        error = launch_and_accept(&spawn, comm, &terms);
    if (error && spawn.job) { /* now, so that all ranks are told why */
        error = spawned_job_settle(spawn.job, error, NULL);
        spawn.job = NULL;
    }
    error = connection_open(comm, root, false, &terms, error, intercomm);
    if (spawn.job)
        error = spawned_job_settle(spawn.job, error, error ? NULL : (*intercomm)->connection);
    if (!error)
        tutti_comm_set_name((*intercomm)->tutti, "spawned");
    int sharing_error = is_fault(error) ? MPI_SUCCESS : share_errcodes(&spawn, root, comm, errcodes, error);
    if (!error && (error = sharing_error))
        object_release(*intercomm);
    for (int i = 0; i < spawn.program_count; i++)
        command_free(&spawn.programs[i]);
    free(spawn.programs);
    free(spawn.errcodes);
    return error;
}

int mpi_comm_spawn(const char *command, char **argv, int maxprocs, struct info *info, int root, struct comm *comm,
                   struct comm **intercomm, int array_of_errcodes[])
{
    struct commands commands = {1, (char **)&command, &argv, &maxprocs, &info};
    return spawn_commands(&commands, root, comm, intercomm, array_of_errcodes);
}

int mpi_comm_spawn_multiple(int count, char **array_of_commands, char ***array_of_argv, const int array_of_maxprocs[],
                            const MPI_Info array_of_info[], int root, struct comm *comm, struct comm **intercomm,
                            int array_of_errcodes[])
{
    int known = comm->rank == root && count > 0 ? count : 0;
    struct info **infos = allocate((size_t)known, sizeof(struct info *));
    for (int i = 0; array_of_info && i < known; i++)
        infos[i] = object_find(KIND_INFO, (uintptr_t)array_of_info[i]);
    struct commands commands = {count, array_of_commands, array_of_argv, array_of_maxprocs, infos};
    int error = spawn_commands(&commands, root, comm, intercomm, array_of_errcodes);
    free(infos);
    return error;
}

/* ---- The children ---- */

/* A parent closes the port once its children have come. So if it is closed, this job was only started by one of those,
 * and has inherited the name. */
int spawn_connect_to_parent(void)
{
    char port[TUTTI_PORT_NAME_BYTES];
    TRY(engine_result(tutti_launcher_parent_port(port)));
    if (!*port)
        return MPI_SUCCESS;
    struct comm *world = object_find(KIND_COMM, (uintptr_t)MPI_COMM_WORLD), *parent;
    struct connection_offer terms = {0};
    bool is_closed = false;
    int error = world->rank == 0 ? port_connect(port, world, 0, &terms, &is_closed) : MPI_SUCCESS;
    TRY(engine_result(tutti_broadcast(world->tutti, &is_closed, &is_closed, 1, TUTTI_UINT8, 0, NULL)));
    if (is_closed)
        return MPI_SUCCESS;
    if ((error = connection_open(world, 0, true, &terms, error, &parent)))
        return fail(error, "cannot connect to the job that spawned this one: %s", error_cause());
    process.is_spawned = true;
    process.name_scope = terms.name_scope;
    object_get_handle(KIND_COMM, parent); /* so that MPI_Finalize finds it, even if the program never asks for it */
    comm_set_parent(parent);
    return mpi_comm_set_name(parent, "MPI_COMM_PARENT");
}
