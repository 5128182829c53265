/* Environment variables that are set only while a library reads them, so that the program and its children keep their
 * own. Other threads may call getenv() meanwhile. Needs fabric_library_lock. */
#ifndef LINK_NET_ENVIRONMENT_H
#define LINK_NET_ENVIRONMENT_H

#include <stdbool.h>

/* It must be static: another thread's getenv() may still read `assignment` after it has been removed. */
struct variable {
    const char *name;
    char assignment[64];
    const char *replaced; /* the program's value, or NULL */
    bool is_set;
};

/* False if out of memory. variable_suggest() does nothing if the program has set the variable. */
bool variable_set(struct variable *variable, int value);
bool variable_suggest(struct variable *variable, int value);

void variable_restore(struct variable *variable);

#endif
