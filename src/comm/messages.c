/* Tagged sends and receives. */
#include "comm/arguments.h"
#include "comm/device/attached.h"
#include "comm/device_copier.h"
#include "comm/receipt.h"

#include <math.h>
#include <stdlib.h>

enum { FAST_RECV_POLLS = 128 }; /* of the FIFO, before a receive is posted: long enough for a reply from another core */

enum { ANY_MEMORY_FLAGS = TUTTI_ANY_MEMORY | TUTTI_AFTER_DEFAULT_STREAM };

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

/* What a send or a receive was called with, once that is checked. */
struct message {
    enum request_kind kind;
    void *buffer;
    size_t bytes;
    int rank, tag;
    tutti_envelope *envelope;
    bool is_packed, is_synchronous;
    tutti_caller caller;
};

/* Does not hold the communicator. */
static ALWAYS_INLINE void message_init(tutti_request *request, tutti_comm *comm, const struct message *message)
{
    request->kind = message->kind;
    request->comm = comm;
    request->caller = message->caller;
    request->watchdog = (struct watchdog){0};
    request->envelope = message->envelope;
    request->transfer.buffer = message->is_packed ? packed_start(0) : message->buffer;
    request->transfer.bytes = message->bytes;
    request->transfer.rank = message->rank;
    request->transfer.tag = message->tag;
    request->transfer.signature = 0;
    request->transfer.packer = message->is_packed ? message->buffer : NULL;
    request->transfer.is_synchronous = message->is_synchronous;
}

/* ---- With no request ---- */

enum fast_send { FAST_SEND_DONE, FAST_SEND_UNFIT, FAST_SEND_TO_BATCH };

/* Only a send with a request may be batched, since the wait for that sends it. `receipt` may be NULL. */
static ALWAYS_INLINE enum fast_send send_fast(tutti_comm *comm, const void *data, size_t bytes, int rank, int tag,
                                              bool has_request, tutti_receipt *receipt, tutti_caller caller)
{
    if (!engine_try_lock(comm->engine))
        return FAST_SEND_UNFIT;
    struct mailbox_address to = comm->team.members[rank].mailbox; /* a send that is unfit creates its peer */
    enum fast_send result = FAST_SEND_UNFIT;
    if (has_request && link_join_burst(to.peer, bytes)) {
        result = FAST_SEND_TO_BATCH;
    } else if (link_send_fast(&comm->team.mailbox, to, tag, 0, data, bytes)) {
        recorder_message(&comm->diag.recorder, CALL_SEND, rank, tag, bytes, caller);
        if (receipt)
            *receipt = receipt_add(comm->engine, (struct receipt){comm->team.mailbox.id, rank, tag,
                                                                  link_last_token(to.peer), (uint32_t)bytes});
        result = FAST_SEND_DONE;
    }
    engine_unlock(comm->engine);
    return result;
}

static ALWAYS_INLINE bool recv_fast(tutti_comm *comm, void *buffer, size_t room, int rank, int tag,
                                    tutti_envelope *envelope, tutti_caller caller)
{
    struct team *team = &comm->team;
    tutti_envelope found = {rank, tag, 0};
    enum fast_recv result = FAST_RECV_EMPTY;
    int polls = load_relaxed(&comm->engine->is_oversubscribed) ? 1 : FAST_RECV_POLLS;
    for (; polls && result == FAST_RECV_EMPTY && engine_try_lock(comm->engine); polls--) {
        result = link_recv_fast(&team->mailbox, team->members[rank].mailbox.peer, buffer, room, &found);
        if (result == FAST_RECV_DONE)
            recorder_message(&comm->diag.recorder, CALL_RECV, rank, tag, room, caller);
        else if (result == FAST_RECV_UNFIT)
            team_peer(team, rank); /* so that the next receive has it */
        engine_unlock(comm->engine);
    }
    if (result == FAST_RECV_DONE && envelope)
        *envelope = found;
    return result == FAST_RECV_DONE;
}

/* No packer may run under the lock, so a short message passes through the stack, where its lines are in the cache. */
static __attribute__((noinline)) bool send_packed_fast(tutti_comm *comm, struct message message, tutti_receipt *receipt)
{
    _Alignas(CACHE_LINE) char stream[SHORT_PAYLOAD_BYTES];
    const tutti_packer *packer = message.buffer;
    if (message.bytes > sizeof stream || !message.bytes)
        return false;
    packer->pack(packer, 0, stream, message.bytes);
    return send_fast(comm, stream, message.bytes, message.rank, message.tag, false, receipt, message.caller) ==
           FAST_SEND_DONE;
}

