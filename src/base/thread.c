/* Threads: starting the library's own, and telling them apart. */
#include "base/engine.h"

#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

THREAD_LOCAL bool is_library_thread;

int thread_id(void)
{
    return (int)syscall(SYS_gettid); /* glibc has had gettid() only since 2.30 */
}

tutti_status thread_start(pthread_t *thread, void *(*run)(void *context), void *context, const char *name)
{
    sigset_t all, kept;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &kept);
    errno = pthread_create(thread, NULL, run, context);
    tutti_status status = errno ? fail(TUTTI_ERR_SYSTEM, "cannot start a thread: %m") : TUTTI_OK;
    pthread_sigmask(SIG_SETMASK, &kept, NULL);
    if (status == TUTTI_OK)
        pthread_setname_np(*thread, name);
    return status;
}
