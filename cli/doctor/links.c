/* Measures the links between hosts. Only node leaders take part, each with one other at a time. */
#include "doctor.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ROUNDS = 32, TRIALS = 3, MAX_PINGS = 100, FIRST_BYTES = 64 << 10, MAX_BYTES = 32 << 20, MAX_NAMED = 8 };
static const double trial_seconds = 0.03;
static const double slow_ping_seconds = 0.15; /* ping for this long while the best latency still counts as slow */
static const double slow_factor = 4, min_slow_latency = 200e-6;

/* If both ranks share a core, each spins while the other needs the core, which inflates the latency. So half the pings
 * have this size, after which both ranks yield. */
enum { YIELD_BYTES = 2 };

/* Times a message and its empty answer. */
static tutti_status time_round_trip(tutti_comm *world, int peer, char *buffer, size_t bytes, double *seconds)
{
    double start = cli_now();
    tutti_status status = tutti_send(world, buffer, bytes, TUTTI_UINT8, peer, 0, NULL);
    if (bytes == YIELD_BYTES)
        sched_yield();
    if (status == TUTTI_OK)
        status = tutti_recv(world, NULL, 0, TUTTI_UINT8, peer, 0, NULL, NULL);
    *seconds = cli_now() - start;
    return status;
}

/* Answers each message with an empty one, until it receives an empty message. */
static tutti_status echo(tutti_comm *world, int peer, char *buffer)
{
    tutti_status status = TUTTI_OK;
    for (tutti_envelope got = {.bytes = 1}; got.bytes && status == TUTTI_OK;) {
        if ((status = tutti_recv(world, buffer, MAX_BYTES, TUTTI_UINT8, peer, 0, &got, NULL)) == TUTTI_OK)
            status = tutti_send(world, NULL, 0, TUTTI_UINT8, peer, 0, NULL);
        if (got.bytes == YIELD_BYTES)
            sched_yield();
    }
    return status;
}

/* The best of several tries, since a busy host only ever makes a link seem slower. */
static tutti_status measure(tutti_comm *world, int peer, char *buffer, struct measurement *measurement)
{
    tutti_status status = TUTTI_OK;
    double seconds = 0, spent = 0, time_limit = trial_seconds;
    *measurement = (struct measurement){tutti_comm_rank(world), peer, INFINITY, 0};
    for (int i = 0; status == TUTTI_OK && i < MAX_PINGS && (i <= TRIALS || spent < time_limit); i++) {
        status = time_round_trip(world, peer, buffer, i % 4 < 2 ? 1 : YIELD_BYTES, &seconds);
        spent += i ? seconds : 0; /* the first ping opens the connection */
        measurement->latency = fmin(measurement->latency, seconds / 2);
        time_limit = measurement->latency > min_slow_latency ? slow_ping_seconds : trial_seconds;
    }
    /* Stop doubling only when every trial of a size is long. A single long trial may just have waited for a rail to
     * connect. */
    double best = 0, enough = trial_seconds + 4 * measurement->latency;
    for (size_t bytes = FIRST_BYTES; status == TUTTI_OK && bytes <= MAX_BYTES && best < enough; bytes *= 2) {
        best = INFINITY;
        for (int i = 0; status == TUTTI_OK && i < TRIALS && (best >= enough || bytes == MAX_BYTES); i++) {
            status = time_round_trip(world, peer, buffer, bytes, &seconds);
            best = fmin(best, seconds);
        }
        measurement->bandwidth = (double)bytes / fmax(best - 2 * measurement->latency, best / 2);
    }
    return status == TUTTI_OK ? time_round_trip(world, peer, buffer, 0, &seconds) : status;
}

tutti_status ping_pong(tutti_comm *pair, struct measurement *measurement)
{
    char *buffer = cli_alloc(MAX_BYTES, 1);
    tutti_status status = tutti_comm_rank(pair) == 0 ? measure(pair, 1, buffer, measurement) : echo(pair, 0, buffer);
    free(buffer);
    return status;
}

/* Both ranks have timed round trips over the same link, so both keep the lower latency. */
static tutti_status exchange_latency(tutti_comm *world, struct measurement *measurement)
{
    double theirs = INFINITY;
    tutti_status status = tutti_send(world, &measurement->latency, 1, TUTTI_FLOAT64, measurement->to, 0, NULL);
    if (status == TUTTI_OK)
        status = tutti_recv(world, &theirs, 1, TUTTI_FLOAT64, measurement->to, 0, NULL, NULL);
    measurement->latency = fmin(measurement->latency, theirs);
    return status;
}

/* Each round pairs the hosts whose numbers have a given sum, modulo `hosts`. With as many rounds as hosts, that covers
 * every pair. */
static tutti_status measure_all_pairs(tutti_comm *world, const int *leaders, int hosts, int rounds,
                                      struct measurement *measurements)
{
    int rank = tutti_comm_rank(world), host = tutti_comm_host(world, rank);
    char *buffer = leaders[host] == rank ? cli_alloc(MAX_BYTES, 1) : NULL;
    tutti_status status = TUTTI_OK;
    for (int round = 0; round < rounds && status == TUTTI_OK; round++) {
        int peer = leaders[((long)round * hosts / rounds + hosts - host) % hosts];
        for (int turn = 0; buffer && peer != rank && turn < 2 && status == TUTTI_OK; turn++)
            status = (rank < peer) == (turn == 0) ? measure(world, peer, buffer, &measurements[round])
                                                  : echo(world, peer, buffer);
        if (status == TUTTI_OK && buffer && peer != rank)
            status = exchange_latency(world, &measurements[round]);
        if (status == TUTTI_OK)
            status = tutti_barrier(world, NULL);
    }
    free(buffer);
    return status;
}

