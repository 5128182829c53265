/* The processors of this host that a job may use, and the ways in which users name them. */
#ifndef TUTTI_TOPOLOGY_H
#define TUTTI_TOPOLOGY_H

#include "placement.h"

/* A list of sets of processors, which owns them. */
struct sets {
    hwloc_cpuset_t *items;
    int count;
};

hwloc_cpuset_t sets_add(struct sets *sets); /* returns the new one, which is empty */
void sets_free(struct sets *sets);
hwloc_cpuset_t set_copy(hwloc_const_cpuset_t set);

/* What this process's cgroup and affinity allow. It is loaded on first use. */
hwloc_topology_t topology_get(void);
hwloc_const_cpuset_t topology_all(void);

/* The part in `within` of each object of `type` that has one. Exits if the host has no such objects. */
struct sets topology_objects(hwloc_obj_type_t type, hwloc_const_cpuset_t within);

/* These exit if the text is malformed, or names what is not there. */
struct sets topology_parse_cpus(const char *text, hwloc_obj_type_t cpu); /* "0,2-3": a set for each CPU */
struct sets topology_parse_processors(const char *text);                 /* "0+2,1-3x2", or NULL for each one */
hwloc_cpuset_t topology_parse_slot(const char *text, const struct policy *policy); /* a rank file's "1:0-2" */

/* Like "package 1, cores 4-5, processors 4-5,12-13". The caller frees it. */
char *topology_describe(hwloc_const_cpuset_t set);

#endif
