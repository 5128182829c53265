/* The reduce kernel, once for each type so that each gets only the registers that it needs. */
#include "device/reduce.h"

#define KERNEL(type, name, bytes)                                                   \
    extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)                     \
        reduce_##type(const __grid_constant__ reduce_args args)                     \
    {                                                                               \
        reduce_thread(type, &args, (size_t)blockIdx.x *BLOCK_THREADS + threadIdx.x, \
                      (size_t)gridDim.x * BLOCK_THREADS);                           \
    }

TUTTI_TYPES(KERNEL)
