#include "watch.h"

#include <jansson.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

static _Noreturn void unknown_option(const char *word, const struct option *options)
{
    char *names[8] = {0};
    for (size_t i = 0; options[i].name && i < CLI_COUNT(names); i++)
        names[i] = cli_format("--%s", options[i].name);
    CLI_UNKNOWN("option", strncmp(word, "--", 2) == 0 ? word : cli_format("-%c", optopt), names);
}

int watch_next_option(int argc, char **argv, const struct option *options, const char *usage, int *pid)
{
    opterr = 0;
    int option = getopt_long(argc, argv, ":h", options, NULL);
    if (option == 'h')
        exit(fputs(usage, stdout) < 0);
    if (option == ':')
        cli_usage_error("%s needs a value", argv[optind - 1]);
    if (option == '?')
        unknown_option(argv[optind - 1], options);
    if (option == -1 && optind + 1 < argc)
        cli_usage_error("only one PID can be given");
    if (option == -1 && optind < argc)
        *pid = (int)cli_parse_integer("PID", argv[optind], 1, INT_MAX);
    return option;
}

struct filter {
    int pid, count;
    void (*visit)(const tutti_job *job, void *context);
    void *context;
};

static void filter_job(const tutti_job *job, void *context)
{
    struct filter *filter = context;
    bool is_wanted = !filter->pid;
    for (size_t i = 0; i < job->rank_count; i++)
        is_wanted |= job->ranks[i].pid == filter->pid;
    filter->count += is_wanted;
    if (is_wanted)
        filter->visit(job, filter->context);
}

int watch_jobs(int pid, unsigned details, void (*visit)(const tutti_job *job, void *context), void *context)
{
    struct filter filter = {pid, 0, visit, context};
    if (tutti_jobs_each(details, filter_job, &filter) != TUTTI_OK)
        cli_fail("%s", tutti_last_error());
    return filter.count;
}

int watch_count_hosts(const tutti_job *job)
{
    json_t *hosts = json_object();
    for (size_t i = 0; i < job->rank_count; i++)
        json_object_set_new(hosts, job->ranks[i].host, json_true());
    int count = (int)json_object_size(hosts);
    json_decref(hosts);
    return count;
}

void watch_print_heading(FILE *stream, const tutti_job *job)
{
    int hosts = watch_count_hosts(job), ranks = job->ranks->size > 0 ? job->ranks->size : (int)job->rank_count;
    fprintf(stream, "%s, pid %d: %d rank%s on %d host%s\n%s: %s\n", job->program, job->ranks->pid, ranks,
            ranks == 1 ? "" : "s", hosts, hosts == 1 ? "" : "s", job->health, job->verdict);
}
