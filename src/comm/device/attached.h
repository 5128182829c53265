/* Communicators that have a rank on a device. */
#ifndef COMM_DEVICE_ATTACHED_H
#define COMM_DEVICE_ATTACHED_H

#include "comm/request.h"
#include "device/device.h"

/* A rank's station, and the thread that attends to its streams: it runs the host's side of what they forward, keeps
 * watch over their waits, and ends those after a failure. It never calls the driver. */
struct proxy {
    struct device_context context;
    tutti_comm *comm;
    pthread_t thread;
    bool is_running;
    atomic_bool must_stop, has_graphs, is_detached;
    atomic_int callers;        /* the program's threads that are using the station */
    _Atomic uint32_t expected; /* a futex: forwarded works that the streams have yet to get through */

    /* Under the engine's lock. */
    struct list works;            /* that the host still has a part in, or that a graph may repeat */
    struct work *_Atomic host_op; /* the forwarded collective that is in the communicator's queue */

    /* The thread's own. */
    unsigned publish_attempts;
    struct proxy_substream {
        tutti_request *request; /* for a piece of a message */
        size_t piece, pieces;
        struct stream_wait wait; /* at the last look */
        double changed;          /* when that last differed from the one before */
        struct watchdog watchdog;
        struct transfer awaited;
    } substreams[SUBSTREAMS];
};

/* ---- devices.c ---- */

/* Takes over a collective, a send or a receive of an attached communicator, like request_submit(). */
tutti_status devices_submit(tutti_request *request, tutti_request **handle);

/* Like request_submit(), for an operation that runs on the communicator's device if it has one. */
static inline tutti_status operation_submit(tutti_request *request, tutti_request **handle)
{
    return unlikely(request->comm->proxy) ? devices_submit(request, handle) : request_submit(request, handle);
}

/* Starts a send or a receive of one piece of a message that has `whole_bytes`. */
tutti_status piece_submit(tutti_comm *comm, enum request_kind kind, int peer, struct span piece, size_t whole_bytes,
                          tutti_request **handle);

/* ---- attach.c; none of these is called with the engine's lock ---- */

/* Another thread may destroy a communicator during a call, and waits while the call is between these two. The first
 * is false if the station has gone; the second follows it either way. */
bool proxy_enter(struct proxy *proxy);
void proxy_leave(struct proxy *proxy);

/* Whether its device has run all operations, if it has one. A driver's error fails the communicator. */
bool device_is_idle(tutti_comm *comm, bool waits);

/* Before it is destroyed: tells whether its device still has work. */
bool device_prepare_detach(tutti_comm *comm);

/* Once it has failed, and its queue is drained. */
void device_detach(tutti_comm *comm);

/* Fails the communicator on all ranks with the last error, naming this rank. */
tutti_status device_fail(tutti_comm *comm, tutti_status status, const char *verb);

/* ---- proxy.c ---- */

tutti_status proxy_start(struct proxy *proxy);
void proxy_close(struct proxy *proxy); /* stops the thread, and closes the context */

/* The streams have been given a work that they will forward. */
void proxy_expect(struct proxy *proxy);

/* These need the engine's lock. The first queues the host's side of a collective. */
void proxy_queue(struct proxy *proxy, struct work *work);
void work_release(struct work *work);

/* Fails the communicator if a peer's streams have run on after a failure, as its data may then be wrong. */
void proxy_check_peers(struct proxy *proxy);

#endif
