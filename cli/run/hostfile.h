/* The list of hosts, from hostfiles and flags. */
#ifndef TUTTI_HOSTFILE_H
#define TUTTI_HOSTFILE_H

#include "run.h"

enum key { SLOTS, MAX_SLOTS, USER, PORT, IFHN, BINDING, KEY_COUNT };

struct host {
    const char *name;
    int slots, max_slots; /* max_slots is 0 for no limit */
    const char *values[KEY_COUNT];
};

struct host_line {
    int host, slots;
};

/* Each host once, and each line that named one. */
struct hosts {
    const struct host *items;
    int count;
    const struct host_line *lines;
    int line_count;
};

/* These add to the list, and exit on a mistake. */
void hostfile_read(const char *path);
void hostfile_read_list(const char *flag, const char *list); /* with commas for newlines */
int hostfile_index(const char *place, const char *name);     /* a new host gets no slots; `place` is for messages */

void hostfile_set_slots(int slots); /* of every host */
int hostfile_slots(void);           /* in all */
struct hosts hostfile_hosts(void);
bool hostfile_is_this_host(const struct host *host);

#endif