static __attribute__((noinline)) bool recv_packed_fast(tutti_comm *comm, struct message message)
{
    _Alignas(CACHE_LINE) char stream[SHORT_PAYLOAD_BYTES];
    const tutti_packer *packer = message.buffer;
    tutti_envelope found;
    if (message.bytes > sizeof stream || !message.bytes ||
        !recv_fast(comm, stream, message.bytes, message.rank, message.tag, &found, message.caller))
        return false;
    if (found.bytes)
        packer->unpack(packer, 0, stream, found.bytes);
    if (message.envelope)
        *message.envelope = found;
    return true;
}

/* ---- With a request ---- */

static __attribute__((noinline)) tutti_status submit_in_general(tutti_comm *comm, struct message message,
                                                                tutti_request **handle)
{
    tutti_request request;
    message_init(&request, comm, &message);
    comm_hold(comm);
    return operation_submit(&request, handle);
}

/* What request_submit() does with a handle, but the request is built in its place, and the lock is taken once. */
static ALWAYS_INLINE tutti_status start_nonblocking(tutti_comm *comm, const struct message *message, bool is_batched,
                                                    tutti_request **handle)
{
    struct engine *engine = comm->engine;
    engine_lock(engine);
    tutti_request *request = request_take_spare(engine);
    if (unlikely(!request)) {
        engine_unlock(engine);
        *handle = NULL;
        return fail(TUTTI_ERR_MEMORY, "no memory for a request");
    }
    comm->references++;
    message_init(request, comm, message);
    message_start(request, is_batched);
    messages_leave_running(engine);
    engine_unlock(engine);
    *handle = request;
    return TUTTI_OK;
}

static __attribute__((noinline)) tutti_status start_any(tutti_comm *comm, struct message message, bool is_batched,
                                                        tutti_request **handle)
{
    return start_nonblocking(comm, &message, is_batched, handle);
}

/* A nonblocking send of a copy on the host, as a task that frees the copy. */
struct copied_send {
    tutti_request *request;
    char bytes[];
};

static tutti_status step_copied_send(void *context)
{
    struct copied_send *send = context;
    tutti_status status = tutti_test(send->request);
    if (status != TUTTI_PENDING)
        free(send);
    return status;
}

static tutti_status send_copy(tutti_comm *comm, struct message message, tutti_device device, tutti_request **handle)
{
    struct copied_send *send = malloc(sizeof *send + message.bytes);
    if (!send)
        return fail(TUTTI_ERR_MEMORY, "no memory for a copy of %zu bytes", message.bytes);
    tutti_status status = tutti_device_copy(device, send->bytes, message.buffer, message.bytes);
    message.buffer = send->bytes;
    if (status == TUTTI_OK && (status = submit_in_general(comm, message, &send->request)) == TUTTI_OK) {
        tutti_request *inner = send->request; /* another thread's step may free `send` at once */
        if (tutti_task_start(step_copied_send, send, handle) == TUTTI_OK) {
            (*handle)->task.inner = inner;
            return TUTTI_OK;
        }
        status = tutti_wait(send->request); /* it has started, and there is no other way to end it */
    }
    free(send);
    return status;
}

/* In one queue, a copy that is made after the call would stand behind the program's next kernel, which may be waiting
 * for the receiver. So a nonblocking send then copies at once, and can only do that to the host. */
static __attribute__((noinline)) tutti_status
submit_on_device(tutti_comm *comm, struct message message, tutti_device device, tutti_type type, tutti_request **handle)
{
    if (message.kind == REQUEST_SEND && handle && !group_depth && device_has_one_queue(device))
        return send_copy(comm, message, device, handle);
    tutti_request request;
    message_init(&request, comm, &message);
    tutti_status status =
        device_copier_prepare(comm->engine, &request.transfer, device, type & TUTTI_AFTER_DEFAULT_STREAM);
    if (status != TUTTI_OK)
        return refuse(status);
    comm_hold(comm);
    return request_submit(&request, handle);
}

