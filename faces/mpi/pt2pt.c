/* Sends, receives and probes. */
#include "request.h"

#include <math.h>

/* An MPI_Message: a message that a matched probe has claimed. */
struct message {
    struct object object;
    struct comm *comm; /* held; NULL in MPI_MESSAGE_NO_PROC */
    tutti_envelope envelope;
    int ticket;
};

static struct message no_message;

__attribute__((constructor)) static void predefine_message(void)
{
    object_predefine(&no_message, KIND_MESSAGE, (uintptr_t)MPI_MESSAGE_NO_PROC, NULL);
}

/* A send, a receive or both. The receive, if any, is parts[0]. A part whose peer is MPI_PROC_NULL stays PART_OTHER
 * and never starts. */
struct pt2pt {
    struct request request;
    bool receives;
    int claimed_tag; /* the message's real tag, for MPI_Mrecv, whose part has the ticket as its tag */
    void *copy;      /* MPI_Sendrecv_replace's copy of the outgoing data, or NULL */
};

static int pt2pt_report(struct request *request, MPI_Status *status)
{
    const struct pt2pt *pt2pt = (struct pt2pt *)request;
    const struct part *part = request->parts;
    if (!status || (!pt2pt->receives && !request->is_cancelled))
        return MPI_SUCCESS;
    if (request->is_cancelled)
        mpi_status_set_cancelled(status, true);
    else if (part->kind == PART_OTHER)
        status_set(status, MPI_PROC_NULL, MPI_ANY_TAG, 0);
    else
        status_set(status, part->envelope.source - request->comm->first_peer,
                   part->tag >= TUTTI_PRIVATE_TAGS ? pt2pt->claimed_tag : part->envelope.tag,
                   MIN(part->envelope.bytes, part->data.bytes));
    return MPI_SUCCESS;
}

/* A call that both sends and receives has only its receive cancelled. */
static int pt2pt_cancel(struct request *request)
{
    struct part *part = request->parts;
    tutti_status status = TUTTI_OK;
    face_lock();
    if (part->kind == PART_RECV && part->tag < TUTTI_PRIVATE_TAGS)
        tutti_cancel(part->pending);
    else if (part->kind != PART_RECV && request->state == REQUEST_ACTIVE && !request->parts_done)
        status = tutti_cancel_send(&part->pending, part->receipt);
    part->receipt = 0;
    face_unlock();
    return engine_result(status);
}

static void pt2pt_destroy(struct request *request)
{
    free(((struct pt2pt *)request)->copy);
}

const struct request_class pt2pt_class = {.report = pt2pt_report, .cancel = pt2pt_cancel, .destroy = pt2pt_destroy};

/* ---- A buffered send is complete once a detached one has a copy of its data ---- */

struct buffered {
    struct pt2pt pt2pt;
    struct request *detached; /* held while the request is active; or NULL */
};

static int buffered_start(struct request *request)
{
    struct buffered *buffered = (struct buffered *)request;
    request->parts->receipt = 0;
    TRY(comm_check_revoked(request->comm));
    if (!request->parts->data.type)
        return MPI_SUCCESS;
    TRY(buffer_send(request->comm, request->parts, &buffered->detached));
    request->parts->receipt = buffered->detached->parts->receipt;
    return MPI_SUCCESS;
}

static int buffered_cancel(struct request *request)
{
    struct request *detached = ((struct buffered *)request)->detached;
    if (detached && request->state == REQUEST_ACTIVE && buffer_take_back(detached))
        request->parts->pending = detached->parts->pending;
    return pt2pt_cancel(request);
}

static int buffered_retire(struct request *request)
{
    struct buffered *buffered = (struct buffered *)request;
    object_release(buffered->detached);
    buffered->detached = NULL;
    return MPI_SUCCESS;
}

static const struct request_class buffered_class = {
    .start = buffered_start, .report = pt2pt_report, .cancel = buffered_cancel, .retire = buffered_retire};

/* ---- Starting ---- */

static int set_send(struct part *part, int kind, const struct comm *comm, const struct data *data, int dest, int tag)
{
    TRY(check_tag(tag, "tag"));
    if (dest == MPI_PROC_NULL)
        return comm_check_revoked(comm);
    TRY(comm_check_rank(comm, dest, "dest"));
    part_set(part, kind, data, comm->first_peer + dest, tag);
    return MPI_SUCCESS;
}

