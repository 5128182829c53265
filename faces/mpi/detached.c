/* Detached requests, which go on with no handle: buffered sends, and those that the program has freed.
 *
 * A buffered message is copied to the heap. The attached buffer only says how much may be held at a time. */
#include "request.h"

struct detached_list {
    struct request *first; /* the newest */
    size_t count, next_sweep;
    size_t cost; /* of all */
    void *address;
    size_t size;
};

struct detached_list *process_buffer;
static struct detached_list orphans;

static void detached_add(struct detached_list *list, struct request *request)
{
    face_lock();
    request->next = list->first;
    list->first = request;
    list->count++;
    list->cost += request->cost;
    face_unlock();
}

static struct request *detached_take_all(struct detached_list *list)
{
    face_lock();
    struct request *first = list->first;
    list->first = NULL;
    list->count = list->cost = 0;
    face_unlock();
    return first;
}

static bool only_sends(const struct request *request)
{
    for (int i = 0; i < request->part_count; i++)
        if (request->parts[i].kind != PART_SEND && request->parts[i].kind != PART_SYNCHRONOUS_SEND)
            return false;
    return true;
}

/* Frees the requests that are complete, and returns the first error of a send among them. */
static int detached_sweep(struct detached_list *list, bool wait_for_sends)
{
    int error = MPI_SUCCESS;
    for (struct request *request = detached_take_all(list), *next; request; request = next) {
        next = request->next;
        if (!request_advance(request, wait_for_sends && only_sends(request))) {
            detached_add(list, request);
            continue;
        }
        if (request->error && !error && only_sends(request))
            error = fail(request->error, "an earlier send: %s", request->cause);
        if (request->class->retire)
            request->class->retire(request);
        object_release(request);
    }
    face_lock();
    list->next_sweep = 2 * list->count;
    face_unlock();
    return error;
}

/* Sweeps are rare enough to cost a constant time for each request. */
static bool is_due(struct detached_list *list, size_t cost)
{
    face_lock();
    bool due = list->count >= list->next_sweep || list->cost + cost > list->size;
    face_unlock();
    return due;
}

static void orphan_adopt(struct request *request)
{
    if (is_due(&orphans, 0))
        orphans_sweep();
    request->is_orphan = true;
    detached_add(&orphans, request);
}

int mpi_request_free(struct request **handle)
{
    struct request *request = *handle;
    if (request->is_orphan)
        return fail(MPI_ERR_REQUEST, "request has been freed");
    bool is_complete = request_advance(request, false);
    if (!is_complete && request->hook_copies_back) { /* nothing would look at it in time */
        error_set_owner(request->owner);
        return fail(MPI_ERR_REQUEST, "request receives into an array section that is not contiguous, so it must be "
                                     "waited for before it is freed");
    }
    if (!is_complete && request->class->find_pending) {
        error_set_owner(request->owner);
        return fail(MPI_ERR_REQUEST, "request is partitioned, so it must be waited for before it is freed");
    }
    *handle = NULL;
    if (!is_complete) {
        orphan_adopt(request);
        return MPI_SUCCESS;
    }
    int error = request->class->retire ? request->class->retire(request) : MPI_SUCCESS;
    object_release(request);
    return error;
}

void orphans_sweep(void)
{
    detached_sweep(&orphans, false);
}

int orphans_finish_sends(void)
{
    return detached_sweep(&orphans, true);
}

void orphans_abandon(void)
{
    for (struct request *request = orphans.first; request; request = request->next)
        for (int i = 0; i < request->part_count; i++)
            tutti_cancel(request->parts[i].pending);
    orphans_sweep();
}

/* ---- Buffers ---- */

static void copy_destroy(struct request *request)
{
    free((void *)request->parts->data.origin);
}

static struct detached_list *buffer_for(const struct comm *comm)
{
    const struct session *session = group_session(comm->group);
    return comm->buffer ? comm->buffer : session && session->buffer ? session->buffer : process_buffer;
}