/* Always inlined, so that `message` stays in registers on the fast paths. */
static ALWAYS_INLINE tutti_status submit(tutti_comm *comm, struct message message, size_t count, tutti_type type,
                                         unsigned any_memory, tutti_request **handle, tutti_receipt *receipt)
{
    bool sends = message.kind == REQUEST_SEND;
    unsigned packed = type & (sends ? TUTTI_PACKED_SEND : TUTTI_PACKED_RECV);
    size_t bytes;
    tutti_status status;
    if (handle)
        *handle = NULL;
    if (unlikely(!comm))
        return refuse(comm_explain(comm, "comm"));
    if ((status = check_address(comm, message.kind, message.rank, message.tag)) ||
        (status = check_flagged_type(type, packed | any_memory)) ||
        (status = check_count(count, type_sizes[(type ^ packed) & ~any_memory], "", &bytes)) ||
        (status = check_buffer(message.buffer, bytes, sends ? "send" : "recv")))
        return refuse(status);
    message.bytes = bytes;
    message.is_packed = packed;
    if (any_memory && bytes && !packed && !comm->proxy) {
        tutti_device device = tutti_device_of(message.buffer);
        if (device.vendor != TUTTI_HOST)
            return submit_on_device(comm, message, device, type, handle);
    }
    if (unlikely(group_depth || comm->proxy))
        return submit_in_general(comm, message, handle);

    bool may_be_fast = sends ? !message.is_synchronous : !handle && message.rank >= 0;
    enum fast_send sent = FAST_SEND_UNFIT;
    if (may_be_fast && unlikely(packed)) {
        if (sends ? send_packed_fast(comm, message, receipt) : recv_packed_fast(comm, message))
            return TUTTI_OK;
    } else if (may_be_fast && sends) {
        if ((sent = send_fast(comm, message.buffer, bytes, message.rank, message.tag, handle, receipt,
                              message.caller)) == FAST_SEND_DONE)
            return TUTTI_OK;
    } else if (may_be_fast &&
               recv_fast(comm, message.buffer, bytes, message.rank, message.tag, message.envelope, message.caller)) {
        return TUTTI_OK;
    }
    return handle ? start_any(comm, message, sent == FAST_SEND_TO_BATCH, handle)
                  : submit_in_general(comm, message, NULL);
}

/* This and recv_in_general() have their own copies of submit(), so that the host's paths save no registers for a
 * driver's call. */
static __attribute__((noinline)) tutti_status send_from_any_memory(tutti_comm *comm, const void *send, size_t count,
                                                                   tutti_type type, int destination, int tag,
                                                                   tutti_request **request, tutti_caller caller)
{
    struct message message = {REQUEST_SEND, (void *)send, .rank = destination, tag, .caller = caller};
    return submit(comm, message, count, type, ANY_MEMORY_FLAGS, request, NULL);
}

tutti_status tutti_send(tutti_comm *comm, const void *send, size_t count, tutti_type type, int destination, int tag,
                        tutti_request **request)
{
    if (unlikely(type & TUTTI_ANY_MEMORY))
        return send_from_any_memory(comm, send, count, type, destination, tag, request, entry_caller());
    struct message message = {REQUEST_SEND, (void *)send, .rank = destination, tag, .caller = entry_caller()};
    return submit(comm, message, count, type, 0, request, NULL);
}

static __attribute__((noinline)) tutti_status send_any_with_receipt(tutti_comm *comm, const void *send, size_t count,
                                                                    tutti_type type, int destination, int tag,
                                                                    tutti_request **request, tutti_receipt *receipt,
                                                                    tutti_caller caller)
{
    if (!request || !receipt)
        return refuse(bad_argument("%s is NULL", request ? "receipt" : "request"));
    *receipt = 0;
    struct message message = {REQUEST_SEND, (void *)send, .rank = destination, tag, .caller = caller};
    return submit(comm, message, count, type, type & TUTTI_ANY_MEMORY ? ANY_MEMORY_FLAGS : 0, request, receipt);
}

/* As in tutti_recv(), bytes on the host skip the rest of submit(). That pays for the receipt. */
tutti_status tutti_send_with_receipt(tutti_comm *comm, const void *send, size_t count, tutti_type type, int destination,
                                     int tag, tutti_request **request, tutti_receipt *receipt)
{
    /* Without the hint, GCC takes what follows so many tests for cold, and copies the frame with a string instruction.
     */
    if (unlikely(!request || !receipt || type != TUTTI_UINT8 || !send || count > PTRDIFF_MAX || !comm ||
                 !load_acquire(&comm->is_open) || (unsigned)destination >= (unsigned)comm->team.size ||
                 (unsigned)tag >= TUTTI_TICKETS || group_depth || comm->proxy))
        return send_any_with_receipt(comm, send, count, type, destination, tag, request, receipt, entry_caller());
    *request = NULL;
    enum fast_send sent = send_fast(comm, send, count, destination, tag, true, receipt, entry_caller());
    if (likely(sent == FAST_SEND_DONE))
        return TUTTI_OK;
    *receipt = 0;
    return start_any(comm,
                     (struct message){REQUEST_SEND, (void *)send, count, destination, tag, .caller = entry_caller()},
                     sent == FAST_SEND_TO_BATCH, request);
}

tutti_status tutti_send_synchronous(tutti_comm *comm, const void *send, size_t count, tutti_type type, int destination,
                                    int tag, tutti_request **request)
{
    struct message message = {REQUEST_SEND, (void *)send,           .rank = destination,
                              tag,          .is_synchronous = true, .caller = entry_caller()};
    return submit(comm, message, count, type, type & TUTTI_ANY_MEMORY ? ANY_MEMORY_FLAGS : 0, request, NULL);
}

