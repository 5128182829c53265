#include "stack/proc.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { STATUS_BYTES = 16384, SYSCALL_BYTES = 256 };

int proc_open(const char *path)
{
    return (int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
}

void proc_close(int descriptor)
{
    if (descriptor >= 0)
        syscall(SYS_close, descriptor);
}

/* The kernel makes the text anew for each read from its start. */
static char *read_text(int descriptor, char *text, size_t capacity)
{
    long length = syscall(SYS_pread64, descriptor, text, capacity - 1, 0L);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

static long number_after(const char *text, const char *label)
{
    const char *found = strstr(text, label);
    return found ? strtol(found + strlen(label), NULL, 10) : -1;
}

long proc_status_number(int status, const char *label)
{
    char text[STATUS_BYTES];
    return number_after(read_text(status, text, sizeof text), label);
}

static long count_switches(int status)
{
    char text[STATUS_BYTES];
    read_text(status, text, sizeof text);
    return number_after(text, "\nvoluntary_ctxt_switches:") + number_after(text, "\nnonvoluntary_ctxt_switches:");
}

/* The `syscall` file says "running", or ends in the stack pointer and the program counter. A thread that is blocked
 * both before and after the copy, with no context switch in between, has not run. */
static void try_snapshot(int position, int status, int memory, struct lookup *lookup)
{
    struct snapshot *snapshot = &lookup->snapshot;
    char before[SYSCALL_BYTES], after[SYSCALL_BYTES];
    long switches = count_switches(status);
    const char *pc = strrchr(read_text(position, before, sizeof before), ' ');
    const char *sp = pc ? memrchr(before, ' ', (size_t)(pc - before)) : NULL;
    lookup->is_running = *before;
    lookup->is_hidden = !*before;
    if (!sp)
        return;
    struct registers registers = {.pc = strtoull(pc, NULL, 16)};
    register_set(&registers, STACK_POINTER, strtoull(sp, NULL, 16));
    long length =
        syscall(SYS_pread64, memory, snapshot->memory, sizeof snapshot->memory, registers.values[STACK_POINTER]);
    if (strcmp(before, read_text(position, after, sizeof after)) != 0 || count_switches(status) != switches)
        return;
    snapshot->registers = registers;
    snapshot->length = length > 0 ? (size_t)length : 0;
    lookup->is_running = false;
}

void proc_take_snapshot(pid_t process, int memory, struct lookup *lookup, double deadline)
{
    int position = proc_open(TEXT("/proc/%d/task/%d/syscall", process, lookup->thread));
    int status = proc_open(TEXT("/proc/%d/task/%d/status", process, lookup->thread));
    try_snapshot(position, status, memory, lookup);
    while (lookup->is_running && clock_now() < deadline) {
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
        try_snapshot(position, status, memory, lookup);
    }
    proc_close(position);
    proc_close(status);
}
