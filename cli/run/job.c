/* The keeper's loop: starts the ranks, passes signals on to them, and decides when and how the job ends. */
#include "run.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define NEVER LLONG_MAX

enum {
    TERMINATE_DELAY_MS = 2000, /* from the first failure to SIGTERM, so that the other ranks can report it */
    LINGER_MS = 1000,          /* from that SIGTERM, or from the last rank's exit, to SIGKILL for whatever is left */
    GRACE_MS = 10000,          /* from a signal that ends the job, without --grace */
    SAME_EVENT_MS = 100,       /* two deaths this close may be reported in either order */
    SAME_SIGNAL_MS = 500,      /* timeout(1) signals both its child and its group: that is not a second request */
    DRAIN_SECONDS = 2,         /* how long a job that was told to end waits for its reader */
    RESPAWN_LIMIT = 10,        /* for each rank, in any one window */
    RESPAWN_WINDOW_MS = 60000,
};

struct rank {
    const struct program *program;
    int number; /* in the world */
    pid_t pid;  /* and its process group, unless it is at the terminal */
    bool running;
    bool at_terminal; /* it stays in the launcher's group, so that it can read the terminal */
    int respawns;
    long long respawned_at[RESPAWN_LIMIT]; /* a ring buffer */
};

struct job {
    const struct options *options;
    const struct plan *plan;
    struct launcher launcher;
    struct rank *ranks;
    int rank_count, running;
    bool has_children;
    long long limit_at, terminate_at, kill_at;
    bool waits_for_ranks; /* at kill_at, a rank that still runs is reported instead of killed */
    int signal;           /* the signal that asked the job to end, or 0 */
    long long signalled_at;
    int status; /* the exit status of the first failure */
    long long failed_at;
    bool failure_is_kill;
    bool is_aborted;  /* by a rank, so that `status` is final even if it is 0 */
    int death_status; /* with --with-ft, of the first rank that a signal killed; it counts only if no rank succeeds */
    bool has_success;
    char summary[512]; /* describes the first failure, unless --keep-going has already printed it */
};

static int explain_exec_error(char *text, size_t size, const char *program, int error)
{
    const char *cause = strerror(error);
    bool searched = !strchr(program, '/'), here = access(program, F_OK) == 0;
    if (error == ENOENT && searched)
        cause = here ? "it is not in PATH; for the file in this folder, put ./ in front" : "it is not in PATH";
    else if (error == ENOENT && here)
        cause = "its interpreter is missing, or its #! line ends in a carriage return";
    snprintf(text, size, "cannot run '%.300s': %s", program, cause);
    return error == ENOENT ? 127 : 126; /* as in the shell */
}

int job_explain_exec_error(const char *program, int error)
{
    char text[512];
    int status = explain_exec_error(text, sizeof text, program, error);
    cli_error("%s", text);
    return status;
}

/* Runs in the child of a process with threads, so it only makes system calls. Returns only on failure. */
static void exec_rank(const struct job *job, const struct rank *rank, const int *standard, const cpu_set_t *mask,
                      pid_t keeper)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != keeper)
        return;
    setpgid(0, rank->at_terminal ? job->launcher.group : 0);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(standard[fd], fd);
    if (mask)
        sched_setaffinity(0, PLAN_MASK_SETS * sizeof *mask,
                          mask); /* where a sandbox forbids it, the rank runs unbound */
    sigprocmask(SIG_SETMASK, &job->launcher.original_mask, NULL);
    execvp(rank->program->argv[0], rank->program->argv);
}

/* Returns exec's errno, or 0. If there is no child at all, rank->running stays false and errno says why. */
static int fork_rank(struct job *job, struct rank *rank, const int *standard)
{
    cpu_set_t mask[PLAN_MASK_SETS];
    bool bound = plan_mask(job->plan, (int)(rank - job->ranks), mask);
    int report[2], error = 0;
    if (pipe2(report, O_CLOEXEC) != 0)
        return 0;
    pid_t keeper = getpid(), pid = fork();
    if (pid == 0) {
        exec_rank(job, rank, standard, bound ? mask : NULL, keeper);
        error = errno;
        _exit(write(report[1], &error, sizeof error) < 0);
    }
    close(report[1]);
    if (pid > 0) {
        rank->pid = pid;
        rank->running = job->has_children = true;
        job->running++;
        if (read(report[0], &error, sizeof error) != sizeof error)
            error = 0;
    }
    close(report[0]);
    return error;
}

