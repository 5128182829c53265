/* The algorithms. Each is a pure function from a group of ranks to one member's steps. */
#ifndef COLL_PLAN_ALGORITHMS_H
#define COLL_PLAN_ALGORITHMS_H

#include "coll/plan/plan.h"

struct host {
    const uint32_t *switches;
    int *ranks, count;
};

struct member {
    int rank;
    struct span slice; /* the blocks that it owns */
    const uint32_t *switches;
};

/* The ranks that run an algorithm. A builder may change any field. */
struct group {
    struct writer *writer;
    const struct call *call;
    enum call_kind kind; /* the problem's */
    struct member *members;
    int size, me; /* a root is member 0, except under TRAIT_BY_RANK */
    bool is_team; /* all ranks are members */
    struct span whole;
    buffer in, out; /* in a reduction, `in` is a partial result, and is free to overwrite unless it is INPUT */
    int *temp;      /* room for an int for each member, and one for each block */

    /* For TRAIT_AGGREGATES. */
    const struct host *hosts, *own_host;
    int host_count, leaders;
};

typedef void algorithm_builder(struct group *group);

algorithm_builder build_ring, build_nhr, build_halving_doubling, build_bruck, build_recursive_doubling;
algorithm_builder build_tree, build_second_tree, build_binomial, build_ordered_binomial, build_pipeline;
algorithm_builder build_mesh, build_mesh_then_ring, build_one_shot_mesh, build_doubling_scan, build_pipeline_scan;
algorithm_builder build_pairwise, build_bruck_alltoall, build_aggregated, build_sparse;

/* How many switches, from the top, two hosts have in common. */
static inline int switches_shared(const uint32_t *a, const uint32_t *b)
{
    int level = 0;
    while (level < SWITCH_LEVELS && a[level] == b[level])
        level++;
    return level;
}

#endif
