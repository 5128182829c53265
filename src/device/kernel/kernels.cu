/* The kernels' entry points. Their bodies are plain C. */
#include "device/kernel/ptx.h"

#include "device/kernel/lanes.h"

template <size_t BYTES> struct arguments {
    uint64_t words[BYTES / sizeof(uint64_t)];
};

#define KERNEL(name, type) \
    extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) name(const __grid_constant__ type args)

KERNEL(run_short, arguments<SHORT_ARGS_BYTES>)
{
    __shared__ block_memory shared;
    run_lanes((const launch_args *)&args, &shared);
}

KERNEL(run_long, arguments<LONG_ARGS_BYTES>)
{
    __shared__ block_memory shared;
    run_lanes((const launch_args *)&args, &shared);
}

KERNEL(run_allreduce, allreduce_args)
{
    allreduce_in_one_launch(&args);
}
