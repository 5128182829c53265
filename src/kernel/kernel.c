/* Finds the kernel sets that this processor runs. */
#include "kernel/kernel.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

extern const struct kernel_set kernel_avx512, kernel_avx2, kernel_neon, kernel_plain;
const struct kernel_set *kernels;

const struct kernel_set *kernel_set_at(int index)
{
#ifdef __x86_64__
    /* The builtins also check that the operating system saves the registers. Clang 14's does not know F16C. */
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && index-- == 0)
        return &kernel_avx512;
    unsigned eax, ebx, ecx, edx;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C) && index-- == 0)
        return &kernel_avx2;
#else
    if (index-- == 0)
        return &kernel_neon;
#endif
    return index == 0 ? &kernel_plain : NULL;
}
