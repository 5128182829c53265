/* `tutti doctor`: each rank checks its host, and rank 0 merges and prints the findings. */
#include "doctor.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char usage[] = "Usage: tutti doctor\n"
                            "       LAUNCHER tutti doctor\n\n"
                            "Checks this host's limits, permissions, interfaces, RDMA ports, CUDA driver and\n"
                            "settings, and tries each transport. Started like a job, it also compares the\n"
                            "ranks, and measures the links between their hosts and an allreduce over them.\n"
                            "The status is 1 if it finds a problem.\n";

/* Init fails if the ranks differ in these settings. The doctor unsets them, so that it can start and report the
 * difference. */
static const char *const must_match[] = {"TUTTI_ALGO", "TUTTI_REPRODUCIBLE", "TUTTI_LATENCY", "TUTTI_BANDWIDTH"};
static const char default_timeout[] = "30";

/* ---- Merging the ranks' reports ---- */

/* The groups are {key: [ranks]}. */
static void add_to_group(json_t *groups, const char *key, int rank)
{
    json_array_append_new(cli_json_member(groups, key, json_array), json_integer(rank));
}

static int rank_at(const json_t *ranks, size_t index)
{
    return (int)json_integer_value(json_array_get(ranks, index));
}

/* Like "ranks 0-2,4 (host a)", where the host is left out if there are several. */
static char *describe_ranks(const json_t *ranks, const char *const *hosts)
{
    enum { LONGEST = 100 };
    char list[2 * LONGEST];
    const char *host = hosts[rank_at(ranks, 0)];
    size_t count = json_array_size(ranks);
    int length = 0;
    for (size_t i = 0; i < count; i++) {
        int rank = rank_at(ranks, i);
        bool follows = i > 0 && rank_at(ranks, i - 1) == rank - 1,
             leads = i + 1 < count && rank_at(ranks, i + 1) == rank + 1;
        if (length < LONGEST && !(follows && leads))
            length += snprintf(list + length, LONGEST, "%s%d", follows ? "-" : i ? "," : "", rank);
        host = host && strcmp(host, hosts[rank]) == 0 ? host : NULL;
    }
    return cli_make_printable(cli_format("rank%s %s%s%s%s%s", count > 1 ? "s" : "", list, length < LONGEST ? "" : "...",
                                         host ? " (host " : "", host ? host : "", host ? ")" : ""));
}

static void print_shared_findings(const json_t *reports, const char *const *hosts)
{
    json_t *groups = json_object();
    for (size_t rank = 0; rank < json_array_size(reports); rank++) {
        const json_t *findings = json_object_get(json_array_get(reports, rank), "findings");
        for (size_t i = 0; i < json_array_size(findings); i++) {
            char *key = json_dumps(json_array_get(findings, i), 0);
            add_to_group(groups, key ? key : "", (int)rank);
            free(key);
        }
    }
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        json_t *finding = json_loads(json_object_iter_key(at), 0, NULL), *ranks = json_object_iter_value(at);
        char *where = describe_ranks(ranks, hosts);
        print_finding(finding, json_array_size(ranks) == json_array_size(reports) ? "" : where);
        free(where);
        json_decref(finding);
    }
    json_decref(groups);
}

static void report_difference(json_t *findings, const char *name, json_t *groups, const char *const *hosts)
{
    bool is_fatal = strstr(name, "version") || strcmp(name, "TUTTI_TRANSPORTS") == 0;
    for (size_t i = 0; i < CLI_COUNT(must_match); i++)
        is_fatal |= strcmp(name, must_match[i]) == 0;
    char *text = cli_format("%s", name);
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        char *ranks = describe_ranks(json_object_iter_value(at), hosts), *shorter = text;
        text = cli_format("%s%s \"%s\" on %s", shorter, at == json_object_iter(groups) ? " is" : ",",
                          json_object_iter_key(at), ranks);
        free(shorter);
        free(ranks);
    }
    add_finding(findings, is_fatal ? LEVEL_PROBLEM : LEVEL_WARNING, "difference",
                strncmp(name, "TUTTI_", strlen("TUTTI_")) == 0
                    ? "Give it one value on all ranks; a launcher may not pass it on."
                : strcmp(name, "MTU") == 0
                    ? "Give all hosts one MTU (ip link set DEVICE mtu N), or large packets may vanish."
                    : "Use the same installation, on hosts of one kind.",
                "%s", text);
    free(text);
}

