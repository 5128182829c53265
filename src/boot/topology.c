#include "boot/topology.h"

#include "base/base.h"

hwloc_topology_t topology_load(void)
{
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology) != 0)
        return NULL;
    hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    if (hwloc_topology_load(topology) == 0)
        return topology;
    hwloc_topology_destroy(topology);
    return NULL;
}

/* Where several NUMA nodes have the CPUs, the nearest counts. hwloc's own numbers differ between processes that are in
 * different cgroups, but an object's first CPU does not. */
static int find_instance(hwloc_topology_t topology, const char *level, hwloc_const_cpuset_t bound)
{
    hwloc_obj_type_t type;
    if (hwloc_type_sscanf(level, &type, NULL, 0) != 0 || hwloc_get_nbobjs_by_type(topology, type) <= 0)
        return TUTTI_NO_LEVEL;
    hwloc_obj_t found = NULL;
    for (hwloc_obj_t object = NULL; (object = hwloc_get_next_obj_by_type(topology, type, object));)
        if (hwloc_bitmap_isincluded(bound, object->cpuset) &&
            (!found || hwloc_bitmap_weight(object->cpuset) < hwloc_bitmap_weight(found->cpuset)))
            found = object;
    return found ? hwloc_bitmap_first(found->complete_cpuset) : TUTTI_NOT_BOUND;
}

tutti_status tutti_binding(int instances[TUTTI_LEVEL_COUNT])
{
#define LEVEL_NAME(level, name) name,
    static const char *const names[] = {TUTTI_LEVELS(LEVEL_NAME)};
    if (!instances)
        return fail(TUTTI_ERR_ARGUMENT, "instances is NULL");
    hwloc_topology_t topology = topology_load();
    if (!topology)
        return fail(TUTTI_ERR_SYSTEM, "hwloc cannot read this host's topology: %m");
    hwloc_cpuset_t bound = hwloc_bitmap_alloc();
    if (bound && hwloc_get_cpubind(topology, bound, HWLOC_CPUBIND_PROCESS) != 0)
        hwloc_bitmap_fill(bound);
    if (bound)
        hwloc_bitmap_and(bound, bound, hwloc_topology_get_topology_cpuset(topology));
    for (int level = 0; bound && level < TUTTI_LEVEL_COUNT; level++)
        instances[level] = find_instance(topology, names[level], bound);
    tutti_status status = bound ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "out of memory");
    hwloc_bitmap_free(bound);
    hwloc_topology_destroy(topology);
    return status;
}
