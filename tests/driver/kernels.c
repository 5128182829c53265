/* The threads of the real kernels, on the processor. */
#include "device/reduce.h"
#include "driver.h"

#include <fenv.h>

#define KERNEL(type, ...)                                                                              \
    static void run_##type(const struct reduce_args *args, size_t first, size_t count, size_t threads) \
    {                                                                                                  \
        for (size_t thread = first; thread < first + count; thread++)                                  \
            reduce_thread(type, args, thread, threads);                                                \
    }
TUTTI_TYPES(KERNEL)

void kernel_run(tutti_type type, const struct reduce_args *args, size_t first, size_t count, size_t threads)
{
#define KERNEL_NAME(type, ...) run_##type,
    static void (*const kernels[])(const struct reduce_args *, size_t, size_t, size_t) = {TUTTI_TYPES(KERNEL_NAME)};
    fesetenv(FE_DFL_ENV); /* a device does not inherit the program's rounding */
    kernels[type](args, first, count, threads);
}