/* A rank that cannot start ends the job at once, whatever the options. */
static void start_rank(struct job *job, struct rank *rank)
{
    struct seat seat = {rank->number, job->rank_count * job->options->nodes, (int)(rank - job->ranks), job->rank_count};
    environment_set_number("RANK", seat.rank);
    environment_set_number("LOCAL_RANK", seat.local_rank);
    environment_set_number("TUTTI_APPNUM", (int)(rank->program - job->options->programs));
    variables_set(job->options, seat, true);
    unsetenv("TUTTI_RESPAWNED");
    if (rank->respawns)
        environment_set_number("TUTTI_RESPAWNED", rank->respawns);

    bool has_input = rank->number == job->options->input_rank;
    int standard[] = {
        has_input ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open("/dev/null", O_RDONLY | O_CLOEXEC),
        output_open(STDOUT_FILENO, rank->number, has_input),
        output_open(STDERR_FILENO, rank->number, has_input),
    };
    int exec_error = standard[0] < 0 || standard[1] < 0 || standard[2] < 0 ? 0 : fork_rank(job, rank, standard);
    if (exec_error) {
        job->status = explain_exec_error(job->summary, sizeof job->summary, rank->program->argv[0], exec_error);
    } else if (!rank->running) {
        job->status = CLI_FAILURE;
        snprintf(job->summary, sizeof job->summary, "cannot start rank %d: %m", rank->number);
    }
    if (exec_error || !rank->running)
        job->kill_at = 0;
    for (size_t i = 0; i < CLI_COUNT(standard); i++)
        if (standard[i] >= 0)
            close(standard[i]);
}

/* Once a rank is reaped, its process group's id may be reused, unless one of our children is still in that group. */
static bool has_group(const struct rank *rank)
{
    return rank->pid && waitid(P_PGID, (id_t)rank->pid, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT) == 0;
}

/* Signals a rank's process group, or only the rank if it has no group of its own. */
static void signal_rank(const struct rank *rank, int number)
{
    if (has_group(rank))
        kill(-rank->pid, number);
    else if (rank->running)
        kill(rank->pid, number);
}

static void signal_ranks(const struct job *job, int number, bool from_keyboard)
{
    for (const struct rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++)
        if (!(from_keyboard && rank->at_terminal))
            signal_rank(rank, number);
}

static bool is_ending_signal(int number)
{
    return number == SIGHUP || number == SIGINT || number == SIGQUIT || number == SIGTERM;
}

static void on_signal(struct job *job, int number, bool from_keyboard)
{
    long long now = cli_now_ms();
    if (!is_ending_signal(number)) {
        signal_ranks(job, number, from_keyboard);
    } else if (!job->signal) {
        job->signal = number;
        job->signalled_at = now;
        /* SIGTERM is the cue for a last checkpoint, and a scheduler that sends it has a deadline of its own. */
        job->waits_for_ranks = job->kill_at == NEVER && number == SIGTERM && !job->options->grace;
        if (job->kill_at == NEVER)
            job->kill_at = now + (job->options->grace ? job->options->grace * 1000LL : GRACE_MS);
        signal_ranks(job, number, from_keyboard);
        signal_ranks(job, SIGCONT, false); /* a stopped rank cannot handle the signal */
    } else if (now - job->signalled_at > SAME_SIGNAL_MS) {
        job->kill_at = now;
        job->waits_for_ranks = false;
    }
}

static void describe_failure(char *text, size_t size, const struct rank *rank, int status, const char *outcome)
{
    char how[128];
    if (WIFSIGNALED(status))
        snprintf(how, sizeof how, "was killed by signal %d (%s%s)", WTERMSIG(status), strsignal(WTERMSIG(status)),
                 WCOREDUMP(status) ? ", core dumped" : "");
    else
        snprintf(how, sizeof how, "exited with status %d", WEXITSTATUS(status));
    snprintf(text, size, "rank %d (%.200s, pid %d) %s%s", rank->number,
             rank->program->name ? rank->program->name : rank->program->argv[0], rank->pid, how, outcome);
}

static void note_failure(const struct rank *rank, int status, const char *outcome)
{
    char text[512];
    describe_failure(text, sizeof text, rank, status, outcome);
    output_note(text);
}

static void end_soon(struct job *job)
{
    if (job->kill_at != NEVER)
        return;
    job->terminate_at = cli_now_ms() + TERMINATE_DELAY_MS;
    job->kill_at = job->terminate_at + LINGER_MS;
}

/* `value` has the exit status in its low byte, and above that the rank that has called tutti_comm_abort_job(). */
static void on_abort(struct job *job, int value)
{
    end_soon(job);
    if (job->status || job->is_aborted)
        return;
    job->is_aborted = true;
    job->status = value & UCHAR_MAX;
    snprintf(job->summary, sizeof job->summary, "rank %d aborted the job with status %d", value >> CHAR_BIT,
             job->status);
}

