#include "link/net/environment.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SPARE_ENTRIES = 8 };

/* Replaces putenv(), which could free `environ` while another thread's getenv() reads it. */
static bool append_variable(char *assignment)
{
    static char **variables;
    static size_t room;
    size_t count = 0;
    while (environ && environ[count])
        count++;
    if (!variables || environ != variables || count == room) {
        if (!(variables = calloc((room = count + SPARE_ENTRIES) + 1, sizeof *variables)))
            return false;
        for (size_t i = 0; i < count; i++)
            variables[i] = environ[i];
    }
    /* Both stores pair with the dependent loads in getenv(). */
    __atomic_store_n(&variables[count], assignment, __ATOMIC_RELEASE);
    __atomic_store_n(&environ, variables, __ATOMIC_RELEASE);
    return true;
}

bool variable_set(struct variable *variable, int value)
{
    snprintf(variable->assignment, sizeof variable->assignment, "%s=%d", variable->name, value);
    variable->replaced = getenv(variable->name);
    variable->is_set = variable->replaced ? putenv(variable->assignment) == 0 : append_variable(variable->assignment);
    return variable->is_set;
}

bool variable_suggest(struct variable *variable, int value)
{
    return getenv(variable->name) || variable_set(variable, value);
}

/* Neither call reallocates `environ`. */
void variable_restore(struct variable *variable)
{
    if (variable->is_set && variable->replaced)
        setenv(variable->name, variable->replaced, true);
    else if (variable->is_set)
        unsetenv(variable->name);
    variable->is_set = false;
}
