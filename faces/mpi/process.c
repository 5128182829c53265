/* The life of an MPI process: start, end, failure, and what it can ask about itself. */
#include "comm.h"
#include "request.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

struct process process;

static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;
static pthread_t main_thread;
static pid_t joined_for_good; /* the process that did, which a forked child is not */

/* ---- The job ---- */

static int join(void)
{
    if (process.everyone)
        return MPI_SUCCESS;
    TRY(engine_result(tutti_comm_init_world(&process.everyone)));
    process.may_have_devices = tutti_device_is_possible();
    process.rank = tutti_comm_rank(process.everyone);
    process.size = tutti_comm_size(process.everyone);
    info_describe_environment();
    return MPI_SUCCESS;
}

static int leave(void)
{
    tutti_comm *everyone = process.everyone;
    orphans_abandon();
    files_close_all();
    windows_close_all();
    comms_close_all();
    process.everyone = NULL;
    return engine_result(tutti_comm_destroy(everyone));
}

/* Sessions may come and go on each rank in its own time, so only the exit tells that the last has been. */
__attribute__((destructor)) static void leave_at_exit(void)
{
    if (joined_for_good == getpid() && process.phase != RUNNING)
        leave();
}

int process_join_for_good(void)
{
    pthread_mutex_lock(&joining);
    int error = join();
    if (!error) {
        joined_for_good = getpid();
        process.serial = false;
    }
    pthread_mutex_unlock(&joining);
    return error;
}

static void *flush_units(void *flush)
{
    ((void (*)(const int *unit))flush)(NULL);
    return NULL;
}

/* The process will end without its exit handlers, which might call MPI. gfortran's FLUSH waits for ever if this thread
 * is inside an output statement, so it gets a thread of its own and a second. */
static void flush_files(void)
{
    void *flush = dlsym(RTLD_DEFAULT, "_gfortran_flush_i4");
    pthread_t thread;
    struct timespec deadline;
    fflush(NULL);
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    if (flush && pthread_create(&thread, NULL, flush_units, flush) == 0)
        pthread_timedjoin_np(thread, NULL, &deadline);
}

void process_abort(const char *function, const char *cause, int status)
{
    char reason[1200];
    snprintf(reason, sizeof reason, "%s: %s", function, cause);
    flush_files();
    if (process.everyone) {
        fprintf(stderr, "tutti: rank %d: %s\n", process.rank, reason);
        tutti_comm_abort(process.everyone, reason);
    } else {
        fprintf(stderr, "tutti: %s\n", reason);
    }
    /* A launcher reports the first rank to fail, which should be the one at fault. */
    if (status == MPI_ERR_PROC_ABORTED)
        nanosleep(&(struct timespec){.tv_nsec = 500000000}, NULL);
    _exit(status && status % 256 == 0 ? 1 : status); /* a status has 8 bits, and 256 is no success */
}

/* Ends the whole job, whatever the communicator, as MPI allows. */
int mpi_abort(struct comm *comm, int errorcode)
{
    (void)comm;
    char cause[64];
    snprintf(cause, sizeof cause, "called with error code %d", errorcode);
    process_abort("MPI_Abort", cause, errorcode);
}

/* ---- MPI_Init and MPI_Finalize ---- */

static int require_phase(enum phase wanted)
{
    static const char *const facts[] = {"MPI_Init has not been called", "MPI_Init has already been called",
                                        "MPI_Finalize has already been called"};
    return process.phase == wanted ? MPI_SUCCESS : fail(MPI_ERR_OTHER, "%s", facts[process.phase]);
}

int mpi_init_thread(int *argc, char ***argv, int required, int *provided)
{
    (void)argc, (void)argv;
    TRY(require_phase(FRESH));
    if (required != MPI_THREAD_SINGLE && required != MPI_THREAD_FUNNELED && required != MPI_THREAD_SERIALIZED &&
        required != MPI_THREAD_MULTIPLE)
        return fail(MPI_ERR_ARG, "required is %d, which is not a level of thread support", required);
    pthread_mutex_lock(&joining);
    int error = join();
    process.serial = !error && required != MPI_THREAD_MULTIPLE && !joined_for_good;
    pthread_mutex_unlock(&joining);
    TRY(error);
    TRY(comms_open_world());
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
    TRY(buffer_close(&self->buffer));
    TRY(buffer_close(&world->buffer));
    TRY(buffer_close(&process_buffer));
    TRY(orphans_finish_sends());
    /* A rank that skipped a collective shows up here as a mismatch, and a rank that only sent learns of one. */
    TRY(engine_result(tutti_barrier(process.everyone, NULL)));
    comms_close_world();
    process.serial = false;
    process.phase = FINALIZED;
    return joined_for_good ? MPI_SUCCESS : leave();
}

