/* One large job with no chance in it, which counts what each of its steps costs. See docs/scaling.md. */
#ifndef SCALE_H
#define SCALE_H

enum { SCALE_MIN_RANKS = 4, SCALE_MAX_RANKS = 1 << 14 };

/* Starts the job. Each step ends with a line of JSON on standard output. */
void scale_start(int ranks, int ranks_per_host);

#endif
