/* A launcher's daemon is its process on this host, the parent of the ranks here. PMI does not tell a rank that another
 * has exited, and launchers that only set variables have no protocol at all, so /proc is read instead. */
#ifndef BOOT_DAEMON_H
#define BOOT_DAEMON_H

#include "base/base.h"

#include <sys/types.h>

struct daemon {
    pid_t pid; /* 0 if this process is not known to be a rank of any */
    const struct daemon_kind *kind;
    int size, local_rank, local_size;
    bool has_rank_0;
    double next_look;
    int running;        /* its children at the last look, if they were too few; or else 0 */
    bool has_lost_rank; /* daemon_check_ranks() has failed */
};

/* Finds the daemon that has started this process, or a wrapper of it, as `rank` of `size`. */
struct daemon daemon_find(int rank, int size);

/* Whether a process is a launcher's daemon, by its name. */
bool daemon_is_named(pid_t pid);

/* Called regularly while an init waits. Fails, naming the rank, once one of this host has exited for good. With
 * `only_rank_0`, no other counts. */
tutti_status daemon_check_ranks(struct daemon *daemon, bool only_rank_0);

/* If the daemon is that of `tutti run`, has it end the job with `status`, for the abort of `rank`. */
void daemon_abort(const struct daemon *daemon, int rank, int status);

#endif
