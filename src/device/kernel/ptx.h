/* All that the kernels ask of the machine. The tests' stand-in has its own version of this file, and runs the rest of
 * the folder unchanged.
 *
 * Flags have system scope, since peers and the host poll them. A block's barrier is part of PTX's causality order, so
 * one thread's release covers what the whole block did before the barrier, and its acquire what the block does after.
 */
#ifndef DEVICE_KERNEL_PTX_H
#define DEVICE_KERNEL_PTX_H

#include "device/kernel/args.h"
#include "kernel/types.h"

#define FUNCTION static __device__
#define NOT_INLINED static __device__ __noinline__
#define UNROLLED_FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

#define LOAD(type, address) (*(const type *)(address))
#define STORE(type, address, value) (*(type *)(address) = (value))

#define THREAD ((int)threadIdx.x)
#define THREADS BLOCK_THREADS
#define WARP_THREADS 32
#define BLOCK ((int)blockIdx.x)
#define BLOCKS ((int)gridDim.x)

#define block_sync() __syncthreads()
#define block_all(condition) __syncthreads_and(condition)
#define fence_system() __threadfence_system()
#define spin_pause() __nanosleep(20)

INLINE uint64_t flag_load_relaxed(const flag *word)
{
    uint64_t value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

INLINE uint64_t flag_load_acquire(const flag *word)
{
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

INLINE void flag_store_relaxed(flag *word, uint64_t value)
{
    asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

INLINE void flag_store_release(flag *word, uint64_t value)
{
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

/* Acquires and releases. Only for the device's own memory: PCIe need not carry atomic operations. */
INLINE uint64_t flag_fetch_add(flag *word, uint64_t value)
{
    uint64_t old;
    asm volatile("atom.acq_rel.sys.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(word), "l"(value) : "memory");
    return old;
}

#endif
