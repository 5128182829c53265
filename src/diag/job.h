/* A job as it is seen from outside, behind a tutti_job. None of this needs an engine. */
#ifndef DIAG_JOB_H
#define DIAG_JOB_H

#include "diag/internal.h"

struct job {
    tutti_job public_part;
    struct snapshot snapshot;
    char verdict[ERROR_BYTES];
    const struct rank_status *subject, *culprit; /* the verdict's waiting or failed rank, and whom it blames; or NULL */
    struct mismatch mismatch;
    struct suspects suspects;
};

/* The reports of all of this user's jobs that have a process on this host. */
tutti_status gather_reports(struct snapshot *snapshot, const struct report_options *options);

/* The stacks that `options` ask for, from the processes that have a report in `job`. */
tutti_status gather_stacks(struct snapshot *stacks, const struct snapshot *job, const struct stack_options *options);

#endif
