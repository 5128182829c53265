/* The ports that a fabric may be opened on, as the kernel lists them. No library is loaded to find them. */
#ifndef BOOT_ADAPTER_H
#define BOOT_ADAPTER_H

#include "boot/address.h"

enum { ADAPTERS_MAX = 8, ADAPTER_NAME_BYTES = 32 };

struct adapter {
    char name[ADAPTER_NAME_BYTES];   /* like "mlx5_0:1", or "eth0" */
    char device[ADAPTER_NAME_BYTES]; /* the same without the port */
    bool is_rdma;
    bool is_distant;    /* from the cores that this process may run on */
    int gid_index;      /* -1 if it is not set */
    struct in6_addr ip; /* to send from; all zero if any will do */
};

/* Fills in the RDMA ports that are active and that the settings allow, nearest first, and returns how many. If none,
 * the last error says why. */
int adapters_find(const struct settings *settings, struct adapter adapters[ADAPTERS_MAX]);

/* The same for the ordinary interfaces, on which a library imitates a fabric. There is always one. */
int adapters_from_interfaces(const struct settings *settings, struct adapter adapters[ADAPTERS_MAX]);

void adapters_describe(const struct settings *settings, fact_visitor *visit, void *context);

#endif
