#include "boot/process.h"

#include "base/base.h"
#include "boot/sysfs.h"

#include <stdio.h>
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

bool process_stat(pid_t pid, struct process_stat *stat)
{
    enum { STATE = 3, PARENT = 4, FLAGS = 9, THREADS = 20 }; /* the fields' numbers in proc(5) */
    enum { PF_FORKNOEXEC = 0x40 };
    char line[512]; /* "PID (NAME) STATE PARENT ..." */
    const char *name = strchr(read_line(TEXT("/proc/%d", pid), "stat", line, sizeof line), '(');
    char *end = strrchr(line, ')');
    if (!name || !end || strlen(end) < sizeof ") S 1")
        return false;
    *stat = (struct process_stat){.state = end[2]};
    snprintf(stat->name, sizeof stat->name, "%.*s", (int)(end - name - 1), name + 1);
    long long fields[THREADS + 1];
    end += strlen(") S");
    for (int field = STATE + 1; field <= THREADS; field++)
        fields[field] = strtoll(end, &end, 10);
    stat->parent = (pid_t)fields[PARENT];
    stat->threads = (int)fields[THREADS];
    stat->is_before_exec = fields[FLAGS] & PF_FORKNOEXEC;
    return true;
}

pid_t process_parent(pid_t pid)
{
    struct process_stat stat;
    return process_stat(pid, &stat) ? stat.parent : 0;
}

/* A process counts as its own descendant, as in Yama. */
static bool descends_from(pid_t pid, pid_t ancestor)
{
    while (pid && pid != ancestor)
        pid = process_parent(pid);
    return pid;
}

static _Atomic pid_t named; /* by process_allow_reader() */

/* Yama admits one named process and its descendants. So name the nearest ancestor of this process that all readers
 * share, which is the launcher's process on this host. */
void process_allow_reader(pid_t reader)
{
    pid_t ancestor = descends_from(getpid(), named) ? named : getpid();
    while (ancestor && !descends_from(reader, ancestor))
        ancestor = process_parent(ancestor);
    if (!ancestor)
        return;
    named = ancestor;
    prctl(PR_SET_PTRACER, (unsigned long)ancestor, 0, 0, 0);
}

/* The named ancestor's descendants include this process's. It may be named meanwhile, and that must come last. */
void process_allow_children(bool allows)
{
    pid_t ancestor;
    do {
        ancestor = named;
        prctl(PR_SET_PTRACER, (unsigned long)(ancestor || !allows ? ancestor : getpid()), 0, 0, 0);
    } while (ancestor != named);
}