static void on_failure(struct job *job, struct rank *rank, int status)
{
    if (job->is_aborted)
        return;
    long long now = cli_now_ms();
    bool ending = job->kill_at != NEVER, respawn = job->options->respawn && !ending;
    long long *oldest = &rank->respawned_at[rank->respawns % RESPAWN_LIMIT];
    if (respawn && (rank->respawns < RESPAWN_LIMIT || now - *oldest > RESPAWN_WINDOW_MS)) {
        note_failure(rank, status, "; starting it again");
        signal_rank(rank, SIGKILL);
        *oldest = now;
        rank->respawns++;
        start_rank(job, rank);
        return;
    }

    bool tolerates = job->options->tolerance == TOLERANCE_ULFM && !ending;
    if (tolerates && WIFSIGNALED(status)) {
        note_failure(rank, status, "");
        if (!job->death_status)
            job->death_status = 128 + WTERMSIG(status);
        return;
    }

    /* A killed rank's sockets close before its parent gets SIGCHLD, so a peer that exits because of the kill may be
     * reaped first. A kill within SAME_EVENT_MS therefore replaces that peer as the first failure. */
    bool is_kill = WIFSIGNALED(status) && WTERMSIG(status) != SIGABRT && WTERMSIG(status) != SIGPIPE && !job->signal;
    bool first = !job->status || (is_kill && !job->failure_is_kill && now - job->failed_at < SAME_EVENT_MS);
    if (first) {
        job->status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        job->failed_at = now;
        job->failure_is_kill = is_kill;
    }
    const char *outcome = respawn ? "; it fails too often to be started again" : "";
    if (tolerates || (job->options->keep_going && !ending)) {
        note_failure(rank, status, outcome);
        return;
    }
    if (first)
        describe_failure(job->summary, sizeof job->summary, rank, status, outcome);
    end_soon(job);
}

/* Handles one change of state of the child `which`, or of any child for -1. Returns false if there was none. */
static bool reap(struct job *job, pid_t which)
{
    int status;
    pid_t pid = waitpid(which, &status, WNOHANG | WUNTRACED);
    if (which < 0)
        job->has_children = pid >= 0;
    for (struct rank *rank = job->ranks; pid > 0 && rank < job->ranks + job->rank_count; rank++) {
        if (!rank->running || rank->pid != pid)
            continue;
        if (!WIFSTOPPED(status)) {
            rank->running = false;
            job->running--;
            job->has_success |= status == 0;
            if (status != 0)
                on_failure(job, rank, status);
        } else if (!rank->at_terminal && (WSTOPSIG(status) == SIGTTIN || WSTOPSIG(status) == SIGTTOU)) {
            char text[128];
            snprintf(text, sizeof text, "rank %d is stopped: only rank 0 can use the terminal, as its standard input",
                     rank->number);
            output_note(text);
        }
    }
    return pid > 0;
}

static void wait_for_event(struct job *job, long long milliseconds)
{
    siginfo_t info;
    struct timespec timeout = {.tv_sec = milliseconds / 1000, .tv_nsec = milliseconds % 1000 * 1000000};
    int number = sigtimedwait(&job->launcher.handled, &info, &timeout);
    if (number == SIGCHLD) {
        if (info.si_pid > 0) /* the first child to exit; waitpid(-1) would give the oldest first */
            reap(job, info.si_pid);
        while (reap(job, -1))
            continue;
    } else if (number == SIGABRT && info.si_code == SI_QUEUE) {
        on_abort(job, info.si_value.sival_int);
    } else if (number > 0) {
        on_signal(job, number, info.si_code == SI_QUEUE && info.si_value.sival_int);
    }
}

static bool is_orphaned(const struct job *job)
{
    return getppid() != job->launcher.pid;
}

/* Returns whether any rank, or anything in its process group, still runs. The first call also reports one such rank. */
static bool any_rank_runs(struct job *job)
{
    const struct rank *rank = job->ranks, *end = rank + job->rank_count;
    while (rank < end && !rank->running && !has_group(rank))
        rank++;
    if (rank < end && job->kill_at == job->signalled_at + GRACE_MS) {
        char text[128];
        snprintf(text, sizeof text, "%srank %d still runs %d s after SIGTERM; another signal kills it",
                 rank->running ? "" : "a child of ", rank->number, GRACE_MS / 1000);
        output_note(text);
    }
    return rank < end;
}

