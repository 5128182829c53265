/* A stand-in for Yama, to preload: a process can be read only by the descendants of the one that it has named with
 * prctl(PR_SET_PTRACER). The working folder gets a file named after each such process, which holds the pid that it
 * named, or -1 for any; and one called "read" after the first read. With YAMA_ANY, a process starts by naming any. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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
    if (option == PR_SET_PTRACER) {
        int file = creat(name, 0600);
        dprintf(file, "%ld", (long)words[0]);
        close(file);
    }
    return (int)syscall(SYS_prctl, option, words[0], words[1], words[2], words[3]);
}

__attribute__((constructor)) static void act_as_another_library(void)
{
    if (getenv("YAMA_ANY"))
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0UL, 0UL, 0UL);
}

/* The number that starts the file, or in /proc/PID/stat the parent's pid; or 0. */
static long read_pid(const char *prefix, long pid, const char *suffix)
{
    char path[64], text[128] = "";
    snprintf(path, sizeof path, "%s%ld%s", prefix, pid, suffix);
    int file = open(path, O_RDONLY);
    if (file < 0)
        return 0;
    const char *name_end = read(file, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    close(file);
    return strtol(name_end ? name_end + 4 : text, NULL, 10);
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *lvec, unsigned long liovcnt, const struct iovec *rvec,
                         unsigned long riovcnt, unsigned long flags)
{
    long named = read_pid("", pid, ""), ancestor = getpid();
    while (named != -1 && ancestor && ancestor != named)
        ancestor = read_pid("/proc/", ancestor, "/stat");
    if (!ancestor)
        return errno = EPERM, -1;
    close(creat("read", 0600));
    return syscall(SYS_process_vm_readv, pid, lvec, liovcnt, rvec, riovcnt, flags);
}
