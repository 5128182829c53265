/* A job as seen from outside: each process of this host gives its report, and one of them those from elsewhere. */
#ifndef DIAG_JOBS_H
#define DIAG_JOBS_H

#include "diag/report.h"

/* Of a look at a whole job: the idle communicators that a process tells of, and how long the silent are waited for. */
enum { MAX_IDLE_COMMS = 256, QUERY_SECONDS = 1 };

/* Writes the calls of a job's ranks, under the verdict that `tutti status` would give. */
tutti_status snapshot_write_trace(const struct snapshot *snapshot, const char *path);

#endif
