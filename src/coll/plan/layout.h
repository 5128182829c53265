/* Maps an algorithm onto a team's hosts: flat over all ranks, or hierarchical, where node leaders run it between two
 * phases in shared memory. */
#ifndef COLL_PLAN_LAYOUT_H
#define COLL_PLAN_LAYOUT_H

#include "coll/plan/cost.h"

struct layout {
    struct placement placement;
    struct host *hosts;     /* those under one switch adjoin */
    int local, local_count; /* this rank's number on its host, and how many are there */
    const int *local_ranks;
};

bool layout_init(struct layout *layout, const struct team *team);
void layout_free(struct layout *layout);

/* The ranks that have this one's number on their hosts, as a team with one rank a host. They run the network phase of a
 * call whose phases inside each host are done by its GPUs. */
struct leaders {
    struct team team; /* only what a layout needs */
    struct layout layout;
    int *ranks; /* in the whole team */
    struct team_member members[];
};

struct leaders *leaders_create(const struct layout *layout, const struct team *team); /* NULL if memory ran out */
void leaders_destroy(struct leaders *leaders);

/* Builds this rank's plan for even or odd segments; with choice->short_bytes, for the first or the others. False if
 * memory ran out. */
bool layout_plan(struct plan *plan, const struct layout *layout, const struct team *team, const struct choice *choice,
                 const struct call *call, bool in_place, int which);

#endif
