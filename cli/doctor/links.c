/* Measures the links between hosts. The first rank of each host takes part, with one other at a time. */
#include "doctor.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ROUNDS = 32, TRIALS = 3, MOST_PINGS = 100, FIRST_BYTES = 64 << 10, MOST_BYTES = 32 << 20, MOST_NAMED = 8 };
static const double trial_seconds = 0.03;
static const double doubting_seconds = 0.15; /* of pings, while even the best could count as slow */
static const double slow_factor = 4, least_slow_latency = 200e-6;

/* Two ends on one core wait out each other's spinning. So half the pings have this size, and both yield after those. */
enum { POLITE_BYTES = 2 };

/* Times a message and its empty answer. */
static tutti_status bounce(tutti_comm *world, int peer, char *buffer, size_t bytes, double *seconds)
{
    double start = cli_now();
    tutti_status status = tutti_send(world, buffer, bytes, TUTTI_UINT8, peer, 0, NULL);
    if (bytes == POLITE_BYTES)
        sched_yield();
    if (status == TUTTI_OK)
        status = tutti_recv(world, NULL, 0, TUTTI_UINT8, peer, 0, NULL, NULL);
    *seconds = cli_now() - start;
    return status;
}

/* Until an empty message. */
static tutti_status echo(tutti_comm *world, int peer, char *buffer)
{
    tutti_status status = TUTTI_OK;
    for (tutti_envelope got = {.bytes = 1}; got.bytes && status == TUTTI_OK;) {
        if ((status = tutti_recv(world, buffer, MOST_BYTES, TUTTI_UINT8, peer, 0, &got, NULL)) == TUTTI_OK)
            status = tutti_send(world, NULL, 0, TUTTI_UINT8, peer, 0, NULL);
        if (got.bytes == POLITE_BYTES)
            sched_yield();
    }
    return status;
}

/* The best of several tries, since a busy host only ever makes a link seem slower. */
static tutti_status measure(tutti_comm *world, int peer, char *buffer, struct reading *reading)
{
    tutti_status status = TUTTI_OK;
    double seconds = 0, spent = 0, patience = trial_seconds;
    *reading = (struct reading){tutti_comm_rank(world), peer, INFINITY, 0};
    for (int i = 0; status == TUTTI_OK && i < MOST_PINGS && (i <= TRIALS || spent < patience); i++) {
        status = bounce(world, peer, buffer, i % 4 < 2 ? 1 : POLITE_BYTES, &seconds);
        spent += i ? seconds : 0; /* the first opens the connection */
        reading->latency = fmin(reading->latency, seconds / 2);
        patience = reading->latency > least_slow_latency ? doubting_seconds : trial_seconds;
    }
    /* A size is large enough once all its tries are long: a single one may have met a rail that was still opening. */
    double best = 0, enough = trial_seconds + 4 * reading->latency;
    for (size_t bytes = FIRST_BYTES; status == TUTTI_OK && bytes <= MOST_BYTES && best < enough; bytes *= 2) {
        best = INFINITY;
        for (int i = 0; status == TUTTI_OK && i < TRIALS && (best >= enough || bytes == MOST_BYTES); i++) {
            status = bounce(world, peer, buffer, bytes, &seconds);
            best = fmin(best, seconds);
        }
        reading->bandwidth = (double)bytes / fmax(best - 2 * reading->latency, best / 2);
    }
    return status == TUTTI_OK ? bounce(world, peer, buffer, 0, &seconds) : status;
}

tutti_status ping_pong(tutti_comm *pair, struct reading *reading)
{
    char *buffer = cli_allocate(MOST_BYTES, 1);
    tutti_status status = tutti_comm_rank(pair) == 0 ? measure(pair, 1, buffer, reading) : echo(pair, 0, buffer);
    free(buffer);
    return status;
}

/* Both ends have timed the same round trip. */
static tutti_status agree_on_latency(tutti_comm *world, struct reading *reading)
{
    double theirs = INFINITY;
    tutti_status status = tutti_send(world, &reading->latency, 1, TUTTI_FLOAT64, reading->to, 0, NULL);
    if (status == TUTTI_OK)
        status = tutti_recv(world, &theirs, 1, TUTTI_FLOAT64, reading->to, 0, NULL, NULL);
    reading->latency = fmin(reading->latency, theirs);
    return status;
}

/* In each round, the hosts whose numbers have one sum meet; so all pairs do, if there are as many rounds as hosts. */
static tutti_status take_readings(tutti_comm *world, const int *firsts, int hosts, int rounds, struct reading *readings)
{
    int rank = tutti_comm_rank(world), host = tutti_comm_host(world, rank);
    char *buffer = firsts[host] == rank ? cli_allocate(MOST_BYTES, 1) : NULL;
    tutti_status status = TUTTI_OK;
    for (int round = 0; round < rounds && status == TUTTI_OK; round++) {
        int peer = firsts[((long)round * hosts / rounds + hosts - host) % hosts];
        for (int turn = 0; buffer && peer != rank && turn < 2 && status == TUTTI_OK; turn++)
            status = (rank < peer) == (turn == 0) ? measure(world, peer, buffer, &readings[round])
                                                  : echo(world, peer, buffer);
        if (status == TUTTI_OK && buffer && peer != rank)
            status = agree_on_latency(world, &readings[round]);
        if (status == TUTTI_OK)
            status = tutti_barrier(world, NULL);
    }
    free(buffer);
    return status;
}

