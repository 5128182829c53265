/* Finds the kernel sets that this processor runs. */
#include "kernel/kernel.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

extern const struct kernel_set kernel_avx512, kernel_avx2, kernel_neon, kernel_plain;
const struct kernel_set *kernels;
bool kernel_copies_strings;

#ifdef __x86_64__
static __attribute__((constructor)) void choose_copy(void)
{
    enum { ZEN_5_FAMILY = 0x1a };
    unsigned eax = 0, ebx, ecx, edx;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    __builtin_cpu_init();
    kernel_copies_strings = __builtin_cpu_is("amd") && (eax >> 8 & 0xf) + (eax >> 20 & 0xff) >= ZEN_5_FAMILY;
}
#endif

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
