/* What `tutti status` and `tutti top` share. */
#ifndef TUTTI_WATCH_H
#define TUTTI_WATCH_H

#include "cli.h"

#include <getopt.h>
#include <stdbool.h>
#include <stdio.h>
#include <tutti.h>

/* ---- jobs.c ---- */

/* getopt_long() with this command's errors. It prints `usage` for --help, and takes a last argument for *pid. */
int watch_next_option(int argc, char **argv, const struct option *options, const char *usage, int *pid);

/* Calls `visit` with each job, or with the one that has process `pid` unless that is 0. Returns how many. */
int watch_jobs(int pid, unsigned details, void (*visit)(const tutti_job *job, void *context), void *context);

/* Like "train, pid 811: 8 ranks on 2 hosts", with the verdict on a second line. */
void watch_print_heading(FILE *stream, const tutti_job *job);
int watch_count_hosts(const tutti_job *job);

/* ---- rails.c ---- */

/* The job's rails, summed into an array with an object for each interface of each host. It needs the counters. */
struct json_t *rails_of_job(const tutti_job *job);

/* Prints a line for each rail that is down or has rejoined. Unless `shows_all`, prints only the first few of the rails
 * that are at fault. Returns the number of lines. */
int rails_print_faults(FILE *stream, const struct json_t *rails, bool shows_all);

/* ---- stacks.c ---- */

/* Each asks the job, and returns an array: of lines on the ranks that its verdict blames, and of its different stacks.
 * An error is printed, and leaves the array short. */
struct json_t *stacks_find_places(const tutti_job *job, bool may_stop);
struct json_t *stacks_of_job(const tutti_job *job);

void stacks_print(FILE *stream, const struct json_t *stacks);

/* ---- status.c ---- */

enum status_detail {
    STATUS_ALL = 1,      /* as --all */
    STATUS_MAY_STOP = 2, /* as in tutti_job_places_each() */
    STATUS_STACKS = 4,   /* as --stacks */
};

void status_print_job(FILE *stream, const tutti_job *job, unsigned details); /* it needs the counters */

/* ---- rates.c ---- */

struct frame {
    struct json_t *before, *after; /* the counters' values */
    double seconds;                /* between them */
    int lines_a_job;
    FILE *stream;
};

void frame_add_job(const tutti_job *job, void *context); /* `context` is a struct frame */

/* ---- text.c ---- */

/* Returns how many bytes of the text's first line fit in *columns, and sets *columns to the width of those bytes. */
size_t watch_text_fit(const char *text, int *columns);
int watch_text_width(const char *text); /* in columns of the terminal */

/* ---- prometheus.c ---- */

int prometheus_print(int pid); /* returns the number of jobs */

#endif
