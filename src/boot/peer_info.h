/* What a process tells its peers about itself, and what it knows of its machine. */
#ifndef BOOT_PEER_INFO_H
#define BOOT_PEER_INFO_H

#include "boot/address.h"

enum { CPU_MASK_WORDS = 8, SWITCH_PATH_LEVELS = 3 };

/* Sent to peers as it is. */
struct peer_info {
    uint64_t process;              /* a random id, never 0; also names the process's Unix socket */
    uint64_t machine;              /* the same for all processes under one kernel */
    uint64_t shm_domain;           /* processes share memory only if this is equal, and not 0 */
    uint64_t cpus[CPU_MASK_WORDS]; /* the affinity mask, folded into this many bits */
    uint32_t switches[SWITCH_PATH_LEVELS];
    int32_t pid;
    struct addresses addresses; /* the port is 0 if it does not listen */
    struct nic_rates rates;
    char host[48];
    uint32_t core_cache_bytes; /* as in struct machine */
    uint32_t numa_node;        /* the first that the process may run on */
    uint64_t pid_namespace;
};

/* Fills in engine->machine and *engine->self, apart from its port. */
tutti_status peer_info_init(struct engine *engine);

/* Makes peer info from the network safe to use. False if it is malformed. */
bool peer_info_validate(struct peer_info *info);

uint64_t random_word(void);
uint64_t machine_id(void);
uint64_t pid_namespace_id(void);

void machine_describe(fact_visitor *visit, void *context);

#endif