/* Checks *source and *tag, and translates them to the engine's values. Sets *is_null if the source is MPI_PROC_NULL. */
static ALWAYS_INLINE int translate_match(const struct comm *comm, int *source, int *tag, bool *is_null)
{
    *is_null = *source == MPI_PROC_NULL;
    if (likely(translate_valid_match(comm, source, tag)))
        return MPI_SUCCESS;
    if (*tag != MPI_ANY_TAG)
        TRY(check_tag(*tag, "tag"));
    return *is_null ? comm_check_revoked(comm) : comm_check_rank(comm, *source, "source");
}

static int set_recv(struct pt2pt *pt2pt, const struct data *data, int source, int tag)
{
    bool is_null = true;
    TRY(translate_match(pt2pt->request.comm, &source, &tag, &is_null));
    pt2pt->receives = true;
    if (!is_null)
        part_set(pt2pt->request.parts, PART_RECV, data, source, tag);
    return MPI_SUCCESS;
}

/* data_describe(), except that the buffer and count are ignored if the peer is MPI_PROC_NULL. */
static int describe(struct data *data, const void *buffer, MPI_Count count, struct datatype *type, int peer,
                    const struct data_names *names)
{
    return data_describe(data, buffer, peer == MPI_PROC_NULL ? 0 : count, type, names);
}

static bool may_be_simple(void)
{
    return process.serial && !process.tolerates_faults;
}

/* Marks a request with one part, whose arguments are valid. */
static int launch_one(struct request *request, int error, int form, MPI_Status *status, struct request **handle)
{
    request->is_simple = request->parts->kind != PART_OTHER && may_be_simple();
    return request_launch(request, error, form, status, handle);
}

/* All have the size of a struct pt2pt, so that any can be reused. */
SHORT_PATH struct request *plain_request_create(const struct request_class *class, struct comm *comm, int kind)
{
    struct request *request = request_reuse(comm);
    if (unlikely(!request)) {
        request = request_create(class, sizeof(struct pt2pt), comm, 1);
        request->is_simple = may_be_simple();
    }
    request->class = class;
    request->parts->kind = kind;
    ((struct pt2pt *)request)->receives = kind == PART_RECV;
    return request;
}

int mpi_send(const void *buf, MPI_Count count, struct datatype *datatype, int dest, int tag, struct comm *comm,
             int mode, int form, struct request **request)
{
    static const int kinds[] = {
        [SEND_STANDARD] = PART_SEND, [SEND_SYNCHRONOUS] = PART_SYNCHRONOUS_SEND, [SEND_BUFFERED] = PART_OTHER};
    struct data data;
    TRY(describe(&data, buf, count, datatype, dest, &plain_names));
    struct request *send = mode == SEND_BUFFERED ? request_create(&buffered_class, sizeof(struct buffered), comm, 1)
                                                 : request_create(&pt2pt_class, sizeof(struct pt2pt), comm, 1);
    return launch_one(send, set_send(send->parts, kinds[mode], comm, &data, dest, tag), form, NULL, request);
}

static NOINLINE int recv_in_general(void *buf, MPI_Count count, struct datatype *datatype, int source, int tag,
                                    struct comm *comm, MPI_Status *status, int form, struct request **request)
{
    struct data data;
    TRY(describe(&data, buf, count, datatype, source, &plain_names));
    struct pt2pt *recv = request_create(&pt2pt_class, sizeof *recv, comm, 1);
    return launch_one(&recv->request, set_recv(recv, &data, source, tag), form, status, request);
}

SHORT_PATH int mpi_recv(void *buf, MPI_Count count, struct datatype *datatype, int source, int tag, struct comm *comm,
                        MPI_Status *status, int form, struct request **request)
{
    size_t bytes;
    if (form != NONBLOCKING || !is_plain_on_host(buf, count, datatype, &bytes) || bytes > PTRDIFF_MAX ||
        !translate_valid_match(comm, &source, &tag))
        return recv_in_general(buf, count, datatype, source, tag, comm, status, form, request);
    struct request *recv = *request = plain_request_create(&pt2pt_class, comm, PART_RECV);
    struct part *part = recv->parts;
    part->data.bytes = bytes;
    request_set_started(recv,
                        tutti_recv(comm->tutti, buf, bytes, TUTTI_UINT8, source, tag, &part->envelope, &part->pending));
    return MPI_SUCCESS;
}