int buffer_send(struct comm *comm, const struct part *send, struct request **detached)
{
    static const struct request_class class = {.destroy = copy_destroy};
    struct detached_list *buffer = buffer_for(comm);
    size_t bytes = send->data.bytes;
    if (!buffer)
        return fail(MPI_ERR_BUFFER, "no buffer is attached for a message of %zu bytes", bytes);
    if (is_due(buffer, bytes))
        TRY(ignore_fault(detached_sweep(buffer, false))); /* an earlier message's fault is not this one's */
    face_lock();
    size_t room = buffer->size - MIN(buffer->cost, buffer->size);
    face_unlock();
    if (bytes > room)
        return fail(MPI_ERR_BUFFER, "the attached buffer has %zu bytes free, but the message has %zu", room, bytes);

    void *copy;
    TRY(buffer_allocate(bytes, &copy));
    data_pack(&send->data, 0, copy, bytes);
    struct data data = data_of_bytes(copy, bytes);
    struct request *request = request_create(&class, sizeof *request, comm, 1);
    part_set(request->parts, PART_SEND, &data, send->peer, send->tag);
    request->cost = bytes;
    request_start(request);
    *detached = object_hold(request);
    detached_add(buffer, request);
    return MPI_SUCCESS;
}

bool buffer_take_back(struct request *send)
{
    struct detached_list *buffer = buffer_for(send->comm);
    bool is_listed = false;
    face_lock();
    for (struct request **link = buffer ? &buffer->first : NULL; link && *link; link = &(*link)->next) {
        if ((is_listed = *link == send)) {
            *link = send->next;
            buffer->count--;
            buffer->cost -= send->cost;
            break;
        }
    }
    face_unlock();
    if (is_listed)
        object_release(send);
    return is_listed;
}

static struct detached_list **buffer_of(struct object *owner)
{
    return !owner                     ? &process_buffer
           : owner->kind == KIND_COMM ? &((struct comm *)owner)->buffer
                                      : &((struct session *)owner)->buffer;
}

int mpi_buffer_attach(struct object *owner, void *buffer, MPI_Count size)
{
    if (*buffer_of(owner))
        return fail(MPI_ERR_BUFFER, "a buffer is attached already");
    if (!buffer && size)
        return fail(MPI_ERR_BUFFER, "buffer is NULL");
    struct detached_list list = {.address = buffer,
                                 .size = buffer == MPI_BUFFER_AUTOMATIC ? PTRDIFF_MAX : (size_t)size};
    *buffer_of(owner) = duplicate(&list, 1, sizeof list);
    return MPI_SUCCESS;
}

int buffer_close(struct detached_list **buffer)
{
    int error = *buffer ? detached_sweep(*buffer, true) : MPI_SUCCESS;
    free(*buffer);
    *buffer = NULL;
    return error;
}

int mpi_buffer_detach(struct object *owner, void *buffer_addr, MPI_Count *size)
{
    struct detached_list *buffer = *buffer_of(owner);
    memcpy(buffer_addr, &(void *){buffer ? buffer->address : NULL}, sizeof(void *));
    *size = buffer && buffer->address != MPI_BUFFER_AUTOMATIC ? (MPI_Count)buffer->size : 0;
    return buffer_close(buffer_of(owner));
}

/* Takes over the sends that are in the buffer, and their parts. */
struct flush {
    struct request request;
    struct request *sends;
};

static void flush_destroy(struct request *request)
{
    for (struct request *send = ((struct flush *)request)->sends, *next; send; send = next) {
        next = send->next;
        object_release(send);
    }
}

int mpi_buffer_flush(struct object *owner, int form, struct request **request)
{
    static const struct request_class class = {.destroy = flush_destroy};
    struct request *sends = *buffer_of(owner) ? detached_take_all(*buffer_of(owner)) : NULL;
    int count = 0;
    for (const struct request *send = sends; send; send = send->next)
        count++;
    struct flush *flush = request_create(&class, sizeof *flush, NULL, count);
    for (flush->sends = sends; sends; sends = sends->next)
        flush->request.parts[--count].pending = sends->parts->pending;
    return request_launch(&flush->request, MPI_SUCCESS, form, NULL, request);
}
