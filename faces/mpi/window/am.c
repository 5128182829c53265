/* The origin's side of active messages. A struct am tracks one until it has been sent and its reply has arrived. */
#include "window.h"

enum { MAX_PENDING = 128 }; /* active messages in flight, which bounds the origin's memory */

struct am {
    struct am *next;
    int rank;
    tutti_request *pending[3];  /* the header, the payload and the reply */
    struct data source, result; /* their types are held */
    struct slice payload, reply;
    struct am_header header; /* must be last: the runs and any inline data follow it */
};

void win_mutex_lock(struct win *win)
{
    pthread_mutex_lock(&win->mutex);
}

int win_mutex_unlock(struct win *win, int error)
{
    pthread_mutex_unlock(&win->mutex);
    if (win->waiting_requests) /* am_request_step() may have failed to get the mutex */
        tutti_task_wake();
    return error;
}

/* Returns whether all of am->pending are complete. Keeps the first error in *error. */
static bool am_advance(struct am *am, bool wait, int *error)
{
    for (size_t i = 0; i < COUNT_OF(am->pending); i++) {
        tutti_status status = wait ? tutti_wait(am->pending[i]) : tutti_test(am->pending[i]);
        if (status == TUTTI_PENDING)
            return false;
        am->pending[i] = NULL;
        *error = *error ? *error : engine_result(status);
    }
    return true;
}

/* Frees complete active messages, oldest first, waiting if needed until at most `most` remain. */
static int am_reap(struct win *win, uint64_t most)
{
    int error = MPI_SUCCESS;
    while (win->oldest && am_advance(win->oldest, win->am_started - win->am_done > most, &error)) {
        struct am *am = win->oldest;
        win->oldest = am->next;
        object_release(am->source.type);
        object_release(am->result.type);
        free(am);
        win->am_done++;
    }
    return error;
}

int am_wait(struct win *win, int rank)
{
    int error = MPI_SUCCESS;
    for (struct am *am = win->oldest; am; am = am->next)
        if (rank == MPI_ANY_SOURCE || am->rank == rank)
            am_advance(am, true, &error);
    int later_error = am_reap(win, MAX_PENDING);
    return error ? error : later_error;
}

static struct slice hold_slice(struct data *kept, const struct data *data, size_t offset, size_t bytes)
{
    *kept = *data;
    object_hold(kept->type);
    return slice_of_data(kept, offset, bytes);
}

int am_send(struct win *win, int rank, struct am_header header, const struct runs *runs, const struct data *source,
            const struct data *result, size_t offset)
{
    if (win->am_started - win->am_done >= MAX_PENDING)
        TRY(am_reap(win, MAX_PENDING / 2));
    size_t source_bytes = !source ? 0 : header.opcode == COMPARE_AND_SWAP ? 2 * header.bytes : header.bytes;
    bool has_payload = source_bytes > PIECE_BYTES;
    size_t runs_bytes = header.run_count * sizeof *runs, tail = runs_bytes + (has_payload ? 0 : source_bytes);
    struct am *am = reallocate(NULL, sizeof *am + tail, 1);
    *am = (struct am){.rank = rank, .header = header};
    *(win->oldest ? &win->newest->next : &win->oldest) = am;
    win->newest = am;
    win->am_started++;

    char *after_header = (char *)(am + 1);
    if (runs_bytes)
        memcpy(after_header, runs, runs_bytes);
    if (source && !has_payload)
        data_pack(source, offset, after_header + runs_bytes, source_bytes);
    if (result) { /* post the receive first, so that the server's reply never waits for this rank */
        am->reply = hold_slice(&am->result, result, offset, header.bytes);
        TRY(engine_result(slice_recv(&am->reply, win->tutti, rank, TAG_REPLY, &am->pending[2])));
    }
    TRY(engine_result(
        tutti_send(win->tutti, &am->header, sizeof header + tail, TUTTI_UINT8, rank, TAG_AM, &am->pending[0])));
    if (!has_payload)
        return MPI_SUCCESS;
    am->payload = hold_slice(&am->source, source, offset, header.bytes);
    return engine_result(slice_send(&am->payload, win->tutti, rank, TAG_PAYLOAD, &am->pending[1]));
}

/* ---- Requests ---- */

struct am_request {
    struct request request;
    struct win *win; /* held */
    uint64_t am_count;
};

static tutti_status am_request_step(void *context)
{
    struct am_request *am_request = context;
    struct win *win = am_request->win;
    if (win->am_done < am_request->am_count && pthread_mutex_trylock(&win->mutex) == 0) {
        am_reap(win, MAX_PENDING); /* an error also fails the communicator, which is checked below */
        pthread_mutex_unlock(&win->mutex);
    }
    if (win->am_done < am_request->am_count)
        return TUTTI_PENDING;
    win->waiting_requests--;
    return tutti_comm_status(win->tutti);
}

static int am_request_start(struct request *request)
{
    struct am_request *am_request = (struct am_request *)request;
    if (am_request->win->am_done == am_request->am_count)
        return MPI_SUCCESS;
    am_request->win->waiting_requests++;
    return engine_result(tutti_task_start(am_request_step, am_request, &request->parts->pending));
}

static void am_request_destroy(struct request *request)
{
    object_release(((struct am_request *)request)->win);
}

int am_request_create(struct win *win, struct request **request)
{
    static const struct request_class class = {.start = am_request_start, .destroy = am_request_destroy};
    struct am_request *am_request = request_create(&class, sizeof *am_request, NULL, 1);
    am_request->request.owner = am_request->win = object_hold(win);
    am_request->am_count = win->am_started;
    return request_launch(&am_request->request, MPI_SUCCESS, NONBLOCKING, NULL, request);
}
