#include "diag/caller.h"

enum { MOST_FUNCTIONS = 4096 }; /* an MPI library has about 600 */

THREAD_LOCAL tutti_caller tutti_current_caller;

/* Whatever hands a caller to another thread also orders the write of its entry here before that thread's read. */
static const tutti_function *functions[MOST_FUNCTIONS];

tutti_caller tutti_function_register(const tutti_function *function)
{
    static _Atomic uint64_t registered;
    uint64_t index = registered++;
    if (index >= MOST_FUNCTIONS)
        return NO_CALLER;
    functions[index] = function;
    return INT64_MIN | (tutti_caller)index << CALLER_SITE_BITS;
}

const tutti_function *caller_function(tutti_caller caller)
{
    return caller < 0 ? functions[((uint64_t)caller >> CALLER_SITE_BITS) % MOST_FUNCTIONS] : NULL;
}
