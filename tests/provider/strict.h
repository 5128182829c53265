/* What the stand-in libfabric tells a test, which finds it with dlsym(). */
#ifndef STRICT_H
#define STRICT_H

#include <stdbool.h>

/* How many registrations let a peer read this byte: now, or at any time so far. */
int strict_count_readable(const void *address, bool is_now);

#endif
