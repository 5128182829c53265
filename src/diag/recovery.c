/* A program may keep a communicator long after it has failed or lost a rank. That fault is past once the process has
 * gone on: it has shrunk the communicator or created another, or after a failure it has made a call on another. A call
 * does not end a loss that has failed nothing, since the program may not have learned of it yet. */
#include "diag/internal.h"

static uint64_t count_calls(const struct diag_comm *comm)
{
    return load_relaxed(&comm->recorder.collectives.started) + load_relaxed(&comm->recorder.messages.started);
}

void recovery_review(const struct diag_comm *comm)
{
    struct diag *diag = comm->team->engine->diag;
    if (!comm->is_created || !comm->id)
        return;
    if (comm->recovery.faults_at_open > diag->followed_by_creation)
        diag->followed_by_creation = comm->recovery.faults_at_open;
    if (!comm->failure && comm->team->size > 1 && count_calls(comm) != comm->recovery.calls_at_failure)
        diag->followed_by_call = diag->faults;
}

void recovery_note_failure(struct diag_comm *comm)
{
    struct diag *diag = comm->team->engine->diag;
    list_for_each(struct diag_comm, each, &diag->comms, in_all) {
        recovery_review(each);
        each->recovery.calls_at_failure = count_calls(each);
    }
    comm->recovery.last_fault = ++diag->faults;
}

/* Once `comm` has failed, a loss adds nothing: ranks that the program has left behind may exit at any time. */
void diag_note_fate(struct diag_comm *comm, int rank, enum fate fate, int witness)
{
    comm->members[rank].fate = fate;
    comm->members[rank].witness = witness;
    if (fate >= FATE_EXITED && !comm->failure)
        comm->recovery.last_fault = ++comm->team->engine->diag->faults;
}

bool recovery_has_superseded(const struct diag_comm *comm)
{
    const struct diag *diag = comm->team->engine->diag;
    uint64_t fault = comm->recovery.last_fault;
    return comm->is_shrunk ||
           (fault && (fault <= diag->followed_by_creation || (comm->failure && fault <= diag->followed_by_call)));
}
