/* `tutti info --plan`: what the cost model makes of a cluster that it is told of. */
#include "cli.h"

#include <ctype.h>
#include <jansson.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

static const char usage[] = "Usage: tutti info --plan [OPERATION] --hosts N [OPTION...]\n\n"
                            "Shows the algorithm that an operation (allreduce by default) would take on a\n"
                            "cluster, and the time that the cost model predicts. Nothing is run.\n\n"
                            "  --hosts N\n"
                            "  --ranks-per-host N  1 by default\n"
                            "  --latency TIME      like 25 or 25us; TUTTI_LATENCY by default\n"
                            "  --bandwidth RATE    of a host, like 100 or 100Gbit; TUTTI_BANDWIDTH by default\n"
                            "  --bytes SIZE        like 64M: shows every algorithm at this size, in place of\n"
                            "                      the chosen one at each size\n"
                            "  --json\n";

struct unit {
    const char *name; /* one with capitals must be typed so, since B is a byte and b a bit */
    double value;
};

static const struct unit times[] = {{"", 1}, {"ns", 1e-3}, {"us", 1}, {"µs", 1}, {"ms", 1e3}, {0}};
static const struct unit rates[] = {{"", 1},        {"GB/s", 8},    {"GBps", 8},    {"MB/s", 8e-3},   {"MBps", 8e-3},
                                    {"g", 1},       {"gbit", 1},    {"gbps", 1},    {"gb/s", 1},      {"gbit/s", 1},
                                    {"mbit", 1e-3}, {"mbps", 1e-3}, {"mb/s", 1e-3}, {"mbit/s", 1e-3}, {0}};

static double parse_figure(const char *option, const char *text, const struct unit *units, const char *example)
{
    char *name;
    double number = strtod(text, &name);
    bool has_number = name != text;
    name += strspn(name, " \t");
    size_t length = strlen(name);
    while (length && isspace((unsigned char)name[length - 1]))
        length--;
    for (const struct unit *unit = units; has_number && unit->name; unit++) {
        double figure = number * unit->value;
        int difference = (isupper((unsigned char)*unit->name) ? strncmp : strncasecmp)(name, unit->name, length);
        if (strlen(unit->name) == length && difference == 0 && figure >= 1e-6 && figure <= 0x1p50)
            return figure;
    }
    cli_usage_error("%s must be a positive figure such as %s, not '%s'", option, example, text);
}

struct question {
    tutti_cluster cluster;
    const char *operation;
    double bytes; /* NAN for a range of sizes */
    bool as_json;
};

static struct question parse_question(int argc, char **argv)
{
    enum { PLAN, JSON, HELP, HOSTS, HOST_RANKS, LATENCY, BANDWIDTH, BYTES, OPTIONS };
    static const char *const names[] = {"--plan",           "--json",    "--help",      "--hosts",
                                        "--ranks-per-host", "--latency", "--bandwidth", "--bytes"};
    struct question question = {{.host_ranks = 1}, .bytes = NAN};
    for (int i = 1; i < argc; i++) {
        if (argv[i][0] != '-' && !question.operation) {
            question.operation = argv[i];
            continue;
        }
        if (strcmp(argv[i], "-h") == 0 || strcmp(argv[i], "--help") == 0)
            exit(fputs(usage, stdout) < 0);
        char *value = argv[i], *name = strsep(&value, "=");
        int option = 0;
        while (option < OPTIONS && strcmp(name, names[option]) != 0)
            option++;
        if (option == OPTIONS)
            CLI_UNKNOWN("option", name, names);
        if (option >= HOSTS && !value && !(value = argv[++i]))
            cli_usage_error("%s needs a value", name);
        switch (option) {
        case PLAN: question.operation = value ? value : question.operation; break;
        case JSON: question.as_json = true; break;
        case HELP: cli_usage_error("--help takes no value");
        case HOSTS: question.cluster.hosts = (int)cli_parse_integer(name, value, 1, TUTTI_MAX_RANKS); break;
        case HOST_RANKS:
            question.cluster.host_ranks = (int)cli_parse_integer(name, value, 1, TUTTI_MAX_HOST_RANKS);
            break;
        case LATENCY: question.cluster.latency = parse_figure(name, value, times, "25us"); break;
        case BANDWIDTH: question.cluster.bandwidth = parse_figure(name, value, rates, "100Gbit"); break;
        default: question.bytes = (double)cli_parse_size(name, value);
        }
    }
    if (!question.cluster.hosts)
        cli_usage_error("--plan needs --hosts; see 'tutti info --plan --help'");
    question.operation = question.operation ? question.operation : "allreduce";
    return question;
}

struct answer {
    json_t *rows;
    size_t bytes;
    bool chosen, wants_all;
};

static void add_row(const tutti_plan *plan, void *context)
{
    struct answer *answer = context;
    if (answer->chosen || answer->wants_all)
        json_array_append_new(answer->rows, json_pack("{sI ss ss si sI sf sb}", "bytes", (json_int_t)answer->bytes,
                                                      "algorithm", plan->algorithm, "title", plan->title, "carriers",
                                                      plan->carriers, "segments", (json_int_t)plan->segments, "seconds",
                                                      plan->seconds, "chosen", answer->chosen));
    answer->chosen = false;
}

static void print_table(const struct question *question, const json_t *rows)
{
    const tutti_cluster *cluster = &question->cluster;
    printf("%s on %d x %d ranks, with %g us and %g Gbit/s between hosts\n\n", question->operation, cluster->hosts,
           cluster->host_ranks, cluster->latency, cluster->bandwidth);
    printf("%12s  %-40s%8s%9s%12s\n", "bytes", "algorithm (* chosen)", "carriers", "segments", "time (us)");
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
#define FIELD(type, name) json_##type##_value(json_object_get(row, name))
        printf("%12lld %c%-9s%-31s%8lld%9lld%12.1f\n", FIELD(integer, "bytes"), FIELD(boolean, "chosen") ? '*' : ' ',
               FIELD(string, "algorithm"), FIELD(string, "title"), FIELD(integer, "carriers"),
               FIELD(integer, "segments"), FIELD(real, "seconds") * 1e6);
    }
}

int plan_main(int argc, char **argv)
{
    struct question question = parse_question(argc, argv);
    tutti_cluster *cluster = &question.cluster;
    struct answer answer = {json_array(), .wants_all = !isnan(question.bytes)};
    answer.bytes = answer.wants_all ? (size_t)question.bytes : 8;
    do {
        answer.chosen = true;
        tutti_status status = tutti_plan_each(cluster, question.operation, answer.bytes, add_row, &answer);
        if (status != TUTTI_OK)
            (status == TUTTI_ERR_ARGUMENT ? cli_usage_error : cli_fail)("%s", tutti_last_error());
        answer.bytes *= 8;
    } while (!answer.wants_all && answer.bytes <= 1 << 30);

    json_t *all = json_pack("{ss si si sf sf so}", "operation", question.operation, "hosts", cluster->hosts,
                            "ranks_per_host", cluster->host_ranks, "latency_us", cluster->latency, "bandwidth_gbit",
                            cluster->bandwidth, "plans", answer.rows);
    if (question.as_json) {
        json_dumpf(all, stdout, JSON_INDENT(2));
        putchar('\n');
    } else {
        print_table(&question, answer.rows);
    }
    json_decref(all);
    cli_flush();
    return 0;
}
