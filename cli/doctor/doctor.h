/* The parts of `tutti doctor`. */
#ifndef TUTTI_DOCTOR_H
#define TUTTI_DOCTOR_H

#include "cli.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <tutti.h>

static inline double gbits(double bytes_a_second)
{
    return bytes_a_second * 8e-9;
}

/* ---- findings.c ---- */

enum level { FINE, WARNING, PROBLEM };

/* Appends a finding to the array, as [level, topic, text, advice]. The advice may be "". */
void find(json_t *findings, enum level level, const char *topic, const char *advice, const char *format, ...)
    __attribute__((format(printf, 5, 6)));

/* `where` names the ranks that the finding is about, or is "". */
void print_finding(json_t *finding, const char *where);
void print_findings(json_t *findings); /* and empties the array */
int count_printed(enum level level);

/* ---- gather.c ---- */

/* A collective, in which rank 0 appends each rank's value to `all`. */
tutti_status gather_json(tutti_comm *comm, const json_t *own, json_t *all);

/* The first rank of each host, in an array that the caller frees. */
int *find_firsts(tutti_comm *world, int *hosts);

/* Adds this process's counters of that name to {the value of their `label`: sum}, and returns that. */
json_t *sum_counters(json_t *sums, const char *name, const char *label);

/* ---- host.c ---- */

/* Looks at this process's surroundings, before it has any thread. `facts` gets {name: value} of what ranks should
 * have in common. Tells whether the settings are valid. */
bool examine_host(json_t *findings, json_t *facts, json_t *ports);

/* What depends on the job's shape. */
void examine_place(json_t *findings, const json_t *facts, tutti_comm *world);

/* ---- ports.c ---- */

/* The ports are the host's hardware that is up, as {name: {"rate": Gbit/s, "payload": the part of that which is left
 * after its encoding, "is_rdma", "refusal": why the library will not use it or "", "advice": what to do if it is
 * idle}}. The addresses are {interface: the note on its best one in `tutti info`}, and the remarks {fact: note}. */
void list_interfaces(json_t *ports, const json_t *addresses);
void examine_rdma(json_t *findings, json_t *facts, json_t *ports, const json_t *remarks);

/* ---- links.c ---- */

/* One way of one link. */
struct reading {
    int32_t from, to; /* ranks; both 0 if there is none */
    double latency;   /* seconds */
    double bandwidth; /* bytes a second */
};

/* For both ranks of a pair. Rank 0 gets the reading. */
tutti_status ping_pong(tutti_comm *pair, struct reading *reading);

/* A collective. Rank 0 gets the findings and the slowest link's bandwidth, and gives the name of each rank's host. */
tutti_status examine_links(json_t *findings, const json_t *facts, const char *const *host_names, tutti_comm *world,
                           double *slowest);

/* ---- transports.c ---- */

/* A collective, likewise. */
tutti_status examine_transports(json_t *findings, const json_t *facts, const char *const *host_names,
                                tutti_comm *world);

/* The process that it starts, as `tutti doctor --play TRANSPORT`. */
int player_main(const char *transport);

/* ---- bus.c ---- */

/* A collective. Each host's first rank gets the findings about its ports, and rank 0 the `verdict` on the whole. */
tutti_status examine_bus(json_t *findings, json_t *verdict, json_t *ports, double slowest, tutti_comm *world);

#endif
