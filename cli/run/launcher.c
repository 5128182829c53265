/* The process that the user started. SIGKILL cannot be caught, so the ranks belong to a second process, the keeper,
 * which outlives this one long enough to kill them. Both are subreapers: no descendant can slip away to init. */
#include "run.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { KILL_PATIENCE_MS = 10000 };

static const int passed_on[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT};

/* Returns one of the children, or 0 if it finds none. A child's pid cannot be reused until we reap it, and its own
 * children become ours when it dies, so this never hits a stranger. */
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

void launcher_kill_descendants(void)
{
    long long deadline = cli_now_ms() + KILL_PATIENCE_MS;
    for (pid_t child; (child = kill_children());) {
        if (cli_now_ms() > deadline) {
            cli_error("cannot kill process %d: it is stuck in the kernel, or belongs to another user", child);
            return;
        }
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
        while (waitpid(-1, NULL, WNOHANG) > 0)
            deadline = cli_now_ms() + KILL_PATIENCE_MS;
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
        take_default_action(SIGINT); /* a shell leaves its loop only if we die of the key */
    exit(WEXITSTATUS(status));
}

/* The value sent with each signal says whether a key made it, since then a rank at the terminal has it already. */
static _Noreturn void pass_signals_on(pid_t keeper, const sigset_t *taken)
{
    bool interrupted = false;
    for (;;) {
        siginfo_t info;
        int status, number = sigwaitinfo(taken, &info);
        if (number == SIGCHLD && waitpid(keeper, &status, WNOHANG) == keeper)
            exit_like_keeper(status, interrupted);
        if (number == SIGCHLD || number < 0)
            continue;
        bool typed = info.si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT || number == SIGTSTP);
        interrupted |= typed && number == SIGINT;
        sigqueue(keeper, number, (union sigval){.sival_int = typed});
        if (number == SIGTSTP) {
            take_default_action(SIGTSTP);
            kill(getpid(), SIGCONT); /* for the ranks, in case we have no shell and so were never stopped */
        }
    }
}

void launcher_start_keeper(struct launcher *launcher)
{
    launcher->pid = getpid();
    launcher->group = getpgrp();
    signal(SIGCHLD, SIG_DFL); /* if it came ignored, the kernel would discard the statuses */
    sigemptyset(&launcher->taken);
    sigaddset(&launcher->taken, SIGCHLD);
    for (size_t i = 0; i < CLI_COUNT(passed_on); i++) {
        struct sigaction inherited;
        if (sigaction(passed_on[i], NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN) /* as under nohup */
            sigaddset(&launcher->taken, passed_on[i]);
    }
    sigset_t blocked = launcher->taken;
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGTTOU); /* lets the keeper write to the terminal from its own group */
    sigprocmask(SIG_BLOCK, &blocked, &launcher->first_mask);

    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t keeper = fork();
    if (keeper < 0)
        cli_fail("cannot start a process: %m");
    if (keeper > 0)
        pass_signals_on(keeper, &launcher->taken);

    /* Under another group and name, it is spared when the launcher is killed by either. */
    setpgid(0, 0);
    prctl(PR_SET_NAME, "job-keeper");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, SIGCHLD);
}
