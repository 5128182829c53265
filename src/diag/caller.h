/* Callers: which function the program has called, and from where. tutti.h has the form of the word. */
#ifndef DIAG_CALLER_H
#define DIAG_CALLER_H

#include "base/base.h"

enum { NO_CALLER = 0, CALLER_SITE_BITS = 48 };

/* Only for a function of tutti.h, or one that is always inlined into those: it may take the return address. */
static ALWAYS_INLINE tutti_caller entry_caller(void)
{
    tutti_caller own = (intptr_t)__builtin_return_address(0);
    return tutti_current_caller ? tutti_current_caller : own;
}

static inline uint64_t caller_site(tutti_caller caller)
{
    return (uint64_t)caller & ((UINT64_C(1) << CALLER_SITE_BITS) - 1);
}

/* NULL if it names none. */
const tutti_function *caller_function(tutti_caller caller);

static inline const char *caller_name(tutti_caller caller, const char *otherwise)
{
    const tutti_function *function = caller_function(caller);
    return function ? function->name : otherwise;
}

#endif
