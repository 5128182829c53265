/* How a process is asked from outside its job, by its own user: a datagram comes to a local socket, and the answer
 * carries a file in memory with reports, back to back. The kernel vouches for the user at both ends. */
#ifndef WATCH_MONITOR_H
#define WATCH_MONITOR_H

#include "watch/report.h"

/* Needs the engine's lock, as does the next. */
tutti_status monitor_open(void);
void monitor_close(void);

/* One question to one process. */
struct enquiry {
    struct who who;
    uint32_t serial; /* of the communicator that it is to survey; 0 for its own report alone */
    struct picture answer;
    bool is_silent; /* it has not answered, but is still there */
};

/* Finds this user's processes in this network namespace. The list comes from malloc. */
tutti_status monitors_find(struct enquiry **enquiries, size_t *count);

/* Fills in the answers that come. A survey waits for `patience` seconds, and so does this, with a margin. */
tutti_status monitors_ask(struct enquiry *enquiries, size_t count, const struct query *query, double patience);

#endif