/* Takes over `copy`. */
static int send_and_receive(const struct data *out, int dest, int sendtag, const struct data *in, int source,
                            int recvtag, struct comm *comm, void *copy, MPI_Status *status, int form,
                            struct request **request)
{
    struct pt2pt *both = request_create(&pt2pt_class, sizeof *both, comm, 2);
    both->copy = copy;
    int error = set_recv(both, in, source, recvtag);
    error = error ? error : set_send(&both->request.parts[1], PART_SEND, comm, out, dest, sendtag);
    return request_launch(&both->request, error, form, status, request);
}

int mpi_sendrecv(const void *sendbuf, MPI_Count sendcount, struct datatype *sendtype, int dest, int sendtag,
                 void *recvbuf, MPI_Count recvcount, struct datatype *recvtype, int source, int recvtag,
                 struct comm *comm, MPI_Status *status, int form, struct request **request)
{
    struct data out, in;
    TRY(describe(&out, sendbuf, sendcount, sendtype, dest, &send_names));
    TRY(describe(&in, recvbuf, recvcount, recvtype, source, &recv_names));
    return send_and_receive(&out, dest, sendtag, &in, source, recvtag, comm, NULL, status, form, request);
}

int mpi_sendrecv_replace(void *buf, MPI_Count count, struct datatype *datatype, int dest, int sendtag, int source,
                         int recvtag, struct comm *comm, MPI_Status *status, int form, struct request **request)
{
    struct data in;
    void *copy = NULL;
    TRY(describe(&in, buf, count, datatype, dest == MPI_PROC_NULL ? source : dest, &plain_names));
    struct data out = in;
    if (dest != MPI_PROC_NULL && source != MPI_PROC_NULL) {
        TRY(buffer_allocate(in.bytes, &copy));
        data_pack(&in, 0, copy, in.bytes);
        out = data_of_bytes(copy, in.bytes);
    }
    return send_and_receive(&out, dest, sendtag, &in, source, recvtag, comm, copy, status, form, request);
}

static void message_destroy(void *self)
{
    object_release(((struct message *)self)->comm);
}

SHORT_PATH int mpi_probe(int source, int tag, struct comm *comm, int *flag, struct message **message,
                         MPI_Status *status)
{
    bool is_null = true;
    tutti_envelope envelope;
    int ticket = 0;
    TRY(translate_match(comm, &source, &tag, &is_null));
    double seconds = flag ? 0 : INFINITY;
    tutti_status found = is_null   ? TUTTI_OK
                         : message ? tutti_claim(comm->tutti, source, tag, seconds, &envelope, &ticket)
                                   : tutti_probe(comm->tutti, source, tag, seconds, &envelope);
    if (flag)
        *flag = false;
    if (likely(found == TUTTI_PENDING))
        return MPI_SUCCESS;
    if (found != TUTTI_OK)
        return fail_engine(found);
    if (flag)
        *flag = true;
    if (is_null)
        envelope = (tutti_envelope){MPI_PROC_NULL + comm->first_peer, MPI_ANY_TAG, 0};
    status_set(status, envelope.source - comm->first_peer, envelope.tag, envelope.bytes);
    if (message && is_null) {
        *message = &no_message;
    } else if (message) {
        *message = object_create(KIND_MESSAGE, sizeof **message, message_destroy);
        (*message)->comm = object_hold(comm);
        (*message)->envelope = envelope;
        (*message)->ticket = ticket;
    }
    return MPI_SUCCESS;
}

int mpi_mrecv(void *buf, MPI_Count count, struct datatype *datatype, struct message **handle, MPI_Status *status,
              int form, struct request **request)
{
    struct message *message = *handle;
    struct data data;
    int error = describe(&data, buf, count, datatype, message->comm ? 0 : MPI_PROC_NULL, &plain_names);
    if (error) {
        error_set_owner(message->comm);
        return error;
    }
    struct pt2pt *recv = request_create(&pt2pt_class, sizeof *recv, message->comm, 1);
    recv->receives = true;
    recv->claimed_tag = message->envelope.tag;
    if (message->comm)
        part_set(recv->request.parts, PART_RECV, &data, message->envelope.source, message->ticket);
    object_release(message);
    *handle = NULL;
    return request_launch(&recv->request, MPI_SUCCESS, form, status, request);
}
