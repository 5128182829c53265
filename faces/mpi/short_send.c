/* Sends that are complete at once. They have no request of their own, unless the program cancels them. */
#include "request.h"

struct request complete_send = {{.kind = KIND_REQUEST, .predefined = true},
                                &(const struct request_class){0},
                                .state = REQUEST_COMPLETE,
                                .number = UINT64_MAX};

static struct short_send *_Atomic short_sends; /* changed under face_lock() */

void short_send_add(struct short_send *send)
{
    face_lock();
    send->next = short_sends;
    short_sends = send;
    face_unlock();
}

void short_send_remove(struct request *request)
{
    struct short_send *send = (struct short_send *)request;
    face_lock();
    if (short_sends == send)
        short_sends = send->next;
    for (struct short_send *other = short_sends; other; other = other->next)
        if (other->next == send)
            other->next = send->next;
    face_unlock();
}

static NOINLINE struct request *find(tutti_receipt receipt)
{
    face_lock();
    struct short_send *send = short_sends;
    while (send && send->receipt != receipt)
        send = send->next;
    face_unlock();
    return send ? &send->request : &complete_send;
}

NOINLINE struct request *short_send_of(MPI_Request handle)
{
    tutti_receipt receipt = receipt_of_handle(handle);
    return receipt >= RECEIPT_NUMBERS ? NULL : unlikely(short_sends) ? find(receipt) : &complete_send;
}
