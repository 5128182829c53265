/* Coroutines that pass for threads: each has its own stack, errno and thread-local variables. */
#ifndef COROUTINE_H
#define COROUTINE_H

#include "base/base.h"

#include <setjmp.h>

struct coroutine {
    void (*run)(void); /* must not return */
    char *stack;       /* NULL until the first resume */
    jmp_buf registers;
    int saved_errno;
    char locals[256];
};

/* Notes the thread-local variables as they are now, for each new coroutine to start with. */
void coroutines_init(void);

/* The first runs a coroutine until that calls the second. Coroutines do not nest. */
void coroutine_resume(struct coroutine *coroutine);
void coroutine_suspend(struct coroutine *coroutine);

#endif
