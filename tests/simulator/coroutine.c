/* swapcontext() makes a system call at each switch. So a context only enters a new stack, and then _longjmp() switches
 * between the stacks. */
#undef _FORTIFY_SOURCE /* its _longjmp() refuses to change stacks */

#include "coroutine.h"

#include "memory.h"

#include <errno.h>
#include <link.h>
#include <string.h>
#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(saved, bottom, bytes) ((void)(saved), (void)(bottom), (void)(bytes))
#define __sanitizer_finish_switch_fiber(saved, bottom, bytes) ((void)(saved), (void)(bottom), (void)(bytes))
#endif

enum { STACK_BYTES = 256 << 10 };

static struct {
    jmp_buf registers;
    const void *stack;
    size_t stack_bytes;
} scheduler;

/* The executable's block of thread-local variables, which has the library's. */
static struct {
    void *block;
    size_t bytes;
    char initial[sizeof((struct coroutine *)0)->locals];
} locals;

static struct coroutine *entering;

/* The first object is the executable. */
static int find_locals(struct dl_phdr_info *object, size_t size, void *unused)
{
    (void)size, (void)unused;
    locals.block = object->dlpi_tls_data;
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == PT_TLS)
            locals.bytes = object->dlpi_phdr[i].p_memsz;
    return 1;
}

void coroutines_init(void)
{
    dl_iterate_phdr(find_locals, NULL);
    assert(locals.block && locals.bytes <= sizeof locals.initial);
    memcpy(locals.initial, locals.block, locals.bytes);
}

static void begin(void)
{
    __sanitizer_finish_switch_fiber(NULL, &scheduler.stack, &scheduler.stack_bytes);
    entering->run();
}

static void enter(struct coroutine *coroutine)
{
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = coroutine->stack, .ss_size = STACK_BYTES};
    makecontext(&context, begin, 0);
    entering = coroutine;
    setcontext(&context);
}

void coroutine_resume(struct coroutine *coroutine)
{
    void *saved = NULL;
    if (_setjmp(scheduler.registers)) {
        __sanitizer_finish_switch_fiber(saved, NULL, NULL);
        return;
    }
    bool is_new = !coroutine->stack;
    if (is_new)
        coroutine->stack = reserve(STACK_BYTES);
    memcpy(locals.block, is_new ? locals.initial : coroutine->locals, locals.bytes);
    errno = coroutine->saved_errno;
    __sanitizer_start_switch_fiber(&saved, coroutine->stack, STACK_BYTES);
    if (is_new)
        enter(coroutine);
    _longjmp(coroutine->registers, 1);
}

void coroutine_suspend(struct coroutine *coroutine)
{
    void *saved = NULL;
    if (_setjmp(coroutine->registers)) {
        __sanitizer_finish_switch_fiber(saved, NULL, NULL);
        return;
    }
    coroutine->saved_errno = errno;
    memcpy(coroutine->locals, locals.block, locals.bytes);
    __sanitizer_start_switch_fiber(&saved, scheduler.stack, scheduler.stack_bytes);
    _longjmp(scheduler.registers, 1);
}
