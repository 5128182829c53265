#include "boot/process.h"

#include <sys/prctl.h>
#include <sys/resource.h>

/* The usual soft limit, 1,024, is too low for an all-to-all in a large job, and programs count on NCCL to raise it. A
 * hard limit may be a billion, which would stall a child that closes every possible descriptor. */
static void raise_descriptor_limit(void)
{
    enum { ENOUGH = 1 << 20 };
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= min_size(limit.rlim_max, ENOUGH))
        return;
    limit.rlim_cur = min_size(limit.rlim_max, ENOUGH);
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* Yama lets only a process's ancestors call process_vm_readv() on it, unless the process names another. It can name
 * just one, and an MPI library beside Tutti relies on its own PR_SET_PTRACER_ANY, so nothing narrower will do. The
 * kernel still refuses other users. */
static void allow_single_copy(void)
{
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
}

void process_prepare_for_peers(const struct settings *settings)
{
    raise_descriptor_limit();
    if (settings->single_copy && settings->transports & TRANSPORT_SHM)
        allow_single_copy();
}
