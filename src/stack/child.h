/* Running a program so that this process's own program cannot notice. */
#ifndef STACK_CHILD_H
#define STACK_CHILD_H

#include "stack/request.h"

struct child {
    const char *path;
    char *variable;      /* its whole environment: one "NAME=VALUE", or NULL */
    int request, memory; /* its only descriptors, by the numbers in request.h; `memory` may be -1 */
    double timeout;      /* it is killed then, or when the calling thread ends */
};

/* Waits for its end. Gives 0 if it has succeeded; ETIME; ECHILD for another failure; or why it could not start. */
int child_run(const struct child *child);

#endif
