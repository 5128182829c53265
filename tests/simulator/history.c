#include "history.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

bool history_is_shown;
static uint64_t current_seed;

void history_begin(uint64_t seed, bool is_shown)
{
    current_seed = seed;
    history_is_shown = is_shown;
}

void history_add(const struct proc *process, const char *format, ...)
{
    if (!history_is_shown)
        return;
    int saved_errno = errno;
    va_list arguments;
    va_start(arguments, format);
    printf("%11.6f  %-12s", world_time, process ? TEXT("h%d pid %d", process->host, process->pid) : "");
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
    errno = saved_errno;
}

void violation(const char *check, const char *format, ...)
{
    char text[2 * ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    printf("seed %" PRIu64 " violates \"%s\" at %.6f s: %s\n", current_seed, check, world_time, text);
    fflush(stdout);
    _exit(VIOLATION_STATUS);
}

_Noreturn void __wrap___assert_fail(const char *condition, const char *file, unsigned line, const char *function)
{
    violation("assertions hold", "%s:%u: %s: %s, in pid %d", file, line, function, condition,
              this_thread ? this_thread->process->pid : 0);
}
