/* `tutti info --plan`: the cost model's choices and predictions for a cluster that the options describe. */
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
                            "  --bandwidth RATE    of a host, like 100 or 100Gbit; TUTTI_BANDWIDTH by default,\n"
                            "                      or else the rate of this host's NICs\n"
                            "  --bytes SIZE        like 64M: shows every algorithm at this size, in place of\n"
                            "                      the chosen one at each size\n"
                            "  --json\n";

struct unit {
    const char *name; /* matched in any case, unless it starts with a capital: B is a byte, and b a bit */
    double value;
};

static const struct unit times[] = {{"", 1}, {"ns", 1e-3}, {"us", 1}, {"µs", 1}, {"ms", 1e3}, {0}};
static const struct unit rates[] = {{"", 1},        {"GB/s", 8},    {"GBps", 8},    {"MB/s", 8e-3},   {"MBps", 8e-3},
                                    {"g", 1},       {"gbit", 1},    {"gbps", 1},    {"gb/s", 1},      {"gbit/s", 1},
                                    {"mbit", 1e-3}, {"mbps", 1e-3}, {"mb/s", 1e-3}, {"mbit/s", 1e-3}, {0}};

static double parse_quantity(const char *option, const char *text, const struct unit *units, const char *example)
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

struct query {
    tutti_cluster cluster;
    const char *operation;
    double bytes; /* NAN for a range of sizes */
    bool as_json;
};

static struct query parse_query(int argc, char **argv)
{
    enum { PLAN, JSON, HELP, HOSTS, HOST_RANKS, LATENCY, BANDWIDTH, BYTES, OPTIONS };
    static const char *const names[] = {"--plan",           "--json",    "--help",      "--hosts",
                                        "--ranks-per-host", "--latency", "--bandwidth", "--bytes"};
    struct query query = {{.host_ranks = 1}, .bytes = NAN};
    for (int i = 1; i < argc; i++) {
        if (argv[i][0] != '-' && !query.operation) {
            query.operation = argv[i];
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
        case PLAN: query.operation = value ? value : query.operation; break;
        case JSON: query.as_json = true; break;
        case HELP: cli_usage_error("--help takes no value");
        case HOSTS: query.cluster.hosts = (int)cli_parse_integer(name, value, 1, TUTTI_MAX_RANKS); break;
        case HOST_RANKS: query.cluster.host_ranks = (int)cli_parse_integer(name, value, 1, TUTTI_MAX_HOST_RANKS); break;
        case LATENCY: query.cluster.latency = parse_quantity(name, value, times, "25us"); break;
        case BANDWIDTH: query.cluster.bandwidth = parse_quantity(name, value, rates, "100Gbit"); break;
        default: query.bytes = (double)cli_parse_size(name, value);
        }
    }
    if (!query.cluster.hosts)
        cli_usage_error("--plan needs --hosts; see 'tutti info --plan --help'");
    query.operation = query.operation ? query.operation : "allreduce";
    return query;
}

struct table {
    json_t *rows;
    size_t bytes;
    bool chosen, wants_all;
};

static void add_row(const tutti_plan *plan, void *context)
{
    struct table *table = context;
    if (table->chosen || table->wants_all)
        json_array_append_new(table->rows,
                              json_pack("{sI ss ss si sI sf sb}", "bytes", (json_int_t)table->bytes, "algorithm",
                                        plan->algorithm, "title", plan->title, "carriers", plan->carriers, "segments",
                                        (json_int_t)plan->segments, "seconds", plan->seconds, "chosen", table->chosen));
    table->chosen = false;
}

static void print_table(const struct query *query, const json_t *rows)
{
    const tutti_cluster *cluster = &query->cluster;
    printf("%s on %d x %d ranks, with %g us and %g Gbit/s between hosts\n\n", query->operation, cluster->hosts,
           cluster->host_ranks, cluster->latency, cluster->bandwidth);
    printf("%12s  %-40s%8s%9s%12s\n", "bytes", "algorithm (* chosen)", "carriers", "segments", "time (us)");
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
#define FIELD(type, name) json_##type##_value(json_object_get(row, name))
        printf("%12lld %c%-10s%-30s%8lld%9lld%12.1f\n", FIELD(integer, "bytes"), FIELD(boolean, "chosen") ? '*' : ' ',
               FIELD(string, "algorithm"), FIELD(string, "title"), FIELD(integer, "carriers"),
               FIELD(integer, "segments"), FIELD(real, "seconds") * 1e6);
    }
}

int plan_main(int argc, char **argv)
{
    struct query query = parse_query(argc, argv);
    tutti_cluster *cluster = &query.cluster;
    struct table table = {json_array(), .wants_all = !isnan(query.bytes)};
    table.bytes = table.wants_all ? (size_t)query.bytes : 8;
    do {
        table.chosen = true;
        tutti_status status = tutti_plan_each(cluster, query.operation, table.bytes, add_row, &table);
        if (status != TUTTI_OK)
            (status == TUTTI_ERR_ARGUMENT ? cli_usage_error : cli_fail)("%s", tutti_last_error());
        table.bytes *= 8;
    } while (!table.wants_all && table.bytes <= 1 << 30);

    json_t *all = json_pack("{ss si si sf sf so}", "operation", query.operation, "hosts", cluster->hosts,
                            "ranks_per_host", cluster->host_ranks, "latency_us", cluster->latency, "bandwidth_gbit",
                            cluster->bandwidth, "plans", table.rows);
    if (query.as_json) {
        json_dumpf(all, stdout, JSON_INDENT(2));
        putchar('\n');
    } else {
        print_table(&query, table.rows);
    }
    json_decref(all);
    cli_flush();
    return 0;
}
