/* A stand-in for Yama, to preload: a process can be read only once it has called prctl(PR_SET_PTRACER). The working
 * folder gets a file named after each such process, and one called "read" after the first read. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

int prctl(int option, ...)
{
    char name[16];
    unsigned long words[4];
    va_list arguments;
    va_start(arguments, option);
    for (int i = 0; i < 4; i++)
        words[i] = va_arg(arguments, unsigned long);
    va_end(arguments);
    snprintf(name, sizeof name, "%d", getpid());
    if (option == PR_SET_PTRACER && words[0] == PR_SET_PTRACER_ANY)
        close(creat(name, 0600));
    return (int)syscall(SYS_prctl, option, words[0], words[1], words[2], words[3]);
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *lvec, unsigned long liovcnt, const struct iovec *rvec,
                         unsigned long riovcnt, unsigned long flags)
{
    char name[16];
    snprintf(name, sizeof name, "%d", pid);
    if (access(name, F_OK) != 0)
        return errno = EPERM, -1;
    close(creat("read", 0600));
    return syscall(SYS_process_vm_readv, pid, lvec, liovcnt, rvec, riovcnt, flags);
}
