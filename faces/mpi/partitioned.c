/* Partitioned messages. Each of the sender's partitions is a message with a private tag of its own, which goes as soon
 * as it is ready, and straight to its place in the receiver's buffer.
 *
 * MPI_Psend_init sends a header that names those tags, and MPI_Precv_init posts the receive for it. So the engine's
 * matching pairs them, in the order of initialization. A receive that starts before its header has come leaves a task
 * to post the partitions' receives. */
#include "request.h"
#include "slice.h"

#include <sys/queue.h>

enum { MOST_PARTITIONS = 1 << 22 };

/* There are more tags than the headers have room for. A prime keeps round numbers apart, and match() tells if two meet.
 */
enum { HEADER_TAGS = TAG_RANGE - 39 };

struct header {
    int tag; /* the program's */
    int first_tag, count;
    uint64_t partition_bytes;
};

struct header_message {
    struct request request;
    struct header header;
};

/* One of the sender's partitions, on either side. */
struct piece {
    struct slice slice;
    tutti_request *pending;
    bool is_started;
};

struct partitioned {
    struct request request;
    bool sends;
    int peer, tag; /* `peer` is the program's number, and may be MPI_PROC_NULL */
    int partitions;
    struct data data;                 /* of all partitions; holds its type */
    LIST_ENTRY(partitioned) in_sends; /* under face_lock() */

    /* Many threads may mark or test partitions, so `mutex` guards the rest. A task's step only tries it, since a holder
     * may be polling. */
    pthread_mutex_t mutex;
    struct header_message *awaited_header; /* a receive's, until it has first completed */
    struct header header;
    struct piece *pieces; /* header.count of them; NULL until a receive has its header */
    bool is_active;
    int done;            /* the pieces before this one are complete */
    atomic_int unready;  /* of a send's partitions */
    tutti_request *task; /* complete once a send has no unready partition, or a receive has its pieces */
    int error;           /* the first. It stays, since the two sides are no longer in step. */
    char *cause;
};

static void keep_error(struct partitioned *self, int error)
{
    if (error && !self->error) {
        self->error = error;
        self->cause = text_duplicate(error_cause());
    }
}

static int kept_error(const struct partitioned *self)
{
    return self->error ? fail(self->error, "%s", self->cause) : MPI_SUCCESS;
}

/* ---- The tags of a process's sends ---- */

static struct {
    LIST_HEAD(, partitioned) holders;
    int next;
    bool has_wrapped;
} tags;

static const struct header *find_holder(int first, int count)
{
    for (const struct partitioned *send = LIST_FIRST(&tags.holders); send; send = LIST_NEXT(send, in_sends))
        if (send->header.first_tag < first + count && first < send->header.first_tag + send->header.count)
            return &send->header;
    return NULL;
}

/* Goes round the range, so that the last messages of a send that has been freed are long gone when its tags recur. */
static int tags_take(struct partitioned *send)
{
    struct header *header = &send->header;
    face_lock();
    for (int wraps = 0; !header->first_tag && wraps < 2;) {
        const struct header *holder = tags.has_wrapped ? find_holder(TAG_PARTITIONS + tags.next, header->count) : NULL;
        if (tags.next + header->count > TAG_RANGE) {
            tags.next = 0;
            tags.has_wrapped = true;
            wraps++;
        } else if (holder) {
            tags.next = holder->first_tag + holder->count - TAG_PARTITIONS;
        } else {
            header->first_tag = TAG_PARTITIONS + tags.next;
            tags.next += header->count;
            LIST_INSERT_HEAD(&tags.holders, send, in_sends);
        }
    }
    face_unlock();
    return header->first_tag ? MPI_SUCCESS
                             : fail(MPI_ERR_NO_MEM, "a process's sends can have %d partitions in all", TAG_RANGE);
}

/* ---- Pieces; all of this needs the mutex ---- */

/* A receive's pieces are cut short where its buffer ends. */
static void pieces_create(struct partitioned *self)
{
    size_t bytes = self->header.partition_bytes;
    self->pieces = allocate((size_t)self->header.count, sizeof *self->pieces);
    for (int i = 0; i < self->header.count; i++) {
        size_t offset = MIN((size_t)i * bytes, self->data.bytes);
        self->pieces[i].slice = slice_of_data(&self->data, offset, MIN(bytes, self->data.bytes - offset));
    }
}

static bool is_on_host(const struct partitioned *self)
{
    return !process.may_have_devices || !self->data.is_contiguous || !is_on_device(data_buffer(&self->data));
}