static void on_time_limit(struct job *job)
{
    job->limit_at = NEVER;
    if (!job->running || (job->kill_at != NEVER && !job->waits_for_ranks)) /* it is about to end anyway */
        return;
    time_limit_report(job->options, output_note);
    job->status = TIME_LIMIT_STATUS;
    snprintf(job->summary, sizeof job->summary, "the job has reached its time limit of %d s", job->options->time_limit);
    job->terminate_at = cli_now_ms();
    job->kill_at = job->terminate_at + (job->options->grace ? job->options->grace * 1000LL : LINGER_MS);
    job->waits_for_ranks = false;
}

static void supervise(struct job *job)
{
    while (job->has_children && !is_orphaned(job)) {
        if (cli_now_ms() >= job->limit_at)
            on_time_limit(job);
        long long now = cli_now_ms();
        if (!job->running && !job->signal && job->kill_at > now + LINGER_MS)
            job->kill_at = now + LINGER_MS; /* a rank's `tee` may still be writing */
        if (now >= job->kill_at && job->waits_for_ranks && any_rank_runs(job))
            job->kill_at = now + LINGER_MS;
        if (now >= job->kill_at)
            break;
        if (now >= job->terminate_at) {
            job->terminate_at = NEVER;
            signal_ranks(job, SIGTERM, false);
            signal_ranks(job, SIGCONT, false);
        }
        long long next = job->terminate_at < job->kill_at ? job->terminate_at : job->kill_at;
        next = job->limit_at < next ? job->limit_at : next;
        wait_for_event(job, next > now ? next - now : 0);
    }
    if (job->running && job->signal && !job->status) {
        const struct rank *rank = job->ranks;
        while (!rank->running)
            rank++;
        job->status = 128 + job->signal;
        snprintf(job->summary, sizeof job->summary, "rank %d was killed, since it did not exit after signal %d (%s)",
                 rank->number, job->signal, strsignal(job->signal));
    }
    if (job->has_children) {
        signal_ranks(job, SIGKILL, false);
        launcher_kill_descendants();
    }
}

static volatile sig_atomic_t exit_status;

static void abandon_output(int number)
{
    _exit(exit_status ? exit_status : 128 + number);
}

/* The ranks are gone, so only a slow reader of the output can delay the keeper. The reader gets unlimited time, unless
 * a signal has asked the job to end. */
static int finish(const struct job *job)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (is_orphaned(job))
        _exit(CLI_FAILURE);
    exit_status = job->status || !job->signal ? job->status : 128 + job->signal;
    sigset_t interrupting;
    sigemptyset(&interrupting);
    for (int number = 1; number < SIGRTMIN; number++) {
        if (job->signal ? number == SIGALRM : is_ending_signal(number) && sigismember(&job->launcher.handled, number)) {
            signal(number, abandon_output);
            sigaddset(&interrupting, number);
        }
    }
    pthread_sigmask(SIG_UNBLOCK, &interrupting, NULL);
    if (job->signal)
        alarm(DRAIN_SECONDS);
    if (faces_other_mpi_started())
        output_note("a rank started an MPI that Tutti cannot replace: one that is linked statically, or has an unknown "
                    "name. Link the program to a shared MPICH or Open MPI, or build it with tutti-mpicc");
    bool written = output_finish(job->summary[0] ? job->summary : NULL);
    return job->status || written ? job->status : CLI_FAILURE;
}

int job_run(const struct options *options, const struct plan *plan)
{
    struct job job = {.options = options, .plan = plan, .terminate_at = NEVER, .kill_at = NEVER};
    job.rank_count = options_total_ranks(options);
    job.limit_at = options->time_limit ? cli_now_ms() + options->time_limit * 1000LL : NEVER;
    launcher_start_keeper(&job.launcher);
    output_start(&options->style, job.rank_count, job.rank_count * options->nodes);

    struct rank *rank = job.ranks = cli_alloc((size_t)job.rank_count, sizeof *job.ranks);
    int number = options->node_rank * job.rank_count;
    for (int i = 0; i < options->program_count; i++) {
        for (int copy = 0; copy < options->programs[i].ranks && !job.status && !is_orphaned(&job); copy++, rank++) {
            rank->program = &options->programs[i];
            rank->number = number++;
            rank->at_terminal = rank->number == options->input_rank && isatty(STDIN_FILENO) && job.launcher.group > 0;
            start_rank(&job, rank);
        }
    }
    supervise(&job);
    if (!job.status && !job.has_success && !job.is_aborted)
        job.status = job.death_status;
    free(job.ranks);
    return finish(&job);
}
