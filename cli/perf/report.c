/* The table and the JSON file. Scripts parse both, so they keep nccl-tests' layout, keys and types. */
#include "cli.h"
#include "perf.h"

#include <errno.h>
#include <jansson.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define TIME_FORMAT "%Y-%m-%d %H:%M:%S"

static struct {
    pthread_mutex_t lock; /* a failing thread holds it until the process exits */
    const struct perf_options *options;
    FILE *file;
    json_t *json; /* NULL without a file; Jansson then drops what is added to it */
    double bus_bandwidth_sum, outcomes;
} report = {.lock = PTHREAD_MUTEX_INITIALIZER};

static const char *time_of_day(void)
{
    static char text[32];
    strftime(text, sizeof text, TIME_FORMAT, localtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    return text;
}

/* Earlier results are never overwritten: the name gets a number. */
static void json_open(const char *wanted)
{
    char *path = cli_format("%s", wanted);
    for (int number = 0; !(report.file = fopen(path, "wxe")); number++) {
        if (errno != EEXIST)
            cli_fail("cannot create '%s' for -J: %s", path, strerror(errno));
        free(path);
        path = cli_format("%s.%d", wanted, number);
    }
    printf("# Writing JSON output to %s\n", cli_make_printable(path));
    free(path);
}

static void json_start(const struct perf_options *o, int argc, char **argv, json_t *devices)
{
    json_t *arguments = json_array();
    for (int i = 0; i < argc; i++)
        json_array_append_new(arguments, cli_json_string(argv[i]));
    json_t *config =
        json_pack("{si si sI sI sI si si si si si ss sO}", "nthreads", o->threads, "ngpus", o->thread_ranks,
                  "minimum_bytes", (json_int_t)o->min_bytes, "maximum_bytes", (json_int_t)o->max_bytes,
                  o->step_factor > 1 ? "step_factor" : "step_bytes",
                  o->step_factor > 1 ? o->step_factor : (json_int_t)o->step_bytes, "warmup_iters", o->warmups,
                  "iterations", o->iterations, "aggregated_iterations", o->aggregated, "validation", o->checks, "graph",
                  0, "blocking_collectives", o->blocking ? "true" : "false", "devices", devices);
    report.json = json_pack("{si ss so ss so s[]}", "version", 3, "start_time", time_of_day(), "args", arguments,
                            "tutti_version", tutti_version(), "config", config, "results");
}

static void json_finish(const char *error)
{
    if (!report.json)
        return;
    json_object_set_new(report.json, "errors", json_pack("[o*]", error ? cli_json_string(error) : NULL));
    json_object_set_new(report.json, "end_time", json_string(time_of_day()));
    if (json_dumpf(report.json, report.file, JSON_INDENT(2) | JSON_REAL_PRECISION(9)) || fputc('\n', report.file) < 0 ||
        fclose(report.file))
        cli_fail("cannot write the file for -J: %s", strerror(errno));
    json_decref(report.json);
    report.json = NULL;
}

static void print_heading(const char *size, const char *count, const char *const keys[3], const char *const outcome[4],
                          const char *stamp)
{
    printf("# %10s  %12s  %8s  %6s  %6s", size, count, keys[0], keys[1], keys[2]);
    for (int side = 0; side < 2; side++)
        printf("  %7s  %6s  %6s  %6s", outcome[0], outcome[1], outcome[2], outcome[3]);
    printf(" %*s\n", report.options->timestamps ? 19 : 0, report.options->timestamps ? stamp : "");
}

void perf_report_start(const struct perf_options *o, int argc, char **argv, const struct perf_process *processes,
                       int process_count)
{
    report.options = o;
    if (o->plot_path) {
        int in_group = 0;
        for (int i = 0; i < process_count; i++)
            in_group += processes[i].group == processes->group;
        perf_plot_start(o->plot_path, processes->host, in_group * o->threads * o->thread_ranks);
    }
    if (o->json_path)
        json_open(o->json_path);
    printf("# Tutti version %s\n# Collective test starting: %s\n", tutti_version(), o->operation->program);
    printf("# nThread %d nGpus %d minBytes %zu maxBytes %zu step: %zu(%s) warmup iters: %d iters: %d agg iters: %d "
           "validation: %d graph: 0 unalign: %d\n#\n# Using devices\n",
           o->threads, o->thread_ranks, o->min_bytes, o->max_bytes,
           o->step_factor > 1 ? (size_t)o->step_factor : o->step_bytes, o->step_factor > 1 ? "factor" : "bytes",
           o->warmups, o->iterations, o->aggregated, o->checks, o->unalign);
    json_t *devices = json_array();
    for (int rank = 0, each = o->threads * o->thread_ranks; rank < process_count * each; rank++) {
        struct perf_process process = processes[rank / each];
        tutti_device device = perf_device_of(&process, rank % each);
        char name[16] = "cpu";
        if (device.vendor != TUTTI_HOST)
            snprintf(name, sizeof name, "%s:%d", tutti_vendor_name(device.vendor), device.index);
        json_array_append_new(devices,
                              json_pack("{si si si so ss}", "rank", rank, "group", process.group, "pid", process.pid,
                                        "hostname", cli_json_string(process.host), "device_info", name));
        printf("#  Rank %2d Group %2d Pid %6d on %10s device %s\n", rank, process.group, process.pid,
               cli_make_printable(process.host), name);
    }
    if (o->json_path)
        json_start(o, argc, argv, devices);
    json_decref(devices);
    printf("#\n#%74s%31s%10s\n", "out-of-place", "in-place", "");
    print_heading("size", "count", (const char *[]){"type", "redop", "root"},
                  (const char *[]){o->cpu_time ? "cputime" : "time", "algbw", "busbw", "#wrong"}, "timestamp");
    print_heading("(B)", "(elements)", (const char *[]){"", "", ""}, (const char *[]){"(us)", "(GB/s)", "(GB/s)", ""},
                  TIME_FORMAT);
    fflush(stdout);
}

/* With as many of two decimals as fit the column. */
static void print_number(int width, double value)
{
    int decimals = 2;
    while (decimals >= 0 && snprintf(NULL, 0, "%.*f", decimals, value) > width)
        decimals--;
    printf(decimals >= 0 ? "  %*.*f" : "  %*.*e", width, decimals >= 0 ? decimals : width - 6, value);
}

static json_t *outcome_json(const struct perf_outcome *outcome)
{
    return json_pack("{sf sf sf so}", report.options->cpu_time ? "cpu_time" : "time", outcome->microseconds, "alg_bw",
                     outcome->algorithm_bandwidth, "bus_bw", outcome->bus_bandwidth, "nwrong",
                     outcome->wrong < 0 ? json_null() : json_integer(outcome->wrong));
}

void perf_report_row(const struct perf_row *row)
{
    char root[16];
    snprintf(root, sizeof root, "%6d", row->root);
    pthread_mutex_lock(&report.lock);
    printf("%12zu  %12zu  %8s  %6s  %s", row->bytes, row->count, row->type, row->operator_, root);
    for (const struct perf_outcome *outcome = row->outcomes; outcome < row->outcomes + 2; outcome++) {
        print_number(7, outcome->microseconds);
        print_number(6, outcome->algorithm_bandwidth);
        print_number(6, outcome->bus_bandwidth);
        if (outcome->wrong < 0)
            printf("  %6s", "N/A");
        else
            printf("  %6g", (double)outcome->wrong);
        report.bus_bandwidth_sum += outcome->bus_bandwidth;
        report.outcomes++;
    }
    printf("%*s\n", report.options->timestamps ? 21 : 0, report.options->timestamps ? time_of_day() : "");
    fflush(stdout);
    if (report.options->plot_path)
        perf_plot_add(row);
    if (report.json)
        json_array_append_new(json_object_get(report.json, "results"),
                              json_pack("{sI sI ss ss ss so so si}", "size", (json_int_t)row->bytes, "count",
                                        (json_int_t)row->count, "type", row->type, "redop", row->operator_, "root",
                                        root, "out_of_place", outcome_json(&row->outcomes[0]), "in_place",
                                        outcome_json(&row->outcomes[1]), "actual_iterations",
                                        report.options->iterations));
    pthread_mutex_unlock(&report.lock);
}

bool perf_report_end(int failures)
{
    double mean = report.bus_bandwidth_sum / report.outcomes, wanted = report.options->min_bandwidth;
    bool has_minimum = wanted >= 0, slow = mean < 0.9 * wanted; /* nccl-tests' allowance */
    printf("# Out of bounds values : %d %s\n", failures, failures ? "FAILED" : "OK");
    printf("# Avg bus bandwidth    : %g %s\n", mean, !has_minimum ? "" : slow ? "FAILED" : "OK");
    printf("#\n# Collective test concluded: %s\n#\n\n", report.options->operation->program);
    json_object_set_new(report.json, "out_of_bounds",
                        json_pack("{si ss}", "count", failures, "okay", failures ? "false" : "true"));
    json_object_set_new(report.json, "average_bus_bandwidth",
                        json_pack("{sf ss}", "bandwidth", mean, "okay",
                                  !has_minimum ? "unchecked"
                                  : slow       ? "false"
                                               : "true"));
    json_finish(NULL);
    cli_flush();
    if (report.options->plot_path)
        perf_plot_finish(report.options->operation);
    return !failures && !slow;
}

void perf_check(tutti_status status)
{
    if (status == TUTTI_OK)
        return;
    pthread_mutex_lock(&report.lock);
    cli_error("%s", tutti_last_error());
    json_finish(tutti_last_error());
    exit(CLI_FAILURE);
}
