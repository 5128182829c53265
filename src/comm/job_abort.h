/* The end of a whole job, which fault.c spreads as it does a failure. */
#ifndef COMM_JOB_ABORT_H
#define COMM_JOB_ABORT_H

#include "comm/comm.h"

/* If a rank of `comm` has aborted the job, sees to it that this process ends. Needs the engine's lock. */
void job_abort_obey(tutti_comm *comm);

#endif
