/* Starts the face's own threads. */
#include "face.h"

#include <errno.h>
#include <signal.h>

int thread_start(pthread_t *thread, void *(*run)(void *argument), void *argument)
{
    sigset_t all, kept;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &kept); /* the program's signals are not for this thread */
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &kept, NULL);
    return (errno = failure) ? fail(MPI_ERR_OTHER, "cannot start a thread: %m") : MPI_SUCCESS;
}
