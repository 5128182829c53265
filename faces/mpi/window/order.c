/* The origin's side of orders. An errand is one of them, until its messages have gone and its reply has come. */
#include "window.h"

enum { MOST_ERRANDS = 128 }; /* which bounds the origin's memory */

struct errand {
    struct errand *next;
    int rank;
    tutti_request *pending[3]; /* the order, its body and its reply */
    struct data given, taken;  /* their types are held */
    struct slice body, reply;
    struct order order; /* and the rest of its message */
};

void win_enter(struct win *win)
{
    pthread_mutex_lock(&win->mutex);
}

int win_leave(struct win *win, int error)
{
    pthread_mutex_unlock(&win->mutex);
    if (win->watchers) /* their steps may have found the mutex taken */
        tutti_task_wake();
    return error;
}

/* Tells whether all its messages are complete. Keeps the first error. */
static bool errand_advance(struct errand *errand, bool wait, int *error)
{
    for (size_t i = 0; i < COUNT_OF(errand->pending); i++) {
        tutti_status status = wait ? tutti_wait(errand->pending[i]) : tutti_test(errand->pending[i]);
        if (status == TUTTI_PENDING)
            return false;
        errand->pending[i] = NULL;
        *error = *error ? *error : engine_result(status);
    }
    return true;
}

/* Frees the oldest errands as far as they are complete, and waits until no more than `most` are left. */
static int errands_reap(struct win *win, uint64_t most)
{
    int error = MPI_SUCCESS;
    while (win->oldest && errand_advance(win->oldest, win->errands_started - win->errands_done > most, &error)) {
        struct errand *errand = win->oldest;
        win->oldest = errand->next;
        object_release(errand->given.type);
        object_release(errand->taken.type);
        free(errand);
        win->errands_done++;
    }
    return error;
}

int errands_finish(struct win *win, int rank)
{
    int error = MPI_SUCCESS;
    for (struct errand *errand = win->oldest; errand; errand = errand->next)
        if (rank == MPI_ANY_SOURCE || errand->rank == rank)
            errand_advance(errand, true, &error);
    int later_error = errands_reap(win, MOST_ERRANDS);
    return error ? error : later_error;
}

static struct slice keep(struct data *kept, const struct data *data, size_t offset, size_t bytes)
{
    *kept = *data;
    object_hold(kept->type);
    return slice_of_data(kept, offset, bytes);
}

int order_send(struct win *win, int rank, struct order order, const struct runs *runs, const struct data *given,
               const struct data *taken, size_t offset)
{
    if (win->errands_started - win->errands_done >= MOST_ERRANDS)
        TRY(errands_reap(win, MOST_ERRANDS / 2));
    size_t given_bytes = !given ? 0 : order.verb == SWAP_IF_EQUAL ? 2 * order.bytes : order.bytes;
    bool has_body = given_bytes > PIECE_BYTES;
    size_t runs_bytes = order.run_count * sizeof *runs, tail = runs_bytes + (has_body ? 0 : given_bytes);
    struct errand *errand = reallocate(NULL, sizeof *errand + tail, 1);
    *errand = (struct errand){.rank = rank, .order = order};
    *(win->oldest ? &win->newest->next : &win->oldest) = errand;
    win->newest = errand;
    win->errands_started++;

    char *after_order = (char *)(errand + 1);
    if (runs_bytes)
        memcpy(after_order, runs, runs_bytes);
    if (given && !has_body)
        data_pack(given, offset, after_order + runs_bytes, given_bytes);
    if (taken) { /* first, so that the server's reply never waits for this rank */
        errand->reply = keep(&errand->taken, taken, offset, order.bytes);
        TRY(engine_result(slice_recv(&errand->reply, win->engine, rank, TAG_REPLY, &errand->pending[2])));
    }
    TRY(engine_result(tutti_send(win->engine, &errand->order, sizeof order + tail, TUTTI_UINT8, rank, TAG_ORDER,
                                 &errand->pending[0])));
    if (!has_body)
        return MPI_SUCCESS;
    errand->body = keep(&errand->given, given, offset, order.bytes);
    return engine_result(slice_send(&errand->body, win->engine, rank, TAG_BODY, &errand->pending[1]));
}

/* ---- Requests ---- */

struct watch {
    struct request request;
    struct win *win; /* held */
    uint64_t errands;
};

static tutti_status watch_step(void *context)
{
    struct watch *watch = context;
    struct win *win = watch->win;
    if (win->errands_done < watch->errands && pthread_mutex_trylock(&win->mutex) == 0) {
        errands_reap(win, MOST_ERRANDS); /* an error has failed the communicator */
        pthread_mutex_unlock(&win->mutex);
    }
    if (win->errands_done < watch->errands)
        return TUTTI_PENDING;
    win->watchers--;
    return tutti_comm_status(win->engine);
}

static int watch_start(struct request *request)
{
    struct watch *watch = (struct watch *)request;
    if (watch->win->errands_done == watch->errands)
        return MPI_SUCCESS;
    watch->win->watchers++;
    return engine_result(tutti_task_start(watch_step, watch, &request->parts->pending));
}

static void watch_destroy(struct request *request)
{
    object_release(((struct watch *)request)->win);
}

int errands_watch(struct win *win, struct request **request)
{
    static const struct request_class class = {.start = watch_start, .destroy = watch_destroy};
    struct watch *watch = request_create(&class, sizeof *watch, NULL, 1);
    watch->request.owner = watch->win = object_hold(win);
    watch->errands = win->errands_started;
    return request_launch(&watch->request, MPI_SUCCESS, NONBLOCKING, NULL, request);
}
