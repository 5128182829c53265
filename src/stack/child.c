/* A child that calls execve() sends SIGCHLD when it ends, and wait() reports it. One that was cloned with no exit
 * signal and never calls execve() does neither. So such a supervisor stands between this process and the program.
 *
 * Both are cloned as by vfork(): no memory is copied, and no fork handler runs. They borrow the calling thread's stack
 * and errno while it is suspended, and make only bare system calls, since sanitizers would take them for that thread.
 * Valgrind accepts no other kind of clone, and makes this one a fork(); only the exit status comes back. */
#include "stack/child.h"

#include "stack/proc.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define UNSANITIZED __attribute__((no_sanitize("address", "thread", "undefined")))

enum { CLONE_STACK_BYTES = 16384, KERNEL_SIGSET_BYTES = 8 };

/* glibc's other name for clone(), which ThreadSanitizer does not intercept and mistake for a fork(). */
extern int __clone(int (*run)(void *), void *stack, int flags, void *argument, ...);

struct launch {
    const struct child *child;
    long parent;
    long table_size; /* of descriptors */
    char *program_stack;
};

static UNSANITIZED bool die_with(long parent)
{
    syscall(SYS_prctl, PR_SET_PDEATHSIG, (long)SIGKILL, 0L, 0L, 0L);
    return syscall(SYS_getppid) == parent;
}

/* Peers must see a socket end when the job closes it, so not even the supervisor keeps a copy. */
static UNSANITIZED bool arrange_descriptors(const struct launch *launch)
{
    long request = launch->child->request, memory = launch->child->memory;
    for (long descriptor = 0; descriptor < launch->table_size; descriptor++)
        if (descriptor != request && descriptor != memory)
            syscall(SYS_close, descriptor);
    /* Either may now have the other's number. The spare copies are closed by execve(). */
    request = syscall(SYS_fcntl, request, F_DUPFD_CLOEXEC, MEMORY_DESCRIPTOR + 1L);
    memory = syscall(SYS_fcntl, memory, F_DUPFD_CLOEXEC, MEMORY_DESCRIPTOR + 1L);
    syscall(SYS_dup3, memory, MEMORY_DESCRIPTOR, 0);
    return syscall(SYS_dup3, request, REQUEST_DESCRIPTOR, 0) >= 0;
}

static UNSANITIZED int execute(void *argument)
{
    const struct launch *launch = argument;
    const char *arguments[] = {launch->child->path, NULL}, *variables[] = {launch->child->variable, NULL};
    if (!die_with(launch->parent))
        return ESRCH;
    syscall(SYS_execve, arguments[0], arguments, variables);
    return errno;
}

/* A stop of the job's process group can interrupt the wait, and so can the program's own. */
static UNSANITIZED bool reap(long program, double timeout, int *status)
{
    const uint64_t signals = UINT64_C(1) << (SIGCHLD - 1);
    struct timespec time = {(time_t)timeout, (long)((timeout - (double)(time_t)timeout) * 1e9)};
    while (syscall(SYS_wait4, program, status, WNOHANG, NULL) == 0)
        if (syscall(SYS_rt_sigtimedwait, &signals, NULL, &time, KERNEL_SIGSET_BYTES) < 0 && errno != EINTR)
            return false;
    return true;
}

static UNSANITIZED int supervise(void *argument)
{
    static const uint64_t default_action[4]; /* the kernel's struct sigaction. An ignored SIGCHLD would not be sent */
    struct launch launch = *(const struct launch *)argument;
    if (!die_with(launch.parent))
        return ESRCH;
    if (!arrange_descriptors(&launch))
        return errno;
    syscall(SYS_rt_sigaction, SIGCHLD, default_action, NULL, KERNEL_SIGSET_BYTES);
    launch.parent = syscall(SYS_getpid);
    long program = __clone(execute, launch.program_stack, CLONE_VM | CLONE_VFORK | SIGCHLD, &launch);
    if (program < 0)
        return errno;
    int status = 0;
    if (reap(program, launch.child->timeout, &status))
        return WIFEXITED(status) ? WEXITSTATUS(status) : ECHILD;
    syscall(SYS_kill, program, SIGKILL);
    reap(program, 0.25, &status); /* one that is stuck in the kernel is left to init */
    return ETIME;
}

int child_run(const struct child *child)
{
    assert(child->timeout > 0);
    int status = proc_open("/proc/thread-self/status");
    if (status < 0)
        return errno;
    long table_size = proc_status_number(status, "\nFDSize:");
    proc_close(status);
    if (table_size < 0)
        return ENOTSUP;

    _Alignas(16) char stacks[2][CLONE_STACK_BYTES];
    struct launch launch = {child, syscall(SYS_getpid), table_size, stacks[0] + CLONE_STACK_BYTES};
    sigset_t all, kept; /* or the clones would run this process's handlers */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &kept);
    long supervisor = __clone(supervise, stacks[1] + CLONE_STACK_BYTES, CLONE_VM | CLONE_VFORK, &launch);
    bool has_run = supervisor >= 0 && syscall(SYS_wait4, supervisor, &status, __WALL, NULL) == supervisor;
    int error = !has_run ? errno : WIFEXITED(status) ? WEXITSTATUS(status) : ECHILD;
    pthread_sigmask(SIG_SETMASK, &kept, NULL);
    return error;
}