static void piece_start(struct partitioned *self, int index)
{
    struct piece *piece = &self->pieces[index];
    struct slice *slice = &piece->slice;
    tutti_comm *tutti = self->request.tutti;
    int peer = self->request.comm->first_peer + self->peer, tag = self->header.first_tag + index;
    tutti_type on_device = TUTTI_UINT8 | TUTTI_ANY_MEMORY | TUTTI_AFTER_DEFAULT_STREAM;
    tutti_status status;
    piece->is_started = true;
    if (self->peer == MPI_PROC_NULL)
        return;
    if (is_on_host(self))
        status = (self->sends ? slice_send : slice_recv)(slice, tutti, peer, tag, &piece->pending);
    else if (self->sends)
        status = tutti_send(tutti, slice->start, slice->bytes, on_device, peer, tag, &piece->pending);
    else
        status = tutti_recv(tutti, slice->start, slice->bytes, on_device, peer, tag, NULL, &piece->pending);
    keep_error(self, engine_result(status));
}

/* Returns whether the piece is complete. Its request is then freed, unless another thread may be waiting for that. */
static bool piece_test(struct partitioned *self, struct piece *piece)
{
    if (!piece->is_started || !tutti_is_complete(piece->pending))
        return false;
    if (piece->pending != self->request.parts->pending) {
        keep_error(self, engine_result(tutti_wait(piece->pending)));
        piece->pending = NULL;
    }
    return true;
}

static void receive_pieces(struct partitioned *self)
{
    for (int i = 0; i < self->header.count; i++)
        piece_start(self, i);
}

static size_t sent_bytes(const struct partitioned *self)
{
    return (size_t)self->header.count * self->header.partition_bytes;
}

/* Returns whether the request has its pieces. A header that has failed is still zero, and so gives none. */
static bool match(struct partitioned *self)
{
    if (self->pieces || !tutti_is_complete(self->awaited_header->request.parts->pending))
        return self->pieces;
    self->header = self->awaited_header->header;
    if (self->header.count && self->header.tag != self->tag) {
        keep_error(self, fail(MPI_ERR_TAG,
                              "tags %d and %d differ by a multiple of %d, so rank %d and this one must initialize "
                              "their partitioned messages in the same order",
                              self->header.tag, self->tag, HEADER_TAGS, self->peer));
        self->header.count = 0;
    }
    if (sent_bytes(self) > self->data.bytes)
        keep_error(self,
                   fail(MPI_ERR_TRUNCATE, "the partitions of rank %d have %zu bytes, but the receive has room for %zu",
                        self->peer, sent_bytes(self), self->data.bytes));
    pieces_create(self);
    receive_pieces(self);
    return true;
}

/* Follows match(), but in one of the program's threads. As in piece_test(), a waiter may still need the request. */
static void header_collect(struct partitioned *self)
{
    struct request *header = (struct request *)self->awaited_header;
    if (!header || (header->parts->pending && header->parts->pending == self->request.parts->pending))
        return;
    request_advance(header, true);
    keep_error(self, header->error ? fail(header->error, "%s", header->cause) : MPI_SUCCESS);
    object_release(header);
    self->awaited_header = NULL;
}

/* ---- The request ---- */

static tutti_status step_match(void *context)
{
    struct partitioned *self = context;
    if (pthread_mutex_trylock(&self->mutex) != 0)
        return TUTTI_PENDING;
    bool is_matched = match(self);
    pthread_mutex_unlock(&self->mutex);
    return is_matched ? TUTTI_OK : TUTTI_PENDING;
}

static tutti_status step_until_ready(void *context)
{
    return ((struct partitioned *)context)->unready ? TUTTI_PENDING : TUTTI_OK;
}

/* The library's own thread must not call a device's driver. */
static int partitioned_start(struct request *request)
{
    struct partitioned *self = (struct partitioned *)request;
    pthread_mutex_lock(&self->mutex);
    self->is_active = true;
    self->done = 0;
    if (self->sends) {
        self->unready = self->partitions;
        for (int i = 0; i < self->partitions; i++)
            self->pieces[i].is_started = false;
    } else if (self->pieces) {
        receive_pieces(self);
    } else if (!match(self)) {
        keep_error(self, engine_result(
                             (is_on_host(self) ? tutti_task_serve : tutti_task_start)(step_match, self, &self->task)));
    }
    pthread_mutex_unlock(&self->mutex);
    return MPI_SUCCESS;
}

/* With one thread in MPI, nothing could end the wait. The partition is not sent, so the receiver never takes it for
 * ready. */
static void skip_unready(struct partitioned *self)
{
    keep_error(self, fail(MPI_ERR_REQUEST, "partition %d was never marked ready", self->done));
    self->pieces[self->done].is_started = true;
    self->unready--;
}

