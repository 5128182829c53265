/* Maps an algorithm onto a team's hosts: flat over all ranks, or hierarchical, where node leaders run it between two
 * phases in shared memory. */
#ifndef COLL_PLAN_LAYOUT_H
#define COLL_PLAN_LAYOUT_H

#include "coll/plan/cost.h"

struct host {
    const uint32_t *switches;
    int *ranks, count;
};

struct layout {
    struct placement placement;
    struct host *hosts;     /* those under one switch adjoin */
    int local, local_count; /* this rank's number on its host, and how many are there */
    const int *local_ranks;
};

bool layout_init(struct layout *layout, const struct team *team);
void layout_free(struct layout *layout);

/* Builds this rank's plan for even or odd segments. False if memory ran out. */
bool layout_plan(struct plan *plan, const struct layout *layout, const struct team *team, const struct choice *choice,
                 const struct call *call, bool in_place, int odd);

#endif
