/* Times a large allreduce, and compares its bus bandwidth with the rate of the NICs that carried it. Over RDMA it also
 * counts what the allreduce copies and registers. */
#include "doctor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_BYTES = 256 << 10, MIN_COUNTED_BYTES = 4 << 20, MAX_BYTES = 128 << 20, TRIALS = 3 };
static const double trial_seconds = 0.1, min_efficiency = 0.8;
static const double min_share = 0.01; /* of the traffic, for a NIC to count as used: an idle rail carries probes */

/* ---- The allreduce ---- */

/* Each host must send all but its own part, twice. */
static double bus_gbits(double bandwidth, int hosts)
{
    return gbits(bandwidth) * 2 * (hosts - 1) / hosts;
}

/* All ranks get the slowest rank's time, so that they all leave the loops of measure() together. */
static tutti_status time_allreduce(tutti_comm *world, float *buffer, size_t bytes, double *seconds)
{
    tutti_status status = tutti_barrier(world, NULL);
    double start = cli_now();
    if (status == TUTTI_OK)
        status = tutti_allreduce(world, buffer, buffer, bytes / sizeof *buffer, TUTTI_FLOAT32, TUTTI_SUM, NULL);
    *seconds = cli_now() - start;
    return status == TUTTI_OK ? tutti_allreduce(world, seconds, seconds, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL) : status;
}

/* Doubles the size until every trial lasts trial_seconds, and gives the best bytes a second at that size. The buffer is
 * registered, so that this measures the network. */
static tutti_status measure(tutti_comm *world, size_t *bytes, double *bandwidth)
{
    tutti_status status = TUTTI_OK;
    double best = 0, seconds;
    for (*bytes = FIRST_BYTES / 2; status == TUTTI_OK && *bytes < MAX_BYTES && best < trial_seconds;) {
        float *buffer = cli_alloc(*bytes *= 2, 1);
        tutti_region *region = NULL;
        status = tutti_register(buffer, *bytes, &region);
        best = INFINITY;
        for (int i = 0; status == TUTTI_OK && i < TRIALS && (best >= trial_seconds || *bytes == MAX_BYTES); i++) {
            status = time_allreduce(world, buffer, *bytes, &seconds);
            best = fmin(best, seconds);
        }
        tutti_deregister(region);
        free(buffer);
    }
    *bandwidth = (double)*bytes / best;
    return status;
}

/* ---- Copies and registrations ---- */

enum { MOVED, COPIED, REGISTRATIONS, NICS, COUNTS };

static void add_nic_counter(const tutti_counter *counter, void *context)
{
    double *counts = context;
    counts[MOVED] += strcmp(counter->name, "nic_bytes") == 0 ? counter->value : 0;
    counts[COPIED] += strcmp(counter->name, "nic_copied_bytes") == 0 ? counter->value : 0;
    counts[REGISTRATIONS] += strcmp(counter->name, "nic_registrations") == 0 ? counter->value : 0;
    counts[NICS] += strcmp(counter->name, "nic_bytes") == 0 && counter->value > 0;
}

