/* The job's time limit: what the ranks were waiting for, and the limit on a job that another launcher runs. */
#include "run.h"
#include "watch/watch.h"

#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_descendant(const tutti_rank_state *rank)
{
    size_t length = strcspn(rank->host, ".");
    pid_t pid = rank->pid;
    while (pid > 0 && pid != getpid())
        pid = launcher_parent_of(pid);
    return pid > 0 && strncmp(rank->host, cli_host_name(), length) == 0;
}

struct printer {
    FILE *stream;
    unsigned details;
};

static void print_if_ours(const tutti_job *job, void *context)
{
    const struct printer *printer = context;
    for (size_t i = 0; i < job->rank_count; i++) {
        if (is_descendant(&job->ranks[i])) {
            status_print_job(printer->stream, job, printer->details);
            return;
        }
    }
}

void time_limit_report(const struct options *options, void (*print)(const char *line))
{
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return;
    struct printer printer = {stream, STATUS_MAY_STOP | (options->shows_stacks ? STATUS_STACKS : 0)};
    tutti_jobs_each(TUTTI_WITH_COUNTERS, print_if_ours, &printer); /* the job ends with or without it */
    fclose(stream);
    for (char *state, *line = strtok_r(text, "\n", &state); line; line = strtok_r(NULL, "\n", &state))
        print(line);
    free(text);
}

static void print_error(const char *line)
{
    cli_error("%s", line);
}

/* Passes signals on until the child exits, and returns false if that is not by `deadline`. A signal from the terminal
 * has reached the child already. */
static bool wait_for_child(pid_t child, const sigset_t *handled, long long deadline, int *status)
{
    for (long long left; waitpid(child, status, WNOHANG) != child;) {
        if ((left = deadline - cli_now_ms()) <= 0)
            return false;
        siginfo_t info;
        int number = sigtimedwait(handled, &info, &(struct timespec){left / 1000, left % 1000 * 1000000});
        if (number > 0 && number != SIGCHLD && info.si_code != SI_KERNEL)
            kill(child, number);
    }
    return true;
}

void time_limit_start(const struct options *options, int grace)
{
    static const int numbers[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM};
    sigset_t handled, original;
    sigemptyset(&handled);
    for (size_t i = 0; i < CLI_COUNT(numbers); i++)
        sigaddset(&handled, numbers[i]);
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, the kernel would discard the exit status */
    sigprocmask(SIG_BLOCK, &handled, &original);
    pid_t child = fork();
    if (child < 0)
        cli_fail("cannot start a process: %m");
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        sigprocmask(SIG_SETMASK, &original, NULL);
        return;
    }

    int status;
    if (wait_for_child(child, &handled, cli_now_ms() + options->time_limit * 1000LL, &status))
        exit(WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
    time_limit_report(options, print_error);
    kill(child, SIGTERM);
    if (!wait_for_child(child, &handled, cli_now_ms() + grace * 1000LL, &status)) {
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);
    }
    cli_error("the job has reached its time limit of %d s", options->time_limit);
    exit(TIME_LIMIT_STATUS);
}
