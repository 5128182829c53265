/* A job as seen from outside: each process of this host gives its report, and one of them those from elsewhere. */
#ifndef WATCH_JOBS_H
#define WATCH_JOBS_H

#include "watch/report.h"

/* Of a look at a whole job: the idle communicators that a process tells of, and how long the silent are waited for. */
enum { MOST_POSTS = 256, SURVEY_SECONDS = 1 };

/* Writes the calls of a job's ranks, under the verdict that `tutti status` would give. */
tutti_status picture_write_trace(const struct picture *picture, const char *path);

#endif
