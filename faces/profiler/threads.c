#include "threads.h"

#include <execinfo.h>
#include <link.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_FRAMES = 16 }; /* the driver is only a few frames above a callback */

static _Atomic uintptr_t driver_start, driver_end;

static _Thread_local struct {
    int id;
    enum { OWNER_UNKNOWN, OWNER_PROGRAM, OWNER_CUDA } owner;
} this_thread;

static int find_driver(struct dl_phdr_info *library, size_t bytes, void *unused)
{
    const char *slash = strrchr(library->dlpi_name, '/');
    if (strncmp(slash ? slash + 1 : library->dlpi_name, "libcuda.so", strlen("libcuda.so")) != 0)
        return 0;
    for (const ElfW(Phdr) *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++)
        if (segment->p_type == PT_LOAD) /* they are in ascending order */
            driver_end = library->dlpi_addr + segment->p_vaddr + segment->p_memsz;
    driver_start = library->dlpi_addr;
    return 1;
}

void threads_find_cuda(void)
{
    void *frame;
    backtrace(&frame, 1); /* its first call loads the unwinder */
    if (!driver_start)
        dl_iterate_phdr(find_driver, NULL);
}

/* Only a thread's first event walks its stack. */
bool thread_is_cudas(void)
{
    if (this_thread.owner == OWNER_UNKNOWN) {
        void *frames[MAX_FRAMES];
        this_thread.owner = OWNER_PROGRAM;
        for (int i = driver_start ? backtrace(frames, MAX_FRAMES) : 0; i-- > 0;)
            if ((uintptr_t)frames[i] >= driver_start && (uintptr_t)frames[i] < driver_end)
                this_thread.owner = OWNER_CUDA;
    }
    return this_thread.owner == OWNER_CUDA;
}

int thread_id(void)
{
    if (!this_thread.id)
        this_thread.id = (int)syscall(SYS_gettid);
    return this_thread.id;
}
