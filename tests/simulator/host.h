/* The simulated hosts. Host 3 is named h3, and has one interface, at 10.0.0.4. */
#ifndef HOST_H
#define HOST_H

#include "base/base.h"

#include <sys/types.h>

/* Picks their clocks, ports and kernels. */
void hosts_init(int count);

uint32_t host_ip(int host);

/* The host that `ip` leads to from `own_host`. */
int host_at(uint32_t ip, int own_host);

uint16_t host_take_port(int host);

/* Whether it has TCP_RTO_MAX_MS. */
bool host_has_new_kernel(int host);

/* The one user of all hosts. */
uid_t host_user(void);

#endif
