/* The NICs that libfabric or UCX may use, as sysfs lists them. No library is loaded to find them. */
#ifndef BOOT_ADAPTER_H
#define BOOT_ADAPTER_H

#include "boot/address.h"

enum { ADAPTERS_MAX = 8, ADAPTER_NAME_BYTES = 32 };

struct adapter {
    char name[ADAPTER_NAME_BYTES];   /* like "mlx5_0:1", or "eth0" */
    char device[ADAPTER_NAME_BYTES]; /* `name` without the port */
    bool is_rdma;
    bool is_distant;    /* see device_is_distant() */
    int gid_index;      /* -1 if it is not set */
    struct in6_addr ip; /* the source address; all zero if any will do */
};

/* Fills in the usable RDMA ports, nearest first, and returns how many. With none, the last error says why. */
int adapters_find(const struct settings *settings, struct adapter adapters[ADAPTERS_MAX]);

/* Fills in the IP interfaces instead, on which a library emulates RDMA. Returns at least 1. */
int adapters_from_interfaces(const struct settings *settings, struct adapter adapters[ADAPTERS_MAX]);

void adapters_describe(const struct settings *settings, fact_visitor *visit, void *context);

#endif
