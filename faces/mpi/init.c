/* MPI_Init and MPI_Finalize, and the connection to the job that they share with sessions. */
#include "comm.h"
#include "dynamic/dynamic.h"
#include "request.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static pthread_mutex_t join_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_t main_thread;
static pid_t session_pid; /* the process that opened a session, or 0; a forked child must not leave the job */

/* ---- The job ---- */

/* Hydra reports each death to the other ranks with SIGUSR1, which by default would kill them too. */
static void ignore_hydras_signal(void)
{
    struct sigaction action;
    if ((getenv("PMI_RANK") || getenv("PMI_ID")) && sigaction(SIGUSR1, NULL, &action) == 0 &&
        action.sa_handler == SIG_DFL)
        signal(SIGUSR1, SIG_IGN);
}

/* The meeting keeps a rank from going on, and dying, while its death would still fail another's init. */
static int start_tolerance_if_set(void)
{
    char setting[TUTTI_SETTING_BYTES];
    TRY(engine_result(tutti_setting("TUTTI_WITH_FT", setting)));
    if (strcasecmp(setting, "ulfm") != 0)
        return MPI_SUCCESS;
    TRY(engine_result(tutti_comm_tolerate_losses(process.world)));
    process.tolerates_faults = true;
    ignore_hydras_signal();
    TRY(meet_survivors(process.world));
    return watcher_start();
}

static int join(void)
{
    if (process.world)
        return MPI_SUCCESS;
    TRY(engine_result(tutti_comm_init_world(&process.world)));
    process.may_have_devices = tutti_device_is_possible();
    process.rank = tutti_comm_rank(process.world);
    process.size = tutti_comm_size(process.world);
    process.appnum = tutti_launcher_appnum();
    process.name_scope = tutti_comm_process(process.world, 0);
    info_describe_environment();
    return start_tolerance_if_set();
}

static int leave(void)
{
    tutti_comm *world = process.world;
    spawned_jobs_disown();
    names_unpublish_all();
    ports_close_all();
    watcher_stop();
    orphans_abandon();
    files_close_all();
    windows_close_all();
    comms_close_all();
    members_close();
    process.world = NULL;
    return engine_result(tutti_comm_destroy(world));
}

/* Ranks open and close sessions independently, and may open another at any time. So a process that has opened a
 * session leaves the job only when it exits. */
__attribute__((destructor)) static void leave_at_exit(void)
{
    if (session_pid == getpid() && process.phase != RUNNING)
        leave();
    if (process.phase != RUNNING)
        spawned_jobs_await();
}

int process_join_until_exit(void)
{
    pthread_mutex_lock(&join_mutex);
    int error = join();
    if (!error) {
        session_pid = getpid();
        process.serial = false;
    }
    pthread_mutex_unlock(&join_mutex);
    return error;
}

/* ---- MPI_Init and MPI_Finalize ---- */

int mpi_init_thread(int *argc, char ***argv, int required, int *provided)
{
    (void)argc, (void)argv;
    TRY(require_phase(UNINITIALIZED));
    if (required != MPI_THREAD_SINGLE && required != MPI_THREAD_FUNNELED && required != MPI_THREAD_SERIALIZED &&
        required != MPI_THREAD_MULTIPLE)
        return fail(MPI_ERR_ARG, "required is %d, which is not a level of thread support", required);
    pthread_mutex_lock(&join_mutex);
    int error = join();
    process.serial = !error && required != MPI_THREAD_MULTIPLE && !session_pid;
    pthread_mutex_unlock(&join_mutex);
    TRY(error);
    TRY(comms_open_world());
    TRY(meet_survivors(process.world)); /* as in start_tolerance_if_set() */
    TRY(spawn_connect_to_parent());
    main_thread = pthread_self();
    process.thread_level = required;
    if (provided)
        *provided = required;
    process.phase = RUNNING;
    return MPI_SUCCESS;
}

int mpi_finalize(void)
{
    TRY(require_phase(RUNNING));
    struct comm *self = object_find(KIND_COMM, (uintptr_t)MPI_COMM_SELF);
    struct comm *world = object_find(KIND_COMM, (uintptr_t)MPI_COMM_WORLD);
    TRY(attributes_delete(&self->object));
    TRY(attributes_delete(&world->object));
    TRY(ignore_fault(buffer_close(&self->buffer)));
    TRY(ignore_fault(buffer_close(&world->buffer)));
    TRY(ignore_fault(buffer_close(&process_buffer)));
    TRY(ignore_fault(orphans_finish_sends()));
    /* The barrier mismatches any collective that this rank skipped, and reports an earlier mismatch to a rank that
     * only sent in it. */
    TRY(ignore_fault(engine_result(tutti_barrier(world->tutti, NULL))));
    TRY(meet_survivors(process.world));
    process_obey_abort();
    requests_free_spares();
    request_arrays_close();
    comms_close_world();
    process.serial = false;
    process.phase = FINALIZED;
    return session_pid ? MPI_SUCCESS : leave();
}

int mpi_initialized(int *flag)
{
    *flag = process.phase != UNINITIALIZED;
    return MPI_SUCCESS;
}

int mpi_finalized(int *flag)
{
    *flag = process.phase == FINALIZED;
    return MPI_SUCCESS;
}

int mpi_query_thread(int *provided)
{
    TRY(require_phase(RUNNING));
    *provided = process.thread_level;
    return MPI_SUCCESS;
}

int mpi_is_thread_main(int *flag)
{
    TRY(require_phase(RUNNING));
    *flag = pthread_equal(main_thread, pthread_self()) != 0;
    return MPI_SUCCESS;
}