/* ---- Judging ---- */

static int by_bandwidth(const void *left, const void *right)
{
    const struct reading *a = left, *b = right;
    return (a->bandwidth > b->bandwidth) - (a->bandwidth < b->bandwidth);
}

static int by_latency(const void *left, const void *right)
{
    const struct reading *a = left, *b = right;
    return (a->latency > b->latency) - (a->latency < b->latency);
}

static bool is_slow(const struct reading *reading, const struct reading *usual)
{
    return reading->bandwidth * slow_factor < usual->bandwidth ||
           reading->latency > fmax(usual->latency * slow_factor, least_slow_latency);
}

/* The rank that all slow links have at one end, if they are not just the two ways of one; or -1. */
static int find_common_end(const struct reading *readings, size_t count, const struct reading *usual)
{
    const struct reading *first = NULL;
    bool has_from = true, has_to = true;
    for (const struct reading *link = readings; link < readings + count; link++) {
        if (!is_slow(link, usual))
            continue;
        first = first ? first : link;
        has_from &= link->from == first->from || link->to == first->from;
        has_to &= link->from == first->to || link->to == first->to;
    }
    return !first || has_from == has_to ? -1 : has_from ? first->from : first->to;
}

static void name_slow_links(json_t *findings, const struct reading *readings, size_t count, const struct reading *usual,
                            const char *const *names)
{
    static const char advice[] =
        "Every collective goes at the pace of its slowest link. Check the cable, the port's speed "
        "(ethtool) and any shaping (tc qdisc), or leave the host out.";
    int common = find_common_end(readings, count, usual), slow = 0;
    for (const struct reading *link = readings; link < readings + count; link++)
        if (is_slow(link, usual) && slow++ < MOST_NAMED)
            find(findings, PROBLEM, "slow link", common < 0 && slow == 1 ? advice : "",
                 "from %s (rank %d) to %s (rank %d): %.3g Gbit/s and %.0f us", names[link->from], link->from,
                 names[link->to], link->to, gbits(link->bandwidth), link->latency * 1e6);
    if (slow > MOST_NAMED)
        find(findings, PROBLEM, "slow link", "", "and %d more", slow - MOST_NAMED);
    if (common >= 0)
        find(findings, PROBLEM, "slow host", advice, "all slow links have %s (rank %d) at one end", names[common],
             common);
}

static bool is_far_from(const json_t *facts, const char *setting, double measured)
{
    const char *value = json_string_value(json_object_get(facts, setting));
    double set = value ? strtod(value, NULL) : 0;
    return set > 0 && (measured > 2 * set || measured < set / 2);
}

/* The usual link is a good one rather than the median: one bad host of three spoils most. It leaves the readings
 * sorted by bandwidth. */
static void judge(json_t *findings, const json_t *facts, struct reading *readings, size_t count,
                  const char *const *names)
{
    struct reading usual;
    qsort(readings, count, sizeof *readings, by_latency);
    usual.latency = readings[count / 4].latency;
    qsort(readings, count, sizeof *readings, by_bandwidth);
    usual.bandwidth = readings[count * 3 / 4].bandwidth;

    bool is_off = is_far_from(facts, "TUTTI_BANDWIDTH", gbits(usual.bandwidth)) ||
                  is_far_from(facts, "TUTTI_LATENCY", usual.latency * 1e6);
    char *advice = cli_format("%s TUTTI_LATENCY=%.0f TUTTI_BANDWIDTH=%.3g on all ranks.",
                              is_off ? "The algorithms are chosen for other figures. Set" : "The settings to match are",
                              fmax(1, usual.latency * 1e6), gbits(usual.bandwidth));
    find(findings, is_off ? WARNING : FINE, "network", advice,
         "of %zu links, the usual one has %.3g Gbit/s and %.0f us; the slowest has %.3g Gbit/s", count / 2,
         gbits(usual.bandwidth), usual.latency * 1e6, gbits(readings->bandwidth));
    free(advice);
    name_slow_links(findings, readings, count, &usual, names);
}

tutti_status examine_links(json_t *findings, const json_t *facts, const char *const *host_names, tutti_comm *world,
                           double *slowest)
{
    int size = tutti_comm_size(world), hosts, *firsts = find_firsts(world, &hosts);
    int rounds = hosts < MOST_ROUNDS ? hosts : MOST_ROUNDS;
    size_t most = tutti_comm_rank(world) == 0 ? (size_t)rounds * (size_t)size : 0, count = 0;
    struct reading own[MOST_ROUNDS] = {0}, *all = cli_allocate(most, sizeof *all);
    tutti_status status = take_readings(world, firsts, hosts, rounds, own);
    if (status == TUTTI_OK)
        status = tutti_gather(world, own, all, (size_t)rounds * sizeof *own, TUTTI_UINT8, 0, NULL);
    for (size_t i = 0; i < most && status == TUTTI_OK; i++)
        if (all[i].from != all[i].to)
            all[count++] = all[i];
    if (count)
        judge(findings, facts, all, count, host_names);
    *slowest = count ? all->bandwidth : 0;
    free(all);
    free(firsts);
    return status;
}
