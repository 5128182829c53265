/* Tagged sends and receives. */
#include "comm/arguments.h"
#include "comm/device/attached.h"

#include <math.h>

enum { FAST_RECV_POLLS = 128 }; /* of the FIFO, before a receive is posted: long enough for a reply from another core */

static ALWAYS_INLINE tutti_status check_address(tutti_comm *comm, enum request_kind kind, int rank, int tag)
{
    bool sends = kind == REQUEST_SEND;
    if (unlikely(!comm || !load_acquire(&comm->is_open)))
        return comm_explain(comm, "comm");
    if (unlikely(rank >= comm->team.size || rank < (sends ? 0 : TUTTI_ANY_SOURCE)))
        return fail(TUTTI_ERR_ARGUMENT, "%s is %d, but the ranks are 0 to %d", sends ? "destination" : "source", rank,
                    comm->team.size - 1);
    if (unlikely(tag < (sends ? 0 : TUTTI_ANY_TAG)))
        return fail(TUTTI_ERR_ARGUMENT, "tag is %d, but must be 0 or more", tag);
    if (unlikely(sends && tag >= TUTTI_TICKETS))
        return fail(TUTTI_ERR_ARGUMENT, "tag is %d, but must be less than %d", tag, TUTTI_TICKETS);
    return TUTTI_OK;
}

static ALWAYS_INLINE void message_init(tutti_request *request, enum request_kind kind, tutti_comm *comm, int rank,
                                       int tag, tutti_envelope *envelope)
{
    request_init(request, kind, comm);
    request->transfer.rank = rank;
    request->transfer.tag = tag;
    request->transfer.signature = 0;
    request->transfer.packer = NULL;
    request->transfer.is_synchronous = false;
    request->envelope = envelope;
}

static ALWAYS_INLINE bool send_fast(tutti_comm *comm, const void *data, size_t bytes, int rank, int tag)
{
    if (!engine_try_lock(comm->engine))
        return false;
    bool is_sent = link_send_fast(&comm->team.mailbox, comm->team.members[rank].address, tag, 0, data, bytes);
    if (is_sent)
        recorder_message(&comm->diag.recorder, CALL_SEND, rank, tag, bytes);
    engine_unlock(comm->engine);
    return is_sent;
}

static ALWAYS_INLINE bool recv_fast(tutti_comm *comm, void *buffer, size_t room, int rank, int tag,
                                    tutti_envelope *envelope)
{
    struct team *team = &comm->team;
    tutti_envelope found = {rank, tag, 0};
    enum fast_recv result = FAST_RECV_EMPTY;
    int polls = load_relaxed(&comm->engine->is_oversubscribed) ? 1 : FAST_RECV_POLLS;
    for (; polls && result == FAST_RECV_EMPTY && engine_try_lock(comm->engine); polls--) {
        result = link_recv_fast(&team->mailbox, team->members[rank].address.peer, buffer, room, &found);
        if (result == FAST_RECV_DONE)
            recorder_message(&comm->diag.recorder, CALL_RECV, rank, tag, room);
        engine_unlock(comm->engine);
    }
    if (result == FAST_RECV_DONE && envelope)
        *envelope = found;
    return result == FAST_RECV_DONE;
}

static ALWAYS_INLINE tutti_status submit(enum request_kind kind, tutti_comm *comm, void *buffer, size_t count,
                                         tutti_type type, int rank, int tag, tutti_envelope *envelope,
                                         bool is_synchronous, tutti_request **handle)
{
    unsigned packed = type & (kind == REQUEST_SEND ? TUTTI_PACKED_SEND : TUTTI_PACKED_RECV);
    tutti_request request;
    size_t bytes;
    tutti_status status;
    if (handle)
        *handle = NULL;
    if ((status = check_address(comm, kind, rank, tag)) || (status = check_flagged_type(type, packed)) ||
        (status = check_count(count, type_sizes[type ^ packed], "", &bytes)) ||
        (status = check_buffer(buffer, bytes, kind == REQUEST_SEND ? "send" : "recv")))
        return refuse(status);
    if (!packed && !group_depth && !comm->proxy &&
        (kind == REQUEST_SEND ? !is_synchronous && send_fast(comm, buffer, bytes, rank, tag)
                              : !handle && rank >= 0 && recv_fast(comm, buffer, bytes, rank, tag, envelope)))
        return TUTTI_OK;
    message_init(&request, kind, comm, rank, tag, envelope);
    request.transfer.buffer = packed ? packed_start(0) : buffer;
    request.transfer.bytes = bytes;
    request.transfer.packer = packed ? buffer : NULL;
    request.transfer.is_synchronous = is_synchronous;
    return operation_submit(&request, handle);
}

tutti_status tutti_send(tutti_comm *comm, const void *send, size_t count, tutti_type type, int destination, int tag,
                        tutti_request **request)
{
    return submit(REQUEST_SEND, comm, (void *)send, count, type, destination, tag, NULL, false, request);
}

tutti_status tutti_send_synchronous(tutti_comm *comm, const void *send, size_t count, tutti_type type, int destination,
                                    int tag, tutti_request **request)
{
    return submit(REQUEST_SEND, comm, (void *)send, count, type, destination, tag, NULL, true, request);
}

tutti_status tutti_recv(tutti_comm *comm, void *recv, size_t count, tutti_type type, int source, int tag,
                        tutti_envelope *envelope, tutti_request **request)
{
    return submit(REQUEST_RECV, comm, recv, count, type, source, tag, envelope, false, request);
}

static tutti_status await_message(tutti_comm *comm, int source, int tag, double seconds, tutti_envelope *envelope,
                                  int *ticket)
{
    tutti_request probe;
    tutti_status status = check_address(comm, REQUEST_PROBE, source, tag);
    if (status != TUTTI_OK)
        return status;
    if (comm->proxy)
        return fail(TUTTI_ERR_ARGUMENT, "a communicator with devices cannot use probes");
    if (isnan(seconds))
        return fail(TUTTI_ERR_ARGUMENT, "seconds is not a number");
    message_init(&probe, REQUEST_PROBE, comm, source, tag, envelope);
    probe.ticket = ticket;
    store_relaxed(&probe.transfer.status, TUTTI_PENDING);
    status = request_await(&probe, seconds > 0 ? clock_now() + seconds : 0);
    request_end(&probe, status);
    return status;
}

tutti_status tutti_probe(tutti_comm *comm, int source, int tag, double seconds, tutti_envelope *envelope)
{
    return await_message(comm, source, tag, seconds, envelope, NULL);
}

tutti_status tutti_claim(tutti_comm *comm, int source, int tag, double seconds, tutti_envelope *envelope, int *ticket)
{
    return ticket ? await_message(comm, source, tag, seconds, envelope, ticket)
                  : fail(TUTTI_ERR_ARGUMENT, "ticket is NULL");
}

tutti_status tutti_cancel(tutti_request *request)
{
    if (request && request->kind == REQUEST_RECV && !request->comm->is_inherited) {
        engine_lock(request->comm->engine);
        link_cancel(&request->transfer);
        engine_unlock(request->comm->engine);
    }
    return TUTTI_OK;
}
