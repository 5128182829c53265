/* The faults of a run. They are planned before it starts, and each strikes when its trigger comes. */
#ifndef FAULTS_H
#define FAULTS_H

#include "process.h"

/* The job's first processes must exist. `phases` has a bit for each that the job may go through. */
void faults_plan(int host_count, unsigned phases);

/* ---- For the simulated kernel ---- */

void faults_count_call(const struct proc *process);

/* Whether the current process is denied the resource. If so, errno is set. */
enum resource { RESOURCE_MEMORY, RESOURCE_DESCRIPTORS, RESOURCE_BUFFERS };
bool faults_deny(enum resource resource);

/* What becomes of a packet between two hosts, and how much longer than usual it takes. */
enum route_state { ROUTE_OPEN, ROUTE_SILENT, ROUTE_UNREACHABLE /* a router says so */ };
enum route_state faults_route(int from, int to);
double faults_delay(int from, int to);

/* ---- For the programs and the checks ---- */

/* How long the planned pauses, delays and cuts too short to count can hold up a job, all together. */
double faults_slack(void);

/* When the faults that have struck end. A cut that never heals is the new normal once it has begun. */
double faults_end(void);

/* Whether anything has struck that may cause an error: more than pauses, delays and short cuts. */
bool faults_have_harmed(void);

/* Whether the two hosts have been cut from each other, either way, recently and for long enough to count. */
bool faults_have_parted(int host, int other);

/* If just one cut has struck, and it divides all hosts in two, the set of those on the side of `host`. Otherwise 0. */
uint64_t faults_side_of(int host);

#endif
