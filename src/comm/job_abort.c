#include "comm/job_abort.h"

#include "boot/launcher.h"

#include <stdio.h>
#include <unistd.h>

/* For a rank in a call to report the error, and for a launcher to end the job in its own way. */
static const double grace_seconds = 3;

/* The first that this process has learned of. It outlasts its communicator. */
static struct {
    struct timer timer;
    struct job_abort abort;
} first;

static void end_process(struct timer *timer)
{
    (void)timer;
    dprintf(STDERR_FILENO, "tutti: process %d ends, since rank %d has aborted the job\n", getpid(), first.abort.rank);
    tutti_launcher_abort(first.abort.status, "another rank has aborted the job");
    _exit(first.abort.status);
}

/* After a loss, what becomes of the job is for the options of `tutti run` to say, such as --respawn. */
void job_abort_obey(tutti_comm *comm)
{
    if (!comm->job_abort.is_set || first.timer.due)
        return;
    first.abort = comm->job_abort;
    timer_set(comm->engine, &first.timer, grace_seconds, end_process);
    if (!first.abort.follows_loss)
        launcher_note_abort(first.abort.rank, first.abort.status);
}