static tutti_request *first_pending(struct partitioned *self, bool blocks)
{
    if (!match(self))
        return self->awaited_header->request.parts->pending;
    for (; self->done < self->header.count; self->done++) {
        struct piece *piece = &self->pieces[self->done];
        if (!piece->is_started && blocks && process.serial)
            skip_unready(self);
        if (!piece->is_started && !self->task && tutti_task_start(step_until_ready, self, &self->task) != TUTTI_OK)
            require_memory(NULL);
        if (!piece_test(self, piece))
            return piece->is_started ? piece->pending : self->task;
    }
    return tutti_is_complete(self->task) ? NULL : self->task;
}

static void partitioned_find_pending(struct request *request, bool blocks)
{
    struct partitioned *self = (struct partitioned *)request;
    pthread_mutex_lock(&self->mutex);
    request->parts->pending = NULL;
    request->parts->pending = first_pending(self, blocks);
    pthread_mutex_unlock(&self->mutex);
}

static int partitioned_finish(struct request *request)
{
    struct partitioned *self = (struct partitioned *)request;
    pthread_mutex_lock(&self->mutex);
    self->is_active = false;
    tutti_wait(self->task);
    self->task = NULL;
    header_collect(self);
    int error = kept_error(self);
    pthread_mutex_unlock(&self->mutex);
    return error;
}

static int partitioned_report(struct request *request, MPI_Status *status)
{
    const struct partitioned *self = (struct partitioned *)request;
    if (!self->sends)
        status_set(status, self->peer, self->peer == MPI_PROC_NULL ? MPI_ANY_TAG : self->tag,
                   MIN(sent_bytes(self), self->data.bytes));
    return MPI_SUCCESS;
}

/* A receive that was never started still takes its header, or the next one would. */
static void partitioned_destroy(struct request *request)
{
    struct partitioned *self = (struct partitioned *)request;
    if (self->awaited_header)
        mpi_request_free(&(struct request *){&self->awaited_header->request});
    if (self->sends && self->header.first_tag) {
        face_lock();
        LIST_REMOVE(self, in_sends);
        face_unlock();
    }
    object_release(self->data.type);
    pthread_mutex_destroy(&self->mutex);
    free(self->pieces);
    free(self->cause);
}

static const struct request_class partitioned_class = {.start = partitioned_start,
                                                       .find_pending = partitioned_find_pending,
                                                       .finish = partitioned_finish,
                                                       .report = partitioned_report,
                                                       .destroy = partitioned_destroy};

/* ---- Initializing ---- */

static struct header_message *header_start(const struct partitioned *self)
{
    static const struct request_class class = {0};
    struct comm *comm = self->request.comm;
    struct header_message *message = request_create(&class, sizeof *message, comm, 1);
    struct data data = data_of_bytes(&message->header, sizeof message->header);
    memcpy(&message->header, &self->header, sizeof message->header); /* with its padding */
    part_set(message->request.parts, self->sends ? PART_SEND : PART_RECV, &data, comm->first_peer + self->peer,
             TAG_PARTITION_HEADERS + self->tag % HEADER_TAGS);
    request_start(&message->request);
    return message;
}

static int init_send(struct partitioned *self)
{
    self->header.tag = self->tag;
    self->header.count = self->partitions;
    self->header.partition_bytes = self->data.bytes / (size_t)self->partitions;
    TRY(tags_take(self));
    pieces_create(self);
    return self->peer == MPI_PROC_NULL ? MPI_SUCCESS
                                       : mpi_request_free(&(struct request *){&header_start(self)->request});
}

static int init_receive(struct partitioned *self)
{
    if (self->peer == MPI_PROC_NULL)
        pieces_create(self);
    else
        self->awaited_header = header_start(self);
    return MPI_SUCCESS;
}

int mpi_partitioned_init(const void *buf, int partitions, MPI_Count count, struct datatype *datatype, int peer, int tag,
                         struct comm *comm, struct info *info, struct request **request, int sends)
{
    struct data data;
    (void)info;
    if (partitions < 1 || partitions > MOST_PARTITIONS)
        return fail(MPI_ERR_ARG, "partitions is %d, but must be from 1 to %d", partitions, MOST_PARTITIONS);
    if (count < 0)
        return fail_negative(MPI_ERR_COUNT, "count", count);
    if (__builtin_mul_overflow(count, partitions, &count))
        return fail(MPI_ERR_COUNT, "partitions times count is more than any buffer holds");
    if (peer != MPI_PROC_NULL)
        TRY(comm_check_rank(comm, peer, sends ? "dest" : "source"));
    TRY(check_tag(tag, "tag"));
    TRY(data_describe(&data, buf, peer == MPI_PROC_NULL ? 0 : count, datatype, &plain_names));

