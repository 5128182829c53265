/* Where a thread is in its program: functions, files and lines, and never values. A child process does the reading, so
 * neither a lock that the thread holds nor a fault in the reader can harm the program. */
#ifndef STACK_STACK_H
#define STACK_STACK_H

#include "base/base.h"

#include <sys/types.h>

enum { MAX_STACK_FRAMES = 64, MAX_STACKS = 16 };

enum frame_owner {
    FRAME_PROGRAM,
    FRAME_LIBRARY,       /* installed code: the system's libraries, Python's modules, and site-packages */
    FRAME_COMMUNICATION, /* Tutti and its faces, NCCL, mpi4py, or torch.distributed's calls */
    FRAME_RUNTIME,       /* the native libraries and headers of a language or a driver, such as libc */
};

struct stack_frame {
    char function[104]; /* demangled; or like "0x1a2b", the offset in `file`, if there is no symbol */
    char file[104];     /* the end of the source's path or, if `line` is 0, of the executable's or library's */
    int32_t line;
    uint32_t owner; /* an enum frame_owner */
};

/* What to look up: the stack of `thread` or, if that is 0, the call that returns to `site`. */
struct stack_key {
    uint64_t site;
    int32_t thread; /* as from gettid(); one that has ended stands for the main thread */
    uint32_t unused;
};

/* Sent as it is, up to the end of its frames. */
struct stack {
    struct stack_key key;
    char problem[112]; /* why it has no frames, like "it is running, and would have to be stopped" */
    uint16_t is_python;
    uint16_t is_cut; /* its outer frames are missing */
    uint32_t frame_count;
    struct stack_frame frames[MAX_STACK_FRAMES]; /* the innermost first; a site has several if it is inlined */
};

/* Fills in each of `stacks` from its key, for this process or another of this user's, within `timeout` seconds. Only
 * with `may_stop` is a thread stopped for a moment where nothing else will do, which can interrupt a system call.
 * It blocks, but takes no lock and calls no malloc(). It needs 64 KiB of stack, and cannot read the calling thread's
 * native frames. The texts may need text_sanitize(). */
void stacks_read(pid_t process, struct stack *stacks, int count, bool may_stop, double timeout);

/* For `tutti info`. */
void stacks_describe(fact_visitor *visit, void *context);

#endif
