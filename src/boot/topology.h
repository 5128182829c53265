/* This host's hardware, as hwloc sees it. */
#ifndef BOOT_TOPOLOGY_H
#define BOOT_TOPOLOGY_H

#include <hwloc.h>

/* NULL if that fails. The caller destroys it. */
hwloc_topology_t topology_load(void);

#endif
