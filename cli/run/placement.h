/* Where ranks run. As in Open MPI, mapping gives each host, and each object in it, a number of ranks; ranking numbers
 * them; and binding gives each its CPUs. Hydra's flags are other spellings of the same policy. */
#ifndef TUTTI_PLACEMENT_H
#define TUTTI_PLACEMENT_H

#include "cli.h"

#include <hwloc.h>
#include <sched.h>

/* ---- policy.c: what the user asks for ---- */

struct level {
    hwloc_obj_type_t type;
    int count; /* neighbouring objects that count as one, as in core:2; 0 if no level is given */
};

/* How ranks take turns among the hosts. */
enum order {
    ORDER_DEFAULT,
    ORDER_SLOT,     /* a host at a time */
    ORDER_NODE,     /* a rank at a time */
    ORDER_SPAN,     /* a rank for each object of the mapping at a time */
    ORDER_SEQUENCE, /* a rank for each line of the hostfile */
};

enum binding {
    BIND_DEFAULT, /* to the mapping's object, or else to an even share of the cores */
    BIND_NONE,
    BIND_LEVEL,
    BIND_CPU_SET,    /* to all of `cpu_set` */
    BIND_ORDERED,    /* to one CPU of `cpu_set` each */
    BIND_PROCESSORS, /* to `processors` */
};

enum oversubscription { OVERSUBSCRIBE_UNSET, OVERSUBSCRIBE_YES, OVERSUBSCRIBE_NO };

/* All zeros is the default. A "CPU" is a core, or a hardware thread if `counts_threads`. */
struct policy {
    enum order map_order, rank_order;
    struct level map, rank, bind;
    int per_object; /* ppr: the ranks of each object of `map`, or 0 */
    bool fills;     /* ranks are numbered object by object */
    enum binding binding;
    int cpus_per_rank; /* or 0 */
    bool counts_threads, skips_this_host, uses_rankfile;
    bool slots_are_physical; /* a rank file has the kernel's numbers */
    enum oversubscription oversubscription;
    const char *cpu_set;    /* ranges of CPUs, or NULL */
    const char *processors; /* Hydra's list after "user:", or NULL for each in turn */
    const char *file;       /* the rank file, or the hostfile of ORDER_SEQUENCE; or NULL */
    const char *memory;     /* Hydra's -membind, or NULL */
    struct cli_words slots; /* from a rank file, for each rank of the job */
};

/* These exit on a mistake. */
void policy_parse_mapping(struct policy *policy, const char *text);
void policy_parse_ranking(struct policy *policy, const char *text);
void policy_parse_binding(struct policy *policy, const char *text);

/* Reads "3" or "3-5" at *text, and moves past it. Returns false if there is neither. */
bool policy_read_range(const char **text, int *first, int *last);

/* ---- deal.c ---- */

struct bin {
    int slots;
    int limit; /* 0 for none */
    int used;
};

/* Gives ranks to the bins in turn, `turn` at a time, and passes over a bin whose slots are used. Once all are, each has
 * as many again, up to its limit. Sets bin_of[0] to bin_of[ranks - 1]. The limits must leave room. */
void deal(struct bin *bins, int bin_count, int turn, int ranks, int *bin_of);

/* ---- plan.c: the CPUs of one host's ranks. Only those in this process's cgroup and affinity count ---- */

enum { PLAN_MASK_SETS = 8 }; /* Linux allows 8,192 processors, and a cpu_set_t holds 1,024 */

struct plan {
    int ranks;
    hwloc_cpuset_t *cpus; /* for each local rank; NULL for one that is not bound */
    bool is_overloaded;   /* ranks that asked for several CPUs share them, and the user has not allowed that */
};

int plan_count_objects(const struct policy *policy); /* of the mapping */
int plan_count_slots(const struct policy *policy);   /* the ranks that fit without sharing a CPU */

/* Plans a host that has `ranks`. With a rank file, `slots` has each one's, or NULL for a rank that is left out. Exits
 * if the host lacks what the policy names. */
void plan_make(struct plan *plan, const struct policy *policy, int ranks, char *const *slots);

void plan_warn(const struct plan *plan); /* if it is overloaded */

/* Fills in PLAN_MASK_SETS sets, or returns false if the rank is not bound. */
bool plan_mask(const struct plan *plan, int local_rank, cpu_set_t *mask);

/* Like "rank 3 on a: package 1, cores 4-5, processors 4-5,12-13". The caller frees it. */
char *plan_describe(const struct plan *plan, int local_rank, int number);

/* Sets the memory policy of this thread, which its children inherit. */
void plan_bind_memory(const struct policy *policy);

#endif
