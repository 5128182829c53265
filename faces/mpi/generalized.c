/* Requests that the program itself completes. */
#include "request.h"

struct generalized {
    struct request request;
    MPI_Grequest_query_function *query;
    MPI_Grequest_free_function *free;
    MPI_Grequest_cancel_function *cancel;
    void *extra_state;
};

static int callback_result(const char *name, int error)
{
    return error ? fail(error, "the %s of a generalized request returned %d", name, error) : MPI_SUCCESS;
}

static int generalized_report(struct request *request, MPI_Status *status)
{
    struct generalized *own = (struct generalized *)request;
    return callback_result("query_fn",
                           own->query ? own->query(own->extra_state, status ? status : &(MPI_Status){0}) : 0);
}

static int generalized_cancel(struct request *request)
{
    struct generalized *own = (struct generalized *)request;
    return callback_result("cancel_fn", own->cancel ? own->cancel(own->extra_state, request->is_told) : 0);
}

static int generalized_retire(struct request *request)
{
    struct generalized *own = (struct generalized *)request;
    return callback_result("free_fn", own->free ? own->free(own->extra_state) : 0);
}

static const struct request_class generalized_class = {.start = request_await_word,
                                                       .report = generalized_report,
                                                       .cancel = generalized_cancel,
                                                       .retire = generalized_retire};

int mpi_grequest_start(MPI_Grequest_query_function *query_fn, MPI_Grequest_free_function *free_fn,
                       MPI_Grequest_cancel_function *cancel_fn, void *extra_state, struct request **request)
{
    struct generalized *own = request_create(&generalized_class, sizeof *own, NULL, 1);
    own->query = query_fn;
    own->free = free_fn;
    own->cancel = cancel_fn;
    own->extra_state = extra_state;
    return request_launch(&own->request, MPI_SUCCESS, NONBLOCKING, NULL, request);
}

int mpi_grequest_complete(struct request *request)
{
    if (request->class != &generalized_class)
        return fail(MPI_ERR_REQUEST, "request is not a generalized one");
    request_tell(request);
    orphans_sweep(); /* it may be one, and its free_fn is due now */
    return MPI_SUCCESS;
}
