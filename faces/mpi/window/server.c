/* The target's side of active messages. The server has one send or receive pending at a time, so messages take
 * effect in order of arrival, and a reply implies that all earlier messages are done. */
#include "window.h"

struct waiter {
    int rank;
    bool is_exclusive;
};

struct server {
    struct win *win;
    tutti_request *task, *pending;
    atomic_bool must_stop;
    enum { WORKING, LISTENING } state;
    tutti_envelope envelope;
    struct pattern pattern;
    struct slice place;
    struct waiter *queue; /* the ranks that wait for the lock, each at most once */
    int queue_length;
    bool *was_out_of_range; /* by origin: an access since its last flush was outside the attached memory */
    char reply[PIECE_BYTES];
    union {
        struct am_header header;
        char message[MAX_AM_BYTES];
    };
};

static tutti_status send_reply(struct server *server, int rank, int tag, size_t bytes)
{
    return tutti_send(server->win->tutti, server->reply, bytes, TUTTI_UINT8, rank, tag, &server->pending);
}

/* Tries to grant the lock to the head of the queue. On success returns true, with the result of the send in *status. */
static bool grant(struct server *server, tutti_status *status)
{
    struct control *control = server->win->own->control;
    if (!server->queue_length || !lock_try(control, server->queue->is_exclusive, LOCK_HAS_QUEUE))
        return false;
    int rank = server->queue->rank;
    memmove(server->queue, server->queue + 1, (size_t)--server->queue_length * sizeof *server->queue);
    if (!server->queue_length)
        control->lock &= ~(uint32_t)LOCK_HAS_QUEUE;
    *status = send_reply(server, rank, TAG_GRANT, 0);
    return true;
}

/* Moves the rank to the head of the queue. The rank is absent if it has been granted the lock meanwhile. */
static void promote(struct server *server, int rank)
{
    for (int place = 1; place < server->queue_length; place++) {
        struct waiter waiter = server->queue[place];
        if (waiter.rank != rank)
            continue;
        memmove(server->queue + 1, server->queue, (size_t)place * sizeof waiter);
        *server->queue = waiter;
    }
}

/* Sets server->place, or returns false if the access is out of range. The origin has already checked the range,
 * unless the window is dynamic. */
static bool find_place(struct server *server)
{
    struct runs *runs = (struct runs *)(&server->header + 1);
    for (size_t i = 0; server->win->flavor == MPI_WIN_FLAVOR_DYNAMIC && i < server->header.run_count; i++)
        if (!win_has_attached(server->win, &runs[i]))
            return false;
    server->pattern = (struct pattern){.runs = runs, .count = server->header.run_count, .bytes = server->header.bytes};
    server->place = slice_of_pattern(&server->pattern, (MPI_Aint)server->win->base);
    return true;
}

/* Discards the payload or sends an empty reply, so that the origin's requests complete. The origin gets the error at
 * its next flush. */
static tutti_status reject(struct server *server, int rank)
{
    const struct am_header *header = &server->header;
    server->was_out_of_range[rank] = true;
    if (header->opcode == PUT && header->bytes > PIECE_BYTES)
        return tutti_recv(server->win->tutti, NULL, 0, TUTTI_UINT8, rank, TAG_PAYLOAD, NULL, &server->pending);
    return header->opcode == PUT || header->opcode == ACCUMULATE ? TUTTI_OK : send_reply(server, rank, TAG_REPLY, 0);
}

static tutti_status access_memory(struct server *server, int rank)
{
    struct win *win = server->win;
    const struct am_header *header = &server->header;
    const char *source = (const char *)(header + 1) + header->run_count * sizeof(struct runs);
    struct reducer reducer;
    int error;
    if (!find_place(server))
        return reject(server, rank);
    if (header->opcode == GET)
        return slice_send(&server->place, win->tutti, rank, TAG_REPLY, &server->pending);
    if (header->opcode == PUT && header->bytes > PIECE_BYTES)
        return slice_recv(&server->place, win->tutti, rank, TAG_PAYLOAD, &server->pending);
    if (header->opcode == PUT) {
        slice_unpack(&server->place, source);
        return TUTTI_OK;
    }
    if (header->opcode == COMPARE_AND_SWAP)
        error = swap_in_place(win, win->own->control, server->place.start, source, header->bytes, server->reply);
    else if (!basic_type_of(header->type))
        error = MPI_ERR_TYPE;
    else if (!(error = reducer_describe(&reducer, predefined_op((int)header->op), basic_type_of(header->type))))
        error = accumulate_in_place(win, win->own->control, &reducer, &server->place, source,
                                    header->opcode == ACCUMULATE ? NULL : server->reply);
    if (error)
        return TUTTI_ERR_ABORTED;
    return header->opcode == ACCUMULATE ? TUTTI_OK : send_reply(server, rank, TAG_REPLY, header->bytes);
}

static tutti_status handle_am(struct server *server, int rank)
{
    struct control *control = server->win->own->control;
    switch (server->header.opcode) {
    case LOCK:
        server->queue[server->queue_length++] = (struct waiter){rank, server->header.is_exclusive};
        control->lock |= LOCK_HAS_QUEUE; /* an origin that now releases the lock sends RETRY_LOCKS */
        return TUTTI_OK;
    case PROMOTE_LOCK: promote(server, rank); /* fall through */
    case RETRY_LOCKS: return TUTTI_OK;
    case UNLOCK: lock_release(control, server->header.is_exclusive); /* fall through */
    case FLUSH:
        server->reply[0] = server->was_out_of_range[rank];
        server->was_out_of_range[rank] = false;
        return send_reply(server, rank, TAG_REPLY, 1);
    default: return access_memory(server, rank);
    }
}

static tutti_status server_step(void *context)
{
    struct server *server = context;
    tutti_status status = TUTTI_OK;
    while (status == TUTTI_OK) {
        if (server->must_stop)
            tutti_cancel(server->pending);
        if (!tutti_is_complete(server->pending))
            return TUTTI_PENDING;
        status = tutti_wait(server->pending);
        if (status == TUTTI_ERR_UNACKNOWLEDGED) /* a rank has died, and the watcher will revoke the window */
            return TUTTI_PENDING;
        server->pending = NULL;
        if (status != TUTTI_OK && status != TUTTI_ERR_TRUNCATED) /* reject() truncates a payload on purpose */
            break;
        if (server->state == LISTENING) {
            server->state = WORKING;
            status = handle_am(server, server->envelope.source);
        } else if (!grant(server, &status)) {
            server->state = LISTENING;
            status = tutti_recv(server->win->tutti, server->message, sizeof server->message, TUTTI_UINT8,
                                TUTTI_ANY_SOURCE, TAG_AM, &server->envelope, &server->pending);
        }
    }
    /* Abort, or the origins would wait forever. */
    if (!server->must_stop && tutti_comm_status(server->win->tutti) == TUTTI_OK)
        tutti_comm_abort(server->win->tutti, tutti_status_text(status));
    return status;
}

int server_start(struct win *win)
{
    struct server *server = win->server = allocate(1, sizeof *server);
    server->win = win;
    server->queue = allocate((size_t)win->group->size, sizeof *server->queue);
    server->was_out_of_range = allocate((size_t)win->group->size, sizeof *server->was_out_of_range);
    return engine_result(tutti_task_serve(server_step, server, &server->task));
}

void server_stop(struct win *win)
{
    struct server *server = win->server;
    if (!server)
        return;
    server->must_stop = true;
    tutti_wait(server->task);
    free(server->queue);
    free(server->was_out_of_range);
    free(server);
    win->server = NULL;
}
