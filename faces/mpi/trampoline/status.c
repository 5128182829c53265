/* MPItrampoline's status, and the functions that use one other than through an argument of that type. */
#include "trampoline/trampoline.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(MPI_Status) <= sizeof(struct trampoline_status), "arrays are converted in place");

static MPI_Status to_standard(struct trampoline_status from)
{
    MPI_Status to = {.MPI_SOURCE = from.source, .MPI_TAG = from.tag, .MPI_ERROR = from.error};
    memcpy(to.MPI_internal, from.internal, sizeof to.MPI_internal);
    return to;
}

static struct trampoline_status from_standard(MPI_Status from)
{
    struct trampoline_status to = {.source = from.MPI_SOURCE, .tag = from.MPI_TAG, .error = from.MPI_ERROR};
    memcpy(to.internal, from.MPI_internal, sizeof to.internal);
    return to;
}

const MPI_Status *status_to_standard(const struct trampoline_status *status, MPI_Status *copy)
{
    if (!status)
        return NULL;
    *copy = to_standard(*status);
    return copy;
}

/* The array shrinks from its start and grows from its end, so no status is overwritten before it has been read. Both
 * directions use memcpy(), since the two types share the memory. */
MPI_Status *statuses_to_standard(struct trampoline_status *statuses, int count)
{
    for (int i = 0; statuses && i < count; i++) {
        MPI_Status status = to_standard(statuses[i]);
        memcpy((MPI_Status *)statuses + i, &status, sizeof status);
    }
    return (MPI_Status *)statuses;
}

void statuses_from_standard(struct trampoline_status *statuses, int count)
{
    for (int i = count; statuses && i > 0; i--) {
        MPI_Status status;
        memcpy(&status, (MPI_Status *)statuses + i - 1, sizeof status);
        statuses[i - 1] = from_standard(status);
    }
}

/* ---- Fortran's status has the same layout as C's ---- */

MPI_Fint *const MPIABI_F_STATUS_IGNORE = NULL, *const MPIABI_F_STATUSES_IGNORE = NULL;

int MPIABI_Status_c2f(const struct trampoline_status *from, MPI_Fint *to)
{
    if (!from || !to)
        return STANDARD(MPI_Status_c2f)((const MPI_Status *)from, to); /* for its error */
    memcpy(to, from, sizeof *from);
    return MPI_SUCCESS;
}

int MPIABI_Status_f2c(const MPI_Fint *from, struct trampoline_status *to)
{
    if (!from || !to)
        return STANDARD(MPI_Status_f2c)(from, (MPI_Status *)to); /* for its error */
    memcpy(to, from, sizeof *to);
    return MPI_SUCCESS;
}

/* ---- A generalized request's query_fn fills in a status ---- */

typedef int query_function(void *extra_state, struct trampoline_status *status);

/* The program's, each of which may be NULL. All three get one extra_state, so all three need a proxy. */
struct callbacks {
    query_function *query;
    MPI_Grequest_free_function *free;
    MPI_Grequest_cancel_function *cancel;
    void *extra_state;
};

static int call_query(void *state, MPI_Status *status)
{
    const struct callbacks *callbacks = state;
    struct trampoline_status theirs = from_standard(*status);
    int error = callbacks->query ? callbacks->query(callbacks->extra_state, &theirs) : MPI_SUCCESS;
    *status = to_standard(theirs);
    return error;
}

static int call_free(void *state)
{
    struct callbacks *callbacks = state;
    int error = callbacks->free ? callbacks->free(callbacks->extra_state) : MPI_SUCCESS;
    free(callbacks);
    return error;
}

static int call_cancel(void *state, int complete)
{
    const struct callbacks *callbacks = state;
    return callbacks->cancel ? callbacks->cancel(callbacks->extra_state, complete) : MPI_SUCCESS;
}

int MPIABI_Grequest_start(query_function *query_fn, MPI_Grequest_free_function *free_fn,
                          MPI_Grequest_cancel_function *cancel_fn, void *extra_state, MPI_Request *request)
{
    struct callbacks *callbacks = malloc(sizeof *callbacks);
    if (!callbacks)
        return STANDARD(MPII_Error_raise)("MPI_Grequest_start", MPI_ERR_NO_MEM, "out of memory");
    *callbacks = (struct callbacks){query_fn, free_fn, cancel_fn, extra_state};
    int error = STANDARD(MPI_Grequest_start)(call_query, call_free, call_cancel, callbacks, request);
    if (error)
        free(callbacks);
    return error;
}