int mpi_initialized(int *flag)
{
    *flag = process.phase != FRESH;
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

/* ---- Facts ---- */

int mpi_get_version(int *version, int *subversion)
{
    *version = MPI_VERSION;
    *subversion = MPI_SUBVERSION;
    return MPI_SUCCESS;
}

int mpi_get_library_version(char *version, int *resultlen)
{
    *resultlen = snprintf(version, MPI_MAX_LIBRARY_VERSION_STRING, "Tutti %s", tutti_version());
    return MPI_SUCCESS;
}

int mpi_get_processor_name(char *name, int *resultlen)
{
    gethostname(name, MPI_MAX_PROCESSOR_NAME); /* cannot fail: Linux's names have at most 64 bytes */
    *resultlen = (int)strlen(name);
    return MPI_SUCCESS;
}

int mpi_get_hw_resource_info(struct info **hw_info)
{
    info_put(*hw_info = info_create(), "hwloc://Machine", "true");
    return MPI_SUCCESS;
}

int mpi_abi_get_version(int *abi_major, int *abi_minor)
{
#ifdef MPI_ABI_VERSION
    *abi_major = MPI_ABI_VERSION;
    *abi_minor = MPI_ABI_SUBVERSION;
#else
    *abi_major = *abi_minor = -1;
#endif
    return MPI_SUCCESS;
}

int mpi_abi_get_info(struct info **info)
{
    info_put_number(*info = info_create(), "mpi_aint_size", sizeof(MPI_Aint));
    info_put_number(*info, "mpi_count_size", sizeof(MPI_Count));
    info_put_number(*info, "mpi_offset_size", sizeof(MPI_Offset));
    return MPI_SUCCESS;
}

/* Fortran's datatypes are fixed in predefined.c, so these tell of them, and they cannot be set. */
int mpi_abi_get_fortran_info(struct info **info)
{
    static const char *const types[] = {"logical1", "logical2",  "logical4",  "logical8",      "logical16",
                                        "integer1", "integer2",  "integer4",  "integer8",      "integer16",
                                        "real2",    "real4",     "real8",     "real16",        "complex4",
                                        "complex8", "complex16", "complex32", "double_complex"};
    info_put_number(*info = info_create(), "mpi_logical_size", datatype_of(MPI_LOGICAL)->size);
    info_put_number(*info, "mpi_integer_size", datatype_of(MPI_INTEGER)->size);
    info_put_number(*info, "mpi_real_size", datatype_of(MPI_REAL)->size);
    info_put_number(*info, "mpi_double_precision_size", datatype_of(MPI_DOUBLE_PRECISION)->size);
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        char key[MPI_MAX_INFO_KEY];
        snprintf(key, sizeof key, "mpi_%s_supported", types[i]);
        info_put(*info, key, "true");
    }
    return MPI_SUCCESS;
}

int mpi_abi_get_fortran_booleans(int logical_size, void *logical_true, void *logical_false, int *is_set)
{
    if (logical_size < 1 || logical_size > (int)sizeof(wide) || logical_size & (logical_size - 1))
        return fail(MPI_ERR_ARG, "logical_size is %d, which no LOGICAL has", logical_size);
    memcpy(logical_true, &(wide){1}, (size_t)logical_size);
    memset(logical_false, 0, (size_t)logical_size);
    *is_set = true;
    return MPI_SUCCESS;
}

int mpi_abi_set_fortran_info(struct info *info)
{
    (void)info;
    return fail(MPI_ERR_ABI, "Fortran's types are set already");
}

int mpi_abi_set_fortran_booleans(int logical_size, void *logical_true, void *logical_false)
{
    (void)logical_size, (void)logical_true, (void)logical_false;
    return mpi_abi_set_fortran_info(NULL);
}

/* ---- Time ---- */

static double seconds_of(int (*ask)(clockid_t, struct timespec *))
{
    struct timespec time;
    ask(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

double mpi_wtime(void)
{
    return seconds_of(clock_gettime);
}

double mpi_wtick(void)
{
    return seconds_of(clock_getres);
}

int mpi_pcontrol(int level)
{
    (void)level; /* it is for profilers */
    return MPI_SUCCESS;
}
