/* Snapshots of a thread that is running, of which /proc shows nothing. */
#include "stack/reader/reader.h"

#include <elf.h>
#include <errno.h>
#include <linux/perf_event.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

/* A sample has the registers that the mask names, in the order of asm/perf_regs.h. */
#ifdef __x86_64__
enum { SAMPLED_MASK = 0xff01ff, SAMPLED_COUNT = 17 }; /* ax, bx, cx, dx, si, di, bp, sp, ip, and r8 to r15 */

static void take_sampled(const uint64_t *sampled, struct registers *registers)
{
    static const int places[] = {0, 3, 2, 1, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16};
    for (int number = 0; number < (int)COUNT_OF(places); number++)
        register_set(registers, number, sampled[places[number]]);
    registers->pc = sampled[8];
}

static void take_traced(const struct user_regs_struct *r, struct registers *registers)
{
    take_sampled((const uint64_t[]){r->rax, r->rbx, r->rcx, r->rdx, r->rsi, r->rdi, r->rbp, r->rsp, r->rip, r->r8,
                                    r->r9, r->r10, r->r11, r->r12, r->r13, r->r14, r->r15},
                 registers);
}
#else
enum { SAMPLED_COUNT = 33 }; /* x0 to x30, sp and pc */
#define SAMPLED_MASK ((UINT64_C(1) << SAMPLED_COUNT) - 1)

static void take_sampled(const uint64_t *sampled, struct registers *registers)
{
    for (int number = 0; number < REGISTER_COUNT; number++)
        register_set(registers, number, sampled[number]);
    registers->pc = sampled[REGISTER_COUNT];
}

static void take_traced(const struct user_regs_struct *traced, struct registers *registers)
{
    uint64_t sampled[SAMPLED_COUNT]; /* it starts with the same */
    memcpy(sampled, traced, sizeof sampled);
    take_sampled(sampled, registers);
}
#endif

/* ---- By a timer's interrupt ---- */

struct sample {
    struct perf_event_header header;
    uint64_t abi;
    uint64_t registers[SAMPLED_COUNT];
    uint64_t stack_bytes;
    char stack[]; /* and then the number of its bytes that the kernel could copy */
};

static enum capture take_sample(const struct perf_event_mmap_page *ring, struct snapshot *snapshot)
{
    const struct sample *sample = (const void *)((const char *)ring + ring->data_offset);
    /* Pairs with the kernel's barrier between the sample and the head. */
    if (!__atomic_load_n(&ring->data_head, __ATOMIC_ACQUIRE) || sample->header.type != PERF_RECORD_SAMPLE ||
        sample->abi != PERF_SAMPLE_REGS_ABI_64 || !sample->stack_bytes)
        return CAPTURE_MISSED;
    take_sampled(sample->registers, &snapshot->registers);
    memcpy(&snapshot->length, sample->stack + sample->stack_bytes, sizeof snapshot->length);
    assert(snapshot->length <= sizeof snapshot->memory);
    memcpy(snapshot->memory, sample->stack, snapshot->length);
    return CAPTURED;
}

/* Without privilege, only a tick in user code gives a sample. The period is short, for a thread that is mostly in
 * system calls, and the event disables itself after one sample. */
enum capture running_sample(pid_t thread, struct snapshot *snapshot)
{
    enum { PERIOD_NS = 20000, WAIT_MS = 50, RING_BYTES = 1 << 17 };
    struct perf_event_attr event = {
        .type = PERF_TYPE_SOFTWARE,
        .size = sizeof event,
        .config = PERF_COUNT_SW_TASK_CLOCK,
        .sample_period = PERIOD_NS,
        .sample_type = PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
        .sample_regs_user = SAMPLED_MASK,
        .sample_stack_user = sizeof snapshot->memory,
        .disabled = 1,
        .exclude_kernel = 1,
        .exclude_hv = 1,
        .wakeup_events = 1,
    };
    int descriptor = (int)syscall(SYS_perf_event_open, &event, thread, -1, -1, PERF_FLAG_FD_CLOEXEC);
    if (descriptor < 0)
        return CAPTURE_REFUSED;
    size_t bytes = (size_t)getpagesize() + RING_BYTES;
    void *ring = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    enum capture result = CAPTURE_REFUSED;
    if (ring != MAP_FAILED && ioctl(descriptor, PERF_EVENT_IOC_REFRESH, 1) == 0) {
        poll(&(struct pollfd){descriptor, POLLIN}, 1, WAIT_MS);
        result = take_sample(ring, snapshot);
    }
    if (ring != MAP_FAILED)
        munmap(ring, bytes);
    close(descriptor);
    return result;
}

/* ---- By a stop ---- */

static bool has_state(pid_t thread, const char *states)
{
    char line[512] = ""; /* "TID (NAME) STATE ..." */
    FILE *file = fopen(TEXT("/proc/%d/task/%d/stat", target.process, thread), "re");
    const char *name_end = file && fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    if (file)
        fclose(file);
    return name_end && name_end[1] && name_end[2] && strchr(states, name_end[2]);
}

/* PTRACE_SEIZE sends no signal. If the reader is killed meanwhile, the kernel lets the thread go on. */
enum capture running_stop(pid_t thread, const char *states, struct snapshot *snapshot)
{
    if (!has_state(thread, states))
        return CAPTURE_MISSED;
    if (ptrace(PTRACE_SEIZE, thread, NULL, NULL) != 0)
        return errno == ESRCH ? CAPTURE_MISSED : CAPTURE_REFUSED;
    int status = 0;
    struct user_regs_struct traced;
    bool is_stopped = ptrace(PTRACE_INTERRUPT, thread, NULL, NULL) == 0 && waitpid(thread, &status, __WALL) == thread &&
                      ptrace(PTRACE_GETREGSET, thread, (long)NT_PRSTATUS, &(struct iovec){&traced, sizeof traced}) == 0;
    if (is_stopped) {
        take_traced(&traced, &snapshot->registers);
        off_t top = (off_t)snapshot->registers.values[STACK_POINTER];
        ssize_t length = pread(MEMORY_DESCRIPTOR, snapshot->memory, sizeof snapshot->memory, top);
        snapshot->length = length > 0 ? (size_t)length : 0;
    }
    /* A signal may have stopped it first, and must still reach it. */
    long pending = WIFSTOPPED(status) && status >> 16 == 0 ? WSTOPSIG(status) : 0;
    ptrace(PTRACE_DETACH, thread, NULL, pending);
    return is_stopped ? CAPTURED : CAPTURE_MISSED;
}
