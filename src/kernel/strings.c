/* Decides whether to copy with the string instruction. */
#include "kernel/kernel.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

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
