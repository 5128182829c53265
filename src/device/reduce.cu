/* The reduce kernel, once for each type so that each gets only the registers that it needs. */
#include "device/reduce.h"

#define KERNEL(type, name, bytes)                                                                                   \
    extern "C" __global__ void __launch_bounds__(JOB_THREADS) reduce_##type(const __grid_constant__ device_job job) \
    {                                                                                                               \
        reduce_thread(type, &job, (size_t)blockIdx.x *JOB_THREADS + threadIdx.x, (size_t)gridDim.x * JOB_THREADS);  \
    }

TUTTI_TYPES(KERNEL)