/* ---- Reporting ---- */

static int by_bandwidth(const void *left, const void *right)
{
    const struct measurement *a = left, *b = right;
    return (a->bandwidth > b->bandwidth) - (a->bandwidth < b->bandwidth);
}

static int by_latency(const void *left, const void *right)
{
    const struct measurement *a = left, *b = right;
    return (a->latency > b->latency) - (a->latency < b->latency);
}

static bool is_slow(const struct measurement *measurement, const struct measurement *typical)
{
    return measurement->bandwidth * slow_factor < typical->bandwidth ||
           measurement->latency > fmax(typical->latency * slow_factor, min_slow_latency);
}

/* Returns the one rank that is an end of every slow link, or -1. If only one pair is slow, neither end stands out. */
static int find_common_end(const struct measurement *measurements, size_t count, const struct measurement *typical)
{
    const struct measurement *first = NULL;
    bool has_from = true, has_to = true;
    for (const struct measurement *link = measurements; link < measurements + count; link++) {
        if (!is_slow(link, typical))
            continue;
        first = first ? first : link;
        has_from &= link->from == first->from || link->to == first->from;
        has_to &= link->from == first->to || link->to == first->to;
    }
    return !first || has_from == has_to ? -1 : has_from ? first->from : first->to;
}

static void report_slow_links(json_t *findings, const struct measurement *measurements, size_t count,
                              const struct measurement *typical, const char *const *names)
{
    static const char advice[] =
        "Every collective goes at the pace of its slowest link. Check the cable, the port's speed "
        "(ethtool) and any shaping (tc qdisc), or leave the host out.";
    int common = find_common_end(measurements, count, typical), slow = 0;
    for (const struct measurement *link = measurements; link < measurements + count; link++)
        if (is_slow(link, typical) && slow++ < MAX_NAMED)
            add_finding(findings, LEVEL_PROBLEM, "slow link", common < 0 && slow == 1 ? advice : "",
                        "from %s (rank %d) to %s (rank %d): %.3g Gbit/s and %.0f us", names[link->from], link->from,
                        names[link->to], link->to, gbits(link->bandwidth), link->latency * 1e6);
    if (slow > MAX_NAMED)
        add_finding(findings, LEVEL_PROBLEM, "slow link", "", "and %d more", slow - MAX_NAMED);
    if (common >= 0)
        add_finding(findings, LEVEL_PROBLEM, "slow host", advice, "all slow links have %s (rank %d) at one end",
                    names[common], common);
}

static void ignore_plan(const tutti_plan *plan, void *context)
{
    (void)plan, (void)context;
}

static bool is_far_from(double set, double measured)
{
    return set > 0 && (measured > 2 * set || measured < set / 2);
}

/* The typical link is the upper quartile rather than the median, since one bad host of three slows most links. Leaves
 * `measurements` sorted by bandwidth. */
static void report_links(json_t *findings, const json_t *facts, struct measurement *measurements, size_t count,
                         const char *const *names)
{
    struct measurement typical;
    qsort(measurements, count, sizeof *measurements, by_latency);
    typical.latency = measurements[count / 4].latency;
    qsort(measurements, count, sizeof *measurements, by_bandwidth);
    typical.bandwidth = measurements[count * 3 / 4].bandwidth;

    tutti_cluster model = {2, 1, 0, strtod(cli_json_text(facts, "TUTTI_BANDWIDTH"), NULL)};
    tutti_plan_each(&model, "barrier", 0, ignore_plan, NULL); /* fills in the NICs' rate, if none is set */
    bool is_off = is_far_from(model.bandwidth, gbits(typical.bandwidth)) ||
                  is_far_from(strtod(cli_json_text(facts, "TUTTI_LATENCY"), NULL), typical.latency * 1e6);
    char *advice = cli_format("%s TUTTI_LATENCY=%.0f TUTTI_BANDWIDTH=%.3g on all ranks.",
                              is_off ? "The algorithms are chosen for other figures. Set" : "The settings to match are",
                              fmax(1, typical.latency * 1e6), gbits(typical.bandwidth));
    add_finding(findings, is_off ? LEVEL_WARNING : LEVEL_OK, "network", advice,
                "of %zu links, the usual one has %.3g Gbit/s and %.0f us; the slowest has %.3g Gbit/s", count / 2,
                gbits(typical.bandwidth), typical.latency * 1e6, gbits(measurements->bandwidth));
    free(advice);
    report_slow_links(findings, measurements, count, &typical, names);
}

tutti_status check_links(json_t *findings, const json_t *facts, const char *const *host_names, tutti_comm *world,
                         double *slowest)
{
    int size = tutti_comm_size(world), hosts, *leaders = find_node_leaders(world, &hosts);
    int rounds = hosts < MAX_ROUNDS ? hosts : MAX_ROUNDS;
    size_t most = tutti_comm_rank(world) == 0 ? (size_t)rounds * (size_t)size : 0, count = 0;
    struct measurement own[MAX_ROUNDS] = {0}, *all = cli_alloc(most, sizeof *all);
    tutti_status status = measure_all_pairs(world, leaders, hosts, rounds, own);
    if (status == TUTTI_OK)
        status = tutti_gather(world, own, all, (size_t)rounds * sizeof *own, TUTTI_UINT8, 0, NULL);
    for (size_t i = 0; i < most && status == TUTTI_OK; i++)
        if (all[i].from != all[i].to)
            all[count++] = all[i];
    if (count)
        report_links(findings, facts, all, count, host_names);
    *slowest = count ? all->bandwidth : 0;
    free(all);
    free(leaders);
    return status;
}
