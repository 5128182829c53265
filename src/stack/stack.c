/* Runs the reader program, after doing for it what only this process may do. */
#include "stack/stack.h"

#include "boot/process.h"
#include "stack/child.h"
#include "stack/proc.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A thread may go to sleep just as the reader looks for it running, or be blocked only now and then. */
enum { RUNS = 3 };
static const double first_patience = 0.002, later_patience = 0.03; /* seconds to wait for a thread to block */

static char reader_path[PATH_MAX];
static char library_variable[PATH_MAX]; /* a cluster's elfutils may be on LD_LIBRARY_PATH */

/* Later, the program may have changed its folder, or hold the loader's lock. */
static __attribute__((constructor)) void find_reader(void)
{
    Dl_info own;
    char library[PATH_MAX];
    const char *slash = dladdr(reader_path, &own) && realpath(own.dli_fname, library) ? strrchr(library, '/') : NULL;
    if (slash)
        text_append(reader_path, sizeof reader_path, "%.*s/tutti/tutti-stack", (int)(slash - library), library);
    const char *folders = secure_getenv("LD_LIBRARY_PATH");
    if (folders)
        text_append(library_variable, sizeof library_variable, "LD_LIBRARY_PATH=%s", folders);
}

/* strerror() may allocate, to translate. */
static const char *error_text(int error)
{
    switch (error) {
    case ETIME: return "reading it took too long";
    case ECHILD: return "tutti-stack has failed";
    case ENOENT: return "lib/tutti/tutti-stack is missing";
    case EPROTO: return "tutti-stack is of another version of Tutti";
    case EACCES:
    case EPERM:
    case ENOSYS: return "the process may not run tutti-stack";
    case EMFILE:
    case ENFILE: return "the process is out of descriptors";
    case EAGAIN: return "the limit on processes leaves no room for tutti-stack";
    case ENOMEM: return "there is no memory for tutti-stack";
    case ENOTSUP: return "/proc is missing, or is another container's";
    default: return "tutti-stack cannot start";
    }
}

/* ---- Requests ---- */

struct reader {
    struct child child;
    struct request *request;
};

static bool is_proc_ours(void)
{
    char pid[16] = "";
    return readlink("/proc/self", pid, sizeof pid - 1) > 0 && strtol(pid, NULL, 10) == syscall(SYS_getpid);
}

/* Gives 0 or an errno. Either way, reader_close() follows. */
static int reader_open(struct reader *reader)
{
    *reader = (struct reader){{reader_path, *library_variable ? library_variable : NULL, -1, -1}, MAP_FAILED};
    if (access(reader_path, X_OK) != 0)
        return errno;
    if (!is_proc_ours())
        return ENOTSUP;
    int file = reader->child.request = memfd_create("tutti-stack", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, sizeof *reader->request) != 0)
        return errno;
    reader->request = mmap(NULL, sizeof *reader->request, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (reader->request == MAP_FAILED)
        return errno;
    text_append(reader->request->version, sizeof reader->request->version, "%s", REQUEST_VERSION);
    return 0;
}

static int reader_run(struct reader *reader, double deadline)
{
    reader->child.timeout = deadline - clock_now();
    return reader->child.timeout > 0 ? child_run(&reader->child) : ETIME;
}

static void reader_close(struct reader *reader)
{
    if (reader->request != MAP_FAILED)
        munmap(reader->request, sizeof *reader->request);
    if (reader->child.request >= 0) /* not proc_close(): ThreadSanitizer has seen this one used */
        close(reader->child.request);
    proc_close(reader->child.memory);
}

/* ---- Stacks ---- */

static void take_snapshots(struct reader *reader, double deadline)
{
    struct request *request = reader->request;
    for (struct lookup *lookup = request->lookups; lookup < request->lookups + request->count; lookup++) {
        if (!lookup->thread || lookup->is_settled)
            continue;
        if (access(TEXT("/proc/%d/task/%d", request->process, lookup->thread), F_OK) != 0)
            lookup->thread = request->process;
        proc_take_snapshot(request->process, reader->child.memory, lookup, deadline);
    }
}

static bool is_settled(const struct request *request)
{
    for (int i = 0; i < request->count; i++)
        if (!request->lookups[i].is_settled)
            return false;
    return true;
}

static int look_up(struct reader *reader, double deadline)
{
    struct request *request = reader->request;
    int error = 0;
    for (int run = 0; run < RUNS && !error && !is_settled(request); run++) {
        double patience_end = clock_now() + (run ? later_patience : first_patience);
        take_snapshots(reader, patience_end < deadline ? patience_end : deadline);
        bool grants = request->needs_grant && request->process == getpid();
        if (grants)
            process_allow_children(true);
        error = reader_run(reader, deadline);
        if (grants)
            process_allow_children(false);
    }
    return error;
}

void stacks_read(pid_t process, struct stack *stacks, int count, bool may_stop, double timeout)
{
    assert(count >= 0 && count <= MAX_STACKS);
    double deadline = clock_now() + timeout;
    for (int i = 0; i < count; i++)
        stacks[i] = (struct stack){.key = stacks[i].key};
    struct reader reader;
    int error = reader_open(&reader);
    if (!error) {
        struct request *request = reader.request;
        request->process = process;
        request->may_stop = may_stop;
        request->count = count;
        for (int i = 0; i < count; i++) {
            request->lookups[i].thread = stacks[i].key.thread;
            request->lookups[i].answers[0].key = stacks[i].key;
        }
        reader.child.memory = proc_open(TEXT("/proc/%d/mem", process));
        error = look_up(&reader, deadline);
        for (int i = 0; i < count; i++) /* pairs with the release in the reader's publish() */
            stacks[i] = request->lookups[i].answers[load_acquire(&request->lookups[i].current)];
    }
    for (struct stack *stack = stacks; stack < stacks + count; stack++)
        if (!stack->frame_count && !*stack->problem)
            text_append(stack->problem, sizeof stack->problem, "%s", error_text(error));
    reader_close(&reader);
}

void stacks_describe(fact_visitor *visit, void *context)
{
    struct reader reader;
    int error = reader_open(&reader);
    if (error || (error = reader_run(&reader, clock_now() + 10))) {
        visit(&(tutti_fact){"components", "stacks", "off", error_text(error)}, context);
    } else {
        const struct request *request = reader.request;
        visit(&(tutti_fact){"components", "stacks", "on", ""}, context);
        visit(&(tutti_fact){"components", "elfutils", request->has_elfutils ? "on" : "off", request->elfutils},
              context);
    }
    reader_close(&reader);
}
