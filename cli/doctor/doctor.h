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

enum level { LEVEL_OK, LEVEL_WARNING, LEVEL_PROBLEM };

/* Appends a finding to the array, as [level, topic, text, advice]. The advice may be "". */
void add_finding(json_t *findings, enum level level, const char *topic, const char *advice, const char *format, ...)
    __attribute__((format(printf, 5, 6)));

/* `where` names the ranks that the finding is about, or is "". */
void print_finding(json_t *finding, const char *where);
void print_findings(json_t *findings); /* and empties the array */
int count_printed(enum level level);

/* ---- gather.c ---- */

/* A collective, in which rank 0 appends each rank's value to `all`. */
tutti_status gather_json(tutti_comm *comm, const json_t *own, json_t *all);

/* The lowest rank of each host, in an array that the caller frees. */
int *find_node_leaders(tutti_comm *world, int *hosts);

/* Adds this process's counters called `name` to `sums`, which is {the value of their `label`: sum}. Returns `sums`. */
json_t *sum_counters(json_t *sums, const char *name, const char *label);

/* ---- host.c ---- */

/* Checks this process's limits, NICs and drivers. It forks, so it must run before any thread starts. `facts` gets
 * {name: value} of what all ranks should have in common. Returns whether the settings are valid. */
bool check_host(json_t *findings, json_t *facts, json_t *nics);

/* Checks that the descriptor limit and the cores suffice for the number of ranks. */
void check_job_resources(json_t *findings, const json_t *facts, tutti_comm *world);

/* ---- nics.c ---- */

/* These add the interfaces and the RDMA ports that are up to `nics`, as {name: NIC}. A NIC has the members:
 *   rate, payload   Gbit/s, before and after the loss to line encoding
 *   is_rdma
 *   refusal         why the library will not use the NIC, or ""
 *   advice          what to do if the NIC is idle
 * `addresses` is {interface: the note that `tutti info` shows for its best address}, and `notes` is {fact: note}. */
void list_interfaces(json_t *nics, const json_t *addresses);
void check_rdma(json_t *findings, json_t *facts, json_t *nics, const json_t *notes);

/* ---- links.c ---- */

/* One direction of the link between two ranks. */
struct measurement {
    int32_t from, to; /* ranks; both are 0 in an unused entry */
    double latency;   /* seconds */
    double bandwidth; /* bytes a second */
};

/* Both ranks of a communicator of two call this. Rank 0 gets the measurement. */
tutti_status ping_pong(tutti_comm *pair, struct measurement *measurement);

/* A collective. Rank 0 passes each rank's host name, and gets the findings and the slowest link's bandwidth. */
tutti_status check_links(json_t *findings, const json_t *facts, const char *const *host_names, tutti_comm *world,
                         double *slowest);

/* ---- transports.c ---- */

/* A collective. Rank 0 passes each rank's host name, and gets the findings. */
tutti_status check_transports(json_t *findings, const json_t *facts, const char *const *host_names, tutti_comm *world);

/* The main function of the processes that check_transports() starts, as `tutti doctor --probe TRANSPORT`. */
int probe_main(const char *transport);

/* ---- bus.c ---- */

/* A collective. Each node leader gets `findings` about its NICs, and rank 0 gets those about the whole job in
 * `job_findings`. */
tutti_status check_bus_bandwidth(json_t *findings, json_t *job_findings, json_t *nics, double slowest,
                                 tutti_comm *world);

#endif
