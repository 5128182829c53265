/* Gathers a report from each process of a communicator, and from any other that those wait for. Service threads answer,
 * so ranks that compute or hang do. Every call here needs the engine's lock. */
#ifndef COMM_INQUIRY_SURVEY_H
#define COMM_INQUIRY_SURVEY_H

#include "comm/comm.h"

struct survey;

/* Called in the service thread, where it may let go of the lock. The picture is its to free. */
typedef void survey_handler(void *owner, struct picture *picture);

/* Those who have not answered after `patience` seconds count as silent. NULL if out of memory. */
struct survey *survey_start(tutti_comm *comm, const struct query *query, enum survey_purpose purpose, double patience,
                            survey_handler *handler, void *owner);

/* With no call to the handler. NULL is allowed. */
void survey_cancel(struct survey *survey);

void survey_take_notice(tutti_comm *comm, const struct notice *notice, int sender);

/* Ends the surveys that are complete. */
void surveys_review(void);
void surveys_open(void);

#endif
