/* The few functions of the library itself that the simulator replaces. */
#include "base/engine.h"
#include "boot/peer_info.h"
#include "checks.h"
#include "history.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

__typeof__(waiter_pause) __real_waiter_pause;
__typeof__(peer_info_init) __real_peer_info_init;

/* No other thread runs while this one spins, so skip to the sleep. */
void __wrap_waiter_pause(struct waiter *waiter, double deadline)
{
    if (waiter->armed_state)
        __real_waiter_pause(waiter, deadline);
    else
        waiter_arm(waiter);
}

/* The library keeps the machine's id in a static variable, which all simulated hosts would share. */
tutti_status __wrap_peer_info_init(struct engine *engine)
{
    tutti_status status = __real_peer_info_init(engine);
    engine->self->machine = 1 + (uint64_t)this_thread->process->host;
    return status;
}

/* They would share the queue of deferred lines too. */
PRINTF_LIKE(3) void __wrap_log_message(bool is_deferred, enum log_level level, const char *format, ...)
{
    assert(is_deferred || !holds_engine_lock);
    if (level != LOG_WARN && !history_is_shown)
        return;
    char text[2 * ERROR_BYTES];
    int saved_errno = errno;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    history_add(this_thread->process, "%s: %s", level == LOG_WARN ? "warning" : "log", text);
    if (level == LOG_WARN)
        check_warning(text);
    errno = saved_errno;
}