/* Repeats the allreduce on a buffer that is not registered, as most programs' are not, if any rank has an RDMA NIC. */
static tutti_status check_copies(json_t *job_findings, size_t bytes, int hosts, tutti_comm *world)
{
    static const double max_copied = 0.01;
    double before[COUNTS] = {0}, counts[COUNTS] = {0}, nics, seconds = 0;
    tutti_counters_each(add_nic_counter, counts);
    tutti_status status = tutti_allreduce(world, &counts[NICS], &nics, 1, TUTTI_FLOAT64, TUTTI_SUM, NULL);
    if (status != TUTTI_OK || nics == 0)
        return status;
    bytes = bytes < MIN_COUNTED_BYTES ? MIN_COUNTED_BYTES : bytes;
    float *buffer = cli_alloc(bytes, 1);
    for (int call = 0; call < 2 && status == TUTTI_OK; call++) { /* the first warms it */
        memcpy(before, counts, sizeof counts);
        memset(counts, 0, sizeof counts);
        status = time_allreduce(world, buffer, bytes, &seconds);
        tutti_counters_each(add_nic_counter, counts);
    }
    free(buffer);
    for (int i = 0; i < NICS; i++)
        counts[i] -= before[i];
    if (status == TUTTI_OK)
        status = tutti_allreduce(world, counts, counts, COUNTS, TUTTI_FLOAT64, TUTTI_SUM, NULL);
    if (status != TUTTI_OK || tutti_comm_rank(world) != 0)
        return status;
    double copied = counts[MOVED] > 0 ? counts[COPIED] / counts[MOVED] : 1;
    add_finding(job_findings, copied < max_copied ? LEVEL_OK : LEVEL_WARNING, "zero copy",
                copied < max_copied ? ""
                                    : "Check `ulimit -l`. TUTTI_DEBUG=trace logs each registration that a NIC refuses.",
                "on %g MiB that are not registered it has %.3g Gbit/s, copies %.1f%% of the bytes, and registers %.2g "
                "times a NIC",
                (double)bytes / (1 << 20), bus_gbits((double)bytes / seconds, hosts), 100 * copied,
                counts[REGISTRATIONS] / counts[NICS]);
    return TUTTI_OK;
}

/* ---- The NICs ---- */

/* Sums a counter over the host's ranks. The node leader gets {interface: sum}. */
static tutti_status sum_on_host(tutti_comm *host, const char *counter, json_t *sums)
{
    json_t *own = sum_counters(json_object(), counter, "interface"), *all = json_array();
    tutti_status status = gather_json(host, own, all);
    for (size_t rank = 0; rank < json_array_size(all); rank++) {
        json_t *part = json_array_get(all, rank);
        for (void *at = json_object_iter(part); at; at = json_object_iter_next(part, at))
            cli_json_add(sums, json_object_iter_key(at), json_number_value(json_object_iter_value(at)));
    }
    json_decref(all);
    json_decref(own);
    return status;
}

/* Sets "is_chosen" in the NICs that carried traffic or, if there was no traffic, in all usable NICs. Returns false if
 * traffic took an interface that is not in `nics`. */
static bool mark_chosen(json_t *nics, json_t *sent)
{
    bool are_known = true;
    double total = 0;
    for (void *at = json_object_iter(sent); at; at = json_object_iter_next(sent, at))
        total += json_number_value(json_object_iter_value(at));
    for (void *at = json_object_iter(sent); at; at = json_object_iter_next(sent, at)) {
        if (json_number_value(json_object_iter_value(at)) < min_share * total)
            continue;
        json_t *nic = json_object_get(nics, json_object_iter_key(at));
        are_known &= nic != NULL;
        json_object_set_new(nic, "is_chosen", json_true());
    }
    for (void *at = json_object_iter(nics); at && !json_object_size(sent); at = json_object_iter_next(nics, at))
        if (!*cli_json_text(json_object_iter_value(at), "refusal"))
            json_object_set_new(json_object_iter_value(at), "is_chosen", json_true());
    return are_known;
}

/* Warns of idle NICs that are at least as fast as the chosen ones, and returns the chosen NICs' total Gbit/s. One
 * adapter often appears both as an RDMA port and as an interface, so at equal speed only a NIC of the chosen kind gets
 * a warning. */
static double check_nic_choice(json_t *findings, json_t *nics)
{
    const char *best = NULL;
    double fastest = 0, total = 0;
    for (void *at = json_object_iter(nics); at; at = json_object_iter_next(nics, at)) {
        const json_t *nic = json_object_iter_value(at);
        if (!json_object_get(nic, "is_chosen"))
            continue;
        total += cli_json_number(nic, "payload");
        if (cli_json_number(nic, "rate") > fastest)
            best = json_object_iter_key(at), fastest = cli_json_number(nic, "rate");
    }
    for (void *at = json_object_iter(nics); at && best; at = json_object_iter_next(nics, at)) {
        const json_t *nic = json_object_iter_value(at);
        const char *refusal = cli_json_text(nic, "refusal");
        double rate = cli_json_number(nic, "rate");
        bool is_alike =
            json_equal(json_object_get(nic, "is_rdma"), json_object_get(json_object_get(nics, best), "is_rdma"));
        if (rate > fastest)
            add_finding(findings, LEVEL_WARNING, "slow choice", cli_json_text(nic, "advice"),
                        "%s is chosen, with %g Gbit/s, though %s has %g: %s", best, fastest, json_object_iter_key(at),
                        rate, *refusal ? refusal : "it has carried nothing");
        else if (rate == fastest && is_alike && !*refusal && !json_object_get(nic, "is_chosen"))
            add_finding(findings, LEVEL_WARNING, "idle rail", cli_json_text(nic, "advice"),
                        "%s has carried nothing, though it is as fast as %s", json_object_iter_key(at), best);
    }
    return total;
}

