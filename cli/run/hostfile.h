/* The hosts that a hostfile names. */
#ifndef TUTTI_HOSTFILE_H
#define TUTTI_HOSTFILE_H

#include "run.h"

enum key { SLOTS, MAX_SLOTS, USER, PORT, IFHN, BINDING, KEY_COUNT };

struct host {
    const char *name;
    int slots, max_slots; /* max_slots is 0 for no limit */
    const char *values[KEY_COUNT];
};

struct hosts {
    const struct host *first, *end;
};

/* Exits on a mistake. It reads the file only once, since that may be a pipe. */
struct hosts hostfile_read(const struct options *options);

#endif
