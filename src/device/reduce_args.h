/* The argument of the reduce kernel. */
#ifndef DEVICE_REDUCE_ARGS_H
#define DEVICE_REDUCE_ARGS_H

#include <tutti.h>

enum { MAX_IPC_RANKS = 32, PACK_BYTES = 16, BLOCK_THREADS = 256, REDUCE_PREMUL_SUM = TUTTI_OP_COUNT };

/* Combines `bytes` of each input, first to last, and writes the result to each output. An output may be exactly one of
 * the inputs. */
struct reduce_args {
    size_t bytes;
    int op, input_count, output_count;
    const char *inputs[MAX_IPC_RANKS];
    char *outputs[MAX_IPC_RANKS];
    const char *scales[MAX_IPC_RANKS]; /* of a premultiplied sum: a pack that starts with each input's scalar */
};

#endif
