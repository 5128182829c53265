/* Finds the cores that the job may use, and assigns them to ranks. */
#include "run.h"

#include <hwloc.h>
#include <hwloc/glibc-sched.h>

void cores_find(struct cores *cores)
{
    /* hwloc omits the cores that the cgroup forbids. hwloc_topology_restrict() also omits those outside the inherited
     * affinity. */
    hwloc_topology_t topology;
    hwloc_cpuset_t allowed = hwloc_bitmap_alloc();
    if (!allowed || hwloc_topology_init(&topology) != 0 || hwloc_topology_load(topology) != 0 ||
        hwloc_get_cpubind(topology, allowed, HWLOC_CPUBIND_THREAD) != 0 ||
        hwloc_topology_restrict(topology, allowed, 0) != 0)
        cli_fail("hwloc cannot find this host's cores (%m); use -n N --bind none");

    int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    cores->count = (int)hwloc_get_nbobjs_by_depth(topology, depth);
    cores->masks = cli_alloc((size_t)cores->count, sizeof *cores->masks);
    for (int i = 0; i < cores->count; i++)
        hwloc_cpuset_to_glibc_sched_affinity(topology, hwloc_get_obj_by_depth(topology, depth, (unsigned)i)->cpuset,
                                             cores->masks[i], sizeof *cores->masks);
    hwloc_bitmap_free(allowed);
    hwloc_topology_destroy(topology);
}

bool cores_place(const struct cores *cores, enum binding binding, int rank, int ranks, cpu_set_t *mask)
{
    /* Oversubscribed ranks wait by yielding, so all look busy and the kernel spreads them badly. Bind them if they
     * divide evenly among the cores. */
    if (binding == BIND_SHARE && ranks > cores->count)
        binding = ranks % cores->count ? BIND_NONE : BIND_CORE;
    if (binding == BIND_NONE)
        return false;
    int first = binding == BIND_CORE ? rank % cores->count : rank * cores->count / ranks;
    int end = binding == BIND_CORE ? first + 1 : (rank + 1) * cores->count / ranks;
    CPU_ZERO_S(sizeof *cores->masks, mask);
    for (int core = first; core < end; core++)
        CPU_OR_S(sizeof *cores->masks, mask, mask, cores->masks[core]);
    return true;
}
