/* The life of diagnosis in an engine and in a communicator, and the control messages that it gets. */
#include "diag/diagnosis.h"

#include <stdlib.h>

void diag_receive(struct diag_comm *comm, const struct control_message *message, int sender)
{
    struct query_origin origin;
    if (message->kind == CONTROL_FINAL_REPORT)
        failure_receive_final_report(comm, message);
    else if (message->kind == CONTROL_STALL_LOGGED)
        stall_receive_logged(comm, message);
    else if (message->kind == CONTROL_CAUSE)
        failure_receive_cause(comm, message, sender);
    else if (query_receive(comm, message, sender, &origin) && (unsigned)origin.purpose < QUERY_USER)
        diagnosis_yield_to(comm->team->engine, &origin);
}

void diag_comm_open(struct diag_comm *comm)
{
    struct diag *diag = comm->team->engine->diag;
    list_append(&diag->comms, &comm->in_all);
    comm->serial = diag->last_serial = diag->last_serial % UINT32_MAX + 1;
    comm->recovery.faults_at_open = diag->faults;
    comm->thread = thread_id();
    diag->comm_count++;
}

void diag_note_creation(struct diag_comm *comm, const char *awaited)
{
    if (comm->diagnosis.status == TUTTI_OK)
        diag_set_note(comm, awaited);
}

void diag_note_failure(struct diag_comm *comm, tutti_status status, const char *cause)
{
    diagnosis_stop(&comm->diagnosis);
    diag_set_note(comm, cause);
    if (!list_is_empty(&comm->in_all))
        recovery_note_failure(comm);
    comm->failure = status;
    comm->waits[WAIT_COLLECTIVE].waiter = comm->waits[WAIT_MESSAGE].waiter = NULL;
}

void diag_comm_close(struct diag_comm *comm)
{
    diagnosis_stop(&comm->diagnosis);
    query_end_batches(comm);
    recovery_review(comm);
    counters_end_comm(comm);
    list_remove(&comm->in_all);
    comm->team->engine->diag->comm_count--;
}

void diag_comm_free(struct diag_comm *comm)
{
    for (int rank = 0; comm->members && rank < comm->team->size; rank++)
        free(comm->members[rank].final_report);
    free(comm->members);
}

tutti_status diag_open(struct engine *engine)
{
    if (!(engine->diag = calloc(1, sizeof(struct diag))))
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    LISTS_INIT(&engine->diag->comms, &engine->diag->queries, &engine->diag->batches);
    return monitor_open(engine);
}

void diag_close(struct engine *engine)
{
    monitor_close(engine);
    stack_reader_close(engine);
    counters_end_links(engine);
    free(engine->diag);
}
