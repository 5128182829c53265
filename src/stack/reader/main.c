/* tutti-stack: answers the request that stacks_read() has left in shared memory. It is killed at the deadline, so it
 * does what is quick for all stacks first, and publishes each improvement. Its exit status is 0 or an errno. */
#include "stack/reader/libdw.h"
#include "stack/reader/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

static struct request *request;
static bool has_memory;

static const char forbidden[] = "the kernel does not let its memory be read";

static struct stack *draft(struct lookup *lookup)
{
    int current = load_relaxed(&lookup->current);
    lookup->answers[!current] = (struct stack){.key = lookup->answers[current].key};
    return &lookup->answers[!current];
}

static void publish(struct lookup *lookup)
{
    store_release(&lookup->current, !load_relaxed(&lookup->current)); /* pairs with the acquire in stacks_read() */
}

static void publish_problem(struct lookup *lookup, const char *problem)
{
    struct stack *stack = draft(lookup);
    text_append(stack->problem, sizeof stack->problem, "%s", problem);
    publish(lookup);
}

/* Yama also refuses this file, and a seccomp filter or another tracer does not. */
static bool is_refused_by_yama(void)
{
    int file = open(TEXT("/proc/%d/syscall", request->process), O_RDONLY | O_CLOEXEC);
    bool is_refused = file >= 0 && read(file, &(char){0}, 1) < 0 && errno == EPERM;
    if (file >= 0)
        close(file);
    return is_refused;
}

/* The kernel then knows only Valgrind's own registers. */
static bool is_under_valgrind(void)
{
    for (size_t i = 0; i < target.module_count; i++)
        if (target.modules[i].is_executable && strstr(target.modules[i].path, "/valgrind/"))
            return true;
    return false;
}

/* Takes a snapshot of a thread of which /proc gave none. Returns why it could not, or NULL. */
static const char *capture(struct lookup *lookup)
{
    enum capture sampled = running_sample(lookup->thread, &lookup->snapshot);
    if (sampled == CAPTURED)
        return NULL;
    enum capture stopped = request->may_stop ? running_stop(lookup->thread, "R", &lookup->snapshot) : CAPTURE_MISSED;
    if (stopped == CAPTURED)
        return NULL;
    if (stopped == CAPTURE_REFUSED) {
        request->needs_grant |= is_refused_by_yama();
        return "it is running, and the kernel does not let it be stopped";
    }
    if (lookup->is_hidden)
        return "the kernel does not show where its threads are";
    return request->may_stop ? "it kept moving between its code and the kernel"
                             : "it is running, and would have to be stopped";
}

/* Of a blocked thread, /proc gives only two registers. One in an uninterruptible sleep would not stop. */
static void unwind_with_all_registers(struct lookup *lookup, struct backtrace *backtrace)
{
    enum capture stopped = running_stop(lookup->thread, "RST", &lookup->snapshot);
    if (stopped == CAPTURED) {
        unwind(&lookup->snapshot, backtrace);
    } else if (stopped == CAPTURE_REFUSED && is_refused_by_yama()) {
        request->needs_grant = true;
        lookup->is_settled = false;
    }
}

/* Answers a lookup, or leaves it a backtrace to symbolize. */
static void trace(struct lookup *lookup, struct backtrace *backtrace)
{
    struct stack *stack = draft(lookup);
    const char *problem = NULL;
    lookup->is_settled = true;
    if (!lookup->thread) {
        if (module_at(stack->key.site - 1))
            *backtrace = (struct backtrace){.count = 1, .addresses = {stack->key.site - 1}};
        else
            problem = "the code that made the call is not loaded";
    } else if (!has_memory) {
        problem = forbidden;
    } else if (python_read(lookup->thread, stack)) {
        publish(lookup);
    } else if (is_under_valgrind()) {
        problem = "it runs under Valgrind";
    } else if (!lookup->snapshot.registers.known && (problem = capture(lookup))) {
        lookup->is_settled = false;
    } else {
        unwind(&lookup->snapshot, backtrace);
        if (backtrace->lacks_register && request->may_stop)
            unwind_with_all_registers(lookup, backtrace);
    }
    if (problem)
        publish_problem(lookup, problem);
}

static void answer(void)
{
    static struct backtrace backtraces[MAX_STACKS];
    int error = target_open(request->process);
    for (int i = 0; error && i < request->count; i++) {
        request->lookups[i].is_settled = true;
        publish_problem(&request->lookups[i], error == ENOENT || error == ESRCH ? "its process has ended" : forbidden);
    }
    for (enum detail detail = SYMBOLS_ONLY; detail <= LIBRARY_LINES; detail++) {
        for (int i = 0; i < request->count; i++) {
            struct lookup *lookup = &request->lookups[i];
            if (detail == SYMBOLS_ONLY && !lookup->is_settled)
                trace(lookup, &backtraces[i]);
            if (backtraces[i].count) {
                symbolize(&backtraces[i], detail, draft(lookup));
                publish(lookup);
            }
        }
    }
}

static void describe(void)
{
    const char *problem = libdw_load();
    request->has_elfutils = !problem;
    text_append(request->elfutils, sizeof request->elfutils, "%s",
                problem ? TEXT("%s; without libdw, a native stack has one frame and no line", problem)
                        : libdw.dwfl_version(NULL));
}

int main(void)
{
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0); /* a fault here leaves no core file in the job's folder */
    has_memory = fcntl(MEMORY_DESCRIPTOR, F_GETFD) >= 0;
    request = mmap(NULL, sizeof *request, PROT_READ | PROT_WRITE, MAP_SHARED, REQUEST_DESCRIPTOR, 0);
    if (request == MAP_FAILED) {
        fputs("tutti-stack is run by Tutti's library. Try `tutti status --stacks`.\n", stderr);
        return ENOMEM;
    }
    if (strncmp(request->version, REQUEST_VERSION, sizeof request->version) != 0)
        return EPROTO;
    if (request->count)
        answer();
    else
        describe();
    return 0;
}
