/* Communicators that have a rank on a device. Calls run one way: attach.c and enqueue.c, proxy.c, watch.c, status.c. */
#ifndef COMM_DEVICE_ATTACHED_H
#define COMM_DEVICE_ATTACHED_H

#include "comm/request.h"
#include "device/device.h"

/* A wait that is no request of the host's, for the watchdog. It starts all zero. */
struct watched_wait {
    struct watchdog watchdog;
    struct transfer awaited;
};

/* A rank's device context and its proxy thread. The thread runs the host's side of forwarded works, runs the watchdog
 * on the kernel's waits, and ends those after a failure. It never calls the driver, which may block until they end. */
struct proxy {
    struct device_context context;
    tutti_comm *comm;
    pthread_t thread, importer; /* the second is started once a peer offers a buffer */
    bool is_running, has_importer;
    atomic_bool must_stop, has_graphs, is_detached;
    atomic_int callers;        /* the program's threads between proxy_enter() and proxy_leave() */
    _Atomic uint32_t expected; /* a futex: the forwarded works that are enqueued and not complete */

    /* Under the engine's lock. */
    struct list works;            /* whose host's side is pending */
    struct work *_Atomic host_op; /* the forwarded collective that is in the communicator's queue */

    /* The thread's own. */
    struct proxy_lane {
        tutti_request *request; /* for a piece of a message */
        struct work *work;      /* from its first piece to its last */
        size_t piece;
    } lanes[HOST_LANES];
    struct kernel_wait {
        uint64_t report; /* the kernel's first since it last moved, or 0 */
        bool is_blocked; /* it has reported any wait since then, even one for the host */
        struct watched_wait watched;
    } waits[WAIT_CLASSES];
    double mismatch_since, held_since; /* or 0 */
};

/* ---- enqueue.c ---- */

/* Takes over a collective, a send or a receive of an attached communicator, like request_submit(). */
tutti_status devices_submit(tutti_request *request, tutti_request **handle);

/* Like request_submit(), for an operation that runs on the communicator's device if it has one. */
static inline tutti_status operation_submit(tutti_request *request, tutti_request **handle)
{
    return unlikely(request->comm->proxy) ? devices_submit(request, handle) : request_submit(request, handle);
}

/* ---- status.c and attach.c; call these without the engine's lock ---- */

/* These bracket a use of the context, and a destroy in another thread waits for proxy_leave(). proxy_enter() returns
 * false if the context is closed; call proxy_leave() even then. */
bool proxy_enter(struct proxy *proxy);
void proxy_leave(struct proxy *proxy);

/* Whether the communicator's device, if any, has run all operations. A driver's error fails the communicator. */
bool device_is_idle(tutti_comm *comm, bool waits);

/* Precedes comm_close(). Returns whether the device still has work. */
bool device_prepare_detach(tutti_comm *comm);

/* Follows comm_close(). */
void device_detach(tutti_comm *comm);

/* Fails the communicator on all ranks with the last error, naming this rank. */
tutti_status device_fail(tutti_comm *comm, tutti_status status, const char *verb);

/* ---- watch.c ---- */

/* Called again and again while a `kind` of call waits for `rank`; and once that has ended. */
void watch_wait(tutti_comm *comm, struct watched_wait *wait, enum call_kind kind, int rank, size_t bytes);
void watch_end(tutti_comm *comm, struct watched_wait *wait);

/* For the proxy thread: before a failure, and after one. The second returns whether it has let the device go on. */
void watch_kernel(struct proxy *proxy);
bool release_device(struct proxy *proxy);

/* ---- proxy.c ---- */

tutti_status proxy_start(struct proxy *proxy);
void proxy_close(struct proxy *proxy); /* stops the thread, and closes the context */

/* Starts a send or a receive of one piece of a message that has `whole_bytes`. */
tutti_status piece_submit(tutti_comm *comm, enum request_kind kind, int peer, struct span piece, size_t whole_bytes,
                          tutti_caller caller, tutti_request **handle);

/* Counts a forwarded work in `expected`, and wakes the thread. */
void proxy_expect(struct proxy *proxy);

/* These need the engine's lock. The first keeps a work until its host's side has ended, and the second puts a
 * collective's host_op in the communicator's queue. */
void proxy_hold(struct proxy *proxy, struct work *work);
void proxy_queue(struct proxy *proxy, struct work *work);

#endif