/* A node leader gets its host's Gbit/s in *rate, or 0 if that is unknown. Other ranks get infinity. */
static tutti_status check_nics(json_t *findings, json_t *nics, tutti_comm *world, double *rate)
{
    json_t *sent = json_object(), *failures = json_object();
    tutti_comm *host = NULL;
    tutti_status status = tutti_comm_split(world, tutti_comm_host(world, tutti_comm_rank(world)), 0, &host, NULL);
    *rate = INFINITY;
    if (status == TUTTI_OK && !(status = sum_on_host(host, "rail_sent_bytes", sent)) &&
        !(status = sum_on_host(host, "rail_failures", failures)) && tutti_comm_rank(host) == 0)
        *rate = mark_chosen(nics, sent) ? check_nic_choice(findings, nics) : 0;
    for (void *at = json_object_iter(failures); at; at = json_object_iter_next(failures, at))
        if (json_number_value(json_object_iter_value(at)) > 0)
            add_finding(findings, LEVEL_PROBLEM, "failed rail",
                        "Check the cables and the switch's ports at both ends, which the warning in the log names.",
                        "a connection through %s has failed during these tests", json_object_iter_key(at));
    tutti_comm_destroy(host);
    json_decref(sent);
    json_decref(failures);
    return status;
}

/* ---- Bus bandwidth ---- */

static void report_bus_bandwidth(json_t *job_findings, size_t bytes, double bus, double rate, double slowest)
{
    static const char link_advice[] = "Two ranks alone get no more. Check for shaping (tc qdisc), a narrow PCIe slot "
                                      "(lspci -vv), a small MTU and other "
                                      "traffic; TCP may need more ranks on each host to fill a fast port.";
    static const char contention_advice[] = "Two ranks alone get more. Give each rank a core of its own, and check for "
                                            "shared uplinks between the switches; "
                                            "TUTTI_SWITCH tells the algorithms of those.";
    double expected = rate > 0 ? rate : slowest;
    bool is_low = bus < min_efficiency * expected;
    add_finding(job_findings, is_low ? LEVEL_WARNING : LEVEL_OK, "bus",
                !is_low                               ? ""
                : slowest < min_efficiency * expected ? link_advice
                                                      : contention_advice,
                "an allreduce of %g MiB has a bus bandwidth of %.3g Gbit/s, %.0f%% of the %.3g %s",
                (double)bytes / (1 << 20), bus, floor(100 * bus / expected), expected,
                rate > 0 ? "of the slowest host's ports" : "measured on the slowest link");
}

tutti_status check_bus_bandwidth(json_t *findings, json_t *job_findings, json_t *nics, double slowest,
                                 tutti_comm *world)
{
    int hosts;
    free(find_node_leaders(world, &hosts));
    size_t bytes = 0;
    double bandwidth = 0, rate;
    tutti_status status = hosts > 1 ? measure(world, &bytes, &bandwidth) : TUTTI_OK;
    if (status != TUTTI_OK || (status = check_nics(findings, nics, world, &rate)) ||
        (status = tutti_allreduce(world, &rate, &rate, 1, TUTTI_FLOAT64, TUTTI_MIN, NULL)))
        return status;
    if (hosts > 1 && tutti_comm_rank(world) == 0)
        report_bus_bandwidth(job_findings, bytes, bus_gbits(bandwidth, hosts), rate, gbits(slowest));
    return hosts > 1 ? check_copies(job_findings, bytes, hosts, world) : TUTTI_OK;
}
