/* Runs a spawned job under Tutti's own launcher, `tutti spawn`, as a child of this process.
 *
 * Each job has a thread, which starts the launcher and waits for it. The launcher asks the kernel to kill it when that
 * thread ends, so the job never outlives this process. In turn this process waits for its jobs as it exits, since its
 * own launcher would take them for leftovers. */
#include "dynamic/dynamic.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    ABORT_DELAY_SECONDS = 2, /* as `tutti run` gives ranks, so that this one can report the failure */
    STALL_SECONDS = 10,
    TEXT_BYTES = 512,
};

struct spawned_job {
    struct spawned_job *next;
    char name[TEXT_BYTES / 2], port[TUTTI_PORT_NAME_BYTES];
    char **argv, **environment; /* until it has started */
    enum { JOB_STARTING, JOB_RUNNING, JOB_ENDED } state;
    pid_t launcher;
    int start_error; /* an errno */
    int status;      /* as a shell gives it */
    bool is_settled;
    struct object *connection; /* NULL unless it has connected */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* guards the jobs, and all below */
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct spawned_job *newest;
static _Atomic pid_t owner; /* a forked child has none of the threads */
static bool is_disowned;
static int failure_status; /* of the first job that failed */
static char failure[TEXT_BYTES];

/* Returns false at the deadline, which is in seconds of time(). */
static bool await_change(time_t deadline)
{
    return pthread_cond_timedwait(&changed, &mutex, &(struct timespec){deadline}) != ETIMEDOUT;
}

/* ---- A job's thread ---- */

static void start_launcher(struct spawned_job *job)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    job->start_error = posix_spawn(&job->launcher, job->argv[0], &files, &attributes, job->argv, job->environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
}

/* The launcher is reaped only under the mutex, so its pid is not reused while the job counts as running. If the program
 * has reaped it, the status is unknown, and taken for 0. */
static void await_launcher(struct spawned_job *job)
{
    int status = 0;
    pthread_mutex_unlock(&mutex);
    waitid(P_PID, (id_t)job->launcher, &(siginfo_t){0}, WEXITED | WNOWAIT);
    pthread_mutex_lock(&mutex);
    waitpid(job->launcher, &status, WNOHANG);
    job->status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

/* A job that is still connected fails as a rank of this one would. Otherwise the failure only sets the exit status. */
static void handle_failure(const struct spawned_job *job)
{
    if (process.tolerates_faults && job->status > 128) /* as with this job's own ranks, a death is no failure */
        return;
    char cause[TEXT_BYTES];
    snprintf(cause, sizeof cause, "the job that it started, %s, ended with status %d", job->name, job->status);
    if (!failure_status) {
        failure_status = job->status;
        memcpy(failure, cause, sizeof failure);
    }
    for (time_t deadline = time(NULL) + ABORT_DELAY_SECONDS; !is_disowned && await_change(deadline);)
        continue;
    if (!is_disowned && !process.tolerates_faults && job->connection->references > 1)
        process_abort("MPI_Comm_spawn", cause, job->status); /* with the mutex, so that this process cannot leave */
}

static void *run_job(void *argument)
{
    struct spawned_job *job = argument, **link = &newest;
    tutti_thread_hide();
    pthread_mutex_lock(&mutex);
    start_launcher(job);
    job->state = JOB_RUNNING;
    pthread_cond_broadcast(&changed);
    if (!job->start_error)
        await_launcher(job);
    job->state = JOB_ENDED;
    if (!job->is_settled)
        tutti_port_close(job->port);
    while (!job->is_settled)
        pthread_cond_wait(&changed, &mutex);
    if (job->connection && job->status)
        handle_failure(job);
    while (*link != job)
        link = &(*link)->next;
    *link = job->next;
    object_release(job->connection);
    free(job);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
    return NULL;
}

/* ---- Starting a job ---- */

/* The arguments of `tutti spawn` are mpirun's. `counts` has room for each program's, as text. */
static char **list_arguments(const tutti_program *programs, int count, char (*counts)[16])
{
    enum { HEAD_WORDS = 4, OPTION_WORDS = 8 };
    size_t room = HEAD_WORDS + (size_t)count * (OPTION_WORDS + 1);
    for (int i = 0; i < count; i++)
        for (char **word = programs[i].argv; *word; word++)
            room++;
    const char **argv = allocate(room, sizeof *argv), **end = argv;
    *end++ = programs->argv[0];
    *end++ = "spawn";
    *end++ = "--with-ft";
    *end++ = process.tolerates_faults ? "ulfm" : "no";
    for (const tutti_program *program = programs; program < programs + count; program++, counts++) {
        snprintf(*counts, sizeof *counts, "%d", program->count);
        const char *options[OPTION_WORDS / 2][2] = {{"-n", *counts},
                                                    {"--program-name", command_name(program)},
                                                    {"-host", program->hosts},
                                                    {"-hostfile", program->hostfile}};
        for (size_t i = 0; i < COUNT_OF(options); i++)
            if (options[i][1])
                end = mempcpy(end, options[i], sizeof options[i]);
        for (char **word = program->argv; *word; word++)
            *end++ = *word;
        *end++ = ":";
    }
    end[-1] = NULL;
    return (char **)argv;
}

/* This process's, after one more variable. */
static char **list_environment(char *variable)
{
    size_t count = 0;
    while (environ[count])
        count++;
    char **environment = allocate(count + 2, sizeof *environment);
    environment[0] = variable;
    memcpy(environment + 1, environ, count * sizeof *environment);
    return environment;
}

int spawned_job_start(struct spawned_job **started, const tutti_program *programs, int count, const char *name,
                      const char *port)
{
    char variable[sizeof "TUTTI_SPAWN_PORT=" + TUTTI_PORT_NAME_BYTES];
    char(*counts)[16] = allocate((size_t)count, sizeof *counts);
    snprintf(variable, sizeof variable, "TUTTI_SPAWN_PORT=%s", port);
    struct spawned_job *job = allocate(1, sizeof *job);
    text_copy(job->name, sizeof job->name, name);
    text_copy(job->port, sizeof job->port, port);
    job->argv = list_arguments(programs, count, counts);
    job->environment = list_environment(variable);

    pthread_t thread;
    pthread_mutex_lock(&mutex);
    int error = thread_start(&thread, run_job, job);
    if (!error) {
        pthread_detach(thread);
        owner = getpid();
        job->next = newest;
        *started = newest = job;
    }
    while (!error && job->state == JOB_STARTING)
        pthread_cond_wait(&changed, &mutex);
    pthread_mutex_unlock(&mutex);
    free(job->argv);
    free(job->environment);
    free(counts);
    if (error)
        free(job);
    return error;
}

int spawned_job_settle(struct spawned_job *job, int error, struct object *connection)
{
    pthread_mutex_lock(&mutex);
    if (job->start_error)
        error = fail(MPI_ERR_SPAWN, "cannot start the launcher: %s", strerror(job->start_error));
    else if (error && job->state == JOB_ENDED)
        error = fail(MPI_ERR_SPAWN, "%s ended with status %d before it had completed MPI_Init", job->name, job->status);
    else if (error)
        kill(job->launcher, SIGKILL);
    else
        job->connection = object_hold(connection);
    job->is_settled = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
    return error;
}

/* ---- The end of this process ---- */

void spawned_jobs_disown(void)
{
    pthread_mutex_lock(&mutex);
    is_disowned = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

void spawned_jobs_await(void)
{
    if (owner != getpid())
        return;
    fflush(NULL);
    pthread_mutex_lock(&mutex);
    for (time_t deadline = time(NULL) + STALL_SECONDS; newest && await_change(deadline);)
        continue;
    if (newest) {
        char text[TEXT_BYTES];
        snprintf(text, sizeof text,
                 "rank %d has finished, and waits for the job that it spawned: %s (launcher's pid %d)", process.rank,
                 newest->name, newest->launcher);
        tutti_warn(text);
    }
    while (newest)
        pthread_cond_wait(&changed, &mutex);
    if (failure_status)
        process_abort("MPI_Comm_spawn", failure, failure_status);
    pthread_mutex_unlock(&mutex);
}