    struct partitioned *self = request_create(&partitioned_class, sizeof *self, comm, 1);
    pthread_mutex_init(&self->mutex, NULL);
    self->sends = sends;
    self->peer = peer;
    self->tag = tag;
    self->partitions = partitions;
    self->data = data;
    object_hold(data.type);
    return request_launch(&self->request, sends ? init_send(self) : init_receive(self), PERSISTENT, NULL, request);
}

/* ---- Marking and testing partitions ---- */

static int blame(struct request *request, int error)
{
    if (error)
        error_set_owner(request->owner);
    return error;
}

static int check_side(const struct request *request, bool sends)
{
    if (request->class != &partitioned_class || ((const struct partitioned *)request)->sends != sends)
        return fail(MPI_ERR_REQUEST, "request does not come from %s", sends ? "MPI_Psend_init" : "MPI_Precv_init");
    return MPI_SUCCESS;
}

static int check_partition(const struct partitioned *self, int partition)
{
    if (partition < 0 || partition >= self->partitions)
        return fail(MPI_ERR_ARG, "there is no partition %d: they are 0 to %d", partition, self->partitions - 1);
    return MPI_SUCCESS;
}

/* Some partitions: `count` of `list`, or with no list those from `first` on. */
struct selection {
    const int *list;
    int first, count;
};

static int selected(struct selection selection, int index)
{
    return selection.list ? selection.list[index] : selection.first + index;
}

/* Claims all of the partitions or none, so that a call that is refused has no effect. */
static int claim(struct partitioned *self, struct selection selection)
{
    if (!self->is_active)
        return fail(MPI_ERR_REQUEST, "request has not been started");
    for (int i = 0; i < selection.count; i++) {
        int partition = selected(selection, i), error = check_partition(self, partition);
        if (!error && self->pieces[partition].is_started)
            error = fail(MPI_ERR_ARG, "partition %d is marked ready twice", partition);
        if (error) {
            while (i--)
                self->pieces[selected(selection, i)].is_started = false;
            return error;
        }
        self->pieces[partition].is_started = true;
    }
    return MPI_SUCCESS;
}

/* As with any nonblocking send, the engine's errors are reported by the wait. */
static int mark_ready(struct request *request, struct selection selection)
{
    struct partitioned *self = (struct partitioned *)request;
    TRY(check_side(request, true));
    pthread_mutex_lock(&self->mutex);
    int error = claim(self, selection);
    for (int i = 0; !error && i < selection.count; i++)
        piece_start(self, selected(selection, i));
    if (!error && atomic_fetch_sub(&self->unready, selection.count) == selection.count && self->task)
        tutti_task_wake();
    pthread_mutex_unlock(&self->mutex);
    return error;
}

int mpi_pready(int partition, struct request *request)
{
    return blame(request, mark_ready(request, (struct selection){NULL, partition, 1}));
}

int mpi_pready_range(int low, int high, struct request *request)
{
    if (low < 0 || high < low || high >= MOST_PARTITIONS)
        return blame(request, fail(MPI_ERR_ARG, "%d to %d is no range of partitions", low, high));
    return blame(request, mark_ready(request, (struct selection){NULL, low, high - low + 1}));
}

int mpi_pready_list(int length, const int partitions[], struct request *request)
{
    return blame(request, mark_ready(request, (struct selection){partitions, 0, length}));
}

/* An operation that a receive's partition waits for, or NULL. If the two sides differ in size, that may be any piece.
 */
static tutti_request *find_missing(struct partitioned *self, int partition)
{
    if (!match(self))
        return self->awaited_header->request.parts->pending;
    header_collect(self);
    int64_t count = self->header.count, first = 0, end = count;
    if (sent_bytes(self) == self->data.bytes) {
        first = partition * count / self->partitions;
        end = ((partition + 1) * count + self->partitions - 1) / self->partitions;
    }
    for (int64_t i = first; i < end; i++)
        if (!piece_test(self, &self->pieces[i]))
            return self->pieces[i].pending;
    return NULL;
}

static int test_partition(struct request *request, int partition, int *flag)
{
    struct partitioned *self = (struct partitioned *)request;
    TRY(check_side(request, false));
    TRY(check_partition(self, partition));
    pthread_mutex_lock(&self->mutex);
    tutti_request *missing = self->is_active ? find_missing(self, partition) : NULL;
    while (missing && tutti_wait_any(&missing, 1, 0) == TUTTI_OK)
        missing = find_missing(self, partition);
    *flag = !missing;
    int error = self->is_active && !missing ? kept_error(self) : MPI_SUCCESS;
    pthread_mutex_unlock(&self->mutex);
    return error;
}

int mpi_parrived(struct request *request, int partition, int *flag)
{
    *flag = true;
    return request ? blame(request, test_partition(request, partition, flag)) : MPI_SUCCESS;
}
