/* The process that the user started. SIGKILL cannot be caught, so the ranks belong to a second process, the keeper,
 * which outlives this one long enough to kill them. Both are subreapers: no descendant can slip away to init. */
#include "run.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { KILL_TIMEOUT_MS = 10000 };

static const int forwarded_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT};

/* Kills all children, and returns the pid of one, or 0 if there is none. A child's pid cannot be reused until we reap
 * it, and its own children become ours when it dies, so this never kills an unrelated process. */
static pid_t kill_children(void)
{
    pid_t found = 0;
    DIR *processes = opendir("/proc");
    if (!processes)
        return 0;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && waitid(P_PID, (id_t)pid, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT) == 0) {
            kill(pid, SIGKILL);
            found = pid;
        }
    }
    closedir(processes);
    return found;
}

pid_t launcher_parent_of(pid_t process)
{
    char *path = cli_format("/proc/%d/status", process), line[256];
    FILE *status = fopen(path, "re");
    pid_t parent = 0;
    while (status && !parent && fgets(line, sizeof line, status))
        parent = strncmp(line, "PPid:", 5) == 0 ? (pid_t)strtol(line + 5, NULL, 10) : 0;
    if (status)
        fclose(status);
    free(path);
    return parent;
}

void launcher_kill_descendants(void)
{
    long long deadline = cli_now_ms() + KILL_TIMEOUT_MS;
    for (pid_t child; (child = kill_children());) {
        if (cli_now_ms() > deadline) {
            cli_error("cannot kill process %d: it is stuck in the kernel, or belongs to another user", child);
            return;
        }
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
        while (waitpid(-1, NULL, WNOHANG) > 0)
            deadline = cli_now_ms() + KILL_TIMEOUT_MS;
    }
}

static void take_default_action(int number)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    raise(number);
    sigprocmask(SIG_UNBLOCK, &only, NULL);
    sigprocmask(SIG_BLOCK, &only, NULL);
}

static _Noreturn void exit_like_keeper(int status, bool interrupted)
{
    if (WIFSIGNALED(status)) {
        launcher_kill_descendants();
        cli_error("the ranks' parent process was killed by signal %d (%s)", WTERMSIG(status),
                  strsignal(WTERMSIG(status)));
        exit(128 + WTERMSIG(status));
    }
    if (interrupted && WEXITSTATUS(status) == 128 + SIGINT)
        take_default_action(SIGINT); /* a shell leaves its loop only if we die of SIGINT */
    exit(WEXITSTATUS(status));
}

/* The value sent with each signal says whether it came from the keyboard. If so, a rank at the terminal already has the
 * signal. */
static _Noreturn void forward_signals(pid_t keeper, const sigset_t *handled)
{
    bool interrupted = false;
    for (;;) {
        siginfo_t info;
        int status, number = sigwaitinfo(handled, &info);
        if (number == SIGCHLD && waitpid(keeper, &status, WNOHANG) == keeper)
            exit_like_keeper(status, interrupted);
        if (number == SIGCHLD || number < 0)
            continue;
        bool from_keyboard = info.si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT || number == SIGTSTP);
        interrupted |= from_keyboard && number == SIGINT;
        sigqueue(keeper, number, (union sigval){.sival_int = from_keyboard});
        if (number == SIGTSTP) {
            take_default_action(SIGTSTP);
            kill(getpid(), SIGCONT); /* without a shell we were not stopped, so resume the ranks */
        }
    }
}

void launcher_start_keeper(struct launcher *launcher)
{
    launcher->pid = getpid();
    launcher->group = getpgrp();
    signal(SIGCHLD, SIG_DFL); /* if SIGCHLD were ignored, the kernel would discard exit statuses */
    sigemptyset(&launcher->handled);
    sigaddset(&launcher->handled, SIGCHLD);
    for (size_t i = 0; i < CLI_COUNT(forwarded_signals); i++) {
        struct sigaction inherited;
        if (sigaction(forwarded_signals[i], NULL, &inherited) == 0 &&
            inherited.sa_handler != SIG_IGN) /* as under nohup */
            sigaddset(&launcher->handled, forwarded_signals[i]);
    }
    sigset_t blocked = launcher->handled;
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGTTOU); /* lets the keeper write to the terminal from its own group */
    sigprocmask(SIG_BLOCK, &blocked, &launcher->original_mask);

    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t keeper = fork();
    if (keeper < 0)
        cli_fail("cannot start a process: %m");
    if (keeper > 0)
        forward_signals(keeper, &launcher->handled);

    /* With its own process group and name, the keeper survives a kill of the launcher by group or by name. */
    setpgid(0, 0);
    sigaddset(&launcher->handled, SIGABRT); /* from the ranks' library, which finds the keeper by its name */
    sigprocmask(SIG_BLOCK, &launcher->handled, NULL);
    prctl(PR_SET_NAME, "job-keeper");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, SIGCHLD);
}