static void compare_facts(json_t *findings, const json_t *reports, json_t *own, const char *const *hosts)
{
    for (void *at = json_object_iter(own); at; at = json_object_iter_next(own, at)) {
        json_t *groups = json_object();
        for (size_t rank = 0; rank < json_array_size(reports); rank++) {
            const json_t *facts = json_object_get(json_array_get(reports, rank), "facts");
            const char *value = json_string_value(json_object_get(facts, json_object_iter_key(at)));
            add_to_group(groups, value ? value : "", (int)rank);
        }
        if (json_object_size(groups) > 1)
            report_difference(findings, json_object_iter_key(at), groups, hosts);
        json_decref(groups);
    }
    if (!json_array_size(findings) && json_array_size(reports) > 1)
        add_finding(findings, LEVEL_OK, "ranks", "", "all %zu have the same version and settings",
                    json_array_size(reports));
}

static tutti_status check_network(json_t *findings, const json_t *facts, json_t *nics, const char *const *hosts,
                                  tutti_comm *world)
{
    double slowest;
    tutti_status status = check_links(findings, facts, hosts, world, &slowest);
    print_findings(findings);
    if (status == TUTTI_OK)
        status = check_transports(findings, facts, hosts, world);
    print_findings(findings);

    json_t *own = json_pack("{s[]}", "findings"), *reports = json_array();
    if (status == TUTTI_OK)
        status = check_bus_bandwidth(json_object_get(own, "findings"), findings, nics, slowest, world);
    if (status == TUTTI_OK)
        status = gather_json(world, own, reports);
    print_shared_findings(reports, hosts);
    json_decref(reports);
    json_decref(own);
    return status;
}

static tutti_status check_job(tutti_comm *world, json_t *findings, json_t *facts, json_t *nics)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    check_job_resources(findings, facts, world);
    json_t *own = json_pack("{so sO sO}", "host", cli_json_string(host), "facts", facts, "findings", findings);
    json_t *reports = json_array();
    tutti_status status = gather_json(world, own, reports);
    const char **hosts = cli_alloc(json_array_size(reports), sizeof *hosts);
    for (size_t rank = 0; rank < json_array_size(reports); rank++)
        if (json_unpack(json_array_get(reports, rank), "{ss}", "host", &hosts[rank]) != 0)
            hosts[rank] = "?";
    if (status == TUTTI_OK)
        json_array_clear(findings);
    print_shared_findings(reports, hosts);
    compare_facts(findings, reports, facts, hosts);
    print_findings(findings);
    if (status == TUTTI_OK)
        status = check_network(findings, facts, nics, hosts, world);
    free(hosts);
    json_decref(reports);
    json_decref(own);
    return status;
}

static void explain_failure(json_t *findings, tutti_status status)
{
    static const char advice[] =
        "Every host must reach every other over TCP, at any port or those in TUTTI_PORT_RANGE. Check routes and "
        "firewalls, or choose another network with TUTTI_SOCKET_IFNAME.";
    bool is_network = status == TUTTI_ERR_LOST || status == TUTTI_ERR_TIMEOUT;
    add_finding(findings, LEVEL_PROBLEM, is_network ? "dead link" : "start",
                is_network ? advice
                           : "`tutti info` shows what can be had on each host, and TUTTI_DEBUG=info tells more.",
                "%s", tutti_last_error());
}

int doctor_main(int argc, char **argv)
{
    static const char *const options[] = {"--help"};
    if (argc > 1 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0))
        return fputs(usage, stdout) < 0;
    if (argc == 3 && strcmp(argv[1], "--probe") == 0)
        return probe_main(argv[2]);
    if (argc > 1)
        CLI_UNKNOWN("option", argv[1], options);

    json_t *findings = json_array(), *facts = json_object(), *nics = json_object();
    tutti_comm *world = NULL;
    if (check_host(findings, facts, nics)) {
        for (size_t i = 0; i < CLI_COUNT(must_match); i++)
            unsetenv(must_match[i]);
        setenv("TUTTI_TIMEOUT", default_timeout, false);
        setenv("TUTTI_TRACE", "none", true);
        tutti_status status = tutti_comm_init_world(&world);
        if (status != TUTTI_OK || (status = check_job(world, findings, facts, nics)) != TUTTI_OK)
            explain_failure(findings, status);
    }
    if (tutti_comm_rank(world) <= 0) {
        print_findings(findings);
        int problems = count_printed(LEVEL_PROBLEM), warnings = count_printed(LEVEL_WARNING);
        printf("%d problem%s, %d warning%s\n", problems, problems == 1 ? "" : "s", warnings, warnings == 1 ? "" : "s");
    }
    tutti_comm_destroy(world);
    json_decref(findings);
    json_decref(facts);
    json_decref(nics);
    cli_flush();
    return count_printed(LEVEL_PROBLEM) ? CLI_FAILURE : 0;
}
