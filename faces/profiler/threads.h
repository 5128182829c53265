/* Which thread an event has come from. */
#ifndef PROFILER_THREADS_H
#define PROFILER_THREADS_H

#include <stdbool.h>

/* Must come before thread_is_cudas(). It may load a library and allocate. */
void threads_find_cuda(void);

/* Whether CUDA's driver has called NCCL on this thread, as it does for the host functions of a graph. */
bool thread_is_cudas(void);

int thread_id(void);

#endif
