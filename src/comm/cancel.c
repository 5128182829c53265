/* Cancelling a message. src/link/cancel.c decides, and the receiver's service thread answers for a send, in events.c.
 */
#include "comm/receipt.h"
#include "comm/request.h"

tutti_status tutti_cancel(tutti_request *request)
{
    if (request && request->kind == REQUEST_RECV && !request->comm->is_inherited) {
        engine_lock(request->comm->engine);
        link_cancel(&request->transfer);
        engine_unlock(request->comm->engine);
    }
    return TUTTI_OK;
}

/* Programs take a send to themselves for delivered if one test after the cancel finds it pending, so the answer cannot
 * wait for the service thread. */
static void answer_own_cancel(struct mailbox *mailbox, const struct transfer *send)
{
    struct peer *self = send->remote.peer;
    mailbox_settle_cancel(mailbox, self, send->token, mailbox_withdraw(mailbox, self, send->token));
}

static void cancel_send(tutti_request *request)
{
    tutti_comm *comm = request->comm;
    struct transfer *send = &request->transfer;
    if (request->kind != REQUEST_SEND || comm->is_inherited)
        return;
    engine_lock(comm->engine);
    bool must_ask = link_cancel_send(send);
    if (must_ask && comm->is_gone[send->rank])
        mailbox_settle_cancels(&comm->team.mailbox, send->rank);
    else if (must_ask && send->rank == comm->team.rank)
        answer_own_cancel(&comm->team.mailbox, send);
    else if (must_ask)
        comm_send_control(comm, send->rank, CONTROL_CANCEL, &send->token, sizeof send->token);
    engine_unlock(comm->engine);
}

static void cancel_inner_send(struct task *task)
{
    pthread_mutex_lock(&process_engine.task_lock); /* its last step frees the inner request */
    if (task->inner && task->outcome.status == TUTTI_PENDING)
        cancel_send(task->inner);
    pthread_mutex_unlock(&process_engine.task_lock);
}

/* Makes a complete request for the send, unless its receipt is too old or its communicator is closed. Needs the
 * engine's lock. */
static tutti_status restore_send(struct engine *engine, tutti_receipt number, tutti_request **request)
{
    const struct receipt *receipt = receipt_find(engine, number);
    struct mailbox *mailbox = receipt ? mailbox_find(engine, receipt->mailbox) : NULL;
    if (!mailbox)
        return TUTTI_OK;
    if (!(*request = request_take_spare(engine)))
        return fail(TUTTI_ERR_MEMORY, "no memory for a request");
    tutti_comm *comm = container_of(mailbox, tutti_comm, team.mailbox);
    comm->references++;
    **request = (tutti_request){REQUEST_SEND, comm, .caller = tutti_current_caller,
                                .transfer = {.bytes = receipt->bytes, .rank = receipt->rank, .tag = receipt->tag}};
    link_restore_send(mailbox, team_address(&comm->team, receipt->rank), receipt->token, &(*request)->transfer);
    return TUTTI_OK;
}

tutti_status tutti_cancel_send(tutti_request **request, tutti_receipt receipt)
{
    struct engine *engine = &process_engine;
    tutti_status status = TUTTI_OK;
    if (!request)
        return fail(TUTTI_ERR_ARGUMENT, "request is NULL");
    if (!*request) {
        pthread_mutex_lock(&engine->life_lock); /* nothing else keeps the engine running */
        engine_lock(engine);
        status = restore_send(engine, receipt, request);
        engine_unlock(engine);
        pthread_mutex_unlock(&engine->life_lock);
    }
    if (*request && (*request)->kind == REQUEST_TASK)
        cancel_inner_send(&(*request)->task);
    else if (*request)
        cancel_send(*request);
    return status;
}
