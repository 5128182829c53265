/* The argument of the reduce kernel. */
#ifndef DEVICE_JOB_H
#define DEVICE_JOB_H

#include <stdbool.h>
#include <tutti.h>

enum { JOB_RANKS = 32, JOB_LINE = 16, JOB_THREADS = 256, JOB_PREMUL_SUM = TUTTI_OP_COUNT };

/* Combines `bytes` of each input, first to last, and writes the result to each output. An output may be exactly one of
 * the inputs. */
struct device_job {
    size_t bytes;
    int op, input_count, output_count;
    const char *inputs[JOB_RANKS];
    char *outputs[JOB_RANKS];
    const char *scales[JOB_RANKS]; /* of a premultiplied sum: for each input, a line that starts with its scalar */
};

#endif
