/* `tutti perf` times and checks one operation. Its flags, sizes, table and JSON are those of nccl-tests. */
#ifndef TUTTI_PERF_H
#define TUTTI_PERF_H

#include <stdbool.h>
#include <stdint.h>
#include <tutti.h>

enum { PERF_ALL = -1 }; /* every type, operator or root */

/* ---- data.c: inputs and expected results ---- */

struct perf_type {
    const char *name;
    tutti_type engine;
    bool is_signed;
    int exponent_bits, fraction_bits; /* 0 for an integer */
};

enum { PERF_MULSUM = TUTTI_OP_COUNT, PERF_COPY }; /* beside the engine's own operators */

struct perf_operator {
    const char *name;
    tutti_op engine;
    bool integers_only;
};

enum { PERF_TYPES = TUTTI_TYPE_COUNT, PERF_OPERATORS = TUTTI_OP_COUNT + 1 };
extern const struct perf_type perf_types[PERF_TYPES];
extern const struct perf_operator perf_operators[PERF_OPERATORS], perf_no_operator;

/* Determines every rank's input. */
struct perf_data {
    const struct perf_type *type;
    tutti_op op;
    int ranks;
    uint64_t round;
};

/* The same block of the inputs of ranks `first` to `last`. */
struct perf_inputs {
    int first, last, block;
};

void perf_data_fill(const struct perf_data *data, int rank, int block, char *buffer, size_t count);

/* Counts the elements that differ from the reduction of `inputs`, and tells where the first one is. */
size_t perf_data_check(const struct perf_data *data, struct perf_inputs inputs, const char *buffer, size_t count,
                       size_t *first_wrong);

/* The rank's factor for "mulsum", as an element. */
uint64_t perf_data_scalar(const struct perf_type *type, int rank);

/* ---- operations.c ---- */

/* One rank's arguments. */
struct perf_call {
    tutti_comm *comm;
    char *send, *recv;
    char *spare; /* sendrecv in place sends from here; on a device it already holds the input's copy */
    size_t count;
    tutti_type type;
    tutti_op op;
    int root;
};

/* Whose input makes a block of a rank's output. */
enum perf_source { FROM_NONE, FROM_ALL, FROM_ROOT, FROM_BLOCK, FROM_PREVIOUS, FROM_SELF_AND_LOWER, FROM_LOWER };

enum perf_trait { REDUCES = 1, TO_ROOT = 2, SEND_BLOCKS = 4, RECV_BLOCKS = 8 };

struct perf_operation {
    const char *name;
    const char *program; /* its name as a command */
    tutti_status (*call)(const struct perf_call *call);
    enum perf_source source;
    unsigned traits;
    int bus_passes; /* bus bandwidth is size / time * bus_passes * (n - 1) / n; or size / time if this is 0 */
};

/* The operation or program of that name, however it is spelt, or a usage error. */
const struct perf_operation *perf_operation_find(const char *name);
void perf_operation_list(void);
bool perf_operation_has_root(const struct perf_operation *operation);

/* The inputs that make up that block of the rank's output. If the rank gets no output, `last` is less than `first`. */
struct perf_inputs perf_operation_inputs(const struct perf_operation *operation, int rank, int ranks, int root,
                                         int block);

/* ---- options.c ---- */

enum { PERF_BARRIER_EACH_CALL = 1, PERF_BARRIER_UNTIMED = 3 }; /* values of -z */

struct perf_options {
    const struct perf_operation *operation;
    int threads, thread_ranks;
    size_t min_bytes, max_bytes, step_bytes;
    int step_factor;
    int type, operator_, root; /* indexes of the tables, and a rank; or PERF_ALL */
    int iterations, warmups, aggregated, cycles, checks;
    int average, blocking, timeout, unalign, parallel_init, cpu_time, timestamps, registered;
    const char *json_path, *plot_path;
    double min_bandwidth; /* negative if there is none */
    char split;           /* how a process's number and the operand give its group: & | % or / */
    int split_operand;
};

/* Exits after --help or a usage error. */
void perf_options_parse(struct perf_options *options, int argc, char **argv);

/* ---- measure.c ---- */

struct perf_outcome {
    double microseconds, algorithm_bandwidth, bus_bandwidth; /* GB/s */
    int64_t wrong;                                           /* elements, over all ranks; -1 if unchecked */
};

struct perf_row {
    size_t bytes, count;
    const char *type, *operator_;
    int root;
    struct perf_outcome outcomes[2]; /* out of place, in place */
};

/* One thread, and the consecutive ranks that it drives. */
struct perf_worker {
    const struct perf_options *options;
    tutti_comm **comms;
    tutti_comm *
        *attached; /* duplicates of `comms` that are attached to devices, or `comms` itself if no process has one */
    bool reports;
    int failures; /* measurements in which one of these ranks had a wrong result */
};

size_t perf_buffer_bytes(const struct perf_options *options); /* a rank has two of them */
void perf_measure_all(struct perf_worker *worker);

/* ---- plot.c ---- */

void perf_plot_start(const char *path, const char *host, int ranks); /* fails unless the file can be written */
void perf_plot_add(const struct perf_row *row); /* sizes must rise; a repeated size keeps its least time */
void perf_plot_finish(const struct perf_operation *operation);

/* ---- report.c: only the first process reports ---- */

struct perf_process {
    char host[68];
    int pid, group;
    tutti_device first; /* the process's ranks get devices round robin, from this one on */
    int device_count;
};

static inline tutti_device perf_device_of(const struct perf_process *process, int own_rank)
{
    return (tutti_device){process->first.vendor, (process->first.index + own_rank) % process->device_count};
}

void perf_report_start(const struct perf_options *options, int argc, char **argv, const struct perf_process *processes,
                       int process_count);
void perf_report_row(const struct perf_row *row);
bool perf_report_end(int failures); /* whether the run passed */

/* In any process and thread: ends the run with the engine's message, unless the status is TUTTI_OK. */
void perf_check(tutti_status status);

#endif
