/* Generalized requests, which the program completes itself with MPI_Grequest_complete. */
#include "request.h"

struct generalized {
    struct request request;
    MPI_Grequest_query_function *query;
    MPI_Grequest_free_function *free;
    MPI_Grequest_cancel_function *cancel;
    void *extra_state;
    bool is_fortran; /* the callbacks take all arguments by address, and return their error in the last */
};

static int callback_result(const char *name, int error)
{
    return error ? fail(error, "the %s of a generalized request returned %d", name, error) : MPI_SUCCESS;
}

static int generalized_report(struct request *request, MPI_Status *wanted)
{
    struct generalized *own = (struct generalized *)request;
    MPI_Status ignored = {0}, *status = wanted ? wanted : &ignored;
    int error = MPI_SUCCESS;
    if (own->is_fortran)
        ((void (*)(void *, MPI_Status *, int *))(void *)own->query)(own->extra_state, status, &error);
    else if (own->query)
        error = own->query(own->extra_state, status);
    return callback_result("query_fn", error);
}

static int generalized_cancel(struct request *request)
{
    struct generalized *own = (struct generalized *)request;
    int error = MPI_SUCCESS, is_complete = request->is_marked_done;
    if (own->is_fortran)
        ((void (*)(void *, int *, int *))(void *)own->cancel)(own->extra_state, &is_complete, &error);
    else if (own->cancel)
        error = own->cancel(own->extra_state, is_complete);
    return callback_result("cancel_fn", error);
}

static int generalized_retire(struct request *request)
{
    struct generalized *own = (struct generalized *)request;
    int error = MPI_SUCCESS;
    if (own->is_fortran)
        ((void (*)(void *, int *))(void *)own->free)(own->extra_state, &error);
    else if (own->free)
        error = own->free(own->extra_state);
    return callback_result("free_fn", error);
}

static const struct request_class generalized_class = {.start = request_start_manual,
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

static int require_generalized(const struct request *request)
{
    return request->class == &generalized_class ? MPI_SUCCESS
                                                : fail(MPI_ERR_REQUEST, "request is not a generalized one");
}

int mpi_grequest_set_lang_f77(struct request *request)
{
    TRY(require_generalized(request));
    ((struct generalized *)request)->is_fortran = true;
    return MPI_SUCCESS;
}

int mpi_grequest_complete(struct request *request)
{
    TRY(require_generalized(request));
    request_mark_done(request);
    orphans_sweep(); /* if the program has already freed the request, its free_fn is due now */
    return MPI_SUCCESS;
}
