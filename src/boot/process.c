#include "boot/process.h"

#include "base/base.h"
#include "boot/sysfs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

/* The usual soft limit, 1,024, is too low for an all-to-all in a large job, and programs count on NCCL to raise it. A
 * hard limit may be a billion, which would stall a child that closes every possible descriptor. */
void process_raise_descriptor_limit(void)
{
    enum { ENOUGH = 1 << 20 };
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= min_size(limit.rlim_max, ENOUGH))
        return;
    limit.rlim_cur = min_size(limit.rlim_max, ENOUGH);
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* 0 if it has none, or /proc hides it. */
static pid_t parent_of(pid_t pid)
{
    char line[128]; /* "PID (NAME) STATE PARENT ..." */
    const char *name_end = strrchr(read_line(TEXT("/proc/%d", pid), "stat", line, sizeof line), ')');
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

/* A process counts as its own descendant, as in Yama. */
static bool descends_from(pid_t pid, pid_t ancestor)
{
    while (pid && pid != ancestor)
        pid = parent_of(pid);
    return pid;
}

/* Yama admits one named process and its descendants. So name the nearest ancestor of this process that all readers
 * share, which is the launcher's process on this host. */
void process_allow_reader(pid_t reader)
{
    static pid_t named;
    pid_t ancestor = descends_from(getpid(), named) ? named : getpid();
    while (ancestor && !descends_from(reader, ancestor))
        ancestor = parent_of(ancestor);
    if (ancestor)
        prctl(PR_SET_PTRACER, (unsigned long)(named = ancestor), 0, 0, 0);
}
