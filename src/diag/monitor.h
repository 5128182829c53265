/* How a process is asked from outside its job, by its own user: a datagram comes to a local socket, and the answer
 * carries a file in memory with reports, back to back. The kernel vouches for the user at both ends. */
#ifndef DIAG_MONITOR_H
#define DIAG_MONITOR_H

#include "diag/report.h"

#include <sys/socket.h>
#include <sys/un.h>

struct monitor_address {
    struct sockaddr_un name;
    socklen_t length;
};

/* One question to one process. */
struct monitor_target {
    struct process_id id;
    uint32_t serial; /* of the communicator that it is to status query; 0 for its own report alone */
    struct snapshot answer;
    bool is_silent; /* it has not answered, but is still there */
};

/* Finds this user's processes in this network namespace. The list comes from malloc. */
tutti_status monitors_find(struct monitor_target **targets, size_t *count);

/* Fills in the answers that come. A status query waits for `timeout` seconds, and so does this, with a margin. */
tutti_status monitors_query(struct monitor_target *targets, size_t count, const struct report_options *options,
                            double timeout);

#endif
