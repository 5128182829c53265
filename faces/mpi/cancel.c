/* MPI_Cancel. Each class of request has its own way, but a send that was complete at once must first get a request. */
#include "request.h"

static int short_send_report(struct request *request, MPI_Status *status)
{
    return status ? mpi_status_set_cancelled(status, request->is_cancelled) : MPI_SUCCESS;
}

static int cancel_again(struct request *request)
{
    (void)request;
    return MPI_SUCCESS;
}

static int cancel_short_send(tutti_receipt receipt)
{
    static const struct request_class class = {
        .report = short_send_report, .cancel = cancel_again, .destroy = short_send_remove};
    tutti_request *pending = NULL;
    TRY(engine_result(tutti_cancel_send(&pending, receipt)));
    if (!pending)
        return MPI_SUCCESS;
    struct short_send *send = request_create(&class, sizeof *send, NULL, 1);
    send->receipt = receipt;
    *send->request.parts = (struct part){PART_SEND, .pending = pending};
    request_set_started(&send->request, TUTTI_OK);
    short_send_add(send);
    return MPI_SUCCESS;
}

int mpi_cancel(struct request **handle, MPI_Aint receipt)
{
    struct request *request = *handle;
    if (request == &complete_send)
        return cancel_short_send((tutti_receipt)receipt);
    int error = request->class->cancel ? request->class->cancel(request)
                                       : fail(MPI_ERR_REQUEST, "request is of a kind that cannot be cancelled");
    if (error)
        error_set_owner(request->owner);
    return error;
}
