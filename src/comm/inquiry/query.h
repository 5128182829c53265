/* Gathers a report from each process of a communicator, and from any other that those wait for. Service threads answer,
 * so ranks that compute or hang do. Every call here needs the engine's lock. */
#ifndef COMM_INQUIRY_QUERY_H
#define COMM_INQUIRY_QUERY_H

#include "comm/comm.h"

struct query;

/* Called in the service thread, where it may let go of the lock. The snapshot is its to free. */
typedef void query_handler(void *owner, struct snapshot *snapshot);

/* Those who have not answered after `timeout` seconds count as silent. NULL if out of memory. */
struct query *query_start(tutti_comm *comm, const struct report_options *options, enum query_purpose purpose,
                          double timeout, query_handler *handler, void *owner);

/* With no call to the handler. NULL is allowed. */
void query_cancel(struct query *query);

void query_take_control(tutti_comm *comm, const struct control_message *control, int sender);

/* Ends the status queries that are complete. */
void queries_review(void);
void queries_open(void);

#endif
