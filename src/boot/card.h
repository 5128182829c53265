/* What a process tells its peers about itself, and what it knows of its machine. */
#ifndef BOOT_CARD_H
#define BOOT_CARD_H

#include "boot/address.h"

enum { CARD_CPU_WORDS = 8, CARD_SWITCHES = 3 };

/* It travels as it is. */
struct card {
    uint64_t process;              /* random and never 0; also the name of its local socket */
    uint64_t machine;              /* the same for all processes under one kernel */
    uint64_t realm;                /* processes share memory only if this is the same, and not 0 */
    uint64_t cpus[CARD_CPU_WORDS]; /* those it may run on, folded into this many bits */
    uint32_t switches[CARD_SWITCHES];
    int32_t pid;
    struct addresses addresses; /* the port is 0 if it does not listen */
    char host[52];
};

extern struct card own_card;

struct machine {
    size_t core_cache_bytes;   /* the largest cache that a core has to itself */
    size_t shared_cache_bytes; /* the last level */
    double cpu_quota;          /* cores' worth of time that the cgroup allows; infinity if it sets no limit */
    unsigned numa_node;        /* the first that this process may run on */
};

extern struct machine own_machine;

/* Fills in the two above, apart from the port. */
tutti_status card_open(void);

/* Makes a card that came off the wire safe to use, or tells that it is not one. */
bool card_accept(struct card *card);

uint64_t random_word(void);

/* Reads the first line of a file, or gives "". */
const char *read_line(const char *folder, const char *name, char *line, int capacity);

void machine_describe(void (*visit)(const tutti_fact *fact, void *context), void *context);

#endif
