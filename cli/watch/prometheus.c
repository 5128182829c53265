/* The counters in Prometheus' text format, in which all samples of a metric stand together. */
#include "watch.h"

#include <jansson.h>
#include <stdlib.h>

static void write_label(FILE *stream, const tutti_label *label, bool is_first)
{
    fprintf(stream, "%c%s=\"", is_first ? '{' : ',', label->name);
    for (const char *at = label->value; *at; at++)
        fprintf(stream, *at == '"' || *at == '\\' ? "\\%c" : "%c", *at);
    fputc('"', stream);
}

/* The metrics are {name: [its lines]}. */
static void collect_counter(const tutti_counter *counter, void *metrics)
{
    char *name = cli_format("tutti_%s_total", counter->name), *line;
    size_t length;
    FILE *stream = open_memstream(&line, &length);
    if (!stream)
        cli_fail("out of memory");
    if (!json_object_get(metrics, name)) {
        json_object_set_new(metrics, name, json_array());
        fprintf(stream, "# HELP %s %s\n# TYPE %s counter\n", name, counter->help, name);
    }
    fputs(name, stream);
    for (int i = 0; i < counter->label_count; i++)
        write_label(stream, &counter->labels[i], i == 0);
    fprintf(stream, "} %.15g", counter->value);
    if (fclose(stream) != 0)
        cli_fail("out of memory");
    json_array_append_new(json_object_get(metrics, name), cli_json_string(line));
    free(line);
    free(name);
}

static void collect_job(const tutti_job *job, void *metrics)
{
    tutti_job_counters_each(job, collect_counter, metrics);
}

int prometheus_print(int pid)
{
    json_t *metrics = json_object();
    int count = watch_jobs(pid, TUTTI_WITH_COUNTERS, collect_job, metrics);
    for (void *at = json_object_iter(metrics); at; at = json_object_iter_next(metrics, at))
        for (size_t i = 0; i < json_array_size(json_object_iter_value(at)); i++)
            puts(json_string_value(json_array_get(json_object_iter_value(at), i)));
    json_decref(metrics);
    return count;
}