static __attribute__((noinline)) tutti_status recv_in_general(tutti_comm *comm, void *recv, size_t count,
                                                              tutti_type type, int source, int tag,
                                                              tutti_envelope *envelope, tutti_request **request,
                                                              tutti_caller caller)
{
    struct message message = {REQUEST_RECV, recv, .rank = source, tag, envelope, .caller = caller};
    return submit(comm, message, count, type, type & TUTTI_ANY_MEMORY ? ANY_MEMORY_FLAGS : 0, request, NULL);
}

static __attribute__((noinline)) tutti_status recv_blocking_on_host(tutti_comm *comm, void *recv, size_t count,
                                                                    tutti_type type, int source, int tag,
                                                                    tutti_envelope *envelope, tutti_caller caller)
{
    struct message message = {REQUEST_RECV, recv, .rank = source, tag, envelope, .caller = caller};
    return submit(comm, message, count, type, 0, NULL, NULL);
}

/* A receive that is posted ahead is the commonest call of all, and the rest of submit() would cost it its registers. */
tutti_status tutti_recv(tutti_comm *comm, void *recv, size_t count, tutti_type type, int source, int tag,
                        tutti_envelope *envelope, tutti_request **request)
{
    if (!request && !(type & TUTTI_ANY_MEMORY))
        return recv_blocking_on_host(comm, recv, count, type, source, tag, envelope, entry_caller());
    if (!request || type != TUTTI_UINT8 || !recv || count > PTRDIFF_MAX || !comm || !load_acquire(&comm->is_open) ||
        (unsigned)source + 1 > (unsigned)comm->team.size || tag < TUTTI_ANY_TAG || group_depth || comm->proxy)
        return recv_in_general(comm, recv, count, type, source, tag, envelope, request, entry_caller());
    struct message message = {REQUEST_RECV, recv, count, source, tag, envelope, .caller = entry_caller()};
    return start_nonblocking(comm, &message, false, request);
}

/* ---- Probes ---- */

static __attribute__((noinline)) tutti_status await_message(tutti_comm *comm, int source, int tag, double seconds,
                                                            tutti_envelope *envelope, int *ticket, tutti_caller caller)
{
    tutti_request probe;
    if (comm->proxy)
        return fail(TUTTI_ERR_ARGUMENT, "a communicator with devices cannot use probes");
    if (isnan(seconds))
        return fail(TUTTI_ERR_ARGUMENT, "seconds is not a number");
    message_init(&probe, comm, &(struct message){REQUEST_PROBE, .rank = source, tag, envelope, .caller = caller});
    comm_hold(comm);
    probe.ticket = ticket;
    store_relaxed(&probe.transfer.status, TUTTI_PENDING);
    tutti_status status = request_await(&probe, seconds > 0 ? clock_now() + seconds : 0);
    request_end(&probe, status);
    return status;
}

/* Whether a probe that does not wait needs no watchdog, since no rank is gone. Needs the engine's lock. */
static ALWAYS_INLINE bool is_intact(const tutti_comm *comm)
{
    return !(load_relaxed(&comm->left_count) | comm->lost_count | (unsigned)load_relaxed(&comm->status));
}

/* Programs call this in their innermost loops. */
static ALWAYS_INLINE tutti_status probe(tutti_comm *comm, int source, int tag, double seconds, tutti_envelope *envelope,
                                        int *ticket)
{
    tutti_status status = check_address(comm, REQUEST_PROBE, source, tag);
    if (status != TUTTI_OK)
        return status;
    struct engine *engine = comm->engine;
    if (!(seconds <= 0) || comm->proxy || !engine_try_lock(engine))
        return await_message(comm, source, tag, seconds, envelope, ticket, entry_caller());
    if (unlikely(!is_intact(comm))) {
        engine_unlock(engine);
        return await_message(comm, source, tag, 0, envelope, ticket, entry_caller());
    }
    if (mailbox_probe(&comm->team.mailbox, source, tag, envelope, ticket)) {
        engine_unlock(engine);
        return TUTTI_OK;
    }
    engine_note_caller(engine);
    if (likely(engine_poll_and_unlock(engine) != PROGRESS_MADE)) {
        waiter_yield_if_oversubscribed(engine);
        return TUTTI_PENDING;
    }
    engine_lock(engine);
    bool is_found = mailbox_probe(&comm->team.mailbox, source, tag, envelope, ticket);
    engine_unlock(engine);
    return is_found ? TUTTI_OK : TUTTI_PENDING;
}

tutti_status tutti_probe(tutti_comm *comm, int source, int tag, double seconds, tutti_envelope *envelope)
{
    return probe(comm, source, tag, seconds, envelope, NULL);
}

tutti_status tutti_claim(tutti_comm *comm, int source, int tag, double seconds, tutti_envelope *envelope, int *ticket)
{
    return ticket ? probe(comm, source, tag, seconds, envelope, ticket) : fail(TUTTI_ERR_ARGUMENT, "ticket is NULL");
}
